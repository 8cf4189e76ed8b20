/*
 * Having queues that stay parked give back the memory of their busiest moment. A reactor has one
 * timer for all of them, which stops when the last has been trimmed.
 */
#include "internal.h"

#include <penstock/env.h>

#define SILENCE_US 1000000

/* A trim is a system call, so busy queues get a turn after a few. */
#define TRIMS_PER_TURN 4
#define TURN_PERIOD_US 1000

static __thread struct list untrimmed;
static __thread struct timer next_turn;

static void take_turn(struct timer *timer)
{
	uint64_t silence_ticks = env_ticks_from_us(SILENCE_US);
	struct queue *queue;
	unsigned trims = 0;

	list_for_each_safe(queue, &untrimmed, untrimmed_link) {
		if (queue_is_polled(queue) || queue->gate.inside ||
		    reactor_now() - queue->spin.since_ticks < silence_ticks)
			continue;
		list_remove(&queue->untrimmed_link);
		queue->ops->trim(queue);
		if (++trims == TRIMS_PER_TURN) {
			timer_start(timer, reactor_now() + env_ticks_from_us(TURN_PERIOD_US));
			return;
		}
	}
	if (!list_is_empty(&untrimmed))
		timer_start(timer, reactor_now() + silence_ticks);
}

void trim_later(struct queue *queue)
{
	if (!queue->ops->trim || list_is_linked(&queue->untrimmed_link))
		return;
	if (!next_turn.expired) {
		next_turn.expired = take_turn;
		list_init(&untrimmed);
	}
	list_append(&untrimmed, &queue->untrimmed_link);
	if (!list_is_linked(&next_turn.link))
		timer_start(&next_turn, reactor_now() + env_ticks_from_us(SILENCE_US));
}
