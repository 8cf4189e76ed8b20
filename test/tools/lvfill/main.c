/*
 * lvfill PATH GIB VOLUMES [mixed]: makes a sparse file with a full volume store, in seconds.
 *
 * The store is "lvs", and its thin volumes "v0", "v1" and so on map 99% of it between them. Only
 * the maps are written, so they read as zeros. With "mixed", each cluster has only its first
 * granule, and so a table: the largest maps that there can be without snapshots.
 */
#include "lib/lvstore/internal.h"

#include <fcntl.h>
#include <penstock/app.h>
#include <penstock/rpc_runtime.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FULL_PERCENT 99

struct order {
	const char *path;
	uint64_t size, volume_count;
	bool is_mixed;
};

static int fill_wait(struct lvstore *store, const struct order *order, unsigned number,
		     struct error *err)
{
	uint64_t count =
		lvstore_info(store).total_clusters * FULL_PERCENT / 100 / order->volume_count;
	AUTO_FREE char *name = string_printf("v%u", number);
	struct lvol *volume;
	int rc = lvol_create_wait(store, name, count * store->cluster_size, true, &volume, err);

	if (rc < 0)
		return rc;
	mapper_hold_wait(store);
	for (uint32_t cluster = 0; cluster < count; cluster++)
		map_set(volume, cluster, order->is_mixed ? 1 : store->all_granules,
			space_take(store));
	mapper_release_wait(store);
	return 0;
}

static int make_wait(void *arg, struct error *err)
{
	const struct order *order = arg;
	struct lvstore_options options = {.name = "lvs",
					  .cluster_size = LVSTORE_DEFAULT_CLUSTER_SIZE};
	json_auto_t *params = json_pack("{ss so si}", "name", "base", "filename",
					rpc_json_text(order->path), "block_size", 4096);
	json_auto_t *name = NULL;
	struct lvstore *store;
	int rc = rpc_call_wait("bdev_aio_create", params, &name, err)
			 ?: lvstore_create_wait(bdev_find("base"), &options, &store, err);

	if (rc)
		return rc;
	chores_stop_wait(store); /* so that no cluster is being cleared */
	for (unsigned i = 0; i < order->volume_count && rc == 0; i++)
		rc = fill_wait(store, order, i, err);
	lvstore_close_wait(store);
	lvstore_unlock(store);
	return rc;
}

int main(int argc, char **argv)
{
	struct order order = {.is_mixed = argc == 5 && strcmp(argv[4], "mixed") == 0};
	struct app_options options = {
		.name = "lvfill", .no_huge = true, .main_wait = make_wait, .arg = &order};
	struct error err;

	if (argc != 4 + order.is_mixed || !(order.size = strtoull(argv[2], NULL, 10) * GiB) ||
	    !(order.volume_count = strtoull(argv[3], NULL, 10))) {
		fputs("usage: lvfill PATH GIB VOLUMES [mixed]\n", stderr);
		return EXIT_FAILURE;
	}
	order.path = argv[1];

	int fd = open(order.path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	int rc = fd < 0 || ftruncate(fd, order.size) < 0
			 ? error_set(&err, -errno, "cannot make %s: %m", order.path)
			 : 0;

	close_fd(&fd);
	log_set_level(LOG_LEVEL_ERROR);
	if (rc == 0 && app_run(&options, &err) == 0)
		return EXIT_SUCCESS;
	log_error("%s", err.message);
	return EXIT_FAILURE;
}
