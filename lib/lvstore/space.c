/*
 * Which clusters are free, and how many of them may go to data.
 *
 * Checkpoints lie in ordinary clusters, and a new one is written beside the old. Room for two is
 * always kept back, so a full store can still record a deletion. That room has a floor which covers
 * a table for every cluster, so in all but odd stores it never changes.
 */
#include "internal.h"

#define RECORDS_PER_BLOCK (sizeof(((struct meta_block *)0)->records) / sizeof(struct root_record))
#define SMALL_STORE_RECORDS 256

/* First writes wait while a slice is cleared. */
#define CLEAR_SLICE_BYTES (256 * MiB)
#define CLEAR_SLICE_REQUESTS 16

void space_take_this(struct lvstore *store, uint32_t cluster)
{
	struct arena *arena = store->arena;

	bit_set(arena->clusters_taken, cluster);
	store_once(store->free_count, store->free_count - 1);
	if (store->to_clear_count && bit_is_set(arena->clusters_to_clear, cluster)) {
		bit_clear(arena->clusters_to_clear, cluster);
		store_once(store->to_clear_count, store->to_clear_count - 1);
	}
}

uint32_t space_take(struct lvstore *store)
{
	uint32_t cluster =
		bit_find(store->arena->clusters_taken, store->lowest_free_cluster, false);

	assert(cluster_exists(store, cluster));
	store->lowest_free_cluster = cluster + 1;
	space_take_this(store, cluster);
	return cluster;
}

void space_give_back(struct lvstore *store, uint32_t cluster, bool holds_data)
{
	bit_clear(store->arena->clusters_taken, cluster);
	store->lowest_free_cluster = MIN(store->lowest_free_cluster, cluster);
	store_once(store->free_count, store->free_count + 1);
	if (holds_data && store->super.clear != LVSTORE_CLEAR_NONE) {
		bit_set(store->arena->clusters_to_clear, cluster);
		store_once(store->to_clear_count, store->to_clear_count + 1);
	}
}

uint64_t space_checkpoint_records(const struct lvstore *store)
{
	return load_once(store->node_count) + store->volume_records;
}

/* What so many clusters of data can add to a checkpoint: tables, leaves and roots. */
static uint64_t records_for(uint64_t cluster_count)
{
	return cluster_count + div_round_up(cluster_count, NODE_SLOTS / 2);
}

static int64_t checkpoint_room(const struct lvstore *store, uint64_t records)
{
	uint64_t floor = records_for(store->super.cluster_count) + SMALL_STORE_RECORDS;

	return div_round_up(div_round_up(MAX(records, floor), RECORDS_PER_BLOCK),
			    store->cluster_size / META_BLOCK_SIZE);
}

int64_t space_total(const struct lvstore *store)
{
	return store->super.cluster_count - 2 * checkpoint_room(store, 0);
}

int64_t space_spare(const struct lvstore *store, uint64_t more_records, uint64_t promised_count)
{
	uint64_t records = space_checkpoint_records(store) + more_records;
	int64_t room = checkpoint_room(store, records + records_for(promised_count));
	int64_t held = store->checkpoint_cluster_count;

	if (records > MAX_NODES - MAX_PENDING)
		return -1;
	return load_once(store->free_count) - (int64_t)promised_count - room - MAX(room - held, 0);
}

/* Returns the bytes. A failure leaves old data on the base, where no volume can see it. */
static uint64_t clear_run_wait(struct lvstore *store, uint32_t *cursor)
{
	uint64_t *to_clear = store->arena->clusters_to_clear, length = 0;
	uint32_t first = bit_find(to_clear, *cursor, true);
	bool zeroes = store->super.clear == LVSTORE_CLEAR_WRITE_ZEROES;

	for (*cursor = first; length < CLEAR_SLICE_BYTES && bit_is_set(to_clear, *cursor);
	     ++*cursor) {
		bit_clear(to_clear, *cursor);
		store->to_clear_count--;
		length += store->cluster_size;
	}
	if (bdev_io_wait(store->base, zeroes ? BDEV_WRITE_ZEROES : BDEV_UNMAP, 0, NULL,
			 cluster_offset(store, first), length) < 0 &&
	    zeroes)
		log_warning("volume store %s: cannot write zeros over freed space",
			    store->super.name);
	return length;
}

void space_clear_wait(struct lvstore *store)
{
	while (load_once(store->to_clear_count) && !load_once(store->read_only)) {
		uint32_t cursor = FIRST_CLUSTER;
		uint64_t bytes = 0;

		mapper_hold_wait(store);
		for (unsigned i = 0; i < CLEAR_SLICE_REQUESTS && bytes < CLEAR_SLICE_BYTES &&
				     store->to_clear_count && !store->read_only;
		     i++)
			bytes += clear_run_wait(store, &cursor);
		mapper_release_wait(store);
	}
}
