/*
 * The heap for secrets. Blocks have sizes that are powers of two, and are cut from chunks that are
 * never given back. One that is larger than a chunk's share is a mapping of its own.
 */
#include <openssl/crypto.h>
#include <penstock/reactor.h>
#include <penstock/secret.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#define CHUNK_SIZE (256 * KiB)
#define SMALLEST_SHIFT 5
#define CLASS_COUNT 11 /* up to 32 KiB, which holds a TLS record */
#define LARGEST_SIZE (1U << (SMALLEST_SHIFT + CLASS_COUNT - 1))
#define CACHED_PER_CLASS 8

struct block {
	size_t size; /* with this header */
	struct block *next_free;
	char bytes[]; /* all zeros while it is free */
};

static struct {
	pthread_mutex_t lock;
	struct block *free[CLASS_COUNT];
	char *uncut;
	size_t uncut_size;
} heap = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* OpenSSL allocates and frees for each record that it sends. */
static __thread struct {
	struct block *free;
	unsigned count;
} cache[CLASS_COUNT];

static void *map_guarded(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		return NULL;
	if (madvise(memory, size, MADV_DONTDUMP)) {
		munmap(memory, size);
		return NULL;
	}
	mlock2(memory, size, MLOCK_ONFAULT);
	return memory;
}

static unsigned class_of(size_t size)
{
	return 64 - __builtin_clzll((size - 1) | (BIT(SMALLEST_SHIFT) - 1)) - SMALLEST_SHIFT;
}

static struct block *pop(struct block **list)
{
	struct block *block = *list;

	if (block)
		*list = block->next_free;
	return block;
}

static void push(struct block **list, struct block *block)
{
	block->next_free = *list;
	*list = block;
}

static struct block *cut(size_t size)
{
	if (heap.uncut_size < size) {
		char *chunk = map_guarded(CHUNK_SIZE);

		if (!chunk)
			return NULL;
		heap.uncut = chunk;
		heap.uncut_size = CHUNK_SIZE;
	}
	heap.uncut_size -= size;
	return (struct block *)(heap.uncut + heap.uncut_size);
}

static struct block *take(unsigned class)
{
	struct block *block = pop(&cache[class].free);

	if (block) {
		cache[class].count--;
		return block;
	}
	pthread_mutex_lock(&heap.lock);
	block = pop(&heap.free[class]) ?: cut(BIT(SMALLEST_SHIFT + class));
	pthread_mutex_unlock(&heap.lock);
	return block;
}

void *secret_alloc(size_t size)
{
	if (size > SIZE_MAX / 2)
		return NULL;
	size += sizeof(struct block);

	struct block *block = size > LARGEST_SIZE ? map_guarded(size) : take(class_of(size));

	if (!block)
		return NULL;
	block->size = size;
	return block->bytes;
}

void secret_free(void *secret)
{
	if (!secret)
		return;

	struct block *block = container_of(secret, struct block, bytes);
	unsigned class = class_of(block->size);

	explicit_bzero(secret, block->size - sizeof(*block));
	if (block->size > LARGEST_SIZE) {
		munmap(block, block->size);
	} else if (reactor_self() && cache[class].count < CACHED_PER_CLASS) {
		push(&cache[class].free, block);
		cache[class].count++;
	} else {
		pthread_mutex_lock(&heap.lock);
		push(&heap.free[class], block);
		pthread_mutex_unlock(&heap.lock);
	}
}

void *secret_realloc(void *old, size_t size)
{
	void *moved = secret_alloc(size);

	if (moved && old) {
		size_t old_size =
			container_of(old, struct block, bytes)->size - sizeof(struct block);

		memcpy(moved, old, MIN(size, old_size));
		secret_free(old);
	}
	return moved;
}

static void *openssl_malloc(size_t size, const char *file, int line)
{
	(void)file, (void)line;
	return size ? secret_alloc(size) : NULL;
}

static void openssl_free(void *old, const char *file, int line)
{
	(void)file, (void)line;
	secret_free(old);
}

static void *openssl_realloc(void *old, size_t size, const char *file, int line)
{
	(void)file, (void)line;
	if (size)
		return secret_realloc(old, size);
	secret_free(old);
	return NULL;
}

/* OpenSSL takes these only before its first allocation, which a program of ours has not made. */
static CONSTRUCTOR void guard_openssl(void)
{
	CRYPTO_set_mem_functions(openssl_malloc, openssl_realloc, openssl_free);
}
