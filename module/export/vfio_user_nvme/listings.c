/* SPDK's other views of what nvmf_get_subsystems and nvmf_subsystem_get_controllers tell. */
#include "export.h"

#include <penstock/env.h>

struct subsystem_args {
	const char *nqn;
};

typedef void endpoint_lister(const struct endpoint *endpoint, json_t *list);

static int list_endpoints(const struct subsystem_args *args, endpoint_lister *add, json_t **result,
			  struct error *err)
{
	const struct subsystem *subsystem = nvmf_subsystem_get(args->nqn, err);
	const struct endpoint *endpoint;

	if (!subsystem) {
		rpc_error_mention(err, "Invalid parameters");
		return RPC_INVALID_PARAMS;
	}
	*result = json_array();
	list_for_each(endpoint, &subsystem->endpoints, link)
		add(endpoint, *result);
	return 0;
}

static void add_listener(const struct endpoint *endpoint, json_t *list)
{
	json_array_append_new(list, json_pack("{so}", "address", nvmf_endpoint_address(endpoint)));
}

static int get_listeners(const void *data, json_t **result, struct error *err)
{
	return list_endpoints(data, add_listener, result, err);
}

RPC_METHOD(nvmf_subsystem_get_listeners, get_listeners, struct subsystem_args, RPC_RUNTIME,
	   "Lists a subsystem's sockets.", NQN_PARAM, TARGET_PARAM);

static void add_queue_pairs(const struct endpoint *endpoint, json_t *list)
{
	json_auto_t *pairs =
		endpoint->controller ? nvmet_controller_list_pairs(endpoint->controller) : NULL;
	json_t *pair;
	size_t index;

	json_array_foreach(pairs, index, pair) {
		json_object_set_new(pair, "listen_address", nvmf_endpoint_address(endpoint));
		json_array_append(list, pair);
	}
}

static int get_queue_pairs(const void *data, json_t **result, struct error *err)
{
	return list_endpoints(data, add_queue_pairs, result, err);
}

RPC_METHOD(nvmf_subsystem_get_qpairs, get_queue_pairs, struct subsystem_args, RPC_RUNTIME,
	   "Lists the submission queues of a subsystem's controllers.", NQN_PARAM, TARGET_PARAM);

static int get_stats(const void *data, json_t **result, struct error *err)
{
	struct nvmet_totals totals = nvmet_totals();
	json_t *transports =
		nvmf_transport.exists ? json_pack("[{ss}]", "trtype", TRTYPE) : json_array();

	(void)data, (void)err;
	*result = json_pack("{so s[{ss so so so so si so so}]}", "tick_rate",
			    rpc_json_u64(env_ticks_per_second()), "poll_groups", "name", "nvmf_tgt",
			    "admin_qpairs", rpc_json_u64(totals.admin_queues), "io_qpairs",
			    rpc_json_u64(totals.io_queues), "current_admin_qpairs",
			    rpc_json_u64(totals.present_admin_queues), "current_io_qpairs",
			    rpc_json_u64(totals.present_io_queues), "pending_bdev_io", 0,
			    "completed_nvme_io", rpc_json_u64(totals.commands), "transports",
			    transports);
	return 0;
}

RPC_METHOD(nvmf_get_stats, get_stats, RPC_NO_ARGS, RPC_RUNTIME,
	   "Counts the NVMe controllers' queues and commands, as one poll group, since queues move "
	   "between reactors.",
	   TARGET_PARAM);
