/*
 * Memory that PCI devices can reach. A device knows it by an I/O virtual address (IOVA), which we
 * allocate, since an IOMMU may have too few address bits for our own addresses. There is one such
 * address space, which lasts while any pci_device is open.
 */
#pragma once

#include <penstock/util.h>
#include <sys/uio.h>

/* Between writing memory and telling a device of it, and between its word and reading its data. */
#ifdef __x86_64__
#define dma_write_barrier() __asm__ volatile("" ::: "memory")
#define dma_read_barrier() __asm__ volatile("" ::: "memory")
#elif defined(__aarch64__)
#define dma_write_barrier() __asm__ volatile("dmb osh" ::: "memory")
#define dma_read_barrier() __asm__ volatile("dmb oshld" ::: "memory")
#else
#define dma_write_barrier() __sync_synchronize()
#define dma_read_barrier() __sync_synchronize()
#endif

/* A driver's own memory. These are for any thread, and block. */

/* Pins whole pages. Their IOVA is aligned as their address is, up to 1 GiB for as large a size. */
int dma_map(void *address, size_t size, uint64_t *iova, struct error *err);
void dma_unmap(uint64_t iova);

struct dma_buffer {
	void *data;
	uint64_t iova;
	size_t size;
};

/* Zeroed, page-aligned, mapped and preferably on `node`. Freeing one of all zeros does nothing. */
int dma_alloc(size_t size, int node, struct dma_buffer *buffer, struct error *err);
void dma_free(struct dma_buffer *buffer);

/*
 * Requests' buffers. A guest's region is pinned when a request first needs it, off the reactors,
 * and until the guest takes it back. Meanwhile, or if that fails, the driver bounces.
 */

/*
 * In a fiber, around the time in which a driver calls dma_translate(), and within that in which its
 * device is open. When the last user leaves, everything is unpinned.
 */
void dma_translation_join(void);
void dma_translation_leave_wait(void);

/* In a fiber: has whole pages of our own treated like a guest's, so that I/O to them is direct. */
void dma_offer(void *address, size_t size);
void dma_withdraw_wait(void *address);

struct dma_segment {
	uint64_t iova;
	uint64_t length;
};

/*
 * On a reactor. Joins buffers that adjoin, drops empty ones, and returns how many segments that
 * gives. -E2BIG means more than `max`, and -EFAULT memory that devices cannot reach, or not yet.
 */
int dma_translate(const struct iovec *iov, unsigned count, struct dma_segment *segments,
		  unsigned max);
