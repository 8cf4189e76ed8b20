/*
 * What the files of the volume store share.
 *
 * Any reactor reads the maps, with no lock (io.c). They, the space accounts and the journal have
 * one writer at a time: the store's mapper, which lives on one reactor (mapper.c), or a fiber that
 * holds the mapper still. A map changes only after the record of the change has been written.
 *
 * A volume may write a granule in place if the leaf, the table and the cluster that lead to it have
 * one reference each. So a reference that a volume gives up stays counted, as a pending release,
 * until that is durable and the requests that went by the old map have ended.
 *
 * A map names a granule only if its data is durable, or the place was durably zero before the data
 * was written. So no write that the base loses can uncover what an earlier owner left there.
 */
#pragma once

#include "format.h"

#include <penstock/bdev_module.h>
#include <penstock/log.h>
#include <penstock/take_over.h>

#define MAX_PENDING (1U << 24)
#define JOURNAL_STEP_BLOCKS 64 /* by which the journal grows on a base with holes */
#define MAX_UNDO (1U << 17)
#define NEVER_SOILED UINT32_MAX
#define CLUSTER_OF_CHECKPOINT UINT32_MAX /* in place of a count of references */

enum node_kind { NODE_UNUSED, NODE_LEAF, NODE_TABLE };
enum picture_use { PICTURE_FOR_CHECKPOINT, PICTURE_FOR_SUCCESSOR, PICTURE_USE_COUNT };

/* What some granules had for their source before a record that is not yet committed. */
struct undo {
	struct lvol *volume;
	uint32_t cluster, source;
	uint64_t granules;
};

/* One lazy mapping with room for the largest store, so that nothing moves and no reactor allocates.
 */
struct arena {
	struct meta_block journal_block;
	struct meta_block
		blank_blocks[JOURNAL_STEP_BLOCKS - 1]; /* follow it, and are never written */
	struct superblock super_buffer;
	uint32_t cluster_refs[FIRST_CLUSTER + MAX_CLUSTERS]; /* a table counts once */
	uint64_t clusters_taken[MAX_CLUSTERS / 64 + 1];
	/* Free clusters: that held data; that are being cleared; that are durably zero. */
	uint64_t clusters_to_clear[MAX_CLUSTERS / 64 + 1];
	uint64_t clusters_clearing[MAX_CLUSTERS / 64 + 1];
	uint64_t clusters_zeroed[MAX_CLUSTERS / 64 + 1];
	/*
	 * NEVER_SOILED where the holes of a taken cluster, which no map names, are durably zero.
	 * Otherwise the round of settling from whose end on nothing can be using them.
	 */
	uint32_t soiled_in_round[FIRST_CLUSTER + MAX_CLUSTERS];
	struct undo undo[MAX_UNDO];
	uint32_t pending[MAX_PENDING]; /* clusters, and tables with ENTRY_TABLE */
	uint32_t node_refs[MAX_NODES];
	uint8_t node_kinds[MAX_NODES];
	/* Of a table, the clusters that it names; of a leaf, its entries that lead to any. */
	uint8_t node_weights[MAX_NODES];
	uint32_t dropped_leaves[MAX_NODES]; /* that no volume has, and that still count what they
					       name */
	uint64_t nodes_taken[MAX_NODES / 64];
	_Alignas(4096) struct node nodes[MAX_NODES];
};

struct lvstore {
	/* Read by every reactor, and seldom or never written. */
	struct arena *arena;
	uint64_t origin; /* where cluster 0 would lie; it may have wrapped */
	uint32_t cluster_size, granule_size;
	uint8_t cluster_shift, granule_shift;
	bool read_only;
	uint64_t all_granules;
	struct bdev_desc *base;
	struct mapper *mapper;
	bool vouched; /* the base can tell a restart from a power cut */
	bool base_is_changing;
	uint32_t cache_losses;	  /* atomic: failed flushes, and losses that the base has told of */
	uint32_t losses_absorbed; /* those of them that the maps and the guests know of */
	bool journal_is_lost;	  /* so that no flush may succeed until the repair */

	/* The writer's. Others may look, with load_once(). */
	_Alignas(CACHE_LINE) bool uncommitted; /* the journal's last block does not commit */
	uint32_t journal_length;	       /* its blocks since the checkpoint */
	uint32_t journal_end;		       /* the most that there is room for */
	uint32_t journal_limit;	       /* the most that requests may take; a checkpoint raises it */
	struct checkpoint *checkpoint; /* that is being written, with its picture */
	struct picture *pictures[PICTURE_USE_COUNT];
	struct feed *feed; /* while a successor follows the store */
	uint32_t *checkpoint_clusters, checkpoint_cluster_count, next_checkpoint_cluster_count;
	uint32_t journal_slots_filled; /* from the start of the ring; they are not holes */
	uint64_t commit_count;
	uint32_t undo_count;
	bool repair_due;   /* no record may be written before a checkpoint */
	bool base_is_full; /* the last checkpoint, or the first block after it, found no space */
	uint32_t round, settled_round, last_soiled_round; /* of settling */
	uint32_t free_count, to_clear_count, clearing_count, zeroed_count, stock_wanted;
	uint32_t lowest_free_cluster, lowest_dirty_cluster, lowest_zeroed_cluster; /* or lower */
	uint64_t promised_count; /* to thick volumes */
	uint32_t node_count, node_end, lowest_free_node;
	uint32_t pending_count, pending_cluster_count;

	/* Written only by a fiber that holds the mapper; but `super` also as a checkpoint ends. */
	struct superblock super;
	uint64_t released_count; /* of pending releases, ever */
	bool reviving, closing;
	unsigned older_copy;   /* of the superblock */
	struct lvol **volumes; /* in the order of their ids */
	size_t volume_count;
	uint32_t last_id;
	uint32_t dropped_leaf_count;
	uint64_t volume_records; /* the most that volumes and their roots add to a checkpoint */

	/* The control thread's. */
	struct list link;
	struct ref ref;
	bool is_loaded;
	struct mutex checkpoint_lock; /* over those that are written beside requests */
	struct condition checkpoint_written;
	uint32_t grown_cluster_count; /* for the next superblock, before any of them is used */
	uint64_t reserved_records;    /* that a checkpoint has space for on the base */
	uint32_t reserved_for_clusters;
	struct store_claim *claim; /* NULL where it is only read */
	uint32_t replayed_blocks, dropped_blocks;
	unsigned damage_count;
	struct handover {
		struct take_over_part part;
		bool has_lock, holds_mapper;
		struct mutex lock; /* over an answer, which may outlast its attempt */
	} handover;
};

struct lvol {
	/* Changed only while its bdev is paused, but for the root's slots and the parent. */
	uint32_t *root; /* a leaf for each 64 clusters, in whole root records */
	struct lvstore *store;
	struct disk *disk;
	struct volume_record state;

	/* The writer's. */
	uint32_t promised_count;
	unsigned change_count;
	struct bdev_io_list over_share; /* requests that wait for one of those changes to end */
	uint64_t slow_for_hold;		/* the number of the last hold that it was slow for */
	uint64_t commit_needed; /* the store's `commit_count` at which all of its records count */
	const struct slice *merging; /* NULL unless some of its clusters are pinned */

	struct pictured_root {
		uint32_t first, end; /* its items */
	} pictured[PICTURE_USE_COUNT];

	/* The control thread's. */
	struct ref ref; /* its lock is over the coming and going of `disk`, and over operations */
	struct condition changed;
	struct list awaiting_link;  /* while its image is missing */
	bool busy;		    /* see lvol_is_busy() */
	struct stream *stream;	    /* that was begun on it */
	struct stream *streamed_by; /* that copies into it: its own, or a descendant's */
};

/* A volume as a bdev. */
struct disk {
	struct bdev bdev;
	struct lvol *volume;
	struct bdev_desc *image;
	struct bdev_desc *spare_image; /* during a change: the next one, and then the last */
	struct list image_link;	       /* while it has one */
	char *alias;
	bool active;
};

struct disk_channel {
	struct bdev_channel base;
	struct lvol *volume;
	const struct lvstore *store;
	const struct bdev_desc *lower;
	const struct copy_in *copy_in; /* NULL but for the bdev of copy.c */
};

static inline struct disk_channel *disk_channel_of(struct bdev_channel *base)
{
	return container_of(base, struct disk_channel, base);
}

/* Bitmaps. */

static inline bool bit_is_set(const uint64_t *bits, uint32_t n)
{
	return bits[n / 64] >> n % 64 & 1;
}

static inline void bit_set(uint64_t *bits, uint32_t n)
{
	bits[n / 64] |= BIT(n % 64);
}

static inline void bit_clear(uint64_t *bits, uint32_t n)
{
	bits[n / 64] &= ~BIT(n % 64);
}

/* The caller knows that there is one. */
static inline uint32_t bit_find(const uint64_t *bits, uint32_t from, bool value)
{
	for (;; from = (from | 63) + 1) {
		uint64_t word = (value ? bits[from / 64] : ~bits[from / 64]) >> from % 64;

		if (word)
			return from + __builtin_ctzll(word);
	}
}

/* Bits `first` up to, but not including, `end`. */
static inline uint64_t bit_range(unsigned first, unsigned end)
{
	return first < end ? UINT64_MAX >> (64 - (end - first)) << first : 0;
}

static inline unsigned lowest_bit(uint64_t bits)
{
	return __builtin_ctzll(bits);
}

/* The lowest stretch of bits that are set. */
static inline uint64_t lowest_run(uint64_t bits)
{
	return bits & ~(bits + (bits & -bits));
}

/* Looking things up, from any thread. What is found is good until that thread's next turn. */

static inline bool is_table(uint32_t entry)
{
	return entry & ENTRY_TABLE;
}

static inline bool is_cluster(uint32_t entry)
{
	return (int32_t)entry >= FIRST_CLUSTER;
}

static inline bool cluster_exists(const struct lvstore *store, uint32_t cluster)
{
	return cluster - FIRST_CLUSTER < store->super.cluster_count;
}

static inline bool is_data_cluster(const struct lvstore *store, uint32_t cluster)
{
	return cluster_exists(store, cluster) &&
	       store->arena->cluster_refs[cluster] != CLUSTER_OF_CHECKPOINT;
}

static inline uint64_t cluster_offset(const struct lvstore *store, uint32_t cluster)
{
	return store->origin + ((uint64_t)cluster << store->cluster_shift);
}

static inline uint64_t volume_size(const struct lvol *volume)
{
	return (uint64_t)volume->state.cluster_count << volume->store->cluster_shift;
}

static inline uint64_t state_image_size(const struct lvstore *store,
					const struct volume_record *state)
{
	return ((uint64_t)state->image_clusters << store->cluster_shift) - state->image_shortfall;
}

/* How much of a stretch lies within the volume's image. What lies beyond reads as zeros. */
static inline uint64_t length_in_image(const struct lvol *volume, uint64_t offset, uint64_t length)
{
	uint64_t size = state_image_size(volume->store, &volume->state);

	return MIN(length, size - MIN(size, offset));
}

/* A thick volume shares nothing, and is promised a cluster wherever it has none yet. */
static inline bool is_promised_space(const struct volume_record *state)
{
	return !(state->flags & (VOLUME_THIN | VOLUME_READ_ONLY));
}

static inline uint32_t leaves_for(uint32_t cluster_count)
{
	return div_round_up(cluster_count, NODE_SLOTS);
}

static inline uint32_t root_records_for(uint32_t cluster_count)
{
	return div_round_up(leaves_for(cluster_count), NODE_SLOTS);
}

/* The granules that a stretch of one cluster touches, and those that it covers. */
static inline uint64_t granules_touched(const struct lvstore *store, uint64_t offset,
					uint64_t length)
{
	offset &= store->cluster_size - 1;
	return bit_range(offset >> store->granule_shift,
			 ((offset + length - 1) >> store->granule_shift) + 1);
}

static inline uint64_t granules_covered(const struct lvstore *store, uint64_t offset,
					uint64_t length)
{
	offset &= store->cluster_size - 1;
	return bit_range((offset + store->granule_size - 1) >> store->granule_shift,
			 (offset + length) >> store->granule_shift);
}

/* Of any volume or none, at any index. */
static inline uint32_t leaf_of(const struct lvol *volume, uint32_t index)
{
	return volume && index < leaves_for(volume->state.cluster_count)
		       ? load_acquire(volume->root[index])
		       : LEAF_EMPTY;
}

/* The way to one cluster of a volume. */
struct place {
	uint32_t leaf, entry;
};

/*
 * A volume may leave a shared node at any moment, and the one that remains may then change it. So
 * what was read from a node counts only if the volume is still found to have that node afterwards.
 */
static ALWAYS_INLINE struct place place_of(const struct arena *arena, const struct lvol *volume,
					   uint32_t cluster)
{
	const uint32_t *slot = &volume->root[cluster / NODE_SLOTS];
	struct place place;

	do {
		place.leaf = load_acquire(*slot);
		place.entry = load_acquire(arena->nodes[place.leaf].slots[cluster % NODE_SLOTS]);
	} while (unlikely(load_acquire(*slot) != place.leaf));
	return place;
}

/* The same for a table: anybody but the writer asks this after reading one, and starts again. */
static inline bool has_left_table(const struct lvol *volume, uint32_t cluster, uint32_t entry)
{
	return is_table(entry) && place_of(volume->store->arena, volume, cluster).entry != entry;
}

static ALWAYS_INLINE uint32_t source_at(const struct arena *arena, uint32_t entry, unsigned granule)
{
	return is_table(entry) ? load_acquire(arena->nodes[entry & ~ENTRY_TABLE].slots[granule])
			       : entry;
}

/* Whoever copies a node adds to the counts below it first, so these are read from the top down. */
static ALWAYS_INLINE bool place_is_private(const struct arena *arena, struct place place)
{
	return load_acquire(arena->node_refs[place.leaf]) == 1 &&
	       (!is_table(place.entry) ||
		load_acquire(arena->node_refs[place.entry & ~ENTRY_TABLE]) == 1);
}

static ALWAYS_INLINE bool place_owns(const struct arena *arena, struct place place, uint32_t source)
{
	return is_cluster(source) && place_is_private(arena, place) &&
	       load_acquire(arena->cluster_refs[source]) == 1;
}

/* How many clusters an entry leads to. */
static inline unsigned entry_weight(const struct arena *arena, uint32_t entry)
{
	return is_table(entry) ? load_once(arena->node_weights[entry & ~ENTRY_TABLE])
			       : is_cluster(entry);
}

static inline bool is_from_image(const struct lvol *volume, uint32_t cluster, uint32_t source)
{
	return source == SOURCE_NONE && cluster < volume->state.image_clusters;
}

static inline bool is_zeros(const struct lvol *volume, uint32_t cluster, uint32_t source)
{
	return source <= SOURCE_ZERO && !is_from_image(volume, cluster, source);
}

/* map.c */

/* What one cluster of a volume is made of, each source once. */
struct layout {
	struct place place;
	unsigned count;
	struct part {
		uint32_t source;
		uint64_t granules;
	} parts[NODE_SLOTS];
	uint64_t stored, owned, zeros; /* granules: in a cluster; writable in place; in nothing */
	uint32_t own_cluster;	       /* one of those that it owns, or 0 */
};

/* From any thread. */
void map_layout(const struct lvol *volume, uint32_t cluster, struct layout *layout);
uint64_t layout_granules_in(const struct layout *layout, uint32_t source);
uint64_t node_slots_with(const struct node *node, uint32_t value);

/* The rest of this file's are for the writer. */
void map_init(struct lvstore *store);
void map_adopt_node(struct lvstore *store, uint32_t id, enum node_kind kind);
void map_forget_node(struct lvstore *store, uint32_t id);

/* For a replay. A running store never comes near these limits. */
bool map_is_overgrown(const struct lvstore *store);

/* A node that counts what it names. Something must name it before the writer waits. */
uint32_t map_make_node(struct lvstore *store, enum node_kind kind, const struct node *slots);

/* Adds two nodes at most. */
void map_set(struct lvol *volume, uint32_t cluster, uint64_t granules, uint32_t source);
void map_merge(struct lvstore *store, uint32_t cluster, uint32_t from, uint32_t to);

/* From its slots; for a leaf, that needs the weights of its tables. */
unsigned map_weigh(const struct lvstore *store, uint32_t id);

/*
 * Puts a leaf in a root's slot and lets go of the old one at once, so that must be safe. What the
 * old one named comes free only with map_reap_wait().
 */
void map_replace_leaf(struct lvol *volume, uint32_t index, uint32_t leaf);

/* For a fiber that does not hold the mapper; it takes that for short slices. */
void map_reap_wait(struct lvstore *store);

/* Keeps a cluster from being written in place. */
void map_pin(struct lvstore *store, uint32_t cluster);
void map_unpin(struct lvstore *store, uint32_t cluster);

/* Keeps a cluster that no map names from coming free until the store has settled. */
void map_hold_back(struct lvstore *store, uint32_t source);

/* Adds a reference to a cluster, as one that has been given up. */
void map_add_pending(struct lvstore *store, uint32_t cluster);

void map_release_oldest(struct lvstore *store, uint32_t count);
void map_release_newest(struct lvstore *store, uint32_t count);
void map_release_pending(struct lvstore *store);

/* picture.c */

/* An item is a node's number, a volume, or 64 slots of a root. This allows for some growth. */
size_t picture_items_expected(const struct lvstore *store);

/* NULL for lack of memory. */
struct picture *picture_new(struct lvstore *store, enum picture_use use, size_t item_room);
void picture_free(struct picture *picture);

/* For the writer: it is one of the store's pictures in between. False for too little room. */
bool picture_take(struct picture *picture);
void picture_leave(struct picture *picture);

/* The writer calls these before each change. */
void picture_keep_node(const struct lvstore *store, uint32_t id);
void picture_keep_root(const struct lvol *volume, uint32_t leaf_index);

/* For one fiber: its records in a checkpoint's order, each good until the next; and then NULL. */
const struct record *picture_next_wait(struct picture *picture);
uint32_t picture_item_count(const struct picture *picture);
uint32_t picture_items_read(const struct picture *picture);

/* space.c */

/* For data. The caller has made sure that there is one, besides those that are being cleared. */
uint32_t space_take(struct lvstore *store);

/* The highest that can be taken below `previous`, or of all where that is 0; or else 0. */
uint32_t space_next_for_checkpoint(const struct lvstore *store, uint32_t previous);
void space_take_this(struct lvstore *store, uint32_t cluster);
void space_give_back(struct lvstore *store, uint32_t cluster, bool holds_data);

/* Notes that a cluster's holes may hold something other than zeros. */
void space_soil(struct lvstore *store, uint32_t cluster);
void space_note_clean(struct lvstore *store, uint32_t cluster); /* they are durably zero */

uint64_t space_checkpoint_records(const struct lvstore *store);
uint64_t space_checkpoint_bytes(uint64_t records);
int64_t space_total(const struct lvstore *store);

/* The clusters from this one on are for checkpoints, and get data only as a last resort. */
uint32_t space_data_end(const struct lvstore *store);

/*
 * The clusters that could still be taken, with so many more records in a checkpoint and so many
 * clusters promised. Negative where even that much would not fit.
 */
int64_t space_spare(const struct lvstore *store, uint64_t more_records, uint64_t promised_count);

/* clear.c: clears some free clusters. It takes no hold, and only one fiber runs it at a time. */
void clear_round_wait(struct lvstore *store);

/* fullness.c: from any thread. */

uint32_t store_space_timeout_s(const struct lvstore *store);
bool store_holds_writes(const struct lvstore *store);
bool disk_awaits_space(struct bdev_channel *channel);
void store_describe_fullness(const struct lvstore *store, struct lvstore_info *info);

/* These two are for a fiber that holds the mapper. */
void fullness_save(const struct lvstore *store, json_t *state);
void fullness_adopt(struct lvstore *store, const json_t *state);

/* reserve.c */

bool reserve_is_wanted(const struct lvstore *store);
int reserve_wait(struct lvstore *store); /* takes its own holds */

/* volumes.c: the list of volumes, and the effect of each record. */

struct lvol *volume_by_id(const struct lvstore *store, uint32_t id);
struct lvol *volume_parent(const struct lvol *volume); /* or NULL */
uint32_t *volume_new_root(uint32_t cluster_count);     /* NULL for lack of memory */

/* Of an image that is larger than the volume, the rest is left out. A size of 0 is for none. */
void state_set_image(const struct lvstore *store, struct volume_record *state, const uuid_t uuid,
		     uint64_t size);
uint32_t volume_promise(const struct lvol *volume, const struct volume_record *state);
void volume_update_promise(struct lvol *volume);
void volumes_free(struct lvstore *store);

/* -EUCLEAN, with nothing changed, for a record that makes no sense. */
int record_apply(struct lvstore *store, const struct record *record);

/* io.c */

void disk_submit(struct bdev_channel *base, struct bdev_io *io);
void disk_start_piece(struct bdev_piece *piece);

/* Takes up a request that the mapper has found to need no change of the map, or to need dividing.
 */
void disk_resume(struct bdev_channel *base, struct bdev_io *io);

/* mapper.c */

int mapper_start(struct lvstore *store);
void mapper_stop_wait(struct lvstore *store);

/* A flush, or a write, unmap or write zeroes within one cluster. On the channel's reactor. */
void mapper_submit(struct disk_channel *channel, struct bdev_io *io);

/*
 * Makes the calling fiber the writer; requests that need the mapper wait meanwhile. So pause a
 * volume before this, never after.
 */
void mapper_hold_wait(struct lvstore *store);
void mapper_release_wait(struct lvstore *store);
void mapper_release(struct lvstore *store); /* the reactor may not have heard of it yet */

/* Runs a function as the writer, on the mapper's reactor, while changes may be under way. */
void mapper_call_wait(struct lvstore *store, void (*run)(void *arg), void *arg);
int mapper_call_within_wait(struct lvstore *store, void (*run)(void *arg), void *arg,
			    uint64_t timeout_us); /* 0 or -ETIMEDOUT */

/* For such a function: the blocks of the journal whose records the maps have. */
uint32_t mapper_blocks_applied(const struct lvstore *store);

/* Has the mapper look again at the requests that wait. This does not wait for a holder. */
void mapper_wake_wait(struct lvstore *store);
void mapper_wake(struct lvstore *store); /* from any thread, while the store is open */

/* chores.c: for a fiber that does not hold the mapper. */

/* Lets the chores that are due run, for about that long at most. */
void chores_finish_wait(struct lvstore *store, uint64_t timeout_us);
void chores_stop_wait(struct lvstore *store);

/*
 * Waits for those that run. For the next two seconds, or until the second of these, none begins
 * unless requests would wait for it. Returns 0 or -ETIMEDOUT.
 */
int chores_defer_wait(struct lvstore *store, uint64_t timeout_us);
void chores_resume_wait(struct lvstore *store);

/* Takes the hold at a moment when no chore is under way, or else returns -ETIMEDOUT. */
int chores_hold_mapper_wait(struct lvstore *store, uint64_t timeout_us);

/* Settles the store if that frees a cluster. */
void store_release_pending_wait(struct lvstore *store);

/* Returns when every request that has been sent to the base has ended. Any fiber may call this. */
void store_drain_wait(struct lvstore *store);

/* base.c */

bool store_base_vouches(const struct lvstore *store); /* for the cache that the superblock names */
int store_base_may_change_wait(const struct bdev *old, const struct bdev *new, void *store,
			       struct error *err);
void store_base_changed_wait(struct lvstore *store); /* it is locked */

/* journal.c: for the writer. */

uint64_t journal_seal(struct lvstore *store, bool commits); /* returns the block's offset */
uint32_t journal_blanks_to_follow(struct lvstore *store);   /* the block that was sealed last */
void journal_note_commit(struct lvstore *store);
void journal_note_no_space(struct lvstore *store); /* for the block that was sealed last */
bool journal_wants_checkpoint(const struct lvstore *store);
uint32_t journal_ring_wanted(const struct lvstore *store);

/* Where the journal will begin without its first `length` blocks. This may lower `journal_end`. */
struct journal_place journal_place_after(struct lvstore *store, uint32_t length);
void journal_lift_limits(struct lvstore *store);

/* The volume has a record that counts only after the next commit. */
static inline void volume_note_uncommitted(struct lvol *volume)
{
	store_release(volume->commit_needed, volume->store->commit_count + 1);
}

/*
 * Makes the records of a block durable, all or none, and applies them. What they give up is left
 * pending. Records that name new data fail (-ESTALE) if the base has lost its cache.
 */
int journal_commit_wait(struct lvstore *store, const struct meta_block *records, struct error *err);

/* The same, for a caller that applies them itself. */
int journal_write_wait(struct lvstore *store, const struct meta_block *records, struct error *err);

/* lvstore_settle_wait(), for a fiber that holds the mapper. */
int journal_settle_wait(struct lvstore *store, struct error *err);

/* checkpoint.c: for a fiber that holds the mapper. */

/* Returns when no checkpoint is being written beside requests. */
void checkpoint_finish_wait(struct lvstore *store);

/* Writes the whole state, and begins a new epoch with an empty journal. */
int checkpoint_write_wait(struct lvstore *store, struct error *err);

/* load.c */

/* Reads the copy that counts, and returns its number or an error. */
int superblock_read_wait(struct bdev_desc *base, struct superblock *super, struct error *err);
int store_load_wait(struct lvstore *store, struct error *err);

/* Gives the next blocks of a picture, which last until the caller waits; and none at its end. */
typedef int picture_source(void *arg, const struct meta_block **blocks, size_t *count,
			   struct error *err);
int store_load_picture_wait(struct lvstore *store, picture_source *fetch_wait, void *arg,
			    struct error *err);

/* audit.c: fails (-EUCLEAN) where a cluster or a node is used at two places, or by strangers. */
int audit_maps_wait(const struct lvstore *store, struct error *err);

/* store.c */

int store_check_name(const char *name, struct error *err);
bool stores_are_settled(void); /* none is being opened or closed */

/*
 * The steps of an opening, for a store whose state comes from a predecessor. The first gives it
 * locked, and the second gives it an empty state for its superblock.
 */
struct lvstore *store_new_wait(void);
int store_prepare(struct lvstore *store, struct error *err);
int store_open_base_wait(struct lvstore *store, struct bdev *base, struct error *err);
void store_claim_lost(void *store);
void store_publish(struct lvstore *store);

/* The steps of a closing that write nothing of the maps. The second takes a store in any state. */
void store_withdraw_volumes_wait(struct lvstore *store);
void store_dismantle_wait(struct lvstore *store);

/* take_over.c */

void handover_add(struct lvstore *store);
void handover_bdev_appeared_wait(struct bdev *bdev);

/* repair.c */

/* From any thread: metadata could not be written, so nothing more may be. */
void store_fail(struct lvstore *store, int status);
void store_note_damage(struct lvstore *store, int status); /* the maps in memory are wrong */
int store_check_writable(const struct lvstore *store, struct error *err);

/*
 * These fail the store when they fail; but not with -ENOSPC from the first, or with -ESTALE from
 * the second, which means that the base has lost its cache and the store has yet to absorb that.
 */
int store_write_wait(struct lvstore *store, void *data, uint64_t offset, uint64_t length,
		     struct error *err);
int store_flush_wait(struct lvstore *store, struct error *err);

/* From any thread. What was written before this count rose, and not flushed, may be gone. */
static inline uint32_t store_cache_losses(const struct lvstore *store)
{
	return load_acquire(store->cache_losses);
}

static inline bool store_has_new_losses(const struct lvstore *store)
{
	return store_cache_losses(store) != load_acquire(store->losses_absorbed);
}

void store_note_loss(struct lvstore *store);
void store_base_lost_cache(struct bdev_desc *base, void *arg);
int store_report_loss(const struct lvstore *store, struct error *err);

/* For the writer. */
static inline bool store_needs_repair(const struct lvstore *store)
{
	return store->repair_due || store_has_new_losses(store);
}

void store_note_base_full(struct lvstore *store);
void store_remember_undo(struct lvol *volume, uint32_t cluster, uint64_t granules);

/* For a fiber that holds the mapper, around a checkpoint that begins a new epoch. */
int store_prepare_checkpoint_wait(struct lvstore *store, struct error *err);
void store_note_checkpoint(struct lvstore *store);

/* These take the hold. The second is for a store that has just been loaded. */
int store_repair_wait(struct lvstore *store, struct error *err);
void store_recover_wait(struct lvstore *store);

/* disk.c */

extern const struct bdev_ops disk_ops;

void disk_lock_wait(struct lvol *volume);
void disk_unlock(struct lvol *volume);

/* These two need that lock. A volume whose image is missing gets its bdev when that appears. */
void disk_register_wait(struct lvol *volume);
void disk_unregister_wait(struct lvol *volume);

/* These take it. After a withdrawal nobody uses the volume, and it can be freed. */
void disk_offer_wait(struct lvol *volume);
void disk_withdraw_wait(struct lvol *volume);

/* What a superblock on this bdev has as its base_uuid. */
void disk_identify_base(const struct bdev *base, uuid_t id);

void disk_update_alias(struct lvol *volume);
bool disk_is_blank(const struct bdev *bdev); /* a volume with nothing in the superblocks' places */

/* That no bdev has this name; and that no volume of another store has this one as its image. */
int disk_check_alias(const char *store_name, const char *volume_name, struct error *err);
int disk_check_not_image(const struct lvol *volume, struct error *err);

/* query.c */

bool volume_begins_with_zeros(const struct lvol *volume, uint64_t length);
int disk_extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length);
int disk_changed_wait(struct bdev *bdev, struct bdev *since, uint64_t offset, uint64_t *length);
void disk_describe_wait(struct bdev *bdev, json_t *specific);

/* copy.c */

/* Those of a cluster's granules that are still to be copied. */
uint64_t copy_in_granules(const struct copy_in *copy, const struct layout *layout);

/* merge.c */

/* Whether changes to this cluster of the volume must wait for the mapper's next release. */
bool merge_is_fencing(const struct slice *slice, uint32_t cluster);
