/* SPDK's list of the ways to each NVMe bdev. A drive's have one each. */
#include "drive.h"
#include "remote_rpc.h"

#include <penstock/bdev_rpc.h>

static json_t *describe_paths(const struct bdev *only)
{
	json_t *paths = json_array();
	const struct drive *drive;
	const struct disk *disk;

	list_for_each(drive, &drives, link) {
		bool works = drive->state == DRIVE_ENABLED;

		if (!drive->attached || drive->ref.going)
			continue;
		list_for_each(disk, &drive->disks, link)
			if (!disk->bdev.ref.going && (!only || only == &disk->bdev))
				json_array_append_new(
					paths,
					json_pack("{ss si sb sb sb so}", "bdev_name",
						  disk->bdev.name, "cntlid",
						  drive->info->identify.cntlid, "current", works,
						  "connected", works, "accessible", works,
						  "transport", drive_json_trid(drive)));
	}
	remotes_describe_paths(only, paths);
	return paths;
}

static int get_paths(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct bdev_name_args *)data)->name;
	const struct bdev *only = name ? bdev_get(name, err) : NULL;

	if (name && !only)
		return err->code;

	json_auto_t *paths = describe_paths(only);
	json_t *groups = json_array();

	for (unsigned i = 0; json_array_size(paths) && i < reactor_count(); i++)
		json_array_append_new(
			groups,
			json_pack("{so sO}", "thread", rpc_json_thread_name(i), "io_paths", paths));
	*result = json_pack("{so}", "poll_groups", groups);
	return 0;
}

RPC_METHOD(
	bdev_nvme_get_io_paths, get_paths, struct bdev_name_args, RPC_RUNTIME,
	"Lists, for each reactor, the paths to each NVMe bdev, and which of them work and are in use.",
	RPC_OPTIONAL(name, "Only this bdev"));
