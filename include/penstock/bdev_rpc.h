/* What the methods of bdev modules have in common. */
#pragma once

#include <penstock/bdev_identity.h>
#include <penstock/bdev_module.h>
#include <penstock/rpc.h>

struct bdev_name_args {
	const char *name;
};

/* Declares the usual delete method for the bdevs that have these ops. */
#define BDEV_DELETE_METHOD(method, ops, text)                                                      \
	static int method##_wait(const void *args, json_t **result, struct error *err)             \
	{                                                                                          \
		(void)result;                                                                      \
		return bdev_delete_wait(((const struct bdev_name_args *)args)->name, &(ops), err); \
	}                                                                                          \
	RPC_METHOD(method, method##_wait, struct bdev_name_args,                                   \
		   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(bdev_kind, "name"), text,               \
		   RPC_REQUIRED(name, "The bdev"))

/* SPDK's parameters for metadata and protection information, which no bdev has. */
#define BDEV_NO_METADATA_PARAMS                                                          \
	RPC_ONLY(md_size, 0), RPC_ONLY(dif_type, 0), RPC_ONLY(dif_is_head_of_md, false), \
		RPC_ONLY(dif_pi_format, 0)

/* The error (-EINVAL) names `parameter`. */
int bdev_check_block_size(const char *parameter, uint32_t block_size, struct error *err);

/* Checks the parameters of these names, and sets the bdev's sizes. The physical size may be 0. */
int bdev_set_geometry(struct bdev *bdev, uint64_t num_blocks, uint32_t block_size,
		      uint32_t physical_block_size, struct error *err);

/* A new object with name, num_blocks, block_size, physical_block_size and uuid. */
json_t *bdev_json_geometry(const struct bdev *bdev);
