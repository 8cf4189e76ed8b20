/* Commands and their data as PDUs, many to a system call. */
#include "connection.h"

#include <penstock/guest_memory.h>
#include <penstock/iov.h>

#define TURN_BYTES MiB
#define SHORT_DATA 512 /* costs less to copy than to describe */

/* For a header, some data and a digest. */
#define LEAST_PARTS 3
#define LEAST_STAGE (NVME_TCP_MAX_PREFIX + SHORT_DATA + NVME_TCP_DIGEST_SIZE)

/* Adds to the batch what has been written at the end of the stage. */
static void add_staged(struct nvme_connection *connection, size_t length)
{
	uint8_t *start = connection->stage + connection->staged;
	struct iovec *next = &connection->parts[connection->part_count];

	if (connection->part_count && (uint8_t *)next[-1].iov_base + next[-1].iov_len == start) {
		next[-1].iov_len += length;
	} else {
		*next = (struct iovec){start, length};
		connection->part_count++;
	}
	connection->staged += length;
	connection->batched_position += length;
}

/* `pdu` has room for the digest and the padding. The stage is not aligned. */
static ALWAYS_INLINE void add_header(struct nvme_connection *connection, void *pdu,
				     uint32_t data_length)
{
	size_t length =
		nvme_tcp_seal(pdu, connection->terms.digests, connection->terms.pda, data_length);

	memcpy(connection->stage + connection->staged, pdu, length);
	add_staged(connection, length);
	connection->out = (struct data_in_transit){.left = data_length};
}

union prefix {
	struct nvme_tcp_command command;
	struct nvme_tcp_transfer transfer;
	uint8_t bytes[NVME_TCP_MAX_PREFIX];
};

static void add_command(struct nvme_connection *connection, struct slot *slot)
{
	union prefix pdu;
	struct nvme_command *command = &pdu.command.command;

	if (sends_data(slot) && slot->length <= connection->capsule_data)
		slot->send_end = slot->length;
	slot->has_begun = true;
	pdu.command.header =
		(struct nvme_tcp_header){.type = NVME_TCP_COMMAND, .hlen = sizeof(pdu.command)};
	*command = slot->command;
	command->flags = NVME_FLAGS_SGL;
	command->cid = slot->cid;
	command->sgl.length = slot->length;
	command->sgl.type = slot->send_end ? NVME_SGL_IN_CAPSULE : NVME_SGL_TRANSPORT;
	add_header(connection, &pdu, slot->send_end);
}

static void add_data_header(struct nvme_connection *connection, const struct slot *slot)
{
	uint32_t length = MIN(slot->send_end - slot->offset, connection->terms.max_h2c_data);
	union prefix pdu;

	pdu.transfer = (struct nvme_tcp_transfer){
		.header = {.type = NVME_TCP_H2C_DATA,
			   .flags = slot->offset + length == slot->send_end ? NVME_TCP_LAST_PDU : 0,
			   .hlen = sizeof(pdu.transfer)},
		.cid = slot->cid,
		.ttag = slot->ttag,
		.offset = slot->offset,
		.length = length,
	};
	add_header(connection, &pdu, length);
}

/* The target has been promised that data, and would write whatever came in its place. */
static void check_data(struct nvme_connection *connection, const struct iovec *iov, unsigned count)
{
	if (!peer_buffers_have_zeros(iov, count))
		return;
	connection->has_lost_data = true;
	connection->fault =
		"a guest lost its memory amid a write, so writes are copied from now on";
}

/* A digest is of a copy, since a guest may change its buffer at any moment. */
static void add_data(struct nvme_connection *connection, struct slot *slot)
{
	struct data_in_transit *out = &connection->out;
	bool has_digest = connection->terms.digests & NVME_TCP_DATA_DIGEST;
	size_t length = 0;

	if (has_digest || out->left <= SHORT_DATA) {
		uint8_t *copy = connection->stage + connection->staged;

		length = MIN(out->left, STAGE_SIZE - NVME_TCP_DIGEST_SIZE - connection->staged);
		iov_gather(slot->iov, slot->iov_count, slot->offset, copy, length);
		check_data(connection, slot->iov, slot->iov_count);
		if (has_digest)
			out->digest = nvme_tcp_digest(out->digest, copy, length);
		add_staged(connection, length);
	} else {
		unsigned count = slot_next_parts(slot, MIN(out->left, TURN_BYTES),
						 connection->parts + connection->part_count,
						 MAX_PARTS - connection->part_count);

		while (count--)
			length += connection->parts[connection->part_count++].iov_len;
		connection->batched_position += length;
	}
	slot->offset += length;
	out->left -= length;
	if (has_digest && !out->left) {
		memcpy(connection->stage + connection->staged, &out->digest, NVME_TCP_DIGEST_SIZE);
		add_staged(connection, NVME_TCP_DIGEST_SIZE);
	}
}

static bool batch_has_room(const struct nvme_connection *connection)
{
	return connection->part_count + LEAST_PARTS <= MAX_PARTS &&
	       connection->staged + LEAST_STAGE <= STAGE_SIZE &&
	       connection->batched_position - connection->sent_position < TURN_BYTES;
}

static void make_batch(struct nvme_connection *connection)
{
	struct slot *slot;

	connection->first_part = connection->part_count = connection->staged = 0;
	while ((slot = list_first(&connection->unsent, struct slot, unsent_link)) &&
	       batch_has_room(connection)) {
		if (!slot->has_begun)
			add_command(connection, slot);
		else if (!connection->out.left)
			add_data_header(connection, slot);
		if (connection->out.left)
			add_data(connection, slot);
		slot->end_position = connection->batched_position;
		if (slot->offset == slot->send_end)
			list_remove(&slot->unsent_link);
	}
}

static void use_up(struct nvme_connection *connection, size_t length)
{
	connection->sent_position += length;
	while (length) {
		struct iovec *part = &connection->parts[connection->first_part];
		size_t used = MIN(length, part->iov_len);

		*part = (struct iovec){(char *)part->iov_base + used, part->iov_len - used};
		connection->first_part += !part->iov_len;
		length -= used;
	}
}

bool nvme_connection_send(struct nvme_connection *connection)
{
	bool is_between_batches = connection->first_part == connection->part_count;

	if ((is_between_batches && list_is_empty(&connection->unsent)) || connection->fault)
		return false;
	if (is_between_batches)
		make_batch(connection);

	const struct iovec *parts = connection->parts + connection->first_part;
	unsigned count = connection->part_count - connection->first_part;

	check_data(connection, parts, count);
	if (unlikely(connection->fault))
		return true;

	ssize_t length = tls_writev(connection->tls, connection->fd, parts, count);

	if (length < 0)
		return connection_stopped(connection, parts, count);
	connection->owes_ack = false;
	use_up(connection, length);
	return true;
}
