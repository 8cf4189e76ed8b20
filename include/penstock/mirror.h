/*
 * Keeping the same data on several bdevs, the legs of a mirror. A move and RAID-1 are built on it.
 *
 * The legs never come to differ, for these reasons:
 * - Changes that overlap, from whatever reactors, go to the legs one after the other.
 * - A write's data is copied first, since a guest can change its buffer between two legs' turns.
 * - An unmap, which a leg may ignore, is sent as write zeroes, or not at all.
 * - A leg is filled by a copier that takes its turn at each range as a change does.
 * - A leg that fails a change leaves the mirror before that change is answered.
 *
 * Reads are the owner's. It sends them to any whole leg, and they take no lock.
 *
 *	static void submit(struct bdev_channel *channel, struct bdev_io *io)
 *	{
 *		if (io->op != BDEV_READ)
 *			mirror_submit(mirror, channel, io);
 *	}
 *
 *	static void start_piece(struct bdev_piece *piece)
 *	{
 *		mirror_send(mirror, piece, bdev_piece_end);
 *	}
 *
 * An owner that must record something can keep a piece before mirror_send(), as for a write-intent
 * bit, or before bdev_piece_end(), as for a leg that has left. `scratch` is its own throughout.
 */
#pragma once

#include <penstock/bdev_piece.h>
#include <penstock/copier.h>

#define MIRROR_MAX_LEGS 32

/* No piece crosses a multiple of this. */
#define MIRROR_ZONE RANGE_LOCK_ZONE

/* BIT(index) for each leg. */
struct mirror_legs {
	_Alignas(8) uint32_t written; /* changes go to these */
	uint32_t whole;		      /* those of them that have all the data */
};

#define for_each_leg(leg, mask)                                                      \
	for (uint32_t rest_ = (mask), leg; rest_ && (leg = __builtin_ctz(rest_), 1); \
	     rest_ &= rest_ - 1)

static inline bool is_several(uint32_t legs)
{
	return legs & (legs - 1);
}

struct mirror_options {
	struct bdev *bdev; /* the owner's, not yet registered; this sets up its pieces */
	unsigned leg_count;
	uint64_t leg_offset; /* where the data begins on each */
	uint64_t boundary;   /* of pieces: a power of two, or 0 */

	/*
	 * A leg has left by mirror_fail_leg(). Runs in a fiber of its own, once for each time, when
	 * no request waits for that leg any more. `status` is -ETIMEDOUT for one that has stalled.
	 */
	void (*leg_failed_wait)(void *arg, unsigned leg, int status);
	/* A leg that takes longer than this over a change fails. 0: it may take any time. */
	uint64_t timeout_us;
	void *arg;
};

struct mirror;

/* In a fiber. */

/* NULL for lack of memory. */
struct mirror *mirror_create(const struct mirror_options *options);

/* Nobody has the bdev open. Waits for calls of `leg_failed_wait`, so it is not for one of those. */
void mirror_destroy_wait(struct mirror *mirror);

/*
 * From its return on, every change goes to `desc` too. It pauses the bdev, if that is open. Unless
 * the leg `is_whole`, fill it and then call mirror_set_whole(). The place must be free.
 */
void mirror_add_leg_wait(struct mirror *mirror, unsigned leg, struct bdev_desc *desc,
			 bool is_whole);

/*
 * False while a leg has left and the owner has not been told. Telling it ends a take-over that has
 * saved its objects, so the owner need only ask this once its bdev has been drained.
 */
bool mirror_is_settled(const struct mirror *mirror);

/* False where the leg has failed meanwhile. */
bool mirror_set_whole(struct mirror *mirror, unsigned leg);

/*
 * Frees the place of a leg that has failed, or of any other, even the last. From its return on no
 * change is sent to it. Closing its descriptor then waits for those that it has not answered. The
 * owner first waits for its own reads, with bdev_barrier_wait() or a pause.
 */
void mirror_remove_leg_wait(struct mirror *mirror, unsigned leg);

/*
 * For copy_bdev_wait(), or copier_open() and copy_range_wait(): a copy from a whole leg to another,
 * in turn with the changes. Offsets are the mirror's. `job` may be NULL for ranges.
 *
 * `to` fails if it fails a write or stalls. The copy then holds up no change any more, and the
 * owner aborts the job. If `from` fails, the copy ends with -ESTALE and writes nothing older than
 * `to` has.
 */
struct copier_options mirror_copier(struct mirror *mirror, unsigned from, unsigned to,
				    struct job *job);

/* On any thread. */

struct mirror_legs mirror_legs(const struct mirror *mirror);

/*
 * Takes a leg out at once, unless it is the last that is whole; returns whether it is out. Changes
 * that it has not answered go on without it, and keep only the mirror's own buffers.
 */
bool mirror_fail_leg(struct mirror *mirror, unsigned leg, int status);

/* Has `step` run on the reactor of a piece that the owner has kept, before or after sending it. */
void mirror_resume(struct bdev_piece *piece, bdev_piece_step *step);

/* On a reactor. */

/* From `submit`, for anything but a read. `start_piece` is then called for each of its pieces. */
void mirror_submit(struct mirror *mirror, struct bdev_channel *channel, struct bdev_io *io);

/*
 * Sends such a piece to every leg. `then` runs when all have answered or failed, perhaps at once,
 * and must lead to bdev_piece_end(). `status` is 0 if every leg that is still whole has carried it
 * out. After an error, a leg that is being filled may differ in that range, and needs it again.
 */
void mirror_send(struct mirror *mirror, struct bdev_piece *piece,
		 void (*then)(struct bdev_piece *piece, int status));
