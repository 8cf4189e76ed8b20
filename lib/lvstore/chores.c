/*
 * What a store does by itself: settling, upkeep and clearing. The mapper calls for each when it is
 * due, and each runs in a fiber of its own, so that none waits for another's requests to the base.
 */
#include "mapper.h"

#include <penstock/env.h>

#define SETTLE_DELAY_US 1000000
#define PENDING_TO_SETTLE (1U << 14)
#define DEFERRAL_US 2000000

/* Settling: committing the journal, and carrying out the pending releases. */

static bool is_unsettled(const struct lvstore *store)
{
	return store->uncommitted || store->pending_count ||
	       store->last_soiled_round > store->settled_round;
}

void store_drain_wait(struct lvstore *store)
{
	bdev_barrier_wait(store->base);
}

static void do_nothing(void *arg)
{
	(void)arg;
}

/* First writes go on meanwhile, and what they give up is left for the next time. */
static int commit_durably_wait(struct commit *commit, struct error *err)
{
	struct lvstore *store = commit->store;

	for (;;) {
		int rc = mapper_commit_wait(commit);

		if (rc == -EAGAIN)
			rc = store_repair_wait(store, err) ?: -ESTALE;
		else
			rc = rc < 0 ? store_check_writable(store, err)
				    : store_flush_wait(store, err);
		if (rc != -ESTALE)
			return rc;
	}
}

static void end_round(void *arg)
{
	const struct commit *commit = arg;

	commit->store->settled_round = MAX(commit->store->settled_round, commit->round);
}

int lvstore_settle_wait(struct lvstore *store, struct error *err)
{
	/* Another user of the same file may have met a failed flush, which has been cleared. */
	if (store->vouched && !store_base_vouches(store) && !store_has_new_losses(store) &&
	    !load_once(store->journal_is_lost))
		store_note_loss(store);

	struct commit commit = {.store = store};
	int rc = commit_durably_wait(&commit, err);

	if (rc < 0)
		return rc;
	/* A node is in use only during a reactor's turn, a cluster for longer. */
	if (commit.needs_drain)
		store_drain_wait(store);
	else
		reactors_call_wait(do_nothing, NULL);
	if (commit.pending_end <= store->released_count) {
		mapper_call_wait(store, end_round, &commit);
		return 0;
	}
	mapper_hold_wait(store);
	if (commit.pending_end > store->released_count)
		map_release_oldest(store, commit.pending_end - store->released_count);
	end_round(&commit);
	mapper_release_wait(store);
	return 0;
}

void store_release_pending_wait(struct lvstore *store)
{
	if (load_once(store->pending_cluster_count))
		lvstore_settle_wait(store, NULL);
}

static bool settling_is_due(struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;

	if (store->read_only || !is_unsettled(store) ||
	    (store->base_is_full && store_needs_repair(store)))
		return false;
	if (mapper->settle_timer_expired || store->pending_count >= PENDING_TO_SETTLE ||
	    (mapper->starved.first && store->pending_cluster_count)) {
		mapper->settle_timer_expired = false;
		return true;
	}
	if (!list_is_linked(&mapper->settle_timer.link))
		timer_start(&mapper->settle_timer,
			    reactor_now() + env_ticks_from_us(SETTLE_DELAY_US));
	return false;
}

static void settle_wait(struct lvstore *store)
{
	lvstore_settle_wait(store, NULL);
}

static void settle_timer_expired(struct timer *timer)
{
	struct mapper *mapper = container_of(timer, struct mapper, settle_timer);

	/* During a hold the state is the holder's, and the turn after it will look. */
	mapper->settle_timer_expired = mapper->hold == HOLD_GRANTED || is_unsettled(mapper->store);
	defer(&mapper->turn);
}

/* Upkeep: repairs, checkpoints and the reserve. On a full base, it is tried when a request asks. */

bool chores_will_free_space(struct mapper *mapper)
{
	struct lvstore *store = mapper->store;

	return (store->pending_cluster_count && !store->base_is_full) ||
	       (store->to_clear_count && (store->clearing_count || clear_is_wanted(store)));
}

static bool wants_checkpoint(const struct lvstore *store)
{
	return store_needs_repair(store) || journal_wants_checkpoint(store);
}

static bool upkeep_is_due(struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;

	if (store_has_new_losses(store))
		return true;
	return !store->read_only &&
	       (mapper->awaiting_room.first || (!store->base_is_full && wants_checkpoint(store)) ||
		(!store->base_is_full && !mapper->reserve_is_short && reserve_is_wanted(store)));
}

struct upkeep {
	struct mapper *mapper;
	struct bdev_io_list asking; /* the requests that were waiting for room when it began */
	bool needs_checkpoint, needs_reserve;
	int status;
};

static void begin_upkeep(void *arg)
{
	struct upkeep *upkeep = arg;
	struct mapper *mapper = upkeep->mapper;
	const struct lvstore *store = mapper->store;

	upkeep->asking = mapper->awaiting_room;
	mapper->awaiting_room = (struct bdev_io_list){0};
	upkeep->needs_checkpoint = store->base_is_full || wants_checkpoint(store);
	upkeep->needs_reserve = reserve_is_wanted(store);
}

static void end_upkeep(void *arg)
{
	struct upkeep *upkeep = arg;
	struct mapper *mapper = upkeep->mapper;

	mapper->reserve_is_short = upkeep->status == -ENOSPC;
	for (struct bdev_io *request; (request = bdev_io_list_take(&upkeep->asking));) {
		if (upkeep->status != -ENOSPC || chores_will_free_space(mapper))
			bdev_io_list_append(&mapper->starved, request);
		else /* an unmap is only a hint */
			bdev_hop_complete(request, request->op == BDEV_UNMAP ? 0 : -ENOSPC);
	}
}

static void keep_up_wait(struct lvstore *store)
{
	struct upkeep upkeep = {.mapper = store->mapper};

	mapper_call_wait(store, begin_upkeep, &upkeep);
	if (upkeep.needs_checkpoint)
		upkeep.status = lvstore_checkpoint_wait(store, NULL);
	if (upkeep.needs_reserve && upkeep.status == 0)
		upkeep.status = reserve_wait(store);
	mapper_call_wait(store, end_upkeep, &upkeep);
}

/* Calling and stopping them. */

static bool clearing_is_due(struct mapper *mapper)
{
	return clear_is_wanted(mapper->store);
}

static void rest_ended(struct timer *timer)
{
	defer(&container_of(timer, struct mapper, clearing_rest)->turn);
}

static const struct chore_kind {
	bool (*is_due)(struct mapper *mapper);
	void (*run_wait)(struct lvstore *store);
} kinds[CHORE_COUNT] = {
	[CHORE_SETTLE] = {.is_due = settling_is_due, .run_wait = settle_wait},
	[CHORE_UPKEEP] = {.is_due = upkeep_is_due, .run_wait = keep_up_wait},
	[CHORE_CLEAR] = {.is_due = clearing_is_due, .run_wait = clear_round_wait},
};

/* A checkpoint that began with the journal full would hold first writes up from start to end. */
static bool can_defer(const struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;

	return !mapper_is_stalled(mapper) && !store_needs_repair(store) &&
	       store->journal_length < store->journal_end / 8 * 7;
}

void chores_plan(struct mapper *mapper)
{
	if (list_is_linked(&mapper->chores_deferral.link) && can_defer(mapper))
		return;
	for (unsigned i = 0; i < CHORE_COUNT && !mapper->chores_stopped; i++) {
		struct chore *chore = &mapper->chores[i];

		if (!chore->is_called && kinds[i].is_due(mapper)) {
			chore->is_called = true;
			control_post(&chore->message);
		}
	}
}

static void end_chore(void *arg)
{
	struct chore *chore = arg;

	chore->is_called = false;
	chores_plan(chore->mapper);
}

static void run_chore_wait(struct message *message)
{
	struct chore *chore = container_of(message, struct chore, message);
	struct mapper *mapper = chore->mapper;

	mapper->chores_running++;
	kinds[chore - mapper->chores].run_wait(mapper->store);
	mapper_call_wait(mapper->store, end_chore, chore);
	mapper->chores_running--;
	mapper->chores_done++;
	condition_broadcast(&mapper->chore_ended);
}

static void deferral_ended(struct timer *timer)
{
	defer(&container_of(timer, struct mapper, chores_deferral)->turn);
}

void chores_init(struct mapper *mapper)
{
	for (unsigned i = 0; i < CHORE_COUNT; i++)
		mapper->chores[i] =
			(struct chore){.message.deliver_wait = run_chore_wait, .mapper = mapper};
	mapper->settle_timer.expired = settle_timer_expired;
	mapper->clearing_rest.expired = rest_ended;
	mapper->chores_deferral.expired = deferral_ended;
}

/* For the writer. */
static bool any_is_called(const struct mapper *mapper)
{
	for (unsigned i = 0; i < CHORE_COUNT; i++)
		if (mapper->chores[i].is_called)
			return true;
	return false;
}

struct roll_call {
	struct mapper *mapper;
	bool stops, any_called;
};

static void call_roll(void *arg)
{
	struct roll_call *roll = arg;
	struct mapper *mapper = roll->mapper;

	mapper->chores_stopped |= roll->stops;
	chores_plan(mapper);
	roll->any_called = any_is_called(mapper);
}

/* Returns when none is called for or running. */
static void await_chores_wait(struct mapper *mapper, bool stops, uint64_t timeout_us)
{
	uint64_t start_ticks = env_ticks();

	for (;;) {
		struct roll_call roll = {.mapper = mapper, .stops = stops};
		uint64_t done = mapper->chores_done;

		mapper_call_wait(mapper->store, call_roll, &roll);
		if (env_ticks_to_ns(env_ticks() - start_ticks) / 1000 > timeout_us)
			return;
		if (mapper->chores_done != done)
			continue;
		if ((!roll.any_called && !mapper->chores_running) ||
		    condition_wait(&mapper->chore_ended, timeout_us) < 0)
			return;
	}
}

void chores_finish_wait(struct lvstore *store, uint64_t timeout_us)
{
	await_chores_wait(store->mapper, false, timeout_us);
}

void chores_stop_wait(struct lvstore *store)
{
	await_chores_wait(store->mapper, true, WAIT_FOREVER);
}

/* Keeping them out of a take-over's pause, in which every guest would wait for their flushes. */

static void begin_deferral(void *mapper)
{
	timer_start(&((struct mapper *)mapper)->chores_deferral,
		    reactor_now() + env_ticks_from_us(DEFERRAL_US));
}

static void end_deferral(void *arg)
{
	struct mapper *mapper = arg;

	timer_stop(&mapper->chores_deferral);
	defer(&mapper->turn);
}

static uint64_t time_left_us(uint64_t start_ticks, uint64_t timeout_us)
{
	return timeout_us - MIN(timeout_us, env_ticks_to_ns(env_ticks() - start_ticks) / 1000);
}

/* Requests may need one chore after another, as in a tiny store, so this waits for only a few. */
int chores_defer_wait(struct lvstore *store, uint64_t timeout_us)
{
	struct mapper *mapper = store->mapper;
	uint64_t start_ticks = env_ticks(),
		 enough = mapper->chores_done + 2 * (uint64_t)CHORE_COUNT;

	for (;;) {
		reactor_call_wait(mapper->reactor, begin_deferral, mapper);
		if (!mapper->chores_running || mapper->chores_done >= enough)
			return 0;

		uint64_t left_us = time_left_us(start_ticks, timeout_us);

		if (!left_us)
			return -ETIMEDOUT;
		condition_wait(&mapper->chore_ended, MIN(left_us, DEFERRAL_US / 2));
	}
}

void chores_resume_wait(struct lvstore *store)
{
	reactor_call_wait(store->mapper->reactor, end_deferral, store->mapper);
}

int chores_hold_mapper_wait(struct lvstore *store, uint64_t timeout_us)
{
	struct mapper *mapper = store->mapper;

	for (uint64_t start_ticks = env_ticks();;) {
		if (!mapper->chores_running) {
			mapper_hold_wait(store);
			if (!any_is_called(mapper))
				return 0;
			mapper_release(store); /* that chore cannot end before this fiber waits */
		}
		if (condition_wait(&mapper->chore_ended, time_left_us(start_ticks, timeout_us)) < 0)
			return -ETIMEDOUT;
	}
}
