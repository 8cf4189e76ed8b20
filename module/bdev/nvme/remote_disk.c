/* A remote's namespace as a bdev, and keeping its bdevs in line with what its paths see. */
#include "drive.h"
#include "remote.h"

#include <inttypes.h>
#include <penstock/rpc.h>

const struct nvme_host_namespace *path_find_namespace(const struct path *path, uint32_t nsid)
{
	return nvme_host_find_namespace(path->namespaces, path->namespace_count, nsid);
}

static void match(const struct path *path, struct remote_disk *disk)
{
	const struct nvme_namespace *was = &disk->disk.ns;
	const struct nvme_host_namespace *found = path_find_namespace(path, was->id);

	disk->served_by &= ~BIT(path->slot);
	if (found && namespace_continues(was, &found->ns) &&
	    !uuid_compare(was->uuid, found->ns.uuid))
		disk->served_by |= BIT(path->slot);
}

void path_set_namespaces(struct path *path, struct nvme_host_namespace *namespaces, unsigned count)
{
	struct remote_disk *disk;

	/* One that has no identifier is the same disk only behind the same serial number. */
	for (unsigned i = 0; i < count; i++) {
		struct nvme_namespace *ns = &namespaces[i].ns;

		if (uuid_is_null(ns->uuid) && uuid_is_null(ns->nguid) &&
		    bytes_are_zero(ns->eui64, sizeof(ns->eui64)))
			namespace_derive_uuid(ns->uuid, &path->info, ns->id, "");
	}
	free(path->namespaces);
	path->namespaces = namespaces;
	path->namespace_count = count;
	list_for_each(disk, &path->remote->disks, disk.link)
		match(path, disk);
}

/*
 * A daemon that dies takes its doubts with it, and leaves those of the writes that it had under
 * way. So a disk that is open, or has doubts, is marked on the host for the next daemon.
 */

static void derive_mark_id(const struct remote_disk *disk, uuid_t id)
{
	const char *hostnqn = disk->remote->settings.hostnqn;

	uuid_generate_sha1(id, disk->disk.bdev.identity.uuid, hostnqn, strlen(hostnqn));
}

static char *mark_name(const struct remote_disk *disk)
{
	char text[UUID_STR_LEN];
	uuid_t id;

	derive_mark_id(disk, id);
	uuid_unparse_lower(id, text);
	return string_printf("nvme-writes-%s", text);
}

void disk_settle_mark(struct remote_disk *disk)
{
	if (disk->is_marked == (disk->is_open || disk->doubt_count) || take_over_is_arriving())
		return;

	AUTO_FREE char *name = mark_name(disk);

	disk->is_marked = !disk->is_marked;
	if (disk->is_marked)
		host_mark_set(name);
	else
		host_mark_clear(name);
}

static void inherit_doubts(struct remote_disk *disk, const struct path *path)
{
	AUTO_FREE char *name = mark_name(disk);

	if (remote_is_inherited(disk->remote) || !host_mark_is_set(name, 0))
		return;
	log_notice("bdev %s: its target may still have writes from before, so new ones wait for "
		   "%" PRIu64 " ms",
		   disk->disk.bdev.name, path->linger_us / 1000);
	disk_add_doubt(disk, (struct doubt){.length = INT64_MAX,
					    .until_ticks = env_ticks() +
							   env_ticks_from_us(path->linger_us)});
}

static void keep_record(struct remote_disk *disk)
{
	uuid_t id;

	derive_mark_id(disk, id);
	if (bdev_supports(&disk->disk.bdev, BDEV_FLUSH))
		unflushed_create(&disk->disk.bdev, id, disk->disk.queue_count);
}

/* The bdev. */

static int open_wait(struct bdev *bdev, struct error *err)
{
	struct remote_disk *own = remote_disk_of(bdev);
	struct disk *disk = &own->disk;

	(void)err;
	for (unsigned i = 0; i < reactor_count(); i++) {
		struct remote_channel *channel =
			container_of(bdev->channels[i], struct remote_channel, channel);
		unsigned owner = i % disk->queue_count;

		channel->route = &own->routes[owner];
		channel->owner = reactor_at(owner);
		channel->writes = &disk->writes[owner];
		channel->unflushed = bdev->unflushed;
		channel->nsid = disk->ns.id;
		channel->block_shift = disk->ns.block_shift;
		channel->zeroes_may_deallocate = disk->ns.zeroes_may_deallocate;
	}
	own->is_open = true;
	disk_settle_mark(own);
	return 0;
}

static void close_wait(struct bdev *bdev)
{
	remote_disk_of(bdev)->is_open = false;
	disk_settle_mark(remote_disk_of(bdev));
}

/* The next writer may be on another host, which no mark can tell. */
static void deactivate_wait(struct bdev *bdev)
{
	struct remote_disk *disk = remote_disk_of(bdev);

	disk->is_parting = true;
	if (disk->is_unsure)
		remote_publish_wait(disk->remote);
	disk_flush_wait(bdev);
	disk->is_parting = false;
	/* A flush covers the record only up to its request's start, which may be a little early. */
	if (!disk_unflushed_writes(&disk->disk))
		unflushed_cover(bdev->unflushed, env_ticks());
	if (disk->has_ended_flushes) {
		disk->has_ended_flushes = false;
		remote_publish_wait(disk->remote);
	}
	while (disk->doubt_count && !bdev->ref.going && !bdev_is_stopping())
		condition_wait(&disk->remote->changed, WAIT_FOREVER);
}

static void deserted(struct bdev *bdev)
{
	remote_publish_soon(remote_disk_of(bdev)->remote);
}

static void describe(const struct bdev *bdev, json_t *specific)
{
	const struct remote_disk *disk = remote_disk_of(bdev);
	const struct remote *remote = disk->remote;
	struct policy policy = remote->settings.policy;
	json_t *paths = json_array();
	const struct path *path;

	list_for_each(path, &remote->paths, link) {
		if (!path_serves(path, disk))
			continue;

		json_t *one = namespace_describe(
			&disk->disk.ns, &path->info,
			json_trid(&path->settings.address, remote->settings.subnqn));

		if (path->info.identify.cmic & NVME_CMIC_ANA)
			json_object_set_new(
				json_object_get(one, "ns_data"), "ana_state",
				json_string(nvme_ana_state_name(path_ana_state(path, disk))));
		json_array_append_new(paths, one);
	}
	json_object_set_new(specific, "nvme", paths);
	json_object_set_new(specific, "mp_policy", json_string(policy_name(policy)));
	if (policy.selector)
		json_object_set_new(specific, "selector", json_string(selector_name(policy)));
	if (policy.selector == SELECT_ROUND_ROBIN)
		json_object_set_new(specific, "rr_min_io", json_integer(policy.min_io));
}

static void destroy_wait(struct bdev *bdev)
{
	struct remote_disk *disk = remote_disk_of(bdev);
	struct remote *remote = disk->remote;
	AUTO_FREE char *mark = mark_name(disk);

	ref_hold(&remote->ref);
	mutex_lock_wait(&remote->routes_lock);
	list_remove(&disk->disk.link);
	if (disk->is_marked)
		log_notice("bdev %s: " HOST_MARK_PREFIX
			   "%s tells the next daemon of writes that its target may still have",
			   bdev->name, mark);
	mutex_unlock(&remote->routes_lock);
	condition_broadcast(&remote->changed);
	unflushed_destroy(bdev->unflushed);
	free(disk->doubts);
	free(disk->published_doubts);
	free(disk->routes);
	free(disk->disk.writes);
	free(disk);
	ref_release(&remote->ref);
}

static bool loops_back(const struct bdev *bdev)
{
	const struct remote_disk *disk = remote_disk_of(bdev);
	struct path *paths[MAX_PATHS];

	for (unsigned i = disk_choose_paths(disk, paths); i--;)
		if (listeners_have_other_end(nvme_connection_fd(paths[i]->host->queues[0])))
			return true;
	return false;
}

static const struct bdev_ops disk_ops = {
	.channel_size = sizeof(struct remote_channel),
	.hands_over = true,
	.submit = route_submit,
	.open_wait = open_wait,
	.close_wait = close_wait,
	.deactivate_wait = deactivate_wait,
	.deserted = deserted,
	.loops_back = loops_back,
	.describe = describe,
	.destroy_wait = destroy_wait,
};

/* Adding and removing. */

/*
 * A target chooses its namespaces' identifiers. Those are mixed with the subsystem's name, so that
 * it cannot pass for another disk that a guest is waiting for.
 */
static int choose_identity(struct remote_disk *disk, struct error *err)
{
	const struct nvme_namespace *ns = &disk->disk.ns;
	const char *subnqn = disk->remote->settings.subnqn;
	struct bdev *bdev = &disk->disk.bdev;
	const struct remote_disk *other;
	const struct remote *remote;

	uuid_copy(bdev->uuid, uuid_is_null(ns->uuid) ? ns->nguid : ns->uuid);
	if (uuid_is_null(bdev->uuid))
		uuid_generate_sha1(bdev->uuid, ns->nguid, (const char *)ns->eui64,
				   sizeof(ns->eui64));
	uuid_generate_sha1(bdev->identity.uuid, bdev->uuid, subnqn, strlen(subnqn));
	list_for_each(remote, &remotes, link)
		list_for_each(other, &remote->disks, disk.link)
			if (other != disk &&
			    !uuid_compare(other->disk.bdev.identity.uuid, bdev->identity.uuid))
				return error_set(err, -EEXIST,
						 "namespace %u is attached already, by controller "
						 "%s; for a second path, give that name",
						 ns->id, remote->settings.name);
	if (uuid_names_a_bdev(bdev->uuid))
		uuid_copy(bdev->uuid, bdev->identity.uuid);
	return 0;
}

static int add_wait(const struct path *first, const struct nvme_namespace *ns, struct error *err)
{
	struct remote_disk *disk = zalloc_aligned(sizeof(*disk));
	struct remote *remote = first->remote;
	struct bdev *bdev = &disk->disk.bdev;
	const struct path *path;

	disk_init(&disk->disk, remote->settings.name, &remote->info, ns, remote->info.queue_count);
	disk->remote = remote;
	disk->routes = zalloc_aligned(remote->info.queue_count * sizeof(*disk->routes));
	bdev->ops = &disk_ops;
	bdev->numa_node = ENV_ANY_NODE;
	bdev->is_unchosen =
		remote->is_attached || config_is_restoring(&drive_kind, remote->settings.name);
	list_append(&remote->disks, &disk->disk.link);

	int rc = choose_identity(disk, err);

	if (!rc) {
		list_for_each(path, &remote->paths, link)
			match(path, disk);
		inherit_doubts(disk, first);
		keep_record(disk);
		remote_publish_wait(remote);
		rc = bdev_register_wait(bdev, err);
	}
	if (rc) {
		char *name = bdev->name;

		destroy_wait(bdev);
		free(name);
	}
	return rc;
}

static struct remote_disk *find_disk(const struct remote *remote, uint32_t nsid)
{
	struct remote_disk *disk;

	list_for_each(disk, &remote->disks, disk.link)
		if (disk->disk.ns.id == nsid)
			return disk;
	return NULL;
}

/* Of the namespaces that connected paths have, the first after this ID. */
static const struct nvme_namespace *next_namespace(const struct remote *remote, uint32_t after,
						   const struct path **its_path)
{
	const struct nvme_namespace *next = NULL;
	const struct path *path;

	list_for_each(path, &remote->paths, link) {
		unsigned i = 0;

		while (i < path->namespace_count && path->namespaces[i].ns.id <= after)
			i++;
		if (path->state == PATH_UP && i < path->namespace_count &&
		    (!next || path->namespaces[i].ns.id < next->id)) {
			next = &path->namespaces[i].ns;
			*its_path = path;
		}
	}
	return next;
}

static int grow_wait(struct remote_disk *disk, struct error *err)
{
	struct nvme_namespace *ns = &disk->disk.ns;
	uint64_t block_count = ns->block_count;
	const struct path *path;

	list_for_each(path, &disk->remote->paths, link)
		if (path_serves(path, disk))
			block_count =
				MAX(block_count, path_find_namespace(path, ns->id)->ns.block_count);
	if (block_count == ns->block_count || disk->disk.bdev.ref.going)
		return 0;
	ns->block_count = block_count;
	return bdev_resize_wait(&disk->disk.bdev, block_count << ns->block_shift, err);
}

static struct remote_disk *first_to_remove(const struct remote *remote)
{
	struct remote_disk *disk;

	list_for_each(disk, &remote->disks, disk.link)
		if (!disk->disk.bdev.ref.going && (!disk->served_by || remote->ref.going))
			return disk;
	return NULL;
}

static bool is_staying(const struct remote *remote)
{
	return !remote->ref.going && !bdev_is_stopping();
}

void remote_update_disks_wait(struct remote *remote)
{
	const struct nvme_namespace *ns;
	struct remote_disk *disk;
	const struct path *path;
	struct error err;

	mutex_lock_wait(&remote->disks_lock);
	remote->owes_update = false;
	while (is_staying(remote) && (disk = first_to_remove(remote))) {
		log_warning("bdev %s is removed: its namespace has gone, or has been replaced",
			    disk->disk.bdev.name);
		bdev_unregister_wait(&disk->disk.bdev);
	}
	for (uint32_t id = 0; is_staying(remote) && (ns = next_namespace(remote, id, &path));) {
		id = ns->id;
		disk = find_disk(remote, id);
		if (disk ? grow_wait(disk, &err) : add_wait(path, ns, &err)) {
			remote->refusal = err;
			log_limited(&remote->log_limit, LOG_LEVEL_WARNING, "NVMe controller %s: %s",
				    remote->settings.name, err.message);
		}
		fiber_share_wait();
	}
	mutex_unlock(&remote->disks_lock);
}

static void update_wait(void *arg)
{
	struct remote *remote = arg;

	remote_update_disks_wait(remote);
	ref_release(&remote->ref);
}

void remote_update_disks_soon(struct remote *remote)
{
	if (remote->owes_update || fiber_spawn(update_wait, remote))
		return;
	remote->owes_update = true;
	ref_hold(&remote->ref);
}

void remote_remove_disks_wait(struct remote *remote)
{
	struct remote_disk *disk;

	remote_publish_wait(remote);
	mutex_lock_wait(&remote->disks_lock);
	while ((disk = first_to_remove(remote)))
		bdev_unregister_wait(&disk->disk.bdev);
	while (!list_is_empty(&remote->disks))
		condition_wait(&remote->changed, WAIT_FOREVER);
	mutex_unlock(&remote->disks_lock);
}
