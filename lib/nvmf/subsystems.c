/* The subsystems: creating, listing, saving and deleting them. */
#include "internal.h"

#include <penstock/guest_memory.h>
#include <string.h>

#define DEFAULT_MAX_NAMESPACES 32
#define MAX_CNTLID 0xffef
#define DEFAULT_SERIAL "00000000000000000000"

/* Guests name disks in /dev/disk/by-id after the model, so this stays SPDK's. */
#define DEFAULT_MODEL "SPDK bdev Controller"

struct list nvmf_subsystems = LIST_INIT(nvmf_subsystems);
struct nvmf_subsystem *nvmf_discovery;

const char *nvmf_subsystem_nqn(const struct nvmf_subsystem *subsystem)
{
	return subsystem->target->options.nqn;
}

struct nvmf_subsystem *nvmf_subsystem_get(const char *nqn, struct error *err)
{
	struct nvmf_subsystem *subsystem;

	list_for_each(subsystem, &nvmf_subsystems, link)
		if (!strcmp(subsystem->target->options.nqn, nqn))
			return subsystem;
	error_set(err, -ENODEV, "there is no subsystem %.230s; see nvmf_get_subsystems", nqn);
	return NULL;
}

int nvmf_subsystem_change_wait(const char *nqn, subsystem_change *change_wait, const void *args,
			       json_t **result, struct error *err)
{
	struct nvmf_subsystem *subsystem = nvmf_subsystem_get(nqn, err);

	if (!subsystem)
		return RPC_INVALID_PARAMS;
	ref_lock_wait(&subsystem->ref);

	int rc = subsystem->ref.going ? error_set(err, -ENODEV, "it has been deleted")
				      : change_wait(subsystem, args, result, err);

	/* Nobody makes that one, so it joins the configuration with its first change. */
	if (!rc && subsystem == nvmf_discovery && !subsystem->config.entry)
		config_add(&subsystem->config, &subsystem_kind, nqn);
	if (ref_unlock(&subsystem->ref) && subsystem->ref.going)
		free(subsystem);
	if (rc)
		error_prefix(err, "subsystem %s", nqn);
	return rc && rc != RPC_INTERNAL_ERROR ? RPC_INVALID_PARAMS : rc;
}

static int open_sockets(struct config_object *config, struct error *err)
{
	struct nvmf_subsystem *subsystem = container_of(config, struct nvmf_subsystem, config);
	struct nvmf_listener *listener;

	list_for_each(listener, &subsystem->listeners, link)
		if (listener->transport->completed && listener->transport->completed(listener, err))
			return err->code;
	return 0;
}

static struct nvmf_subsystem *add_subsystem(struct nvmet_subsystem_options options,
					    bool allow_any_host, struct error *err)
{
	struct nvmf_subsystem *subsystem = zalloc(sizeof(*subsystem));

	options.config = &subsystem->config;
	options.completed = open_sockets;
	if (!(subsystem->target = nvmet_subsystem_create(&options, err))) {
		free(subsystem);
		return NULL;
	}
	subsystem->allow_any_host = allow_any_host;
	list_init(&subsystem->listeners);
	list_init(&subsystem->hosts);
	list_init(&subsystem->associations);
	list_init(&subsystem->visitors);
	list_append(&nvmf_subsystems, &subsystem->link);
	return subsystem;
}

struct subsystem_args {
	const char *nqn, *serial_number, *model_number;
	uint32_t max_namespaces, min_cntlid, max_cntlid;
	bool allow_any_host, ana_reporting, pin_memory;
};

static int create(const void *data, json_t **result, struct error *err)
{
	const struct subsystem_args *args = data;

	(void)result;
	if (nvmf_subsystem_get(args->nqn, NULL))
		return error_set(err, RPC_INTERNAL_ERROR, "subsystem %s exists already", args->nqn);

	struct nvmet_subsystem_options options = {
		.nqn = args->nqn,
		.serial_number = args->serial_number,
		.model_number = args->model_number,
		.max_namespaces = args->max_namespaces ?: DEFAULT_MAX_NAMESPACES,
		.min_cntlid = args->min_cntlid,
		.max_cntlid = args->max_cntlid,
		.reports_ana = args->ana_reporting,
		.pins_memory = args->pin_memory,
	};
	struct nvmf_subsystem *subsystem = add_subsystem(options, args->allow_any_host, err);

	if (!subsystem)
		return RPC_INTERNAL_ERROR;
	config_add(&subsystem->config, &subsystem_kind, args->nqn);
	return 0;
}

RPC_METHOD(nvmf_create_subsystem, create, struct subsystem_args,
	   RPC_RUNTIME | RPC_MAKES(subsystem_kind, "nqn"),
	   "Creates an NVMe subsystem, with no namespaces or listeners yet.",
	   RPC_REQUIRED(nqn, "Its name, as in nqn.2024-01.org.example:vm1"),
	   RPC_OPTIONAL(serial_number, "Up to 20 characters", RPC_DEFAULT(DEFAULT_SERIAL)),
	   RPC_OPTIONAL(model_number, "Up to 40 characters", RPC_DEFAULT(DEFAULT_MODEL)),
	   RPC_OPTIONAL(max_namespaces, "The highest NSID; 0 means 32",
			RPC_RANGE(0, NVMET_MAX_NAMESPACES)),
	   RPC_OPTIONAL(allow_any_host, "Lets hosts that are not on its list connect over TCP"),
	   RPC_OPTIONAL(ana_reporting, "Tells hosts the ANA state of each listener"),
	   RPC_OPTIONAL(min_cntlid, "The lowest controller ID", RPC_DEFAULT(1),
			RPC_RANGE(1, MAX_CNTLID)),
	   RPC_OPTIONAL(max_cntlid, "The highest controller ID", RPC_DEFAULT(MAX_CNTLID),
			RPC_RANGE(1, MAX_CNTLID)),
	   PIN_MEMORY_PARAM, TARGET_PARAM, RPC_ONLY(passthrough, false),
	   RPC_ONLY(enable_nssr, false), RPC_IGNORED(max_discard_size_kib),
	   RPC_IGNORED(max_write_zeroes_size_kib), RPC_IGNORED(dmrsl), RPC_IGNORED(wzsl));

/* Its hosts are stopped together, so that none is served while another's disk drains. */
static void take_down_wait(struct nvmf_subsystem *subsystem)
{
	struct nvmf_listener *listener;
	struct nvmf_host *host;

	list_remove(&subsystem->link);
	config_remove(&subsystem->config);
	ref_retire(&subsystem->ref);
	nvmf_associations_drop_wait(subsystem, NULL, NULL);
	list_for_each_safe(listener, &subsystem->listeners, link)
		nvmf_listener_close_wait(listener);
	while (subsystem->connecting)
		condition_wait(&subsystem->changed, WAIT_FOREVER);
	list_for_each_safe(host, &subsystem->hosts, link)
		nvmf_host_free(host);
	nvmf_visitors_free(subsystem);
	nvmet_subsystem_destroy_wait(subsystem->target);
	if (subsystem == nvmf_discovery)
		nvmf_discovery = NULL;
}

static int delete_wait(struct nvmf_subsystem *subsystem, const void *args, json_t **result,
		       struct error *err)
{
	(void)args, (void)result;
	if (subsystem == nvmf_discovery)
		return error_set(
			err, -EINVAL,
			"it is always there; to keep hosts out of it, use nvmf_subsystem_allow_any_host");
	if (nvmet_guard_namespaces(subsystem->target, err))
		return err->code;
	take_down_wait(subsystem);
	return 0;
}

SUBSYSTEM_METHOD(nvmf_delete_subsystem, delete_wait, struct subsystem_args,
		 RPC_GUARDED | RPC_DELETES(subsystem_kind, "nqn"),
		 "Deletes a subsystem with its listeners, and drops its hosts. Its bdevs stay.");

/* The parameters that would create it, or for discovery's, set it. */
static json_t *options_json(const struct nvmf_subsystem *subsystem)
{
	const struct nvmet_subsystem_options *options = &subsystem->target->options;

	if (options->is_discovery)
		return json_pack("{ss sb}", "nqn", options->nqn, "allow_any_host",
				 subsystem->allow_any_host);
	return json_pack("{ss sb ss ss si si si so* so*}", "nqn", options->nqn, "allow_any_host",
			 subsystem->allow_any_host, "serial_number", options->serial_number,
			 "model_number", options->model_number, "max_namespaces",
			 options->max_namespaces, "min_cntlid", options->min_cntlid, "max_cntlid",
			 options->max_cntlid, "ana_reporting",
			 options->reports_ana ? json_true() : NULL, "pin_memory",
			 options->pins_memory ? json_true() : NULL);
}

static void describe_namespaces(const struct nvmet_subsystem *target, json_t *object)
{
	json_t *namespaces = json_array();
	json_auto_t *missing = json_array();
	const struct nvmet_namespace *namespace;

	nvmet_for_each_namespace(namespace, target) {
		json_t *entry = nvmf_namespace_json(target, namespace);

		json_object_set(entry, "name", json_object_get(entry, "bdev_name"));
		json_array_append_new(namespaces, entry);
	}
	json_object_update_new(
		object, json_pack("{sb so}", "passthrough", false, "namespaces", namespaces));
	nvmet_describe_missing(target, missing);
	if (json_array_size(missing))
		json_object_update_new(object, json_pack("{ss sO}", "state", "disk_missing",
							 "missing_disks", missing));
}

static json_t *describe(const struct nvmf_subsystem *subsystem)
{
	json_t *object = options_json(subsystem), *addresses = json_array(), *hosts = json_array();
	bool is_discovery = subsystem == nvmf_discovery;
	const struct nvmf_listener *listener;
	const struct nvmf_host *host;

	list_for_each(listener, &subsystem->listeners, link)
		json_array_append_new(addresses, listener->transport->address(listener));
	list_for_each(host, &subsystem->hosts, link)
		json_array_append_new(hosts, json_pack("{ss}", "nqn", host->nqn));
	json_object_update_new(object, json_pack("{ss so so}", "subtype",
						 is_discovery ? "Discovery" : "NVMe",
						 "listen_addresses", addresses, "hosts", hosts));
	if (!is_discovery)
		describe_namespaces(subsystem->target, object);
	return object;
}

static int get_subsystems(const void *data, json_t **result, struct error *err)
{
	const struct subsystem_args *args = data;
	const struct nvmf_subsystem *subsystem, *only = NULL;

	if (args->nqn && !(only = nvmf_subsystem_get(args->nqn, err)))
		return err->code;
	*result = json_array();
	/* Scripts for vfio-user alone take the first for one that they have made. */
	list_for_each(subsystem, &nvmf_subsystems, link)
		if (only ? subsystem == only : subsystem != nvmf_discovery || nvmf_has_fabric())
			json_array_append_new(*result, describe(subsystem));
	return 0;
}

RPC_METHOD(
	nvmf_get_subsystems, get_subsystems, struct subsystem_args, RPC_RUNTIME,
	"Lists the NVMe subsystems, with their namespaces, listeners and hosts. Once there is a TCP "
	"transport, the first is for discovery.",
	RPC_OPTIONAL(nqn, "Only this subsystem"), TARGET_PARAM);

static void save_namespace(const struct nvmet_subsystem *target,
			   const struct nvmet_namespace *namespace, json_t *calls)
{
	bdev_export_save(namespace->export, calls, "nvmf_subsystem_add_ns",
			 json_pack("{ss so so*}", "nqn", target->options.nqn, "namespace",
				   nvmf_namespace_json(target, namespace), "shared",
				   namespace->export->options.exclusive ? NULL : json_true()));
}

/* Listeners come last, so that no client meets a subsystem without its namespaces or hosts. */
static void save(const struct config_object *object, json_t *calls)
{
	const struct nvmf_subsystem *subsystem =
		container_of(object, struct nvmf_subsystem, config);
	const struct nvmet_subsystem *target = subsystem->target;
	const struct nvmf_listener *listener;
	const struct nvmf_host *host;

	config_call(calls,
		    subsystem == nvmf_discovery ? "nvmf_subsystem_allow_any_host"
						: "nvmf_create_subsystem",
		    options_json(subsystem));
	list_for_each(host, &subsystem->hosts, link)
		config_call(calls, "nvmf_subsystem_add_host",
			    json_pack("{ss ss ss*}", "nqn", target->options.nqn, "host", host->nqn,
				      "psk", host->psk));
	for (uint32_t i = 0; i < target->options.max_namespaces; i++)
		if (target->namespaces[i].export)
			save_namespace(target, &target->namespaces[i], calls);
	list_for_each(listener, &subsystem->listeners, link)
		listener->transport->save(listener, calls);
}

const struct config_kind subsystem_kind = {
	.name = "NVMe subsystem",
	.subsystem = "nvmf",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

/* A bdev of our own that is attached here has users, who need the subsystem until they end. */
static void stop_wait(void *arg)
{
	struct nvmf_subsystem *subsystem = arg;
	struct nvmf_listener *listener;

	mutex_lock_wait(&subsystem->ref.lock);
	if (!subsystem->ref.going) {
		list_for_each(listener, &subsystem->listeners, link)
			if (listener->transport->outlast_self_wait)
				listener->transport->outlast_self_wait(listener);
		take_down_wait(subsystem);
	}
	if (ref_unlock(&subsystem->ref))
		free(subsystem);
}

static int init_wait(struct error *err)
{
	const struct nvmet_subsystem_options options = {
		.nqn = NVME_DISCOVERY_NQN,
		.serial_number = DEFAULT_SERIAL,
		.model_number = DEFAULT_MODEL,
		.min_cntlid = 1,
		.max_cntlid = MAX_CNTLID,
		.is_discovery = true,
	};

	nvmf_discovery = add_subsystem(options, true, err);
	return nvmf_discovery ? 0 : err->code;
}

/* Discovery goes first, so that no host is told that the others have been deleted. */
static void shutdown_wait(void)
{
	struct nvmf_subsystem *subsystem;
	struct crew crew = {0};

	list_for_each_safe(subsystem, &nvmf_subsystems, link) {
		ref_hold(&subsystem->ref);
		crew_add_wait(&crew, stop_wait, subsystem);
	}
	crew_finish_wait(&crew);
}

RPC_SUBSYSTEM(nvmf, .depends_on = {"bdev", "keyring"}, .init_wait = init_wait,
	      .shutdown_wait = shutdown_wait);
