/*
 * Questions about stores and volumes. They read the maps as a reactor does, while the mapper may be
 * changing them; nodes are recycled only by fibers, so that is safe between two waits.
 */
#include "internal.h"

#include <penstock/rpc.h>

#define EXTENT_MAX_CLUSTERS (1U << 20) /* for one answer */

const char *lvstore_name(const struct lvstore *store)
{
	return store->super.name;
}

const unsigned char *lvstore_uuid(const struct lvstore *store)
{
	return store->super.uuid;
}

struct lvstore_info lvstore_info(const struct lvstore *store)
{
	int64_t spare = space_spare(store, 0, load_once(store->promised_count));

	return (struct lvstore_info){
		.base = bdev_of(store->base),
		.version = FORMAT_VERSION,
		.block_size = store->super.block_size,
		.cluster_size = store->cluster_size,
		.granule_size = store->granule_size,
		.total_clusters = MAX(space_total(store), 0),
		.free_clusters = MAX(spare, 0),
		.max_size = store->super.data_offset + (uint64_t)MAX_CLUSTERS * store->cluster_size,
		.replayed_blocks = store->replayed_blocks,
		.dropped_blocks = store->dropped_blocks,
		.damage_count = store->damage_count,
		.read_only = load_once(store->read_only),
	};
}

struct lvstore *lvol_store(const struct lvol *volume)
{
	return volume->store;
}

const char *lvol_name(const struct lvol *volume)
{
	return volume->state.name;
}

const unsigned char *lvol_uuid(const struct lvol *volume)
{
	return volume->state.uuid;
}

bool lvol_is_read_only(const struct lvol *volume)
{
	return volume->state.flags & VOLUME_READ_ONLY;
}

struct lvol *lvol_next_child(const struct lvol *volume, size_t *cursor)
{
	struct lvol *other;

	if (!(volume->state.flags & VOLUME_READ_ONLY))
		return NULL;
	while ((other = lvstore_volume_at(volume->store, (*cursor)++)))
		if (other != volume && other->state.parent == volume->state.head.id)
			return other;
	return NULL;
}

static void count_cluster(const struct lvol *volume, uint32_t cluster, struct lvol_info *info)
{
	struct layout layout, parents = {.count = 0};
	bool differs = false;

	map_layout(volume, cluster, &layout);
	if (layout.stored && info->parent && cluster < info->parent->state.cluster_count)
		map_layout(info->parent, cluster, &parents);
	for (const struct part *part = layout.parts; part < layout.parts + layout.count; part++) {
		if (!is_cluster(part->source))
			continue;
		differs |= (part->granules & ~layout_granules_in(&parents, part->source)) != 0;
		++*(part->granules & layout.owned ? &info->own_clusters : &info->shared_clusters);
	}
	info->allocated_clusters += differs;
}

struct lvol_info lvol_info(const struct lvol *volume)
{
	const struct volume_record *state = &volume->state;
	struct lvol_info info = {
		.size = volume_size(volume),
		.thin = state->flags & VOLUME_THIN,
		.read_only = state->flags & VOLUME_READ_ONLY,
		.is_snapshot =
			state->flags & VOLUME_SNAPSHOT || lvol_next_child(volume, &(size_t){0}),
		.parent = volume_by_id(volume->store, state->parent),
		.image_uuid = state->image_clusters ? state->image_uuid : NULL,
	};

	for (uint32_t cluster = 0; cluster < state->cluster_count; cluster++) {
		if (load_once(volume->root[cluster / NODE_SLOTS]) == LEAF_EMPTY)
			cluster |= NODE_SLOTS - 1;
		else
			count_cluster(volume, cluster, &info);
	}
	if (is_promised_space(state)) {
		info.own_clusters += load_once(volume->promised_count);
		info.allocated_clusters = state->cluster_count;
	}
	return info;
}

void disk_describe(const struct bdev *bdev, json_t *specific)
{
	const struct lvol *volume = container_of(bdev, struct disk, bdev)->volume, *child;
	const struct lvstore *store = volume->store;
	struct lvol_info info = lvol_info(volume);
	bool on_image = info.image_uuid && !info.parent;
	json_t *clones = NULL;

	for (size_t cursor = 0; (child = lvol_next_child(volume, &cursor));) {
		clones = clones ?: json_array();
		json_array_append_new(clones, json_string(child->state.name));
	}
	json_object_set_new(
		specific, "lvol",
		json_pack("{s:o, s:s, s:b, s:o, s:b, s:b, s:s*, s:o*, s:b, s:o*, s:o, s:o}",
			  "lvol_store_uuid", rpc_json_uuid(store->super.uuid), "base_bdev",
			  bdev_of(store->base)->name, "thin_provision", info.thin,
			  "num_allocated_clusters", rpc_json_u64(info.allocated_clusters),
			  "snapshot", info.is_snapshot, "clone", info.parent != NULL,
			  "base_snapshot", info.parent ? info.parent->state.name : NULL, "clones",
			  clones, "esnap_clone", on_image, "external_snapshot_name",
			  on_image ? rpc_json_uuid(info.image_uuid) : NULL, "num_own_clusters",
			  rpc_json_u64(info.own_clusters), "num_shared_clusters",
			  rpc_json_u64(info.shared_clusters)));
}

/* Ranges. */

/* As if it were followed by zeros without end. */
static uint32_t entry_of(const struct lvol *volume, uint32_t cluster)
{
	if (!volume || cluster >= volume->state.cluster_count)
		return SOURCE_ZERO;
	return place_of(volume->store->arena, volume, cluster).entry;
}

static uint32_t plain_source(const struct arena *arena, const struct lvol *volume, uint32_t cluster,
			     uint32_t entry, unsigned granule)
{
	uint32_t source = source_at(arena, entry, granule);

	return source == SOURCE_NONE && is_zeros(volume, cluster, source) ? SOURCE_ZERO : source;
}

/* Two volumes that have a source in common have its data in common, since neither can write it. */
static uint64_t granules_changed(const struct lvol *from, const struct lvol *to, uint32_t cluster)
{
	const struct lvstore *store = to->store;
	uint32_t old_entry = entry_of(from, cluster), new_entry = entry_of(to, cluster);
	bool mixed = is_table(old_entry) || is_table(new_entry);
	bool same_image = from && uuid_compare(from->state.image_uuid, to->state.image_uuid) == 0;
	uint64_t changed = 0;

	for (unsigned i = 0; i < (mixed ? NODE_SLOTS : 1); i++) {
		uint32_t before = plain_source(store->arena, from, cluster, old_entry, i);
		uint32_t after = plain_source(store->arena, to, cluster, new_entry, i);

		if (before != after || after == SOURCE_LOST ||
		    (!same_image && after == SOURCE_NONE))
			changed |= mixed ? BIT(i) : UINT64_MAX;
	}
	/* Only an extent is asked of a volume that is being written, and "mapped" is never wrong.
	 */
	if (has_left_table(to, cluster, new_entry))
		return store->all_granules;
	return changed & store->all_granules;
}

/* The first offset in [offset, end) whose granule has changed, or has not; or else `end`. */
static uint64_t seek(const struct lvol *from, const struct lvol *to, uint64_t offset, uint64_t end,
		     bool changed)
{
	const struct lvstore *store = to->store;

	while (offset < end) {
		uint64_t start = round_down(offset, store->cluster_size);
		uint64_t granules = granules_changed(from, to, offset >> store->cluster_shift);

		granules = (changed ? granules : ~granules) &
			   granules_touched(store, offset, start + store->cluster_size - offset);
		if (granules) {
			start += (uint64_t)lowest_bit(granules) << store->granule_shift;
			return MIN(MAX(start, offset), end);
		}
		offset = start + store->cluster_size;
	}
	return end;
}

bool lvol_next_change(const struct lvol *from, const struct lvol *to, uint64_t offset,
		      struct lvol_range *range)
{
	range->offset = seek(from, to, offset, volume_size(to), true);
	range->length = seek(from, to, range->offset, volume_size(to), false) - range->offset;
	return range->length;
}

bool volume_extent(const struct lvol *volume, uint64_t offset, uint64_t *length)
{
	const struct lvstore *store = volume->store;
	uint64_t end = offset + MIN(*length, (uint64_t)EXTENT_MAX_CLUSTERS << store->cluster_shift);
	bool mapped = granules_changed(NULL, volume, offset >> store->cluster_shift) &
		      granules_touched(store, offset, 1);
	uint64_t next_granule = round_down(offset, store->granule_size) + store->granule_size;

	*length = seek(NULL, volume, next_granule, end, !mapped) - offset;
	return mapped;
}

int disk_extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	return volume_extent(container_of(bdev, struct disk, bdev)->volume, offset, length);
}
