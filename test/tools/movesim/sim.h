/*
 * A seeded simulation of a move under power cuts, kills, failing disks and a failing state file.
 * The move, the mirror, the copier and the bdev layer are the real ones.
 */
#pragma once

#include "test/tools/simdisk/simdisk.h"

#define SIGNATURE_BYTES (64 * KiB)

/* guest.c: overlapping requests on a few stretches of the disk, checked against the model. */

void guest_learn(const char *contents, uint64_t size); /* what the disk holds to begin with */
void guest_start(struct bdev_desc *desc);
void guest_stop_wait(void); /* can be started again */
void guest_pass_time_wait(unsigned rounds);

/* From now on requests may fail; and reads may find what was not flushed to be gone. */
void guest_expect_errors(void);
void guest_lose_cache(void);

/* The guest has stopped, and these are the contents of the disk that it would come back on. */
void guest_verify(const char *contents, enum crash crash);

extern struct tally {
	uint64_t moves, done, failed, cancelled, ready, stalled;
	uint64_t power_cuts, kills, crashes_in_switch, failed_saves;
	uint64_t requests, overlaps, changed_buffers, errors;
} tally;
