/* Identify (NVMe 1.4, section 5.15). */
#include "internal.h"

#include <string.h>

#define CRITICAL_KELVIN 358
#define ABORTS_AT_ONCE 4
#define ARBITRATION_BURST_SHIFT 5
#define FRMW_ONE_READ_ONLY_SLOT 0x03
#define LPA_HEALTH_EFFECTS_OFFSETS 0x07 /* health by namespace, the effects log, log offsets */
#define VWC_NO_FLUSH_OF_ALL 0x04
#define ANA_TRANSITION_SECONDS 10
#define ANACAP_THREE_STATES_FIXED_GROUPS 0x47

union page {
	struct nvme_identify_controller controller;
	struct nvme_identify_namespace namespace;
	uint32_t nsids[NVME_IDENTIFY_SIZE / sizeof(uint32_t)];
	uint8_t bytes[NVME_IDENTIFY_SIZE];
};

void nvmet_pad(char *field, size_t size, const char *text)
{
	memset(field, ' ', size);
	memcpy(field, text, MIN(strlen(text), size));
}

static void describe_io_controller(const struct nvmet_controller *controller,
				   struct nvme_identify_controller *data)
{
	const struct nvmet_subsystem_options *options = &controller->subsystem->options;

	*data = (struct nvme_identify_controller){
		.rab = ARBITRATION_BURST_SHIFT,
		.cmic = NVME_CMIC_MULTI_CONTROLLER,
		.oaes = NVME_OAES_NAMESPACE_CHANGES,
		.cntrltype = NVME_CONTROLLER_IO,
		.acl = ABORTS_AT_ONCE - 1,
		.frmw = FRMW_ONE_READ_ONLY_SLOT,
		.lpa = LPA_HEALTH_EFFECTS_OFFSETS,
		.wctemp = NVMET_WARNING_KELVIN,
		.cctemp = CRITICAL_KELVIN,
		.sqes = NVME_SQE_SHIFT << 4 | NVME_SQE_SHIFT,
		.cqes = NVME_CQE_SHIFT << 4 | NVME_CQE_SHIFT,
		.nn = options->max_namespaces,
		.oncs = NVME_ONCS_DATASET | NVME_ONCS_WRITE_ZEROES,
		.vwc = NVME_VWC_PRESENT | VWC_NO_FLUSH_OF_ALL,
	};
	if (!options->reports_ana)
		return;
	data->cmic |= NVME_CMIC_ANA;
	data->oaes |= NVME_OAES_ANA_CHANGES;
	data->anatt = ANA_TRANSITION_SECONDS;
	data->anacap = ANACAP_THREE_STATES_FIXED_GROUPS;
	data->anagrpmax = data->nanagrpid = data->mnan = options->max_namespaces;
}

static void describe_controller(const struct nvmet_controller *controller,
				struct nvme_identify_controller *data)
{
	const struct nvmet_subsystem_options *options = &controller->subsystem->options;

	if (options->is_discovery)
		*data = (struct nvme_identify_controller){.oaes = NVME_OAES_DISCOVERY_CHANGES,
							  .cntrltype = NVME_CONTROLLER_DISCOVERY,
							  .lpa = NVME_LPA_EXTENDED_DATA};
	else
		describe_io_controller(controller, data);
	data->mdts = __builtin_ctz(controller->options.limits.transfer_bytes / NVME_MIN_PAGE_SIZE);
	data->cntlid = controller->id;
	data->ver = NVMET_VERSION;
	data->aerl = NVMET_EVENT_REQUESTS - 1;
	nvmet_pad(data->sn, sizeof(data->sn), options->serial_number);
	nvmet_pad(data->mn, sizeof(data->mn), options->model_number);
	nvmet_pad(data->fr, sizeof(data->fr), NVMET_FIRMWARE);
	memcpy(data->subnqn, options->nqn, strlen(options->nqn) + 1);
	controller->options.ops->identify(controller, data);
}

static uint16_t blocks_less_one(const struct bdev_shape *shape, uint64_t bytes)
{
	return MIN(MAX(bytes / shape->block_size, 1) - 1, UINT16_MAX);
}

static void describe_namespace(const struct nvmet_namespace *namespace,
			       struct nvme_identify_namespace *data)
{
	struct bdev_shape shape = bdev_shape(bdev_of(namespace->desc));
	uint64_t blocks = shape.size / shape.block_size;
	uint64_t boundary = shape.boundary / shape.block_size;
	uint16_t preferred = blocks_less_one(&shape, shape.preferred_write_size);
	uint16_t granule = blocks_less_one(&shape, shape.unmap_granularity);

	*data = (struct nvme_identify_namespace){
		.nsze = blocks,
		.ncap = blocks,
		.nuse = blocks,
		.nsfeat = NVME_NSFEAT_OPTPERF,
		.nmic = NVME_NMIC_SHARED,
		.dlfeat = NVME_DLFEAT_WRITE_ZEROES,
		.noiob = boundary <= UINT16_MAX ? boundary : 0,
		.npwg = preferred,
		.npwa = preferred,
		.npdg = granule,
		.npda = granule,
		.nows = MAX(preferred, blocks_less_one(&shape, shape.optimal_write_size)),
		.nsattr = shape.read_only ? NVME_NSATTR_WRITE_PROTECTED : 0,
		.lbaf[0].lbads = __builtin_ctz(shape.block_size),
	};
	memcpy(data->nguid, namespace->ids.nguid, sizeof(data->nguid));
	memcpy(data->eui64, namespace->ids.eui64, sizeof(data->eui64));
}

/* Leaves out an identifier of all zeros. Returns where the next one goes. */
static uint8_t *add_descriptor(uint8_t *place, uint8_t type, const uint8_t *id, uint8_t length)
{
	static const uuid_t zeros;
	struct nvme_descriptor *descriptor = (struct nvme_descriptor *)place;

	if (!memcmp(id, zeros, length))
		return place;
	descriptor->type = type;
	descriptor->length = length;
	return mempcpy(descriptor->id, id, length);
}

static void list_descriptors(const struct nvmet_namespace_ids *ids, uint8_t *place)
{
	place = add_descriptor(place, NVME_ID_EUI64, ids->eui64, sizeof(ids->eui64));
	place = add_descriptor(place, NVME_ID_NGUID, ids->nguid, sizeof(ids->nguid));
	add_descriptor(place, NVME_ID_UUID, ids->uuid, sizeof(ids->uuid));
}

static void list_namespaces(const struct nvmet_controller *controller, uint32_t after,
			    uint32_t *list)
{
	_Static_assert(NVMET_MAX_NAMESPACES * sizeof(*list) <= NVME_IDENTIFY_SIZE, "all fit");
	const struct nvmet_namespace *namespace;

	nvmet_for_each_namespace(namespace, controller->subsystem)
		if (namespace->ids.nsid > after && nvmet_shows(controller, namespace))
			*list++ = namespace->ids.nsid;
}

int nvmet_identify_wait(struct nvmet_admin *admin)
{
	const struct nvmet_subsystem *subsystem = admin->controller->subsystem;
	uint32_t nsid = admin->command.nsid;
	uint8_t kind = admin->command.cdw10;
	const struct nvmet_namespace *namespace = nvmet_namespace_find(subsystem, nsid);
	union page page;

	if (kind == NVME_IDENTIFY_NAMESPACE)
		nvmet_note_identify_wait(admin->controller, nsid, nsid);
	if (kind == NVME_IDENTIFY_ACTIVE_NAMESPACES)
		nvmet_note_identify_wait(admin->controller, nsid + 1, NVME_ALL_NAMESPACES);
	namespace = nvmet_shows(admin->controller, namespace) ? namespace : NULL;
	memset(&page, 0, sizeof(page));
	switch (kind) {
	case NVME_IDENTIFY_CONTROLLER:
		describe_controller(admin->controller, &page.controller);
		break;
	case NVME_IDENTIFY_NAMESPACE:
		if (nsid - 1 >= subsystem->options.max_namespaces)
			return NVME_INVALID_NAMESPACE;
		if (namespace) /* an inactive one is all zeros */
			describe_namespace(namespace, &page.namespace);
		if (namespace && subsystem->options.reports_ana)
			page.namespace.anagrpid = namespace->ids.ana_group;
		break;
	case NVME_IDENTIFY_ACTIVE_NAMESPACES:
		if (nsid >= NVME_ALL_NAMESPACES - 1)
			return NVME_INVALID_NAMESPACE;
		list_namespaces(admin->controller, nsid, page.nsids);
		break;
	case NVME_IDENTIFY_DESCRIPTORS:
		if (!namespace)
			return NVME_INVALID_NAMESPACE;
		list_descriptors(&namespace->ids, page.bytes);
		break;
	default:
		return NVME_INVALID_FIELD;
	}
	return admin->controller->options.ops->reply(admin, &page, sizeof(page), sizeof(page));
}
