/* A mirror's bdev, and the legs that join and leave it. */
#include "raid1.h"

#include <penstock/env.h>
#include <string.h>

#define LINGER_US 2000000

struct raid1 *raid1_hold(const struct array *array)
{
	if (!array->bdev || array->bdev->ref.going)
		return NULL;
	bdev_hold(array->bdev);
	return raid1_of(array->bdev);
}

void raid1_release(struct raid1 *raid1)
{
	bdev_release(&raid1->disk.bdev);
}

static int refuse_in_stop(struct error *err)
{
	return error_set(err, -ECANCELED, "the daemon is stopping");
}

/* Joining. */

/* A disk that is not known to be a member may hold anything, and only the operator can know. */
static bool may_overwrite(const struct raid1 *raid1, const struct leg *leg)
{
	const struct bdev *bdev = bdev_of(leg->desc);

	if (leg->is_chosen || bdev->retention != BDEV_KEEPS_DATA)
		return true;
	if (!leg->array->has_superblock)
		return leg_has_same_disk(leg);
	return leg->super && record_names(&raid1->record, leg->super, slot_of(leg));
}

static int admit_wait(struct raid1 *raid1, struct leg *leg, struct error *err)
{
	unsigned slot = slot_of(leg);

	leg->failure = LEG_IS_STRANGE;
	if (leg_room(leg) < raid1->record.data_size)
		return error_set(err, -EINVAL, "it is too small");
	if (!may_overwrite(raid1, leg))
		return error_set(
			err, -EPERM,
			"it is not the leg that the array last had, and may hold other data; to overwrite it, call bdev_raid_add_base_bdev");
	leg->failure = -ESTALE;
	if (record_update_wait(raid1))
		return error_set(err, -EIO, "the array cannot write its record");

	bool is_member = leg_is_member(leg, &raid1->record);
	enum member_state state = is_member ? raid1->record.members[slot].state : MEMBER_NEW;
	int rc = 0;

	if (leg->array->has_superblock) /* see record_begin_wait() for the flush */
		rc = is_member ? bdev_io_wait(leg->desc, BDEV_FLUSH, 0, NULL, 0, 0)
			       : superblock_erase_wait(leg->desc);
	if (rc) {
		leg->failure = rc;
		return error_set(err, rc, "it cannot be written: %s", strerror(-rc));
	}
	leg->identity = bdev_of(leg->desc)->identity;
	config_changed(&leg->array->config);
	leg->failure = 0;
	store_once(leg->read_errors, 0);
	mirror_add_leg_wait(raid1->mirror, slot, leg->desc, false);
	if (record_member_wait(raid1, slot, state, !is_member)) {
		raid1_drop(raid1, slot, -ESTALE);
		return error_set(err, -EIO, "the array cannot write its record");
	}
	return 0;
}

static int rebuild_wait(struct raid1 *raid1, struct leg *leg, struct error *err)
{
	struct error unread;

	/* What it was given before it failed must not land on top of the copy. */
	mirror_remove_leg_wait(raid1->mirror, slot_of(leg));
	record_let_go_wait(raid1, slot_of(leg));
	bdev_barrier_wait(leg->desc);
	if (leg->array->has_superblock && leg->failure)
		leg_read_superblock_wait(leg, &unread);

	int rc = admit_wait(raid1, leg, err);

	leg->is_chosen = false;
	return rc ? error_prefix(err, "array %s does not rebuild bdev %s", leg->array->name,
				 leg->waiter.name)
		  : 0;
}

int raid1_check_may_join(const struct array *array, struct error *err)
{
	if (!raid1_of(array->bdev)->is_unverified)
		return 0;
	return error_set(
		err, -EBUSY,
		"the legs of array %s have not been found alike; wait for that, or name the one that has the data with bdev_raid_trust_base_bdev",
		array->name);
}

int raid1_join_wait(struct leg *leg, struct error *err)
{
	struct raid1 *raid1 = raid1_hold(leg->array);

	if (!raid1)
		return refuse_in_stop(err);

	int rc = raid1_check_may_join(leg->array, err);

	if (!rc) {
		mend_stop_wait(raid1);
		rc = rebuild_wait(raid1, leg, err);
		mend_start_wait(raid1);
	}
	raid1_release(raid1);
	return rc;
}

/* Leaving. */

bool raid1_drop(struct raid1 *raid1, unsigned slot, int why)
{
	bool was_in = mirror_legs(raid1->mirror).written & BIT(slot);

	if (!mirror_fail_leg(raid1->mirror, slot, why))
		return false;
	if (was_in)
		leg_at(raid1, slot)->failure = why;
	return true;
}

static void rejoin_wait(void *arg)
{
	struct leg *leg = arg;
	struct array *array = leg->array;
	struct error err;

	take_over_yield_wait(TAKE_OVER_OBJECTS);
	array_lock_wait(array);
	ref_release(&array->ref);
	if (array->bdev && leg->failure == -ENOTRECOVERABLE && raid1_join_wait(leg, &err))
		log_error("%s", err.message);
	array_unlock(array);
}

static void leg_failed_wait(void *arg, unsigned slot, int status)
{
	struct raid1 *raid1 = arg;
	struct leg *leg = leg_at(raid1, slot);
	struct array *array = leg->array;

	leg->write_errors += !leg->failure && status != -ESTALE;
	leg->failure = status;
	condition_broadcast(&raid1->errand_ended);
	if (raid1->job && raid1->job_target == leg)
		job_abort(raid1->job, status, "bdev %s has failed: %s", leg->waiter.name,
			  strerror(-status));
	if (status == -ENOTRECOVERABLE) {
		log_warning("array %s: bdev %s has lost writes, and is rebuilt", array->name,
			    leg->waiter.name);
		if (!fiber_spawn(rejoin_wait, leg))
			ref_hold(&array->ref);
	} else if (status != -ESHUTDOWN && !bdev_is_stopping()) {
		log_error(
			"array %s goes on without bdev %s: %s. To try it again, or to replace it, call bdev_raid_add_base_bdev",
			array->name, leg->waiter.name,
			status == -ESTALE ? "it could not be rebuilt" : strerror(-status));
	}
	record_update_wait(raid1);
}

void raid1_cache_lost(struct leg *leg)
{
	struct bdev *bdev = leg->array->bdev;
	struct raid1 *raid1 = bdev ? raid1_of(bdev) : NULL;

	if (!raid1 || raid1_drop(raid1, slot_of(leg), -ENOTRECOVERABLE))
		return;
	/* It is the last, so a leg that is being filled may have writes that it no longer has. */
	for_each_leg(slot, mirror_legs(raid1->mirror).written)
		raid1_drop(raid1, slot, -ENOTRECOVERABLE);
	if (list_is_linked(&bdev->link))
		bdev_pass_cache_loss(bdev);
}

/* The operator has said which legs count, and they need not be compared with the others. */
static void narrow_claim(struct raid1 *raid1, uint32_t slots)
{
	if (raid1->is_unverified)
		store_release(raid1->claimed, raid1->claimed & slots);
}

int raid1_leave_wait(struct leg *leg, bool for_good, struct error *err)
{
	struct raid1 *raid1 = raid1_hold(leg->array);
	unsigned slot = slot_of(leg);

	if (!raid1)
		return refuse_in_stop(err);
	if ((raid1->is_unverified && !for_good) || !raid1_drop(raid1, slot, -ESHUTDOWN)) {
		raid1_release(raid1);
		return error_set(
			err, -EBUSY,
			"bdev %s is the only leg of array %s that is in sync; to stop the array, call bdev_raid_delete",
			leg->waiter.name, leg->array->name);
	}
	if (leg->desc)
		log_warning("array %s goes on without bdev %s", leg->array->name, leg->waiter.name);
	narrow_claim(raid1, ~BIT(slot));
	mend_stop_wait(raid1);
	mirror_remove_leg_wait(raid1->mirror, slot);
	record_update_wait(raid1);
	record_let_go_wait(raid1, slot);
	if (for_good)
		record_member_wait(raid1, slot, MEMBER_NONE, true);
	bdev_barrier_on_wait(&raid1->disk.bdev);
	mend_start_wait(raid1);
	raid1_release(raid1);
	return 0;
}

/* Other changes. */

static void rebuild_others_wait(struct raid1 *raid1)
{
	struct error err;

	for_each_slot(leg, raid1->disk.array)
		if (leg->desc && !(whole_legs(raid1) & BIT(slot_of(leg))) &&
		    rebuild_wait(raid1, leg, &err))
			log_error("%s", err.message);
}

static void choose_all(struct array *array)
{
	for_each_slot(leg, array)
		leg->is_chosen = leg->desc;
}

int raid1_trust_wait(struct leg *trusted, struct error *err)
{
	struct array *array = trusted->array;

	if (!array->bdev)
		return raid1_start_wait(array, trusted, err);
	if (!raid1_of(array->bdev)->is_unverified)
		return error_set(
			err, -EALREADY,
			"array %s knows which of its legs are in sync; see bdev_raid_get_bdevs",
			array->name);

	struct raid1 *raid1 = raid1_hold(array);

	if (!raid1)
		return refuse_in_stop(err);
	mend_stop_wait(raid1);
	for_each_slot(leg, array)
		if (leg != trusted && whole_legs(raid1) & BIT(slot_of(trusted)))
			raid1_drop(raid1, slot_of(leg), -ESHUTDOWN);

	int rc = whole_legs(raid1) == BIT(slot_of(trusted))
			 ? 0
			 : error_set(err, -EIO, "bdev %s has failed", trusted->waiter.name);

	if (!rc) {
		narrow_claim(raid1, BIT(slot_of(trusted)));
		mend_note_alike_wait(raid1);
		choose_all(array);
		trusted->is_chosen = false;
		rebuild_others_wait(raid1);
	}
	mend_start_wait(raid1);
	raid1_release(raid1);
	return rc;
}

static void set_size(struct array *array, uint64_t size)
{
	for_each_slot(leg, array)
		leg->data_size = size;
	config_changed(&array->config);
}

/* The new space counts as written, since the legs may differ there. */
static int grow_wait(struct raid1 *raid1, uint64_t size, struct error *err)
{
	uint64_t old_size = raid1->disk.bdev.size;

	store_release(raid1->alike_until, MIN(raid1->alike_until, old_size));
	if (intent_declare_wait(raid1, old_size, size - old_size))
		return error_set(err, -EIO, "it cannot write its record");
	raid1->record.data_size = size;
	set_size(raid1->disk.array, size);
	if (record_rewrite_wait(raid1))
		return error_set(err, -EIO, "it cannot write its record");
	return bdev_resize_wait(&raid1->disk.bdev, size, err);
}

void raid1_grow_wait(struct array *array)
{
	struct raid1 *raid1 = raid1_hold(array);
	uint64_t size = INT64_MAX;
	struct error err;

	if (!raid1)
		return;
	for_each_slot(leg, array)
		if (leg->desc || leg->waiter.name || raid1->record.members[slot_of(leg)].id)
			size = MIN(size, leg->desc ? leg_room(leg) : 0);
	if (size > array->bdev->size && !take_over_is_arriving()) {
		mend_stop_wait(raid1);
		if (grow_wait(raid1, size, &err))
			log_error("array %s cannot grow: %s", array->name, err.message);
		mend_start_wait(raid1);
	}
	raid1_release(raid1);
}

void raid1_leg_replaced_wait(struct leg *leg)
{
	struct raid1 *raid1 = raid1_hold(leg->array);

	if (!raid1)
		return;
	record_rewrite_wait(raid1);
	raid1_release(raid1);
}

void raid1_linger_wait(struct array *array)
{
	struct raid1 *raid1 = raid1_hold(array);

	if (!raid1)
		return;
	if (raid1->is_mending && raid1->alike_until != ALL_ALIKE && !raid_mbytes_per_sec)
		condition_wait(&raid1->mended, LINGER_US);
	raid1_release(raid1);
}

/* The bdev. */

/* Where the legs may differ, reads go to this one. */
static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	struct raid1 *raid1 = raid1_of(bdev);
	unsigned slot = first_of(whole_legs(raid1));

	if (raid1->is_unverified)
		return 1;

	int mapped = bdev_extent_wait(leg_at(raid1, slot)->desc,
				      data_offset(raid1->disk.array) + offset, length);

	return whole_legs(raid1) & BIT(slot) ? mapped : 1;
}

static void destroy_wait(struct bdev *bdev)
{
	struct raid1 *raid1 = raid1_of(bdev);

	mend_stop_wait(raid1);
	intent_sweep_wait(raid1, true);
	record_update_wait(raid1);
	mutex_lock_wait(&raid1->record_lock);
	raid1->is_closed = true;
	mutex_unlock(&raid1->record_lock);
	condition_broadcast(&raid1->stopping);
	crew_finish_wait(&raid1->crew);
	/* A write that was abandoned must not land on top of those of the next start. */
	for_each_slot(leg, raid1->disk.array)
		if (leg->desc)
			bdev_barrier_wait(leg->desc);
	mirror_destroy_wait(raid1->mirror);
	array_disk_free(&raid1->disk);
}

/* It gives no cache_id: that would have to outlast the loss of a leg, and not that of the last. */
static const struct bdev_ops raid1_ops = {
	.channel_size = sizeof(struct raid1_channel),
	.submit = raid1_submit,
	.start_piece = raid1_start_piece,
	.base = array_disk_base,
	.extent_wait = extent_wait,
	.describe = array_disk_describe,
	.destroy_wait = destroy_wait,
	.hands_over = true,
};

static int set_up_wait(struct raid1 *raid1, struct election election, struct error *err)
{
	struct array *array = raid1->disk.array;
	struct superblock *record = &raid1->record;

	array_describe_in(array, record);
	record->session = random_id();
	record->sequence++; /* past one that a crash has left on a single leg */
	raid1->is_unverified = election.is_unverified;
	raid1->claimed = election.in_sync;
	if (election.is_unverified)
		array_set_in_sync(array, 0);
	for_each_leg(slot, election.in_sync) {
		struct leg *leg = &array->legs[slot];

		leg->failure = 0;
		leg->identity = bdev_of(leg->desc)->identity;
		mirror_add_leg_wait(raid1->mirror, slot, leg->desc, true);
	}
	if (record_begin_wait(raid1))
		return error_set(err, -EIO, "it cannot write its record");
	array->session = record->session;
	set_size(array, record->data_size);
	return 0;
}

/* For one that has nothing but its record. */
static int equip(struct raid1 *raid1, struct array *array, struct error *err)
{
	struct bdev *bdev = &raid1->disk.bdev;

	array_disk_init(&raid1->disk, array, &raid1_ops);
	bdev->size = raid1->record.data_size;
	raid1->has_bitmap = array->has_superblock;
	raid1->region_shift = raid1->record.region_shift;
	raid1->mirror = mirror_create(&(struct mirror_options){
		.bdev = bdev,
		.leg_count = array->leg_count,
		.leg_offset = data_offset(array),
		.boundary = array->has_superblock ? BIT(raid1->region_shift) : 0,
		.leg_failed_wait = leg_failed_wait,
		.timeout_us = LEG_TIMEOUT_US,
		.arg = raid1,
	});
	if (!raid1->mirror) {
		free(bdev->name);
		return error_set(err, -ENOMEM, "there is no memory for it");
	}
	array->bdev = bdev; /* from here on, a leg's lost cache counts */
	return 0;
}

int raid1_start_wait(struct array *array, struct leg *trusted, struct error *err)
{
	struct raid1 *raid1 = zalloc_aligned(sizeof(*raid1));
	struct election election;
	int rc = elect_wait(array, trusted, &raid1->record, &election, err)
			 ?: equip(raid1, array, err);

	if (rc) {
		free(raid1);
		return rc;
	}
	if ((rc = set_up_wait(raid1, election, err))) {
		array_disk_discard_wait(&raid1->disk);
		return rc;
	}
	if (trusted)
		choose_all(array);
	rebuild_others_wait(raid1);
	intent_start_wait(raid1);
	mend_start_wait(raid1);
	if (!(rc = array_disk_register_wait(&raid1->disk, err)))
		raid1_grow_wait(array);
	return rc;
}

int raid1_start_again_wait(struct array *array, const json_t *saved, struct error *err)
{
	struct raid1 *raid1 = zalloc_aligned(sizeof(*raid1));
	int rc = raid1_inherit_record(raid1, saved, err) ?: equip(raid1, array, err);

	if (rc) {
		free(raid1);
		return rc;
	}
	raid1_inherit_legs_wait(raid1, saved);
	return array_disk_register_wait(&raid1->disk, err);
}
