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
	const struct bdev *bdev = bdev_of(blk->desc);
	uint32_t blocks_per_physical = bdev->physical_block_size / bdev->block_size;

	blk->config = (struct virtio_blk_config){
		.capacity = bdev->size >> SECTOR_SHIFT,
		.size_max = SEGMENT_SIZE_ADVERTISED,
		.seg_max = SEGMENTS_ADVERTISED,
		.blk_size = bdev->block_size,
		.physical_block_exp = __builtin_ctz(blocks_per_physical),
		.min_io_size = MIN(blocks_per_physical, UINT16_MAX),
		.opt_io_size = bdev->limits.boundary / bdev->block_size,
		.num_queues = VHOST_MAX_RINGS,
		.max_discard_sectors = MAX_RANGE_SECTORS,
		.max_discard_seg = 1,
		.discard_sector_alignment = bdev->unmap_granularity >> SECTOR_SHIFT,
		.max_write_zeroes_sectors = MAX_RANGE_SECTORS,
		.max_write_zeroes_seg = 1,
		.write_zeroes_may_unmap = bdev_supports(bdev, BDEV_UNMAP),
	};
}

static uint64_t features_for(const struct bdev *bdev, bool read_only)
{
	uint64_t features = BIT(VIRTIO_BLK_F_SIZE_MAX) | BIT(VIRTIO_BLK_F_SEG_MAX) |
			    BIT(VIRTIO_BLK_F_BLK_SIZE) | BIT(VIRTIO_BLK_F_TOPOLOGY) |
			    BIT(VIRTIO_BLK_F_MQ) | BIT(VIRTIO_BLK_F_FLUSH);

	if (read_only || bdev->read_only)
		return features | BIT(VIRTIO_BLK_F_RO);
	if (bdev_supports(bdev, BDEV_UNMAP))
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
	struct blk_controller *blk = blk_of(device);

	if (!blk->desc || device->features & BIT(VIRTIO_BLK_F_RO))
		return 0;
	return bdev_activate_wait(blk->desc, err);
}

static void stop_wait(struct vhost_device *device)
{
	if (blk_of(device)->desc)
		bdev_deactivate_wait(blk_of(device)->desc);
}

static void close_wait(struct vhost_device *device)
{
	struct bdev_desc *desc = blk_of(device)->desc;

	blk_of(device)->desc = NULL;
	if (desc)
		bdev_close_wait(desc);
}

static void bdev_event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct blk_controller *blk = arg;
	struct vhost_device *device = &blk->device;

	if (event == BDEV_EVENT_REPLACE)
		return;
	if (event == BDEV_EVENT_RESIZE) {
		describe_disk(blk);
		vhost_device_config_changed(device);
		return;
	}
	if (!device->ref.going)
		log_notice("%s: bdev %s is going; its requests will fail", device->name,
			   bdev_of(desc)->name);
	vhost_device_lock_wait(device);
	vhost_device_pause_wait(device);
	close_wait(device);
	vhost_device_resume_wait(device);
	vhost_device_unlock(device);
}

static void describe(const struct vhost_device *device, json_t *specific)
{
	const struct blk_controller *blk = blk_of(device);

	json_object_set_new(specific, "block",
			    json_pack("{sb ss? ss}", "readonly", blk->read_only, "bdev",
				      blk->desc ? bdev_of(blk->desc)->name : NULL, "transport",
				      TRANSPORT));
}

/* One whose bdev has gone could not be made again. */
static bool save_controller(const struct vhost_device *device, json_t *calls)
{
	const struct blk_controller *blk = blk_of(device);

	if (!blk->desc)
		return false;
	rpc_config_add(calls, "vhost_create_blk_controller",
		       json_pack("{ss ss so sb ss}", "ctrlr", device->name, "dev_name",
				 bdev_of(blk->desc)->name, "cpumask",
				 rpc_json_cores(&device->group.cores, ""), "readonly",
				 blk->read_only, "transport", TRANSPORT));
	return true;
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
	.save_config = save_controller,
	.close_wait = close_wait,
};

static int open_bdev_wait(struct blk_controller *blk, const char *name, struct error *err)
{
	AUTO_FREE char *user = string_printf("controller %s", blk->device.name);
	struct bdev_open_options options = {
		.access = blk->read_only ? BDEV_ACCESS_READ : BDEV_ACCESS_WRITE,
		.user = user,
		.is_export = true,
		.event_wait = bdev_event_wait,
		.arg = blk,
	};
	struct bdev *bdev = bdev_get(name, err);

	if (!bdev || bdev_open_wait(bdev, &options, &blk->desc, err))
		return err->code;
	memcpy(blk->serial, bdev->name, MIN(strlen(bdev->name), sizeof(blk->serial)));
	blk->device.group.drive_node = bdev->numa_node;
	blk->device.features = features_for(bdev, blk->read_only);
	describe_disk(blk);
	return 0;
}

struct create_args {
	const char *ctrlr, *dev_name, *cpumask, *transport;
	bool readonly, packed_ring;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct blk_controller *blk =
		vhost_device_create_wait(sizeof(*blk), &blk_ops, args->ctrlr, args->cpumask, err);

	(void)result;
	if (!blk)
		return RPC_INVALID_PARAMS;
	blk->read_only = args->readonly;

	int rc = open_bdev_wait(blk, args->dev_name, err);

	if (!rc)
		rc = vhost_device_listen(&blk->device, err);
	vhost_device_unlock(&blk->device);
	if (rc)
		vhost_device_delete_wait(&blk->device);
	return rc ? RPC_INVALID_PARAMS : 0;
}

RPC_METHOD(vhost_create_blk_controller, create_wait, struct create_args, RPC_RUNTIME | RPC_CHANGES,
	   "Serves a bdev as a virtio-blk disk, on a socket in the folder that -S sets.",
	   RPC_REQUIRED(ctrlr, "The controller's name, and its socket's"),
	   RPC_REQUIRED(dev_name, "The bdev"),
	   RPC_OPTIONAL(cpumask, "The cores that may serve it; by default every reactor's"),
	   RPC_OPTIONAL(readonly, "Refuse writes"),
	   RPC_OPTIONAL(packed_ring, "Has no effect: both kinds of ring are always offered"),
	   RPC_OPTIONAL(transport, "There is only one", RPC_CHOICES(TRANSPORT)),
	   RPC_IGNORED(packed_ring_recovery));

static void save_config(json_t *calls)
{
	vhost_save_config(&blk_ops, calls);
}

static void shutdown_wait(void)
{
	vhost_shutdown_wait(&blk_ops);
}

RPC_SUBSYSTEM(vhost_blk, .depends_on = {"bdev"}, .save_config = save_config,
	      .shutdown_wait = shutdown_wait);
