/*
 * What the parts of the mapper share. mapper.c schedules requests, change.c plans and fills,
 * batch.c writes the records, and chores.c calls for the work that needs a fiber.
 */
#pragma once

#include "internal.h"

#include <penstock/bdev_hop.h>

#define MAX_CHANGES 128
#define CLAIM_BUCKETS 256

/* The changes that are under way in one cluster of one volume. */
struct claim {
	struct claim *next; /* in its bucket */
	struct lvol *volume;
	uint32_t cluster;
	uint32_t target; /* the cluster that they fill */
	uint64_t busy;	 /* granules; an erasure takes them all, since it may give up the target */
	struct bdev_io_list waiting;
};

/* A request that changes the map, from its plan until its record has been written. */
struct change {
	struct change *next;
	struct mapper *mapper;
	struct bdev_io *request;
	struct claim *claim; /* NULL once it has been abandoned */
	/* Granules. */
	uint64_t busy;	   /* that it has claimed */
	uint64_t touched;  /* by the request */
	uint64_t padded;   /* that the request covers only in part */
	uint64_t to_merge; /* those of them that are still to read */
	uint64_t to_zero;  /* holes of the target that are still to clean */
	bool cleans;	   /* once it commits, the target's holes are durably zero */
	bool needs_flush;  /* before its record */
	bool reads_image;  /* at this moment */
	struct map_record record;
	struct bdev_io io;
	struct iovec iov[BDEV_MAX_SEGMENTS];
};

/* A fiber's wish for a block that commits, and what had been given up by the time it was made. */
struct commit {
	struct lvstore *store;
	uint64_t pending_end; /* in terms of `released_count` */
	uint32_t round;
	bool needs_drain;
	int status; /* -EAGAIN where the store needs a repair first */
	struct completion done;
};

/* One block of the journal, and those who wait for it. */
struct batch {
	struct change *changes;
	struct bdev_io_list flushes;
	struct commit *commit;
	bool is_under_way, commits, is_written;
	struct bdev_io io;
	struct iovec iov;
};

enum { CHORE_SETTLE, CHORE_UPKEEP, CHORE_CLEAR, CHORE_COUNT };

struct chore {
	struct message message;
	struct mapper *mapper;
	bool is_called;
};

/* The reactor's, and any thread may load the first four. */
struct fullness {
	enum lvstore_space state; /* never LVSTORE_SPACE_FULL */
	unsigned warning_percent;
	uint64_t waited_ticks;
	uint64_t refused_ticks; /* when a write was last told to wait; any reactor stores it */
	uint64_t began_ticks, counted_ticks;
	bool was_full;	 /* since the wait began */
	bool has_filled; /* a change has, since the last review */
	struct timer timer;
	struct log_limit log_limit;
};

enum hold { HOLD_NONE, HOLD_WANTED, HOLD_GRANTED };

/* One lazy mapping. */
struct mapper {
	/* Constant. */
	struct lvstore *store;
	struct reactor *reactor;
	size_t mapped_size;

	/* Any thread's. */
	struct message wake_up;
	bool wake_up_is_posted;

	/* The control thread's. */
	struct mutex hold_lock;
	struct completion granted;
	unsigned chores_running;
	uint64_t chores_done;
	struct condition chore_ended;

	/* The reactor's. */
	_Alignas(CACHE_LINE) enum hold hold;
	struct message hold_request, hold_end;
	uint64_t hold_number;
	struct timer hold_patience, image_patience;
	unsigned slow_change_count; /* that the wanted hold has lost its patience with */
	struct deferred turn;
	struct bdev_io_list waiting;
	struct bdev_io_list starved;	   /* until a fiber has been the writer */
	struct bdev_io_list awaiting_room; /* for metadata on the base; until upkeep has tried */
	struct bdev_io_list fenced;	   /* by a merge, or for a hold; until the next release */
	struct log_limit full_log_limit;
	struct fullness fullness;

	struct chore chores[CHORE_COUNT];
	struct timer settle_timer, clearing_rest, chores_deferral;
	bool settle_timer_expired, reserve_is_short, chores_stopped;

	/* For the next batch: changes whose data is written, flushes, and a fiber. */
	struct change *ready;
	struct bdev_io_list flushes;
	struct commit *commit;
	struct timer gathering; /* while those that are ready wait for more */
	bool has_gathered;
	struct batch batch;

	unsigned change_count, abandoned_count; /* the first includes the second */
	struct pool change_pool, claim_pool;
	struct claim *buckets[CLAIM_BUCKETS];
	struct claim claims[MAX_CHANGES];
	struct change changes[MAX_CHANGES];
	_Alignas(4096) char buffers[]; /* two granules for each change */
};

/* mapper.c */

/* Moves requests to the front of those that wait. */
void mapper_requeue(struct mapper *mapper, struct bdev_io_list *requests);

/* Whether a request waits for something that only a chore can bring. */
bool mapper_is_stalled(const struct mapper *mapper);

void mapper_note_change_begun(struct mapper *mapper, struct lvol *volume);
void mapper_note_change_ended(struct mapper *mapper, struct lvol *volume, bool was_abandoned);

/* Has the journal committed, and holds no request back meanwhile. The block may not be durable. */
int mapper_commit_wait(struct commit *commit);

/* change.c */

void change_begin(struct mapper *mapper, struct bdev_io *request);

/* With -EAGAIN, the request begins again. */
void change_end(struct change *change, int status);

/* This abandons one that is reading its image: its request begins again after the read. */
void change_drop_claim(struct change *change);

/* batch.c */

void batch_init(struct mapper *mapper);

/* Does nothing while one is under way, or nobody waits for one. */
void batch_begin(struct mapper *mapper);

/* chores.c */

void chores_init(struct mapper *mapper);
void chores_plan(struct mapper *mapper);

/* Whether clusters are on their way to being free, in the store and on its base. */
bool chores_will_free_space(struct mapper *mapper);

/* fullness.c */

void fullness_review(struct mapper *mapper);

/* clear.c */

bool clear_is_wanted(struct lvstore *store);
