/*
 * A controller's registers and its life. A register access never waits: a host that polls the
 * status must get an answer while a slow device drains. So a write only records what the host
 * wants, and the controller's fiber brings that about.
 */
#include "internal.h"

#include <penstock/env.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The most that CAP can say. A reset lasts as long as the slowest request under way. */
#define READY_TIMEOUT_HALF_SECONDS 255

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
		    controller->options.name, cause);
}

void nvmet_set_state(struct nvmet_controller *controller, enum nvmet_state state)
{
	nvmet_count_admin_pair((state == NVMET_RUNNING) - (controller->state == NVMET_RUNNING));
	controller->state = state;
}

static void enable_wait(struct nvmet_controller *controller)
{
	struct error err;

	if (controller->cc & (NVME_CC_CSS | NVME_CC_MPS | NVME_CC_AMS))
		nvmet_fail(
			controller,
			"the host asked for a command set, page size or arbitration not on offer");
	else if (controller->options.ops->enable(controller, &err) ||
		 nvmet_writer_join_wait(controller, &err))
		nvmet_fail(controller, "%s", err.message);
	else
		nvmet_set_state(controller, NVMET_RUNNING);
}

/* These two return false while I/O queues are still going. */

static bool shut_down_wait(struct nvmet_controller *controller)
{
	if (!controller->options.ops->delete_io_queues_wait(controller))
		return false;

	int rc = nvmet_flush_wait(controller);

	if (rc)
		nvmet_fail(controller, "a flush failed during its shutdown: %s", strerror(-rc));
	nvmet_writer_leave_wait(controller);
	nvmet_set_state(controller, NVMET_SHUT_DOWN);
	return true;
}

static bool disable_wait(struct nvmet_controller *controller)
{
	if (!controller->options.ops->delete_io_queues_wait(controller))
		return false;
	if (controller->state == NVMET_RUNNING)
		nvmet_writer_leave_wait(controller);
	nvmet_set_state(controller, NVMET_DISABLED);
	controller->reset_wanted = false;
	store_once(controller->failed, false);
	memset(&controller->events, 0, sizeof(controller->events));
	nvmet_features_reset(&controller->features);
	return true;
}

/* Does one thing, and returns whether there was one to do. */
static bool step_wait(struct nvmet_controller *controller)
{
	bool running = controller->state == NVMET_RUNNING, failed = load_once(controller->failed);

	if (controller->reset_wanted)
		return disable_wait(controller);
	if (controller->state == NVMET_DISABLED && controller->cc & NVME_CC_EN && !failed) {
		enable_wait(controller);
		return true;
	}
	if (running && controller->cc & NVME_CC_SHN)
		return shut_down_wait(controller);
	return running && !failed && controller->options.ops->serve_admin_wait(controller);
}

void nvmet_lock_wait(struct nvmet_controller *controller)
{
	mutex_lock_wait(&controller->turn);
	ref_lock_wait(&controller->subsystem->ref);
}

void nvmet_unlock(struct nvmet_controller *controller)
{
	ref_unlock(&controller->subsystem->ref);
	mutex_unlock(&controller->turn);
}

static void work_wait(void *arg)
{
	struct nvmet_controller *controller = arg;

	while (!controller->ending) {
		take_over_yield_wait(TAKE_OVER_CONNECTIONS);
		controller->work_waits = false;
		controller->is_working = true;
		nvmet_lock_wait(controller);

		bool worked = step_wait(controller);
		uint64_t poll_us =
			controller->state == NVMET_RUNNING ? controller->options.admin_poll_us : 0;

		nvmet_unlock(controller);
		controller->is_working = false;
		condition_broadcast(&controller->changed);
		if (worked)
			fiber_yield_wait();
		else if (!controller->work_waits)
			condition_wait(&controller->changed, poll_us ?: WAIT_FOREVER);
	}
	controller->ended = true;
	condition_broadcast(&controller->changed);
}

uint32_t nvmet_read_csts(const struct nvmet_controller *controller)
{
	unsigned shutdown = controller->state == NVMET_SHUT_DOWN ? NVME_SHST_COMPLETE
			    : !(controller->cc & NVME_CC_SHN)	 ? NVME_SHST_NONE
			    : controller->state == NVMET_RUNNING ? NVME_SHST_OCCURRING
								 : NVME_SHST_COMPLETE;

	return (controller->state != NVMET_DISABLED ? NVME_CSTS_RDY : 0) |
	       (load_once(controller->failed) ? NVME_CSTS_CFS : 0) |
	       NVME_PUT(NVME_CSTS_SHST, shutdown);
}

uint64_t nvmet_read_cap(const struct nvmet_controller *controller)
{
	return NVME_PUT(NVME_CAP_MQES, controller->options.limits.queue_size - 1) | NVME_CAP_CQR |
	       NVME_PUT(NVME_CAP_TO, READY_TIMEOUT_HALF_SECONDS) | NVME_CAP_CSS_NVM;
}

void nvmet_write_cc(struct nvmet_controller *controller, uint32_t value)
{
	ASSERT_CONTROL_THREAD();
	if (controller->cc & ~value & NVME_CC_EN)
		controller->reset_wanted = true;
	controller->cc = value;
	nvmet_wake(controller);
}

bool nvmet_controller_reset_wait(struct nvmet_controller *controller, uint64_t deadline_ticks)
{
	controller->reset_wanted = true;
	nvmet_write_cc(controller, 0);
	for (uint64_t now; controller->reset_wanted && (now = env_ticks()) < deadline_ticks;)
		condition_wait(&controller->changed,
			       env_ticks_to_ns(deadline_ticks - now) / 1000 + 1);
	return !controller->reset_wanted;
}

/*
 * The list is kept in the order of the IDs, so the first gap is the lowest that is free. One that
 * a predecessor has handed over has its ID already.
 */
static int join_subsystem(struct nvmet_controller *controller, struct error *err)
{
	struct nvmet_subsystem *subsystem = controller->subsystem;
	struct list *place = &subsystem->controllers;
	uint32_t id = controller->id ?: subsystem->options.min_cntlid;
	struct nvmet_controller *other;

	list_for_each(other, &subsystem->controllers, link) {
		if (other->id > id)
			break;
		place = &other->link;
		id += other->id == id;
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
	struct bdev_writer *writers =
		zalloc(MAX(subsystem->options.max_namespaces, 1) * sizeof(*writers));
	const struct nvmet_namespace *namespace;

	nvmet_for_each_namespace(namespace, subsystem)
		bdev_writer_init(&writers[namespace - subsystem->namespaces], namespace->desc);
	return writers;
}

int nvmet_controller_init(struct nvmet_controller *controller, struct nvmet_subsystem *subsystem,
			  const struct nvmet_controller_options *options, struct error *err)
{
	ASSERT_CONTROL_THREAD();
	controller->subsystem = subsystem;
	controller->options = *options;
	nvmet_features_reset(&controller->features);

	int rc = join_subsystem(controller, err);

	if (!rc)
		controller->writers = create_writers(subsystem);
	return rc;
}

void nvmet_controller_destroy_wait(struct nvmet_controller *controller)
{
	controller->ending = true;
	nvmet_wake(controller);
	while (!controller->ended)
		condition_wait(&controller->changed, WAIT_FOREVER);

	ref_lock_wait(&controller->subsystem->ref);

	bool is_disabled = disable_wait(controller);

	assert(is_disabled);
	list_remove(&controller->link);
	ref_unlock(&controller->subsystem->ref);
	free(controller->writers);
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
