/* Jobs in a take-over. All of them are one part, which is saved at the first step. */
#include "internal.h"

#include <inttypes.h>
#include <penstock/take_over.h>
#include <string.h>

static struct list kinds = LIST_INIT(kinds);
static bool is_held;
static struct condition settled; /* a job may have come to rest, or to its end */

void job_kind_register(struct job_kind *kind)
{
	list_append(&kinds, &kind->link);
}

static const struct job_kind *kind_of(const struct job *job)
{
	const struct job_kind *kind;

	list_for_each(kind, &kinds, link)
		if (!strcmp(kind->name, job->kind))
			return kind;
	return NULL;
}

bool job_must_rest(const struct job *job)
{
	return is_held && !job->error.code && !job->is_to_complete && !job->is_committed &&
	       kind_of(job);
}

void job_set_resting(struct job *job, bool is_resting)
{
	job->is_resting = is_resting;
	condition_broadcast(&settled);
}

void job_let_call_pass(const struct job *job)
{
	if (kind_of(job) && kind_of(job)->answers_call)
		rpc_call_passes_as("bdev_job_wait_for_end",
				   json_pack("{so}", "id", rpc_json_u64(job->id)));
}

void jobs_note_change(void)
{
	take_over_changed(TAKE_OVER_OBJECTS, "the jobs");
	condition_broadcast(&settled);
}

static int explain(const struct job *job, int code, const char *fault, struct error *err)
{
	return error_set(err, code, "job %" PRIu64 " (%s, %s) %s", job->id, job->kind,
			 job->dst_name ?: job->src_name ?: "of no bdev", fault);
}

static void set_held(bool holds)
{
	struct job *job;

	is_held = holds;
	list_for_each(job, &jobs, link)
		if (!holds || !job->is_resting)
			job_wake(job);
}

/* In the predecessor. */

/* -EAGAIN is for one that will rest or end by itself. */
static int check_all_rest(struct error *err)
{
	const struct job *job;

	list_for_each(job, &jobs, link)
		if (!job_has_ended(job) && !kind_of(job))
			return explain(job, -EBUSY,
				       "cannot be handed over; wait for it to end, or cancel it",
				       err);
	list_for_each(job, &jobs, link)
		if (!job_has_ended(job) && !(job->is_resting && job_must_rest(job)))
			return explain(job, -EAGAIN, "is waiting for a disk; try again later", err);
	return 0;
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	int rc;

	(void)part;
	set_held(true);
	while ((rc = check_all_rest(err)) == -EAGAIN && take_over_time_left_us())
		condition_wait(&settled, take_over_time_left_us());
	return rc == -EAGAIN ? (err->code = -ETIMEDOUT) : rc;
}

static void resume_wait(struct take_over_part *part)
{
	(void)part;
	set_held(false);
}

/* Beside what bdev_get_jobs lists. */
static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("bytes_total", struct job, bytes_total),
	TAKE_OVER_FIELD("bytes_counted", struct job, bytes_done),
	TAKE_OVER_FIELD("error_code", struct job, error.code),
	{0},
};

static json_t *save_job(const struct job *job)
{
	json_t *saved = take_over_save_fields(fields, job, job_describe(job));

	if (!job_has_ended(job)) {
		json_t *own = json_object();

		kind_of(job)->save(job->arg, own);
		json_object_set_new(saved, "own", own);
	}
	return saved;
}

static int save(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct job *job;

	(void)part;
	if (check_all_rest(err))
		return err->code;

	json_t *all = json_array(), *history = json_array();

	list_for_each(job, &jobs, link)
		json_array_append_new(all, save_job(job));
	list_for_each(job, &jobs_history, history_link)
		json_array_append_new(history, rpc_json_u64(job->id));
	json_object_set_new(state, "jobs", all);
	json_object_set_new(state, "history", history);
	json_object_set_new(state, "last_id", rpc_json_u64(jobs_last_id));
	return 0;
}

/* In the successor. */

static const char *text_at(const json_t *saved, const char *key)
{
	return json_string_value(json_object_get(saved, key));
}

static void go_on_wait(void *arg)
{
	struct job *job = arg;

	take_over_yield_wait(TAKE_OVER_OBJECTS);
	kind_of(job)->go_on_wait(job->arg);
}

static int adopt_job_wait(const json_t *saved, struct error *err)
{
	struct job_options options = {.kind = text_at(saved, "kind") ?: "",
				      .src_name = text_at(saved, "src_name"),
				      .dst_name = text_at(saved, "dst_name"),
				      .mbytes_per_sec = take_over_number(saved, "mbytes_per_sec")};
	struct job *job = job_create(take_over_number(saved, "id"), &options,
				     json_object_get(saved, "call_id"));

	take_over_adopt_fields(fields, job, saved);
	job->most_done = take_over_number(saved, "bytes_done");
	if (text_at(saved, "note"))
		job_set_note(job, "%s", text_at(saved, "note"));
	if (text_at(saved, "error"))
		error_set(&job->error, job->error.code, "%s", text_at(saved, "error"));
	while (strcmp(job_state_names[job->state], text_at(saved, "state") ?: "") != 0)
		if (++job->state == JOB_STATE_COUNT)
			return explain(job, -EPROTO, "is in a state that this version lacks", err);
	if (job_has_ended(job))
		return 0;
	if (!kind_of(job))
		return explain(job, -EPROTO, "is of a kind that this version cannot adopt", err);
	if (kind_of(job)->adopt_wait(job, json_object_get(saved, "own"), err))
		return error_prefix(err, "job %" PRIu64 " (%s)", job->id, job->kind);
	return fiber_spawn(go_on_wait, job) ? explain(job, -ENOMEM, "finds no memory", err) : 0;
}

static int adopt_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct job *job = list_first(&jobs, struct job, link);
	json_t *saved;
	size_t i;

	(void)part;
	if (job)
		return explain(job, -EPROTO, "has begun in the successor too soon", err);
	jobs_last_id = take_over_number(state, "last_id");
	json_array_foreach(json_object_get(state, "jobs"), i, saved)
		if (adopt_job_wait(saved, err))
			return err->code;
	json_array_foreach(json_object_get(state, "history"), i, saved) {
		job = job_get(json_integer_value(saved), NULL);
		if (job && job_has_ended(job) && !list_is_linked(&job->history_link))
			job_add_to_history(job);
	}
	return 0;
}

TAKE_OVER_PART(jobs, .kind = "jobs", .rank = TAKE_OVER_JOB,
	       .objects = {.hold_wait = hold_wait, .save = save, .adopt_wait = adopt_wait},
	       .resume_wait = resume_wait)
