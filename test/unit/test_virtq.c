/* Split and packed rings against a model driver: layouts, notifications and malformed chains. */
#include "models/ring_driver.h"
#include "support/test.h"

#include <limits.h>
#include <penstock/iov.h>
#include <pthread.h>
#include <semaphore.h>
#include <string.h>
#include <time.h>

#define TEST_BOTH_RINGS(title)          \
	static void title(bool packed); \
	TEST(split_##title)             \
	{                               \
		title(false);           \
	}                               \
	TEST(packed_##title)            \
	{                               \
		title(true);            \
	}                               \
	static void title(bool packed)

static struct driver *driver;
static struct virtq queue;
static struct virtq_request *held[VIRTQ_MAX_SIZE];
static unsigned held_count;
static uint64_t fetched;

static const struct buffer usual[] = {
	{GUEST_START, 16, false}, {GUEST_START + 4096, 512, true}, {GUEST_START + 16, 1, true}};

static void set_up(struct driver *created)
{
	driver = created;
	fetched = held_count = 0;
	driver_start_device(driver, &queue);
}

static unsigned fetch(unsigned max)
{
	unsigned count = virtq_fetch(&queue, held + held_count, max);

	CHECK(count <= max);
	for (unsigned i = 0; i < count; i++)
		CHECK_EQ(driver_check_request(driver, held[held_count++])->serial, fetched++);
	return count;
}

/* In any order. A request's buffers must have stayed as they were fetched. */
static void complete(unsigned count)
{
	while (count--) {
		struct virtq_request **chosen = &held[random_below(held_count)];

		virtq_complete(&queue, *chosen, driver_check_request(driver, *chosen)->written);
		*chosen = held[--held_count];
	}
	virtq_publish(&queue);
}

static void drain(void)
{
	while (fetch(VIRTQ_BATCH))
		;
	complete(held_count);
	driver_reap(driver, UINT_MAX);
	CHECK(!queue.fault);
	CHECK_EQ(driver->reaped, driver->offered);
}

static void tear_down_wait(void)
{
	virtq_stop(&queue);
	driver_destroy_wait(driver);
}

static void offer_some(void)
{
	for (uint64_t count = random_between(1, 40); count && driver_offer_random(driver); count--)
		;
}

static void check_random_slice(const struct virtq_request *request)
{
	static struct iovec wanted[VIRTQ_MAX_SEGMENTS];
	uint64_t total = request->readable_bytes + request->writable_bytes;
	uint64_t skip = random_one_in(2) ? request->readable_bytes : random_between(0, total);
	uint64_t length = random_one_in(2) ? total - skip : random_between(0, total - skip);
	unsigned count = iov_slice(request->iov, request->count, skip, length, wanted);
	const struct iovec *slice;

	CHECK_EQ(virtq_slice(&queue, request, skip, length, &slice), count);
	CHECK_BYTES(slice, wanted, count * sizeof(*slice));
}

static void restart_cleanly(void)
{
	complete(held_count);
	driver->options.base = virtq_base(&queue);
	virtq_retire_records(&queue);
	virtq_stop(&queue);
	driver_start_device(driver, &queue);
}

TEST_BOTH_RINGS(rings_carry_any_layout_in_any_order)
{
	for (int round = 0; round < 60; round++) {
		set_up(driver_create_random(packed));
		for (int step = 0; step < 300; step++) {
			offer_some();
			fetch(random_between(1, VIRTQ_BATCH));
			if (held_count)
				check_random_slice(held[random_below(held_count)]);
			complete(random_between(0, held_count));
			driver_reap(driver, random_below(40));
			if (random_one_in(50))
				restart_cleanly();
		}
		drain();
		tear_down_wait();
	}
}

TEST_BOTH_RINGS(the_largest_ring_can_be_all_in_flight)
{
	set_up(driver_create(VIRTQ_MAX_SIZE, packed, true, 100));
	for (int lap = 0; lap < 3; lap++) {
		driver_enable_interrupts(driver, 0);
		while (driver_offer(driver, usual, 1, 1))
			;
		drain();
		CHECK(virtq_wants_interrupt(&queue, true));
	}
	CHECK_EQ(fetched, 3 * VIRTQ_MAX_SIZE);
	tear_down_wait();
}

static void offer_long_chain(unsigned count, bool indirect)
{
	static struct buffer buffers[VIRTQ_MAX_SEGMENTS + 1];

	for (unsigned i = 0; i < count; i++)
		buffers[i] = (struct buffer){GUEST_START + i * 4096, 512, i > count / 2};
	CHECK(driver_offer(driver, buffers, count, indirect ? 0 : count));
}

TEST_BOTH_RINGS(chains_may_be_as_long_as_the_limit_and_no_longer)
{
	for (int indirect = 0; indirect < 2; indirect++) {
		set_up(driver_create(2048, packed, false, 1500));
		offer_long_chain(VIRTQ_MAX_SEGMENTS, indirect);
		CHECK_EQ(fetch(1), 1);
		check_random_slice(held[0]);
		drain();
		offer_long_chain(VIRTQ_MAX_SEGMENTS + 1, indirect);
		CHECK_EQ(fetch(1), 0);
		CHECK_CONTAINS(queue.fault, "too long");
		tear_down_wait();
	}
}

/* A header, `count` - 2 pages in one direction, a status. Long tables need the ring to be empty. */
static struct offer *offer_scattered(unsigned count, bool in_one_region, bool indirect)
{
	static struct buffer buffers[VIRTQ_MAX_SEGMENTS];
	uint64_t starts[] = {GUEST_START, REGION_EDGE}, start = starts[random_below(2)];
	bool fills_data = random_one_in(2);

	for (unsigned i = 0; i < count; i++) {
		bool is_data = i && i + 1 < count;
		uint32_t length = is_data ? random_between(1, 4096) : 16;
		uint64_t offsets[] = {0, REGION_SIZE - length, random_below(REGION_SIZE - length)};

		buffers[i] = (struct buffer){
			(is_data && in_one_region ? start : starts[random_below(2)]) +
				offsets[random_below(ARRAY_SIZE(offsets))],
			length, is_data ? fills_data : i};
	}
	return driver_offer(driver, buffers, count, indirect ? 0 : count);
}

TEST_BOTH_RINGS(scattered_requests_of_any_length_keep_their_own_lists)
{
	static const unsigned edges[] = {4, VIRTQ_MEDIUM_SEGMENTS, VIRTQ_MAX_SEGMENTS - 1};

	set_up(driver_create(2048, packed, false, 0));
	for (int round = 0; round < 60; round++) {
		for (size_t i = 0; i < 3 * ARRAY_SIZE(edges); i++) {
			unsigned count = edges[random_below(ARRAY_SIZE(edges))] - 1 + i % 3;

			if (!offer_scattered(count, !random_one_in(4), !random_one_in(4)))
				continue;
			CHECK_EQ(fetch(VIRTQ_BATCH), 1);
			check_random_slice(held[held_count - 1]);
		}
		drain();
	}
	tear_down_wait();
}

TEST_BOTH_RINGS(long_chains_make_short_batches)
{
	/* The longest table that the driver keeps apart from the next. */
	enum { COUNT = 31, FULL = (VIRTQ_BATCH_DESCRIPTORS + COUNT - 1) / COUNT };

	for (int indirect = 0; indirect < 2; indirect++) {
		set_up(driver_create(512, packed, false, 0));
		for (int i = 0; i < FULL + 2; i++)
			CHECK(offer_scattered(COUNT, true, indirect));
		CHECK_EQ(fetch(VIRTQ_BATCH), FULL);
		CHECK(!queue.caught_up);
		CHECK_EQ(fetch(VIRTQ_BATCH), 2);
		CHECK_EQ(queue.caught_up, packed);
		drain();
		tear_down_wait();
	}
}

/* Reads an offer's table again by the letter of the specification. False if it is malformed. */
static bool reinterpret(struct offer *offer)
{
	bool packed = driver->options.packed;
	unsigned size = offer->count, index = 0;

	offer->written = offer->count = 0;
	while (index < size && offer->count < size) {
		struct raw_descriptor entry = offer->table[index];
		uint16_t flags = entry.words[packed];
		bool writable = flags & F_WRITE;

		if (!packed && flags & F_INDIRECT)
			return false;
		if (entry.length &&
		    (!range_fits(entry.address - GUEST_START, entry.length, 2 * REGION_SIZE) ||
		     (!writable && offer->written)))
			return false;
		offer->buffers[offer->count++] =
			(struct buffer){entry.address, entry.length, writable};
		offer->written += writable ? entry.length : 0;
		if (packed ? offer->count == size : !(flags & F_NEXT))
			return true;
		index = packed ? index + 1 : entry.words[1];
	}
	return false;
}

/* The last two changes make a buffer empty, one of them with a carry into its flags. */
static void change_entry(struct raw_descriptor *entry, unsigned change)
{
	unsigned bits = 8 * sizeof(*entry);

	if (change < bits) {
		((uint8_t *)entry)[change / 8] ^= BIT(change % 8);
		return;
	}
	entry->length = 0;
	entry->words[0] += change - bits;
}

TEST_BOTH_RINGS(every_bit_of_a_scattered_table_means_what_the_specification_says)
{
	enum { COUNT = 8, CHANGES = 8 * sizeof(struct raw_descriptor) + 2 };
	unsigned faults = 0;

	set_up(driver_create(1, packed, false, 0));
	for (unsigned round = 0; round < 8 * COUNT * CHANGES; round++) {
		struct offer *offer = offer_scattered(COUNT, true, true);
		struct raw_descriptor *entry = &offer->table[round / CHANGES % COUNT], old = *entry;

		change_entry(entry, round % CHANGES);
		if (!reinterpret(offer)) {
			CHECK(!virtq_fetch(&queue, held, 1) && queue.fault);
			faults++;
			*entry = old;
			offer->count = COUNT;
			CHECK(reinterpret(offer));
			CHECK_EQ(virtq_remap(&queue, driver->areas, NULL), 0);
		}
		drain();
	}
	CHECK(faults > 0);
	tear_down_wait();
}

/* In a large region, the room that is left after a buffer does not show a length that wraps. */
TEST(an_empty_buffer_in_a_huge_region_may_end_a_table)
{
	struct buffer buffers[6];

	for (unsigned i = 0; i < ARRAY_SIZE(buffers); i++)
		buffers[i] = (struct buffer){REGION_EDGE, 16, i == 5};
	set_up(driver_create(1, false, false, 0));
	driver->memory.regions[1].size = 1024 * GiB;

	struct offer *offer = driver_offer(driver, buffers, ARRAY_SIZE(buffers), 0);

	change_entry(&offer->table[3], 8 * sizeof(struct raw_descriptor) + 1);
	CHECK(reinterpret(offer) && offer->count == 4);
	drain();
	driver->memory.regions[1].size = REGION_SIZE;
	tear_down_wait();
}

TEST_BOTH_RINGS(completions_show_only_once_published)
{
	set_up(driver_create(8, packed, false, 0));
	driver_offer(driver, usual, 3, 0);
	CHECK_EQ(fetch(1), 1);
	virtq_complete(&queue, held[--held_count], 513);
	CHECK_EQ(driver_reap(driver, 1), 0);
	virtq_publish(&queue);
	CHECK_EQ(driver_reap(driver, 1), 1);
	tear_down_wait();
}

TEST_BOTH_RINGS(a_kick_is_asked_for_exactly_when_parked)
{
	for (int round = 0; round < 60; round++) {
		set_up(driver_create_random(packed));
		for (int step = 0; step < 100; step++) {
			virtq_disable_kicks(&queue);
			offer_some();
			CHECK(!driver_must_kick(driver));
			/* No kick comes for those, so the device must notice them itself. */
			CHECK(virtq_enable_kicks(&queue));
			drain();
			CHECK(!virtq_enable_kicks(&queue));
			offer_some();
			CHECK(driver_must_kick(driver));
			drain();
		}
		tear_down_wait();
	}
}

/* Publishes in several batches, and returns whether any of them asked for an interrupt. */
static bool complete_in_batches(unsigned count)
{
	bool wanted = false;

	while (count) {
		unsigned batch = random_between(1, count);

		complete(batch);
		count -= batch;
		if (random_one_in(2))
			wanted |= virtq_wants_interrupt(&queue, random_one_in(2));
	}
	return virtq_wants_interrupt(&queue, true) || wanted;
}

TEST_BOTH_RINGS(an_interrupt_comes_exactly_when_asked_for)
{
	for (int round = 0; round < 100; round++) {
		set_up(driver_create_random(packed));
		for (int step = 0; step < 100; step++) {
			unsigned later =
				driver->options.event_idx ? random_below(driver->options.size) : 0;
			uint64_t event = driver->used + later;
			bool enabled = !random_one_in(4), wanted;

			if (enabled)
				driver_enable_interrupts(driver, later);
			else
				driver_disable_interrupts(driver);
			offer_some();
			fetch(VIRTQ_BATCH);
			wanted = complete_in_batches(random_between(0, held_count));
			driver_reap(driver, UINT_MAX);
			CHECK_EQ(wanted, enabled && driver->used > event);
		}
		drain();
		tear_down_wait();
	}
}

static sem_t kicks, interrupts;

#define RACED_REQUESTS 20000

static void take_notification(sem_t *notifications, const char *name)
{
	struct timespec deadline;

	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += TEST_PATIENCE_US / 1000000;
	if (sem_timedwait(notifications, &deadline))
		FAIL("%s was lost", name);
}

static void *run_device(void *unused)
{
	for (unsigned served = 0; served < RACED_REQUESTS;) {
		struct virtq_request *requests[VIRTQ_BATCH];
		unsigned count = virtq_fetch(&queue, requests, VIRTQ_BATCH);

		for (unsigned i = 0; i < count; i++)
			virtq_complete(&queue, requests[i], requests[i]->writable_bytes);
		virtq_publish(&queue);
		served += count;
		if (virtq_wants_interrupt(&queue, !count || served == RACED_REQUESTS))
			sem_post(&interrupts);
		if (!count && !virtq_enable_kicks(&queue))
			take_notification(&kicks, "a kick");
		virtq_disable_kicks(&queue);
	}
	return unused;
}

TEST_BOTH_RINGS(racing_threads_lose_no_notification)
{
	for (int event_idx = 0; event_idx < 2; event_idx++) {
		pthread_t device;

		sem_init(&kicks, 0, 0);
		sem_init(&interrupts, 0, 0);
		set_up(driver_create(4, packed, event_idx, 60000));
		CHECK_EQ(pthread_create(&device, NULL, run_device, NULL), 0);
		while (driver->reaped < RACED_REQUESTS) {
			while (driver->offered < RACED_REQUESTS && driver_offer_random(driver))
				if (driver_must_kick(driver))
					sem_post(&kicks);
			driver_enable_interrupts(driver, 0);
			if (!driver_reap(driver, UINT_MAX))
				take_notification(&interrupts, "an interrupt");
			driver_disable_interrupts(driver);
		}
		pthread_join(device, NULL);
		tear_down_wait();
	}
}

enum damage {
	BUFFER_BEFORE_MEMORY,
	BUFFER_RUNS_PAST_MEMORY,
	BUFFER_ADDRESS_WRAPS,
	READABLE_AFTER_WRITABLE,
	TABLE_OUTSIDE_MEMORY,
	TABLE_RUNS_PAST_MEMORY,
	TABLE_EMPTY,
	TABLE_RAGGED,
	CHAIN_ENDLESS,
	/* The rest exist only in a split ring. */
	TABLE_NESTED,
	NEXT_OUT_OF_RANGE,
	HEAD_OUT_OF_RANGE,
	INDEX_TOO_FAR,
	DAMAGE_COUNT
};

static void damage_offer(struct offer *offer, enum damage damage)
{
	struct raw_descriptor *ring = driver->areas.descriptors, *head = &ring[offer->indexes[0]];
	struct raw_descriptor *first = offer->table ?: head, *last;
	uint16_t *avail = driver->areas.driver, size = driver->options.size;
	bool packed = driver->options.packed;

	/* Entry 1 of a table is never the first of its chain, and is writable either way. */
	last = offer->table ? &offer->table[1] : &ring[offer->indexes[2]];
	switch (damage) {
	case BUFFER_BEFORE_MEMORY:
		last->address = GUEST_START - 1;
		break;
	case BUFFER_RUNS_PAST_MEMORY:
		last->address = GUEST_END - last->length + 1;
		break;
	case BUFFER_ADDRESS_WRAPS:
		first->address = UINT64_MAX - 4;
		break;
	case READABLE_AFTER_WRITABLE:
		first->words[packed] |= F_WRITE;
		last->words[packed] &= ~F_WRITE;
		break;
	case TABLE_OUTSIDE_MEMORY:
		head->address = GUEST_END;
		break;
	case TABLE_RUNS_PAST_MEMORY:
		head->address = GUEST_END - 8;
		break;
	case TABLE_EMPTY:
		head->length = 0;
		break;
	case TABLE_RAGGED:
		head->length++;
		break;
	case CHAIN_ENDLESS:
		for (unsigned i = 0; packed && i < size; i++)
			ring[i].words[1] |= F_NEXT;
		if (!packed)
			*first = (struct raw_descriptor){
				GUEST_START, 0, {F_NEXT, offer->table ? 0 : offer->id}};
		break;
	case TABLE_NESTED:
		*first = (struct raw_descriptor){head->address, 48, {F_INDIRECT, 0}};
		break;
	case NEXT_OUT_OF_RANGE:
		first->words[1] = offer->table ? 3 : size;
		break;
	case HEAD_OUT_OF_RANGE:
		avail[2 + (driver->avail - 1) % size] = size;
		break;
	default:
		avail[1] += size;
	}
}

TEST_BOTH_RINGS(a_malformed_request_stops_the_ring_and_spares_earlier_ones)
{
	for (unsigned round = 0; round < 8 * (packed ? TABLE_NESTED : DAMAGE_COUNT); round++) {
		enum damage damage = round / 8;
		bool indirect = round % 2 || (damage >= TABLE_OUTSIDE_MEMORY &&
					      damage <= TABLE_NESTED && damage != CHAIN_ENDLESS);

		set_up(driver_create(8, packed, true, random_below(16)));
		driver_offer(driver, usual, 3, 0);
		CHECK_EQ(fetch(VIRTQ_BATCH), 1);
		damage_offer(driver_offer(driver, usual, 3, indirect ? 0 : 3), damage);
		if (virtq_fetch(&queue, held + 1, VIRTQ_BATCH) || !queue.fault)
			FAIL("damage %d went unnoticed", damage);
		CHECK_EQ(fetch(VIRTQ_BATCH), 0);
		CHECK(!virtq_enable_kicks(&queue));
		complete(1);
		CHECK_EQ(driver_reap(driver, UINT_MAX), 1);
		tear_down_wait();
	}
}

TEST_BOTH_RINGS(a_request_is_fetched_once_its_memory_is_back)
{
	struct buffer far = {GUEST_END - 512, 512, true};

	set_up(driver_create(8, packed, false, 0));
	driver_offer(driver, usual, 3, 3);
	driver_offer(driver, &far, 1, 1);
	driver->memory.count--;
	CHECK_EQ(fetch(VIRTQ_BATCH), 1);
	CHECK_CONTAINS(queue.fault, "outside");
	complete(1);
	driver->memory.count++;
	CHECK_EQ(virtq_remap(&queue, driver->areas, NULL), 0);
	drain();
	tear_down_wait();
}

static void scribble(void *area, size_t size)
{
	((uint8_t *)area)[random_below(size)] ^= BIT(random_below(8));
}

static void check_within_memory(const struct virtq_request *request)
{
	CHECK(request->count <= VIRTQ_MAX_SEGMENTS && request->readable_count <= request->count);
	for (unsigned i = 0; i < request->count; i++) {
		uintptr_t base = (uintptr_t)request->iov[i].iov_base;
		size_t length = request->iov[i].iov_len;

		CHECK(range_fits(base - (uintptr_t)driver->memory.regions[0].host, length,
				 REGION_SIZE) ||
		      range_fits(base - (uintptr_t)driver->memory.regions[1].host, length,
				 REGION_SIZE));
	}
}

TEST_BOTH_RINGS(flipped_bits_never_lead_outside_the_guest)
{
	unsigned faults = 0;

	for (int round = 0; round < 400; round++) {
		struct virtq_area_sizes sizes;
		struct offer *offer;
		unsigned count;

		set_up(driver_create_random(packed));
		sizes = virtq_area_sizes(driver->options.size, packed);
		while ((offer = driver_offer_random(driver)))
			if (offer->table && random_one_in(8))
				scribble(offer->table, offer->count * sizeof(*offer->table));
		for (uint64_t flips = random_below(6); flips; flips--)
			scribble(driver->areas.descriptors, sizes.descriptors);
		if (random_one_in(4))
			scribble(driver->areas.driver, sizes.driver);
		while ((count = virtq_fetch(&queue, held + held_count, VIRTQ_BATCH)))
			held_count += count;
		CHECK(held_count <= driver->options.size);
		for (unsigned i = 0; i < held_count; i++) {
			check_within_memory(held[i]);
			virtq_complete(&queue, held[i], 0);
		}
		virtq_publish(&queue);
		faults += queue.fault != NULL;
		tear_down_wait();
	}
	CHECK(faults > 0);
}

TEST_BOTH_RINGS(forbidden_sizes_and_alignments_are_refused)
{
	uint32_t sizes[] = {0, 2 * VIRTQ_MAX_SIZE, packed ? VIRTQ_MAX_SIZE + 1 : 6};
	struct error err;

	driver = driver_create(8, packed, false, 0);
	for (size_t i = 0; i < 3; i++) {
		struct virtq_options options = driver->options;
		struct virtq_areas areas = driver->areas;
		void **parts[] = {&areas.descriptors, &areas.driver, &areas.device};

		options.size = sizes[i];
		CHECK_EQ(virtq_start(&queue, &options, areas, &err), -EINVAL);
		CHECK_CONTAINS(err.message, "entries");
		*parts[i] = (char *)*parts[i] + 1;
		CHECK_EQ(virtq_start(&queue, &driver->options, areas, &err), -EINVAL);
		CHECK_CONTAINS(err.message, "aligned");
	}
	driver_destroy_wait(driver);
}
