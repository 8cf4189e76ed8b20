/* Giving the destination what the source has. */
#include "move.h"

#include <inttypes.h>

#define WORD_BITS 64

static struct copier_options copier_for(const struct move *move)
{
	struct copier_options options =
		mirror_copier(move->forward.mirror, LEG_TAPPED, LEG_OTHER, move->job);

	options.is_unlimited = true;
	return options;
}

static uint64_t source_size(const struct move *move)
{
	return bdev_shape(bdev_of(move->from)).size;
}

int move_flush_wait(struct move *move, struct error *err)
{
	return copy_flush_wait(move->to, err);
}

/* No change is relayed yet. */
static int clear_wait(struct move *move, uint64_t offset, uint64_t end, struct error *err)
{
	struct copier_options options = copier_for(move);
	struct copier *copier;

	move->cleared_until = MAX(move->cleared_until, offset);
	if (move->cleared_until >= end)
		return 0;
	options.lock = NULL;
	options.is_uncounted = true;
	options.count = &move->cleared_until;
	if (copier_open(&options, &copier, err))
		return err->code;
	copy_zeros_wait(copier, move->cleared_until, end - move->cleared_until);
	return copier_close_wait(copier, err);
}

/* What lies past the source's end would show if the disk grew. */
int move_clear_wait(struct move *move, struct error *err)
{
	return clear_wait(move, 0, move->withheld_bytes, err)
		       ?: clear_wait(move, source_size(move), bdev_of(move->to)->size, err);
}

/* Ranges where the source has failed a change. */

void move_mark_stale(struct move *move, uint64_t offset, uint64_t length)
{
	uint64_t end =
		MIN(div_round_up(offset + length, STALE_GRAIN), move->stale_words * WORD_BITS);

	for (uint64_t grain = offset / STALE_GRAIN; grain < end; grain++)
		__atomic_fetch_or(&move->stale[grain / WORD_BITS], BIT(grain % WORD_BITS),
				  __ATOMIC_RELAXED);
	store_release(move->has_stale, true);
}

/* What lies past the part that has been copied is still to be copied anyway. */
static int copy_grains_wait(const struct move *move, struct copier *copier, uint64_t first_grain,
			    uint64_t bits)
{
	int rc = 0;

	while (bits && !rc) {
		unsigned first = __builtin_ctzll(bits);
		uint64_t later = bits + BIT(first); /* carries past the run */
		unsigned end = later ? __builtin_ctzll(later) : WORD_BITS;
		uint64_t offset = MAX((first_grain + first) * STALE_GRAIN, move->withheld_bytes);
		uint64_t end_offset = MIN((first_grain + end) * STALE_GRAIN, move->copied_bytes);

		if (offset < end_offset)
			rc = copy_range_wait(copier, offset, end_offset - offset,
					     COPY_HOLES_AS_ZEROS);
		bits &= later;
	}
	return rc;
}

static int copy_stale_wait(struct move *move, struct copier_options options, struct error *err)
{
	struct copier *copier;
	int rc = 0;

	options.is_uncounted = true;
	if (!__atomic_exchange_n(&move->has_stale, false, __ATOMIC_ACQ_REL))
		return 0;
	if (copier_open(&options, &copier, err))
		return err->code;
	for (uint64_t i = 0; i < move->stale_words && !rc; i++) {
		if (load_once(move->stale[i])) {
			move->in_hand = (struct stale_word){
				i, __atomic_exchange_n(&move->stale[i], 0, __ATOMIC_ACQ_REL)};
			rc = copy_grains_wait(move, copier, i * WORD_BITS, move->in_hand.bits);
			move->in_hand.bits = 0;
		}
		if (i % 4096 == 0)
			fiber_share_wait();
	}
	return copier_close_wait(copier, err);
}

/* The whole. */

static int copy_wait(const struct copier_options *options, uint64_t offset, uint64_t end,
		     struct error *err)
{
	struct copier *copier;

	if (offset >= end)
		return 0;
	if (copier_open(options, &copier, err))
		return err->code;
	copy_range_wait(copier, offset, end - offset, COPY_HOLES_AS_ZEROS);
	return copier_close_wait(copier, err);
}

/* All of it the first time, and later what the source has grown by. */
static int copy_rest_wait(struct move *move, struct copier_options options, struct error *err)
{
	options.count = &move->copied_bytes;
	for (uint64_t size; move->copied_bytes < (size = source_size(move));) {
		if (size > bdev_of(move->to)->size ||
		    size > move->stale_words * WORD_BITS * STALE_GRAIN)
			return error_set(err, -ENOSPC,
					 "bdev %s has grown to %" PRIu64
					 " bytes, which bdev %s had no room for; move it again",
					 bdev_of(move->from)->name, size, bdev_of(move->to)->name);
		job_set_total(move->job, size);
		job_advance(move->job, move->copied_bytes);
		if (copy_wait(&options, move->copied_bytes, size, err))
			return err->code;
	}
	return 0;
}

bool move_has_caught_up(const struct move *move)
{
	return move->copied_bytes >= source_size(move) && !load_acquire(move->has_stale);
}

int move_catch_up_wait(struct move *move, struct error *err)
{
	struct copier_options options = copier_for(move);

	return copy_rest_wait(move, options, err) ?: copy_stale_wait(move, options, err);
}

/* Guests are waiting, so the job's rate does not apply. */
int move_finish_copy_wait(struct move *move, struct error *err)
{
	struct copier_options options = copier_for(move);

	options.from_pauser = true;
	options.job = NULL;
	if (copy_rest_wait(move, options, err) || copy_stale_wait(move, options, err) ||
	    copy_wait(&options, 0, move->withheld_bytes, err))
		return err->code;
	return move_flush_wait(move, err);
}
