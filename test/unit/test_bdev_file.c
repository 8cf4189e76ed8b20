/* What no guest can ask of the file bdev: extents, very long lists, and chosen reactors. */
#include "module/bdev/file/queue.h"
#include "support/test.h"

#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

#define IMAGE_BYTES (8 * MiB)
#define FLUSH_ROUNDS 50

static struct bdev_desc *open_image_wait(void)
{
	struct file_options file = {.name = "File", .filename = "image"};
	struct bdev_open_options options = {.access = BDEV_ACCESS_WRITE};
	struct bdev_desc *desc;
	struct error err;
	int fd = creat(file.filename, 0600);

	CHECK_EQ(ftruncate(fd, IMAGE_BYTES), 0);
	close_fd(&fd);
	CHECK_EQ(file_create_wait(&file, &file_uring_ops, &err), 0);
	CHECK_EQ(bdev_open_wait(bdev_find(file.name), &options, &desc, &err), 0);
	return desc;
}

static void close_image_wait(struct bdev_desc *desc)
{
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}

static void check_extent_wait(struct bdev_desc *desc, uint64_t offset, int mapped, uint64_t run)
{
	uint64_t length = IMAGE_BYTES;

	CHECK_EQ(bdev_extent_wait(desc, offset, &length), mapped);
	CHECK_EQ(length, run);
}

TEST(extents_follow_writes_and_unmaps)
{
	static char data[4 * MiB] = {1};
	struct bdev_desc *desc = open_image_wait();

	check_extent_wait(desc, 0, 0, IMAGE_BYTES);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, BDEV_IO_FUA, data, 2 * MiB, sizeof(data)), 0);
	check_extent_wait(desc, 512, 0, 2 * MiB - 512);
	check_extent_wait(desc, 2 * MiB, 1, 4 * MiB);
	check_extent_wait(desc, 6 * MiB, 0, 2 * MiB);
	CHECK_EQ(bdev_io_wait(desc, BDEV_UNMAP, BDEV_IO_FUA, NULL, 4 * MiB, 2 * MiB), 0);
	check_extent_wait(desc, 3 * MiB, 1, MiB);
	close_image_wait(desc);
}

/* A request that submits itself again until it has no rounds left. */
struct repeater {
	struct bdev_io io;
	struct bdev_desc *desc;
	unsigned rounds;
	struct message start;
};

static void submit(void *arg)
{
	struct repeater *repeater = arg;

	bdev_submit(bdev_channel(repeater->desc), &repeater->io);
}

static void start(struct message *message)
{
	submit(container_of(message, struct repeater, start));
}

static void repeat(struct bdev_io *io, int status)
{
	struct repeater *repeater = container_of(io, struct repeater, io);

	CHECK_EQ(status, 0);
	if (__atomic_sub_fetch(&repeater->rounds, 1, __ATOMIC_RELEASE))
		submit(repeater);
}

TEST(a_list_may_be_longer_than_the_kernel_takes)
{
	static char written[BDEV_MAX_SEGMENTS][512] __attribute__((aligned(4096)));
	static char read_back[BDEV_MAX_SEGMENTS][512];
	static struct iovec iov[BDEV_MAX_SEGMENTS];
	struct repeater write = {{.op = BDEV_WRITE,
				  .iov = iov,
				  .iov_count = BDEV_MAX_SEGMENTS,
				  .length = sizeof(written),
				  .done = repeat},
				 open_image_wait(),
				 1,
				 {.deliver = start}};

	_Static_assert(BDEV_MAX_SEGMENTS > IOV_MAX, "or this test shows nothing");
	for (size_t i = 0; i < BDEV_MAX_SEGMENTS; i++) {
		iov[i] = (struct iovec){written[i], sizeof(written[i])};
		for (size_t at = 0; at < sizeof(written[i]); at++)
			written[i][at] = random_u64();
	}
	reactor_call_wait(reactor_at(0), submit, &write);
	WAIT_UNTIL(load_acquire(write.rounds) == 0);
	CHECK_EQ(bdev_io_wait(write.desc, BDEV_READ, 0, read_back, 0, sizeof(read_back)), 0);
	CHECK_BYTES(read_back, written, sizeof(written));
	close_image_wait(write.desc);
}

TEST(discards_go_on_while_the_control_thread_is_busy)
{
	struct bdev_desc *desc = open_image_wait();
	struct repeater unmaps[2 * FILE_MAX_JOBS];

	for (size_t i = 0; i < ARRAY_SIZE(unmaps); i++)
		unmaps[i] = (struct repeater){{.op = i % 2 ? BDEV_UNMAP : BDEV_WRITE_ZEROES,
					       .offset = i * 4096,
					       .length = 4096,
					       .done = repeat},
					      desc,
					      5,
					      {.deliver = start}};
	for (size_t i = 0; i < ARRAY_SIZE(unmaps); i++)
		reactor_post(reactor_at(i % reactor_count()), &unmaps[i].start);
	/* Nothing here yields. */
	for (size_t i = 0, slept_us = 0; i < ARRAY_SIZE(unmaps); i++)
		for (; load_acquire(unmaps[i].rounds); usleep(200))
			CHECK((slept_us += 200) < TEST_PATIENCE_US);
	close_image_wait(desc);
}

static void flip_and_repeat(struct bdev_io *io, int status)
{
	file_queue_self()->spin.balance_ticks = random_one_in(2) ? 0 : INT32_MIN;
	repeat(io, status);
}

/* With so few requests out, no later completion makes up for one that failed to wake the reactor.
 */
TEST(a_completion_ends_a_spin_or_a_sleep)
{
	static char data[4096] __attribute__((aligned(4096)));
	struct iovec iov = {data, sizeof(data)};
	struct bdev_desc *desc = open_image_wait();

	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, data, 0, sizeof(data)), 0);
	for (int round = 0; round < 50; round++) {
		struct repeater reads[2];
		size_t count = random_between(1, ARRAY_SIZE(reads));

		for (size_t i = 0; i < count; i++) {
			reads[i] = (struct repeater){{.op = BDEV_READ,
						      .iov = &iov,
						      .iov_count = 1,
						      .length = sizeof(data),
						      .done = flip_and_repeat},
						     desc,
						     random_between(1, 10),
						     {.deliver = start}};
			reactor_post(reactor_at(0), &reads[i].start);
		}
		for (size_t i = 0; i < count; i++)
			WAIT_UNTIL(load_acquire(reads[i].rounds) == 0);
	}
	close_image_wait(desc);
}

TEST(every_reactor_gets_its_turns_to_sync)
{
	struct bdev_desc *desc = open_image_wait();
	struct repeater flushes[6];

	for (size_t i = 0; i < ARRAY_SIZE(flushes); i++) {
		flushes[i] = (struct repeater){
			{.op = BDEV_FLUSH, .done = repeat}, desc, FLUSH_ROUNDS, {.deliver = start}};
		reactor_call_wait(reactor_at(i % reactor_count()), submit, &flushes[i]);
	}
	for (size_t i = 0; i < ARRAY_SIZE(flushes); i++)
		WAIT_UNTIL(load_acquire(flushes[i].rounds) == 0);
	close_image_wait(desc);
}
