/*
 * The subsystems: their order, their start and their stop.
 *
 * The order depends on names and dependencies alone, so it is the same however the program was
 * linked.
 */
#include "internal.h"

#include <penstock/control.h>
#include <string.h>

static struct list subsystems = LIST_INIT(subsystems);
static struct list *last_started = &subsystems;
static unsigned phase = RPC_STARTUP;

unsigned rpc_phase(void)
{
	return phase;
}

static struct rpc_subsystem *find(const char *name)
{
	struct rpc_subsystem *subsystem;

	list_for_each(subsystem, &subsystems, link)
		if (!strcmp(subsystem->name, name))
			return subsystem;
	return NULL;
}

void rpc_subsystem_register(struct rpc_subsystem *subsystem)
{
	assert(!find(subsystem->name));
	list_append(&subsystems, &subsystem->link);
}

static bool has_dependency_in_list(const struct rpc_subsystem *subsystem)
{
	for (const char *const *name = subsystem->depends_on; *name; name++)
		if (find(*name))
			return true;
	return false;
}

/* Repeatedly takes out the first by name of those whose dependencies are out already. */
static void sort(void)
{
	struct list sorted = LIST_INIT(sorted);

	while (!list_is_empty(&subsystems)) {
		struct rpc_subsystem *subsystem, *next = NULL;

		list_for_each(subsystem, &subsystems, link)
			if (!has_dependency_in_list(subsystem) &&
			    (!next || strcmp(subsystem->name, next->name) < 0))
				next = subsystem;
		assert(next && "subsystems depend on each other");
		list_remove(&next->link);
		list_append(&sorted, &next->link);
	}
	list_insert_after(&sorted, &subsystems);
	list_remove(&sorted);
}

int rpc_subsystems_start_wait(struct error *err)
{
	struct rpc_subsystem *subsystem;

	assert(phase == RPC_STARTUP);
	phase = 0;
	sort();
	list_for_each(subsystem, &subsystems, link) {
		if (subsystem->init_wait && subsystem->init_wait(err))
			return error_prefix(err, "cannot start subsystem %s", subsystem->name);
		last_started = &subsystem->link;
	}
	phase = RPC_RUNTIME;
	return 0;
}

static void shut_down_wait(void *subsystem)
{
	((struct rpc_subsystem *)subsystem)->shutdown_wait();
}

/* Side by side, since one may be held up by a hung device, or serve a disk that another uses. */
void rpc_subsystems_stop_wait(void)
{
	struct crew crew = {0};

	state_save_last_wait();
	phase = 0;
	for (; last_started != &subsystems; last_started = last_started->prev) {
		struct rpc_subsystem *subsystem =
			container_of(last_started, struct rpc_subsystem, link);

		if (subsystem->shutdown_wait)
			crew_add_wait(&crew, shut_down_wait, subsystem);
	}
	crew_finish_wait(&crew);
}

json_t *rpc_subsystems_describe(void)
{
	json_t *list = json_array();
	const struct rpc_subsystem *subsystem;

	list_for_each(subsystem, &subsystems, link) {
		json_t *dependencies = json_array();

		for (const char *const *name = subsystem->depends_on; *name; name++)
			if (find(*name))
				json_array_append_new(dependencies, json_string(*name));
		json_array_append_new(list, json_pack("{ss so}", "subsystem", subsystem->name,
						      "depends_on", dependencies));
	}
	return list;
}

bool rpc_subsystem_exists(const char *name)
{
	return find(name);
}

void rpc_subsystems_settle_wait(void)
{
	const struct rpc_subsystem *subsystem;

	list_for_each(subsystem, &subsystems, link)
		if (subsystem->settle_wait && phase == RPC_RUNTIME)
			subsystem->settle_wait();
}

void rpc_subsystems_retry_wait(void)
{
	const struct rpc_subsystem *subsystem;

	list_for_each(subsystem, &subsystems, link)
		if (subsystem->retry_wait && phase == RPC_RUNTIME)
			subsystem->retry_wait();
}
