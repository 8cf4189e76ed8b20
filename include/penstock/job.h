/*
 * Jobs: long operations, which the operator can watch, slow down and cancel. For the control
 * thread.
 *
 * One fiber does a job's work, from job_begin() to job_end(). Others only ask it to stop, and it
 * ends once its requests have.
 */
#pragma once

#include <penstock/bdev.h>
#include <penstock/rpc.h>

#define JOB_HISTORY 256 /* ended jobs that are still listed */

struct job;

struct job_options {
	const char *kind;		 /* copied */
	const char *src_name, *dst_name; /* copied; either may be NULL */
	uint64_t mbytes_per_sec;	 /* 0: no limit */

	/* For a job that outlives the daemon: saves a new rate. The job may end meanwhile. */
	int (*keep_rate_wait)(void *arg, uint64_t mbytes_per_sec, struct error *err);
	/* May be NULL. It has been asked to stop, or to complete. */
	void (*on_request)(void *arg);
	void *arg;
};

/* For a method that begins a job, whose arguments have a uint64_t of this name. */
#define JOB_RATE_HELP "The most to copy in a second, in MiB; 0 for no limit"
#define JOB_RATE_RANGE RPC_RANGE(0, INT64_MAX / MiB)
#define JOB_RATE_PARAM RPC_OPTIONAL(mbytes_per_sec, JOB_RATE_HELP, JOB_RATE_RANGE)

struct job *job_begin(const struct job_options *options);

/* Takes and returns the outcome, which `err` explains. The job is not to be used again. */
int job_end(struct job *job, int rc, const struct error *err);

/* For a fiber that a hung device may keep past job_end(). A held job stays in the history. */
void job_hold(struct job *job);
void job_release(struct job *job);

uint64_t job_id(const struct job *job);
const char *job_kind_name(const struct job *job);

/* Opens a bdev whose removal fails the job. Close it before the job ends. */
int job_open_wait(struct job *job, struct bdev *bdev, enum bdev_access access,
		  struct bdev_desc **desc, struct error *err);

/* Likewise, for a job that works on what lies behind the bdev, and so does not follow a move. */
int job_keep_wait(struct job *job, struct bdev *bdev, struct bdev_desc **desc, struct error *err);

/*
 * Holes count as done when they have been passed. job_set_total() starts the count again, though
 * the operator sees it go back only if the total is another.
 */
void job_set_total(struct job *job, uint64_t bytes);
void job_advance(struct job *job, uint64_t bytes);
uint64_t job_bytes_done(const struct job *job);

/* What the operator should know beside its state, such as what it waits for. */
void job_set_note(struct job *job, const char *format, ...) PRINTF_LIKE(2, 3);
void job_clear_note(struct job *job);

/* For a job that has caught up, and goes on until the operator completes or cancels it. */
void job_set_ready(struct job *job);
bool job_is_to_complete(const struct job *job);

/* From here on it cannot be stopped. Fails, as job_check() does, where it has been already. */
int job_commit(struct job *job, struct error *err);

/* Asks a job to stop; the first reason counts. -ECANCELED cancels it, and any other fails it. */
void job_abort(struct job *job, int code, const char *format, ...) PRINTF_LIKE(3, 4);

/* 0, or the reason for which the job is to stop. */
int job_check(const struct job *job, struct error *err);

/* By the operator, and not by a stop of the daemon. */
bool job_is_cancelled(const struct job *job);

/* Returns sooner where the job is to stop, is woken or gets a new rate. */
void job_sleep_wait(struct job *job, uint64_t us);
void job_wake(struct job *job);

/* Waits until the job's rate allows so many bytes more, and returns as job_check() does. */
int job_pace_wait(struct job *job, uint64_t bytes, struct error *err);

void job_set_rate(struct job *job, uint64_t mbytes_per_sec);

/* Returns when any job has ended or been asked to stop. */
void jobs_change_wait(void);

/* Cancels every job, now and from now on. */
void jobs_stop(void);

/*
 * Take-overs. A job passes while it *rests*, with no request of its own under way, and it rests
 * from the first step on. Its id, names, state, rate, progress and note pass by themselves, as do
 * jobs that have ended. An arriving successor begins no job.
 */

/*
 * Rests, for as long as a take-over needs, unless the job is to stop or to complete. A job also
 * rests in job_sleep_wait() and job_pace_wait(), and between the chunks of a copier, whose progress
 * is then exactly what it has written or passed over, in the order asked. It keeps its locks
 * meanwhile.
 */
void job_rest_wait(struct job *job);

/* A job of a kind that has none of these never rests, and makes a take-over refuse. */
struct job_kind {
	const char *name;
	/* The call that began it waits for its end. The successor answers that: true, or the error.
	 */
	bool answers_call;

	/* In the predecessor, while it rests. `arg` is that of its options. */
	void (*save)(void *arg, json_t *state);
	/* In the successor, once the bdevs are there: opens what it needs, and calls job_attach().
	 */
	int (*adopt_wait)(struct job *job, json_t *state, struct error *err);
	/* Then the job's fiber, from when the successor serves until job_end(). */
	void (*go_on_wait)(void *arg);
	struct list link;
};

/* JOB_KIND(copy, .save = save, .adopt_wait = adopt_wait, .go_on_wait = go_on_wait) */
#define JOB_KIND(id, ...)                                                 \
	static CONSTRUCTOR void job_add_kind_##id(void)                   \
	{                                                                 \
		static struct job_kind kind = {.name = #id, __VA_ARGS__}; \
		job_kind_register(&kind);                                 \
	}

void job_kind_register(struct job_kind *kind);

/* For a descriptor from job_open_wait(). It is opened again as it was: activated, if it was. */
json_t *job_save_desc(const struct bdev_desc *desc);
int job_reopen_wait(struct job *job, const json_t *saved, struct bdev_desc **desc,
		    struct error *err);

/* Gives an adopted job the callbacks and the `arg` of those options. */
void job_attach(struct job *job, const struct job_options *options);
