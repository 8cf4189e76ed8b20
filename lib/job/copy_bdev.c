/*
 * Copying a whole bdev, past its holes.
 *
 * A question about extents can cost as much as a read. So a hole that lies between data in one
 * chunk is read with that data, and the copier finds its zeros: however finely holes and data
 * alternate, a chunk takes two questions and one read.
 */
#include "internal.h"

#include <string.h>

struct run {
	uint64_t length; /* whole grains, but at the end */
	bool is_hole;
};

/* A bdev that cannot answer is read, which fails too if something is wrong with it. */
static struct run extent_wait(struct bdev_desc *desc, uint64_t offset, uint64_t end)
{
	uint64_t length = end - offset;
	int mapped = bdev_extent_wait(desc, offset, &length);

	return (struct run){mapped < 0 ? MIN(end - offset, CHUNK_BYTES) : length, !mapped};
}

static struct run next_run_wait(struct bdev_desc *desc, uint64_t offset, uint64_t end,
				uint64_t grain)
{
	struct run run = extent_wait(desc, offset, end);

	if (run.length == end - offset)
		return run;
	if (run.is_hole && run.length >= grain)
		return (struct run){round_down(run.length, grain), true};

	uint64_t data_end = MIN(offset + round_up(MAX(run.length, 1), grain), end);
	uint64_t chunk_end = MIN(offset + CHUNK_BYTES, end);

	if (data_end < chunk_end) {
		struct run rest = extent_wait(desc, data_end, chunk_end);

		if (!rest.is_hole || rest.length < chunk_end - data_end)
			data_end = chunk_end;
	}
	return (struct run){data_end - offset, false};
}

/* Where the destination has a hole already, there is nothing to do. */
static int make_hole_wait(struct copier *copier, const struct copier_options *options,
			  uint64_t offset, uint64_t end)
{
	int rc = 0;

	for (struct run run; offset < end && !rc; offset += run.length) {
		run = next_run_wait(options->to, offset, end, options->grain);
		if (run.is_hole)
			job_advance(options->job, run.length);
		else
			rc = copier_zero_wait(copier, offset, run.length);
		fiber_share_wait();
		rc = rc ?: job_check(options->job, NULL);
	}
	return rc;
}

int copy_bdev_wait(const struct copier_options *options, enum copy_holes holes, struct error *err)
{
	uint64_t size = bdev_of(options->from)->size;
	struct copier *copier = NULL;
	int rc = copier_open(options, &copier, err);

	if (rc)
		return rc;
	job_set_total(options->job, size);
	for (uint64_t offset = 0; offset < size && !rc;) {
		struct run run = next_run_wait(options->from, offset, size, options->grain);

		if (!run.is_hole)
			rc = copier_copy_wait(copier, offset, offset, run.length);
		else if (holes == COPY_HOLES_AS_ZEROS)
			rc = make_hole_wait(copier, options, offset, offset + run.length);
		else
			job_advance(options->job, run.length);
		offset += run.length;
		fiber_share_wait();
		rc = rc ?: job_check(options->job, NULL);
	}
	if ((rc = copier_close_wait(copier, err)) < 0)
		return rc;
	rc = bdev_io_wait(options->to, BDEV_FLUSH, 0, NULL, 0, 0);
	return rc ? error_set(err, rc, "cannot flush bdev %s: %s", bdev_of(options->to)->name,
			      strerror(-rc))
		  : 0;
}
