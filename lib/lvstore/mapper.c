/*
 * The mapper: the one place where running requests change a store's maps. It lives on one reactor,
 * and the others send it their requests.
 *
 * The order is data, record, map, acknowledgement; so whatever has completed is in the journal.
 * Records go out in groups, one block at a time. A block commits if the base was flushed just
 * before it: when a flush is waiting, and always on a base that cannot vouch for its cache.
 */
#include "mapper.h"

#include <penstock/env.h>

#define SETTLE_DELAY_US 1000000
#define PENDING_TO_SETTLE (1U << 14)
#define PENDING_TO_STALL (1U << 18)

_Static_assert(MAX_CHANGES * sizeof(struct map_record) <= sizeof(((struct meta_block *)0)->records),
	       "a group is one block");

/* Between reactors. */

static void arrive(struct bdev_channel *channel, struct bdev_io *request)
{
	struct mapper *mapper = disk_channel_of(channel)->store->mapper;

	bdev_io_list_append(&mapper->waiting, request);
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

/* The journal. */

/* The flushes go on to the base, where they make the commit itself durable. */
static void end_batch(struct mapper *mapper, int status)
{
	for (struct change *change; (change = mapper->batch);) {
		const struct map_record *record = &change->record;

		mapper->batch = change->next;
		if (!status)
			map_set(change->claim->volume, record->cluster, record->granules,
				record->source);
		change_end(change, status);
	}
	for (struct bdev_io *flush; (flush = bdev_io_list_take(&mapper->batch_flushes));) {
		if (status)
			bdev_hop_complete(flush, status);
		else
			bdev_hop_back(flush, disk_resume);
	}
	mapper->journal_busy = false;
	defer(&mapper->turn);
}

static void journal_io_done(struct bdev_io *io, int status);

static void submit_journal_io(struct mapper *mapper, struct bdev_io io)
{
	mapper->journal_io = io;
	mapper->journal_io.done = journal_io_done;
	bdev_submit(bdev_channel(mapper->store->base), &mapper->journal_io);
}

static void write_batch(struct mapper *mapper, bool commits)
{
	struct meta_block *block = &mapper->store->arena->journal_block;

	block_begin(block);
	for (const struct change *change = mapper->batch; change; change = change->next)
		block_add(block, &change->record.head);
	mapper->journal_iov = (struct iovec){block, sizeof(*block)};
	submit_journal_io(mapper, (struct bdev_io){.op = BDEV_WRITE,
						   .offset = journal_seal(mapper->store, commits),
						   .length = sizeof(*block),
						   .iov = &mapper->journal_iov,
						   .iov_count = 1});
}

static void journal_io_done(struct bdev_io *io, int status)
{
	struct mapper *mapper = container_of(io, struct mapper, journal_io);
	struct lvstore *store = mapper->store;

	if (status) {
		store_fail(store, status);
		end_batch(mapper, -EIO);
	} else if (io->op == BDEV_FLUSH) {
		write_batch(mapper, true);
	} else {
		store_release(store->uncommitted,
			      !(store->arena->journal_block.flags & BLOCK_COMMITS));
		end_batch(mapper, 0);
	}
}

static void begin_batch(struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;

	mapper->journal_busy = true;
	mapper->batch = mapper->ready;
	mapper->batch_flushes = mapper->flushes;
	mapper->ready = NULL;
	mapper->flushes = (struct bdev_io_list){0};
	if (!mapper->batch && !store->uncommitted)
		end_batch(mapper, 0);
	else if (store->read_only)
		end_batch(mapper, -EIO);
	else if (mapper->batch_flushes.first || !store->vouched)
		submit_journal_io(mapper, (struct bdev_io){.op = BDEV_FLUSH});
	else
		write_batch(mapper, false);
}

/* Scheduling. */

/* Each change may take a block and a commit of its own, and the last block may still need one. */
static bool can_begin_change(const struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;

	return mapper->change_count < MAX_CHANGES && store->pending_count < PENDING_TO_STALL &&
	       store->journal_length + 2 * (mapper->change_count + 1) + 1 <=
		       store->super.journal_blocks;
}

/* A request that comes back at once waits for the next turn. */
static void begin_requests(struct mapper *mapper)
{
	struct bdev_io_list requests = mapper->waiting;
	struct bdev_io *request;

	mapper->waiting = (struct bdev_io_list){0};
	while ((mapper->store->read_only || can_begin_change(mapper)) &&
	       (request = bdev_io_list_take(&requests))) {
		if (request->op == BDEV_FLUSH)
			bdev_io_list_append(&mapper->flushes, request);
		else if (mapper->store->read_only)
			bdev_hop_complete(request, -EROFS);
		else
			change_begin(mapper, request);
	}
	put_in_front(&mapper->waiting, &requests);
}

static void plan_chores(struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;

	if (mapper->chores_called || mapper->stopping)
		return;
	if (mapper->starved.first ||
	    (!store->read_only &&
	     (mapper->settle_due || store->pending_count >= PENDING_TO_SETTLE ||
	      journal_wants_checkpoint(store)))) {
		mapper->settle_due = false;
		mapper->chores_called = true;
		control_post(&mapper->chores);
	} else if (!store->read_only && (store->uncommitted || store->pending_count) &&
		   !list_is_linked(&mapper->settle_timer.link)) {
		timer_start(&mapper->settle_timer,
			    reactor_now() + env_ticks_from_us(SETTLE_DELAY_US));
	}
}

static void take_turn(struct deferred *turn)
{
	struct mapper *mapper = container_of(turn, struct mapper, turn);

	if (mapper->hold == HOLD_GRANTED)
		return;
	if (mapper->hold == HOLD_NONE)
		begin_requests(mapper);
	if (!mapper->journal_busy && (mapper->ready || mapper->flushes.first))
		begin_batch(mapper);
	plan_chores(mapper);
	if (mapper->hold == HOLD_WANTED && !mapper->change_count && !mapper->journal_busy) {
		mapper->hold = HOLD_GRANTED;
		completion_signal(&mapper->granted);
	}
}

static void settle_timer_expired(struct timer *timer)
{
	struct mapper *mapper = container_of(timer, struct mapper, settle_timer);

	mapper->settle_due = true;
	defer(&mapper->turn);
}

/* Fibers. */

static void want_hold(struct message *message)
{
	struct mapper *mapper = container_of(message, struct mapper, hold_request);

	mapper->hold = HOLD_WANTED;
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

static void do_chores_wait(struct message *message)
{
	struct mapper *mapper = container_of(message, struct mapper, chores);
	struct lvstore *store = mapper->store;

	mapper->chores_running++;
	mapper_hold_wait(store);
	if (store->uncommitted || store->pending_count)
		journal_settle_wait(store, NULL);
	if (journal_wants_checkpoint(store))
		checkpoint_write_wait(store, NULL);
	mapper->chores_called = false;
	mapper_release_wait(store);
	space_clear_wait(store);
	mapper->chores_running--;
	condition_broadcast(&mapper->chores_done);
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
	mapper->chores.deliver_wait = do_chores_wait;
	mapper->turn.run = take_turn;
	mapper->settle_timer.expired = settle_timer_expired;
	pool_init(&mapper->change_pool, mapper->changes, sizeof(struct change), MAX_CHANGES);
	pool_init(&mapper->claim_pool, mapper->claims, sizeof(struct claim), MAX_CHANGES);
	store->mapper = mapper;
	return 0;
}

static void leave_reactor(void *arg)
{
	struct mapper *mapper = arg;

	timer_stop(&mapper->settle_timer);
	defer_cancel(&mapper->turn);
}

/* No volume has a bdev any more. */
void mapper_stop_wait(struct lvstore *store)
{
	struct mapper *mapper = store->mapper;

	mapper_hold_wait(store);
	mapper->stopping = true;
	mapper_release_wait(store);
	while (mapper->chores_called || mapper->chores_running)
		condition_wait(&mapper->chores_done, WAIT_FOREVER);
	reactor_call_wait(mapper->reactor, leave_reactor, mapper);
	lazy_unmap(mapper, mapper->mapped_size);
	store->mapper = NULL;
}
