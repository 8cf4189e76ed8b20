/* Groups of queues, and the choice of a reactor for each. */
#include "placement.h"

#include <penstock/env.h>

static struct list groups = LIST_INIT(groups);

int queue_group_init(struct queue_group *group, const char *name, const char *cpumask,
		     struct error *err)
{
	cpu_set_t all;

	CPU_ZERO(&all);
	for (unsigned i = 0; i < reactor_count(); i++)
		CPU_SET(reactor_core(reactor_at(i)), &all);
	*group = (struct queue_group){.name = name, .cores = all};
	if (cpumask && env_parse_cores(cpumask, &group->cores, err))
		return error_prefix(err, "cpumask");
	for (unsigned core = 0; core < CPU_SETSIZE; core++)
		if (CPU_ISSET(core, &group->cores) && !CPU_ISSET(core, &all))
			return error_set(
				err, -EINVAL,
				"cpumask %s has core %u, which has no reactor; see the -m flag",
				cpumask, core);
	list_init(&group->queues);
	list_append(&groups, &group->link);
	return 0;
}

void queue_group_destroy(struct queue_group *group)
{
	assert(list_is_empty(&group->queues));
	list_remove(&group->link);
}

static unsigned count_queues_on(const struct reactor *reactor)
{
	const struct queue_group *group;
	const struct queue *queue;
	unsigned count = 0;

	list_for_each(group, &groups, link)
		list_for_each(queue, &group->queues, link)
			count += queue->reactor == reactor;
	return count;
}

/* A group's queues start together, on the reactor that has the fewest. */
struct reactor *placement_choose(const struct queue *queue)
{
	const struct queue *sibling;
	struct reactor *best = NULL;
	unsigned fewest = UINT32_MAX;

	list_for_each(sibling, &queue->group->queues, link)
		if (sibling->reactor)
			return sibling->reactor;
	for (unsigned i = 0; i < reactor_count(); i++) {
		struct reactor *reactor = reactor_at(i);

		if (!CPU_ISSET(reactor_core(reactor), &queue->group->cores))
			continue;

		unsigned count = count_queues_on(reactor);

		if (count < fewest) {
			fewest = count;
			best = reactor;
		}
	}
	return best;
}
