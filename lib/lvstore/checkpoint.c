/*
 * Writing a checkpoint: a picture of the whole state, in free clusters, and then the superblocks
 * that name it. The old checkpoint and its journal are left alone until one new superblock is
 * durable.
 *
 * Only its beginning and its end are the writer's business. An ordinary checkpoint is written while
 * requests go on; their records follow in the same journal, and the new superblock says from which
 * block on. One that is written with the mapper held begins a new epoch instead.
 */
#include "internal.h"

#include <stdio.h>
#include <string.h>

#define BUFFER_BLOCKS 256

struct checkpoint {
	struct lvstore *store;
	bool restarts_journal;
	struct picture *picture;
	uint32_t *clusters, cluster_room, cluster_count;
	uint32_t journal_length; /* the blocks whose records the picture has */

	/* The fiber's that writes it. */
	uint32_t buffered, written; /* blocks; the one that is being filled comes after both */
	bool super_tried, is_written;
	int status;
	struct error *err;
	_Alignas(META_BLOCK_SIZE) struct superblock super;
	struct meta_block buffer[BUFFER_BLOCKS];
};

static uint32_t blocks_per_cluster(const struct lvstore *store)
{
	return store->cluster_size / META_BLOCK_SIZE;
}

static uint32_t clusters_for(const struct lvstore *store, uint64_t records)
{
	return div_round_up(space_checkpoint_bytes(MAX(records, 1)), store->cluster_size);
}

/* Memory, which the writer cannot get while it is a reactor. */

static void free_checkpoint(struct checkpoint *checkpoint)
{
	if (checkpoint->picture)
		picture_free(checkpoint->picture);
	free(checkpoint->clusters);
	lazy_unmap(checkpoint, sizeof(*checkpoint));
}

/* With room for the maps to grow before it begins. NULL fails the store. */
static struct checkpoint *new_checkpoint(struct lvstore *store, struct error *err)
{
	struct checkpoint *checkpoint = lazy_map(sizeof(*checkpoint));
	uint64_t items = picture_items_expected(store);

	if (checkpoint) {
		checkpoint->store = store;
		checkpoint->err = err;
		checkpoint->picture = picture_new(store, PICTURE_FOR_CHECKPOINT, items);
		checkpoint->cluster_room = clusters_for(store, items);
		checkpoint->clusters = calloc(checkpoint->cluster_room, sizeof(uint32_t));
		if (checkpoint->picture && checkpoint->clusters)
			return checkpoint;
		free_checkpoint(checkpoint);
	}
	store_fail(store, -ENOMEM);
	return NULL;
}

/* The beginning and the end, for the writer. */

/* False where the maps have outgrown its memory. */
static bool begin(struct checkpoint *checkpoint)
{
	struct lvstore *store = checkpoint->store;
	uint32_t wanted = clusters_for(store, space_checkpoint_records(store));

	if (!picture_take(checkpoint->picture))
		return false;
	assert(wanted <= checkpoint->cluster_room);
	for (uint32_t cluster = 0; checkpoint->cluster_count < wanted &&
				   (cluster = space_next_for_checkpoint(store, cluster));) {
		space_take_this(store, cluster);
		store_once(store->arena->cluster_refs[cluster], CLUSTER_OF_CHECKPOINT);
		checkpoint->clusters[checkpoint->cluster_count++] = cluster;
	}
	store_once(store->next_checkpoint_cluster_count, checkpoint->cluster_count);
	checkpoint->super = store->super;
	store->checkpoint = checkpoint;
	return true;
}

static void give_back(struct lvstore *store, const uint32_t *clusters, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++) {
		store_once(store->arena->cluster_refs[clusters[i]], 0);
		space_give_back(store, clusters[i], false);
	}
}

/* Field by field, since other threads read the rest. */
static void adopt_superblock(struct superblock *ours, const struct superblock *written)
{
	ours->generation = written->generation;
	ours->epoch = written->epoch;
	ours->checkpoint_cluster = written->checkpoint_cluster;
	ours->checkpoint_blocks = written->checkpoint_blocks;
	ours->journal = written->journal;
	ours->base_size = written->base_size;
	ours->base_height = written->base_height;
	uuid_copy(ours->cache_id, written->cache_id);
	uuid_copy(ours->base_uuid, written->base_uuid);
	uuid_copy(ours->other_base_uuid, written->other_base_uuid);
	memcpy(ours->base_name, written->base_name, sizeof(ours->base_name));
}

static void replace_old(struct checkpoint *checkpoint)
{
	struct lvstore *store = checkpoint->store;
	uint32_t used = div_round_up(checkpoint->written, blocks_per_cluster(store));
	uint32_t *old = store->checkpoint_clusters;

	give_back(store, old, store->checkpoint_cluster_count);
	give_back(store, checkpoint->clusters + used, checkpoint->cluster_count - used);
	store->checkpoint_clusters = checkpoint->clusters;
	store_once(store->checkpoint_cluster_count, used);
	checkpoint->clusters = old;
	adopt_superblock(&store->super, &checkpoint->super);
	store->journal_length -= checkpoint->journal_length;
}

static void end(struct checkpoint *checkpoint)
{
	struct lvstore *store = checkpoint->store;

	if (checkpoint->status == 0) {
		replace_old(checkpoint);
	} else {
		store->repair_due |= checkpoint->super_tried;
		give_back(store, checkpoint->clusters, checkpoint->cluster_count);
	}
	store_once(store->next_checkpoint_cluster_count, 0);
	journal_lift_limits(store);
	picture_leave(checkpoint->picture);
	store->checkpoint = NULL;
}

/* Writing. */

/*
 * Opens what is left of the journal bit by bit. A storm of first writes could otherwise use it up
 * early, and everybody's would then wait for the rest of the checkpoint.
 */
static void pace_journal(const struct checkpoint *checkpoint, uint64_t share, uint64_t whole)
{
	struct lvstore *store = checkpoint->store;
	uint64_t left = store->journal_end - checkpoint->journal_length;

	store_once(store->journal_limit, checkpoint->journal_length + left * share / whole);
}

static void let_journal_advance_wait(const struct checkpoint *checkpoint, uint64_t share,
				     uint64_t whole)
{
	if (checkpoint->restarts_journal)
		return;
	pace_journal(checkpoint, share, whole);
	mapper_wake_wait(checkpoint->store);
}

/* Every block of a cluster names the next cluster, so that one damaged block hides no other. */
static void write_buffer_wait(struct checkpoint *checkpoint)
{
	struct lvstore *store = checkpoint->store;
	uint32_t index = checkpoint->written / blocks_per_cluster(store);
	uint32_t in_cluster = checkpoint->written % blocks_per_cluster(store);
	uint64_t items = picture_item_count(checkpoint->picture);
	uint64_t items_read = picture_items_read(checkpoint->picture);

	if (index == checkpoint->cluster_count) {
		store_fail(store, -ENOSPC);
		checkpoint->status = store_check_writable(store, checkpoint->err);
		return;
	}
	for (uint32_t i = 0; i < checkpoint->buffered; i++) {
		checkpoint->buffer[i].next_cluster =
			index + 1 < checkpoint->cluster_count ? checkpoint->clusters[index + 1] : 0;
		block_seal(&checkpoint->buffer[i], CHECKPOINT_MAGIC, checkpoint->super.epoch,
			   checkpoint->written + i);
	}
	checkpoint->status =
		store_write_wait(store, checkpoint->buffer,
				 cluster_offset(store, checkpoint->clusters[index]) +
					 (uint64_t)in_cluster * META_BLOCK_SIZE,
				 (uint64_t)checkpoint->buffered * META_BLOCK_SIZE, checkpoint->err);
	checkpoint->written += checkpoint->buffered;
	checkpoint->buffered = 0;
	let_journal_advance_wait(checkpoint, items + 5 * items_read, 8 * items);
}

static void add_wait(struct checkpoint *checkpoint, const struct record *record)
{
	if (block_add(&checkpoint->buffer[checkpoint->buffered], record))
		return;
	if (++checkpoint->buffered == MIN(BUFFER_BLOCKS, blocks_per_cluster(checkpoint->store)))
		write_buffer_wait(checkpoint);
	if (checkpoint->status < 0)
		return;
	block_begin(&checkpoint->buffer[checkpoint->buffered]);
	block_add(&checkpoint->buffer[checkpoint->buffered], record);
}

static void write_picture_wait(struct checkpoint *checkpoint)
{
	const struct record *record;

	while (checkpoint->status == 0 && (record = picture_next_wait(checkpoint->picture)))
		add_wait(checkpoint, record);
	if (checkpoint->status == 0) {
		checkpoint->buffered++;
		write_buffer_wait(checkpoint);
	}
}

static void describe_base(const struct bdev *base, struct superblock *super)
{
	uuid_t id;

	disk_identify_base(base, id);
	if (uuid_compare(id, super->other_base_uuid) == 0)
		uuid_copy(super->other_base_uuid, super->base_uuid);
	uuid_copy(super->base_uuid, id);
	super->base_size = base->size;
	super->base_height = base->height;
	memset(super->base_name, 0, sizeof(super->base_name));
	snprintf(super->base_name, sizeof(super->base_name), "%s", base->name);
}

/* The second copy is only against decay, and any later flush will do for it. */
static int write_superblocks_wait(struct checkpoint *checkpoint)
{
	struct lvstore *store = checkpoint->store;
	struct superblock *super = &checkpoint->super;
	struct error *err = checkpoint->err;
	uint64_t first = store->older_copy * SUPERBLOCK_SPACING,
		 second = SUPERBLOCK_SPACING - first;
	int rc = store_flush_wait(store, err);

	if (rc < 0)
		return rc;
	let_journal_advance_wait(checkpoint, 1, 1);
	super->generation++;
	super->cluster_count = MAX(super->cluster_count, store->grown_cluster_count);
	super->checkpoint_cluster = checkpoint->clusters[0];
	super->checkpoint_blocks = checkpoint->written;
	describe_base(bdev_of(store->base), super);
	superblock_seal(super);
	checkpoint->super_tried = true;
	return store_write_wait(store, super, first, sizeof(*super), err)
		       ?: store_flush_wait(store, err)
		       ?: store_write_wait(store, super, second, sizeof(*super), err);
}

static void write_wait(struct checkpoint *checkpoint)
{
	struct superblock *super = &checkpoint->super;
	uuid_t random;

	uuid_generate_random(random);
	memcpy(&super->epoch, random, sizeof(super->epoch));
	if (checkpoint->restarts_journal) {
		super->journal = (struct journal_place){
			.epoch = super->epoch, .ring = journal_ring_wanted(checkpoint->store)};
		if (!bdev_cache_id(bdev_of(checkpoint->store->base), super->cache_id))
			uuid_clear(super->cache_id);
	}
	write_picture_wait(checkpoint);
	if (checkpoint->status == 0)
		checkpoint->status = write_superblocks_wait(checkpoint);
	checkpoint->is_written = true;
	condition_broadcast(&checkpoint->store->checkpoint_written);
}

/* With the mapper held. */

void checkpoint_finish_wait(struct lvstore *store)
{
	while (store->checkpoint && !store->checkpoint->is_written)
		condition_wait(&store->checkpoint_written, WAIT_FOREVER);
	if (store->checkpoint)
		end(store->checkpoint);
}

int checkpoint_write_wait(struct lvstore *store, struct error *err)
{
	checkpoint_finish_wait(store);

	int rc = store_prepare_checkpoint_wait(store, err);
	struct checkpoint *checkpoint = rc < 0 ? NULL : new_checkpoint(store, err);

	if (!checkpoint)
		return rc ?: store_check_writable(store, err);
	checkpoint->restarts_journal = true;
	checkpoint->journal_length = store->journal_length;
	begin(checkpoint);
	write_wait(checkpoint);
	end(checkpoint);
	if ((rc = checkpoint->status) == 0) {
		store->vouched = store_base_vouches(store);
		store_note_checkpoint(store);
	}
	free_checkpoint(checkpoint);
	return rc;
}

/* Beside requests. */

/* The status is -EAGAIN where it needs more memory, and -EBUSY where it needs a hold. */
static void begin_beside(void *arg)
{
	struct checkpoint *checkpoint = arg;
	struct lvstore *store = checkpoint->store;

	if (store_needs_repair(store) || store->base_is_full || load_once(store->read_only)) {
		checkpoint->status = -EBUSY;
	} else if (!begin(checkpoint)) {
		checkpoint->status = -EAGAIN;
	} else {
		checkpoint->journal_length = mapper_blocks_applied(store);
		checkpoint->super.journal = journal_place_after(store, checkpoint->journal_length);
		pace_journal(checkpoint, 1, 8);
	}
}

/* A fiber that held the mapper may have done this. */
static void end_beside(void *arg)
{
	struct checkpoint *checkpoint = arg;

	if (checkpoint->store->checkpoint == checkpoint)
		end(checkpoint);
}

static int try_beside_wait(struct lvstore *store, struct error *err)
{
	struct checkpoint *checkpoint = new_checkpoint(store, err);

	if (!checkpoint)
		return store_check_writable(store, err);
	mapper_call_wait(store, begin_beside, checkpoint);
	if (checkpoint->status == 0) {
		write_wait(checkpoint);
		mapper_call_wait(store, end_beside, checkpoint);
	}

	int rc = checkpoint->status;

	free_checkpoint(checkpoint);
	return rc;
}

/* A lost cache needs a new epoch, and a base that is full may have space for no more than that. */
int lvstore_checkpoint_wait(struct lvstore *store, struct error *err)
{
	int rc;

	mutex_lock_wait(&store->checkpoint_lock);
	while ((rc = try_beside_wait(store, err)) == -EAGAIN)
		continue;
	if (rc == -EBUSY || rc == -ESTALE || rc == -ENOSPC) {
		mapper_hold_wait(store);
		if ((rc = checkpoint_write_wait(store, err)) == -ENOSPC)
			store_note_base_full(store);
		mapper_release_wait(store);
	}
	mutex_unlock(&store->checkpoint_lock);
	return rc;
}
