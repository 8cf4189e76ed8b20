/*
 * What the files of lib/nvme_target share.
 *
 * What commands mean: subsystem.c, admin.c, identify.c, features.c, logs.c, events.c and io.c.
 * How they travel through a host's memory: admin_queue.c, queues.c, queue_io.c and prp.c.
 *
 * Admin commands run one at a time in the controller's fiber, under the subsystem's lock. An I/O
 * completion queue is placed on a reactor together with the submission queues that feed it.
 */
#pragma once

#include <penstock/log.h>
#include <penstock/nvme_spec.h>
#include <penstock/nvme_target.h>
#include <penstock/queue.h>

#define NVMET_PAGE_SIZE ((uint64_t)NVME_MIN_PAGE_SIZE)
#define NVMET_MAX_SEGMENTS (NVMET_MAX_TRANSFER / NVMET_PAGE_SIZE + 1)
#define NVMET_EVENT_REQUESTS 4
#define NVMET_FIRMWARE "1"
#define NVMET_KELVIN 303 /* there is no sensor, and tools take 0 for a fault */
#define NVMET_WARNING_KELVIN 343
#define NVMET_WARNING_TEMPERATURE BIT(1) /* among the critical warnings */

/* In place of a status: the command will be answered later. */
#define NVMET_UNDER_WAY (-1)

/* What both kinds of queue are in the host's memory. The pointers are found again on resuming. */
struct nvmet_ring {
	void *entries;
	uint32_t *doorbell;    /* the register, or its shadow */
	uint32_t *event_index; /* NULL without a shadow */
	uint32_t head, tail;   /* the host's end is as it was last read and checked */
	uint32_t silenced_at;  /* the doorbell when the event index was last moved away */
	uint32_t size;
	uint16_t id;
	uint64_t address;
};

struct nvmet_sq {
	struct nvmet_ring ring;
	struct nvmet_cq *cq;
	struct list link;
};

/* A queue's copy of what it needs of a namespace. */
struct nvmet_path {
	struct bdev_desc *desc; /* or NULL */
	uint32_t block_shift;
};

struct nvmet_request {
	struct bdev_io io;
	struct nvmet_sq *sq;
	uint16_t cid;
	uint16_t nsid, next_range, range_count; /* the last two of a deallocation */
	uint64_t offset;			/* as submitted */
	struct iovec short_iov[2];
};

/* Each request has one, which is touched only where it needs the room. */
union nvmet_overflow {
	struct iovec iov[NVMET_MAX_SEGMENTS];
	struct nvme_dataset_range ranges[NVME_DATASET_MAX_RANGES];
};

/* Which trapped doorbells must wake a parked queue. */
enum nvmet_kicks { NVMET_KICK_NEVER, NVMET_KICK_ON_SQ, NVMET_KICK_ON_CQ };

/*
 * A command is fetched only when its completion is sure of a slot. So a drain never waits for the
 * host, and one request for each slot is enough.
 */
struct nvmet_cq {
	/* The reactor's while it runs. The control thread reads `ring.tail` and `kicks`. */
	struct queue queue;
	struct nvmet_ring ring;
	uint32_t phase;
	uint32_t room;	  /* slots that are neither filled nor promised */
	uint64_t *staged; /* the upper halves of the entries that `publish` will write */
	uint32_t staged_count;
	struct deferred publish;
	struct pool pool;
	struct guest_region window; /* where the last buffer was */
	struct list sqs;
	struct nvmet_path *paths;
	uint32_t path_count;
	uint8_t write_flags;
	bool expects_lists; /* of PRPs, since recent commands had them */
	enum nvmet_kicks kicks;
	uint32_t unannounced; /* entries written since the last interrupt */
	uint64_t hold_until_ticks;

	/* Constant. */
	struct nvmet_controller *controller;
	struct nvmet_request *requests;
	union nvmet_overflow *overflows;
	bool interrupts;
	uint16_t vector;

	bool running; /* the control thread's */
};

struct nvmet_features {
	uint32_t arbitration, power, error_recovery, coalescing, atomicity, async_events;
	uint16_t over_kelvin, under_kelvin;
	bool write_through;
	bool uncoalesced[NVMET_MAX_QUEUES];
};

/* Each mask has a bit for each type of event. */
struct nvmet_events {
	struct nvmet_event_request {
		uint16_t cid;
		bool aborted;
	} requests[NVMET_EVENT_REQUESTS];
	unsigned request_count;
	uint8_t pending, masked;
	bool changed[NVMET_MAX_NAMESPACES];
};

enum nvmet_state { NVMET_DISABLED, NVMET_RUNNING, NVMET_SHUT_DOWN };

struct nvmet_controller {
	/* Reactors read these. */
	struct nvmet_subsystem *subsystem;
	const struct nvmet_host *host;
	bool failed; /* set from anywhere; stops every queue until a reset */
	uint64_t media_errors;
	struct bdev_writer *writers; /* by namespace, since other hosts may share each */

	/* The rest is the control thread's. */
	uint16_t id __attribute__((aligned(CACHE_LINE)));
	struct list link;
	struct log_limit log_limit;

	uint32_t cc, aqa, interrupt_mask;
	uint64_t asq, acq;
	uint32_t *doorbells; /* the host's, or `trapped_doorbells` */
	uint64_t doorbell_writes;

	enum nvmet_state state;
	bool reset_wanted, work_waits, ending, ended;
	struct condition changed;

	struct nvmet_ring admin_sq, admin_cq;
	uint32_t admin_phase;
	struct nvmet_sq *sqs[NVMET_MAX_QUEUES];
	struct nvmet_cq *cqs[NVMET_MAX_QUEUES];
	struct nvmet_shadow {
		bool configured;
		uint64_t doorbells_address, events_address;
		uint32_t admin_values[2]; /* as they were when it was configured */
		bool covers_admin[2];
	} shadow;

	struct nvmet_features features;
	struct nvmet_events events;

	uint32_t trapped_doorbells[2 * NVMET_MAX_QUEUES] __attribute__((aligned(CACHE_LINE)));
};

/* An admin command, and what it answers with. */
struct nvmet_admin {
	struct nvmet_controller *controller;
	struct nvme_command command;
	uint32_t result;
};

/* The entries from `from` up to `to`. */
static inline uint32_t ring_distance(const struct nvmet_ring *ring, uint32_t from, uint32_t to)
{
	return to >= from ? to - from : to + ring->size - from;
}

/* The 15 bits above the phase. Nothing that we refuse would succeed unchanged, but for these. */
static inline uint16_t nvmet_status_field(int status)
{
	bool transient = status == NVME_SUCCESS || status == NVME_ABORT_REQUESTED ||
			 status == NVME_INTERNAL_ERROR || status == NVME_NAMESPACE_NOT_READY;

	return status | (transient ? 0 : NVME_STATUS_DNR);
}

/* subsystem.c. All but the first need the lock. */
struct nvmet_namespace *nvmet_namespace_find(const struct nvmet_subsystem *subsystem,
					     uint32_t nsid);
int nvmet_writer_join_wait(struct nvmet_controller *controller, struct error *err);
void nvmet_writer_leave_wait(struct nvmet_controller *controller);
int nvmet_flush_wait(struct nvmet_controller *controller);

/* controller.c */
void nvmet_wake(struct nvmet_controller *controller);
COLD void nvmet_fail(struct nvmet_controller *controller, const char *format, ...)
	PRINTF_LIKE(2, 3); /* from any thread */

/* Admin commands return a status, or NVMET_UNDER_WAY. */
int nvmet_admin_run_wait(struct nvmet_admin *admin);
bool nvmet_admin_supports(const struct nvmet_controller *controller, uint8_t opcode);
int nvmet_identify(struct nvmet_admin *admin);
int nvmet_get_log_wait(struct nvmet_admin *admin);
int nvmet_get_features(struct nvmet_admin *admin);
int nvmet_set_features_wait(struct nvmet_admin *admin);
int nvmet_request_event(struct nvmet_admin *admin);
int nvmet_abort(struct nvmet_admin *admin);
int nvmet_create_cq(struct nvmet_admin *admin);
int nvmet_create_sq_wait(struct nvmet_admin *admin);
int nvmet_delete_cq_wait(struct nvmet_admin *admin);
int nvmet_delete_sq_wait(struct nvmet_admin *admin);
int nvmet_shadow_doorbells_wait(struct nvmet_admin *admin);

/* identify.c: fills a field with text and then spaces. */
void nvmet_pad(char *field, size_t size, const char *text);

/* features.c */
void nvmet_features_reset(struct nvmet_features *features);
bool nvmet_temperature_alarm(const struct nvmet_features *features);

/* events.c */
void nvmet_event_raise(struct nvmet_controller *controller, unsigned type);
void nvmet_event_acknowledge(struct nvmet_controller *controller, unsigned type);
void nvmet_namespace_changed(struct nvmet_subsystem *subsystem, uint32_t nsid);
/* Takes an event request that can be answered now, and fills in all but the queue's fields. */
bool nvmet_event_take(struct nvmet_controller *controller, struct nvme_completion *completion);

/* admin_queue.c */
int nvmet_admin_queue_start(struct nvmet_controller *controller, struct error *err);
bool nvmet_admin_queue_step_wait(struct nvmet_controller *controller); /* whether it found work */
/* Gives the host `length` bytes: those of `data`, and then zeros. Returns a status. */
int nvmet_admin_reply(const struct nvmet_admin *admin, const void *data, size_t size,
		      uint64_t length);

/* queues.c */
void *nvmet_host_pointer(const struct nvmet_controller *controller, uint64_t address,
			 uint64_t length);
bool nvmet_has_io_queues(const struct nvmet_controller *controller);
void nvmet_queues_halt_wait(struct nvmet_controller *controller);
void nvmet_queues_run_wait(struct nvmet_controller *controller);
void nvmet_queues_destroy_wait(struct nvmet_controller *controller);
void nvmet_queue_kick(struct nvmet_controller *controller, unsigned doorbell);

/* queue_io.c */
extern const struct queue_ops nvmet_queue_ops;
void nvmet_cq_publish(struct deferred *publish);

/* These move the host's end of a ring, or fail the controller and return false. */
bool nvmet_sq_set_tail(struct nvmet_controller *controller, struct nvmet_ring *sq, uint32_t tail);
bool nvmet_cq_set_head(struct nvmet_controller *controller, struct nvmet_ring *cq, uint32_t head);

static inline union nvmet_overflow *nvmet_overflow_of(const struct nvmet_request *request)
{
	const struct nvmet_cq *cq = request->sq->cq;

	return &cq->overflows[request - cq->requests];
}

static ALWAYS_INLINE void nvmet_complete(struct nvmet_request *request, int status)
{
	const struct nvmet_sq *sq = request->sq;
	struct nvmet_cq *cq = sq->cq;

	cq->staged[cq->staged_count++] = sq->ring.head | (uint64_t)sq->ring.id << 16 |
					 (uint64_t)request->cid << 32 |
					 (uint64_t)nvmet_status_field(status) << 49;
	pool_put(&cq->pool, request);
	defer(&cq->publish);
}

/* prp.c */

/* Describes a command's buffer in `iov`, with an entry for each page at most. Returns a status. */
int nvmet_prp_map(const struct guest_memory *memory, struct guest_region *window,
		  const struct nvme_command *command, uint64_t length, struct iovec *iov,
		  uint16_t *count);

/* Sets the buffers of `request->io`. Returns a status. */
int nvmet_request_map(struct nvmet_request *request, const struct nvme_command *command,
		      uint64_t length);

/* io.c */
void nvmet_io_start(struct nvmet_request *request, const struct nvme_command *command);
void nvmet_io_done(struct bdev_io *io, int status);

/* A block that would overflow stays past the end of any bdev. */
static inline uint64_t nvmet_block_offset(const struct nvmet_path *path, uint64_t block)
{
	return MIN(block, UINT64_MAX >> path->block_shift) << path->block_shift;
}

/* totals.c: its `commands` are those of queues that have gone. */
extern struct nvmet_totals nvmet_running_totals;
