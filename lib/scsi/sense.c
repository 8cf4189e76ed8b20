/* Sense data and unit attentions (SPC-4, 4.5; SAM-5, 5.14). */
#include "internal.h"

#define FIXED_SIZE 18
#define DESCRIPTOR_HEADER_SIZE 8
#define VALID 0x80
#define FIELD_IS_IN_CDB 0x40

enum progress fail(struct scsi_task *task, enum scsi_sense sense)
{
	task->status = SCSI_CHECK_CONDITION;
	task->moved_bytes = 0;
	task->failure = (struct scsi_failure){
		.sense = sense,
		.as_descriptor = !task->absent_lun && lun_is(lun_of(task), MODE_DESCRIPTOR_SENSE),
	};
	return ENDED;
}

enum progress fail_at(struct scsi_task *task, enum scsi_sense sense, uint32_t byte)
{
	fail(task, sense);
	task->failure.detail = byte;
	task->failure.has_detail = true;
	return ENDED;
}

enum progress fail_io(struct scsi_task *task, enum bdev_op op, int status)
{
	struct scsi_lun *lun = lun_of(task);

	switch (status) {
	case -ENOSPC:
		return fail(task, SCSI_SENSE_OUT_OF_SPACE);
	case -EROFS:
		return fail(task, SCSI_SENSE_WRITE_PROTECTED);
	case -ERANGE:
		return fail(task, SCSI_SENSE_LBA_OUT_OF_RANGE);
	case -ENODEV:
		return fail(task, SCSI_SENSE_NEEDS_INTERVENTION);
	case -ENOTRECOVERABLE: /* Linux would repeat the command after a medium error */
		return fail(task, SCSI_SENSE_TARGET_FAILURE);
	default:
		__atomic_fetch_add(op == BDEV_READ ? &lun->read_errors : &lun->write_errors, 1,
				   __ATOMIC_RELAXED);
		return fail(task, op == BDEV_READ ? SCSI_SENSE_READ_ERROR : SCSI_SENSE_WRITE_ERROR);
	}
}

static void put_field_pointer(uint8_t *to, const struct scsi_failure *failure)
{
	to[0] = VALID | (failure->sense == SCSI_SENSE_INVALID_FIELD_IN_CDB ? FIELD_IS_IN_CDB : 0);
	scsi_put16(to + 1, failure->detail);
}

static unsigned format_fixed(const struct scsi_failure *failure, uint8_t *sense)
{
	sense[0] = SCSI_SENSE_FIXED;
	sense[2] = failure->sense >> 16;
	scsi_put16(sense + 12, failure->sense);
	if (failure->sense == SCSI_SENSE_MISCOMPARE) {
		sense[0] |= VALID;
		scsi_put32(sense + 3, failure->detail);
	} else if (failure->has_detail) {
		put_field_pointer(sense + 15, failure);
	}
	return FIXED_SIZE;
}

static unsigned format_descriptors(const struct scsi_failure *failure, uint8_t *sense)
{
	enum { INFORMATION = 0, KEY_SPECIFIC = 2 };
	uint8_t *descriptor = sense + DESCRIPTOR_HEADER_SIZE;

	scsi_put32(sense, SCSI_SENSE_DESCRIPTOR << 24 | failure->sense);
	if (!failure->has_detail)
		return DESCRIPTOR_HEADER_SIZE;
	if (failure->sense == SCSI_SENSE_MISCOMPARE) {
		memcpy(descriptor, (uint8_t[]){INFORMATION, 10, VALID}, 3);
		scsi_put64(descriptor + 4, failure->detail);
	} else {
		memcpy(descriptor, (uint8_t[]){KEY_SPECIFIC, 6}, 2);
		put_field_pointer(descriptor + 4, failure);
	}
	return DESCRIPTOR_HEADER_SIZE + 2 + descriptor[1];
}

static unsigned format(const struct scsi_failure *failure, uint8_t sense[SCSI_MAX_SENSE_SIZE])
{
	memset(sense, 0, SCSI_MAX_SENSE_SIZE);

	unsigned length =
		(failure->as_descriptor ? format_descriptors : format_fixed)(failure, sense);

	sense[7] = length - 8;
	return length;
}

unsigned scsi_task_sense(const struct scsi_task *task, uint8_t sense[SCSI_MAX_SENSE_SIZE])
{
	return format(&task->failure, sense);
}

/* Of commands that meet an attention on several reactors at once, exactly one reports it. */
enum scsi_sense take_attention(struct scsi_lun *lun)
{
	static const enum scsi_sense by_bit[] = {SCSI_SENSE_LUN_RESET, SCSI_SENSE_NEXUS_LOSS,
						 SCSI_SENSE_CAPACITY_CHANGED};

	for (unsigned i = 0; i < ARRAY_SIZE(by_bit); i++)
		if (lun_is(lun, 1U << i) &&
		    __atomic_fetch_and(&lun->state, ~(1U << i), __ATOMIC_SEQ_CST) & 1U << i)
			return by_bit[i];
	return SCSI_SENSE_NONE;
}

/* Sense goes with the command that failed, so only an attention can be waiting. */
enum progress request_sense(struct scsi_task *task)
{
	struct scsi_failure failure = {
		.sense = task->absent_lun ? SCSI_SENSE_NO_SUCH_LUN : take_attention(lun_of(task)),
		.as_descriptor = task->cdb[1] & 1,
	};
	uint8_t sense[SCSI_MAX_SENSE_SIZE];

	return task_reply(task, sense, format(&failure, sense), task->cdb[4]);
}
