/*
 * A quiet guest's longest wait beside each thing that a neighbour or an operator can do, in a store
 * with 16 TiB written. All of it shares one reactor. Each step leaves the store to the next.
 */
#include "bench.h"

#include <penstock/env.h>
#include <stdio.h>

#define BIG_BYTES (16 * TiB)
#define BASE_BYTES (BIG_BYTES + 2 * TiB)
#define PATCHY_BYTES (100 * GiB)
#define AFTERMATH_US 50000

static const double bars_ms[PROBE_COUNT] = {10, 10, 50, 50};

static void call_with_text_wait(const char *method, const char *params)
{
	call_wait(method, json_loads(params, 0, NULL));
}

/* The parameters are JSON, without its outer braces. */
#define CALL(method, ...) call_with_text_wait(#method, "{" #__VA_ARGS__ "}")

static void create_wait(const char *store, const char *name, uint64_t size)
{
	call_wait("bdev_lvol_create",
		  json_pack("{s:s, s:s, s:I, s:b}", "lvs_name", store, "lvol_name", name,
			    "size_in_mib", (json_int_t)(size / MiB), "thin_provision", true));
}

static void fill_wait(const char *volume, uint64_t start, uint64_t length)
{
	write_wait(lvol_find(volume), &(struct writes){.block_size = MiB,
						       .start = start,
						       .count = length / MiB,
						       .stride = MiB,
						       .depth = 128});
}

/* A small write at that place in each of so many clusters. */
static void scatter_wait(const char *volume, uint64_t start, uint64_t count, unsigned depth,
			 unsigned flags)
{
	write_wait(lvol_find(volume), &(struct writes){.block_size = 4 * KiB,
						       .start = start,
						       .count = count,
						       .stride = MiB,
						       .depth = depth,
						       .flags = flags});
}

static void set_up_wait(void)
{
	hollow_create_wait("base", BASE_BYTES);
	CALL(bdev_lvol_create_lvstore, "bdev_name" : "base", "lvs_name" : "s");
	create_wait("s", "quiet", TiB / 2);
	create_wait("s", "patchy", PATCHY_BYTES);
	create_wait("s", "big", BIG_BYTES);
	CALL(bdev_lvol_snapshot, "lvol_name" : "s/big", "snapshot_name" : "empty");
	fill_wait("s/big", 0, BIG_BYTES);

	hollow_create_wait("other", 4 * TiB);
	CALL(bdev_lvol_create_lvstore, "bdev_name" : "other", "lvs_name" : "o");
	create_wait("o", "v", 3 * TiB);
	fill_wait("o/v", 0, 3 * TiB);

	hollow_create_wait("image", 2 * GiB);
	hollow_create_wait("backing", PATCHY_BYTES);
	CALL(bdev_null_create, "name" : "null", "num_blocks" : 1024, "block_size" : 4096);
	CALL(bdev_delay_create, "base_bdev_name"
	     : "null", "name"
	     : "slow_image", "avg_read_latency" : 300000, "p99_read_latency" : 300000,
	       "avg_write_latency" : 0, "p99_write_latency" : 0);
}

/* Neighbours. */

static void idle_wait(void)
{
	fiber_sleep_wait(1000000);
}

static void deep_storm_wait(void)
{
	scatter_wait("s/patchy", 0, PATCHY_BYTES / MiB, 128, 0);
}

/* Each takes a block of the journal, which therefore fills more than once. */
static void shallow_storm_wait(void)
{
	scatter_wait("s/patchy", 64 * KiB, PATCHY_BYTES / MiB, 1, 0);
}

static void flush_storm_wait(void)
{
	scatter_wait("s/patchy", 128 * KiB, PATCHY_BYTES / MiB, 32, BDEV_IO_FUA);
}

static void request_wait(const char *volume, enum bdev_op op, void *data, uint64_t offset,
			 uint64_t length)
{
	struct bdev_desc *desc = open_bdev_wait(volume, BDEV_ACCESS_WRITE);

	if (bdev_io_wait(desc, op, op == BDEV_WRITE_ZEROES ? BDEV_IO_MAY_UNMAP : 0, data, offset,
			 length) < 0)
		die("a neighbour's request failed");
	bdev_close_wait(desc);
}

static void unmap_wait(void)
{
	request_wait("s/big", BDEV_UNMAP, NULL, 0, TiB / 2);
}

static void write_zeroes_wait(void)
{
	request_wait("s/big", BDEV_WRITE_ZEROES, NULL, TiB / 2, TiB / 2);
}

static void slow_unmaps_wait(void)
{
	hollow_slow_clearing(bdev_find("base"), true);
	request_wait("s/big", BDEV_UNMAP, NULL, TiB, GiB);
	fiber_sleep_wait(2000000);
	hollow_slow_clearing(bdev_find("base"), false);
}

static void list_extents_wait(void)
{
	struct bdev_desc *desc = open_bdev_wait("s/big", BDEV_ACCESS_READ);

	for (uint64_t offset = 0, length; offset < BIG_BYTES; offset += length) {
		length = BIG_BYTES;
		if (bdev_extent_wait(desc, offset, &length) < 0)
			die("cannot list extents");
	}
	bdev_close_wait(desc);
}

/* A neighbour's request that takes long, while something else is done. */

static struct {
	const char *volume;
	uint64_t offset;
	struct completion ended;
} slow;

static void write_slowly_wait(void *arg)
{
	static _Alignas(4096) char data[4 * KiB] = {SLOW_BYTE};

	(void)arg;
	request_wait(slow.volume, BDEV_WRITE, data, slow.offset, sizeof(data));
	completion_signal(&slow.ended);
}

static void begin_slow_write_wait(const char *volume, uint64_t offset)
{
	slow = (typeof(slow)){.volume = volume, .offset = offset};
	if (fiber_spawn(write_slowly_wait, NULL) < 0)
		die("out of memory");
	fiber_sleep_wait(SLOW_US / 10);
}

static void reset_wait(void)
{
	begin_slow_write_wait("s/big", 2 * TiB);
	bdev_pause_wait(bdev_find("s/big"));
	bdev_resume_wait(bdev_find("s/big"));
	completion_wait(&slow.ended);
}

static void delete_beside_slow_overwrite_wait(void)
{
	create_wait("s", "small", GiB);
	fill_wait("s/small", 0, GiB);
	begin_slow_write_wait("s/big", 2 * TiB);
	CALL(bdev_lvol_delete, "name" : "s/small");
	completion_wait(&slow.ended);
}

static void create_beside_slow_first_write_wait(void)
{
	begin_slow_write_wait("s/big", 0);
	create_wait("s", "small", GiB);
	completion_wait(&slow.ended);
}

static void create_beside_slow_image_wait(void)
{
	CALL(bdev_lvol_clone_bdev, "bdev" : "slow_image", "lvs_name" : "s", "clone_name" : "far");
	begin_slow_write_wait("s/far", 8 * KiB);
	create_wait("s", "another", GiB);
	completion_wait(&slow.ended);
}

static void storm_on_slow_image_wait(void)
{
	write_wait(lvol_find("s/far"), &(struct writes){.block_size = 4 * KiB,
							.start = 16 * KiB,
							.count = 200,
							.stride = 16 * KiB,
							.depth = 128});
}

/* Operators. */

static void checkpoint_wait(void)
{
	struct lvstore *store = lvol_store(lvol_find("s/big"));
	struct error err;

	if (lvstore_lock_wait(store, &err) < 0 || lvstore_checkpoint_wait(store, &err) < 0)
		die(err.message);
	lvstore_unlock(store);
}

static void take_snapshots_wait(void)
{
	for (unsigned i = 0; i < 100; i++) {
		AUTO_FREE char *name = string_printf("night%u", i);

		call_wait("bdev_lvol_snapshot",
			  json_pack("{s:s, s:s}", "lvol_name", "s/patchy", "snapshot_name", name));
		write_wait(lvol_find("s/patchy"), &(struct writes){.block_size = 4 * KiB,
								   .start = i % 64 * MiB,
								   .count = PATCHY_BYTES / MiB / 64,
								   .stride = 64 * MiB,
								   .depth = 32});
	}
}

static void delete_snapshots_wait(void)
{
	for (unsigned i = 0; i < 3; i++) {
		AUTO_FREE char *name = string_printf("s/night%u", i);

		call_wait("bdev_lvol_delete", json_pack("{s:s}", "name", name));
	}
}

static void inflate_wait(void)
{
	fill_wait("s/small", 0, GiB);
	CALL(bdev_lvol_snapshot, "lvol_name" : "s/small", "snapshot_name" : "gold");
	CALL(bdev_lvol_inflate, "name" : "s/small");
}

static void decouple_wait(void)
{
	CALL(bdev_lvol_clone_bdev, "bdev" : "image", "lvs_name" : "s", "clone_name" : "near");
	CALL(bdev_lvol_decouple_parent, "name" : "s/near");
}

static void stream_wait(void)
{
	CALL(bdev_lvol_clone_bdev, "bdev" : "image", "lvs_name" : "s", "clone_name" : "streamed");
	CALL(bdev_lvol_snapshot, "lvol_name" : "s/streamed", "snapshot_name" : "early");
	scatter_wait("s/streamed", 0, 2 * GiB / MiB, 32, 0);
	CALL(bdev_lvol_start_stream, "name" : "s/streamed");
	while (lvol_stream_job(lvol_find("s/streamed")))
		fiber_sleep_wait(AFTERMATH_US);
}

static void create_many_wait(void)
{
	for (unsigned i = 0; i < 5000; i++) {
		AUTO_FREE char *name = string_printf("v%u", i);

		create_wait("o", name, 10 * GiB);
	}
}

static void grow_wait(void)
{
	if (bdev_resize_wait(bdev_find("base"), BASE_BYTES + TiB, NULL) < 0)
		die("cannot resize the base");
	CALL(bdev_lvol_grow_lvstore, "lvs_name" : "s");
}

static void reopen_other_wait(void)
{
	struct lvstore *store = lvol_store(lvol_find("o/v"));
	struct error err;

	if (lvstore_lock_wait(store, &err) < 0)
		die(err.message);
	lvstore_close_wait(store);
	lvstore_unlock(store);
	CALL(bdev_lvol_take_lvstore, "bdev_name" : "other");
}

static void slow_delete_wait(void)
{
	hollow_slow_clearing(bdev_find("base"), true);
	CALL(bdev_lvol_delete, "name" : "s/small");
	fiber_sleep_wait(2ULL * SLOW_US);
	hollow_slow_clearing(bdev_find("base"), false);
}

struct step {
	const char *title;
	void (*run_wait)(void);
	const char *method, *params; /* or else this call */
};

#define BY_CALL(name, ...) .method = #name, .params = "{" #__VA_ARGS__ "}"

/* clang-format off */
static const struct step steps[] = {
	{"Nothing", .run_wait = idle_wait},
	{"Checkpoint", .run_wait = checkpoint_wait},
	{"First writes at depth 128", .run_wait = deep_storm_wait},
	{"First writes at depth 1, filling the journal", .run_wait = shallow_storm_wait},
	{"First writes with FUA at depth 32", .run_wait = flush_storm_wait},
	{"Unmap of 512 GiB", .run_wait = unmap_wait},
	{"Write zeroes of 512 GiB", .run_wait = write_zeroes_wait},
	{"Unmap, on a base with slow unmaps", .run_wait = slow_unmaps_wait},
	{"Extents of 16 TiB", .run_wait = list_extents_wait},
	{"Reset of a volume with a slow write", .run_wait = reset_wait},
	{"Delete, beside a slow overwrite", .run_wait = delete_beside_slow_overwrite_wait},
	{"Create, beside a slow first write", .run_wait = create_beside_slow_first_write_wait},
	{"Create, beside a write on a slow image", .run_wait = create_beside_slow_image_wait},
	{"First writes on a slow image at depth 128", .run_wait = storm_on_slow_image_wait},
	{"Snapshot of 16 TiB",
	 BY_CALL(bdev_lvol_snapshot, "lvol_name": "s/big", "snapshot_name": "full")},
	{"Clone of 16 TiB",
	 BY_CALL(bdev_lvol_clone, "snapshot_name": "s/full", "clone_name": "twin")},
	{"Changed ranges of 16 TiB", BY_CALL(bdev_lvol_get_changed_ranges, "name": "s/full")},
	{"100 snapshots of 100 GiB, with writes", .run_wait = take_snapshots_wait},
	{"Snapshot of 16 TiB and 100 GiB as a group",
	 BY_CALL(bdev_lvol_snapshot_group,
		 "snapshots": [{"lvol_name": "s/twin", "snapshot_name": "twin-now"},
			       {"lvol_name": "s/patchy", "snapshot_name": "patchy-now"}])},
	{"New parent for 16 TiB, with 3 descendants",
	 BY_CALL(bdev_lvol_set_parent_bdev, "lvol_name": "s/full", "parent_name": "backing")},
	{"The old parent again",
	 BY_CALL(bdev_lvol_set_parent, "lvol_name": "s/full", "parent_name": "s/empty")},
	{"New parent for 100 GiB with 101 descendants",
	 BY_CALL(bdev_lvol_set_parent_bdev, "lvol_name": "s/night0", "parent_name": "backing")},
	{"bdev_get_bdevs", BY_CALL(bdev_get_bdevs)},
	{"bdev_lvol_get_lvols", BY_CALL(bdev_lvol_get_lvols)},
	{"Delete of snapshots, with merging", .run_wait = delete_snapshots_wait},
	{"Delete of a clone of 16 TiB", BY_CALL(bdev_lvol_delete, "name": "s/twin")},
	{"Delete of its snapshot", BY_CALL(bdev_lvol_delete, "name": "s/twin-now")},
	{"Delete of a snapshot of 16 TiB", BY_CALL(bdev_lvol_delete, "name": "s/full")},
	{"Inflate of 1 GiB", .run_wait = inflate_wait},
	{"Inflate of 16 TiB that shares nothing", BY_CALL(bdev_lvol_inflate, "name": "s/big")},
	{"Decouple from an image of 2 GiB", .run_wait = decouple_wait},
	{"Decouple from a slow image", BY_CALL(bdev_lvol_decouple_parent, "name": "s/far")},
	{"Stream of 2 GiB, under a snapshot", .run_wait = stream_wait},
	{"Grow of the store", .run_wait = grow_wait},
	{"Resize of a thick 16 TiB",
	 BY_CALL(bdev_lvol_resize, "name": "s/big", "size_in_mib": 17000000)},
	{"Shrink by 4 TiB", BY_CALL(bdev_lvol_resize, "name": "s/big", "size_in_mib": 12582912)},
	{"Revert that drops 11 TiB",
	 BY_CALL(bdev_lvol_revert, "lvol_name": "s/big", "snapshot_name": "s/empty")},
	{"Delete, on a base with slow unmaps", .run_wait = slow_delete_wait},
	{"Create of 5,000 volumes in another store", .run_wait = create_many_wait},
	{"bdev_get_bdevs, with those", BY_CALL(bdev_get_bdevs)},
	{"Close and open of another store", .run_wait = reopen_other_wait},
	{"Delete of 3 TiB in another store", BY_CALL(bdev_lvol_delete, "name": "o/v")},
	{"Delete of another store", BY_CALL(bdev_lvol_delete_lvstore, "lvs_name": "o")},
	{"Rename of the store",
	 BY_CALL(bdev_lvol_rename_lvstore, "old_name": "s", "new_name": "renamed")},
};
/* clang-format on */

/* Returns whether every wait was under its bar. */
static bool measure_wait(const struct step *step)
{
	double longest_ms[PROBE_COUNT];
	uint64_t start_ticks = env_ticks();
	bool met = true;

	if (step->run_wait)
		step->run_wait();
	else
		call_with_text_wait(step->method, step->params);

	double seconds = seconds_since(start_ticks);

	fiber_sleep_wait(AFTERMATH_US);
	quiet_collect_wait(longest_ms);
	printf("| %-44s | %6.2f s |", step->title, seconds);
	for (unsigned i = 0; i < PROBE_COUNT; i++) {
		printf(" %9.1f %c |", longest_ms[i], longest_ms[i] < bars_ms[i] ? ' ' : '!');
		met &= longest_ms[i] < bars_ms[i];
	}
	putchar('\n');
	fflush(stdout);
	return met;
}

void neighbours_wait(void)
{
	size_t met = 0;

	set_up_wait();
	quiet_start_wait("s/quiet");
	printf("| %-44s | %8s | %11s | %11s | %11s | %11s |\n|---|---|---|---|---|---|\n",
	       "Longest wait in ms, beside", "Took", "Read", "Overwrite", "First write", "Control");
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		met += measure_wait(&steps[i]);
	printf("\n%zu of %zu are under the bars: %.0f ms for reads and overwrites, %.0f ms for the rest\n",
	       met, ARRAY_SIZE(steps), bars_ms[PROBE_READ], bars_ms[PROBE_FIRST_WRITE]);
	quiet_stop_wait();
}
