/*
 * Keeping the commands for a namespace that has gone from another that is given its ID.
 *
 * A command names only the ID, and a host goes on sending for a while after it has identified the
 * newcomer. So each controller hides that, as inactive, until its host has found the ID inactive
 * and has then come back to the log of changes. A host handles one change at a time, so by then it
 * has let go of the old one. A host that takes no events is only refused until it identifies the
 * ID.
 */
#include "internal.h"

static bool takes_events(const struct nvmet_controller *controller)
{
	return controller->features.async_events & NVME_EVENTS_NAMESPACES;
}

void nvmet_note_swap(struct nvmet_subsystem *subsystem, uint32_t nsid)
{
	struct nvmet_namespace *namespace = &subsystem->namespaces[nsid - 1];
	bool is_same = !uuid_compare(namespace->last_uuid, namespace->ids.uuid);
	bool is_first = uuid_is_null(namespace->last_uuid);
	struct nvmet_controller *controller;

	list_for_each(controller, &subsystem->controllers, link) {
		bool *outdated = &controller->events.outdated[nsid - 1];
		bool *hidden = &controller->events.hidden[nsid - 1];

		if (controller->state != NVMET_RUNNING || *hidden)
			continue;
		if (!namespace->desc)
			*outdated = true;
		else if (is_same)
			*outdated = false;
		else
			*hidden = *outdated || (!is_first && takes_events(controller));
	}
	if (namespace->desc)
		uuid_copy(namespace->last_uuid, namespace->ids.uuid);
}

void nvmet_reveal_wait(struct nvmet_controller *controller)
{
	struct nvmet_events *events = &controller->events;
	bool is_any = false;

	for (uint32_t i = 0; i < controller->subsystem->options.max_namespaces; i++)
		if (events->hidden[i] && !events->outdated[i]) {
			events->hidden[i] = false;
			is_any = true;
		}
	if (is_any)
		nvmet_update_queues_wait(controller, 0, NULL);
}

void nvmet_note_identify_wait(struct nvmet_controller *controller, uint32_t first, uint32_t last)
{
	struct nvmet_events *events = &controller->events;

	for (uint32_t i = first - 1; i < MIN(last, NVMET_MAX_NAMESPACES); i++) {
		if (events->outdated[i] && events->hidden[i] && takes_events(controller)) {
			events->changed[i] = true;
			nvmet_event_raise(controller, NVMET_EVENT_NAMESPACES);
		}
		events->outdated[i] = false;
	}
	if (!takes_events(controller))
		nvmet_reveal_wait(controller);
}
