/*
 * The load generator. A disk is something to load; a job keeps requests in flight on one disk, from
 * one reactor. Between job_start() and job_detach(), a job belongs to that reactor.
 */
#pragma once

#include "latency.h"

#include <penstock/bdev.h>
#include <penstock/flags.h>
#include <time.h>

#define MAX_DEPTH 4096
#define MAX_SEGMENTS 1024

struct workload {
	const char *name;
	enum bdev_op op; /* of those that are not reads, where it is mixed */
	bool random, mixed, verifies;
};

struct options {
	struct app_options app;
	struct list disks; /* those that flags name */
	const struct workload *workload;
	unsigned depth, read_percent, queues;
	double rate; /* requests a second that each job offers; 0 for as many as are taken */
	uint64_t io_bytes, segment_bytes, span_bytes;
	uint64_t run_us, warmup_us, progress_us, stall_us;
	bool every_core, survive_errors, interrupts;
	bool packed_ring, direct_descriptors;
	unsigned watched_pid; /* or 0 */
	clockid_t watched_clock;
	const char *json_path;
};

extern struct options options;

/* Returns as flags_parse() does. */
int options_parse(int argc, char **argv, struct error *err);

static inline bool workload_writes(void)
{
	return options.workload->op != BDEV_READ;
}

/* Of each request that has a payload. */
static inline unsigned segment_count(void)
{
	return div_round_up(options.io_bytes, options.segment_bytes);
}

struct request {
	struct bdev_io io;   /* its op, length and segments hold for every kind of disk */
	struct iovec buffer; /* which those segments cover, from its end to its start */
	struct job *job;
	uint64_t offset;
	uint64_t started_ticks;
	int status;
	unsigned index; /* in its job */
	struct {
		enum { STEP_WRITE, STEP_READ_BACK, STEP_READ_AGAIN } step;
		uint64_t pass;
	} verify;
};

struct result {
	uint64_t errors;
	uint64_t ticks;		/* for which requests were counted */
	struct latency latency; /* of those that succeeded */
};

struct job {
	_Alignas(CACHE_LINE) struct poller poller;
	struct disk *disk;
	unsigned index; /* among the disk's */
	struct reactor *reactor;
	char *buffers;	  /* set by the disk: page-aligned, job_buffer_bytes() long */
	void *queue;	  /* likewise, for its own use */
	int interrupt_fd; /* likewise, where it has want_interrupt() */
	struct watch interrupt;

	struct request *requests;
	struct iovec *segments;
	struct request **batch;
	unsigned batch_count; /* finished and not yet accounted for */
	uint64_t random, position, positions, salt;
	bool stopping;
	uint64_t began_ticks;
	struct result result;

	/* Where the load is offered at a rate. */
	struct arrivals {
		struct request **idle;
		unsigned idle_count;
		bool overdue; /* the next one has found no idle request */
		uint64_t next_ticks;
		struct timer timer;
	} arrivals;

	/* The control thread may look at these, with load_once(). */
	uint64_t completions;
	unsigned in_flight;
	bool failed;
	struct error failure; /* the first; complete once `failed` is set */

	/* The control thread's. */
	uint64_t seen_completions, seen_ticks;
};

struct disk_ops {
	/* Sets the disk's sizes and each job's buffers. close_wait() follows even if it fails. */
	int (*open_wait)(struct disk *disk, struct error *err);
	void (*close_wait)(struct disk *disk);
	/* Fails where the disk has gone. May be NULL. */
	int (*check)(struct disk *disk, struct error *err);

	/* On the job's reactor. Both may call job_finish(). `reap` may be NULL. */
	void (*submit)(struct job *job, struct request *const *requests, unsigned count);
	void (*reap)(struct job *job);
	/* May be NULL, and then a disk that has `reap` is polled while it has requests. */
	void (*want_interrupt)(struct job *job, bool wanted);

	uint32_t ops; /* BIT(op) for each that it takes */
};

extern const struct disk_ops bdev_disk, nvme_disk, vhost_blk_disk, vhost_scsi_disk;

struct disk {
	const struct disk_ops *ops;
	char *name;
	unsigned depth; /* at most options.depth */
	double rate;
	uint64_t size;
	uint32_t block_size;
	bool abandoned; /* what is in flight will never come back, and can do no harm */
	void *state;
	struct job *jobs;
	unsigned job_count;
	struct list link;
};

void disk_add(const struct disk_ops *ops, const char *name);

/* job.c */

size_t job_buffer_bytes(void);

/* Once its disk is open. */
int job_prepare(struct job *job, struct error *err);
void job_destroy(struct job *job);

/* On its reactor. */
void job_start(struct job *job);
void job_begin_counting(struct job *job);
void job_stop(struct job *job); /* sends no more, and polls for the rest until job_detach() */
void job_detach(struct job *job);
void job_fail(struct job *job, int code, const char *format, ...) PRINTF_LIKE(3, 4);

static inline void job_finish(struct job *job, struct request *request, int status)
{
	request->status = status;
	job->batch[job->batch_count++] = request;
}

static inline uint64_t next_random(uint64_t *state)
{
	unsigned __int128 product;

	*state += UINT64_C(0x9e3779b97f4a7c15);
	product = (unsigned __int128)*state * (*state ^ UINT64_C(0xd1b54a32d192ed03));
	return (uint64_t)(product >> 64) ^ (uint64_t)product;
}

/* verify.c: each sets a request up for its next submission. */

void verify_begin(struct request *request);
void verify_advance(struct request *request);

/* Whether a request that succeeded has read what it should. If not, the job has failed. */
bool verify_check(const struct request *request);

/* report.c */

void report_progress(double seconds, double iops);
/* `watched_cores` is the processor time of --cpu-of's process, over the time that has passed. */
int report_results(double watched_cores, struct error *err);
