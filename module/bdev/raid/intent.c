/*
 * The write-intent bitmap. A region's bit is durable on every leg that is in sync before a write to
 * it begins. The bit is cleared only when every member has been flushed since the last such write
 * ended. So the bits cover all that a crash, an absence or a lost cache can have left different.
 */
#include "raid1.h"

#include <string.h>

#define SWEEP_PERIOD_US 5000000

static bool has_durable_bits(const struct raid1 *raid1, unsigned first, unsigned last)
{
	for (unsigned region = first; region <= last; region++)
		if (!bitmap_has(&raid1->durable, region))
			return false;
	return true;
}

static void want_bits(struct raid1 *raid1, unsigned first, unsigned last)
{
	for (unsigned region = first; region <= last; region++)
		bitmap_set(&raid1->record.dirty, region);
}

int intent_declare_wait(struct raid1 *raid1, uint64_t offset, uint64_t length)
{
	unsigned first = region_at(offset, raid1->region_shift);
	unsigned last = region_at(offset + length - 1, raid1->region_shift);
	int rc = 0;

	if (!raid1->has_bitmap)
		return 0;
	/* Before the lock, so that all who wait for it share a commit; and after, for a sweep. */
	want_bits(raid1, first, last);
	mutex_lock_wait(&raid1->record_lock);
	want_bits(raid1, first, last);
	if (!has_durable_bits(raid1, first, last))
		rc = record_commit_wait(raid1);
	for (unsigned region = first; region <= last && !rc; region++)
		store_release(raid1->regions[region], REGION_RECENT);
	mutex_unlock(&raid1->record_lock);
	intent_start_wait(raid1);
	return rc;
}

void intent_inherit(struct raid1 *raid1)
{
	unsigned last = region_at(raid1->record.data_size - 1, raid1->region_shift);

	for (unsigned region = 0; raid1->has_bitmap && region <= last; region++)
		store_once(raid1->regions[region],
			   bitmap_has(&raid1->durable, region) ? REGION_RECENT : REGION_CLEAN);
}

/* Sweeps. */

static bool may_clear(const struct raid1 *raid1)
{
	return raid1->alike_until == ALL_ALIKE && raid1->claimed == whole_legs(raid1) &&
	       !superblock_members(&raid1->record, MEMBER_BEHIND);
}

/* Returns whether there is any region that is now clean, and has its bit. */
static bool age_regions(struct raid1 *raid1, bool all, struct bitmap *clean)
{
	bool has_any = false;

	for (unsigned region = 0; region < REGION_COUNT; region++) {
		uint8_t *state = &raid1->regions[region], idle = REGION_IDLE;

		if (!bitmap_has(&raid1->durable, region))
			continue;
		if (all)
			store_once(*state, REGION_CLEAN);
		else if (load_once(*state) == REGION_RECENT)
			store_once(*state, REGION_IDLE);
		else
			__atomic_compare_exchange_n(state, &idle, REGION_CLEAN, false,
						    __ATOMIC_RELAXED, __ATOMIC_RELAXED);
		if (load_once(*state) == REGION_CLEAN) {
			bitmap_set(clean, region);
			has_any = true;
		}
	}
	return has_any;
}

/* A region that is still clean has not been written since the barrier. */
static void clear_wait(struct raid1 *raid1, const struct bitmap *clean)
{
	mutex_lock_wait(&raid1->record_lock);
	if (!record_flush_wait(raid1) && may_clear(raid1)) {
		for (unsigned region = 0; region < REGION_COUNT; region++) {
			if (bitmap_has(clean, region) &&
			    load_once(raid1->regions[region]) == REGION_CLEAN) {
				bitmap_clear(&raid1->record.dirty, region);
				bitmap_clear(&raid1->durable, region);
			}
		}
		record_commit_wait(raid1);
	}
	mutex_unlock(&raid1->record_lock);
}

void intent_sweep_wait(struct raid1 *raid1, bool all)
{
	struct bitmap clean = {0};

	mutex_lock_wait(&raid1->sweep_lock);
	if (raid1->has_bitmap && may_clear(raid1) && age_regions(raid1, all, &clean)) {
		bdev_barrier_on_wait(&raid1->disk.bdev);
		clear_wait(raid1, &clean);
	}
	mutex_unlock(&raid1->sweep_lock);
}

static bool has_work(const struct raid1 *raid1)
{
	static const struct bitmap none;

	return !raid1->disk.bdev.ref.going && memcmp(&raid1->durable, &none, sizeof(none)) != 0;
}

static void keep_sweeping_wait(void *arg)
{
	struct raid1 *raid1 = arg;

	while (has_work(raid1) && condition_wait(&raid1->stopping, SWEEP_PERIOD_US) == -ETIMEDOUT)
		intent_sweep_wait(raid1, false);
	raid1->is_sweeping = false;
}

void intent_start_wait(struct raid1 *raid1)
{
	if (raid1->is_sweeping || !raid1->has_bitmap)
		return;
	raid1->is_sweeping = true;
	crew_add_wait(&raid1->crew, keep_sweeping_wait, raid1);
}
