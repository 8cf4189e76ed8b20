/*
 * A path, and its keeper: the fiber that connects it, watches over it, and connects it again.
 *
 * Requests depend on a keeper to end, so it never waits for one that its own path does not have.
 * Whatever does, such as removing a bdev, gets a fiber of its own.
 */
#include "remote.h"

#include <inttypes.h>
#include <penstock/keyring.h>
#include <penstock/rpc.h>

#define AGES_PER_TIMEOUT 4
#define MIN_AGE_US 1000
#define DEFAULT_DELAY_SEC 1
#define DRAIN_POLL_US 1000

/* Between two connections, and two looks at the namespaces, whatever the target does. */
#define LEAST_GAP_US 100000

static void log_path(struct path *path, enum log_level level, const char *what, const char *why)
{
	if (path->remote->is_attached)
		log_limited(&path->log_limit, level,
			    "NVMe controller %s: the path to %s port %s %s%s",
			    path->remote->settings.name, path->settings.address.traddr,
			    path->settings.address.trsvcid, what, why);
}

static void rest_until_wait(struct path *path, uint64_t ticks)
{
	uint64_t now = env_ticks();

	condition_wait(&path->remote->changed,
		       ticks == UINT64_MAX ? WAIT_FOREVER
					   : env_ticks_to_ns(MAX(ticks, now) - now) / 1000 + 1);
}

/* Coming up. */

/* The disks have promised their users what the first controller could do. */
static int check_abilities(const struct path *path, struct error *err)
{
	const struct nvme_info *is = &path->host->info;
	struct nvme_info *was = &path->remote->info;
	unsigned commands = NVME_ONCS_DATASET | NVME_ONCS_WRITE_ZEROES;

	if (!was->queue_count)
		*was = *is;
	if (is->queue_count < was->queue_count)
		return error_set(err, -ESTALE,
				 "it gives %u I/O queues, and %u are in use; attach the controller "
				 "anew with a lower num_io_queues",
				 is->queue_count, was->queue_count);
	if (is->max_transfer < was->max_transfer || is->max_write_zeroes < was->max_write_zeroes ||
	    is->max_deallocate_blocks < was->max_deallocate_blocks ||
	    was->identify.oncs & ~is->identify.oncs & commands ||
	    is->identify.vwc & ~was->identify.vwc & NVME_VWC_PRESENT)
		return error_set(err, -ESTALE,
				 "its limits, commands or cache differ from those that the bdevs "
				 "were made for; attach the controller anew, by this path first");
	return 0;
}

static int look_at_namespaces_wait(struct path *path, struct error *err)
{
	struct nvme_host_namespace *namespaces;
	struct remote *remote = path->remote;
	struct error refusal = {0};
	unsigned count;
	int rc = nvme_host_list_namespaces_wait(path->host, &namespaces, &count, &refusal, err);

	if (rc) {
		free(namespaces);
		return rc;
	}
	if (refusal.code) {
		remote->refusal = refusal;
		log_path(path, LOG_LEVEL_WARNING,
			 "has a namespace that gets no bdev: ", refusal.message);
	}
	path_set_namespaces(path, namespaces, count);
	return 0;
}

static struct path *other_connected_path(const struct remote *remote, uint64_t except_slots)
{
	struct path *other;

	list_for_each(other, &remote->paths, link)
		if (other->state != PATH_DOWN && !(except_slots & BIT(other->slot)))
			return other;
	return NULL;
}

/*
 * The target may have restarted without the other paths having noticed. Then they must go down
 * before this one comes up, so that the gap is seen; see plan.c.
 */
static int outlast_dead_paths_wait(struct path *path)
{
	uint64_t alive = 0;
	struct path *other;

	while (!path->host->failure.code && (other = other_connected_path(path->remote, alive))) {
		struct nvme_host *host = other->host;
		uint64_t slot = BIT(other->slot);

		if (host->failure.code) {
			condition_wait(&path->remote->changed, WAIT_FOREVER);
			continue;
		}
		ref_hold(&host->ref);
		if (!nvme_host_ping_wait(host))
			alive |= slot;
		ref_release(&host->ref);
	}
	return path->host->failure.code;
}

bool remote_ping_wait(struct remote *remote)
{
	uint64_t asked = 0;
	int rc = 0;

	for (struct path *path; !rc && (path = other_connected_path(remote, asked));) {
		struct nvme_host *host = path->host;

		asked |= BIT(path->slot);
		ref_hold(&host->ref);
		rc = nvme_host_ping_wait(host);
		ref_release(&host->ref);
	}
	return !rc;
}

static struct nvme_host *create_host(struct path *path)
{
	struct remote *remote = path->remote;
	struct nvme_host_options options = {
		.address = path->settings.address,
		.source = path->settings.source,
		.digests = path->settings.digests,
		.queue_count = remote->info.queue_count ?: remote->queues_wanted,
	};

	return host_create(&options, &remote->settings, &remote->options, &remote->changed);
}

static int join_wait(struct path *path, struct error *err)
{
	const char *psk = path->settings.psk;
	const struct secret *key = psk ? keyring_find(psk, err) : NULL;
	struct nvme_host *host = path->host;

	if ((psk && !key) || nvme_host_connect_wait(host, key, err) || check_abilities(path, err))
		return err->code;
	path->info = host->info;
	path->linger_us = nvme_host_linger_us(host);
	if (look_at_namespaces_wait(path, err))
		return err->code;
	if (outlast_dead_paths_wait(path))
		return error_set(err, host->failure.code, "%s", host->failure.message);
	/* A path that has just gone down has this lock until the gap has been seen. */
	mutex_lock_wait(&path->remote->routes_lock);
	path->state = PATH_CONNECTED;
	mutex_unlock(&path->remote->routes_lock);
	timer_stop(&path->loss_timer);
	path_read_back_wait(path);
	path_queues_start_wait(path);
	if (!host->failure.code)
		path->state = PATH_UP;
	remote_publish_wait(path->remote);
	return 0;
}

/* Serving. */

static uint64_t age_ticks(const struct path *path)
{
	return env_ticks_from_us(
		MAX(path->remote->options.timeout_us / AGES_PER_TIMEOUT, MIN_AGE_US));
}

/* An abort cannot overtake its command on a connection, so a late one ends the association. */
static void enforce_deadline_wait(struct path *path, uint64_t *next_ticks)
{
	const struct drive_options *options = &path->remote->options;
	unsigned timeouts = options->action_on_timeout == TIMEOUT_RESET ? 1 : 2;

	if (env_ticks() < *next_ticks)
		return;
	if (path_queues_age_wait(path) > timeouts * AGES_PER_TIMEOUT)
		nvme_host_fail(path->host, -ETIMEDOUT,
			       "a command has not completed within %" PRIu64 " ms",
			       timeouts * options->timeout_us / 1000);
	*next_ticks = env_ticks() + age_ticks(path);
}

/*
 * A namespace that has changed may be another disk now, so it gets nothing until it is identified.
 * Penstock's own target takes a reading of the log to mean that the host has finished with those
 * that it has found gone, and only then lets others take their IDs.
 */
static int review_namespaces_wait(struct path *path, struct error *err)
{
	struct nvme_host *host = path->host;

	if (path_queues_have_strays_wait(path)) {
		host->news |= NVME_HOST_NAMESPACES;
		return nvme_host_read_ana_wait(host, path->namespaces, path->namespace_count, err);
	}
	if (nvme_host_read_changes_wait(host, path->namespaces, path->namespace_count))
		return error_set(err, host->failure.code, "%s", host->failure.message);
	remote_publish_wait(path->remote);
	path_queues_reroute_wait(path);
	return look_at_namespaces_wait(path, err);
}

static void heed_news_wait(struct path *path)
{
	struct nvme_host *host = path->host;
	bool is_only_ana = host->news == NVME_HOST_ANA;
	struct error err;

	host->news = 0;
	if (is_only_ana
		    ? nvme_host_read_ana_wait(host, path->namespaces, path->namespace_count, &err)
		    : review_namespaces_wait(path, &err)) {
		nvme_host_fail(host, err.code, "%s", err.message);
		return;
	}
	remote_publish_wait(path->remote);
	if (is_only_ana)
		return;
	path_queues_reroute_wait(path);
	remote_update_disks_soon(path->remote);
}

static void serve_wait(struct path *path)
{
	uint64_t ageing_ticks = env_ticks() + age_ticks(path), news_ticks = 0;
	struct nvme_host *host = path->host;

	while (!host->failure.code && !path->wants_reset && !path->ref.going) {
		if (host->news && env_ticks() >= news_ticks) {
			heed_news_wait(path);
			news_ticks = env_ticks() + env_ticks_from_us(LEAST_GAP_US);
		} else {
			rest_until_wait(path,
					host->news ? MIN(news_ticks, ageing_ticks) : ageing_ticks);
		}
		enforce_deadline_wait(path, &ageing_ticks);
	}
}

/* Going down. */

static struct remote_disk *next_unflushed_disk(const struct path *path, uint32_t after)
{
	struct remote_disk *disk, *next = NULL;

	list_for_each(disk, &path->remote->disks, disk.link)
		if (disk->disk.ns.id > after && (!next || disk->disk.ns.id < next->disk.ns.id) &&
		    path_serves(path, disk) && disk_unflushed_writes(&disk->disk))
			next = disk;
	return next;
}

static void flush_disks_wait(struct path *path)
{
	struct remote_disk *disk;

	for (uint32_t id = 0; (disk = next_unflushed_disk(path, id));) {
		uint64_t writes = disk_count_writes(&disk->disk), begun_ticks = env_ticks();

		id = disk->disk.ns.id;

		int status = nvme_host_flush_wait(path->host, id);

		if (status < 0 || next_unflushed_disk(path, id - 1) != disk)
			continue;
		if (!status) {
			store_max(&disk->disk.flushed_writes, writes);
			unflushed_cover(disk->disk.bdev.unflushed, begun_ticks);
		} else if (flush_has_failed(status)) {
			disk_note_failed_flush(disk);
		}
	}
}

/* If the target plays along, this leaves nothing in doubt and nothing unflushed. */
static void leave_wait(struct path *path)
{
	uint64_t ageing_ticks = env_ticks() + age_ticks(path);

	path->state = PATH_CONNECTED;
	remote_publish_wait(path->remote);
	while (!path->host->failure.code && path_queues_are_busy(path)) {
		condition_wait(&path->remote->changed, DRAIN_POLL_US);
		enforce_deadline_wait(path, &ageing_ticks);
	}
	path_queues_stop_wait(path);
	flush_disks_wait(path);
	nvme_host_shut_down_wait(path->host);
}

static void reclaim(struct path *path, unsigned index, struct bdev_io_list *interrupted)
{
	uint64_t until_ticks = env_ticks() + env_ticks_from_us(path->linger_us);

	path->copies_writes |= nvme_connection_has_lost_data(path->host->queues[index]);
	for (struct bdev_io *io; (io = nvme_connection_reclaim(path->host->queues[index]));) {
		bdev_io_list_append(interrupted, io);
		if (io->op == BDEV_READ || is_sent_as_flush(io))
			continue;
		disk_add_doubt(remote_disk_of(io->hop.channel->bdev),
			       (struct doubt){io->offset, io->length, io, until_ticks});
		route_mark_doubted(io);
	}
}

static void end_association_wait(struct path *path)
{
	struct nvme_host *host = path->host;

	path->host = NULL;
	nvme_host_destroy_wait(host);
}

static void give_up(struct timer *timer)
{
	struct path *path = container_of(timer, struct path, loss_timer);

	path->is_lost = true;
	if (path->host)
		nvme_host_fail(path->host, -ETIMEDOUT, "ctrlr_loss_timeout_sec has passed");
	condition_broadcast(&path->remote->changed);
}

static void begin_outage(struct path *path)
{
	int32_t timeout_sec = path->settings.reconnection.ctrlr_loss_timeout_sec;

	path->state = PATH_DOWN;
	path->down_ticks = env_ticks();
	path->failed_attempts = 0;
	path->is_lost = false;
	if (timeout_sec > 0)
		timer_start(&path->loss_timer, path->down_ticks + ticks_from_seconds(timeout_sec));
	condition_broadcast(&path->remote->changed);
}

/* Every reactor has the doubts, and every user the loss, before a request is sent again. */
static void drop_wait(struct path *path)
{
	struct remote *remote = path->remote;
	AUTO_FREE struct bdev_io_list *interrupted =
		zalloc(remote->info.queue_count * sizeof(*interrupted));

	path_queues_stop_wait(path);
	mutex_lock_wait(&remote->routes_lock);
	for (unsigned i = 0; i < remote->info.queue_count; i++)
		reclaim(path, i, &interrupted[i]);
	begin_outage(path);
	end_association_wait(path);
	remote_publish_locked_wait(remote);
	path_queues_empty_wait(path, interrupted);
	mutex_unlock(&remote->routes_lock);
}

/* The keeper. */

static void end_attempt(struct path *path, struct error err)
{
	bool is_news = strcmp(err.message, path->error.message) != 0;

	if (err.code && is_news && !path->ref.going)
		log_path(path, LOG_LEVEL_WARNING, "cannot be connected: ", err.message);
	else if (!err.code && path->attempts)
		log_path(path, LOG_LEVEL_NOTICE, "is connected", "");
	path->error = err;
	path->attempts++;
	condition_broadcast(&path->remote->changed);
}

/* Returns when the next association may be tried. */
static uint64_t associate_wait(struct path *path)
{
	uint64_t next_ticks = env_ticks() + env_ticks_from_us(LEAST_GAP_US);
	struct error err;

	path->wants_reset = false;
	path->begun_attempts++;
	path->host = create_host(path);
	if (join_wait(path, &err)) {
		end_association_wait(path);
		path->failed_attempts++;
		remote_publish_wait(path->remote);
		end_attempt(path, err);
		return env_ticks() +
		       ticks_from_seconds(path->settings.reconnection.reconnect_delay_sec
						  ?: DEFAULT_DELAY_SEC);
	}
	path->wants_reset = false;
	end_attempt(path, (struct error){0});
	remote_update_disks_soon(path->remote);
	serve_wait(path);
	if (path->host->failure.code)
		log_path(path, LOG_LEVEL_WARNING, "is down: ", path->host->failure.message);
	else
		leave_wait(path);
	path->resets++;
	drop_wait(path);
	return next_ticks;
}

static bool has_only_lost_paths(const struct remote *remote)
{
	const struct path *path;

	list_for_each(path, &remote->paths, link)
		if (!path->is_lost && !path->ref.going)
			return false;
	return true;
}

static void be_lost_wait(struct path *path)
{
	struct remote *remote = path->remote;

	log_path(path, LOG_LEVEL_ERROR, "is given up after ctrlr_loss_timeout_sec; ",
		 has_only_lost_paths(remote) ? "it was the last, so the bdevs are removed"
					     : "bdev_nvme_reset_controller tries it again");
	if (remote->is_attached && has_only_lost_paths(remote))
		remote_begin_detach_wait(remote);
	remote_publish_wait(remote);
	while (!path->wants_reset && !path->ref.going)
		rest_until_wait(path, UINT64_MAX);
	begin_outage(path);
}

static void keep_wait(void *arg)
{
	struct path *path = arg;

	for (uint64_t next_ticks = 0; !path->ref.going;) {
		if (path->remote->ref.going)
			rest_until_wait(path, UINT64_MAX);
		else if (path->is_lost)
			be_lost_wait(path);
		else if (path->wants_reset || env_ticks() >= next_ticks)
			next_ticks = associate_wait(path);
		else
			rest_until_wait(path, next_ticks);
	}
	timer_stop(&path->loss_timer);
	ref_release(&path->ref);
}

int path_reset_wait(struct path *path, struct error *err)
{
	unsigned attempts = path->attempts, begun = path->begun_attempts;

	path->wants_reset = true;
	condition_broadcast(&path->remote->changed);
	/* The failure of an attempt that began before this call says nothing about now. */
	while (path->attempts == attempts || (path->attempts == begun && path->error.code))
		if (path->ref.going ||
		    rpc_condition_wait(&path->remote->changed, WAIT_FOREVER) == -ECANCELED)
			return error_set(err, -ENODEV, "it is being removed");
	*err = path->error;
	return err->code;
}

/* Its life. */

struct path *path_find(const struct remote *remote, const struct path_settings *settings)
{
	struct path *path;

	list_for_each(path, &remote->paths, link)
		if (!path->ref.going &&
		    nvme_ip_address_equal(&path->settings.address, &settings->address) &&
		    nvme_ip_address_equal(&path->settings.source, &settings->source))
			return path;
	return NULL;
}

struct path_counters path_counters(const struct path *path)
{
	struct path_counters sum = path->inherited;

	sum.resets += path->resets;
	for (unsigned i = 0; i < path->remote->info.queue_count; i++) {
		sum.commands += load_once(path->queues[i].issued);
		sum.retries += load_once(path->queues[i].retried);
	}
	return sum;
}

struct path *path_add(struct remote *remote, const struct path_settings *settings,
		      struct error *err)
{
	uint64_t taken = 0;
	struct path *path;

	list_for_each(path, &remote->paths, link)
		taken |= BIT(path->slot);
	if (taken == BIT(MAX_PATHS) - 1) {
		error_set(err, -ENOSPC, "it has %d paths, which is the most; detach one",
			  MAX_PATHS);
		return NULL;
	}
	path = zalloc(sizeof(*path));
	if (fiber_spawn(keep_wait, path)) {
		free(path);
		error_set(err, -ENOMEM, "no memory is left to watch a path");
		return NULL;
	}
	ref_hold(&path->ref);
	path->remote = remote;
	path->settings = *settings;
	if (settings->psk) {
		path->settings.psk = string_copy(settings->psk);
		keyring_hold(settings->psk);
	}
	path->slot = __builtin_ctzll(~taken);
	path->queues = zalloc_aligned(remote->queues_wanted * sizeof(*path->queues));
	for (unsigned i = 0; i < remote->queues_wanted; i++)
		path_queue_init(&path->queues[i], path, i);
	path->loss_timer.expired = give_up;
	list_append(&remote->paths, &path->link);
	begin_outage(path);
	return path;
}

void path_remove_wait(struct path *path)
{
	struct remote *remote = path->remote;

	if (!ref_retire(&path->ref))
		return;
	config_changed(&remote->config);
	if (path->host && path->state == PATH_DOWN)
		nvme_host_fail(path->host, -ECANCELED, "the path has been detached");
	condition_broadcast(&remote->changed);
	ref_drain_wait(&path->ref);

	path_set_namespaces(path, NULL, 0);
	list_remove(&path->link);
	remote_publish_wait(remote);
	condition_broadcast(&remote->changed);
	if (path->settings.psk)
		keyring_release(path->settings.psk);
	free((char *)path->settings.psk);
	free(path->queues);
	free(path);
}
