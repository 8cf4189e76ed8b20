/* A vhost ring loses no kick and no interrupt, whenever it goes between spinning and sleeping. */
#include "lib/vhost/internal.h"
#include "models/restless_guest.h"
#include "models/ring_driver.h"
#include "support/test.h"

#include <limits.h>
#include <penstock/env.h>
#include <sys/eventfd.h>

#define RING_SIZE 8

static struct vhost_ring ring;
static struct driver *driver;
static uint64_t answered;
static bool is_apart;

static void send_batch(void)
{
	static const struct buffer buffer = {GUEST_START, 16, false};

	driver_disable_interrupts(driver);
	for (unsigned count = is_apart ? 1 : random_between(1, 3); count; count--)
		CHECK(driver_offer(driver, &buffer, 1, 1));
}

static void kick(void)
{
	if (driver_must_kick(driver))
		eventfd_write(ring.queue.kick_fd, 1);
}

static void arm(void)
{
	driver_enable_interrupts(driver, 0);
}

/* Answers that no barrier has followed may still lie in the store buffer of the ring's core. */
static bool reap(void)
{
	if (is_apart || random_one_in(2))
		return driver_reap(driver, UINT_MAX);

	uint64_t fenced = answered - ring.virtq.unpublished - ring.virtq.unsignalled;

	return fenced > driver->reaped && driver_reap(driver, fenced - driver->reaped);
}

static bool is_answered(void)
{
	return driver->reaped == driver->offered;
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
	guest_point();
	while (held_count && random_one_in(2))
		complete(held[--held_count]);
	if (held_count)
		timer_start(timer, reactor_now() + env_ticks_from_us(random_below(8)));
	guest_point();
}

static void serve(struct vhost_ring *served, struct virtq_request **requests, unsigned count)
{
	static struct timer disk = {.expired = answer};

	(void)served;
	for (unsigned i = 0; i < count; i++) {
		if (is_apart || random_one_in(2)) {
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

static void exchange_wait(bool packed, bool event_idx, unsigned batches)
{
	static const struct guest_driver guest = {send_batch, kick, arm, reap, is_answered};
	static const struct vhost_device_ops ops = {.attach = attach, .serve = serve};
	static const struct peer peer;
	struct vhost_device device = {.ops = &ops, .name = "device"};

	answered = 0;
	driver = driver_create(RING_SIZE, packed, event_idx, 65000);
	ring = (struct vhost_ring){.device = &device, .peer = &peer, .gets_kicks = true};
	CHECK_EQ(queue_group_init(&device.group, device.name, NULL, NULL), 0);
	queue_init(&ring.queue, &device.group, 0, &ring_queue_ops);
	ring_io_init(&ring);
	driver_start_device(driver, &ring.virtq);
	ring.queue.kick_fd = eventfd(0, EFD_CLOEXEC);
	ring.call_fd = eventfd(0, EFD_CLOEXEC);
	CHECK_EQ(peer_event_accept(ring.call_fd, NULL), 0);
	queue_resume_wait(&ring.queue);

	guest_run_wait(
		&(struct guest_options){&guest, &ring.queue, ring.call_fd, batches, is_apart});

	queue_pause_wait(&ring.queue);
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
		exchange_wait(kind & 1, kind & 2, 3000);
}

TEST(a_guest_may_act_during_any_step_of_a_ring)
{
	is_apart = true;
	for (int kind = 0; kind < 4; kind++)
		exchange_wait(kind & 1, kind & 2, 4000);
}
