/*
 * Split and packed rings, from the driver's side (virtio 1.2, 2.7 and 2.8).
 *
 * A tag owns `chain_max` descriptors, so a ring needs no free list and is never full. The
 * device can write to all of the ring: what we must rely on is kept outside it, and of what the
 * device writes only an index and a tag are read, once, and checked.
 */
#include <linux/virtio_config.h>
#include <linux/virtio_ring.h>
#include <penstock/dma.h>
#include <penstock/peer_event.h>
#include <penstock/virtio.h>

#define WRAP 0x8000
#define PACKED_AVAILABLE (1 << VRING_PACKED_DESC_F_AVAIL)
#define PACKED_USED (1 << VRING_PACKED_DESC_F_USED)

static uint16_t flags_of(const struct virtio_buffer *chain, unsigned i, unsigned count)
{
	return (chain[i].device_writes ? VRING_DESC_F_WRITE : 0) |
	       (i + 1 < count ? VRING_DESC_F_NEXT : 0);
}

/* `more_flags` are those of a chain's every descriptor. */
static ALWAYS_INLINE void split_link(struct vring_desc *table, unsigned head,
				     const struct virtio_buffer *chain, unsigned count,
				     uint16_t more_flags)
{
	for (unsigned i = 0; i < count; i++)
		table[head + i] =
			(struct vring_desc){chain[i].address, chain[i].length,
					    flags_of(chain, i, count) | more_flags, head + i + 1};
}

static ALWAYS_INLINE void split_add(struct virtio_ring *ring, unsigned tag,
				    const struct virtio_buffer *chain, unsigned count,
				    uint16_t more_flags)
{
	struct vring_avail *available = ring->driver;
	unsigned head = tag * ring->chain_max;

	split_link(ring->descriptors, head, chain, count, more_flags);
	available->ring[ring->next_available++ & (ring->size - 1)] = head;
	ring->unpublished++;
}

static uint16_t packed_advance(const struct virtio_ring *ring, uint16_t position, unsigned count)
{
	position += count;
	return (position & ~WRAP) < ring->size ? position : (position - ring->size) ^ WRAP;
}

static struct vring_packed_desc *packed_at(const struct virtio_ring *ring, uint16_t position)
{
	return (struct vring_packed_desc *)ring->descriptors + (position & ~WRAP);
}

/* Backwards, since the flags of the first descriptor hand the whole chain over. */
static ALWAYS_INLINE void packed_add(struct virtio_ring *ring, unsigned tag,
				     const struct virtio_buffer *chain, unsigned count,
				     uint16_t more_flags)
{
	for (unsigned i = count; i--;) {
		uint16_t position = packed_advance(ring, ring->next_available, i);
		struct vring_packed_desc *descriptor = packed_at(ring, position);
		uint16_t owner = position & WRAP ? PACKED_AVAILABLE : PACKED_USED;

		descriptor->addr = chain[i].address;
		descriptor->len = chain[i].length;
		descriptor->id = tag;
		if (!i)
			dma_write_barrier();
		store_once(descriptor->flags, flags_of(chain, i, count) | more_flags | owner);
	}
	ring->next_available = packed_advance(ring, ring->next_available, count);
	ring->unpublished += count;
}

static ALWAYS_INLINE void add(struct virtio_ring *ring, unsigned tag,
			      const struct virtio_buffer *chain, unsigned count,
			      uint16_t more_flags)
{
	assert(count && count <= ring->chain_max && !ring->chain_lengths[tag]);
	ring->chain_lengths[tag] = count;
	ring->outstanding++;
	if (ring->packed)
		packed_add(ring, tag, chain, count, more_flags);
	else
		split_add(ring, tag, chain, count, more_flags);
}

void virtio_ring_add(struct virtio_ring *ring, unsigned tag, const struct virtio_buffer *chain,
		     unsigned count)
{
	add(ring, tag, chain, count, 0);
}

void virtio_ring_add_table(struct virtio_ring *ring, unsigned tag,
			   const struct virtio_buffer *chain, unsigned count, void *table,
			   uint64_t table_address)
{
	struct virtio_buffer pointer = {table_address, count * sizeof(struct vring_desc), false};

	if (ring->packed)
		for (unsigned i = 0; i < count; i++)
			((struct vring_packed_desc *)table)[i] = (struct vring_packed_desc){
				chain[i].address, chain[i].length, 0,
				chain[i].device_writes ? VRING_DESC_F_WRITE : 0};
	else
		split_link(table, 0, chain, count, 0);
	add(ring, tag, &pointer, 1, VRING_DESC_F_INDIRECT);
}

/* Whether the place at which the device wants a kick is among the last `added`. */
static bool split_wants_kick(const struct virtio_ring *ring, uint16_t added)
{
	struct vring_used *used = ring->device;
	const uint16_t *event = (const uint16_t *)&used->ring[ring->size];

	if (!ring->event_idx)
		return !(load_once(used->flags) & VRING_USED_F_NO_NOTIFY);
	return vring_need_event(load_once(*event), ring->next_available,
				ring->next_available - added);
}

static bool packed_wants_kick(const struct virtio_ring *ring, uint16_t added)
{
	uint32_t event = load_once(*(uint32_t *)ring->device);
	uint16_t flags = event >> 16, place = event & (WRAP - 1);
	uint16_t next = ring->next_available & ~WRAP;

	if (flags != VRING_PACKED_EVENT_FLAG_DESC)
		return flags != VRING_PACKED_EVENT_FLAG_DISABLE;
	if ((event ^ ring->next_available) & WRAP)
		place -= ring->size;
	return vring_need_event(place, next, next - added);
}

void virtio_ring_publish(struct virtio_ring *ring)
{
	uint16_t added = ring->unpublished;

	ring->unpublished = 0;
	if (!ring->packed) {
		dma_write_barrier();
		store_once(((struct vring_avail *)ring->driver)->idx, ring->next_available);
	}
	full_barrier();
	if (!(ring->packed ? packed_wants_kick(ring, added) : split_wants_kick(ring, added)))
		return;
	if (ring->doorbell) {
		dma_write_barrier();
		*ring->doorbell = ring->index;
	} else {
		peer_event_signal(ring->kick_fd);
	}
}

static bool device_has(const struct virtio_ring *ring, uint32_t tag)
{
	return tag < ring->size && ring->chain_lengths[tag];
}

static int split_take(struct virtio_ring *ring)
{
	struct vring_used *used = ring->device;

	if (ring->next_used == ring->known_used) {
		uint16_t index = load_once(used->idx);

		if (index == ring->next_used)
			return -EAGAIN;
		if ((uint16_t)(index - ring->next_used) > ring->outstanding)
			return -EPROTO;
		ring->known_used = index;
		dma_read_barrier();
	}

	uint32_t head = load_once(used->ring[ring->next_used & (ring->size - 1)].id);
	uint32_t tag = head / ring->chain_max;

	if (head % ring->chain_max || !device_has(ring, tag))
		return -EPROTO;
	ring->next_used++;
	return (int)tag;
}

static int packed_take(struct virtio_ring *ring)
{
	struct vring_packed_desc *descriptor = packed_at(ring, ring->next_used);
	uint16_t both = PACKED_AVAILABLE | PACKED_USED;

	if ((load_once(descriptor->flags) & both) != (ring->next_used & WRAP ? both : 0))
		return -EAGAIN;
	dma_read_barrier();

	uint16_t tag = load_once(descriptor->id);

	if (!device_has(ring, tag))
		return -EPROTO;
	ring->next_used = packed_advance(ring, ring->next_used, ring->chain_lengths[tag]);
	return tag;
}

int virtio_ring_take(struct virtio_ring *ring)
{
	int tag = ring->packed ? packed_take(ring) : split_take(ring);

	if (tag >= 0) {
		ring->chain_lengths[tag] = 0;
		ring->outstanding--;
	}
	return tag;
}

void virtio_ring_want_calls(struct virtio_ring *ring, bool wanted)
{
	struct vring_avail *available = ring->driver;

	if (ring->packed) {
		uint32_t flags = !wanted	   ? VRING_PACKED_EVENT_FLAG_DISABLE
				 : ring->event_idx ? VRING_PACKED_EVENT_FLAG_DESC
						   : VRING_PACKED_EVENT_FLAG_ENABLE;

		store_once(*(uint32_t *)ring->driver, flags << 16 | ring->next_used);
	} else if (ring->event_idx) {
		/* An index that has just gone by comes round again only after 65,536 requests. */
		store_once(available->ring[ring->size], ring->next_used - !wanted);
	} else {
		store_once(available->flags, wanted ? 0 : VRING_AVAIL_F_NO_INTERRUPT);
	}
	if (wanted)
		full_barrier();
}

/* Each of the three areas has room for either kind of ring, on cache lines of its own. */

static size_t descriptor_bytes(unsigned size)
{
	return round_up(size * sizeof(struct vring_desc), CACHE_LINE);
}

static size_t driver_bytes(unsigned size)
{
	return round_up(sizeof(struct vring_avail) + (size + 1) * sizeof(uint16_t), CACHE_LINE);
}

size_t virtio_ring_bytes(unsigned size)
{
	return virtio_allocation_bytes(descriptor_bytes(size) + driver_bytes(size) +
				       sizeof(struct vring_used) +
				       (size + 1) * sizeof(struct vring_used_elem));
}

struct virtio_ring *virtio_link_add_ring(struct virtio_link *link, unsigned size)
{
	struct virtio_ring *ring = zalloc_aligned(sizeof(*ring) + size * sizeof(uint16_t));
	char *memory = virtio_link_allocate(link, virtio_ring_bytes(size));

	assert(is_power_of_two(size) && size >= link->chain_max && size < WRAP);
	ring->packed = link->features & BIT(VIRTIO_F_RING_PACKED);
	ring->event_idx = link->features & BIT(VIRTIO_RING_F_EVENT_IDX);
	ring->chain_max = link->chain_max;
	if (!list_is_empty(&link->rings))
		ring->index = container_of(link->rings.prev, struct virtio_ring, link)->index + 1;
	ring->size = size;
	ring->next_available = ring->next_used = ring->packed ? WRAP : 0;
	ring->chain_lengths = (uint16_t *)(ring + 1);
	ring->descriptors = memory;
	ring->driver = memory + descriptor_bytes(size);
	ring->device = memory + descriptor_bytes(size) + driver_bytes(size);
	ring->kick_fd = ring->call_fd = -1;
	if (!link->is_inherited)
		virtio_ring_want_calls(ring, false);
	list_append(&link->rings, &ring->link);
	return ring;
}
