/*
 * Reads and writes that wait for a rate limit, on their reactor, in the order of their arrival.
 * They are inside the channel's gate, so a pause waits for them. A queue's timer runs exactly while
 * it has any.
 */
#include "internal.h"
#include "qos.h"

#include <penstock/env.h>

#define RELEASES_PER_TURN 64

_Static_assert(BDEV_READ < QOS_QUEUE_COUNT && BDEV_WRITE < QOS_QUEUE_COUNT, "an op is its queue");

/* In a waiting request's scratch space. */
struct __attribute__((may_alias)) origin {
	const struct gate *source;
};

static struct origin *origin_of(struct bdev_io *io)
{
	return (struct origin *)io->scratch;
}

/* A request inside a paused channel is the pauser's own, or one that the pauser waits for. */
static bool is_awaited(struct bdev_io *io)
{
	for (const struct bdev_io *step = io; step;) {
		const struct bdev_piece *piece = piece_of_child(step);

		for (unsigned i = 0; i < step->depth; i++)
			if (step->path[i]->paused || load_once(step->path[i]->bdev->drains))
				return true;
		step = piece ? piece->parent : NULL;
	}
	return throttle_is_awaited(origin_of(io)->source);
}

static void release_awaited(struct qos_queue *queue)
{
	struct bdev_io_list all = queue->waiting, awaited = {0};
	struct bdev_io *io;

	queue->waiting = (struct bdev_io_list){0};
	while ((io = bdev_io_list_take(&all)))
		bdev_io_list_append(is_awaited(io) ? &awaited : &queue->waiting, io);
	if (!awaited.first)
		return;
	queue->owes_twice = reactor_now() < queue->owing_until_ticks;
	while ((io = bdev_io_list_take(&awaited))) {
		throttle_overdraw(&queue->account, io->length, reactor_now());
		request_route(queue->channel, io);
	}
	queue->owing_until_ticks = queue->account.ready_ticks;
}

static void schedule(struct qos_queue *queue)
{
	if (queue->waiting.first)
		timer_start(&queue->timer, MIN(queue->account.ready_ticks, queue->review_ticks));
	else
		timer_stop(&queue->timer);
}

static void put_off_review(struct qos_queue *queue)
{
	queue->review_ticks = reactor_now() + env_ticks_from_us(THROTTLE_REVIEW_US);
}

static void take_turn(struct timer *timer)
{
	struct qos_queue *queue = container_of(timer, struct qos_queue, timer);

	for (unsigned i = 0; i < RELEASES_PER_TURN && queue->waiting.first; i++) {
		if (!throttle_admit(&queue->account, queue->waiting.first->length, reactor_now()))
			break;
		request_route(queue->channel, bdev_io_list_take(&queue->waiting));
	}
	if (reactor_now() >= queue->review_ticks) {
		put_off_review(queue);
		release_awaited(queue);
	}
	schedule(queue);
}

static void hold(struct qos_queue *queue, struct bdev_io *io)
{
	bool is_first = !queue->waiting.first;

	if (throttle_source) {
		throttle_source->was_held = true;
		if (queue->owes_twice && reactor_now() < queue->owing_until_ticks)
			throttle_bar(throttle_source, queue->owing_until_ticks);
	}
	bdev_io_list_append(&queue->waiting, io);
	if (is_first) {
		put_off_review(queue);
		schedule(queue);
	}
}

void qos_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct qos_queue *queue = &channel->qos_queues[io->op];

	origin_of(io)->source = throttle_source ? throttle_source->gate : NULL;
	if (!queue->waiting.first && throttle_admit(&queue->account, io->length, reactor_now())) {
		request_route(channel, io);
	} else if (is_awaited(io)) {
		throttle_overdraw(&queue->account, io->length, reactor_now());
		request_route(channel, io);
	} else {
		hold(queue, io);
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
	for (enum bdev_op op = 0; op < QOS_QUEUE_COUNT; op++) {
		struct qos_queue *queue = &channel->qos_queues[op];

		queue->channel = channel;
		queue->timer.expired = take_turn;
		queue->owing_until_ticks = 0;
		open_account(&queue->account, op, buckets);
		if (queue->account.count)
			channel->limited_ops |= BIT(op);
		schedule(queue);
	}
	channel_choose_direct_ops(channel);
	throttle_lift_bars();
}
