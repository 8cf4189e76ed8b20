/*
 * A controller's part in a take-over.
 *
 * All that the front end has said passes while its rings still run. A ring's position needs no
 * passing where the ring itself or shared in-flight records have it, so the pause costs most rings
 * nothing here.
 */
#include "internal.h"

#include <string.h>

#define RECHECK_US 200

#define CONNECTION_FIELD(key, member) TAKE_OVER_FIELD(key, struct vhost_connection, member)
#define RING_FIELD(key, member) TAKE_OVER_FIELD(key, struct vhost_ring, member)

static const struct take_over_field connection_fields[] = {
	CONNECTION_FIELD("features", features),
	CONNECTION_FIELD("protocol_features", protocol_features),
	CONNECTION_FIELD("inflight_ring_count", inflight_ring_count),
	CONNECTION_FIELD("inflight_ring_size", inflight_ring_size),
	CONNECTION_FIELD("started", device_started),
	CONNECTION_FIELD("start_failed", start_failed),
	CONNECTION_FIELD("config_stale", config_stale),
	CONNECTION_FIELD("sharing_unchecked", sharing_unchecked),
	CONNECTION_FIELD("seems_unshared", seems_unshared),
	{0},
};

static const struct take_over_field ring_fields[] = {
	RING_FIELD("size", size),
	RING_FIELD("base", base),
	RING_FIELD("descriptors_address", descriptors_address),
	RING_FIELD("driver_address", driver_address),
	RING_FIELD("device_address", device_address),
	RING_FIELD("started", started),
	RING_FIELD("enabled", enabled),
	RING_FIELD("gets_kicks", gets_kicks),
	{0},
};

static struct vhost_device *device_at(struct take_over_part *part)
{
	return container_of(part, struct vhost_device, take_over);
}

static unsigned ring_count(const struct vhost_device *device)
{
	return device->connection ? device->connection->ring_count : 0;
}

static bool is_busy(const struct vhost_device *device)
{
	return device->ref.lock.held || (device->connection && !device->connection->is_idle);
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	struct vhost_device *device = device_at(part);
	int rc = 0;

	ref_hold(&device->ref);
	while (!rc && is_busy(device)) {
		if (take_over_time_left_us())
			fiber_sleep_wait(RECHECK_US);
		else
			rc = error_set(err, -EAGAIN, "it is still busy with a message, or a drain");
	}
	ref_release(&device->ref);
	return rc;
}

/* The connection. */

static int save_ring(const struct vhost_ring *ring, json_t *rings, struct error *err)
{
	const struct virtq *virtq = &ring->virtq;
	json_t *state = json_pack("{si so so so}", "index", ring->queue.index, "kick",
				  take_over_give_fd(ring->queue.kick_fd), "call",
				  take_over_give_fd(ring->call_fd), "error",
				  take_over_give_fd(ring->error_fd));

	json_array_append_new(rings, take_over_save_fields(ring_fields, ring, state));
	if (ring->running) {
		json_object_set_new(state, "running",
				    json_pack("{si sb sb}", "size", virtq->size, "packed",
					      virtq->packed, "event_idx", virtq->event_idx));
	} else if (ring->open) {
		json_object_set_new(state, "base", json_integer(virtq_base(virtq)));
		if (virtq->replays_left && !ring_shares_records(ring))
			return error_set(err, -EAGAIN, "queue %u is amid a stop",
					 ring->queue.index);
	}
	return 0;
}

static int save_connection(const struct vhost_connection *connection, json_t *to, struct error *err)
{
	json_t *rings = json_array();
	json_t *state = json_pack("{si so so so so so}", "number", connection->number, "fd",
				  take_over_give_fd(connection->fd), "backend",
				  take_over_give_fd(connection->backend_fd), "memory",
				  guest_memory_save(&connection->memory), "inflight",
				  peer_mapping_save(connection->inflight), "rings", rings);

	json_object_set_new(to, "connection",
			    take_over_save_fields(connection_fields, connection, state));
	for (unsigned i = 0; i < connection->ring_count; i++)
		if (connection->rings[i] && save_ring(connection->rings[i], rings, err))
			return err->code;
	return 0;
}

static int save_device(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct vhost_device *device = device_at(part);

	if (is_busy(device))
		return error_set(err, -EAGAIN, "it is busy");
	json_object_update_new(state, json_pack("{sb sI ss*}", "listens", !!device->listener,
						"features", (json_int_t)device->features,
						"last_error", device->last_error));
	device->ops->save(device, TAKE_OVER_CONNECTIONS, state);
	return device->connection ? save_connection(device->connection, state, err) : 0;
}

static int take_event(const json_t *state, const char *key, int *fd, struct error *err)
{
	*fd = take_over_fd(json_object_get(state, key));
	return *fd < 0 ? 0 : peer_event_accept(*fd, err);
}

static int adopt_ring_wait(struct vhost_connection *connection, json_t *state, struct error *err)
{
	struct vhost_ring *ring =
		ring_get(connection, json_integer_value(json_object_get(state, "index")), err);
	int size, packed, event_idx;

	if (!ring || take_event(state, "call", &ring->call_fd, err) ||
	    take_event(state, "error", &ring->error_fd, err))
		return err->code;
	take_over_adopt_fields(ring_fields, ring, state);
	ring->queue.kick_fd = take_over_fd(json_object_get(state, "kick"));
	ring->queue.least_poll_us = ring->gets_kicks ? 0 : RECHECK_PERIOD_US / 2;
	if (json_unpack(state, "{s{si sb sb}}", "running", "size", &size, "packed", &packed,
			"event_idx", &event_idx))
		return 0;
	return ring_inherit_wait(
		ring,
		(struct virtq_options){.size = size, .packed = packed, .event_idx = event_idx},
		err);
}

static int adopt_connection_wait(struct vhost_device *device, const json_t *state,
				 struct error *err)
{
	struct vhost_connection *connection =
		connection_create(device, take_over_fd(json_object_get(state, "fd")));
	json_t *ring;
	size_t i;

	take_over_adopt_fields(connection_fields, connection, state);
	connection_keep_number(connection, json_integer_value(json_object_get(state, "number")));
	connection->backend_fd = take_over_fd(json_object_get(state, "backend"));
	if (guest_memory_adopt(&connection->memory, json_object_get(state, "memory"), err) ||
	    peer_mapping_adopt(&connection->peer, json_object_get(state, "inflight"),
			       &connection->inflight, err) ||
	    (connection->device_started && device->ops->start_wait(device, err)))
		return err->code;
	json_array_foreach(json_object_get(state, "rings"), i, ring)
		if (adopt_ring_wait(connection, ring, err))
			return err->code;
	if (!device->listener ||
	    listener_serve(device->listener, connection->fd, connection_go_on_wait, connection))
		return error_set(err, -ENOMEM, "its connection cannot be served");
	return 0;
}

static int adopt_device_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct vhost_device *device = device_at(part);
	const json_t *connection = json_object_get(state, "connection");
	const char *last_error = json_string_value(json_object_get(state, "last_error"));

	/* A front end that is yet to come is offered what this release has. */
	if (connection || !device->listener)
		device->features = json_integer_value(json_object_get(state, "features"));
	if (last_error && !device->last_error)
		device->last_error = string_copy(last_error);
	device->ops->adopt(device, TAKE_OVER_CONNECTIONS, state);
	if (json_is_true(json_object_get(state, "listens")) && vhost_device_listen(device, err))
		return err->code;
	if (!connection)
		return 0;
	vhost_device_lock_wait(device);

	int rc = adopt_connection_wait(device, connection, err);

	vhost_device_unlock(device);
	return rc;
}

/* Positions. */

static json_t *describe_position(const struct vhost_ring *ring)
{
	const struct virtq *virtq = &ring->virtq;

	if (ring_shares_records(ring) || (!virtq->packed && !virtq->replays_left))
		return NULL;
	return json_pack("{si sI so*}", "index", ring->queue.index, "base",
			 (json_int_t)virtq_base(virtq), "records",
			 virtq->replays_left ? take_over_give_bytes(virtq->records,
								    virtq_records_size(virtq->size))
					     : NULL);
}

static int save_positions(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct vhost_device *device = device_at(part);

	if (is_busy(device) || (device->connection && peer_is_lost(&device->connection->peer)))
		return error_set(err, -EAGAIN, "it is busy");
	for (unsigned i = 0; i < ring_count(device); i++) {
		const struct vhost_ring *ring = vhost_device_ring(device, i);
		json_t *position = ring && ring->running ? describe_position(ring) : NULL;

		if (position && !json_object_get(state, "rings"))
			json_object_set_new(state, "rings", json_array());
		if (position)
			json_array_append_new(json_object_get(state, "rings"), position);
	}
	device->ops->save(device, TAKE_OVER_REQUESTS, state);
	return 0;
}

static int adopt_positions_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct vhost_device *device = device_at(part);
	const json_t *position;
	size_t i;

	json_array_foreach(json_object_get(state, "rings"), i, position) {
		struct vhost_ring *ring = vhost_device_ring(
			device, json_integer_value(json_object_get(position, "index")));

		if (!ring || !ring->running)
			return error_set(err, -EAGAIN, "a ring has started meanwhile");
		ring->base = json_integer_value(json_object_get(position, "base"));
		take_over_copy_bytes(json_object_get(position, "records"), ring->virtq.records,
				     virtq_records_size(ring->virtq.size));
	}
	device->ops->adopt(device, TAKE_OVER_REQUESTS, state);
	return 0;
}

static void serve_wait(struct take_over_part *part)
{
	const struct vhost_device *device = device_at(part);

	for (unsigned i = 0; i < ring_count(device); i++) {
		struct vhost_ring *ring = vhost_device_ring(device, i);

		if (ring && ring->running)
			ring_join_wait(ring);
	}
}

const struct take_over_ops device_take_over_ops = {
	.kind = "controller",
	.rank = TAKE_OVER_FRONT_END,
	.objects.hold_wait = hold_wait,
	.connections = {.hold_wait = hold_wait,
			.save = save_device,
			.adopt_wait = adopt_device_wait},
	.requests = {.save = save_positions, .adopt_wait = adopt_positions_wait},
	.serve_wait = serve_wait,
};
