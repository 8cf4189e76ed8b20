/* What the files of lib/pci share. All of it is for any thread, and may block. */
#pragma once

#include <linux/pci_regs.h>
#include <penstock/dma.h>
#include <penstock/env.h>
#include <penstock/list.h>
#include <penstock/pci.h>

#define SYSFS_DEVICES "/sys/bus/pci/devices"

struct pci_device {
	struct pci_info info;
	struct list link;
	struct vfio_group *group; /* NULL with uio_pci_generic */
	int fd;			  /* VFIO's for the device, or else its `config` in sysfs */
	int uio_fd;		  /* or -1 */
	uint64_t config_offset;	  /* in `fd` */
	bool is_taken;		  /* it is ours, to be stopped at the close */
	struct {
		void *base;
		size_t size;
	} bars[PCI_STD_NUM_BARS];
};

/* device.c */

int device_enlist(struct pci_device *device, struct error *err);

/* container.c: the VFIO container, which all devices behind an IOMMU share. */

/* An IOMMU group: the devices that the hardware cannot tell apart. */
struct vfio_group {
	struct list link; /* unless it has no IOMMU */
	unsigned number, users;
	int fd;
};

/* Opens the group and puts it in a container, unless another of its devices has. */
int vfio_group_get(unsigned number, bool has_iommu, struct vfio_group **group, struct error *err);
void vfio_group_put(struct vfio_group *group);

/* Takes over the descriptors. That of the container is -1 for a group with no IOMMU. */
struct vfio_group *vfio_group_adopt(unsigned number, int fd, int container);
int vfio_container_fd(void);

/* Reserved IOVAs. Each mapping in them is one step from `iova` on, or the rest. */
struct iova_extent {
	uint64_t iova, size, step;
};

/* The IOVA is aligned as `address` is, up to 1 GiB for as large a size. */
int iova_reserve(const void *address, size_t size, size_t step, uint64_t *iova, struct error *err);
void iova_release(uint64_t iova); /* unpins what is there */

void iova_for_each(void (*visit)(const struct iova_extent *extent, void *arg), void *arg);

/* A predecessor's. Those that are not `kept` go a step at a time; false says that none is left. */
void iova_adopt(struct iova_extent extent, bool kept);
bool iova_release_inherited_step(void);

/* Pins whole pages, at IOVAs that are reserved. The kernel carries out one such call at a time. */
int iommu_map(void *address, size_t size, uint64_t iova, struct error *err);

/* translate.c, for the control thread during a take-over. */

int pinning_hold_wait(uint64_t timeout_us); /* outlasts the step that is being pinned */
bool pinning_is_letting_go(void);
void pinning_release_inheritance(void);

/* memory.c */

#define HEAP_NAME_SIZE 24
#define SMALLEST_HUGE_PAGE (2 * MiB)

struct dma_chunk {
	struct list link;
	struct env_pages pages;
	int fd;
	char heap[HEAP_NAME_SIZE]; /* "" where a predecessor has made it: nothing more is cut from
				      it */
	uint64_t iova;		   /* 0 where its addresses are physical */
	int holder_fd;		   /* for those; see physical_pages_hold() */
	unsigned users;
	uintptr_t origin; /* where a predecessor had it, or 0 */
};

/* The lock is over the list, these functions and DPDK's heaps. */
extern pthread_mutex_t chunks_lock;
extern struct list chunks;
int chunk_enlist(struct dma_chunk *chunk, struct error *err);
void chunk_release(struct dma_chunk *chunk);

/* For a device behind no IOMMU that has been stopped for good. It takes the lock itself. */
void chunks_take_back(const struct pci_device *device);

/* uio.c */

int uio_open(struct pci_device *device, struct error *err);
int uio_open_bar(const struct pci_device *device, unsigned index, size_t *size);
int uio_reset(const struct pci_device *device);

/* physical.c: memory for devices behind no IOMMU. */

/* Each fills in `pages` and `fd`: with at least `size` bytes, or from the `fd` that is there. */
int physical_pages_create(struct dma_chunk *chunk, size_t size, int node, struct error *err);
int physical_pages_map(struct dma_chunk *chunk, int node);

/* Keeps the pages where they are until `holder_fd` is closed, and says where that is. */
int physical_pages_hold(struct dma_chunk *chunk, uint64_t *addresses, struct error *err);

/* From the first call to the second, the pages outlive this process. */
int physical_pages_lend(const struct dma_chunk *chunk, const char *pci_address, struct error *err);
void physical_pages_take_back(const char *pci_address); /* all that any process has lent it */
