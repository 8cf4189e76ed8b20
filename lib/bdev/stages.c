/*
 * What a device cannot take as it is: FUA becomes a write and a flush, write zeroes becomes writes,
 * a long request short ones, and an unaligned one goes through bounce buffers. Each piece has one
 * child, which stays in its channel and goes on to a later stage or to the module.
 */
#include "internal.h"

/* Never written. Not const, so that it takes no room in the executable. */
static _Alignas(4096) char zeros[256 * KiB];

static bool writes_zeros(const struct bdev *bdev, const struct bdev_io *io)
{
	return io->op == BDEV_WRITE_ZEROES && !bdev_supports(bdev, io->op);
}

static uint64_t measure_to_limits(struct bdev_channel *channel, const struct bdev_io *io,
				  uint64_t offset)
{
	const struct bdev *bdev = channel->bdev;
	bool as_write = writes_zeros(bdev, io);
	uint64_t length = as_write ? MIN(longest_request(bdev, BDEV_WRITE), sizeof(zeros))
				   : longest_request(bdev, io->op);

	if (as_write || has_data(io->op))
		length = MIN(length, distance_to_boundary(offset, bdev->limits.boundary));
	return length;
}

static void flush_after(struct bdev_piece *piece)
{
	if (bdev_children_status(piece)) {
		bdev_piece_end_as_children(piece);
		return;
	}

	struct bdev_io *io = bdev_child_prepare(piece, 0, NULL);

	io->op = BDEV_FLUSH;
	io->flags = io->iov_count = 0;
	io->offset = io->length = 0;
	bdev_children_submit(piece, bdev_piece_end_as_children);
}

void stage_start_piece(struct bdev_piece *piece)
{
	struct bdev_io *io = bdev_child_prepare(piece, 0, NULL);

	if (piece->stage == STAGE_FUA) {
		io->flags &= ~BDEV_IO_FUA;
		bdev_children_submit(piece, flush_after);
		return;
	}
	if (piece->stage == STAGE_SPLIT && writes_zeros(piece->channel->bdev, io)) {
		piece->buffer_iov = (struct iovec){zeros, io->length};
		io->op = BDEV_WRITE;
		io->iov = &piece->buffer_iov;
		io->iov_count = 1;
	}
	bdev_children_submit(piece, bdev_piece_end_as_children);
}

void stage_split(struct bdev_channel *channel, struct bdev_io *io)
{
	pieces_begin_measured(channel, STAGE_SPLIT, io, measure_to_limits);
}

/* Whether this channel made `io`, in `stage` or a later one. */
static bool has_reached(const struct bdev_channel *channel, const struct bdev_io *io,
			enum stage stage)
{
	const struct bdev_piece *piece = piece_of_child(io);

	return piece && piece->channel == channel && piece->stage >= stage;
}

bool bdev_is_divided(const struct bdev_channel *channel, const struct bdev_io *io)
{
	return has_reached(channel, io, STAGE_DIVIDE);
}

static enum stage next_division(const struct bdev_channel *channel, const struct bdev_io *io)
{
	assert(io->length && !has_reached(channel, io, STAGE_DIVIDE_AGAIN));
	return bdev_is_divided(channel, io) ? STAGE_DIVIDE_AGAIN : STAGE_DIVIDE;
}

void bdev_divide(struct bdev_channel *channel, struct bdev_io *io, uint64_t boundary)
{
	ASSERT_ON_CHANNEL(channel);
	assert(boundary && !(boundary & channel->block_mask));
	pieces_begin(channel, next_division(channel, io), io, boundary);
}

void bdev_divide_at(struct bdev_channel *channel, struct bdev_io *io, bdev_measure *measure)
{
	ASSERT_ON_CHANNEL(channel);
	pieces_begin_measured(channel, next_division(channel, io), io, measure);
}
