/*
 * A task's way in and out. It is inside its channel's gate from its start until the transport has
 * been told of its end. A plain READ or WRITE goes straight to the bdev; whatever is unusual about
 * one, an error included, leaves it to the table of commands.
 */
#include "internal.h"

#include <penstock/guest_memory.h>

#define WRITE_BIT (SCSI_READ_10 ^ SCSI_WRITE_10)

_Static_assert(BDEV_READ == false && BDEV_WRITE == true, "`data_out` is the operation");

static ALWAYS_INLINE void finish(struct scsi_task *task)
{
	struct scsi_channel *channel = task->channel;

	task->transport->done(task);
	gate_leave(&channel->gate, 1);
}

void task_finish(struct scsi_task *task)
{
	finish(task);
}

static void retry_or_end(struct bdev_io *io, bool must_end)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);

	task->status = must_end ? SCSI_BUSY : SCSI_GOOD;
	task->moved_bytes = 0;
	if (must_end || command_start(task) == ENDED)
		finish(task);
}

void task_await_space(struct scsi_task *task)
{
	bdev_await_space(task->channel->desc, &task->io, retry_or_end);
}

void task_io_done(struct bdev_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);

	if (unlikely(bdev_io_awaits_space(io, status))) {
		task_await_space(task);
		return;
	}
	if (unlikely(status))
		fail_io(task, io->op, status);
	finish(task);
}

static ALWAYS_INLINE struct bdev_io *fill_io(struct scsi_task *task, enum bdev_op op,
					     unsigned flags, uint64_t offset, uint64_t length,
					     void (*done)(struct bdev_io *, int))
{
	struct bdev_io *io = &task->io;

	io->op = op;
	io->flags = flags;
	io->iov_count = op <= BDEV_WRITE ? task->iov_count : 0;
	io->offset = offset;
	io->length = length;
	io->done = done;
	return io;
}

enum progress task_start_io(struct scsi_task *task, enum bdev_op op, unsigned flags,
			    uint64_t offset, uint64_t length, void (*done)(struct bdev_io *, int))
{
	struct bdev_io *io = fill_io(task, op, flags, offset, length, done);

	if (flags & BDEV_IO_SEQUEL)
		bdev_submit_sequel(bdev_channel(task->channel->desc), io);
	else
		bdev_submit(bdev_channel(task->channel->desc), io);
	return UNDER_WAY;
}

static void flush_done(struct bdev_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);

	task_io_done(io, bdev_flushed(task->channel->desc, io, status));
}

enum progress task_flush(struct scsi_task *task)
{
	return task_start_io(task, BDEV_FLUSH, 0, 0, 0, flush_done);
}

unsigned task_write_flags(const struct scsi_task *task, bool fua)
{
	const struct scsi_lun *lun = lun_of(task);

	return fua || lun_writes_through(lun, load_once(lun->state)) ? BDEV_IO_FUA : 0;
}

enum progress task_reply(struct scsi_task *task, const void *data, size_t length, uint32_t allowed)
{
	length = MIN(length, allowed);
	task->moved_bytes = MIN(length, task_room(task, false));
	iov_scatter(task->io.iov, task->iov_count, 0, data, task->moved_bytes);
	return ENDED;
}

bool check_gathered(struct scsi_task *task)
{
	if (!peer_buffers_are_lost(task->io.iov, task->iov_count))
		return true;
	fail(task, SCSI_SENSE_WRITE_ERROR);
	return false;
}

static __attribute__((noinline)) void submit_any(struct scsi_lun *lun, struct scsi_task *task)
{
	struct scsi_channel *channel = task->channel;

	task->io.source = throttle_source; /* for when it goes on later, or on another thread */
	if (lun_is(lun, PAUSED)) {
		bdev_io_list_append(&channel->held, &task->io);
		return;
	}
	task->moved_bytes = 0;
	gate_enter(&channel->gate, 1);
	if (command_start(task) == ENDED)
		finish(task);
}

/* Nothing here branches on whether it is a read or a write, since guests mix them. */
static ALWAYS_INLINE bool decode_plain(const struct scsi_task *task, struct block_range *range)
{
	const uint8_t *cdb = task->cdb;
	uint8_t as_read = cdb[0] ^ task->data_out * WRITE_BIT;

	if (likely(as_read == SCSI_READ_10)) {
		range->lba = scsi_get32(cdb + 2);
		range->count = scsi_get16(cdb + 7);
		return !(cdb[1] | cdb[6] | cdb[9]);
	}
	range->lba = scsi_get64(cdb + 2);
	range->count = scsi_get32(cdb + 10);
	return as_read == SCSI_READ_16 && !(cdb[1] | cdb[14] | cdb[15]);
}

void scsi_submit(struct scsi_lun *lun, struct scsi_task *task)
{
	ASSERT_REACTOR();

	struct scsi_channel *channel = &lun->channels[reactor_index()];
	uint32_t bytes = task->buffer_bytes, state = load_once(lun->state);
	struct block_range range;

	task->channel = channel;
	task->status = SCSI_GOOD;
	if (unlikely(!decode_plain(task, &range) ||
		     state & ~(MODE_DESCRIPTOR_SENSE | WRITES_THROUGH) || task->absent_lun ||
		     range.count << lun->block_shift != bytes || bytes - 1 >= MAX_TRANSFER_BYTES ||
		     !range_fits(range.lba, range.count, load_once(lun->blocks)))) {
		submit_any(lun, task);
		return;
	}

	unsigned flags = lun_writes_through(lun, state) ? task->data_out * BDEV_IO_FUA : 0;

	task->moved_bytes = bytes;
	gate_enter(&channel->gate, 1);
	bdev_submit(bdev_channel(channel->desc),
		    fill_io(task, task->data_out, flags, range.lba << lun->block_shift, bytes,
			    task_io_done));
}
