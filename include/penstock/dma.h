/*
 * Memory that PCI devices can reach. A device knows it by an I/O virtual address (IOVA), which we
 * allocate, since an IOMMU may have too few address bits for our own addresses. There is one such
 * address space, which lasts while any device behind an IOMMU is open. For any other device, the
 * IOVA is the physical address.
 */
#pragma once

#include <jansson.h>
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

struct pci_device;

struct dma_buffer {
	void *data;
	uint64_t iova;
	size_t size;
	struct dma_chunk *chunk; /* NULL where it is not from dma_alloc() */
	int fd;			 /* for whoever has made such a one */
};

enum dma_layout {
	DMA_CONTIGUOUS, /* with no IOMMU, this may fail for more than a huge page */
	DMA_PAGED,	/* each page has an address of its own; see dma_address() */
};

/*
 * Zeroed, page-aligned and preferably on the device's node. Free it before closing the device, and
 * once that has let go of it. Freeing a buffer of all zeros does nothing.
 */
int dma_alloc(struct pci_device *device, size_t size, enum dma_layout layout,
	      struct dma_buffer *buffer, struct error *err);
void dma_free(struct dma_buffer *buffer);

uint64_t dma_address(const struct dma_buffer *buffer, size_t offset);

/* Like pci_save() and pci_adopt(), and after the latter. The contents and addresses stay. */
json_t *dma_save(const struct dma_buffer *buffer);
int dma_adopt(const json_t *state, struct dma_buffer *buffer, struct error *err);

/*
 * Requests' buffers, for devices behind an IOMMU. A stretch of a guest's memory is pinned when a
 * request first needs it, off the reactors, and until the guest takes it back. Meanwhile, if that
 * fails, or if the guest is not one to be pinned, the driver copies.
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

#define DMA_PIN_STEP (64 * MiB) /* or a page, where those are larger */

struct dma_segment {
	uint64_t iova;
	uint64_t length;
};

/*
 * On a reactor. Joins buffers that adjoin, drops empty ones, and returns how many segments that
 * gives. -E2BIG means more than `max`, and -EFAULT memory that devices cannot reach, or not yet.
 * No buffer is longer than DMA_PIN_STEP.
 */
int dma_translate(const struct iovec *iov, unsigned count, struct dma_segment *segments,
		  unsigned max);
