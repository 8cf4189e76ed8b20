/* What a rate limit must not keep waiting. */
#include "lib/bdev/qos.h"
#include "models/disk.h"
#include "support/test.h"

#include <penstock/env.h>

#define BACKLOG 100 /* requests, and seconds at the limit */

static struct bdev_desc *desc;
static struct bdev_io ios[BACKLOG];
static struct gate gate;
static char block[512];

static void done(struct bdev_io *io, int status)
{
	(void)io;
	CHECK_EQ(status, 0);
	gate_leave(&gate, 1);
}

/* They come from a queue that nobody drains. */
static void submit_backlog(void *unused)
{
	static const struct iovec iov = {block, sizeof(block)};
	static struct throttle_debt debt;
	static struct throttle_source source = {.debt = &debt};

	(void)unused;
	gate_enter(&gate, BACKLOG);
	throttle_source = &source;
	for (int i = 0; i < BACKLOG; i++) {
		ios[i] = (struct bdev_io){
			.op = BDEV_WRITE, .iov = &iov, .iov_count = 1, .length = 512, .done = done};
		bdev_submit(bdev_channel(desc), &ios[i]);
	}
	throttle_source = NULL;
	CHECK(source.met_limit);
}

/* Returns the disk that `desc` is of: the limited one, or one on top of it. */
static struct disk *hold_backlog_wait(bool stacked)
{
	struct disk *disk = disk_add_wait(disk_create("limited"));

	qos_set_wait(&disk->bdev, &(struct qos_limits){.per_sec[QOS_RW_IOS] = 1}, NULL);
	desc = disk_open_wait(disk, BDEV_ACCESS_WRITE);
	if (stacked) {
		disk = disk_create("top");
		disk->lower = desc;
		desc = disk_open_wait(disk_add_wait(disk), BDEV_ACCESS_WRITE);
	}
	reactor_call_wait(reactor_at(0), submit_backlog, NULL);
	return disk;
}

static void finish_wait(uint64_t began_ticks)
{
	CHECK(env_ticks() - began_ticks < env_ticks_from_us(TEST_PATIENCE_US));
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}

TEST(a_pause_ends_every_held_request_and_its_owner_passes)
{
	for (int stacked = 0; stacked < 2; stacked++) {
		uint64_t began_ticks = env_ticks();
		struct disk *disk = hold_backlog_wait(stacked);

		bdev_pause_wait(&disk->bdev);
		CHECK_EQ(load_once(gate.inside), 0);
		CHECK_EQ(bdev_io_wait(desc, BDEV_READ, BDEV_IO_PAUSER, block, 0, 512), 0);
		bdev_resume_wait(&disk->bdev);
		finish_wait(began_ticks);
	}
}

TEST(a_user_can_drain_a_gate_of_its_own)
{
	for (int stacked = 0; stacked < 2; stacked++) {
		uint64_t began_ticks = env_ticks();

		hold_backlog_wait(stacked);
		bdev_drain_wait(desc, reactor_at(0), &gate);
		CHECK_EQ(load_once(gate.inside), 0);
		finish_wait(began_ticks);
	}
}
