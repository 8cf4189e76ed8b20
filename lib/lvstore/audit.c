/*
 * A second opinion on a store's accounts, from a walk of every map. It also sees what no checksum
 * can: a cluster that is used at two different places, or by strangers.
 */
#include "internal.h"

struct audit {
	const struct lvstore *store;
	uint32_t *node_refs;
	struct use {
		uint32_t refs, position, family;
	} * clusters;
	struct error *err;
};

static int note_source(struct audit *audit, const struct lvol *volume, uint32_t position,
		       uint32_t source, bool counts)
{
	struct use *use = &audit->clusters[source];

	if (!is_cluster(source))
		return 0;
	if (position >= volume->state.cluster_count ||
	    (use->refs && (use->position != position || use->family != volume->state.family)))
		return error_set(audit->err, -EUCLEAN,
				 "cluster %u does not belong where volume %s has it", source,
				 volume->state.name);
	*use = (struct use){use->refs + counts, position, volume->state.family};
	return 0;
}

static int walk_leaf(struct audit *audit, const struct lvol *volume, uint32_t index)
{
	bool leaf_is_new = audit->node_refs[volume->root[index]]++ == 0;
	struct layout layout;
	int rc = 0;

	for (uint32_t position = index * NODE_SLOTS; position < (index + 1) * NODE_SLOTS;
	     position++) {
		bool counts = leaf_is_new;

		map_layout(volume, position, &layout);
		if (leaf_is_new && is_table(layout.place.entry))
			counts = audit->node_refs[layout.place.entry & ~ENTRY_TABLE]++ == 0;
		for (unsigned i = 0; i < layout.count && rc == 0; i++)
			rc = note_source(audit, volume, position, layout.parts[i].source, counts);
	}
	return rc;
}

static int walk_volumes(struct audit *audit)
{
	const struct lvstore *store = audit->store;
	uint64_t promised = 0;
	int rc = 0;

	for (size_t i = 0; i < store->volume_count; i++) {
		const struct lvol *volume = store->volumes[i];

		for (uint32_t leaf = 0; leaf < leaves_for(volume->state.cluster_count) && rc == 0;
		     leaf++)
			if (volume->root[leaf] >= FIRST_NODE)
				rc = walk_leaf(audit, volume, leaf);
		promised += volume_promise(volume, &volume->state);
	}
	if (rc == 0 && promised != store->promised_count)
		return error_set(audit->err, -EUCLEAN,
				 "the space promised to thick volumes is miscounted");
	return rc;
}

static int compare(struct audit *audit)
{
	const struct lvstore *store = audit->store;
	const struct arena *arena = store->arena;
	uint32_t free_count = 0, node_count = 0;

	for (uint32_t i = 0; i < store->pending_count; i++)
		if (is_cluster(arena->pending[i]))
			audit->clusters[arena->pending[i]].refs++;
	for (uint32_t i = 0; i < store->checkpoint_cluster_count; i++)
		audit->clusters[store->checkpoint_clusters[i]].refs += CLUSTER_OF_CHECKPOINT;
	for (uint32_t cluster = FIRST_CLUSTER; cluster_exists(store, cluster); cluster++) {
		uint32_t refs = audit->clusters[cluster].refs;

		if (refs != arena->cluster_refs[cluster] ||
		    bit_is_set(arena->clusters_taken, cluster) != !!refs)
			return error_set(audit->err, -EUCLEAN,
					 "cluster %u has %u references, and %u are counted",
					 cluster, refs, arena->cluster_refs[cluster]);
		free_count += !refs;
	}
	for (uint32_t id = FIRST_NODE; id < store->node_end; id++) {
		if (audit->node_refs[id] != arena->node_refs[id])
			return error_set(audit->err, -EUCLEAN,
					 "node %u has %u references, and %u are counted", id,
					 audit->node_refs[id], arena->node_refs[id]);
		node_count += audit->node_refs[id] != 0;
	}
	if (free_count != store->free_count || node_count != store->node_count)
		return error_set(audit->err, -EUCLEAN, "free clusters or nodes are miscounted");
	return 0;
}

int lvstore_audit_wait(struct lvstore *store, struct error *err)
{
	mapper_hold_wait(store);

	AUTO_FREE uint32_t *node_refs = calloc(store->node_end, sizeof(*node_refs));
	AUTO_FREE struct use *clusters =
		calloc(FIRST_CLUSTER + store->super.cluster_count, sizeof(*clusters));
	struct audit audit = {store, node_refs, clusters, err};
	int rc = node_refs && clusters
			 ? walk_volumes(&audit) ?: compare(&audit)
			 : error_set(err, -ENOMEM, "there is no memory for the count");

	mapper_release_wait(store);
	return rc;
}
