/* The null bdev, for measuring: it drops writes, and its reads leave the buffer alone. */
#include <penstock/bdev_rpc.h>
#include <penstock/env.h>

static void null_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	(void)channel;
	bdev_complete(io, 0);
}

static void save_config(const struct bdev *bdev, json_t *calls)
{
	config_call(calls, "bdev_null_create", bdev_json_geometry(bdev));
}

static void destroy_wait(struct bdev *bdev)
{
	free(bdev);
}

static const struct bdev_ops null_ops = {
	.submit = null_submit,
	.save_config = save_config,
	.destroy_wait = destroy_wait,
	.hands_over = true,
};

struct create_args {
	const char *name;
	uint64_t num_blocks;
	uint32_t block_size, physical_block_size;
	uuid_t uuid;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct bdev *bdev = zalloc(sizeof(*bdev));

	bdev->ops = &null_ops;
	bdev->product_name = "Null disk";
	bdev->name = string_copy(args->name);
	bdev->native_ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_WRITE_ZEROES);
	bdev->native_fua = true;
	bdev->exclusive = true;
	bdev->retention = BDEV_KEEPS_NOTHING;
	bdev->numa_node = ENV_ANY_NODE;
	uuid_copy(bdev->uuid, args->uuid);

	int rc = bdev_set_geometry(bdev, args->num_blocks, args->block_size,
				   args->physical_block_size, err);

	if (rc == 0)
		rc = bdev_register_wait(bdev, err);
	if (rc < 0) {
		free(bdev->name);
		free(bdev);
		return rc;
	}
	*result = json_string(args->name);
	return 0;
}

RPC_METHOD(bdev_null_create, create_wait, struct create_args,
	   RPC_RUNTIME | RPC_MAKES(bdev_kind, "name"),
	   "Creates a bdev that stores nothing, and returns its name.",
	   RPC_REQUIRED(name, "The new bdev's name"),
	   RPC_REQUIRED(num_blocks, "Its size in blocks"),
	   RPC_REQUIRED(block_size, "In bytes: a power of two, 512 or more"),
	   RPC_OPTIONAL(physical_block_size, "In bytes; the block size by default"),
	   RPC_OPTIONAL(uuid, "Random by default"), BDEV_NO_METADATA_PARAMS,
	   RPC_IGNORED(preferred_write_granularity), RPC_IGNORED(preferred_write_alignment),
	   RPC_IGNORED(optimal_write_size), RPC_IGNORED(preferred_unmap_granularity),
	   RPC_IGNORED(preferred_unmap_alignment));

struct resize_args {
	const char *name;
	uint64_t new_size;
};

static int resize_wait(const void *data, json_t **result, struct error *err)
{
	const struct resize_args *args = data;
	struct bdev *bdev = bdev_get_of_kind(args->name, &null_ops, err);

	(void)result;
	if (!bdev)
		return bdev_find(args->name) ? -EINVAL : err->code;
	if (args->new_size * MiB < bdev->size)
		return error_set(err, -EINVAL,
				 "bdev %s can only grow, and new_size is below its size",
				 bdev->name);
	return bdev_resize_wait(bdev, args->new_size * MiB, err);
}

RPC_METHOD(bdev_null_resize, resize_wait, struct resize_args,
	   RPC_RUNTIME | RPC_SETS(bdev_kind, "name"), "Makes a null bdev larger.",
	   RPC_REQUIRED(name, "The bdev"),
	   RPC_REQUIRED(new_size, "In MiB", RPC_RANGE(1, INT64_MAX / MiB)));

BDEV_DELETE_METHOD(bdev_null_delete, null_ops, "Deletes a null bdev.");
