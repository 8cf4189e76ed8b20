/* Opening, measuring, growing and closing an image. */
#include "handle.h"

#include <string.h>

int handle_failed(const struct handle *handle, const char *action, int rc, struct error *err)
{
	return error_set(err, rc, "cannot %s RBD image %s/%s: %s", action, handle->pool_name,
			 handle->rbd_name,
			 rc == -EBLOCKLISTED
				 ? "Ceph has blocklisted us; see 'ceph osd blocklist ls'"
				 : strerror(-rc));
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
static int check_cache(const struct handle *handle, struct error *err)
{
	rbd_config_option_t options[512];
	int count = ARRAY_SIZE(options);
	int rc = ceph.rbd_config_image_list(handle->image, options, &count);

	if (rc < 0)
		return handle_failed(handle, "read the options of", rc, err);

	bool safe = (is_set_to(options, count, "rbd_cache", "false") ||
		     is_set_to(options, count, "rbd_cache_policy", "writethrough")) &&
		    is_set_to(options, count, "rbd_persistent_cache_mode", "disabled");

	ceph.rbd_config_image_list_cleanup(options, count);
	if (safe)
		return 0;
	return error_set(
		err, -EINVAL,
		"RBD image %s/%s has a write-back cache, which would lose completed writes; remove rbd_cache_policy and rbd_persistent_cache_mode with 'rbd config'",
		handle->pool_name, handle->rbd_name);
}

int handle_stat(struct handle *handle, struct error *err)
{
	int rc = ceph.rbd_stat(handle->image, &handle->info, sizeof(handle->info));

	return rc ? handle_failed(handle, "read the size of", rc, err) : 0;
}

int handle_open(struct handle *handle, struct error *err)
{
	int rc = ceph.rados_ioctx_create(handle->connection->rados, handle->pool_name,
					 &handle->pool);

	if (rc)
		return handle_failed(handle, "find the pool of", rc, err);
	rc = (handle->read_only ? ceph.rbd_open_read_only : ceph.rbd_open)(
		handle->pool, handle->rbd_name, &handle->image, NULL);
	if (rc)
		return handle_failed(handle, "open", rc, err);
	handle->watching =
		!ceph.rbd_update_watch(handle->image, &handle->watch, handle->changed, handle->arg);
	return check_cache(handle, err) ?: handle_stat(handle, err);
}

void handle_close(struct handle *handle)
{
	if (handle->watching)
		ceph.rbd_update_unwatch(handle->image, handle->watch);
	if (handle->image)
		ceph.rbd_close(handle->image);
	if (handle->pool)
		ceph.rados_ioctx_destroy(handle->pool);
}

static int ignore_progress(uint64_t done, uint64_t total, void *arg)
{
	(void)done, (void)total, (void)arg;
	return 0;
}

int handle_grow(struct handle *handle, uint64_t size, struct error *err)
{
	int rc = ceph.rbd_resize2(handle->image, size, false, ignore_progress, NULL);

	/* librbd takes a free lock for that, and would not give it to the next writer. */
	if (!*handle->lock_owner)
		handle_unlock(handle, NULL);
	return rc ? handle_failed(handle, "resize", rc, err) : handle_stat(handle, err);
}
