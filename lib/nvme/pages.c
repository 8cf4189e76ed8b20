/* Reading a controller's Identify pages and statuses, whatever transport has brought them. */
#include "internal.h"

#include <inttypes.h>
#include <penstock/nvme_fabrics.h>
#include <string.h>

/* What one PRP list describes with the smallest pages, however the buffer is aligned. */
#define MAX_TRANSFER (MAX_PRP_ENTRIES * NVME_MIN_PAGE_SIZE)
#define MIN_BLOCK_SHIFT 9
#define MAX_BLOCK_SHIFT 16

static void copy_text(char *to, const char *from, size_t length)
{
	while (length && (from[length - 1] == ' ' || !from[length - 1]))
		length--;
	for (size_t i = 0; i < length; i++)
		to[i] = (char)(from[i] >= ' ' && from[i] <= '~' ? from[i] : '?');
}

/* From the form of MDTS. */
static uint64_t size_limit(const struct nvme_info *info, uint8_t exponent)
{
	return !exponent || exponent > 32 ? UINT64_MAX : (uint64_t)info->page_size << exponent;
}

void nvme_parse_controller(struct nvme_info *info, const struct nvme_identify_controller *page)
{
	info->identify = *page;
	copy_text(info->serial, page->sn, sizeof(page->sn));
	copy_text(info->model, page->mn, sizeof(page->mn));
	copy_text(info->firmware, page->fr, sizeof(page->fr));
	info->max_transfer = MIN(size_limit(info, page->mdts), MAX_TRANSFER);
	/* MDTS should not bind a command that moves no data, but on some drives it does. */
	info->max_write_zeroes = size_limit(info, page->mdts);
	info->max_deallocate_blocks = UINT32_MAX;
}

void nvme_parse_limits(struct nvme_info *info, const struct nvme_identify_nvm_controller *page)
{
	if (page->wzsl)
		info->max_write_zeroes = size_limit(info, page->wzsl);
	if (page->dmrsl)
		info->max_deallocate_blocks = page->dmrsl;
	if (page->dmsl)
		info->max_deallocate_blocks = MIN(info->max_deallocate_blocks, page->dmsl);
}

static int read_format(const struct nvme_info *info, const struct nvme_identify_namespace *page,
		       struct nvme_namespace *ns, struct error *err)
{
	unsigned index = NVME_GET(NVME_FLBAS_INDEX, page->flbas);

	if (page->nlbaf >= 16)
		index |= NVME_GET(NVME_FLBAS_INDEX_HIGH, page->flbas) << 4;

	struct nvme_lba_format format = page->lbaf[index];

	if (format.ms)
		return error_set(
			err, -ENOTSUP,
			"namespace %u has %u bytes of metadata with each block (LBA format "
			"%u), which is not supported; `nvme format` can give it a format "
			"without, and erases it",
			ns->id, format.ms, index);
	if (format.lbads < MIN_BLOCK_SHIFT || format.lbads > MAX_BLOCK_SHIFT ||
	    BIT(format.lbads) > info->max_transfer ||
	    page->nsze > (uint64_t)INT64_MAX >> format.lbads)
		return error_set(err, -ENOTSUP,
				 "namespace %u has %" PRIu64
				 " blocks of 2^%u bytes (LBA format %u), which is not supported",
				 ns->id, page->nsze, format.lbads, index);
	ns->block_shift = format.lbads;
	ns->block_count = page->nsze;
	return 0;
}

/* From a count of blocks, less one. One block, where that is no size that a guest can be told. */
static uint32_t unit_size(const struct nvme_namespace *ns, uint16_t blocks)
{
	uint64_t size = (uint64_t)(blocks + 1) << ns->block_shift;

	return is_power_of_two(size) && size <= GiB ? size : BIT(ns->block_shift);
}

static void read_traits(const struct nvme_info *info, const struct nvme_identify_namespace *page,
			struct nvme_namespace *ns)
{
	bool has_preferences = page->nsfeat & NVME_NSFEAT_OPTPERF;
	uint16_t atomic = page->nsfeat & NVME_NSFEAT_ATOMICS ? page->nawupf : info->identify.awupf;

	/* Guests take it that a physical block is never torn. */
	ns->physical_block_size = unit_size(ns, has_preferences ? MIN(page->npwg, atomic) : 0);
	ns->deallocate_granularity = unit_size(ns, has_preferences ? page->npdg : 0);
	if (has_preferences) {
		uint64_t optimal = (uint64_t)(page->nows + 1) << ns->block_shift;
		uint32_t unit = unit_size(ns, page->npwg);

		if (unit <= info->max_transfer)
			ns->preferred_write_size = unit;
		if (optimal > unit && optimal % unit == 0 && optimal <= info->max_transfer)
			ns->optimal_write_size = optimal;
	}
	ns->boundary_blocks = page->noiob;
	ns->write_protected = page->nsattr & NVME_NSATTR_WRITE_PROTECTED;
	ns->shared = page->nmic & NVME_NMIC_SHARED;
	ns->deallocates_to_ones = NVME_GET(NVME_DLFEAT_READS, page->dlfeat) == NVME_DLFEAT_ONES;
	/* A drive must vouch for zeros. Targets on a fabric seldom do, and need not. */
	ns->zeroes_may_deallocate =
		page->dlfeat & NVME_DLFEAT_WRITE_ZEROES &&
		(NVME_GET(NVME_DLFEAT_READS, page->dlfeat) == NVME_DLFEAT_ZEROS ||
		 (!info->link && !ns->deallocates_to_ones));
	memcpy(ns->nguid, page->nguid, sizeof(ns->nguid));
	memcpy(ns->eui64, page->eui64, sizeof(ns->eui64));
}

int nvme_parse_namespace(const struct nvme_info *info, const struct nvme_identify_namespace *page,
			 struct nvme_namespace *ns, struct error *err)
{
	int status = read_format(info, page, ns, err);

	if (!status)
		read_traits(info, page, ns);
	return status;
}

int nvme_parse_descriptors(const void *page, struct nvme_namespace *ns, struct error *err)
{
	for (size_t at = 0; at + sizeof(struct nvme_descriptor) < NVME_IDENTIFY_SIZE;) {
		const struct nvme_descriptor *entry = (const void *)((const char *)page + at);
		uint8_t length = entry->length;

		at += sizeof(*entry) + length;
		if (!length || at > NVME_IDENTIFY_SIZE)
			break;
		if (entry->type == NVME_ID_UUID && length == sizeof(ns->uuid))
			memcpy(ns->uuid, entry->id, length);
		if (entry->type == NVME_ID_CSI && entry->id[0])
			return error_set(err, -ENOTSUP,
					 "namespace %u is zoned or holds keys (command set %u), "
					 "which is not supported",
					 ns->id, entry->id[0]);
	}
	return 0;
}

/* How old drives, and any for another command set, answer. */
bool nvme_means_inactive(uint16_t status)
{
	status &= NVME_STATUS_CODE;
	return status == NVME_INVALID_NAMESPACE || status == NVME_INVALID_FIELD ||
	       status == NVME_INVALID_COMMAND_SET;
}

const char *nvme_status_text(uint16_t status)
{
	static const struct {
		uint16_t status;
		const char *text;
	} texts[] = {
		{NVME_SUCCESS, "success"},
		{NVME_INVALID_OPCODE, "invalid opcode"},
		{NVME_INVALID_FIELD, "invalid field"},
		{NVME_DATA_TRANSFER_ERROR, "data transfer error"},
		{NVME_INTERNAL_ERROR, "internal error"},
		{NVME_ABORT_REQUESTED, "aborted"},
		{NVME_INVALID_NAMESPACE, "invalid namespace"},
		{NVME_WRITE_PROTECTED, "the namespace is write-protected"},
		{NVME_LBA_OUT_OF_RANGE, "block out of range"},
		{NVME_CAPACITY_EXCEEDED, "capacity exceeded"},
		{NVME_NAMESPACE_NOT_READY, "the namespace is not ready"},
		{NVME_INVALID_QUEUE_ID, "invalid queue identifier"},
		{NVME_INVALID_QUEUE_SIZE, "invalid queue size"},
		{NVME_WRITE_TO_READ_ONLY_RANGE, "the range is read-only"},
		{NVME_WRITE_FAULT, "write fault"},
		{NVME_UNRECOVERED_READ_ERROR, "unrecovered read error"},
		{NVME_TRANSIENT_TRANSPORT_ERROR, "data was damaged on the way"},
		{NVME_INTERNAL_PATH_ERROR, "path error"},
		{NVME_PATH_PERSISTENT_LOSS, "the path is lost"},
		{NVME_PATH_INACCESSIBLE, "the path is inaccessible"},
		{NVME_PATH_IN_TRANSITION, "the path is in transition"},
		{NVME_HOST_PATH_ERROR, "its connection was lost each time"},
	};

	for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
		if (texts[i].status == (status & NVME_STATUS_CODE))
			return texts[i].text;
	return "another error";
}
