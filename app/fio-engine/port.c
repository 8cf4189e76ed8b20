/*
 * A job's requests, on their way from its thread to a reactor and back.
 *
 * A job's thread sleeps and computes as it likes, so it cannot be a reactor. A batch goes over as
 * one message, and comes back as one push onto `returned`. Each side polls for a while before it
 * sleeps, so a busy job makes no system call.
 */
#include "bridge.h"

#include <penstock/bdev.h>
#include <penstock/dma.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/spin.h>
#include <semaphore.h>

#define SPIN_US 200
#define LONGEST_SLEEP_US 1000000

struct slot {
	_Alignas(CACHE_LINE) struct bdev_io io;
	struct iovec iov;
	struct message batch; /* used in the first of one */
	struct slot *next;
	struct port *port;
	struct bdev_desc *desc;
	void *tag;
	int status;
};

struct slot_list {
	struct slot *first, *last;
};

struct port {
	/* Constant while requests are in flight. */
	struct reactor *reactor;
	struct slot *slots;
	struct bdev_desc **descs;
	unsigned depth, desc_count;
	void *buffers;
	size_t buffer_bytes;

	/* The job's. */
	_Alignas(CACHE_LINE) struct slot_list queued, finished;
	unsigned finished_count;
	unsigned in_flight; /* queued, and not taken yet */

	/* The reactor's. */
	_Alignas(CACHE_LINE) struct poller linger;
	struct spin spin;
	struct deferred hand_back;
	struct slot_list completed; /* newest first */

	/* Shared. */
	_Alignas(CACHE_LINE) struct slot *returned; /* newest first */
	bool asleep;
	sem_t wake;
};

static void prepend(struct slot_list *list, struct slot *slot)
{
	slot->next = list->first;
	if (!list->first)
		list->last = slot;
	list->first = slot;
}

static void concatenate(struct slot_list *list, struct slot_list rest)
{
	*(list->first ? &list->last->next : &list->first) = rest.first;
	list->last = rest.last;
}

/* On the reactor. */

static void hand_back(struct deferred *deferred)
{
	struct port *port = container_of(deferred, struct port, hand_back);
	struct slot_list done = port->completed;
	struct slot *older = load_once(port->returned);

	port->completed.first = NULL;
	if (spin_expect(&port->spin))
		poller_start(&port->linger);
	do
		done.last->next = older;
	while (!__atomic_compare_exchange_n(&port->returned, &older, done.first, true,
					    __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
	if (__atomic_load_n(&port->asleep, __ATOMIC_SEQ_CST) &&
	    __atomic_exchange_n(&port->asleep, false, __ATOMIC_SEQ_CST))
		sem_post(&port->wake);
}

static void completed(struct bdev_io *io, int status)
{
	struct slot *slot = container_of(io, struct slot, io);

	slot->status = status;
	prepend(&slot->port->completed, slot);
	defer(&slot->port->hand_back);
}

static unsigned linger(struct poller *poller)
{
	struct port *port = container_of(poller, struct port, linger);

	if (spin_is_over(&port->spin))
		poller_stop(poller);
	return 0;
}

static void submit_batch(struct message *message)
{
	struct slot *slot = container_of(message, struct slot, batch), *next;

	spin_found(&slot->port->spin);
	for (; slot; slot = next) {
		next = slot->next;
		bdev_submit(bdev_channel(slot->desc), &slot->io);
	}
}

/* On the job's thread. */

void port_queue(struct port *port, const struct port_request *request)
{
	static const uint8_t ops[] = {[PORT_READ] = BDEV_READ,
				      [PORT_WRITE] = BDEV_WRITE,
				      [PORT_FLUSH] = BDEV_FLUSH,
				      [PORT_UNMAP] = BDEV_UNMAP};
	struct slot *slot = &port->slots[request->slot];

	slot->io.op = ops[request->op];
	slot->io.flags = request->durable ? BDEV_IO_FUA : 0;
	slot->io.offset = request->offset;
	slot->io.length = request->length;
	slot->io.iov_count = request->buffer != NULL;
	slot->iov = (struct iovec){request->buffer, request->length};
	slot->desc = port->descs[request->bdev];
	slot->tag = request->tag;
	slot->next = NULL;
	concatenate(&port->queued, (struct slot_list){slot, slot});
	port->in_flight++;
}

void port_commit(struct port *port)
{
	if (port->queued.first)
		reactor_post(port->reactor, &port->queued.first->batch);
	port->queued.first = NULL;
}

static unsigned collect(struct port *port)
{
	if (!load_once(port->returned))
		return port->finished_count;

	struct slot *slot = __atomic_exchange_n(&port->returned, NULL, __ATOMIC_ACQUIRE), *older;
	struct slot_list in_order = {0};

	for (; slot; slot = older) {
		older = slot->next;
		prepend(&in_order, slot);
		port->finished_count++;
	}
	concatenate(&port->finished, in_order);
	return port->finished_count;
}

static void sleep_for_requests(struct port *port, uint64_t us)
{
	struct timespec deadline;

	clock_gettime(CLOCK_MONOTONIC, &deadline);

	uint64_t ns = deadline.tv_nsec + MIN(us, LONGEST_SLEEP_US) * 1000;

	deadline = (struct timespec){deadline.tv_sec + ns / 1000000000, ns % 1000000000};
	__atomic_store_n(&port->asleep, true, __ATOMIC_SEQ_CST);
	if (!__atomic_load_n(&port->returned, __ATOMIC_SEQ_CST))
		sem_clockwait(&port->wake, CLOCK_MONOTONIC, &deadline);
	store_once(port->asleep, false);
}

unsigned port_await(struct port *port, unsigned min, uint64_t timeout_us)
{
	uint64_t began = env_ticks();

	while (collect(port) < MIN(min, port->in_flight)) {
		uint64_t waited_us = env_ticks_to_ns(env_ticks() - began) / 1000;

		if (waited_us >= timeout_us)
			break;
		if (waited_us >= SPIN_US)
			sleep_for_requests(port, timeout_us - waited_us);
	}
	return port->finished_count;
}

void *port_take(struct port *port, int *status)
{
	struct slot *slot = port->finished.first;

	port->finished.first = slot->next;
	port->finished_count--;
	port->in_flight--;
	*status = slot->status;
	return slot->tag;
}

static void drain(struct port *port)
{
	port_commit(port);
	port_await(port, port->in_flight, WAIT_FOREVER);
}

/* Setting up and taking down. */

struct port *port_create(unsigned depth)
{
	static unsigned created;
	struct port *port = zalloc_aligned(sizeof(*port));

	port->slots = lazy_map(depth * sizeof(struct slot));
	if (!port->slots) {
		log_error("no memory for iodepth=%u", depth);
		free(port);
		return NULL;
	}
	/* On one core, each side would poll for the other while keeping it from running. */
	reactors_avoid(&(cpu_set_t){0});
	port->depth = depth;
	port->reactor =
		reactor_at(__atomic_fetch_add(&created, 1, __ATOMIC_RELAXED) % reactor_count());
	port->linger.poll = linger;
	port->hand_back.run = hand_back;
	sem_init(&port->wake, 0, 0);
	for (struct slot *slot = port->slots; slot < port->slots + depth; slot++) {
		slot->io.iov = &slot->iov;
		slot->io.done = completed;
		slot->batch.deliver = submit_batch;
		slot->port = port;
	}
	runtime_count_users(1);
	return port;
}

struct opening {
	const char *name;
	bool writes;
	struct bdev_desc *desc;
};

static int open_wait(void *arg)
{
	struct opening *opening = arg;
	struct bdev_open_options options = {
		.access = opening->writes ? BDEV_ACCESS_WRITE : BDEV_ACCESS_READ, .user = "fio"};
	struct error err;
	struct bdev *bdev = bdev_get(opening->name, &err);

	if (bdev && !bdev_open_wait(bdev, &options, &opening->desc, &err)) {
		if (!opening->writes || !bdev_activate_wait(opening->desc, &err))
			return 0;
		bdev_close_wait(opening->desc);
	}
	log_error("filename=%s: %s", opening->name, err.message);
	return err.code;
}

int port_open(struct port *port, const char *name, bool writes)
{
	struct bdev_desc **descs = reallocarray(port->descs, port->desc_count + 1, sizeof(*descs));
	struct opening opening = {.name = name, .writes = writes};

	if (!descs)
		return -ENOMEM;
	port->descs = descs;

	int rc = runtime_call(open_wait, &opening);

	if (rc)
		return rc;
	descs[port->desc_count] = opening.desc;
	return port->desc_count++;
}

static int offer_buffers(void *arg)
{
	const struct port *port = arg;

	dma_offer(port->buffers, port->buffer_bytes);
	return 0;
}

void *port_allocate_buffers(struct port *port, size_t size)
{
	port->buffer_bytes = round_up(size, 4 * KiB);
	port->buffers = env_map(port->buffer_bytes, env_core_node(reactor_core(port->reactor)));
	if (port->buffers)
		runtime_call(offer_buffers, port);
	else
		log_error("no memory for %zu bytes of buffers; lower iodepth or bs", size);
	return port->buffers;
}

static int withdraw_buffers_wait(void *buffers)
{
	dma_withdraw_wait(buffers);
	return 0;
}

void port_free_buffers(struct port *port)
{
	drain(port);
	if (!port->buffers)
		return;
	runtime_call(withdraw_buffers_wait, port->buffers);
	env_unmap(port->buffers, port->buffer_bytes);
	port->buffers = NULL;
}

static void stop_lingering(void *port)
{
	poller_stop(&((struct port *)port)->linger);
}

static int close_wait(void *arg)
{
	struct port *port = arg;

	/* This also waits for the last hand_back() to return. */
	reactor_call_wait(port->reactor, stop_lingering, port);
	while (port->desc_count)
		bdev_close_wait(port->descs[--port->desc_count]);
	return 0;
}

void port_destroy(struct port *port)
{
	port_free_buffers(port);
	runtime_call(close_wait, port);
	runtime_count_users(-1);
	sem_destroy(&port->wake);
	lazy_unmap(port->slots, port->depth * sizeof(struct slot));
	free(port->descs);
	free(port);
}
