/* A controller's registers and doorbells, and its life. */
#include "internal.h"

#include <string.h>

/* How often the admin queue is looked at, where its doorbell wakes nobody. */
#define ADMIN_POLL_US 1000

void nvme_rings_read(struct nvme_rings *rings, uint64_t offset, void *to, size_t length)
{
	ASSERT_CONTROL_THREAD();

	uint64_t cap = nvmet_read_cap(&rings->controller);
	const uint32_t registers[] = {
		[NVME_REG_CAP / 4] = cap,
		[NVME_REG_CAP / 4 + 1] = cap >> 32,
		[NVME_REG_VS / 4] = NVMET_VERSION,
		[NVME_REG_INTMS / 4] = rings->interrupt_mask,
		[NVME_REG_INTMC / 4] = rings->interrupt_mask,
		[NVME_REG_CC / 4] = rings->controller.cc,
		[NVME_REG_CSTS / 4] = nvmet_read_csts(&rings->controller),
		[NVME_REG_AQA / 4] = rings->aqa,
		[NVME_REG_ASQ / 4] = rings->asq,
		[NVME_REG_ASQ / 4 + 1] = rings->asq >> 32,
		[NVME_REG_ACQ / 4] = rings->acq,
		[NVME_REG_ACQ / 4 + 1] = rings->acq >> 32,
	};

	memset(to, 0, length);
	if (offset < sizeof(registers))
		memcpy(to, (const char *)registers + offset,
		       MIN(length, sizeof(registers) - offset));
}

static void set_address_half(uint64_t *address, bool high, uint32_t value)
{
	*address = high ? (uint64_t)value << 32 | (uint32_t)*address
			: *address >> 32 << 32 | round_down(value, RING_PAGE_SIZE);
}

static void write_register(struct nvme_rings *rings, uint64_t offset, uint32_t value)
{
	switch (offset) {
	case NVME_REG_INTMS:
		rings->interrupt_mask |= value;
		break;
	case NVME_REG_INTMC:
		rings->interrupt_mask &= ~value;
		break;
	case NVME_REG_CC:
		nvmet_write_cc(&rings->controller, value);
		break;
	case NVME_REG_AQA:
		rings->aqa = value & (NVME_AQA_ASQS | NVME_AQA_ACQS);
		break;
	case NVME_REG_ASQ:
	case NVME_REG_ASQ + 4:
		set_address_half(&rings->asq, offset != NVME_REG_ASQ, value);
		break;
	case NVME_REG_ACQ:
	case NVME_REG_ACQ + 4:
		set_address_half(&rings->acq, offset != NVME_REG_ACQ, value);
		break;
	default:
		break;
	}
}

/* Linux rings for queues that it has just deleted, so that is no fault. Creation clears the bell.
 */
static void ring_doorbell(struct nvme_rings *rings, unsigned doorbell, uint32_t value)
{
	rings->doorbell_writes++;
	store_release(rings->doorbells[doorbell], value);
	if (doorbell / 2 == 0)
		nvmet_wake(&rings->controller);
	else
		rings_queue_kick(rings, doorbell);
}

/* Anything but whole, aligned dwords is undefined, and is dropped. */
void nvme_rings_write(struct nvme_rings *rings, uint64_t offset, const void *from, size_t length)
{
	ASSERT_CONTROL_THREAD();
	if ((offset | length) % sizeof(uint32_t))
		return;
	for (size_t done = 0; done < length; done += sizeof(uint32_t)) {
		uint64_t doorbell = (offset + done - NVME_REG_DOORBELLS) / sizeof(uint32_t);
		uint32_t value;

		memcpy(&value, (const char *)from + done, sizeof(value));
		if (doorbell / 2 < NVMET_MAX_QUEUES)
			ring_doorbell(rings, doorbell, value);
		else
			write_register(rings, offset + done, value);
	}
}

bool nvme_rings_interrupt_asserted(const struct nvme_rings *rings)
{
	if (rings->controller.state != NVMET_RUNNING || rings->interrupt_mask & 1 ||
	    rings->is_abandoned || load_once(rings->controller.failed))
		return false;
	if (load_once(rings->doorbells[1]) != rings->admin_cq.tail)
		return true;
	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++) {
		const struct ring_cq *cq = rings->cqs[id];

		if (cq && cq->interrupts &&
		    load_once(rings->doorbells[2 * id + 1]) != load_once(cq->ring.tail))
			return true;
	}
	return false;
}

static struct nvmet_operation own_command(const struct nvmet_controller *controller, uint8_t opcode)
{
	static const struct nvmet_operation operations[UINT8_MAX + 1] = {
		[NVME_ADMIN_DELETE_SQ].run_wait = rings_delete_sq_wait,
		[NVME_ADMIN_CREATE_SQ].run_wait = rings_create_sq_wait,
		[NVME_ADMIN_DELETE_CQ].run_wait = rings_delete_cq_wait,
		[NVME_ADMIN_CREATE_CQ].run_wait = rings_create_cq,
		[NVME_ADMIN_DOORBELL_BUFFER].run_wait = rings_shadow_doorbells_wait,
	};
	const struct nvme_rings_host *host = rings_of(controller)->host;

	if (opcode == NVME_ADMIN_DOORBELL_BUFFER &&
	    (host->doorbells || !host->may_shadow_doorbells(host)))
		return (struct nvmet_operation){0};
	return operations[opcode];
}

static void identify(const struct nvmet_controller *controller,
		     struct nvme_identify_controller *data)
{
	data->vid = data->ssvid = rings_of(controller)->host->vendor_id;
	if (own_command(controller, NVME_ADMIN_DOORBELL_BUFFER).run_wait)
		data->oacs |= NVME_OACS_DOORBELL_BUFFER;
}

static const struct nvmet_controller_ops controller_ops = {
	.enable = rings_admin_queue_start,
	.serve_admin_wait = rings_admin_queue_step_wait,
	.own_command = own_command,
	.reply = rings_admin_reply,
	.identify = identify,
	.delete_io_queues_wait = rings_queues_destroy_wait,
	.halt_wait = rings_queues_halt_wait,
	.run_wait = rings_queues_run_wait,
};

struct nvme_rings *nvme_rings_create_wait(struct nvmet_subsystem *subsystem,
					  const struct nvme_rings_host *host, const json_t *saved,
					  struct error *err)
{
	struct nvme_rings *rings = zalloc_aligned(sizeof(*rings));
	const struct nvmet_controller_options options = {
		.ops = &controller_ops,
		.name = host->name,
		.limits = {NVMET_MAX_QUEUES, NVMET_MAX_QUEUE_SIZE, NVMET_MAX_TRANSFER},
		.ana_states = host->ana_states,
		.admin_poll_us = host->doorbells ? ADMIN_POLL_US : 0,
	};

	rings->host = host;
	rings->doorbells = host->doorbells ?: rings->trapped_doorbells;
	ref_lock_wait(&subsystem->ref);

	int rc = saved ? nvmet_controller_adopt_wait(&rings->controller, subsystem, &options,
						     json_object_get(saved, "controller"), err)
				 ?: rings_adopt_wait(rings, saved, err)
		       : nvmet_controller_init(&rings->controller, subsystem, &options, err);

	ref_unlock(&subsystem->ref);
	if (!rc)
		return rings;
	if (!saved) /* a successor that fails undoes nothing */
		free(rings);
	return NULL;
}

void nvme_rings_destroy_wait(struct nvme_rings *rings)
{
	nvmet_controller_destroy_wait(&rings->controller);
	crew_finish_wait(&rings->releasers);
	free(rings);
}

const char *nvme_rings_state(const struct nvme_rings *rings)
{
	return nvmet_controller_state(&rings->controller);
}

static json_t *describe_queue(const struct ring_cq *cq)
{
	return queue_describe(&cq->queue,
			      json_pack("{si si sb}", "qid", cq->ring.id, "size", cq->ring.size,
					"running", cq->running && load_once(cq->is_located)));
}

json_t *nvme_rings_describe(const struct nvme_rings *rings)
{
	const char *doorbells = rings->host->doorbells	   ? "mapped"
				: rings->shadow.configured ? "shadow"
							   : "trapped";
	json_t *queues = json_array();

	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if (rings->cqs[id])
			json_array_append_new(queues, describe_queue(rings->cqs[id]));
	return json_pack("{si ss ss sI sI so}", "cntlid", rings->controller.id, "state",
			 nvme_rings_state(rings), "doorbells", doorbells, "doorbell_writes",
			 (json_int_t)rings->doorbell_writes, "num_io_qpairs",
			 (json_int_t)json_array_size(queues), "queues", queues);
}

json_t *nvme_rings_list_pairs(const struct nvme_rings *rings)
{
	const char *state = load_once(rings->controller.failed) ? "error" : "active";
	json_t *pairs = json_array();

	for (unsigned id = 0; id < NVMET_MAX_QUEUES; id++)
		if (id ? !!rings->sqs[id] : rings->controller.state == NVMET_RUNNING)
			json_array_append_new(pairs, json_pack("{si si ss}", "cntlid",
							       rings->controller.id, "qid", id,
							       "state", state));
	return pairs;
}
