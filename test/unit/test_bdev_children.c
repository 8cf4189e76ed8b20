/* Child requests, through toy mirrors, stripes and ciphers. */
#include "lib/bdev/qos.h"
#include "models/disk.h"
#include "models/filter.h"
#include "models/load.h"
#include "support/test.h"

#include <string.h>

#define FLOOD 1000 /* requests, which is more than a channel has pieces */
#define PIECES 256

static struct disk *disks[2];

static struct filter *set_up_wait(enum filter_kind kind, bool with_limits)
{
	for (int i = 0; i < 2; i++) {
		disks[i] = disk_create(i ? "second" : "first");
		if (with_limits)
			disk_choose_limits(disks[i]);
		disk_add_wait(disks[i]);
	}
	return filter_create_wait("filter", kind, &disks[0]->bdev, &disks[1]->bdev, false);
}

static struct bdev_desc *open_wait(struct filter *filter)
{
	struct bdev_desc *desc;

	CHECK_EQ(bdev_open_wait(&filter->bdev,
				&(struct bdev_open_options){.access = BDEV_ACCESS_WRITE}, &desc,
				NULL),
		 0);
	return desc;
}

static void check_bases(enum filter_kind kind, char *expected)
{
	for (uint64_t at = 0; kind == FILTER_CIPHER && at < LOAD_BYTES; at++)
		expected[at] ^= FILTER_KEY;
	for (uint64_t n = 0; n < LOAD_BYTES / FILTER_STRIPE_BYTES; n++) {
		const char *stripe = expected + n * FILTER_STRIPE_BYTES;

		if (kind == FILTER_STRIPE)
			CHECK_BYTES(disks[n % 2]->data + n / 2 * FILTER_STRIPE_BYTES, stripe,
				    FILTER_STRIPE_BYTES);
		for (int i = 0; kind != FILTER_STRIPE && i < 2; i++)
			CHECK_BYTES(disks[i]->data + n * FILTER_STRIPE_BYTES, stripe,
				    FILTER_STRIPE_BYTES);
	}
}

TEST(each_kind_puts_the_right_bytes_on_bases_with_any_limits)
{
	for (int round = 0; round < 12; round++) {
		enum filter_kind kind = round % 3;
		struct filter *filter = set_up_wait(kind, true);

		for (int i = 0; kind == FILTER_CIPHER && i < 2; i++)
			memset(disks[i]->data, FILTER_KEY, DISK_CAPACITY);

		struct load *load = load_start_wait(&filter->bdev, BDEV_ACCESS_WRITE);

		for (int i = 0; i < 4; i++)
			load_see_progress_wait(load);
		load_stop_wait(load);
		CHECK_EQ(bdev_io_wait(load->desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
		for (int i = 0; i < 2; i++)
			CHECK(!memchr(disks[i]->dirty, true, DISK_CAPACITY / 512));
		check_bases(kind, load->expected);
		bdev_close_wait(load->desc);
		free(load);
		bdev_shutdown_wait();
	}
}

TEST(a_filter_sees_results_and_can_try_another_base)
{
	static char sent[300 * KiB], found[sizeof(sent)], untouched[sizeof(sent)];
	struct bdev_desc *desc = open_wait(set_up_wait(FILTER_CIPHER, false));

	random_fill(sent, sizeof(sent));
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, sent, 0, sizeof(sent)), 0);
	store_once(disks[0]->fail_ops, BIT(BDEV_READ));
	store_once(disks[1]->fail_ops, BIT(BDEV_READ));
	CHECK_EQ(bdev_io_wait(desc, BDEV_READ, 0, found, 0, sizeof(found)), -EIO);
	CHECK_BYTES(found, untouched, sizeof(found));

	store_once(disks[1]->fail_ops, BIT(BDEV_WRITE));
	CHECK_EQ(bdev_io_wait(desc, BDEV_READ, 0, found, 0, sizeof(found)), 0);
	CHECK_BYTES(found, sent, sizeof(found));
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, sent, 0, sizeof(sent)), -EIO);
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}

static struct {
	struct bdev_desc *desc;
	struct bdev_io ios[FLOOD];
	unsigned count, done;
	uint64_t first_length, length;
} flood;

static void flood_done(struct bdev_io *io, int status)
{
	(void)io;
	CHECK_EQ(status, 0);
	store_release(flood.done, flood.done + 1);
}

static void flood_submit(void *unused)
{
	static char data[2 * MiB];
	static struct iovec iovs[FLOOD];

	(void)unused;
	for (unsigned i = 0; i < flood.count; i++) {
		iovs[i] = (struct iovec){data, i ? flood.length : flood.first_length};
		flood.ios[i] = (struct bdev_io){.op = BDEV_WRITE,
						.length = iovs[i].iov_len,
						.iov = &iovs[i],
						.iov_count = 1,
						.done = flood_done};
		bdev_submit(bdev_channel(flood.desc), &flood.ios[i]);
	}
}

static void flood_wait(struct filter *filter, unsigned count, uint64_t first_length)
{
	flood.desc = open_wait(filter);
	flood.count = count;
	flood.first_length = first_length;
	flood.length = 512;
	reactor_call_wait(reactor_at(0), flood_submit, NULL);
}

static void end_flood_wait(void)
{
	WAIT_UNTIL(load_acquire(flood.done) == flood.count);
	bdev_close_wait(flood.desc);
	bdev_shutdown_wait();
}

TEST(a_shortage_on_every_level_only_makes_requests_wait)
{
	struct filter *lower = set_up_wait(FILTER_CIPHER, false);
	struct disk *third = disk_create("third");

	third->bdev.limits.stable_buffers = true;
	store_once(disks[1]->stalled, true);
	flood_wait(filter_create_wait("upper", FILTER_CIPHER, &lower->bdev,
				      &disk_add_wait(third)->bdev, false),
		   FLOOD, MiB);
	WAIT_UNTIL(load_once(disks[0]->received[BDEV_WRITE]) == PIECES);
	WAIT_UNTIL(load_once(third->received[BDEV_WRITE]) == PIECES);
	CHECK_EQ(load_once(disks[1]->inside), PIECES);
	CHECK_EQ(load_acquire(flood.done), 0);
	store_once(disks[1]->stalled, false);
	end_flood_wait();
}

TEST(small_requests_do_not_wait_for_a_large_one_before_them)
{
	struct filter *filter = set_up_wait(FILTER_STRIPE, false);

	store_once(disks[0]->stalled, true);
	store_once(disks[1]->stalled, true);
	flood_wait(filter, 101, PIECES * FILTER_STRIPE_BYTES);
	WAIT_UNTIL(load_once(disks[0]->inside) + load_once(disks[1]->inside) == PIECES);
	/* The small ones are all on the first base, and the large one is on both in turn. */
	CHECK_EQ(load_once(disks[0]->inside) - load_once(disks[1]->inside), 100);
	store_once(disks[0]->stalled, false);
	store_once(disks[1]->stalled, false);
	end_flood_wait();
}

TEST(a_pause_reaches_children_that_a_limit_holds_further_down)
{
	struct filter *filter = set_up_wait(FILTER_MIRROR, false);

	qos_set_wait(&disks[1]->bdev, &(struct qos_limits){.per_sec[QOS_RW_IOS] = 1}, NULL);
	flood_wait(filter, FLOOD, 512);
	bdev_pause_wait(&filter->bdev);
	CHECK_EQ(load_acquire(flood.done), FLOOD);
	bdev_resume_wait(&filter->bdev);
	end_flood_wait();
}
