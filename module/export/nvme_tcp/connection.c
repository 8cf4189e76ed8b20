/*
 * A connection on its reactor: its requests, and PDUs in as far as the start of their commands.
 *
 * Each request has address space for the longest transfer, so none ever waits for a buffer, and the
 * last that was freed is the next to be used, so few pages are touched. No buffer ever serves
 * another connection. A command starts only when all its data has arrived, so no drain waits for a
 * host.
 */
#include "tcp.h"

#define BATCH 64

/* Data that is read much sooner than it can be sent has left the cache by then. */
#define BACKLOG_BYTES SOCKET_QUEUE_TURN_BYTES

/* After a buffer's data: its digest, and a response. */
#define TRAILER_BYTES 4096

static COLD void fail(struct tcp_connection *connection, struct tcp_fault fault,
		      size_t header_length)
{
	connection->fault = fault;
	if (fault.status) {
		connection->farewell.parts[0] = (struct iovec){
			connection->farewell_bytes,
			tcp_write_termination(connection->farewell_bytes, fault,
					      connection->arrival.bytes, header_length)};
		socket_queue_send(&connection->socket, &connection->farewell);
	}
	socket_queue_end(&connection->socket);
}

/* Requests. */

inline struct tcp_request *tcp_take_request(struct tcp_connection *connection)
{
	struct tcp_request *request = pool_get(&connection->free_requests);

	if (unlikely(!request))
		return NULL;
	if (unlikely(!request->buffer)) {
		request->buffer =
			connection->buffers + connection->used_count++ * connection->buffer_bytes;
		request->fabric.pair = &connection->pair;
	}
	connection->busy_count++;
	request->is_corrupt = false;
	request->arrived_bytes = 0;
	return request;
}

static void forget(struct nvmf_request *request)
{
	struct tcp_connection *connection = tcp_connection_of(request->pair);

	connection->busy_count--;
	pool_put(&connection->free_requests, tcp_request_of(request));
}

static void sent(struct socket_queue *socket, struct socket_message *message)
{
	if (message == &container_of(socket, struct tcp_connection, socket)->farewell)
		return;

	struct tcp_request *request = container_of(message, struct tcp_request, message);

	if (!request->awaits_data)
		forget(&request->fabric);
}

static void trim(struct queue *queue)
{
	struct tcp_connection *connection =
		container_of(queue, struct tcp_connection, socket.queue);

	if (connection->busy_count)
		return;
	lazy_discard(connection->buffers, connection->used_count * connection->buffer_bytes);
	for (uint32_t i = 0; i < connection->used_count; i++)
		connection->requests[i].dirty_bytes = 0;
}

static const struct tcp_fault overrun = {.why = "it has more commands out than its queue holds",
					 .status = NVME_TCP_SEQUENCE_ERROR};

static void notify(struct nvmf_pair *pair, const struct nvme_completion *completion)
{
	struct tcp_connection *connection = tcp_connection_of(pair);
	struct tcp_request *request = tcp_take_request(connection);

	if (request) {
		request->fabric.data.iov_len = 0;
		tcp_answer(&request->fabric, completion, 0);
	} else if (!connection->fault.why) {
		fail(connection, overrun, 0);
	}
}

/* Receiving. */

/* Whether all of it is there. */
static bool receive_into(struct tcp_connection *connection, void *to, size_t length)
{
	connection->stage_bytes +=
		socket_queue_receive(&connection->socket, (uint8_t *)to + connection->stage_bytes,
				     length - connection->stage_bytes);
	return connection->stage_bytes == length;
}

static void enter_stage(struct tcp_connection *connection, enum tcp_stage stage)
{
	connection->stage = stage;
	connection->stage_bytes = 0;
}

static struct tcp_fault take_capsule(struct tcp_connection *connection)
{
	struct tcp_request *request = tcp_take_request(connection);

	if (!request)
		return overrun;
	request->fabric.command = connection->arrival.capsule.command;
	request->fabric.data.iov_len = 0;
	connection->filling = request;
	return (struct tcp_fault){0};
}

#define BAD_TRANSFER(field, text)                                \
	((struct tcp_fault){text, NVME_TCP_INVALID_HEADER_FIELD, \
			    offsetof(struct nvme_tcp_transfer, field)})

/* Data comes in order, and only once its R2T has gone out. */
static struct tcp_fault take_data(struct tcp_connection *connection)
{
	const struct nvme_tcp_transfer *pdu = &connection->arrival.transfer;
	struct tcp_request *request =
		pdu->ttag < connection->used_count ? &connection->requests[pdu->ttag] : NULL;

	if (!request || !request->awaits_data || list_is_linked(&request->message.link))
		return BAD_TRANSFER(ttag, "it sent data that was not asked for");
	if (pdu->cid != request->fabric.command.cid)
		return BAD_TRANSFER(cid, "it sent data for another command than its tag says");
	if (pdu->length != connection->arrival.data_length)
		return BAD_TRANSFER(length, "it sent data of another length than its header says");
	if (pdu->offset != request->arrived_bytes ||
	    !range_fits(pdu->offset, pdu->length, request->fabric.data.iov_len))
		return (struct tcp_fault){.why = "it sent data for the wrong part of a command",
					  .status = NVME_TCP_DATA_OUT_OF_RANGE};
	connection->filling = request;
	return (struct tcp_fault){0};
}

/* These two return whether the command has all that it needs. */

static bool capsule_arrived(struct tcp_connection *connection, struct tcp_request *request,
			    int *status)
{
	const struct nvme_command *command = &request->fabric.command;

	*status = tcp_check_sgl(command, request->arrived_bytes, tcp_transfer_limit(connection));
	if (*status)
		return true;
	request->fabric.data = (struct iovec){
		request->buffer + (request->arrived_bytes ? command->sgl.address : 0),
		command->sgl.length};
	/* No admin command of ours looks at a host's data. */
	if (request->arrived_bytes || !command->sgl.length || !nvmf_brings_data(command) ||
	    !connection->pair.id)
		return true;
	request->awaits_data = true;
	list_append(&connection->unasked, &request->message.link);
	return false;
}

static bool data_arrived(struct tcp_connection *connection, struct tcp_request *request)
{
	connection->asked_bytes -= connection->arrival.data_length;
	request->awaits_data = request->arrived_bytes < request->fabric.data.iov_len;
	return !request->awaits_data;
}

/* Returns how many commands it has begun. */
static unsigned finish_pdu(struct tcp_connection *connection)
{
	struct tcp_request *request = connection->filling;
	int status = NVME_SUCCESS;

	enter_stage(connection, TCP_AT_HEADER);
	request->arrived_bytes += connection->arrival.data_length;
	request->dirty_bytes = MAX(request->dirty_bytes, request->arrived_bytes);
	if (request->awaits_data ? !data_arrived(connection, request)
				 : !capsule_arrived(connection, request, &status))
		return 0;
	if (unlikely(status || request->is_corrupt))
		nvmf_request_refuse(&request->fabric, status ?: NVME_TRANSIENT_TRANSPORT_ERROR);
	else
		nvmf_request_start(&request->fabric);
	return 1;
}

/* Whether the header has arrived, and is in order. */
static bool receive_header(struct tcp_connection *connection)
{
	struct tcp_arrival *arrival = &connection->arrival;
	struct tcp_fault fault;

	if (connection->stage == TCP_AT_HEADER) {
		if (!receive_into(connection, arrival->bytes, sizeof(arrival->header)))
			return false;
		fault = tcp_check_header(arrival, connection->digests,
					 connection->pair.id
						 ? connection->port->fabric.capsule_data_bytes
						 : NVME_TCP_ADMIN_CAPSULE_DATA);
		if (unlikely(fault.why)) {
			fail(connection, fault, sizeof(arrival->header));
			return false;
		}
		connection->stage = TCP_AT_PREFIX;
	}
	if (!receive_into(connection, arrival->bytes, arrival->prefix_length))
		return false;
	fault = tcp_check_prefix(arrival, connection->digests);
	if (likely(!fault.why))
		fault = arrival->header.type == NVME_TCP_COMMAND ? take_capsule(connection)
								 : take_data(connection);
	if (unlikely(fault.why)) {
		fail(connection, fault, arrival->header.hlen);
		return false;
	}
	enter_stage(connection, TCP_AT_DATA);
	return true;
}

/* Whether all of a PDU has arrived. */
static bool receive_pdu(struct tcp_connection *connection)
{
	if (connection->stage < TCP_AT_DATA && !receive_header(connection))
		return false;

	struct tcp_request *request = connection->filling;
	uint8_t *data = request->buffer + request->arrived_bytes;
	uint32_t length = connection->arrival.data_length;

	if (!length)
		return true;
	if (connection->stage == TCP_AT_DATA) {
		if (!receive_into(connection, data, length))
			return false;
		enter_stage(connection, TCP_AT_DIGEST);
	}
	if (!(connection->digests & NVME_TCP_DATA_DIGEST))
		return true;
	if (!receive_into(connection, &connection->data_digest, NVME_TCP_DIGEST_SIZE))
		return false;
	request->is_corrupt |= connection->data_digest != nvme_tcp_digest(0, data, length);
	return true;
}

static bool expects_more(const struct tcp_connection *connection)
{
	return connection->asked_bytes || connection->stage || connection->stage_bytes;
}

static unsigned receive(struct socket_queue *socket)
{
	struct tcp_connection *connection = container_of(socket, struct tcp_connection, socket);
	/* Anybody may have an admin pair, so answers that pile up must not take up its buffers. */
	size_t most_unsent = connection->pair.id ? BACKLOG_BYTES : 1;
	unsigned count = 0;

	for (size_t bytes = 0; count < BATCH && bytes < SOCKET_QUEUE_TURN_BYTES;) {
		if (socket->unsent_bytes >= most_unsent ||
		    !nvmf_pair_may_start(&connection->pair) || !receive_pdu(connection))
			break;
		bytes += connection->arrival.header.plen;
		count += finish_pdu(connection);
		if (count && socket_queue_has_full_packet(socket))
			break;
	}
	tcp_ask_for_data(connection);
	if (connection->tls && socket->has_progressed && expects_more(connection))
		nvme_ip_acknowledge(connection->fd);
	if (unlikely(socket->is_finishing))
		socket_queue_end(socket);
	return count;
}

static void ending(struct socket_queue *socket)
{
	nvmf_pair_ending(&container_of(socket, struct tcp_connection, socket)->pair);
}

/* A host that hangs up has given up on what is unread, and may be sending it by another way. */
static const struct socket_queue_ops socket_ops = {
	.receive = receive,
	.sent = sent,
	.trim = trim,
	.detaching = tcp_ask_for_all_data,
	.ending = ending,
	.ends_at_hang_up = true,
};

/* On the control thread. */

static size_t mapping_bytes(const struct tcp_connection *connection)
{
	return connection->request_count * (connection->buffer_bytes + sizeof(struct tcp_request));
}

static int open_queue(struct nvmf_pair *pair, struct queue_group *group, unsigned index)
{
	struct tcp_connection *connection = tcp_connection_of(pair);

	connection->request_count = pair->size + (pair->id ? 0 : NVMET_EVENT_REQUESTS);
	connection->buffer_bytes = tcp_transfer_limit(connection) + TRAILER_BYTES;
	if (!(connection->buffers = lazy_map(mapping_bytes(connection))))
		return -ENOMEM;
	connection->requests =
		(struct tcp_request *)(connection->buffers +
				       connection->request_count * connection->buffer_bytes);
	pool_init(&connection->free_requests, connection->requests, sizeof(struct tcp_request),
		  connection->request_count);
	list_init(&connection->unasked);
	socket_queue_init(&connection->socket, group, index, connection->fd, &socket_ops);
	connection->socket.tls = connection->tls;
	pair->queue = &connection->socket.queue;
	return 0;
}

static void end(struct nvmf_pair *pair)
{
	socket_queue_end(&tcp_connection_of(pair)->socket);
}

static void await_end_wait(struct nvmf_pair *pair)
{
	completion_wait(&tcp_connection_of(pair)->socket.ended);
}

static void destroy_queue_wait(struct nvmf_pair *pair)
{
	socket_queue_destroy_wait(&tcp_connection_of(pair)->socket);
}

const struct nvmf_pair_ops tcp_pair_ops = {
	.open = open_queue,
	.answer = tcp_answer,
	.forget = forget,
	.notify = notify,
	.end = end,
	.await_end_wait = await_end_wait,
	.destroy_queue_wait = destroy_queue_wait,
	.save = tcp_save,
	.save_position = tcp_save_position,
	.adopt_position = tcp_adopt_position,
};

void tcp_connection_free(struct tcp_connection *connection)
{
	if (connection->buffers)
		lazy_unmap(connection->buffers, mapping_bytes(connection));
	tls_free(connection->tls);
	free(connection);
}
