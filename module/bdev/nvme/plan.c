/*
 * From the state of a remote's paths to its disks' routes.
 *
 * A target's cache outlasts the loss of a connection, but not a restart, and the two look alike. So
 * unflushed writes are known to be there only while some association with the subsystem has lasted.
 * When a disk's last one ends it is *unsure*, and the next path reads them back before it takes any
 * request. path.c sees to it that none that has died unnoticed can bridge a gap.
 */
#include "remote.h"

#include <inttypes.h>

/* For a controller that does not say how long a change of ANA states takes. */
#define DEFAULT_TRANSITION_SEC 10
#define SPAWN_RETRY_SEC 1

struct plan {
	struct remote_disk *disk;
	struct path *paths[MAX_PATHS];
	unsigned path_count, doubt_count;
	int failure;
	bool ends_flushes;
	struct doubt *doubts;
};

struct plans {
	struct policy policy;
	unsigned count;
	struct plan each[];
};

bool path_serves(const struct path *path, const struct remote_disk *disk)
{
	return disk->served_by & BIT(path->slot);
}

enum nvme_ana_state path_ana_state(const struct path *path, const struct remote_disk *disk)
{
	return path_find_namespace(path, disk->disk.ns.id)->ana_state;
}

static unsigned find_paths(const struct remote_disk *disk, enum nvme_ana_state state,
			   struct path *found[MAX_PATHS])
{
	struct path *path;
	unsigned count = 0;

	list_for_each(path, &disk->remote->paths, link)
		if (path->state == PATH_UP && path_serves(path, disk) &&
		    path_ana_state(path, disk) == state)
			found[count++] = path;
	return count;
}

unsigned disk_choose_paths(const struct remote_disk *disk, struct path *chosen[MAX_PATHS])
{
	return find_paths(disk, NVME_ANA_OPTIMIZED, chosen)
		       ?: find_paths(disk, NVME_ANA_NON_OPTIMIZED, chosen);
}

/* Until when requests wait for a path that cannot have them now. */
static uint64_t patience_ticks(const struct path *path, struct remote_disk *disk)
{
	const struct reconnection *reconnection = &path->settings.reconnection;

	if (path->state == PATH_UP) {
		disk->inaccessible_ticks = disk->inaccessible_ticks ?: env_ticks();
		if (path_ana_state(path, disk) == NVME_ANA_PERSISTENT_LOSS)
			return 0;
		return disk->inaccessible_ticks +
		       ticks_from_seconds(path->info.identify.anatt ?: DEFAULT_TRANSITION_SEC);
	}
	if (path->ref.going || path->is_lost)
		return 0;
	if (path->state == PATH_CONNECTED)
		return UINT64_MAX;
	if (reconnection->fast_io_fail_timeout_sec)
		return path->down_ticks +
		       ticks_from_seconds(reconnection->fast_io_fail_timeout_sec);
	return reconnection->reconnect_delay_sec || !path->failed_attempts ? UINT64_MAX : 0;
}

bool disk_is_connected(const struct remote_disk *disk)
{
	const struct path *path;

	list_for_each(path, &disk->remote->paths, link)
		if (path->state != PATH_DOWN && path_serves(path, disk))
			return true;
	return false;
}

/* For a disk that no path can serve now. Brings *review_ticks forward to when this may change. */
static int failure_of(struct remote_disk *disk, uint64_t *review_ticks)
{
	uint64_t until_ticks = 0;
	const struct path *path;

	if (!disk->served_by || disk->remote->ref.going)
		return -ENODEV;
	if (!disk_is_connected(disk) && bdev_is_deserted(&disk->disk.bdev))
		return -ENOTCONN;
	list_for_each(path, &disk->remote->paths, link)
		if (path_serves(path, disk))
			store_max(&until_ticks, patience_ticks(path, disk));
	if (until_ticks <= env_ticks())
		return -EIO;
	*review_ticks = MIN(*review_ticks, until_ticks);
	return 0;
}

void disk_add_doubt(struct remote_disk *disk, struct doubt doubt)
{
	if (!disk->doubt_count || is_power_of_two(disk->doubt_count)) {
		struct doubt *more = zalloc((2 * disk->doubt_count + 1) * sizeof(*more));

		for (unsigned i = 0; i < disk->doubt_count; i++)
			more[i] = disk->doubts[i];
		free(disk->doubts);
		disk->doubts = more;
	}
	disk->doubts[disk->doubt_count++] = doubt;
}

static void plan_doubts(struct plan *plan, uint64_t *review_ticks)
{
	struct remote_disk *disk = plan->disk;
	uint64_t now_ticks = env_ticks();

	if (!disk->doubt_count)
		return;
	plan->doubts = zalloc(disk->doubt_count * sizeof(*plan->doubts));
	for (unsigned i = 0; i < disk->doubt_count; i++) {
		struct doubt doubt = disk->doubts[i];

		if (doubt.until_ticks <= now_ticks)
			continue;
		*review_ticks = MIN(*review_ticks, doubt.until_ticks);
		disk->doubts[plan->doubt_count] = doubt;
		plan->doubts[plan->doubt_count++] = doubt;
	}
	disk->doubt_count = plan->doubt_count;
	disk_settle_mark(disk);
	condition_broadcast(&disk->remote->changed);
}

/* The record ends only when the users' marks have taken its place. */
static void lose_cache(struct remote_disk *disk, uint64_t least_writes, const char *why)
{
	uint64_t now_ticks = env_ticks();

	bdev_cache_lost(&disk->disk.bdev, disk_forget_writes(&disk->disk) ?: least_writes, why);
	unflushed_cover(disk->disk.bdev.unflushed, now_ticks);
	disk->is_unsure = false;
}

struct reading {
	struct nvme_host *host;
	const struct nvme_namespace *ns;
};

static bool read_wait(void *arg, uint64_t offset, void *data, uint32_t length)
{
	const struct reading *reading = arg;

	return !nvme_host_read_wait(reading->host, reading->ns, offset, data, length);
}

/* Writes that are found stay on record, since they are no more durable than before. */
static void read_back_wait(struct remote_disk *disk, struct nvme_host *host)
{
	const struct bdev *bdev = &disk->disk.bdev;
	struct unflushed_reader reader = {.read_wait = read_wait,
					  .arg = &(struct reading){host, &disk->disk.ns}};
	uint64_t count = unflushed_count(bdev->unflushed);
	const char *fault = count ? unflushed_read_back_wait(bdev->unflushed, reader) : NULL;

	if (!disk->is_unsure || host->failure.code)
		return;
	disk->is_unsure = false;
	if (fault) {
		AUTO_FREE char *why = string_printf("its target has been away, and %s", fault);

		lose_cache(disk, count, why);
	} else if (count) {
		log_notice("bdev %s: its target has been away with %" PRIu64
			   " unflushed write%s; reading back shows that none was lost",
			   bdev->name, count, count == 1 ? "" : "s");
	}
}

static struct remote_disk *first_unsure(const struct path *path)
{
	struct remote_disk *disk;

	list_for_each(disk, &path->remote->disks, disk.link)
		if (disk->is_unsure && path_serves(path, disk) && !disk->disk.bdev.ref.going)
			return disk;
	return NULL;
}

void path_read_back_wait(struct path *path)
{
	mutex_lock_wait(&path->remote->check_lock);
	for (struct remote_disk *disk; !path->host->failure.code && (disk = first_unsure(path));) {
		ref_hold(&disk->disk.bdev.ref);
		read_back_wait(disk, path->host);
		ref_release(&disk->disk.bdev.ref);
	}
	mutex_unlock(&path->remote->check_lock);
}

static void tell_of_failed_flushes(struct remote_disk *disk)
{
	unsigned failures = load_once(disk->failed_flushes);

	if (failures == disk->told_flushes)
		return;
	lose_cache(disk, 1, "its target has failed a flush");
	store_release(disk->told_flushes, failures);
}

static void make_plan(struct plan *plan, struct remote_disk *disk, uint64_t *review_ticks)
{
	plan->disk = disk;
	plan->path_count = disk_choose_paths(disk, plan->paths);
	if (plan->path_count || !disk_is_connected(disk))
		disk->inaccessible_ticks = 0;
	if (!plan->path_count)
		plan->failure = failure_of(disk, review_ticks);
	tell_of_failed_flushes(disk);
	disk->has_been_cut_off |= !disk_is_connected(disk) && take_over_is_arriving();
	disk->is_unsure |= !disk_is_connected(disk) && disk_unflushed_writes(&disk->disk);
	if (disk->is_unsure && (disk->is_parting || plan->path_count))
		lose_cache(disk, 0,
			   "its last path has been lost, and the target may have restarted");
	/* Such a flush has nothing left to save, and would hold up a stop. */
	plan->ends_flushes = disk->is_parting && !disk_is_connected(disk);
	disk->has_ended_flushes |= plan->ends_flushes;
	plan_doubts(plan, review_ticks);
}

static void follow(void *arg)
{
	const struct plans *plans = arg;

	for (const struct plan *plan = plans->each; plan < plans->each + plans->count; plan++) {
		struct route *route = &plan->disk->routes[reactor_index()];
		struct bdev_io_list waiting = route->waiting;

		*route = (struct route){.doubts = plan->doubts,
					.doubt_count = plan->doubt_count,
					.queue_count = plan->path_count,
					.failure = plan->failure,
					.ends_flushes = plan->ends_flushes,
					.policy = plans->policy};
		for (unsigned i = 0; i < plan->path_count; i++)
			route->queues[i] = &plan->paths[i]->queues[reactor_index()];
		for (struct bdev_io *io; (io = bdev_io_list_take(&waiting));)
			route_request(io);
	}
}

static void review_wait(void *arg)
{
	struct remote *remote = arg;

	remote_publish_wait(remote);
	ref_release(&remote->ref);
}

static void review(struct timer *timer)
{
	struct remote *remote = container_of(timer, struct remote, review);

	if (fiber_spawn(review_wait, remote))
		timer_start(timer, env_ticks() + ticks_from_seconds(SPAWN_RETRY_SEC));
	else
		ref_hold(&remote->ref);
}

void remote_publish_soon(struct remote *remote)
{
	if (!remote->ref.going)
		timer_start(&remote->review, env_ticks());
}

void remote_publish_locked_wait(struct remote *remote)
{
	uint64_t review_ticks = UINT64_MAX;
	struct remote_disk *disk;
	unsigned count = 0;

	list_for_each(disk, &remote->disks, disk.link)
		count++;

	AUTO_FREE struct plans *plans = zalloc(sizeof(*plans) + count * sizeof(plans->each[0]));

	plans->policy = remote->settings.policy;
	list_for_each(disk, &remote->disks, disk.link)
		make_plan(&plans->each[plans->count++], disk, &review_ticks);
	timer_stop(&remote->review);
	remote->review.expired = review;
	if (review_ticks != UINT64_MAX)
		timer_start(&remote->review, review_ticks);

	for (unsigned i = 0; count && i < remote->info.queue_count; i++)
		reactor_call_wait(reactor_at(i), follow, plans);
	for (struct plan *plan = plans->each; plan < plans->each + count; plan++) {
		free(plan->disk->published_doubts);
		plan->disk->published_doubts = plan->doubts;
	}
}

void remote_publish_wait(struct remote *remote)
{
	mutex_lock_wait(&remote->routes_lock);
	remote_publish_locked_wait(remote);
	mutex_unlock(&remote->routes_lock);
}
