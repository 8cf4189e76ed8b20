/* lvbench: figures for the volume store, from the real block layer in this process. */
#pragma once

#include <penstock/bdev_module.h>
#include <penstock/lvstore.h>

/* A disk that keeps only a store's metadata. Once it has been cut off, it drops every write. */
struct bdev *hollow_create_wait(uint64_t size, struct error *err);
void hollow_cut_off(bool cut_off);

/* Writes `count` blocks, at offsets[i] or else `stride` apart, and returns the seconds taken. */
struct writes {
	uint64_t block_size, count, stride;
	const uint64_t *offsets;
	unsigned depth;
};

double write_wait(struct lvol *volume, const struct writes *writes);

_Noreturn void die(const char *message);
double seconds_since(uint64_t ticks);
