/*
 * An image's handle, and replacing it when Ceph has blocklisted its connection.
 *
 * Whoever breaks the lock of one image fences the whole connection, with all the others on it. Each
 * of those is opened again on a new one, and its requests are sent again. A writer goes on only if
 * its lock is still there to show that nobody else has written.
 */
#include "image.h"

#include <string.h>

#define RETRY_US 2000000

struct call {
	struct handle *handle;
	handle_job *job;
	void *arg;
	struct error *err;
};

static int run_job(void *arg)
{
	const struct call *call = arg;

	return call->job(call->handle, call->arg, call->err);
}

/* An idle image must hear of it too: its lock is anybody's to break until it has recovered. */
static void note_blocklisting(struct connection *connection)
{
	struct image *image;

	if (connection->is_blocklisted)
		return;
	connection->is_blocklisted = true;
	list_for_each(image, &connection->images, link)
		notice_post(&image->blocklisted);
}

static void use_handle(struct image *image, struct handle *handle)
{
	image->handle = handle;
	list_remove(&image->link);
	list_append(&handle->connection->images, &image->link);
}

static int call_wait(struct handle *handle, handle_job *job, void *arg, struct error *err)
{
	int rc = blocking_call_wait(run_job, &(struct call){handle, job, arg, err});

	if (rc == -EBLOCKLISTED)
		note_blocklisting(handle->connection);
	return rc;
}

static int open_job(struct handle *handle, void *arg, struct error *err)
{
	(void)arg;
	return handle_open(handle, err);
}

static int close_job(struct handle *handle, void *arg, struct error *err)
{
	(void)arg, (void)err;
	handle_close(handle);
	return 0;
}

static int take_back_job(struct handle *handle, void *old_owner, struct error *err)
{
	return handle_take_back_lock(handle, old_owner, err);
}

static int sign_job(struct handle *handle, void *arg, struct error *err)
{
	(void)arg;
	return handle_sign_lock(handle, err);
}

static void close_wait(struct handle *handle)
{
	call_wait(handle, close_job, NULL, NULL);
	connection_put_wait(handle->connection);
	free(handle);
}

static void header_changed(void *image)
{
	notice_post(&((struct image *)image)->changed);
}

static struct handle *open_wait(struct image *image, struct error *err)
{
	struct connection *connection = cluster_connection_wait(image->cluster, err);

	if (!connection)
		return NULL;

	struct handle *handle = zalloc(sizeof(*handle));

	*handle = (struct handle){.connection = connection,
				  .pool_name = image->pool_name,
				  .rbd_name = image->rbd_name,
				  .read_only = image->bdev.read_only,
				  .changed = header_changed,
				  .arg = image};
	if (!call_wait(handle, open_job, NULL, err))
		return handle;
	close_wait(handle);
	return NULL;
}

/* With the queues halted. An image that has gone keeps its old handle, which is of no use. */
static int replace_handle_wait(struct image *image, struct error *err)
{
	struct handle *old = image->handle, *new = open_wait(image, err);
	int rc = new ? 0 : err->code;

	if (new &&strncmp(new->info.block_name_prefix, old->info.block_name_prefix,
			  sizeof(old->info.block_name_prefix)) != 0)
		rc = error_set(err, -ENOENT, "another image has taken the name %s/%s",
			       image->pool_name, image->rbd_name);
	if (!rc && image->is_active && !image->is_fenced)
		rc = call_wait(new, take_back_job, old->lock_owner, err);
	if (!rc || rc == -ESTALE) {
		use_handle(image, new);
		close_wait(old);
		notice_post(&image->changed);
	} else if (new) {
		close_wait(new);
	}
	return rc;
}

/* After a failure the handle still names the predecessor's, for the next attempt. */
static int inherit_lock_wait(struct image *image, struct error *err)
{
	struct handle *handle = image->handle;
	char owner[LOCK_OWNER_SIZE];

	memcpy(owner, handle->lock_owner, sizeof(owner));

	int rc = call_wait(handle, take_back_job, owner, err);

	if (rc)
		memcpy(handle->lock_owner, owner, sizeof(owner));
	if (rc == -ESTALE)
		*handle->lock_owner = '\0';
	notice_post(&image->changed);
	return rc;
}

bool image_stop_awaiting_lock(struct image *image)
{
	if (!image->awaits_lock)
		return false;
	image->awaits_lock = false;
	close_fd(&image->heir_fd);
	return true;
}

int image_recover_wait(struct image *image, struct error *err)
{
	bool is_blocklisted = image->handle->connection->is_blocklisted;

	if (!is_blocklisted && !image->awaits_lock)
		return 0;
	take_over_changed(TAKE_OVER_REQUESTS, "a connection to Ceph");
	image_halt_wait(image);

	int rc = is_blocklisted ? replace_handle_wait(image, err) : inherit_lock_wait(image, err);

	if (rc && rc != -ESTALE && rc != -ENOENT)
		return rc;
	if (rc)
		log_error("bdev %s: %s, and %s. Requests fail until its guest or its store is "
			  "started again",
			  image->bdev.name,
			  is_blocklisted ? "Ceph has blocklisted us"
					 : "its lock has not passed to us",
			  err->message);
	else if (is_blocklisted)
		log_warning("bdev %s: Ceph has blocklisted us; it goes on with a new connection",
			    image->bdev.name);
	image_stop_awaiting_lock(image);
	image->is_fenced |= rc != 0;
	image_resume_wait(image);
	/* Without the note the lock still holds, but it cannot be taken back another time. */
	if (!rc && *image->handle->lock_owner && call_wait(image->handle, sign_job, NULL, err))
		log_warning("bdev %s: %s", image->bdev.name, err->message);
	return 0;
}

int image_call_wait(struct image *image, handle_job *job, void *arg, struct error *err)
{
	int rc = call_wait(image->handle, job, arg, err);

	if (rc != -EBLOCKLISTED)
		return rc;
	if (!image_recover_wait(image, err))
		return call_wait(image->handle, job, arg, err);
	notice_post(&image->blocklisted);
	return err->code;
}

void image_take_notice(struct image *image, struct notice *notice)
{
	ref_hold(&image->ref);
	store_release(notice->is_posted, false);
	condition_broadcast(&image->notice_taken);
}

/* The notice may be of a handle that has been replaced since; the queues know. */
static void follow_blocklisting_wait(struct message *message)
{
	struct image *image = container_of(message, struct image, blocklisted.message);
	struct error err;
	int rc = 0;

	image_take_notice(image, &image->blocklisted);
	if (take_over_is_arriving())
		take_over_yield_wait(TAKE_OVER_REQUESTS);
	if (!image->ref.going) {
		mutex_lock_wait(&image->ref.lock);
		if (!image->awaits_lock && image_is_halted_wait(image))
			note_blocklisting(image->handle->connection);
		rc = image_recover_wait(image, &err);
		mutex_unlock(&image->ref.lock);
	}
	if (rc && !image->is_resting) {
		log_limited(&image->log_limit, LOG_LEVEL_ERROR, "bdev %s: requests wait for %s: %s",
			    image->bdev.name, image->awaits_lock ? "its lock" : "a new connection",
			    err.message);
		image->is_resting = true;
		fiber_sleep_wait(RETRY_US);
		image->is_resting = false;
		notice_post(&image->blocklisted);
	}
	ref_release(&image->ref);
}

int image_open_wait(struct image *image, struct error *err)
{
	image->blocklisted.message.deliver_wait = follow_blocklisting_wait;

	struct handle *handle = open_wait(image, err);

	/* Nobody may have used the cluster's connection since it was blocklisted. */
	if (!handle && err->code == -EBLOCKLISTED)
		handle = open_wait(image, err);
	if (!handle)
		return err->code;
	use_handle(image, handle);
	return 0;
}

/* A notice may come until the handle is closed, and finds the image going. */
void image_close_wait(struct image *image)
{
	ref_retire(&image->ref);
	ref_drain_wait(&image->ref);
	image_stop_awaiting_lock(image);
	list_remove(&image->link);
	if (image->handle)
		close_wait(image->handle);
	while (load_acquire(image->changed.is_posted) || load_acquire(image->blocklisted.is_posted))
		condition_wait(&image->notice_taken, WAIT_FOREVER);
}
