/*
 * The data path. Data is copied once, between a request's buffers and the link's memory, so the
 * device never holds a guest's page and a request can be taken back from it at any moment.
 *
 * A request is in one place: waiting, deferred for a retry, or in a slot. It leaves its slot before
 * it completes, and only what is still in a slot is sent again, so nothing completes twice.
 */
#include "initiator.h"

#include <penstock/bdev_hop.h>
#include <penstock/env.h>
#include <penstock/guest_memory.h>
#include <penstock/interrupt.h>
#include <string.h>
#include <sys/eventfd.h>

#define MAX_SLOTS 512
#define HEADER_BYTES (INITIATOR_REQUEST_BYTES + INITIATOR_RESPONSE_BYTES)
#define COMMAND_TAG 0 /* kept apart, so that a command never waits behind requests */
#define BATCH 32
#define RETRY_US 10000
#define MAX_RETRIES 1000
#define MAX_REPLAYS 64 /* a request that kills the back end must fail in the end */

struct slot {
	struct bdev_io *io;
	bool is_flushing;     /* the change is made, and a flush of our own follows it */
	uint64_t flush_ticks; /* when that began, or `io` did if it is a flush */
	struct list
		link; /* in `busy`, oldest first, or in `free`, where the last in is first out */
};

struct initiator_queue {
	struct reactor *reactor; /* the one field that other reactors read */

	_Alignas(CACHE_LINE) const struct initiator_dialect *dialect;
	struct virtio_ring *ring; /* NULL while halted */
	char *headers, *buffers;
	uint64_t to_device; /* added to one of our addresses, it gives the device's */
	bool open, failing, broken, calls_wanted;
	struct list free, busy;
	struct bdev_io_list waiting, retrying;
	struct initiator_command *command;
	struct poller poller;
	struct deferred publish;
	struct interrupt call;
	struct timer retry, deadline;
	int news_fd;
	struct slot slots[MAX_SLOTS];
};

enum { RETRIES, REPLAYS }; /* a request's hop.counts */

static struct initiator_disk *disk_of(const struct bdev_io *io)
{
	return initiator_disk_of(io->hop.channel->bdev);
}

static const struct bdev_io own_flush = {.op = BDEV_FLUSH};

static bool changes_data(const struct bdev_io *io)
{
	return io->op != BDEV_READ && io->op != BDEV_FLUSH;
}

/* NULL unless the request changes a disk that has a cache. */
static struct unflushed *record_of(const struct bdev_io *io)
{
	return changes_data(io) ? io->hop.channel->bdev->unflushed : NULL;
}

/* To the device. */

static struct exchange exchange_at(const struct initiator_queue *queue, size_t tag)
{
	return (struct exchange){queue->headers + tag * HEADER_BYTES,
				 queue->buffers + tag * INITIATOR_BUFFER_BYTES, 0,
				 queue->ring->index * MAX_SLOTS + tag};
}

/* Right after the header, so that for virtio-blk the two share a cache line. */
static char *response_of(const struct initiator_queue *queue, const struct exchange *exchange)
{
	return (char *)exchange->request + queue->dialect->request_bytes;
}

static struct virtio_buffer describe(const struct initiator_queue *queue, const void *start,
				     uint32_t length, bool device_writes)
{
	return (struct virtio_buffer){(uintptr_t)start + queue->to_device, length, device_writes};
}

static void offer(struct initiator_queue *queue, unsigned tag, const struct exchange *exchange,
		  bool reads)
{
	const struct initiator_dialect *dialect = queue->dialect;
	char *response = response_of(queue, exchange);
	struct virtio_buffer chain[VIRTIO_CHAIN_MAX];
	struct virtio_buffer data = describe(queue, exchange->data, exchange->data_bytes, reads);
	bool data_is_last = reads && dialect->response_before_data;
	unsigned count = 0;

	/* A response that the device never writes must not pass for success. */
	memset(response, 0xff, dialect->response_bytes);
	/* Some devices leave a read's buffer alone, and it may hold another guest's data. */
	if (reads)
		memset(exchange->data, 0, exchange->data_bytes);

	chain[count++] = describe(queue, exchange->request, dialect->request_bytes, false);
	if (data.length && !data_is_last)
		chain[count++] = data;
	chain[count++] = describe(queue, response, dialect->response_bytes, true);
	if (data.length && data_is_last)
		chain[count++] = data;
	virtio_ring_add(queue->ring, tag, chain, count);
	defer(&queue->publish);
}

static void issue(struct initiator_queue *queue, struct bdev_io *io)
{
	const struct initiator_disk *disk = disk_of(io);

	/* Another disk may have taken its place. */
	if (unlikely(load_once(disk->gone))) {
		bdev_hop_complete(io, -ENODEV);
		return;
	}

	struct slot *slot = container_of(queue->free.next, struct slot, link);
	unsigned tag = slot - queue->slots;
	struct exchange exchange = exchange_at(queue, tag);

	if (io->op == BDEV_WRITE &&
	    peer_buffers_gather(io->iov, io->iov_count, 0, exchange.data, io->length)) {
		bdev_hop_complete(io, -EIO);
		return;
	}
	list_remove(&slot->link);
	list_append(&queue->busy, &slot->link);
	slot->io = io;
	if (io->op == BDEV_READ || io->op == BDEV_WRITE)
		exchange.data_bytes = io->length;
	else if (io->op == BDEV_FLUSH)
		slot->flush_ticks = env_ticks();
	if (record_of(io))
		unflushed_add_unknown(record_of(io), reactor_index(), io);
	queue->dialect->encode(disk, io, &exchange);
	offer(queue, tag, &exchange, io->op == BDEV_READ);
}

static void flush_in_slot(struct initiator_queue *queue, unsigned tag)
{
	struct slot *slot = &queue->slots[tag];
	struct exchange exchange = exchange_at(queue, tag);

	slot->is_flushing = true;
	slot->flush_ticks = env_ticks();
	queue->dialect->encode(disk_of(slot->io), &own_flush, &exchange);
	offer(queue, tag, &exchange, false);
}

static bool has_room(const struct initiator_queue *queue)
{
	return queue->open && !list_is_empty(&queue->free);
}

static void issue_waiting(struct initiator_queue *queue)
{
	while (queue->waiting.first && has_room(queue))
		issue(queue, bdev_io_list_take(&queue->waiting));
}

static struct initiator_queue *queue_of(const struct bdev_channel *channel)
{
	return container_of(channel, struct initiator_channel, base)->queue;
}

/* The flush after a disk's last writer would hold up a guest's reset, and any request a stop. */
static bool outlasts_outage(const struct bdev_io *io)
{
	const struct initiator_disk *disk = disk_of(io);

	return !load_once(disk->is_deserted) &&
	       (io->op != BDEV_FLUSH || !load_once(disk->is_parting));
}

static void admit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct initiator_queue *queue = queue_of(channel);

	io->hop.counts[RETRIES] = io->hop.counts[REPLAYS] = 0;
	if (likely(has_room(queue) && !queue->waiting.first))
		issue(queue, io);
	else if (!queue->open && !outlasts_outage(io))
		bdev_hop_complete(io, -ENOTCONN);
	else if (queue->failing)
		bdev_hop_complete(io, -EIO);
	else
		bdev_io_list_append(&queue->waiting, io);
}

void initiator_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	bdev_hop(channel, io, queue_of(channel)->reactor, admit);
}

/* From the device. */

static void retry_later(struct initiator_queue *queue, struct bdev_io *io)
{
	if (!queue->retrying.first)
		timer_start(&queue->retry, reactor_now() + env_ticks_from_us(RETRY_US));
	bdev_io_list_append(&queue->retrying, io);
}

static void move_all(struct bdev_io_list *from, struct bdev_io_list *to)
{
	for (struct bdev_io *io; (io = bdev_io_list_take(from));)
		bdev_io_list_append(to, io);
}

static void retry_now(struct timer *timer)
{
	struct initiator_queue *queue = container_of(timer, struct initiator_queue, retry);

	move_all(&queue->retrying, &queue->waiting);
	issue_waiting(queue);
}

static struct bdev_io *vacate(struct initiator_queue *queue, struct slot *slot)
{
	list_remove(&slot->link);
	list_insert_after(&queue->free, &slot->link);
	if (unlikely(slot->is_flushing))
		unflushed_made_room(record_of(slot->io), reactor_index());
	slot->is_flushing = false;
	return slot->io;
}

/*
 * A device may report a failed write-back only once, so every user must hear of what we were told.
 * The control thread tells them, and their flushes are put off until it has. That includes one try
 * of the flush that failed, so that its sender hears of the loss once, as the others do.
 */
static int flush_returned(const struct initiator_queue *queue, const struct slot *slot, int status)
{
	struct initiator_disk *disk = disk_of(slot->io);

	if (status == -EAGAIN)
		return status;
	if (status) {
		store_once(disk->owes_flush_error, true);
		eventfd_write(queue->news_fd, 1);
	} else if (!load_acquire(disk->owes_flush_error)) {
		unflushed_cover(disk->bdev.unflushed, slot->flush_ticks);
	}
	if (slot->is_flushing)
		return 0;
	if (status)
		return slot->io->hop.counts[RETRIES] ? status : -EAGAIN;
	return load_acquire(disk->owes_flush_error) ? -EAGAIN : 0;
}

static void request_returned(struct initiator_queue *queue, unsigned tag)
{
	struct slot *slot = &queue->slots[tag];
	struct bdev_io *io = slot->io;
	struct initiator_disk *disk = disk_of(io);
	struct unflushed *record = record_of(io);
	struct exchange exchange = exchange_at(queue, tag);
	_Alignas(uint64_t) char response[INITIATOR_RESPONSE_BYTES];

	memcpy(response, response_of(queue, &exchange), queue->dialect->response_bytes);

	int status = queue->dialect->decode(disk, slot->is_flushing ? &own_flush : io, response);

	if (unlikely(slot->is_flushing || io->op == BDEV_FLUSH)) {
		status = flush_returned(queue, slot, status);
	} else if (record && !status &&
		   !unflushed_add(record, reactor_index(), io,
				  &(struct iovec){exchange.data, io->length})) {
		flush_in_slot(queue, tag);
		return;
	}
	if (record && unlikely(status))
		unflushed_add_unknown(record, reactor_index(), io);
	vacate(queue, slot);
	if (likely(!status) && io->op == BDEV_READ)
		iov_scatter(io->iov, io->iov_count, 0, exchange.data, io->length);
	if (likely(status != -EAGAIN))
		bdev_hop_complete(io, status);
	else if (++io->hop.counts[RETRIES] < MAX_RETRIES)
		retry_later(queue, io);
	else
		bdev_hop_complete(io, -EIO);
}

static void command_returned(struct initiator_queue *queue)
{
	struct initiator_command *command = queue->command;
	struct exchange exchange = exchange_at(queue, COMMAND_TAG);

	if (!command)
		return;
	memcpy(command->response, response_of(queue, &exchange), queue->dialect->response_bytes);
	memcpy(command->data, exchange.data, command->data_bytes);
	queue->command = NULL;
	store_release(command->done, true);
	eventfd_write(queue->news_fd, 1);
}

static unsigned reap(struct initiator_queue *queue)
{
	for (unsigned count = 0; count < BATCH; count++) {
		int tag = queue->broken ? -EAGAIN : virtio_ring_take(queue->ring);

		if (unlikely(tag == -EPROTO)) {
			store_once(queue->broken, true);
			queue->open = false;
			eventfd_write(queue->news_fd, 1);
		}
		if (tag < 0)
			return count;
		if (unlikely(tag == COMMAND_TAG))
			command_returned(queue);
		else
			request_returned(queue, tag);
	}
	return BATCH;
}

/* Polling, and sleeping. */

static void want_calls(struct initiator_queue *queue, bool wanted)
{
	if (queue->calls_wanted != wanted)
		virtio_ring_want_calls(queue->ring, wanted);
	queue->calls_wanted = wanted;
}

static void expect(struct initiator_queue *queue)
{
	if (interrupt_expect(&queue->call))
		want_calls(queue, false);
}

/* Going to sleep takes two rounds: one to ask for calls, and one for a last look. */
static unsigned poll_ring(struct poller *poller)
{
	struct initiator_queue *queue = container_of(poller, struct initiator_queue, poller);
	unsigned count = reap(queue);

	if (count) {
		interrupt_found_work(&queue->call);
		issue_waiting(queue);
	}
	if (!queue->ring->outstanding || queue->broken)
		poller_stop(poller);
	else if (count)
		expect(queue);
	else if (!spin_is_over(&queue->call.spin))
		return 0;
	else if (queue->calls_wanted)
		interrupt_sleep(&queue->call, queue->ring->call_fd);
	else
		want_calls(queue, true);
	return count;
}

static void publish(struct deferred *deferred)
{
	struct initiator_queue *queue = container_of(deferred, struct initiator_queue, publish);

	expect(queue);
	virtio_ring_publish(queue->ring);
	poller_start(&queue->poller);
}

/* What fibers ask for. Each is carried out on the queue's reactor. */

struct order {
	struct initiator_queue *queue;
	struct virtio_link *link;
	struct virtio_ring *ring;
	char *headers, *buffers;
	struct initiator_command *command;
	uint64_t deadline_ticks;
	bool had_changes;
};

static size_t slot_count(unsigned ring_size)
{
	return MIN(ring_size / VIRTIO_CHAIN_MAX, MAX_SLOTS);
}

size_t initiator_queue_bytes(unsigned ring_size)
{
	return virtio_ring_bytes(ring_size) +
	       virtio_allocation_bytes(slot_count(ring_size) * HEADER_BYTES) +
	       slot_count(ring_size) * INITIATOR_BUFFER_BYTES;
}

static void bind_ring(void *arg)
{
	const struct order *order = arg;
	struct initiator_queue *queue = order->queue;

	queue->ring = order->ring;
	queue->headers = order->headers;
	queue->buffers = order->buffers;
	queue->to_device = order->link->memory_address - (uintptr_t)order->link->memory;
	queue->calls_wanted = false;
	list_init(&queue->free);
	for (size_t tag = COMMAND_TAG + 1; tag < slot_count(queue->ring->size); tag++)
		list_append(&queue->free, &queue->slots[tag].link);
}

void initiator_queue_bind_wait(struct initiator_queue *queue, struct virtio_link *link,
			       unsigned ring_size)
{
	struct order order = {.queue = queue, .link = link};

	order.ring = virtio_link_add_ring(link, ring_size);
	order.headers = virtio_link_allocate(link, slot_count(ring_size) * HEADER_BYTES);
	order.buffers = virtio_link_allocate(link, slot_count(ring_size) * INITIATOR_BUFFER_BYTES);
	reactor_call_wait(queue->reactor, bind_ring, &order);
}

static void set_command(void *arg)
{
	const struct order *order = arg;
	struct initiator_queue *queue = order->queue;
	struct exchange exchange = exchange_at(queue, COMMAND_TAG);

	queue->command = order->command;
	if (!queue->command)
		return;
	memcpy(exchange.request, queue->command->request, queue->dialect->request_bytes);
	exchange.data_bytes = queue->command->data_bytes;
	offer(queue, COMMAND_TAG, &exchange, true);
}

void initiator_queue_command_wait(struct initiator_queue *queue, struct initiator_command *command)
{
	reactor_call_wait(queue->reactor, set_command,
			  &(struct order){.queue = queue, .command = command});
}

static void open_queue(void *arg)
{
	struct initiator_queue *queue = arg;

	timer_stop(&queue->deadline);
	queue->failing = false;
	queue->open = !queue->broken;
	issue_waiting(queue);
}

void initiator_queue_open_wait(struct initiator_queue *queue)
{
	reactor_call_wait(queue->reactor, open_queue, queue);
}

bool initiator_queue_is_broken(const struct initiator_queue *queue)
{
	return load_once(queue->broken);
}

static void give_up(struct timer *timer)
{
	struct initiator_queue *queue = container_of(timer, struct initiator_queue, deadline);

	queue->failing = true;
	for (struct bdev_io *io; (io = bdev_io_list_take(&queue->waiting));)
		bdev_hop_complete(io, -EIO);
}

/* Puts what the device had before what waits. Returns whether any of it changes data. */
static bool take_back(struct initiator_queue *queue)
{
	struct bdev_io_list all = {0};
	bool had_changes = false;

	for (struct slot *slot; (slot = list_first(&queue->busy, struct slot, link));) {
		struct bdev_io *io = vacate(queue, slot);

		had_changes |= changes_data(io);
		if (record_of(io))
			unflushed_add_unknown(record_of(io), reactor_index(), io);
		if (++io->hop.counts[REPLAYS] < MAX_REPLAYS)
			bdev_io_list_append(&all, io);
		else
			bdev_hop_complete(io, -EIO);
	}
	move_all(&queue->retrying, &all);
	move_all(&queue->waiting, &all);
	for (struct bdev_io *io; (io = bdev_io_list_take(&all));) {
		if (outlasts_outage(io))
			bdev_io_list_append(&queue->waiting, io);
		else
			bdev_hop_complete(io, -ENOTCONN);
	}
	return had_changes;
}

static void halt(void *arg)
{
	struct order *order = arg;
	struct initiator_queue *queue = order->queue;

	queue->open = false;
	while (queue->ring && reap(queue))
		;
	order->had_changes = take_back(queue);
	queue->ring = NULL;
	store_once(queue->broken, false);
	interrupt_stop(&queue->call);
	defer_cancel(&queue->publish);
	timer_stop(&queue->retry);
	timer_start(&queue->deadline, order->deadline_ticks);
}

bool initiator_queue_halt_wait(struct initiator_queue *queue, uint64_t deadline_ticks)
{
	struct order order = {.queue = queue, .deadline_ticks = deadline_ticks};

	reactor_call_wait(queue->reactor, halt, &order);
	return order.had_changes;
}

struct initiator_queue *initiator_queue_create(struct reactor *reactor,
					       const struct initiator_dialect *dialect, int news_fd)
{
	struct initiator_queue *queue = zalloc_aligned(sizeof(*queue));

	queue->reactor = reactor;
	queue->dialect = dialect;
	queue->news_fd = news_fd;
	queue->poller.poll = poll_ring;
	queue->publish.run = publish;
	queue->call.poller = &queue->poller;
	queue->retry.expired = retry_now;
	queue->deadline.expired = give_up;
	list_init(&queue->busy);
	return queue;
}

static void stop_deadline(void *queue)
{
	timer_stop(&((struct initiator_queue *)queue)->deadline);
}

void initiator_queue_destroy_wait(struct initiator_queue *queue)
{
	reactor_call_wait(queue->reactor, stop_deadline, queue);
	assert(!queue->ring && !queue->waiting.first);
	free(queue);
}
