/* The life of an array, and the coming and going of its bdev. */
#include "raid.h"

#include <penstock/env.h>
#include <penstock/log.h>
#include <stdio.h>
#include <string.h>

static struct list arrays = LIST_INIT(arrays);

struct array *array_next(const struct array *previous)
{
	ASSERT_CONTROL_THREAD();

	struct list *node = previous ? previous->link.next : arrays.next;

	return node == &arrays ? NULL : container_of(node, struct array, link);
}

struct array *array_find(const char *name)
{
	struct array *array;
	uuid_t uuid;
	bool is_uuid = !uuid_parse(name, uuid) && !uuid_is_null(uuid);

	list_for_each(array, &arrays, link)
		if (!strcmp(array->name, name) || (is_uuid && !uuid_compare(array->uuid, uuid)))
			return array;
	return NULL;
}

struct array *array_create_wait(const char *name, enum raid_level level, unsigned leg_count)
{
	struct array *array = zalloc(sizeof(*array) + leg_count * sizeof(struct leg));

	array->name = string_copy(name);
	array->level = level;
	array->leg_count = leg_count;
	for_each_slot(leg, array)
		leg->array = array;
	list_append(&arrays, &array->link);
	take_over_add(&array->take_over, &array_take_over_ops, name);
	array_lock_wait(array);
	return array;
}

void array_lock_wait(struct array *array)
{
	ref_lock_wait(&array->ref);
}

static void release(struct array *array)
{
	if (!ref_release(&array->ref) || !array->ref.going)
		return;
	free(array->obstacle);
	free(array->name);
	free(array);
}

bool array_lock_within_wait(struct array *array, uint64_t timeout_us)
{
	ref_hold(&array->ref);
	if (!mutex_lock_within_wait(&array->ref.lock, timeout_us))
		return true;
	release(array);
	return false;
}

void array_unlock(struct array *array)
{
	mutex_unlock(&array->ref.lock);
	release(array);
}

static struct bdev_desc *present_leg(const struct array *array, unsigned index)
{
	for_each_slot(leg, array)
		if (leg->desc && !index--)
			return leg->desc;
	return NULL;
}

int array_check_complete(const struct array *array, struct error *err)
{
	for_each_slot(leg, array) {
		if (leg->waiter.name && !leg->desc) {
			AUTO_FREE char *why = bdev_waiter_explain(&leg->waiter);

			return error_set(err, -ENODEV, "%s", why);
		}
	}
	return 0;
}

bool array_may_format(const struct array *array)
{
	for_each_slot(leg, array)
		if (leg->super || (leg->waiter.name && !leg->desc) ||
		    (leg->desc && !array->is_new &&
		     bdev_of(leg->desc)->retention == BDEV_KEEPS_DATA))
			return false;
	return present_leg(array, 0);
}

void array_set_in_sync(struct array *array, uint32_t slots)
{
	array->must_save |= array->in_sync & ~slots;
	array->in_sync = slots;
	config_changed(&array->config);
}

/* The state file gives its UUID to whatever is at a path, and to memory that is blank. */
uint32_t array_sources(const struct array *array)
{
	uint32_t slots = array->in_sync;

	for_each_slot(leg, array)
		if (!array->has_superblock && leg->desc &&
		    (!leg_has_same_disk(leg) ||
		     bdev_of(leg->desc)->retention == BDEV_KEEPS_UNTIL_EXIT))
			slots &= ~BIT(slot_of(leg));
	return slots;
}

void array_describe_in(const struct array *array, struct superblock *super)
{
	uuid_copy(super->uuid, array->uuid);
	uuid_copy(super->secret, array->secret);
	snprintf(super->name, sizeof(super->name), "%s", array->name);
	super->level = array->level;
	super->leg_count = array->leg_count;
	super->strip_kib = array->strip_kib;
	for_each_slot(leg, array)
		if (leg->desc)
			super->block_size = leg_shape(leg).block_size;
}

/* The bdev. */

/* A guest keeps running across a restart, at which a mirror may have other legs than it had. */
static void keep_shape(struct array *array, struct bdev *bdev)
{
	if (array->physical_block_size >= bdev->block_size &&
	    array->unmap_granularity % bdev->block_size == 0) {
		bdev->physical_block_size = array->physical_block_size;
		bdev->unmap_granularity = array->unmap_granularity;
	}
	array->physical_block_size = bdev->physical_block_size;
	array->unmap_granularity = bdev->unmap_granularity;
}

void array_disk_init(struct array_disk *disk, struct array *array, const struct bdev_ops *ops)
{
	struct bdev *bdev = &disk->bdev;

	if (uuid_is_null(array->uuid))
		uuid_generate_random(array->uuid);
	if (array->has_superblock && uuid_is_null(array->secret))
		uuid_generate_random(array->secret);
	disk->array = array;
	*bdev = (struct bdev){
		.ops = ops,
		.product_name = PRODUCT_NAME,
		.name = string_copy(array->name),
		.native_ops = BIT(BDEV_OP_COUNT) - 1,
		.native_fua = true,
		.exclusive = true,
		.numa_node = ENV_ANY_NODE,
	};
	uuid_copy(bdev->uuid, array->uuid);
	if (array->has_superblock)
		uuid_generate_sha1(bdev->secret, array->secret, "", 0);
	for_each_slot(leg, array) {
		if (!leg->desc)
			continue;

		const struct bdev *base = bdev_of(leg->desc);
		struct bdev_shape shape = leg_shape(leg);

		if (!bdev->block_size)
			bdev->numa_node = base->numa_node;
		bdev->block_size = shape.block_size;
		bdev->physical_block_size =
			MAX(bdev->physical_block_size, shape.physical_block_size);
		bdev->unmap_granularity = MAX(bdev->unmap_granularity, shape.unmap_granularity);
		bdev->read_only |= shape.read_only;
		bdev->exclusive &= base->exclusive;
		bdev->retention = MAX(bdev->retention, base->retention);
	}
	if (array->level == RAID_1)
		keep_shape(array, bdev);
	if (take_over_is_arriving())
		array_disk_inherit(disk);
}

int array_disk_register_wait(struct array_disk *disk, struct error *err)
{
	struct array *array = disk->array;

	array->bdev = &disk->bdev;
	array->is_new = false;
	array->has_started = true;
	for_each_slot(leg, array)
		leg->is_chosen = false;
	config_changed(&array->config);

	int rc = bdev_register_wait(&disk->bdev, err);

	if (rc)
		array_disk_discard_wait(disk);
	return rc;
}

void array_disk_discard_wait(struct array_disk *disk)
{
	char *name = disk->bdev.name;

	ref_retire(&disk->bdev.ref);
	disk->bdev.ops->destroy_wait(&disk->bdev);
	free(name);
}

void array_disk_free(struct array_disk *disk)
{
	struct array *array = disk->array;

	array->bdev = NULL;
	config_changed(&array->config);
	condition_broadcast(&array->bdev_gone);
	free(disk);
}

struct bdev_desc *array_disk_base(const struct bdev *bdev, unsigned index)
{
	return present_leg(array_of(bdev), index);
}

/* Starting and stopping. */

int array_try_start_wait(struct array *array)
{
	struct error err;

	if (array->bdev || array->ref.going || bdev_is_stopping())
		return 0;

	int rc = take_over_is_arriving()  ? array_inherit_bdev_wait(array, &err)
		 : array->level == RAID_1 ? raid1_start_wait(array, NULL, &err)
					  : stripe_start_wait(array, &err);
	AUTO_FREE char *earlier = array->obstacle;

	array->obstacle = rc ? string_copy(err.message) : NULL;
	config_changed(&array->config);
	/* Legs come one by one, so that one is missing is no news while they may. */
	if (rc && (!earlier || strcmp(earlier, err.message) != 0))
		log_write(rc == -ENODEV ? LOG_LEVEL_INFO : LOG_LEVEL_ERROR,
			  "array %s is not served: %s", array->name, err.message);
	return rc;
}

void array_stop_wait(struct array *array)
{
	if (array->bdev && !array->bdev->ref.going)
		bdev_unregister_wait(array->bdev);
	while (array->bdev)
		condition_wait(&array->bdev_gone, WAIT_FOREVER);
}

void array_delete_wait(struct array *array)
{
	ref_retire(&array->ref);
	array_stop_wait(array);
	for_each_slot(leg, array)
		leg_empty_wait(leg);
	config_remove(&array->config);
	take_over_remove(&array->take_over);
	list_remove(&array->link);
}

/* The module. */

static struct array *find_restoring(void)
{
	struct array *array;

	list_for_each(array, &arrays, link)
		if (array->is_restoring)
			return array;
	return NULL;
}

static void give_up_on_late_legs_wait(void)
{
	for (struct array *array; (array = find_restoring());) {
		array->is_restoring = false;
		if (array->bdev)
			continue;
		array_lock_wait(array);
		array_try_start_wait(array);
		if (!array->bdev && array->obstacle)
			log_warning("array %s is not served: %s", array->name, array->obstacle);
		array_unlock(array);
	}
}

static bool settles_later;

static void settle_later_wait(void *unused)
{
	(void)unused;
	take_over_yield_wait(TAKE_OVER_OBJECTS);

	int rc = bdev_waiters_finish_wait();

	settles_later = false;
	if (!rc)
		give_up_on_late_legs_wait();
}

void arrays_settle_later(void)
{
	settles_later = settles_later || !fiber_spawn(settle_later_wait, NULL);
}

/*
 * The state file has been loaded, so a mirror need wait no longer for a leg that it can spare. But
 * one that is only being unlocked would then have to be rebuilt, at every start.
 */
static void settle_wait(void)
{
	if (find_restoring() && bdev_waiters_are_in_progress())
		arrays_settle_later();
	if (!settles_later)
		give_up_on_late_legs_wait();
}

/* One that could not write its record, as in a full store, hears of no cure by itself. */
static void retry_wait(void)
{
	struct array *array;

	list_for_each(array, &arrays, link)
		array->is_restoring |= !array->bdev;
	give_up_on_late_legs_wait();
}

static const char *awaited_base(const char *name)
{
	const struct array *array = array_find(name);

	if (!array || array->bdev)
		return NULL;
	for_each_slot(leg, array)
		if (leg->waiter.name && !leg->desc)
			return leg->waiter.name;
	return "a leg of its array";
}

static void shutdown_wait(void)
{
	for (struct array *array; (array = array_next(NULL));) {
		array_lock_wait(array);
		if (!array->ref.going)
			array_delete_wait(array);
		array_unlock(array);
	}
}

static struct bdev_module module = {
	.settle_wait = settle_wait,
	.retry_wait = retry_wait,
	.awaited_base = awaited_base,
	.shutdown_wait = shutdown_wait,
};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}
