/*
 * Copying a whole bdev, past its holes.
 *
 * A question about extents can cost as much as a read. So a hole that lies between data in one
 * chunk is read with that data, and the copier finds its zeros: however finely holes and data
 * alternate, a chunk takes two questions and one read.
 */
#include "internal.h"

#include <inttypes.h>
#include <string.h>

struct run {
	uint64_t length; /* whole grains, but at the end */
	bool is_hole;
};

/* A bdev that cannot answer is read, which fails too if something is wrong with it. */
static struct run extent_wait(const struct copier_options *options, struct bdev_desc *desc,
			      uint64_t offset, uint64_t end)
{
	uint64_t length = end - offset;
	int mapped = bdev_extent_wait(desc, options->start + offset, &length);

	return (struct run){mapped < 0 ? MIN(end - offset, CHUNK_BYTES) : length, !mapped};
}

static struct run next_run_wait(const struct copier_options *options, struct bdev_desc *desc,
				uint64_t offset, uint64_t end)
{
	uint64_t grain = options->grain;
	struct run run = extent_wait(options, desc, offset, end);

	if (run.length == end - offset)
		return run;
	if (run.is_hole && run.length >= grain)
		return (struct run){round_down(run.length, grain), true};

	uint64_t data_end = MIN(offset + round_up(MAX(run.length, 1), grain), end);
	uint64_t chunk_end = MIN(offset + CHUNK_BYTES, end);

	if (data_end < chunk_end) {
		struct run rest = extent_wait(options, desc, data_end, chunk_end);

		if (!rest.is_hole || rest.length < chunk_end - data_end)
			data_end = chunk_end;
	}
	return (struct run){data_end - offset, false};
}

static int go_on_wait(struct copier *copier, int rc)
{
	const struct copier_options *options = copier_options(copier);

	fiber_share_wait();
	copier_pace_wait(copier, 0);
	return rc || !options->job ? rc : job_check(options->job, NULL);
}

int copy_zeros_wait(struct copier *copier, uint64_t offset, uint64_t length)
{
	const struct copier_options *options = copier_options(copier);
	uint64_t end = offset + length;
	int rc = 0;

	for (struct run run; offset < end && !rc; offset += run.length) {
		run = next_run_wait(options, options->to, offset, end);
		if (run.is_hole)
			copier_count(copier, run.length);
		else
			rc = copier_zero_wait(copier, offset, run.length);
		rc = go_on_wait(copier, rc);
	}
	return rc;
}

int copy_range_wait(struct copier *copier, uint64_t offset, uint64_t length, enum copy_holes holes)
{
	const struct copier_options *options = copier_options(copier);
	int rc = 0;

	for (uint64_t end = offset + length; offset < end && !rc;) {
		struct run run = next_run_wait(options, options->from, offset, end);

		if (!run.is_hole)
			rc = copier_copy_wait(copier, offset, offset, run.length);
		else if (holes == COPY_HOLES_AS_ZEROS)
			rc = copy_zeros_wait(copier, offset, run.length);
		else
			copier_count(copier, run.length);
		offset += run.length;
		rc = go_on_wait(copier, rc);
	}
	return rc;
}

static int check_fit(const struct bdev *from, const struct bdev *to, struct error *err)
{
	uint64_t size = bdev_shape(from).size;

	if (to->read_only)
		return error_set(err, -EROFS, "bdev %s is read-only", to->name);
	if (to->size < size || size % to->block_size)
		return error_set(err, -EINVAL,
				 "bdev %s must have room for %" PRIu64
				 " bytes, in whole blocks; it has %" PRIu64 ", in blocks of %u",
				 to->name, size, to->size, to->block_size);
	return 0;
}

int copy_prepare_wait(const struct copier_options *options, struct error *err)
{
	return bdev_activate_wait(options->to, err)
		       ?: check_fit(bdev_of(options->from), bdev_of(options->to), err);
}

int copy_flush_wait(struct bdev_desc *to, struct error *err)
{
	int rc = bdev_io_wait(to, BDEV_FLUSH, 0, NULL, 0, 0);

	return rc ? error_set(err, rc, "cannot flush bdev %s: %s", bdev_of(to)->name, strerror(-rc))
		  : 0;
}

int copy_bdev_wait(const struct copier_options *options, enum copy_holes holes, struct error *err)
{
	uint64_t size = options->size ?: bdev_shape(bdev_of(options->from)).size;
	uint64_t done = options->count ? MIN(*options->count, size) : 0;
	struct copier *copier = NULL;
	int rc = copier_open(options, &copier, err);

	if (rc)
		return rc;
	job_set_total(options->job, size);
	job_advance(options->job, done);
	copy_range_wait(copier, done, size - done, holes); /* the closing has its failure too */
	return copier_close_wait(copier, err) ?: copy_flush_wait(options->to, err);
}
