/* The methods for a subsystem's listeners, of whatever transport, and for their ANA states. */
#include "internal.h"

#include <string.h>

#define ANA_CHOICES RPC_CHOICES("optimized", "non_optimized", "inaccessible")

void nvmf_listener_init(struct nvmf_listener *listener, const struct nvmf_transport *transport,
			struct nvmf_subsystem *subsystem, const char *name)
{
	uint32_t group_count = subsystem->target->options.max_namespaces;

	*listener = (struct nvmf_listener){.transport = transport,
					   .subsystem = subsystem,
					   .target = subsystem->target,
					   .ana_states = zalloc(MAX(group_count, 1))};
	memset(listener->ana_states, NVME_ANA_OPTIMIZED, group_count);
	queue_group_init(&listener->group, name, NULL, NULL);
	listener->group.config = &subsystem->config;
}

void nvmf_listener_destroy(struct nvmf_listener *listener)
{
	queue_group_destroy(&listener->group);
	free(listener->ana_states);
}

void nvmf_listener_close_wait(struct nvmf_listener *listener)
{
	list_remove(&listener->link);
	config_changed(&listener->subsystem->config);
	nvmf_discovery_changed();
	listener->transport->close_wait(listener);
}

struct nvmf_listener *nvmf_listener_on(const struct nvmf_subsystem *subsystem,
				       const struct nvmf_port *port)
{
	struct nvmf_listener *listener;

	list_for_each(listener, &subsystem->listeners, link)
		if (listener->port == port)
			return listener;
	return NULL;
}

/* The state is part of the call that listens, so that no host ever finds a group in another. */
void nvmf_listener_save(const struct nvmf_listener *listener, json_t *address, const char *name,
			const char *waits_for, json_t *calls)
{
	const struct nvmet_subsystem_options *options = &listener->target->options;
	const uint8_t *states = listener->ana_states;
	uint32_t group_count = options->reports_ana ? options->max_namespaces : 0;
	json_t *params = json_pack("{ss so}", "nqn", options->nqn, "listen_address", address);
	uint8_t worst = NVME_ANA_OPTIMIZED;

	for (uint32_t i = 0; i < group_count; i++)
		worst = MAX(worst, states[i]);
	if (worst != NVME_ANA_OPTIMIZED)
		json_object_set_new(params, "ana_state", json_string(nvme_ana_state_name(worst)));
	if (listener->port)
		json_object_set_new(params, "secure_channel",
				    json_boolean(listener->port->is_secure));
	config_waiting_call(calls, "nvmf_subsystem_add_listener", json_incref(params), waits_for);
	for (uint32_t i = 0; i < group_count; i++)
		if (states[i] != worst)
			config_waiting_call(calls, "nvmf_subsystem_listener_set_ana_state",
					    json_pack("{ss sO ss si}", "nqn", options->nqn,
						      "listen_address", address, "ana_state",
						      nvme_ana_state_name(states[i]), "anagrpid",
						      i + 1),
					    waits_for);
	json_decref(params);
	queue_group_save_config(&listener->group, name, calls);
}

struct listener_args {
	const char *nqn, *sock_impl;
	json_t *listen_address;
	bool secure_channel;
	uint32_t ana_state; /* its place among the choices */
	uint32_t anagrpid;
};

static const struct nvmf_transport *decode_address(const struct listener_args *args,
						   struct nvmf_address *address, struct error *err)
{
	typedef struct {
		const char *trtype, *adrfam, *traddr, *trsvcid;
	} rpc_args;
	static const struct rpc_param members[] = {
		RPC_REQUIRED(trtype, ""),
		RPC_REQUIRED(traddr, ""),
		RPC_OPTIONAL(trsvcid, "", RPC_DEFAULT("")),
		RPC_OPTIONAL(adrfam, ""),
		{0},
	};
	rpc_args given = {0};

	if (rpc_decode_object("listen_address", members, args->listen_address, &given, err))
		return NULL;
	*address = (struct nvmf_address){given.adrfam, given.traddr, given.trsvcid};
	return nvmf_transport_get(given.trtype, err);
}

static struct nvmf_listener *get_listener(const struct nvmf_subsystem *subsystem,
					  const struct listener_args *args, struct error *err)
{
	struct nvmf_address address;
	const struct nvmf_transport *transport = decode_address(args, &address, err);
	struct nvmf_listener *listener;

	if (!transport)
		return NULL;
	list_for_each(listener, &subsystem->listeners, link)
		if (listener->transport == transport && transport->is_at(listener, &address))
			return listener;
	error_set(err, -ENOENT, "it does not listen at %s %s; see nvmf_subsystem_get_listeners",
		  address.traddr, address.trsvcid);
	return NULL;
}

static int check_reports_ana(const struct nvmf_subsystem *subsystem, struct error *err)
{
	if (subsystem->target->options.reports_ana)
		return 0;
	return error_set(err, -EINVAL, "ana_state needs a subsystem that has ana_reporting");
}

static int add_listener(struct nvmf_subsystem *subsystem, const void *data, json_t **result,
			struct error *err)
{
	const struct listener_args *args = data;
	struct nvmf_address address;
	const struct nvmf_transport *transport = decode_address(args, &address, err);

	(void)result;
	if (!transport || (args->ana_state && check_reports_ana(subsystem, err)))
		return err->code;
	if (!transport->exists)
		return error_set(err, -ENOENT,
				 "there is no transport %s yet; call nvmf_create_transport first",
				 transport->trtype);

	bool is_secure = args->secure_channel || (transport->is_fabric && args->sock_impl &&
						  !strcmp(args->sock_impl, "ssl"));
	struct nvmf_listener *listener = transport->open(subsystem, &address, is_secure, err);

	if (!listener)
		return err->code;
	memset(listener->ana_states, (int)(NVME_ANA_OPTIMIZED + args->ana_state),
	       subsystem->target->options.max_namespaces);
	list_append(&subsystem->listeners, &listener->link);
	config_changed(&subsystem->config);
	nvmf_discovery_changed();
	return 0;
}

static int remove_listener_wait(struct nvmf_subsystem *subsystem, const void *args, json_t **result,
				struct error *err)
{
	struct nvmf_listener *listener = get_listener(subsystem, args, err);

	(void)result;
	if (!listener ||
	    (nvmf_listener_has_hosts(listener) && nvmet_guard_namespaces(subsystem->target, err)))
		return err->code;
	nvmf_listener_close_wait(listener);
	return 0;
}

static int set_ana_state_wait(struct nvmf_subsystem *subsystem, const void *data, json_t **result,
			      struct error *err)
{
	const struct listener_args *args = data;
	struct nvmf_listener *listener = get_listener(subsystem, args, err);
	uint32_t group_count = subsystem->target->options.max_namespaces;

	(void)result;
	if (!listener || check_reports_ana(subsystem, err))
		return RPC_INTERNAL_ERROR;
	if (args->anagrpid > group_count)
		return error_set(err, RPC_INTERNAL_ERROR,
				 "anagrpid %u is above max_namespaces, which is %u", args->anagrpid,
				 group_count);
	nvmet_set_ana_state_wait(subsystem->target, listener->ana_states, args->anagrpid,
				 NVME_ANA_OPTIMIZED + args->ana_state);
	config_changed(&subsystem->config);
	return 0;
}

static const json_t *address_member(const json_t *params, const char *name)
{
	return json_object_get(json_object_get(params, "listen_address"), name);
}

/* An address that is a path has no port, whatever its `trsvcid` says. */
static bool is_same_port(const json_t *params, const json_t *others)
{
	const char *traddr = json_string_value(address_member(params, "traddr"));
	struct nvme_ip_address address;
	struct error err;

	return !traddr || nvme_ip_address_parse(NULL, traddr, NULL, &address, &err) ||
	       json_equal(address_member(params, "trsvcid"), address_member(others, "trsvcid"));
}

static bool is_same_group(const json_t *params, const json_t *others)
{
	return is_same_port(params, others) &&
	       json_equal(json_object_get(params, "anagrpid"), json_object_get(others, "anagrpid"));
}

#define ADDRESS_PARAM                                                                           \
	RPC_REQUIRED(listen_address,                                                            \
		     "An object. With a `trtype` of TCP, `traddr` is an IP address, `trsvcid` " \
		     "a port, and `adrfam` may say IPv4 or IPv6. With VFIOUSER, `traddr` is a " \
		     "folder")

#define LISTENER_PART \
	.part = "listener", .part_param = "listen_address.traddr", .is_same_part = is_same_port

SUBSYSTEM_METHOD(
	nvmf_subsystem_add_listener, add_listener, struct listener_args,
	RPC_SETS(subsystem_kind, "nqn", LISTENER_PART, .opens_socket = true),
	"Offers a subsystem on a TCP port, or on the vfio-user socket `cntrl` in a folder.",
	ADDRESS_PARAM, RPC_OPTIONAL(secure_channel, "Takes only TLS, from hosts with a key"),
	RPC_OPTIONAL(ana_state, "Of every namespace, by this way", ANA_CHOICES),
	RPC_OPTIONAL(sock_impl,
		     "With TCP, `ssl` means `secure_channel`, and others change nothing"),
	RPC_IGNORED(numa_id));

SUBSYSTEM_METHOD(nvmf_subsystem_remove_listener, remove_listener_wait, struct listener_args,
		 RPC_GUARDED | RPC_UNSETS(subsystem_kind, "nqn", LISTENER_PART),
		 "Removes a subsystem's listener, and drops the hosts that came by it.",
		 ADDRESS_PARAM);

SUBSYSTEM_METHOD(nvmf_subsystem_listener_set_ana_state, set_ana_state_wait, struct listener_args,
		 RPC_SETS(subsystem_kind, "nqn", .part = "ANA state",
			  .part_param = "listen_address.traddr", .is_same_part = is_same_group),
		 "Tells hosts how good a way to the namespaces a listener is.", ADDRESS_PARAM,
		 RPC_REQUIRED(ana_state, "An inaccessible way refuses I/O", ANA_CHOICES),
		 RPC_OPTIONAL(anagrpid, "Only for this group of namespaces"));
