/* Checking a host's PDUs and writing ours, for the handshake and for the reactor alike. */
#include "tcp.h"

#define BAD_FIELD(field, text)                                   \
	((struct tcp_fault){text, NVME_TCP_INVALID_HEADER_FIELD, \
			    offsetof(struct nvme_tcp_header, field)})

struct tcp_fault tcp_check_header(struct tcp_arrival *arrival, unsigned digests, uint32_t most_data)
{
	const struct nvme_tcp_header *header = &arrival->header;
	bool is_command = header->type == NVME_TCP_COMMAND;

	if (header->type == NVME_TCP_H2C_TERMINATE)
		return (struct tcp_fault){.why = "it has reported a fatal error of the transport"};
	if (header->type == NVME_TCP_IC_REQUEST)
		return (struct tcp_fault){.why = "it initialised its connection twice",
					  .status = NVME_TCP_SEQUENCE_ERROR};
	if (!is_command && header->type != NVME_TCP_H2C_DATA)
		return BAD_FIELD(type, "it sent a PDU of a type that no host sends");
	if (header->hlen != (is_command ? sizeof(arrival->capsule) : sizeof(arrival->transfer)))
		return BAD_FIELD(hlen, "it sent a header of the wrong length");

	uint32_t header_end =
		header->hlen + (digests & NVME_TCP_HEADER_DIGEST ? NVME_TCP_DIGEST_SIZE : 0);
	uint32_t digest_bytes = digests & NVME_TCP_DATA_DIGEST ? NVME_TCP_DIGEST_SIZE : 0;

	arrival->prefix_length = header_end;
	arrival->data_length = 0;
	if ((header->flags ^ digests) & NVME_TCP_HEADER_DIGEST)
		return BAD_FIELD(flags, "its header digests are not as was agreed");
	if (header->plen == header_end && is_command)
		return (struct tcp_fault){0};
	if ((header->flags ^ digests) & NVME_TCP_DATA_DIGEST)
		return BAD_FIELD(flags, "its data digests are not as was agreed");
	if (header->pdo < header_end)
		return BAD_FIELD(pdo, "it sent data that begins inside its header");
	if (header->plen <= header->pdo + digest_bytes)
		return BAD_FIELD(plen, "it sent a PDU that is too short");
	arrival->prefix_length = header->pdo;
	arrival->data_length = header->plen - header->pdo - digest_bytes;
	if (is_command && arrival->data_length > most_data)
		return (struct tcp_fault){.why = "it sent more data in a capsule than is allowed",
					  .status = NVME_TCP_DATA_LIMIT_EXCEEDED};
	return (struct tcp_fault){0};
}

struct tcp_fault tcp_check_prefix(const struct tcp_arrival *arrival, unsigned digests)
{
	if (digests & NVME_TCP_HEADER_DIGEST &&
	    !nvme_tcp_header_digest_is_right(arrival->bytes, arrival->header.hlen))
		return (struct tcp_fault){.why = "a header's digest was wrong",
					  .status = NVME_TCP_HEADER_DIGEST_ERROR};
	return (struct tcp_fault){0};
}

int tcp_check_sgl(const struct nvme_command *command, uint32_t capsule_bytes, uint32_t most_data)
{
	const struct nvme_sgl *sgl = &command->sgl;

	if (!sgl->length)
		return capsule_bytes ? NVME_INVALID_SGL_LENGTH : NVME_SUCCESS;
	if (sgl->type == NVME_SGL_TRANSPORT && !capsule_bytes)
		return sgl->length > most_data ? NVME_INVALID_FIELD : NVME_SUCCESS;
	if (sgl->type != NVME_SGL_IN_CAPSULE || !nvmf_brings_data(command))
		return NVME_INVALID_SGL_TYPE;
	if (sgl->address > capsule_bytes || sgl->address % sizeof(uint64_t))
		return NVME_INVALID_SGL_OFFSET;
	return range_fits(sgl->address, sgl->length, capsule_bytes) ? NVME_SUCCESS
								    : NVME_INVALID_SGL_LENGTH;
}

size_t tcp_write_response(void *to, unsigned digests, const struct nvme_completion *completion)
{
	struct {
		struct nvme_tcp_response pdu;
		uint32_t digest;
	} response = {
		.pdu = {{.type = NVME_TCP_RESPONSE, .hlen = sizeof(response.pdu)}, *completion}};
	size_t length = nvme_tcp_seal(&response, digests, 0, 0);

	memcpy(to, &response, length);
	return length;
}

size_t tcp_write_termination(void *to, struct tcp_fault fault, const void *header, size_t length)
{
	struct nvme_tcp_terminate pdu = {
		.header = {.type = NVME_TCP_C2H_TERMINATE, .hlen = sizeof(pdu)},
		.fes = fault.status,
		.fei = fault.offset,
	};

	length = MIN(length, NVME_TCP_MAX_TERMINATE_SIZE - sizeof(pdu));
	pdu.header.plen = sizeof(pdu) + length;
	memcpy(mempcpy(to, &pdu, sizeof(pdu)), header, length);
	return pdu.header.plen;
}
