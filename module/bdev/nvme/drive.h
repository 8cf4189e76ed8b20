/*
 * NVMe bdevs. A drive is one controller, and a disk is one of its namespaces. Each of its queue
 * pairs is driven by the reactor of the same index, and shared by all of its disks.
 */
#pragma once

#include "bounce.h"
#include "namespace.h"

#include <penstock/interrupt.h>
#include <penstock/nvme.h>
#include <penstock/take_over.h>

struct pair_stats {
	struct nvme_queue_stats queue;
	uint64_t bounced, retried;
};

struct queue_pair {
	/* Its reactor's. */
	struct nvme_queue *queue;
	bool stopped;	   /* the queue is to be left alone */
	bool is_busy;	   /* with commands; the control thread may look, with load_once() */
	int failure;	   /* while stopped: what every request gets, or 0 to keep them waiting */
	bool lacks_zeroes; /* the drive claims Write Zeroes, and has refused it */
	struct bdev_io_list waiting;
	struct bdev_io_list resting[2]; /* to be tried again when the timer fires, and after that */
	struct timer rest;
	struct deferred ring;
	struct poller poller;
	struct interrupt interrupt;
	uint64_t bounced, retried;
	struct log_limit log_limit;
	struct bounce bounce;

	/* Constant. */
	const struct drive *drive;
	struct reactor *reactor;
};

enum drive_state { DRIVE_ENABLED, DRIVE_RESETTING, DRIVE_FAILED };

struct drive_settings {
	const char *name, *trtype, *traddr;
	uint32_t num_io_queues; /* 0: one for each reactor */
	bool bounce_only;
	json_t *twins;	  /* see twins.c */
	bool is_unchosen; /* it was found, and nobody has asked for it */
};

struct drive {
	/* Constant once it is attached. */
	struct drive_settings settings;
	struct drive_options options;
	struct nvme_controller *controller;
	const struct nvme_info *info;
	struct queue_pair **pairs;
	unsigned pair_count;
	bool direct; /* it may reach requests' own buffers */

	/* The control thread's. */
	struct list link;
	struct list disks;
	enum drive_state state;
	bool attached;
	struct condition changed;
	/*
	 * A hold keeps the controller too. The lock is over calls into the driver, and nobody waits
	 * for a request while holding it.
	 */
	struct config_object config;
	struct ref ref;
	/* Over adding and removing disks, which does wait for requests. */
	struct mutex disks_lock;
	struct take_over_part take_over;
	bool is_held, queues_are_held; /* for a successor; the first means both locks */

	/* The keeper's. */
	struct watch removal;
	bool removed, dismissed;
	unsigned strikes;
	uint64_t last_strike_ticks, next_ageing_ticks;
	uint64_t aborts, resets;
	struct log_limit log_limit;
};

struct drive_disk {
	struct disk disk;
	struct drive *drive;
};

static inline struct drive *drive_of(const struct disk *disk)
{
	return container_of(disk, struct drive_disk, disk)->drive;
}

/* Constant while the disk is open, so another reactor's queue pair may read it. */
struct disk_channel {
	struct bdev_channel channel;
	_Alignas(CACHE_LINE) struct queue_pair *pair;
	struct reactor *owner;	    /* of `pair` */
	struct write_count *writes; /* the disk's, for `pair` */
	uint32_t nsid;
	uint8_t block_shift;
	bool direct, zeroes_may_deallocate;
};

/* pair.c. Those that wait need the drive's lock, but for pairs_stats_wait(). */

struct queue_pair *pair_create(const struct drive *drive, struct nvme_queue *queue, unsigned index);
void pair_submit(struct bdev_channel *channel, struct bdev_io *io);

/* On return no reactor touches a queue, and new requests wait. */
void pairs_stop_wait(struct drive *drive);
/* Makes new requests wait until pairs_resume_wait(). Returns whether the queues are empty yet. */
bool pairs_hold_wait(struct drive *drive);
/* After a reset or a halt: sends every request again or, with a `failure`, fails all from now on.
 */
void pairs_resume_wait(struct drive *drive, int failure);
/* After a stop with no reset. */
void pairs_go_on_wait(struct drive *drive);
/* nvme_queue_age(). It does not wake a reactor that has nothing outstanding. */
unsigned pair_age_wait(struct queue_pair *pair, uint16_t *oldest_cid);
struct pair_stats pairs_stats_wait(struct drive *drive);

/* disk.c */

int disks_add_wait(struct drive *drive, const struct nvme_namespace *ns, struct error *err);

/* Brings the disks into line with the namespaces. After the `first` time, it logs what it skips. */
int disks_scan_wait(struct drive *drive, bool first, struct error *err);
void disks_remove_wait(struct drive *drive);

/* With the queue pairs stopped. After the second, none is left: `why` says how they were lost. */
bool disks_have_unflushed_writes(const struct drive *drive);
void disks_settle_writes(struct drive *drive, bool are_durable, const char *why);

/* twins.c */

/* For one that is among its drive's disks, just before it is registered. */
int disk_choose_uuid(struct disk *disk, struct error *err);

/* keeper.c */

int keeper_start(struct drive *drive, struct error *err);
void keeper_rescan_soon(struct drive *drive);
void keeper_dismiss(struct drive *drive);
int keeper_reset_wait(struct drive *drive, struct error *err);
/* Resets it because of a fault, or fails it if that has not helped lately. */
void keeper_recover_locked_wait(struct drive *drive, const char *why);

/* hotplug.c */

/* For one that the operator detaches. */
void hotplug_leave_alone(const struct drive *drive);

/* take_over.c */

extern const struct take_over_ops drive_take_over_ops;

/* In a successor, in place of opening the controller and listing its namespaces. */
int drive_inherit_wait(struct drive *drive, struct error *err);

/* drive.c */

extern struct list drives;
extern const struct config_kind drive_kind;

/* Whether a drive has this name, if only while it is being attached or detached. */
bool drive_has_name(const char *name);

struct nvme_options drive_driver_options(const struct drive *drive);
void drive_set_controller(struct drive *drive, struct nvme_controller *controller);

/* Returns it held. */
int drive_attach_wait(const struct drive_settings *settings, struct drive **drive,
		      struct error *err);
/* The caller does not hold it. Where another fiber has begun this, waits for that one. */
void drive_detach_wait(struct drive *drive);
/* The same, in a fiber of its own. */
void drive_begin_detach_wait(struct drive *drive);

/* NULL and an error (-ENODEV) unless it is attached and staying. */
struct drive *drive_get(const char *name, struct error *err);

/* Calls into the driver on a helper thread. The first takes the lock; the second needs it held. */
typedef int drive_job(struct nvme_controller *controller, void *arg, struct error *err);
int drive_call_wait(struct drive *drive, drive_job *job, void *arg, struct error *err);
int drive_call_locked_wait(struct drive *drive, drive_job *job, void *arg, struct error *err);

drive_job drive_read_health; /* into a struct nvme_health_log */

bool drive_is_remote(const json_t *attach_params);
json_t *drive_json_trid(const struct drive *drive);
