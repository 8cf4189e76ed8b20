/* What the parts of the NVMe driver share. */
#pragma once

#include <penstock/nvme.h>

/* Each command owns this much for its PRP list, its SGL or its range, so none ever needs a chain.
 */
#define LIST_SIZE 4096
#define MAX_PRP_ENTRIES (LIST_SIZE / sizeof(uint64_t))
#define MAX_SGL_ENTRIES (LIST_SIZE / sizeof(struct nvme_sgl))

#define VECTOR_MASKED 1U

/* Memory that the controller reaches. `data` begins on one of the controller's pages. */
struct memory {
	char *data;
	uint64_t iova;
	struct dma_buffer whole;
};

struct doorbell {
	volatile uint32_t *mapped; /* NULL where it is rung through the transport */
	uint32_t *shadow, *event;  /* NULL without shadow doorbells */
	uint32_t offset;
	uint16_t value;
	bool owed; /* the transport could not ring it */
};

/* The place of one command. */
struct slot {
	void *tag; /* NULL while it is free */
	uint16_t cid;
	uint8_t age;
};

/* All of it belongs to the thread that drives the queue, except while that leaves it alone. */
struct nvme_queue {
	struct nvme_command *commands;
	struct nvme_completion *completions;
	uint16_t sq_size, sq_tail;
	uint16_t cq_size, cq_head;
	uint16_t phase;
	uint16_t depth, free_count;
	uint16_t *free_cids; /* a stack, so that few lists are ever in the cache */
	struct slot *slots;
	uint16_t slot_mask; /* of a command's ID. The bits above count the slot's uses. */
	uint32_t page_size;
	struct doorbell sq_doorbell, cq_doorbell;
	struct nvme_queue_stats stats;
	int interrupt_fd;		   /* the controller's, or -1 */
	volatile uint32_t *vector_control; /* or NULL */
	uint32_t unmasked;		   /* its value, whose other bits must be kept */
	bool is_masked;

	char *lists;
	uint64_t lists_iova, zero_page_iova;
	uint16_t id;
	uint8_t sgl_support;
	struct nvme_controller *controller;
	struct memory memory;
	struct list link;
};

struct quirks {
	uint16_t vendor_id, device_id;
	bool has_stripes; /* of 1 << vendor[3] pages, by its Identify page */
	/* No register may be touched for so long after a PCI reset, and after CC.EN is cleared. */
	unsigned after_reset_ms, after_disable_ms;
};

struct host_memory {
	struct memory list, *pieces;
	uint32_t count, pages;
};

struct nvme_controller {
	struct nvme_info info;
	struct nvme_link *link;
	struct quirks quirks;
	uint64_t cap;
	uint64_t admin_timeout_us;
	unsigned queues_wanted, queues_made;
	struct nvme_queue *admin;
	struct list queues;
	struct memory buffer;	  /* for an admin command's data */
	struct memory shadows;	  /* a page of doorbells and a page of event indexes */
	struct memory raw_buffer; /* nvme_send()'s, while the controller may still use it */
	struct host_memory host_memory;
	int *interrupt_fds;    /* by vector, which is a queue's ID; the admin queue's is -1 */
	unsigned vector_count; /* that are connected */
	bool wants_interrupts;

	/* Why it needs a reset, or NULL. Any queue's thread may set it. */
	const char *fault;
	bool saw_duplicate; /* any queue's thread may set this too */
	bool isolated;
	bool is_silent;		  /* its registers have read as all ones for too long */
	bool had_bus_error;	  /* since its last reset began */
	uint64_t paused_since_us; /* by CSTS.PP; or 0 */
	bool is_shut_down;	  /* in order, and not enabled since */
	uint16_t admin_status;	  /* of the last admin command */

	bool event_arrived;
	uint32_t event;
};

/* controller.c */

struct nvme_controller *controller_create(const struct nvme_options *options,
					  const struct nvme_transport *transport,
					  struct nvme_link *link);

/* queue.c */

struct memory memory_of(const struct nvme_controller *controller, struct dma_buffer whole);
int memory_alloc(struct nvme_controller *controller, size_t size, struct memory *memory,
		 struct error *err);
void memory_free(struct nvme_controller *controller, struct memory *memory);

int queue_alloc(struct nvme_controller *controller, uint16_t id, unsigned depth,
		struct nvme_queue **queue, struct error *err);
void queue_free(struct nvme_queue *queue);

/* A queue in that memory, or NULL where it does not fit. Neither this nor the next two write. */
struct nvme_queue *queue_lay_out(struct nvme_controller *controller, uint16_t id, unsigned sq_size,
				 unsigned cq_size, struct memory memory);
void queue_find_doorbells(struct nvme_queue *queue);
void queue_find_shadows(struct nvme_queue *queue);

/* Empties the rings, for a controller that does not know them yet. Outstanding tags stay. */
void queue_rewind(struct nvme_queue *queue);
void queue_use_shadows(struct nvme_queue *queue);
uint64_t queue_iova(const struct nvme_queue *queue, const void *ring);

/* Queues any command; its ID is filled in. */
int queue_command(struct nvme_queue *queue, const struct nvme_command *command, void *tag);

/* registers.c */

uint64_t now_us(void);
void sleep_ms(unsigned ms);

/* Paces a loop that polls. */
struct patience {
	uint64_t deadline_us, pause_us;
	bool expired;
};

struct patience patience_for(uint64_t us);
/* Sleeps a little. False once a look that began after the deadline has been in vain. */
bool patience_lasts(struct patience *patience);

static inline size_t doorbell_stride(const struct nvme_controller *controller)
{
	return 4 << NVME_GET(NVME_CAP_DSTRD, controller->cap);
}

/* Whether its transport has said that it has gone, or must be let go. */
bool link_is_removed(const struct nvme_link *link);

int registers_read_capabilities(struct nvme_controller *controller, struct error *err);
/* 0, -ENODEV for a controller that has gone, or -EIO for one that needs a reset. */
int registers_check(struct nvme_controller *controller, struct error *err);
int registers_disable(struct nvme_controller *controller, struct error *err);
int registers_enable(struct nvme_controller *controller, struct error *err);
int registers_shut_down(struct nvme_controller *controller, bool abruptly, struct error *err);

/* admin.c */

/* Marks a command of command_run()'s, which nobody wants back after a reset. */
extern char command_tag;
extern char event_tag;

/* On the admin queue, or on an empty one. After an error the controller needs a reset. */
int command_run(struct nvme_queue *queue, const char *what, const struct nvme_command *command,
		uint64_t timeout_us, struct nvme_result *result, struct error *err);

/* Returns -EREMOTEIO where the controller refuses the command; `what` is for the message. */
int admin_run(struct nvme_controller *controller, const char *what, struct nvme_command command,
	      uint32_t *value, struct error *err);
/* Leaves the page in controller->buffer. */
int admin_identify(struct nvme_controller *controller, enum nvme_identify_cns cns, uint32_t nsid,
		   struct error *err);
int admin_set_feature(struct nvme_controller *controller, enum nvme_feature feature, uint32_t value,
		      uint32_t *result, struct error *err);
int admin_create_queue(struct nvme_queue *queue, struct error *err);
int admin_delete_queue(struct nvme_queue *queue, struct error *err);
int admin_start_events(struct nvme_controller *controller, struct error *err);

/* For a command that not every controller has. */
static inline int unless_refused(int status)
{
	return status == -EREMOTEIO ? 0 : status;
}

/* quirks.c */

struct quirks quirks_of(const struct nvme_link *link);

/* host_memory.c */

/* After each reset. It fails only where the controller does not answer. */
int host_memory_start(struct nvme_controller *controller, struct error *err);
void host_memory_stop(struct nvme_controller *controller);
void host_memory_free(struct nvme_controller *controller);

/* identify.c */

/* The first time, fills in controller->info. Later, checks that it still holds. */
int identify_controller(struct nvme_controller *controller, struct error *err);
