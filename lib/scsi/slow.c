/*
 * The block commands that need memory of their own, or a bdev's control side. One fiber for each
 * LUN runs them in turn, so that a guest cannot make us hold more than one command's buffers.
 */
#include "internal.h"

#include <penstock/env.h>

#define BUFFER_ALIGNMENT 4096
#define MAX_EXTENTS 64 /* in one reply; the initiator asks again for more */

static void back_on_reactor(struct message *message)
{
	struct scsi_task *task = container_of(message, struct scsi_task, io.hop.message);

	if (task->status == SCSI_BUSY)
		task_await_space(task);
	else
		task_finish(task);
}

/* Once the last task is posted, the LUN lasts only until this fiber next waits. */
static void work_wait(struct message *message)
{
	struct scsi_task *task = container_of(message, struct scsi_task, io.hop.message);
	struct scsi_lun *lun = lun_of(task);

	bdev_io_list_append(&lun->backlog, &task->io);
	if (lun->working)
		return;
	lun->working = true;
	while ((task = take_task(&lun->backlog))) {
		fiber_share_wait();
		command_run_wait(task);
		task->io.hop.message.deliver = back_on_reactor;
		reactor_post(reactor_at(task->channel - lun->channels), &task->io.hop.message);
	}
	lun->working = false;
}

enum progress task_hand_to_fiber(struct scsi_task *task)
{
	task->io.hop.message.deliver_wait = work_wait;
	control_post(&task->io.hop.message);
	return UNDER_WAY;
}

/* The functions that return a pointer or a truth value fail the task with NULL or false. */

static uint8_t *allocate_chunks(struct scsi_task *task, unsigned count)
{
	uint8_t *chunks = aligned_alloc(BUFFER_ALIGNMENT, count * CHUNK_BYTES);

	if (!chunks)
		fail(task, SCSI_SENSE_INSUFFICIENT_RESOURCES);
	return chunks;
}

static bool transfer_wait(struct scsi_task *task, enum bdev_op op, unsigned flags, void *buffer,
			  uint64_t offset, uint64_t length)
{
	/* Some devices leave a read's buffer alone, and a miscompare would tell what it held. */
	if (op == BDEV_READ)
		memset(buffer, 0, length);

	struct bdev_io command = {.source = task->io.source, .submitted_ticks = env_ticks()};
	int status =
		bdev_io_for_wait(&command, lun_of(task)->desc, op, flags, buffer, offset, length);

	/* A comparison cannot be made again once some of its blocks may have been overwritten. */
	if (status == -EAGAIN && flags & BDEV_IO_PAUSER && length >> lun_of(task)->block_shift > 1)
		status = -ENOSPC;
	if (status == -EAGAIN)
		task->status = SCSI_BUSY;
	else if (status)
		fail_io(task, op, status);
	return !status;
}

/* A command waits for a rate limit once, with its first chunk. */
static unsigned flags_at(uint64_t position)
{
	return position ? BDEV_IO_SEQUEL : 0;
}

/* `position` is that of these bytes among all that the command compares. */
static bool compare(struct scsi_task *task, const uint8_t *found, const uint8_t *expected,
		    size_t length, uint32_t position)
{
	size_t at = 0;

	if (!memcmp(found, expected, length))
		return true;
	while (found[at] == expected[at])
		at++;
	fail_at(task, SCSI_SENSE_MISCOMPARE, position + at);
	return false;
}

/* Fills `length` bytes with the one block that the initiator has sent. */
static void repeat_block(const struct scsi_task *task, uint8_t *chunk, size_t length)
{
	size_t block_size = lun_shape(lun_of(task)).block_size;

	task_gather(task, 0, chunk, block_size);
	for (size_t at = block_size; at < length; at += block_size)
		memcpy(chunk + at, chunk, block_size);
}

/* write_same() has checked the command, but for what a rate limit allows. */
enum progress write_same_wait(struct scsi_task *task)
{
	struct block_range range = write_same_range(task);
	unsigned shift = lun_of(task)->block_shift;
	uint64_t offset = range.lba << shift, length = range.count << shift;

	if (!check_range(task, range,
			 longest_command(lun_of(task), BDEV_WRITE, MAX_WRITE_SAME_BYTES)))
		return ENDED;

	AUTO_FREE uint8_t *chunk = allocate_chunks(task, 1);

	if (!chunk)
		return ENDED;
	repeat_block(task, chunk, MIN(length, CHUNK_BYTES));
	if (!check_gathered(task))
		return ENDED;
	for (uint64_t at = 0; at < length; at += CHUNK_BYTES)
		if (!transfer_wait(task, BDEV_WRITE, task_write_flags(task, false) | flags_at(at),
				   chunk, offset + at, MIN(length - at, CHUNK_BYTES)))
			break;
	return ENDED;
}

enum byte_check { CHECK_MEDIUM, CHECK_DATA, CHECK_RESERVED, CHECK_ONE_BLOCK };

static void verify_range_wait(struct scsi_task *task, enum byte_check check, uint64_t offset,
			      uint64_t length)
{
	AUTO_FREE uint8_t *found = allocate_chunks(task, 2);

	if (!found)
		return;

	uint8_t *expected = found + CHUNK_BYTES;

	if (check == CHECK_ONE_BLOCK)
		repeat_block(task, expected, MIN(length, CHUNK_BYTES));
	for (uint64_t at = 0; at < length; at += CHUNK_BYTES) {
		size_t part = MIN(length - at, CHUNK_BYTES);

		if (check == CHECK_DATA)
			task_gather(task, at, expected, part);
		if (!transfer_wait(task, BDEV_READ, flags_at(at), found, offset + at, part) ||
		    (check != CHECK_MEDIUM && !compare(task, found, expected, part, at)))
			return;
	}
}

enum progress verify_wait(struct scsi_task *task)
{
	const struct scsi_lun *lun = lun_of(task);
	struct block_range range = range_of(task->cdb);
	enum byte_check check = task->cdb[1] >> 1 & 3;
	uint64_t length = range.count << lun->block_shift;

	if (check == CHECK_RESERVED)
		return fail_field(task, 1);
	if (!check_range(task, range, longest_command(lun, BDEV_READ, MAX_TRANSFER_BYTES)) ||
	    !length)
		return ENDED;
	if (check != CHECK_MEDIUM)
		task->moved_bytes = check == CHECK_DATA ? length : lun_shape(lun).block_size;
	if (task->moved_bytes > task_room(task, true))
		return fail_field(task, range.count_byte);
	verify_range_wait(task, check, range.lba << lun->block_shift, length);
	return ENDED;
}

/* A pause gets requests past rate limits on credit, so one that a guest asks for heeds its bar. */
static void heed_bar_wait(const struct scsi_task *task)
{
	const struct throttle_source *source = task->io.source;

	while (source && throttle_barred_until(source) && !throttle_is_drained(source) &&
	       !lun_of(task)->draining)
		fiber_sleep_wait(THROTTLE_REVIEW_US);
}

/* Pausing the bdev keeps out every other user of it, whatever its reactor or its protocol. */
enum progress compare_and_write_wait(struct scsi_task *task)
{
	const struct scsi_lun *lun = lun_of(task);
	struct block_range range = {scsi_get64(task->cdb + 2), task->cdb[13], 13};
	uint64_t offset = range.lba << lun->block_shift, length = range.count << lun->block_shift;
	unsigned write_flags = task_write_flags(task, task->cdb[1] & SCSI_CDB_FUA);

	if (task_room(task, true) != 2 * length)
		return fail_field(task, range.count_byte);
	if (!check_writable(task) || !check_range(task, range, CHUNK_BYTES) || !length)
		return ENDED;

	AUTO_FREE uint8_t *sent = allocate_chunks(task, 3);

	if (!sent)
		return ENDED;

	uint8_t *found = sent + 2 * length;

	task->moved_bytes = 2 * length;
	task_gather(task, 0, sent, 2 * length);
	if (!check_gathered(task))
		return ENDED;
	heed_bar_wait(task);

	struct bdev *paused = bdev_pause_user_wait(lun->desc);

	if (transfer_wait(task, BDEV_READ, BDEV_IO_PAUSER, found, offset, length) &&
	    compare(task, found, sent, length, 0))
		transfer_wait(task, BDEV_WRITE, BDEV_IO_PAUSER | write_flags, sent + length, offset,
			      length);
	bdev_resume_wait(paused);
	return ENDED;
}

enum progress get_lba_status_wait(struct scsi_task *task)
{
	enum { HEADER_SIZE = 8, DESCRIPTOR_SIZE = 16 };
	const struct scsi_lun *lun = lun_of(task);
	uint64_t lba = scsi_get64(task->cdb + 2), blocks = load_once(lun->blocks);
	uint32_t allowed = scsi_get32(task->cdb + 10);
	uint8_t reply[HEADER_SIZE + MAX_EXTENTS * DESCRIPTOR_SIZE] = {0};
	size_t length = HEADER_SIZE;

	if (lba >= blocks)
		return fail(task, SCSI_SENSE_LBA_OUT_OF_RANGE);
	do {
		uint64_t bytes = MIN(blocks - lba, UINT32_MAX) << lun->block_shift;
		int mapped = lun_is_thin(lun)
				     ? bdev_extent_wait(lun->desc, lba << lun->block_shift, &bytes)
				     : 1;

		if (mapped < 0)
			return fail_io(task, BDEV_READ, mapped);

		/* A block that has space behind any part of it is mapped. */
		uint32_t count = bytes >> lun->block_shift;

		scsi_put64(reply + length, lba);
		scsi_put32(reply + length + 8, MAX(count, 1));
		reply[length + 12] = !mapped && count;
		lba += MAX(count, 1);
		length += DESCRIPTOR_SIZE;
		fiber_share_wait();
	} while (lba < blocks && length + DESCRIPTOR_SIZE <= MIN(allowed, sizeof(reply)));
	scsi_put32(reply, length - 4);
	return task_reply(task, reply, length, allowed);
}
