/*
 * Passing a controller to a successor while it stays enabled. Its queues stay as they are, the
 * standing request for an event too, so the controller is sent nothing and notices nothing.
 */
#include "internal.h"

#include <penstock/take_over.h>

#define CONTROLLER_FIELD(key, member) TAKE_OVER_FIELD(key, struct nvme_controller, member)
#define QUEUE_FIELD(key, member) TAKE_OVER_FIELD(key, struct nvme_queue, member)

/* Only calls that take the controller change these. */
static const struct take_over_field controller_fields[] = {
	CONTROLLER_FIELD("cap", cap),
	CONTROLLER_FIELD("version", info.version),
	CONTROLLER_FIELD("page_size", info.page_size),
	CONTROLLER_FIELD("max_write_zeroes", info.max_write_zeroes),
	CONTROLLER_FIELD("max_deallocate_blocks", info.max_deallocate_blocks),
	CONTROLLER_FIELD("queue_count", info.queue_count),
	CONTROLLER_FIELD("shadow_doorbells", info.shadow_doorbells),
	CONTROLLER_FIELD("queues_wanted", queues_wanted),
	CONTROLLER_FIELD("vector_count", vector_count),
	CONTROLLER_FIELD("host_memory_pages", host_memory.pages),
	CONTROLLER_FIELD("isolated", isolated),
	CONTROLLER_FIELD("is_silent", is_silent),
	CONTROLLER_FIELD("had_bus_error", had_bus_error),
	CONTROLLER_FIELD("paused_since_us", paused_since_us),
	CONTROLLER_FIELD("is_shut_down", is_shut_down),
	CONTROLLER_FIELD("event_arrived", event_arrived),
	CONTROLLER_FIELD("event", event),
	{0},
};

static const struct take_over_field position_fields[] = {
	QUEUE_FIELD("sq_tail", sq_tail),
	QUEUE_FIELD("sq_doorbell", sq_doorbell.value),
	QUEUE_FIELD("sq_owed", sq_doorbell.owed),
	QUEUE_FIELD("cq_head", cq_head),
	QUEUE_FIELD("cq_doorbell", cq_doorbell.value),
	QUEUE_FIELD("cq_owed", cq_doorbell.owed),
	QUEUE_FIELD("phase", phase),
	QUEUE_FIELD("free_count", free_count),
	QUEUE_FIELD("is_masked", is_masked),
	QUEUE_FIELD("prp_transfers", stats.prp_transfers),
	QUEUE_FIELD("sgl_transfers", stats.sgl_transfers),
	QUEUE_FIELD("doorbells", stats.doorbells),
	QUEUE_FIELD("duplicates", stats.duplicates),
	{0},
};

static int not_understood(struct error *err)
{
	error_set(err, -EINVAL, "the description of its queues is not understood");
	return -EINVAL;
}

/* Memory. */

json_t *nvme_save_buffer(const struct nvme_controller *controller, const struct dma_buffer *buffer)
{
	const struct nvme_link *link = controller->link;

	return buffer->data ? link->transport->save_buffer(buffer) : json_null();
}

int nvme_adopt_buffer(struct nvme_controller *controller, const json_t *state,
		      struct dma_buffer *buffer, struct error *err)
{
	return json_is_object(state) ? controller->link->transport->adopt_buffer(state, buffer, err)
				     : 0;
}

static json_t *save_memory(const struct nvme_controller *controller, const struct memory *memory)
{
	return nvme_save_buffer(controller, &memory->whole);
}

static int adopt_memory(struct nvme_controller *controller, const json_t *state,
			struct memory *memory, struct error *err)
{
	struct dma_buffer whole = {0};
	int status = nvme_adopt_buffer(controller, state, &whole, err);

	if (whole.data)
		*memory = memory_of(controller, whole);
	return status;
}

static json_t *save_host_memory(const struct nvme_controller *controller)
{
	const struct host_memory *host = &controller->host_memory;
	json_t *pieces = json_array();

	for (uint32_t i = 0; i < host->count; i++)
		json_array_append_new(pieces, save_memory(controller, &host->pieces[i]));
	return json_pack("{so so}", "list", save_memory(controller, &host->list), "pieces", pieces);
}

static int adopt_host_memory(struct nvme_controller *controller, const json_t *state,
			     struct error *err)
{
	struct host_memory *host = &controller->host_memory;
	const json_t *pieces = json_object_get(state, "pieces");
	int status = adopt_memory(controller, json_object_get(state, "list"), &host->list, err);

	if (json_array_size(pieces))
		host->pieces = zalloc(json_array_size(pieces) * sizeof(*host->pieces));
	for (; host->count < json_array_size(pieces) && !status; host->count++)
		status = adopt_memory(controller, json_array_get(pieces, host->count),
				      &host->pieces[host->count], err);
	return status;
}

/* Queues. Where each part lies in a queue's memory follows from its sizes; see queue_lay_out(). */

static json_t *save_queue(const struct nvme_queue *queue)
{
	return json_pack("{si si so sb sI}", "sq_size", queue->sq_size, "cq_size", queue->cq_size,
			 "memory", save_memory(queue->controller, &queue->memory), "interrupts",
			 queue->interrupt_fd >= 0, "unmasked", (json_int_t)queue->unmasked);
}

static int adopt_queue(struct nvme_controller *controller, uint16_t id, json_t *state,
		       struct nvme_queue **adopted, struct error *err)
{
	struct nvme_link *link = controller->link;
	struct memory memory = {0};
	int sq_size, cq_size, interrupts;
	json_int_t unmasked;

	if (json_unpack(state, "{si si sb sI}", "sq_size", &sq_size, "cq_size", &cq_size,
			"interrupts", &interrupts, "unmasked", &unmasked) ||
	    sq_size < 2 || cq_size < sq_size || (interrupts && id >= controller->vector_count))
		return not_understood(err);

	int status = adopt_memory(controller, json_object_get(state, "memory"), &memory, err);

	if (status)
		return status;

	struct nvme_queue *queue = *adopted =
		queue_lay_out(controller, id, sq_size, cq_size, memory);

	if (!queue)
		return not_understood(err);
	queue_find_doorbells(queue);
	if (controller->shadows.data && (controller->info.shadow_doorbells || !id))
		queue_find_shadows(queue);
	if (interrupts)
		queue->interrupt_fd = controller->interrupt_fds[id];
	if (interrupts && link->transport->vector_control)
		queue->vector_control = link->transport->vector_control(link, id);
	queue->unmasked = unmasked;
	return 0;
}

/* Its IDs: those that are free, and then those of commands that the controller has. */
static json_t *save_position(const struct nvme_queue *queue)
{
	AUTO_FREE uint16_t *cids = zalloc(queue->depth * sizeof(*cids));
	unsigned count = 0;

	for (; count < queue->free_count; count++)
		cids[count] = queue->free_cids[count];
	for (unsigned i = 0; i < queue->depth; i++)
		if (queue->slots[i].tag)
			cids[count++] = queue->slots[i].cid;
	return take_over_save_fields(
		position_fields, queue,
		json_pack("{so}", "cids", take_over_give_bytes(cids, count * sizeof(*cids))));
}

static int adopt_position(struct nvme_queue *queue, const json_t *state, struct error *err)
{
	if (!state)
		return not_understood(err);
	take_over_adopt_fields(position_fields, queue, state);
	take_over_copy_bytes(json_object_get(state, "cids"), queue->free_cids,
			     queue->depth * sizeof(queue->free_cids[0]));
	for (unsigned i = 0; i < queue->depth; i++) {
		uint16_t cid = queue->free_cids[i];

		if ((cid & queue->slot_mask) >= queue->depth)
			return not_understood(err);
		/* Any other than the request for an event is late, and a reset is due. */
		if (i >= queue->free_count)
			queue->slots[cid & queue->slot_mask] = (struct slot){
				.tag = queue->controller->fault ? &command_tag : &event_tag,
				.cid = cid};
	}
	if (queue->sq_tail >= queue->sq_size || queue->cq_head >= queue->cq_size ||
	    queue->free_count > queue->depth)
		return not_understood(err);
	return 0;
}

/* Controllers. */

bool nvme_loops_back(const struct nvme_controller *controller)
{
	const struct nvme_link *link = controller->link;

	return link->transport->loops_back && link->transport->loops_back(link);
}

int nvme_save(const struct nvme_controller *controller, json_t *state, struct error *err)
{
	const struct nvme_link *link = controller->link;
	const struct nvme_queue *queue;

	if (!link->transport->save)
		return error_set(err, -ENOTSUP, "its transport cannot pass to another daemon");

	json_t *queues = json_pack("[o]", save_queue(controller->admin)), *fds = json_array();

	list_for_each(queue, &controller->queues, link)
		json_array_append_new(queues, save_queue(queue));
	for (unsigned i = 0; controller->interrupt_fds && i <= controller->info.queue_count; i++)
		json_array_append_new(fds, take_over_give_fd(controller->interrupt_fds[i]));
	take_over_save_fields(controller_fields, controller, state);
	json_object_update_new(
		state,
		json_pack("{so so so so so so so so}", "link", link->transport->save(link),
			  "identify",
			  take_over_give_bytes(&controller->info.identify,
					       sizeof(controller->info.identify)),
			  "buffer", save_memory(controller, &controller->buffer), "raw_buffer",
			  save_memory(controller, &controller->raw_buffer), "shadows",
			  save_memory(controller, &controller->shadows), "host_memory",
			  save_host_memory(controller), "interrupts", fds, "queues", queues));
	return 0;
}

static void adopt_facts(struct nvme_controller *controller, const json_t *state)
{
	const json_t *fds = json_object_get(state, "interrupts");
	struct nvme_identify_controller page = {0};

	take_over_copy_bytes(json_object_get(state, "identify"), &page, sizeof(page));
	/* The page is read by some of the fields, and others come from further pages. */
	take_over_adopt_fields(controller_fields, controller, state);
	nvme_parse_controller(&controller->info, &page);
	take_over_adopt_fields(controller_fields, controller, state);
	controller->interrupt_fds = zalloc((controller->info.queue_count + 1) * sizeof(int));
	for (unsigned i = 0; i <= controller->info.queue_count; i++)
		controller->interrupt_fds[i] = take_over_fd(json_array_get(fds, i));
}

int nvme_adopt(const struct nvme_options *options, const json_t *state,
	       struct nvme_controller **adopted, struct error *err)
{
	const struct nvme_transport *transport = nvme_transport_find(options->trtype, err);
	const json_t *queues = json_object_get(state, "queues");
	struct nvme_link *link;

	if (!transport || transport->adopt(json_object_get(state, "link"), &link, err))
		return err->code;

	struct nvme_controller *controller = *adopted = controller_create(options, transport, link);

	adopt_facts(controller, state);
	if (json_array_size(queues) > controller->info.queue_count + 1)
		return not_understood(err);
	if (adopt_memory(controller, json_object_get(state, "buffer"), &controller->buffer, err) ||
	    adopt_memory(controller, json_object_get(state, "raw_buffer"), &controller->raw_buffer,
			 err) ||
	    adopt_memory(controller, json_object_get(state, "shadows"), &controller->shadows,
			 err) ||
	    adopt_host_memory(controller, json_object_get(state, "host_memory"), err) ||
	    adopt_queue(controller, 0, json_array_get(queues, 0), &controller->admin, err))
		return err->code;
	for (size_t id = 1; id < json_array_size(queues); id++) {
		struct nvme_queue *queue = NULL;
		int status = adopt_queue(controller, id, json_array_get(queues, id), &queue, err);

		if (status)
			return status;
		assert(queue);
		list_append(&controller->queues, &queue->link);
		controller->queues_made++;
	}
	return 0;
}

struct nvme_queue *nvme_queue_at(const struct nvme_controller *controller, unsigned index)
{
	struct nvme_queue *queue;

	list_for_each(queue, &controller->queues, link)
		if (queue->id == index + 1)
			return queue;
	return NULL;
}

void nvme_save_positions(const struct nvme_controller *controller, json_t *state)
{
	json_t *queues = json_pack("[o]", save_position(controller->admin));
	const struct nvme_queue *queue;

	list_for_each(queue, &controller->queues, link)
		json_array_append_new(queues, save_position(queue));
	json_object_update_new(state, json_pack("{so sb}", "queues", queues, "needs_reset",
						controller->fault != NULL));
}

int nvme_adopt_positions(struct nvme_controller *controller, const json_t *state, struct error *err)
{
	const json_t *queues = json_object_get(state, "queues");
	struct nvme_queue *queue;

	if (json_is_true(json_object_get(state, "needs_reset")))
		controller->fault = "it needed a reset when this daemon took it over";

	int status = adopt_position(controller->admin, json_array_get(queues, 0), err);

	list_for_each(queue, &controller->queues, link)
		status = status ?: adopt_position(queue, json_array_get(queues, queue->id), err);
	return status;
}
