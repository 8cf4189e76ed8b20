/* Daemons that claim one store at the same moment, over paths of any speed. */
#include "support/test.h"

#include "lib/lvstore/claim.h"

#include <penstock/bdev_module.h>
#include <penstock/env.h>

#define DISKS 60
#define RIVALS 3
#define DISK_BYTES (CLAIM_OFFSET + CLAIM_COPIES * META_BLOCK_SIZE)

/* One daemon's way to a disk. A request takes effect when it completes. */
struct path {
	struct bdev bdev;
	char *medium;
	struct bdev_io *io;
	struct timer delay;
	struct bdev_desc *desc;
	struct store_claim *claim;
};

static unsigned undecided;

static void carry_out(struct timer *timer)
{
	struct path *path = container_of(timer, struct path, delay);
	struct bdev_io *io = path->io;

	if (io->op == BDEV_READ)
		iov_scatter(io->iov, io->iov_count, 0, path->medium + io->offset, io->length);
	else
		iov_gather(io->iov, io->iov_count, 0, path->medium + io->offset, io->length);
	bdev_complete(io, 0);
}

/* Some requests are late by as long as a whole claim takes. */
static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct path *path = container_of(channel->bdev, struct path, bdev);
	uint64_t delay_us = random_below(random_one_in(6) ? 100000 : 2000);

	path->io = io;
	path->delay.expired = carry_out;
	timer_start(&path->delay, reactor_now() + env_ticks_from_us(delay_us));
}

static void destroy_wait(struct bdev *bdev)
{
	(void)bdev;
}

static void lost(void *arg)
{
	FAIL("%s has lost a claim that nobody took", ((struct path *)arg)->bdev.name);
}

static void open_path_wait(struct path *path, char *medium)
{
	static const struct bdev_ops ops = {.submit = submit, .destroy_wait = destroy_wait};
	static unsigned count;

	path->medium = medium;
	path->bdev = (struct bdev){.ops = &ops,
				   .product_name = "Shared disk",
				   .name = string_printf("path%u", count++),
				   .size = DISK_BYTES,
				   .block_size = 512,
				   .native_ops = BIT(BDEV_READ) | BIT(BDEV_WRITE)};
	CHECK_EQ(bdev_register_wait(&path->bdev, NULL), 0);
	CHECK_EQ(bdev_open_wait(&path->bdev,
				&(struct bdev_open_options){.access = BDEV_ACCESS_CLAIM},
				&path->desc, NULL),
		 0);
}

static void contend_wait(void *arg)
{
	struct path *path = arg;
	struct error err;
	int rc = claim_acquire_wait(path->desc, &(struct claim_options){.lost = lost, .arg = path},
				    &path->claim, &err);

	CHECK(rc == 0 || rc == -EBUSY);
	undecided--;
}

static void leave_wait(void *arg)
{
	struct path *path = arg;

	if (path->claim)
		claim_release_wait(path->claim);
	bdev_close_wait(path->desc);
	undecided--;
}

static struct path paths[DISKS][RIVALS];

static void on_every_path_wait(void (*run_wait)(void *path))
{
	undecided = DISKS * RIVALS;
	for (unsigned i = 0; i < DISKS * RIVALS; i++)
		test_spawn(run_wait, &paths[i / RIVALS][i % RIVALS]);
	WAIT_UNTIL(!undecided);
}

TEST(no_two_win)
{
	static char media[DISKS][DISK_BYTES];
	unsigned won = 0;

	for (unsigned i = 0; i < DISKS * RIVALS; i++)
		open_path_wait(&paths[i / RIVALS][i % RIVALS], media[i / RIVALS]);
	on_every_path_wait(contend_wait);
	for (unsigned disk = 0; disk < DISKS; disk++) {
		unsigned winners = 0;

		for (unsigned i = 0; i < RIVALS; i++)
			winners += paths[disk][i].claim != NULL;
		CHECK(winners <= 1);
		won += winners;
	}
	CHECK(won > DISKS / 2);
	on_every_path_wait(leave_wait);
	bdev_shutdown_wait();
}

TEST(a_clone_of_this_host_is_not_taken_for_gone)
{
	struct claimant self, other;

	claimant_identify_self(&self);
	other = self;
	CHECK_EQ(claimant_presence(&other, &self), PRESENCE_RUNNING);
	other.pid = INT32_MAX;
	CHECK_EQ(claimant_presence(&other, &self), PRESENCE_GONE);
	other.pid_namespace++;
	CHECK_EQ(claimant_presence(&other, &self), PRESENCE_UNSEEN);
	other.pid_namespace--;
	other.boot_id[0]++;
	CHECK_EQ(claimant_presence(&other, &self), PRESENCE_UNSEEN);
	other.host_id[0]++;
	CHECK_EQ(claimant_presence(&other, &self), PRESENCE_ELSEWHERE);
}
