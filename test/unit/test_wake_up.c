/*
 * No wake-up is lost. A real vhost ring runs on a real reactor, and is
 * flipped between spinning and sleeping at random, at every point where its code can be reached.
 *
 * The guest sends nothing more until all that it has sent is answered, and learns of answers only
 * by interrupt. So one lost kick or interrupt stops it for good.
 */
#include "lib/vhost/internal.h"
#include "models/ring_driver.h"
#include "support/test.h"

#include <limits.h>
#include <penstock/env.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define RING_SIZE 8

static struct vhost_ring ring;
static struct driver *driver;
static uint64_t answered;

/* The guest, one step at a time. */

static struct {
	enum { THINKING, KICKING, ARMING, LOOKING, HALTED, FINISHED } state;
	unsigned batches_left;
	bool is_apart; /* on a core of its own, and not between the steps of the ring */
	struct watch interrupt;
	struct timer clock;
	struct poller vcpu;
} guest;

static void send_batch(void)
{
	static const struct buffer buffer = {GUEST_START, 16, false};

	for (unsigned count = guest.is_apart ? 1 : random_between(1, 3); count; count--)
		CHECK(driver_offer(driver, &buffer, 1, 1));
}

/* Answers that no barrier has followed may still lie in the store buffer of the ring's core. */
static unsigned visible_answers(void)
{
	if (guest.is_apart || random_one_in(2))
		return UINT_MAX;

	uint64_t fenced = answered - ring.virtq.unpublished - ring.virtq.unsignalled;

	return fenced > driver->reaped ? fenced - driver->reaped : 0;
}

static void look_for_answers(void)
{
	bool found = driver_reap(driver, visible_answers());

	if (driver->reaped == driver->offered)
		store_release(guest.state, --guest.batches_left ? THINKING : FINISHED);
	else
		store_once(guest.state, found ? ARMING : HALTED);
}

static void step(void)
{
	switch (guest.state) {
	case THINKING:
		driver_disable_interrupts(driver);
		send_batch();
		store_once(guest.state, KICKING);
		break;
	case KICKING:
		if (driver_must_kick(driver))
			eventfd_write(ring.queue.kick_fd, 1);
		store_once(guest.state, ARMING);
		break;
	case ARMING:
		driver_enable_interrupts(driver, 0);
		store_once(guest.state, LOOKING);
		break;
	case LOOKING:
		look_for_answers();
		break;
	default:
		break;
	}
}

/* Keeps the guest going while the ring is parked, and so has no steps for it to come between. */
static void tick(struct timer *timer)
{
	step();
	if (guest.state < HALTED)
		timer_start(timer, reactor_now() + env_ticks_from_us(random_below(8)));
}

/* Only true overlap shows a missing barrier, so this varies its pace by nanoseconds. */
static unsigned run_vcpu(struct poller *poller)
{
	for (unsigned steps = 0; steps < 1000 && guest.state < HALTED; steps++) {
		uint64_t until = env_ticks() + (guest.state == THINKING ? random_below(2048) : 0);

		while (env_ticks() < until)
			continue;
		/* It meets the ring as that parks, or gives up just as that answers. */
		for (uint64_t looks =
			     guest.state == ARMING ? random_below(BIT(random_between(4, 11))) : 0;
		     guest.state == ARMING && looks; looks--)
			if (driver_reap(driver, UINT_MAX))
				store_once(guest.state, LOOKING);
		step();
	}
	if (guest.state >= HALTED)
		poller_stop(poller);
	return 1;
}

static void run_guest(void)
{
	if (guest.is_apart)
		poller_start(&guest.vcpu);
	else
		timer_start(&guest.clock, 0);
}

static void interrupted(struct watch *watch, uint32_t events)
{
	(void)watch, (void)events;
	if (guest.state != HALTED)
		return;
	store_once(guest.state, ARMING);
	run_guest();
}

static void start_guest(void *arg)
{
	(void)arg;
	guest.interrupt.ready = interrupted;
	guest.clock.expired = tick;
	guest.vcpu.poll = run_vcpu;
	CHECK_EQ(watch_start(&guest.interrupt, ring.call_fd, EPOLLIN | EPOLLET), 0);
	run_guest();
}

static void stop_guest(void *arg)
{
	(void)arg;
	watch_stop(&guest.interrupt);
	timer_stop(&guest.clock);
	poller_stop(&guest.vcpu);
}

/* The ring, with a point before and after each of its steps. */

static void point(void)
{
	struct spin *spin = &ring.queue.spin;
	bool spins = guest.is_apart ? ring.queue.stats.requests / 64 % 2 : random_one_in(4);

	spin->balance_ticks = spins ? 0 : -1;
	spin->is_expecting = spins;
	/* As if silent for long, it parks even while the reactor has other work. */
	spin->since_ticks = spins || random_one_in(2) ? reactor_now() : 0;
	while (!guest.is_apart && random_one_in(3))
		step();
}

static unsigned poll_at_points(struct queue *queue)
{
	point();

	unsigned count = ring_queue_ops.poll(queue);

	point();
	return count;
}

static bool enable_kicks_at_points(struct queue *queue)
{
	point();

	bool has_work = ring_queue_ops.enable_kicks(queue);

	point();
	return has_work;
}

static void disable_kicks_at_points(struct queue *queue)
{
	point();
	ring_queue_ops.disable_kicks(queue);
	point();
}

/* The disk answers at once, or later, when the ring may have parked. */

static struct virtq_request *held[RING_SIZE];
static unsigned held_count;

static void complete(struct virtq_request *request)
{
	vhost_ring_complete(&ring, request, 0);
	answered++;
}

static void answer(struct timer *timer)
{
	point();
	while (held_count && random_one_in(2))
		complete(held[--held_count]);
	if (held_count)
		timer_start(timer, reactor_now() + env_ticks_from_us(random_below(8)));
	point();
}

static struct timer disk = {.expired = answer};

static void serve(struct vhost_ring *served, struct virtq_request **requests, unsigned count)
{
	(void)served;
	for (unsigned i = 0; i < count; i++) {
		if (guest.is_apart || random_one_in(2)) {
			complete(requests[i]);
		} else {
			held[held_count++] = requests[i];
			timer_start(&disk, 0);
		}
	}
}

static void attach(struct vhost_ring *attached)
{
	(void)attached;
}

static void exchange_wait(bool packed, bool event_idx, bool is_apart, unsigned batches)
{
	static const struct vhost_device_ops device_ops = {.attach = attach, .serve = serve};
	static const struct peer peer;
	struct vhost_device device = {.ops = &device_ops, .name = "device"};
	struct queue_ops ops = ring_queue_ops;
	struct reactor *guests_reactor = reactor_at(is_apart ? reactor_count() - 1 : 0);

	ops.poll = poll_at_points;
	ops.enable_kicks = enable_kicks_at_points;
	ops.disable_kicks = disable_kicks_at_points;
	guest = (typeof(guest)){.state = HALTED, .batches_left = batches, .is_apart = is_apart};
	answered = 0;
	driver = driver_create(RING_SIZE, packed, event_idx, 65000);
	ring = (struct vhost_ring){.device = &device, .peer = &peer, .gets_kicks = true};
	CHECK_EQ(queue_group_init(&device.group, device.name, NULL, NULL), 0);
	queue_init(&ring.queue, &device.group, 0, &ops);
	ring_io_init(&ring);
	driver_start_device(driver, &ring.virtq);
	ring.queue.reactor = reactor_at(0);
	ring.queue.kick_fd = eventfd(0, EFD_CLOEXEC);
	ring.call_fd = eventfd(0, EFD_CLOEXEC);
	CHECK_EQ(peer_event_accept(ring.call_fd, NULL), 0);
	queue_resume_wait(&ring.queue);

	reactor_call_wait(guests_reactor, start_guest, NULL);
	eventfd_write(ring.call_fd, 1);
	/* Patience is for each batch, since a loaded machine may take long over all of them. */
	for (uint64_t seen = 0; load_acquire(guest.state) != FINISHED;) {
		WAIT_UNTIL(load_once(ring.queue.stats.requests) > seen ||
			   load_once(guest.state) == FINISHED);
		seen = load_once(ring.queue.stats.requests);
		fiber_sleep_wait(10000);
	}
	reactor_call_wait(guests_reactor, stop_guest, NULL);

	queue_pause_wait(&ring.queue);
	CHECK(ring.queue.stats.kicks > 0);
	CHECK(is_apart || ring.queue.stats.kicks < batches);
	queue_destroy_wait(&ring.queue);
	queue_group_destroy(&device.group);
	virtq_stop(&ring.virtq);
	close_fd(&ring.queue.kick_fd);
	close_fd(&ring.call_fd);
	driver_destroy_wait(driver);
}

TEST(a_guest_may_act_between_any_two_steps_of_a_ring)
{
	for (int kind = 0; kind < 4; kind++)
		exchange_wait(kind & 1, kind & 2, false, 3000);
}

TEST(a_guest_may_act_during_any_step_of_a_ring)
{
	for (int kind = 0; kind < 4; kind++)
		exchange_wait(kind & 1, kind & 2, true, 10000);
}
