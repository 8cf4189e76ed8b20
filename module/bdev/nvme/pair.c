/*
 * The data path: from a request to a command, and back.
 *
 * Where a drive has fewer queues than there are reactors, the requests of a reactor without one
 * hop to one that has. A queue pair with commands outstanding is polled while that pays, and
 * otherwise waits for its interrupt.
 */
#include "drive.h"

#include <penstock/env.h>
#include <penstock/guest_memory.h>

#define REAP_BATCH 32
#define RETRY_PAUSE_US 100000 /* and at most twice that */

static const struct disk_channel *channel_of(const struct bdev_io *io)
{
	return container_of(io->hop.channel, struct disk_channel, channel);
}

static ALWAYS_INLINE int queue_segments(struct queue_pair *pair, const struct disk_channel *channel,
					struct bdev_io *io, const struct dma_segment *segments,
					unsigned count)
{
	return nvme_queue_transfer(
		pair->queue, io->op == BDEV_READ ? NVME_IO_READ : NVME_IO_WRITE, channel->nsid,
		io->offset >> channel->block_shift, io->length >> channel->block_shift,
		io->flags & BDEV_IO_FUA && io->op == BDEV_WRITE ? NVME_RW_FUA : 0, segments, count,
		io);
}

static __attribute__((noinline)) int queue_copy(struct queue_pair *pair,
						const struct disk_channel *channel,
						struct bdev_io *io, struct dma_segment *segments)
{
	uint16_t first = 0;
	int count = nvme_queue_outstanding(pair->queue) < nvme_queue_depth(pair->queue)
			    ? bounce_get(&pair->bounce, io, &first, segments)
			    : -EAGAIN;

	if (count < 0)
		return count;

	int status = queue_segments(pair, channel, io, segments, count);

	assert(!status); /* PRPs describe any list of whole pages */
	io->hop.counts[BOUNCED] = first + 1;
	pair->bounced++;
	return 0;
}

static ALWAYS_INLINE int queue_transfer(struct queue_pair *pair, const struct disk_channel *channel,
					struct bdev_io *io)
{
	struct dma_segment segments[NVME_MAX_SEGMENTS];
	int count = channel->direct && !peer_buffers_are_lost(io->iov, io->iov_count)
			    ? dma_translate(io->iov, io->iov_count, segments, NVME_MAX_SEGMENTS)
			    : -EFAULT;
	int status = count < 0 ? -EFAULT : queue_segments(pair, channel, io, segments, count);

	return status == -EFAULT ? queue_copy(pair, channel, io, segments) : status;
}

/* The drive has let go of the request's command. */
static ALWAYS_INLINE void end_copy(struct queue_pair *pair, struct bdev_io *io, bool has_succeeded)
{
	if (!io->hop.counts[BOUNCED] || (io->op != BDEV_READ && io->op != BDEV_WRITE))
		return;
	bounce_put(&pair->bounce, io, io->hop.counts[BOUNCED] - 1, has_succeeded);
	io->hop.counts[BOUNCED] = 0;
}

static uint64_t longest_write(struct bdev_channel *channel, const struct bdev_io *io,
			      uint64_t offset)
{
	const struct bdev_limits *limits = &channel->bdev->limits;

	(void)io;
	return MIN(limits->max_transfer,
		   limits->boundary ? limits->boundary - offset % limits->boundary : UINT64_MAX);
}

static void divide_zeroes(struct bdev_channel *channel, struct bdev_io *io)
{
	bdev_divide_at(channel, io, longest_write);
}

static __attribute__((noinline)) int
queue_other(struct queue_pair *pair, const struct disk_channel *channel, struct bdev_io *io)
{
	uint64_t lba = io->offset >> channel->block_shift;
	uint32_t blocks = io->length >> channel->block_shift;
	bool deallocate = io->flags & BDEV_IO_MAY_UNMAP && channel->zeroes_may_deallocate;

	if (io->op == BDEV_FLUSH) {
		io->hop.counts[COVERED] = disk_count_writes(disk_of(channel->channel.bdev));
		return nvme_queue_flush(pair->queue, channel->nsid, io);
	}
	if (io->op == BDEV_UNMAP)
		return nvme_queue_deallocate(pair->queue, channel->nsid, lba, blocks, io);
	io->hop.counts[AS_WRITE] = pair->lacks_zeroes;
	if (pair->lacks_zeroes && io->length > longest_write(io->hop.channel, io, io->offset))
		return -E2BIG;
	if (pair->lacks_zeroes)
		return nvme_queue_write_zero_pages(pair->queue, channel->nsid, lba, blocks,
						   io->length, io);
	return nvme_queue_write_zeroes(pair->queue, channel->nsid, lba, blocks,
				       deallocate ? NVME_RW_DEALLOCATE : 0, io);
}

static COLD void turn_back(struct bdev_io *io, int status)
{
	if (status == -E2BIG)
		bdev_hop_back(io, divide_zeroes);
	else
		bdev_hop_complete(io, status);
}

/*
 * False where the request must wait, for room in the queue or for pages to be copied through. It is
 * flattened since the calls into the driver would cost as much as their work.
 */
static __attribute__((flatten)) bool issue(struct queue_pair *pair, struct bdev_io *io)
{
	const struct disk_channel *channel = channel_of(io);
	int status = likely(io->op == BDEV_READ || io->op == BDEV_WRITE)
			     ? queue_transfer(pair, channel, io)
			     : queue_other(pair, channel, io);

	if (likely(!status))
		defer(&pair->ring);
	else if (status != -EAGAIN)
		turn_back(io, status);
	return status != -EAGAIN;
}

static ALWAYS_INLINE void admit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct queue_pair *pair = container_of(channel, struct disk_channel, channel)->pair;

	io->hop.counts[FAILURES] = io->hop.counts[BOUNCED] = 0;
	if (likely(!pair->stopped && !pair->waiting.first && issue(pair, io)))
		return;
	if (pair->failure)
		bdev_hop_complete(io, pair->failure);
	else
		bdev_io_list_append(&pair->waiting, io);
}

void pair_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	bdev_hop(channel, io, container_of(channel, struct disk_channel, channel)->owner, admit);
}

static void issue_waiting(struct queue_pair *pair)
{
	while (pair->waiting.first && !pair->stopped) {
		struct bdev_io_list before = pair->waiting;

		if (!issue(pair, bdev_io_list_take(&pair->waiting))) {
			pair->waiting = before;
			return;
		}
	}
}

static void end_one_rest(struct queue_pair *pair)
{
	for (struct bdev_io *io; (io = bdev_io_list_take(&pair->resting[0]));)
		bdev_io_list_append(&pair->waiting, io);
	pair->resting[0] = pair->resting[1];
	pair->resting[1] = (struct bdev_io_list){0};
}

static void start_rest(struct queue_pair *pair)
{
	timer_start(&pair->rest, env_ticks() + env_ticks_from_us(RETRY_PAUSE_US));
}

static void rest_is_over(struct timer *timer)
{
	struct queue_pair *pair = container_of(timer, struct queue_pair, rest);

	end_one_rest(pair);
	if (pair->resting[0].first)
		start_rest(pair);
	issue_waiting(pair);
}

/* What has failed a command, such as a namespace that is not ready, takes time to pass. */
static void retry_later(struct queue_pair *pair, struct bdev_io *io)
{
	bool is_timed = pair->resting[0].first;

	bdev_io_list_append(&pair->resting[is_timed], io);
	if (!is_timed)
		start_rest(pair);
}

static COLD void retry_or_fail(struct queue_pair *pair, struct bdev_io *io, uint16_t status)
{
	uint16_t code = status & NVME_STATUS_CODE;

	if (io->op == BDEV_WRITE_ZEROES && !io->hop.counts[AS_WRITE] &&
	    (code == NVME_INVALID_OPCODE || code == NVME_INVALID_FIELD)) {
		if (!pair->lacks_zeroes)
			log_limited(&pair->log_limit, LOG_LEVEL_NOTICE,
				    "NVMe controller %s has refused Write Zeroes, and gets plain "
				    "writes of zeros instead",
				    pair->drive->settings.name);
		pair->lacks_zeroes = true;
		bdev_io_list_append(&pair->waiting, io);
	} else if (request_may_retry(io, status, &pair->drive->options)) {
		pair->retried++;
		if (code == NVME_ABORT_REQUESTED)
			bdev_io_list_append(&pair->waiting, io);
		else
			retry_later(pair, io);
	} else {
		request_fail(io, status, &pair->log_limit);
	}
}

static void expect(struct queue_pair *pair)
{
	if (interrupt_expect(&pair->interrupt))
		nvme_queue_disarm(pair->queue);
}

static unsigned poll_pair(struct poller *poller)
{
	struct queue_pair *pair = container_of(poller, struct queue_pair, poller);
	struct nvme_result results[REAP_BATCH];
	unsigned count = nvme_queue_reap(pair->queue, results, REAP_BATCH);

	if (count)
		interrupt_found_work(&pair->interrupt);
	for (unsigned i = 0; i < count; i++) {
		end_copy(pair, results[i].tag, !results[i].status);
		if (likely(!results[i].status))
			request_succeed(results[i].tag, channel_of(results[i].tag)->writes);
		else
			retry_or_fail(pair, results[i].tag, results[i].status);
	}
	issue_waiting(pair);
	if (!nvme_queue_outstanding(pair->queue)) {
		poller_stop(poller);
		store_once(pair->is_busy, false);
	} else if (count) {
		expect(pair);
	} else if (spin_is_over(&pair->interrupt.spin) && nvme_queue_arm(pair->queue)) {
		interrupt_sleep(&pair->interrupt, nvme_queue_interrupt_fd(pair->queue));
	}
	return count;
}

static void ring(struct deferred *deferred)
{
	struct queue_pair *pair = container_of(deferred, struct queue_pair, ring);

	nvme_queue_ring(pair->queue);
	expect(pair);
	store_once(pair->is_busy, true);
	poller_start(&pair->poller);
}

struct queue_pair *pair_create(const struct drive *drive, struct nvme_queue *queue, unsigned index)
{
	struct queue_pair *pair = zalloc_aligned(sizeof(*pair));

	pair->queue = queue;
	pair->ring.run = ring;
	pair->rest.expired = rest_is_over;
	pair->poller.poll = poll_pair;
	pair->interrupt.poller = &pair->poller;
	pair->drive = drive;
	pair->reactor = reactor_at(index);
	return pair;
}

/* What the control thread asks of queue pairs. */

struct order {
	struct queue_pair *pair;
	int failure;
	unsigned age, outstanding;
	uint16_t cid;
	struct pair_stats stats;
};

static void on_each_pair_wait(struct drive *drive, void (*run)(void *order), struct order *order)
{
	for (unsigned i = 0; i < drive->pair_count; i++) {
		order->pair = drive->pairs[i];
		reactor_call_wait(order->pair->reactor, run, order);
	}
}

static void stop(void *arg)
{
	struct queue_pair *pair = ((struct order *)arg)->pair;

	pair->stopped = true;
	timer_stop(&pair->rest);
	while (pair->resting[0].first)
		end_one_rest(pair);
	defer_cancel(&pair->ring);
	interrupt_stop(&pair->interrupt);
	store_once(pair->is_busy, false);
}

void pairs_stop_wait(struct drive *drive)
{
	on_each_pair_wait(drive, stop, &(struct order){0});
}

static void hold(void *arg)
{
	struct order *order = arg;

	order->pair->stopped = true;
	order->outstanding += nvme_queue_outstanding(order->pair->queue);
}

bool pairs_hold_wait(struct drive *drive)
{
	struct order order = {0};

	on_each_pair_wait(drive, hold, &order);
	return !order.outstanding;
}

static void resume(void *arg)
{
	const struct order *order = arg;
	struct queue_pair *pair = order->pair;
	struct bdev_io_list later = pair->waiting;
	struct bdev_io *io;

	pair->waiting = (struct bdev_io_list){0};
	while ((io = nvme_queue_reclaim(pair->queue))) {
		end_copy(pair, io, false);
		bdev_io_list_append(&pair->waiting, io);
	}
	while ((io = bdev_io_list_take(&later)))
		bdev_io_list_append(&pair->waiting, io);

	pair->failure = order->failure;
	pair->stopped = pair->failure;
	while (pair->failure && (io = bdev_io_list_take(&pair->waiting)))
		bdev_hop_complete(io, pair->failure);
	issue_waiting(pair);
}

void pairs_resume_wait(struct drive *drive, int failure)
{
	on_each_pair_wait(drive, resume, &(struct order){.failure = failure});
}

static void go_on(void *arg)
{
	struct queue_pair *pair = ((struct order *)arg)->pair;

	pair->stopped = pair->failure;
	if (nvme_queue_outstanding(pair->queue))
		defer(&pair->ring);
	issue_waiting(pair);
}

void pairs_go_on_wait(struct drive *drive)
{
	on_each_pair_wait(drive, go_on, &(struct order){0});
}

static void age(void *arg)
{
	struct order *order = arg;

	order->age = nvme_queue_age(order->pair->queue, &order->cid);
}

unsigned pair_age_wait(struct queue_pair *pair, uint16_t *oldest_cid)
{
	struct order order = {.pair = pair};

	if (load_once(pair->is_busy))
		reactor_call_wait(pair->reactor, age, &order);
	*oldest_cid = order.cid;
	return order.age;
}

static void add_stats(void *arg)
{
	struct order *order = arg;
	struct nvme_queue_stats queue = nvme_queue_stats(order->pair->queue);

	order->stats.queue.prp_transfers += queue.prp_transfers;
	order->stats.queue.sgl_transfers += queue.sgl_transfers;
	order->stats.queue.doorbells += queue.doorbells;
	order->stats.queue.duplicates += queue.duplicates;
	order->stats.bounced += order->pair->bounced;
	order->stats.retried += order->pair->retried;
}

struct pair_stats pairs_stats_wait(struct drive *drive)
{
	struct order order = {0};

	on_each_pair_wait(drive, add_stats, &order);
	return order.stats;
}
