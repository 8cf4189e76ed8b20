/* The life of a store: making, opening, closing and destroying it. */
#include "claim.h"
#include "operations.h"

#include <inttypes.h>
#include <penstock/bdev_guard.h>
#include <stdio.h>
#include <string.h>

#define SPDK_MAGIC "SPDKBLOB"
#define BASE_BYTES_PER_JOURNAL_BYTE 256
#define MAX_JOURNAL_SIZE (256 * MiB)
#define CHORES_WAIT_US 2000000

/* Also those that are being opened or closed, which keeps their names taken. */
static struct list stores = LIST_INIT(stores);

struct lvstore *lvstore_next(const struct lvstore *previous)
{
	ASSERT_CONTROL_THREAD();
	for (struct list *node = previous ? previous->link.next : stores.next; node != &stores;
	     node = node->next) {
		struct lvstore *store = container_of(node, struct lvstore, link);

		if (store->is_loaded && !store->ref.going)
			return store;
	}
	return NULL;
}

bool stores_are_settled(void)
{
	const struct lvstore *store;

	list_for_each(store, &stores, link)
		if (!store->is_loaded || store->ref.going)
			return false;
	return true;
}

int lvstore_lock_wait(struct lvstore *store, struct error *err)
{
	ref_lock_wait(&store->ref);
	if (!store->ref.going)
		return 0;
	error_set(err, -ENODEV, "No such device: volume store %s has gone", store->super.name);
	lvstore_unlock(store);
	return -ENODEV;
}

void lvstore_unlock(struct lvstore *store)
{
	if (ref_unlock(&store->ref) && store->ref.going)
		free(store);
}

static int erase_superblocks_wait(struct lvstore *store, struct error *err)
{
	struct superblock *zeros = memset(&store->arena->super_buffer, 0, sizeof(*zeros));

	return store_write_wait(store, zeros, SUPERBLOCK_SPACING, sizeof(*zeros), err)
		       ?: store_write_wait(store, zeros, 0, sizeof(*zeros), err);
}

/* Closing. */

void store_withdraw_volumes_wait(struct lvstore *store)
{
	for (size_t i = store->volume_count; i--;) {
		disk_withdraw_wait(store->volumes[i]);
		fiber_share_wait();
	}
}

/* The maps may have gigabytes, which take a while to give back. */
static int unmap_arena(void *arena)
{
	lazy_unmap(arena, sizeof(struct arena));
	return 0;
}

void store_dismantle_wait(struct lvstore *store)
{
	ref_retire(&store->ref);
	take_over_remove(&store->handover.part);
	if (store->mapper)
		mapper_stop_wait(store);
	if (store->claim)
		claim_release_wait(store->claim);
	if (store->base)
		bdev_close_wait(store->base);
	volumes_free(store);
	free(store->checkpoint_clusters);
	list_remove(&store->link);
	if (store->arena)
		blocking_call_wait(unmap_arena, store->arena);
}

/* Nothing on the base says which clusters are still to clear, so that is done before the end. */
static void finish_clearing_wait(struct lvstore *store)
{
	mapper_hold_wait(store);
	store->closing = true;
	mapper_release_wait(store);
	if (store->super.clear == LVSTORE_CLEAR_WRITE_ZEROES)
		chores_finish_wait(store, WAIT_FOREVER);
	else if (store->super.clear == LVSTORE_CLEAR_UNMAP) /* only a hint */
		chores_finish_wait(store, CHORES_WAIT_US);
}

void lvstore_close_wait(struct lvstore *store)
{
	store_withdraw_volumes_wait(store);
	lvstore_settle_wait(store, NULL);
	finish_clearing_wait(store);
	chores_stop_wait(store);
	mapper_hold_wait(store);
	if (store->journal_length || store_needs_repair(store))
		checkpoint_write_wait(store, NULL);
	if (store_cache_losses(store) != store->losses_absorbed)
		bdev_tell_parted_guests(bdev_of(store->base));
	mapper_release_wait(store);
	store_dismantle_wait(store);
}

static void base_event_wait(struct bdev_desc *desc, enum bdev_event event, void *store)
{
	(void)desc;
	if (event == BDEV_EVENT_RESIZE || lvstore_lock_wait(store, NULL) < 0)
		return;
	if (event == BDEV_EVENT_REMOVE)
		lvstore_close_wait(store);
	else if (event == BDEV_EVENT_REPLACE)
		store_base_changed_wait(store);
	lvstore_unlock(store);
}

static void close_lost_wait(void *arg)
{
	struct lvstore *store = arg;
	int rc = lvstore_lock_wait(store, NULL);

	if (rc == 0) {
		lvstore_close_wait(store);
		lvstore_unlock(store);
	}
	if (ref_release(&store->ref) && store->ref.going)
		free(store);
}

void store_claim_lost(void *arg)
{
	struct lvstore *store = arg;

	log_error("volume store %s has been taken by another daemon, and is closed here",
		  store->super.name);
	store_once(store->read_only, true);
	take_over_changed(TAKE_OVER_OBJECTS, "a volume store has been lost");
	if (fiber_spawn(close_lost_wait, store) == 0)
		ref_hold(&store->ref);
}

static void give_all_back_wait(struct lvstore *store)
{
	for (uint32_t cluster = FIRST_CLUSTER; cluster_exists(store, cluster); cluster++) {
		if (bit_is_set(store->arena->clusters_taken, cluster))
			space_give_back(store, cluster, true);
		if (cluster % 4096 == 0)
			fiber_share_wait();
	}
	store->closing = true;
}

int lvstore_destroy_wait(struct lvstore *store, struct error *err)
{
	if (bdev_of(store->base)->read_only)
		return store_check_writable(store, err);
	for (size_t i = 0; i < store->volume_count; i++)
		if (disk_check_not_image(store->volumes[i], err) < 0)
			return -EBUSY;
	if (bdev_guard_users(bdev_of(store->base), "lose that disk and its data", err))
		return -EACCES;
	store_withdraw_volumes_wait(store);
	chores_stop_wait(store);
	mapper_hold_wait(store);

	/* Whatever is wrong with it, it may go; but then its accounts are not to be trusted. */
	bool was_sound = !store->read_only;

	store->read_only = false;
	store->losses_absorbed = store_cache_losses(store);
	store->journal_is_lost = false;

	int rc = erase_superblocks_wait(store, err);

	if (rc == 0)
		rc = store_flush_wait(store, err);
	if (rc == 0 && was_sound)
		give_all_back_wait(store);
	else
		store->read_only = true;
	mapper_release_wait(store);
	for (uint32_t left = UINT32_MAX;
	     store->super.clear != LVSTORE_CLEAR_NONE && store->to_clear_count < left;
	     clear_round_wait(store))
		left = store->to_clear_count;
	store_dismantle_wait(store);
	return rc;
}

/* What making and opening have in common. */

struct lvstore *store_new_wait(void)
{
	struct lvstore *store = zalloc_aligned(sizeof(*store));

	ref_lock_wait(&store->ref);
	list_append(&stores, &store->link);
	take_over_changed(TAKE_OVER_OBJECTS, "a volume store is being opened");
	return store;
}

int store_open_base_wait(struct lvstore *store, struct bdev *base, struct error *err)
{
	struct bdev_open_options options = {
		.access = store->read_only ? BDEV_ACCESS_CLAIM_READ : BDEV_ACCESS_CLAIM,
		.user = "a volume store",
		.signature_bytes = JOURNAL_OFFSET,
		.event_wait = base_event_wait,
		.may_replace_wait = store_base_may_change_wait,
		.cache_lost = store_base_lost_cache,
		.arg = store,
	};

	return bdev_open_wait(base, &options, &store->base, err);
}

/* Nothing is written before this, and nothing that was read before it counts. */
static int claim_wait(struct lvstore *store, bool take, struct error *err)
{
	struct claim_options options = {.take = take, .lost = store_claim_lost, .arg = store};
	struct error holder;

	if (!store->read_only)
		return claim_acquire_wait(store->base, &options, &store->claim, err);
	if (claim_check_wait(store->base, &holder) < 0)
		log_warning("bdev %s: %s", bdev_of(store->base)->name, holder.message);
	return 0;
}

int store_check_name(const char *name, struct error *err)
{
	if (name_is_valid(name))
		return 0;
	return error_set(err, -EINVAL, "the name '%s' must have 1 to %d bytes", name,
			 LVSTORE_NAME_SIZE - 1);
}

static int check_unique(const struct lvstore *store, const char *name, const uuid_t uuid,
			struct error *err)
{
	const struct lvstore *other;

	list_for_each(other, &stores, link) {
		if (other == store)
			continue;
		if (strcmp(other->super.name, name) == 0)
			return error_set(err, -EEXIST,
					 "File exists: there is a volume store named %s already",
					 name);
		if (uuid_compare(other->super.uuid, uuid) == 0)
			return error_set(err, -EEXIST,
					 "File exists: it is a copy of volume store %s",
					 other->super.name);
	}
	return 0;
}

static void set_name(struct lvstore *store, const char *name)
{
	memset(store->super.name, 0, sizeof(store->super.name));
	snprintf(store->super.name, sizeof(store->super.name), "%s", name);
}

int store_prepare(struct lvstore *store, struct error *err)
{
	const struct superblock *super = &store->super;

	store->cluster_size = super->cluster_size;
	store->granule_size = MAX(super->cluster_size / NODE_SLOTS, super->block_size);
	store->cluster_shift = lowest_bit(store->cluster_size);
	store->granule_shift = lowest_bit(store->granule_size);
	store->all_granules = bit_range(0, store->cluster_size / store->granule_size);
	store->origin = super->data_offset - (uint64_t)FIRST_CLUSTER * super->cluster_size;
	store->free_count = super->cluster_count;
	store->lowest_free_cluster = store->lowest_dirty_cluster = FIRST_CLUSTER;
	store->arena = lazy_map(sizeof(*store->arena));
	if (!store->arena || mapper_start(store) < 0) {
		error_set(err, -ENOMEM, "no address space is left for its maps");
		return -ENOMEM;
	}
	map_init(store);
	journal_lift_limits(store);
	return 0;
}

void store_publish(struct lvstore *store)
{
	store->is_loaded = true;
	handover_add(store);
}

static int conclude_wait(struct lvstore *store, int rc, struct lvstore **result)
{
	if (rc < 0) {
		store_dismantle_wait(store);
		lvstore_unlock(store);
		return rc;
	}
	store_publish(store);
	*result = store;
	return 0;
}

/* Making. */

static uint32_t clusters_on_base(const struct lvstore *store)
{
	uint64_t size = bdev_of(store->base)->size;

	size -= MIN(size, store->super.data_offset);
	return MIN(size / store->super.cluster_size, MAX_CLUSTERS);
}

static int check_options(const struct bdev *base, const struct lvstore_options *options,
			 struct error *err)
{
	if (!cluster_size_is_valid(options->cluster_size))
		return error_set(err, -EINVAL,
				 "the cluster size, %u, must be a power of two from %u to %u",
				 options->cluster_size, MIN_CLUSTER_SIZE, MAX_CLUSTER_SIZE);
	if (base->block_size > META_BLOCK_SIZE)
		return error_set(err, -EINVAL, "its blocks have %u bytes, and %d is the most",
				 base->block_size, META_BLOCK_SIZE);
	if (base->read_only)
		return error_set(err, -EROFS, "it is read-only");
	if (base->height + 1 >= BDEV_MAX_HEIGHT)
		return error_set(err, -ELOOP, "at most %d bdevs can be stacked on each other",
				 BDEV_MAX_HEIGHT);
	return store_check_name(options->name, err);
}

static int lay_out(struct lvstore *store, const struct lvstore_options *options, struct error *err)
{
	const struct bdev *base = bdev_of(store->base);
	struct superblock *super = &store->super;
	uint64_t journal_size = MIN(base->size / BASE_BYTES_PER_JOURNAL_BYTE, MAX_JOURNAL_SIZE);

	journal_size = MAX(journal_size, (uint64_t)MIN_JOURNAL_BLOCKS * META_BLOCK_SIZE);
	super->block_size = base->block_size;
	super->cluster_size = options->cluster_size;
	super->clear = options->clear;
	super->data_offset = round_up(JOURNAL_OFFSET + journal_size, options->cluster_size);
	super->journal_blocks = (super->data_offset - JOURNAL_OFFSET) / META_BLOCK_SIZE;
	super->journal.ring = super->journal_blocks;
	super->cluster_count = clusters_on_base(store);

	int rc = store_prepare(store, err);

	if (rc == 0 && space_total(store) < 1)
		return error_set(
			err, -ENOSPC,
			"its %" PRIu64
			" bytes leave no room for data; use a larger bdev or smaller clusters",
			base->size);
	return rc;
}

static int check_unused_wait(struct lvstore *store, struct error *err)
{
	struct superblock *found = &store->arena->super_buffer;
	int rc = superblock_read_wait(store->base, found, err);

	if (rc == -EIO)
		return rc;
	if (rc != -ENOENT)
		return error_set(
			err, -EEXIST,
			"File exists: it holds a volume store already; to overwrite that, set force");
	if (bdev_io_wait(store->base, BDEV_READ, 0, found, 0, sizeof(*found)) < 0)
		return error_set(err, -EIO, "it cannot be read");
	if (memcmp(found->magic, SPDK_MAGIC, sizeof(found->magic)) == 0)
		return error_set(
			err, -EEXIST,
			"File exists: it holds a volume store of SPDK's, which Penstock cannot read; copy its volumes elsewhere, then set force");
	return 0;
}

int lvstore_create_wait(struct bdev *base, const struct lvstore_options *options,
			struct lvstore **result, struct error *err)
{
	AUTO_FREE char *base_name = string_copy(base->name);
	struct lvstore *store = store_new_wait();
	int rc;

	uuid_generate_random(store->super.uuid);
	if ((rc = check_options(base, options, err)) == 0 &&
	    (rc = check_unique(store, options->name, store->super.uuid, err)) == 0) {
		set_name(store, options->name);
		rc = store_open_base_wait(store, base, err);
	}
	if (rc == 0)
		rc = lay_out(store, options, err);
	if (rc == 0 && !options->force)
		rc = check_unused_wait(store, err);
	if (rc == 0)
		rc = bdev_guard_overwrite_wait(store->base, BDEV_KNOWN_DATA, err);
	if (rc == 0)
		rc = claim_wait(store, options->force, err);
	if (rc == 0 && !options->force) /* another daemon may have been quicker */
		rc = check_unused_wait(store, err);
	if (rc == 0)
		rc = erase_superblocks_wait(store, err);
	if (rc == 0)
		rc = checkpoint_write_wait(store, err);
	if (rc == 0)
		chores_finish_wait(store,
				   CHORES_WAIT_US); /* for its reserve, and zeroed clusters */
	if (rc < 0 && err)
		error_prefix(err, "cannot create a volume store on bdev %s", base_name);
	return conclude_wait(store, rc, result);
}

/* Opening. */

/*
 * A store also shows at the start of the disk under its partition, and in the volume of a guest
 * that has made one. Many bdevs get a new UUID each time, though, so that alone cannot decide.
 */
static int check_home(const struct superblock *super, const struct bdev *base, struct error *err)
{
	bool alike = base->ops != &disk_ops && base->height == super->base_height &&
		     (base->size == super->base_size || strcmp(base->name, super->base_name) == 0);
	uuid_t id;

	disk_identify_base(base, id);
	if (alike || uuid_compare(id, super->base_uuid) == 0 ||
	    uuid_compare(id, super->other_base_uuid) == 0)
		return 0;
	if (base->ops == &disk_ops)
		return error_set(
			err, -EXDEV,
			"volume store %s was not made on this volume from here, so it is left to the volume's user",
			super->name);

	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(super->base_uuid, uuid);
	return error_set(err, -EXDEV,
			 "volume store %s was made on another device: %s, of %" PRIu64
			 " bytes, with UUID %s; if this is that one, give it that UUID",
			 super->name, super->base_name, super->base_size, uuid);
}

static int check_fit(const struct superblock *super, const struct bdev *base, struct error *err)
{
	uint64_t size = super->data_offset + (uint64_t)super->cluster_count * super->cluster_size;

	if (base->size < size)
		return error_set(err, -ERANGE,
				 "volume store %s needs %" PRIu64
				 " bytes, but the bdev has shrunk to %" PRIu64,
				 super->name, size, base->size);
	if (base->block_size > super->block_size)
		return error_set(err, -EINVAL,
				 "volume store %s needs blocks of %u bytes, but the bdev's have %u",
				 super->name, super->block_size, base->block_size);
	return 0;
}

/* Returns the number of the superblock's copy. */
static int identify_wait(struct bdev_desc *desc, enum lvstore_use use, struct superblock *super,
			 struct error *err)
{
	int copy = superblock_read_wait(desc, super, err), rc = MIN(copy, 0);

	if (rc == 0 && use != LVSTORE_INSPECT)
		rc = check_home(super, bdev_of(desc), err);
	if (rc == 0)
		rc = check_fit(super, bdev_of(desc), err);
	return rc ?: copy;
}

/* Looks without claiming or locking, which would get in the way of a bdev's real users. */
static int probe_wait(struct bdev *base, enum lvstore_use use, struct error *err)
{
	struct bdev_open_options options = {.access = BDEV_ACCESS_READ,
					    .user = "the search for stores"};
	struct superblock super;
	struct bdev_desc *desc;

	if (disk_is_blank(base))
		return error_set(err, -ENOENT, "bdev %s holds no volume store", base->name);

	int rc = bdev_open_wait(base, &options, &desc, err);

	if (rc < 0)
		return rc;
	rc = identify_wait(desc, use, &super, err);
	bdev_close_wait(desc);
	return rc < 0 ? rc : check_unique(NULL, super.name, super.uuid, err);
}

static int load_wait(struct lvstore *store, struct bdev *base, enum lvstore_use use,
		     struct error *err)
{
	struct superblock super;
	int rc = store_open_base_wait(store, base, err)
			 ?: claim_wait(store, use == LVSTORE_TAKE, err);

	if (rc < 0 || (rc = identify_wait(store->base, use, &super, err)) < 0)
		return rc;
	store->older_copy = !rc;
	if ((rc = check_unique(store, super.name, super.uuid, err)) < 0)
		return rc;
	store->super = super;
	if ((rc = store_prepare(store, err)) < 0 || (rc = store_load_wait(store, err)) < 0)
		return rc;
	store_recover_wait(store);
	return 0;
}

static void offer_volumes_wait(struct lvstore *store)
{
	for (size_t i = 0; i < store->volume_count; i++) {
		disk_offer_wait(store->volumes[i]);
		stream_resume(store->volumes[i]);
		fiber_share_wait();
	}
}

int lvstore_open_wait(struct bdev *base, enum lvstore_use use, struct lvstore **result,
		      struct error *err)
{
	bdev_hold(base);

	int rc = probe_wait(base, use, err);

	if (rc == 0) {
		struct lvstore *store = store_new_wait();

		store->read_only = use == LVSTORE_INSPECT || base->read_only;
		rc = conclude_wait(store, load_wait(store, base, use, err), result);
	}
	bdev_release(base);
	if (rc == 0 && use != LVSTORE_INSPECT)
		offer_volumes_wait(*result);
	return rc;
}

/* Changes to the superblock. */

static int rename_in_memory_wait(struct lvstore *store, const char *name, struct error *err)
{
	mapper_hold_wait(store);

	int rc = check_unique(store, name, store->super.uuid, err);

	if (rc == 0)
		set_name(store, name);
	mapper_release_wait(store);
	return rc;
}

int lvstore_rename_wait(struct lvstore *store, const char *name, struct error *err)
{
	AUTO_FREE char *old_name = string_copy(store->super.name);
	int rc = store_check_name(name, err);

	if (rc < 0 || strcmp(name, old_name) == 0)
		return rc;
	for (size_t i = 0; i < store->volume_count; i++)
		if ((rc = disk_check_alias(name, store->volumes[i]->state.name, err)) < 0)
			return rc;
	if ((rc = rename_in_memory_wait(store, name, err)) == 0 &&
	    (rc = lvstore_checkpoint_wait(store, err)) < 0)
		rename_in_memory_wait(store, old_name, NULL);
	for (size_t i = 0; rc == 0 && i < store->volume_count; i++) {
		disk_update_alias(store->volumes[i]);
		fiber_share_wait();
	}
	return rc;
}

/* No record may name a new cluster before a superblock has it. */
int lvstore_grow_wait(struct lvstore *store, struct error *err)
{
	uint32_t added = clusters_on_base(store) - store->super.cluster_count;

	if (!added)
		return 0;
	store->grown_cluster_count = store->super.cluster_count + added;

	int rc = lvstore_checkpoint_wait(store, err);

	if (rc < 0)
		return rc;
	mapper_hold_wait(store);
	store->super.cluster_count += added;
	store_once(store->free_count, store->free_count + added);
	mapper_release_wait(store);
	return 0;
}
