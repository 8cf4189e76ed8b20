/*
 * Grafting: giving a volume another parent or image. It keeps the clusters that are its own, and
 * gets the rest from the new one. No read goes by way of a parent, so that takes a new map, and new
 * maps for its descendants, whose contents follow.
 *
 * The maps are built aside, in slices, while those volumes are paused; a checkpoint that is written
 * meanwhile has the new nodes, but nothing names them. One record then makes them count. It holds
 * only the wish, and a replay builds them again from the same maps.
 */
#include "operations.h"

#include <penstock/bdev_guard.h>
#include <string.h>

#define SLICE_WORK 4096 /* leaves that are passed on whole */
#define MIXED_LEAF_WORK 256

struct branch {
	struct lvol *volume;
	const struct lvol *above; /* its parent as that will be */
	struct lvol next;	  /* what it will be: only a state and a map, in no list */
};

struct graft {
	struct lvstore *store;
	struct lvol image_only; /* stands for the parent of a volume that is to have none */
	size_t count;
	struct branch *branches; /* each after its parent's */
	unsigned work;		 /* of this slice */
};

/* Slices. While a store is being loaded, the loader is the writer. */

static void begin_slice_wait(struct graft *graft)
{
	graft->work = 0;
	if (graft->store->is_loaded)
		mapper_hold_wait(graft->store);
}

static void end_slice_wait(const struct graft *graft)
{
	if (graft->store->is_loaded)
		mapper_release_wait(graft->store);
	fiber_share_wait();
}

static void count_work_wait(struct graft *graft, unsigned work)
{
	if ((graft->work += work) < SLICE_WORK)
		return;
	end_slice_wait(graft);
	begin_slice_wait(graft);
}

/* Planning. */

static int add_branch(struct graft *graft, struct lvol *volume, const struct lvol *above,
		      struct error *err)
{
	struct lvstore *store = graft->store;
	uint32_t *root = volume_new_root(volume->state.cluster_count);

	if (!root)
		return error_set(err, -ENOMEM, "there is no memory for the new maps");

	struct branch *branch = &graft->branches[graft->count++];

	*branch = (struct branch){
		volume, above, {.root = root, .store = store, .state = volume->state}};
	branch->next.state.parent = above->state.head.id;
	branch->next.state.generation++;
	state_set_image(store, &branch->next.state, above->state.image_uuid,
			state_image_size(store, &above->state));
	return 0;
}

/* The record has been checked. */
static int plan_wait(struct graft *graft, const struct graft_record *record, struct error *err)
{
	struct lvstore *store = graft->store;
	struct lvol *top = volume_by_id(store, record->head.id), *child;
	const struct lvol *parent = volume_by_id(store, record->parent);

	graft->branches = zalloc(MIN(store->volume_count, 1 + LVOL_MAX_DESCENDANTS) *
				 sizeof(*graft->branches));
	graft->image_only.store = store;
	graft->image_only.state.cluster_count = top->state.cluster_count;
	state_set_image(store, &graft->image_only.state, record->image_uuid, record->image_size);
	graft->image_only.state.cluster_count = 0;

	int rc = add_branch(graft, top, parent ?: &graft->image_only, err);

	for (size_t i = 0; i < graft->count && rc == 0; i++) {
		struct branch *branch = &graft->branches[i];

		for (size_t cursor = 0;
		     rc == 0 && (child = lvol_next_child(branch->volume, &cursor));) {
			if (child == parent || child == top)
				return volume_refuse(
					child, err, -ELOOP,
					"descends from that volume; name another parent");
			if (graft->count > LVOL_MAX_DESCENDANTS)
				return volume_refuse(
					top, err, -E2BIG,
					"has more than 1024 descendants; decouple or delete some");
			rc = add_branch(graft, child, &branch->next, err);
		}
		fiber_share_wait();
	}
	return rc;
}

/* Building, for the writer. */

/*
 * What takes the place of SOURCE_NONE in a cluster that the volume keeps. Zeros must not turn into
 * the new image, and the old image is no longer there.
 */
static uint32_t filling_for(const struct branch *branch, uint32_t cluster, uint32_t entry_above)
{
	if (is_from_image(branch->volume, cluster, SOURCE_NONE))
		return entry_above;
	return is_from_image(&branch->next, cluster, SOURCE_NONE) ? SOURCE_ZERO : SOURCE_NONE;
}

static uint64_t granules_to_fill(const struct lvstore *store, uint32_t entry)
{
	return node_slots_with(&store->arena->nodes[entry & ~ENTRY_TABLE], SOURCE_NONE) &
	       store->all_granules;
}

static uint32_t fill_table(struct lvstore *store, uint32_t entry, uint32_t filling)
{
	struct node table = store->arena->nodes[entry & ~ENTRY_TABLE];

	for (uint64_t left = granules_to_fill(store, entry); left; left &= left - 1)
		table.slots[lowest_bit(left)] = source_at(store->arena, filling, lowest_bit(left));
	if (!(store->all_granules & ~node_slots_with(&table, table.slots[0])))
		return table.slots[0];
	return map_make_node(store, NODE_TABLE, &table) | ENTRY_TABLE;
}

/* A replay does what has been done, whatever space that takes. */
static int check_room(const struct lvstore *store, unsigned node_count, struct error *err)
{
	if (store->is_loaded)
		return store_check_space(store, (struct cost){.records = node_count}, err);
	return map_is_overgrown(store) ? -EUCLEAN : 0;
}

static int build_leaf(struct branch *branch, uint32_t index, uint64_t own, struct error *err)
{
	struct lvstore *store = branch->volume->store;
	const struct node *ours = &store->arena->nodes[leaf_of(branch->volume, index)];
	const struct node *theirs = &store->arena->nodes[leaf_of(branch->above, index)];
	uint32_t first = index * NODE_SLOTS, fillings[NODE_SLOTS];
	struct node leaf = {0};
	uint64_t tables = 0;

	for (unsigned i = 0; i < MIN(NODE_SLOTS, branch->volume->state.cluster_count - first);
	     i++) {
		uint32_t entry = ours->slots[i];

		fillings[i] = filling_for(branch, first + i, theirs->slots[i]);
		leaf.slots[i] = !(own & BIT(i))	       ? theirs->slots[i]
				: entry == SOURCE_NONE ? fillings[i]
						       : entry;
		if (own & BIT(i) && is_table(entry) && fillings[i] != SOURCE_NONE &&
		    granules_to_fill(store, entry))
			tables |= BIT(i);
	}
	if (!tables && !memcmp(&leaf, ours, sizeof(leaf))) {
		map_replace_leaf(&branch->next, index, leaf_of(branch->volume, index));
		return 0;
	}

	int rc = check_room(store, 1 + __builtin_popcountll(tables), err);

	if (rc < 0)
		return rc;
	for (; tables; tables &= tables - 1) {
		unsigned i = lowest_bit(tables);

		leaf.slots[i] = fill_table(store, leaf.slots[i], fillings[i]);
	}
	map_replace_leaf(&branch->next, index, map_make_node(store, NODE_LEAF, &leaf));
	return 0;
}

static int build_branch_wait(struct graft *graft, struct branch *branch, struct error *err)
{
	const struct lvol *volume = branch->volume;
	uint32_t count = volume->state.cluster_count;
	int rc = 0;

	for (uint32_t index = 0; index < leaves_for(count) && rc == 0; index++) {
		uint64_t own = lvol_own_clusters(volume, index);
		bool is_cut_short =
			count < MIN(branch->above->state.cluster_count, (index + 1) * NODE_SLOTS);

		if (own || is_cut_short)
			rc = build_leaf(branch, index, own, err);
		else
			map_replace_leaf(&branch->next, index, leaf_of(branch->above, index));
		count_work_wait(graft, own || leaf_of(volume, index) !=
							       leaf_of(volume_parent(volume), index)
					       ? MIXED_LEAF_WORK
					       : 1);
	}
	return rc;
}

static int build_wait(struct graft *graft, struct error *err)
{
	int rc = 0;

	begin_slice_wait(graft);
	for (size_t i = 0; i < graft->count && rc == 0; i++)
		rc = build_branch_wait(graft, &graft->branches[i], err);
	end_slice_wait(graft);
	return rc;
}

/* The switch, for the writer. The old maps then lie aside. */

/* Only relatives may share. */
static void join_families(struct lvstore *store, uint32_t one, uint32_t other)
{
	for (size_t i = 0; i < store->volume_count; i++)
		if (store->volumes[i]->state.family == MAX(one, other))
			store->volumes[i]->state.family = MIN(one, other);
}

static void switch_maps(struct graft *graft)
{
	const struct branch *top = graft->branches;

	for (size_t i = 0; i < graft->count; i++) {
		struct lvol *volume = graft->branches[i].volume, *next = &graft->branches[i].next;
		uint32_t *old_root = volume->root;

		for (uint32_t j = 0; j < root_records_for(volume->state.cluster_count); j++)
			picture_keep_root(volume, j * NODE_SLOTS);
		volume->root = next->root;
		volume->state = next->state;
		next->root = old_root;
		disk_switch_image(volume);
	}
	if (top->above != &graft->image_only)
		join_families(graft->store, top->volume->state.family, top->above->state.family);
}

/* Whichever maps lie aside. */
static void drop_maps_wait(struct graft *graft)
{
	begin_slice_wait(graft);
	for (size_t i = 0; i < graft->count; i++) {
		struct lvol *aside = &graft->branches[i].next;

		for (uint32_t index = 0; index < leaves_for(aside->state.cluster_count); index++) {
			map_replace_leaf(aside, index, LEAF_EMPTY);
			count_work_wait(graft, 1);
		}
	}
	end_slice_wait(graft);
	map_reap_wait(graft->store);
}

static void free_plan(struct graft *graft)
{
	for (size_t i = 0; i < graft->count; i++)
		free(graft->branches[i].next.root);
	free(graft->branches);
}

/* Whether it can be, as far as the volume and its new parent alone tell. */
static int check_record(const struct lvstore *store, const struct graft_record *record,
			struct error *err)
{
	const struct lvol *volume = volume_by_id(store, record->head.id);
	const struct lvol *parent = volume_by_id(store, record->parent);

	if (!volume || !parent != !record->parent || record->image_size % MIN_BLOCK_SIZE)
		return -EUCLEAN;
	if (parent == volume)
		return volume_refuse(volume, err, -EINVAL, "cannot be its own parent");
	if (parent && !lvol_is_read_only(parent))
		return volume_refuse(parent, err, -EINVAL,
				     "is not a snapshot; take one and name that");
	if (parent && parent->state.cluster_count != volume->state.cluster_count)
		return volume_refuse(parent, err, -EINVAL,
				     "has another size than that volume; resize the volume first");
	if (!(volume->state.flags & VOLUME_THIN))
		return volume_refuse(volume, err, -EINVAL,
				     "is not thin, so it would take nothing from a parent");
	return 0;
}

int graft_replay_wait(struct lvstore *store, const struct graft_record *record)
{
	struct graft graft = {.store = store};
	int rc = check_record(store, record, NULL)
			 ?: plan_wait(&graft, record, NULL) ?: build_wait(&graft, NULL);

	if (rc == 0)
		switch_maps(&graft);
	drop_maps_wait(&graft);
	free_plan(&graft);
	return rc;
}

/* The operation. */

/* Of a volume whose map is read. */
static int make_still_wait(struct lvol *volume, struct error *err)
{
	if (!volume)
		return 0;
	if (volume->busy)
		return volume_refuse(volume, err, -EBUSY,
				     "is being inflated or decoupled; try again after that job");
	stream_give_way_wait(volume);
	return 0;
}

/* Nobody may have been promised that its contents stay. */
static int check_users(const struct lvol *volume, struct error *err)
{
	const struct bdev *bdev = lvol_bdev(volume);
	int rc = disk_check_not_image(volume, err) ?: disk_check_holds_no_store(volume, err);

	if (rc < 0 || !bdev)
		return rc;
	return bdev_check_may_change(bdev, err)
		       ?: bdev_guard_users(bdev, "find another parent's data in its disk", err);
}

/* The volumes are paused. Once the store has settled, no lost cache can change their maps. */
static int commit_wait(struct graft *graft, const struct graft_record *record, struct error *err)
{
	struct lvstore *store = graft->store;
	struct meta_block block;
	int rc = 0;

	for (size_t i = 0; i < graft->count && rc == 0; i++)
		rc = check_users(graft->branches[i].volume, err);
	if (rc < 0 || (rc = lvstore_settle_wait(store, err)) < 0)
		return rc;
	if ((rc = build_wait(graft, err)) == 0) {
		block_begin(&block);
		block_add(&block, &record->head);
		mapper_hold_wait(store);
		if ((rc = journal_write_wait(store, &block, err)) == 0)
			switch_maps(graft);
		mapper_release_wait(store);
	}
	drop_maps_wait(graft); /* until then, an overwrite would need space */
	return rc;
}

static int change_all_wait(struct graft *graft, const struct graft_record *record,
			   struct error *err)
{
	AUTO_FREE struct lvol **volumes = zalloc(graft->count * sizeof(struct lvol *));
	int rc = 0;

	for (size_t i = 0; i < graft->count; i++)
		volumes[i] = graft->branches[i].volume;

	struct group group = group_lock_wait(volumes, graft->count);

	for (size_t i = 0; i < graft->count && rc == 0; i++)
		if (lvol_bdev(volumes[i])) /* already, since a move's sides cannot both be paused */
			rc = bdev_check_may_change(lvol_bdev(volumes[i]), err);
	for (size_t i = 0; i < graft->count && rc == 0; i++)
		rc = disk_open_spare_image_wait(volumes[i], &graft->branches[i].next.state, err);
	if (rc == 0) {
		group_pause_wait(&group);
		rc = commit_wait(graft, record, err);
		group_resume_wait(&group);
	}
	for (size_t i = 0; i < graft->count; i++)
		disk_end_change_wait(volumes[i]);
	group_unlock(&group);
	return rc;
}

static int graft_wait(struct lvol *volume, struct graft_record record, struct error *err)
{
	struct lvstore *store = volume->store;
	struct graft graft = {.store = store};

	record.head = (struct record){.type = RECORD_GRAFT, .id = volume->state.head.id};

	int rc = check_record(store, &record, err)
			 ?: store_check_writable(store, err)
			    ?: plan_wait(&graft, &record, err)
			       ?: make_still_wait(volume_parent(volume), err)
				  ?: make_still_wait(volume_by_id(store, record.parent), err);

	for (size_t i = 0; i < graft.count && rc == 0; i++)
		rc = make_still_wait(graft.branches[i].volume, err);
	if (rc == 0)
		rc = change_all_wait(&graft, &record, err);
	free_plan(&graft);
	streams_wake();
	return rc;
}

int lvol_set_parent_wait(struct lvol *volume, struct lvol *parent, struct error *err)
{
	if (parent->store != volume->store)
		return volume_refuse(parent, err, -EINVAL,
				     "is in another store; use bdev_lvol_set_parent_bdev");
	if (volume_parent(volume) == parent)
		return error_set(err, -EEXIST, "File exists: %s is the parent of %s/%s already",
				 parent->state.name, volume->store->super.name, volume->state.name);
	return graft_wait(volume, (struct graft_record){.parent = parent->state.head.id}, err);
}

int lvol_set_image_wait(struct lvol *volume, struct bdev *image, struct error *err)
{
	struct bdev_open_options options = {.access = BDEV_ACCESS_CLAIM_READ,
					    .user = "a new clone"};
	struct graft_record record = {.image_size = bdev_shape(image).size};
	struct bdev_desc *desc;

	if (!volume->state.parent && volume->state.image_clusters &&
	    uuid_compare(volume->state.image_uuid, image->uuid) == 0)
		return error_set(err, -EEXIST, "File exists: %s is the parent of %s/%s already",
				 image->name, volume->store->super.name, volume->state.name);
	uuid_copy(record.image_uuid, image->uuid);

	int rc = disk_check_image(volume->store, image, record.image_size, err)
			 ?: bdev_open_wait(image, &options, &desc, err);

	if (rc < 0)
		return rc;
	rc = graft_wait(volume, record, err);
	bdev_close_wait(desc);
	return rc;
}
