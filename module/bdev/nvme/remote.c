/* The list of remotes, and the life of each from attaching to detaching. */
#include "remote.h"

#include "drive.h"

#include <penstock/rpc.h>
#include <penstock/rpc_runtime.h>
#include <stdio.h>
#include <unistd.h>

#define SPAWN_RETRY_US 100000

struct list remotes = LIST_INIT(remotes);
static struct condition remote_gone;

struct remote *remote_find(const char *name)
{
	struct remote *remote;

	list_for_each(remote, &remotes, link)
		if (!strcmp(remote->settings.name, name))
			return remote;
	return NULL;
}

/* Names. */

const char *default_hostnqn(void)
{
	static char nqn[NVME_NQN_SIZE];
	char machine[64], host[256] = "", text[UUID_STR_LEN];
	uuid_t id;

	if (*nqn)
		return nqn;
	read_first_line("/etc/machine-id", machine, sizeof(machine));
	gethostname(host, sizeof(host) - 1);

	AUTO_FREE char *daemon = string_printf("%s/%s/%s", machine, host, rpc_server_path());

	uuid_generate_sha1(id, *uuid_get_template("url"), daemon, strlen(daemon));
	uuid_unparse_lower(id, text);
	snprintf(nqn, sizeof(nqn), NVME_UUID_NQN_PREFIX "%s", text);
	return nqn;
}

int check_nqn(const char *param, const char *nqn, struct error *err)
{
	if (!nqn || !*nqn || strlen(nqn) > NVME_NQN_MAX)
		return error_set(
			err, -EINVAL,
			"%s: give a name of 1 to %d bytes, such as nqn.2016-06.io.spdk:name", param,
			NVME_NQN_MAX);
	return 0;
}

const char *policy_name(struct policy policy)
{
	return policy.selector ? "active_active" : "active_passive";
}

const char *selector_name(struct policy policy)
{
	return policy.selector == SELECT_QUEUE_DEPTH ? "queue_depth" : "round_robin";
}

json_t *json_trid(const struct nvme_ip_address *address, const char *subnqn)
{
	return json_pack("{ss ss ss ss so}", "trtype", "TCP", "adrfam", address->adrfam, "traddr",
			 address->traddr, "trsvcid", address->trsvcid, "subnqn",
			 rpc_json_text(subnqn));
}

struct nvme_host *host_create(struct nvme_host_options *options,
			      const struct remote_settings *settings,
			      const struct drive_options *timeouts, struct condition *changed)
{
	snprintf(options->subnqn, sizeof(options->subnqn), "%s", settings->subnqn);
	snprintf(options->hostnqn, sizeof(options->hostnqn), "%s", settings->hostnqn);
	options->keep_alive_timeout_ms = timeouts->keep_alive_timeout_ms;
	options->admin_timeout_us = timeouts->timeout_admin_us;
	return nvme_host_create(options, changed);
}

/* The configuration. One call has all the paths, so that a dead one keeps no other from a start. */

static json_t *save_path(const struct path_settings *settings)
{
	const struct nvme_ip_address *address = &settings->address;

	return reconnection_save(
		settings->reconnection,
		json_pack("{ss ss ss ss* sb sb ss*}", "adrfam", address->adrfam, "traddr",
			  address->traddr, "trsvcid", address->trsvcid, "hostaddr",
			  settings->source.length ? settings->source.traddr : NULL, "hdgst",
			  settings->digests & NVME_TCP_HEADER_DIGEST, "ddgst",
			  settings->digests & NVME_TCP_DATA_DIGEST, "psk", settings->psk));
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct remote *remote = container_of(object, struct remote, config);
	const struct remote_settings *settings = &remote->settings;
	json_t *params = json_pack("{ss ss ss ss}", "name", settings->name, "trtype", "TCP",
				   "subnqn", settings->subnqn, "hostnqn", settings->hostnqn);
	json_auto_t *paths = json_array();
	const struct path *path;

	list_for_each(path, &remote->paths, link)
		if (!path->ref.going && !path->is_on_trial)
			json_array_append_new(paths, save_path(&path->settings));
	json_object_update(params, json_array_get(paths, 0));
	json_array_remove(paths, 0);
	if (settings->num_io_queues)
		json_object_set_new(params, "num_io_queues", json_integer(settings->num_io_queues));
	if (settings->policy.selector)
		json_object_set_new(params, "multipath_opts",
				    json_pack("{ss ss sI}", "policy", policy_name(settings->policy),
					      "selector", selector_name(settings->policy), "min_io",
					      (json_int_t)settings->policy.min_io));
	if (json_array_size(paths))
		json_object_set(params, "other_paths", paths);
	config_call(calls, "bdev_nvme_attach_controller", params);
}

/* It shares drive_kind's name space, and so its methods. */
static const struct config_kind remote_kind = {
	.name = "NVMe controller",
	.subsystem = "bdev",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

/* Life. */

struct remote *remote_create(const struct remote_settings *settings, struct error *err)
{
	if (remote_find(settings->name) || drive_has_name(settings->name)) {
		error_set(err, -EALREADY,
			  "an NVMe controller is named %s already, and takes no further path now; "
			  "choose another name",
			  settings->name);
		return NULL;
	}

	struct remote *remote = zalloc(sizeof(*remote));

	remote->settings = *settings;
	remote->settings.name = string_copy(settings->name);
	remote->settings.subnqn = string_copy(settings->subnqn);
	remote->settings.hostnqn = string_copy(settings->hostnqn);
	remote->options = drive_options_in_force();
	remote->queues_wanted = MIN(settings->num_io_queues ?: UINT32_MAX, reactor_count());
	list_init(&remote->paths);
	list_init(&remote->disks);
	remote_add_part(remote);
	list_append(&remotes, &remote->link);
	ref_hold(&remote->ref);
	return remote;
}

void remote_set_attached(struct remote *remote)
{
	remote->is_attached = true;
	if (!remote->settings.discovery)
		config_add(&remote->config, &remote_kind, remote->settings.name);
}

static void remove_a_path_wait(void *arg)
{
	struct remote *remote = arg;
	struct path *path;

	list_for_each(path, &remote->paths, link)
		if (!path->ref.going) {
			path_remove_wait(path);
			return;
		}
}

/* All at once, since each may be frozen. */
static void remove_paths_wait(struct remote *remote)
{
	struct crew crew = {0};

	for (unsigned i = 0; i < MAX_PATHS; i++)
		crew_add_wait(&crew, remove_a_path_wait, remote);
	crew_finish_wait(&crew);
}

static void destroy_wait(void *arg)
{
	struct remote *remote = arg;
	struct activity closing;

	remote_remove_disks_wait(remote);
	activity_begin(&closing, "the shutdown of NVMe controller", remote->settings.name);
	timer_stop(&remote->review);
	remove_paths_wait(remote);
	ref_drain_wait(&remote->ref);
	activity_end(&closing);

	take_over_remove(&remote->take_over);
	list_remove(&remote->link);
	free((char *)remote->settings.name);
	free((char *)remote->settings.subnqn);
	free((char *)remote->settings.hostnqn);
	free(remote);
	condition_broadcast(&remote_gone);
}

void remote_begin_detach_wait(struct remote *remote)
{
	if (!ref_retire(&remote->ref))
		return;
	/* Whoever deletes a remote has taken it out of the configuration. */
	config_suspend(&remote->config, "its last path has been lost");
	condition_broadcast(&remote->changed);
	while (fiber_spawn(destroy_wait, remote))
		fiber_sleep_wait(SPAWN_RETRY_US);
}

void remote_detach_wait(struct remote *remote)
{
	AUTO_FREE char *name = string_copy(remote->settings.name);

	remote_begin_detach_wait(remote);
	while ((remote = remote_find(name)) && remote->ref.going)
		condition_wait(&remote_gone, WAIT_FOREVER);
}

/* One that is still being attached is taken away by its own call. */
static struct remote *first_attached(bool going)
{
	struct remote *remote;

	list_for_each(remote, &remotes, link)
		if (remote->is_attached && remote->ref.going == going)
			return remote;
	return NULL;
}

static void shutdown_wait(void)
{
	for (struct remote *remote; (remote = first_attached(false));)
		remote_begin_detach_wait(remote);
	discoveries_stop_wait();
	while (first_attached(true))
		condition_wait(&remote_gone, WAIT_FOREVER);
}

static CONSTRUCTOR void add_module(void)
{
	static struct bdev_module module = {.shutdown_wait = shutdown_wait};

	bdev_module_add(&module);
}
