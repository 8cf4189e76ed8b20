/* Turning a chain of descriptors, of any shape, into a request's list of buffers. */
#include "internal.h"

#include <penstock/iov.h>
#include <string.h>

#define SHORT_CHAIN 4
#define LOOK_AHEAD 32 /* descriptors */

static const char outside_memory[] = "a descriptor points outside the guest's memory";
static const char too_long[] = "a descriptor chain is too long, or loops";

void chain_begin(struct virtq_request *request)
{
	request->iov = request->short_iov;
	request->capacity = ARRAY_SIZE(request->short_iov);
	request->count = request->readable_count = 0;
	request->readable_bytes = request->writable_bytes = 0;
}

static bool move_window(struct virtq *queue, uint64_t address)
{
	return find_window(queue, address) || set_fault(queue, outside_memory);
}

static bool grow_list(struct virtq *queue, struct virtq_request *request)
{
	const struct iovec *old = request->iov;

	if (request->count == VIRTQ_MAX_SEGMENTS)
		return set_fault(queue, too_long);
	choose_list(queue, request, request->count + 1);
	memcpy(request->iov, old, request->count * sizeof(*old));
	return true;
}

/* Adds a segment for each region that the buffer lies in. */
static __attribute__((noinline)) bool add_any_buffer(struct virtq *queue,
						     struct virtq_request *request,
						     struct descriptor descriptor, bool writable)
{
	uint64_t address = descriptor.address, length = length_of(descriptor);

	if (!writable && length && request->writable_bytes)
		return set_fault(queue, "a readable descriptor follows a writable one");
	*(writable ? &request->writable_bytes : &request->readable_bytes) += length;
	while (length) {
		if (!move_window(queue, address) ||
		    (request->count == request->capacity && !grow_list(queue, request)))
			return false;

		uint64_t offset = address - queue->window.guest_address;
		uint64_t part = MIN(length, queue->window.size - offset);

		request->iov[request->count++] = (struct iovec){queue->window.host + offset, part};
		request->readable_count += !writable;
		address += part;
		length -= part;
	}
	return true;
}

/* The list has grown to `count`, by segments of that many bytes in one direction. */
static ALWAYS_INLINE void count_segments(struct virtq_request *request, unsigned count,
					 uint64_t bytes, bool writable)
{
	request->count = count;
	if (writable) {
		request->writable_bytes += bytes;
	} else {
		request->readable_count = count;
		request->readable_bytes += bytes;
	}
}

static ALWAYS_INLINE bool add_buffer(struct virtq *queue, struct virtq_request *request,
				     struct descriptor descriptor, bool packed)
{
	bool writable = flags_of(descriptor, packed) & VRING_DESC_F_WRITE;
	unsigned count = request->count;

	if (unlikely(count == request->capacity || (!writable && request->writable_bytes) ||
		     !in_window(&queue->window, descriptor, &request->iov[count])))
		return add_any_buffer(queue, request, descriptor, writable);
	if (!count)
		prefetch_header(request);
	count_segments(request, count + 1, length_of(descriptor), writable);
	return true;
}

struct table {
	const void *host; /* NULL where an indirect table crosses regions */
	uint64_t address;
	uint32_t size;
};

static ALWAYS_INLINE bool open_table(struct virtq *queue, struct descriptor pointer,
				     struct table *table)
{
	uint32_t length = length_of(pointer);

	if (!length || length % sizeof(pointer))
		return set_fault(queue, "an indirect table is not a whole number of descriptors");
	if (!move_window(queue, pointer.address))
		return false;
	*table = (struct table){guest_region_translate(&queue->window, pointer.address, length),
				pointer.address, length / sizeof(pointer)};
	return true;
}

static ALWAYS_INLINE bool read_entry(struct virtq *queue, const struct table *table, uint32_t index,
				     struct descriptor *entry)
{
	struct descriptor copy; /* lets `entry` stay in registers */

	if (index >= table->size)
		return set_fault(queue, "a descriptor's successor is out of range");
	if (likely(table->host)) {
		*entry = read_descriptor(table->host, index);
		return true;
	}
	if (guest_memory_read(queue->memory, table->address + index * sizeof(copy), &copy,
			      sizeof(copy)))
		return set_fault(queue, outside_memory);
	*entry = copy;
	return true;
}

/*
 * Follows a split chain for as long as its buffers go the way of the last one, lie in the window
 * and have a successor. Returns the first descriptor that it has not added.
 */
static ALWAYS_INLINE struct descriptor add_run(const struct virtq *queue,
					       struct virtq_request *request,
					       const struct table *table,
					       struct descriptor descriptor)
{
	const struct guest_region window = queue->window;
	struct iovec *iov = request->iov + request->count, *end = request->iov + request->capacity;
	bool writable = request->writable_bytes;
	uint16_t flags = VRING_DESC_F_NEXT | (writable ? VRING_DESC_F_WRITE : 0);
	uint64_t bytes = 0;

	for (; iov < end && flags_of(descriptor, false) == flags; iov++) {
		size_t next = split_next_of(descriptor);

		if (next >= table->size || !in_window(&window, descriptor, iov))
			break;
		bytes += length_of(descriptor);
		/* Each step must wait for the one before, but drivers mostly link in order. */
		prefetch_for_read((void *)((uintptr_t)table->host +
					   (next + LOOK_AHEAD) * sizeof(descriptor)));
		descriptor = read_descriptor(table->host, next);
	}
	count_segments(request, iov - request->iov, bytes, writable);
	return descriptor;
}

bool chain_add_split(struct virtq *queue, struct virtq_request *request, struct descriptor head)
{
	struct table table = {.host = queue->areas.descriptors, .size = queue->size};
	struct descriptor descriptor = head;
	bool indirect = false;

	for (unsigned steps = 0; steps <= VIRTQ_MAX_SEGMENTS; steps++) {
		uint16_t flags = flags_of(descriptor, false), next = split_next_of(descriptor);

		if (flags & VRING_DESC_F_INDIRECT) {
			if (indirect)
				return set_fault(queue, "an indirect table points to another");
			if (!open_table(queue, descriptor, &table))
				return false;
			indirect = true;
			next = 0;
		} else if (!add_buffer(queue, request, descriptor, false)) {
			return false;
		} else if (!(flags & VRING_DESC_F_NEXT)) {
			return true;
		}
		if (!read_entry(queue, &table, next, &descriptor))
			return false;
		if (request->count >= SHORT_CHAIN && table.host)
			descriptor = add_run(queue, request, &table, descriptor);
	}
	return set_fault(queue, too_long);
}

static __attribute__((noinline)) bool
add_packed_table(struct virtq *queue, struct virtq_request *request, struct descriptor descriptor)
{
	struct table table;

	if (flags_of(descriptor, true) & VRING_DESC_F_NEXT)
		return set_fault(queue, "an indirect descriptor has a successor");
	if (!open_table(queue, descriptor, &table))
		return false;
	if (table.size > VIRTQ_MAX_SEGMENTS)
		return set_fault(queue, too_long);
	for (uint32_t i = 0; i < table.size; i++)
		if (!read_entry(queue, &table, i, &descriptor) ||
		    !add_buffer(queue, request, descriptor, true))
			return false;
	return true;
}

bool chain_add_packed(struct virtq *queue, struct virtq_request *request,
		      struct descriptor descriptor)
{
	if (flags_of(descriptor, true) & VRING_DESC_F_INDIRECT)
		return add_packed_table(queue, request, descriptor);
	return add_buffer(queue, request, descriptor, true);
}

unsigned virtq_slice(struct virtq *queue, const struct virtq_request *request, uint64_t skip,
		     uint64_t length, const struct iovec **slice)
{
	const struct iovec *iov = request->iov;
	unsigned count = request->count;

	for (; count && skip >= iov->iov_len; count--)
		skip -= iov++->iov_len;

	/* Usually the slice is whole segments, and needs no list of its own. */
	uint64_t whole_bytes = 0;
	unsigned whole = 0;

	while (whole < count && whole_bytes < length)
		whole_bytes += iov[whole++].iov_len;
	if (!skip && whole_bytes == length) {
		*slice = iov;
		return whole;
	}

	/* The request's own list stays as it is, for the dirty log. */
	struct iovec *room = queue->long_iovs[request->slot] + request->count;

	*slice = room;
	return iov_slice(iov, count, skip, length, room);
}
