/* What the SCSI disk does on the control thread. */
#include "support/test.h"

#include <penstock/bdev_module.h>
#include <penstock/env.h>
#include <penstock/scsi.h>

#define EXTENTS 20
#define EXTENT_US 1000 /* more than a fiber's share */

static unsigned extents, turns;
static bool answered;

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	(void)channel;
	bdev_complete(io, 0);
}

/* It takes long and does not yield, as a walk through a large map in memory would not. */
static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	uint64_t until_ticks = env_ticks() + env_ticks_from_us(EXTENT_US);

	(void)bdev;
	CHECK(turns >= extents++);
	while (env_ticks() < until_ticks)
		continue;
	*length = 512;
	return (int)(offset / 512 % 2);
}

static void destroy_wait(struct bdev *bdev)
{
	(void)bdev;
}

static void done(struct scsi_task *task)
{
	CHECK_EQ(task->status, SCSI_GOOD);
	store_release(answered, true);
}

static void ask_for_lba_status(void *lun)
{
	static const struct scsi_transport transport = {.done = done};
	static char reply[4096];
	static const struct iovec iov = {reply, sizeof(reply)};
	static struct scsi_task task = {
		.transport = &transport,
		.cdb = {SCSI_SERVICE_ACTION_IN_16, SCSI_GET_LBA_STATUS, [12] = sizeof(reply) >> 8},
		.buffer_bytes = sizeof(reply),
		.iov_count = 1,
		.io.iov = &iov,
	};

	scsi_submit(lun, &task);
}

static void take_turns_wait(void *ended)
{
	for (; !load_acquire(answered); fiber_yield_wait())
		turns = extents;
	completion_signal(ended);
}

TEST(other_fibers_run_between_the_extents_of_get_lba_status)
{
	static const struct bdev_ops ops = {
		.submit = submit, .extent_wait = extent_wait, .destroy_wait = destroy_wait};
	struct bdev bdev = {.ops = &ops,
			    .name = string_copy("thin"),
			    .size = EXTENTS * UINT64_C(512),
			    .block_size = 512,
			    .native_ops = BIT(BDEV_OP_COUNT) - 1};
	struct completion ended = {0};
	struct bdev_desc *desc;

	CHECK_EQ(bdev_register_wait(&bdev, NULL), 0);
	CHECK_EQ(bdev_open_wait(&bdev, &(struct bdev_open_options){0}, &desc, NULL), 0);

	struct scsi_lun *lun = scsi_lun_create(desc, "thin");

	/* Not in this fiber, which may still wait for the reactor when the first extents are due.
	 */
	CHECK_EQ(fiber_spawn(take_turns_wait, &ended), 0);
	reactor_call_wait(reactor_at(0), ask_for_lba_status, lun);
	completion_wait(&ended);
	CHECK_EQ(extents, EXTENTS);
	scsi_lun_destroy_wait(lun);
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}
