/* A vhost-user-blk controller: its bdev, what it tells the guest about it, and its methods. */
#include "blk.h"

#include <penstock/rpc.h>
#include <string.h>

#define TRANSPORT "vhost_user_blk"

/* A driver reads this before it knows the ring's size, and QEMU's default is 128. */
#define SEGMENTS_ADVERTISED 126

/* Any size works, but Windows heeds the count of segments only where it is given one. */
#define SEGMENT_SIZE_ADVERTISED MiB

static void describe_disk(struct blk_controller *blk)
{
	struct bdev_shape shape = bdev_shape(bdev_of(blk->export->desc));
	uint32_t blocks_per_physical = shape.physical_block_size / shape.block_size;

	blk->config = (struct virtio_blk_config){
		.capacity = shape.size >> SECTOR_SHIFT,
		.size_max = SEGMENT_SIZE_ADVERTISED,
		.seg_max = SEGMENTS_ADVERTISED,
		.blk_size = shape.block_size,
		.physical_block_exp = __builtin_ctz(blocks_per_physical),
		.min_io_size = MIN(shape.preferred_write_size / shape.block_size, UINT16_MAX),
		.opt_io_size = (shape.boundary ?: shape.optimal_write_size) / shape.block_size,
		.num_queues = VHOST_MAX_RINGS,
		.max_discard_sectors = MAX_RANGE_SECTORS,
		.max_discard_seg = 1,
		.discard_sector_alignment = shape.unmap_granularity >> SECTOR_SHIFT,
		.max_write_zeroes_sectors = MAX_RANGE_SECTORS,
		.max_write_zeroes_seg = 1,
		.write_zeroes_may_unmap = shape.unmaps,
	};
}

static uint64_t features_for(const struct bdev *bdev, bool read_only)
{
	uint64_t features = BIT(VIRTIO_BLK_F_SIZE_MAX) | BIT(VIRTIO_BLK_F_SEG_MAX) |
			    BIT(VIRTIO_BLK_F_BLK_SIZE) | BIT(VIRTIO_BLK_F_TOPOLOGY) |
			    BIT(VIRTIO_BLK_F_MQ) | BIT(VIRTIO_BLK_F_FLUSH);

	if (read_only)
		return features | BIT(VIRTIO_BLK_F_RO);
	if (bdev_shape(bdev).unmaps)
		features |= BIT(VIRTIO_BLK_F_DISCARD);
	return features | BIT(VIRTIO_BLK_F_WRITE_ZEROES);
}

static void read_config(struct vhost_device *device, uint8_t config[VHOST_CONFIG_SIZE])
{
	_Static_assert(sizeof(struct virtio_blk_config) <= VHOST_CONFIG_SIZE, "it fits");
	memcpy(config, &blk_of(device)->config, sizeof(struct virtio_blk_config));
}

static int start_wait(struct vhost_device *device, struct error *err)
{
	return bdev_export_activate_wait(blk_of(device)->export, err);
}

static void stop_wait(struct vhost_device *device)
{
	bdev_export_deactivate_wait(blk_of(device)->export);
}

static void close_wait(struct vhost_device *device)
{
	if (!blk_of(device)->export)
		return;
	bdev_export_close_and_unlock_wait(blk_of(device)->export);
	vhost_device_lock_wait(device);
}

/* The disk. */

static struct blk_controller *owner_of(const struct bdev_export *export)
{
	return container_of(export->options.owner, struct blk_controller, device.ref);
}

/* A front end reads the geometry when it connects, and can be told only of growth. */
static int check_alike(const struct blk_controller *blk, const struct bdev *bdev, struct error *err)
{
	if (bdev_shape(bdev).block_size == blk->config.blk_size &&
	    bdev_shape(bdev).size >> SECTOR_SHIFT >= blk->config.capacity)
		return 0;
	return error_set(
		err, -EINVAL,
		"bdev %s is smaller than its guest has been told, or has another block size; make it as it was, or detach the guest",
		bdev->name);
}

static int plug_wait(struct bdev_export *export, struct error *err)
{
	struct blk_controller *blk = owner_of(export);
	struct vhost_device *device = &blk->device;
	const struct bdev *bdev = bdev_of(export->desc);
	uint64_t capacity = blk->config.capacity;

	if ((device->connection && check_alike(blk, bdev, err)) || vhost_device_listen(device, err))
		return err->code;
	if (!device->connection) {
		device->features = features_for(bdev, !export->writable);
		device->group.drive_node = bdev->numa_node;
	}
	describe_disk(blk);
	if (device->connection && blk->config.capacity != capacity)
		vhost_device_config_changed(device);
	bdev_export_warn_of_same_serial(export, sizeof(blk->serial));

	const char *serial = bdev_export_serial(export);

	vhost_device_pause_wait(device);
	memset(blk->serial, 0, sizeof(blk->serial));
	memcpy(blk->serial, serial, strnlen(serial, sizeof(blk->serial)));
	blk->read_only = !export->writable;
	blk->desc = export->desc;
	vhost_device_resume_wait(device);
	return 0;
}

static void *unplug_wait(struct bdev_export *export)
{
	struct blk_controller *blk = owner_of(export);

	vhost_device_pause_wait(&blk->device);
	blk->desc = NULL;
	vhost_device_resume_wait(&blk->device);
	return NULL;
}

static void resized_wait(struct bdev_export *export)
{
	describe_disk(owner_of(export));
	vhost_device_config_changed(&owner_of(export)->device);
}

static const struct bdev_export_ops export_ops = {
	.plug_wait = plug_wait,
	.unplug_wait = unplug_wait,
	.resized_wait = resized_wait,
};

/* The controller. */

static void describe(const struct vhost_device *device, json_t *specific)
{
	const struct bdev_export *export = blk_of(device)->export;
	const char *whole = export ? bdev_export_serial(export) : NULL;
	AUTO_FREE char *serial = whole ? string_printf("%.*s", VIRTIO_BLK_ID_BYTES, whole) : NULL;

	json_object_set_new(
		specific, "block",
		json_pack("{sb ss? ss so?}", "readonly", export && export->options.read_only,
			  "bdev", export && export->desc ? bdev_of(export->desc)->name : NULL,
			  "transport", TRANSPORT, "serial", serial ? rpc_json_text(serial) : NULL));
}

static void describe_missing(const struct vhost_device *device, json_t *disks)
{
	if (blk_of(device)->export)
		bdev_export_describe_missing(blk_of(device)->export, NULL, disks);
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct vhost_device *device = vhost_device_of(object);
	const struct bdev_export *export = blk_of(device)->export;

	bdev_export_save(export, calls, "vhost_create_blk_controller",
			 json_pack("{ss ss so sb ss so*}", "ctrlr", device->name, "dev_name",
				   bdev_export_disk_name(export), "cpumask",
				   rpc_json_cores(&device->group.cores, ""), "readonly",
				   export->options.read_only, "transport", TRANSPORT, "pin_memory",
				   device->pins_memory ? json_true() : NULL));
	vhost_save_settings(device, calls);
}

static const struct config_kind blk_kind = {
	.name = "controller",
	.subsystem = "vhost_blk",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

/* With no disk to describe, a successor must be told what the guest knows. */
static void hand_over(const struct vhost_device *device, enum take_over_step step, json_t *state)
{
	const struct blk_controller *blk = blk_of(device);

	if (step == TAKE_OVER_CONNECTIONS && !blk->desc)
		json_object_update_new(
			state,
			json_pack("{so so sb}", "config",
				  take_over_give_bytes(&blk->config, sizeof(blk->config)), "serial",
				  take_over_give_bytes(blk->serial, sizeof(blk->serial)),
				  "read_only", blk->read_only));
}

static void adopt(struct vhost_device *device, enum take_over_step step, const json_t *state)
{
	struct blk_controller *blk = blk_of(device);
	size_t size;
	const void *config = take_over_bytes(json_object_get(state, "config"), &size);

	if (step != TAKE_OVER_CONNECTIONS || !config)
		return;
	/* The structure grows with the kernel's headers. */
	memcpy(&blk->config, config, MIN(size, sizeof(blk->config)));
	take_over_copy_bytes(json_object_get(state, "serial"), blk->serial, sizeof(blk->serial));
	blk->read_only = json_is_true(json_object_get(state, "read_only"));
}

static const struct vhost_device_ops blk_ops = {
	.ring_size = sizeof(struct blk_ring),
	.request_size = sizeof(struct blk_request),
	.attach = blk_attach,
	.serve = blk_serve,
	.start_wait = start_wait,
	.stop_wait = stop_wait,
	.read_config = read_config,
	.describe = describe,
	.describe_missing = describe_missing,
	.save = hand_over,
	.adopt = adopt,
	.close_wait = close_wait,
};

struct create_args {
	const char *ctrlr, *dev_name, *cpumask, *transport, *serial;
	bool readonly, packed_ring, pin_memory;
	json_t *identity;
};

static int open_export_wait(struct blk_controller *blk, const struct create_args *args,
			    struct error *err)
{
	AUTO_FREE char *user = string_printf("controller %s", blk->device.name);
	struct bdev_export_options options = {
		.ops = &export_ops,
		.owner = &blk->device.ref,
		.user = user,
		.config = &blk->device.config,
		.bdev_name = args->dev_name,
		.identity = args->identity,
		.serial = args->serial,
		.read_only = args->readonly,
	};

	return bdev_export_open_wait(&options, &blk->export, err);
}

/*
 * A script that finds no socket after a restart makes the bdev and its controller again. By then
 * the controller either has its disk back, or has never had a socket and may be given another disk.
 */
static int create_again_wait(struct blk_controller *blk, const struct create_args *args,
			     struct error *err)
{
	struct vhost_device *device = &blk->device;
	cpu_set_t cores;

	if (queue_parse_cpumask(args->cpumask, &cores, err))
		return err->code;
	if (!device->ref.going && blk->export && !device->listener) {
		if (open_export_wait(blk, args, err))
			return err->code;
		device->group.cores = cores;
		device->pins_memory = args->pin_memory;
		config_changed(&device->config);
		return 0;
	}
	if (!device->ref.going && blk->export && CPU_EQUAL(&cores, &device->group.cores) &&
	    blk->export->options.read_only == args->readonly &&
	    device->pins_memory == args->pin_memory &&
	    bdev_export_takes_back(blk->export, args->dev_name, args->serial))
		return 0;
	return error_set(err, -EEXIST, "File exists: there is a controller named '%s' already",
			 device->name);
}

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct vhost_device *earlier = vhost_device_get(args->ctrlr, &blk_ops, NULL);
	int rc;

	(void)result;
	if (bdev_check_serial(args->serial, err))
		return RPC_INVALID_PARAMS;
	if (earlier && !args->identity) {
		vhost_device_lock_wait(earlier);
		rc = create_again_wait(blk_of(earlier), args, err);
		vhost_device_unlock(earlier);
		return rc ? RPC_INVALID_PARAMS : 0;
	}

	struct blk_controller *blk =
		vhost_device_create_wait(sizeof(*blk), &blk_ops, args->ctrlr, args->cpumask, err);

	if (!blk)
		return RPC_INVALID_PARAMS;
	blk->device.pins_memory = args->pin_memory;
	rc = open_export_wait(blk, args, err);
	if (!rc && !blk->device.ref.going)
		config_add(&blk->device.config, &blk_kind, blk->device.name);
	vhost_device_unlock(&blk->device);
	if (rc)
		vhost_device_delete_wait(&blk->device);
	return rc ? RPC_INVALID_PARAMS : 0;
}

RPC_METHOD(vhost_create_blk_controller, create_wait, struct create_args,
	   RPC_RUNTIME | RPC_GUARDED |
		   RPC_MAKES(blk_kind, "ctrlr", .disk_param = "dev_name", .for_guest = true,
			     .read_only_param = "readonly"),
	   "Serves a bdev as a virtio-blk disk, on a socket in the folder that -S sets.",
	   RPC_REQUIRED(ctrlr, "The controller's name, and its socket's"),
	   RPC_REQUIRED(dev_name, "The bdev"),
	   RPC_OPTIONAL(cpumask, "The cores that may serve it; by default every reactor's"),
	   RPC_OPTIONAL(readonly, "Refuse writes"), BDEV_SERIAL_PARAM, PIN_MEMORY_PARAM,
	   RPC_OPTIONAL(packed_ring, "Has no effect: both kinds of ring are always offered"),
	   RPC_OPTIONAL(transport, "There is only one", RPC_CHOICES(TRANSPORT)),
	   RPC_IGNORED(packed_ring_recovery), BDEV_IDENTITY_PARAM);

struct transport_args {
	const char *name;
};

static int get_transports(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct transport_args *)data)->name;

	if (name && strcasecmp(name, TRANSPORT))
		return error_set(err, -ENODEV, "the only transport is " TRANSPORT ", not '%.64s'",
				 name);
	*result = json_pack("[{ss}]", "name", TRANSPORT);
	return 0;
}

RPC_METHOD(virtio_blk_get_transports, get_transports, struct transport_args, RPC_RUNTIME,
	   "Lists the one transport of virtio-blk controllers.",
	   RPC_OPTIONAL(name, "Only this one"));

static void shutdown_wait(void)
{
	vhost_shutdown_wait(&blk_ops);
}

RPC_SUBSYSTEM(vhost_blk, .depends_on = {"bdev"}, .shutdown_wait = shutdown_wait);
