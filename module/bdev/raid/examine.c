/* Finding arrays by their superblocks. */
#include "raid1.h"

#include <string.h>

static struct array *find_by_uuid(const uuid_t uuid)
{
	struct array *array = array_next(NULL);

	while (array && uuid_compare(array->uuid, uuid))
		array = array_next(array);
	return array;
}

static int probe_wait(struct bdev *bdev, struct superblock *super, struct error *err)
{
	if (bdev->retention == BDEV_KEEPS_NOTHING ||
	    (bdev->ops->is_blank && bdev->ops->is_blank(bdev)))
		return -ENOENT;

	int rc = superblock_probe_wait(bdev, super, err);

	/* A new bdev's counters start with its users' requests, not with our look. */
	if (rc == -ENOENT && bdev_auto_examine)
		bdev_stats_wait(bdev, NULL, BDEV_STATS_RESET_ALL);
	if (!rc && bdev->read_only)
		return error_set(err, -EXDEV, "it is a leg of array %s, and read-only",
				 super->name);
	if (!rc && !superblock_is_at_home(super, bdev))
		return error_set(
			err, -EXDEV,
			"the superblock of array %s was written to another bdev, or by a guest",
			super->name);
	return rc;
}

static int check_mirror_wants(const struct leg *leg, const struct superblock *super,
			      struct error *err)
{
	const struct superblock *record = &raid1_of(leg->array->bdev)->record;

	if (record_names(record, super, slot_of(leg)) &&
	    (!leg->desc || leg->failure == LEG_IS_STRANGE))
		return 0;
	if (superblocks_have_diverged(super, record))
		return error_set(
			err, -EUCLEAN,
			"it and the legs that array %s is served from have each been written without the other; if it has the right data, delete the array and create it on this bdev",
			super->name);
	return error_set(err, -EXDEV, "array %s has gone on without it", super->name);
}

/* A slot that waits for one disk takes another only if that is proved to be the same member. */
static int check_wanted(const struct array *array, const struct bdev *bdev,
			const struct superblock *super, struct error *err)
{
	if (array->ref.going || uuid_compare(array->secret, super->secret) ||
	    array->level != super->level || array->leg_count != super->leg_count)
		return error_set(err, -EXDEV, "array %s has that UUID, and other legs",
				 array->name);

	const struct leg *leg = &array->legs[super->slot];

	if (array->bdev && array->level == RAID_1)
		return check_mirror_wants(leg, super, err);
	if (!leg->waiter.name || (!array->bdev && array->was_found &&
				  (!leg->super || leg->super->sequence < super->sequence)))
		return bdev->ref.going ? -ENOENT : 0;
	return error_set(err, -EXDEV, "array %s has bdev %s in its place", array->name,
			 leg->waiter.name);
}

static int assemble_wait(struct bdev *bdev, const struct superblock *super, struct error *err)
{
	struct array *array = find_by_uuid(super->uuid);

	if (array && array->bdev && bdev_stands_on(bdev, array->bdev))
		return error_set(err, -EXDEV, "it is stacked on array %s", array->name);
	if (!array && (array_find(super->name) || !bdev_name_is_free(super->name)))
		return error_set(err, -EEXIST, "the name of its array, %s, is taken", super->name);
	if (array) {
		array_lock_wait(array);
	} else {
		array = array_create_wait(super->name, super->level, super->leg_count);
		array->strip_kib = super->strip_kib;
		array->has_superblock = array->was_found = true;
		uuid_copy(array->uuid, super->uuid);
		uuid_copy(array->secret, super->secret);
		config_add(&array->config, &array_kind, array->name);
	}

	int rc = check_wanted(array, bdev, super, err);

	if (!rc) {
		struct leg *leg = &array->legs[super->slot];

		leg_empty_wait(leg);
		leg_name(leg, bdev->name, NULL, NULL);
		leg_offer_wait(leg, bdev);
	}
	array_unlock(array);
	return rc;
}

/* A successor is told of every array that has been found. */
static void examine_wait(struct bdev *bdev)
{
	if (take_over_is_arriving())
		return;

	AUTO_FREE struct superblock *super = zalloc_aligned(sizeof(*super));
	struct error err;
	int rc = probe_wait(bdev, super, &err) ?: assemble_wait(bdev, super, &err);

	if (rc && rc != -ENOENT && !bdev->ref.going)
		log_write(rc == -EXDEV ? LOG_LEVEL_NOTICE : LOG_LEVEL_ERROR,
			  "no array is assembled from bdev %s: %s", bdev->name, err.message);
}

static struct bdev_module module = {.examine_wait = examine_wait};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}
