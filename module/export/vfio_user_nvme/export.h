/* NVMe subsystems, and the vfio-user sockets on which each offers a controller. */
#pragma once

#include <penstock/nvme_target.h>
#include <penstock/rpc.h>
#include <penstock/vfio_user.h>

#define TRTYPE "VFIOUSER"

struct transport {
	bool exists, maps_doorbells, shadows_doorbells;
};

/* What SPDK calls a listener: a PCI function, which has a controller while it has a client. */
struct endpoint {
	struct vfio_user_server server;
	struct nvmet_host host;
	struct queue_group group;
	struct nvmet_subsystem *target;
	struct nvmet_controller *controller;
	char *traddr, *trsvcid;
	struct list link;
};

struct subsystem {
	struct nvmet_subsystem *target;
	bool allow_any_host;
	struct list endpoints;
	struct config_object config;
	struct ref ref; /* locked by the method that is changing it */
	struct list link;
};

/* transport.c */
extern struct transport nvmf_transport;
int nvmf_check_trtype(const char *trtype, struct error *err);

/* endpoint.c. The socket opens only when the subsystem is complete; see nvmf_endpoint_listen(). */
struct endpoint *nvmf_endpoint_open(struct nvmet_subsystem *target, const char *traddr,
				    const char *trsvcid, struct error *err);
int nvmf_endpoint_listen(struct endpoint *endpoint, struct error *err);
void nvmf_endpoint_close_wait(struct endpoint *endpoint);
json_t *nvmf_endpoint_address(const struct endpoint *endpoint);

/* subsystems.c */
extern const struct config_kind subsystem_kind;
struct subsystem *nvmf_subsystem_get(const char *nqn, struct error *err);

/* Runs `change_wait` on a subsystem that stays in place meanwhile. Returns as a handler does. */
typedef int subsystem_change(struct subsystem *subsystem, const void *args, json_t **result,
			     struct error *err);
int nvmf_subsystem_change_wait(const char *nqn, subsystem_change *change_wait, const void *args,
			       json_t **result, struct error *err);

/* namespaces.c */
json_t *nvmf_namespace_json(const struct nvmet_namespace *namespace);

/* There is one target, which has SPDK's name for its first. */
#define TARGET_PARAM RPC_ONLY(tgt_name, "nvmf_tgt")
#define NQN_PARAM RPC_REQUIRED(nqn, "The subsystem")

/* Declares a method that is a subsystem_change. Its arguments have an `nqn`. */
#define SUBSYSTEM_METHOD(method, change, type, effect, text, ...)                                  \
	static int method##_wait(const void *args, json_t **result, struct error *err)             \
	{                                                                                          \
		return nvmf_subsystem_change_wait(((const type *)args)->nqn, change, args, result, \
						  err);                                            \
	}                                                                                          \
	RPC_DEFINE(method, type, (NQN_PARAM, TARGET_PARAM, ##__VA_ARGS__),                         \
		   .run_wait = method##_wait, .help = (text), .flags = RPC_RUNTIME | effect)
