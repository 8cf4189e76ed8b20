/* movesim SEED MOVES: moves a disk so often, and each time has something go wrong, or nothing. */
#include "sim.h"

#include "lib/job/internal.h"
#include "module/bdev/move/move.h"

#include <inttypes.h>
#include <penstock/bdev_identity.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define HANG_S 60
#define NEVER_US UINT64_C(3600000000) /* a stall ends by a cancellation or a crash */

struct tally tally;

static struct {
	struct bdev *source, *destination;
	uint64_t size, signature_bytes;
	struct bdev_desc *user;
	struct job *job;
	struct crew pauser;
	bool source_has_failed;

	const struct bdev *saved; /* the side that the state file names */
	unsigned saves_to_pass, saves_to_fail;
} run;

/* The clock must not decide anything: a short wait takes one round, and a long one for ever. */

/* NOLINTBEGIN: the linker's names */
uint64_t __real_env_ticks_from_us(uint64_t us);
uint64_t __wrap_env_ticks_from_us(uint64_t us);
uint64_t __wrap_env_ticks_to_ns(uint64_t ticks);
void __wrap_fiber_share_wait(void);
int __wrap_config_save_wait(struct error *err);
int __wrap_config_rewrite_wait(struct error *err);

uint64_t __wrap_env_ticks_from_us(uint64_t us)
{
	return us < NEVER_US / 8 ? 0 : __real_env_ticks_from_us(us);
}

uint64_t __wrap_env_ticks_to_ns(uint64_t ticks)
{
	(void)ticks;
	return 0;
}

void __wrap_fiber_share_wait(void)
{
	if (random_one_in(4))
		guest_pass_time_wait(random_below(16));
}

/* One that fails may have replaced the file or not. */
int __wrap_config_save_wait(struct error *err)
{
	const struct bdev *side = run.user ? bdev_of(run.user) : run.saved;
	bool fails = !run.saves_to_pass && run.saves_to_fail;

	run.saves_to_pass -= run.saves_to_pass > 0;
	run.saves_to_fail -= fails;
	tally.failed_saves += fails;
	guest_pass_time_wait(random_below(64));
	if (!device_crashed() && (!fails || random_one_in(2)))
		run.saved = side;
	guest_pass_time_wait(random_below(64));
	return fails || device_crashed() ? error_set(err, -EIO, "the state file has failed") : 0;
}

int __wrap_config_rewrite_wait(struct error *err)
{
	return __wrap_config_save_wait(err);
}
/* NOLINTEND */

static void cache_lost(struct bdev *bdev)
{
	if (bdev == run.saved || (run.user && bdev == bdev_of(run.user)))
		guest_lose_cache();
}

static struct bdev *create_wait(const char *name, uint64_t size)
{
	return device_create_wait(&(struct device_options){.name = name,
							   .size = size,
							   .has_write_zeroes = !random_one_in(4),
							   .tells_holes = !random_one_in(4),
							   .native_fua = random_one_in(2),
							   .cache_lost = cache_lost});
}

/* In runs of data, and of holes. */
static void fill(struct bdev *bdev, uint64_t write_number)
{
	uint64_t longest_run = 8 << random_below(9), end = 0;
	bool is_hole = random_one_in(2);

	for (uint64_t sector = 0; sector < bdev->size / SECTOR_SIZE; sector++) {
		if (sector == end) {
			end += random_between(1, longest_run);
			is_hole = !is_hole;
		}
		sector_fill(device_view(bdev) + sector * SECTOR_SIZE,
			    is_hole ? 0 : stamp_of(write_number, sector));
	}
	memcpy(device_medium(bdev), device_view(bdev), bdev->size);
}

static void set_up_wait(void)
{
	uint64_t least = random_one_in(6) ? MiB + 2 * SIGNATURE_BYTES : 3 * SIGNATURE_BYTES;

	memset(&run, 0, sizeof(run));
	run.size = least + random_below(200) * SECTOR_SIZE;
	run.saved = run.source = create_wait("source", run.size);
	run.destination = create_wait("destination",
				      run.size + random_below(2) * random_below(300) * SECTOR_SIZE);
	run.signature_bytes = random_one_in(3) ? SIGNATURE_BYTES : 0;
	fill(run.source, 1);
	fill(run.destination, UINT32_MAX);
	guest_learn(device_view(run.source), run.size);

	struct bdev_open_options options = {.access = BDEV_ACCESS_CLAIM,
					    .is_declaration = !run.signature_bytes,
					    .signature_bytes = run.signature_bytes};

	CHECK_EQ(bdev_open_wait(run.source, &options, &run.user, NULL), 0);
	guest_start(run.user);
	guest_pass_time_wait(random_below(64));
}

static bool has_switched(void)
{
	return bdev_of(run.user) == run.destination;
}

/* The guest has stopped. A range in which the source has failed a write is copied soon after. */
static void check_alike_wait(uint64_t start)
{
	const char *source = device_view(run.source), *destination = device_view(run.destination);

	for (unsigned rounds = 0; memcmp(source + start, destination + start, run.size - start);
	     rounds++) {
		if (device_crashed() || run.job->state != JOB_READY || run.job->error.code)
			return;
		if (!run.source_has_failed || rounds > 10000)
			FAIL("move %" PRIu64 " is ready, and its two sides differ", tally.moves);
		fiber_yield_wait();
	}
}

static void act_when_ready_wait(void)
{
	guest_pass_time_wait(random_below(200));
	guest_stop_wait();
	guest_pass_time_wait(16); /* for the report of a leg that has failed */
	check_alike_wait(run.signature_bytes);
	tally.ready++;
	guest_start(run.user);
	if (run.job->state == JOB_READY)
		job_ask_to_complete(run.job);
}

enum mishap {
	MISHAP_NONE,
	MISHAP_CANCEL,
	MISHAP_DESTINATION_TROUBLE,
	MISHAP_DESTINATION_FAILS,
	MISHAP_DESTINATION_STALLS,
	MISHAP_SOURCE_TROUBLE,
	MISHAP_SOURCE_FAILS,
	MISHAP_PAUSE,
	MISHAP_COUNT
};

/* As a snapshot does. */
static void pause_wait(void *unused)
{
	struct bdev *bdev = bdev_pause_user_wait(run.user);

	(void)unused;
	guest_pass_time_wait(random_below(32));
	bdev_resume_wait(bdev);
}

/* Until the job can no longer be stopped, the guest must not notice what the destination does. */
static void bring_on_wait(enum mishap mishap)
{
	if (mishap == MISHAP_CANCEL) {
		job_abort(run.job, -ECANCELED, "cancelled");
	} else if (mishap == MISHAP_SOURCE_FAILS || mishap == MISHAP_SOURCE_TROUBLE) {
		run.source_has_failed = true;
		if (!has_switched())
			guest_expect_errors();
		device_fail(run.source, mishap == MISHAP_SOURCE_FAILS ? BIT(BDEV_WRITE) : 0);
		device_trouble(run.source, mishap == MISHAP_SOURCE_TROUBLE ? 16 : 0);
	} else if (mishap == MISHAP_PAUSE) {
		crew_add_wait(&run.pauser, pause_wait, NULL);
	} else if (mishap == MISHAP_NONE || run.job->is_committed) {
		return;
	} else if (mishap == MISHAP_DESTINATION_STALLS) {
		device_stall(run.destination, true);
		guest_pass_time_wait(random_below(400));
		job_abort(run.job, -ETIMEDOUT, "stalled");
		if (!run.job->is_committed) {
			guest_stop_wait(); /* none of its requests is left waiting */
			guest_start(run.user);
			tally.stalled++;
		}
		device_stall(run.destination, false);
	} else {
		device_fail(run.destination, mishap == MISHAP_DESTINATION_FAILS ? ~0U : 0);
		device_trouble(run.destination, mishap == MISHAP_DESTINATION_TROUBLE ? 8 : 0);
	}
}

static void calm(struct bdev *bdev)
{
	device_fail(bdev, 0);
	device_trouble(bdev, 0);
}

static void arm(unsigned most_steps)
{
	device_arm(random_one_in(3) ? CRASH_KILL : CRASH_POWER_CUT, random_below(most_steps));
}

static void watch_wait(void)
{
	enum mishap mishap = random_below(MISHAP_COUNT);
	unsigned rounds = random_below(8 << random_below(9));
	bool waits_for_switch = random_one_in(3), crashes_in_switch = random_one_in(3);

	if (random_one_in(6))
		arm(8 << random_below(7));
	while (!job_has_ended(run.job) && !device_crashed()) {
		if (run.job->is_committed) /* its trouble would now be the guest's own */
			calm(run.destination);
		if (run.job->is_committed && crashes_in_switch) {
			arm(8 << random_below(4));
			crashes_in_switch = false;
		}
		if (waits_for_switch ? has_switched() : !rounds--) {
			bring_on_wait(mishap);
			waits_for_switch = false;
			rounds = UINT32_MAX;
		}
		if (run.job->state == JOB_READY && !run.job->is_to_complete)
			act_when_ready_wait();
		fiber_yield_wait();
	}
	tally.crashes_in_switch += device_crashed() && run.job->is_committed;
}

static void check_outcome(void)
{
	const char *destination = device_view(run.destination);

	tally.done += run.job->state == JOB_DONE;
	tally.failed += run.job->state == JOB_FAILED;
	tally.cancelled += run.job->state == JOB_CANCELLED;
	CHECK(run.saved == bdev_of(run.user));
	CHECK_EQ(run.job->state == JOB_DONE, has_switched());
	for (uint64_t at = run.size; has_switched() && at < run.destination->size; at++)
		CHECK_EQ(destination[at], 0);
}

/* What the process would have done after a crash has no effect, since every request fails. */
static void move_once_wait(void)
{
	struct move_options options = {.source = run.source,
				       .destination = run.destination,
				       .timeout_us = NEVER_US,
				       .auto_complete = random_one_in(2)};
	struct error err;
	uint64_t id;

	run.saves_to_pass = random_below(4);
	run.saves_to_fail = random_one_in(4) ? random_between(1, 4) : 0;
	if (move_begin_wait(&options, &id, &err))
		FAIL("%s", err.message);
	run.job = container_of(jobs.prev, struct job, link);
	watch_wait();
	calm(run.source);
	calm(run.destination);
	guest_pass_time_wait(random_below(200));
	if (!device_crashed() && random_one_in(2))
		device_crash(random_one_in(3) ? CRASH_KILL : CRASH_POWER_CUT);
	device_arm(CRASH_NONE, 0);
	if (!device_crashed())
		check_outcome();
}

static void unplug_destination_wait(void *unused)
{
	(void)unused;
	device_unplug_wait(run.destination);
}

static void tear_down_wait(void)
{
	struct bdev_desc *user = run.user;
	enum crash crash = device_crashed();
	struct crew crew = {0};

	job_abort(run.job, -ECANCELED, "the end");
	/* A switch that cannot be saved holds writes until its destination goes. */
	crew_add_wait(&crew, unplug_destination_wait, NULL);
	guest_stop_wait();
	crew_finish_wait(&run.pauser);
	run.user = NULL;
	bdev_close_wait(user);
	crew_finish_wait(&crew);
	device_unplug_wait(run.source);
	while (!job_has_ended(run.job))
		fiber_yield_wait();
	guest_verify(device_view(run.saved), crash);
	tally.kills += crash == CRASH_KILL;
	tally.power_cuts += crash == CRASH_POWER_CUT;
	device_revive();
	device_destroy_wait(run.source);
	device_destroy_wait(run.destination);
	bdev_settings_forget("source", 0);
	bdev_settings_forget("destination", 0);
}

static int simulate_wait(void *moves)
{
	json_auto_t *report = json_object();

	for (; tally.moves < *(uint64_t *)moves; tally.moves++) {
		alarm(HANG_S);
		set_up_wait();
		move_once_wait();
		tear_down_wait();
	}

#define REPORT(field) json_object_set_new(report, #field, json_integer((json_int_t)tally.field))
	REPORT(moves);
	REPORT(done);
	REPORT(failed);
	REPORT(cancelled);
	REPORT(ready);
	REPORT(stalled);
	REPORT(power_cuts);
	REPORT(kills);
	REPORT(crashes_in_switch);
	REPORT(failed_saves);
	REPORT(requests);
	REPORT(overlaps);
	REPORT(changed_buffers);
	REPORT(errors);
	json_dumpf(report, stdout, 0);
	putchar('\n');
	return 0;
}

int main(int argc, char **argv)
{
	return simulation_main(argc, argv, "movesim SEED MOVES", simulate_wait);
}
