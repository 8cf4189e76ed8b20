/* The life of an RBD bdev, and the methods for that. */
#include "image.h"

#include <penstock/bdev_rpc.h>
#include <penstock/env.h>
#include <string.h>

#define LOCK_PATIENCE_S 5
#define LOCK_RETRY_US 100000

/* On a helper thread. */

static int stat_job(struct handle *handle, void *arg, struct error *err)
{
	(void)arg;
	return handle_stat(handle, err);
}

static int grow_job(struct handle *handle, void *size, struct error *err)
{
	return handle_grow(handle, *(uint64_t *)size, err);
}

/* Another host may have written to the image since it was opened here. */
static int lock_job(struct handle *handle, void *arg, struct error *err)
{
	int rc = ceph.rbd_invalidate_cache(handle->image);

	(void)arg;
	if (rc)
		return handle_failed(handle, "drop the cache of", rc, err);
	return handle->read_only ? 0 : handle_lock(handle, err);
}

static int unlock_job(struct handle *handle, void *arg, struct error *err)
{
	(void)arg;
	return handle_unlock(handle, err);
}

/* On the control thread. */

static uint64_t size_of(const struct image *image)
{
	return round_down(image->handle->info.size, image->bdev.block_size);
}

/* The image is not locked while its users are told, since they may be waiting for its recovery. */
static int resize_wait(struct image *image, handle_job *job, uint64_t size, struct error *err)
{
	ref_hold(&image->bdev.ref);
	mutex_lock_wait(&image->resize_lock);
	mutex_lock_wait(&image->ref.lock);

	int rc = image_call_wait(image, job, &size, err);

	size = size_of(image);
	mutex_unlock(&image->ref.lock);
	if (!rc)
		rc = bdev_resize_wait(&image->bdev, size, err);
	mutex_unlock(&image->resize_lock);
	ref_release(&image->bdev.ref);
	return rc;
}

/* Ceph tells us of a change, but perhaps not before the operator who made it does. */
static int rescan_wait(struct bdev *bdev, struct error *err)
{
	return resize_wait(image_of(bdev), stat_job, 0, err);
}

static void follow_change_wait(struct message *message)
{
	struct image *image = container_of(message, struct image, changed.message);
	struct error err;

	image_take_notice(image, &image->changed);
	take_over_yield_wait(TAKE_OVER_OBJECTS);
	if (list_is_linked(&image->bdev.link) && !image->bdev.ref.going &&
	    resize_wait(image, stat_job, 0, &err))
		log_error("%s", err.message);
	ref_release(&image->ref);
}

static void unfence_wait(struct image *image)
{
	if (image->handle->connection->is_blocklisted)
		return;
	if (image_stop_awaiting_lock(image) || image->is_fenced) {
		image->is_fenced = false;
		image_resume_wait(image);
	}
}

static int try_lock_wait(struct image *image, struct error *err)
{
	mutex_lock_wait(&image->ref.lock);

	int rc = image_call_wait(image, lock_job, NULL, err);

	image->is_active = !rc && !image->bdev.read_only;
	if (image->is_active)
		take_over_changed(TAKE_OVER_CONNECTIONS, "the lock of an RBD image");
	unfence_wait(image);
	mutex_unlock(&image->ref.lock);
	return rc;
}

/* The lock follows after the commit. */
static int activate_in_successor(struct image *image, struct error *err)
{
	if (!image->was_active && !image->bdev.read_only)
		return error_set(err, -EBUSY, "bdev %s: the running daemon lacks its lock",
				 image->bdev.name);
	image->is_active = image->was_active;
	return 0;
}

/* The holder may be about to let go, as a migration's source is. */
static int activate_wait(struct bdev *bdev, struct error *err)
{
	uint64_t deadline_ticks = env_ticks() + LOCK_PATIENCE_S * env_ticks_per_second();
	int rc;

	if (take_over_is_arriving())
		return activate_in_successor(image_of(bdev), err);
	while ((rc = try_lock_wait(image_of(bdev), err)) == -EBUSY &&
	       env_ticks() < deadline_ticks && !bdev_is_stopping() &&
	       !take_over_holds(TAKE_OVER_OBJECTS))
		fiber_sleep_wait(LOCK_RETRY_US);
	return rc ? error_prefix(err, "bdev %s", bdev->name) : 0;
}

static void deactivate_wait(struct bdev *bdev)
{
	struct image *image = image_of(bdev);
	struct error err;

	if (take_over_is_arriving()) {
		image->is_active = false;
		return;
	}
	mutex_lock_wait(&image->ref.lock);
	/* The predecessor's lock would otherwise stay in the next writer's way. */
	if (image->awaits_lock)
		image_recover_wait(image, &err);
	image->is_active = false;
	if (image_call_wait(image, unlock_job, NULL, &err))
		log_warning("bdev %s: %s; its next writer may wait for it", bdev->name,
			    err.message);
	unfence_wait(image);
	mutex_unlock(&image->ref.lock);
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

	take_over_remove(&image->part);
	image_close_wait(image);
	cluster_put_wait(image->cluster);
	free(image->queues);
	free(image->pool_name);
	free(image->rbd_name);
	free(image);
}

static const struct bdev_ops image_ops = {
	.submit = image_submit,
	.rescan_wait = rescan_wait,
	.activate_wait = activate_wait,
	.deactivate_wait = deactivate_wait,
	.describe = describe,
	.save_config = save_config,
	.destroy_wait = destroy_wait,
	.hands_over = true,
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
	image->queues = zalloc_aligned(reactor_count() * sizeof(*image->queues));
	image->changed.message.deliver_wait = follow_change_wait;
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
	int rc = image_open_wait(image, err);
	AUTO_FREE char *name = args->name ? string_copy(args->name) : choose_name();

	image->bdev.name = string_copy(name);
	if (!rc) {
		const rbd_image_info_t *info = &image->handle->info;

		image->bdev.size = size_of(image);
		image->bdev.unmap_granularity = info->obj_size;
		/* The prefix of its objects' names holds the image's ID, which no later image gets.
		 */
		bdev_set_origin(&image->bdev, info->block_name_prefix,
				strnlen(info->block_name_prefix, sizeof(info->block_name_prefix)));
		rc = image_inherit(image, err);
	}
	if (!rc) {
		take_over_add(&image->part, &image_take_over_ops, name);
		rc = bdev_register_wait(&image->bdev, err);
	}
	if (rc) {
		char *own_name = image->bdev.name; /* a recovery may use it until then */

		destroy_wait(&image->bdev);
		free(own_name);
		return rc;
	}
	*result = json_string(name);
	return 0;
}

RPC_METHOD(
	bdev_rbd_create, create_wait, struct create_args,
	RPC_RUNTIME | RPC_GUARDED |
		RPC_MAKES(bdev_kind, "name", .needs = &cluster_kind, .needs_param = "cluster_name",
			  .is_remote = rpc_always_remote),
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
	return resize_wait(image_of(bdev), grow_job, args->new_size * MiB, err);
}

RPC_METHOD(bdev_rbd_resize, grow_wait, struct resize_args, RPC_RUNTIME,
	   "Makes an RBD bdev's image larger.", RPC_REQUIRED(name, "The bdev"),
	   RPC_REQUIRED(new_size, "In MiB", RPC_RANGE(1, INT64_MAX / MiB)));

BDEV_DELETE_METHOD(bdev_rbd_delete, image_ops, "Deletes an RBD bdev. The image stays.");
