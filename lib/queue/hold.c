/*
 * Holding every queue for a take-over. All guests wait from the first queue's pause to the last
 * one's start, so each reactor drains and starts all of its queues in one visit.
 */
#include "hold.h"

#include <penstock/env.h>

#define RECHECK_US 50
#define REHEARSAL_GRACE_US 100000 /* before a rate limit gives way */

static bool are_held;

bool queues_are_held(void)
{
	return are_held || take_over_is_arriving();
}

struct batch queues_list(bool only_held)
{
	struct batch batch = {0};
	struct queue *queue;

	for_each_queue(queue, group)
		batch.count++;
	batch.queues = zalloc((batch.count + 1) * sizeof(struct queue *));
	batch.count = 0;
	for_each_queue(queue, group) {
		if (only_held && !queue->is_held)
			continue;
		ref_hold(&queue->ref);
		batch.queues[batch.count++] = queue;
	}
	return batch;
}

static struct batch lock_all_wait(bool only_held)
{
	struct batch batch = queues_list(only_held);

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

	for_each_queue(queue, group)
		if (queue->ref.lock.held)
			return queue;
	return NULL;
}

/* A pause or a move that has begun may be waiting for a disk, so it is not queued behind. */
int queues_settle_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	for (const struct queue *queue; (queue = find_locked());) {
		if (!take_over_time_left_us())
			return still_busy(queue, err);
		fiber_sleep_wait(RECHECK_US);
	}
	return 0;
}

static void stay(void *arg)
{
	struct queue *queue = arg;

	queue->leaving = false;
	queue_wake(queue);
}

static void stay_if_drained(void *queue)
{
	if (!queue_depth(queue))
		stay(queue);
}

static void drop_those_that_stay(struct batch *batch)
{
	size_t kept = 0;

	for (size_t i = 0; i < batch->count; i++) {
		struct queue *queue = batch->queues[i];

		if (queue->leaving) {
			batch->queues[kept++] = queue;
		} else {
			throttle_drain_end(&queue->source);
			ref_unlock(&queue->ref);
		}
	}
	batch->queues[batch->count = kept] = NULL;
}

int queues_rehearse_wait(struct take_over_part *part, struct error *err)
{
	if (queues_settle_wait(part, err))
		return err->code;

	uint64_t end_ticks = env_ticks() + env_ticks_from_us(take_over_pause_us());
	struct batch batch = lock_all_wait(false);
	int rc = 0;

	for (size_t i = 0; i < batch.count; i++)
		throttle_drain_begin(&batch.queues[i]->source, REHEARSAL_GRACE_US);
	visit_wait(&batch, queue_begin_leaving);
	for (;;) {
		visit_wait(&batch, rc ? stay : stay_if_drained);
		drop_those_that_stay(&batch);
		if (!batch.count)
			break;
		if (env_ticks() > end_ticks || !take_over_time_left_us())
			rc = still_busy(batch.queues[0], err);
		fiber_sleep_wait(RECHECK_US);
	}
	free(batch.queues);
	return rc;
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

int queues_hold_wait(struct take_over_part *part, struct error *err)
{
	if (queues_settle_wait(part, err))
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
void queues_release_wait(struct take_over_part *part)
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
