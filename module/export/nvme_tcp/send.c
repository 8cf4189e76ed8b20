/* What a connection sends for a command: the R2T that asks for its data, and its answer. */
#include "tcp.h"

#include <netinet/tcp.h>
#include <penstock/env.h>

/*
 * A host that is asked for all of its writes' data at once piles it up in its socket, where it
 * leaves the cache and holds up newer commands. So it is asked for a round trip's worth, at the
 * speed of a fast network. A late acknowledgement widens the window for a while, which is harmless.
 */
#define LEAST_WINDOW_BYTES (768 * KiB)
#define WINDOW_BYTES_PER_US 10000
#define WINDOW_REVIEW_US 10000

static void send_message(struct tcp_connection *connection, struct tcp_request *request,
			 size_t header_length, size_t body_length)
{
	request->message.parts[0] = (struct iovec){request->header, header_length};
	request->message.parts[1] = (struct iovec){request->buffer, body_length};
	socket_queue_send(&connection->socket, &request->message);
}

static struct nvme_tcp_transfer *write_transfer(struct tcp_request *request, uint8_t type,
						uint32_t length)
{
	struct nvme_tcp_transfer *pdu = (struct nvme_tcp_transfer *)request->header;

	*pdu = (struct nvme_tcp_transfer){.header = {.type = type, .hlen = sizeof(*pdu)},
					  .cid = request->fabric.command.cid,
					  .length = length};
	return pdu;
}

static void send_r2t(struct tcp_connection *connection, struct tcp_request *request)
{
	struct nvme_tcp_transfer *pdu =
		write_transfer(request, NVME_TCP_R2T, request->fabric.data.iov_len);

	pdu->ttag = request - connection->requests;
	connection->asked_bytes += pdu->length;
	list_remove(&request->message.link);
	send_message(connection, request, nvme_tcp_seal(pdu, connection->digests, 0, 0), 0);
}

static void ask_up_to(struct tcp_connection *connection, uint64_t bytes)
{
	struct tcp_request *request;

	while (connection->asked_bytes < bytes && !connection->fault.why &&
	       (request = list_first(&connection->unasked, struct tcp_request, message.link)))
		send_r2t(connection, request);
}

static uint64_t window_of(struct tcp_connection *connection)
{
	if (reactor_now() < connection->window_review_ticks)
		return connection->window_bytes;

	struct tcp_info info = {0};
	uint64_t least_bytes = MAX(LEAST_WINDOW_BYTES, 2 * tcp_transfer_limit(connection));

	getsockopt(connection->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)});
	connection->window_bytes = MAX(least_bytes, (uint64_t)info.tcpi_rtt * WINDOW_BYTES_PER_US);
	connection->window_review_ticks = reactor_now() + env_ticks_from_us(WINDOW_REVIEW_US);
	return connection->window_bytes;
}

void tcp_ask_for_data(struct tcp_connection *connection)
{
	if (!list_is_empty(&connection->unasked))
		ask_up_to(connection, window_of(connection));
}

void tcp_ask_for_all_data(struct socket_queue *socket)
{
	ask_up_to(container_of(socket, struct tcp_connection, socket), UINT64_MAX);
}

/* A disk that keeps nothing leaves the buffer alone, with what an earlier command had in it. */
static void settle_read(struct tcp_request *request, size_t length)
{
	if (bdev_of(request->fabric.base.desc)->retention != BDEV_KEEPS_NOTHING) {
		request->dirty_bytes = MAX(request->dirty_bytes, length);
	} else if (request->dirty_bytes) {
		memset(request->buffer, 0, request->dirty_bytes);
		request->dirty_bytes = 0;
	}
}

void tcp_answer(struct nvmf_request *fabric, const struct nvme_completion *completion,
		size_t length)
{
	struct tcp_connection *connection = tcp_connection_of(fabric->pair);
	struct tcp_request *request = tcp_request_of(fabric);
	unsigned digests = connection->digests;

	if (!length) {
		/* A read that has failed may have filled some of the buffer. */
		request->dirty_bytes = MAX(request->dirty_bytes, fabric->data.iov_len);
		send_message(connection, request,
			     tcp_write_response(request->header, digests, completion), 0);
		return;
	}

	struct nvme_tcp_transfer *pdu = write_transfer(request, NVME_TCP_C2H_DATA, length);
	bool merges = connection->port->merges_success && !completion->result;
	uint8_t *end = request->buffer + length;

	if (connection->pair.id)
		settle_read(request, length);
	pdu->header.flags = NVME_TCP_LAST_PDU | (merges ? NVME_TCP_SUCCESS : 0);
	if (digests & NVME_TCP_DATA_DIGEST)
		end = mempcpy(end, &(uint32_t){nvme_tcp_digest(0, request->buffer, length)},
			      NVME_TCP_DIGEST_SIZE);
	if (!merges)
		end += tcp_write_response(end, digests, completion);
	if (end != request->buffer + length)
		request->dirty_bytes = MAX(request->dirty_bytes, end - request->buffer);
	send_message(connection, request, nvme_tcp_seal(pdu, digests, connection->host_pda, length),
		     end - request->buffer);
}
