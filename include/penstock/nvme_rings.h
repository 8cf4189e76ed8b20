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

/* `saved` is NULL, or what a predecessor had from nvme_rings_save(). */
struct nvme_rings *nvme_rings_create_wait(struct nvmet_subsystem *subsystem,
					  const struct nvme_rings_host *host, const json_t *saved,
					  struct error *err);
void nvme_rings_destroy_wait(struct nvme_rings *rings);

/* The registers and the doorbells. What a write sets off goes on in the controller's own fiber. */
void nvme_rings_read(struct nvme_rings *rings, uint64_t offset, void *to, size_t length);
void nvme_rings_write(struct nvme_rings *rings, uint64_t offset, const void *from, size_t length);

/*
 * A host waits for the next four and may give up, so none waits for a disk for long.
 *
 * This one returns the controller to how it was created, once its requests have finished. If they
 * are slow to, it returns false and goes on: the controller stays ready until then, and nothing but
 * those requests uses the host's memory. The caller then releases the mappings that they have.
 */
bool nvme_rings_reset_wait(struct nvme_rings *rings);

/*
 * The host's regions may change between these, while requests go on with the buffers that they
 * have. A queue that loses its own memory waits for its return, and keeps its completions.
 */
void nvme_rings_pause_wait(struct nvme_rings *rings);
void nvme_rings_resume_wait(struct nvme_rings *rings);

/*
 * In a pause: takes over a mapping that no region has any more. Requests that use it and are slow
 * to finish lose their way to it, and end with a status at which a host repeats them.
 */
void nvme_rings_release_wait(struct nvme_rings *rings, struct peer_mapping *mapping);

/*
 * A take-over (take_over.h). The first two are for TAKE_OVER_CONNECTIONS, after which the host may
 * still ring doorbells, and the others for TAKE_OVER_REQUESTS. Each state is a new object.
 */
int nvme_rings_hold_wait(struct nvme_rings *rings, struct error *err);
json_t *nvme_rings_save(const struct nvme_rings *rings);
json_t *nvme_rings_save_positions(const struct nvme_rings *rings);
int nvme_rings_adopt_positions(struct nvme_rings *rings, const json_t *state, struct error *err);

/* For a level-triggered interrupt: whether completions wait, and the host has not masked it. */
bool nvme_rings_interrupt_asserted(const struct nvme_rings *rings);

const char *nvme_rings_state(const struct nvme_rings *rings); /* as a word */

/* A new object: its ID, its state, its doorbell mode, and its queues with their counters. */
json_t *nvme_rings_describe(const struct nvme_rings *rings);

/* A new array, with `cntlid`, `qid` and `state` for each submission queue. */
json_t *nvme_rings_list_pairs(const struct nvme_rings *rings);
