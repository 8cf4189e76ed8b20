/*
 * Child requests, for a stacked bdev that must see results, use several bases, or change the data.
 * One that only passes requests on needs none of this: see bdev_forward().
 *
 * bdev_make_pieces() carries a request out as pieces, which are consecutive stretches of it. For
 * each piece the module sends children to its bases, in as many rounds as it likes, and then ends
 * the piece. The request completes with its last piece, and with the first error of any.
 *
 *	static void start_piece(struct bdev_piece *piece)
 *	{
 *		bdev_child_prepare(piece, 0, left);
 *		bdev_child_prepare(piece, 1, right);
 *		bdev_children_submit(piece, bdev_piece_end_as_children);
 *	}
 *
 * A piece comes with all that it can need: its children and its buffer. It then waits only for
 * bdevs further down, which have pieces of their own, so a shortage cannot deadlock. A channel has
 * a fixed number, and requests take turns at them, a piece each.
 */
#pragma once

#include <penstock/bdev_module.h>

#define BDEV_PIECE_BUFFER_SIZE BDEV_MAX_BLOCK_SIZE

struct bdev_child {
	struct bdev_io io; /* once it has returned, `io.status` is its result */

	/* The bdev layer's. */
	struct bdev_piece *piece;
	const struct bdev_desc *base;
	struct bdev_child *next;
	uint8_t state; /* other reactors look, with load_once() */
};

enum bdev_child_state {
	BDEV_CHILD_BACK,
	BDEV_CHILD_OUT,
	BDEV_CHILD_DISOWNED,
	BDEV_CHILD_ABANDONED,
};

typedef void bdev_piece_step(struct bdev_piece *piece);

struct bdev_piece {
	/* For the module to read. */
	struct bdev_channel *channel;
	struct bdev_io *parent;
	uint64_t offset, length; /* on the module's bdev */
	uint64_t skip;		 /* where in the parent it begins */
	void *buffer;		 /* page-aligned; NULL unless asked for */

	uint64_t scratch[2]; /* the module's; zeros to begin with */

	/* The bdev layer's. */
	bdev_piece_step *then;
	struct bdev_child *prepared, *sent;
	struct iovec buffer_iov;
	const struct iovec *iov;
	uint16_t iov_count, unreturned, abandoned;
	uint8_t stage;
	bool has_ended, is_copied;

	struct bdev_child children[]; /* as many as the bdev's `child_count` */
};

enum bdev_piece_data {
	BDEV_PIECE_IN_PLACE, /* children use the parent's buffers, which a guest can change */
	/*
	 * A read or a write has a buffer of its own, and is cut to that size. A write's data is in
	 * it at the start, and a read's is handed to the parent when the piece ends with success.
	 */
	BDEV_PIECE_BUFFERED,
	/*
	 * The same buffer, with whatever this channel last left in it. Nothing is copied, so the
	 * module can change the data on its way, and checks peer_buffers_are_lost() itself.
	 */
	BDEV_PIECE_UNFILLED,
};

/*
 * From a module's `submit`: has its `start_piece` called for each piece of the request. None
 * crosses a multiple of `boundary`, unless that is 0. A flush is one piece.
 */
void bdev_make_pieces(struct bdev_channel *channel, struct bdev_io *io, uint64_t boundary,
		      enum bdev_piece_data data);

/* The same, in place, for pieces of uneven lengths. Each is started as soon as it is measured. */
void bdev_make_pieces_at(struct bdev_channel *channel, struct bdev_io *io, bdev_measure *measure);

/* The bdev's `piece_room` bytes, which are not cleared. */
static inline void *bdev_piece_room(struct bdev_piece *piece)
{
	return &piece->children[piece->channel->bdev->child_count];
}

/*
 * Makes a child that asks of `base` what the piece asks. The module may then change what a
 * submitter sets, but for `done`.
 */
struct bdev_io *bdev_child_prepare(struct bdev_piece *piece, unsigned index,
				   const struct bdev_desc *base);

/* Sends the children that have been prepared. `then` runs when all are back, perhaps at once. */
void bdev_children_submit(struct bdev_piece *piece, bdev_piece_step *then);

/* Of the children that were sent last: the error of one that failed, or 0. */
int bdev_children_status(const struct bdev_piece *piece);

/* No child is out. After an error, what is left of the parent is not begun. */
void bdev_piece_end(struct bdev_piece *piece, int status);
bdev_piece_step bdev_piece_end_as_children;

/*
 * Going on without a child whose base does not answer takes two steps, on its reactor, in a bdev
 * that says that it `abandons_children`. First disown
 * it, which fails for one that has its parent's buffers. Once every reactor has been back in its
 * loop, so that none is looking at the parent on its behalf, abandon it if it is still awaited.
 *
 * It then counts as back, with -ETIMEDOUT, and its piece sends no more. The piece's memory is kept
 * for it, and closing its descriptor or the module's bdev waits for it.
 */
bool bdev_child_disown(struct bdev_child *child);
void bdev_child_abandon(struct bdev_child *child); /* does nothing unless it is disowned */

/* These are for a child that has been sent. */

static inline bool bdev_child_is_awaited(const struct bdev_child *child)
{
	return child->state == BDEV_CHILD_OUT || child->state == BDEV_CHILD_DISOWNED;
}

static inline int bdev_child_status(const struct bdev_child *child)
{
	return child->state == BDEV_CHILD_ABANDONED ? -ETIMEDOUT : child->io.status;
}
