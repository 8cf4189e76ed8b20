/* Remotes and their paths, as the methods list them. */
#include "remote.h"
#include "remote_rpc.h"

static const char *state_name(const struct path *path)
{
	const struct reconnection *reconnection = &path->settings.reconnection;

	if (path->ref.going)
		return "deleting";
	if (path->state == PATH_UP)
		return "enabled";
	if (path->is_lost || (path->failed_attempts && !reconnection->reconnect_delay_sec))
		return "failed";
	return path->host ? "resetting" : "reconnect_is_delayed";
}

static json_t *describe_path(const struct path *path)
{
	const struct remote *remote = path->remote;
	struct path_counters counters = path_counters(path);

	return json_pack("{ss so si s{ss ss ss} si si s{so so so} so*}", "state", state_name(path),
			 "trid", json_trid(&path->settings.address, remote->settings.subnqn),
			 "cntlid", path->info.identify.cntlid, "host", "nqn",
			 remote->settings.hostnqn, "addr", path->settings.source.traddr, "svcid",
			 "", "numa_id", ENV_ANY_NODE, "num_io_queues", remote->info.queue_count,
			 "counters", "commands", rpc_json_u64(counters.commands), "retries",
			 rpc_json_u64(counters.retries), "resets", rpc_json_u64(counters.resets),
			 "error", path->error.code ? rpc_json_text(path->error.message) : NULL);
}

void remotes_describe(const char *name, json_t *controllers)
{
	const struct remote *remote;
	const struct path *path;

	list_for_each(remote, &remotes, link) {
		if (!remote_is_listed(remote) || (name && strcmp(name, remote->settings.name) != 0))
			continue;

		json_t *paths = json_array();

		list_for_each(path, &remote->paths, link)
			if (!path->is_on_trial)
				json_array_append_new(paths, describe_path(path));
		json_array_append_new(
			controllers,
			json_pack("{ss so}", "name", remote->settings.name, "ctrlrs", paths));
	}
}

static void describe_disk_paths(const struct remote_disk *disk, json_t *paths)
{
	const struct remote *remote = disk->remote;
	struct path *chosen[MAX_PATHS];
	unsigned count = disk_choose_paths(disk, chosen);
	const struct path *path;

	if (remote->settings.policy.selector == SELECT_FIRST)
		count = MIN(count, 1);
	list_for_each(path, &remote->paths, link) {
		bool is_current = false;

		if (!path_serves(path, disk))
			continue;
		for (unsigned i = 0; i < count; i++)
			is_current |= chosen[i] == path;

		json_t *transport = json_trid(&path->settings.address, "");

		json_object_del(transport, "subnqn");
		json_array_append_new(paths,
				      json_pack("{ss si sb sb sb so}", "bdev_name",
						disk->disk.bdev.name, "cntlid",
						path->info.identify.cntlid, "current", is_current,
						"connected", path->state == PATH_UP, "accessible",
						ana_is_accessible(path_ana_state(path, disk)),
						"transport", transport));
	}
}

void remotes_describe_paths(const struct bdev *only, json_t *paths)
{
	const struct remote_disk *disk;
	const struct remote *remote;

	list_for_each(remote, &remotes, link)
		list_for_each(disk, &remote->disks, disk.link)
			if (remote_is_listed(remote) && !disk->disk.bdev.ref.going &&
			    (!only || only == &disk->disk.bdev))
				describe_disk_paths(disk, paths);
}
