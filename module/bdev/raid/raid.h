/*
 * Arrays of bdevs: raid0, concat and raid1.
 *
 * An array is declared, or found by its superblocks, and lasts until it is deleted. It claims each
 * of its legs that is there and waits for the others. Its bdev exists while those are enough.
 */
#pragma once

#include "superblock.h"

#include <penstock/bdev_identity.h>

#define PRODUCT_NAME "Raid Volume"

/* What `failure` is for a leg that is left out until the operator lets it be overwritten. */
#define LEG_IS_STRANGE (-EMEDIUMTYPE)

/* One of an array's slots. */
struct leg {
	struct array *array;
	struct bdev_waiter waiter;     /* has no name while the slot is empty */
	struct bdev_identity identity; /* of the disk that it last had, or null */
	struct bdev_desc *desc;	       /* NULL while that is missing */
	uint64_t data_size;	       /* 0 until the array has started */
	bool is_chosen;		       /* the operator has just given it, to be overwritten */

	/* With a superblock: what it holds, or NULL; and the copy that is not the newest. */
	struct superblock *super;
	unsigned next_copy;

	/* A mirror's. */
	int failure; /* why it was taken out, or 0 */
	uint64_t read_errors /* atomic */, write_errors;
};

struct array {
	char *name;
	uuid_t uuid; /* null until a superblock gives it, unless the operator has */
	enum raid_level level;
	uint32_t strip_kib;
	bool has_superblock;
	uuid_t secret;	   /* of its superblocks, once it has met one */
	bool is_new;	   /* nothing says that its legs have been formatted */
	bool has_started;  /* ever, as far as is known */
	bool was_found;	   /* and no call has declared it yet */
	bool is_restoring; /* its legs may still be on their way */

	/* What the state file knows of a mirror. */
	uint32_t in_sync; /* BIT(slot) for legs that have every acknowledged write; 0 if unknown */
	uint64_t session; /* of the superblocks, when that was so */
	bool must_save;	  /* the file may name more legs than that */
	uint32_t physical_block_size, unmap_granularity; /* that guests have seen, or 0 */

	struct bdev *bdev;
	struct condition bdev_gone;
	char *obstacle; /* why there is no bdev */

	struct ref ref; /* its lock is over the legs, and the coming and going of the bdev */
	struct config_object config;
	struct take_over_part take_over;
	bool is_held;	       /* a take-over has its lock, */
	struct raid1 *unswept; /* and this mirror's `sweep_lock` */
	struct list link;
	unsigned leg_count;
	struct leg legs[];
};

#define for_each_slot(each, array)                           \
	for (struct leg *each = (struct leg *)(array)->legs; \
	     each < (array)->legs + (array)->leg_count; each++)

static inline unsigned slot_of(const struct leg *leg)
{
	return leg - leg->array->legs;
}

static inline uint64_t data_offset(const struct array *array)
{
	return array->has_superblock ? SUPERBLOCK_AREA : 0;
}

static inline struct bdev_shape leg_shape(const struct leg *leg)
{
	return bdev_shape(bdev_of(leg->desc));
}

/* How much data the bdev of a leg has room for. */
static inline uint64_t leg_room(const struct leg *leg)
{
	uint64_t size = leg_shape(leg).size;

	return size - MIN(size, data_offset(leg->array));
}

/* The start of an array's bdev. */
struct array_disk {
	struct bdev bdev;
	struct array *array;
};

static inline struct array *array_of(const struct bdev *bdev)
{
	return container_of(bdev, struct array_disk, bdev)->array;
}

/* array.c */

/* The oldest first; NULL gives the first. */
struct array *array_next(const struct array *previous);
struct array *array_find(const char *name); /* by name or UUID */

/* Each returns it locked. It may be going by the time that a lock is granted. */
struct array *array_create_wait(const char *name, enum raid_level level, unsigned leg_count);
void array_lock_wait(struct array *array);
bool array_lock_within_wait(struct array *array, uint64_t timeout_us); /* or false, and not */
void array_unlock(struct array *array);

/* The rest need the lock, unless they change nothing. */

/* Has those that are restoring start without late legs, once no more are on their way. */
void arrays_settle_later(void);

/* Sets `obstacle` where it cannot. -ENODEV means that it waits for a leg. */
int array_try_start_wait(struct array *array);
void array_stop_wait(struct array *array);
void array_delete_wait(struct array *array);

/* Fails (-ENODEV) unless each slot that is not empty has its disk. */
int array_check_complete(const struct array *array, struct error *err);

/* Whether no leg has a superblock, and that is no sign of lost data. */
bool array_may_format(const struct array *array);
void array_set_in_sync(struct array *array, uint32_t slots);

/* For a mirror with no bdev: `in_sync`, less the legs that may have been given other disks. */
uint32_t array_sources(const struct array *array);

/* Fills in what all superblocks of the array have in common. */
void array_describe_in(const struct array *array, struct superblock *super);

/* For the levels. A bdev that fails to register is destroyed. */
void array_disk_init(struct array_disk *disk, struct array *array, const struct bdev_ops *ops);
int array_disk_register_wait(struct array_disk *disk, struct error *err);
void array_disk_discard_wait(struct array_disk *disk); /* one that is not registered */
void array_disk_free(struct array_disk *disk);
struct bdev_desc *array_disk_base(const struct bdev *bdev, unsigned index);

/* leg.c */

/* Has an empty slot wait for a disk. `identity` may be NULL. */
int leg_name(struct leg *leg, const char *name, json_t *identity, struct error *err);

int leg_check_fit(const struct leg *leg, const struct bdev *bdev, struct error *err);

/* Claims that disk, if it suits the array. */
int leg_attach_wait(struct leg *leg, struct bdev *bdev, struct error *err);

/* The same, or else it is offered again later. Then the array starts, or takes the leg in. */
void leg_offer_wait(struct leg *leg, struct bdev *bdev);

/* The array's bdev does not use the leg. The first leaves it waiting, and the second empty. */
void leg_detach_wait(struct leg *leg);
void leg_empty_wait(struct leg *leg);

/* Brings `super` up to date. One that is damaged counts as none. */
int leg_read_superblock_wait(struct leg *leg, struct error *err);

/* Whether its bdev is the very disk of `identity`, and has not merely been given that UUID. */
bool leg_has_same_disk(const struct leg *leg);

/* The leg that has that bdev, or waits under that name. */
struct leg *leg_find(const char *name);

/* For an arriving successor: claims the disk that the predecessor's leg has, with no check. */
int leg_reopen_wait(struct leg *leg, struct bdev *bdev, struct error *err);

/* stripe.c: raid0 and concat */
int stripe_start_wait(struct array *array, struct error *err);
void stripe_leg_replaced_wait(struct leg *leg);
void stripe_grow_wait(struct array *array);

/* raid1.c */

/* `trusted` is the leg that the operator has chosen, or NULL. */
int raid1_start_wait(struct array *array, struct leg *trusted, struct error *err);

/* In an arriving successor: as its predecessor's was, with no election and no write. */
int raid1_start_again_wait(struct array *array, const json_t *saved, struct error *err);

/* These are for a mirror that has its bdev. */

int raid1_check_may_join(const struct array *array, struct error *err);

/* Begins to rebuild a leg that has just been attached, or has failed. */
int raid1_join_wait(struct leg *leg, struct error *err);

/* Goes on without it. `for_good` is the operator's word. Fails (-EBUSY) where it cannot. */
int raid1_leave_wait(struct leg *leg, bool for_good, struct error *err);
int raid1_trust_wait(struct leg *leg, struct error *err);
void raid1_grow_wait(struct array *array);
void raid1_leg_replaced_wait(struct leg *leg);
void raid1_cache_lost(struct leg *leg);

/* Gives a comparison or a resync a moment to finish, as it will on small or empty legs. */
void raid1_linger_wait(struct array *array);

/* mend.c */
extern uint64_t raid_mbytes_per_sec;

/* take_over.c. The functions are for an arriving successor, in place of a start's decisions. */
extern const struct take_over_ops array_take_over_ops;

void array_inherit(struct array *array);
int array_inherit_bdev_wait(struct array *array, struct error *err);
void array_disk_inherit(struct array_disk *disk);
int leg_inherit_disk_wait(struct leg *leg, struct bdev *bdev, struct error *err);

/* describe.c */
extern const struct config_kind array_kind;
extern const char *const level_names[RAID_LEVEL_COUNT];

const char *array_state(const struct array *array);
json_t *array_describe(const struct array *array);
void array_disk_describe(const struct bdev *bdev, json_t *specific);

/* Whether a name among base_bdevs stands for an empty slot, as in SPDK's saved configurations. */
bool names_no_leg(const char *name);

/* Takes over what the state file's call has as its identity. */
int array_restore(struct array *array, const json_t *names, json_t *identity, struct error *err);
