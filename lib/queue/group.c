/* Groups of queues, and the pins that hold single queues to a reactor. */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/rpc.h>

struct pin {
	unsigned index;
	struct reactor *reactor;
	struct list link;
};

static struct list groups = LIST_INIT(groups);

const struct config_kind controller_kind = {.name = "controller", .stage = CONFIG_SETTINGS};

int queue_parse_cpumask(const char *cpumask, cpu_set_t *cores, struct error *err)
{
	cpu_set_t all;

	CPU_ZERO(&all);
	for (unsigned i = 0; i < reactor_count(); i++)
		CPU_SET(reactor_core(reactor_at(i)), &all);
	*cores = all;
	if (cpumask && env_parse_cores(cpumask, cores, err))
		return error_prefix(err, "cpumask");
	for (unsigned core = 0; core < CPU_SETSIZE; core++)
		if (CPU_ISSET(core, cores) && !CPU_ISSET(core, &all))
			return error_set(
				err, -EINVAL,
				"cpumask %s has core %u, which has no reactor; see the -m flag",
				cpumask, core);
	return 0;
}

int queue_group_init(struct queue_group *group, const char *name, const char *cpumask,
		     struct error *err)
{
	ASSERT_CONTROL_THREAD();
	*group = (struct queue_group){
		.name = name, .memory_node = ENV_ANY_NODE, .drive_node = ENV_ANY_NODE};

	int rc = queue_parse_cpumask(cpumask, &group->cores, err);

	if (rc)
		return rc;
	list_init(&group->queues);
	list_init(&group->pins);
	list_append(&groups, &group->link);
	return 0;
}

void queue_group_destroy(struct queue_group *group)
{
	struct pin *pin;

	ASSERT_CONTROL_THREAD();
	assert(list_is_empty(&group->queues));
	list_for_each_safe(pin, &group->pins, link)
		free(pin);
	list_remove(&group->link);
}

struct queue_group *queue_group_next(const struct queue_group *previous)
{
	struct list *node = previous ? previous->link.next : groups.next;

	ASSERT_CONTROL_THREAD();
	return node == &groups ? NULL : container_of(node, struct queue_group, link);
}

static struct pin *find_pin(const struct queue_group *group, unsigned index)
{
	struct pin *pin;

	list_for_each(pin, &group->pins, link)
		if (pin->index == index)
			return pin;
	return NULL;
}

struct reactor *group_pin_of(const struct queue_group *group, unsigned index)
{
	const struct pin *pin = find_pin(group, index);

	return pin ? pin->reactor : NULL;
}

void group_set_pin(struct queue_group *group, unsigned index, struct reactor *reactor)
{
	struct pin *pin = find_pin(group, index);

	if (pin)
		list_remove(&pin->link);
	free(pin);
	if (!reactor)
		return;
	pin = zalloc(sizeof(*pin));
	*pin = (struct pin){.index = index, .reactor = reactor};
	list_append(&group->pins, &pin->link);
}

void queue_group_save_config(const struct queue_group *group, const char *name, json_t *calls)
{
	const struct pin *pin;

	if (group->poll_us)
		config_call(calls, "queue_set_polling",
			    json_pack("{ss si}", "ctrlr", name, "poll_us", group->poll_us));
	list_for_each(pin, &group->pins, link)
		config_call(calls, "queue_pin",
			    json_pack("{ss si si}", "ctrlr", name, "queue", pin->index, "lcore",
				      reactor_core(pin->reactor)));
}
