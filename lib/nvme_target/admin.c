/* The admin commands that a controller has. */
#include "internal.h"

static int (*const handlers_wait[UINT8_MAX + 1])(struct nvmet_admin *admin) = {
	[NVME_ADMIN_DELETE_SQ] = nvmet_delete_sq_wait,
	[NVME_ADMIN_CREATE_SQ] = nvmet_create_sq_wait,
	[NVME_ADMIN_GET_LOG_PAGE] = nvmet_get_log_wait,
	[NVME_ADMIN_DELETE_CQ] = nvmet_delete_cq_wait,
	[NVME_ADMIN_CREATE_CQ] = nvmet_create_cq,
	[NVME_ADMIN_IDENTIFY] = nvmet_identify,
	[NVME_ADMIN_ABORT] = nvmet_abort,
	[NVME_ADMIN_SET_FEATURES] = nvmet_set_features_wait,
	[NVME_ADMIN_GET_FEATURES] = nvmet_get_features,
	[NVME_ADMIN_ASYNC_EVENT] = nvmet_request_event,
	[NVME_ADMIN_DOORBELL_BUFFER] = nvmet_shadow_doorbells_wait,
};

bool nvmet_admin_supports(const struct nvmet_controller *controller, uint8_t opcode)
{
	const struct nvmet_host *host = controller->host;

	if (opcode == NVME_ADMIN_DOORBELL_BUFFER)
		return !host->doorbells && host->may_shadow_doorbells(host);
	return handlers_wait[opcode] != NULL;
}

int nvmet_admin_run_wait(struct nvmet_admin *admin)
{
	if (!nvmet_admin_supports(admin->controller, admin->command.opcode))
		return NVME_INVALID_OPCODE;
	if (admin->command.flags) /* fused, or with an SGL */
		return NVME_INVALID_FIELD;
	return handlers_wait[admin->command.opcode](admin);
}
