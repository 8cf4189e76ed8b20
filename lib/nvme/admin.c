/*
 * Admin commands, one at a time, beside one standing request for an asynchronous event.
 *
 * A command that is not answered may still write to the one buffer, so after it no other is sent
 * until the controller has been reset.
 */
#include "internal.h"

#include <inttypes.h>
#include <string.h>

/* Their addresses are the tags. */
char command_tag, event_tag;

/* Returns whether the command, as opposed to the request for an event, has completed. */
static bool reap(struct nvme_queue *queue, struct nvme_result *result)
{
	struct nvme_controller *controller = queue->controller;

	while (nvme_queue_reap(queue, result, 1)) {
		if (result->tag == &command_tag)
			return true;
		/* A controller that refuses the request is not asked again. */
		controller->event_arrived = !result->status;
		controller->event = result->value;
	}
	return false;
}

int command_run(struct nvme_queue *queue, const char *what, const struct nvme_command *command,
		uint64_t timeout_us, struct nvme_result *result, struct error *err)
{
	struct nvme_controller *controller = queue->controller;
	struct patience patience = patience_for(timeout_us);
	int status = registers_check(controller, err);

	if (status)
		return status;
	queue_command(queue, command, &command_tag);
	nvme_queue_ring(queue);
	while (!reap(queue, result)) {
		bool was_paused = controller->paused_since_us;

		if ((status = registers_check(controller, err)))
			return status;
		if (was_paused || controller->paused_since_us)
			patience =
				(struct patience){now_us() + timeout_us, patience.pause_us, false};
		if (patience_lasts(&patience))
			continue;
		store_once(controller->fault, queue->id ? "it did not answer a command"
							: "it did not answer an admin command");
		return error_set(err, -ETIMEDOUT, "it did not answer %s within %" PRIu64 " ms",
				 what, timeout_us / 1000);
	}
	return 0;
}

int admin_run(struct nvme_controller *controller, const char *what, struct nvme_command command,
	      uint32_t *value, struct error *err)
{
	struct nvme_result result = {0};
	int status = command_run(controller->admin, what, &command, controller->admin_timeout_us,
				 &result, err);

	if (status)
		return status;
	controller->admin_status = result.status;
	if (result.status)
		return error_set(err, -EREMOTEIO, "it refused %s: %s (status %#x)", what,
				 nvme_status_text(result.status), result.status);
	if (value)
		*value = result.value;
	return 0;
}

static int read_page(struct nvme_controller *controller, const char *what,
		     struct nvme_command command, struct error *err)
{
	memset(controller->buffer.data, 0, NVME_IDENTIFY_SIZE);
	command.prp1 = controller->buffer.iova;
	return admin_run(controller, what, command, NULL, err);
}

int admin_identify(struct nvme_controller *controller, enum nvme_identify_cns cns, uint32_t nsid,
		   struct error *err)
{
	struct nvme_command command = {.opcode = NVME_ADMIN_IDENTIFY, .nsid = nsid, .cdw10 = cns};

	return read_page(controller, "Identify", command, err);
}

static int read_log(struct nvme_controller *controller, enum nvme_log log, struct error *err)
{
	size_t size = log == NVME_LOG_ERRORS		   ? sizeof(struct nvme_error_log_entry)
		      : log == NVME_LOG_CHANGED_NAMESPACES ? NVME_IDENTIFY_SIZE
							   : sizeof(struct nvme_health_log);
	struct nvme_command command = {
		.opcode = NVME_ADMIN_GET_LOG_PAGE,
		.nsid = NVME_ALL_NAMESPACES,
		.cdw10 = log | NVME_PUT(NVME_LOG_DWORDS_LOW, size / 4 - 1),
	};

	return read_page(controller, "Get Log Page", command, err);
}

int nvme_read_health(struct nvme_controller *controller, struct nvme_health_log *log,
		     struct error *err)
{
	int status = read_log(controller, NVME_LOG_HEALTH, err);

	if (!status)
		memcpy(log, controller->buffer.data, sizeof(*log));
	return status;
}

int admin_set_feature(struct nvme_controller *controller, enum nvme_feature feature, uint32_t value,
		      uint32_t *result, struct error *err)
{
	struct nvme_command command = {
		.opcode = NVME_ADMIN_SET_FEATURES, .cdw10 = feature, .cdw11 = value};

	return admin_run(controller, "Set Features", command, result, err);
}

static int delete_ring(const struct nvme_queue *queue, uint8_t opcode, struct error *err)
{
	struct nvme_command command = {.opcode = opcode, .cdw10 = queue->id};

	return admin_run(queue->controller, "Delete Queue", command, NULL, err);
}

static int create_completion_queue(struct nvme_queue *queue, bool interrupts, struct error *err)
{
	struct nvme_controller *controller = queue->controller;
	struct nvme_link *link = controller->link;
	struct nvme_command command = {
		.opcode = NVME_ADMIN_CREATE_CQ,
		.prp1 = queue_iova(queue, queue->completions),
		.cdw10 = queue->id | NVME_PUT(NVME_QUEUE_SIZE, queue->cq_size - 1),
		.cdw11 = NVME_QUEUE_CONTIGUOUS,
	};

	queue->interrupt_fd = interrupts ? controller->interrupt_fds[queue->id] : -1;
	queue->vector_control = NULL;
	if (queue->interrupt_fd >= 0) {
		command.cdw11 |= NVME_CQ_INTERRUPTS | NVME_PUT(NVME_CQ_VECTOR, queue->id);
		if (link->transport->vector_control)
			queue->vector_control = link->transport->vector_control(link, queue->id);
	}
	if (queue->vector_control)
		queue->unmasked = *queue->vector_control & ~VECTOR_MASKED;
	queue->is_masked = false;
	nvme_queue_disarm(queue);
	return admin_run(controller, "Create Completion Queue", command, NULL, err);
}

int admin_create_queue(struct nvme_queue *queue, struct error *err)
{
	struct nvme_controller *controller = queue->controller;
	bool has_vector = queue->id < controller->vector_count;
	struct nvme_command sq = {
		.opcode = NVME_ADMIN_CREATE_SQ,
		.prp1 = queue_iova(queue, queue->commands),
		.cdw10 = queue->id | NVME_PUT(NVME_QUEUE_SIZE, queue->sq_size - 1),
		.cdw11 = NVME_QUEUE_CONTIGUOUS | NVME_PUT(NVME_SQ_CQ_ID, queue->id),
	};

	queue_rewind(queue);
	if (controller->info.shadow_doorbells)
		queue_use_shadows(queue);

	int status = create_completion_queue(queue, has_vector, err);

	if (status == -EREMOTEIO && has_vector)
		status = create_completion_queue(queue, false, err);
	if (!status && (status = admin_run(controller, "Create Submission Queue", sq, NULL, err)))
		delete_ring(queue, NVME_ADMIN_DELETE_CQ, NULL);
	return status;
}

int admin_delete_queue(struct nvme_queue *queue, struct error *err)
{
	int status = delete_ring(queue, NVME_ADMIN_DELETE_SQ, err);

	return status ?: delete_ring(queue, NVME_ADMIN_DELETE_CQ, err);
}

int nvme_abort(struct nvme_controller *controller, const struct nvme_queue *queue, uint16_t cid,
	       struct error *err)
{
	struct nvme_command command = {.opcode = NVME_ADMIN_ABORT,
				       .cdw10 = queue->id | NVME_PUT(NVME_ABORT_CID, cid)};

	return admin_run(controller, "Abort", command, NULL, err);
}

static void request_event(struct nvme_controller *controller)
{
	controller->event_arrived = false;
	queue_command(controller->admin, &(struct nvme_command){.opcode = NVME_ADMIN_ASYNC_EVENT},
		      &event_tag);
	nvme_queue_ring(controller->admin);
}

int admin_start_events(struct nvme_controller *controller, struct error *err)
{
	uint32_t events = NVME_EVENTS_HEALTH;

	if (controller->info.identify.oaes & NVME_OAES_NAMESPACE_CHANGES)
		events |= NVME_EVENTS_NAMESPACES;

	int status = unless_refused(
		admin_set_feature(controller, NVME_FEATURE_ASYNC_EVENTS, events, NULL, err));

	if (!status)
		request_event(controller);
	return status;
}

int nvme_check(struct nvme_controller *controller, struct error *err)
{
	struct nvme_result unused;
	int status = registers_check(controller, err);

	if (status)
		return status;
	if (controller->paused_since_us)
		return NVME_NEWS_PAUSED;
	reap(controller->admin, &unused);
	if (!controller->event_arrived)
		return __atomic_exchange_n(&controller->saw_duplicate, false, __ATOMIC_RELAXED)
			       ? NVME_NEWS_DUPLICATE
			       : 0;

	uint32_t event = controller->event;

	status = unless_refused(read_log(controller, NVME_GET(NVME_EVENT_LOG, event), err));
	if (status)
		return status == -ENODEV ? status : -EIO;
	request_event(controller);
	switch (NVME_GET(NVME_EVENT_TYPE, event)) {
	case NVME_EVENT_ERROR:
		return NVME_NEWS_ERROR;
	case NVME_EVENT_HEALTH:
		return NVME_NEWS_HEALTH;
	case NVME_EVENT_NOTICE:
		return NVME_GET(NVME_EVENT_INFO, event) == NVME_NOTICE_NAMESPACES
			       ? NVME_NEWS_NAMESPACES
			       : 0;
	default:
		return 0;
	}
}
