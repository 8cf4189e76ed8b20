/*
 * The methods on volumes. As SPDK does, they answer -ENODEV where what they name is missing, and
 * "invalid parameters" where the operation itself fails.
 */
#include "lvol.h"

#include <penstock/job.h>

#define DEFAULT_RANGES 1024
#define MAX_RANGES 65536
#define BUSY_POLL_US 10000

#define SIZE_HELP "In MiB; rounded up to whole clusters"
#define SIZE_RANGE RPC_RANGE(0, INT64_MAX / MiB)

struct lvol *volume_get(const char *name, struct error *err)
{
	struct lvol *volume = lvol_find(name);

	if (!volume)
		error_set(err, -ENODEV,
			  "No such device: there is no volume '%s'; give its UUID, or store/volume",
			  name);
	return volume;
}

struct lvol *volume_get_locked_wait(const char *name, struct lvstore **store, struct error *err)
{
	for (struct lvol *volume; (volume = volume_get(name, err));) {
		*store = lvol_store(volume);
		if (lvstore_lock_wait(*store, err) < 0)
			return NULL;
		volume = lvol_find(name);
		if (volume && lvol_store(volume) == *store)
			return volume;
		lvstore_unlock(*store);
	}
	return NULL;
}

struct lvol *volume_get_idle_wait(const char *name, struct job *job, struct lvstore **store,
				  struct error *err)
{
	struct lvol *volume;

	while ((volume = volume_get_locked_wait(name, store, err)) && lvol_is_busy(volume)) {
		lvstore_unlock(*store);
		if (job && job_check(job, err))
			return NULL;
		if (job) /* where it can rest for a take-over, as the other job does */
			job_sleep_wait(job, BUSY_POLL_US);
		else
			jobs_change_wait();
	}
	return volume;
}

int volume_reply(struct lvstore *store, int rc, const struct lvol *created, json_t **result)
{
	if (rc == 0 && created)
		*result = rpc_json_uuid(lvol_uuid(created));
	lvstore_unlock(store);
	return rc < 0 ? RPC_INVALID_PARAMS : 0;
}

/* New volumes. */

struct create_args {
	const char *lvol_name, *uuid, *lvs_name;
	uint64_t size_in_mib;
	bool thin_provision;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct lvol *created = NULL;
	struct lvstore *store;
	int rc = store_get_locked_wait(args->uuid, args->lvs_name, &store, err);

	if (rc < 0)
		return rc;
	rc = lvol_create_wait(store, args->lvol_name, args->size_in_mib * MiB, args->thin_provision,
			      &created, err);

	int code = volume_reply(store, rc, created, result);

	return rc == -EEXIST || rc == -EINVAL ? rc : code;
}

RPC_METHOD(bdev_lvol_create, create_wait, struct create_args, RPC_RUNTIME,
	   "Creates a volume, which reads as zeros, and returns its UUID.",
	   RPC_REQUIRED(lvol_name, "The volume's name"),
	   RPC_REQUIRED(size_in_mib, SIZE_HELP, SIZE_RANGE),
	   RPC_OPTIONAL(thin_provision, "Take space only as it is written"), STORE_PARAMS,
	   RPC_IGNORED(clear_method));

struct snapshot_args {
	const char *lvol_name, *snapshot_name;
};

static int snapshot_wait(const void *data, json_t **result, struct error *err)
{
	const struct snapshot_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_idle_wait(args->lvol_name, NULL, &store, err),
		    *created = NULL;

	if (!volume)
		return -ENODEV;

	int rc = lvol_snapshot_wait(volume, args->snapshot_name, &created, err);

	return volume_reply(store, rc, created, result);
}

RPC_METHOD(bdev_lvol_snapshot, snapshot_wait, struct snapshot_args, RPC_RUNTIME,
	   "Takes a read-only snapshot of a volume, which may be in use, and returns its UUID.",
	   RPC_REQUIRED(lvol_name, VOLUME_HELP),
	   RPC_REQUIRED(snapshot_name, "The snapshot's name"));

struct clone_args {
	const char *snapshot_name, *bdev, *lvs_name, *clone_name;
};

static int clone_wait(const void *data, json_t **result, struct error *err)
{
	const struct clone_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_locked_wait(args->snapshot_name, &store, err),
		    *created = NULL;

	if (!volume)
		return -ENODEV;

	int rc = lvol_clone_wait(volume, args->clone_name, &created, err);

	return volume_reply(store, rc, created, result);
}

RPC_METHOD(bdev_lvol_clone, clone_wait, struct clone_args, RPC_RUNTIME,
	   "Creates a thin volume with a snapshot's contents, and returns its UUID.",
	   RPC_REQUIRED(snapshot_name, "A snapshot or a read-only volume"),
	   RPC_REQUIRED(clone_name, "The clone's name"));

static int clone_bdev_wait(const void *data, json_t **result, struct error *err)
{
	const struct clone_args *args = data;
	struct lvol *created = NULL;
	struct lvstore *store;
	int rc = store_get_locked_wait(NULL, args->lvs_name, &store, err);

	if (rc < 0)
		return rc;

	struct bdev *image = bdev_get(args->bdev, err);

	if (!image) {
		lvstore_unlock(store);
		return -ENODEV;
	}
	rc = lvol_clone_image_wait(store, image, args->clone_name, &created, err);
	return volume_reply(store, rc, created, result);
}

RPC_METHOD(
	bdev_lvol_clone_bdev, clone_bdev_wait, struct clone_args, RPC_RUNTIME,
	"Creates a thin volume with the contents of a bdev outside the store, and returns its UUID.",
	RPC_REQUIRED(
		bdev,
		"The external snapshot, which must keep its UUID and its contents from now on"),
	RPC_REQUIRED(lvs_name, "The store's name"), RPC_REQUIRED(clone_name, "The clone's name"));

/* Changes. */

struct volume_args {
	const char *name;
	uint64_t size_in_mib;
};

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	const struct volume_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_locked_wait(args->name, &store, err);

	return volume ? volume_reply(store, lvol_delete_wait(volume, err), NULL, result) : -ENODEV;
}

RPC_METHOD(bdev_lvol_delete, delete_wait, struct volume_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES,
	   "Deletes a volume, or a snapshot whatever its clones.", RPC_REQUIRED(name, VOLUME_HELP));

static int set_read_only_wait(const void *data, json_t **result, struct error *err)
{
	const struct volume_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_idle_wait(args->name, NULL, &store, err);

	return volume ? volume_reply(store, lvol_set_read_only_wait(volume, err), NULL, result)
		      : -ENODEV;
}

RPC_METHOD(bdev_lvol_set_read_only, set_read_only_wait, struct volume_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES, "Makes a volume read-only for good.",
	   RPC_REQUIRED(name, VOLUME_HELP));

static int resize_wait(const void *data, json_t **result, struct error *err)
{
	const struct volume_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_idle_wait(args->name, NULL, &store, err);

	if (!volume)
		return -ENODEV;
	return volume_reply(store, lvol_resize_wait(volume, args->size_in_mib * MiB, err), NULL,
			    result);
}

RPC_METHOD(bdev_lvol_resize, resize_wait, struct volume_args, RPC_RUNTIME | RPC_GUARDED,
	   "Resizes a volume. One that is open can only grow.", RPC_REQUIRED(name, VOLUME_HELP),
	   RPC_REQUIRED(size_in_mib, SIZE_HELP, SIZE_RANGE));

struct rename_args {
	const char *old_name, *new_name;
};

static int rename_wait(const void *data, json_t **result, struct error *err)
{
	const struct rename_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_idle_wait(args->old_name, NULL, &store, err);

	if (!volume)
		return -ENODEV;
	return volume_reply(store, lvol_rename_wait(volume, args->new_name, err), NULL, result);
}

RPC_METHOD(bdev_lvol_rename, rename_wait, struct rename_args, RPC_RUNTIME | RPC_CHANGES,
	   "Renames a volume.", RPC_REQUIRED(old_name, VOLUME_HELP),
	   RPC_REQUIRED(new_name, "Its new name, without the store's"));

static int revert_wait(const void *data, json_t **result, struct error *err)
{
	const struct snapshot_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_idle_wait(args->lvol_name, NULL, &store, err);

	if (!volume)
		return -ENODEV;

	struct lvol *snapshot = volume_get(args->snapshot_name, err);

	if (!snapshot) {
		lvstore_unlock(store);
		return -ENODEV;
	}
	return volume_reply(store, lvol_revert_wait(volume, snapshot, err), NULL, result);
}

RPC_METHOD(
	bdev_lvol_revert, revert_wait, struct snapshot_args,
	RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES,
	"Replaces the contents of a volume that no guest is using with a snapshot's. It keeps its UUID.",
	RPC_REQUIRED(lvol_name, VOLUME_HELP),
	RPC_REQUIRED(snapshot_name, "The snapshot's UUID, or store/snapshot"));

/* Questions. */

static json_t *describe(const struct lvol *volume, const struct lvol_usage *usage)
{
	const struct lvstore *store = lvol_store(volume);
	struct lvol_info info = lvol_info(volume);

	return json_pack(
		"{s:s++, s:o, s:s, s:b, s:b, s:b, s:b, s:b, s:o, s:o, s:o, s:o*, s:o*, s:{s:s, s:o}}",
		"alias", lvstore_name(store), "/", lvol_name(volume), "uuid",
		rpc_json_uuid(lvol_uuid(volume)), "name", lvol_name(volume), "is_thin_provisioned",
		info.thin, "is_snapshot", info.is_snapshot, "is_clone", info.parent != NULL,
		"is_esnap_clone", info.image_uuid && !info.parent, "is_degraded",
		!lvol_bdev(volume), "num_allocated_clusters",
		rpc_json_u64(usage->allocated_clusters), "num_own_clusters",
		rpc_json_u64(usage->own_clusters), "num_shared_clusters",
		rpc_json_u64(usage->shared_clusters), "external_snapshot_name",
		info.image_uuid ? rpc_json_uuid(info.image_uuid) : NULL, "stream_job_id",
		lvol_stream_job(volume) ? rpc_json_u64(lvol_stream_job(volume)) : NULL, "lvs",
		"name", lvstore_name(store), "uuid", rpc_json_uuid(lvstore_uuid(store)));
}

struct list_args {
	const char *lvs_uuid, *lvs_name;
};

/* Volumes may come and go while one is being counted, so they are noted by UUID first. */
static int list_wait(const void *data, json_t **result, struct error *err)
{
	const struct list_args *args = data;
	struct lvstore *only = NULL;
	json_auto_t *uuids = json_array();
	struct lvol_usage usage;
	struct lvol *volume;
	int rc = args->lvs_uuid || args->lvs_name
			 ? store_get(args->lvs_uuid, args->lvs_name, &only, err)
			 : 0;

	if (rc < 0)
		return rc;
	for (const struct lvstore *store = NULL; (store = lvstore_next(store));)
		for (size_t i = 0;
		     (!only || store == only) && (volume = lvstore_volume_at(store, i)); i++)
			json_array_append_new(uuids, rpc_json_uuid(lvol_uuid(volume)));
	*result = json_array();
	for (size_t i = 0; i < json_array_size(uuids); i++) {
		volume = lvol_find(json_string_value(json_array_get(uuids, i)));
		if (volume && lvol_usage_wait(volume, &usage) == 0)
			json_array_append_new(*result, describe(volume, &usage));
	}
	return 0;
}

RPC_METHOD(bdev_lvol_get_lvols, list_wait, struct list_args, RPC_RUNTIME | RPC_LISTS,
	   "Lists volumes and their usage, also those whose external snapshot is missing.",
	   RPC_OPTIONAL(lvs_uuid, "Only those of the store with this UUID"),
	   RPC_OPTIONAL(lvs_name, "Or of the store with this name"));

struct changes_args {
	const char *name, *since;
	uint64_t offset;
	uint32_t max_ranges;
};

static int get_snapshot(const char *name, struct lvol **snapshot, struct error *err)
{
	if (!(*snapshot = volume_get(name, err)))
		return -ENODEV;
	if (!lvol_is_read_only(*snapshot))
		return error_set(err, RPC_INVALID_PARAMS,
				 "volume %s can be written; take a snapshot and name that", name);
	return 0;
}

static int changes_wait(const void *data, json_t **result, struct error *err)
{
	const struct changes_args *args = data;
	struct lvol *from = NULL, *to;
	struct lvol_range range = {args->offset, 0};
	int rc = get_snapshot(args->name, &to, err);

	if (rc < 0 || (args->since && (rc = get_snapshot(args->since, &from, err)) < 0))
		return rc;
	if (from && lvol_store(from) != lvol_store(to))
		return error_set(err, RPC_INVALID_PARAMS, "%s and %s are in different stores",
				 args->since, args->name);

	json_auto_t *ranges = json_array();

	while ((rc = lvol_next_change_wait(from, to, range.offset + range.length, &range)) == 0 &&
	       range.length && json_array_size(ranges) < args->max_ranges)
		json_array_append_new(ranges,
				      json_pack("{s:o, s:o}", "offset", rpc_json_u64(range.offset),
						"length", rpc_json_u64(range.length)));
	if (rc < 0)
		return error_set(
			err, rc,
			"No such device: %s, or the snapshot that it is compared with, has gone",
			args->name);
	*result = json_pack("{s:O, s:o*}", "ranges", ranges, "next_offset",
			    range.length ? rpc_json_u64(range.offset) : NULL);
	return 0;
}

RPC_METHOD(
	bdev_lvol_get_changed_ranges, changes_wait, struct changes_args, RPC_RUNTIME,
	"Lists the byte ranges in which a snapshot may differ from another. Where more follow, `next_offset` says where.",
	RPC_REQUIRED(name, "The later snapshot"),
	RPC_OPTIONAL(since, "The earlier one; by default, a volume of zeros"),
	RPC_OPTIONAL(offset, "Where to begin, in bytes"),
	RPC_OPTIONAL(max_ranges, "The most that one reply holds", RPC_DEFAULT(DEFAULT_RANGES),
		     RPC_RANGE(1, MAX_RANGES)));
