/* The event loop. Most tests use the control thread's, which is the same code. */
#include "support/test.h"

#include <penstock/env.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

static unsigned calls;
static uint64_t last_deadline;

static void expire_in_order(struct timer *timer)
{
	CHECK(timer->deadline_ticks >= last_deadline && timer->deadline_ticks <= env_ticks());
	last_deadline = timer->deadline_ticks;
	calls++;
}

TEST(timers_fire_once_in_order_and_never_early)
{
	struct timer timers[100] = {0};

	for (int i = 0; i < 200; i++) {
		timers[i % 100].expired = expire_in_order;
		timer_start(&timers[i % 100], env_ticks() + env_ticks_from_us(random_below(5000)));
	}
	for (int i = 0; i < 30; i++)
		timer_stop(&timers[i]);
	WAIT_UNTIL(!reactor_stats().timers);
	CHECK_EQ(calls, 70);
}

static struct poller pollers[3];

static unsigned stop_all_pollers(struct poller *poller)
{
	CHECK(poller == &pollers[0]);
	for (int i = 0; i < 3; i++)
		poller_stop(&pollers[i]);
	return ++calls;
}

TEST(a_poller_may_stop_itself_and_those_after_it)
{
	for (int i = 0; i < 6; i++) {
		pollers[i % 3].poll = stop_all_pollers;
		poller_start(&pollers[i % 3]);
	}
	CHECK_EQ(reactor_stats().pollers, 3);
	WAIT_UNTIL(!reactor_stats().pollers);
	CHECK_EQ(calls, 1);
}

static struct watch watches[2];

static void stop_both_watches(struct watch *watch, uint32_t events)
{
	CHECK(watch->started && events == EPOLLIN);
	watch_stop(&watches[0]);
	watch_stop(&watches[1]);
	calls++;
}

static void defer_again(struct deferred *deferred)
{
	defer(deferred);
}

TEST(a_busy_loop_sees_watches_but_not_stopped_ones)
{
	struct deferred busy = {.run = defer_again};

	defer(&busy);
	for (int i = 0; i < 2; i++) {
		watches[i].ready = stop_both_watches;
		CHECK_EQ(watch_start(&watches[i], eventfd(1, 0), EPOLLIN), 0);
	}
	WAIT_UNTIL(calls);
	fiber_yield_wait();
	CHECK_EQ(calls, 1);
	defer_cancel(&busy);
}

static struct message messages[10000];

static void deliver_in_order(struct message *message)
{
	CHECK_EQ(message - messages, calls);
	CHECK_EQ(sched_getcpu(), reactor_core(reactor_self()));
	store_release(calls, calls + 1);
}

TEST(messages_wake_a_reactor_and_keep_their_order)
{
	for (unsigned i = 0; i < ARRAY_SIZE(messages); i++) {
		messages[i].deliver = deliver_in_order;
		reactor_post(reactor_at(reactor_count() - 1), &messages[i]);
		if (random_one_in(50))
			WAIT_UNTIL(load_acquire(calls) == i + 1);
	}
	WAIT_UNTIL(load_acquire(calls) == ARRAY_SIZE(messages));
}
