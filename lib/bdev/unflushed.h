/* The record of unflushed writes: its file, which a later release reads too, and its owner. */
#pragma once

#include "internal.h"

#include <penstock/bdev_unflushed.h>
#include <penstock/take_over.h>

#define UNFLUSHED_VERSION 1
#define MAX_CHANGES 65536 /* most requests take two */
#define MAX_SUMS 262144

enum change_kind { CHANGE_CACHED, CHANGE_DURABLE, CHANGE_UNMAPPED, CHANGE_UNKNOWN };

struct change {
	uint64_t ticks;
	uint64_t block;
	uint32_t block_count;
	uint32_t first_sum;
	uint32_t kind;
};

/* One queue's part of the file. The counts run on; the arrays are rings. */
struct change_log {
	_Alignas(4096) union {
		struct {
			uint32_t first, end;
		};
		uint64_t span; /* so that a kill finds both changed, or neither */
	};
	uint32_t end_sum;
	/* A page that /dev/shm has no room for would raise SIGBUS, so each is allocated first. */
	uint32_t backed_changes, backed_sums;
	uint32_t own_flushes; /* under way */
	struct change changes[MAX_CHANGES];
	uint32_t sums[MAX_SUMS];
};

/* After the logs come the marks' names of the guests on the disk, of which any may be null. */
struct unflushed_file {
	uint32_t version; /* 0 until the rest is there */
	uint32_t block_size, queue_count;
	_Alignas(CACHE_LINE) uint64_t flushed_ticks; /* what had completed by then is durable */
	struct change_log logs[];
};

struct unflushed {
	/* Set once. Without it there is never room, so each change is flushed. */
	struct unflushed_file *file;
	int fd;

	struct bdev *bdev;
	unsigned queue_count;
	char *path;
	bool has_tried;
	struct take_over_part part;
};

uint64_t unflushed_count_in(const struct unflushed_file *file);
const char *unflushed_read_back_from_wait(const struct unflushed_file *file,
					  const struct bdev *bdev, struct unflushed_reader reader);
