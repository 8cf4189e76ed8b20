/*
 * Questions about stores and volumes. They read the maps as a reactor does, while the mapper may be
 * changing them; nodes are recycled only by fibers, so that is safe between two waits. A walk
 * yields between leaves, holds its volumes, and gives up when one of them is going.
 */
#include "internal.h"

#include <penstock/rpc.h>

#define STRIDE_LEAVES 4096 /* that are passed over between two chances to yield */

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
	ASSERT_CONTROL_THREAD();
	int64_t spare = space_spare(store, 0, load_once(store->promised_count));
	struct lvstore_info info = {
		.base = bdev_of(store->base),
		.version = store->super.version,
		.block_size = store->super.block_size,
		.cluster_size = store->cluster_size,
		.granule_size = store->granule_size,
		.total_clusters = MAX(space_total(store), 0),
		.free_clusters = MAX(spare, 0),
		.max_size = store->super.data_offset + (uint64_t)MAX_CLUSTERS * store->cluster_size,
		.replayed_blocks = store->replayed_blocks,
		.dropped_blocks = store->dropped_blocks,
		.clusters_to_clear = load_once(store->to_clear_count),
		.damage_count = store->damage_count,
		.read_only = load_once(store->read_only),
	};

	store_describe_fullness(store, &info);
	return info;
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

struct lvol_info lvol_info(const struct lvol *volume)
{
	const struct volume_record *state = &volume->state;

	ASSERT_CONTROL_THREAD();
	return (struct lvol_info){
		.size = volume_size(volume),
		.thin = state->flags & VOLUME_THIN,
		.read_only = state->flags & VOLUME_READ_ONLY,
		.is_snapshot =
			state->flags & VOLUME_SNAPSHOT || lvol_next_child(volume, &(size_t){0}),
		.parent = volume_parent(volume),
		.image_uuid = state->image_clusters ? state->image_uuid : NULL,
	};
}

/* Usage. */

/* Whether it has data in some granule that the other entry has not. */
static bool adds_data(const struct arena *arena, uint32_t entry, uint32_t other)
{
	for (unsigned i = 0; i < (is_table(entry) || is_table(other) ? NODE_SLOTS : 1); i++) {
		uint32_t source = source_at(arena, entry, i);

		if (is_cluster(source) && source != source_at(arena, other, i))
			return true;
	}
	return false;
}

static void count_private(const struct lvol *volume, uint32_t cluster, struct lvol_usage *usage)
{
	struct layout layout;

	map_layout(volume, cluster, &layout);
	for (const struct part *part = layout.parts; part < layout.parts + layout.count; part++)
		if (is_cluster(part->source))
			++*(part->granules & layout.owned ? &usage->own_clusters
							  : &usage->shared_clusters);
}

static void count_leaf(const struct lvol *volume, uint32_t index, struct lvol_usage *usage)
{
	const struct arena *arena = volume->store->arena;
	uint32_t leaf = leaf_of(volume, index);
	uint32_t parents = leaf_of(volume_parent(volume), index);

	for (unsigned i = 0; i < NODE_SLOTS; i++) {
		struct place place = {leaf, load_acquire(arena->nodes[leaf].slots[i])};
		uint32_t other = load_acquire(arena->nodes[parents].slots[i]);

		if (place.entry != other)
			usage->allocated_clusters += adds_data(arena, place.entry, other);
		if (place_owns(arena, place, place.entry))
			usage->own_clusters++;
		else if (is_table(place.entry) && place_is_private(arena, place))
			count_private(volume, index * NODE_SLOTS + i, usage);
		else
			usage->shared_clusters += entry_weight(arena, place.entry);
	}
}

int lvol_usage_wait(struct lvol *volume, struct lvol_usage *usage)
{
	const struct volume_record *state = &volume->state;

	*usage = (struct lvol_usage){0};
	ref_hold(&volume->ref);
	for (uint32_t i = 0; !volume->ref.going && i < leaves_for(state->cluster_count); i++) {
		bool written = leaf_of(volume, i) != LEAF_EMPTY;

		if (written)
			count_leaf(volume, i, usage);
		if (written || i % STRIDE_LEAVES == 0)
			fiber_share_wait();
	}
	if (is_promised_space(state)) {
		usage->own_clusters += load_once(volume->promised_count);
		usage->allocated_clusters = state->cluster_count;
	}
	ref_release(&volume->ref);
	return volume->ref.going ? -ENODEV : 0;
}

void disk_describe_wait(struct bdev *bdev, json_t *specific)
{
	struct lvol *volume = container_of(bdev, struct disk, bdev)->volume, *child;
	const struct lvstore *store = volume->store;
	struct lvol_usage usage;

	lvol_usage_wait(volume, &usage); /* where that fails, the bdev is about to go */

	struct lvol_info info = lvol_info(volume);
	bool on_image = info.image_uuid && !info.parent;
	json_t *clones = NULL;

	for (size_t cursor = 0; (child = lvol_next_child(volume, &cursor));) {
		clones = clones ?: json_array();
		json_array_append_new(clones, json_string(child->state.name));
	}
	json_object_set_new(
		specific, "lvol",
		json_pack("{s:o, s:s, s:b, s:o, s:b, s:b, s:s*, s:o*, s:b, s:o*, s:o, s:o, s:o*}",
			  "lvol_store_uuid", rpc_json_uuid(store->super.uuid), "base_bdev",
			  bdev_of(store->base)->name, "thin_provision", info.thin,
			  "num_allocated_clusters", rpc_json_u64(usage.allocated_clusters),
			  "snapshot", info.is_snapshot, "clone", info.parent != NULL,
			  "base_snapshot", info.parent ? info.parent->state.name : NULL, "clones",
			  clones, "esnap_clone", on_image, "external_snapshot_name",
			  on_image ? rpc_json_uuid(info.image_uuid) : NULL, "num_own_clusters",
			  rpc_json_u64(usage.own_clusters), "num_shared_clusters",
			  rpc_json_u64(usage.shared_clusters), "generation",
			  info.read_only ? json_integer(volume->state.generation) : NULL));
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

/* As far as both reach. */
static bool have_same_image(const struct lvol *one, const struct lvol *other)
{
	const struct volume_record *a = &one->state, *b = &other->state;

	return uuid_compare(a->image_uuid, b->image_uuid) == 0 &&
	       (a->image_clusters == b->image_clusters
			? a->image_shortfall == b->image_shortfall
			: !(a->image_clusters < b->image_clusters ? a : b)->image_shortfall);
}

/* Two volumes that have a source in common have its data in common, since neither can write it. */
static uint64_t granules_changed(const struct lvol *from, const struct lvol *to, uint32_t cluster)
{
	const struct lvstore *store = to->store;
	uint32_t old_entry = entry_of(from, cluster), new_entry = entry_of(to, cluster);
	bool mixed = is_table(old_entry) || is_table(new_entry);
	bool same_image = from && have_same_image(from, to);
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

/*
 * The end of the run from `cluster` on of which granules_changed() says the same, as far as the
 * roots alone tell: where both volumes have the same leaves, and neither's image ends.
 */
static uint32_t run_end(const struct lvol *from, const struct lvol *to, uint32_t cluster)
{
	uint32_t old_image_end = from ? from->state.image_clusters : 0;
	uint32_t new_image_end = to->state.image_clusters;
	uint32_t end = MIN(to->state.cluster_count, cluster + STRIDE_LEAVES * NODE_SLOTS);
	bool on_old = cluster < old_image_end, on_new = cluster < new_image_end;
	/* Then a leaf reads the same in both, whatever is in it. */
	bool alike = !to->store->damage_count && on_old == on_new &&
		     (!on_old || have_same_image(from, to));
	uint32_t index = cluster / NODE_SLOTS;

	end = MIN(end, on_old ? old_image_end : end);
	end = MIN(end, on_new ? new_image_end : end);
	while (index < leaves_for(end) && leaf_of(from, index) == leaf_of(to, index) &&
	       (alike || leaf_of(to, index) == LEAF_EMPTY))
		index++;
	return MAX(MIN(index * NODE_SLOTS, end), cluster + 1);
}

static bool is_going(const struct lvol *volume)
{
	return volume && volume->ref.going;
}

/* The first offset in [offset, end) whose granule has changed, or has not; or else `end`. */
static uint64_t seek_wait(const struct lvol *from, const struct lvol *to, uint64_t offset,
			  uint64_t end, bool changed)
{
	const struct lvstore *store = to->store;

	while (offset < end && !is_going(from) && !is_going(to)) {
		uint32_t cluster = offset >> store->cluster_shift;
		uint64_t start = (uint64_t)cluster << store->cluster_shift;
		uint64_t granules = granules_changed(from, to, cluster);

		granules = (changed ? granules : ~granules) &
			   granules_touched(store, offset, start + store->cluster_size - offset);
		if (granules) {
			start += (uint64_t)lowest_bit(granules) << store->granule_shift;
			return MIN(MAX(start, offset), end);
		}
		cluster++;
		if (cluster % NODE_SLOTS == 1) {
			cluster = run_end(from, to, cluster - 1);
			fiber_share_wait();
		}
		offset = (uint64_t)cluster << store->cluster_shift;
	}
	return MIN(offset, end);
}

int lvol_next_change_wait(struct lvol *from, struct lvol *to, uint64_t offset,
			  struct lvol_range *range)
{
	if (is_going(from) || is_going(to))
		return -ENODEV;
	ref_hold(&to->ref);
	if (from)
		ref_hold(&from->ref);
	fiber_share_wait();
	range->offset = seek_wait(from, to, offset, volume_size(to), true);
	range->length = seek_wait(from, to, range->offset, volume_size(to), false) - range->offset;
	if (from)
		ref_release(&from->ref);
	ref_release(&to->ref);
	return is_going(from) || is_going(to) ? -ENODEV : 0;
}

/* What it reads from its image is never its own, though its parent may have a copy by now. */
static bool is_own_cluster(const struct lvol *volume, const struct lvol *parent, uint32_t cluster)
{
	uint32_t entry = entry_of(volume, cluster);

	if (!parent)
		return entry != SOURCE_NONE;

	uint64_t changed = granules_changed(parent, volume, cluster);

	if (!is_from_image(volume, cluster, SOURCE_NONE))
		return changed;
	for (; changed; changed &= changed - 1)
		if (source_at(volume->store->arena, entry, lowest_bit(changed)) != SOURCE_NONE)
			return true;
	return false;
}

uint64_t lvol_own_clusters(const struct lvol *volume, uint32_t index)
{
	const struct lvol *parent = volume_parent(volume);
	uint32_t first = index * NODE_SLOTS, image_end = volume->state.image_clusters;
	uint32_t end = MIN(first + NODE_SLOTS, volume->state.cluster_count);
	bool has_left_image =
		parent && MIN(parent->state.image_clusters, end) > MAX(image_end, first);
	uint64_t own = 0;

	if (!parent && !(volume->state.flags & VOLUME_THIN))
		return bit_range(0, end - first);
	if (!volume->store->damage_count && !has_left_image &&
	    leaf_of(volume, index) == leaf_of(parent, index))
		return 0;
	for (uint32_t cluster = first; cluster < end; cluster++)
		own |= (uint64_t)is_own_cluster(volume, parent, cluster) << (cluster - first);
	return own;
}

bool volume_begins_with_zeros(const struct lvol *volume, uint64_t length)
{
	const struct lvstore *store = volume->store;

	for (uint64_t at = 0; at < length; at += store->cluster_size)
		if (granules_changed(NULL, volume, at >> store->cluster_shift) &
		    granules_touched(store, at, MIN(length - at, store->cluster_size)))
			return false;
	return true;
}

/* Whether the granule at `offset` has changed. *length is cut to the run of which that is true. */
static bool measure_run_wait(const struct lvol *from, const struct lvol *to, uint64_t offset,
			     uint64_t *length)
{
	const struct lvstore *store = to->store;
	bool changed = granules_changed(from, to, offset >> store->cluster_shift) &
		       granules_touched(store, offset, 1);
	uint64_t next_granule = round_down(offset, store->granule_size) + store->granule_size;

	*length = seek_wait(from, to, next_granule, offset + *length, !changed) - offset;
	return changed;
}

/* The caller has the bdev open, so the volume stays and does not shrink. */
int disk_extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	fiber_share_wait();
	return measure_run_wait(NULL, container_of(bdev, struct disk, bdev)->volume, offset,
				length);
}

/* A volume outlasts its bdev, and so `since` keeps the earlier one until the walk has given up. */
int disk_changed_wait(struct bdev *bdev, struct bdev *since, uint64_t offset, uint64_t *length)
{
	const struct lvol *from = container_of(since, struct disk, bdev)->volume;
	const struct lvol *to = container_of(bdev, struct disk, bdev)->volume;

	if (from->store != to->store || !lvol_is_read_only(from) || !lvol_is_read_only(to))
		return -EXDEV;
	return measure_run_wait(from, to, offset, length);
}
