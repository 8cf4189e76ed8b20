/* What the parts of the SCSI disk share. */
#pragma once

#include <penstock/bdev_module.h>
#include <penstock/scsi.h>
#include <penstock/throttle.h>

/* Limits, which the Block Limits page advertises; see also longest_command(). */
#define MAX_TRANSFER_BYTES GiB
#define MAX_WRITE_SAME_BYTES (2 * GiB)
#define MAX_UNMAP_BYTES (512 * MiB) /* libiscsi takes more than 2^20 blocks for a mistake */
#define MAX_UNMAP_DESCRIPTORS 256

/* An unmap or a zeroing moves no data, so it may be as long as on a virtio-blk disk. */
#define MAX_CLEARED_BLOCKS (UINT64_C(1) << 22)

#define CHUNK_BYTES (256 * KiB) /* what a command on the control thread handles at once */

/* A successor gets these bits as they are, so none changes its meaning. */
enum lun_state {
	/* Unit attentions, the most urgent first. */
	ATTENTION_LUN_RESET = 1 << 0,
	ATTENTION_NEXUS_LOSS = 1 << 1,
	ATTENTION_CAPACITY = 1 << 2,
	ATTENTIONS = ATTENTION_LUN_RESET | ATTENTION_NEXUS_LOSS | ATTENTION_CAPACITY,

	/* Mode parameters that differ from their defaults. */
	MODE_WRITE_THROUGH = 1 << 3,
	MODE_WRITE_PROTECT = 1 << 4,
	MODE_DESCRIPTOR_SENSE = 1 << 5,

	RESERVED_BY_OTHER = 1 << 6,
	PAUSED = 1 << 7,

	/*
	 * The initiator has not shown that it knows of the cache. It may have turned it off before
	 * a restart or a migration, or be firmware, and would then never flush.
	 */
	CACHE_UNKNOWN = 1 << 8,
	WRITES_THROUGH = MODE_WRITE_THROUGH | CACHE_UNKNOWN,
};

/* A LUN's part on one reactor. */
struct scsi_channel {
	_Alignas(CACHE_LINE) struct scsi_lun *lun;
	struct bdev_desc *desc;
	struct gate gate;
	struct bdev_io_list held; /* of tasks that came while the LUN was paused */
};

struct scsi_lun {
	/* Any thread's, atomically. They change rarely. */
	uint32_t state;
	uint64_t blocks;
	uint64_t read_errors, write_errors;

	/* Constant. */
	unsigned block_shift;
	struct scsi_channel *channels; /* by reactor */
	struct bdev_desc *desc;
	char *serial;
	uuid_t identity;

	/* The control thread's. */
	struct mutex lock;	     /* held while the gates drain */
	struct bdev_io_list backlog; /* of slow tasks */
	bool working;		     /* a fiber is going through the backlog */
	bool draining, reserves;
	struct list link;
};

static inline struct scsi_lun *lun_of(const struct scsi_task *task)
{
	return task->channel->lun;
}

/* NULL when the list is empty. A task that waits is linked by its request, which is not out. */
static inline struct scsi_task *take_task(struct bdev_io_list *list)
{
	struct bdev_io *io = bdev_io_list_take(list);

	return io ? container_of(io, struct scsi_task, io) : NULL;
}

static inline bool lun_is(const struct scsi_lun *lun, uint32_t state)
{
	return load_once(lun->state) & state;
}

static inline void lun_set(struct scsi_lun *lun, uint32_t state, bool on)
{
	if (on)
		__atomic_fetch_or(&lun->state, state, __ATOMIC_SEQ_CST);
	else
		__atomic_fetch_and(&lun->state, ~state, __ATOMIC_SEQ_CST);
}

/* Every flush comes here, so it looks before it writes to a line that all reactors read. */
static inline void lun_cache_is_known(struct scsi_lun *lun)
{
	if (lun_is(lun, CACHE_UNKNOWN))
		lun_set(lun, CACHE_UNKNOWN, false);
}

/* A bdev with no cache may be replaced by one that has, so this is asked for each write. */
static inline bool lun_writes_through(const struct scsi_lun *lun, uint32_t state)
{
	return state & WRITES_THROUGH &&
	       (state & MODE_WRITE_THROUGH || bdev_supports(bdev_of(lun->desc), BDEV_FLUSH));
}

static inline struct bdev_shape lun_shape(const struct scsi_lun *lun)
{
	return bdev_shape(bdev_of(lun->desc));
}

static inline bool lun_is_thin(const struct scsi_lun *lun)
{
	return lun_shape(lun).unmaps;
}

/* On the control thread: `most`, or less where a rate limit would take too long over that. */
static inline uint64_t longest_command(const struct scsi_lun *lun, enum bdev_op op, uint64_t most)
{
	uint64_t allowed = bdev_longest_command(bdev_of(lun->desc), op);

	return MIN(allowed, most);
}

static inline uint32_t max_compare_blocks(const struct scsi_lun *lun)
{
	return MIN(UINT8_MAX, CHUNK_BYTES >> lun->block_shift);
}

/* The operation code's group says how long a CDB is. */
static inline unsigned cdb_length(uint8_t opcode)
{
	static const uint8_t by_group[8] = {6, 10, 10, 0, 16, 12, 0, 0};

	return by_group[opcode >> 5];
}

/* What a command's handler has done with its task. */
enum progress {
	ENDED,	   /* its outcome is set */
	UNDER_WAY, /* task_finish() will be called, or has been */
};

typedef enum progress command_handler(struct scsi_task *task);

/* task.c */

void task_finish(struct scsi_task *task);

/*
 * Sends the task's own request to the bdev, with BDEV_IO_SEQUEL unless it is the first time.
 * task_io_done() ends the task with its result.
 */
enum progress task_start_io(struct scsi_task *task, enum bdev_op op, unsigned flags,
			    uint64_t offset, uint64_t length, void (*done)(struct bdev_io *, int));
void task_await_space(struct scsi_task *task); /* and then start again */
void task_io_done(struct bdev_io *io, int status);
enum progress task_flush(struct scsi_task *task);

/* BDEV_IO_FUA where the initiator has asked for it, or has turned the write cache off. */
unsigned task_write_flags(const struct scsi_task *task, bool fua);

/* Gives the initiator as much of a reply as it has allowed, and has room for. */
enum progress task_reply(struct scsi_task *task, const void *data, size_t length, uint32_t allowed);

/* The room that there is for data in one direction. */
static inline uint32_t task_room(const struct scsi_task *task, bool data_out)
{
	return task->data_out == data_out ? task->buffer_bytes : 0;
}

static inline void task_gather(const struct scsi_task *task, size_t skip, void *to, size_t length)
{
	iov_gather(task->io.iov, task->iov_count, skip, to, length);
}

/* After gathering what is to be written. Fails the task where that may not be what was sent. */
bool check_gathered(struct scsi_task *task);

/* sense.c: each of these sets the task's outcome. */
enum progress fail(struct scsi_task *task, enum scsi_sense sense);
enum progress fail_at(struct scsi_task *task, enum scsi_sense sense, uint32_t byte);
enum progress fail_io(struct scsi_task *task, enum bdev_op op, int status);

static inline enum progress fail_field(struct scsi_task *task, unsigned cdb_byte)
{
	return fail_at(task, SCSI_SENSE_INVALID_FIELD_IN_CDB, cdb_byte);
}

/* Clears the most urgent unit attention and returns it, or SCSI_SENSE_NONE. */
enum scsi_sense take_attention(struct scsi_lun *lun);
command_handler request_sense;

/* commands.c */
enum progress command_start(struct scsi_task *task);
void command_run_wait(struct scsi_task *task);

/* block.c */
struct block_range {
	uint64_t lba, count;
	unsigned count_byte; /* where the CDB has the count */
};

struct block_range range_of(const uint8_t *cdb);

/* These fail the task where they return false. */
bool check_range(struct scsi_task *task, struct block_range range, uint64_t max_bytes);
bool check_writable(struct scsi_task *task);

/* The blocks of a WRITE SAME, whose count of zero means all that are left. */
struct block_range write_same_range(const struct scsi_task *task);
command_handler read_blocks, write_blocks, synchronize_cache, start_stop_unit, write_same, unmap,
	read_capacity_10, read_capacity_16;

/* slow.c: the handlers are for the control thread, and return ENDED. */
enum progress task_hand_to_fiber(struct scsi_task *task);
command_handler write_same_wait, verify_wait, compare_and_write_wait, get_lba_status_wait;

/* lun.c: for the control thread too. */
command_handler reserve, release;

/* inquiry.c, mode.c and log.c */
command_handler inquiry, answer_inquiry, report_luns, mode_sense, mode_select, log_sense;
