/*
 * Inflating and decoupling, the jobs that give a volume its own copy of what it reads elsewhere.
 * The maps say what is left to copy, so after a take-over the successor simply begins again.
 */
#include "lvol.h"

#include <penstock/job.h>

typedef int volume_job(struct lvol *volume, struct job *job, struct error *err);

struct task {
	volume_job *run_wait;
	struct job *job;
	const char *name;
	char uuid[UUID_STR_LEN]; /* its name from when it has been found */
};

static int run_task_wait(struct task *task, struct error *err)
{
	struct lvstore *store;
	struct lvol *volume = volume_get_idle_wait(task->name, task->job, &store, err);

	if (!volume)
		return job_end(task->job, err->code, err);
	uuid_unparse_lower(lvol_uuid(volume), task->uuid);
	task->name = task->uuid;

	int rc = job_end(task->job, task->run_wait(volume, task->job, err), err);
	int code = volume_reply(store, rc, NULL, NULL);

	return rc == -ECANCELED ? rc : code;
}

/* The methods. */

struct job_args {
	const char *name;
	uint64_t mbytes_per_sec;
};

static int begin_wait(const char *kind, volume_job *run_wait, const struct job_args *args,
		      struct error *err)
{
	struct task task = {.run_wait = run_wait, .name = args->name};

	task.job = job_begin(&(struct job_options){.kind = kind,
						   .dst_name = args->name,
						   .mbytes_per_sec = args->mbytes_per_sec,
						   .arg = &task});
	return run_task_wait(&task, err);
}

static int inflate_wait(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return begin_wait("inflate", lvol_inflate_wait, data, err);
}

RPC_METHOD(bdev_lvol_inflate, inflate_wait, struct job_args, RPC_RUNTIME | RPC_CHANGES,
	   "Makes a volume thick, with its own copy of all that it shared, as a job.",
	   RPC_REQUIRED(name, VOLUME_HELP), JOB_RATE_PARAM);

static int decouple_wait(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return begin_wait("decouple", lvol_decouple_wait, data, err);
}

RPC_METHOD(
	bdev_lvol_decouple_parent, decouple_wait, struct job_args, RPC_RUNTIME | RPC_CHANGES,
	"Makes a volume independent of its parent, or of its external snapshot, as a job. It stays thin.",
	RPC_REQUIRED(name, VOLUME_HELP), JOB_RATE_PARAM);

/* A take-over. */

static void save(void *task, json_t *state)
{
	json_object_set_new(state, "volume", json_string(((const struct task *)task)->name));
}

static int adopt(volume_job *run_wait, struct job *job, const json_t *state)
{
	struct task *task = zalloc(sizeof(*task));
	const char *name = json_string_value(json_object_get(state, "volume"));

	*task = (struct task){.run_wait = run_wait, .job = job, .name = string_copy(name ?: "")};
	job_attach(job, &(struct job_options){.arg = task});
	return 0;
}

static int adopt_inflating(struct job *job, json_t *state, struct error *err)
{
	(void)err;
	return adopt(lvol_inflate_wait, job, state);
}

static int adopt_decoupling(struct job *job, json_t *state, struct error *err)
{
	(void)err;
	return adopt(lvol_decouple_wait, job, state);
}

static void go_on_wait(void *arg)
{
	AUTO_FREE struct task *task = arg;
	char *first_name = (char *)task->name; /* the task goes by its UUID later */
	struct error err;

	run_task_wait(task, &err);
	free(first_name);
}

JOB_KIND(inflate, .answers_call = true, .save = save, .adopt_wait = adopt_inflating,
	 .go_on_wait = go_on_wait)
JOB_KIND(decouple, .answers_call = true, .save = save, .adopt_wait = adopt_decoupling,
	 .go_on_wait = go_on_wait)
