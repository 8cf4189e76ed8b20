/* The life of a file bdev, on the control thread. */
#include "file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <penstock/app.h>
#include <penstock/env.h>
#include <penstock/rpc.h>
#include <string.h>

#define LOCK_PATIENCE_S 5
#define LOCK_RETRY_US 5000

static int refuse_used(const char *path, struct error *err)
{
	return error_set(
		err, -EBUSY,
		"%s is in use on this host: it or a partition of it is mounted, is swap, or is under another device (see lsblk and losetup); release it, or set readonly",
		path);
}

static int lock_image(void *arg)
{
	struct file_disk *disk = arg;
	int rc = image_lock(&disk->image, &disk->claim_fd);

	if (rc < 0)
		return rc;
	file_inherit_failure(disk);
	/* Another host may have written since these pages were cached. */
	if (!disk->image.direct)
		posix_fadvise(disk->image.fd, 0, 0, POSIX_FADV_DONTNEED);
	return 0;
}

static int unlock_image(void *arg)
{
	struct file_disk *disk = arg;

	if (file_sync(disk) == 0 || load_once(disk->failure_marked))
		image_unlock(&disk->image, &disk->claim_fd);
	else
		log_error(
			"bdev %s: %s stays locked, since its next writer could not learn of the failed flush",
			disk->bdev.name, disk->path);
	return 0;
}

/* A successor that has been told how the lock stands may share it by now. */
static void begin_changing_lock_wait(struct file_disk *disk)
{
	take_over_changed(TAKE_OVER_CONNECTIONS, "a file's lock");
	take_over_yield_wait(TAKE_OVER_REQUESTS);
	disk->is_changing_lock = true;
}

static int activate_wait(struct bdev *bdev, struct error *err)
{
	struct file_disk *disk = file_disk_of(bdev);
	uint64_t deadline_ticks = env_ticks() + LOCK_PATIENCE_S * env_ticks_per_second();
	int rc;

	if (disk->opened_read_only || take_over_is_arriving())
		return 0;
	begin_changing_lock_wait(disk);
	while (((rc = blocking_call_wait(lock_image, disk)) == -EAGAIN || rc == -EBUSY) &&
	       env_ticks() < deadline_ticks)
		fiber_sleep_wait(LOCK_RETRY_US);
	disk->is_changing_lock = false;
	if (rc == -EAGAIN)
		return error_set(
			err, -EBUSY,
			"bdev %s: %s is locked by another program or bdev, which did not let go within %d s; stop that one first",
			bdev->name, disk->path, LOCK_PATIENCE_S);
	if (rc == -EBUSY) {
		refuse_used(disk->path, err);
		return error_prefix(err, "bdev %s", bdev->name);
	}
	if (rc < 0)
		return error_set(
			err, rc,
			"bdev %s: cannot lock %s: %s; keep it on a file system that has locks",
			bdev->name, disk->path, strerror(-rc));
	return 0;
}

static void deactivate_wait(struct bdev *bdev)
{
	struct file_disk *disk = file_disk_of(bdev);

	if (disk->opened_read_only || take_over_is_arriving())
		return;
	begin_changing_lock_wait(disk);
	blocking_call_wait(unlock_image, disk);
	disk->is_changing_lock = false;
}

static int clear_failure(void *arg)
{
	struct file_disk *disk = arg;
	int rc = file_forget_failure(disk);

	if (rc == 0 && !disk->bdev.activations)
		image_unlock(&disk->image, &disk->claim_fd);
	return rc;
}

int file_clear_failure_wait(struct bdev *bdev, struct error *err)
{
	struct file_disk *disk = file_disk_of(bdev);

	bdev_pause_wait(bdev);
	if (load_once(disk->sync_failed))
		bdev_tell_unaware_users(bdev, load_once(disk->failed_ticks));

	int rc = blocking_call_wait(clear_failure, disk);

	if (rc < 0)
		error_set(err, rc, "bdev %s: cannot remove the mark of a failed flush from %s: %s",
			  bdev->name, disk->path, strerror(-rc));
	bdev_resume_wait(bdev);
	return rc;
}

static int open_wait(struct bdev *bdev, struct error *err)
{
	(void)bdev;
	(void)err;
	file_queues_start_wait();
	return 0;
}

/* A question about a range, or about the size, for a helper thread. */
struct query {
	const struct image *image;
	uint64_t offset, length;
};

static int query_extent(void *arg)
{
	struct query *query = arg;

	return image_extent(query->image, query->offset, &query->length);
}

static int query_size(void *arg)
{
	struct query *query = arg;

	return image_size(query->image, &query->length);
}

static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	struct query query = {&file_disk_of(bdev)->image, offset, *length};
	int rc = blocking_call_wait(query_extent, &query);

	*length = query.length;
	return rc;
}

static bool cache_id(const struct bdev *bdev, uuid_t id)
{
	const struct file_disk *disk = file_disk_of(bdev);
	uint32_t clearings = load_once(disk->clearing_count);

	uuid_copy(id, disk->image.cache_id);
	if (clearings)
		uuid_generate_sha1(id, disk->image.cache_id, (const char *)&clearings,
				   sizeof(clearings));
	return !uuid_is_null(disk->image.cache_id) && !load_once(disk->sync_failed);
}

static int measure_wait(const struct file_disk *disk, uint64_t *size, struct error *err)
{
	struct query query = {.image = &disk->image};
	uint32_t block_size = disk->image.block_size;
	int rc = blocking_call_wait(query_size, &query);

	if (rc < 0)
		return error_set(err, rc, "cannot find the size of %s: %s", disk->path,
				 strerror(-rc));
	if (query.length == 0 || query.length % block_size)
		return error_set(
			err, -EINVAL,
			"%s has %" PRIu64
			" bytes, which is not one or more whole blocks of %u; extend it with truncate(1)",
			disk->path, query.length, block_size);
	*size = query.length;
	return 0;
}

int file_rescan_wait(struct bdev *bdev, struct error *err)
{
	uint64_t size = 0;

	bdev_hold(bdev);

	int rc = measure_wait(file_disk_of(bdev), &size, err);

	if (rc == 0 && size != bdev->size)
		rc = bdev_resize_wait(bdev, size, err);
	bdev_release(bdev);
	return rc;
}

static void describe(const struct bdev *bdev, json_t *specific)
{
	const struct file_disk *disk = file_disk_of(bdev);
	json_t *details =
		json_pack("{s:s, s:b}", "filename", disk->path, "direct", disk->image.direct);

	if (bdev->ops == &file_aio_ops)
		json_object_update_new(details,
				       json_pack("{s:b, s:b, s:b, s:b}", "block_size_override",
						 disk->block_size_given, "readonly",
						 disk->opened_read_only, "fallocate",
						 disk->aio_fallocate, "nowait", false));
	if (disk->image.needs_stable_buffers)
		json_object_set_new(details, "bounced", json_true());
	if (load_once(disk->sync_failed))
		json_object_set_new(details, "flush_failed", json_true());
	json_object_set_new(specific, bdev->ops == &file_aio_ops ? "aio" : "uring", details);
}

static void save_config(const struct bdev *bdev, json_t *calls)
{
	const struct file_disk *disk = file_disk_of(bdev);
	bool aio = bdev->ops == &file_aio_ops;
	json_t *params = json_pack("{s:s, s:i, s:o, s:o}", "name", bdev->name, "block_size",
				   bdev->block_size, "filename", rpc_json_path(disk->path), "uuid",
				   rpc_json_uuid(bdev->uuid));

	if (aio || disk->opened_read_only)
		json_object_set_new(params, "readonly", json_boolean(disk->opened_read_only));
	if (aio)
		json_object_set_new(params, "fallocate", json_boolean(disk->aio_fallocate));
	file_note_network(disk, params);
	config_call(calls, aio ? "bdev_aio_create" : "bdev_uring_create", params);
}

static int close_image(void *arg)
{
	struct file_disk *disk = arg;

	close_fd(&disk->claim_fd);
	close_fd(&disk->image.fd);
	return 0;
}

static void destroy_wait(struct bdev *bdev)
{
	struct file_disk *disk = file_disk_of(bdev);
	struct error err;

	take_over_remove(&disk->take_over);
	/* The source of a migration is deleted too, and its guest has yet to hear. */
	if (disk->sync_failed && app_is_stopping()) {
		error_set(&err, -EIO, "%s could not be flushed, so writes to it may be lost",
			  disk->path);
		app_fail_at_exit(&err);
	} else if (disk->failure_told) {
		blocking_call_wait(clear_failure, disk);
	}
	blocking_call_wait(close_image, disk);
	pthread_mutex_destroy(&disk->sync_lock);
	free(disk->path);
	free(disk);
}

#define FILE_OPS                                                                              \
	{                                                                                     \
		.channel_size = sizeof(struct file_channel), .submit = file_submit,           \
		.open_wait = open_wait, .channel_start = file_channel_start,                  \
		.activate_wait = activate_wait, .deactivate_wait = deactivate_wait,           \
		.extent_wait = extent_wait, .describe = describe, .save_config = save_config, \
		.cache_id = cache_id, .rescan_wait = file_rescan_wait, .hands_over = true,    \
		.destroy_wait = destroy_wait,                                                 \
	}

const struct bdev_ops file_uring_ops = FILE_OPS;
const struct bdev_ops file_aio_ops = FILE_OPS;

struct opening {
	struct file_disk *disk;
	const struct file_options *options;
	struct error *err;
};

static int open_image(void *arg)
{
	const struct opening *opening = arg;
	const struct file_options *options = opening->options;
	struct image *image = &opening->disk->image;
	int rc = file_was_on_network(options->identity)
			 ? file_check_mounted(options->filename, opening->err)
			 : 0;

	if (rc == 0)
		rc = image_open(image, options->filename, options->readonly, options->block_size,
				opening->err);
	opening->disk->is_on_network = rc == 0 && image_is_on_network(image);
	if (rc == 0 && !options->readonly && image_is_used_by_host(image))
		return refuse_used(options->filename, opening->err);
	if (rc == 0)
		image_find_place(image, &opening->disk->bdev.place);
	return rc;
}

static int open_new_wait(struct file_disk *disk, const struct file_options *options,
			 struct error *err)
{
	return blocking_call_wait(open_image, &(struct opening){disk, options, err})
		?: file_guard_format_wait(disk, err) ?: measure_wait(disk, &disk->bdev.size, err);
}

static void describe_image(struct bdev *bdev, const struct image *image)
{
	const struct image_origin *origin = &image->origin;

	/* The inode's number alone passes to the next file that is made. */
	if (origin->birth_s || origin->attachment || !uuid_is_null(origin->handle))
		bdev_set_origin(bdev, origin, sizeof(*origin));
	bdev->block_size = image->block_size;
	bdev->physical_block_size = image->physical_block_size;
	bdev->limits.alignment = image->alignment;
	bdev->limits.stable_buffers = image->needs_stable_buffers;
	if (is_power_of_two(image->hole_alignment) && image->hole_alignment <= MiB)
		bdev->unmap_granularity = MAX(image->hole_alignment, image->physical_block_size);
	bdev->native_ops = BIT(BDEV_READ);
	if (!bdev->read_only)
		bdev->native_ops |= BIT(BDEV_WRITE) | BIT(BDEV_FLUSH) | BIT(BDEV_UNMAP) |
				    BIT(BDEV_WRITE_ZEROES);
	/* On cached pages, RWF_DSYNC could take the error that is due to the next flush. */
	bdev->native_fua = image->direct;
	/* No lock reaches a device's other hosts, or for certain those of a remote file. */
	bdev->exclusive = !image->is_device && !uuid_is_null(image->cache_id);
}

int file_create_wait(const struct file_options *options, const struct bdev_ops *ops,
		     struct error *err)
{
	struct file_disk *disk = zalloc(sizeof(*disk));
	struct bdev *bdev = &disk->bdev;

	disk->image.fd = disk->claim_fd = -1;
	disk->path = string_copy(options->filename);
	disk->opened_read_only = options->readonly;
	disk->block_size_given = options->block_size != 0;
	disk->aio_fallocate = options->fallocate;
	pthread_mutex_init(&disk->sync_lock, NULL);
	list_init(&disk->sync_turns);
	bdev->ops = ops;
	bdev->product_name = ops == &file_aio_ops ? "AIO disk" : "URING bdev";
	bdev->name = string_copy(options->name);
	bdev->read_only = options->readonly;
	bdev->numa_node = ENV_ANY_NODE;
	uuid_copy(bdev->uuid, options->uuid);

	int rc = file_inherit(disk) ? 0 : open_new_wait(disk, options, err);

	if (rc == 0) {
		take_over_add(&disk->take_over, &file_take_over_ops, bdev->name);
		describe_image(bdev, &disk->image);
		rc = bdev_register_wait(bdev, err);
	}
	if (rc < 0) {
		free(bdev->name);
		destroy_wait(bdev);
	}
	return rc;
}

static struct bdev_module module = {.shutdown_wait = file_queues_stop_wait};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}
