/*
 * Writing a checkpoint: the whole state, in free clusters, and then the superblocks that name it.
 * The old checkpoint and its journal are left alone until one new superblock is durable.
 */
#include "internal.h"

#include <stdio.h>
#include <string.h>

#define BUFFER_BLOCKS 256

struct writer {
	struct lvstore *store;
	uint64_t epoch;
	struct meta_block *buffer;
	uint32_t buffered, written; /* blocks; the one that is being filled comes after both */
	uint32_t *clusters, cluster_count;
	int status;
	struct error *err;
};

static uint32_t next_cluster(const struct writer *writer)
{
	return space_next_for_checkpoint(
		writer->store,
		writer->cluster_count ? writer->clusters[writer->cluster_count - 1] : 0);
}

static void take_cluster(struct writer *writer)
{
	struct lvstore *store = writer->store;
	uint32_t *clusters =
		reallocarray(writer->clusters, writer->cluster_count + 1, sizeof(*clusters));

	writer->clusters = clusters ?: writer->clusters;
	uint32_t cluster = next_cluster(writer);

	if (!clusters || !cluster) {
		store_fail(store, clusters ? -ENOSPC : -ENOMEM);
		writer->status = store_check_writable(store, writer->err);
		return;
	}
	space_take_this(store, cluster);
	clusters[writer->cluster_count] = cluster;
	store->arena->cluster_refs[clusters[writer->cluster_count++]] = CLUSTER_OF_CHECKPOINT;
}

/*
 * Every block of a cluster names the next cluster, so that one damaged block hides no other. That
 * is the highest free one, which is taken only if it turns out to be needed.
 */
static void write_buffer_wait(struct writer *writer)
{
	struct lvstore *store = writer->store;
	uint32_t in_cluster = writer->written % (store->cluster_size / META_BLOCK_SIZE);

	if (in_cluster == 0)
		take_cluster(writer);
	if (writer->status < 0 || !writer->clusters)
		return;

	uint32_t next = next_cluster(writer);

	for (uint32_t i = 0; i < writer->buffered; i++) {
		writer->buffer[i].next_cluster = next;
		block_seal(&writer->buffer[i], CHECKPOINT_MAGIC, writer->epoch,
			   writer->written + i);
	}
	writer->status = store_write_wait(
		store, writer->buffer,
		cluster_offset(store, writer->clusters[writer->cluster_count - 1]) +
			(uint64_t)in_cluster * META_BLOCK_SIZE,
		(uint64_t)writer->buffered * META_BLOCK_SIZE, writer->err);
	writer->written += writer->buffered;
	writer->buffered = 0;
}

static void add_wait(struct writer *writer, const struct record *record)
{
	if (writer->status < 0 || block_add(&writer->buffer[writer->buffered], record))
		return;
	if (++writer->buffered == MIN(BUFFER_BLOCKS, writer->store->cluster_size / META_BLOCK_SIZE))
		write_buffer_wait(writer);
	if (writer->status < 0)
		return;
	block_begin(&writer->buffer[writer->buffered]);
	block_add(&writer->buffer[writer->buffered], record);
}

static void add_volume_wait(struct writer *writer, const struct lvol *volume)
{
	const struct node *roots = (const struct node *)volume->root;
	uint32_t count = root_records_for(volume->state.cluster_count);
	struct volume_record state = volume->state;

	for (uint32_t i = 0; i < count; i++)
		state.root_records += node_slots_with(&roots[i], LEAF_EMPTY) != UINT64_MAX;
	add_wait(writer, &state.head);
	for (uint32_t i = 0; i < count; i++) {
		struct root_record root = {.head = {.type = RECORD_ROOT, .id = state.head.id},
					   .first_leaf = i * NODE_SLOTS,
					   .leaves = roots[i]};

		if (node_slots_with(&roots[i], LEAF_EMPTY) != UINT64_MAX)
			add_wait(writer, &root.head);
	}
}

static void write_state_wait(struct writer *writer)
{
	const struct lvstore *store = writer->store;
	const struct arena *arena = store->arena;

	for (size_t i = 0; i < store->volume_count; i++)
		add_volume_wait(writer, store->volumes[i]);
	for (uint32_t id = FIRST_NODE; id < store->node_end; id++) {
		if (arena->node_kinds[id] == NODE_UNUSED)
			continue;

		struct node_record node = {.head = {.type = arena->node_kinds[id] == NODE_LEAF
								    ? RECORD_LEAF
								    : RECORD_TABLE,
						    .id = id},
					   .node = arena->nodes[id]};

		add_wait(writer, &node.head);
	}
	if (writer->status == 0) {
		writer->buffered++;
		write_buffer_wait(writer);
	}
}

static void describe_base(const struct bdev *base, struct superblock *super)
{
	if (!bdev_cache_id(base, super->cache_id))
		uuid_clear(super->cache_id);
	disk_identify_base(base, super->base_uuid);
	super->base_size = base->size;
	super->base_height = base->height;
	memset(super->base_name, 0, sizeof(super->base_name));
	snprintf(super->base_name, sizeof(super->base_name), "%s", base->name);
}

/* The second copy is only against decay, and any later flush will do for it. */
static int write_superblocks_wait(const struct writer *writer)
{
	struct lvstore *store = writer->store;
	struct superblock *super = &store->arena->super_buffer;
	struct error *err = writer->err;
	int rc;

	*super = store->super;
	super->generation++;
	super->epoch = writer->epoch;
	super->checkpoint_cluster = writer->clusters[0];
	super->checkpoint_blocks = writer->written;
	describe_base(bdev_of(store->base), super);
	superblock_seal(super);

	uint64_t first = store->older_copy * SUPERBLOCK_SPACING,
		 second = SUPERBLOCK_SPACING - first;

	if ((rc = store_flush_wait(store, err)) < 0)
		return rc;
	store->repair_due = true; /* unless this succeeds */
	if ((rc = store_write_wait(store, super, first, sizeof(*super), err)) < 0 ||
	    (rc = store_flush_wait(store, err)) < 0 ||
	    (rc = store_write_wait(store, super, second, sizeof(*super), err)) < 0)
		return rc;
	store->super = *super;
	return 0;
}

static void give_back(struct lvstore *store, uint32_t *clusters, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++) {
		store->arena->cluster_refs[clusters[i]] = 0;
		space_give_back(store, clusters[i], false);
	}
	free(clusters);
}

static void replace_checkpoint(struct lvstore *store, const struct writer *writer)
{
	give_back(store, store->checkpoint_clusters, store->checkpoint_cluster_count);
	store->checkpoint_clusters = writer->clusters;
	store->checkpoint_cluster_count = writer->cluster_count;
	store->journal_length = 0;
	store->vouched = !uuid_is_null(store->super.cache_id);
	store_note_checkpoint(store);
}

int checkpoint_write_wait(struct lvstore *store, struct error *err)
{
	struct writer writer = {.store = store, .err = err};
	size_t buffer_size = (size_t)BUFFER_BLOCKS * META_BLOCK_SIZE;
	uuid_t random;

	uuid_generate_random(random);
	memcpy(&writer.epoch, random, sizeof(writer.epoch));
	writer.buffer = lazy_map(buffer_size);
	if (!writer.buffer)
		store_fail(store, -ENOMEM);
	writer.status = store_prepare_checkpoint_wait(store, err);
	if (writer.buffer && writer.status == 0)
		write_state_wait(&writer);
	if (writer.clusters && writer.status == 0)
		writer.status = write_superblocks_wait(&writer);
	if (writer.status == 0)
		replace_checkpoint(store, &writer);
	else
		give_back(store, writer.clusters, writer.cluster_count);
	if (writer.buffer)
		lazy_unmap(writer.buffer, buffer_size);
	return writer.status;
}
