/* Parameters that the create methods of several modules share. */
#include <inttypes.h>
#include <penstock/bdev_rpc.h>

int bdev_check_block_size(const char *parameter, uint32_t block_size, struct error *err)
{
	if (is_power_of_two(block_size) && block_size >= 512 && block_size <= BDEV_MAX_BLOCK_SIZE)
		return 0;
	return error_set(err, -EINVAL, "%s is %u, and must be a power of two from 512 to %" PRIu64,
			 parameter, block_size, BDEV_MAX_BLOCK_SIZE);
}

int bdev_set_geometry(struct bdev *bdev, uint64_t num_blocks, uint32_t block_size,
		      uint32_t physical_block_size, struct error *err)
{
	int rc = bdev_check_block_size("block_size", block_size, err);

	if (rc == 0 && physical_block_size)
		rc = bdev_check_block_size("physical_block_size", physical_block_size, err);
	if (rc < 0)
		return rc;

	uint64_t max_blocks = INT64_MAX / block_size;

	if (num_blocks == 0 || num_blocks > max_blocks)
		return error_set(err, -EINVAL,
				 "num_blocks is %" PRIu64 ", and must be from 1 to %" PRIu64,
				 num_blocks, max_blocks);
	bdev->size = num_blocks * block_size;
	bdev->block_size = block_size;
	bdev->physical_block_size = MAX(physical_block_size, block_size);
	return 0;
}

json_t *bdev_json_geometry(const struct bdev *bdev)
{
	return json_pack("{s:s, s:o, s:i, s:i, s:o}", "name", bdev->name, "num_blocks",
			 rpc_json_u64(bdev->size / bdev->block_size), "block_size",
			 bdev->block_size, "physical_block_size", bdev->physical_block_size, "uuid",
			 rpc_json_uuid(bdev->uuid));
}
