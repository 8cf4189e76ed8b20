/* What the parts of an association share. */
#pragma once

#include <penstock/nvme_host.h>

struct host_command {
	const char *name; /* for messages */
	struct nvme_command command;
	struct iovec data;
	struct nvme_connection
		*queue; /* an idle one that no reactor has; NULL for the admin queue */

	bool is_answered;
	uint16_t status;
	uint64_t value;
};

/* dial.c. Returns NULL where the association has failed. `psk` may be NULL. */
struct nvme_connection *host_dial_wait(struct nvme_host *host, const struct tls_psk *psk,
				       unsigned depth);

/* commands.c */

int host_drive(struct nvme_host_driver *driver, struct nvme_host *host,
	       struct nvme_connection *connection);
int host_run_wait(struct nvme_host *host, struct host_command *command, struct error *err);
void host_start_keep_alive(struct nvme_host *host);
void host_start_events(struct nvme_host *host);

/* For a command that not every controller has. */
static inline int unless_refused(int status)
{
	return status == -EREMOTEIO ? 0 : status;
}

/* pages.c */

int host_identify_controller_wait(struct nvme_host *host, struct error *err);
