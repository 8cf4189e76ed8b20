/* The methods that set and show rate limits. */
#include "settings.h"

#include <penstock/bdev_rpc.h>

#define MAX_BURST_MS 3600000

static const char *const limit_names[QOS_KIND_COUNT] = {
	[QOS_RW_IOS] = "rw_ios_per_sec",
	[QOS_RW_MBYTES] = "rw_mbytes_per_sec",
	[QOS_R_MBYTES] = "r_mbytes_per_sec",
	[QOS_W_MBYTES] = "w_mbytes_per_sec",
};

struct limit_args {
	const char *name, *group;
	json_t *identity;
	uint64_t rw_ios_per_sec, rw_mbytes_per_sec, r_mbytes_per_sec, w_mbytes_per_sec, burst_ms;
	bool given[QOS_KIND_COUNT], burst_given;
};

#define RATE_PARAM(field, kind, text)                                               \
	RPC_OPTIONAL(field, text "; 0 for no limit", RPC_RANGE(0, INT64_MAX / MiB), \
		     RPC_GIVEN(given[kind]))

#define LIMIT_PARAMS                                                                             \
	RATE_PARAM(rw_ios_per_sec, QOS_RW_IOS, "Reads and writes a second"),                     \
		RATE_PARAM(rw_mbytes_per_sec, QOS_RW_MBYTES, "MiB read and written a second"),   \
		RATE_PARAM(r_mbytes_per_sec, QOS_R_MBYTES, "MiB read a second"),                 \
		RATE_PARAM(w_mbytes_per_sec, QOS_W_MBYTES, "MiB written a second"),              \
		RPC_OPTIONAL(burst_ms, "How many milliseconds of unused allowance are saved up", \
			     RPC_RANGE(0, MAX_BURST_MS), RPC_GIVEN(burst_given))

/* Returns whether any was given. */
static bool take_limits(const struct limit_args *args, struct qos_limits *limits)
{
	const uint64_t rates[QOS_KIND_COUNT] = {args->rw_ios_per_sec, args->rw_mbytes_per_sec,
						args->r_mbytes_per_sec, args->w_mbytes_per_sec};
	bool any = args->burst_given;

	for (enum qos_kind kind = 0; kind < QOS_KIND_COUNT; kind++) {
		if (args->given[kind])
			limits->per_sec[kind] = rates[kind];
		any |= args->given[kind];
	}
	if (args->burst_given)
		limits->burst_ms = args->burst_ms;
	return any;
}

static json_t *put_limits(json_t *object, const struct qos_limits *limits, bool zeros_too)
{
	for (enum qos_kind kind = 0; kind < QOS_KIND_COUNT; kind++)
		if (limits->per_sec[kind] || zeros_too)
			json_object_set_new(object, limit_names[kind],
					    rpc_json_u64(limits->per_sec[kind]));
	if (limits->burst_ms)
		json_object_set_new(object, "burst_ms", rpc_json_u64(limits->burst_ms));
	return object;
}

json_t *qos_json_limits(const struct qos_limits *limits)
{
	return put_limits(json_object(), limits, true);
}

static struct qos_group *get_group(const char *name, struct error *err)
{
	struct qos_group *group = qos_group_find(name);

	if (!group)
		error_set(err, -ENOENT, "there is no QoS group %s; bdev_set_qos_group creates one",
			  name);
	return group;
}

static int set_limit_wait(const void *data, json_t **result, struct error *err)
{
	const struct limit_args *args = data;
	struct qos_group *group = NULL;
	struct bdev_settings *missing;
	struct bdev *bdev;

	(void)result;
	if (settings_find(args->name, args->identity, &bdev, &missing, err))
		return err->code;

	struct qos_limits limits = bdev ? qos_limits_of(bdev) : missing->kept.limits;
	int rc = 0;

	if (!take_limits(args, &limits) && !args->group)
		rc = error_set(err, -EINVAL,
			       "No rate limits specified for bdev %s; give a rate, or a group",
			       bdev ? bdev->name : args->name);
	else if (!args->group)
		group = bdev ? qos_group_of(bdev) : missing->kept.group;
	else if (*args->group && !(group = get_group(args->group, err)))
		rc = err->code;

	if (!rc && bdev) {
		bdev_hold(bdev);
		qos_set_wait(bdev, &limits, group);
		bdev_release(bdev);
	} else if (!rc) {
		missing->kept.limits = limits;
		missing->kept.group = group;
	}
	if (missing)
		settings_kept_changed(missing);
	return rc;
}

RPC_METHOD(bdev_set_qos_limit, set_limit_wait, struct limit_args,
	   RPC_RUNTIME | RPC_SETS(settings_kind, "name", .disk_param = "name"),
	   "Limits a bdev's reads and writes. What is left out stays as it was.",
	   RPC_REQUIRED(name, "The bdev"), LIMIT_PARAMS,
	   RPC_OPTIONAL(group, "A QoS group, whose limits it shares as well; empty to leave it"),
	   BDEV_IDENTITY_PARAM);

static int set_group_wait(const void *data, json_t **result, struct error *err)
{
	const struct limit_args *args = data;
	const struct qos_group *group = qos_group_find(args->name);
	struct qos_limits limits = group ? group->buckets->limits : (struct qos_limits){0};

	(void)result;
	if (!*args->name)
		return error_set(err, -EINVAL, "a QoS group's name cannot be empty");
	take_limits(args, &limits);
	qos_group_set_wait(args->name, &limits);
	return 0;
}

RPC_METHOD(bdev_set_qos_group, set_group_wait, struct limit_args,
	   RPC_RUNTIME | RPC_SETS(qos_group_kind, "name"),
	   "Creates or changes limits that several bdevs share. What is left out stays as it was.",
	   RPC_REQUIRED(name, "The group"), LIMIT_PARAMS);

static int delete_group(const void *data, json_t **result, struct error *err)
{
	const struct bdev_name_args *args = data;
	struct qos_group *group = get_group(args->name, err);

	(void)result;
	if (!group)
		return err->code;
	for (const struct bdev *bdev = bdev_next(NULL); bdev; bdev = bdev_next(bdev))
		if (qos_group_of(bdev) == group)
			return error_set(
				err, -EBUSY,
				"bdev %s is in QoS group %s; take it out with bdev_set_qos_limit first",
				bdev->name, group->name);
	qos_group_delete(group);
	return 0;
}

RPC_METHOD(bdev_delete_qos_group, delete_group, struct bdev_name_args,
	   RPC_RUNTIME | RPC_DELETES(qos_group_kind, "name"),
	   "Deletes a QoS group that has no bdev.", RPC_REQUIRED(name, "The group"));

static int get_groups(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = json_array();
	for (struct qos_group *group = qos_group_next(NULL); group; group = qos_group_next(group)) {
		json_t *bdevs = json_array();

		for (const struct bdev *bdev = bdev_next(NULL); bdev; bdev = bdev_next(bdev))
			if (qos_group_of(bdev) == group)
				json_array_append_new(bdevs, json_string(bdev->name));
		json_array_append_new(*result, json_pack("{ss so so}", "name", group->name,
							 "assigned_rate_limits",
							 qos_json_limits(&group->buckets->limits),
							 "bdevs", bdevs));
	}
	return 0;
}

RPC_METHOD(bdev_get_qos_groups, get_groups, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the QoS groups, with their limits and bdevs.");

static void save_group(const struct config_object *object, json_t *calls)
{
	const struct qos_group *group = container_of(object, struct qos_group, config);

	config_call(
		calls, "bdev_set_qos_group",
		put_limits(json_pack("{ss}", "name", group->name), &group->buckets->limits, false));
}

const struct config_kind qos_group_kind = {
	.name = "QoS group",
	.subsystem = "bdev",
	.stage = CONFIG_GROUPS,
	.save = save_group,
	.hands_over = true,
};

json_t *qos_saved_params(const struct settings_values *values)
{
	json_auto_t *params =
		put_limits(json_pack("{ss*}", "group", values->group ? values->group->name : NULL),
			   &values->limits, false);

	return json_object_size(params) ? json_incref(params) : NULL;
}
