/* Each I/O queue's copy of the namespaces, and the queues as SPDK counts them. */
#include "internal.h"

static struct list queues = LIST_INIT(queues);
static struct nvmet_totals totals; /* its `commands` are those of queues that have gone */

void nvmet_queue_init(struct nvmet_queue *queue, struct nvmet_controller *controller,
		      struct queue *placed,
		      void (*complete)(struct nvmet_request *request, int status))
{
	ASSERT_CONTROL_THREAD();
	*queue = (struct nvmet_queue){.path_count = controller->subsystem->options.max_namespaces,
				      .controller = controller,
				      .complete = complete,
				      .placed = placed};
	queue->paths = zalloc_aligned(queue->path_count * sizeof(*queue->paths));
	placed->source.awaits_space = true;
	controller->io_queue_count++;
	list_append(&queues, &queue->link);
}

void nvmet_queue_destroy(struct nvmet_queue *queue)
{
	totals.commands += load_once(queue->placed->stats.requests);
	queue->controller->io_queue_count--;
	list_remove(&queue->link);
	free(queue->paths);
}

static struct nvmet_path path_to(const struct nvmet_controller *controller,
				 const struct nvmet_namespace *namespace)
{
	if (!nvmet_shows(controller, namespace))
		return (struct nvmet_path){.refusal = NVME_INVALID_NAMESPACE};
	if (nvmet_ana_state(controller, namespace->ids.ana_group) == NVME_ANA_INACCESSIBLE)
		return (struct nvmet_path){.refusal = NVME_PATH_INACCESSIBLE};
	return (struct nvmet_path){
		.desc = namespace->desc,
		.block_shift = __builtin_ctz(bdev_shape(bdev_of(namespace->desc)).block_size)};
}

void nvmet_queue_update(struct nvmet_queue *queue)
{
	const struct nvmet_controller *controller = queue->controller;

	for (uint32_t i = 0; i < queue->path_count; i++)
		queue->paths[i] = path_to(controller, &controller->subsystem->namespaces[i]);
	queue->write_flags = controller->features.write_through ? BDEV_IO_FUA : 0;
}

void nvmet_count_admin_pair(int change)
{
	totals.admin_queues += change > 0;
	totals.present_admin_queues += change;
}

void nvmet_count_io_pair(int change)
{
	totals.io_queues += change > 0;
	totals.present_io_queues += change;
}

struct nvmet_totals nvmet_totals(void)
{
	struct nvmet_totals now = totals;
	const struct nvmet_queue *queue;

	ASSERT_CONTROL_THREAD();
	list_for_each(queue, &queues, link)
		now.commands += load_once(queue->placed->stats.requests);
	return now;
}

/* A successor has counted the queues that it adopted, which are among these. */
static const struct take_over_field total_fields[] = {
	TAKE_OVER_FIELD("admin_queues", struct nvmet_totals, admin_queues),
	TAKE_OVER_FIELD("io_queues", struct nvmet_totals, io_queues),
	TAKE_OVER_FIELD("commands", struct nvmet_totals, commands),
	{0},
};

static int save_totals(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	if (totals.admin_queues)
		take_over_save_fields(total_fields, &totals, state);
	return 0;
}

static int adopt_totals(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	take_over_adopt_fields(total_fields, &totals, state);
	return 0;
}

TAKE_OVER_PART(nvmet_totals, .kind = "NVMe target's counters", .rank = TAKE_OVER_FRONT_END,
	       .requests = {.save = save_totals, .adopt_wait = adopt_totals})
