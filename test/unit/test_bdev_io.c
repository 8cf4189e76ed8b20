/* Requests through the bdev layer: limits, emulation, shortages, errors and counters. */
#include "models/disk.h"
#include "support/test.h"

#include <string.h>

#define SEGMENTS_MAX 10

struct request {
	struct bdev_io io;
	struct iovec iov[SEGMENTS_MAX];
	char *memory;
	uint64_t offset;
	bool fua;
	unsigned completions;
	int status;
};

/* Requests that do not overlap, submitted at once on one reactor. */
static struct {
	struct request *requests;
	unsigned count, left;
	struct completion finished;
} batch;

static struct disk *bottom;
static struct bdev_desc *desc; /* of the top of the stack */
static uint64_t shift;	       /* from an offset at the top to the same at the bottom */
static bool unmaps;	       /* an unmap reaches the bottom */
static char model[DISK_CAPACITY];

static void check_durable(uint64_t offset, uint64_t length)
{
	for (uint64_t at = offset; at < offset + length; at += bottom->bdev.block_size)
		CHECK(!load_once(bottom->dirty[(at + shift) / bottom->bdev.block_size]));
}

static void request_done(struct bdev_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);

	CHECK_EQ(request->completions++, 0);
	request->status = status;
	if (!status && request->fua && (io->op != BDEV_UNMAP || unmaps))
		check_durable(request->offset, io->length);
	if (!--batch.left)
		completion_signal(&batch.finished);
}

/* Cuts the buffer at random, into whole blocks or anyhow, with gaps between the segments. */
static void make_buffers(struct request *request, uint32_t block_size)
{
	uint64_t left = request->io.length, step = random_one_in(2) ? block_size : 1;
	unsigned count = random_between(1, SEGMENTS_MAX);
	char *next;

	next = request->memory = aligned_alloc(4096, round_up(left + count * step, 4096));
	for (unsigned i = 0; i < count; i++) {
		uint64_t length = i + 1 == count ? left : round_down(random_between(0, left), step);

		next += step;
		request->iov[i] = (struct iovec){next, length};
		random_fill(next, length);
		next += length;
		left -= length;
	}
	request->io.iov = request->iov;
	request->io.iov_count = count;
}

static void batch_begin(unsigned room)
{
	memset(&batch, 0, sizeof(batch));
	batch.requests = zalloc(room * sizeof(*batch.requests));
}

static void batch_add(enum bdev_op op, unsigned flags, uint64_t offset, uint64_t length)
{
	struct request *request = &batch.requests[batch.count++];

	request->io = (struct bdev_io){
		.op = op, .flags = flags, .offset = offset, .length = length, .done = request_done};
	request->offset = offset;
	request->fua = flags & BDEV_IO_FUA;
	if (op == BDEV_READ || op == BDEV_WRITE)
		make_buffers(request, bdev_of(desc)->block_size);
}

static void submit_batch(void *unused)
{
	(void)unused;
	batch.left = batch.count;
	for (unsigned i = 0; i < batch.count; i++)
		bdev_submit(bdev_channel(desc), &batch.requests[i].io);
}

static void apply_to_model(const struct request *request)
{
	static char read[DISK_CAPACITY];
	const struct bdev_io *io = &request->io;
	char *place = model + request->offset;

	if (io->op == BDEV_READ) {
		iov_gather(io->iov, io->iov_count, 0, read, io->length);
		CHECK_BYTES(read, place, io->length);
	} else if (io->op == BDEV_WRITE) {
		iov_gather(io->iov, io->iov_count, 0, place, io->length);
	} else if (io->op != BDEV_UNMAP || unmaps) {
		memset(place, 0, io->length);
	}
}

static void batch_start_wait(void)
{
	reactor_call_wait(reactor_at(random_below(reactor_count())), submit_batch, NULL);
}

/* Requests of `failing_ops` must fail, and all others succeed. */
static void batch_finish_wait(unsigned failing_ops)
{
	completion_wait(&batch.finished);
	for (unsigned i = 0; i < batch.count; i++) {
		struct request *request = &batch.requests[i];

		CHECK_EQ(request->status, failing_ops & BIT(request->io.op) ? -EIO : 0);
		if (!request->status)
			apply_to_model(request);
		free(request->memory);
	}
	free(batch.requests);
	CHECK_EQ(load_once(bottom->inside), 0);
	CHECK_BYTES(bottom->data + shift, model, bdev_of(desc)->size);
}

static void set_up_wait(struct disk *disk)
{
	bottom = disk_add_wait(disk);
	desc = disk_open_wait(disk, BDEV_ACCESS_CLAIM);
	shift = 0;
	unmaps = bdev_supports(&disk->bdev, BDEV_UNMAP);
	memset(model, 0, sizeof(model));
}

static void tear_down_wait(void)
{
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}

static void stack_another_wait(void)
{
	const struct bdev *lower = bdev_of(desc);
	AUTO_FREE char *name = string_printf("%s+", lower->name);
	struct disk *disk = disk_create(name);

	disk->bdev.block_size = lower->block_size;
	disk->bdev.size = lower->size - lower->block_size;
	disk->lower = desc;
	if (random_one_in(2))
		disk_choose_limits(disk);
	disk->bdev.native_ops |= BIT(BDEV_FLUSH);
	unmaps &= bdev_supports(&disk->bdev, BDEV_UNMAP);
	shift += lower->block_size;
	desc = disk_open_wait(disk_add_wait(disk), BDEV_ACCESS_CLAIM);
}

static void run_random_batch_wait(unsigned failing_ops)
{
	static const enum bdev_op ops[] = {BDEV_READ,  BDEV_READ,  BDEV_WRITE,
					   BDEV_WRITE, BDEV_UNMAP, BDEV_WRITE_ZEROES};
	uint64_t size = bdev_of(desc)->size, block = bdev_of(desc)->block_size;

	batch_begin(size / block + 1);
	for (uint64_t offset = 0, length; offset < size; offset += length) {
		enum bdev_op op = ops[random_below(ARRAY_SIZE(ops))];

		length = round_up(random_between(1, random_one_in(30) ? 700 * KiB : 20 * KiB),
				  block);
		length = MIN(length, size - offset);
		batch_add(op, op != BDEV_READ && random_one_in(4) ? BDEV_IO_FUA : 0, offset,
			  length);
	}
	batch_start_wait();
	batch_finish_wait(failing_ops);
}

static void run_random_disks_wait(int rounds, unsigned highest)
{
	while (rounds--) {
		struct disk *disk = disk_create("disk");

		disk->bdev.block_size = random_one_in(8) ? 64 * KiB : 512U << random_below(4);
		disk_choose_limits(disk);
		set_up_wait(disk);
		for (uint64_t n = highest ? random_between(1, highest) : 0; n; n--)
			stack_another_wait();
		for (int i = 0; i < 3; i++)
			run_random_batch_wait(0);
		CHECK_EQ(bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
		check_durable(0, bdev_of(desc)->size);
		tear_down_wait();
	}
}

TEST(a_device_with_any_limits_keeps_the_data)
{
	run_random_disks_wait(60, 0);
}

TEST(so_does_a_stack_of_them)
{
	run_random_disks_wait(25, BDEV_MAX_HEIGHT - 1);
}

TEST(a_failed_piece_fails_its_request_and_no_other)
{
	for (int round = 0; round < 20; round++) {
		struct disk *disk = disk_create("disk");
		unsigned failing =
			round % 2 ? BIT(BDEV_READ) : BIT(BDEV_WRITE) | BIT(BDEV_WRITE_ZEROES);

		disk_choose_limits(disk);
		set_up_wait(disk);
		store_once(disk->fail_ops, failing);
		run_random_batch_wait(failing);
		store_once(disk->fail_ops, 0);
		run_random_batch_wait(0);
		tear_down_wait();
	}
}

TEST(requests_wait_when_every_piece_is_taken)
{
	struct disk *disk = disk_create("disk");

	disk->bdev.limits.max_transfer = 1024;
	disk->stripe[0] = 1536;
	disk->stripe[1] = 512;
	disk->stalled = true;
	set_up_wait(disk);
	batch_begin(1024);
	for (uint64_t i = 0; i < 1024; i++)
		batch_add(BDEV_WRITE, BDEV_IO_FUA, i * 2048, 2048);
	batch_start_wait();
	WAIT_UNTIL(load_once(disk->inside) > 0);
	store_once(disk->stalled, false);
	batch_finish_wait(0);
	CHECK_EQ(disk->received[BDEV_WRITE], 4096);
	tear_down_wait();
}

TEST(fua_costs_a_flush_only_where_the_device_needs_one)
{
	static _Alignas(4096) char block[512];

	for (int native = 0; native < 2; native++) {
		struct disk *disk = disk_create("disk");

		disk->bdev.native_fua = native;
		set_up_wait(disk);
		CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, block, 0, 512), 0);
		CHECK(disk->dirty[0] && !disk->received[BDEV_FLUSH]);
		CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, BDEV_IO_FUA, block, 0, 512), 0);
		CHECK_EQ(disk->received[BDEV_FLUSH], !native);
		store_once(disk->fail_ops, BIT(BDEV_FLUSH));
		CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, BDEV_IO_FUA, block, 0, 512),
			 native ? 0 : -EIO);
		tear_down_wait();
	}
}

TEST(a_bad_request_never_reaches_the_device)
{
	const uint64_t size = DISK_CAPACITY / 2;
	const struct {
		uint64_t offset, length;
		int status;
	} cases[] = {
		{1, 512, -EINVAL},
		{0, 511, -EINVAL},
		{size, 512, -ERANGE},
		{size - 512, 1024, -ERANGE},
		{-UINT64_C(512), 1024, -ERANGE},
		{512, -UINT64_C(512), -ERANGE},
		{size, 0, 0},
	};
	static char buffer[1024];

	set_up_wait(disk_create("disk"));
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		for (size_t i = 0; op != BDEV_FLUSH && i < ARRAY_SIZE(cases); i++)
			CHECK_EQ(
				bdev_io_wait(desc, op, 0, buffer, cases[i].offset, cases[i].length),
				cases[i].status);
		CHECK_EQ(bottom->received[op], 0);
	}
	bdev_set_read_only_wait(&bottom->bdev, true);
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++)
		CHECK_EQ(bdev_io_wait(desc, op, 0, buffer, 0, op == BDEV_FLUSH ? 0 : 512),
			 op == BDEV_READ || op == BDEV_FLUSH ? 0 : -EROFS);
	tear_down_wait();
}

TEST(counters_count_requests_and_not_pieces)
{
	struct disk *disk = disk_create("disk");
	struct bdev_stats stats;

	disk->bdev.limits.max_transfer = 512;
	disk->bdev.native_ops &= ~BIT(BDEV_WRITE_ZEROES);
	set_up_wait(disk);
	for (int i = 0; i < 10; i++) {
		batch_begin(2);
		batch_add(BDEV_WRITE, BDEV_IO_FUA, 0, 4096);
		batch_add(BDEV_WRITE_ZEROES, 0, 4096, 8192);
		batch_start_wait();
		batch_finish_wait(0);
	}
	CHECK_EQ(bdev_io_wait(desc, BDEV_UNMAP, 0, NULL, 1, 512), -EINVAL);
	/* They outlive the channels. */
	bdev_close_wait(desc);
	desc = disk_open_wait(disk, BDEV_ACCESS_READ);

	bdev_stats_wait(&disk->bdev, &stats, BDEV_STATS_RESET_ERRORS);
	CHECK(stats.op[BDEV_WRITE].count == 10 && stats.op[BDEV_WRITE].bytes == 40960);
	CHECK_EQ(stats.op[BDEV_WRITE_ZEROES].bytes, 81920);
	CHECK_EQ(stats.op[BDEV_FLUSH].count + stats.op[BDEV_UNMAP].count, 0);
	CHECK_EQ(stats.errors, 1);
	bdev_stats_wait(&disk->bdev, &stats, BDEV_STATS_RESET_EXTREMES);
	CHECK(!stats.errors && stats.op[BDEV_WRITE].min_ticks > 0);
	CHECK(stats.op[BDEV_WRITE].min_ticks * 10 <= stats.op[BDEV_WRITE].ticks);
	CHECK(stats.op[BDEV_WRITE].max_ticks * 10 >= stats.op[BDEV_WRITE].ticks);
	bdev_stats_wait(&disk->bdev, &stats, BDEV_STATS_RESET_ALL);
	CHECK(stats.op[BDEV_WRITE].count == 10 && !stats.op[BDEV_WRITE].max_ticks);
	bdev_stats_wait(&disk->bdev, &stats, BDEV_STATS_KEEP);
	CHECK_BYTES(&stats, &(struct bdev_stats){0}, sizeof(stats));
	tear_down_wait();
}
