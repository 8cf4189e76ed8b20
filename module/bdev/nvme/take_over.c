/*
 * A drive's part in a take-over. The predecessor keeps the drive's locks throughout, so only its
 * I/O queues move on after the first step. The successor's keeper starts once it serves.
 */
#include "drive.h"

#define KIND "NVMe drive"
#define NAMESPACE_FIELD(member) TAKE_OVER_FIELD(#member, struct nvme_namespace, member)

static const struct take_over_field namespace_fields[] = {
	NAMESPACE_FIELD(id),
	NAMESPACE_FIELD(block_shift),
	NAMESPACE_FIELD(block_count),
	NAMESPACE_FIELD(physical_block_size),
	NAMESPACE_FIELD(deallocate_granularity),
	NAMESPACE_FIELD(preferred_write_size),
	NAMESPACE_FIELD(optimal_write_size),
	NAMESPACE_FIELD(boundary_blocks),
	NAMESPACE_FIELD(write_protected),
	NAMESPACE_FIELD(shared),
	NAMESPACE_FIELD(deallocates_to_ones),
	NAMESPACE_FIELD(zeroes_may_deallocate),
	NAMESPACE_FIELD(uuid),
	NAMESPACE_FIELD(nguid),
	NAMESPACE_FIELD(eui64),
	{0},
};

static const struct take_over_field drive_fields[] = {
	TAKE_OVER_FIELD("strikes", struct drive, strikes),
	TAKE_OVER_FIELD("last_strike_ticks", struct drive, last_strike_ticks),
	TAKE_OVER_FIELD("aborts", struct drive, aborts),
	TAKE_OVER_FIELD("resets", struct drive, resets),
	{0},
};

static const struct take_over_field pair_fields[] = {
	TAKE_OVER_FIELD("lacks_zeroes", struct queue_pair, lacks_zeroes),
	TAKE_OVER_FIELD("bounced", struct queue_pair, bounced),
	TAKE_OVER_FIELD("retried", struct queue_pair, retried),
	{0},
};

static struct drive *drive_at(struct take_over_part *part)
{
	return container_of(part, struct drive, take_over);
}

static void unlock(struct drive *drive)
{
	mutex_unlock(&drive->disks_lock);
	ref_unlock(&drive->ref);
}

static bool is_settled(const struct drive *drive)
{
	return drive->attached && !drive->ref.going && !drive->removed;
}

static bool lock_wait(struct drive *drive)
{
	if (mutex_lock_within_wait(&drive->disks_lock, take_over_time_left_us()))
		return false;
	if (!mutex_lock_within_wait(&drive->ref.lock, take_over_time_left_us()))
		return true;
	mutex_unlock(&drive->disks_lock);
	return false;
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	struct drive *drive = drive_at(part);

	if (!is_settled(drive))
		return error_set(err, -EAGAIN, "it is being attached or removed");
	ref_hold(&drive->ref);
	drive->is_held = lock_wait(drive);
	if (drive->is_held)
		return is_settled(drive) ? 0 : error_set(err, -EAGAIN, "it is being removed");
	ref_release(&drive->ref);
	return error_set(err, -EAGAIN, "it is being reset, or is slow to answer");
}

static int save_drive(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct drive *drive = drive_at(part);
	json_t *controller = json_object(), *bounces = json_array(), *namespaces = json_array();
	const struct disk *disk;

	for (unsigned i = 0; i < drive->pair_count; i++)
		json_array_append_new(bounces, nvme_save_buffer(drive->controller,
								&drive->pairs[i]->bounce.buffer));
	list_for_each(disk, &drive->disks, link)
		json_array_append_new(namespaces, take_over_save_fields(namespace_fields, &disk->ns,
									json_object()));
	take_over_save_fields(drive_fields, drive, state);
	json_object_update_new(state, json_pack("{so so so sb}", "controller", controller,
						"bounces", bounces, "namespaces", namespaces,
						"has_failed", drive->state == DRIVE_FAILED));
	return nvme_save(drive->controller, controller, err);
}

static int inherit_pairs(struct drive *drive, const json_t *state, struct error *err)
{
	const json_t *bounces = json_object_get(state, "bounces");

	free(drive->pairs);
	drive->pairs = zalloc((json_array_size(bounces) + 1) * sizeof(struct queue_pair *));
	/* Any beyond our reactors lie idle. */
	for (unsigned i = 0; i < MAX(json_array_size(bounces), 1); i++) {
		struct queue_pair *pair = drive->pairs[drive->pair_count++] = pair_create(
			drive, nvme_queue_at(drive->controller, i), i % reactor_count());

		if (nvme_adopt_buffer(drive->controller, json_array_get(bounces, i),
				      &pair->bounce.buffer, err))
			return err->code;
		if (!pair->queue || pair->bounce.buffer.size < BOUNCE_SIZE)
			return error_set(err, -EINVAL,
					 "the description of its queues is not understood");
		bounce_init(&pair->bounce, drive->info);
		pair->stopped = drive->state == DRIVE_FAILED;
		pair->failure = pair->stopped ? -EIO : 0;
	}
	return 0;
}

int drive_inherit_wait(struct drive *drive, struct error *err)
{
	const json_t *state = take_over_inherited(KIND, drive->settings.name);
	struct nvme_options options = drive_driver_options(drive);
	struct nvme_controller *controller;
	const json_t *each;
	size_t index;

	if (!state)
		return error_set(err, -ENODEV, "the running daemon does not have it");
	take_over_adopt_fields(drive_fields, drive, state);
	if (json_is_true(json_object_get(state, "has_failed")))
		drive->state = DRIVE_FAILED;
	if (nvme_adopt(&options, json_object_get(state, "controller"), &controller, err))
		return err->code;
	drive_set_controller(drive, controller);
	if (inherit_pairs(drive, state, err))
		return err->code;
	json_array_foreach(json_object_get(state, "namespaces"), index, each) {
		struct nvme_namespace ns = {0};

		take_over_adopt_fields(namespace_fields, &ns, each);
		if (disks_add_wait(drive, &ns, err))
			return err->code;
	}
	return 0;
}

static int hold_queues_wait(struct take_over_part *part, struct error *err)
{
	struct drive *drive = drive_at(part);

	drive->queues_are_held = true;
	pairs_stop_wait(drive);
	for (unsigned i = 0; i < drive->pair_count; i++)
		if (nvme_queue_outstanding(drive->pairs[i]->queue))
			return error_set(err, -EAGAIN, "it has not completed its commands");
	return 0;
}

static int save_queues(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct drive *drive = drive_at(part);
	json_t *pairs = json_array(), *unflushed = json_array();
	const struct disk *disk;

	(void)err;
	nvme_save_positions(drive->controller, state);
	for (unsigned i = 0; i < drive->pair_count; i++)
		json_array_append_new(
			pairs, take_over_save_fields(pair_fields, drive->pairs[i], json_object()));
	list_for_each(disk, &drive->disks, link)
		json_array_append_new(unflushed,
				      json_integer((json_int_t)disk_unflushed_writes(disk)));
	json_object_update_new(state, json_pack("{so so}", "pairs", pairs, "unflushed", unflushed));
	return 0;
}

static int adopt_queues_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct drive *drive = drive_at(part);
	const json_t *unflushed = json_object_get(state, "unflushed");
	struct disk *disk;
	size_t index = 0;

	for (unsigned i = 0; i < drive->pair_count; i++)
		take_over_adopt_fields(pair_fields, drive->pairs[i],
				       json_array_get(json_object_get(state, "pairs"), i));
	list_for_each(disk, &drive->disks, link)
		disk->writes[0].value = json_integer_value(json_array_get(unflushed, index++));
	return nvme_adopt_positions(drive->controller, state, err);
}

static void resume_wait(struct take_over_part *part)
{
	struct drive *drive = drive_at(part);

	if (drive->queues_are_held)
		pairs_go_on_wait(drive);
	drive->queues_are_held = false;
	if (drive->is_held)
		unlock(drive);
	drive->is_held = false;
}

static void serve_wait(struct take_over_part *part)
{
	struct drive *drive = drive_at(part);
	struct error err;

	if (keeper_start(drive, &err))
		log_error("NVMe controller %s will not be reset when it needs that: %s",
			  drive->settings.name, err.message);
	/* The predecessor may have heard of a change, and not have got to it. */
	if (drive->state == DRIVE_ENABLED)
		keeper_rescan_soon(drive);
}

const struct take_over_ops drive_take_over_ops = {
	.kind = KIND,
	.rank = TAKE_OVER_DEVICE,
	.objects = {.hold_wait = hold_wait, .save = save_drive},
	.requests = {.hold_wait = hold_queues_wait,
		     .save = save_queues,
		     .adopt_wait = adopt_queues_wait},
	.resume_wait = resume_wait,
	.serve_wait = serve_wait,
};
