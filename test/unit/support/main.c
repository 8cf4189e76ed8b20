/* The main() of every unit test program: has CUnit run each test, in a process of its own. */
#include "test.h"

#include <CUnit/Basic.h>
#include <ftw.h>
#include <inttypes.h>
#include <penstock/env.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define SEED_VARIABLE "PENSTOCK_TEST_SEED"
#define TEST_REACTORS 2
#define TIME_LIMIT_S 240

static struct list tests = LIST_INIT(tests);
static uint64_t seed = 1;
static bool isolate;

void test_register(struct test *test)
{
	list_append(&tests, &test->link);
}

static struct test *find_test(const char *name)
{
	struct test *test;

	list_for_each_safe(test, &tests, link)
		if (!strcmp(test->name, name))
			return test;
	return NULL;
}

static int run_fiber(void *arg)
{
	struct reactor_options options = {0};
	struct test *test = arg;
	struct error err;
	cpu_set_t allowed;

	CHECK_EQ(sched_getaffinity(0, sizeof(allowed), &allowed), 0);
	for (unsigned core = 0; core < CPU_SETSIZE; core++)
		if (CPU_ISSET(core, &allowed) && CPU_COUNT(&options.cores) < TEST_REACTORS)
			CPU_SET(core, &options.cores);
	if (reactors_start(&options, &err))
		FAIL("%s", err.message);
	test->run();
	reactors_stop();
	return 0;
}

static void run_here(struct test *test, const char *folder)
{
	unsigned failures = CU_get_number_of_failures();
	struct error err;

	CHECK_EQ(chdir(folder), 0);
	random_seed(seed);
	if (env_init(&(struct env_options){.name = "test", .no_huge = true}, &err))
		FAIL("%s", err.message);
	CHECK_EQ(control_run(run_fiber, test), 0);
	env_fini();
	/* For a test that uses CUnit's assertions. */
	if (CU_get_number_of_failures() != failures)
		CU_basic_show_failures(CU_get_failure_list());
	CHECK_EQ(CU_get_number_of_failures(), failures);
}

/* Returns the wait status. */
static int run_in_child(struct test *test, const char *folder)
{
	int status;
	pid_t child;

	fflush(stdout);
	child = fork();
	CHECK(child >= 0);
	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		alarm(TIME_LIMIT_S);
		run_here(test, folder);
		exit(EXIT_SUCCESS);
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	return status;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
	(void)file, (void)kind, (void)walk;
	return remove(path);
}

static void run_current_test(void)
{
	struct test *test = find_test(CU_get_current_test()->pName);
	AUTO_FREE char *folder = string_printf("%s/penstock-XXXXXX", getenv("TMPDIR") ?: "/tmp");
	const char *outcome = "failed";
	char verdict[256];
	int status = 0;

	CHECK(mkdtemp(folder));
	if (isolate)
		status = run_in_child(test, folder);
	else
		run_here(test, folder);
	nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
	if (WIFSIGNALED(status))
		outcome = WTERMSIG(status) == SIGALRM ? "timed out" : strsignal(WTERMSIG(status));
	snprintf(verdict, sizeof(verdict), "%s: %s, with " SEED_VARIABLE "=%" PRIu64, test->name,
		 outcome, seed);
	CU_assertImplementation(!status, __LINE__, verdict, __FILE__, "", CU_FALSE);
}

static void read_seed(void)
{
	const char *text = getenv(SEED_VARIABLE);
	char *end;

	if (!text)
		return;
	seed = strtoull(text, &end, 0);
	if (!*text || *end)
		FAIL(SEED_VARIABLE " is '%s', which is not a number", text);
}

int main(int argc, char **argv)
{
	struct test *test;
	CU_pSuite suite;
	bool passed;

	read_seed();
	printf(SEED_VARIABLE "=%" PRIu64 "\n", seed);
	isolate = argc != 2;
	CHECK_EQ(CU_initialize_registry(), CUE_SUCCESS);
	suite = CU_add_suite(program_invocation_short_name, NULL, NULL);
	for (int i = 1; i < argc; i++) {
		if (!find_test(argv[i]))
			FAIL("there is no test '%s'", argv[i]);
		CHECK(CU_add_test(suite, argv[i], run_current_test));
	}
	if (argc == 1)
		list_for_each_safe(test, &tests, link)
			CHECK(CU_add_test(suite, test->name, run_current_test));
	CU_basic_set_mode(CU_BRM_VERBOSE);
	passed = CU_basic_run_tests() == CUE_SUCCESS && CU_get_number_of_tests_run() &&
		 !CU_get_number_of_failures();
	CU_cleanup_registry();
	return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
