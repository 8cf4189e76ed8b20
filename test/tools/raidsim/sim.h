/*
 * A seeded simulation of a mirror under power cuts, kills and failing legs. The array, the mirror
 * and the bdev layer are the real ones; the disks and the state file are simulated.
 */
#pragma once

#include "module/bdev/raid/raid1.h"
#include "test/tools/simdisk/simdisk.h"

#define ARRAY_NAME "mirror"
#define ARRAY_REGIONS 3
#define ARRAY_BYTES (ARRAY_REGIONS * MiB)

/* guest.c: requests that overlap, and what each sector may hold. */

void guest_forget_all(void); /* the disk is all poison */
void guest_open_wait(struct bdev *bdev);
void guest_close_wait(void);
bool guest_is_open(void);
void guest_run(bool runs);
void guest_drain_wait(void);
void guest_pass_time_wait(unsigned rounds);

/* Reads everything several times at once. False where a read fails. */
bool guest_verify_wait(void);
void guest_note_crash(enum crash crash);
void guest_note_alike(void);

/* main.c */

int save_simulated_state_wait(struct error *err);

/* Whether a request may fail now. */
bool is_troubled(void);

/* For whenever something is acknowledged. */
void note_whole_legs(void);

extern struct tally {
	uint64_t power_cuts, kills, in_start, requests, failed_requests;
	uint64_t degraded_starts, refused_starts, disputes, catch_ups, replacements, unplugs;
	uint64_t alike_checks, sweeps;
} tally;
