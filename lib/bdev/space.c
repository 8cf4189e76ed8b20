/*
 * Writes that wait for space. Inside a bdev they would hold its gate, its pieces and a filter's
 * locks, and so keep out the reads, snapshots and moves that must go on. So they fail all the way
 * up, and wait beside the first channel until their front end sends them again.
 *
 * Nothing announces that a host's file system has room. So one request is sent again now and then,
 * and the rest follow once that has not come back.
 */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/throttle.h>

#define RETRY_US 100000

/* In a waiting request's scratch space. */
struct __attribute__((may_alias)) waiter {
	bdev_space_step *go_on;
};

/* Only as far as this reactor's requests go: a parent on another learns from its own path. */
bool space_mark_if_awaited(struct bdev_io *io)
{
	const struct throttle_source *source = request_root(io)->source;
	bool awaits = false;

	if (io->op == BDEV_READ || !source || !source->awaits_space)
		return false;
	for (unsigned i = 0; i < io->depth; i++)
		if (io->path[i]->bdev->ops->awaits_space)
			awaits |= io->path[i]->bdev->ops->awaits_space(io->path[i]);
	for (struct bdev_io *each = io; awaits && each;) {
		const struct bdev_piece *piece = piece_of_child(each);

		each->flags |= BDEV_IO_AWAITS_SPACE;
		each = piece && request_parent(each) ? piece->parent : NULL;
	}
	return io->flags & BDEV_IO_AWAITS_SPACE;
}

static void go_on(struct bdev_io *io, bool must_end)
{
	struct throttle_source *outer = throttle_source;

	throttle_source = io->source;
	((struct waiter *)io->scratch)->go_on(io, must_end);
	throttle_source = outer;
}

static void release(struct bdev_channel *channel, struct bdev_io_list *requests, bool must_end)
{
	for (struct bdev_io *io; (io = bdev_io_list_take(requests));) {
		bdev_stall_count(channel, BDEV_STALL_SPACE, -1);
		go_on(io, must_end);
	}
}

static void review(struct timer *timer);

static void schedule(struct bdev_channel *channel)
{
	struct bdev_space_line *line = &channel->space_line;

	line->timer.expired = review;
	if (!line->requests.first)
		timer_stop(&line->timer);
	else if (!list_is_linked(&line->timer.link))
		timer_start(&line->timer, reactor_now() + env_ticks_from_us(THROTTLE_REVIEW_US));
}

static void review(struct timer *timer)
{
	struct bdev_channel *channel = container_of(timer, struct bdev_channel, space_line.timer);
	struct bdev_space_line *line = &channel->space_line;
	struct bdev_io_list all = line->requests, ending = {0}, again = {0};
	bool is_due = reactor_now() >= line->retry_ticks;

	line->requests = (struct bdev_io_list){0};
	for (struct bdev_io *io; (io = bdev_io_list_take(&all));) {
		if (load_once(io->source->drains) || load_once(channel->bdev->drains))
			bdev_io_list_append(&ending, io);
		else if (is_due && (!again.first || !line->was_refused))
			bdev_io_list_append(&again, io);
		else
			bdev_io_list_append(&line->requests, io);
	}
	if (is_due) {
		line->was_refused = false;
		line->retry_ticks = reactor_now() + env_ticks_from_us(RETRY_US);
	}
	release(channel, &ending, true);
	release(channel, &again, false);
	schedule(channel);
}

void bdev_await_space(const struct bdev_desc *desc, struct bdev_io *io, bdev_space_step *step)
{
	struct bdev_channel *channel = bdev_channel(desc);

	((struct waiter *)io->scratch)->go_on = step;
	if (channel->paused) {
		go_on(io, false);
		return;
	}
	channel->space_line.was_refused = true;
	bdev_stall_count(channel, BDEV_STALL_SPACE, 1);
	bdev_io_list_append(&channel->space_line.requests, io);
	schedule(channel);
}

void space_pause(struct bdev_channel *channel)
{
	release(channel, &channel->space_line.requests, false);
	schedule(channel);
}
