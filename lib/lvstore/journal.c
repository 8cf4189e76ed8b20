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

void journal_note_commit(struct lvstore *store)
{
	store->uncommitted = false;
	store->undo_count = 0;
	store_release(store->commit_count, store->commit_count + 1);
}

void journal_note_no_space(struct lvstore *store)
{
	if (--store->journal_length == 0)
		store_note_base_full(store);
	store->repair_due = true;
}

bool journal_wants_checkpoint(const struct lvstore *store)
{
	uint64_t enough =
		(uint64_t)store->super.checkpoint_blocks * JOURNAL_BLOCKS_PER_CHECKPOINT_BLOCK;

	return store->journal_length >= store->super.journal_blocks / 4 * 3 ||
	       store->journal_length >= MAX(enough, MIN_BLOCKS_BETWEEN_CHECKPOINTS);
}

/* One try. `records` may be NULL, for a block that only commits. */
static int append_wait(struct lvstore *store, const struct meta_block *records, struct error *err)
{
	struct meta_block *block = &store->arena->journal_block;
	bool is_full = store->journal_length >= store->super.journal_blocks;
	int rc = is_full || store_needs_repair(store) ? checkpoint_write_wait(store, err) : 0;

	if (rc < 0 || (rc = store_flush_wait(store, err)) < 0 || (!records && !store->uncommitted))
		return rc;
	if (records)
		*block = *records;
	else
		block_begin(block);
	rc = store_write_wait(store, block, journal_seal(store, true), sizeof(*block), err);
	if (rc == -ENOSPC)
		journal_note_no_space(store);
	if (rc < 0)
		return rc;
	journal_note_commit(store);
	return store_flush_wait(store, err);
}

/* Whether the records speak of data that was written for them, which a lost cache may have had. */
static bool name_new_data(const struct meta_block *records)
{
	const struct record *first = records ? block_next(records, NULL) : NULL;

	return first && (first->type == RECORD_MAP || first->type == RECORD_MERGE);
}

/* A second try begins with a repair, after which nothing is left of the first. */
static int make_durable_wait(struct lvstore *store, const struct meta_block *records,
			     struct error *err)
{
	uint32_t losses = store->losses_absorbed;
	bool had_space = true;

	for (;;) {
		if (name_new_data(records) && store_cache_losses(store) != losses)
			return store_report_loss(store, err);

		int rc = append_wait(store, records, err);

		if (rc == -ENOSPC && had_space)
			had_space = false;
		else if (rc != -ESTALE)
			return rc;
	}
}

int journal_settle_wait(struct lvstore *store, struct error *err)
{
	int rc = make_durable_wait(store, NULL, err);

	if (rc == 0 && store->pending_count) {
		store_drain_wait(store);
		map_release_pending(store);
	}
	return rc;
}

int journal_commit_wait(struct lvstore *store, const struct meta_block *records, struct error *err)
{
	int rc = make_durable_wait(store, records, err);

	if (rc < 0)
		return rc;
	for (const struct record *record = NULL; (record = block_next(records, record));) {
		if ((rc = record_apply(store, record)) < 0) {
			store_note_damage(store, rc);
			return store_check_writable(store, err);
		}
	}
	return 0;
}
