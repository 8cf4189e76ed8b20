/* A snapshot of several volumes at one instant. */
#include "lvol.h"

#include <penstock/job.h>

struct group_args {
	json_t *snapshots;
};

struct wish {
	const char *lvol_name, *snapshot_name;
};

static int decode(json_t *list, struct wish *wishes, struct error *err)
{
	typedef struct wish rpc_args;
	static const struct rpc_param members[] = {
		RPC_REQUIRED(lvol_name, ""),
		RPC_REQUIRED(snapshot_name, ""),
		{0},
	};
	size_t count = json_array_size(list);

	if (!count || count > LVOL_MAX_SNAPSHOTS)
		return error_set(
			err, RPC_INVALID_PARAMS,
			"'snapshots' must be a list of 1 to %d objects, each with lvol_name and snapshot_name",
			LVOL_MAX_SNAPSHOTS);
	for (size_t i = 0; i < count; i++)
		if (rpc_decode_object("snapshots", members, json_array_get(list, i), &wishes[i],
				      err))
			return err->code;
	return 0;
}

/* -EBUSY where a job is using one of the volumes. */
static int find_volumes(const struct lvstore *store, const struct wish *wishes,
			struct lvol_snapshot *orders, size_t count, struct error *err)
{
	bool any_is_busy = false;

	for (size_t i = 0; i < count; i++) {
		struct lvol *volume = volume_get(wishes[i].lvol_name, err);

		if (!volume)
			return -ENODEV;
		if (lvol_store(volume) != store)
			return error_set(
				err, -EINVAL,
				"%s and %s are in different stores; a group must be in one",
				wishes->lvol_name, wishes[i].lvol_name);
		orders[i] = (struct lvol_snapshot){volume, wishes[i].snapshot_name, NULL};
		any_is_busy |= lvol_is_busy(volume);
	}
	return any_is_busy ? -EBUSY : 0;
}

static int snapshot_group_wait(const void *data, json_t **result, struct error *err)
{
	const struct group_args *args = data;
	size_t count = json_array_size(args->snapshots);
	struct wish wishes[LVOL_MAX_SNAPSHOTS] = {0};
	struct lvol_snapshot orders[LVOL_MAX_SNAPSHOTS] = {0};
	struct lvstore *store;
	int rc = decode(args->snapshots, wishes, err);

	if (rc < 0)
		return rc;
	for (;;) {
		if (!volume_get_locked_wait(wishes->lvol_name, &store, err))
			return -ENODEV;
		if ((rc = find_volumes(store, wishes, orders, count, err)) != -EBUSY)
			break;
		lvstore_unlock(store);
		jobs_change_wait();
	}
	if (rc == 0 && (rc = lvol_snapshots_wait(orders, count, err)) == 0) {
		*result = json_array();
		for (size_t i = 0; i < count; i++)
			json_array_append_new(*result, rpc_json_uuid(lvol_uuid(orders[i].created)));
	}
	lvstore_unlock(store);
	return rc;
}

RPC_METHOD(
	bdev_lvol_snapshot_group, snapshot_group_wait, struct group_args, RPC_RUNTIME,
	"Takes snapshots of several volumes of a store at one instant, all or none, and returns their UUIDs.",
	RPC_REQUIRED(
		snapshots,
		"A list of up to 40 objects, each with the `lvol_name` and `snapshot_name` of bdev_lvol_snapshot"));
