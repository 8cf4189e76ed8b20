/*
 * Writing a mirror's record.
 *
 * A leg that is left out is not told, so its superblock goes on calling it in sync. What keeps it
 * from being served is that this superblock names others as well, and a start needs them all. For
 * that to hold, a leg hears of its promotion only after one that was in sync before has heard.
 *
 * The state file lets a start do without a leg, and so is the first to hear of one that has left.
 */
#include "raid1.h"

#include <string.h>

/* Errands. Each has a fiber, so that a leg that hangs can be left behind. */

static int write_superblock_wait(struct raid1 *raid1, struct leg *leg)
{
	int rc = superblock_write_wait(leg->desc, leg->super, leg->next_copy);

	if (!rc) {
		leg->next_copy = !leg->next_copy;
		raid1->record.members[slot_of(leg)].sequence = leg->super->sequence;
	}
	return rc;
}

static void run_errand_wait(void *arg)
{
	struct errand *errand = arg;
	struct raid1 *raid1 = errand->raid1;
	struct leg *leg = leg_at(raid1, errand - raid1->errands);
	bool flushes = errand->op == BDEV_FLUSH;

	errand->rc = flushes ? bdev_io_wait(leg->desc, BDEV_FLUSH, 0, NULL, 0, 0)
			     : write_superblock_wait(raid1, leg);
	/* A device may tell of a failed flush only once, and guests' writes were in it too. */
	if (errand->rc && !mirror_fail_leg(raid1->mirror, slot_of(leg), errand->rc) &&
	    (flushes || !bdev_of(leg->desc)->native_fua))
		raid1_cache_lost(leg);
	raid1->busy_legs &= ~BIT(slot_of(leg));
	condition_broadcast(&raid1->errand_ended);
}

/* Fails only where the last leg that is whole has failed. */
static int run_errands_wait(struct raid1 *raid1, uint32_t slots, enum bdev_op op)
{
	raid1->busy_legs |= slots;
	for_each_leg(slot, slots) {
		raid1->errands[slot] = (struct errand){.raid1 = raid1, .op = op};
		crew_add_wait(&raid1->crew, run_errand_wait, &raid1->errands[slot]);
	}
	for (uint32_t awaited; (awaited = raid1->busy_legs & mirror_legs(raid1->mirror).written);)
		if (condition_wait(&raid1->errand_ended, LEG_TIMEOUT_US) == -ETIMEDOUT)
			for_each_leg(slot, awaited)
				mirror_fail_leg(raid1->mirror, slot, -ETIMEDOUT);
	for_each_leg(slot, slots & whole_legs(raid1)) {
		int rc = raid1->errands[slot].rc;

		if (!rc)
			continue;
		log_limited(&raid1->log_limit, LOG_LEVEL_ERROR,
			    "array %s cannot %s its last leg, bdev %s: %s", raid1->disk.array->name,
			    op == BDEV_FLUSH ? "flush" : "write the superblock of",
			    leg_at(raid1, slot)->waiter.name, strerror(-rc));
		return rc;
	}
	return 0;
}

int record_flush_wait(struct raid1 *raid1)
{
	return run_errands_wait(raid1, mirror_legs(raid1->mirror).written, BDEV_FLUSH);
}

void record_let_go_wait(struct raid1 *raid1, unsigned slot)
{
	while (raid1->busy_legs & BIT(slot))
		condition_wait(&raid1->errand_ended, WAIT_FOREVER);
}

static int write_wait(struct raid1 *raid1, uint32_t slots)
{
	if (!raid1->disk.array->has_superblock)
		return 0;
	slots &= mirror_legs(raid1->mirror).written;
	raid1->record.sequence++;
	for_each_leg(slot, slots) {
		struct leg *leg = leg_at(raid1, slot);

		leg->super = leg->super ?: zalloc_aligned(sizeof(*leg->super));
		*leg->super = raid1->record;
		leg->super->slot = slot;
	}
	return run_errands_wait(raid1, slots, BDEV_WRITE);
}

/* Commits. */

static void set_members(struct raid1 *raid1, uint32_t slots, enum member_state state)
{
	for_each_leg(slot, slots) {
		raid1->members_changed |= raid1->record.members[slot].state != state;
		raid1->record.members[slot].state = state;
	}
}

static int tell_state_file_wait(struct raid1 *raid1, uint32_t whole)
{
	struct array *array = raid1->disk.array;
	struct error err;

	if (array->in_sync != whole)
		array_set_in_sync(array, whole);
	if (!array->must_save)
		return 0;
	array->must_save = false;
	if (!config_save_wait(&err))
		return 0;
	array->must_save = true;
	log_limited(&raid1->log_limit, LOG_LEVEL_ERROR,
		    "array %s cannot record that a leg is stale, and so fails writes: %s",
		    array->name, err.message);
	return err.code;
}

/* A change of members goes into both copies, so that damage to one cannot undo it. */
static int commit_once_wait(struct raid1 *raid1, uint32_t whole)
{
	set_members(raid1, superblock_members(&raid1->record, MEMBER_IN_SYNC) & ~whole,
		    MEMBER_BEHIND);

	struct bitmap dirty = raid1->record.dirty;
	int rc = tell_state_file_wait(raid1, whole) ?: write_wait(raid1, whole);

	if (!rc && raid1->members_changed)
		rc = write_wait(raid1, UINT32_MAX);
	if (rc || whole != whole_legs(raid1))
		return rc ?: -EAGAIN;
	raid1->members_changed = false;
	raid1->durable = dirty;
	store_release(raid1->claimed, whole);
	return 0;
}

int record_commit_wait(struct raid1 *raid1)
{
	raid1->successor_has_record = false;
	if (raid1->is_closed)
		return -ESHUTDOWN;
	if (raid1->is_unverified)
		return raid1->claimed & ~whole_legs(raid1) ? -EIO : 0;
	for (;;) {
		uint32_t whole = whole_legs(raid1);
		int rc = commit_once_wait(raid1, whole);

		if (!rc || whole == whole_legs(raid1))
			return rc;
	}
}

int record_update_wait(struct raid1 *raid1)
{
	mutex_lock_wait(&raid1->record_lock);

	bool is_current = raid1->claimed == whole_legs(raid1) && !raid1->members_changed;
	int rc = is_current ? 0 : record_commit_wait(raid1);

	mutex_unlock(&raid1->record_lock);
	return rc;
}

int record_rewrite_wait(struct raid1 *raid1)
{
	mutex_lock_wait(&raid1->record_lock);
	raid1->members_changed = true;

	int rc = record_commit_wait(raid1);

	mutex_unlock(&raid1->record_lock);
	return rc;
}

/*
 * What a killed daemon wrote may be only in a cache: a superblock whose twin is to be overwritten,
 * or data by which the legs will be found alike.
 */
int record_begin_wait(struct raid1 *raid1)
{
	mutex_lock_wait(&raid1->record_lock);

	int rc = record_flush_wait(raid1);

	mutex_unlock(&raid1->record_lock);
	return rc ?: record_rewrite_wait(raid1);
}

/* For a leg that is not whole. */
int record_member_wait(struct raid1 *raid1, unsigned slot, enum member_state state, bool is_another)
{
	mutex_lock_wait(&raid1->record_lock);
	if (is_another) {
		raid1->record.members[slot] =
			(struct member){.id = state == MEMBER_NONE ? 0 : random_id()};
		/* The state file goes by slots, and must not vouch for this one's former disk. */
		raid1->disk.array->session = raid1->record.session = random_id();
		config_changed(&raid1->disk.array->config);
	}
	raid1->record.members[slot].state = state;
	raid1->members_changed = true;

	int rc = record_commit_wait(raid1);

	mutex_unlock(&raid1->record_lock);
	return rc;
}

/* The leg has all the data, durably. Where this fails, it is left out. */
int record_promote_wait(struct raid1 *raid1, unsigned slot)
{
	mutex_lock_wait(&raid1->record_lock);

	int rc = record_commit_wait(raid1);

	/* Before the look at it: a write that it fails after that must find it claimed. */
	__atomic_fetch_or(&raid1->claimed, rc ? 0 : BIT(slot), __ATOMIC_SEQ_CST);
	if (!rc && mirror_legs(raid1->mirror).written & BIT(slot)) {
		set_members(raid1, BIT(slot), MEMBER_IN_SYNC);
		rc = write_wait(raid1, whole_legs(raid1));
	}
	if (rc)
		raid1_drop(raid1, slot, -ESTALE);
	else if (!mirror_set_whole(raid1->mirror, slot))
		rc = -EIO;
	record_commit_wait(raid1);
	mutex_unlock(&raid1->record_lock);
	return rc;
}
