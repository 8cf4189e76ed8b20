/* Random requests on every open volume, several at a time and overlapping, checked against the
 * model. */
#include "sim.h"

#include "lib/lvstore/mapper.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAX_DEPTH 12
#define ROUNDS_PER_SECOND 300 /* for the store's timer */
#define CROWDED_VALUES 10     /* a sector with so many gets a read or a flush instead of a write */
#define MAX_REQUEST_SECTORS ((USED_CLUSTERS - 1) * MAX_CLUSTER_SECTORS)

static struct request {
	struct bdev_io io;
	struct volume *volume; /* NULL while it is free */
	unsigned first, count, flags;
	uint64_t begun;
	struct iovec iov[2];
	char data[MAX_REQUEST_SECTORS * SECTOR_SIZE];
} requests[MAX_DEPTH];

struct volume volumes[SIM_VOLUMES];
unsigned cluster_sectors;

static struct poller submitter;
static struct condition progress;
static unsigned depth, flush_one_in;
static uint64_t write_number = FIRST_GUEST_WRITE_NUMBER;

/*
 * From the loss of a cache until the store's repair, unflushed writes may vanish at any moment, and
 * no flush may succeed. A read may then find zeros too, but never what the sector has not held.
 */
static const struct lvstore *running_store;
static uint64_t doubt_until;
static uint32_t losses_seen;

static void bring_back_unflushed(void)
{
	for (struct volume *volume = volumes; volume < volumes + SIM_VOLUMES; volume++) {
		for (unsigned i = 0; volume->existence && i < used_sectors(); i++) {
			model_lose_cache(&volume->sectors[i]);
			if (volume->snapshot)
				model_add_all(&volume->snapshot->sectors[i], &volume->sectors[i]);
		}
	}
}

void guests_lose_cache(void)
{
	bring_back_unflushed();
	doubt_until = NEVER;
}

void guests_end_doubt(void)
{
	if (doubt_until != NEVER)
		return;
	bring_back_unflushed();
	doubt_until = model_tick();
}

/* The store cannot tell a failed write that was to be durable from a failed flush. */
static void watch_for_repair(void)
{
	if (store_cache_losses(running_store) != losses_seen && device_had_trouble() &&
	    doubt_until != NEVER)
		guests_lose_cache();
	losses_seen = store_cache_losses(running_store);
	if (!store_has_new_losses(running_store) && !running_store->journal_is_lost)
		guests_end_doubt();
}

struct lvol *volume_find(const struct volume *volume)
{
	char alias[32];

	snprintf(alias, sizeof(alias), "sim/%s", volume->name);
	return lvol_find(alias);
}

void volume_open_wait(struct volume *volume)
{
	struct bdev *bdev = lvol_bdev(volume_find(volume));

	CHECK(bdev);
	struct bdev_open_options options = {.access = volume->read_only ? BDEV_ACCESS_READ
									: BDEV_ACCESS_WRITE};

	CHECK_EQ(bdev_open_wait(bdev, &options, &volume->desc, NULL), 0);
}

void volume_close_wait(struct volume *volume)
{
	volume->closing = true;
	if (volume->in_flight)
		space_review(volume, true);
	while (volume->in_flight)
		condition_wait(&progress, WAIT_FOREVER);
	if (volume->desc)
		bdev_close_wait(volume->desc);
	volume->desc = NULL;
	volume->closing = false;
}

/* Values that a read in flight may yet return are kept. */
static void forget(struct volume *volume, unsigned first, unsigned count, uint64_t from,
		   uint64_t before)
{
	for (const struct request *other = requests; other < requests + MAX_DEPTH; other++)
		if (other->volume == volume && other->io.op == BDEV_READ)
			before = MIN(before, other->begun);
	for (unsigned i = first; i < first + count; i++)
		if (volume->sectors[i].count > 1)
			model_forget_replaced(&volume->sectors[i], from, before);
}

static void check_data(struct volume *volume, unsigned first, unsigned count, const char *data,
		       uint64_t begun)
{
	uint64_t now = model_tick(), stamp;

	for (unsigned i = first; i < first + count; i++, data += SECTOR_SIZE) {
		memcpy(&stamp, data, sizeof(stamp));
		if (memcmp(data, data + sizeof(stamp), SECTOR_SIZE - sizeof(stamp)) != 0 ||
		    !(begun < doubt_until ? !stamp || model_ever_held(&volume->sectors[i], stamp)
					  : model_saw(&volume->sectors[i], stamp, begun, now)))
			FAIL("sector %" PRIu64 " of %s holds %#" PRIx64 ", which it may not",
			     sector_number(i), volume->name, stamp);
	}
	if (volume->read_only)
		forget(volume, first, count, 0, NEVER);
}

void volume_verify_wait(struct volume *volume)
{
	static char data[MAX_SECTORS * SECTOR_SIZE];
	uint64_t begun = model_tick(), cluster_size = (uint64_t)cluster_sectors * SECTOR_SIZE;

	CHECK_EQ(bdev_io_wait(volume->desc, BDEV_READ, 0, data, 0, cluster_size), 0);
	CHECK_EQ(bdev_io_wait(volume->desc, BDEV_READ, 0, data + cluster_size,
			      sector_number(cluster_sectors) * SECTOR_SIZE,
			      (USED_CLUSTERS - 1) * cluster_size),
		 0);
	check_data(volume, 0, used_sectors(), data, begun);
}

static void submit(struct request *request, struct volume *volume);

static void leave(struct request *request)
{
	request->volume->in_flight--;
	request->volume = NULL;
	condition_broadcast(&progress);
}

/* To the model, each attempt is a request of its own. */
static void retry_or_end(struct bdev_io *io, bool must_end)
{
	struct request *request = container_of(io, struct request, io);
	struct volume *volume = request->volume;

	leave(request);
	if (!must_end && !volume->closing && !device_crashed())
		submit(request, volume);
}

static void done(struct bdev_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);
	struct volume *volume = request->volume;
	bool acknowledged = status == 0 && !device_crashed();
	uint64_t now;

	watch_for_repair();
	now = model_tick();
	if (acknowledged && io->op == BDEV_FLUSH && doubt_until == NEVER)
		FAIL("a flush of %s has vouched for a lost cache", volume->name);
	if (status && !device_crashed() && (!device_had_trouble() || io->op == BDEV_READ) &&
	    (status != -ENOSPC || (io->op != BDEV_WRITE && io->op != BDEV_WRITE_ZEROES)))
		FAIL("request %d on %s failed with %d", io->op, volume->name, status);
	tally.requests++;
	tally.full += status == -ENOSPC;
	request->volume = NULL;
	if (io->op == BDEV_READ && acknowledged)
		check_data(volume, request->first, request->count, request->data, request->begun);
	for (unsigned i = 0; io->op != BDEV_READ && i < request->count; i++)
		model_end_write(
			&volume->sectors[request->first + i], request->begun, now,
			acknowledged && io->op != BDEV_UNMAP &&
				(request->begun > doubt_until || request->flags & BDEV_IO_FUA));
	for (unsigned i = 0; status && device_had_trouble() && i < request->count; i++)
		model_fail_write(&volume->sectors[request->first + i], request->begun);
	if (acknowledged && io->op == BDEV_FLUSH)
		forget(volume, 0, used_sectors(), 0, request->begun);
	if (acknowledged && request->flags & BDEV_IO_FUA)
		forget(volume, request->first, request->count, now, now + 1);
	request->volume = volume;
	if (space_is_awaited(io, status) && !volume->closing)
		bdev_await_space(volume->desc, io, retry_or_end);
	else
		leave(request);
}

/* Mostly small, and often whole clusters, since only those free space. */
static void choose_range(struct request *request)
{
	unsigned first = random_below(used_sectors()), count = random_between(1, 6);

	if (random_one_in(6)) {
		first -= first % cluster_sectors;
		count = cluster_sectors * random_between(1, 2);
	} else if (random_one_in(6)) {
		count = random_between(1, 2 * cluster_sectors);
	}
	request->first = first;
	request->count =
		MIN(count, (first < cluster_sectors ? cluster_sectors : used_sectors()) - first);
}

static bool is_crowded(const struct volume *volume, const struct request *request)
{
	for (unsigned i = request->first; i < request->first + request->count; i++)
		if (volume->sectors[i].count >= CROWDED_VALUES ||
		    (volume->snapshot && volume->snapshot->sectors[i].count >= CROWDED_VALUES))
			return true;
	return false;
}

static enum bdev_op choose_op(const struct volume *volume, const struct request *request)
{
	static const enum bdev_op mix[] = {BDEV_READ,  BDEV_READ,	 BDEV_WRITE, BDEV_WRITE,
					   BDEV_WRITE, BDEV_WRITE,	 BDEV_WRITE, BDEV_UNMAP,
					   BDEV_UNMAP, BDEV_WRITE_ZEROES};

	if (volume->read_only)
		return BDEV_READ;
	if (is_crowded(volume, request))
		return random_one_in(4) ? BDEV_FLUSH : BDEV_READ;
	return random_one_in(flush_one_in) ? BDEV_FLUSH : mix[random_below(ARRAY_SIZE(mix))];
}

static void begin_write(struct request *request, enum bdev_op op)
{
	struct volume *volume = request->volume;

	write_number++;
	request->flags = (random_one_in(2 * flush_one_in) ? BDEV_IO_FUA : 0) |
			 (op == BDEV_WRITE_ZEROES && random_one_in(2) ? BDEV_IO_MAY_UNMAP : 0);
	for (unsigned i = 0; i < request->count; i++) {
		unsigned index = request->first + i;
		uint64_t stamp =
			op == BDEV_WRITE ? stamp_of(write_number, sector_number(index)) : 0;

		if (op == BDEV_WRITE)
			sector_fill(request->data + (size_t)i * SECTOR_SIZE, stamp);
		model_begin_write(&volume->sectors[index], stamp, request->begun);
		if (volume->snapshot)
			model_add_all(&volume->snapshot->sectors[index], &volume->sectors[index]);
	}
}

static void submit(struct request *request, struct volume *volume)
{
	choose_range(request);

	enum bdev_op op = choose_op(volume, request);
	size_t length = (size_t)request->count * SECTOR_SIZE, cut = random_between(1, length - 1);

	request->volume = volume;
	request->begun = model_tick();
	request->flags = 0;
	request->iov[0] = (struct iovec){request->data, cut};
	request->iov[1] = (struct iovec){request->data + cut, length - cut};
	if (op == BDEV_FLUSH)
		request->first = request->count = length = 0;
	else if (op == BDEV_READ)
		memset(request->data, 0xee, length);
	else
		begin_write(request, op);
	request->io = (struct bdev_io){.op = op,
				       .flags = request->flags,
				       .offset = sector_number(request->first) * SECTOR_SIZE,
				       .length = length,
				       .iov = request->iov,
				       .iov_count = op <= BDEV_WRITE ? 2 : 0,
				       .done = done};
	volume->in_flight++;
	space_submit(volume, &request->io);
}

static unsigned submit_one(struct poller *poller)
{
	struct request *request = &requests[random_below(depth)];
	struct volume *volume = &volumes[random_below(SIM_VOLUMES)];

	(void)poller;
	watch_for_repair();
	if (random_one_in(ROUNDS_PER_SECOND))
		running_store->mapper->settle_timer.expired(&running_store->mapper->settle_timer);
	if (volume->desc && volume->in_flight && random_one_in(8))
		space_review(volume, random_one_in(4));
	if (!request->volume && volume->desc && !volume->closing && !device_crashed() &&
	    (!volume->read_only || random_one_in(4)))
		submit(request, volume);
	return 1;
}

void guests_start(const struct lvstore *store)
{
	running_store = store;
	losses_seen = store_cache_losses(store);
	space_choose();
	depth = random_between(1, MAX_DEPTH);
	flush_one_in = 4 << random_below(6);
	submitter.poll = submit_one;
	poller_start(&submitter);
}

void guests_stop_wait(void)
{
	poller_stop(&submitter);
	for (struct volume *volume = volumes; volume < volumes + SIM_VOLUMES; volume++)
		volume_close_wait(volume);
}

static void do_nothing(void *arg)
{
	(void)arg;
}

void guests_pass_time_wait(unsigned rounds)
{
	while (rounds-- && !device_crashed())
		reactor_call_wait(reactor_at(0), do_nothing, NULL);
}
