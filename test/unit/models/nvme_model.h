/*
 * A strict NVMe controller on a thread of its own, behind the transport "model". It fails the test
 * at anything that the specification forbids a host, and completes commands in a random order.
 */
#pragma once

#include <penstock/nvme.h>
#include <pthread.h>

#define MODEL_NAMESPACES 4
#define MODEL_DISK_SIZE (4 * MiB)
#define MODEL_MAX_QUEUES 4
#define MODEL_MAX_PENDING 1024
#define MODEL_MAX_MAPS 64

struct model_queue {
	struct nvme_command *commands;
	struct nvme_completion *completions;
	unsigned sq_size, sq_head, cq_size, cq_tail, phase;
	bool rung, owes_duplicate;
	uint16_t last_cid;
	bool interrupts, interrupt_is_pending;
};

struct model_pending {
	struct nvme_command command;
	unsigned queue;
};

struct nvme_model {
	/* What it is. Set before it is opened, or with model_set(). */
	const char *address;
	uint64_t cap;
	uint32_t version, crto;
	uint16_t vendor_id, device_id;
	unsigned queue_count;
	bool trapped_doorbells;
	unsigned vector_count;
	struct nvme_identify_controller identify;
	struct nvme_identify_namespace namespaces[MODEL_NAMESPACES + 1]; /* by ID */
	char *disks[MODEL_NAMESPACES + 1];

	/* How it misbehaves. */
	bool holds_io, holds_admin;
	bool holds_until_reset;
	bool honours_abort;
	bool never_ready, never_stops;
	bool fatal, gone;
	bool lacks_memory; /* its transport does */
	bool invents_completion;
	bool drops_interrupts, refuses_interrupts;
	unsigned failures; /* I/O commands to fail with... */
	uint16_t failure_status;
	uint16_t identify_status; /* for every namespace */
	uint32_t event;		  /* to report, if not 0 */

	/* What real drives do. */
	unsigned blank_reads;	/* of registers, which give all ones after it has been disabled */
	uint64_t start_us;	/* from being enabled to being ready */
	uint64_t hands_off_us;	/* after being disabled, in which an access is fatal */
	uint64_t recovery_us;	/* the same, after being opened or reset from outside */
	uint64_t busy_us;	/* from the next command on, in which no namespace is ready */
	uint16_t zeroes_status; /* for Write Zeroes, which it claims to have */
	uint32_t stripe_blocks; /* which no transfer may cross, though NOIOB does not say so */
	bool completes_twice;	/* each command again, once the next one has come */
	unsigned completion_window; /* the most that it posts before it hears the doorbell; or 0 */
	bool is_paused;
	bool link_is_down; /* until it is reset from outside */

	/* What it has seen. */
	uint64_t host_memory_bytes;
	unsigned host_memory_pieces;
	struct nvme_command last_admin;
	char firmware[32 * KiB];
	unsigned opcodes[16], fua_writes, deallocating_zeroes;
	unsigned enables, shutdowns, aborts, outer_resets, event_logs, interrupts;
	unsigned held, most_held;
	bool isolated, is_open;

	/* Its own. */
	struct list listed;
	struct nvme_link link;
	pthread_mutex_t lock;
	pthread_t thread;
	uint32_t registers[32], *doorbells;
	unsigned blank_reads_left;
	uint64_t ready_at_us, touchable_at_us, busy_until_us;
	char *shadows, *event_indexes;
	int event_cid;
	int vector_fds[MODEL_MAX_QUEUES + 1];
	uint32_t vector_controls[MODEL_MAX_QUEUES + 1];
	unsigned seed;
	struct model_queue queues[MODEL_MAX_QUEUES + 1];
	struct model_pending pending[MODEL_MAX_PENDING];
	struct dma_buffer maps[MODEL_MAX_MAPS];
	uint64_t next_iova;
};

/* An ordinary controller with namespace 1, in blocks of 512 bytes. It lasts for the test. */
struct nvme_model *model_create(const char *address);
void model_add_namespace(struct nvme_model *model, uint32_t id, unsigned block_shift);
void model_report_bus_error(struct nvme_model *model, bool takes_link_down);

#define model_set(model, field, value)                \
	do {                                          \
		pthread_mutex_lock(&(model)->lock);   \
		(model)->field = (value);             \
		pthread_mutex_unlock(&(model)->lock); \
	} while (0)

#define model_get(model, field)                                 \
	({                                                      \
		pthread_mutex_lock(&(model)->lock);             \
		typeof((model)->field) value_ = (model)->field; \
		pthread_mutex_unlock(&(model)->lock);           \
		value_;                                         \
	})

static inline void model_set_cap(struct nvme_model *model, uint64_t mask, uint64_t value)
{
	model->cap = (model->cap & ~mask) | NVME_PUT(mask, value);
}
