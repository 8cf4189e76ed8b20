/*
 * An image that is moved to another bdev. Its clones' descriptors follow by themselves, and their
 * records must name the new bdev before the old one may be deleted.
 */
#include "operations.h"

static bool stands_on_uuid(const struct bdev *bdev, const uuid_t uuid)
{
	const struct bdev_desc *base;

	if (uuid_compare(bdev->uuid, uuid) == 0)
		return true;
	for (unsigned i = 0; (base = bdev_base(bdev, i)); i++)
		if (stands_on_uuid(bdev_of(base), uuid))
			return true;
	return false;
}

/* A filter that has been put over the image, as for the time of a move, is not the image. */
static bool has_moved(const struct lvol *volume)
{
	return volume->disk && volume->disk->image &&
	       !stands_on_uuid(bdev_of(volume->disk->image), volume->state.image_uuid);
}

int image_may_move(const struct bdev *old, const struct bdev *new, void *arg, struct error *err)
{
	const struct lvol *volume = arg;
	const struct bdev_desc *image = volume->disk->image;

	if (!image || bdev_of(image) != old)
		return 0;
	return store_check_writable(volume->store, err)
		       ?: disk_check_image(volume->store, new,
					   state_image_size(volume->store, &volume->state), err);
}

/* Snapshots may have been taken since the switch, so this looks at every volume. */
void image_moved_wait(struct lvstore *store)
{
	struct lvol *volume;
	struct error err;

	if (lvstore_lock_wait(store, NULL) < 0)
		return;
	for (size_t i = 0; (volume = lvstore_volume_at(store, i)); i++) {
		struct image_record record = {
			.head = {.type = RECORD_IMAGE, .id = volume->state.head.id}};

		if (!has_moved(volume))
			continue;
		uuid_copy(record.uuid, bdev_of(volume->disk->image)->uuid);
		if (operation_commit_one_wait(store, &record.head, (struct cost){0}, &err) < 0)
			log_error(
				"volume %s/%s cannot note that its external snapshot has moved, so keep the old bdev: %s",
				store->super.name, volume->state.name, err.message);
	}
	lvstore_unlock(store);
}
