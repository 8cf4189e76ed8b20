/*
 * The vhost-user protocol, through the socket of a real controller. The input plays a front end
 * that sends any message with any descriptors, offers requests, scribbles on the memory that it
 * shares, and shrinks it. Afterwards the controller must have let go of everything.
 */
#include "support/fuzz.h"

#include <fcntl.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ring.h>
#include <penstock/vhost.h>
#include <penstock/vhost_wire.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MEMORY_SIZE (32 * KiB)
#define RINGS 4
#define RING_SIZE 8
#define RING_AREA_SIZE 256 /* each ring has three, from address 0 */
#define BUFFERS_ADDRESS (4 * KiB)
#define MAX_STEPS 64
#define FDS_WATCHED 128

enum { MEMORY, RECORDS, LOG, KICK, CALL, PIPE_READER, PIPE_WRITER, FILES };

struct front_end {
	struct fuzz_input *input;
	int socket, files[FILES];
	bool scsi, packed, dropped;
	uint16_t offered[RINGS];
	char replies[4 * KiB];
	size_t reply_bytes;
};

struct packet {
	struct vhost_header header;
	union vhost_payload payload;
} __attribute__((packed));

/* Fills in a payload that is right unless the input says otherwise. Returns its usual file. */
static int compose(const struct front_end *front, struct fuzz_input *input, uint32_t request,
		   uint32_t ring, union vhost_payload *payload)
{
	uint64_t area = (uint64_t)ring * 3 * RING_AREA_SIZE;

	switch (request) {
	case VHOST_SET_FEATURES:
		payload->number = front->packed ? UINT64_MAX : ~BIT(VIRTIO_F_RING_PACKED);
		return -1;
	case VHOST_SET_PROTOCOL_FEATURES:
		payload->number = UINT64_MAX;
		return -1;
	case VHOST_SET_MEM_TABLE:
	case VHOST_ADD_MEM_REG:
	case VHOST_REM_MEM_REG:
		payload->memory.count = 1;
		payload->memory.regions[0] = (struct vhost_region){
			fuzz_mostly(input, 0), fuzz_mostly(input, MEMORY_SIZE),
			fuzz_mostly(input, 0), fuzz_mostly(input, 0)};
		return MEMORY;
	case VHOST_SET_LOG_BASE:
		payload->log = (struct vhost_log){1, fuzz_mostly(input, 0)};
		return LOG;
	case VHOST_GET_INFLIGHT_FD:
	case VHOST_SET_INFLIGHT_FD:
		payload->inflight = (struct vhost_inflight){8 * MEMORY_SIZE, fuzz_mostly(input, 0),
							    fuzz_mostly(input, RINGS),
							    fuzz_mostly(input, RING_SIZE)};
		return request == VHOST_SET_INFLIGHT_FD ? RECORDS : -1;
	case VHOST_SET_VRING_ADDR:
		payload->addresses = (struct vhost_ring_addresses){
			.index = ring,
			.descriptors = fuzz_mostly(input, area),
			.driver = fuzz_mostly(input, area + RING_AREA_SIZE),
			.device = fuzz_mostly(input, area + RING_AREA_SIZE + RING_AREA_SIZE)};
		return -1;
	case VHOST_SET_VRING_KICK:
	case VHOST_SET_VRING_CALL:
	case VHOST_SET_VRING_ERR:
		payload->number = ring;
		return request == VHOST_SET_VRING_KICK ? KICK : CALL;
	case VHOST_SET_VRING_BASE:
		payload->state = (struct vhost_ring_state){ring, front->packed ? 0x80008000 : 0};
		return -1;
	default:
		payload->state = (struct vhost_ring_state){ring, RING_SIZE};
		return request == VHOST_SET_BACKEND_REQ_FD ? PIPE_WRITER : -1;
	}
}

static void send_wait(struct front_end *front, struct fuzz_input *input, uint32_t request,
		      uint32_t ring)
{
	union vhost_payload payload;
	int fds[VHOST_MAX_FDS + 1];

	memset(&payload, 0, sizeof(payload));

	int usual_file = compose(front, input, request, ring, &payload);
	unsigned fd_count = fuzz_mostly(input, usual_file >= 0) % (ARRAY_SIZE(fds) + 1);

	for (unsigned i = 0; i < fd_count; i++)
		fds[i] = front->files[fuzz_mostly(input, usual_file) % FILES];
	payload.number = fuzz_mostly(input, payload.number);

	struct packet packet = {{request, fuzz_mostly(input, VHOST_VERSION | VHOST_NEED_REPLY),
				 fuzz_mostly(input, sizeof(payload)) % (sizeof(payload) + 1)},
				payload};

	front->dropped |=
		socket_send_wait(front->socket, &packet, sizeof(packet.header) + packet.header.size,
				 fds, fd_count, WAIT_FOREVER) < 0;
}

/* Takes what has come with one call, in which the kernel closes any descriptor. */
static void receive_wait(struct front_end *front)
{
	ssize_t count = -1;

	if (fd_wait(front->socket, POLLIN, WAIT_FOREVER) > 0)
		count = read(front->socket, front->replies + front->reply_bytes,
			     sizeof(front->replies) - front->reply_bytes);
	front->dropped = count <= 0;
	front->reply_bytes += MAX(count, 0);
}

/* Returns false where no whole reply is there. Every reply must be well-formed. */
static bool take_reply(struct front_end *front, struct vhost_header *header)
{
	if (front->reply_bytes < sizeof(*header))
		return false;
	memcpy(header, front->replies, sizeof(*header));
	FUZZ_CHECK(header->flags == (VHOST_VERSION | VHOST_IS_REPLY));
	FUZZ_CHECK(header->size <= sizeof(union vhost_payload));

	size_t size = sizeof(*header) + header->size;

	if (front->reply_bytes < size)
		return false;
	front->reply_bytes -= size;
	memmove(front->replies, front->replies + size, front->reply_bytes);
	return true;
}

/* Returns once all that was sent has been handled. */
static void settle_wait(struct front_end *front)
{
	struct vhost_header header;

	send_wait(front, &(struct fuzz_input){0}, VHOST_GET_QUEUE_NUM, 0);
	while (!front->dropped) {
		if (!take_reply(front, &header))
			receive_wait(front);
		else if (header.request == VHOST_GET_QUEUE_NUM)
			return;
	}
	FUZZ_CHECK(front->reply_bytes < sizeof(header) || take_reply(front, &header));
}

static void send_any_wait(struct front_end *front)
{
	uint32_t request = fuzz_below(front->input, VHOST_REQUEST_COUNT + 1);

	send_wait(front, front->input, request, fuzz_below(front->input, RINGS));
}

static void start_ring_wait(struct front_end *front)
{
	static const uint32_t order[] = {
		VHOST_SET_PROTOCOL_FEATURES, VHOST_SET_FEATURES,    VHOST_SET_MEM_TABLE,
		VHOST_SET_INFLIGHT_FD,	     VHOST_SET_LOG_BASE,    VHOST_SET_VRING_NUM,
		VHOST_SET_VRING_BASE,	     VHOST_SET_VRING_ADDR,  VHOST_SET_VRING_CALL,
		VHOST_SET_VRING_KICK,	     VHOST_SET_VRING_ENABLE};
	uint32_t ring = fuzz_below(front->input, RINGS), left_out = fuzz_number(front->input, 2);

	for (unsigned i = 0; i < ARRAY_SIZE(order); i++)
		if (!(left_out & BIT(i)))
			send_wait(front, &(struct fuzz_input){0}, order[i], ring);
	settle_wait(front);
}

/* Through the file, since a mapping of our own could raise SIGBUS. */
static void poke(const struct front_end *front, int file, uint64_t at, const void *from,
		 size_t size)
{
	FUZZ_CHECK(pwrite(front->files[file], from, size, (off_t)at) == (ssize_t)size);
}

static void poke_descriptor(const struct front_end *front, uint64_t at, uint64_t address,
			    uint32_t length, uint16_t flags, uint16_t link)
{
	struct vring_desc descriptor = {address, length, front->packed ? link : flags,
					front->packed ? flags : link};

	poke(front, MEMORY, at, &descriptor, sizeof(descriptor));
}

static void do_nothing(void *arg)
{
	(void)arg;
}

/* An indirect table of a header, data and a status; for SCSI, the last two change places. */
static void offer_wait(struct front_end *front)
{
	struct fuzz_input *input = front->input;
	uint32_t ring = fuzz_below(input, RINGS), count = front->offered[ring]++;
	uint64_t area = (uint64_t)ring * 3 * RING_AREA_SIZE, place = count % RING_SIZE;
	uint64_t table = BUFFERS_ADDRESS + place * KiB, header = table + 64, data = header + 64;
	uint16_t lap =
		BIT(count / RING_SIZE % 2 ? VRING_PACKED_DESC_F_USED : VRING_PACKED_DESC_F_AVAIL);
	uint8_t bytes[64] = {front->scsi ? 1 : fuzz_below(input, 16)};
	uint16_t second_flags = fuzz_below(input, 2) * VRING_DESC_F_WRITE;

	/* The command, or the sector. */
	fuzz_bytes(input, bytes + (front->scsi ? 19 : 8), fuzz_below(input, 17));
	poke(front, MEMORY, header, bytes, sizeof(bytes));
	poke_descriptor(front, table, header, fuzz_mostly(input, front->scsi ? 51 : 16),
			VRING_DESC_F_NEXT, 1);
	poke_descriptor(front, table + 16, data,
			fuzz_mostly(input, front->scsi && second_flags ? 108 : 512),
			VRING_DESC_F_NEXT | second_flags, 2);
	poke_descriptor(front, table + 32, data + 512, fuzz_mostly(input, front->scsi ? 512 : 1),
			VRING_DESC_F_WRITE, 0);
	poke_descriptor(front, area + 16 * place, table, 48,
			VRING_DESC_F_INDIRECT | (front->packed ? lap : 0), place);
	if (!front->packed) {
		poke(front, MEMORY, area + RING_AREA_SIZE + 4 + 2 * place, &place, 2);
		poke(front, MEMORY, area + RING_AREA_SIZE + 2, &front->offered[ring], 2);
	}
	eventfd_write(front->files[KICK], 1);
	reactors_call_wait(do_nothing, NULL);
}

static void scribble(struct front_end *front)
{
	int file = (int)fuzz_below(front->input, RECORDS + 1);
	uint64_t at = fuzz_below(front->input, 12 * KiB), bytes = fuzz_number(front->input, 8);

	poke(front, file, at, &bytes, 1 + fuzz_below(front->input, sizeof(bytes)));
}

static void resize(struct front_end *front)
{
	int fd = front->files[fuzz_below(front->input, LOG + 1)];

	FUZZ_CHECK(!ftruncate(fd, (off_t)(fuzz_below(front->input, 9) * 4 * KiB)));
}

static void plug_in(struct front_end *front)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	snprintf(address.sun_path, sizeof(address.sun_path), "%s/%s", fuzz_folder(),
		 front->scsi ? "scsi" : "blk");
	front->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
	FUZZ_CHECK(!connect(front->socket, (struct sockaddr *)&address, sizeof(address)));
	for (int file = MEMORY; file <= LOG; file++) {
		front->files[file] = memfd_create("fuzz", 0);
		FUZZ_CHECK(!ftruncate(front->files[file], (file == RECORDS ? 8 : 1) * MEMORY_SIZE));
	}
	front->files[KICK] = eventfd(0, EFD_NONBLOCK);
	front->files[CALL] = eventfd(0, 0);
	eventfd_write(front->files[CALL], UINT64_MAX - 1); /* full, and blocking */
	FUZZ_CHECK(!pipe(&front->files[PIPE_READER]));
}

/* The controller closes its end last of all. */
static void hang_up_wait(struct front_end *front)
{
	char bytes[4 * KiB];

	shutdown(front->socket, SHUT_WR);
	while (fd_wait(front->socket, POLLIN, WAIT_FOREVER) > 0 &&
	       read(front->socket, bytes, sizeof(bytes)) > 0)
		continue;
	close(front->socket);
	for (int file = 0; file < FILES; file++)
		close(front->files[file]);
}

static unsigned count_open_fds(void)
{
	struct pollfd fds[FDS_WATCHED];
	unsigned count = 0;

	for (int fd = 0; fd < FDS_WATCHED; fd++)
		fds[fd] = (struct pollfd){.fd = fd};
	FUZZ_CHECK(poll(fds, FDS_WATCHED, 0) >= 0);
	for (int fd = 0; fd < FDS_WATCHED; fd++)
		count += !(fds[fd].revents & POLLNVAL);
	return count;
}

void fuzz_setup_wait(void)
{
	struct front_end front = {0};

	fuzz_rpc_wait("bdev_malloc_create",
		      "{\"name\":\"a\",\"num_blocks\":64,\"block_size\":512}");
	fuzz_rpc_wait("vhost_create_blk_controller", "{\"ctrlr\":\"blk\",\"dev_name\":\"a\"}");
	fuzz_rpc_wait("vhost_create_scsi_controller", "{\"ctrlr\":\"scsi\"}");
	fuzz_rpc_wait("vhost_scsi_controller_add_target",
		      "{\"ctrlr\":\"scsi\",\"scsi_target_num\":0,\"bdev_name\":\"a\"}");

	/* The first eventfd makes the daemon open what it keeps for signalling. */
	plug_in(&front);
	send_wait(&front, &(struct fuzz_input){0}, VHOST_SET_VRING_CALL, 0);
	hang_up_wait(&front);
}

void fuzz_one_wait(struct fuzz_input *input)
{
	static void (*const steps[])(struct front_end *) = {
		start_ring_wait, send_any_wait, send_any_wait, send_any_wait, settle_wait,
		offer_wait,	 offer_wait,	scribble,      resize,
	};
	uint8_t choices = fuzz_number(input, 1);
	struct front_end front = {.input = input, .scsi = choices & 1, .packed = choices & 2};
	unsigned open_fds = count_open_fds();

	plug_in(&front);
	for (unsigned i = 0; i < MAX_STEPS && input->size > sizeof(struct vhost_header); i++)
		if (!front.dropped)
			steps[fuzz_below(input, ARRAY_SIZE(steps))](&front);
	/* The rest goes as it is: half a message, or one with a wrong length. */
	send(front.socket, input->data, input->size, MSG_NOSIGNAL);
	hang_up_wait(&front);
	FUZZ_CHECK(count_open_fds() == open_fds && !peer_mappings_lost);
}
