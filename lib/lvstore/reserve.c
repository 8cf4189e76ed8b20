/*
 * Keeping space for metadata on a base that is thin itself, as a sparse file is.
 *
 * The start of the journal and the clusters of the next two checkpoints are given space before they
 * need it. Once the base is full, a journal that cannot grow gives way to a checkpoint and starts
 * again, so the store can always record a deletion.
 */
#include "internal.h"

#define JOURNAL_RESERVE_BYTES (256 * KiB)
#define MIN_RESERVED_RECORDS 512

static int allocate_wait(struct lvstore *store, uint64_t offset, uint64_t end)
{
	for (uint64_t length; offset < end; offset += length) {
		length = end - offset;
		if (bdev_extent_wait(store->base, offset, &length) == 0 &&
		    bdev_io_wait(store->base, BDEV_WRITE_ZEROES, 0, NULL, offset, length) ==
			    -ENOSPC)
			return -ENOSPC;
	}
	return 0;
}

/* A block that has been written has its space, and may be in use. */
static int reserve_journal_wait(struct lvstore *store)
{
	uint64_t size = (uint64_t)store->super.journal_blocks * META_BLOCK_SIZE;

	mapper_hold_wait(store);

	int rc = store_needs_repair(store) || store->read_only
			 ? 0
			 : allocate_wait(store,
					 JOURNAL_OFFSET + ((uint64_t)store->super.journal.start +
							   store->journal_length) *
								  META_BLOCK_SIZE,
					 JOURNAL_OFFSET + MIN(size, JOURNAL_RESERVE_BYTES));

	mapper_release_wait(store);
	return rc;
}

/* The bytes at its start that are in use. */
static uint64_t bytes_in_use(const struct lvstore *store, uint32_t cluster)
{
	uint32_t count = store->checkpoint_cluster_count;

	if (!bit_is_set(store->arena->clusters_taken, cluster))
		return 0;
	if (cluster != store->checkpoint_clusters[count - 1])
		return store->cluster_size;
	return (uint64_t)store->super.checkpoint_blocks * META_BLOCK_SIZE -
	       (uint64_t)(count - 1) * store->cluster_size;
}

/* A hold for each cluster, so that no write takes it meanwhile and none waits for long. */
static int reserve_checkpoints_wait(struct lvstore *store, uint64_t bytes)
{
	uint32_t cluster = FIRST_CLUSTER + store->super.cluster_count;
	uint64_t left = 2 * div_round_up(bytes, store->cluster_size);
	int rc = 0;

	while (left && rc == 0 && --cluster >= space_data_end(store)) {
		uint64_t offset = cluster_offset(store, cluster);

		mapper_hold_wait(store);

		uint32_t refs = store->arena->cluster_refs[cluster];

		if (store_needs_repair(store) || store->read_only) {
			rc = -EAGAIN;
		} else if (!refs || refs == CLUSTER_OF_CHECKPOINT) {
			rc = allocate_wait(store, offset + bytes_in_use(store, cluster),
					   offset + MIN(bytes, store->cluster_size));
			left--;
		}
		mapper_release_wait(store);
	}
	return rc;
}

bool reserve_is_wanted(const struct lvstore *store)
{
	return store->reserved_for_clusters != store->super.cluster_count ||
	       space_checkpoint_records(store) > store->reserved_records / 4 * 3;
}

int reserve_wait(struct lvstore *store)
{
	uint64_t records = MAX(2 * space_checkpoint_records(store), MIN_RESERVED_RECORDS);
	uint32_t cluster_count = store->super.cluster_count;
	int rc = 0;

	mutex_lock_wait(&store->checkpoint_lock);
	/* A base that cannot tell of holes has none that could be filled. */
	if (bdev_of(store->base)->ops->extent_wait)
		rc = reserve_journal_wait(store)
			     ?: reserve_checkpoints_wait(store, space_checkpoint_bytes(records));
	mutex_unlock(&store->checkpoint_lock);
	if (rc == 0) {
		store_once(store->reserved_records, records);
		store_once(store->reserved_for_clusters, cluster_count);
	}
	return rc;
}
