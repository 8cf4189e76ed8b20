/*
 * A pair's commands, on its reactor.
 *
 * An I/O command is in the gate while a bdev has it. An admin command goes to the control thread
 * and is in no gate, so that whatever it waits for there delays no keep-alive.
 */
#include "internal.h"

#include <penstock/env.h>

#define HOLD_REVIEW_US 1000

bool nvmf_pair_may_start(struct nvmf_pair *pair)
{
	const struct nvmf_association *association = pair->association;

	/* After a long stop of this process, what waits in a socket is older than the host thinks.
	 */
	if (unlikely(reactor_now() > load_once(association->deadline_ticks))) {
		pair->ops->end(pair);
		return false;
	}
	/* Anybody may ask a discovery controller, and so gets one long answer at a time. */
	if (!pair->id)
		return !pair->away_count ||
		       !association->controller.subsystem->options.is_discovery;
	if (likely(!load_acquire(association->visitor->fences) && !load_once(association->doubts)))
		return true;
	queue_wake_at(pair->queue, reactor_now() + env_ticks_from_us(HOLD_REVIEW_US));
	return false;
}

static struct nvme_completion completion_of(const struct nvmf_pair *pair, uint16_t cid, int status,
					    uint64_t result)
{
	return (struct nvme_completion){
		.result = result,
		.reserved = result >> 32,
		.sq_head = pair->reports_head ? pair->head : UINT16_MAX,
		.sq_id = pair->id,
		.cid = cid,
		.status = nvmet_status_field(status) << 1,
	};
}

static void answer(struct nvmf_request *request, int status, uint64_t result, size_t length)
{
	struct nvme_completion completion =
		completion_of(request->pair, request->command.cid, status, result);

	request->pair->ops->answer(request, &completion, status ? 0 : length);
}

static void count_command(struct nvmf_pair *pair)
{
	pair->command_count++;
	if (++pair->head == pair->size)
		pair->head = 0;
}

void nvmf_request_refuse(struct nvmf_request *request, int status)
{
	count_command(request->pair);
	answer(request, status, 0, 0);
}

/* I/O commands. */

void nvmf_io_completed(struct nvmet_request *base, int status)
{
	struct nvmf_request *request = container_of(base, struct nvmf_request, base);
	struct nvmf_pair *pair = request->pair;
	struct gate *leftover = request->leftover;
	uint8_t opcode = request->command.opcode;

	/* Answers arrive in order, and the host needs them to send this many more commands. */
	if (unlikely(status) && opcode == NVME_IO_FLUSH)
		pair->loss_heard_at = pair->command_count + pair->size + pair->size;
	list_remove(&request->link);
	answer(request, status, 0, opcode == NVME_IO_READ ? request->data.iov_len : 0);
	if (unlikely(leftover))
		gate_leave(leftover, 1);
	gate_leave(&pair->queue->gate, 1);
}

static void start_io(struct nvmf_pair *pair, struct nvmf_request *request)
{
	const struct nvme_command *command = &request->command;
	uint64_t length;
	int status = command->opcode == NVME_FABRICS_OPCODE
			     ? NVME_INVALID_OPCODE
			     : nvmet_io_check(&pair->commands, command, &length);

	/* Linux may send a whole page for a short list of ranges. */
	if (!status && (command->opcode == NVME_IO_DATASET ? length > request->data.iov_len
							   : length != request->data.iov_len))
		status = NVME_INVALID_SGL_LENGTH;
	if (unlikely(status)) {
		answer(request, status, 0, 0);
		return;
	}
	request->base.io.iov = &request->data;
	request->base.io.iov_count = 1;
	request->leftover = NULL;
	list_append(&pair->running, &request->link);
	gate_enter(&pair->queue->gate, 1);
	nvmet_io_start(&pair->commands, &request->base, command);
}

struct update {
	struct nvmf_pair *pair;
	uint32_t gone_nsid;
	struct nvmet_leftover *leftover;
};

/* The queue stays on this reactor until those requests have ended, since they are in its gate. */
static void update(void *arg)
{
	struct update *update = arg;
	struct nvmf_request *request;

	nvmet_queue_update(&update->pair->commands);
	list_for_each(request, &update->pair->running, link) {
		if (request->base.nsid != update->gone_nsid || request->leftover)
			continue;
		request->leftover = &update->leftover->gate;
		gate_enter(request->leftover, 1);
		update->leftover->reactor = reactor_self();
	}
}

void nvmf_pair_update_wait(struct nvmf_pair *pair, uint32_t gone_nsid, struct list *leftovers)
{
	struct nvmet_leftover *leftover = zalloc(sizeof(*leftover));

	queue_call_wait(pair->queue, update, &(struct update){pair, gone_nsid, leftover});
	if (leftover->reactor)
		list_append(leftovers, &leftover->link);
	else
		free(leftover);
}

/* Admin commands. */

struct outcome {
	struct nvmf_request *request;
	int status;
	uint64_t result;
	size_t length;
};

static void come_back(void *arg)
{
	const struct outcome *outcome = arg;
	struct nvmf_pair *pair = outcome->request->pair;

	pair->away_count--;
	if (outcome->status == NVMET_UNDER_WAY)
		pair->ops->forget(outcome->request);
	else
		answer(outcome->request, outcome->status, outcome->result, outcome->length);
	queue_wake(pair->queue);
}

static void run_admin_wait(struct message *message)
{
	struct outcome outcome = {.request = container_of(message, struct nvmf_request, message)};
	const struct nvmf_pair *pair = outcome.request->pair;

	outcome.status =
		nvmf_association_run_wait(outcome.request, &outcome.result, &outcome.length);
	queue_call_wait(pair->queue, come_back, &outcome);
	condition_broadcast(&pair->association->subsystem->changed);
}

static void dispel_doubts(struct nvmf_association *association, uint8_t opcode)
{
	unsigned doubts = load_once(association->doubts);

	if (doubts && (opcode == NVME_ADMIN_ASYNC_EVENT || opcode == NVME_ADMIN_KEEP_ALIVE))
		__atomic_compare_exchange_n(&association->doubts, &doubts,
					    opcode == NVME_ADMIN_KEEP_ALIVE ? doubts - 1 : 0, false,
					    __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

static void start_admin(struct nvmf_pair *pair, struct nvmf_request *request)
{
	nvmf_association_extend(pair->association);
	dispel_doubts(pair->association, request->command.opcode);
	if (request->command.opcode == NVME_ADMIN_KEEP_ALIVE) {
		answer(request, NVME_SUCCESS, 0, 0);
		return;
	}
	pair->away_count++;
	request->message.deliver_wait = run_admin_wait;
	control_post(&request->message);
}

void nvmf_request_start(struct nvmf_request *request)
{
	struct nvmf_pair *pair = request->pair;

	count_command(pair);
	request->command.flags &= ~NVME_FLAGS_PSDT;
	if (likely(pair->id))
		start_io(pair, request);
	else
		start_admin(pair, request);
}

struct notice {
	struct nvmf_pair *pair;
	struct nvme_completion event;
};

static void notify(void *arg)
{
	const struct notice *notice = arg;
	const struct nvme_completion *event = &notice->event;
	struct nvme_completion completion =
		completion_of(notice->pair, event->cid, event->status, event->result);

	notice->pair->ops->notify(notice->pair, &completion);
}

void nvmf_pair_notify_wait(struct nvmf_pair *pair, struct nvme_completion completion)
{
	queue_call_wait(pair->queue, notify, &(struct notice){pair, completion});
}
