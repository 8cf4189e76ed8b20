/* What the files of lib/job share. */
#pragma once

#include <penstock/copier.h>
#include <penstock/throttle.h>

#define CHUNK_BYTES MiB /* what a copier reads at once */

enum job_state { JOB_RUNNING, JOB_READY, JOB_DONE, JOB_FAILED, JOB_CANCELLED, JOB_STATE_COUNT };

struct job {
	struct throttle_bucket bucket;
	struct throttle_account account;
	uint64_t mbytes_per_sec;

	uint64_t id;
	char *kind, *src_name, *dst_name;
	json_t *call_id; /* of the request that began it, or NULL */
	enum job_state state;
	bool is_cancelled;
	char *note;
	int (*keep_rate_wait)(void *arg, uint64_t mbytes_per_sec, struct error *err);
	bool is_to_complete, is_committed;
	unsigned holders;
	void (*on_request)(void *arg);
	void *arg;
	uint64_t bytes_done, bytes_total;
	uint64_t most_done; /* when the count last started again */
	bool is_resting;
	struct error error;	  /* why it is to stop; once it has ended, why it did */
	struct condition changed; /* for its own fiber */
	struct list link;	  /* in `jobs` */
	struct list history_link;
};

const struct copier_options *copier_options(const struct copier *copier);
void copier_count(const struct copier *copier, uint64_t bytes); /* as done */

/* job_pace_wait() for its job, if any, which rests only once the chunks have all succeeded. */
void copier_pace_wait(struct copier *copier, uint64_t bytes);

/* In the order of their ids. */
extern struct list jobs;
extern struct list jobs_history; /* those that have ended, in the order in which they did */
extern uint64_t jobs_last_id;
extern struct condition jobs_changed; /* one has ended, or has been asked to stop */

/* Lists a job that is running. `call_id` may be NULL. */
struct job *job_create(uint64_t id, const struct job_options *options, json_t *call_id);
void job_add_to_history(struct job *job);

void job_ask_to_complete(struct job *job);

/* As job_pace_wait(), but it returns false where the job must rest first. */
bool job_admit_wait(struct job *job, uint64_t bytes);

/* rpc.c */

extern const char *const job_state_names[JOB_STATE_COUNT];

struct job *job_get(uint64_t id, struct error *err);
json_t *job_describe(const struct job *job);

/* take_over.c */

bool job_must_rest(const struct job *job);
void job_set_resting(struct job *job, bool is_resting);

/* From the call that has just begun it, if any. */
void job_let_call_pass(const struct job *job);

/* One has begun, has ended, or has been asked to. */
void jobs_note_change(void);

static inline bool job_has_ended(const struct job *job)
{
	return job->state >= JOB_DONE;
}
