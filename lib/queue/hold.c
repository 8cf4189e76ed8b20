/*
 * Every queue's part in a take-over. All guests wait from the first queue's pause to the last one's
 * start, so each reactor drains and starts all of its queues in one visit.
 */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/take_over.h>

#define RECHECK_US 50

static bool are_held;

struct batch {
	struct queue **queues; /* up to a NULL */
	size_t count;
	void (*run)(void *queue);
};

#define for_each_queue(queue, group)                                                    \
	for (struct queue_group * (group) = NULL; ((group) = queue_group_next(group));) \
		list_for_each(queue, &(group)->queues, link)

bool queues_are_held(void)
{
	return are_held || take_over_is_arriving();
}

/* Each has a reference taken. */
static struct batch list_queues(bool only_held)
{
	struct batch batch = {0};
	struct queue *queue;

	for_each_queue(queue, group) batch.count++;
	batch.queues = zalloc((batch.count + 1) * sizeof(struct queue *));
	batch.count = 0;
	for_each_queue(queue, group)
	{
		if (only_held && !queue->is_held)
			continue;
		ref_hold(&queue->ref);
		batch.queues[batch.count++] = queue;
	}
	return batch;
}

static struct batch lock_all_wait(bool only_held)
{
	struct batch batch = list_queues(only_held);

	for (size_t i = 0; i < batch.count; i++)
		mutex_lock_wait(&batch.queues[i]->ref.lock);
	return batch;
}

static void unlock_all(struct batch *batch)
{
	for (size_t i = 0; i < batch->count; i++)
		ref_unlock(&batch->queues[i]->ref);
	free(batch->queues);
}

struct visit {
	struct message message;
	const struct batch *batch;
	struct completion done;
};

static void visit_own(struct message *message)
{
	struct visit *visit = container_of(message, struct visit, message);

	for (struct queue **queue = visit->batch->queues; *queue; queue++)
		if (!(*queue)->pauses && (*queue)->reactor == reactor_self())
			visit->batch->run(*queue);
	throttle_review_now();
	completion_signal(&visit->done);
}

/* Those that are not paused, on all reactors side by side. */
static void visit_wait(struct batch *batch, void (*run)(void *queue))
{
	AUTO_FREE struct visit *visits = zalloc(reactor_count() * sizeof(*visits));

	batch->run = run;
	for (unsigned i = 0; i < reactor_count(); i++) {
		visits[i] = (struct visit){.message.deliver = visit_own, .batch = batch};
		reactor_post(reactor_at(i), &visits[i].message);
	}
	for (unsigned i = 0; i < reactor_count(); i++)
		completion_wait(&visits[i].done);
}

/* Pausing. */

static int still_busy(const struct queue *queue, struct error *err)
{
	return error_set(err, -EAGAIN, "queue %u of %s is waiting for a slow disk", queue->index,
			 queue->group->name);
}

static const struct queue *find_locked(void)
{
	const struct queue *queue;

	for_each_queue(queue, group) if (queue->ref.lock.held) return queue;
	return NULL;
}

/* A pause or a move that has begun may be waiting for a disk, so it is not queued behind. */
static int let_operations_end_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	for (const struct queue *queue; (queue = find_locked());) {
		if (!take_over_time_left_us())
			return still_busy(queue, err);
		fiber_sleep_wait(RECHECK_US);
	}
	return 0;
}

static void drain_wait(struct batch *batch)
{
	for (size_t i = 0; i < batch->count; i++)
		throttle_drain_begin(&batch->queues[i]->source, 0);
	visit_wait(batch, queue_begin_leaving);
	for (size_t i = 0; i < batch->count; i++)
		while (queue_depth(batch->queues[i]) && take_over_time_left_us())
			fiber_sleep_wait(RECHECK_US);
	for (size_t i = 0; i < batch->count; i++) {
		throttle_drain_end(&batch->queues[i]->source);
		mutex_lock_wait(&batch->queues[i]->lock);
	}
	visit_wait(batch, queue_leave_if_drained);
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	if (let_operations_end_wait(part, err))
		return err->code;
	are_held = true;

	struct batch batch = lock_all_wait(false);
	int rc = 0;

	drain_wait(&batch);
	for (size_t i = 0; i < batch.count; i++) {
		struct queue *queue = batch.queues[i];

		if (queue->attached) {
			rc = still_busy(queue, err);
		} else {
			queue->pauses++;
			queue->is_held = true;
		}
		mutex_unlock(&queue->lock);
	}
	unlock_all(&batch);
	return rc;
}

/* Starting. */

/* Only those that are held, since another may be locked for as long as its disk hangs. */
static void release_wait(struct take_over_part *part)
{
	(void)part;
	are_held = false;

	struct batch batch = lock_all_wait(true);

	for (size_t i = 0; i < batch.count; i++) {
		struct queue *queue = batch.queues[i];

		mutex_lock_wait(&queue->lock);
		queue->is_held = false;
		if (--queue->pauses)
			continue;
		queue->reactor = balancer_place(queue);
		queue_apply_poll_us(queue);
		if (queue->home)
			balancer_wake();
	}
	visit_wait(&batch, queue_attach);
	for (size_t i = 0; i < batch.count; i++)
		mutex_unlock(&batch.queues[i]->lock);
	unlock_all(&batch);
}

/* Places and counters, by the group's name and the queue's index. */

static json_t *core_of(const struct reactor *reactor)
{
	return reactor ? json_integer(reactor_core(reactor)) : json_null();
}

/* NULL where this daemon has other cores. */
static struct reactor *reactor_on(const json_t *core, const struct queue_group *group)
{
	for (unsigned i = 0; i < reactor_count() && json_is_integer(core); i++)
		if (reactor_core(reactor_at(i)) == json_integer_value(core) &&
		    CPU_ISSET(reactor_core(reactor_at(i)), &group->cores))
			return reactor_at(i);
	return NULL;
}

static char *key_of(const struct queue *queue)
{
	return string_printf("%u %s", queue->index, queue->group->name);
}

static void save_each(json_t *state, json_t *(*describe)(const struct queue *queue))
{
	const struct queue *queue;

	for_each_queue(queue, group)
	{
		AUTO_FREE char *key = key_of(queue);

		if (queue->reactor)
			json_object_set_new(state, key, describe(queue));
	}
}

static json_t *state_of(const struct queue *queue, const json_t *state)
{
	AUTO_FREE char *key = key_of(queue);

	return json_object_get(state, key);
}

static json_t *describe_place(const struct queue *queue)
{
	return json_pack("{so so}", "core", core_of(queue->reactor), "home", core_of(queue->home));
}

static int save_places(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	save_each(state, describe_place);
	return 0;
}

static int adopt_places_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct queue *queue;

	(void)part, (void)err;
	for_each_queue(queue, group)
	{
		const json_t *place = state_of(queue, state);

		queue->reactor = reactor_on(json_object_get(place, "core"), group);
		queue->home =
			queue->reactor ? reactor_on(json_object_get(place, "home"), group) : NULL;
	}
	return 0;
}

/* What guests have borrowed from their rate limits, for this drain too. */

static const struct take_over_field debt_fields[] = {
	TAKE_OVER_FIELD("began_ticks", struct throttle_debt, began_ticks),
	TAKE_OVER_FIELD("paid_ticks", struct throttle_debt, paid_ticks),
	TAKE_OVER_FIELD("bars", struct throttle_debt, bars),
	{0},
};

static int save_debts(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	for (const struct queue_group *group = NULL; (group = queue_group_next(group));)
		if (throttle_debt_is_owed(&group->debt))
			json_object_set_new(
				state, group->name,
				take_over_save_fields(debt_fields, &group->debt, json_object()));
	return 0;
}

static int adopt_debts(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	for (struct queue_group *group = NULL; state && (group = queue_group_next(group));) {
		take_over_adopt_fields(debt_fields, &group->debt, json_object_get(state, group->name));
		throttle_debt_renew(&group->debt);
	}
	return 0;
}

static json_t *describe_counters(const struct queue *queue)
{
	return json_pack("{sI sI sI sI}", "requests", (json_int_t)queue->stats.requests, "kicks",
			 (json_int_t)queue->stats.kicks, "interrupts",
			 (json_int_t)queue->stats.interrupts, "moves", (json_int_t)queue->moves);
}

static int save_counters(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	save_each(state, describe_counters);
	return 0;
}

struct addition {
	struct queue *queue;
	json_int_t requests, kicks, interrupts, moves;
};

static void add_counters(void *arg)
{
	const struct addition *more = arg;

	queue_count(more->queue, requests, more->requests);
	queue_count(more->queue, kicks, more->kicks);
	queue_count(more->queue, interrupts, more->interrupts);
}

static int adopt_counters_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct batch batch = list_queues(false);

	(void)part, (void)err;
	for (size_t i = 0; i < batch.count; i++) {
		struct addition more = {.queue = batch.queues[i]};

		if (!more.queue->ref.going &&
		    !json_unpack(state_of(more.queue, state), "{sI sI sI sI}", "requests",
				 &more.requests, "kicks", &more.kicks, "interrupts",
				 &more.interrupts, "moves", &more.moves)) {
			queue_call_wait(more.queue, add_counters, &more);
			more.queue->sampled_requests += more.requests;
			more.queue->moves += more.moves;
		}
		ref_release(&more.queue->ref);
	}
	free(batch.queues);
	return 0;
}

TAKE_OVER_PART(queues, .kind = "queues", .rank = TAKE_OVER_QUEUES,
	       .connections = {.hold_wait = let_operations_end_wait,
			       .save = save_places,
			       .adopt_wait = adopt_places_wait},
	       .requests = {.hold_wait = hold_wait, .save = save_debts, .adopt_wait = adopt_debts},
	       .counters = {.save = save_counters, .adopt_wait = adopt_counters_wait},
	       .resume_wait = release_wait, .serve_wait = release_wait)
