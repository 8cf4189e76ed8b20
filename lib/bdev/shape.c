/*
 * The shape that a bdev has taken over from another, as one of its settings.
 *
 * Exports and declarations heed it. A user that does not would take the whole bdev for its own, so
 * the shape ends when such a user begins to write.
 */
#include "internal.h"
#include "settings.h"

#include <penstock/bdev_rpc.h>
#include <string.h>

static struct bdev_shape own_shape(const struct bdev *bdev)
{
	return (struct bdev_shape){
		.size = load_once(bdev->size),
		.boundary = bdev->limits.boundary,
		.block_size = bdev->block_size,
		.physical_block_size = bdev->physical_block_size,
		.unmap_granularity = bdev->unmap_granularity,
		.preferred_write_size = MAX(bdev->preferred_write_size, bdev->physical_block_size),
		.optimal_write_size = bdev->optimal_write_size,
		.unmaps = bdev_supports(bdev, BDEV_UNMAP),
		.read_only = load_once(bdev->read_only),
	};
}

struct bdev_shape bdev_shape(const struct bdev *bdev)
{
	const struct bdev_shape *kept = &bdev->kept_shape;
	struct bdev_shape shape = own_shape(bdev);

	if (kept->block_size < bdev->block_size)
		return shape;
	return (struct bdev_shape){
		.size = round_down(MIN(load_once(kept->size) ?: UINT64_MAX, shape.size),
				   kept->block_size),
		.boundary = kept->boundary,
		.block_size = kept->block_size,
		.physical_block_size = kept->physical_block_size,
		.unmap_granularity = kept->unmap_granularity,
		.preferred_write_size = MAX(bdev->preferred_write_size, kept->physical_block_size),
		.optimal_write_size =
			round_down(bdev->optimal_write_size, kept->physical_block_size),
		.unmaps = kept->unmaps,
		.read_only = shape.read_only || load_once(kept->read_only),
	};
}

static bool is_same(const struct bdev_shape *a, const struct bdev_shape *b)
{
	return a->size == b->size && a->boundary == b->boundary && a->block_size == b->block_size &&
	       a->physical_block_size == b->physical_block_size &&
	       a->unmap_granularity == b->unmap_granularity && a->unmaps == b->unmaps &&
	       a->read_only == b->read_only;
}

/* The disk that stacked bdevs were made on. */

struct bdev_ancestor bdev_ancestor(const struct bdev *bdev)
{
	struct bdev_ancestor own = {.name = bdev->name, .identity = bdev->identity};

	uuid_copy(own.uuid, bdev->uuid);
	return bdev->settings && bdev->settings->ancestor.name ? bdev->settings->ancestor : own;
}

const char *shape_ancestor_name(const char *name)
{
	const struct bdev_settings *settings = settings_by_name(name);

	return settings && settings->ancestor.name ? settings->ancestor.name : name;
}

static void set_ancestor(struct bdev_settings *settings, const struct bdev_ancestor *ancestor)
{
	char *old_name = (char *)settings->ancestor.name;

	settings->ancestor = *ancestor;
	if (ancestor->name)
		settings->ancestor.name = string_copy(ancestor->name);
	free(old_name);
}

void shape_forget_ancestor(const char *name)
{
	struct bdev_settings *settings = settings_by_name(name);

	if (!settings)
		return;
	set_ancestor(settings, &(struct bdev_ancestor){0});
	settings_kept_changed(settings);
}

/* Changes. The bdev is locked. */

static void keep_wait(struct bdev *bdev, const struct bdev_shape *shape,
		      const struct bdev_ancestor *ancestor)
{
	bdev->kept_shape = *shape;
	if (!bdev->ref.going) {
		settings_of(bdev)->shape = *shape;
		set_ancestor(bdev->settings, ancestor);
		settings_changed(bdev);
	}
	channels_configure_wait(bdev);
}

void shape_hand_over_wait(const struct bdev *old, struct bdev *new, bool has_declaration)
{
	struct bdev_shape shape = bdev_shape(old), own = own_shape(new);
	struct bdev_ancestor ancestor = bdev_ancestor(old);

	if (is_same(&shape, &own))
		shape = (struct bdev_shape){0};
	else if (shape.size == own.size)
		shape.size = 0;
	if (!has_declaration ||
	    (!strcmp(ancestor.name, new->name) && !uuid_compare(ancestor.uuid, new->uuid)))
		ancestor = (struct bdev_ancestor){0};
	keep_wait(new, &shape, &ancestor);
}

void shape_lift_size(struct bdev *bdev)
{
	store_once(bdev->kept_shape.size, 0);
	if (bdev->settings) {
		bdev->settings->shape.size = 0;
		settings_changed(bdev);
	}
}

static bool is_heeded(const struct bdev *bdev)
{
	const struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (desc_heeds_shape(desc))
			return true;
	return false;
}

/* Users have been told the rest, and can hear only of growth. A start opens stores before them. */
void shape_end_wait(struct bdev *bdev)
{
	if (!bdev->kept_shape.block_size)
		return;
	if (!is_heeded(bdev) && !config_is_loading()) {
		keep_wait(bdev, &(struct bdev_shape){0}, &(struct bdev_ancestor){0});
		return;
	}
	shape_lift_size(bdev);
	channels_configure_wait(bdev);
}

/* In the configuration. */

json_t *shape_json(const struct bdev_shape *shape)
{
	return json_pack("{so* si si si so sb sb}", "size",
			 shape->size ? rpc_json_u64(shape->size) : NULL, "block_size",
			 shape->block_size, "physical_block_size", shape->physical_block_size,
			 "unmap_granularity", shape->unmap_granularity, "boundary",
			 rpc_json_u64(shape->boundary), "unmaps", shape->unmaps, "read_only",
			 shape->read_only);
}

static json_t *ancestor_json(const struct bdev_ancestor *ancestor)
{
	return json_pack("{ss so so so}", "name", ancestor->name, "uuid",
			 rpc_json_uuid(ancestor->uuid), "identity_uuid",
			 rpc_json_uuid(ancestor->identity.uuid), "origin",
			 rpc_json_uuid(ancestor->identity.origin));
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct bdev_settings *settings =
		container_of(object, struct bdev_settings, shape_config);
	AUTO_FREE char *why = settings->bdev ? NULL : bdev_waiter_explain(&settings->waiter);
	json_t *values = json_pack(
		"{so* so*}", "shape",
		settings->shape.block_size ? shape_json(&settings->shape) : NULL, "ancestor",
		settings->ancestor.name ? ancestor_json(&settings->ancestor) : NULL);

	config_waiting_call(calls, "bdev_set_shape", settings_params(settings, values), why);
}

/* It comes before the bdevs, since a split is made as soon as its base appears. */
const struct config_kind shape_kind = {
	.name = "bdev's shape",
	.subsystem = "bdev",
	.stage = CONFIG_OPTIONS,
	.save = save,
	.hands_over = true,
};

static int decode_shape(json_t *json, struct bdev_shape *shape, struct error *err)
{
	typedef struct bdev_shape rpc_args;
	static const struct rpc_param members[] = {
		RPC_OPTIONAL(size, ""),
		RPC_REQUIRED(block_size, "", RPC_RANGE(512, BDEV_MAX_BLOCK_SIZE)),
		RPC_REQUIRED(physical_block_size, "", RPC_RANGE(512, INT32_MAX)),
		RPC_REQUIRED(unmap_granularity, "", RPC_RANGE(512, INT32_MAX)),
		RPC_OPTIONAL(boundary, ""),
		RPC_OPTIONAL(unmaps, ""),
		RPC_OPTIONAL(read_only, ""),
		{0},
	};

	if (rpc_decode_object("shape", members, json, shape, err))
		return err->code;
	if (!is_power_of_two(shape->block_size) || !is_power_of_two(shape->physical_block_size) ||
	    (shape->size | shape->physical_block_size | shape->unmap_granularity) %
		    shape->block_size)
		return error_set(
			err, RPC_INVALID_PARAMS,
			"a shape's block sizes must be powers of two, and its sizes whole blocks");
	return 0;
}

struct saved_ancestor {
	const char *name;
	uuid_t uuid, identity_uuid, origin;
};

static int decode_ancestor(json_t *json, struct bdev_ancestor *ancestor, struct error *err)
{
	typedef struct saved_ancestor rpc_args;
	static const struct rpc_param members[] = {
		RPC_REQUIRED(name, ""),
		RPC_REQUIRED(uuid, ""),
		RPC_REQUIRED(identity_uuid, ""),
		RPC_REQUIRED(origin, ""),
		{0},
	};
	struct saved_ancestor saved = {0};

	if (rpc_decode_object("ancestor", members, json, &saved, err))
		return err->code;
	ancestor->name = saved.name;
	uuid_copy(ancestor->uuid, saved.uuid);
	uuid_copy(ancestor->identity.uuid, saved.identity_uuid);
	uuid_copy(ancestor->identity.origin, saved.origin);
	return 0;
}

static int change_wait(struct bdev *bdev, const struct bdev_shape *shape,
		       const struct bdev_ancestor *ancestor, struct error *err)
{
	uint64_t old_size = bdev_shape(bdev).size;
	int rc = 0;

	bdev_hold(bdev);
	ref_lock_wait(&bdev->ref);

	const struct bdev_desc *user = list_first(&bdev->descs, struct bdev_desc, link);

	if (!shape->block_size && !ancestor->name)
		shape_end_wait(bdev);
	else if (!user)
		keep_wait(bdev, shape, ancestor);
	else
		rc = error_set(err, -EBUSY, "bdev %s cannot take a shape while %s uses it",
			       bdev->name, user->options.user);
	ref_unlock(&bdev->ref);
	if (bdev_shape(bdev).size > old_size)
		descs_notify_wait(bdev, BDEV_EVENT_RESIZE);
	bdev_release(bdev);
	return rc;
}

struct shape_args {
	const char *name;
	json_t *shape, *ancestor, *identity;
};

static int set_shape_wait(const void *data, json_t **result, struct error *err)
{
	const struct shape_args *args = data;
	json_auto_t *any = args->shape || args->ancestor ? json_object() : NULL;
	struct bdev_ancestor ancestor = {0};
	struct bdev_shape shape = {0};
	struct bdev_settings *missing;
	struct bdev *bdev;

	(void)result;
	if ((args->shape && decode_shape(args->shape, &shape, err)) ||
	    (args->ancestor && decode_ancestor(args->ancestor, &ancestor, err)) ||
	    settings_find(args->name, args->identity ?: any, &bdev, &missing, err))
		return err->code;
	if (bdev)
		return change_wait(bdev, &shape, &ancestor, err);
	missing->shape = shape;
	set_ancestor(missing, &ancestor);
	settings_kept_changed(missing);
	return 0;
}

RPC_METHOD(
	bdev_set_shape, set_shape_wait, struct shape_args,
	RPC_RUNTIME | RPC_SETS(shape_kind, "name", .disk_param = "name"),
	"Has the destination of a move show its own size, and its own geometry too if it has no users.",
	RPC_REQUIRED(name, "The bdev"),
	RPC_SAVED(shape, "The size and geometry to show in place of its own"),
	RPC_SAVED(ancestor, "The disk from which bdevs that are stacked on it have their names"),
	BDEV_IDENTITY_PARAM);
