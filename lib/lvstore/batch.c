/*
 * The mapper's records go to the journal in batches, one block at a time. A block commits if the
 * base was flushed just before it: for a guest's flush, for a change that must not be mapped before
 * its data is durable, or for a fiber.
 *
 * A batch that meets a lost cache or a full base has no effect, and its requests begin again after
 * the repair.
 */
#include "mapper.h"

#include <penstock/env.h>

#define GATHER_US 1000

_Static_assert(MAX_CHANGES * sizeof(struct map_record) <= sizeof(((struct meta_block *)0)->records),
	       "a batch is one block");

static void apply(const struct batch *batch, const struct change *change)
{
	const struct map_record *record = &change->record;
	struct lvol *volume = change->claim->volume;
	struct lvstore *store = volume->store;

	if (!batch->commits && record->head.type == RECORD_MAP) {
		store_remember_undo(volume, record->cluster, record->granules);
		volume_note_uncommitted(volume);
	}
	map_set(volume, record->cluster, record->granules, record->source);
	if (change->cleans)
		space_note_clean(store, record->source);
}

/* `status` is -EAGAIN where the store needs a repair first. */
static void end_batch(struct mapper *mapper, int status)
{
	struct batch *batch = &mapper->batch;

	for (struct change *change; (change = batch->changes);) {
		batch->changes = change->next;
		if (!status)
			apply(batch, change);
		else if (batch->is_written) /* so the base may have the record */
			map_hold_back(mapper->store, change->record.source);
		change_end(change, status);
	}
	if (status == -EAGAIN)
		mapper_requeue(mapper, &batch->flushes);
	for (struct bdev_io *flush; (flush = bdev_io_list_take(&batch->flushes));) {
		if (status || batch->is_written)
			bdev_hop_complete(flush, status);
		else
			bdev_hop_back(flush, disk_resume);
	}
	if (batch->commit) {
		batch->commit->status = status;
		completion_signal(&batch->commit->done);
	}
	batch->is_under_way = false;
	defer(&mapper->turn);
}

static void batch_io_done(struct bdev_io *io, int status);

static void submit(struct mapper *mapper, struct bdev_io io)
{
	mapper->batch.io = io;
	mapper->batch.io.done = batch_io_done;
	/* It ends requests that have waited for any rate limit already, of many guests. */
	bdev_submit_sequel(bdev_channel(mapper->store->base), &mapper->batch.io);
}

/* For guests' flushes the block is written through, which saves a second flush. */
static void write_block(struct mapper *mapper)
{
	struct meta_block *block = &mapper->store->arena->journal_block;
	struct batch *batch = &mapper->batch;

	block_begin(block);
	for (const struct change *change = batch->changes; change; change = change->next)
		block_add(block, &change->record.head);

	uint64_t offset = journal_seal(mapper->store, batch->commits);
	uint32_t blanks = journal_blanks_to_follow(mapper->store);

	batch->iov = (struct iovec){block, (1 + blanks) * sizeof(*block)};
	batch->is_written = true;
	submit(mapper, (struct bdev_io){.op = BDEV_WRITE,
					.flags = batch->flushes.first ? BDEV_IO_FUA : 0,
					.offset = offset,
					.length = batch->iov.iov_len,
					.iov = &batch->iov,
					.iov_count = 1});
}

static void batch_io_done(struct bdev_io *io, int status)
{
	struct mapper *mapper = container_of(io, struct mapper, batch.io);
	struct lvstore *store = mapper->store;

	if (status == -ENOSPC && io->op == BDEV_WRITE) {
		journal_note_no_space(store);
	} else if (status && status != -ENOTRECOVERABLE) {
		if (io->op == BDEV_FLUSH || mapper->batch.flushes.first)
			store_note_loss(store);
		store_fail(store, status);
		end_batch(mapper, -EIO);
		return;
	}
	if (status || store_needs_repair(store)) {
		store->repair_due = true;
		end_batch(mapper, -EAGAIN);
	} else if (io->op == BDEV_FLUSH) {
		write_block(mapper);
	} else if (mapper->batch.commits) {
		journal_note_commit(store);
		end_batch(mapper, 0);
	} else {
		store->uncommitted = true;
		end_batch(mapper, 0);
	}
}

static bool must_commit(const struct mapper *mapper)
{
	const struct batch *batch = &mapper->batch;

	for (const struct change *change = batch->changes; change; change = change->next)
		if (change->needs_flush)
			return true;
	return batch->flushes.first || batch->commit ||
	       mapper->store->undo_count > MAX_UNDO - MAX_CHANGES * NODE_SLOTS;
}

static void gathering_ended(struct timer *timer)
{
	struct mapper *mapper = container_of(timer, struct mapper, gathering);

	mapper->has_gathered = true;
	defer(&mapper->turn);
}

void batch_init(struct mapper *mapper)
{
	mapper->gathering.expired = gathering_ended;
}

/*
 * While most changes are still writing their data, the few that are ready wait a moment for them.
 * Fuller blocks mean fewer checkpoints, each of which flushes what no guest has asked to have
 * flushed.
 */
static bool keeps_gathering(struct mapper *mapper)
{
	unsigned ready = 0;

	for (const struct change *change = mapper->ready; change; change = change->next)
		ready++;
	if (mapper->has_gathered || mapper->flushes.first || mapper->commit ||
	    ready >= (mapper->change_count - mapper->abandoned_count) / 2) {
		mapper->has_gathered = false;
		timer_stop(&mapper->gathering);
		return false;
	}
	if (!list_is_linked(&mapper->gathering.link))
		timer_start(&mapper->gathering, reactor_now() + env_ticks_from_us(GATHER_US));
	return true;
}

void batch_begin(struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;
	struct batch *batch = &mapper->batch;

	if (batch->is_under_way || (!mapper->ready && !mapper->flushes.first && !mapper->commit) ||
	    keeps_gathering(mapper))
		return;
	*batch = (struct batch){.is_under_way = true,
				.changes = mapper->ready,
				.flushes = mapper->flushes,
				.commit = mapper->commit};
	mapper->ready = NULL;
	mapper->flushes = (struct bdev_io_list){0};
	mapper->commit = NULL;
	batch->commits = must_commit(mapper);
	if (load_once(store->read_only))
		end_batch(mapper, -EIO);
	else if (store_needs_repair(store))
		end_batch(mapper, -EAGAIN);
	else if (!batch->changes && !store->uncommitted)
		end_batch(mapper, 0);
	else if (batch->commits)
		submit(mapper, (struct bdev_io){.op = BDEV_FLUSH});
	else
		write_block(mapper);
}
