/* Which legs a mirror can start with. record.c explains what the records promise. */
#include "raid1.h"

#define USUAL_REGION_SHIFT 26
#define FEWEST_REGIONS 64

/*
 * A leg that is absent may have got a few records that the others never did. A start that does
 * without a leg that was in sync goes on from so far ahead that those cannot count as the newest.
 */
#define SEQUENCE_LEAP BIT(32)

static uint32_t present_legs(const struct array *array)
{
	uint32_t slots = 0;

	for_each_slot(leg, array)
		if (leg->desc)
			slots |= BIT(slot_of(leg));
	return slots;
}

static int refuse_for(const struct leg *leg, struct error *err)
{
	AUTO_FREE char *which = leg->waiter.name ? string_printf("bdev %s", leg->waiter.name)
						 : string_printf("leg %u", slot_of(leg));

	return error_set(
		err, leg->desc ? -EINVAL : -ENODEV,
		"%s may have newer data than the other legs, and %s; bring it back, or give that data up with bdev_raid_trust_base_bdev",
		which, leg->desc ? "is not as it was left" : "is missing");
}

/* Whether the state file's word is enough to start without a leg that is in sync. */
static bool may_spare_legs(const struct array *array)
{
	return !array->is_restoring || !array_check_complete(array, NULL);
}

/* Regions are large where they can be, since the first write to each waits for its bit. */
static unsigned choose_region_shift(uint64_t size)
{
	unsigned shift = MIN_REGION_SHIFT;

	while (size >> shift > (shift < USUAL_REGION_SHIFT ? FEWEST_REGIONS : REGION_COUNT / 2))
		shift++;
	return shift;
}

/* With every bit set, since nothing says that the legs are alike. */
static void begin_record(const struct array *array, uint32_t in_sync, struct superblock *record)
{
	record->data_size = INT64_MAX;
	for_each_slot(leg, array)
		if (leg->desc)
			record->data_size = MIN(record->data_size, leg->data_size ?: leg_room(leg));
	record->region_shift = choose_region_shift(record->data_size);
	record->lineage = random_id();
	for_each_leg(slot, in_sync)
		record->members[slot] = (struct member){.id = random_id(), .state = MEMBER_IN_SYNC};
	for (unsigned i = 0; i <= region_at(record->data_size - 1, record->region_shift); i++)
		bitmap_set(&record->dirty, i);
}

/* A blank disk would agree with a stale leg wherever that has missed a first write. */
static int check_none_is_stale(const struct array *array, struct error *err)
{
	for_each_slot(leg, array)
		if (array->in_sync && !(array->in_sync & BIT(slot_of(leg))) && leg->desc &&
		    bdev_of(leg->desc)->retention == BDEV_KEEPS_DATA)
			return error_set(
				err, -EINVAL,
				"bdev %s is stale, and bdev %s may not be the disk that was in sync; bring that back, or name the leg that has the data with bdev_raid_trust_base_bdev",
				leg->waiter.name,
				array->legs[first_of(array->in_sync)].waiter.name);
	return 0;
}

static int elect_by_state_file(const struct array *array, struct election *election,
			       struct error *err)
{
	uint32_t present = present_legs(array), sources = array_sources(array);
	uint32_t missing = sources & ~present;

	election->is_unverified = !sources;
	election->in_sync = election->is_unverified ? present : sources & present;
	if (missing && (!election->in_sync || !may_spare_legs(array)))
		return refuse_for(&array->legs[first_of(missing)], err);
	if (election->is_unverified && array_check_complete(array, err))
		return -ENODEV;
	if (election->is_unverified && check_none_is_stale(array, err))
		return -EINVAL;
	return present ? 0 : error_set(err, -ENODEV, "it has no leg");
}

/* With superblocks. */

static const struct member *own_member(const struct leg *leg)
{
	return &leg->super->members[slot_of(leg)];
}

/* Whether its superblock can be the one that counts. */
static bool is_candidate(const struct leg *leg)
{
	uint32_t known = leg->array->in_sync;

	return leg->super && own_member(leg)->state == MEMBER_IN_SYNC &&
	       (!known || known & superblock_members(leg->super, MEMBER_IN_SYNC));
}

enum descent { DESCENT_NONE, DESCENT_UNKNOWN, DESCENT_PROVED };

/*
 * One record follows from another if a leg that this calls in sync still is, or is known to have
 * got a newer record. What a leg had got is forgotten when its slot is given to another disk.
 */
static enum descent descent(const struct superblock *later, const struct superblock *earlier)
{
	enum descent found = DESCENT_NONE;

	for_each_leg(slot, superblock_members(earlier, MEMBER_IN_SYNC)) {
		const struct member *member = &later->members[slot];

		if (member->id != earlier->members[slot].id)
			found = later->sequence > earlier->sequence ? DESCENT_UNKNOWN : found;
		else if (member->state == MEMBER_IN_SYNC)
			return DESCENT_PROVED;
		else if (member->sequence > earlier->sequence && later->lineage == earlier->lineage)
			return DESCENT_PROVED;
	}
	return later->lineage == earlier->lineage ? found : DESCENT_NONE;
}

/*
 * Two legs can each have gone on alone if the operator has chosen one in between, or if an old copy
 * of the state file has excused the other.
 */
bool superblocks_have_diverged(const struct superblock *one, const struct superblock *other)
{
	return descent(one, other) == DESCENT_NONE && descent(other, one) == DESCENT_NONE;
}

static int refuse_without_candidate(const struct array *array, struct error *err)
{
	uint32_t wanted = array->in_sync;

	for_each_slot(leg, array)
		if (leg->super && !wanted)
			wanted = superblock_members(leg->super, MEMBER_IN_SYNC);
	if (wanted)
		return refuse_for(&array->legs[first_of(wanted & ~present_legs(array) ?: wanted)],
				  err);
	return array_check_complete(array, err)
		       ?: error_set(err, -EINVAL, "none of its legs has its superblock");
}

static int find_newest(const struct array *array, struct superblock *record, struct error *err)
{
	const struct leg *newest = NULL;

	for_each_slot(leg, array)
		if (is_candidate(leg) &&
		    (!newest || leg->super->sequence > newest->super->sequence))
			newest = leg;
	if (!newest)
		return refuse_without_candidate(array, err);
	for_each_slot(leg, array)
		if (is_candidate(leg) && superblocks_have_diverged(leg->super, newest->super))
			return error_set(
				err, -EUCLEAN,
				"bdevs %s and %s have each been written without the other; choose one with bdev_raid_trust_base_bdev",
				leg->waiter.name, newest->waiter.name);
	/* The state file may be older than they are, as one from a backup is. */
	for_each_slot(leg, array)
		if (leg->super && own_member(leg)->state == MEMBER_IN_SYNC &&
		    leg->super->sequence > newest->super->sequence &&
		    !superblocks_have_diverged(leg->super, newest->super))
			newest = leg;
	*record = *newest->super;
	return 0;
}

/* A leg that was served while it was away keeps its id, but has writes of its own. */
bool record_names(const struct superblock *record, const struct superblock *super, unsigned slot)
{
	return super->members[slot].id == record->members[slot].id &&
	       super->lineage == record->lineage && descent(record, super) == DESCENT_PROVED;
}

bool leg_is_member(const struct leg *leg, const struct superblock *record)
{
	const struct member *member = &record->members[slot_of(leg)];

	return leg->super && record_names(record, leg->super, slot_of(leg)) &&
	       leg->super->sequence >= member->sequence && leg_room(leg) >= record->data_size;
}

static int elect_by_superblocks(const struct array *array, struct superblock *record,
				struct election *election, struct error *err)
{
	int rc = find_newest(array, record, err);

	if (rc)
		return rc;

	uint32_t named = superblock_members(record, MEMBER_IN_SYNC), found = 0;

	for_each_leg(slot, named)
		if (leg_is_member(&array->legs[slot], record))
			found |= BIT(slot);
	election->in_sync = found;
	if (found != named) {
		election->in_sync &= array->in_sync;
		if (!election->in_sync || record->session != array->session ||
		    !may_spare_legs(array))
			return refuse_for(&array->legs[first_of(named & ~found)], err);
		record->sequence += SEQUENCE_LEAP;
	}
	for_each_leg(slot, found)
		for (size_t i = 0; i < sizeof(record->dirty.bytes); i++)
			record->dirty.bytes[i] |= array->legs[slot].super->dirty.bytes[i];
	return 0;
}

static int obey(const struct leg *trusted, struct superblock *record, struct error *err)
{
	if (!trusted->super || own_member(trusted)->state == MEMBER_NEW)
		return error_set(err, -EINVAL, "bdev %s has never had all of its data",
				 trusted->waiter.name);
	*record = *trusted->super;
	for_each_slot(leg, trusted->array) {
		record->members[slot_of(leg)] = (struct member){0};
		record->sequence = MAX(record->sequence, leg->super ? leg->super->sequence : 0);
	}
	record->members[slot_of(trusted)] =
		(struct member){.id = own_member(trusted)->id, .state = MEMBER_IN_SYNC};
	record->sequence += SEQUENCE_LEAP;
	record->lineage = random_id();
	return 0;
}

int elect_wait(struct array *array, struct leg *trusted, struct superblock *record,
	       struct election *election, struct error *err)
{
	int rc = 0;

	*election = (struct election){.in_sync = trusted ? BIT(slot_of(trusted)) : 0};
	if (!array->has_superblock) {
		if (!trusted)
			rc = elect_by_state_file(array, election, err);
		if (!rc)
			begin_record(array, election->in_sync, record);
		return rc;
	}
	/* One that cannot be read has none, and so counts as missing. */
	for_each_slot(leg, array)
		if (leg->desc && leg_read_superblock_wait(leg, err) && array->is_new)
			return error_prefix(err, "bdev %s", leg->waiter.name);
	if (trusted)
		return obey(trusted, record, err);
	if (!array_may_format(array))
		return elect_by_superblocks(array, record, election, err);
	election->in_sync = present_legs(array);
	begin_record(array, election->in_sync, record);
	return 0;
}
