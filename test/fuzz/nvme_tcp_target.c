/*
 * A host that strays from NVMe/TCP, before its Connect and after it, on an admin queue and an I/O
 * queue at once, and cuts its bytes anywhere. Besides the sanitizers' checks: every connection
 * comes to its end, and the subsystem that does not allow the host never has its disk touched.
 */
#include "support/fuzz.h"

#include <netinet/tcp.h>
#include <penstock/bdev.h>
#include <penstock/nvme_tcp_wire.h>
#include <penstock/nvmf.h>
#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE_US 20000000
#define OPEN_NQN "nqn.2024-01.org.example:open"
#define CLOSED_NQN "nqn.2024-01.org.example:closed"
#define ENABLED 0x460001
#define MOST_DATA 16384

/* Of silence from the target, which ends an exchange. It may be waiting for the rest of a PDU. */
#define SILENCE_US 300

struct connection {
	struct fuzz_input *input;
	int fd;
	unsigned digests;
	size_t cut;
	uint16_t cid, cntlid;
	struct nvme_tcp_transfer r2t; /* the last */
	size_t kept;
	_Alignas(uint64_t) uint8_t replies[256 * KiB];
};

static struct nvme_ip_address address;
static struct bdev *closed_disk;

static void note_replies(struct connection *connection)
{
	const struct nvme_tcp_header *header = (void *)connection->replies;

	while (connection->kept >= sizeof(*header) && connection->kept >= header->plen) {
		const struct nvme_tcp_response *response = (void *)header;
		size_t length = header->plen;

		FUZZ_CHECK(length >= sizeof(*response) && header->hlen <= length);
		if (header->type == NVME_TCP_R2T)
			memcpy(&connection->r2t, header, sizeof(connection->r2t));
		if (header->type == NVME_TCP_RESPONSE && !response->completion.cid)
			connection->cntlid = response->completion.result;
		connection->kept -= length;
		memmove(connection->replies, connection->replies + length, connection->kept);
	}
}

/* Returns whether there was anything to read. */
static bool read_wait(struct connection *connection, uint64_t timeout_us)
{
	if (connection->fd < 0 || fd_wait(connection->fd, POLLIN, timeout_us) <= 0)
		return false;

	ssize_t count = read(connection->fd, connection->replies + connection->kept,
			     sizeof(connection->replies) - connection->kept);

	if (count <= 0)
		close_fd(&connection->fd);
	connection->kept += MAX(count, 0);
	note_replies(connection);
	return true;
}

static void send_wait(struct connection *connection, const uint8_t *bytes, size_t length)
{
	for (size_t done = 0; done < length && connection->fd >= 0;) {
		ssize_t count =
			send(connection->fd, bytes + done,
			     MIN(MAX(connection->cut, length / 8), length - done), MSG_NOSIGNAL);

		done += MAX(count, 0);
		if (count < 0)
			FUZZ_CHECK(read_wait(connection, PATIENCE_US));
		else if (done < length)
			fiber_yield_wait();
	}
	read_wait(connection, SILENCE_US);
}

/* Now and then a byte is changed, before the header's digest is made or after. */
static void send_pdu_wait(struct connection *connection, const void *fields, const void *data,
			  size_t length)
{
	static _Alignas(uint64_t)
		uint8_t pdu[NVME_TCP_MAX_PREFIX + MOST_DATA + NVME_TCP_DIGEST_SIZE];
	const struct nvme_tcp_header *header = fields;
	struct fuzz_input *input = connection->input;
	unsigned digests = header->type == NVME_TCP_IC_REQUEST ? 0 : connection->digests;
	uint64_t early = fuzz_mostly(input, 0), late = fuzz_mostly(input, 0);

	memcpy(pdu, fields, header->hlen);
	pdu[sizeof(*header) + early / 256 % (header->hlen - sizeof(*header))] ^= early;

	size_t end = nvme_tcp_seal(pdu, digests, fuzz_mostly(input, 0) % 32, length);

	memcpy(pdu + end, data, length);
	end += length;
	if (length && digests & NVME_TCP_DATA_DIGEST) {
		memcpy(pdu + end, &(uint32_t){nvme_tcp_digest(0, data, length)},
		       NVME_TCP_DIGEST_SIZE);
		end += NVME_TCP_DIGEST_SIZE;
	}
	pdu[late / 256 % end] ^= late;
	send_wait(connection, pdu, end);
}

static void send_command_wait(struct connection *connection, struct nvme_command command,
			      const void *data, uint32_t length, bool is_in_capsule)
{
	struct nvme_tcp_command pdu = {{.type = NVME_TCP_COMMAND, .hlen = sizeof(pdu)}, command};

	pdu.command.flags = NVME_FLAGS_SGL;
	pdu.command.cid = connection->cid++;
	pdu.command.sgl = (struct nvme_sgl){
		.length = length, .type = is_in_capsule ? NVME_SGL_IN_CAPSULE : NVME_SGL_TRANSPORT};
	send_pdu_wait(connection, &pdu, data, is_in_capsule ? length : 0);
}

static void send_data_wait(struct connection *connection, const void *data, uint32_t length)
{
	struct nvme_tcp_transfer pdu = connection->r2t;

	pdu.header = (struct nvme_tcp_header){.type = NVME_TCP_H2C_DATA, .hlen = sizeof(pdu)};
	pdu.length = length;
	connection->r2t.offset += length;
	send_pdu_wait(connection, &pdu, data, length);
}

static void connect_wait(struct connection *connection, const char *nqn, uint16_t queue,
			 uint16_t cntlid)
{
	struct fuzz_input *input = connection->input;
	struct nvme_connect_data data = {.cntlid = cntlid, .hostnqn = "nqn.2024-01.org.example:h"};
	struct nvme_tcp_initialize first = {
		.header = {.type = NVME_TCP_IC_REQUEST, .hlen = sizeof(first)},
		.pda = fuzz_mostly(input, 0),
		.dgst = fuzz_below(input, 4)};
	struct nvme_command command = {.opcode = NVME_FABRICS_OPCODE,
				       .nsid = NVME_FABRICS_CONNECT,
				       .cdw10 = queue << 16,
				       .cdw11 = fuzz_mostly(input, 7)};
	bool is_in_capsule = fuzz_below(input, 8) != 1;

	connection->fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	connection->digests = first.dgst;
	connection->cut = (size_t)MOST_DATA >> fuzz_below(input, 15);
	connection->kept = connection->cid = 0;
	connection->r2t = (struct nvme_tcp_transfer){0};
	FUZZ_CHECK(!connect(connection->fd, &address.any, address.length));
	FUZZ_CHECK(!ioctl(connection->fd, FIONBIO, &(int){1}));
	FUZZ_CHECK(!setsockopt(connection->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
	snprintf(data.subnqn, sizeof(data.subnqn), "%s", nqn);
	send_pdu_wait(connection, &first, "", 0);
	send_command_wait(connection, command, &data, sizeof(data), is_in_capsule);
	if (!is_in_capsule)
		send_data_wait(connection, &data, sizeof(data));
	while (read_wait(connection, SILENCE_US))
		;
}

static void act_wait(struct connection *connection, bool is_admin)
{
	static uint8_t data[MOST_DATA];
	struct fuzz_input *input = connection->input;
	struct nvme_command command = {.opcode = fuzz_number(input, 1)};
	uint32_t blocks = 1 + fuzz_below(input, MOST_DATA / 512);
	uint32_t length = fuzz_mostly(input, is_admin ? NVME_IDENTIFY_SIZE : blocks * 512);

	fuzz_bytes(input, data, 16);
	if (fuzz_below(input, 4) == 1) {
		send_data_wait(connection, data, length % (MOST_DATA + 1));
		return;
	}
	command.nsid = fuzz_mostly(input, 1);
	command.cdw10 = fuzz_number(input, is_admin ? 4 : 1);
	command.cdw11 = fuzz_mostly(input, 0);
	command.cdw12 = fuzz_mostly(input, is_admin ? 0 : blocks - 1);
	send_command_wait(connection, command, data, length,
			  command.opcode & 1 && length <= MOST_DATA && fuzz_below(input, 2));
}

static void hang_up_wait(struct connection *connection)
{
	shutdown(connection->fd, SHUT_WR);
	while (connection->fd >= 0)
		FUZZ_CHECK(read_wait(connection, PATIENCE_US));
}

static void serve_wait(const char *nqn, const char *bdev, const char *more)
{
	AUTO_FREE char *disk =
		string_printf("{\"name\":\"%s\",\"block_size\":512,\"num_blocks\":256}", bdev);
	AUTO_FREE char *subsystem = string_printf("{\"nqn\":\"%s\"%s}", nqn, more);
	AUTO_FREE char *namespace =
		string_printf("{\"nqn\":\"%s\",\"namespace\":{\"bdev_name\":\"%s\"}}", nqn, bdev);
	AUTO_FREE char *listener =
		string_printf("{\"nqn\":\"%s\",\"listen_address\":{\"trtype\":\"TCP\","
			      "\"traddr\":\"127.0.0.1\",\"trsvcid\":\"%s\"}}",
			      nqn, address.trsvcid);

	fuzz_rpc_wait("bdev_malloc_create", disk);
	fuzz_rpc_wait("nvmf_create_subsystem", subsystem);
	fuzz_rpc_wait("nvmf_subsystem_add_ns", namespace);
	fuzz_rpc_wait("nvmf_subsystem_add_listener", listener);
}

/* The port is held while the target binds it, so that no other program can get it in between. */
void fuzz_setup_wait(void)
{
	int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

	FUZZ_CHECK(!nvme_ip_address_parse(NULL, "127.0.0.1", NULL, &address, NULL));
	FUZZ_CHECK(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
	FUZZ_CHECK(!bind(fd, &address.any, address.length));
	FUZZ_CHECK(!nvme_ip_address_of_socket(fd, false, &address));
	fuzz_rpc_wait("nvmf_create_transport", "{\"trtype\":\"TCP\"}");
	serve_wait(OPEN_NQN, "open", ",\"allow_any_host\":true,\"ana_reporting\":true");
	serve_wait(CLOSED_NQN, "closed", "");
	closed_disk = bdev_find("closed");
	close_fd(&fd);
}

void fuzz_one_wait(struct fuzz_input *input)
{
	static const char *const names[] = {OPEN_NQN, OPEN_NQN, NVME_DISCOVERY_NQN, CLOSED_NQN};
	static const struct nvme_command enable = {.opcode = NVME_FABRICS_OPCODE,
						   .nsid = NVME_FABRICS_PROPERTY_SET,
						   .cdw11 = NVME_REG_CC,
						   .cdw12 = ENABLED};
	static struct connection admin, io;
	const char *nqn = names[fuzz_below(input, ARRAY_SIZE(names))];
	bool admin_goes_first = fuzz_below(input, 2);
	struct bdev_stats stats;

	admin.input = io.input = input;
	connect_wait(&admin, nqn, 0, NVME_CONTROLLER_ID_DYNAMIC);
	send_command_wait(&admin, enable, "", 0, false);
	connect_wait(&io, nqn, 1, admin.cntlid);
	for (unsigned steps = 0; input->size && steps < 32; steps++) {
		bool is_admin = fuzz_below(input, 3) == 1;

		act_wait(is_admin ? &admin : &io, is_admin);
	}
	hang_up_wait(admin_goes_first ? &admin : &io);
	hang_up_wait(admin_goes_first ? &io : &admin);
	FUZZ_CHECK(!nvmet_totals().present_io_queues && !nvmet_totals().present_admin_queues);
	bdev_stats_wait(closed_disk, &stats, BDEV_STATS_KEEP);
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++)
		FUZZ_CHECK(!stats.op[op].count);
}
