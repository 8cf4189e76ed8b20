/* A move on the reactors: the relays that keep both sides alike, before the switch and after it. */
#include "move.h"

#include <string.h>

static struct move *move_of(const struct bdev_channel *channel)
{
	return container_of(channel->bdev, struct relay, tap.bdev)->move;
}

/* Before the switch. */

static void submit_forward(struct bdev_channel *channel, struct bdev_io *io)
{
	struct move *move = move_of(channel);

	if (io->op != BDEV_FLUSH && io->offset + io->length <= move->withheld_bytes)
		bdev_tap_pass(&move->forward.tap, io);
	else
		mirror_submit(move->forward.mirror, channel, io);
}

/* The destination may have carried out what the source has not, or not wholly. */
static void forward_answered(struct bdev_piece *piece, int status)
{
	if (status)
		move_mark_stale(move_of(piece->channel), piece->offset, piece->length);
	bdev_piece_end(piece, status);
}

/* What the source has lost cannot be told, and the destination may still have it. */
static void source_flushed(struct bdev_piece *piece)
{
	struct move *move = move_of(piece->channel);
	int status = bdev_children_status(piece);

	if (status && status != -ENOSPC) {
		store_once(move->flush_status, status);
		mirror_fail_leg(move->forward.mirror, LEG_OTHER, status);
	}
	bdev_piece_end(piece, status);
}

/* Nothing depends on the destination's cache until the switch, which flushes it. */
static void start_forward_piece(struct bdev_piece *piece)
{
	struct move *move = move_of(piece->channel);

	if (piece->parent->op != BDEV_FLUSH) {
		mirror_send(move->forward.mirror, piece, forward_answered);
		return;
	}
	bdev_child_prepare(piece, LEG_TAPPED, move->forward.tap.tapped);
	bdev_children_submit(piece, source_flushed);
}

static void destination_failed_wait(void *arg, unsigned leg, int status)
{
	struct move *move = arg;
	int flush_status = load_once(move->flush_status);

	(void)leg;
	move->is_stalled |= status == -ETIMEDOUT;
	if (!move->source || !move->destination)
		return;
	if (flush_status)
		job_abort(move->job, flush_status,
			  "bdev %s has failed a flush, and may have lost writes: %s; move it again",
			  move->source->name, strerror(-flush_status));
	else if (status == -ETIMEDOUT)
		job_abort(move->job, status, "bdev %s has stopped answering",
			  move->destination->name);
	else
		job_abort(move->job, status, "cannot write bdev %s: %s", move->destination->name,
			  strerror(-status));
}

/* After it. */

static void submit_back(struct bdev_channel *channel, struct bdev_io *io)
{
	mirror_submit(move_of(channel)->back.mirror, channel, io);
}

static void back_answered(struct bdev_piece *piece, int status)
{
	struct move *move = move_of(piece->channel);
	struct unsaved_changes *unsaved = &move->unsaved[reactor_index()];

	if (status || mirror_legs(move->back.mirror).written & BIT(LEG_OTHER)) {
		bdev_piece_end(piece, status);
	} else if (unsaved->is_decided) {
		bdev_piece_end(piece, unsaved->verdict);
	} else {
		piece->scratch[0] = (uintptr_t)unsaved->first;
		unsaved->first = piece;
	}
}

static void start_back_piece(struct bdev_piece *piece)
{
	mirror_send(move_of(piece->channel)->back.mirror, piece, back_answered);
}

static void source_failed_wait(void *arg, unsigned leg, int status)
{
	struct move *move = arg;

	(void)leg;
	move->is_stalled |= status == -ETIMEDOUT;
}

struct decision {
	struct move *move;
	int verdict;
};

static void decide(void *arg)
{
	const struct decision *decision = arg;
	struct unsaved_changes *unsaved = &decision->move->unsaved[reactor_index()];

	unsaved->is_decided = true;
	unsaved->verdict = decision->verdict;
	for (struct bdev_piece *piece; (piece = unsaved->first);) {
		unsaved->first = (struct bdev_piece *)piece->scratch[0];
		bdev_piece_end(piece, unsaved->verdict);
	}
}

void relays_decide_wait(struct move *move, int verdict)
{
	reactors_call_wait(decide, &(struct decision){move, verdict});
}

/* Coming and going. */

static const struct bdev_ops forward_ops = {.submit = submit_forward,
					    .start_piece = start_forward_piece};
static const struct bdev_ops back_ops = {.submit = submit_back, .start_piece = start_back_piece};

static int open_wait(struct move *move, struct relay *relay, struct error *err)
{
	bool is_forward = relay == &move->forward;
	struct bdev_desc *tapped = is_forward ? move->from : move->to;

	relay->move = move;
	relay->tap.bdev.ops = is_forward ? &forward_ops : &back_ops;
	relay->mirror = mirror_create(&(struct mirror_options){
		.bdev = &relay->tap.bdev,
		.leg_count = LEG_COUNT,
		.leg_failed_wait = is_forward ? destination_failed_wait : source_failed_wait,
		.timeout_us = move->timeout_us,
		.arg = move});
	if (!relay->mirror)
		return error_set(err, -ENOMEM, "no memory is left for a move");
	mirror_add_leg_wait(relay->mirror, LEG_TAPPED, tapped, true);
	mirror_add_leg_wait(relay->mirror, LEG_OTHER, is_forward ? move->to : move->from, false);
	return bdev_tap_open_wait(&relay->tap, tapped, err);
}

int relays_open_wait(struct move *move, struct error *err)
{
	move->unsaved = zalloc_aligned(reactor_count() * sizeof(*move->unsaved));
	return open_wait(move, &move->forward, err) ?: open_wait(move, &move->back, err);
}

void relays_start_wait(struct move *move)
{
	move->source->moves_to = move->destination;
	bdev_tap_start_wait(&move->forward.tap);
}

#define for_each_relay(relay, move)                                    \
	for (struct relay *relay = &(move)->forward; relay;            \
	     relay = relay == &(move)->forward ? &(move)->back : NULL) \
		if (relay->mirror)

void relays_stop_wait(struct move *move)
{
	move->source->moves_to = NULL;
	for_each_relay(relay, move)
	{
		bdev_tap_stop_wait(&relay->tap);
		mirror_remove_leg_wait(relay->mirror, LEG_OTHER);
	}
}

/* The other relay has had no request, or has had none since a pause. */
void relays_drain_wait(struct move *move)
{
	bdev_tap_barrier_wait(move->has_switched ? &move->back.tap : &move->forward.tap);
}

void relays_close_wait(struct move *move)
{
	for_each_relay(relay, move)
	{
		bdev_tap_close_wait(&relay->tap);
		mirror_destroy_wait(relay->mirror);
		relay->mirror = NULL;
	}
	free(move->unsaved);
}
