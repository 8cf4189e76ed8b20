/* What the mapper's two halves share: mapper.c schedules and journals, change.c plans and fills. */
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
	struct claim *claim;
	uint64_t claimed; /* granules */
	uint64_t
		to_merge; /* granules that the request covers in part, and that are still to read */
	uint64_t padded;  /* all of those, read or not */
	struct map_record record;
	struct bdev_io io;
	struct iovec iov[BDEV_MAX_SEGMENTS];
};

enum hold { HOLD_NONE, HOLD_WANTED, HOLD_GRANTED };

/* One lazy mapping. */
struct mapper {
	/* Constant. */
	struct lvstore *store;
	struct reactor *reactor;
	size_t mapped_size;

	/* The control thread's. */
	struct mutex hold_lock;
	struct completion granted;
	unsigned chores_running;
	struct condition chores_done;

	/* The writer's. */
	bool chores_called, stopping;

	/* The reactor's. */
	_Alignas(CACHE_LINE) enum hold hold;
	struct message hold_request, chores;
	struct deferred turn;
	struct timer settle_timer;
	bool settle_due;
	struct bdev_io_list waiting;
	struct bdev_io_list starved; /* until the pending releases have been carried out */
	struct bdev_io_list fenced;  /* by a merge */
	struct log_limit full_log_limit;

	struct change *ready,
		*batch; /* their data is written; their records are next, or on the way */
	struct bdev_io_list flushes, batch_flushes;
	bool journal_busy;
	struct bdev_io journal_io;
	struct iovec journal_iov;

	unsigned change_count;
	struct pool change_pool, claim_pool;
	struct claim *buckets[CLAIM_BUCKETS];
	struct claim claims[MAX_CHANGES];
	struct change changes[MAX_CHANGES];
	_Alignas(4096) char buffers[]; /* two granules for each change */
};

/* Moves requests to the front of those that wait. */
void mapper_requeue(struct mapper *mapper, struct bdev_io_list *requests);

/* change.c */
void change_begin(struct mapper *mapper, struct bdev_io *request);
void change_end(struct change *change, int status);
