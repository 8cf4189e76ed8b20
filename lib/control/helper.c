/*
 * Helper threads, for calls that block. There is an idle or a starting helper for every queued
 * job, so none waits behind another. A helper that has had no job for a while ends.
 */
#include "internal.h"

#include <penstock/log.h>
#include <pthread.h>
#include <string.h>
#include <time.h>

#define RETIRE_AFTER_S 1
#define START_RETRY_US 10000

struct job {
	int (*run)(void *arg);
	void *arg;
	int result;
	struct completion completion;
	struct list link;
};

struct helper {
	pthread_t thread;
	struct list link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_queued = PTHREAD_COND_INITIALIZER;
static struct list jobs = LIST_INIT(jobs), helpers = LIST_INIT(helpers);
static unsigned unclaimed; /* helpers without a job, less the queued jobs */

/* With the lock held. NULL when it is time to retire. */
static struct job *take_job(void)
{
	struct timespec deadline;
	struct job *job;
	int rc = 0;

	clock_gettime(CLOCK_MONOTONIC, &deadline);
	deadline.tv_sec += RETIRE_AFTER_S;
	while (!(job = list_first(&jobs, struct job, link)) && !rc)
		rc = pthread_cond_clockwait(&job_queued, &lock, CLOCK_MONOTONIC, &deadline);
	if (job)
		list_remove(&job->link);
	return job;
}

static void *helper_main(void *arg)
{
	struct helper *helper = arg;
	struct job *job;

	pthread_setname_np(pthread_self(), "helper");
	pthread_mutex_lock(&lock);
	while ((job = take_job())) {
		pthread_mutex_unlock(&lock);
		job->result = job->run(job->arg);
		pthread_mutex_lock(&lock);
		/* Counted first, so that the caller's next job does not start another thread. */
		unclaimed++;
		completion_signal(&job->completion);
	}
	unclaimed--;
	list_remove(&helper->link);
	pthread_mutex_unlock(&lock);
	free(helper);
	return NULL;
}

/* With the lock held. */
static int start_helper(void)
{
	struct helper *helper = zalloc(sizeof(*helper));
	sigset_t signals;
	int rc;

	block_async_signals(&signals);
	rc = -pthread_create(&helper->thread, NULL, helper_main, helper);
	pthread_sigmask(SIG_SETMASK, &signals, NULL);
	if (rc) {
		free(helper);
		return rc;
	}
	pthread_detach(helper->thread);
	list_append(&helpers, &helper->link);
	unclaimed++;
	return 0;
}

static int queue_job(struct job *job)
{
	int rc;

	pthread_mutex_lock(&lock);
	rc = unclaimed ? 0 : start_helper();
	if (!rc) {
		unclaimed--;
		list_append(&jobs, &job->link);
		pthread_cond_signal(&job_queued);
	}
	pthread_mutex_unlock(&lock);
	return rc;
}

int blocking_call_wait(int (*run)(void *arg), void *arg)
{
	static struct log_limit limit;
	struct job job = {.run = run, .arg = arg};
	int rc;

	/* Callers release things this way too, and could do nothing about a failure. */
	while ((rc = queue_job(&job))) {
		log_limited(
			&limit, LOG_LEVEL_WARNING,
			"cannot start a helper thread: %s; waiting (is the task limit too low?)",
			strerror(-rc));
		fiber_sleep_wait(START_RETRY_US);
	}
	completion_wait(&job.completion);
	return job.result;
}

void helpers_set_affinity(const cpu_set_t *cores)
{
	struct helper *helper;

	pthread_mutex_lock(&lock);
	list_for_each_safe(helper, &helpers, link)
		pthread_setaffinity_np(helper->thread, sizeof(*cores), cores);
	pthread_mutex_unlock(&lock);
}
