/* A histogram of latencies, in ticks. A bucket is at most 1/64 of its value wide. */
#pragma once

#include <penstock/util.h>

#define LATENCY_PRECISION_BITS 6
#define LATENCY_BUCKETS ((65 - LATENCY_PRECISION_BITS) << LATENCY_PRECISION_BITS)

/* All zeros to begin with. */
struct latency {
	uint64_t count, sum, min, max;
	uint64_t buckets[LATENCY_BUCKETS];
};

/* Counts `count` requests that each took `ticks`. */
void latency_add(struct latency *latency, uint64_t ticks, uint64_t count);
void latency_merge(struct latency *into, const struct latency *from);

/* The time within which that share of the requests had finished; 0 where there were none. */
uint64_t latency_percentile(const struct latency *latency, double percent);
