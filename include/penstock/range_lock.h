/*
 * A lock on byte ranges of a disk, for any thread. Holds that overlap are granted in the order in
 * which they were asked for, and no others wait for each other.
 *
 * The disk is divided into zones, each with a short list of its holds under a spin lock of its own.
 * A hold lies within one zone, so nobody has one while waiting for another.
 */
#pragma once

#include <penstock/control.h>

#define RANGE_LOCK_ZONE (16 * MiB)
#define RANGE_LOCK_LISTS 256 /* zones share them */

struct range_hold {
	/* Set by the holder. */
	uint64_t offset, length;
	struct message granted; /* delivered to the thread that asked, if it had to wait */
	uint32_t tags;		/* see range_lock_waive() */
	bool is_shared;		/* with other holds that are */

	/* The lock's. */
	uint32_t blockers; /* earlier holds that overlap it */
	struct reactor *reactor;
	struct completion *completion;
	struct list link;
};

/* All zeros to begin with. It needs memory from zalloc_aligned(). */
struct range_lock {
	struct range_list {
		_Alignas(CACHE_LINE) bool locked;
		uint32_t waiting_count;
		struct list holds;
	} lists[RANGE_LOCK_LISTS];
	uint32_t waived_tags;
};

/* On a reactor. Returns true if the range is the caller's at once; otherwise `granted` follows. */
bool range_lock_take(struct range_lock *lock, struct range_hold *hold);
void range_lock_take_wait(struct range_lock *lock, struct range_hold *hold);

/* From any thread, once the hold has been granted. */
void range_lock_release(struct range_lock *lock, struct range_hold *hold);

/*
 * Holds that have one of these tags stop counting, until a call that leaves the tag out: they are
 * granted at once, and keep nobody waiting. For a holder that is stuck, and whose work is void.
 */
void range_lock_waive(struct range_lock *lock, uint32_t tags);
