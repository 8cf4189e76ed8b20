/*
 * Taking over from in-flight records.
 *
 * Each fetched request has a slot, whose record says IN_FLIGHT and, from its completion on, the
 * number of the batch that publishes it. Publishing is three stores: `intended`, the ring's own
 * (after which the driver sees the whole batch, and before which none of it), and `settled`. So:
 *
 *  - where `intended` and `settled` differ, the ring tells which of them is true;
 *  - a request is outstanding if its batch is later than that one;
 *  - requests are fetched in order, so the next to fetch lies that many places past the used ones.
 *
 * No record is ever cleared, and a slot is reused only after its batch has settled. Taking over can
 * be cut short and done again. The front end can write here, so nothing read is trusted.
 */
#include "internal.h"

#include <string.h>

#define RECORDS_MAGIC 0x31525350 /* "PSR1" */

size_t virtq_records_size(uint32_t size)
{
	return round_up(sizeof(struct virtq_records) + size * sizeof(struct virtq_record),
			CACHE_LINE);
}

static void go_on_from(struct virtq *queue, uint64_t settled, uint32_t outstanding)
{
	uint16_t position = settled;

	queue->batch = (settled >> 16) + 1;
	queue->next_used = queue->published = position;
	queue->next_avail = queue->known_avail =
		queue->packed ? packed_advance(position, outstanding, queue->size)
			      : (uint16_t)(position + outstanding);
}

static void free_untaken_slots(struct virtq *queue, const bool *taken)
{
	for (uint32_t slot = queue->size; slot--;)
		if (!taken || !taken[slot])
			queue->free_slots[queue->free_count++] = slot;
}

static void start_afresh(struct virtq *queue, uint16_t position)
{
	struct virtq_records *records = queue->records;

	store_release(records->magic, 0);
	for (uint32_t slot = 0; slot < queue->size; slot++)
		if (load_once(records->slots[slot].batch))
			store_release(records->slots[slot].batch, 0);
	records->size = queue->size;
	records->packed = queue->packed;
	records->intended = records->settled = position;
	store_release(records->magic, RECORDS_MAGIC);
	go_on_from(queue, position, 0);
	free_untaken_slots(queue, NULL);
}

static bool was_published(const struct virtq *queue, uint64_t settled, uint64_t intended)
{
	return queue->packed ? packed_was_used(queue, settled)
			     : split_used_index(queue) == (uint16_t)intended;
}

/* Marks the slots of the request that `slot` heads as taken. Returns false if they make no sense.
 */
static bool take_slots(struct virtq *queue, uint16_t slot, bool *taken)
{
	const struct virtq_record *slots = queue->replay_slots;
	uint16_t span = slots[slot].span;

	if (!span ||
	    (!queue->packed && (span != 1 || slots[slot].descriptor.address >= queue->size)))
		return false;
	for (; span; span--, slot = slots[slot].next_slot) {
		if (slot >= queue->size || taken[slot])
			return false;
		taken[slot] = true;
		queue->next_slots[slot] = span > 1 ? slots[slot].next_slot : 0;
	}
	return true;
}

static int latest_first(const void *a, const void *b, void *slots)
{
	const struct virtq_record *records = slots;
	int32_t later = (int32_t)(records[*(const uint16_t *)a].order -
				  records[*(const uint16_t *)b].order);

	return (later < 0) - (later > 0);
}

/* Lists the outstanding requests. Returns how many places they take in the ring, or -1. */
static int gather(struct virtq *queue, uint64_t last_batch, bool *taken)
{
	int places = 0;

	memcpy(queue->replay_slots, queue->records->slots,
	       queue->size * sizeof(*queue->replay_slots));
	for (uint32_t slot = 0; slot < queue->size; slot++) {
		if (queue->replay_slots[slot].batch <= last_batch)
			continue;
		if (!take_slots(queue, slot, taken))
			return -1;
		queue->replay_heads[queue->replays_left++] = slot;
		places += queue->replay_slots[slot].span;
	}
	qsort_r(queue->replay_heads, queue->replays_left, sizeof(uint16_t), latest_first,
		queue->replay_slots);
	if (queue->replays_left)
		queue->order = queue->replay_slots[queue->replay_heads[0]].order + 1;
	return places;
}

static int damaged(struct error *err)
{
	return error_set(err, -EINVAL, "the in-flight records are damaged; reset the device");
}

static int take_over(struct virtq *queue, uint16_t position, bool *taken, struct error *err)
{
	struct virtq_records *records = queue->records;
	uint64_t settled = load_once(records->settled), intended = load_once(records->intended);

	if (queue->packed &&
	    (packed_index(settled) >= queue->size || packed_index(intended) >= queue->size))
		return damaged(err);
	if (intended != settled && was_published(queue, settled, intended))
		settled = intended;

	int places = gather(queue, settled >> 16, taken);

	if (places < 0)
		return damaged(err);
	if (!queue->packed && (uint16_t)settled != position) {
		/* They are of a ring that has since been reset, which is harmless if they hold
		 * nothing. */
		if (places)
			return damaged(err);
		start_afresh(queue, position);
		return 0;
	}
	go_on_from(queue, settled, places);
	free_untaken_slots(queue, taken);
	if (queue->packed && intended != settled)
		packed_take_back(queue);
	store_release(records->settled, settled);
	store_release(records->intended, settled);
	for (uint32_t i = 0; i < queue->replays_left; i++)
		store_release(records->slots[queue->replay_heads[i]].batch, IN_FLIGHT);
	return 0;
}

int records_open(struct virtq *queue, uint16_t position, struct error *err)
{
	const struct virtq_records *records = queue->records;
	uint32_t magic = load_once(records->magic);

	if (magic && magic != RECORDS_MAGIC)
		return error_set(
			err, -EINVAL,
			"the in-flight records are damaged, or another back end's; reset the device");
	if (!magic || load_once(records->size) != queue->size ||
	    load_once(records->packed) != queue->packed) {
		start_afresh(queue, position);
		return 0;
	}

	AUTO_FREE bool *taken = zalloc(queue->size);

	return take_over(queue, position, taken, err);
}

void virtq_retire_records(struct virtq *queue)
{
	if (!queue->replays_left)
		store_release(queue->records->magic, 0);
}
