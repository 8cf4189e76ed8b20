/* An array as the operator sees it, and as the configuration keeps it. */
#include "raid1.h"

#include <penstock/rpc.h>
#include <string.h>

const char *const level_names[RAID_LEVEL_COUNT] = {
	[RAID_0] = "raid0", [RAID_1] = "raid1", [RAID_CONCAT] = "concat"};

static const struct raid1 *running_mirror(const struct array *array)
{
	return array->bdev && array->level == RAID_1 ? raid1_of(array->bdev) : NULL;
}

const char *array_state(const struct array *array)
{
	return array->bdev ? "online" : array->has_started ? "offline" : "configuring";
}

enum leg_state { EMPTY, MISSING, PRESENT, IN_SYNC, REBUILDING, STALE, FAILED };

static enum leg_state state_of(const struct leg *leg)
{
	const struct raid1 *raid1 = running_mirror(leg->array);

	if (!leg->desc)
		return leg->waiter.name ? MISSING : EMPTY;
	if (!raid1)
		return leg->array->bdev ? IN_SYNC : PRESENT;

	struct mirror_legs legs = mirror_legs(raid1->mirror);

	if (legs.whole & BIT(slot_of(leg)))
		return raid1->is_unverified ? PRESENT : IN_SYNC;
	if (legs.written & BIT(slot_of(leg)))
		return REBUILDING;
	return leg->failure == LEG_IS_STRANGE || leg->failure == -ESTALE ? STALE : FAILED;
}

static unsigned count_legs(const struct array *array, unsigned states)
{
	unsigned count = 0;

	for_each_slot(leg, array)
		count += !!(states & BIT(state_of(leg)));
	return count;
}

static const char *health_of(const struct array *array)
{
	const struct raid1 *raid1 = running_mirror(array);

	if (!array->bdev)
		return "failed";
	if (raid1 && raid1->is_unverified)
		return "unverified";
	if (raid1 && raid1->job)
		return "rebuilding";
	return count_legs(array, BIT(IN_SYNC)) == array->leg_count &&
			       (!raid1 || raid1->alike_until == ALL_ALIKE)
		       ? "ok"
		       : "degraded";
}

static json_t *describe_leg(const struct leg *leg)
{
	static const char *const words[] = {"empty",	  "missing", "present", "in_sync",
					    "rebuilding", "stale",   "failed"};
	const struct array *array = leg->array;
	const struct bdev *bdev = leg->desc ? bdev_of(leg->desc) : NULL;
	uint32_t block = bdev	       ? leg_shape(leg).block_size
			 : array->bdev ? array->bdev->block_size
				       : 0;
	uint64_t size = leg->data_size ?: bdev ? leg_room(leg) : 0;
	enum leg_state state = state_of(leg);
	bool is_awaited = state == MISSING && array->has_started;

	return json_pack("{ss? so sb so so ss so so ss*}", "name",
			 is_awaited ? NULL : leg->waiter.name, "uuid",
			 rpc_json_uuid(bdev ? bdev->uuid : (uuid_t){0}), "is_configured",
			 bdev && state != STALE && state != FAILED, "data_offset",
			 rpc_json_u64(bdev ? data_offset(array) / block : 0), "data_size",
			 rpc_json_u64(block ? size / block : 0), "state", words[state],
			 "read_errors", rpc_json_u64(load_once(leg->read_errors)), "write_errors",
			 rpc_json_u64(leg->write_errors), "missing_name",
			 state == MISSING ? leg->waiter.name : NULL);
}

static json_t *describe_job(const struct raid1 *raid1)
{
	const struct bdev *bdev = &raid1->disk.bdev;
	const struct leg *target = raid1->job_target;

	return json_pack("{ss ss* s{so si} so}", "type", job_kind_name(raid1->job), "target",
			 target ? target->waiter.name : NULL, "progress", "blocks",
			 rpc_json_u64(raid1->job_offset / bdev->block_size), "percent",
			 (int)(100.0 * (double)raid1->job_offset / (double)bdev->size), "job_id",
			 rpc_json_u64(job_id(raid1->job)));
}

static json_t *describe(const struct array *array)
{
	const struct raid1 *raid1 = running_mirror(array);
	unsigned working = count_legs(array, BIT(PRESENT) | BIT(IN_SYNC) | BIT(REBUILDING));
	json_t *legs = json_array();

	for_each_slot(leg, array)
		json_array_append_new(legs, describe_leg(leg));
	return json_pack("{so sI ss ss sb si si si so* so ss si so*}", "uuid",
			 rpc_json_uuid(array->uuid), "strip_size_kb", (json_int_t)array->strip_kib,
			 "state", array_state(array), "raid_level", level_names[array->level],
			 "superblock", array->has_superblock, "num_base_bdevs", array->leg_count,
			 "num_base_bdevs_discovered", working, "num_base_bdevs_operational",
			 array->has_started ? working : array->leg_count, "process",
			 raid1 && raid1->job ? describe_job(raid1) : NULL, "base_bdevs_list", legs,
			 "health", health_of(array), "num_base_bdevs_in_sync",
			 count_legs(array, BIT(IN_SYNC)), "error",
			 !array->bdev && array->obstacle ? rpc_json_text(array->obstacle) : NULL);
}

json_t *array_describe(const struct array *array)
{
	json_t *info = json_pack("{ss}", "name", array->name);

	json_object_update_new(info, describe(array));
	return info;
}

void array_disk_describe(const struct bdev *bdev, json_t *specific)
{
	json_object_set_new(specific, "raid", describe(array_of(bdev)));
}

/* The configuration. */

#define NO_LEG "removed_base_bdev"

bool names_no_leg(const char *name)
{
	unsigned long slot;

	return bdev_name_is_part(name, NO_LEG, '_', &slot);
}

static json_t *save_leg(const struct leg *leg)
{
	struct bdev_waiter disk = leg->waiter;

	disk.identity = leg->identity;
	return json_pack("{so so sb}", "disk", bdev_waiter_json(&disk), "data_size",
			 rpc_json_u64(leg->data_size), "in_sync",
			 leg->array->level == RAID_1 && leg->array->in_sync & BIT(slot_of(leg)));
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct array *array = container_of(object, struct array, config);
	json_t *names = json_array(), *legs = json_array();

	for_each_slot(leg, array) {
		json_array_append_new(names, leg->waiter.name
						     ? json_string(leg->waiter.name)
						     : json_sprintf(NO_LEG "_%u", slot_of(leg)));
		json_array_append_new(legs, save_leg(leg));
	}

	json_t *params = json_pack(
		"{ss so* so* ss so so* s{so so* so sb sb sI sI}}", "name", array->name, "uuid",
		uuid_is_null(array->uuid) ? NULL : rpc_json_uuid(array->uuid), "strip_size_kb",
		array->strip_kib ? json_integer(array->strip_kib) : NULL, "raid_level",
		level_names[array->level], "base_bdevs", names, "superblock",
		array->has_superblock ? json_true() : NULL, CONFIG_IDENTITY, "legs", legs, "secret",
		uuid_is_null(array->secret) ? NULL : rpc_json_uuid(array->secret), "session",
		rpc_json_u64(array->session), "is_new", array->is_new, "has_started",
		array->has_started, "physical_block_size", (json_int_t)array->physical_block_size,
		"unmap_granularity", (json_int_t)array->unmap_granularity);

	/* As in SPDK, save_config leaves an array with superblocks to be found by them. */
	if (!array->bdev)
		config_waiting_call(calls, "bdev_raid_create", params,
				    array->obstacle ?: "it is starting");
	else if (array->has_superblock)
		config_state_call(calls, "bdev_raid_create", params);
	else
		config_call(calls, "bdev_raid_create", params);
}

static void deleted(const char *name)
{
	bdev_settings_forget(name, 0);
}

/* An array comes before its legs, so that none of them is ever taken for a disk of its own. */
const struct config_kind array_kind = {
	.name = "array",
	.subsystem = "bdev",
	.stage = CONFIG_PROVISIONS,
	.save = save,
	.deleted = deleted,
	.hands_over = true,
};

struct saved_leg {
	json_t *disk;
	uint64_t data_size;
	bool in_sync;
};

static int restore_leg(struct leg *leg, const char *name, json_t *object, struct error *err)
{
	typedef struct saved_leg rpc_args;
	static const struct rpc_param members[] = {
		RPC_OPTIONAL(disk, ""),
		RPC_OPTIONAL(data_size, ""),
		RPC_OPTIONAL(in_sync, ""),
		{0},
	};
	struct saved_leg saved = {0};
	struct array *array = leg->array;

	if (object && rpc_decode_object("legs", members, object, &saved, err))
		return err->code;
	if (saved.data_size % MAX(array->strip_kib * KiB, 512))
		return error_set(err, RPC_INVALID_PARAMS, "the data_size of leg %u is uneven",
				 slot_of(leg));
	leg->data_size = saved.data_size;
	if (saved.in_sync && array->level == RAID_1)
		array->in_sync |= BIT(slot_of(leg));
	return names_no_leg(name) ? 0 : leg_name(leg, name, saved.disk, err);
}

struct saved_array {
	json_t *legs;
	uuid_t secret;
	uint64_t session;
	bool is_new, has_started;
	uint32_t physical_block_size, unmap_granularity;
};

int array_restore(struct array *array, const json_t *names, json_t *identity, struct error *err)
{
	typedef struct saved_array rpc_args;
	static const struct rpc_param members[] = {
		RPC_OPTIONAL(legs, ""),
		RPC_OPTIONAL(secret, ""),
		RPC_OPTIONAL(session, ""),
		RPC_OPTIONAL(is_new, "", RPC_DEFAULT(true)),
		RPC_OPTIONAL(has_started, ""),
		RPC_OPTIONAL(physical_block_size, ""),
		RPC_OPTIONAL(unmap_granularity, "", RPC_RANGE(0, INT32_MAX)),
		{0},
	};
	struct saved_array saved = {0};
	int rc = rpc_decode_object(CONFIG_IDENTITY, members, identity, &saved, err);

	uuid_copy(array->secret, saved.secret);
	array->session = saved.session;
	array->is_new = saved.is_new;
	array->has_started = saved.has_started;
	if (is_power_of_two(saved.physical_block_size)) {
		array->physical_block_size = saved.physical_block_size;
		array->unmap_granularity = saved.unmap_granularity;
	}
	array->is_restoring = true;
	for_each_slot(leg, array)
		rc = rc
			     ?: restore_leg(leg,
					    json_string_value(json_array_get(names, slot_of(leg))),
					    json_array_get(saved.legs, slot_of(leg)), err);
	if (!rc && take_over_is_arriving())
		array_inherit(array);
	return rc;
}
