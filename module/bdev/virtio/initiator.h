/*
 * Bdevs on a virtio-blk or virtio-scsi device.
 *
 * A controller has one fiber, which keeps its link up and watches for news (controller.c). Each
 * disk has another, which registers, resizes and removes its bdev (disk.c). They are apart because
 * those three can wait for I/O, and the I/O for a reconnection.
 */
#pragma once

#include "queue.h"

#include <penstock/log.h>
#include <penstock/take_over.h>

#define INITIATOR_SERIAL_BYTES 256
#define INITIATOR_MAX_TARGETS 256

/* What a device says of one of its disks. */
struct disk_facts {
	uint64_t size;
	uint32_t block_size, physical_block_size, unmap_granularity;
	uint32_t native_ops;
	bool native_fua, read_only;
	uint64_t max_transfer, max_unmap, max_write_zeroes;
	char serial[INITIATOR_SERIAL_BYTES]; /* padded with zeros */
};

struct initiator_disk {
	struct bdev bdev;
	struct initiator *initiator;
	unsigned target;
	bool gone; /* from the device; the reactors read it */
	struct log_limit log_limit;

	/* Any reactor's, and atomic. */
	_Alignas(CACHE_LINE) bool is_parting; /* its last writer has stopped; it is being flushed */
	bool is_deserted;		      /* see bdev_is_deserted() */
	bool owes_flush_error; /* a flush of our own has failed, and the users are yet to hear */

	/* The control thread's. */
	struct disk_facts facts;
	enum { DISK_NEW, DISK_REGISTERED, DISK_ENDED } state;
	struct list link;
};

struct initiator_options {
	const char *name, *trtype, *traddr, *dev_type;
	uint32_t vq_count, vq_size; /* 0: our choice */
	uint32_t reconnect_timeout_sec;
	bool packed_ring;
};

struct initiator {
	struct initiator_options options; /* with strings of its own */
	const struct initiator_driver *driver;
	struct list entry;
	struct config_object config;
	struct take_over_part part;
	struct ref ref;
	bool attached, ended;
	bool stopping;			 /* the daemon is: its disks go, and then it does */
	struct error registration_error; /* the first */
	struct condition changed;	 /* for the disks' fibers, and for those who wait on them */
	int news_fd;			 /* wakes the controller's fiber */
	struct list disks;

	struct initiator_queue **queues;
	unsigned queue_count, ring_size;
	uint64_t features; /* the driver's that the first link had */
	int numa_node;

	struct virtio_link *link; /* NULL between attempts to connect */
	bool connected;		  /* requests flow */
	bool packed;
	uint64_t deadline_ticks; /* while not connected: when requests begin to fail */
	int fence_fd;		 /* of a lost link that had writes in flight */
	struct log_limit log_limit;

	/* What a take-over needs to know of the controller's fiber, and to tell it. */
	bool is_idle;	   /* it waits for news of a link that works */
	bool is_checking;  /* it is reading unflushed writes back */
	bool is_held;	   /* it acts on no news, since the other daemon may have the device */
	bool is_inherited; /* it begins with the link that has passed, or with none */

	/* The driver's, for one link. */
	unsigned target_count;
	uint64_t max_transfer;
	struct virtio_ring *event_ring;
	void *events;
	struct watch event_watch;
};

/* A kind of device. A function that fails for the link's sake has given the link up. */
struct initiator_driver {
	const char *product_name;
	unsigned device_id;
	uint64_t features;
	bool has_targets;   /* its disks come and go, and are named after their numbers */
	unsigned own_rings; /* before the request queues */
	size_t own_bytes;   /* of shared memory, for those; an upper bound */
	struct initiator_dialect dialect;

	/* Sets `target_count`, and lowers *queues to what the device has. */
	int (*configure_wait)(struct initiator *initiator, unsigned *queues, struct error *err);
	/* These two may be NULL. They come before the link starts, and after. */
	void (*add_rings)(struct initiator *initiator);
	int (*listen)(struct initiator *initiator, struct error *err);
	/* -ENXIO where the target has no disk. */
	int (*probe_wait)(struct initiator *initiator, unsigned target, struct disk_facts *facts,
			  struct error *err);
	/* Acts on news until there is none, and does not wait after it has last looked. */
	void (*tend_wait)(struct initiator *initiator);
};

extern const struct initiator_driver initiator_blk, initiator_scsi;

static inline struct initiator_disk *initiator_disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct initiator_disk, bdev);
}

/* controller.c */

/* The oldest first; NULL gives the first. Leaves out those that are coming or going. */
struct initiator *initiator_next(const struct initiator *previous);

/* Gives the names of the new bdevs. */
int initiator_attach_wait(const struct initiator_options *options, json_t **names,
			  struct error *err);
void initiator_release(struct initiator *initiator); /* a hold of its `ref` */
void initiator_begin_detaching(struct initiator *initiator);
void initiator_detach_wait(struct initiator *initiator);
void initiators_shutdown_wait(void);
json_t *initiator_describe(const struct initiator *initiator);

/* connection.c, for the controller's fiber */

int initiator_connect_wait(struct initiator *initiator, struct error *err);
void initiator_disconnect_wait(struct initiator *initiator);
void initiator_create_queues(struct initiator *initiator);

/* A predecessor's link: before the commit, and after it. */
int initiator_adopt_link_wait(struct initiator *initiator, const json_t *state, struct error *err);
int initiator_continue_link_wait(struct initiator *initiator, struct error *err);

/* Returns when it is not held. */
void initiator_yield_wait(struct initiator *initiator);

/* Whether the link still works. */
bool initiator_check_link(struct initiator *initiator);

/* Returns at the deadline, or when there may be news. */
void initiator_news_wait(struct initiator *initiator, uint64_t deadline_ticks);

/* Fails only where the link has. */
int initiator_command_wait(struct initiator *initiator, struct initiator_command *command,
			   struct error *err);

/* disk.c, likewise */

struct initiator_disk *initiator_find_disk(const struct initiator *initiator, unsigned target);

int initiator_add_disk(struct initiator *initiator, unsigned target, const struct disk_facts *facts,
		       struct error *err);

/* Brings one target, or all, into line with the device. */
int initiator_refresh_wait(struct initiator *initiator, unsigned target, struct error *err);
int initiator_scan_wait(struct initiator *initiator, struct error *err);

/* Whether a new link leads to the disks that we have, so that their requests may be sent on it. */
int initiator_recognize_wait(struct initiator *initiator, struct error *err);

void initiator_disk_set_size(struct initiator_disk *disk, uint64_t size);
void initiator_disk_lose(struct initiator_disk *disk);

/* take_over.c */
extern const struct take_over_ops initiator_take_over_ops;

/* In place of the first connection: makes the queues and the disks that the predecessor has. */
int initiator_inherit(struct initiator *initiator, struct error *err);

/* rpc.c */
extern const struct config_kind initiator_kind;
