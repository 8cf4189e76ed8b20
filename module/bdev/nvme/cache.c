/* Counting the writes that lie in a controller's volatile cache. */
#include "namespace.h"

#include <penstock/app.h>

uint64_t disk_count_writes(const struct disk *disk)
{
	uint64_t sum = 0;

	for (unsigned i = 0; i < disk->queue_count; i++)
		sum += load_once(disk->writes[i].value);
	return sum;
}

uint64_t disk_unflushed_writes(const struct disk *disk)
{
	uint64_t flushed = load_acquire(disk->flushed_writes);

	return bdev_supports(&disk->bdev, BDEV_FLUSH) ? disk_count_writes(disk) - flushed : 0;
}

__attribute__((noinline)) void disk_note_flush(const struct bdev_io *io)
{
	struct disk *disk = disk_of(io->hop.channel->bdev);
	uint64_t writes = disk_count_writes(disk);

	store_max(&disk->flushed_writes, writes - (uint32_t)(writes - io->hop.counts[COVERED]));
}

uint64_t disk_forget_writes(struct disk *disk)
{
	uint64_t count = disk_unflushed_writes(disk);

	store_max(&disk->flushed_writes, disk_count_writes(disk));
	return count;
}

void disk_flush_wait(struct bdev *bdev)
{
	struct error err;

	if (bdev_last_flush_wait(bdev, disk_unflushed_writes(disk_of(bdev)), &err) &&
	    app_is_stopping())
		app_fail_at_exit(&err);
}
