/*
 * The messages of vfio-user, as QEMU's docs/interop/vfio-user.rst specifies them, for the server
 * and the client. Flags, region and interrupt numbers and several payloads are VFIO's own.
 */
#pragma once

#include <linux/vfio.h>
#include <penstock/util.h>

#define VFIO_USER_SOCKET_NAME "cntrl" /* in the folder that is an NVMe controller's address */

#define VFIO_USER_MAJOR 0
#define VFIO_USER_MINOR 1

enum vfio_user_command {
	VFIO_USER_VERSION = 1,
	VFIO_USER_DMA_MAP = 2,
	VFIO_USER_DMA_UNMAP = 3,
	VFIO_USER_GET_INFO = 4,
	VFIO_USER_GET_REGION_INFO = 5,
	VFIO_USER_GET_IRQ_INFO = 7,
	VFIO_USER_SET_IRQS = 8,
	VFIO_USER_REGION_READ = 9,
	VFIO_USER_REGION_WRITE = 10,
	VFIO_USER_RESET = 13,
};

struct vfio_user_header {
	uint16_t id, command;
	uint32_t size; /* with this header */
	uint32_t flags;
	uint32_t error;
};

#define VFIO_USER_TYPE_MASK 0xfU
#define VFIO_USER_TYPE_REPLY 1U
#define VFIO_USER_NO_REPLY (1U << 4)
#define VFIO_USER_ERROR (1U << 5)

/* JSON follows, with a closing NUL; or nothing. */
struct vfio_user_version {
	uint16_t major, minor;
};

struct vfio_user_dma_map {
	uint32_t argsz, flags;
	uint64_t offset, address, size;
};

#define VFIO_USER_DMA_READ_WRITE (VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE)

struct vfio_user_dma_unmap {
	uint32_t argsz, flags;
	uint64_t address, size;
};

struct vfio_user_device_info {
	uint32_t argsz, flags, num_regions, num_irqs;
};

/* A region of which one part can be mapped. */
struct vfio_user_sparse_region {
	struct vfio_region_info info;
	struct vfio_info_cap_header capability;
	uint32_t area_count, reserved;
	struct vfio_region_sparse_mmap_area area;
};

struct vfio_user_irq_set {
	uint32_t argsz, flags, index, start, count;
};

/* The data follows in a write, and in the reply to a read. */
struct vfio_user_access {
	uint64_t offset;
	uint32_t region, count;
};

_Static_assert(sizeof(struct vfio_user_header) == 16, "as specified");
_Static_assert(sizeof(struct vfio_user_sparse_region) == 64, "as specified");
