/* The methods that read and reset the counters of bdevs. */
#include "internal.h"

#include <penstock/bdev_rpc.h>
#include <penstock/env.h>
#include <stdio.h>

#define MAX_REPEATED_NAMES 4096 /* each adds some KiB to a reply */

#define RESET_MODES                                                             \
	RPC_CHOICES([BDEV_STATS_KEEP] = "none", [BDEV_STATS_RESET_ALL] = "all", \
		    [BDEV_STATS_RESET_EXTREMES] = "maxmin", [BDEV_STATS_RESET_ERRORS] = "error")

static void put(json_t *object, const char *prefix, const char *word, const char *suffix,
		uint64_t value)
{
	char key[64];

	snprintf(key, sizeof(key), "%s%s%s", prefix, word, suffix);
	json_object_set_new(object, key, rpc_json_u64(value));
}

static void put_op(json_t *object, const char *verb, const char *participle,
		   const struct bdev_op_stats *stats)
{
	if (participle)
		put(object, "bytes_", participle, "", stats->bytes);
	put(object, "num_", verb, "_ops", stats->count);
	put(object, "", verb, "_latency_ticks", stats->ticks);
	put(object, "max_", verb, "_latency_ticks", stats->max_ticks);
	put(object, "min_", verb, "_latency_ticks",
	    stats->min_ticks == UINT64_MAX ? 0 : stats->min_ticks);
}

static void put_stall(json_t *object, const char *word, const struct bdev_stats *stats,
		      enum bdev_stall cause)
{
	put(object, "", word, "_wait_ticks", stats->stall_ticks[cause]);
	put(object, "num_waiting_for_", word, "", stats->stalled[cause]);
}

/* Returns `object`. */
static json_t *put_stats(json_t *object, const struct bdev_stats *stats)
{
	json_t *errors = json_object();

	put_op(object, "read", "read", &stats->op[BDEV_READ]);
	put_op(object, "write", "written", &stats->op[BDEV_WRITE]);
	put_op(object, "unmap", "unmapped", &stats->op[BDEV_UNMAP]);
	put_op(object, "write_zeroes", "zeroed", &stats->op[BDEV_WRITE_ZEROES]);
	put_op(object, "flush", NULL, &stats->op[BDEV_FLUSH]);
	put(object, "num_", "fua", "_ops", stats->fua_count);
	put(object, "num_", "in_flight", "", stats->inside);
	put_stall(object, "limit", stats, BDEV_STALL_LIMIT);
	put_stall(object, "space", stats, BDEV_STALL_SPACE);
	/* There is no copy request, but scripts for SPDK read its counters. */
	put_op(object, "copy", "copied", &(struct bdev_op_stats){0});
	if (stats->errors)
		json_object_set_new(errors, "failed", rpc_json_u64(stats->errors));
	json_object_set_new(object, "io_error", errors);
	return object;
}

/* The bdevs that a call is about, each of them held. */
struct selection {
	struct bdev **bdevs;
	size_t count;
};

static void release_selection(struct selection *selection)
{
	for (size_t i = 0; i < selection->count; i++)
		bdev_release(selection->bdevs[i]);
	free(selection->bdevs);
}

static int select_one(struct selection *selection, struct bdev *bdev, struct error *err)
{
	if (!bdev)
		return err->code;

	struct bdev **grown = reallocarray(selection->bdevs, selection->count + 1, sizeof(*grown));

	if (!grown)
		return error_set(err, -ENOMEM, "there is no memory for the list of bdevs");
	bdev_hold(bdev);
	grown[selection->count++] = bdev;
	selection->bdevs = grown;
	return 0;
}

static size_t count_bdevs(void)
{
	size_t count = 0;

	for (const struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		count++;
	return count;
}

/* With no name at all, selects every bdev. */
static int select_bdevs(struct selection *selection, const char *name, const json_t *names,
			struct error *err)
{
	int rc = 0;

	if (names && (name || !json_is_array(names)))
		return error_set(err, RPC_INVALID_PARAMS,
				 "names must be an array, and cannot go with name");
	if (json_array_size(names) > MAX_REPEATED_NAMES &&
	    json_array_size(names) - MAX_REPEATED_NAMES > count_bdevs())
		return error_set(err, RPC_INVALID_PARAMS,
				 "names has far more entries than there are bdevs; give each once");
	if (name)
		return select_one(selection, bdev_get(name, err), err);
	for (size_t i = 0; i < json_array_size(names) && rc == 0; i++) {
		if (!(name = json_string_value(json_array_get(names, i))))
			return error_set(err, RPC_INVALID_PARAMS, "names[%zu] must be a string", i);
		rc = select_one(selection, bdev_get(name, err), err);
	}
	if (json_array_size(names) == 0)
		for (struct bdev *bdev = bdev_next(NULL); bdev && rc == 0; bdev = bdev_next(bdev))
			rc = select_one(selection, bdev, err);
	return rc;
}

struct channel_reading {
	const struct bdev *bdev;
	struct bdev_stats stats;
};

static void read_channel(void *arg)
{
	struct channel_reading *reading = arg;

	stats_init(&reading->stats);
	stats_add_channel(&reading->stats, reading->bdev->channels[reactor_index()]);
}

static json_t *channel_stats_wait(struct bdev *bdev)
{
	struct channel_reading reading = {.bdev = bdev};
	json_t *channels = json_array();

	mutex_lock_wait(&bdev->channels_lock);
	for (unsigned i = 0; bdev->channels && i < reactor_count(); i++) {
		reactor_call_wait(reactor_at(i), read_channel, &reading);
		json_array_append_new(channels, put_stats(json_pack("{s:i}", "thread_id", i + 1),
							  &reading.stats));
	}
	mutex_unlock(&bdev->channels_lock);
	return channels;
}

static json_t *bdev_stats_list_wait(const struct selection *selection, enum bdev_stats_reset reset)
{
	json_t *list = json_array();

	for (size_t i = 0; i < selection->count; i++) {
		struct bdev *bdev = selection->bdevs[i];
		struct bdev_stats stats;

		fiber_share_wait();
		bdev_stats_wait(bdev, &stats, reset);

		json_t *names =
			json_pack("{s:s, s:s*}", "name", bdev->name, "alias", bdev_alias(bdev));

		json_array_append_new(list, put_stats(names, &stats));
	}
	return list;
}

struct get_args {
	const char *name;
	json_t *names;
	bool per_channel;
	enum bdev_stats_reset reset_mode;
};

static int get_iostat_wait(const void *data, json_t **result, struct error *err)
{
	const struct get_args *args = data;
	struct selection selection __attribute__((cleanup(release_selection))) = {0};
	int rc = select_bdevs(&selection, args->name, args->names, err);

	if (rc < 0)
		return rc;
	if (args->per_channel && (selection.count != 1 || !(args->name || args->names)))
		return error_set(err, -EINVAL, "per_channel needs the name of exactly one bdev");

	*result = json_pack("{s:o, s:o}", "tick_rate", rpc_json_u64(env_ticks_per_second()),
			    "ticks", rpc_json_u64(env_ticks()));
	if (args->per_channel) {
		json_object_set_new(*result, "name", json_string(selection.bdevs[0]->name));
		json_object_set_new(*result, "channels", channel_stats_wait(selection.bdevs[0]));
		bdev_stats_wait(selection.bdevs[0], NULL, args->reset_mode);
	} else {
		json_object_set_new(*result, "bdevs",
				    bdev_stats_list_wait(&selection, args->reset_mode));
	}
	return 0;
}

RPC_METHOD(bdev_get_iostat, get_iostat_wait, struct get_args, RPC_RUNTIME | RPC_LISTS,
	   "Returns the counters of bdevs. Latencies are in ticks, `tick_rate` to a second.",
	   RPC_OPTIONAL(name, "One bdev; all of them by default"),
	   RPC_OPTIONAL(names, "An array of bdevs, in place of name"),
	   RPC_OPTIONAL(per_channel, "Gives one bdev's counters for each reactor"),
	   RPC_OPTIONAL(reset_mode, "What to reset after reading", RESET_MODES,
			RPC_DEFAULT(BDEV_STATS_KEEP)));

struct reset_args {
	const char *name;
	enum bdev_stats_reset mode;
};

static int reset_iostat_wait(const void *data, json_t **result, struct error *err)
{
	const struct reset_args *args = data;
	struct selection selection __attribute__((cleanup(release_selection))) = {0};
	int rc = select_bdevs(&selection, args->name, NULL, err);

	(void)result;
	for (size_t i = 0; i < selection.count && rc == 0; i++)
		bdev_stats_wait(selection.bdevs[i], NULL, args->mode);
	return rc;
}

RPC_METHOD(bdev_reset_iostat, reset_iostat_wait, struct reset_args, RPC_RUNTIME,
	   "Resets the counters of bdevs.", RPC_OPTIONAL(name, "One bdev; all of them by default"),
	   RPC_OPTIONAL(mode, "What to reset", RESET_MODES, RPC_DEFAULT(BDEV_STATS_RESET_ALL)));
