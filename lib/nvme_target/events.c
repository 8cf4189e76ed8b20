/*
 * Asynchronous events (NVMe 1.4, section 5.2), and Abort. Once an event has been reported, its type
 * is masked until the host has read the log that goes with it.
 */
#include "internal.h"

#define HEALTH_TEMPERATURE 1
#define NOT_ABORTED 1

void nvmet_event_raise(struct nvmet_controller *controller, unsigned type)
{
	controller->events.pending |= BIT(type);
	nvmet_wake(controller);
}

void nvmet_event_acknowledge(struct nvmet_controller *controller, unsigned type)
{
	controller->events.pending &= ~BIT(type);
	controller->events.masked &= ~BIT(type);
}

void nvmet_namespace_changed(struct nvmet_subsystem *subsystem, uint32_t nsid)
{
	struct nvmet_controller *controller;

	list_for_each(controller, &subsystem->controllers, link) {
		if (controller->state != NVMET_RUNNING)
			continue;
		controller->events.changed[nsid - 1] = true;
		if (controller->features.async_events & NVME_EVENTS_NAMESPACES)
			nvmet_event_raise(controller, NVME_EVENT_NOTICE);
	}
}

int nvmet_request_event(struct nvmet_admin *admin)
{
	struct nvmet_events *events = &admin->controller->events;

	if (events->request_count == NVMET_EVENT_REQUESTS)
		return NVME_ASYNC_EVENT_LIMIT_EXCEEDED;
	events->requests[events->request_count++] =
		(struct nvmet_event_request){.cid = admin->command.cid};
	return NVMET_UNDER_WAY;
}

static uint32_t event_result(unsigned type)
{
	bool health = type == NVME_EVENT_HEALTH;

	return NVME_PUT(NVME_EVENT_TYPE, type) |
	       NVME_PUT(NVME_EVENT_INFO, health ? HEALTH_TEMPERATURE : NVME_NOTICE_NAMESPACES) |
	       NVME_PUT(NVME_EVENT_LOG, health ? NVME_LOG_HEALTH : NVME_LOG_CHANGED_NAMESPACES);
}

bool nvmet_event_take(struct nvmet_controller *controller, struct nvme_completion *completion)
{
	struct nvmet_events *events = &controller->events;
	unsigned due = events->pending & ~events->masked;

	for (unsigned i = 0; i < events->request_count; i++) {
		struct nvmet_event_request *request = &events->requests[i];

		*completion = (struct nvme_completion){.cid = request->cid};
		if (request->aborted) {
			completion->status = NVME_ABORT_REQUESTED;
		} else if (due) {
			completion->result = event_result(__builtin_ctz(due));
			events->masked |= BIT(__builtin_ctz(due));
		} else {
			continue;
		}
		*request = events->requests[--events->request_count];
		return true;
	}
	return false;
}

/* A bdev cannot give a request back, so only event requests are ever aborted. */
int nvmet_abort(struct nvmet_admin *admin)
{
	struct nvmet_events *events = &admin->controller->events;

	admin->result = NOT_ABORTED;
	if (admin->command.cdw10 & NVME_ABORT_SQ_ID)
		return NVME_SUCCESS;
	for (unsigned i = 0; i < events->request_count; i++) {
		if (events->requests[i].cid == NVME_GET(NVME_ABORT_CID, admin->command.cdw10)) {
			events->requests[i].aborted = true;
			admin->result = 0;
		}
	}
	return NVME_SUCCESS;
}
