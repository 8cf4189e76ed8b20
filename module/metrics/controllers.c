/*
 * Controllers of every kind, each with its disks. A group of queues and an export belong to the
 * same controller if the same object of the configuration saves them, so a new kind needs nothing
 * here.
 */
#include <penstock/bdev_export.h>
#include <penstock/bdev_module.h>
#include <penstock/queue.h>
#include <penstock/rpc.h>
#include <stdio.h>
#include <string.h>

/* The array in `owners` that is this object's, borrowed. */
static json_t *disks_of(json_t *owners, const struct config_object *config)
{
	char key[32];

	snprintf(key, sizeof(key), "%p", (const void *)config);
	if (!json_object_get(owners, key))
		json_object_set_new(owners, key, json_array());
	return json_object_get(owners, key);
}

/* The volumes under a disk that is none itself, such as a 512e bdev. Only they have aliases. */
static void list_volumes(const struct bdev *bdev, json_t *names)
{
	const struct bdev_desc *base;

	for (unsigned i = 0; !bdev_alias(bdev) && (base = bdev_base(bdev, i)); i++) {
		if (bdev_alias(bdev_of(base)))
			json_array_append_new(names, json_string(bdev_of(base)->name));
		list_volumes(bdev_of(base), names);
	}
}

static json_t *describe_disk(const struct bdev_export *export)
{
	const struct bdev *bdev = export->desc ? bdev_of(export->desc) : NULL;
	json_auto_t *volumes = json_array();

	if (bdev)
		list_volumes(bdev, volumes);
	return json_pack("{si ss ss* sb sO*}", "number", export->options.number, "bdev_name",
			 bdev ? bdev->name : bdev_export_disk_name(export), "alias",
			 bdev ? bdev_alias(bdev) : NULL, "missing", !bdev, "volumes",
			 json_array_size(volumes) ? volumes : NULL);
}

static const char *state_of(const struct queue_group *group, const json_t *disks)
{
	const char *state = group->state		    ? group->state(group)
			    : list_is_empty(&group->queues) ? "listening"
							    : "running";
	const json_t *disk;
	size_t i;

	json_array_foreach(disks, i, disk)
		if (json_is_true(json_object_get(disk, "missing")) && strcmp(state, "failed") != 0)
			return "disk_missing";
	return state;
}

static int get_controllers(const void *data, json_t **result, struct error *err)
{
	json_auto_t *owners = json_object();

	(void)data, (void)err;
	for (const struct bdev_export *export = NULL; (export = bdev_export_next(export));)
		json_array_append_new(disks_of(owners, export->options.config),
				      describe_disk(export));
	*result = json_array();
	for (const struct queue_group *group = NULL; (group = queue_group_next(group));) {
		json_t *disks = disks_of(owners, group->config);

		json_array_append_new(*result,
				      json_pack("{so ss sO}", "ctrlr", rpc_json_text(group->name),
						"state", state_of(group, disks), "disks", disks));
	}
	return 0;
}

RPC_METHOD(metrics_get_controllers, get_controllers, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the controllers of every kind, each with its state and its disks.");
