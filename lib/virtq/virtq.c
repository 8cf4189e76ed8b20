/* A virtqueue's life, and the part of each operation that is the same for both kinds of ring. */
#include "internal.h"

struct virtq_area_sizes virtq_area_sizes(uint32_t size, bool packed)
{
	size_t descriptors = size * sizeof(struct descriptor);

	if (packed)
		return (struct virtq_area_sizes){descriptors, 4, 4};
	return (struct virtq_area_sizes){descriptors, 6 + 2 * (size_t)size, 6 + 8 * (size_t)size};
}

int virtq_remap(struct virtq *queue, struct virtq_areas areas, struct error *err)
{
	if ((uintptr_t)areas.descriptors % 16 || (uintptr_t)areas.device % 4 ||
	    (uintptr_t)areas.driver % (queue->packed ? 4 : 2))
		return error_set(err, -EINVAL, "the ring is not aligned");
	queue->areas = areas;
	queue->window = (struct guest_region){0};
	queue->fault = NULL;
	return 0;
}

/* With a NULL `base`, only measures. */
static void *carve(char *base, size_t *used, size_t size)
{
	size_t at = *used;

	*used += round_up(size, CACHE_LINE);
	return base ? base + at : NULL;
}

/* Slots are reused last in, first out, so only as many are touched as have been needed at once. */
static size_t lay_out(struct virtq *queue, char *base)
{
	size_t size = queue->size, used = 0;

	queue->free_slots = carve(base, &used, size * sizeof(*queue->free_slots));
	queue->next_slots = carve(base, &used, size * sizeof(*queue->next_slots));
	queue->requests = carve(base, &used, size * queue->request_size);
	queue->staged = carve(base, &used, size * sizeof(*queue->staged));
	queue->records = carve(base, &used, virtq_records_size(size));
	queue->replay_slots = carve(base, &used, size * sizeof(*queue->replay_slots));
	queue->replay_heads = carve(base, &used, size * sizeof(*queue->replay_heads));
	queue->medium_iovs = carve(base, &used, size * sizeof(*queue->medium_iovs));
	queue->long_iovs = carve(base, &used, size * sizeof(*queue->long_iovs));
	return used;
}

int virtq_join(struct virtq *queue, void *records, uint32_t base, struct error *err)
{
	if (records)
		queue->records = records;
	/*
	 * A split ring knows its own position. The base is the same after a clean stop, and after a
	 * crash some front ends give the driver's index, which would skip requests.
	 */
	if (!queue->packed)
		return records_open(queue, split_used_index(queue), err);
	if (packed_index(base) >= queue->size)
		return error_set(err, -EINVAL, "the ring's base, %#x, is past its end", base);
	return records_open(queue, base, err);
}

int virtq_prepare(struct virtq *queue, const struct virtq_options *options,
		  struct virtq_areas areas, struct error *err)
{
	uint32_t size = options->size;

	if (!size || size > VIRTQ_MAX_SIZE || (!options->packed && !is_power_of_two(size)))
		return error_set(err, -EINVAL, "a %s ring cannot have %u entries",
				 options->packed ? "packed" : "split", size);
	*queue = (struct virtq){
		.memory = options->memory,
		.size = size,
		.packed = options->packed,
		.event_idx = options->event_idx,
		.request_size = round_up(MAX(options->request_size, sizeof(struct virtq_request)),
					 CACHE_LINE),
	};

	int rc = virtq_remap(queue, areas, err);

	if (rc)
		return rc;
	queue->mapping_size = lay_out(queue, NULL);
	queue->mapping = lazy_map(queue->mapping_size);
	if (!queue->mapping)
		return error_set(err, -ENOMEM, "no address space is left for a ring of %u entries",
				 size);
	lay_out(queue, queue->mapping);
	return 0;
}

int virtq_start(struct virtq *queue, const struct virtq_options *options, struct virtq_areas areas,
		struct error *err)
{
	int rc = virtq_prepare(queue, options, areas, err);

	if (!rc && (rc = virtq_join(queue, options->records, options->base, err)))
		virtq_stop(queue);
	return rc;
}

void virtq_warm(const struct virtq *queue, const void *records)
{
	struct virtq_area_sizes sizes = virtq_area_sizes(queue->size, queue->packed);

	map_ahead(queue->areas.descriptors, sizes.descriptors);
	map_ahead(queue->areas.driver, sizes.driver);
	map_ahead(queue->areas.device, sizes.device);
	map_ahead(queue->free_slots, queue->size * sizeof(*queue->free_slots));
	map_ahead(queue->requests, MIN(queue->size, VIRTQ_BATCH) * queue->request_size);
	map_ahead(records ?: queue->records, virtq_records_size(queue->size));
	if (records)
		map_ahead(queue->replay_slots, queue->size * sizeof(*queue->replay_slots));
}

void virtq_stop(struct virtq *queue)
{
	lazy_unmap(queue->mapping, queue->mapping_size);
	*queue = (struct virtq){0};
}

void virtq_trim(struct virtq *queue)
{
	char *start = (char *)queue->medium_iovs, *end = (char *)(queue->long_iovs + queue->size);

	lazy_discard(start, end - start);
}

uint32_t virtq_base(const struct virtq *queue)
{
	uint32_t position = queue->published;

	return queue->packed ? position << 16 | position : position;
}

static bool has_requests(const struct virtq *queue)
{
	return queue->packed ? packed_has_requests(queue) : split_has_requests(queue);
}

void virtq_prefetch_head(const struct virtq *queue)
{
	prefetch_for_read(queue->packed ? packed_head(queue) : queue->areas.driver);
}

/* Only once there is one: before that, the lines would be taken from a driver that is filling them.
 */
void virtq_prefetch_request(const struct virtq *queue)
{
	if (queue->fault || !has_requests(queue))
		return;
	if (!queue->packed)
		split_prefetch_places(queue);
	follow_trail(&queue->trail);
}

static COLD unsigned fetch_replays(struct virtq *queue, struct virtq_request **requests,
				   unsigned max)
{
	unsigned taken = 0;

	while (taken < max && queue->replays_left) {
		struct virtq_request *request =
			request_in(queue, queue->replay_heads[queue->replays_left - 1]);

		if (!(queue->packed ? packed_replay(queue, request) : split_replay(queue, request)))
			break;
		queue->replays_left--;
		requests[taken++] = request;
	}
	queue->has_put_back &= queue->replays_left != 0;
	return taken;
}

unsigned virtq_fetch(struct virtq *queue, struct virtq_request **requests, unsigned max)
{
	/* Otherwise a slot could be reused while its record is still needed. */
	assert(!queue->unpublished && max <= VIRTQ_BATCH);
	if (unlikely(queue->fault))
		return 0;
	if (unlikely(queue->replays_left))
		return fetch_replays(queue, requests, max);
	return queue->packed ? packed_fetch(queue, requests, max)
			     : split_fetch(queue, requests, max);
}

/* Decided now and not at the fetch, since logging may have begun meanwhile. */
static COLD void log_buffers(const struct virtq *queue, const struct virtq_request *request)
{
	for (unsigned i = request->readable_count; i < request->count; i++)
		guest_memory_mark(queue->memory, request->iov[i].iov_base, request->iov[i].iov_len);
}

inline void virtq_complete(struct virtq *queue, struct virtq_request *request, uint32_t written)
{
	if (unlikely(queue->memory->logging))
		log_buffers(queue, request);
	if (queue->packed)
		packed_complete(queue, request, written);
	else
		split_complete(queue, request, written);
	store_once(queue->records->slots[request->slot].batch, queue->batch);
	queue->free_slots[queue->free_count++] = request->slot;
	queue->unpublished++;
}

inline void virtq_publish(struct virtq *queue)
{
	if (!queue->unpublished)
		return;

	uint64_t mark = queue->batch++ << 16 | queue->next_used;

	store_release(queue->records->intended, mark);
	if (queue->packed)
		packed_publish(queue);
	else
		split_publish(queue);
	store_release(queue->records->settled, mark);
	queue->published = queue->next_used;
	queue->unpublished = 0;
}

bool virtq_wants_interrupt(struct virtq *queue, bool last)
{
	if (!queue->unsignalled)
		return false;
	if (last)
		full_barrier();

	bool wanted = queue->packed ? packed_wants_interrupt(queue) : split_wants_interrupt(queue);

	if (wanted || last)
		queue->unsignalled = 0;
	return wanted;
}

static void set_kicks(struct virtq *queue, bool enabled)
{
	if (queue->packed)
		packed_set_kicks(queue, enabled);
	else
		split_set_kicks(queue, enabled);
}

bool virtq_enable_kicks(struct virtq *queue)
{
	set_kicks(queue, true);
	full_barrier();
	if (queue->fault)
		return false;
	return queue->replays_left || has_requests(queue);
}

void virtq_disable_kicks(struct virtq *queue)
{
	set_kicks(queue, false);
}
