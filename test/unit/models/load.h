/*
 * A user that keeps requests of every kind going on two reactors, and checks all that it reads. It
 * takes its bdev's first LOAD_BYTES, which must be zeros to begin with.
 */
#pragma once

#include <penstock/bdev.h>

#define LOAD_SLOTS 8
#define LOAD_SLOT_BYTES (96 * KiB)
#define LOAD_BYTES (LOAD_SLOTS * LOAD_SLOT_BYTES)

/* One request at a time, in a stretch of its own. */
struct load_slot {
	struct load *load;
	struct message next;
	struct bdev_io io;
	struct iovec iov[2];
	uint64_t offset;
	unsigned completed;
	bool stopped;
	char buffer[LOAD_SLOT_BYTES];
};

struct load {
	struct bdev_desc *desc;
	unsigned replace_events;
	bool stopping;
	struct load_slot slots[LOAD_SLOTS];
	char expected[LOAD_BYTES];
};

struct load *load_start_wait(struct bdev *bdev, enum bdev_access access);
void load_see_progress_wait(struct load *load); /* in every slot */

/* Ends the requests, and reads everything back. */
void load_stop_wait(struct load *load);
void load_close_wait(struct load *load);
