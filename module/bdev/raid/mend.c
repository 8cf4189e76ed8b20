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

/* The parts of a mirror that a job visits. */
struct walk {
	struct raid1 *raid1;
	struct bitmap regions;
	uint64_t offset, length; /* of the present step */
};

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

static void begin_job(struct walk *walk, const char *kind, const struct leg *target, bool is_all)
{
	struct raid1 *raid1 = walk->raid1;
	uint64_t total = 0;

	if (is_all || !raid1->has_bitmap)
		memset(&walk->regions, UINT8_MAX, sizeof(walk->regions));
	else
		walk->regions = raid1->record.dirty;
	for (struct walk trial = *walk; walk_on(&trial, UINT64_MAX);)
		total += trial.length;
	raid1->job = job_begin(&(struct job_options){
		.kind = kind,
		.src_name = raid1->disk.array->name,
		.dst_name = target ? target->waiter.name : NULL,
		.mbytes_per_sec = raid_mbytes_per_sec,
	});
	raid1->job_kind = kind;
	raid1->job_target = target;
	raid1->job_offset = walk->offset;
	job_set_total(raid1->job, total);
}

static int end_job(struct raid1 *raid1, int rc, const struct error *err)
{
	if (rc && rc != -ECANCELED)
		log_error("array %s: its %s failed: %s", raid1->disk.array->name, raid1->job_kind,
			  err->message);
	job_end(raid1->job, rc, err);
	raid1->job = NULL;
	return rc;
}

/* Rebuilds. */

static int copy_wait(struct walk walk, unsigned from, unsigned to, struct error *err)
{
	struct raid1 *raid1 = walk.raid1;
	struct copier_options options = mirror_copier(raid1->mirror, from, to, raid1->job);
	struct copier *copier;
	int rc = copier_open(&options, &copier, err);

	if (rc)
		return rc;
	while (!rc && walk_on(&walk, UINT64_MAX)) {
		rc = copy_range_wait(copier, walk.offset, walk.length, COPY_HOLES_AS_ZEROS);
		raid1->job_offset = walk.offset + walk.length;
	}
	rc = copier_close_wait(copier, err);
	if (!rc && !(whole_legs(raid1) & BIT(from)))
		return error_set(err, -EIO, "bdev %s has failed", leg_at(raid1, from)->waiter.name);
	return rc;
}

static int rebuild_wait(struct raid1 *raid1, unsigned slot)
{
	struct leg *leg = leg_at(raid1, slot);
	struct walk walk = {.raid1 = raid1};
	struct error err;
	uint32_t tried = 0;
	int rc;

	begin_job(&walk, "rebuild", leg, raid1->record.members[slot].state != MEMBER_BEHIND);
	do {
		unsigned from = first_of(whole_legs(raid1) & ~tried);

		tried |= BIT(from);
		rc = copy_wait(walk, from, slot, &err);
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

static int resync_wait(struct raid1 *raid1)
{
	char *buffers = lazy_map(2 * COMPARE_BYTES);
	struct walk walk = {.raid1 = raid1, .offset = raid1->alike_until};
	struct error err;
	int64_t done = buffers ? 0 : error_set(&err, -ENOMEM, "there is no memory to compare with");

	begin_job(&walk, raid1->is_unverified ? "compare" : "resync", NULL, false);
	while (done >= 0 && walk_on(&walk, UINT64_MAX)) {
		done = settle_wait(raid1, walk.offset, walk.length, buffers, &err);
		walk.length = MAX(done, 0);
		raid1->job_offset = walk.offset + walk.length;
		store_release(raid1->alike_until, raid1->job_offset);
		fiber_share_wait();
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

/* A leg that is being rebuilt comes first, since a mirror may have no second copy without it. */
static void mend_wait(void *arg)
{
	struct raid1 *raid1 = arg;
	bool has_given_up = false, has_swept = false;

	while (!raid1->is_interrupted) {
		struct mirror_legs legs = mirror_legs(raid1->mirror);
		bool is_in_doubt = raid1->alike_until != ALL_ALIKE;

		if (is_in_doubt && !needs_resync(raid1)) {
			mend_note_alike_wait(raid1);
		} else if (legs.written != legs.whole) {
			rebuild_wait(raid1, first_of(legs.written & ~legs.whole));
		} else if (is_in_doubt && !has_given_up) {
			has_given_up = resync_wait(raid1);
			if (!has_given_up)
				mend_note_alike_wait(raid1);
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
	raid1->is_interrupted = false;
	crew_add_wait(&raid1->crew, mend_wait, raid1);
	fiber_yield_wait(); /* so that its job is listed */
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
