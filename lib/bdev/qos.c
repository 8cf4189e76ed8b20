/*
 * The rate limits of bdevs and of groups, on the control thread. A change is noted at once, and
 * then taken to the channels. That waits for no request, and for no pause to end.
 */
#include "qos.h"

#include "internal.h"
#include "settings.h"

#include <penstock/env.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>
#include <string.h>

/* How much of a rate a reactor reserves at once. A group's members take turns, so they take less.
 */
#define OWN_SLICE_US 1000
#define GROUP_SLICE_US 250

/* Even with no burst credit, a guest that was late by this much may catch up. */
#define SLACK_US 10000

static struct list groups = LIST_INIT(groups);

static struct qos_buckets *share(struct qos_buckets *buckets)
{
	if (buckets)
		ref_hold(&buckets->ref);
	return buckets;
}

static void drop(struct qos_buckets *buckets)
{
	if (buckets && ref_release(&buckets->ref))
		free(buckets);
}

/* A rate that stays keeps its credit or debt. One that changes has neither, and a new one is full.
 */
static void replace(struct qos_buckets **place, const struct qos_limits *limits, uint64_t slice_us)
{
	struct qos_buckets *old = *place;

	if (old && memcmp(&old->limits, limits, sizeof(*limits)) == 0)
		return;

	struct qos_buckets *new = share(zalloc_aligned(sizeof(*new)));

	new->limits = *limits;
	for (enum qos_kind kind = 0; kind < QOS_KIND_COUNT; kind++) {
		uint64_t rate = limits->per_sec[kind];
		uint64_t old_rate = old ? old->limits.per_sec[kind] : 0;

		if (!rate)
			continue;
		throttle_bucket_init(&new->of[kind], kind == QOS_RW_IOS ? rate : rate * MiB,
				     slice_us, MAX(limits->burst_ms * 1000, SLACK_US));
		if (old_rate)
			new->of[kind].next_ticks = rate == old_rate
							   ? load_once(old->of[kind].next_ticks)
							   : env_ticks();
	}
	*place = new;
	drop(old);
}

static void update_channel(void *arg)
{
	const struct bdev *bdev = arg;

	qos_channel_update(bdev->channels[reactor_index()], bdev->qos->in_use);
}

static void update_channels_wait(struct bdev *bdev, bool are_new)
{
	struct bdev_qos *qos = bdev->qos;
	struct qos_buckets *old[QOS_LEVEL_COUNT];

	mutex_lock_wait(&bdev->channels_lock);
	memcpy(old, qos->in_use, sizeof(old));
	qos->in_use[QOS_OWN] = share(qos->own);
	qos->in_use[QOS_GROUP] = share(qos->group ? qos->group->buckets : NULL);
	if (bdev->channels && (are_new || memcmp(old, qos->in_use, sizeof(old)) != 0))
		reactors_call_wait(update_channel, bdev);
	drop(old[QOS_OWN]);
	drop(old[QOS_GROUP]);
	mutex_unlock(&bdev->channels_lock);
}

struct qos_limits qos_limits_of(const struct bdev *bdev)
{
	return bdev->qos && bdev->qos->own ? bdev->qos->own->limits : (struct qos_limits){0};
}

static void join(struct bdev_qos *qos, struct qos_group *group)
{
	if (qos->group)
		qos->group->members--;
	qos->group = group;
	if (group)
		group->members++;
}

void qos_set_wait(struct bdev *bdev, const struct qos_limits *limits, struct qos_group *group)
{
	assert(!bdev->ref.going);
	if (!bdev->qos)
		bdev->qos = zalloc(sizeof(*bdev->qos));
	replace(&bdev->qos->own, limits, OWN_SLICE_US);
	join(bdev->qos, group);
	settings_changed(bdev);
	update_channels_wait(bdev, false);
}

bool qos_is_set(const struct bdev *bdev)
{
	struct qos_limits limits = qos_limits_of(bdev);

	for (enum qos_kind kind = 0; kind < QOS_KIND_COUNT; kind++)
		if (limits.per_sec[kind])
			return true;
	return qos_group_of(bdev);
}

static uint64_t longest_within(const struct qos_buckets *buckets, enum bdev_op op)
{
	uint64_t bytes = UINT64_MAX;

	for (enum qos_kind kind = 0; buckets && kind < QOS_KIND_COUNT; kind++) {
		uint64_t mib = buckets->limits.per_sec[kind];

		if (mib && kind != QOS_RW_IOS && qos_applies(kind, op))
			bytes = MIN(bytes, MIN(mib, UINT32_MAX) * (QOS_COMMAND_US / 1000000) * MiB);
	}
	return bytes;
}

uint64_t bdev_longest_command(const struct bdev *bdev, enum bdev_op op)
{
	const struct qos_group *group = qos_group_of(bdev);
	uint64_t own = longest_within(bdev->qos ? bdev->qos->own : NULL, op);
	uint64_t shared = longest_within(group ? group->buckets : NULL, op);
	uint64_t bytes = MIN(own, shared);

	ASSERT_CONTROL_THREAD();
	for_each_base(base, bdev) {
		uint64_t below = bdev_longest_command(base->bdev, op);

		bytes = MIN(bytes, below);
	}
	return bytes;
}

void qos_hand_over_wait(struct bdev *old, struct bdev *new)
{
	if (!qos_is_set(old))
		return;
	if (!new->qos)
		new->qos = zalloc(sizeof(*new->qos));
	drop(new->qos->own);
	new->qos->own = share(old->qos->own);
	join(new->qos, old->qos->group);
	settings_changed(new);
	qos_lift_wait(old);
	settings_changed(old);
	update_channels_wait(new, false);
}

void qos_start_wait(struct bdev *bdev)
{
	if (bdev->qos)
		update_channels_wait(bdev, true);
}

void qos_lift_wait(struct bdev *bdev)
{
	if (!bdev->qos)
		return;
	drop(bdev->qos->own);
	bdev->qos->own = NULL;
	join(bdev->qos, NULL);
	update_channels_wait(bdev, false);
}

struct qos_group *qos_group_next(const struct qos_group *previous)
{
	struct list *node = previous ? previous->link.next : groups.next;

	return node == &groups ? NULL : container_of(node, struct qos_group, link);
}

struct qos_group *qos_group_find(const char *name)
{
	struct qos_group *group;

	list_for_each(group, &groups, link)
		if (strcmp(group->name, name) == 0)
			return group;
	return NULL;
}

void qos_group_set_wait(const char *name, const struct qos_limits *limits)
{
	struct qos_group *group = qos_group_find(name);

	if (!group) {
		group = zalloc(sizeof(*group));
		group->name = string_copy(name);
		list_append(&groups, &group->link);
		config_add(&group->config, &qos_group_kind, name);
	}
	config_changed(&group->config);
	replace(&group->buckets, limits, GROUP_SLICE_US);

	/* The group may go during a wait, so its members are told by name. */
	for (struct bdev *bdev = bdev_next(NULL); bdev; bdev = bdev_next(bdev)) {
		if (!qos_group_of(bdev) || strcmp(qos_group_of(bdev)->name, name) != 0)
			continue;
		bdev_hold(bdev);
		update_channels_wait(bdev, false);
		bdev_release(bdev);
	}
}

void qos_group_delete(struct qos_group *group)
{
	assert(!group->members);
	settings_leave_group(group);
	config_remove(&group->config);
	list_remove(&group->link);
	drop(group->buckets);
	free(group->name);
	free(group);
}

/*
 * A take-over. The limits are in the configuration, and what is left of their allowance is not. The
 * two daemons have one clock. What reactors have reserved and not spent is forfeit.
 */

static const char *const kind_keys[QOS_KIND_COUNT] = {"rw_ios", "rw_mbytes", "r_mbytes",
						      "w_mbytes"};

static void save_buckets(struct qos_buckets *buckets, json_t *all, const char *name)
{
	json_t *state = json_object();

	for (enum qos_kind kind = 0; kind < QOS_KIND_COUNT; kind++)
		if (buckets->limits.per_sec[kind])
			json_object_set_new(state, kind_keys[kind],
					    rpc_json_u64(load_once(buckets->of[kind].next_ticks)));
	json_object_set_new(all, name, state);
}

static void adopt_buckets(struct qos_buckets *buckets, json_t *all, const char *name)
{
	const json_t *state = json_object_get(all, name);

	for (enum qos_kind kind = 0; kind < QOS_KIND_COUNT; kind++)
		store_once(buckets->of[kind].next_ticks,
			   json_integer_value(json_object_get(state, kind_keys[kind])));
}

static void visit_buckets(json_t *state,
			  void (*visit)(struct qos_buckets *buckets, json_t *all, const char *name))
{
	const struct qos_group *group;

	for (const struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		if (bdev->qos && bdev->qos->own)
			visit(bdev->qos->own, json_object_get(state, "bdevs"), bdev->name);
	list_for_each(group, &groups, link)
		visit(group->buckets, json_object_get(state, "groups"), group->name);
}

static int save_allowances(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	json_object_update_new(state, json_pack("{s{} s{}}", "bdevs", "groups"));
	visit_buckets(state, save_buckets);
	return 0;
}

static int adopt_allowances(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	visit_buckets(state, adopt_buckets);
	return 0;
}

TAKE_OVER_PART(allowances, .kind = "rate limits",
	       .requests = {.save = save_allowances, .adopt_wait = adopt_allowances})
