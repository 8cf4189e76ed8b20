/* The subsystems: creating, listing, saving and deleting them. */
#include "export.h"

#include <string.h>

#define DEFAULT_MAX_NAMESPACES 32
#define MAX_CNTLID 0xffef

static struct list subsystems = LIST_INIT(subsystems);

struct subsystem *nvmf_subsystem_get(const char *nqn, struct error *err)
{
	struct subsystem *subsystem;

	list_for_each(subsystem, &subsystems, link)
		if (!strcmp(subsystem->target->options.nqn, nqn))
			return subsystem;
	error_set(err, -ENODEV, "there is no subsystem %.230s; see nvmf_get_subsystems", nqn);
	return NULL;
}

int nvmf_subsystem_change_wait(const char *nqn, subsystem_change *change_wait, const void *args,
			       json_t **result, struct error *err)
{
	struct subsystem *subsystem = nvmf_subsystem_get(nqn, err);

	if (!subsystem)
		return RPC_INVALID_PARAMS;
	ref_lock_wait(&subsystem->ref);

	int rc = subsystem->ref.going ? error_set(err, -ENODEV, "it has been deleted")
				      : change_wait(subsystem, args, result, err);

	if (ref_unlock(&subsystem->ref) && subsystem->ref.going)
		free(subsystem);
	if (rc)
		error_prefix(err, "subsystem %s", nqn);
	return rc ? RPC_INVALID_PARAMS : 0;
}

static int open_sockets(struct config_object *config, struct error *err)
{
	struct endpoint *endpoint;

	list_for_each(endpoint, &container_of(config, struct subsystem, config)->endpoints, link)
		if (nvmf_endpoint_listen(endpoint, err))
			return err->code;
	return 0;
}

struct subsystem_args {
	const char *nqn, *serial_number, *model_number;
	uint32_t max_namespaces, min_cntlid, max_cntlid;
	bool allow_any_host;
};

static int create(const void *data, json_t **result, struct error *err)
{
	const struct subsystem_args *args = data;

	(void)result;
	if (nvmf_subsystem_get(args->nqn, NULL))
		return error_set(err, RPC_INTERNAL_ERROR, "subsystem %s exists already", args->nqn);

	struct subsystem *subsystem = zalloc(sizeof(*subsystem));
	struct nvmet_subsystem_options options = {
		.nqn = args->nqn,
		.serial_number = args->serial_number,
		.model_number = args->model_number,
		.max_namespaces = args->max_namespaces ?: DEFAULT_MAX_NAMESPACES,
		.min_cntlid = args->min_cntlid,
		.max_cntlid = args->max_cntlid,
		.config = &subsystem->config,
		.completed = open_sockets,
	};

	if (!(subsystem->target = nvmet_subsystem_create(&options, err))) {
		free(subsystem);
		return RPC_INTERNAL_ERROR;
	}
	subsystem->allow_any_host = args->allow_any_host;
	list_init(&subsystem->endpoints);
	list_append(&subsystems, &subsystem->link);
	config_add(&subsystem->config, &subsystem_kind, args->nqn);
	return 0;
}

RPC_METHOD(nvmf_create_subsystem, create, struct subsystem_args,
	   RPC_RUNTIME | RPC_MAKES(subsystem_kind, "nqn"),
	   "Creates an NVMe subsystem, with no namespaces or listeners yet.",
	   RPC_REQUIRED(nqn, "Its name, as in nqn.2024-01.org.example:vm1"),
	   RPC_OPTIONAL(serial_number, "Up to 20 characters", RPC_DEFAULT("00000000000000000000")),
	   /* Guests name disks in /dev/disk/by-id after the model, so this stays SPDK's. */
	   RPC_OPTIONAL(model_number, "Up to 40 characters", RPC_DEFAULT("SPDK bdev Controller")),
	   RPC_OPTIONAL(max_namespaces, "The highest NSID; 0 means 32",
			RPC_RANGE(0, NVMET_MAX_NAMESPACES)),
	   RPC_OPTIONAL(allow_any_host,
			"Only reported back: whoever can open a socket may connect"),
	   RPC_OPTIONAL(min_cntlid, "The lowest controller ID", RPC_DEFAULT(1),
			RPC_RANGE(1, MAX_CNTLID)),
	   RPC_OPTIONAL(max_cntlid, "The highest controller ID", RPC_DEFAULT(MAX_CNTLID),
			RPC_RANGE(1, MAX_CNTLID)),
	   TARGET_PARAM, RPC_ONLY(ana_reporting, false), RPC_ONLY(passthrough, false),
	   RPC_ONLY(enable_nssr, false), RPC_IGNORED(max_discard_size_kib),
	   RPC_IGNORED(max_write_zeroes_size_kib), RPC_IGNORED(dmrsl), RPC_IGNORED(wzsl));

static void take_down_wait(struct subsystem *subsystem)
{
	struct endpoint *endpoint;

	list_remove(&subsystem->link);
	config_remove(&subsystem->config);
	ref_retire(&subsystem->ref);
	list_for_each_safe(endpoint, &subsystem->endpoints, link)
		nvmf_endpoint_close_wait(endpoint);
	nvmet_subsystem_destroy_wait(subsystem->target);
}

static int delete_wait(struct subsystem *subsystem, const void *args, json_t **result,
		       struct error *err)
{
	(void)args, (void)result;
	if (nvmet_guard_namespaces(subsystem->target, err))
		return err->code;
	take_down_wait(subsystem);
	return 0;
}

SUBSYSTEM_METHOD(nvmf_delete_subsystem, delete_wait, struct subsystem_args,
		 RPC_GUARDED | RPC_DELETES(subsystem_kind, "nqn"),
		 "Deletes a subsystem with its sockets, and drops their clients. Its bdevs stay.");

/* The parameters that would create it. */
static json_t *options_json(const struct subsystem *subsystem)
{
	const struct nvmet_subsystem_options *options = &subsystem->target->options;

	return json_pack("{ss sb ss ss si si si}", "nqn", options->nqn, "allow_any_host",
			 subsystem->allow_any_host, "serial_number", options->serial_number,
			 "model_number", options->model_number, "max_namespaces",
			 options->max_namespaces, "min_cntlid", options->min_cntlid, "max_cntlid",
			 options->max_cntlid);
}

static json_t *describe(const struct subsystem *subsystem)
{
	json_t *object = options_json(subsystem);
	json_t *addresses = json_array(), *namespaces = json_array();
	json_auto_t *missing = json_array();
	const struct nvmet_namespace *namespace;
	const struct endpoint *endpoint;

	list_for_each(endpoint, &subsystem->endpoints, link)
		json_array_append_new(addresses, nvmf_endpoint_address(endpoint));
	nvmet_for_each_namespace(namespace, subsystem->target) {
		json_t *entry = nvmf_namespace_json(namespace);

		json_object_set(entry, "name", json_object_get(entry, "bdev_name"));
		json_array_append_new(namespaces, entry);
	}
	json_object_update_new(object, json_pack("{ss so s[] sb so}", "subtype", "NVMe",
						 "listen_addresses", addresses, "hosts",
						 "passthrough", false, "namespaces", namespaces));
	nvmet_describe_missing(subsystem->target, missing);
	if (json_array_size(missing))
		json_object_update_new(object, json_pack("{ss sO}", "state", "disk_missing",
							 "missing_disks", missing));
	return object;
}

static int get_subsystems(const void *data, json_t **result, struct error *err)
{
	const struct subsystem_args *args = data;
	const struct subsystem *subsystem, *only = NULL;

	if (args->nqn && !(only = nvmf_subsystem_get(args->nqn, err)))
		return err->code;
	*result = json_array();
	list_for_each(subsystem, &subsystems, link)
		if (!only || subsystem == only)
			json_array_append_new(*result, describe(subsystem));
	return 0;
}

RPC_METHOD(nvmf_get_subsystems, get_subsystems, struct subsystem_args, RPC_RUNTIME,
	   "Lists the NVMe subsystems, with their namespaces and listeners.",
	   RPC_OPTIONAL(nqn, "Only this subsystem"), TARGET_PARAM);

static void save_endpoint(const struct endpoint *endpoint, json_t *calls)
{
	AUTO_FREE char *socket = path_absolute(endpoint->server.path);
	json_t *address = nvmf_endpoint_address(endpoint);

	json_object_set_new(address, "traddr", rpc_json_path(endpoint->traddr));
	config_waiting_call(calls, "nvmf_subsystem_add_listener",
			    json_pack("{ss so}", "nqn", endpoint->target->options.nqn,
				      "listen_address", address),
			    endpoint->server.listener ? NULL
						      : "it waits for its namespaces' disks");
	queue_group_save_config(&endpoint->group, socket, calls);
}

/* Listeners come last, so that no client meets a subsystem without its namespaces. */
static void save(const struct config_object *object, json_t *calls)
{
	const struct subsystem *subsystem = container_of(object, struct subsystem, config);
	const struct nvmet_subsystem *target = subsystem->target;
	const struct endpoint *endpoint;

	config_call(calls, "nvmf_create_subsystem", options_json(subsystem));
	for (uint32_t i = 0; i < target->options.max_namespaces; i++)
		if (target->namespaces[i].export)
			bdev_export_save(
				target->namespaces[i].export, calls, "nvmf_subsystem_add_ns",
				json_pack("{ss so}", "nqn", target->options.nqn, "namespace",
					  nvmf_namespace_json(&target->namespaces[i])));
	list_for_each(endpoint, &subsystem->endpoints, link)
		save_endpoint(endpoint, calls);
}

const struct config_kind subsystem_kind = {
	.name = "NVMe subsystem",
	.subsystem = "nvmf",
	.stage = CONFIG_OBJECTS,
	.save = save,
};

/* A bdev of our own that is attached here has users, who need the subsystem until they end. */
static void stop_wait(void *arg)
{
	struct subsystem *subsystem = arg;
	struct endpoint *endpoint;

	mutex_lock_wait(&subsystem->ref.lock);
	if (!subsystem->ref.going) {
		list_for_each(endpoint, &subsystem->endpoints, link)
			if (endpoint->server.listener)
				listener_outlast_self_wait(endpoint->server.listener);
		take_down_wait(subsystem);
	}
	if (ref_unlock(&subsystem->ref))
		free(subsystem);
}

static void shutdown_wait(void)
{
	struct subsystem *subsystem;
	struct crew crew = {0};

	list_for_each_safe(subsystem, &subsystems, link) {
		ref_hold(&subsystem->ref);
		crew_add_wait(&crew, stop_wait, subsystem);
	}
	crew_finish_wait(&crew);
}

RPC_SUBSYSTEM(nvmf, .depends_on = {"bdev"}, .shutdown_wait = shutdown_wait);
