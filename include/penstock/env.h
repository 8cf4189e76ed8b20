/* The machine: cores, the clock and large memory. The only code that sees DPDK and libnuma. */
#pragma once

#include <penstock/util.h>
#include <pthread.h>
#include <sched.h>

#define ENV_ANY_NODE (-1)

struct env_options {
	const char *name;
	bool no_huge; /* leave huge pages alone even where some are free */
};

/* Starts DPDK's EAL. The calling thread keeps its affinity. */
int env_init(const struct env_options *options, struct error *err);
void env_fini(void);

/* Parses a hexadecimal mask ("0x5", "5") or a list ("[0,2-3]"). An empty set is an error. */
int env_parse_cores(const char *text, cpu_set_t *cores, struct error *err);

/* The hexadecimal mask, without "0x". */
#define ENV_MASK_SIZE (CPU_SETSIZE / 4 + 1)
void env_format_cores(const cpu_set_t *cores, char mask[ENV_MASK_SIZE]);

int env_core_node(unsigned core);

/* Of the page at this address, which is brought in as by a read; or ENV_ANY_NODE. */
int env_memory_node(const void *address);

/* Starts a thread that is pinned to `core`, known to the EAL, and has asynchronous signals blocked.
 */
int env_thread_start(pthread_t *thread, unsigned core, const char *name, void (*run)(void *),
		     void *arg, struct error *err);

uint64_t env_ticks_from_eal(void);

/* The EAL's cycle counter. DPDK's compiler flags would keep a function in lib/env from inlining. */
static inline uint64_t env_ticks(void)
{
#if defined(__x86_64__) && !defined(ENV_NO_INLINE_TICKS)
	return __builtin_ia32_rdtsc();
#else
	return env_ticks_from_eal();
#endif
}

/* These need env_init(). A result that is too large saturates. */
uint64_t env_ticks_per_second(void);
uint64_t env_ticks_from_us(uint64_t us);
uint64_t env_ticks_to_ns(uint64_t ticks);

/* The rate is an estimate, and another would make a predecessor's ticks other seconds. 0 is ours.
 */
void env_inherit_ticks_per_second(uint64_t rate);

/*
 * Zeroed memory for data, preferably on `node`: reserved huge pages where enough are free and the
 * size is worth one, and otherwise ordinary pages, which the kernel may merge.
 *
 * All of it is resident on return, which takes a while for gigabytes: use a helper thread. NULL
 * where the machine, or our control group, does not have that much to spare.
 */
void *env_map(size_t size, int node);
void env_unmap(void *address, size_t size);

/*
 * The same in a file, which another process can give to env_map_again() with the same size. The
 * memory is freed with its last mapping and descriptor. *fd is -1 where the limits on files allow
 * only private memory.
 */
void *env_map_shared(size_t size, int node, int *fd);
void *env_map_again(int fd, size_t size);

/* All of a file on hugetlbfs, resident and preferably on `node`; or NULL. */
void *env_map_huge_file(int fd, size_t size, int node);

/* DPDK's heaps, by name, for memory that devices reach. For any thread, one at a time. */

struct env_pages {
	char *data;
	size_t size, page_size; /* 2 MiB or more, for ordinary pages too */
};

/*
 * `addresses` has each page's address for devices. With no `heap`, the pages are only made known to
 * env_heap_address(), and keep their contents.
 */
int env_heap_add(const char *heap, const struct env_pages *pages, uint64_t *addresses);
void env_heap_remove(const char *heap, const struct env_pages *pages); /* none is in use */

void *env_heap_alloc(const char *heap, size_t size, size_t alignment); /* zeroed, or NULL */
void env_heap_free(void *data);
uint64_t env_heap_address(const void *data);

/* Whether that much more memory can be taken, with no risk of being killed for it. It may block. */
bool env_can_spare(size_t size);

/* The standard CRC-32C. `seed` is 0, or the result for the bytes that came before. */
uint32_t env_crc32c(uint32_t seed, const void *data, size_t length);

/* That of each of `count` blocks in a row, but faster. Their size is a multiple of 64. */
void env_crc32c_blocks(const void *data, size_t block_size, size_t count, uint32_t *sums);
