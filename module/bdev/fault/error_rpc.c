/* The bdev_error_* methods. */
#include "fault.h"

#include <penstock/bdev_rpc.h>
#include <string.h>

#define PREFIX "EE_"

static void describe(const struct fault *fault, json_t *specific)
{
	json_object_set_new(specific, "error_disk",
			    json_pack("{ss}", "base_bdev", bdev_of(fault->declaration.base)->name));
}

/* Injected errors are not part of the configuration. */
static void save(const struct config_object *object, json_t *calls)
{
	const struct fault *fault = fault_of(bdev_declaration_of(object));
	const char *base_name = bdev_declaration_base_name(&fault->declaration);
	AUTO_FREE char *usual_name = string_printf(PREFIX "%s", base_name);

	config_call(calls, "bdev_error_create",
		    json_pack("{ss so* ss*}", "base_name", base_name, "uuid",
			      uuid_is_null(fault->uuid) ? NULL : rpc_json_uuid(fault->uuid), "name",
			      strcmp(fault->name, usual_name) ? fault->name : NULL));
}

static const struct config_kind error_kind = {
	.name = "error bdev",
	.subsystem = "bdev",
	.stage = CONFIG_PROVISIONS,
	.save = save,
	.hands_over = true,
};

static const struct fault_kind kind = {
	.declaration = {FAULT_DECLARATION_OPS, .user = "an error bdev", .kind = &error_kind},
	.product_name = "Error Injection Disk",
	.describe = describe,
};

struct create_args {
	const char *base_name, *name;
	uuid_t uuid;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	AUTO_FREE char *name = string_printf(PREFIX "%s", args->base_name);

	(void)result;
	return fault_create_wait(&kind, args->name ?: name, args->base_name, args->uuid,
				 &(struct fault_settings){0}, err);
}

RPC_METHOD(
	bdev_error_create, create_wait, struct create_args,
	RPC_RUNTIME | RPC_MAKES(error_kind, "name"),
	"Stacks EE_<base>, into which errors can be injected, on a bdev: now or when it appears.",
	RPC_REQUIRED(base_name, "The base bdev"),
	RPC_OPTIONAL(uuid, "By default it follows from the base's"),
	RPC_SAVED(name, "The new bdev's name, where it is not the usual one"));

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return bdev_declaration_delete_wait(&kind.declaration,
					    ((const struct bdev_name_args *)data)->name, err);
}

RPC_METHOD(bdev_error_delete, delete_wait, struct bdev_name_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(error_kind, "name"),
	   "Deletes an error bdev. Requests that it holds go on first.",
	   RPC_REQUIRED(name, "The error bdev"));

enum io_type { IO_CLEAR, IO_READ, IO_WRITE, IO_UNMAP, IO_FLUSH, IO_ALL };

struct inject_args {
	const char *name;
	enum io_type io_type;
	enum error_type error_type;
	uint32_t num, corrupt_value;
	uint64_t queue_depth, corrupt_offset;
};

static void set_rules_wait(struct fault *fault, const struct inject_args *args)
{
	static const unsigned ops_by_type[] = {
		[IO_CLEAR] = ~0U,
		[IO_READ] = BIT(BDEV_READ),
		[IO_WRITE] = BIT(BDEV_WRITE) | BIT(BDEV_WRITE_ZEROES),
		[IO_UNMAP] = BIT(BDEV_UNMAP),
		[IO_FLUSH] = BIT(BDEV_FLUSH),
		[IO_ALL] = ~0U,
	};
	unsigned ops = ops_by_type[args->io_type];

	/* No request is hit until every reactor has the new rule. */
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		if (ops & BIT(op)) {
			store_once(fault->errors_left[op], 0);
			fault->settings.rules[op] =
				(struct error_rule){args->error_type, args->queue_depth,
						    args->corrupt_offset, args->corrupt_value};
		}
	}
	fault_apply_wait(fault);
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++)
		if (ops & BIT(op) && args->io_type != IO_CLEAR)
			store_once(fault->errors_left[op], args->num);
}

static int inject_wait(const void *data, json_t **result, struct error *err)
{
	const struct inject_args *args = data;
	struct fault *fault = fault_get(&kind, args->name, err);

	(void)result;
	if (!fault)
		return -ENODEV;
	if (args->error_type == ERROR_CORRUPT && args->io_type != IO_CLEAR && !args->corrupt_value)
		return error_set(err, -EINVAL, "corrupt_data needs a corrupt_value from 1 to 255");
	bdev_declaration_lock_wait(&fault->declaration);
	set_rules_wait(fault, args);
	bdev_declaration_unlock(&fault->declaration);
	return 0;
}

RPC_METHOD(bdev_error_inject_error, inject_wait, struct inject_args, RPC_RUNTIME,
	   "Has an error bdev fail, hold or corrupt the next requests of a type.",
	   RPC_REQUIRED(name, "The error bdev"),
	   RPC_REQUIRED(io_type, "Which requests; clear ends every injection",
			RPC_CHOICES("clear", "read", "write", "unmap", "flush", "all")),
	   RPC_REQUIRED(error_type, "What happens to them",
			RPC_CHOICES("failure", "nvme_failure", "pending", "corrupt_data", "nomem")),
	   RPC_OPTIONAL(num, "How many, of each type", RPC_DEFAULT(1)),
	   RPC_OPTIONAL(queue_depth,
			"Hit a request only while this many others are out on its reactor"),
	   RPC_OPTIONAL(corrupt_offset, "The byte of each request to corrupt"),
	   RPC_OPTIONAL(corrupt_value, "What that byte is XORed with", RPC_RANGE(0, 255)),
	   RPC_IGNORED(nvme_sct), RPC_IGNORED(nvme_sc));

static int resume_wait(const void *data, json_t **result, struct error *err)
{
	struct fault *fault = fault_get(&kind, ((const struct bdev_name_args *)data)->name, err);

	(void)result;
	if (!fault)
		return -ENODEV;
	bdev_declaration_lock_wait(&fault->declaration);
	fault_resume_pending_wait(fault);
	bdev_declaration_unlock(&fault->declaration);
	return 0;
}

RPC_METHOD(bdev_error_resume_pending, resume_wait, struct bdev_name_args, RPC_RUNTIME,
	   "Lets the requests that an error bdev holds go on.",
	   RPC_REQUIRED(name, "The error bdev"));
