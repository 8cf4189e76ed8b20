/*
 * The requests that a fiber carries out: block status, and writes to parts of blocks. The reactor
 * leaves the request and its buffer alone meanwhile. Neither waits for the client.
 */
#include "connection.h"

#include <string.h>

/* Block status. Where the disk cannot tell, the answer is the one that makes a client read. */

static uint32_t allocation_wait(const struct nbd_connection *connection, uint64_t offset,
				uint64_t *length)
{
	return bdev_extent_wait(connection->desc, offset, length) ? 0
								  : NBD_STATE_HOLE | NBD_STATE_ZERO;
}

static uint32_t change_wait(const struct nbd_connection *connection, uint64_t offset,
			    uint64_t *length)
{
	const char *uuid = connection->export->changed_since;
	struct bdev *since = uuid ? bdev_find(uuid) : NULL;

	return !since || bdev_changed_wait(connection->desc, since, offset, length)
		       ? NBD_STATE_DIRTY
		       : 0;
}

/* Returns the number of extents, which may cover less than was asked for. */
static unsigned list_extents_wait(const struct nbd_request *request, enum nbd_context context,
				  struct nbd_extent *extents)
{
	const struct nbd_connection *connection = request->connection;
	unsigned count = 0, most = request->flags & NBD_CMD_FLAG_REQ_ONE ? 1 : NBD_MAX_EXTENTS;
	uint64_t at = request->offset, end = at + request->length;

	do {
		uint64_t start = round_down(at, connection->terms.block_size);
		uint64_t length = nbd_blocks_end(request) - start;
		uint32_t flags = context == NBD_CONTEXT_ALLOCATION
					 ? allocation_wait(connection, start, &length)
					 : change_wait(connection, start, &length);

		length = MIN(start + length, end) - at;
		extents[count++] = (struct nbd_extent){htobe32(length), htobe32(flags)};
		at += length;
		fiber_share_wait();
	} while (at < end && count < most && !socket_queue_has_ended(&connection->socket));
	return count;
}

void nbd_block_status_wait(struct nbd_request *request)
{
	unsigned contexts = request->connection->terms.contexts;

	for (enum nbd_context context = 0; context < NBD_CONTEXT_COUNT; context++) {
		if (!(contexts & BIT(context)))
			continue;

		struct nbd_status_chunk *status =
			(void *)((uint8_t *)request->buffer.iov_base + request->done_bytes);
		size_t length =
			sizeof(*status) + list_extents_wait(request, context, status->extents) *
						  sizeof(struct nbd_extent);

		status->chunk =
			nbd_chunk_for(request, NBD_REPLY_TYPE_BLOCK_STATUS,
				      length - sizeof(status->chunk), contexts >> context == 1);
		status->context = htobe32(context);
		request->done_bytes += length;
	}
}

/* Parts of blocks. */

static int write_edge_wait(struct nbd_request *request, uint64_t block)
{
	const struct nbd_connection *connection = request->connection;
	uint32_t size = connection->terms.block_size;
	uint8_t *buffer = request->buffer.iov_base,
		*scratch = buffer + request->buffer.iov_len - size;
	uint64_t start = MAX(block, request->offset);
	uint64_t length = MIN(block + size, request->offset + request->length) - start;

	if (length == size)
		return 0;

	int rc = bdev_io_for_wait(&request->io, connection->desc, BDEV_READ, BDEV_IO_PAUSER,
				  scratch, block, size);

	if (rc)
		return rc;
	if (request->type == NBD_CMD_WRITE)
		memcpy(scratch + (start - block), buffer + (start - nbd_blocks_start(request)),
		       length);
	else
		memset(scratch + (start - block), 0, length);
	return bdev_io_for_wait(&request->io, connection->desc, BDEV_WRITE,
				BDEV_IO_PAUSER | (nbd_io_flags(request) & BDEV_IO_FUA), scratch,
				block, size);
}

/* The pause keeps any other write, of any connection, from coming between the read and the write.
 */
int nbd_write_edges_wait(struct nbd_request *request)
{
	uint64_t first = nbd_blocks_start(request);
	uint64_t last = nbd_blocks_end(request) - request->connection->terms.block_size;
	struct bdev *paused = bdev_pause_user_wait(request->connection->desc);
	int rc = write_edge_wait(request, first);

	if (!rc && last != first)
		rc = write_edge_wait(request, last);
	bdev_resume_wait(paused);
	return rc;
}
