/*
 * Requests that were fetched and are not carried out after all. They join a predecessor's, to be
 * fetched again.
 *
 * A ring that stops may go on where these records are unknown: in a guest that has been saved, say.
 * Its base can say only where to go on, and later requests may have been completed. So those that
 * are left are written back into the ring, at the places that follow the used ones. In a split ring
 * that is the driver's area, but at entries that a driver has handed over and does not read.
 */
#include "internal.h"

void virtq_put_back(struct virtq *queue, const struct virtq_request *request)
{
	struct virtq_record *copies = queue->replay_slots;
	uint16_t slot = request->slot;

	queue->replay_heads[queue->replays_left++] = slot;
	queue->has_put_back = true;
	copies[slot].span = queue->packed ? request->span : 1;
	copies[slot].descriptor.address = request->id;
	for (unsigned i = 0; queue->packed && i < request->span;
	     i++, slot = queue->next_slots[slot])
		copies[slot].descriptor =
			read_descriptor(&queue->records->slots[slot].descriptor, 0);
}

static uint16_t advance(const struct virtq *queue, uint16_t position, uint32_t count)
{
	return queue->packed ? packed_advance(position, count, queue->size) : position + count;
}

/* Returns the position that follows it. */
static uint16_t offer_again(struct virtq *queue, uint16_t slot, uint16_t position)
{
	for (unsigned left = queue->replay_slots[slot].span; left--;
	     slot = queue->next_slots[slot]) {
		struct descriptor copy = queue->replay_slots[slot].descriptor;

		if (queue->packed)
			packed_offer(queue, position, copy);
		else
			split_offer(queue, position, copy.address);
		queue->free_slots[queue->free_count++] = slot;
		position = advance(queue, position, 1);
	}
	return position;
}

/* The records go last, and from the end, so that a successor can take over at any moment. */
void virtq_rewind(struct virtq *queue)
{
	uint16_t position = queue->next_used;

	assert(!queue->unpublished);
	for (uint32_t i = 0; i < queue->replays_left; i++)
		position = offer_again(queue, queue->replay_heads[i], position);
	assert(position == queue->next_avail);
	while (queue->replays_left)
		store_release(
			queue->records->slots[queue->replay_heads[--queue->replays_left]].batch, 0);
	queue->next_avail = queue->known_avail = queue->next_used;
	queue->has_put_back = false;
}
