/* A controller's targets: each is an export, and a LUN for as long as its disk is there. */
#include "controller.h"

#include <penstock/env.h>

static uint64_t next_id;

static struct scsi_controller *owner_of(const struct bdev_export *target)
{
	return container_of(target->options.owner, struct scsi_controller, device.ref);
}

int listen_when_complete(struct scsi_controller *controller, struct error *err)
{
	for (unsigned i = 0; i < MAX_TARGETS; i++)
		if (controller->targets[i] && bdev_export_is_awaited(controller->targets[i]))
			return 0;
	return controller->wants_socket ? vhost_device_listen(&controller->device, err) : 0;
}

static int plug_wait(struct bdev_export *target, struct error *err)
{
	struct scsi_controller *controller = owner_of(target);
	unsigned number = target->options.number;
	const struct bdev *bdev = bdev_of(target->desc);

	if (listen_when_complete(controller, err))
		return err->code;
	if (bdev->numa_node != ENV_ANY_NODE)
		controller->device.group.drive_node = bdev->numa_node;
	bdev_export_warn_of_same_serial(target, SCSI_MAX_SERIAL_SIZE);
	controller->target_ids[number] = next_id++;
	store_release(controller->luns[number],
		      scsi_lun_create(target->desc, bdev_export_serial(target)));
	announce_wait(controller, number, NEWS_ADDED);
	return 0;
}

/* The target's commands may take long to end, and the front end's messages need the lock. */
static void *unplug_wait(struct bdev_export *target)
{
	struct scsi_controller *controller = owner_of(target);
	unsigned number = target->options.number;
	struct scsi_lun *lun = controller->luns[number];

	store_release(controller->luns[number], NULL);
	announce_wait(controller, number, NEWS_REMOVED);
	return lun;
}

static void drain_wait(void *lun)
{
	scsi_lun_destroy_wait(lun);
}

static void resized_wait(struct bdev_export *target)
{
	struct scsi_controller *controller = owner_of(target);
	struct scsi_lun *lun = controller->luns[target->options.number];

	if (!lun)
		return;
	scsi_lun_resized(lun, controller->device.connection);
	announce_wait(controller, target->options.number, NEWS_RESIZED);
}

static const struct bdev_export_ops target_ops = {
	.plug_wait = plug_wait,
	.unplug_wait = unplug_wait,
	.drain_wait = drain_wait,
	.resized_wait = resized_wait,
};

void target_remove_and_unlock_wait(struct scsi_controller *controller, unsigned number)
{
	struct bdev_export *target = controller->targets[number];
	struct error err;

	controller->targets[number] = NULL;
	if (listen_when_complete(controller, &err))
		log_error("controller %s: %s", controller->device.name, err.message);
	bdev_export_close_and_unlock_wait(target);
}

/* The number of a target whose disk is missing is taken only if it is named, or is the last. */
static int choose_number(const struct scsi_controller *controller, int32_t wanted,
			 struct error *err)
{
	const char *name = controller->device.name;

	if (wanted >= MAX_TARGETS)
		return error_set(err, -EINVAL,
				 "Invalid argument: controller %s has targets 0 to %d, not %d",
				 name, MAX_TARGETS - 1, wanted);
	if (wanted >= 0 && controller->luns[wanted])
		return error_set(
			err, -EEXIST,
			"File exists: target %d of controller %s is bdev %s; -1 picks a free target",
			wanted, name, bdev_export_disk_name(controller->targets[wanted]));
	if (wanted >= 0)
		return wanted;
	for (int number = 0; number < MAX_TARGETS; number++)
		if (!controller->targets[number])
			return number;
	for (int number = 0; number < MAX_TARGETS; number++)
		if (!controller->luns[number] && controller->targets[number]->waiter.gone)
			return number;
	return error_set(
		err, -ENOSPC,
		"No space left on device: all %d targets of controller %s are in use; create another",
		MAX_TARGETS, name);
}

static int open_wait(struct scsi_controller *controller, unsigned number,
		     const struct target_args *args, struct error *err)
{
	AUTO_FREE char *user =
		string_printf("target %u of controller %s", number, controller->device.name);
	struct bdev_export_options options = {
		.ops = &target_ops,
		.owner = &controller->device.ref,
		.number = number,
		.user = user,
		.config = &controller->device.config,
		.bdev_name = args->bdev_name,
		.identity = args->identity,
		.serial = args->serial,
		.active = controller->started,
	};

	return bdev_export_open_wait(&options, &controller->targets[number], err);
}

int target_add_wait(struct scsi_controller *controller, const struct target_args *args,
		    struct error *err)
{
	int32_t wanted = args->scsi_target_num;

	if (bdev_check_serial(args->serial, err))
		return err->code;

	/* A script that makes a bdev again goes on to add it again, as SPDK needs. */
	for (int number = 0; number < MAX_TARGETS && !args->identity; number++)
		if ((wanted < 0 || wanted == number) && controller->targets[number] &&
		    bdev_export_takes_back(controller->targets[number], args->bdev_name,
					   args->serial))
			return number;

	int number = choose_number(controller, wanted, err);

	return number < 0 ? number : open_wait(controller, number, args, err) ?: number;
}

/* A guest's commands change a LUN's modes and take its news, so these pass during the pause. */
void targets_save(const struct vhost_device *device, enum take_over_step step, json_t *state)
{
	const struct scsi_controller *controller = controller_of(device);

	if (step != TAKE_OVER_REQUESTS)
		return;

	json_t *targets = json_array();

	json_object_set_new(state, "targets", targets);
	for (unsigned i = 0; i < MAX_TARGETS; i++)
		if (controller->luns[i] || controller->news[i])
			json_array_append_new(targets,
					      json_pack("{si sI si so*}", "number", i, "id",
							(json_int_t)controller->target_ids[i],
							"news", controller->news[i], "lun",
							controller->luns[i]
								? scsi_lun_save(controller->luns[i])
								: NULL));
}

void targets_adopt(struct vhost_device *device, enum take_over_step step, const json_t *state)
{
	struct scsi_controller *controller = controller_of(device);
	const json_t *saved;
	size_t i;

	(void)step;
	json_array_foreach(json_object_get(state, "targets"), i, saved) {
		uint8_t number = json_integer_value(json_object_get(saved, "number"));

		controller->target_ids[number] = json_integer_value(json_object_get(saved, "id"));
		next_id = MAX(next_id, controller->target_ids[number] + 1);
		controller->news[number] = json_integer_value(json_object_get(saved, "news"));
		if (controller->luns[number])
			scsi_lun_adopt(controller->luns[number], json_object_get(saved, "lun"));
	}
}
