/* The discovery subsystem's log and its controllers, which anybody may have unless told otherwise.
 */
#include "internal.h"

#include <string.h>

#define MOST_CONTROLLERS 256

uint64_t nvmf_discovery_generation;
static struct queue_group group; /* while there are controllers */
static unsigned controller_count;

void nvmf_discovery_changed(void)
{
	struct nvmf_association *association;

	nvmf_discovery_generation++;
	if (!nvmf_discovery) /* in a stop */
		return;
	list_for_each(association, &nvmf_discovery->associations, link)
		nvmet_event_raise(&association->controller, NVMET_EVENT_DISCOVERY);
}

/* The oldest makes room, so that hosts which connect and stay keep nobody out. */
struct queue_group *nvmf_discovery_admit(void)
{
	static struct config_object unsaved;
	struct nvmf_association *association, *oldest = NULL;
	unsigned staying = 0;

	if (!controller_count++) {
		queue_group_init(&group, NVME_DISCOVERY_NQN, NULL, NULL);
		group.config = &unsaved;
	}
	list_for_each(association, &nvmf_discovery->associations, link)
		if (!association->is_ending && !staying++)
			oldest = association;
	if (staying >= MOST_CONTROLLERS) {
		log_limited(&nvmf_discovery->log_limit, LOG_LEVEL_WARNING,
			    "%s: disconnected, as the oldest of %d discovery controllers",
			    oldest->name, MOST_CONTROLLERS);
		nvmf_association_end(oldest);
	}
	return &group;
}

void nvmf_discovery_leave(void)
{
	if (!--controller_count)
		queue_group_destroy(&group);
}

static bool is_wildcard(const struct nvme_ip_address *address)
{
	return address->any.sa_family == AF_INET ? !address->v4.sin_addr.s_addr
						 : IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

/* A port on every address is shown at the one that the host has reached, if that is of its family.
 */
static const char *address_for(const struct nvmf_association *asker, const struct nvmf_port *port)
{
	if (!is_wildcard(&port->address))
		return port->address.traddr;
	return port->address.any.sa_family == asker->local.any.sa_family ? asker->local.traddr
									 : NULL;
}

static void fill_entry(struct nvme_discovery_entry *entry, const struct nvmf_listener *listener,
		       const char *traddr)
{
	const struct nvmf_port *port = listener->port;
	const struct nvmet_subsystem_options *options = &listener->target->options;

	*entry = (struct nvme_discovery_entry){
		.trtype = port->trtype,
		.adrfam = port->address.any.sa_family == AF_INET ? NVME_ADRFAM_IPV4
								 : NVME_ADRFAM_IPV6,
		.subtype = options->is_discovery ? NVME_SUBTYPE_THIS_DISCOVERY : NVME_SUBTYPE_NVM,
		.treq = port->is_secure ? NVME_SECURE_REQUIRED : NVME_SECURE_NOT_REQUIRED,
		.portid = port->id,
		.cntlid = NVME_CONTROLLER_ID_DYNAMIC,
		.asqsz = NVMF_MAX_ADMIN_QUEUE_SIZE,
		.sectype = port->is_secure ? NVME_SECTYPE_TLS_1_3 : NVME_SECTYPE_NONE,
	};
	nvmet_pad(entry->trsvcid, sizeof(entry->trsvcid), port->address.trsvcid);
	nvmet_pad(entry->traddr, sizeof(entry->traddr), traddr);
	memcpy(entry->subnqn, options->nqn, strlen(options->nqn));
}

/* Returns how many there are. `entries` may be NULL. */
static size_t list_entries(const struct nvmf_association *asker,
			   struct nvme_discovery_entry *entries)
{
	const struct nvmf_subsystem *subsystem;
	const struct nvmf_listener *listener;
	size_t count = 0;

	list_for_each(subsystem, &nvmf_subsystems, link) {
		if (!nvmf_allows_host(subsystem, asker->visitor->nqn))
			continue;
		list_for_each(listener, &subsystem->listeners, link) {
			const char *traddr =
				listener->port ? address_for(asker, listener->port) : NULL;

			if (traddr && entries)
				fill_entry(&entries[count], listener, traddr);
			count += traddr != NULL;
		}
	}
	return count;
}

int nvmf_discovery_log(struct nvmet_admin *admin)
{
	const struct nvmf_association *asker = association_of(admin->controller);

	if (NVME_GET(NVME_LOG_ID, admin->command.cdw10) != NVME_LOG_DISCOVERY)
		return NVME_INVALID_LOG_PAGE;

	size_t count = list_entries(asker, NULL);
	size_t size =
		sizeof(struct nvme_discovery_log) + count * sizeof(struct nvme_discovery_entry);
	AUTO_FREE struct nvme_discovery_log *log = calloc(1, size);

	if (!log)
		return NVME_INTERNAL_ERROR;
	log->genctr = nvmf_discovery_generation;
	log->numrec = list_entries(asker, log->entries);

	int status = nvmet_reply_with_log(admin, log, size);

	if (!status && !(admin->command.cdw10 & NVME_LOG_RETAIN_EVENT))
		nvmet_event_acknowledge(admin->controller, NVMET_EVENT_DISCOVERY);
	return status;
}
