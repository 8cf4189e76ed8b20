/*
 * A ring's life on the control thread. Every change has one shape: halt the ring, change what the
 * front end has said, and let ring_run_wait() take it as far as that now allows.
 */
#include "internal.h"

#include <linux/virtio_config.h>
#include <linux/virtio_ring.h>
#include <penstock/env.h>
#include <string.h>

struct vhost_ring *ring_get(struct vhost_connection *connection, uint32_t index, struct error *err)
{
	struct vhost_device *device = connection->device;

	if (index >= VHOST_MAX_RINGS) {
		error_set(err, -EINVAL, "there is no queue %u; %d is the last", index,
			  VHOST_MAX_RINGS - 1);
		return NULL;
	}
	if (!connection->rings[index]) {
		struct vhost_ring *ring = zalloc_aligned(device->ops->ring_size);

		ring->device = device;
		ring->peer = &connection->peer;
		queue_init(&ring->queue, &device->group, index, &ring_queue_ops);
		ring_io_init(ring);
		connection->rings[index] = ring;
		connection->ring_count = MAX(connection->ring_count, index + 1);
	}
	return connection->rings[index];
}

struct vhost_ring *vhost_device_ring(const struct vhost_device *device, unsigned index)
{
	return device->connection && index < VHOST_MAX_RINGS ? device->connection->rings[index]
							     : NULL;
}

void ring_halt_wait(struct vhost_ring *ring)
{
	if (ring->running)
		queue_pause_wait(&ring->queue);
	ring->running = false;
}

static int find_areas(const struct vhost_ring *ring, uint32_t size, bool packed,
		      struct virtq_areas *areas, struct error *err)
{
	const struct guest_memory *memory = &ring->device->connection->memory;
	struct virtq_area_sizes sizes = virtq_area_sizes(size, packed);

	*areas = (struct virtq_areas){
		guest_memory_from_user(memory, ring->descriptors_address, sizes.descriptors),
		guest_memory_from_user(memory, ring->driver_address, sizes.driver),
		guest_memory_from_user(memory, ring->device_address, sizes.device),
	};
	if (!areas->descriptors || !areas->driver || !areas->device)
		return error_set(err, -EFAULT, "the ring is outside the guest's memory");
	return 0;
}

static void *find_records(const struct vhost_ring *ring, uint32_t size)
{
	const struct vhost_connection *connection = ring->device->connection;

	if (!connection->inflight)
		return NULL;
	if (ring->queue.index < connection->inflight_ring_count &&
	    size <= connection->inflight_ring_size)
		return connection->inflight->data +
		       ring->queue.index * virtq_records_size(connection->inflight_ring_size);
	log_limited(
		&ring->device->log_limit, LOG_LEVEL_WARNING,
		"%s: the in-flight area has no room for queue %u, which would not survive a crash",
		ring->device->name, ring->queue.index);
	return NULL;
}

static int start_device_wait(struct vhost_connection *connection, struct error *err)
{
	struct vhost_device *device = connection->device;

	if (connection->device_started)
		return 0;
	/* Until the connection's own retry, so that it is waited for once and not for each ring. */
	if (connection->start_failed)
		return -EAGAIN;

	int rc = device->ops->start_wait(device, err);

	connection->device_started = !rc;
	connection->start_failed = rc;
	if (!rc) {
		free(device->last_error);
		device->last_error = NULL;
	}
	return rc;
}

static int open_wait(struct vhost_ring *ring, struct error *err)
{
	struct vhost_connection *connection = ring->device->connection;
	struct virtq_options options = {
		.size = ring->size,
		.packed = connection->features & BIT(VIRTIO_F_RING_PACKED),
		.event_idx = connection->features & BIT(VIRTIO_RING_F_EVENT_IDX),
		.base = ring->base,
		.request_size = ring->device->ops->request_size,
		.memory = &connection->memory,
		.records = find_records(ring, ring->size),
	};
	struct virtq_areas areas;
	int rc = find_areas(ring, options.size, options.packed, &areas, err);

	connection->sharing_unchecked = true;
	if (!rc)
		rc = start_device_wait(connection, err);
	if (!rc)
		rc = virtq_start(&ring->virtq, &options, areas, err);
	if (rc)
		return rc;
	ring->open = true;
	ring->device->group.memory_node = env_memory_node(areas.device);
	/* A predecessor may have died between a publication and its interrupt. */
	peer_event_signal(ring->call_fd);
	return 0;
}

static int remap(struct vhost_ring *ring, struct error *err)
{
	struct virtq_areas areas;
	int rc = find_areas(ring, ring->virtq.size, ring->virtq.packed, &areas, err);

	return rc ? rc : virtq_remap(&ring->virtq, areas, err);
}

static void resume_wait(struct vhost_ring *ring)
{
	ring->features = ring->device->connection->features;
	ring->spacing.settings = ring->device->coalescing;
	ring->running = true;
	queue_resume_wait(&ring->queue);
}

void ring_run_wait(struct vhost_ring *ring)
{
	struct vhost_connection *connection = ring->device->connection;
	struct error err = {0};

	if (!ring->started || ring->running || ring->device->ref.going || peer_is_lost(ring->peer))
		return;

	bool was_open = ring->open;
	int rc = was_open ? remap(ring, &err) : open_wait(ring, &err);
	const char *earlier = ring->fault ? ring->device->last_error : NULL;

	store_once(ring->fault, rc ? "it cannot run as the front end has set it up" : NULL);
	if (rc) {
		/* Front ends remove a region before they add its replacement: that is no news. */
		if (err.code && !(was_open && rc == -EFAULT)) {
			error_prefix(&err, "queue %u cannot run", ring->queue.index);
			if (!earlier || strcmp(earlier, err.message) != 0)
				device_report(ring->device, &err);
		}
		return;
	}
	if (!ring->enabled && connection->features & BIT(VHOST_F_PROTOCOL_FEATURES))
		return;
	resume_wait(ring);
	announce_stale_config(connection);
}

bool ring_shares_records(const struct vhost_ring *ring)
{
	return (uintptr_t)ring->virtq.records - (uintptr_t)ring->virtq.mapping >=
	       ring->virtq.mapping_size;
}

int ring_inherit_wait(struct vhost_ring *ring, struct virtq_options options, struct error *err)
{
	struct virtq_areas areas;

	options.request_size = ring->device->ops->request_size;
	options.memory = &ring->device->connection->memory;
	if (find_areas(ring, options.size, options.packed, &areas, err) ||
	    virtq_prepare(&ring->virtq, &options, areas, err))
		return err->code;
	virtq_warm(&ring->virtq, find_records(ring, options.size));
	ring->open = true;
	ring->device->group.memory_node = env_memory_node(areas.device);
	resume_wait(ring);
	return 0;
}

/* After a failure it is opened afresh, like any that has not run, and the fault is reported then.
 */
void ring_join_wait(struct vhost_ring *ring)
{
	if (!virtq_join(&ring->virtq, find_records(ring, ring->virtq.size), ring->base, NULL))
		return;
	ring_halt_wait(ring);
	ring_close(ring);
}

/* Leaves the virtq open, so that its records can be retired. */
void ring_stop_wait(struct vhost_ring *ring)
{
	struct vhost_connection *connection = ring->device->connection;

	ring_halt_wait(ring);
	ring->started = false;
	store_once(ring->fault, NULL);
	close_fd(&ring->queue.kick_fd);
	if (ring->virtq.has_put_back && !peer_is_lost(ring->peer) && !remap(ring, NULL))
		virtq_rewind(&ring->virtq);
	if (ring->open)
		ring->base = virtq_base(&ring->virtq);

	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++)
		if (connection->rings[i] && connection->rings[i]->started)
			return;
	if (connection->device_started)
		ring->device->ops->stop_wait(ring->device);
	connection->device_started = connection->start_failed = false;
}

void ring_close(struct vhost_ring *ring)
{
	if (ring->open)
		virtq_stop(&ring->virtq);
	ring->open = false;
}

void ring_destroy_wait(struct vhost_ring *ring)
{
	ring_stop_wait(ring);
	ring_close(ring);
	ring->device->connection->rings[ring->queue.index] = NULL;
	queue_destroy_wait(&ring->queue);
	close_fd(&ring->call_fd);
	close_fd(&ring->error_fd);
	free(ring);
}

static void halt_job_wait(void *ring)
{
	ring_halt_wait(ring);
}

/* Rings that have requests out drain side by side, and none fetches more while another drains. */
void vhost_device_pause_wait(struct vhost_device *device)
{
	struct crew crew = {0};

	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++) {
		struct vhost_ring *ring = vhost_device_ring(device, i);

		if (ring && ring->running)
			crew_add_wait(&crew, halt_job_wait, ring);
	}
	crew_finish_wait(&crew);
}

void vhost_device_resume_wait(struct vhost_device *device)
{
	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++) {
		struct vhost_ring *ring = vhost_device_ring(device, i);

		if (ring)
			ring_run_wait(ring);
	}
}
