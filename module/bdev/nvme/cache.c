/* Counting the writes that lie in a drive's volatile cache, and accounting for them at a reset. */
#include "drive.h"

#include <inttypes.h>
#include <penstock/app.h>

uint64_t disk_count_writes(const struct disk *disk)
{
	uint64_t sum = 0;

	for (unsigned i = 0; i < disk->drive->pair_count; i++)
		sum += load_once(disk->writes[i].value);
	return sum;
}

static uint64_t unflushed_writes(const struct disk *disk)
{
	return bdev_supports(&disk->bdev, BDEV_FLUSH)
		       ? disk_count_writes(disk) - load_once(disk->flushed_writes)
		       : 0;
}

bool disks_have_unflushed_writes(const struct drive *drive)
{
	const struct disk *disk;

	list_for_each(disk, &drive->disks, link)
		if (unflushed_writes(disk))
			return true;
	return false;
}

void disks_settle_writes(struct drive *drive, bool are_durable, const char *why)
{
	struct disk *disk;

	list_for_each(disk, &drive->disks, link) {
		uint64_t count = unflushed_writes(disk);

		disk->flushed_writes += count;
		if (!are_durable)
			bdev_cache_lost(&disk->bdev, count, why);
		else if (count)
			log_notice("bdev %s: its drive has saved %" PRIu64
				   " unflushed write%s, and is reset",
				   disk->bdev.name, count, count == 1 ? "" : "s");
	}
}

void disk_flush_wait(struct bdev *bdev)
{
	struct error err;

	if (bdev_last_flush_wait(bdev, unflushed_writes(disk_of(bdev)), &err) && app_is_stopping())
		app_fail_at_exit(&err);
}
