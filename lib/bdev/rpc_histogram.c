/* The methods that turn latency histograms on and read them. Their error codes are SPDK's. */
#include "settings.h"

#include <penstock/bdev_rpc.h>
#include <penstock/env.h>
#include <string.h>

#define DEFAULT_GRANULARITY 7
#define DEFAULT_MIN_NSEC 1000
#define DEFAULT_MAX_NSEC 120000000000
#define LONGEST_NSEC 86400000000000
#define ALL_OPS (BIT(BDEV_OP_COUNT) - 1)

static const char *const op_names[BDEV_OP_COUNT] = {
	[BDEV_READ] = "read",
	[BDEV_WRITE] = "write",
	[BDEV_FLUSH] = "flush",
	[BDEV_UNMAP] = "unmap",
	[BDEV_WRITE_ZEROES] = "write_zeroes",
};

static unsigned ops_named(const char *name)
{
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++)
		if (strcmp(name, op_names[op]) == 0)
			return BIT(op);
	return 0;
}

/* NULL where all are counted. */
static const char *opc_of(const struct histogram_options *options)
{
	return options->ops == ALL_OPS ? NULL : op_names[__builtin_ctz(options->ops)];
}

struct enable_args {
	const char *name, *opc;
	json_t *identity;
	bool enable;
	uint32_t granularity;
	uint64_t min_nsec, max_nsec;
};

static int enable_wait(const void *data, json_t **result, struct error *err)
{
	const struct enable_args *args = data;
	struct histogram_options options = {args->opc ? ops_named(args->opc) : ALL_OPS,
					    args->granularity, args->min_nsec, args->max_nsec};
	struct bdev_settings *missing;
	struct bdev *bdev;

	(void)result;
	if (!options.ops)
		return error_set(err, RPC_INTERNAL_ERROR,
				 "opc is %s, and must be read, write, flush, unmap or write_zeroes",
				 args->opc);
	if (args->min_nsec >= args->max_nsec)
		return error_set(err, -EINVAL, "min_nsec must be less than max_nsec");
	if (settings_find(args->name, args->identity, &bdev, &missing, err))
		return err->code;
	if (missing) {
		missing->kept.histogram = args->enable ? options : (struct histogram_options){0};
		settings_kept_changed(missing);
		return 0;
	}
	bdev_hold(bdev);

	int rc = histogram_set_wait(bdev, args->enable ? &options : NULL, err);

	bdev_release(bdev);
	return rc;
}

RPC_METHOD(bdev_enable_histogram, enable_wait, struct enable_args,
	   RPC_RUNTIME | RPC_SETS(settings_kind, "name", .disk_param = "name"),
	   "Starts or stops counting a bdev's latencies. Other options than before start afresh.",
	   RPC_REQUIRED(name, "The bdev"), RPC_REQUIRED(enable, "False drops the counts"),
	   RPC_OPTIONAL(opc, "Only read, write, flush, unmap or write_zeroes"),
	   RPC_OPTIONAL(granularity, "Each doubling of latency has 2^granularity buckets",
			RPC_DEFAULT(DEFAULT_GRANULARITY), RPC_RANGE(0, 12)),
	   RPC_OPTIONAL(min_nsec, "Below this, buckets get no narrower",
			RPC_DEFAULT(DEFAULT_MIN_NSEC), RPC_RANGE(0, LONGEST_NSEC)),
	   RPC_OPTIONAL(max_nsec, "The longest latency to tell apart",
			RPC_DEFAULT(DEFAULT_MAX_NSEC), RPC_RANGE(1, LONGEST_NSEC)),
	   BDEV_IDENTITY_PARAM);

static const struct bdev_histogram *get_histogram(const char *name, struct error *err)
{
	const struct bdev *bdev = bdev_get(name, err);

	if (bdev && !bdev->histogram)
		error_set(err, -ENOMEM, "bdev %s has no histogram; see bdev_enable_histogram",
			  name);
	return bdev ? bdev->histogram : NULL;
}

/* NULL for lack of memory. */
static json_t *json_base64(const uint8_t *bytes, size_t size)
{
	static const char digits[] =
		"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
	size_t length = div_round_up(size, 3) * 4;
	AUTO_FREE char *text = malloc(length);

	if (!text)
		return NULL;
	memset(text, '=', length);
	for (size_t bit = 0; bit < size * 8; bit += 6) {
		size_t at = bit / 8;
		unsigned pair = bytes[at] << 8 | (at + 1 < size ? bytes[at + 1] : 0);

		text[bit / 6] = digits[pair >> (10 - bit % 8) & 63];
	}
	return json_stringn(text, length);
}

static int get_buckets(const void *data, json_t **result, struct error *err)
{
	const struct bdev_name_args *args = data;
	const struct bdev_histogram *histogram = get_histogram(args->name, err);

	if (!histogram)
		return err->code;

	size_t count = histogram->bucket_count;
	AUTO_FREE uint64_t *sums = calloc(count, sizeof(*sums));

	for (size_t i = 0; sums && i < count; i++)
		sums[i] = histogram_sum(histogram, i);

	json_t *text = sums ? json_base64((const uint8_t *)sums, count * sizeof(*sums)) : NULL;

	if (!text)
		return error_set(err, -ENOMEM, "there is no memory to encode the histogram");
	*result = json_pack("{so si si si so}", "histogram", text, "granularity",
			    histogram->options.granularity, "min_range", histogram->min_range,
			    "max_range", histogram->max_range, "tsc_rate",
			    rpc_json_u64(env_ticks_per_second()));
	return 0;
}

RPC_METHOD(bdev_get_histogram, get_buckets, struct bdev_name_args, RPC_RUNTIME,
	   "Returns a bdev's latency histogram, as 64-bit counts in base64.",
	   RPC_REQUIRED(name, "The bdev"));

struct borders_args {
	const char *name;
	json_t *borders;
};

static bool are_ascending_times(const json_t *borders)
{
	json_int_t previous = 0;

	for (size_t i = 0; i < json_array_size(borders); i++) {
		const json_t *border = json_array_get(borders, i);

		if (!json_is_integer(border) || json_integer_value(border) < previous)
			return false;
		previous = json_integer_value(border);
	}
	return json_is_array(borders);
}

static int get_borders(const void *data, json_t **result, struct error *err)
{
	const struct borders_args *args = data;
	const struct bdev_histogram *histogram = get_histogram(args->name, err);

	if (!histogram)
		return err->code;
	if (!are_ascending_times(args->borders))
		return error_set(err, RPC_INVALID_PARAMS,
				 "borders must be an array of microseconds, in ascending order");

	json_t *counts = json_array();
	uint64_t below = 0;
	size_t bucket = 0;

	for (size_t i = 0; i <= json_array_size(args->borders); i++) {
		const json_t *border = json_array_get(args->borders, i);
		size_t end =
			border ? histogram_bucket_of(histogram,
						     env_ticks_from_us(json_integer_value(border)))
			       : histogram->bucket_count;

		while (bucket < end)
			below += histogram_sum(histogram, bucket++);
		json_array_append_new(counts, rpc_json_u64(below));
	}
	*result = json_pack("{so so ss*}", "borders_count", counts, "total_ticks",
			    rpc_json_u64(histogram_total_ticks(histogram)), "opc",
			    opc_of(&histogram->options));
	return 0;
}

RPC_METHOD(bdev_get_histogram_borders, get_borders, struct borders_args, RPC_RUNTIME,
	   "Returns how many of a bdev's requests took less than each border, and then the total.",
	   RPC_REQUIRED(name, "The bdev"),
	   RPC_REQUIRED(borders, "An array of microseconds, in ascending order"));

static void put_unless_default(json_t *params, const char *key, uint64_t value, uint64_t usual)
{
	if (value != usual)
		json_object_set_new(params, key, rpc_json_u64(value));
}

json_t *histogram_saved_params(const struct histogram_options *options)
{
	if (!options->ops)
		return NULL;

	json_t *params = json_pack("{sb ss*}", "enable", true, "opc", opc_of(options));

	put_unless_default(params, "granularity", options->granularity, DEFAULT_GRANULARITY);
	put_unless_default(params, "min_nsec", options->min_nsec, DEFAULT_MIN_NSEC);
	put_unless_default(params, "max_nsec", options->max_nsec, DEFAULT_MAX_NSEC);
	return params;
}
