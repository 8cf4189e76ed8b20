/*
 * A store that fills up: its warnings, and for how long guests' writes wait for space. The writes
 * themselves wait outside the store (lib/bdev/space.c), and ask here each time that one has failed.
 *
 * As in dm-thin, the time is the store's and not a write's. It runs from the first write that finds
 * no space, in the store or on its base. Once it is up such writes fail at once, until there is
 * room.
 */
#include "mapper.h"

#include <inttypes.h>
#include <penstock/env.h>
#include <penstock/guard.h>

#define HYSTERESIS_PERCENT 5
#define REVIEW_US 100000
#define SILENCE_US 2000000 /* after which no write can be waiting any more */

static const unsigned warning_percents[] = {80, 95};

/* From any thread. */

uint32_t store_space_timeout_s(const struct lvstore *store)
{
	uint32_t setting = load_once(store->super.space_timeout);

	return setting ? setting - 1 : guard_protects ? LVSTORE_DEFAULT_SPACE_WAIT_S : 0;
}

bool store_holds_writes(const struct lvstore *store)
{
	return store_space_timeout_s(store) &&
	       load_once(store->mapper->fullness.state) != LVSTORE_SPACE_TIMED_OUT;
}

bool disk_awaits_space(struct bdev_channel *channel)
{
	struct lvstore *store = disk_channel_of(channel)->volume->store;
	struct fullness *fullness = &store->mapper->fullness;

	if (!store_holds_writes(store))
		return false;
	store_once(fullness->refused_ticks, reactor_now());
	mapper_wake(store);
	return true;
}

void store_describe_fullness(const struct lvstore *store, struct lvstore_info *info)
{
	const struct fullness *fullness = &store->mapper->fullness;
	enum lvstore_space state = load_once(fullness->state);

	info->space = state || info->free_clusters ? state : LVSTORE_SPACE_FULL;
	info->fill_warning = load_once(fullness->warning_percent);
	info->space_timeout_s = store_space_timeout_s(store);
	info->space_wait_us = env_ticks_to_ns(load_once(fullness->waited_ticks)) / 1000;
}

/* On the mapper's reactor. */

static void review_warning(struct mapper *mapper, int64_t spare)
{
	const struct lvstore *store = mapper->store;
	unsigned old = mapper->fullness.warning_percent, new = 0;
	int64_t total = space_total(store);

	for (size_t i = 0; i < ARRAY_SIZE(warning_percents); i++) {
		unsigned percent = warning_percents[i];

		if ((total - spare) * 100 >=
		    total * (percent <= old ? percent - HYSTERESIS_PERCENT : percent))
			new = percent;
	}
	if (new > old)
		log_warning("volume store %s is over %u%% full, with %" PRId64
			    " MiB left; delete something, or grow the store",
			    store->super.name, new, spare * store->cluster_size / (int64_t)MiB);
	else if (new < old)
		log_notice("volume store %s is less than %u%% full again", store->super.name,
			   (new ? old : warning_percents[0]) - HYSTERESIS_PERCENT);
	store_once(mapper->fullness.warning_percent, new);
}

static void enter(struct mapper *mapper, enum lvstore_space state, bool is_full)
{
	struct fullness *fullness = &mapper->fullness;
	const struct lvstore *store = mapper->store;
	const char *lack = is_full ? "is full" : "finds no space on its base";
	const char *cure = is_full ? "delete or unmap something, or grow the store"
				   : "free some where the base keeps its data";

	if (state == fullness->state)
		return;
	store_once(fullness->state, state);
	if (state == LVSTORE_SPACE_WAITING)
		log_limited(&fullness->log_limit, LOG_LEVEL_ERROR,
			    "volume store %s %s: writes that need space wait for up to %u s; %s",
			    store->super.name, lack, store_space_timeout_s(store), cure);
	else if (state == LVSTORE_SPACE_TIMED_OUT)
		log_error("volume store %s still %s: writes that need space now fail; %s",
			  store->super.name, is_full ? "has no space" : lack, cure);
	else
		log_limited(&fullness->log_limit, LOG_LEVEL_NOTICE,
			    "volume store %s: no write waits for space any more",
			    store->super.name);
}

static bool has_passed(uint64_t since_ticks, uint64_t us)
{
	return reactor_now() >= since_ticks + env_ticks_from_us(us);
}

/* A full base shows that it has room only by taking a write. */
static void review_state(struct mapper *mapper, bool is_full)
{
	struct fullness *fullness = &mapper->fullness;
	uint64_t refused_ticks = load_once(fullness->refused_ticks);

	if (fullness->state == LVSTORE_SPACE_OK) {
		if (refused_ticks <= fullness->counted_ticks)
			return;
		fullness->began_ticks = fullness->counted_ticks = refused_ticks;
		fullness->was_full = fullness->has_filled = false;
	} else if (refused_ticks > fullness->counted_ticks) {
		store_once(fullness->waited_ticks,
			   fullness->waited_ticks + refused_ticks - fullness->counted_ticks);
		fullness->counted_ticks = refused_ticks;
	}

	bool has_room = !is_full && (fullness->was_full || fullness->has_filled);
	uint64_t timeout_us = store_space_timeout_s(mapper->store) * UINT64_C(1000000);

	/* A change that is under way may yet give its cluster back. */
	fullness->was_full |= is_full && !mapper->change_count;
	fullness->has_filled = false;
	if (has_room ||
	    (fullness->state == LVSTORE_SPACE_WAITING && has_passed(refused_ticks, SILENCE_US)))
		enter(mapper, LVSTORE_SPACE_OK, is_full);
	else if (has_passed(fullness->began_ticks, timeout_us))
		enter(mapper, LVSTORE_SPACE_TIMED_OUT, is_full);
	else
		enter(mapper, LVSTORE_SPACE_WAITING, is_full);
}

static void review_is_due(struct timer *timer)
{
	defer(&container_of(timer, struct mapper, fullness.timer)->turn);
}

void fullness_review(struct mapper *mapper)
{
	const struct lvstore *store = mapper->store;
	struct timer *timer = &mapper->fullness.timer;
	int64_t spare = MAX(space_spare(store, 0, store->promised_count), 0);

	if (!load_once(store->read_only))
		review_warning(mapper, spare);
	review_state(mapper, !spare);
	if (mapper->fullness.state == LVSTORE_SPACE_WAITING && !list_is_linked(&timer->link)) {
		timer->expired = review_is_due;
		timer_start(timer, reactor_now() + env_ticks_from_us(REVIEW_US));
	}
}

/* A take-over. Its drain has handed the waiting writes back, and they are about to come again. */

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("space_state", struct fullness, state),
	TAKE_OVER_FIELD("warning_percent", struct fullness, warning_percent),
	TAKE_OVER_FIELD("was_full", struct fullness, was_full),
	{0},
};

static void save_time(json_t *state, const char *key, uint64_t ticks)
{
	if (ticks)
		json_object_set_new(state, key, json_integer(env_ticks_to_ns(ticks) / 1000));
}

static uint64_t saved_ticks(const json_t *state, const char *key)
{
	return env_ticks_from_us(json_integer_value(json_object_get(state, key)));
}

void fullness_save(const struct lvstore *store, json_t *state)
{
	const struct fullness *fullness = &store->mapper->fullness;

	take_over_save_fields(fields, fullness, state);
	save_time(state, "space_wait_us", fullness->waited_ticks);
	if (fullness->state != LVSTORE_SPACE_OK)
		save_time(state, "without_space_us", env_ticks() - fullness->began_ticks);
}

void fullness_adopt(struct lvstore *store, const json_t *state)
{
	struct fullness *fullness = &store->mapper->fullness;

	take_over_adopt_fields(fields, fullness, state);
	fullness->waited_ticks = saved_ticks(state, "space_wait_us");
	fullness->refused_ticks = fullness->counted_ticks = env_ticks();
	fullness->began_ticks = fullness->counted_ticks - saved_ticks(state, "without_space_us");
}

/* The setting. */

static void set_in_memory_wait(struct lvstore *store, uint32_t setting)
{
	mapper_hold_wait(store);
	store_once(store->super.space_timeout, setting);
	mapper_release_wait(store);
}

int lvstore_set_space_timeout_wait(struct lvstore *store, int32_t timeout_s, struct error *err)
{
	uint32_t old = store->super.space_timeout;
	int rc = store_check_writable(store, err);

	if (rc < 0)
		return rc;
	set_in_memory_wait(store, timeout_s + 1);
	if ((rc = lvstore_checkpoint_wait(store, err)) < 0)
		set_in_memory_wait(store, old);
	return rc;
}
