/*
 * The on-disk format, version 2, which takes in version 1. Every later release must open both.
 * doc/lvol-format.md explains
 * it. Numbers are little-endian, and whatever has no meaning is written as zeros.
 */
#pragma once

#include <penstock/lvstore.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the structures are used as they lie");

#define FORMAT_VERSION 2
#define META_BLOCK_SIZE 4096
#define SUPERBLOCK_SPACING (64 * KiB) /* so that no device's page holds both copies */
#define JOURNAL_OFFSET (2 * SUPERBLOCK_SPACING)

#define MIN_BLOCK_SIZE 512
#define MIN_JOURNAL_BLOCKS 16
#define MIN_CLUSTER_SIZE META_BLOCK_SIZE
#define MAX_CLUSTER_SIZE (1U << 30)
#define MAX_CLUSTERS (1U << 28) /* of a store, and of a volume */
#define MAX_NODES (1U << 26)
#define MAX_VOLUMES 65536

#define SUPERBLOCK_MAGIC "PENSTOCK"

/* The journal is a ring in the first blocks of its area. Version 1 has zeros here. */
struct journal_place {
	uint64_t epoch;
	uint32_t ring;	/* how many blocks */
	uint32_t start; /* the place of the first block that follows the checkpoint */
	uint32_t index; /* that block's; it may wrap */
	uint32_t unused;
};

struct superblock {
	char magic[8];
	uint32_t crc; /* of the rest of the block */
	uint32_t version;
	uint64_t generation; /* the sound copy with the higher one counts */
	uint64_t epoch;	     /* random; marks the blocks of this checkpoint */
	uuid_t uuid;
	uuid_t cache_id; /* the base's when the journal's epoch began, or null */
	uint32_t block_size, cluster_size;
	uint32_t cluster_count, journal_blocks;
	uint64_t data_offset;
	uint32_t checkpoint_cluster, checkpoint_blocks;
	uint32_t clear; /* enum lvstore_clear */
	uint32_t base_height;
	uint64_t base_size;
	uuid_t base_uuid;
	char name[LVSTORE_NAME_SIZE];
	char base_name[256];
	struct journal_place journal;
	uint32_t space_timeout; /* seconds for which writes wait for space, plus 1; 0 for the
				   default */
	uuid_t other_base_uuid; /* the other side of a move of the base, or null */
	char unused[3604];
};

/* Where a granule's data is: one of these, or at the same place in the cluster of that number. */
enum {
	SOURCE_NONE, /* in the volume's image, if that reaches so far; otherwise zeros */
	SOURCE_ZERO,
	SOURCE_LOST,  /* its metadata is damaged; never on disk */
	FIRST_CLUSTER /* lies at data_offset */
};

/* A leaf's entry is the source of a whole cluster, or this bit and a table's number. */
#define ENTRY_TABLE (1U << 31)

/* Leaves and tables are numbered together. The first two are leaves that are never on disk. */
enum { LEAF_EMPTY, LEAF_LOST, FIRST_NODE };

#define NODE_SLOTS 64

/* A leaf, with an entry for each of 64 clusters; or a table, with a source for each granule. */
struct node {
	uint32_t slots[NODE_SLOTS];
};

#define JOURNAL_MAGIC 0x4c4e4a50    /* "PJNL" */
#define CHECKPOINT_MAGIC 0x504b4350 /* "PCKP" */

/* The base was flushed after the data of every record so far, this block's too, was written. */
#define BLOCK_COMMITS 1

/* A block of the journal or of a checkpoint. No record spans two. */
struct meta_block {
	uint32_t crc; /* of the rest of the block */
	uint32_t magic;
	uint64_t epoch;
	uint32_t index;
	uint32_t next_cluster; /* of a checkpoint, after the one that holds this block */
	uint32_t length;       /* of the records */
	uint32_t flags;
	char records[META_BLOCK_SIZE - 32];
};

enum record_type {
	RECORD_VOLUME = 1,
	/* In the journal only. */
	RECORD_DELETE,
	RECORD_MAP,
	RECORD_MERGE,
	/* In a checkpoint only. */
	RECORD_ROOT,
	RECORD_LEAF,
	RECORD_TABLE,
	/* In the journal only, from version 2 on. */
	RECORD_SAFE_MAP, /* a map record that needs no commit */
	RECORD_SNAPSHOT,
	RECORD_STREAM,
	RECORD_INHERIT,
	RECORD_GRAFT,
	RECORD_IMAGE,
	RECORD_TYPE_END
};

struct record {
	uint16_t type, length;
	uint32_t id; /* of a volume, counted from 1; or of a node */
};

enum volume_flags {
	VOLUME_THIN = 1,
	VOLUME_READ_ONLY = 2,
	VOLUME_SNAPSHOT = 4,
	VOLUME_ALL_FLAGS = 7
};

#define STREAM_NO_LIMIT UINT16_MAX

/* Makes a volume, or replaces its attributes. */
struct volume_record {
	struct record head;
	uint32_t parent; /* a label: no read ever goes there */
	uint32_t family; /* the volume from which snapshots and clones have led to this one */
	uint8_t flags;
	uint8_t generation;   /* counts the grafts, which change even a snapshot's contents */
	uint16_t stream_rate; /* in MiB a second; 0 unless it is to be streamed */
	uint32_t cluster_count;
	uint32_t image_clusters;
	uint32_t map_from;	  /* in the journal: it takes a copy of that volume's map */
	uint32_t root_records;	  /* in a checkpoint: how many follow */
	uint32_t image_shortfall; /* the bytes that the image lacks of its last cluster */
	uuid_t uuid, image_uuid;
	char name[LVSTORE_NAME_SIZE];
};

/* Makes a snapshot, which takes a volume's map and its parent, and becomes its parent. */
struct snapshot_record {
	struct record head;
	uint32_t of, unused;
	uuid_t uuid;
	char name[LVSTORE_NAME_SIZE];
};

/* Sets a volume's `stream_rate`. */
struct stream_record {
	struct record head;
	uint16_t rate, unused[3];
};

/* Sets a volume's `image_uuid`. */
struct image_record {
	struct record head;
	uuid_t uuid;
};

/* In those leaves, a volume takes its parent's sources wherever it reads its image. */
struct inherit_record {
	struct record head;
	uint32_t first_leaf, end_leaf;
};

/* A volume gets another parent, or none and an image; graft.c says what becomes of the maps. */
struct graft_record {
	struct record head;
	uint32_t parent, unused;
	uint64_t image_size;
	uuid_t image_uuid;
};

/* Some granules of a volume's cluster get a new source. */
struct map_record {
	struct record head;
	uint32_t cluster, source;
	uint64_t granules;
};

/* In that cluster of every volume, one source takes the place of another. */
struct merge_record {
	struct record head;
	uint32_t cluster, from, to, unused;
};

/* 64 of a volume's leaves. One that would name only empty leaves is left out. */
struct root_record {
	struct record head;
	uint32_t first_leaf, unused;
	struct node leaves;
};

struct node_record {
	struct record head;
	struct node node;
};

_Static_assert(sizeof(struct superblock) == META_BLOCK_SIZE, "on disk");
_Static_assert(sizeof(struct meta_block) == META_BLOCK_SIZE, "on disk");
_Static_assert(sizeof(struct volume_record) == 136, "on disk");
_Static_assert(sizeof(struct snapshot_record) == 96 && sizeof(struct graft_record) == 40,
	       "on disk");
_Static_assert(sizeof(struct image_record) == 24, "on disk");
_Static_assert(sizeof(struct stream_record) == 16 && sizeof(struct inherit_record) == 16,
	       "on disk");
_Static_assert(sizeof(struct map_record) == 24 && sizeof(struct merge_record) == 24, "on disk");
_Static_assert(sizeof(struct root_record) == 272 && sizeof(struct node_record) == 264, "on disk");

static inline uint32_t journal_slot(const struct superblock *super, uint32_t block)
{
	return ((uint64_t)super->journal.start + block) % super->journal.ring;
}

/* format.c */

bool name_is_valid(const char *name);
bool cluster_size_is_valid(uint32_t size);

void superblock_seal(struct superblock *super);

/* -ENOENT where it is none, -EPROTONOSUPPORT for another version, -EUCLEAN for damage. */
int superblock_check(const struct superblock *super);

void block_begin(struct meta_block *block);

/* Copies a record in and sets its length. False where it does not fit. */
bool block_add(struct meta_block *block, const struct record *record);
void block_seal(struct meta_block *block, uint32_t magic, uint64_t epoch, uint32_t index);
bool block_is_sound(const struct meta_block *block, uint32_t magic, uint64_t epoch, uint32_t index);

bool block_is_well_formed(const struct meta_block *block);

/* Of a well-formed block. NULL gives the first, and follows the last. */
const struct record *block_next(const struct meta_block *block, const struct record *previous);
