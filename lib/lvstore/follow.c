/*
 * The successor's end of the feed. It writes nothing, and no request uses its maps yet.
 *
 * Counts of references follow from the maps, as in any load. So what a change gives up here is
 * released at once, and the predecessor says which clusters it still holds back.
 */
#include "feed.h"
#include "mapper.h"

#include <inttypes.h>

#define FIELD(member) TAKE_OVER_FIELD(#member, struct lvstore, member)

/* The keys are released, so a member that gets a new name keeps its old key. */
const struct take_over_field store_fields[] = {
	FIELD(read_only),
	FIELD(vouched),
	FIELD(journal_is_lost),
	FIELD(uncommitted),
	FIELD(journal_length),
	FIELD(journal_slots_filled),
	FIELD(repair_due),
	FIELD(base_is_full),
	FIELD(stock_wanted),
	FIELD(lowest_free_cluster),
	FIELD(lowest_dirty_cluster),
	FIELD(lowest_zeroed_cluster),
	FIELD(older_copy),
	FIELD(last_id),
	FIELD(grown_cluster_count),
	FIELD(reserved_records),
	FIELD(reserved_for_clusters),
	FIELD(replayed_blocks),
	FIELD(dropped_blocks),
	{0},
};

/* Each of these returns false for an entry that fits nothing. */

static struct lvol *volume_for(const struct lvstore *store, const struct feed_entry *entry)
{
	struct lvol *volume = volume_by_id(store, entry->id);
	const struct feed_map *map = &entry->map;

	if (!volume || map->cluster >= volume->state.cluster_count ||
	    map->granules & ~store->all_granules ||
	    (map->source > SOURCE_ZERO && !is_data_cluster(store, map->source)))
		return NULL;
	return volume;
}

static bool follow_map(struct lvstore *store, const struct feed_entry *entry)
{
	struct lvol *volume = volume_for(store, entry);
	uint32_t inherited = store->pending_count;

	if (!volume || !entry->map.granules || map_is_overgrown(store))
		return false;
	map_set(volume, entry->map.cluster, entry->map.granules, entry->map.source);
	map_release_newest(store, store->pending_count - inherited);
	return true;
}

static bool follow_undo(struct lvstore *store, const struct feed_entry *entry)
{
	struct lvol *volume = volume_for(store, entry);
	const struct feed_map *map = &entry->map;

	if (!volume || (map->granules && store->undo_count == MAX_UNDO))
		return false;
	if (map->granules)
		store->arena->undo[store->undo_count++] =
			(struct undo){volume, map->cluster, map->source, map->granules};
	volume_note_uncommitted(volume);
	return true;
}

/* Returns by how many the bits that are set have grown. */
static int set_word(uint64_t *word, uint64_t bits)
{
	int growth = __builtin_popcountll(bits) - __builtin_popcountll(*word);

	if (*word != bits) /* a page that stays zeros costs no memory */
		*word = bits;
	return growth;
}

/* A cluster that a change is filling is taken only in the predecessor, until its entry comes. */
static bool follow_space(struct lvstore *store, uint32_t group, const struct feed_space *space)
{
	struct arena *arena = store->arena;
	uint64_t first = group * UINT64_C(64), end = FIRST_CLUSTER + store->super.cluster_count;

	if (first >= end)
		return false;

	uint64_t existing = bit_range(group ? 0 : FIRST_CLUSTER, MIN(end - first, 64));
	uint64_t free = existing & ~arena->clusters_taken[group];

	store->to_clear_count += set_word(&arena->clusters_to_clear[group], space->to_clear & free);
	store->zeroed_count += set_word(&arena->clusters_zeroed[group], space->zeroed & free);
	for (uint64_t left = existing; left; left &= left - 1) {
		uint32_t cluster = first + lowest_bit(left);

		if (space->clean & left & -left)
			space_note_clean(store, cluster);
		else if (space->unsettled & left & -left)
			space_soil(store, cluster);
		else if (arena->soiled_in_round[cluster])
			arena->soiled_in_round[cluster] = 0;
	}
	return true;
}

static bool follow_checkpoint(struct lvstore *store, uint32_t cluster)
{
	if (!store->checkpoint_clusters || !cluster_exists(store, cluster) ||
	    bit_is_set(store->arena->clusters_taken, cluster))
		return false;
	space_take_this(store, cluster);
	store->arena->cluster_refs[cluster] = CLUSTER_OF_CHECKPOINT;
	store->checkpoint_clusters[store->checkpoint_cluster_count++] = cluster;
	return true;
}

static bool follow_entry(struct lvstore *store, const struct feed_entry *entry)
{
	switch (entry->type) {
	case FEED_MAP:
		return follow_map(store, entry);
	case FEED_UNDO:
		return follow_undo(store, entry);
	case FEED_COMMIT:
		journal_note_commit(store);
		return true;
	case FEED_UNDONE:
		store->undo_count = 0;
		return true;
	case FEED_PENDING:
		if (!is_data_cluster(store, entry->id) || map_is_overgrown(store))
			return false;
		map_add_pending(store, entry->id);
		return true;
	case FEED_RELEASE:
		if (entry->id > store->pending_count)
			return false;
		map_release_oldest(store, entry->id);
		return true;
	case FEED_SPACE:
		return follow_space(store, entry->id, &entry->space);
	case FEED_CHECKPOINT:
		return follow_checkpoint(store, entry->id);
	default:
		return false;
	}
}

int follow_news(struct lvstore *store, const struct feed_news *news, struct error *err)
{
	for (size_t i = 0; i < news->count; i++)
		if (!follow_entry(store, &news->entries[i]))
			return error_set(err, -EUCLEAN,
					 "a change of type %u to its maps fits nothing",
					 news->entries[i].type);
	return 0;
}

/* The accounts of a damaged store are not to be trusted, and it writes nothing. */
static int check_outcome(const struct lvstore *store, const json_t *state, struct error *err)
{
	int64_t free_count = json_integer_value(json_object_get(state, "free_count"));

	if (store->damage_count || store->free_count == free_count)
		return 0;
	return error_set(err, -EUCLEAN,
			 "its maps leave %u clusters free, and the running daemon counts %" PRId64,
			 store->free_count, free_count);
}

int follow_finish(struct lvstore *store, const struct superblock *super,
		  const struct feed_news *news, const json_t *state, struct error *err)
{
	store->checkpoint_clusters = reallocarray(NULL, news->count + 1, sizeof(uint32_t));
	if (!store->checkpoint_clusters)
		return error_set(err, -ENOMEM, "there is no memory for its maps");

	int rc = follow_news(store, news, err);

	if (rc < 0)
		return rc;
	store->super = *super;
	journal_lift_limits(store);
	take_over_adopt_fields(store_fields, store, state);
	fullness_adopt(store, state);
	store->mapper->reserve_is_short = json_is_true(json_object_get(state, "reserve_is_short"));
	if (json_is_true(json_object_get(state, "has_new_losses")))
		store_note_loss(store);
	return check_outcome(store, state, err);
}
