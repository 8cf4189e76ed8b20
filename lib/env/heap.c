/*
 * DPDK's heaps, on pages that we bring.
 *
 * A heap that the EAL grows itself would not do. While it grows, a handler of its own takes SIGBUS
 * for the whole process, so a front end that shrank its memory just then would crash us. It also
 * sees only the huge pages that there were at the start, and lets go of them when we are killed.
 */
#include "internal.h"

#include <rte_errno.h>
#include <rte_malloc.h>
#include <rte_memory.h>

int env_heap_add(const char *heap, const struct env_pages *pages, uint64_t *addresses)
{
	unsigned count = pages->size / pages->page_size;
	int rc;

	if (!heap)
		rc = rte_extmem_register(pages->data, pages->size, addresses, count,
					 pages->page_size);
	else if (rte_malloc_heap_get_socket(heap) < 0 && rte_malloc_heap_create(heap))
		rc = -1;
	else
		rc = rte_malloc_heap_memory_add(heap, pages->data, pages->size, addresses, count,
						pages->page_size);
	return rc ? -(rte_errno ?: ENOMEM) : 0;
}

void env_heap_remove(const char *heap, const struct env_pages *pages)
{
	int rc = heap ? rte_malloc_heap_memory_remove(heap, pages->data, pages->size)
		      : rte_extmem_unregister(pages->data, pages->size);

	assert(!rc);
}

void *env_heap_alloc(const char *heap, size_t size, size_t alignment)
{
	int socket = rte_malloc_heap_get_socket(heap);

	return socket < 0 ? NULL : rte_zmalloc_socket(NULL, size, alignment, socket);
}

void env_heap_free(void *data)
{
	rte_free(data);
}

uint64_t env_heap_address(const void *data)
{
	const struct rte_memseg *page = rte_mem_virt2memseg(data, NULL);

	return page->iova + ((const char *)data - (const char *)page->addr);
}
