/* Which requests a barrier waits for. */
#include "models/disk.h"
#include "support/test.h"

struct errand {
	struct bdev_desc *desc;
	bool done;
};

static void clear_wait(void *arg)
{
	struct errand *errand = arg;

	CHECK_EQ(bdev_io_wait(errand->desc, BDEV_WRITE_ZEROES, BDEV_IO_BACKGROUND, NULL, 0, 8192),
		 0);
	errand->done = true;
}

static void pass_barrier_wait(void *arg)
{
	struct errand *errand = arg;

	bdev_barrier_wait(errand->desc);
	errand->done = true;
}

static bool has_barrier(const struct bdev *bdev)
{
	for (unsigned i = 0; i < reactor_count(); i++)
		if (load_once(bdev->channels[i]->barrier))
			return true;
	return false;
}

TEST(a_background_request_is_awaited_below_the_bdev_that_it_was_submitted_to)
{
	for (uint64_t stripe = 0; stripe <= 4096; stripe += 4096) {
		struct disk *bottom = disk_add_wait(disk_create("bottom"));
		struct disk *top = disk_create("top");

		top->lower = disk_open_wait(bottom, BDEV_ACCESS_WRITE);
		top->bdev.size = bottom->bdev.size - top->bdev.block_size;
		top->stripe[0] = stripe;
		disk_add_wait(top);

		struct errand clearing = {.desc = disk_open_wait(top, BDEV_ACCESS_WRITE)};
		struct errand below = {.desc = top->lower};

		store_once(bottom->stalled, true);
		CHECK_EQ(fiber_spawn(clear_wait, &clearing), 0);
		WAIT_UNTIL(load_once(bottom->inside));
		bdev_barrier_wait(clearing.desc);
		CHECK_EQ(fiber_spawn(pass_barrier_wait, &below), 0);
		WAIT_UNTIL(below.done || has_barrier(&bottom->bdev));
		CHECK(!below.done);
		store_once(bottom->stalled, false);
		WAIT_UNTIL(clearing.done && below.done);
		bdev_close_wait(clearing.desc);
		bdev_unregister_wait(&top->bdev);
		bdev_shutdown_wait();
	}
}
