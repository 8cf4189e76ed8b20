/*
 * The fiber that watches over a drive: its deadlines, its status, its events and its removal.
 *
 * A late command is aborted. If that does not end it, the controller is reset and every command is
 * sent again. If a reset fails, or resets keep being needed, the drive is failed until an operator
 * resets it. Requests come back to their owners only once the controller has let go of them.
 *
 * Requests may depend on the keeper to end, so it never waits for one: whatever does, such as
 * removing a bdev, gets a fiber of its own.
 */
#include "drive.h"

#include <inttypes.h>
#include <penstock/env.h>
#include <sys/epoll.h>

#define CHECK_PERIOD_US 1000000
#define AGES_PER_TIMEOUT 4
#define MIN_AGE_US 1000
#define MAX_STRIKES 3
/* A reset is forgotten after this and four timeouts, which is longer than a relapse takes. */
#define FORGET_US 10000000

static uint64_t age_us(const struct drive *drive)
{
	return MAX(drive->options.timeout_us / AGES_PER_TIMEOUT, MIN_AGE_US);
}

static void rescan_wait(void *arg)
{
	struct drive *drive = arg;
	struct error err;

	if (disks_scan_wait(drive, false, &err))
		log_error("NVMe controller %s: cannot list its namespaces: %s",
			  drive->settings.name, err.message);
	ref_release(&drive->ref);
}

void keeper_rescan_soon(struct drive *drive)
{
	if (!fiber_spawn(rescan_wait, drive))
		ref_hold(&drive->ref);
}

static int halt(struct nvme_controller *controller, void *arg, struct error *err)
{
	(void)arg;
	(void)err;
	nvme_halt(controller);
	return 0;
}

static int reset(struct nvme_controller *controller, void *arg, struct error *err)
{
	(void)arg;
	return nvme_reset(controller, err);
}

static int save_cache(struct nvme_controller *controller, void *arg, struct error *err)
{
	(void)arg;
	(void)err;
	return nvme_save_cache(controller);
}

static int check(struct nvme_controller *controller, void *arg, struct error *err)
{
	(void)arg;
	return nvme_check(controller, err);
}

struct late_command {
	const struct nvme_queue *queue;
	uint16_t cid;
};

static int abort_command(struct nvme_controller *controller, void *arg, struct error *err)
{
	const struct late_command *late = arg;

	return nvme_abort(controller, late->queue, late->cid, err);
}

/* From here on, the drive's lock is held. */

/* NVMe promises nothing of a cache across a reset, but does across a shutdown that completes. */
static void stop_and_save_wait(struct drive *drive)
{
	pairs_stop_wait(drive);
	if (disks_have_unflushed_writes(drive))
		disks_settle_writes(
			drive, drive_call_locked_wait(drive, save_cache, NULL, NULL),
			"its drive has been reset or has gone, and did not shut down first");
}

static void give_up_wait(struct drive *drive, int failure)
{
	stop_and_save_wait(drive);
	drive_call_locked_wait(drive, halt, NULL, NULL);
	pairs_resume_wait(drive, failure);
	drive->state = DRIVE_FAILED;
}

static void fail_wait(struct drive *drive, const char *why)
{
	log_error("NVMe controller %s has failed, and so will all I/O to it: %s. "
		  "bdev_nvme_reset_controller tries it again",
		  drive->settings.name, why);
	give_up_wait(drive, -EIO);
}

static int reset_wait(struct drive *drive, struct error *err)
{
	drive->state = DRIVE_RESETTING;
	drive->resets++;
	stop_and_save_wait(drive);

	int status = drive_call_locked_wait(drive, reset, NULL, err);

	if (status == -ENODEV) {
		drive->removed = true;
		condition_broadcast(&drive->changed);
	} else if (status) {
		fail_wait(drive, err->message);
	} else {
		pairs_resume_wait(drive, 0);
		drive->state = DRIVE_ENABLED;
		keeper_rescan_soon(drive);
	}
	return status;
}

void keeper_recover_locked_wait(struct drive *drive, const char *why)
{
	uint64_t memory_us = FORGET_US + 4 * drive->options.timeout_us;
	struct error err;

	if (env_ticks() - drive->last_strike_ticks > env_ticks_from_us(memory_us))
		drive->strikes = 0;
	if (++drive->strikes > MAX_STRIKES) {
		AUTO_FREE char *text = string_printf("after %d resets, %s", MAX_STRIKES, why);

		fail_wait(drive, text);
		return;
	}
	log_warning("NVMe controller %s is being reset: %s", drive->settings.name, why);
	reset_wait(drive, &err);
	drive->last_strike_ticks = env_ticks();
}

/* Returns an error where a reset is due. */
static int enforce_deadlines_wait(struct drive *drive, struct error *err)
{
	unsigned most = drive->options.action_on_timeout == TIMEOUT_RESET ? AGES_PER_TIMEOUT
									  : 2 * AGES_PER_TIMEOUT;

	for (unsigned i = 0; i < drive->pair_count; i++) {
		struct late_command late = {.queue = drive->pairs[i]->queue};
		unsigned age = pair_age_wait(drive->pairs[i], &late.cid);

		if (age > most)
			return error_set(err, -ETIMEDOUT,
					 "a command has not completed within %" PRIu64 " ms",
					 most * age_us(drive) / 1000);
		if (age <= AGES_PER_TIMEOUT)
			continue;
		log_limited(&drive->log_limit, LOG_LEVEL_WARNING,
			    "NVMe controller %s: aborting a command that has taken over %" PRIu64
			    " ms",
			    drive->settings.name, drive->options.timeout_us / 1000);
		drive->aborts++;

		int status = drive_call_locked_wait(drive, abort_command, &late, err);

		if (status && status != -EREMOTEIO)
			return status;
	}
	return 0;
}

static void report_health_wait(struct drive *drive)
{
	static const char *const warnings[] = {
		"its spare blocks are running out", "its temperature is out of range",
		"its reliability is degraded", "it has become read-only",
		"the backup for its volatile memory has failed"};
	struct nvme_health_log log;

	if (drive_call_locked_wait(drive, drive_read_health, &log, NULL))
		return;
	for (size_t i = 0; i < ARRAY_SIZE(warnings); i++)
		if (log.critical_warning & BIT(i))
			log_limited(&drive->log_limit, LOG_LEVEL_WARNING,
				    "NVMe controller %s warns that %s; see "
				    "bdev_nvme_get_controller_health_info",
				    drive->settings.name, warnings[i]);
}

static void inspect_wait(struct drive *drive)
{
	struct error err;
	int news = drive_call_locked_wait(drive, check, NULL, &err), status = MIN(news, 0);

	if (news == NVME_NEWS_NAMESPACES)
		keeper_rescan_soon(drive);
	else if (news == NVME_NEWS_HEALTH)
		report_health_wait(drive);
	else if (news == NVME_NEWS_ERROR)
		log_limited(&drive->log_limit, LOG_LEVEL_WARNING,
			    "NVMe controller %s has added to its error log", drive->settings.name);
	else if (news == NVME_NEWS_DUPLICATE)
		log_limited(&drive->log_limit, LOG_LEVEL_WARNING,
			    "NVMe controller %s has completed a command twice, and the second was "
			    "ignored; look for newer firmware",
			    drive->settings.name);

	if (!status && env_ticks() >= drive->next_ageing_ticks) {
		if (news != NVME_NEWS_PAUSED)
			status = enforce_deadlines_wait(drive, &err);
		drive->next_ageing_ticks = env_ticks() + env_ticks_from_us(age_us(drive));
	}
	if (status == -ENODEV)
		drive->removed = true;
	else if (status)
		keeper_recover_locked_wait(drive, err.message);
}

static uint64_t rest_us(const struct drive *drive)
{
	uint64_t now = env_ticks(), next = MAX(drive->next_ageing_ticks, now);

	if (drive->state == DRIVE_FAILED)
		return WAIT_FOREVER;
	return MIN(env_ticks_to_ns(next - now) / 1000 + 1, CHECK_PERIOD_US);
}

static void keep_wait(void *arg)
{
	struct drive *drive = arg;

	while (!drive->dismissed && !drive->removed) {
		ref_lock_wait(&drive->ref);
		if (drive->state == DRIVE_ENABLED)
			inspect_wait(drive);
		ref_unlock(&drive->ref);
		if (!drive->dismissed && !drive->removed)
			condition_wait(&drive->changed, rest_us(drive));
	}
	watch_stop(&drive->removal);
	if (!drive->dismissed) {
		log_error("NVMe controller %s at %s is being removed, and its bdevs with it",
			  drive->settings.name, drive->settings.traddr);
		ref_lock_wait(&drive->ref);
		give_up_wait(drive, -ENODEV);
		ref_unlock(&drive->ref);
		drive_begin_detach_wait(drive);
	}
	ref_release(&drive->ref);
}

static void notice_removal(struct watch *watch, uint32_t events)
{
	struct drive *drive = container_of(watch, struct drive, removal);

	(void)events;
	watch_stop(watch);
	drive->removed = true;
	condition_broadcast(&drive->changed);
}

int keeper_start(struct drive *drive, struct error *err)
{
	int fd = drive->info->link->removal_fd;

	drive->removal.ready = notice_removal;
	if ((fd >= 0 && watch_start(&drive->removal, fd, EPOLLIN)) ||
	    fiber_spawn(keep_wait, drive)) {
		watch_stop(&drive->removal);
		return error_set(err, -ENOMEM, "no memory is left to watch it");
	}
	ref_hold(&drive->ref);
	return 0;
}

void keeper_dismiss(struct drive *drive)
{
	drive->dismissed = true;
	condition_broadcast(&drive->changed);
}

int keeper_reset_wait(struct drive *drive, struct error *err)
{
	ref_lock_wait(&drive->ref);
	drive->strikes = 0;

	int status = drive->removed ? error_set(err, -ENODEV, "it is being removed")
				    : reset_wait(drive, err);

	ref_unlock(&drive->ref);
	condition_broadcast(&drive->changed);
	return status;
}
