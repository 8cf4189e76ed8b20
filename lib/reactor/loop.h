/* The state of one event loop, shared by the loop itself and the set of pinned reactors. */
#pragma once

#include <penstock/spin.h>
#include <pthread.h>
#include <sys/epoll.h>

struct reactor {
	/* The reactor's own thread. */
	struct list pollers;
	struct list *next_poller; /* so that a poller may stop any other during a round */
	struct list timers;	  /* the earliest first */
	uint64_t looked_ticks;	  /* when it last looked at its descriptors */
	uint64_t worked_ticks;	  /* when it last found work */
	struct watch alarm;	  /* a timerfd */
	uint64_t alarm_ticks;	  /* for when that is set, or 0 */
	uint64_t busy_ticks, idle_ticks;
	struct spin inbox_spin; /* for the next message */
	bool quitting;
	int ready_count;
	struct epoll_event ready[64];

	/* Constant. */
	bool is_pinned;
	uint64_t look_period_ticks, idle_look_period_ticks, shortest_sleep_ticks;
	int epoll_fd, wake_fd;
	unsigned index, core;
	pthread_t thread;
	struct message stop;

	/* Any thread: a stack of messages, the newest first. */
	_Alignas(CACHE_LINE) struct message *inbox;
};

struct reactor *loop_create(unsigned index, struct error *err);
void loop_bind(struct reactor *reactor);
void loop_destroy(struct reactor *reactor);

/* spin.c */
void spin_configure(const struct reactor_options *options);
void spin_end_round(bool found_work);
void spin_gave_way(void); /* the reactor has slept */
