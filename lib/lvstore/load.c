/*
 * Reading a store's metadata: a superblock, its checkpoint, and the journal since. Nothing here
 * writes. Counts of references are derived from what is found.
 *
 * Damage makes the store read-only. What it touches becomes SOURCE_LOST, and the rest is served.
 */
#include "operations.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define WINDOW_BLOCKS 256
#define MAX_DAMAGE_LOGGED 20

struct loader {
	struct lvstore *store;
	struct meta_block *window;
	uint64_t window_offset;
	uint32_t window_blocks;
	uint32_t *
		missing_roots; /* by a volume's index: how many of its root records have not come */
	bool out_of_memory;
};

static PRINTF_LIKE(2, 3) void damage(struct lvstore *store, const char *format, ...)
{
	char text[sizeof(((struct error *)0)->message)];
	va_list arguments;

	store->read_only = true;
	if (store->damage_count++ >= MAX_DAMAGE_LOGGED)
		return;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	log_error("volume store %s is damaged: %s", store->super.name, text);
}

int superblock_read_wait(struct bdev_desc *base, struct superblock *super, struct error *err)
{
	const struct bdev *bdev = bdev_of(base);
	_Alignas(META_BLOCK_SIZE) struct superblock copy;
	int found = -ENOENT, sound_count = 0;

	if (bdev->size < JOURNAL_OFFSET || bdev->block_size > META_BLOCK_SIZE)
		return error_set(err, -ENOENT, "bdev %s holds no volume store", bdev->name);
	for (int i = 0; i < 2; i++) {
		memset(&copy, 0, sizeof(copy));

		int rc = bdev_io_wait(base, BDEV_READ, 0, &copy, i * SUPERBLOCK_SPACING,
				      sizeof(copy));

		rc = rc < 0 ? -EIO : superblock_check(&copy);
		if (rc == -EPROTONOSUPPORT)
			return error_set(
				err, rc,
				"the volume store on bdev %s has format version %u; open it with a later release",
				bdev->name, copy.version);
		sound_count += rc == 0;
		if (rc == 0 && (found < 0 || copy.generation > super->generation)) {
			*super = copy;
			if (!super->journal.ring)
				super->journal = (struct journal_place){
					.epoch = copy.epoch, .ring = copy.journal_blocks};
			found = i;
		} else if (found == -ENOENT) {
			found = rc;
		}
	}
	if (sound_count == 1 && bdev->claim) /* not also for the first look */
		log_warning(
			"volume store %s: one superblock is torn or damaged, and the other serves",
			super->name);
	if (found == -EUCLEAN)
		return error_set(err, found,
				 "no superblock of the volume store on bdev %s is sound",
				 bdev->name);
	if (found == -EIO)
		return error_set(err, found, "cannot read bdev %s", bdev->name);
	return found < 0 ? error_set(err, found, "bdev %s holds no volume store", bdev->name)
			 : found;
}

/* The block at `offset`, read with up to `ahead` that follow it. One that is unreadable is zeros.
 */
static const struct meta_block *block_at_wait(struct loader *loader, uint64_t offset,
					      uint32_t ahead)
{
	struct bdev_desc *base = loader->store->base;
	uint64_t index = (offset - loader->window_offset) / META_BLOCK_SIZE;

	if (index < loader->window_blocks)
		return &loader->window[index];
	loader->window_offset = offset;
	loader->window_blocks = MIN(ahead, WINDOW_BLOCKS);
	if (bdev_io_wait(base, BDEV_READ, 0, loader->window, offset,
			 (uint64_t)loader->window_blocks * META_BLOCK_SIZE) == 0)
		return loader->window;
	loader->window_blocks = 1;
	if (bdev_io_wait(base, BDEV_READ, 0, loader->window, offset, META_BLOCK_SIZE) < 0) {
		damage(loader->store, "the block at byte %llu cannot be read",
		       (unsigned long long)offset);
		block_begin(loader->window);
	}
	return loader->window;
}

static bool went_well(struct loader *loader, int rc)
{
	loader->out_of_memory |= rc == -ENOMEM;
	return rc == 0;
}

static bool apply(struct loader *loader, const struct record *record)
{
	return !map_is_overgrown(loader->store) &&
	       went_well(loader, record_apply(loader->store, record));
}

/* The checkpoint. */

static bool load_volume(struct loader *loader, const struct volume_record *state)
{
	struct lvstore *store = loader->store;

	if (state->map_from || state->head.id <= store->last_id || !apply(loader, &state->head))
		return false;
	loader->missing_roots[store->volume_count - 1] = state->root_records;
	return true;
}

static bool load_root(struct loader *loader, const struct root_record *root)
{
	struct lvstore *store = loader->store;
	struct lvol *volume = lvstore_volume_at(store, store->volume_count - 1);

	if (!volume || volume->state.head.id != root->head.id || root->first_leaf % NODE_SLOTS ||
	    root->first_leaf >= leaves_for(volume->state.cluster_count))
		return false;
	memcpy(&volume->root[root->first_leaf], &root->leaves,
	       MIN(NODE_SLOTS, leaves_for(volume->state.cluster_count) - root->first_leaf) *
		       sizeof(uint32_t));
	loader->missing_roots[store->volume_count - 1]--;
	return true;
}

static bool load_node(struct lvstore *store, const struct node_record *record)
{
	uint32_t id = record->head.id;

	if (id < store->node_end || id >= MAX_NODES)
		return false;
	map_adopt_node(store, id, record->head.type == RECORD_LEAF ? NODE_LEAF : NODE_TABLE);
	store->arena->nodes[id] = record->node;
	return true;
}

static bool load_record(struct loader *loader, const struct record *record)
{
	switch (record->type) {
	case RECORD_VOLUME:
		return load_volume(loader, (const struct volume_record *)record);
	case RECORD_ROOT:
		return load_root(loader, (const struct root_record *)record);
	case RECORD_LEAF:
	case RECORD_TABLE:
		return load_node(loader->store, (const struct node_record *)record);
	default:
		return false;
	}
}

/* Returns the next cluster, or 0 where no block could tell. */
static uint32_t load_cluster_wait(struct loader *loader, uint32_t cluster, uint32_t first_index,
				  uint32_t block_count)
{
	struct lvstore *store = loader->store;
	uint32_t next = 0;

	for (uint32_t i = 0; i < block_count; i++) {
		uint64_t offset = cluster_offset(store, cluster) + (uint64_t)i * META_BLOCK_SIZE;
		const struct meta_block *block = block_at_wait(loader, offset, block_count - i);

		if (!block_is_sound(block, CHECKPOINT_MAGIC, store->super.epoch, first_index + i) ||
		    !block_is_well_formed(block)) {
			damage(store, "block %u of the checkpoint is not sound", first_index + i);
			continue;
		}
		next = block->next_cluster;
		for (const struct record *record = NULL; (record = block_next(block, record));)
			if (!load_record(loader, record))
				damage(store,
				       "block %u of the checkpoint has a record that fits nothing",
				       first_index + i);
	}
	return next;
}

static void load_checkpoint_wait(struct loader *loader)
{
	struct lvstore *store = loader->store;
	uint32_t per_cluster = store->cluster_size / META_BLOCK_SIZE;
	uint32_t cluster = store->super.checkpoint_cluster, total = store->super.checkpoint_blocks;

	for (uint64_t index = 0; index < total; index += per_cluster) {
		if (!cluster_exists(store, cluster) || store->arena->cluster_refs[cluster]) {
			damage(store, "the checkpoint is lost from block %u on", (uint32_t)index);
			return;
		}
		space_take_this(store, cluster);
		store->arena->cluster_refs[cluster] = CLUSTER_OF_CHECKPOINT;
		store->checkpoint_clusters[store->checkpoint_cluster_count++] = cluster;
		cluster =
			load_cluster_wait(loader, cluster, index, MIN(per_cluster, total - index));
	}
}

/* Counting. Each of these returns false where what is named does not exist. */

static bool count_source(struct lvstore *store, uint32_t source)
{
	if (source <= SOURCE_ZERO)
		return true;
	if (!cluster_exists(store, source) ||
	    store->arena->cluster_refs[source] == CLUSTER_OF_CHECKPOINT)
		return false;
	if (store->arena->cluster_refs[source]++ == 0)
		space_take_this(store, source);
	return true;
}

static bool count_node(struct lvstore *store, uint32_t id, enum node_kind kind)
{
	if (id >= store->node_end || store->arena->node_kinds[id] != kind)
		return false;
	store->arena->node_refs[id]++;
	return true;
}

static void count_root(struct lvstore *store, struct lvol *volume, bool incomplete)
{
	uint32_t count = leaves_for(volume->state.cluster_count), lost = 0;
	bool absent = false;

	for (uint32_t i = 0; i < count; i++) {
		uint32_t *slot = &volume->root[i];

		if (i % NODE_SLOTS == 0)
			absent = incomplete &&
				 node_slots_with((struct node *)slot, LEAF_EMPTY) == UINT64_MAX;
		if (absent || (*slot != LEAF_EMPTY && !count_node(store, *slot, NODE_LEAF))) {
			*slot = LEAF_LOST;
			lost++;
		}
	}
	if (lost)
		damage(store, "volume %s has lost %u of its %u leaves", volume->state.name, lost,
		       count);
}

static bool count_leaf(struct lvstore *store, struct node *leaf)
{
	bool sound = true;

	for (unsigned i = 0; i < NODE_SLOTS; i++) {
		uint32_t entry = leaf->slots[i];

		if (is_table(entry) ? count_node(store, entry & ~ENTRY_TABLE, NODE_TABLE)
				    : count_source(store, entry))
			continue;
		leaf->slots[i] = SOURCE_LOST;
		sound = false;
	}
	return sound;
}

static bool count_table(struct lvstore *store, struct node *table)
{
	bool sound = true;

	for (unsigned i = store->cluster_size >> store->granule_shift; i < NODE_SLOTS; i++)
		table->slots[i] = SOURCE_NONE;
	for (uint64_t left = store->all_granules; left;) {
		uint32_t source = table->slots[lowest_bit(left)];
		uint64_t granules = node_slots_with(table, source) & left;

		left &= ~granules;
		if (count_source(store, source))
			continue;
		for (sound = false; granules; granules &= granules - 1)
			table->slots[lowest_bit(granules)] = SOURCE_LOST;
	}
	return sound;
}

/* After all that can refer to nodes of this kind. */
static void count_nodes_wait(struct lvstore *store, enum node_kind kind)
{
	struct arena *arena = store->arena;

	for (uint32_t id = FIRST_NODE; id < store->node_end; id++) {
		if (arena->node_kinds[id] != kind)
			continue;
		fiber_share_wait();
		if (!arena->node_refs[id])
			map_forget_node(store, id);
		else if (!(kind == NODE_LEAF ? count_leaf : count_table)(store, &arena->nodes[id]))
			damage(store, "node %u of the map names something that is not there", id);
	}
}

/* The tables come first. */
static void weigh_nodes_wait(struct lvstore *store, enum node_kind kind)
{
	for (uint32_t id = FIRST_NODE; id < store->node_end; id++) {
		if (store->arena->node_kinds[id] != kind)
			continue;
		store->arena->node_weights[id] = map_weigh(store, id);
		fiber_share_wait();
	}
}

static void count_references_wait(const struct loader *loader)
{
	struct lvstore *store = loader->store;

	for (size_t i = 0; i < store->volume_count; i++) {
		count_root(store, store->volumes[i], loader->missing_roots[i]);
		fiber_share_wait();
	}
	count_nodes_wait(store, NODE_LEAF);
	count_nodes_wait(store, NODE_TABLE);
	weigh_nodes_wait(store, NODE_TABLE);
	weigh_nodes_wait(store, NODE_LEAF);
	for (size_t i = 0; i < store->volume_count; i++) {
		volume_update_promise(store->volumes[i]);
		fiber_share_wait();
	}
}

/* The journal. */

/* NULL where the block is not of this journal. */
static const struct meta_block *journal_block_wait(struct loader *loader, uint32_t index)
{
	const struct superblock *super = &loader->store->super;
	uint32_t slot = journal_slot(super, index);
	const struct meta_block *block =
		block_at_wait(loader, JOURNAL_OFFSET + (uint64_t)slot * META_BLOCK_SIZE,
			      super->journal.ring - slot);

	if (!block_is_sound(block, JOURNAL_MAGIC, super->journal.epoch,
			    super->journal.index + index))
		return NULL;
	if (block_is_well_formed(block))
		return block;
	damage(loader->store, "block %u of the journal is malformed", index);
	return NULL;
}

/* Each is a count of blocks from the start. */
struct journal_extent {
	uint32_t whole;	    /* with none missing */
	uint32_t committed; /* more than `whole` only if a block that had been flushed is gone */
	uint32_t found;
};

static struct journal_extent measure_journal_wait(struct loader *loader)
{
	struct journal_extent extent = {0};

	for (uint32_t i = 0;
	     i < loader->store->super.journal.ring && i - extent.found < WINDOW_BLOCKS; i++) {
		const struct meta_block *block = journal_block_wait(loader, i);

		if (!block)
			continue;
		extent.whole += extent.whole == i;
		extent.found = i + 1;
		if (block->flags & BLOCK_COMMITS)
			extent.committed = i + 1;
	}
	return extent;
}

static bool replay_record_wait(struct loader *loader, const struct record *record)
{
	if (record->type != RECORD_GRAFT)
		return apply(loader, record);
	return went_well(loader,
			 graft_replay_wait(loader->store, (const struct graft_record *)record));
}

/*
 * What an uncommitted record gives up stays pending until the next checkpoint, since another power
 * cut before that would drop the record.
 */
static void replay_block_wait(struct loader *loader, uint32_t index, bool committed,
			      bool cache_lived)
{
	struct lvstore *store = loader->store;
	const struct meta_block *block = journal_block_wait(loader, index);
	bool dropped = false;

	if (!block) {
		damage(store, "block %u of the journal has changed", index);
		return;
	}
	for (const struct record *record = NULL; (record = block_next(block, record));) {
		bool is_tentative = !committed && record->type != RECORD_SAFE_MAP;

		if (is_tentative && !cache_lived) {
			dropped = true;
			continue;
		}
		if (!replay_record_wait(loader, record))
			damage(store, "block %u of the journal has a record that fits nothing",
			       index);
		else if (is_tentative && record->type == RECORD_MAP)
			volume_note_uncommitted(volume_by_id(store, record->id));
		map_reap_wait(store);
		if (committed)
			map_release_pending(store);
	}
	store->dropped_blocks += dropped;
	store->replayed_blocks += !dropped;
	fiber_share_wait();
}

/*
 * After a gap, a record's volume may not be what it was when the record was written. But the record
 * shows that what we have there is stale, and that its cluster may have a new owner. Such clusters
 * are marked in the bitmap of those to clear, which a read-only store has no other use for.
 */
static void salvage_record(struct lvstore *store, const struct record *record)
{
	const struct map_record *map = (const struct map_record *)record;
	struct lvol *volume = volume_by_id(store, record->id);
	struct layout layout = {0};

	if (record->type == RECORD_DELETE)
		record_apply(store, record);
	if (record->type != RECORD_MAP && record->type != RECORD_SAFE_MAP)
		return;
	if (volume && map->cluster < volume->state.cluster_count &&
	    map->granules & store->all_granules && store->node_count < MAX_NODES - MAX_PENDING) {
		map_layout(volume, map->cluster, &layout);
		map_set(volume, map->cluster, map->granules & store->all_granules, SOURCE_LOST);
		map_release_pending(store);
	}
	if (cluster_exists(store, map->source) && !layout_granules_in(&layout, map->source))
		bit_set(store->arena->clusters_to_clear, map->source);
}

static void salvage_wait(struct loader *loader, const struct journal_extent *extent)
{
	struct lvstore *store = loader->store;
	struct arena *arena = store->arena;

	damage(store, "block %u of the journal is not sound, so volumes may lack later changes",
	       extent->whole);
	memset(arena->clusters_to_clear, 0,
	       ((FIRST_CLUSTER + store->super.cluster_count) / 64 + 1) * sizeof(uint64_t));
	store->to_clear_count = 0;
	for (uint32_t i = extent->whole; i < extent->found; i++) {
		const struct meta_block *block = journal_block_wait(loader, i);

		for (const struct record *record = NULL;
		     block && (record = block_next(block, record));)
			salvage_record(store, record);
	}
	map_reap_wait(store);
	for (uint32_t id = FIRST_NODE; id < store->node_end; id++) {
		for (unsigned i = 0; i < NODE_SLOTS && arena->node_kinds[id] != NODE_UNUSED; i++) {
			uint32_t *slot = &arena->nodes[id].slots[i];

			if (is_cluster(*slot) && bit_is_set(arena->clusters_to_clear, *slot))
				*slot = SOURCE_LOST;
		}
	}
}

/* A record that no block commits may have reached the medium before its data. */
static void replay_wait(struct loader *loader)
{
	struct lvstore *store = loader->store;
	struct journal_extent extent = measure_journal_wait(loader);
	uuid_t cache_id;
	bool cache_lived = bdev_cache_id(bdev_of(store->base), cache_id) &&
			   uuid_compare(cache_id, store->super.cache_id) == 0;

	store->dropped_blocks = extent.found - extent.whole;
	for (uint32_t i = 0; i < extent.whole; i++)
		replay_block_wait(loader, i, i < extent.committed, cache_lived);
	if (extent.committed > extent.whole)
		salvage_wait(loader, &extent);
}

static void check_maps_wait(struct loader *loader)
{
	struct error err;
	int rc = loader->store->damage_count ? 0 : audit_maps_wait(loader->store, &err);

	if (rc == -ENOMEM)
		loader->out_of_memory = true;
	else if (rc < 0)
		damage(loader->store, "%s", err.message);
}

#define LOADER_BYTES ((size_t)WINDOW_BLOCKS * META_BLOCK_SIZE + MAX_VOLUMES * sizeof(uint32_t))

static struct loader open_loader(struct lvstore *store)
{
	struct meta_block *window = lazy_map(LOADER_BYTES);

	return (struct loader){.store = store,
			       .window = window,
			       .missing_roots =
				       window ? (uint32_t *)(window + WINDOW_BLOCKS) : NULL,
			       .out_of_memory = !window};
}

static int close_loader(struct loader *loader, struct error *err)
{
	lazy_unmap(loader->window, LOADER_BYTES);
	return loader->out_of_memory ? error_set(err, -ENOMEM, "there is no memory for its maps")
				     : 0;
}

int store_load_wait(struct lvstore *store, struct error *err)
{
	struct loader loader = open_loader(store);

	store->checkpoint_clusters = calloc(
		div_round_up(store->super.checkpoint_blocks, store->cluster_size / META_BLOCK_SIZE),
		sizeof(uint32_t));
	loader.out_of_memory |= !store->checkpoint_clusters;
	if (!loader.out_of_memory) {
		load_checkpoint_wait(&loader);
		count_references_wait(&loader);
		replay_wait(&loader);
		check_maps_wait(&loader);
	}
	return close_loader(&loader, err);
}

/* A predecessor's picture. */

static bool load_blocks(struct loader *loader, const struct meta_block *blocks, size_t count)
{
	for (const struct meta_block *block = blocks; block < blocks + count; block++) {
		if (!block_is_well_formed(block))
			return false;
		for (const struct record *record = NULL; (record = block_next(block, record));)
			if (!load_record(loader, record))
				return false;
	}
	return true;
}

/* What the predecessor had lost shows as damage again, and has been reported. */
int store_load_picture_wait(struct lvstore *store, picture_source *fetch_wait, void *arg,
			    struct error *err)
{
	struct loader loader = open_loader(store);
	unsigned damage_count = store->damage_count;
	const struct meta_block *blocks;
	bool fits = !loader.out_of_memory;
	size_t count;
	int rc = 0;

	while (fits && (rc = fetch_wait(arg, &blocks, &count, err)) == 0 && count)
		fits = load_blocks(&loader, blocks, count);
	if (fits && rc == 0) {
		store->damage_count = damage_count ? MAX_DAMAGE_LOGGED : 0;
		count_references_wait(&loader);
		check_maps_wait(&loader);
		fits = damage_count || !store->damage_count;
		store->damage_count = damage_count;
	}
	if (!fits)
		rc = error_set(err, -EUCLEAN, "its maps make no sense");
	return close_loader(&loader, err) ?: rc;
}
