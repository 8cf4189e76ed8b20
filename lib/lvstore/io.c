/*
 * A volume's requests, on the reactor that submits them. A read or an overwrite is looked up, given
 * its offset on the base and passed on; it takes no lock and writes nothing that is shared. What
 * would change the map goes to the mapper.
 *
 * A request can be divided only twice. A read or a write is divided into runs of one source, or
 * at clusters where it changes the map, and then at granules if the map has changed meanwhile.
 * Write zeroes is divided at clusters and at granules, and an unmap at leaves and at clusters.
 */
#include "internal.h"

#include <penstock/bdev_piece.h>
#include <string.h>

static ALWAYS_INLINE void forward_to(struct disk_channel *channel, struct bdev_io *io,
				     uint32_t source)
{
	const struct lvstore *store = channel->store;

	io->offset = cluster_offset(store, source) + (io->offset & (store->cluster_size - 1));
	bdev_forward(bdev_channel(channel->lower), io);
}

static bool crosses(const struct bdev_io *io, uint64_t boundary)
{
	return (io->offset & (boundary - 1)) + io->length > boundary;
}

static void read_image(struct disk_channel *channel, struct bdev_io *io)
{
	const struct lvol *volume = channel->volume;

	if (length_in_image(volume, io->offset, io->length) == io->length)
		bdev_forward(bdev_channel(volume->disk->image), io);
	else
		bdev_make_pieces(&channel->base, io, 0, BDEV_PIECE_BUFFERED);
}

/* An image may end within one of the store's blocks. The piece's buffer begins as zeros. */
static void read_end_of_image(struct bdev_piece *piece)
{
	const struct lvol *volume = disk_channel_of(piece->channel)->volume;
	struct iovec iov = {piece->buffer, length_in_image(volume, piece->offset, piece->length)};

	if (!iov.iov_len) {
		bdev_piece_end(piece, 0);
		return;
	}

	struct bdev_io *child = bdev_child_prepare(piece, 0, volume->disk->image);

	_Static_assert(sizeof(iov) <= sizeof(piece->scratch), "it must last");
	child->iov = memcpy(piece->scratch, &iov, sizeof(iov));
	child->length = iov.iov_len;
	bdev_children_submit(piece, bdev_piece_end_as_children);
}

static void read_from(struct disk_channel *channel, struct bdev_io *io, uint32_t source)
{
	const struct lvol *volume = channel->volume;

	if (is_cluster(source)) {
		forward_to(channel, io, source);
	} else if (source == SOURCE_LOST) {
		bdev_complete(io, -EIO);
	} else if (is_from_image(volume, io->offset >> channel->store->cluster_shift, source)) {
		read_image(channel, io);
	} else {
		iov_zero(io->iov, io->iov_count, 0, io->length);
		bdev_complete(io, 0);
	}
}

/* What the granules that a request touches have in common. */
struct survey {
	uint32_t entry;
	uint32_t source; /* of the first */
	bool one_source, all_owned, all_zeros;
};

static struct survey survey_once(const struct disk_channel *channel, const struct bdev_io *io)
{
	const struct lvstore *store = channel->store;
	uint32_t cluster = io->offset >> store->cluster_shift;
	struct place place = place_of(store->arena, channel->volume, cluster);
	uint64_t granules = granules_touched(store, io->offset, io->length);
	struct survey found = {.entry = place.entry,
			       .source = source_at(store->arena, place.entry, lowest_bit(granules)),
			       .one_source = true};

	found.all_owned = io->op != BDEV_READ && place_owns(store->arena, place, found.source);
	found.all_zeros = is_zeros(channel->volume, cluster, found.source);
	while (is_table(place.entry) && (granules &= granules - 1)) {
		uint32_t source = source_at(store->arena, place.entry, lowest_bit(granules));

		if (source == found.source)
			continue;
		found.one_source = false;
		found.all_owned = found.all_owned && place_owns(store->arena, place, source);
		found.all_zeros = found.all_zeros && is_zeros(channel->volume, cluster, source);
	}
	return found;
}

static struct survey survey(const struct disk_channel *channel, const struct bdev_io *io)
{
	struct survey found;

	do
		found = survey_once(channel, io);
	while (has_left_table(channel->volume, io->offset >> channel->store->cluster_shift,
			      found.entry));
	return found;
}

/* A hint, since the map may change: each piece is looked up again. */
static uint64_t measure_run(struct bdev_channel *base, const struct bdev_io *io, uint64_t offset)
{
	const struct lvol *volume = disk_channel_of(base)->volume;
	const struct lvstore *store = volume->store;
	uint32_t cluster = offset >> store->cluster_shift, within = offset % store->cluster_size;
	uint64_t length = MIN(io->offset + io->length - offset, store->cluster_size - within);
	uint64_t touched = granules_touched(store, offset, length);
	struct layout layout;

	map_layout(volume, cluster, &layout);
	if (io->op == BDEV_WRITE && touched & ~layout.owned)
		return length;

	const struct part *part = layout.parts;

	while (!(part->granules & BIT(lowest_bit(touched))))
		part++;

	uint64_t others = touched & ~part->granules;

	return others ? ((uint64_t)lowest_bit(others) << store->granule_shift) - within : length;
}

static void divide(struct disk_channel *channel, struct bdev_io *io, uint32_t boundary)
{
	if (io->op <= BDEV_WRITE && !bdev_is_divided(&channel->base, io))
		bdev_divide_at(&channel->base, io, measure_run);
	else
		bdev_divide(&channel->base, io, boundary);
}

static void submit_in_cluster(struct disk_channel *channel, struct bdev_io *io)
{
	uint32_t granule_size = channel->store->granule_size;
	bool zeroes = io->op == BDEV_WRITE_ZEROES;
	bool aligned = !((io->offset | io->length) & (granule_size - 1));
	struct survey found = survey(channel, io);

	if (io->op == BDEV_READ && found.one_source) {
		read_from(channel, io, found.source);
		return;
	}
	if (found.all_zeros && (zeroes || io->op == BDEV_UNMAP)) {
		bdev_complete(io, 0);
		return;
	}

	bool erases = io->op == BDEV_UNMAP || (zeroes && aligned && io->flags & BDEV_IO_MAY_UNMAP);
	bool in_place = found.all_owned && !erases;

	if (in_place && found.one_source)
		forward_to(channel, io, found.source);
	else if (in_place || io->op == BDEV_READ ||
		 (zeroes && !aligned && crosses(io, granule_size)))
		divide(channel, io, granule_size);
	else
		mapper_submit(channel, io);
}

static void submit_unmap(struct disk_channel *channel, struct bdev_io *io)
{
	const struct lvstore *store = channel->store;
	const struct lvol *volume = channel->volume;
	uint64_t leaf_size = (uint64_t)store->cluster_size * NODE_SLOTS;
	uint32_t cluster = io->offset >> store->cluster_shift;

	if (crosses(io, leaf_size))
		bdev_divide(&channel->base, io, leaf_size);
	else if (place_of(store->arena, volume, cluster).leaf == LEAF_EMPTY &&
		 is_zeros(volume, cluster, SOURCE_NONE))
		bdev_complete(io, 0);
	else if (crosses(io, store->cluster_size))
		bdev_divide(&channel->base, io, store->cluster_size);
	else
		submit_in_cluster(channel, io);
}

/* Flushes. The store must see their results, since one that fails has lost the cache. */

/* Once the store has absorbed a loss, the bdev layer fails the flushes that were under way. */
static void flush_done(struct bdev_piece *piece)
{
	struct lvstore *store = disk_channel_of(piece->channel)->volume->store;
	int status = bdev_children_status(piece);

	if (status) {
		store_note_loss(store);
		mapper_wake(store);
	} else if (store_has_new_losses(store)) {
		status = -ENOTRECOVERABLE;
	}
	bdev_piece_end(piece, status);
}

void disk_start_piece(struct bdev_piece *piece)
{
	if (piece->parent->op == BDEV_READ) {
		read_end_of_image(piece);
		return;
	}
	bdev_child_prepare(piece, 0, disk_channel_of(piece->channel)->lower);
	bdev_children_submit(piece, flush_done);
}

/* Otherwise every record that the volume depends on has been written, and needs only the flush. */
static bool flush_needs_mapper(const struct lvol *volume)
{
	const struct lvstore *store = volume->store;

	return store_has_new_losses(store) || load_acquire(store->journal_is_lost) ||
	       load_acquire(volume->commit_needed) > load_acquire(store->commit_count);
}

/* Every request. */

static __attribute__((noinline)) void submit_with_care(struct disk_channel *channel,
						       struct bdev_io *io)
{
	const struct lvstore *store = channel->store;

	if (io->op == BDEV_FLUSH && flush_needs_mapper(channel->volume))
		mapper_submit(channel, io);
	else if (io->op == BDEV_FLUSH)
		bdev_make_pieces(&channel->base, io, 0, BDEV_PIECE_IN_PLACE);
	else if (io->op != BDEV_READ && load_once(store->read_only))
		bdev_complete(io, -EROFS);
	else if (io->op == BDEV_UNMAP)
		submit_unmap(channel, io);
	else if (crosses(io, store->cluster_size))
		divide(channel, io, store->cluster_size);
	else
		submit_in_cluster(channel, io);
}

void disk_submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct disk_channel *channel = disk_channel_of(base);
	const struct lvstore *store = channel->store;

	if (likely(io->op <= BDEV_WRITE && !crosses(io, store->cluster_size))) {
		const struct arena *arena = store->arena;
		struct place place =
			place_of(arena, channel->volume, io->offset >> store->cluster_shift);

		if (likely(is_cluster(place.entry)) &&
		    (io->op == BDEV_READ ||
		     (place_owns(arena, place, place.entry) && !load_once(store->read_only)))) {
			forward_to(channel, io, place.entry);
			return;
		}
	}
	submit_with_care(channel, io);
}

void disk_resume(struct bdev_channel *base, struct bdev_io *io)
{
	struct disk_channel *channel = disk_channel_of(base);

	if (io->op == BDEV_FLUSH)
		bdev_make_pieces(base, io, 0, BDEV_PIECE_IN_PLACE);
	else if (crosses(io, channel->store->granule_size))
		bdev_divide(&channel->base, io, channel->store->granule_size);
	else
		submit_with_care(channel, io);
}
