/* The methods for NVMe controllers on TCP. */
#include "remote_rpc.h"

#include "remote.h"

#include <penstock/bdev_guard.h>
#include <penstock/keyring.h>
#include <penstock/nvme_tls.h>

#define DEFAULT_PORT "4420"

struct remote *remote_get(const char *name)
{
	struct remote *remote = remote_find(name);

	return remote && remote_is_listed(remote) ? remote : NULL;
}

/* Policies. */

struct policy_args {
	const char *name;
	enum { ACTIVE_PASSIVE, ACTIVE_ACTIVE } policy;
	enum { ROUND_ROBIN, QUEUE_DEPTH } selector;
	uint32_t min_io, rr_min_io;
};

#define POLICY_CHOICES RPC_CHOICES("active_passive", "active_active")
#define SELECTOR_PARAM                                                                   \
	RPC_OPTIONAL(selector, "How `active_active` chooses a path; in turn by default", \
		     RPC_CHOICES("round_robin", "queue_depth"))

static struct policy policy_of(const struct policy_args *args)
{
	uint32_t min_io = args->min_io ?: args->rr_min_io;

	if (args->policy == ACTIVE_PASSIVE)
		return (struct policy){SELECT_FIRST, 1};
	if (args->selector == QUEUE_DEPTH)
		return (struct policy){SELECT_QUEUE_DEPTH, 1};
	/* SPDK saves "not set" as the highest number. */
	return (struct policy){SELECT_ROUND_ROBIN, min_io && min_io != UINT32_MAX ? min_io : 1};
}

static int decode_policy(json_t *object, struct policy *policy, struct error *err)
{
	typedef struct policy_args rpc_args;
	static const struct rpc_param members[] = {RPC_OPTIONAL(policy, "", POLICY_CHOICES),
						   SELECTOR_PARAM,
						   RPC_OPTIONAL(min_io, ""),
						   {0}};
	struct policy_args args = {0};
	int rc = object ? rpc_decode_object("multipath_opts", members, object, &args, err) : 0;

	*policy = policy_of(&args);
	return rc;
}

/* Attaching. */

static int decode_path_wait(const struct attach_args *args, struct path_settings *settings,
			    struct error *err)
{
	struct reconnection defaults = drive_options_in_force().reconnection;

	*settings = (struct path_settings){
		.digests = (args->hdgst ? NVME_TCP_HEADER_DIGEST : 0) |
			   (args->ddgst ? NVME_TCP_DATA_DIGEST : 0),
		.psk = args->psk,
		.reconnection = RECONNECTION_OF(args, defaults),
	};
	if (reconnection_check(settings->reconnection, err) ||
	    (args->psk && keyring_check_name(args->psk, err)) ||
	    nvme_ip_address_resolve_wait(args->adrfam, args->traddr, args->trsvcid ?: DEFAULT_PORT,
					 &settings->address, err))
		return err->code;
	if (args->hostaddr && *args->hostaddr &&
	    nvme_ip_address_parse(settings->address.adrfam, args->hostaddr, NULL, &settings->source,
				  err))
		return error_prefix(err, "hostaddr");
	return 0;
}

static int decode_paths_wait(const struct attach_args *args, struct path_settings *settings,
			     unsigned *count, struct error *err)
{
	typedef struct attach_args rpc_args;
	static const struct rpc_param members[] = {RPC_REQUIRED(traddr, ""), PATH_PARAMS, {0}};
	const struct secret *key = args->psk ? keyring_find(args->psk, err) : NULL;

	if (args->psk && !key)
		return err->code;
	if (key && nvme_tls_check_key(key, err))
		return error_prefix(err, "key %s", args->psk);
	if (args->other_paths &&
	    (!json_is_array(args->other_paths) || json_array_size(args->other_paths) >= MAX_PATHS))
		return error_set(err, RPC_INVALID_PARAMS, "other_paths: give an array of up to %d",
				 MAX_PATHS - 1);
	*count = 1 + json_array_size(args->other_paths);

	int rc = decode_path_wait(args, settings, err);

	for (unsigned i = 1; i < *count && !rc; i++) {
		struct attach_args other = {0};

		rc = rpc_decode_object("other_paths", members,
				       json_array_get(args->other_paths, i - 1), &other, err);
		rc = rc ?: decode_path_wait(&other, &settings[i], err);
	}
	return rc;
}

/* Returns when one of the paths that are on trial has connected, or all have failed to. */
static int await_trial_wait(struct remote *remote, struct path **paths, unsigned count,
			    struct error *err)
{
	for (;;) {
		unsigned failures = 0;

		if (remote->ref.going)
			return error_set(err, -ENODEV, "it has been removed");
		for (unsigned i = 0; i < count; i++) {
			if (paths[i]->resets || (paths[i]->attempts && !paths[i]->error.code))
				return 0;
			failures += paths[i]->attempts > 0;
		}
		if (failures == count)
			return error_set(
				err, -EIO, "%s port %s: %s", paths[0]->settings.address.traddr,
				paths[0]->settings.address.trsvcid, paths[0]->error.message);
		if (rpc_condition_wait(&remote->changed, WAIT_FOREVER) == -ECANCELED)
			return error_set(err, -ECANCELED, "the daemon is stopping");
	}
}

static void remove_by_address_wait(struct remote *remote, const struct path_settings *settings)
{
	struct path *path = path_find(remote, settings);

	if (path)
		path_remove_wait(path);
}

/* The caller has checked that the remote has none of them. On failure it still has none. */
static int add_paths_wait(struct remote *remote, const struct path_settings *settings,
			  unsigned count, struct error *err)
{
	struct path *paths[MAX_PATHS];
	unsigned added = 0;

	for (; added < count && (paths[added] = path_add(remote, &settings[added], err)); added++) {
		paths[added]->is_on_trial = true;
		ref_hold(&paths[added]->ref);
	}

	int rc = added && added == count ? await_trial_wait(remote, paths, count, err) : err->code;

	for (unsigned i = 0; i < added; i++) {
		paths[i]->is_on_trial = rc;
		ref_release(&paths[i]->ref);
	}
	for (unsigned i = 0; rc && i < added; i++)
		remove_by_address_wait(remote, &settings[i]);
	if (!rc) {
		config_changed(&remote->config);
		remote_update_disks_wait(remote);
	}
	return rc;
}

static json_t *names_of_disks(const struct remote *remote, const struct path *path)
{
	json_t *names = json_array();
	const struct remote_disk *disk;

	list_for_each(disk, &remote->disks, disk.link)
		if (!disk->disk.bdev.ref.going && (!path || path_serves(path, disk)))
			json_array_append_new(names, json_string(disk->disk.bdev.name));
	return names;
}

static int check_further_path(const struct remote *remote, const struct attach_args *args,
			      const struct path *same, struct error *err)
{
	const struct remote_settings *settings = &remote->settings;

	if (args->multipath == MULTIPATH_OFF || args->other_paths || settings->discovery)
		return error_set(err, -EALREADY,
				 "a controller of that name already exists, and %s; choose another",
				 settings->discovery ? "a discovery service chooses its paths"
						     : "this call adds no path to one");
	if (strcmp(args->subnqn, settings->subnqn) != 0)
		return error_set(err, -EINVAL,
				 "that name is the subsystem %s's already; choose another",
				 settings->subnqn);
	if (args->hostnqn && strcmp(args->hostnqn, settings->hostnqn) != 0)
		return error_set(err, -EINVAL, "its other paths have the hostnqn %s; give the same",
				 settings->hostnqn);
	if (same && !same->is_lost)
		return error_set(err, -EALREADY,
				 "a controller of that name already exists with the specified "
				 "network path");
	return 0;
}

static int add_further_path_wait(struct remote *remote, const struct attach_args *args,
				 const struct path_settings *settings, json_t **result,
				 struct error *err)
{
	int rc = check_further_path(remote, args, path_find(remote, settings), err);

	if (rc)
		return rc;
	ref_hold(&remote->ref);
	remove_by_address_wait(remote, settings);
	rc = remote->ref.going ? error_set(err, -ENODEV, "it has been removed")
			       : check_further_path(remote, args, path_find(remote, settings), err);
	rc = rc ?: add_paths_wait(remote, settings, 1, err);
	if (!rc)
		*result = names_of_disks(remote, path_find(remote, settings));
	ref_release(&remote->ref);
	return rc;
}

static int create_wait(const struct remote_settings *settings, const struct path_settings *paths,
		       unsigned count, json_t **result, struct error *err)
{
	struct remote *remote = remote_create(settings, err);

	if (!remote)
		return err->code;

	int rc = add_paths_wait(remote, paths, count, err);

	if (!rc)
		remote_catch_up_wait(remote);
	if (!rc && bdev_is_stopping())
		rc = error_set(err, -ECANCELED, "the daemon is stopping");
	if (!rc && list_is_empty(&remote->disks) && remote->refusal.code)
		rc = error_set(err, remote->refusal.code, "%s", remote->refusal.message);
	ref_release(&remote->ref);
	if (rc) {
		remote_detach_wait(remote);
		return rc;
	}
	remote_set_attached(remote);
	*result = names_of_disks(remote, NULL);
	return 0;
}

int remote_rpc_attach_wait(const struct attach_args *args, json_t **result, struct error *err)
{
	struct remote_settings settings = {.name = args->name,
					   .subnqn = args->subnqn,
					   .hostnqn = args->hostnqn ?: default_hostnqn(),
					   .num_io_queues = args->num_io_queues};
	struct path_settings paths[MAX_PATHS];
	unsigned count = 0;

	if (check_nqn("subnqn", settings.subnqn, err) ||
	    check_nqn("hostnqn", settings.hostnqn, err) ||
	    decode_policy(args->multipath_opts, &settings.policy, err) ||
	    decode_paths_wait(args, paths, &count, err))
		return error_prefix(err, "cannot attach %s", args->name);

	struct remote *remote = remote_get(args->name);

	if (remote ? add_further_path_wait(remote, args, paths, result, err)
		   : create_wait(&settings, paths, count, result, err))
		return error_prefix(err, "cannot attach %s", args->name);
	return 0;
}

/* Detaching. */

static bool is_meant(const struct path *path, const struct attach_args *args,
		     const struct nvme_ip_address *address, const struct nvme_ip_address *source)
{
	const struct path_settings *own = &path->settings;

	return !path->ref.going && !path->is_on_trial &&
	       (!args->trtype || !strcasecmp(args->trtype, "TCP")) &&
	       (!args->adrfam || !strcasecmp(args->adrfam, own->address.adrfam)) &&
	       (!args->traddr || !strcmp(address->traddr, own->address.traddr)) &&
	       (!args->trsvcid || !strcmp(args->trsvcid, own->address.trsvcid)) &&
	       (!args->hostaddr || !strcmp(source->traddr, own->source.traddr)) &&
	       (!args->subnqn || !strcmp(args->subnqn, path->remote->settings.subnqn));
}

/* Objects to the loss of a disk that only the paths in `slots` lead to. */
static int guard_paths(const struct remote *remote, uint32_t slots, struct error *err)
{
	const struct remote_disk *disk;

	list_for_each(disk, &remote->disks, disk.link)
		if (!(disk->served_by & ~slots) && bdev_guard_removal(&disk->disk.bdev, err))
			return err->code;
	return 0;
}

static int detach_paths_wait(struct remote *remote, const struct attach_args *args, bool *is_whole,
			     struct error *err)
{
	struct nvme_ip_address address = {0}, source = {0};
	struct path_settings meant[MAX_PATHS];
	uint32_t count = 0, slots = 0, others = 0;
	const struct path *path;

	if ((args->traddr &&
	     nvme_ip_address_resolve_wait(args->adrfam, args->traddr, NULL, &address, err)) ||
	    (args->hostaddr && nvme_ip_address_parse(NULL, args->hostaddr, NULL, &source, err)))
		return err->code;
	list_for_each(path, &remote->paths, link) {
		if (is_meant(path, args, &address, &source)) {
			meant[count++] = path->settings;
			slots |= BIT(path->slot);
		} else {
			others += !path->ref.going && !path->is_on_trial;
		}
	}
	if (!count)
		return error_set(err, -ENXIO,
				 "NVMe controller %s has no such path; bdev_nvme_get_controllers "
				 "lists them",
				 args->name);
	*is_whole = !others;
	if (guard_paths(remote, others ? slots : UINT32_MAX, err))
		return err->code;
	for (unsigned i = 0; others && i < count; i++)
		remove_by_address_wait(remote, &meant[i]);
	if (others)
		remote_update_disks_wait(remote);
	return 0;
}

int remote_rpc_detach_wait(struct remote *remote, const struct attach_args *args, struct error *err)
{
	bool is_whole = false;

	if (remote->settings.discovery)
		return error_set(err, -EBUSY,
				 "NVMe controller %s belongs to a discovery service, which would "
				 "attach it again; call bdev_nvme_stop_discovery",
				 args->name);
	ref_lock_wait(&remote->ref);

	int rc = detach_paths_wait(remote, args, &is_whole, err);

	ref_unlock(&remote->ref);
	if (!rc && is_whole) {
		config_remove(&remote->config);
		remote_detach_wait(remote);
	}
	return rc;
}

/* Resetting, and health. */

/* One at a time, so that the others serve meanwhile. Returns the last failure. */
int remote_rpc_reset_wait(struct remote *remote, uint32_t cntlid, struct error *err)
{
	struct error failure = {0};
	bool has_found = false;
	struct path *path;

	ref_lock_wait(&remote->ref);
	list_for_each(path, &remote->paths, link) {
		if (path->ref.going || (cntlid && cntlid != path->info.identify.cntlid))
			continue;
		has_found = true;
		ref_hold(&path->ref);
		if (path_reset_wait(path, err))
			error_set(&failure, -EIO,
				  "cannot reset NVMe controller %s at %s port %s: %s",
				  remote->settings.name, path->settings.address.traddr,
				  path->settings.address.trsvcid, err->message);
		ref_release(&path->ref);
	}
	*err = failure;
	if (!has_found)
		error_set(err, -ENODEV, "NVMe controller %s has no path with cntlid %u",
			  remote->settings.name, cntlid);
	ref_unlock(&remote->ref);
	return err->code;
}

int remote_rpc_read_health_wait(struct remote *remote, struct nvme_health_log *log,
				struct nvme_info *info, char **traddr, struct error *err)
{
	const struct path *path;

	list_for_each(path, &remote->paths, link) {
		struct nvme_host *host = path->host;

		if (path->state != PATH_UP)
			continue;
		*info = path->info;
		*traddr = string_copy(path->settings.address.traddr);
		ref_hold(&host->ref);

		int rc = nvme_host_read_log_wait(host, NVME_LOG_HEALTH, log, sizeof(*log), err);

		ref_release(&host->ref);
		return rc;
	}
	return error_set(err, -ENOTCONN, "none of its paths is connected");
}

/* Choosing among paths. Both are about a bdev, and hold for all of its controller's. */

static struct remote *remote_of_bdev(const char *name, struct error *err)
{
	const struct bdev *bdev = bdev_get(name, err);
	const struct remote_disk *disk;
	struct remote *remote;

	if (!bdev)
		return NULL;
	list_for_each(remote, &remotes, link)
		list_for_each(disk, &remote->disks, disk.link)
			if (&disk->disk.bdev == bdev && remote_is_listed(remote))
				return remote;
	error_set(err, -ENODEV, "bdev %s is not an NVMe bdev on TCP, so it has only one path",
		  name);
	return NULL;
}

static int set_policy_wait(const void *data, json_t **result, struct error *err)
{
	const struct policy_args *args = data;
	struct remote *remote = remote_of_bdev(args->name, err);

	(void)result;
	if (!remote)
		return err->code;
	remote->settings.policy = policy_of(args);
	config_changed(&remote->config);
	ref_hold(&remote->ref);
	remote_publish_wait(remote);
	ref_release(&remote->ref);
	return 0;
}

RPC_METHOD(bdev_nvme_set_multipath_policy, set_policy_wait, struct policy_args,
	   RPC_RUNTIME | RPC_CHANGES,
	   "Says whether a bdev on TCP, and the others of its controller, use one path or all.",
	   RPC_REQUIRED(name, "The bdev"),
	   RPC_REQUIRED(policy, "The first of the best paths, or all of those", POLICY_CHOICES),
	   SELECTOR_PARAM,
	   RPC_OPTIONAL(rr_min_io, "The requests in one path's turn; 1 by default"));

struct preference_args {
	const char *name;
	uint32_t cntlid;
};

static int prefer_wait(const void *data, json_t **result, struct error *err)
{
	const struct preference_args *args = data;
	struct remote *remote = remote_of_bdev(args->name, err);
	struct path *path, *found = NULL;

	(void)result;
	if (!remote)
		return err->code;
	ref_lock_wait(&remote->ref);
	list_for_each(path, &remote->paths, link)
		if (!found && path->info.queue_count && path->info.identify.cntlid == args->cntlid)
			found = path;
	if (found) {
		list_remove(&found->link);
		list_insert_after(&remote->paths, &found->link);
		config_changed(&remote->config);
		remote_publish_wait(remote);
	}
	ref_unlock(&remote->ref);
	return found ? 0
		     : error_set(err, -ENODEV,
				 "bdev %s has no path with cntlid %u; bdev_nvme_get_io_paths lists "
				 "them",
				 args->name, args->cntlid);
}

RPC_METHOD(bdev_nvme_set_preferred_path, prefer_wait, struct preference_args,
	   RPC_RUNTIME | RPC_CHANGES,
	   "Makes a path the first for a bdev on TCP, and for the others of its controller.",
	   RPC_REQUIRED(name, "The bdev"), RPC_REQUIRED(cntlid, "The path's controller ID"));
