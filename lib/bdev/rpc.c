/* The "bdev" subsystem, and the methods that list and examine bdevs of any kind. */
#include "histogram.h"
#include "internal.h"
#include "qos.h"

#include <penstock/bdev_rpc.h>

static json_t *describe_io_types(const struct bdev *bdev)
{
	static const char *const never[] = {"nvme_admin",
					    "nvme_io",
					    "nvme_io_md",
					    "zcopy",
					    "get_zone_info",
					    "zone_management",
					    "zone_append",
					    "compare",
					    "compare_and_write",
					    "abort",
					    "copy",
					    "nvme_iov_md",
					    "nvme_nssr",
					    "write_uncorrectable"};
	bool writes = !bdev->read_only, seeks = bdev->ops->extent_wait != NULL;
	json_t *types = json_pack("{s:b, s:b, s:b, s:b, s:b, s:b, s:b, s:b}", "read", true, "write",
				  writes, "unmap", writes && bdev_supports(bdev, BDEV_UNMAP),
				  "flush", bdev_supports(bdev, BDEV_FLUSH), "reset", true,
				  "write_zeroes", writes, "seek_hole", seeks, "seek_data", seeks);

	for (size_t i = 0; i < ARRAY_SIZE(never); i++)
		json_object_set_new(types, never[i], json_false());
	return types;
}

/* In blocks; 0 stands for no preference. */
static void put_preferences(json_t *info, const struct bdev *bdev)
{
	uint32_t write_blocks =
		MAX(bdev->preferred_write_size, bdev->physical_block_size) / bdev->block_size;
	uint32_t unmap_blocks = bdev->unmap_granularity / bdev->block_size;

	write_blocks = write_blocks > 1 ? write_blocks : 0;
	unmap_blocks = unmap_blocks > 1 ? unmap_blocks : 0;
	json_object_update_new(
		info,
		json_pack("{s:i, s:i, s:i, s:i, s:i}", "preferred_write_alignment", write_blocks,
			  "preferred_write_granularity", write_blocks, "optimal_write_size",
			  bdev->optimal_write_size / bdev->block_size, "preferred_unmap_alignment",
			  unmap_blocks, "preferred_unmap_granularity", unmap_blocks));
}

static json_t *describe(const struct bdev *bdev, json_t *specific)
{
	json_t *aliases = json_array();
	struct qos_limits limits = qos_limits_of(bdev);
	const char *alias;

	for (unsigned i = 0; (alias = bdev_alias_at(bdev, i)); i++)
		json_array_append_new(aliases, json_string(alias));
	if (bdev->ops->describe)
		bdev->ops->describe(bdev, specific);

	json_t *info = json_pack(
		"{s:s, s:o, s:s, s:i, s:o, s:o}", "name", bdev->name, "aliases", aliases,
		"product_name", bdev->product_name, "block_size", bdev->block_size, "num_blocks",
		rpc_json_u64(bdev->size / bdev->block_size), "uuid", rpc_json_uuid(bdev->uuid));

	put_preferences(info, bdev);
	json_object_set_new(info, "numa_id", json_integer(bdev->numa_node));
	json_object_set_new(info, "assigned_rate_limits", qos_json_limits(&limits));
	if (qos_group_of(bdev))
		json_object_set_new(info, "qos_group", json_string(qos_group_of(bdev)->name));
	if (bdev->kept_shape.block_size)
		json_object_set_new(info, "shape", shape_json(&bdev->kept_shape));
	json_object_set_new(info, "claimed", json_boolean(bdev->claim));
	if (bdev->claim)
		json_object_set_new(info, "claim_type",
				    json_string(bdev->claim->options.access == BDEV_ACCESS_CLAIM &&
								!bdev_shape(bdev).read_only
							? "exclusive_write"
							: "read_many_write_none"));
	json_object_set_new(info, "zoned", json_false());
	json_object_set_new(info, "supported_io_types", describe_io_types(bdev));
	json_object_set(info, "driver_specific", specific);
	return info;
}

/* Adds nothing where the bdev goes meanwhile. It keeps its place until the caller next waits. */
static void add_description_wait(json_t *list, struct bdev *bdev)
{
	json_auto_t *specific = json_object();

	bdev_hold(bdev);
	fiber_share_wait();
	if (bdev->ops->describe_wait)
		bdev->ops->describe_wait(bdev, specific);
	if (!bdev->ref.going)
		json_array_append_new(list, describe(bdev, specific));
	bdev_release(bdev);
}

struct get_args {
	const char *name;
	uint64_t timeout;
};

static int get_bdevs_wait(const void *data, json_t **result, struct error *err)
{
	const struct get_args *args = data;
	json_auto_t *list = json_array();
	struct bdev *bdev;

	if (!args->name)
		for (bdev = bdev_next(NULL); bdev; bdev = bdev_next(bdev))
			add_description_wait(list, bdev);
	while (args->name && !json_array_size(list)) {
		if (!(bdev = bdev_get_wait(args->name, args->timeout * 1000, err)))
			return args->timeout ? -ETIMEDOUT : err->code;
		add_description_wait(list, bdev);
	}
	*result = json_incref(list);
	return 0;
}

RPC_METHOD(bdev_get_bdevs, get_bdevs_wait, struct get_args, RPC_RUNTIME | RPC_LISTS,
	   "Describes bdevs.",
	   RPC_OPTIONAL(name, "The name, alias or UUID of one bdev; all of them by default"),
	   RPC_OPTIONAL(timeout, "How many milliseconds to wait for that bdev to appear",
			RPC_RANGE(0, UINT32_MAX)));

static void save_options(const struct config_object *object, json_t *calls)
{
	(void)object;
	config_call(calls, "bdev_set_options",
		    json_pack("{s:b}", "bdev_auto_examine", bdev_auto_examine));
}

static const struct config_kind options_kind = {
	.name = "bdev options",
	.subsystem = "bdev",
	.stage = CONFIG_OPTIONS,
	.save = save_options,
	.hands_over = true,
};

struct options_args {
	bool bdev_auto_examine, examine_given;
};

static int set_options(const void *data, json_t **result, struct error *err)
{
	const struct options_args *args = data;

	(void)result;
	(void)err;
	if (args->examine_given)
		bdev_auto_examine = args->bdev_auto_examine;
	return 0;
}

RPC_METHOD(bdev_set_options, set_options, struct options_args,
	   RPC_STARTUP | RPC_SETS(options_kind, NULL), "Sets the options of the bdev layer.",
	   RPC_OPTIONAL(bdev_auto_examine,
			"Whether each new bdev is searched for metadata; true to begin with",
			RPC_GIVEN(examine_given)),
	   RPC_IGNORED(bdev_io_pool_size), RPC_IGNORED(bdev_io_cache_size),
	   RPC_IGNORED(iobuf_small_cache_size), RPC_IGNORED(iobuf_large_cache_size));

static int examine_wait(const void *data, json_t **result, struct error *err)
{
	const struct bdev_name_args *args = data;

	(void)result;
	return bdev_examine_wait(args->name, err);
}

RPC_METHOD(
	bdev_examine, examine_wait, struct bdev_name_args,
	RPC_RUNTIME | RPC_SETS(examined_names_kind, "name"),
	"Searches a bdev for metadata, now or when it appears, where bdev_auto_examine is off or a guest has had it.",
	RPC_REQUIRED(name, "The bdev"));

static int examinations_wait(const void *data, json_t **result, struct error *err)
{
	(void)data;
	(void)result;
	(void)err;
	bdev_examinations_wait();
	return 0;
}

RPC_METHOD(bdev_wait_for_examine, examinations_wait, RPC_NO_ARGS, RPC_RUNTIME,
	   "Answers when no bdev is being searched for metadata.");

/* So that a configuration's controllers find the volumes of its stores. */
static void save_wait_for_examine(const struct config_object *object, json_t *calls)
{
	(void)object;
	config_call(calls, "bdev_wait_for_examine", NULL);
}

static int init_wait(struct error *err)
{
	static const struct config_kind last_kind = {
		.name = "examinations",
		.subsystem = "bdev",
		.stage = CONFIG_LAST,
		.save = save_wait_for_examine,
		.hands_over = true,
	};
	static struct config_object options, last;

	(void)err;
	config_add(&options, &options_kind, "");
	config_add(&last, &last_kind, "");
	return 0;
}

RPC_SUBSYSTEM(bdev, .depends_on = {"keyring", "accel"}, .init_wait = init_wait,
	      .settle_wait = modules_settle_wait, .retry_wait = modules_retry_wait,
	      .shutdown_wait = bdev_shutdown_wait);
