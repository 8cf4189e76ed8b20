/*
 * An NVMe controller whose queues are rings in its host's memory, as on PCIe. Whoever exports one
 * passes on the host's register accesses, lends the host's memory and delivers interrupts: nothing
 * here knows of a socket or of PCI's configuration space.
 *
 * Everything is for the control thread, unless it says otherwise.
 */
#pragma once

#include <penstock/guest_memory.h>
#include <penstock/nvme_controller.h>

#define NVME_RINGS_DOORBELLS_SIZE 4096
#define NVME_RINGS_VECTORS NVMET_MAX_QUEUES

struct nvme_rings;

/* What a controller has of its host. All of it outlives the controller. */
struct nvme_rings_host {
	const char *name;	   /* for messages */
	struct queue_group *group; /* for its queues */
	const uint8_t *ana_states; /* as in nvmet_controller_options */
	uint16_t vendor_id;
	const struct guest_memory *memory; /* which has a `peer` */
	/*
	 * NVME_RINGS_DOORBELLS_SIZE bytes that the host writes directly, and that must then be
	 * polled. NULL where it rings through nvme_rings_write(), which lets idle queues park.
	 */
	uint32_t *doorbells;
	/* Asked when the host identifies the controller. */
	bool (*may_shadow_doorbells)(const struct nvme_rings_host *host);
	/* From any reactor, or the control thread. */
	void (*interrupt)(const struct nvme_rings_host *host, unsigned vector);
};

struct nvme_rings *nvme_rings_create_wait(struct nvmet_subsystem *subsystem,
					  const struct nvme_rings_host *host, struct error *err);
void nvme_rings_destroy_wait(struct nvme_rings *rings);

/* The registers and the doorbells. What a write sets off goes on in the controller's own fiber. */
void nvme_rings_read(struct nvme_rings *rings, uint64_t offset, void *to, size_t length);
void nvme_rings_write(struct nvme_rings *rings, uint64_t offset, const void *from, size_t length);

/* Returns the controller to how it was created, once its requests have finished. */
void nvme_rings_reset_wait(struct nvme_rings *rings);

/* The host's memory may change between these. A queue that loses its own waits for its return. */
void nvme_rings_pause_wait(struct nvme_rings *rings);
void nvme_rings_resume_wait(struct nvme_rings *rings);

/* For a level-triggered interrupt: whether completions wait, and the host has not masked it. */
bool nvme_rings_interrupt_asserted(const struct nvme_rings *rings);

const char *nvme_rings_state(const struct nvme_rings *rings); /* as a word */

/* A new object: its ID, its state, its doorbell mode, and its queues with their counters. */
json_t *nvme_rings_describe(const struct nvme_rings *rings);

/* A new array, with `cntlid`, `qid` and `state` for each submission queue. */
json_t *nvme_rings_list_pairs(const struct nvme_rings *rings);
