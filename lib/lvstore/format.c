/* Building and checking single blocks. What is on a disk is input, whatever its checksum says. */
#include "format.h"

#include <penstock/env.h>
#include <string.h>

static const uint16_t record_lengths[RECORD_TYPE_END] = {
	[RECORD_VOLUME] = sizeof(struct volume_record),
	[RECORD_DELETE] = sizeof(struct record),
	[RECORD_MAP] = sizeof(struct map_record),
	[RECORD_SAFE_MAP] = sizeof(struct map_record),
	[RECORD_SNAPSHOT] = sizeof(struct snapshot_record),
	[RECORD_STREAM] = sizeof(struct stream_record),
	[RECORD_INHERIT] = sizeof(struct inherit_record),
	[RECORD_GRAFT] = sizeof(struct graft_record),
	[RECORD_IMAGE] = sizeof(struct image_record),
	[RECORD_MERGE] = sizeof(struct merge_record),
	[RECORD_ROOT] = sizeof(struct root_record),
	[RECORD_LEAF] = sizeof(struct node_record),
	[RECORD_TABLE] = sizeof(struct node_record),
};

static bool is_text(const char *text, size_t size)
{
	size_t length = strnlen(text, size);
	json_auto_t *utf8 = json_stringn(text, length);

	return length && length < size && utf8;
}

bool name_is_valid(const char *name)
{
	return is_text(name, LVSTORE_NAME_SIZE);
}

bool cluster_size_is_valid(uint32_t size)
{
	return is_power_of_two(size) && size >= MIN_CLUSTER_SIZE && size <= MAX_CLUSTER_SIZE;
}

static uint32_t crc_from(const void *block, size_t start)
{
	return env_crc32c(0, (const char *)block + start, META_BLOCK_SIZE - start);
}

void superblock_seal(struct superblock *super)
{
	memcpy(super->magic, SUPERBLOCK_MAGIC, sizeof(super->magic));
	super->version = FORMAT_VERSION;
	super->crc = crc_from(super, offsetof(struct superblock, version));
}

static bool geometry_is_valid(const struct superblock *super)
{
	uint64_t journal_end = JOURNAL_OFFSET + (uint64_t)super->journal_blocks * META_BLOCK_SIZE;
	uint64_t data_size = (uint64_t)super->cluster_count * super->cluster_size;

	return is_power_of_two(super->block_size) && super->block_size >= MIN_BLOCK_SIZE &&
	       super->block_size <= META_BLOCK_SIZE && cluster_size_is_valid(super->cluster_size) &&
	       super->cluster_count <= MAX_CLUSTERS &&
	       super->journal_blocks >= MIN_JOURNAL_BLOCKS && super->data_offset >= journal_end &&
	       super->data_offset % META_BLOCK_SIZE == 0 &&
	       range_fits(super->data_offset, data_size, super->base_size) &&
	       super->checkpoint_blocks && super->checkpoint_blocks <= data_size / META_BLOCK_SIZE;
}

static bool journal_place_is_valid(const struct superblock *super)
{
	const struct journal_place *place = &super->journal;

	return !place->ring || (place->ring >= MIN_JOURNAL_BLOCKS &&
				place->ring <= super->journal_blocks && place->start < place->ring);
}

int superblock_check(const struct superblock *super)
{
	if (memcmp(super->magic, SUPERBLOCK_MAGIC, sizeof(super->magic)) != 0)
		return -ENOENT;
	if (super->crc != crc_from(super, offsetof(struct superblock, version)))
		return -EUCLEAN;
	if (!super->version || super->version > FORMAT_VERSION)
		return -EPROTONOSUPPORT;
	if (!geometry_is_valid(super) || !journal_place_is_valid(super) ||
	    super->clear > LVSTORE_CLEAR_WRITE_ZEROES || !name_is_valid(super->name) ||
	    !memchr(super->base_name, 0, sizeof(super->base_name)))
		return -EUCLEAN;
	return 0;
}

void block_begin(struct meta_block *block)
{
	memset(block, 0, sizeof(*block));
}

bool block_add(struct meta_block *block, const struct record *record)
{
	struct record *copy = (struct record *)(block->records + block->length);
	uint16_t length = record_lengths[record->type];

	if (length > sizeof(block->records) - block->length)
		return false;
	memcpy(copy, record, length);
	copy->length = length;
	block->length += length;
	return true;
}

void block_seal(struct meta_block *block, uint32_t magic, uint64_t epoch, uint32_t index)
{
	block->magic = magic;
	block->epoch = epoch;
	block->index = index;
	block->crc = crc_from(block, offsetof(struct meta_block, magic));
}

const struct record *block_next(const struct meta_block *block, const struct record *previous)
{
	const char *next = previous ? (const char *)previous + previous->length : block->records;

	return next < block->records + block->length ? (const struct record *)next : NULL;
}

bool block_is_sound(const struct meta_block *block, uint32_t magic, uint64_t epoch, uint32_t index)
{
	return block->magic == magic && block->epoch == epoch && block->index == index &&
	       block->crc == crc_from(block, offsetof(struct meta_block, magic));
}

bool block_is_well_formed(const struct meta_block *block)
{
	uint32_t length = 0;

	if (block->length > sizeof(block->records) || block->length % sizeof(struct record))
		return false;
	for (const struct record *record = NULL; (record = block_next(block, record));) {
		if (!record->type || record->type >= RECORD_TYPE_END ||
		    record->length != record_lengths[record->type] ||
		    record->length > block->length - length)
			return false;
		length += record->length;
	}
	return true;
}
