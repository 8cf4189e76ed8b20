/* The methods for a subsystem's sockets, and for the controllers on them. */
#include "export.h"

#include <string.h>

struct listener_args {
	const char *nqn;
	json_t *listen_address;
};

struct address {
	const char *trtype, *traddr, *trsvcid;
};

static int decode_address(const struct listener_args *args, struct address *address,
			  struct error *err)
{
	typedef struct address rpc_args;
	static const struct rpc_param members[] = {
		RPC_REQUIRED(trtype, ""),
		RPC_REQUIRED(traddr, ""),
		RPC_OPTIONAL(trsvcid, "", RPC_DEFAULT("")),
		RPC_IGNORED(adrfam),
		{0},
	};

	*address = (struct address){0};
	if (rpc_decode_object("listen_address", members, args->listen_address, address, err) ||
	    nvmf_check_trtype(address->trtype, err))
		return err->code;
	return *address->traddr ? 0 : error_set(err, -EINVAL, "traddr must name a folder");
}

static int add_listener(struct subsystem *subsystem, const void *args, json_t **result,
			struct error *err)
{
	struct address address;

	(void)result;
	if (decode_address(args, &address, err))
		return err->code;
	if (!nvmf_transport.exists)
		return error_set(err, -ENOENT,
				 "there is no transport yet; call nvmf_create_transport first");

	struct endpoint *endpoint =
		nvmf_endpoint_open(subsystem->target, address.traddr, address.trsvcid, err);

	if (!endpoint)
		return err->code;
	list_append(&subsystem->endpoints, &endpoint->link);
	config_changed(&subsystem->config);
	return 0;
}

static int remove_listener_wait(struct subsystem *subsystem, const void *args, json_t **result,
				struct error *err)
{
	struct endpoint *endpoint;
	struct address address;

	(void)result;
	if (decode_address(args, &address, err))
		return err->code;

	AUTO_FREE char *wanted = path_absolute(address.traddr);

	list_for_each(endpoint, &subsystem->endpoints, link) {
		AUTO_FREE char *folder = path_absolute(endpoint->traddr);

		if (!strcmp(folder, wanted)) {
			if (endpoint->controller && nvmet_guard_namespaces(subsystem->target, err))
				return err->code;
			nvmf_endpoint_close_wait(endpoint);
			return 0;
		}
	}
	return error_set(err, -ENOENT, "it does not listen in %s", address.traddr);
}

#define ADDRESS_PARAM                                                                            \
	RPC_REQUIRED(listen_address, "An object: `trtype` is " TRTYPE ", `traddr` is a folder, " \
				     "and `trsvcid` is only reported back")

#define LISTENER_PART .part = "listener", .part_param = "listen_address.traddr"

SUBSYSTEM_METHOD(nvmf_subsystem_add_listener, add_listener, struct listener_args,
		 RPC_SETS(subsystem_kind, "nqn", LISTENER_PART, .opens_socket = true),
		 "Offers a controller of a subsystem on the socket `cntrl` in a folder.",
		 ADDRESS_PARAM, RPC_ONLY(secure_channel, false), RPC_ONLY(ana_state, "optimized"),
		 RPC_IGNORED(sock_impl), RPC_IGNORED(numa_id));

SUBSYSTEM_METHOD(nvmf_subsystem_remove_listener, remove_listener_wait, struct listener_args,
		 RPC_GUARDED | RPC_UNSETS(subsystem_kind, "nqn", LISTENER_PART),
		 "Removes a subsystem's socket, and drops its client.", ADDRESS_PARAM);

static int get_controllers(const void *data, json_t **result, struct error *err)
{
	const struct listener_args *args = data;
	const struct subsystem *subsystem = nvmf_subsystem_get(args->nqn, err);
	const struct endpoint *endpoint;

	if (!subsystem)
		return RPC_INVALID_PARAMS;
	*result = json_array();
	list_for_each(endpoint, &subsystem->endpoints, link) {
		if (!endpoint->controller)
			continue;

		json_t *controller = nvmet_controller_describe(endpoint->controller);

		json_object_set_new(controller, "listen_address", nvmf_endpoint_address(endpoint));
		json_array_append_new(*result, controller);
	}
	return 0;
}

RPC_METHOD(nvmf_subsystem_get_controllers, get_controllers, struct listener_args, RPC_RUNTIME,
	   "Lists a subsystem's controllers that have a client, with their queues and counters.",
	   NQN_PARAM, TARGET_PARAM);
