/* The admin commands that a controller has. */
#include "internal.h"

static const struct nvmet_operation operations[UINT8_MAX + 1] = {
	[NVME_ADMIN_GET_LOG_PAGE].run_wait = nvmet_get_log_wait,
	[NVME_ADMIN_IDENTIFY].run_wait = nvmet_identify_wait,
	[NVME_ADMIN_ABORT].run_wait = nvmet_abort,
	[NVME_ADMIN_SET_FEATURES].run_wait = nvmet_set_features_wait,
	[NVME_ADMIN_GET_FEATURES].run_wait = nvmet_get_features,
	[NVME_ADMIN_ASYNC_EVENT].run_wait = nvmet_request_event,
};

static struct nvmet_operation operation_of(const struct nvmet_controller *controller,
					   uint8_t opcode)
{
	struct nvmet_operation own = controller->options.ops->own_command(controller, opcode);

	return own.run_wait ? own : operations[opcode];
}

bool nvmet_admin_supports(const struct nvmet_controller *controller, uint8_t opcode)
{
	return operation_of(controller, opcode).run_wait != NULL;
}

int nvmet_admin_run_wait(struct nvmet_admin *admin)
{
	struct nvmet_operation operation = operation_of(admin->controller, admin->command.opcode);

	if (!operation.run_wait)
		return NVME_INVALID_OPCODE;
	if (admin->command.flags) /* fused, or with a kind of buffer that the transport lacks */
		return NVME_INVALID_FIELD;
	return operation.run_wait(admin);
}
