/* Recording unflushed writes, and looking for them after an outage. */
#include "initiator.h"

#include <inttypes.h>
#include <penstock/app.h>
#include <penstock/env.h>
#include <string.h>
#include <sys/param.h>

/* Guests wait meanwhile. What has not been found by then counts as lost. */
#define CHECK_TIME_US (20 * UINT64_C(1000000))
#define MAX_READ_TRIES 16

/* Recording. */

static struct change *change_at(struct unflushed *record, uint32_t index)
{
	return &record->changes[index % UNFLUSHED_MAX_CHANGES];
}

/* An empty record starts afresh, so a disk that is flushed often touches little of it. */
static void forget_flushed(struct unflushed *record, const struct initiator_disk *disk)
{
	uint64_t flushed_ticks = load_once(disk->flushed_ticks);

	while (record->first != record->end &&
	       change_at(record, record->first)->ticks < flushed_ticks)
		record->first++;
	if (record->first == record->end)
		record->first = record->end = record->end_sum = 0;
}

/* Whether one more change, with so many sums, leaves the record within a `part`th of its room. */
static bool fits(struct unflushed *record, uint64_t sums, unsigned part)
{
	uint32_t changes = record->end - record->first;

	if (changes)
		sums += record->end_sum - change_at(record, record->first)->first_sum;
	return changes < UNFLUSHED_MAX_CHANGES / part && sums <= UNFLUSHED_MAX_BLOCKS / part;
}

static void append(struct unflushed *record, const struct initiator_disk *disk,
		   const struct bdev_io *io, unsigned kind)
{
	unsigned shift = __builtin_ctz(disk->bdev.block_size);

	*change_at(record, record->end++) = (struct change){
		env_ticks(), io->offset >> shift, io->length >> shift, record->end_sum, kind};
}

static uint32_t sum_of_zeros(uint32_t block_size)
{
	static const char zeros[512];
	uint32_t sum = 0;

	for (uint32_t at = 0; at < block_size; at += sizeof(zeros))
		sum = env_crc32c(sum, zeros, sizeof(zeros));
	return sum;
}

bool unflushed_add(struct unflushed *record, const struct initiator_disk *disk,
		   const struct bdev_io *io, const char *data)
{
	uint32_t block_size = disk->bdev.block_size;
	uint64_t sums = io->op == BDEV_UNMAP ? 0 : io->length / block_size;
	uint32_t zeros_sum = io->op == BDEV_WRITE_ZEROES ? sum_of_zeros(block_size) : 0;
	bool has_fua = io->op == BDEV_WRITE && io->flags & BDEV_IO_FUA;

	forget_flushed(record, disk);
	/* The second half is for what completes while the first is being flushed. */
	if (!fits(record, sums, record->own_flushes ? 1 : 2))
		return false;
	append(record, disk, io,
	       io->op == BDEV_UNMAP ? CHANGE_UNMAPPED
	       : has_fua	    ? CHANGE_DURABLE
				    : CHANGE_CACHED);
	for (uint64_t i = 0; i < sums; i++)
		record->sums[record->end_sum++ % UNFLUSHED_MAX_BLOCKS] =
			io->op == BDEV_WRITE ? env_crc32c(0, data + i * block_size, block_size)
					     : zeros_sum;
	return true;
}

/* Without room for it, an earlier write there may be taken for lost, which errs on the safe side.
 */
void unflushed_add_unknown(struct unflushed *record, const struct initiator_disk *disk,
			   const struct bdev_io *io)
{
	forget_flushed(record, disk);
	if (fits(record, 0, 1))
		append(record, disk, io, CHANGE_UNKNOWN);
}

void unflushed_cover(struct initiator_disk *disk, uint64_t ticks)
{
	store_max(&disk->flushed_ticks, ticks);
}

/* Reading back. It goes from the newest change to the oldest, and judges each block once. */

struct check {
	struct initiator_disk *disk;
	uint32_t *ends;		    /* by queue: the changes from here on have been seen */
	uint8_t *judged, *unmapped; /* a bit for each block */
	uint32_t zeros_sum;
	char *data;
	struct error *err;
};

static struct unflushed *take_newest(struct check *check, const struct change **change)
{
	struct unflushed *records = check->disk->unflushed, *newest = NULL;

	for (unsigned i = 0; i < check->disk->initiator->queue_count; i++) {
		const struct change *last = change_at(&records[i], check->ends[i] - 1);

		if (check->ends[i] != records[i].first &&
		    (!newest || last->ticks > (*change)->ticks)) {
			newest = &records[i];
			*change = last;
		}
	}
	if (newest)
		check->ends[newest - records]--;
	return newest;
}

static bool read_wait(struct check *check, uint64_t block, uint32_t count)
{
	struct initiator_disk *disk = check->disk;
	const struct initiator_dialect *dialect = &disk->initiator->driver->dialect;
	uint64_t block_size = disk->bdev.block_size;
	struct bdev_io io = {
		.op = BDEV_READ, .offset = block * block_size, .length = count * block_size};
	_Alignas(uint64_t) char request[INITIATOR_REQUEST_BYTES],
		response[INITIATOR_RESPONSE_BYTES];
	int status = -EAGAIN;

	dialect->encode(disk, &io, &(struct exchange){.request = request});
	for (unsigned tries = 0; status == -EAGAIN && tries < MAX_READ_TRIES; tries++) {
		struct initiator_command command = {request, response, check->data, io.length,
						    false};

		if (initiator_command_wait(disk->initiator, &command, check->err))
			return false;
		status = dialect->decode(disk, &io, response);
	}
	return !status;
}

static bool is_intact_wait(struct check *check, const struct unflushed *record,
			   const struct change *change)
{
	uint32_t block_size = check->disk->bdev.block_size;
	uint32_t most = check->disk->bdev.limits.max_transfer / block_size;
	uint32_t read_from = 0, read_end = 0;

	for (uint32_t i = 0; i < change->block_count; i++) {
		uint64_t block = change->block + i;

		if (isset(check->judged, block))
			continue;
		setbit(change->kind == CHANGE_UNMAPPED ? check->unmapped : check->judged, block);
		if (change->kind != CHANGE_CACHED)
			continue;
		if (i >= read_end) {
			read_from = i;
			read_end = MIN(i + most, change->block_count);
			if (!read_wait(check, block, read_end - i))
				return false;
		}

		uint32_t sum = env_crc32c(0, check->data + (size_t)(i - read_from) * block_size,
					  block_size);

		if (sum != record->sums[(change->first_sum + i) % UNFLUSHED_MAX_BLOCKS] &&
		    !(isset(check->unmapped, block) && sum == check->zeros_sum))
			return false;
	}
	return true;
}

/* NULL, or why the writes cannot be vouched for. */
static const char *find_fault_wait(struct check *check)
{
	uint64_t deadline_ticks = env_ticks() + env_ticks_from_us(CHECK_TIME_US);
	const struct change *change = NULL;

	for (struct unflushed *record; (record = take_newest(check, &change));) {
		if (!is_intact_wait(check, record, change))
			return "its device was reset, and does not give all of them back";
		if (env_ticks() > deadline_ticks)
			return "its device was reset, and is too slow to read them back";
		fiber_share_wait();
	}
	return NULL;
}

static const char *read_back_wait(struct initiator_disk *disk, struct error *err)
{
	unsigned queue_count = disk->initiator->queue_count;
	size_t map_bytes = div_round_up(disk->bdev.size / disk->bdev.block_size, NBBY);
	uint8_t *maps = lazy_map(2 * map_bytes);

	if (!maps)
		return "its device was reset, and there is no memory to read them back";

	AUTO_FREE uint32_t *ends = zalloc(queue_count * sizeof(*ends));
	AUTO_FREE char *data = zalloc(INITIATOR_BUFFER_BYTES);

	for (unsigned i = 0; i < queue_count; i++) {
		forget_flushed(&disk->unflushed[i], disk);
		ends[i] = disk->unflushed[i].end;
	}

	const char *fault =
		find_fault_wait(&(struct check){disk, ends, maps, maps + map_bytes,
						sum_of_zeros(disk->bdev.block_size), data, err});

	lazy_unmap(maps, 2 * map_bytes);
	return fault;
}

static uint64_t count_cached(const struct initiator_disk *disk)
{
	uint64_t flushed_ticks = load_once(disk->flushed_ticks), count = 0;

	for (unsigned i = 0; i < disk->initiator->queue_count; i++) {
		struct unflushed *record = &disk->unflushed[i];

		for (uint32_t at = record->first; at != record->end; at++)
			count += change_at(record, at)->kind == CHANGE_CACHED &&
				 change_at(record, at)->ticks >= flushed_ticks;
	}
	return count;
}

/* Writes that are found stay on record, since they are no more durable than before. */
static void check_disk_wait(struct initiator_disk *disk, struct error *err)
{
	uint64_t count = count_cached(disk);
	const char *fault = count ? read_back_wait(disk, err) : NULL;

	if (!count || disk->initiator->link->loss.code)
		return;
	if (fault) {
		bdev_cache_lost(&disk->bdev, count, fault);
		unflushed_cover(disk, env_ticks());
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

		if (!disk || !disk->unflushed || !list_is_linked(&disk->bdev.link))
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
	store_release(disk->owes_flush_error, false);
}

void unflushed_flush_wait(struct initiator_disk *disk)
{
	struct error err;

	unflushed_tell_failure(disk);
	store_once(disk->is_parting, true);
	if (disk->unflushed && bdev_last_flush_wait(&disk->bdev, count_cached(disk), &err) &&
	    app_is_stopping())
		app_fail_at_exit(&err);
	store_once(disk->is_parting, false);
}
