/* Random requests, several at a time and overlapping, checked against the model. */
#include "sim.h"

#include <inttypes.h>
#include <string.h>

/* The guest keeps to windows: one across each border of regions, and one inside each region. */
#define WINDOW_SECTORS 16
#define WINDOWS (2 * ARRAY_REGIONS - 1)
#define SECTORS (WINDOWS * WINDOW_SECTORS)
#define MAX_DEPTH 10
#define CROWDED_VALUES 12

static struct request {
	struct bdev_io io;
	bool is_busy;
	unsigned first, count, flags;
	uint64_t begun;
	struct iovec iov;
	char data[WINDOW_SECTORS * SECTOR_SIZE];
} requests[MAX_DEPTH];

static struct sector sectors[SECTORS];
static struct bdev_desc *desc;
static struct condition progress;
static unsigned depth, in_flight, flush_one_in, busy_window;
static uint64_t write_number, last_loss, rounds_passed;
static bool is_running;

static uint64_t sector_number(unsigned index)
{
	uint64_t middle = (index / WINDOW_SECTORS + 1) * (MiB / 2 / SECTOR_SIZE);

	return middle - WINDOW_SECTORS / 2 + index % WINDOW_SECTORS;
}

void guest_forget_all(void)
{
	for (unsigned i = 0; i < SECTORS; i++)
		model_set(&sectors[i], POISON);
}

/* Values that a read in flight may yet return are kept. */
static void forget(unsigned first, unsigned count, uint64_t from, uint64_t before)
{
	for (const struct request *other = requests; other < requests + MAX_DEPTH; other++)
		if (other->is_busy && other->io.op == BDEV_READ)
			before = MIN(before, other->begun);
	for (unsigned i = first; i < first + count; i++)
		model_forget_replaced(&sectors[i], from, before);
}

/* A write that is under way may have reached one leg only, so seeing it settles nothing. */
static bool may_see(struct sector *sector, uint64_t stamp, uint64_t begun, uint64_t now)
{
	struct sector unsettled = *sector;

	if (begun < last_loss)
		return model_ever_held(sector, stamp);
	for (const struct value *value = unsettled.values;
	     value < unsettled.values + unsettled.count; value++)
		if (value->stamp == stamp && (value->ended > begun || value->failed))
			sector = &unsettled;
	return model_saw(sector, stamp, begun, now);
}

static void fail_read(unsigned index, uint64_t stamp, uint64_t begun)
{
	const struct sector *sector = &sectors[index];

	for (const struct value *value = sector->values; value < sector->values + sector->count;
	     value++)
		log_notice("%#" PRIx64 ": begun %" PRIu64 ", ended %" PRId64 ", replaced %" PRId64,
			   value->stamp, value->begun, (int64_t)value->ended,
			   (int64_t)value->replaced);
	FAIL("at %" PRIu64 ", sector %" PRIu64 " holds %#" PRIx64
	     ", which it may not; the last loss was at %" PRIu64,
	     begun, sector_number(index), stamp, last_loss);
}

static void check_data(const struct request *request)
{
	const char *data = request->data;
	uint64_t now = model_tick(), stamp;

	for (unsigned i = request->first; i < request->first + request->count;
	     i++, data += SECTOR_SIZE) {
		memcpy(&stamp, data, sizeof(stamp));
		if (memcmp(data, data + sizeof(stamp), SECTOR_SIZE - sizeof(stamp)) != 0 ||
		    !may_see(&sectors[i], stamp, request->begun, now))
			fail_read(i, stamp, request->begun);
	}
}

static void done(struct bdev_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);
	bool acknowledged = !status && !device_crashed();
	bool is_sure = acknowledged && request->begun > last_loss;
	uint64_t now = model_tick();

	if (status && !is_troubled())
		FAIL("request %d failed with %d", io->op, status);
	tally.requests++;
	tally.failed_requests += status && !device_crashed();
	io->status = (int16_t)status;
	request->is_busy = false;
	note_whole_legs();
	if (io->op == BDEV_READ && acknowledged)
		check_data(request);
	for (unsigned i = 0; io->op != BDEV_READ && i < request->count; i++) {
		struct sector *sector = &sectors[request->first + i];

		model_end_write(sector, request->begun, now, is_sure && io->op != BDEV_UNMAP);
		if (!acknowledged)
			model_fail_write(sector, request->begun);
	}
	if (is_sure && io->op == BDEV_FLUSH)
		forget(0, SECTORS, 0, request->begun);
	if (is_sure && request->flags & BDEV_IO_FUA)
		forget(request->first, request->count, now, now + 1);
	in_flight--;
	condition_broadcast(&progress);
}

static void submit(struct request *request, enum bdev_op op)
{
	bool has_data = op == BDEV_READ || op == BDEV_WRITE;

	request->is_busy = true;
	request->iov = (struct iovec){request->data, (size_t)request->count * SECTOR_SIZE};
	request->io = (struct bdev_io){
		.op = op,
		.flags = request->flags,
		.offset = request->count ? sector_number(request->first) * SECTOR_SIZE : 0,
		.length = request->iov.iov_len,
		.iov = &request->iov,
		.iov_count = has_data,
		.done = done,
	};
	in_flight++;
	bdev_submit(bdev_channel(desc), &request->io);
}

static enum bdev_op choose_op(const struct request *request)
{
	static const enum bdev_op mix[] = {BDEV_READ,  BDEV_READ,  BDEV_READ,  BDEV_WRITE,
					   BDEV_WRITE, BDEV_WRITE, BDEV_UNMAP, BDEV_WRITE_ZEROES};
	unsigned values = 0;

	for (unsigned i = request->first; i < request->first + request->count; i++)
		values = MAX(values, sectors[i].count);
	if (random_one_in(values >= CROWDED_VALUES ? 3 : flush_one_in))
		return BDEV_FLUSH;
	if (values >= MODEL_VALUES - 1 || (values >= CROWDED_VALUES && !random_one_in(8)))
		return BDEV_READ;
	return mix[random_below(ARRAY_SIZE(mix))];
}

/* It stays in one window for a while, so that other regions become clean. */
static void start_request(struct request *request)
{
	unsigned skip = random_below(WINDOW_SECTORS);

	if (random_one_in(24))
		busy_window = random_below(WINDOWS);
	request->first = busy_window * WINDOW_SECTORS + skip;
	request->count = random_between(1, WINDOW_SECTORS - skip);
	request->begun = model_tick();
	request->flags = 0;

	enum bdev_op op = choose_op(request);

	if (op == BDEV_FLUSH)
		request->count = 0;
	else if (op != BDEV_READ && random_one_in(2 * flush_one_in))
		request->flags = BDEV_IO_FUA;
	write_number++;
	for (unsigned i = 0; op != BDEV_READ && i < request->count; i++) {
		unsigned index = request->first + i;
		uint64_t stamp =
			op == BDEV_WRITE ? stamp_of(write_number, sector_number(index)) : 0;

		sector_fill(request->data + (size_t)i * SECTOR_SIZE, stamp);
		model_begin_write(&sectors[index], stamp, request->begun);
	}
	submit(request, op);
}

static unsigned tick(struct poller *poller)
{
	(void)poller;
	rounds_passed++;
	note_whole_legs();
	if (is_running && !device_crashed() && in_flight < depth && random_one_in(3)) {
		struct request *request = requests;

		while (request->is_busy)
			request++;
		start_request(request);
	}
	condition_broadcast(&progress);
	return 1;
}

static struct poller ticker = {.poll = tick};

void guest_pass_time_wait(unsigned rounds)
{
	poller_start(&ticker);
	for (uint64_t end = rounds_passed + rounds; rounds_passed < end;)
		condition_wait(&progress, WAIT_FOREVER);
}

void guest_run(bool runs)
{
	is_running = runs && desc;
	depth = random_between(1, MAX_DEPTH);
	flush_one_in = 2 << random_below(5);
}

void guest_drain_wait(void)
{
	is_running = false;
	while (in_flight)
		condition_wait(&progress, WAIT_FOREVER);
}

static bool verify_window_wait(unsigned window)
{
	bool all_read = true;

	for (struct request *request = requests; request < requests + 3; request++) {
		request->first = window * WINDOW_SECTORS;
		request->count = WINDOW_SECTORS;
		request->flags = 0;
		request->begun = model_tick();
		submit(request, BDEV_READ);
	}
	guest_drain_wait();
	for (const struct request *request = requests; request < requests + 3; request++)
		all_read &= !request->io.status;
	for (unsigned i = 1; i < 3 && all_read && !device_crashed(); i++)
		if (memcmp(requests[0].data, requests[i].data, sizeof(requests[0].data)) != 0)
			FAIL("two reads of window %u differ", window);
	return all_read;
}

bool guest_verify_wait(void)
{
	bool all_read = true;

	for (unsigned window = 0; window < WINDOWS; window++)
		all_read &= verify_window_wait(window);
	return all_read;
}

/* Until the legs are alike, the loss of one can bring to light what a crash left on another. */
void guest_note_crash(enum crash crash)
{
	for (struct sector *sector = sectors; sector < sectors + SECTORS; sector++) {
		model_crash(sector, crash);
		for (unsigned i = 0; i < sector->count; i++)
			sector->values[i].failed = true;
	}
}

void guest_note_alike(void)
{
	for (struct sector *sector = sectors; sector < sectors + SECTORS; sector++)
		for (unsigned i = 0; i < sector->count; i++)
			sector->values[i].failed = false;
}

/* The last leg has lost its cache, and so the mirror has. */
static void cache_lost(struct bdev_desc *unused, void *arg)
{
	(void)unused;
	(void)arg;
	for (unsigned i = 0; i < SECTORS; i++)
		model_lose_cache(&sectors[i]);
	last_loss = model_tick();
}

void guest_close_wait(void)
{
	guest_drain_wait();

	struct bdev_desc *open = desc;

	desc = NULL;
	if (open)
		bdev_close_wait(open);
}

static void event_wait(struct bdev_desc *unused, enum bdev_event event, void *arg)
{
	(void)unused;
	(void)arg;
	if (event == BDEV_EVENT_REMOVE)
		guest_close_wait();
}

void guest_open_wait(struct bdev *bdev)
{
	struct bdev_open_options options = {
		.access = BDEV_ACCESS_WRITE, .event_wait = event_wait, .cache_lost = cache_lost};

	CHECK_EQ(bdev_open_wait(bdev, &options, &desc, NULL), 0);
}

bool guest_is_open(void)
{
	return desc;
}
