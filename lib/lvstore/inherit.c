/*
 * Inheriting: where a volume reads its image and its parent no longer does, the volume comes to
 * share the parent's copy. So a chain of snapshots needs one copy of an image, and one reading.
 *
 * That changes no contents, because of this invariant: wherever a volume reads its image, its
 * parent has the image's data. The parent read the image there too when the volume took its map; it
 * is read-only; and no change of a map brings the image back.
 */
#include "operations.h"

#include <penstock/job.h>

#define SLICE_LEAVES 4096
#define SLICE_MIXED_LEAVES 16 /* that must be gone through cluster by cluster */

enum way { WAY_NONE, WAY_WHOLE_LEAF, WAY_BY_CLUSTER };

static enum way way_for(const struct lvol *volume, const struct lvol *parent, uint32_t index)
{
	uint32_t ours = leaf_of(volume, index), theirs = leaf_of(parent, index);

	if (theirs < FIRST_NODE || theirs == ours)
		return WAY_NONE;
	return ours == LEAF_EMPTY && (index + 1) * NODE_SLOTS <= volume->state.image_clusters
		       ? WAY_WHOLE_LEAF
		       : WAY_BY_CLUSTER;
}

static uint32_t end_in_leaf(const struct lvol *volume, const struct lvol *parent, uint32_t index)
{
	return MIN(MIN(volume->state.image_clusters, parent->state.cluster_count),
		   (index + 1) * NODE_SLOTS);
}

/* The granules that the volume is to take from the parent's layout. */
static uint64_t find_granules(const struct lvol *volume, const struct lvol *parent,
			      uint32_t cluster, struct layout *theirs)
{
	struct layout ours;

	map_layout(volume, cluster, &ours);
	map_layout(parent, cluster, theirs);
	return layout_granules_in(&ours, SOURCE_NONE) & ~layout_granules_in(theirs, SOURCE_NONE);
}

static void inherit_cluster(struct lvol *volume, const struct lvol *parent, uint32_t cluster)
{
	struct layout theirs;
	uint64_t granules = find_granules(volume, parent, cluster, &theirs);

	for (const struct part *part = theirs.parts; part < theirs.parts + theirs.count; part++)
		if (part->granules & granules)
			map_set(volume, cluster, part->granules & granules, part->source);
}

/* What one record does. */
struct stretch {
	uint32_t end; /* a leaf */
	uint32_t node_count;
	bool has_effect;
};

/* From any thread; for any but the writer, it is a hint. */
static struct stretch measure(const struct lvol *volume, const struct lvol *parent, uint32_t first)
{
	uint32_t end = MIN(leaves_for(volume->state.image_clusters), first + SLICE_LEAVES);
	struct stretch stretch = {.end = first};
	struct layout layout;

	for (unsigned mixed = 0; stretch.end < end && mixed < SLICE_MIXED_LEAVES; stretch.end++) {
		enum way way = way_for(volume, parent, stretch.end);
		uint32_t count = 0;

		for (uint32_t cluster = stretch.end * NODE_SLOTS;
		     way == WAY_BY_CLUSTER && cluster < end_in_leaf(volume, parent, stretch.end);
		     cluster++)
			count += find_granules(volume, parent, cluster, &layout) != 0;
		mixed += way == WAY_BY_CLUSTER;
		stretch.node_count += count + !!count; /* a table for each at most, and the leaf */
		stretch.has_effect |= count || way == WAY_WHOLE_LEAF;
	}
	return stretch;
}

int inherit_apply(struct lvstore *store, const struct inherit_record *record)
{
	struct lvol *volume = volume_by_id(store, record->head.id);
	const struct lvol *parent = volume ? volume_parent(volume) : NULL;

	if (!parent || !lvol_is_read_only(parent) || is_promised_space(&volume->state) ||
	    record->end_leaf > leaves_for(volume->state.image_clusters))
		return -EUCLEAN;
	for (uint32_t index = record->first_leaf; index < record->end_leaf; index++) {
		enum way way = way_for(volume, parent, index);

		if (map_is_overgrown(store))
			return -EUCLEAN;
		if (way == WAY_WHOLE_LEAF)
			map_replace_leaf(volume, index, parent->root[index]);
		for (uint32_t cluster = index * NODE_SLOTS;
		     way == WAY_BY_CLUSTER && cluster < end_in_leaf(volume, parent, index);
		     cluster++)
			inherit_cluster(volume, parent, cluster);
	}
	return 0;
}

static int commit_stretch_wait(struct lvol *volume, uint32_t first, struct stretch *stretch,
			       struct error *err)
{
	struct lvstore *store = volume->store;
	struct meta_block block;

	mapper_hold_wait(store);
	*stretch = measure(volume, volume_parent(volume), first);
	block_begin(&block);
	block_add(&block,
		  &(struct inherit_record){{.type = RECORD_INHERIT, .id = volume->state.head.id},
					   first,
					   stretch->end}
			   .head);

	int rc = operation_check_space_wait(store, (struct cost){.records = stretch->node_count},
					    err)
			 ?: journal_commit_wait(store, &block, err);

	mapper_release_wait(store);
	return rc;
}

int inherit_wait(struct lvol *volume, const struct job *job, struct error *err)
{
	const struct lvol *parent = volume_parent(volume);
	int rc = 0;

	for (uint32_t first = 0;
	     parent && rc == 0 && first < leaves_for(volume->state.image_clusters);) {
		struct stretch stretch = measure(volume, parent, first);

		if (stretch.has_effect)
			rc = commit_stretch_wait(volume, first, &stretch, err);
		if (rc == 0 && job)
			rc = job_check(job, err);
		first = stretch.end;
		fiber_share_wait();
	}
	return rc;
}
