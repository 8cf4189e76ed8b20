/*
 * What becomes of a store whose base loses its cache, runs out of space or fails.
 *
 * In each case the maps in memory are right, and the journal on the base may not be. So the repair
 * is always a checkpoint, and no record is written until then. The store repairs itself after the
 * first two; after a failure it is read-only until it is revived.
 *
 * A lost cache is a power cut that the daemon outlives, so it also takes back the records that a
 * power cut would have dropped.
 */
#include "feed.h"

#include <string.h>

/* Failures. */

void store_fail(struct lvstore *store, int status)
{
	store_once(store->reviving, false);
	if (__atomic_exchange_n(&store->read_only, true, __ATOMIC_RELAXED))
		return;
	log_error(
		"volume store %s cannot write its metadata (%s), and is read-only; repair bdev %s, then call bdev_lvol_revive_lvstore",
		store->super.name, strerror(-status), bdev_of(store->base)->name);
}

void store_note_damage(struct lvstore *store, int status)
{
	store_once(store->read_only, true);
	store->damage_count++;
	log_error(
		"volume store %s cannot apply a record (%s), and is read-only until it is opened again",
		store->super.name, strerror(-status));
}

int store_check_writable(const struct lvstore *store, struct error *err)
{
	if (!load_once(store->read_only) || load_once(store->reviving))
		return 0;
	return error_set(err, -EROFS, "volume store %s is read-only, because %s", store->super.name,
			 store->damage_count ? "it is damaged; copy its volumes to another store"
			 : bdev_of(store->base)->read_only
				 ? "its base is"
				 : "it could not write its metadata; repair its base, "
				   "then call bdev_lvol_revive_lvstore");
}

void store_note_base_full(struct lvstore *store)
{
	if (!store->base_is_full)
		log_error(
			"volume store %s finds no space for its metadata on bdev %s; what needs space fails until there is some",
			store->super.name, bdev_of(store->base)->name);
	store_once(store->base_is_full, true);
}

/* Writing metadata. */

int store_write_wait(struct lvstore *store, void *data, uint64_t offset, uint64_t length,
		     struct error *err)
{
	int rc = store_check_writable(store, err);

	if (rc < 0 || (rc = bdev_io_wait(store->base, BDEV_WRITE, 0, data, offset, length)) == 0)
		return rc;
	if (rc == -ENOSPC)
		return error_set(
			err, rc,
			"No space left on device: bdev %s has none for the metadata of volume store %s; free some where it keeps its data",
			bdev_of(store->base)->name, store->super.name);
	store_fail(store, rc);
	return store_check_writable(store, err);
}

int store_report_loss(const struct lvstore *store, struct error *err)
{
	return error_set(err, -ESTALE,
			 "bdev %s may have lost writes of volume store %s meanwhile; try again",
			 bdev_of(store->base)->name, store->super.name);
}

int store_flush_wait(struct lvstore *store, struct error *err)
{
	uint32_t losses = load_once(store->losses_absorbed);
	int rc = store_check_writable(store, err);

	if (rc < 0)
		return rc;
	if ((rc = bdev_io_wait(store->base, BDEV_FLUSH, 0, NULL, 0, 0)) == 0)
		return store_cache_losses(store) == losses ? 0 : store_report_loss(store, err);
	store_note_loss(store);
	store_fail(store, rc);
	return store_check_writable(store, err);
}

/* Lost caches. */

void store_note_loss(struct lvstore *store)
{
	__atomic_add_fetch(&store->cache_losses, 1, __ATOMIC_SEQ_CST);
}

/* The repair must not wait for a request: if the daemon is killed first, no guest hears of it. */
void store_base_lost_cache(struct bdev_desc *base, void *arg)
{
	struct lvstore *store = arg;

	(void)base;
	store_note_loss(store);
	take_over_changed(TAKE_OVER_REQUESTS, "the base of a volume store has lost its cache");
	if (store->is_loaded && !store->ref.going)
		mapper_wake(store);
}

void store_remember_undo(struct lvol *volume, uint32_t cluster, uint64_t granules)
{
	struct lvstore *store = volume->store;
	struct layout layout;

	map_layout(volume, cluster, &layout);
	for (const struct part *part = layout.parts; part < layout.parts + layout.count; part++) {
		if (!(part->granules & granules))
			continue;
		assert(store->undo_count < MAX_UNDO);

		struct undo *undo = &store->arena->undo[store->undo_count++];

		*undo = (struct undo){volume, cluster, part->source, part->granules & granules};
		feed_add(store, feed_entry_for_undo(undo));
	}
}

/* The old sources are still there, since nothing is released before a commit. */
static void take_back_uncommitted(struct lvstore *store)
{
	while (store->undo_count) {
		const struct undo *undo = &store->arena->undo[--store->undo_count];

		map_set(undo->volume, undo->cluster, undo->granules, undo->source);
	}
	feed_add(store, (struct feed_entry){.type = FEED_UNDONE});
}

/* Every flush waits for the repair, so none completes before its guest has been told. */
static void absorb_losses(struct lvstore *store)
{
	uint32_t losses = store_cache_losses(store);

	if (losses == store->losses_absorbed)
		return;
	log_warning(
		"volume store %s may have lost unflushed writes, so each volume's next flush fails",
		store->super.name);
	take_back_uncommitted(store);
	for (size_t i = 0; i < store->volume_count; i++)
		if (store->volumes[i]->disk)
			bdev_pass_cache_loss(&store->volumes[i]->disk->bdev);
	bdev_tell_parted_guests(bdev_of(store->base));
	store->repair_due = true;
	store_release(store->journal_is_lost, true);
	store_release(store->losses_absorbed, losses);
}

/* Repairs. */

/*
 * A checkpoint that failed may yet have reached a superblock, and the next one takes the same
 * clusters. And either copy may have been lost, so only the base can tell which is safe to replace.
 */
static int restore_superblock_wait(struct lvstore *store, struct error *err)
{
	struct superblock *super = &store->arena->super_buffer;
	int rc = store_flush_wait(store, err);

	if (rc < 0)
		return rc;

	int newer = superblock_read_wait(store->base, super, NULL);

	if (newer < 0) {
		store_fail(store, newer);
		return store_check_writable(store, err);
	}
	store->super.generation = MAX(store->super.generation, super->generation) + 1;
	store->older_copy = newer;
	*super = store->super;
	superblock_seal(super);
	return store_write_wait(store, super, !newer * SUPERBLOCK_SPACING, sizeof(*super), err)
		       ?: store_flush_wait(store, err);
}

int store_prepare_checkpoint_wait(struct lvstore *store, struct error *err)
{
	absorb_losses(store);
	if (!store->repair_due || !store->checkpoint_cluster_count)
		return store_check_writable(store, err);
	return restore_superblock_wait(store, err);
}

void store_note_checkpoint(struct lvstore *store)
{
	if (store->base_is_full)
		log_notice("volume store %s has space for its metadata again", store->super.name);
	store_once(store->base_is_full, false);
	store->repair_due = false;
	journal_note_commit(store);
	store_release(store->journal_is_lost, false);
}

int store_repair_wait(struct lvstore *store, struct error *err)
{
	int rc = 0;

	mapper_hold_wait(store);
	while (store_needs_repair(store) && (rc = checkpoint_write_wait(store, err)) == -ESTALE)
		continue;
	if (rc == -ENOSPC)
		store_note_base_full(store);
	mapper_release_wait(store);
	return rc;
}

/*
 * What we read may have come from a cache that a killed daemon left, and must be durable before we
 * write over what it declares free. The checkpoint begins a new epoch, so no dropped record
 * returns. A store that cannot write here is served all the same, as far as it can be.
 */
void store_recover_wait(struct lvstore *store)
{
	mapper_hold_wait(store);
	if (store_flush_wait(store, NULL) == 0 && checkpoint_write_wait(store, NULL) == 0)
		map_release_pending(store);
	else
		store->repair_due = true;
	mapper_release_wait(store);
}

/* Overwrites stay refused until the checkpoint is durable, since the base may hold other maps. */
int lvstore_revive_wait(struct lvstore *store, struct error *err)
{
	ASSERT_CONTROL_THREAD();
	if (store->damage_count || bdev_of(store->base)->read_only)
		return store_check_writable(store, err);
	if (!load_once(store->read_only))
		return store_repair_wait(store, err);

	int rc;

	mapper_hold_wait(store);
	store->repair_due = true;
	store_once(store->reviving, true);
	while ((rc = checkpoint_write_wait(store, err)) == -ESTALE)
		continue;
	if (rc == 0) {
		store_once(store->read_only, false);
		log_notice("volume store %s can be written again", store->super.name);
	}
	store_once(store->reviving, false);
	mapper_release_wait(store);
	return rc;
}
