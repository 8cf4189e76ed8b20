/*
 * A controller's part in a take-over. The successor makes its disks from what we know of them.
 *
 * A vhost-user link that works passes as it is, with empty queues, so its back end notices nothing.
 * For any other the successor connects as after an outage, and so reads unflushed writes back.
 */
#include "initiator.h"

#include <penstock/env.h>

#define KIND "virtio controller"
#define RECHECK_US 1000

/* For a device that had no outage. It cannot be had until the predecessor has ended. */
#define LEAST_PATIENCE_S 30

static const struct take_over_field controller_fields[] = {
	TAKE_OVER_FIELD("queue_count", struct initiator, queue_count),
	TAKE_OVER_FIELD("ring_size", struct initiator, ring_size),
	TAKE_OVER_FIELD("features", struct initiator, features),
	TAKE_OVER_FIELD("packed", struct initiator, packed),
	TAKE_OVER_FIELD("numa_node", struct initiator, numa_node),
	TAKE_OVER_FIELD("target_count", struct initiator, target_count),
	TAKE_OVER_FIELD("max_transfer", struct initiator, max_transfer),
	{0},
};

#define FACT(member) TAKE_OVER_FIELD(#member, struct disk_facts, member)

static const struct take_over_field fact_fields[] = {
	FACT(size),
	FACT(block_size),
	FACT(physical_block_size),
	FACT(unmap_granularity),
	FACT(native_ops),
	FACT(native_fua),
	FACT(read_only),
	FACT(max_transfer),
	FACT(max_unmap),
	FACT(max_write_zeroes),
	FACT(serial),
	{0},
};

static const struct take_over_field identity_fields[] = {
	TAKE_OVER_FIELD("uuid", struct initiator_disk, bdev.uuid),
	{0},
};

/* What may change until the requests have stopped. */
static const struct take_over_field latest_fields[] = {
	TAKE_OVER_FIELD("size", struct initiator_disk, facts.size),
	TAKE_OVER_FIELD("owes_flush_error", struct initiator_disk, owes_flush_error),
	{0},
};

static struct initiator *initiator_at(struct take_over_part *part)
{
	return container_of(part, struct initiator, part);
}

/* The predecessor. */

static bool has_requests(const struct initiator *initiator)
{
	const struct initiator_disk *disk;

	list_for_each(disk, &initiator->disks, link)
		if (bdev_requests_inside(&disk->bdev))
			return true;
	return false;
}

/* Those of an outage would keep every guest waiting for the drain. */
static int outlast_outage_wait(struct take_over_part *part, struct error *err)
{
	struct initiator *initiator = initiator_at(part);
	bool is_stuck;

	ref_hold(&initiator->ref);
	while ((is_stuck = !initiator->connected && has_requests(initiator)) &&
	       take_over_time_left_us())
		fiber_sleep_wait(RECHECK_US);
	initiator_release(initiator);
	return is_stuck ? error_set(err, -EBUSY, "requests are waiting for its device to come back")
			: 0;
}

static json_t *describe_disk(const struct initiator_disk *disk, json_t *state)
{
	struct disk_facts facts = disk->facts;

	facts.size = disk->bdev.size;
	take_over_save_fields(fact_fields, &facts, state);
	return take_over_save_fields(identity_fields, disk, state);
}

static json_t *describe_latest(const struct initiator_disk *disk, json_t *state)
{
	return take_over_save_fields(latest_fields, disk, state);
}

static int save(const struct initiator *initiator, json_t *state,
		json_t *(*describe)(const struct initiator_disk *disk, json_t *state),
		struct error *err)
{
	const struct initiator_disk *disk;
	json_t *disks = json_array();

	json_object_set_new(take_over_save_fields(controller_fields, initiator, state), "disks",
			    disks);
	list_for_each(disk, &initiator->disks, link) {
		if (disk->state != DISK_REGISTERED || disk->gone)
			return error_set(err, -EAGAIN, "target %u is coming or going",
					 disk->target);
		json_array_append_new(disks,
				      describe(disk, json_pack("{si}", "target", disk->target)));
	}
	return 0;
}

static int save_disks(struct take_over_part *part, json_t *state, struct error *err)
{
	return save(initiator_at(part), state, describe_disk, err);
}

static int save_link(struct take_over_part *part, json_t *state, struct error *err)
{
	struct initiator *initiator = initiator_at(part);

	if (initiator->is_checking)
		return error_set(err, -EAGAIN, "it is reading unflushed writes back");
	initiator->is_held = true;
	if (!initiator->connected)
		json_object_update_new(state,
				       json_pack("{sI so}", "deadline_ticks",
						 (json_int_t)initiator->deadline_ticks, "fence",
						 take_over_give_fd(initiator->fence_fd)));
	else if (initiator->is_idle && initiator_check_link(initiator))
		json_object_set_new(state, "link", virtio_link_save(initiator->link));
	return save(initiator, state, describe_latest, err);
}

static void let_go(struct take_over_part *part)
{
	initiator_at(part)->is_held = false;
	condition_broadcast(&initiator_at(part)->changed);
}

/* The successor. */

static unsigned target_of(const json_t *disk)
{
	return json_integer_value(json_object_get(disk, "target"));
}

int initiator_inherit(struct initiator *initiator, struct error *err)
{
	const json_t *state = take_over_inherited(KIND, initiator->options.name), *saved;
	size_t i;

	if (!state)
		return error_set(err, -ENOENT, "the running daemon has not described it");
	take_over_adopt_fields(controller_fields, initiator, state);
	initiator->is_held = initiator->is_inherited = true;
	initiator_create_queues(initiator);
	json_array_foreach(json_object_get(state, "disks"), i, saved) {
		struct disk_facts facts = {0};

		take_over_adopt_fields(fact_fields, &facts, saved);
		if (initiator_add_disk(initiator, target_of(saved), &facts, err))
			return err->code;
		take_over_adopt_fields(identity_fields,
				       initiator_find_disk(initiator, target_of(saved)), saved);
	}
	return 0;
}

static int adopt_link_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct initiator *initiator = initiator_at(part);
	const json_t *deadline = json_object_get(state, "deadline_ticks"), *saved;
	const json_t *link = json_object_get(state, "link");
	uint64_t patience_s = MAX(initiator->options.reconnect_timeout_sec, LEAST_PATIENCE_S);
	size_t i;

	take_over_adopt_fields(controller_fields, initiator, state);
	json_array_foreach(json_object_get(state, "disks"), i, saved) {
		struct initiator_disk *disk = initiator_find_disk(initiator, target_of(saved));

		if (disk)
			take_over_adopt_fields(latest_fields, disk, saved);
	}
	initiator->fence_fd = take_over_fd(json_object_get(state, "fence"));
	initiator->deadline_ticks = deadline ? (uint64_t)json_integer_value(deadline)
					     : env_ticks() + patience_s * env_ticks_per_second();
	return link ? initiator_adopt_link_wait(initiator, link, err) : 0;
}

const struct take_over_ops initiator_take_over_ops = {
	.kind = KIND,
	.objects = {.hold_wait = outlast_outage_wait, .save = save_disks},
	.requests = {.save = save_link, .adopt_wait = adopt_link_wait},
	.resume_wait = let_go,
	.serve_wait = let_go,
};
