/* A controller's life: opening, resetting, halting and closing. */
#include "internal.h"

#include <penstock/log.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define ADMIN_DEPTH 31
#define DEFAULT_ADMIN_TIMEOUT_US 60000000

const struct nvme_info *nvme_info(const struct nvme_controller *controller)
{
	return &controller->info;
}

int nvme_alloc(struct nvme_controller *controller, size_t size, enum dma_layout layout,
	       struct dma_buffer *buffer, struct error *err)
{
	struct nvme_link *link = controller->link;

	return link->transport->alloc(link, round_up(size, getpagesize()), layout, buffer, err);
}

void nvme_free(struct nvme_controller *controller, struct dma_buffer *buffer)
{
	if (buffer->data)
		controller->link->transport->free(controller->link, buffer);
	*buffer = (struct dma_buffer){0};
}

/* How many I/O queues have their doorbells within `size` bytes. */
static size_t queues_within(const struct nvme_controller *controller, size_t size)
{
	size_t pairs = size / nvme_sq_doorbell_offset(1, doorbell_stride(controller));

	return pairs ? pairs - 1 : 0;
}

static int agree_on_queues(struct nvme_controller *controller, struct error *err)
{
	struct nvme_info *info = &controller->info;
	unsigned count = controller->queues_wanted;
	uint32_t granted = 0;

	if (controller->link->doorbells)
		count = MIN(count, queues_within(controller, controller->link->doorbells_size));

	int status = admin_set_feature(controller, NVME_FEATURE_QUEUES,
				       NVME_PUT(NVME_QUEUES_SQ, count - 1) |
					       NVME_PUT(NVME_QUEUES_CQ, count - 1),
				       &granted, err);

	if (status)
		return status;
	count = MIN(count, NVME_GET(NVME_QUEUES_SQ, granted) + 1);
	count = MIN(count, NVME_GET(NVME_QUEUES_CQ, granted) + 1);
	if (count < info->queue_count)
		return error_set(err, -ESTALE,
				 "it now has %u queues, not %u; detach it and attach it again",
				 count, info->queue_count);
	if (!info->queue_count) {
		info->queue_count = count;
		info->shadow_doorbells = info->identify.oacs & NVME_OACS_DOORBELL_BUFFER &&
					 count <= queues_within(controller, info->page_size);
	}
	return 0;
}

static int start_shadows(struct nvme_controller *controller, struct error *err)
{
	struct memory *shadows = &controller->shadows;
	size_t page_size = controller->info.page_size;
	int status = shadows->data ? 0 : memory_alloc(controller, 2 * page_size, shadows, err);

	if (status)
		return status;
	memset(shadows->data, 0, 2 * page_size);
	queue_use_shadows(controller->admin);

	struct nvme_command command = {.opcode = NVME_ADMIN_DOORBELL_BUFFER,
				       .prp1 = shadows->iova,
				       .prp2 = shadows->iova + page_size};

	status = admin_run(controller, "Doorbell Buffer Config", command, NULL, err);
	if (status != -EREMOTEIO || controller->queues_made)
		return status;
	controller->info.shadow_doorbells = false;
	return 0;
}

/* Any that is missing leaves its queue to be polled. */
static void connect_interrupts(struct nvme_controller *controller)
{
	unsigned count = controller->info.queue_count + 1;

	if (!controller->interrupt_fds) {
		controller->interrupt_fds = zalloc(count * sizeof(int));
		for (unsigned i = 0; i < count; i++)
			controller->interrupt_fds[i] =
				i ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
	}
	controller->vector_count = controller->link->transport->connect_interrupts(
		controller->link, controller->interrupt_fds, count);
}

/* From any state to one in which every queue works. */
static int start(struct nvme_controller *controller, struct error *err)
{
	struct nvme_queue *queue;
	int status = registers_disable(controller, err);

	if (status)
		return status;
	while (nvme_queue_reclaim(controller->admin))
		;
	queue_rewind(controller->admin);
	controller->fault = NULL;
	status = registers_enable(controller, err) ?: identify_controller(controller, err);
	if (!status)
		status = agree_on_queues(controller, err) ?: host_memory_start(controller, err);
	if (!status && controller->wants_interrupts)
		connect_interrupts(controller);
	if (!status && controller->info.shadow_doorbells)
		status = start_shadows(controller, err);
	list_for_each(queue, &controller->queues, link)
		if (!status)
			status = admin_create_queue(queue, err);
	return status ?: admin_start_events(controller, err);
}

static void isolate(struct nvme_controller *controller)
{
	controller->link->transport->isolate(controller->link);
	controller->isolated = true;
}

int nvme_reset(struct nvme_controller *controller, struct error *err)
{
	struct nvme_link *link = controller->link;
	int status = controller->isolated ? error_set(err, -EIO, "it cannot be reset from outside")
					  : start(controller, err);

	if (status && status != -ESTALE && !(status == -ENODEV && link_is_removed(link))) {
		isolate(controller);
		if (!link->transport->reset(link)) {
			sleep_ms(controller->quirks.after_reset_ms);
			controller->isolated = controller->is_silent = false;
			status = start(controller, err);
		}
	}
	if (status) {
		controller->fault = "it did not come back from a reset";
		isolate(controller);
	}
	return status;
}

void nvme_halt(struct nvme_controller *controller)
{
	struct nvme_queue *queue;
	struct error err;

	if (controller->isolated)
		return;
	if (!controller->is_shut_down && !registers_check(controller, NULL)) {
		list_for_each(queue, &controller->queues, link)
			admin_delete_queue(queue, NULL);
		host_memory_stop(controller);
		if (registers_shut_down(controller, false, &err))
			log_warning("NVMe controller at %s: %s", controller->link->address,
				    err.message);
	}
	controller->fault = "it has been halted";
	if (registers_disable(controller, NULL))
		isolate(controller);
}

static void destroy(struct nvme_controller *controller)
{
	struct nvme_queue *queue;

	list_for_each_safe(queue, &controller->queues, link)
		queue_free(queue);
	if (controller->admin)
		queue_free(controller->admin);
	memory_free(controller, &controller->buffer);
	memory_free(controller, &controller->shadows);
	memory_free(controller, &controller->raw_buffer);
	host_memory_free(controller);
	controller->link->transport->close(controller->link);
	for (unsigned i = 0; controller->interrupt_fds && i <= controller->info.queue_count; i++)
		close_fd(&controller->interrupt_fds[i]);
	free(controller->interrupt_fds);
	free(controller);
}

struct nvme_controller *controller_create(const struct nvme_options *options,
					  const struct nvme_transport *transport,
					  struct nvme_link *link)
{
	struct nvme_controller *controller = zalloc(sizeof(*controller));

	link->transport = transport;
	controller->info.link = controller->link = link;
	controller->admin_timeout_us = options->admin_timeout_us ?: DEFAULT_ADMIN_TIMEOUT_US;
	controller->queues_wanted = MIN(MAX(options->queue_count, 1), UINT16_MAX);
	controller->wants_interrupts = options->interrupts;
	controller->quirks = quirks_of(link);
	list_init(&controller->queues);
	return controller;
}

static int start_first(struct nvme_controller *controller, struct error *err)
{
	int status = memory_alloc(controller, NVME_IDENTIFY_SIZE, &controller->buffer, err)
			     ?: queue_alloc(controller, 0, ADMIN_DEPTH, &controller->admin, err);

	if (!status)
		return nvme_reset(controller, err);
	/* It may still run for a daemon that was killed, and not every drive has a PCI reset. */
	registers_disable(controller, NULL);
	return status;
}

int nvme_open(const struct nvme_options *options, struct nvme_controller **opened,
	      struct error *err)
{
	const struct nvme_transport *transport = nvme_transport_find(options->trtype, err);
	struct nvme_link *link;
	int status = transport ? transport->open(options->traddr, &link, err) : -ENODEV;

	if (status)
		return status;

	struct nvme_controller *controller = controller_create(options, transport, link);

	sleep_ms(controller->quirks.after_reset_ms); /* opening it has reset it */
	status = registers_read_capabilities(controller, err);
	if (!status)
		status = start_first(controller, err);
	if (!status) {
		*opened = controller;
		return 0;
	}
	if (err)
		error_prefix(err, "NVMe controller at %s", link->address);
	destroy(controller);
	return status;
}

void nvme_close(struct nvme_controller *controller)
{
	nvme_halt(controller);
	destroy(controller);
}

int nvme_queue_create(struct nvme_controller *controller, unsigned depth, struct nvme_queue **made,
		      struct error *err)
{
	struct nvme_queue *queue;

	if (controller->queues_made == controller->info.queue_count)
		return error_set(err, -ENOSPC, "all of its %u I/O queues are in use",
				 controller->queues_made);

	int status =
		queue_alloc(controller, controller->queues_made + 1, MAX(depth, 1), &queue, err);

	if (status)
		return status;
	status = admin_create_queue(queue, err);
	if (status) {
		queue_free(queue);
		return status;
	}
	controller->queues_made++;
	list_append(&controller->queues, &queue->link);
	*made = queue;
	return 0;
}
