/* What NVMe over Fabrics 1.1 and asymmetric namespace access add to nvme_spec.h, for both sides. */
#pragma once

#include <netinet/in.h>
#include <penstock/nvme_spec.h>

#define NVME_NQN_SIZE 256 /* of a field; a name has up to NVME_NQN_MAX bytes */
#define NVME_NQN_MAX 223
#define NVME_UUID_NQN_PREFIX "nqn.2014-08.org.nvmexpress:uuid:"
#define NVME_DISCOVERY_NQN "nqn.2014-08.org.nvmexpress.discovery"

/* Fabrics commands share one opcode, and have a type where others have the namespace. */

#define NVME_FABRICS_OPCODE 0x7f
#define NVME_FABRICS_TYPE NVME_BITS(7, 0) /* of nsid */

enum nvme_fabrics_type {
	NVME_FABRICS_PROPERTY_SET = 0x00,
	NVME_FABRICS_CONNECT = 0x01,
	NVME_FABRICS_PROPERTY_GET = 0x04,
	NVME_FABRICS_AUTH_SEND = 0x05,
	NVME_FABRICS_AUTH_RECEIVE = 0x06,
	NVME_FABRICS_DISCONNECT = 0x08,
};

/*
 * A property is a register, whose offset is dword 11. Its value is dwords 12 and 13 of a Set, and
 * `result` and `reserved` of a Get's completion.
 */
#define NVME_PROPERTY_SIZE NVME_BITS(2, 0) /* dword 10 */
enum { NVME_PROPERTY_4_BYTES, NVME_PROPERTY_8_BYTES };

/* Connect. Dword 12 is the keep-alive timeout in milliseconds. */
#define NVME_CONNECT_FORMAT NVME_BITS(15, 0)	 /* dword 10: 0 */
#define NVME_CONNECT_QUEUE_ID NVME_BITS(31, 16)	 /* dword 10 */
#define NVME_CONNECT_QUEUE_SIZE NVME_BITS(15, 0) /* dword 11: entries, less one */
#define NVME_CONNECT_NO_FLOW_CONTROL BIT(18)	 /* dword 11 */
#define NVME_CONNECT_MIN_ADMIN_ENTRIES 32

/* Its result: the first two after a success, the others with NVME_CONNECT_INVALID_PARAMETERS. */
#define NVME_CONNECT_CONTROLLER_ID NVME_BITS(15, 0)
#define NVME_CONNECT_AUTH_REQUIRED NVME_BITS(31, 16)
#define NVME_CONNECT_BAD_OFFSET NVME_BITS(15, 0)
#define NVME_CONNECT_BAD_IN_DATA BIT(16)

#define NVME_CONTROLLER_ID_DYNAMIC 0xffff

struct nvme_connect_data {
	uint8_t hostid[16];
	uint16_t cntlid;
	uint8_t reserved18[238];
	char subnqn[NVME_NQN_SIZE], hostnqn[NVME_NQN_SIZE];
	uint8_t reserved768[256];
};

/* Types of struct nvme_sgl: data at an offset in the capsule, and data that the transport moves. */
enum { NVME_SGL_IN_CAPSULE = 0x01, NVME_SGL_TRANSPORT = 0x5a };

/* More of enum nvme_status. */
enum {
	NVME_INVALID_SGL_OFFSET = 0x016,
	NVME_KEEP_ALIVE_EXPIRED = 0x019,
	NVME_COMMAND_INTERRUPTED = 0x021,
	NVME_TRANSIENT_TRANSPORT_ERROR = 0x022,

	NVME_CONNECT_INCOMPATIBLE_FORMAT = 0x180,
	NVME_CONNECT_CONTROLLER_BUSY = 0x181,
	NVME_CONNECT_INVALID_PARAMETERS = 0x182,
	NVME_CONNECT_RESTART_DISCOVERY = 0x183,
	NVME_CONNECT_INVALID_HOST = 0x184,
	NVME_AUTH_REQUIRED = 0x191,

	NVME_INTERNAL_PATH_ERROR = 0x300,
	NVME_PATH_PERSISTENT_LOSS = 0x301,
	NVME_PATH_INACCESSIBLE = 0x302,
	NVME_PATH_IN_TRANSITION = 0x303,
	NVME_HOST_PATH_ERROR = 0x370,
};

static inline bool nvme_is_path_error(unsigned status)
{
	return (status & NVME_STATUS_CODE) >> 8 == NVME_INTERNAL_PATH_ERROR >> 8;
}

/* Identify, features and events. */

#define NVME_OAES_ANA_CHANGES BIT(11)	    /* the same bit enables them, in the feature */
#define NVME_OAES_DISCOVERY_CHANGES BIT(31) /* likewise */
#define NVME_CTRATT_128_BIT_HOST_ID BIT(0)
#define NVME_CTRATT_TRAFFIC_KEEPS_ALIVE BIT(6)
#define NVME_LPA_EXTENDED_DATA BIT(2)
#define NVME_SGLS_OFFSETS BIT(20)
#define NVME_SGLS_TRANSPORT BIT(21)
enum { NVME_CONTROLLER_IO = 1, NVME_CONTROLLER_DISCOVERY };
enum { NVME_NOTICE_ANA = 0x03, NVME_NOTICE_DISCOVERY = 0xf0 };
enum { NVME_LOG_ANA = 0x0c, NVME_LOG_DISCOVERY = 0x70 };

/* The discovery log. */

enum { NVME_TRTYPE_RDMA = 1, NVME_TRTYPE_FC, NVME_TRTYPE_TCP };
enum { NVME_ADRFAM_IPV4 = 1, NVME_ADRFAM_IPV6 };
enum { NVME_SUBTYPE_REFERRAL = 1, NVME_SUBTYPE_NVM, NVME_SUBTYPE_THIS_DISCOVERY };
#define NVME_TREQ_SECURE_CHANNEL NVME_BITS(1, 0)
enum { NVME_SECURE_UNSPECIFIED, NVME_SECURE_REQUIRED, NVME_SECURE_NOT_REQUIRED };
#define NVME_TREQ_FLOW_CONTROL_OPTIONAL BIT(2)
enum { NVME_SECTYPE_NONE, NVME_SECTYPE_TLS_1_2, NVME_SECTYPE_TLS_1_3 };

struct nvme_discovery_entry {
	uint8_t trtype, adrfam, subtype, treq;
	uint16_t portid, cntlid, asqsz, eflags;
	uint8_t reserved12[20];
	char trsvcid[32]; /* padded with spaces, like traddr */
	uint8_t reserved64[192];
	char subnqn[NVME_NQN_SIZE];
	char traddr[256];
	uint8_t sectype, tsas[255];
};

struct nvme_discovery_log {
	uint64_t genctr, numrec;
	uint16_t recfmt;
	uint8_t reserved18[1006];
	struct nvme_discovery_entry entries[];
};

/* The ANA log: a header, and then groups, each of which is followed by its namespaces. */

enum nvme_ana_state {
	NVME_ANA_OPTIMIZED = 0x1,
	NVME_ANA_NON_OPTIMIZED = 0x2,
	NVME_ANA_INACCESSIBLE = 0x3,
	NVME_ANA_PERSISTENT_LOSS = 0x4,
	NVME_ANA_CHANGE = 0xf,
};

#define NVME_ANA_STATE NVME_BITS(3, 0)
#define NVME_LOG_ANA_GROUPS_ONLY BIT(8) /* dword 10 */

struct nvme_ana_log {
	uint64_t change_count;
	uint16_t group_count;
	uint8_t reserved10[6];
};

/* A list of namespaces may leave the next one aligned to only four bytes. */
struct __attribute__((packed, aligned(4))) nvme_ana_group {
	uint32_t id, nsid_count;
	uint64_t change_count;
	uint8_t state;
	uint8_t reserved17[15];
	uint32_t nsids[];
};

_Static_assert(sizeof(struct nvme_connect_data) == 1024, "as specified");
_Static_assert(sizeof(struct nvme_discovery_entry) == 1024, "as specified");
_Static_assert(sizeof(struct nvme_discovery_log) == 1024, "as specified");
_Static_assert(sizeof(struct nvme_ana_log) == 16, "as specified");
_Static_assert(sizeof(struct nvme_ana_group) == 32, "as specified");
_Static_assert(offsetof(struct nvme_identify_controller, anatt) == 342, "as specified");
_Static_assert(offsetof(struct nvme_identify_controller, ioccsz) == 1792, "as specified");

/* As SPDK's methods spell it, such as "non_optimized". */
const char *nvme_ana_state_name(enum nvme_ana_state state);

/* An address on an IP fabric. */
struct nvme_ip_address {
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	};
	socklen_t length;
	/* The same in the one spelling that replies have, so that strcmp() can compare them. */
	const char *adrfam; /* "IPv4" or "IPv6" */
	char traddr[64], trsvcid[8];
};

/*
 * Takes numbers only, and so never blocks. `adrfam` may be NULL, and must otherwise agree with the
 * address. `trsvcid` may be NULL, for port 0.
 */
int nvme_ip_address_parse(const char *adrfam, const char *traddr, const char *trsvcid,
			  struct nvme_ip_address *address, struct error *err);

/* The same, but takes a host's name too. */
int nvme_ip_address_resolve_wait(const char *adrfam, const char *traddr, const char *trsvcid,
				 struct nvme_ip_address *address, struct error *err);

/* A non-blocking TCP socket that is to listen at that address or connect to it; as socket(). */
int nvme_ip_socket(const struct nvme_ip_address *address);

/*
 * Sends TCP's acknowledgement now. The kernel would hold it back for up to 40 ms, in the hope of
 * sending it with data. With TLS, SPDK has room to send one record, and then waits for it.
 */
void nvme_ip_acknowledge(int fd);

/* One end of a socket. */
int nvme_ip_address_of_socket(int fd, bool of_peer, struct nvme_ip_address *address);
bool nvme_ip_address_equal(const struct nvme_ip_address *a, const struct nvme_ip_address *b);
