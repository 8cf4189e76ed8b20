/*
 * An NVMe driver. It is passive: it starts no thread, calls nothing back and needs no reactor.
 * An interrupt is an eventfd, for whoever would rather sleep than poll.
 *
 * Functions that take a controller block, within the admin timeout or the controller's own CAP.TO.
 * They are for any thread, one at a time. Functions that take a queue never block or allocate, and
 * are for the one thread that drives that queue.
 *
 *	nvme_open(), nvme_next_namespace(), nvme_alloc() for the buffers, nvme_queue_create(); then
 *	nvme_queue_transfer() for a batch, nvme_queue_ring() once, and nvme_queue_reap() in a loop.
 */
#pragma once

#include <penstock/dma.h>
#include <penstock/nvme_identify.h>
#include <penstock/nvme_transport.h>

#define NVME_MAX_SEGMENTS 512 /* in one transfer */

struct nvme_controller;
struct nvme_queue;

/* Controllers */

struct nvme_options {
	const char *trtype, *traddr;
	unsigned queue_count;	   /* I/O queues to ask for */
	uint64_t admin_timeout_us; /* 0: a minute */
	bool interrupts;	   /* for those queues; one that is always polled needs none */
};

/* Resets, enables and identifies the controller. */
int nvme_open(const struct nvme_options *options, struct nvme_controller **controller,
	      struct error *err);

/* Shuts it down in order, which empties its cache, and frees its queues. Undo nvme_alloc() first.
 */
void nvme_close(struct nvme_controller *controller);

const struct nvme_info *nvme_info(const struct nvme_controller *controller);

/* Memory that the controller can reach; see dma_alloc(). */
int nvme_alloc(struct nvme_controller *controller, size_t size, enum dma_layout layout,
	       struct dma_buffer *buffer, struct error *err);
void nvme_free(struct nvme_controller *controller, struct dma_buffer *buffer);

/*
 * The active namespace that follows ns->id, which is 0 at first. Returns -ENOENT after the last.
 * With -ENOTSUP, ns->id is one whose format we cannot use, and the caller may go on.
 */
int nvme_next_namespace(struct nvme_controller *controller, struct nvme_namespace *ns,
			struct error *err);

int nvme_read_health(struct nvme_controller *controller, struct nvme_health_log *log,
		     struct error *err);

/* The revision that runs now. The second puts it in nvme_info(), on the thread that reads that. */
int nvme_read_firmware(struct nvme_controller *controller, char *revision, struct error *err);
void nvme_note_firmware(struct nvme_controller *controller, const char *revision);

struct nvme_raw {
	struct nvme_command command; /* its ID and its pointers are filled in */
	void *data;		     /* any memory */
	uint32_t length;	     /* at most `max_transfer` */
	bool to_host;
	uint64_t timeout_us; /* 0: the admin timeout */
	struct nvme_completion completion;
};

/*
 * Any command, on the admin queue for NULL, or else on one that is empty and left alone. It
 * succeeds where a completion has come, whatever that says.
 */
int nvme_send(struct nvme_controller *controller, struct nvme_queue *queue, struct nvme_raw *raw,
	      struct error *err);

enum nvme_news {
	NVME_NEWS_NAMESPACES = 1,
	NVME_NEWS_HEALTH = 2,
	NVME_NEWS_ERROR = 4,
	NVME_NEWS_PAUSED = 8,	  /* it says that it takes no commands now, so none is late */
	NVME_NEWS_DUPLICATE = 16, /* it has completed a command twice, which was ignored */
};

/*
 * To be called now and then. Returns one of the nvme_news or 0, -ENODEV where
 * the controller has gone, or -EIO where it needs a reset.
 */
int nvme_check(struct nvme_controller *controller, struct error *err);

/* Asks for a command to be ended. If it is, it completes with NVME_ABORT_REQUESTED. */
int nvme_abort(struct nvme_controller *controller, const struct nvme_queue *queue, uint16_t cid,
	       struct error *err);

/*
 * Before a reset, with every queue left alone: has the controller shut down, unless it has done so.
 * Returns whether it says that it has, and so that every write that it completed is durable.
 */
bool nvme_save_cache(struct nvme_controller *controller);

/*
 * Both need every queue to be left alone meanwhile. Whatever the outcome, the controller has then
 * let go of all commands, and nvme_queue_reclaim() hands them back. After a reset that succeeds the
 * queues work again; otherwise nothing does until one has.
 */
int nvme_reset(struct nvme_controller *controller, struct error *err);
void nvme_halt(struct nvme_controller *controller);

/* Queues */

/* For `depth` commands at a time, or as many as the controller allows. It lasts until the close. */
int nvme_queue_create(struct nvme_controller *controller, unsigned depth, struct nvme_queue **queue,
		      struct error *err);

unsigned nvme_queue_depth(const struct nvme_queue *queue);
unsigned nvme_queue_outstanding(const struct nvme_queue *queue);

/*
 * These queue one command, or return -EAGAIN where the queue is full. `tag`, which is not NULL,
 * comes back with the result. The range is not empty, and within the limits in nvme_info.
 */

/*
 * NVME_IO_READ or NVME_IO_WRITE; `flags` may be NVME_RW_FUA. The segments are not empty, and add up
 * to `blocks`. -EFAULT means that neither PRPs nor this controller's SGLs can describe them.
 */
int nvme_queue_transfer(struct nvme_queue *queue, uint8_t opcode, uint32_t nsid, uint64_t lba,
			uint32_t blocks, uint32_t flags, const struct dma_segment *segments,
			unsigned count, void *tag);
int nvme_queue_flush(struct nvme_queue *queue, uint32_t nsid, void *tag);
int nvme_queue_deallocate(struct nvme_queue *queue, uint32_t nsid, uint64_t lba, uint32_t blocks,
			  void *tag);
/* `flags` may be NVME_RW_DEALLOCATE. */
int nvme_queue_write_zeroes(struct nvme_queue *queue, uint32_t nsid, uint64_t lba, uint32_t blocks,
			    uint32_t flags, void *tag);
/* The same by a plain write, of `length` bytes, for a controller that refuses Write Zeroes. */
int nvme_queue_write_zero_pages(struct nvme_queue *queue, uint32_t nsid, uint64_t lba,
				uint32_t blocks, uint32_t length, void *tag);

/* Tells the controller of the commands queued since the last call, if there are any. */
void nvme_queue_ring(struct nvme_queue *queue);

struct nvme_result {
	void *tag;
	uint32_t value;	 /* the completion's first dword */
	uint16_t status; /* 0, or an enum nvme_status and perhaps NVME_STATUS_DNR */
};

/* Returns how many commands have completed, up to `max`. */
unsigned nvme_queue_reap(struct nvme_queue *queue, struct nvme_result *results, unsigned max);

/*
 * Lets the queue interrupt; reap once more before sleeping. Returns whether that is all in place
 * already, so that the last reap was that look.
 */
bool nvme_queue_arm(struct nvme_queue *queue);

/* Spares the host its interrupts, where that can be done, while it is polled. */
void nvme_queue_disarm(struct nvme_queue *queue);

/* An eventfd, to be watched edge-triggered, or -1 where an armed queue must be polled too. */
int nvme_queue_interrupt_fd(const struct nvme_queue *queue);

/*
 * Deadlines, at no cost to a command: call this at a steady pace. Returns the most calls that an
 * outstanding command has now seen, and that command's ID.
 */
unsigned nvme_queue_age(struct nvme_queue *queue, uint16_t *oldest_cid);

/* After a reset or a halt, before anything else: each outstanding command's tag, and then NULL. */
void *nvme_queue_reclaim(struct nvme_queue *queue);

struct nvme_queue_stats {
	uint64_t prp_transfers, sgl_transfers, doorbells, duplicates;
};

struct nvme_queue_stats nvme_queue_stats(const struct nvme_queue *queue);

/*
 * A take-over, on the control thread. The controller is sent nothing. From nvme_save() on, no other
 * call takes it; its I/O queues go on until their positions are saved, and are empty by then. After
 * an error a successor must leave it alone, and not even close it.
 */

bool nvme_loops_back(const struct nvme_controller *controller); /* this daemon serves it */
int nvme_save(const struct nvme_controller *controller, json_t *state, struct error *err);
json_t *nvme_save_buffer(const struct nvme_controller *controller, const struct dma_buffer *buffer);
void nvme_save_positions(const struct nvme_controller *controller, json_t *state);

int nvme_adopt(const struct nvme_options *options, const json_t *state,
	       struct nvme_controller **controller, struct error *err);
int nvme_adopt_buffer(struct nvme_controller *controller, const json_t *state,
		      struct dma_buffer *buffer, struct error *err);
int nvme_adopt_positions(struct nvme_controller *controller, const json_t *state,
			 struct error *err);

/* In the order of their creation, from 0; or NULL. */
struct nvme_queue *nvme_queue_at(const struct nvme_controller *controller, unsigned index);
