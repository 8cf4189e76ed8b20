/*
 * A request goes to the reactor that owns something, and comes back to its channel's reactor. Where
 * the two are the same, each way is a plain call.
 *
 * From bdev_hop() until it is back, a request's `scratch` belongs to the hop. The owner may keep it
 * in a bdev_io_list, and may use `hop.channel`, `hop.counts` and `status`.
 */
#pragma once

#include <penstock/bdev_module.h>

void bdev_hop_post(struct reactor *reactor, struct bdev_io *io, bdev_step *step);

/* From a module's `submit`: has `arrive` run on the reactor `owner`. */
static ALWAYS_INLINE void bdev_hop(struct bdev_channel *channel, struct bdev_io *io,
				   struct reactor *owner, bdev_step *arrive)
{
	ASSERT_ON_CHANNEL(channel);
	io->hop.channel = channel;
	io->home = reactor_index();
	if (likely(owner == reactor_self()))
		arrive(channel, io);
	else
		bdev_hop_post(owner, io, arrive);
}

/* From any thread: has `resume` run on the reactor that the request came from. */
static ALWAYS_INLINE void bdev_hop_back(struct bdev_io *io, bdev_step *resume)
{
	if (likely(reactor_self() && io->home == reactor_index()))
		resume(io->hop.channel, io);
	else
		bdev_hop_post(reactor_at(io->home), io, resume);
}

static inline void bdev_hop_end(struct bdev_channel *channel, struct bdev_io *io)
{
	(void)channel;
	bdev_complete(io, io->status);
}

/* From any thread: bdev_complete(), on the reactor that the request came from. */
static ALWAYS_INLINE void bdev_hop_complete(struct bdev_io *io, int status)
{
	io->status = (int16_t)status;
	bdev_hop_back(io, bdev_hop_end);
}
