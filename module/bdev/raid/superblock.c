/* Reading and writing one leg's superblock. What is on a disk is input, whatever its CRC says. */
#include "superblock.h"

#include <penstock/env.h>
#include <string.h>

#define SPDK_MAGIC "SPDKRAID"

uint32_t superblock_members(const struct superblock *super, enum member_state state)
{
	uint32_t slots = 0;

	for (unsigned i = 0; i < MIRROR_MAX_LEGS; i++)
		if (super->members[i].state == state)
			slots |= BIT(i);
	return slots;
}

uint64_t random_id(void)
{
	uint64_t halves[2];
	uuid_t random;

	uuid_generate_random(random);
	memcpy(halves, random, sizeof(halves));
	return (halves[0] ^ halves[1]) >> 1 | 1; /* JSON holds 63 bits */
}

static uint32_t crc_of(const struct superblock *super)
{
	return env_crc32c(0, &super->version,
			  sizeof(*super) - offsetof(struct superblock, version));
}

static bool members_are_valid(const struct superblock *super)
{
	for (unsigned i = 0; i < MIRROR_MAX_LEGS; i++) {
		const struct member *member = &super->members[i];

		if (member->state >= MEMBER_STATE_COUNT || !member->id != !member->state ||
		    (member->id && i >= super->leg_count))
			return false;
	}
	return super->members[super->slot].id && superblock_members(super, MEMBER_IN_SYNC);
}

static bool level_is_valid(const struct superblock *super)
{
	if (super->level == RAID_1)
		return !super->strip_kib && super->leg_count <= MIRROR_MAX_LEGS &&
		       super->region_shift >= MIN_REGION_SHIFT &&
		       super->region_shift <= MAX_REGION_SHIFT && members_are_valid(super);
	return super->level < RAID_LEVEL_COUNT && is_power_of_two(super->strip_kib) &&
	       super->strip_kib * KiB >= super->block_size &&
	       super->data_size % (super->strip_kib * KiB) == 0;
}

static bool is_valid(const struct superblock *super)
{
	size_t length = strnlen(super->name, NAME_SIZE);
	json_auto_t *utf8 = json_stringn(super->name, length);

	return length && length < NAME_SIZE && utf8 && !uuid_is_null(super->uuid) &&
	       !uuid_is_null(super->secret) && super->leg_count <= MAX_LEGS &&
	       super->slot < super->leg_count && is_power_of_two(super->block_size) &&
	       super->block_size >= 512 && super->block_size <= MAX_LEG_BLOCK_SIZE &&
	       super->data_size && super->data_size <= INT64_MAX &&
	       super->data_size % super->block_size == 0 && super->sequence <= INT64_MAX &&
	       super->session <= INT64_MAX && level_is_valid(super);
}

static int check(const struct superblock *super)
{
	if (memcmp(super->magic, SUPERBLOCK_MAGIC, sizeof(super->magic)) != 0)
		return -ENOENT;
	if (super->crc != crc_of(super))
		return -EUCLEAN;
	if (super->version > SUPERBLOCK_VERSION)
		return -EPROTONOSUPPORT;
	return super->version && is_valid(super) ? 0 : -EUCLEAN;
}

static int explain(int rc, struct error *err)
{
	switch (rc) {
	case -ENOENT:
		return error_set(err, rc, "it has no RAID superblock");
	case -EMEDIUMTYPE:
		return error_set(
			err, rc,
			"it has SPDK's RAID superblock, which Penstock cannot use; copy the array's data elsewhere, then clear it with SPDK's bdev_raid_delete --clear-sb");
	case -EPROTONOSUPPORT:
		return error_set(err, rc,
				 "its RAID superblock is of a later version; upgrade Penstock");
	case -EUCLEAN:
		return error_set(err, rc, "its RAID superblock is damaged");
	default:
		return error_set(err, rc, "it cannot be read: %s", strerror(-rc));
	}
}

/* A copy that cannot be read may be the newer, but so may one that is damaged. */
int superblock_load_wait(struct bdev_desc *desc, struct superblock *super, struct error *err)
{
	AUTO_FREE struct superblock *copy = zalloc_aligned(sizeof(*copy));
	int newest = -1, failure = -ENOENT;

	if (bdev_of(desc)->size < SUPERBLOCK_AREA || bdev_of(desc)->block_size > MAX_LEG_BLOCK_SIZE)
		return explain(-ENOENT, err);
	for (int i = 0; i < SUPERBLOCK_COPIES; i++) {
		int rc = bdev_io_wait(desc, BDEV_READ, 0, copy, i * SUPERBLOCK_SPACING,
				      sizeof(*copy));

		if (!rc && !i && !memcmp(copy->magic, SPDK_MAGIC, sizeof(copy->magic)))
			return explain(-EMEDIUMTYPE, err);
		rc = rc ? -EIO : check(copy);
		if (rc == -EPROTONOSUPPORT)
			return explain(rc, err);
		if (rc && rc != -ENOENT)
			failure = rc;
		if (!rc && (newest < 0 || copy->sequence > super->sequence)) {
			*super = *copy;
			newest = i;
		}
	}
	return newest < 0 ? explain(failure, err) : newest;
}

int superblock_probe_wait(struct bdev *bdev, struct superblock *super, struct error *err)
{
	struct bdev_open_options options = {.access = BDEV_ACCESS_READ,
					    .user = "the search for arrays"};
	struct bdev_desc *desc;
	int rc = bdev_open_wait(bdev, &options, &desc, err);

	if (rc)
		return rc;
	rc = superblock_load_wait(desc, super, err);
	bdev_close_wait(desc);
	return MIN(rc, 0);
}

bool superblock_is_at_home(const struct superblock *super, const struct bdev *bdev)
{
	return !uuid_compare(super->home_secret, bdev->secret) &&
	       (!uuid_is_null(bdev->secret) || super->home_height == bdev->height);
}

int superblock_write_wait(struct bdev_desc *desc, struct superblock *super, unsigned copy)
{
	memcpy(super->magic, SUPERBLOCK_MAGIC, sizeof(super->magic));
	super->version = SUPERBLOCK_VERSION;
	super->home_height = bdev_of(desc)->height;
	uuid_copy(super->home_secret, bdev_of(desc)->secret);
	super->crc = crc_of(super);
	return bdev_io_wait(desc, BDEV_WRITE, BDEV_IO_FUA | BDEV_IO_SEQUEL, super,
			    copy * SUPERBLOCK_SPACING, sizeof(*super));
}

int superblock_erase_wait(struct bdev_desc *desc)
{
	return bdev_io_wait(desc, BDEV_WRITE_ZEROES, BDEV_IO_FUA | BDEV_IO_MAY_UNMAP, NULL, 0,
			    SUPERBLOCK_COPIES * SUPERBLOCK_SPACING);
}
