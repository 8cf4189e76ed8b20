/* 512-byte sectors on the model disk, which ends requests in any order. */
#include "models/disk.h"
#include "support/test.h"

#include <penstock/rpc_runtime.h>
#include <string.h>

#define SECTOR 512
#define WRITERS 12
#define MOST_REQUESTS 16 /* of each, in one round */
#define BLOCKS 4
#define MOST_SECTORS (BLOCKS * BDEV_MAX_BLOCK_SIZE / SECTOR)

static struct disk *base;
static struct bdev_desc *desc;

static void stack_wait(uint32_t block_size)
{
	json_auto_t *params = json_pack("{ss ss}", "name", "top", "base_bdev_name", "base");
	json_auto_t *result = NULL;
	struct error err;

	base = disk_create("base");
	base->bdev.block_size = base->bdev.physical_block_size = block_size;
	base->bdev.limits.alignment = random_one_in(2) ? 4096 : 0;
	base->eager = random_one_in(4);
	disk_add_wait(base);
	if (rpc_phase() != RPC_RUNTIME)
		CHECK_EQ(rpc_subsystems_start_wait(&err), 0);
	CHECK_EQ(rpc_call_wait("bdev_512e_create", params, &result, &err), 0);
	CHECK_EQ(bdev_open_wait(bdev_find("top"),
				&(struct bdev_open_options){.access = BDEV_ACCESS_WRITE}, &desc,
				&err),
		 0);
}

static void unstack_wait(void)
{
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}

struct request {
	struct bdev_io io;
	struct iovec iov;
	struct completion completion;
	int status;
};

static void request_done(struct bdev_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);

	request->status = status;
	completion_signal(&request->completion);
}

static void submit(void *request)
{
	bdev_submit(bdev_channel(desc), &((struct request *)request)->io);
}

static void begin_wait(struct request *request, unsigned reactor, enum bdev_op op, void *data,
		       uint64_t offset, uint64_t length)
{
	*request = (struct request){.iov = {data, length}};
	request->io = (struct bdev_io){.op = op,
				       .offset = offset,
				       .length = length,
				       .iov = &request->iov,
				       .iov_count = op != BDEV_WRITE_ZEROES,
				       .done = request_done};
	reactor_call_wait(reactor_at(reactor % reactor_count()), submit, request);
}

static int end_wait(struct request *request)
{
	completion_wait(&request->completion);
	return request->status;
}

/*
 * Writes overlap freely. Each fills its sectors with its number, and a sector may show any write
 * that had not ended when a later one, which has ended since, began. Times are counts of events.
 */
static struct history {
	uint64_t now;
	uint32_t write_count;
	uint64_t write_ends[1 + WRITERS * MOST_REQUESTS]; /* by number */
	struct sector {
		uint64_t latest_start; /* of a write or a zeroing that has ended */
		uint64_t zeroing_end;
		unsigned zeroings; /* under way */
	} sectors[MOST_SECTORS];
} history;

static void write_wait(enum bdev_op op, uint32_t *words, unsigned first, unsigned count)
{
	uint32_t number = ++history.write_count;
	uint64_t start = ++history.now;
	struct request request;

	history.write_ends[number] = UINT64_MAX;
	for (unsigned i = 0; i < count * SECTOR / sizeof(*words); i++)
		words[i] = number * MOST_SECTORS + first + i * sizeof(*words) / SECTOR;
	for (unsigned i = first; i < first + count; i++)
		history.sectors[i].zeroings += op == BDEV_WRITE_ZEROES;
	begin_wait(&request, random_u64(), op, words, first * SECTOR, count * SECTOR);
	CHECK_EQ(end_wait(&request), 0);
	history.write_ends[number] = ++history.now;
	for (struct sector *sector = &history.sectors[first]; count--; sector++) {
		sector->latest_start = MAX(sector->latest_start, start);
		if (op == BDEV_WRITE_ZEROES) {
			sector->zeroings--;
			sector->zeroing_end = history.now;
		}
	}
}

static void read_wait(uint32_t *words, unsigned first, unsigned count)
{
	uint64_t oldest[MOST_SECTORS];
	struct request request;

	for (unsigned i = first; i < first + count; i++)
		oldest[i] = history.sectors[i].latest_start;
	begin_wait(&request, random_u64(), BDEV_READ, words, first * SECTOR, count * SECTOR);
	CHECK_EQ(end_wait(&request), 0);
	for (unsigned i = first; i < first + count; i++, words += SECTOR / sizeof(*words)) {
		const struct sector *sector = &history.sectors[i];

		/* A read beside a write of the same sector may be torn, so each word stands alone.
		 */
		for (const uint32_t *word = words; word < words + SECTOR / sizeof(*words); word++)
			if (*word)
				CHECK(*word % MOST_SECTORS == i &&
				      history.write_ends[*word / MOST_SECTORS] > oldest[i]);
			else
				CHECK(sector->zeroings || sector->zeroing_end >= oldest[i]);
	}
}

/* Most begin with whole blocks, so that the first partial write finds some under way. */
static void use_wait(void *unused)
{
	unsigned per_block = base->bdev.block_size / SECTOR, all = BLOCKS * per_block;
	AUTO_FREE uint32_t *words = zalloc(all * SECTOR);

	(void)unused;
	for (unsigned n = 0, most = random_between(1, MOST_REQUESTS); n < most; n++) {
		unsigned step = random_one_in(n < 2 ? 8 : 2) ? 1 : per_block;
		unsigned first = random_below(all / step) * step;
		unsigned count =
			random_between(1, random_one_in(2) ? 1 : (all - first) / step) * step;

		if (random_one_in(3))
			read_wait(words, first, count);
		else
			write_wait(random_one_in(8) ? BDEV_WRITE_ZEROES : BDEV_WRITE, words, first,
				   count);
	}
	read_wait(words, 0, all);
}

TEST(overlapping_writes_from_every_reactor_lose_no_sector)
{
	static const uint32_t block_sizes[] = {4096, 4096, 8192, BDEV_MAX_BLOCK_SIZE};
	const char *rounds = getenv("PENSTOCK_512E_ROUNDS");

	for (long round = rounds ? strtol(rounds, NULL, 10) : 24; round > 0; round--) {
		struct crew crew = {0};

		memset(&history, 0, sizeof(history));
		stack_wait(block_sizes[round % ARRAY_SIZE(block_sizes)]);
		for (unsigned i = 0; i < WRITERS; i++)
			crew_add_wait(&crew, use_wait, NULL);
		crew_finish_wait(&crew);
		unstack_wait();
	}
}

static bool has_barrier(void)
{
	for (unsigned i = 0; i < reactor_count(); i++)
		if (load_once(base->bdev.channels[i]->barrier))
			return true;
	return false;
}

TEST(the_first_partial_write_waits_for_writes_that_took_no_lock)
{
	static _Alignas(4096) char block[4096], sector[SECTOR];
	struct request whole, partial;

	memset(block, 'b', sizeof(block));
	memset(sector, 's', sizeof(sector));
	stack_wait(4096);
	base->eager = false;
	store_once(base->stalled, true);
	begin_wait(&whole, 1, BDEV_WRITE, block, 0, sizeof(block));
	CHECK_EQ(whole.io.depth, 2); /* it has been forwarded */
	begin_wait(&partial, 0, BDEV_WRITE, sector, SECTOR, SECTOR);
	WAIT_UNTIL(has_barrier() || load_once(base->received[BDEV_READ]));
	CHECK_EQ(load_once(base->received[BDEV_READ]), 0);
	store_once(base->stalled, false);
	CHECK_EQ(end_wait(&whole) | end_wait(&partial), 0);
	memcpy(block + SECTOR, sector, SECTOR);
	CHECK_BYTES(base->data, block, sizeof(block));
	unstack_wait();
}

TEST(a_block_that_cannot_be_read_is_not_written_and_is_unlocked)
{
	char sector[SECTOR] = {1};

	stack_wait(4096);
	store_once(base->fail_ops, BIT(BDEV_READ));
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, sector, 0, SECTOR), -EIO);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE_ZEROES, 0, NULL, 0, SECTOR), -EIO);
	CHECK_EQ(bdev_io_wait(desc, BDEV_READ, 0, sector, 0, SECTOR), -EIO);
	CHECK_EQ(load_once(base->received[BDEV_WRITE]), 0);
	store_once(base->fail_ops, BIT(BDEV_WRITE));
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, sector, 0, SECTOR), -EIO);
	store_once(base->fail_ops, 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, sector, 0, SECTOR), 0);
	CHECK(base->data[0] == 1 && base->dirty[0]);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, BDEV_IO_FUA, sector, 0, SECTOR), 0);
	CHECK(!base->dirty[0]);
	unstack_wait();
}
