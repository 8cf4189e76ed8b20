/* The block layer's life inside fio: its control thread is one more thread of fio's process. */
#include "bridge.h"

#include <penstock/app.h>
#include <penstock/bdev.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <semaphore.h>
#include <string.h>
#include <unistd.h>

static struct {
	pthread_mutex_t lock; /* over starting */
	struct app_options options;
	char *cores;
	pthread_t thread;
	pid_t pid;
	sem_t settled; /* it runs, or has failed to */
	int status;
	int users;
	bool exiting;
	struct condition changed;
} runtime = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void await(sem_t *semaphore)
{
	while (sem_wait(semaphore) && errno == EINTR)
		continue;
}

struct call {
	struct message message;
	int (*run_wait)(void *arg);
	void *arg;
	int result;
	sem_t done;
};

static void deliver_call_wait(struct message *message)
{
	struct call *call = container_of(message, struct call, message);

	call->result = call->run_wait(call->arg);
	sem_post(&call->done);
}

int runtime_call(int (*run_wait)(void *arg), void *arg)
{
	struct call call = {
		.message.deliver_wait = deliver_call_wait, .run_wait = run_wait, .arg = arg};

	sem_init(&call.done, 0, 0);
	control_post(&call.message);
	await(&call.done);
	sem_destroy(&call.done);
	return call.result;
}

void runtime_count_users(int change)
{
	__atomic_fetch_add(&runtime.users, change, __ATOMIC_SEQ_CST);
}

static int serve_wait(void *arg, struct error *err)
{
	(void)arg;
	(void)err;
	runtime.status = 0;
	sem_post(&runtime.settled);
	while (!runtime.exiting)
		condition_wait(&runtime.changed, WAIT_FOREVER);
	return 0;
}

static void *run_control_thread(void *arg)
{
	struct error err;

	(void)arg;
	if (app_run(&runtime.options, &err))
		log_error("%s", err.message);
	sem_post(&runtime.settled);
	return NULL;
}

static int begin_exit(void *arg)
{
	(void)arg;
	runtime.exiting = true;
	condition_broadcast(&runtime.changed);
	return 0;
}

/* An orderly stop empties the drives' caches. A child of fio's has none of our threads. */
static void stop_at_exit(void)
{
	if (getpid() != runtime.pid || __atomic_load_n(&runtime.users, __ATOMIC_SEQ_CST))
		return;
	runtime_call(begin_exit, NULL);
	pthread_join(runtime.thread, NULL);
}

/* The last, since jobs that are pinned tend to count from the first. */
static void choose_core(cpu_set_t *cores)
{
	cpu_set_t allowed;

	if (sched_getaffinity(0, sizeof(allowed), &allowed))
		return;
	for (unsigned core = CPU_SETSIZE; core-- && !CPU_COUNT(cores);)
		if (CPU_ISSET(core, &allowed))
			CPU_SET(core, cores);
}

static void start(const char *config_path, const char *cores)
{
	struct error err;
	sigset_t signals;

	runtime.status = -EINVAL;
	runtime.cores = string_copy(cores ?: "");
	runtime.options = (struct app_options){
		.name = "fio", .config_path = string_copy(config_path), .main_wait = serve_wait};
	if (!cores) {
		choose_core(&runtime.options.reactors.cores);
	} else if (env_parse_cores(cores, &runtime.options.reactors.cores, &err)) {
		log_error("spdk_core_mask: %s", err.message);
		return;
	}
	log_set_level(LOG_LEVEL_WARNING);
	sem_init(&runtime.settled, 0, 0);
	block_async_signals(&signals);

	int rc = pthread_create(&runtime.thread, NULL, run_control_thread, NULL);

	pthread_sigmask(SIG_SETMASK, &signals, NULL);
	if (rc) {
		log_error("cannot start the control thread: %s", strerror(rc));
		return;
	}
	await(&runtime.settled);
	runtime.pid = getpid();
	if (runtime.status)
		pthread_join(runtime.thread, NULL);
	else
		atexit(stop_at_exit);
}

int runtime_start(const char *config_path, const char *cores)
{
	pthread_mutex_lock(&runtime.lock);
	if (!runtime.options.config_path)
		start(config_path, cores);
	pthread_mutex_unlock(&runtime.lock);
	if (strcmp(config_path, runtime.options.config_path) ||
	    strcmp(cores ?: "", runtime.cores)) {
		log_error(
			"every job must have the same spdk_json_conf and spdk_core_mask; put them in [global]");
		return -EINVAL;
	}
	return runtime.status;
}

struct size_query {
	const char *name;
	uint64_t *size;
};

static int look_size_up(void *arg)
{
	const struct size_query *query = arg;
	const struct bdev *bdev = bdev_find(query->name);

	if (!bdev) {
		log_error("filename=%s: %s makes no such bdev", query->name,
			  runtime.options.config_path);
		return -ENODEV;
	}
	*query->size = bdev->size;
	return 0;
}

int runtime_bdev_size(const char *name, uint64_t *size)
{
	return runtime_call(look_size_up, &(struct size_query){name, size});
}
