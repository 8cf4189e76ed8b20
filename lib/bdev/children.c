/* The requests that a piece sends, to a base or to a later stage of its own channel. */
#include "internal.h"

static void count_return(struct bdev_piece *piece)
{
	if (!--piece->unreturned)
		piece->then(piece);
}

static void child_done(struct bdev_io *io, int status)
{
	io->status = (int16_t)status;
	count_return(container_of(io, struct bdev_child, io)->piece);
}

const struct bdev_piece *piece_of_child(const struct bdev_io *io)
{
	return io->done == child_done ? container_of(io, struct bdev_child, io)->piece : NULL;
}

struct bdev_io *bdev_child_prepare(struct bdev_piece *piece, unsigned index,
				   const struct bdev_desc *base)
{
	struct bdev_child *child = &piece->children[index];
	struct bdev_io *io = &child->io;

	assert(!piece->unreturned && index < (base ? piece->channel->bdev->child_count : 1));
	child->piece = piece;
	child->base = base;
	child->next = piece->prepared;
	piece->prepared = child;
	io->op = piece->parent->op;
	io->flags = piece->parent->flags & ~BDEV_IO_BACKGROUND;
	io->offset = piece->offset;
	io->length = piece->length;
	io->iov = piece->iov;
	io->iov_count = piece->iov_count;
	io->done = child_done;
	return io;
}

/* One that stays in its channel has entered it as its parent, and is not counted there again. */
static void send(struct bdev_piece *piece, struct bdev_child *child)
{
	struct bdev_io *io = &child->io;

	io->depth = 0;
	io->submitted_ticks = reactor_now();
	if (child->base)
		bdev_forward(bdev_channel(child->base), io);
	else if (piece->stage == STAGE_BOUNCE)
		piece->channel->submit(piece->channel, io);
	else
		request_route(piece->channel, io);
}

void bdev_children_submit(struct bdev_piece *piece, bdev_piece_step *then)
{
	assert(!piece->unreturned);
	piece->then = then;
	piece->sent = piece->prepared;
	piece->prepared = NULL;
	piece->unreturned = 1; /* for this loop */
	for (struct bdev_child *child = piece->sent; child; child = child->next) {
		piece->unreturned++;
		send(piece, child);
	}
	count_return(piece);
}

int bdev_children_status(const struct bdev_piece *piece)
{
	for (const struct bdev_child *child = piece->sent; child; child = child->next)
		if (child->io.status)
			return child->io.status;
	return 0;
}

void bdev_piece_end_as_children(struct bdev_piece *piece)
{
	bdev_piece_end(piece, bdev_children_status(piece));
}
