/* The set of reactors: one pinned thread for each core of the mask. */
#include "loop.h"

#include <penstock/env.h>
#include <stdio.h>

static struct reactor *reactors[REACTOR_MAX];
static unsigned count;

unsigned reactor_count(void)
{
	return count;
}

struct reactor *reactor_at(unsigned index)
{
	assert(index < count);
	return reactors[index];
}

unsigned reactor_core(const struct reactor *reactor)
{
	return reactor->core;
}

bool reactors_avoid(cpu_set_t *cores)
{
	if (sched_getaffinity(0, sizeof(*cores), cores))
		return false;
	for (unsigned i = 0; i < count; i++)
		CPU_CLR(reactors[i]->core, cores);
	return CPU_COUNT(cores) && !sched_setaffinity(0, sizeof(*cores), cores);
}

static void run_thread(void *reactor)
{
	loop_bind(reactor);
	reactor_run();
}

static void quit(struct message *message)
{
	(void)message;
	reactor_quit();
}

static int start_one(unsigned core, struct error *err)
{
	struct reactor *reactor = loop_create(count, err);
	char name[24];

	if (!reactor)
		return err ? err->code : -EMFILE;
	reactor->core = core;
	reactor->is_pinned = true;
	reactor->stop.deliver = quit;
	snprintf(name, sizeof(name), "reactor_%u", core);

	int rc = env_thread_start(&reactor->thread, core, name, run_thread, reactor, err);

	if (rc)
		loop_destroy(reactor);
	else
		reactors[count++] = reactor;
	return rc;
}

int reactors_start(const struct reactor_options *options, struct error *err)
{
	int rc = 0;

	if (CPU_COUNT(&options->cores) > REACTOR_MAX)
		return error_set(err, -E2BIG, "the core mask has %d cores, and %d is the most",
				 CPU_COUNT(&options->cores), REACTOR_MAX);
	spin_configure(options);

	for (unsigned core = 0; core < CPU_SETSIZE && !rc; core++)
		if (CPU_ISSET(core, &options->cores))
			rc = start_one(core, err);
	if (rc)
		reactors_stop();
	return rc;
}

void reactors_stop(void)
{
	for (unsigned i = 0; i < count; i++)
		reactor_post(reactors[i], &reactors[i]->stop);
	for (unsigned i = 0; i < count; i++)
		pthread_join(reactors[i]->thread, NULL);
	while (count)
		loop_destroy(reactors[--count]);
}
