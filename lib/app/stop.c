/*
 * The deadlines of a stop.
 *
 * What a hung device holds is never taken apart: the process ends around it, as after SIGKILL. The
 * kernel then keeps each page until the device has let go of it, and an image's lock until its last
 * write has ended, and the requests stay in their in-flight records for the next daemon.
 */
#include "stop.h"

#include <penstock/bdev.h>
#include <penstock/log.h>
#include <penstock/rpc_runtime.h>

/* For calls to end by themselves: before the disks go, and again after. */
#define CALL_GRACE_US 1000000

static struct {
	bool done;
	struct condition changed;
} stop;

static void stop_subsystems_wait(void *arg)
{
	(void)arg;
	rpc_subsystems_stop_wait();
	stop.done = true;
	condition_broadcast(&stop.changed);
}

static bool is_done_wait(uint64_t timeout_us)
{
	if (!stop.done)
		condition_wait(&stop.changed, timeout_us);
	return stop.done;
}

static bool subsystems_end_wait(uint64_t timeout_us)
{
	static struct crew crew;

	crew_add_wait(&crew, stop_subsystems_wait, NULL);
	if (is_done_wait(timeout_us / 2))
		return true;
	log_warning("still stopping; what does not depend on a slow device goes ahead of it");
	bdev_stop_hurry_wait();
	if (is_done_wait(timeout_us / 4))
		return true;
	/* A controller that has one hung disk keeps its others open too. */
	bdev_stop_flush_wait();
	return is_done_wait(timeout_us / 4);
}

static void report_activities(enum log_level level)
{
	for (const struct activity *each = activity_next(NULL); each; each = activity_next(each))
		if (each->verb)
			log_write(level, "not waiting any longer for %s%s%s", each->verb,
				  each->object ? " " : "", each->object ?: "");
}

void stop_everything_wait(uint64_t timeout_us, void (*leave)(bool in_order))
{
	activities_wait(CALL_GRACE_US);
	if (!subsystems_end_wait(timeout_us)) {
		bdev_stop_report();
		report_activities(LOG_LEVEL_ERROR);
		leave(false);
	}
	if (!activities_wait(CALL_GRACE_US)) {
		report_activities(LOG_LEVEL_WARNING);
		leave(true);
	}
}
