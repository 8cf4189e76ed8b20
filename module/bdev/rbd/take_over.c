/*
 * An image's part in a take-over. A connection to Ceph cannot pass, so the successor has opened the
 * image on its own.
 *
 * Nothing is asked of Ceph while guests wait. The predecessor ends with the lock and with no
 * request under way. The successor then breaks that lock, which fences the predecessor off, and
 * takes it, as after a blocklisting. Only this image's requests wait for that.
 */
#include "image.h"

#include <stdio.h>

#define KIND "RBD bdev"
#define RECHECK_US 1000

static struct image *image_at(struct take_over_part *part)
{
	return container_of(part, struct image, part);
}

static bool is_changing(const struct image *image)
{
	return image->ref.lock.held || image->awaits_lock ||
	       (image->handle->connection->is_blocklisted && !image->is_fenced);
}

/* Requests wait during a recovery, and would keep every guest waiting for the drain. */
static int settle_wait(struct take_over_part *part, struct error *err)
{
	struct image *image = image_at(part);
	bool is_unsettled;

	ref_hold(&image->ref);
	while ((is_unsettled = !image->ref.going && is_changing(image)) && take_over_time_left_us())
		fiber_sleep_wait(RECHECK_US);
	ref_release(&image->ref);
	return is_unsettled ? error_set(err, -EBUSY, "it is waiting for Ceph") : 0;
}

static int save(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct image *image = image_at(part);

	if (is_changing(image))
		return error_set(err, -EAGAIN, "it is waiting for Ceph");
	json_object_update_new(state,
			       json_pack("{sI so sb sb ss}", "size", (json_int_t)image->bdev.size,
					 "origin", rpc_json_uuid(image->bdev.identity.origin),
					 "active", image->is_active, "fenced", image->is_fenced,
					 "lock_owner", image->handle->lock_owner));
	return 0;
}

static int adopt(struct take_over_part *part, json_t *state, struct error *err)
{
	struct image *image = image_at(part);

	(void)err;
	image->was_active = json_is_true(json_object_get(state, "active"));
	image->is_fenced = json_is_true(json_object_get(state, "fenced"));
	snprintf(image->handle->lock_owner, LOCK_OWNER_SIZE, "%s",
		 json_string_value(json_object_get(state, "lock_owner")) ?: "");
	return 0;
}

int image_inherit(struct image *image, struct error *err)
{
	json_t *state = take_over_inherited(KIND, image->bdev.name);
	json_auto_t *origin = rpc_json_uuid(image->bdev.identity.origin);

	if (!state)
		return 0;
	if (!json_equal(json_object_get(state, "origin"), origin))
		return error_set(err, -ESTALE, "another image has taken the name %s/%s",
				 image->pool_name, image->rbd_name);
	image->bdev.size = json_integer_value(json_object_get(state, "size"));
	return adopt(&image->part, state, err);
}

static int adopt_last_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct image *image = image_at(part);

	adopt(part, state, err);
	image->awaits_lock = *image->handle->lock_owner && !image->is_fenced;
	if (image->awaits_lock) {
		image->heir_fd = handle_announce_heir(image->handle, image->handle->lock_owner);
		image_halt_wait(image);
	} else if (image->is_fenced) {
		image_resume_wait(image);
	}
	return 0;
}

static void serve(struct take_over_part *part)
{
	struct image *image = image_at(part);

	notice_post(image->awaits_lock ? &image->blocklisted : &image->changed);
}

const struct take_over_ops image_take_over_ops = {
	.kind = KIND,
	.objects = {.hold_wait = settle_wait, .save = save},
	.connections = {.hold_wait = settle_wait, .save = save, .adopt_wait = adopt},
	.requests = {.save = save, .adopt_wait = adopt_last_wait},
	.serve_wait = serve,
};
