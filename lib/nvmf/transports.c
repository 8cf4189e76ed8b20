/* The transports that modules have registered, and the methods that create and list them. */
#include "internal.h"

#include <strings.h>

static struct list transports = LIST_INIT(transports);

/* By name, since the order of constructors is the linker's. */
void nvmf_transport_register(struct nvmf_transport *transport)
{
	struct list *place = &transports;
	struct nvmf_transport *other;

	list_for_each(other, &transports, link)
		if (strcasecmp(other->trtype, transport->trtype) < 0)
			place = &other->link;
	list_insert_after(place, &transport->link);
}

struct nvmf_transport *nvmf_transport_get(const char *trtype, struct error *err)
{
	struct nvmf_transport *transport;
	AUTO_FREE char *known = NULL;

	list_for_each(transport, &transports, link) {
		if (!strcasecmp(trtype, transport->trtype))
			return transport;

		AUTO_FREE char *others = known;

		known = others ? string_printf("%s or %s", others, transport->trtype)
			       : string_copy(transport->trtype);
	}
	error_set(err, RPC_INVALID_PARAMS, "transport type '%.32s' is not supported; use %s",
		  trtype, known);
	return NULL;
}

json_t *nvmf_transport_names(void)
{
	const struct nvmf_transport *transport;
	json_t *names = json_array();

	list_for_each(transport, &transports, link)
		if (transport->exists)
			json_array_append_new(names,
					      json_pack("{ss}", "trtype", transport->trtype));
	return names;
}

bool nvmf_has_fabric(void)
{
	const struct nvmf_transport *transport;

	list_for_each(transport, &transports, link)
		if (transport->exists && transport->is_fabric)
			return true;
	return false;
}

static json_t *describe(const struct nvmf_transport *transport, bool for_saving)
{
	json_t *object = json_pack("{ss}", "trtype", transport->trtype);

	json_object_update_new(object, transport->describe(for_saving));
	return object;
}

static void save(const struct config_object *object, json_t *calls)
{
	config_call(calls, "nvmf_create_transport",
		    describe(container_of(object, struct nvmf_transport, config), true));
}

static const struct config_kind transport_kind = {
	.name = "NVMe transport",
	.subsystem = "nvmf",
	.stage = CONFIG_PROVISIONS,
	.save = save,
	.hands_over = true,
};

static int create_transport(const void *data, json_t **result, struct error *err)
{
	const struct nvmf_transport_params *params = data;
	struct nvmf_transport *transport = nvmf_transport_get(params->trtype, err);

	(void)result;
	if (!transport)
		return err->code;
	if (transport->exists) {
		AUTO_FREE char *phrase =
			string_printf("Transport type '%s' already exists", params->trtype);

		error_set(err, RPC_INTERNAL_ERROR, "transport %s exists already",
			  transport->trtype);
		rpc_error_mention(err, phrase);
		return err->code;
	}
	transport->create(params);
	transport->exists = true;
	config_add(&transport->config, &transport_kind, transport->trtype);
	return 0;
}

RPC_METHOD(
	nvmf_create_transport, create_transport, struct nvmf_transport_params,
	RPC_RUNTIME | RPC_MAKES(transport_kind, "trtype"),
	"Lets NVMe subsystems be served over TCP, or over vfio-user.",
	RPC_REQUIRED(trtype, "TCP or VFIOUSER"),
	RPC_OPTIONAL(max_queue_depth, "TCP: entries in an I/O queue, up to 1024", RPC_DEFAULT(128)),
	RPC_OPTIONAL(max_io_qpairs_per_ctrlr, "TCP: I/O queues of a controller, up to 127",
		     RPC_DEFAULT(127)),
	RPC_OPTIONAL(in_capsule_data_size, "TCP: bytes that a write may send with its command",
		     RPC_DEFAULT(4096)),
	RPC_OPTIONAL(max_io_size, "TCP: bytes in a transfer, up to 1 MiB", RPC_DEFAULT(131072)),
	RPC_OPTIONAL(c2h_success, "TCP: a read's data stands for its completion",
		     RPC_DEFAULT(true)),
	RPC_OPTIONAL(disable_mappable_bar0,
		     "VFIOUSER: false lets clients map the doorbells, which are then polled always",
		     RPC_DEFAULT(true)),
	RPC_OPTIONAL(disable_shadow_doorbells,
		     "VFIOUSER: makes every ring of a trapped doorbell an exit"),
	TARGET_PARAM, RPC_ONLY(dif_insert_or_strip, false), RPC_ONLY(masked_oncs, []),
	RPC_IGNORED(masked_fuses), RPC_IGNORED(io_unit_size), RPC_IGNORED(max_aq_depth),
	RPC_IGNORED(num_shared_buffers), RPC_IGNORED(buf_cache_size),
	RPC_IGNORED(iobuf_small_cache_size), RPC_IGNORED(iobuf_large_cache_size),
	RPC_IGNORED(zcopy), RPC_IGNORED(num_cqe), RPC_IGNORED(max_srq_depth), RPC_IGNORED(no_srq),
	RPC_IGNORED(sock_priority), RPC_IGNORED(acceptor_backlog), RPC_IGNORED(abort_timeout_sec),
	RPC_IGNORED(no_wr_batching), RPC_IGNORED(control_msg_num),
	RPC_IGNORED(disable_adaptive_irq), RPC_IGNORED(acceptor_poll_rate),
	RPC_IGNORED(ack_timeout), RPC_IGNORED(data_wr_pool_size),
	RPC_IGNORED(disable_command_passthru), RPC_IGNORED(kas), RPC_IGNORED(min_kato));

static int get_transports(const void *data, json_t **result, struct error *err)
{
	const struct nvmf_transport_params *params = data;
	const struct nvmf_transport *transport, *only = NULL;

	if (params->trtype && !(only = nvmf_transport_get(params->trtype, err)))
		return err->code;
	*result = json_array();
	list_for_each(transport, &transports, link)
		if (transport->exists && (!only || transport == only))
			json_array_append_new(*result, describe(transport, false));
	return 0;
}

RPC_METHOD(nvmf_get_transports, get_transports, struct nvmf_transport_params, RPC_RUNTIME,
	   "Lists the transports that have been created.", RPC_OPTIONAL(trtype, "Only this one"),
	   TARGET_PARAM);

/* SPDK saves these whatever else it has. They concern what we lack, or have no limit on. */
RPC_IGNORED_METHOD(nvmf_set_config, RPC_STARTUP);
RPC_IGNORED_METHOD(nvmf_set_crdt, RPC_STARTUP);
RPC_IGNORED_METHOD(nvmf_set_max_subsystems, RPC_STARTUP);
