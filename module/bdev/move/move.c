/*
 * The life of a move. One fiber leads it, and never waits for the destination itself: so the job
 * can end while a device hangs, and another fiber lets go of that device when it has answered.
 */
#include "move.h"

#include <inttypes.h>
#include <penstock/bdev_guard.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <string.h>

#define STALE_RECHECK_US 50000

struct list moves = LIST_INIT(moves);

static void release(struct move *move)
{
	if (!ref_release(&move->ref))
		return;
	job_release(move->job);
	if (move->stale)
		lazy_unmap(move->stale, move->stale_words * sizeof(uint64_t));
	free(move);
}

static void wake(struct move *move)
{
	condition_broadcast(&move->changed);
}

/* The leader may be waiting for guests' requests, and those for the destination. */
static void take_request(void *arg)
{
	struct move *move = arg;

	if (job_check(move->job, NULL) && move->forward.mirror)
		mirror_fail_leg(move->forward.mirror, LEG_OTHER, -ECANCELED);
	wake(move);
}

/* Returns false at the deadline. */
static bool await_change_wait(struct move *move, uint64_t start_ticks, uint64_t timeout_us)
{
	if (timeout_us == WAIT_FOREVER)
		return !condition_wait(&move->changed, WAIT_FOREVER);

	uint64_t waited_us = env_ticks_to_ns(env_ticks() - start_ticks) / 1000;

	return waited_us < timeout_us && !condition_wait(&move->changed, timeout_us - waited_us);
}

/* Steps. */

static void run_step_wait(void *arg)
{
	struct move *move = arg;

	move->step.rc = move->step.run_wait(move, &move->step.err);
	move->step.run_wait = NULL;
	wake(move);
}

int move_step_wait(struct move *move, move_step *run_wait, uint64_t timeout_us, struct error *err)
{
	uint64_t start_ticks = env_ticks();

	if (job_check(move->job, err))
		return err->code;
	if (fiber_spawn(run_step_wait, move))
		return error_set(err, -ENOMEM, "no memory is left for a move");
	move->step.run_wait = run_wait;
	while (move->step.run_wait && !job_check(move->job, NULL)) {
		if (await_change_wait(move, start_ticks, timeout_us) || !move->step.run_wait)
			continue;
		move->is_stalled = true;
		job_abort(move->job, -ETIMEDOUT, "bdev %s has stopped answering",
			  move->destination->name);
	}
	if (job_check(move->job, err) || !move->step.rc)
		return job_check(move->job, NULL);
	*err = move->step.err;
	return move->step.rc;
}

/* The end. */

static void unmark(struct bdev **bdev)
{
	if (!*bdev)
		return;
	(*bdev)->move_side = 0;
	bdev_release(*bdev);
	*bdev = NULL;
}

static void close_wait(struct bdev_desc **desc)
{
	if (*desc)
		bdev_close_wait(*desc);
	*desc = NULL;
}

/* Without a state file, nothing else would keep a stale volume store from being found. */
static void erase_signature_wait(struct bdev_desc *desc, uint64_t length)
{
	if (!length || bdev_shape(bdev_of(desc)).read_only)
		return;

	int rc = bdev_io_wait(desc, BDEV_WRITE_ZEROES, BDEV_IO_FUA, NULL, 0, length);

	if (rc)
		log_error(
			"bdev %s holds a stale copy, which could not be made unusable: %s; delete that bdev",
			bdev_of(desc)->name, strerror(-rc));
}

/* If so, the source may be all that is left after a restart. */
static bool is_to_memory(const struct move *move)
{
	return bdev_of(move->to)->retention == BDEV_KEEPS_UNTIL_EXIT &&
	       bdev_of(move->from)->retention == BDEV_KEEPS_DATA;
}

static void let_go_wait(void *arg)
{
	struct move *move = arg;
	bool is_replaced = move->has_switched && !move->save.rc && !is_to_memory(move);
	uint64_t signature_bytes = is_replaced ? bdev_signature_bytes(bdev_of(move->to)) : 0;

	relays_drain_wait(move);
	if (move->has_switched) {
		close_wait(&move->to);
		unmark(&move->destination);
	}
	while (move->step.run_wait)
		condition_wait(&move->changed, WAIT_FOREVER);
	relays_close_wait(move);
	if (move->has_switched)
		erase_signature_wait(move->from, round_up(signature_bytes, STALE_GRAIN));
	else if (move->has_begun)
		erase_signature_wait(move->to, move->withheld_bytes);
	close_wait(&move->from);
	close_wait(&move->to);
	unmark(&move->source);
	unmark(&move->destination);
	move->has_let_go = true;
	list_remove(&move->link);
	wake(move);
	release(move);
}

static int end_wait(struct move *move, int rc, struct error *err)
{
	uint64_t start_ticks = env_ticks();

	if (rc)
		job_abort(move->job, rc, "%s", err->message);
	relays_stop_wait(move);
	if (!move->has_switched && move->from) {
		bdev_deactivate_wait(move->from);
		unmark(&move->source);
	}
	ref_hold(&move->ref);
	if (fiber_spawn(let_go_wait, move))
		let_go_wait(move);
	while (!move->has_let_go && !(move->is_stalled && !move->has_switched) &&
	       await_change_wait(move, start_ticks, move->timeout_us))
		continue;
	job_end(move->job, rc, err);
	release(move);
	return rc;
}

/* The middle. */

static int stay_ready_wait(struct move *move, struct error *err)
{
	job_set_ready(move->job);
	while (!job_is_to_complete(move->job) && !job_check(move->job, NULL)) {
		job_sleep_wait(move->job, STALE_RECHECK_US);
		if (!move_has_caught_up(move) &&
		    move_step_wait(move, move_catch_up_wait, WAIT_FOREVER, err))
			return err->code;
	}
	return job_check(move->job, err);
}

static int begin_relaying_wait(struct move *move, struct error *err)
{
	/* From its first byte on the destination has what a guest wrote, or a store's twin. */
	bdev_mark_as_copy(move->destination);
	if (!move->has_begun && config_save_wait(err))
		return job_check(move->job, err) ?: err->code;
	move->has_begun = true;
	if (move_step_wait(move, move_clear_wait, WAIT_FOREVER, err))
		return err->code;
	relays_start_wait(move);
	bdev_tap_barrier_wait(&move->forward.tap);
	move->is_relaying = true;
	return 0;
}

static int carry_out_wait(struct move *move, struct error *err)
{
	if ((!move->is_relaying && begin_relaying_wait(move, err)) ||
	    move_step_wait(move, move_catch_up_wait, WAIT_FOREVER, err) ||
	    (!move->auto_complete && stay_ready_wait(move, err)))
		return err->code;
	return move_switch_wait(move, err);
}

void move_lead_wait(void *move)
{
	struct error err;

	end_wait(move, carry_out_wait(move, &err), &err);
}

/* The beginning. */

static void event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct move *move = arg;

	if (event == BDEV_EVENT_REMOVE)
		job_abort(move->job, -ENODEV, "bdev %s is being removed", bdev_of(desc)->name);
	wake(move);
}

/* Either side may now have what the other has not, and nobody knows where. */
static void cache_lost(struct bdev_desc *desc, void *arg)
{
	struct move *move = arg;

	job_abort(move->job, -ENOTRECOVERABLE, "bdev %s has lost writes; move the disk again",
		  bdev_of(desc)->name);
	if (desc == move->from && move->back.mirror)
		mirror_fail_leg(move->back.mirror, LEG_OTHER, -ENOTRECOVERABLE);
}

static int open_wait(struct move *move, struct bdev *bdev, enum bdev_access access,
		     struct bdev_desc **desc, struct error *err)
{
	AUTO_FREE char *user = string_printf("a move (job %" PRIu64 ")", job_id(move->job));
	struct bdev_open_options options = {.access = access,
					    .user = user,
					    .event_wait = event_wait,
					    .cache_lost = cache_lost,
					    .arg = move};

	return bdev_open_wait(bdev, &options, desc, err);
}

/* A guest that reads it would get another's data, and then a disk of another shape. */
static int check_unserved(const struct bdev *destination, struct error *err)
{
	const struct bdev_desc *desc;

	list_for_each(desc, &destination->descs, link)
		if (desc->options.is_export && !desc->closing)
			return error_set(err, -EBUSY, "bdev %s is served by %s; delete that first",
					 destination->name, desc->options.user);
	return 0;
}

static int open_both_wait(struct move *move, struct error *err)
{
	return open_wait(move, move->source, BDEV_ACCESS_READ, &move->from, err)
		       ?: open_wait(move, move->destination, BDEV_ACCESS_CLAIM, &move->to, err);
}

/* Activating keeps other daemons from both, since their writes would not be relayed. */
static int equip_wait(struct move *move, bool activates_source, struct error *err)
{
	if ((activates_source && bdev_activate_wait(move->from, err)) ||
	    bdev_activate_wait(move->to, err))
		return err->code;
	move->stale_words = move->destination->size / STALE_GRAIN / 64 + 1;
	move->stale = lazy_map(move->stale_words * sizeof(uint64_t));
	if (!move->stale)
		return error_set(err, -ENOMEM, "no memory is left for a move");
	return relays_open_wait(move, err);
}

static int prepare_wait(struct move *move, struct error *err)
{
	if (open_both_wait(move, err) || check_unserved(move->destination, err) ||
	    bdev_check_replacement(
		    move->source, move->destination,
		    &(struct bdev_replace_options){.from = move->from, .to = move->to}, err) ||
	    (is_to_memory(move) &&
	     guard_check(err, "bdev %s is memory, so the disk would be lost when the daemon stops",
			 move->destination->name)) ||
	    bdev_guard_overwrite_wait(move->to, BDEV_ANY_DATA, err) ||
	    equip_wait(move, !move->source->read_only, err))
		return err->code;
	move->copied_bytes = move->withheld_bytes =
		round_up(bdev_signature_bytes(move->source), STALE_GRAIN);
	job_set_total(move->job, bdev_shape(move->source).size);
	return 0;
}

static bool stands_on_a_source(const struct bdev *bdev)
{
	for (const struct bdev *other = NULL; (other = bdev_next(other));)
		if (other->move_side == BDEV_MOVE_SOURCE && bdev_stands_on(bdev, other))
			return true;
	return false;
}

static int check_pair(const struct bdev *source, const struct bdev *destination, struct error *err)
{
	if (source == destination || bdev_stands_on_twins(source, destination))
		return error_set(err, -EINVAL, "bdevs %s and %s are the same disk", source->name,
				 destination->name);
	if (source->move_side || destination->move_side)
		return error_set(
			err, -EBUSY,
			"bdev %s is part of another move; complete or cancel that job first",
			source->move_side ? source->name : destination->name);
	if (bdev_move_sides(source) & BDEV_MOVE_DESTINATION && stands_on_a_source(destination))
		return error_set(
			err, -ELOOP,
			"a move is writing to bdev %s, and what is under bdev %s is being moved, so each write could cause another; complete or cancel that job first",
			source->name, destination->name);
	return 0;
}

static void mark(struct bdev *bdev, enum bdev_move_side side)
{
	bdev_hold(bdev);
	bdev->move_side = side;
}

static void enlist(struct move *move, struct job *job)
{
	mark(move->source, BDEV_MOVE_SOURCE);
	mark(move->destination, BDEV_MOVE_DESTINATION);
	move->job = job;
	job_attach(job, &(struct job_options){.on_request = take_request, .arg = move});
	job_hold(job);
	ref_hold(&move->ref);
	list_append(&moves, &move->link);
}

int move_begin_wait(const struct move_options *options, uint64_t *id, struct error *err)
{
	if (check_pair(options->source, options->destination, err))
		return err->code;

	struct move *move = zalloc_aligned(sizeof(*move));

	move->source = options->source;
	move->destination = options->destination;
	move->auto_complete = options->auto_complete;
	move->timeout_us = options->timeout_us;
	enlist(move, job_begin(&(struct job_options){.kind = "move",
						     .src_name = options->src_name,
						     .dst_name = options->dst_name,
						     .mbytes_per_sec = options->mbytes_per_sec}));
	*id = job_id(move->job);

	int rc = prepare_wait(move, err);

	if (!rc && fiber_spawn(move_lead_wait, move))
		rc = error_set(err, -ENOMEM, "no memory is left for a move");
	return rc ? end_wait(move, rc, err) : 0;
}

int move_reopen_wait(struct move *move, struct job *job, bool activates_source, struct error *err)
{
	enlist(move, job);
	if (open_both_wait(move, err) || equip_wait(move, activates_source, err))
		return err->code;
	if (move->is_relaying)
		relays_start_wait(move);
	return 0;
}
