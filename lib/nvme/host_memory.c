/*
 * The host memory buffer, in which a drive with no DRAM keeps its maps. It works without one, only
 * slowly, so no failure here is fatal. The drive writes there at any time until it is disabled.
 */
#include "internal.h"

#include <inttypes.h>
#include <penstock/log.h>

#define UNIT (4 * KiB) /* of the sizes in Identify */
#define MOST_BYTES (128 * MiB)
#define USUAL_PIECE (512 * KiB) /* easily found in one stretch of a huge page */
#define MOST_PIECES (NVME_MIN_PAGE_SIZE / sizeof(struct nvme_host_memory_piece))

void host_memory_free(struct nvme_controller *controller)
{
	struct host_memory *host = &controller->host_memory;

	while (host->count)
		memory_free(controller, &host->pieces[--host->count]);
	memory_free(controller, &host->list);
	free(host->pieces);
	*host = (struct host_memory){0};
}

/* All of `size` or nothing, so that a tight memlock limit is left to the queues. */
static int gather(struct nvme_controller *controller, uint64_t size, struct error *err)
{
	const struct nvme_identify_controller *id = &controller->info.identify;
	struct host_memory *host = &controller->host_memory;
	uint32_t page_size = controller->info.page_size;
	uint64_t most_pieces = MIN(id->hmmaxd ?: MOST_PIECES, MOST_PIECES);
	uint64_t piece = MAX(MIN(USUAL_PIECE, size), (uint64_t)id->hmminds * UNIT);

	piece = round_up(MAX(piece, div_round_up(size, most_pieces)), page_size);
	if (MAX(size, piece) > MOST_BYTES)
		return error_set(err, -E2BIG, "it needs more than %d MiB", (int)(MOST_BYTES / MiB));
	host->pieces = zalloc(most_pieces * sizeof(*host->pieces));

	int status = memory_alloc(controller, NVME_MIN_PAGE_SIZE, &host->list, err);
	struct nvme_host_memory_piece *list = (void *)host->list.data;

	while (!status && (uint64_t)host->pages * page_size < size) {
		status = memory_alloc(controller, piece, &host->pieces[host->count], err);
		if (status)
			break;
		list[host->count] = (struct nvme_host_memory_piece){
			.address = host->pieces[host->count].iova, .pages = piece / page_size};
		host->pages += list[host->count++].pages;
	}
	if (status)
		host_memory_free(controller);
	return status;
}

static int allocate(struct nvme_controller *controller, struct error *err)
{
	const struct nvme_identify_controller *id = &controller->info.identify;
	uint64_t least = (uint64_t)id->hmmin * UNIT;
	int status =
		gather(controller, MAX(MIN((uint64_t)id->hmpre * UNIT, MOST_BYTES), least), err);

	return status && least ? gather(controller, least, err) : status;
}

/* What it left there is never offered back, since a reset may have cut its writes short. */
int host_memory_start(struct nvme_controller *controller, struct error *err)
{
	const struct host_memory *host = &controller->host_memory;
	struct error why;

	if (!controller->info.identify.hmpre)
		return 0;

	int status = host->count ? 0 : allocate(controller, &why);

	if (!status) {
		struct nvme_command command = {.opcode = NVME_ADMIN_SET_FEATURES,
					       .cdw10 = NVME_FEATURE_HOST_MEMORY,
					       .cdw11 = NVME_HOST_MEMORY_ENABLE,
					       .cdw12 = host->pages,
					       .cdw13 = host->list.iova,
					       .cdw14 = host->list.iova >> 32,
					       .cdw15 = host->count};

		status = admin_run(controller, "a host memory buffer", command, NULL, &why);
		if (unless_refused(status))
			return error_set(err, status, "%s", why.message);
	}
	if (status) {
		host_memory_free(controller);
		log_warning("NVMe controller at %s gets no host memory, and may be slower: %s",
			    controller->link->address, why.message);
	}
	return 0;
}

void host_memory_stop(struct nvme_controller *controller)
{
	if (controller->host_memory.count)
		admin_set_feature(controller, NVME_FEATURE_HOST_MEMORY, 0, NULL, NULL);
}
