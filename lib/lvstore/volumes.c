/*
 * The list of volumes, and what each record of the journal does. A replay and a running store go
 * through the same code, which therefore trusts no record.
 */
#include "operations.h"

#include <string.h>

/* Where the volume of that id is, or would go. */
static size_t index_of(const struct lvstore *store, uint32_t id)
{
	size_t low = 0, high = store->volume_count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (store->volumes[middle]->state.head.id < id)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

struct lvol *lvstore_volume_at(const struct lvstore *store, size_t index)
{
	return index < store->volume_count ? store->volumes[index] : NULL;
}

struct lvol *volume_by_id(const struct lvstore *store, uint32_t id)
{
	struct lvol *volume = lvstore_volume_at(store, index_of(store, id));

	return volume && volume->state.head.id == id ? volume : NULL;
}

struct lvol *volume_parent(const struct lvol *volume)
{
	return volume_by_id(volume->store, volume->state.parent);
}

void state_set_image(const struct lvstore *store, struct volume_record *state, const uuid_t uuid,
		     uint64_t size)
{
	size = MIN(size, (uint64_t)state->cluster_count << store->cluster_shift);
	state->image_clusters = div_round_up(size, store->cluster_size);
	state->image_shortfall = -size & (store->cluster_size - 1);
	if (size)
		memmove(state->image_uuid, uuid, sizeof(uuid_t));
	else
		uuid_clear(state->image_uuid);
}

uint32_t *volume_new_root(uint32_t cluster_count)
{
	return calloc(root_records_for(cluster_count) ?: 1, NODE_SLOTS * sizeof(uint32_t));
}

/* What it would be promised in that state. `volume` is NULL for one with nothing in it. */
uint32_t volume_promise(const struct lvol *volume, const struct volume_record *state)
{
	uint32_t promise = state->cluster_count;

	if (!is_promised_space(state))
		return 0;
	if (!volume)
		return promise;

	const struct arena *arena = volume->store->arena;
	uint32_t end = MIN(promise, volume->state.cluster_count);

	for (uint32_t i = 0; i < end / NODE_SLOTS; i++)
		promise -= arena->node_weights[volume->root[i]];
	for (uint32_t cluster = round_down(end, NODE_SLOTS); cluster < end; cluster++)
		promise -= entry_weight(arena, place_of(arena, volume, cluster).entry) != 0;
	return promise;
}

static void set_promise(struct lvol *volume, uint32_t count)
{
	struct lvstore *store = volume->store;

	store_once(store->promised_count, store->promised_count + count - volume->promised_count);
	store_once(volume->promised_count, count);
}

void volume_update_promise(struct lvol *volume)
{
	set_promise(volume, volume_promise(volume, &volume->state));
}

static void free_volume(struct lvol *volume)
{
	free(volume->root);
	free(volume);
}

void volumes_free(struct lvstore *store)
{
	while (store->volume_count)
		free_volume(store->volumes[--store->volume_count]);
	free(store->volumes);
}

static struct lvol *add_volume(struct lvstore *store)
{
	size_t count = store->volume_count;

	if (count == 0 || is_power_of_two(count)) {
		struct lvol **volumes =
			reallocarray(store->volumes, 2 * count + 1, sizeof(struct lvol *));

		if (!volumes)
			return NULL;
		store->volumes = volumes;
	}
	store->volumes[count] = zalloc(sizeof(struct lvol));
	store->volumes[count]->store = store;
	store->volume_count++;
	store->volume_records++;
	return store->volumes[count];
}

/* Lets go of whole leaves, from that one on. */
static void drop_leaves(struct lvol *volume, uint32_t first)
{
	for (uint32_t i = first; i < leaves_for(volume->state.cluster_count); i++)
		map_replace_leaf(volume, i, LEAF_EMPTY);
}

/* Beyond a volume's end, its map is empty. */
static void set_size(struct lvol *volume, uint32_t cluster_count, uint32_t *new_root)
{
	struct lvstore *store = volume->store;
	uint32_t old_count = volume->state.cluster_count;

	drop_leaves(volume, leaves_for(cluster_count));
	for (uint32_t cluster = cluster_count; cluster < old_count && cluster % NODE_SLOTS;
	     cluster++)
		map_set(volume, cluster, store->all_granules, SOURCE_NONE);
	for (uint32_t i = 0; i < leaves_for(MIN(old_count, cluster_count)); i++)
		if (volume->root[i] != LEAF_EMPTY)
			new_root[i] = volume->root[i];
	free(volume->root);
	volume->root = new_root;
	volume->state.cluster_count = cluster_count;
	store->volume_records +=
		(int64_t)root_records_for(cluster_count) - root_records_for(old_count);
}

static void share_map(struct lvol *volume, const struct lvol *from)
{
	uint32_t count = leaves_for(from->state.cluster_count);

	for (uint32_t i = 0; i < count; i++)
		map_replace_leaf(volume, i, from->root[i]);
	drop_leaves(volume, count);
}

static bool state_is_valid(const struct lvstore *store, const struct volume_record *state)
{
	return state->image_shortfall < (state->image_clusters ? store->cluster_size : 1) &&
	       state->image_shortfall % MIN_BLOCK_SIZE == 0 && state->head.id &&
	       state->parent != state->head.id && state->family <= state->head.id &&
	       !(state->flags & ~VOLUME_ALL_FLAGS) && state->cluster_count <= MAX_CLUSTERS &&
	       state->image_clusters <= state->cluster_count && name_is_valid(state->name) &&
	       !uuid_is_null(state->uuid);
}

static int apply_volume(struct lvstore *store, const struct volume_record *state)
{
	struct lvol *volume = volume_by_id(store, state->head.id);
	const struct lvol *from = volume_by_id(store, state->map_from);

	if (!state_is_valid(store, state) ||
	    (!volume && (state->head.id <= store->last_id || store->volume_count == MAX_VOLUMES)) ||
	    (state->map_from && (!from || from->state.cluster_count > state->cluster_count)))
		return -EUCLEAN;
	if (!volume || state->cluster_count != volume->state.cluster_count) {
		uint32_t *root = volume_new_root(state->cluster_count);

		if (!root || (!volume && !(volume = add_volume(store)))) {
			free(root);
			return -ENOMEM;
		}
		set_size(volume, state->cluster_count, root);
	}
	if (from)
		share_map(volume, from);
	volume->state = *state;
	volume->state.map_from = volume->state.root_records = 0;
	volume_update_promise(volume);
	store->last_id = MAX(store->last_id, state->head.id);
	return 0;
}

static int apply_snapshot(struct lvstore *store, const struct snapshot_record *record)
{
	struct lvol *volume = volume_by_id(store, record->of);

	if (!volume || record->head.id <= store->last_id)
		return -EUCLEAN;

	struct volume_record snapshot = volume->state;

	snapshot.head.id = record->head.id;
	snapshot.flags |= VOLUME_SNAPSHOT | VOLUME_READ_ONLY;
	snapshot.stream_rate = 0;
	snapshot.map_from = record->of;
	uuid_copy(snapshot.uuid, record->uuid);
	memcpy(snapshot.name, record->name, sizeof(snapshot.name));

	int rc = apply_volume(store, &snapshot);

	if (rc < 0)
		return rc;
	volume->state.parent = record->head.id;
	volume->state.flags |= VOLUME_THIN;
	set_promise(volume, 0);
	return 0;
}

static int apply_stream(struct lvstore *store, const struct stream_record *record)
{
	struct lvol *volume = volume_by_id(store, record->head.id);

	if (!volume)
		return -EUCLEAN;
	volume->state.stream_rate = record->rate;
	return 0;
}

static int apply_image(struct lvstore *store, const struct image_record *record)
{
	struct lvol *volume = volume_by_id(store, record->head.id);

	if (!volume)
		return -EUCLEAN;
	uuid_copy(volume->state.image_uuid, record->uuid);
	return 0;
}

static int apply_delete(struct lvstore *store, uint32_t id)
{
	struct lvol *volume = volume_by_id(store, id);
	size_t index = index_of(store, id);

	if (!volume)
		return -EUCLEAN;
	drop_leaves(volume, 0);
	set_promise(volume, 0);
	store->volume_records -= 1 + root_records_for(volume->state.cluster_count);
	memmove(&store->volumes[index], &store->volumes[index + 1],
		(--store->volume_count - index) * sizeof(struct lvol *));
	for (size_t i = 0; i < store->volume_count; i++)
		if (store->volumes[i]->state.parent == id)
			store->volumes[i]->state.parent = volume->state.parent;
	free_volume(volume);
	return 0;
}

static int apply_map(struct lvstore *store, const struct map_record *map)
{
	struct lvol *volume = volume_by_id(store, map->head.id);

	if (!volume || map->cluster >= volume->state.cluster_count || !map->granules ||
	    map->granules & ~store->all_granules ||
	    (map->source > SOURCE_ZERO && !is_data_cluster(store, map->source)))
		return -EUCLEAN;
	map_set(volume, map->cluster, map->granules, map->source);
	return 0;
}

static int apply_merge(struct lvstore *store, const struct merge_record *merge)
{
	if (!is_data_cluster(store, merge->from) || !is_data_cluster(store, merge->to))
		return -EUCLEAN;
	map_merge(store, merge->cluster, merge->from, merge->to);
	return 0;
}

int record_apply(struct lvstore *store, const struct record *record)
{
	switch (record->type) {
	case RECORD_VOLUME:
		return apply_volume(store, (const struct volume_record *)record);
	case RECORD_SNAPSHOT:
		return apply_snapshot(store, (const struct snapshot_record *)record);
	case RECORD_STREAM:
		return apply_stream(store, (const struct stream_record *)record);
	case RECORD_IMAGE:
		return apply_image(store, (const struct image_record *)record);
	case RECORD_INHERIT:
		return inherit_apply(store, (const struct inherit_record *)record);
	case RECORD_DELETE:
		return apply_delete(store, record->id);
	case RECORD_MAP:
	case RECORD_SAFE_MAP:
		return apply_map(store, (const struct map_record *)record);
	case RECORD_MERGE:
		return apply_merge(store, (const struct merge_record *)record);
	default:
		return -EUCLEAN;
	}
}
