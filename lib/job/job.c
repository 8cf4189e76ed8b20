/* The life of a job, and its rate. */
#include "internal.h"

#include <inttypes.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* A job that was held up for no longer than this makes the time up. */
#define BURST_US 100000
#define MAX_NOTE_BYTES 1024
#define MAX_NAME_BYTES 256 /* as listed, which bounds the history */

struct list jobs = LIST_INIT(jobs);
struct list jobs_history = LIST_INIT(jobs_history);
uint64_t jobs_last_id;
struct condition jobs_changed;

static unsigned history_length;
static bool stopping;

static void cancel_for_stop(struct job *job)
{
	job_abort(job, -ECANCELED, "the daemon is stopping");
}

static char *copy_name(const char *name)
{
	return name ? string_printf("%.*s", MAX_NAME_BYTES, name) : NULL;
}

void job_attach(struct job *job, const struct job_options *options)
{
	job->keep_rate_wait = options->keep_rate_wait;
	job->on_request = options->on_request;
	job->arg = options->arg;
}

struct job *job_create(uint64_t id, const struct job_options *options, json_t *call_id)
{
	struct job *job = zalloc_aligned(sizeof(*job));

	ASSERT_CONTROL_THREAD();
	job->id = id;
	job->kind = string_copy(options->kind);
	job_attach(job, options);
	job->src_name = copy_name(options->src_name);
	job->dst_name = copy_name(options->dst_name);
	if (json_is_number(call_id) ||
	    (json_is_string(call_id) && json_string_length(call_id) <= MAX_NAME_BYTES))
		job->call_id = json_incref(call_id);
	job_set_rate(job, options->mbytes_per_sec);
	list_append(&jobs, &job->link);
	return job;
}

struct job *job_begin(const struct job_options *options)
{
	struct job *job = job_create(++jobs_last_id, options, rpc_call_id());

	job_let_call_pass(job);
	jobs_note_change();
	if (stopping)
		cancel_for_stop(job);
	return job;
}

static void forget(struct job *job)
{
	list_remove(&job->link);
	list_remove(&job->history_link);
	json_decref(job->call_id);
	free(job->kind);
	free(job->src_name);
	free(job->dst_name);
	free(job->note);
	free(job);
}

void job_add_to_history(struct job *ended)
{
	struct job *job;

	list_append(&jobs_history, &ended->history_link);
	history_length++;
	list_for_each_safe(job, &jobs_history, history_link) {
		if (history_length <= JOB_HISTORY)
			break;
		if (!job->holders) {
			forget(job);
			history_length--;
		}
	}
}

void job_hold(struct job *job)
{
	job->holders++;
}

void job_release(struct job *job)
{
	job->holders--;
}

int job_end(struct job *job, int rc, const struct error *err)
{
	ASSERT_CONTROL_THREAD();
	assert(!job_has_ended(job));
	if (rc) {
		job->state = rc == -ECANCELED ? JOB_CANCELLED : JOB_FAILED;
		error_set(&job->error, rc, "%s", err->message);
	} else {
		job->state = JOB_DONE;
		job->error = (struct error){0};
		job->bytes_done = job->bytes_total;
	}
	log_info("job %" PRIu64 " (%s): %s", job->id, job->kind, rc ? err->message : "done");
	job_add_to_history(job);
	jobs_note_change();
	condition_broadcast(&jobs_changed);
	return rc;
}

uint64_t job_id(const struct job *job)
{
	return job->id;
}

const char *job_kind_name(const struct job *job)
{
	return job->kind;
}

void job_set_total(struct job *job, uint64_t bytes)
{
	job->most_done = bytes == job->bytes_total ? MAX(job->most_done, job->bytes_done) : 0;
	job->bytes_total = bytes;
	job->bytes_done = 0;
}

void job_advance(struct job *job, uint64_t bytes)
{
	ASSERT_CONTROL_THREAD();
	job->bytes_done += bytes;
}

uint64_t job_bytes_done(const struct job *job)
{
	return job->bytes_done;
}

void job_clear_note(struct job *job)
{
	free(job->note);
	job->note = NULL;
}

void job_set_note(struct job *job, const char *format, ...)
{
	char text[MAX_NOTE_BYTES];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	job_clear_note(job);
	job->note = string_copy(text);
}

void job_set_ready(struct job *job)
{
	assert(!job_has_ended(job));
	job->state = JOB_READY;
}

static void tell_of_request(struct job *job)
{
	jobs_note_change();
	condition_broadcast(&job->changed);
	condition_broadcast(&jobs_changed);
	if (job->on_request)
		job->on_request(job->arg);
}

void job_ask_to_complete(struct job *job)
{
	job->is_to_complete = true;
	tell_of_request(job);
}

bool job_is_to_complete(const struct job *job)
{
	return job->is_to_complete;
}

int job_commit(struct job *job, struct error *err)
{
	job->is_committed = !job->error.code;
	return job_check(job, err);
}

/* Stopping. */

void job_abort(struct job *job, int code, const char *format, ...)
{
	ASSERT_CONTROL_THREAD();
	va_list args;

	if (job->error.code || job->is_committed || job_has_ended(job))
		return;
	job->error.code = code;
	va_start(args, format);
	vsnprintf(job->error.message, sizeof(job->error.message), format, args);
	va_end(args);
	tell_of_request(job);
}

int job_check(const struct job *job, struct error *err)
{
	ASSERT_CONTROL_THREAD();
	return job->error.code ? error_set(err, job->error.code, "%s", job->error.message) : 0;
}

bool job_is_cancelled(const struct job *job)
{
	return job->is_cancelled;
}

void job_sleep_wait(struct job *job, uint64_t us)
{
	job_set_resting(job, true);
	if (!job->error.code)
		condition_wait(&job->changed, us);
	job_rest_wait(job);
}

void job_rest_wait(struct job *job)
{
	while (job_must_rest(job)) {
		job_set_resting(job, true);
		condition_wait(&job->changed, WAIT_FOREVER);
	}
	job_set_resting(job, false);
}

void job_wake(struct job *job)
{
	condition_broadcast(&job->changed);
}

static void bdev_event(struct bdev_desc *desc, enum bdev_event event, void *job)
{
	if (event == BDEV_EVENT_REMOVE)
		job_abort(job, -ENODEV, "bdev %s is being removed", bdev_of(desc)->name);
}

static int open_wait(struct job *job, struct bdev *bdev, struct bdev_open_options options,
		     struct bdev_desc **desc, struct error *err)
{
	AUTO_FREE char *user =
		string_printf("%s %s (job %" PRIu64 ")", strchr("aeiou", *job->kind) ? "an" : "a",
			      job->kind, job->id);

	options.user = user;
	options.event_wait = bdev_event;
	options.arg = job;
	return bdev_open_wait(bdev, &options, desc, err);
}

int job_open_wait(struct job *job, struct bdev *bdev, enum bdev_access access,
		  struct bdev_desc **desc, struct error *err)
{
	return open_wait(job, bdev, (struct bdev_open_options){.access = access}, desc, err);
}

int job_keep_wait(struct job *job, struct bdev *bdev, struct bdev_desc **desc, struct error *err)
{
	return open_wait(job, bdev, (struct bdev_open_options){.stays = true}, desc, err);
}

json_t *job_save_desc(const struct bdev_desc *desc)
{
	enum bdev_access access = desc->options.access;

	return json_pack("{ss sb sb sb}", "bdev", bdev_of(desc)->name, "writes",
			 access == BDEV_ACCESS_WRITE || access == BDEV_ACCESS_CLAIM, "claims",
			 access == BDEV_ACCESS_CLAIM_READ || access == BDEV_ACCESS_CLAIM,
			 "is_active", desc->active);
}

int job_reopen_wait(struct job *job, const json_t *saved, struct bdev_desc **desc,
		    struct error *err)
{
	struct bdev *bdev = bdev_get(json_string_value(json_object_get(saved, "bdev")) ?: "", err);
	bool claims = json_is_true(json_object_get(saved, "claims"));
	enum bdev_access access = claims ? BDEV_ACCESS_CLAIM_READ : BDEV_ACCESS_READ;

	if (json_is_true(json_object_get(saved, "writes")))
		access = claims ? BDEV_ACCESS_CLAIM : BDEV_ACCESS_WRITE;
	if (!bdev || job_open_wait(job, bdev, access, desc, err))
		return err->code;
	return json_is_true(json_object_get(saved, "is_active")) ? bdev_activate_wait(*desc, err)
								 : 0;
}

void jobs_change_wait(void)
{
	condition_wait(&jobs_changed, WAIT_FOREVER);
}

void jobs_stop(void)
{
	struct job *job;

	stopping = true;
	list_for_each(job, &jobs, link)
		cancel_for_stop(job);
}

/* The rate. */

void job_set_rate(struct job *job, uint64_t mbytes_per_sec)
{
	job->mbytes_per_sec = mbytes_per_sec;
	job->account = (struct throttle_account){0};
	if (mbytes_per_sec) {
		throttle_bucket_init(&job->bucket, mbytes_per_sec * MiB, 0, BURST_US);
		job->bucket.next_ticks = env_ticks(); /* with nothing saved up */
		throttle_account_add(&job->account, &job->bucket, true);
	}
	condition_broadcast(&job->changed);
}

bool job_admit_wait(struct job *job, uint64_t bytes)
{
	while (!job_must_rest(job)) {
		uint64_t now_ticks = env_ticks();

		if (job->error.code || !bytes || throttle_admit(&job->account, bytes, now_ticks))
			return true;
		condition_wait(&job->changed,
			       env_ticks_to_ns(job->account.ready_ticks - now_ticks) / 1000 + 1);
	}
	return false;
}

int job_pace_wait(struct job *job, uint64_t bytes, struct error *err)
{
	while (!job_admit_wait(job, bytes))
		job_rest_wait(job);
	return job_check(job, err);
}
