/*
 * Asynchronous events (NVMe 1.4, section 5.2), and Abort. Once an event has been reported, it
 * is masked until the host has read the log that goes with it.
 */
#include "internal.h"

#define HEALTH_TEMPERATURE 1
#define NOT_ABORTED 1

static const struct {
	uint32_t enabled_by; /* in the feature */
	uint8_t type, info, log;
} kinds[] = {
	[NVMET_EVENT_TEMPERATURE] = {NVMET_WARNING_TEMPERATURE, NVME_EVENT_HEALTH,
				     HEALTH_TEMPERATURE, NVME_LOG_HEALTH},
	[NVMET_EVENT_NAMESPACES] = {NVME_EVENTS_NAMESPACES, NVME_EVENT_NOTICE,
				    NVME_NOTICE_NAMESPACES, NVME_LOG_CHANGED_NAMESPACES},
	[NVMET_EVENT_ANA] = {NVME_OAES_ANA_CHANGES, NVME_EVENT_NOTICE, NVME_NOTICE_ANA,
			     NVME_LOG_ANA},
	[NVMET_EVENT_DISCOVERY] = {NVME_OAES_DISCOVERY_CHANGES, NVME_EVENT_NOTICE,
				   NVME_NOTICE_DISCOVERY, NVME_LOG_DISCOVERY},
};

bool nvmet_event_raise(struct nvmet_controller *controller, enum nvmet_event event)
{
	struct nvmet_events *events = &controller->events;

	if (!(controller->features.async_events & kinds[event].enabled_by))
		return false;
	events->pending |= BIT(event);
	nvmet_wake(controller);
	return events->request_count && !(events->masked & BIT(event));
}

void nvmet_event_acknowledge(struct nvmet_controller *controller, enum nvmet_event event)
{
	controller->events.pending &= ~BIT(event);
	controller->events.masked &= ~BIT(event);
}

void nvmet_namespace_changed(struct nvmet_subsystem *subsystem, uint32_t nsid)
{
	struct nvmet_controller *controller;

	list_for_each(controller, &subsystem->controllers, link) {
		if (controller->state != NVMET_RUNNING)
			continue;
		controller->events.changed[nsid - 1] = true;
		nvmet_event_raise(controller, NVMET_EVENT_NAMESPACES);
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

static uint32_t event_result(enum nvmet_event event)
{
	return NVME_PUT(NVME_EVENT_TYPE, kinds[event].type) |
	       NVME_PUT(NVME_EVENT_INFO, kinds[event].info) |
	       NVME_PUT(NVME_EVENT_LOG, kinds[event].log);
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
