/*
 * Providing a block device. A module embeds `struct bdev` in its disk, and `struct bdev_channel` at
 * the start of what it keeps for that disk on each reactor.
 */
#pragma once

#include <penstock/bdev.h>

/* Requests in the order of their arrival, linked by `next`. All zeros to begin with. */
struct bdev_io_list {
	struct bdev_io *first, *last;
};

static inline void bdev_io_list_append(struct bdev_io_list *list, struct bdev_io *io)
{
	io->next = NULL;
	if (list->first)
		list->last->next = io;
	else
		list->first = io;
	list->last = io;
}

/* NULL when the list is empty. */
static inline struct bdev_io *bdev_io_list_take(struct bdev_io_list *list)
{
	struct bdev_io *io = list->first;

	if (io)
		list->first = io->next;
	return io;
}

/* See bdev_await_space(). */
struct bdev_space_line {
	struct bdev_io_list requests;
	struct timer timer;
	uint64_t retry_ticks;
	bool was_refused; /* any request, since the last retry */
};

/* The bdev layer's state for one bdev on one reactor. A module reads only `bdev`. */
struct bdev_channel {
	void (*submit)(struct bdev_channel *channel, struct bdev_io *io);
	uint64_t size;
	uint32_t block_mask;
	uint8_t direct_ops;  /* BIT(op) where `submit` can have a request with no flags as it is */
	uint8_t limited_ops; /* BIT(op) where a rate limit applies */
	bool has_limits;
	bool paused;
	struct gate gate;
	struct bdev *bdev;
	struct bdev_histogram *histogram;
	struct bdev_barrier *barrier;
	struct qos_queue *qos_queues;
	struct bdev_stats stats;
	struct bdev_pieces *pieces;
	bool read_only;
	bool is_frozen;		   /* by a take-over; it holds requests back as a pause does */
	uint8_t owner;		   /* the index of its reactor */
	uint32_t background_count; /* requests inside with BDEV_IO_BACKGROUND */
	struct bdev_io_list held;  /* arrived during a pause, or after the lease had run out */
	struct bdev_lease lease;
	uint64_t stalls_settled_ticks; /* `stats` has the stalls' time up to then */
	struct bdev_space_line space_line;
	struct bdev_channel *tap; /* see bdev_tap.h */
};

#define ASSERT_ON_CHANNEL(channel) ASSERT_ON_REACTOR(reactor_at((channel)->owner))

struct bdev_piece;

struct bdev_ops {
	size_t channel_size; /* of the module's structure, which starts zeroed; 0 if it has none */

	/*
	 * On a reactor. The request is whole blocks, within the disk and its limits, not empty, and
	 * of a native op. Of the others, a flush or an unmap succeeds with no effect, and write
	 * zeroes becomes writes; FUA, unless native, becomes a flush afterwards. The module ends it
	 * with one of bdev_complete(), bdev_forward(), bdev_divide() and bdev_make_pieces(),
	 * now or later. To act once for a batch, use defer().
	 */
	void (*submit)(struct bdev_channel *channel, struct bdev_io *io);

	/* The rest, but for destroy_wait, may be NULL. */

	void (*start_piece)(struct bdev_piece *piece); /* see bdev_make_pieces() */
	char *(*memory)(
		struct bdev_channel *channel); /* of a disk that is that; see bdev_reach() */

	/* On a reactor, as a guest's request fails with -ENOSPC: whether it is to wait instead. */
	bool (*awaits_space)(struct bdev_channel *channel);

	/*
	 * The descriptors that a stacked bdev sends requests to, with NULL after the last. If one
	 * of them comes to have a cache, by a replacement, `submit` gets flushes from then on.
	 */
	struct bdev_desc *(*base)(const struct bdev *bdev, unsigned index);
	/* It has its bases to itself, and one of them can replace it; see bdev_replace_wait(). */
	bool is_filter;

	/* Around the time in which anybody has the bdev open: first in a fiber, then on each
	 * reactor. */
	int (*open_wait)(struct bdev *bdev, struct error *err);
	void (*channel_start)(struct bdev_channel *channel);
	void (*channel_stop)(struct bdev_channel *channel);
	void (*close_wait)(struct bdev *bdev);

	/* Around the time in which any descriptor is active; see bdev_activate_wait(). */
	int (*activate_wait)(struct bdev *bdev, struct error *err);
	void (*deactivate_wait)(struct bdev *bdev);
	/* bdev_is_deserted() may have become true. */
	void (*deserted)(struct bdev *bdev);
	/* Whether a front end of this very daemon serves its requests. */
	bool (*loops_back)(const struct bdev *bdev);

	/* Resizes the bdev to its device, where that may change without a word. */
	int (*rescan_wait)(struct bdev *bdev, struct error *err);

	int (*extent_wait)(struct bdev *bdev, uint64_t offset, uint64_t *length);
	/* See bdev_changed_wait(). `since` has the same ops and is held, but may not be open. */
	int (*changed_wait)(struct bdev *bdev, struct bdev *since, uint64_t offset,
			    uint64_t *length);

	/* True only where its first 128 KiB are zeros, which spares it being opened and examined.
	 */
	bool (*is_blank)(const struct bdev *bdev);

	/* See bdev_cache_id(). A bdev that only passes requests on gives its base's answer. */
	bool (*cache_id)(const struct bdev *bdev, uuid_t id);

	/* Fills in "driver_specific" for bdev_get_bdevs. */
	void (*describe)(const struct bdev *bdev, json_t *specific);
	void (*describe_wait)(struct bdev *bdev, json_t *specific); /* for one that may take long */

	/* Appends the call that makes this bdev again, where it has one of its own. */
	void (*save_config)(const struct bdev *bdev, json_t *calls);

	/* Its calls and its parts (take_over.h) are all that a successor needs. Or it refuses. */
	bool hands_over;

	/* Frees the disk. Nobody has it open or holds it any more. */
	void (*destroy_wait)(struct bdev *bdev);
};

/* NULL after the last. */
static inline struct bdev_desc *bdev_base(const struct bdev *bdev, unsigned index)
{
	return bdev->ops->base ? bdev->ops->base(bdev, index) : NULL;
}

/* The data path. */

void bdev_complete(struct bdev_io *io, int status);

/* Passes a request on to a lower bdev, whose completion of it ends it. */
void bdev_forward(struct bdev_channel *lower, struct bdev_io *io);

/*
 * In place of a read or a write with no flags, for a filter that passes over the data anyway: where
 * the range lies, if the lower bdev is memory and would take the request at once; or NULL. It
 * counts as that request, and the caller is done with it before it returns to its reactor's loop.
 */
char *bdev_reach(struct bdev_channel *lower, enum bdev_op op, uint64_t offset, uint64_t length);

/*
 * Has a request come back to `submit` as pieces, none of which crosses a multiple of `boundary`.
 * A piece may be divided once more. Not for a module that limits alignment or segments, since what
 * it is given may have been bounced already.
 */
void bdev_divide(struct bdev_channel *channel, struct bdev_io *io, uint64_t boundary);

/* The most that the piece of `io` at `offset` may have: whole blocks, and not none. */
typedef uint64_t bdev_measure(struct bdev_channel *channel, const struct bdev_io *io,
			      uint64_t offset);

/* As bdev_divide(), for pieces of uneven lengths. `measure` is asked as each one is made. */
void bdev_divide_at(struct bdev_channel *channel, struct bdev_io *io, bdev_measure *measure);

/* Whether the request is a piece from one of those two, so that a division would be its last. */
bool bdev_is_divided(const struct bdev_channel *channel, const struct bdev_io *io);

/* For the counters: so many more requests, or fewer, are now held back on this channel. */
void bdev_stall_count(struct bdev_channel *channel, enum bdev_stall cause, int change);

/* Life cycle, in a fiber. */

/* Of the bdevs that have `save_config`. */
extern const struct config_kind bdev_kind;

/*
 * Checks the bdev's name and geometry, makes it known, and lets modules examine it. On failure
 * nothing is kept or freed, `name` included. On success it may already have been removed again.
 */
int bdev_register_wait(struct bdev *bdev, struct error *err);

/*
 * Tells the bdev's users to let go, waits until they have, and destroys it. Where its removal has
 * already begun, this returns at once.
 */
void bdev_unregister_wait(struct bdev *bdev);

/* Before registering. `place` says where the data lies: the same bytes for the same data alone. */
void bdev_set_origin(struct bdev *bdev, const void *place, size_t size);

/* Whether no bdev has this name, and none that is missing will have it. */
bool bdev_name_is_free(const char *name);
int bdev_check_name_is_free(const char *name, struct error *err);

/* The usual delete method: unregisters the bdev of that name if it has these ops. */
int bdev_delete_wait(const char *name, const struct bdev_ops *ops, struct error *err);

/* The bdev of that name if it has these ops, or NULL and an error. */
struct bdev *bdev_get_of_kind(const char *name, const struct bdev_ops *ops, struct error *err);

int bdev_add_alias(struct bdev *bdev, const char *alias, struct error *err);
void bdev_remove_alias(struct bdev *bdev, const char *alias);

/* For a UUID that has turned out not to be unique. Its identity stays, and so do its users. */
void bdev_change_uuid(struct bdev *bdev, const uuid_t uuid);

/* Sets the size and tells the users. Refuses (-EBUSY) to shrink a bdev that is open. */
int bdev_resize_wait(struct bdev *bdev, uint64_t size, struct error *err);

/* For a registered bdev that gains or loses a base: whether the stack allows one, and afterwards.
 */
int bdev_check_new_base(const struct bdev *bdev, const struct bdev *base, struct error *err);
void bdev_bases_changed(struct bdev *bdev);

/* From its return on, writes fail with -EROFS, or are taken again. */
void bdev_set_read_only_wait(struct bdev *bdev, bool read_only);

/* For a module that replaces a bdev's contents: -EPERM where a user was promised that nobody would,
 * and -EBUSY during a move.
 */
int bdev_check_may_change(const struct bdev *bdev, struct error *err);

/*
 * The sides of moves that keep their data on `bdev`, or are it: a mask of enum bdev_move_side. A
 * request to one side may wait for the other, so nobody but the move may have both paused.
 */
unsigned bdev_move_sides(const struct bdev *bdev);

/*
 * For a device that has been reset or replaced, before it serves requests again: `unflushed` writes
 * that it had completed may be gone. Logs that, and tells the users. With none, it does nothing.
 */
void bdev_cache_lost(struct bdev *bdev, uint64_t unflushed, const char *why);

/*
 * For deactivate_wait, where only this daemon could notice that so many writes have gone: flushes
 * them. A failure counts as a lost cache, unless it is -ENOTCONN, for a device that may come back.
 */
int bdev_last_flush_wait(struct bdev *bdev, uint64_t unflushed, struct error *err);

/*
 * Whether the daemon is stopping, and no guest has a request on the bdev or above it any more. What
 * remains is tidying up, as a kill would leave undone, so it need not wait for an absent device.
 */
bool bdev_is_deserted(const struct bdev *bdev);

/* From `cache_lost` in bdev_open_options, for each bdev that keeps its data on that base. */
void bdev_pass_cache_loss(struct bdev *bdev);

/*
 * For a device whose flushes have all failed since that time, and are about to succeed again: tells
 * the users that may have sent none meanwhile.
 */
void bdev_tell_unaware_users(const struct bdev *bdev, uint64_t since_ticks);

/* Tells the guests that a stop has already taken off the bdevs above this one. */
void bdev_tell_parted_guests(const struct bdev *bdev);

enum bdev_news { BDEV_HAS_COME, BDEV_IS_GOING, BDEV_HAS_NEW_SIZE };

/* Only a module that watches for other bdevs, or has state beyond its own bdevs, needs this. */
struct bdev_module {
	/* Of every bdev, before anybody else is told. */
	void (*note)(const struct bdev *bdev, enum bdev_news news);
	/* Every new bdev, held, before it is offered to those that wait for it. */
	void (*appeared_wait)(struct bdev *bdev);
	/* A new bdev that nobody has claimed, held, where examining is on or was asked for. */
	void (*examine_wait)(struct bdev *bdev);
	/* The state file has been loaded, or a change is about to be answered. */
	void (*settle_wait)(void);
	/* The operator has called framework_retry_state. */
	void (*retry_wait)(void);
	/* What a bdev of this name is waiting for, so that no other may take the name; or NULL. */
	const char *(*awaited_base)(const char *name);
	/* After every bdev has gone. */
	void (*shutdown_wait)(void);
	struct list link;
};

/* From a constructor. */
void bdev_module_add(struct bdev_module *module);
