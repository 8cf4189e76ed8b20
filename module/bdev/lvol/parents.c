/* Giving a volume another parent. The errors are SPDK's. */
#include "lvol.h"

struct parent_args {
	const char *lvol_name, *parent_name;
};

static int set_parent_wait(const void *data, json_t **result, struct error *err)
{
	const struct parent_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_idle_wait(args->lvol_name, NULL, &store, err);

	if (!volume)
		return -ENODEV;

	struct lvol *parent = volume_get(args->parent_name, err);

	if (!parent) {
		lvstore_unlock(store);
		return -ENODEV;
	}
	return volume_reply(store, lvol_set_parent_wait(volume, parent, err), NULL, result);
}

RPC_METHOD(
	bdev_lvol_set_parent, set_parent_wait, struct parent_args,
	RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES,
	"Makes a thin volume a clone of a snapshot. It keeps its own clusters, and reads the rest from that snapshot.",
	RPC_REQUIRED(lvol_name, VOLUME_HELP),
	RPC_REQUIRED(parent_name, "A snapshot of the same size, in the same store"));

/* SPDK takes a snapshot of the same store here too. */
static int set_parent_bdev_wait(const void *data, json_t **result, struct error *err)
{
	const struct parent_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_idle_wait(args->lvol_name, NULL, &store, err);

	if (!volume)
		return -ENODEV;

	struct bdev *image = bdev_get(args->parent_name, err);
	struct lvol *relative = lvol_find(args->parent_name);
	int rc = -ENODEV;

	if (relative && lvol_store(relative) == store)
		rc = lvol_set_parent_wait(volume, relative, err);
	else if (image)
		rc = lvol_set_image_wait(volume, image, err);
	return volume_reply(store, rc, NULL, result);
}

RPC_METHOD(
	bdev_lvol_set_parent_bdev, set_parent_bdev_wait, struct parent_args,
	RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES,
	"Makes a thin volume a clone of a bdev outside the store. It keeps its own clusters, and reads the rest from that bdev.",
	RPC_REQUIRED(lvol_name, VOLUME_HELP),
	RPC_REQUIRED(
		parent_name,
		"The external snapshot, which must keep its UUID and its contents from now on"));
