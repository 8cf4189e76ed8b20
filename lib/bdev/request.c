/*
 * The path of a request through a channel: in, to the module, and out again. The common request is
 * told from all others by one test, and the others are sorted out off the hot path.
 */
#include "histogram.h"
#include "internal.h"
#include "qos.h"

#include <penstock/env.h>

_Static_assert(sizeof(struct bdev_io) <= 152, "a request is meant to stay small");
_Static_assert(REACTOR_MAX - 1 <= UINT8_MAX, "`home` is a byte");

static ALWAYS_INLINE void enter(struct bdev_channel *channel, struct bdev_io *io)
{
	assert(io->depth < BDEV_MAX_HEIGHT);
	io->path[io->depth++] = channel;
	gate_enter(&channel->gate, 1);
}

static ALWAYS_INLINE void count(struct bdev_channel *channel, const struct bdev_io *io,
				uint64_t ticks, int status)
{
	ASSERT_ON_CHANNEL(channel);
	if (likely(!status)) {
		struct bdev_op_stats *stats = &channel->stats.op[io->op];

		stats->count++;
		stats->bytes += io->length;
		stats->ticks += ticks;
		if (unlikely(ticks < stats->min_ticks))
			stats->min_ticks = ticks;
		if (unlikely(ticks > stats->max_ticks))
			stats->max_ticks = ticks;
	} else {
		channel->stats.errors++;
	}
}

static ALWAYS_INLINE bool vouches(const struct bdev_io *io)
{
	return io->op == BDEV_FLUSH || io->flags & BDEV_IO_FUA;
}

/* Apart from bdev_complete(), which would otherwise save registers for a call that is rare. */
static __attribute__((noinline)) void complete_with_care(struct bdev_io *io, uint32_t depth,
							 int status)
{
	if (!status && vouches(io))
		status = cache_vouch(io);
	while (depth--) {
		struct bdev_channel *channel = io->path[depth];

		if (channel->histogram)
			histogram_count(channel->histogram, io);
		if (status && io->op == BDEV_FLUSH)
			store_once(channel->bdev->flush_failed_ticks, env_ticks());
		barrier_leave(channel, io);
		count(channel, io, reactor_now() - io->submitted_ticks, status);
		gate_leave(&channel->gate, 1);
	}
	io->done(io, status);
}

/* One that is to wait has neither failed nor ended, so it is not counted. */
static COLD __attribute__((noinline)) void complete_without_space(struct bdev_io *io)
{
	if (!space_mark_if_awaited(io)) {
		complete_with_care(io, io->depth, -ENOSPC);
		return;
	}
	for (uint32_t depth = io->depth; depth--;) {
		barrier_leave(io->path[depth], io);
		gate_leave(&io->path[depth]->gate, 1);
	}
	io->done(io, -ENOSPC);
}

void bdev_complete(struct bdev_io *io, int status)
{
	uint64_t ticks = reactor_now() - io->submitted_ticks;

	if (unlikely(status || vouches(io) || io->flags & BDEV_IO_BACKGROUND)) {
		if (status == -ENOSPC)
			complete_without_space(io);
		else
			complete_with_care(io, io->depth, status);
		return;
	}
	for (uint32_t depth = io->depth; depth; depth--) {
		struct bdev_channel *channel = io->path[depth - 1];

		if (unlikely(channel->histogram || channel->gate.drained || channel->barrier)) {
			complete_with_care(io, depth, 0);
			return;
		}
		count(channel, io, ticks, 0);
		store_once(channel->gate.inside, channel->gate.inside - 1); /* nobody drains it */
	}
	io->done(io, 0);
}

static bool needs_flush_after(const struct bdev *bdev, const struct bdev_io *io)
{
	if (!(io->flags & BDEV_IO_FUA) || !bdev_supports(bdev, BDEV_FLUSH))
		return false;
	if (io->op == BDEV_WRITE)
		return !bdev->native_fua;
	return io->op == BDEV_UNMAP || io->op == BDEV_WRITE_ZEROES;
}

static bool needs_split(const struct bdev *bdev, const struct bdev_io *io)
{
	return !bdev_supports(bdev, io->op) || io->length > longest_request(bdev, io->op) ||
	       (has_data(io->op) &&
		io->length > distance_to_boundary(io->offset, bdev->limits.boundary));
}

static bool needs_bounce(const struct bdev_limits *limits, const struct bdev_io *io)
{
	uintptr_t bits = 0;

	if (!has_data(io->op))
		return false;
	if (limits->stable_buffers ||
	    (limits->max_segments && io->iov_count > limits->max_segments))
		return true;
	if (!limits->alignment)
		return false;
	for (unsigned i = 0; i < io->iov_count; i++)
		bits |= (uintptr_t)io->iov[i].iov_base | io->iov[i].iov_len;
	return bits & (limits->alignment - 1);
}

void request_route(struct bdev_channel *channel, struct bdev_io *io)
{
	const struct bdev *bdev = channel->bdev;

	if (!bdev_supports(bdev, io->op) && (io->op == BDEV_FLUSH || io->op == BDEV_UNMAP))
		bdev_complete(io, 0);
	else if (needs_flush_after(bdev, io))
		pieces_begin(channel, STAGE_FUA, io, 0);
	else if (needs_split(bdev, io))
		stage_split(channel, io);
	else if (needs_bounce(&bdev->limits, io))
		pieces_begin(channel, STAGE_BOUNCE, io, 0);
	else
		channel->submit(channel, io);
}

static int check(const struct bdev_channel *channel, const struct bdev_io *io)
{
	if ((io->offset | io->length) & channel->block_mask)
		return -EINVAL;
	if (!range_fits(io->offset, io->length, channel->size))
		return -ERANGE;
	if (channel->read_only && io->op != BDEV_READ && io->op != BDEV_FLUSH)
		return -EROFS;
	return 0;
}

static __attribute__((noinline)) void forward_with_care(struct bdev_channel *channel,
							struct bdev_io *io)
{
	bool lapsed = channel->lease.until_ticks && !(io->flags & BDEV_IO_LESSEE) &&
		      env_ticks() > channel->lease.until_ticks;

	if (((channel->paused || channel->is_frozen) && !(io->flags & BDEV_IO_PAUSER)) ||
	    (lapsed && !channel->lease.fails)) {
		bdev_io_list_append(&channel->held, io);
		return;
	}
	io->flags &= ~(BDEV_IO_PAUSER | BDEV_IO_LESSEE);
	channel->stats.fua_count += !!(io->flags & BDEV_IO_FUA);
	barrier_enter(channel, io);
	enter(channel, io);

	int status = lapsed ? -EIO : check(channel, io);

	if (status || (!io->length && io->op != BDEV_FLUSH))
		bdev_complete(io, status);
	else if (channel->limited_ops & BIT(io->op))
		qos_submit(channel, io);
	else
		request_admit(channel, io);
}

static ALWAYS_INLINE void forward(struct bdev_channel *channel, struct bdev_io *io)
{
	ASSERT_ON_CHANNEL(channel);
	/* An empty request fails the last test, since its length less one wraps. */
	if (unlikely(io->flags || !(channel->direct_ops >> io->op & 1) ||
		     (io->offset | io->length) & channel->block_mask ||
		     io->offset > channel->size || io->length - 1 >= channel->size - io->offset)) {
		forward_with_care(channel, io);
		return;
	}
	enter(channel, io);
	if (channel->has_limits)
		request_route(channel, io);
	else
		channel->submit(channel, io);
}

void bdev_forward(struct bdev_channel *lower, struct bdev_io *io)
{
	forward(lower, io);
}

char *bdev_reach(struct bdev_channel *lower, enum bdev_op op, uint64_t offset, uint64_t length)
{
	const struct bdev_ops *ops = lower->bdev->ops;

	if (!ops->memory || !(lower->direct_ops >> op & 1) || lower->histogram ||
	    !range_fits(offset, length, lower->size))
		return NULL;
	count(lower, &(struct bdev_io){.op = op, .length = length}, 0, 0);
	return ops->memory(lower) + offset;
}

static ALWAYS_INLINE void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	io->depth = 0;
	io->submitted_ticks = reactor_now();
	forward(channel, io);
}

inline void bdev_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	debug_assert(!(io->flags & BDEV_IO_FOR_PARENT));
	io->source = throttle_source;
	submit(channel, io);
}

void bdev_submit_from(struct bdev_channel *channel, struct bdev_io *io,
		      struct throttle_source *source)
{
	io->source = source;
	submit(channel, io);
}

void bdev_submit_sequel(struct bdev_channel *channel, struct bdev_io *io)
{
	io->flags |= BDEV_IO_SEQUEL;
	submit(channel, io);
}

void bdev_submit_for(struct bdev_channel *channel, struct bdev_io *io, const struct bdev_io *parent)
{
	io->flags |= BDEV_IO_FOR_PARENT | (parent->flags & BDEV_IO_SEQUEL);
	io->parent = parent;
	submit(channel, io);
}
