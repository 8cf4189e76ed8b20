/* The split ring: virtio 1.2, section 2.7. */
#include "internal.h"

static struct vring_avail *avail_of(const struct virtq *queue)
{
	return queue->areas.driver;
}

/* The kernel's struct vring_used, without its demand for more than the specified alignment. */
struct used_ring {
	uint16_t flags, idx;
	struct used_entry {
		uint32_t id, length;
	} ring[];
};

static struct used_ring *used_of(const struct virtq *queue)
{
	return queue->areas.device;
}

uint16_t split_used_index(const struct virtq *queue)
{
	return load_acquire(used_of(queue)->idx);
}

bool split_has_requests(const struct virtq *queue)
{
	return load_acquire(avail_of(queue)->idx) != queue->next_avail;
}

void split_prefetch_places(const struct virtq *queue)
{
	uint32_t mask = queue->size - 1;

	prefetch_for_read(&avail_of(queue)->ring[queue->next_avail & mask]);
	prefetch_for_write(&used_of(queue)->ring[queue->next_used & mask]);
	prefetch_for_write(&used_of(queue)->idx);
}

/* The driver's index is on a line that the driver keeps taking back, so it is read only in need. */
static unsigned count_waiting(struct virtq *queue, unsigned wanted)
{
	uint16_t waiting = queue->known_avail - queue->next_avail;

	if (waiting >= wanted)
		return wanted;

	uint16_t index = load_acquire(avail_of(queue)->idx);

	waiting = index - queue->next_avail;
	if (unlikely(waiting > queue->free_count))
		return set_fault(queue,
				 "the available index claims more requests than the ring holds");
	queue->known_avail = index;
	return MIN(waiting, wanted);
}

static bool take_any(struct virtq *queue, struct virtq_request *request, struct descriptor head)
{
	if (table_take_split(queue, request, head))
		return true;
	chain_begin(request);
	return chain_add_split(queue, request, head);
}

/* Each loop starts the cache misses that the next will need, for the whole batch at once. */
unsigned split_fetch(struct virtq *queue, struct virtq_request **requests, unsigned max)
{
	unsigned count = count_waiting(queue, max), taken;

	if (!count)
		return 0;

	const uint16_t *ring = avail_of(queue)->ring;
	const void *descriptors = queue->areas.descriptors;
	uint32_t mask = queue->size - 1, first = queue->next_avail;
	struct guest_region window = queue->window;
	struct descriptor heads[VIRTQ_BATCH];
	uint16_t ids[VIRTQ_BATCH];
	uint32_t budget = VIRTQ_BATCH_DESCRIPTORS;

	prefetch_for_write(&used_of(queue)->ring[(queue->next_used + count - 1) & mask]);
	if (count == 1)
		follow_trail(&queue->trail);
	for (unsigned i = 0; i < count; i++) {
		ids[i] = load_once(ring[(first + i) & mask]);
		if (unlikely(ids[i] > mask)) {
			set_fault(queue,
				  "the available ring names a descriptor that is out of range");
			count = i;
			break;
		}
		heads[i] = read_descriptor(descriptors, ids[i]);
		if (!prefetch_chain(&window, heads[i], false, &budget))
			count = i + 1;
	}

	const uint16_t *free_slot = queue->free_slots + queue->free_count;
	struct virtq_record *records = queue->records->slots;
	uint32_t order = queue->order, segments = 0;

	for (taken = 0; taken < count; taken++) {
		uint16_t slot = *--free_slot;
		struct virtq_request *request = request_in(queue, slot);

		if (unlikely(!chain_take_common(&window, request, heads[taken], false))) {
			if (!take_any(queue, request, heads[taken]))
				break;
			window = queue->window;
			/* The length of a direct chain shows only once it has been followed. */
			if ((segments += request->count) >= VIRTQ_BATCH_DESCRIPTORS)
				count = taken + 1;
		}
		request->id = ids[taken];
		records[slot].descriptor.address = ids[taken];
		record_fetch(&records[slot], order + taken, 1);
		requests[taken] = request;
	}
	if (taken == 1)
		queue->trail = (struct virtq_trail){(const struct descriptor *)descriptors + ids[0],
						    guest_region_guess(&window, heads[0].address),
						    requests[0]->iov[0].iov_base};
	queue->order += taken;
	queue->free_count -= taken;
	queue->next_avail += taken;
	return taken;
}

bool split_replay(struct virtq *queue, struct virtq_request *request)
{
	request->id = queue->replay_slots[request->slot].descriptor.address;
	return take_any(queue, request, read_descriptor(queue->areas.descriptors, request->id));
}

void split_offer(struct virtq *queue, uint16_t position, uint16_t id)
{
	uint16_t *entry = &avail_of(queue)->ring[position & (queue->size - 1)];

	store_once(*entry, id);
	guest_memory_written(queue->memory, entry, sizeof(*entry));
}

void split_complete(struct virtq *queue, const struct virtq_request *request, uint32_t written)
{
	used_of(queue)->ring[queue->next_used++ & (queue->size - 1)] =
		(struct used_entry){request->id, written};
}

void split_publish(struct virtq *queue)
{
	struct used_ring *used = used_of(queue);

	store_release(used->idx, queue->next_used);
	queue->unsignalled += queue->unpublished;
	guest_memory_written(queue->memory, used, virtq_area_sizes(queue->size, false).device);
}

bool split_wants_interrupt(const struct virtq *queue)
{
	const struct vring_avail *avail = avail_of(queue);

	if (!queue->event_idx)
		return !(load_once(avail->flags) & VRING_AVAIL_F_NO_INTERRUPT);
	return (uint16_t)(queue->published - load_once(avail->ring[queue->size]) - 1) <
	       queue->unsignalled;
}

void split_set_kicks(struct virtq *queue, bool enabled)
{
	struct used_ring *used = used_of(queue);
	uint16_t *field = queue->event_idx ? (uint16_t *)&used->ring[queue->size] : &used->flags;

	/* An index that has just gone by comes round again only after 65,536 requests. */
	if (queue->event_idx)
		store_once(*field, queue->next_avail - !enabled);
	else
		store_once(*field, enabled ? 0 : VRING_USED_F_NO_NOTIFY);
	guest_memory_written(queue->memory, field, sizeof(*field));
}
