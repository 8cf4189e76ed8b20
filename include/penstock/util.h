/* Small helpers that every part uses: macros, errors, mappings and object pools. */
#pragma once

#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define COLD __attribute__((cold, noinline))
#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))
#define CONSTRUCTOR __attribute__((constructor))
#define AUTO_FREE __attribute__((cleanup(free_pointee)))

#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define BUILT_WITH_ASAN
#endif
#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#define BUILT_WITH_TSAN
#endif

/* For the data path: checked in debug and sanitizer builds, and free in an optimised one. */
#if !defined(__OPTIMIZE__) || defined(BUILT_WITH_ASAN) || defined(BUILT_WITH_TSAN)
#define DEBUG_ASSERTS true
#else
#define DEBUG_ASSERTS false
#endif
#define debug_assert(condition) assert(!DEBUG_ASSERTS || (condition))

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#undef MIN
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define BIT(n) (UINT64_C(1) << (n))

/* Access to memory that another thread or process also uses. */
#define load_once(x) __atomic_load_n(&(x), __ATOMIC_RELAXED)
#define load_acquire(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define store_once(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELAXED)
#define store_release(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELEASE)

#define KiB (UINT64_C(1) << 10)
#define MiB (UINT64_C(1) << 20)
#define GiB (UINT64_C(1) << 30)
#define CACHE_LINE 64

/* Orders every earlier store before every later load. */
static inline void full_barrier(void)
{
#ifdef __x86_64__
	__asm__ volatile("lock addl $0, -128(%%rsp)" ::: "memory", "cc");
#else
	__sync_synchronize();
#endif
}

/* Orders every earlier load before every later one. */
static inline void order_loads(void)
{
#ifdef __x86_64__
	__asm__ volatile("" ::: "memory");
#else
	__atomic_thread_fence(__ATOMIC_ACQUIRE);
#endif
}

static inline void prefetch_for_read(const void *address)
{
	__builtin_prefetch(address);
}

/* For reading. `length` is not 0. */
static inline void prefetch_range(const void *start, size_t length)
{
	uintptr_t line = (uintptr_t)start & -(uintptr_t)CACHE_LINE;

	for (size_t more = ((uintptr_t)start % CACHE_LINE + length - 1) / CACHE_LINE + 1; more--;
	     line += CACHE_LINE)
		prefetch_for_read((void *)line);
}

static inline void prefetch_for_write(const void *address)
{
#ifdef __x86_64__
	/* The builtin gives a read prefetch in a portable build. Old CPUs take this for a no-op. */
	__asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
	__builtin_prefetch(address, 1);
#endif
}

/* Raises a value that several threads may raise. */
static inline void store_max(uint64_t *place, uint64_t value)
{
	uint64_t seen = load_once(*place);

	while (seen < value && !__atomic_compare_exchange_n(place, &seen, value, true,
							    __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		;
}

static inline bool is_power_of_two(uint64_t n)
{
	return n && !(n & (n - 1));
}

static inline uint64_t round_down(uint64_t n, uint64_t step)
{
	return n / step * step;
}

static inline uint64_t div_round_up(uint64_t n, uint64_t step)
{
	return n / step + (n % step != 0);
}

static inline uint64_t round_up(uint64_t n, uint64_t step)
{
	return div_round_up(n, step) * step;
}

/* Whether [offset, offset + length) lies in [0, size), with no overflow. */
static inline bool range_fits(uint64_t offset, uint64_t length, uint64_t size)
{
	return offset <= size && length <= size - offset;
}

static inline bool bytes_are_zero(const void *start, size_t length)
{
	const char *bytes = start;

	return !length || (!bytes[0] && !__builtin_memcmp(bytes, bytes + 1, length - 1));
}

static inline void free_pointee(void *pointer)
{
	free(*(void **)pointer);
}

/* Closes *fd unless it is negative, and sets it to -1. */
void close_fd(int *fd);

/* For the kernel's small files. The line keeps its end. False, and "", where there is none. */
bool read_first_line(const char *path, char *line, size_t size);

/* The 16 bytes of a UUID that the kernel makes anew at each boot. False where it does not say. */
bool read_boot_id(unsigned char *id);

/*
 * Blocks every signal but those of a fault. Threads that are started before the mask is restored
 * inherit that, which leaves SIGTERM and its like to the control thread.
 */
void block_async_signals(sigset_t *previous);

/*
 * Copies text for a terminal, spelling control characters and bytes that are not UTF-8 like \x1b.
 * Cuts it to fit `size` with its final zero, and returns the length.
 */
#define TEXT_ESCAPE_GROWTH 4 /* at most */
size_t text_escape(char *to, size_t size, const char *text);

/*
 * A mark tells another daemon on this host something, until the next boot. Anybody can make one, so
 * only root's, our own and the `trusted` user's count. None of these blocks.
 */
#define HOST_MARK_PREFIX "/dev/shm/penstock-"
void host_mark_set(const char *name);
bool host_mark_is_set(const char *name, uid_t trusted);
int host_mark_clear(const char *name);

/* Why an operation failed, in words for the operator. */
struct error {
	int code;
	char message[512];
};

/* Fills in `err`, which may be NULL, and returns `code`, a negative errno value. */
int error_set(struct error *err, int code, const char *format, ...) PRINTF_LIKE(3, 4);

/* Puts "<text>: " before the message, and returns the error's code. */
int error_prefix(struct error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/*
 * For objects of a small, fixed size: zeroed, and the process aborts without them. Whatever input
 * can make large goes through calloc() or lazy_map(), and is checked.
 */
void *zalloc(size_t size);
void *zalloc_aligned(size_t size); /* on cache lines of its own; release with free() */
char *string_copy(const char *text);
char *string_printf(const char *format, ...) PRINTF_LIKE(1, 2);
char *path_absolute(const char *path); /* a copy; links in it are not followed */

/*
 * Zeroed, page-aligned address space that costs memory only where it is touched, a small page at a
 * time. It lets the data path have room for its worst case with no pool to size. NULL on failure.
 */
void *lazy_map(size_t size);
void lazy_unmap(void *address, size_t size);
void lazy_discard(void *address, size_t size); /* frees the whole pages in part of one */

/* Takes the page faults of a range now, where the kernel can, and changes none of its bytes. */
void map_ahead(const void *address, size_t size);

/* Objects of one size, for one thread. The last put is the next got, so few are ever touched. */
struct pool {
	void *free;   /* linked through each object's first word */
	char *unused; /* objects from here to `end` have never been handed out */
	char *end;
	size_t object_size;
};

static inline void pool_init(struct pool *pool, void *memory, size_t object_size, size_t count)
{
	*pool = (struct pool){NULL, memory, (char *)memory + object_size * count, object_size};
}

/* NULL when all are in use. */
static inline void *pool_get(struct pool *pool)
{
	void *object = pool->free;

	if (object) {
		pool->free = *(void **)object;
	} else if (pool->unused < pool->end) {
		object = pool->unused;
		pool->unused += pool->object_size;
	}
	return object;
}

static inline void pool_put(struct pool *pool, void *object)
{
	*(void **)object = pool->free;
	pool->free = object;
}
