/* A connection until its Connect has been answered, in its own fiber: TLS, ICReq and Connect. */
#include "tcp.h"

#include <penstock/nvme_tls.h>

#define HANDSHAKE_US 10000000 /* for all of it */

struct handshake {
	struct tcp_connection *connection;
	struct nvmf_connect connect;
	struct tcp_arrival arrival;
	uint64_t start_ticks;
	struct error *err;
	struct error key_error;
};

static uint64_t time_left_us(const struct handshake *handshake)
{
	uint64_t spent_us = env_ticks_to_ns(env_ticks() - handshake->start_ticks) / 1000;

	return HANDSHAKE_US - MIN(spent_us, HANDSHAKE_US - 1);
}

static int explain(struct handshake *handshake, int rc)
{
	if (rc == -ETIMEDOUT)
		return error_set(handshake->err, rc, "it did not connect within %d s",
				 HANDSHAKE_US / 1000000);
	return rc ? error_set(handshake->err, rc, "%s", strerror(-rc)) : 0;
}

static int receive_wait(struct handshake *handshake, void *to, size_t length)
{
	const struct tcp_connection *connection = handshake->connection;

	return explain(handshake, tls_receive_wait(connection->tls, connection->fd, to, length,
						   time_left_us(handshake)));
}

static int send_wait(struct handshake *handshake, const void *from, size_t length)
{
	const struct tcp_connection *connection = handshake->connection;

	return explain(handshake, tls_send_wait(connection->tls, connection->fd, from, length,
						time_left_us(handshake)));
}

/* Returns 0 where there is no fault. */
static int terminate_wait(struct handshake *handshake, struct tcp_fault fault, size_t arrived_bytes)
{
	uint8_t pdu[NVME_TCP_MAX_TERMINATE_SIZE];

	if (!fault.why)
		return 0;
	if (fault.status)
		send_wait(
			handshake, pdu,
			tcp_write_termination(pdu, fault, handshake->arrival.bytes, arrived_bytes));
	return error_set(handshake->err, -EPROTO, "%s", fault.why);
}

/* TLS. */

static bool find_psk(struct tls_psk *psk, void *arg)
{
	struct handshake *handshake = arg;
	char offered[TLS_MAX_IDENTITY], hostnqn[NVME_NQN_SIZE], subnqn[NVME_NQN_SIZE];
	struct error *err = &handshake->key_error;

	memcpy(offered, psk->identity, sizeof(offered));
	if (!nvme_tls_parse_identity(offered, hostnqn, subnqn)) {
		error_set(err, -EINVAL, "its key's identity is not like NVMe0R01 HOSTNQN SUBNQN");
		return false;
	}

	const struct secret *key =
		nvmf_host_key(subnqn, hostnqn, &handshake->connect.proven_serial, err);

	if (!key || nvme_tls_derive(key, hostnqn, subnqn, psk, err))
		return false;
	if (strcmp(offered, psk->identity) != 0) {
		error_set(err, -EINVAL, "host %s has a key of another hash", hostnqn);
		return false;
	}
	err->code = 0;
	return true;
}

static int secure_wait(struct handshake *handshake)
{
	struct tcp_connection *connection = handshake->connection;
	int rc = tls_accept_wait(connection->fd, find_psk, handshake, time_left_us(handshake),
				 &connection->tls, handshake->err);

	if (rc && handshake->key_error.code)
		*handshake->err = handshake->key_error;
	if (rc)
		return handshake->err->code;
	nvme_tls_parse_identity(tls_identity(connection->tls), handshake->connect.proven_hostnqn,
				handshake->connect.proven_subnqn);
	return 0;
}

/* The first exchange. */

#define UNSUPPORTED(field, text)                                  \
	((struct tcp_fault){text, NVME_TCP_UNSUPPORTED_PARAMETER, \
			    offsetof(struct nvme_tcp_initialize, field)})

static struct tcp_fault check_first_header(const struct nvme_tcp_header *header)
{
	const size_t size = sizeof(struct nvme_tcp_initialize);

	if (header->type != NVME_TCP_IC_REQUEST)
		return (struct tcp_fault){
			.why = "it did not begin with an ICReq; for TLS, a listener needs secure_channel",
			.status = NVME_TCP_SEQUENCE_ERROR};
	if (header->hlen != size || header->plen != size)
		return (struct tcp_fault){
			"its ICReq has the wrong length", NVME_TCP_INVALID_HEADER_FIELD,
			header->hlen != size ? offsetof(struct nvme_tcp_header, hlen)
					     : offsetof(struct nvme_tcp_header, plen)};
	return (struct tcp_fault){0};
}

static int initialize_wait(struct handshake *handshake)
{
	struct tcp_connection *connection = handshake->connection;
	struct tcp_arrival *arrival = &handshake->arrival;
	struct nvme_tcp_initialize pdu;
	const size_t common = sizeof(pdu.header);
	int rc = receive_wait(handshake, arrival->bytes, common)
		?: terminate_wait(handshake, check_first_header(&arrival->header), common)
		?: receive_wait(handshake, arrival->bytes + common, sizeof(pdu) - common);

	if (rc)
		return rc;
	memcpy(&pdu, arrival->bytes, sizeof(pdu));
	if (pdu.pfv)
		return terminate_wait(handshake,
				      UNSUPPORTED(pfv, "it wants another format of PDUs"),
				      sizeof(pdu));
	if (pdu.pda > NVME_TCP_MAX_PDA)
		return terminate_wait(handshake,
				      UNSUPPORTED(pda, "it wants too great an alignment"),
				      sizeof(pdu));
	connection->digests = pdu.dgst & (NVME_TCP_HEADER_DIGEST | NVME_TCP_DATA_DIGEST);
	connection->host_pda = pdu.pda;
	pdu = (struct nvme_tcp_initialize){
		.header = {.type = NVME_TCP_IC_RESPONSE, .hlen = sizeof(pdu), .plen = sizeof(pdu)},
		.dgst = connection->digests,
		.maxh2cdata = connection->port->fabric.limits.transfer_bytes,
	};
	return send_wait(handshake, &pdu, sizeof(pdu));
}

/* Connect. */

/* A PDU of that type, with its data, which is all or none of a Connect's. */
static int receive_pdu_wait(struct handshake *handshake, uint8_t type, bool *is_corrupt)
{
	struct tcp_arrival *arrival = &handshake->arrival;
	struct nvme_connect_data *data = &handshake->connect.data;
	unsigned digests = handshake->connection->digests;
	const size_t common = sizeof(arrival->header);
	uint32_t digest;
	int rc = receive_wait(handshake, arrival->bytes, common)
		?: terminate_wait(handshake, tcp_check_header(arrival, digests, sizeof(*data)), common)
		?: receive_wait(handshake, arrival->bytes + common, arrival->prefix_length - common)
		?: terminate_wait(handshake, tcp_check_prefix(arrival, digests), arrival->header.hlen);

	if (rc)
		return rc;
	if (arrival->header.type != type ||
	    (arrival->data_length && arrival->data_length != sizeof(*data)))
		return terminate_wait(handshake,
				      (struct tcp_fault){.why = "it did not begin with a Connect",
							 .status = NVME_TCP_SEQUENCE_ERROR},
				      arrival->header.hlen);
	if (!arrival->data_length)
		return 0;
	rc = receive_wait(handshake, data, sizeof(*data));
	if (rc || !(digests & NVME_TCP_DATA_DIGEST))
		return rc;
	rc = receive_wait(handshake, &digest, sizeof(digest));
	*is_corrupt = !rc && digest != nvme_tcp_digest(0, data, sizeof(*data));
	return rc;
}

static int fetch_data_wait(struct handshake *handshake, bool *is_corrupt)
{
	struct {
		struct nvme_tcp_transfer pdu;
		uint32_t digest;
	} r2t = {.pdu = {.header = {.type = NVME_TCP_R2T, .hlen = sizeof(r2t.pdu)},
			 .cid = handshake->connect.command.cid,
			 .length = sizeof(handshake->connect.data)}};

	return send_wait(handshake, &r2t, nvme_tcp_seal(&r2t, handshake->connection->digests, 0, 0))
		       ?: receive_pdu_wait(handshake, NVME_TCP_H2C_DATA, is_corrupt);
}

/* Returns a status, or an error. */
static int receive_connect_wait(struct handshake *handshake)
{
	const struct nvme_command *command = &handshake->connect.command;
	const uint32_t size = sizeof(handshake->connect.data);
	bool is_corrupt = false;
	int rc = receive_pdu_wait(handshake, NVME_TCP_COMMAND, &is_corrupt);

	if (rc)
		return rc;
	handshake->connect.command = handshake->arrival.capsule.command;
	if (command->opcode != NVME_FABRICS_OPCODE ||
	    NVME_GET(NVME_FABRICS_TYPE, command->nsid) != NVME_FABRICS_CONNECT)
		return NVME_COMMAND_SEQUENCE_ERROR;
	if (command->sgl.length != size)
		return NVME_INVALID_SGL_LENGTH;
	rc = tcp_check_sgl(command, handshake->arrival.data_length, size);
	if (!rc && !handshake->arrival.data_length)
		rc = fetch_data_wait(handshake, &is_corrupt);
	return rc ?: is_corrupt ? NVME_TRANSIENT_TRANSPORT_ERROR : NVME_SUCCESS;
}

static int respond_wait(struct handshake *handshake, const struct nvme_completion *answer)
{
	const struct tcp_connection *connection = handshake->connection;
	uint8_t pdu[sizeof(struct nvme_tcp_response) + NVME_TCP_DIGEST_SIZE];

	return tls_send_wait(connection->tls, connection->fd, pdu,
			     tcp_write_response(pdu, connection->digests, answer),
			     time_left_us(handshake));
}

static int connect_wait(struct handshake *handshake)
{
	struct tcp_connection *connection = handshake->connection;
	struct nvme_completion answer;
	int rc = receive_connect_wait(handshake);

	if (rc < 0)
		return rc;
	if (rc) {
		answer = (struct nvme_completion){.cid = handshake->connect.command.cid,
						  .status = nvmet_status_field(rc) << 1};
		rc = error_set(handshake->err, -EPROTO, "its first command is no valid Connect");
	} else {
		rc = nvmf_connect_wait(&handshake->connect, &connection->pair, &answer,
				       handshake->err);
	}
	if (respond_wait(handshake, &answer) && !rc)
		socket_queue_end(&connection->socket);
	return rc;
}

int tcp_handshake_wait(struct tcp_connection *connection, struct error *err)
{
	struct handshake handshake = {.connection = connection,
				      .connect.port = &connection->port->fabric,
				      .start_ticks = env_ticks(),
				      .err = err};
	struct nvmf_connect *connect = &handshake.connect;

	if (nvme_ip_address_of_socket(connection->fd, false, &connect->local) ||
	    nvme_ip_address_of_socket(connection->fd, true, &connect->peer))
		return explain(&handshake, -ECONNRESET);

	int rc = connect->port->is_secure ? secure_wait(&handshake) : 0;

	rc = rc ?: initialize_wait(&handshake) ?: connect_wait(&handshake);
	return rc ? error_prefix(err, "refused %s", connect->peer.traddr) : 0;
}
