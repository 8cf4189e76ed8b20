/*
 * A target that strays from NVMe/TCP, cuts its bytes anywhere and is slow to read. Besides the
 * sanitizers' checks, for which each buffer is freed as its command ends: every command comes back
 * once, a write's buffer stays as it was, and a read that succeeds has had each buffer filled.
 */
#include "support/fuzz.h"

#include <penstock/nvme_host.h>
#include <sys/socket.h>
#include <unistd.h>

#define DEPTH 4
#define MAX_SEGMENTS 80
#define MAX_LENGTH 40000
#define PATTERN 0x5a

struct request {
	bool is_out, is_write;
	uint16_t cid;
	uint32_t length, moved; /* the second as the target counts */
	unsigned count;
	struct iovec iov[MAX_SEGMENTS];
};

static struct {
	struct fuzz_input *input;
	struct nvme_connection *connection;
	struct nvme_connection_terms terms;
	int fd; /* the target's end */
	struct request requests[DEPTH];
	/* What the host does to choose an ID. A wrong guess here would only make the target stray.
	 */
	unsigned free_count;
	uint8_t free_slots[DEPTH], uses[DEPTH];
} run;

static bool has_pattern(const uint8_t *bytes, size_t length)
{
	return !length || (bytes[0] == PATTERN && !memcmp(bytes, bytes + 1, length - 1));
}

static void release(struct request *request)
{
	FUZZ_CHECK(request->is_out);
	request->is_out = false;
	for (unsigned i = 0; i < request->count; i++) {
		const uint8_t *bytes = request->iov[i].iov_base;
		size_t length = request->iov[i].iov_len;

		FUZZ_CHECK(!request->is_write || has_pattern(bytes, length));
		free(request->iov[i].iov_base);
	}
	run.free_slots[run.free_count++] = request - run.requests;
}

static void completed(void *unused, void *tag, uint16_t status, uint64_t value)
{
	struct request *request = tag;

	(void)unused, (void)value;
	for (unsigned i = 0; !status && !request->is_write && i < request->count; i++) {
		const uint8_t *bytes = request->iov[i].iov_base;
		size_t length = request->iov[i].iov_len;

		/* The target's data is zeros, but for the odd byte that has strayed. */
		FUZZ_CHECK(length < 256 || !has_pattern(bytes, length));
	}
	release(request);
}

static void submit(void)
{
	if (!run.free_count)
		return;

	unsigned index = run.free_slots[--run.free_count];
	struct request *request = &run.requests[index];

	*request = (struct request){.is_out = true,
				    .is_write = fuzz_below(run.input, 2),
				    .cid = ++run.uses[index] << 8 | index,
				    .length = fuzz_below(run.input, MAX_LENGTH),
				    .count = 1 + fuzz_below(run.input, MAX_SEGMENTS)};
	for (unsigned i = 0, left = request->length; i < request->count; i++) {
		size_t length = left / (request->count - i);

		request->iov[i] =
			(struct iovec){memset(zalloc(length ?: 1), PATTERN, length), length};
		left -= length;
	}

	struct nvme_command *command = nvme_connection_add(
		run.connection, request->iov, request->count, request->length, request);

	FUZZ_CHECK(command);
	command->opcode = request->is_write ? NVME_IO_WRITE : NVME_IO_READ;
}

static void drain(void)
{
	static char sink[64 * KiB];

	do
		while (read(run.fd, sink, sizeof(sink)) > 0)
			;
	while (nvme_connection_send(run.connection));
}

/* In two parts, each of which the host gets by itself. */
static void feed(const uint8_t *bytes, size_t length)
{
	size_t cut = fuzz_below(run.input, length + 1);

	for (size_t at = 0; at < length && !nvme_connection_fault(run.connection);) {
		ssize_t count = write(run.fd, bytes + at, (at < cut ? cut : length) - at);

		FUZZ_CHECK(count > 0);
		at += count;
		while (nvme_connection_receive(run.connection, completed, NULL))
			;
	}
}

static void speak(void)
{
	static union {
		struct nvme_tcp_transfer transfer;
		struct nvme_tcp_response response;
		uint8_t bytes[NVME_TCP_MAX_PREFIX + MAX_LENGTH + NVME_TCP_DIGEST_SIZE];
	} pdu;
	struct fuzz_input *input = run.input;
	struct request *request = &run.requests[fuzz_below(input, DEPTH)];
	uint32_t left = request->length - MIN(request->moved, request->length);
	uint8_t type = !left		   ? NVME_TCP_RESPONSE
		       : request->is_write ? NVME_TCP_R2T
					   : NVME_TCP_C2H_DATA;
	uint32_t length = fuzz_below(input, 2) ? left : fuzz_below(input, left + 1);

	pdu.transfer = (struct nvme_tcp_transfer){
		.header = {.type = fuzz_mostly(input, type),
			   .flags = fuzz_mostly(input, 0),
			   .hlen = sizeof(pdu.transfer)},
		.cid = fuzz_mostly(input, request->cid),
		.offset = fuzz_mostly(input, request->moved),
		.length = fuzz_mostly(input, length),
	};
	if (pdu.transfer.header.type == NVME_TCP_RESPONSE)
		pdu.response.completion = (struct nvme_completion){.cid = pdu.transfer.cid,
								   .status = fuzz_mostly(input, 0)};
	request->moved += length;

	uint32_t data = type == NVME_TCP_C2H_DATA ? length : 0;
	size_t size = nvme_tcp_seal(&pdu, run.terms.digests, fuzz_below(input, 32), data);
	uint32_t digest = nvme_tcp_digest(0, pdu.bytes + size, data);

	memcpy(pdu.bytes + size + data, &digest, sizeof(digest));
	size = pdu.transfer.header.plen;

	uint8_t *damaged = &pdu.bytes[fuzz_below(input, size)];

	*damaged = fuzz_mostly(input, *damaged);
	feed(pdu.bytes, size);
	memset(pdu.bytes, 0, size);
}

/* Of its other structures, these are the ones with lengths of their own. */
static void parse_pages(struct fuzz_input *input)
{
	size_t length = sizeof(struct nvme_ana_log) + fuzz_below(input, 256);
	struct nvme_host_namespace namespaces[] = {{.ns.id = 1}, {.ns.id = 2}, {.ns.id = 9}};
	AUTO_FREE void *log = zalloc(length), *page = zalloc(NVME_IDENTIFY_SIZE);
	struct nvme_info info = {.max_transfer = MiB};
	struct nvme_namespace ns = {0};

	fuzz_bytes(input, log, length);
	nvme_parse_ana_log(log, length, namespaces, ARRAY_SIZE(namespaces));
	fuzz_bytes(input, page, NVME_IDENTIFY_SIZE);
	nvme_parse_descriptors(page, &ns, NULL);
	if (!nvme_parse_namespace(&info, page, &ns, NULL))
		FUZZ_CHECK(ns.block_count <= (uint64_t)INT64_MAX >> ns.block_shift);
}

void fuzz_one_wait(struct fuzz_input *input)
{
	int fds[2];

	parse_pages(&(struct fuzz_input){input->data, input->size});
	FUZZ_CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds));
	FUZZ_CHECK(!setsockopt(fds[0], SOL_SOCKET, SO_SNDBUF, &(int){8192}, sizeof(int)));
	run = (typeof(run)){.input = input, .fd = fds[1]};
	run.terms.digests = fuzz_below(input, 4);
	run.terms.pda = fuzz_below(input, NVME_TCP_MAX_PDA + 1);
	run.terms.max_h2c_data = NVME_TCP_MIN_H2C_DATA << fuzz_below(input, 5);
	while (run.free_count < DEPTH) {
		run.free_slots[run.free_count] = DEPTH - 1 - run.free_count;
		run.free_count++;
	}
	run.connection = nvme_connection_create(fds[0], NULL, run.terms, DEPTH);
	nvme_connection_set_capsule_data(run.connection, fuzz_below(input, 2) * 4096);
	while (input->size && !nvme_connection_fault(run.connection)) {
		unsigned step = fuzz_below(input, 8);

		if (step < 2)
			submit();
		if (step == 2)
			nvme_connection_send(run.connection);
		else if (step != 0 && step != 3)
			drain();
		if (step >= 3)
			speak();
	}
	for (void *tag; (tag = nvme_connection_reclaim(run.connection));)
		release(tag);
	FUZZ_CHECK(run.free_count == DEPTH);
	nvme_connection_destroy(run.connection);
	close(run.fd);
}
