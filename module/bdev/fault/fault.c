/* What the two kinds of fault bdev share on the control thread. */
#include "fault.h"

#include <penstock/rpc.h>

static const struct fault_kind *kind_of(const struct bdev_declaration *declaration)
{
	return container_of(declaration->ops, struct fault_kind, declaration);
}

int fault_build_wait(struct bdev_declaration *declaration, struct error *err)
{
	struct fault *fault = fault_of(declaration);
	struct declared_bdev *disk = declared_bdev_create(declaration, sizeof(*disk), &fault_ops);

	disk->bdev.name = string_copy(fault->name);
	disk->bdev.product_name = kind_of(declaration)->product_name;
	disk->bdev.child_count = 1;
	uuid_copy(disk->bdev.uuid, fault->uuid);
	/* A base with no cache would otherwise have its flushes answered above us, and never hit.
	 */
	disk->bdev.native_ops |= BIT(BDEV_FLUSH);
	/* The search for a volume store, which is part of registering, is not to be delayed. */
	fault->letting_go = true;

	int rc = declared_bdev_register_wait(disk, fault->name, err);

	store_once(fault->letting_go, false);
	fault_apply_wait(fault);
	return rc;
}

void fault_let_go_wait(struct bdev_declaration *declaration)
{
	struct fault *fault = fault_of(declaration);

	store_once(fault->letting_go, true);
	fault_apply_wait(fault);
	fault_resume_pending_wait(fault);
}

const char *fault_name(const struct bdev_declaration *declaration)
{
	return fault_of(declaration)->name;
}

void fault_destroy(struct bdev_declaration *declaration)
{
	take_over_remove(&fault_of(declaration)->part);
	free(fault_of(declaration)->name);
	free(fault_of(declaration));
}

void fault_describe(const struct bdev *bdev, json_t *specific)
{
	const struct bdev_declaration *declaration =
		container_of(bdev, struct declared_bdev, bdev)->declaration;

	kind_of(declaration)->describe(fault_of(declaration), specific);
}

struct fault *fault_get(const struct fault_kind *kind, const char *name, struct error *err)
{
	struct bdev_declaration *declaration = bdev_declaration_get(&kind->declaration, name, err);

	return declaration ? fault_of(declaration) : NULL;
}

/* A stop drains every queue, and would wait for a request that is held or delayed. */
static void let_go_at_stop_wait(void *unused)
{
	struct condition never = {0};
	struct bdev_declaration *declaration = NULL;

	(void)unused;
	rpc_condition_wait(&never, WAIT_FOREVER);
	while ((declaration = bdev_declaration_next(NULL, declaration))) {
		if (declaration->ops->build_wait != fault_build_wait || !declaration->base ||
		    fault_of(declaration)->letting_go)
			continue;
		bdev_declaration_lock_wait(declaration);
		fault_let_go_wait(declaration);
		bdev_declaration_unlock(declaration);
		declaration = NULL; /* the list may have changed */
	}
}

/* A take-over. The latencies are in the configuration, and injected errors are not. */

static const struct take_over_field rule_fields[] = {
	TAKE_OVER_FIELD("type", struct error_rule, type),
	TAKE_OVER_FIELD("queue_depth", struct error_rule, queue_depth),
	TAKE_OVER_FIELD("corrupt_offset", struct error_rule, corrupt_offset),
	TAKE_OVER_FIELD("corrupt_value", struct error_rule, corrupt_value),
	{0},
};

static int save_injections(struct take_over_part *part, json_t *state, struct error *err)
{
	struct fault *fault = container_of(part, struct fault, part);

	(void)err;
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		json_int_t left = load_once(fault->errors_left[op]);

		if (left)
			json_object_set_new(state, bdev_op_keys[op],
					    take_over_save_fields(rule_fields,
								  &fault->settings.rules[op],
								  json_pack("{sI}", "left", left)));
	}
	return 0;
}

static int adopt_injections_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct fault *fault = container_of(part, struct fault, part);

	(void)err;
	if (!state)
		return 0;
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		const json_t *rule = json_object_get(state, bdev_op_keys[op]);

		take_over_adopt_fields(rule_fields, &fault->settings.rules[op], rule);
		store_once(fault->errors_left[op],
			   json_integer_value(json_object_get(rule, "left")));
	}
	bdev_declaration_lock_wait(&fault->declaration);
	fault_apply_wait(fault);
	bdev_declaration_unlock(&fault->declaration);
	return 0;
}

static const struct take_over_ops part_ops = {
	.kind = "fault bdev",
	.requests = {.save = save_injections, .adopt_wait = adopt_injections_wait},
};

int fault_create_wait(const struct fault_kind *kind, const char *name, const char *base_name,
		      const uuid_t uuid, const struct fault_settings *settings, struct error *err)
{
	static bool watching_for_stop;

	if (bdev_check_name_is_free(name, err))
		return err->code;
	if (!watching_for_stop && fiber_spawn(let_go_at_stop_wait, NULL))
		return error_set(err, -ENOMEM, "no memory is left to make bdev %s", name);
	watching_for_stop = true;

	struct fault *fault = zalloc(sizeof(*fault));

	fault->name = string_copy(name);
	fault->settings = *settings;
	uuid_copy(fault->uuid, uuid);
	take_over_add(&fault->part, &part_ops, name);
	return bdev_declare_wait(&fault->declaration, &kind->declaration, base_name, err);
}
