/* What a successor needs of controllers and subsystems, beyond the calls that make them. */
#include "internal.h"

#include <string.h>

#define FIELD(key, member) TAKE_OVER_FIELD(key, struct nvmet_controller, member)

/* Each is left out where it is 0, since all guests wait while the second copy passes. */
static const struct take_over_field fields[] = {
	FIELD("cntlid", id),
	FIELD("cc", cc),
	FIELD("reset_wanted", reset_wanted),
	FIELD("failed", failed),
	FIELD("media_errors", media_errors),
	FIELD("arbitration", features.arbitration),
	FIELD("power", features.power),
	FIELD("error_recovery", features.error_recovery),
	FIELD("coalescing", features.coalescing),
	FIELD("atomicity", features.atomicity),
	FIELD("async_events", features.async_events),
	FIELD("over_kelvin", features.over_kelvin),
	FIELD("under_kelvin", features.under_kelvin),
	FIELD("write_through", features.write_through),
	FIELD("pending_events", events.pending),
	FIELD("masked_events", events.masked),
	{0},
};

int nvmet_controller_hold_wait(struct nvmet_controller *controller, struct error *err)
{
	while (controller->is_working)
		if (condition_wait(&controller->changed, take_over_time_left_us()))
			return error_set(err, -EAGAIN,
					 "%s is still busy with an admin command or a reset",
					 controller->options.name);
	return 0;
}

static void append(json_t *state, const char *key, json_t *item)
{
	if (!json_object_get(state, key))
		json_object_set_new(state, key, json_array());
	json_array_append_new(json_object_get(state, key), item);
}

static void save_flags(json_t *state, const char *key, const bool *flags, size_t count)
{
	if (bytes_are_zero(flags, count))
		return;
	for (size_t i = 0; i < count; i++)
		if (flags[i])
			append(state, key, json_integer((json_int_t)i));
}

static void adopt_flags(const json_t *indexes, bool *flags, size_t count)
{
	for (size_t i = 0; i < json_array_size(indexes); i++) {
		size_t index = json_integer_value(json_array_get(indexes, i));

		if (index < count)
			flags[index] = true;
	}
}

json_t *nvmet_controller_save(const struct nvmet_controller *controller)
{
	const struct nvmet_events *events = &controller->events;
	json_t *state = json_object();

	for (const struct take_over_field *field = fields; field->key; field++)
		if (!bytes_are_zero((const char *)controller + field->offset, field->size))
			take_over_save_fields((struct take_over_field[]){*field, {0}}, controller,
					      state);
	json_object_set_new(state, "state", json_integer(controller->state));
	save_flags(state, "uncoalesced", controller->features.uncoalesced, NVMET_MAX_QUEUES);
	save_flags(state, "changed_namespaces", events->changed, NVMET_MAX_NAMESPACES);
	save_flags(state, "outdated_namespaces", events->outdated, NVMET_MAX_NAMESPACES);
	save_flags(state, "hidden_namespaces", events->hidden, NVMET_MAX_NAMESPACES);
	for (unsigned i = 0; i < events->request_count; i++)
		append(state, "event_requests",
		       json_pack("[ib]", events->requests[i].cid, events->requests[i].aborted));
	for (uint32_t i = 0; i < controller->subsystem->options.max_namespaces; i++) {
		json_t *writer = bdev_writer_save(&controller->writers[i]);

		if (writer)
			append(state, "writers", json_pack("[io]", i + 1, writer));
	}
	return state;
}

static void adopt_event_requests(struct nvmet_events *events, const json_t *requests)
{
	events->request_count = MIN(json_array_size(requests), NVMET_EVENT_REQUESTS);
	for (unsigned i = 0; i < events->request_count; i++) {
		const json_t *request = json_array_get(requests, i);

		events->requests[i].cid = json_integer_value(json_array_get(request, 0));
		events->requests[i].aborted = json_is_true(json_array_get(request, 1));
	}
}

static void adopt_writers(struct nvmet_controller *controller, const json_t *writers)
{
	uint32_t count = controller->subsystem->options.max_namespaces;

	memset(controller->writers, 0, count * sizeof(*controller->writers));
	for (size_t i = 0; i < json_array_size(writers); i++) {
		const json_t *pair = json_array_get(writers, i);
		uint32_t index = json_integer_value(json_array_get(pair, 0)) - 1;

		if (index < count)
			bdev_writer_adopt(&controller->writers[index], json_array_get(pair, 1));
	}
}

void nvmet_controller_catch_up(struct nvmet_controller *controller, const json_t *state)
{
	controller->features = (struct nvmet_features){0};
	controller->events = (struct nvmet_events){0};
	for (const struct take_over_field *field = fields; field->key; field++)
		memset((char *)controller + field->offset, 0, field->size);
	take_over_adopt_fields(fields, controller, state);
	adopt_flags(json_object_get(state, "uncoalesced"), controller->features.uncoalesced,
		    NVMET_MAX_QUEUES);
	adopt_flags(json_object_get(state, "changed_namespaces"), controller->events.changed,
		    NVMET_MAX_NAMESPACES);
	adopt_flags(json_object_get(state, "outdated_namespaces"), controller->events.outdated,
		    NVMET_MAX_NAMESPACES);
	adopt_flags(json_object_get(state, "hidden_namespaces"), controller->events.hidden,
		    NVMET_MAX_NAMESPACES);
	adopt_event_requests(&controller->events, json_object_get(state, "event_requests"));
	adopt_writers(controller, json_object_get(state, "writers"));
}

int nvmet_controller_adopt_wait(struct nvmet_controller *controller,
				struct nvmet_subsystem *subsystem,
				const struct nvmet_controller_options *options, const json_t *state,
				struct error *err)
{
	json_int_t life = json_integer_value(json_object_get(state, "state"));

	controller->id = json_integer_value(json_object_get(state, "cntlid"));
	if (!controller->id || life < NVMET_DISABLED || life > NVMET_SHUT_DOWN)
		return error_set(err, -EPROTO, "%s has no ID, or an unknown state", options->name);
	if (nvmet_controller_init(controller, subsystem, options, err) ||
	    (life == NVMET_RUNNING && nvmet_writer_join_wait(controller, err)))
		return err->code;
	nvmet_set_state(controller, life);
	nvmet_controller_catch_up(controller, state);
	return 0;
}

/* Subsystems. Whatever moves the count changes the configuration too. */

static const struct take_over_field subsystem_fields[] = {
	TAKE_OVER_FIELD("ana_changes", struct nvmet_subsystem, ana_changes),
	{0},
};

static int save_subsystem(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)err;
	take_over_save_fields(subsystem_fields, container_of(part, struct nvmet_subsystem, part),
			      state);
	return 0;
}

static int adopt_subsystem(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)err;
	take_over_adopt_fields(subsystem_fields, container_of(part, struct nvmet_subsystem, part),
			       state);
	return 0;
}

const struct take_over_ops nvmet_subsystem_take_over = {
	.kind = "NVMe subsystem",
	.rank = TAKE_OVER_FRONT_END,
	.connections = {.save = save_subsystem, .adopt_wait = adopt_subsystem},
};
