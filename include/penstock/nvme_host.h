/*
 * A host's association with one controller over NVMe/TCP: its connections, its admin commands and
 * its keep-alive. For the control thread, which also lends the I/O connections to reactors.
 *
 * An association is made once. After any fault it has failed for good, every wait on it ends, and
 * whoever wants the controller again makes another.
 */
#pragma once

#include <penstock/control.h>
#include <penstock/nvme_connection.h>
#include <penstock/nvme_identify.h>

struct nvme_host_options {
	struct nvme_ip_address address;
	struct nvme_ip_address source; /* with a `length` of 0, the kernel chooses */
	char subnqn[NVME_NQN_SIZE], hostnqn[NVME_NQN_SIZE];
	uint8_t digests;      /* NVME_TCP_HEADER_DIGEST and NVME_TCP_DATA_DIGEST */
	unsigned queue_count; /* to ask for; 0 for a discovery controller */
	uint32_t keep_alive_timeout_ms;
	uint64_t admin_timeout_us;
};

enum nvme_host_news {
	NVME_HOST_NAMESPACES = 1,
	NVME_HOST_ANA = 2,
	NVME_HOST_DISCOVERY = 4,
};

/* A connection that the control thread is driving. */
struct nvme_host_driver {
	struct watch watch;
	struct nvme_host *host;
	struct nvme_connection *connection;
};

struct nvme_host {
	struct ref ref; /* whoever has not made it holds it across a wait */
	struct nvme_host_options options;
	struct condition *changed; /* is broadcast at news, and at the failure */
	struct error failure;	   /* `code` is 0 until then */
	unsigned news;		   /* enum nvme_host_news; whoever acts on some clears those */

	/* Once it is connected. */
	struct nvme_info info;
	struct nvme_connection **queues; /* info.queue_count of them */

	/* The rest is the library's. */
	uint16_t cntlid;
	int dialing_fd;
	struct nvme_host_driver admin;
	struct condition answered;
	struct timer keep_alive;
	unsigned unanswered_periods;
	bool owes_event_request;
};

struct nvme_host *nvme_host_create(const struct nvme_host_options *options,
				   struct condition *changed);

/* Connects, enables and identifies the controller, and connects its I/O queues. `key` may be NULL.
 */
int nvme_host_connect_wait(struct nvme_host *host, const struct secret *key, struct error *err);

/* Only the first reason is kept. Returns the failure's code. */
int nvme_host_fail(struct nvme_host *host, int code, const char *format, ...) PRINTF_LIKE(3, 4);

/* Tells a controller that still works that we are leaving. */
void nvme_host_shut_down_wait(struct nvme_host *host);

/* No reactor has a queue of its. Whatever the kernel has not sent yet is dropped. */
void nvme_host_destroy_wait(struct nvme_host *host);

/*
 * For how long, after we have last spoken to it, the controller may go on with commands that it has
 * not answered; see "Communication Loss Handling" in the NVMe base specification 2.1.
 */
uint64_t nvme_host_linger_us(const struct nvme_host *host);

/* On the first I/O queue, which is idle and which no reactor has. A status, or the failure. */
int nvme_host_read_wait(struct nvme_host *host, const struct nvme_namespace *ns, uint64_t offset,
			void *data, uint32_t length);
int nvme_host_flush_wait(struct nvme_host *host, uint32_t nsid);

/* These return -EREMOTEIO where the controller refuses a command. Any other error is the failure.
 */

/* Returns 0 only if the controller has answered since the call. */
int nvme_host_ping_wait(struct nvme_host *host);

int nvme_host_read_log_wait(struct nvme_host *host, uint8_t log, void *data, size_t length,
			    struct error *err);

struct nvme_host_namespace {
	struct nvme_namespace ns;
	enum nvme_ana_state ana_state;
};

/*
 * Reads the log of changed namespaces, which lets the next change be announced. Those of `list`
 * that it may mean get the state NVME_ANA_CHANGE. Returns 0, or the failure's code.
 */
int nvme_host_read_changes_wait(struct nvme_host *host, struct nvme_host_namespace *list,
				unsigned count);

/*
 * The active namespaces that we can use, by rising ID, in an array that the caller frees. `refusal`
 * is set to why the last of the others cannot be used.
 */
int nvme_host_list_namespaces_wait(struct nvme_host *host, struct nvme_host_namespace **list,
				   unsigned *count, struct error *refusal, struct error *err);

/* In such an array; or NULL. */
struct nvme_host_namespace *nvme_host_find_namespace(struct nvme_host_namespace *list,
						     unsigned count, uint32_t nsid);

/* Brings `ana_state` up to date in such an array. */
int nvme_host_read_ana_wait(struct nvme_host *host, struct nvme_host_namespace *list,
			    unsigned count, struct error *err);

#define NVME_HOST_MAX_DISCOVERED 1024

/* As it was at one moment. The caller frees it. */
int nvme_host_discover_wait(struct nvme_host *host, struct nvme_discovery_log **log,
			    struct error *err);

/* What nvme_host_read_ana_wait() does with the log, of which `length` bytes have been read. */
void nvme_parse_ana_log(const void *log, size_t length, struct nvme_host_namespace *list,
			unsigned count);
