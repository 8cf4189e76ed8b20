/* The model driver; see ring_driver.h. */
#include "ring_driver.h"

#include "support/test.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define RANDOM_BUFFERS_MAX 12
#define TABLE_STRIDE 512
/* So that the table of id 1 lies in both regions. A longer table runs over the next ids'. */
#define TABLES_START (REGION_EDGE - TABLE_STRIDE - 24)

enum { EVENT_ENABLE, EVENT_DISABLE, EVENT_AT_PLACE };

/* A split ring's driver and device areas, as arrays of 16-bit words. */
enum { RING_FLAGS, RING_INDEX, RING_ENTRIES };

static bool wrap_counter(const struct driver *driver, uint64_t place)
{
	return place / driver->options.size % 2 == 0;
}

static uint16_t packed_position(const struct driver *driver, uint64_t place)
{
	return place % driver->options.size | wrap_counter(driver, place) << 15;
}

static struct raw_descriptor *ring_descriptor(const struct driver *driver, uint64_t place)
{
	return (struct raw_descriptor *)driver->areas.descriptors + place % driver->options.size;
}

/* The length, the id and the flags, which change hands in one store. */
static uint64_t *packed_word(const struct driver *driver, uint64_t place)
{
	return (uint64_t *)driver->areas.descriptors + place % driver->options.size * 2 + 1;
}

static void create_memory(struct driver *driver)
{
	int fd = memfd_create("guest", MFD_CLOEXEC);

	CHECK_EQ(ftruncate(fd, 2 * REGION_SIZE), 0);
	driver->guest = mmap(NULL, 2 * REGION_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	CHECK(driver->guest != MAP_FAILED);
	for (uint64_t offset = 0; offset < 2 * REGION_SIZE; offset += REGION_SIZE) {
		struct guest_region region = {.guest_address = GUEST_START + offset,
					      .size = REGION_SIZE,
					      .user_address = offset};

		CHECK_EQ(guest_memory_add(&driver->memory, region, fd, offset, NULL), 0);
	}
	close(fd);
}

static void create_areas(struct driver *driver)
{
	size_t size = driver->options.size, page = getpagesize();
	size_t room = round_up(virtq_records_size(size), page);
	bool packed = driver->options.packed;
	struct {
		void **place;
		size_t size, alignment;
	} parts[] = {
		{&driver->areas.descriptors, 16 * size, 16},
		{&driver->areas.driver, packed ? 4 : 6 + 2 * size, packed ? 4 : 2},
		{&driver->areas.device, packed ? 4 : 6 + 8 * size, 4},
		{&driver->options.records, virtq_records_size(size), 8},
	};

	driver->shared_size = ARRAY_SIZE(parts) * 2 * room;
	driver->shared = lazy_map(driver->shared_size);
	CHECK(driver->shared);
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		*parts[i].place = driver->shared + (2 * i + 1) * room -
				  round_down(random_below(parts[i].size), parts[i].alignment);
}

/* Leaves the ring as `start` places' worth of requests would have. */
static void wind_forward(struct driver *driver, uint64_t start)
{
	uint32_t size = driver->options.size;

	driver->avail = driver->used = driver->avail_at_kick = start;
	if (!driver->options.packed) {
		((uint16_t *)driver->areas.driver)[RING_INDEX] = start;
		((uint16_t *)driver->areas.device)[RING_INDEX] = start;
		driver->options.base = (uint16_t)start;
		return;
	}
	for (uint64_t place = start - MIN(start, size); place < start; place++)
		ring_descriptor(driver, place)->words[1] =
			wrap_counter(driver, place) ? F_AVAIL | F_USED : 0;
	driver->options.base = packed_position(driver, start) * 0x10001U;
}

struct driver *driver_create(uint32_t size, bool packed, bool event_idx, uint64_t start)
{
	struct driver *driver = zalloc(sizeof(*driver));

	driver->options = (struct virtq_options){.size = size,
						 .packed = packed,
						 .event_idx = event_idx,
						 .request_size = sizeof(struct virtq_request),
						 .memory = &driver->memory};
	driver->offers = zalloc(size * sizeof(struct offer *));
	driver->free_ids = zalloc(size * sizeof(uint16_t));
	driver->free_places = size;
	while (driver->free_id_count < size) {
		driver->free_ids[driver->free_id_count] = driver->free_id_count;
		driver->free_id_count++;
	}
	create_memory(driver);
	create_areas(driver);
	wind_forward(driver, start);
	return driver;
}

struct driver *driver_create_random(bool packed)
{
	uint32_t size = packed && random_one_in(2) ? random_between(1, 70) : BIT(random_below(9));
	bool event_idx = random_one_in(2);

	/* Often just before a split ring's indexes wrap. */
	return driver_create(size, packed, event_idx,
			     random_one_in(3) ? 0 : random_between(65400, 65540));
}

static void offer_free(struct offer *offer)
{
	if (offer)
		free(offer->indexes);
	free(offer);
}

void driver_destroy_wait(struct driver *driver)
{
	for (uint32_t id = 0; id < driver->options.size; id++)
		offer_free(driver->offers[id]);
	guest_memory_clear_wait(&driver->memory);
	munmap(driver->guest, 2 * REGION_SIZE);
	lazy_unmap(driver->shared, driver->shared_size);
	free(driver->offers);
	free(driver->free_ids);
	free(driver);
}

void driver_start_device(struct driver *driver, struct virtq *queue)
{
	struct error err;

	if (virtq_start(queue, &driver->options, driver->areas, &err))
		FAIL("%s", err.message);
}

static uint16_t take_id(struct driver *driver)
{
	uint16_t *chosen = &driver->free_ids[random_below(driver->free_id_count)], id = *chosen;

	*chosen = driver->free_ids[--driver->free_id_count];
	return id;
}

static struct raw_descriptor describe(const struct driver *driver, struct buffer buffer,
				      uint16_t flags, uint16_t next_or_id)
{
	struct raw_descriptor descriptor = {buffer.address, buffer.length, {0}};

	descriptor.words[driver->options.packed] = flags | (buffer.writable ? F_WRITE : 0);
	descriptor.words[!driver->options.packed] = next_or_id;
	return descriptor;
}

/* Returns the buffer that is the table. A split one may be linked in any order, from entry 0. */
static struct buffer write_table(struct driver *driver, struct offer *offer, unsigned direct)
{
	unsigned count = offer->count - direct;
	bool packed = driver->options.packed, backwards = !packed && random_one_in(3);
	uint64_t address =
		TABLES_START + offer->id * TABLE_STRIDE + (random_one_in(4) ? random_below(16) : 0);

	offer->table = (struct raw_descriptor *)(driver->guest + (address - GUEST_START));
	for (unsigned i = 0; i < count; i++) {
		bool more = !packed && i + 1 < count;
		uint16_t next = !more ? random_u64() : backwards ? count - i - 1 : i + 1;

		offer->table[backwards && i ? count - i : i] =
			describe(driver, offer->buffers[direct + i], more ? F_NEXT : 0, next);
	}
	/* The device must ignore WRITE in the descriptor of a table. */
	return (struct buffer){address, count * sizeof(*offer->table), random_one_in(4)};
}

static void write_place(struct driver *driver, struct offer *offer, unsigned i,
			struct buffer buffer, uint16_t flags)
{
	bool last = i + 1 == offer->places;
	uint64_t place = driver->avail + i, word;
	struct raw_descriptor descriptor;

	flags |= last ? 0 : F_NEXT;
	if (!driver->options.packed) {
		*ring_descriptor(driver, offer->indexes[i]) = describe(
			driver, buffer, flags, last ? random_u64() : offer->indexes[i + 1]);
		return;
	}
	/* Only the last descriptor's id counts. */
	flags |= wrap_counter(driver, place) ? F_AVAIL : F_USED;
	descriptor = describe(driver, buffer, flags, last ? offer->id : random_u64());
	memcpy(&word, (char *)&descriptor + 8, sizeof(word));
	ring_descriptor(driver, place)->address = descriptor.address;
	store_release(*packed_word(driver, place), word);
}

struct offer *driver_offer(struct driver *driver, const struct buffer *buffers, unsigned count,
			   unsigned direct)
{
	unsigned places = direct + (direct < count), size = driver->options.size;
	uint16_t *ring = driver->areas.driver;
	bool packed = driver->options.packed;
	struct offer *offer;

	if (places > driver->free_places)
		return NULL;
	driver->free_places -= places;
	offer = zalloc(sizeof(*offer) + count * sizeof(*buffers));
	*offer = (struct offer){.serial = driver->offered++,
				.id = take_id(driver),
				.count = count,
				.places = places,
				.indexes = zalloc(places * sizeof(uint16_t))};
	memcpy(offer->buffers, buffers, count * sizeof(*buffers));
	for (unsigned i = 0; i < count; i++)
		offer->written += buffers[i].writable ? buffers[i].length : 0;
	for (unsigned i = 0; i < places; i++)
		offer->indexes[i] = packed ? (driver->avail + i) % size
				    : i	   ? take_id(driver)
					   : offer->id;
	driver->offers[offer->id] = offer;

	/* The head comes last, since in a packed ring it makes the whole chain available. */
	if (direct < count)
		write_place(driver, offer, direct, write_table(driver, offer, direct), F_INDIRECT);
	for (unsigned i = direct; i--;)
		write_place(driver, offer, i, buffers[i], 0);
	if (packed) {
		driver->avail += places;
	} else {
		ring[RING_ENTRIES + driver->avail++ % size] = offer->id;
		store_release(ring[RING_INDEX], driver->avail);
	}
	return offer;
}

static struct buffer random_buffer(bool writable)
{
	uint32_t length = random_one_in(12) ? 0 : random_between(1, 9000);
	uint64_t places[] = {GUEST_START,
			     GUEST_END - length,
			     REGION_EDGE - length,
			     REGION_EDGE,
			     REGION_EDGE - length / 2,
			     random_between(REGION_EDGE, GUEST_END - length)};

	return (struct buffer){random_one_in(4) ? places[random_below(ARRAY_SIZE(places))]
						: random_between(GUEST_START, REGION_EDGE - length),
			       length, writable};
}

struct offer *driver_offer_random(struct driver *driver)
{
	unsigned count = random_one_in(2) ? 3 : random_between(1, RANDOM_BUFFERS_MAX);
	unsigned readable = random_between(0, count), direct = 0;
	struct buffer buffers[RANDOM_BUFFERS_MAX];

	for (unsigned i = 0; i < count; i++)
		buffers[i] = random_buffer(i >= readable);
	/* Only a split ring allows a chain that ends in a table. */
	if (random_one_in(2))
		direct = driver->options.packed || random_one_in(2) ? count : random_below(count);
	return driver_offer(driver, buffers, count, direct)
		       ?: driver_offer(driver, buffers, count, 0);
}

static bool next_used(const struct driver *driver, uint32_t *id, uint32_t *length)
{
	if (driver->options.packed) {
		uint64_t word = load_acquire(*packed_word(driver, driver->used));
		uint16_t flags = word >> 48;

		*id = (uint16_t)(word >> 32);
		*length = flags & F_WRITE ? word : 0;
		return (flags & (F_AVAIL | F_USED)) ==
		       (wrap_counter(driver, driver->used) ? F_AVAIL | F_USED : 0);
	}

	uint16_t *ring = driver->areas.device;
	uint32_t *entry = (uint32_t *)&ring[RING_ENTRIES + driver->used % driver->options.size * 4];

	if (load_acquire(ring[RING_INDEX]) == (uint16_t)driver->used)
		return false;
	*id = entry[0];
	*length = entry[1];
	return true;
}

unsigned driver_reap(struct driver *driver, unsigned max)
{
	bool packed = driver->options.packed;
	uint32_t id, length;
	unsigned count = 0;

	for (; count < max && next_used(driver, &id, &length); count++) {
		struct offer *offer = id < driver->options.size ? driver->offers[id] : NULL;

		if (!offer)
			FAIL("the device used id %u, which it does not have", id);
		CHECK_EQ(length, offer->written);
		for (unsigned i = 0; i < (packed ? 1 : offer->places); i++)
			driver->free_ids[driver->free_id_count++] = packed ? id : offer->indexes[i];
		driver->free_places += offer->places;
		driver->used += packed ? offer->places : 1;
		driver->reaped++;
		driver->offers[id] = NULL;
		offer_free(offer);
	}
	return count;
}

bool driver_must_kick(struct driver *driver)
{
	uint64_t first = driver->avail_at_kick;
	uint16_t *area = driver->areas.device;
	bool kick = false;

	driver->avail_at_kick = driver->avail;
	full_barrier();
	for (uint64_t place = first; place < driver->avail; place++) {
		if (driver->options.packed)
			kick |= load_once(area[1]) == EVENT_AT_PLACE
					? load_once(area[0]) == packed_position(driver, place)
					: load_once(area[1]) == EVENT_ENABLE;
		else if (driver->options.event_idx)
			kick |= load_once(area[RING_ENTRIES + 4 * driver->options.size]) ==
				(uint16_t)place;
		else
			kick |= !(load_once(area[RING_FLAGS]) & 1);
	}
	return kick;
}

void driver_enable_interrupts(struct driver *driver, unsigned later)
{
	uint32_t at_place = EVENT_AT_PLACE << 16 | packed_position(driver, driver->used + later);
	uint16_t *area = driver->areas.driver;

	if (driver->options.packed)
		store_once(*(uint32_t *)area, driver->options.event_idx ? at_place : EVENT_ENABLE);
	else if (driver->options.event_idx)
		store_once(area[RING_ENTRIES + driver->options.size], driver->used + later);
	else
		store_once(area[RING_FLAGS], 0);
	full_barrier();
}

void driver_disable_interrupts(struct driver *driver)
{
	uint16_t *area = driver->areas.driver;

	if (driver->options.packed)
		store_once(*(uint32_t *)area, EVENT_DISABLE << 16);
	else if (driver->options.event_idx)
		store_once(area[RING_ENTRIES + driver->options.size], driver->used - 1);
	else
		store_once(area[RING_FLAGS], 1);
}

char *driver_host_address(const struct driver *driver, uint64_t address)
{
	return driver->memory.regions[address >= REGION_EDGE].host + address % REGION_SIZE;
}

struct offer *driver_check_request(struct driver *driver, const struct virtq_request *request)
{
	struct offer *offer =
		request->id < driver->options.size ? driver->offers[request->id] : NULL;
	uint64_t readable_bytes = 0;
	unsigned segment = 0;

	if (!offer)
		FAIL("the device fetched id %u, which is not on offer", request->id);
	for (unsigned i = 0; i < offer->count; i++) {
		struct buffer rest = offer->buffers[i];

		readable_bytes += rest.writable ? 0 : rest.length;
		for (; rest.length; segment++) {
			CHECK(segment < request->count);

			struct iovec iov = request->iov[segment];

			CHECK(iov.iov_len && iov.iov_len <= rest.length);
			CHECK(iov.iov_base == driver_host_address(driver, rest.address));
			CHECK(rest.address % REGION_SIZE + iov.iov_len <= REGION_SIZE);
			CHECK_EQ(segment >= request->readable_count, rest.writable);
			rest.address += iov.iov_len;
			rest.length -= iov.iov_len;
		}
	}
	CHECK_EQ(request->count, segment);
	CHECK_EQ(request->readable_bytes, readable_bytes);
	CHECK_EQ(request->writable_bytes, offer->written);
	return offer;
}
