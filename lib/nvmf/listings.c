/* The methods that list a subsystem's listeners, controllers and queues. */
#include "internal.h"

#include <penstock/env.h>

json_t *nvmf_address_json(const struct nvmf_port *port, const struct nvme_ip_address *address)
{
	return json_pack("{ss ss ss ss}", "trtype", port->transport->trtype, "adrfam",
			 address->adrfam, "traddr", address->traddr, "trsvcid", address->trsvcid);
}

static json_t *describe_association(const struct nvmf_association *association)
{
	const struct nvmf_port *port = association->port;
	json_t *queues = json_array();
	const struct nvmf_pair *pair;

	list_for_each(pair, &association->io_pairs, link)
		json_array_append_new(
			queues, queue_describe(pair->queue,
					       json_pack("{si si si}", "qid", pair->id, "size",
							 pair->size, "index", pair->queue->index)));
	/* SPDK counts the admin queue among the I/O queues. */
	return json_pack("{si ss so so sI ss so so}", "cntlid", association->controller.id,
			 "cntrltype", association->subsystem == nvmf_discovery ? "discovery" : "io",
			 "hostnqn", rpc_json_text(association->visitor->nqn), "hostid",
			 rpc_json_uuid(association->visitor->id), "num_io_qpairs",
			 (json_int_t)json_array_size(queues) + 1, "state",
			 association->is_ending ? "disconnecting"
						: nvmet_controller_state(&association->controller),
			 "listen_address", nvmf_address_json(port, &port->address), "queues",
			 queues);
}

/* One that has not been placed yet is shown on the first reactor. */
static json_t *thread_name(const struct queue *queue)
{
	unsigned index = reactor_count() - 1;

	while (index && reactor_at(index) != queue->reactor)
		index--;
	return rpc_json_thread_name(index);
}

static json_t *describe_pair(const struct nvmf_pair *pair)
{
	const struct nvmf_association *association = pair->association;
	const struct nvmf_port *port = association->port;

	return json_pack("{si si ss so so so so}", "cntlid", association->controller.id, "qid",
			 pair->id, "state", pair->ref.going ? "deactivating" : "enabled", "thread",
			 thread_name(pair->queue), "hostnqn",
			 rpc_json_text(association->visitor->nqn), "listen_address",
			 nvmf_address_json(port, &port->address), "peer_address",
			 nvmf_address_json(port, &pair->peer));
}

/* Of a transport that keeps its own controllers. Takes `found` over. */
static void add_own(const struct nvmf_listener *listener, json_t *found, json_t *list)
{
	json_t *item;
	size_t index;

	json_array_foreach(found, index, item)
		json_object_set_new(item, "listen_address", listener->transport->address(listener));
	json_array_extend(list, found);
	json_decref(found);
}

bool nvmf_listener_has_hosts(const struct nvmf_listener *listener)
{
	const struct nvmf_association *association;

	list_for_each(association, &listener->subsystem->associations, link)
		if (association->port == listener->port)
			return true;

	json_auto_t *own = listener->port ? NULL : listener->transport->list_controllers(listener);

	return json_array_size(own);
}

static void list_controllers(const struct nvmf_subsystem *subsystem, json_t *list)
{
	const struct nvmf_association *association;
	const struct nvmf_listener *listener;

	list_for_each(listener, &subsystem->listeners, link)
		if (!listener->port)
			add_own(listener, listener->transport->list_controllers(listener), list);
	list_for_each(association, &subsystem->associations, link)
		json_array_append_new(list, describe_association(association));
}

static void list_pairs(const struct nvmf_subsystem *subsystem, json_t *list)
{
	const struct nvmf_association *association;
	const struct nvmf_listener *listener;
	const struct nvmf_pair *pair;

	list_for_each(listener, &subsystem->listeners, link)
		if (!listener->port)
			add_own(listener, listener->transport->list_pairs(listener), list);
	list_for_each(association, &subsystem->associations, link) {
		if (association->admin)
			json_array_append_new(list, describe_pair(association->admin));
		list_for_each(pair, &association->io_pairs, link)
			json_array_append_new(list, describe_pair(pair));
	}
}

static void list_listeners(const struct nvmf_subsystem *subsystem, json_t *list)
{
	const struct nvmet_subsystem_options *options = &subsystem->target->options;
	const struct nvmf_listener *listener;

	list_for_each(listener, &subsystem->listeners, link) {
		json_t *states = options->reports_ana ? json_array() : NULL;

		for (uint32_t i = 0; states && i < options->max_namespaces; i++)
			json_array_append_new(
				states, json_pack("{si ss}", "ana_group", i + 1, "ana_state",
						  nvme_ana_state_name(listener->ana_states[i])));
		json_array_append_new(list, json_pack("{so so*}", "address",
						      listener->transport->address(listener),
						      "ana_states", states));
	}
}

struct subsystem_args {
	const char *nqn;
};

static int answer_with(void (*list)(const struct nvmf_subsystem *subsystem, json_t *list),
		       const struct subsystem_args *args, json_t **result, struct error *err)
{
	const struct nvmf_subsystem *subsystem = nvmf_subsystem_get(args->nqn, err);

	if (!subsystem) {
		rpc_error_mention(err, "Invalid parameters");
		return RPC_INVALID_PARAMS;
	}
	*result = json_array();
	list(subsystem, *result);
	return 0;
}

static int get_controllers(const void *data, json_t **result, struct error *err)
{
	return answer_with(list_controllers, data, result, err);
}

RPC_METHOD(nvmf_subsystem_get_controllers, get_controllers, struct subsystem_args, RPC_RUNTIME,
	   "Lists a subsystem's controllers that have a host, with their queues and counters.",
	   NQN_PARAM, TARGET_PARAM);

static int get_listeners(const void *data, json_t **result, struct error *err)
{
	return answer_with(list_listeners, data, result, err);
}

RPC_METHOD(nvmf_subsystem_get_listeners, get_listeners, struct subsystem_args, RPC_RUNTIME,
	   "Lists a subsystem's listeners, with their ANA states.", NQN_PARAM, TARGET_PARAM);

static int get_queue_pairs(const void *data, json_t **result, struct error *err)
{
	return answer_with(list_pairs, data, result, err);
}

RPC_METHOD(nvmf_subsystem_get_qpairs, get_queue_pairs, struct subsystem_args, RPC_RUNTIME,
	   "Lists the submission queues of a subsystem's controllers.", NQN_PARAM, TARGET_PARAM);

static int get_stats(const void *data, json_t **result, struct error *err)
{
	struct nvmet_totals totals = nvmet_totals();

	(void)data, (void)err;
	*result = json_pack("{so s[{ss so so so so si so so}]}", "tick_rate",
			    rpc_json_u64(env_ticks_per_second()), "poll_groups", "name", "nvmf_tgt",
			    "admin_qpairs", rpc_json_u64(totals.admin_queues), "io_qpairs",
			    rpc_json_u64(totals.io_queues), "current_admin_qpairs",
			    rpc_json_u64(totals.present_admin_queues), "current_io_qpairs",
			    rpc_json_u64(totals.present_io_queues), "pending_bdev_io", 0,
			    "completed_nvme_io", rpc_json_u64(totals.commands), "transports",
			    nvmf_transport_names());
	return 0;
}

RPC_METHOD(nvmf_get_stats, get_stats, RPC_NO_ARGS, RPC_RUNTIME,
	   "Counts the NVMe controllers' queues and commands, as one poll group, since queues move "
	   "between reactors.",
	   TARGET_PARAM);
