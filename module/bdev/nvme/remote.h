/*
 * NVMe bdevs over TCP. A remote is one subsystem under the operator's name for it. Each of its
 * paths is an address, with an association while that works. A disk is one of its namespaces,
 * whichever paths lead there.
 *
 * The control thread decides which paths serve a disk, and publishes that as the disk's route on
 * each reactor that has queues. Reactors only follow routes, and report what they see go wrong.
 */
#pragma once

#include "namespace.h"

#include <penstock/bdev_unflushed.h>
#include <penstock/nvme_host.h>
#include <penstock/spin.h>
#include <penstock/take_over.h>

#define MAX_PATHS 16

/* One path's I/O connection on one reactor, across associations. */
struct path_queue {
	/* Its reactor's. */
	_Alignas(CACHE_LINE) struct nvme_connection *connection; /* NULL while it is stopped */
	struct bdev_io_list waiting;				 /* for room in the queue */
	struct deferred kick;
	struct poller poller;
	struct watch watch;
	unsigned streak; /* polls that have moved bytes since it was last parked */
	struct spin spin;
	struct log_limit log_limit;

	/* Atomic. */
	bool is_busy;
	uint64_t issued, retried;
	const char *fault;
	bool wants_route, is_reporting;
	struct message report;

	/* Constant. */
	struct path *path;
	unsigned index; /* its reactor's */
};

/*
 * A change that a controller had when we lost touch with it, and may still carry out. The request
 * itself is sent again at once, since it can do no harm twice. Any other change to the same bytes
 * waits until that controller must have given up.
 */
struct doubt {
	uint64_t offset, length;
	const struct bdev_io *io; /* only to compare */
	uint64_t until_ticks;
};

enum selector { SELECT_FIRST, SELECT_ROUND_ROBIN, SELECT_QUEUE_DEPTH };

struct policy {
	enum selector selector;
	uint32_t min_io; /* requests in one turn of the round robin */
};

/* Where one disk's requests go from one reactor, to which it belongs. */
struct route {
	_Alignas(CACHE_LINE) const struct doubt *doubts;
	unsigned doubt_count, queue_count;
	int failure;	   /* with no queue: what every request gets, or 0 to keep them waiting */
	bool ends_flushes; /* with no queue: they fail whatever `failure` says */
	struct policy policy;
	uint32_t turn;
	struct bdev_io_list waiting; /* for the next route */
	struct path_queue *queues[MAX_PATHS];
};

struct remote_disk {
	struct disk disk;
	struct remote *remote;
	struct route *routes;

	/* Atomic. While they differ, a flush has failed that not every user has been told of. */
	unsigned failed_flushes, told_flushes;

	/* The control thread's. */
	uint32_t served_by;	     /* BIT(path->slot) for each that had it when it last looked */
	uint64_t inaccessible_ticks; /* since when every connected path has been so; or 0 */
	struct doubt *doubts, *published_doubts;
	unsigned doubt_count;
	bool is_open, is_marked;
	bool is_unsure;		/* it has unflushed writes from before an outage; see plan.c */
	bool has_been_cut_off;	/* in a successor, before it serves */
	bool is_parting;	/* its last writer has finished, and it is being flushed */
	bool has_ended_flushes; /* for that reason, in its routes */
};

/* Constant while the disk is open, so another reactor may read it. */
struct remote_channel {
	struct bdev_channel channel;
	_Alignas(CACHE_LINE) struct route *route;
	struct reactor *owner; /* of `route` */
	struct write_count *writes;
	struct unflushed *unflushed; /* NULL where the target has no cache */
	uint32_t nsid;
	uint8_t block_shift;
	bool zeroes_may_deallocate;
};

struct path_settings {
	struct nvme_ip_address address, source;
	uint8_t digests;
	const char *psk; /* a key's name, or NULL */
	struct reconnection reconnection;
};

enum path_state {
	PATH_DOWN,
	PATH_UP,
	PATH_CONNECTED, /* and gets no requests, since it is about to come up or to leave in order
			 */
};

struct path_counters {
	uint64_t commands, retries, resets;
};

/* The control thread's. Its keeper is the fiber that connects it and watches over it. */
struct path {
	struct remote *remote;
	struct path_settings settings;
	unsigned slot;
	struct list link; /* in the order of preference */
	struct ref ref;
	struct path_queue *queues; /* remote->queues_wanted of them */

	enum path_state state;
	struct nvme_host *host; /* also while it is being connected; or NULL */
	bool is_on_trial;	/* the call that adds it has yet to succeed, so it is not saved */
	bool wants_reset;
	bool copies_writes; /* a guest has ended a connection by losing its memory; none can again
			     */
	bool is_lost; /* its ctrlr_loss_timeout_sec has passed, and only a reset tries it again */
	uint64_t down_ticks;
	struct timer loss_timer;
	unsigned attempts; /* to connect, that have ended */
	unsigned begun_attempts;
	unsigned failed_attempts; /* since it was last up */
	struct error error;	  /* of the last attempt */
	uint64_t resets;
	struct path_counters inherited;
	struct log_limit log_limit;

	/* As it last saw them. */
	struct nvme_info info;
	uint64_t linger_us; /* see nvme_host_linger_us() */
	struct nvme_host_namespace *namespaces;
	unsigned namespace_count;
};

struct remote_settings {
	const char *name, *subnqn, *hostnqn;
	uint32_t num_io_queues; /* 0: one for each reactor */
	struct policy policy;
	const void *discovery; /* the service that it belongs to; or NULL, and it is saved */
};

struct remote {
	struct remote_settings settings;
	struct drive_options options;
	unsigned queues_wanted;
	struct nvme_info info; /* of its first association, which the later ones must live up to */

	struct list link;
	struct list paths, disks;
	bool is_attached;
	struct error refusal; /* why a namespace last got no bdev */
	struct config_object config;
	struct take_over_part take_over;
	struct ref ref;		  /* its lock is over the operator's changes to the list of paths */
	struct condition changed; /* it, a path, or a path's association */
	struct timer review;
	struct log_limit log_limit;

	struct mutex routes_lock; /* its holder waits for no request and no peer */
	struct mutex check_lock;  /* over reading back */
	struct mutex disks_lock;  /* over adding and removing disks, which waits for requests */
	bool owes_update;	  /* a fiber is about to take that */
};

static inline struct remote_disk *remote_disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct remote_disk, disk.bdev);
}

static inline const struct remote_channel *remote_channel_of(const struct bdev_io *io)
{
	return container_of(io->hop.channel, struct remote_channel, channel);
}

/* Until it completes, a request's `status` has these flags, and below them counts its detours. */
enum {
	IS_DOUBTED = 0x4000,
	MAKES_ROOM = 0x2000, /* its change is made, and found the record of unflushed writes full */
	DETOURS = 0x1fff,
};

static inline bool is_sent_as_flush(const struct bdev_io *io)
{
	return io->op == BDEV_FLUSH || io->status & MAKES_ROOM;
}

/*
 * On the reactor that has its route, when it ends or loses its path. Its change is in no record, so
 * after an outage it must be made again.
 */
static inline void request_end_flush(struct bdev_io *io)
{
	if (unlikely(io->status & MAKES_ROOM))
		unflushed_made_room(remote_channel_of(io)->unflushed, reactor_index());
	io->status &= ~MAKES_ROOM;
}

/* On any thread. The cache is lost with the next routes. */
static inline void disk_note_failed_flush(struct remote_disk *disk)
{
	__atomic_add_fetch(&disk->failed_flushes, 1, __ATOMIC_SEQ_CST);
}

static inline uint64_t ticks_from_seconds(uint64_t seconds)
{
	return env_ticks_from_us(seconds * 1000000);
}

/* route.c, on the reactors. */

void route_submit(struct bdev_channel *channel, struct bdev_io *io);
void route_request(struct bdev_io *io);

/* For a request that a path has handed back through no fault of its own. */
void route_detour(struct bdev_io *io, uint16_t status, struct log_limit *limit);
void route_fail(struct bdev_io *io, uint16_t status, struct log_limit *limit);
void route_avoid(struct route *route, const struct path_queue *queue); /* until the next route */

/* On any thread, for a request that is stopped: it has been made a doubt of. */
void route_mark_doubted(struct bdev_io *io);

/* path_queue.c. Those that wait are for the path's keeper. */

void path_queue_init(struct path_queue *queue, struct path *path, unsigned index);
void path_queue_issue(struct path_queue *queue, struct bdev_io *io);
void path_queues_start_wait(struct path *path);
/* On return the connections are the control thread's, and new requests wait. */
void path_queues_stop_wait(struct path *path);
/* No route has them any more. Routes the `interrupted` requests of each, and those that wait. */
void path_queues_empty_wait(struct path *path, struct bdev_io_list *interrupted);
bool path_queues_are_busy(const struct path *path);
void path_queues_reroute_wait(struct path *path); /* the requests that wait for room */
/* Whether any has a command for a namespace that the path no longer has. */
bool path_queues_have_strays_wait(struct path *path);
/* nvme_connection_age(). It does not wake a reactor that has nothing outstanding. */
unsigned path_queues_age_wait(struct path *path);

/* plan.c */

/* Brings every disk's routes, and what it has lost, into line with the paths. */
void remote_publish_wait(struct remote *remote);
void remote_publish_locked_wait(struct remote *remote);
void remote_publish_soon(struct remote *remote); /* it has a disk */

bool disk_is_connected(const struct remote_disk *disk);
bool path_serves(const struct path *path, const struct remote_disk *disk);
enum nvme_ana_state path_ana_state(const struct path *path, const struct remote_disk *disk);

static inline bool ana_is_accessible(enum nvme_ana_state state)
{
	return state == NVME_ANA_OPTIMIZED || state == NVME_ANA_NON_OPTIMIZED;
}

/* The paths that are to have its requests, in order. Returns how many. */
unsigned disk_choose_paths(const struct remote_disk *disk, struct path *chosen[MAX_PATHS]);

/* Settles the disks that are unsure, by a path that is connected and has not started its queues. */
void path_read_back_wait(struct path *path);

/* Takes effect with the next routes. */
void disk_add_doubt(struct remote_disk *disk, struct doubt doubt);

/* remote_disk.c */

const struct nvme_host_namespace *path_find_namespace(const struct path *path, uint32_t nsid);

/* Takes over the array, and finds which of the disks are among its namespaces. */
void path_set_namespaces(struct path *path, struct nvme_host_namespace *namespaces, unsigned count);

/* Adds, grows and removes disks as the paths' namespaces say: now, or in a fiber of its own. */
void remote_update_disks_wait(struct remote *remote);
void remote_update_disks_soon(struct remote *remote);
void remote_remove_disks_wait(struct remote *remote);

/* After a change to `is_open` or the doubts. */
void disk_settle_mark(struct remote_disk *disk);

/* path.c */

/* It connects in the background. NULL where there is no room for it. */
struct path *path_add(struct remote *remote, const struct path_settings *settings,
		      struct error *err);
struct path *path_find(const struct remote *remote, const struct path_settings *settings);

/* The caller holds its remote, and not the path. Returns at once if another fiber has begun this.
 */
void path_remove_wait(struct path *path);

/* The caller holds both. */
int path_reset_wait(struct path *path, struct error *err);

/* Whether every path that is connected has answered since the call. The caller holds the remote. */
bool remote_ping_wait(struct remote *remote);

struct path_counters path_counters(const struct path *path);

/* remote_take_over.c */

void remote_add_part(struct remote *remote); /* and takes the settings that a predecessor had */
bool remote_is_inherited(const struct remote *remote);

/* In a successor: tries every path that works in the predecessor, and adds the disks. */
void remote_catch_up_wait(struct remote *remote);

/* remote.c */

extern struct list remotes;

struct remote *remote_find(const char *name); /* in any state */

static inline bool remote_is_listed(const struct remote *remote)
{
	return remote->is_attached && !remote->ref.going;
}

/* Returns it held, with no path yet; or NULL. */
struct remote *remote_create(const struct remote_settings *settings, struct error *err);
void remote_set_attached(struct remote *remote);

/* The caller does not hold it. Where another fiber has begun this, waits for that one. */
void remote_detach_wait(struct remote *remote);
/* The same, in a fiber of its own. */
void remote_begin_detach_wait(struct remote *remote);

/* What we call ourselves unless we are told: the same at each start of this daemon. */
const char *default_hostnqn(void);
int check_nqn(const char *param, const char *nqn, struct error *err);

const char *policy_name(struct policy policy);
const char *selector_name(struct policy policy);
json_t *json_trid(const struct nvme_ip_address *address, const char *subnqn);

/* nvme_host_create(), with the names and the timeouts filled in. */
struct nvme_host *host_create(struct nvme_host_options *options,
			      const struct remote_settings *settings,
			      const struct drive_options *timeouts, struct condition *changed);

/* discovery.c */

void discoveries_stop_wait(void);
