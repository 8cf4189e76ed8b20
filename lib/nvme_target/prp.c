/* Physical region pages (NVMe 1.4, section 4.3): from a command's two entries to its buffers. */
#include "internal.h"

struct walk {
	const struct guest_memory *memory;
	struct guest_region *window;
	struct iovec *iov;
	uint16_t count;
	uint64_t left; /* bytes */
};

static void *translate(struct walk *walk, uint64_t address, uint64_t length)
{
	void *pointer = guest_region_translate(walk->window, address, length);

	if (likely(pointer))
		return pointer;

	const struct guest_region *region = guest_memory_find(walk->memory, address);

	if (!region)
		return NULL;
	*walk->window = *region;
	return guest_region_translate(region, address, length);
}

/* Adds what is wanted of the page from `address` on. Pages that adjoin become one buffer. */
static int add_page(struct walk *walk, uint64_t address, uint64_t alignment)
{
	uint64_t length = MIN(walk->left, NVMET_PAGE_SIZE - address % NVMET_PAGE_SIZE);
	struct iovec *next = &walk->iov[walk->count];

	if (address & (alignment - 1))
		return NVME_INVALID_PRP_OFFSET;

	char *data = translate(walk, address, length);

	if (!data)
		return NVME_DATA_TRANSFER_ERROR;
	/* Two regions may lie side by side in our address space, but are pinned one by one. */
	if (walk->count && data != walk->window->host &&
	    (char *)next[-1].iov_base + next[-1].iov_len == data) {
		next[-1].iov_len += length;
	} else {
		*next = (struct iovec){data, length};
		walk->count++;
	}
	walk->left -= length;
	return NVME_SUCCESS;
}

/* Only the first page of a list may begin part way, so every later one makes progress. */
static int add_list(struct walk *walk, uint64_t address)
{
	for (uint64_t alignment = sizeof(uint64_t); walk->left; alignment = NVMET_PAGE_SIZE) {
		uint64_t slots = (NVMET_PAGE_SIZE - address % NVMET_PAGE_SIZE) / sizeof(uint64_t);
		uint64_t pages = div_round_up(walk->left, NVMET_PAGE_SIZE);
		bool chains = pages > slots;

		if (address & (alignment - 1))
			return NVME_INVALID_PRP_OFFSET;
		slots = MIN(slots, pages);

		const uint64_t *list = translate(walk, address, slots * sizeof(uint64_t));

		if (!list || (uintptr_t)list % sizeof(uint64_t))
			return NVME_DATA_TRANSFER_ERROR;
		for (uint64_t i = 0; i < slots - chains; i++) {
			int status = add_page(walk, load_once(list[i]), NVMET_PAGE_SIZE);

			if (status)
				return status;
		}
		address = load_once(list[slots - 1]);
	}
	return NVME_SUCCESS;
}

int nvmet_prp_map(const struct guest_memory *memory, struct guest_region *window,
		  const struct nvme_command *command, uint64_t length, struct iovec *iov,
		  uint16_t *count)
{
	struct walk walk = {.memory = memory, .window = window, .iov = iov, .left = length};
	int status = length > NVMET_MAX_TRANSFER ? NVME_INVALID_FIELD
						 : add_page(&walk, command->prp1, sizeof(uint32_t));

	if (!status && walk.left > NVMET_PAGE_SIZE)
		status = add_list(&walk, command->prp2);
	else if (!status && walk.left)
		status = add_page(&walk, command->prp2, NVMET_PAGE_SIZE);
	*count = walk.count;
	return status;
}

int nvmet_request_map(struct nvmet_request *request, const struct nvme_command *command,
		      uint64_t length)
{
	struct nvmet_cq *cq = request->sq->cq;
	bool is_short = command->prp1 % NVMET_PAGE_SIZE + length <=
			ARRAY_SIZE(request->short_iov) * NVMET_PAGE_SIZE;
	struct iovec *iov = is_short ? request->short_iov : nvmet_overflow_of(request)->iov;

	request->io.iov = iov;
	return nvmet_prp_map(cq->controller->host->memory, &cq->window, command, length, iov,
			     &request->io.iov_count);
}
