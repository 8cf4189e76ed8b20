/* What passes to a successor of every queue, whatever its kind: its place, its debt and its
 * counters. */
#include "hold.h"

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

	for_each_queue(queue, group) {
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
	for_each_queue(queue, group) {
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
		take_over_adopt_fields(debt_fields, &group->debt,
				       json_object_get(state, group->name));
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
	struct batch batch = queues_list(false);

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
	       .objects.hold_wait = queues_rehearse_wait,
	       .connections = {.hold_wait = queues_settle_wait,
			       .save = save_places,
			       .adopt_wait = adopt_places_wait},
	       .requests = {.hold_wait = queues_hold_wait,
			    .save = save_debts,
			    .adopt_wait = adopt_debts},
	       .counters = {.save = save_counters, .adopt_wait = adopt_counters_wait},
	       .resume_wait = queues_release_wait, .serve_wait = queues_release_wait)
