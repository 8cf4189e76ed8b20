/* The time for which requests are held back. It grows while they wait, since some never end. */
#include "internal.h"

void stalls_settle(struct bdev_channel *channel)
{
	uint64_t now = reactor_now();

	for (enum bdev_stall cause = 0; cause < BDEV_STALL_COUNT; cause++)
		channel->stats.stall_ticks[cause] +=
			channel->stats.stalled[cause] * (now - channel->stalls_settled_ticks);
	channel->stalls_settled_ticks = now;
}

void bdev_stall_count(struct bdev_channel *channel, enum bdev_stall cause, int change)
{
	ASSERT_ON_CHANNEL(channel);
	stalls_settle(channel);
	channel->stats.stalled[cause] += change;
}
