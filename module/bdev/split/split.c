/* The split bdev: equal, consecutive parts of a base bdev. */
#include <inttypes.h>
#include <penstock/bdev_declaration.h>
#include <penstock/bdev_rpc.h>
#include <penstock/log.h>

#define MAX_PARTS 65536

struct split {
	struct bdev_declaration declaration;
	uint32_t count;
	uint64_t part_bytes; /* 0 until a base has been shared out, if no size was given */
};

struct part {
	struct declared_bdev disk;
	uint64_t offset;
};

struct part_channel {
	struct bdev_channel base;
	const struct bdev_desc *lower;
	uint64_t offset;
};

/* A part. */

static uint64_t offset_of(const struct bdev *bdev)
{
	return container_of(bdev, struct part, disk.bdev)->offset;
}

static void part_submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct part_channel *channel = container_of(base, struct part_channel, base);

	if (likely(io->op != BDEV_FLUSH))
		io->offset += channel->offset;
	bdev_forward(bdev_channel(channel->lower), io);
}

static void part_channel_start(struct bdev_channel *base)
{
	struct part_channel *channel = container_of(base, struct part_channel, base);

	channel->lower = declared_bdev_base(base->bdev);
	channel->offset = offset_of(base->bdev);
}

static int part_extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	return bdev_extent_wait(declared_bdev_base(bdev), offset_of(bdev) + offset, length);
}

static void part_describe(const struct bdev *bdev, json_t *specific)
{
	json_object_set_new(specific, "split",
			    json_pack("{s:s, s:o}", "base_bdev",
				      bdev_of(declared_bdev_base(bdev))->name, "offset_blocks",
				      rpc_json_u64(offset_of(bdev) / bdev->block_size)));
}

static const struct bdev_ops part_ops = {
	.channel_size = sizeof(struct part_channel),
	.submit = part_submit,
	.base = declared_bdev_base_at,
	.channel_start = part_channel_start,
	.activate_wait = declared_bdev_activate_wait,
	.deactivate_wait = declared_bdev_deactivate_wait,
	.cache_id = declared_bdev_cache_id,
	.extent_wait = part_extent_wait,
	.describe = part_describe,
	.destroy_wait = declared_bdev_destroy_wait,
	.hands_over = true,
};

static int add_part_wait(struct bdev_declaration *split, uint32_t index, uint64_t size,
			 struct error *err)
{
	struct part *part = declared_bdev_create(split, sizeof(*part), &part_ops);
	struct bdev *bdev = &part->disk.bdev;

	part->offset = index * size;
	bdev->product_name = "Split Disk";
	bdev->name = string_printf("%sp%u", bdev_declaration_stem(split), index);
	bdev->size = size;

	/* The same part of the same disk has the same UUID after a restart. */
	AUTO_FREE char *range = string_printf("%" PRIu64 "+%" PRIu64, part->offset, size);

	return declared_bdev_register_wait(&part->disk, range, err);
}

/* A split. */

static struct split *split_of(const struct bdev_declaration *declaration)
{
	return container_of(declaration, struct split, declaration);
}

static int build_wait(struct bdev_declaration *declaration, struct error *err)
{
	struct split *split = split_of(declaration);
	struct bdev_shape base = bdev_shape(bdev_of(declaration->base));
	uint64_t size = split->part_bytes ?: round_down(base.size / split->count, base.block_size);

	if (size == 0 || size > base.size)
		return error_set(err, -EINVAL,
				 "its %" PRIu64
				 " bytes are too few; lower split_count or split_size_mb",
				 base.size);
	if (size % base.block_size)
		return error_set(err, -EINVAL,
				 "split_size_bytes must be a multiple of its block size, %u",
				 base.block_size);

	uint32_t count = MIN(split->count, base.size / size);
	int rc = 0;

	if (count < split->count)
		log_warning("bdev %s has room for only %u of %u parts",
			    bdev_of(declaration->base)->name, count, split->count);
	for (uint32_t i = 0; i < count && rc == 0; i++)
		rc = add_part_wait(declaration, i, size, err);
	/* A base that has grown by the next time must not move the parts off their data. */
	if (rc == 0)
		split->part_bytes = size;
	return rc;
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct bdev_declaration *declaration = bdev_declaration_of(object);
	const struct split *split = split_of(declaration);
	bool in_mib = split->part_bytes % MiB == 0;

	config_call(calls, "bdev_split_create",
		    json_pack("{s:s, s:i, s:o}", "base_bdev",
			      bdev_declaration_base_name(declaration), "split_count", split->count,
			      in_mib ? "split_size_mb" : "split_size_bytes",
			      rpc_json_u64(split->part_bytes / (in_mib ? MiB : 1))));
}

static const struct config_kind split_kind = {
	.name = "split",
	.subsystem = "bdev",
	.stage = CONFIG_PROVISIONS,
	.save = save,
	.hands_over = true,
};

static bool makes_name(const struct bdev_declaration *declaration, const char *name)
{
	unsigned long index;

	return bdev_name_is_part(name, bdev_declaration_stem(declaration), 'p', &index) &&
	       index < split_of(declaration)->count;
}

static void destroy(struct bdev_declaration *declaration)
{
	free(split_of(declaration));
}

static const struct bdev_declaration_ops split_ops = {
	.user = "its split",
	.build_wait = build_wait,
	.kind = &split_kind,
	.makes_name = makes_name,
	.destroy = destroy,
};

static struct bdev_declaration *find_split(const char *base_name)
{
	struct bdev_declaration *split = bdev_declaration_next(&split_ops, NULL);

	while (split && !bdev_declaration_is_on(split, base_name))
		split = bdev_declaration_next(&split_ops, split);
	return split;
}

/* Methods. SPDK answers every failure of these with "invalid parameters". */

struct split_args {
	const char *base_bdev;
	uint32_t split_count;
	uint64_t split_size_mb, split_size_bytes;
};

static json_t *part_names(const struct split *split)
{
	json_t *names = json_array();
	const struct declared_bdev *part;

	list_for_each(part, &split->declaration.bdevs, link)
		json_array_append_new(names, json_string(part->bdev.name));
	return names;
}

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct split_args *args = data;

	if (args->split_size_mb && args->split_size_bytes)
		return error_set(err, RPC_INVALID_PARAMS,
				 "give split_size_mb or split_size_bytes, not both");
	if (find_split(args->base_bdev))
		return error_set(
			err, RPC_INVALID_PARAMS,
			"File exists: bdev %s is split already; call bdev_split_delete first",
			args->base_bdev);

	struct split *split = zalloc(sizeof(*split));

	split->count = args->split_count;
	split->part_bytes = args->split_size_bytes ?: args->split_size_mb * MiB;
	if (bdev_declare_wait(&split->declaration, &split_ops, args->base_bdev, err))
		return RPC_INVALID_PARAMS;
	*result = part_names(split);
	return 0;
}

RPC_METHOD(bdev_split_create, create_wait, struct split_args,
	   RPC_RUNTIME | RPC_MAKES(split_kind, "base_bdev"),
	   "Splits a bdev into equal parts, now or when it appears, and returns their names.",
	   RPC_REQUIRED(base_bdev, "The bdev to split"),
	   RPC_REQUIRED(split_count, "The number of parts", RPC_RANGE(1, MAX_PARTS)),
	   RPC_OPTIONAL(split_size_mb, "Each part's size in MiB; by default they fill the base",
			RPC_RANGE(0, INT64_MAX / MiB)),
	   RPC_OPTIONAL(split_size_bytes, "The same in bytes, in place of split_size_mb"));

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	const struct split_args *args = data;
	struct bdev_declaration *split = find_split(args->base_bdev);

	(void)result;
	if (!split)
		return error_set(
			err, RPC_INVALID_PARAMS,
			"No such file or directory: bdev %s is not split; give the name of the base, not of a part",
			args->base_bdev);

	AUTO_FREE char *stem = string_copy(bdev_declaration_stem(split));

	if (bdev_withdraw_wait(split, err))
		return err->code;
	bdev_settings_forget(stem, 'p');
	return 0;
}

RPC_METHOD(bdev_split_delete, delete_wait, struct split_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(split_kind, "base_bdev"),
	   "Deletes the parts of a split bdev. The data stays on the base.",
	   RPC_REQUIRED(base_bdev, "The bdev that was split"));
