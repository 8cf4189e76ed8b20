/* The block commands (SBC-3) that a reactor carries out by itself. */
#include "internal.h"

#define NO_DATA_OUT_BUFFER 0x01 /* in byte 1 of WRITE SAME (16) */
#define UNMAP_HEADER_SIZE 8
#define UNMAP_DESCRIPTOR_SIZE 16

struct block_range range_of(const uint8_t *cdb)
{
	switch (cdb_length(cdb[0])) {
	case 6:
		return (struct block_range){scsi_get32(cdb) & 0x1fffff, cdb[4] ? cdb[4] : 256, 4};
	case 10:
		return (struct block_range){scsi_get32(cdb + 2), scsi_get16(cdb + 7), 7};
	case 12:
		return (struct block_range){scsi_get32(cdb + 2), scsi_get32(cdb + 6), 6};
	default:
		return (struct block_range){scsi_get64(cdb + 2), scsi_get32(cdb + 10), 10};
	}
}

bool check_range(struct scsi_task *task, struct block_range range, uint64_t max_bytes)
{
	const struct scsi_lun *lun = lun_of(task);
	uint64_t blocks = load_once(lun->blocks);

	if (range.lba >= blocks || range.count > blocks - range.lba)
		fail(task, SCSI_SENSE_LBA_OUT_OF_RANGE);
	else if (range.count > max_bytes >> lun->block_shift)
		fail_field(task, range.count_byte);
	return task->status == SCSI_GOOD;
}

bool check_writable(struct scsi_task *task)
{
	if (lun_shape(lun_of(task)).read_only)
		fail(task, SCSI_SENSE_WRITE_PROTECTED);
	else if (lun_is(lun_of(task), MODE_WRITE_PROTECT))
		fail(task, SCSI_SENSE_SOFTWARE_WRITE_PROTECTED);
	return task->status == SCSI_GOOD;
}

static enum progress start_range(struct scsi_task *task, enum bdev_op op, unsigned flags,
				 struct block_range range, void (*done)(struct bdev_io *, int))
{
	unsigned shift = lun_of(task)->block_shift;

	return task_start_io(task, op, flags, range.lba << shift, range.count << shift, done);
}

/* READ and WRITE */

static bool asks_for_fua(const uint8_t *cdb)
{
	return cdb_length(cdb[0]) > 6 && cdb[1] & SCSI_CDB_FUA;
}

/* Whether there is anything to transfer. If so, the buffer is now exactly that long. */
static bool prepare_transfer(struct scsi_task *task, bool data_out)
{
	struct block_range range = range_of(task->cdb);

	if (!check_range(task, range, MIN(task_room(task, data_out), MAX_TRANSFER_BYTES)) ||
	    !range.count)
		return false;
	task->moved_bytes = range.count << lun_of(task)->block_shift;
	if (task->moved_bytes < task->buffer_bytes)
		task->transport->shorten(task, task->moved_bytes);
	return true;
}

static void read_after_flush(struct bdev_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);

	if (status)
		task_io_done(io, status);
	else
		start_range(task, BDEV_READ, BDEV_IO_SEQUEL, range_of(task->cdb), task_io_done);
}

/* With FUA, what is read must be on the medium. */
enum progress read_blocks(struct scsi_task *task)
{
	if (!prepare_transfer(task, false))
		return ENDED;
	if (asks_for_fua(task->cdb))
		return task_start_io(task, BDEV_FLUSH, 0, 0, 0, read_after_flush);
	return start_range(task, BDEV_READ, 0, range_of(task->cdb), task_io_done);
}

enum progress write_blocks(struct scsi_task *task)
{
	if (!check_writable(task) || !prepare_transfer(task, true))
		return ENDED;
	return start_range(task, BDEV_WRITE, task_write_flags(task, asks_for_fua(task->cdb)),
			   range_of(task->cdb), task_io_done);
}

enum progress synchronize_cache(struct scsi_task *task)
{
	if (!check_range(task, range_of(task->cdb), UINT64_MAX))
		return ENDED;
	lun_cache_is_known(lun_of(task));
	return task_flush(task);
}

/* There is no motor: a stop writes the cache back, and the disk stays ready. */
enum progress start_stop_unit(struct scsi_task *task)
{
	enum { START = 0x01, LOAD_OR_EJECT = 0x02, NO_FLUSH = 0x04, POWER_CONDITION = 0xf0 };
	uint8_t request = task->cdb[4];

	if (request & LOAD_OR_EJECT && !(request & POWER_CONDITION))
		return fail_field(task, 4);
	if (request & NO_FLUSH || (request & (POWER_CONDITION | START)) == START)
		return ENDED;
	return task_flush(task);
}

/* WRITE SAME */

struct block_range write_same_range(const struct scsi_task *task)
{
	struct block_range range = range_of(task->cdb);
	uint64_t blocks = load_once(lun_of(task)->blocks);

	if (!range.count && range.lba < blocks)
		range.count = blocks - range.lba;
	return range;
}

static bool holds_only_zeros(const struct scsi_task *task)
{
	static const uint8_t zeros[512];
	uint8_t part[sizeof(zeros)];

	for (size_t at = 0; at < task->moved_bytes; at += sizeof(part)) {
		task_gather(task, at, part, sizeof(part));
		if (memcmp(part, zeros, sizeof(part)) != 0)
			return false;
	}
	return true;
}

/* The blocks must read back as what was sent, so only zeros can be unmapped. */
enum progress write_same(struct scsi_task *task)
{
	struct block_range range = write_same_range(task);
	uint32_t bytes = task->cdb[1] & NO_DATA_OUT_BUFFER ? 0 : lun_shape(lun_of(task)).block_size;
	unsigned may_unmap = task->cdb[1] & SCSI_CDB_UNMAP ? BDEV_IO_MAY_UNMAP : 0;

	if (!check_writable(task) ||
	    !check_range(task, range, MAX_CLEARED_BLOCKS << lun_of(task)->block_shift))
		return ENDED;
	if (task_room(task, true) != bytes)
		return fail(task, SCSI_SENSE_INVALID_FIELD_IN_CDB);
	task->moved_bytes = bytes;
	if (!holds_only_zeros(task))
		return task_hand_to_fiber(task);
	if (!check_gathered(task))
		return ENDED;
	return start_range(task, BDEV_WRITE_ZEROES, task_write_flags(task, false) | may_unmap,
			   range, task_io_done);
}

/* UNMAP */

static size_t unmap_descriptor_offset(unsigned index)
{
	return UNMAP_HEADER_SIZE + (size_t)index * UNMAP_DESCRIPTOR_SIZE;
}

/* The list stays in the initiator's memory, where it can change, so each reading is checked. */
static bool read_unmap_descriptor(struct scsi_task *task, unsigned index, struct block_range *range)
{
	uint8_t descriptor[UNMAP_DESCRIPTOR_SIZE];

	task_gather(task, unmap_descriptor_offset(index), descriptor, sizeof(descriptor));
	*range = (struct block_range){.lba = scsi_get64(descriptor),
				      .count = scsi_get32(descriptor + 8)};
	if (range_fits(range->lba, range->count, load_once(lun_of(task)->blocks)))
		return true;
	fail(task, SCSI_SENSE_LBA_OUT_OF_RANGE);
	return false;
}

/* Where the bdev answers at once this recurses, at most MAX_UNMAP_DESCRIPTORS deep. */
static void unmap_next(struct bdev_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);
	unsigned flags = task_write_flags(task, false) | (task->unmap.next ? BDEV_IO_SEQUEL : 0);
	struct block_range range;

	if (status || task->unmap.next == task->unmap.count ||
	    !read_unmap_descriptor(task, task->unmap.next++, &range))
		task_io_done(io, status);
	else
		start_range(task, BDEV_UNMAP, flags, range, unmap_next);
}

static bool check_unmap_descriptors(struct scsi_task *task, unsigned count)
{
	struct block_range range;
	uint64_t total = 0;

	for (unsigned i = 0; i < count; i++) {
		if (!read_unmap_descriptor(task, i, &range))
			return false;
		total += range.count;
		if (total > MAX_CLEARED_BLOCKS) {
			fail_at(task, SCSI_SENSE_INVALID_PARAMETER, unmap_descriptor_offset(i) + 8);
			return false;
		}
	}
	return true;
}

enum progress unmap(struct scsi_task *task)
{
	uint32_t length = scsi_get16(task->cdb + 7);
	uint8_t header[UNMAP_HEADER_SIZE];

	if (!check_writable(task) || !length)
		return ENDED;
	if (length > task_room(task, true))
		return fail_field(task, 7);
	if (length < sizeof(header))
		return fail(task, SCSI_SENSE_PARAMETER_LIST_LENGTH);
	task_gather(task, 0, header, sizeof(header));

	/* A descriptor that is cut short is ignored (SBC-3, 5.28.2). */
	unsigned count =
		MIN(scsi_get16(header + 2), length - sizeof(header)) / UNMAP_DESCRIPTOR_SIZE;

	if (count > MAX_UNMAP_DESCRIPTORS)
		return fail_at(task, SCSI_SENSE_INVALID_PARAMETER, 2);
	if (!check_unmap_descriptors(task, count))
		return ENDED;
	task->moved_bytes = length;
	task->unmap.next = 0;
	task->unmap.count = count;
	unmap_next(&task->io, 0);
	return UNDER_WAY;
}

/* READ CAPACITY */

static uint64_t last_lba(const struct scsi_lun *lun)
{
	uint64_t blocks = load_once(lun->blocks);

	return blocks ? blocks - 1 : 0;
}

enum progress read_capacity_10(struct scsi_task *task)
{
	const struct scsi_lun *lun = lun_of(task);
	uint64_t last = last_lba(lun);
	uint8_t reply[8];

	scsi_put32(reply, MIN(last, UINT32_MAX));
	scsi_put32(reply + 4, lun_shape(lun).block_size);
	return task_reply(task, reply, sizeof(reply), sizeof(reply));
}

/* LBPRZ stays clear, since a bdev may take an unmap for a hint. */
enum progress read_capacity_16(struct scsi_task *task)
{
	const struct scsi_lun *lun = lun_of(task);
	unsigned physical_exponent =
		__builtin_ctz(lun_shape(lun).physical_block_size) - lun->block_shift;
	uint8_t reply[32] = {0};

	scsi_put64(reply, last_lba(lun));
	scsi_put32(reply + 8, lun_shape(lun).block_size);
	reply[13] = MIN(physical_exponent, 15);
	reply[14] = lun_is_thin(lun) << 7; /* LBPME */
	return task_reply(task, reply, sizeof(reply), scsi_get32(task->cdb + 10));
}
