/*
 * A disk of any size that keeps no data, only the blocks that begin as a store's metadata does. It
 * is for one reactor.
 */
#include "bench.h"

#include "lib/lvstore/format.h"

#include <penstock/env.h>
#include <search.h>
#include <string.h>

struct block {
	uint64_t offset;
	char data[META_BLOCK_SIZE];
};

struct hollow {
	struct bdev bdev;
	void *blocks;
	bool is_cut_off, clears_slowly;
	struct bdev_io_list slow; /* scratch[0] has each one's deadline */
	struct timer timer;
};

static struct hollow *hollow_of(const struct bdev *bdev)
{
	return container_of(bdev, struct hollow, bdev);
}

static int compare(const void *a, const void *b)
{
	uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;

	return (first > second) - (first < second);
}

static bool is_metadata(const struct bdev_io *io)
{
	const struct meta_block *first = io->iov->iov_base;

	return io->offset < JOURNAL_OFFSET || first->magic == JOURNAL_MAGIC ||
	       first->magic == CHECKPOINT_MAGIC;
}

/* What it has not kept does not read as zeros, which a copy could skip. */
static void transfer_block(struct hollow *hollow, const struct bdev_io *io, uint64_t skip)
{
	static const char filler[META_BLOCK_SIZE] = {1};
	struct block **found = tfind(&(uint64_t){io->offset + skip}, &hollow->blocks, compare);
	struct block *block = found ? *found : NULL;

	if (io->op == BDEV_READ) {
		iov_scatter(io->iov, io->iov_count, skip, block ? block->data : filler,
			    META_BLOCK_SIZE);
		return;
	}
	if (!block) {
		block = zalloc(sizeof(*block));
		block->offset = io->offset + skip;
		if (!tsearch(block, &hollow->blocks, compare))
			die("out of memory");
	}
	iov_gather(io->iov, io->iov_count, skip, block->data, META_BLOCK_SIZE);
}

static void end_slow_request(struct timer *timer)
{
	struct hollow *hollow = container_of(timer, struct hollow, timer);
	struct bdev_io *io = bdev_io_list_take(&hollow->slow);

	if (hollow->slow.first)
		timer_start(timer, hollow->slow.first->scratch[0]);
	bdev_complete(io, 0);
}

static bool is_slow(const struct hollow *hollow, const struct bdev_io *io)
{
	if (io->op == BDEV_WRITE)
		return !is_metadata(io) && *(const char *)io->iov->iov_base == SLOW_BYTE;
	return (io->op == BDEV_UNMAP || io->op == BDEV_WRITE_ZEROES) &&
	       load_once(hollow->clears_slowly);
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct hollow *hollow = hollow_of(channel->bdev);

	if (is_slow(hollow, io)) {
		io->scratch[0] = reactor_now() + env_ticks_from_us(SLOW_US);
		bdev_io_list_append(&hollow->slow, io);
		timer_start(&hollow->timer, hollow->slow.first->scratch[0]);
		return;
	}
	if (io->op == BDEV_READ ||
	    (io->op == BDEV_WRITE && !load_once(hollow->is_cut_off) && is_metadata(io)))
		for (uint64_t skip = 0; skip < io->length; skip += META_BLOCK_SIZE)
			transfer_block(hollow, io, skip);
	bdev_complete(io, 0);
}

static void destroy_wait(struct bdev *bdev)
{
	tdestroy(hollow_of(bdev)->blocks, free);
	free(hollow_of(bdev));
}

struct bdev *hollow_create_wait(const char *name, uint64_t size)
{
	static const struct bdev_ops ops = {.submit = submit, .destroy_wait = destroy_wait};
	struct hollow *hollow = zalloc(sizeof(*hollow));
	struct error err;

	hollow->bdev = (struct bdev){.ops = &ops,
				     .product_name = "Hollow disk",
				     .name = string_copy(name),
				     .size = size,
				     .block_size = META_BLOCK_SIZE,
				     .exclusive = true,
				     .native_ops = BIT(BDEV_OP_COUNT) - 1};
	hollow->timer.expired = end_slow_request;
	if (bdev_register_wait(&hollow->bdev, &err) < 0)
		die(err.message);
	return &hollow->bdev;
}

void hollow_cut_off(struct bdev *bdev)
{
	store_once(hollow_of(bdev)->is_cut_off, true);
}

void hollow_slow_clearing(struct bdev *bdev, bool slow)
{
	store_once(hollow_of(bdev)->clears_slowly, slow);
}
