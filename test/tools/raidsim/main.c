/* raidsim SEED CRASHES: makes mirrors, and crashes them so often in all. */
#include "lib/rpc/internal.h"
#include "sim.h"

#include <stdio.h>
#include <string.h>

#define CRASHES_PER_ARRAY 25
#define MAX_DISKS 3

struct tally tally;

static const char *const names[MAX_DISKS] = {"a", "b", "c"};
static struct bdev *disks[MAX_DISKS];
static unsigned disk_count;
static bool has_superblock, has_state_file;
static json_t *state_file; /* the array's call */

static bool has_faults;
static unsigned whole_disks; /* BIT(index), when a request was last acknowledged */
static bool loss_is_unrecorded;

static struct raid1 *running(void)
{
	struct bdev *bdev = bdev_find(ARRAY_NAME);

	return bdev ? raid1_of(bdev) : NULL;
}

bool is_troubled(void)
{
	return has_faults || device_crashed() || !running() || running()->is_unverified;
}

static unsigned disk_of(const struct leg *leg)
{
	return leg->waiter.name[0] - 'a';
}

void note_whole_legs(void)
{
	const struct raid1 *raid1 = running();

	if (!raid1 || device_crashed())
		return;
	if (raid1->claimed == whole_legs(raid1))
		loss_is_unrecorded = false;
	if (raid1->is_unverified)
		return;
	whole_disks = 0;
	for_each_leg(slot, whole_legs(raid1))
		whole_disks |= BIT(disk_of(leg_at(raid1, slot)));
}

/* The state file. */

static void save_state(void)
{
	const struct array *array = array_find(ARRAY_NAME);
	json_auto_t *calls = json_array();

	if (!has_state_file || !array || device_crashed())
		return;
	array_kind.save(&array->config, calls);
	json_decref(state_file);
	state_file = json_incref(json_object_get(json_array_get(calls, 0), "params"));
}

int save_simulated_state_wait(struct error *err)
{
	if (!has_state_file)
		return 0;
	guest_pass_time_wait(random_below(20));
	save_state();
	guest_pass_time_wait(random_below(20));
	return device_crashed() ? error_set(err, -EIO, "the host has crashed") : 0;
}

/* The clock must not decide anything; see build.mk. */

void __wrap_fiber_share_wait(void);						 /* NOLINT */
void __wrap_fiber_yield_wait(void);						 /* NOLINT */
void __wrap_fiber_sleep_wait(uint64_t us);					 /* NOLINT */
int __wrap_rpc_condition_wait(struct condition *condition, uint64_t timeout_us); /* NOLINT */

void __wrap_fiber_share_wait(void) /* NOLINT */
{
	if (random_one_in(4))
		guest_pass_time_wait(random_below(16));
}

void __wrap_fiber_yield_wait(void) /* NOLINT */
{
	guest_pass_time_wait(1);
}

void __wrap_fiber_sleep_wait(uint64_t us) /* NOLINT */
{
	(void)us;
	guest_pass_time_wait(8);
}

int __wrap_rpc_condition_wait(struct condition *condition, uint64_t timeout_us) /* NOLINT */
{
	(void)timeout_us;
	return condition_wait(condition, WAIT_FOREVER);
}

/* The operator. */

static int call_wait(const char *method, json_t *params)
{
	json_auto_t *result = NULL, *own = params;
	struct error err;
	int rc = rpc_call_from_wait(RPC_FROM_STATE, method, own, &result, &err);

	if (rc)
		log_notice("%s: %s", method, err.message);
	return rc;
}

static int change_wait(const char *method, json_t *params)
{
	int rc = call_wait(method, params);

	save_state();
	return rc;
}

static int add_wait(unsigned disk)
{
	return change_wait("bdev_raid_add_base_bdev",
			   json_pack("{ss ss}", "raid_bdev", ARRAY_NAME, "base_bdev", names[disk]));
}

static int create_wait(void)
{
	json_t *bases = json_array();

	assert(disk_count <= MAX_DISKS);
	for (unsigned i = 0; i < disk_count; i++)
		json_array_append_new(bases, json_string(names[i]));
	return change_wait("bdev_raid_create",
			   json_pack("{ss ss so sb}", "name", ARRAY_NAME, "raid_level", "raid1",
				     "base_bdevs", bases, "superblock", has_superblock));
}

static void plug_wait(unsigned disk)
{
	if (!bdev_find(names[disk]))
		device_plug_wait(disks[disk]);
}

static void end_faults(void)
{
	for (unsigned i = 0; i < disk_count; i++) {
		device_trouble(disks[i], 0);
		device_fail(disks[i], 0);
	}
}

static void await_jobs_wait(void)
{
	while (running() && running()->is_mending)
		guest_pass_time_wait(1);
}

static void check_alike(void)
{
	const struct raid1 *raid1 = running();

	if (!raid1 || device_crashed() || raid1->alike_until != ALL_ALIKE)
		return;

	uint32_t whole = whole_legs(raid1);
	uint64_t offset = data_offset(raid1->disk.array);
	unsigned first = disk_of(leg_at(raid1, first_of(whole)));

	for_each_leg(slot, whole & (whole - 1))
		if (memcmp(device_view(disks[first]) + offset,
			   device_view(disks[disk_of(leg_at(raid1, slot))]) + offset, ARRAY_BYTES))
			FAIL("%s and %s are said to be alike, and differ", names[first],
			     leg_at(raid1, slot)->waiter.name);
	tally.alike_checks += is_several(whole);
}

/* With every disk sound and given back, the mirror must become whole under its guest. */
static void heal_wait(void)
{
	end_faults();
	guest_drain_wait();
	guest_run(true);
	for (unsigned turn = 0; turn < 2; turn++) {
		for (unsigned i = 0; i < disk_count; i++) {
			plug_wait(i);
			add_wait(i);
		}
		guest_pass_time_wait(8);
		await_jobs_wait();
	}
	guest_drain_wait();
	if (!running() || device_crashed() || running()->is_unverified)
		return;
	CHECK_EQ(whole_legs(running()), BIT(disk_count) - 1);
	CHECK_EQ(running()->alike_until, ALL_ALIKE);
	has_faults = false;
	check_alike();
	guest_note_alike();
	if (guest_is_open())
		guest_verify_wait();
}

static void sweep_wait(struct raid1 *raid1)
{
	bdev_hold(&raid1->disk.bdev);
	for (unsigned turns = random_between(1, 3); turns--;)
		intent_sweep_wait(raid1, false);
	bdev_release(&raid1->disk.bdev);
	tally.sweeps++;
}

static void act_wait(void)
{
	unsigned disk = random_below(disk_count);
	const struct leg *leg = leg_find(names[disk]);
	bool is_behind = leg && running()->record.members[slot_of(leg)].state == MEMBER_BEHIND;

	switch (random_below(16)) {
	case 0:
		tally.unplugs++;
		device_unplug_wait(disks[disk]);
		break;
	case 1:
		has_faults = true;
		device_fail(disks[disk], random_below(BIT(BDEV_OP_COUNT)));
		break;
	case 2:
		has_faults = true;
		device_trouble(disks[disk], 8 << random_below(4));
		break;
	case 3:
		if (!running()->is_unverified && random_one_in(2))
			tally.replacements += !change_wait("bdev_raid_remove_base_bdev",
							   json_pack("{ss}", "name", names[disk]));
		break;
	case 4 ... 5:
		end_faults();
		break;
	case 6 ... 8:
		plug_wait(disk);
		add_wait(disk);
		tally.catch_ups += is_behind && has_superblock;
		break;
	case 9:
		guest_drain_wait();
		await_jobs_wait();
		check_alike();
		break;
	case 10:
		heal_wait();
		break;
	case 11:
		save_state();
		break;
	default:
		sweep_wait(running());
	}
	guest_run(true);
}

/* Crashes and starts. */

static enum crash random_crash(void)
{
	return random_one_in(3) ? CRASH_KILL : CRASH_POWER_CUT;
}

/* After a crash no request reaches a disk, so whatever the array does as it goes is lost. */
static void end_daemon_wait(void)
{
	if (!device_crashed())
		device_crash(random_crash());

	enum crash crash = device_crashed();

	guest_close_wait();
	call_wait("bdev_raid_delete", json_pack("{ss}", "name", ARRAY_NAME));
	for (unsigned i = 0; i < disk_count; i++) {
		device_unplug_wait(disks[i]);
		bdev_settings_forget(names[i], 0);
	}
	end_faults();
	guest_note_crash(loss_is_unrecorded ? CRASH_POWER_CUT : crash);
	loss_is_unrecorded = has_faults = false;
	*(crash == CRASH_KILL ? &tally.kills : &tally.power_cuts) += 1;
	device_revive();
}

static void start_daemon_wait(void)
{
	unsigned first = random_below(disk_count);
	unsigned absent = random_one_in(2) ? random_below(BIT(disk_count)) : 0;

	if (has_state_file)
		CHECK_EQ(call_wait("bdev_raid_create", json_incref(state_file)), 0);
	for (unsigned i = 0; i < disk_count; i++)
		if (!(absent & BIT((first + i) % disk_count)))
			plug_wait((first + i) % disk_count);
	if (!has_state_file && (!has_superblock || random_one_in(2)))
		create_wait();
	rpc_subsystems_settle_wait();
	if (running()) {
		tally.degraded_starts += absent != 0;
		return;
	}
	tally.refused_starts++;
	for (unsigned i = 0; i < disk_count; i++)
		plug_wait(i);
	if (!running() && !device_crashed())
		FAIL("it does not start with all its disks: %s", array_find(ARRAY_NAME)->obstacle);
}

/* Where the array cannot know which leg is right, the operator does. */
static void settle_dispute_wait(void)
{
	await_jobs_wait();
	if (!running()->is_unverified || device_crashed())
		return;
	tally.disputes++;
	guest_verify_wait();
	change_wait("bdev_raid_trust_base_bdev",
		    json_pack("{ss}", "name", names[first_of(whole_disks)]));
}

static void run_daemon_wait(void)
{
	unsigned pace = 16 << random_below(5);

	device_arm(random_one_in(4) ? random_crash() : CRASH_NONE, random_below(24));
	start_daemon_wait();
	if (device_crashed()) {
		tally.in_start++;
		return;
	}
	guest_open_wait(&running()->disk.bdev);
	guest_verify_wait();
	if (running()->is_unverified)
		settle_dispute_wait();
	if (!device_crashed())
		device_arm(random_crash(), random_below(32 << random_below(8)));
	guest_run(true);
	while (!device_crashed() && guest_is_open() && !random_one_in(40)) {
		guest_pass_time_wait(random_below(pace));
		if (!device_crashed() && guest_is_open())
			act_wait();
	}
}

static void report_loss(struct bdev *disk)
{
	loss_is_unrecorded = true;
	bdev_cache_lost(disk, 1, "the simulation has reset it");
}

static void live_one_array_wait(void)
{
	disk_count = random_one_in(3) ? 3 : 2;
	has_superblock = !random_one_in(3);
	has_state_file = random_one_in(2) || (!has_superblock && random_one_in(2));
	for (unsigned i = 0; i < disk_count; i++)
		disks[i] = device_create_wait(&(struct device_options){
			.name = names[i],
			.size = ARRAY_BYTES + (has_superblock ? SUPERBLOCK_AREA : 0),
			.has_write_zeroes = !random_one_in(4),
			.tells_holes = random_one_in(8),
			.native_fua = random_one_in(2),
			.cache_lost = report_loss});
	guest_forget_all();
	CHECK_EQ(create_wait(), 0);
	heal_wait();
	save_state();
	note_whole_legs();
	end_daemon_wait();
	for (unsigned i = 0; i < CRASHES_PER_ARRAY; i++) {
		run_daemon_wait();
		end_daemon_wait();
	}
	for (unsigned i = 0; i < disk_count; i++)
		device_destroy_wait(disks[i]);
}

static int simulate_wait(void *crashes)
{
	struct error err;

	CHECK_EQ(rpc_subsystems_start_wait(&err), 0);
	while (tally.power_cuts + tally.kills < *(uint64_t *)crashes)
		live_one_array_wait();
	rpc_subsystems_stop_wait();
	json_decref(state_file);

	json_auto_t *report = json_object();

#define REPORT(of, field) json_object_set_new(report, #field, json_integer((json_int_t)(of).field))
	REPORT(tally, power_cuts);
	REPORT(tally, kills);
	REPORT(tally, in_start);
	REPORT(tally, requests);
	REPORT(tally, failed_requests);
	REPORT(tally, degraded_starts);
	REPORT(tally, refused_starts);
	REPORT(tally, disputes);
	REPORT(tally, catch_ups);
	REPORT(tally, replacements);
	REPORT(tally, unplugs);
	REPORT(tally, alike_checks);
	REPORT(tally, sweeps);
	REPORT(device_tally, lost_caches);
	json_dumpf(report, stdout, 0);
	putchar('\n');
	return 0;
}

int main(int argc, char **argv)
{
	return simulation_main(argc, argv, "raidsim SEED CRASHES", simulate_wait);
}
