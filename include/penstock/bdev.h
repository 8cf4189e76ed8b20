/*
 * Block devices, as their users see them. bdev_module.h has what a module needs to provide one.
 *
 * A fiber opens a bdev and gets a descriptor; a reactor then submits requests to its own channel.
 * This layer checks each request, and splits, bounces or emulates what the device cannot take.
 * A shortage makes requests wait and never fails them. All offsets and lengths are in bytes.
 */
#pragma once

#include <jansson.h>
#include <penstock/config.h>
#include <penstock/control.h>
#include <penstock/iov.h>
#include <penstock/take_over.h>
#include <uuid/uuid.h>

#define BDEV_MAX_SEGMENTS 1280 /* in one request */
#define BDEV_MAX_HEIGHT 8      /* bdevs stacked on each other */
#define BDEV_MAX_BLOCK_SIZE (64 * KiB)

enum bdev_op {
	BDEV_READ,
	BDEV_WRITE,
	BDEV_FLUSH, /* makes every completed write durable; its offset and length are 0 */
	BDEV_UNMAP, /* a hint: the range then reads as zeros, as before, or as a cipher's noise */
	BDEV_WRITE_ZEROES,
	BDEV_OP_COUNT
};

extern const char *const bdev_op_keys[BDEV_OP_COUNT]; /* in what a take-over saves */

enum bdev_io_flag {
	BDEV_IO_FUA = 1 << 0,	    /* durable when it completes; for any op that changes data */
	BDEV_IO_MAY_UNMAP = 1 << 1, /* write zeroes may free the space */
	BDEV_IO_PAUSER = 1 << 2,    /* comes from the fiber that has paused this bdev, and passes */
	BDEV_IO_SEQUEL = 1 << 3,    /* pays a rate limit without waiting: a command's later part */
	BDEV_IO_FOR_PARENT = 1 << 4,   /* set by bdev_submit_for() */
	BDEV_IO_AWAITS_SPACE = 1 << 5, /* comes back with -ENOSPC; see bdev_await_space() */
	BDEV_IO_BACKGROUND = 1 << 6,   /* a barrier on its first bdev does not wait for it */
	BDEV_IO_LESSEE = 1 << 7,       /* comes from the fiber that renews its lease, and passes */
};

struct bdev_channel;
struct bdev_io;
struct throttle_source;

/* Something that is done with a request, for the channel that it was submitted to. */
typedef void bdev_step(struct bdev_channel *channel, struct bdev_io *io);

/*
 * One request, from the ring to the device. A stacked bdev changes `offset` and passes it on, so
 * only `op`, `length`, the buffers and `done` are as submitted when it comes back.
 */
struct bdev_io {
	/* Set by the submitter. */
	uint8_t op;
	uint8_t flags;
	uint16_t iov_count;
	uint8_t depth;	/* not the submitter's: the entries of `path` in use */
	uint8_t home;	/* nor this: the index of the reactor that it has hopped from */
	int16_t status; /* nor this: its result so far, for whoever holds it */
	uint64_t offset;
	uint64_t length; /* for a read or a write, exactly that of `iov` */
	const struct iovec *iov;
	/*
	 * Called once, on the submitting reactor, perhaps before bdev_submit() returns. `status` is
	 * 0, -EINVAL (not whole blocks), -ERANGE (past the end), -EROFS, -ENOSPC (a thin store is
	 * full), -ENODEV (the device has gone), -ENOTRECOVERABLE (a cache was lost, so trying
	 * again would succeed and prove nothing) or -EIO.
	 */
	void (*done)(struct bdev_io *io, int status);

	/* The bdev layer's. */
	union {
		struct throttle_source *source; /* the guest's queue, or NULL */
		const struct bdev_io *parent;	/* with BDEV_IO_FOR_PARENT */
	};
	uint64_t submitted_ticks;
	struct bdev_channel *path[BDEV_MAX_HEIGHT];

	/* For whoever holds the request at the moment. */
	union {
		struct {
			struct bdev_io *next;
			uint64_t scratch[3];
		};
		struct { /* see bdev_hop.h */
			struct message message;
			struct bdev_channel *channel;
			union {
				bdev_step *step;    /* on the way */
				uint32_t counts[2]; /* the owner's, to set on arrival */
			};
		} hop;
	};
};

struct bdev_op_stats {
	uint64_t count, bytes; /* of requests that succeeded */
	uint64_t ticks, min_ticks, max_ticks;
};

/* Why a request is held back, where its device is not to blame. */
enum bdev_stall { BDEV_STALL_LIMIT, BDEV_STALL_SPACE, BDEV_STALL_COUNT };

struct bdev_stats {
	struct bdev_op_stats op[BDEV_OP_COUNT];
	uint64_t errors;
	uint64_t fua_count;			/* requests that came with BDEV_IO_FUA */
	uint64_t stall_ticks[BDEV_STALL_COUNT]; /* summed over the requests */

	/* Requests at this moment, so no reset changes these. */
	uint32_t inside, stalled[BDEV_STALL_COUNT];
};

/* What a device cannot take. Zero means no limit; sizes are multiples of the block size. */
struct bdev_limits {
	/* Of each buffer's address and length: a power of two, at most 4096 and the block size. */
	uint32_t alignment;
	uint32_t max_segments;
	uint64_t max_transfer; /* of a read or a write */
	uint64_t max_unmap;
	uint64_t max_write_zeroes;
	uint64_t boundary;   /* no read or write crosses a multiple of this */
	bool stable_buffers; /* nobody else may change one in flight, so every transfer is bounced
			      */
};

/*
 * Which disk a bdev is. One that is made again is the same disk if either of these is the same; see
 * bdev_identity.h.
 */
struct bdev_identity {
	uuid_t uuid;   /* left null, it is the bdev's */
	uuid_t origin; /* where its data lies, from bdev_set_origin(); or null */
};

/* Of a bdev with no base. While two exist, they share data if these and their sizes say so. */
struct bdev_place {
	uuid_t medium; /* left null, it is the identity's origin */
	uint64_t offset;
};

/* What a guest is told of its disk; see bdev_shape(). */
struct bdev_shape {
	uint64_t size, boundary;
	uint32_t block_size, physical_block_size, unmap_granularity;
	uint32_t preferred_write_size, optimal_write_size; /* only advice, so never kept */
	bool unmaps, read_only;
};

enum bdev_retention { BDEV_KEEPS_DATA, BDEV_KEEPS_UNTIL_EXIT, BDEV_KEEPS_NOTHING };

enum bdev_move_side { BDEV_MOVE_SOURCE = 1, BDEV_MOVE_DESTINATION = 2 };

struct bdev {
	/* Set by the module before bdev_register_wait(), and constant after that. */
	const struct bdev_ops *ops;
	const char *product_name;
	char *name;		      /* from malloc(); the bdev layer frees it */
	uuid_t uuid;		      /* left null, it is chosen at random */
	uint64_t size;		      /* changed by bdev_resize_wait() */
	uint32_t block_size;	      /* a power of two, 512 or more */
	uint32_t physical_block_size; /* 0: the block size */
	uint32_t unmap_granularity;   /* the smallest unmap that frees space; 0: a physical block */
	/* Advice. Left 0, they are the first base's, or else the physical block size and none. */
	uint32_t preferred_write_size, optimal_write_size;
	uint32_t native_ops;	/* BIT(op) for each op that `submit` takes; see bdev_ops */
	bool native_fua;	/* `submit` honours BDEV_IO_FUA on a write */
	bool read_only;		/* changed by bdev_set_read_only_wait() */
	bool exclusive;		/* while it is active, no other process can activate it */
	bool is_unchosen;	/* it was found in a place, and so replaces no missing disk */
	int numa_node;		/* or ENV_ANY_NODE */
	unsigned child_count;	/* that one piece can have; see bdev_piece.h */
	bool abandons_children; /* see bdev_child_abandon() */
	unsigned piece_room;	/* bytes that each has for the module */
	struct bdev_limits limits;
	struct bdev_identity identity;
	struct bdev_place place;
	enum bdev_retention retention;
	struct unflushed *unflushed; /* see bdev_unflushed.h; or NULL */
	uuid_t secret; /* lasts, and no guest can learn it, so it can sign metadata; or null */

	/* The bdev layer's, and atomic; see bdev_cache_lost(). */
	uint64_t cache_lost_ticks, flushes_fail_until_ticks, flush_failed_ticks;
	unsigned drains; /* pauses, and calls of bdev_drain_wait(), that are under way */

	/* The bdev layer's, which reactors read. */
	struct bdev_shape kept_shape; /* none without `block_size`; its own size without `size` */
	const struct bdev *tapped;    /* for a tap; see bdev_tap.h */

	/* The bdev layer's, on the control thread. */
	struct list link;
	struct bdev_name *names; /* every name that finds it */
	struct list descs;
	struct condition closed; /* one of those */
	struct bdev_desc *claim;
	bool loops_back;		/* as the latest take-over found it */
	struct bdev_channel **channels; /* by reactor, while it is open */
	struct bdev_stats past_stats;	/* of channels that are gone */
	struct ref ref; /* its lock is over `channels` and activation, and held during a pause */
	/* Keeps `channels` still for counters and settings, which cannot wait for that lock. */
	struct mutex channels_lock;
	uuid_t loss_mark; /* names the host's mark of a lost cache, or is null */
	struct parted_guest *parted_guests;
	struct bdev_qos *qos;
	struct bdev_histogram *histogram;
	struct bdev_settings *settings;
	struct config_object config;
	struct take_over_part take_over;
	unsigned activations;
	unsigned height;  /* 0, or one more than that of its highest base */
	unsigned queries; /* calls of bdev_extent_wait() that are under way */
	struct condition queries_ended;
	bool in_replacement;
	bool has_twin;		     /* another bdev has shared its place */
	const struct bdev *moves_to; /* for the source of a move */
	uint8_t move_side;	     /* enum bdev_move_side, or 0; set by the move */
	bool came_for_guest;	     /* a call that was still to be made gave it to one */
};

/* Finding bdevs. The pointers are good until the next wait, or while they are held. */

/* By name, alias or UUID. NULL where there is none, or it is being removed. */
struct bdev *bdev_find(const char *name);

/* The same, with an error (-ENODEV) for the operator. */
struct bdev *bdev_get(const char *name, struct error *err);

/* In the order of their registration; NULL gives the first. */
struct bdev *bdev_next(const struct bdev *previous);

/* NULL after the last. The UUID is among them, unless it is the name. */
const char *bdev_alias_at(const struct bdev *bdev, unsigned index);

/* The alias by which people know it, such as pool/vm1; or NULL. It is never the UUID. */
const char *bdev_alias(const struct bdev *bdev);

/* Waits for a bdev to appear, and returns as bdev_get() does. */
struct bdev *bdev_get_wait(const char *name, uint64_t timeout_us, struct error *err);

/* A hold keeps a bdev's memory, and its place for bdev_next(), across a wait. */
static inline void bdev_hold(struct bdev *bdev)
{
	ref_hold(&bdev->ref);
}

static inline void bdev_release(struct bdev *bdev)
{
	ref_release(&bdev->ref);
}

static inline bool bdev_supports(const struct bdev *bdev, enum bdev_op op)
{
	return load_once(bdev->native_ops) & BIT(op);
}

/*
 * On any thread. A bdev's own size and geometry, or else those of the disk that was moved onto it.
 * No request gets past that size, so this is the one to ask before reading a bdev to its end.
 */
struct bdev_shape bdev_shape(const struct bdev *bdev);

/* Its height, where the source of a move also stands on the destination, which gets its changes. */
unsigned bdev_drain_height(const struct bdev *bdev);

#define BDEV_DRAIN_HEIGHTS (2 * BDEV_MAX_HEIGHT)

/*
 * For a part (take_over.h) that must be held once every bdev of this drain height or more is empty,
 * and while those under them still serve. For 0, no bdev takes requests any more.
 */
static inline unsigned bdev_take_over_rank(unsigned height)
{
	return TAKE_OVER_DEVICE + 2 * height;
}

/* At this moment, on any reactor. */
unsigned bdev_requests_inside(const struct bdev *bdev);

/* Whether `top` is that bdev, or forwards to it, by way of any others. */
bool bdev_stands_on(const struct bdev *top, const struct bdev *bdev);

/*
 * Looks at the size of each device under it again. What follows its base grows with that, so the
 * caller has no hold or lock on any of it, and the bdev may be gone afterwards.
 */
int bdev_rescan_wait(const struct bdev *bdev, struct error *err);

/* Using one. */

enum bdev_access {
	BDEV_ACCESS_READ,
	BDEV_ACCESS_WRITE,
	BDEV_ACCESS_CLAIM,	/* write, and be the only writer */
	BDEV_ACCESS_CLAIM_READ, /* read, and let nobody write; any number may share this */
};

enum bdev_event {
	BDEV_EVENT_RESIZE,
	BDEV_EVENT_REMOVE, /* stop submitting, let your requests finish, and close the descriptor */
	BDEV_EVENT_REPLACE,   /* bdev_of() may give another bdev: the same data, and no smaller */
	BDEV_EVENT_READ_ONLY, /* `read_only` has changed */
};

struct bdev_desc;

struct bdev_open_options {
	enum bdev_access access; /* the caller sends no writes where it asked only to read */
	const char *user;	 /* "controller vhost.0", for error messages; copied */
	bool is_export; /* at a stop it closes by itself, and the bdev stays whole until it has */
	bool is_declaration; /* see bdev_declaration.h */
	bool needs_contents; /* a claim under which no module may replace them */
	bool stays; /* it keeps this very bdev in being, so a replacement leaves it behind */
	/*
	 * For a user that examining finds by so many bytes at the start of its bdev. A move never
	 * leaves those on two disks.
	 */
	uint32_t signature_bytes;
	/*
	 * Runs in a fiber that is not the opener's, and may close the descriptor. No call begins
	 * after bdev_close_wait() has, but one that began may still be waiting: it must keep `arg`
	 * alive itself. NULL suits a short-lived user: removal then waits for the close.
	 */
	void (*event_wait)(struct bdev_desc *desc, enum bdev_event event, void *arg);
	/*
	 * Writes that had completed and were not flushed may be gone. This runs on the control
	 * thread before the device serves another request, and may not wait. A writer that leaves
	 * it NULL learns of the loss from its next flush, which fails. One that sets it gets no
	 * such failure, not even of a flush that is under way, and answers for the loss itself.
	 */
	void (*cache_lost)(struct bdev_desc *desc, void *arg);
	/*
	 * May be NULL. Runs before `old`, which is this bdev or one under it, is replaced, while
	 * requests still flow; and may refuse. BDEV_EVENT_REPLACE follows in any case. It must keep
	 * `arg` alive as `event_wait` does.
	 */
	int (*may_replace_wait)(const struct bdev *old, const struct bdev *new, void *arg,
				struct error *err);
	/*
	 * May be NULL. The descriptor has just been pointed at another bdev: a user that the
	 * configuration ties to its bdev changes that here, so that all of them are saved together.
	 */
	void (*replaced)(struct bdev_desc *desc, void *arg);
	void *arg;
	/*
	 * For a filter that is to replace this bdev: the present users are not in its way, since
	 * they will be its own. Until they are, it can be opened only to read.
	 */
	bool to_insert;
};

/* Its members are the bdev layer's. */
struct bdev_desc {
	struct bdev *bdev;
	struct list link;
	struct bdev_open_options options;
	unsigned drains;
	unsigned abandoned;		   /* atomic; see bdev_child_abandon() */
	unsigned pending_events;	   /* BIT(enum bdev_event) */
	uint64_t flushes_fail_until_ticks; /* atomic; see bdev_flushed() */
	bool active, deactivating, closing, leases;
	const struct bdev *asked_about;	 /* a bdev that is being replaced */
	struct bdev_channel *channels[]; /* each is its reactor's */
};

/* *desc is set before any event can arrive. -EPERM means a conflict with a claim or a writer. */
int bdev_open_wait(struct bdev *bdev, const struct bdev_open_options *options,
		   struct bdev_desc **desc, struct error *err);

/* Every request that was submitted for this descriptor has completed, or is waited for here as
 * one that has been abandoned. */
void bdev_close_wait(struct bdev_desc *desc);

/* Good until the next wait, or, on a reactor, until it returns to its loop. */
static inline struct bdev *bdev_of(const struct bdev_desc *desc)
{
	return load_acquire(desc->bdev);
}

/*
 * A writer brackets the time in which it may write with these. They give a device the chance to
 * lock out other processes, so that two daemons can hold one image open and hand a guest over.
 * Both do nothing where the descriptor is already in that state; closing deactivates.
 */
int bdev_activate_wait(struct bdev_desc *desc, struct error *err);
void bdev_deactivate_wait(struct bdev_desc *desc);

/*
 * The calling reactor's channel. Look it up for each request or batch, and do not keep it: the
 * descriptor may point at another bdev once the reactor has returned to its loop.
 */
static inline struct bdev_channel *bdev_channel(const struct bdev_desc *desc)
{
	ASSERT_REACTOR();
	return desc->channels[reactor_index()];
}

/*
 * For one that has claimed a device which other hosts can reach, and that loses its right to the
 * device unless it renews that in time. All zeros ends the arrangement, as must precede closing.
 */
struct bdev_lease {
	uint64_t until_ticks; /* later requests wait for the next call */
	bool fails;	      /* or else end with -EIO */
};

void bdev_lease_wait(struct bdev_desc *desc, struct bdev_lease lease);

/* On the channel's reactor. */
void bdev_submit(struct bdev_channel *channel, struct bdev_io *io);

/* For a request that a queue submits outside its poll. */
void bdev_submit_from(struct bdev_channel *channel, struct bdev_io *io,
		      struct throttle_source *source);

/* With BDEV_IO_SEQUEL. `source` stays as it is: NULL, or what the first part left there. */
void bdev_submit_sequel(struct bdev_channel *channel, struct bdev_io *io);

/*
 * For a request without which `parent`, of any reactor, cannot end. A drain that waits for the
 * parent then gets this one past rate limits too.
 */
void bdev_submit_for(struct bdev_channel *channel, struct bdev_io *io,
		     const struct bdev_io *parent);

/*
 * For a front end whose source has `awaits_space`. A request of its that fails for lack of space
 * may be meant to wait for some. It is then outside the bdev, and `step` runs later on the same
 * reactor. That starts the request afresh; but with `must_end` a drain is waiting, and it hands the
 * request back in such a way that the guest sees no error.
 */
typedef void bdev_space_step(struct bdev_io *io, bool must_end);
void bdev_await_space(const struct bdev_desc *desc, struct bdev_io *io, bdev_space_step *step);

static inline bool bdev_io_awaits_space(const struct bdev_io *io, int status)
{
	return status == -ENOSPC && io->flags & BDEV_IO_AWAITS_SPACE;
}

/* The most bytes that one command should move, for its rate limits not to make others time out. */
uint64_t bdev_longest_command(const struct bdev *bdev, enum bdev_op op);

/*
 * One request from a fiber, which a reactor carries out. `buffer` may be NULL for ops with no data.
 * A flush does not wait for a rate limit.
 */
int bdev_io_wait(struct bdev_desc *desc, enum bdev_op op, unsigned flags, void *buffer,
		 uint64_t offset, uint64_t length);

/*
 * The same, as bdev_submit_for(). Of `parent`, only `source` and `submitted_ticks` need be set.
 * -EAGAIN means that the parent is to wait for space.
 */
int bdev_io_for_wait(const struct bdev_io *parent, struct bdev_desc *desc, enum bdev_op op,
		     unsigned flags, void *buffer, uint64_t offset, uint64_t length);

/*
 * Holds back new requests, and returns when all earlier ones have completed, whatever rate limit
 * they were waiting for. One fiber at a time has a bdev paused. It holds or has opened the bdev,
 * and until it resumes it must not open, close, activate, resize or remove it.
 */
void bdev_pause_wait(struct bdev *bdev);
void bdev_resume_wait(struct bdev *bdev);

/* Pauses the bdev that the descriptor is on once the pause is granted, and returns it. */
struct bdev *bdev_pause_user_wait(struct bdev_desc *desc);

struct bdev_replace_options {
	/*
	 * May be NULL. Runs when the old bdev is paused and everything has been checked, and may
	 * refuse: the moment to flush the new one. Both are locked, and a request through a
	 * descriptor that moves would wait for ever. A removal that begins meanwhile still fails
	 * the replacement.
	 */
	int (*drained_wait)(void *arg, struct error *err);
	/* May be NULL. The configuration names the new one, and requests are about to go on. */
	void (*switched)(void *arg);
	void *arg;
	/*
	 * For a move, its own descriptors. They stay, are in nobody's way, and exchange their
	 * rights at the switch. The new bdev then takes the old one's shape, so it may have smaller
	 * blocks or be writable; and it is examined in the old one's place.
	 */
	struct bdev_desc *from, *to;
};

/*
 * Points the descriptors of `old` at `new`, which the caller has given the same data. Those that
 * `new` itself holds stay, so a filter can be put above its base, and be replaced by it again. The
 * users keep their rights, their activation and the requests that they have sent meanwhile, and the
 * rate limits and the histogram go with them. Names, counters and `old` itself stay as they are.
 * On failure nothing has changed. `options` may be NULL.
 */
int bdev_replace_wait(struct bdev *old, struct bdev *new,
		      const struct bdev_replace_options *options, struct error *err);

/* What that would refuse now. Users that have a say are not asked yet. */
int bdev_check_replacement(struct bdev *old, struct bdev *new,
			   const struct bdev_replace_options *options, struct error *err);

/* The most that any of its users has given as `signature_bytes`. */
uint32_t bdev_signature_bytes(const struct bdev *bdev);

/*
 * gate_drain_wait(), for a user that counts its requests to this bdev in a gate of its own. None of
 * the bdev's requests waits for a rate limit meanwhile.
 */
void bdev_drain_wait(struct bdev_desc *desc, struct reactor *reactor, struct gate *gate);

/*
 * Returns when every request that had reached the bdev has completed, and holds none back. The
 * caller has the bdev open, and has not paused it.
 */
void bdev_barrier_wait(struct bdev_desc *desc);
void bdev_barrier_on_wait(struct bdev *bdev); /* the same for its module, whoever has it open */

/*
 * Whether the block at `offset` has space behind it (1) or not (0), or an error. *length is cut to
 * the run of which the same is true. Blocks with no space read as zeros. A device that cannot tell
 * is all mapped.
 */
int bdev_extent_wait(struct bdev_desc *desc, uint64_t offset, uint64_t *length);

/*
 * The same, for whether the block may differ (1) from that of `since`, which reads as zeros past
 * its end. -EXDEV where the two cannot be compared, as when either can still be written.
 */
int bdev_changed_wait(struct bdev_desc *desc, struct bdev *since, uint64_t offset,
		      uint64_t *length);

/*
 * An export passes the result of each flush through this, on the reactor, so that it learns of a
 * lost cache even where another user of the bdev has flushed first. bdev_io_wait() does so itself.
 */
int bdev_flushed(struct bdev_desc *desc, const struct bdev_io *flush, int status);

/* Writers that share a descriptor and do not know each other each keep this, and use it instead. */
struct bdev_writer {
	uint64_t heard_ticks, fails_until_ticks; /* atomic */
};

void bdev_writer_init(struct bdev_writer *writer, const struct bdev_desc *desc);
int bdev_writer_flushed(struct bdev_writer *writer, struct bdev_desc *desc,
			const struct bdev_io *flush, int status);

/* For one that takes the place of an earlier one: it has heard of no loss since that time. */
void bdev_writer_was_away(struct bdev_writer *writer, uint64_t since_ticks);

/* The failure of a flush may not have reached it, so the next fails too. */
void bdev_writer_missed_answer(struct bdev_writer *writer);

/* For one with no flush under way: whether only the others had heard of a loss. Now it has too. */
bool bdev_writer_catch_up(struct bdev_writer *writer, const struct bdev_desc *desc);

/* For one that stops, and may be back in the next daemon: keeps a loss that it has not heard of. */
void bdev_writer_leave(struct bdev_writer *writer, const struct bdev_desc *desc);

/* For a take-over, with no flush under way. A new reference, or NULL where it knows of no loss. */
json_t *bdev_writer_save(const struct bdev_writer *writer);
void bdev_writer_adopt(struct bdev_writer *writer, const json_t *state);

/*
 * Names the present life of the device's volatile cache. Whoever later gets the same `id`, in any
 * process, knows that no completed write has been lost in between, flushed or not; and the death of
 * a process alone does not change it. False where the device cannot vouch for that.
 */
bool bdev_cache_id(const struct bdev *bdev, uuid_t id);

/* Counters, summed over the reactors. Neither waits for requests, or for a pause to end. */
enum bdev_stats_reset {
	BDEV_STATS_KEEP,
	BDEV_STATS_RESET_ALL,
	BDEV_STATS_RESET_EXTREMES,
	BDEV_STATS_RESET_ERRORS
};

/* Reads them into `stats`, which may be NULL, and then resets them as asked. */
void bdev_stats_wait(struct bdev *bdev, struct bdev_stats *stats, enum bdev_stats_reset reset);

/* The layer as a whole. */

/* Whether modules look for their metadata on each new bdev, unasked. True to begin with. */
extern bool bdev_auto_examine;

/* Set for a disk that a guest has had, until the operator says that it may be examined again. */
void bdev_skip_examine(struct bdev *bdev, bool skips);

/* The same for one that holds a copy of another disk. That goes into a saved configuration too. */
void bdev_mark_as_copy(struct bdev *bdev);
/* Whether it is kept from being examined, since a guest may have written what it begins with. */
bool bdev_has_guests_data(const struct bdev *bdev);

/* Has modules look at a bdev: now, or when one of that name appears. */
int bdev_examine_wait(const char *name, struct error *err);
void bdev_examinations_wait(void);

/* Removes every bdev, the newest first, and shuts the modules down. */
void bdev_shutdown_wait(void);

/* While that runs, and after it if a call still does. No bdev is registered or exported then. */
bool bdev_is_stopping(void);

/*
 * For a shutdown that is held up. The first begins to remove every bdev at once, and the second to
 * flush each that is open and idle; neither waits for a device. The third logs those that are busy.
 */
void bdev_stop_hurry_wait(void);
void bdev_stop_flush_wait(void);
void bdev_stop_report(void);
