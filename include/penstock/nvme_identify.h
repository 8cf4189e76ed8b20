/*
 * What a controller says of itself and its namespaces, checked and put in plain units. A driver
 * fetches the pages in its own way, and these read them.
 */
#pragma once

#include <penstock/nvme_spec.h>

#define NVME_MAX_NAMESPACES 4096

/* Constant while the controller is open. */
struct nvme_info {
	const struct nvme_link *link; /* NULL on a fabric */
	struct nvme_identify_controller identify;
	char serial[21], model[41], firmware[9]; /* trimmed, and printable */
	uint32_t version;
	uint32_t page_size;
	uint32_t max_transfer;	   /* in bytes */
	uint64_t max_write_zeroes; /* in bytes, beside NVME_RW_MAX_BLOCKS */
	uint32_t max_deallocate_blocks;
	unsigned queue_count; /* at least 1, and no more than were asked for */
	bool shadow_doorbells;
};

struct nvme_namespace {
	uint32_t id;
	uint8_t block_shift;
	uint64_t block_count;
	uint32_t physical_block_size, deallocate_granularity; /* in bytes */
	uint32_t preferred_write_size, optimal_write_size;    /* in bytes, or 0 */
	uint32_t boundary_blocks; /* transfers had better not cross a multiple; or 0 */
	bool write_protected, shared;
	bool deallocates_to_ones; /* so it is no way to unmap */
	bool zeroes_may_deallocate;
	uint8_t uuid[16], nguid[16], eui64[8]; /* all zeros where it has none */
};

/* `version` and `page_size` come from the registers, and are set already. */
void nvme_parse_controller(struct nvme_info *info, const struct nvme_identify_controller *page);

/* After that, for a controller that has this page. */
void nvme_parse_limits(struct nvme_info *info, const struct nvme_identify_nvm_controller *page);

/* ns->id is set, and the rest is zeros. -ENOTSUP is for a namespace that we cannot use. */
int nvme_parse_namespace(const struct nvme_info *info, const struct nvme_identify_namespace *page,
			 struct nvme_namespace *ns, struct error *err);
int nvme_parse_descriptors(const void *page, struct nvme_namespace *ns, struct error *err);

/* Whether Identify has failed because the namespace is not there. Other errors may pass. */
bool nvme_means_inactive(uint16_t status);

/* "unrecovered read error", for messages. */
const char *nvme_status_text(uint16_t status);
