/*
 * Reads and writes that wait for a rate limit, on their reactor, in the order of their arrival.
 * They are inside the channel's gate, so a pause waits for them. A lane's timer runs exactly while
 * it has any.
 */
#include "internal.h"
#include "qos.h"

#include <penstock/env.h>

#define RELEASES_PER_TURN 64

_Static_assert(BDEV_READ < QOS_LANE_COUNT && BDEV_WRITE < QOS_LANE_COUNT, "an op is its lane");

/* In a waiting request's scratch space. */
struct __attribute__((may_alias)) ticket {
	const struct gate *source;
};

static struct ticket *ticket_of(struct bdev_io *io)
{
	return (struct ticket *)io->scratch;
}

/* A request inside a paused channel is the pauser's own, or one that the pauser waits for. */
static bool is_awaited(struct bdev_io *io)
{
	for (unsigned i = 0; i < io->depth; i++)
		if (io->path[i]->paused || io->path[i]->drains)
			return true;
	return throttle_is_awaited(ticket_of(io)->source);
}

static void release_awaited(struct qos_lane *lane)
{
	struct bdev_io_list all = lane->waiting, awaited = {0};
	struct bdev_io *io;

	lane->waiting = (struct bdev_io_list){0};
	while ((io = bdev_io_list_take(&all)))
		bdev_io_list_append(is_awaited(io) ? &awaited : &lane->waiting, io);
	if (!awaited.first)
		return;
	lane->owes_twice = reactor_now() < lane->owing_until_ticks;
	while ((io = bdev_io_list_take(&awaited))) {
		throttle_overdraw(&lane->account, io->length, reactor_now());
		request_route(lane->channel, io);
	}
	lane->owing_until_ticks = lane->account.ready_ticks;
}

static void schedule(struct qos_lane *lane)
{
	if (lane->waiting.first)
		timer_start(&lane->timer, MIN(lane->account.ready_ticks, lane->review_ticks));
	else
		timer_stop(&lane->timer);
}

static void put_off_review(struct qos_lane *lane)
{
	lane->review_ticks = reactor_now() + env_ticks_from_us(THROTTLE_REVIEW_US);
}

static void take_turn(struct timer *timer)
{
	struct qos_lane *lane = container_of(timer, struct qos_lane, timer);

	for (unsigned i = 0; i < RELEASES_PER_TURN && lane->waiting.first; i++) {
		if (!throttle_admit(&lane->account, lane->waiting.first->length, reactor_now()))
			break;
		request_route(lane->channel, bdev_io_list_take(&lane->waiting));
	}
	if (reactor_now() >= lane->review_ticks) {
		put_off_review(lane);
		release_awaited(lane);
	}
	schedule(lane);
}

static void hold(struct qos_lane *lane, struct bdev_io *io)
{
	bool is_first = !lane->waiting.first;

	if (throttle_source) {
		throttle_source->was_held = true;
		if (lane->owes_twice && reactor_now() < lane->owing_until_ticks)
			throttle_bar(throttle_source, lane->owing_until_ticks);
	}
	bdev_io_list_append(&lane->waiting, io);
	if (is_first) {
		put_off_review(lane);
		schedule(lane);
	}
}

void qos_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct qos_lane *lane = &channel->lanes[io->op];

	ticket_of(io)->source = throttle_source ? throttle_source->gate : NULL;
	if (!lane->waiting.first && throttle_admit(&lane->account, io->length, reactor_now())) {
		request_route(channel, io);
	} else if (is_awaited(io)) {
		throttle_overdraw(&lane->account, io->length, reactor_now());
		request_route(channel, io);
	} else {
		hold(lane, io);
	}
}

static void open_account(struct throttle_account *account, enum bdev_op op,
			 struct qos_buckets *const buckets[QOS_LEVEL_COUNT])
{
	enum qos_kind other_way = op == BDEV_READ ? QOS_W_MBYTES : QOS_R_MBYTES;

	*account = (struct throttle_account){0};
	for (enum qos_level level = 0; level < QOS_LEVEL_COUNT; level++)
		for (enum qos_kind kind = 0; buckets[level] && kind < QOS_KIND_COUNT; kind++)
			if (kind != other_way && buckets[level]->limits.per_sec[kind])
				throttle_account_add(account, &buckets[level]->of[kind],
						     kind != QOS_RW_IOS);
}

void qos_channel_update(struct bdev_channel *channel,
			struct qos_buckets *const buckets[QOS_LEVEL_COUNT])
{
	channel->limited_ops = 0;
	for (enum bdev_op op = 0; op < QOS_LANE_COUNT; op++) {
		struct qos_lane *lane = &channel->lanes[op];

		lane->channel = channel;
		lane->timer.expired = take_turn;
		lane->owing_until_ticks = 0;
		open_account(&lane->account, op, buckets);
		if (lane->account.count)
			channel->limited_ops |= BIT(op);
		schedule(lane);
	}
	channel_choose_direct_ops(channel);
	throttle_lift_bars();
}
