/* Who hears that a device has lost its cache, and which flushes may still succeed. */
#include "models/disk.h"
#include "support/test.h"

static int flush_wait(struct bdev_desc *desc)
{
	return bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0);
}

struct late_request {
	struct bdev_desc *desc;
	enum bdev_op op;
	int status;
	bool done;
};

static void send_wait(void *arg)
{
	struct late_request *late = arg;
	bool flushes = late->op == BDEV_FLUSH;

	late->status = bdev_io_wait(late->desc, late->op, flushes ? 0 : BDEV_IO_FUA, NULL, 0,
				    flushes ? 0 : 512);
	late->done = true;
}

TEST(one_flush_fails_and_only_where_writes_were_unflushed)
{
	struct disk *disk = disk_add_wait(disk_create("a"));
	struct bdev_desc *desc = disk_open_wait(disk, BDEV_ACCESS_WRITE);

	bdev_cache_lost(&disk->bdev, 0, "a test");
	CHECK_EQ(flush_wait(desc), 0);
	bdev_cache_lost(&disk->bdev, 3, "a test");
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE_ZEROES, BDEV_IO_FUA, NULL, 0, 512), 0);
	CHECK_EQ(flush_wait(desc), -ENOTRECOVERABLE);
	CHECK_EQ(flush_wait(desc), 0);
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}

TEST(flushes_and_emulated_fua_that_were_under_way_all_fail)
{
	struct disk *disk = disk_add_wait(disk_create("a"));
	struct bdev_desc *desc = disk_open_wait(disk, BDEV_ACCESS_WRITE);
	struct late_request late[] = {{.desc = desc, .op = BDEV_FLUSH},
				      {.desc = desc, .op = BDEV_FLUSH},
				      {.desc = desc, .op = BDEV_WRITE_ZEROES}};

	store_once(disk->stalled, true);
	for (size_t i = 0; i < ARRAY_SIZE(late); i++)
		CHECK_EQ(fiber_spawn(send_wait, &late[i]), 0);
	WAIT_UNTIL(load_once(disk->inside) == ARRAY_SIZE(late));
	bdev_cache_lost(&disk->bdev, 1, "a test");
	store_once(disk->stalled, false);
	for (size_t i = 0; i < ARRAY_SIZE(late); i++) {
		WAIT_UNTIL(late[i].done);
		CHECK_EQ(late[i].status, -ENOTRECOVERABLE);
	}
	CHECK_EQ(flush_wait(desc), 0);
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}

static void count_loss(struct bdev_desc *desc, void *count)
{
	(void)desc;
	++*(unsigned *)count;
}

TEST(a_user_that_asks_to_be_told_answers_for_the_loss_itself)
{
	struct disk *disk = disk_add_wait(disk_create("a"));
	unsigned losses = 0;
	struct bdev_open_options options = {
		.access = BDEV_ACCESS_CLAIM, .cache_lost = count_loss, .arg = &losses};
	struct bdev_desc *desc;

	CHECK_EQ(bdev_open_wait(&disk->bdev, &options, &desc, NULL), 0);
	bdev_cache_lost(&disk->bdev, 1, "a test");
	CHECK_EQ(losses, 1);
	CHECK_EQ(flush_wait(desc), 0);
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}
