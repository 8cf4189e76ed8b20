/*
 * The one VFIO container, its groups, and the IOVAs that are in use in it.
 *
 * With one container a guest's memory is pinned and counted once, however many drives serve it, and
 * the kernel gives a drive that comes later the mappings that exist already.
 */
#include "internal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/vfio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

/* Below this lie the interrupt window and firmware's reservations, which differ among groups. */
#define FIRST_IOVA (4 * GiB)
#define MAX_WINDOWS 64

struct extent {
	struct list link;
	struct iova_extent range;
	bool is_inherited; /* and of no use */
};

/* Not held while memory is pinned, nor for more than a step while it is unpinned. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int container_fd = -1;
static struct list groups = LIST_INIT(groups);
static struct list extents = LIST_INIT(extents); /* by IOVA */
static struct vfio_iova_range windows[MAX_WINDOWS];
static unsigned window_count;

/* Asks which IOVAs all the groups can use. Linux before 5.4 does not say; 39 bits always work. */
static void read_windows(void)
{
	union {
		struct vfio_iommu_type1_info info;
		char bytes[4096];
	} reply = {.info.argsz = sizeof(reply)};

	windows[0] = (struct vfio_iova_range){0, BIT(39) - 1};
	window_count = 1;
	if (ioctl(container_fd, VFIO_IOMMU_GET_INFO, &reply) ||
	    !(reply.info.flags & VFIO_IOMMU_INFO_CAPS))
		return;

	/* Capabilities need not be aligned, so they are copied out. */
	struct vfio_iommu_type1_info_cap_iova_range cap;

	for (size_t at = reply.info.cap_offset; at; at = cap.header.next) {
		memcpy(&cap, reply.bytes + at, sizeof(cap));
		if (cap.header.id != VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE)
			continue;
		window_count = MIN(cap.nr_iovas, MAX_WINDOWS);
		memcpy(windows, reply.bytes + at + sizeof(cap), window_count * sizeof(windows[0]));
	}
}

static int open_node(const char *path, struct error *err)
{
	int fd = open(path, O_RDWR | O_CLOEXEC);

	if (fd >= 0)
		return fd;
	if (errno == EBUSY)
		return error_set(err, -EBUSY,
				 "its IOMMU group is in use by another process; stop that one "
				 "(`fuser %s` names it)",
				 path);
	if ((errno == EACCES || errno == EPERM) && strstr(path, "noiommu"))
		return error_set(err, -EACCES,
				 "cannot open %s; with no IOMMU, run the daemon as root", path);
	if (errno == EACCES || errno == EPERM)
		return error_set(err, -EACCES,
				 "this user may not open %s; run scripts/setup.sh with "
				 "TARGET_USER set to the user",
				 path);
	return error_set(err, -errno,
			 "cannot open %s: %s; run scripts/setup.sh, and in a container pass "
			 "/dev/vfio through",
			 path, strerror(errno));
}

static int join_container(int fd, unsigned number, struct error *err)
{
	struct vfio_group_status status = {.argsz = sizeof(status)};

	if (ioctl(fd, VFIO_GROUP_GET_STATUS, &status) || !(status.flags & VFIO_GROUP_FLAGS_VIABLE))
		return error_set(err, -EBUSY,
				 "a kernel driver has another device of its IOMMU group; bind all "
				 "of /sys/kernel/iommu_groups/%u/devices to vfio-pci, or move the "
				 "device to another slot",
				 number);
	if (container_fd < 0) {
		int opened = open_node("/dev/vfio/vfio", err);

		if (opened < 0)
			return opened;
		container_fd = opened;
	}
	if (ioctl(fd, VFIO_GROUP_SET_CONTAINER, &container_fd))
		return error_set(err, -errno,
				 "IOMMU group %u cannot share an address space with the other "
				 "devices: %s; attach it before any guest starts",
				 number, strerror(errno));
	if (list_is_empty(&groups) && ioctl(container_fd, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU))
		return error_set(err, -errno, "cannot set up the IOMMU: %s; %s", strerror(errno),
				 errno == EPERM ? "turn on interrupt remapping in the firmware"
						: "load the module vfio_iommu_type1");
	read_windows();
	return 0;
}

static struct vfio_group *find_group(unsigned number)
{
	struct vfio_group *group;

	list_for_each(group, &groups, link)
		if (group->number == number)
			return group;
	return NULL;
}

static struct vfio_group *create_group(unsigned number, int fd, bool has_iommu)
{
	struct vfio_group *group = zalloc(sizeof(*group));

	*group = (struct vfio_group){.number = number, .users = 1, .fd = fd};
	if (has_iommu)
		list_append(&groups, &group->link);
	return group;
}

static int get_group(unsigned number, struct vfio_group **found, struct error *err)
{
	if ((*found = find_group(number))) {
		(*found)->users++;
		return 0;
	}

	AUTO_FREE char *path = string_printf("/dev/vfio/%u", number);
	int fd = open_node(path, err);
	int status = fd < 0 ? fd : join_container(fd, number, err);

	if (status) {
		close_fd(&fd);
		if (list_is_empty(&groups))
			close_fd(&container_fd);
		return status;
	}
	*found = create_group(number, fd, true);
	return 0;
}

/* Such a group is one device. It needs a container of another type, and keeps that alive. */
static int get_group_without_iommu(unsigned number, struct vfio_group **found, struct error *err)
{
	AUTO_FREE char *path = string_printf("/dev/vfio/noiommu-%u", number);
	int fd = open_node(path, err);
	int own_fd = fd < 0 ? fd : open_node("/dev/vfio/vfio", err), status = MIN(own_fd, 0);

	if (!status && (ioctl(fd, VFIO_GROUP_SET_CONTAINER, &own_fd) ||
			ioctl(own_fd, VFIO_SET_IOMMU, VFIO_NOIOMMU_IOMMU)))
		status = error_set(err, -errno, "cannot use VFIO's no-IOMMU mode: %m");
	close_fd(&own_fd);
	if (status) {
		close_fd(&fd);
		return status;
	}
	*found = create_group(number, fd, false);
	return 0;
}

int vfio_group_get(unsigned number, bool has_iommu, struct vfio_group **group, struct error *err)
{
	if (!has_iommu)
		return get_group_without_iommu(number, group, err);
	pthread_mutex_lock(&lock);

	int status = get_group(number, group, err);

	pthread_mutex_unlock(&lock);
	return status;
}

void vfio_group_put(struct vfio_group *group)
{
	struct extent *extent;

	pthread_mutex_lock(&lock);
	if (!--group->users) {
		list_remove(&group->link);
		close(group->fd);
		free(group);
	}
	if (list_is_empty(&groups)) {
		list_for_each_safe(extent, &extents, link) {
			assert(extent->is_inherited);
			list_remove(&extent->link);
			free(extent);
		}
		close_fd(&container_fd);
	}
	pthread_mutex_unlock(&lock);
}

struct vfio_group *vfio_group_adopt(unsigned number, int fd, int container)
{
	pthread_mutex_lock(&lock);

	struct vfio_group *group = find_group(number);

	if (group) {
		close(fd);
		group->users++;
	} else {
		group = create_group(number, fd, container >= 0);
	}
	if (container_fd < 0 && container >= 0) {
		container_fd = container;
		read_windows();
	} else {
		close_fd(&container);
	}
	pthread_mutex_unlock(&lock);
	return group;
}

int vfio_container_fd(void)
{
	pthread_mutex_lock(&lock);

	int fd = container_fd;

	pthread_mutex_unlock(&lock);
	return fd;
}

/* The first IOVA from `iova` on that lets the IOMMU use the large pages that the memory may have.
 */
static uint64_t align_like(uint64_t iova, uintptr_t address, uint64_t size)
{
	uint64_t step = size >= GiB ? GiB : size >= 2 * MiB ? 2 * MiB : (uint64_t)getpagesize();

	return iova + ((address - iova) & (step - 1));
}

/* First fit, with an unmapped page after each extent to catch a device that overruns. */
static bool place_in(const struct vfio_iova_range *window, struct extent *extent, uintptr_t address)
{
	uint64_t size = extent->range.size, guard = getpagesize();
	uint64_t iova = align_like(MAX(window->start, FIRST_IOVA), address, size);
	struct extent *next;

	list_for_each(next, &extents, link) {
		if (iova + size + guard <= next->range.iova)
			break;
		iova = MAX(iova,
			   align_like(next->range.iova + next->range.size + guard, address, size));
	}
	if (iova > window->end || size - 1 > window->end - iova)
		return false;
	extent->range.iova = iova;
	list_insert_after(next->link.prev, &extent->link);
	return true;
}

int iova_reserve(const void *address, size_t size, size_t step, uint64_t *iova, struct error *err)
{
	struct extent *extent = zalloc(sizeof(*extent));
	bool placed = false;

	extent->range = (struct iova_extent){.size = size, .step = step};
	pthread_mutex_lock(&lock);
	for (unsigned i = 0; i < window_count && !placed; i++)
		placed = place_in(&windows[i], extent, (uintptr_t)address);
	pthread_mutex_unlock(&lock);
	if (placed) {
		*iova = extent->range.iova;
		return 0;
	}
	free(extent);
	return error_set(err, -ENOSPC, "the IOMMU has no addresses left for %zu KiB more",
			 size / 1024);
}

/* Takes the first step off the range. */
static void unpin_step(struct iova_extent *range)
{
	uint64_t size = MIN(range->step, range->size);
	struct vfio_iommu_type1_dma_unmap unmap = {
		.argsz = sizeof(unmap), .iova = range->iova, .size = size};

	ioctl(container_fd, VFIO_IOMMU_UNMAP_DMA, &unmap);
	range->iova += size;
	range->size -= size;
}

/* The first that begins at `iova` or later, or else the head of the list. */
static struct extent *extent_from(uint64_t iova)
{
	struct extent *extent;

	list_for_each(extent, &extents, link)
		if (extent->range.iova >= iova)
			break;
	return extent;
}

void iova_release(uint64_t iova)
{
	pthread_mutex_lock(&lock);

	struct extent *extent = extent_from(iova);

	assert(&extent->link != &extents && extent->range.iova == iova);
	pthread_mutex_unlock(&lock);
	for (struct iova_extent rest = extent->range; rest.size;)
		unpin_step(&rest);
	pthread_mutex_lock(&lock);
	list_remove(&extent->link);
	pthread_mutex_unlock(&lock);
	free(extent);
}

void iova_for_each(void (*visit)(const struct iova_extent *extent, void *arg), void *arg)
{
	const struct extent *extent;

	pthread_mutex_lock(&lock);
	list_for_each(extent, &extents, link)
		visit(&extent->range, arg);
	pthread_mutex_unlock(&lock);
}

void iova_adopt(struct iova_extent range, bool kept)
{
	pthread_mutex_lock(&lock);

	struct extent *next = extent_from(range.iova);

	if (container_fd >= 0 && (&next->link == &extents || next->range.iova != range.iova)) {
		struct extent *extent = zalloc(sizeof(*extent));

		*extent = (struct extent){.range = range, .is_inherited = !kept};
		list_insert_after(next->link.prev, &extent->link);
	}
	pthread_mutex_unlock(&lock);
}

bool iova_release_inherited_step(void)
{
	struct extent *extent;
	bool found = false;

	pthread_mutex_lock(&lock);
	list_for_each(extent, &extents, link)
		if ((found = extent->is_inherited))
			break;
	if (found)
		unpin_step(&extent->range);
	if (found && !extent->range.size) {
		list_remove(&extent->link);
		free(extent);
	}
	pthread_mutex_unlock(&lock);
	return found;
}

static int explain_pinning(int code, size_t size, struct error *err)
{
	struct rlimit limit;

	if (code == ENOMEM && !getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur != RLIM_INFINITY)
		return error_set(err, -code,
				 "cannot pin %zu KiB more for DMA with a memlock limit of %ju KiB; "
				 "raise it (`ulimit -l unlimited`, or LimitMEMLOCK=infinity for a "
				 "service)",
				 size / 1024, (uintmax_t)limit.rlim_cur / 1024);
	return error_set(err, -code, "cannot pin %zu KiB for DMA: %s%s", size / 1024,
			 strerror(code),
			 code == EFAULT	  ? "; use memory from hugetlbfs, tmpfs or a memfd"
			 : code == ENOSPC ? "; raise vfio_iommu_type1's dma_entry_limit"
					  : "");
}

int iommu_map(void *address, size_t size, uint64_t iova, struct error *err)
{
	struct vfio_iommu_type1_dma_map map = {
		.argsz = sizeof(map),
		.flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
		.vaddr = (uintptr_t)address,
		.iova = iova,
		.size = size,
	};

	return ioctl(container_fd, VFIO_IOMMU_MAP_DMA, &map) ? explain_pinning(errno, size, err)
							     : 0;
}
