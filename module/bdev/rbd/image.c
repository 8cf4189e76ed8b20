/* Opening, resizing and closing an RBD image, and the methods for that. */
#include "image.h"

#include <penstock/bdev_rpc.h>
#include <penstock/env.h>
#include <string.h>

/* On a helper thread: any of these may wait for as long as the cluster is down. */

struct call {
	struct image *image;
	uint64_t size;
	struct error *err;
};

static int failed(const struct call *call, const char *action, int rc)
{
	return error_set(call->err, rc, "cannot %s RBD image %s/%s: %s", action,
			 call->image->pool_name, call->image->rbd_name, strerror(-rc));
}

static bool is_set_to(const rbd_config_option_t *options, int count, const char *name,
		      const char *value)
{
	for (int i = 0; i < count; i++)
		if (!strcmp(options[i].name, name))
			return !strcmp(options[i].value, value);
	return false;
}

/* A pool or an image can carry options, and those override ours. */
static int check_cache(const struct call *call)
{
	rbd_config_option_t options[512];
	int count = ARRAY_SIZE(options);
	int rc = ceph.rbd_config_image_list(call->image->handle, options, &count);

	if (rc < 0)
		return failed(call, "read the options of", rc);

	bool safe = (is_set_to(options, count, "rbd_cache", "false") ||
		     is_set_to(options, count, "rbd_cache_policy", "writethrough")) &&
		    is_set_to(options, count, "rbd_persistent_cache_mode", "disabled");

	ceph.rbd_config_image_list_cleanup(options, count);
	if (safe)
		return 0;
	return error_set(
		call->err, -EINVAL,
		"RBD image %s/%s has a write-back cache, which would lose completed writes; remove rbd_cache_policy and rbd_persistent_cache_mode with 'rbd config'",
		call->image->pool_name, call->image->rbd_name);
}

static int read_size(void *arg)
{
	struct call *call = arg;
	struct image *image = call->image;
	int rc = ceph.rbd_stat(image->handle, &image->info, sizeof(image->info));

	call->size = round_down(image->info.size, image->bdev.block_size);
	return rc ? failed(call, "read the size of", rc) : 0;
}

/* On one of librbd's threads. */
static void header_changed(void *arg)
{
	struct image *image = arg;

	if (!__atomic_exchange_n(&image->change_posted, true, __ATOMIC_ACQ_REL))
		control_post(&image->changed);
}

static int open_image(void *arg)
{
	struct call *call = arg;
	struct image *image = call->image;
	int rc = ceph.rados_ioctx_create(image->cluster->rados, image->pool_name, &image->pool);

	if (rc)
		return failed(call, "find the pool of", rc);
	rc = (image->bdev.read_only ? ceph.rbd_open_read_only : ceph.rbd_open)(
		image->pool, image->rbd_name, &image->handle, NULL);
	if (rc)
		return failed(call, "open", rc);
	image->watching =
		!ceph.rbd_update_watch(image->handle, &image->watch, header_changed, image);
	rc = check_cache(call);
	return rc ? rc : read_size(call);
}

static int close_image(void *arg)
{
	struct image *image = arg;

	if (image->watching)
		ceph.rbd_update_unwatch(image->handle, image->watch);
	if (image->handle)
		ceph.rbd_close(image->handle);
	if (image->pool)
		ceph.rados_ioctx_destroy(image->pool);
	return 0;
}

static int ignore_progress(uint64_t done, uint64_t total, void *arg)
{
	(void)done, (void)total, (void)arg;
	return 0;
}

static int grow_image(void *arg)
{
	struct call *call = arg;
	int rc = ceph.rbd_resize2(call->image->handle, call->size, false, ignore_progress, NULL);

	return rc ? failed(call, "resize", rc) : read_size(call);
}

static int drop_cache(void *arg)
{
	int rc = ceph.rbd_invalidate_cache(((struct call *)arg)->image->handle);

	return rc ? failed(arg, "drop the cache of", rc) : 0;
}

/* On the control thread. */

/* `run` leaves the image's size in the call. */
static int resize_wait(struct image *image, int (*run)(void *call), uint64_t size,
		       struct error *err)
{
	struct call call = {image, size, err};

	bdev_hold(&image->bdev);
	mutex_lock_wait(&image->resize_lock);

	int rc = blocking_call_wait(run, &call);

	if (!rc)
		rc = bdev_resize_wait(&image->bdev, call.size, err);
	mutex_unlock(&image->resize_lock);
	bdev_release(&image->bdev);
	return rc;
}

static void follow_change_wait(struct message *message)
{
	struct image *image = container_of(message, struct image, changed);
	struct error err;

	store_release(image->change_posted, false);
	condition_broadcast(&image->change_seen);
	if (list_is_linked(&image->bdev.link) && !image->bdev.ref.going &&
	    resize_wait(image, read_size, 0, &err))
		log_error("%s", err.message);
}

/* Another host may have written to the image since it was opened here. */
static int activate_wait(struct bdev *bdev, struct error *err)
{
	return blocking_call_wait(drop_cache, &(struct call){.image = image_of(bdev), .err = err});
}

static json_t *location(const struct image *image, bool with_secrets)
{
	json_t *params =
		json_pack("{ss ss}", "pool_name", image->pool_name, "rbd_name", image->rbd_name);

	cluster_add_params(image->cluster, params, with_secrets);
	return params;
}

static void describe(const struct bdev *bdev, json_t *specific)
{
	json_object_set_new(specific, "rbd", location(image_of(bdev), false));
}

static void save_config(const struct bdev *bdev, json_t *calls)
{
	json_t *params =
		json_pack("{ss si so sb}", "name", bdev->name, "block_size", bdev->block_size,
			  "uuid", rpc_json_uuid(bdev->uuid), "read_only", bdev->read_only);

	json_object_update_new(params, location(image_of(bdev), true));
	config_call(calls, "bdev_rbd_create", params);
}

static void destroy_wait(struct bdev *bdev)
{
	struct image *image = image_of(bdev);

	blocking_call_wait(close_image, image);
	while (load_acquire(image->change_posted))
		condition_wait(&image->change_seen, WAIT_FOREVER);
	cluster_put_wait(image->cluster);
	free(image->pool_name);
	free(image->rbd_name);
	free(image);
}

static const struct bdev_ops image_ops = {
	.channel_size = sizeof(struct image_channel),
	.submit = image_submit,
	.activate_wait = activate_wait,
	.describe = describe,
	.save_config = save_config,
	.destroy_wait = destroy_wait,
};

struct create_args {
	const char *name, *user_id, *pool_name, *rbd_name, *cluster_name;
	uint32_t block_size;
	json_t *config;
	uuid_t uuid;
	bool read_only;
};

static char *choose_name(void)
{
	for (unsigned number = 0;; number++) {
		char *name = string_printf("Ceph%u", number);

		if (bdev_name_is_free(name))
			return name;
		free(name);
	}
}

static struct image *new_image(const struct create_args *args, struct cluster *cluster)
{
	struct image *image = zalloc(sizeof(*image));

	image->cluster = cluster;
	image->pool_name = string_copy(args->pool_name);
	image->rbd_name = string_copy(args->rbd_name);
	image->changed.deliver_wait = follow_change_wait;
	/* Ceph acknowledges what every replica has stored, so there is nothing to flush. */
	image->bdev = (struct bdev){
		.ops = &image_ops,
		.product_name = "Ceph Rbd Disk",
		.block_size = args->block_size,
		.native_ops =
			BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_UNMAP) | BIT(BDEV_WRITE_ZEROES),
		.native_fua = true,
		.read_only = args->read_only,
		.numa_node = ENV_ANY_NODE,
		/* librbd copies a write whole, and counts any request in an int. */
		.limits = {.max_transfer = 16 * MiB, .max_unmap = GiB, .max_write_zeroes = GiB},
	};
	uuid_copy(image->bdev.uuid, args->uuid);
	return image;
}

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct cluster_options own = {.user_id = args->user_id, .config_param = args->config};

	if (bdev_check_block_size("block_size", args->block_size, err))
		return err->code;

	struct cluster *cluster = args->cluster_name ? cluster_get(args->cluster_name, err)
						     : cluster_connect_wait(&own, err);

	if (!cluster)
		return err->code;

	struct image *image = new_image(args, cluster);
	struct call call = {.image = image, .err = err};
	int rc = blocking_call_wait(open_image, &call);
	AUTO_FREE char *name = args->name ? string_copy(args->name) : choose_name();

	image->bdev.name = string_copy(name);
	image->bdev.size = call.size;
	image->bdev.unmap_granularity = image->info.obj_size;
	/* The prefix of its objects' names holds the image's ID, which no later image gets. */
	bdev_set_origin(
		&image->bdev, image->info.block_name_prefix,
		strnlen(image->info.block_name_prefix, sizeof(image->info.block_name_prefix)));
	if (!rc)
		rc = bdev_register_wait(&image->bdev, err);
	if (rc) {
		free(image->bdev.name);
		destroy_wait(&image->bdev);
		return rc;
	}
	*result = json_string(name);
	return 0;
}

RPC_METHOD(
	bdev_rbd_create, create_wait, struct create_args,
	RPC_RUNTIME | RPC_MAKES(bdev_kind, "name", .needs = &cluster_kind,
				.needs_param = "cluster_name", .is_remote = rpc_always_remote),
	"Creates a bdev on a Ceph RBD image, and returns its name.",
	RPC_OPTIONAL(name, "The new bdev's name; Ceph0, Ceph1 and so on by default"),
	RPC_REQUIRED(pool_name, "The image's pool"), RPC_REQUIRED(rbd_name, "The image"),
	RPC_REQUIRED(block_size, "In bytes: a power of two, 512 or more"),
	RPC_OPTIONAL(cluster_name, "A registered cluster; without one the bdev connects by itself"),
	RPC_OPTIONAL(user_id, "For its own connection: the Ceph user; admin by default"),
	RPC_OPTIONAL(config,
		     "For its own connection: an object of Ceph's options, in place of its files"),
	RPC_OPTIONAL(uuid, "Random by default"), RPC_OPTIONAL(read_only, "Refuse writes"));

struct resize_args {
	const char *name;
	uint64_t new_size;
};

static int grow_wait(const void *data, json_t **result, struct error *err)
{
	const struct resize_args *args = data;
	struct bdev *bdev = bdev_get_of_kind(args->name, &image_ops, err);

	(void)result;
	if (!bdev)
		return err->code;
	if (args->new_size * MiB < bdev->size)
		return error_set(err, -EINVAL,
				 "bdev %s can only grow, and new_size is below its size",
				 bdev->name);
	return resize_wait(image_of(bdev), grow_image, args->new_size * MiB, err);
}

RPC_METHOD(bdev_rbd_resize, grow_wait, struct resize_args, RPC_RUNTIME,
	   "Makes an RBD bdev's image larger.", RPC_REQUIRED(name, "The bdev"),
	   RPC_REQUIRED(new_size, "In MiB", RPC_RANGE(1, INT64_MAX / MiB)));

BDEV_DELETE_METHOD(bdev_rbd_delete, image_ops, "Deletes an RBD bdev. The image stays.");
