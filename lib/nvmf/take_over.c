/*
 * Hosts on a fabric, on their way to a successor.
 *
 * Controllers and pairs are described at the `connections` step. Commands go on until the next, at
 * which each pair says how far it has come. One that says nothing has ended, and ends there too.
 *
 * What has ended, or cannot pass, closes when this daemon exits. Every queue has been drained by
 * then, so none of its commands can land after those that its host sends again.
 */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/take_over.h>
#include <string.h>

#define RECHECK_US 100

static const struct take_over_field association_fields[] = {
	TAKE_OVER_FIELD("keep_alive_ms", struct nvmf_association, keep_alive_ms),
	TAKE_OVER_FIELD("deadline_ticks", struct nvmf_association, deadline_ticks),
	TAKE_OVER_FIELD("doubts", struct nvmf_association, doubts),
	{0},
};

/* At both steps, since a host that leaves between them must hear what it has missed, too. */
static const struct take_over_field history_fields[] = {
	TAKE_OVER_FIELD("has_run", struct nvmf_association, has_run),
	TAKE_OVER_FIELD("unheard_ticks", struct nvmf_association, unheard_ticks),
	{0},
};

static const struct take_over_field pair_fields[] = {
	TAKE_OVER_FIELD("qid", struct nvmf_pair, id),
	TAKE_OVER_FIELD("size", struct nvmf_pair, size),
	TAKE_OVER_FIELD("reports_head", struct nvmf_pair, reports_head),
	{0},
};

static const struct take_over_field position_fields[] = {
	TAKE_OVER_FIELD("commands", struct nvmf_pair, command_count),
	TAKE_OVER_FIELD("loss_heard_at", struct nvmf_pair, loss_heard_at),
	TAKE_OVER_FIELD("head", struct nvmf_pair, head),
	{0},
};

#define for_each_association(association, subsystem)     \
	list_for_each(subsystem, &nvmf_subsystems, link) \
		list_for_each(association, &(subsystem)->associations, link)

/* The admin pair comes first. NULL gives that. */
static struct nvmf_pair *next_pair(const struct nvmf_association *association,
				   const struct nvmf_pair *previous)
{
	if (!previous)
		return association->admin;

	struct list *node = previous->id ? previous->link.next : association->io_pairs.next;

	return node == &association->io_pairs ? NULL : container_of(node, struct nvmf_pair, link);
}

static bool passes(const struct nvmf_association *association)
{
	return !association->is_ending && !association->port->is_secure;
}

static char *key_of(const struct nvmf_pair *pair)
{
	return string_printf("%u %s", pair->queue->index, pair->queue->group->name);
}

/* Holding. */

static const struct nvmf_association *find_busy(bool (*is_busy)(const struct nvmf_association *))
{
	const struct nvmf_association *association;
	const struct nvmf_subsystem *subsystem;

	for_each_association(association, subsystem) if (is_busy(association)) return association;
	return NULL;
}

/* Any may go during a wait, so each search begins afresh. */
static int settle_wait(bool (*is_busy)(const struct nvmf_association *), struct error *err)
{
	for (const struct nvmf_association *busy; (busy = find_busy(is_busy));) {
		if (!take_over_time_left_us())
			return error_set(err, -EAGAIN,
					 "%s is still busy with an admin command or a reset",
					 busy->name);
		fiber_sleep_wait(RECHECK_US);
	}
	return 0;
}

static bool is_working(const struct nvmf_association *association)
{
	return association->controller.is_working;
}

/* Its admin queue is paused by now. */
static bool has_admin_command(const struct nvmf_association *association)
{
	return association->admin && association->admin->away_count;
}

static int hold_controllers_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	return settle_wait(is_working, err);
}

static int hold_commands_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	return settle_wait(has_admin_command, err);
}

/* The `connections` step. A host's name need not be UTF-8. */

static json_t *save_name(const struct nvmf_visitor *visitor)
{
	return json_pack("{so so}", "hostnqn", take_over_give_bytes(visitor->nqn, NVME_NQN_SIZE),
			 "hostid", take_over_give_bytes(visitor->id, sizeof(uuid_t)));
}

static void adopt_name(struct nvme_connect_data *name, const json_t *state)
{
	take_over_copy_bytes(json_object_get(state, "hostnqn"), name->hostnqn, NVME_NQN_SIZE);
	take_over_copy_bytes(json_object_get(state, "hostid"), name->hostid, sizeof(uuid_t));
	name->hostnqn[NVME_NQN_MAX] = '\0';
}

static json_t *save_address(const struct nvme_ip_address *address)
{
	return json_pack("[ss]", address->traddr, address->trsvcid);
}

static int adopt_address(struct nvme_ip_address *address, json_t *state, struct error *err)
{
	const char *traddr = "", *trsvcid = "";

	json_unpack(state, "[ss]", &traddr, &trsvcid);
	return nvme_ip_address_parse(NULL, traddr, trsvcid, address, err);
}

static json_t *save_association(const struct nvmf_association *association)
{
	json_t *state = save_name(association->visitor), *pairs = json_array();

	for (struct nvmf_pair *pair = NULL; (pair = next_pair(association, pair));) {
		if (pair->id && pair->ref.going)
			continue;

		json_t *one =
			json_pack("{si so so}", "index", pair->queue->index, "peer",
				  save_address(&pair->peer), "connection", pair->ops->save(pair));

		json_array_append_new(pairs, take_over_save_fields(pair_fields, pair, one));
	}
	json_object_update_new(
		state, json_pack("{ss so so so so}", "trtype", association->port->transport->trtype,
				 "port", save_address(&association->port->address), "local",
				 save_address(&association->local), "controller",
				 nvmet_controller_save(&association->controller), "pairs", pairs));
	return take_over_save_fields(history_fields, association, state);
}

static int adopt_pair(struct nvmf_association *association, json_t *state, struct error *err)
{
	const struct nvmf_port *port = association->port;
	struct nvmf_pair *pair =
		port->transport->adopt_pair(port, json_object_get(state, "connection"), err);

	if (!pair || adopt_address(&pair->peer, json_object_get(state, "peer"), err))
		return err->code;
	take_over_adopt_fields(pair_fields, pair, state);
	if (!pair->id != !association->admin || pair->size < 2 || pair->size > NVMET_MAX_QUEUE_SIZE)
		return error_set(err, -EPROTO, "%s has an impossible queue", association->name);
	if (nvmf_pair_open(pair, association, json_integer_value(json_object_get(state, "index"))))
		return error_set(err, -ENOMEM, "there is no memory for another connection");
	return 0;
}

/* A discovery controller may be on any subsystem's port. */
static const struct nvmf_port *find_port(const char *trtype, const struct nvme_ip_address *address)
{
	const struct nvmf_subsystem *subsystem;
	const struct nvmf_listener *listener;

	list_for_each(subsystem, &nvmf_subsystems, link)
		list_for_each(listener, &subsystem->listeners, link)
			if (listener->port && !strcmp(listener->transport->trtype, trtype) &&
			    nvme_ip_address_equal(&listener->port->address, address))
				return listener->port;
	return NULL;
}

static int adopt_association_wait(struct nvmf_subsystem *subsystem, json_t *state,
				  struct error *err)
{
	const char *trtype = json_string_value(json_object_get(state, "trtype")) ?: "";
	json_t *pairs = json_object_get(state, "pairs");
	struct nvmf_connect connect = {0};
	struct nvme_ip_address address;

	adopt_name(&connect.data, state);
	strncat(connect.data.subnqn, nvmf_subsystem_nqn(subsystem), NVME_NQN_MAX);
	if (adopt_address(&address, json_object_get(state, "port"), err) ||
	    adopt_address(&connect.local, json_object_get(state, "local"), err) ||
	    adopt_address(&connect.peer, json_object_get(json_array_get(pairs, 0), "peer"), err))
		return err->code;
	connect.port = find_port(trtype, &address);
	if (!connect.port ||
	    (subsystem != nvmf_discovery && !nvmf_listener_on(subsystem, connect.port)))
		return error_set(err, -ENOENT, "subsystem %s does not listen at %s port %s",
				 connect.data.subnqn, address.traddr, address.trsvcid);
	ref_lock_wait(&subsystem->target->ref);

	struct nvmf_association *association = nvmf_association_adopt_wait(
		subsystem, &connect, json_object_get(state, "controller"), err);
	int rc = association ? 0 : err->code;

	if (association)
		take_over_adopt_fields(history_fields, association, state);
	for (size_t i = 0; association && i < json_array_size(pairs) && !rc; i++)
		rc = adopt_pair(association, json_array_get(pairs, i), err);
	ref_unlock(&subsystem->target->ref);
	return rc;
}

/* A host whose controller stays behind must hear of any lost cache that it may have missed. */
static uint64_t absent_since_ticks(const struct nvmf_subsystem *subsystem,
				   const struct nvmf_visitor *visitor)
{
	uint64_t ticks = visitor->absent_since_ticks ?: UINT64_MAX;
	const struct nvmf_association *association;

	list_for_each(association, &subsystem->associations, link)
		if (association->visitor == visitor && !passes(association) &&
		    association->controller.state == NVMET_RUNNING)
			ticks = MIN(ticks, association->unheard_ticks);
	return ticks;
}

static json_t *save_subsystem(const struct nvmf_subsystem *subsystem)
{
	json_t *associations = json_array(), *absent = json_array();
	const struct nvmf_association *association;
	const struct nvmf_visitor *visitor;

	list_for_each(association, &subsystem->associations, link)
		if (passes(association))
			json_array_append_new(associations, save_association(association));
	list_for_each(visitor, &subsystem->visitors, link) {
		uint64_t ticks = absent_since_ticks(subsystem, visitor);

		if (ticks != UINT64_MAX)
			json_array_append_new(
				absent, json_pack("[oI]", save_name(visitor), (json_int_t)ticks));
	}
	return json_pack("{so so sI}", "controllers", associations, "absent", absent,
			 "forgotten_ticks", (json_int_t)subsystem->forgotten_since_ticks);
}

static int adopt_subsystem_wait(struct nvmf_subsystem *subsystem, json_t *state, struct error *err)
{
	json_t *each;
	size_t i;

	json_array_foreach(json_object_get(state, "controllers"), i, each)
		if (adopt_association_wait(subsystem, each, err))
			return err->code;
	json_array_foreach(json_object_get(state, "absent"), i, each) {
		struct nvme_connect_data name = {0};

		adopt_name(&name, json_array_get(each, 0));

		struct nvmf_visitor *visitor =
			nvmf_visitor_join(subsystem, name.hostnqn, name.hostid);

		visitor->absent_since_ticks = json_integer_value(json_array_get(each, 1));
		nvmf_visitor_leave(subsystem, visitor);
	}
	subsystem->forgotten_since_ticks =
		json_integer_value(json_object_get(state, "forgotten_ticks"));
	return 0;
}

static int save_connections(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct nvmf_subsystem *subsystem;
	json_t *subsystems = json_object();

	(void)part, (void)err;
	list_for_each(subsystem, &nvmf_subsystems, link)
		if (!list_is_empty(&subsystem->visitors))
			json_object_set_new(subsystems, nvmf_subsystem_nqn(subsystem),
					    save_subsystem(subsystem));
	json_object_update_new(state, json_pack("{so sI}", "subsystems", subsystems, "generation",
						(json_int_t)nvmf_discovery_generation));
	return 0;
}

static int adopt_connections_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	const char *nqn;
	json_t *each;

	(void)part;
	nvmf_discovery_generation = json_integer_value(json_object_get(state, "generation"));
	json_object_foreach(json_object_get(state, "subsystems"), nqn, each) {
		struct nvmf_subsystem *subsystem = nvmf_subsystem_get(nqn, err);

		if (!subsystem || adopt_subsystem_wait(subsystem, each, err))
			return err->code;
	}
	return 0;
}

/* The `requests` step. */

static void save_positions_of(const struct nvmf_association *association, json_t *all)
{
	for (struct nvmf_pair *pair = NULL; (pair = next_pair(association, pair));) {
		AUTO_FREE char *key = key_of(pair);
		json_t *state = take_over_save_fields(position_fields, pair, json_object());

		json_object_set_new(state, "connection", pair->ops->save_position(pair));
		if (!pair->id) {
			take_over_save_fields(association_fields, association, state);
			take_over_save_fields(history_fields, association, state);
			json_object_set_new(state, "controller",
					    nvmet_controller_save(&association->controller));
		}
		json_object_set_new(all, key, state);
	}
}

static int save_positions(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct nvmf_association *association;
	const struct nvmf_subsystem *subsystem;

	(void)part, (void)err;
	for_each_association(association,
			     subsystem) if (association->admin && !association->port->is_secure)
		save_positions_of(association, state);
	return 0;
}

static int catch_up(struct nvmf_pair *pair, const json_t *state, struct error *err)
{
	struct nvmf_association *association = pair->association;

	take_over_adopt_fields(position_fields, pair, state);
	if (pair->id) {
		nvmet_queue_update(&pair->commands);
	} else {
		take_over_adopt_fields(association_fields, association, state);
		take_over_adopt_fields(history_fields, association, state);
		nvmet_controller_catch_up(&association->controller,
					  json_object_get(state, "controller"));
		nvmf_association_watch(association);
	}
	return pair->ops->adopt_position(pair, json_object_get(state, "connection"), err);
}

/* Nobody has said when, so its host may have missed any loss since it came. */
static void end_too(struct nvmf_pair *pair)
{
	const struct nvmf_association *association = pair->association;
	uint64_t *since_ticks = &association->visitor->absent_since_ticks;

	if (!pair->id && association->has_run)
		*since_ticks = MIN(*since_ticks ?: UINT64_MAX, association->unheard_ticks);
	pair->ops->end(pair);
}

static int adopt_positions_wait(struct take_over_part *part, json_t *all, struct error *err)
{
	struct nvmf_association *association;
	struct nvmf_subsystem *subsystem;

	(void)part;
	for_each_association(association, subsystem)
	{
		for (struct nvmf_pair *pair = NULL; (pair = next_pair(association, pair));) {
			AUTO_FREE char *key = key_of(pair);
			const json_t *state = json_object_get(all, key);

			if (!state)
				end_too(pair);
			else if (catch_up(pair, state, err))
				return error_prefix(err, "%s", association->name);
		}
	}
	return 0;
}

TAKE_OVER_PART(nvmf_hosts, .kind = "NVMe-oF hosts", .rank = TAKE_OVER_FRONT_END,
	       .connections = {.hold_wait = hold_controllers_wait,
			       .save = save_connections,
			       .adopt_wait = adopt_connections_wait},
	       .requests = {.hold_wait = hold_commands_wait,
			    .save = save_positions,
			    .adopt_wait = adopt_positions_wait})
