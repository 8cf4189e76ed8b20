/* A vhost-user-scsi controller, and its methods, whose error codes are SPDK's. */
#include "controller.h"

#include <penstock/rpc.h>

static void attach(struct vhost_ring *ring)
{
	if (ring->queue.index == CONTROL_RING)
		ring->serve = serve_management;
	else if (ring->queue.index == EVENT_RING)
		events_attach(ring);
}

static void stop_wait(struct vhost_device *device)
{
	struct scsi_controller *controller = controller_of(device);

	controller->started = false;
	for (unsigned i = 0; i < MAX_TARGETS; i++)
		if (controller->targets[i])
			bdev_export_deactivate_wait(controller->targets[i]);
}

static int start_wait(struct vhost_device *device, struct error *err)
{
	struct scsi_controller *controller = controller_of(device);

	for (unsigned i = 0; i < MAX_TARGETS; i++) {
		if (controller->targets[i] &&
		    bdev_export_activate_wait(controller->targets[i], err)) {
			stop_wait(device);
			return error_prefix(err, "target %u", i);
		}
	}
	controller->started = true;
	return 0;
}

/* After a reset the driver scans for itself. After a disconnection it may come back as it was. */
static void driver_gone(struct vhost_device *device)
{
	struct scsi_controller *controller = controller_of(device);

	for (unsigned i = 0; i < MAX_TARGETS; i++) {
		if (device->connection)
			store_once(controller->news[i], 0);
		if (controller->luns[i])
			scsi_lun_initiator_gone(controller->luns[i]);
	}
}

static void close_wait(struct vhost_device *device)
{
	struct scsi_controller *controller = controller_of(device);

	for (unsigned i = 0; i < MAX_TARGETS; i++) {
		if (controller->targets[i]) {
			target_remove_and_unlock_wait(controller, i);
			vhost_device_lock_wait(device);
		}
	}
}

static void describe(const struct vhost_device *device, json_t *specific)
{
	const struct scsi_controller *controller = controller_of(device);
	json_t *targets = json_array();

	for (unsigned i = 0; i < MAX_TARGETS; i++)
		if (controller->luns[i] && controller->targets[i])
			json_array_append_new(
				targets, json_pack("{si sI so ss s[{si ss}]}", "scsi_dev_num", i,
						   "id", (json_int_t)controller->target_ids[i],
						   "target_name", json_sprintf("Target %u", i),
						   "serial", scsi_lun_serial(controller->luns[i]),
						   "luns", "id", 0, "bdev_name",
						   bdev_of(controller->targets[i]->desc)->name));
	json_object_set_new(specific, "scsi", targets);
}

static void describe_missing(const struct vhost_device *device, json_t *disks)
{
	for (unsigned i = 0; i < MAX_TARGETS; i++)
		if (controller_of(device)->targets[i])
			bdev_export_describe_missing(controller_of(device)->targets[i],
						     "scsi_dev_num", disks);
}

/* The socket opens last, so that a guest that reconnects finds all of its targets. */
static void save(const struct config_object *object, json_t *calls)
{
	const struct vhost_device *device = vhost_device_of(object);
	const struct scsi_controller *controller = controller_of(device);

	config_call(calls, "vhost_create_scsi_controller",
		    json_pack("{ss so sb so*}", "ctrlr", device->name, "cpumask",
			      rpc_json_cores(&device->group.cores, ""), "delay", true, "pin_memory",
			      device->pins_memory ? json_true() : NULL));
	for (unsigned i = 0; i < MAX_TARGETS; i++) {
		const struct bdev_export *target = controller->targets[i];

		if (target)
			bdev_export_save(target, calls, "vhost_scsi_controller_add_target",
					 json_pack("{ss si ss}", "ctrlr", device->name,
						   "scsi_target_num", i, "bdev_name",
						   bdev_export_disk_name(target)));
	}
	if (controller->wants_socket)
		config_waiting_call(calls, "vhost_start_scsi_controller",
				    json_pack("{ss}", "ctrlr", device->name),
				    device->listener ? NULL : "it waits for its targets' disks");
	vhost_save_settings(device, calls);
}

static const struct config_kind scsi_kind = {
	.name = "controller",
	.subsystem = "vhost_scsi",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

static const struct vhost_device_ops scsi_ops = {
	.ring_size = sizeof(struct vhost_ring),
	.request_size = sizeof(struct scsi_request),
	.attach = attach,
	.serve = serve_commands,
	.start_wait = start_wait,
	.stop_wait = stop_wait,
	.driver_gone = driver_gone,
	.describe = describe,
	.describe_missing = describe_missing,
	.save = targets_save,
	.adopt = targets_adopt,
	.close_wait = close_wait,
};

static struct scsi_controller *lock_controller_wait(const char *name, struct error *err)
{
	struct vhost_device *device = vhost_device_get(name, &scsi_ops, err);

	if (!device)
		return NULL;
	vhost_device_lock_wait(device);
	if (!device->ref.going)
		return controller_of(device);
	vhost_device_unlock(device);
	error_set(err, -ENODEV, "No such device: controller %s has been deleted", name);
	return NULL;
}

struct create_args {
	const char *ctrlr, *cpumask;
	bool delay, pin_memory;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct vhost_device *device = vhost_device_create_wait(
		sizeof(struct scsi_controller), &scsi_ops, args->ctrlr, args->cpumask, err);

	(void)result;
	if (!device)
		return RPC_INVALID_PARAMS;
	device->features = BIT(VIRTIO_SCSI_F_HOTPLUG) | BIT(VIRTIO_SCSI_F_CHANGE);
	device->pins_memory = args->pin_memory;
	controller_of(device)->wants_socket = !args->delay;

	int rc = listen_when_complete(controller_of(device), err);

	if (!rc && !device->ref.going)
		config_add(&device->config, &scsi_kind, device->name);
	vhost_device_unlock(device);
	if (rc)
		vhost_device_delete_wait(device);
	return rc ? RPC_INVALID_PARAMS : 0;
}

RPC_METHOD(
	vhost_create_scsi_controller, create_wait, struct create_args,
	RPC_RUNTIME | RPC_MAKES(scsi_kind, "ctrlr"),
	"Creates a virtio-scsi controller with no targets, on a socket in the folder that -S sets.",
	RPC_REQUIRED(ctrlr, "The controller's name, and its socket's"),
	RPC_OPTIONAL(cpumask, "The cores that may serve it; by default every reactor's"),
	RPC_OPTIONAL(delay, "Open no socket until vhost_start_scsi_controller"), PIN_MEMORY_PARAM);

struct start_args {
	const char *ctrlr;
};

static int listen_wait(const void *data, json_t **result, struct error *err)
{
	const struct start_args *args = data;
	struct scsi_controller *controller = lock_controller_wait(args->ctrlr, err);

	(void)result;
	if (!controller)
		return RPC_INVALID_PARAMS;

	/* Asked a second time, it no longer waits for missing disks. */
	bool was_wanted = controller->wants_socket;

	controller->wants_socket = true;

	int rc = was_wanted ? vhost_device_listen(&controller->device, err)
			    : listen_when_complete(controller, err);

	controller->wants_socket = was_wanted || !rc;
	config_changed(&controller->device.config);
	vhost_device_unlock(&controller->device);
	return rc ? RPC_INVALID_PARAMS : 0;
}

RPC_METHOD(vhost_start_scsi_controller, listen_wait, struct start_args,
	   RPC_RUNTIME | RPC_SETS(scsi_kind, "ctrlr", .opens_socket = true),
	   "Opens the socket of a virtio-scsi controller that was created with `delay`.",
	   RPC_REQUIRED(ctrlr, "The controller's name"));

#define TARGET_PART .part = "target", .part_param = "scsi_target_num"

static int add_target_wait(const void *data, json_t **result, struct error *err)
{
	const struct target_args *args = data;
	struct scsi_controller *controller = lock_controller_wait(args->ctrlr, err);

	if (!controller)
		return RPC_INVALID_PARAMS;

	int number = target_add_wait(controller, args, err);

	vhost_device_unlock(&controller->device);
	if (number < 0)
		return RPC_INVALID_PARAMS;
	*result = json_integer(number);
	return 0;
}

RPC_METHOD(
	vhost_scsi_controller_add_target, add_target_wait, struct target_args,
	RPC_RUNTIME | RPC_GUARDED |
		RPC_SETS(scsi_kind, "ctrlr", TARGET_PART, .disk_param = "bdev_name",
			 .for_guest = true),
	"Attaches a bdev as LUN 0 of a target, tells a running guest, and returns the target's number.",
	RPC_REQUIRED(ctrlr, "The controller's name"),
	RPC_REQUIRED(scsi_target_num, "From 0 to 255, or -1 for the first that is free"),
	RPC_REQUIRED(bdev_name, "The bdev"), BDEV_SERIAL_PARAM, BDEV_IDENTITY_PARAM);

static int remove_target_wait(const void *data, json_t **result, struct error *err)
{
	const struct target_args *args = data;
	struct scsi_controller *controller = lock_controller_wait(args->ctrlr, err);

	(void)result;
	if (!controller)
		return RPC_INVALID_PARAMS;
	if (!controller->targets[args->scsi_target_num]) {
		vhost_device_unlock(&controller->device);
		return error_set(
			err, RPC_INVALID_PARAMS,
			"No such device: controller %s has no target %d; vhost_get_controllers lists them",
			args->ctrlr, args->scsi_target_num);
	}
	if (bdev_export_guard_close(controller->targets[args->scsi_target_num], err)) {
		vhost_device_unlock(&controller->device);
		return err->code;
	}
	target_remove_and_unlock_wait(controller, args->scsi_target_num);
	return 0;
}

RPC_METHOD(
	vhost_scsi_controller_remove_target, remove_target_wait, struct target_args,
	RPC_RUNTIME | RPC_GUARDED | RPC_UNSETS(scsi_kind, "ctrlr", TARGET_PART),
	"Detaches a target, tells a running guest, and returns when the target's commands have ended.",
	RPC_REQUIRED(ctrlr, "The controller's name"),
	RPC_REQUIRED(scsi_target_num, "The target's number", RPC_RANGE(0, MAX_TARGETS - 1)));

static int get_devices(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = json_array();
	for (const struct vhost_device *device = NULL;
	     (device = vhost_device_next(device, &scsi_ops));) {
		const struct scsi_controller *controller = controller_of(device);

		for (unsigned i = 0; i < MAX_TARGETS; i++)
			if (controller->luns[i] && controller->targets[i])
				json_array_append_new(
					*result,
					json_pack("{so so}", "id",
						  rpc_json_u64(controller->target_ids[i]),
						  "device_name", json_sprintf("Target %u", i)));
	}
	return 0;
}

RPC_METHOD(
	scsi_get_devices, get_devices, RPC_NO_ARGS, RPC_RUNTIME,
	"Lists the targets of all SCSI controllers, by the `id` that vhost_get_controllers gives.");

static void shutdown_wait(void)
{
	vhost_shutdown_wait(&scsi_ops);
}

RPC_SUBSYSTEM(vhost_scsi, .depends_on = {"bdev"}, .shutdown_wait = shutdown_wait);
