/* What the two kinds of ring share. */
#pragma once

#include <linux/virtio_ring.h>
#include <penstock/virtq.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rings are used in the host's order");

/* A private copy of a descriptor of either kind: two words, read once each. */
struct descriptor {
	uint64_t address;
	uint64_t rest; /* from the low bits: the length, then flags and next, or id and flags */
};

static ALWAYS_INLINE struct descriptor read_descriptor(const void *table, size_t index)
{
	/* The driver need not align an indirect table. */
	typedef uint64_t __attribute__((aligned(1), may_alias)) word;
	const volatile word *words = (const volatile word *)table + 2 * index;

	return (struct descriptor){words[0], words[1]};
}

static ALWAYS_INLINE uint32_t length_of(struct descriptor descriptor)
{
	return descriptor.rest;
}

static ALWAYS_INLINE uint16_t flags_of(struct descriptor descriptor, bool packed)
{
	return descriptor.rest >> (packed ? 48 : 32);
}

static ALWAYS_INLINE uint16_t split_next_of(struct descriptor descriptor)
{
	return descriptor.rest >> 48;
}

static ALWAYS_INLINE uint16_t packed_id_of(struct descriptor descriptor)
{
	return descriptor.rest >> 32;
}

/*
 * The in-flight records; records.c explains them. A successor of a later release reads them, so the
 * layout changes only with the magic number.
 */
#define IN_FLIGHT UINT64_MAX

struct virtq_record {
	uint64_t batch; /* that completes the request, or IN_FLIGHT; 0 in a slot that heads none */
	uint32_t order;
	uint16_t span;
	uint16_t next_slot;	      /* packed, where the request takes several */
	struct descriptor descriptor; /* packed: the copy; split: the head's index, as `address` */
};

struct virtq_records {
	uint32_t magic; /* 0 while unused */
	uint16_t size, packed;
	uint64_t intended, settled; /* a batch's number, and below it 16 bits of used position */
	uint64_t reserved[5];
	struct virtq_record slots[];
};

_Static_assert(sizeof(struct virtq_record) == 32 && sizeof(struct virtq_records) == 64, "fixed");

struct virtq_used {
	uint64_t rest; /* as in struct descriptor */
	uint16_t index;
};

/* A slot is a request's memory and its record. */
static ALWAYS_INLINE struct virtq_request *request_in(const struct virtq *queue, uint16_t slot)
{
	struct virtq_request *request = (void *)(queue->requests + slot * queue->request_size);

	request->slot = slot;
	return request;
}

/* The last store is the one that makes the record count. */
static ALWAYS_INLINE void record_fetch(struct virtq_record *record, uint32_t order, uint16_t span)
{
	record->order = order;
	record->span = span;
	store_release(record->batch, IN_FLIGHT);
}

/* records.c: sets the positions and the free slots, from the records or else from `position`. */
int records_open(struct virtq *queue, uint16_t position, struct error *err);

/* chain.c: these add to a request that chain_begin() emptied, or set the fault and return false. */
void chain_begin(struct virtq_request *request);
bool chain_add_split(struct virtq *queue, struct virtq_request *request, struct descriptor head);
bool chain_add_packed(struct virtq *queue, struct virtq_request *request,
		      struct descriptor descriptor);

/* Moves the window to the region that holds `address`, if there is one. */
static ALWAYS_INLINE bool find_window(struct virtq *queue, uint64_t address)
{
	if (likely(address - queue->window.guest_address < queue->window.size))
		return true;

	const struct guest_region *region = guest_memory_find(queue->memory, address);

	if (region)
		queue->window = *region;
	return region;
}

/* table.c: chain_take_common() for a table of any length. */
bool table_take_split(struct virtq *queue, struct virtq_request *request, struct descriptor head);
bool table_take_packed(struct virtq *queue, struct virtq_request *request, struct descriptor head);

/* Gives a request the smallest of its slot's three lists that holds `count` segments. */
static ALWAYS_INLINE void choose_list(const struct virtq *queue, struct virtq_request *request,
				      unsigned count)
{
	if (count <= ARRAY_SIZE(request->short_iov)) {
		request->iov = request->short_iov;
		request->capacity = ARRAY_SIZE(request->short_iov);
	} else if (count <= VIRTQ_MEDIUM_SEGMENTS) {
		request->iov = queue->medium_iovs[request->slot];
		request->capacity = VIRTQ_MEDIUM_SEGMENTS;
	} else {
		request->iov = queue->long_iovs[request->slot];
		request->capacity = VIRTQ_MAX_SEGMENTS;
	}
}

/* For writing, since drivers keep the reply beside the header. */
static ALWAYS_INLINE void prefetch_header(const struct virtq_request *request)
{
	prefetch_for_write(request->iov[0].iov_base);
}

static inline bool set_fault(struct virtq *queue, const char *fault)
{
	queue->fault = fault;
	return false;
}

/*
 * Starts the misses on what a request's first descriptor points to. Returns false where the request
 * uses up `budget`, and so is the last of its batch.
 */
static ALWAYS_INLINE bool prefetch_chain(const struct guest_region *window, struct descriptor head,
					 bool packed, uint32_t *budget)
{
	const void *table = guest_region_guess(window, head.address);

	if (likely(length_of(head) <= 3 * sizeof(head)) ||
	    !(flags_of(head, packed) & VRING_DESC_F_INDIRECT)) {
		prefetch_for_read(table);
		return true;
	}

	uint32_t count = MIN(length_of(head) / (uint32_t)sizeof(head), *budget);

	prefetch_range(table, count * sizeof(head));
	*budget -= count;
	return *budget;
}

/*
 * A request that comes alone has no others to overlap its cache misses with. But drivers reuse what
 * they freed last, so it probably lies where the last one did, and all its misses can start at
 * once.
 */
static ALWAYS_INLINE void follow_trail(const struct virtq_trail *trail)
{
	prefetch_for_read(trail->descriptor);
	prefetch_for_read(trail->table);
	prefetch_for_write(trail->header);
}

static ALWAYS_INLINE bool in_window(const struct guest_region *window, struct descriptor descriptor,
				    struct iovec *iov)
{
	uint64_t offset = descriptor.address - window->guest_address;
	uint64_t length = length_of(descriptor);

	/* An empty buffer fails, since its length less one wraps. */
	if (offset >= window->size || length - 1 >= window->size - offset)
		return false;
	*iov = (struct iovec){window->host + offset, length};
	return true;
}

/* Whether a table begins with something to read, goes on in order, and ends in something to write.
 */
static ALWAYS_INLINE bool is_usual_order(struct descriptor first, struct descriptor second,
					 struct descriptor last, bool packed)
{
	enum { NEXT = VRING_DESC_F_NEXT, WRITE = VRING_DESC_F_WRITE };

	if (packed)
		return !(flags_of(first, true) & WRITE) && flags_of(last, true) & WRITE;
	return first.rest >> 32 == (NEXT | 1 << 16) &&
	       (second.rest >> 32 & ~WRITE) == (NEXT | 2 << 16) && flags_of(last, false) == WRITE;
}

/* Sums up such a table. Nothing here branches on the direction of its data, since guests mix them.
 */
static ALWAYS_INLINE void count_usual(struct virtq_request *request, unsigned count,
				      struct descriptor first, bool fills_data, uint64_t data_bytes,
				      struct descriptor last)
{
	uint64_t filled = -(uint64_t)fills_data;

	request->count = count;
	request->readable_count = 1 + ((count - 2) & ~filled);
	request->readable_bytes = length_of(first) + (data_bytes & ~filled);
	request->writable_bytes = length_of(last) + (data_bytes & filled);
}

/*
 * Nearly every request is an indirect table of three in one region: something to read, data in
 * either direction, something to write. This takes such a request with no loop, and declines
 * others.
 */
static ALWAYS_INLINE bool chain_take_common(const struct guest_region *window,
					    struct virtq_request *request, struct descriptor head,
					    bool packed)
{
	enum { NEXT = VRING_DESC_F_NEXT, INDIRECT = VRING_DESC_F_INDIRECT };
	struct iovec table, *iov = request->short_iov;

	if (unlikely((flags_of(head, packed) & (INDIRECT | NEXT)) != INDIRECT ||
		     length_of(head) != 3 * sizeof(head) || !in_window(window, head, &table)))
		return false;

	struct descriptor first = read_descriptor(table.iov_base, 0);
	struct descriptor data = read_descriptor(table.iov_base, 1);
	struct descriptor last = read_descriptor(table.iov_base, 2);

	if (unlikely(!is_usual_order(first, data, last, packed) ||
		     !in_window(window, first, &iov[0]) || !in_window(window, data, &iov[1]) ||
		     !in_window(window, last, &iov[2])))
		return false;
	request->iov = iov;
	prefetch_header(request);
	count_usual(request, 3, first, flags_of(data, packed) & VRING_DESC_F_WRITE, length_of(data),
		    last);
	return true;
}

/* split.c and packed.c */
unsigned split_fetch(struct virtq *queue, struct virtq_request **requests, unsigned max);
unsigned packed_fetch(struct virtq *queue, struct virtq_request **requests, unsigned max);
bool split_replay(struct virtq *queue, struct virtq_request *request);
bool packed_replay(struct virtq *queue, struct virtq_request *request);
void split_complete(struct virtq *queue, const struct virtq_request *request, uint32_t written);
void packed_complete(struct virtq *queue, const struct virtq_request *request, uint32_t written);
void split_offer(struct virtq *queue, uint16_t position, uint16_t id);
void packed_offer(struct virtq *queue, uint16_t position, struct descriptor descriptor);
void split_publish(struct virtq *queue);
void packed_publish(struct virtq *queue);
bool split_wants_interrupt(const struct virtq *queue);
bool packed_wants_interrupt(const struct virtq *queue);
void split_set_kicks(struct virtq *queue, bool enabled);
void packed_set_kicks(struct virtq *queue, bool enabled);
const void *packed_head(const struct virtq *queue);
void split_prefetch_places(const struct virtq *queue);
bool split_has_requests(const struct virtq *queue);
bool packed_has_requests(const struct virtq *queue);

uint16_t split_used_index(const struct virtq *queue);

#define PACKED_WRAP 0x8000

static ALWAYS_INLINE uint16_t packed_index(uint16_t position)
{
	return position & ~PACKED_WRAP;
}

static ALWAYS_INLINE uint16_t packed_advance(uint16_t position, uint32_t count, uint32_t size)
{
	uint32_t index = packed_index(position) + count;

	return likely(index < size) ? position + count : (index - size) | (~position & PACKED_WRAP);
}

bool packed_was_used(const struct virtq *queue, uint16_t position);
void packed_take_back(struct virtq *queue);
