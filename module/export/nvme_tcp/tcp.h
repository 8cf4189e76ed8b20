/* The TCP transport: ports, and connections from their first byte to their end. */
#pragma once

#include <penstock/nvme_tcp_wire.h>
#include <penstock/nvmf_fabric.h>
#include <penstock/socket_queue.h>

/* It lasts as long as any subsystem listens on it, and outlasts its connections. */
struct tcp_port {
	struct nvmf_port fabric;
	bool merges_success; /* a read's data stands for its completion */
	char *name;
	struct listener *socket;
	unsigned listener_count;
	struct lobby handshakes;
	struct log_limit log_limit;
	struct list link;
};

/* How a host has broken the protocol, which ends its connection. */
struct tcp_fault {
	const char *why; /* NULL for none */
	uint16_t status; /* enum nvme_tcp_fatal_error; 0 where the host is not to be told */
	uint32_t offset;
};

/* The header of a PDU from a host that has initialised its connection. */
struct tcp_arrival {
	union {
		struct nvme_tcp_header header;
		struct nvme_tcp_command capsule;
		struct nvme_tcp_transfer transfer;
		uint8_t bytes[UINT8_MAX + 1]; /* with its digest, and padding up to any PDO */
	};
	uint32_t prefix_length, data_length; /* set by tcp_check_header() */
};

struct tcp_request {
	struct nvmf_request fabric; /* first, since the pool writes the first word */

	/* Set when it is first used, and constant after that. */
	uint8_t *buffer;

	uint32_t dirty_bytes; /* of the buffer; the rest is zeros */
	uint32_t arrived_bytes;
	bool awaits_data, is_corrupt;
	struct socket_message message; /* its R2T, which may be in `unasked`, or else its answer */
	_Alignas(uint64_t) uint8_t header[NVME_TCP_MAX_PREFIX];
};

enum tcp_stage { TCP_AT_HEADER, TCP_AT_PREFIX, TCP_AT_DATA, TCP_AT_DIGEST };

/* It is its reactor's unless it is paused. */
struct tcp_connection {
	struct socket_queue socket;
	struct nvmf_pair pair;

	/* Constant after the handshake. */
	struct tcp_port *port;
	int fd;
	struct tls *tls;
	uint8_t digests, host_pda;
	struct tcp_request *requests;
	uint32_t request_count;
	uint8_t *buffers;
	size_t buffer_bytes; /* of each request */

	struct pool free_requests;
	uint32_t busy_count, used_count;

	/* Writes whose R2T is held back, and the data that has been asked for and has not come. */
	struct list unasked;
	uint64_t asked_bytes, window_bytes, window_review_ticks;

	/* The PDU that is arriving. */
	enum tcp_stage stage;
	uint32_t stage_bytes; /* that have arrived */
	struct tcp_request *filling;
	uint32_t data_digest;
	struct tcp_arrival arrival;

	struct tcp_fault fault;
	struct socket_message farewell;
	uint8_t farewell_bytes[NVME_TCP_MAX_TERMINATE_SIZE];
};

static inline struct tcp_connection *tcp_connection_of(const struct nvmf_pair *pair)
{
	return container_of(pair, struct tcp_connection, pair);
}

static inline struct tcp_request *tcp_request_of(const struct nvmf_request *request)
{
	return container_of(request, struct tcp_request, fabric);
}

static inline uint32_t tcp_transfer_limit(const struct tcp_connection *connection)
{
	return connection->port->fabric.limits.transfer_bytes;
}

/* pdu.c */

/* Checks the common header, and works out the lengths. `most_data` is for a capsule. */
struct tcp_fault tcp_check_header(struct tcp_arrival *arrival, unsigned digests,
				  uint32_t most_data);

/* Once `prefix_length` bytes have arrived. */
struct tcp_fault tcp_check_prefix(const struct tcp_arrival *arrival, unsigned digests);

/* Returns a status, for a command whose capsule has that much data. */
int tcp_check_sgl(const struct nvme_command *command, uint32_t capsule_bytes, uint32_t most_data);

/* These write a PDU, and return its length. `header` is what has arrived of the one at fault. */
size_t tcp_write_response(void *to, unsigned digests, const struct nvme_completion *completion);
size_t tcp_write_termination(void *to, struct tcp_fault fault, const void *header, size_t length);

/* handshake.c */

/*
 * Takes the connection as far as the answer to its Connect. If it is then a pair, this returns 0,
 * though it may have been ended.
 */
int tcp_handshake_wait(struct tcp_connection *connection, struct error *err);

/* connection.c */
extern const struct nvmf_pair_ops tcp_pair_ops;
void tcp_connection_free(struct tcp_connection *connection);

/* NULL where the host has more commands out than its queue holds. */
struct tcp_request *tcp_take_request(struct tcp_connection *connection);

/* send.c */
void tcp_answer(struct nvmf_request *fabric, const struct nvme_completion *completion,
		size_t length);

/* Sends the R2Ts whose turn has come. */
void tcp_ask_for_data(struct tcp_connection *connection);

/* Sends the rest too, since a successor assumes that each waiting write has had its R2T. */
void tcp_ask_for_all_data(struct socket_queue *socket);

/* take_over.c; see nvmf_pair_ops. */
json_t *tcp_save(const struct nvmf_pair *pair);
void tcp_adopt(struct tcp_connection *connection, const json_t *state);
json_t *tcp_save_position(const struct nvmf_pair *pair);
int tcp_adopt_position(struct nvmf_pair *pair, const json_t *state, struct error *err);
