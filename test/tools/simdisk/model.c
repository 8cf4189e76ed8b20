/*
 * What a sector may hold, when requests overlap and crashes leave them half done. A value is
 * replaced once a write that began after it had ended has ended too, or a read has seen another.
 */
#include "simdisk.h"

uint64_t model_tick(void)
{
	static uint64_t now;

	return ++now;
}

void model_set(struct sector *sector, uint64_t stamp)
{
	sector->count = 1;
	sector->values[0] = (struct value){.stamp = stamp, .replaced = NEVER};
}

void model_begin_write(struct sector *sector, uint64_t stamp, uint64_t begun)
{
	CHECK(sector->count < MODEL_VALUES);
	sector->values[sector->count++] = (struct value){stamp, begun, NEVER, NEVER, false};
}

void model_end_write(struct sector *sector, uint64_t begun, uint64_t now, bool surely_written)
{
	for (struct value *value = sector->values; value < sector->values + sector->count;
	     value++) {
		if (value->begun == begun)
			value->ended = now;
		else if (surely_written && value->ended < begun)
			value->replaced = MIN(value->replaced, now);
	}
}

void model_fail_write(struct sector *sector, uint64_t begun)
{
	for (unsigned i = 0; i < sector->count; i++)
		sector->values[i].failed |= sector->values[i].begun == begun;
}

static void add_once(struct sector *sector, uint64_t stamp)
{
	for (unsigned i = 0; i < sector->count; i++)
		if (sector->values[i].stamp == stamp && sector->values[i].replaced == NEVER)
			return;
	CHECK(sector->count < MODEL_VALUES);
	sector->values[sector->count++] = (struct value){.stamp = stamp, .replaced = NEVER};
}

void model_add_all(struct sector *sector, const struct sector *from)
{
	for (unsigned i = 0; i < from->count; i++)
		if (from->values[i].replaced == NEVER)
			add_once(sector, from->values[i].stamp);
}

/*
 * Two writes that overlap in time may land in either order, and a read settles nothing between them
 * while one is under way. A volume shows this: after an unmap, a late overwrite can land on the
 * data of a newer fill, and appears once that fill is mapped.
 */
static bool has_rival(const struct sector *sector, const struct value *value, uint64_t read_begun)
{
	for (const struct value *other = sector->values; other < sector->values + sector->count;
	     other++)
		if (other->begun < value->ended && other->ended > read_begun)
			return true;
	return false;
}

bool model_saw(struct sector *sector, uint64_t stamp, uint64_t begun, uint64_t now)
{
	struct value *end = sector->values + sector->count;
	bool possible = false, lasting = false;

	for (const struct value *value = sector->values; value < end; value++) {
		possible |= value->stamp == stamp && value->replaced > begun;
		lasting |= value->stamp == stamp && value->replaced == NEVER;
	}
	for (struct value *value = sector->values; lasting && value < end; value++)
		if (value->stamp != stamp && value->ended < begun && !value->failed &&
		    !has_rival(sector, value, begun))
			value->replaced = MIN(value->replaced, now);
	return possible;
}

void model_forget_replaced(struct sector *sector, uint64_t from, uint64_t before)
{
	for (unsigned i = sector->count; i--;)
		if (sector->values[i].replaced >= from && sector->values[i].replaced < before)
			sector->values[i] = sector->values[--sector->count];
}

bool model_ever_held(const struct sector *sector, uint64_t stamp)
{
	for (unsigned i = 0; i < sector->count; i++)
		if (sector->values[i].stamp == stamp)
			return true;
	return false;
}

void model_lose_cache(struct sector *sector)
{
	for (unsigned i = 0; i < sector->count; i++)
		sector->values[i].replaced = NEVER;
}

void model_crash(struct sector *sector, enum crash crash)
{
	for (unsigned i = 0; i < sector->count; i++)
		sector->values[i].failed = false;
	if (crash != CRASH_POWER_CUT || sector->count == 1)
		return;

	struct sector before = *sector;

	sector->count = 0;
	for (unsigned i = 0; i < before.count; i++)
		add_once(sector, before.values[i].stamp);
}
