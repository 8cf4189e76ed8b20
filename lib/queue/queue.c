/* A queue on its reactor: polling, parking, pausing, resuming and moving. */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/log.h>
#include <string.h>
#include <sys/epoll.h>

static void park(struct queue *queue)
{
	if (!queue->kick.started)
		return;
	if (queue->ops->enable_kicks(queue)) {
		queue->ops->disable_kicks(queue);
	} else {
		poller_stop(&queue->poller);
		trim_later(queue);
	}
}

bool queue_heed_bar(struct queue *queue)
{
	uint64_t until_ticks = throttle_barred_until(&queue->source);

	if (likely(!until_ticks) || !queue->attached)
		return false;
	poller_stop(&queue->poller);
	timer_start(&queue->bar_review,
		    MIN(until_ticks, reactor_now() + env_ticks_from_us(THROTTLE_REVIEW_US)));
	return true;
}

static void review_bar(struct timer *timer)
{
	queue_wake(container_of(timer, struct queue, bar_review));
}

unsigned queue_poll(struct poller *poller)
{
	struct queue *queue = container_of(poller, struct queue, poller);

	throttle_source = &queue->source;

	unsigned count = queue->ops->poll(queue);

	throttle_source = NULL;
	if (count) {
		spin_found(&queue->spin);
		queue_count(queue, requests, count);
		if (unlikely(load_once(queue->source.met_limit))) {
			store_once(queue->source.met_limit, false);
			queue_heed_bar(queue);
		}
		if (unlikely(reactor_now() >= balancer_report_ticks))
			balancer_report();
	} else if (spin_is_over(&queue->spin)) {
		park(queue);
	}
	return count;
}

void queue_wake(struct queue *queue)
{
	if (!queue->attached || queue->leaving || queue_is_polled(queue) || queue_heed_bar(queue))
		return;
	ASSERT_ON_REACTOR(queue->reactor);
	queue->ops->disable_kicks(queue);
	poller_start(&queue->poller);
}

void queue_wake_at(struct queue *queue, uint64_t ticks)
{
	if (!list_is_linked(&queue->bar_review.link))
		timer_start(&queue->bar_review, ticks);
}

inline void queue_answered(struct queue *queue)
{
	ASSERT_ON_REACTOR(queue->reactor);
	if (spin_expect(&queue->spin) && !queue_is_polled(queue))
		queue_wake(queue);
}

static void kicked(struct watch *watch, uint32_t events)
{
	struct queue *queue = container_of(watch, struct queue, kick);

	(void)events;
	/* After a sleep all lines are cold, so those of the request are asked for side by side. */
	if (queue->poller.prefetch) {
		queue->poller.prefetch(&queue->poller, false);
		queue->poller.prefetch(&queue->poller, true);
	}
	queue_count(queue, kicks, 1);
	queue_wake(queue);
}

void queue_attach(void *arg)
{
	struct queue *queue = arg;
	/* Each write to an eventfd is an edge, so it need not be read, and a read cannot block us.
	 */
	int rc = queue->kick_fd < 0 ? 0
				    : watch_start(&queue->kick, queue->kick_fd, EPOLLIN | EPOLLET);

	if (rc)
		log_warning(
			"%s: queue %u will be polled always, since its kicks cannot be watched: %s",
			queue->group->name, queue->index, strerror(-rc));
	queue->attached = true;
	queue->ops->attach(queue);
	queue_wake(queue);
}

static void stop_polling(void *arg)
{
	struct queue *queue = arg;

	queue->attached = queue->leaving = false;
	list_remove(&queue->untrimmed_link);
	watch_stop(&queue->kick);
	timer_stop(&queue->bar_review);
	poller_stop(&queue->poller);
}

static void detach(void *arg)
{
	struct queue *queue = arg;

	queue->ops->detach(queue);
}

static void lock_wait(struct queue *queue)
{
	ref_lock_wait(&queue->ref);
	mutex_lock_wait(&queue->lock);
}

static void unlock(struct queue *queue)
{
	mutex_unlock(&queue->lock);
	ref_unlock(&queue->ref);
}

static void pause_and_unlock_wait(struct queue *queue)
{
	if (!queue->pauses++) {
		reactor_call_wait(queue->reactor, stop_polling, queue);
		throttle_drain_wait(&queue->source, queue->reactor, &queue->gate, WAIT_FOREVER);
		reactor_call_wait(queue->reactor, detach, queue);
	}
	unlock(queue);
}

void queue_pause_wait(struct queue *queue)
{
	lock_wait(queue);
	pause_and_unlock_wait(queue);
}

void queue_apply_poll_us(struct queue *queue)
{
	store_once(queue->spin.least_ticks,
		   env_ticks_from_us(MAX(queue->group->poll_us, queue->least_poll_us)));
}

void queue_resume_wait(struct queue *queue)
{
	lock_wait(queue);
	assert(queue->pauses);
	if (!--queue->pauses) {
		queue->reactor = balancer_place(queue);
		if (queue->home)
			balancer_wake();
		queue_apply_poll_us(queue);
		reactor_call_wait(queue->reactor, queue_attach, queue);
	}
	unlock(queue);
}

void queue_begin_leaving(void *arg)
{
	struct queue *queue = arg;

	queue->leaving = true;
	poller_stop(&queue->poller);
}

void queue_leave_if_drained(void *arg)
{
	struct queue *queue = arg;

	queue->leaving = false;
	if (queue->gate.inside) {
		queue_wake(queue);
	} else {
		stop_polling(queue);
		detach(queue);
	}
}

/* The queue stays attached while it drains, so that calls on it need not wait. */
static void drain_wait(struct queue *queue, uint64_t timeout_us)
{
	reactor_call_wait(queue->reactor, queue_begin_leaving, queue);
	throttle_drain_wait(&queue->source, queue->reactor, &queue->gate, timeout_us);
}

void queue_drain_and_pause_wait(struct queue *queue)
{
	ref_lock_wait(&queue->ref);
	if (!queue->pauses)
		drain_wait(queue, WAIT_FOREVER);
	mutex_lock_wait(&queue->lock);
	pause_and_unlock_wait(queue);
}

static int drain_and_move_wait(struct queue *queue, struct reactor *to, uint64_t timeout_us)
{
	drain_wait(queue, timeout_us);
	mutex_lock_wait(&queue->lock);
	reactor_call_wait(queue->reactor, queue_leave_if_drained, queue);
	if (!queue->attached) {
		queue->reactor = to;
		queue->moves++;
		reactor_call_wait(to, queue_attach, queue);
	}
	mutex_unlock(&queue->lock);
	return queue->reactor == to ? 0 : -EBUSY;
}

int queue_move_wait(struct queue *queue, struct reactor *to, uint64_t timeout_us)
{
	int rc = 0;

	ref_lock_wait(&queue->ref);

	/* It may have been pinned since this was asked for. */
	struct reactor *pin = group_pin_of(queue->group, queue->index);

	to = pin ? pin : to;
	if (queue->pauses)
		queue->reactor = to;
	else if (queue->reactor != to)
		rc = drain_and_move_wait(queue, to, timeout_us);
	if (pin || queue->reactor == queue->home)
		queue->home = NULL;
	balancer_leave_alone(queue);
	ref_unlock(&queue->ref);
	ref_release(&queue->ref);
	return rc;
}

void queue_call_wait(struct queue *queue, void (*run)(void *arg), void *arg)
{
	mutex_lock_wait(&queue->lock);
	if (queue->pauses)
		run(arg);
	else
		reactor_call_wait(queue->reactor, run, arg);
	mutex_unlock(&queue->lock);
}

void queue_init(struct queue *queue, struct queue_group *group, unsigned index,
		const struct queue_ops *ops)
{
	ASSERT_CONTROL_THREAD();
	*queue = (struct queue){
		.poller.poll = queue_poll,
		.ops = ops,
		.source.debt = &group->debt,
		.kick.ready = kicked,
		.bar_review.expired = review_bar,
		.kick_fd = -1,
		.group = group,
		.index = index,
		.pauses = 1 + queues_are_held(),
		.is_held = queues_are_held(),
	};
	list_append(&group->queues, &queue->link);
}

void queue_destroy_wait(struct queue *queue)
{
	list_remove(&queue->link);
	ref_retire(&queue->ref);
	ref_drain_wait(&queue->ref);
	lock_wait(queue); /* after whoever was already waiting for it */
	assert(queue->pauses);
	unlock(queue);
}
