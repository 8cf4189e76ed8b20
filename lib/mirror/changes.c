/* A mirror on a reactor: each piece takes its range, goes to every leg, and is judged. */
#include "internal.h"

#include <penstock/env.h>

#define PARTING_RECHECK_US 1000

/* In a piece's room. */
struct change {
	struct range_hold hold; /* whose message also serves mirror_resume() */
	struct mirror *mirror;
	struct bdev_piece *piece;
	union {
		void (*then)(struct bdev_piece *piece, int status);
		bdev_piece_step *resume;
	};
	struct list link;
	uint32_t legs; /* that it was sent to */
};

const size_t change_size = sizeof(struct change);

static struct change *change_of(struct bdev_piece *piece)
{
	return bdev_piece_room(piece);
}

/* A leg is added only during a pause, so a request that finds one leg never meets a second. */
void mirror_submit(struct mirror *mirror, struct bdev_channel *channel, struct bdev_io *io)
{
	bool must_copy = is_several(mirror_legs(mirror).written);

	bdev_make_pieces(channel, io, mirror->options.boundary,
			 must_copy ? BDEV_PIECE_BUFFERED : BDEV_PIECE_IN_PLACE);
}

/* Legs leave from the last to the first, so where all have failed it is the first that stays. */
static COLD int judge_failure(struct change *change)
{
	const struct bdev_child *children = change->piece->children;

	for (unsigned leg = MIRROR_MAX_LEGS; leg--;)
		if (change->legs & BIT(leg) && bdev_child_status(&children[leg]))
			mirror_fail_leg(change->mirror, leg, bdev_child_status(&children[leg]));

	uint32_t whole = mirror_legs(change->mirror).whole & change->legs;

	for_each_leg(leg, whole)
		if (bdev_child_status(&children[leg]))
			return bdev_child_status(&children[leg]);
	return whole ? 0 : -EIO;
}

static void finish(struct change *change, int status)
{
	if (change->hold.length)
		range_lock_release(&change->mirror->lock, &change->hold);
	change->then(change->piece, status);
}

static void answered(struct bdev_piece *piece)
{
	struct change *change = change_of(piece);

	list_remove(&change->link);
	finish(change, unlikely(bdev_children_status(piece)) ? judge_failure(change) : 0);
}

/* Where zeros would have to be written, an unmap would cost much and free nothing. */
static bool can_unmap(const struct mirror *mirror, uint32_t legs)
{
	for_each_leg(leg, legs)
		if (!bdev_supports(bdev_of(mirror->leg[leg].desc), BDEV_WRITE_ZEROES))
			return false;
	return true;
}

static void send_to_legs(struct change *change)
{
	struct mirror *mirror = change->mirror;
	struct bdev_piece *piece = change->piece;
	struct mirror_legs legs = mirror_legs(mirror);
	enum bdev_op op = piece->parent->op;
	bool as_zeroes = op == BDEV_UNMAP && is_several(legs.written);

	if (unlikely(!legs.whole || (as_zeroes && !can_unmap(mirror, legs.written)))) {
		finish(change, legs.whole ? 0 : -EIO);
		return;
	}
	for_each_leg(leg, legs.written) {
		struct bdev_io *io = bdev_child_prepare(piece, leg, mirror->leg[leg].desc);

		if (op != BDEV_FLUSH)
			io->offset += mirror->options.leg_offset;
		if (as_zeroes) {
			io->op = BDEV_WRITE_ZEROES;
			io->flags |= BDEV_IO_MAY_UNMAP;
		}
	}
	change->legs = legs.written;
	list_append(&mirror->sent[reactor_index()].list, &change->link);
	bdev_children_submit(piece, answered);
}

static void range_granted(struct message *message)
{
	send_to_legs(container_of(message, struct change, hold.granted));
}

void mirror_send(struct mirror *mirror, struct bdev_piece *piece,
		 void (*then)(struct bdev_piece *piece, int status))
{
	struct change *change = change_of(piece);

	ASSERT_ON_CHANNEL(piece->channel);
	change->mirror = mirror;
	change->piece = piece;
	change->then = then;
	change->hold = (struct range_hold){
		.offset = piece->offset, .length = piece->length, .granted.deliver = range_granted};
	/* With one leg too, since a copy to it may be under way. */
	if (!piece->length || range_lock_take(&mirror->lock, &change->hold))
		send_to_legs(change);
}

static void resumed(struct message *message)
{
	struct change *change = container_of(message, struct change, hold.granted);

	change->resume(change->piece);
}

void mirror_resume(struct bdev_piece *piece, bdev_piece_step *step)
{
	struct change *change = change_of(piece);

	change->piece = piece;
	change->resume = step;
	change->hold.granted.deliver = resumed;
	reactor_post(reactor_at(piece->channel->owner), &change->hold.granted);
}

/* Legs that do not answer. */

static bool waits_for(const struct change *change, unsigned leg)
{
	return change->legs & BIT(leg) && bdev_child_is_awaited(&change->piece->children[leg]);
}

void changes_find_stalls(void *arg)
{
	struct mirror *mirror = arg;
	uint64_t timeout_ticks = env_ticks_from_us(mirror->options.timeout_us);
	const struct change *change;

	list_for_each(change, &mirror->sent[reactor_index()].list, link)
		for_each_leg(leg, change->legs)
			if (waits_for(change, leg) &&
			    reactor_now() - change->piece->children[leg].io.submitted_ticks >
				    timeout_ticks)
				mirror_fail_leg(mirror, leg, -ETIMEDOUT);
}

struct parting {
	struct mirror *mirror;
	unsigned leg;
	bool is_held_up; /* by a write from a guest's own buffer */
};

static void disown(void *arg)
{
	struct parting *parting = arg;
	const struct change *change;

	list_for_each(change, &parting->mirror->sent[reactor_index()].list, link)
		if (waits_for(change, parting->leg))
			parting->is_held_up |=
				!bdev_child_disown(&change->piece->children[parting->leg]);
}

/* What follows from the end of one piece begins or ends no other at once. */
static void abandon(void *arg)
{
	const struct parting *parting = arg;
	struct change *change;

	list_for_each_safe(change, &parting->mirror->sent[reactor_index()].list, link)
		if (waits_for(change, parting->leg))
			bdev_child_abandon(&change->piece->children[parting->leg]);
}

void changes_part_from_wait(struct mirror *mirror, unsigned leg)
{
	for (;; fiber_sleep_wait(PARTING_RECHECK_US)) {
		struct parting parting = {.mirror = mirror, .leg = leg};

		reactors_call_wait(disown, &parting);
		reactors_call_wait(abandon, &parting);
		if (!parting.is_held_up)
			return;
	}
}
