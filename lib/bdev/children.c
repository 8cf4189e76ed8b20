/* The requests that a piece sends, to a base or to a later stage of its own channel. */
#include "internal.h"

static void count_return(struct bdev_piece *piece)
{
	if (!--piece->unreturned)
		piece->then(piece);
}

static void child_done(struct bdev_io *io, int status)
{
	struct bdev_child *child = container_of(io, struct bdev_child, io);

	if (unlikely(child->state == BDEV_CHILD_ABANDONED)) {
		__atomic_fetch_sub(&((struct bdev_desc *)child->base)->abandoned, 1,
				   __ATOMIC_RELEASE);
		pieces_take_back_abandoned(child->piece);
		return;
	}
	store_once(child->state, BDEV_CHILD_BACK);
	io->status = (int16_t)status;
	count_return(child->piece);
}

bool bdev_child_disown(struct bdev_child *child)
{
	if (has_data(child->io.op) && !child->piece->buffer)
		return false;
	store_once(child->state, BDEV_CHILD_DISOWNED);
	return true;
}

void bdev_child_abandon(struct bdev_child *child)
{
	if (child->state != BDEV_CHILD_DISOWNED)
		return;
	store_once(child->state, BDEV_CHILD_ABANDONED);
	__atomic_fetch_add(&((struct bdev_desc *)child->base)->abandoned, 1, __ATOMIC_RELAXED);
	pieces_count_abandoned(child->piece);
	count_return(child->piece);
}

const struct bdev_io *request_parent(const struct bdev_io *io)
{
	if (io->done != child_done)
		return io->flags & BDEV_IO_FOR_PARENT ? io->parent : NULL;

	const struct bdev_child *child = container_of(io, struct bdev_child, io);

	return load_once(child->state) == BDEV_CHILD_OUT ? child->piece->parent : NULL;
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

	store_once(child->state, BDEV_CHILD_OUT);
	io->source = NULL;
	io->depth = 0;
	io->submitted_ticks = reactor_now();
	if (child->base && unlikely(piece->channel->bdev->tapped == bdev_of(child->base)))
		request_route(bdev_channel(child->base), io);
	else if (child->base)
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
		if (bdev_child_status(child))
			return bdev_child_status(child);
	return 0;
}

void bdev_piece_end_as_children(struct bdev_piece *piece)
{
	bdev_piece_end(piece, bdev_children_status(piece));
}
