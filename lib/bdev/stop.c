/*
 * The bdev layer's part in a stop.
 *
 * Bdevs go one by one, the newest first, which puts users before what they use. Exports stop by
 * themselves meanwhile, and a bdev stays until its exports have closed it, so no guest's request
 * fails. Where that takes too long, the rest go side by side, and only what depends on a hung
 * device is left.
 */
#include "internal.h"

#include <penstock/log.h>
#include <string.h>

static bool stopping;
static struct crew crew;

bool bdev_is_stopping(void)
{
	return stopping;
}

static bool has_guest(const struct bdev *bdev)
{
	const struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (desc->options.is_export && !desc->deactivating && !desc->closing)
			return true;
	return false;
}

bool bdev_is_deserted(const struct bdev *bdev)
{
	for (const struct bdev *top = NULL; stopping && (top = registry_next(top));)
		if (has_guest(top) && bdev_stands_on(top, bdev))
			return false;
	return stopping;
}

void stop_tell_deserted(struct bdev *bdev)
{
	if (!stopping)
		return;
	if (bdev->ops->deserted)
		bdev->ops->deserted(bdev);
	for_each_base(base, bdev)
		stop_tell_deserted(base->bdev);
}

void stop_begin(void)
{
	stopping = true;
	for (struct bdev *bdev = NULL; (bdev = registry_next(bdev));)
		stop_tell_deserted(bdev);
}

void stop_end_wait(void)
{
	crew_finish_wait(&crew);
	/* A call that has been left behind may yet get its answer, and must make nothing. */
	stopping = activity_next(NULL);
}

static bool is_exported(const struct bdev *bdev)
{
	const struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (desc->options.is_export)
			return true;
	return false;
}

void stop_await_exports_wait(struct bdev *bdev)
{
	if (!stopping)
		return;
	ref_hold(&bdev->ref);
	while (is_exported(bdev))
		condition_wait(&bdev->closed, WAIT_FOREVER);
	ref_release(&bdev->ref);
}

/* Each job is handed a hold. */
static void for_each_in_crew_wait(void (*run_wait)(void *bdev))
{
	struct bdev *bdev = registry_next(NULL);

	while (bdev) {
		ref_hold(&bdev->ref);
		ref_hold(&bdev->ref);
		crew_add_wait(&crew, run_wait, bdev);
		ref_release(&bdev->ref);
		bdev = registry_next(bdev);
	}
}

static void remove_wait(void *arg)
{
	struct bdev *bdev = arg;

	ref_release(&bdev->ref);
	bdev_unregister_wait(bdev);
}

void bdev_stop_hurry_wait(void)
{
	if (stopping)
		for_each_in_crew_wait(remove_wait);
}

/* The lock keeps the channels, and every descriptor, until the flush has ended. */
static void flush_wait(void *arg)
{
	struct bdev *bdev = arg;

	if (!bdev->ref.lock.held && !list_is_empty(&bdev->descs) && !bdev_requests_inside(bdev)) {
		ref_lock_wait(&bdev->ref);

		int rc = cache_own_flush_wait(list_first(&bdev->descs, struct bdev_desc, link));

		if (rc)
			log_error("bdev %s: the last flush failed: %s", bdev->name, strerror(-rc));
		ref_unlock(&bdev->ref);
	}
	ref_release(&bdev->ref);
}

void bdev_stop_flush_wait(void)
{
	for_each_in_crew_wait(flush_wait);
}

void bdev_stop_report(void)
{
	for (const struct bdev *bdev = registry_next(NULL); bdev; bdev = registry_next(bdev)) {
		unsigned count = bdev_requests_inside(bdev);

		if (count)
			log_error("bdev %s has not finished %u request%s", bdev->name, count,
				  count == 1 ? "" : "s");
		else if (bdev->ref.lock.held)
			log_error("bdev %s is waiting for its device, to open, flush or close it",
				  bdev->name);
	}
}
