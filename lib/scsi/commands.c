/* The table of commands, which checks each CDB and also answers for what is supported. */
#include "internal.h"

#define SERVICE_ACTION_MASK 0x1f
#define CONTROL_IGNORED 0xc0 /* the vendor's bits. The others ask for ACA or linking. */

enum command_flag {
	HAS_ACTION = 1 << 0,
	ALWAYS = 1 << 1, /* passes attentions and reservations, and needs no LUN */
	PASSES_RESERVATION = 1 << 2,
	THIN_ONLY = 1 << 3,
};

struct command {
	command_handler *start; /* on the reactor */
	command_handler *run_wait;
	unsigned flags;
	/* The operation code, any service action, and elsewhere the bits that may be set. */
	uint8_t usage[SCSI_CDB_SIZE];
};

static command_handler succeed, report_supported_opcodes;

#define ANY_2 0xff, 0xff
#define ANY_4 ANY_2, ANY_2
#define ANY_8 ANY_4, ANY_4
#define GROUP 0x1f
#define BLOCKS_6 0x1f, ANY_2, 0xff
#define BLOCKS_10 ANY_4, GROUP, ANY_2
#define BLOCKS_12 ANY_4, ANY_4, GROUP
#define BLOCKS_16 ANY_8, ANY_4, GROUP
#define CACHING (SCSI_CDB_DPO | SCSI_CDB_FUA | 0x02) /* and FUA_NV */
#define VERIFYING (SCSI_CDB_DPO | 0x06)		     /* and BYTCHK */

#define QUICK(handler) .start = (handler), .run_wait = NULL
#define SLOW(handler) .start = task_hand_to_fiber, .run_wait = (handler)

static const struct command commands[] = {
	{QUICK(succeed), 0, {SCSI_TEST_UNIT_READY}},
	{QUICK(request_sense), ALWAYS, {SCSI_REQUEST_SENSE, 0x01, 0, 0, 0xff}},
	{QUICK(read_blocks), 0, {SCSI_READ_6, BLOCKS_6}},
	{QUICK(write_blocks), 0, {SCSI_WRITE_6, BLOCKS_6}},
	{inquiry, .run_wait = answer_inquiry, ALWAYS, {SCSI_INQUIRY, 0x01, 0xff, ANY_2}},
	{QUICK(mode_select), 0, {SCSI_MODE_SELECT_6, 0x10, 0, 0, 0xff}},
	{SLOW(reserve), 0, {SCSI_RESERVE_6}},
	{SLOW(release), PASSES_RESERVATION, {SCSI_RELEASE_6}},
	{QUICK(mode_sense), 0, {SCSI_MODE_SENSE_6, 0x08, ANY_2, 0xff}},
	{QUICK(start_stop_unit), 0, {SCSI_START_STOP_UNIT, 0x01, 0, 0x0f, 0xf7}},
	{QUICK(succeed), 0, {SCSI_PREVENT_ALLOW, 0, 0, 0, 0x01}},
	{QUICK(read_capacity_10),
	 PASSES_RESERVATION,
	 {SCSI_READ_CAPACITY_10, 0, ANY_4, 0, 0, 0x01}},
	{QUICK(read_blocks), 0, {SCSI_READ_10, CACHING, BLOCKS_10}},
	{QUICK(write_blocks), 0, {SCSI_WRITE_10, CACHING, BLOCKS_10}},
	{SLOW(verify_wait), 0, {SCSI_VERIFY_10, VERIFYING, BLOCKS_10}},
	{QUICK(synchronize_cache), 0, {SCSI_SYNCHRONIZE_CACHE_10, 0x06, BLOCKS_10}},
	{write_same,
	 .run_wait = write_same_wait,
	 0,
	 {SCSI_WRITE_SAME_10, SCSI_CDB_UNMAP, BLOCKS_10}},
	{QUICK(unmap), THIN_ONLY, {SCSI_UNMAP, 0, 0, 0, 0, 0, GROUP, ANY_2}},
	{QUICK(log_sense), PASSES_RESERVATION, {SCSI_LOG_SENSE, 0, ANY_2, 0, ANY_2, ANY_2}},
	{QUICK(mode_select), 0, {SCSI_MODE_SELECT_10, 0x10, 0, 0, 0, 0, 0, ANY_2}},
	{SLOW(reserve), 0, {SCSI_RESERVE_10}},
	{SLOW(release), PASSES_RESERVATION, {SCSI_RELEASE_10}},
	{QUICK(mode_sense), 0, {SCSI_MODE_SENSE_10, 0x18, ANY_2, 0, 0, 0, ANY_2}},
	{QUICK(read_blocks), 0, {SCSI_READ_16, CACHING, BLOCKS_16}},
	{SLOW(compare_and_write_wait),
	 0,
	 {SCSI_COMPARE_AND_WRITE, CACHING, ANY_8, 0, 0, 0, 0xff, GROUP}},
	{QUICK(write_blocks), 0, {SCSI_WRITE_16, CACHING, BLOCKS_16}},
	{SLOW(verify_wait), 0, {SCSI_VERIFY_16, VERIFYING, BLOCKS_16}},
	{QUICK(synchronize_cache), 0, {SCSI_SYNCHRONIZE_CACHE_16, 0x06, BLOCKS_16}},
	{write_same,
	 .run_wait = write_same_wait,
	 0,
	 {SCSI_WRITE_SAME_16, SCSI_CDB_UNMAP | 0x01, BLOCKS_16}},
	{QUICK(read_capacity_16),
	 HAS_ACTION | PASSES_RESERVATION,
	 {SCSI_SERVICE_ACTION_IN_16, SCSI_READ_CAPACITY_16, ANY_8, ANY_4, 0x01}},
	{SLOW(get_lba_status_wait),
	 HAS_ACTION,
	 {SCSI_SERVICE_ACTION_IN_16, SCSI_GET_LBA_STATUS, ANY_8, ANY_4}},
	{QUICK(report_luns), ALWAYS, {SCSI_REPORT_LUNS, 0, 0xff, 0, 0, 0, ANY_4}},
	{QUICK(report_supported_opcodes),
	 HAS_ACTION,
	 {SCSI_MAINTENANCE_IN, SCSI_REPORT_SUPPORTED_OPCODES, 0x87, 0xff, ANY_2, ANY_4}},
	{QUICK(read_blocks), 0, {SCSI_READ_12, CACHING, BLOCKS_12}},
	{QUICK(write_blocks), 0, {SCSI_WRITE_12, CACHING, BLOCKS_12}},
	{SLOW(verify_wait), 0, {SCSI_VERIFY_12, VERIFYING, BLOCKS_12}},
};

#define for_each_command(command)                      \
	for (const struct command *command = commands; \
	     (command) < commands + ARRAY_SIZE(commands); (command)++)

static enum progress succeed(struct scsi_task *task)
{
	(void)task;
	return ENDED;
}

static bool is_offered(const struct scsi_lun *lun, const struct command *command)
{
	return !(command->flags & THIN_ONLY) || lun_is_thin(lun);
}

#define ANY_ACTION (-1)

static const struct command *find(const struct scsi_lun *lun, uint8_t opcode, int action)
{
	for_each_command(command)
		if (command->usage[0] == opcode && is_offered(lun, command) &&
		    (action == ANY_ACTION || !(command->flags & HAS_ACTION) ||
		     command->usage[1] == action))
			return command;
	return NULL;
}

static const struct command *command_of(const struct scsi_task *task)
{
	return find(lun_of(task), task->cdb[0], task->cdb[1] & SERVICE_ACTION_MASK);
}

/* The first byte with a bit that is reserved or asks for what we lack, or 0. */
static unsigned first_bad_byte(const struct command *command, const uint8_t *cdb)
{
	unsigned control = cdb_length(cdb[0]) - 1;

	for (unsigned i = 1; i < control; i++)
		if (cdb[i] & ~command->usage[i])
			return i;
	return cdb[control] & ~CONTROL_IGNORED ? control : 0;
}

enum progress command_start(struct scsi_task *task)
{
	struct scsi_lun *lun = lun_of(task);
	const struct command *command = command_of(task);
	unsigned flags = command ? command->flags : 0;

	if (!(flags & ALWAYS)) {
		enum scsi_sense sense =
			task->absent_lun ? SCSI_SENSE_NO_SUCH_LUN : take_attention(lun);

		if (sense)
			return fail(task, sense);
	}
	if (!command)
		return find(lun, task->cdb[0], ANY_ACTION) ? fail_field(task, 1)
							   : fail(task, SCSI_SENSE_INVALID_OPCODE);

	unsigned bad_byte = first_bad_byte(command, task->cdb);

	if (bad_byte)
		return fail_field(task, bad_byte);
	if (lun_is(lun, RESERVED_BY_OTHER) && !(flags & (ALWAYS | PASSES_RESERVATION))) {
		task->status = SCSI_RESERVATION_CONFLICT;
		return ENDED;
	}
	return command->start(task);
}

void command_run_wait(struct scsi_task *task)
{
	command_of(task)->run_wait(task);
}

/* REPORT SUPPORTED OPERATION CODES (SPC-4, 6.35) */

#define WANTS_TIMEOUTS 0x80
#define DESCRIPTOR_SIZE 8
#define TIMEOUTS_SIZE 12

/* They are zeros, which promise nothing. */
static size_t put_timeouts(uint8_t *to, bool wanted)
{
	if (!wanted)
		return 0;
	scsi_put16(to, TIMEOUTS_SIZE - 2);
	return TIMEOUTS_SIZE;
}

static size_t describe_all(const struct scsi_lun *lun, bool timeouts, uint8_t *reply)
{
	size_t length = 4;

	for_each_command(command) {
		bool has_action = command->flags & HAS_ACTION;
		uint8_t *descriptor = reply + length;

		if (!is_offered(lun, command))
			continue;
		descriptor[0] = command->usage[0];
		descriptor[3] = has_action ? command->usage[1] : 0;
		descriptor[5] = (timeouts ? 0x02 : 0) | has_action;
		descriptor[7] = cdb_length(command->usage[0]);
		length += DESCRIPTOR_SIZE + put_timeouts(descriptor + DESCRIPTOR_SIZE, timeouts);
	}
	scsi_put32(reply, length - 4);
	return length;
}

static size_t describe_one(const struct command *command, bool timeouts, uint8_t *reply)
{
	enum { UNSUPPORTED = 1, SUPPORTED = 3 };

	if (!command) {
		reply[1] = UNSUPPORTED;
		return 4;
	}

	unsigned length = cdb_length(command->usage[0]);

	reply[1] = (timeouts ? 0x80 : 0) | SUPPORTED;
	reply[3] = length;
	memcpy(reply + 4, command->usage, length);
	return 4 + length + put_timeouts(reply + 4 + length, timeouts);
}

static enum progress report_supported_opcodes(struct scsi_task *task)
{
	enum { ALL, BY_OPCODE, BY_ACTION, BY_EITHER };
	uint8_t reply[4 + ARRAY_SIZE(commands) * (DESCRIPTOR_SIZE + TIMEOUTS_SIZE)] = {0};
	const struct scsi_lun *lun = lun_of(task);
	const uint8_t *cdb = task->cdb;
	const struct command *any = find(lun, cdb[3], ANY_ACTION);
	unsigned option = cdb[2] & ~WANTS_TIMEOUTS, action = scsi_get16(cdb + 4);
	bool timeouts = cdb[2] & WANTS_TIMEOUTS, has_action = any && any->flags & HAS_ACTION;

	if (option > BY_EITHER || (any && option == (has_action ? BY_OPCODE : BY_ACTION)))
		return fail_field(task, 2);

	const struct command *one = option == BY_EITHER && !has_action && action
					    ? NULL
					    : find(lun, cdb[3], (int)action);
	size_t length = option == ALL ? describe_all(lun, timeouts, reply)
				      : describe_one(one, timeouts, reply);

	return task_reply(task, reply, length, scsi_get32(cdb + 6));
}
