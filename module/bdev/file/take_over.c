/*
 * A file's part in a take-over. Its descriptor passes, and with it the lock and any failure that
 * the kernel has yet to report. So the path may have gone, and nothing is flushed or let go of.
 */
#include "file.h"

#define KIND "file bdev"
#define FIELD(key, member) TAKE_OVER_FIELD(key, struct file_disk, member)

static const struct take_over_field object_fields[] = {
	FIELD("size", bdev.size),
	FIELD("medium", bdev.place.medium),
	FIELD("offset", bdev.place.offset),
	FIELD("is_on_network", is_on_network),
	FIELD("block_size_given", block_size_given),
	FIELD("is_device", image.is_device),
	FIELD("in_memory", image.in_memory),
	FIELD("direct", image.direct),
	FIELD("writes_through", image.writes_through),
	FIELD("needs_stable_buffers", image.needs_stable_buffers),
	FIELD("block_size", image.block_size),
	FIELD("physical_block_size", image.physical_block_size),
	FIELD("alignment", image.alignment),
	FIELD("hole_alignment", image.hole_alignment),
	FIELD("origin", image.origin), /* its bytes are the disk's identity, so they never change */
	FIELD("cache_id", image.cache_id),
	{0},
};

static const struct take_over_field failure_fields[] = {
	FIELD("sync_failed", sync_failed),	 FIELD("failed_ticks", failed_ticks),
	FIELD("failure_marked", failure_marked), FIELD("failure_told", failure_told),
	FIELD("clearing_count", clearing_count), {0},
};

static struct file_disk *disk_at(struct take_over_part *part)
{
	return container_of(part, struct file_disk, take_over);
}

static int save_object(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct file_disk *disk = disk_at(part);

	(void)err;
	take_over_save_fields(object_fields, disk, state);
	json_object_set_new(state, "fd", take_over_give_fd(disk->image.fd));
	json_object_set_new(state, "path", json_string(disk->path));
	return 0;
}

bool file_inherit(struct file_disk *disk)
{
	const json_t *state = take_over_inherited(KIND, disk->bdev.name);
	const char *path = json_string_value(json_object_get(state, "path"));

	if (!path)
		return false;
	take_over_adopt_fields(object_fields, disk, state);
	disk->image.fd = take_over_fd(json_object_get(state, "fd"));
	free(disk->path);
	disk->path = string_copy(path);
	return true;
}

/* Front ends have been held, so guests neither start nor stop any more. */
static int save_lock(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct file_disk *disk = disk_at(part);

	if (disk->is_changing_lock)
		return error_set(err, -EAGAIN, "it is being locked or unlocked");
	if (disk->bdev.activations || disk->claim_fd >= 0)
		json_object_update_new(state, json_pack("{sb so}", "locked", true, "claim",
							take_over_give_fd(disk->claim_fd)));
	return 0;
}

static int adopt_lock_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct file_disk *disk = disk_at(part);

	(void)err;
	disk->inherits_lock = json_is_true(json_object_get(state, "locked"));
	disk->claim_fd = take_over_fd(json_object_get(state, "claim"));
	return 0;
}

static int save_failure(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct file_disk *disk = disk_at(part);

	(void)err;
	if (disk->sync_failed || disk->clearing_count)
		take_over_save_fields(failure_fields, disk, state);
	return 0;
}

static int adopt_failure_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct file_disk *disk = disk_at(part);

	if (disk->bdev.activations && !disk->inherits_lock && !disk->opened_read_only)
		return error_set(err, -EAGAIN, "it would be written without its lock");
	if (state)
		take_over_adopt_fields(failure_fields, disk, state);
	return 0;
}

const struct take_over_ops file_take_over_ops = {
	.kind = KIND,
	.rank = TAKE_OVER_DEVICE,
	.objects.save = save_object,
	.connections = {.save = save_lock, .adopt_wait = adopt_lock_wait},
	.requests = {.save = save_failure, .adopt_wait = adopt_failure_wait},
};
