/*
 * Take-overs. A second store follows the feed of the first while guests, chores and trouble go on.
 * It then gets the base, and the first ends without a word to it. Some attempts fail, at any step.
 */
#include "sim.h"

#include "lib/lvstore/feed.h"
#include "lib/lvstore/mapper.h"
#include "lib/lvstore/operations.h"

static struct error err;

static void pass_time_wait(void)
{
	guests_pass_time_wait(random_below(4 << random_below(7)));
}

static int fetch_picture_wait(void *old, const struct meta_block **blocks, size_t *count,
			      struct error *unused)
{
	(void)unused;
	pass_time_wait();
	*count = feed_read_picture_wait(old, blocks);
	return 0;
}

/* Returns false where the successor has died. */
static bool follow_wait(struct lvstore *old, struct lvstore *new)
{
	struct feed_news news;

	CHECK_EQ(feed_start_wait(old, WAIT_FOREVER), 0);
	if (random_one_in(16)) {
		pass_time_wait();
		return false;
	}
	if (store_load_picture_wait(new, fetch_picture_wait, old, &err) < 0)
		FAIL("%s", err.message);
	for (unsigned left = random_between(1, 4); left--;) {
		CHECK_EQ(feed_read_wait(old, WAIT_FOREVER, &news), 0);
		if (follow_news(new, &news, &err) < 0)
			FAIL("%s", err.message);
		pass_time_wait();
	}
	if (random_one_in(2))
		CHECK_EQ(chores_defer_wait(old, WAIT_FOREVER), 0);
	return !random_one_in(16);
}

static void compare_maps(const struct lvol *old, const struct lvol *new)
{
	CHECK(new);
	CHECK_EQ(new->commit_needed > new->store->commit_count,
		 old->commit_needed > old->store->commit_count);
	for (uint32_t cluster = 0; cluster < old->state.cluster_count; cluster++) {
		struct layout theirs, ours;

		map_layout(old, cluster, &theirs);
		map_layout(new, cluster, &ours);
		CHECK_EQ(ours.owned, theirs.owned);
		for (const struct part *part = theirs.parts; part < theirs.parts + theirs.count;
		     part++)
			CHECK_EQ(layout_granules_in(&ours, part->source), part->granules);
	}
}

static bool is_pending(const struct lvstore *store, uint32_t cluster)
{
	for (uint32_t i = 0; i < store->pending_count; i++)
		if (store->arena->pending[i] == cluster)
			return true;
	return false;
}

/* The successor may have soiled a cluster that is about to be, but never knows more of one. */
static void compare(const struct lvstore *old, const struct lvstore *new)
{
	for (size_t i = 0; i < old->volume_count; i++)
		compare_maps(old->volumes[i], lvstore_volume_at(new, i));
	for (uint32_t cluster = FIRST_CLUSTER; cluster_exists(old, cluster); cluster++) {
		uint32_t theirs = old->arena->soiled_in_round[cluster];
		uint32_t ours = new->arena->soiled_in_round[cluster];

		CHECK_EQ(new->arena->cluster_refs[cluster], old->arena->cluster_refs[cluster]);
		CHECK_EQ(bit_is_set(new->arena->clusters_zeroed, cluster),
			 bit_is_set(old->arena->clusters_zeroed, cluster));
		CHECK_EQ(bit_is_set(new->arena->clusters_to_clear, cluster),
			 bit_is_set(old->arena->clusters_to_clear, cluster));
		if (ours == NEVER_SOILED || !is_pending(old, cluster))
			CHECK_EQ(ours == NEVER_SOILED, theirs == NEVER_SOILED);
		CHECK(ours > new->settled_round || theirs <= old->settled_round);
	}
	CHECK_EQ(new->undo_count, old->undo_count);
	CHECK_EQ(new->pending_cluster_count, old->pending_cluster_count);
}

/* Leaves the predecessor's mapper held. */
static void finish_wait(struct lvstore *old, struct lvstore *new)
{
	json_auto_t *state = json_object();
	struct feed_news news;

	CHECK_EQ(chores_hold_mapper_wait(old, WAIT_FOREVER), 0);
	CHECK_EQ(feed_finish(old, &news, state), 0);
	if (follow_finish(new, &old->super, &news, state, &err) < 0)
		FAIL("%s", err.message);
	compare(old, new);
}

/* Its mapper is held. */
static void kill_wait(struct lvstore *store)
{
	store->mapper->chores_stopped = true;
	mapper_release(store);
	feed_stop_wait(store);
	mapper_stop_wait(store);
	store->base = NULL;
	store->claim = NULL;
	store_dismantle_wait(store);
	lvstore_unlock(store);
}

static void hand_over_wait(struct lvstore *old, struct lvstore *new)
{
	bool was_open[SIM_VOLUMES];

	for (unsigned i = 0; i < SIM_VOLUMES; i++)
		was_open[i] = volumes[i].desc;
	guests_stop_wait();
	store_withdraw_volumes_wait(old);
	finish_wait(old, new);
	tally.take_overs++;
	tally.taken_uncommitted += new->undo_count != 0;
	tally.taken_pending += new->pending_count != 0;
	tally.taken_failed += new->read_only && !device_crashed();
	new->base = old->base;
	new->base->options.arg = new;
	new->claim = old->claim;
	kill_wait(old);
	store_publish(new);
	for (size_t i = 0; i < new->volume_count; i++) {
		disk_offer_wait(new->volumes[i]);
		stream_resume(new->volumes[i]);
	}
	mapper_release(new);
	for (unsigned i = 0; i < SIM_VOLUMES; i++)
		if (was_open[i])
			volume_open_wait(&volumes[i]);
	guests_start(new);
}

struct lvstore *take_over_try_wait(struct lvstore *old)
{
	struct lvstore *new = store_new_wait();

	new->super = old->super;
	new->read_only = true;
	new->base = old->base; /* for its name */
	CHECK_EQ(store_prepare(new, &err), 0);
	mapper_hold_wait(new);

	bool has_followed = follow_wait(old, new);

	if (has_followed && !random_one_in(8)) {
		hand_over_wait(old, new);
		return new;
	}
	if (has_followed) {
		finish_wait(old, new);
		mapper_release(old);
	}
	tally.failed_take_overs++;
	chores_resume_wait(old);
	feed_stop_wait(old);
	kill_wait(new);
	return old;
}
