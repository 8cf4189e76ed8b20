/*
 * NVMe subsystems on bdevs. A subsystem holds the namespaces, and each host that connects gets a
 * controller of its own; nvme_controller.h has what a transport needs to give it one.
 *
 * Everything is for the control thread, unless it says otherwise.
 */
#pragma once

#include <penstock/bdev_export.h>
#include <penstock/take_over.h>

#define NVMET_MAX_NAMESPACES 1024

struct nvmet_namespace_ids {
	uint32_t nsid;
	uint32_t ana_group; /* counts only where the subsystem reports ANA */
	uuid_t uuid;
	uint8_t nguid[16], eui64[8];
};

struct nvmet_namespace {
	struct bdev_desc *desc; /* NULL where this NSID is inactive */
	struct nvmet_namespace_ids ids;
	struct bdev_export *export; /* also while its disk is missing */
	uuid_t last_uuid;	    /* of the last that was active; or null */
};

struct nvmet_subsystem_options {
	const char *nqn, *serial_number, *model_number;
	uint32_t max_namespaces, min_cntlid, max_cntlid;
	struct config_object *config; /* that saves it */
	/* May be NULL. nvmet_subsystem_is_complete() may have become true. */
	int (*completed)(struct config_object *config, struct error *err);
	bool reports_ana;
	bool pins_memory;  /* for transports that share a host's memory */
	bool is_discovery; /* with the well-known name, and no namespaces */
};

struct nvmet_subsystem {
	struct nvmet_subsystem_options options;
	struct nvmet_namespace *namespaces; /* by NSID less one */

	/* The library's. */
	struct ref ref; /* locked for the namespaces, and what a controller does that may wait */
	struct list controllers;
	unsigned writers; /* controllers that are running */
	uint64_t ana_changes;
	struct take_over_part part;
};

/* The first active namespace whose NSID is above this one, or NULL. */
struct nvmet_namespace *nvmet_namespace_after(const struct nvmet_subsystem *subsystem,
					      uint32_t nsid);

/* The body may remove `item`. */
#define nvmet_for_each_namespace(item, subsystem)                  \
	for ((item) = nvmet_namespace_after(subsystem, 0); (item); \
	     (item) = nvmet_namespace_after(subsystem, (item) - (subsystem)->namespaces + 1))

/* `what` names the parameter. */
int nvmet_check_nqn(const char *what, const char *nqn, struct error *err);

/* Checks the options, and copies their strings. */
struct nvmet_subsystem *nvmet_subsystem_create(const struct nvmet_subsystem_options *options,
					       struct error *err);

/* Whether a host that connected now would find every namespace that it may know of. */
bool nvmet_subsystem_is_complete(const struct nvmet_subsystem *subsystem);

/* Appends an object for each namespace whose disk is missing. */
void nvmet_describe_missing(const struct nvmet_subsystem *subsystem, json_t *disks);

/* A guard rail (guard.h) against taking them from a running host. */
int nvmet_guard_namespaces(const struct nvmet_subsystem *subsystem, struct error *err);

/* Its controllers have been destroyed. */
void nvmet_subsystem_destroy_wait(struct nvmet_subsystem *subsystem);

/*
 * Claims the bdev, unless it is `shared`, and returns the NSID. An NSID, UUID, NGUID or ANA group
 * of zero is chosen here. The namespace grows, goes and returns with its disk, and hosts are told
 * of each change. `identity` is as in bdev_export_options.
 */
int nvmet_namespace_add_wait(struct nvmet_subsystem *subsystem, const char *bdev_name,
			     json_t *identity, struct nvmet_namespace_ids ids, bool shared,
			     struct error *err);
int nvmet_namespace_remove_wait(struct nvmet_subsystem *subsystem, uint32_t nsid,
				struct error *err);

/*
 * Sets one group's state, or with a `group` of 0 every one's, in an array that controllers have as
 * their `ana_states`. Their hosts are told.
 */
void nvmet_set_ana_state_wait(struct nvmet_subsystem *subsystem, uint8_t *ana_states,
			      uint32_t group, uint8_t state);

/* Of all controllers, since the daemon started. */
struct nvmet_totals {
	uint64_t admin_queues, io_queues;
	uint64_t present_admin_queues, present_io_queues;
	uint64_t commands; /* that have been taken from I/O queues */
};

struct nvmet_totals nvmet_totals(void);
