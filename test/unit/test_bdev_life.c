/* A bdev's life: names, claims, pausing, resizing and removal, also under I/O. */
#include "models/disk.h"
#include "support/test.h"

#include <string.h>

#define LOAD_DEPTH 16
#define LOAD_LENGTH (8 * KiB)

/* A user that keeps requests going on one reactor until its bdev is removed. */
struct load {
	struct bdev_desc *desc;
	struct reactor *reactor;
	struct gate gate;
	bool stopping, closed;
	unsigned completed, resizes;
	struct load_io {
		struct bdev_io io;
		struct load *load;
		struct deferred again;
	} ios[LOAD_DEPTH];
};

static void load_done(struct bdev_io *io, int status)
{
	struct load_io *own = container_of(io, struct load_io, io);
	struct load *load = own->load;

	CHECK_EQ(status, 0);
	store_once(load->completed, load->completed + 1);
	if (load->stopping)
		gate_leave(&load->gate, 1);
	else
		defer(&own->again);
}

static void load_submit(struct deferred *again)
{
	struct load_io *own = container_of(again, struct load_io, again);

	own->io = (struct bdev_io){
		.op = BDEV_WRITE_ZEROES,
		.flags = random_one_in(4) ? BDEV_IO_FUA : 0,
		.offset = (reactor_index() * LOAD_DEPTH + (own - own->load->ios)) * LOAD_LENGTH,
		.length = LOAD_LENGTH,
		.done = load_done};
	bdev_submit(bdev_channel(own->load->desc), &own->io);
}

static void load_begin(void *arg)
{
	struct load *load = arg;

	gate_enter(&load->gate, LOAD_DEPTH);
	for (int i = 0; i < LOAD_DEPTH; i++) {
		load->ios[i] = (struct load_io){.load = load, .again.run = load_submit};
		defer(&load->ios[i].again);
	}
}

static void load_stop(void *load)
{
	((struct load *)load)->stopping = true;
}

static void load_event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct load *load = arg;

	CHECK(desc == load->desc && !load->closed);
	if (event == BDEV_EVENT_RESIZE) {
		load->resizes++;
		return;
	}
	reactor_call_wait(load->reactor, load_stop, load);
	gate_drain_wait(load->reactor, &load->gate);
	bdev_close_wait(desc);
	load->closed = true;
}

static struct load loads[2];

static void start_loads_wait(struct disk *disk)
{
	for (size_t i = 0; i < ARRAY_SIZE(loads); i++) {
		struct bdev_open_options options = {.access = BDEV_ACCESS_WRITE,
						    .user = "the load",
						    .event_wait = load_event_wait,
						    .arg = &loads[i]};

		loads[i] = (struct load){.reactor = reactor_at(i % reactor_count())};
		CHECK_EQ(bdev_open_wait(&disk->bdev, &options, &loads[i].desc, NULL), 0);
		reactor_call_wait(loads[i].reactor, load_begin, &loads[i]);
	}
}

static void see_progress_wait(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(loads); i++) {
		unsigned before = load_once(loads[i].completed);

		WAIT_UNTIL(load_once(loads[i].completed) > before + LOAD_DEPTH);
	}
}

static struct disk *loaded_disk_wait(void)
{
	struct disk *disk = disk_create("disk");

	disk_choose_limits(disk);
	start_loads_wait(disk_add_wait(disk));
	see_progress_wait();
	return disk;
}

static void do_nothing(void *unused)
{
	(void)unused;
}

TEST(a_pause_drains_holds_back_and_lets_its_owner_through)
{
	for (int round = 0; round < 10; round++) {
		struct disk *disk = loaded_disk_wait();
		unsigned received[BDEV_OP_COUNT];
		char block[512];

		bdev_pause_wait(&disk->bdev);
		CHECK_EQ(load_once(disk->inside), 0);
		memcpy(received, disk->received, sizeof(received));
		bdev_stats_wait(&disk->bdev, NULL, BDEV_STATS_KEEP);
		CHECK_EQ(bdev_io_wait(loads[0].desc, BDEV_READ, BDEV_IO_PAUSER, block, 0, 512), 0);
		reactors_call_wait(do_nothing, NULL);
		received[BDEV_READ]++;
		CHECK_BYTES(disk->received, received, sizeof(received));
		bdev_resume_wait(&disk->bdev);
		see_progress_wait();
		bdev_shutdown_wait();
	}
}

static void unregister_wait(void *disk)
{
	bdev_unregister_wait(&((struct disk *)disk)->bdev);
}

TEST(removal_waits_for_requests_that_the_device_still_has)
{
	struct disk *disk = disk_add_wait(disk_create("disk"));
	struct bdev_open_options options = {0};
	struct bdev_desc *desc;

	store_once(disk->stalled, true);
	start_loads_wait(disk);
	WAIT_UNTIL(load_once(disk->inside) == 2 * LOAD_DEPTH);
	test_spawn(unregister_wait, disk);
	WAIT_UNTIL(!bdev_find("disk"));
	CHECK(!bdev_next(NULL));
	CHECK_EQ(bdev_open_wait(&disk->bdev, &options, &desc, NULL), -ENODEV);
	bdev_unregister_wait(&disk->bdev);
	reactors_call_wait(do_nothing, NULL);
	CHECK_EQ(disks_destroyed, 0);
	store_once(disk->stalled, false);
	WAIT_UNTIL(disks_destroyed == 1);
	CHECK(loads[0].closed && loads[1].closed);
}

static unsigned meddlers;

/* Does what an operator might, until the bdev has gone. */
static void meddle_wait(void *unused)
{
	struct bdev_open_options options = {.access = BDEV_ACCESS_WRITE};
	struct bdev_desc *desc;
	struct bdev *bdev;

	while ((bdev = bdev_find("disk"))) {
		switch (random_below(4)) {
		case 0:
			bdev_pause_wait(bdev);
			bdev_resume_wait(bdev);
			break;
		case 1:
			bdev_stats_wait(bdev, unused, BDEV_STATS_RESET_ALL);
			break;
		case 2:
			CHECK_EQ(bdev_resize_wait(bdev, DISK_CAPACITY, NULL), 0);
			break;
		default:
			if (bdev_open_wait(bdev, &options, &desc, NULL))
				break;
			CHECK_EQ(bdev_activate_wait(desc, NULL), 0);
			CHECK_EQ(bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
			bdev_close_wait(desc);
		}
		fiber_yield_wait();
	}
	meddlers--;
}

TEST(removal_is_safe_among_other_operations)
{
	for (unsigned round = 0; round < 30; round++) {
		struct disk *disk =
			round % 2 ? loaded_disk_wait() : disk_add_wait(disk_create("disk"));

		for (; meddlers < 4; meddlers++)
			test_spawn(meddle_wait, NULL);
		fiber_sleep_wait(random_below(5000));
		bdev_unregister_wait(&disk->bdev);
		CHECK_EQ(disks_destroyed, round + 1);
		WAIT_UNTIL(!meddlers);
	}
}

TEST(a_bdev_grows_under_io_and_shrinks_only_unused)
{
	struct disk *disk = loaded_disk_wait(), *unused = disk_add_wait(disk_create("unused"));
	uint64_t last = DISK_CAPACITY - 512;
	struct error err;
	char block[512];

	CHECK_EQ(bdev_io_wait(loads[0].desc, BDEV_READ, 0, block, last, 512), -ERANGE);
	CHECK_EQ(bdev_resize_wait(&disk->bdev, DISK_CAPACITY - 1, &err), -EINVAL);
	CHECK_EQ(bdev_resize_wait(&disk->bdev, DISK_CAPACITY, &err), 0);
	CHECK(loads[0].resizes == 1 && loads[1].resizes == 1);
	CHECK_EQ(bdev_io_wait(loads[0].desc, BDEV_READ, 0, block, last, 512), 0);
	CHECK_EQ(bdev_resize_wait(&disk->bdev, last, &err), -EBUSY);
	CHECK_CONTAINS(err.message, "the load");
	CHECK_EQ(disk->bdev.size, DISK_CAPACITY);
	CHECK_EQ(bdev_resize_wait(&unused->bdev, 512, &err), 0);
	bdev_shutdown_wait();
	CHECK_EQ(disks_destroyed, 2);
}

TEST(claims_and_writers_exclude_each_other)
{
	/* By the access that is held, and then the one asked for. */
	static const bool allowed[4][4] = {
		[BDEV_ACCESS_READ] = {true, true, true, true},
		[BDEV_ACCESS_WRITE] = {true, true, false, false},
		[BDEV_ACCESS_CLAIM] = {true, false, false, false},
		[BDEV_ACCESS_CLAIM_READ] = {true, false, false, true},
	};
	struct disk *disk = disk_add_wait(disk_create("disk"));

	for (int pair = 0; pair < 16; pair++) {
		struct bdev_desc *first = disk_open_wait(disk, pair / 4), *second;
		struct bdev_open_options options = {.access = pair % 4};
		struct error err;
		int rc = bdev_open_wait(&disk->bdev, &options, &second, &err);

		CHECK_EQ(rc, allowed[pair / 4][pair % 4] ? 0 : -EPERM);
		if (rc)
			CHECK_CONTAINS(err.message, "the test");
		else
			bdev_close_wait(second);
		bdev_close_wait(first);
		CHECK(!disk->bdev.claim && !disk->opens);
	}
	bdev_shutdown_wait();
}

TEST(a_failed_open_leaves_nothing_behind)
{
	struct disk *disk = disk_add_wait(disk_create("disk"));
	struct bdev_open_options options = {.access = BDEV_ACCESS_CLAIM};
	struct bdev_desc *desc;

	disk->open_status = -EACCES;
	CHECK_EQ(bdev_open_wait(&disk->bdev, &options, &desc, NULL), -EACCES);
	disk->open_status = 0;
	bdev_close_wait(disk_open_wait(disk, BDEV_ACCESS_CLAIM));
	bdev_shutdown_wait();
	CHECK_EQ(disks_destroyed, 1);
}

TEST(a_device_is_active_while_any_descriptor_is)
{
	struct disk *disk = disk_add_wait(disk_create("disk"));
	struct bdev_desc *first = disk_open_wait(disk, BDEV_ACCESS_WRITE);
	struct bdev_desc *second = disk_open_wait(disk, BDEV_ACCESS_WRITE);

	bdev_deactivate_wait(first);
	CHECK_EQ(bdev_activate_wait(first, NULL), 0);
	CHECK_EQ(bdev_activate_wait(first, NULL), 0);
	CHECK_EQ(bdev_activate_wait(second, NULL), 0);
	bdev_deactivate_wait(first);
	CHECK_EQ(disk->activations, 1);
	bdev_close_wait(second);
	CHECK_EQ(disk->activations, 0);
	bdev_close_wait(first);
	bdev_shutdown_wait();
}

static void check_refused_wait(struct disk *disk, int code)
{
	CHECK_EQ(bdev_register_wait(&disk->bdev, NULL), code);
	disk_free(disk);
}

TEST(names_aliases_and_uuids_share_one_space)
{
	struct disk *first = disk_add_wait(disk_create("first")), *twin = disk_create("twin");
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(first->bdev.uuid, uuid);
	CHECK_EQ(bdev_add_alias(&first->bdev, "alias", NULL), 0);
	CHECK(bdev_find(uuid) == &first->bdev && bdev_find("alias") == &first->bdev);
	check_refused_wait(disk_create("first"), -EEXIST);
	check_refused_wait(disk_create("alias"), -EEXIST);
	check_refused_wait(disk_create(uuid), -EEXIST);
	check_refused_wait(disk_create(""), -EINVAL);
	uuid_copy(twin->bdev.uuid, first->bdev.uuid);
	check_refused_wait(twin, -EEXIST);
	CHECK(!bdev_find("twin"));

	bdev_remove_alias(&first->bdev, "alias");
	CHECK(&disk_add_wait(disk_create("alias"))->bdev == bdev_next(&first->bdev));
	bdev_shutdown_wait();
	CHECK(!bdev_find("first") && !bdev_find(uuid));
}

TEST(a_bad_geometry_is_refused)
{
	static const uint32_t block_sizes[] = {0, 256, 520, 2 * BDEV_MAX_BLOCK_SIZE};
	struct disk *disk;

	for (size_t i = 0; i < ARRAY_SIZE(block_sizes); i++) {
		disk = disk_create("disk");
		disk->bdev.block_size = block_sizes[i];
		check_refused_wait(disk, -EINVAL);
	}
	disk = disk_create("disk");
	disk->bdev.size++;
	check_refused_wait(disk, -EINVAL);
}

TEST(so_is_a_stack_that_is_too_high)
{
	struct disk *disk = disk_create("0");

	for (int i = 1; i <= BDEV_MAX_HEIGHT; i++) {
		struct bdev_desc *lower = disk_open_wait(disk_add_wait(disk), BDEV_ACCESS_READ);

		disk = disk_create(i < BDEV_MAX_HEIGHT ? (char[]){(char)('0' + i), 0} : "disk");
		disk->lower = lower;
	}

	struct bdev_desc *top = disk->lower;

	check_refused_wait(disk, -ELOOP);
	bdev_close_wait(top);
	bdev_shutdown_wait();
}

TEST(limits_that_no_piece_could_meet_are_refused)
{
	static const struct bdev_limits bad[] = {{.alignment = 1024}, {.max_transfer = 1000}};
	struct disk *disk = disk_create("odd");
	struct error err;

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		disk->bdev.limits = bad[i];
		CHECK_EQ(bdev_register_wait(&disk->bdev, &err), -EINVAL);
		CHECK_CONTAINS(err.message, "bdev odd");
	}
	disk_free(disk);
}

static void close_when_all_have_heard_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	unsigned *unaware = arg;

	CHECK_EQ(event, BDEV_EVENT_REMOVE);
	--*unaware;
	WAIT_UNTIL(!*unaware);
	bdev_close_wait(desc);
}

TEST(a_user_that_is_stuck_keeps_an_event_from_no_other)
{
	struct disk *disk = disk_add_wait(disk_create("shared"));
	unsigned unaware = 0;
	struct bdev_open_options options = {.event_wait = close_when_all_have_heard_wait,
					    .arg = &unaware};
	struct bdev_desc *desc;

	for (; unaware < 3; unaware++)
		CHECK_EQ(bdev_open_wait(&disk->bdev, &options, &desc, NULL), 0);
	bdev_unregister_wait(&disk->bdev);
	CHECK_EQ(disks_destroyed, 1);
}
