/* A namespace as a bdev, and keeping a drive's bdevs in line with its namespaces. */
#include "drive.h"

#include <penstock/bdev_guard.h>
#include <penstock/rpc.h>
#include <stdio.h>
#include <string.h>

/* So that a drive that deallocates slowly still meets its deadline. */
#define MAX_UNMAP GiB

static struct disk_channel *channel_at(const struct disk *disk, unsigned index)
{
	return container_of(disk->bdev.channels[index], struct disk_channel, channel);
}

static int unmap_bounce_areas(struct nvme_controller *controller, void *disk, struct error *err)
{
	(void)err;
	for (unsigned i = 0; i < reactor_count(); i++) {
		const struct disk_channel *channel = channel_at(disk, i);

		if (channel->bounce_area.iov_len)
			nvme_unmap(controller, channel->bounce_iova, channel->bounce_area.iov_len);
	}
	return 0;
}

static int map_bounce_areas(struct nvme_controller *controller, void *disk, struct error *err)
{
	for (unsigned i = 0; i < reactor_count(); i++) {
		struct disk_channel *channel = channel_at(disk, i);
		struct iovec area = bdev_bounce_area(&channel->channel);
		int status = nvme_map(controller, area.iov_base, area.iov_len,
				      &channel->bounce_iova, err);

		if (status) {
			unmap_bounce_areas(controller, disk, NULL);
			return status;
		}
		channel->bounce_area = area;
	}
	return 0;
}

static int open_wait(struct bdev *bdev, struct error *err)
{
	struct disk *disk = disk_of(bdev);
	struct drive *drive = disk->drive;

	for (unsigned i = 0; i < reactor_count(); i++) {
		struct disk_channel *channel = channel_at(disk, i);

		channel->pair = drive->pairs[i % drive->pair_count];
		channel->owner = channel->pair->reactor;
		channel->direct = drive->direct;
		channel->writes = &disk->writes[i % drive->pair_count];
		channel->nsid = disk->ns.id;
		channel->block_shift = disk->ns.block_shift;
		channel->zeroes_may_deallocate = disk->ns.zeroes_may_deallocate;
	}

	int status = drive_call_wait(drive, map_bounce_areas, disk, err);

	if (status && err)
		error_prefix(err, "bdev %s", bdev->name);
	if (!status && drive->direct)
		dma_translation_join();
	return status;
}

static void close_wait(struct bdev *bdev)
{
	struct disk *disk = disk_of(bdev);

	if (disk->drive->direct)
		dma_translation_leave_wait();
	drive_call_wait(disk->drive, unmap_bounce_areas, disk, NULL);
}

static json_t *describe_controller(const struct nvme_info *info)
{
	const struct nvme_identify_controller *id = &info->identify;
	char vendor[8], nqn[sizeof(id->subnqn) + 1] = "";

	snprintf(vendor, sizeof(vendor), "0x%04x", id->vid);
	memcpy(nqn, id->subnqn, sizeof(id->subnqn));
	return json_pack("{si ss ss ss ss so s{si si si si} sb sb}", "cntlid", id->cntlid,
			 "vendor_id", vendor, "model_number", info->model, "serial_number",
			 info->serial, "firmware_revision", info->firmware, "subnqn",
			 rpc_json_text(nqn), "oacs", "security", !!(id->oacs & NVME_OACS_SECURITY),
			 "format", !!(id->oacs & NVME_OACS_FORMAT), "firmware",
			 !!(id->oacs & NVME_OACS_FIRMWARE), "ns_manage",
			 !!(id->oacs & NVME_OACS_NAMESPACES), "multi_ctrlr",
			 !!(id->cmic & NVME_CMIC_MULTI_CONTROLLER), "ana_reporting",
			 !!(id->cmic & NVME_CMIC_ANA));
}

static void describe(const struct bdev *bdev, json_t *specific)
{
	const struct disk *disk = disk_of(bdev);
	const struct nvme_info *info = disk->drive->info;
	AUTO_FREE char *version =
		string_printf("%u.%u", info->version >> 16, info->version >> 8 & 0xff);
	json_t *path =
		json_pack("{so so s{ss} s{sI sb}}", "trid", drive_json_trid(disk->drive),
			  "ctrlr_data", describe_controller(info), "vs", "nvme_version", version,
			  "ns_data", "id", (json_int_t)disk->ns.id, "can_share", disk->ns.shared);

	if (info->link->transport->shares_dma_space)
		json_object_set_new(path, "pci_address", json_string(info->link->address));
	json_object_set_new(specific, "nvme", json_pack("[o]", path));
	json_object_set_new(specific, "mp_policy", json_string("active_passive"));
}

static void destroy_wait(struct bdev *bdev)
{
	struct disk *disk = disk_of(bdev);

	/* It may be a controller of our own, which waits for us to hang up. */
	if (bdev_is_stopping())
		drive_begin_detach_wait(disk->drive);
	list_remove(&disk->link);
	condition_broadcast(&disk->drive->changed);
	free(disk->writes);
	free(disk);
}

/* It has no reset: one guest's wish must not stall the others that share the drive. */
static const struct bdev_ops disk_ops = {
	.channel_size = sizeof(struct disk_channel),
	.submit = pair_submit,
	.open_wait = open_wait,
	.close_wait = close_wait,
	.deactivate_wait = disk_flush_wait,
	.describe = describe,
	.destroy_wait = destroy_wait,
};

static bool is_taken(const uuid_t uuid)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	return bdev_find(text);
}

static void derive_uuid(struct disk *disk, const char *place)
{
	static const uuid_t space = {0x6f, 0x1c, 0x52, 0x9e, 0x0b, 0x74, 0x4d, 0x38,
				     0xa5, 0xe2, 0x47, 0x90, 0xc3, 0x1d, 0x8b, 0x66};
	const struct nvme_info *info = disk->drive->info;
	AUTO_FREE char *name =
		string_printf("%s/%s/%u/%s", info->model, info->serial, disk->ns.id, place);

	uuid_generate_sha1(disk->bdev.uuid, space, name, strlen(name));
}

/*
 * The same at every start. Cheap drives share their identifiers, even their serial numbers. The
 * second of such twins is saved as one, or it would pass for the first whenever that is missing.
 */
static int choose_uuid(struct disk *disk, struct error *err)
{
	const struct nvme_namespace *ns = &disk->ns;
	struct bdev *bdev = &disk->bdev;
	json_t *twins = disk->drive->settings.twins;
	AUTO_FREE char *key = string_printf("%u", ns->id);

	uuid_copy(bdev->uuid, uuid_is_null(ns->nguid) ? ns->uuid : ns->nguid);
	if (uuid_is_null(bdev->uuid))
		derive_uuid(disk, "");
	if (!is_taken(bdev->uuid) && !json_object_get(twins, key))
		return 0;
	if (is_taken(bdev->uuid) && ns->shared)
		return error_set(err, -EEXIST,
				 "namespace %u is attached already through another controller, and "
				 "multipath is not supported",
				 ns->id);
	derive_uuid(disk, disk->drive->info->link->address);
	json_object_set_new(twins, key, json_true());
	config_changed(&disk->drive->config);
	return 0;
}

static struct bdev_limits limits_of(const struct nvme_info *info, const struct nvme_namespace *ns)
{
	uint64_t block_size = BIT(ns->block_shift);

	return (struct bdev_limits){
		.max_transfer = info->max_transfer,
		.max_unmap = MIN(info->max_deallocate_blocks * block_size, MAX_UNMAP),
		.max_write_zeroes = MAX(
			MIN(info->max_write_zeroes, NVME_RW_MAX_BLOCKS * block_size), block_size),
		.boundary = ns->boundary_blocks * block_size,
	};
}

static uint32_t ops_of(const struct nvme_identify_controller *id, const struct nvme_namespace *ns)
{
	uint32_t ops = BIT(BDEV_READ) | BIT(BDEV_WRITE);

	if (id->vwc & NVME_VWC_PRESENT)
		ops |= BIT(BDEV_FLUSH);
	if (id->oncs & NVME_ONCS_DATASET && !ns->deallocates_to_ones)
		ops |= BIT(BDEV_UNMAP);
	if (id->oncs & NVME_ONCS_WRITE_ZEROES)
		ops |= BIT(BDEV_WRITE_ZEROES);
	return ops;
}

static int add_wait(struct drive *drive, const struct nvme_namespace *ns, struct error *err)
{
	struct disk *disk = zalloc_aligned(sizeof(*disk));

	disk->writes = zalloc_aligned(drive->pair_count * sizeof(*disk->writes));
	disk->drive = drive;
	disk->ns = *ns;
	disk->bdev = (struct bdev){
		.ops = &disk_ops,
		.product_name = "NVMe disk",
		.name = string_printf("%sn%u", drive->settings.name, ns->id),
		.size = ns->block_count << ns->block_shift,
		.block_size = BIT(ns->block_shift),
		.physical_block_size = ns->physical_block_size,
		.unmap_granularity = ns->deallocate_granularity,
		.native_ops = ops_of(&drive->info->identify, ns),
		.native_fua = true,
		.read_only = ns->write_protected,
		.is_unchosen =
			drive->attached || config_is_restoring(&drive_kind, drive->settings.name),
		.numa_node = drive->info->link->numa_node,
		.limits = limits_of(drive->info, ns),
	};
	list_append(&drive->disks, &disk->link);

	int status = choose_uuid(disk, err) ?: bdev_register_wait(&disk->bdev, err);

	if (status) {
		free(disk->bdev.name);
		destroy_wait(&disk->bdev);
	}
	return status;
}

/* The disk with the lowest namespace ID from `first` to `last` that is not on its way out. */
static struct disk *disk_between(struct drive *drive, uint32_t first, uint32_t last)
{
	struct disk *disk, *found = NULL;

	list_for_each(disk, &drive->disks, link)
		if (!disk->bdev.ref.going && disk->ns.id >= first && disk->ns.id <= last) {
			found = disk;
			last = disk->ns.id;
		}
	return found;
}

static void drop_between_wait(struct drive *drive, uint32_t first, uint32_t last)
{
	struct disk *disk;

	while ((disk = disk_between(drive, first, last))) {
		log_warning("bdev %s is removed: its namespace has gone, or has been replaced",
			    disk->bdev.name);
		bdev_unregister_wait(&disk->bdev);
	}
}

/* Whether a bdev's users can go on: it holds the same data, and no less of it. */
static bool continues(const struct nvme_namespace *was, const struct nvme_namespace *is)
{
	/* The UUID comes from a command of its own, which may have failed. */
	bool knows_uuids = !uuid_is_null(is->uuid) && !uuid_is_null(was->uuid);

	return is->block_shift == was->block_shift && is->block_count >= was->block_count &&
	       !(knows_uuids && uuid_compare(is->uuid, was->uuid)) &&
	       !memcmp(is->nguid, was->nguid, sizeof(is->nguid)) &&
	       !memcmp(is->eui64, was->eui64, sizeof(is->eui64));
}

static int update_wait(struct drive *drive, const struct nvme_namespace *ns, struct error *err)
{
	struct disk *disk = disk_between(drive, ns->id, ns->id);

	if (!disk || !continues(&disk->ns, ns)) {
		drop_between_wait(drive, ns->id, ns->id);
		return add_wait(drive, ns, err);
	}
	if (ns->block_count == disk->ns.block_count)
		return 0;
	disk->ns.block_count = ns->block_count;
	return bdev_resize_wait(&disk->bdev, ns->block_count << ns->block_shift, err);
}

static int next_namespace(struct nvme_controller *controller, void *ns, struct error *err)
{
	return nvme_next_namespace(controller, ns, err);
}

static int scan_wait(struct drive *drive, bool first, struct error *err)
{
	struct nvme_namespace ns = {0};
	struct error refusal = {0};

	for (unsigned count = 0; !drive->ref.going; count++) {
		uint32_t from = ns.id + 1;
		int status = drive_call_wait(drive, next_namespace, &ns, err);

		if (status == -ENOENT) {
			drop_between_wait(drive, from, UINT32_MAX);
			break;
		}
		if (status && status != -ENOTSUP)
			return status;
		if (count == NVME_MAX_NAMESPACES)
			return error_set(err, -E2BIG, "it has more than %d namespaces",
					 NVME_MAX_NAMESPACES);
		drop_between_wait(drive, from, status ? ns.id : ns.id - 1);
		if (status)
			refusal = *err;
		else if ((status = update_wait(drive, &ns, err)) && first)
			return status;
		if (status)
			log_warning("NVMe controller %s: %s", drive->settings.name, err->message);
	}
	if (!first || !list_is_empty(&drive->disks))
		return 0;
	*err = refusal;
	return refusal.code;
}

int disks_scan_wait(struct drive *drive, bool first, struct error *err)
{
	mutex_lock_wait(&drive->disks_lock);

	int status = scan_wait(drive, first, err);

	mutex_unlock(&drive->disks_lock);
	return status;
}

int disks_guard_removal(const struct drive *drive, struct error *err)
{
	const struct disk *disk;

	list_for_each(disk, &drive->disks, link)
		if (bdev_guard_removal(&disk->bdev, err))
			return -EACCES;
	return 0;
}

void disks_remove_wait(struct drive *drive)
{
	struct disk *disk;

	mutex_lock_wait(&drive->disks_lock);
	while ((disk = disk_between(drive, 0, UINT32_MAX)))
		bdev_unregister_wait(&disk->bdev);
	while (!list_is_empty(&drive->disks))
		condition_wait(&drive->changed, WAIT_FOREVER);
	mutex_unlock(&drive->disks_lock);
}
