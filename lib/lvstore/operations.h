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

/* For a fiber that holds the mapper. The second settles the store before it gives up. */
int store_check_space(const struct lvstore *store, struct cost cost, struct error *err);
int operation_check_space_wait(struct lvstore *store, struct cost cost, struct error *err);

/* Takes the hold. The volumes whose attributes the records replace have been paused. */
int operation_commit_wait(struct lvstore *store, const struct meta_block *records, struct cost cost,
			  struct error *err);
int operation_commit_one_wait(struct lvstore *store, const struct record *record, struct cost cost,
			      struct error *err);

/* For a job's state in a take-over. These need no lock. */
void store_save_name(const struct lvstore *store, json_t *state);
struct lvstore *store_named_in(const json_t *state, struct error *err);

/* Of a volume that has its own copy of all but the image's holes. */
int volume_drop_image_wait(struct lvol *volume, struct error *err);

/* disk.c */

/* Whether a volume can read so many bytes of a bdev as its image. */
int disk_check_image(const struct lvstore *store, const struct bdev *image, uint64_t size,
		     struct error *err);
int disk_check_holds_no_store(const struct lvol *volume, struct error *err);

/*
 * The steps of a change, under the disk's lock. The first opens the image that the volume is to
 * have, if that may be another. The second follows the record, while the volume is still paused.
 * The third closes what is left over, and gives the volume a bdev if it can have one now.
 */
int disk_open_spare_image_wait(struct lvol *volume, const struct volume_record *state,
			       struct error *err);
void disk_switch_image(struct lvol *volume);
void disk_end_change_wait(struct lvol *volume);

/* image_move.c: these need no lock. The first is for bdev_open_options, with a volume. */

int image_may_move(const struct bdev *old, const struct bdev *new, void *arg, struct error *err);
void image_moved_wait(struct lvstore *store);

/* copy.c */

/*
 * Gives a volume its own copy of what it reads from its image and, if asked, of what it shares. The
 * caller has its bdev open, keeps it from being changed, and needs no lock. The copy fails soon
 * after *gives_way is set; that may be NULL.
 */
int copy_in_wait(struct lvol *volume, bool shared_too, struct job *job, const bool *gives_way,
		 struct error *err);

/* merge.c */

/*
 * After a deletion. In each volume with one of those ids, joins the clusters whose granules in use
 * would fit in one; and settles the store. That is unlocked now and then, and may have been closed
 * afterwards.
 */
void merge_wait(struct lvstore *store, const uuid_t deleted, const uint32_t *ids, size_t count);

/* inherit.c */

/* `job` can stop it, and may be NULL. */
int inherit_wait(struct lvol *volume, const struct job *job, struct error *err);
int inherit_apply(struct lvstore *store, const struct inherit_record *record);

/* graft.c */
int graft_replay_wait(struct lvstore *store, const struct graft_record *record);

/* stream.c */

/* Begins the job of a volume whose record asks for one, or ends it and leaves the record. */
void stream_resume(struct lvol *volume);
void stream_abort(struct lvol *volume);

/* Ends a stream's copy into this volume. It looks afresh once the store is unlocked. */
void stream_give_way(struct lvol *volume);
void stream_give_way_wait(struct lvol *volume);

/* Hands what streams have copied into a snapshot on to its children, before it is deleted. */
void streams_keep_copy_wait(const struct lvol *leaving);

/* What a stream waits for may have changed: a volume, its bdev or its job. This needs no lock. */
void streams_wake(void);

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
