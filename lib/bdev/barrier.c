/*
 * Waiting for the requests that a bdev has, while it goes on taking others.
 *
 * A request is awaited if it was submitted before the barrier was raised on its reactor. One that
 * was still on its way down by then joins the count when it arrives.
 */
#include "internal.h"

#define HELD_RECHECK_US 1000

struct bdev_barrier {
	struct bdev *bdev;
	bool is_raised;
	uint64_t raised_ticks;
	uint32_t awaited;
	struct completion passed;
};

static bool is_awaited(const struct bdev_barrier *barrier, const struct bdev_io *io)
{
	return barrier && io->submitted_ticks <= barrier->raised_ticks;
}

/* Only for the bdev that it was submitted to: a store below may free the place that it goes to. */
static bool is_background(const struct bdev_channel *channel, const struct bdev_io *io)
{
	return io->flags & BDEV_IO_BACKGROUND && (!io->depth || io->path[0] == channel);
}

void barrier_enter(struct bdev_channel *channel, const struct bdev_io *io)
{
	if (is_background(channel, io))
		channel->background_count++;
	else if (is_awaited(channel->barrier, io))
		channel->barrier->awaited++;
}

void barrier_leave(struct bdev_channel *channel, const struct bdev_io *io)
{
	struct bdev_barrier *barrier = channel->barrier;

	if (is_background(channel, io)) {
		channel->background_count--;
	} else if (is_awaited(barrier, io) && !--barrier->awaited) {
		channel->barrier = NULL;
		channel_choose_direct_ops(channel);
		completion_signal(&barrier->passed);
	}
}

/* Requests that are held back are not counted anywhere, so they must have gone in first. */
static void raise_barrier(void *arg)
{
	struct bdev_barrier *barrier = arg;
	struct bdev_channel *channel = barrier->bdev->channels[reactor_index()];

	if (channel->held.first)
		return;
	barrier->is_raised = true;
	barrier->raised_ticks = reactor_now();
	barrier->awaited = channel->gate.inside - channel->background_count;
	if (!barrier->awaited) {
		completion_signal(&barrier->passed);
		return;
	}
	channel->barrier = barrier;
	channel_choose_direct_ops(channel);
}

static void pass_wait(struct bdev *bdev, struct reactor *reactor)
{
	struct bdev_barrier barrier = {.bdev = bdev};

	for (;; fiber_sleep_wait(HELD_RECHECK_US)) {
		reactor_call_wait(reactor, raise_barrier, &barrier);
		if (barrier.is_raised)
			break;
	}
	completion_wait(&barrier.passed);
}

static void pass_all_and_unlock_wait(struct bdev *bdev)
{
	for (unsigned i = 0; bdev->channels && i < reactor_count(); i++)
		pass_wait(bdev, reactor_at(i));
	ref_unlock(&bdev->ref);
}

void bdev_barrier_wait(struct bdev_desc *desc)
{
	ASSERT_CONTROL_THREAD();
	pass_all_and_unlock_wait(desc_lock_bdev_wait(desc));
}

void bdev_barrier_on_wait(struct bdev *bdev)
{
	ASSERT_CONTROL_THREAD();
	ref_lock_wait(&bdev->ref);
	pass_all_and_unlock_wait(bdev);
}
