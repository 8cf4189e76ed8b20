/*
 * What the files of lib/nvme_target share.
 *
 * Admin commands, resets and changes of the namespaces run one at a time, under the subsystem's
 * lock. I/O commands run on reactors, with each queue's own copy of the namespaces.
 */
#pragma once

#include <penstock/nvme_controller.h>

#define NVMET_FIRMWARE "1"
#define NVMET_KELVIN 303 /* there is no sensor, and tools take 0 for a fault */
#define NVMET_WARNING_KELVIN 343
#define NVMET_WARNING_TEMPERATURE BIT(1) /* among the critical warnings */

/* subsystem.c. All but the first need the lock. */
struct nvmet_namespace *nvmet_namespace_find(const struct nvmet_subsystem *subsystem,
					     uint32_t nsid);
void nvmet_update_queues_wait(struct nvmet_controller *controller, uint32_t gone_nsid,
			      struct list *leftovers);
int nvmet_writer_join_wait(struct nvmet_controller *controller, struct error *err);
void nvmet_writer_leave_wait(struct nvmet_controller *controller);
int nvmet_flush_wait(struct nvmet_controller *controller); /* lets go of it meanwhile */

/* controller.c */
void nvmet_set_state(struct nvmet_controller *controller, enum nvmet_state state);

/* take_over.c */
extern const struct take_over_ops nvmet_subsystem_take_over;

/* admin.c */
bool nvmet_admin_supports(const struct nvmet_controller *controller, uint8_t opcode);

nvmet_admin_handler nvmet_identify_wait, nvmet_get_log_wait, nvmet_request_event, nvmet_abort;

/* features.c */
void nvmet_features_reset(struct nvmet_features *features);
bool nvmet_temperature_alarm(const struct nvmet_features *features);

/* events.c */
void nvmet_namespace_changed(struct nvmet_subsystem *subsystem, uint32_t nsid);

/* swaps.c. They follow a change of `desc`, a reading of the log of changes, and an Identify. */
void nvmet_note_swap(struct nvmet_subsystem *subsystem, uint32_t nsid);
void nvmet_reveal_wait(struct nvmet_controller *controller);
void nvmet_note_identify_wait(struct nvmet_controller *controller, uint32_t first, uint32_t last);

static inline bool nvmet_shows(const struct nvmet_controller *controller,
			       const struct nvmet_namespace *namespace)
{
	return namespace && namespace->desc && !controller->events.hidden[namespace->ids.nsid - 1];
}

/* queues.c */
void nvmet_count_admin_pair(int change);

static inline enum nvme_ana_state nvmet_ana_state(const struct nvmet_controller *controller,
						  uint32_t group)
{
	return controller->subsystem->options.reports_ana
		       ? controller->options.ana_states[group - 1]
		       : NVME_ANA_OPTIMIZED;
}
