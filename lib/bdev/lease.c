/*
 * Leases. The clock is read as each request enters its channel, so a process that has been stopped
 * sends nothing more once it runs again, whatever its other threads are doing.
 */
#include "internal.h"

struct renewal {
	struct bdev_desc *desc;
	struct bdev_lease lease;
};

static void renew(void *arg)
{
	const struct renewal *renewal = arg;
	struct bdev_channel *channel = bdev_channel(renewal->desc);

	channel->lease = renewal->lease;
	channel_choose_direct_ops(channel);
	channel_release_held(channel);
}

void bdev_lease_wait(struct bdev_desc *desc, struct bdev_lease lease)
{
	desc->leases = lease.until_ticks;
	reactors_call_wait(renew, &(struct renewal){desc, lease});
}
