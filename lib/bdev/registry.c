/* The list of bdevs, and the life of each from registration to removal. */
#include "internal.h"
#include "settings.h"

#include <inttypes.h>
#include <penstock/bdev_guard.h>

static struct list bdevs = LIST_INIT(bdevs);
static struct condition bdev_gone;
static unsigned being_destroyed;

struct bdev *registry_next(const struct bdev *previous)
{
	struct list *node = previous ? previous->link.next : bdevs.next;

	return node == &bdevs ? NULL : container_of(node, struct bdev, link);
}

struct bdev *bdev_next(const struct bdev *previous)
{
	ASSERT_CONTROL_THREAD();

	struct bdev *bdev = registry_next(previous);

	while (bdev && bdev->ref.going)
		bdev = registry_next(bdev);
	return bdev;
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct bdev *bdev = container_of(object, struct bdev, config);

	bdev->ops->save_config(bdev, calls);
}

static void deleted(const char *name)
{
	bdev_settings_forget(name, 0);
}

const struct config_kind bdev_kind = {
	.name = "bdev",
	.subsystem = "bdev",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.deleted = deleted,
	.hands_over = true, /* as far as each one's ops say */
};

static int check_geometry(const struct bdev *bdev, struct error *err)
{
	uint32_t block = bdev->block_size, physical = bdev->physical_block_size;

	if (!is_power_of_two(block) || block < 512 || block > BDEV_MAX_BLOCK_SIZE)
		return error_set(
			err, -EINVAL,
			"bdev %s: the block size, %u, must be a power of two from 512 to %" PRIu64,
			bdev->name, block, BDEV_MAX_BLOCK_SIZE);
	if (!is_power_of_two(physical))
		return error_set(err, -EINVAL,
				 "bdev %s: the physical block size, %u, must be a power of two",
				 bdev->name, physical);
	if (bdev->size % block)
		return error_set(err, -EINVAL,
				 "bdev %s: %" PRIu64
				 " bytes is not a whole number of %u-byte blocks",
				 bdev->name, bdev->size, block);
	if (bdev->height >= BDEV_MAX_HEIGHT)
		return error_set(err, -ELOOP,
				 "bdev %s: at most %d bdevs can be stacked on each other",
				 bdev->name, BDEV_MAX_HEIGHT);
	return 0;
}

/* An error, and no assertion, since a module passes on what its device says. */
static int check_limits(const struct bdev *bdev, struct error *err)
{
	const struct bdev_limits *limits = &bdev->limits;
	uint64_t sizes = limits->max_transfer | limits->max_unmap | limits->max_write_zeroes |
			 limits->boundary;

	if (limits->alignment > MIN(bdev->block_size, 4096))
		return error_set(
			err, -EINVAL,
			"bdev %s: the device needs buffers aligned to %u bytes; choose a block size no smaller",
			bdev->name, limits->alignment);
	if (sizes % bdev->block_size)
		return error_set(err, -EINVAL,
				 "bdev %s: the device's limits are not whole %u-byte blocks",
				 bdev->name, bdev->block_size);
	return 0;
}

int bdev_register_wait(struct bdev *bdev, struct error *err)
{
	assert(bdev_supports(bdev, BDEV_READ) &&
	       (bdev_supports(bdev, BDEV_WRITE) || bdev->read_only));
	bdev->physical_block_size = MAX(bdev->physical_block_size, bdev->block_size);
	bdev->unmap_granularity = MAX(bdev->unmap_granularity, bdev->physical_block_size);
	bdev->height = stack_height(bdev);
	if (bdev->height && !bdev->preferred_write_size) {
		const struct bdev *base = bdev_base(bdev, 0)->bdev;

		bdev->preferred_write_size = base->preferred_write_size;
		bdev->optimal_write_size = base->optimal_write_size;
	}
	if (uuid_is_null(bdev->uuid))
		uuid_generate_random(bdev->uuid);
	if (uuid_is_null(bdev->identity.uuid))
		uuid_copy(bdev->identity.uuid, bdev->uuid);

	int rc = bdev_is_stopping() ? error_set(err, -ECANCELED, "the daemon is stopping")
				    : check_geometry(bdev, err);

	if (!rc)
		rc = check_limits(bdev, err);
	if (!rc)
		rc = names_add_all(bdev, err);
	if (!rc && (rc = guard_new_bdev(bdev, err)))
		names_remove_all(bdev);
	if (rc)
		return rc;
	list_init(&bdev->descs);
	stats_init(&bdev->past_stats);
	list_append(&bdevs, &bdev->link);
	if (bdev->ops->save_config)
		config_add(&bdev->config, &bdev_kind, bdev->name);

	take_over_add(&bdev->take_over, &bdev_take_over_ops, bdev->name);
	modules_note(bdev, BDEV_HAS_COME);
	bdev_hold(bdev);
	modules_announce_wait(bdev);
	bdev_release(bdev);
	return 0;
}

void bdev_unregister_wait(struct bdev *bdev)
{
	char *name = bdev->name;
	struct activity closing;

	stop_await_exports_wait(bdev);
	if (!ref_retire(&bdev->ref))
		return;
	modules_note(bdev, BDEV_IS_GOING);
	config_remove(&bdev->config);
	take_over_remove(&bdev->take_over);
	settings_keep(bdev);
	qos_lift_wait(bdev);
	descs_notify_wait(bdev, BDEV_EVENT_REMOVE);
	ref_drain_wait(&bdev->ref);

	names_remove_all(bdev);
	list_remove(&bdev->link);
	cache_forget_guests(bdev);
	free(bdev->qos);
	histogram_destroy(bdev->histogram);
	being_destroyed++;
	activity_begin(&closing, "the closing of bdev", name);
	bdev->ops->destroy_wait(bdev);
	activity_end(&closing);
	being_destroyed--;
	free(name);
	condition_broadcast(&bdev_gone);
}

struct bdev *bdev_get_of_kind(const char *name, const struct bdev_ops *ops, struct error *err)
{
	struct bdev *bdev = bdev_get(name, err);

	if (bdev && bdev->ops != ops) {
		error_set(err, -ENODEV, "No such device: bdev %s is of another kind (%s)", name,
			  bdev->product_name);
		return NULL;
	}
	return bdev;
}

int bdev_delete_wait(const char *name, const struct bdev_ops *ops, struct error *err)
{
	struct bdev *bdev = bdev_get_of_kind(name, ops, err);

	if (!bdev)
		return -ENODEV;
	if (bdev_guard_removal(bdev, err))
		return -EACCES;

	AUTO_FREE char *own_name = string_copy(bdev->name);

	bdev_unregister_wait(bdev);
	deleted(own_name);
	return 0;
}

void registry_empty_wait(void)
{
	while (!list_is_empty(&bdevs) || being_destroyed) {
		struct bdev *newest = container_of(bdevs.prev, struct bdev, link);

		if (list_is_empty(&bdevs) || newest->ref.going)
			condition_wait(&bdev_gone, WAIT_FOREVER);
		else
			bdev_unregister_wait(newest);
	}
}
