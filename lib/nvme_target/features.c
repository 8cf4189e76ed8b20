/* Get and Set Features (NVMe 1.4, section 5.21): those that are mandatory, and the write cache. */
#include "internal.h"

#define POWER_STATE NVME_BITS(4, 0)
#define THRESHOLD_KELVIN NVME_BITS(15, 0)
#define THRESHOLD_SENSOR NVME_BITS(19, 16)
#define THRESHOLD_KIND NVME_BITS(21, 20)
#define ALL_SENSORS 0xf
#define RECOVERY_UNWRITTEN_ERRORS BIT(16)
#define VECTOR_NUMBER NVME_BITS(15, 0)
#define VECTOR_UNCOALESCED BIT(16)

/* Whatever the host asks for, it gets all that there are. */
static uint32_t queue_counts(const struct nvmet_controller *controller)
{
	uint32_t less_one = controller->options.limits.queue_count - 2;

	return NVME_PUT(NVME_QUEUES_SQ, less_one) | NVME_PUT(NVME_QUEUES_CQ, less_one);
}

void nvmet_features_reset(struct nvmet_features *features)
{
	*features = (struct nvmet_features){.over_kelvin = NVMET_WARNING_KELVIN};
}

bool nvmet_temperature_alarm(const struct nvmet_features *features)
{
	return NVMET_KELVIN >= features->over_kelvin || NVMET_KELVIN <= features->under_kelvin;
}

/* The features that are one dword, which is read back as it was set. */
static uint32_t *plain_value(struct nvmet_features *features, unsigned id)
{
	switch (id) {
	case NVME_FEATURE_ARBITRATION:
		return &features->arbitration;
	case NVME_FEATURE_POWER:
		return &features->power;
	case NVME_FEATURE_ERROR_RECOVERY:
		return &features->error_recovery;
	case NVME_FEATURE_COALESCING:
		return &features->coalescing;
	case NVME_FEATURE_ATOMICITY:
		return &features->atomicity;
	case NVME_FEATURE_ASYNC_EVENTS:
		return &features->async_events;
	default:
		return NULL;
	}
}

static uint16_t *threshold(struct nvmet_features *features, uint32_t selector)
{
	unsigned sensor = NVME_GET(THRESHOLD_SENSOR, selector);
	unsigned kind = NVME_GET(THRESHOLD_KIND, selector);

	if ((sensor && sensor != ALL_SENSORS) || kind > 1)
		return NULL;
	return kind ? &features->under_kelvin : &features->over_kelvin;
}

int nvmet_get_features(struct nvmet_admin *admin)
{
	struct nvmet_features *features = &admin->controller->features;
	unsigned id = NVME_GET(NVME_FEATURE_ID, admin->command.cdw10);
	unsigned vector = NVME_GET(VECTOR_NUMBER, admin->command.cdw11);
	const uint16_t *kelvin = threshold(features, admin->command.cdw11);
	const uint32_t *plain = plain_value(features, id);

	if (admin->command.cdw10 & NVME_FEATURE_SELECT)
		return NVME_INVALID_FIELD;
	if (plain)
		admin->result = *plain;
	else if (id == NVME_FEATURE_TEMPERATURE && kelvin)
		admin->result = *kelvin;
	else if (id == NVME_FEATURE_WRITE_CACHE)
		admin->result = !features->write_through;
	else if (id == NVME_FEATURE_QUEUES)
		admin->result = queue_counts(admin->controller);
	else if (id == NVME_FEATURE_VECTOR && vector < NVMET_MAX_QUEUES)
		admin->result = vector | (features->uncoalesced[vector] ? VECTOR_UNCOALESCED : 0);
	else
		return NVME_INVALID_FIELD;
	return NVME_SUCCESS;
}

static int set_threshold(struct nvmet_controller *controller, uint32_t value)
{
	uint16_t *kelvin = threshold(&controller->features, value);

	if (!kelvin)
		return NVME_INVALID_FIELD;
	*kelvin = NVME_GET(THRESHOLD_KELVIN, value);
	if (nvmet_temperature_alarm(&controller->features))
		nvmet_event_raise(controller, NVMET_EVENT_TEMPERATURE);
	return NVME_SUCCESS;
}

/* A host that has turned the cache off sends no more flushes, not for earlier writes either. */
static int set_write_cache_wait(struct nvmet_controller *controller, bool enabled)
{
	bool was_write_through = controller->features.write_through;

	controller->features.write_through = !enabled;
	nvmet_update_queues_wait(controller, 0, NULL);
	if (enabled)
		return NVME_SUCCESS;
	if (controller->options.ops->drain_wait) {
		ref_unlock(&controller->subsystem->ref);
		controller->options.ops->drain_wait(controller);
		ref_lock_wait(&controller->subsystem->ref);
	}
	if (!nvmet_flush_wait(controller))
		return NVME_SUCCESS;
	controller->features.write_through = was_write_through;
	nvmet_update_queues_wait(controller, 0, NULL);
	return NVME_INTERNAL_ERROR;
}

static int set_queue_counts(struct nvmet_admin *admin, uint32_t value)
{
	if (NVME_GET(NVME_QUEUES_SQ, value) == UINT16_MAX ||
	    NVME_GET(NVME_QUEUES_CQ, value) == UINT16_MAX)
		return NVME_INVALID_FIELD;
	if (admin->controller->io_queue_count)
		return NVME_COMMAND_SEQUENCE_ERROR;
	admin->result = queue_counts(admin->controller);
	return NVME_SUCCESS;
}

int nvmet_set_features_wait(struct nvmet_admin *admin)
{
	struct nvmet_features *features = &admin->controller->features;
	unsigned id = NVME_GET(NVME_FEATURE_ID, admin->command.cdw10);
	uint32_t value = admin->command.cdw11, *plain = plain_value(features, id);
	unsigned vector = NVME_GET(VECTOR_NUMBER, value);

	if (admin->command.cdw10 & NVME_FEATURE_SAVE)
		return NVME_FEATURE_NOT_SAVEABLE;
	if ((id == NVME_FEATURE_POWER && value & POWER_STATE) ||
	    (id == NVME_FEATURE_ERROR_RECOVERY && value & RECOVERY_UNWRITTEN_ERRORS))
		return NVME_INVALID_FIELD;
	if (id == NVME_FEATURE_TEMPERATURE)
		return set_threshold(admin->controller, value);
	if (id == NVME_FEATURE_WRITE_CACHE)
		return set_write_cache_wait(admin->controller, value & 1);
	if (id == NVME_FEATURE_QUEUES)
		return set_queue_counts(admin, value);
	if (id == NVME_FEATURE_VECTOR && vector < NVMET_MAX_QUEUES)
		features->uncoalesced[vector] = value & VECTOR_UNCOALESCED;
	else if (plain)
		*plain = value;
	else
		return NVME_INVALID_FIELD;
	return NVME_SUCCESS;
}
