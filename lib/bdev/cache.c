/*
 * A lost cache: telling a bdev's users, and keeping flushes from vouching for what has gone.
 *
 * The judgement is made as a request completes, so it also meets one that was on its way to the
 * device at the time, or that the device had and is sent again. It is made for the bdev that the
 * user submitted to, so of many guests on one drive each hears of the loss for itself.
 */
#include "internal.h"

#include <inttypes.h>
#include <penstock/env.h>
#include <penstock/log.h>

#define UNTIL_TOLD UINT64_MAX

void bdev_pass_cache_loss(struct bdev *bdev)
{
	struct bdev_desc *desc;

	ASSERT_CONTROL_THREAD();
	store_once(bdev->cache_lost_ticks, env_ticks());
	list_for_each(desc, &bdev->descs, link) {
		if (desc->options.cache_lost && !desc->closing)
			desc->options.cache_lost(desc, desc->options.arg);
		else if (access_writes(desc->options.access))
			store_once(bdev->flushes_fail_until_ticks, UNTIL_TOLD);
	}
}

void bdev_cache_lost(struct bdev *bdev, uint64_t unflushed, const char *why)
{
	ASSERT_CONTROL_THREAD();
	if (!unflushed)
		return;
	log_error("bdev %s may have lost %" PRIu64 " unflushed write%s: %s. Each user's next flush "
		  "fails; check the file systems on it",
		  bdev->name, unflushed, unflushed == 1 ? "" : "s", why);
	bdev_pass_cache_loss(bdev);
}

int bdev_last_flush_wait(struct bdev *bdev, uint64_t unflushed, struct error *err)
{
	struct bdev_desc *desc = list_first(&bdev->descs, struct bdev_desc, link);
	int rc = unflushed ? bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0) : 0;

	if (rc == -ENOTRECOVERABLE) { /* an earlier loss, which was meant for a user */
		bdev_pass_cache_loss(bdev);
		return 0;
	}
	if (rc == -ENOTCONN) {
		log_warning("bdev %s: its device is away with %" PRIu64
			    " unflushed write%s, which only this daemon can look for",
			    bdev->name, unflushed, unflushed == 1 ? "" : "s");
		return 0;
	}
	if (!rc)
		return 0;
	bdev_cache_lost(bdev, unflushed, "its device did not flush them");
	return error_set(err, rc, "bdev %s could not be flushed", bdev->name);
}

/* Flushes that were under way beside the first to fail vouch for the same writes, and fail too. */
static bool flush_is_void(struct bdev *bdev, const struct bdev_io *io)
{
	uint64_t untold = UNTIL_TOLD;

	if (io->submitted_ticks > load_once(bdev->flushes_fail_until_ticks))
		return false;
	__atomic_compare_exchange_n(&bdev->flushes_fail_until_ticks, &untold, reactor_now(), false,
				    __ATOMIC_RELAXED, __ATOMIC_RELAXED);
	return true;
}

/* The loss may have come between the change and the flush that stands in for its FUA. */
static bool fua_is_void(const struct bdev *device, const struct bdev_io *io)
{
	return io->submitted_ticks <= load_once(device->cache_lost_ticks) &&
	       !(io->op == BDEV_WRITE && device->native_fua);
}

int cache_vouch(const struct bdev_io *io)
{
	if (!io->depth)
		return 0;
	if (io->op == BDEV_FLUSH)
		return flush_is_void(io->path[0]->bdev, io) ? -ENOTRECOVERABLE : 0;
	return fua_is_void(io->path[io->depth - 1]->bdev, io) ? -ENOTRECOVERABLE : 0;
}

void cache_hand_over(struct bdev *old, struct bdev *new)
{
	uint64_t until_ticks = load_once(old->flushes_fail_until_ticks);

	if (until_ticks > load_once(new->flushes_fail_until_ticks))
		store_once(new->flushes_fail_until_ticks, until_ticks);
	store_once(old->flushes_fail_until_ticks, 0);
}

static char *mark_name(const struct bdev *bdev)
{
	const struct bdev_identity *identity = &bdev->identity;
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid_is_null(identity->origin) ? identity->uuid : identity->origin,
			   text);
	return string_printf("cache-lost-%s", text);
}

void cache_leave_untold_loss(const struct bdev *bdev)
{
	if (load_once(bdev->flushes_fail_until_ticks) != UNTIL_TOLD)
		return;

	AUTO_FREE char *name = mark_name(bdev);

	host_mark_set(name);
}

void cache_inherit_untold_loss(struct bdev *bdev)
{
	AUTO_FREE char *name = mark_name(bdev);

	if (!host_mark_is_set(name, 0))
		return;
	log_warning(
		"bdev %s has lost writes, and its guest has not been told; its next flush fails",
		bdev->name);
	store_once(bdev->flushes_fail_until_ticks, UNTIL_TOLD);
	host_mark_clear(name);
}
