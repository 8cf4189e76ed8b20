/* lvsim SEED POWER_CUTS: makes stores and crashes them, until the power has been cut so often. */
#include "sim.h"

#include <inttypes.h>
#include <stdio.h>

#define CRASHES_PER_STORE 150

struct tally tally;

static struct bdev *base;
static struct error err;

static enum crash random_crash(void)
{
	return random_one_in(3) ? CRASH_KILL : CRASH_POWER_CUT;
}

static void close_wait(struct lvstore *store)
{
	lvstore_close_wait(store);
	lvstore_unlock(store);
}

static void count_crash(bool in_recovery)
{
	static enum crash previous;
	enum crash crash = device_crashed();

	for (struct volume *volume = volumes; volume < volumes + SIM_VOLUMES; volume++)
		for (unsigned i = 0; volume->existence && i < used_sectors(); i++)
			model_crash(&volume->sectors[i], crash);
	tally.kills += crash == CRASH_KILL;
	if (crash == CRASH_POWER_CUT) {
		tally.power_cuts++;
		tally.in_recovery += in_recovery;
		tally.after_kill += previous == CRASH_KILL;
	}
	previous = crash;
	device_revive();
}

static struct lvstore *recover_wait(void)
{
	struct lvstore *store;

	for (;;) {
		device_arm(random_one_in(2) ? random_crash() : CRASH_NONE, random_below(22));
		if (lvstore_open_wait(base, LVSTORE_SERVE, &store, &err) < 0) {
			if (!device_crashed())
				FAIL("%s", err.message);
			count_crash(true);
			continue;
		}
		CHECK_EQ(lvstore_info(store).damage_count, 0);
		if (!device_crashed())
			break;
		close_wait(store);
		count_crash(true);
	}
	device_arm(CRASH_NONE, 0);
	CHECK(!lvstore_info(store).read_only);
	return store;
}

static void check_stream(struct volume *volume)
{
	const struct lvol *lvol = volume_find(volume);

	if (!volume->is_streamed)
		return;
	if (lvol_stream_job(lvol)) {
		tally.streams_resumed++;
		return;
	}
	if (lvol_info(lvol).image_uuid)
		FAIL("the stream of %s has been forgotten", volume->name);
	volume->is_streamed = false;
	tally.streams_done++;
}

static void verify_wait(struct lvstore *store)
{
	size_t count = 0;

	if (lvstore_audit_wait(store, &err) < 0)
		FAIL("%s", err.message);
	device_hurry(true);
	graft_learn_outcome();
	for (struct volume *volume = volumes; volume < volumes + SIM_VOLUMES; volume++) {
		if (volume->fate && !volume_find(volume) != !volume_find(volume->fate))
			FAIL("only one of %s and %s is there", volume->name, volume->fate->name);
		volume->fate = NULL;
	}
	for (struct volume *volume = volumes; volume < volumes + SIM_VOLUMES; volume++) {
		if (volume->existence == UNCERTAIN)
			volume->existence = volume_find(volume) ? PRESENT : ABSENT;
		if (volume->existence == PRESENT && !volume_find(volume))
			FAIL("%s has gone", volume->name);
		if (volume->existence == PRESENT)
			admin_restore_size_wait(volume);
		if (volume->existence == PRESENT)
			volume_verify_wait(volume);
		if (volume->existence == PRESENT)
			check_stream(volume);
		count += volume->existence == PRESENT;
	}
	if (lvstore_volume_at(store, count))
		FAIL("a deleted volume is back");
	device_hurry(false);
}

/* Now and then the crash comes while the store is closing, or not at all. */
static void run_until_crash_wait(struct lvstore *store)
{
	unsigned pace = 8 << random_below(5);

	device_arm(random_crash(), random_below(random_one_in(200) ? 8000 : 8 << random_below(7)));
	device_trouble(base, random_one_in(2) ? 8 << random_below(5) : 0);
	guests_start(store);
	while (!device_crashed() && !random_one_in(100)) {
		lvstore_unlock(store); /* for streams */
		guests_pass_time_wait(random_below(pace));
		CHECK_EQ(lvstore_lock_wait(store, NULL), 0);
		if (!device_crashed() && random_one_in(8))
			store = take_over_try_wait(store);
		else if (!device_crashed())
			admin_act_wait(store);
	}
	guests_stop_wait();
	close_wait(store);
	device_trouble(base, 0);
	guests_end_doubt();
	count_crash(false);
}

/* With every volume gone, all space must be free; and a destroyed store must stay so. */
static void empty_and_destroy_wait(struct lvstore *store)
{
	guests_stop_wait();
	for (struct volume *volume = volumes; volume < volumes + SIM_VOLUMES; volume++) {
		if (volume->existence)
			CHECK_EQ(lvol_delete_wait(volume_find(volume), &err), 0);
		volume->existence = ABSENT;
	}
	CHECK_EQ(lvstore_info(store).free_clusters, lvstore_info(store).total_clusters);
	CHECK_EQ(lvstore_destroy_wait(store, &err), 0);
	lvstore_unlock(store);
	device_crash(CRASH_POWER_CUT);
	count_crash(false);
	CHECK_EQ(lvstore_open_wait(base, LVSTORE_SERVE, &store, &err), -ENOENT);
}

static void cache_lost(struct bdev *bdev)
{
	(void)bdev;
	guests_lose_cache();
}

/* Some stores are too small for a thick volume, and fill up all the time. */
static void live_one_store_wait(void)
{
	static const unsigned cluster_sizes[] = {4 * KiB, 16 * KiB, 64 * KiB, 64 * KiB};
	struct lvstore_options options = {
		.name = "sim",
		.cluster_size = cluster_sizes[random_below(ARRAY_SIZE(cluster_sizes))],
		.clear = random_below(3)};
	uint64_t data_clusters =
		random_one_in(2) ? random_between(4, 16) : VOLUME_CLUSTERS + random_below(24);
	uint64_t overhead_bytes = 416 * KiB;
	struct lvstore *store;

	cluster_sectors = options.cluster_size / SECTOR_SIZE;
	base = device_create_wait(&(struct device_options){
		.name = "disk",
		.size = overhead_bytes + (data_clusters + 1) * options.cluster_size,
		.vouches = !random_one_in(4),
		.unmap_poisons = random_one_in(4),
		.has_write_zeroes = !random_one_in(4),
		.tells_holes = random_one_in(4),
		.native_fua = random_one_in(2),
		.cache_lost = cache_lost});
	images_create_wait();
	if (lvstore_create_wait(base, &options, &store, &err) < 0)
		FAIL("%s", err.message);
	for (uint64_t end = tally.power_cuts + CRASHES_PER_STORE; tally.power_cuts < end;) {
		run_until_crash_wait(store);
		store = recover_wait();
		verify_wait(store);
	}
	empty_and_destroy_wait(store);
	images_destroy_wait();
	device_destroy_wait(base);
}

static int simulate_wait(void *power_cuts)
{
	while (tally.power_cuts < *(uint64_t *)power_cuts)
		live_one_store_wait();

	json_auto_t *report = json_object();

#define REPORT_OF(counts, field) \
	json_object_set_new(report, #field, json_integer((json_int_t)(counts).field))
#define REPORT(field) REPORT_OF(tally, field)
	REPORT(power_cuts);
	REPORT(in_recovery);
	REPORT(after_kill);
	REPORT(kills);
	REPORT_OF(device_tally, lost_caches);
	REPORT_OF(device_tally, failed_flushes);
	REPORT_OF(device_tally, failed_writes);
	REPORT_OF(device_tally, full_bases);
	REPORT(revivals);
	REPORT(requests);
	REPORT(full);
	REPORT(space_waits);
	REPORT(operations);
	REPORT(groups_cut);
	REPORT(grafts);
	REPORT(grafts_cut);
	REPORT(streams_resumed);
	REPORT(streams_done);
	REPORT(take_overs);
	REPORT(failed_take_overs);
	REPORT(taken_uncommitted);
	REPORT(taken_pending);
	REPORT(taken_failed);
	json_dumpf(report, stdout, 0);
	putchar('\n');
	return 0;
}

int main(int argc, char **argv)
{
	return simulation_main(argc, argv, "lvsim SEED POWER_CUTS", simulate_wait);
}
