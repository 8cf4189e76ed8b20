/*
 * bdev_nvme_send_cmd. A command that may change a namespace is sent only while that has no bdev: it
 * is refused if the bdev has a user, and otherwise the bdev is removed first and made again after.
 */
#include "drive.h"
#include "raw.h"
#include "remote.h"
#include "remote_rpc.h"

#include <inttypes.h>
#include <penstock/bdev_guard.h>
#include <penstock/rpc.h>
#include <string.h>

#define MOST_BYTES MiB
#define SLOW_TIMEOUT_US UINT64_C(3600000000) /* a reset in the middle of a format does no good */
#define DRAIN_PERIOD_US 1000

struct send_args {
	const char *name, *cmdbuf, *data;
	enum { COMMAND_ADMIN, COMMAND_IO } cmd_type;
	enum { TO_HOST, TO_CONTROLLER } data_direction;
	uint32_t data_len, timeout_ms;
	bool has_length;
};

static int read_args(const struct send_args *args, struct nvme_raw *raw, struct error *err)
{
	size_t size = 0;
	AUTO_FREE uint8_t *command = raw_decode(args->cmdbuf, &size);

	if (!command || size != sizeof(raw->command))
		return error_set(err, RPC_INVALID_PARAMS,
				 "cmdbuf: it must be a command of 64 bytes, in base64");
	memcpy(&raw->command, command, size);
	raw->to_host = args->data_direction == TO_HOST;
	raw->timeout_us = args->timeout_ms * UINT64_C(1000);
	size = args->data_len;
	raw->data = args->data ? raw_decode(args->data, &size) : zalloc(size + 1);
	raw->length = size;
	if (!raw->data)
		return error_set(err, RPC_INVALID_PARAMS, "data: it is not base64");
	if (args->has_length && size != args->data_len)
		return error_set(err, RPC_INVALID_PARAMS,
				 "data has %zu bytes, and data_len says %u", size, args->data_len);
	if (size && (raw->command.opcode & (NVME_OPCODE_TO_HOST | NVME_OPCODE_TO_CONTROLLER)) ==
			    (raw->to_host ? NVME_OPCODE_TO_CONTROLLER : NVME_OPCODE_TO_HOST))
		return error_set(err, RPC_INVALID_PARAMS,
				 "data_direction: opcode %#x moves its data the other way",
				 raw->command.opcode);
	return 0;
}

/* As SPDK does, it gives a part of a page to one who asks for less than the command brings. */
static int check_length(const struct drive *drive, const struct nvme_raw *raw,
			const struct raw_effect *effect, struct error *err)
{
	uint32_t page_size = drive->info->page_size;
	uint64_t room = raw->to_host ? round_up(raw->length, page_size) : raw->length;

	if (raw->length > drive->info->max_transfer)
		return error_set(err, -EINVAL, "it takes at most %u bytes with one command",
				 drive->info->max_transfer);
	if (effect->has_length && effect->length > room)
		return error_set(err, -EINVAL,
				 "the command moves %" PRIu64 " bytes, and %s gives only %u",
				 effect->length, raw->to_host ? "data_len" : "data", raw->length);
	return 0;
}

static struct disk *find_disk(struct drive *drive, uint32_t nsid)
{
	struct disk *disk;

	list_for_each(disk, &drive->disks, link)
		if (disk->ns.id == nsid || nsid == NVME_ALL_NAMESPACES)
			return disk;
	return NULL;
}

static int check_unused(struct drive *drive, uint32_t nsid, struct error *err)
{
	const struct bdev_desc *desc;
	const struct disk *disk;

	list_for_each(disk, &drive->disks, link) {
		if (disk->ns.id != nsid && nsid != NVME_ALL_NAMESPACES)
			continue;
		list_for_each(desc, &disk->bdev.descs, link)
			return error_set(err, -EBUSY,
					 "it may change the data of bdev %s, which %s is using; "
					 "delete that user first",
					 disk->bdev.name, desc->options.user ?: "a call");
		if (disk->bdev.ref.going)
			return error_set(err, -EBUSY, "bdev %s is being removed", disk->bdev.name);
	}
	return 0;
}

/* A drive with two ports is two controllers, and a command through one reaches both. */
static int check_siblings(const struct drive *drive, uint32_t nsid, struct error *err)
{
	const struct nvme_info *info = drive->info;
	struct drive *other;

	if (!(info->identify.cmic & NVME_CMIC_MULTI_CONTROLLER))
		return 0;
	list_for_each(other, &drives, link) {
		const struct disk *disk = other == drive ? NULL : find_disk(other, nsid);

		if (disk && !strcmp(other->info->serial, info->serial) &&
		    !strcmp(other->info->model, info->model))
			return error_set(
				err, -EBUSY,
				"it may change the data of bdev %s, on another port of the "
				"same drive; detach NVMe controller %s first",
				disk->bdev.name, other->settings.name);
	}
	return 0;
}

static int guard_data_wait(struct drive *drive, uint32_t nsid, struct error *err)
{
	struct bdev_open_options options = {.user = "bdev_nvme_send_cmd"};
	struct bdev_desc *desc;

	/* By ID, since the list may change during a wait. */
	for (uint32_t after = 0; guard_is_watching();) {
		struct disk *each, *disk = NULL;

		list_for_each(each, &drive->disks, link)
			if (each->ns.id > after && (!disk || each->ns.id < disk->ns.id) &&
			    (each->ns.id == nsid || nsid == NVME_ALL_NAMESPACES))
				disk = each;
		if (!disk)
			break;
		after = disk->ns.id;

		int status = bdev_open_wait(&disk->bdev, &options, &desc, err);

		if (status)
			return status;
		status = bdev_guard_overwrite_wait(desc, BDEV_KNOWN_DATA, err);
		bdev_close_wait(desc);
		if (status)
			return status;
	}
	return 0;
}

/* No wait comes between the last look for users and a bdev's removal. */
static int withdraw_disks_wait(struct drive *drive, uint32_t nsid, struct error *err)
{
	int status = check_siblings(drive, nsid, err) ?: check_unused(drive, nsid, err) ?: guard_data_wait(drive, nsid, err);
	struct disk *disk;

	while (!status && (disk = find_disk(drive, nsid)) &&
	       !(status = check_unused(drive, nsid, err)))
		bdev_unregister_wait(&disk->bdev);
	return status;
}

struct sending {
	struct nvme_raw *raw;
	struct nvme_queue *queue;
};

static int send_raw(struct nvme_controller *controller, void *arg, struct error *err)
{
	const struct sending *sending = arg;

	return nvme_send(controller, sending->queue, sending->raw, err);
}

/* The keeper needs the lock to end a command that is stuck, so it is let go while queues drain. */
static int send_locked_wait(struct drive *drive, struct nvme_raw *raw, bool is_io,
			    struct error *err)
{
	struct sending sending = {raw, is_io ? drive->pairs[0]->queue : NULL};

	while (is_io && drive->state == DRIVE_ENABLED && !pairs_hold_wait(drive)) {
		ref_unlock(&drive->ref);
		fiber_sleep_wait(DRAIN_PERIOD_US);
		ref_lock_wait(&drive->ref);
	}
	if (drive->state != DRIVE_ENABLED)
		return error_set(err, -EIO, "it has failed; try bdev_nvme_reset_controller");
	if (is_io)
		pairs_stop_wait(drive);

	int status = drive_call_locked_wait(drive, send_raw, &sending, err);

	if (is_io && nvme_queue_outstanding(sending.queue))
		keeper_recover_locked_wait(drive, err->message);
	else if (is_io)
		pairs_resume_wait(drive, 0);
	condition_broadcast(&drive->changed);
	return status;
}

static int judge_and_send_wait(struct drive *drive, struct nvme_raw *raw, bool is_io,
			       struct raw_effect *effect, struct error *err)
{
	uint32_t nsid = raw->command.nsid, wanted = raw->length;
	const struct disk *disk = nsid == NVME_ALL_NAMESPACES ? NULL : find_disk(drive, nsid);

	if (is_io && !disk)
		return error_set(err, -ENODEV, "cmdbuf: namespace %u is not one of its bdevs",
				 nsid);

	int status = raw_judge(&raw->command, is_io, disk ? disk->ns.block_shift : 0,
			       &drive->info->identify, effect, err)
			     ?: check_length(drive, raw, effect, err);

	if (!status && effect->changed_nsid) {
		effect->rescans = true;
		status = withdraw_disks_wait(drive, effect->changed_nsid, err);
	}
	if (status)
		return status;
	if (!raw->timeout_us && effect->is_slow)
		raw->timeout_us = SLOW_TIMEOUT_US;
	/* The form of its PRPs depends on what the controller will move. */
	if (effect->has_length)
		raw->length = MIN(wanted, effect->length);
	ref_lock_wait(&drive->ref);
	status = send_locked_wait(drive, raw, is_io, err);
	ref_unlock(&drive->ref);
	raw->length = wanted;
	return status;
}

static int send_to_drive_wait(const struct send_args *args, struct nvme_raw *raw, struct error *err)
{
	struct raw_effect effect = {0};
	struct error ignored;

	bdev_examinations_wait(); /* which have bdevs open for a moment */
	if (remote_get(args->name))
		return error_set(err, -ENOTSUP,
				 "NVMe controller %s is on TCP; send commands at its target's host",
				 args->name);

	struct drive *drive = drive_get(args->name, err);

	if (!drive)
		return RPC_INVALID_PARAMS; /* as SPDK's */
	ref_hold(&drive->ref);
	mutex_lock_wait(&drive->disks_lock);

	int status = judge_and_send_wait(drive, raw, args->cmd_type == COMMAND_IO, &effect, err);

	mutex_unlock(&drive->disks_lock);
	/* If this fails, the reset that is due brings another. */
	if (effect.rescans)
		disks_scan_wait(drive, false, &ignored);
	ref_release(&drive->ref);
	return status ? error_prefix(err, "cannot send that to NVMe controller %s", args->name) : 0;
}

static int send_wait(const void *data, json_t **result, struct error *err)
{
	struct nvme_raw raw = {0};
	int status = read_args(data, &raw, err) ?: send_to_drive_wait(data, &raw, err);

	if (!status)
		*result = json_pack("{so so*}", "cpl",
				    raw_encode(&raw.completion, sizeof(raw.completion)), "data",
				    raw.to_host && raw.length ? raw_encode(raw.data, raw.length)
							      : NULL);
	free(raw.data);
	return status;
}

RPC_METHOD(
	bdev_nvme_send_cmd, send_wait, struct send_args, RPC_RUNTIME | RPC_GUARDED,
	"Sends a command to a drive, and returns its completion as `cpl`, whatever the status in that, and its `data`. One that may change a namespace is refused while that is in use.",
	RPC_REQUIRED(name, "The controller"),
	RPC_REQUIRED(cmd_type, "Which queue it is for", RPC_CHOICES("admin", "io")),
	RPC_REQUIRED(data_direction, "To the host, or to the controller",
		     RPC_CHOICES("c2h", "h2c")),
	RPC_REQUIRED(cmdbuf, "The command's 64 bytes in URL-safe base64. Its pointers are ignored"),
	RPC_OPTIONAL(data, "What it takes to the controller, in URL-safe base64", RPC_SECRET),
	RPC_OPTIONAL(data_len, "The bytes that it brings back", RPC_RANGE(0, MOST_BYTES),
		     RPC_GIVEN(has_length)),
	RPC_OPTIONAL(
		timeout_ms,
		"When the drive is reset for lack of an answer. 0 means the admin deadline, or an hour for a format and the like"),
	RPC_UNSUPPORTED(metadata), RPC_ONLY(metadata_len, 0));
