/* Waiting for several slow things at once, so that it takes only as long as the slowest. */
#include "internal.h"

struct job {
	struct crew *crew;
	void (*run_wait)(void *arg);
	void *arg;
};

static void work_wait(void *arg)
{
	AUTO_FREE struct job *job = arg;

	job->run_wait(job->arg);
	job->crew->working--;
	condition_broadcast(&job->crew->finished);
}

void crew_add_wait(struct crew *crew, void (*run_wait)(void *arg), void *arg)
{
	struct job *job = zalloc(sizeof(*job));

	*job = (struct job){.crew = crew, .run_wait = run_wait, .arg = arg};
	crew->working++;
	if (fiber_spawn(work_wait, job))
		work_wait(job);
}

void crew_finish_wait(struct crew *crew)
{
	while (crew->working)
		condition_wait(&crew->finished, WAIT_FOREVER);
}
