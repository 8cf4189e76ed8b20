/*
 * The operations that move data: copying in what a volume shares, and merging clusters. Both go in
 * slices, and hold the mapper only for one at a time. Data is copied to where no map looks, and the
 * slice's records then make it count.
 */
#include "internal.h"

#include <inttypes.h>
#include <string.h>

#define SLICE_BYTES (8 * MiB)
#define SLICE_RECORDS 64
#define SLICE_CLUSTERS 16384 /* looked at */
#define BUFFER_SIZE MiB

struct slice {
	struct lvol *volume;
	bool shared_too;
	char *buffer;
	struct meta_block block;
	unsigned record_count;
	uint64_t bytes;
	uint64_t merged_granules[SLICE_RECORDS + NODE_SLOTS]; /* for each merge record */
	struct error *err;
};

static void add_record(struct slice *slice, const struct record *record, uint64_t granules)
{
	block_add(&slice->block, record);
	slice->merged_granules[slice->record_count++] = granules;
	slice->bytes += (uint64_t)__builtin_popcountll(granules)
			<< slice->volume->store->granule_shift;
}

static int copy_granules_wait(const struct slice *slice, struct bdev_desc *from,
			      uint64_t from_offset, uint32_t to_cluster, uint64_t granules)
{
	const struct lvstore *store = slice->volume->store;
	int rc = 0;

	while (granules && rc == 0) {
		uint64_t run = granules & ~(granules + (granules & -granules));
		uint64_t at = (uint64_t)lowest_bit(run) << store->granule_shift;
		uint64_t end = at + ((uint64_t)__builtin_popcountll(run) << store->granule_shift);

		for (; at < end && rc == 0; at += BUFFER_SIZE) {
			uint64_t length = MIN(end - at, BUFFER_SIZE);

			memset(slice->buffer, 0,
			       length); /* some devices leave a read's buffer alone */
			rc = bdev_io_wait(from, BDEV_READ, 0, slice->buffer, from_offset + at,
					  length)
				     ?: bdev_io_wait(store->base, BDEV_WRITE, 0, slice->buffer,
						     cluster_offset(store, to_cluster) + at,
						     length);
		}
		granules &= ~run;
	}
	return rc < 0 ? error_set(slice->err, rc, "cannot copy the data of volume %s: %s",
				  slice->volume->state.name, strerror(-rc))
		      : 0;
}

/* `plan` adds one cluster's records to the slice, and `finish` deals with those of a whole slice.
 */
static int in_slices_wait(struct slice *slice,
			  int (*plan_wait)(struct slice *slice, uint32_t cluster),
			  int (*finish_wait)(struct slice *slice, int status))
{
	const struct lvol *volume = slice->volume;
	int rc = 0;

	slice->buffer = lazy_map(BUFFER_SIZE);
	if (!slice->buffer)
		return error_set(slice->err, -ENOMEM, "there is no memory to copy with");
	for (uint32_t cluster = 0; cluster < volume->state.cluster_count && rc == 0;) {
		uint32_t end = MIN(cluster + SLICE_CLUSTERS, volume->state.cluster_count);

		block_begin(&slice->block);
		slice->record_count = slice->bytes = 0;
		mapper_hold_wait(volume->store);
		/* A release after the plan could let a volume write in place what is being copied.
		 */
		rc = volume->store->pending_count ? journal_settle_wait(volume->store, slice->err)
						  : store_check_writable(volume->store, slice->err);
		while (rc == 0 && cluster < end && slice->record_count < SLICE_RECORDS &&
		       slice->bytes < SLICE_BYTES)
			rc = plan_wait(slice, cluster++);
		if (slice->record_count)
			rc = finish_wait(slice, rc);
		mapper_release_wait(volume->store);
	}
	lazy_unmap(slice->buffer, BUFFER_SIZE);
	return rc;
}

/* Copying in. What is copied cannot be written in place, so it holds still. */

static uint64_t granules_to_copy(const struct slice *slice, uint32_t cluster, struct layout *layout)
{
	map_layout(slice->volume, cluster, layout);
	return slice->volume->store->all_granules & ~layout->zeros &
	       ~(slice->shared_too ? layout->owned : layout->stored);
}

static int lack_space(const struct slice *slice)
{
	return error_set(
		slice->err, -ENOSPC,
		"No space left on device: volume store %s has no room for a full copy of %s; delete something or grow it",
		slice->volume->store->super.name, slice->volume->state.name);
}

static int copy_cluster_wait(struct slice *slice, uint32_t cluster)
{
	struct lvol *volume = slice->volume;
	struct lvstore *store = volume->store;
	struct layout layout;
	uint64_t granules = granules_to_copy(slice, cluster, &layout);
	int rc = 0;

	if (!granules)
		return 0;
	if (space_spare(store, 2 * (slice->record_count + 1ULL), store->promised_count) <
	    !layout.own_cluster)
		return lack_space(slice);

	struct map_record record = {.head = {.type = RECORD_MAP, .id = volume->state.head.id},
				    .cluster = cluster,
				    .source = layout.own_cluster ?: space_take(store),
				    .granules = granules};

	for (unsigned i = 0; i < layout.count && rc == 0; i++) {
		const struct part *part = &layout.parts[i];

		if (part->granules & granules && is_cluster(part->source))
			rc = copy_granules_wait(slice, store->base,
						cluster_offset(store, part->source), record.source,
						part->granules);
		else if (part->granules & granules)
			rc = copy_granules_wait(slice, volume->disk->image,
						(uint64_t)cluster << store->cluster_shift,
						record.source, part->granules);
	}
	if (rc == 0)
		add_record(slice, &record.head, granules);
	else if (!layout.own_cluster)
		space_give_back(store, record.source, false);
	return rc;
}

/* The clusters that were copied before a failure count all the same. */
static int finish_copies_wait(struct slice *slice, int status)
{
	assert(!slice->volume->store->pending_count);
	return journal_commit_wait(slice->volume->store, &slice->block, slice->err) ?: status;
}

int copy_in_wait(struct lvol *volume, bool shared_too, struct error *err)
{
	struct slice slice = {.volume = volume, .shared_too = shared_too, .err = err};
	struct lvstore *store = volume->store;
	struct layout layout;
	int64_t needed = 0;
	int rc = lvstore_settle_wait(store, err);

	if (rc < 0 || is_promised_space(&volume->state))
		return rc;
	/* So as not to fill the store in vain. */
	for (uint32_t cluster = 0; cluster < volume->state.cluster_count; cluster++)
		needed += (granules_to_copy(&slice, cluster, &layout) || shared_too) &&
			  !layout.own_cluster;
	if (needed && needed > space_spare(store, 0, load_once(store->promised_count)))
		return lack_space(&slice);
	return in_slices_wait(&slice, copy_cluster_wait, finish_copies_wait);
}

/*
 * Merging. A deleted snapshot leaves holes in its clusters, just where its clones have clusters of
 * their own. Without this, a volume that is backed up every night would come to take 64 clusters
 * for one.
 */

struct candidate {
	uint32_t cluster;
	uint64_t used; /* granules, by any volume */
	bool owned;    /* merging such a one with a shared one would make overwrites need space */
};

static bool can_merge(const struct candidate *a, const struct candidate *b)
{
	return a->used && b->used && !(a->used & b->used) && a->owned == b->owned;
}

static bool any_can_merge(const struct candidate *candidates, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		for (unsigned j = 0; j < i; j++)
			if (can_merge(&candidates[i], &candidates[j]))
				return true;
	return false;
}

static int fullest_first(const void *a, const void *b)
{
	return __builtin_popcountll(((const struct candidate *)b)->used) -
	       __builtin_popcountll(((const struct candidate *)a)->used);
}

/* Returns how many there are, or 0 where no two can be merged. */
static unsigned find_candidates(const struct lvol *volume, uint32_t cluster,
				struct candidate *candidates)
{
	const struct lvstore *store = volume->store;
	struct layout layout;
	unsigned count = 0;

	map_layout(volume, cluster, &layout);
	for (const struct part *part = layout.parts; part < layout.parts + layout.count; part++)
		if (is_cluster(part->source))
			candidates[count++] = (struct candidate){
				part->source, part->granules,
				part->granules & layout.owned &&
					!(volume->state.flags & VOLUME_READ_ONLY)};
	if (!any_can_merge(candidates, count))
		return 0;
	for (size_t i = 0; i < store->volume_count; i++) {
		const struct lvol *other = store->volumes[i];
		bool grew = false;

		if (other->state.family != volume->state.family ||
		    cluster >= other->state.cluster_count)
			continue;
		map_layout(other, cluster, &layout);
		for (unsigned j = 0; j < count; j++) {
			uint64_t used = layout_granules_in(&layout, candidates[j].cluster);

			grew |= (used & ~candidates[j].used) != 0;
			candidates[j].used |= used;
		}
		if (grew && !any_can_merge(candidates, count))
			return 0;
	}
	qsort(candidates, count, sizeof(*candidates), fullest_first);
	return count;
}

static int plan_merges(struct slice *slice, uint32_t cluster)
{
	struct candidate candidates[NODE_SLOTS];
	unsigned count = find_candidates(slice->volume, cluster, candidates);

	for (struct candidate *from = candidates; from < candidates + count; from++) {
		for (struct candidate *to = candidates; to < from; to++) {
			if (!can_merge(from, to))
				continue;

			struct merge_record record = {.head.type = RECORD_MERGE,
						      .cluster = cluster,
						      .from = from->cluster,
						      .to = to->cluster};

			add_record(slice, &record.head, from->used);
			to->used |= from->used;
			from->used = 0;
		}
	}
	return 0;
}

/*
 * The holes must be holes after a power cut too, and no request may still be using them. Nor may
 * anybody write what is being copied, from the drain until the maps have changed.
 */
static int finish_merges_wait(struct slice *slice, int status)
{
	struct lvstore *store = slice->volume->store;
	const struct merge_record *merges = (const struct merge_record *)slice->block.records;
	int rc = status ?: journal_settle_wait(store, slice->err);

	if (rc < 0)
		return rc;
	for (unsigned i = 0; i < slice->record_count; i++)
		map_pin(store, merges[i].from);
	store_drain_wait(store);
	for (unsigned i = 0; i < slice->record_count && rc == 0; i++)
		rc = copy_granules_wait(slice, store->base, cluster_offset(store, merges[i].from),
					merges[i].to, slice->merged_granules[i]);
	if (rc == 0)
		rc = journal_commit_wait(store, &slice->block, slice->err);
	for (unsigned i = 0; i < slice->record_count; i++)
		map_unpin(store, merges[i].from);
	return rc;
}

int copy_merge_wait(struct lvol *volume, struct error *err)
{
	struct slice slice = {.volume = volume, .err = err};

	return in_slices_wait(&slice, plan_merges, finish_merges_wait);
}
