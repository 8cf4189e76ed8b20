/*
 * I/O queues on the control thread. Every change has one shape: halt the completion queue, change
 * it or its submission queues, and run it again if it can.
 */
#include "internal.h"

#include <penstock/env.h>
#include <sys/eventfd.h>

#define SHADOW_SIZE (sizeof(uint32_t) * 2 * NVMET_MAX_QUEUES)

void *nvmet_host_pointer(const struct nvmet_controller *controller, uint64_t address,
			 uint64_t length)
{
	const struct guest_region *region = guest_memory_find(controller->host->memory, address);
	void *pointer = region ? guest_region_translate(region, address, length) : NULL;

	/* A region may begin anywhere in its file, and entries are read and written atomically. */
	return (uintptr_t)pointer % sizeof(uint64_t) ? NULL : pointer;
}

/* Returns false where any part of the ring is not in the host's memory at present. */
static bool locate(const struct nvmet_controller *controller, struct nvmet_ring *ring, bool is_cq)
{
	uint32_t *doorbells = controller->doorbells, *events = NULL;
	unsigned index = 2 * ring->id + is_cq;

	if (controller->shadow.configured) {
		doorbells = nvmet_host_pointer(controller, controller->shadow.doorbells_address,
					       SHADOW_SIZE);
		events = nvmet_host_pointer(controller, controller->shadow.events_address,
					    SHADOW_SIZE);
		if (!doorbells || !events)
			return false;
	}
	ring->doorbell = &doorbells[index];
	ring->event_index = events ? &events[index] : NULL;
	ring->entries = nvmet_host_pointer(controller, ring->address,
					   ring->size << (is_cq ? NVME_CQE_SHIFT : NVME_SQE_SHIFT));
	return ring->entries;
}

static void halt_wait(struct nvmet_cq *cq)
{
	if (cq->running)
		queue_pause_wait(&cq->queue);
	cq->running = false;
}

static void run_wait(struct nvmet_cq *cq)
{
	const struct nvmet_controller *controller = cq->controller;
	struct nvmet_sq *sq;

	if (cq->running || list_is_empty(&cq->sqs) || !locate(controller, &cq->ring, true))
		return;
	list_for_each(sq, &cq->sqs, link)
		if (!locate(controller, &sq->ring, false))
			return;
	cq->window = (struct guest_region){0};
	cq->write_flags = controller->features.write_through ? BDEV_IO_FUA : 0;
	queue_resume_wait(&cq->queue);
	cq->running = true;
}

static void on_each_cq_wait(struct nvmet_controller *controller,
			    void (*visit_wait)(struct nvmet_cq *cq))
{
	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if (controller->cqs[id])
			visit_wait(controller->cqs[id]);
}

void nvmet_queues_halt_wait(struct nvmet_controller *controller)
{
	on_each_cq_wait(controller, halt_wait);
}

void nvmet_queues_run_wait(struct nvmet_controller *controller)
{
	on_each_cq_wait(controller, run_wait);
}

bool nvmet_has_io_queues(const struct nvmet_controller *controller)
{
	return !list_is_empty(&controller->host->group->queues);
}

/* The barrier pairs with the one in enable_kicks(): one side sees what the other has stored. */
void nvmet_queue_kick(struct nvmet_controller *controller, unsigned doorbell)
{
	const struct nvmet_sq *sq = controller->sqs[doorbell / 2];
	const struct nvmet_cq *cq = doorbell % 2 ? controller->cqs[doorbell / 2]
				    : sq	 ? sq->cq
						 : NULL;

	if (!cq || cq->queue.kick_fd < 0)
		return;
	full_barrier();
	if (load_once(cq->kicks) == (doorbell % 2 ? NVMET_KICK_ON_CQ : NVMET_KICK_ON_SQ))
		eventfd_write(cq->queue.kick_fd, 1);
}

/* What creating either kind of queue begins with. Returns a status. */
static int parse_ring(const struct nvmet_admin *admin, bool is_cq, struct nvmet_ring *ring)
{
	const struct nvmet_controller *controller = admin->controller;
	const struct nvme_command *command = &admin->command;
	bool entries_fit = is_cq ? NVME_GET(NVME_CC_IOCQES, controller->cc) == NVME_CQE_SHIFT
				 : NVME_GET(NVME_CC_IOSQES, controller->cc) == NVME_SQE_SHIFT;

	*ring = (struct nvmet_ring){.id = NVME_GET(NVME_QUEUE_ID, command->cdw10),
				    .size = NVME_GET(NVME_QUEUE_SIZE, command->cdw10) + 1,
				    .address = command->prp1};
	if (!ring->id || ring->id >= NVMET_MAX_QUEUES ||
	    (is_cq ? !!controller->cqs[ring->id] : !!controller->sqs[ring->id]))
		return NVME_INVALID_QUEUE_ID;
	if (ring->size < 2 || ring->size > NVMET_MAX_QUEUE_SIZE || !entries_fit)
		return NVME_INVALID_QUEUE_SIZE;
	if (ring->address % NVMET_PAGE_SIZE)
		return NVME_INVALID_PRP_OFFSET;
	if (!(command->cdw11 & NVME_QUEUE_CONTIGUOUS) || !locate(controller, ring, is_cq))
		return NVME_INVALID_FIELD;
	store_once(*ring->doorbell, 0);
	return NVME_SUCCESS;
}

/* The requests, their overflows and the staged completions share one mapping. */
static size_t mapping_size(const struct nvmet_cq *cq)
{
	return cq->ring.size *
	       (sizeof(*cq->requests) + sizeof(*cq->overflows) + sizeof(*cq->staged));
}

static void destroy_cq_wait(struct nvmet_cq *cq)
{
	cq->controller->cqs[cq->ring.id] = NULL;
	nvmet_running_totals.commands += load_once(cq->queue.stats.requests);
	queue_destroy_wait(&cq->queue);
	close_fd(&cq->queue.kick_fd);
	lazy_unmap(cq->requests, mapping_size(cq));
	free(cq->paths);
	free(cq);
}

int nvmet_create_cq(struct nvmet_admin *admin)
{
	struct nvmet_controller *controller = admin->controller;
	uint32_t vector = NVME_GET(NVME_CQ_VECTOR, admin->command.cdw11);
	bool interrupts = admin->command.cdw11 & NVME_CQ_INTERRUPTS;
	struct nvmet_ring ring;
	int status = parse_ring(admin, true, &ring);

	if (status)
		return status;
	if (interrupts && vector >= NVMET_MAX_QUEUES)
		return NVME_INVALID_VECTOR;

	struct nvmet_cq *cq = zalloc_aligned(sizeof(*cq));

	*cq = (struct nvmet_cq){
		.ring = ring,
		.phase = 1,
		.room = ring.size - 1,
		.publish.run = nvmet_cq_publish,
		.path_count = controller->subsystem->options.max_namespaces,
		.controller = controller,
		.interrupts = interrupts,
		.vector = vector,
	};
	cq->requests = lazy_map(mapping_size(cq));
	if (!cq->requests) {
		free(cq);
		return NVME_INTERNAL_ERROR;
	}
	cq->staged = (uint64_t *)(cq->requests + ring.size);
	cq->overflows = (union nvmet_overflow *)(cq->staged + ring.size);
	cq->paths = zalloc_aligned(cq->path_count * sizeof(*cq->paths));
	pool_init(&cq->pool, cq->requests, sizeof(*cq->requests), ring.size);
	list_init(&cq->sqs);
	queue_init(&cq->queue, controller->host->group, ring.id, &nvmet_queue_ops);
	cq->queue.source.awaits_space = true;
	/* A doorbell comes by way of the front end and the control thread. */
	cq->queue.spin.relays = 2;
	/* Without a descriptor to spare, the queue is polled always. */
	if (!controller->host->doorbells)
		cq->queue.kick_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	controller->cqs[ring.id] = cq;
	return NVME_SUCCESS;
}

int nvmet_create_sq_wait(struct nvmet_admin *admin)
{
	struct nvmet_controller *controller = admin->controller;
	uint32_t cq_id = NVME_GET(NVME_SQ_CQ_ID, admin->command.cdw11);
	struct nvmet_cq *cq = cq_id < NVMET_MAX_QUEUES ? controller->cqs[cq_id] : NULL;
	struct nvmet_ring ring;
	int status = parse_ring(admin, false, &ring);

	if (status)
		return status;
	if (!cq)
		return NVME_INVALID_CQ;

	struct nvmet_sq *sq = zalloc_aligned(sizeof(*sq));
	const struct nvmet_namespace *first = nvmet_namespace_after(controller->subsystem, 0);

	*sq = (struct nvmet_sq){.ring = ring, .cq = cq};
	controller->host->group->memory_node = env_memory_node(ring.entries);
	controller->host->group->drive_node =
		first ? bdev_of(first->desc)->numa_node : ENV_ANY_NODE;
	halt_wait(cq);
	list_append(&cq->sqs, &sq->link);
	controller->sqs[ring.id] = sq;
	nvmet_running_totals.io_queues++;
	nvmet_running_totals.present_io_queues++;
	run_wait(cq);
	return NVME_SUCCESS;
}

/* Commands that were fetched have completed. The others count as aborted, and get no answer. */
static void destroy_sq_wait(struct nvmet_sq *sq)
{
	halt_wait(sq->cq);
	sq->cq->controller->sqs[sq->ring.id] = NULL;
	nvmet_running_totals.present_io_queues--;
	list_remove(&sq->link);
	free(sq);
}

int nvmet_delete_sq_wait(struct nvmet_admin *admin)
{
	uint32_t id = NVME_GET(NVME_QUEUE_ID, admin->command.cdw10);
	struct nvmet_sq *sq = id < NVMET_MAX_QUEUES ? admin->controller->sqs[id] : NULL;

	if (!sq)
		return NVME_INVALID_QUEUE_ID;

	struct nvmet_cq *cq = sq->cq;

	destroy_sq_wait(sq);
	run_wait(cq);
	return NVME_SUCCESS;
}

int nvmet_delete_cq_wait(struct nvmet_admin *admin)
{
	uint32_t id = NVME_GET(NVME_QUEUE_ID, admin->command.cdw10);
	struct nvmet_cq *cq = id < NVMET_MAX_QUEUES ? admin->controller->cqs[id] : NULL;

	if (!cq)
		return NVME_INVALID_QUEUE_ID;
	if (!list_is_empty(&cq->sqs))
		return NVME_INVALID_QUEUE_DELETION;
	destroy_cq_wait(cq);
	return NVME_SUCCESS;
}

void nvmet_queues_destroy_wait(struct nvmet_controller *controller)
{
	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if (controller->sqs[id])
			destroy_sq_wait(controller->sqs[id]);
	on_each_cq_wait(controller, destroy_cq_wait);
}

/* The page may hold zeros, or the values from before a reset. Either would rerun old commands. */
static void carry_doorbells_over(const struct nvmet_controller *controller, const uint32_t *from,
				 uint32_t *to)
{
	for (size_t id = 1; id < NVMET_MAX_QUEUES; id++) {
		if (controller->sqs[id])
			store_once(to[2 * id], load_once(from[2 * id]));
		if (controller->cqs[id])
			store_once(to[2 * id + 1], load_once(from[2 * id + 1]));
	}
}

int nvmet_shadow_doorbells_wait(struct nvmet_admin *admin)
{
	struct nvmet_controller *controller = admin->controller;
	const struct nvme_command *command = &admin->command;
	uint32_t *doorbells = nvmet_host_pointer(controller, command->prp1, SHADOW_SIZE);
	const uint32_t *old = controller->doorbells;

	if (controller->shadow.configured)
		old = nvmet_host_pointer(controller, controller->shadow.doorbells_address,
					 SHADOW_SIZE);
	if ((command->prp1 | command->prp2) % NVMET_PAGE_SIZE || command->prp1 == command->prp2 ||
	    !old || !doorbells || !nvmet_host_pointer(controller, command->prp2, SHADOW_SIZE))
		return NVME_INVALID_FIELD;
	nvmet_queues_halt_wait(controller);
	if (old != doorbells)
		carry_doorbells_over(controller, old, doorbells);
	controller->shadow = (struct nvmet_shadow){
		.configured = true,
		.doorbells_address = command->prp1,
		.events_address = command->prp2,
		.admin_values = {load_once(doorbells[0]), load_once(doorbells[1])},
	};
	nvmet_queues_run_wait(controller);
	return NVME_SUCCESS;
}
