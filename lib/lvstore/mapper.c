/*
 * The mapper: the one place where running requests change a store's maps. It lives on one reactor,
 * and the others send it their requests.
 *
 * The order is data, record, map, acknowledgement; so whatever has completed is in the journal.
 *
 * A volume's changes can be slow, as when they read a remote image. So no volume gets all the
 * places for changes, and a hold that has to wait for slow ones holds back only their volumes
 * meanwhile. An image may never answer, though, so in the end the hold goes ahead without them.
 */
#include "mapper.h"

#include <penstock/env.h>

#define PENDING_TO_STALL (1U << 18)
#define SHARE_PER_FREE_CHANGE 7 /* so one volume gets 7/8 of them, and the next 7/8 of the rest */
#define HOLD_PATIENCE_US 15000
#define IMAGE_PATIENCE_US 1000000 /* long, since a slow image's reads are then in vain */

static struct lvol *volume_of(const struct bdev_io *request)
{
	return disk_channel_of(request->hop.channel)->volume;
}

static void arrive(struct bdev_channel *channel, struct bdev_io *request)
{
	struct mapper *mapper = disk_channel_of(channel)->store->mapper;
	struct bdev_io_list *over_share = &volume_of(request)->over_share;
	bool gets_in_line = over_share->first && request->op != BDEV_FLUSH;

	bdev_io_list_append(gets_in_line ? over_share : &mapper->waiting, request);
	defer(&mapper->turn);
}

void mapper_submit(struct disk_channel *channel, struct bdev_io *io)
{
	bdev_hop(&channel->base, io, channel->store->mapper->reactor, arrive);
}

static void put_in_front(struct bdev_io_list *list, struct bdev_io_list *requests)
{
	if (!requests->first)
		return;
	requests->last->next = list->first;
	if (!list->first)
		list->last = requests->last;
	list->first = requests->first;
	*requests = (struct bdev_io_list){0};
}

void mapper_requeue(struct mapper *mapper, struct bdev_io_list *requests)
{
	put_in_front(&mapper->waiting, requests);
	defer(&mapper->turn);
}

/* Slow volumes. */

static bool is_over_share(const struct mapper *mapper, const struct lvol *volume)
{
	return volume->change_count &&
	       volume->change_count >= SHARE_PER_FREE_CHANGE * (MAX_CHANGES - mapper->change_count);
}

static bool is_slow_for_hold(const struct mapper *mapper, const struct lvol *volume)
{
	return mapper->hold == HOLD_WANTED && volume->slow_for_hold == mapper->hold_number;
}

static void start_patience(struct mapper *mapper)
{
	timer_start(&mapper->hold_patience, reactor_now() + env_ticks_from_us(HOLD_PATIENCE_US));
}

/* Each time adds to the volumes that are held back, so the hold is granted in the end. */
static void lose_patience(struct timer *timer)
{
	struct mapper *mapper = container_of(timer, struct mapper, hold_patience);

	for (unsigned i = 0; i < CLAIM_BUCKETS; i++)
		for (const struct claim *claim = mapper->buckets[i]; claim; claim = claim->next)
			claim->volume->slow_for_hold = mapper->hold_number;
	mapper->slow_change_count = mapper->change_count - mapper->abandoned_count;
	defer(&mapper->turn);
}

static void stop_waiting_for_change(struct mapper *mapper, const struct lvol *volume)
{
	if (is_slow_for_hold(mapper, volume) && --mapper->slow_change_count == 0)
		start_patience(mapper);
}

static void start_image_patience(struct mapper *mapper)
{
	timer_start(&mapper->image_patience, reactor_now() + env_ticks_from_us(IMAGE_PATIENCE_US));
}

static void abandon_image_reads(struct timer *timer)
{
	struct mapper *mapper = container_of(timer, struct mapper, image_patience);

	for (struct change *change = mapper->changes; change < mapper->changes + MAX_CHANGES;
	     change++) {
		if (!change->reads_image || !change->claim)
			continue;
		stop_waiting_for_change(mapper, change->claim->volume);
		change_drop_claim(change);
		mapper->abandoned_count++;
	}
	start_image_patience(mapper);
	defer(&mapper->turn);
}

void mapper_note_change_begun(struct mapper *mapper, struct lvol *volume)
{
	mapper->change_count++;
	volume->change_count++;
}

/* The volume's other requests go behind those of its neighbours. */
void mapper_note_change_ended(struct mapper *mapper, struct lvol *volume, bool was_abandoned)
{
	mapper->change_count--;
	volume->change_count--;
	if (was_abandoned)
		mapper->abandoned_count--;
	else
		stop_waiting_for_change(mapper, volume);
	put_in_front(&volume->over_share, &mapper->waiting);
	put_in_front(&mapper->waiting, &volume->over_share);
	defer(&mapper->turn);
}

/* Scheduling. */

/* Each change may take a block and a commit of its own, and the last block may still need one. */
static bool can_begin_change(const struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;

	return mapper->change_count < MAX_CHANGES && store->pending_count < PENDING_TO_STALL &&
	       store->journal_length + 2 * (mapper->change_count + 1) + 1 <=
		       load_once(store->journal_limit);
}

bool mapper_is_stalled(const struct mapper *mapper)
{
	return mapper->starved.first || mapper->awaiting_room.first ||
	       (mapper->waiting.first && mapper->change_count < MAX_CHANGES &&
		!can_begin_change(mapper));
}

/* Returns false where the request must wait, and with it those that follow. */
static bool begin_request(struct mapper *mapper, struct bdev_io *request)
{
	const struct lvstore *store = mapper->store;
	struct lvol *volume = volume_of(request);
	bool is_flush = request->op == BDEV_FLUSH, needs_repair = store_needs_repair(store);

	if (load_once(store->read_only))
		bdev_hop_complete(request, is_flush ? -EIO : -EROFS);
	else if (store->base_is_full && (needs_repair || !is_flush))
		bdev_io_list_append(&mapper->awaiting_room, request);
	else if (!is_flush && is_slow_for_hold(mapper, volume))
		bdev_io_list_append(&mapper->fenced, request);
	else if (!is_flush && is_over_share(mapper, volume))
		bdev_io_list_append(&volume->over_share, request);
	else if (needs_repair || (!is_flush && !can_begin_change(mapper)))
		return false;
	else if (is_flush)
		bdev_io_list_append(&mapper->flushes, request);
	else
		change_begin(mapper, request);
	return true;
}

/* A request that comes back at once waits for the next turn. */
static void begin_requests(struct mapper *mapper)
{
	if (load_once(mapper->store->read_only)) {
		put_in_front(&mapper->waiting, &mapper->starved);
		put_in_front(&mapper->waiting, &mapper->awaiting_room);
	}

	struct bdev_io_list requests = mapper->waiting;

	mapper->waiting = (struct bdev_io_list){0};
	while (requests.first) {
		struct bdev_io *next = requests.first->next;

		if (!begin_request(mapper, requests.first))
			break;
		requests.first = next;
	}
	put_in_front(&mapper->waiting, &requests);
}

static void take_turn(struct deferred *turn)
{
	struct mapper *mapper = container_of(turn, struct mapper, turn);

	if (mapper->hold == HOLD_GRANTED)
		return;
	fullness_review(mapper); /* before any request can take the space that has come free */
	if (mapper->hold == HOLD_NONE || mapper->slow_change_count)
		begin_requests(mapper);
	batch_begin(mapper);
	chores_plan(mapper);
	if (mapper->hold == HOLD_WANTED && mapper->change_count == mapper->abandoned_count &&
	    !mapper->batch.is_under_way) {
		mapper->hold = HOLD_GRANTED;
		timer_stop(&mapper->hold_patience);
		timer_stop(&mapper->image_patience);
		completion_signal(&mapper->granted);
	}
}

/* Fibers. */

static void want_hold(struct message *message)
{
	struct mapper *mapper = container_of(message, struct mapper, hold_request);

	mapper->hold = HOLD_WANTED;
	mapper->hold_number++;
	start_patience(mapper);
	start_image_patience(mapper);
	defer(&mapper->turn);
}

void mapper_hold_wait(struct lvstore *store)
{
	struct mapper *mapper = store->mapper;

	mutex_lock_wait(&mapper->hold_lock);
	mapper->granted = (struct completion){0};
	reactor_post(mapper->reactor, &mapper->hold_request);
	completion_wait(&mapper->granted);
}

static void end_hold(void *arg)
{
	struct mapper *mapper = arg;

	mapper->hold = HOLD_NONE;
	mapper_requeue(mapper, &mapper->starved);
	mapper_requeue(mapper, &mapper->fenced);
}

void mapper_release_wait(struct lvstore *store)
{
	reactor_call_wait(store->mapper->reactor, end_hold, store->mapper);
	mutex_unlock(&store->mapper->hold_lock);
}

static void take_hold_end(struct message *message)
{
	end_hold(container_of(message, struct mapper, hold_end));
}

/* Whatever the next holder of the lock sends to the reactor arrives after this. */
void mapper_release(struct lvstore *store)
{
	reactor_post(store->mapper->reactor, &store->mapper->hold_end);
	mutex_unlock(&store->mapper->hold_lock);
}

struct call {
	struct mapper *mapper;
	void (*run)(void *arg);
	void *arg;
};

static void run_call(void *arg)
{
	const struct call *call = arg;

	call->run(call->arg);
	mapper_requeue(call->mapper, &call->mapper->starved);
}

int mapper_call_within_wait(struct lvstore *store, void (*run)(void *arg), void *arg,
			    uint64_t timeout_us)
{
	struct mapper *mapper = store->mapper;
	int rc = mutex_lock_within_wait(&mapper->hold_lock, timeout_us);

	if (rc < 0)
		return rc;
	reactor_call_wait(mapper->reactor, run_call, &(struct call){mapper, run, arg});
	mutex_unlock(&mapper->hold_lock);
	return 0;
}

void mapper_call_wait(struct lvstore *store, void (*run)(void *arg), void *arg)
{
	mapper_call_within_wait(store, run, arg, WAIT_FOREVER);
}

uint32_t mapper_blocks_applied(const struct lvstore *store)
{
	const struct batch *batch = &store->mapper->batch;

	return store->journal_length - (batch->is_under_way && batch->is_written);
}

static void want_commit(void *arg)
{
	struct commit *commit = arg;
	struct lvstore *store = commit->store;

	commit->pending_end = store->released_count + store->pending_count;
	commit->needs_drain =
		store->pending_cluster_count || store->last_soiled_round > store->settled_round;
	commit->round = ++store->round;
	store->mapper->commit = commit;
	defer(&store->mapper->turn);
}

int mapper_commit_wait(struct commit *commit)
{
	struct mapper *mapper = commit->store->mapper;

	commit->done = (struct completion){0};
	mutex_lock_wait(&mapper->hold_lock);
	reactor_call_wait(mapper->reactor, want_commit, commit);
	completion_wait(&commit->done);
	mutex_unlock(&mapper->hold_lock);
	return commit->status;
}

static void wake(void *mapper)
{
	defer(&((struct mapper *)mapper)->turn);
}

void mapper_wake_wait(struct lvstore *store)
{
	reactor_call_wait(store->mapper->reactor, wake, store->mapper);
}

static void take_wake_up(struct message *message)
{
	struct mapper *mapper = container_of(message, struct mapper, wake_up);

	(void)__atomic_exchange_n(&mapper->wake_up_is_posted, false, __ATOMIC_SEQ_CST);
	wake(mapper);
}

void mapper_wake(struct lvstore *store)
{
	struct mapper *mapper = store->mapper;

	if (!__atomic_exchange_n(&mapper->wake_up_is_posted, true, __ATOMIC_SEQ_CST))
		reactor_post(mapper->reactor, &mapper->wake_up);
}

int mapper_start(struct lvstore *store)
{
	static unsigned started;
	size_t size = sizeof(struct mapper) + (size_t)store->granule_size * 2 * MAX_CHANGES;
	struct mapper *mapper = lazy_map(size);

	if (!mapper)
		return -ENOMEM;
	mapper->store = store;
	mapper->reactor = reactor_at(started++ % reactor_count());
	mapper->mapped_size = size;
	mapper->hold_request.deliver = want_hold;
	mapper->hold_end.deliver = take_hold_end;
	mapper->hold_patience.expired = lose_patience;
	mapper->image_patience.expired = abandon_image_reads;
	mapper->wake_up.deliver = take_wake_up;
	mapper->turn.run = take_turn;
	batch_init(mapper);
	chores_init(mapper);
	pool_init(&mapper->change_pool, mapper->changes, sizeof(struct change), MAX_CHANGES);
	pool_init(&mapper->claim_pool, mapper->claims, sizeof(struct claim), MAX_CHANGES);
	store->mapper = mapper;
	return 0;
}

static void leave_reactor(void *arg)
{
	struct mapper *mapper = arg;

	timer_stop(&mapper->settle_timer);
	timer_stop(&mapper->clearing_rest);
	timer_stop(&mapper->chores_deferral);
	timer_stop(&mapper->fullness.timer);
	defer_cancel(&mapper->turn);
}

/* No volume has a bdev any more. */
void mapper_stop_wait(struct lvstore *store)
{
	struct mapper *mapper = store->mapper;

	chores_stop_wait(store);
	reactor_call_wait(mapper->reactor, leave_reactor, mapper);
	lazy_unmap(mapper, mapper->mapped_size);
	store->mapper = NULL;
}
