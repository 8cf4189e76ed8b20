/* Rate limits: what the operator has set (qos.c), and the requests that wait (qos_channel.c). */
#pragma once

#include <penstock/bdev_module.h>
#include <penstock/throttle.h>

enum qos_kind { QOS_RW_IOS, QOS_RW_MBYTES, QOS_R_MBYTES, QOS_W_MBYTES, QOS_KIND_COUNT };

struct qos_limits {
	uint64_t per_sec[QOS_KIND_COUNT]; /* 0: no limit */
	uint64_t burst_ms;
};

/* Limits in force. A change makes new buckets, so reactors never see one half made. */
struct qos_buckets {
	struct throttle_bucket of[QOS_KIND_COUNT];
	struct qos_limits limits;
	struct ref ref;
};

struct qos_group {
	char *name;
	struct qos_buckets *buckets;
	unsigned members;
	struct config_object config;
	struct list link;
};

enum qos_level { QOS_OWN, QOS_GROUP, QOS_LEVEL_COUNT };

/* A bdev has this from its first limit on. Any of the pointers may be NULL. */
struct bdev_qos {
	struct qos_buckets *own;
	struct qos_group *group;
	struct qos_buckets *in_use[QOS_LEVEL_COUNT]; /* by its channels; under `channels_lock` */
};

/* qos.c. The caller holds the bdev. */
struct qos_limits qos_limits_of(const struct bdev *bdev);
void qos_set_wait(struct bdev *bdev, const struct qos_limits *limits, struct qos_group *group);
bool qos_is_set(const struct bdev *bdev);		     /* it has a limit or a group */
void qos_hand_over_wait(struct bdev *old, struct bdev *new); /* with their credit or debt */
void qos_start_wait(struct bdev *bdev);			     /* for new channels */
void qos_lift_wait(struct bdev *bdev);			     /* for one that is being removed */

struct qos_group *qos_group_find(const char *name);
struct qos_group *qos_group_next(const struct qos_group *previous); /* NULL gives the first */
void qos_group_set_wait(const char *name, const struct qos_limits *limits); /* or creates it */
void qos_group_delete(struct qos_group *group);				    /* it has no members */

static inline struct qos_group *qos_group_of(const struct bdev *bdev)
{
	return bdev->qos ? bdev->qos->group : NULL;
}

/* qos_channel.c. Reads and writes wait apart, so that a limit on one does not hold the other. */
struct qos_queue {
	struct bdev_io_list waiting;
	struct throttle_account account;
	struct bdev_channel *channel;
	struct throttle_review
		review; /* looks for requests that a drain awaits; its timer admits too */
};

enum { QOS_READS, QOS_OTHERS, QOS_QUEUE_COUNT };

/* The most allowance that one command of several parts takes. A few fit in a guest's 30 s. */
#define QOS_COMMAND_US 5000000

/* Whether requests of this op count towards a limit of this kind. */
bool qos_applies(enum qos_kind kind, enum bdev_op op);

void qos_channel_update(struct bdev_channel *channel,
			struct qos_buckets *const buckets[QOS_LEVEL_COUNT]);

/* Routes a valid request that has entered the channel, as soon as the limits allow. */
void qos_submit(struct bdev_channel *channel, struct bdev_io *io);

/* rpc_qos.c */
json_t *qos_json_limits(const struct qos_limits *limits);
extern const struct config_kind qos_group_kind;
