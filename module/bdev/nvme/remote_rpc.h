/* What the methods for NVMe controllers do with one on TCP. */
#pragma once

#include "options.h"

#include <penstock/rpc.h>

enum multipath_mode { MULTIPATH_ON, MULTIPATH_FAILOVER, MULTIPATH_OFF };

/* Of bdev_nvme_attach_controller, and in part of bdev_nvme_detach_controller. */
struct attach_args {
	const char *name, *trtype, *subnqn, *hostnqn;
	uint32_t num_io_queues;
	bool bounce_only;
	json_t *twins, *multipath_opts, *other_paths;
	enum multipath_mode multipath;

	const char *traddr, *adrfam, *trsvcid, *hostaddr, *psk;
	bool hdgst, ddgst;
	RECONNECTION_FIELDS;
};

/* What each path has of its own, beside `traddr`. */
#define PATH_PARAMS                                                                               \
	RPC_OPTIONAL(adrfam, "TCP: `IPv4` or `IPv6`; by default what the address is"),            \
		RPC_OPTIONAL(trsvcid, "TCP: the port; 4420 by default"),                          \
		RPC_OPTIONAL(hostaddr, "TCP: the address to connect from"),                       \
		RPC_OPTIONAL(hdgst, "TCP: protect headers with a checksum", RPC_DEFAULT(false)),  \
		RPC_OPTIONAL(ddgst, "TCP: protect data with a checksum", RPC_DEFAULT(false)),     \
		RPC_OPTIONAL(psk, "TCP: use TLS, with the key that has this name in the keyring", \
			     RPC_SECRET),                                                         \
		RECONNECTION_PARAMS

struct remote;

/* NULL unless it is attached and staying. */
struct remote *remote_get(const char *name);

int remote_rpc_attach_wait(const struct attach_args *args, json_t **result, struct error *err);
int remote_rpc_detach_wait(struct remote *remote, const struct attach_args *args,
			   struct error *err);
int remote_rpc_reset_wait(struct remote *remote, uint32_t cntlid, struct error *err);

struct nvme_info;
struct nvme_health_log;

/* Through the first path that is up, of which `traddr` is a copy to free. */
int remote_rpc_read_health_wait(struct remote *remote, struct nvme_health_log *log,
				struct nvme_info *info, char **traddr, struct error *err);

/* These append to a list. `name` and `only` may be NULL. */
struct bdev;

void remotes_describe(const char *name, json_t *controllers);
void remotes_describe_paths(const struct bdev *only, json_t *paths);
