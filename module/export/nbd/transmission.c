/*
 * Requests and replies, on the reactor.
 *
 * A request is in the gate only from when all of it has arrived until its reply is ready, so a
 * drain never waits for the client. A client that does not read its replies keeps its requests and
 * their buffers, and no more are taken from it.
 */
#include "connection.h"

#include <string.h>

#define BATCH 32
#define BUFFER_ALIGNMENT 4096

/*
 * Buffers hold this much, or else two requests, so that the disk and the socket are both kept busy.
 * More would only push data out of the processor's cache.
 */
#define WINDOW_BYTES (2 * MiB)

/* Data that is read much sooner than it can be sent has left the cache by then. */
#define BACKLOG_BYTES (256 * KiB)

/* Of a trim or a zeroing. A pause of the disk, or the connection's end, waits for one step. */
#define STEP_BYTES (64 * MiB)

static struct nbd_connection *connection_of(struct socket_queue *socket)
{
	return container_of(socket, struct nbd_connection, socket);
}

/* Buffers. */

static size_t buffer_length(const struct nbd_request *request)
{
	uint32_t block_size = request->connection->terms.block_size;
	size_t extents = request->flags & NBD_CMD_FLAG_REQ_ONE ? 1 : NBD_MAX_EXTENTS;
	size_t blocks = nbd_blocks_end(request) - nbd_blocks_start(request);
	size_t scratch = blocks == request->length ? 0 : block_size;

	switch (request->type) {
	case NBD_CMD_READ:
		return request->length <= NBD_MAX_PAYLOAD ? blocks : 0;
	case NBD_CMD_WRITE:
		return blocks + scratch;
	case NBD_CMD_WRITE_ZEROES:
		return scratch;
	case NBD_CMD_BLOCK_STATUS:
		return NBD_CONTEXT_COUNT *
		       (sizeof(struct nbd_status_chunk) + extents * sizeof(struct nbd_extent));
	default:
		return 0;
	}
}

/* The lowest gap that fits, so that few pages are ever touched, and those stay in the cache. */
static bool take_buffer(struct nbd_connection *connection, struct nbd_request *request)
{
	size_t length = buffer_length(request);
	struct list *after = &connection->buffers;
	uint8_t *start = connection->area;
	struct nbd_request *other;

	if (length && connection->buffered_bytes + length > MAX(WINDOW_BYTES, 2 * length))
		return false;
	list_for_each(other, &connection->buffers, buffer_link) {
		if (start + length <= (uint8_t *)other->buffer.iov_base)
			break;
		start = (uint8_t *)other->buffer.iov_base +
			round_up(other->buffer.iov_len, BUFFER_ALIGNMENT);
		after = &other->buffer_link;
	}

	size_t end = start - connection->area + length;

	if (end > NBD_BUFFER_AREA_BYTES)
		return false;
	request->buffer = (struct iovec){start, length};
	if (length)
		list_insert_after(after, &request->buffer_link);
	connection->buffered_bytes += length;
	connection->touched_bytes = MAX(connection->touched_bytes, end);
	return true;
}

static void sent(struct socket_queue *socket, struct socket_message *message)
{
	struct nbd_connection *connection = connection_of(socket);
	struct nbd_request *request = container_of(message, struct nbd_request, reply);

	list_remove(&request->buffer_link);
	connection->buffered_bytes -= request->buffer.iov_len;
	pool_put(&connection->free_requests, request);
}

static void trim(struct queue *queue)
{
	struct nbd_connection *connection =
		container_of(queue, struct nbd_connection, socket.queue);

	if (connection->buffered_bytes)
		return;
	lazy_discard(connection->area, connection->touched_bytes);
	connection->touched_bytes = 0;
}

/* Replies. */

static void send_reply(struct nbd_request *request, size_t header_length, const void *payload,
		       size_t payload_length)
{
	struct socket_queue *socket = &request->connection->socket;

	request->reply.parts[0] = (struct iovec){&request->header, header_length};
	request->reply.parts[1] = (struct iovec){(void *)payload, payload_length};
	socket_queue_send(socket, &request->reply);
	gate_leave(&socket->queue.gate, 1);
}

static void send_simple(struct nbd_request *request, uint32_t error, const void *payload,
			size_t length)
{
	request->header.simple = (struct nbd_simple_reply){htobe32(NBD_SIMPLE_REPLY_MAGIC),
							   htobe32(error), request->cookie};
	send_reply(request, sizeof(request->header.simple), payload, length);
}

static void refuse(struct nbd_request *request, uint32_t error, const char *why)
{
	struct nbd_error_chunk *header = &request->header.error;
	size_t length = strlen(why), fixed = sizeof(*header) - sizeof(header->chunk);

	if (!request->connection->terms.structured) {
		send_simple(request, error, NULL, 0);
		return;
	}
	*header = (struct nbd_error_chunk){
		nbd_chunk_for(request, NBD_REPLY_TYPE_ERROR, fixed + length, true), htobe32(error),
		htobe16(length)};
	send_reply(request, sizeof(*header), why, length);
}

static void fail(struct nbd_request *request, int status)
{
	if (status == -ENOSPC)
		refuse(request, NBD_ENOSPC, "there is no space left under the disk");
	else if (status == -EROFS)
		refuse(request, NBD_EPERM, "the disk has become read-only");
	else if (status == -ESHUTDOWN)
		refuse(request, NBD_ESHUTDOWN, "the connection is being closed");
	else if (status == -ENOTRECOVERABLE)
		refuse(request, NBD_EIO, "the disk has lost writes that had not been flushed");
	else
		refuse(request, NBD_EIO, "the disk has failed the request");
}

static void send_data(struct nbd_request *request)
{
	struct nbd_data_chunk *header = &request->header.data;

	if (!request->connection->terms.structured) {
		send_simple(request, 0, nbd_data_of(request), request->length);
	} else if (!request->length) {
		header->chunk = nbd_chunk_for(request, NBD_REPLY_TYPE_NONE, 0, true);
		send_reply(request, sizeof(header->chunk), NULL, 0);
	} else {
		header->chunk = nbd_chunk_for(request, NBD_REPLY_TYPE_OFFSET_DATA,
					      sizeof(header->offset) + request->length, true);
		header->offset = htobe64(request->offset);
		send_reply(request, sizeof(*header), nbd_data_of(request), request->length);
	}
}

static void finish(struct nbd_request *request, int status)
{
	if (status)
		fail(request, status);
	else if (request->type == NBD_CMD_READ)
		send_data(request);
	else if (request->type == NBD_CMD_BLOCK_STATUS)
		send_reply(request, 0, request->buffer.iov_base, request->done_bytes);
	else
		send_simple(request, 0, NULL, 0);
}

/* To the disk. */

static struct nbd_request *request_of(struct bdev_io *io)
{
	return container_of(io, struct nbd_request, io);
}

static void io_done(struct bdev_io *io, int status)
{
	finish(request_of(io), status);
}

static void flush_done(struct bdev_io *io, int status)
{
	struct nbd_connection *connection = request_of(io)->connection;

	io_done(io, bdev_writer_flushed(&connection->writer, connection->desc, io, status));
}

static void submit(struct nbd_request *request, struct bdev_io io)
{
	request->io = io;
	bdev_submit(bdev_channel(request->connection->desc), &request->io);
}

static void read_blocks(struct nbd_request *request)
{
	submit(request, (struct bdev_io){.op = BDEV_READ,
					 .offset = nbd_blocks_start(request),
					 .length = request->buffer.iov_len,
					 .iov = &request->buffer,
					 .iov_count = 1,
					 .done = io_done});
}

/* Carries out the next step of the blocks that a request covers wholly. */
static void change_blocks(struct bdev_io *io, int status)
{
	struct nbd_request *request = request_of(io);
	struct nbd_connection *connection = request->connection;
	uint32_t block_size = connection->terms.block_size;
	uint64_t start = round_up(request->offset, block_size) + request->done_bytes;
	uint64_t end = round_down(request->offset + request->length, block_size);
	bool is_first = !request->done_bytes;

	if (status || start >= end) {
		finish(request, status);
		return;
	}
	if (!is_first && socket_queue_has_ended(&connection->socket)) {
		finish(request, -ESHUTDOWN);
		return;
	}
	if (request->type == NBD_CMD_WRITE) {
		io->op = BDEV_WRITE;
		request->whole_blocks = (struct iovec){
			nbd_data_of(request) + (start - request->offset), end - start};
	} else {
		io->op = request->type == NBD_CMD_TRIM ? BDEV_UNMAP : BDEV_WRITE_ZEROES;
		end = MIN(end, round_down(start, STEP_BYTES) + STEP_BYTES);
	}
	io->iov = &request->whole_blocks;
	io->iov_count = io->op == BDEV_WRITE;
	io->flags = nbd_io_flags(request);
	io->offset = start;
	io->length = end - start;
	io->done = change_blocks;
	request->done_bytes += io->length;
	bdev_submit_from(bdev_channel(connection->desc), io, &connection->socket.queue.source);
}

/* By way of a fiber. */

static void slow_returned(struct message *message)
{
	struct nbd_connection *connection =
		container_of(message, struct nbd_connection, slow_message);
	struct nbd_request *request = connection->slow;

	connection->slow = NULL;
	queue_wake(&connection->socket.queue);
	if (request->type == NBD_CMD_BLOCK_STATUS)
		finish(request, 0);
	else
		change_blocks(&request->io, connection->slow_status);
}

/* The request is in the gate, so the queue stays on its reactor. */
static void run_slow_wait(struct message *message)
{
	struct nbd_connection *connection =
		container_of(message, struct nbd_connection, slow_message);

	if (connection->slow->type == NBD_CMD_BLOCK_STATUS)
		nbd_block_status_wait(connection->slow);
	else
		connection->slow_status = nbd_write_edges_wait(connection->slow);
	message->deliver = slow_returned;
	reactor_post(connection->socket.queue.reactor, message);
}

static void hand_to_fiber(struct nbd_request *request)
{
	struct nbd_connection *connection = request->connection;

	request->io.source = &connection->socket.queue.source;
	request->io.submitted_ticks = reactor_now();
	connection->slow = request;
	connection->slow_message.deliver_wait = run_slow_wait;
	control_post(&connection->slow_message);
}

/* Requests. */

/* By type, and 0 for one that we lack. The protocol allows FUA on every command. */
static const uint8_t allowed_flags[] = {
	[NBD_CMD_READ] = NBD_CMD_FLAG_FUA | NBD_CMD_FLAG_DF,
	[NBD_CMD_WRITE] = NBD_CMD_FLAG_FUA,
	[NBD_CMD_FLUSH] = NBD_CMD_FLAG_FUA,
	[NBD_CMD_TRIM] = NBD_CMD_FLAG_FUA,
	[NBD_CMD_WRITE_ZEROES] = NBD_CMD_FLAG_FUA | NBD_CMD_FLAG_NO_HOLE,
	[NBD_CMD_BLOCK_STATUS] = NBD_CMD_FLAG_FUA | NBD_CMD_FLAG_REQ_ONE,
};

static void start(struct nbd_request *request)
{
	const struct nbd_terms *terms = &request->connection->terms;
	uint16_t type = request->type;
	bool writes = type == NBD_CMD_WRITE || type == NBD_CMD_WRITE_ZEROES;

	gate_enter(&request->connection->socket.queue.gate, 1);
	if (type >= ARRAY_SIZE(allowed_flags) || !allowed_flags[type])
		refuse(request, NBD_EINVAL, "the server does not have this command");
	else if (request->flags & ~allowed_flags[type])
		refuse(request, NBD_EINVAL, "the command has a flag that it does not take");
	else if (!terms->writable && (writes || type == NBD_CMD_TRIM))
		refuse(request, NBD_EPERM, "the export is read-only");
	else if (type == NBD_CMD_FLUSH && !terms->writable)
		finish(request, 0); /* a flush of ours could take a loss's news from its writer */
	else if (type == NBD_CMD_FLUSH)
		submit(request, (struct bdev_io){.op = BDEV_FLUSH, .done = flush_done});
	else if (!range_fits(request->offset, request->length, terms->size))
		refuse(request, writes ? NBD_ENOSPC : NBD_EINVAL,
		       "the range is beyond the disk's end");
	else if (type == NBD_CMD_READ && request->length > NBD_MAX_PAYLOAD)
		refuse(request, NBD_EINVAL, "a read can have 32 MiB at most");
	else if (type == NBD_CMD_BLOCK_STATUS && (!terms->contexts || !request->length))
		refuse(request, NBD_EINVAL, "block status needs a metadata context, and a length");
	else if (!request->length)
		finish(request, 0);
	else if (type == NBD_CMD_READ)
		read_blocks(request);
	else if (type == NBD_CMD_BLOCK_STATUS ||
		 (writes && (request->offset | request->length) & (terms->block_size - 1)))
		hand_to_fiber(request);
	else
		change_blocks(&request->io, 0);
}

/* Whether all of it is there. */
static bool receive_into(struct nbd_connection *connection, void *to, size_t length)
{
	connection->arrived_bytes +=
		socket_queue_receive(&connection->socket, (uint8_t *)to + connection->arrived_bytes,
				     length - connection->arrived_bytes);
	return connection->arrived_bytes == length;
}

/* Whether a request follows from the header. */
static bool check_header(struct nbd_connection *connection)
{
	const struct nbd_request_header *header = &connection->header;

	if (be32toh(header->magic) != NBD_REQUEST_MAGIC)
		connection->fault = "it sent something that is no request";
	else if (be16toh(header->type) == NBD_CMD_WRITE &&
		 be32toh(header->length) > NBD_MAX_PAYLOAD)
		connection->fault = "it sent a write of more than 32 MiB";
	else if (be16toh(header->type) == NBD_CMD_DISC)
		connection->socket.is_finishing = true;
	else
		return true;
	if (connection->fault)
		socket_queue_end(&connection->socket);
	return false;
}

struct nbd_request *nbd_request_begin(struct nbd_connection *connection)
{
	const struct nbd_request_header *header = &connection->header;
	struct nbd_request *request;

	if (!check_header(connection) || !(request = pool_get(&connection->free_requests)))
		return NULL;
	*request = (struct nbd_request){.connection = connection,
					.type = be16toh(header->type),
					.flags = be16toh(header->flags),
					.length = be32toh(header->length),
					.cookie = header->cookie,
					.offset = be64toh(header->offset)};
	if (!take_buffer(connection, request)) {
		pool_put(&connection->free_requests, request);
		return NULL;
	}
	connection->arrived_bytes = 0;
	return request;
}

/* A header for which there is no room yet stays where it is. */
static struct nbd_request *receive_header(struct nbd_connection *connection)
{
	return receive_into(connection, &connection->header, sizeof(connection->header))
		       ? nbd_request_begin(connection)
		       : NULL;
}

static unsigned receive(struct socket_queue *socket)
{
	struct nbd_connection *connection = connection_of(socket);
	unsigned count = 0;

	for (size_t bytes = 0; count < BATCH && bytes < SOCKET_QUEUE_TURN_BYTES; count++) {
		if (connection->slow || socket->unsent_bytes >= BACKLOG_BYTES)
			break;

		struct nbd_request *request = connection->arriving ?: receive_header(connection);

		connection->arriving = request;
		if (!request || (request->type == NBD_CMD_WRITE &&
				 !receive_into(connection, nbd_data_of(request), request->length)))
			break;
		connection->arriving = NULL;
		connection->arrived_bytes = 0;
		bytes += request->length;
		start(request);
	}
	return count;
}

const struct socket_queue_ops nbd_socket_ops = {.receive = receive, .sent = sent, .trim = trim};
