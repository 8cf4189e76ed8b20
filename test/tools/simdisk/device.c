/*
 * The simulated disks. A request takes effect when it completes, which may be long after later
 * ones. A flush covers the writes that had completed when it was submitted.
 */
#include "simdisk.h"

#include <string.h>

#define MAX_IN_FLIGHT 4096
#define SLOW_ONE_IN 24
#define SLOW_ROUNDS 400

/* One that is in the cache and not yet on the medium. */
struct cached_write {
	struct cached_write *next;
	uint64_t number, offset, length;
	char data[];
};

struct device {
	struct bdev bdev;
	struct device_options options;
	struct list link;
	uuid_t uuid;
	bool is_plugged;
	char *medium, *view;
	struct cached_write *oldest, **end;
	uint64_t write_count, cache_life;
	unsigned trouble_one_in, full_steps, failing_ops;
	bool stalls;
};

static unsigned complete_one(struct poller *poller);

static struct {
	struct list devices;
	uint64_t round;
	/* scratch[0] has a request's round, [1] the writes before it, and [2] its device. */
	struct bdev_io *in_flight[MAX_IN_FLIGHT];
	unsigned in_flight_count;
	struct poller poller;
	bool hurry, had_trouble;
	enum crash armed, crashed;
	unsigned steps_left;
} host = {.devices = LIST_INIT(host.devices), .poller.poll = complete_one};

struct device_tally device_tally;

static struct device *device_of(const struct bdev *bdev)
{
	return container_of(bdev, struct device, bdev);
}

static struct device *device_for(const struct bdev_io *io)
{
	return (struct device *)io->scratch[2];
}

void sector_fill(void *sector, uint64_t stamp)
{
	memcpy(sector, &stamp, sizeof(stamp));
	for (size_t filled = sizeof(stamp); filled < SECTOR_SIZE; filled *= 2)
		memcpy((char *)sector + filled, sector, filled);
}

static void poison(char *data, uint64_t length)
{
	for (uint64_t at = 0; at < length; at += SECTOR_SIZE)
		sector_fill(data + at, POISON);
}

static void cache_write(const struct bdev_io *io, uint64_t skip, uint64_t length)
{
	struct device *device = device_for(io);
	struct cached_write *write = zalloc(sizeof(*write) + length);

	write->number = device->write_count++;
	write->offset = io->offset + skip;
	write->length = length;
	if (io->op == BDEV_WRITE)
		iov_gather(io->iov, io->iov_count, skip, write->data, length);
	else if (io->op == BDEV_UNMAP)
		poison(write->data, length);
	memcpy(device->view + write->offset, write->data, length);
	*device->end = write;
	device->end = &write->next;
}

static void drop_oldest(struct device *device)
{
	struct cached_write *write = device->oldest;

	device->oldest = write->next;
	if (!device->oldest)
		device->end = &device->oldest;
	free(write);
}

static bool changes_data(const struct bdev_io *io)
{
	return io->op == BDEV_WRITE || io->op == BDEV_WRITE_ZEROES ||
	       (io->op == BDEV_UNMAP && device_for(io)->options.unmap_poisons);
}

/* Some cuts keep nearly everything and some nearly nothing; some tear writes and some do not. */
static void lose_cache(struct device *device)
{
	unsigned kept_in_8 = random_below(9), torn_in_8 = random_one_in(2) ? 0 : random_below(8);

	for (const struct cached_write *write = device->oldest; write; write = write->next) {
		bool kept = random_below(8) < kept_in_8, torn = random_below(8) < torn_in_8;

		for (uint64_t at = 0; at < write->length; at += SECTOR_SIZE)
			if (torn ? random_one_in(2) : kept)
				memcpy(device->medium + write->offset + at, write->data + at,
				       SECTOR_SIZE);
	}
	for (; device->oldest; drop_oldest(device))
		memcpy(device->view + device->oldest->offset,
		       device->medium + device->oldest->offset, device->oldest->length);
	device->cache_life++;
}

void device_crash(enum crash crash)
{
	struct device *device;

	for (unsigned i = 0; i < host.in_flight_count; i++) {
		const struct bdev_io *io = host.in_flight[i];
		bool whole = random_one_in(2);

		for (uint64_t at = 0; changes_data(io) && at < io->length; at += SECTOR_SIZE)
			if (whole || random_one_in(2))
				cache_write(io, at, SECTOR_SIZE);
	}
	list_for_each(device, &host.devices, link)
		if (crash == CRASH_POWER_CUT)
			lose_cache(device);
	host.armed = CRASH_NONE;
	host.crashed = crash;
}

static void step(const struct bdev_io *io)
{
	if (host.armed && io->op != BDEV_READ && host.steps_left-- == 0)
		device_crash(host.armed);
}

static void lose_cache_in_use(struct device *device)
{
	lose_cache(device);
	if (device->options.cache_lost)
		device->options.cache_lost(&device->bdev);
	device_tally.lost_caches++;
}

/* Returns the request's status. */
static int make_trouble(const struct bdev_io *io)
{
	struct device *device = device_for(io);
	bool needs_space = io->op == BDEV_WRITE || io->op == BDEV_WRITE_ZEROES;

	if (device->failing_ops & BIT(io->op))
		return -EIO;
	if (device->full_steps && needs_space) {
		device->full_steps--;
		return random_one_in(3) ? 0 : -ENOSPC;
	}
	if (!device->trouble_one_in || !random_one_in(device->trouble_one_in))
		return 0;
	host.had_trouble = true;
	if (io->op == BDEV_FLUSH && random_one_in(2)) {
		lose_cache_in_use(device);
		device_tally.failed_flushes++;
		return -EIO;
	}
	if (needs_space && random_one_in(4)) {
		if (random_one_in(2))
			cache_write(io, 0, io->length);
		device_tally.failed_writes++;
		return -EIO;
	}
	if (random_one_in(4)) {
		device->full_steps = random_below(24);
		device_tally.full_bases++;
	} else {
		lose_cache_in_use(device);
		bdev_cache_lost(&device->bdev, 1, "the simulation has reset it");
	}
	return 0;
}

/* What the cache has of the same place is older, and must not land on top of it. */
static void write_through(const struct bdev_io *io)
{
	struct device *device = device_for(io);

	iov_gather(io->iov, io->iov_count, 0, device->medium + io->offset, io->length);
	for (struct cached_write *write = device->oldest; write; write = write->next) {
		uint64_t start = MAX(write->offset, io->offset);
		uint64_t end = MIN(write->offset + write->length, io->offset + io->length);

		if (start < end)
			memcpy(write->data + (start - write->offset), device->medium + start,
			       end - start);
	}
}

static void carry_out(struct bdev_io *io)
{
	struct device *device = device_for(io);
	int status = host.crashed ? -EIO : make_trouble(io);

	if (status) {
		bdev_complete(io, status);
		return;
	}
	if (io->op == BDEV_READ)
		iov_scatter(io->iov, io->iov_count, 0, device->view + io->offset, io->length);
	else if (changes_data(io))
		cache_write(io, 0, io->length);
	if (io->op == BDEV_WRITE && io->flags & BDEV_IO_FUA)
		write_through(io);
	for (; io->op == BDEV_FLUSH && device->oldest && device->oldest->number < io->scratch[1];
	     drop_oldest(device))
		memcpy(device->medium + device->oldest->offset, device->oldest->data,
		       device->oldest->length);
	step(io);
	bdev_complete(io, 0);
}

static unsigned complete_one(struct poller *poller)
{
	unsigned index = random_below(host.in_flight_count);
	struct bdev_io *io = host.in_flight[index];

	if ((++host.round < io->scratch[0] || device_for(io)->stalls) && !host.crashed)
		return 1;
	host.in_flight[index] = host.in_flight[--host.in_flight_count];
	if (!host.in_flight_count)
		poller_stop(poller);
	carry_out(io);
	return 1;
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct device *device = device_of(channel->bdev);

	io->scratch[1] = device->write_count;
	io->scratch[2] = (uintptr_t)device;
	if (host.hurry && !device->stalls) {
		carry_out(io);
		return;
	}
	io->scratch[0] = host.round + (random_one_in(SLOW_ONE_IN) ? random_below(SLOW_ROUNDS) : 0);
	CHECK(host.in_flight_count < MAX_IN_FLIGHT);
	host.in_flight[host.in_flight_count++] = io;
	poller_start(&host.poller);
	step(io);
}

static bool cache_id(const struct bdev *bdev, uuid_t id)
{
	const struct device *device = device_of(bdev);

	memset(id, 1, sizeof(uuid_t));
	memcpy(id, &device->cache_life, sizeof(device->cache_life));
	return device->options.vouches;
}

static bool is_hole(const struct device *device, uint64_t offset)
{
	static const char zeros[SECTOR_SIZE];

	return device->options.tells_holes &&
	       memcmp(device->view + offset, zeros, SECTOR_SIZE) == 0;
}

static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	const struct device *device = device_of(bdev);
	uint64_t alike = SECTOR_SIZE;

	while (device->options.tells_holes && alike < *length &&
	       is_hole(device, offset + alike) == is_hole(device, offset))
		alike += SECTOR_SIZE;
	if (device->options.tells_holes)
		*length = alike;
	return !is_hole(device, offset);
}

static void destroy_wait(struct bdev *bdev)
{
	device_of(bdev)->is_plugged = false;
}

static const struct bdev_ops device_ops = {.submit = submit,
					   .extent_wait = extent_wait,
					   .cache_id = cache_id,
					   .destroy_wait = destroy_wait};

void device_plug_wait(struct bdev *bdev)
{
	struct device *device = device_of(bdev);

	CHECK(!device->is_plugged);
	device->is_plugged = true;
	*bdev = (struct bdev){.ops = &device_ops,
			      .product_name = "Simulated disk",
			      .name = string_copy(device->options.name),
			      .size = device->options.size,
			      .block_size = SECTOR_SIZE,
			      .exclusive = true,
			      .native_fua = device->options.native_fua,
			      .native_ops = BIT(BDEV_OP_COUNT) - 1};
	if (!device->options.has_write_zeroes)
		bdev->native_ops &= ~BIT(BDEV_WRITE_ZEROES);
	uuid_copy(bdev->uuid, device->uuid);
	CHECK_EQ(bdev_register_wait(bdev, NULL), 0);
}

void device_unplug_wait(struct bdev *bdev)
{
	if (device_of(bdev)->is_plugged)
		bdev_unregister_wait(bdev);
	while (device_of(bdev)->is_plugged) /* another fiber had begun that */
		fiber_yield_wait();
}

struct bdev *device_create_wait(const struct device_options *options)
{
	struct device *device = zalloc(sizeof(*device));

	device->options = *options;
	device->medium = zalloc(options->size);
	device->view = zalloc(options->size);
	device->end = &device->oldest;
	poison(device->medium, options->size);
	memcpy(device->view, device->medium, options->size);
	uuid_generate_random(device->uuid);
	list_append(&host.devices, &device->link);
	device_plug_wait(&device->bdev);
	return &device->bdev;
}

void device_destroy_wait(struct bdev *bdev)
{
	struct device *device = device_of(bdev);

	device_unplug_wait(bdev);
	list_remove(&device->link);
	while (device->oldest)
		drop_oldest(device);
	free(device->medium);
	free(device->view);
	free(device);
}

char *device_view(const struct bdev *bdev)
{
	return device_of(bdev)->view;
}

char *device_medium(const struct bdev *bdev)
{
	return device_of(bdev)->medium;
}

void device_trouble(struct bdev *bdev, unsigned one_in)
{
	device_of(bdev)->trouble_one_in = one_in;
	device_of(bdev)->full_steps = 0;
	host.had_trouble = false;
}

void device_fail(struct bdev *bdev, unsigned ops)
{
	device_of(bdev)->failing_ops = ops;
}

void device_stall(struct bdev *bdev, bool stalls)
{
	device_of(bdev)->stalls = stalls;
}

void device_arm(enum crash crash, unsigned steps)
{
	host.armed = crash;
	host.steps_left = steps;
}

enum crash device_crashed(void)
{
	return host.crashed;
}

void device_revive(void)
{
	CHECK_EQ(host.in_flight_count, 0);
	host.crashed = CRASH_NONE;
}

bool device_had_trouble(void)
{
	return host.had_trouble;
}

void device_hurry(bool hurry)
{
	host.hurry = hurry;
}
