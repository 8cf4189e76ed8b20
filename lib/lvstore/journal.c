/*
 * The journal: its place, and how a fiber that holds the mapper writes it.
 *
 * It is a ring, so that records can go on while a checkpoint is being written. The ring is no
 * larger than the maps call for, since blocks that have been written before are cheaper on a sparse
 * base.
 */
#include "feed.h"

/* A checkpoint costs as much as a few blocks of the journal for each of its own, and no more. */
#define JOURNAL_BLOCKS_PER_CHECKPOINT_BLOCK 4
#define MIN_BLOCKS_BETWEEN_CHECKPOINTS 4096

uint64_t journal_seal(struct lvstore *store, bool commits)
{
	struct meta_block *block = &store->arena->journal_block;
	const struct superblock *super = &store->super;
	uint32_t index = store->journal_length++;

	assert(index < store->journal_end);
	block->flags = commits ? BLOCK_COMMITS : 0;
	block_seal(block, JOURNAL_MAGIC, super->journal.epoch, super->journal.index + index);
	return JOURNAL_OFFSET + (uint64_t)journal_slot(super, index) * META_BLOCK_SIZE;
}

/*
 * A write into a hole of a file costs an allocation, and its flush a commit of the file system's
 * own journal. So a block that breaks new ground takes blank ones along, for its successors to
 * overwrite.
 */
uint32_t journal_blanks_to_follow(struct lvstore *store)
{
	uint32_t next = journal_slot(&store->super, store->journal_length - 1) + 1;

	if (next <= store->journal_slots_filled || !bdev_of(store->base)->ops->extent_wait)
		return 0;
	store->journal_slots_filled =
		MIN(MIN(round_up(next, JOURNAL_STEP_BLOCKS), store->super.journal.ring),
		    next + store->journal_end - store->journal_length);
	return store->journal_slots_filled - next;
}

void journal_note_commit(struct lvstore *store)
{
	store->uncommitted = false;
	store->undo_count = 0;
	store_release(store->commit_count, store->commit_count + 1);
	feed_add(store, (struct feed_entry){.type = FEED_COMMIT});
}

void journal_note_no_space(struct lvstore *store)
{
	if (--store->journal_length == 0 && !store->super.journal.start)
		store_note_base_full(store);
	store->repair_due = true;
}

/* The rest of the ring is for what comes meanwhile. A small store's checkpoint is over sooner. */
bool journal_wants_checkpoint(const struct lvstore *store)
{
	uint32_t ring = store->super.journal.ring;
	uint32_t due = MAX(ring / 2, MIN(ring / 4 * 3, MIN_BLOCKS_BETWEEN_CHECKPOINTS));

	return !store->checkpoint && store->journal_length >= due;
}

uint32_t journal_ring_wanted(const struct lvstore *store)
{
	uint64_t enough = space_checkpoint_bytes(space_checkpoint_records(store)) /
			  META_BLOCK_SIZE * JOURNAL_BLOCKS_PER_CHECKPOINT_BLOCK;

	return MIN(2 * MAX(enough, MIN_BLOCKS_BETWEEN_CHECKPOINTS), store->super.journal_blocks);
}

/*
 * Until the new superblock is durable, both must find each block in the same place. So the ring can
 * grow only if the journal stays short of its old end meanwhile, and that must leave it room.
 */
struct journal_place journal_place_after(struct lvstore *store, uint32_t length)
{
	struct journal_place place = store->super.journal;

	place.start = journal_slot(&store->super, length);
	place.index += length;

	uint32_t before_end = place.ring - place.start;

	if (journal_ring_wanted(store) > place.ring &&
	    before_end >= MIN_BLOCKS_BETWEEN_CHECKPOINTS / 2) {
		store->journal_end = MIN(store->journal_end, length + before_end);
		place.ring = journal_ring_wanted(store);
	}
	return place;
}

void journal_lift_limits(struct lvstore *store)
{
	store->journal_end = store->super.journal.ring;
	store_once(store->journal_limit, store->journal_end);
}

/* One try. `records` may be NULL, for a block that only commits. */
static int append_wait(struct lvstore *store, const struct meta_block *records, struct error *err)
{
	struct meta_block *block = &store->arena->journal_block;
	bool is_full = store->journal_length >= store->journal_end;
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

/*
 * A second try begins with a repair, after which nothing is left of the first. If that finds no
 * space, a lost cache may have left the records on the base, where a crash would bring them to
 * life. So the store fails, rather than let overwrites reach what may be a snapshot.
 */
int journal_write_wait(struct lvstore *store, const struct meta_block *records, struct error *err)
{
	uint32_t losses = store->losses_absorbed;
	bool had_space = true, is_in_doubt = false;

	assert(!records || !store->feed); /* the feed has the store's lock */
	for (;;) {
		if (name_new_data(records) && store_cache_losses(store) != losses)
			return store_report_loss(store, err);

		int rc = append_wait(store, records, err);

		if (rc == -ESTALE) {
			is_in_doubt = records;
		} else if (rc == -ENOSPC && had_space) {
			had_space = false;
		} else if (rc == -ENOSPC && is_in_doubt) {
			store_fail(store, rc);
			return store_check_writable(store, err);
		} else {
			return rc;
		}
	}
}

int journal_settle_wait(struct lvstore *store, struct error *err)
{
	int rc = journal_write_wait(store, NULL, err);

	if (rc == 0 && store->pending_count) {
		store_drain_wait(store);
		map_release_pending(store);
	}
	return rc;
}

int journal_commit_wait(struct lvstore *store, const struct meta_block *records, struct error *err)
{
	int rc = journal_write_wait(store, records, err);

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
