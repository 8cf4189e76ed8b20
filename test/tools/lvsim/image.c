/*
 * The images that some volumes are clones of. Each ends within the last cluster, or with it, and
 * has zeros here and there, and a hole in all the clusters that the guests leave alone.
 */
#include "sim.h"

static struct bdev images[IMAGE_COUNT];

static uint64_t hole_start(void)
{
	return (uint64_t)cluster_sectors * SECTOR_SIZE;
}

/* It reaches into the first of the clusters that follow. */
static uint64_t hole_end(void)
{
	return (sector_number(cluster_sectors) + cluster_sectors / 2) * SECTOR_SIZE;
}

uint64_t image_stamp(unsigned image, uint64_t sector)
{
	uint64_t offset = sector * SECTOR_SIZE;
	bool is_zero = offset >= images[image].size ||
		       (offset >= hole_start() && offset < hole_end()) ||
		       (image && sector / cluster_sectors == VOLUME_CLUSTERS - 2);

	return is_zero ? 0 : stamp_of(1 + image, sector);
}

static void read_image(struct bdev_channel *channel, struct bdev_io *io)
{
	char sector[SECTOR_SIZE];

	CHECK_EQ(io->op, BDEV_READ);
	for (uint64_t at = 0; at < io->length; at += SECTOR_SIZE) {
		sector_fill(sector,
			    image_stamp(channel->bdev - images, (io->offset + at) / SECTOR_SIZE));
		iov_scatter(io->iov, io->iov_count, at, sector, SECTOR_SIZE);
	}
	bdev_complete(io, 0);
}

static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	(void)bdev;
	if (offset < hole_end())
		*length =
			MIN(*length, (offset < hole_start() ? hole_start() : hole_end()) - offset);
	return offset < hole_start() || offset >= hole_end();
}

static void destroy_wait(struct bdev *bdev)
{
	(void)bdev;
}

struct bdev *image_at(unsigned image)
{
	return &images[image];
}

void images_create_wait(void)
{
	static const struct bdev_ops ops = {
		.submit = read_image, .extent_wait = extent_wait, .destroy_wait = destroy_wait};

	for (unsigned i = 0; i < IMAGE_COUNT; i++) {
		uint64_t sectors = VOLUME_CLUSTERS * cluster_sectors -
				   (random_one_in(3) ? 0 : random_below(cluster_sectors));

		images[i] = (struct bdev){.ops = &ops,
					  .product_name = "Simulated image",
					  .name = string_printf("image%u", i),
					  .size = sectors * SECTOR_SIZE,
					  .block_size = SECTOR_SIZE,
					  .exclusive = true,
					  .native_ops = BIT(BDEV_OP_COUNT) - 1};
		CHECK_EQ(bdev_register_wait(&images[i], NULL), 0);
	}
}

void images_destroy_wait(void)
{
	for (unsigned i = 0; i < IMAGE_COUNT; i++)
		bdev_unregister_wait(&images[i]);
}
