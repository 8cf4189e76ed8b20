/* Counting latencies, and turning that on and off. */
#include "histogram.h"

#include "settings.h"

#include <penstock/env.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>

static unsigned range_of(uint64_t ticks, unsigned granularity)
{
	unsigned bits = ticks ? 64 - __builtin_clzll(ticks) : 0;

	return bits > granularity ? bits - granularity : 0;
}

size_t histogram_bucket_of(const struct bdev_histogram *histogram, uint64_t ticks)
{
	unsigned granularity = histogram->options.granularity;
	uint64_t steps = ticks >> histogram->min_range;
	size_t range = range_of(steps, granularity);
	size_t within = steps >> (range ? range - 1 : 0) & (BIT(granularity) - 1);

	return MIN(range << granularity | within, histogram->bucket_count - 1);
}

/* The reactor's own clock stands still during a round, in which a fast request may come and go. */
void histogram_count(struct bdev_histogram *histogram, const struct bdev_io *io)
{
	if (!(histogram->options.ops & BIT(io->op)))
		return;

	uint64_t now = env_ticks(), ticks = now - MIN(io->submitted_ticks, now);
	uint64_t *counts = &histogram->counts[reactor_index() * histogram->stride];
	uint64_t *count = &counts[histogram_bucket_of(histogram, ticks)];
	uint64_t *total_ticks = &counts[histogram->bucket_count];

	store_once(*count, *count + 1);
	store_once(*total_ticks, *total_ticks + ticks);
}

uint64_t histogram_sum(const struct bdev_histogram *histogram, size_t bucket)
{
	uint64_t sum = 0;

	for (unsigned i = 0; i <= reactor_count(); i++)
		sum += load_once(histogram->counts[i * histogram->stride + bucket]);
	return sum;
}

uint64_t histogram_total_ticks(const struct bdev_histogram *histogram)
{
	return histogram_sum(histogram, histogram->bucket_count);
}

static unsigned range_of_nsec(uint64_t nsec, unsigned granularity)
{
	return range_of((uint64_t)((double)nsec * (double)env_ticks_per_second() / 1e9),
			granularity);
}

static size_t counts_size(const struct bdev_histogram *histogram)
{
	return (reactor_count() + 1) * histogram->stride * sizeof(uint64_t);
}

static struct bdev_histogram *create(const struct histogram_options *options)
{
	struct bdev_histogram *histogram = zalloc(sizeof(*histogram));

	histogram->options = *options;
	histogram->min_range = range_of_nsec(options->min_nsec, options->granularity);
	histogram->max_range = range_of_nsec(options->max_nsec, options->granularity);
	histogram->bucket_count = (size_t)(histogram->max_range - histogram->min_range + 1)
				  << options->granularity;
	histogram->stride = round_up(histogram->bucket_count + 1, CACHE_LINE / sizeof(uint64_t));
	histogram->counts = lazy_map(counts_size(histogram));
	if (histogram->counts)
		return histogram;
	free(histogram);
	return NULL;
}

void histogram_destroy(struct bdev_histogram *histogram)
{
	if (histogram)
		lazy_unmap(histogram->counts, counts_size(histogram));
	free(histogram);
}

static void update_channel(void *arg)
{
	const struct bdev *bdev = arg;

	bdev->channels[reactor_index()]->histogram = bdev->histogram;
}

void histogram_start_wait(struct bdev *bdev)
{
	mutex_lock_wait(&bdev->channels_lock);
	if (bdev->histogram)
		reactors_call_wait(update_channel, bdev);
	mutex_unlock(&bdev->channels_lock);
}

static bool has_options(const struct bdev_histogram *histogram,
			const struct histogram_options *options)
{
	return histogram && options && histogram->options.ops == options->ops &&
	       histogram->options.granularity == options->granularity &&
	       histogram->options.min_nsec == options->min_nsec &&
	       histogram->options.max_nsec == options->max_nsec;
}

/* Returns the one that it had, which no reactor uses any more. */
static struct bdev_histogram *exchange_wait(struct bdev *bdev, struct bdev_histogram *new)
{
	mutex_lock_wait(&bdev->channels_lock);

	struct bdev_histogram *old = bdev->histogram;

	bdev->histogram = new;
	settings_changed(bdev);
	if (bdev->channels)
		reactors_call_wait(update_channel, bdev);
	mutex_unlock(&bdev->channels_lock);
	return old;
}

int histogram_set_wait(struct bdev *bdev, const struct histogram_options *options,
		       struct error *err)
{
	if (has_options(bdev->histogram, options))
		return 0;

	struct bdev_histogram *new = options ? create(options) : NULL;

	if (options && !new)
		return error_set(err, -ENOMEM, "no address space is left for bdev %s's histogram",
				 bdev->name);
	histogram_destroy(exchange_wait(bdev, new));
	return 0;
}

void histogram_hand_over_wait(struct bdev *old, struct bdev *new)
{
	struct bdev_histogram *histogram = old->histogram ? exchange_wait(old, NULL) : NULL;

	if (histogram)
		histogram_destroy(exchange_wait(new, histogram));
}

/* A take-over. A bucket passes as its least latency, so the two layouts need not be the same. */

static uint64_t least_ticks(const struct bdev_histogram *histogram, size_t bucket)
{
	unsigned granularity = histogram->options.granularity;
	size_t range = bucket >> granularity;
	uint64_t within = bucket & (BIT(granularity) - 1);

	return (range ? (BIT(granularity) | within) << (range - 1) : within)
	       << histogram->min_range;
}

static json_t *counts_json(const struct bdev_histogram *histogram)
{
	json_t *buckets = json_array();

	for (size_t bucket = 0; bucket < histogram->bucket_count; bucket++) {
		uint64_t count = histogram_sum(histogram, bucket);

		if (count)
			json_array_append_new(
				buckets,
				json_pack("[oo]", rpc_json_u64(least_ticks(histogram, bucket)),
					  rpc_json_u64(count)));
	}
	return json_pack("{so so}", "buckets", buckets, "ticks",
			 rpc_json_u64(histogram_total_ticks(histogram)));
}

static void add_counts(struct bdev_histogram *histogram, const json_t *state)
{
	uint64_t *counts = &histogram->counts[reactor_count() * histogram->stride];
	json_int_t ticks, count;
	json_t *bucket;
	size_t i;

	json_array_foreach(json_object_get(state, "buckets"), i, bucket)
		if (!json_unpack(bucket, "[II]", &ticks, &count))
			counts[histogram_bucket_of(histogram, ticks)] += count;
	counts[histogram->bucket_count] += json_integer_value(json_object_get(state, "ticks"));
}

static int save_counts(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	for (const struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		if (bdev->histogram)
			json_object_set_new(state, bdev->name, counts_json(bdev->histogram));
	return 0;
}

static int adopt_counts(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	for (const struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		if (bdev->histogram)
			add_counts(bdev->histogram, json_object_get(state, bdev->name));
	return 0;
}

TAKE_OVER_PART(histograms, .kind = "histograms",
	       .counters = {.save = save_counts, .adopt_wait = adopt_counts})
