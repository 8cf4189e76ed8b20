/*
 * The split bdev: equal, consecutive parts of a base bdev.
 *
 * A split is a declaration, which lasts until it is deleted. Its parts exist whenever its base
 * does, so it may come before the base and outlive it.
 */
#include <inttypes.h>
#include <penstock/bdev_rpc.h>
#include <penstock/log.h>
#include <string.h>

#define MAX_PARTS 65536

struct split {
	struct list link; /* in `splits`, until it is deleted */
	char *base_name;
	uint32_t count;
	uint64_t size_mb;
	unsigned references;

	struct mutex lock; /* over building and dismantling */
	struct bdev_desc *base;
	struct list parts;
	struct condition part_gone;

	struct mutex activation_lock;
	unsigned active_parts;
};

struct part {
	struct bdev bdev;
	struct list link;
	struct split *split;
	uint64_t offset;
};

struct part_channel {
	struct bdev_channel base;
	struct bdev_channel *lower;
	uint64_t offset;
};

static struct list splits = LIST_INIT(splits);

/* A part. */

static struct part *part_of(const struct bdev *bdev)
{
	return container_of(bdev, struct part, bdev);
}

static void part_submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct part_channel *channel = container_of(base, struct part_channel, base);

	if (likely(io->op != BDEV_FLUSH))
		io->offset += channel->offset;
	bdev_forward(channel->lower, io);
}

static void part_channel_start(struct bdev_channel *base)
{
	struct part_channel *channel = container_of(base, struct part_channel, base);
	const struct part *part = part_of(base->bdev);

	channel->lower = bdev_channel(part->split->base);
	channel->offset = part->offset;
}

static int part_activate_wait(struct bdev *bdev, struct error *err)
{
	struct split *split = part_of(bdev)->split;

	mutex_lock_wait(&split->activation_lock);

	int rc = bdev_activate_wait(split->base, err);

	split->active_parts += rc == 0;
	mutex_unlock(&split->activation_lock);
	return rc;
}

static void part_deactivate_wait(struct bdev *bdev)
{
	struct split *split = part_of(bdev)->split;

	mutex_lock_wait(&split->activation_lock);
	if (--split->active_parts == 0)
		bdev_deactivate_wait(split->base);
	mutex_unlock(&split->activation_lock);
}

static int part_reset_wait(struct bdev *bdev)
{
	return bdev_reset_wait(bdev_of(part_of(bdev)->split->base));
}

static int part_extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	const struct part *part = part_of(bdev);

	return bdev_extent_wait(part->split->base, part->offset + offset, length);
}

static void part_describe(const struct bdev *bdev, json_t *specific)
{
	const struct part *part = part_of(bdev);

	json_object_set_new(specific, "split",
			    json_pack("{s:s, s:o}", "base_bdev", bdev_of(part->split->base)->name,
				      "offset_blocks",
				      rpc_json_u64(part->offset / bdev->block_size)));
}

static void part_destroy_wait(struct bdev *bdev)
{
	struct part *part = part_of(bdev);

	list_remove(&part->link);
	condition_broadcast(&part->split->part_gone);
	free(part);
}

static const struct bdev_ops part_ops = {
	.channel_size = sizeof(struct part_channel),
	.submit = part_submit,
	.channel_start = part_channel_start,
	.activate_wait = part_activate_wait,
	.deactivate_wait = part_deactivate_wait,
	.reset_wait = part_reset_wait,
	.extent_wait = part_extent_wait,
	.describe = part_describe,
	.destroy_wait = part_destroy_wait,
};

static int add_part_wait(struct split *split, uint32_t index, uint64_t size, struct error *err)
{
	const struct bdev *base = bdev_of(split->base);
	struct part *part = zalloc(sizeof(*part));
	struct bdev *bdev = &part->bdev;

	part->split = split;
	part->offset = index * size;
	*bdev = (struct bdev){
		.ops = &part_ops,
		.product_name = "Split Disk",
		.name = string_printf("%sp%u", base->name, index),
		.size = size,
		.block_size = base->block_size,
		.physical_block_size = base->physical_block_size,
		.unmap_granularity = base->unmap_granularity,
		.native_ops = base->native_ops,
		.native_fua = true,
		.read_only = base->read_only,
		.numa_node = base->numa_node,
		.height = base->height + 1,
	};
	/* The same part of the same disk has the same UUID after a restart. */
	AUTO_FREE char *range = string_printf("%" PRIu64 "+%" PRIu64, part->offset, size);

	uuid_generate_sha1(bdev->uuid, base->uuid, range, strlen(range));
	list_append(&split->parts, &part->link);

	int rc = bdev_register_wait(bdev, err);

	if (rc < 0) {
		free(bdev->name);
		part_destroy_wait(bdev);
	}
	return rc;
}

/* A split. */

static void lock_wait(struct split *split)
{
	split->references++;
	mutex_lock_wait(&split->lock);
}

/* Frees a split that has been deleted, if nobody else is waiting for it. */
static void unlock(struct split *split)
{
	mutex_unlock(&split->lock);
	if (--split->references == 0 && !list_is_linked(&split->link)) {
		free(split->base_name);
		free(split);
	}
}

static void dismantle_wait(struct split *split)
{
	for (struct part *part; (part = list_first(&split->parts, struct part, link));) {
		if (part->bdev.removing)
			condition_wait(&split->part_gone, WAIT_FOREVER);
		else
			bdev_unregister_wait(&part->bdev);
	}
	if (split->base)
		bdev_close_wait(split->base);
	split->base = NULL;
}

static void base_event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct split *split = arg;

	if (event != BDEV_EVENT_REMOVE)
		return;
	lock_wait(split);
	if (split->base == desc)
		dismantle_wait(split);
	unlock(split);
}

static int add_parts_wait(struct split *split, struct error *err)
{
	const struct bdev *base = bdev_of(split->base);
	uint64_t size =
		split->size_mb * MiB ?: round_down(base->size / split->count, base->block_size);

	if (size == 0 || size > base->size)
		return error_set(err, -EINVAL,
				 "its %" PRIu64
				 " bytes are too few; lower split_count or split_size_mb",
				 base->size);

	uint32_t count = MIN(split->count, base->size / size);
	int rc = 0;

	if (count < split->count)
		log_warning("bdev %s has room for only %u of %u parts", base->name, count,
			    split->count);
	for (uint32_t i = 0; i < count && rc == 0; i++)
		rc = add_part_wait(split, i, size, err);
	return rc;
}

/* Makes all of the parts or none. Does nothing without a base. */
static int build_wait(struct split *split, struct error *err)
{
	struct bdev *base = bdev_find(split->base_name);

	if (!base || split->base || !list_is_linked(&split->link))
		return 0;

	struct bdev_open_options options = {
		.access = base->read_only ? BDEV_ACCESS_CLAIM_READ : BDEV_ACCESS_CLAIM,
		.user = "its split",
		.event_wait = base_event_wait,
		.arg = split,
	};
	int rc = bdev_open_wait(base, &options, &split->base, err);

	if (rc < 0)
		split->base = NULL;
	else if ((rc = add_parts_wait(split, err)) < 0)
		dismantle_wait(split);
	return rc < 0 ? error_prefix(err, "cannot split bdev %s", split->base_name) : 0;
}

/* By the name in its declaration, or by any other name of its base. */
static struct split *find_split(const char *base_name)
{
	const struct bdev *base = bdev_find(base_name);
	struct split *split;

	list_for_each(split, &splits, link) {
		if (strcmp(split->base_name, base_name) == 0 ||
		    (base && bdev_find(split->base_name) == base))
			return split;
	}
	return NULL;
}

static void appeared_wait(struct bdev *bdev)
{
	struct split *split = find_split(bdev->name);
	struct error err;

	if (!split)
		return;
	lock_wait(split);
	if (build_wait(split, &err) < 0)
		log_error("%s", err.message);
	unlock(split);
}

static void delete_split_wait(struct split *split)
{
	lock_wait(split);
	dismantle_wait(split);
	list_remove(&split->link);
	unlock(split);
}

static void save_config(json_t *calls)
{
	const struct split *split;

	list_for_each(split, &splits, link) {
		rpc_config_add(calls, "bdev_split_create",
			       json_pack("{s:s, s:i, s:o}", "base_bdev", split->base_name,
					 "split_count", split->count, "split_size_mb",
					 rpc_json_u64(split->size_mb)));
	}
}

static void shutdown_wait(void)
{
	for (struct split *split; (split = list_first(&splits, struct split, link));)
		delete_split_wait(split);
}

static struct bdev_module module = {
	.appeared_wait = appeared_wait,
	.save_config = save_config,
	.shutdown_wait = shutdown_wait,
};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}

/* Methods. SPDK answers every failure of these with "invalid parameters". */

struct split_args {
	const char *base_bdev;
	uint32_t split_count;
	uint64_t split_size_mb;
};

static json_t *part_names(const struct split *split)
{
	json_t *names = json_array();
	const struct part *part;

	list_for_each(part, &split->parts, link)
		json_array_append_new(names, json_string(part->bdev.name));
	return names;
}

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct split_args *args = data;

	if (find_split(args->base_bdev))
		return error_set(err, RPC_INVALID_PARAMS,
				 "bdev %s is split already; call bdev_split_delete first",
				 args->base_bdev);

	struct split *split = zalloc(sizeof(*split));

	split->base_name = string_copy(args->base_bdev);
	split->count = args->split_count;
	split->size_mb = args->split_size_mb;
	list_init(&split->parts);
	list_append(&splits, &split->link);
	lock_wait(split);

	int rc = build_wait(split, err);

	if (rc < 0)
		list_remove(&split->link);
	else
		*result = part_names(split);
	unlock(split);
	return rc < 0 ? RPC_INVALID_PARAMS : 0;
}

RPC_METHOD(bdev_split_create, create_wait, struct split_args, RPC_RUNTIME | RPC_CHANGES,
	   "Splits a bdev into equal parts, now or when it appears, and returns their names.",
	   RPC_REQUIRED(base_bdev, "The bdev to split"),
	   RPC_REQUIRED(split_count, "The number of parts", RPC_RANGE(1, MAX_PARTS)),
	   RPC_OPTIONAL(split_size_mb, "Each part's size in MiB; by default they fill the base",
			RPC_RANGE(0, INT64_MAX / MiB)));

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	const struct split_args *args = data;
	struct split *split = find_split(args->base_bdev);

	(void)result;
	if (!split)
		return error_set(err, RPC_INVALID_PARAMS,
				 "bdev %s is not split; give the name of the base, not of a part",
				 args->base_bdev);
	delete_split_wait(split);
	return 0;
}

RPC_METHOD(bdev_split_delete, delete_wait, struct split_args, RPC_RUNTIME | RPC_CHANGES,
	   "Deletes the parts of a split bdev. The data stays on the base.",
	   RPC_REQUIRED(base_bdev, "The bdev that was split"));
