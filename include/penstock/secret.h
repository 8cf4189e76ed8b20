/*
 * Memory for keys. No core dump has it, it is locked against swapping as far as RLIMIT_MEMLOCK
 * allows, and it is wiped when it is freed.
 *
 * OpenSSL allocates from here too, so what it derives from a key is as safe as the key. Any thread
 * may call these. A reactor reuses the small blocks that it has freed without taking a lock.
 */
#pragma once

#include <penstock/util.h>

/* Zeroed, and aligned like malloc()'s. NULL where there is no memory. */
void *secret_alloc(size_t size);
void *secret_realloc(void *secret, size_t size);
void secret_free(void *secret); /* may be NULL */

#define AUTO_SECRET __attribute__((cleanup(secret_free_pointee)))

static inline void secret_free_pointee(void *pointer)
{
	secret_free(*(void **)pointer);
}

/* From secret_alloc(). A zero follows the bytes. */
struct secret {
	size_t length;
	uint8_t bytes[];
};

/* With `bytes` NULL they are zeros. */
struct secret *secret_new(const void *bytes, size_t length);

/*
 * Reads a regular file as it is, straight into such memory. Refuses one that is empty, longer than
 * `max_length`, or open to other users (-EPERM). No message quotes it. This blocks.
 */
int secret_read_file(const char *path, size_t max_length, struct secret **secret,
		     struct error *err);

/* The same on a helper thread. */
int secret_read_file_wait(const char *path, size_t max_length, struct secret **secret,
			  struct error *err);

/* For one that is text: drops a byte order mark, and white space at both ends. */
void secret_trim(struct secret *secret);
