/*
 * Locking and pausing several volumes. One may stand on another, by way of its image, so the order
 * matters: disks' locks are taken from the bottom up, as a removal takes them, and pauses go from
 * the top down, since a request cannot end while a bdev under it is paused.
 */
#include "operations.h"

/* An image may be slow, and those that are paused already wait for it. So its clones go first. */
static unsigned rank(const struct group_member *member)
{
	const struct disk *disk = member->volume->disk;

	return disk ? 2 * disk->bdev.height + (disk->image != NULL) : 0;
}

static int lowest_first(const void *a, const void *b)
{
	return (int)rank(a) - (int)rank(b);
}

struct group group_lock_wait(struct lvol *const *volumes, size_t count)
{
	struct group group = {count, zalloc(count * sizeof(*group.members))};

	for (size_t i = 0; i < count; i++)
		group.members[i].volume = volumes[i];
	qsort(group.members, count, sizeof(*group.members), lowest_first);
	for (size_t i = 0; i < count; i++)
		disk_lock_wait(group.members[i].volume);
	return group;
}

void group_unlock(struct group *group)
{
	for (size_t i = 0; i < group->count; i++)
		disk_unlock(group->members[i].volume);
	free(group->members);
}

void group_pause_wait(struct group *group)
{
	qsort(group->members, group->count, sizeof(*group->members), lowest_first);
	for (size_t i = group->count; i--;) {
		struct bdev *bdev = group->members[i].paused = lvol_bdev(group->members[i].volume);

		if (bdev) {
			bdev_hold(bdev);
			bdev_pause_wait(bdev);
		}
	}
}

void group_resume_wait(struct group *group)
{
	for (size_t i = 0; i < group->count; i++) {
		struct bdev *bdev = group->members[i].paused;

		if (bdev) {
			bdev_resume_wait(bdev);
			bdev_release(bdev);
		}
	}
}
