/*
 * The journal as a fiber writes it, while it holds the mapper. It starts again from its first block
 * after each checkpoint.
 */
#include "internal.h"

/* A checkpoint costs as much as a few blocks of the journal for each of its own, and no more. */
#define JOURNAL_BLOCKS_PER_CHECKPOINT_BLOCK 4
#define MIN_BLOCKS_BETWEEN_CHECKPOINTS 4096

uint64_t journal_seal(struct lvstore *store, bool commits)
{
	struct meta_block *block = &store->arena->journal_block;
	uint32_t index = store->journal_length++;

	assert(index < store->super.journal_blocks);
	block->flags = commits ? BLOCK_COMMITS : 0;
	block_seal(block, JOURNAL_MAGIC, store->super.epoch, index);
	return JOURNAL_OFFSET + (uint64_t)index * META_BLOCK_SIZE;
}

bool journal_wants_checkpoint(const struct lvstore *store)
{
	uint64_t enough =
		(uint64_t)store->super.checkpoint_blocks * JOURNAL_BLOCKS_PER_CHECKPOINT_BLOCK;

	return store->journal_length >= store->super.journal_blocks / 4 * 3 ||
	       store->journal_length >= MAX(enough, MIN_BLOCKS_BETWEEN_CHECKPOINTS);
}

/* `records` may be NULL, for a block that only commits. */
static int append_wait(struct lvstore *store, const struct meta_block *records, struct error *err)
{
	struct meta_block *block = &store->arena->journal_block;
	int rc = journal_wants_checkpoint(store) ? checkpoint_write_wait(store, err) : 0;

	if (rc < 0 || (rc = store_flush_wait(store, err)) < 0)
		return rc;
	if (records)
		*block = *records;
	else
		block_begin(block);
	rc = store_write_wait(store, block, journal_seal(store, true), sizeof(*block), err);
	if (rc == 0)
		store_release(store->uncommitted, false);
	return rc;
}

void store_drain_wait(struct lvstore *store)
{
	bdev_pause_wait(bdev_of(store->base));
	bdev_resume_wait(bdev_of(store->base));
}

static void do_nothing(void *arg)
{
	(void)arg;
}

/* Every record is durable. A node is in use only during a reactor's turn, a cluster for longer. */
static void release_wait(struct lvstore *store)
{
	if (store->pending_cluster_count)
		store_drain_wait(store);
	else
		reactors_call_wait(do_nothing, NULL);
	map_release_pending(store);
}

int journal_settle_wait(struct lvstore *store, struct error *err)
{
	int rc = store->uncommitted ? append_wait(store, NULL, err) : 0;

	if (rc == 0)
		rc = store_flush_wait(store, err);
	if (rc == 0)
		release_wait(store);
	return rc;
}

int journal_commit_wait(struct lvstore *store, const struct meta_block *records, struct error *err)
{
	int rc = append_wait(store, records, err);

	if (rc < 0 || (rc = journal_settle_wait(store, err)) < 0)
		return rc;
	for (const struct record *record = NULL; (record = block_next(records, record));) {
		if ((rc = record_apply(store, record)) < 0) {
			store_fail(store, rc);
			return store_check_writable(store, err);
		}
	}
	if (store->pending_count)
		release_wait(store);
	return 0;
}
