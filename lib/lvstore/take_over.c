/*
 * A store's part in a take-over.
 *
 * The predecessor locks the store at the first step. The successor meets the base as it makes the
 * configuration, and from then on follows the store by asking for its feed (feed.h). It catches up
 * once more just before the pause, so the last entries are those of about a millisecond.
 *
 * Nothing is flushed or committed for a take-over. The successor goes on with the same journal, so
 * the base is at all times as it would be under one daemon, but for the names in the claim.
 */
#include "claim.h"
#include "feed.h"

#include <penstock/env.h>
#include <string.h>

#define KIND "volume store"
#define ALL_KIND "volume stores"

#define SETTLING_POLL_US 10000
#define FEW_ENTRIES 64	  /* with which a successor has caught up */
#define CATCH_UP_ROUNDS 8 /* after which it has in any case */

static struct lvstore *store_of(const struct take_over_part *part)
{
	return container_of(part, struct lvstore, handover.part);
}

static int explain(const struct lvstore *store, int rc, struct error *err)
{
	if (rc == -ETIMEDOUT)
		return error_set(err, -EAGAIN, "%s is waiting for bdev %s", store->super.name,
				 bdev_of(store->base)->name);
	if (rc == -ENOBUFS)
		return error_set(err, -EAGAIN, "%s changes faster than the successor follows",
				 store->super.name);
	return rc < 0 ? error_set(err, rc, "%s: %s", store->super.name, strerror(-rc)) : 0;
}

/* The predecessor's steps. */

/* A base's replacement ends with an event that needs the lock. */
static int lock_wait(struct take_over_part *part, struct error *err)
{
	struct lvstore *store = store_of(part);

	ref_hold(&store->ref);

	bool is_locked = mutex_lock_within_wait(&store->ref.lock, take_over_time_left_us()) == 0;

	store->handover.has_lock = is_locked && !store->ref.going && !store->base_is_changing;
	if (store->handover.has_lock)
		return 0;
	error_set(err, -EAGAIN, "an operation on %s is under way", store->super.name);
	if (is_locked)
		lvstore_unlock(store);
	else if (ref_release(&store->ref) && store->ref.going)
		free(store);
	return -EAGAIN;
}

static json_t *give_superblock(const struct lvstore *store)
{
	return take_over_give_bytes(&store->super, sizeof(store->super));
}

/* Only what no checkpoint changes, since one may end at any moment. */
static const struct take_over_field first_fields[] = {
	TAKE_OVER_FIELD("uuid", struct lvstore, super.uuid),
	TAKE_OVER_FIELD("name", struct lvstore, super.name),
	TAKE_OVER_FIELD("block_size", struct lvstore, super.block_size),
	TAKE_OVER_FIELD("cluster_size", struct lvstore, super.cluster_size),
	TAKE_OVER_FIELD("cluster_count", struct lvstore, super.cluster_count),
	TAKE_OVER_FIELD("data_offset", struct lvstore, super.data_offset),
	TAKE_OVER_FIELD("damage_count", struct lvstore, damage_count),
	{0},
};

static int save_first(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct lvstore *store = store_of(part);

	if (!store->handover.has_lock)
		return error_set(err, -EAGAIN, "%s has just been opened", store->super.name);
	take_over_save_fields(first_fields, store, state);
	if (store->claim)
		json_object_set_new(state, "claim", claim_save(store->claim));
	return 0;
}

static int defer_chores_wait(struct take_over_part *part, struct error *err)
{
	struct lvstore *store = store_of(part);

	return explain(store, chores_defer_wait(store, take_over_time_left_us()), err);
}

static int hold_mapper_wait(struct take_over_part *part, struct error *err)
{
	struct lvstore *store = store_of(part);
	int rc = chores_hold_mapper_wait(store, take_over_time_left_us());

	store->handover.holds_mapper = rc == 0;
	return explain(store, rc, err);
}

static void give_news(const struct feed_news *news, json_t *state)
{
	json_object_set_new(
		state, "entries",
		take_over_give_bytes(news->entries, news->count * sizeof(*news->entries)));
	if (news->has_more)
		json_object_set_new(state, "more", json_true());
}

static int save_last(struct take_over_part *part, json_t *state, struct error *err)
{
	struct lvstore *store = store_of(part);
	struct feed_news news;

	if (!store->feed)
		return error_set(err, -EPROTO, "the successor has not read %s", store->super.name);

	int rc = feed_finish(store, &news, state);

	if (rc < 0)
		return explain(store, rc, err);
	give_news(&news, state);
	json_object_set_new(state, "superblock", give_superblock(store));
	return 0;
}

static void end_feed_wait(void *arg)
{
	struct lvstore *store = arg;

	mutex_lock_wait(&store->handover.lock);
	if (store->claim)
		claim_name_heir(store->claim, NULL);
	chores_resume_wait(store);
	feed_stop_wait(store);
	mutex_unlock(&store->handover.lock);
	lvstore_unlock(store);
}

/* Guests may be waiting, and the rest may have to wait for the base. */
static void resume_wait(struct take_over_part *part)
{
	struct lvstore *store = store_of(part);
	bool has_lock = store->handover.has_lock;

	if (store->handover.holds_mapper)
		mapper_release(store);
	store->handover.has_lock = store->handover.holds_mapper = false;
	if (has_lock && fiber_spawn(end_feed_wait, store) < 0)
		end_feed_wait(store);
}

/* Its answers. */

static int answer_picture_wait(struct lvstore *store, json_t *answer)
{
	int rc = store->feed ? 0 : feed_start_wait(store, take_over_time_left_us());
	const struct meta_block *blocks;

	if (rc < 0)
		return rc;

	size_t count = feed_read_picture_wait(store, &blocks);

	json_object_set_new(answer, "blocks",
			    take_over_give_bytes(blocks, count * sizeof(*blocks)));
	return 0;
}

static int answer_news_wait(struct lvstore *store, json_t *answer)
{
	struct feed_news news;
	int rc = store->feed ? feed_read_wait(store, take_over_time_left_us(), &news) : -EPROTO;

	if (rc < 0)
		return rc;
	give_news(&news, answer);
	if (store->claim)
		json_object_set_new(answer, "lease_us",
				    json_integer(claim_lease_for_heir_us(store->claim)));
	return 0;
}

/* What is slow is done now, while neither guests nor their front ends wait. */
static int get_ready_wait(struct lvstore *store, const json_t *name)
{
	unsigned char heir[sizeof(struct claimant)];
	struct claimant claimant;

	if (json_array_size(name) != sizeof(heir))
		return -EPROTO;
	for (size_t i = 0; i < sizeof(heir); i++)
		heir[i] = json_integer_value(json_array_get(name, i));
	memcpy(&claimant, heir, sizeof(claimant));
	if (store->claim)
		claim_name_heir(store->claim, &claimant);

	int rc = store->claim ? claim_await_names_wait(store->claim, take_over_time_left_us()) : 0;

	return rc ?: chores_defer_wait(store, take_over_time_left_us());
}

static int answer_wait(struct take_over_part *part, json_t *question, json_t *answer,
		       struct error *err)
{
	struct lvstore *store = store_of(part);
	const char *topic = json_string_value(json_object_get(question, "for")) ?: "";
	int rc = -EPROTO;

	if (!store->handover.has_lock)
		return explain(store, -ECANCELED, err);
	mutex_lock_wait(&store->handover.lock);
	if (strcmp(topic, "picture") == 0)
		rc = answer_picture_wait(store, answer);
	else if (strcmp(topic, "news") == 0)
		rc = answer_news_wait(store, answer);
	else if (strcmp(topic, "readiness") == 0)
		rc = get_ready_wait(store, json_object_get(question, "claimant"));
	explain(store, rc, err);
	mutex_unlock(&store->handover.lock);
	return rc < 0 ? err->code : 0;
}

/* The successor. Its store's mapper is held until it serves. */

static struct error first_failure; /* of following a store, which no call is there to hear of */

/* Takes over `question`. */
static int ask_wait(const struct lvstore *store, json_t *question, json_t **answer,
		    struct error *err)
{
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(store->super.uuid, uuid);
	return take_over_ask_wait(KIND, uuid, question, answer, err);
}

static int fetch_picture_wait(void *store, const struct meta_block **blocks, size_t *count,
			      struct error *err)
{
	json_t *answer;
	int rc = ask_wait(store, json_pack("{ss}", "for", "picture"), &answer, err);

	if (rc < 0)
		return rc;
	*blocks = take_over_bytes(json_object_get(answer, "blocks"), count);
	*count /= sizeof(**blocks);
	return 0;
}

static struct feed_news news_in(const json_t *state)
{
	struct feed_news news = {.has_more = json_is_true(json_object_get(state, "more"))};

	news.entries = take_over_bytes(json_object_get(state, "entries"), &news.count);
	news.count /= sizeof(*news.entries);
	return news;
}

/* The lease is counted from before the question, so it cannot outlast the predecessor's. */
static int catch_up_wait(struct lvstore *store, uint64_t *lease_ticks, struct error *err)
{
	for (unsigned rounds = 0; rounds < CATCH_UP_ROUNDS;) {
		uint64_t asked_ticks = env_ticks();
		json_t *answer;
		int rc = ask_wait(store, json_pack("{ss}", "for", "news"), &answer, err);

		if (rc < 0)
			return rc;

		struct feed_news news = news_in(answer);
		uint64_t lease_us = json_integer_value(json_object_get(answer, "lease_us"));

		if (lease_ticks)
			*lease_ticks = asked_ticks + env_ticks_from_us(lease_us);
		if ((rc = follow_news(store, &news, err)) < 0 ||
		    (!news.has_more && news.count <= FEW_ENTRIES))
			return rc;
		rounds += !news.has_more;
	}
	return 0;
}

/* A store with no claim has never been writable. */
static int follow_wait(struct bdev *base, const json_t *state, struct error *err)
{
	struct lvstore *store = store_new_wait();
	struct claim_options options = {.lost = store_claim_lost, .arg = store};
	const json_t *claim = json_object_get(state, "claim");

	take_over_adopt_fields(first_fields, store, state);
	store->read_only = !claim;

	int rc = cluster_size_is_valid(store->super.cluster_size) && store->super.block_size
			 ? store_open_base_wait(store, base, err)
			 : error_set(err, -EPROTO, "its description makes no sense");

	store->read_only = true; /* so that its mapper begins nothing */
	if (rc == 0 && claim)
		rc = claim_inherit_wait(store->base, &options, claim, &store->claim, err);
	if (rc < 0 || (rc = store_prepare(store, err)) < 0)
		return rc;
	mapper_hold_wait(store);
	if ((rc = store_load_picture_wait(store, fetch_picture_wait, store, err)) < 0)
		return rc;
	store_publish(store);
	for (size_t i = 0; i < store->volume_count; i++) {
		disk_offer_wait(store->volumes[i]);
		fiber_share_wait();
	}
	lvstore_unlock(store);
	return catch_up_wait(store, NULL, err);
}

/* It opens whatever the predecessor has open, even on a bdev that would not be examined. */
void handover_bdev_appeared_wait(struct bdev *bdev)
{
	const json_t *bases = json_object_get(take_over_inherited(ALL_KIND, ""), "bases");
	const char *uuid = json_string_value(json_object_get(bases, bdev->name));
	struct error err;

	if (!uuid || first_failure.code ||
	    follow_wait(bdev, take_over_inherited(KIND, uuid), &err) == 0)
		return;
	error_prefix(&err, "cannot follow the volume store on bdev %s", bdev->name);
	log_error("%s", err.message);
	first_failure = err;
}

static int ask_for_readiness_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct lvstore *store = store_of(part);
	json_t *name = json_array(), *answer;
	struct claimant self;

	(void)state;
	claimant_identify_self(&self);
	for (size_t i = 0; i < sizeof(self); i++)
		json_array_append_new(name, json_integer(((const unsigned char *)&self)[i]));
	return ask_wait(store, json_pack("{ss so}", "for", "readiness", "claimant", name), &answer,
			err);
}

static int inherit_lease_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct lvstore *store = store_of(part);
	uint64_t lease_ticks;
	int rc = catch_up_wait(store, &lease_ticks, err);

	(void)state;
	if (rc == 0 && store->claim)
		claim_inherit_lease_wait(store->claim, lease_ticks);
	return rc;
}

static int adopt_last(struct take_over_part *part, json_t *state, struct error *err)
{
	struct feed_news news = news_in(state);
	size_t size;
	const struct superblock *super =
		take_over_bytes(json_object_get(state, "superblock"), &size);

	if (size != sizeof(*super))
		return error_set(err, -EPROTO, "its superblock has not come");
	return follow_finish(store_of(part), super, &news, state, err);
}

static void serve(struct take_over_part *part)
{
	struct lvstore *store = store_of(part);

	mapper_release(store);
	if (store->claim)
		claim_serve(store->claim);
}

static unsigned rank_of(const struct take_over_part *part)
{
	return bdev_take_over_rank(bdev_drain_height(bdev_of(store_of(part)->base)) + 1);
}

void handover_add(struct lvstore *store)
{
	static const struct take_over_ops ops = {
		.kind = KIND,
		.rank_of = rank_of,
		.objects = {.hold_wait = lock_wait,
			    .save = save_first,
			    .adopt_wait = ask_for_readiness_wait},
		.connections = {.hold_wait = defer_chores_wait, .adopt_wait = inherit_lease_wait},
		.requests = {.hold_wait = hold_mapper_wait,
			     .save = save_last,
			     .adopt_wait = adopt_last},
		.resume_wait = resume_wait,
		.serve_wait = serve,
		.answer_wait = answer_wait,
	};
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(store->super.uuid, uuid);
	take_over_add(&store->handover.part, &ops, uuid);
}

/* All stores together. This part is adopted after whatever else takes time. */

static int await_openings_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	while (!stores_are_settled()) {
		if (!take_over_time_left_us())
			return error_set(err, -EAGAIN, "one is being opened or closed");
		fiber_sleep_wait(SETTLING_POLL_US);
	}
	return 0;
}

static int save_bases(struct take_over_part *part, json_t *state, struct error *err)
{
	json_t *bases = json_object();
	char uuid[UUID_STR_LEN];

	(void)part;
	json_object_set_new(state, "bases", bases);
	for (const struct lvstore *store = NULL; (store = lvstore_next(store));) {
		uuid_unparse_lower(store->super.uuid, uuid);
		json_object_set_new(bases, bdev_of(store->base)->name, json_string(uuid));
	}
	return stores_are_settled() ? 0 : error_set(err, -EAGAIN, "one is being opened or closed");
}

static int catch_all_up_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	int rc = first_failure.code;

	(void)part;
	(void)state;
	if (rc < 0)
		*err = first_failure;
	for (struct lvstore *store = NULL; rc == 0 && (store = lvstore_next(store));)
		rc = catch_up_wait(store, NULL, err);
	return rc;
}

TAKE_OVER_PART(stores, .kind = ALL_KIND, .rank = TAKE_OVER_DAEMON,
	       .objects = {.hold_wait = await_openings_wait,
			   .save = save_bases,
			   .adopt_wait = catch_all_up_wait},
	       .connections.adopt_wait = catch_all_up_wait)
