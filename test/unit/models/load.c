/* Verified I/O; see load.h. */
#include "load.h"

#include "support/test.h"

#include <string.h>

#define BLOCK 512

static void done(struct bdev_io *io, int status)
{
	struct load_slot *slot = container_of(io, struct load_slot, io);

	CHECK_EQ(status, 0);
	if (io->op == BDEV_READ &&
	    memcmp(slot->buffer, slot->load->expected + slot->offset, io->length) != 0)
		CHECK_BYTES(slot->buffer, slot->load->expected + slot->offset, io->length);
	store_once(slot->completed, slot->completed + 1);
	reactor_post(reactor_self(), &slot->next);
}

/* A word in each block is enough to tell it from any other. */
static void fill(char *data, uint64_t length)
{
	memset(data, (int)random_below(256), length);
	for (uint64_t at = 0; at < length; at += BLOCK)
		random_fill(data + at, sizeof(uint64_t));
}

static void submit(struct message *next)
{
	static const enum bdev_op ops[] = {BDEV_READ,  BDEV_READ,  BDEV_READ,	     BDEV_WRITE,
					   BDEV_WRITE, BDEV_FLUSH, BDEV_WRITE_ZEROES};
	struct load_slot *slot = container_of(next, struct load_slot, next);
	struct load *load = slot->load;

	if (load_once(load->stopping)) {
		store_release(slot->stopped, true);
		return;
	}

	enum bdev_op op = ops[random_below(ARRAY_SIZE(ops))];
	uint64_t length =
		BLOCK * random_between(1, random_one_in(8) ? LOAD_SLOT_BYTES / BLOCK : 16);
	uint64_t first = random_below(length);

	slot->offset = (slot - load->slots) * LOAD_SLOT_BYTES +
		       round_down(random_between(0, LOAD_SLOT_BYTES - length), BLOCK);
	slot->iov[0] = (struct iovec){slot->buffer, first};
	slot->iov[1] = (struct iovec){slot->buffer + first, length - first};
	slot->io = (struct bdev_io){.op = op, .done = done};
	if (op != BDEV_FLUSH) {
		slot->io.offset = slot->offset;
		slot->io.length = length;
		slot->io.flags = op != BDEV_READ && random_one_in(8) ? BDEV_IO_FUA : 0;
	}
	if (op == BDEV_READ || op == BDEV_WRITE) {
		slot->io.iov = slot->iov;
		slot->io.iov_count = 2;
		fill(slot->buffer, length);
	}
	if (op == BDEV_WRITE)
		memcpy(load->expected + slot->offset, slot->buffer, length);
	else if (op == BDEV_WRITE_ZEROES)
		memset(load->expected + slot->offset, 0, length);
	bdev_submit(bdev_channel(load->desc), &slot->io);
}

static void event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct load *load = arg;

	CHECK(desc == load->desc);
	CHECK_EQ(event, BDEV_EVENT_REPLACE);
	load->replace_events++;
}

struct load *load_start_wait(struct bdev *bdev, enum bdev_access access)
{
	struct load *load = zalloc(sizeof(*load));
	struct bdev_open_options options = {
		.access = access, .user = "the load", .event_wait = event_wait, .arg = load};

	CHECK_EQ(bdev_open_wait(bdev, &options, &load->desc, NULL), 0);
	CHECK_EQ(bdev_activate_wait(load->desc, NULL), 0);
	for (unsigned i = 0; i < LOAD_SLOTS; i++) {
		load->slots[i].load = load;
		load->slots[i].next.deliver = submit;
		reactor_post(reactor_at(i % reactor_count()), &load->slots[i].next);
	}
	return load;
}

void load_see_progress_wait(struct load *load)
{
	unsigned before[LOAD_SLOTS];

	for (unsigned i = 0; i < LOAD_SLOTS; i++)
		before[i] = load_once(load->slots[i].completed);
	for (unsigned i = 0; i < LOAD_SLOTS; i++)
		WAIT_UNTIL(load_once(load->slots[i].completed) > before[i] + 4);
}

void load_stop_wait(struct load *load)
{
	AUTO_FREE char *found = zalloc(LOAD_BYTES);

	store_once(load->stopping, true);
	for (unsigned i = 0; i < LOAD_SLOTS; i++)
		WAIT_UNTIL(load_acquire(load->slots[i].stopped));
	CHECK_EQ(bdev_io_wait(load->desc, BDEV_READ, 0, found, 0, LOAD_BYTES), 0);
	CHECK_BYTES(found, load->expected, LOAD_BYTES);
}

void load_close_wait(struct load *load)
{
	load_stop_wait(load);
	bdev_close_wait(load->desc);
	free(load);
}
