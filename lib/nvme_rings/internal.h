/*
 * What the files of lib/nvme_rings share.
 *
 * The admin queue is served in the controller's fiber. An I/O completion queue is placed on a
 * reactor together with the submission queues that feed it.
 */
#pragma once

#include <penstock/nvme_rings.h>

#define RING_PAGE_SIZE ((uint64_t)NVME_MIN_PAGE_SIZE)
#define RING_SHADOW_SIZE (sizeof(uint32_t) * 2 * NVMET_MAX_QUEUES)
#define RING_MAX_SEGMENTS (NVMET_MAX_TRANSFER / RING_PAGE_SIZE + 1)

/* What both kinds of queue are in the host's memory. The pointers are found again on resuming. */
struct ring {
	void *entries;
	uint32_t *doorbell;    /* the register, or its shadow */
	uint32_t *event_index; /* NULL without a shadow */
	uint32_t head, tail;   /* the host's end is as it was last read and checked */
	uint32_t silenced_at;  /* the doorbell when the event index was last moved away */
	uint32_t size;
	uint16_t id;
	uint64_t address;
};

struct ring_sq {
	struct ring ring;
	struct ring_cq *cq;
	struct list link;
};

struct ring_request {
	struct nvmet_request base;
	struct ring_sq *sq;
	uint16_t cid;
	bool is_cut_off; /* from its buffers */
	struct iovec short_iov[2];
};

_Static_assert(RING_MAX_SEGMENTS <= BDEV_MAX_SEGMENTS, "any transfer can be submitted");
_Static_assert(sizeof(struct ring_request) <= 256, "a request is meant to stay small");

/* Each request has one, which is touched only where it needs the room. */
union ring_overflow {
	struct iovec iov[RING_MAX_SEGMENTS];
	struct nvme_dataset_range ranges[NVME_DATASET_MAX_RANGES];
};

/* Which trapped doorbells must wake a parked queue. */
enum ring_kicks { RING_KICK_NEVER, RING_KICK_ON_SQ, RING_KICK_ON_CQ };

/*
 * A command is fetched only when its completion is sure of a slot. So a drain never waits for the
 * host, and one request for each slot is enough.
 */
struct ring_cq {
	/* The reactor's while it runs. The control thread reads `ring.tail` and `kicks`. */
	struct queue queue;
	struct ring ring;
	uint32_t phase;
	uint32_t room;	  /* slots that are neither filled nor promised */
	uint64_t *staged; /* the upper halves of the entries that `publish` will write */
	uint32_t staged_count;
	uint32_t withheld_count; /* those of them that wait for the ring, outside the gate */
	bool is_located; /* the pointers of all its rings are good; none is used otherwise */
	struct deferred publish;
	struct pool pool;
	struct guest_region window; /* where the last buffer was */
	struct list sqs;
	struct nvmet_queue commands;
	bool expects_lists; /* of PRPs, since recent commands had them */
	enum ring_kicks kicks;
	uint32_t unannounced; /* entries written since the last interrupt */
	uint64_t hold_until_ticks;

	/* Constant. */
	struct nvme_rings *rings;
	struct ring_request *requests;
	union ring_overflow *overflows;
	bool interrupts;
	uint16_t vector;

	bool running; /* the control thread's */
};

struct nvme_rings {
	const struct nvme_rings_host *host; /* reactors read this too */
	struct nvmet_controller controller;

	uint32_t aqa, interrupt_mask;
	uint64_t asq, acq;
	uint32_t *doorbells; /* the host's, or `trapped_doorbells` */
	uint64_t doorbell_writes;

	struct ring admin_sq, admin_cq;
	uint32_t admin_phase;
	struct nvme_completion admin_answer;
	bool owes_admin_answer; /* which waits for the ring */
	struct ring_sq *sqs[NVMET_MAX_QUEUES];
	struct ring_cq *cqs[NVMET_MAX_QUEUES];
	struct ring_shadow {
		bool configured;
		uint64_t doorbells_address, events_address;
		uint32_t admin_values[2]; /* as they were when it was configured */
		bool covers_admin[2];
	} shadow;

	bool is_paused;
	bool is_abandoned; /* by a host that no longer waits for its reset */
	struct log_limit log_limit;
	struct crew releasers; /* one for each mapping that slow requests still have */

	uint32_t trapped_doorbells[2 * NVMET_MAX_QUEUES] __attribute__((aligned(CACHE_LINE)));
};

static inline struct nvme_rings *rings_of(const struct nvmet_controller *controller)
{
	return container_of(controller, struct nvme_rings, controller);
}

/* The entries from `from` up to `to`. */
static inline uint32_t ring_distance(const struct ring *ring, uint32_t from, uint32_t to)
{
	return to >= from ? to - from : to + ring->size - from;
}

/* admin_queue.c: as in nvmet_controller_ops. */
int rings_admin_queue_start(struct nvmet_controller *controller, struct error *err);
bool rings_admin_queue_step_wait(struct nvmet_controller *controller);
int rings_admin_reply(const struct nvmet_admin *admin, const void *data, size_t size,
		      uint64_t length);

/* queues.c */
nvmet_admin_handler rings_create_cq, rings_create_sq_wait, rings_delete_cq_wait,
	rings_delete_sq_wait, rings_shadow_doorbells_wait;
struct ring_cq *rings_add_cq(struct nvme_rings *rings, struct ring ring, bool interrupts,
			     uint16_t vector);
void rings_add_sq_wait(struct ring_cq *cq, struct ring ring);
void rings_queues_halt_wait(struct nvmet_controller *controller);
void rings_queues_run_wait(struct nvmet_controller *controller);
bool rings_queues_destroy_wait(struct nvmet_controller *controller);
void rings_queue_kick(struct nvme_rings *rings, unsigned doorbell);

/* take_over.c: all but the controller's own state. */
int rings_adopt_wait(struct nvme_rings *rings, const json_t *state, struct error *err);

/* memory.c */
void *rings_host_pointer(const struct nvme_rings *rings, uint64_t address, uint64_t length);
bool rings_locate(const struct nvme_rings *rings, struct ring *ring, bool is_cq);
void rings_cq_locate(struct ring_cq *cq); /* on the thread that has it */

/* queue_io.c */
extern const struct queue_ops rings_queue_ops;
void rings_cq_publish(struct deferred *publish);
void rings_cq_publish_withheld(struct ring_cq *cq);
void rings_cq_announce(struct ring_cq *cq); /* sends the interrupt that is being held back */
void rings_command_done(struct nvmet_request *request, int status);

/* These move the host's end of a ring, or fail the controller and return false. */
bool rings_sq_set_tail(struct nvme_rings *rings, struct ring *sq, uint32_t tail);
bool rings_cq_set_head(struct nvme_rings *rings, struct ring *cq, uint32_t head);

static inline union ring_overflow *rings_overflow_of(const struct ring_request *request)
{
	const struct ring_cq *cq = request->sq->cq;

	return &cq->overflows[request - cq->requests];
}

static ALWAYS_INLINE void rings_complete(struct ring_request *request, int status)
{
	const struct ring_sq *sq = request->sq;
	struct ring_cq *cq = sq->cq;

	if (unlikely(request->is_cut_off)) {
		request->is_cut_off = false;
		status = NVME_NAMESPACE_NOT_READY;
	}
	cq->staged[cq->staged_count++] = sq->ring.head | (uint64_t)sq->ring.id << 16 |
					 (uint64_t)request->cid << 32 |
					 (uint64_t)nvmet_status_field(status) << 49;
	pool_put(&cq->pool, request);
	defer(&cq->publish);
}

/* prp.c */

/* Describes a command's buffer in `iov`, with an entry for each page at most. Returns a status. */
int rings_prp_map(const struct guest_memory *memory, struct guest_region *window,
		  const struct nvme_command *command, uint64_t length, struct iovec *iov,
		  uint16_t *count);

/* Sets the buffers of `request->base.io`. Returns a status. */
int rings_request_map(struct ring_request *request, const struct nvme_command *command,
		      uint64_t length);
