/* Identify pages and logs: a controller's namespaces, their ANA states, and what it discovers. */
#include "internal.h"

#define IDS_PER_PAGE (NVME_IDENTIFY_SIZE / sizeof(uint32_t))
#define MAX_ANA_LOG_SIZE MiB
#define MAX_DISCOVERY_TRIES 8

static struct host_command identify(enum nvme_identify_cns cns, uint32_t nsid, void *page)
{
	return (struct host_command){
		"Identify", .command = {.opcode = NVME_ADMIN_IDENTIFY, .nsid = nsid, .cdw10 = cns},
		.data = {page, NVME_IDENTIFY_SIZE}};
}

int host_identify_controller_wait(struct nvme_host *host, struct error *err)
{
	struct nvme_identify_controller page;
	struct nvme_identify_nvm_controller limits;
	struct host_command command = identify(NVME_IDENTIFY_CONTROLLER, 0, &page);
	int rc = host_run_wait(host, &command, err);

	if (rc)
		return rc;
	nvme_parse_controller(&host->info, &page);
	if (!host->options.queue_count || host->info.version < NVME_VERSION(1, 4))
		return 0;
	command = identify(NVME_IDENTIFY_CSI_CONTROLLER, 0, &limits);
	rc = host_run_wait(host, &command, NULL);
	if (!rc)
		nvme_parse_limits(&host->info, &limits);
	return unless_refused(rc);
}

int nvme_host_read_log_wait(struct nvme_host *host, uint8_t log, void *data, size_t length,
			    struct error *err)
{
	int rc = 0;

	for (size_t at = 0, part; at < length && !rc; at += part) {
		part = MIN(length - at, host->info.max_transfer);

		uint32_t dwords = part / 4 - 1;
		struct host_command get = {
			"Get Log Page",
			.command = {.opcode = NVME_ADMIN_GET_LOG_PAGE,
				    .nsid = log == NVME_LOG_DISCOVERY ? 0 : NVME_ALL_NAMESPACES,
				    .cdw10 = log | NVME_PUT(NVME_LOG_DWORDS_LOW, dwords),
				    .cdw11 = dwords >> 16,
				    .cdw12 = at},
			.data = {(char *)data + at, part},
		};

		rc = host_run_wait(host, &get, err);
	}
	return rc;
}

/* -ENOENT is for one that has gone since it was listed, and -ENOTSUP for one that we cannot use. */
static int read_namespace_wait(struct nvme_host *host, struct nvme_namespace *ns, struct error *err)
{
	struct nvme_identify_namespace page;
	struct host_command command = identify(NVME_IDENTIFY_NAMESPACE, ns->id, &page);
	int rc = host_run_wait(host, &command, err);

	if (rc ? rc == -EREMOTEIO && nvme_means_inactive(command.status) : !page.nsze)
		return -ENOENT;
	rc = rc ?: nvme_parse_namespace(&host->info, &page, ns, err);
	if (rc || host->info.version < NVME_VERSION(1, 3))
		return rc;
	command = identify(NVME_IDENTIFY_DESCRIPTORS, ns->id, &page);
	rc = host_run_wait(host, &command, err);
	if (rc == -EREMOTEIO && nvme_means_inactive(command.status))
		return (command.status & NVME_STATUS_CODE) == NVME_INVALID_NAMESPACE ? -ENOENT : 0;
	return rc ?: nvme_parse_descriptors(&page, ns, err);
}

static int list_ids_wait(struct nvme_host *host, uint32_t *ids, unsigned *count, struct error *err)
{
	uint32_t page[IDS_PER_PAGE], last = 0;

	*count = 0;
	while (last < MIN(host->info.identify.nn, NVME_ALL_NAMESPACES - 1)) {
		struct host_command command = identify(NVME_IDENTIFY_ACTIVE_NAMESPACES, last, page);
		int rc = host_run_wait(host, &command, err);

		if (rc)
			return rc;
		for (unsigned i = 0; i < IDS_PER_PAGE; i++) {
			if (page[i] <= last || page[i] == NVME_ALL_NAMESPACES)
				return 0;
			if (*count == NVME_MAX_NAMESPACES)
				return error_set(err, -E2BIG, "it has more than %d namespaces",
						 NVME_MAX_NAMESPACES);
			ids[(*count)++] = last = page[i];
		}
	}
	return 0;
}

int nvme_host_read_changes_wait(struct nvme_host *host, struct nvme_host_namespace *list,
				unsigned count)
{
	uint32_t ids[IDS_PER_PAGE];
	struct nvme_host_namespace *found;

	if (!(host->info.identify.oaes & NVME_OAES_NAMESPACE_CHANGES))
		return 0;

	int rc = nvme_host_read_log_wait(host, NVME_LOG_CHANGED_NAMESPACES, ids, sizeof(ids), NULL);

	if (rc || ids[0] == NVME_ALL_NAMESPACES)
		for (unsigned i = 0; i < count; i++)
			list[i].ana_state = NVME_ANA_CHANGE;
	for (unsigned i = 0; !rc && i < IDS_PER_PAGE; i++)
		if ((found = nvme_host_find_namespace(list, count, ids[i])))
			found->ana_state = NVME_ANA_CHANGE;
	return unless_refused(rc);
}

int nvme_host_list_namespaces_wait(struct nvme_host *host, struct nvme_host_namespace **list,
				   unsigned *count, struct error *refusal, struct error *err)
{
	uint32_t ids[NVME_MAX_NAMESPACES];
	unsigned id_count = 0;
	int rc = list_ids_wait(host, ids, &id_count, err);

	*list = zalloc((id_count + 1) * sizeof(**list));
	*count = 0;
	for (unsigned i = 0; i < id_count && !rc; i++) {
		struct nvme_host_namespace *next = &(*list)[*count];

		*next = (struct nvme_host_namespace){{.id = ids[i]}, NVME_ANA_OPTIMIZED};
		rc = read_namespace_wait(host, &next->ns, err);
		*count += !rc;
		if (rc == -ENOTSUP)
			*refusal = *err;
		if (rc == -ENOTSUP || rc == -ENOENT)
			rc = host->failure.code;
	}
	return rc ?: nvme_host_read_ana_wait(host, *list, *count, err);
}

static int compare_ids(const void *id, const void *entry)
{
	uint32_t wanted = *(const uint32_t *)id;
	uint32_t its = ((const struct nvme_host_namespace *)entry)->ns.id;

	return (wanted > its) - (wanted < its);
}

struct nvme_host_namespace *nvme_host_find_namespace(struct nvme_host_namespace *list,
						     unsigned count, uint32_t nsid)
{
	return count ? bsearch(&nsid, list, count, sizeof(*list), compare_ids) : NULL;
}

void nvme_parse_ana_log(const void *log, size_t length, struct nvme_host_namespace *list,
			unsigned count)
{
	const struct nvme_ana_log *header = log;
	size_t at = sizeof(*header);

	for (unsigned i = 0;
	     range_fits(at, sizeof(struct nvme_ana_group), length) && i < header->group_count;
	     i++) {
		const struct nvme_ana_group *group = (const void *)((const char *)log + at);

		at += sizeof(*group);
		for (uint32_t n = 0; n < group->nsid_count && range_fits(at, 4, length); n++) {
			struct nvme_host_namespace *found =
				nvme_host_find_namespace(list, count, group->nsids[n]);

			if (found)
				found->ana_state = NVME_GET(NVME_ANA_STATE, group->state);
			at += sizeof(group->nsids[n]);
		}
	}
}

int nvme_host_read_ana_wait(struct nvme_host *host, struct nvme_host_namespace *list,
			    unsigned count, struct error *err)
{
	const struct nvme_identify_controller *id = &host->info.identify;
	size_t length =
		MIN(sizeof(struct nvme_ana_log) + id->nanagrpid * sizeof(struct nvme_ana_group) +
			    (id->mnan ?: id->nn) * sizeof(uint32_t),
		    MAX_ANA_LOG_SIZE);

	if (!(id->cmic & NVME_CMIC_ANA))
		return 0;

	AUTO_FREE void *log = zalloc(length);
	int rc = nvme_host_read_log_wait(host, NVME_LOG_ANA, log, length, err);

	if (!rc)
		nvme_parse_ana_log(log, length, list, count);
	return rc;
}

int nvme_host_discover_wait(struct nvme_host *host, struct nvme_discovery_log **log,
			    struct error *err)
{
	struct nvme_discovery_log before, after;

	for (unsigned tries = 0; tries < MAX_DISCOVERY_TRIES; tries++) {
		int rc = nvme_host_read_log_wait(host, NVME_LOG_DISCOVERY, &before, sizeof(before),
						 err);

		if (rc)
			return rc;
		if (before.numrec > NVME_HOST_MAX_DISCOVERED)
			return error_set(err, -E2BIG, "its log has more than %d entries",
					 NVME_HOST_MAX_DISCOVERED);

		size_t length = sizeof(before) + before.numrec * sizeof(before.entries[0]);

		*log = zalloc(length);
		rc = nvme_host_read_log_wait(host, NVME_LOG_DISCOVERY, *log, length, err);
		rc = rc
			     ?: nvme_host_read_log_wait(host, NVME_LOG_DISCOVERY, &after,
							sizeof(after), err);
		if (!rc && after.genctr == before.genctr && (*log)->numrec == before.numrec)
			return 0;
		free(*log);
		*log = NULL;
		if (rc)
			return rc;
	}
	return error_set(err, -EAGAIN, "its log keeps changing");
}
