/*
 * The data path's second half: from a request to a command on one connection, and back.
 *
 * A connection with commands outstanding is polled while that pays. Otherwise it waits for epoll,
 * which is also how an idle one is seen to close.
 */
#include "remote.h"

#include <penstock/guest_memory.h>
#include <sys/epoll.h>

/* A watch costs whoever delivers a packet, so a connection that stays polled does without. */
#define LONG_STREAK 32

static struct nvme_command *add_other(struct nvme_connection *connection,
				      const struct remote_channel *channel, struct bdev_io *io)
{
	uint64_t lba = io->offset >> channel->block_shift;
	uint32_t blocks = io->length >> channel->block_shift;
	struct nvme_command *command =
		io->op == BDEV_UNMAP && !is_sent_as_flush(io)
			? nvme_connection_add_range(connection,
						    (struct nvme_dataset_range){0, blocks, lba}, io)
			: nvme_connection_add(connection, NULL, 0, 0, io);

	if (is_sent_as_flush(io)) {
		io->hop.counts[COVERED] = disk_count_writes(disk_of(channel->channel.bdev));
		command->opcode = NVME_IO_FLUSH;
	} else if (io->op == BDEV_UNMAP) {
		command->opcode = NVME_IO_DATASET;
		command->cdw11 = NVME_DATASET_DEALLOCATE;
	} else {
		command->opcode = NVME_IO_WRITE_ZEROES;
		command->slba = lba;
		command->cdw12 = blocks - 1;
		if (io->flags & BDEV_IO_MAY_UNMAP && channel->zeroes_may_deallocate)
			command->cdw12 |= NVME_RW_DEALLOCATE;
	}
	return command;
}

static struct nvme_command *add_transfer(struct nvme_connection *connection,
					 const struct remote_channel *channel, struct bdev_io *io)
{
	struct nvme_command *command =
		(io->op == BDEV_READ ? nvme_connection_add : nvme_connection_add_write)(
			connection, io->iov, io->iov_count, io->length, io);

	if (unlikely(!command))
		return NULL;
	command->opcode = io->op == BDEV_READ ? NVME_IO_READ : NVME_IO_WRITE;
	command->slba = io->offset >> channel->block_shift;
	command->cdw12 = (io->length >> channel->block_shift) - 1;
	if (io->flags & BDEV_IO_FUA && io->op == BDEV_WRITE)
		command->cdw12 |= NVME_RW_FUA;
	return command;
}

static void issue(struct path_queue *queue, struct bdev_io *io)
{
	const struct remote_channel *channel = remote_channel_of(io);
	bool is_change = io->op != BDEV_READ && !is_sent_as_flush(io);
	bool is_write = is_change && io->op == BDEV_WRITE;
	struct nvme_command *command = likely(io->op == BDEV_READ || is_write)
					       ? add_transfer(queue->connection, channel, io)
					       : add_other(queue->connection, channel, io);

	if (unlikely(!command)) {
		bdev_hop_complete(io, -EIO);
		return;
	}
	if (is_change && channel->unflushed)
		unflushed_add_unknown(channel->unflushed, queue->index, io);
	command->nsid = channel->nsid;
	store_once(queue->issued, queue->issued + 1);
	store_once(queue->is_busy, true);
	defer(&queue->kick);
}

void path_queue_issue(struct path_queue *queue, struct bdev_io *io)
{
	if (likely(queue->connection && !queue->waiting.first &&
		   nvme_connection_has_room(queue->connection)))
		issue(queue, io);
	else
		bdev_io_list_append(&queue->waiting, io);
}

/* Telling the control thread. */

static void report(struct path_queue *queue)
{
	if (!__atomic_exchange_n(&queue->is_reporting, true, __ATOMIC_SEQ_CST))
		control_post(&queue->report);
}

static void hear_report_wait(struct message *message)
{
	struct path_queue *queue = container_of(message, struct path_queue, report);
	struct nvme_host *host = queue->path->host;

	(void)__atomic_exchange_n(&queue->is_reporting, false, __ATOMIC_SEQ_CST);
	if (load_once(queue->fault))
		nvme_host_fail(host, -ECONNRESET, "%s", load_once(queue->fault));
	if (__atomic_exchange_n(&queue->wants_route, false, __ATOMIC_RELAXED))
		host->news |= NVME_HOST_NAMESPACES;
	condition_broadcast(&queue->path->remote->changed);
}

/* Completions. */

static void ask_for_route(struct path_queue *queue)
{
	store_once(queue->wants_route, true);
	report(queue);
}

static COLD void retry_or_fail(struct path_queue *queue, struct bdev_io *io, uint16_t status)
{
	if (nvme_is_path_error(status) || (status & NVME_STATUS_CODE) == NVME_INVALID_NAMESPACE) {
		route_avoid(remote_channel_of(io)->route, queue);
		ask_for_route(queue);
		store_once(queue->retried, queue->retried + 1);
		route_detour(io, status, &queue->log_limit);
	} else if (!(is_sent_as_flush(io) && flush_has_failed(status)) &&
		   request_may_retry(io, status, &queue->path->remote->options)) {
		store_once(queue->retried, queue->retried + 1);
		route_request(io);
	} else {
		route_fail(io, status, &queue->log_limit);
	}
}

/*
 * The writes that a failed flush has dropped may be any user's. So until all have been told, which
 * the next route follows, it and every other flush wait to be sent again. Returns whether it does.
 */
static __attribute__((noinline)) bool hold_flush(struct path_queue *queue, struct bdev_io *io,
						 uint16_t status)
{
	struct remote_disk *disk = remote_disk_of(io->hop.channel->bdev);

	if (flush_has_failed(status) && disk_unflushed_writes(&disk->disk)) {
		disk_note_failed_flush(disk);
		ask_for_route(queue);
		if (io->hop.counts[FAILURES]++)
			return false;
	} else if (status || load_acquire(disk->told_flushes) == load_once(disk->failed_flushes)) {
		return false;
	}
	bdev_io_list_append(&remote_channel_of(io)->route->waiting, io);
	return true;
}

static void flushed(struct bdev_io *io)
{
	disk_note_flush(io);
	unflushed_cover(remote_channel_of(io)->unflushed, io->submitted_ticks);
	request_end_flush(io);
	bdev_hop_complete(io, 0);
}

/* Sums of what stands in for lost memory would pass for a lost cache, which every user hears of. */
static int check_record(const struct path_queue *queue, const struct bdev_io *io)
{
	struct unflushed *record = remote_channel_of(io)->unflushed;

	if (!record || io->op != BDEV_WRITE || !peer_buffers_have_zeros(io->iov, io->iov_count))
		return 0;
	unflushed_add_unknown(record, queue->index, io);
	return -EIO;
}

/* Where the record has no room, the request goes once more, as a flush. */
static void changed(const struct path_queue *queue, struct bdev_io *io)
{
	const struct remote_channel *channel = remote_channel_of(io);

	request_count_write(io, channel->writes);
	if (likely(!channel->unflushed ||
		   unflushed_add(channel->unflushed, queue->index, io, io->iov))) {
		bdev_hop_complete(io, check_record(queue, io));
		return;
	}
	io->status = MAKES_ROOM;
	io->hop.counts[FAILURES] = 0;
	route_request(io);
}

static void completed(void *queue, void *tag, uint16_t status, uint64_t value)
{
	struct bdev_io *io = tag;

	(void)value;
	if (unlikely(is_sent_as_flush(io)) && hold_flush(queue, io, status))
		return;
	if (unlikely(status))
		retry_or_fail(queue, io, status);
	else if (io->op == BDEV_READ)
		bdev_hop_complete(io, 0);
	else if (unlikely(is_sent_as_flush(io)))
		flushed(io);
	else
		changed(queue, io);
}

static void report_fault(struct path_queue *queue, const char *fault)
{
	store_once(queue->fault, fault);
	report(queue);
}

static void watch_connection(struct path_queue *queue)
{
	queue->streak = 0;
	if (!queue->watch.started &&
	    watch_start(&queue->watch, nvme_connection_fd(queue->connection),
			EPOLLIN | EPOLLOUT | EPOLLET))
		report_fault(queue, "there is no memory to watch a connection");
}

static void park(struct path_queue *queue)
{
	poller_stop(&queue->poller);
	watch_connection(queue);
}

static unsigned poll_queue(struct poller *poller)
{
	struct path_queue *queue = container_of(poller, struct path_queue, poller);
	struct nvme_connection *connection = queue->connection;
	bool has_received = nvme_connection_receive(connection, completed, queue);

	while (unlikely(queue->waiting.first) && nvme_connection_has_room(connection))
		issue(queue, bdev_io_list_take(&queue->waiting));

	bool has_moved = nvme_connection_send(connection) || has_received;

	if (has_moved)
		spin_found(&queue->spin);
	if (has_moved && ++queue->streak == LONG_STREAK)
		watch_stop(&queue->watch);
	if (unlikely(nvme_connection_fault(connection))) {
		poller_stop(poller);
		report_fault(queue, nvme_connection_fault(connection));
	} else if (!nvme_connection_outstanding(connection)) {
		park(queue);
		store_once(queue->is_busy, false);
	} else if (has_moved) {
		spin_expect(&queue->spin);
	} else if (spin_is_over(&queue->spin)) {
		park(queue);
	}
	return has_moved;
}

static void kick(struct deferred *deferred)
{
	struct path_queue *queue = container_of(deferred, struct path_queue, kick);

	if (nvme_connection_send(queue->connection))
		spin_expect(&queue->spin);
	poller_start(&queue->poller);
}

static void became_ready(struct watch *watch, uint32_t events)
{
	(void)events;
	poller_start(&container_of(watch, struct path_queue, watch)->poller);
}

void path_queue_init(struct path_queue *queue, struct path *path, unsigned index)
{
	queue->kick.run = kick;
	queue->poller.poll = poll_queue;
	queue->watch.ready = became_ready;
	queue->report.deliver_wait = hear_report_wait;
	queue->path = path;
	queue->index = index;
}

/* What the control thread asks of queues. */

struct order {
	struct path_queue *queue;
	struct nvme_connection **connections;
	struct bdev_io_list *interrupted;
	unsigned age;
	bool has_strays;
};

static void on_each_queue_wait(struct path *path, void (*run)(void *order), struct order *order)
{
	for (unsigned i = 0; i < path->remote->info.queue_count; i++) {
		order->queue = &path->queues[i];
		reactor_call_wait(reactor_at(i), run, order);
	}
}

static void start(void *arg)
{
	const struct order *order = arg;
	struct path_queue *queue = order->queue;

	queue->connection = order->connections[queue->index];
	store_once(queue->fault, NULL);
	watch_connection(queue);
}

void path_queues_start_wait(struct path *path)
{
	const struct nvme_info *info = &path->remote->info;

	for (unsigned i = 0; path->copies_writes && i < info->queue_count; i++)
		nvme_connection_copy_writes(path->host->queues[i], info->max_transfer);
	on_each_queue_wait(path, start, &(struct order){.connections = path->host->queues});
}

static void stop(void *arg)
{
	struct path_queue *queue = ((struct order *)arg)->queue;

	queue->connection = NULL;
	defer_cancel(&queue->kick);
	poller_stop(&queue->poller);
	watch_stop(&queue->watch);
	store_once(queue->is_busy, false);
}

/* A report is about the association that it was sent in, so none is left for the next. */
void path_queues_stop_wait(struct path *path)
{
	on_each_queue_wait(path, stop, &(struct order){0});
	for (unsigned i = 0; i < path->remote->info.queue_count; i++)
		while (load_once(path->queues[i].is_reporting))
			condition_wait(&path->remote->changed, WAIT_FOREVER);
}

static void empty(void *arg)
{
	const struct order *order = arg;
	struct path_queue *queue = order->queue;
	struct bdev_io *io;

	while ((io = bdev_io_list_take(&order->interrupted[queue->index]))) {
		store_once(queue->retried, queue->retried + 1);
		route_detour(io, NVME_HOST_PATH_ERROR, &queue->log_limit);
	}
	while ((io = bdev_io_list_take(&queue->waiting))) {
		request_end_flush(io);
		route_request(io);
	}
}

void path_queues_empty_wait(struct path *path, struct bdev_io_list *interrupted)
{
	on_each_queue_wait(path, empty, &(struct order){.interrupted = interrupted});
}

bool path_queues_are_busy(const struct path *path)
{
	for (unsigned i = 0; i < path->remote->info.queue_count; i++)
		if (load_once(path->queues[i].is_busy))
			return true;
	return false;
}

static void reroute(void *arg)
{
	struct path_queue *queue = ((struct order *)arg)->queue;
	struct bdev_io_list waiting = queue->waiting;

	queue->waiting = (struct bdev_io_list){0};
	for (struct bdev_io *io; (io = bdev_io_list_take(&waiting));)
		route_request(io);
}

void path_queues_reroute_wait(struct path *path)
{
	on_each_queue_wait(path, reroute, &(struct order){0});
}

static bool is_stray(const struct nvme_command *command, void *path)
{
	return !path_find_namespace(path, command->nsid);
}

static void look_for_strays(void *arg)
{
	struct order *order = arg;

	order->has_strays |=
		nvme_connection_has(order->queue->connection, is_stray, order->queue->path);
}

bool path_queues_have_strays_wait(struct path *path)
{
	struct order order = {0};

	on_each_queue_wait(path, look_for_strays, &order);
	return order.has_strays;
}

static void age(void *arg)
{
	struct order *order = arg;
	unsigned its = nvme_connection_age(order->queue->connection);

	order->age = MAX(order->age, its);
}

unsigned path_queues_age_wait(struct path *path)
{
	struct order order = {0};

	for (unsigned i = 0; i < path->remote->info.queue_count; i++) {
		order.queue = &path->queues[i];
		if (load_once(order.queue->is_busy))
			reactor_call_wait(reactor_at(i), age, &order);
	}
	return order.age;
}
