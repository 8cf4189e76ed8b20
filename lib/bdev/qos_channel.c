/*
 * Requests that wait for a rate limit, on their reactor, in the order of their arrival. They are
 * inside the channel's gate, so a pause waits for them. A queue's timer runs exactly while it has
 * any.
 *
 * A request is admitted when what came before it has been paid for, so its own price is felt by the
 * next one. Prices are therefore bounded, or one command would make another time out.
 */
#include "internal.h"
#include "qos.h"

#include <penstock/env.h>

#define RELEASES_PER_TURN 64

/* A device does little for each byte that it unmaps or zeroes by itself: no more than this counts.
 */
#define MOST_BYTES_WITHOUT_DATA MiB

/* Zeros that must be written count in full, up to this much allowance: less than a guest's 30 s. */
#define MOST_ZEROS_US 20000000

static struct qos_queue *queue_of(const struct bdev_channel *channel, enum bdev_op op)
{
	return &channel->qos_queues[op == BDEV_READ ? QOS_READS : QOS_OTHERS];
}

static uint64_t bytes_of(const struct qos_queue *queue, const struct bdev_io *io)
{
	if (has_data(io->op))
		return io->length;
	if (bdev_supports(queue->channel->bdev, io->op))
		return MIN(io->length, MOST_BYTES_WITHOUT_DATA);
	return MIN(io->length, throttle_bytes_within(&queue->account, MOST_ZEROS_US));
}

const struct bdev_io *request_root(const struct bdev_io *io)
{
	for (const struct bdev_io *parent; (parent = request_parent(io));)
		io = parent;
	return io;
}

/* A request inside a paused bdev is the pauser's own, or one that the pauser waits for. */
static bool is_awaited(const struct bdev_io *io)
{
	const struct throttle_source *source = request_root(io)->source;

	for (; io; io = request_parent(io))
		for (unsigned i = 0; i < io->depth; i++)
			if (load_once(io->path[i]->bdev->drains))
				return true;
	return source && throttle_is_drained(source);
}

static void pass_on_credit(struct qos_queue *queue, struct bdev_io *io)
{
	const struct bdev_io *root = request_root(io);

	throttle_overdraw(&queue->account, bytes_of(queue, io), reactor_now());
	if (root->source)
		throttle_lend(root->source, root->submitted_ticks, queue->account.ready_ticks);
	request_admit(queue->channel, io);
}

/* One that is sure to be there still when the wait ends. */
static const struct bdev_io *lasting_parent(const struct bdev_io *io)
{
	const struct bdev_piece *piece = piece_of_child(io);

	return piece && piece->stage == STAGE_MODULE && piece->channel->bdev->abandons_children
		       ? NULL
		       : request_parent(io);
}

/*
 * A wait counts for every bdev that the request has entered, so that a guest's disk shows a limit
 * that lies under it. Its parent may have entered the channels of another reactor.
 */
static void count_waiting(const struct bdev_io *io, int change)
{
	for (; io; io = lasting_parent(io))
		for (unsigned i = 0; i < io->depth; i++)
			bdev_stall_count(io->path[i]->bdev->channels[reactor_index()],
					 BDEV_STALL_LIMIT, change);
}

static struct bdev_io *take_held(struct bdev_io_list *list)
{
	count_waiting(list->first, -1);
	return bdev_io_list_take(list);
}

static void release_awaited(struct qos_queue *queue)
{
	struct bdev_io_list all = queue->waiting, awaited = {0};
	struct bdev_io *io;

	queue->waiting = (struct bdev_io_list){0};
	while ((io = bdev_io_list_take(&all)))
		bdev_io_list_append(is_awaited(io) ? &awaited : &queue->waiting, io);
	while (awaited.first)
		pass_on_credit(queue, take_held(&awaited));
}

static void schedule(struct qos_queue *queue)
{
	struct throttle_review *review = &queue->review;

	if (!queue->waiting.first) {
		timer_stop(&review->timer);
		list_remove(&review->link);
		return;
	}
	if (!list_is_linked(&review->link))
		throttle_review_start(review);
	timer_start(&review->timer, MIN(queue->account.ready_ticks, review->due_ticks));
}

static void put_off_review(struct qos_queue *queue)
{
	queue->review.due_ticks = reactor_now() + env_ticks_from_us(THROTTLE_REVIEW_US);
}

static bool admit(struct qos_queue *queue, const struct bdev_io *io)
{
	return throttle_admit(&queue->account, bytes_of(queue, io), reactor_now());
}

static void take_turn(struct timer *timer)
{
	struct qos_queue *queue = container_of(timer, struct qos_queue, review.timer);

	for (unsigned i = 0;
	     i < RELEASES_PER_TURN && queue->waiting.first && admit(queue, queue->waiting.first);
	     i++)
		request_admit(queue->channel, take_held(&queue->waiting));
	if (reactor_now() >= queue->review.due_ticks) {
		put_off_review(queue);
		release_awaited(queue);
	}
	schedule(queue);
}

static void hold(struct qos_queue *queue, struct bdev_io *io)
{
	struct throttle_source *source = request_root(io)->source;
	bool is_first = !queue->waiting.first;

	if (source)
		store_once(source->met_limit, true);
	count_waiting(io, 1);
	bdev_io_list_append(&queue->waiting, io);
	if (is_first) {
		put_off_review(queue);
		schedule(queue);
	}
}

/* The parts of one command wait once, and leave no more debt than the longest command may. */
static void pass_sequel(struct qos_queue *queue, struct bdev_io *io)
{
	if (queue->account.ready_ticks < reactor_now() + env_ticks_from_us(QOS_COMMAND_US))
		throttle_overdraw(&queue->account, bytes_of(queue, io), reactor_now());
	request_admit(queue->channel, io);
}

static bool reaches_device(const struct bdev *bdev, enum bdev_op op)
{
	return (op != BDEV_FLUSH && op != BDEV_UNMAP) || bdev_supports(bdev, op);
}

static bool is_exempt(const struct bdev_channel *channel, const struct bdev_io *io)
{
	return !(io->flags & BDEV_IO_FOR_PARENT) && io->source &&
	       io->source->exempt_from == channel->bdev;
}

void qos_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct qos_queue *queue = queue_of(channel, io->op);

	if (!reaches_device(channel->bdev, io->op) || is_exempt(channel, io))
		request_admit(channel, io);
	else if (io->flags & BDEV_IO_SEQUEL)
		pass_sequel(queue, io);
	else if (!queue->waiting.first && admit(queue, io))
		request_admit(channel, io);
	else if (is_awaited(io))
		pass_on_credit(queue, io);
	else
		hold(queue, io);
}

bool qos_applies(enum qos_kind kind, enum bdev_op op)
{
	if (op == BDEV_FLUSH)
		return kind == QOS_RW_IOS;
	return kind != (op == BDEV_READ ? QOS_W_MBYTES : QOS_R_MBYTES);
}

static void add_limit(struct bdev_channel *channel, enum qos_kind kind,
		      struct throttle_bucket *bucket)
{
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		if (!qos_applies(kind, op))
			continue;
		channel->limited_ops |= BIT(op);
		if (has_data(op)) /* the rest wait with the writes */
			throttle_account_add(&queue_of(channel, op)->account, bucket,
					     kind != QOS_RW_IOS);
	}
}

void qos_channel_update(struct bdev_channel *channel,
			struct qos_buckets *const buckets[QOS_LEVEL_COUNT])
{
	channel->limited_ops = 0;
	for (enum bdev_op op = BDEV_READ; op <= BDEV_WRITE; op++) {
		struct qos_queue *queue = queue_of(channel, op);

		queue->channel = channel;
		queue->review.timer.expired = take_turn;
		queue->account = (struct throttle_account){0};
		schedule(queue);
	}
	for (enum qos_level level = 0; level < QOS_LEVEL_COUNT; level++)
		for (enum qos_kind kind = 0; buckets[level] && kind < QOS_KIND_COUNT; kind++)
			if (buckets[level]->limits.per_sec[kind])
				add_limit(channel, kind, &buckets[level]->of[kind]);
	channel_choose_direct_ops(channel);
	throttle_lift_bars();
}
