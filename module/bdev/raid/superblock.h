/* What an array keeps at the start of each leg. doc/raid-format.md explains it. */
#pragma once

#include <penstock/mirror.h>

#define SUPERBLOCK_MAGIC "PENSRAID"
#define SUPERBLOCK_VERSION 1
#define SUPERBLOCK_COPIES 2
#define SUPERBLOCK_SPACING (64 * KiB) /* from one copy to the next */
#define SUPERBLOCK_AREA MiB	      /* the data begins after it */

#define MAX_LEGS 255
#define MAX_LEG_BLOCK_SIZE 4096 /* with a superblock */
#define NAME_SIZE 256

#define REGION_COUNT 32768
#define MIN_REGION_SHIFT 20
#define MAX_REGION_SHIFT 62

enum raid_level { RAID_0, RAID_1, RAID_CONCAT, RAID_LEVEL_COUNT };

enum member_state {
	MEMBER_NONE,
	MEMBER_IN_SYNC, /* has every write that has been acknowledged */
	MEMBER_BEHIND,	/* lacks only what is in the bitmap */
	MEMBER_NEW,	/* lacks everything */
	MEMBER_STATE_COUNT
};

/* The disk in one of a mirror's slots. */
struct member {
	uint64_t id;	   /* random, and 0 for none */
	uint64_t sequence; /* that it is known to have reached; with less, it is an old copy */
	uint32_t state;
	uint32_t reserved;
};

struct bitmap {
	uint8_t bytes[REGION_COUNT / 8];
};

struct superblock {
	char magic[8];
	uint32_t crc; /* of all that follows */
	uint32_t version;

	/* The same on every leg, for good. */
	uuid_t uuid;
	uuid_t secret; /* a guest can learn the UUID, but not this */
	char name[NAME_SIZE];
	uint32_t level, leg_count, block_size, strip_kib;

	/* This leg's own. */
	uint32_t slot;
	uint32_t home_height; /* of the bdev that it was written to */
	uuid_t home_secret;   /* of the same */
	uint64_t data_size;

	uint64_t sequence; /* of this version */

	/* A mirror's. */
	uint64_t session; /* random, and new at each start and for each new member */
	uint64_t lineage; /* random, and new when the operator chooses a leg */
	uint32_t region_shift;
	uint32_t reserved;
	struct member members[MIRROR_MAX_LEGS];
	uint8_t padding[2944];
	struct bitmap dirty; /* regions in which the members may differ */
};

_Static_assert(offsetof(struct superblock, dirty) == 4096, "it is a stored format");
_Static_assert(sizeof(struct superblock) == 8192, "it is a stored format");

static inline bool bitmap_has(const struct bitmap *bitmap, unsigned region)
{
	return bitmap->bytes[region / 8] & BIT(region % 8);
}

static inline void bitmap_set(struct bitmap *bitmap, unsigned region)
{
	bitmap->bytes[region / 8] |= BIT(region % 8);
}

static inline void bitmap_clear(struct bitmap *bitmap, unsigned region)
{
	bitmap->bytes[region / 8] &= ~BIT(region % 8);
}

/* The last region takes all that a mirror has grown by, beyond the bitmap's reach. */
static inline unsigned region_at(uint64_t offset, unsigned shift)
{
	return MIN(offset >> shift, REGION_COUNT - 1);
}

static inline uint64_t region_end(unsigned region, unsigned shift, uint64_t size)
{
	return region == region_at(size - 1, shift) ? size : (uint64_t)(region + 1) << shift;
}

/* BIT(slot) for each member in that state. */
uint32_t superblock_members(const struct superblock *super, enum member_state state);

/* A number that is not 0. */
uint64_t random_id(void);

/*
 * Reads the newest sound copy, and returns its number. -ENOENT means none, -EMEDIUMTYPE SPDK's,
 * -EPROTONOSUPPORT a later version's, and -EUCLEAN that each copy is damaged.
 */
int superblock_load_wait(struct bdev_desc *desc, struct superblock *super, struct error *err);

/* The same, but for the number. It neither claims nor locks, which would hinder real users. */
int superblock_probe_wait(struct bdev *bdev, struct superblock *super, struct error *err);

/* Whether it was written to this bdev, and does not merely show through it or come from a guest. */
bool superblock_is_at_home(const struct superblock *super, const struct bdev *bdev);

/* Each is durable on return. The first fills in the magic, the version, the home and the CRC. */
int superblock_write_wait(struct bdev_desc *desc, struct superblock *super, unsigned copy);
int superblock_erase_wait(struct bdev_desc *desc);
