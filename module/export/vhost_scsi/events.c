/*
 * The event queue (virtio 1.2, 5.6.6.3). A buffer is fetched only when there is news for it, and
 * news waits for a buffer, so none is ever dropped.
 */
#include "controller.h"

static void set_fetch_limit(struct vhost_ring *ring)
{
	const struct scsi_controller *controller = controller_of(ring->device);

	ring->fetch_limit = ring->virtq.replays_left;
	for (unsigned i = 0; i < MAX_TARGETS; i++)
		ring->fetch_limit += __builtin_popcount(load_once(controller->news[i]));
}

/* The LUN is a plain 0: Linux does not expect flat addressing here. */
static struct virtio_scsi_event describe(unsigned number, enum target_news news)
{
	struct virtio_scsi_event event = {
		VIRTIO_SCSI_T_TRANSPORT_RESET, {1, number}, VIRTIO_SCSI_EVT_RESET_RESCAN};

	if (news == NEWS_REMOVED) {
		event.reason = VIRTIO_SCSI_EVT_RESET_REMOVED;
	} else if (news == NEWS_RESIZED) {
		event.event = VIRTIO_SCSI_T_PARAM_CHANGE;
		event.reason = __builtin_bswap16(SCSI_SENSE_CAPACITY_CHANGED & 0xffff);
	}
	return event;
}

static bool is_wanted(const struct vhost_ring *ring, enum target_news news)
{
	return ring->features &
	       BIT(news == NEWS_RESIZED ? VIRTIO_SCSI_F_CHANGE : VIRTIO_SCSI_F_HOTPLUG);
}

/* A buffer with no news is one that a predecessor fetched, and it may have taken some with it. */
static struct virtio_scsi_event take_event(const struct vhost_ring *ring, bool replayed)
{
	struct scsi_controller *controller = controller_of(ring->device);

	for (unsigned i = 0; i < MAX_TARGETS; i++) {
		uint8_t all = load_once(controller->news[i]);

		while (all) {
			uint8_t first = all & -all;

			if (!__atomic_compare_exchange_n(&controller->news[i], &all, all ^ first,
							 false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
				continue;
			if (is_wanted(ring, first))
				return describe(i, first);
			all ^= first;
		}
	}
	return (struct virtio_scsi_event){.event = replayed ? VIRTIO_SCSI_T_EVENTS_MISSED
							    : VIRTIO_SCSI_T_NO_EVENT};
}

static void serve_events(struct vhost_ring *ring, struct virtq_request **requests, unsigned count)
{
	/* Replays come before the ring is first polled. */
	bool replayed = !queue_is_polled(&ring->queue);

	for (unsigned i = 0; i < count; i++) {
		struct virtio_scsi_event event = {0};

		if (requests[i]->writable_bytes >= sizeof(event))
			event = take_event(ring, replayed);
		vhost_ring_complete(ring, requests[i],
				    chain_reply(requests[i], &event, sizeof(event)));
	}
	set_fetch_limit(ring);
}

void events_attach(struct vhost_ring *ring)
{
	ring->serve = serve_events;
	set_fetch_limit(ring);
}

static void wake(void *arg)
{
	struct vhost_ring *ring = arg;

	set_fetch_limit(ring);
	queue_wake(&ring->queue);
}

/* A front end that connects later scans for itself. */
void announce_wait(struct scsi_controller *controller, unsigned number, enum target_news news)
{
	struct vhost_ring *ring = vhost_device_ring(&controller->device, EVENT_RING);

	if (!ring)
		store_release(controller->news[number], 0);
	else if (news == NEWS_REMOVED) /* which makes older news pointless */
		store_release(controller->news[number], news);
	else
		__atomic_fetch_or(&controller->news[number], news, __ATOMIC_RELEASE);
	if (ring)
		queue_call_wait(&ring->queue, wake, ring);
}
