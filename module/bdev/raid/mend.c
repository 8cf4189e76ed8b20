/*
 * A mirror's jobs, which run one after the other.
 *
 * rebuild: fills a leg that is new or behind.
 * resync:  makes legs alike that are all in sync, but for writes that a crash has cut short.
 * compare: finds out whether legs of which nothing is known are alike, and writes nothing.
 */
#include "raid1.h"

#include <string.h>

#define STEP_BYTES (16 * MiB)

uint64_t raid_mbytes_per_sec;

/* Moves on to the next stretch, of `longest` bytes at most. False after the last. */
static bool walk_on(struct walk *walk, uint64_t longest)
{
	uint64_t size = walk->raid1->record.data_size;
	unsigned shift = walk->raid1->region_shift;

	for (walk->offset += walk->length; walk->offset < size;) {
		unsigned region = region_at(walk->offset, shift);
		uint64_t end = region_end(region, shift, size);

		if (bitmap_has(&walk->regions, region)) {
			walk->length = MIN(end - walk->offset, longest);
			return true;
		}
		walk->offset = end;
	}
	return false;
}

/* Moves on by so many bytes, or to the end. Returns by how many. */
static uint64_t walk_past(struct walk *walk, uint64_t most)
{
	uint64_t bytes = 0;

	while (bytes < most && walk_on(walk, most - bytes))
		bytes += walk->length;
	return bytes;
}

static void count_from_start(struct raid1 *raid1)
{
	struct walk walk = raid1->job_walk;

	job_set_total(raid1->job, walk_past(&walk, UINT64_MAX));
}

static void begin_job(struct raid1 *raid1, const char *kind, const char *dst_name, uint64_t offset,
		      bool is_all)
{
	raid1->job_walk =
		(struct walk){.raid1 = raid1, .regions = raid1->record.dirty, .offset = offset};
	if (is_all || !raid1->has_bitmap)
		memset(&raid1->job_walk.regions, UINT8_MAX, sizeof(struct bitmap));
	raid1->job = job_begin(&(struct job_options){
		.kind = kind,
		.src_name = raid1->disk.array->name,
		.dst_name = dst_name,
		.mbytes_per_sec = raid_mbytes_per_sec,
		.arg = raid1,
	});
	raid1->job_offset = offset;
	count_from_start(raid1);
}

static void begin_rebuild(struct raid1 *raid1, unsigned slot)
{
	raid1->job_target = leg_at(raid1, slot);
	raid1->job_source = first_of(whole_legs(raid1));
	begin_job(raid1, "rebuild", raid1->job_target->waiter.name, 0,
		  raid1->record.members[slot].state != MEMBER_BEHIND);
}

static void begin_resync(struct raid1 *raid1)
{
	raid1->job_target = NULL;
	begin_job(raid1, raid1->is_unverified ? "compare" : "resync", NULL, raid1->alike_until,
		  false);
}

static int end_job(struct raid1 *raid1, int rc, const struct error *err)
{
	if (rc && rc != -ECANCELED)
		log_error("array %s: its %s failed: %s", raid1->disk.array->name,
			  job_kind_name(raid1->job), err->message);
	job_end(raid1->job, rc, err);
	raid1->job = NULL;
	return rc;
}

/* Rebuilds. */

/* Goes on from as far as the job has counted. */
static int copy_wait(struct raid1 *raid1, unsigned from, unsigned to, struct error *err)
{
	struct walk walk = raid1->job_walk;
	struct copier_options options = mirror_copier(raid1->mirror, from, to, raid1->job);
	struct copier *copier;
	int rc = copier_open(&options, &copier, err);

	if (rc)
		return rc;
	walk_past(&walk, job_bytes_done(raid1->job));
	while (!rc && walk_on(&walk, UINT64_MAX)) {
		rc = copy_range_wait(copier, walk.offset, walk.length, COPY_HOLES_AS_ZEROS);
		raid1->job_offset = walk.offset + walk.length;
	}
	rc = copier_close_wait(copier, err);
	if (!rc && !(whole_legs(raid1) & BIT(from)))
		return error_set(err, -EIO, "bdev %s has failed", leg_at(raid1, from)->waiter.name);
	return rc;
}

static int rebuild_wait(struct raid1 *raid1)
{
	const struct leg *leg = raid1->job_target;
	unsigned slot = slot_of(leg);
	struct error err;
	uint32_t tried = 0;
	int rc;

	do {
		unsigned from = first_of(whole_legs(raid1) & ~tried);

		/* A source that has failed, even in a predecessor, may have lost writes before. */
		if (from != raid1->job_source)
			count_from_start(raid1);
		raid1->job_source = from;
		tried |= BIT(from);
		rc = copy_wait(raid1, from, slot, &err);
	} while (rc && !job_check(raid1->job, NULL) && whole_legs(raid1) & ~tried);
	if (!rc && (rc = bdev_io_wait(leg->desc, BDEV_FLUSH, 0, NULL, 0, 0)))
		error_set(&err, rc, "cannot flush bdev %s: %s", leg->waiter.name, strerror(-rc));
	if (!rc && (rc = record_promote_wait(raid1, slot)))
		error_set(&err, rc, "bdev %s could not be recorded as in sync", leg->waiter.name);
	if (!rc)
		log_notice("array %s: bdev %s is in sync", leg->array->name, leg->waiter.name);
	else if (!raid1->is_interrupted)
		raid1_drop(raid1, slot, -ESTALE);
	return end_job(raid1, rc, &err);
}

/* Resyncs and comparisons. */

int mend_range_wait(struct raid1 *raid1, unsigned from, unsigned to, uint64_t offset,
		    uint64_t length, struct job *job, struct error *err)
{
	if (~whole_legs(raid1) & (BIT(from) | BIT(to)))
		return 0;

	struct copier_options options = mirror_copier(raid1->mirror, from, to, job);
	struct copier *copier;
	int rc = copier_open(&options, &copier, err);

	if (rc)
		return rc;
	copy_range_wait(copier, offset, length, COPY_HOLES_AS_ZEROS);
	return copier_close_wait(copier, err);
}

/* How much is a hole on each of the legs, from there on. */
static uint64_t common_hole_wait(struct raid1 *raid1, uint32_t slots, uint64_t offset,
				 uint64_t length)
{
	for_each_leg(slot, slots)
		if (length && bdev_extent_wait(leg_at(raid1, slot)->desc,
					       data_offset(raid1->disk.array) + offset, &length))
			return 0;
	return round_down(length, raid1->disk.bdev.block_size);
}

/* Returns how much has been made alike: where a chunk differs, its neighbours are likely to. */
static int64_t copy_step_wait(struct raid1 *raid1, uint32_t slots, uint64_t offset, uint64_t length,
			      struct error *err)
{
	unsigned from = first_of(slots);
	struct job *job = raid1->job;
	int rc = 0;

	length = MIN(length, STEP_BYTES);
	for_each_leg(to, slots & ~BIT(from)) {
		rc = rc ?: mend_range_wait(raid1, from, to, offset, length, job, err);
		job = NULL; /* or it would count twice */
	}
	if (job_check(raid1->job, err))
		return err->code;
	/* A leg that failed a write has left, so what remains is a source that cannot be read. */
	if (rc && whole_legs(raid1) == slots)
		raid1_drop(raid1, from, rc);
	return whole_legs(raid1) == slots ? (int64_t)length : 0;
}

/* Returns how much, from the start of the range, is now known to be alike. */
static int64_t settle_wait(struct raid1 *raid1, uint64_t offset, uint64_t length, char *buffers,
			   struct error *err)
{
	uint32_t slots = raid1->is_unverified ? raid1->claimed : whole_legs(raid1);
	uint64_t done = is_several(slots) ? common_hole_wait(raid1, slots, offset, length) : length;

	if (!done) {
		done = MIN(length, COMPARE_BYTES - offset % COMPARE_BYTES);
		if (job_pace_wait(raid1->job, done, err))
			return err->code;
		if (!raid1->is_unverified &&
		    !legs_look_alike_wait(raid1, slots, offset, done, buffers))
			return copy_step_wait(raid1, slots, offset, length, err);
		if (legs_verify_wait(raid1, offset, done, buffers, err))
			return err->code;
	}
	job_advance(raid1->job, done);
	return job_check(raid1->job, err) ?: (int64_t)done;
}

/* A predecessor may have counted part of a step, which is taken again. */
static void count_alike(struct raid1 *raid1, struct walk rest)
{
	struct walk all = raid1->job_walk;
	uint64_t total = walk_past(&all, UINT64_MAX);

	job_set_total(raid1->job, total);
	job_advance(raid1->job, total - walk_past(&rest, UINT64_MAX));
}

static int resync_wait(struct raid1 *raid1)
{
	char *buffers = lazy_map(2 * COMPARE_BYTES);
	struct walk walk = raid1->job_walk;
	struct error err;
	int64_t done = buffers ? 0 : error_set(&err, -ENOMEM, "there is no memory to compare with");

	walk.offset = raid1->alike_until;
	count_alike(raid1, walk);
	while (done >= 0 && walk_on(&walk, UINT64_MAX)) {
		done = settle_wait(raid1, walk.offset, walk.length, buffers, &err);
		walk.length = MAX(done, 0);
		raid1->job_offset = walk.offset + walk.length;
		store_release(raid1->alike_until, raid1->job_offset);
		fiber_share_wait();
		job_rest_wait(raid1->job);
	}
	lazy_unmap(buffers, 2 * COMPARE_BYTES);
	return end_job(raid1, (int)MIN(done, 0), &err);
}

static bool needs_resync(const struct raid1 *raid1)
{
	struct walk walk = {.raid1 = (struct raid1 *)raid1, .regions = raid1->record.dirty};
	uint32_t slots = raid1->is_unverified ? raid1->claimed : whole_legs(raid1);
	bool keeps_data = false;

	for_each_leg(slot, slots)
		keeps_data |= bdev_of(leg_at(raid1, slot)->desc)->retention != BDEV_KEEPS_NOTHING;
	return is_several(slots) && keeps_data && (!raid1->has_bitmap || walk_on(&walk, 1));
}

void mend_note_alike_wait(struct raid1 *raid1)
{
	store_release(raid1->alike_until, ALL_ALIKE);
	if (!raid1->is_unverified)
		return;
	store_release(raid1->is_unverified, false);
	record_rewrite_wait(raid1);
}

static void run_job_wait(struct raid1 *raid1)
{
	if (raid1->job_target) {
		rebuild_wait(raid1);
		return;
	}
	raid1->has_given_up = resync_wait(raid1);
	if (!raid1->has_given_up)
		mend_note_alike_wait(raid1);
}

/* A leg that is being rebuilt comes first, since a mirror may have no second copy without it. */
static void mend_wait(void *arg)
{
	struct raid1 *raid1 = arg;
	bool has_swept = false;

	while (raid1->job || !raid1->is_interrupted) {
		struct mirror_legs legs = mirror_legs(raid1->mirror);
		bool is_in_doubt = raid1->alike_until != ALL_ALIKE;

		if (raid1->job) {
			run_job_wait(raid1);
		} else if (is_in_doubt && !needs_resync(raid1)) {
			mend_note_alike_wait(raid1);
		} else if (legs.written != legs.whole) {
			begin_rebuild(raid1, first_of(legs.written & ~legs.whole));
		} else if (is_in_doubt && !raid1->has_given_up) {
			begin_resync(raid1);
		} else if (!has_swept) {
			intent_sweep_wait(raid1, false);
			has_swept = true;
		} else {
			break;
		}
	}
	raid1->is_mending = false;
	condition_broadcast(&raid1->mended);
}

void mend_start_wait(struct raid1 *raid1)
{
	assert(!raid1->is_mending);
	raid1->is_mending = true;
	raid1->is_interrupted = raid1->has_given_up = false;
	crew_add_wait(&raid1->crew, mend_wait, raid1);
	fiber_yield_wait(); /* so that its job is listed */
}

void mend_go_on_wait(struct raid1 *raid1)
{
	if (raid1->is_mending && !raid1->job)
		crew_add_wait(&raid1->crew, mend_wait, raid1);
}

void mend_stop_wait(struct raid1 *raid1)
{
	raid1->is_interrupted = true;
	if (raid1->job)
		job_abort(raid1->job, -ECANCELED, "the legs of array %s are changing",
			  raid1->disk.array->name);
	while (raid1->is_mending)
		condition_wait(&raid1->mended, WAIT_FOREVER);
}

/* A take-over. */

static const struct take_over_field job_fields[] = {
	TAKE_OVER_FIELD("regions", struct raid1, job_walk.regions),
	TAKE_OVER_FIELD("first_offset", struct raid1, job_walk.offset),
	TAKE_OVER_FIELD("offset", struct raid1, job_offset),
	TAKE_OVER_FIELD("source", struct raid1, job_source),
	{0},
};

static void save_job(void *arg, json_t *state)
{
	const struct raid1 *raid1 = arg;

	take_over_save_fields(job_fields, raid1, state);
	json_object_set_new(state, "array", json_string(raid1->disk.array->name));
	if (raid1->job_target)
		json_object_set_new(state, "slot", json_integer(slot_of(raid1->job_target)));
}

static int adopt_job_wait(struct job *job, json_t *state, struct error *err)
{
	const struct array *array =
		array_find(json_string_value(json_object_get(state, "array")) ?: "");
	const json_t *target = json_object_get(state, "slot");
	uint64_t slot = json_integer_value(target);

	if (!array || !array->bdev || array->level != RAID_1 || slot >= array->leg_count ||
	    (target && !array->legs[slot].desc))
		return error_set(err, -ENODEV, "its mirror, or the leg that it fills, is missing");

	struct raid1 *raid1 = raid1_of(array->bdev);

	raid1->job = job;
	raid1->job_target = target ? &array->legs[slot] : NULL;
	raid1->job_walk.raid1 = raid1;
	take_over_adopt_fields(job_fields, raid1, state);
	job_attach(job, &(struct job_options){.arg = raid1});
	return 0;
}

JOB_KIND(rebuild, .save = save_job, .adopt_wait = adopt_job_wait, .go_on_wait = mend_wait)
JOB_KIND(resync, .save = save_job, .adopt_wait = adopt_job_wait, .go_on_wait = mend_wait)
JOB_KIND(compare, .save = save_job, .adopt_wait = adopt_job_wait, .go_on_wait = mend_wait)
