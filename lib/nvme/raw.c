/*
 * A command that somebody else has written. The controller decides from the command how much data
 * to move, whatever its sender meant, so PRPs beyond the data lead to a spare page. Only for data
 * of two pages is there no list to put them in, and then the length must be right.
 */
#include "internal.h"

#include <string.h>

/* The buffer is a PRP list, then the data's pages, then one that takes whatever goes beyond. */
static void describe(const struct nvme_controller *controller, struct nvme_command *command,
		     size_t pages)
{
	const struct memory *buffer = &controller->raw_buffer;
	size_t page_size = controller->info.page_size;
	uint64_t *list = (void *)buffer->data, first = buffer->iova + page_size;

	for (size_t i = 0; i < page_size / sizeof(*list); i++)
		list[i] = first + MIN(i + 1, pages) * page_size;
	command->flags = 0;
	command->mptr = 0;
	command->prp1 = first;
	command->prp2 = pages == 2 ? list[0] : buffer->iova;
}

int nvme_send(struct nvme_controller *controller, struct nvme_queue *queue, struct nvme_raw *raw,
	      struct error *err)
{
	struct memory *buffer = &controller->raw_buffer;
	struct nvme_command command = raw->command;
	size_t page_size = controller->info.page_size;
	size_t pages = div_round_up(raw->length, page_size);
	struct nvme_result result;
	int status = registers_check(controller, err);

	if (status)
		return status;
	/* One that a late command has left: a reset has come since, or that check would fail. */
	memory_free(controller, buffer);
	if ((status = memory_alloc(controller, (pages + 2) * page_size, buffer, err)))
		return status;
	describe(controller, &command, pages);
	if (!raw->to_host && raw->length)
		memcpy(buffer->data + page_size, raw->data, raw->length);
	queue = queue ?: controller->admin;
	status = command_run(queue, "the command", &command,
			     raw->timeout_us ?: controller->admin_timeout_us, &result, err);
	if (status)
		return status;
	raw->completion = queue->completions[(queue->cq_head ?: queue->cq_size) - 1];
	if (raw->to_host && raw->length)
		memcpy(raw->data, buffer->data + page_size, raw->length);
	memory_free(controller, buffer);
	return 0;
}
