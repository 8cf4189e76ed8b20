/*
 * Large mappings for data.
 *
 * The kernel promises memory that it does not have, and kills whoever then touches it. A RAM disk
 * that dies when a guest fills it is worse than one that was refused, so a mapping is checked
 * against what is available and then made resident, one mapping at a time.
 */
#include "internal.h"

#include <limits.h>
#include <linux/mman.h>
#include <numaif.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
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

static bool populate(char *address, size_t size)
{
	for (size_t done = 0; done < size; done += POPULATE_STEP_SIZE) {
		size_t step = MIN(size - done, POPULATE_STEP_SIZE);

		if (!madvise(address + done, step, MADV_POPULATE_WRITE))
			continue;
		if (errno != EINVAL)
			return false;
		/* Linux before 5.14. */
		for (size_t offset = 0; offset < step; offset += getpagesize())
			store_once(address[done + offset], 0);
	}
	return true;
}

static char *map_anonymous(size_t size, int flags)
{
	void *address = mmap(NULL, size, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);

	return address == MAP_FAILED ? NULL : address;
}

/* Ordinary pages, aligned so that the kernel can merge all of them. */
static char *map_mergeable(size_t size)
{
	if (!env_can_spare(size))
		return NULL;
	if (size < HUGE_PAGE_SIZE)
		return map_anonymous(size, 0);

	char *start = map_anonymous(size + HUGE_PAGE_SIZE, 0);
	size_t lead = -(uintptr_t)start % HUGE_PAGE_SIZE;

	if (!start)
		return NULL;
	if (lead)
		munmap(start, lead);
	munmap(start + lead + size, HUGE_PAGE_SIZE - lead);
	madvise(start + lead, size, MADV_HUGEPAGE);
	return start + lead;
}

static void *make_resident(char *address, size_t size, int node)
{
	if (!address)
		return NULL;
	prefer_node(address, size, node);
	if (populate(address, size))
		return address;
	munmap(address, size);
	return NULL;
}

void *env_map(size_t size, int node)
{
	void *address = NULL;

	if (!size || size > SIZE_MAX / 2)
		return NULL;
	size = mapped_size(size);
	if (huge_pages_allowed && size >= HUGE_PAGE_SIZE)
		address =
			make_resident(map_anonymous(size, MAP_HUGETLB | MAP_HUGE_2MB), size, node);
	if (address)
		return address;

	/* A small mapping fits in the reserve, so it need not wait behind a large one. */
	if (size < RESERVE_SIZE / 4)
		return make_resident(map_mergeable(size), size, node);
	pthread_mutex_lock(&populate_lock);
	address = make_resident(map_mergeable(size), size, node);
	pthread_mutex_unlock(&populate_lock);
	return address;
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
