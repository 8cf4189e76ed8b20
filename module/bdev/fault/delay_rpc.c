/* The bdev_delay_* methods. */
#include "fault.h"

#include <penstock/bdev_rpc.h>

#define LATENCY_RANGE RPC_RANGE(0, INT64_C(3600) * 1000 * 1000)

static json_t *parameters(const struct fault *fault, const uuid_t uuid)
{
	const uint64_t *us = fault->settings.latency_us;

	return json_pack("{ss ss so* so so so so}", "name", fault->name, "base_bdev_name",
			 bdev_declaration_base_name(&fault->declaration), "uuid",
			 uuid_is_null(uuid) ? NULL : rpc_json_uuid(uuid), "avg_read_latency",
			 rpc_json_u64(us[LATENCY_AVG_READ]), "p99_read_latency",
			 rpc_json_u64(us[LATENCY_P99_READ]), "avg_write_latency",
			 rpc_json_u64(us[LATENCY_AVG_WRITE]), "p99_write_latency",
			 rpc_json_u64(us[LATENCY_P99_WRITE]));
}

static void describe(const struct fault *fault, json_t *specific)
{
	const struct declared_bdev *disk =
		container_of(fault->declaration.bdevs.next, struct declared_bdev, link);

	json_object_set_new(specific, "delay", parameters(fault, disk->bdev.uuid));
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct fault *fault = fault_of(bdev_declaration_of(object));

	config_call(calls, "bdev_delay_create", parameters(fault, fault->uuid));
}

static const struct config_kind delay_kind = {
	.name = "delay bdev",
	.subsystem = "bdev",
	.stage = CONFIG_PROVISIONS,
	.save = save,
	.hands_over = true,
};

static const struct fault_kind kind = {
	.declaration = {FAULT_DECLARATION_OPS, .user = "a delay bdev", .kind = &delay_kind},
	.product_name = "delay",
	.describe = describe,
};

struct create_args {
	const char *name, *base_bdev_name;
	uint64_t avg_read_latency, p99_read_latency, avg_write_latency, p99_write_latency;
	uuid_t uuid;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct fault_settings settings = {
		.latency_us = {args->avg_read_latency, args->p99_read_latency,
			       args->avg_write_latency, args->p99_write_latency},
	};

	if (fault_create_wait(&kind, args->name, args->base_bdev_name, args->uuid, &settings, err))
		return err->code;
	*result = json_string(args->name);
	return 0;
}

RPC_METHOD(
	bdev_delay_create, create_wait, struct create_args,
	RPC_RUNTIME | RPC_MAKES(delay_kind, "name"),
	"Stacks a bdev that adds latency on another, now or when that appears, and returns its name.",
	RPC_REQUIRED(name, "The new bdev's name"), RPC_REQUIRED(base_bdev_name, "The base bdev"),
	RPC_REQUIRED(avg_read_latency, "Microseconds added to most reads", LATENCY_RANGE),
	RPC_REQUIRED(p99_read_latency, "Microseconds added to one read in 100", LATENCY_RANGE),
	RPC_REQUIRED(avg_write_latency, "Microseconds added to most writes", LATENCY_RANGE),
	RPC_REQUIRED(p99_write_latency, "Microseconds added to one write in 100", LATENCY_RANGE),
	RPC_OPTIONAL(uuid, "By default it follows from the base's"));

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return bdev_declaration_delete_wait(&kind.declaration,
					    ((const struct bdev_name_args *)data)->name, err);
}

RPC_METHOD(bdev_delay_delete, delete_wait, struct bdev_name_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(delay_kind, "name"),
	   "Deletes a delay bdev. Requests that it is delaying go on at once.",
	   RPC_REQUIRED(name, "The delay bdev"));

struct update_args {
	const char *delay_bdev_name;
	enum latency latency_type;
	uint64_t latency_us;
};

static int update_wait(const void *data, json_t **result, struct error *err)
{
	const struct update_args *args = data;
	struct fault *fault = fault_get(&kind, args->delay_bdev_name, err);

	(void)result;
	if (!fault)
		return -ENODEV;
	bdev_declaration_lock_wait(&fault->declaration);
	store_once(fault->settings.latency_us[args->latency_type], args->latency_us);
	config_changed(&fault->declaration.config);
	fault_apply_wait(fault);
	bdev_declaration_unlock(&fault->declaration);
	return 0;
}

RPC_METHOD(bdev_delay_update_latency, update_wait, struct update_args,
	   RPC_RUNTIME | RPC_SETS(delay_kind, "delay_bdev_name"),
	   "Changes one of a delay bdev's latencies, also for the requests that are waiting.",
	   RPC_REQUIRED(delay_bdev_name, "The delay bdev"),
	   RPC_REQUIRED(latency_type, "Which",
			RPC_CHOICES("avg_read", "p99_read", "avg_write", "p99_write")),
	   RPC_REQUIRED(latency_us, "In microseconds", LATENCY_RANGE));
