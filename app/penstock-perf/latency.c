/* Adding to a histogram of latencies, and reading it. */
#include "latency.h"

#include <math.h>

static unsigned bucket_of(uint64_t ticks)
{
	unsigned shift =
		63 - __builtin_clzll(ticks | BIT(LATENCY_PRECISION_BITS)) - LATENCY_PRECISION_BITS;

	return (shift << LATENCY_PRECISION_BITS) + (ticks >> shift);
}

static uint64_t middle_of(unsigned bucket)
{
	unsigned shift = MAX(bucket >> LATENCY_PRECISION_BITS, 1U) - 1;

	return ((uint64_t)(bucket - (shift << LATENCY_PRECISION_BITS)) << shift) + BIT(shift) / 2;
}

static void widen(struct latency *latency, uint64_t min, uint64_t max)
{
	latency->min = latency->count ? MIN(latency->min, min) : min;
	latency->max = MAX(latency->max, max);
}

void latency_add(struct latency *latency, uint64_t ticks, uint64_t count)
{
	if (!count)
		return;
	widen(latency, ticks, ticks);
	latency->count += count;
	latency->sum += ticks * count;
	latency->buckets[bucket_of(ticks)] += count;
}

void latency_merge(struct latency *into, const struct latency *from)
{
	if (!from->count)
		return;
	widen(into, from->min, from->max);
	into->count += from->count;
	into->sum += from->sum;
	for (unsigned i = 0; i < LATENCY_BUCKETS; i++)
		into->buckets[i] += from->buckets[i];
}

uint64_t latency_percentile(const struct latency *latency, double percent)
{
	uint64_t rank = (uint64_t)ceil((double)latency->count * percent / 100), seen = 0;

	for (unsigned i = 0; i < LATENCY_BUCKETS; i++) {
		seen += latency->buckets[i];
		if (seen >= rank)
			return MIN(MAX(middle_of(i), latency->min), latency->max);
	}
	return latency->max;
}
