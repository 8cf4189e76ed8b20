/*
 * Remotes at a take-over. The successor makes associations of its own while the predecessor serves.
 * That one's requests have all been answered before the commit, so it leaves no new doubts.
 *
 * Its unflushed writes pass as a count and a record. They are still in the target's cache if the
 * two daemons' associations have overlapped: the old have answered since the new were made, and
 * neither daemon has lost its last one meanwhile.
 */
#include "remote.h"

#include <penstock/rpc.h>

#define KIND "NVMe controller on TCP"

static const struct take_over_field remote_fields[] = {
	TAKE_OVER_FIELD("selector", struct remote, settings.policy.selector),
	TAKE_OVER_FIELD("min_io", struct remote, settings.policy.min_io),
	TAKE_OVER_FIELD("action_on_timeout", struct remote, options.action_on_timeout),
	TAKE_OVER_FIELD("timeout_us", struct remote, options.timeout_us),
	TAKE_OVER_FIELD("timeout_admin_us", struct remote, options.timeout_admin_us),
	TAKE_OVER_FIELD("retry_count", struct remote, options.bdev_retry_count),
	TAKE_OVER_FIELD("keep_alive_ms", struct remote, options.keep_alive_timeout_ms),
	{0},
};

static struct remote *remote_at(struct take_over_part *part)
{
	return container_of(part, struct remote, take_over);
}

static char *key_of(const struct path *path)
{
	const struct path_settings *settings = &path->settings;

	return string_printf("%s %s %s", settings->address.traddr, settings->address.trsvcid,
			     settings->source.traddr);
}

static json_t *state_of(const struct path *path, const json_t *paths)
{
	AUTO_FREE char *key = key_of(path);

	return json_object_get(paths, key);
}

/* In the order of preference. */
static json_t *save_paths(const struct remote *remote, json_t *(*save)(const struct path *path))
{
	json_t *paths = json_object();
	const struct path *path;

	list_for_each(path, &remote->paths, link) {
		AUTO_FREE char *key = key_of(path);

		json_object_set_new(paths, key, save(path));
	}
	return paths;
}

/* The `objects` step. */

static json_t *save_is_up(const struct path *path)
{
	return json_boolean(path->state == PATH_UP);
}

static int save_object(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct remote *remote = remote_at(part);
	const struct remote_disk *disk;

	if (remote->ref.going)
		return error_set(err, -EAGAIN, "it is being detached");
	list_for_each(disk, &remote->disks, disk.link)
		if (!disk_is_connected(disk))
			return error_set(
				err, -EAGAIN,
				"bdev %s has no path, so a successor cannot attach it; wait "
				"for its target, or detach it",
				disk->disk.bdev.name);
	take_over_save_fields(remote_fields, remote, state);
	json_object_set_new(state, "queues", json_integer(remote->info.queue_count));
	json_object_set_new(state, "paths", save_paths(remote, save_is_up));
	return 0;
}

bool remote_is_inherited(const struct remote *remote)
{
	return take_over_inherited(KIND, remote->settings.name);
}

static bool is_awaited(const struct path *path, const json_t *paths)
{
	return !path->attempts && json_is_true(state_of(path, paths));
}

void remote_catch_up_wait(struct remote *remote)
{
	json_t *paths = json_object_get(take_over_inherited(KIND, remote->settings.name), "paths");
	struct path *path;

	for (bool waits = paths; waits;) {
		waits = false;
		list_for_each(path, &remote->paths, link)
			waits |= is_awaited(path, paths);
		if (waits)
			condition_wait(&remote->changed, WAIT_FOREVER);
		else
			remote_update_disks_wait(remote);
	}
}

static int adopt_object_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct remote *remote = remote_at(part);
	struct path *path;
	const char *key;
	json_t *is_up;

	(void)err;
	json_object_foreach(json_object_get(state, "paths"), key, is_up) {
		list_for_each(path, &remote->paths, link) {
			AUTO_FREE char *own = key_of(path);

			if (strcmp(own, key) != 0)
				continue;
			list_remove(&path->link);
			list_append(&remote->paths, &path->link);
			break;
		}
	}
	remote_publish_wait(remote);
	return 0;
}

/* The `connections` step, at which the successor has its associations. */

static int hold_wait(struct take_over_part *part, struct error *err)
{
	struct remote *remote = remote_at(part);
	const struct remote_disk *disk;
	bool has_unflushed = false;

	list_for_each(disk, &remote->disks, disk.link)
		has_unflushed |= disk_unflushed_writes(&disk->disk) > 0;
	if (!has_unflushed || remote->ref.going)
		return 0;
	ref_hold(&remote->ref);

	bool have_answered = remote_ping_wait(remote);

	ref_release(&remote->ref);
	return have_answered ? 0 : error_set(err, -EAGAIN, "a path has just gone down");
}

/* The `requests` step. */

static int check_settled(const struct remote_disk *disk, struct error *err)
{
	if (disk->is_unsure || disk->has_been_cut_off ||
	    load_once(disk->failed_flushes) != disk->told_flushes)
		return error_set(err, -EAGAIN, "bdev %s has just lost its paths or failed a flush",
				 disk->disk.bdev.name);
	return 0;
}

static int save_disks(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct remote_disk *disk;

	list_for_each(disk, &remote_at(part)->disks, disk.link) {
		if (check_settled(disk, err))
			return err->code;

		json_t *doubts = json_array();

		for (const struct doubt *doubt = disk->doubts;
		     doubt && doubt < disk->doubts + disk->doubt_count; doubt++)
			json_array_append_new(doubts, json_pack("[III]", (json_int_t)doubt->offset,
								(json_int_t)doubt->length,
								(json_int_t)doubt->until_ticks));
		json_object_set_new(state, disk->disk.bdev.name,
				    json_pack("{sI sb so}", "unflushed",
					      (json_int_t)disk_unflushed_writes(&disk->disk),
					      "is_marked", disk->is_marked, "doubts", doubts));
	}
	return 0;
}

static int adopt_disks_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct remote *remote = remote_at(part);
	struct remote_disk *disk;
	bool has_doubts = false;

	list_for_each(disk, &remote->disks, disk.link) {
		json_t *own = json_object_get(state, disk->disk.bdev.name), *doubt;
		json_int_t offset, length, until_ticks;
		size_t i;

		if (check_settled(disk, err))
			return err->code;
		store_once(disk->disk.writes->value,
			   json_integer_value(json_object_get(own, "unflushed")));
		disk->is_marked = json_is_true(json_object_get(own, "is_marked"));
		json_array_foreach(json_object_get(own, "doubts"), i, doubt) {
			if (json_unpack(doubt, "[III]", &offset, &length, &until_ticks))
				return error_set(err, -EPROTO, "a doubt has no range");
			disk_add_doubt(disk, (struct doubt){offset, length, NULL, until_ticks});
			has_doubts = true;
		}
	}
	if (has_doubts)
		remote_publish_wait(remote);
	return 0;
}

static void serve_wait(struct take_over_part *part)
{
	struct remote_disk *disk;

	list_for_each(disk, &remote_at(part)->disks, disk.link) {
		disk->has_been_cut_off = false;
		disk_settle_mark(disk);
	}
}

/* Counters. */

static const struct take_over_field counter_fields[] = {
	TAKE_OVER_FIELD("commands", struct path_counters, commands),
	TAKE_OVER_FIELD("retries", struct path_counters, retries),
	TAKE_OVER_FIELD("resets", struct path_counters, resets),
	{0},
};

static json_t *save_path_counters(const struct path *path)
{
	struct path_counters counters = path_counters(path);

	return take_over_save_fields(counter_fields, &counters, json_object());
}

static int save_counters(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)err;
	json_object_update_new(state, save_paths(remote_at(part), save_path_counters));
	return 0;
}

static int adopt_counters_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct path *path;

	(void)err;
	list_for_each(path, &remote_at(part)->paths, link)
		take_over_adopt_fields(counter_fields, &path->inherited, state_of(path, state));
	return 0;
}

void remote_add_part(struct remote *remote)
{
	static const struct take_over_ops ops = {
		.kind = KIND,
		.rank = TAKE_OVER_DEVICE,
		.objects = {.save = save_object, .adopt_wait = adopt_object_wait},
		.connections.hold_wait = hold_wait,
		.requests = {.save = save_disks, .adopt_wait = adopt_disks_wait},
		.counters = {.save = save_counters, .adopt_wait = adopt_counters_wait},
		.serve_wait = serve_wait,
	};
	const json_t *state = take_over_inherited(KIND, remote->settings.name);
	unsigned queues = json_integer_value(json_object_get(state, "queues"));

	take_over_adopt_fields(remote_fields, remote, state);
	if (queues)
		remote->queues_wanted = MIN(remote->queues_wanted, queues);
	take_over_add(&remote->take_over, &ops, remote->settings.name);
}
