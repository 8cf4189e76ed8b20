/* Get Log Page (NVMe 1.4, section 5.14). */
#include "internal.h"

#include <string.h>

#define DATA_UNIT_BYTES 512000
#define EFFECT_SUPPORTED BIT(0)
#define EFFECT_CHANGES_DATA BIT(1)

struct effects_log {
	uint32_t admin[UINT8_MAX + 1], io[UINT8_MAX + 1], reserved[512];
};

union log {
	struct nvme_error_log_entry error;
	struct nvme_health_log health;
	struct nvme_firmware_log firmware;
	struct effects_log effects;
	uint32_t nsids[NVMET_MAX_NAMESPACES];
	struct {
		struct nvme_ana_log header;
		uint8_t groups[NVMET_MAX_NAMESPACES *
			       (sizeof(struct nvme_ana_group) + sizeof(uint32_t))];
	} ana;
};

/* The counts are the bdevs' own, so the data path keeps none for this. */
static void fill_health_wait(const struct nvmet_controller *controller,
			     const struct nvmet_namespace *only, struct nvme_health_log *log)
{
	const struct nvmet_namespace *namespace;
	uint64_t bytes_read = 0, bytes_written = 0;

	nvmet_for_each_namespace(namespace, controller->subsystem) {
		struct bdev_stats stats;

		if (only && namespace != only)
			continue;
		bdev_stats_wait(bdev_of(namespace->desc), &stats, BDEV_STATS_KEEP);
		log->host_reads.low += stats.op[BDEV_READ].count;
		log->host_writes.low += stats.op[BDEV_WRITE].count;
		bytes_read += stats.op[BDEV_READ].bytes;
		bytes_written += stats.op[BDEV_WRITE].bytes;
	}
	log->data_units_read.low = div_round_up(bytes_read, DATA_UNIT_BYTES);
	log->data_units_written.low = div_round_up(bytes_written, DATA_UNIT_BYTES);
	log->media_errors.low = load_once(controller->media_errors);
	log->temperature_kelvin = NVMET_KELVIN;
	log->available_spare = 100;
	if (nvmet_temperature_alarm(&controller->features))
		log->critical_warning = NVMET_WARNING_TEMPERATURE;
}

static void fill_effects(const struct nvmet_controller *controller, struct effects_log *log)
{
	for (unsigned opcode = 0; opcode <= UINT8_MAX; opcode++)
		log->admin[opcode] =
			nvmet_admin_supports(controller, opcode) ? EFFECT_SUPPORTED : 0;
	log->io[NVME_IO_FLUSH] = log->io[NVME_IO_READ] = EFFECT_SUPPORTED;
	log->io[NVME_IO_WRITE] = log->io[NVME_IO_WRITE_ZEROES] = log->io[NVME_IO_DATASET] =
		EFFECT_SUPPORTED | EFFECT_CHANGES_DATA;
}

/* The groups that have namespaces, in the order of their IDs. */
static void fill_ana(const struct nvmet_controller *controller, bool lists_namespaces,
		     union log *log)
{
	const struct nvmet_subsystem *subsystem = controller->subsystem;
	struct nvme_ana_group *groups[NVMET_MAX_NAMESPACES];
	uint16_t sizes[NVMET_MAX_NAMESPACES] = {0};
	const struct nvmet_namespace *namespace;
	uint8_t *end = log->ana.groups;

	log->ana.header.change_count = subsystem->ana_changes;
	nvmet_for_each_namespace(namespace, subsystem)
		sizes[namespace->ids.ana_group - 1]++;
	for (uint32_t i = 0; i < NVMET_MAX_NAMESPACES; i++) {
		groups[i] = (struct nvme_ana_group *)end;
		if (!sizes[i])
			continue;
		*groups[i] = (struct nvme_ana_group){.id = i + 1,
						     .change_count = subsystem->ana_changes,
						     .state = nvmet_ana_state(controller, i + 1)};
		end += sizeof(*groups[i]) + (lists_namespaces ? sizes[i] * sizeof(uint32_t) : 0);
		log->ana.header.group_count++;
	}
	if (!lists_namespaces)
		return;
	nvmet_for_each_namespace(namespace, subsystem) {
		struct nvme_ana_group *group = groups[namespace->ids.ana_group - 1];

		group->nsids[group->nsid_count++] = namespace->ids.nsid;
	}
}

/* Returns the log's size, or 0 where there is no such log. */
static size_t fill_wait(const struct nvmet_controller *controller, uint32_t cdw10,
			const struct nvmet_namespace *namespace, union log *log)
{
	switch (NVME_GET(NVME_LOG_ID, cdw10)) {
	case NVME_LOG_ERRORS: /* empty: no completion says that there is more to know */
		return sizeof(log->error);
	case NVME_LOG_HEALTH:
		fill_health_wait(controller, namespace, &log->health);
		return sizeof(log->health);
	case NVME_LOG_FIRMWARE:
		log->firmware.afi = 1;
		nvmet_pad(log->firmware.revision[0], sizeof(log->firmware.revision[0]),
			  NVMET_FIRMWARE);
		return sizeof(log->firmware);
	case NVME_LOG_CHANGED_NAMESPACES:
		for (uint32_t i = 0, count = 0; i < NVMET_MAX_NAMESPACES; i++)
			if (controller->events.changed[i])
				log->nsids[count++] = i + 1;
		return sizeof(log->nsids);
	case NVME_LOG_EFFECTS:
		fill_effects(controller, &log->effects);
		return sizeof(log->effects);
	case NVME_LOG_ANA:
		if (!controller->subsystem->options.reports_ana)
			return 0;
		fill_ana(controller, !(cdw10 & NVME_LOG_ANA_GROUPS_ONLY), log);
		return sizeof(log->ana);
	default:
		return 0;
	}
}

int nvmet_reply_with_log(const struct nvmet_admin *admin, const void *log, size_t size)
{
	const struct nvme_command *command = &admin->command;
	uint64_t dwords_less_one = NVME_GET(NVME_LOG_DWORDS_HIGH, command->cdw11) << 16 |
				   NVME_GET(NVME_LOG_DWORDS_LOW, command->cdw10);
	uint64_t offset = (uint64_t)command->cdw13 << 32 | command->cdw12;

	if (offset > size || offset % sizeof(uint32_t))
		return NVME_INVALID_FIELD;
	return admin->controller->options.ops->reply(admin, (const char *)log + offset,
						     size - offset,
						     (dwords_less_one + 1) * sizeof(uint32_t));
}

int nvmet_get_log_wait(struct nvmet_admin *admin)
{
	struct nvmet_controller *controller = admin->controller;
	const struct nvme_command *command = &admin->command;
	const struct nvmet_namespace *namespace =
		nvmet_namespace_find(controller->subsystem, command->nsid);
	unsigned id = NVME_GET(NVME_LOG_ID, command->cdw10);
	union log log;

	if (id == NVME_LOG_HEALTH && !namespace && command->nsid &&
	    command->nsid != NVME_ALL_NAMESPACES)
		return NVME_INVALID_NAMESPACE;
	memset(&log, 0, sizeof(log));

	size_t size = fill_wait(controller, command->cdw10, namespace, &log);
	int status = size ? nvmet_reply_with_log(admin, &log, size) : NVME_INVALID_LOG_PAGE;

	if (status || command->cdw10 & NVME_LOG_RETAIN_EVENT)
		return status;
	if (id == NVME_LOG_HEALTH)
		nvmet_event_acknowledge(controller, NVMET_EVENT_TEMPERATURE);
	if (id == NVME_LOG_ANA)
		nvmet_event_acknowledge(controller, NVMET_EVENT_ANA);
	if (id == NVME_LOG_CHANGED_NAMESPACES) {
		memset(controller->events.changed, 0, sizeof(controller->events.changed));
		nvmet_event_acknowledge(controller, NVMET_EVENT_NAMESPACES);
		nvmet_reveal_wait(controller);
	}
	return NVME_SUCCESS;
}
