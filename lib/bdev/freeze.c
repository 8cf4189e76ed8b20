/*
 * Keeping requests from the devices during a take-over.
 *
 * In the predecessor each height of the stack empties by itself, once whatever is above it has been
 * held. Only then are the channels frozen, all at once, so that no request that is inside one waits
 * for another. A successor's are frozen from their start until its commit.
 */
#include "internal.h"

#define RECHECK_US 50

static bool are_frozen; /* atomic */

bool channels_are_frozen(void)
{
	return load_once(are_frozen) || take_over_is_arriving();
}

static const struct bdev *find_busy(unsigned least_height)
{
	for (const struct bdev *bdev = NULL; (bdev = registry_next(bdev));)
		if (bdev_requests_inside(bdev) && bdev_drain_height(bdev) >= least_height)
			return bdev;
	return NULL;
}

static int drain_wait(unsigned least_height, struct error *err)
{
	for (const struct bdev *busy; (busy = find_busy(least_height));) {
		if (!take_over_time_left_us())
			return error_set(err, -EAGAIN, "%s has not finished its requests",
					 busy->name);
		fiber_sleep_wait(RECHECK_US);
	}
	return 0;
}

static void apply(void *bdevs)
{
	for (struct bdev **bdev = bdevs; *bdev; bdev++) {
		struct bdev_channel *channel =
			(*bdev)->channels ? (*bdev)->channels[reactor_index()] : NULL;

		if (channel && channel->is_frozen != load_once(are_frozen)) {
			channel->is_frozen = load_once(are_frozen);
			channel_choose_direct_ops(channel);
			channel_release_held(channel);
		}
	}
}

static void set_frozen_wait(bool frozen)
{
	size_t count = 0;

	store_once(are_frozen, frozen);
	for (const struct bdev *bdev = NULL; (bdev = registry_next(bdev));)
		count++;

	AUTO_FREE struct bdev **bdevs = zalloc((count + 1) * sizeof(struct bdev *));

	count = 0;
	for (struct bdev *bdev = NULL; (bdev = registry_next(bdev));) {
		if (bdev->channels) {
			bdev_hold(bdev);
			bdevs[count++] = bdev;
		}
	}
	for (size_t i = 0; i < count; i++)
		mutex_lock_wait(&bdevs[i]->channels_lock);
	reactors_call_wait(apply, bdevs);
	for (size_t i = 0; i < count; i++) {
		mutex_unlock(&bdevs[i]->channels_lock);
		bdev_release(bdevs[i]);
	}
}

static struct take_over_part heights[BDEV_DRAIN_HEIGHTS];

static unsigned rank_of(const struct take_over_part *part)
{
	return bdev_take_over_rank(part - heights) + 1;
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	unsigned height = part - heights;
	int rc = drain_wait(height, err);

	if (rc || height)
		return rc;
	set_frozen_wait(true);
	return drain_wait(0, err);
}

static void resume_wait(struct take_over_part *part)
{
	if (part == heights && load_once(are_frozen))
		set_frozen_wait(false);
}

static void serve_wait(struct take_over_part *part)
{
	if (part == heights)
		set_frozen_wait(false);
}

static CONSTRUCTOR void add_parts(void)
{
	static const struct take_over_ops ops = {
		.kind = "bdevs at height",
		.rank_of = rank_of,
		.requests.hold_wait = hold_wait,
		.resume_wait = resume_wait,
		.serve_wait = serve_wait,
	};

	for (unsigned i = 0; i < BDEV_DRAIN_HEIGHTS; i++) {
		AUTO_FREE char *name = string_printf("%u", i);

		take_over_add(&heights[i], &ops, name);
	}
	loops_add_part();
}
