/* A queue on its reactor: polling, parking, pausing and resuming. */
#include "placement.h"

#include <penstock/log.h>
#include <string.h>
#include <sys/epoll.h>

static void park(struct queue *queue)
{
	queue->last_work_ticks = reactor_now();
	if (!queue->kick.started)
		return;
	if (queue->ops->enable_kicks(queue))
		queue->ops->disable_kicks(queue);
	else
		poller_stop(&queue->poller);
}

static unsigned poll_queue(struct poller *poller)
{
	struct queue *queue = container_of(poller, struct queue, poller);

	throttle_source = &queue->source;

	unsigned count = queue->ops->poll(queue);

	throttle_source = NULL;
	if (count) {
		queue->last_work_ticks = reactor_now();
		queue_count(queue, requests, count);
	} else if (unlikely(reactor_now() - queue->last_work_ticks > reactor_linger_ticks())) {
		park(queue);
	}
	return count;
}

void queue_wake(struct queue *queue)
{
	if (!queue->attached || queue_is_polled(queue))
		return;
	queue->last_work_ticks = reactor_now();
	queue->ops->disable_kicks(queue);
	poller_start(&queue->poller);
}

static void kicked(struct watch *watch, uint32_t events)
{
	struct queue *queue = container_of(watch, struct queue, kick);

	(void)events;
	queue_count(queue, kicks, 1);
	queue_wake(queue);
}

static void attach(void *arg)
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

	queue->attached = false;
	watch_stop(&queue->kick);
	poller_stop(&queue->poller);
}

static void detach(void *arg)
{
	struct queue *queue = arg;

	queue->ops->detach(queue);
}

void queue_pause_wait(struct queue *queue)
{
	mutex_lock_wait(&queue->lock);
	if (!queue->pauses++) {
		reactor_call_wait(queue->reactor, stop_polling, queue);
		throttle_drain_wait(queue->reactor, &queue->gate, WAIT_FOREVER);
		reactor_call_wait(queue->reactor, detach, queue);
	}
	mutex_unlock(&queue->lock);
}

void queue_resume_wait(struct queue *queue)
{
	mutex_lock_wait(&queue->lock);
	assert(queue->pauses);
	if (!--queue->pauses) {
		if (!queue->reactor)
			queue->reactor = placement_choose(queue);
		reactor_call_wait(queue->reactor, attach, queue);
	}
	mutex_unlock(&queue->lock);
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
	*queue = (struct queue){
		.poller.poll = poll_queue,
		.ops = ops,
		.source.gate = &queue->gate,
		.kick.ready = kicked,
		.kick_fd = -1,
		.group = group,
		.index = index,
		.pauses = 1,
	};
	list_append(&group->queues, &queue->link);
}

void queue_destroy_wait(struct queue *queue)
{
	list_remove(&queue->link);
	mutex_lock_wait(&queue->lock); /* after whoever was already waiting for it */
	assert(queue->pauses);
	mutex_unlock(&queue->lock);
}
