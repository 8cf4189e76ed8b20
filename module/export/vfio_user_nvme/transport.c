/* The one transport, which decides how guests ring their doorbells. */
#include "export.h"

#include <strings.h>

struct transport nvmf_transport;

int nvmf_check_trtype(const char *trtype, struct error *err)
{
	if (!strcasecmp(trtype, TRTYPE))
		return 0;
	return error_set(err, RPC_INVALID_PARAMS,
			 "transport type '%.32s' is not supported; " TRTYPE " is the only one",
			 trtype);
}

static void save(const struct config_object *object, json_t *calls)
{
	(void)object;
	config_call(calls, "nvmf_create_transport",
		    json_pack("{ss sb sb}", "trtype", TRTYPE, "disable_mappable_bar0",
			      !nvmf_transport.maps_doorbells, "disable_shadow_doorbells",
			      !nvmf_transport.shadows_doorbells));
}

static const struct config_kind transport_kind = {
	.name = "NVMe transport",
	.subsystem = "nvmf",
	.stage = CONFIG_PROVISIONS,
	.save = save,
};

struct transport_args {
	const char *trtype;
	bool disable_mappable_bar0, disable_shadow_doorbells;
};

static int create_transport(const void *data, json_t **result, struct error *err)
{
	static struct config_object config;
	const struct transport_args *args = data;

	(void)result;
	if (nvmf_check_trtype(args->trtype, err))
		return err->code;
	if (nvmf_transport.exists) {
		error_set(err, RPC_INTERNAL_ERROR, "transport " TRTYPE " exists already");
		rpc_error_mention(err, "Transport type '" TRTYPE "' already exists");
		return err->code;
	}
	nvmf_transport = (struct transport){
		.exists = true,
		.maps_doorbells = !args->disable_mappable_bar0,
		.shadows_doorbells = !args->disable_shadow_doorbells,
	};
	config_add(&config, &transport_kind, "");
	return 0;
}

RPC_METHOD(nvmf_create_transport, create_transport, struct transport_args,
	   RPC_RUNTIME | RPC_MAKES(transport_kind, NULL),
	   "Lets NVMe subsystems be served over vfio-user.",
	   RPC_REQUIRED(trtype, "Only " TRTYPE " is supported"),
	   RPC_OPTIONAL(disable_mappable_bar0,
			"False lets clients map the doorbells, which are then polled always",
			RPC_DEFAULT(true)),
	   RPC_OPTIONAL(disable_shadow_doorbells, "Makes every ring of a trapped doorbell an exit"),
	   TARGET_PARAM, RPC_ONLY(dif_insert_or_strip, false), RPC_ONLY(masked_oncs, []),
	   RPC_IGNORED(masked_fuses), RPC_IGNORED(max_queue_depth),
	   RPC_IGNORED(max_io_qpairs_per_ctrlr), RPC_IGNORED(in_capsule_data_size),
	   RPC_IGNORED(max_io_size), RPC_IGNORED(io_unit_size), RPC_IGNORED(max_aq_depth),
	   RPC_IGNORED(num_shared_buffers), RPC_IGNORED(buf_cache_size),
	   RPC_IGNORED(iobuf_small_cache_size), RPC_IGNORED(iobuf_large_cache_size),
	   RPC_IGNORED(zcopy), RPC_IGNORED(num_cqe), RPC_IGNORED(max_srq_depth),
	   RPC_IGNORED(no_srq), RPC_IGNORED(c2h_success), RPC_IGNORED(sock_priority),
	   RPC_IGNORED(acceptor_backlog), RPC_IGNORED(abort_timeout_sec),
	   RPC_IGNORED(no_wr_batching), RPC_IGNORED(control_msg_num),
	   RPC_IGNORED(disable_adaptive_irq), RPC_IGNORED(acceptor_poll_rate),
	   RPC_IGNORED(ack_timeout), RPC_IGNORED(data_wr_pool_size),
	   RPC_IGNORED(disable_command_passthru), RPC_IGNORED(kas), RPC_IGNORED(min_kato));

static json_t *describe(void)
{
	return json_pack("{ss sb sb si si si}", "trtype", TRTYPE, "disable_mappable_bar0",
			 !nvmf_transport.maps_doorbells, "disable_shadow_doorbells",
			 !nvmf_transport.shadows_doorbells, "max_queue_depth", NVMET_MAX_QUEUE_SIZE,
			 "max_io_qpairs_per_ctrlr", NVMET_MAX_QUEUES - 1, "max_io_size",
			 (int)NVMET_MAX_TRANSFER);
}

static int get_transports(const void *data, json_t **result, struct error *err)
{
	const struct transport_args *args = data;

	if (args->trtype && nvmf_check_trtype(args->trtype, err))
		return err->code;
	*result = nvmf_transport.exists ? json_pack("[o]", describe()) : json_array();
	return 0;
}

RPC_METHOD(nvmf_get_transports, get_transports, struct transport_args, RPC_RUNTIME,
	   "Lists the transport, if it has been created.",
	   RPC_OPTIONAL(trtype, "Only " TRTYPE " is supported"), TARGET_PARAM);

/* SPDK saves these whatever else it has. They concern fabrics, and the size of its tables. */
RPC_IGNORED_METHOD(nvmf_set_config, RPC_STARTUP);
RPC_IGNORED_METHOD(nvmf_set_crdt, RPC_STARTUP);
RPC_IGNORED_METHOD(nvmf_set_max_subsystems, RPC_STARTUP);
