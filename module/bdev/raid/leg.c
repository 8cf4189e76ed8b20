/* A leg's disk: waiting for it, checking and claiming it, and letting it go. */
#include "raid.h"

#include <inttypes.h>
#include <penstock/log.h>
#include <string.h>

struct leg *leg_find(const char *name)
{
	const struct bdev *bdev = bdev_find(name);
	struct leg *waiting = NULL;

	for (struct array *array = NULL; (array = array_next(array));) {
		for_each_slot(leg, array) {
			if (leg->desc && bdev_of(leg->desc) == bdev)
				return leg;
			if (!waiting && !leg->desc && leg->waiter.name &&
			    !strcmp(leg->waiter.name, name))
				waiting = leg;
		}
	}
	return waiting;
}

static void tie(struct leg *leg, bool is_known)
{
	/* A start would take one that is still marked for a guest's, and keep it from the array. */
	bdev_skip_examine(bdev_of(leg->desc), false);
	bdev_waiter_served(&leg->waiter, bdev_of(leg->desc));
	if (is_known)
		leg->identity = leg->waiter.identity;
	config_changed(&leg->array->config);
}

/* Letting go. */

static void close_wait(struct leg *leg)
{
	struct bdev_desc *desc = leg->desc;

	leg->desc = NULL;
	leg->failure = 0;
	free(leg->super);
	leg->super = NULL;
	if (leg->array->bdev)
		bdev_bases_changed(leg->array->bdev);
	if (desc)
		bdev_close_wait(desc);
}

void leg_detach_wait(struct leg *leg)
{
	leg->waiter.gone = true;
	leg->is_chosen = false;
	bdev_waiter_start(&leg->waiter);
	config_changed(&leg->array->config);
	close_wait(leg);
}

void leg_empty_wait(struct leg *leg)
{
	struct array *array = leg->array;

	/* What guests wrote through the array stays on it, and so does a superblock. */
	if (leg->desc && (leg->data_size || leg->super) && !leg_shape(leg).read_only)
		bdev_skip_examine(bdev_of(leg->desc), true);
	bdev_waiter_destroy(&leg->waiter);
	leg->waiter = (struct bdev_waiter){0};
	if (array->level == RAID_1)
		array_set_in_sync(array, array->in_sync & ~BIT(slot_of(leg)));
	config_changed(&array->config);
	close_wait(leg);
	*leg = (struct leg){.array = array, .data_size = leg->data_size};
}

static void lose_wait(struct leg *leg)
{
	struct array *array = leg->array;
	bool stops = array->bdev && (array->level != RAID_1 || bdev_is_stopping() ||
				     raid1_leave_wait(leg, false, NULL));

	if (stops && !bdev_is_stopping())
		log_error("array %s stops: it cannot do without bdev %s, which is going",
			  array->name, leg->waiter.name);
	if (stops)
		array_stop_wait(array);
	leg_detach_wait(leg);
	array_try_start_wait(array);
}

/* Events. */

static bool needs_writable_legs(const struct array *array)
{
	return array->level == RAID_1 || array->has_superblock;
}

/* It does now what its next start would do. */
static void follow_read_only_wait(struct leg *leg)
{
	struct bdev *bdev = leg->array->bdev;
	struct error err;

	if (!leg_shape(leg).read_only)
		return;
	if (needs_writable_legs(leg->array)) {
		error_set(&err, -EROFS, "bdev %s cannot be a leg of array %s: it is read-only",
			  leg->waiter.name, leg->array->name);
		lose_wait(leg);
		bdev_waiter_blocked(&leg->waiter, &err);
		array_try_start_wait(leg->array); /* so that its error gives that reason */
	} else if (bdev && !bdev->ref.going) {
		bdev_set_read_only_wait(bdev, true);
	}
}

static void event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct leg *leg = arg;
	struct array *array = leg->array;
	bool is_mirror = array->level == RAID_1;

	array_lock_wait(array);
	if (leg->desc != desc) {
		/* It has let go meanwhile. */
	} else if (event == BDEV_EVENT_REMOVE) {
		lose_wait(leg);
	} else if (event == BDEV_EVENT_READ_ONLY) {
		follow_read_only_wait(leg);
	} else if (event == BDEV_EVENT_REPLACE) {
		/* Its superblock says what it was written to. */
		if (array->bdev && array->has_superblock && is_mirror)
			raid1_leg_replaced_wait(leg);
		else if (array->bdev && array->has_superblock)
			stripe_leg_replaced_wait(leg);
	} else if (event == BDEV_EVENT_RESIZE && !array->bdev) {
		array_try_start_wait(array);
	} else if (event == BDEV_EVENT_RESIZE && is_mirror) {
		raid1_grow_wait(array);
	} else if (event == BDEV_EVENT_RESIZE) {
		stripe_grow_wait(array);
	}
	array_unlock(array);
}

/* Until the array starts, a leg's identity is all that says which data it has. */
static int may_replace_wait(const struct bdev *old, const struct bdev *new, void *arg,
			    struct error *err)
{
	const struct leg *leg = arg;

	(void)old;
	(void)new;
	if (leg->array->bdev && !leg->failure)
		return 0;
	return error_set(
		err, -EBUSY,
		"array %s holds bdev %s and does not use it; call bdev_raid_remove_base_bdev first",
		leg->array->name, leg->waiter.name);
}

static void replaced(struct bdev_desc *desc, void *arg)
{
	struct leg *leg = arg;

	if (leg->desc == desc && leg->waiter.name)
		tie(leg, true);
}

static void cache_lost(struct bdev_desc *desc, void *arg)
{
	struct leg *leg = arg;

	if (leg->desc != desc)
		return;
	if (leg->array->level == RAID_1)
		raid1_cache_lost(leg);
	else if (leg->array->bdev)
		bdev_pass_cache_loss(leg->array->bdev);
}

/* Checks. */

static int check_fit(const struct leg *leg, const struct bdev *bdev, struct error *err)
{
	const struct array *array = leg->array;
	struct bdev_shape shape = bdev_shape(bdev);
	uint64_t least = data_offset(array) +
			 MAX(leg->data_size, MAX(array->strip_kib * KiB, shape.block_size));

	if (bdev_is_reserved(bdev))
		return error_set(err, -EPERM, "it is a controller's disk");
	if (shape.read_only && needs_writable_legs(array))
		return error_set(err, -EROFS, "it is read-only");
	for_each_slot(other, array)
		if (other->desc && leg_shape(other).block_size != shape.block_size)
			return error_set(err, -EINVAL,
					 "it has blocks of %u bytes, and bdev %s has blocks of %u",
					 shape.block_size, other->waiter.name,
					 leg_shape(other).block_size);
	if (array->strip_kib && array->strip_kib * KiB < shape.block_size)
		return error_set(
			err, -EINVAL,
			"its blocks of %u bytes are larger than a strip; raise strip_size_kb",
			shape.block_size);
	if (array->has_superblock && shape.block_size > MAX_LEG_BLOCK_SIZE)
		return error_set(err, -EINVAL, "a superblock needs blocks of %u bytes at most",
				 MAX_LEG_BLOCK_SIZE);
	if (shape.size < least)
		return error_set(err, -EINVAL,
				 "it has %" PRIu64 " bytes, and needs %" PRIu64 " or more",
				 shape.size, least);
	return array->bdev ? bdev_check_new_base(array->bdev, bdev, err) : 0;
}

static int refuse(const struct array *array, const char *name, int rc, struct error *err)
{
	error_prefix(err, "bdev %s cannot be a leg of array %s", name, array->name);
	return rc;
}

int leg_check_fit(const struct leg *leg, const struct bdev *bdev, struct error *err)
{
	int rc = check_fit(leg, bdev, err);

	return rc ? refuse(leg->array, bdev->name, rc, err) : 0;
}

static bool is_of(const struct superblock *super, const struct array *array)
{
	if (!uuid_is_null(array->secret))
		return !uuid_compare(super->secret, array->secret);
	return array->has_superblock && !strcmp(super->name, array->name) &&
	       (uuid_is_null(array->uuid) || !uuid_compare(super->uuid, array->uuid));
}

/* An array that runs without a disk, and has no slot that waits for it, needs nothing of it. */
static bool is_left_over(const struct superblock *super)
{
	for (const struct array *array = NULL; (array = array_next(array));)
		if (array->bdev && array->level == RAID_1 && is_of(super, array) &&
		    super->slot < array->leg_count)
			return array->legs[super->slot].desc ||
			       !array->legs[super->slot].waiter.name;
	return false;
}

static int check_own(const struct leg *leg, const struct superblock *super, struct error *err)
{
	const struct array *array = leg->array;

	if (super->level != array->level || super->leg_count != array->leg_count ||
	    super->strip_kib != array->strip_kib || super->block_size != leg_shape(leg).block_size)
		return error_set(
			err, -EEXIST,
			"File exists: its superblock says %s on %u legs, with strips of %u KiB and blocks of %u bytes",
			level_names[super->level], super->leg_count, super->strip_kib,
			super->block_size);
	if (super->slot != slot_of(leg))
		return error_set(err, -EEXIST,
				 "File exists: its superblock says that it is leg %u, not leg %u",
				 super->slot, slot_of(leg));
	if (super->data_size > leg_room(leg))
		return error_set(err, -EINVAL, "it has shrunk, and needs %" PRIu64 " bytes",
				 SUPERBLOCK_AREA + super->data_size);
	return 0;
}

static int refuse_foreign(const struct superblock *super, struct error *err)
{
	return error_set(
		err, -EEXIST,
		"File exists: it has the superblock of array %s; to give that up, call bdev_examine for it, then bdev_raid_delete with clear_sb",
		super->name);
}

int leg_read_superblock_wait(struct leg *leg, struct error *err)
{
	AUTO_FREE struct superblock *super = zalloc_aligned(sizeof(*super));
	struct array *array = leg->array;
	int copy = superblock_load_wait(leg->desc, super, err);

	free(leg->super);
	leg->super = NULL;
	if (copy == -EMEDIUMTYPE)
		return -EEXIST;
	if (copy < 0)
		return copy == -ENOENT || (copy == -EUCLEAN && !array->is_new) ? 0 : copy;
	if (!is_of(super, array))
		return is_left_over(super) ? 0 : refuse_foreign(super, err);
	/* A mirror's old leg may come back in another slot, as any blank disk can. */
	if (array->bdev && leg->is_chosen && super->slot != slot_of(leg) && is_left_over(super))
		return 0;

	int rc = check_own(leg, super, err);

	if (rc)
		return rc;
	uuid_copy(array->uuid, super->uuid);
	uuid_copy(array->secret, super->secret);
	array->is_new = false;
	leg->next_copy = !copy;
	leg->super = super;
	super = NULL;
	return 0;
}

/* For an array with no superblock. Its guest could write one, and so keep a script from running. */
static int check_unused_wait(struct leg *leg, struct error *err)
{
	AUTO_FREE struct superblock *super = zalloc_aligned(sizeof(*super));
	int copy = superblock_load_wait(leg->desc, super, err);

	if (copy == -EMEDIUMTYPE || copy == -EPROTONOSUPPORT)
		return -EEXIST;
	if (copy >= 0 && superblock_is_at_home(super, bdev_of(leg->desc)) && !is_left_over(super))
		return refuse_foreign(super, err);
	return 0;
}

/* Attaching. */

bool leg_has_same_disk(const struct leg *leg)
{
	const struct bdev_identity *was = &leg->identity, *is = &bdev_of(leg->desc)->identity;

	return !uuid_compare(was->origin, is->origin) &&
	       (!uuid_is_null(is->origin) || !uuid_compare(was->uuid, is->uuid));
}

static int open_wait(struct leg *leg, struct bdev *bdev, struct error *err)
{
	const struct array *array = leg->array;
	AUTO_FREE char *user = string_printf("array %s", array->name);
	struct bdev_open_options options = {
		.access = bdev_shape(bdev).read_only ? BDEV_ACCESS_CLAIM_READ : BDEV_ACCESS_CLAIM,
		.user = user,
		.is_declaration = true,
		.needs_contents = true,
		.event_wait = event_wait,
		.cache_lost = cache_lost,
		.may_replace_wait = may_replace_wait,
		.replaced = replaced,
		.signature_bytes =
			array->has_superblock ? SUPERBLOCK_COPIES * SUPERBLOCK_SPACING : 0,
		.arg = leg,
	};
	int rc = bdev_open_wait(bdev, &options, &leg->desc, err);

	if (rc)
		return rc;
	if (array->bdev)
		bdev_bases_changed(array->bdev);
	/* A mirror writes of its own accord, so no second daemon may have its legs. */
	return array->level == RAID_1 ? bdev_activate_wait(leg->desc, err) : 0;
}

int leg_attach_wait(struct leg *leg, struct bdev *bdev, struct error *err)
{
	struct array *array = leg->array;
	AUTO_FREE char *name = string_copy(bdev->name);
	int rc = check_fit(leg, bdev, err) ?: open_wait(leg, bdev, err);

	if (!rc && array->has_superblock)
		rc = leg_read_superblock_wait(leg, err);
	else if (!rc && uuid_is_null(leg->identity.uuid) &&
		 !bdev_has_guests_data(bdev_of(leg->desc)))
		rc = check_unused_wait(leg, err);
	if (rc) {
		close_wait(leg);
		return refuse(array, name, rc, err);
	}

	bool goes_by_identity = array->level == RAID_1 && !array->has_superblock;

	if (goes_by_identity && uuid_is_null(leg->identity.uuid))
		array_set_in_sync(array, array->in_sync & ~BIT(slot_of(leg)));
	tie(leg, !goes_by_identity || uuid_is_null(leg->identity.uuid));
	return 0;
}

int leg_reopen_wait(struct leg *leg, struct bdev *bdev, struct error *err)
{
	int rc = open_wait(leg, bdev, err);

	if (rc)
		close_wait(leg);
	else
		tie(leg, false);
	return rc;
}

void leg_offer_wait(struct leg *leg, struct bdev *bdev)
{
	struct array *array = leg->array;
	struct error err;

	if (take_over_is_arriving() ? leg_inherit_disk_wait(leg, bdev, &err)
				    : leg_attach_wait(leg, bdev, &err))
		bdev_waiter_blocked(&leg->waiter, &err);
	else if (array->bdev && raid1_join_wait(leg, &err))
		log_error("%s", err.message);
	array_try_start_wait(array);
}

/* The array is locked while its bdev is offered to others, so a loop must be met before that. */
static void take_wait(struct bdev_waiter *waiter, struct bdev *bdev)
{
	struct leg *leg = container_of(waiter, struct leg, waiter);
	struct array *array = leg->array;
	struct error err;

	if (array->bdev && bdev_stands_on(bdev, array->bdev)) {
		error_set(&err, -ELOOP,
			  "bdev %s cannot be a leg of array %s: it is stacked on that", bdev->name,
			  array->name);
		bdev_waiter_blocked(waiter, &err);
		return;
	}
	array_lock_wait(array);
	if (!array->ref.going && bdev_waiter_is_waiting(waiter) && bdev_waiter_find(waiter) == bdev)
		leg_offer_wait(leg, bdev);
	array_unlock(array);
}

int leg_name(struct leg *leg, const char *name, json_t *identity, struct error *err)
{
	leg->waiter = (struct bdev_waiter){.rank = BDEV_RANK_LEG, .take_wait = take_wait};

	int rc = bdev_waiter_init(&leg->waiter, name, identity, err);

	if (rc)
		return rc;
	leg->identity = leg->waiter.identity;
	bdev_waiter_start(&leg->waiter);
	config_changed(&leg->array->config);
	return 0;
}
