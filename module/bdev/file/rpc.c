/* The file bdev's methods, under both of SPDK's names for it. */
#include "file.h"

#include <penstock/bdev_rpc.h>

static int create_wait(const struct file_options *options, const struct bdev_ops *ops,
		       json_t **result, struct error *err)
{
	int rc = options->block_size ? bdev_check_block_size("block_size", options->block_size, err)
				     : 0;

	if (rc == 0)
		rc = file_create_wait(options, ops, err);
	if (rc == 0)
		*result = json_string(options->name);
	return rc;
}

static int rescan_wait(const struct bdev_name_args *args, const struct bdev_ops *ops,
		       struct error *err)
{
	struct bdev *bdev = bdev_get_of_kind(args->name, ops, err);

	return bdev ? file_rescan_wait(bdev, err) : err->code;
}

static int uring_create_wait(const void *args, json_t **result, struct error *err)
{
	int rc = create_wait(args, &file_uring_ops, result, err);

	/* SPDK has one code for every failure of this method. */
	return rc < 0 && rc != RPC_PEER_LACKS_IT ? RPC_INTERNAL_ERROR : rc;
}

static int aio_create_wait(const void *args, json_t **result, struct error *err)
{
	return create_wait(args, &file_aio_ops, result, err);
}

static int uring_rescan_wait(const void *args, json_t **result, struct error *err)
{
	(void)result;
	return rescan_wait(args, &file_uring_ops, err);
}

static int aio_rescan_wait(const void *args, json_t **result, struct error *err)
{
	(void)result;
	return rescan_wait(args, &file_aio_ops, err);
}

static int clear_flush_failure_wait(const void *args, json_t **result, struct error *err)
{
	const char *name = ((const struct bdev_name_args *)args)->name;
	struct bdev *bdev = bdev_get_of_kind(name, &file_aio_ops, NULL);

	(void)result;
	if (!bdev && !(bdev = bdev_get_of_kind(name, &file_uring_ops, err)))
		return err->code;
	return file_clear_failure_wait(bdev, err);
}

static bool is_remote(const json_t *params)
{
	return file_was_on_network(json_object_get(params, CONFIG_IDENTITY));
}

#define CREATE_PARAMS                                                                      \
	RPC_REQUIRED(name, "The new bdev's name"),                                         \
		RPC_REQUIRED(filename, "The path of a raw image or a block device"),       \
		RPC_OPTIONAL(block_size,                                                   \
			     "In bytes; by default a device's own, and 512 for an image"), \
		RPC_OPTIONAL(readonly, "Opens the file only for reading"),                 \
		RPC_OPTIONAL(uuid, "Random by default"),                                   \
		RPC_SAVED(identity, "Says that the file was on a network file system")

RPC_METHOD(bdev_uring_create, uring_create_wait, struct file_options,
	   RPC_RUNTIME | RPC_GUARDED | RPC_MAKES(bdev_kind, "name", .is_remote = is_remote),
	   "Creates a bdev on a file or a block device, and returns its name.", CREATE_PARAMS);

RPC_METHOD(bdev_aio_create, aio_create_wait, struct file_options,
	   RPC_RUNTIME | RPC_GUARDED | RPC_MAKES(bdev_kind, "name", .is_remote = is_remote),
	   "Creates the same kind of bdev as bdev_uring_create does, and returns its name.",
	   CREATE_PARAMS,
	   RPC_OPTIONAL(fallocate, "Has no effect: unmap and write zeroes always work"),
	   RPC_IGNORED(nowait));

RPC_METHOD(bdev_uring_rescan, uring_rescan_wait, struct bdev_name_args, RPC_RUNTIME,
	   "Gives a bdev from bdev_uring_create the size that its file has now.",
	   RPC_REQUIRED(name, "The bdev"));

RPC_METHOD_LIKE(bdev_aio_rescan, aio_rescan_wait, bdev_uring_rescan,
		"Gives a bdev from bdev_aio_create the size that its file has now.");

RPC_METHOD_LIKE(bdev_clear_flush_failure, clear_flush_failure_wait, bdev_uring_rescan,
		"Lets a file bdev's flushes succeed again, after one has failed in any daemon.");

BDEV_DELETE_METHOD(bdev_uring_delete, file_uring_ops,
		   "Deletes a bdev from bdev_uring_create. Its file stays.");

BDEV_DELETE_METHOD(bdev_aio_delete, file_aio_ops,
		   "Deletes a bdev from bdev_aio_create. Its file stays.");
