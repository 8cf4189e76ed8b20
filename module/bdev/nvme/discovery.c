/*
 * Discovery services. Each has a fiber that stays connected to a discovery controller, and keeps
 * one remote for each subsystem in its log, with a path for each of that subsystem's addresses.
 *
 * While the discovery controller is away, the last log holds.
 */
#include "drive.h"
#include "remote.h"

#include <penstock/rpc.h>
#include <stdio.h>

#define DEFAULT_PORT "8009"
#define MAX_SUBSYSTEMS 1024 /* that keep their numbers */
#define RECONNECT_US 1000000
#define REVIEW_US 5000000 /* for paths that were given up, and a controller that has no events */
#define LEAST_GAP_US 100000
#define TRIAL_POLL_US 5000
#define KIND "NVMe discovery service"

struct entry {
	char subnqn[NVME_NQN_SIZE];
	struct path_settings path;
};

struct discovery {
	char *name, *hostnqn;
	struct nvme_ip_address address;
	struct reconnection reconnection;
	json_t *numbers; /* by subnqn, so that a controller has the same name at every start */
	struct list link;
	struct config_object config;
	struct take_over_part take_over;
	struct ref ref;
	struct condition changed;

	struct nvme_host *host;
	struct entry *entries;
	unsigned entry_count;
	bool has_settled; /* it has read a log, and tried each path in it */
	struct error error;
	struct log_limit log_limit;
};

static struct list discoveries = LIST_INIT(discoveries);

static void warn(struct discovery *discovery, const struct error *err)
{
	log_limited(&discovery->log_limit, LOG_LEVEL_WARNING, "NVMe discovery %s: %s",
		    discovery->name, err->message);
}

/* The log. */

static void copy_field(char *to, const char *field, size_t size)
{
	size_t length = strnlen(field, size - 1);

	while (length && field[length - 1] == ' ')
		length--;
	snprintf(to, size, "%.*s", (int)length, field);
}

static int parse_entry(const struct discovery *discovery, const struct nvme_discovery_entry *from,
		       struct entry *entry, struct error *err)
{
	char traddr[sizeof(from->traddr)], trsvcid[sizeof(from->trsvcid)];

	copy_field(entry->subnqn, from->subnqn, sizeof(from->subnqn));
	copy_field(traddr, from->traddr, sizeof(traddr));
	copy_field(trsvcid, from->trsvcid, sizeof(trsvcid));
	entry->path = (struct path_settings){.reconnection = discovery->reconnection};

	json_auto_t *text = json_string(entry->subnqn);

	if (check_nqn("an entry's subnqn", text ? entry->subnqn : NULL, err))
		return err->code;
	if (from->subtype == NVME_SUBTYPE_REFERRAL)
		return error_set(err, -ENOTSUP,
				 "a referral to %s port %s is not followed; start a service for it",
				 traddr, trsvcid);
	if (NVME_GET(NVME_TREQ_SECURE_CHANNEL, from->treq) == NVME_SECURE_REQUIRED)
		return error_set(err, -ENOKEY,
				 "%s needs TLS at %s port %s; attach it yourself, with psk",
				 entry->subnqn, traddr, trsvcid);
	/* A target that listens on all its addresses is where we have found it. */
	if (!strcmp(traddr, "0.0.0.0") || !strcmp(traddr, "::"))
		snprintf(traddr, sizeof(traddr), "%s", discovery->address.traddr);
	return nvme_ip_address_parse(NULL, traddr, trsvcid, &entry->path.address, err);
}

static int read_log_wait(struct discovery *discovery, struct error *err)
{
	AUTO_FREE struct nvme_discovery_log *log = NULL;

	discovery->host->news = 0;
	if (nvme_host_discover_wait(discovery->host, &log, err))
		return err->code;
	free(discovery->entries);
	discovery->entries = zalloc((log->numrec + 1) * sizeof(*discovery->entries));
	discovery->entry_count = 0;
	for (const struct nvme_discovery_entry *from = log->entries;
	     from < log->entries + log->numrec; from++) {
		if (from->trtype != NVME_TRTYPE_TCP || from->subtype == NVME_SUBTYPE_THIS_DISCOVERY)
			continue;
		if (parse_entry(discovery, from, &discovery->entries[discovery->entry_count], err))
			warn(discovery, err);
		else
			discovery->entry_count++;
	}
	return 0;
}

/* Its remotes. */

static bool is_its(const struct discovery *discovery, const struct remote *remote)
{
	return remote->settings.discovery == discovery && !remote->ref.going;
}

static struct remote *find_remote(const struct discovery *discovery, const char *subnqn)
{
	struct remote *remote;

	list_for_each(remote, &remotes, link)
		if (is_its(discovery, remote) &&
		    (!subnqn || !strcmp(remote->settings.subnqn, subnqn)))
			return remote;
	return NULL;
}

/* Where there are too many, a subsystem that has gone gives its number up. */
static json_int_t number_of(struct discovery *discovery, const char *subnqn)
{
	json_int_t number = (json_int_t)json_object_size(discovery->numbers);
	json_t *known = json_object_get(discovery->numbers, subnqn);
	const char *other;

	if (known)
		return json_integer_value(known);
	json_object_foreach(discovery->numbers, other, known)
		if (number >= MAX_SUBSYSTEMS && !find_remote(discovery, other)) {
			number = json_integer_value(known);
			json_object_del(discovery->numbers, other);
			break;
		}
	json_object_set_new(discovery->numbers, subnqn, json_integer(number));
	config_changed(&discovery->config);
	return number;
}

static struct remote *find_or_add_remote(struct discovery *discovery, const char *subnqn,
					 struct error *err)
{
	struct remote *remote = find_remote(discovery, subnqn);

	if (remote)
		return remote;

	AUTO_FREE char *name = string_printf("%s%" JSON_INTEGER_FORMAT, discovery->name,
					     number_of(discovery, subnqn));

	remote = remote_create(&(struct remote_settings){.name = name,
							 .subnqn = subnqn,
							 .hostnqn = discovery->hostnqn,
							 .discovery = discovery},
			       err);
	if (remote) {
		remote_set_attached(remote);
		ref_release(&remote->ref);
	}
	return remote;
}

static void add_paths(struct discovery *discovery)
{
	for (unsigned i = 0; i < discovery->entry_count; i++) {
		const struct entry *entry = &discovery->entries[i];
		struct error err;
		struct remote *remote = find_or_add_remote(discovery, entry->subnqn, &err);
		struct path *path = remote ? path_find(remote, &entry->path) : NULL;

		if (path && path->is_lost) {
			path->wants_reset = true;
			condition_broadcast(&remote->changed);
		} else if (!remote || (!path && !path_add(remote, &entry->path, &err))) {
			warn(discovery, &err);
		}
	}
}

static bool has_untried_path(const struct discovery *discovery)
{
	const struct remote *remote;
	const struct path *path;

	list_for_each(remote, &remotes, link)
		list_for_each(path, &remote->paths, link)
			if (is_its(discovery, remote) &&
			    (!path->attempts || (!discovery->has_settled &&
						 (remote->owes_update || remote->disks_lock.held))))
				return true;
	return false;
}

static bool is_in_log(const struct discovery *discovery, const char *subnqn,
		      const struct path *path)
{
	for (unsigned i = 0; i < discovery->entry_count; i++)
		if (!strcmp(discovery->entries[i].subnqn, subnqn) &&
		    (!path || nvme_ip_address_equal(&discovery->entries[i].path.address,
						    &path->settings.address)))
			return true;
	return false;
}

static void remove_unlisted_paths_wait(const struct discovery *discovery, struct remote *remote)
{
	for (bool has_removed = true; has_removed && !remote->ref.going;) {
		struct path *path;

		has_removed = false;
		list_for_each(path, &remote->paths, link)
			if (!path->ref.going &&
			    !is_in_log(discovery, remote->settings.subnqn, path)) {
				path_remove_wait(path);
				remote_update_disks_soon(remote);
				has_removed = true;
				break;
			}
	}
}

/* New paths are tried before old ones go, so that a subsystem which moves keeps its bdevs. */
static void follow_log_wait(struct discovery *discovery)
{
	struct remote *remote;

	if (discovery->ref.going || bdev_is_stopping())
		return;
	add_paths(discovery);
	while (has_untried_path(discovery) && !discovery->ref.going)
		condition_wait(&discovery->changed, TRIAL_POLL_US);
	list_for_each(remote, &remotes, link) {
		if (!is_its(discovery, remote))
			continue;
		ref_hold(&remote->ref);
		if (is_in_log(discovery, remote->settings.subnqn, NULL))
			remove_unlisted_paths_wait(discovery, remote);
		else
			remote_begin_detach_wait(remote);
		ref_release(&remote->ref);
	}
}

/* Its fiber. */

static void stay_connected_wait(struct discovery *discovery, struct error *err)
{
	struct nvme_host *host = discovery->host;

	if (nvme_host_connect_wait(host, NULL, err))
		return;

	bool has_events = host->info.identify.oaes & NVME_OAES_DISCOVERY_CHANGES;

	for (host->news = NVME_HOST_DISCOVERY; !host->failure.code;) {
		if ((host->news || !has_events) && read_log_wait(discovery, err))
			return;
		discovery->error = (struct error){0};
		follow_log_wait(discovery);
		discovery->has_settled = true;
		condition_broadcast(&discovery->changed);
		condition_wait(&discovery->changed, LEAST_GAP_US);
		if (!host->news && !host->failure.code)
			condition_wait(&discovery->changed, REVIEW_US);
	}
	*err = host->failure;
}

static void discover_wait(void *arg)
{
	struct discovery *discovery = arg;
	struct remote_settings names = {.subnqn = NVME_DISCOVERY_NQN,
					.hostnqn = discovery->hostnqn};
	struct drive_options timeouts = drive_options_in_force();

	take_over_yield_wait(TAKE_OVER_OBJECTS);
	while (!discovery->ref.going) {
		struct nvme_host *host =
			host_create(&(struct nvme_host_options){.address = discovery->address},
				    &names, &timeouts, &discovery->changed);
		struct error err;

		discovery->host = host;
		stay_connected_wait(discovery, &err);
		discovery->host = NULL;
		nvme_host_destroy_wait(host);
		if (!discovery->ref.going && strcmp(err.message, discovery->error.message) != 0)
			warn(discovery, &err);
		discovery->error = err;
		follow_log_wait(discovery);
		if (!discovery->ref.going)
			condition_wait(&discovery->changed, RECONNECT_US);
	}
	ref_release(&discovery->ref);
}

/* Its life. */

static void save(const struct config_object *object, json_t *calls)
{
	const struct discovery *discovery = container_of(object, struct discovery, config);
	json_t *params = json_pack("{ss ss so}", "name", discovery->name, "hostnqn",
				   discovery->hostnqn, "numbers", json_copy(discovery->numbers));

	json_object_update_new(params, json_trid(&discovery->address, ""));
	json_object_del(params, "subnqn");
	config_call(calls, "bdev_nvme_start_discovery",
		    reconnection_save(discovery->reconnection, params));
}

static const struct config_kind discovery_kind = {
	.name = KIND,
	.subsystem = "bdev",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

/* A successor begins with the last log, since the discovery controller may be away. */

static int save_log(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct discovery *discovery = container_of(part, struct discovery, take_over);
	json_t *entries = json_array();

	(void)err;
	for (unsigned i = 0; i < discovery->entry_count; i++) {
		const struct entry *entry = &discovery->entries[i];

		json_array_append_new(entries,
				      json_pack("[sss]", entry->subnqn, entry->path.address.traddr,
						entry->path.address.trsvcid));
	}
	json_object_set_new(state, "entries", entries);
	return 0;
}

static const struct take_over_ops take_over_ops = {
	.kind = KIND, .rank = TAKE_OVER_DEVICE, .objects.save = save_log};

static int inherit_log_wait(struct discovery *discovery, json_t *entries, struct error *err)
{
	struct remote *remote;
	json_t *saved;
	size_t i;

	discovery->entries = zalloc((json_array_size(entries) + 1) * sizeof(*discovery->entries));
	json_array_foreach(entries, i, saved) {
		struct entry *entry = &discovery->entries[discovery->entry_count++];
		const char *subnqn = "", *traddr = "", *trsvcid = "";

		json_unpack(saved, "[sss]", &subnqn, &traddr, &trsvcid);
		snprintf(entry->subnqn, sizeof(entry->subnqn), "%s", subnqn);
		entry->path.reconnection = discovery->reconnection;
		if (nvme_ip_address_parse(NULL, traddr, trsvcid, &entry->path.address, err))
			return err->code;
	}
	add_paths(discovery);
	list_for_each(remote, &remotes, link) {
		ref_hold(&remote->ref);
		if (is_its(discovery, remote))
			remote_catch_up_wait(remote);
		ref_release(&remote->ref);
	}
	return 0;
}

static struct discovery *find(const char *name, const struct nvme_ip_address *address)
{
	struct discovery *discovery;

	list_for_each(discovery, &discoveries, link)
		if (!strcmp(discovery->name, name) ||
		    (address && nvme_ip_address_equal(&discovery->address, address)))
			return discovery;
	return NULL;
}

static void stop_wait(struct discovery *discovery)
{
	if (!ref_retire(&discovery->ref))
		return;
	config_remove(&discovery->config);
	if (discovery->host)
		nvme_host_fail(discovery->host, -ECANCELED, "it has been stopped");
	condition_broadcast(&discovery->changed);
	ref_drain_wait(&discovery->ref);
	for (struct remote *remote; (remote = find_remote(discovery, NULL));) {
		AUTO_FREE char *name = string_copy(remote->settings.name);

		remote_detach_wait(remote);
		if (!bdev_is_stopping())
			drive_kind.deleted(name);
	}
	take_over_remove(&discovery->take_over);
	list_remove(&discovery->link);
	json_decref(discovery->numbers);
	free(discovery->entries);
	free(discovery->name);
	free(discovery->hostnqn);
	free(discovery);
}

static struct discovery *first_staying(void)
{
	struct discovery *discovery;

	list_for_each(discovery, &discoveries, link)
		if (!discovery->ref.going)
			return discovery;
	return NULL;
}

void discoveries_stop_wait(void)
{
	for (struct discovery *discovery; (discovery = first_staying());)
		stop_wait(discovery);
}

/* Methods. */

struct start_args {
	const char *name, *trtype, *traddr, *adrfam, *trsvcid, *hostnqn;
	bool wait_for_attach;
	uint64_t attach_timeout_ms;
	json_t *numbers;
	RECONNECTION_FIELDS;
};

/* A service that does not settle in time is stopped. */
static int await_attachment_wait(struct discovery *discovery, uint64_t timeout_ms,
				 struct error *err)
{
	uint64_t start_ticks = env_ticks();
	int rc = 0;

	ref_hold(&discovery->ref);
	while (!rc && !discovery->has_settled) {
		uint64_t spent_ms = env_ticks_to_ns(env_ticks() - start_ticks) / 1000000;

		if (timeout_ms && spent_ms >= timeout_ms)
			rc = error_set(err, -ETIMEDOUT,
				       "NVMe discovery %s has not finished in time: %s",
				       discovery->name,
				       discovery->error.code ? discovery->error.message
							     : "a target is slow to answer");
		else if (discovery->ref.going ||
			 rpc_condition_wait(&discovery->changed,
					    timeout_ms ? (timeout_ms - spent_ms) * 1000
						       : WAIT_FOREVER) == -ECANCELED)
			rc = error_set(err, -ECANCELED, "NVMe discovery %s has been stopped",
				       discovery->name);
	}
	ref_release(&discovery->ref);
	if (rc == -ETIMEDOUT)
		stop_wait(discovery);
	return rc;
}

static int start_wait(const void *data, json_t **result, struct error *err)
{
	const struct start_args *args = data;
	struct reconnection defaults = drive_options_in_force().reconnection;
	struct reconnection reconnection = RECONNECTION_OF(args, defaults);
	const char *hostnqn = args->hostnqn ?: default_hostnqn();
	struct nvme_ip_address address;

	(void)result;
	if (strcasecmp(args->trtype, "TCP") != 0)
		return error_set(err, -ENOTSUP, "trtype '%s' is not supported; use TCP",
				 args->trtype);
	if (reconnection_check(reconnection, err) || check_nqn("hostnqn", hostnqn, err) ||
	    nvme_ip_address_resolve_wait(args->adrfam, args->traddr, args->trsvcid ?: DEFAULT_PORT,
					 &address, err))
		return err->code;

	struct discovery *discovery = find(args->name, &address);

	if (discovery)
		return error_set(
			err, -EEXIST,
			"NVMe discovery %s has that name or that address already; stop it first",
			discovery->name);
	if (bdev_is_stopping())
		return error_set(err, -ECANCELED, "the daemon is stopping");
	discovery = zalloc(sizeof(*discovery));
	if (fiber_spawn(discover_wait, discovery)) {
		free(discovery);
		return error_set(err, -ENOMEM, "no memory is left for a discovery service");
	}
	*discovery = (struct discovery){.name = string_copy(args->name),
					.hostnqn = string_copy(hostnqn),
					.address = address,
					.reconnection = reconnection,
					.numbers = json_object()};
	json_object_update(discovery->numbers, args->numbers);
	ref_hold(&discovery->ref);
	list_append(&discoveries, &discovery->link);
	config_add(&discovery->config, &discovery_kind, args->name);
	take_over_add(&discovery->take_over, &take_over_ops, args->name);

	json_t *entries = json_object_get(take_over_inherited(KIND, args->name), "entries");

	if (entries)
		return inherit_log_wait(discovery, entries, err);
	if (!args->wait_for_attach && !args->attach_timeout_ms)
		return 0;
	return await_attachment_wait(discovery, args->attach_timeout_ms, err);
}

RPC_METHOD(bdev_nvme_start_discovery, start_wait, struct start_args,
	   RPC_RUNTIME | RPC_MAKES(discovery_kind, "name"),
	   "Keeps attached, by all their paths, the subsystems that a discovery controller lists.",
	   RPC_REQUIRED(name, "The service's name. `nvme` gives the controllers `nvme0` and so on"),
	   RPC_REQUIRED(trtype, "The transport, `TCP`, in any case"),
	   RPC_REQUIRED(traddr, "The discovery controller's address or host name"),
	   RPC_OPTIONAL(adrfam, "`IPv4` or `IPv6`; by default what the address is"),
	   RPC_OPTIONAL(trsvcid, "Its port; 8009 by default"),
	   RPC_OPTIONAL(hostnqn, "The name by which targets know this host"),
	   RPC_OPTIONAL(wait_for_attach, "Answer only when each path in the log has been tried",
			RPC_DEFAULT(false)),
	   RPC_OPTIONAL(attach_timeout_ms, "The same, but stop the service after this long",
			RPC_RANGE(0, UINT32_MAX)),
	   RECONNECTION_PARAMS,
	   RPC_SAVED(numbers, "Each subsystem's number, in its controller's name"));

static int stop_by_name_wait(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct start_args *)data)->name;
	struct discovery *discovery = find(name, NULL);
	const struct remote *remote;

	(void)result;
	if (!discovery || discovery->ref.going)
		return error_set(
			err, -ENOENT,
			"no NVMe discovery service is named %s; bdev_nvme_get_discovery_info "
			"lists them",
			name);
	list_for_each(remote, &remotes, link)
		if (is_its(discovery, remote) && disks_guard_removal(&remote->disks, err))
			return err->code;
	stop_wait(discovery);
	return 0;
}

RPC_METHOD(bdev_nvme_stop_discovery, stop_by_name_wait, struct start_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(discovery_kind, "name"),
	   "Stops a discovery service, and detaches its controllers.",
	   RPC_REQUIRED(name, "The service"));

static int get_info(const void *data, json_t **result, struct error *err)
{
	const struct discovery *discovery;

	(void)data, (void)err;
	*result = json_array();
	list_for_each(discovery, &discoveries, link)
		json_array_append_new(*result,
				      json_pack("{ss so s[] so*}", "name", discovery->name, "trid",
						json_trid(&discovery->address, NVME_DISCOVERY_NQN),
						"referrals", "error",
						discovery->error.code
							? rpc_json_text(discovery->error.message)
							: NULL));
	return 0;
}

RPC_METHOD(bdev_nvme_get_discovery_info, get_info, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the discovery services, each with its `error` while it cannot read its log.");
