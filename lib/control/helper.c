/*
 * Helper threads, for calls that block. The helper that takes a job first sees to it that another
 * is idle, so no job waits behind another, and posting one takes neither a lock nor a new thread.
 * A helper that has had no job for a while ends, unless it is the last idle one.
 */
#include "internal.h"

#include <penstock/log.h>
#include <pthread.h>
#include <semaphore.h>
#include <string.h>
#include <time.h>

#define RETIRE_AFTER_S 1
#define START_RETRY_US 10000

struct helper {
	pthread_t thread;
	struct list link;
};

static struct helper_job *posted; /* the newest first */
static sem_t untaken;		  /* counts the jobs in `posted` and `jobs` */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct helper_job *jobs; /* older than any that is posted; the oldest first */
static struct list helpers = LIST_INIT(helpers);
static unsigned idle; /* helpers without a job, those that are starting among them */
static bool retrying;

static CONSTRUCTOR void prepare(void)
{
	sem_init(&untaken, 0, 0);
}

void helper_post(struct helper_job *job)
{
	job->next = load_once(posted);
	while (!__atomic_compare_exchange_n(&posted, &job->next, job, true, __ATOMIC_RELEASE,
					    __ATOMIC_RELAXED))
		continue;
	sem_post(&untaken);
}

/* With the lock held, and one count of `untaken`. */
static struct helper_job *take_oldest(void)
{
	struct helper_job *newest =
		jobs ? NULL : __atomic_exchange_n(&posted, NULL, __ATOMIC_ACQUIRE);
	struct helper_job *job;

	while ((job = newest)) {
		newest = job->next;
		job->next = jobs;
		jobs = job;
	}
	job = jobs;
	assert(job);
	jobs = job->next;
	return job;
}

/* With the lock held, which it lets go of meanwhile. NULL when it is time to retire. */
static struct helper_job *take_job(void)
{
	for (bool is_last = false;; is_last = idle == 1) {
		struct timespec deadline;

		pthread_mutex_unlock(&lock);
		clock_gettime(CLOCK_MONOTONIC, &deadline);
		deadline.tv_sec += RETIRE_AFTER_S;

		int rc = is_last ? sem_wait(&untaken)
				 : sem_clockwait(&untaken, CLOCK_MONOTONIC, &deadline);

		pthread_mutex_lock(&lock);
		if (!rc || idle > 1) {
			idle--;
			return rc ? NULL : take_oldest();
		}
	}
}

static void *helper_main(void *arg);

/* With the lock held. */
static int keep_one_idle(void)
{
	if (idle)
		return 0;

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
	idle++;
	return 0;
}

/* Callers release things through helpers too, and could do nothing about a failure. */
void helpers_start_wait(void)
{
	static struct log_limit limit;

	for (;;) {
		pthread_mutex_lock(&lock);

		int rc = keep_one_idle();

		pthread_mutex_unlock(&lock);
		if (!rc)
			return;
		log_limited(
			&limit, LOG_LEVEL_WARNING,
			"cannot start a helper thread: %s; waiting (is the task limit too low?)",
			strerror(-rc));
		fiber_sleep_wait(START_RETRY_US);
	}
}

static void retry_wait(struct message *message)
{
	(void)message;
	store_release(retrying, false);
	helpers_start_wait();
}

static void *helper_main(void *arg)
{
	static struct message retry = {.deliver_wait = retry_wait};
	struct helper *helper = arg;
	struct helper_job *job;

	pthread_setname_np(pthread_self(), "helper");
	pthread_mutex_lock(&lock);
	while ((job = take_job())) {
		if (keep_one_idle() && !__atomic_exchange_n(&retrying, true, __ATOMIC_ACQUIRE))
			control_post(&retry);
		pthread_mutex_unlock(&lock);
		job->run(job);
		pthread_mutex_lock(&lock);
		/* Counted first, so that the poster's next job does not start another thread. */
		idle++;
		job->done(job);
	}
	list_remove(&helper->link);
	pthread_mutex_unlock(&lock);
	free(helper);
	return NULL;
}

struct blocking_call {
	struct helper_job job;
	int (*run)(void *arg);
	void *arg;
	int result;
	struct completion completion;
};

static void run_call(struct helper_job *job)
{
	struct blocking_call *call = container_of(job, struct blocking_call, job);

	call->result = call->run(call->arg);
}

static void end_call(struct helper_job *job)
{
	completion_signal(&container_of(job, struct blocking_call, job)->completion);
}

int blocking_call_wait(int (*run)(void *arg), void *arg)
{
	struct blocking_call call = {
		.job = {.run = run_call, .done = end_call}, .run = run, .arg = arg};

	helpers_start_wait();
	helper_post(&call.job);
	completion_wait(&call.completion);
	return call.result;
}

void helpers_set_affinity(const cpu_set_t *cores)
{
	struct helper *helper;

	pthread_mutex_lock(&lock);
	list_for_each_safe(helper, &helpers, link)
		pthread_setaffinity_np(helper->thread, sizeof(*cores), cores);
	pthread_mutex_unlock(&lock);
}
