/* The image that some volumes are clones of. */
#include "sim.h"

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

static void destroy_wait(struct bdev *bdev)
{
	(void)bdev;
}

struct bdev *image_create_wait(uint64_t size)
{
	static const struct bdev_ops ops = {.submit = read_image, .destroy_wait = destroy_wait};
	static struct bdev image;

	image = (struct bdev){.ops = &ops,
			      .product_name = "Simulated image",
			      .name = string_copy("image"),
			      .size = size,
			      .block_size = SECTOR_SIZE,
			      .exclusive = true,
			      .native_ops = BIT(BDEV_OP_COUNT) - 1};
	CHECK_EQ(bdev_register_wait(&image, NULL), 0);
	return &image;
}
