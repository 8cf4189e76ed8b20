/* The model guest; see restless_guest.h. */
#include "restless_guest.h"

#include "support/test.h"

#include <penstock/env.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

static struct guest_options guest;
static enum { THINKING, KICKING, ARMING, LOOKING, HALTED, FINISHED } state;
static const struct queue_ops *true_ops;

static void look_for_answers(void)
{
	bool found = guest.driver->reap();

	if (guest.driver->is_answered())
		store_release(state, --guest.batches ? THINKING : FINISHED);
	else
		store_once(state, found ? ARMING : HALTED);
}

static void step(void)
{
	void (*const steps[])(void) = {guest.driver->send, guest.driver->kick, guest.driver->arm};

	if (state < LOOKING) {
		steps[state]();
		store_once(state, state + 1);
	} else if (state == LOOKING) {
		look_for_answers();
	}
}

/* Keeps the guest going while the queue is parked, and so has no steps for it to come between. */
static void tick(struct timer *timer)
{
	step();
	if (state < HALTED)
		timer_start(timer, reactor_now() + env_ticks_from_us(random_below(8)));
}

/* Only true overlap shows a missing barrier, so this varies its pace by nanoseconds. */
static unsigned run_vcpu(struct poller *poller)
{
	for (unsigned steps = 0; steps < 1000 && state < HALTED; steps++) {
		uint64_t until = env_ticks() + (state == THINKING ? random_below(2048) : 0);

		while (env_ticks() < until)
			continue;
		/* A guest that is still awake is the one that meets the queue as it parks. */
		for (int looks = 0; state == ARMING && looks < 2000; looks++)
			if (guest.driver->reap())
				store_once(state, LOOKING);
		step();
	}
	if (state >= HALTED)
		poller_stop(poller);
	return 1;
}

static struct timer guest_clock = {.expired = tick};
static struct poller vcpu = {.poll = run_vcpu};

static void interrupted(struct watch *watch, uint32_t events)
{
	(void)watch, (void)events;
	if (state != HALTED)
		return;
	store_once(state, ARMING);
	if (guest.is_apart)
		poller_start(&vcpu);
	else
		timer_start(&guest_clock, 0);
}

static struct watch interrupt = {.ready = interrupted};

void guest_point(void)
{
	struct spin *spin = &guest.queue->spin;
	bool spins = !guest.is_apart && random_one_in(4);

	spin->balance_ticks = spins ? 0 : -1;
	spin->is_expecting = spins;
	/* As if silent for long, it parks even while the reactor has other work. */
	spin->since_ticks = spins || random_one_in(2) ? reactor_now() : 0;
	while (!guest.is_apart && random_one_in(3))
		step();
}

static unsigned poll_at_points(struct queue *queue)
{
	guest_point();

	unsigned count = true_ops->poll(queue);

	guest_point();
	return count;
}

static bool enable_kicks_at_points(struct queue *queue)
{
	guest_point();

	bool has_work = true_ops->enable_kicks(queue);

	guest_point();
	return has_work;
}

static void disable_kicks_at_points(struct queue *queue)
{
	guest_point();
	true_ops->disable_kicks(queue);
	guest_point();
}

static void set_ops_wait(const struct queue_ops *ops)
{
	queue_pause_wait(guest.queue);
	guest.queue->ops = ops;
	guest.queue->reactor = reactor_at(0);
	queue_resume_wait(guest.queue);
}

static void start(void *arg)
{
	(void)arg;
	CHECK_EQ(watch_start(&interrupt, guest.interrupt_fd, EPOLLIN | EPOLLET), 0);
	eventfd_write(guest.interrupt_fd, 1);
}

static void stop(void *arg)
{
	(void)arg;
	watch_stop(&interrupt);
	timer_stop(&guest_clock);
	poller_stop(&vcpu);
}

void guest_run_wait(const struct guest_options *options)
{
	struct reactor *reactor = reactor_at(options->is_apart ? reactor_count() - 1 : 0);
	const struct queue_stats *stats = &options->queue->stats;
	struct queue_ops ops = *options->queue->ops;

	guest = *options;
	state = HALTED;
	true_ops = guest.queue->ops;
	ops.poll = poll_at_points;
	ops.enable_kicks = enable_kicks_at_points;
	ops.disable_kicks = disable_kicks_at_points;
	set_ops_wait(&ops);
	reactor_call_wait(reactor, start, NULL);
	/* Patience is for each batch, since a loaded machine may take long over all of them. */
	for (uint64_t seen = 0; load_acquire(state) != FINISHED; fiber_sleep_wait(10000)) {
		WAIT_UNTIL(load_once(stats->requests) > seen || load_once(state) == FINISHED);
		seen = load_once(stats->requests);
	}
	reactor_call_wait(reactor, stop, NULL);
	set_ops_wait(true_ops);
	CHECK(load_once(stats->kicks) > 0);
}
