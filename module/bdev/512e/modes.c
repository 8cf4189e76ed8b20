/* Turning the lock on for the first partial write, and off again a while after the last. */
#include "emulation.h"

#include <penstock/log.h>

#define QUIET_US (1000 * 1000)

LOG_FLAG(bdev_512e)

static void merge_until_quiet_wait(struct emulated_disk *disk)
{
	emulation_set_mode_wait(disk, MERGING);
	while (emulation_was_merging_wait(disk) && !disk->closing)
		condition_wait(&disk->changed, QUIET_US);
	emulation_set_mode_wait(disk, LOCKING);
}

static void serve_asks_wait(struct message *message)
{
	struct emulated_disk *disk = container_of(message, struct emulated_disk, first_ask);
	const struct bdev *bdev = &disk->declared.bdev;
	unsigned served;

	do {
		log_debug(bdev_512e, "%s: writes take locks", bdev->name);
		emulation_set_mode_wait(disk, LOCKING);
		bdev_barrier_wait(declared_bdev_base(bdev));
		do {
			merge_until_quiet_wait(disk);
			/* A write that has asked by now has ended, or is seen in the next line. */
			served = load_acquire(disk->asks);
		} while (emulation_was_merging_wait(disk));
		emulation_set_mode_wait(disk, FORWARDING);
		log_debug(bdev_512e, "%s: writes are forwarded", bdev->name);
	} while (__atomic_sub_fetch(&disk->asks, served, __ATOMIC_ACQ_REL));
	condition_broadcast(&disk->changed);
}

void emulation_ask_to_merge(struct emulated_disk *disk)
{
	if (__atomic_fetch_add(&disk->asks, 1, __ATOMIC_ACQ_REL))
		return;
	disk->first_ask.deliver_wait = serve_asks_wait;
	control_post(&disk->first_ask);
}

int emulation_open_wait(struct bdev *bdev, struct error *err)
{
	struct emulated_disk *disk = emulated_disk_of(bdev);

	(void)err;
	disk->lock = zalloc_aligned(sizeof(*disk->lock));
	disk->closing = false;
	return 0;
}

void emulation_close_wait(struct bdev *bdev)
{
	struct emulated_disk *disk = emulated_disk_of(bdev);

	disk->closing = true;
	condition_broadcast(&disk->changed);
	while (load_acquire(disk->asks))
		condition_wait(&disk->changed, WAIT_FOREVER);
	free(disk->lock);
}
