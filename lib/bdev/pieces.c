/*
 * Cutting requests into pieces, for a module and for the bdev layer's own stages; see bdev_piece.h.
 *
 * A channel has a fixed number of pieces for each stage, in memory that costs nothing until it is
 * used. Requests take turns at them, a piece each, so a huge one delays a small one only a little.
 */
#include "internal.h"

#include <penstock/guest_memory.h>
#include <string.h>

#define PIECES_PER_STAGE 64
#define PIECES_PER_MODULE 256 /* more, since all of its requests may need one */
#define SPARE_PIECES 768      /* of a module, in place of those that abandoned children keep */
#define PIECES_PER_TURN 8     /* of each stage, before the reactor does something else */

/* In a parent's scratch space. Its `status` is the first error so far. */
struct __attribute__((may_alias)) progress {
	uint64_t cut; /* bytes handed out */
	union {
		uint64_t boundary;
		bdev_measure *measure;
	};
	uint32_t unfinished; /* pieces, and one more while some are still to be cut */
	bool has_measure, buffered, unfilled;
};

_Static_assert(sizeof(struct progress) <= sizeof(((struct bdev_io *)0)->scratch), "must fit");

/* What one stage has. In `slots`, each piece is followed by its children, its room and its
 * segments. */
struct supply {
	struct pool pool;
	struct bdev_io_list waiting;
	char *slots, *slots_end, *buffers;
	size_t segments_offset; /* in a slot */
};

struct bdev_pieces {
	struct bdev_channel *channel;
	struct deferred turn;
	struct supply supplies[STAGE_COUNT];
	struct gate abandoned; /* children */
	struct iovec mapping;  /* lazy, and most channels never touch it */
};

static struct progress *progress_of(struct bdev_io *parent)
{
	return (struct progress *)parent->scratch;
}

static void finish_one(struct bdev_io *parent)
{
	if (!--progress_of(parent)->unfinished)
		bdev_complete(parent, parent->status);
}

static void put_back(struct bdev_piece *piece)
{
	struct bdev_pieces *pieces = piece->channel->pieces;
	struct supply *supply = &pieces->supplies[piece->stage];

	if (supply->waiting.first)
		defer(&pieces->turn);
	pool_put(&supply->pool, piece);
}

/* The other bases must not run short of pieces because of one that hangs. */
void pieces_count_abandoned(struct bdev_piece *piece)
{
	struct bdev_pieces *pieces = piece->channel->pieces;
	struct supply *supply = &pieces->supplies[piece->stage];

	gate_enter(&pieces->abandoned, 1);
	if (!piece->abandoned++ && supply->pool.end < supply->slots_end) {
		supply->pool.end += supply->pool.object_size;
		defer(&pieces->turn);
	}
}

void pieces_take_back_abandoned(struct bdev_piece *piece)
{
	struct gate *gate = &piece->channel->pieces->abandoned;

	if (!--piece->abandoned && piece->has_ended)
		put_back(piece);
	gate_leave(gate, 1);
}

struct gate *pieces_abandoned_gate(struct bdev_pieces *pieces)
{
	return &pieces->abandoned;
}

void bdev_piece_end(struct bdev_piece *piece, int status)
{
	struct bdev_io *parent = piece->parent;

	assert(!piece->unreturned);
	if (!status && piece->is_copied && parent->op == BDEV_READ)
		iov_scatter(parent->iov, parent->iov_count, piece->skip, piece->buffer,
			    piece->length);
	if (!parent->status)
		parent->status = (int16_t)status;
	if (unlikely(piece->abandoned))
		piece->has_ended = true;
	else
		put_back(piece);
	finish_one(parent);
}

/* Fails where the memory that is to be written has been taken from us. */
static int give_buffer(const struct supply *supply, struct bdev_piece *piece)
{
	const struct bdev_io *parent = piece->parent;
	size_t index = ((char *)piece - supply->slots) / supply->pool.object_size;

	piece->length = MIN(piece->length, BDEV_PIECE_BUFFER_SIZE);
	piece->buffer = supply->buffers + index * BDEV_PIECE_BUFFER_SIZE;
	piece->buffer_iov = (struct iovec){piece->buffer, piece->length};
	piece->iov = &piece->buffer_iov;
	piece->iov_count = 1;
	piece->is_copied = !progress_of(piece->parent)->unfilled;
	if (!piece->is_copied)
		return 0;
	if (parent->op == BDEV_WRITE)
		return peer_buffers_gather(parent->iov, parent->iov_count, piece->skip,
					   piece->buffer, piece->length);
	/* Some devices leave a read's buffer alone, and it may hold another guest's data. */
	memset(piece->buffer, 0, piece->length);
	return 0;
}

static void share_buffers(const struct supply *supply, struct bdev_piece *piece)
{
	const struct bdev_io *parent = piece->parent;
	struct iovec *iov = (struct iovec *)((char *)piece + supply->segments_offset);

	if (piece->length == parent->length) {
		piece->iov = parent->iov;
		piece->iov_count = parent->iov_count;
	} else {
		piece->iov = iov;
		piece->iov_count =
			iov_slice(parent->iov, parent->iov_count, piece->skip, piece->length, iov);
	}
}

/* Makes `piece` the next stretch of its parent, as long a one as may be. */
static int cut(const struct supply *supply, struct bdev_piece *piece)
{
	struct bdev_io *parent = piece->parent;
	struct progress *progress = progress_of(parent);
	uint64_t offset = parent->offset + progress->cut;
	uint64_t longest = progress->has_measure ? progress->measure(piece->channel, parent, offset)
						 : distance_to_boundary(offset, progress->boundary);
	int rc = 0;

	assert(longest);
	piece->skip = progress->cut;
	piece->offset = offset;
	piece->length = MIN(parent->length - piece->skip, longest);
	if (progress->buffered)
		rc = give_buffer(supply, piece);
	else if (has_data(parent->op))
		share_buffers(supply, piece);
	progress->cut += piece->length;
	progress->unfinished++;
	return rc;
}

/* Field by field: for all of it a compiler uses a string instruction, which is slow to start. */
static void clear(struct bdev_piece *piece, struct bdev_channel *channel, enum stage stage,
		  struct bdev_io *parent)
{
	piece->channel = channel;
	piece->parent = parent;
	piece->buffer = NULL;
	piece->scratch[0] = piece->scratch[1] = 0;
	piece->prepared = piece->sent = NULL;
	piece->iov = NULL;
	piece->iov_count = piece->unreturned = piece->abandoned = 0;
	piece->stage = stage;
	piece->has_ended = piece->is_copied = false;
}

/* Returns false where no request waits in this stage, or no piece is free. */
static bool start_one(struct bdev_pieces *pieces, enum stage stage)
{
	struct supply *supply = &pieces->supplies[stage];
	struct bdev_piece *piece = supply->waiting.first ? pool_get(&supply->pool) : NULL;

	if (!piece)
		return false;

	struct bdev_io *parent = bdev_io_list_take(&supply->waiting);
	struct progress *progress = progress_of(parent);

	if (parent->status) {
		pool_put(&supply->pool, piece);
		finish_one(parent);
		return true;
	}
	clear(piece, pieces->channel, stage, parent);

	int rc = cut(supply, piece);

	if (progress->cut < parent->length)
		bdev_io_list_append(&supply->waiting, parent);
	else
		progress->unfinished--;

	if (rc)
		bdev_piece_end(piece, rc);
	else if (stage == STAGE_MODULE)
		pieces->channel->bdev->ops->start_piece(piece);
	else
		stage_start_piece(piece);
	return true;
}

static void take_turn(struct deferred *turn)
{
	struct bdev_pieces *pieces = container_of(turn, struct bdev_pieces, turn);

	for (enum stage stage = 0; stage < STAGE_COUNT; stage++) {
		unsigned started = 0;

		while (started < PIECES_PER_TURN && start_one(pieces, stage))
			started++;
		if (started == PIECES_PER_TURN)
			defer(turn);
	}
}

/* The caller fills in how the request is to be cut, which begins only in the channel's turn. */
static struct progress *begin(struct bdev_channel *channel, enum stage stage, struct bdev_io *io)
{
	assert(!has_data(io->op) || io->iov_count <= BDEV_MAX_SEGMENTS);
	*progress_of(io) = (struct progress){.unfinished = 1};
	io->status = 0;
	bdev_io_list_append(&channel->pieces->supplies[stage].waiting, io);
	defer(&channel->pieces->turn);
	return progress_of(io);
}

void pieces_begin(struct bdev_channel *channel, enum stage stage, struct bdev_io *io,
		  uint64_t boundary)
{
	struct progress *progress = begin(channel, stage, io);

	progress->boundary = boundary;
	progress->buffered = stage == STAGE_BOUNCE;
}

void pieces_begin_measured(struct bdev_channel *channel, enum stage stage, struct bdev_io *io,
			   bdev_measure *measure)
{
	struct progress *progress = begin(channel, stage, io);

	progress->measure = measure;
	progress->has_measure = true;
}

void bdev_make_pieces(struct bdev_channel *channel, struct bdev_io *io, uint64_t boundary,
		      enum bdev_piece_data data)
{
	ASSERT_ON_CHANNEL(channel);
	assert(channel->bdev->child_count && !(boundary & channel->block_mask));

	struct progress *progress = begin(channel, STAGE_MODULE, io);

	progress->boundary = boundary;
	progress->buffered = data != BDEV_PIECE_IN_PLACE && has_data(io->op);
	progress->unfilled = data == BDEV_PIECE_UNFILLED;
}

void bdev_make_pieces_at(struct bdev_channel *channel, struct bdev_io *io, bdev_measure *measure)
{
	ASSERT_ON_CHANNEL(channel);
	assert(channel->bdev->child_count);
	pieces_begin_measured(channel, STAGE_MODULE, io, measure);
}

/* Gives each stage its part of the mapping, unless that is NULL, and returns the size of all. */
static size_t lay_out(struct bdev_pieces *pieces, char *mapping)
{
	const struct bdev *bdev = pieces->channel->bdev;
	size_t size = 0;

	for (enum stage stage = 0; stage < STAGE_COUNT; stage++) {
		struct supply *supply = &pieces->supplies[stage];
		bool is_module = stage == STAGE_MODULE;
		unsigned children = is_module ? bdev->child_count : 1;
		size_t usual = !children ? 0 : is_module ? PIECES_PER_MODULE : PIECES_PER_STAGE;
		size_t count = usual + (is_module && bdev->abandons_children ? SPARE_PIECES : 0);
		size_t buffers_size =
			is_module || stage == STAGE_BOUNCE ? count * BDEV_PIECE_BUFFER_SIZE : 0;
		size_t segments_offset =
			sizeof(struct bdev_piece) + children * sizeof(struct bdev_child) +
			(is_module ? round_up(bdev->piece_room, sizeof(void *)) : 0);
		size_t slot_size = segments_offset + BDEV_MAX_SEGMENTS * sizeof(struct iovec);

		if (mapping) {
			supply->segments_offset = segments_offset;
			supply->buffers = mapping + size;
			supply->slots = supply->buffers + buffers_size;
			supply->slots_end = supply->slots + count * slot_size;
			pool_init(&supply->pool, supply->slots, slot_size, usual);
		}
		size += round_up(buffers_size + count * slot_size, BDEV_PIECE_BUFFER_SIZE);
	}
	return size;
}

struct bdev_pieces *pieces_create(struct bdev_channel *channel)
{
	struct bdev_pieces *pieces = zalloc_aligned(sizeof(*pieces));

	pieces->channel = channel;
	pieces->turn.run = take_turn;
	pieces->mapping.iov_len = lay_out(pieces, NULL);
	pieces->mapping.iov_base = lazy_map(pieces->mapping.iov_len);
	if (!pieces->mapping.iov_base) {
		free(pieces);
		return NULL;
	}
	lay_out(pieces, pieces->mapping.iov_base);
	return pieces;
}

void pieces_stop(struct bdev_pieces *pieces)
{
	defer_cancel(&pieces->turn);
}

void pieces_destroy(struct bdev_pieces *pieces)
{
	if (pieces)
		lazy_unmap(pieces->mapping.iov_base, pieces->mapping.iov_len);
	free(pieces);
}
