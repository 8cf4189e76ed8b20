/*
 * The PDUs of the NVMe/TCP transport specification 1.0, for both sides.
 *
 * A PDU is a header of HLEN bytes, its digest, padding up to PDO, data, and the data's digest: PLEN
 * bytes in all. The digests are there if the first exchange agreed on them, except in the PDUs of
 * that exchange and in those that terminate a connection.
 */
#pragma once

#include <penstock/env.h>
#include <penstock/nvme_fabrics.h>
#include <string.h>

enum nvme_tcp_type {
	NVME_TCP_IC_REQUEST = 0x00,
	NVME_TCP_IC_RESPONSE = 0x01,
	NVME_TCP_H2C_TERMINATE = 0x02,
	NVME_TCP_C2H_TERMINATE = 0x03,
	NVME_TCP_COMMAND = 0x04,
	NVME_TCP_RESPONSE = 0x05,
	NVME_TCP_H2C_DATA = 0x06,
	NVME_TCP_C2H_DATA = 0x07,
	NVME_TCP_R2T = 0x09,
};

/* Flags. The first two are also the bits of `dgst`. */
enum {
	NVME_TCP_HEADER_DIGEST = 1,
	NVME_TCP_DATA_DIGEST = 2,
	NVME_TCP_LAST_PDU = 4,
	NVME_TCP_SUCCESS = 8, /* no response follows this C2H data; only without flow control */
};

#define NVME_TCP_DIGEST_SIZE 4
#define NVME_TCP_MAX_PDA 31 /* data is aligned to 4 * (PDA + 1) bytes from the PDU's start */
#define NVME_TCP_MIN_H2C_DATA 4096
#define NVME_TCP_ADMIN_CAPSULE_DATA 8192
#define NVME_TCP_MAX_TERMINATE_SIZE 152 /* its data is the header that was at fault */

struct nvme_tcp_header {
	uint8_t type, flags, hlen, pdo;
	uint32_t plen;
};

/* Both the request and the response. */
struct nvme_tcp_initialize {
	struct nvme_tcp_header header;
	uint16_t pfv;
	uint8_t pda, dgst;
	union {
		uint32_t maxr2t; /* for each command, less one */
		uint32_t maxh2cdata;
	};
	uint8_t reserved16[112];
};

enum nvme_tcp_fatal_error {
	NVME_TCP_INVALID_HEADER_FIELD = 1, /* FEI is its offset */
	NVME_TCP_SEQUENCE_ERROR,
	NVME_TCP_HEADER_DIGEST_ERROR,
	NVME_TCP_DATA_OUT_OF_RANGE,
	NVME_TCP_DATA_LIMIT_EXCEEDED,
	NVME_TCP_UNSUPPORTED_PARAMETER, /* FEI is its offset */
};

struct __attribute__((packed, aligned(4))) nvme_tcp_terminate {
	struct nvme_tcp_header header;
	uint16_t fes;
	uint32_t fei;
	uint8_t reserved14[10];
};

struct nvme_tcp_command {
	struct nvme_tcp_header header;
	struct nvme_command command;
};

struct nvme_tcp_response {
	struct nvme_tcp_header header;
	struct nvme_completion completion;
};

/* Data in either direction, and an R2T. C2H data has no tag. */
struct nvme_tcp_transfer {
	struct nvme_tcp_header header;
	uint16_t cid, ttag;
	uint32_t offset, length;
	uint8_t reserved20[4];
};

_Static_assert(sizeof(struct nvme_tcp_initialize) == 128, "as specified");
_Static_assert(sizeof(struct nvme_tcp_terminate) == 24, "as specified");
_Static_assert(sizeof(struct nvme_tcp_command) == 72, "as specified");
_Static_assert(sizeof(struct nvme_tcp_response) == 24, "as specified");
_Static_assert(sizeof(struct nvme_tcp_transfer) == 24, "as specified");

/* Begin with 0. Data in several parts passes the last result on. */
static inline uint32_t nvme_tcp_digest(uint32_t so_far, const void *data, size_t length)
{
	return env_crc32c(so_far, data, length);
}

/* The most that a header takes with its digest and padding. */
#define NVME_TCP_MAX_PREFIX 192

/*
 * Finishes a PDU whose type, own flags, HLEN and own fields are set. Writes the digest and the
 * padding after the header, and returns the length with those. The data's digest is the caller's.
 */
static inline size_t nvme_tcp_seal(void *pdu, unsigned digests, unsigned peer_pda,
				   uint32_t data_length)
{
	struct nvme_tcp_header *header = pdu;
	size_t end = header->hlen + (digests & NVME_TCP_HEADER_DIGEST ? NVME_TCP_DIGEST_SIZE : 0);
	size_t length = data_length && peer_pda ? round_up(end, 4 * (peer_pda + UINT64_C(1))) : end;

	header->flags |= data_length ? digests : digests & NVME_TCP_HEADER_DIGEST;
	header->pdo = data_length ? length : 0;
	header->plen = length + data_length +
		       (header->flags & NVME_TCP_DATA_DIGEST ? NVME_TCP_DIGEST_SIZE : 0);
	if (digests & NVME_TCP_HEADER_DIGEST) {
		uint32_t digest = nvme_tcp_digest(0, pdu, header->hlen);

		memcpy((char *)pdu + header->hlen, &digest, sizeof(digest));
	}
	if (length > end)
		memset((char *)pdu + end, 0, length - end);
	return length;
}

/* For a header that has arrived with its digest. */
static inline bool nvme_tcp_header_digest_is_right(const void *pdu, size_t hlen)
{
	uint32_t digest;

	memcpy(&digest, (const char *)pdu + hlen, sizeof(digest));
	return digest == nvme_tcp_digest(0, pdu, hlen);
}
