/*
 * Copying between bdevs. For the control thread.
 *
 * A copier keeps several chunks under way, on all the reactors, as ordinary requests. It pauses
 * nothing. Where a source changes during the copy, share a range lock with its writers. Or copy
 * through a bdev that knows of the changes: its extents say what is left to copy, and it may drop a
 * write that has been overtaken.
 */
#pragma once

#include <penstock/job.h>
#include <penstock/range_lock.h>

#define COPIER_GRAIN BDEV_MAX_BLOCK_SIZE /* suits any two bdevs */

struct copier_options {
	struct bdev_desc *from, *to;
	struct job *job; /* sets the rate, can stop the copy, and is told of progress; or NULL */
	/* Aligned runs of so many zeros are written as a hole. A power of two, or 0 for none. */
	uint32_t grain;

	/* The rest may be left out. */

	uint64_t start;	   /* offsets count from here, on both bdevs */
	bool is_uncounted; /* in the job's progress */
	bool is_unlimited; /* by the rate limits of `from` itself, which are its guest's */
	bool from_pauser;  /* the caller has `from` paused */
	uint64_t size;	   /* what copy_bdev_wait() takes for that of `from` */
	uint64_t *count;   /* grows as the progress does, even if that is uncounted */

	/*
	 * For two bdevs that both get every change, under this lock. Each chunk holds its range
	 * from before its read until after its write. A range is zeroed only if `from` still has a
	 * hole there, and is otherwise copied.
	 */
	struct range_lock *lock;
	uint32_t lock_tags;

	/* On a reactor, with the range held: whether `from` still gets every change. */
	bool (*source_is_current)(const struct copier_options *options);

	/* On a reactor: a write has failed, or (-ETIMEDOUT) has been under way for so long. */
	void (*write_failed)(void *arg, int status);
	uint64_t write_timeout_us;
	void *arg;
};

/* Ranges. */

struct copier;

int copier_open(const struct copier_options *options, struct copier **copier, struct error *err);

/*
 * These return once the last of the range is under way, so what they write comes in any order. A
 * failure may be that of an earlier range, and copier_close_wait() explains it.
 */
int copier_copy_wait(struct copier *copier, uint64_t from_offset, uint64_t to_offset,
		     uint64_t length);
int copier_zero_wait(struct copier *copier, uint64_t to_offset, uint64_t length);

/* Waits for what is under way, and returns the first failure. Nothing has been flushed. */
int copier_close_wait(struct copier *copier, struct error *err);

/* Past holes. */

enum copy_holes {
	COPY_HOLES_AS_ZEROS,
	COPY_HOLES_NEVER, /* the destination keeps what it has there */
};

/* As copier_copy_wait(), to the same offset. It needs a grain. */
int copy_range_wait(struct copier *copier, uint64_t offset, uint64_t length, enum copy_holes holes);

/* As copier_zero_wait(), but past the holes that `to` has already. It needs a grain. */
int copy_zeros_wait(struct copier *copier, uint64_t offset, uint64_t length);

/*
 * Copies `from` onto the start of `to` and flushes that. It needs a job and a grain. With a
 * `count`, it goes on from there.
 */
int copy_bdev_wait(const struct copier_options *options, enum copy_holes holes, struct error *err);

/* Before a copy: activates `to`, and checks that it can take all of `from`. And after one. */
int copy_prepare_wait(const struct copier_options *options, struct error *err);
int copy_flush_wait(struct bdev_desc *to, struct error *err);
