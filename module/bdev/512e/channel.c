/*
 * The 512e bdev on a reactor. A request that cannot be forwarded is cut into pieces, each of which
 * is whole blocks or lies within one.
 *
 * A block reaches the base in one write, with the other sectors as they were. So they keep their
 * data whether or not that write lands, wherever the daemon is killed.
 */
#include "emulation.h"

#include <penstock/bdev_piece.h>
#include <penstock/guest_memory.h>
#include <string.h>

#define BUFFER_ALIGNMENT 4096 /* enough for any base */

struct emulation_channel {
	struct bdev_channel base;
	const struct bdev_desc *lower;
	uint32_t block_mask;
	enum write_mode mode;
	struct list waiting; /* partial writes, for MERGING */
	unsigned merges;     /* waiting or under way */
	bool has_merged;
};

/* In each piece's room, and followed there by the buffer for a block. */
struct work {
	struct bdev_piece *piece;
	struct range_hold hold;
	struct iovec block;
	struct list link;
};

unsigned emulation_piece_room(uint32_t block_size)
{
	return sizeof(struct work) + BUFFER_ALIGNMENT + block_size;
}

static struct emulation_channel *channel_of(struct bdev_channel *base)
{
	return container_of(base, struct emulation_channel, base);
}

static struct emulated_disk *disk_of(const struct bdev_piece *piece)
{
	return emulated_disk_of(piece->channel->bdev);
}

static struct work *work_of(struct bdev_piece *piece)
{
	return bdev_piece_room(piece);
}

static bool is_partial(const struct bdev_piece *piece)
{
	return piece->length < disk_of(piece)->block_size;
}

static struct bdev_io *prepare_child(struct bdev_piece *piece)
{
	struct bdev_io *io = bdev_child_prepare(piece, 0, channel_of(piece->channel)->lower);

	/* Under a rate limit on the base, a long zeroing would otherwise wait for each zone. */
	if (io->op == BDEV_WRITE_ZEROES && piece->skip)
		io->flags |= BDEV_IO_SEQUEL;
	return io;
}

/* Pieces within one block. */

static char *sectors_in_block(struct bdev_piece *piece)
{
	const struct iovec *block = &work_of(piece)->block;

	return (char *)block->iov_base + piece->offset % block->iov_len;
}

static void transfer_block(struct bdev_piece *piece, enum bdev_op op, bdev_piece_step *then)
{
	struct bdev_io *io = prepare_child(piece);

	io->op = op;
	io->flags &= ~(BDEV_IO_MAY_UNMAP | (op == BDEV_READ ? BDEV_IO_FUA : 0));
	io->iov = &work_of(piece)->block;
	io->iov_count = 1;
	io->length = io->iov->iov_len;
	io->offset = round_down(piece->offset, io->length);
	bdev_children_submit(piece, then);
}

static void read_block(struct bdev_piece *piece, bdev_piece_step *then)
{
	struct work *work = work_of(piece);

	work->block = (struct iovec){(void *)round_up((uintptr_t)(work + 1), BUFFER_ALIGNMENT),
				     disk_of(piece)->block_size};
	/* Some devices leave a read's buffer alone, and it may hold another guest's data. */
	memset(work->block.iov_base, 0, work->block.iov_len);
	transfer_block(piece, BDEV_READ, then);
}

static void hand_out_sectors(struct bdev_piece *piece)
{
	const struct bdev_io *parent = piece->parent;

	if (!bdev_children_status(piece))
		iov_scatter(parent->iov, parent->iov_count, piece->skip, sectors_in_block(piece),
			    piece->length);
	bdev_piece_end_as_children(piece);
}

/* Writes under the lock. */

static void end_write(struct bdev_piece *piece, int status)
{
	range_lock_release(disk_of(piece)->lock, &work_of(piece)->hold);
	channel_of(piece->channel)->merges -= is_partial(piece);
	bdev_piece_end(piece, status);
}

static void written(struct bdev_piece *piece)
{
	end_write(piece, bdev_children_status(piece));
}

static void merge(struct bdev_piece *piece)
{
	const struct bdev_io *parent = piece->parent;
	int rc = bdev_children_status(piece);

	if (parent->op == BDEV_WRITE_ZEROES)
		memset(sectors_in_block(piece), 0, piece->length);
	else if (!rc)
		rc = peer_buffers_gather(parent->iov, parent->iov_count, piece->skip,
					 sectors_in_block(piece), piece->length);
	if (rc)
		end_write(piece, rc);
	else
		transfer_block(piece, BDEV_WRITE, written);
}

static void write_with_lock(struct message *granted)
{
	struct bdev_piece *piece = container_of(granted, struct work, hold.granted)->piece;

	if (is_partial(piece)) {
		read_block(piece, merge);
	} else {
		prepare_child(piece);
		bdev_children_submit(piece, written);
	}
}

static void lock_and_write(struct work *work)
{
	const struct emulated_disk *disk = disk_of(work->piece);

	work->hold = (struct range_hold){
		.offset = round_down(work->piece->offset, disk->block_size),
		.length = MAX(work->piece->length, disk->block_size),
		.granted.deliver = write_with_lock,
	};
	if (range_lock_take(disk->lock, &work->hold))
		write_with_lock(&work->hold.granted);
}

static void begin_merge(struct emulation_channel *channel, struct work *work)
{
	channel->merges++;
	channel->has_merged = true;
	if (channel->mode == MERGING) {
		lock_and_write(work);
		return;
	}
	list_append(&channel->waiting, &work->link);
	emulation_ask_to_merge(disk_of(work->piece));
}

/* Sorting requests and pieces. */

/* A merge beside an unmap leaves the other sectors as they were before, which an unmap may. */
static bool needs_lock(const struct emulation_channel *channel, enum bdev_op op)
{
	return channel->mode != FORWARDING && (op == BDEV_WRITE || op == BDEV_WRITE_ZEROES);
}

static void start_piece(struct bdev_piece *piece)
{
	struct emulation_channel *channel = channel_of(piece->channel);
	enum bdev_op op = piece->parent->op;

	work_of(piece)->piece = piece;
	if (is_partial(piece)) {
		if (op == BDEV_READ)
			read_block(piece, hand_out_sectors);
		else if (op == BDEV_UNMAP)
			bdev_piece_end(piece, 0);
		else
			begin_merge(channel, work_of(piece));
	} else if (needs_lock(channel, op)) {
		lock_and_write(work_of(piece));
	} else {
		prepare_child(piece);
		bdev_children_submit(piece, bdev_piece_end_as_children);
	}
}

static uint64_t measure(struct bdev_channel *base, const struct bdev_io *io, uint64_t offset)
{
	uint64_t block_size = emulated_disk_of(base->bdev)->block_size;
	uint64_t whole = round_down(io->offset + io->length - offset, block_size);

	if (offset % block_size || !whole)
		return block_size - offset % block_size;
	if (needs_lock(channel_of(base), io->op))
		return MIN(whole, RANGE_LOCK_ZONE - offset % RANGE_LOCK_ZONE);
	return whole;
}

static void submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct emulation_channel *channel = channel_of(base);

	if (unlikely((io->offset | io->length) & channel->block_mask ||
		     needs_lock(channel, io->op)))
		bdev_make_pieces_at(base, io, measure);
	else
		bdev_forward(bdev_channel(channel->lower), io);
}

/* For the control thread. A channel may have stopped by the time that it is asked. */

struct visit {
	struct emulated_disk *disk;
	enum write_mode mode;
	bool was_merging;
};

static void set_mode(void *arg)
{
	struct visit *visit = arg;
	struct emulation_channel *channel = visit->disk->channels[reactor_index()];
	struct work *work;

	if (!channel)
		return;
	channel->mode = visit->mode;
	while (channel->mode == MERGING &&
	       (work = list_first(&channel->waiting, struct work, link))) {
		list_remove(&work->link);
		lock_and_write(work);
	}
}

void emulation_set_mode_wait(struct emulated_disk *disk, enum write_mode mode)
{
	reactors_call_wait(set_mode, &(struct visit){.disk = disk, .mode = mode});
}

static void look_for_merges(void *arg)
{
	struct visit *visit = arg;
	struct emulation_channel *channel = visit->disk->channels[reactor_index()];

	if (!channel)
		return;
	visit->was_merging |= channel->has_merged || channel->merges;
	channel->has_merged = false;
}

bool emulation_was_merging_wait(struct emulated_disk *disk)
{
	struct visit visit = {.disk = disk};

	reactors_call_wait(look_for_merges, &visit);
	return visit.was_merging;
}

static void channel_start(struct bdev_channel *base)
{
	struct emulation_channel *channel = channel_of(base);
	struct emulated_disk *disk = emulated_disk_of(base->bdev);

	channel->lower = declared_bdev_base(base->bdev);
	channel->block_mask = disk->block_size - 1;
	list_init(&channel->waiting);
	disk->channels[reactor_index()] = channel;
}

static void channel_stop(struct bdev_channel *base)
{
	emulated_disk_of(base->bdev)->channels[reactor_index()] = NULL;
}

static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	uint32_t block_size = emulated_disk_of(bdev)->block_size;
	uint64_t head = offset % block_size, whole = round_up(head + *length, block_size);
	int mapped = bdev_extent_wait(declared_bdev_base(bdev), offset - head, &whole);

	*length = MIN(*length, whole - head);
	return mapped;
}

const struct bdev_ops emulation_ops = {
	.channel_size = sizeof(struct emulation_channel),
	.submit = submit,
	.start_piece = start_piece,
	.base = declared_bdev_base_at,
	.open_wait = emulation_open_wait,
	.channel_start = channel_start,
	.channel_stop = channel_stop,
	.close_wait = emulation_close_wait,
	.activate_wait = declared_bdev_activate_wait,
	.deactivate_wait = declared_bdev_deactivate_wait,
	.cache_id = declared_bdev_cache_id,
	.extent_wait = extent_wait,
	.describe = emulation_describe,
	.destroy_wait = declared_bdev_destroy_wait,
	.hands_over = true,
};
