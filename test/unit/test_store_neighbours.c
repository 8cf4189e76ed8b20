/* What a store does for itself or for one volume, while another volume takes new space. */
#include "support/test.h"

#include "lib/lvstore/format.h"

#include <penstock/bdev_module.h>
#include <string.h>

#define DISK_BYTES (16 * GiB)
#define DATA_WORD 0x64646464
#define SLOW_WORD 0x73737373

/*
 * It keeps all but data. Slow data stays parked, and so may a checkpoint's next write. The first
 * store's mapper is on the first reactor, and so are the requests of fibers.
 */
static struct {
	struct bdev bdev;
	char *medium;
	bool is_cut_off, parks_checkpoint, has_unparked;
	struct bdev_io_list parked;
	unsigned parked_count;
	uint64_t journal_reach; /* in blocks */
} disk;

static void keep(const struct bdev_io *io, uint32_t magic)
{
	iov_gather(io->iov, io->iov_count, 0, disk.medium + io->offset, io->length);
	if (magic == JOURNAL_MAGIC)
		store_once(
			disk.journal_reach,
			MAX(disk.journal_reach, (io->offset - JOURNAL_OFFSET) / META_BLOCK_SIZE));
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	uint32_t magic = io->op == BDEV_WRITE ? ((struct meta_block *)io->iov->iov_base)->magic : 0;

	(void)channel;
	if (io->op == BDEV_READ)
		iov_scatter(io->iov, io->iov_count, 0, disk.medium + io->offset, io->length);
	else if (magic && magic != DATA_WORD && magic != SLOW_WORD && !load_once(disk.is_cut_off))
		keep(io, magic);
	if (!disk.has_unparked && (magic == SLOW_WORD || (magic == CHECKPOINT_MAGIC &&
							  load_once(disk.parks_checkpoint)))) {
		bdev_io_list_append(&disk.parked, io);
		store_once(disk.parked_count, disk.parked_count + 1);
	} else {
		bdev_complete(io, 0);
	}
}

static void unpark(void *arg)
{
	(void)arg;
	disk.has_unparked = true;
	for (struct bdev_io *io; (io = bdev_io_list_take(&disk.parked));)
		bdev_complete(io, 0);
}

static void destroy_wait(struct bdev *bdev)
{
	(void)bdev;
	lazy_unmap(disk.medium, DISK_BYTES);
}

static struct lvstore *store;

static void create_store_wait(uint32_t cluster_size)
{
	static const struct bdev_ops ops = {.submit = submit, .destroy_wait = destroy_wait};

	disk.medium = lazy_map(DISK_BYTES);
	disk.bdev = (struct bdev){.ops = &ops,
				  .product_name = "Forgetful disk",
				  .name = string_copy("disk"),
				  .size = DISK_BYTES,
				  .block_size = 512,
				  .exclusive = true,
				  .native_ops = BIT(BDEV_READ) | BIT(BDEV_WRITE)};
	CHECK_EQ(bdev_register_wait(&disk.bdev, NULL), 0);
	CHECK_EQ(lvstore_create_wait(&disk.bdev,
				     &(struct lvstore_options){.name = "s",
							       .cluster_size = cluster_size,
							       .clear = LVSTORE_CLEAR_NONE},
				     &store, NULL),
		 0);
}

static void close_store_wait(void)
{
	lvstore_close_wait(store);
	lvstore_unlock(store);
}

static struct bdev_desc *create_volume_wait(const char *name)
{
	struct bdev_open_options options = {.access = BDEV_ACCESS_WRITE};
	struct bdev_desc *desc;
	struct lvol *volume;

	CHECK_EQ(lvol_create_wait(store, name, 4 * GiB, true, &volume, NULL), 0);
	CHECK_EQ(bdev_open_wait(lvol_bdev(volume), &options, &desc, NULL), 0);
	return desc;
}

static void write_wait(struct bdev_desc *desc, uint64_t offset, uint64_t length)
{
	static _Alignas(4096) char data[MiB];

	if (!data[0])
		memset(data, (char)DATA_WORD, sizeof(data));
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, data, offset, length), 0);
}

static uint64_t used_clusters(void)
{
	return lvstore_info(store).total_clusters - lvstore_info(store).free_clusters;
}

/* As after a power cut that follows a flush. */
static void crash_and_reopen_wait(void)
{
	store_once(disk.is_cut_off, true);
	close_store_wait();
	store_once(disk.is_cut_off, false);
	CHECK_EQ(lvstore_open_wait(&disk.bdev, LVSTORE_SERVE, &store, NULL), 0);
	CHECK_EQ(lvstore_info(store).damage_count, 0);
	CHECK_EQ(lvstore_audit_wait(store, NULL), 0);
}

/* A guest that writes a little in one cluster after another. */
static struct {
	struct bdev_desc *desc;
	uint64_t count;
	bool stopping, stopped;
	void (*after_each)(void);
} guest;

static void run_guest_wait(void *arg)
{
	(void)arg;
	while (!guest.stopping) {
		write_wait(guest.desc, guest.count * lvstore_info(store).cluster_size, 512);
		guest.count++;
		if (guest.after_each)
			guest.after_each();
	}
	CHECK_EQ(bdev_io_wait(guest.desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
	bdev_close_wait(guest.desc);
	guest.stopped = true;
}

static void start_guest_wait(void)
{
	guest.desc = create_volume_wait("quiet");
	test_spawn(run_guest_wait, NULL);
}

static void await_progress_wait(void)
{
	uint64_t count_then = guest.count;

	WAIT_UNTIL(guest.count > count_then + 100);
}

static void stop_guest_wait(void)
{
	guest.stopping = true;
	WAIT_UNTIL(guest.stopped);
}

TEST(first_writes_and_operations_go_on_during_a_checkpoint)
{
	struct lvol *snapshot;

	create_store_wait(32 * KiB);

	struct bdev_desc *doomed = create_volume_wait("doomed");

	write_wait(doomed, 0, MiB);
	bdev_close_wait(doomed);
	store_once(disk.parks_checkpoint, true);
	start_guest_wait();
	WAIT_UNTIL(load_once(disk.parked_count));

	uint64_t count_then = guest.count;

	await_progress_wait();
	CHECK_EQ(lvol_delete_wait(lvol_find("s/doomed"), NULL), 0);
	CHECK_EQ(lvol_snapshot_wait(lvol_find("s/quiet"), "snapshot", &snapshot, NULL), 0);
	reactor_call_wait(reactor_at(0), unpark, NULL);
	stop_guest_wait();
	CHECK_EQ(lvstore_audit_wait(store, NULL), 0); /* which lets the checkpoint end */

	crash_and_reopen_wait();
	CHECK(lvstore_info(store).replayed_blocks < count_then);
	CHECK(lvol_find("s/snapshot") && !lvol_find("s/doomed"));
	CHECK_EQ(used_clusters(), guest.count);
	close_store_wait();
	bdev_shutdown_wait();
}

static void stop_beyond_first_ring(void)
{
	guest.stopping = load_once(disk.journal_reach) > 8300;
}

TEST(the_journal_wraps_and_grows_with_the_maps)
{
	create_store_wait(32 * KiB);
	guest.after_each = stop_beyond_first_ring;
	start_guest_wait();
	WAIT_UNTIL(guest.stopped);
	CHECK(guest.count > 2 * load_once(disk.journal_reach));
	crash_and_reopen_wait();
	CHECK_EQ(used_clusters(), guest.count);
	close_store_wait();
	bdev_shutdown_wait();
}

#define LARGE_BYTES (768 * MiB)

static unsigned writes_in_the_middle;

static void look_at_deletion(void)
{
	uint64_t left = used_clusters() - guest.count, whole = LARGE_BYTES / (4 * KiB);

	writes_in_the_middle += left > whole / 8 && left < whole / 8 * 7;
}

TEST(first_writes_go_on_while_a_deleted_volume_is_freed)
{
	create_store_wait(4 * KiB);

	struct bdev_desc *large = create_volume_wait("large");

	for (uint64_t offset = 0; offset < LARGE_BYTES; offset += MiB)
		write_wait(large, offset, MiB);
	bdev_close_wait(large);
	guest.after_each = look_at_deletion;
	start_guest_wait();
	CHECK_EQ(lvol_delete_wait(lvol_find("s/large"), NULL), 0);
	stop_guest_wait();
	CHECK(writes_in_the_middle > 0);
	CHECK_EQ(used_clusters(), guest.count);
	close_store_wait();
	bdev_shutdown_wait();
}

static struct {
	struct bdev_desc *desc;
	unsigned begun, running;
} slow;

static void write_slowly_wait(void *arg)
{
	static _Alignas(4096) char data[512];

	(void)arg;
	if (!data[0])
		memset(data, (char)SLOW_WORD, sizeof(data));
	CHECK_EQ(bdev_io_wait(slow.desc, BDEV_WRITE, 0, data, slow.begun++ * MiB, sizeof(data)), 0);
	slow.running--;
}

static void begin_slow_writes_wait(unsigned count)
{
	create_store_wait(32 * KiB);
	slow.desc = create_volume_wait("slow");
	start_guest_wait();
	for (slow.running = 0; slow.running < count; slow.running++)
		test_spawn(write_slowly_wait, NULL);
	WAIT_UNTIL(load_once(disk.parked_count) >= MIN(count, 100));
}

static void end_slow_writes_wait(void)
{
	reactor_call_wait(reactor_at(0), unpark, NULL);
	WAIT_UNTIL(!slow.running);
	bdev_close_wait(slow.desc);
	stop_guest_wait();
	close_store_wait();
	bdev_shutdown_wait();
}

TEST(slow_first_writes_leave_room_for_those_of_others)
{
	begin_slow_writes_wait(300);
	await_progress_wait();
	end_slow_writes_wait();
}

static void operate_wait(void *arg)
{
	(void)arg;
	bdev_close_wait(create_volume_wait("new"));
	slow.running--;
}

TEST(an_operation_that_waits_for_a_slow_first_write_holds_up_no_other)
{
	begin_slow_writes_wait(1);
	slow.running++;
	test_spawn(operate_wait, NULL);
	await_progress_wait();
	end_slow_writes_wait();
}
