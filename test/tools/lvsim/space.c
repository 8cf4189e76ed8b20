/*
 * Guests whose writes wait for space. The simulation has no clock, so it does the timers' work: it
 * retries the writes that wait, and now and then drains them, as a guest's reset would.
 */
#include "sim.h"

#include <penstock/guard.h>
#include <penstock/throttle.h>

static struct throttle_debt debt;
static struct throttle_source source = {.debt = &debt, .awaits_space = true};

void space_choose(void)
{
	guard_protects = random_one_in(2);
}

void space_submit(const struct volume *volume, struct bdev_io *io)
{
	throttle_source = &source;
	bdev_submit(bdev_channel(volume->desc), io);
	throttle_source = NULL;
}

bool space_is_awaited(const struct bdev_io *io, int status)
{
	if (status == -ENOSPC && bdev_io_awaits_space(io, status) != guard_protects)
		FAIL("request %d found no space, and was %s to wait", io->op,
		     guard_protects ? "not told" : "told");
	tally.space_waits += bdev_io_awaits_space(io, status);
	return bdev_io_awaits_space(io, status);
}

void space_review(const struct volume *volume, bool drains)
{
	struct bdev_space_line *line = &bdev_channel(volume->desc)->space_line;

	if (!line->requests.first)
		return;
	source.drains = drains;
	line->retry_ticks = 0;
	line->timer.expired(&line->timer);
	source.drains = 0;
}
