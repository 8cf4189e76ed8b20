/*
 * A controller's registers and queues, on their way to a successor. The queues are made while
 * requests still flow, so that only their positions pass while the guest waits.
 */
#include "internal.h"

#define FIELD(key, member) TAKE_OVER_FIELD(key, struct nvme_rings, member)
#define RING_FIELD(key, member) TAKE_OVER_FIELD(key, struct ring, member)

static const struct take_over_field fields[] = {
	FIELD("aqa", aqa),
	FIELD("asq", asq),
	FIELD("acq", acq),
	FIELD("interrupt_mask", interrupt_mask),
	FIELD("abandoned", is_abandoned),
	FIELD("admin_sq_address", admin_sq.address),
	FIELD("admin_sq_size", admin_sq.size),
	FIELD("admin_sq_head", admin_sq.head),
	FIELD("admin_sq_tail", admin_sq.tail),
	FIELD("admin_cq_address", admin_cq.address),
	FIELD("admin_cq_size", admin_cq.size),
	FIELD("admin_cq_head", admin_cq.head),
	FIELD("admin_cq_tail", admin_cq.tail),
	FIELD("admin_phase", admin_phase),
	FIELD("owes_admin_answer", owes_admin_answer),
	FIELD("admin_answer", admin_answer),
	FIELD("shadowed", shadow.configured),
	FIELD("shadow_doorbells", shadow.doorbells_address),
	FIELD("shadow_events", shadow.events_address),
	FIELD("shadow_admin_sq_value", shadow.admin_values[0]),
	FIELD("shadow_admin_cq_value", shadow.admin_values[1]),
	FIELD("shadow_covers_admin_sq", shadow.covers_admin[0]),
	FIELD("shadow_covers_admin_cq", shadow.covers_admin[1]),
	{0},
};

static const struct take_over_field ring_fields[] = {
	RING_FIELD("id", id),
	RING_FIELD("size", size),
	RING_FIELD("address", address),
	{0},
};

int nvme_rings_hold_wait(struct nvme_rings *rings, struct error *err)
{
	return nvmet_controller_hold_wait(&rings->controller, err);
}

static json_t *save_cq(const struct ring_cq *cq)
{
	const struct ring_sq *sq;
	json_t *sqs = json_array();

	list_for_each(sq, &cq->sqs, link)
		json_array_append_new(sqs,
				      take_over_save_fields(ring_fields, &sq->ring, json_object()));
	return take_over_save_fields(ring_fields, &cq->ring,
				     json_pack("{sb si so}", "interrupts", cq->interrupts, "vector",
					       cq->vector, "sqs", sqs));
}

json_t *nvme_rings_save(const struct nvme_rings *rings)
{
	json_t *cqs = json_array();

	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if (rings->cqs[id])
			json_array_append_new(cqs, save_cq(rings->cqs[id]));
	return take_over_save_fields(fields, rings,
				     json_pack("{so so}", "controller",
					       nvmet_controller_save(&rings->controller), "cqs",
					       cqs));
}

static bool adopt_ring(const struct nvme_rings *rings, const json_t *state, bool is_cq,
		       struct ring *ring)
{
	*ring = (struct ring){0};
	take_over_adopt_fields(ring_fields, ring, state);
	if (!ring->id || ring->id >= NVMET_MAX_QUEUES || ring->size > NVMET_MAX_QUEUE_SIZE)
		return false;
	if (rings_locate(rings, ring, is_cq)) /* its memory may be away */
		map_ahead(ring->entries, ring->size << (is_cq ? NVME_CQE_SHIFT : NVME_SQE_SHIFT));
	return true;
}

static bool adopt_cq_wait(struct nvme_rings *rings, const json_t *state)
{
	const json_t *sq;
	struct ring_cq *cq;
	struct ring ring;
	size_t i;

	if (!adopt_ring(rings, state, true, &ring) ||
	    !(cq = rings_add_cq(rings, ring, json_is_true(json_object_get(state, "interrupts")),
				json_integer_value(json_object_get(state, "vector")))))
		return false;
	json_array_foreach(json_object_get(state, "sqs"), i, sq) {
		if (!adopt_ring(rings, sq, false, &ring))
			return false;
		rings_add_sq_wait(cq, ring);
	}
	return true;
}

int rings_adopt_wait(struct nvme_rings *rings, const json_t *state, struct error *err)
{
	const json_t *cq;
	size_t i;

	take_over_adopt_fields(fields, rings, state);
	json_array_foreach(json_object_get(state, "cqs"), i, cq)
		if (!adopt_cq_wait(rings, cq))
			return error_set(
				err, -ENOMEM,
				"one of its queues is too large, or there is no memory for it");
	return 0;
}

/* Positions. Each ring's is a short array, since there may be thousands. */

static json_t *save_cq_position(const struct ring_cq *cq)
{
	return json_pack(
		"[iiii o*]", cq->ring.id, cq->ring.head, cq->ring.tail, cq->phase,
		cq->staged_count
			? take_over_give_bytes(cq->staged, cq->staged_count * sizeof(*cq->staged))
			: NULL);
}

json_t *nvme_rings_save_positions(const struct nvme_rings *rings)
{
	json_t *cqs = json_array(), *sqs = json_array();

	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++) {
		const struct ring_sq *sq = rings->sqs[id];

		if (rings->cqs[id])
			json_array_append_new(cqs, save_cq_position(rings->cqs[id]));
		if (sq)
			json_array_append_new(sqs,
					      json_pack("[iii]", id, sq->ring.head, sq->ring.tail));
	}
	return json_pack(
		"{so so so so sI}", "controller", nvmet_controller_save(&rings->controller), "cqs",
		cqs, "sqs", sqs, "doorbells",
		take_over_give_bytes(rings->trapped_doorbells, sizeof(rings->trapped_doorbells)),
		"doorbell_writes", (json_int_t)rings->doorbell_writes);
}

static uint32_t number_at(const json_t *position, size_t index)
{
	return json_integer_value(json_array_get(position, index));
}

static bool adopt_ends(struct ring *ring, const json_t *position)
{
	ring->head = number_at(position, 1);
	ring->tail = number_at(position, 2);
	return ring->head < ring->size && ring->tail < ring->size;
}

static bool adopt_cq_position(struct nvme_rings *rings, const json_t *position)
{
	uint32_t id = number_at(position, 0);
	struct ring_cq *cq = id < NVMET_MAX_QUEUES ? rings->cqs[id] : NULL;
	size_t size;

	take_over_bytes(json_array_get(position, 4), &size);
	if (!cq || !adopt_ends(&cq->ring, position))
		return false;
	cq->phase = number_at(position, 3) & 1;
	cq->room = cq->ring.size - 1 - ring_distance(&cq->ring, cq->ring.head, cq->ring.tail);
	if (size > cq->room * sizeof(*cq->staged))
		return false;
	take_over_copy_bytes(json_array_get(position, 4), cq->staged, size);
	cq->withheld_count = cq->staged_count = size / sizeof(*cq->staged);
	cq->room -= cq->staged_count;
	return true;
}

static bool adopt_sq_position(struct nvme_rings *rings, const json_t *position)
{
	uint32_t id = number_at(position, 0);

	return id < NVMET_MAX_QUEUES && rings->sqs[id] &&
	       adopt_ends(&rings->sqs[id]->ring, position);
}

int nvme_rings_adopt_positions(struct nvme_rings *rings, const json_t *state, struct error *err)
{
	const json_t *position;
	bool fit = true;
	size_t i;

	nvmet_controller_catch_up(&rings->controller, json_object_get(state, "controller"));
	take_over_copy_bytes(json_object_get(state, "doorbells"), rings->trapped_doorbells,
			     sizeof(rings->trapped_doorbells));
	rings->doorbell_writes = json_integer_value(json_object_get(state, "doorbell_writes"));
	json_array_foreach(json_object_get(state, "cqs"), i, position)
		fit &= adopt_cq_position(rings, position);
	json_array_foreach(json_object_get(state, "sqs"), i, position)
		fit &= adopt_sq_position(rings, position);
	return fit ? 0 : error_set(err, -EPROTO, "a queue's position lies outside it");
}
