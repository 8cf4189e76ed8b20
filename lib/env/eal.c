/*
 * DPDK's EAL, and what we take from it: threads, the clock and CRC-32C.
 *
 * The EAL starts with no huge pages, and so needs no privileges, mount or lock file. Its own heap
 * is tiny and fixed; heap.c gives it others when a device is attached.
 */
#include "internal.h"

#include <penstock/log.h>
#include <rte_cycles.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_lcore.h>
#include <rte_log.h>
#include <stdio.h>
#include <string.h>

#define THREAD_NAME_SIZE 16

LOG_FLAG(eal)

static bool started;

static ssize_t forward_log(void *cookie, const char *text, size_t size)
{
	(void)cookie;
	log_debug(eal, "%.*s", (int)(size - (size && text[size - 1] == '\n')), text);
	return size;
}

/* The EAL makes a folder even when told to keep no files, but goes on without where it cannot. */
static int init_without_folder(int argc, char **argv)
{
	const char *variable = "RUNTIME_DIRECTORY", *value = getenv(variable);
	AUTO_FREE char *saved = value ? string_copy(value) : NULL;
	int rc;

	setenv(variable, "/dev/null", 1);
	rc = rte_eal_init(argc, argv);
	if (saved)
		setenv(variable, saved, 1);
	else
		unsetenv(variable);
	return rc;
}

static int start_eal(const char *name, unsigned core)
{
	/* The EAL keeps pointers to its arguments. */
	static char program[64], lcores[32];
	static char *argv[] = {
		program,       lcores,		 "--no-huge",	   "-m", "2", "--no-pci",
		"--no-shconf", "--no-telemetry", "--iova-mode=va", NULL};

	snprintf(program, sizeof(program), "%s", name ? name : "penstock");
	snprintf(lcores, sizeof(lcores), "--lcores=0@%u", core);
	rte_openlog_stream(fopencookie(NULL, "w", (cookie_io_functions_t){.write = forward_log}));
	return init_without_folder(ARRAY_SIZE(argv) - 1, argv) < 0 ? -(rte_errno ?: EINVAL) : 0;
}

int env_init(const struct env_options *options, struct error *err)
{
	cpu_set_t affinity;
	sigset_t signals;
	unsigned core = 0;
	int rc;

	if (sched_getaffinity(0, sizeof(affinity), &affinity))
		return error_set(err, -errno, "cannot tell which cores we may use: %m");
	while (!CPU_ISSET(core, &affinity))
		core++;
	env_allow_huge_pages(!options->no_huge);

	/* The EAL starts a thread of its own, and pins this one. */
	block_async_signals(&signals);
	rc = start_eal(options->name, core);
	pthread_sigmask(SIG_SETMASK, &signals, NULL);
	sched_setaffinity(0, sizeof(affinity), &affinity);
	if (rc)
		return error_set(err, rc, "cannot start DPDK's EAL: %s; -L eal shows its messages",
				 rte_strerror(-rc));
	started = true;
	return 0;
}

void env_fini(void)
{
	if (started)
		rte_eal_cleanup();
	started = false;
}

struct thread_start {
	void (*run)(void *arg);
	void *arg;
	char name[THREAD_NAME_SIZE];
};

static void *thread_main(void *arg)
{
	struct thread_start start = *(struct thread_start *)arg;
	/* A thread beyond the EAL's table has no lcore number, which we never ask for. */
	bool registered = !rte_thread_register();

	free(arg);
	pthread_setname_np(pthread_self(), start.name);
	start.run(start.arg);
	if (registered)
		rte_thread_unregister();
	return NULL;
}

int env_thread_start(pthread_t *thread, unsigned core, const char *name, void (*run)(void *),
		     void *arg, struct error *err)
{
	struct thread_start *start = zalloc(sizeof(*start));
	pthread_attr_t attributes;
	sigset_t signals;
	cpu_set_t cores;
	int rc;

	*start = (struct thread_start){.run = run, .arg = arg};
	snprintf(start->name, sizeof(start->name), "%s", name);
	CPU_ZERO(&cores);
	CPU_SET(core, &cores);
	pthread_attr_init(&attributes);
	pthread_attr_setaffinity_np(&attributes, sizeof(cores), &cores);
	block_async_signals(&signals);
	rc = -pthread_create(thread, &attributes, thread_main, start);
	pthread_sigmask(SIG_SETMASK, &signals, NULL);
	pthread_attr_destroy(&attributes);
	if (!rc)
		return 0;
	free(start);
	if (rc == -EINVAL)
		return error_set(err, rc,
				 "core %u is absent, offline or outside this process's cpuset; "
				 "choose another",
				 core);
	return error_set(err, rc, "cannot start a thread on core %u: %s", core, strerror(-rc));
}

uint64_t env_ticks_from_eal(void)
{
	return rte_get_tsc_cycles();
}

static uint64_t inherited_ticks_per_second;

uint64_t env_ticks_per_second(void)
{
	return load_once(inherited_ticks_per_second) ?: rte_get_tsc_hz();
}

void env_inherit_ticks_per_second(uint64_t rate)
{
	store_once(inherited_ticks_per_second, rate);
}

static uint64_t scale(uint64_t value, uint64_t numerator, uint64_t denominator)
{
	unsigned __int128 result = (unsigned __int128)value * numerator / denominator;

	return MIN(result, UINT64_MAX);
}

uint64_t env_ticks_from_us(uint64_t us)
{
	return scale(us, env_ticks_per_second(), 1000000);
}

uint64_t env_ticks_to_ns(uint64_t ticks)
{
	return scale(ticks, 1000000000, env_ticks_per_second());
}
