/*
 * I/O queues on the control thread. Every change has one shape: halt the completion queue, change
 * it or its submission queues, and run it again if it can.
 */
#include "internal.h"

#include <penstock/env.h>
#include <sys/eventfd.h>

static void halt_wait(struct ring_cq *cq)
{
	if (cq->running)
		queue_drain_and_pause_wait(&cq->queue);
	cq->running = false;
}

static void run_wait(struct ring_cq *cq)
{
	if (cq->running || list_is_empty(&cq->sqs))
		return;
	rings_cq_locate(cq);
	nvmet_queue_update(&cq->commands);
	queue_resume_wait(&cq->queue);
	cq->running = true;
}

static void on_each_cq_wait(struct nvme_rings *rings, void (*visit_wait)(struct ring_cq *cq))
{
	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if (rings->cqs[id])
			visit_wait(rings->cqs[id]);
}

void rings_queues_halt_wait(struct nvmet_controller *controller)
{
	on_each_cq_wait(rings_of(controller), halt_wait);
}

void rings_queues_run_wait(struct nvmet_controller *controller)
{
	on_each_cq_wait(rings_of(controller), run_wait);
}

/* The barrier pairs with the one in enable_kicks(): one side sees what the other has stored. */
void rings_queue_kick(struct nvme_rings *rings, unsigned doorbell)
{
	const struct ring_sq *sq = rings->sqs[doorbell / 2];
	const struct ring_cq *cq = doorbell % 2 ? rings->cqs[doorbell / 2] : sq ? sq->cq : NULL;

	if (!cq || cq->queue.kick_fd < 0)
		return;
	full_barrier();
	if (load_once(cq->kicks) == (doorbell % 2 ? RING_KICK_ON_CQ : RING_KICK_ON_SQ))
		eventfd_write(cq->queue.kick_fd, 1);
}

/* What creating either kind of queue begins with. Returns a status. */
static int parse_ring(const struct nvmet_admin *admin, bool is_cq, struct ring *ring)
{
	const struct nvme_rings *rings = rings_of(admin->controller);
	const struct nvme_command *command = &admin->command;
	bool entries_fit = is_cq ? NVME_GET(NVME_CC_IOCQES, rings->controller.cc) == NVME_CQE_SHIFT
				 : NVME_GET(NVME_CC_IOSQES, rings->controller.cc) == NVME_SQE_SHIFT;

	*ring = (struct ring){.id = NVME_GET(NVME_QUEUE_ID, command->cdw10),
			      .size = NVME_GET(NVME_QUEUE_SIZE, command->cdw10) + 1,
			      .address = command->prp1};
	if (!ring->id || ring->id >= NVMET_MAX_QUEUES ||
	    (is_cq ? !!rings->cqs[ring->id] : !!rings->sqs[ring->id]))
		return NVME_INVALID_QUEUE_ID;
	if (ring->size < 2 || ring->size > NVMET_MAX_QUEUE_SIZE || !entries_fit)
		return NVME_INVALID_QUEUE_SIZE;
	if (ring->address % RING_PAGE_SIZE)
		return NVME_INVALID_PRP_OFFSET;
	if (!(command->cdw11 & NVME_QUEUE_CONTIGUOUS) || !rings_locate(rings, ring, is_cq))
		return NVME_INVALID_FIELD;
	store_once(*ring->doorbell, 0);
	return NVME_SUCCESS;
}

/* The requests, their overflows and the staged completions share one mapping. */
static size_t mapping_size(const struct ring_cq *cq)
{
	return cq->ring.size *
	       (sizeof(*cq->requests) + sizeof(*cq->overflows) + sizeof(*cq->staged));
}

static void destroy_cq_wait(struct ring_cq *cq)
{
	cq->rings->cqs[cq->ring.id] = NULL;
	nvmet_queue_destroy(&cq->commands);
	queue_destroy_wait(&cq->queue);
	close_fd(&cq->queue.kick_fd);
	lazy_unmap(cq->requests, mapping_size(cq));
	free(cq);
}

struct ring_cq *rings_add_cq(struct nvme_rings *rings, struct ring ring, bool interrupts,
			     uint16_t vector)
{
	struct ring_cq *cq = zalloc_aligned(sizeof(*cq));

	*cq = (struct ring_cq){
		.ring = ring,
		.phase = 1,
		.room = ring.size - 1,
		.publish.run = rings_cq_publish,
		.rings = rings,
		.interrupts = interrupts,
		.vector = vector,
	};
	cq->requests = lazy_map(mapping_size(cq));
	if (!cq->requests) {
		free(cq);
		return NULL;
	}
	cq->staged = (uint64_t *)(cq->requests + ring.size);
	cq->overflows = (union ring_overflow *)(cq->staged + ring.size);
	pool_init(&cq->pool, cq->requests, sizeof(*cq->requests), ring.size);
	list_init(&cq->sqs);
	queue_init(&cq->queue, rings->host->group, ring.id, &rings_queue_ops);
	nvmet_queue_init(&cq->commands, &rings->controller, &cq->queue, rings_command_done);
	/* A doorbell comes by way of the front end and the control thread. */
	cq->queue.spin.extra_wake_ups = 2;
	/* Without a descriptor to spare, the queue is polled always. */
	if (!rings->host->doorbells)
		cq->queue.kick_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	rings->cqs[ring.id] = cq;
	return cq;
}

int rings_create_cq(struct nvmet_admin *admin)
{
	uint32_t vector = NVME_GET(NVME_CQ_VECTOR, admin->command.cdw11);
	bool interrupts = admin->command.cdw11 & NVME_CQ_INTERRUPTS;
	struct ring ring;
	int status = parse_ring(admin, true, &ring);

	if (status)
		return status;
	if (interrupts && vector >= NVMET_MAX_QUEUES)
		return NVME_INVALID_VECTOR;
	return rings_add_cq(rings_of(admin->controller), ring, interrupts, vector)
		       ? NVME_SUCCESS
		       : NVME_INTERNAL_ERROR;
}

void rings_add_sq_wait(struct ring_cq *cq, struct ring ring)
{
	struct nvme_rings *rings = cq->rings;
	struct ring_sq *sq = zalloc_aligned(sizeof(*sq));
	const struct nvmet_namespace *first = nvmet_namespace_after(rings->controller.subsystem, 0);

	*sq = (struct ring_sq){.ring = ring, .cq = cq};
	if (ring.entries)
		rings->host->group->memory_node = env_memory_node(ring.entries);
	rings->host->group->drive_node = first ? bdev_of(first->desc)->numa_node : ENV_ANY_NODE;
	halt_wait(cq);
	list_append(&cq->sqs, &sq->link);
	rings->sqs[ring.id] = sq;
	nvmet_count_io_pair(1);
	run_wait(cq);
}

int rings_create_sq_wait(struct nvmet_admin *admin)
{
	struct nvme_rings *rings = rings_of(admin->controller);
	uint32_t cq_id = NVME_GET(NVME_SQ_CQ_ID, admin->command.cdw11);
	struct ring_cq *cq = cq_id < NVMET_MAX_QUEUES ? rings->cqs[cq_id] : NULL;
	struct ring ring;
	int status = parse_ring(admin, false, &ring);

	if (status)
		return status;
	if (!cq)
		return NVME_INVALID_CQ;
	rings_add_sq_wait(cq, ring);
	return NVME_SUCCESS;
}

/* Commands that were fetched have completed. The others count as aborted, and get no answer. */
static void destroy_sq_wait(struct ring_sq *sq)
{
	halt_wait(sq->cq);
	sq->cq->rings->sqs[sq->ring.id] = NULL;
	nvmet_count_io_pair(-1);
	list_remove(&sq->link);
	free(sq);
}

int rings_delete_sq_wait(struct nvmet_admin *admin)
{
	uint32_t id = NVME_GET(NVME_QUEUE_ID, admin->command.cdw10);
	struct ring_sq *sq = id < NVMET_MAX_QUEUES ? rings_of(admin->controller)->sqs[id] : NULL;

	if (!sq)
		return NVME_INVALID_QUEUE_ID;

	struct ring_cq *cq = sq->cq;

	destroy_sq_wait(sq);
	run_wait(cq);
	return NVME_SUCCESS;
}

int rings_delete_cq_wait(struct nvmet_admin *admin)
{
	uint32_t id = NVME_GET(NVME_QUEUE_ID, admin->command.cdw10);
	struct ring_cq *cq = id < NVMET_MAX_QUEUES ? rings_of(admin->controller)->cqs[id] : NULL;

	if (!cq)
		return NVME_INVALID_QUEUE_ID;
	if (!list_is_empty(&cq->sqs))
		return NVME_INVALID_QUEUE_DELETION;
	destroy_cq_wait(cq);
	return NVME_SUCCESS;
}

/* That is for a reset or a shutdown, so the interrupt mask and the shadow doorbells go too. */
bool rings_queues_destroy_wait(struct nvmet_controller *controller)
{
	struct nvme_rings *rings = rings_of(controller);

	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if (rings->sqs[id])
			destroy_sq_wait(rings->sqs[id]);
	on_each_cq_wait(rings, destroy_cq_wait);
	rings->interrupt_mask = 0;
	rings->shadow = (struct ring_shadow){0};
	return true;
}

/* The page may hold zeros, or the values from before a reset. Either would rerun old commands. */
static void carry_doorbells_over(const struct nvme_rings *rings, const uint32_t *from, uint32_t *to)
{
	for (size_t id = 1; id < NVMET_MAX_QUEUES; id++) {
		if (rings->sqs[id])
			store_once(to[2 * id], load_once(from[2 * id]));
		if (rings->cqs[id])
			store_once(to[2 * id + 1], load_once(from[2 * id + 1]));
	}
}

static int configure_shadow(struct nvme_rings *rings, const struct nvme_command *command)
{
	uint32_t *doorbells = rings_host_pointer(rings, command->prp1, RING_SHADOW_SIZE);
	const uint32_t *old = rings->doorbells;

	if (rings->shadow.configured)
		old = rings_host_pointer(rings, rings->shadow.doorbells_address, RING_SHADOW_SIZE);
	if ((command->prp1 | command->prp2) % RING_PAGE_SIZE || command->prp1 == command->prp2 ||
	    !old || !doorbells || !rings_host_pointer(rings, command->prp2, RING_SHADOW_SIZE))
		return NVME_INVALID_FIELD;
	if (old != doorbells)
		carry_doorbells_over(rings, old, doorbells);
	rings->shadow = (struct ring_shadow){
		.configured = true,
		.doorbells_address = command->prp1,
		.events_address = command->prp2,
		.admin_values = {load_once(doorbells[0]), load_once(doorbells[1])},
	};
	return NVME_SUCCESS;
}

int rings_shadow_doorbells_wait(struct nvmet_admin *admin)
{
	rings_queues_halt_wait(admin->controller);

	int status = configure_shadow(rings_of(admin->controller), &admin->command);

	rings_queues_run_wait(admin->controller);
	return status;
}
