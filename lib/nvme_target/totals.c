/* Queues as SPDK lists and counts them: each submission queue is a pair. */
#include "internal.h"

struct nvmet_totals nvmet_running_totals;

struct nvmet_totals nvmet_totals(void)
{
	struct nvmet_totals totals = nvmet_running_totals;
	const struct queue *queue;

	ASSERT_CONTROL_THREAD();
	for (const struct queue_group *group = NULL; (group = queue_group_next(group));)
		list_for_each(queue, &group->queues, link)
			if (queue->ops == &nvmet_queue_ops)
				totals.commands += load_once(queue->stats.requests);
	return totals;
}

json_t *nvmet_controller_list_pairs(const struct nvmet_controller *controller)
{
	json_t *pairs = json_array();

	for (unsigned id = 0; id < NVMET_MAX_QUEUES; id++)
		if (id ? !!controller->sqs[id] : controller->state == NVMET_RUNNING)
			json_array_append_new(
				pairs,
				json_pack("{si si ss}", "cntlid", controller->id, "qid", id,
					  "state",
					  load_once(controller->failed) ? "error" : "active"));
	return pairs;
}
