/*
 * A controller's registers and its life. A register access never waits: a host that polls the
 * status must get an answer while a slow device drains. So a write only records what the host
 * wants, and the controller's fiber brings that about.
 */
#include "internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The most that CAP can say. A reset lasts as long as the slowest request under way. */
#define READY_TIMEOUT_HALF_SECONDS 255

/* How often the admin queue is looked at, where its doorbell wakes nobody. */
#define ADMIN_POLL_US 1000

void nvmet_wake(struct nvmet_controller *controller)
{
	controller->work_waits = true;
	condition_broadcast(&controller->changed);
}

/* One thread wins the exchange, and has the log limit until the next reset. */
void nvmet_fail(struct nvmet_controller *controller, const char *format, ...)
{
	char cause[sizeof(((struct error *)0)->message)];
	va_list arguments;

	if (__atomic_exchange_n(&controller->failed, true, __ATOMIC_ACQ_REL))
		return;
	va_start(arguments, format);
	vsnprintf(cause, sizeof(cause), format, arguments);
	va_end(arguments);
	log_limited(&controller->log_limit, LOG_LEVEL_ERROR,
		    "%s: the controller has stopped until its host resets it: %s",
		    controller->host->name, cause);
}

static void set_state(struct nvmet_controller *controller, enum nvmet_state state)
{
	nvmet_running_totals.present_admin_queues -= controller->state == NVMET_RUNNING;
	nvmet_running_totals.present_admin_queues += state == NVMET_RUNNING;
	nvmet_running_totals.admin_queues += state == NVMET_RUNNING;
	controller->state = state;
}

static void enable_wait(struct nvmet_controller *controller)
{
	struct error err;

	if (controller->cc & (NVME_CC_CSS | NVME_CC_MPS | NVME_CC_AMS))
		nvmet_fail(
			controller,
			"the host asked for a command set, page size or arbitration not on offer");
	else if (nvmet_admin_queue_start(controller, &err) ||
		 nvmet_writer_join_wait(controller, &err))
		nvmet_fail(controller, "%s", err.message);
	else
		set_state(controller, NVMET_RUNNING);
}

static void shut_down_wait(struct nvmet_controller *controller)
{
	nvmet_queues_destroy_wait(controller);

	int rc = nvmet_flush_wait(controller);

	if (rc)
		nvmet_fail(controller, "a flush failed during its shutdown: %s", strerror(-rc));
	nvmet_writer_leave_wait(controller);
	set_state(controller, NVMET_SHUT_DOWN);
}

static void disable_wait(struct nvmet_controller *controller)
{
	nvmet_queues_destroy_wait(controller);
	if (controller->state == NVMET_RUNNING)
		nvmet_writer_leave_wait(controller);
	set_state(controller, NVMET_DISABLED);
	controller->reset_wanted = false;
	controller->interrupt_mask = 0;
	store_once(controller->failed, false);
	memset(&controller->shadow, 0, sizeof(controller->shadow));
	memset(&controller->events, 0, sizeof(controller->events));
	nvmet_features_reset(&controller->features);
}

/* Does one thing, and returns whether there was one to do. */
static bool step_wait(struct nvmet_controller *controller)
{
	bool running = controller->state == NVMET_RUNNING, failed = load_once(controller->failed);

	if (controller->reset_wanted)
		disable_wait(controller);
	else if (controller->state == NVMET_DISABLED && controller->cc & NVME_CC_EN && !failed)
		enable_wait(controller);
	else if (running && controller->cc & NVME_CC_SHN)
		shut_down_wait(controller);
	else
		return running && !failed && nvmet_admin_queue_step_wait(controller);
	return true;
}

static void work_wait(void *arg)
{
	struct nvmet_controller *controller = arg;

	while (!controller->ending) {
		controller->work_waits = false;
		ref_lock_wait(&controller->subsystem->ref);

		bool worked = step_wait(controller);
		bool polls = controller->host->doorbells && controller->state == NVMET_RUNNING;

		ref_unlock(&controller->subsystem->ref);
		if (worked)
			fiber_yield_wait();
		else if (!controller->work_waits)
			condition_wait(&controller->changed, polls ? ADMIN_POLL_US : WAIT_FOREVER);
	}
	controller->ended = true;
	condition_broadcast(&controller->changed);
}

static uint32_t status_of(const struct nvmet_controller *controller)
{
	unsigned shutdown = controller->state == NVMET_SHUT_DOWN ? NVME_SHST_COMPLETE
			    : !(controller->cc & NVME_CC_SHN)	 ? NVME_SHST_NONE
			    : controller->state == NVMET_RUNNING ? NVME_SHST_OCCURRING
								 : NVME_SHST_COMPLETE;

	return (controller->state != NVMET_DISABLED ? NVME_CSTS_RDY : 0) |
	       (load_once(controller->failed) ? NVME_CSTS_CFS : 0) |
	       NVME_PUT(NVME_CSTS_SHST, shutdown);
}

void nvmet_read(struct nvmet_controller *controller, uint64_t offset, void *to, size_t length)
{
	ASSERT_CONTROL_THREAD();

	uint64_t cap = NVME_PUT(NVME_CAP_MQES, NVMET_MAX_QUEUE_SIZE - 1) | NVME_CAP_CQR |
		       NVME_PUT(NVME_CAP_TO, READY_TIMEOUT_HALF_SECONDS) | NVME_CAP_CSS_NVM;
	const uint32_t registers[] = {
		[NVME_REG_CAP / 4] = cap,
		[NVME_REG_CAP / 4 + 1] = cap >> 32,
		[NVME_REG_VS / 4] = NVME_VERSION(1, 4),
		[NVME_REG_INTMS / 4] = controller->interrupt_mask,
		[NVME_REG_INTMC / 4] = controller->interrupt_mask,
		[NVME_REG_CC / 4] = controller->cc,
		[NVME_REG_CSTS / 4] = status_of(controller),
		[NVME_REG_AQA / 4] = controller->aqa,
		[NVME_REG_ASQ / 4] = controller->asq,
		[NVME_REG_ASQ / 4 + 1] = controller->asq >> 32,
		[NVME_REG_ACQ / 4] = controller->acq,
		[NVME_REG_ACQ / 4 + 1] = controller->acq >> 32,
	};

	memset(to, 0, length);
	if (offset < sizeof(registers))
		memcpy(to, (const char *)registers + offset,
		       MIN(length, sizeof(registers) - offset));
}

static void set_address_half(uint64_t *address, bool high, uint32_t value)
{
	*address = high ? (uint64_t)value << 32 | (uint32_t)*address
			: *address >> 32 << 32 | round_down(value, NVMET_PAGE_SIZE);
}

static void write_register(struct nvmet_controller *controller, uint64_t offset, uint32_t value)
{
	switch (offset) {
	case NVME_REG_INTMS:
		controller->interrupt_mask |= value;
		break;
	case NVME_REG_INTMC:
		controller->interrupt_mask &= ~value;
		break;
	case NVME_REG_CC:
		if (controller->cc & ~value & NVME_CC_EN)
			controller->reset_wanted = true;
		controller->cc = value;
		nvmet_wake(controller);
		break;
	case NVME_REG_AQA:
		controller->aqa = value & (NVME_AQA_ASQS | NVME_AQA_ACQS);
		break;
	case NVME_REG_ASQ:
	case NVME_REG_ASQ + 4:
		set_address_half(&controller->asq, offset != NVME_REG_ASQ, value);
		break;
	case NVME_REG_ACQ:
	case NVME_REG_ACQ + 4:
		set_address_half(&controller->acq, offset != NVME_REG_ACQ, value);
		break;
	default:
		break;
	}
}

/* Linux rings for queues that it has just deleted, so that is no fault. Creation clears the bell.
 */
static void ring_doorbell(struct nvmet_controller *controller, unsigned doorbell, uint32_t value)
{
	controller->doorbell_writes++;
	store_release(controller->doorbells[doorbell], value);
	if (doorbell / 2 == 0)
		nvmet_wake(controller);
	else
		nvmet_queue_kick(controller, doorbell);
}

/* Anything but whole, aligned dwords is undefined, and is dropped. */
void nvmet_write(struct nvmet_controller *controller, uint64_t offset, const void *from,
		 size_t length)
{
	ASSERT_CONTROL_THREAD();
	if ((offset | length) % sizeof(uint32_t))
		return;
	for (size_t done = 0; done < length; done += sizeof(uint32_t)) {
		uint64_t doorbell = (offset + done - NVME_REG_DOORBELLS) / sizeof(uint32_t);
		uint32_t value;

		memcpy(&value, (const char *)from + done, sizeof(value));
		if (doorbell / 2 < NVMET_MAX_QUEUES)
			ring_doorbell(controller, doorbell, value);
		else
			write_register(controller, offset + done, value);
	}
}

bool nvmet_interrupt_asserted(const struct nvmet_controller *controller)
{
	if (controller->state != NVMET_RUNNING || controller->interrupt_mask & 1 ||
	    load_once(controller->failed))
		return false;
	if (load_once(controller->doorbells[1]) != controller->admin_cq.tail)
		return true;
	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++) {
		const struct nvmet_cq *cq = controller->cqs[id];

		if (cq && cq->interrupts &&
		    load_once(controller->doorbells[2 * id + 1]) != load_once(cq->ring.tail))
			return true;
	}
	return false;
}

void nvmet_reset_wait(struct nvmet_controller *controller)
{
	ref_lock_wait(&controller->subsystem->ref);
	disable_wait(controller);
	controller->cc = controller->aqa = 0;
	controller->asq = controller->acq = 0;
	ref_unlock(&controller->subsystem->ref);
}

void nvmet_pause_wait(struct nvmet_controller *controller)
{
	ref_lock_wait(&controller->subsystem->ref);
	nvmet_queues_halt_wait(controller);
}

void nvmet_resume_wait(struct nvmet_controller *controller)
{
	nvmet_queues_run_wait(controller);
	ref_unlock(&controller->subsystem->ref);
	nvmet_wake(controller);
}

/* The list is kept in the order of the IDs, so the first gap is the lowest that is free. */
static int join_subsystem(struct nvmet_controller *controller, struct error *err)
{
	struct nvmet_subsystem *subsystem = controller->subsystem;
	struct list *place = &subsystem->controllers;
	uint32_t id = subsystem->options.min_cntlid;
	struct nvmet_controller *other;

	list_for_each(other, &subsystem->controllers, link) {
		if (other->id != id)
			break;
		place = &other->link;
		id++;
	}
	if (id > subsystem->options.max_cntlid)
		return error_set(err, -ENOSPC, "subsystem %s has no ID left up to its max_cntlid",
				 subsystem->options.nqn);
	if (fiber_spawn(work_wait, controller))
		return error_set(err, -ENOMEM, "no memory is left for a controller");
	controller->id = id;
	list_insert_after(place, &controller->link);
	return 0;
}

static struct bdev_writer *create_writers(const struct nvmet_subsystem *subsystem)
{
	struct bdev_writer *writers = zalloc(subsystem->options.max_namespaces * sizeof(*writers));
	const struct nvmet_namespace *namespace;

	nvmet_for_each_namespace(namespace, subsystem)
		bdev_writer_init(&writers[namespace - subsystem->namespaces], namespace->desc);
	return writers;
}

struct nvmet_controller *nvmet_controller_create_wait(struct nvmet_subsystem *subsystem,
						      const struct nvmet_host *host,
						      struct error *err)
{
	struct nvmet_controller *controller = zalloc_aligned(sizeof(*controller));

	controller->subsystem = subsystem;
	controller->host = host;
	controller->doorbells = host->doorbells ?: controller->trapped_doorbells;
	nvmet_features_reset(&controller->features);
	ref_lock_wait(&subsystem->ref);
	controller->writers = create_writers(subsystem);

	int rc = join_subsystem(controller, err);

	ref_unlock(&subsystem->ref);
	if (!rc)
		return controller;
	free(controller->writers);
	free(controller);
	return NULL;
}

void nvmet_controller_destroy_wait(struct nvmet_controller *controller)
{
	controller->ending = true;
	nvmet_wake(controller);
	while (!controller->ended)
		condition_wait(&controller->changed, WAIT_FOREVER);

	ref_lock_wait(&controller->subsystem->ref);
	disable_wait(controller);
	list_remove(&controller->link);
	ref_unlock(&controller->subsystem->ref);
	free(controller->writers);
	free(controller);
}

static json_t *describe_queue(const struct nvmet_cq *cq)
{
	return queue_describe(&cq->queue, json_pack("{si si sb}", "qid", cq->ring.id, "size",
						    cq->ring.size, "running", cq->running));
}

const char *nvmet_controller_state(const struct nvmet_controller *controller)
{
	static const char *const states[] = {"disabled", "running", "shut_down"};
	json_auto_t *missing = json_array();

	nvmet_describe_missing(controller->subsystem, missing);
	if (load_once(controller->failed))
		return "failed";
	return json_array_size(missing) ? "disk_missing" : states[controller->state];
}

json_t *nvmet_controller_describe(const struct nvmet_controller *controller)
{
	const char *doorbells = controller->host->doorbells	? "mapped"
				: controller->shadow.configured ? "shadow"
								: "trapped";
	json_t *queues = json_array();

	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if (controller->cqs[id])
			json_array_append_new(queues, describe_queue(controller->cqs[id]));
	return json_pack("{si ss ss sI sI so}", "cntlid", controller->id, "state",
			 nvmet_controller_state(controller), "doorbells", doorbells,
			 "doorbell_writes", (json_int_t)controller->doorbell_writes,
			 "num_io_qpairs", (json_int_t)json_array_size(queues), "queues", queues);
}
