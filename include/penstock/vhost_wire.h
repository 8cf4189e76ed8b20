/* The vhost-user wire format, from QEMU's docs/interop/vhost-user.rst. */
#pragma once

#include <penstock/vhost.h>

enum vhost_request {
	VHOST_GET_FEATURES = 1,
	VHOST_SET_FEATURES = 2,
	VHOST_SET_OWNER = 3,
	VHOST_RESET_OWNER = 4,
	VHOST_SET_MEM_TABLE = 5,
	VHOST_SET_LOG_BASE = 6,
	VHOST_SET_LOG_FD = 7,
	VHOST_SET_VRING_NUM = 8,
	VHOST_SET_VRING_ADDR = 9,
	VHOST_SET_VRING_BASE = 10,
	VHOST_GET_VRING_BASE = 11,
	VHOST_SET_VRING_KICK = 12,
	VHOST_SET_VRING_CALL = 13,
	VHOST_SET_VRING_ERR = 14,
	VHOST_GET_PROTOCOL_FEATURES = 15,
	VHOST_SET_PROTOCOL_FEATURES = 16,
	VHOST_GET_QUEUE_NUM = 17,
	VHOST_SET_VRING_ENABLE = 18,
	VHOST_SET_BACKEND_REQ_FD = 21,
	VHOST_GET_CONFIG = 24,
	VHOST_SET_CONFIG = 25,
	VHOST_GET_INFLIGHT_FD = 31,
	VHOST_SET_INFLIGHT_FD = 32,
	VHOST_RESET_DEVICE = 34,
	VHOST_GET_MAX_MEM_SLOTS = 36,
	VHOST_ADD_MEM_REG = 37,
	VHOST_REM_MEM_REG = 38,
	VHOST_REQUEST_COUNT
};

enum { VHOST_BACKEND_CONFIG_CHANGE = 2 };

enum { VHOST_VERSION = 1, VHOST_VERSION_MASK = 3, VHOST_IS_REPLY = 4, VHOST_NEED_REPLY = 8 };

/* Bit numbers. */
enum { VHOST_F_LOG_ALL = 26, VHOST_F_PROTOCOL_FEATURES = 30 };
enum {
	VHOST_PROTOCOL_MQ = 0,
	VHOST_PROTOCOL_LOG_SHMFD = 1,
	VHOST_PROTOCOL_REPLY_ACK = 3,
	VHOST_PROTOCOL_BACKEND_REQ = 5,
	VHOST_PROTOCOL_CONFIG = 9,
	VHOST_PROTOCOL_INFLIGHT_SHMFD = 12,
	VHOST_PROTOCOL_RESET_DEVICE = 13,
	VHOST_PROTOCOL_CONFIGURE_MEM_SLOTS = 15,
};

/* In the payload of SET_VRING_KICK, _CALL and _ERR. */
enum { VHOST_RING_INDEX_MASK = 0xff, VHOST_RING_NO_FD = 0x100 };

/* And regions in one table. The specification says 8, but cloud-hypervisor sends this many. */
#define VHOST_MAX_FDS 32

struct vhost_header {
	uint32_t request, flags, size;
};

struct vhost_region {
	uint64_t guest_address, size, user_address, file_offset;
};

union vhost_payload {
	uint64_t number;
	struct vhost_ring_state {
		uint32_t index, value;
	} state;
	struct vhost_ring_addresses {
		uint32_t index, flags;
		uint64_t descriptors, device, driver, log;
	} addresses;
	struct {
		uint32_t count, padding;
		struct vhost_region regions[VHOST_MAX_FDS];
	} memory; /* ADD_MEM_REG and REM_MEM_REG have one region, and no count */
	struct vhost_log {
		uint64_t size, offset;
	} log;
	struct vhost_inflight {
		uint64_t size, offset;
		uint16_t ring_count, ring_size;
	} inflight;
	struct {
		uint32_t offset, size, flags;
		uint8_t bytes[VHOST_CONFIG_SIZE];
	} config;
};

/* The bytes of a payload, up to and including this member. */
#define PAYLOAD_THROUGH(member) \
	(offsetof(union vhost_payload, member) + sizeof(((union vhost_payload *)0)->member))
