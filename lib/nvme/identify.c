/* Asking a controller about itself and its namespaces. */
#include "internal.h"

#include <string.h>

#define MAX_STRIPE_SHIFT 16

static int read_command_limits(struct nvme_controller *controller, struct error *err)
{
	struct nvme_info *info = &controller->info;

	if (info->version < NVME_VERSION(1, 4))
		return 0;

	int status = admin_identify(controller, NVME_IDENTIFY_CSI_CONTROLLER, 0, err);

	if (status)
		return unless_refused(status);
	nvme_parse_limits(info, (void *)controller->buffer.data);
	return 0;
}

int identify_controller(struct nvme_controller *controller, struct error *err)
{
	const struct nvme_identify_controller *page = (void *)controller->buffer.data;
	struct nvme_info *info = &controller->info;
	struct nvme_identify_controller *known = &info->identify;
	int status = admin_identify(controller, NVME_IDENTIFY_CONTROLLER, 0, err);

	if (status)
		return status;
	if (info->queue_count) {
		if (memcmp(page->sn, known->sn, sizeof(page->sn)) || page->mdts != known->mdts ||
		    page->vwc != known->vwc)
			return error_set(err, -ESTALE,
					 "its serial number, transfer limit or cache has changed; "
					 "detach it and attach it again");
		return 0;
	}
	nvme_parse_controller(info, page);
	return read_command_limits(controller, err);
}

int nvme_read_firmware(struct nvme_controller *controller, char *revision, struct error *err)
{
	int status = admin_identify(controller, NVME_IDENTIFY_CONTROLLER, 0, err);

	if (status)
		return status;

	AUTO_FREE struct nvme_info *fresh = zalloc(sizeof(*fresh));

	nvme_parse_controller(fresh, (void *)controller->buffer.data);
	memcpy(revision, fresh->firmware, sizeof(fresh->firmware));
	return 0;
}

void nvme_note_firmware(struct nvme_controller *controller, const char *revision)
{
	memcpy(controller->info.firmware, revision, sizeof(controller->info.firmware));
}

/* Moves *id on to the next namespace that may be active. */
static int next_id(struct nvme_controller *controller, uint32_t *id, struct error *err)
{
	uint32_t next = *id + 1;

	if (*id >= controller->info.identify.nn || next == NVME_ALL_NAMESPACES)
		return -ENOENT;
	if (controller->info.version >= NVME_VERSION(1, 1)) {
		int status = admin_identify(controller, NVME_IDENTIFY_ACTIVE_NAMESPACES, *id, err);

		if (unless_refused(status))
			return status;
		if (!status)
			memcpy(&next, controller->buffer.data, sizeof(next));
	}
	if (next <= *id || next == NVME_ALL_NAMESPACES)
		return -ENOENT;
	*id = next;
	return 0;
}

static int read_descriptors(struct nvme_controller *controller, struct nvme_namespace *ns,
			    struct error *err)
{
	if (controller->info.version < NVME_VERSION(1, 3))
		return 0;

	int status = admin_identify(controller, NVME_IDENTIFY_DESCRIPTORS, ns->id, err);

	return status ? unless_refused(status)
		      : nvme_parse_descriptors(controller->buffer.data, ns, err);
}

static uint32_t stripe_blocks(const struct nvme_controller *controller, unsigned block_shift)
{
	uint8_t shift = controller->info.identify.vendor[3];

	if (!controller->quirks.has_stripes || !shift || shift > MAX_STRIPE_SHIFT)
		return 0;
	return ((uint64_t)controller->info.page_size << shift) >> block_shift;
}

int nvme_next_namespace(struct nvme_controller *controller, struct nvme_namespace *ns,
			struct error *err)
{
	struct nvme_identify_namespace page;
	unsigned tries = 0;
	int status;

	*ns = (struct nvme_namespace){.id = ns->id};
	do {
		/* A controller that lists no namespaces may claim to have room for four billion. */
		status =
			++tries > NVME_MAX_NAMESPACES ? -ENOENT : next_id(controller, &ns->id, err);
		if (status)
			return status;
		status = admin_identify(controller, NVME_IDENTIFY_NAMESPACE, ns->id, err);
		if (status &&
		    (status != -EREMOTEIO || !nvme_means_inactive(controller->admin_status)))
			return status;
		memcpy(&page, controller->buffer.data, sizeof(page));
	} while (status || !page.nsze);

	status = nvme_parse_namespace(&controller->info, &page, ns, err);
	ns->boundary_blocks = ns->boundary_blocks ?: stripe_blocks(controller, ns->block_shift);
	return status ?: read_descriptors(controller, ns, err);
}
