/*
 * The target's PDUs, each checked before it has any effect.
 *
 * Short ones arrive many at a time in the inbox, and their data is copied from there. Long data
 * goes straight to its buffer, unless it has a digest, which must be of what no guest can change.
 */
#include "connection.h"

#include <penstock/iov.h>
#include <poll.h>

#define BULK_DATA (16 * KiB)
#define PEEK_SIZE 512 /* more than any header, with its padding */
#define MAX_DIRECT_PARTS 64
#define TURN_BYTES (128 * KiB)

/* So many reads this long keep the target's core busy, and a system call that spares it pays. */
#define STREAM_DATA (64 * KiB)
#define STREAM_COMMANDS 8

union header {
	struct nvme_tcp_header common;
	struct nvme_tcp_response response;
	struct nvme_tcp_transfer transfer;
	struct nvme_tcp_terminate terminate;
};

struct reader {
	struct nvme_connection *connection;
	nvme_completed *completed;
	void *arg;
};

static COLD bool refuse(struct nvme_connection *connection, const char *why)
{
	connection->fault = why;
	return false;
}

/* The target can speak only of a command whose PDUs it has had, so none is in a batch afterwards.
 */
static struct slot *find_slot(struct nvme_connection *connection, uint16_t cid)
{
	unsigned index = NVME_GET(CID_SLOT, cid);
	struct slot *slot = index < connection->depth ? &connection->slots[index] : NULL;

	if (likely(slot && slot->tag && slot->cid == cid && !list_is_linked(&slot->unsent_link) &&
		   slot->end_position <= connection->sent_position))
		return slot;
	refuse(connection, "the target spoke of a command that it does not have");
	return NULL;
}

static bool finish(const struct reader *reader, struct slot *slot, uint16_t status, uint64_t value)
{
	struct nvme_connection *connection = reader->connection;
	void *tag = slot->tag;

	if (unlikely(!status && slot->offset != slot->length))
		return refuse(connection, "the target completed a command without all of its data");
	if (unlikely(!status && slot->is_damaged))
		status = NVME_TRANSIENT_TRANSPORT_ERROR;
	slot->tag = NULL;
	connection->free_slots[connection->free_count++] = NVME_GET(CID_SLOT, slot->cid);
	reader->completed(reader->arg, tag, status, value);
	return true;
}

static bool take_response(const struct reader *reader, const struct nvme_completion *completion)
{
	struct slot *slot = find_slot(reader->connection, completion->cid);
	uint16_t status = completion->status >> 1;

	return slot && finish(reader, slot, status & NVME_STATUS_CODE ? status : 0,
			      completion->result | (uint64_t)completion->reserved << 32);
}

/* Either way, a command's data moves in order and once. */
static struct slot *find_transfer(struct nvme_connection *connection,
				  const struct nvme_tcp_transfer *pdu, bool is_from_host)
{
	struct slot *slot = find_slot(connection, pdu->cid);

	if (!slot || likely(sends_data(slot) == is_from_host && pdu->offset == slot->offset &&
			    pdu->length && pdu->length <= slot->length - slot->offset))
		return slot;
	refuse(connection, "the target's data, or its request for data, is out of range");
	return NULL;
}

static bool take_request_for_data(struct nvme_connection *connection,
				  const struct nvme_tcp_transfer *pdu)
{
	struct slot *slot = find_transfer(connection, pdu, true);

	if (!slot)
		return false;
	slot->send_end = pdu->offset + pdu->length;
	slot->ttag = pdu->ttag;
	list_append(&connection->unsent, &slot->unsent_link);
	return true;
}

static bool take_data_header(struct nvme_connection *connection,
			     const struct nvme_tcp_transfer *pdu)
{
	connection->filling = find_transfer(connection, pdu, false);
	connection->in = (struct data_in_transit){.left = pdu->length};
	connection->ends_command = pdu->header.flags & NVME_TCP_SUCCESS;
	connection->last_length = pdu->length;
	return connection->filling;
}

static const char *reason_to_terminate(const struct nvme_tcp_terminate *pdu)
{
	return pdu->fes == NVME_TCP_HEADER_DIGEST_ERROR
		       ? "the target ended the connection, as a header was damaged on the way"
		       : "the target ended the connection over a PDU of ours";
}

/* The length up to the PDU's data or its end, or 0 where its lengths and flags do not agree. */
static size_t prefix_length(const struct nvme_connection *connection, const union header *pdu)
{
	const struct nvme_tcp_header *header = &pdu->common;
	unsigned digests = connection->terms.digests;
	size_t least = sizeof(*pdu) + (digests & NVME_TCP_HEADER_DIGEST ? NVME_TCP_DIGEST_SIZE : 0);
	uint64_t trailer = digests & NVME_TCP_DATA_DIGEST ? NVME_TCP_DIGEST_SIZE : 0;

	if (header->hlen != sizeof(*pdu) || (header->flags ^ digests) & NVME_TCP_HEADER_DIGEST)
		return 0;
	if (header->type != NVME_TCP_C2H_DATA)
		return header->plen == least ? least : 0;
	if ((header->flags ^ digests) & NVME_TCP_DATA_DIGEST || header->pdo < least ||
	    header->plen != trailer + header->pdo + pdu->transfer.length)
		return 0;
	return header->pdo;
}

/* The next three return whether to go on with what else the inbox has. */

static bool take_header(const struct reader *reader, const uint8_t *bytes, size_t available)
{
	struct nvme_connection *connection = reader->connection;
	union header pdu;

	if (available < sizeof(pdu))
		return false;
	memcpy(&pdu, bytes, sizeof(pdu));
	if (unlikely(pdu.common.type == NVME_TCP_C2H_TERMINATE))
		return refuse(connection, reason_to_terminate(&pdu.terminate));

	size_t length = prefix_length(connection, &pdu);

	if (unlikely(!length))
		return refuse(connection, "the target sent a malformed header");
	if (available < length)
		return false;
	if (connection->terms.digests & NVME_TCP_HEADER_DIGEST &&
	    !nvme_tcp_header_digest_is_right(bytes, sizeof(pdu)))
		return refuse(connection, "a header was damaged on the way from the target");
	connection->inbox_start += length;
	switch (pdu.common.type) {
	case NVME_TCP_C2H_DATA:
		return take_data_header(connection, &pdu.transfer);
	case NVME_TCP_RESPONSE:
		return take_response(reader, &pdu.response.completion);
	case NVME_TCP_R2T:
		return take_request_for_data(connection, &pdu.transfer);
	default:
		return refuse(connection, "the target sent a PDU of an unknown type");
	}
}

static bool take_data(struct nvme_connection *connection, const uint8_t *bytes, size_t available)
{
	struct slot *slot = connection->filling;
	size_t length = MIN(available, connection->in.left);

	if (connection->terms.digests & NVME_TCP_DATA_DIGEST)
		connection->in.digest = nvme_tcp_digest(connection->in.digest, bytes, length);
	iov_scatter(slot->iov, slot->iov_count, slot->offset, bytes, length);
	slot->offset += length;
	connection->in.left -= length;
	connection->inbox_start += length;
	return !connection->in.left;
}

static bool take_end_of_data(const struct reader *reader, const uint8_t *bytes, size_t available)
{
	struct nvme_connection *connection = reader->connection;
	struct slot *slot = connection->filling;

	if (connection->terms.digests & NVME_TCP_DATA_DIGEST) {
		if (available < NVME_TCP_DIGEST_SIZE)
			return false;
		slot->is_damaged |=
			memcmp(bytes, &connection->in.digest, NVME_TCP_DIGEST_SIZE) != 0;
		connection->inbox_start += NVME_TCP_DIGEST_SIZE;
	}
	connection->filling = NULL;
	return !connection->ends_command || finish(reader, slot, 0, 0);
}

/* Leaves at most the start of a header or a digest, at the start of the inbox. */
static void empty_inbox(const struct reader *reader)
{
	struct nvme_connection *connection = reader->connection;

	for (bool goes_on = true; goes_on;) {
		const uint8_t *bytes = connection->inbox + connection->inbox_start;
		size_t available = connection->inbox_end - connection->inbox_start;

		if (!connection->filling)
			goes_on = take_header(reader, bytes, available);
		else if (connection->in.left)
			goes_on = take_data(connection, bytes, available);
		else
			goes_on = take_end_of_data(reader, bytes, available);
	}
	connection->inbox_end -= connection->inbox_start;
	memmove(connection->inbox, connection->inbox + connection->inbox_start,
		connection->inbox_end);
	connection->inbox_start = 0;
}

static void acknowledge(struct nvme_connection *connection)
{
	if (nvme_connection_outstanding(connection))
		nvme_ip_acknowledge(connection->fd);
	connection->owes_ack = false;
}

static bool expects_bulk(const struct nvme_connection *connection)
{
	return connection->last_length >= BULK_DATA;
}

static bool is_streaming(const struct nvme_connection *connection)
{
	return !connection->tls && connection->last_length >= STREAM_DATA &&
	       nvme_connection_outstanding(connection) >= STREAM_COMMANDS;
}

/* Returns whether anything has happened. *is_bulk_left says that more long data may be waiting. */
static bool receive_once(const struct reader *reader, bool *is_bulk_left)
{
	struct nvme_connection *connection = reader->connection;
	bool is_direct =
		expects_bulk(connection) && !(connection->terms.digests & NVME_TCP_DATA_DIGEST);
	size_t room = is_direct ? PEEK_SIZE : INBOX_SIZE - connection->inbox_end, direct = 0;
	struct iovec parts[MAX_DIRECT_PARTS + 1];
	unsigned count = 0;

	if (is_direct && connection->filling)
		count = slot_next_parts(connection->filling, connection->in.left, parts,
					MAX_DIRECT_PARTS);
	for (unsigned i = 0; i < count; i++)
		direct += parts[i].iov_len;
	parts[count++] = (struct iovec){connection->inbox + connection->inbox_end, room};

	ssize_t length = tls_readv(connection->tls, connection->fd, parts, count);

	*is_bulk_left = is_direct && length == (ssize_t)(direct + room);
	if (length < 0) {
		bool has_happened = connection_stopped(connection, parts, count);

		if (connection->owes_ack && connection->tls)
			acknowledge(connection);
		return has_happened;
	}
	if (!length) {
		refuse(connection, "the target closed the connection");
		return true;
	}
	connection->owes_ack = true;
	direct = MIN(direct, (size_t)length);
	if (direct) {
		connection->filling->offset += direct;
		connection->in.left -= direct;
	}
	connection->inbox_end += length - direct;
	empty_inbox(reader);
	if (direct && is_streaming(connection))
		acknowledge(connection);
	return true;
}

/* Unlike a read that finds nothing, this does not lock the socket against the packets that come. */
static bool is_readable(const struct nvme_connection *connection)
{
	return poll(&(struct pollfd){connection->fd, POLLIN, 0}, 1, 0);
}

/* Several long PDUs in a row let the commands that follow them share a system call. */
bool nvme_connection_receive(struct nvme_connection *connection, nvme_completed *completed,
			     void *arg)
{
	bool has_happened = false, goes_on = !is_streaming(connection) || is_readable(connection);
	unsigned reads = MAX(TURN_BYTES / MAX(connection->last_length, BULK_DATA), 1);

	while (reads-- && goes_on && !connection->fault)
		has_happened |=
			receive_once(&(struct reader){connection, completed, arg}, &goes_on);
	return has_happened;
}
