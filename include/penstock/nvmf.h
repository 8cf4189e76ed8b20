/*
 * The NVMe target as the operator declares it: the nvmf_* methods, and the subsystems, hosts and
 * listeners that they make. Each transport is a module that registers here. One that crosses a
 * network also uses nvmf_fabric.h.
 *
 * Everything is for the control thread.
 */
#pragma once

#include <penstock/nvme_controller.h>

struct nvmf_pair;
struct nvmf_port;
struct nvmf_subsystem;
struct nvmf_transport;

/* The parameters of nvmf_create_transport. Each transport takes those that concern it. */
struct nvmf_transport_params {
	const char *trtype;
	bool disable_mappable_bar0, disable_shadow_doorbells, c2h_success;
	uint32_t max_queue_depth, max_io_qpairs_per_ctrlr, in_capsule_data_size, max_io_size;
};

/* As the caller gave it. `adrfam` may be NULL, and `trsvcid` is "" where it was left out. */
struct nvmf_address {
	const char *adrfam, *traddr, *trsvcid;
};

/* One way to one subsystem. Embedded in the transport's own. */
struct nvmf_listener {
	const struct nvmf_transport *transport;
	struct nvmf_subsystem *subsystem;
	struct nvmet_subsystem *target;
	struct queue_group group;     /* of its controllers' queues; it outlasts them */
	uint8_t *ana_states;	      /* as in nvmet_controller_options */
	const struct nvmf_port *port; /* set by a fabric */
	struct list link;
};

struct nvmf_transport {
	const char *trtype;
	bool is_fabric;
	void (*create)(const struct nvmf_transport_params *params);
	/* A new object, without `trtype`: the parameters that would create it, or all to be shown.
	 */
	json_t *(*describe)(bool for_saving);

	/* Calls nvmf_listener_init(). Returns NULL on failure. */
	struct nvmf_listener *(*open)(struct nvmf_subsystem *subsystem,
				      const struct nvmf_address *address, bool secure_channel,
				      struct error *err);
	/* Drops its hosts, calls nvmf_listener_destroy() and frees it. */
	void (*close_wait)(struct nvmf_listener *listener);
	bool (*is_at)(const struct nvmf_listener *listener, const struct nvmf_address *address);
	json_t *(*address)(const struct nvmf_listener *listener); /* a new object */
	/* Calls nvmf_listener_save(). */
	void (*save)(const struct nvmf_listener *listener, json_t *calls);

	/*
	 * For a fabric: makes a pair of what its `save` gave in a predecessor, or returns NULL.
	 * Once the daemon serves, it calls nvmf_pair_serve_wait().
	 */
	struct nvmf_pair *(*adopt_pair)(const struct nvmf_port *port, const json_t *state,
					struct error *err);

	/* A fabric leaves the rest NULL, since this library keeps its controllers. */

	/* nvmet_subsystem_is_complete() may have become true. */
	int (*completed)(struct nvmf_listener *listener, struct error *err);
	/* Returns when no controller's host is this process. */
	void (*outlast_self_wait)(struct nvmf_listener *listener);
	/* New arrays, for nvmf_subsystem_get_controllers and nvmf_subsystem_get_qpairs. */
	json_t *(*list_controllers)(const struct nvmf_listener *listener);
	json_t *(*list_pairs)(const struct nvmf_listener *listener);

	/* The library's. */
	bool exists;
	struct config_object config;
	struct list link;
};

/* From a constructor. */
void nvmf_transport_register(struct nvmf_transport *transport);

/* `name` is the one by which the queue methods know it, and outlasts it. */
void nvmf_listener_init(struct nvmf_listener *listener, const struct nvmf_transport *transport,
			struct nvmf_subsystem *subsystem, const char *name);
void nvmf_listener_destroy(struct nvmf_listener *listener);

/*
 * Appends the calls that make it again, at that address, which is taken over. `name` is what it
 * will then be called. `waits_for` is NULL, or why it does not listen yet.
 */
void nvmf_listener_save(const struct nvmf_listener *listener, json_t *address, const char *name,
			const char *waits_for, json_t *calls);

const char *nvmf_subsystem_nqn(const struct nvmf_subsystem *subsystem);
