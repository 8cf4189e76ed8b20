/*
 * NVMe over Fabrics, whatever carries the capsules: who may connect, properties, keep-alive,
 * discovery, and keeping a lost connection's commands from overtaking later ones.
 *
 * A transport takes a connection as far as its Connect command, in a fiber. From then on it is a
 * *pair* of queues, which is placed on a reactor like any other queue. An admin pair makes a
 * controller, and I/O pairs join it.
 */
#pragma once

#include <penstock/nvmf.h>
#include <penstock/secret.h>

#define NVMF_MAX_ADMIN_QUEUE_SIZE 128
#define NVMF_CAPSULE_UNIT 16 /* in which Identify gives sizes */

/* An address that hosts connect to, which the listeners of any number of subsystems share. */
struct nvmf_port {
	const struct nvmf_transport *transport;
	uint8_t trtype; /* as in the discovery log */
	uint16_t id;
	struct nvme_ip_address address;
	bool is_secure; /* every connection proves that it has a host's key */
	struct nvmet_limits limits;
	uint32_t capsule_data_bytes; /* of an I/O command */
};

/* A new object, as replies have addresses. */
json_t *nvmf_address_json(const struct nvmf_port *port, const struct nvme_ip_address *address);

/*
 * The key with which that host may reach that subsystem, until the next wait; or NULL. `serial`
 * tells it from any that the host is given later.
 */
const struct secret *nvmf_host_key(const char *subnqn, const char *hostnqn, uint64_t *serial,
				   struct error *err);

/* The subsystem's listener on that port, or NULL. */
struct nvmf_listener *nvmf_listener_on(const struct nvmf_subsystem *subsystem,
				       const struct nvmf_port *port);

/* For a fabric's `close_wait`. Returns when none of the listener's controllers is left. */
void nvmf_drop_hosts_wait(struct nvmf_listener *listener);

struct nvmf_pair;

struct nvmf_request {
	struct nvmet_request base;

	/* Set by the transport. */
	struct nvmf_pair *pair;
	struct nvme_command command;
	struct iovec data; /* as long as the command's SGL says, with what the host has sent */

	/* The library's. */
	union {
		struct list link; /* in `running` */
		struct message message;
	};
	struct gate *leftover;
};

/* All but the first run on the thread that has the queue. */
struct nvmf_pair_ops {
	/* Makes the queue, which begins paused, and sets `queue`. Fails only for lack of memory. */
	int (*open)(struct nvmf_pair *pair, struct queue_group *group, unsigned index);
	/* Sends the first `length` bytes of its data and then `completion`, and frees the request.
	 */
	void (*answer)(struct nvmf_request *request, const struct nvme_completion *completion,
		       size_t length);
	/* Frees a request with no answer. That comes later, by way of `notify`. */
	void (*forget)(struct nvmf_request *request);
	void (*notify)(struct nvmf_pair *pair, const struct nvme_completion *completion);

	/* From any thread, and any number of times: no more commands are started. */
	void (*end)(struct nvmf_pair *pair);
	/* On the control thread. The first returns once the pair has ended, by whichever side. */
	void (*await_end_wait)(struct nvmf_pair *pair);
	void (*destroy_queue_wait)(struct nvmf_pair *pair);

	/*
	 * For a take-over, on a port that is not secure. The first two return new objects: the
	 * connection, and then how far it has come, once its queue is drained.
	 */
	json_t *(*save)(const struct nvmf_pair *pair);
	json_t *(*save_position)(const struct nvmf_pair *pair);
	int (*adopt_position)(struct nvmf_pair *pair, const json_t *state, struct error *err);
};

/* Embedded in the transport's connection, which sets `ops` and only reads the rest. */
struct nvmf_pair {
	/* Constant once it has connected. */
	const struct nvmf_pair_ops *ops;
	struct queue *queue;
	struct nvmf_association *association;
	uint16_t id;
	uint16_t size; /* the host has fewer commands out than this */
	bool reports_head;

	/* The reactor's. */
	struct nvmet_queue commands; /* of an I/O pair */
	struct list running;	     /* likewise: requests that a bdev has */
	uint64_t command_count;
	uint64_t loss_heard_at; /* the count that proves that a failed flush has reached the host */
	uint32_t head;
	unsigned away_count; /* admin commands that the control thread has */

	/* The control thread's. */
	struct nvme_ip_address peer;
	struct throttle_debt no_debt;
	struct ref ref;
	bool is_drained; /* for good, and so it takes no new holder */
	struct list link;
};

struct nvmf_connect {
	const struct nvmf_port *port;
	struct nvme_ip_address local, peer;
	/* On a secure port: the names whose key the peer has, and that key's serial. */
	char proven_hostnqn[NVME_NQN_SIZE], proven_subnqn[NVME_NQN_SIZE];
	uint64_t proven_serial;
	struct nvme_command command;
	struct nvme_connect_data data;
};

/*
 * Fills in the answer, which the transport sends. Returns 0, and then nvmf_pair_serve_wait() must
 * follow; or else an error that says why the host was refused.
 */
int nvmf_connect_wait(const struct nvmf_connect *connect, struct nvmf_pair *pair,
		      struct nvme_completion *answer, struct error *err);

/* Called once, on the thread that ends the pair, and before `await_end_wait` returns. */
void nvmf_pair_ending(struct nvmf_pair *pair);

/* Returns when the pair has ended, and none of its commands can reach a disk any more. */
void nvmf_pair_serve_wait(struct nvmf_pair *pair);

/*
 * On the reactor, before each command: whether to take commands now. If not, the pair has been
 * ended or will be woken.
 */
bool nvmf_pair_may_start(struct nvmf_pair *pair);

/* On the reactor, for a command that has arrived with its data, or that cannot be carried out. */
void nvmf_request_start(struct nvmf_request *request);
void nvmf_request_refuse(struct nvmf_request *request, int status);

/* Whether data goes with the command from the host to the controller. */
static inline bool nvmf_brings_data(const struct nvme_command *command)
{
	return (command->opcode == NVME_FABRICS_OPCODE ? command->nsid : command->opcode) & 1;
}
