/*
 * Split and packed rings, and their in-flight records. The input plays a driver that offers chains,
 * sound or not, and scribbles on all that it shares; and it chooses when the device fetches,
 * completes, puts back, publishes and is killed. Each shared area is a block of its own, with red
 * zones.
 */
#include "support/fuzz.h"

#include <linux/virtio_ring.h>
#include <penstock/iov.h>
#include <penstock/virtq.h>
#include <string.h>

#define MAX_SIZE 64U
#define REGION_SIZE 2048
#define REGIONS 3 /* two that touch, and one at the end of the address space */
#define DESCRIPTOR_SIZE 16

enum { DESCRIPTORS, DRIVER, DEVICE, RECORDS, FIRST_REGION, AREAS = FIRST_REGION + REGIONS };

struct rig {
	struct fuzz_input *input;
	struct iovec areas[AREAS];
	struct guest_region regions[REGIONS];
	struct guest_memory memory;
	struct virtq_options options;
	struct virtq queue;
	bool running, scribbled;

	struct virtq_request *out[MAX_SIZE];
	unsigned out_count;

	/* The driver's. */
	uint32_t next_descriptor; /* runs freely */
	uint16_t avail_index;
	unsigned readable_count; /* in the chain that it is writing */
};

static void write_descriptor(struct rig *rig, void *to, uint64_t address, uint32_t length,
			     uint16_t flags, uint16_t link)
{
	struct {
		uint64_t address;
		uint32_t length;
		uint16_t words[2];
	} descriptor = {.address = fuzz_mostly(rig->input, address)};

	descriptor.length = fuzz_mostly(rig->input, length);
	descriptor.words[rig->options.packed] = fuzz_mostly(rig->input, flags);
	descriptor.words[!rig->options.packed] = fuzz_mostly(rig->input, link);
	memcpy(to, &descriptor, sizeof(descriptor));
}

/* Entry `i` of a chain of `count`. */
static void write_buffer(struct rig *rig, void *to, unsigned i, unsigned count, uint16_t flags,
			 uint16_t link)
{
	uint64_t address = fuzz_below(rig->input, 240) * DESCRIPTOR_SIZE;

	flags |= (i + 1 < count ? VRING_DESC_F_NEXT : 0) |
		 (i >= rig->readable_count ? VRING_DESC_F_WRITE : 0);
	write_descriptor(rig, to, address, fuzz_below(rig->input, 256), flags, link);
}

/* Returns the table's address. It may lie across the two regions that touch. */
static uint64_t write_table(struct rig *rig, unsigned count)
{
	uint64_t address = fuzz_below(rig->input, 240) * DESCRIPTOR_SIZE;

	for (unsigned i = 0; i < count; i++) {
		uint64_t at = address + (uint64_t)i * DESCRIPTOR_SIZE;

		write_buffer(rig, rig->regions[at / REGION_SIZE].host + at % REGION_SIZE, i, count,
			     0, i + 1);
	}
	return address;
}

static void offer(struct rig *rig)
{
	uint32_t size = rig->options.size, head = rig->next_descriptor % size;
	unsigned count = 1 + fuzz_below(rig->input, 8);
	bool indirect = fuzz_below(rig->input, 2), packed = rig->options.packed;

	rig->readable_count = fuzz_below(rig->input, count + 1);
	for (unsigned i = 0; i < (indirect ? 1 : count); i++) {
		uint32_t at = rig->next_descriptor++;
		char *place = (char *)rig->areas[DESCRIPTORS].iov_base +
			      (size_t)(at % size) * DESCRIPTOR_SIZE;
		uint16_t lap = at / size % 2 ? BIT(VRING_PACKED_DESC_F_USED)
					     : BIT(VRING_PACKED_DESC_F_AVAIL);
		uint16_t flags = packed ? lap : 0, link = packed ? head : (at + 1) % size;

		if (indirect)
			write_descriptor(rig, place, write_table(rig, count),
					 count * DESCRIPTOR_SIZE, flags | VRING_DESC_F_INDIRECT,
					 link);
		else
			write_buffer(rig, place, i, count, flags, link);
	}
	if (!packed) {
		struct vring_avail *avail = rig->areas[DRIVER].iov_base;

		avail->ring[rig->avail_index++ % size] = fuzz_mostly(rig->input, head);
		avail->idx = fuzz_mostly(rig->input, rig->avail_index);
	}
}

static void scribble(struct rig *rig)
{
	unsigned which = fuzz_below(rig->input, AREAS);
	struct iovec area = rig->areas[which];
	size_t at = fuzz_below(rig->input, area.iov_len), length = 1 + fuzz_below(rig->input, 8);

	fuzz_bytes(rig->input, (char *)area.iov_base + at, MIN(length, area.iov_len - at));
	rig->scribbled |= which == RECORDS || which == DEVICE;
}

/* Returns the segments' length. */
static uint64_t check_segments(const struct rig *rig, const struct iovec *iov, unsigned count)
{
	uint64_t length = 0;

	for (unsigned i = 0; i < count; i++) {
		bool inside = false;

		for (unsigned r = 0; r < REGIONS; r++)
			inside |= range_fits((uintptr_t)iov[i].iov_base -
						     (uintptr_t)rig->regions[r].host,
					     iov[i].iov_len, REGION_SIZE);
		FUZZ_CHECK(inside && iov[i].iov_len);
		length += iov[i].iov_len;
	}
	return length;
}

static void check_request(struct rig *rig, const struct virtq_request *request)
{
	uint64_t total = request->readable_bytes + request->writable_bytes;
	uint64_t skip = fuzz_below(rig->input, total + 1);
	uint64_t length = fuzz_below(rig->input, total - skip + 1);
	const struct iovec *slice;
	unsigned count = virtq_slice(&rig->queue, request, skip, length, &slice);

	FUZZ_CHECK(check_segments(rig, slice, count) == length);
	FUZZ_CHECK(request->readable_count <= request->count);
	FUZZ_CHECK(check_segments(rig, request->iov, request->count) == total);
	FUZZ_CHECK(check_segments(rig, request->iov, request->readable_count) ==
		   request->readable_bytes);
	for (unsigned i = 0; i < rig->out_count; i++)
		FUZZ_CHECK(rig->out[i] != request);
}

static void fetch(struct rig *rig)
{
	struct virtq_request *requests[VIRTQ_BATCH];
	unsigned max = fuzz_below(rig->input, VIRTQ_BATCH + 1);

	virtq_publish(&rig->queue);

	unsigned count = virtq_fetch(&rig->queue, requests, max);

	FUZZ_CHECK(count <= max && rig->out_count + count <= rig->options.size);
	for (unsigned i = 0; i < count; i++) {
		check_request(rig, requests[i]);
		rig->out[rig->out_count++] = requests[i];
	}
}

static void complete(struct rig *rig)
{
	if (!rig->out_count)
		return;

	struct virtq_request **place = &rig->out[fuzz_below(rig->input, rig->out_count)];

	virtq_complete(&rig->queue, *place, (*place)->writable_bytes);
	*place = rig->out[--rig->out_count];
}

static void put_back(struct rig *rig)
{
	bool rewinds = fuzz_below(rig->input, 2);

	for (unsigned keep = rewinds ? 0 : fuzz_below(rig->input, MAX_SIZE); rig->out_count > keep;)
		virtq_put_back(&rig->queue, rig->out[--rig->out_count]);
	if (rewinds) {
		virtq_publish(&rig->queue);
		virtq_rewind(&rig->queue);
	}
}

static void start(struct rig *rig)
{
	struct virtq_areas areas = {rig->areas[DESCRIPTORS].iov_base, rig->areas[DRIVER].iov_base,
				    rig->areas[DEVICE].iov_base};
	struct error err;

	rig->running = !virtq_start(&rig->queue, &rig->options, areas, &err);
	rig->out_count = 0;
}

/* Unless the records were tampered with, a successor owes just what had not been published. */
static void kill_and_restart(struct rig *rig)
{
	unsigned owed = rig->out_count + rig->queue.unpublished + rig->queue.replays_left;

	virtq_stop(&rig->queue);
	start(rig);
	FUZZ_CHECK(rig->scribbled || (rig->running && rig->queue.replays_left == owed));
}

static void notify(struct rig *rig)
{
	virtq_publish(&rig->queue);
	virtq_wants_interrupt(&rig->queue, fuzz_below(rig->input, 2));
	if (virtq_enable_kicks(&rig->queue))
		virtq_disable_kicks(&rig->queue);
}

static void allocate(struct rig *rig)
{
	static const uint64_t addresses[REGIONS] = {0, REGION_SIZE, UINT64_MAX - REGION_SIZE};
	struct virtq_area_sizes ring = virtq_area_sizes(rig->options.size, rig->options.packed);
	size_t sizes[AREAS] = {ring.descriptors, ring.driver, ring.device,
			       virtq_records_size(rig->options.size)};

	for (unsigned i = 0; i < AREAS; i++) {
		size_t size = i < FIRST_REGION ? sizes[i] : REGION_SIZE;

		rig->areas[i] = (struct iovec){zalloc(size), size};
	}
	for (unsigned i = 0; i < REGIONS; i++)
		rig->regions[i] =
			(struct guest_region){.guest_address = addresses[i],
					      .size = REGION_SIZE,
					      .host = rig->areas[FIRST_REGION + i].iov_base};
	rig->memory.regions = rig->regions;
	rig->memory.count = REGIONS;
	rig->options.memory = &rig->memory;
	rig->options.records = rig->areas[RECORDS].iov_base;
}

void fuzz_one_wait(struct fuzz_input *input)
{
	static void (*const steps[])(struct rig *) = {
		offer,	  offer, fetch, complete, complete, notify, scribble, kill_and_restart,
		put_back,
	};
	char log_bits[1] = {0};
	struct peer_mapping log = {.data = log_bits, .size = sizeof(log_bits)};
	uint8_t choices = fuzz_number(input, 1);
	struct rig rig = {
		.input = input,
		.memory = {.logging = choices & 1, .log = &log},
		.options = {.packed = choices & 2, .event_idx = choices & 4},
	};

	rig.options.size = rig.options.packed ? 1 + fuzz_below(input, MAX_SIZE)
					      : MAX_SIZE >> fuzz_below(input, 7);
	rig.options.base = fuzz_mostly(input, BIT(15));
	allocate(&rig);
	start(&rig);
	while (rig.running && input->size)
		steps[fuzz_below(input, ARRAY_SIZE(steps))](&rig);
	if (rig.running)
		virtq_stop(&rig.queue);
	for (unsigned i = 0; i < AREAS; i++)
		free(rig.areas[i].iov_base);
}
