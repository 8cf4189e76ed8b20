/* The virtio initiator's methods, and its part of the configuration. */
#include "initiator.h"

#include <penstock/bdev_guard.h>
#include <penstock/bdev_identity.h>
#include <penstock/pci.h>
#include <penstock/rpc.h>
#include <string.h>

#define MAX_RING_SIZE 16384

static int check_and_attach_wait(struct initiator_options options, json_t **result,
				 struct error *err)
{
	char address[PCI_ADDRESS_SIZE];

	if (!*options.name)
		return error_set(err, -EINVAL, "the name is empty");
	if (options.vq_size &&
	    (!is_power_of_two(options.vq_size) || options.vq_size < INITIATOR_MIN_RING_SIZE ||
	     options.vq_size > MAX_RING_SIZE))
		return error_set(err, -EINVAL, "vq_size must be a power of two from %d to %d",
				 INITIATOR_MIN_RING_SIZE, MAX_RING_SIZE);
	if (!strcmp(options.trtype, virtio_pci.name)) {
		if (pci_parse_address(options.traddr, address, err))
			return err->code;
		options.traddr = address;
	}
	return initiator_attach_wait(&options, result, err);
}

static int attach_wait(const void *args, json_t **result, struct error *err)
{
	const struct initiator_options *options = args;

	if (!check_and_attach_wait(*options, result, err))
		return 0;
	error_prefix(err, "virtio controller %s at %s", options->name, options->traddr);
	return RPC_INVALID_PARAMS; /* SPDK has one code for every failure of this method */
}

static bool is_remote(const json_t *params)
{
	return strcasecmp(json_string_value(json_object_get(params, "trtype")) ?: "",
			  virtio_pci.name) != 0;
}

RPC_METHOD(bdev_virtio_attach_controller, attach_wait, struct initiator_options,
	   RPC_RUNTIME | RPC_MAKES(initiator_kind, "name", .is_remote = is_remote),
	   "Makes bdevs of a virtio-blk or virtio-scsi device, and returns their names.",
	   RPC_REQUIRED(name,
			"The controller's name; a SCSI target's bdev adds `t` and its number"),
	   RPC_REQUIRED(trtype, "The transport", RPC_CHOICES("user", "pci")),
	   RPC_REQUIRED(traddr, "A vhost-user socket's path, or a PCI address"),
	   RPC_REQUIRED(dev_type, "The kind of device", RPC_CHOICES("blk", "scsi")),
	   RPC_OPTIONAL(vq_count,
			"The most request queues to use; by default one for each reactor"),
	   RPC_OPTIONAL(vq_size,
			"Entries in each: a power of two; 512 by default, at most 256 on PCI"),
	   RPC_OPTIONAL(packed_ring, "Uses packed rings, if the device has them"),
	   RPC_OPTIONAL(reconnect_timeout_sec, "How long requests wait for a device that has gone",
			RPC_DEFAULT(30), RPC_RANGE(0, 86400)));

struct detach_args {
	const char *name;
};

static int guard_disks(const struct initiator *initiator, struct error *err)
{
	const struct initiator_disk *disk;

	list_for_each(disk, &initiator->disks, link)
		if (bdev_guard_removal(&disk->bdev, err))
			return -EACCES;
	return 0;
}

static int detach_wait(const void *data, json_t **result, struct error *err)
{
	const struct detach_args *args = data;

	(void)result;
	for (struct initiator *each = initiator_next(NULL); each; each = initiator_next(each))
		if (!strcmp(each->options.name, args->name)) {
			if (guard_disks(each, err))
				return err->code;
			initiator_detach_wait(each);
			return 0;
		}
	return error_set(
		err, -ENODEV,
		"No such device: virtio controller %s; give the name that it was attached with",
		args->name);
}

RPC_METHOD(bdev_virtio_detach_controller, detach_wait, struct detach_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(initiator_kind, "name"),
	   "Removes a virtio controller and its bdevs.", RPC_REQUIRED(name, "The controller"));

static int get_devices_wait(const void *args, json_t **result, struct error *err)
{
	(void)args;
	(void)err;
	*result = json_array();
	for (struct initiator *each = initiator_next(NULL); each; each = initiator_next(each))
		if (each->driver == &initiator_scsi)
			json_array_append_new(*result,
					      json_pack("{ss so}", "name", each->options.name,
							"virtio", initiator_describe(each)));
	return 0;
}

RPC_METHOD(bdev_virtio_scsi_get_devices, get_devices_wait, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the virtio-scsi controllers.");

static int set_hotplug_wait(const void *args, json_t **result, struct error *err)
{
	(void)args;
	(void)result;
	(void)err;
	return 0;
}

RPC_METHOD(
	bdev_virtio_blk_set_hotplug, set_hotplug_wait, RPC_NO_ARGS, RPC_RUNTIME,
	"Has no effect: a PCI device's removal is always noticed, and a new one is attached by name.",
	RPC_ONLY(enable, false), RPC_IGNORED(period_us));

static void save(const struct config_object *object, json_t *calls)
{
	const struct initiator_options *options =
		&container_of(object, struct initiator, config)->options;

	config_call(calls, "bdev_virtio_attach_controller",
		    json_pack("{ss ss ss so sI si sb si}", "name", options->name, "dev_type",
			      options->dev_type, "trtype", options->trtype, "traddr",
			      strcmp(options->trtype, virtio_pci.name)
				      ? rpc_json_path(options->traddr)
				      : json_string(options->traddr),
			      "vq_count", (json_int_t)options->vq_count, "vq_size",
			      options->vq_size, "packed_ring", options->packed_ring,
			      "reconnect_timeout_sec", options->reconnect_timeout_sec));
}

static void deleted(const char *name)
{
	bdev_settings_forget(name, 0);
	bdev_settings_forget(name, 't');
}

const struct config_kind initiator_kind = {
	.name = "virtio controller",
	.subsystem = "bdev",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
	.deleted = deleted,
};

/* A blk controller is a bdev too, so a new bdev of its name replaces one that is missing. */
static void appeared_wait(struct bdev *bdev)
{
	const json_t *type =
		json_object_get(config_pending(&initiator_kind, bdev->name), "dev_type");

	if (bdev->ops->save_config && !strcmp(json_string_value(type) ?: "", "blk"))
		config_drop_pending(&initiator_kind, bdev->name);
}

static CONSTRUCTOR void add_module(void)
{
	static struct bdev_module module = {.appeared_wait = appeared_wait,
					    .shutdown_wait = initiators_shutdown_wait};

	bdev_module_add(&module);
}
