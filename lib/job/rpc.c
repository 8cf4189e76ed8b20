/* The methods on jobs. */
#include "internal.h"

#include <inttypes.h>

#define ID_HELP "The job's id"

struct job_args {
	uint64_t id, mbytes_per_sec;
	bool has_id;
};

struct job *job_get(uint64_t id, struct error *err)
{
	struct job *job;

	list_for_each(job, &jobs, link)
		if (job->id == id)
			return job;
	error_set(err, -ENOENT, "there is no job %" PRIu64 "; bdev_get_jobs lists them", id);
	return NULL;
}

static struct job *job_get_live(uint64_t id, struct error *err)
{
	struct job *job = job_get(id, err);

	if (!job || !job_has_ended(job))
		return job;
	error_set(err, -EALREADY, "job %" PRIu64 " has ended; bdev_get_jobs says how", id);
	return NULL;
}

static json_t *text_or_null(const char *text)
{
	return text ? rpc_json_text(text) : NULL;
}

const char *const job_state_names[] = {"running", "ready", "done", "failed", "cancelled"};

json_t *job_describe(const struct job *job)
{
	return json_pack("{so ss ss so so so? so so* so* sO* so*}", "id", rpc_json_u64(job->id),
			 "kind", job->kind, "state", job_state_names[job->state], "bytes_done",
			 rpc_json_u64(MAX(job->bytes_done, job->most_done)), "bytes_total",
			 rpc_json_u64(job->bytes_total), "error",
			 text_or_null(job->state > JOB_DONE ? job->error.message : NULL),
			 "mbytes_per_sec", rpc_json_u64(job->mbytes_per_sec), "src_name",
			 text_or_null(job->src_name), "dst_name", text_or_null(job->dst_name),
			 "call_id", job->call_id, "note", text_or_null(job->note));
}

static int list(const void *data, json_t **result, struct error *err)
{
	const struct job_args *args = data;
	const struct job *job;

	if (args->has_id && !job_get(args->id, err))
		return err->code;
	*result = json_array();
	list_for_each(job, &jobs, link)
		if (!args->has_id || job->id == args->id)
			json_array_append_new(*result, job_describe(job));
	return 0;
}

RPC_METHOD(bdev_get_jobs, list, struct job_args, RPC_RUNTIME,
	   "Lists the jobs that are running, and the latest that have ended.",
	   RPC_OPTIONAL(id, "Only this one", RPC_GIVEN(has_id)));

static int cancel_wait(const void *data, json_t **result, struct error *err)
{
	const struct job_args *args = data;
	struct job *job = job_get_live(args->id, err);

	(void)result;
	if (!job)
		return err->code;
	if (job->is_committed)
		return error_set(err, -EBUSY, "job %" PRIu64 " is too near its end to be cancelled",
				 args->id);
	job->is_cancelled = true;
	job_abort(job, -ECANCELED, "job %" PRIu64 " was cancelled", args->id);
	while (job_get_live(args->id, NULL))
		jobs_change_wait();
	return 0;
}

RPC_METHOD(bdev_job_cancel, cancel_wait, struct job_args, RPC_RUNTIME,
	   "Stops a job, and answers when it has let go of its bdevs.", RPC_REQUIRED(id, ID_HELP));

static int complete_wait(const void *data, json_t **result, struct error *err)
{
	const struct job_args *args = data;
	struct job *job = job_get_live(args->id, err);

	(void)result;
	if (!job)
		return err->code;
	if (job->state != JOB_READY)
		return error_set(err, -EBUSY,
				 "job %" PRIu64
				 " is not ready; wait until bdev_get_jobs says that it is",
				 args->id);
	job_ask_to_complete(job);
	job_hold(job);
	while (!job_has_ended(job))
		jobs_change_wait();
	job_release(job);
	return job_check(job, err);
}

RPC_METHOD(bdev_job_complete, complete_wait, struct job_args, RPC_RUNTIME,
	   "Has a move that is ready switch over, and answers when it has.",
	   RPC_REQUIRED(id, ID_HELP));

static int await_end_wait(const void *data, json_t **result, struct error *err)
{
	const struct job_args *args = data;
	struct job *job = job_get(args->id, err);

	(void)result;
	if (!job)
		return err->code;
	job_hold(job);
	while (!job_has_ended(job) && rpc_query_wait(&jobs_changed, WAIT_FOREVER) != -ECANCELED)
		continue;
	job_release(job);
	return job_has_ended(job) ? job_check(job, err)
				  : error_set(err, -ECANCELED, "the daemon is stopping");
}

RPC_METHOD(bdev_job_wait_for_end, await_end_wait, struct job_args, RPC_RUNTIME,
	   "Answers when a job has ended, with its error unless it is done.",
	   RPC_REQUIRED(id, ID_HELP));

static int set_rate_wait(const void *data, json_t **result, struct error *err)
{
	const struct job_args *args = data;
	struct job *job = job_get_live(args->id, err);

	(void)result;
	if (!job)
		return err->code;
	job_set_rate(job, args->mbytes_per_sec);
	return job->keep_rate_wait ? job->keep_rate_wait(job->arg, args->mbytes_per_sec, err) : 0;
}

RPC_METHOD(bdev_job_set_rate, set_rate_wait, struct job_args, RPC_RUNTIME,
	   "Changes the rate of a job that is running.", RPC_REQUIRED(id, ID_HELP),
	   RPC_REQUIRED(mbytes_per_sec, JOB_RATE_HELP, JOB_RATE_RANGE));
