/* How bdevs stand on each other, as their `base` ops tell it. */
#include "internal.h"

bool stack_holds(const struct bdev *bdev, const struct bdev_desc *desc)
{
	for_each_base(base, bdev)
		if (base == desc)
			return true;
	return false;
}

unsigned stack_height(const struct bdev *bdev)
{
	unsigned height = 0;

	for_each_base(base, bdev)
		height = MAX(height, stack_height(base->bdev) + 1);
	return height;
}

static unsigned drain_height(const struct bdev *bdev, unsigned most)
{
	if (!most)
		return 0;

	unsigned height = bdev->moves_to ? drain_height(bdev->moves_to, most - 1) + 1 : 0;

	for_each_base(base, bdev)
		height = MAX(height, drain_height(base->bdev, most - 1) + 1);
	return height;
}

unsigned bdev_drain_height(const struct bdev *bdev)
{
	return drain_height(bdev, BDEV_DRAIN_HEIGHTS - 1);
}

/* Its data is on its first base and on those that it writes, unlike a clone's image. */
static enum bdev_retention retention_of_bases(const struct bdev *bdev)
{
	enum bdev_retention retention = bdev_base(bdev, 0)->bdev->retention;

	for_each_base(base, bdev)
		if (access_writes(base->options.access))
			retention = MAX(retention, base->bdev->retention);
	return retention;
}

/* Returns whether `bdev` stands on `changed`, however far above it. */
static bool follow(struct bdev *bdev, const struct bdev *changed, bool stays_exclusive)
{
	bool is_above = false;

	for_each_base(base, bdev) {
		if (base->bdev != changed && !follow(base->bdev, changed, stays_exclusive))
			continue;
		is_above = true;
		/* A flush that was answered up here would vouch for a cache that it never saw. */
		if (bdev_supports(base->bdev, BDEV_FLUSH))
			store_once(bdev->native_ops, bdev->native_ops | BIT(BDEV_FLUSH));
		bdev->exclusive &= stays_exclusive;
		if (base == bdev->ops->base(bdev, 0))
			bdev->numa_node = base->bdev->numa_node;
	}
	if (is_above) {
		bdev->height = stack_height(bdev);
		bdev->retention = retention_of_bases(bdev);
	}
	return is_above;
}

/*
 * The channels need not be told: an op that is missing from `direct_ops` takes the careful path,
 * which asks the bdev.
 */
void stack_update_above(const struct bdev *changed, bool stays_exclusive)
{
	for (struct bdev *bdev = NULL; (bdev = registry_next(bdev));)
		follow(bdev, changed, stays_exclusive);
}

/* The most steps down from `top` to `bdev`, or -1 where it does not stand on that. */
static int distance(const struct bdev *top, const struct bdev *bdev)
{
	int most = top == bdev ? 0 : -1;

	for_each_base(base, top) {
		int below = distance(base->bdev, bdev);

		if (below >= 0)
			most = MAX(most, below + 1);
	}
	return most;
}

bool bdev_stands_on(const struct bdev *top, const struct bdev *bdev)
{
	return distance(top, bdev) >= 0;
}

unsigned bdev_move_sides(const struct bdev *bdev)
{
	unsigned sides = 0;

	for (const struct bdev *top = NULL; (top = registry_next(top));)
		if (top->move_side && bdev_stands_on(top, bdev))
			sides |= top->move_side;
	return sides;
}

static void list_devices(const struct bdev *bdev, json_t *names)
{
	for_each_base(base, bdev)
		list_devices(base->bdev, names);
	if (bdev->ops->rescan_wait)
		json_array_append_new(names, json_string(bdev->name));
}

/*
 * One that fails does not keep the others from being looked at. Nothing above a device is held
 * meanwhile: whoever removes that waits for its holders, with a lock that a new size needs.
 */
int bdev_rescan_wait(const struct bdev *bdev, struct error *err)
{
	json_auto_t *names = json_array();
	int rc = 0;

	list_devices(bdev, names);
	for (size_t i = 0; i < json_array_size(names); i++) {
		struct bdev *device = bdev_find(json_string_value(json_array_get(names, i)));

		if (device && device->ops->rescan_wait)
			rc = device->ops->rescan_wait(device, err) ?: rc;
	}
	return rc;
}

int bdev_check_new_base(const struct bdev *bdev, const struct bdev *base, struct error *err)
{
	if (bdev_stands_on(base, bdev))
		return error_set(err, -ELOOP, "bdev %s is stacked on it", base->name);
	for (const struct bdev *top = NULL; (top = registry_next(top));) {
		int steps = distance(top, bdev);

		if (steps >= 0 && steps + 1 + base->height >= BDEV_MAX_HEIGHT)
			return error_set(err, -ELOOP, "%s would top a stack of more than %d bdevs",
					 top->name, BDEV_MAX_HEIGHT);
	}
	return 0;
}

void bdev_bases_changed(struct bdev *bdev)
{
	unsigned height = stack_height(bdev);

	cache_list_guests();
	if (height == bdev->height)
		return;
	bdev->height = height;
	stack_update_above(bdev, true);
}
