/*
 * raid1, while it has its bdev. lib/mirror keeps the legs alike. This adds reads, and the *record*
 * of which legs are in sync, which lies in the superblocks and in the state file.
 *
 * The rule that everything here serves: no change is acknowledged while a record that a later start
 * could believe calls a leg in sync that lacks the change.
 */
#pragma once

#include "raid.h"

#include <penstock/log.h>

#define LEG_TIMEOUT_US 30000000
#define ALL_ALIKE UINT64_MAX
#define COMPARE_BYTES MiB /* at once */

enum region_state {
	REGION_CLEAN,  /* a write must first see to its bit */
	REGION_IDLE,   /* its bit is durable, and it has not been written since the last sweep */
	REGION_RECENT, /* its bit is durable */
};

/* A superblock's write or a flush, on one leg. */
struct errand {
	struct raid1 *raid1;
	enum bdev_op op;
	int rc;
};

/* The parts of a mirror that a job visits. */
struct walk {
	struct raid1 *raid1;
	struct bitmap regions;
	uint64_t offset, length; /* of the present step */
};

struct raid1 {
	struct array_disk disk;

	/* Reactors read these. All but the first three are atomic. */
	struct mirror *mirror;
	bool has_bitmap;
	unsigned region_shift;
	uint32_t claimed;     /* legs that a record may call in sync */
	uint64_t alike_until; /* beyond this, the legs that are whole may differ */
	bool is_unverified;   /* and nothing says which of them is right */
	uint8_t regions[REGION_COUNT];

	/* record.c */
	struct mutex record_lock; /* never held across a pause or a barrier */
	struct superblock record; /* the next to be written */
	struct bitmap durable;
	bool members_changed, is_closed;
	bool successor_has_record; /* in a take-over: there has been no commit since it was saved */
	struct errand errands[MIRROR_MAX_LEGS];
	uint32_t busy_legs; /* with one of those */
	struct condition errand_ended;

	/* intent.c */
	struct mutex sweep_lock;
	bool is_sweeping;
	struct condition stopping;

	/* mend.c */
	bool is_mending, is_interrupted;
	bool has_given_up; /* making the legs alike */
	struct condition mended;
	struct job *job;
	const struct leg *job_target; /* or NULL */
	struct walk job_walk;	      /* as it was at the start */
	uint64_t job_offset;
	unsigned job_source; /* the slot from which a rebuild has all that it has counted */

	struct crew crew;
	struct log_limit log_limit;
};

static inline struct raid1 *raid1_of(const struct bdev *bdev)
{
	return container_of(bdev, struct raid1, disk.bdev);
}

static inline struct leg *leg_at(const struct raid1 *raid1, unsigned slot)
{
	return &raid1->disk.array->legs[slot];
}

static inline uint32_t whole_legs(const struct raid1 *raid1)
{
	return mirror_legs(raid1->mirror).whole;
}

/* Where the legs that are whole may differ, this one is right. */
static inline unsigned first_of(uint32_t slots)
{
	return __builtin_ctz(slots);
}

/* raid1.c */

/* NULL where there is none, as when a stop is taking it away. */
struct raid1 *raid1_hold(const struct array *array);
void raid1_release(struct raid1 *raid1);

/* mirror_fail_leg(), for a reason other than a failed write. */
bool raid1_drop(struct raid1 *raid1, unsigned slot, int why);

/* raid1_io.c */
struct raid1_channel {
	struct bdev_channel base;
	uint16_t reads[MIRROR_MAX_LEGS]; /* under way */
};

void raid1_submit(struct bdev_channel *channel, struct bdev_io *io);
void raid1_start_piece(struct bdev_piece *piece);

/* elect.c: the record to start from, and the legs to start with. */
struct election {
	uint32_t in_sync;
	bool is_unverified;
};

int elect_wait(struct array *array, struct leg *trusted, struct superblock *record,
	       struct election *election, struct error *err);

/* Whether `super` is that of the disk that the record has in that slot. */
bool record_names(const struct superblock *record, const struct superblock *super, unsigned slot);

/* The same for a leg, which must also be no older copy of that disk. */
bool leg_is_member(const struct leg *leg, const struct superblock *record);

/* Whether each has had writes that the other has not. */
bool superblocks_have_diverged(const struct superblock *one, const struct superblock *other);

/* record.c. Those that fail have logged why. */

/* With `record_lock`: makes the legs that are whole, and the bitmap, durable. */
int record_commit_wait(struct raid1 *raid1);
int record_flush_wait(struct raid1 *raid1);

/* These take the lock. The first commits only if something that matters has changed. */
int record_update_wait(struct raid1 *raid1);
int record_begin_wait(struct raid1 *raid1);
int record_rewrite_wait(struct raid1 *raid1);
int record_member_wait(struct raid1 *raid1, unsigned slot, enum member_state state,
		       bool is_another);
int record_promote_wait(struct raid1 *raid1, unsigned slot);

/* Returns when nothing of ours is under way on a leg that has left. */
void record_let_go_wait(struct raid1 *raid1, unsigned slot);

/* intent.c */

/* Makes the bits of a range durable. */
int intent_declare_wait(struct raid1 *raid1, uint64_t offset, uint64_t length);
void intent_start_wait(struct raid1 *raid1);

/* In a successor: any region that has its bit may just have been written. */
void intent_inherit(struct raid1 *raid1);

/* Clears the bits of regions that have not been written since the last call, or of all. */
void intent_sweep_wait(struct raid1 *raid1, bool all);

/* mend.c */

/* A job is stopped around each change of legs, so that it can keep their descriptors. */
void mend_start_wait(struct raid1 *raid1);
void mend_stop_wait(struct raid1 *raid1);
void mend_go_on_wait(struct raid1 *raid1); /* in a successor, for one that was between jobs */
void mend_note_alike_wait(struct raid1 *raid1);

/* Copies a range from one leg that is whole onto another. */
int mend_range_wait(struct raid1 *raid1, unsigned from, unsigned to, uint64_t offset,
		    uint64_t length, struct job *job, struct error *err);

/* take_over.c: gives a new mirror its predecessor's record, and then its legs. */
int raid1_inherit_record(struct raid1 *raid1, const json_t *saved, struct error *err);
void raid1_inherit_legs_wait(struct raid1 *raid1, const json_t *saved);

/* compare.c */

/* `buffers` has COMPARE_BYTES, or `length`, twice. Writes that are under way can make this false.
 */
bool legs_look_alike_wait(struct raid1 *raid1, uint32_t slots, uint64_t offset, uint64_t length,
			  char *buffers);

/* For an unverified mirror: fails unless all of its legs are there, and have the same data. */
int legs_verify_wait(struct raid1 *raid1, uint64_t offset, uint64_t length, char *buffers,
		     struct error *err);
