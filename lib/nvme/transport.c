/* The table of transports. */
#include <penstock/nvme_transport.h>
#include <stdio.h>
#include <string.h>

static struct list transports = LIST_INIT(transports);

void nvme_transport_register(struct nvme_transport *transport)
{
	list_append(&transports, &transport->link);
}

const struct nvme_transport *nvme_transport_find(const char *name, struct error *err)
{
	const struct nvme_transport *transport;
	char names[128] = "";

	list_for_each(transport, &transports, link) {
		size_t used = strlen(names);

		if (!strcasecmp(transport->name, name))
			return transport;
		snprintf(names + used, sizeof(names) - used, "%s%s", used ? " or " : "",
			 transport->name);
	}
	error_set(err, -ENODEV, "trtype '%s' is not supported; use %s", name, names);
	return NULL;
}
