/* The switch: from the source being the truth, to the destination. */
#include "move.h"

#include <penstock/log.h>

/* Guests do not wait for this flush, and it may have the whole copy to write. */
#define FIRST_FLUSH_TIMEOUTS 12

#define FIRST_SAVE_PAUSE_US 100000
#define LONGEST_SAVE_PAUSE_US UINT64_C(10000000)

/* A leg that has failed is reported a little later, and with a better reason. */
static int check_alike_wait(struct move *move, struct error *err)
{
	while (!(mirror_legs(move->forward.mirror).written & BIT(LEG_OTHER)) &&
	       !job_check(move->job, NULL))
		condition_wait(&move->changed, WAIT_FOREVER);
	return job_check(move->job, err);
}

static int drained_wait(void *arg, struct error *err)
{
	struct move *move = arg;

	if (check_alike_wait(move, err) ||
	    move_step_wait(move, move_finish_copy_wait, move->timeout_us, err) ||
	    check_alike_wait(move, err))
		return err->code;
	move->source->moves_to = NULL;
	bdev_tap_stop_wait(&move->forward.tap);
	bdev_tap_start_wait(&move->back.tap);
	return job_commit(move->job, err);
}

static bool has_other_users(const struct bdev_desc *desc)
{
	const struct list *descs = &bdev_of(desc)->descs;

	return descs->next != descs->prev;
}

/*
 * After a failure the file may name either side, so there is no way back. Both are kept alike until
 * it can be written, or the destination goes.
 */
static int save_wait(struct move *move, struct error *err)
{
	for (uint64_t pause_us = FIRST_SAVE_PAUSE_US; config_save_wait(err);
	     pause_us = MIN(2 * pause_us, LONGEST_SAVE_PAUSE_US)) {
		if (pause_us == FIRST_SAVE_PAUSE_US)
			log_error(
				"the move of bdev %s goes on writing both sides until it is saved",
				move->source->name);
		if (!move->destination->ref.going)
			condition_wait(&move->changed, pause_us);
		if (!move->destination->ref.going)
			continue;
		return error_prefix(err, "the switch to bdev %s was not saved",
				    move->destination->name);
	}
	return 0;
}

/* In a fiber of its own: the rest of the replacement may wait for changes that wait for this. */
static void save_switch_wait(struct message *message)
{
	struct move *move = container_of(message, struct move, save.message);

	move->save.rc = save_wait(move, &move->save.err);
	relays_decide_wait(move, move->save.rc ? -EIO : 0);
	move->save.has_ended = true;
	condition_broadcast(&move->changed);
}

static void switched(void *arg)
{
	struct move *move = arg;

	move->has_switched = true;
	move->save.message.deliver_wait = save_switch_wait;
	control_post(&move->save.message);
}

static int await_save_wait(struct move *move, struct error *err)
{
	while (!move->save.has_ended)
		condition_wait(&move->changed, WAIT_FOREVER);
	if (!move->save.rc)
		return 0;
	while (has_other_users(move->to))
		condition_wait(&move->destination->closed, WAIT_FOREVER);
	*err = move->save.err;
	return move->save.rc;
}

int move_switch_wait(struct move *move, struct error *err)
{
	struct bdev_replace_options options = {.drained_wait = drained_wait,
					       .switched = switched,
					       .arg = move,
					       .from = move->from,
					       .to = move->to};

	/* The first flush is for the copy, and the second leaves little for the one that holds. */
	if (move_step_wait(move, move_flush_wait, FIRST_FLUSH_TIMEOUTS * move->timeout_us, err) ||
	    config_rewrite_wait(err) ||
	    move_step_wait(move, move_flush_wait, FIRST_FLUSH_TIMEOUTS * move->timeout_us, err))
		return job_check(move->job, err) ?: err->code;
	if (bdev_replace_wait(move->source, move->destination, &options, err))
		return job_check(move->job, err) ?: err->code;
	return await_save_wait(move, err);
}
