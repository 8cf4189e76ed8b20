/*
 * Arrays in a take-over. A successor makes none of a start's decisions: it gives each leg the disk
 * that it had, and each array its bdev if it had one, and reads and writes no superblock.
 *
 * The predecessor keeps each array's lock from the first step on, and a mirror sweeps no more. A
 * leg that fails ends the attempt. So all that can change is a mirror's record, as guests write to
 * new regions. It passes again at the last step, with which copy of it is next on each leg, and so
 * the successor's first commit is the very one that the predecessor would have made.
 */
#include "raid1.h"

#include <string.h>

#define KIND "array"

static const struct take_over_field array_fields[] = {
	TAKE_OVER_FIELD("was_found", struct array, was_found),
	TAKE_OVER_FIELD("is_restoring", struct array, is_restoring),
	{0},
};

/* Those that a start takes from the legs that are there at the time. */
static const struct take_over_field bdev_fields[] = {
	TAKE_OVER_FIELD("exclusive", struct bdev, exclusive),
	TAKE_OVER_FIELD("retention", struct bdev, retention),
	{0},
};

/* The configuration has the disk that a leg last had, which may not be the one that it has. */
static const struct take_over_field leg_fields[] = {
	TAKE_OVER_FIELD("uuid", struct leg, waiter.identity.uuid),
	TAKE_OVER_FIELD("origin", struct leg, waiter.identity.origin),
	TAKE_OVER_FIELD("is_chosen", struct leg, is_chosen),
	TAKE_OVER_FIELD("failure", struct leg, failure),
	TAKE_OVER_FIELD("write_errors", struct leg, write_errors),
	TAKE_OVER_FIELD("next_copy", struct leg, next_copy),
	{0},
};

static const struct take_over_field mirror_fields[] = {
	TAKE_OVER_FIELD("alike_until", struct raid1, alike_until),
	TAKE_OVER_FIELD("is_unverified", struct raid1, is_unverified),
	TAKE_OVER_FIELD("is_mending", struct raid1, is_mending),
	TAKE_OVER_FIELD("has_given_up", struct raid1, has_given_up),
	{0},
};

static const struct take_over_field record_fields[] = {
	TAKE_OVER_FIELD("record", struct raid1, record),
	TAKE_OVER_FIELD("durable", struct raid1, durable),
	TAKE_OVER_FIELD("claimed", struct raid1, claimed),
	TAKE_OVER_FIELD("members_changed", struct raid1, members_changed),
	{0},
};

static struct array *array_at(struct take_over_part *part)
{
	return container_of(part, struct array, take_over);
}

static struct raid1 *mirror_of(const struct array *array)
{
	return array->bdev && array->level == RAID_1 ? raid1_of(array->bdev) : NULL;
}

/* In the predecessor. */

static int refuse_as_busy(struct error *err)
{
	return error_set(err, -EAGAIN, "its legs are changing, or one is slow to answer");
}

static void resume_wait(struct take_over_part *part)
{
	struct array *array = array_at(part);

	if (array->unswept) {
		mutex_unlock(&array->unswept->sweep_lock);
		raid1_release(array->unswept);
		array->unswept = NULL;
	}
	if (array->is_held) {
		array->is_held = false;
		array_unlock(array);
	}
}

static bool lock_in_time_wait(struct mutex *mutex)
{
	return !mutex_lock_within_wait(mutex, take_over_time_left_us());
}

/* It outlasts a commit that no request is waiting for, since guests would wait for that later. */
static bool hold_mirror_wait(struct array *array)
{
	struct raid1 *raid1 = raid1_hold(array);

	if (!raid1)
		return false;
	if (!lock_in_time_wait(&raid1->sweep_lock)) {
		raid1_release(raid1);
		return false;
	}
	array->unswept = raid1;
	if (!lock_in_time_wait(&raid1->record_lock))
		return false;
	mutex_unlock(&raid1->record_lock);
	return true;
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	struct array *array = array_at(part);

	if (!array_lock_within_wait(array, take_over_time_left_us()))
		return refuse_as_busy(err);
	if (array->ref.going) {
		array_unlock(array);
		return 0;
	}
	array->is_held = true;
	return !mirror_of(array) || hold_mirror_wait(array) ? 0 : refuse_as_busy(err);
}

static json_t *save_leg(const struct leg *leg)
{
	json_t *saved = json_pack(
		"{ss* so* so*}", "bdev", leg->desc ? bdev_of(leg->desc)->name : NULL, "obstacle",
		leg->waiter.obstacle ? rpc_json_text(leg->waiter.obstacle) : NULL, "superblock",
		leg->super ? take_over_give_bytes(leg->super, sizeof(*leg->super)) : NULL);

	return take_over_save_fields(leg_fields, leg, saved);
}

static json_t *save_mirror(struct raid1 *raid1)
{
	struct mirror_legs legs = mirror_legs(raid1->mirror);
	json_t *saved = json_pack("{sI sI}", "written", (json_int_t)legs.written, "whole",
				  (json_int_t)legs.whole);

	raid1->successor_has_record = !raid1->record_lock.held;
	take_over_save_fields(record_fields, raid1, saved);
	return take_over_save_fields(mirror_fields, raid1, saved);
}

static int save_object(struct take_over_part *part, json_t *state, struct error *err)
{
	struct array *array = array_at(part);

	/* Whoever else holds it has news for it, which the successor would not hear. */
	if (!array->is_held || array->ref.holders > 1)
		return refuse_as_busy(err);

	json_t *legs = json_array();

	for_each_slot(leg, array)
		json_array_append_new(legs, save_leg(leg));
	json_object_set_new(state, "legs", legs);
	take_over_save_fields(array_fields, array, state);
	if (array->bdev)
		json_object_set_new(state, "bdev",
				    take_over_save_fields(bdev_fields, array->bdev, json_object()));
	else if (array->obstacle)
		json_object_set_new(state, "obstacle", rpc_json_text(array->obstacle));
	if (mirror_of(array))
		json_object_set_new(state, "mirror", save_mirror(mirror_of(array)));
	if (array->must_save)
		json_object_set_new(state, "must_save", json_true());
	return 0;
}

static int save_changes(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct array *array = array_at(part);
	const struct raid1 *raid1 = mirror_of(array);

	if (!raid1)
		return 0;
	if (raid1->record_lock.held || raid1->busy_legs || !mirror_is_settled(raid1->mirror))
		return refuse_as_busy(err);
	if (raid1->successor_has_record)
		return 0;

	json_t *next_copies = json_array();

	for_each_slot(leg, array)
		json_array_append_new(next_copies, json_integer(leg->next_copy));
	json_object_set_new(state, "next_copies", next_copies);
	json_object_set_new(state, "must_save", json_boolean(array->must_save));
	take_over_save_fields(record_fields, raid1, state);
	return 0;
}

static int save_counters(struct take_over_part *part, json_t *state, struct error *err)
{
	json_t *counts = json_array();

	(void)err;
	for_each_slot(leg, array_at(part))
		json_array_append_new(counts, rpc_json_u64(load_once(leg->read_errors)));
	json_object_set_new(state, "read_errors", counts);
	return 0;
}

/* In the successor, as the calls are made. */

static const json_t *inherited(const struct array *array, const char *key)
{
	return json_object_get(take_over_inherited(KIND, array->name), key);
}

static const json_t *of_leg(const struct leg *leg, const char *key)
{
	return json_object_get(json_array_get(inherited(leg->array, "legs"), slot_of(leg)), key);
}

static void inherit_leg_fields(struct leg *leg)
{
	take_over_adopt_fields(leg_fields, leg,
			       json_array_get(inherited(leg->array, "legs"), slot_of(leg)));
	leg->next_copy = !!leg->next_copy;
}

void array_inherit(struct array *array)
{
	array->is_restoring = false; /* it waits for just the legs that it had */
	for_each_slot(leg, array)
		inherit_leg_fields(leg);
}

int leg_inherit_disk_wait(struct leg *leg, struct bdev *bdev, struct error *err)
{
	const char *name = json_string_value(of_leg(leg, "bdev"));
	const char *obstacle = json_string_value(of_leg(leg, "obstacle"));

	if (!name && obstacle)
		return error_set(err, -EBUSY, "%s", obstacle);
	if (!name || strcmp(name, bdev->name) != 0)
		return error_set(err, -EBUSY, "bdev %s was no leg of array %s before the take-over",
				 bdev->name, leg->array->name);
	if (leg_reopen_wait(leg, bdev, err))
		return err->code;
	if (of_leg(leg, "superblock")) {
		leg->super = zalloc_aligned(sizeof(*leg->super));
		take_over_copy_bytes(of_leg(leg, "superblock"), leg->super, sizeof(*leg->super));
	}
	return 0;
}

static int check_has_same_legs(const struct array *array, struct error *err)
{
	for_each_slot(leg, array) {
		if (leg->desc || !of_leg(leg, "bdev"))
			continue;

		AUTO_FREE char *why = leg->waiter.name ? bdev_waiter_explain(&leg->waiter) : NULL;

		return error_set(err, -ENODEV, "%s", why ?: "it lacks a leg");
	}
	return 0;
}

int array_inherit_bdev_wait(struct array *array, struct error *err)
{
	if (!inherited(array, "bdev"))
		return error_set(err, -ENODEV, "%s",
				 json_string_value(inherited(array, "obstacle"))
					 ?: "it is starting");
	if (check_has_same_legs(array, err))
		return err->code;
	return array->level == RAID_1
		       ? raid1_start_again_wait(array, inherited(array, "mirror"), err)
		       : stripe_start_wait(array, err);
}

void array_disk_inherit(struct array_disk *disk)
{
	take_over_adopt_fields(bdev_fields, &disk->bdev, inherited(disk->array, "bdev"));
}

int raid1_inherit_record(struct raid1 *raid1, const json_t *saved, struct error *err)
{
	const struct superblock *record = &raid1->record;

	take_over_adopt_fields(mirror_fields, raid1, saved);
	take_over_adopt_fields(record_fields, raid1, saved);
	if (!record->data_size || record->region_shift < MIN_REGION_SHIFT ||
	    record->region_shift > MAX_REGION_SHIFT)
		return error_set(err, -EPROTO, "its record cannot be understood");
	return 0;
}

/* The lock keeps a leg that fails before the commit from being recorded until after it. */
void raid1_inherit_legs_wait(struct raid1 *raid1, const json_t *saved)
{
	json_int_t written = json_integer_value(json_object_get(saved, "written"));
	json_int_t whole = json_integer_value(json_object_get(saved, "whole"));

	mutex_lock_wait(&raid1->record_lock);
	for_each_slot(leg, raid1->disk.array)
		if (leg->desc && written & BIT(slot_of(leg)))
			mirror_add_leg_wait(raid1->mirror, slot_of(leg), leg->desc,
					    whole & BIT(slot_of(leg)));
	intent_inherit(raid1);
}

/* In the successor, at the steps. */

static int adopt_object_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct array *array = array_at(part);

	take_over_adopt_fields(array_fields, array, state);
	array->must_save = json_is_true(json_object_get(state, "must_save"));
	if (json_object_get(state, "bdev") && !array->bdev)
		return error_set(err, -ENODEV, "%s", array->obstacle ?: "it has not started");
	return check_has_same_legs(array, err);
}

static int adopt_changes_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct array *array = array_at(part);
	struct raid1 *raid1 = mirror_of(array);

	(void)err;
	if (!raid1 || !state)
		return 0;
	take_over_adopt_fields(record_fields, raid1, state);
	intent_inherit(raid1);
	array->must_save = json_is_true(json_object_get(state, "must_save"));
	for_each_slot(leg, array)
		leg->next_copy = !!json_integer_value(
			json_array_get(json_object_get(state, "next_copies"), slot_of(leg)));
	return 0;
}

static int adopt_counters_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	const json_t *counts = json_object_get(state, "read_errors");

	(void)err;
	for_each_slot(leg, array_at(part))
		__atomic_add_fetch(&leg->read_errors,
				   json_integer_value(json_array_get(counts, slot_of(leg))),
				   __ATOMIC_RELAXED);
	return 0;
}

static void serve_wait(struct take_over_part *part)
{
	struct array *array = array_at(part);
	struct raid1 *raid1 = mirror_of(array);

	if (array->is_restoring)
		arrays_settle_later();
	if (!raid1)
		return;
	mutex_unlock(&raid1->record_lock);
	intent_start_wait(raid1);
	mend_go_on_wait(raid1);
}

const struct take_over_ops array_take_over_ops = {
	.kind = KIND,
	.rank = TAKE_OVER_JOB - 1, /* whoever has its lock may need those of the stores under it */
	.objects = {.hold_wait = hold_wait, .save = save_object, .adopt_wait = adopt_object_wait},
	.requests = {.save = save_changes, .adopt_wait = adopt_changes_wait},
	.counters = {.save = save_counters, .adopt_wait = adopt_counters_wait},
	.resume_wait = resume_wait,
	.serve_wait = serve_wait,
};
