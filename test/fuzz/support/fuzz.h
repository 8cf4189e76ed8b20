/*
 * What a fuzz target is: one file in test/fuzz that defines fuzz_one_wait().
 *
 * It is linked with all of lib and module, and runs in a fiber on the control thread, with one
 * reactor and the subsystems started. It leaves nothing behind that the next input could meet.
 */
#pragma once

#include <penstock/control.h>

/* What is left of an input. Past its end, it reads as zeros. */
struct fuzz_input {
	const uint8_t *data;
	size_t size;
};

void fuzz_one_wait(struct fuzz_input *input);

/* A target may define this too. It runs once, before the first input. */
void fuzz_setup_wait(void);

void fuzz_bytes(struct fuzz_input *input, void *to, size_t length);

/* A little-endian number of 1 to 8 bytes. */
uint64_t fuzz_number(struct fuzz_input *input, size_t length);

/* From 0 to `limit` - 1, in as few bytes as that needs. */
uint64_t fuzz_below(struct fuzz_input *input, uint64_t limit);

/* Mostly `usual`, so that an input gets deep; otherwise a number near it, or any at all. */
uint64_t fuzz_mostly(struct fuzz_input *input, uint64_t usual);

/* The target's own temporary folder, which holds its sockets. It touches no file elsewhere. */
const char *fuzz_folder(void);

/* Makes a call that must succeed, such as fuzz_rpc_wait("bdev_null_delete", "{\"name\":\"a\"}"). */
void fuzz_rpc_wait(const char *method, const char *params);

#define FUZZ_CHECK(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))

__attribute__((noreturn)) void fuzz_fail(const char *file, int line, const char *what);
