/* The methods that every kind of vhost controller has. Their error codes are SPDK's. */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/rpc.h>

#define LEAVING_US (2 * 1000 * 1000)

static const char *ring_state(const struct vhost_ring *ring)
{
	if (load_once(ring->fault))
		return "failed";
	return ring->running ? "running" : ring->started ? "disabled" : "stopped";
}

static json_t *describe_ring(const struct vhost_ring *ring)
{
	json_t *queue = json_pack("{si ss ss* sI sb}", "index", ring->queue.index, "state",
				  ring_state(ring), "error", load_once(ring->fault), "size",
				  (json_int_t)ring->size, "packed", ring->virtq.packed);

	return queue_describe(&ring->queue, queue);
}

static json_t *describe_rings(const struct vhost_device *device)
{
	json_t *queues = json_array();

	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++) {
		const struct vhost_ring *ring = vhost_device_ring(device, i);

		if (ring && ring->started)
			json_array_append_new(queues, describe_ring(ring));
	}
	return queues;
}

const char *device_state(const struct vhost_device *device)
{
	json_auto_t *missing_disks = json_array();

	if (device->connection && unshared_is_evident(device->connection))
		return "memory_not_shared";
	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++) {
		const struct vhost_ring *ring = vhost_device_ring(device, i);

		if (ring && load_once(ring->fault))
			return "failed";
	}
	device->ops->describe_missing(device, missing_disks);
	if (json_array_size(missing_disks))
		return "disk_missing";
	if (!device->connection)
		return device->listener ? "listening" : "created";
	return device->connection->device_started ? "running" : "connected";
}

/* SPDK's name for a controller's connections, of which we have one at most. */
static json_t *describe_sessions(const struct vhost_device *device)
{
	const struct vhost_connection *connection = device->connection;
	json_int_t queues = 0, in_flight = 0;

	if (!connection)
		return json_array();
	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++) {
		if (connection->rings[i] && connection->rings[i]->started) {
			queues = i + 1;
			in_flight += load_once(connection->rings[i]->queue.gate.inside);
		}
	}

	AUTO_FREE char *name = string_printf("%ss%d", device->name, connection->fd);

	return json_pack("[{si sI ss sb sI sI}]", "vid", connection->fd, "id",
			 (json_int_t)connection->number, "name", name, "started",
			 connection->device_started, "max_queues", queues, "inflight_task_cnt",
			 in_flight);
}

static json_t *describe(const struct vhost_device *device)
{
	json_t *specific = json_object();
	json_auto_t *missing = json_array();

	device->ops->describe(device, specific);
	device->ops->describe_missing(device, missing);
	return json_pack("{ss so sI sI so so so ss sO* so* so}", "ctrlr", device->name, "cpumask",
			 rpc_json_cores(&device->group.cores, "0x"), "delay_base_us",
			 (json_int_t)device->coalescing.delay_base_us, "iops_threshold",
			 (json_int_t)device->coalescing.iops_threshold, "socket",
			 rpc_json_text(device->path), "sessions", describe_sessions(device),
			 "backend_specific", specific, "state", device_state(device),
			 "missing_disks", json_array_size(missing) ? missing : NULL, "last_error",
			 device->last_error ? rpc_json_text(device->last_error) : NULL, "queues",
			 describe_rings(device));
}

struct get_args {
	const char *name;
};

static int get_controllers(const void *data, json_t **result, struct error *err)
{
	const struct get_args *args = data;
	const struct vhost_device *only =
		args->name ? vhost_device_get(args->name, NULL, err) : NULL;

	if (args->name && !only)
		return RPC_INTERNAL_ERROR;
	*result = json_array();
	for (struct vhost_device *device = device_next(NULL); device; device = device_next(device))
		if (only ? device == only : !device->ref.going)
			json_array_append_new(*result, describe(device));
	return 0;
}

RPC_METHOD(vhost_get_controllers, get_controllers, struct get_args, RPC_RUNTIME,
	   "Lists vhost controllers, with the state of each and of its queues.",
	   RPC_OPTIONAL(name, "Only this controller"));

struct delete_args {
	const char *ctrlr;
};

static bool has_front_end(const struct vhost_device *device)
{
	return device->connection && connection_is_alive(device->connection);
}

/* QEMU reports that a device is deleted a moment before it closes the device's socket. */
static void let_front_end_leave_wait(struct vhost_device *device)
{
	uint64_t began_ticks = env_ticks(), waited_us = 0;

	while (has_front_end(device) && waited_us < LEAVING_US &&
	       !rpc_condition_wait(&device->disconnected, LEAVING_US - waited_us))
		waited_us = env_ticks_to_ns(env_ticks() - began_ticks) / 1000;
}

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	const struct delete_args *args = data;
	struct vhost_device *device = vhost_device_get(args->ctrlr, NULL, err);

	(void)result;
	if (!device)
		return RPC_INVALID_PARAMS;
	ref_hold(&device->ref);
	let_front_end_leave_wait(device);
	ref_release(&device->ref);
	if (device->ref.going) {
		vhost_device_get(args->ctrlr, NULL, err);
		return RPC_INVALID_PARAMS;
	}
	if (has_front_end(device))
		return error_set(
			err, RPC_INVALID_PARAMS,
			"Device or resource busy: a front end is connected to controller %s; detach it first",
			device->name);
	vhost_device_delete_wait(device);
	return 0;
}

RPC_METHOD(
	vhost_delete_controller, delete_wait, struct delete_args,
	RPC_RUNTIME | RPC_DELETES(controller_kind, "ctrlr"),
	"Deletes a vhost controller and its socket. A front end has 2 s to leave, or the call fails.",
	RPC_REQUIRED(ctrlr, "The controller's name"));

struct coalescing_args {
	const char *ctrlr;
	uint32_t delay_base_us, iops_threshold;
};

static int set_coalescing_wait(const void *data, json_t **result, struct error *err)
{
	const struct coalescing_args *args = data;
	struct vhost_device *device = vhost_device_get(args->ctrlr, NULL, err);

	(void)result;
	if (!device)
		return RPC_INVALID_PARAMS;
	vhost_device_lock_wait(device);
	vhost_device_pause_wait(device);
	device->coalescing = (struct vhost_coalescing){args->delay_base_us, args->iops_threshold};
	config_changed(&device->config);
	vhost_device_resume_wait(device);
	vhost_device_unlock(device);
	return 0;
}

RPC_METHOD(
	vhost_controller_set_coalescing, set_coalescing_wait, struct coalescing_args,
	RPC_RUNTIME | RPC_SETS(controller_kind, "ctrlr"),
	"Spaces a busy queue's interrupts by delay_base_us * (IOPS / iops_threshold - 1), 10 ms at most.",
	RPC_REQUIRED(ctrlr, "The controller's name"),
	RPC_REQUIRED(delay_base_us, "In microseconds; 0 turns coalescing off"),
	RPC_REQUIRED(iops_threshold, "The rate up to which no interrupt is delayed",
		     RPC_RANGE(100, UINT32_MAX)));
