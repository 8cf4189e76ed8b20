/*
 * Bdevs that this daemon itself serves, at a take-over. Their back ends' queues are held together
 * with all others, so a request on one would keep every guest waiting for the whole pause.
 */
#include "internal.h"

#include <penstock/env.h>

#define RECHECK_US 200
#define IDLE_US 20000 /* for which they must be so before anybody is paused */

static bool are_any;

static int check_idle(struct error *err)
{
	for (const struct bdev *bdev = NULL; (bdev = registry_next(bdev));)
		if (bdev->loops_back && bdev_requests_inside(bdev))
			return error_set(err, -EAGAIN,
					 "bdev %s is busy, and its back end is this same daemon; "
					 "stop its I/O first",
					 bdev->name);
	return 0;
}

static int find_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	are_any = false;
	for (struct bdev *bdev = NULL; (bdev = registry_next(bdev));) {
		bdev->loops_back = bdev->ops->loops_back && bdev->ops->loops_back(bdev);
		are_any |= bdev->loops_back;
	}
	for (uint64_t end_ticks = env_ticks() + env_ticks_from_us(IDLE_US);
	     are_any && env_ticks() < end_ticks; fiber_sleep_wait(RECHECK_US))
		if (check_idle(err))
			return err->code;
	return 0;
}

/* A request may yet come as the queues stop, or from whatever is held after them. */
static void keep_watch(struct timer *timer)
{
	struct error err;

	if (check_idle(&err))
		take_over_refuse(&err);
	else
		timer_start(timer, env_ticks() + env_ticks_from_us(RECHECK_US));
}

static struct timer watch = {.expired = keep_watch};

static int begin_watch_wait(struct take_over_part *part, struct error *err)
{
	(void)part, (void)err;
	if (are_any)
		timer_start(&watch, env_ticks());
	return 0;
}

static void end_watch_wait(struct take_over_part *part)
{
	(void)part;
	timer_stop(&watch);
}

void loops_add_part(void)
{
	static const struct take_over_ops ops = {
		.kind = "bdevs that loop back",
		.rank = TAKE_OVER_DAEMON,
		.objects.hold_wait = find_wait,
		.requests.hold_wait = begin_watch_wait,
		.resume_wait = end_watch_wait,
	};
	static struct take_over_part part;

	take_over_add(&part, &ops, "");
}
