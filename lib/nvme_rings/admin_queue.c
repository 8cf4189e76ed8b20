/*
 * The admin queue pair, in the controller's fiber. The host's memory may change while a command
 * waits, so no pointer to it is kept across one.
 */
#include "internal.h"

#include <string.h>

static bool find_rings(struct nvme_rings *rings)
{
	struct ring *sq = &rings->admin_sq, *cq = &rings->admin_cq;

	sq->entries = rings_host_pointer(rings, sq->address, sq->size << NVME_SQE_SHIFT);
	cq->entries = rings_host_pointer(rings, cq->address, cq->size << NVME_CQE_SHIFT);
	return sq->entries && cq->entries;
}

int rings_admin_queue_start(struct nvmet_controller *controller, struct error *err)
{
	struct nvme_rings *rings = rings_of(controller);

	rings->admin_sq = (struct ring){.address = rings->asq,
					.size = NVME_GET(NVME_AQA_ASQS, rings->aqa) + 1};
	rings->admin_cq = (struct ring){.address = rings->acq,
					.size = NVME_GET(NVME_AQA_ACQS, rings->aqa) + 1};
	rings->admin_phase = 1;
	rings->owes_admin_answer = false;
	rings->is_abandoned = false;
	store_once(rings->doorbells[0], 0);
	store_once(rings->doorbells[1], 0);
	if (rings->admin_sq.size < 2 || rings->admin_cq.size < 2)
		return error_set(err, -EINVAL, "an admin queue has fewer than two entries");
	if (!find_rings(rings))
		return error_set(err, -EFAULT,
				 "an admin queue is outside the memory that the host shares; give "
				 "QEMU a memory backend with share=on");
	return 0;
}

/*
 * The specification has shadow doorbells cover the admin queue too, but Linux leaves it out. So
 * they count once the host has been seen to write one. Such a host is asked to ring every time.
 */
static const uint32_t *find_doorbells(struct nvme_rings *rings)
{
	const size_t size = sizeof(rings->shadow.admin_values);

	if (!rings->shadow.configured)
		return rings->doorbells;

	uint32_t *shadow = rings_host_pointer(rings, rings->shadow.doorbells_address, size);
	uint32_t *events = rings_host_pointer(rings, rings->shadow.events_address, size);

	if (!shadow || !events)
		return NULL;
	store_once(events[0], rings->admin_sq.tail);
	store_once(events[1], rings->admin_cq.head);
	full_barrier();
	for (unsigned i = 0; i < 2; i++)
		rings->shadow.covers_admin[i] |=
			load_once(shadow[i]) != rings->shadow.admin_values[i];
	return shadow;
}

/* Returns whether either has moved, in which case the event indexes are behind. */
static bool read_doorbells(struct nvme_rings *rings)
{
	struct ring *sq = &rings->admin_sq, *cq = &rings->admin_cq;
	const uint32_t *shadow = find_doorbells(rings);
	uint32_t values[2];

	if (!shadow)
		return false;
	for (unsigned i = 0; i < 2; i++)
		values[i] = load_acquire(
			(rings->shadow.covers_admin[i] ? shadow : rings->doorbells)[i]);
	return (values[0] != sq->tail || values[1] != cq->head) &&
	       rings_sq_set_tail(rings, sq, values[0]) && rings_cq_set_head(rings, cq, values[1]);
}

static void post(struct nvme_rings *rings, const struct nvme_completion *completion)
{
	struct ring *cq = &rings->admin_cq;
	struct nvme_completion *entry = (struct nvme_completion *)cq->entries + cq->tail;

	entry->result = completion->result;
	entry->reserved = 0;
	entry->sq_head = rings->admin_sq.head;
	entry->sq_id = 0;
	entry->cid = completion->cid;
	store_release(entry->status,
		      nvmet_status_field(completion->status) << 1 | rings->admin_phase);
	if (++cq->tail == cq->size) {
		cq->tail = 0;
		rings->admin_phase ^= 1;
	}
	rings->host->interrupt(rings->host, 0);
}

/* Returns whether the rings are there. The answer has had its slot since its command began. */
static bool settle(struct nvme_rings *rings)
{
	if (!find_rings(rings))
		return false;
	if (rings->owes_admin_answer)
		post(rings, &rings->admin_answer);
	rings->owes_admin_answer = false;
	return true;
}

static void run_command_wait(struct nvme_rings *rings)
{
	struct ring *sq = &rings->admin_sq;
	struct nvmet_admin admin = {
		.controller = &rings->controller,
		.command = ((const volatile struct nvme_command *)sq->entries)[sq->head],
	};

	sq->head = (sq->head + 1) % sq->size;

	int status = nvmet_admin_run_wait(&admin);

	rings->admin_answer = (struct nvme_completion){
		.result = admin.result, .cid = admin.command.cid, .status = status};
	rings->owes_admin_answer = status != NVMET_UNDER_WAY;
	settle(rings);
}

bool rings_admin_queue_step_wait(struct nvmet_controller *controller)
{
	struct nvme_rings *rings = rings_of(controller);
	const struct ring *sq = &rings->admin_sq, *cq = &rings->admin_cq;
	struct nvme_completion event;

	if (!settle(rings))
		return false;

	bool moved = read_doorbells(rings);

	if (load_once(rings->controller.failed) ||
	    ring_distance(cq, cq->head, cq->tail) == cq->size - 1)
		return moved;
	if (nvmet_event_take(&rings->controller, &event))
		post(rings, &event);
	else if (sq->head != sq->tail)
		run_command_wait(rings);
	else
		return moved;
	return true;
}

int rings_admin_reply(const struct nvmet_admin *admin, const void *data, size_t size,
		      uint64_t length)
{
	struct iovec iov[RING_MAX_SEGMENTS];
	uint16_t count;

	if (rings_of(admin->controller)->is_abandoned)
		return NVME_DATA_TRANSFER_ERROR;

	int status = rings_prp_map(rings_of(admin->controller)->host->memory,
				   &(struct guest_region){0}, &admin->command, length, iov, &count);

	if (status)
		return status;
	size = iov_scatter(iov, count, 0, data, size);
	iov_zero(iov, count, size, length - size);
	return NVME_SUCCESS;
}
