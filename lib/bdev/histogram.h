/*
 * Latency histograms, in the layout of SPDK's replies: ranges of 2^granularity buckets each. The
 * buckets of the first two ranges are 2^min_range ticks wide, and twice as wide in each later one.
 */
#pragma once

#include <penstock/bdev_module.h>

struct histogram_options {
	unsigned ops; /* BIT(op) for each that is counted */
	uint32_t granularity;
	uint64_t min_nsec, max_nsec;
};

/* Constant, but for the counts. It outlives the channels, and each writes only its own part. */
struct bdev_histogram {
	struct histogram_options options;
	unsigned min_range, max_range;
	size_t bucket_count;
	size_t stride; /* between the parts of `counts` */
	/* A part for each reactor and one for earlier daemons: buckets, then the sum of the ticks.
	 */
	uint64_t *counts;
};

/* The caller holds the bdev. NULL options turn it off; the same options again keep the counts. */
int histogram_set_wait(struct bdev *bdev, const struct histogram_options *options,
		       struct error *err);
void histogram_start_wait(struct bdev *bdev);			   /* for new channels */
void histogram_hand_over_wait(struct bdev *old, struct bdev *new); /* with its counts */
void histogram_destroy(struct bdev_histogram *histogram);

/* On a reactor, as the request completes. */
void histogram_count(struct bdev_histogram *histogram, const struct bdev_io *io);

uint64_t histogram_sum(const struct bdev_histogram *histogram, size_t bucket);
uint64_t histogram_total_ticks(const struct bdev_histogram *histogram);
size_t histogram_bucket_of(const struct bdev_histogram *histogram, uint64_t ticks);
