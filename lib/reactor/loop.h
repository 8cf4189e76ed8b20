/* The state of one event loop, shared by the loop itself and the set of pinned reactors. */
#pragma once

#include <penstock/reactor.h>
#include <pthread.h>
#include <sys/epoll.h>

struct reactor {
	/* The reactor's own thread. */
	struct list pollers;
	struct list *next_poller; /* so that a poller may stop any other during a round */
	struct list timers;	  /* the earliest first */
	uint64_t next_look_ticks; /* when a busy loop next looks at its descriptors */
	uint64_t look_period_ticks;
	uint64_t busy_ticks, idle_ticks;
	bool quitting;
	int ready_count;
	struct epoll_event ready[64];

	/* Constant. */
	bool never_sleeps;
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
