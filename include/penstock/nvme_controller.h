/*
 * An NVMe 1.4 controller, as its transport sees it. The transport brings commands with their
 * buffers and takes statuses back. How those travel is its own affair: nothing here knows of a
 * ring, a capsule or a socket.
 *
 * Everything is for the control thread, unless it says otherwise.
 */
#pragma once

#include <penstock/log.h>
#include <penstock/nvme_fabrics.h>
#include <penstock/nvme_target.h>
#include <penstock/queue.h>

/* The most that a transport may offer. */
#define NVMET_MAX_QUEUES 128 /* with the admin queue */
#define NVMET_MAX_QUEUE_SIZE 1024
#define NVMET_MAX_TRANSFER MiB

#define NVMET_EVENT_REQUESTS 4

/* In place of a status: the command will be answered later. */
#define NVMET_UNDER_WAY (-1)

/* The 15 bits above the phase. Nothing that we refuse would succeed unchanged, but for these. */
static inline uint16_t nvmet_status_field(int status)
{
	bool transient = status == NVME_SUCCESS || status == NVME_ABORT_REQUESTED ||
			 status == NVME_INTERNAL_ERROR || status == NVME_NAMESPACE_NOT_READY ||
			 status == NVME_TRANSIENT_TRANSPORT_ERROR || nvme_is_path_error(status);

	return status | (transient ? 0 : NVME_STATUS_DNR);
}

/* Controllers */

struct nvmet_controller;

/* An admin command, and what it answers with. */
struct nvmet_admin {
	struct nvmet_controller *controller;
	struct nvme_command command;
	uint32_t result;
};

/* Returns a status, or NVMET_UNDER_WAY. */
typedef int nvmet_admin_handler(struct nvmet_admin *admin);

/* What an opcode means. */
struct nvmet_operation {
	nvmet_admin_handler *run_wait; /* or NULL */
};

/* These run with the subsystem locked. */
struct nvmet_controller_ops {
	int (*enable)(struct nvmet_controller *controller, struct error *err);
	/* Does one thing for a running controller's admin queue. Returns whether there was one. */
	bool (*serve_admin_wait)(struct nvmet_controller *controller);
	/* What the transport has for that opcode takes the place of ours. */
	struct nvmet_operation (*own_command)(const struct nvmet_controller *controller,
					      uint8_t opcode);
	/* Gives the host `length` bytes: those of `data`, and then zeros. Returns a status. */
	int (*reply)(const struct nvmet_admin *admin, const void *data, size_t size,
		     uint64_t length);
	/* Adds the fields that depend on the transport. */
	void (*identify)(const struct nvmet_controller *controller,
			 struct nvme_identify_controller *data);

	/* Returns whether all have gone. Otherwise nvmet_wake() follows when they have. */
	bool (*delete_io_queues_wait)(struct nvmet_controller *controller);
	/*
	 * A transport has these two, or else the next two. No I/O command is under way between
	 * them, and the second calls nvmet_queue_update().
	 */
	void (*halt_wait)(struct nvmet_controller *controller);
	void (*run_wait)(struct nvmet_controller *controller);
	/*
	 * Calls nvmet_queue_update() with no drain. Unless `nsid` is 0, that namespace has gone,
	 * and its requests are left in `leftovers`.
	 */
	void (*update_wait)(struct nvmet_controller *controller, uint32_t nsid,
			    struct list *leftovers);
	/* Waits for the I/O commands that are under way. This one runs without the lock. */
	void (*drain_wait)(struct nvmet_controller *controller);
};

/* One queue's requests to a namespace that has gone. From zalloc(); whoever drains it frees it. */
struct nvmet_leftover {
	struct gate gate;
	struct reactor *reactor;
	struct list link;
};

struct nvmet_limits {
	uint32_t queue_count; /* with the admin queue */
	uint32_t queue_size;
	uint32_t transfer_bytes; /* a power of two, of two pages or more */
};

struct nvmet_controller_options {
	const struct nvmet_controller_ops *ops;
	const char *name; /* for messages */
	struct nvmet_limits limits;
	const uint8_t *ana_states; /* of the way to it, by group less one */
	uint64_t admin_poll_us;	   /* for an admin queue that nvmet_wake() may not announce; or 0 */
};

struct nvmet_features {
	uint32_t arbitration, power, error_recovery, coalescing, atomicity, async_events;
	uint16_t over_kelvin, under_kelvin;
	bool write_through;
	bool uncoalesced[NVMET_MAX_QUEUES];
};

enum nvmet_event {
	NVMET_EVENT_TEMPERATURE,
	NVMET_EVENT_NAMESPACES,
	NVMET_EVENT_ANA,
	NVMET_EVENT_DISCOVERY,
};

struct nvmet_events {
	struct nvmet_event_request {
		uint16_t cid;
		bool aborted;
	} requests[NVMET_EVENT_REQUESTS];
	unsigned request_count;
	uint8_t pending, masked; /* BIT(enum nvmet_event) */
	bool changed[NVMET_MAX_NAMESPACES];
	/* The host has yet to find that a namespace has gone. Another has its ID; see swaps.c. */
	bool outdated[NVMET_MAX_NAMESPACES], hidden[NVMET_MAX_NAMESPACES];
};

/* These values, and those of the events, are part of what a take-over passes. */
enum nvmet_state { NVMET_DISABLED, NVMET_RUNNING, NVMET_SHUT_DOWN };

/* Embedded in the transport's own, which only reads it. */
struct nvmet_controller {
	/* Reactors read these. */
	struct nvmet_subsystem *subsystem;
	struct nvmet_controller_options options;
	bool failed; /* set from anywhere; stops every queue until a reset */
	uint64_t media_errors;
	struct bdev_writer *writers; /* by namespace, since other hosts may share each */

	/* The rest is the control thread's. */
	uint16_t id __attribute__((aligned(CACHE_LINE)));
	struct list link;
	struct log_limit log_limit;

	uint32_t cc;
	enum nvmet_state state;
	bool reset_wanted, work_waits, is_working, ending, ended;
	struct mutex turn; /* see nvmet_lock_wait() */
	struct condition changed;
	unsigned io_queue_count;

	struct nvmet_features features;
	struct nvmet_events events;
};

/* `controller` is all zeros, and the subsystem is locked. What `options` points to outlives it. */
int nvmet_controller_init(struct nvmet_controller *controller, struct nvmet_subsystem *subsystem,
			  const struct nvmet_controller_options *options, struct error *err);

/* For when `delete_io_queues_wait` would return true. */
void nvmet_controller_destroy_wait(struct nvmet_controller *controller);

/* Clears CC, and resets it. Returns whether that has ended in time; if not, it goes on. */
bool nvmet_controller_reset_wait(struct nvmet_controller *controller, uint64_t deadline_ticks);

/* The registers. What a write of CC sets off goes on in the controller's own fiber. */
uint64_t nvmet_read_cap(const struct nvmet_controller *controller);
uint32_t nvmet_read_csts(const struct nvmet_controller *controller);
void nvmet_write_cc(struct nvmet_controller *controller, uint32_t value);

#define NVMET_VERSION NVME_VERSION(1, 4)

/* Has that fiber look for work. */
void nvmet_wake(struct nvmet_controller *controller);

/* From any thread: sets the fatal status. */
COLD void nvmet_fail(struct nvmet_controller *controller, const char *format, ...)
	PRINTF_LIKE(2, 3);

const char *nvmet_controller_state(const struct nvmet_controller *controller); /* as a word */

/*
 * A take-over (take_over.h), for the transport's part to call. From TAKE_OVER_CONNECTIONS on the
 * controller's fiber begins nothing, so its state stays as it is, and it sends no event. What a
 * write of CC has asked for by then is carried out by whichever daemon goes on.
 */

/* Waits for what that fiber has begun: an admin command, an enabling, a shutdown or a reset. */
int nvmet_controller_hold_wait(struct nvmet_controller *controller, struct error *err);

/* A new object with all of its state. To be saved at that step, and again at the next. */
json_t *nvmet_controller_save(const struct nvmet_controller *controller);

/*
 * In place of nvmet_controller_init(), with the first of those. It gets the same ID, and runs if it
 * did, with no call of `enable`. After a failure it must not be destroyed.
 */
int nvmet_controller_adopt_wait(struct nvmet_controller *controller,
				struct nvmet_subsystem *subsystem,
				const struct nvmet_controller_options *options, const json_t *state,
				struct error *err);

/* With the second. Where an admin command may have run in between, nvmet_queue_update() follows. */
void nvmet_controller_catch_up(struct nvmet_controller *controller, const json_t *state);

/*
 * Locks the controller and its subsystem. What waits for a disk lets go of the subsystem meanwhile,
 * so that it holds up only this controller.
 */
void nvmet_lock_wait(struct nvmet_controller *controller);
void nvmet_unlock(struct nvmet_controller *controller);

/* Admin commands. The controller is locked so, and is running. */

nvmet_admin_handler nvmet_admin_run_wait;
nvmet_admin_handler nvmet_get_features, nvmet_set_features_wait; /* for a transport that has more */

/* Answers Get Log Page with the part of a log that it asks for. Returns a status. */
int nvmet_reply_with_log(const struct nvmet_admin *admin, const void *log, size_t size);

/* Returns whether the host is about to be told. It is not where it has not asked to be. */
bool nvmet_event_raise(struct nvmet_controller *controller, enum nvmet_event event);
void nvmet_event_acknowledge(struct nvmet_controller *controller, enum nvmet_event event);

/* Takes an event request that can be answered now, and fills in all but the queue's fields. */
bool nvmet_event_take(struct nvmet_controller *controller, struct nvme_completion *completion);

/* Fills a field with text and then spaces. */
void nvmet_pad(char *field, size_t size, const char *text);

/* I/O commands */

/* A queue's copy of what it needs of a namespace. */
struct nvmet_path {
	struct bdev_desc *desc; /* NULL where commands are refused */
	uint32_t block_shift;
	uint16_t refusal; /* with this status */
};

struct nvmet_request;

/* What commands need of the transport's I/O queue. It is its reactor's while that runs. */
struct nvmet_queue {
	struct nvmet_path *paths;
	uint32_t path_count;
	uint8_t write_flags;

	/* Constant. */
	struct nvmet_controller *controller;
	void (*complete)(struct nvmet_request *request, int status);
	const struct queue *placed;

	struct list link; /* the control thread's */
};

struct nvmet_request {
	struct bdev_io io; /* the transport sets `iov` and `iov_count` */
	struct nvmet_queue *queue;
	struct bdev_desc *desc;
	uint64_t offset; /* as submitted */
	uint16_t nsid;
	uint16_t next_range, range_count; /* of a deallocation */
	uint8_t block_shift;
	const struct nvme_dataset_range *ranges;
};

void nvmet_queue_init(struct nvmet_queue *queue, struct nvmet_controller *controller,
		      struct queue *placed,
		      void (*complete)(struct nvmet_request *request, int status));
void nvmet_queue_destroy(struct nvmet_queue *queue);

/* Copies the namespaces and the features. On the thread that has the queue, with the lock held. */
void nvmet_queue_update(struct nvmet_queue *queue);

/* On the reactor. Returns a status, and with success the bytes of data that the command has. */
int nvmet_io_check(const struct nvmet_queue *queue, const struct nvme_command *command,
		   uint64_t *length);

/*
 * For a command that has just passed that check. A list of ranges is in one buffer, which the host
 * cannot change. `complete` may be called before this returns.
 */
void nvmet_io_start(struct nvmet_queue *queue, struct nvmet_request *request,
		    const struct nvme_command *command);

/*
 * A transport may submit a plain read or write by itself, and answer its success. This takes over
 * one that has failed, once `queue`, `desc` and `offset` are set.
 */
void nvmet_io_done(struct bdev_io *io, int status);

/* A block that would overflow stays past the end of any bdev. */
static inline uint64_t nvmet_block_offset(unsigned block_shift, uint64_t block)
{
	return MIN(block, UINT64_MAX >> block_shift) << block_shift;
}

/* A transport counts each I/O submission queue that it makes (1) and deletes (-1). */
void nvmet_count_io_pair(int change);
