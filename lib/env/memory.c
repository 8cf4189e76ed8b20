/*
 * Large mappings for data.
 *
 * The kernel promises memory that it does not have, and kills whoever then touches it. A RAM disk
 * that dies when a guest fills it is worse than one that was refused, so a mapping is checked
 * against what is available and then made resident, one mapping at a time.
 */
#include "internal.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/memfd.h>
#include <linux/mman.h>
#include <numaif.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define HUGE_PAGE_SIZE (2 * MiB)
/* Left for the rest of the daemon. */
#define RESERVE_SIZE (32 * MiB)
/* Other threads' mmap() calls wait for a step. */
#define POPULATE_STEP_SIZE (8 * MiB)
#define NODE_MAX 1024

/* Where each version of control groups keeps its memory accounts. */
static const struct cgroup_files {
	const char *controller, *root, *limit, *usage, *active_cache, *inactive_cache;
} cgroup_versions[] = {
	{"::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "},
	{":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
	 "total_active_file ", "total_inactive_file "},
};

static pthread_mutex_t populate_lock = PTHREAD_MUTEX_INITIALIZER;
static bool huge_pages_allowed;

void env_allow_huge_pages(bool allowed)
{
	huge_pages_allowed = allowed;
}

/* The number that follows `key` at the start of a line. */
static uint64_t read_number(const char *folder, const char *name, const char *key,
			    uint64_t otherwise)
{
	AUTO_FREE char *path = string_printf("%s/%s", folder, name);
	FILE *file = fopen(path, "re");
	uint64_t number = otherwise;
	char line[256], *end;

	if (!file)
		return otherwise;
	while (fgets(line, sizeof(line), file)) {
		if (strncmp(line, key, strlen(key)))
			continue;
		number = strtoull(line + strlen(key), &end, 10);
		if (end == line + strlen(key))
			number = otherwise;
		break;
	}
	fclose(file);
	return number;
}

/* The least room in a control group and its ancestors. Their page cache can be reclaimed. */
static uint64_t cgroup_room(const struct cgroup_files *files, const char *group)
{
	AUTO_FREE char *folder = string_printf("%s%s/", files->root, group);
	uint64_t room = UINT64_MAX;
	char *slash;

	while ((slash = strrchr(folder + strlen(files->root), '/'))) {
		uint64_t limit, used, cache;

		*slash = '\0';
		limit = read_number(folder, files->limit, "", UINT64_MAX);
		if (limit == UINT64_MAX)
			continue;
		used = read_number(folder, files->usage, "", 0);
		cache = read_number(folder, "memory.stat", files->active_cache, 0) +
			read_number(folder, "memory.stat", files->inactive_cache, 0);
		used -= MIN(used, cache);
		room = MIN(room, limit - MIN(limit, used));
	}
	return room;
}

static uint64_t available_size(void)
{
	uint64_t room = read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX / KiB) * KiB;
	FILE *groups = fopen("/proc/self/cgroup", "re");
	char line[PATH_MAX];

	if (!groups)
		return room;
	while (fgets(line, sizeof(line), groups)) {
		line[strcspn(line, "\n")] = '\0';
		for (size_t i = 0; i < ARRAY_SIZE(cgroup_versions); i++) {
			const struct cgroup_files *files = &cgroup_versions[i];
			const char *match = strstr(line, files->controller);
			uint64_t in_group;

			if (!match)
				continue;
			in_group = cgroup_room(files, match + strlen(files->controller));
			room = MIN(room, in_group);
		}
	}
	fclose(groups);
	return room;
}

/* Page tables take a 512th. */
bool env_can_spare(size_t size)
{
	return size + size / 512 + RESERVE_SIZE <= available_size();
}

/* The same for either kind of page, so that env_unmap() need not know which it was. */
static size_t mapped_size(size_t size)
{
	return round_up(size, size >= HUGE_PAGE_SIZE ? HUGE_PAGE_SIZE : (size_t)getpagesize());
}

static void prefer_node(void *address, size_t size, int node)
{
	unsigned long nodes[NODE_MAX / LONG_WIDTH] = {0};

	if (node < 0 || node >= NODE_MAX)
		return;
	nodes[node / LONG_WIDTH] = 1UL << node % LONG_WIDTH;
	/* It is only a preference, and containers often forbid the call. */
	mbind(address, size, MPOL_PREFERRED, nodes, NODE_MAX + 1, 0);
}

/* Leaves the contents alone, since another process may be using them. */
static bool touch(char *address, size_t size)
{
	if (!madvise(address, size, MADV_POPULATE_WRITE))
		return true;
	if (errno != EINVAL)
		return false;
	/* Linux before 5.14. */
	for (size_t offset = 0; offset < size; offset += getpagesize())
		__atomic_fetch_or((volatile char *)address + offset, 0, __ATOMIC_RELAXED);
	return true;
}

/*
 * Most systems give a file in memory no transparent huge pages. From 6.1 on Linux makes them on
 * request all the same, wherever there is a page to begin with.
 */
static void collapse(char *address, size_t size)
{
	for (size_t offset = 0; offset < size; offset += HUGE_PAGE_SIZE)
		touch(address + offset, getpagesize());
	madvise(address, size, MADV_COLLAPSE);
}

static bool populate(char *address, size_t size, bool collapses)
{
	for (size_t done = 0; done < size; done += POPULATE_STEP_SIZE) {
		size_t step = MIN(size - done, POPULATE_STEP_SIZE);

		if (collapses && size >= HUGE_PAGE_SIZE)
			collapse(address + done, step);
		if (!touch(address + done, step))
			return false;
	}
	return true;
}

/* A file or, with -1, private memory. It is aligned so that all of its pages can be huge. */
static char *map_aligned(size_t size, int fd, int flags)
{
	size_t slack = size < HUGE_PAGE_SIZE ? 0 : HUGE_PAGE_SIZE;
	char *start = mmap(NULL, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	size_t lead = slack ? -(uintptr_t)start % slack : 0;

	if (start == MAP_FAILED)
		return NULL;
	flags |= MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
	if (mmap(start + lead, size, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED) {
		munmap(start, size + slack);
		return NULL;
	}
	if (lead)
		munmap(start, lead);
	if (slack) {
		munmap(start + lead + size, slack - lead);
		madvise(start + lead, size, MADV_HUGEPAGE);
	}
	return start + lead;
}

/* It has that size for good, so no access to it can fault. Returns -1 on failure. */
static int make_file(size_t size, unsigned flags)
{
	int fd = memfd_create("penstock-data", MFD_CLOEXEC | MFD_ALLOW_SEALING | flags);

	if (fd >= 0 && (ftruncate(fd, (off_t)size) ||
			fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)))
		close_fd(&fd);
	return fd;
}

/* With `fd` NULL, or where no file can be made, the memory is private. */
static void *map_resident(size_t size, int node, bool huge, int *fd)
{
	if (!huge && !env_can_spare(size))
		return NULL;

	int file = fd ? make_file(size, huge ? MFD_HUGETLB | MFD_HUGE_2MB : 0) : -1;
	char *address = map_aligned(size, file, huge ? MAP_HUGETLB | MAP_HUGE_2MB : 0);

	if (address) {
		prefer_node(address, size, node);
		if (populate(address, size, file >= 0 && !huge)) {
			if (fd)
				*fd = file;
			return address;
		}
		munmap(address, size);
	}
	close_fd(&file);
	return NULL;
}

void *env_map_shared(size_t size, int node, int *fd)
{
	void *address = NULL;

	if (!size || size > SIZE_MAX / 2)
		return NULL;
	size = mapped_size(size);
	if (huge_pages_allowed && size >= HUGE_PAGE_SIZE)
		address = map_resident(size, node, true, fd);
	if (address)
		return address;

	/* A small mapping fits in the reserve, so it need not wait behind a large one. */
	if (size < RESERVE_SIZE / 4)
		return map_resident(size, node, false, fd);
	pthread_mutex_lock(&populate_lock);
	address = map_resident(size, node, false, fd);
	pthread_mutex_unlock(&populate_lock);
	return address;
}

void *env_map(size_t size, int node)
{
	return env_map_shared(size, node, NULL);
}

/* Its huge pages are mapped as such with no collapse, which would hold up the other process. */
void *env_map_again(int fd, size_t size)
{
	struct stat file;

	size = mapped_size(size);
	if (fstat(fd, &file) || (size_t)file.st_size != size)
		return NULL;

	char *address = map_aligned(size, fd, 0);

	if (!address || populate(address, size, false))
		return address;
	munmap(address, size);
	return NULL;
}

void *env_map_huge_file(int fd, size_t size, int node)
{
	char *address = huge_pages_allowed
				? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
				: MAP_FAILED;

	if (address == MAP_FAILED)
		return NULL;
	prefer_node(address, size, node);
	/* At once, since a step can be less than a page. */
	if (touch(address, size))
		return address;
	munmap(address, size);
	return NULL;
}

void env_unmap(void *address, size_t size)
{
	if (address)
		munmap(address, mapped_size(size));
}

int env_memory_node(const void *address)
{
	int node = ENV_ANY_NODE;

	if (get_mempolicy(&node, NULL, 0, (void *)address, MPOL_F_NODE | MPOL_F_ADDR) < 0)
		return ENV_ANY_NODE;
	return node;
}
