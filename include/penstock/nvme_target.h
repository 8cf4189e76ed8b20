/*
 * NVMe 1.4 controllers on bdevs. A subsystem holds the namespaces, and each host that connects gets
 * a controller of its own. Whoever exports one passes on the host's register accesses, lends the
 * host's memory and delivers interrupts: nothing here knows of a socket or of PCI.
 *
 * Everything is for the control thread, unless it says otherwise.
 */
#pragma once

#include <penstock/bdev_export.h>
#include <penstock/guest_memory.h>
#include <penstock/queue.h>

#define NVMET_MAX_NAMESPACES 1024
#define NVMET_MAX_QUEUES 128 /* with the admin queue; there are as many interrupt vectors */
#define NVMET_MAX_QUEUE_SIZE 1024
#define NVMET_MAX_TRANSFER MiB
#define NVMET_DOORBELLS_SIZE 4096

/* Subsystems */

struct nvmet_namespace_ids {
	uint32_t nsid;
	uuid_t uuid;
	uint8_t nguid[16], eui64[8];
};

struct nvmet_namespace {
	struct bdev_desc *desc; /* NULL where this NSID is inactive */
	struct nvmet_namespace_ids ids;
	struct bdev_export *export; /* also while its disk is missing */
};

struct nvmet_subsystem_options {
	const char *nqn, *serial_number, *model_number;
	uint32_t max_namespaces, min_cntlid, max_cntlid;
	struct config_object *config; /* that saves it */
	/* May be NULL. nvmet_subsystem_is_complete() may have become true. */
	int (*completed)(struct config_object *config, struct error *err);
};

struct nvmet_subsystem {
	struct nvmet_subsystem_options options;
	struct nvmet_namespace *namespaces; /* by NSID less one; change with every queue paused */

	/* The library's. */
	struct ref
		ref; /* locked for the namespaces, and whatever a controller does that may wait */
	struct list controllers;
	unsigned writers; /* controllers that are running */
};

/* The first active namespace whose NSID is above this one, or NULL. */
struct nvmet_namespace *nvmet_namespace_after(const struct nvmet_subsystem *subsystem,
					      uint32_t nsid);

/* The body may remove `item`. */
#define nvmet_for_each_namespace(item, subsystem)                  \
	for ((item) = nvmet_namespace_after(subsystem, 0); (item); \
	     (item) = nvmet_namespace_after(subsystem, (item) - (subsystem)->namespaces + 1))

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
 * Claims the bdev, and returns the NSID. An NSID, UUID or NGUID of zero is chosen here. The
 * namespace grows, goes and returns with its disk, and hosts are told of each change. `identity`
 * is as in bdev_export_options.
 */
int nvmet_namespace_add_wait(struct nvmet_subsystem *subsystem, const char *bdev_name,
			     json_t *identity, struct nvmet_namespace_ids ids, struct error *err);
int nvmet_namespace_remove_wait(struct nvmet_subsystem *subsystem, uint32_t nsid,
				struct error *err);

/* Controllers */

struct nvmet_controller;

/* What a controller has of its host. All of it outlives the controller. */
struct nvmet_host {
	const char *name; /* for messages */
	struct queue_group
		*group; /* for its queues; it outlasts the controller, with its settings */
	uint16_t vendor_id;
	const struct guest_memory *memory; /* which has a `peer` */
	/*
	 * NVMET_DOORBELLS_SIZE bytes that the host writes directly, and that must then be polled.
	 * NULL where it rings through nvmet_write(), which lets idle queues park.
	 */
	uint32_t *doorbells;
	/* Asked when the host identifies the controller. */
	bool (*may_shadow_doorbells)(const struct nvmet_host *host);
	/* From any reactor, or the control thread. */
	void (*interrupt)(const struct nvmet_host *host, unsigned vector);
};

struct nvmet_controller *nvmet_controller_create_wait(struct nvmet_subsystem *subsystem,
						      const struct nvmet_host *host,
						      struct error *err);
void nvmet_controller_destroy_wait(struct nvmet_controller *controller);

/* The registers and the doorbells. What a write sets off goes on in the controller's own fiber. */
void nvmet_read(struct nvmet_controller *controller, uint64_t offset, void *to, size_t length);
void nvmet_write(struct nvmet_controller *controller, uint64_t offset, const void *from,
		 size_t length);

/* Returns the controller to how it was created, once its requests have finished. */
void nvmet_reset_wait(struct nvmet_controller *controller);

/* The host's memory may change between these. A queue that loses its own waits for its return. */
void nvmet_pause_wait(struct nvmet_controller *controller);
void nvmet_resume_wait(struct nvmet_controller *controller);

/* For a level-triggered interrupt: whether completions wait, and the host has not masked it. */
bool nvmet_interrupt_asserted(const struct nvmet_controller *controller);

const char *nvmet_controller_state(const struct nvmet_controller *controller); /* as a word */

/* A new object: its ID, its state, its doorbell mode, and its queues with their counters. */
json_t *nvmet_controller_describe(const struct nvmet_controller *controller);

/* A new array, with `cntlid`, `qid` and `state` for each submission queue. */
json_t *nvmet_controller_list_pairs(const struct nvmet_controller *controller);

/* Of all controllers, since the daemon started. */
struct nvmet_totals {
	uint64_t admin_queues, io_queues;
	uint64_t present_admin_queues, present_io_queues;
	uint64_t commands; /* that have been taken from I/O queues */
};

struct nvmet_totals nvmet_totals(void);
