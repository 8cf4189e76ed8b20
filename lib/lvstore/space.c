/*
 * Which clusters are free, what they hold, and how many of them may go to data.
 *
 * Data gets the lowest cluster that is durably zero (clear.c), or else the lowest free one.
 *
 * Checkpoints get the highest, and a new one is written beside the old. Room for two is always kept
 * back, so a full store can still record a deletion. That room has a floor which covers a table for
 * every cluster, so in all but odd stores it never changes.
 */
#include "feed.h"

#define RECORDS_PER_BLOCK (sizeof(((struct meta_block *)0)->records) / sizeof(struct root_record))
#define SMALL_STORE_RECORDS 256

void space_soil(struct lvstore *store, uint32_t cluster)
{
	store->arena->soiled_in_round[cluster] = store->last_soiled_round = store->round + 1;
	feed_note_space(store, cluster);
}

void space_note_clean(struct lvstore *store, uint32_t cluster)
{
	store->arena->soiled_in_round[cluster] = NEVER_SOILED;
	feed_note_space(store, cluster);
}

void space_take_this(struct lvstore *store, uint32_t cluster)
{
	struct arena *arena = store->arena;

	feed_note_space(store, cluster);
	bit_set(arena->clusters_taken, cluster);
	store_once(store->free_count, store->free_count - 1);
	if (store->to_clear_count && bit_is_set(arena->clusters_to_clear, cluster)) {
		bit_clear(arena->clusters_to_clear, cluster);
		store_once(store->to_clear_count, store->to_clear_count - 1);
	}
	if (store->zeroed_count && bit_is_set(arena->clusters_zeroed, cluster)) {
		bit_clear(arena->clusters_zeroed, cluster);
		store->zeroed_count--;
		arena->soiled_in_round[cluster] = NEVER_SOILED;
	}
}

static bool can_take(const struct lvstore *store, uint32_t cluster)
{
	return !bit_is_set(store->arena->clusters_taken, cluster) &&
	       !bit_is_set(store->arena->clusters_clearing, cluster);
}

uint32_t space_take(struct lvstore *store)
{
	const struct arena *arena = store->arena;
	uint32_t cluster;

	if (store->zeroed_count) {
		cluster = bit_find(arena->clusters_zeroed, store->lowest_zeroed_cluster, true);
		store->lowest_zeroed_cluster = cluster;
	} else {
		cluster = bit_find(arena->clusters_taken, store->lowest_free_cluster, false);
		store->lowest_free_cluster = cluster;
		while (!can_take(store, cluster))
			cluster++;
	}
	assert(cluster_exists(store, cluster));
	space_take_this(store, cluster);
	return cluster;
}

uint32_t space_next_for_checkpoint(const struct lvstore *store, uint32_t previous)
{
	uint32_t cluster = previous ?: FIRST_CLUSTER + store->super.cluster_count;

	while (--cluster >= FIRST_CLUSTER)
		if (can_take(store, cluster))
			return cluster;
	return 0;
}

void space_give_back(struct lvstore *store, uint32_t cluster, bool holds_data)
{
	feed_note_space(store, cluster);
	bit_clear(store->arena->clusters_taken, cluster);
	store->arena->soiled_in_round[cluster] = 0;
	store->lowest_free_cluster = MIN(store->lowest_free_cluster, cluster);
	store->lowest_dirty_cluster = MIN(store->lowest_dirty_cluster, cluster);
	store_once(store->free_count, store->free_count + 1);
	if (holds_data) {
		bit_set(store->arena->clusters_to_clear, cluster);
		store_once(store->to_clear_count, store->to_clear_count + 1);
	}
}

uint64_t space_checkpoint_records(const struct lvstore *store)
{
	return load_once(store->node_count) + store->volume_records;
}

uint64_t space_checkpoint_bytes(uint64_t records)
{
	return div_round_up(records, RECORDS_PER_BLOCK) * META_BLOCK_SIZE;
}

/* What so many clusters of data can add to a checkpoint: tables, leaves and roots. */
static uint64_t records_for(uint64_t cluster_count)
{
	return cluster_count + div_round_up(cluster_count, NODE_SLOTS / 2);
}

static int64_t checkpoint_room(const struct lvstore *store, uint64_t records)
{
	uint64_t floor = records_for(store->super.cluster_count) + SMALL_STORE_RECORDS;

	return div_round_up(space_checkpoint_bytes(MAX(records, floor)), store->cluster_size);
}

int64_t space_total(const struct lvstore *store)
{
	return store->super.cluster_count - 2 * checkpoint_room(store, 0);
}

uint32_t space_data_end(const struct lvstore *store)
{
	return FIRST_CLUSTER + MAX(space_total(store), 0);
}

int64_t space_spare(const struct lvstore *store, uint64_t more_records, uint64_t promised_count)
{
	uint64_t records = space_checkpoint_records(store) + more_records;
	int64_t room = checkpoint_room(store, records + records_for(promised_count));
	int64_t held = load_once(store->checkpoint_cluster_count);
	int64_t next = load_once(store->next_checkpoint_cluster_count);

	if (records > MAX_NODES - MAX_PENDING)
		return -1;
	return load_once(store->free_count) - (int64_t)promised_count - MAX(room - next, 0) -
	       MAX(room - held, 0);
}
