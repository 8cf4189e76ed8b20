/* Reading and resetting the counters that each channel keeps for itself. */
#include "internal.h"

#include <string.h>

struct reading {
	struct bdev *bdev;
	struct bdev_stats sum;
	enum bdev_stats_reset reset;
};

static void reset_stats(struct bdev_stats *stats, enum bdev_stats_reset reset)
{
	if (reset == BDEV_STATS_RESET_ALL)
		memset(stats, 0, offsetof(struct bdev_stats, inside));
	if (reset == BDEV_STATS_RESET_ERRORS)
		stats->errors = 0;
	if (reset != BDEV_STATS_RESET_ALL && reset != BDEV_STATS_RESET_EXTREMES)
		return;
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		stats->op[op].min_ticks = UINT64_MAX;
		stats->op[op].max_ticks = 0;
	}
}

void stats_init(struct bdev_stats *stats)
{
	*stats = (struct bdev_stats){0};
	reset_stats(stats, BDEV_STATS_RESET_EXTREMES);
}

void stats_add(struct bdev_stats *sum, const struct bdev_stats *part)
{
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		struct bdev_op_stats *to = &sum->op[op];
		const struct bdev_op_stats *from = &part->op[op];

		to->count += from->count;
		to->bytes += from->bytes;
		to->ticks += from->ticks;
		to->min_ticks = MIN(to->min_ticks, from->min_ticks);
		to->max_ticks = MAX(to->max_ticks, from->max_ticks);
	}
	sum->errors += part->errors;
	sum->fua_count += part->fua_count;
	for (enum bdev_stall cause = 0; cause < BDEV_STALL_COUNT; cause++) {
		sum->stall_ticks[cause] += part->stall_ticks[cause];
		sum->stalled[cause] += part->stalled[cause];
	}
}

void stats_add_channel(struct bdev_stats *sum, struct bdev_channel *channel)
{
	stalls_settle(channel);
	stats_add(sum, &channel->stats);
	sum->inside += channel->gate.inside;
}

static void take_from_channel(void *arg)
{
	struct reading *reading = arg;
	struct bdev_channel *channel = reading->bdev->channels[reactor_index()];

	stats_add_channel(&reading->sum, channel);
	reset_stats(&channel->stats, reading->reset);
}

void bdev_stats_wait(struct bdev *bdev, struct bdev_stats *stats, enum bdev_stats_reset reset)
{
	struct reading reading = {.bdev = bdev, .reset = reset};

	stats_init(&reading.sum);
	bdev_hold(bdev);
	mutex_lock_wait(&bdev->channels_lock);
	stats_add(&reading.sum, &bdev->past_stats);
	reset_stats(&bdev->past_stats, reset);
	if (bdev->channels)
		reactors_call_wait(take_from_channel, &reading);
	mutex_unlock(&bdev->channels_lock);
	bdev_release(bdev);

	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++)
		if (reading.sum.op[op].min_ticks == UINT64_MAX)
			reading.sum.op[op].min_ticks = 0;
	if (stats)
		*stats = reading.sum;
}
