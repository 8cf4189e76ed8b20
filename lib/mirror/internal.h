/* What the files of lib/mirror share. */
#pragma once

#include <penstock/mirror.h>

struct mirror_leg {
	struct mirror *mirror;
	struct bdev_desc *desc; /* reactors use it while the leg is among those written */
	struct message failed;
	int status; /* why it did */
};

/* What one reactor has sent to the legs, the oldest first. */
struct sent_changes {
	_Alignas(CACHE_LINE) struct list list;
};

struct mirror {
	struct range_lock lock;

	/* Read for every change, and seldom written. */
	_Alignas(CACHE_LINE) struct mirror_legs legs; /* atomic, as a whole */
	struct mirror_options options;
	struct sent_changes *sent; /* by reactor */
	struct mirror_leg leg[MIRROR_MAX_LEGS];

	/* The control thread's. */
	uint32_t unsettled_legs; /* added, and since then neither removed nor reported as failed */
	struct ref ref;		 /* held by its fibers */
	struct condition changed;
};

/* changes.c */
extern const size_t change_size;

/* Returns when no change waits for that leg, which is no longer written. */
void changes_part_from_wait(struct mirror *mirror, unsigned leg);

/* On each reactor: fails the legs that have taken too long. */
void changes_find_stalls(void *mirror);
