/* Finding stores, and the methods on a store as a whole. Stores are on disk, so none is saved. */
#include "lvol.h"

#include <inttypes.h>
#include <penstock/bdev_module.h>
#include <penstock/log.h>
#include <penstock/take_over.h>
#include <string.h>

#define MAX_SPACE_TIMEOUT_S 86400

static void report_opening(const struct lvstore *store)
{
	struct lvstore_info info = lvstore_info(store);

	log_notice("volume store %s is open on bdev %s%s", lvstore_name(store), info.base->name,
		   info.read_only ? ", read-only" : "");
	if (info.dropped_blocks && !info.damage_count)
		log_notice(
			"volume store %s: the base may have lost its cache, so writes that had not been flushed are dropped",
			lvstore_name(store));
}

/* A successor has the stores that its predecessor has open, and looks for no others. */
static void examine_wait(struct bdev *bdev)
{
	if (take_over_is_arriving())
		return;

	struct lvstore *store;
	struct error err;
	int rc = lvstore_open_wait(bdev, LVSTORE_SERVE, &store, &err);

	if (rc == 0) {
		report_opening(store);
		lvstore_unlock(store);
	} else if (rc == -ENOENT) {
		/* A new bdev's counters start with its users' requests, not with our look. */
		if (bdev_auto_examine)
			bdev_stats_wait(bdev, NULL, BDEV_STATS_RESET_ALL);
	} else {
		log_write(rc == -EXDEV ? LOG_LEVEL_NOTICE : LOG_LEVEL_ERROR,
			  "no volume store is opened on bdev %s: %s", bdev->name, err.message);
	}
}

static struct bdev_module module = {.examine_wait = examine_wait};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}

int store_get(const char *uuid, const char *name, struct lvstore **store, struct error *err)
{
	uuid_t wanted;

	*store = NULL;
	if (!uuid == !name)
		return error_set(err, -EINVAL, "give either the store's UUID or its name");
	if (uuid && uuid_parse(uuid, wanted) != 0)
		return error_set(err, -EINVAL, "'%s' is not a UUID", uuid);
	while ((*store = lvstore_next(*store)))
		if (uuid ? uuid_compare(wanted, lvstore_uuid(*store)) == 0
			 : strcmp(name, lvstore_name(*store)) == 0)
			return 0;
	return error_set(err, -ENODEV, "No such device: there is no volume store '%s'",
			 uuid ?: name);
}

int store_get_locked_wait(const char *uuid, const char *name, struct lvstore **store,
			  struct error *err)
{
	return store_get(uuid, name, store, err) ?: lvstore_lock_wait(*store, err);
}

/* The operator has asked for this store, so a start opens it, whoever had its base before. */
static int adopt(struct lvstore *store, const char *base_name, json_t **result)
{
	struct bdev *base = bdev_find(base_name);

	if (base)
		bdev_skip_examine(base, false);
	*result = rpc_json_uuid(lvstore_uuid(store));
	lvstore_unlock(store);
	return 0;
}

struct create_args {
	const char *bdev_name, *lvs_name;
	uint32_t cluster_sz;
	enum lvstore_clear clear_method;
	bool force;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct lvstore_options options = {args->lvs_name,
					  args->cluster_sz ?: LVSTORE_DEFAULT_CLUSTER_SIZE,
					  args->clear_method, args->force};
	struct bdev *base = bdev_get(args->bdev_name, err);
	struct lvstore *store;
	int rc = base ? lvstore_create_wait(base, &options, &store, err) : -ENODEV;

	return rc < 0 ? rc : adopt(store, args->bdev_name, result);
}

RPC_METHOD(
	bdev_lvol_create_lvstore, create_wait, struct create_args,
	RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES,
	"Creates a volume store on a bdev, and returns its UUID.",
	RPC_REQUIRED(bdev_name, "The base bdev"), RPC_REQUIRED(lvs_name, "The store's name"),
	RPC_OPTIONAL(cluster_sz, "The unit of allocation in bytes: a power of two, 4 KiB to 1 GiB",
		     RPC_DEFAULT(LVSTORE_DEFAULT_CLUSTER_SIZE)),
	RPC_OPTIONAL(clear_method,
		     "What is done on the base to space that comes free; unmap by default",
		     RPC_CHOICES("unmap", "none", "write_zeroes")),
	RPC_OPTIONAL(
		force,
		"Overwrite a store that is there, ours or SPDK's, or what [--protect](protect.md) would keep"),
	RPC_IGNORED(num_md_pages_per_cluster_ratio), RPC_IGNORED(md_page_size));

struct take_args {
	const char *bdev_name;
};

static int take_wait(const void *data, json_t **result, struct error *err)
{
	const struct take_args *args = data;
	struct bdev *base = bdev_get(args->bdev_name, err);
	struct lvstore *store;

	if (!base)
		return -ENODEV;
	if (lvstore_open_wait(base, LVSTORE_TAKE, &store, err) < 0)
		return error_prefix(err, "cannot take the volume store on bdev %s",
				    args->bdev_name);
	report_opening(store);
	return adopt(store, args->bdev_name, result);
}

RPC_METHOD(
	bdev_lvol_take_lvstore, take_wait, struct take_args, RPC_RUNTIME | RPC_CHANGES,
	"Opens a volume store that another daemon had, and returns its UUID. That daemon has stopped, or its host has died; one that is seen to be running keeps its store.",
	RPC_REQUIRED(bdev_name, "The base bdev"));

static int with_store_wait(const struct store_args *args,
			   int (*run_wait)(struct lvstore *store, struct error *err),
			   struct error *err)
{
	struct lvstore *store;
	int rc = store_get_locked_wait(args->uuid, args->lvs_name, &store, err);

	if (rc < 0)
		return rc;
	rc = run_wait(store, err);
	lvstore_unlock(store);
	return rc;
}

static int destroy_wait(struct lvstore *store, struct error *err)
{
	json_auto_t *uuids = json_array();
	const struct lvol *volume;

	for (size_t i = 0; (volume = lvstore_volume_at(store, i)); i++)
		json_array_append_new(uuids, rpc_json_uuid(lvol_uuid(volume)));

	int rc = lvstore_destroy_wait(store, err);

	for (size_t i = 0; !rc && i < json_array_size(uuids); i++)
		bdev_settings_forget(json_string_value(json_array_get(uuids, i)), 0);
	return rc;
}

static int delete_wait(const void *args, json_t **result, struct error *err)
{
	(void)result;
	return with_store_wait(args, destroy_wait, err);
}

RPC_METHOD(bdev_lvol_delete_lvstore, delete_wait, struct store_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES,
	   "Destroys a volume store, with all of its volumes and their data.", STORE_PARAMS);

struct grow_args {
	const char *uuid, *lvs_name;
	bool must_grow;
};

/* A failure to look is left in `unseen`, since the base may have grown before. */
static int rescan_wait(const struct grow_args *args, struct error *unseen, struct error *err)
{
	struct lvstore *store;
	int rc = store_get_locked_wait(args->uuid, args->lvs_name, &store, err);

	if (rc < 0)
		return rc;

	const struct bdev *base = lvstore_info(store).base;

	lvstore_unlock(store);
	bdev_rescan_wait(base, unseen);
	return 0;
}

/* Sets `idle`, and returns 0, where there was nothing to gain. */
static int fill_base_wait(struct lvstore *store, const char *advice, struct error *idle,
			  struct error *err)
{
	struct lvstore_info before = lvstore_info(store);
	int rc = lvstore_grow_wait(store, err);
	struct lvstore_info after = lvstore_info(store);

	if (rc == 0 && after.total_clusters == before.total_clusters)
		error_set(idle, -ENOSPC,
			  "volume store %s has not grown, since it fills the %" PRIu64
			  " MiB of bdev %s already: %s",
			  lvstore_name(store), after.base->size / MiB, after.base->name, advice);
	else if (rc == 0)
		log_notice("volume store %s has grown from %" PRIu64 " to %" PRIu64 " clusters",
			   lvstore_name(store), before.total_clusters, after.total_clusters);
	return rc;
}

static int grow_wait(const void *data, json_t **result, struct error *err)
{
	const struct grow_args *args = data;
	struct error idle = {0},
		     unseen = {.message = "enlarge that, or the device under it, first"};
	struct lvstore *store;
	int rc = rescan_wait(args, &unseen, err)
			 ?: store_get_locked_wait(args->uuid, args->lvs_name, &store, err);

	(void)result;
	if (rc < 0)
		return rc;
	rc = fill_base_wait(store, unseen.message, &idle, err);
	lvstore_unlock(store);
	if (idle.code && args->must_grow)
		return error_set(err, idle.code, "%s", idle.message);
	if (idle.code)
		log_warning("%s", idle.message);
	return rc;
}

RPC_METHOD(bdev_lvol_grow_lvstore, grow_wait, struct grow_args, RPC_RUNTIME,
	   "Looks at the size of a volume store's base again, and grows the store to that.",
	   STORE_PARAMS,
	   RPC_OPTIONAL(must_grow,
			"Fail where there is nothing to gain, and do not only log that"));

static int revive_wait(const void *args, json_t **result, struct error *err)
{
	(void)result;
	return with_store_wait(args, lvstore_revive_wait, err);
}

RPC_METHOD(
	bdev_lvol_revive_lvstore, revive_wait, struct store_args, RPC_RUNTIME,
	"Makes a volume store that could not write its metadata writable again, under its guests.",
	STORE_PARAMS);

struct timeout_args {
	const char *uuid, *lvs_name;
	int32_t timeout_sec;
};

static int set_timeout_wait(const void *data, json_t **result, struct error *err)
{
	const struct timeout_args *args = data;
	struct lvstore *store;
	int rc = store_get_locked_wait(args->uuid, args->lvs_name, &store, err);

	(void)result;
	if (rc < 0)
		return rc;
	rc = lvstore_set_space_timeout_wait(store, args->timeout_sec, err);
	lvstore_unlock(store);
	return rc;
}

RPC_METHOD(
	bdev_lvol_set_space_timeout, set_timeout_wait, struct timeout_args, RPC_RUNTIME,
	"Sets for how long a guest's write waits when a store has no space. The store keeps this.",
	RPC_REQUIRED(timeout_sec, "0 fails it at once; -1 gives 60 with --protect, and 0 without",
		     RPC_RANGE(-1, MAX_SPACE_TIMEOUT_S)),
	STORE_PARAMS);

struct rename_args {
	const char *old_name, *new_name;
};

static int rename_wait(const void *data, json_t **result, struct error *err)
{
	const struct rename_args *args = data;
	struct lvstore *store;

	(void)result;
	if (store_get_locked_wait(NULL, args->old_name, &store, err) < 0)
		return -ENOENT;

	int rc = lvstore_rename_wait(store, args->new_name, err);

	lvstore_unlock(store);
	return rc < 0 ? RPC_INVALID_PARAMS : 0;
}

RPC_METHOD(bdev_lvol_rename_lvstore, rename_wait, struct rename_args, RPC_RUNTIME | RPC_CHANGES,
	   "Renames a volume store, and with it the aliases of its volumes.",
	   RPC_REQUIRED(old_name, "The store's name"), RPC_REQUIRED(new_name, "Its new name"));

static json_t *describe(const struct lvstore *store)
{
	static const char *const space_states[] = {"ok", "full", "waiting", "timed_out"};
	struct lvstore_info info = lvstore_info(store);

	return json_pack(
		"{s:o, s:s, s:s, s:o, s:o, s:i, s:i, s:o, s:o, s:b, s:b, s:i, s:s, s:i, s:o}",
		"uuid", rpc_json_uuid(lvstore_uuid(store)), "name", lvstore_name(store),
		"base_bdev", info.base->name, "total_data_clusters",
		rpc_json_u64(info.total_clusters), "free_clusters",
		rpc_json_u64(info.free_clusters), "block_size", info.block_size, "cluster_size",
		info.cluster_size, "max_growable_size", rpc_json_u64(info.max_size),
		"clusters_to_clear", rpc_json_u64(info.clusters_to_clear), "read_only",
		info.read_only, "damaged", info.damage_count != 0, "fill_warning",
		info.fill_warning, "space_state", space_states[info.space],
		"space_wait_timeout_sec", info.space_timeout_s, "space_wait_us",
		rpc_json_u64(info.space_wait_us));
}

static int list(const void *data, json_t **result, struct error *err)
{
	const struct store_args *args = data;
	struct lvstore *only = NULL;
	int rc = args->uuid || args->lvs_name ? store_get(args->uuid, args->lvs_name, &only, err)
					      : 0;

	if (rc < 0)
		return rc;
	*result = json_array();
	for (const struct lvstore *store = NULL; (store = lvstore_next(store));)
		if (!only || store == only)
			json_array_append_new(*result, describe(store));
	return 0;
}

RPC_METHOD(bdev_lvol_get_lvstores, list, struct store_args, RPC_RUNTIME,
	   "Lists the volume stores, or one of them.", STORE_PARAMS);
