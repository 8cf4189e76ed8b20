/* The model device; see disk.h. Callers keep the requests of different reactors apart. */
#include "disk.h"

#include "support/test.h"

#include <penstock/env.h>
#include <string.h>

#define QUEUE_MAX 4096
#define STALLED_POLL_US 200

struct disk_channel {
	struct bdev_channel channel;
	struct timer timer;
	struct bdev_io *queue[QUEUE_MAX];
	unsigned count;
};

unsigned disks_destroyed;

static struct disk *disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct disk, bdev);
}

static bool crosses(const struct bdev_io *io, uint64_t boundary)
{
	return boundary && io->offset / boundary != (io->offset + io->length - 1) / boundary;
}

static uint64_t total_length(const struct bdev_io *io)
{
	uint64_t length = 0;

	for (unsigned i = 0; i < io->iov_count; i++)
		length += io->iov[i].iov_len;
	return length;
}

static void check_request(const struct bdev *bdev, const struct bdev_io *io)
{
	const struct bdev_limits *limits = &bdev->limits;
	uint64_t longest[BDEV_OP_COUNT] = {[BDEV_READ] = limits->max_transfer,
					   [BDEV_WRITE] = limits->max_transfer,
					   [BDEV_UNMAP] = limits->max_unmap,
					   [BDEV_WRITE_ZEROES] = limits->max_write_zeroes};

	CHECK(bdev_supports(bdev, io->op));
	CHECK_EQ(io->length == 0, io->op == BDEV_FLUSH);
	CHECK_EQ((io->offset | io->length) % bdev->block_size, 0);
	CHECK(range_fits(io->offset, io->length, load_once(bdev->size)));
	CHECK(!longest[io->op] || io->length <= longest[io->op]);
	if (io->op != BDEV_READ && io->op != BDEV_WRITE)
		return;
	CHECK(!crosses(io, limits->boundary));
	CHECK_EQ(total_length(io), io->length);
	CHECK(!limits->max_segments || io->iov_count <= limits->max_segments);
	for (unsigned i = 0; limits->alignment && i < io->iov_count; i++)
		CHECK_EQ(((uintptr_t)io->iov[i].iov_base | io->iov[i].iov_len) % limits->alignment,
			 0);
}

static void set_dirty(struct disk *disk, uint64_t offset, uint64_t length, bool dirty)
{
	uint32_t block = disk->bdev.block_size;

	for (uint64_t i = offset / block; i < (offset + length) / block; i++)
		store_once(disk->dirty[i], dirty);
}

static void carry_out(struct disk *disk, struct bdev_io *io)
{
	bool durable = !bdev_supports(&disk->bdev, BDEV_FLUSH) ||
		       (io->op == BDEV_WRITE && io->flags & BDEV_IO_FUA && disk->bdev.native_fua);
	int status = load_once(disk->fail_ops) & BIT(io->op) ? -EIO : 0;

	if (status) {
		/* Nothing changes. */
	} else if (io->op == BDEV_FLUSH) {
		set_dirty(disk, 0, DISK_CAPACITY, false);
	} else if (io->op == BDEV_READ) {
		iov_scatter(io->iov, io->iov_count, 0, disk->data + io->offset, io->length);
	} else {
		if (io->op == BDEV_WRITE)
			iov_gather(io->iov, io->iov_count, 0, disk->data + io->offset, io->length);
		else
			memset(disk->data + io->offset, 0, io->length);
		set_dirty(disk, io->offset, io->length, !durable);
	}
	__atomic_fetch_sub(&disk->inside, 1, __ATOMIC_RELAXED);
	bdev_complete(io, status);
}

static void end_some(struct timer *timer)
{
	struct disk_channel *channel = container_of(timer, struct disk_channel, timer);
	struct disk *disk = disk_of(channel->channel.bdev);
	bool stalled = load_once(disk->stalled);

	for (uint64_t n = stalled ? 0 : random_between(1, channel->count); n; n--) {
		struct bdev_io **chosen = &channel->queue[random_below(channel->count)];
		struct bdev_io *io = *chosen;

		*chosen = channel->queue[--channel->count];
		carry_out(disk, io);
	}
	if (channel->count)
		timer_start(timer,
			    reactor_now() + env_ticks_from_us(stalled ? STALLED_POLL_US : 0));
	else
		timer_stop(timer);
}

static void submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct disk_channel *channel = container_of(base, struct disk_channel, channel);
	struct disk *disk = disk_of(base->bdev);

	check_request(&disk->bdev, io);
	for (size_t i = 0; io->length && i < ARRAY_SIZE(disk->stripe); i++) {
		if (crosses(io, disk->stripe[i])) {
			bdev_divide(base, io, disk->stripe[i]);
			return;
		}
	}
	__atomic_fetch_add(&disk->received[io->op], 1, __ATOMIC_RELAXED);
	if (disk->lower) {
		io->offset += io->length ? disk->bdev.block_size : 0;
		bdev_forward(bdev_channel(disk->lower), io);
		return;
	}
	__atomic_fetch_add(&disk->inside, 1, __ATOMIC_RELAXED);
	if (disk->eager && random_one_in(2)) {
		carry_out(disk, io);
		return;
	}
	CHECK(channel->count < QUEUE_MAX);
	channel->queue[channel->count++] = io;
	channel->timer.expired = end_some;
	timer_start(&channel->timer, 0);
}

static struct bdev_desc *base_at(const struct bdev *bdev, unsigned index)
{
	return index ? NULL : disk_of(bdev)->lower;
}

static int open_wait(struct bdev *bdev, struct error *err)
{
	struct disk *disk = disk_of(bdev);

	fiber_yield_wait();
	if (disk->open_status)
		return error_set(err, disk->open_status, "the model will not open");
	CHECK_EQ(disk->opens++, 0);
	return 0;
}

static void close_wait(struct bdev *bdev)
{
	fiber_yield_wait();
	CHECK_EQ(disk_of(bdev)->opens--, 1);
}

static void channel_stop(struct bdev_channel *channel)
{
	CHECK_EQ(container_of(channel, struct disk_channel, channel)->count, 0);
}

static int activate_wait(struct bdev *bdev, struct error *err)
{
	(void)err;
	CHECK_EQ(disk_of(bdev)->activations++, 0);
	return 0;
}

static void deactivate_wait(struct bdev *bdev)
{
	CHECK_EQ(disk_of(bdev)->activations--, 1);
}

static bool cache_id(const struct bdev *bdev, uuid_t id)
{
	uuid_copy(id, bdev->uuid);
	return true;
}

static void destroy_wait(struct bdev *bdev)
{
	struct disk *disk = disk_of(bdev);

	CHECK_EQ(disk->opens + disk->activations + disk->inside, 0);
	if (disk->lower)
		bdev_close_wait(disk->lower);
	bdev->name = NULL;
	disk_free(disk);
	disks_destroyed++;
}

static const struct bdev_ops disk_ops = {
	.channel_size = sizeof(struct disk_channel),
	.submit = submit,
	.base = base_at,
	.open_wait = open_wait,
	.channel_stop = channel_stop,
	.close_wait = close_wait,
	.activate_wait = activate_wait,
	.deactivate_wait = deactivate_wait,
	.cache_id = cache_id,
	.destroy_wait = destroy_wait,
};

struct disk *disk_create(const char *name)
{
	struct disk *disk = zalloc(sizeof(*disk));

	disk->bdev = (struct bdev){.ops = &disk_ops,
				   .product_name = "Model",
				   .name = string_copy(name),
				   .size = DISK_CAPACITY / 2,
				   .block_size = 512,
				   .native_ops = DISK_ALL_OPS,
				   .numa_node = ENV_ANY_NODE};
	disk->data = zalloc(DISK_CAPACITY);
	disk->dirty = zalloc(DISK_CAPACITY / 512);
	return disk;
}

static uint64_t maybe_blocks(const struct disk *disk)
{
	if (random_one_in(2))
		return 0;
	return disk->bdev.block_size * random_between(1, random_one_in(2) ? 4 : 200);
}

void disk_choose_limits(struct disk *disk)
{
	struct bdev *bdev = &disk->bdev;

	for (enum bdev_op op = BDEV_FLUSH; op < BDEV_OP_COUNT; op++)
		if (random_one_in(3))
			bdev->native_ops &= ~BIT(op);
	bdev->native_fua = random_one_in(2);
	bdev->limits.max_transfer = maybe_blocks(disk);
	bdev->limits.max_unmap = maybe_blocks(disk);
	bdev->limits.max_write_zeroes = maybe_blocks(disk);
	bdev->limits.boundary = maybe_blocks(disk);
	disk->eager = random_one_in(2);
	if (random_one_in(3)) {
		disk->stripe[0] = maybe_blocks(disk);
		disk->stripe[1] = maybe_blocks(disk);
		return;
	}
	bdev->limits.stable_buffers = random_one_in(4);
	if (random_one_in(2))
		bdev->limits.alignment = MIN(bdev->block_size, 4096) >> random_below(8);
	if (random_one_in(2))
		bdev->limits.max_segments = random_between(1, 6);
}

struct disk *disk_add_wait(struct disk *disk)
{
	struct error err;

	if (bdev_register_wait(&disk->bdev, &err))
		FAIL("%s", err.message);
	return disk;
}

void disk_free(struct disk *disk)
{
	free(disk->bdev.name);
	free(disk->data);
	free(disk->dirty);
	free(disk);
}

struct bdev_desc *disk_open_wait(struct disk *disk, enum bdev_access access)
{
	struct bdev_open_options options = {.access = access, .user = "the test"};
	struct bdev_desc *desc;
	struct error err;

	if (bdev_open_wait(&disk->bdev, &options, &desc, &err))
		FAIL("%s", err.message);
	return desc;
}
