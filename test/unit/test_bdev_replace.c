/* Replacing a bdev under its users, while they read and write on two reactors. */
#include "lib/bdev/histogram.h"
#include "lib/bdev/qos.h"
#include "models/disk.h"
#include "models/filter.h"
#include "models/load.h"
#include "support/test.h"

#include <penstock/lvstore.h>
#include <penstock/rpc_runtime.h>
#include <string.h>

#define ROUNDS 8

struct pair {
	struct disk *from, *to;
};

static struct disk *new_disk(void)
{
	static unsigned count;
	AUTO_FREE char *name = string_printf("disk%u", count++);
	struct disk *disk = disk_create(name);

	disk->bdev.size = DISK_CAPACITY;
	disk->bdev.exclusive = true;
	return disk;
}

static struct disk *plain_disk_wait(void)
{
	return disk_add_wait(new_disk());
}

static struct disk *odd_disk_wait(void)
{
	struct disk *disk = new_disk();

	disk_choose_limits(disk);
	return disk_add_wait(disk);
}

/* It shows `lower` from its second block on. */
static struct disk *disk_on_wait(struct disk *lower, enum bdev_access access)
{
	struct disk *disk = new_disk();

	disk->bdev.size = lower->bdev.size - 512;
	disk->lower = disk_open_wait(lower, access);
	return disk_add_wait(disk);
}

static int copy_wait(void *arg, struct error *err)
{
	const struct pair *pair = arg;

	(void)err;
	fiber_sleep_wait(500); /* so that requests pile up */
	CHECK_EQ(load_once(pair->from->inside), 0);
	memcpy(pair->to->data, pair->from->data, DISK_CAPACITY);
	return 0;
}

static int copy_and_refuse_wait(void *pair, struct error *err)
{
	copy_wait(pair, err);
	return error_set(err, -EIO, "the flush failed");
}

static void replace_wait(struct bdev *old, struct bdev *new, struct pair *copy)
{
	struct bdev_replace_options options = {.drained_wait = copy_wait, .arg = copy};
	struct error err;

	if (bdev_replace_wait(old, new, copy ? &options : NULL, &err))
		FAIL("%s", err.message);
}

/* Moves the users of `from` to a new disk, directly or by way of a mirror, and removes `from`. */
static struct disk *move_wait(struct disk *from, struct load *load, bool by_mirror)
{
	struct pair pair = {from, odd_disk_wait()};

	if (by_mirror) {
		struct filter *mirror = filter_create_wait("mirror", FILTER_MIRROR, &from->bdev,
							   &pair.to->bdev, true);

		replace_wait(&from->bdev, &mirror->bdev, &pair);
		CHECK(bdev_of(mirror->bases[0]) == &from->bdev);
		load_see_progress_wait(load);
		replace_wait(&mirror->bdev, &pair.to->bdev, NULL);
		bdev_unregister_wait(&mirror->bdev);
	} else {
		replace_wait(&from->bdev, &pair.to->bdev, &pair);
	}
	CHECK_EQ(from->opens + from->activations, 0);
	CHECK(!from->bdev.claim);
	CHECK_EQ(pair.to->activations, 1);
	bdev_unregister_wait(&from->bdev);
	load_see_progress_wait(load);
	return pair.to;
}

static void end_wait(struct load *load)
{
	load_close_wait(load);
	bdev_shutdown_wait();
}

TEST(descriptors_follow_with_their_claim_and_activation)
{
	struct disk *disk = odd_disk_wait();
	struct load *load = load_start_wait(&disk->bdev, BDEV_ACCESS_CLAIM);
	struct bdev_desc *reader = disk_open_wait(disk, BDEV_ACCESS_READ);

	for (int round = 0; round < ROUNDS; round++) {
		disk = move_wait(disk, load, round % 2);
		CHECK(bdev_of(load->desc) == &disk->bdev && bdev_of(reader) == &disk->bdev);
		CHECK(disk->bdev.claim == load->desc);
	}
	CHECK_EQ(load->replace_events, ROUNDS / 2 * 3);
	bdev_close_wait(reader);
	end_wait(load);
}

static void split_wait(const struct disk *disk)
{
	json_auto_t *params = json_pack("{ss si}", "base_bdev", disk->bdev.name, "split_count", 2);
	json_auto_t *result = NULL;
	struct error err;

	CHECK_EQ(rpc_subsystems_start_wait(&err), 0);
	if (rpc_call_wait("bdev_split_create", params, &result, &err))
		FAIL("%s", err.message);
}

TEST(a_split_follows_and_passes_on_flushes_once_there_is_a_cache)
{
	struct disk *disk = new_disk();

	disk->bdev.native_ops &= ~BIT(BDEV_FLUSH);
	split_wait(disk_add_wait(disk));

	struct load *first = load_start_wait(bdev_find("disk0p0"), BDEV_ACCESS_WRITE);
	struct load *second = load_start_wait(bdev_find("disk0p1"), BDEV_ACCESS_WRITE);

	for (int round = 0; round < ROUNDS; round++) {
		disk = move_wait(disk, first, round % 2);
		CHECK_EQ(bdev_of(first->desc)->height, 1);
	}
	load_close_wait(second);
	load_stop_wait(first);
	CHECK_EQ(bdev_io_wait(first->desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
	CHECK(bdev_supports(bdev_of(first->desc), BDEV_FLUSH));
	CHECK(!memchr(disk->dirty, true, DISK_CAPACITY / 512));
	end_wait(first);
}

static struct lvol *new_volume_wait(struct bdev *base)
{
	struct lvstore_options options = {.name = "store", .cluster_size = 32 * KiB};
	struct lvstore *store;
	struct lvol *volume;
	struct error err;

	if (lvstore_create_wait(base, &options, &store, &err) ||
	    lvol_create_wait(store, "volume", LOAD_BYTES, true, &volume, &err))
		FAIL("%s", err.message);
	lvstore_unlock(store);
	return volume;
}

/* Closes the one store that there is, and reads the volume from that on `disk`. */
static void check_stored_wait(struct disk *disk, const char *expected, uint64_t length)
{
	struct lvstore *store = lvstore_next(NULL);
	AUTO_FREE char *found = zalloc(length);
	struct bdev_desc *desc;
	struct error err;

	CHECK_EQ(lvstore_lock_wait(store, NULL), 0);
	lvstore_close_wait(store);
	lvstore_unlock(store);
	if (lvstore_open_wait(&disk->bdev, LVSTORE_SERVE, &store, &err))
		FAIL("%s", err.message);
	lvstore_unlock(store);
	CHECK_EQ(bdev_open_wait(bdev_find("store/volume"), &(struct bdev_open_options){0}, &desc,
				NULL),
		 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_READ, 0, found, 0, length), 0);
	CHECK_BYTES(found, expected, length);
	bdev_close_wait(desc);
}

/* A store on a base that others can reach has a lease, which must go with it. */
TEST(a_store_follows_and_opens_again_on_its_new_base)
{
	for (int exclusive = 0; exclusive < 2; exclusive++) {
		struct disk *disk = new_disk();

		disk->bdev.exclusive = exclusive;

		struct lvol *volume = new_volume_wait(&disk_add_wait(disk)->bdev);
		struct load *load = load_start_wait(lvol_bdev(volume), BDEV_ACCESS_WRITE);

		for (int round = 0; round < ROUNDS / 2; round++) {
			disk = move_wait(disk, load, round % 2);
			CHECK_EQ(!disk->bdev.channels[0]->lease.until_ticks, exclusive);
		}
		load_stop_wait(load);
		bdev_close_wait(load->desc);
		check_stored_wait(disk, load->expected, LOAD_BYTES);
		free(load);
		bdev_shutdown_wait();
	}
}

/* The copy has another cache, as the new base would if the daemon were killed at the switch. */
TEST(a_store_keeps_unflushed_writes_if_it_is_killed_at_the_switch)
{
	struct pair pair = {plain_disk_wait(), plain_disk_wait()};
	struct lvol *volume = new_volume_wait(&pair.from->bdev), *snapshot;
	struct bdev_replace_options options = {.drained_wait = copy_and_refuse_wait, .arg = &pair};
	static char data[64 * KiB];
	struct bdev_desc *desc;

	CHECK_EQ(bdev_open_wait(lvol_bdev(volume),
				&(struct bdev_open_options){.access = BDEV_ACCESS_WRITE}, &desc,
				NULL),
		 0);
	for (int i = 0; i < 2; i++) {
		CHECK_EQ(lvstore_lock_wait(lvol_store(volume), NULL), 0);
		CHECK_EQ(lvol_snapshot_wait(volume, i ? "second" : "first", &snapshot, NULL), 0);
		lvstore_unlock(lvol_store(volume));
		random_fill(data, sizeof(data));
		CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, data, 0, sizeof(data)), 0);
	}
	CHECK_EQ(bdev_replace_wait(&pair.from->bdev, &pair.to->bdev, &options, NULL), -EIO);
	bdev_close_wait(desc);
	check_stored_wait(pair.to, data, sizeof(data));
	bdev_shutdown_wait();
}

TEST(a_filter_goes_in_and_out_while_its_own_requests_stay_below)
{
	struct pair pair = {plain_disk_wait(), plain_disk_wait()};
	struct bdev *base = &pair.from->bdev;
	struct disk *top = disk_on_wait(pair.from, BDEV_ACCESS_CLAIM);
	struct load *load = load_start_wait(&top->bdev, BDEV_ACCESS_WRITE);
	struct filter *mirror = filter_create_wait("m", FILTER_MIRROR, base, &pair.to->bdev, true);
	struct bdev_open_options writer = {.access = BDEV_ACCESS_WRITE};
	struct bdev_desc *desc;

	for (int round = 0; round < ROUNDS; round++) {
		CHECK_EQ(bdev_open_wait(&mirror->bdev, &writer, &desc, NULL), -EPERM);
		replace_wait(base, &mirror->bdev, &pair);
		CHECK_EQ(top->bdev.height, 2);
		CHECK(base->claim == mirror->bases[0] && mirror->bdev.claim == top->lower);
		load_see_progress_wait(load);
		replace_wait(&mirror->bdev, base, NULL);
		CHECK_EQ(top->bdev.height, 1);
		load_see_progress_wait(load);
	}
	CHECK_EQ(load->replace_events, 0);
	end_wait(load);
}

TEST(limits_and_the_histogram_go_with_the_users)
{
	struct disk *disk = plain_disk_wait();
	struct load *load = load_start_wait(&disk->bdev, BDEV_ACCESS_WRITE);
	struct qos_limits limits = {.per_sec[QOS_RW_IOS] = 20000};
	struct histogram_options options = {
		.ops = DISK_ALL_OPS, .granularity = 2, .max_nsec = 1000};

	qos_group_set_wait("group", &limits);
	qos_set_wait(&disk->bdev, &limits, qos_group_find("group"));
	CHECK_EQ(histogram_set_wait(&disk->bdev, &options, NULL), 0);

	const struct bdev_histogram *histogram = disk->bdev.histogram;

	disk = move_wait(move_wait(disk, load, true), load, false);
	CHECK_EQ(qos_limits_of(&disk->bdev).per_sec[QOS_RW_IOS], 20000);
	CHECK(qos_group_of(&disk->bdev) == qos_group_find("group"));
	CHECK_EQ(qos_group_find("group")->members, 1);
	for (unsigned i = 0; i < reactor_count(); i++) {
		CHECK(disk->bdev.channels[i]->limited_ops & BIT(BDEV_READ));
		CHECK(disk->bdev.channels[i]->histogram == histogram);
	}
	end_wait(load);
}

TEST(a_lost_cache_is_still_told_afterwards)
{
	struct disk *old = plain_disk_wait(), *new = plain_disk_wait();
	struct bdev_desc *desc = disk_open_wait(old, BDEV_ACCESS_WRITE);

	bdev_pass_cache_loss(&old->bdev);
	replace_wait(&old->bdev, &new->bdev, NULL);
	CHECK_EQ(bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0), -ENOTRECOVERABLE);
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}

static void check_refused_wait(struct disk *old, struct disk *new, struct load *load,
			       const struct bdev_replace_options *options, const char *why)
{
	const struct bdev *bdev = bdev_of(load->desc);
	const struct bdev_desc *claim = old->bdev.claim;
	unsigned opens = new->opens, activations = new->activations, height = bdev->height;
	struct error err;

	CHECK(bdev_replace_wait(&old->bdev, &new->bdev, options, &err) < 0);
	CHECK_CONTAINS(err.message, why);
	CHECK(bdev_of(load->desc) == bdev && old->bdev.claim == claim && bdev->height == height);
	CHECK(new->opens == opens &&new->activations == activations && !load->replace_events);
	load_see_progress_wait(load);
}

TEST(what_cannot_work_is_refused_and_changes_nothing)
{
	struct disk *old = plain_disk_wait(), *new = new_disk();
	struct load *load = load_start_wait(&old->bdev, BDEV_ACCESS_CLAIM);
	struct qos_limits limits = {.per_sec[QOS_RW_IOS] = 100000};

	check_refused_wait(old, old, load, NULL, "itself");
	new->bdev.size -= 512;
	check_refused_wait(old, disk_add_wait(new), load, NULL, "or more");
	(new = new_disk())->bdev.block_size = 4096;
	check_refused_wait(old, disk_add_wait(new), load, NULL, "blocks of 4096");
	(new = new_disk())->bdev.read_only = true;
	check_refused_wait(old, disk_add_wait(new), load, NULL, "read-only");
	(new = new_disk())->open_status = -EIO;
	check_refused_wait(old, disk_add_wait(new), load, NULL, "will not open");

	struct bdev_desc *writer = disk_open_wait(new = plain_disk_wait(), BDEV_ACCESS_WRITE);

	check_refused_wait(old, new, load, NULL, "open for writing by the test");
	bdev_close_wait(writer);
	check_refused_wait(old, new, load,
			   &(struct bdev_replace_options){.drained_wait = copy_and_refuse_wait,
							  .arg = &(struct pair){old, new}},
			   "flush");
	qos_set_wait(&old->bdev, &limits, NULL);
	qos_set_wait(&new->bdev, &limits, NULL);
	check_refused_wait(old, new, load, NULL, "rate limits");
	end_wait(load);
}

TEST(so_are_cycles_and_stacks_that_would_be_too_high)
{
	struct disk *high = plain_disk_wait();

	for (int i = 1; i < BDEV_MAX_HEIGHT; i++)
		high = disk_on_wait(high, BDEV_ACCESS_CLAIM);

	struct disk *old = new_disk();

	old->bdev.size /= 2;

	struct disk *top = disk_on_wait(disk_add_wait(old), BDEV_ACCESS_WRITE);
	struct load *load = load_start_wait(&top->bdev, BDEV_ACCESS_WRITE);
	struct disk *above = disk_on_wait(disk_on_wait(old, BDEV_ACCESS_READ), BDEV_ACCESS_READ);

	check_refused_wait(old, high, load, NULL, "more than 8 bdevs");
	CHECK_EQ(bdev_resize_wait(&above->bdev, DISK_CAPACITY, NULL), 0);
	check_refused_wait(old, above, load, NULL, "stand on itself");
	end_wait(load);
}

TEST(a_store_that_counts_on_its_lock_stays_off_a_shared_base)
{
	struct disk *old = plain_disk_wait(), *new = new_disk();

	split_wait(old);

	struct lvol *volume = new_volume_wait(bdev_find("disk0p1"));
	struct load *load = load_start_wait(lvol_bdev(volume), BDEV_ACCESS_WRITE);

	new->bdev.exclusive = false;
	check_refused_wait(old, disk_add_wait(new), load, NULL, "other hosts");
	end_wait(load);
}

/* What other fibers do to a descriptor meanwhile. */

static struct {
	struct bdev_desc *desc;
	bool stopping;
	unsigned running;
} meddlers;

static void activate_by_turns_wait(void *unused)
{
	(void)unused;
	while (!meddlers.stopping) {
		CHECK_EQ(bdev_activate_wait(meddlers.desc, NULL), 0);
		CHECK_EQ(container_of(bdev_of(meddlers.desc), struct disk, bdev)->activations, 1);
		fiber_sleep_wait(random_below(300));
		bdev_deactivate_wait(meddlers.desc);
		fiber_sleep_wait(random_below(300));
	}
	meddlers.running--;
}

static void pause_by_turns_wait(void *unused)
{
	(void)unused;
	while (!meddlers.stopping) {
		struct bdev *paused = bdev_pause_user_wait(meddlers.desc);

		CHECK(paused == bdev_of(meddlers.desc));
		CHECK_EQ(bdev_io_wait(meddlers.desc, BDEV_FLUSH, BDEV_IO_PAUSER, NULL, 0, 0), 0);
		bdev_resume_wait(paused);
	}
	meddlers.running--;
}

static void open_by_turns_wait(void *unused)
{
	(void)unused;
	while (!meddlers.stopping) {
		struct bdev_desc *desc;

		CHECK_EQ(bdev_open_wait(bdev_of(meddlers.desc), &(struct bdev_open_options){0},
					&desc, NULL),
			 0);
		CHECK_EQ(bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
		bdev_close_wait(desc);
	}
	meddlers.running--;
}

TEST(users_may_open_close_activate_and_pause_meanwhile)
{
	struct disk *disks[] = {plain_disk_wait(), plain_disk_wait()};

	meddlers.desc = disk_open_wait(disks[0], BDEV_ACCESS_WRITE);
	meddlers.running = 3;
	test_spawn(activate_by_turns_wait, NULL);
	test_spawn(pause_by_turns_wait, NULL);
	test_spawn(open_by_turns_wait, NULL);
	for (int round = 0; round < 60; round++) {
		replace_wait(&disks[round % 2]->bdev, &disks[!(round % 2)]->bdev, NULL);
		CHECK_EQ(disks[round % 2]->activations, 0);
	}
	meddlers.stopping = true;
	WAIT_UNTIL(!meddlers.running);
	bdev_close_wait(meddlers.desc);
	bdev_shutdown_wait();
}

static void unregister_wait(void *bdev)
{
	bdev_unregister_wait(bdev);
}

static int remove_new_wait(void *arg, struct error *err)
{
	const struct pair *pair = arg;

	CHECK_EQ(bdev_replace_wait(&pair->to->bdev, &pair->from->bdev, NULL, err), -EBUSY);
	test_spawn(unregister_wait, &pair->to->bdev);
	WAIT_UNTIL(pair->to->bdev.ref.going);
	return 0;
}

TEST(nobody_is_moved_to_a_bdev_whose_removal_has_begun)
{
	struct pair pair = {plain_disk_wait(), plain_disk_wait()};
	struct load *load = load_start_wait(&pair.from->bdev, BDEV_ACCESS_WRITE);
	struct bdev_replace_options options = {.drained_wait = remove_new_wait, .arg = &pair};

	CHECK_EQ(bdev_replace_wait(&pair.from->bdev, &pair.to->bdev, &options, NULL), -ENODEV);
	WAIT_UNTIL(disks_destroyed == 1);
	load_see_progress_wait(load);
	end_wait(load);
}
