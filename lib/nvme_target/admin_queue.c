/*
 * The admin queue pair, in the controller's fiber. The subsystem's lock is held throughout a step,
 * so the host's memory stays as it is even where a command waits.
 */
#include "internal.h"

#include <string.h>

static bool find_rings(struct nvmet_controller *controller)
{
	struct nvmet_ring *sq = &controller->admin_sq, *cq = &controller->admin_cq;

	sq->entries = nvmet_host_pointer(controller, sq->address, sq->size << NVME_SQE_SHIFT);
	cq->entries = nvmet_host_pointer(controller, cq->address, cq->size << NVME_CQE_SHIFT);
	return sq->entries && cq->entries;
}

int nvmet_admin_queue_start(struct nvmet_controller *controller, struct error *err)
{
	controller->admin_sq = (struct nvmet_ring){
		.address = controller->asq, .size = NVME_GET(NVME_AQA_ASQS, controller->aqa) + 1};
	controller->admin_cq = (struct nvmet_ring){
		.address = controller->acq, .size = NVME_GET(NVME_AQA_ACQS, controller->aqa) + 1};
	controller->admin_phase = 1;
	store_once(controller->doorbells[0], 0);
	store_once(controller->doorbells[1], 0);
	if (controller->admin_sq.size < 2 || controller->admin_cq.size < 2)
		return error_set(err, -EINVAL, "an admin queue has fewer than two entries");
	if (!find_rings(controller))
		return error_set(err, -EFAULT,
				 "an admin queue is outside the memory that the host shares; give "
				 "QEMU a memory backend with share=on");
	return 0;
}

/*
 * The specification has shadow doorbells cover the admin queue too, but Linux leaves it out. So
 * they count once the host has been seen to write one. Such a host is asked to ring every time.
 */
static const uint32_t *find_doorbells(struct nvmet_controller *controller)
{
	const size_t size = sizeof(controller->shadow.admin_values);

	if (!controller->shadow.configured)
		return controller->doorbells;

	uint32_t *shadow =
		nvmet_host_pointer(controller, controller->shadow.doorbells_address, size);
	uint32_t *events = nvmet_host_pointer(controller, controller->shadow.events_address, size);

	if (!shadow || !events)
		return NULL;
	store_once(events[0], controller->admin_sq.tail);
	store_once(events[1], controller->admin_cq.head);
	full_barrier();
	for (unsigned i = 0; i < 2; i++)
		controller->shadow.covers_admin[i] |=
			load_once(shadow[i]) != controller->shadow.admin_values[i];
	return shadow;
}

/* Returns whether either has moved, in which case the event indexes are behind. */
static bool read_doorbells(struct nvmet_controller *controller)
{
	struct nvmet_ring *sq = &controller->admin_sq, *cq = &controller->admin_cq;
	const uint32_t *shadow = find_doorbells(controller);
	uint32_t values[2];

	if (!shadow)
		return false;
	for (unsigned i = 0; i < 2; i++)
		values[i] = load_acquire(
			(controller->shadow.covers_admin[i] ? shadow : controller->doorbells)[i]);
	return (values[0] != sq->tail || values[1] != cq->head) &&
	       nvmet_sq_set_tail(controller, sq, values[0]) &&
	       nvmet_cq_set_head(controller, cq, values[1]);
}

static void post(struct nvmet_controller *controller, const struct nvme_completion *completion)
{
	struct nvmet_ring *cq = &controller->admin_cq;
	struct nvme_completion *entry = (struct nvme_completion *)cq->entries + cq->tail;

	entry->result = completion->result;
	entry->reserved = 0;
	entry->sq_head = controller->admin_sq.head;
	entry->sq_id = 0;
	entry->cid = completion->cid;
	store_release(entry->status,
		      nvmet_status_field(completion->status) << 1 | controller->admin_phase);
	if (++cq->tail == cq->size) {
		cq->tail = 0;
		controller->admin_phase ^= 1;
	}
	controller->host->interrupt(controller->host, 0);
}

static void run_command_wait(struct nvmet_controller *controller)
{
	struct nvmet_ring *sq = &controller->admin_sq;
	struct nvmet_admin admin = {
		.controller = controller,
		.command = ((const volatile struct nvme_command *)sq->entries)[sq->head],
	};

	sq->head = (sq->head + 1) % sq->size;

	int status = nvmet_admin_run_wait(&admin);

	if (status != NVMET_UNDER_WAY)
		post(controller, &(struct nvme_completion){.result = admin.result,
							   .cid = admin.command.cid,
							   .status = status});
}

bool nvmet_admin_queue_step_wait(struct nvmet_controller *controller)
{
	const struct nvmet_ring *sq = &controller->admin_sq, *cq = &controller->admin_cq;
	struct nvme_completion event;

	if (!find_rings(controller))
		return false;

	bool moved = read_doorbells(controller);

	if (load_once(controller->failed) || ring_distance(cq, cq->head, cq->tail) == cq->size - 1)
		return moved;
	if (nvmet_event_take(controller, &event))
		post(controller, &event);
	else if (sq->head != sq->tail)
		run_command_wait(controller);
	else
		return moved;
	return true;
}

int nvmet_admin_reply(const struct nvmet_admin *admin, const void *data, size_t size,
		      uint64_t length)
{
	struct iovec iov[NVMET_MAX_SEGMENTS];
	uint16_t count;
	int status = nvmet_prp_map(admin->controller->host->memory, &(struct guest_region){0},
				   &admin->command, length, iov, &count);

	if (status)
		return status;
	size = iov_scatter(iov, count, 0, data, size);
	iov_zero(iov, count, size, length - size);
	return NVME_SUCCESS;
}
