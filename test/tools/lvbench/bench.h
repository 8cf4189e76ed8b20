/* lvbench: figures for the volume store, from the real block layer in this process. */
#pragma once

#include <penstock/bdev_module.h>
#include <penstock/lvstore.h>

#define TiB (1024 * GiB)

/* main.c. What fails ends the program. */

_Noreturn void die(const char *message);
double seconds_since(uint64_t ticks);
void call_wait(const char *method, json_t *params); /* takes over `params` */
struct bdev_desc *open_bdev_wait(const char *name, enum bdev_access access);

/* hollow.c: a disk that keeps only a store's metadata. */

#define SLOW_US 300000
#define SLOW_BYTE 'S' /* a write of data that begins with this is slow */

struct bdev *hollow_create_wait(const char *name, uint64_t size);
void hollow_cut_off(struct bdev *bdev);			 /* it drops every later write */
void hollow_slow_clearing(struct bdev *bdev, bool slow); /* of unmaps and write zeroes */

/* writes.c */

/* `count` blocks, at offsets[i] or else `stride` apart. */
struct writes {
	uint64_t block_size, count, start, stride;
	const uint64_t *offsets;
	unsigned depth;
	unsigned flags;
};

/* Returns the seconds taken. */
double write_wait(struct lvol *volume, const struct writes *writes);

/* quiet.c: a guest with one small request of each kind at a time, and a fiber beside it. */

enum probe { PROBE_READ, PROBE_OVERWRITE, PROBE_FIRST_WRITE, PROBE_CONTROL, PROBE_COUNT };

void quiet_start_wait(const char *volume);
void quiet_stop_wait(void);

/* The longest waits since the last call. Those that are under way end first. */
void quiet_collect_wait(double longest_ms[PROBE_COUNT]);

/* neighbours.c */

void neighbours_wait(void);
