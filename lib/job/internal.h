/* What the files of lib/job share. */
#pragma once

#include <penstock/copier.h>
#include <penstock/throttle.h>

#define CHUNK_BYTES MiB /* what a copier reads at once */

enum job_state { JOB_RUNNING, JOB_READY, JOB_DONE, JOB_FAILED, JOB_CANCELLED };

struct job {
	struct throttle_bucket bucket;
	struct throttle_account account;
	uint64_t mbytes_per_sec;

	uint64_t id;
	const char *kind;
	char *src_name, *dst_name;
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
	struct error error;	  /* why it is to stop; once it has ended, why it did */
	struct condition changed; /* for its own fiber */
	struct list link;	  /* in `jobs` */
	struct list history_link;
};

const struct copier_options *copier_options(const struct copier *copier);
void copier_count(const struct copier *copier, uint64_t bytes); /* as done */

/* In the order of their ids. */
extern struct list jobs;

void job_ask_to_complete(struct job *job);

static inline bool job_has_ended(const struct job *job)
{
	return job->state >= JOB_DONE;
}
