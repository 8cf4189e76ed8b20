/*
 * Volumes as bdevs. A volume has one whenever its store is served and its image, if it needs one,
 * is there. Their coming and going never takes a store's lock, since stores may be stacked on each
 * other's volumes.
 */
#include "operations.h"

#include <inttypes.h>
#include <string.h>

static struct list awaiting_image = LIST_INIT(awaiting_image); /* volumes */
static struct list with_image = LIST_INIT(with_image);	       /* disks */

static struct disk *disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct disk, bdev);
}

void disk_lock_wait(struct lvol *volume)
{
	ref_lock_wait(&volume->ref);
}

void disk_unlock(struct lvol *volume)
{
	ref_unlock(&volume->ref);
}

static void channel_start(struct bdev_channel *base)
{
	struct disk_channel *channel = disk_channel_of(base);

	channel->volume = disk_of(base->bdev)->volume;
	channel->store = channel->volume->store;
	channel->lower = channel->store->base;
}

static struct bdev_desc *base_at(const struct bdev *bdev, unsigned index)
{
	const struct disk *disk = disk_of(bdev);
	struct bdev_desc *bases[] = {disk->volume->store->base, disk->image ?: disk->spare_image,
				     disk->image ? disk->spare_image : NULL};

	return index < ARRAY_SIZE(bases) ? bases[index] : NULL;
}

static int activate_wait(struct bdev *bdev, struct error *err)
{
	(void)err;
	disk_of(bdev)->active = true;
	return 0;
}

static void deactivate_wait(struct bdev *bdev)
{
	disk_of(bdev)->active = false;
}

static bool cache_id(const struct bdev *bdev, uuid_t id)
{
	return bdev_cache_id(bdev_of(disk_of(bdev)->volume->store->base), id);
}

/* The spare image, or none, takes the other's place. */
static void switch_image(struct disk *disk)
{
	struct bdev_desc *old = disk->image;

	disk->image = disk->spare_image;
	disk->spare_image = old;
	list_remove(&disk->image_link);
	if (disk->image)
		list_append(&with_image, &disk->image_link);
}

static void close_spare_image_wait(struct disk *disk)
{
	struct bdev_desc *spare = disk->spare_image;

	disk->spare_image = NULL;
	if (spare)
		bdev_close_wait(spare);
}

static void destroy_wait(struct bdev *bdev)
{
	struct disk *disk = disk_of(bdev);

	close_spare_image_wait(disk);
	switch_image(disk);
	close_spare_image_wait(disk);
	disk->volume->disk = NULL;
	condition_broadcast(&disk->volume->changed);
	free(disk->alias);
	free(disk);
}

const struct bdev_ops disk_ops = {
	.channel_size = sizeof(struct disk_channel),
	.submit = disk_submit,
	.start_piece = disk_start_piece,
	.awaits_space = disk_awaits_space,
	.base = base_at,
	.channel_start = channel_start,
	.activate_wait = activate_wait,
	.deactivate_wait = deactivate_wait,
	.extent_wait = disk_extent_wait,
	.changed_wait = disk_changed_wait,
	.is_blank = disk_is_blank,
	.cache_id = cache_id,
	.describe_wait = disk_describe_wait,
	.destroy_wait = destroy_wait,
	.hands_over = true,
};

/* Names. */

int disk_check_alias(const char *store_name, const char *volume_name, struct error *err)
{
	AUTO_FREE char *alias = string_printf("%s/%s", store_name, volume_name);

	return bdev_find(alias) ? error_set(err, -EEXIST,
					    "File exists: there is a bdev named %s already", alias)
				: 0;
}

void disk_update_alias(struct lvol *volume)
{
	struct disk *disk = volume->disk;
	struct error err;

	if (!disk || !disk->bdev.names)
		return;
	if (disk->alias)
		bdev_remove_alias(&disk->bdev, disk->alias);
	free(disk->alias);
	disk->alias = string_printf("%s/%s", volume->store->super.name, volume->state.name);
	if (bdev_add_alias(&disk->bdev, disk->alias, &err) < 0)
		log_error("volume %s goes by its UUID only: %s", disk->alias, err.message);
}

struct bdev *lvol_bdev(const struct lvol *volume)
{
	struct bdev *bdev = volume->disk ? &volume->disk->bdev : NULL;

	return bdev && bdev->names && !bdev->ref.going ? bdev : NULL;
}

static struct lvol *find_in(const struct lvstore *store, const char *name)
{
	size_t length = strlen(store->super.name);
	bool is_alias = strncmp(name, store->super.name, length) == 0 && name[length] == '/';
	uuid_t uuid;
	bool is_uuid = uuid_parse(name, uuid) == 0;

	for (size_t i = 0; i < store->volume_count && (is_alias || is_uuid); i++) {
		struct lvol *volume = store->volumes[i];

		if (is_uuid ? uuid_compare(uuid, volume->state.uuid) == 0
			    : strcmp(name + length + 1, volume->state.name) == 0)
			return volume;
	}
	return NULL;
}

struct lvol *lvol_find(const char *name)
{
	ASSERT_CONTROL_THREAD();

	const struct bdev *bdev = bdev_find(name);
	struct lvol *volume = bdev && bdev->ops == &disk_ops ? disk_of(bdev)->volume : NULL;

	for (struct lvstore *store = NULL; !volume && (store = lvstore_next(store));)
		volume = find_in(store, name);
	return volume;
}

bool disk_is_blank(const struct bdev *bdev)
{
	return bdev->ops == &disk_ops &&
	       (bdev->size < JOURNAL_OFFSET ||
		volume_begins_with_zeros(disk_of(bdev)->volume, JOURNAL_OFFSET));
}

/* A guest can learn its volume's UUID, but not its store's, so it cannot forge this. */
void disk_identify_base(const struct bdev *base, uuid_t id)
{
	if (base->ops == &disk_ops)
		uuid_generate_sha1(id, disk_of(base)->volume->store->super.uuid,
				   (const char *)base->uuid, sizeof(uuid_t));
	else
		uuid_copy(id, base->uuid);
}

/* Images. */

int disk_check_not_image(const struct lvol *volume, struct error *err)
{
	const struct disk *disk;

	list_for_each(disk, &with_image, image_link)
		if (uuid_compare(disk->volume->state.image_uuid, volume->state.uuid) == 0)
			return error_set(
				err, -EBUSY,
				"volume %s is the external snapshot of %s/%s; inflate or delete that first",
				volume->state.name, disk->volume->store->super.name,
				disk->volume->state.name);
	return 0;
}

int disk_check_holds_no_store(const struct lvol *volume, struct error *err)
{
	for (const struct lvstore *inner = NULL;
	     lvol_bdev(volume) && (inner = lvstore_next(inner));)
		if (bdev_stands_on(bdev_of(inner->base), lvol_bdev(volume)))
			return volume_refuse(
				volume, err, -EBUSY,
				"holds an open volume store, whose base must stay as it is");
	return 0;
}

int disk_check_image(const struct lvstore *store, const struct bdev *image, uint64_t size,
		     struct error *err)
{
	if (image->ops == &disk_ops && disk_of(image)->volume->store == store)
		return error_set(err, -EINVAL,
				 "bdev %s is a volume of this store; use bdev_lvol_clone",
				 image->name);
	if (image->block_size > store->super.block_size)
		return error_set(err, -EINVAL,
				 "bdev %s has blocks of %u bytes, larger than the store's %u",
				 image->name, image->block_size, store->super.block_size);
	if (!size)
		return error_set(err, -EINVAL, "bdev %s is empty", image->name);
	if (size % image->block_size)
		return error_set(
			err, -EINVAL,
			"bdev %s has larger blocks than when it was cloned; create it with blocks of %d bytes",
			image->name, MIN_BLOCK_SIZE);
	if (bdev_shape(image).size < size)
		return error_set(err, -ERANGE, "bdev %s has shrunk to %" PRIu64 " bytes",
				 image->name, bdev_shape(image).size);
	if (image->height + 1 >= BDEV_MAX_HEIGHT)
		return error_set(err, -ELOOP, "at most %d bdevs can be stacked on each other",
				 BDEV_MAX_HEIGHT);
	return 0;
}

static void await_image(struct lvol *volume)
{
	if (!volume->ref.going && !list_is_linked(&volume->awaiting_link))
		list_append(&awaiting_image, &volume->awaiting_link);
}

static void image_event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct lvol *volume = arg;

	if (event == BDEV_EVENT_REPLACE)
		image_moved_wait(volume->store);
	if (event != BDEV_EVENT_REMOVE)
		return;
	disk_lock_wait(volume);
	if (volume->disk && volume->disk->image == desc) {
		disk_unregister_wait(volume);
		await_image(volume);
	}
	disk_unlock(volume);
}

/* Whatever its other clones read, so that all of them follow a move that is under way. */
static struct bdev *find_image(const uuid_t uuid, const char *text)
{
	struct bdev *bdev = bdev_find(text);
	const struct disk *disk;

	list_for_each(disk, &with_image, image_link)
		if (bdev && uuid_compare(disk->volume->state.image_uuid, uuid) == 0)
			return bdev_of(disk->image);
	return bdev;
}

int disk_open_spare_image_wait(struct lvol *volume, const struct volume_record *state,
			       struct error *err)
{
	struct disk *disk = volume->disk;
	struct bdev_open_options options = {
		.access = BDEV_ACCESS_CLAIM_READ,
		.user = "a volume that is its clone",
		.event_wait = image_event_wait,
		.may_replace_wait = image_may_move,
		.arg = volume,
	};
	char uuid[UUID_STR_LEN];

	if (!disk || !state->image_clusters)
		return 0;
	uuid_unparse_lower(state->image_uuid, uuid);

	struct bdev *image = find_image(state->image_uuid, uuid);

	if (!image)
		return error_set(err, -ENODEV,
				 "it waits for its external snapshot, the bdev with UUID %s", uuid);

	int rc =
		disk_check_image(volume->store, image, state_image_size(volume->store, state), err);

	if (rc == 0 && lvol_bdev(volume))
		rc = bdev_check_new_base(&disk->bdev, image, err);
	if (rc == 0 && (rc = bdev_open_wait(image, &options, &disk->spare_image, err)) == 0 &&
	    lvol_bdev(volume))
		bdev_bases_changed(&disk->bdev);
	return rc;
}

void disk_switch_image(struct lvol *volume)
{
	if (volume->disk && (volume->disk->spare_image || !volume->state.image_clusters))
		switch_image(volume->disk);
}

void disk_end_change_wait(struct lvol *volume)
{
	if (volume->disk)
		close_spare_image_wait(volume->disk);
	if (lvol_bdev(volume))
		bdev_bases_changed(lvol_bdev(volume));
	disk_register_wait(volume);
}

/* Coming and going. */

static struct disk *new_disk(struct lvol *volume)
{
	const struct lvstore *store = volume->store;
	const struct bdev *base = bdev_of(store->base);
	struct disk *disk = zalloc(sizeof(*disk));

	disk->volume = volume;
	disk->bdev = (struct bdev){
		.ops = &disk_ops,
		.product_name = "Logical Volume",
		.name = zalloc(UUID_STR_LEN),
		.size = volume_size(volume),
		.block_size = store->super.block_size,
		.physical_block_size = MIN(base->physical_block_size, store->granule_size),
		.unmap_granularity = store->granule_size,
		.native_ops = base->read_only ? BIT(BDEV_READ) : BIT(BDEV_OP_COUNT) - 1,
		.read_only = volume->state.flags & VOLUME_READ_ONLY || store->damage_count ||
			     base->read_only,
		.exclusive = true,
		.child_count = 1,
		.numa_node = base->numa_node,
		.retention = base->retention,
	};
	uuid_copy(disk->bdev.uuid, volume->state.uuid);
	disk_identify_base(&disk->bdev, disk->bdev.secret);
	uuid_unparse_lower(volume->state.uuid, disk->bdev.name);
	return disk;
}

void disk_register_wait(struct lvol *volume)
{
	if (volume->disk || volume->ref.going)
		return;

	list_remove(&volume->awaiting_link); /* it may have another image by now */

	struct disk *disk = volume->disk = new_disk(volume);
	char *name = disk->bdev.name;
	struct error err;
	int rc = disk_open_spare_image_wait(volume, &volume->state, &err);

	switch_image(disk);
	if (rc < 0) {
		await_image(volume);
	} else if ((rc = bdev_register_wait(&disk->bdev, &err)) == 0) {
		streams_wake();
		return;
	}
	log_write(rc == -ENODEV ? LOG_LEVEL_NOTICE : LOG_LEVEL_ERROR,
		  "volume %s/%s has no bdev: %s", volume->store->super.name, volume->state.name,
		  err.message);
	destroy_wait(&disk->bdev);
	free(name);
}

void disk_unregister_wait(struct lvol *volume)
{
	list_remove(&volume->awaiting_link);
	if (volume->disk)
		bdev_unregister_wait(&volume->disk->bdev);
	while (volume->disk)
		condition_wait(&volume->changed, WAIT_FOREVER);
}

void disk_offer_wait(struct lvol *volume)
{
	disk_lock_wait(volume);
	disk_register_wait(volume);
	disk_unlock(volume);
}

void disk_withdraw_wait(struct lvol *volume)
{
	ref_retire(&volume->ref);
	stream_abort(volume);
	disk_lock_wait(volume);
	disk_unregister_wait(volume);
	disk_unlock(volume);
	ref_drain_wait(&volume->ref);
}

/* This module comes before the others, which may be waiting for a volume under its alias. */
static void appeared_wait(struct bdev *bdev)
{
	struct list theirs = LIST_INIT(theirs);
	struct lvol *volume;

	if (bdev->ops == &disk_ops)
		disk_update_alias(disk_of(bdev)->volume);
	list_for_each_safe(volume, &awaiting_image, awaiting_link) {
		if (uuid_compare(volume->state.image_uuid, bdev->uuid) == 0) {
			list_remove(&volume->awaiting_link);
			list_append(&theirs, &volume->awaiting_link);
		}
	}
	while ((volume = list_first(&theirs, struct lvol, awaiting_link))) {
		list_remove(&volume->awaiting_link);
		disk_offer_wait(volume);
	}
	handover_bdev_appeared_wait(bdev);
}

static struct bdev_module module = {.appeared_wait = appeared_wait};

static __attribute__((constructor(1000))) void add_module(void)
{
	bdev_module_add(&module);
}
