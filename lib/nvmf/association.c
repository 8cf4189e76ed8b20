/* A controller on a fabric: its properties, its keep-alive timer, and its end. */
#include "internal.h"

#include <penstock/env.h>
#include <string.h>

#define KEEP_ALIVE_STEP_MS 100
#define DISCOVERY_KEEP_ALIVE_MS 120000 /* for a host that asks for none */

/* Keep-alive. Reactors move the deadline, and heed it, so neither waits for the control thread. */

void nvmf_association_extend(struct nvmf_association *association)
{
	uint64_t period_ticks = load_once(association->keep_alive_ticks), now_ticks = env_ticks();

	if (now_ticks <= load_once(association->deadline_ticks))
		store_once(association->deadline_ticks,
			   period_ticks ? now_ticks + period_ticks : UINT64_MAX);
}

static void review_keep_alive(struct timer *timer)
{
	struct nvmf_association *association =
		container_of(timer, struct nvmf_association, keep_alive);
	uint64_t deadline_ticks = load_once(association->deadline_ticks);

	if (env_ticks() <= deadline_ticks) {
		timer_start(timer,
			    MIN(deadline_ticks, env_ticks() + association->keep_alive_ticks));
		return;
	}
	log_limited(&association->subsystem->log_limit, LOG_LEVEL_WARNING,
		    "%s: disconnected, since it sent no keep-alive for %u ms", association->name,
		    association->keep_alive_ms);
	nvmf_association_end(association);
}

void nvmf_association_watch(struct nvmf_association *association)
{
	store_once(association->keep_alive_ticks,
		   env_ticks_from_us(association->keep_alive_ms * UINT64_C(1000)));
	if (association->keep_alive_ms && !association->is_ending)
		timer_start(&association->keep_alive, env_ticks());
	else
		timer_stop(&association->keep_alive);
}

static void set_keep_alive(struct nvmf_association *association, uint32_t ms)
{
	if (!ms && association->subsystem == nvmf_discovery)
		ms = DISCOVERY_KEEP_ALIVE_MS;
	association->keep_alive_ms = MIN(round_up(ms, KEEP_ALIVE_STEP_MS), UINT32_MAX);
	nvmf_association_watch(association);
	nvmf_association_extend(association);
}

/* Admin commands. */

static bool is_about_keep_alive(const struct nvmet_admin *admin)
{
	return (admin->command.cdw10 & (NVME_FEATURE_ID | NVME_FEATURE_SELECT |
					NVME_FEATURE_SAVE)) == NVME_FEATURE_KEEP_ALIVE;
}

static int get_features(struct nvmet_admin *admin)
{
	if (!is_about_keep_alive(admin))
		return nvmet_get_features(admin);
	admin->result = association_of(admin->controller)->keep_alive_ms;
	return NVME_SUCCESS;
}

static int set_features_wait(struct nvmet_admin *admin)
{
	if (!is_about_keep_alive(admin))
		return nvmet_set_features_wait(admin);
	set_keep_alive(association_of(admin->controller), admin->command.cdw11);
	return NVME_SUCCESS;
}

/* The reactor answers it, so this only puts it in the log of supported commands. */
static int keep_alive(struct nvmet_admin *admin)
{
	(void)admin;
	return NVME_SUCCESS;
}

static struct nvmet_operation own_command(const struct nvmet_controller *controller, uint8_t opcode)
{
	static const struct nvmet_operation operations[UINT8_MAX + 1] = {
		[NVME_ADMIN_GET_FEATURES].run_wait = get_features,
		[NVME_ADMIN_SET_FEATURES].run_wait = set_features_wait,
		[NVME_ADMIN_KEEP_ALIVE].run_wait = keep_alive,
	};

	if (opcode == NVME_ADMIN_GET_LOG_PAGE && controller->subsystem->options.is_discovery)
		return (struct nvmet_operation){.run_wait = nvmf_discovery_log};
	return operations[opcode];
}

static int reply(const struct nvmet_admin *base, const void *data, size_t size, uint64_t length)
{
	const struct nvmf_admin *admin = container_of(base, struct nvmf_admin, base);

	if (length != admin->buffer.iov_len)
		return NVME_INVALID_SGL_LENGTH;
	size = iov_scatter(&admin->buffer, 1, 0, data, size);
	iov_zero(&admin->buffer, 1, size, length - size);
	*admin->replied_bytes = length;
	return NVME_SUCCESS;
}

static void identify(const struct nvmet_controller *controller,
		     struct nvme_identify_controller *data)
{
	const struct nvmf_port *port = association_of(controller)->port;

	data->ctratt = NVME_CTRATT_128_BIT_HOST_ID;
	data->kas = 1;
	data->maxcmd = port->limits.queue_size;
	data->sgls = NVME_SGLS_ANY_ALIGNMENT | NVME_SGLS_OFFSETS | NVME_SGLS_TRANSPORT;
	data->ioccsz = (sizeof(struct nvme_command) + port->capsule_data_bytes) / NVMF_CAPSULE_UNIT;
	data->iorcsz = sizeof(struct nvme_completion) / NVMF_CAPSULE_UNIT;
	data->msdbd = 1;
}

static int get_property(const struct nvmet_controller *controller, uint32_t offset, bool is_wide,
			uint64_t *value)
{
	if (is_wide != (offset == NVME_REG_CAP))
		return NVME_INVALID_FIELD;
	switch (offset) {
	case NVME_REG_CAP:
		*value = nvmet_read_cap(controller);
		return NVME_SUCCESS;
	case NVME_REG_VS:
		*value = NVMET_VERSION;
		return NVME_SUCCESS;
	case NVME_REG_CC:
		*value = controller->cc;
		return NVME_SUCCESS;
	case NVME_REG_CSTS:
		*value = nvmet_read_csts(controller);
		return NVME_SUCCESS;
	default:
		return NVME_INVALID_FIELD;
	}
}

/* These never wait for the lock: a host that polls the status gets an answer during a drain. */
static int run_fabrics(struct nvmet_controller *controller, const struct nvme_command *command,
		       uint64_t *value)
{
	bool is_wide = NVME_GET(NVME_PROPERTY_SIZE, command->cdw10) != NVME_PROPERTY_4_BYTES;

	switch (NVME_GET(NVME_FABRICS_TYPE, command->nsid)) {
	case NVME_FABRICS_PROPERTY_GET:
		return get_property(controller, command->cdw11, is_wide, value);
	case NVME_FABRICS_PROPERTY_SET:
		if (command->cdw11 != NVME_REG_CC || is_wide)
			return NVME_INVALID_FIELD;
		nvmet_write_cc(controller, command->cdw12);
		return NVME_SUCCESS;
	case NVME_FABRICS_CONNECT:
		return NVME_COMMAND_SEQUENCE_ERROR;
	default:
		return NVME_INVALID_OPCODE;
	}
}

int nvmf_association_run_wait(const struct nvmf_request *request, uint64_t *result, size_t *length)
{
	struct nvmf_association *association = request->pair->association;
	struct nvmet_controller *controller = &association->controller;
	struct nvmf_admin admin = {.base = {.controller = controller, .command = request->command},
				   .buffer = request->data,
				   .replied_bytes = length};
	int status = NVME_COMMAND_SEQUENCE_ERROR;

	if (request->command.opcode == NVME_FABRICS_OPCODE)
		return run_fabrics(controller, &request->command, result);
	nvmet_lock_wait(controller);
	if (controller->state == NVMET_RUNNING && !association->is_ending)
		status = nvmet_admin_run_wait(&admin.base);
	nvmet_unlock(controller);
	*result = admin.base.result;
	/* An event may be due to this request, or a request may have been aborted. */
	nvmet_wake(controller);
	return status;
}

static bool send_event_wait(struct nvmet_controller *controller)
{
	struct nvmf_pair *admin = association_of(controller)->admin;
	struct nvme_completion completion;

	if (!admin || !nvmet_event_take(controller, &completion))
		return false;
	nvmf_pair_notify_wait(admin, completion);
	return true;
}

/* I/O queues. */

/* The host must hear of any cache that was lost since it was last here, whoever else has. */
static int enable(struct nvmet_controller *controller, struct error *err)
{
	struct nvmf_visitor *visitor = association_of(controller)->visitor;

	(void)err;
	if (visitor->absent_since_ticks)
		for (uint32_t i = 0; i < controller->subsystem->options.max_namespaces; i++)
			bdev_writer_was_away(&controller->writers[i], visitor->absent_since_ticks);
	association_of(controller)->has_run = true;
	association_of(controller)->unheard_ticks = MIN(association_of(controller)->unheard_ticks,
							visitor->absent_since_ticks ?: UINT64_MAX);
	visitor->absent_since_ticks = 0;
	return 0;
}

/* Each pair drains in its own fiber, so that a slow disk does not keep the subsystem locked. */
static bool end_io_pairs(struct nvmet_controller *controller)
{
	struct list *pairs = &association_of(controller)->io_pairs;
	struct nvmf_pair *pair;

	list_for_each(pair, pairs, link)
		pair->ops->end(pair);
	return list_is_empty(pairs);
}

/* A pair that is held stays in the list. */
static void drain_wait(struct nvmet_controller *controller)
{
	struct nvmf_pair *pair;

	list_for_each(pair, &association_of(controller)->io_pairs, link) {
		if (pair->is_drained)
			continue;
		ref_hold(&pair->ref);
		queue_drain_and_pause_wait(pair->queue);
		queue_resume_wait(pair->queue);
		ref_release(&pair->ref);
	}
}

static void update_wait(struct nvmet_controller *controller, uint32_t nsid, struct list *leftovers)
{
	struct nvmf_pair *pair;

	list_for_each(pair, &association_of(controller)->io_pairs, link)
		nvmf_pair_update_wait(pair, nsid, leftovers);
}

static const struct nvmet_controller_ops controller_ops = {
	.enable = enable,
	.serve_admin_wait = send_event_wait,
	.own_command = own_command,
	.reply = reply,
	.identify = identify,
	.delete_io_queues_wait = end_io_pairs,
	.update_wait = update_wait,
	.drain_wait = drain_wait,
};

/* Its life. */

/* Returns what its controller is to be made with. */
static struct nvmet_controller_options prepare(struct nvmf_association *association,
					       struct nvmf_subsystem *subsystem,
					       const struct nvmf_connect *connect)
{
	struct nvmf_listener *listener = nvmf_listener_on(subsystem, connect->port);

	association->deadline_ticks = UINT64_MAX;
	association->subsystem = subsystem;
	association->port = connect->port;
	association->group = subsystem == nvmf_discovery ? NULL : &listener->group;
	association->local = connect->local;
	association->name = string_printf("subsystem %s, host %s at %s", connect->data.subnqn,
					  connect->data.hostnqn, connect->peer.traddr);
	association->keep_alive.expired = review_keep_alive;
	association->unheard_ticks = env_ticks();
	list_init(&association->io_pairs);
	return (struct nvmet_controller_options){
		.ops = &controller_ops,
		.name = association->name,
		.limits = connect->port->limits,
		.ana_states = subsystem == nvmf_discovery ? NULL : listener->ana_states,
	};
}

static void enlist(struct nvmf_association *association, const struct nvme_connect_data *host)
{
	association->visitor =
		nvmf_visitor_join(association->subsystem, host->hostnqn, host->hostid);
	association->group = association->group ?: nvmf_discovery_admit();
	list_append(&association->subsystem->associations, &association->link);
}

struct nvmf_association *nvmf_association_create(struct nvmf_subsystem *subsystem,
						 const struct nvmf_connect *connect,
						 struct error *err)
{
	struct nvmf_association *association = zalloc_aligned(sizeof(*association));
	struct nvmet_controller_options options = prepare(association, subsystem, connect);

	if (nvmet_controller_init(&association->controller, subsystem->target, &options, err)) {
		free(association->name);
		free(association);
		return NULL;
	}
	enlist(association, &connect->data);
	set_keep_alive(association, connect->command.cdw12);
	return association;
}

/* After a failure the process ends, with the controller as it is. */
struct nvmf_association *nvmf_association_adopt_wait(struct nvmf_subsystem *subsystem,
						     const struct nvmf_connect *connect,
						     const json_t *controller, struct error *err)
{
	struct nvmf_association *association = zalloc_aligned(sizeof(*association));
	struct nvmet_controller_options options = prepare(association, subsystem, connect);

	enlist(association, &connect->data);
	return nvmet_controller_adopt_wait(&association->controller, subsystem->target, &options,
					   controller, err)
		       ? NULL
		       : association;
}

void nvmf_association_end(struct nvmf_association *association)
{
	const struct nvmet_controller *controller = &association->controller;
	struct nvmf_visitor *visitor = association->visitor;

	/* A host that has shut the controller down has had all its writes flushed. */
	if (!association->is_ending && association->has_run && controller->state != NVMET_SHUT_DOWN)
		visitor->absent_since_ticks = visitor->absent_since_ticks ?: env_ticks();
	association->is_ending = true;
	timer_stop(&association->keep_alive);
	end_io_pairs(&association->controller);
	if (association->admin)
		association->admin->ops->end(association->admin);
}

void nvmf_association_destroy_wait(struct nvmf_association *association)
{
	struct nvmf_subsystem *subsystem = association->subsystem;

	nvmet_controller_destroy_wait(&association->controller);
	list_remove(&association->link);
	nvmf_visitor_leave(subsystem, association->visitor);
	if (subsystem == nvmf_discovery)
		nvmf_discovery_leave();
	free(association->name);
	free(association);
	condition_broadcast(&subsystem->changed);
}

static bool matches(const struct nvmf_association *association, const struct nvmf_port *port,
		    const char *hostnqn)
{
	return (!port || association->port == port) &&
	       (!hostnqn || !strcmp(association->visitor->nqn, hostnqn));
}

/* Any that connects meanwhile was allowed to, and is left alone. */
void nvmf_associations_drop_wait(struct nvmf_subsystem *subsystem, const struct nvmf_port *port,
				 const char *hostnqn)
{
	struct nvmf_association *association;

	list_for_each(association, &subsystem->associations, link)
		if (matches(association, port, hostnqn))
			nvmf_association_end(association);
	for (;;) {
		bool remains = false;

		list_for_each(association, &subsystem->associations, link)
			remains |= association->is_ending && matches(association, port, hostnqn);
		if (!remains)
			return;
		condition_wait(&subsystem->changed, WAIT_FOREVER);
	}
}

void nvmf_drop_hosts_wait(struct nvmf_listener *listener)
{
	nvmf_associations_drop_wait(listener->subsystem, listener->port, NULL);
}
