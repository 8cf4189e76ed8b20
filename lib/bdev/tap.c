/* Taps. Each is a bdev that is not registered, and whose channels serve only for their pieces. */
#include "internal.h"

#include <penstock/bdev_tap.h>

int bdev_tap_open_wait(struct bdev_tap *tap, struct bdev_desc *tapped, struct error *err)
{
	tap->tapped = tapped;
	tap->bdev.tapped = bdev_of(tapped);
	tap->bdev.name = string_copy(bdev_of(tapped)->name);
	tap->bdev.block_size = bdev_of(tapped)->block_size;
	list_init(&tap->bdev.descs);
	return bdev_open_wait(&tap->bdev, &(struct bdev_open_options){0}, &tap->own, err);
}

void bdev_tap_close_wait(struct bdev_tap *tap)
{
	if (tap->own)
		bdev_close_wait(tap->own);
	free(tap->bdev.name);
}

static void start(void *arg)
{
	const struct bdev_tap *tap = arg;
	struct bdev_channel *channel = bdev_channel(tap->tapped);

	assert(!channel->tap);
	channel->tap = bdev_channel(tap->own);
	channel_choose_direct_ops(channel);
}

static void stop(void *arg)
{
	const struct bdev_tap *tap = arg;
	struct bdev_channel *channel = bdev_channel(tap->tapped);

	if (channel->tap == bdev_channel(tap->own))
		channel->tap = NULL;
	channel_choose_direct_ops(channel);
}

void bdev_tap_start_wait(struct bdev_tap *tap)
{
	reactors_call_wait(start, tap);
}

void bdev_tap_stop_wait(struct bdev_tap *tap)
{
	if (tap->own)
		reactors_call_wait(stop, tap);
}

struct search {
	const struct bdev_desc *desc;
	bool found;
};

static void find_background(void *arg)
{
	struct search *search = arg;

	search->found |= bdev_channel(search->desc)->background_count > 0;
}

/* A pause holds guests up, so it is only for the requests that a barrier passes over. */
void bdev_tap_barrier_wait(struct bdev_tap *tap)
{
	struct search search = {.desc = tap->tapped};

	if (!tap->own)
		return;
	bdev_barrier_wait(tap->tapped);
	reactors_call_wait(find_background, &search);
	if (search.found)
		bdev_resume_wait(bdev_pause_user_wait(tap->tapped));
}

void bdev_tap_pass(const struct bdev_tap *tap, struct bdev_io *io)
{
	request_route(bdev_channel(tap->tapped), io);
}
