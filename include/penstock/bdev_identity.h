/*
 * Waiting for a disk. A name can pass to another disk, so what must never meet the wrong one, such
 * as a guest, waits for an identity (see struct bdev_identity). For the control thread only.
 */
#pragma once

#include <penstock/bdev.h>

/* The order in which a disk is offered: its limits hold before its guest is served. */
enum bdev_waiter_rank {
	BDEV_RANK_SETTINGS,
	BDEV_RANK_EXPORT,
	BDEV_RANK_LEG,
	BDEV_RANK_STACK,
	BDEV_RANK_COUNT
};

/* Embedded in whatever needs a disk. It describes that disk whether it waits or not. */
struct bdev_waiter {
	enum bdev_waiter_rank rank;
	/*
	 * The disk is there, and held. This ends in bdev_waiter_served() or bdev_waiter_blocked().
	 * It keeps the waiter's memory across its own waits, and may find it stopped after one.
	 */
	void (*take_wait)(struct bdev_waiter *waiter, struct bdev *bdev);
	bool by_name; /* any disk of that name will do, each time */
	bool writes_for_guest;

	char *name;		       /* as given, and then the disk's own */
	struct bdev_identity identity; /* null until it has had a disk */
	bool gone;		       /* its owner saw the disk go, and has acted on that */
	char *obstacle;		       /* why it does not have a disk that is there; or NULL */
	bool is_in_progress;	       /* that obstacle is only work that takes time */

	struct list link, offer_link;
};

/* Parses what bdev_waiter_json() wrote; `identity` may be NULL. It does not wait yet. */
int bdev_waiter_init(struct bdev_waiter *waiter, const char *name, json_t *identity,
		     struct error *err);
void bdev_waiter_destroy(struct bdev_waiter *waiter);

/* The value of CONFIG_IDENTITY in a saved call. */
json_t *bdev_waiter_json(const struct bdev_waiter *waiter);

#define BDEV_IDENTITY_PARAM \
	RPC_SAVED(identity, "Says which disk is meant, and waits for it where it is missing")

/* The disk that it needs, if that is there. */
struct bdev *bdev_waiter_find(const struct bdev_waiter *waiter);

/* These may be called in any state. */
void bdev_waiter_start(struct bdev_waiter *waiter);
void bdev_waiter_requeue(struct bdev_waiter *waiter); /* behind the others of its rank */
void bdev_waiter_stop(struct bdev_waiter *waiter);

void bdev_waiter_tie(struct bdev_waiter *waiter, const struct bdev *bdev);

/* Stops it, and ties it to this disk. */
void bdev_waiter_served(struct bdev_waiter *waiter, const struct bdev *bdev);

/*
 * It cannot have its disk now. That is logged once, unless the code is -EINPROGRESS, and the disk
 * is offered again later.
 */
void bdev_waiter_blocked(struct bdev_waiter *waiter, const struct error *why);

/* Something has come, or has been let go of, that a blocked waiter may need. */
void bdev_waiters_wake(void);

/* Whether any is blocked with -EINPROGRESS, so that more bdevs are about to come by themselves. */
bool bdev_waiters_are_in_progress(void);
int bdev_waiters_finish_wait(void);		   /* until none is; -ECANCELED at a stop */
bool bdev_waiters_finish_for_take_over_wait(void); /* false once its time is up */

static inline bool bdev_waiter_is_waiting(const struct bdev_waiter *waiter)
{
	return list_is_linked(&waiter->link);
}

/* Why it waits, in words for the operator. The caller frees it. */
char *bdev_waiter_explain(const struct bdev_waiter *waiter);

/* Whether a controller that does not have it yet is to let its guest write this bdev. */
bool bdev_is_for_guest(const struct bdev *bdev);

/* Whether nothing may claim it for that reason. A move can have made it read-only to guests. */
bool bdev_is_reserved(const struct bdev *bdev);

/*
 * Forgets the limits of disks that the operator has deleted, unless a controller still waits for
 * one: the disk of that name or, with a `letter`, those whose names add that and a number.
 */
void bdev_settings_forget(const char *name, char letter);

/* Whether `name` is `stem`, then `letter`, then a number, which is stored. */
bool bdev_name_is_part(const char *name, const char *stem, char letter, unsigned long *number);
