/* A vhost-user-scsi controller: its targets, and its methods, whose error codes are SPDK's. */
#include "controller.h"

#include <penstock/env.h>
#include <penstock/rpc.h>

struct target {
	struct scsi_controller *controller; /* NULL once it has left the table */
	unsigned number;
	uint64_t id; /* never used again */
	struct bdev_desc *desc;
	struct scsi_lun *lun;
};

static void attach(struct vhost_ring *ring)
{
	if (ring->queue.index == CONTROL_RING)
		ring->serve = serve_management;
	else if (ring->queue.index == EVENT_RING)
		events_attach(ring);
}

static int activate_wait(const struct target *target, struct error *err)
{
	return bdev_of(target->desc)->read_only ? 0 : bdev_activate_wait(target->desc, err);
}

static void stop_wait(struct vhost_device *device)
{
	struct scsi_controller *controller = controller_of(device);

	controller->started = false;
	for (unsigned i = 0; i < MAX_TARGETS; i++)
		if (controller->targets[i])
			bdev_deactivate_wait(controller->targets[i]->desc);
}

static int start_wait(struct vhost_device *device, struct error *err)
{
	struct scsi_controller *controller = controller_of(device);

	for (unsigned i = 0; i < MAX_TARGETS; i++) {
		if (controller->targets[i] && activate_wait(controller->targets[i], err)) {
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
		if (controller->targets[i])
			scsi_lun_initiator_gone(controller->targets[i]->lun);
	}
}

/* With the device locked. */
static struct target *unlink_target(struct scsi_controller *controller, unsigned number)
{
	struct target *target = controller->targets[number];

	store_release(controller->luns[number], NULL);
	controller->targets[number] = NULL;
	target->controller = NULL;
	return target;
}

static void destroy_target_wait(struct target *target)
{
	if (target->lun)
		scsi_lun_destroy_wait(target->lun);
	if (target->desc)
		bdev_close_wait(target->desc);
	free(target);
}

/* The target's commands may take long to end, and the front end's messages need the lock. */
static void remove_and_unlock_wait(struct scsi_controller *controller, unsigned number)
{
	struct target *target = unlink_target(controller, number);

	announce_wait(controller, number, NEWS_REMOVED);
	vhost_device_unlock(&controller->device);
	destroy_target_wait(target);
}

static void close_wait(struct vhost_device *device)
{
	struct scsi_controller *controller = controller_of(device);

	for (unsigned i = 0; i < MAX_TARGETS; i++)
		if (controller->targets[i])
			destroy_target_wait(unlink_target(controller, i));
}

static void bdev_event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	const struct target target = *(struct target *)arg; /* which may be freed during any wait */
	struct scsi_controller *controller = target.controller;

	if (!controller)
		return;
	if (event == BDEV_EVENT_REPLACE)
		return;
	if (event == BDEV_EVENT_RESIZE) {
		scsi_lun_resized(target.lun, controller->device.connection);
		announce_wait(controller, target.number, NEWS_RESIZED);
		return;
	}
	if (!controller->device.ref.going)
		log_notice("%s: bdev %s is going, and target %u with it", controller->device.name,
			   bdev_of(desc)->name, target.number);
	vhost_device_lock_wait(&controller->device);
	if (controller->targets[target.number] &&
	    controller->targets[target.number]->id == target.id)
		remove_and_unlock_wait(controller, target.number);
	else
		vhost_device_unlock(&controller->device);
}

static void describe(const struct vhost_device *device, json_t *specific)
{
	json_t *targets = json_array();

	for (unsigned i = 0; i < MAX_TARGETS; i++) {
		const struct target *target = controller_of(device)->targets[i];

		if (target)
			json_array_append_new(
				targets, json_pack("{si sI so s[{si ss}]}", "scsi_dev_num", i, "id",
						   (json_int_t)target->id, "target_name",
						   json_sprintf("Target %u", i), "luns", "id", 0,
						   "bdev_name", bdev_of(target->desc)->name));
	}
	json_object_set_new(specific, "scsi", targets);
}

/* The socket opens last, so that a guest that reconnects finds all of its targets. */
static bool save_controller(const struct vhost_device *device, json_t *calls)
{
	rpc_config_add(calls, "vhost_create_scsi_controller",
		       json_pack("{ss so sb}", "ctrlr", device->name, "cpumask",
				 rpc_json_cores(&device->group.cores, ""), "delay", true));
	for (unsigned i = 0; i < MAX_TARGETS; i++) {
		const struct target *target = controller_of(device)->targets[i];

		if (target)
			rpc_config_add(calls, "vhost_scsi_controller_add_target",
				       json_pack("{ss si ss}", "ctrlr", device->name,
						 "scsi_target_num", i, "bdev_name",
						 bdev_of(target->desc)->name));
	}
	if (device->listener)
		rpc_config_add(calls, "vhost_start_scsi_controller",
			       json_pack("{ss}", "ctrlr", device->name));
	return true;
}

static const struct vhost_device_ops scsi_ops = {
	.ring_size = sizeof(struct vhost_ring),
	.request_size = sizeof(struct scsi_request),
	.attach = attach,
	.serve = serve_commands,
	.start_wait = start_wait,
	.stop_wait = stop_wait,
	.driver_gone = driver_gone,
	.describe = describe,
	.save_config = save_controller,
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
	bool delay;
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

	int rc = args->delay ? 0 : vhost_device_listen(device, err);

	vhost_device_unlock(device);
	if (rc)
		vhost_device_delete_wait(device);
	return rc ? RPC_INVALID_PARAMS : 0;
}

RPC_METHOD(
	vhost_create_scsi_controller, create_wait, struct create_args, RPC_RUNTIME | RPC_CHANGES,
	"Creates a virtio-scsi controller with no targets, on a socket in the folder that -S sets.",
	RPC_REQUIRED(ctrlr, "The controller's name, and its socket's"),
	RPC_OPTIONAL(cpumask, "The cores that may serve it; by default every reactor's"),
	RPC_OPTIONAL(delay, "Open no socket until vhost_start_scsi_controller"));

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

	int rc = controller->device.listener ? 0 : vhost_device_listen(&controller->device, err);

	vhost_device_unlock(&controller->device);
	return rc ? RPC_INVALID_PARAMS : 0;
}

RPC_METHOD(vhost_start_scsi_controller, listen_wait, struct start_args, RPC_RUNTIME | RPC_CHANGES,
	   "Opens the socket of a virtio-scsi controller that was created with `delay`.",
	   RPC_REQUIRED(ctrlr, "The controller's name"));

/* Returns the number, or an error. */
static int choose_number(const struct scsi_controller *controller, int32_t wanted,
			 struct error *err)
{
	const char *name = controller->device.name;

	if (wanted >= MAX_TARGETS)
		return error_set(err, -EINVAL,
				 "Invalid argument: controller %s has targets 0 to %d, not %d",
				 name, MAX_TARGETS - 1, wanted);
	if (wanted >= 0 && controller->targets[wanted])
		return error_set(
			err, -EEXIST,
			"File exists: target %d of controller %s is bdev %s; -1 picks a free target",
			wanted, name, bdev_of(controller->targets[wanted]->desc)->name);
	for (int number = MAX(wanted, 0); number < MAX_TARGETS; number++)
		if (!controller->targets[number])
			return number;
	return error_set(
		err, -ENOSPC,
		"No space left on device: all %d targets of controller %s are in use; create another",
		MAX_TARGETS, name);
}

static int open_target_wait(struct target *target, const char *bdev_name, struct error *err)
{
	AUTO_FREE char *user = string_printf("target %u of controller %s", target->number,
					     target->controller->device.name);
	struct bdev *bdev = bdev_get(bdev_name, err);

	if (!bdev)
		return -ENODEV;

	struct bdev_open_options options = {
		.access = bdev->read_only ? BDEV_ACCESS_READ : BDEV_ACCESS_WRITE,
		.user = user,
		.is_export = true,
		.event_wait = bdev_event_wait,
		.arg = target,
	};
	int rc = bdev_open_wait(bdev, &options, &target->desc, err);

	if (rc)
		return rc;
	if (bdev->numa_node != ENV_ANY_NODE)
		target->controller->device.group.drive_node = bdev->numa_node;
	target->lun = scsi_lun_create(target->desc);
	return target->controller->started ? activate_wait(target, err) : 0;
}

static int add_wait(struct scsi_controller *controller, unsigned number, const char *bdev_name,
		    struct error *err)
{
	static uint64_t next_id;
	struct target *target = zalloc(sizeof(*target));

	*target = (struct target){.controller = controller, .number = number, .id = next_id++};

	int rc = open_target_wait(target, bdev_name, err);

	if (rc) {
		target->controller = NULL;
		destroy_target_wait(target);
		return rc;
	}
	controller->targets[number] = target;
	store_release(controller->luns[number], target->lun);
	announce_wait(controller, number, NEWS_ADDED);
	return 0;
}

struct target_args {
	const char *ctrlr, *bdev_name;
	int32_t scsi_target_num;
};

static int add_target_wait(const void *data, json_t **result, struct error *err)
{
	const struct target_args *args = data;
	struct scsi_controller *controller = lock_controller_wait(args->ctrlr, err);

	if (!controller)
		return RPC_INVALID_PARAMS;

	int number = choose_number(controller, args->scsi_target_num, err);
	int rc = number < 0 ? number : add_wait(controller, number, args->bdev_name, err);

	vhost_device_unlock(&controller->device);
	if (rc)
		return RPC_INVALID_PARAMS;
	*result = json_integer(number);
	return 0;
}

RPC_METHOD(
	vhost_scsi_controller_add_target, add_target_wait, struct target_args,
	RPC_RUNTIME | RPC_CHANGES,
	"Attaches a bdev as LUN 0 of a target, tells a running guest, and returns the target's number.",
	RPC_REQUIRED(ctrlr, "The controller's name"),
	RPC_REQUIRED(scsi_target_num, "From 0 to 255, or -1 for the first that is free"),
	RPC_REQUIRED(bdev_name, "The bdev"));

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
	remove_and_unlock_wait(controller, args->scsi_target_num);
	return 0;
}

RPC_METHOD(
	vhost_scsi_controller_remove_target, remove_target_wait, struct target_args,
	RPC_RUNTIME | RPC_CHANGES,
	"Detaches a target, tells a running guest, and returns when the target's commands have ended.",
	RPC_REQUIRED(ctrlr, "The controller's name"),
	RPC_REQUIRED(scsi_target_num, "The target's number", RPC_RANGE(0, MAX_TARGETS - 1)));

static void save_config(json_t *calls)
{
	vhost_save_config(&scsi_ops, calls);
}

static void shutdown_wait(void)
{
	vhost_shutdown_wait(&scsi_ops);
}

RPC_SUBSYSTEM(vhost_scsi, .depends_on = {"bdev"}, .save_config = save_config,
	      .shutdown_wait = shutdown_wait);
