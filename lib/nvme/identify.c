/* What a controller says of itself and its namespaces, checked and put in plain units. */
#include "internal.h"

#include <inttypes.h>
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

static int read_command_limits(struct nvme_controller *controller, struct error *err)
{
	const struct nvme_identify_nvm_controller *limits = (void *)controller->buffer.data;
	struct nvme_info *info = &controller->info;

	/* MDTS should not bind a command that moves no data, but on some drives it does. */
	info->max_write_zeroes = size_limit(info, info->identify.mdts);
	info->max_deallocate_blocks = UINT32_MAX;
	if (info->version < NVME_VERSION(1, 4))
		return 0;

	int status = admin_identify(controller, NVME_IDENTIFY_CSI_CONTROLLER, 0, err);

	if (status)
		return unless_refused(status);
	if (limits->wzsl)
		info->max_write_zeroes = size_limit(info, limits->wzsl);
	if (limits->dmrsl)
		info->max_deallocate_blocks = limits->dmrsl;
	if (limits->dmsl)
		info->max_deallocate_blocks = MIN(info->max_deallocate_blocks, limits->dmsl);
	return 0;
}

int identify_controller(struct nvme_controller *controller, struct error *err)
{
	const struct nvme_identify_controller *page = (void *)controller->buffer.data;
	struct nvme_info *info = &controller->info;
	struct nvme_identify_controller *known = &info->identify;
	int status = admin_identify(controller, NVME_IDENTIFY_CONTROLLER, 0, err);

	if (status)
		return status;
	if (info->queue_count) {
		if (memcmp(page->sn, known->sn, sizeof(page->sn)) || page->mdts != known->mdts ||
		    page->vwc != known->vwc)
			return error_set(err, -ESTALE,
					 "its serial number, transfer limit or cache has changed; "
					 "detach it and attach it again");
		return 0;
	}
	*known = *page;
	copy_text(info->serial, known->sn, sizeof(known->sn));
	copy_text(info->model, known->mn, sizeof(known->mn));
	copy_text(info->firmware, known->fr, sizeof(known->fr));
	info->max_transfer = MIN(size_limit(info, known->mdts), MAX_TRANSFER);
	return read_command_limits(controller, err);
}

/* Moves *id on to the next namespace that may be active. */
static int next_id(struct nvme_controller *controller, uint32_t *id, struct error *err)
{
	uint32_t next = *id + 1;

	if (*id >= controller->info.identify.nn || next == NVME_ALL_NAMESPACES)
		return -ENOENT;
	if (controller->info.version >= NVME_VERSION(1, 1)) {
		int status = admin_identify(controller, NVME_IDENTIFY_ACTIVE_NAMESPACES, *id, err);

		if (unless_refused(status))
			return status;
		if (!status)
			memcpy(&next, controller->buffer.data, sizeof(next));
	}
	if (next <= *id || next == NVME_ALL_NAMESPACES)
		return -ENOENT;
	*id = next;
	return 0;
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
	ns->boundary_blocks = page->noiob;
	ns->write_protected = page->nsattr & NVME_NSATTR_WRITE_PROTECTED;
	ns->shared = page->nmic & NVME_NMIC_SHARED;
	ns->deallocates_to_ones = NVME_GET(NVME_DLFEAT_READS, page->dlfeat) == NVME_DLFEAT_ONES;
	ns->zeroes_may_deallocate = page->dlfeat & NVME_DLFEAT_WRITE_ZEROES;
	memcpy(ns->nguid, page->nguid, sizeof(ns->nguid));
	memcpy(ns->eui64, page->eui64, sizeof(ns->eui64));
}

static int read_descriptors(struct nvme_controller *controller, struct nvme_namespace *ns,
			    struct error *err)
{
	if (controller->info.version < NVME_VERSION(1, 3))
		return 0;

	int status = admin_identify(controller, NVME_IDENTIFY_DESCRIPTORS, ns->id, err);

	for (size_t at = 0; !status && at + sizeof(struct nvme_descriptor) < NVME_IDENTIFY_SIZE;) {
		const struct nvme_descriptor *entry = (void *)(controller->buffer.data + at);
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
	return unless_refused(status);
}

/* How old drives, and any for another command set, answer. Other errors may pass. */
static bool means_inactive(uint16_t status)
{
	status &= NVME_STATUS_CODE;
	return status == NVME_INVALID_NAMESPACE || status == NVME_INVALID_FIELD ||
	       status == NVME_INVALID_COMMAND_SET;
}

int nvme_next_namespace(struct nvme_controller *controller, struct nvme_namespace *ns,
			struct error *err)
{
	struct nvme_identify_namespace page;
	unsigned tries = 0;
	int status;

	*ns = (struct nvme_namespace){.id = ns->id};
	do {
		/* A controller that lists no namespaces may claim to have room for four billion. */
		status =
			++tries > NVME_MAX_NAMESPACES ? -ENOENT : next_id(controller, &ns->id, err);
		if (status)
			return status;
		status = admin_identify(controller, NVME_IDENTIFY_NAMESPACE, ns->id, err);
		if (status && (status != -EREMOTEIO || !means_inactive(controller->admin_status)))
			return status;
		memcpy(&page, controller->buffer.data, sizeof(page));
	} while (status || !page.nsze);

	status = read_format(&controller->info, &page, ns, err);
	if (status)
		return status;
	read_traits(&controller->info, &page, ns);
	return read_descriptors(controller, ns, err);
}
