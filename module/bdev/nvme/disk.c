/* A namespace as a bdev, and keeping a drive's bdevs in line with its namespaces. */
#include "drive.h"

#include <inttypes.h>
#include <penstock/rpc.h>

static struct disk_channel *channel_at(const struct disk *disk, unsigned index)
{
	return container_of(disk->bdev.channels[index], struct disk_channel, channel);
}

static int open_wait(struct bdev *bdev, struct error *err)
{
	struct disk *disk = disk_of(bdev);
	struct drive *drive = drive_of(disk);

	(void)err;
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
	if (drive->direct)
		dma_translation_join();
	return 0;
}

static void close_wait(struct bdev *bdev)
{
	if (drive_of(disk_of(bdev))->direct)
		dma_translation_leave_wait();
}

static void describe(const struct bdev *bdev, json_t *specific)
{
	const struct disk *disk = disk_of(bdev);
	const struct nvme_info *info = drive_of(disk)->info;
	json_t *path = namespace_describe(&disk->ns, info, drive_json_trid(drive_of(disk)));

	if (info->link->transport->is_on_pci)
		json_object_set_new(path, "pci_address", json_string(info->link->address));
	json_object_set_new(specific, "nvme", json_pack("[o]", path));
	json_object_set_new(specific, "mp_policy", json_string("active_passive"));
}

static void destroy_wait(struct bdev *bdev)
{
	struct disk *disk = disk_of(bdev);

	/* It may be a controller of our own, which waits for us to hang up. */
	if (bdev_is_stopping())
		drive_begin_detach_wait(drive_of(disk));
	list_remove(&disk->link);
	condition_broadcast(&drive_of(disk)->changed);
	free(disk->writes);
	free(disk);
}

/* It has no reset: one guest's wish must not stall the others that share the drive. */
static bool loops_back(const struct bdev *bdev)
{
	const struct nvme_controller *controller = drive_of(disk_of(bdev))->controller;

	return controller && nvme_loops_back(controller);
}

static const struct bdev_ops disk_ops = {
	.channel_size = sizeof(struct disk_channel),
	.hands_over = true,
	.submit = pair_submit,
	.open_wait = open_wait,
	.close_wait = close_wait,
	.deactivate_wait = disk_flush_wait,
	.loops_back = loops_back,
	.describe = describe,
	.destroy_wait = destroy_wait,
};

int disks_add_wait(struct drive *drive, const struct nvme_namespace *ns, struct error *err)
{
	struct drive_disk *own = zalloc_aligned(sizeof(*own));
	struct disk *disk = &own->disk;

	own->drive = drive;
	disk_init(disk, drive->settings.name, drive->info, ns, drive->pair_count);
	disk->bdev.ops = &disk_ops;
	disk->bdev.is_unchosen = drive->attached || drive->settings.is_unchosen ||
				 config_is_restoring(&drive_kind, drive->settings.name);
	disk->bdev.numa_node = drive->info->link->numa_node;
	list_append(&drive->disks, &disk->link);

	int status = disk_choose_uuid(disk, err) ?: bdev_register_wait(&disk->bdev, err);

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

static int update_wait(struct drive *drive, const struct nvme_namespace *ns, struct error *err)
{
	struct disk *disk = disk_between(drive, ns->id, ns->id);

	if (!disk || !namespace_continues(&disk->ns, ns)) {
		drop_between_wait(drive, ns->id, ns->id);
		return disks_add_wait(drive, ns, err);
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

static int read_firmware(struct nvme_controller *controller, void *revision, struct error *err)
{
	return nvme_read_firmware(controller, revision, err);
}

static int scan_wait(struct drive *drive, bool first, struct error *err)
{
	struct nvme_namespace ns = {0};
	struct error refusal = {0};
	char firmware[sizeof(drive->info->firmware)] = "";

	if (!first && !drive_call_wait(drive, read_firmware, firmware, NULL))
		nvme_note_firmware(drive->controller, firmware);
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

bool disks_have_unflushed_writes(const struct drive *drive)
{
	const struct disk *disk;

	list_for_each(disk, &drive->disks, link)
		if (disk_unflushed_writes(disk))
			return true;
	return false;
}

void disks_settle_writes(struct drive *drive, bool are_durable, const char *why)
{
	struct disk *disk;

	list_for_each(disk, &drive->disks, link) {
		uint64_t count = disk_forget_writes(disk);

		if (!are_durable)
			bdev_cache_lost(&disk->bdev, count, why);
		else if (count)
			log_notice("bdev %s: its drive has saved %" PRIu64
				   " unflushed write%s, and is reset",
				   disk->bdev.name, count, count == 1 ? "" : "s");
	}
}
