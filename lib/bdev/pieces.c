/*
 * Requests that are carried out as other requests: FUA as a write and a flush, write zeroes as
 * writes, a long request as short ones, an unaligned one through bounce buffers.
 *
 * A channel has a fixed number of pieces for each stage, in memory that costs nothing until it is
 * used. Requests take turns at them, a piece each, so a huge one delays a small one only a little.
 */
#include "internal.h"

#include <penstock/guest_memory.h>
#include <string.h>

#define PIECES_PER_STAGE 64
#define PIECES_PER_TURN 8 /* of each stage, before the reactor does something else */
#define BOUNCE_SIZE BDEV_MAX_BLOCK_SIZE

struct piece {
	struct bdev_io io;
	struct bdev_pieces *owner;
	enum stage stage;
	struct bdev_io *parent;
	uint64_t skip; /* where in the parent it begins */
	struct iovec iov[BDEV_MAX_SEGMENTS];
};

/* In a parent's scratch space. */
struct __attribute__((may_alias)) progress {
	uint64_t cut; /* bytes handed out */
	uint64_t boundary;
	uint32_t unfinished; /* pieces, and one more while some are still to be cut */
	int status;
};

_Static_assert(sizeof(struct progress) <= sizeof(((struct bdev_io *)0)->scratch), "must fit");

/* One lazy mapping, which most channels never touch. */
struct room {
	char bounce[PIECES_PER_STAGE][BOUNCE_SIZE];
	struct piece pieces[STAGE_COUNT][PIECES_PER_STAGE];
};

struct bdev_pieces {
	struct room *room;
	struct bdev_channel *channel;
	struct deferred turn;
	struct pool pools[STAGE_COUNT];
	struct bdev_io_list waiting[STAGE_COUNT];
};

/* Never written. Not const, so that it takes no room in the executable. */
static _Alignas(4096) char zeros[256 * KiB];

static struct progress *progress_of(struct bdev_io *parent)
{
	return (struct progress *)parent->scratch;
}

static void finish_one(struct bdev_io *parent)
{
	struct progress *progress = progress_of(parent);

	if (!--progress->unfinished)
		bdev_complete(parent, progress->status);
}

static void piece_done(struct bdev_io *io, int status)
{
	struct piece *piece = container_of(io, struct piece, io);
	struct bdev_pieces *pieces = piece->owner;
	struct bdev_io *parent = piece->parent;

	if (!status && piece->stage == STAGE_FUA && io->op != BDEV_FLUSH) {
		*io = (struct bdev_io){
			.op = BDEV_FLUSH, .done = piece_done, .submitted_ticks = reactor_now()};
		request_route(pieces->channel, io);
		return;
	}
	if (!status && piece->stage == STAGE_BOUNCE && io->op == BDEV_READ)
		iov_scatter(parent->iov, parent->iov_count, piece->skip, piece->iov[0].iov_base,
			    io->length);
	if (status && !progress_of(parent)->status)
		progress_of(parent)->status = status;
	if (pieces->waiting[piece->stage].first)
		defer(&pieces->turn);
	pool_put(&pieces->pools[piece->stage], piece);
	finish_one(parent);
}

static void use_buffer(struct piece *piece, void *buffer)
{
	piece->iov[0] = (struct iovec){buffer, piece->io.length};
	piece->io.iov_count = 1;
}

/* Fails where the memory that is to be written has been taken from us. */
static int cut_for_bounce(struct piece *piece)
{
	const struct bdev_io *parent = piece->parent;
	struct bdev_io *io = &piece->io;
	struct room *room = piece->owner->room;
	char *buffer = room->bounce[piece - room->pieces[STAGE_BOUNCE]];

	io->length = MIN(io->length, BOUNCE_SIZE);
	use_buffer(piece, buffer);
	if (io->op == BDEV_WRITE)
		return peer_buffers_gather(parent->iov, parent->iov_count, piece->skip, buffer,
					   io->length);
	/* Some devices leave a read's buffer alone, and it may hold another guest's data. */
	memset(buffer, 0, io->length);
	return 0;
}

static void cut_to_limits(struct piece *piece)
{
	const struct bdev *bdev = piece->owner->channel->bdev;
	struct bdev_io *io = &piece->io;
	bool writes_zeros = io->op == BDEV_WRITE_ZEROES && !bdev_supports(bdev, io->op);

	if (writes_zeros) {
		io->op = BDEV_WRITE;
		io->length = MIN(io->length, sizeof(zeros));
	}
	io->length = MIN(io->length, longest_request(bdev, io->op));
	if (has_data(io->op))
		io->length =
			MIN(io->length, distance_to_boundary(io->offset, bdev->limits.boundary));
	if (writes_zeros)
		use_buffer(piece, zeros);
}

/* Makes `piece` the next stretch of its parent, as long a one as its stage allows. */
static int cut(struct piece *piece)
{
	struct bdev_io *parent = piece->parent, *io = &piece->io;
	struct progress *progress = progress_of(parent);
	uint64_t offset = parent->offset + progress->cut;
	int rc = 0;

	piece->skip = progress->cut;
	*io = (struct bdev_io){
		.op = parent->op,
		.flags = parent->flags,
		.offset = offset,
		.length = MIN(parent->length - piece->skip,
			      distance_to_boundary(offset, progress->boundary)),
		.iov = piece->iov,
		.done = piece_done,
		.submitted_ticks = reactor_now(),
	};
	if (piece->stage == STAGE_FUA)
		io->flags &= ~BDEV_IO_FUA;
	else if (piece->stage == STAGE_SPLIT)
		cut_to_limits(piece);

	if (piece->stage == STAGE_BOUNCE)
		rc = cut_for_bounce(piece);
	else if (has_data(parent->op))
		io->iov_count = iov_slice(parent->iov, parent->iov_count, piece->skip, io->length,
					  piece->iov);
	progress->cut += io->length;
	progress->unfinished++;
	return rc;
}

/* Returns false where no request waits in this stage, or no piece is free. */
static bool issue_one(struct bdev_pieces *pieces, enum stage stage)
{
	struct piece *piece = pieces->waiting[stage].first ? pool_get(&pieces->pools[stage]) : NULL;

	if (!piece)
		return false;

	struct bdev_io *parent = bdev_io_list_take(&pieces->waiting[stage]);
	struct progress *progress = progress_of(parent);

	if (progress->status) {
		pool_put(&pieces->pools[stage], piece);
		finish_one(parent);
		return true;
	}
	piece->owner = pieces;
	piece->stage = stage;
	piece->parent = parent;

	int rc = cut(piece);

	if (progress->cut < parent->length)
		bdev_io_list_append(&pieces->waiting[stage], parent);
	else
		progress->unfinished--;

	if (rc)
		piece_done(&piece->io, rc);
	else if (stage == STAGE_BOUNCE)
		pieces->channel->submit(pieces->channel, &piece->io);
	else
		request_route(pieces->channel, &piece->io);
	return true;
}

static void take_turn(struct deferred *turn)
{
	struct bdev_pieces *pieces = container_of(turn, struct bdev_pieces, turn);

	for (enum stage stage = 0; stage < STAGE_COUNT; stage++) {
		unsigned issued = 0;

		while (issued < PIECES_PER_TURN && issue_one(pieces, stage))
			issued++;
		if (issued == PIECES_PER_TURN)
			defer(turn);
	}
}

void pieces_begin(struct bdev_channel *channel, enum stage stage, struct bdev_io *io,
		  uint64_t boundary)
{
	assert(!has_data(io->op) || io->iov_count <= BDEV_MAX_SEGMENTS);
	*progress_of(io) = (struct progress){.boundary = boundary, .unfinished = 1};
	bdev_io_list_append(&channel->pieces->waiting[stage], io);
	defer(&channel->pieces->turn);
}

/* Whether this channel made `io` as a piece, in `stage` or a later one. */
static bool has_reached(const struct bdev_channel *channel, struct bdev_io *io, enum stage stage)
{
	const struct piece *piece = container_of(io, struct piece, io);

	return io->done == piece_done && piece->owner == channel->pieces && piece->stage >= stage;
}

void bdev_divide(struct bdev_channel *channel, struct bdev_io *io, uint64_t boundary)
{
	assert(io->length && boundary && !(boundary & channel->block_mask));
	assert(!has_reached(channel, io, STAGE_DIVIDE_AGAIN));
	pieces_begin(channel,
		     has_reached(channel, io, STAGE_DIVIDE) ? STAGE_DIVIDE_AGAIN : STAGE_DIVIDE, io,
		     boundary);
}

void bdev_bounce(struct bdev_channel *channel, struct bdev_io *io)
{
	assert(has_data(io->op) && !has_reached(channel, io, STAGE_BOUNCE));
	pieces_begin(channel, STAGE_BOUNCE, io, 0);
}

struct iovec bdev_bounce_area(const struct bdev_channel *channel)
{
	return (struct iovec){channel->pieces->room->bounce, sizeof(channel->pieces->room->bounce)};
}

struct bdev_pieces *pieces_create(struct bdev_channel *channel)
{
	struct room *room = lazy_map(sizeof(*room));

	if (!room)
		return NULL;

	struct bdev_pieces *pieces = zalloc_aligned(sizeof(*pieces));

	pieces->room = room;
	pieces->channel = channel;
	pieces->turn.run = take_turn;
	for (enum stage stage = 0; stage < STAGE_COUNT; stage++)
		pool_init(&pieces->pools[stage], room->pieces[stage], sizeof(struct piece),
			  PIECES_PER_STAGE);
	return pieces;
}

void pieces_stop(struct bdev_pieces *pieces)
{
	defer_cancel(&pieces->turn);
}

void pieces_destroy(struct bdev_pieces *pieces)
{
	if (pieces)
		lazy_unmap(pieces->room, sizeof(*pieces->room));
	free(pieces);
}
