/*
 * The guest. It keeps to a few stretches, at the places where the copy has edges, so that its
 * writes overlap each other and the copier's. The rest of the disk must stay as it was.
 */
#include "sim.h"

#include <inttypes.h>
#include <string.h>

#define MAX_DEPTH 10
#define STRETCHES 4
#define STRETCH_SECTORS 24
#define CROWDED_VALUES 12 /* a sector with so many gets a flush instead of a write */

static struct request {
	struct bdev_io io;
	struct iovec iov;
	bool is_busy, is_fua;
	unsigned first, count;
	uint64_t begun, second_write; /* the number of what the buffer is yet to become, or 0 */
	char data[STRETCH_SECTORS * SECTOR_SIZE];
} requests[MAX_DEPTH];

static struct {
	struct bdev_desc *desc;
	char *original;
	uint64_t size, starts[STRETCHES], write_number;
	struct sector sectors[STRETCHES * STRETCH_SECTORS];
	unsigned depth, in_flight;
	bool may_fail, has_lost_writes;
	struct poller poller;
	struct condition progress;
} guest = {.write_number = 1};

static uint64_t sector_number(unsigned index)
{
	return guest.starts[index / STRETCH_SECTORS] + index % STRETCH_SECTORS;
}

static uint64_t stamp_at(const char *data)
{
	uint64_t stamp;

	memcpy(&stamp, data, sizeof(stamp));
	CHECK(!memcmp(data, data + sizeof(stamp), SECTOR_SIZE - sizeof(stamp)));
	return stamp;
}

void guest_learn(const char *contents, uint64_t size)
{
	uint64_t sectors = size / SECTOR_SIZE;
	uint64_t middle = (size > MiB + SIGNATURE_BYTES ? MiB : 2 * SIGNATURE_BYTES) / SECTOR_SIZE;

	free(guest.original);
	guest.original = memcpy(zalloc(size), contents, size);
	guest.size = size;
	guest.starts[0] = 0;
	guest.starts[1] = SIGNATURE_BYTES / SECTOR_SIZE;
	guest.starts[2] = middle - STRETCH_SECTORS / 2;
	guest.starts[3] = sectors - STRETCH_SECTORS;
	guest.may_fail = guest.has_lost_writes = false;
	for (unsigned i = 0; i < ARRAY_SIZE(guest.sectors); i++)
		model_set(&guest.sectors[i], stamp_at(contents + sector_number(i) * SECTOR_SIZE));
}

void guest_expect_errors(void)
{
	guest.may_fail = true;
}

void guest_lose_cache(void)
{
	guest.may_fail = guest.has_lost_writes = true;
}

static bool is_being_written(const struct sector *sector)
{
	for (unsigned i = 0; i < sector->count; i++)
		if (sector->values[i].ended == NEVER)
			return true;
	return false;
}

/* A write that has been read, but not acknowledged, may be on one side only, and so be lost. */
static void check_sector(unsigned index, const char *data, uint64_t begun)
{
	struct sector copy = guest.sectors[index];

	if (!model_saw(is_being_written(&copy) ? &copy : &guest.sectors[index], stamp_at(data),
		       begun, model_tick()) &&
	    !guest.has_lost_writes)
		FAIL("move %" PRIu64 ": sector %" PRIu64 " holds %#" PRIx64 ", which it may not",
		     tally.moves, sector_number(index), stamp_at(data));
}

void guest_verify(const char *contents, enum crash crash)
{
	for (unsigned i = 0; i < ARRAY_SIZE(guest.sectors); i++) {
		uint64_t offset = sector_number(i) * SECTOR_SIZE;

		model_crash(&guest.sectors[i], crash);
		check_sector(i, contents + offset, model_tick());
		memcpy(guest.original + offset, contents + offset, SECTOR_SIZE);
	}
	CHECK_BYTES(contents, guest.original, guest.size);
}

/* Values that a read in flight may yet return are kept. */
static void forget(unsigned first, unsigned count, uint64_t from, uint64_t before)
{
	for (const struct request *other = requests; other < requests + MAX_DEPTH; other++)
		if (other->is_busy && other->io.op == BDEV_READ)
			before = MIN(before, other->begun);
	for (unsigned i = first; i < first + count; i++)
		model_forget_replaced(&guest.sectors[i], from, before);
}

static void done(struct bdev_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);
	bool acknowledged = !status && !device_crashed();
	uint64_t now = model_tick();

	if (status && !device_crashed() && !guest.may_fail)
		FAIL("move %" PRIu64 ": request %d failed with %d", tally.moves, io->op, status);
	tally.requests++;
	tally.errors += status && !device_crashed();
	request->is_busy = false;
	for (unsigned i = 0; i < request->count; i++) {
		struct sector *sector = &guest.sectors[request->first + i];

		if (io->op != BDEV_READ)
			model_end_write(sector, request->begun, now,
					acknowledged && io->op != BDEV_UNMAP);
		else if (acknowledged)
			check_sector(request->first + i, request->data + (size_t)i * SECTOR_SIZE,
				     request->begun);
	}
	if (acknowledged && io->op == BDEV_FLUSH)
		forget(0, ARRAY_SIZE(guest.sectors), 0, request->begun);
	if (acknowledged && request->is_fua)
		forget(request->first, request->count, now, now + 1);
	guest.in_flight--;
	condition_broadcast(&guest.progress);
}

/* A write number of 0 gives zeros. */
static void fill(struct request *request, uint64_t write_number, bool is_new_value)
{
	for (unsigned i = 0; i < request->count; i++) {
		unsigned index = request->first + i;
		uint64_t stamp = write_number ? stamp_of(write_number, sector_number(index)) : 0;

		sector_fill(request->data + (size_t)i * SECTOR_SIZE, stamp);
		if (is_new_value)
			model_begin_write(&guest.sectors[index], stamp, request->begun);
	}
}

static enum bdev_op choose_op(const struct request *request)
{
	static const enum bdev_op mix[] = {BDEV_READ,  BDEV_READ,  BDEV_WRITE,	      BDEV_WRITE,
					   BDEV_WRITE, BDEV_WRITE, BDEV_WRITE_ZEROES, BDEV_UNMAP};

	for (unsigned i = request->first; i < request->first + request->count; i++)
		if (guest.sectors[i].count >= CROWDED_VALUES)
			return random_one_in(2) ? BDEV_FLUSH : BDEV_READ;
	return random_one_in(12) ? BDEV_FLUSH : mix[random_below(ARRAY_SIZE(mix))];
}

static void count_overlaps(const struct request *request)
{
	for (const struct request *other = requests; other < requests + MAX_DEPTH; other++)
		tally.overlaps += other->is_busy && other->io.op == BDEV_WRITE &&
				  other->first < request->first + request->count &&
				  request->first < other->first + other->count;
}

static void submit(struct request *request)
{
	unsigned count = random_between(1, 8);

	request->first = random_below(ARRAY_SIZE(guest.sectors));
	request->count = MIN(count, STRETCH_SECTORS - request->first % STRETCH_SECTORS);
	request->begun = model_tick();

	enum bdev_op op = choose_op(request);
	bool changes = op != BDEV_READ && op != BDEV_FLUSH;

	request->is_fua = changes && random_one_in(8);
	request->second_write = op == BDEV_WRITE && random_one_in(4) ? ++guest.write_number : 0;
	if (op == BDEV_FLUSH)
		request->first = request->count = 0;
	if (op == BDEV_WRITE)
		count_overlaps(request);
	if (request->second_write)
		fill(request, request->second_write, true);
	if (changes)
		fill(request, op == BDEV_WRITE ? ++guest.write_number : 0, true);
	request->iov = (struct iovec){request->data, (size_t)request->count * SECTOR_SIZE};
	request->io = (struct bdev_io){.op = op,
				       .flags = request->is_fua ? BDEV_IO_FUA : 0,
				       .offset = sector_number(request->first) * SECTOR_SIZE,
				       .length = request->iov.iov_len,
				       .iov = &request->iov,
				       .iov_count = op <= BDEV_WRITE,
				       .done = done};
	request->is_busy = true;
	guest.in_flight++;
	bdev_submit(bdev_channel(guest.desc), &request->io);
}

static unsigned act(struct poller *poller)
{
	struct request *request = &requests[random_below(guest.depth)];

	(void)poller;
	if (device_crashed())
		return 1;
	if (!request->is_busy) {
		submit(request);
	} else if (request->second_write) {
		fill(request, request->second_write, false);
		request->second_write = 0;
		tally.changed_buffers++;
	}
	return 1;
}

void guest_start(struct bdev_desc *desc)
{
	guest.desc = desc;
	guest.depth = random_between(1, MAX_DEPTH);
	guest.poller.poll = act;
	poller_start(&guest.poller);
}

void guest_stop_wait(void)
{
	poller_stop(&guest.poller);
	while (guest.in_flight)
		condition_wait(&guest.progress, WAIT_FOREVER);
}

void guest_pass_time_wait(unsigned rounds)
{
	while (rounds-- && !device_crashed())
		fiber_yield_wait();
}
