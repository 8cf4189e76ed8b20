/*
 * The data path: from a request to a command, and back.
 *
 * Where a drive has fewer queues than there are reactors, a reactor without one sends its requests
 * as messages to one that has, and gets them back the same way. A lane polls only while it has
 * commands outstanding.
 */
#include "drive.h"

#include <inttypes.h>

#define REAP_BATCH 32
#define NEEDS_BOUNCE 1 /* beside the statuses of a request */

/* Lies over a request's `next` and `scratch`: it is never in a list and a message at once. */
struct __attribute__((may_alias)) ticket {
	struct message message;
	struct disk_channel *channel;
	uint32_t failures;
	int status;
};

_Static_assert(offsetof(struct bdev_io, next) + sizeof(struct ticket) ==
		       offsetof(struct bdev_io, scratch) + sizeof(((struct bdev_io *)0)->scratch),
	       "a ticket must cover just those");

static struct ticket *ticket_of(struct bdev_io *io)
{
	return (struct ticket *)((char *)io + offsetof(struct bdev_io, next));
}

static struct bdev_io *io_of(struct message *message)
{
	return container_of(message, struct bdev_io, next);
}

static ALWAYS_INLINE void finish_at_home(struct bdev_io *io, int status)
{
	if (unlikely(status == NEEDS_BOUNCE))
		bdev_bounce(&ticket_of(io)->channel->channel, io);
	else
		bdev_complete(io, status);
}

static void come_home(struct message *message)
{
	finish_at_home(io_of(message), ticket_of(io_of(message))->status);
}

static ALWAYS_INLINE void finish(struct bdev_io *io, int status)
{
	struct ticket *ticket = ticket_of(io);

	if (likely(ticket->channel->local)) {
		finish_at_home(io, status);
		return;
	}
	ticket->status = status;
	ticket->message.deliver = come_home;
	reactor_post(ticket->channel->reactor, &ticket->message);
}

static ALWAYS_INLINE int queue_transfer(struct lane *lane, const struct disk_channel *channel,
					struct bdev_io *io)
{
	struct dma_segment segments[NVME_MAX_SEGMENTS];
	size_t offset = (uintptr_t)io->iov[0].iov_base - (uintptr_t)channel->bounce_area.iov_base;
	int count = -EFAULT;

	if (offset < channel->bounce_area.iov_len) {
		segments[0] = (struct dma_segment){channel->bounce_iova + offset, io->length};
		count = 1;
	} else if (channel->direct) {
		count = dma_translate(io->iov, io->iov_count, segments, NVME_MAX_SEGMENTS);
	}
	if (unlikely(count < 0))
		return -EFAULT;
	return nvme_queue_transfer(
		lane->queue, io->op == BDEV_READ ? NVME_IO_READ : NVME_IO_WRITE, channel->nsid,
		io->offset >> channel->block_shift, io->length >> channel->block_shift,
		io->flags & BDEV_IO_FUA && io->op == BDEV_WRITE ? NVME_RW_FUA : 0, segments, count,
		io);
}

static __attribute__((noinline)) int
queue_other(struct lane *lane, const struct disk_channel *channel, struct bdev_io *io)
{
	uint64_t lba = io->offset >> channel->block_shift;
	uint32_t blocks = io->length >> channel->block_shift;
	bool deallocate = io->flags & BDEV_IO_MAY_UNMAP && channel->zeroes_may_deallocate;

	if (io->op == BDEV_FLUSH)
		return nvme_queue_flush(lane->queue, channel->nsid, io);
	if (io->op == BDEV_UNMAP)
		return nvme_queue_deallocate(lane->queue, channel->nsid, lba, blocks, io);
	return nvme_queue_write_zeroes(lane->queue, channel->nsid, lba, blocks,
				       deallocate ? NVME_RW_DEALLOCATE : 0, io);
}

static void issue(struct lane *lane, struct bdev_io *io)
{
	const struct disk_channel *channel = ticket_of(io)->channel;
	int status = likely(io->op == BDEV_READ || io->op == BDEV_WRITE)
			     ? queue_transfer(lane, channel, io)
			     : queue_other(lane, channel, io);

	if (likely(!status)) {
		defer(&lane->ring);
	} else if (status == -EAGAIN) {
		bdev_io_list_append(&lane->waiting, io);
	} else {
		lane->bounced++;
		finish(io, NEEDS_BOUNCE);
	}
}

static ALWAYS_INLINE void admit(struct lane *lane, struct bdev_io *io)
{
	if (likely(!lane->stopped && !lane->waiting.first))
		issue(lane, io);
	else if (lane->failure)
		finish(io, lane->failure);
	else
		bdev_io_list_append(&lane->waiting, io);
}

static void arrive(struct message *message)
{
	admit(ticket_of(io_of(message))->channel->lane, io_of(message));
}

void lane_submit(struct bdev_channel *bdev_channel, struct bdev_io *io)
{
	struct disk_channel *channel = container_of(bdev_channel, struct disk_channel, channel);
	struct ticket *ticket = ticket_of(io);

	ticket->channel = channel;
	ticket->failures = 0;
	if (likely(channel->local)) {
		admit(channel->lane, io);
		return;
	}
	ticket->message.deliver = arrive;
	reactor_post(channel->lane->reactor, &ticket->message);
}

static void issue_waiting(struct lane *lane)
{
	while (lane->waiting.first &&
	       nvme_queue_outstanding(lane->queue) < nvme_queue_depth(lane->queue))
		issue(lane, bdev_io_list_take(&lane->waiting));
}

static int errno_of(uint16_t status)
{
	switch (status & NVME_STATUS_CODE) {
	case NVME_CAPACITY_EXCEEDED:
		return -ENOSPC;
	case NVME_WRITE_PROTECTED:
	case NVME_WRITE_TO_READ_ONLY_RANGE:
		return -EROFS;
	default:
		return -EIO;
	}
}

static COLD void retry_or_fail(struct lane *lane, struct bdev_io *io, uint16_t status)
{
	static const char *const names[BDEV_OP_COUNT] = {"read", "write", "flush", "unmap",
							 "write zeroes"};
	struct ticket *ticket = ticket_of(io);
	int32_t retries = lane->drive->options.bdev_retry_count;
	/* An abort is our own doing, whatever the drive advises. */
	bool hopeless =
		status & NVME_STATUS_DNR && (status & NVME_STATUS_CODE) != NVME_ABORT_REQUESTED;

	if (!hopeless && (retries < 0 || ticket->failures++ < (uint32_t)retries)) {
		lane->retried++;
		bdev_io_list_append(&lane->waiting, io);
		return;
	}
	log_limited(&lane->log_limit, LOG_LEVEL_ERROR,
		    "bdev %s: %s of %" PRIu64 " bytes at %" PRIu64 " failed: %s (NVMe status %#x)",
		    ticket->channel->channel.bdev->name, names[io->op], io->length, io->offset,
		    nvme_status_text(status), status);
	finish(io, errno_of(status));
}

static void stop_polling(struct lane *lane)
{
	poller_stop(&lane->poller);
	store_once(lane->polling, false);
}

static unsigned poll_lane(struct poller *poller)
{
	struct lane *lane = container_of(poller, struct lane, poller);
	struct nvme_result results[REAP_BATCH];
	unsigned count = nvme_queue_reap(lane->queue, results, REAP_BATCH);

	if (!count)
		return 0;
	for (unsigned i = 0; i < count; i++) {
		if (likely(!results[i].status))
			finish(results[i].tag, 0);
		else
			retry_or_fail(lane, results[i].tag, results[i].status);
	}
	issue_waiting(lane);
	if (!nvme_queue_outstanding(lane->queue))
		stop_polling(lane);
	return count;
}

static void ring(struct deferred *deferred)
{
	struct lane *lane = container_of(deferred, struct lane, ring);

	nvme_queue_ring(lane->queue);
	if (!lane->polling) {
		store_once(lane->polling, true);
		poller_start(&lane->poller);
	}
}

struct lane *lane_create(const struct drive *drive, struct nvme_queue *queue, unsigned index)
{
	struct lane *lane = zalloc_aligned(sizeof(*lane));

	lane->queue = queue;
	lane->ring.run = ring;
	lane->poller.poll = poll_lane;
	lane->drive = drive;
	lane->reactor = reactor_at(index);
	return lane;
}

/* What the control thread asks of lanes. */

struct errand {
	struct lane *lane;
	int failure;
	unsigned age;
	uint16_t cid;
	struct lane_stats stats;
};

static void on_each_lane_wait(struct drive *drive, void (*run)(void *errand), struct errand *errand)
{
	for (unsigned i = 0; i < drive->lane_count; i++) {
		errand->lane = drive->lanes[i];
		reactor_call_wait(errand->lane->reactor, run, errand);
	}
}

static void stop(void *arg)
{
	struct lane *lane = ((struct errand *)arg)->lane;

	lane->stopped = true;
	defer_cancel(&lane->ring);
	stop_polling(lane);
}

void lanes_stop_wait(struct drive *drive)
{
	on_each_lane_wait(drive, stop, &(struct errand){0});
}

static void resume(void *arg)
{
	const struct errand *errand = arg;
	struct lane *lane = errand->lane;
	struct bdev_io_list later = lane->waiting;
	struct bdev_io *io;

	lane->waiting = (struct bdev_io_list){0};
	while ((io = nvme_queue_reclaim(lane->queue)))
		bdev_io_list_append(&lane->waiting, io);
	while ((io = bdev_io_list_take(&later)))
		bdev_io_list_append(&lane->waiting, io);

	lane->failure = errand->failure;
	lane->stopped = lane->failure;
	while (lane->failure && (io = bdev_io_list_take(&lane->waiting)))
		finish(io, lane->failure);
	issue_waiting(lane);
}

void lanes_resume_wait(struct drive *drive, int failure)
{
	on_each_lane_wait(drive, resume, &(struct errand){.failure = failure});
}

static void age(void *arg)
{
	struct errand *errand = arg;

	errand->age = nvme_queue_age(errand->lane->queue, &errand->cid);
}

unsigned lane_age_wait(struct lane *lane, uint16_t *oldest_cid)
{
	struct errand errand = {.lane = lane};

	if (load_once(lane->polling))
		reactor_call_wait(lane->reactor, age, &errand);
	*oldest_cid = errand.cid;
	return errand.age;
}

static void add_stats(void *arg)
{
	struct errand *errand = arg;
	struct nvme_queue_stats queue = nvme_queue_stats(errand->lane->queue);

	errand->stats.queue.prp_transfers += queue.prp_transfers;
	errand->stats.queue.sgl_transfers += queue.sgl_transfers;
	errand->stats.queue.doorbells += queue.doorbells;
	errand->stats.bounced += errand->lane->bounced;
	errand->stats.retried += errand->lane->retried;
}

struct lane_stats lanes_stats_wait(struct drive *drive)
{
	struct errand errand = {0};

	on_each_lane_wait(drive, add_stats, &errand);
	return errand.stats;
}
