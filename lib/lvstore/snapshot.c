/*
 * Taking snapshots. Those of several volumes are recorded in one block of the journal while all of
 * the volumes are paused, so they show one instant, and a crash leaves all of them or none.
 */
#include "operations.h"

#include <string.h>

_Static_assert(LVOL_MAX_SNAPSHOTS * sizeof(struct snapshot_record) <=
		       sizeof(((struct meta_block *)0)->records),
	       "a group is one block");

static int check_order(const struct lvol_snapshot *orders, size_t index, struct error *err)
{
	const struct lvol *volume = orders[index].volume;

	assert(volume->store == orders->volume->store && !volume->busy);
	if (volume->state.flags & VOLUME_SNAPSHOT)
		return volume_refuse(volume, err, -EINVAL,
				     "is a snapshot already; clone it instead");
	for (size_t i = 0; i < index; i++) {
		if (orders[i].volume == volume)
			return volume_refuse(volume, err, -EINVAL, "is named twice; name it once");
		if (strcmp(orders[i].name, orders[index].name) == 0)
			return error_set(
				err, -EINVAL,
				"two of the snapshots are named %s; give each its own name",
				orders[i].name);
	}
	return 0;
}

static unsigned move_sides(const struct lvol *volume)
{
	return lvol_bdev(volume) ? bdev_move_sides(lvol_bdev(volume)) : 0;
}

static int check_moves(struct lvol *const *volumes, size_t count, struct error *err)
{
	unsigned sides = 0;

	for (size_t i = 0; i < count; i++) {
		unsigned own = move_sides(volumes[i]);

		if (sides && own && (sides | own) == (BDEV_MOVE_SOURCE | BDEV_MOVE_DESTINATION))
			return volume_refuse(
				volumes[i], err, -EBUSY,
				"and another of the group are a move's source and destination; leave the destination out");
		sides |= own;
	}
	return 0;
}

/* A snapshot makes its volume thin. */
static struct cost cost_of(const struct group *group)
{
	struct cost cost = {0};

	for (size_t i = 0; i < group->count; i++) {
		const struct lvol *volume = group->members[i].volume;

		cost.records += 1 + root_records_for(volume->state.cluster_count);
		cost.promise -= load_once(volume->promised_count);
	}
	return cost;
}

int lvol_snapshots_wait(struct lvol_snapshot *orders, size_t count, struct error *err)
{
	assert(count && count <= LVOL_MAX_SNAPSHOTS);

	struct lvstore *store = orders->volume->store;
	struct lvol *volumes[LVOL_MAX_SNAPSHOTS];
	uint32_t first_id = store->last_id + 1;
	struct meta_block block;
	int rc;

	block_begin(&block);
	for (size_t i = 0; i < count; i++) {
		struct snapshot_record record = {
			.head = {.type = RECORD_SNAPSHOT, .id = first_id + i},
			.of = orders[i].volume->state.head.id};

		if ((rc = check_order(orders, i, err)) < 0 ||
		    (rc = volume_set_name(store, record.name, orders[i].name, err)) < 0)
			return rc;
		uuid_generate_random(record.uuid);
		block_add(&block, &record.head);
		volumes[i] = orders[i].volume;
	}
	if ((rc = store_check_volume_count(store, count, err)) < 0 ||
	    (rc = check_moves(volumes, count, err)) < 0 ||
	    (rc = store_check_writable(store, err)) < 0)
		return rc;

	struct group group = group_lock_wait(volumes, count);

	group_pause_wait(&group);
	rc = operation_commit_wait(store, &block, cost_of(&group), err);
	group_resume_wait(&group);
	group_unlock(&group);
	for (size_t i = 0; i < count && rc == 0; i++) {
		stream_give_way(orders[i].volume); /* its snapshot comes first now */
		orders[i].created = volume_by_id(store, first_id + i);
		disk_offer_wait(orders[i].created);
	}
	return rc;
}

int lvol_snapshot_wait(struct lvol *volume, const char *name, struct lvol **created,
		       struct error *err)
{
	struct lvol_snapshot order = {.volume = volume, .name = name};
	int rc = lvol_snapshots_wait(&order, 1, err);

	if (rc == 0)
		*created = order.created;
	return rc;
}
