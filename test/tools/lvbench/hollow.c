/* A disk of any size that keeps no data, only the blocks that begin as a store's metadata does. */
#include "bench.h"

#include "lib/lvstore/format.h"

#include <search.h>
#include <string.h>

struct block {
	uint64_t offset;
	char data[META_BLOCK_SIZE];
};

static void *blocks;
static bool is_cut_off;

static int compare(const void *a, const void *b)
{
	uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;

	return (first > second) - (first < second);
}

static struct block *find(uint64_t offset)
{
	struct block **found = tfind(&offset, &blocks, compare);

	return found ? *found : NULL;
}

static bool is_metadata(const struct bdev_io *io)
{
	const struct meta_block *first = io->iov->iov_base;

	return io->offset < JOURNAL_OFFSET || first->magic == JOURNAL_MAGIC ||
	       first->magic == CHECKPOINT_MAGIC;
}

static void transfer_block(const struct bdev_io *io, uint64_t skip)
{
	struct block *block = find(io->offset + skip);

	if (io->op == BDEV_READ) {
		if (block)
			iov_scatter(io->iov, io->iov_count, skip, block->data, META_BLOCK_SIZE);
		else
			iov_zero(io->iov, io->iov_count, skip, META_BLOCK_SIZE);
		return;
	}
	if (!block) {
		block = zalloc(sizeof(*block));
		block->offset = io->offset + skip;
		if (!tsearch(block, &blocks, compare))
			die("out of memory");
	}
	iov_gather(io->iov, io->iov_count, skip, block->data, META_BLOCK_SIZE);
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	(void)channel;
	if (io->op == BDEV_READ || (!load_once(is_cut_off) && is_metadata(io)))
		for (uint64_t skip = 0; skip < io->length; skip += META_BLOCK_SIZE)
			transfer_block(io, skip);
	bdev_complete(io, 0);
}

static void destroy_wait(struct bdev *bdev)
{
	tdestroy(blocks, free);
	blocks = NULL;
	free(bdev);
}

struct bdev *hollow_create_wait(uint64_t size, struct error *err)
{
	static const struct bdev_ops ops = {.submit = submit, .destroy_wait = destroy_wait};
	struct bdev *bdev = zalloc(sizeof(*bdev));

	*bdev = (struct bdev){.ops = &ops,
			      .product_name = "Hollow disk",
			      .name = string_copy("hollow"),
			      .size = size,
			      .block_size = META_BLOCK_SIZE,
			      .exclusive = true,
			      .native_ops = BIT(BDEV_READ) | BIT(BDEV_WRITE)};
	if (bdev_register_wait(bdev, err) < 0)
		die(err->message);
	return bdev;
}

void hollow_cut_off(bool cut_off)
{
	store_once(is_cut_off, cut_off);
}
