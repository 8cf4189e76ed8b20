/*
 * raid0 and concat, which keep each byte on one leg. Both lay their data out as SPDK does: raid0
 * deals strips to the legs in turn, and concat fills each leg's whole strips before the next leg.
 *
 * So whatever a range of the array has on one leg is a single range there.
 */
#include "raid.h"

#include <inttypes.h>
#include <penstock/log.h>
#include <string.h>

struct stripe {
	struct array_disk disk;
	unsigned strip_shift;
	uint64_t starts[]; /* for concat: where each leg begins, and then the end */
};

/* Where a byte lies, and how many more follow it there. */
struct place {
	unsigned slot;
	uint64_t offset, length;
};

static const struct stripe *stripe_of(const struct bdev *bdev)
{
	return container_of(bdev, struct stripe, disk.bdev);
}

/* The layout. Offsets on a leg count from the start of its data. */

static struct place locate(const struct stripe *stripe, uint64_t offset)
{
	const struct array *array = stripe->disk.array;

	if (array->level == RAID_0) {
		uint64_t strip = offset >> stripe->strip_shift, size = BIT(stripe->strip_shift);
		uint64_t skip = offset & (size - 1);

		return (struct place){strip % array->leg_count,
				      strip / array->leg_count * size + skip, size - skip};
	}

	unsigned slot = 0;

	for (unsigned end = array->leg_count; end - slot > 1;) {
		unsigned middle = (slot + end) / 2;

		if (offset < stripe->starts[middle])
			end = middle;
		else
			slot = middle;
	}
	return (struct place){slot, offset - stripe->starts[slot],
			      stripe->starts[slot + 1] - offset};
}

/* How much of the array below `offset` is on that leg. */
static uint64_t share_below(const struct stripe *stripe, unsigned slot, uint64_t offset)
{
	const struct array *array = stripe->disk.array;
	uint64_t size = BIT(stripe->strip_shift), whole = 0, start = stripe->starts[slot];

	if (array->level == RAID_0) {
		uint64_t row = size * array->leg_count;

		whole = offset / row * size;
		offset %= row;
		start = slot * size;
	} else {
		size = stripe->starts[slot + 1] - start;
	}
	return whole + MIN(offset - MIN(offset, start), size);
}

static uint64_t offset_in_array(const struct stripe *stripe, unsigned slot, uint64_t offset)
{
	const struct array *array = stripe->disk.array;
	uint64_t size = BIT(stripe->strip_shift);

	if (array->level == RAID_CONCAT)
		return stripe->starts[slot] + offset;
	return (offset / size * array->leg_count + slot) * size + offset % size;
}

/* On a reactor. */

static uint64_t measure(struct bdev_channel *channel, const struct bdev_io *io, uint64_t offset)
{
	(void)io;
	return locate(stripe_of(channel->bdev), offset).length;
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	const struct stripe *stripe = stripe_of(channel->bdev);
	const struct array *array = stripe->disk.array;
	struct place place = locate(stripe, io->offset);

	if (likely(io->length <= place.length && io->op != BDEV_FLUSH)) {
		io->offset = data_offset(array) + place.offset;
		bdev_forward(bdev_channel(array->legs[place.slot].desc), io);
	} else if (io->op == BDEV_READ || io->op == BDEV_WRITE) {
		bdev_divide_at(channel, io, measure);
	} else {
		bdev_make_pieces(channel, io, 0, BDEV_PIECE_IN_PLACE);
	}
}

/* A request with no data takes one child for each leg, however many strips it spans. */
static void start_piece(struct bdev_piece *piece)
{
	const struct stripe *stripe = stripe_of(piece->channel->bdev);
	const struct array *array = stripe->disk.array;

	for (unsigned slot = 0; slot < array->leg_count; slot++) {
		uint64_t start = share_below(stripe, slot, piece->offset);
		uint64_t end = share_below(stripe, slot, piece->offset + piece->length);

		if (start == end && piece->parent->op != BDEV_FLUSH)
			continue;

		struct bdev_io *io = bdev_child_prepare(piece, slot, array->legs[slot].desc);

		io->offset = start == end ? 0 : data_offset(array) + start;
		io->length = end - start;
	}
	bdev_children_submit(piece, bdev_piece_end_as_children);
}

/* In a fiber. */

static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	const struct stripe *stripe = stripe_of(bdev);
	const struct array *array = stripe->disk.array;
	unsigned first = locate(stripe, offset).slot;
	uint64_t end = offset + *length;
	int mapped = 0;

	for (unsigned i = 0; i < array->leg_count; i++) {
		unsigned slot = (first + i) % array->leg_count;
		uint64_t start = share_below(stripe, slot, offset);
		uint64_t share = share_below(stripe, slot, end) - start, run = share;

		if (!share)
			continue;

		int rc = bdev_extent_wait(array->legs[slot].desc, data_offset(array) + start, &run);

		if (rc < 0)
			return rc;
		if (!i)
			mapped = rc;
		if (rc != mapped || run < share)
			end = offset_in_array(stripe, slot, rc == mapped ? start + run : start);
	}
	*length = end - offset;
	return mapped;
}

static void deactivate_wait(struct bdev *bdev)
{
	for_each_slot(leg, array_of(bdev))
		bdev_deactivate_wait(leg->desc);
}

static int activate_wait(struct bdev *bdev, struct error *err)
{
	int rc = 0;

	for_each_slot(leg, array_of(bdev))
		rc = rc ?: bdev_activate_wait(leg->desc, err);
	if (rc)
		deactivate_wait(bdev);
	return rc;
}

static bool cache_id(const struct bdev *bdev, uuid_t id)
{
	uuid_clear(id);
	for_each_slot(leg, array_of(bdev)) {
		uuid_t so_far, own;

		if (!bdev_cache_id(bdev_of(leg->desc), own))
			return false;
		uuid_copy(so_far, id);
		uuid_generate_sha1(id, so_far, (const char *)own, sizeof(own));
	}
	return true;
}

static void destroy_wait(struct bdev *bdev)
{
	array_disk_free(container_of(bdev, struct array_disk, bdev));
}

static const struct bdev_ops stripe_ops = {
	.submit = submit,
	.start_piece = start_piece,
	.base = array_disk_base,
	.activate_wait = activate_wait,
	.deactivate_wait = deactivate_wait,
	.extent_wait = extent_wait,
	.cache_id = cache_id,
	.describe = array_disk_describe,
	.destroy_wait = destroy_wait,
	.hands_over = true,
};

/* Starting. */

/* A leg of a concat keeps the size that it first had, or the data of later legs would move. */
static uint64_t usable_size(const struct leg *leg)
{
	const struct array *array = leg->array;
	uint64_t size = leg_room(leg);

	if (array->level == RAID_CONCAT && (leg->super || leg->data_size))
		return leg->super ? leg->super->data_size : leg->data_size;
	for_each_slot(other, array)
		if (array->level == RAID_0)
			size = MIN(size, leg_room(other));
	return round_down(size, array->strip_kib * KiB);
}

static int measure_array(const struct array *array, uint64_t *size, struct error *err)
{
	*size = 0;
	for_each_slot(leg, array) {
		if (!range_fits(*size, usable_size(leg), INT64_MAX))
			return error_set(err, -EINVAL, "its legs have more than %" PRId64 " bytes",
					 INT64_MAX);
		*size += usable_size(leg);
	}
	return 0;
}

static void fix_sizes(struct array *array)
{
	for_each_slot(leg, array)
		leg->data_size = usable_size(leg);
	config_changed(&array->config);
}

/* Returns 1 where the legs are to be formatted. */
static int check_legs(const struct array *array, struct error *err)
{
	bool formats = array->has_superblock && array_may_format(array);

	if (array_check_complete(array, err))
		return -ENODEV;
	for_each_slot(leg, array) {
		if (!leg->desc)
			return error_set(err, -ENODEV,
					 "it lacks leg %u; give it with bdev_raid_add_base_bdev",
					 slot_of(leg));
		if (array->has_superblock && !formats && !leg->super)
			return error_set(err, -EINVAL, "bdev %s does not have its superblock",
					 leg->waiter.name);
	}
	return formats;
}

static int write_superblock_wait(struct leg *leg, struct error *err)
{
	AUTO_FREE struct superblock *super = zalloc_aligned(sizeof(*super));
	bool was_active = leg->desc->active;
	int rc = bdev_activate_wait(leg->desc, err);

	array_describe_in(leg->array, super);
	super->slot = slot_of(leg);
	super->data_size = leg->data_size;
	for (unsigned copy = 0; copy < SUPERBLOCK_COPIES && !rc; copy++)
		if ((rc = superblock_write_wait(leg->desc, super, copy)))
			error_set(err, rc, "cannot write the superblock of bdev %s: %s",
				  leg->waiter.name, strerror(-rc));
	if (!was_active)
		bdev_deactivate_wait(leg->desc);
	return rc ?: leg_read_superblock_wait(leg, err);
}

/* The lock keeps guests from activating or deactivating it meanwhile. */
void stripe_leg_replaced_wait(struct leg *leg)
{
	struct bdev *bdev = leg->array->bdev;
	struct error err;

	if (bdev->ref.going)
		return;
	ref_lock_wait(&bdev->ref);
	if (write_superblock_wait(leg, &err))
		log_error("array %s: %s", leg->array->name, err.message);
	ref_unlock(&bdev->ref);
}

int stripe_start_wait(struct array *array, struct error *err)
{
	uint64_t size;
	int formats = check_legs(array, err);
	int rc = formats < 0 ? formats : measure_array(array, &size, err);

	if (rc)
		return rc;

	struct stripe *stripe = zalloc(sizeof(*stripe) + (array->leg_count + 1) * sizeof(uint64_t));
	struct bdev *bdev = &stripe->disk.bdev;

	array_disk_init(&stripe->disk, array, &stripe_ops);
	fix_sizes(array);
	stripe->strip_shift = __builtin_ctzll(array->strip_kib * KiB);
	bdev->size = size;
	bdev->child_count = array->leg_count;
	for_each_slot(leg, array) {
		stripe->starts[slot_of(leg) + 1] = stripe->starts[slot_of(leg)] + leg->data_size;
		if (!leg_shape(leg).unmaps)
			bdev->native_ops &= ~BIT(BDEV_UNMAP);
		if (formats && !rc)
			rc = write_superblock_wait(leg, err);
	}
	if (rc) {
		free(bdev->name);
		free(stripe);
		return rc;
	}
	return array_disk_register_wait(&stripe->disk, err);
}

void stripe_grow_wait(struct array *array)
{
	struct error err;
	uint64_t size;

	if (array->level != RAID_0 || array->bdev->ref.going)
		return;
	if (!measure_array(array, &size, &err)) {
		fix_sizes(array);
		if (!bdev_resize_wait(array->bdev, size, &err))
			return;
	}
	log_error("array %s cannot grow: %s", array->name, err.message);
}
