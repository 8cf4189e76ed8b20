/*
 * A store whose base, or a bdev under that, is replaced.
 *
 * Records that have not been committed count after a restart only if the base's cache is the one
 * that the superblock names. So from before the replacement until a checkpoint has named the new
 * cache, every record is committed.
 *
 * A store opens only on the base that its superblock names. A crash around the switch may bring it
 * back on either, so both are named, on both, before the switch.
 */
#include "internal.h"

bool store_base_vouches(const struct lvstore *store)
{
	uuid_t id;

	return !store->base_is_changing && bdev_cache_id(bdev_of(store->base), id) &&
	       uuid_compare(id, store->super.cache_id) == 0;
}

static int prepare_wait(struct lvstore *store, const struct bdev *old, const struct bdev *new,
			struct error *err)
{
	if (bdev_of(store->base)->exclusive && old->exclusive && !new->exclusive)
		return error_set(
			err, -EINVAL,
			"other hosts may reach it, and volume store %s has no lease to keep them out; close the store and copy it",
			store->super.name);
	mapper_hold_wait(store);
	store->base_is_changing = true;
	store->vouched = false;

	int rc = 0;

	if (old == bdev_of(store->base)) {
		disk_identify_base(new, store->super.other_base_uuid);
		rc = checkpoint_write_wait(store, err);
	}
	mapper_release_wait(store);
	return rc ?: lvstore_settle_wait(store, err);
}

int store_base_may_change_wait(const struct bdev *old, const struct bdev *new, void *arg,
			       struct error *err)
{
	struct lvstore *store = arg;

	if (lvstore_lock_wait(store, NULL) < 0)
		return 0;

	int rc = store->claim ? prepare_wait(store, old, new, err) : 0; /* or it never writes */

	lvstore_unlock(store);
	return rc;
}

/* If the checkpoint fails, records go on being committed until one succeeds. */
void store_base_changed_wait(struct lvstore *store)
{
	if (!store->base_is_changing)
		return;
	mapper_hold_wait(store);
	store->base_is_changing = false;
	checkpoint_write_wait(store, NULL);
	mapper_release_wait(store);
}
