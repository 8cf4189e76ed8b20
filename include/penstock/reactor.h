/*
 * Reactors: the event loops that run the data path, one pinned to each core of the mask.
 *
 * A reactor calls its pollers in turn, and looks at its descriptors, timers and messages in
 * between. With no poller it sleeps, so a poller must stop itself when it has nothing to wait for,
 * or when spin.h says that waiting awake does not pay. Nothing that runs on a reactor may block or
 * call malloc().
 *
 * The objects below are embedded in their users, are all zeros but for their callback to begin
 * with, and belong to the calling thread's reactor while they are started. Stopping one that is
 * not started does nothing. Only reactor_post() crosses threads.
 */
#pragma once

#include <penstock/list.h>
#include <sched.h>

#define REACTOR_MAX 256

struct reactor;

struct poller {
	unsigned (*poll)(struct poller *poller); /* returns how much work it found */
	/* May be NULL. Starts the cache misses of a poll that is one or two pollers away. */
	void (*prefetch)(struct poller *poller, bool is_next);
	struct list link;
};

void poller_start(struct poller *poller);
void poller_stop(struct poller *poller);

/* Whether it is started, and its reactor polls nothing else. */
static inline bool poller_is_alone(const struct poller *poller)
{
	return list_is_linked(&poller->link) && poller->link.next == poller->link.prev;
}

/* Work that is done once for a whole batch, when the current poller or callback has returned. */
struct deferred {
	void (*run)(struct deferred *deferred);
	struct list link;
};

struct timer {
	void (*expired)(struct timer *timer);
	uint64_t deadline_ticks;
	struct list link;
};

/* Fires once. Starting a started timer moves it. */
void timer_start(struct timer *timer, uint64_t deadline_ticks);
void timer_stop(struct timer *timer);

/* Calls `ready` when a descriptor is. A busy reactor notices within some 25 microseconds. */
struct watch {
	void (*ready)(struct watch *watch, uint32_t events);
	int fd;
	bool started;
};

/* `events` are epoll's. Stop a watch before closing its descriptor. */
int watch_start(struct watch *watch, int fd, uint32_t events);
void watch_stop(struct watch *watch);

struct message {
	union {
		void (*deliver)(struct message *message);
		void (*deliver_wait)(struct message *message); /* for control_post() */
	};
	struct message *next;
};

/* From any thread. Never fails or blocks; one sender's messages arrive in order. */
void reactor_post(struct reactor *reactor, struct message *message);

/*
 * Counts the requests inside something, so that it can be drained: the one primitive under
 * snapshots, resizing, removal, memory changes and moving a queue. See gate_drain_wait().
 */
struct gate {
	uint32_t inside;	 /* other threads may look, with load_once() */
	struct message *drained; /* delivered on this reactor when the last request has left */
};

/* The part of the calling thread's reactor that the data path reads. */
struct reactor_local {
	struct reactor *reactor; /* NULL on a thread that runs none */
	unsigned index;
	uint64_t now_ticks;
	struct list deferred;
};

extern __thread struct reactor_local reactor_local;

static inline struct reactor *reactor_self(void)
{
	return reactor_local.reactor;
}

/* The calling reactor's place in reactor_at(). */
static inline unsigned reactor_index(void)
{
	return reactor_local.index;
}

/*
 * For the doors of the data path: the caller is one of the pinned reactors, or that very loop.
 * Neither costs an optimised build anything.
 */
#define ASSERT_REACTOR() debug_assert(reactor_self() && reactor_index() < REACTOR_MAX)
#define ASSERT_ON_REACTOR(owner) debug_assert(reactor_self() == (owner))

/* env_ticks() as it stood when this round of the loop began. */
static inline uint64_t reactor_now(void)
{
	return reactor_local.now_ticks;
}

static inline void defer(struct deferred *deferred)
{
	debug_assert(reactor_self());
	if (!list_is_linked(&deferred->link))
		list_append(&reactor_local.deferred, &deferred->link);
}

static inline void defer_cancel(struct deferred *deferred)
{
	list_remove(&deferred->link);
}

void gate_report_drained(struct gate *gate);

static inline void gate_enter(struct gate *gate, uint32_t count)
{
	store_once(gate->inside, gate->inside + count);
}

static inline void gate_leave(struct gate *gate, uint32_t count)
{
	store_once(gate->inside, gate->inside - count);
	if (unlikely(gate->drained))
		gate_report_drained(gate);
}

/* The set of pinned reactors. It does not change while they run. */

struct reactor_options {
	cpu_set_t cores;
	bool poll_always; /* never park a queue, never sleep */
	bool park_early;  /* spend a kick rather than poll a silent queue for long */
};

int reactors_start(const struct reactor_options *options, struct error *err);
void reactors_stop(void);
unsigned reactor_count(void);
struct reactor *reactor_at(unsigned index);
unsigned reactor_core(const struct reactor *reactor);

/*
 * While another daemon's reactors have the same cores, `poll_always` is set aside: the two would
 * take turns of milliseconds. A reactor that sleeps takes it up again when it is next woken.
 */
void reactors_share_cores(bool are_shared);

/* Moves the calling thread to those of its `cores` that have no reactor. False if none. */
bool reactors_avoid(cpu_set_t *cores);

struct reactor_stats {
	uint64_t busy_ticks; /* in rounds that found work */
	uint64_t idle_ticks; /* in rounds that found none, or asleep */
	unsigned pollers, timers;
	int tid;
};

/* The calling reactor's. */
struct reactor_stats reactor_stats(void);

/*
 * A loop outside the set, for the control thread. reactor_create() binds it to the calling thread;
 * reactor_run() returns after reactor_quit(), which is called from inside.
 */
struct reactor *reactor_create(struct error *err);
void reactor_run(void);
void reactor_quit(void);
void reactor_destroy(void);
