/* What the files of the bdev layer share. */
#pragma once

#include <penstock/bdev_identity.h>
#include <penstock/bdev_piece.h>

static inline bool access_writes(enum bdev_access access)
{
	return access == BDEV_ACCESS_WRITE || access == BDEV_ACCESS_CLAIM;
}

/* request.c: hands a valid request to the module, or to the first stage that it needs. */
void request_route(struct bdev_channel *channel, struct bdev_io *io);

/* The same for one that has just come through its channel's rate limits, and may meet a tap. */
static inline void request_admit(struct bdev_channel *channel, struct bdev_io *io)
{
	if (unlikely(channel->tap) && io->op != BDEV_READ)
		channel->tap->submit(channel->tap, io);
	else
		request_route(channel, io);
}

/*
 * pieces.c: requests that are carried out as other requests. A piece only ever goes on to a later
 * stage, and each stage has pieces of its own, so waiting for one cannot deadlock.
 */
enum stage {
	STAGE_FUA,
	STAGE_SPLIT,
	STAGE_DIVIDE,
	STAGE_DIVIDE_AGAIN,
	STAGE_BOUNCE,
	STAGE_MODULE, /* whose children go to other bdevs */
	STAGE_COUNT
};

struct bdev_pieces *pieces_create(struct bdev_channel *channel);
void pieces_stop(struct bdev_pieces *pieces);
void pieces_destroy(struct bdev_pieces *pieces);
void pieces_begin(struct bdev_channel *channel, enum stage stage, struct bdev_io *io,
		  uint64_t boundary);
void pieces_begin_measured(struct bdev_channel *channel, enum stage stage, struct bdev_io *io,
			   bdev_measure *measure);

/* Around the time in which a child is out that its piece no longer waits for. */
void pieces_count_abandoned(struct bdev_piece *piece);
void pieces_take_back_abandoned(struct bdev_piece *piece);
struct gate *pieces_abandoned_gate(struct bdev_pieces *pieces);

/* children.c: the request that this one serves, or NULL. It may be another reactor's. */
const struct bdev_io *request_parent(const struct bdev_io *io);

/* children.c: NULL for a request that is nobody's child. */
const struct bdev_piece *piece_of_child(const struct bdev_io *io);

/* stall.c: brings the channel's `stall_ticks` up to the present. */
void stalls_settle(struct bdev_channel *channel);

/* qos_channel.c: the request that this one serves, by way of any others; or else itself. */
const struct bdev_io *request_root(const struct bdev_io *io);

/* stages.c */
void stage_split(struct bdev_channel *channel, struct bdev_io *io); /* to the device's limits */
bdev_piece_step stage_start_piece;

/* The longest request of this op that the device takes. */
static inline uint64_t longest_request(const struct bdev *bdev, enum bdev_op op)
{
	uint64_t limit = op == BDEV_UNMAP	   ? bdev->limits.max_unmap
			 : op == BDEV_WRITE_ZEROES ? bdev->limits.max_write_zeroes
						   : bdev->limits.max_transfer;

	return limit ? limit : UINT64_MAX;
}

static inline uint64_t distance_to_boundary(uint64_t offset, uint64_t boundary)
{
	return boundary ? boundary - offset % boundary : UINT64_MAX;
}

static inline bool has_data(enum bdev_op op)
{
	return op == BDEV_READ || op == BDEV_WRITE;
}

static inline void count_drains(struct bdev *bdev, int change)
{
	store_once(bdev->drains, bdev->drains + change);
}

/* channel.c: works out what the hot path may hand to the module with no further look. */
void channel_choose_direct_ops(struct bdev_channel *channel);

/* channel.c: submits the held requests again; any that must still wait is held again. */
void channel_release_held(struct bdev_channel *channel);

/* channel.c: the caller holds the bdev's lock. */
int channels_create_wait(struct bdev *bdev, struct error *err);
void channels_destroy_wait(struct bdev *bdev);
void channels_pause_wait(struct bdev *bdev);
void channels_configure_wait(struct bdev *bdev); /* to a new size or shape */

/* cache.c: the status of a flush, or a request with FUA, that the device has carried out. */
int cache_vouch(const struct bdev_io *io);
void cache_hand_over(struct bdev *old, struct bdev *new); /* a loss that is yet to be told */

/* A guest may go and come back by another descriptor, and has a loss to hear of all the same. */
void cache_join(struct bdev_desc *desc);
void cache_leave(const struct bdev_desc *desc);

/* A flush whose answer no guest sees. A loss that it meets is still told to the users. */
int cache_own_flush_wait(struct bdev_desc *desc);

/* barrier.c: each request that does not take the hot path passes these. */
void barrier_enter(struct bdev_channel *channel, const struct bdev_io *io);
void barrier_leave(struct bdev_channel *channel, const struct bdev_io *io);

/* cache.c: the same from one daemon to the next, as a guest's disk is deactivated and activated. */
void cache_settle_mark(struct bdev *bdev);
void cache_inherit_untold_loss(struct bdev *bdev);
void cache_forget_guests(struct bdev *bdev); /* when it is unregistered */
void cache_leave_mark(const struct bdev *bdev, const uuid_t id);
void cache_list_guests(void); /* in the records of unflushed writes, after a change of stacks */

/* unflushed_file.c. The first needs the lock. */
void unflushed_activate_wait(struct bdev_desc *desc);
void unflushed_list_guest(const struct bdev *bdev, const uuid_t mark, bool is_there);

/* space.c: for a request that is failing with -ENOSPC. Returns whether it is to wait. */
bool space_mark_if_awaited(struct bdev_io *io);

/* space.c: sends the requests that wait again, so that the pause holds them like any other. */
void space_pause(struct bdev_channel *channel);

/* stats.c */
void stats_init(struct bdev_stats *stats);
void stats_add(struct bdev_stats *sum, const struct bdev_stats *part);
void stats_add_channel(struct bdev_stats *sum, struct bdev_channel *channel); /* on its reactor */

/* desc.c: the caller holds the bdev. */
void descs_notify_wait(struct bdev *bdev, enum bdev_event event);
void descs_deliver_wait(struct bdev *bdev, enum bdev_event event); /* where it is pending */

/* Locks the bdev that the descriptor is on by then, and returns it. */
struct bdev *desc_lock_bdev_wait(const struct bdev_desc *desc);

/* Fails (-EPERM) where `access` is in conflict with that of another user. */
int desc_check_beside(enum bdev_access access, const struct bdev_desc *other, struct error *err);

/* Both bdevs are locked, and stay open and active through other descriptors. */
void desc_move(struct bdev_desc *desc, struct bdev *new);

static inline bool desc_heeds_shape(const struct bdev_desc *desc)
{
	return desc->options.is_export || desc->options.is_declaration;
}

/* Both bdevs are locked. */
void descs_exchange_rights(struct bdev_desc *one, struct bdev_desc *other);

/* shape.c: the disk from which the bdevs that are stacked on one have their names and UUIDs. */
struct bdev_ancestor {
	const char *name;
	uuid_t uuid;
	struct bdev_identity identity;
};

struct bdev_ancestor bdev_ancestor(const struct bdev *bdev);

/* These two go by the name of a bdev that may be missing. */
const char *shape_ancestor_name(const char *name);
void shape_forget_ancestor(const char *name);

/* shape.c: the bdev that changes is locked. */
void shape_hand_over_wait(const struct bdev *old, struct bdev *new, bool has_declaration);
void shape_lift_size(struct bdev *bdev); /* the channels are yet to be told */
void shape_end_wait(struct bdev *bdev);
json_t *shape_json(const struct bdev_shape *shape);

/* stack.c */
/* `break` ends only the turn. */
#define for_each_base(base, bdev)                                    \
	for (unsigned index_ = 0; bdev_base(bdev, index_); index_++) \
		for (const struct bdev_desc *base = bdev_base(bdev, index_); base; base = NULL)

bool stack_holds(const struct bdev *bdev, const struct bdev_desc *desc);
unsigned stack_height(const struct bdev *bdev);

/* `changed` has been given the users of another bdev. */
void stack_update_above(const struct bdev *changed, bool stays_exclusive);

/* registry.c: as bdev_next(), but with those that are being removed. */
struct bdev *registry_next(const struct bdev *previous);

/* guard.c: for one that is about to be registered, and for an export that has just been opened. */
int guard_new_bdev(struct bdev *bdev, struct error *err);
int guard_new_writer(const struct bdev_desc *desc, struct error *err);
const char *guard_name_of(const struct bdev *bdev);

/* names.c */
int names_add_all(struct bdev *bdev, struct error *err);
void names_remove_all(struct bdev *bdev);

/* registry.c: removes every bdev, the newest first. */
void registry_empty_wait(void);

/* registry.c: bdev_next(), with those that are being removed. */
struct bdev *registry_next(const struct bdev *previous);

/* stop.c */
void stop_begin(void);
void stop_await_exports_wait(struct bdev *bdev);
void stop_tell_deserted(struct bdev *bdev); /* it, and those below */
void stop_end_wait(void);

/* take_over.c */
extern const struct take_over_ops bdev_take_over_ops;

/* In an arriving successor. After -EALREADY the request goes to its channel, and waits there. */
int io_by_predecessor_wait(const struct bdev *bdev, const struct bdev_io *io);

/* freeze.c: on any thread. */
bool channels_are_frozen(void);

/* waiter.c */
void waiters_offer_wait(struct bdev *bdev); /* a new bdev, held */
void waiters_name_added(const char *name);
void waiters_settle_wait(void);
void waiters_retry_wait(void);
bool waiters_have_export_for(const struct bdev_waiter *disk);

/* modules.c */
extern const struct config_kind examined_names_kind;

/* From now on `new` is examined if `old` would have been, and `old` is not. */
void modules_hand_over(struct bdev *old, struct bdev *new);

const char *modules_awaited_base(const char *name);
void modules_settle_wait(void);
void modules_retry_wait(void);

/* The caller holds the bdev. */
void modules_announce_wait(struct bdev *bdev);
void modules_note(const struct bdev *bdev, enum bdev_news news);

/* loops.c */

void loops_add_part(void);
