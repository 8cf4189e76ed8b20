/*
 * The event loop: pollers, deferred work, messages, timers and descriptors, and sleeping when
 * nothing polls.
 */
#include "loop.h"

#include <penstock/env.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* An empty epoll_wait() takes about 0.2 microseconds, so looking this often costs under 1%. */
#define LOOK_PERIOD_US 25

/* A loop that has found nothing for this long has time to spare, and looks as often. */
#define IDLE_LOOK_PERIOD_US 2

/* A timer that is due sooner than this is waited for awake: setting an alarm takes as long. */
#define SHORTEST_SLEEP_US 5

/* Deferred work may defer more. What is left after this many passes waits for the next round. */
#define DEFERRED_PASSES 4

__thread struct reactor_local reactor_local;

/* Stands in an empty inbox while the reactor sleeps. Whoever replaces it wakes the reactor. */
static struct message asleep;

static ALWAYS_INLINE void run_first_deferred(void)
{
	struct deferred *deferred =
		container_of(reactor_local.deferred.next, struct deferred, link);

	list_remove(&deferred->link);
	deferred->run(deferred);
}

static void run_deferred_passes(void)
{
	struct list *pending = &reactor_local.deferred;

	for (int pass = 0; pass < DEFERRED_PASSES && !list_is_empty(pending); pass++) {
		struct list end;

		list_append(pending, &end);
		while (pending->next != &end)
			run_first_deferred();
		list_remove(&end);
	}
}

/* Most polls leave one piece of work, or none. */
static ALWAYS_INLINE void run_deferred(void)
{
	if (list_is_empty(&reactor_local.deferred))
		return;
	run_first_deferred();
	if (!list_is_empty(&reactor_local.deferred))
		run_deferred_passes();
}

void poller_start(struct poller *poller)
{
	debug_assert(reactor_self());
	if (!list_is_linked(&poller->link))
		list_append(&reactor_self()->pollers, &poller->link);
}

void poller_stop(struct poller *poller)
{
	struct reactor *reactor = reactor_self();

	if (reactor->next_poller == &poller->link)
		reactor->next_poller = poller->link.next;
	list_remove(&poller->link);
}

/* With many shallow queues there is no batch, so the misses of different queues must overlap. */
static void prefetch_polls(struct reactor *reactor)
{
	struct list *node = reactor->next_poller;

	for (int away = 1; away <= 2 && node != &reactor->pollers; away++, node = node->next) {
		struct poller *poller = container_of(node, struct poller, link);

		if (poller->prefetch)
			poller->prefetch(poller, away == 1);
	}
}

static unsigned run_pollers(struct reactor *reactor)
{
	unsigned work = 0;

	reactor->next_poller = reactor->pollers.next;
	while (reactor->next_poller != &reactor->pollers) {
		struct poller *poller = container_of(reactor->next_poller, struct poller, link);

		reactor->next_poller = poller->link.next;
		prefetch_polls(reactor);
		work += poller->poll(poller);
		run_deferred();
	}
	return work;
}

void timer_start(struct timer *timer, uint64_t deadline_ticks)
{
	debug_assert(reactor_self());

	struct list *timers = &reactor_self()->timers;

	list_remove(&timer->link);
	/* Never in the past, so that a timer that restarts itself cannot hold the loop. */
	timer->deadline_ticks = MAX(deadline_ticks, reactor_now() + 1);

	struct list *place = timers->prev;

	while (place != timers &&
	       container_of(place, struct timer, link)->deadline_ticks > timer->deadline_ticks)
		place = place->prev;
	list_insert_after(place, &timer->link);
}

void timer_stop(struct timer *timer)
{
	list_remove(&timer->link);
}

static unsigned run_timers(struct reactor *reactor)
{
	struct timer *timer;
	unsigned work = 0;

	while ((timer = list_first(&reactor->timers, struct timer, link)) &&
	       timer->deadline_ticks <= reactor_now()) {
		list_remove(&timer->link);
		timer->expired(timer);
		work++;
	}
	return work;
}

void reactor_post(struct reactor *reactor, struct message *message)
{
	int wake_fd = reactor->wake_fd;
	struct message *newest = load_once(reactor->inbox);

	do
		message->next = newest == &asleep ? NULL : newest;
	while (!__atomic_compare_exchange_n(&reactor->inbox, &newest, message, true,
					    __ATOMIC_RELEASE, __ATOMIC_RELAXED));
	if (newest == &asleep)
		eventfd_write(wake_fd, 1);
}

static unsigned run_messages(struct reactor *reactor)
{
	if (likely(!load_once(reactor->inbox)))
		return 0;

	struct message *newest = __atomic_exchange_n(&reactor->inbox, NULL, __ATOMIC_ACQUIRE);
	struct message *oldest = NULL, *message;
	unsigned work = 0;

	while ((message = newest)) {
		newest = message->next;
		message->next = oldest;
		oldest = message;
	}
	for (; (message = oldest); work++) {
		oldest = message->next;
		message->deliver(message);
		run_deferred();
	}
	if (reactor->is_pinned) {
		spin_found(&reactor->inbox_spin);
		spin_expect(&reactor->inbox_spin);
	}
	return work;
}

void gate_report_drained(struct gate *gate)
{
	if (gate->inside)
		return;
	reactor_post(reactor_self(), gate->drained);
	gate->drained = NULL;
}

int watch_start(struct watch *watch, int fd, uint32_t events)
{
	struct epoll_event event = {.events = events, .data.ptr = watch};

	debug_assert(reactor_self());
	assert(!watch->started);
	if (epoll_ctl(reactor_self()->epoll_fd, EPOLL_CTL_ADD, fd, &event))
		return -errno;
	watch->fd = fd;
	watch->started = true;
	return 0;
}

void watch_stop(struct watch *watch)
{
	struct reactor *reactor = reactor_self();

	if (!watch->started)
		return;
	epoll_ctl(reactor->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
	watch->started = false;
	for (int i = 0; i < reactor->ready_count; i++)
		if (reactor->ready[i].data.ptr == watch)
			reactor->ready[i].data.ptr = NULL;
}

static void collect_ready(struct reactor *reactor, int timeout_ms)
{
	int count = epoll_wait(reactor->epoll_fd, reactor->ready, ARRAY_SIZE(reactor->ready),
			       timeout_ms);

	reactor->ready_count = MAX(count, 0);
}

static unsigned run_ready(struct reactor *reactor)
{
	unsigned work = reactor->ready_count;

	for (unsigned i = 0; i < work; i++) {
		struct watch *watch = reactor->ready[i].data.ptr;

		if (watch)
			watch->ready(watch, reactor->ready[i].events);
	}
	reactor->ready_count = 0;
	return work;
}

/*
 * epoll_wait() counts in milliseconds, which is too coarse for rate limits, and a timeout would
 * have to be set for every sleep. The alarm stays set across them. A deadline of 0 clears it.
 */
static void set_alarm(struct reactor *reactor, uint64_t deadline_ticks)
{
	struct itimerspec setting = {0};

	if (deadline_ticks == reactor->alarm_ticks)
		return;
	if (deadline_ticks) {
		uint64_t now = env_ticks();
		/* A setting of 0 would clear it. */
		uint64_t ns = now < deadline_ticks ? env_ticks_to_ns(deadline_ticks - now) | 1 : 1;

		setting.it_value =
			(struct timespec){(time_t)(ns / 1000000000), (long)(ns % 1000000000)};
	}
	timerfd_settime(reactor->alarm.fd, 0, &setting, NULL);
	reactor->alarm_ticks = deadline_ticks;
}

/* The kernel's clock is not ours, so the timer may not be due yet, and need the alarm again. */
static void alarm_rang(struct watch *watch, uint32_t events)
{
	(void)events;
	container_of(watch, struct reactor, alarm)->alarm_ticks = 0;
}

static bool replace_inbox(struct reactor *reactor, struct message *old, struct message *new)
{
	return __atomic_compare_exchange_n(&reactor->inbox, &old, new, false, __ATOMIC_RELAXED,
					   __ATOMIC_RELAXED);
}

static void advance_clock(struct reactor *reactor, bool was_busy)
{
	uint64_t ticks = env_ticks(), now = MAX(ticks, reactor_now());

	*(was_busy ? &reactor->busy_ticks : &reactor->idle_ticks) += now - reactor_now();
	reactor_local.now_ticks = now;
	if (was_busy)
		reactor->worked_ticks = now;
}

static void sleep_until_needed(struct reactor *reactor)
{
	const struct timer *timer = list_first(&reactor->timers, struct timer, link);
	bool is_due =
		timer && timer->deadline_ticks <= reactor_now() + reactor->shortest_sleep_ticks;

	if (is_due || !replace_inbox(reactor, NULL, &asleep)) {
		collect_ready(reactor, 0);
	} else {
		set_alarm(reactor, timer ? timer->deadline_ticks : 0);
		collect_ready(reactor, -1);
		replace_inbox(reactor, &asleep, NULL);
	}
	advance_clock(reactor, false);
	spin_gave_way();
	reactor->looked_ticks = reactor_now();
}

/* The control thread may share its core, so it never spins. */
static bool may_sleep(struct reactor *reactor)
{
	return list_is_empty(&reactor->pollers) && list_is_empty(&reactor_local.deferred) &&
	       (!reactor->is_pinned || spin_is_over(&reactor->inbox_spin));
}

static bool is_time_to_look(const struct reactor *reactor)
{
	uint64_t since_ticks = reactor_now() - reactor->looked_ticks;

	return since_ticks >= reactor->look_period_ticks ||
	       MIN(since_ticks, reactor_now() - reactor->worked_ticks) >=
		       reactor->idle_look_period_ticks;
}

/* Each empty poll takes away a line that a guest is about to write, so haste slows the guest. */
static void relax(void)
{
#ifdef __x86_64__
	__builtin_ia32_pause();
#endif
}

void reactor_run(void)
{
	struct reactor *reactor = reactor_self();
	bool just_woke = false;

	while (!reactor->quitting) {
		if (may_sleep(reactor)) {
			sleep_until_needed(reactor);
			just_woke = true;
		} else if (just_woke) {
			/* Most likely the pollers are about to stop, and the sleep is a look. */
			just_woke = false;
		} else if (is_time_to_look(reactor)) {
			reactor->looked_ticks = reactor_now();
			collect_ready(reactor, 0);
		}

		unsigned work = run_ready(reactor);

		work += run_messages(reactor);
		work += run_timers(reactor);
		run_deferred();
		work += run_pollers(reactor);
		if (!work && !list_is_empty(&reactor->pollers))
			relax();
		advance_clock(reactor, work);
		spin_end_round(work);
	}
	reactor->quitting = false;
}

void reactor_quit(void)
{
	reactor_self()->quitting = true;
}

static unsigned list_length(const struct list *head)
{
	unsigned length = 0;

	for (const struct list *node = head->next; node != head; node = node->next)
		length++;
	return length;
}

struct reactor_stats reactor_stats(void)
{
	const struct reactor *reactor = reactor_self();

	return (struct reactor_stats){
		.busy_ticks = reactor->busy_ticks,
		.idle_ticks = reactor->idle_ticks,
		.pollers = list_length(&reactor->pollers),
		.timers = list_length(&reactor->timers),
		.tid = gettid(),
	};
}

struct reactor *loop_create(unsigned index, struct error *err)
{
	struct reactor *reactor = zalloc_aligned(sizeof(*reactor));
	/* Edge-triggered, so that the counters never need reading. */
	struct epoll_event wake = {.events = EPOLLIN | EPOLLET};
	struct epoll_event alarm = {.events = EPOLLIN | EPOLLET, .data.ptr = &reactor->alarm};

	list_init(&reactor->pollers);
	list_init(&reactor->timers);
	reactor->index = index;
	reactor->look_period_ticks = env_ticks_from_us(LOOK_PERIOD_US);
	reactor->idle_look_period_ticks = env_ticks_from_us(IDLE_LOOK_PERIOD_US);
	reactor->shortest_sleep_ticks = env_ticks_from_us(SHORTEST_SLEEP_US);
	reactor->alarm.ready = alarm_rang;
	reactor->alarm.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
	reactor->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	reactor->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (reactor->epoll_fd < 0 || reactor->wake_fd < 0 || reactor->alarm.fd < 0 ||
	    epoll_ctl(reactor->epoll_fd, EPOLL_CTL_ADD, reactor->alarm.fd, &alarm) ||
	    epoll_ctl(reactor->epoll_fd, EPOLL_CTL_ADD, reactor->wake_fd, &wake)) {
		error_set(err, -errno, "cannot create an event loop: %s", strerror(errno));
		loop_destroy(reactor);
		return NULL;
	}
	return reactor;
}

void loop_bind(struct reactor *reactor)
{
	reactor_local.reactor = reactor;
	reactor_local.index = reactor->index;
	reactor_local.now_ticks = env_ticks();
	list_init(&reactor_local.deferred);
}

void loop_destroy(struct reactor *reactor)
{
	close_fd(&reactor->epoll_fd);
	close_fd(&reactor->wake_fd);
	close_fd(&reactor->alarm.fd);
	free(reactor);
}

struct reactor *reactor_create(struct error *err)
{
	struct reactor *reactor = loop_create(REACTOR_MAX, err);

	if (reactor)
		loop_bind(reactor);
	return reactor;
}

void reactor_destroy(void)
{
	loop_destroy(reactor_self());
	reactor_local.reactor = NULL;
}
