/*
 * Drivers' own memory. It comes from one of DPDK's heaps: for each NUMA node there is one with the
 * IOMMU's addresses, and one with physical ones. A heap grows by a chunk of pages at a time, and a
 * chunk goes with its last buffer, so a daemon with no device has none.
 */
#include "internal.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* DPDK's records before and after a buffer take less than this. */
#define OVERHEAD (64 * KiB)
#define LARGEST_GROWTH (512 * MiB)

pthread_mutex_t chunks_lock = PTHREAD_MUTEX_INITIALIZER;
struct list chunks = LIST_INIT(chunks);

static const char *heap_of(const struct dma_chunk *chunk)
{
	return chunk->heap[0] ? chunk->heap : NULL;
}

static void destroy(struct dma_chunk *chunk)
{
	if (list_is_linked(&chunk->link))
		env_heap_remove(heap_of(chunk), &chunk->pages);
	list_remove(&chunk->link);
	if (chunk->iova)
		iova_release(chunk->iova);
	close_fd(&chunk->holder_fd);
	env_unmap(chunk->pages.data, chunk->pages.size);
	close_fd(&chunk->fd);
	free(chunk);
}

void chunk_release(struct dma_chunk *chunk)
{
	if (!--chunk->users)
		destroy(chunk);
}

int chunk_enlist(struct dma_chunk *chunk, struct error *err)
{
	size_t count = chunk->pages.size / chunk->pages.page_size;
	AUTO_FREE uint64_t *addresses = zalloc(count * sizeof(*addresses));

	for (size_t i = 0; i < count; i++)
		addresses[i] = chunk->iova + i * chunk->pages.page_size;
	if (!chunk->iova && physical_pages_hold(chunk, addresses, err))
		return err->code;

	int rc = env_heap_add(heap_of(chunk), &chunk->pages, addresses);

	if (rc)
		return error_set(err, rc, "DPDK's heap takes no more memory: %s", strerror(-rc));
	/* Guests' data passes through it. */
	madvise(chunk->pages.data, chunk->pages.size, MADV_DONTDUMP);
	list_append(&chunks, &chunk->link);
	return 0;
}

static int create_pinned(struct dma_chunk *chunk, size_t size, int node, struct error *err)
{
	struct env_pages *pages = &chunk->pages;

	size = round_up(size, SMALLEST_HUGE_PAGE);
	*pages = (struct env_pages){env_map_shared(size, node, &chunk->fd), size,
				    SMALLEST_HUGE_PAGE};
	if (!pages->data)
		return error_set(err, -ENOMEM, "no memory for %zu KiB of queues and buffers",
				 size / 1024);
	return iova_reserve(pages->data, size, size, &chunk->iova, err)
		       ?: iommu_map(pages->data, pages->size, chunk->iova, err);
}

static struct dma_chunk *add_chunk(const struct pci_info *device, const char *heap, size_t size,
				   struct error *err)
{
	struct dma_chunk *chunk = zalloc(sizeof(*chunk));

	chunk->fd = chunk->holder_fd = -1;
	snprintf(chunk->heap, sizeof(chunk->heap), "%s", heap);

	int rc = device->has_iommu ? create_pinned(chunk, size, device->numa_node, err)
				   : physical_pages_create(chunk, size, device->numa_node, err);

	if (!rc && !chunk_enlist(chunk, err))
		return chunk;
	destroy(chunk);
	return NULL;
}

/* By half of what it has, where that can be had, since DPDK takes only about a hundred chunks. */
static struct dma_chunk *grow(const struct pci_info *device, const char *heap, size_t least,
			      struct error *err)
{
	struct dma_chunk *chunk;
	size_t size = 0;

	list_for_each(chunk, &chunks, link)
		if (!strcmp(chunk->heap, heap))
			size += chunk->pages.size / 2;
	chunk = size > least ? add_chunk(device, heap, MIN(size, MAX(least, LARGEST_GROWTH)), err)
			     : NULL;
	return chunk ?: add_chunk(device, heap, least, err);
}

static struct dma_chunk *chunk_at(const char *data)
{
	struct dma_chunk *chunk;

	list_for_each(chunk, &chunks, link)
		if ((size_t)(data - chunk->pages.data) < chunk->pages.size)
			break;
	return chunk;
}

static int allocate(const struct pci_info *device, size_t size, size_t alignment,
		    struct dma_buffer *buffer, struct error *err)
{
	char heap[HEAP_NAME_SIZE];

	snprintf(heap, sizeof(heap), "%s %d", device->has_iommu ? "iommu" : "physical",
		 device->numa_node);

	void *data = env_heap_alloc(heap, size, alignment);

	if (!data) {
		struct dma_chunk *fresh = grow(device, heap, size + alignment + OVERHEAD, err);

		if (!fresh)
			return err->code;
		data = env_heap_alloc(heap, size, alignment);
		assert(chunk_at(data) == fresh);
	}
	*buffer = (struct dma_buffer){.data = data,
				      .iova = env_heap_address(data),
				      .size = size,
				      .chunk = chunk_at(data)};
	buffer->chunk->users++;
	return 0;
}

static bool is_contiguous(const struct dma_buffer *buffer)
{
	for (size_t at = 0; at < buffer->size; at += getpagesize())
		if (dma_address(buffer, at) != buffer->iova + at)
			return false;
	return true;
}

/*
 * A chunk's name keeps its pages until the device is closed. So the loan keeps the chunk as long,
 * and what is freed in it is used again.
 */
struct loan {
	struct list link;
	const struct pci_device *device;
	struct dma_chunk *chunk;
};

static struct list loans = LIST_INIT(loans); /* under chunks_lock */

static int lend(struct dma_chunk *chunk, const struct pci_device *device, struct error *err)
{
	struct loan *loan;

	list_for_each(loan, &loans, link)
		if (loan->device == device && loan->chunk == chunk)
			return 0;
	if (physical_pages_lend(chunk, device->info.address, err))
		return err->code;
	loan = zalloc(sizeof(*loan));
	*loan = (struct loan){.device = device, .chunk = chunk};
	list_append(&loans, &loan->link);
	chunk->users++;
	return 0;
}

/* Both under the lock, since a file that has lost its last name can be given no other. */
void chunks_take_back(const struct pci_device *device)
{
	struct loan *loan;

	pthread_mutex_lock(&chunks_lock);
	physical_pages_take_back(device->info.address);
	list_for_each_safe(loan, &loans, link) {
		if (loan->device != device)
			continue;
		chunk_release(loan->chunk);
		list_remove(&loan->link);
		free(loan);
	}
	pthread_mutex_unlock(&chunks_lock);
}

int dma_alloc(struct pci_device *device, size_t size, enum dma_layout layout,
	      struct dma_buffer *buffer, struct error *err)
{
	const struct pci_info *info = pci_info(device);
	bool needs_one_page = layout == DMA_CONTIGUOUS && !info->has_iommu;
	size_t alignment = getpagesize();
	struct error unread;

	err = err ?: &unread;
	size = round_up(size, alignment);
	/* What is aligned to its own size crosses no boundary between huge pages. */
	while (needs_one_page && alignment < MIN(size, SMALLEST_HUGE_PAGE))
		alignment *= 2;
	pthread_mutex_lock(&chunks_lock);

	int rc = allocate(info, size, alignment, buffer, err);
	int lent = rc || info->has_iommu ? 0 : lend(buffer->chunk, device, err);

	pthread_mutex_unlock(&chunks_lock);
	if (rc)
		return rc;
	rc = lent;
	if (!rc && needs_one_page && !is_contiguous(buffer))
		rc = error_set(err, -E2BIG, "with no IOMMU it cannot have %zu KiB in one piece",
			       size / 1024);
	if (rc)
		dma_free(buffer);
	return rc;
}

void dma_free(struct dma_buffer *buffer)
{
	if (!buffer->data)
		return;
	pthread_mutex_lock(&chunks_lock);
	if (heap_of(buffer->chunk))
		env_heap_free(buffer->data);
	chunk_release(buffer->chunk);
	pthread_mutex_unlock(&chunks_lock);
	*buffer = (struct dma_buffer){0};
}

uint64_t dma_address(const struct dma_buffer *buffer, size_t offset)
{
	if (!buffer->chunk || buffer->chunk->iova)
		return buffer->iova + offset;
	pthread_mutex_lock(&chunks_lock);

	uint64_t address = env_heap_address((char *)buffer->data + offset);

	pthread_mutex_unlock(&chunks_lock);
	return address;
}
