/* A mirror between two reactors, on model disks. test/tools/movesim tries failures in every order.
 */
#include "models/disk.h"
#include "support/test.h"

#include <penstock/mirror.h>
#include <string.h>

#define LEGS 3
#define WRITERS 16
#define WRITE_BYTES (8 * KiB)
#define HOT_BYTES (32 * KiB) /* so that most writes overlap */

static struct {
	struct bdev bdev;
	struct mirror *mirror;
	struct disk *disks[LEGS];
	struct bdev_desc *legs[LEGS], *user;
	int failures[LEGS];
	bool stopping;
	unsigned completed, stopped;
	struct writer {
		struct message next;
		struct bdev_io io;
		struct iovec iov;
		char buffer[WRITE_BYTES];
	} writers[WRITERS];
} rig;

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	mirror_submit(rig.mirror, channel, io);
}

static void start_piece(struct bdev_piece *piece)
{
	mirror_send(rig.mirror, piece, bdev_piece_end);
}

static void destroy_wait(struct bdev *bdev)
{
	(void)bdev;
	mirror_destroy_wait(rig.mirror);
}

static void leg_failed_wait(void *arg, unsigned leg, int status)
{
	(void)arg;
	CHECK(!rig.failures[leg]);
	rig.failures[leg] = status;
}

static void written(struct bdev_io *io, int status)
{
	CHECK_EQ(status, 0);
	__atomic_fetch_add(&rig.completed, 1, __ATOMIC_RELAXED);
	reactor_post(reactor_self(), &container_of(io, struct writer, io)->next);
}

static void write_next(struct message *message)
{
	struct writer *writer = container_of(message, struct writer, next);
	enum bdev_op op =
		random_one_in(4) ? random_between(BDEV_UNMAP, BDEV_WRITE_ZEROES) : BDEV_WRITE;

	if (load_once(rig.stopping)) {
		__atomic_fetch_add(&rig.stopped, 1, __ATOMIC_RELEASE);
		return;
	}
	writer->iov = (struct iovec){writer->buffer, random_between(1, WRITE_BYTES / 512) * 512};
	memset(writer->buffer, (int)random_below(256), WRITE_BYTES);
	writer->io = (struct bdev_io){.op = op,
				      .offset = random_below(HOT_BYTES / 512) * 512,
				      .length = writer->iov.iov_len,
				      .iov = &writer->iov,
				      .iov_count = op == BDEV_WRITE,
				      .done = written};
	bdev_submit(bdev_channel(rig.user), &writer->io);
}

static void start_writers(void)
{
	rig.stopping = false;
	rig.stopped = 0;
	for (unsigned i = 0; i < WRITERS; i++) {
		rig.writers[i].next.deliver = write_next;
		reactor_post(reactor_at(i % reactor_count()), &rig.writers[i].next);
	}
}

static void stop_writers_wait(void)
{
	unsigned goal = load_once(rig.completed) + 200;

	WAIT_UNTIL(load_once(rig.completed) >= goal);
	store_once(rig.stopping, true);
	WAIT_UNTIL(load_acquire(rig.stopped) == WRITERS);
}

static void set_up_wait(unsigned whole_legs, uint64_t timeout_us)
{
	static const struct bdev_ops ops = {
		.submit = submit, .start_piece = start_piece, .destroy_wait = destroy_wait};
	static const char *const names[LEGS] = {"a", "b", "c"};

	rig.bdev = (struct bdev){.ops = &ops,
				 .name = string_copy("mirror"),
				 .size = DISK_CAPACITY / 2,
				 .block_size = 512,
				 .native_ops = DISK_ALL_OPS};
	rig.mirror = mirror_create(&(struct mirror_options){.bdev = &rig.bdev,
							    .leg_count = LEGS,
							    .leg_failed_wait = leg_failed_wait,
							    .timeout_us = timeout_us});
	for (unsigned i = 0; i < LEGS; i++) {
		rig.disks[i] = disk_add_wait(disk_create(names[i]));
		rig.legs[i] = disk_open_wait(rig.disks[i], BDEV_ACCESS_CLAIM);
		memset(rig.disks[i]->data, i < whole_legs ? 'w' : 'x', rig.bdev.size);
		if (i < whole_legs)
			mirror_add_leg_wait(rig.mirror, i, rig.legs[i], true);
	}
	CHECK_EQ(bdev_register_wait(&rig.bdev, NULL), 0);
	CHECK_EQ(bdev_open_wait(&rig.bdev, &(struct bdev_open_options){.access = BDEV_ACCESS_WRITE},
				&rig.user, NULL),
		 0);
}

static void check_alike(unsigned leg, unsigned other)
{
	CHECK_BYTES(rig.disks[leg]->data, rig.disks[other]->data, rig.bdev.size);
}

static void tear_down_wait(void)
{
	bdev_close_wait(rig.user);
	bdev_unregister_wait(&rig.bdev);
	for (unsigned i = 0; i < LEGS; i++)
		bdev_close_wait(rig.legs[i]);
	bdev_shutdown_wait();
}

TEST(overlapping_changes_leave_the_legs_alike)
{
	set_up_wait(LEGS, 0);
	for (unsigned round = 0; round < 10; round++) {
		start_writers();
		stop_writers_wait();
		check_alike(0, 1);
		check_alike(0, 2);
	}
	CHECK_EQ(rig.disks[0]->received[BDEV_UNMAP], 0);
	tear_down_wait();
}

TEST(a_leg_is_filled_beside_changes_and_pauses)
{
	struct copier *copier;
	struct error err;

	set_up_wait(2, 0);
	start_writers();
	mirror_add_leg_wait(rig.mirror, 2, rig.legs[2], false);

	struct copier_options options = mirror_copier(rig.mirror, 0, 2, NULL);

	CHECK_EQ(copier_open(&options, &copier, &err), 0);
	CHECK_EQ(copy_range_wait(copier, 0, rig.bdev.size, COPY_HOLES_AS_ZEROS), 0);
	bdev_resume_wait(bdev_pause_user_wait(rig.legs[0]));
	CHECK_EQ(copier_close_wait(copier, &err), 0);
	CHECK(mirror_set_whole(rig.mirror, 2));
	stop_writers_wait();
	check_alike(0, 2);
	tear_down_wait();
}

TEST(a_copy_from_a_leg_that_has_failed_writes_nothing)
{
	struct copier *copier;
	struct error err;

	set_up_wait(2, 0);

	struct copier_options options = mirror_copier(rig.mirror, 0, 1, NULL);

	CHECK(mirror_fail_leg(rig.mirror, 0, -EIO));
	CHECK_EQ(copier_open(&options, &copier, &err), 0);
	copier_copy_wait(copier, 0, 0, MiB);
	CHECK_EQ(copier_close_wait(copier, &err), -ESTALE);
	CHECK_EQ(rig.disks[1]->received[BDEV_WRITE], 0);
	tear_down_wait();
}

TEST(legs_that_fail_leave_but_for_the_last)
{
	char block[512] = {0};

	set_up_wait(LEGS, 0);
	start_writers();
	store_once(rig.disks[0]->fail_ops, DISK_ALL_OPS);
	WAIT_UNTIL(rig.failures[0] == -EIO);
	stop_writers_wait();
	check_alike(1, 2);
	rig.disks[1]->fail_ops = rig.disks[2]->fail_ops = DISK_ALL_OPS;
	CHECK_EQ(bdev_io_wait(rig.user, BDEV_WRITE, 0, block, 0, sizeof(block)), -EIO);
	CHECK_EQ(mirror_legs(rig.mirror).whole, BIT(1));
	CHECK(!mirror_fail_leg(rig.mirror, 1, -EIO));
	tear_down_wait();
}

/* The timeout is short enough for a busy machine to reach, so other legs may leave too. */
TEST(changes_go_on_without_a_leg_that_hangs)
{
	set_up_wait(2, 20000);
	store_once(rig.disks[1]->stalled, true);
	start_writers();
	WAIT_UNTIL(rig.failures[0] || rig.failures[1]);
	if (rig.failures[0])
		store_once(rig.disks[1]->stalled, false);
	stop_writers_wait();
	CHECK_EQ(rig.failures[0] + rig.failures[1], -ETIMEDOUT);
	CHECK(rig.failures[0] || load_once(rig.disks[1]->inside));
	store_once(rig.disks[1]->stalled, false);
	tear_down_wait();
}
