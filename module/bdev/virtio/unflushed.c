/* Looking for unflushed writes after an outage, and telling of those that a flush has dropped. */
#include "initiator.h"

#include <inttypes.h>
#include <penstock/app.h>
#include <penstock/env.h>

#define MAX_READ_TRIES 16

struct check {
	struct initiator_disk *disk;
	struct error *err;
};

static bool read_wait(void *arg, uint64_t offset, void *data, uint32_t length)
{
	const struct check *check = arg;
	struct initiator_disk *disk = check->disk;
	const struct initiator_dialect *dialect = &disk->initiator->driver->dialect;
	struct bdev_io io = {.op = BDEV_READ, .offset = offset, .length = length};
	_Alignas(uint64_t) char request[INITIATOR_REQUEST_BYTES],
		response[INITIATOR_RESPONSE_BYTES];
	int status = -EAGAIN;

	dialect->encode(disk, &io, &(struct exchange){.request = request});
	for (unsigned tries = 0; status == -EAGAIN && tries < MAX_READ_TRIES; tries++) {
		struct initiator_command command = {request, response, data, length, false};

		if (initiator_command_wait(disk->initiator, &command, check->err))
			return false;
		status = dialect->decode(disk, &io, response);
	}
	return !status;
}

/* Writes that are found stay on record, since they are no more durable than before. */
static void check_disk_wait(struct initiator_disk *disk, struct error *err)
{
	struct unflushed *record = disk->bdev.unflushed;
	struct unflushed_reader reader = {.read_wait = read_wait,
					  .arg = &(struct check){disk, err}};
	uint64_t count = unflushed_count(record);
	const char *fault = count ? unflushed_read_back_wait(record, reader) : NULL;

	if (!count || disk->initiator->link->loss.code)
		return;
	if (fault) {
		AUTO_FREE char *why = string_printf("its device was reset, and %s", fault);

		bdev_cache_lost(&disk->bdev, count, why);
		unflushed_cover(record, env_ticks());
	} else {
		log_notice("bdev %s: its device was reset with %" PRIu64
			   " unflushed write%s; reading back shows that none was lost",
			   disk->bdev.name, count, count == 1 ? "" : "s");
	}
}

int unflushed_check_wait(struct initiator *initiator, struct error *err)
{
	for (unsigned target = 0; target < INITIATOR_MAX_TARGETS; target++) {
		struct initiator_disk *disk = initiator_find_disk(initiator, target);

		if (!disk || !disk->bdev.unflushed || !list_is_linked(&disk->bdev.link))
			continue;
		ref_hold(&disk->bdev.ref);
		check_disk_wait(disk, err);
		ref_release(&disk->bdev.ref);
	}
	*err = initiator->link->loss;
	return err->code;
}

void unflushed_tell_failure(struct initiator_disk *disk)
{
	uint64_t now_ticks = env_ticks();
	struct error err;

	if (!load_once(disk->owes_flush_error) || !list_is_linked(&disk->bdev.link))
		return;
	if (app_is_stopping()) {
		error_set(&err, -EIO, "bdev %s could not be flushed", disk->bdev.name);
		app_fail_at_exit(&err);
	}
	log_limited(&disk->log_limit, LOG_LEVEL_ERROR,
		    "bdev %s may have lost writes: its device did not flush them. Each user's next "
		    "flush fails; check the file systems on it",
		    disk->bdev.name);
	bdev_pass_cache_loss(&disk->bdev);
	unflushed_cover(disk->bdev.unflushed, now_ticks);
	store_release(disk->owes_flush_error, false);
}

void unflushed_flush_wait(struct initiator_disk *disk)
{
	struct error err;

	unflushed_tell_failure(disk);
	store_once(disk->is_parting, true);
	if (bdev_last_flush_wait(&disk->bdev, unflushed_count(disk->bdev.unflushed), &err) &&
	    app_is_stopping())
		app_fail_at_exit(&err);
	store_once(disk->is_parting, false);
}
