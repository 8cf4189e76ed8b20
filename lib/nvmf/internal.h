/*
 * What the files of lib/nvmf share.
 *
 * The methods: transports.c, subsystems.c, namespaces.c, listeners.c, hosts.c and listings.c.
 * Hosts on a fabric: connect.c, association.c, visitors.c, pair.c and discovery.c.
 */
#pragma once

#include <penstock/nvmf_fabric.h>
#include <penstock/rpc.h>

/* One that the operator has allowed. */
struct nvmf_host {
	char *nqn;
	char *psk; /* the name of its key, or NULL */
	uint64_t serial;
	struct list link;
};

struct nvmf_subsystem {
	struct nvmet_subsystem *target;
	bool allow_any_host;
	struct list listeners, hosts;
	struct config_object config;
	struct ref ref; /* locked by the method that is changing it */
	struct list link;

	struct list associations; /* the oldest first */
	unsigned connecting;	  /* fibers that need `target`, and have no association yet */
	struct condition changed; /* a pair, an association or such a fiber has gone */
	struct log_limit log_limit;
	struct list visitors;
	uint64_t forgotten_since_ticks; /* the earliest absence of a visitor that was dropped */
};

/* A host that has controllers of one subsystem, or has lost one. */
struct nvmf_visitor {
	unsigned fences; /* for any thread: it starts no I/O while there are any */
	char nqn[NVME_NQN_SIZE];
	uuid_t id;
	unsigned association_count;
	uint64_t absent_since_ticks; /* when it lost a controller, until it enables one; or 0 */
	struct list link;
};

/* A controller on a fabric, with its connections. It lasts as long as its admin pair. */
struct nvmf_association {
	/* For any thread. */
	struct nvmf_visitor *visitor;
	uint64_t keep_alive_ticks; /* 0 for none */
	uint64_t deadline_ticks;
	unsigned doubts; /* keep-alives that it must send before it may start I/O again */

	struct nvmet_controller controller;

	/* The control thread's. */
	struct nvmf_subsystem *subsystem;
	const struct nvmf_port *port;
	struct queue_group *group;
	struct nvme_ip_address local;
	char *name;
	struct nvmf_pair *admin;
	struct list io_pairs; /* changes with the target locked */
	uint32_t keep_alive_ms;
	struct timer keep_alive;
	bool has_run, is_ending;
	uint64_t unheard_ticks; /* its host has been told of any cache that was lost before then */
	struct list link;
};

static inline struct nvmf_association *association_of(const struct nvmet_controller *controller)
{
	return container_of(controller, struct nvmf_association, controller);
}

/* An admin command, with the buffer for its reply. */
struct nvmf_admin {
	struct nvmet_admin base;
	struct iovec buffer;
	size_t *replied_bytes;
};

/* transports.c. The transport need not have been created. */
struct nvmf_transport *nvmf_transport_get(const char *trtype, struct error *err);
json_t *nvmf_transport_names(void); /* of those that have */
bool nvmf_has_fabric(void);	    /* among those */

/* subsystems.c */
extern const struct config_kind subsystem_kind;
extern struct list nvmf_subsystems;
extern struct nvmf_subsystem *nvmf_discovery; /* the first of them */
struct nvmf_subsystem *nvmf_subsystem_get(const char *nqn, struct error *err);

/*
 * Runs `change_wait` on a subsystem that stays in place meanwhile. Returns as a handler does: any
 * failure but RPC_INTERNAL_ERROR becomes RPC_INVALID_PARAMS.
 */
typedef int subsystem_change(struct nvmf_subsystem *subsystem, const void *args, json_t **result,
			     struct error *err);
int nvmf_subsystem_change_wait(const char *nqn, subsystem_change *change_wait, const void *args,
			       json_t **result, struct error *err);

/* namespaces.c */
json_t *nvmf_namespace_json(const struct nvmet_subsystem *target,
			    const struct nvmet_namespace *namespace);

/* listeners.c */
void nvmf_listener_close_wait(struct nvmf_listener *listener);

/* hosts.c */
struct nvmf_host *nvmf_host_find(const struct nvmf_subsystem *subsystem, const char *nqn);
bool nvmf_allows_host(const struct nvmf_subsystem *subsystem, const char *nqn);
void nvmf_host_free(struct nvmf_host *host);

/* listings.c */
bool nvmf_listener_has_hosts(const struct nvmf_listener *listener);

/* association.c. The target is locked for the first two. */
struct nvmf_association *nvmf_association_create(struct nvmf_subsystem *subsystem,
						 const struct nvmf_connect *connect,
						 struct error *err);
struct nvmf_association *nvmf_association_adopt_wait(struct nvmf_subsystem *subsystem,
						     const struct nvmf_connect *connect,
						     const json_t *controller, struct error *err);
void nvmf_association_watch(struct nvmf_association *association); /* for its keep-alives */
void nvmf_association_destroy_wait(struct nvmf_association *association);
void nvmf_association_end(struct nvmf_association *association);
void nvmf_association_extend(struct nvmf_association *association); /* from any thread */
/* Carries out an admin or Fabrics command, and returns as an nvmet_admin_handler does. */
int nvmf_association_run_wait(const struct nvmf_request *request, uint64_t *result, size_t *length);

/* Ends those on that port and of that host, either of which may be NULL, and waits for them. */
void nvmf_associations_drop_wait(struct nvmf_subsystem *subsystem, const struct nvmf_port *port,
				 const char *hostnqn);

/* connect.c. Makes its queue, and has it join. The target is locked. Fails for lack of memory. */
int nvmf_pair_open(struct nvmf_pair *pair, struct nvmf_association *association, unsigned index);

/* visitors.c */
struct nvmf_visitor *nvmf_visitor_join(struct nvmf_subsystem *subsystem, const char *nqn,
				       const uuid_t id);
void nvmf_visitor_leave(struct nvmf_subsystem *subsystem, struct nvmf_visitor *visitor);
void nvmf_visitors_free(struct nvmf_subsystem *subsystem);
void nvmf_doubt_twins(const struct nvmf_association *newcomer);
void nvmf_pause_fenced_wait(struct nvmf_pair *pair);

/* pair.c */
void nvmf_io_completed(struct nvmet_request *request, int status);
void nvmf_pair_notify_wait(struct nvmf_pair *pair, struct nvme_completion completion);
void nvmf_pair_update_wait(struct nvmf_pair *pair, uint32_t gone_nsid, struct list *leftovers);

/* discovery.c */
extern uint64_t nvmf_discovery_generation;
nvmet_admin_handler nvmf_discovery_log;
void nvmf_discovery_changed(void);
struct queue_group *nvmf_discovery_admit(void);
void nvmf_discovery_leave(void);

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
