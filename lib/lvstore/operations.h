/* What the operations on volumes share. All of it needs the store's lock. */
#pragma once

#include "internal.h"

/* operations.c */

/* What an operation adds to a checkpoint, and to the clusters that are promised. */
struct cost {
	int64_t records, promise;
};

/* Says "volume STORE/NAME", and then the reason. */
int volume_refuse(const struct lvol *volume, struct error *err, int code, const char *reason);

/* Fills `field` with a name that no volume or bdev has. */
int volume_set_name(const struct lvstore *store, char field[LVSTORE_NAME_SIZE], const char *name,
		    struct error *err);
int store_check_volume_count(const struct lvstore *store, size_t more, struct error *err);

/* For a fiber that holds the mapper. It settles the store before it gives up. */
int operation_check_space_wait(struct lvstore *store, struct cost cost, struct error *err);

/* Takes the hold. The volumes whose attributes the records replace have been paused. */
int operation_commit_wait(struct lvstore *store, const struct meta_block *records, struct cost cost,
			  struct error *err);

/* group.c: several volumes of one store, each once, that change at one instant. */

struct group {
	size_t count;
	struct group_member {
		struct lvol *volume;
		struct bdev *paused; /* NULL where it has no bdev */
	} * members;
};

/* Takes each one's disk lock. */
struct group group_lock_wait(struct lvol *const *volumes, size_t count);
void group_unlock(struct group *group);

void group_pause_wait(struct group *group);
void group_resume_wait(struct group *group);
