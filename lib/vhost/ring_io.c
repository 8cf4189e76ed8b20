/* A ring on its reactor: fetching, publishing and interrupting, each once a batch. */
#include "internal.h"

#include <penstock/env.h>

#define RATE_WINDOW_US 10000
#define RESTED_REQUESTS_PER_US 8

static struct vhost_ring *ring_of(struct queue *queue)
{
	return container_of(queue, struct vhost_ring, queue);
}

/* Sets the earliest time of the next interrupt, from the rate over the last window. */
static void space_interrupts(struct vhost_ring *ring)
{
	struct vhost_spacing *spacing = &ring->spacing;
	uint64_t elapsed = reactor_now() - spacing->window_start_ticks;

	if (elapsed >= env_ticks_from_us(RATE_WINDOW_US)) {
		double requests =
			(double)(ring->queue.stats.requests - spacing->window_start_requests);
		double iops = requests * (double)env_ticks_per_second() / (double)elapsed;
		double gap_us = spacing->settings.delay_base_us *
				MAX(iops / spacing->settings.iops_threshold - 1, 0);

		spacing->gap_ticks = env_ticks_from_us((uint64_t)MIN(gap_us, RATE_WINDOW_US));
		spacing->window_start_ticks = reactor_now();
		spacing->window_start_requests = ring->queue.stats.requests;
	}
	spacing->next_ticks = reactor_now() + spacing->gap_ticks;
}

static void interrupt_if_wanted(struct vhost_ring *ring, bool last)
{
	if (unlikely(reactor_now() < ring->spacing.next_ticks)) {
		if (!list_is_linked(&ring->spacing.timer.link))
			timer_start(&ring->spacing.timer, ring->spacing.next_ticks);
		return;
	}
	if (!virtq_wants_interrupt(&ring->virtq, last))
		return;
	peer_event_signal(ring->call_fd);
	queue_count(&ring->queue, interrupts, 1);
	if (ring->spacing.settings.delay_base_us)
		space_interrupts(ring);
}

static void gap_ended(struct timer *timer)
{
	interrupt_if_wanted(container_of(timer, struct vhost_ring, spacing.timer), true);
}

/* While the ring is polled, the barrier that makes a "no" final is left to its next empty poll. */
static inline void publish(struct vhost_ring *ring)
{
	uint32_t count = ring->virtq.unpublished;

	virtq_publish(&ring->virtq);
	interrupt_if_wanted(ring, !queue_is_polled(&ring->queue));
	gate_leave(&ring->queue.gate, count);
}

static void end_batch(struct deferred *deferred)
{
	struct vhost_ring *ring = container_of(deferred, struct vhost_ring, publish);

	queue_answered(&ring->queue);
	publish(ring);
}

void vhost_ring_put_back(struct vhost_ring *ring, const struct virtq_request *request)
{
	virtq_put_back(&ring->virtq, request);
	queue_wake(&ring->queue);
	gate_leave(&ring->queue.gate, 1);
}

static COLD void report_fault(struct vhost_ring *ring)
{
	store_once(ring->fault, ring->virtq.fault);
	log_limited(&ring->device->log_limit, LOG_LEVEL_ERROR, "%s: queue %u has stopped: %s",
		    ring->device->name, ring->queue.index, ring->virtq.fault);
	peer_event_signal(ring->error_fd);
}

static unsigned serve_batch(struct vhost_ring *ring)
{
	struct virtq_request *requests[VIRTQ_BATCH];

	if (unlikely(ring->virtq.unpublished))
		publish(ring);

	unsigned count = virtq_fetch(&ring->virtq, requests, MIN(ring->fetch_limit, VIRTQ_BATCH));

	/* They may be made of zeros and stale descriptors. The records keep any that are real. */
	if (peer_is_lost(ring->peer)) {
		ring->virtq.fault = "memory that the front end shared has gone";
		store_once(ring->fault, ring->virtq.fault); /* the connection logs it */
		return 0;
	}
	if (count) {
		gate_enter(&ring->queue.gate, count);
		ring->serve(ring, requests, count);
	}
	return count;
}

/*
 * Polling the head of a packed ring takes away the line that its driver is filling, over and over.
 * So once we have caught up with a driver that sends several requests at a time, we let it work.
 */
static void rest(struct vhost_ring *ring, unsigned count)
{
	ring->rested_ticks = reactor_now() + env_ticks_from_us(count) / RESTED_REQUESTS_PER_US;
}

static unsigned poll_ring(struct queue *queue)
{
	struct vhost_ring *ring = ring_of(queue);
	unsigned count = reactor_now() < ring->rested_ticks ? 0 : serve_batch(ring);

	if (count > 1 && ring->virtq.caught_up)
		rest(ring, count);
	if (count)
		return count;
	if (ring->virtq.unsignalled)
		interrupt_if_wanted(ring, true);
	if (unlikely(ring->virtq.fault) && !ring->fault)
		report_fault(ring);
	return 0;
}

static void prefetch_poll(struct poller *poller, bool is_next)
{
	const struct vhost_ring *ring = container_of(poller, struct vhost_ring, queue.poller);

	if (reactor_now() < ring->rested_ticks)
		return;
	if (is_next) {
		virtq_prefetch_request(&ring->virtq);
		prefetch_for_read(ring->serve_state);
	} else {
		virtq_prefetch_head(&ring->virtq);
	}
}

static bool enable_kicks(struct queue *queue)
{
	struct vhost_ring *ring = ring_of(queue);

	if (!ring->gets_kicks)
		timer_start(&ring->recheck, reactor_now() + env_ticks_from_us(RECHECK_PERIOD_US));
	return virtq_enable_kicks(&ring->virtq) && ring->fetch_limit;
}

static void recheck(struct timer *timer)
{
	struct queue *queue = &container_of(timer, struct vhost_ring, recheck)->queue;

	if (enable_kicks(queue))
		queue_wake(queue);
}

static void disable_kicks(struct queue *queue)
{
	timer_stop(&ring_of(queue)->recheck);
	virtq_disable_kicks(&ring_of(queue)->virtq);
}

/* A predecessor may have died between a write to the ring and its mark in the log. */
static void log_ring(const struct virtq *virtq)
{
	struct virtq_area_sizes sizes = virtq_area_sizes(virtq->size, virtq->packed);

	guest_memory_written(virtq->memory, virtq->areas.device, sizes.device);
	if (virtq->packed)
		guest_memory_written(virtq->memory, virtq->areas.descriptors, sizes.descriptors);
}

static void attach(struct queue *queue)
{
	struct vhost_ring *ring = ring_of(queue);

	log_ring(&ring->virtq);
	ring->device->ops->attach(ring);
	/* All at once: a stop could not tell the front end which of these were still to do. */
	throttle_source = &queue->source;
	while (ring->virtq.replays_left && serve_batch(ring))
		continue;
	throttle_source = NULL;
}

/* Whoever serves the ring next will expect kicks. */
static void detach(struct queue *queue)
{
	struct vhost_ring *ring = ring_of(queue);

	defer_cancel(&ring->publish);
	timer_stop(&ring->recheck);
	timer_stop(&ring->spacing.timer);
	ring->spacing.next_ticks = 0;
	interrupt_if_wanted(ring, true);
	ring->spacing.next_ticks = 0;
	virtq_enable_kicks(&ring->virtq);
}

static void trim(struct queue *queue)
{
	virtq_trim(&ring_of(queue)->virtq);
}

const struct queue_ops ring_queue_ops = {
	.attach = attach,
	.poll = poll_ring,
	.enable_kicks = enable_kicks,
	.disable_kicks = disable_kicks,
	.detach = detach,
	.trim = trim,
};

void ring_io_init(struct vhost_ring *ring)
{
	ring->fetch_limit = VIRTQ_BATCH;
	ring->serve = ring->device->ops->serve;
	ring->queue.source.awaits_space = true;
	ring->queue.poller.prefetch = prefetch_poll;
	ring->publish.run = end_batch;
	ring->spacing.timer.expired = gap_ended;
	ring->recheck.expired = recheck;
	ring->call_fd = ring->error_fd = -1;
}
