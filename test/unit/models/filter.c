/* See filter.h. */
#include "filter.h"

#include "support/test.h"

static struct filter *filter_of(const struct bdev *bdev)
{
	return container_of(bdev, struct filter, bdev);
}

static void cipher(struct bdev_piece *piece)
{
	uint64_t *words = piece->buffer;

	if (filter_of(piece->channel->bdev)->kind != FILTER_CIPHER)
		return;
	for (uint64_t i = 0; i < piece->length / sizeof(*words); i++)
		words[i] ^= FILTER_KEY * UINT64_C(0x0101010101010101);
}

static void read_from_next(struct bdev_piece *piece)
{
	const struct filter *filter = filter_of(piece->channel->bdev);
	uint64_t tried = piece->scratch[0]++;

	if (!tried || (bdev_children_status(piece) && tried < ARRAY_SIZE(filter->bases))) {
		bdev_child_prepare(piece, 0, filter->bases[tried]);
		bdev_children_submit(piece, read_from_next);
	} else {
		cipher(piece);
		bdev_piece_end_as_children(piece);
	}
}

static void start_piece(struct bdev_piece *piece)
{
	const struct filter *filter = filter_of(piece->channel->bdev);
	uint64_t stripe = piece->offset / FILTER_STRIPE_BYTES;

	if (filter->kind == FILTER_STRIPE && piece->parent->op != BDEV_FLUSH) {
		bdev_child_prepare(piece, 0, filter->bases[stripe % 2])->offset =
			stripe / 2 * FILTER_STRIPE_BYTES + piece->offset % FILTER_STRIPE_BYTES;
	} else if (piece->parent->op == BDEV_READ) {
		read_from_next(piece);
		return;
	} else {
		cipher(piece);
		bdev_child_prepare(piece, 0, filter->bases[0]);
		bdev_child_prepare(piece, 1, filter->bases[1]);
	}
	bdev_children_submit(piece, bdev_piece_end_as_children);
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	enum filter_kind kind = filter_of(channel->bdev)->kind;

	bdev_make_pieces(channel, io, kind == FILTER_STRIPE ? FILTER_STRIPE_BYTES : 0,
			 kind == FILTER_CIPHER ? BDEV_PIECE_BUFFERED : BDEV_PIECE_IN_PLACE);
}

static struct bdev_desc *base_at(const struct bdev *bdev, unsigned index)
{
	return index < 2 ? filter_of(bdev)->bases[index] : NULL;
}

static int activate_wait(struct bdev *bdev, struct error *err)
{
	return bdev_activate_wait(base_at(bdev, 0), err)
		       ?: bdev_activate_wait(base_at(bdev, 1), err);
}

static void deactivate_wait(struct bdev *bdev)
{
	bdev_deactivate_wait(base_at(bdev, 0));
	bdev_deactivate_wait(base_at(bdev, 1));
}

static void destroy_wait(struct bdev *bdev)
{
	bdev_close_wait(base_at(bdev, 0));
	bdev_close_wait(base_at(bdev, 1));
	free(filter_of(bdev));
}

static const struct bdev_ops filter_ops = {
	.submit = submit,
	.start_piece = start_piece,
	.base = base_at,
	.is_filter = true,
	.activate_wait = activate_wait,
	.deactivate_wait = deactivate_wait,
	.destroy_wait = destroy_wait,
};

struct filter *filter_create_wait(const char *name, enum filter_kind kind, struct bdev *first,
				  struct bdev *second, bool to_insert)
{
	struct bdev_open_options options = {
		.access = BDEV_ACCESS_CLAIM, .user = name, .to_insert = to_insert};
	struct filter *filter = zalloc(sizeof(*filter));
	unsigned ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_FLUSH);

	filter->kind = kind;
	filter->bdev = (struct bdev){
		.ops = &filter_ops,
		.product_name = "Filter",
		.name = string_copy(name),
		.size = first->size,
		.block_size = first->block_size,
		.native_ops = kind == FILTER_CIPHER ? ops : BIT(BDEV_OP_COUNT) - 1,
		.native_fua = true,
		.exclusive = first->exclusive && second->exclusive,
		.numa_node = first->numa_node,
		.child_count = 2,
	};
	CHECK_EQ(bdev_open_wait(first, &options, &filter->bases[0], NULL), 0);
	options.to_insert = false;
	CHECK_EQ(bdev_open_wait(second, &options, &filter->bases[1], NULL), 0);
	CHECK_EQ(bdev_register_wait(&filter->bdev, NULL), 0);
	return filter;
}
