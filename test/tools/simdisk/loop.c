/* One thread for everything. */
#include "simdisk.h"

#include <penstock/env.h>

/* In place of the set of reactors. */

unsigned reactor_count(void)
{
	return 1;
}

struct reactor *reactor_at(unsigned index)
{
	(void)index;
	return reactor_self();
}

unsigned reactor_core(const struct reactor *reactor)
{
	(void)reactor;
	return 0;
}

bool reactors_avoid(cpu_set_t *cores)
{
	(void)cores;
	return false;
}

struct start {
	int (*run_wait)(void *count);
	uint64_t count;
};

static int start_wait(void *arg)
{
	struct start *start = arg;

	reactor_local.index = 0;
	return start->run_wait(&start->count);
}

int simulation_main(int argc, char **argv, const char *usage, int (*run_wait)(void *count))
{
	struct error err;

	if (argc != 3)
		FAIL("usage: %s", usage);
	random_seed(strtoull(argv[1], NULL, 0));
	if (env_init(&(struct env_options){.name = "sim", .no_huge = true}, &err) < 0)
		FAIL("%s", err.message);
	CHECK_EQ(control_run(start_wait, &(struct start){run_wait, strtoull(argv[2], NULL, 0)}), 0);
	env_fini();
	return EXIT_SUCCESS;
}
