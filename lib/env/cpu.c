/*
 * Refuses a CPU that lacks instructions which the program was compiled to use.
 *
 * Every file in this folder has DPDK's compiler flags and the builder's, so the macros below tell
 * what any part may need. DPDK's constructors already use those instructions, so the check runs
 * before all constructors, and is itself compiled for the first x86-64.
 */
#ifdef __x86_64__

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The sanitizers have not started yet, either. */
#define RUNS_ANYWHERE __attribute__((target("arch=x86-64"), no_sanitize("address", "thread")))

static RUNS_ANYWHERE void say(const char *text)
{
	if (write(STDERR_FILENO, text, strlen(text)) < 0)
		_exit(EXIT_FAILURE);
}

static RUNS_ANYWHERE void need(int is_present, const char *name, int *lacking)
{
	if (is_present)
		return;
	say((*lacking)++ ? ", " : "This CPU is too old for this build of Penstock: it lacks ");
	say(name);
}

#define NEED(feature) need(__builtin_cpu_supports(feature), feature, &lacking)

static RUNS_ANYWHERE void check_cpu(void)
{
	int lacking = 0;

	__builtin_cpu_init();
	/* Every build of DPDK needs these. */
	NEED("sse3");
	NEED("ssse3");
	NEED("sse4.1");
	NEED("sse4.2");
#ifdef __POPCNT__
	NEED("popcnt");
#endif
#ifdef __AVX__
	NEED("avx");
#endif
#ifdef __AVX2__
	NEED("avx2");
#endif
#ifdef __BMI2__
	NEED("bmi2");
#endif
#ifdef __FMA__
	NEED("fma");
#endif
#ifdef __AVX512F__
	NEED("avx512f");
#endif
	if (!lacking)
		return;
	say(". Use a newer one; in a virtual machine, choose a newer CPU model, such as `host`.\n");
	_exit(EXIT_FAILURE);
}

/* A program goes before its shared libraries. A shared object, the fio engine, cannot. */
#if defined(__PIC__) && !defined(__PIE__)
#define EARLIEST ".init_array.00001"
#else
#define EARLIEST ".preinit_array"
#endif

static void (*const first_call)(void) __attribute__((used, section(EARLIEST))) = check_cpu;

#endif
