/*
 * What a fiber can wait for: time, a condition, a mutex, another thread or a descriptor.
 *
 * Whoever wakes a waiter also unlinks it, so what it waited on may be freed before it runs.
 */
#include "internal.h"

#include <penstock/env.h>
#include <poll.h>

struct waiter {
	struct fiber *fiber;
	struct list link;
};

uint64_t deadline_after(uint64_t timeout_us)
{
	uint64_t deadline_ticks;

	if (timeout_us == WAIT_FOREVER ||
	    __builtin_add_overflow(env_ticks(), env_ticks_from_us(timeout_us), &deadline_ticks))
		return WAIT_FOREVER;
	return deadline_ticks;
}

void fiber_sleep_wait(uint64_t us)
{
	fiber_suspend_wait(deadline_after(us));
}

static int queue_wait(struct list *waiters, uint64_t timeout_us)
{
	struct waiter waiter = {.fiber = fiber_self()};

	if (!list_is_linked(waiters))
		list_init(waiters);
	list_append(waiters, &waiter.link);
	fiber_suspend_wait(deadline_after(timeout_us));
	if (!list_is_linked(&waiter.link))
		return 0;
	list_remove(&waiter.link);
	return -ETIMEDOUT;
}

static bool wake_first(struct list *waiters)
{
	struct waiter *waiter;

	if (!list_is_linked(waiters) || !(waiter = list_first(waiters, struct waiter, link)))
		return false;
	list_remove(&waiter->link);
	fiber_wake(waiter->fiber);
	return true;
}

int condition_wait(struct condition *condition, uint64_t timeout_us)
{
	return queue_wait(&condition->waiters, timeout_us);
}

void condition_broadcast(struct condition *condition)
{
	ASSERT_CONTROL_THREAD();
	while (wake_first(&condition->waiters))
		;
}

int mutex_lock_within_wait(struct mutex *mutex, uint64_t timeout_us)
{
	ASSERT_CONTROL_THREAD();
	if (mutex->held)
		return queue_wait(&mutex->waiters, timeout_us);
	mutex->held = true;
	return 0;
}

void mutex_lock_wait(struct mutex *mutex)
{
	mutex_lock_within_wait(mutex, WAIT_FOREVER);
}

void mutex_unlock(struct mutex *mutex)
{
	ASSERT_CONTROL_THREAD();
	assert(mutex->held);
	/* It passes straight to the first waiter, so that nobody can overtake. */
	mutex->held = wake_first(&mutex->waiters);
}

void completion_wait(struct completion *completion)
{
	ASSERT_CONTROL_THREAD();
	while (!completion->done)
		condition_wait(&completion->condition, WAIT_FOREVER);
}

static void complete(struct message *message)
{
	struct completion *completion = container_of(message, struct completion, message);

	completion->done = true;
	condition_broadcast(&completion->condition);
}

/* Only the control thread sets `done`, so the waiter cannot leave while the sender needs it. */
void completion_signal(struct completion *completion)
{
	completion->message.deliver = complete;
	control_send(&completion->message);
}

struct fd_waiter {
	struct watch watch;
	struct fiber *fiber;
	uint32_t events;
};

static void fd_ready(struct watch *watch, uint32_t events)
{
	struct fd_waiter *waiter = container_of(watch, struct fd_waiter, watch);

	waiter->events = events;
	fiber_wake(waiter->fiber);
}

int fd_until_wait(int fd, uint32_t events, uint64_t deadline_ticks)
{
	struct fd_waiter waiter = {.watch.ready = fd_ready, .fiber = fiber_self()};
	struct pollfd probe = {.fd = fd, .events = events};
	int rc = watch_start(&waiter.watch, fd, events);

	if (!rc) {
		fiber_suspend_wait(deadline_ticks);
		watch_stop(&waiter.watch);
	} else if (rc != -EPERM) {
		return rc;
	}
	if (waiter.events)
		return waiter.events;
	/* A regular file cannot be watched, and a short timeout can beat the loop to a ready one.
	 */
	return poll(&probe, 1, 0) < 0 ? -errno : probe.revents;
}

int fd_wait(int fd, uint32_t events, uint64_t timeout_us)
{
	return fd_until_wait(fd, events, deadline_after(timeout_us));
}
