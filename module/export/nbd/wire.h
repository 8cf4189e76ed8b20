/*
 * The NBD protocol, as doc/proto.md of the NBD project has it. Every number is big-endian.
 * <linux/nbd.h> has some of these names too, so no file includes both.
 */
#pragma once

#include <penstock/util.h>

#define PACKED __attribute__((packed))

/* The handshake. */

#define NBD_GREETING_MAGIC UINT64_C(0x4e42444d41474943)
#define NBD_OPTION_MAGIC UINT64_C(0x49484156454f5054)
#define NBD_OPTION_REPLY_MAGIC UINT64_C(0x3e889045565a9)

enum { NBD_FLAG_FIXED_NEWSTYLE = 1 << 0, NBD_FLAG_NO_ZEROES = 1 << 1 };

enum {
	NBD_OPT_EXPORT_NAME = 1,
	NBD_OPT_ABORT = 2,
	NBD_OPT_LIST = 3,
	NBD_OPT_INFO = 6,
	NBD_OPT_GO = 7,
	NBD_OPT_STRUCTURED_REPLY = 8,
	NBD_OPT_LIST_META_CONTEXT = 9,
	NBD_OPT_SET_META_CONTEXT = 10,
};

enum { NBD_REP_ACK = 1, NBD_REP_SERVER, NBD_REP_INFO, NBD_REP_META_CONTEXT };

#define NBD_REP_ERR_UNSUP 0x80000001
#define NBD_REP_ERR_POLICY 0x80000002
#define NBD_REP_ERR_INVALID 0x80000003
#define NBD_REP_ERR_UNKNOWN 0x80000006

enum { NBD_INFO_EXPORT = 0, NBD_INFO_BLOCK_SIZE = 3 };

enum {
	NBD_FLAG_HAS_FLAGS = 1 << 0,
	NBD_FLAG_READ_ONLY = 1 << 1,
	NBD_FLAG_SEND_FLUSH = 1 << 2,
	NBD_FLAG_SEND_FUA = 1 << 3,
	NBD_FLAG_SEND_TRIM = 1 << 5,
	NBD_FLAG_SEND_WRITE_ZEROES = 1 << 6,
	NBD_FLAG_SEND_DF = 1 << 7,
	NBD_FLAG_CAN_MULTI_CONN = 1 << 8,
};

struct PACKED nbd_greeting {
	uint64_t magic, option_magic;
	uint16_t flags;
};

struct PACKED nbd_option {
	uint64_t magic;
	uint32_t type, length;
};

struct PACKED nbd_option_reply {
	uint64_t magic;
	uint32_t option, type, length;
};

struct PACKED nbd_export_info {
	uint64_t size;
	uint16_t flags;
};

struct PACKED nbd_block_size_info {
	uint32_t minimum, preferred, max_payload;
};

/* Transmission. */

#define NBD_REQUEST_MAGIC 0x25609513
#define NBD_SIMPLE_REPLY_MAGIC 0x67446698
#define NBD_STRUCTURED_REPLY_MAGIC 0x668e33ef

enum {
	NBD_CMD_READ = 0,
	NBD_CMD_WRITE = 1,
	NBD_CMD_DISC = 2,
	NBD_CMD_FLUSH = 3,
	NBD_CMD_TRIM = 4,
	NBD_CMD_WRITE_ZEROES = 6,
	NBD_CMD_BLOCK_STATUS = 7,
};

enum {
	NBD_CMD_FLAG_FUA = 1 << 0,
	NBD_CMD_FLAG_NO_HOLE = 1 << 1,
	NBD_CMD_FLAG_DF = 1 << 2,
	NBD_CMD_FLAG_REQ_ONE = 1 << 3,
};

enum { NBD_REPLY_FLAG_DONE = 1 << 0 };

enum {
	NBD_REPLY_TYPE_NONE = 0,
	NBD_REPLY_TYPE_OFFSET_DATA = 1,
	NBD_REPLY_TYPE_BLOCK_STATUS = 5,
	NBD_REPLY_TYPE_ERROR = 0x8001,
};

enum { NBD_EPERM = 1, NBD_EIO = 5, NBD_EINVAL = 22, NBD_ENOSPC = 28, NBD_ESHUTDOWN = 108 };

enum { NBD_STATE_HOLE = 1 << 0, NBD_STATE_ZERO = 1 << 1 }; /* of base:allocation */
enum { NBD_STATE_DIRTY = 1 << 0 };			   /* of qemu:dirty-bitmap */

struct PACKED nbd_request_header {
	uint32_t magic;
	uint16_t flags, type;
	uint64_t cookie, offset;
	uint32_t length;
};

struct PACKED nbd_simple_reply {
	uint32_t magic, error;
	uint64_t cookie;
};

struct PACKED nbd_chunk {
	uint32_t magic;
	uint16_t flags, type;
	uint64_t cookie;
	uint32_t length;
};

struct PACKED nbd_data_chunk {
	struct nbd_chunk chunk;
	uint64_t offset;
};

struct PACKED nbd_error_chunk {
	struct nbd_chunk chunk;
	uint32_t error;
	uint16_t message_length;
};

struct PACKED nbd_status_chunk {
	struct nbd_chunk chunk;
	uint32_t context;
	struct PACKED nbd_extent {
		uint32_t length, flags;
	} extents[];
};
