/*
 * Copying in: giving a volume its own copy of what it reads from its image, or shares.
 *
 * The copier reads the volume and writes the same bytes back, through a second bdev that has no
 * name in the registry, so that the guest's limits, counters and read-only flag do not apply. That
 * bdev's extents are what is left to copy, and the mapper drops its writes to anything else. A
 * guest's write in between therefore wins. Nothing brings the image back; and where what is shared
 * is copied too, what a volume owns stays its own, since it has no snapshot taken while it is busy,
 * and a merge fences what it pins.
 */
#include "operations.h"

#include <penstock/copier.h>

#define STEPS_PER_EXTENT 1024 /* clusters, or empty leaves */

struct copy_in {
	struct disk disk; /* for the second bdev; its image stays the volume's */
	bool shared_too;
	const bool *gives_way;
	uint32_t cache_losses; /* at its start */
};

static struct copy_in *copy_in_of(const struct bdev *bdev)
{
	return container_of(bdev, struct copy_in, disk.bdev);
}

/* A lost cache undoes copies, and guests' writes that the copier may have read. */
static bool is_void(const struct copy_in *copy)
{
	return store_cache_losses(copy->disk.volume->store) != copy->cache_losses;
}

static bool must_give_way(const struct copy_in *copy)
{
	return copy->gives_way && load_once(*copy->gives_way);
}

uint64_t copy_in_granules(const struct copy_in *copy, const struct layout *layout)
{
	if (is_void(copy))
		return 0;
	return copy->disk.volume->store->all_granules & ~layout->zeros &
	       ~(copy->shared_too ? layout->owned : layout->stored);
}

static void channel_start(struct bdev_channel *channel)
{
	disk_ops.channel_start(channel);
	disk_channel_of(channel)->copy_in = copy_in_of(channel->bdev);
}

/* No write goes in place. */
static void submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct disk_channel *channel = disk_channel_of(base);
	uint32_t cluster_size = channel->store->cluster_size;

	if (must_give_way(channel->copy_in))
		bdev_complete(io, -EIO);
	else if (io->op == BDEV_READ || io->op == BDEV_FLUSH)
		disk_submit(base, io);
	else if (io->offset % cluster_size + io->length > cluster_size)
		bdev_divide(base, io, cluster_size);
	else
		mapper_submit(channel, io);
}

/* What is left to copy. */

enum origin { ORIGIN_NONE, ORIGIN_IMAGE, ORIGIN_SHARED };

/* Of the granule at *offset, which is moved past all in its cluster or empty leaf that are alike.
 */
static enum origin pass_run(const struct copy_in *copy, uint64_t *offset)
{
	const struct lvol *volume = copy->disk.volume;
	const struct lvstore *store = volume->store;
	uint32_t cluster = *offset >> store->cluster_shift;
	uint64_t granule = granules_touched(store, *offset, 1);
	struct layout layout;

	map_layout(volume, cluster, &layout);

	uint64_t wanted = copy_in_granules(copy, &layout);
	enum origin origin = !(wanted & granule)       ? ORIGIN_NONE
			     : layout.stored & granule ? ORIGIN_SHARED
						       : ORIGIN_IMAGE;
	uint64_t alike = origin == ORIGIN_NONE	   ? ~wanted
			 : origin == ORIGIN_SHARED ? wanted & layout.stored
						   : wanted & ~layout.stored;
	uint64_t later_unlike = store->all_granules & ~alike & -granule;
	uint64_t end =
		layout.place.leaf == LEAF_EMPTY ? (cluster | (NODE_SLOTS - 1)) + 1 : cluster + 1;

	if (origin == ORIGIN_IMAGE)
		end = MIN(end, volume->state.image_clusters);
	*offset = later_unlike
			  ? ((uint64_t)cluster << store->cluster_shift) +
				    ((uint64_t)lowest_bit(later_unlike) << store->granule_shift)
			  : end << store->cluster_shift;
	return origin;
}

/* A hole in the image needs no copy: without an image, it reads as zeros. */
static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	const struct copy_in *copy = copy_in_of(bdev);
	const struct lvol *volume = copy->disk.volume;
	uint64_t end = offset;
	enum origin origin = pass_run(copy, &end);

	for (unsigned steps = 1; end - offset < *length && steps < STEPS_PER_EXTENT; steps++) {
		uint64_t next = end;

		if (pass_run(copy, &next) != origin)
			break;
		end = next;
	}
	*length = MIN(*length, end - offset);
	if (must_give_way(copy))
		return -EIO;
	if (origin != ORIGIN_IMAGE || !length_in_image(volume, offset, *length))
		return origin == ORIGIN_SHARED;
	*length = length_in_image(volume, offset, *length);
	return bdev_extent_wait(volume->disk->image, offset, length);
}

static const struct bdev_ops copy_in_ops = {
	.channel_size = sizeof(struct disk_channel),
	.submit = submit,
	.start_piece = disk_start_piece,
	.channel_start = channel_start,
	.extent_wait = extent_wait,
};

/* Space. */

static bool has_own_cluster(const struct lvol *volume, uint32_t cluster)
{
	struct layout layout;

	map_layout(volume, cluster, &layout);
	return layout.own_cluster;
}

/* A volume that is to be thick needs a cluster everywhere, and a thin one where it gets data. */
static int64_t count_needed_wait(const struct copy_in *copy, struct bdev_desc *desc,
				 const struct job *job)
{
	const struct lvol *volume = copy->disk.volume;
	const struct lvstore *store = volume->store;
	int64_t needed = 0;

	for (uint64_t offset = 0;
	     offset < volume_size(volume) && !job_check(job, NULL) && !must_give_way(copy);) {
		uint64_t length =
			MIN(volume_size(volume) - offset,
			    (uint64_t)STEPS_PER_EXTENT * NODE_SLOTS << store->cluster_shift);

		if (copy->shared_too || bdev_extent_wait(desc, offset, &length)) {
			uint64_t end = round_up(offset + length, store->cluster_size);

			for (; offset < end;
			     offset += store->cluster_size - offset % store->cluster_size) {
				needed += !has_own_cluster(volume, offset >> store->cluster_shift);
				fiber_share_wait();
			}
		} else {
			offset += length;
		}
		fiber_share_wait();
	}
	return needed;
}

/* So as not to fill the store in vain, which would fail other volumes' writes. */
static int check_space_wait(const struct copy_in *copy, struct bdev_desc *desc,
			    const struct job *job, struct error *err)
{
	const struct lvol *volume = copy->disk.volume;
	const struct lvstore *store = volume->store;
	int64_t needed = count_needed_wait(copy, desc, job);

	if (job_check(job, NULL) || !needed ||
	    (uint64_t)needed <= lvstore_info(store).free_clusters)
		return job_check(job, err);
	return error_set(
		err, -ENOSPC,
		"No space left on device: volume store %s has no room for a full copy of %s; delete something or grow it",
		store->super.name, volume->state.name);
}

int copy_in_wait(struct lvol *volume, bool shared_too, struct job *job, const bool *gives_way,
		 struct error *err)
{
	const struct lvstore *store = volume->store;
	const struct bdev *bdev = &volume->disk->bdev;
	AUTO_FREE char *name = string_printf("%s/%s", store->super.name, volume->state.name);
	struct copy_in copy = {
		.disk = {.volume = volume,
			 .bdev = {.ops = &copy_in_ops,
				  .name = name,
				  .size = bdev->size,
				  .block_size = bdev->block_size,
				  .native_ops = bdev->native_ops,
				  .child_count = 1}},
		.shared_too = shared_too,
		.gives_way = gives_way,
		.cache_losses = store->losses_absorbed,
	};
	struct copier_options options = {
		.job = job,
		.grain = MIN(MAX(COPIER_GRAIN, store->granule_size), store->cluster_size)};

	list_init(&copy.disk.bdev.descs);

	int rc = job_open_wait(job, &copy.disk.bdev, BDEV_ACCESS_WRITE, &options.from, err);

	if (rc < 0)
		return rc;
	options.to = options.from;
	job_set_total(job, bdev->size);
	rc = check_space_wait(&copy, options.from, job, err)
		     ?: copy_bdev_wait(&options, COPY_HOLES_NEVER, err);
	if (rc == 0 && is_void(&copy)) /* the copier has ended with a flush */
		rc = store_report_loss(store, err);
	bdev_close_wait(options.from);
	return rc;
}
