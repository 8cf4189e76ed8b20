/* The packed ring: virtio 1.2, section 2.8. */
#include "internal.h"

enum { AVAIL = 1 << VRING_PACKED_DESC_F_AVAIL, USED = 1 << VRING_PACKED_DESC_F_USED };

static struct descriptor *place_at(const struct virtq *queue, uint16_t position)
{
	return (struct descriptor *)queue->areas.descriptors + packed_index(position);
}

static uint16_t available_flags(uint16_t position)
{
	return position & PACKED_WRAP ? AVAIL : USED;
}

/* The word with the flags is read first, since they vouch for the rest. */
static ALWAYS_INLINE bool read_available(const struct virtq *queue, uint16_t position,
					 struct descriptor *copy)
{
	const struct descriptor *place = place_at(queue, position);

	copy->rest = load_acquire(place->rest);
	if ((flags_of(*copy, true) & (AVAIL | USED)) != available_flags(position))
		return false;
	copy->address = load_once(place->address);
	return true;
}

const void *packed_head(const struct virtq *queue)
{
	return place_at(queue, queue->next_avail);
}

bool packed_has_requests(const struct virtq *queue)
{
	struct descriptor copy;

	return read_available(queue, queue->next_avail, &copy);
}

/*
 * Takes a request of any shape from `position`, and copies each of its descriptors to the record of
 * a slot: completions will overwrite them in the ring. Leaves the slots on the free stack.
 */
static __attribute__((noinline)) bool take_any(struct virtq *queue, struct virtq_request *request,
					       uint16_t position, struct descriptor descriptor,
					       uint32_t free_count)
{
	struct virtq_record *records = queue->records->slots;
	const uint16_t *free_slot = queue->free_slots + free_count - 1;
	size_t index = packed_index(position), slot = request->slot;
	uint32_t span = 1;

	chain_begin(request);
	for (;; span++) {
		records[slot].descriptor = descriptor;
		if (!chain_add_packed(queue, request, descriptor))
			return false;
		if (!(flags_of(descriptor, true) & VRING_DESC_F_NEXT))
			break;
		if (span == free_count)
			return set_fault(queue,
					 "a descriptor chain is longer than the ring has room for");

		uint16_t next_slot = *--free_slot;

		records[slot].next_slot = queue->next_slots[slot] = next_slot;
		slot = next_slot;
		index = index + 1 < queue->size ? index + 1 : 0;
		descriptor = read_descriptor(queue->areas.descriptors, index);
	}
	request->span = span;
	request->id = packed_id_of(descriptor);
	return true;
}

/* Copies the first descriptor of each waiting request, and starts the miss on what it points to. */
static unsigned read_heads(struct virtq *queue, struct descriptor *heads, unsigned max)
{
	struct guest_region window = queue->window;
	uint32_t size = queue->size, room = queue->free_count, budget = VIRTQ_BATCH_DESCRIPTORS;
	uint16_t position = queue->next_avail;
	struct descriptor descriptor;
	unsigned seen = 0;

	for (bool is_head = true;
	     room && seen < max && read_available(queue, position, &descriptor); room--) {
		if (likely(is_head)) {
			heads[seen++] = descriptor;
			if (!prefetch_chain(&window, descriptor, true, &budget))
				break;
		} else if (!--budget) {
			break;
		}
		is_head = !(flags_of(descriptor, true) & VRING_DESC_F_NEXT);
		position = packed_advance(position, 1, size);
	}
	queue->caught_up = seen < max && budget;
	return seen;
}

unsigned packed_fetch(struct virtq *queue, struct virtq_request **requests, unsigned max)
{
	struct descriptor heads[VIRTQ_BATCH];
	unsigned seen = read_heads(queue, heads, max), taken = 0;
	uint32_t size = queue->size, free_count = queue->free_count, order = queue->order;

	if (!seen) {
		if (unlikely(!free_count && packed_has_requests(queue)))
			set_fault(queue, "the driver offers more requests than the ring holds");
		return 0;
	}

	struct virtq_record *records = queue->records->slots;
	struct guest_region window = queue->window;
	uint16_t position = queue->next_avail;

	if (seen == 1)
		follow_trail(&queue->trail);
	/* The slots can run out only where the driver has changed a chain since it was counted. */
	for (unsigned span; taken < seen && free_count;) {
		uint16_t slot = queue->free_slots[free_count - 1];
		struct virtq_request *request = request_in(queue, slot);

		if (likely(chain_take_common(&window, request, heads[taken], true)) ||
		    table_take_packed(queue, request, heads[taken])) {
			request->id = packed_id_of(heads[taken]);
			request->span = span = 1;
			records[slot].descriptor = heads[taken];
		} else if (take_any(queue, request, position, heads[taken], free_count)) {
			span = request->span;
			window = queue->window;
		} else {
			break;
		}
		record_fetch(&records[slot], order + taken, span);
		requests[taken++] = request;
		free_count -= span;
		position = packed_advance(position, span, size);
	}
	if (taken == 1)
		queue->trail.header = requests[0]->iov[0].iov_base;
	queue->order += taken;
	queue->free_count = free_count;
	queue->next_avail = position;
	return taken;
}

bool packed_replay(struct virtq *queue, struct virtq_request *request)
{
	const struct virtq_record *slots = queue->replay_slots;
	uint16_t slot = request->slot;

	chain_begin(request);
	request->span = slots[slot].span;
	for (unsigned i = 0; i < request->span; i++, slot = queue->next_slots[slot]) {
		if (!chain_add_packed(queue, request, slots[slot].descriptor))
			return false;
		request->id = packed_id_of(slots[slot].descriptor);
	}
	return true;
}

void packed_offer(struct virtq *queue, uint16_t position, struct descriptor descriptor)
{
	struct descriptor *place = place_at(queue, position);
	uint64_t rest = descriptor.rest & ~((uint64_t)(AVAIL | USED) << 48);

	store_once(place->address, descriptor.address);
	store_release(place->rest, rest | (uint64_t)available_flags(position) << 48);
	guest_memory_written(queue->memory, place, sizeof(*place));
}

/* The driver polls the line that these go to, so they are kept back and written in one burst. */
void packed_complete(struct virtq *queue, const struct virtq_request *request, uint32_t written)
{
	uint16_t position = queue->next_used, slot = request->slot;
	uint64_t flags =
		(position & PACKED_WRAP ? AVAIL | USED : 0) | (written ? VRING_DESC_F_WRITE : 0);

	queue->staged[queue->unpublished] = (struct virtq_used){
		written | (uint64_t)request->id << 32 | flags << 48, packed_index(position)};
	queue->next_used = packed_advance(position, request->span, queue->size);
	for (unsigned i = 1; i < request->span; i++) {
		slot = queue->next_slots[slot];
		queue->free_slots[queue->free_count++] = slot;
	}
}

/* A position as a number below twice the size, which is where the wrap counter repeats. */
static uint32_t unfold(const struct virtq *queue, uint16_t position)
{
	return packed_index(position) + (position & PACKED_WRAP ? 0 : queue->size);
}

static uint32_t distance(const struct virtq *queue, uint16_t from, uint16_t to)
{
	uint32_t start = unfold(queue, from), end = unfold(queue, to);

	return end >= start ? end - start : end + 2 * queue->size - start;
}

/* The driver reads in order, so the first entry, written last, publishes the whole batch. */
void packed_publish(struct virtq *queue)
{
	struct descriptor *ring = queue->areas.descriptors;
	const struct virtq_used *staged = queue->staged;

	for (uint32_t i = queue->unpublished; i--;)
		store_release(ring[staged[i].index].rest, staged[i].rest);
	queue->unsignalled += distance(queue, queue->published, queue->next_used);
	guest_memory_written(queue->memory, ring, queue->size * sizeof(*ring));
}

/* Whatever the driver has put there since, its USED bit is still that of our lap. */
bool packed_was_used(const struct virtq *queue, uint16_t position)
{
	struct descriptor copy = {.rest = load_acquire(place_at(queue, position)->rest)};

	return !(flags_of(copy, true) & USED) == !(position & PACKED_WRAP);
}

/* Undoes a publication that was cut short, before the driver can reach what it left. */
void packed_take_back(struct virtq *queue)
{
	for (uint16_t position = queue->next_used; position != queue->next_avail;
	     position = packed_advance(position, 1, queue->size)) {
		struct descriptor *place = place_at(queue, position);

		store_release(place->rest, (uint64_t)available_flags(position) << 48);
		guest_memory_written(queue->memory, place, sizeof(*place));
	}
}

bool packed_wants_interrupt(const struct virtq *queue)
{
	uint32_t event = load_once(*(const uint32_t *)queue->areas.driver);
	uint16_t position = event, flags = event >> 16 & 3;

	if (flags != VRING_PACKED_EVENT_FLAG_DESC || !queue->event_idx ||
	    packed_index(position) >= queue->size)
		return flags != VRING_PACKED_EVENT_FLAG_DISABLE;
	return distance(queue, packed_advance(position, 1, queue->size), queue->published) <
	       queue->unsignalled;
}

void packed_set_kicks(struct virtq *queue, bool enabled)
{
	struct vring_packed_desc_event *event = queue->areas.device;

	store_once(event->flags,
		   enabled ? VRING_PACKED_EVENT_FLAG_ENABLE : VRING_PACKED_EVENT_FLAG_DISABLE);
	guest_memory_written(queue->memory, event, sizeof(*event));
}
