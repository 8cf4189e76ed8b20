/* A connection in transmission, and its requests. It is its reactor's unless it is paused. */
#pragma once

#include "nbd.h"
#include "wire.h"

#include <endian.h>

#define NBD_MAX_REQUESTS 128
#define NBD_MAX_EXTENTS 4096 /* for each context, in one reply */

/* The largest payload, with the rest of its first and last block and a block to spare. */
#define NBD_BUFFER_AREA_BYTES (NBD_MAX_PAYLOAD + 3 * BDEV_MAX_BLOCK_SIZE)

/* From its header's arrival until its reply has been sent. */
struct nbd_request {
	struct bdev_io io;
	struct nbd_connection *connection;
	uint16_t type, flags;
	uint32_t length;
	uint64_t cookie; /* as it came */
	uint64_t offset;
	uint64_t done_bytes; /* of a range, which goes to the disk in steps */

	/* For whole blocks, so the data of a read or a write begins at its offset within the first.
	 */
	struct iovec buffer;
	struct list buffer_link;
	struct iovec whole_blocks; /* those of a write that it covers wholly */

	struct socket_message reply;
	union {
		struct nbd_simple_reply simple;
		struct nbd_chunk chunk;
		struct nbd_data_chunk data;
		struct nbd_error_chunk error;
	} header;
};

struct nbd_connection {
	struct socket_queue socket;
	struct nbd_terms terms;
	struct bdev_desc *desc;
	struct bdev_writer writer;

	/* The request that is arriving: its header, and then a write's payload. */
	struct nbd_request_header header;
	struct nbd_request *arriving;
	uint32_t arrived_bytes;

	/* One that a fiber has. No other is begun meanwhile. */
	struct nbd_request *slow;
	struct message slow_message;
	int slow_status;

	struct pool free_requests;
	struct nbd_request requests[NBD_MAX_REQUESTS];

	uint8_t *area;	     /* for buffers */
	struct list buffers; /* the requests that have one, by address */
	size_t buffered_bytes, touched_bytes;

	const char *fault; /* how the client has broken the protocol, or NULL */

	/* The control thread's. */
	struct nbd_export *export;
	struct list link;
};

/* The whole blocks that a request touches. */
static inline uint64_t nbd_blocks_start(const struct nbd_request *request)
{
	return request->offset & -(uint64_t)request->connection->terms.block_size;
}

static inline uint64_t nbd_blocks_end(const struct nbd_request *request)
{
	uint64_t block_size = request->connection->terms.block_size;

	return (request->offset + request->length + block_size - 1) & -block_size;
}

static inline uint8_t *nbd_data_of(const struct nbd_request *request)
{
	return (uint8_t *)request->buffer.iov_base + (request->offset - nbd_blocks_start(request));
}

static inline unsigned nbd_io_flags(const struct nbd_request *request)
{
	bool may_unmap =
		request->type == NBD_CMD_WRITE_ZEROES && !(request->flags & NBD_CMD_FLAG_NO_HOLE);

	return (request->flags & NBD_CMD_FLAG_FUA ? BDEV_IO_FUA : 0) |
	       (may_unmap ? BDEV_IO_MAY_UNMAP : 0);
}

static inline struct nbd_chunk nbd_chunk_for(const struct nbd_request *request, uint16_t type,
					     uint32_t length, bool is_last)
{
	return (struct nbd_chunk){htobe32(NBD_STRUCTURED_REPLY_MAGIC),
				  htobe16(is_last ? NBD_REPLY_FLAG_DONE : 0), htobe16(type),
				  request->cookie, htobe32(length)};
}

/* transmission.c */
extern const struct socket_queue_ops nbd_socket_ops;

/* The request of the header that has arrived, with its buffer; or NULL where it must wait. */
struct nbd_request *nbd_request_begin(struct nbd_connection *connection);

/*
 * slow.c, in a fiber. The first leaves its reply in the buffer, and that reply's length in
 * `done_bytes`. The second writes the blocks that a write or a zeroing covers only in part, with
 * the buffer's last block as scratch.
 */
void nbd_block_status_wait(struct nbd_request *request);
int nbd_write_edges_wait(struct nbd_request *request);
