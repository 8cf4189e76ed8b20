/*
 * Recording unflushed writes, and reading them back.
 *
 * The daemon may be killed at any instruction. So a change is whole before `end` counts it, and is
 * counted before its request is completed. A request that is under way has an entry too, since it
 * may have replaced the blocks of an earlier one.
 */
#include "unflushed.h"

#include <fcntl.h>
#include <penstock/env.h>
#include <sys/param.h>

#define BACKING_STEP 4096 /* entries */

/* Guests wait meanwhile. What has not been found by then counts as lost. */
#define CHECK_TIME_US (20 * UINT64_C(1000000))
#define READ_BYTES (128 * KiB)

/* Recording. */

static const struct change *change_at(const struct change_log *log, uint32_t index)
{
	return &log->changes[index % MAX_CHANGES];
}

/* An empty log starts afresh, so a disk that is flushed often touches little of it. */
static struct change_log *trimmed_log(struct unflushed_file *file, unsigned queue)
{
	uint64_t flushed_ticks = load_once(file->flushed_ticks);
	struct change_log *log = &file->logs[queue];
	uint32_t first = log->first;

	while (first != log->end && change_at(log, first)->ticks < flushed_ticks)
		first++;
	if (first == log->end) {
		store_once(log->span, 0);
		log->end_sum = 0;
	} else {
		store_once(log->first, first);
	}
	return log;
}

/* This takes no longer than the page faults that it replaces. */
static COLD bool back(const struct unflushed *record, const void *array, size_t entry_size,
		      uint32_t *backed, uint32_t wanted)
{
	wanted = round_up(wanted, BACKING_STEP);
	if (fallocate(record->fd, 0,
		      (off_t)((uintptr_t)array - (uintptr_t)record->file + *backed * entry_size),
		      (off_t)((wanted - *backed) * entry_size)))
		return false;
	*backed = wanted;
	return true;
}

/* Whether one more change, with so many sums, leaves the log within a `part`th of its room. */
static bool fits(const struct unflushed *record, struct change_log *log, uint64_t sums,
		 unsigned part)
{
	uint32_t changes = log->end - log->first;
	uint32_t used_sums = changes ? log->end_sum - change_at(log, log->first)->first_sum : 0;
	uint32_t last_change = MIN(log->end + UINT64_C(1), MAX_CHANGES);
	uint32_t last_sum = MIN(log->end_sum + sums, MAX_SUMS);

	return changes < MAX_CHANGES / part && used_sums + sums <= MAX_SUMS / part &&
	       (last_change <= log->backed_changes ||
		back(record, log->changes, sizeof(log->changes[0]), &log->backed_changes,
		     last_change)) &&
	       (last_sum <= log->backed_sums ||
		back(record, log->sums, sizeof(log->sums[0]), &log->backed_sums, last_sum));
}

static void append(struct change_log *log, uint32_t block_size, const struct bdev_io *io,
		   uint32_t first_sum, enum change_kind kind)
{
	unsigned shift = __builtin_ctz(block_size);

	log->changes[log->end % MAX_CHANGES] = (struct change){
		env_ticks(), io->offset >> shift, io->length >> shift, first_sum, kind};
	store_release(log->end, log->end + 1);
}

static uint32_t sum_of_zeros(uint32_t block_size)
{
	static const char zeros[512];
	uint32_t sum = 0;

	for (uint32_t at = 0; at < block_size; at += sizeof(zeros))
		sum = env_crc32c(sum, zeros, sizeof(zeros));
	return sum;
}

static void add_sums(struct change_log *log, uint32_t block_size, const struct iovec *iov,
		     uint64_t length)
{
	uint32_t sum = 0, summed = 0; /* of a block that goes on in the next buffer */

	for (; length; iov++) {
		const char *data = iov->iov_base;
		size_t left = MIN(iov->iov_len, length);

		for (length -= left; left;) {
			uint32_t place = log->end_sum % MAX_SUMS;
			size_t whole = summed ? 0 : MIN(left / block_size, MAX_SUMS - place);
			size_t taken = whole * block_size ?: MIN(left, block_size - summed);

			if (whole) {
				env_crc32c_blocks(data, block_size, whole, &log->sums[place]);
				log->end_sum += whole;
			} else {
				sum = env_crc32c(summed ? sum : 0, data, taken);
				summed = (summed + taken) % block_size;
				log->sums[place] = sum;
				log->end_sum += !summed;
			}
			data += taken;
			left -= taken;
		}
	}
}

bool unflushed_add(struct unflushed *record, unsigned queue, const struct bdev_io *io,
		   const struct iovec *data)
{
	struct unflushed_file *file = load_acquire(record->file);
	bool has_fua = io->op == BDEV_WRITE && io->flags & BDEV_IO_FUA;

	if (unlikely(!file))
		return has_fua;

	struct change_log *log = trimmed_log(file, queue);
	uint32_t block_size = file->block_size, first_sum = log->end_sum;
	uint64_t sums = io->op == BDEV_UNMAP || has_fua ? 0 : io->length / block_size;

	/* The second half is for what completes while the first is being flushed. */
	if (!fits(record, log, sums, log->own_flushes ? 1 : 2)) {
		log->own_flushes++;
		return false;
	}
	if (io->op == BDEV_WRITE_ZEROES)
		for (uint32_t sum = sum_of_zeros(block_size); sums; sums--)
			log->sums[log->end_sum++ % MAX_SUMS] = sum;
	else if (sums)
		add_sums(log, block_size, data, io->length);
	append(log, block_size, io, first_sum,
	       io->op == BDEV_UNMAP ? CHANGE_UNMAPPED
	       : has_fua	    ? CHANGE_DURABLE
				    : CHANGE_CACHED);
	return true;
}

void unflushed_made_room(struct unflushed *record, unsigned queue)
{
	struct unflushed_file *file = load_acquire(record->file);

	if (file && file->logs[queue].own_flushes)
		file->logs[queue].own_flushes--;
}

/* Without room for it, an earlier write there may be taken for lost, which is the safe mistake. */
void unflushed_add_unknown(struct unflushed *record, unsigned queue, const struct bdev_io *io)
{
	struct unflushed_file *file = load_acquire(record->file);
	struct change_log *log = file ? trimmed_log(file, queue) : NULL;

	if (log && fits(record, log, 0, 1))
		append(log, file->block_size, io, log->end_sum, CHANGE_UNKNOWN);
}

void unflushed_cover(struct unflushed *record, uint64_t ticks)
{
	struct unflushed_file *file = record ? load_acquire(record->file) : NULL;

	if (file && !take_over_is_arriving())
		store_max(&file->flushed_ticks, ticks);
}

static bool is_cached(const struct unflushed_file *file, const struct change *change)
{
	return change->kind == CHANGE_CACHED && change->ticks >= load_once(file->flushed_ticks);
}

uint64_t unflushed_count_in(const struct unflushed_file *file)
{
	uint64_t count = 0;

	for (const struct change_log *log = file->logs; log < file->logs + file->queue_count; log++)
		for (uint32_t at = log->first; at != log->end; at++)
			count += is_cached(file, change_at(log, at));
	return count;
}

uint64_t unflushed_count(const struct unflushed *record)
{
	return record && record->file ? unflushed_count_in(record->file) : 0;
}

/* Reading back. It goes from the newest change to the oldest, and judges each block once. */

struct check {
	const struct unflushed_file *file;
	struct unflushed_reader reader;
	uint64_t block_count;
	uint32_t *ends;		    /* by queue: the changes from here on have been seen */
	uint8_t *judged, *unmapped; /* a bit for each block */
	uint32_t zeros_sum, most_blocks;
	char *data;
};

static const struct change_log *take_newest(struct check *check, struct change *change)
{
	const struct change_log *logs = check->file->logs, *newest = NULL;

	for (unsigned i = 0; i < check->file->queue_count; i++) {
		if (check->ends[i] == logs[i].first)
			continue;

		const struct change *last = change_at(&logs[i], check->ends[i] - 1);

		if (!newest || last->ticks > change->ticks) {
			newest = &logs[i];
			*change = *last;
		}
	}
	if (newest)
		check->ends[newest - logs]--;
	return newest;
}

static bool is_intact_wait(struct check *check, const struct change_log *log,
			   const struct change *change)
{
	uint32_t block_size = check->file->block_size, read_from = 0, read_end = 0;

	if (!range_fits(change->block, change->block_count, check->block_count))
		return false;
	for (uint32_t i = 0; i < change->block_count; i++) {
		uint64_t block = change->block + i;

		if (isset(check->judged, block))
			continue;
		setbit(change->kind == CHANGE_UNMAPPED ? check->unmapped : check->judged, block);
		if (!is_cached(check->file, change))
			continue;
		if (i >= read_end) {
			read_from = i;
			read_end = MIN(i + check->most_blocks, change->block_count);
			if (!check->reader.read_wait(check->reader.arg, block * block_size,
						     check->data, (read_end - i) * block_size))
				return false;
		}

		uint32_t sum = env_crc32c(0, check->data + (size_t)(i - read_from) * block_size,
					  block_size);

		if (sum != log->sums[(change->first_sum + i) % MAX_SUMS] &&
		    !(isset(check->unmapped, block) && sum == check->zeros_sum))
			return false;
	}
	return true;
}

static const char *find_fault_wait(struct check *check)
{
	uint64_t deadline_ticks = env_ticks() + env_ticks_from_us(CHECK_TIME_US);
	uint64_t flushed_ticks = load_once(check->file->flushed_ticks);
	const struct change_log *log;
	struct change change = {0};

	while ((log = take_newest(check, &change)) && change.ticks >= flushed_ticks) {
		if (!is_intact_wait(check, log, &change))
			return "does not give all of them back";
		if (env_ticks() > deadline_ticks)
			return "is too slow to read them back";
		fiber_share_wait();
	}
	return NULL;
}

const char *unflushed_read_back_from_wait(const struct unflushed_file *file,
					  const struct bdev *bdev, struct unflushed_reader reader)
{
	uint32_t block_size = file->block_size;
	size_t map_bytes = div_round_up(bdev->size / block_size, NBBY) + 1;
	size_t read_bytes =
		MAX(MIN(bdev->limits.max_transfer ?: READ_BYTES, READ_BYTES), block_size);
	size_t bytes = read_bytes + 2 * map_bytes;
	uint8_t *memory = lazy_map(bytes);

	if (!memory)
		return "cannot be asked for them, for lack of memory";

	AUTO_FREE uint32_t *ends = zalloc(file->queue_count * sizeof(*ends));

	for (unsigned i = 0; i < file->queue_count; i++)
		ends[i] = file->logs[i].end;

	const char *fault = find_fault_wait(&(struct check){
		.file = file,
		.reader = reader,
		.block_count = bdev->size / block_size,
		.ends = ends,
		.judged = memory + read_bytes,
		.unmapped = memory + read_bytes + map_bytes,
		.zeros_sum = sum_of_zeros(block_size),
		.most_blocks = read_bytes / block_size,
		.data = (char *)memory,
	});

	lazy_unmap(memory, bytes);
	return fault;
}

const char *unflushed_read_back_wait(const struct unflushed *record, struct unflushed_reader reader)
{
	return unflushed_read_back_from_wait(record->file, record->bdev, reader);
}
