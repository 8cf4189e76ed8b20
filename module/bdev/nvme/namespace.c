/* From a namespace to a bdev, and from a command's failure to a request's. */
#include "namespace.h"

#include <inttypes.h>
#include <penstock/bdev_guard.h>
#include <penstock/nvme_fabrics.h>
#include <penstock/rpc.h>
#include <stdio.h>
#include <string.h>

/* So that a drive that deallocates slowly still meets its deadline. */
#define MAX_UNMAP GiB

static struct bdev_limits limits_of(const struct nvme_info *info, const struct nvme_namespace *ns)
{
	uint64_t block_size = BIT(ns->block_shift);

	return (struct bdev_limits){
		.max_transfer = info->max_transfer,
		.max_unmap = MIN(info->max_deallocate_blocks * block_size, MAX_UNMAP),
		.max_write_zeroes = MAX(
			MIN(info->max_write_zeroes, NVME_RW_MAX_BLOCKS * block_size), block_size),
		.boundary = ns->boundary_blocks * block_size,
	};
}

static uint32_t ops_of(const struct nvme_identify_controller *id, const struct nvme_namespace *ns)
{
	uint32_t ops = BIT(BDEV_READ) | BIT(BDEV_WRITE);

	if (id->vwc & NVME_VWC_PRESENT)
		ops |= BIT(BDEV_FLUSH);
	if (id->oncs & NVME_ONCS_DATASET && !ns->deallocates_to_ones)
		ops |= BIT(BDEV_UNMAP);
	if (id->oncs & NVME_ONCS_WRITE_ZEROES)
		ops |= BIT(BDEV_WRITE_ZEROES);
	return ops;
}

void disk_init(struct disk *disk, const char *controller_name, const struct nvme_info *info,
	       const struct nvme_namespace *ns, unsigned queue_count)
{
	disk->queue_count = queue_count;
	disk->writes = zalloc_aligned(queue_count * sizeof(*disk->writes));
	disk->ns = *ns;
	disk->bdev = (struct bdev){
		.product_name = "NVMe disk",
		.name = string_printf("%sn%u", controller_name, ns->id),
		.size = ns->block_count << ns->block_shift,
		.block_size = BIT(ns->block_shift),
		.physical_block_size = ns->physical_block_size,
		.preferred_write_size = ns->preferred_write_size,
		.optimal_write_size = ns->optimal_write_size,
		.unmap_granularity = ns->deallocate_granularity,
		.native_ops = ops_of(&info->identify, ns),
		.native_fua = true,
		.read_only = ns->write_protected,
		.limits = limits_of(info, ns),
	};
}

void namespace_derive_uuid(uuid_t uuid, const struct nvme_info *info, uint32_t nsid,
			   const char *place)
{
	static const uuid_t space = {0x6f, 0x1c, 0x52, 0x9e, 0x0b, 0x74, 0x4d, 0x38,
				     0xa5, 0xe2, 0x47, 0x90, 0xc3, 0x1d, 0x8b, 0x66};
	AUTO_FREE char *name = string_printf("%s/%s/%u/%s", info->model, info->serial, nsid, place);

	uuid_generate_sha1(uuid, space, name, strlen(name));
}

bool uuid_names_a_bdev(const uuid_t uuid)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	return bdev_find(text);
}

bool namespace_continues(const struct nvme_namespace *was, const struct nvme_namespace *is)
{
	/* The UUID comes from a command of its own, which may have failed. */
	bool knows_uuids = !uuid_is_null(is->uuid) && !uuid_is_null(was->uuid);

	return is->block_shift == was->block_shift && is->block_count >= was->block_count &&
	       !(knows_uuids && uuid_compare(is->uuid, was->uuid)) &&
	       !memcmp(is->nguid, was->nguid, sizeof(is->nguid)) &&
	       !memcmp(is->eui64, was->eui64, sizeof(is->eui64));
}

static json_t *describe_controller(const struct nvme_info *info)
{
	const struct nvme_identify_controller *id = &info->identify;
	char vendor[8], nqn[sizeof(id->subnqn) + 1] = "";

	snprintf(vendor, sizeof(vendor), "0x%04x", id->vid);
	memcpy(nqn, id->subnqn, sizeof(id->subnqn));
	return json_pack("{si ss ss ss ss so s{si si si si} sb sb}", "cntlid", id->cntlid,
			 "vendor_id", vendor, "model_number", info->model, "serial_number",
			 info->serial, "firmware_revision", info->firmware, "subnqn",
			 rpc_json_text(nqn), "oacs", "security", !!(id->oacs & NVME_OACS_SECURITY),
			 "format", !!(id->oacs & NVME_OACS_FORMAT), "firmware",
			 !!(id->oacs & NVME_OACS_FIRMWARE), "ns_manage",
			 !!(id->oacs & NVME_OACS_NAMESPACES), "multi_ctrlr",
			 !!(id->cmic & NVME_CMIC_MULTI_CONTROLLER), "ana_reporting",
			 !!(id->cmic & NVME_CMIC_ANA));
}

json_t *namespace_describe(const struct nvme_namespace *ns, const struct nvme_info *info,
			   json_t *trid)
{
	AUTO_FREE char *version =
		string_printf("%u.%u", info->version >> 16, info->version >> 8 & 0xff);

	return json_pack("{so so s{ss} s{sI sb}}", "trid", trid, "ctrlr_data",
			 describe_controller(info), "vs", "nvme_version", version, "ns_data", "id",
			 (json_int_t)ns->id, "can_share", ns->shared);
}

int disks_guard_removal(const struct list *disks, struct error *err)
{
	const struct disk *disk;

	list_for_each(disk, disks, link)
		if (bdev_guard_removal(&disk->bdev, err))
			return -EACCES;
	return 0;
}

bool flush_has_failed(uint16_t status)
{
	switch (status & NVME_STATUS_CODE) {
	case NVME_SUCCESS:
	case NVME_ABORT_REQUESTED:
	case NVME_ABORTED_SQ_DELETED:
	case NVME_INVALID_NAMESPACE:
	case NVME_COMMAND_INTERRUPTED:
	case NVME_TRANSIENT_TRANSPORT_ERROR:
	case NVME_NAMESPACE_NOT_READY:
		return false;
	default:
		return !nvme_is_path_error(status);
	}
}

bool request_may_retry(struct bdev_io *io, uint16_t status, const struct drive_options *options)
{
	if (io->op == BDEV_FLUSH && flush_has_failed(status))
		return false;

	int32_t retries = options->bdev_retry_count;
	/* An abort is our own doing, whatever the drive advises. */
	bool hopeless =
		status & NVME_STATUS_DNR && (status & NVME_STATUS_CODE) != NVME_ABORT_REQUESTED;

	return !hopeless && (retries < 0 || io->hop.counts[FAILURES]++ < (uint32_t)retries);
}

static int errno_of(uint16_t status)
{
	switch (status & NVME_STATUS_CODE) {
	case NVME_CAPACITY_EXCEEDED:
		return -ENOSPC;
	case NVME_WRITE_PROTECTED:
	case NVME_WRITE_TO_READ_ONLY_RANGE:
		return -EROFS;
	default:
		return -EIO;
	}
}

void request_fail(struct bdev_io *io, uint16_t status, struct log_limit *limit)
{
	static const char *const names[BDEV_OP_COUNT] = {"read", "write", "flush", "unmap",
							 "write zeroes"};

	log_limited(limit, LOG_LEVEL_ERROR,
		    "bdev %s: %s of %" PRIu64 " bytes at %" PRIu64 " failed: %s (NVMe status %#x)",
		    io->hop.channel->bdev->name, names[io->op], io->length, io->offset,
		    nvme_status_text(status), status);
	bdev_hop_complete(io, errno_of(status));
}
