/* The control thread's life, and the ways in from other threads. */
#include "internal.h"

#include <penstock/log.h>

#define SPAWN_RETRY_US 10000

static void collect_posts(struct message *message);
static void spawn_posts(struct timer *timer);

__thread bool on_control_thread;

/* Shared with other threads. */
static struct reactor *control_reactor;
static unsigned senders;       /* threads that may be using control_reactor */
static struct message *posted; /* newest first; whoever makes it non-empty sends the doorbell */
static struct message doorbell = {.deliver = collect_posts};

/* Posts that have no fiber yet, oldest first. */
static struct message *backlog, **backlog_end = &backlog;
static struct timer spawn_retry = {.expired = spawn_posts};

struct main_call {
	struct message start;
	int (*run_wait)(void *arg);
	void *arg;
	int result;
};

void control_send(struct message *message)
{
	struct reactor *reactor;

	__atomic_fetch_add(&senders, 1, __ATOMIC_SEQ_CST);
	reactor = __atomic_load_n(&control_reactor, __ATOMIC_SEQ_CST);
	if (reactor)
		reactor_post(reactor, message);
	__atomic_fetch_sub(&senders, 1, __ATOMIC_RELEASE);
}

void control_post(struct message *message)
{
	struct message *newest = load_once(posted);

	do
		message->next = newest;
	while (!__atomic_compare_exchange_n(&posted, &newest, message, true, __ATOMIC_ACQ_REL,
					    __ATOMIC_RELAXED));
	if (!newest)
		control_send(&doorbell);
}

static void deliver_post_wait(void *arg)
{
	struct message *message = arg;

	message->deliver_wait(message);
}

static void spawn_posts(struct timer *timer)
{
	for (; backlog; backlog = backlog->next) {
		if (fiber_spawn(deliver_post_wait, backlog)) {
			timer_start(timer, deadline_after(SPAWN_RETRY_US));
			return;
		}
	}
	backlog_end = &backlog;
}

static void collect_posts(struct message *message)
{
	struct message **place = backlog_end;

	message = __atomic_exchange_n(&posted, NULL, __ATOMIC_ACQ_REL);
	if (message)
		backlog_end = &message->next;
	while (message) {
		struct message *older = message->next;

		message->next = *place;
		*place = message;
		message = older;
	}
	spawn_posts(&spawn_retry);
}

static void run_main_wait(struct message *message)
{
	struct main_call *call = container_of(message, struct main_call, start);

	call->result = call->run_wait(call->arg);
	reactor_quit();
}

int control_run(int (*main_wait)(void *arg), void *arg)
{
	struct main_call call = {
		.start.deliver_wait = run_main_wait, .run_wait = main_wait, .arg = arg};
	struct error err;
	struct reactor *reactor = reactor_create(&err);

	if (!reactor) {
		log_error("cannot start the control thread: %s", err.message);
		return err.code;
	}
	on_control_thread = true;
	store_once(posted, NULL);
	__atomic_store_n(&control_reactor, reactor, __ATOMIC_SEQ_CST);
	control_post(&call.start);
	reactor_run();

	/* A sender may still be waking us for a message that we have already had. */
	__atomic_store_n(&control_reactor, NULL, __ATOMIC_SEQ_CST);
	while (__atomic_load_n(&senders, __ATOMIC_SEQ_CST))
		sched_yield();
	fibers_drop();
	timer_stop(&spawn_retry);
	backlog = NULL;
	backlog_end = &backlog;
	reactor_destroy();
	on_control_thread = false;
	return call.result;
}

void control_avoid_reactors(void)
{
	cpu_set_t cores;

	if (reactors_avoid(&cores))
		helpers_set_affinity(&cores);
}
