/*
 * The simulated disk. A request takes effect when it completes, which may be long after later ones.
 * A flush covers the writes that had completed when it was submitted.
 */
#include "sim.h"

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

static struct {
	struct bdev bdev;
	struct device_options options;
	char *medium, *view;
	struct cached_write *oldest, **end;
	uint64_t write_count, cache_life, round;

	struct bdev_io
		*in_flight[MAX_IN_FLIGHT]; /* scratch[0] has its round, [1] the writes before it */
	unsigned in_flight_count;
	struct poller poller;
	bool hurry;

	enum crash armed, crashed;
	unsigned steps_left;
	unsigned trouble_one_in, full_steps;
	bool had_trouble;
} device;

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
	struct cached_write *write = zalloc(sizeof(*write) + length);

	write->number = device.write_count++;
	write->offset = io->offset + skip;
	write->length = length;
	if (io->op == BDEV_WRITE)
		iov_gather(io->iov, io->iov_count, skip, write->data, length);
	else if (io->op == BDEV_UNMAP)
		poison(write->data, length);
	memcpy(device.view + write->offset, write->data, length);
	*device.end = write;
	device.end = &write->next;
}

static void drop_oldest(void)
{
	struct cached_write *write = device.oldest;

	device.oldest = write->next;
	if (!device.oldest)
		device.end = &device.oldest;
	free(write);
}

static bool changes_data(const struct bdev_io *io)
{
	return io->op == BDEV_WRITE || io->op == BDEV_WRITE_ZEROES ||
	       (io->op == BDEV_UNMAP && device.options.unmap_poisons);
}

/* Some cuts keep nearly everything and some nearly nothing; some tear writes and some do not. */
static void lose_cache(void)
{
	unsigned kept_in_8 = random_below(9), torn_in_8 = random_one_in(2) ? 0 : random_below(8);

	for (const struct cached_write *write = device.oldest; write; write = write->next) {
		bool kept = random_below(8) < kept_in_8, torn = random_below(8) < torn_in_8;

		for (uint64_t at = 0; at < write->length; at += SECTOR_SIZE)
			if (torn ? random_one_in(2) : kept)
				memcpy(device.medium + write->offset + at, write->data + at,
				       SECTOR_SIZE);
	}
	for (; device.oldest; drop_oldest())
		memcpy(device.view + device.oldest->offset, device.medium + device.oldest->offset,
		       device.oldest->length);
	device.cache_life++;
}

void device_crash(enum crash crash)
{
	for (unsigned i = 0; i < device.in_flight_count; i++) {
		const struct bdev_io *io = device.in_flight[i];
		bool whole = random_one_in(2);

		for (uint64_t at = 0; changes_data(io) && at < io->length; at += SECTOR_SIZE)
			if (whole || random_one_in(2))
				cache_write(io, at, SECTOR_SIZE);
	}
	if (crash == CRASH_POWER_CUT)
		lose_cache();
	device.armed = CRASH_NONE;
	device.crashed = crash;
}

static void step(const struct bdev_io *io)
{
	if (device.armed && io->op != BDEV_READ && device.steps_left-- == 0)
		device_crash(device.armed);
}

static void lose_cache_in_use(void)
{
	lose_cache();
	guests_lose_cache();
	tally.lost_caches++;
}

/* Returns the request's status. */
static int make_trouble(const struct bdev_io *io)
{
	bool needs_space = io->op == BDEV_WRITE || io->op == BDEV_WRITE_ZEROES;

	if (device.full_steps && needs_space) {
		device.full_steps--;
		return random_one_in(3) ? 0 : -ENOSPC;
	}
	if (!device.trouble_one_in || !random_one_in(device.trouble_one_in))
		return 0;
	device.had_trouble = true;
	if (io->op == BDEV_FLUSH && random_one_in(2)) {
		lose_cache_in_use();
		tally.failed_flushes++;
		return -EIO;
	}
	if (needs_space && random_one_in(4)) {
		if (random_one_in(2))
			cache_write(io, 0, io->length);
		tally.failed_writes++;
		return -EIO;
	}
	if (random_one_in(4)) {
		device.full_steps = random_below(24);
		tally.full_bases++;
	} else {
		lose_cache_in_use();
		bdev_cache_lost(&device.bdev, 1, "the simulation has reset it");
	}
	return 0;
}

/* What the cache has of the same place is older, and must not land on top of it. */
static void write_through(const struct bdev_io *io)
{
	iov_gather(io->iov, io->iov_count, 0, device.medium + io->offset, io->length);
	for (struct cached_write *write = device.oldest; write; write = write->next) {
		uint64_t start = MAX(write->offset, io->offset);
		uint64_t end = MIN(write->offset + write->length, io->offset + io->length);

		if (start < end)
			memcpy(write->data + (start - write->offset), device.medium + start,
			       end - start);
	}
}

static void carry_out(struct bdev_io *io)
{
	int status = device.crashed ? -EIO : make_trouble(io);

	if (status) {
		bdev_complete(io, status);
		return;
	}
	if (io->op == BDEV_READ)
		iov_scatter(io->iov, io->iov_count, 0, device.view + io->offset, io->length);
	else if (changes_data(io))
		cache_write(io, 0, io->length);
	if (io->op == BDEV_WRITE && io->flags & BDEV_IO_FUA)
		write_through(io);
	for (; io->op == BDEV_FLUSH && device.oldest && device.oldest->number < io->scratch[1];
	     drop_oldest())
		memcpy(device.medium + device.oldest->offset, device.oldest->data,
		       device.oldest->length);
	step(io);
	bdev_complete(io, 0);
}

static unsigned complete_one(struct poller *poller)
{
	unsigned index = random_below(device.in_flight_count);
	struct bdev_io *io = device.in_flight[index];

	if (++device.round < io->scratch[0] && !device.crashed)
		return 1;
	device.in_flight[index] = device.in_flight[--device.in_flight_count];
	if (!device.in_flight_count)
		poller_stop(poller);
	carry_out(io);
	return 1;
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	(void)channel;
	io->scratch[1] = device.write_count;
	if (device.hurry) {
		carry_out(io);
		return;
	}
	io->scratch[0] =
		device.round + (random_one_in(SLOW_ONE_IN) ? random_below(SLOW_ROUNDS) : 0);
	CHECK(device.in_flight_count < MAX_IN_FLIGHT);
	device.in_flight[device.in_flight_count++] = io;
	poller_start(&device.poller);
	step(io);
}

static bool cache_id(const struct bdev *bdev, uuid_t id)
{
	(void)bdev;
	memset(id, 1, sizeof(uuid_t));
	memcpy(id, &device.cache_life, sizeof(device.cache_life));
	return device.options.vouches;
}

static bool is_hole(uint64_t offset)
{
	static const char zeros[SECTOR_SIZE];

	return device.options.tells_holes && memcmp(device.view + offset, zeros, SECTOR_SIZE) == 0;
}

static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	uint64_t alike = SECTOR_SIZE;

	(void)bdev;
	while (device.options.tells_holes && alike < *length &&
	       is_hole(offset + alike) == is_hole(offset))
		alike += SECTOR_SIZE;
	if (device.options.tells_holes)
		*length = alike;
	return !is_hole(offset);
}

static void destroy_wait(struct bdev *bdev)
{
	(void)bdev;
}

static const struct bdev_ops device_ops = {.submit = submit,
					   .extent_wait = extent_wait,
					   .cache_id = cache_id,
					   .destroy_wait = destroy_wait};

static struct bdev *register_wait(struct bdev *bdev, const struct bdev_ops *ops, const char *name,
				  uint64_t size)
{
	*bdev = (struct bdev){.ops = ops,
			      .product_name = "Simulated disk",
			      .name = string_copy(name),
			      .size = size,
			      .block_size = SECTOR_SIZE,
			      .exclusive = true,
			      .native_fua = device.options.native_fua,
			      .native_ops = BIT(BDEV_OP_COUNT) - 1};
	if (!device.options.has_write_zeroes)
		bdev->native_ops &= ~BIT(BDEV_WRITE_ZEROES);
	CHECK_EQ(bdev_register_wait(bdev, NULL), 0);
	return bdev;
}

struct bdev *device_create_wait(const struct device_options *options)
{
	memset(&device, 0, sizeof(device));
	device.options = *options;
	device.medium = zalloc(options->size);
	device.view = zalloc(options->size);
	device.end = &device.oldest;
	device.poller.poll = complete_one;
	poison(device.medium, options->size);
	memcpy(device.view, device.medium, options->size);
	return register_wait(&device.bdev, &device_ops, "disk", options->size);
}

void device_destroy_wait(void)
{
	bdev_unregister_wait(&device.bdev);
	while (device.oldest)
		drop_oldest();
	free(device.medium);
	free(device.view);
}

void device_arm(enum crash crash, unsigned steps)
{
	device.armed = crash;
	device.steps_left = steps;
}

enum crash device_crashed(void)
{
	return device.crashed;
}

void device_revive(void)
{
	CHECK_EQ(device.in_flight_count, 0);
	device.crashed = CRASH_NONE;
}

void device_trouble(unsigned one_in)
{
	device.trouble_one_in = one_in;
	device.full_steps = 0;
	device.had_trouble = false;
}

bool device_had_trouble(void)
{
	return device.had_trouble;
}

void device_hurry(bool hurry)
{
	device.hurry = hurry;
}

/* The image that some volumes are clones of. */

static void read_image(struct bdev_channel *channel, struct bdev_io *io)
{
	char sector[SECTOR_SIZE];

	(void)channel;
	CHECK_EQ(io->op, BDEV_READ);
	for (uint64_t at = 0; at < io->length; at += SECTOR_SIZE) {
		sector_fill(sector, stamp_of(IMAGE_WRITE_NUMBER, (io->offset + at) / SECTOR_SIZE));
		iov_scatter(io->iov, io->iov_count, at, sector, SECTOR_SIZE);
	}
	bdev_complete(io, 0);
}

struct bdev *image_create_wait(uint64_t size)
{
	static const struct bdev_ops ops = {.submit = read_image, .destroy_wait = destroy_wait};
	static struct bdev image;

	return register_wait(&image, &ops, "image", size);
}
