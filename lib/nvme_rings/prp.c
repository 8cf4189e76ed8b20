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
	uint64_t length = MIN(walk->left, RING_PAGE_SIZE - address % RING_PAGE_SIZE);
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

/*
 * Adds whole pages from a list for as long as they lie inside the window, which is nearly always.
 * Returns how many that were, and leaves in `stray` the entry that was not.
 */
static size_t add_usual_pages(struct walk *walk, const uint64_t *list, size_t count,
			      uint64_t *stray)
{
	const struct guest_region window = *walk->window;
	uint64_t starts = window.size < RING_PAGE_SIZE ? 0 : window.size - RING_PAGE_SIZE;
	struct iovec *last = &walk->iov[walk->count - 1];
	char *end = (char *)last->iov_base + last->iov_len;
	size_t taken = 0;

	for (; taken < count; taken++) {
		uint64_t address = load_once(list[taken]), offset = address - window.guest_address;

		/* The window's first page is left out, since add_page() must not join it to
		 * another. */
		if (unlikely(address % RING_PAGE_SIZE || offset - 1 >= starts)) {
			*stray = address;
			break;
		}

		char *data = window.host + offset;

		if (data == end)
			last->iov_len += RING_PAGE_SIZE;
		else
			*++last = (struct iovec){data, RING_PAGE_SIZE};
		end = data + RING_PAGE_SIZE;
	}
	walk->count = last + 1 - walk->iov;
	walk->left -= taken * RING_PAGE_SIZE;
	return taken;
}

static int add_pages(struct walk *walk, const uint64_t *list, size_t count)
{
	size_t whole = MIN(count, walk->left / RING_PAGE_SIZE);

	for (size_t i = 0; i < whole; i++) {
		uint64_t stray = 0;

		i += add_usual_pages(walk, list + i, whole - i, &stray);

		int status = i < whole ? add_page(walk, stray, RING_PAGE_SIZE) : NVME_SUCCESS;

		if (status)
			return status;
	}
	return whole < count ? add_page(walk, load_once(list[whole]), RING_PAGE_SIZE)
			     : NVME_SUCCESS;
}

/* Only the first page of a list may begin part way, so every later one makes progress. */
static int add_list(struct walk *walk, uint64_t address)
{
	for (uint64_t alignment = sizeof(uint64_t); walk->left; alignment = RING_PAGE_SIZE) {
		uint64_t slots = (RING_PAGE_SIZE - address % RING_PAGE_SIZE) / sizeof(uint64_t);
		uint64_t pages = div_round_up(walk->left, RING_PAGE_SIZE);
		bool chains = pages > slots;

		if (address & (alignment - 1))
			return NVME_INVALID_PRP_OFFSET;
		slots = MIN(slots, pages);

		const uint64_t *list = translate(walk, address, slots * sizeof(uint64_t));

		if (!list || (uintptr_t)list % sizeof(uint64_t))
			return NVME_DATA_TRANSFER_ERROR;

		int status = add_pages(walk, list, slots - chains);

		if (status || !chains)
			return status;
		address = load_once(list[slots - 1]);
	}
	return NVME_SUCCESS;
}

int rings_prp_map(const struct guest_memory *memory, struct guest_region *window,
		  const struct nvme_command *command, uint64_t length, struct iovec *iov,
		  uint16_t *count)
{
	struct walk walk = {.memory = memory, .window = window, .iov = iov, .left = length};
	int status = length > NVMET_MAX_TRANSFER ? NVME_INVALID_FIELD
						 : add_page(&walk, command->prp1, sizeof(uint32_t));

	if (!status && walk.left > RING_PAGE_SIZE)
		status = add_list(&walk, command->prp2);
	else if (!status && walk.left)
		status = add_page(&walk, command->prp2, RING_PAGE_SIZE);
	*count = walk.count;
	return status;
}

int rings_request_map(struct ring_request *request, const struct nvme_command *command,
		      uint64_t length)
{
	struct ring_cq *cq = request->sq->cq;
	bool is_short = command->prp1 % RING_PAGE_SIZE + length <=
			ARRAY_SIZE(request->short_iov) * RING_PAGE_SIZE;
	struct iovec *iov = is_short ? request->short_iov : rings_overflow_of(request)->iov;

	cq->expects_lists |= !is_short;
	request->base.io.iov = iov;
	return rings_prp_map(cq->rings->host->memory, &cq->window, command, length, iov,
			     &request->base.io.iov_count);
}
