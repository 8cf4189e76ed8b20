/*
 * Indirect tables as drivers write them for scattered data: something to read, any number of
 * buffers in one direction, something to write, all linked in order.
 *
 * A table of another shape is declined, and so is one whose data is not in one region. What was
 * read of it is thrown away, and chain.c starts afresh.
 */
#include "internal.h"

enum { NEXT = VRING_DESC_F_NEXT, WRITE = VRING_DESC_F_WRITE, INDIRECT = VRING_DESC_F_INDIRECT };

/* A descriptor, or the iovec that it becomes, in one vector register. */
typedef uint64_t pair __attribute__((vector_size(16), aligned(1), may_alias));

_Static_assert(sizeof(struct iovec) == sizeof(pair) && !offsetof(struct iovec, iov_base),
	       "an iovec is an address and a length");

static ALWAYS_INLINE bool in_one_region(struct virtq *queue, struct descriptor descriptor,
					struct iovec *iov)
{
	return likely(in_window(&queue->window, descriptor, iov)) ||
	       (find_window(queue, descriptor.address) &&
		in_window(&queue->window, descriptor, iov));
}

/*
 * Turns entries 2 to `end` - 1 into iovecs, and adds their lengths to `bytes`. They must all lie in
 * the window, be shorter than 2 GiB, and go in `direction`.
 *
 * Nothing in the loop branches. Taking away what an entry should hold leaves its offset in the
 * window and its length less one. Both are small, unless something is wrong: then high bits are set
 * in one of them or in the room that is left after the buffer, and those are collected.
 */
static ALWAYS_INLINE bool take_data(const struct guest_region *window, const volatile pair *table,
				    size_t end, uint64_t direction, bool packed, struct iovec *iov,
				    uint64_t *bytes)
{
	const uint64_t link = BIT(48);
	const pair relevant = {UINT64_MAX,
			       packed ? (uint64_t)WRITE << 48 | UINT32_MAX : UINT64_MAX};
	const pair step = {0, packed ? 0 : link}, origin = {(uintptr_t)window->host, 1};
	const pair last_offset = {window->size - 1, 0};
	pair expected = {window->guest_address,
			 1 + (packed ? direction << 48 : (direction | NEXT) << 32 | 3 * link)};
	pair all = {0}, all_room = {0}, sum = {0};

	for (size_t i = 2; i < end; i++, expected += step) {
		pair place = (table[i] & relevant) - expected;

		all |= place;
		all_room |= last_offset - place - (pair){place[1], place[0]};
		sum += place;
		*(pair *)&iov[i] = place + origin;
	}
	*bytes += sum[1] + (end - 2);
	return !((all[0] | all_room[0]) >> 62 | all[1] >> 31);
}

static ALWAYS_INLINE bool take_table(struct virtq *queue, struct virtq_request *request,
				     struct descriptor head, bool packed)
{
	uint32_t count = length_of(head) / sizeof(head), last = count - 1;
	struct iovec table;

	if ((flags_of(head, packed) & (INDIRECT | NEXT)) != INDIRECT ||
	    length_of(head) % sizeof(head) || count < 3 || count > VIRTQ_MAX_SEGMENTS ||
	    !in_one_region(queue, head, &table))
		return false;
	choose_list(queue, request, count);

	struct iovec *iov = request->iov;
	struct descriptor first = read_descriptor(table.iov_base, 0);
	struct descriptor data = read_descriptor(table.iov_base, 1);
	struct descriptor end = read_descriptor(table.iov_base, last);
	uint64_t direction = flags_of(data, packed) & WRITE, data_bytes = length_of(data);

	if (!is_usual_order(first, data, end, packed) || !in_one_region(queue, first, &iov[0]))
		return false;
	prefetch_header(request);
	if (!in_one_region(queue, end, &iov[last]) || !in_one_region(queue, data, &iov[1]))
		return false;
	/* Entry 1 may be a SCSI response, which need not lie near the data. This only picks a
	 * region. */
	if (!find_window(queue, read_descriptor(table.iov_base, 2).address) ||
	    !take_data(&queue->window, table.iov_base, last, direction, packed, iov, &data_bytes))
		return false;
	count_usual(request, count, first, direction, data_bytes, end);
	return true;
}

bool table_take_split(struct virtq *queue, struct virtq_request *request, struct descriptor head)
{
	return take_table(queue, request, head, false);
}

bool table_take_packed(struct virtq *queue, struct virtq_request *request, struct descriptor head)
{
	return take_table(queue, request, head, true);
}
