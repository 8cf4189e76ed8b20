/*
 * A second opinion on a store's accounts, from a walk of every map. It also sees what no checksum
 * can: a cluster that is used at two different places, or by strangers.
 */
#include "internal.h"

/* Of a cluster or a node. */
struct use {
	uint32_t refs;
	uint32_t position, family; /* that all of its users have in common */
};

struct audit {
	const struct lvstore *store;
	struct use *clusters, *nodes;
	struct error *err;
};

/* Returns 1 for the first use, 0 for a later one, or an error. */
static int note_use(struct audit *audit, struct use *use, const struct lvol *volume,
		    uint32_t position)
{
	if (position >= volume->state.cluster_count ||
	    (use->refs && (use->position != position || use->family != volume->state.family)))
		return error_set(audit->err, -EUCLEAN,
				 "what volume %s has in its cluster %u belongs elsewhere",
				 volume->state.name, position);
	*use = (struct use){use->refs + 1, position, volume->state.family};
	return use->refs == 1;
}

static int walk_entry(struct audit *audit, const struct lvol *volume, uint32_t position,
		      uint32_t entry)
{
	struct layout layout;

	if (!is_table(entry))
		return is_cluster(entry)
			       ? note_use(audit, &audit->clusters[entry], volume, position)
			       : 0;

	int rc = note_use(audit, &audit->nodes[entry & ~ENTRY_TABLE], volume, position);

	if (rc <= 0)
		return rc;
	map_layout(volume, position, &layout);
	for (unsigned i = 0; i < layout.count && rc >= 0; i++)
		if (is_cluster(layout.parts[i].source))
			rc = note_use(audit, &audit->clusters[layout.parts[i].source], volume,
				      position);
	return rc;
}

static int walk_leaf(struct audit *audit, const struct lvol *volume, uint32_t index)
{
	uint32_t leaf = volume->root[index], first = index * NODE_SLOTS;
	int rc = leaf >= FIRST_NODE ? note_use(audit, &audit->nodes[leaf], volume, first) : 0;

	if (rc <= 0)
		return rc;
	for (unsigned i = 0; i < NODE_SLOTS && rc >= 0; i++)
		rc = walk_entry(audit, volume, first + i,
				audit->store->arena->nodes[leaf].slots[i]);
	return rc;
}

static int walk_volumes_wait(struct audit *audit)
{
	const struct lvol *volume;
	int rc = 0;

	for (size_t i = 0; rc >= 0 && (volume = lvstore_volume_at(audit->store, i)); i++)
		for (uint32_t leaf = 0; leaf < leaves_for(volume->state.cluster_count) && rc >= 0;
		     leaf++) {
			rc = walk_leaf(audit, volume, leaf);
			if (leaf % NODE_SLOTS == NODE_SLOTS - 1)
				fiber_share_wait();
		}
	return MIN(rc, 0);
}

static int compare(struct audit *audit)
{
	const struct lvstore *store = audit->store;
	const struct arena *arena = store->arena;
	uint32_t free_count = 0, node_count = 0;
	uint64_t promised = 0;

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
		if (audit->nodes[id].refs != arena->node_refs[id])
			return error_set(audit->err, -EUCLEAN,
					 "node %u has %u references, and %u are counted", id,
					 audit->nodes[id].refs, arena->node_refs[id]);
		if (audit->nodes[id].refs && map_weigh(store, id) != arena->node_weights[id])
			return error_set(audit->err, -EUCLEAN, "node %u has the wrong weight", id);
		node_count += audit->nodes[id].refs != 0;
	}
	for (size_t i = 0; i < store->volume_count; i++)
		promised += volume_promise(store->volumes[i], &store->volumes[i]->state);
	if (free_count != store->free_count || node_count != store->node_count ||
	    promised != store->promised_count)
		return error_set(audit->err, -EUCLEAN,
				 "its free space or its nodes are miscounted");
	return 0;
}

static int audit_wait(const struct lvstore *store, bool accounts_too, struct error *err)
{
	size_t cluster_end = FIRST_CLUSTER + store->super.cluster_count;
	size_t size = (cluster_end + store->node_end) * sizeof(struct use);
	struct use *uses = lazy_map(size);

	if (!uses)
		return error_set(err, -ENOMEM, "there is no memory to check its maps");

	struct audit audit = {store, uses, uses + cluster_end, err};
	int rc = walk_volumes_wait(&audit);

	if (rc == 0 && accounts_too)
		rc = compare(&audit);
	lazy_unmap(uses, size);
	return rc;
}

int audit_maps_wait(const struct lvstore *store, struct error *err)
{
	return audit_wait(store, false, err);
}

int lvstore_audit_wait(struct lvstore *store, struct error *err)
{
	map_reap_wait(store);
	mapper_hold_wait(store);
	checkpoint_finish_wait(store);

	int rc = audit_wait(store, true, err);

	mapper_release_wait(store);
	return rc;
}
