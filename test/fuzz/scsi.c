/*
 * Any series of SCSI commands, with any buffers, on a small disk. Besides the sanitizers' checks: a
 * command that does not succeed leaves the disk and its buffer as they were, and has sense.
 */
#include "support/fuzz.h"

#include <penstock/scsi.h>

#define BLOCK_SIZE 512
#define DISK_BYTES (64 * KiB)
#define MAX_BUFFER_BYTES (8 * KiB)
#define MAX_COMMANDS 16

struct command {
	struct scsi_task task;
	struct scsi_lun *lun;
	struct iovec iov[2];
	struct message start;
	struct completion ended;
};

/* Valid commands to begin from, so that an input gets deep. */
static const struct example {
	uint8_t cdb[SCSI_CDB_SIZE];
	uint16_t size;
	bool data_out;
	uint8_t data[32];
} examples[] = {
	{.cdb = {SCSI_READ_10, [8] = 1}, .size = BLOCK_SIZE},
	{.cdb = {SCSI_READ_16, SCSI_CDB_FUA, [13] = 1}, .size = 2 * BLOCK_SIZE},
	{.cdb = {SCSI_INQUIRY, 1, SCSI_VPD_IDENTIFICATION, 0, 255}, .size = 255},
	{.cdb = {SCSI_MODE_SENSE_10, 0, SCSI_MODE_ALL, [8] = 255}, .size = 255},
	{.cdb = {SCSI_LOG_SENSE, [8] = 255}, .size = 255},
	{.cdb = {SCSI_SERVICE_ACTION_IN_16, SCSI_GET_LBA_STATUS, [13] = 255}, .size = 255},
	{.cdb = {SCSI_MAINTENANCE_IN, SCSI_REPORT_SUPPORTED_OPCODES, [8] = 4}, .size = KiB},
	{{SCSI_WRITE_10, [8] = 2}, 2 * BLOCK_SIZE, true, {1}},
	{{SCSI_VERIFY_12, 2, [9] = 2}, 2 * BLOCK_SIZE, true, {0}},
	{{SCSI_WRITE_SAME_16, [13] = 9}, BLOCK_SIZE, true, {0}},
	{{SCSI_COMPARE_AND_WRITE, [13] = 1}, 2 * BLOCK_SIZE, true, {0}},
	{{SCSI_UNMAP, [8] = 40}, 40, true, {0, 38, 0, 32, [15] = 80, [19] = 8}},
	{{SCSI_MODE_SELECT_6, 0x10, [4] = 24}, 24, true, {[4] = SCSI_MODE_CACHING, 18}},
	{{SCSI_MODE_SELECT_10, 0x10, [8] = 28},
	 28,
	 true,
	 {[7] = 8, [14] = 2, 0, SCSI_MODE_CONTROL, 10, 0x06, 0x10, [24] = 0xff, 0xff}},
};

static struct bdev_desc *desc;
static uint8_t before[DISK_BYTES], after[DISK_BYTES];

static void done(struct scsi_task *task)
{
	completion_signal(&container_of(task, struct command, task)->ended);
}

static void shorten(struct scsi_task *task, uint32_t bytes)
{
	struct command *command = container_of(task, struct command, task);
	struct iovec whole[] = {command->iov[0], command->iov[1]};

	FUZZ_CHECK(bytes && bytes < task->buffer_bytes);
	task->iov_count = iov_slice(whole, task->iov_count, 0, bytes, command->iov);
}

static const struct scsi_transport transport = {.done = done, .shorten = shorten};

static void start(struct message *message)
{
	struct command *command = container_of(message, struct command, start);

	scsi_submit(command->lun, &command->task);
}

static void sprinkle(struct fuzz_input *input, uint8_t *bytes, size_t size)
{
	for (unsigned count = size ? fuzz_below(input, 4) : 0; count; count--) {
		size_t at = fuzz_below(input, size);

		bytes[at] = fuzz_number(input, 1);
	}
}

static void check_outcome_wait(const struct scsi_task *task, bool buffer_changed)
{
	uint8_t sense[SCSI_MAX_SENSE_SIZE];

	FUZZ_CHECK(!bdev_io_wait(desc, BDEV_READ, 0, after, 0, DISK_BYTES));
	FUZZ_CHECK(task->moved_bytes <= task->buffer_bytes);
	FUZZ_CHECK(!buffer_changed || (!task->data_out && task->moved_bytes));
	if (task->status == SCSI_GOOD) {
		memcpy(before, after, DISK_BYTES);
		return;
	}
	FUZZ_CHECK(task->status == SCSI_CHECK_CONDITION && !task->moved_bytes);
	FUZZ_CHECK(scsi_sense_parse(sense, scsi_task_sense(task, sense)) >> 16);
	FUZZ_CHECK(!memcmp(before, after, DISK_BYTES));
}

static void run_command_wait(struct fuzz_input *input, struct scsi_lun *lun)
{
	const struct example *example = &examples[fuzz_below(input, ARRAY_SIZE(examples))];
	uint8_t choices = fuzz_number(input, 1), sent[MAX_BUFFER_BYTES] = {0};
	size_t size = fuzz_mostly(input, example->size) % MAX_BUFFER_BYTES;
	AUTO_FREE uint8_t *buffer = malloc(MAX(size, 1)); /* exact, for the sanitizer */
	struct iovec halves[] = {{buffer, size / 2}, {buffer + size / 2, size - size / 2}};
	struct command command = {
		.task = {.transport = &transport,
			 .buffer_bytes = size,
			 .data_out = example->data_out ^ (choices % 32 == 1),
			 .absent_lun = choices >= 0xf8},
		.lun = lun,
		.start.deliver = start,
	};

	memcpy(command.task.cdb, example->cdb, SCSI_CDB_SIZE);
	memcpy(sent, example->data, sizeof(example->data));
	sprinkle(input, command.task.cdb, SCSI_CDB_SIZE);
	sprinkle(input, sent, size);
	memcpy(buffer, sent, size);
	command.task.io.iov = command.iov;
	command.task.iov_count = iov_slice(halves, 2, 0, size, command.iov);
	reactor_post(reactor_at(0), &command.start);
	completion_wait(&command.ended);
	check_outcome_wait(&command.task, memcmp(buffer, sent, size));
}

void fuzz_setup_wait(void)
{
	AUTO_FREE char *params =
		string_printf("{\"name\":\"disk\",\"block_size\":%d,\"num_blocks\":%d}", BLOCK_SIZE,
			      (int)(DISK_BYTES / BLOCK_SIZE));

	fuzz_rpc_wait("bdev_malloc_create", params);
	FUZZ_CHECK(!bdev_open_wait(bdev_find("disk"),
				   &(struct bdev_open_options){.access = BDEV_ACCESS_WRITE}, &desc,
				   NULL));
}

void fuzz_one_wait(struct fuzz_input *input)
{
	struct scsi_lun *lun = scsi_lun_create(desc, bdev_of(desc)->name);

	/* Half is zeros, which a comparison matches, and half is not, which an unmap changes. */
	memset(before, 0, DISK_BYTES / 2);
	memset(before + DISK_BYTES / 2, 0xa5, DISK_BYTES / 2);
	FUZZ_CHECK(!bdev_io_wait(desc, BDEV_WRITE, 0, before, 0, DISK_BYTES));
	for (unsigned i = 0; i < MAX_COMMANDS && input->size; i++) {
		if (fuzz_below(input, 32) == 1)
			scsi_lun_manage_wait(lun, fuzz_below(input, SCSI_RESET_LUN + 1));
		run_command_wait(input, lun);
	}
	scsi_lun_destroy_wait(lun);
}
