/* The Connect command: who gets in, and a pair's life from then on. */
#include "internal.h"

#include <penstock/env.h>
#include <string.h>

/* A host that has closed a queue may ask for it again before we have seen that. */
#define QUEUE_ID_PATIENCE_US 1000000

/* Where a field of the command, or of its data, begins. */
#define IN_COMMAND(dword, byte) (offsetof(struct nvme_command, dword) + (byte))
#define IN_DATA(field) (NVME_CONNECT_BAD_IN_DATA | offsetof(struct nvme_connect_data, field))

struct attempt {
	const struct nvmf_connect *connect;
	struct nvmf_pair *pair;
	struct nvmf_subsystem *subsystem;
	struct nvme_completion *answer;
	struct error *err;
};

/*
 * None says "do not retry". A host may come back to a daemon that has restarted before a script has
 * made its subsystem again, and would give its disks up for good.
 */
#define refuse(attempt, code, ...) \
	((attempt)->answer->status = (code) << 1, error_set((attempt)->err, -EACCES, __VA_ARGS__))

#define refuse_field(attempt, where, ...)     \
	((attempt)->answer->result = (where), \
	 refuse(attempt, NVME_CONNECT_INVALID_PARAMETERS, __VA_ARGS__))

/* It may be empty, as the host's is that spdk_nvme_perf sends. */
static bool is_name(const char field[NVME_NQN_SIZE])
{
	return strnlen(field, NVME_NQN_SIZE) <= NVME_NQN_MAX;
}

static int check_command(struct attempt *attempt)
{
	const struct nvmf_connect *connect = attempt->connect;
	const struct nvmet_limits *limits = &connect->port->limits;
	uint32_t id = NVME_GET(NVME_CONNECT_QUEUE_ID, connect->command.cdw10);
	uint32_t size = NVME_GET(NVME_CONNECT_QUEUE_SIZE, connect->command.cdw11) + 1;
	uint32_t most = id ? limits->queue_size : NVMF_MAX_ADMIN_QUEUE_SIZE;

	if (connect->command.cdw10 & NVME_CONNECT_FORMAT)
		return refuse(attempt, NVME_CONNECT_INCOMPATIBLE_FORMAT,
			      "its Connect has an unknown format");
	if (!is_name(connect->data.subnqn))
		return refuse_field(attempt, IN_DATA(subnqn),
				    "its Connect has too long a subsystem NQN");
	if (!is_name(connect->data.hostnqn))
		return refuse_field(attempt, IN_DATA(hostnqn),
				    "its Connect has too long a host NQN");
	if (id >= limits->queue_count)
		return refuse_field(attempt, IN_COMMAND(cdw10, 2),
				    "it asked for queue %u, of %u; see max_io_qpairs_per_ctrlr", id,
				    limits->queue_count - 1);
	if (size < 2 || size > most)
		return refuse_field(attempt, IN_COMMAND(cdw11, 0),
				    "it asked for a queue of %u entries, where 2 to %u are allowed",
				    size, most);
	attempt->pair->id = id;
	attempt->pair->size = size;
	attempt->pair->reports_head = !(connect->command.cdw11 & NVME_CONNECT_NO_FLOW_CONTROL);
	return 0;
}

/* A peer can take its time between the handshake and its Connect. */
static bool key_is_current(const struct nvmf_connect *connect)
{
	uint64_t serial;
	struct error err;

	return nvmf_host_key(connect->proven_subnqn, connect->proven_hostnqn, &serial, &err) &&
	       serial == connect->proven_serial;
}

/* A key to any subsystem proves its host's name to discovery too. */
static int check_key(struct attempt *attempt)
{
	const struct nvmf_connect *connect = attempt->connect;
	const struct nvmf_subsystem *subsystem = attempt->subsystem;
	const char *hostnqn = connect->data.hostnqn, *subnqn = connect->data.subnqn;
	const struct nvmf_host *host = nvmf_host_find(subsystem, hostnqn);
	bool has_key = host && host->psk;

	if (!connect->port->is_secure)
		return has_key ? refuse(attempt, NVME_CONNECT_INVALID_HOST,
					"host %s has a key for subsystem %s, and so must use a "
					"listener with secure_channel",
					hostnqn, subnqn)
			       : 0;
	if (strcmp(hostnqn, connect->proven_hostnqn) != 0 ||
	    (subsystem != nvmf_discovery && strcmp(subnqn, connect->proven_subnqn) != 0) ||
	    !key_is_current(connect))
		return refuse(attempt, NVME_CONNECT_INVALID_HOST,
			      "its key is not that of host %s for subsystem %s", hostnqn, subnqn);
	return 0;
}

static unsigned free_index(const struct queue_group *group)
{
	const struct queue *queue;
	size_t count = 0;

	list_for_each(queue, &group->queues, link)
		count++;

	AUTO_FREE bool *taken = zalloc(count + 1);

	list_for_each(queue, &group->queues, link)
		if (queue->index < count)
			taken[queue->index] = true;
	return (bool *)memchr(taken, false, count + 1) - taken;
}

static void join_io(struct nvmf_pair *pair, struct nvmf_association *association)
{
	struct nvmet_controller *controller = &association->controller;
	const struct nvmet_namespace *first = nvmet_namespace_after(controller->subsystem, 0);

	association->group->drive_node = first ? bdev_of(first->desc)->numa_node : ENV_ANY_NODE;
	nvmet_queue_init(&pair->commands, controller, pair->queue, nvmf_io_completed);
	nvmet_queue_update(&pair->commands);
	list_append(&association->io_pairs, &pair->link);
	nvmet_count_io_pair(1);
}

int nvmf_pair_open(struct nvmf_pair *pair, struct nvmf_association *association, unsigned index)
{
	if (pair->ops->open(pair, association->group, index))
		return -ENOMEM;
	pair->association = association;
	pair->head = 1;
	list_init(&pair->running);
	if (pair->id) {
		join_io(pair, association);
		return 0;
	}
	/* What the I/O queues owe to a rate limit must not hold up a keep-alive. */
	pair->queue->source.debt = &pair->no_debt;
	association->admin = pair;
	return 0;
}

static int open_pair(struct attempt *attempt, struct nvmf_association *association)
{
	if (nvmf_pair_open(attempt->pair, association, free_index(association->group)))
		return refuse(attempt, NVME_CONNECT_CONTROLLER_BUSY,
			      "there is no memory for another connection");
	attempt->pair->peer = attempt->connect->peer;
	attempt->answer->result = association->controller.id;
	return 0;
}

/* On failure, *unwanted may be an association for the caller to destroy, once it has unlocked. */
static int connect_admin(struct attempt *attempt, struct nvmf_association **unwanted)
{
	const struct nvmf_connect *connect = attempt->connect;
	struct nvmf_subsystem *subsystem = attempt->subsystem;

	if (connect->data.cntlid != NVME_CONTROLLER_ID_DYNAMIC)
		return refuse_field(attempt, IN_DATA(cntlid),
				    "it asked for a particular controller, and all are dynamic");
	/* A host would take what it does not find for deleted. */
	if (subsystem == nvmf_discovery ? config_is_loading()
					: !nvmet_subsystem_is_complete(subsystem->target))
		return refuse(attempt, NVME_CONNECT_CONTROLLER_BUSY,
			      "subsystem %s is still waiting for disks", connect->data.subnqn);

	struct nvmf_association *association =
		nvmf_association_create(subsystem, connect, attempt->err);

	if (!association) {
		attempt->answer->status = NVME_CONNECT_CONTROLLER_BUSY << 1;
		return attempt->err->code;
	}
	if (open_pair(attempt, association)) {
		*unwanted = association;
		return attempt->err->code;
	}
	nvmf_doubt_twins(association);
	return 0;
}

static struct nvmf_association *find_association(const struct attempt *attempt)
{
	const struct nvmf_connect *connect = attempt->connect;
	struct nvmf_association *association;

	list_for_each(association, &attempt->subsystem->associations, link)
		if (association->controller.id == connect->data.cntlid && !association->is_ending &&
		    association->port == connect->port &&
		    !strcmp(association->visitor->nqn, connect->data.hostnqn) &&
		    !uuid_compare(association->visitor->id, connect->data.hostid))
			return association;
	return NULL;
}

static bool queue_id_is_taken(const struct attempt *attempt)
{
	const struct nvmf_association *association = find_association(attempt);
	const struct nvmf_pair *other;

	if (!association)
		return false;
	list_for_each(other, &association->io_pairs, link)
		if (other->id == attempt->pair->id)
			return true;
	return false;
}

static int connect_io(struct attempt *attempt)
{
	struct nvmf_association *association = find_association(attempt);
	struct nvmf_pair *pair = attempt->pair;
	struct nvmet_controller *controller = &association->controller;

	if (controller->state != NVMET_RUNNING || controller->reset_wanted ||
	    controller->cc & NVME_CC_SHN)
		return refuse(attempt, NVME_COMMAND_SEQUENCE_ERROR,
			      "it asked for an I/O queue of a controller that is not enabled");
	if (queue_id_is_taken(attempt))
		return refuse(attempt, NVME_INVALID_QUEUE_ID, "its controller has queue %u already",
			      pair->id);
	if (open_pair(attempt, association))
		return attempt->err->code;
	nvmf_association_extend(association);
	return 0;
}

static int no_subsystem(struct attempt *attempt)
{
	return refuse_field(attempt, IN_DATA(subnqn), "no subsystem %s listens here",
			    attempt->connect->data.subnqn);
}

static int check_access(struct attempt *attempt)
{
	const struct nvmf_connect *connect = attempt->connect;
	const struct nvmf_subsystem *subsystem = attempt->subsystem;

	if (subsystem->ref.going ||
	    (subsystem != nvmf_discovery && !nvmf_listener_on(subsystem, connect->port)))
		return no_subsystem(attempt);
	if (!attempt->pair->id && !nvmf_allows_host(subsystem, connect->data.hostnqn))
		return refuse(attempt, NVME_CONNECT_INVALID_HOST,
			      "subsystem %s does not allow host %s; see nvmf_subsystem_add_host",
			      connect->data.subnqn, connect->data.hostnqn);
	if (attempt->pair->id && (subsystem == nvmf_discovery || !find_association(attempt)))
		return refuse_field(attempt, IN_DATA(cntlid),
				    "host %s has no I/O controller %u on this listener",
				    connect->data.hostnqn, connect->data.cntlid);
	return check_key(attempt);
}

/* Nothing waits between these checks and the pair's joining, so a removal misses no pair. */
static int admit_wait(struct attempt *attempt)
{
	struct nvmf_subsystem *subsystem = attempt->subsystem;
	struct nvmf_association *unwanted = NULL;
	uint64_t until_ticks = env_ticks() + env_ticks_from_us(QUEUE_ID_PATIENCE_US);
	int rc;

	while (attempt->pair->id && queue_id_is_taken(attempt) && env_ticks() < until_ticks)
		condition_wait(&subsystem->changed, QUEUE_ID_PATIENCE_US);
	ref_lock_wait(&subsystem->target->ref);
	rc = check_access(attempt);
	if (!rc)
		rc = attempt->pair->id ? connect_io(attempt) : connect_admin(attempt, &unwanted);
	if (unwanted)
		nvmf_association_end(unwanted);
	ref_unlock(&subsystem->target->ref);
	if (unwanted)
		nvmf_association_destroy_wait(unwanted);
	return rc;
}

int nvmf_connect_wait(const struct nvmf_connect *connect, struct nvmf_pair *pair,
		      struct nvme_completion *answer, struct error *err)
{
	struct attempt attempt = {.connect = connect, .pair = pair, .answer = answer, .err = err};

	*answer = (struct nvme_completion){.cid = connect->command.cid};
	if (check_command(&attempt))
		return err->code;
	answer->sq_id = pair->id;
	answer->sq_head = pair->reports_head ? 1 : UINT16_MAX;
	if (!(attempt.subsystem = nvmf_subsystem_get(connect->data.subnqn, NULL)))
		return no_subsystem(&attempt);
	/* Before the lock too, so that no stranger can wait for a slow disk. */
	if (check_access(&attempt))
		return err->code;
	attempt.subsystem->connecting++;

	int rc = admit_wait(&attempt);

	attempt.subsystem->connecting--;
	condition_broadcast(&attempt.subsystem->changed);
	return rc;
}

static void leave_io_wait(struct nvmf_pair *pair)
{
	struct nvmf_association *association = pair->association;
	struct nvmet_controller *controller = &association->controller;

	nvmf_pause_fenced_wait(pair);
	pair->is_drained = true;
	ref_drain_wait(&pair->ref);
	ref_lock_wait(&controller->subsystem->ref);
	list_remove(&pair->link);
	nvmet_queue_destroy(&pair->commands);
	nvmet_count_io_pair(-1);
	pair->ops->destroy_queue_wait(pair);
	ref_unlock(&controller->subsystem->ref);
	nvmet_wake(controller);
	condition_broadcast(&association->subsystem->changed);
}

static void leave_admin_wait(struct nvmf_pair *pair)
{
	struct nvmf_association *association = pair->association;
	struct ref *lock = &association->controller.subsystem->ref;

	nvmf_association_end(association);
	queue_pause_wait(pair->queue);
	while (pair->away_count || !list_is_empty(&association->io_pairs))
		condition_wait(&association->subsystem->changed, WAIT_FOREVER);
	ref_lock_wait(lock);
	association->admin = NULL;
	pair->ops->destroy_queue_wait(pair);
	ref_unlock(lock);
	nvmf_association_destroy_wait(association);
}

void nvmf_pair_serve_wait(struct nvmf_pair *pair)
{
	queue_resume_wait(pair->queue);
	pair->ops->await_end_wait(pair);
	ref_retire(&pair->ref);
	if (pair->id)
		leave_io_wait(pair);
	else
		leave_admin_wait(pair);
}
