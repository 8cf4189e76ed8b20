/*
 * Runs libFuzzer inside the program's first fiber, so that a target can wait, and an input costs no
 * switch of threads. The linker sends the call of main() here.
 */
#include "fuzz.h"

#include <ftw.h>
#include <penstock/app.h>
#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <penstock/vhost.h>
#include <stdio.h>

int libfuzzer_main(int argc, char **argv) __asm__("__real_main");
int fuzz_main(int argc, char **argv) __asm__("__wrap_main");
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct arguments {
	int count;
	char **words;
};

static char *folder;

const char *fuzz_folder(void)
{
	return folder;
}

void fuzz_fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
	abort();
}

void fuzz_rpc_wait(const char *method, const char *params)
{
	json_auto_t *parsed = json_loads(params, 0, NULL), *result = NULL;
	struct error err;

	FUZZ_CHECK(parsed);
	if (rpc_call_wait(method, parsed, &result, &err))
		fuzz_fail(method, 0, err.message);
}

__attribute__((weak)) void fuzz_setup_wait(void)
{
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	fuzz_one_wait(&(struct fuzz_input){data, size});
	return 0;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
	(void)file, (void)kind, (void)walk;
	return remove(path);
}

static void remove_folder(void)
{
	nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

/* libFuzzer ends the process itself. */
static int fuzz_wait(void *arg, struct error *err)
{
	const struct arguments *arguments = arg;

	(void)err;
	fuzz_setup_wait();
	return libfuzzer_main(arguments->count, arguments->words);
}

int fuzz_main(int argc, char **argv)
{
	struct app_options options = {
		.name = "fuzz",
		.reactors.park_early = true,
		.no_huge = true,
		.main_wait = fuzz_wait,
		.arg = &(struct arguments){argc, argv},
	};
	struct error err;

	/* Threads that hand work to each other are much quicker on one core of a busy machine. */
	CPU_SET(sched_getcpu(), &options.reactors.cores);
	sched_setaffinity(0, sizeof(cpu_set_t), &options.reactors.cores);
	folder = string_printf("%s/penstock-XXXXXX", getenv("TMPDIR") ?: "/tmp");
	FUZZ_CHECK(mkdtemp(folder));
	atexit(remove_folder);
	signal(SIGPIPE, SIG_IGN);
	vhost_set_socket_dir(folder);
	log_set_level(LOG_LEVEL_ERROR);
	if (app_run(&options, &err))
		fuzz_fail(__FILE__, __LINE__, err.message);
	return EXIT_SUCCESS;
}
