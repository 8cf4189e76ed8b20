/* One guest. Its memory is one region, in which its addresses are ours, so nothing is translated.
 */
#include "guest.h"

#include <err.h>
#include <linux/virtio_config.h>
#include <penstock/vhost_wire.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PAGE 4096
#define NO_STATUS 0xff

struct request {
	_Alignas(CACHE_LINE) struct virtio_blk_outhdr header;
	uint8_t status;
	_Alignas(16) struct vring_desc table[MAX_DATA_SEGMENTS + 2];
};

static void tell(int socket, uint32_t request, union vhost_payload payload, uint32_t size, int fd)
{
	struct vhost_header header = {request, VHOST_VERSION, size};
	struct iovec iov[] = {{&header, sizeof(header)}, {&payload, size}};
	struct msghdr message = {.msg_iov = iov, .msg_iovlen = 2};
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = {0};

	if (fd >= 0) {
		message.msg_control = control;
		message.msg_controllen = sizeof(control);
		*CMSG_FIRSTHDR(&message) = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(fd)),
							    .cmsg_level = SOL_SOCKET,
							    .cmsg_type = SCM_RIGHTS};
		memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &fd, sizeof(fd));
	}
	if (sendmsg(socket, &message, MSG_NOSIGNAL) != (ssize_t)(sizeof(header) + size))
		err(1, "cannot send message %u", request);
}

static void tell_number(int socket, uint32_t request, uint64_t number, int fd)
{
	tell(socket, request, (union vhost_payload){.number = number}, sizeof(number), fd);
}

static void await_round_trip(int socket)
{
	char reply[sizeof(struct vhost_header) + sizeof(uint64_t)];

	tell(socket, VHOST_GET_FEATURES, (union vhost_payload){0}, 0, -1);
	if (recv(socket, reply, sizeof(reply), MSG_WAITALL) != sizeof(reply))
		errx(1, "the back end has hung up");
}

static int connect_to(const char *path)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		err(1, "%s", path);
	return fd;
}

static char *share_memory(int socket, size_t size)
{
	int fd = memfd_create("guest", 0);

	if (fd < 0 || ftruncate(fd, (off_t)size) < 0)
		err(1, "cannot create a guest's memory");

	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	union vhost_payload table = {
		.memory = {.count = 1,
			   .regions = {{(uintptr_t)memory, size, (uintptr_t)memory, 0}}}};

	if (memory == MAP_FAILED)
		err(1, "cannot map a guest's memory");
	tell(socket, VHOST_SET_MEM_TABLE, table, PAYLOAD_THROUGH(memory.regions[0]), fd);
	close(fd);
	return memory;
}

/* Every request of a ring is for the start of the disk, and has the same buffer. */
static void prepare(struct ring *ring, const struct workload *workload, const char *data)
{
	unsigned segments = workload->segments, segment_bytes = workload->bytes / segments;
	uint16_t data_flags = VRING_DESC_F_NEXT | (workload->writes ? 0 : VRING_DESC_F_WRITE);

	for (unsigned id = 0; id < workload->depth; id++) {
		struct request *request = &ring->requests[id];
		struct vring_desc *table = request->table;

		request->header.type = workload->writes ? VIRTIO_BLK_T_OUT : VIRTIO_BLK_T_IN;
		request->status = NO_STATUS;
		table[0] = (struct vring_desc){(uintptr_t)&request->header, sizeof(request->header),
					       VRING_DESC_F_NEXT, 1};
		for (unsigned i = 0; i < segments; i++)
			table[i + 1] =
				(struct vring_desc){(uintptr_t)data + (size_t)i * segment_bytes,
						    segment_bytes, data_flags, i + 2};
		table[segments + 1] =
			(struct vring_desc){(uintptr_t)&request->status, 1, VRING_DESC_F_WRITE, 0};
		ring->vring.desc[id] =
			(struct vring_desc){(uintptr_t)table, (segments + 2) * sizeof(*table),
					    VRING_DESC_F_INDIRECT, 0};
		ring->vring.avail->ring[ring->next_avail++] = id;
	}
}

static void start(int socket, unsigned index, struct ring *ring)
{
	union vhost_payload addresses = {.addresses = {.index = index,
						       .descriptors = (uintptr_t)ring->vring.desc,
						       .device = (uintptr_t)ring->vring.used,
						       .driver = (uintptr_t)ring->vring.avail}};

	ring->kick_fd = eventfd(0, EFD_NONBLOCK);
	ring->call_fd = eventfd(0, EFD_NONBLOCK);
	if (ring->kick_fd < 0 || ring->call_fd < 0)
		err(1, "cannot create an eventfd");
	tell(socket, VHOST_SET_VRING_NUM, (union vhost_payload){.state = {index, RING_SIZE}},
	     PAYLOAD_THROUGH(state), -1);
	tell(socket, VHOST_SET_VRING_BASE, (union vhost_payload){.state = {index, 0}},
	     PAYLOAD_THROUGH(state), -1);
	tell(socket, VHOST_SET_VRING_ADDR, addresses, PAYLOAD_THROUGH(addresses), -1);
	tell_number(socket, VHOST_SET_VRING_CALL, index, ring->call_fd);
	tell_number(socket, VHOST_SET_VRING_KICK, index, ring->kick_fd);
}

void guest_attach(const char *path, const struct workload *workload, struct ring *rings)
{
	size_t requests_at = round_up(vring_size(RING_SIZE, PAGE), PAGE);
	size_t data_at = round_up(requests_at + workload->depth * sizeof(struct request), PAGE);
	size_t ring_bytes = round_up(data_at + workload->bytes, PAGE);
	int socket = connect_to(path);

	tell(socket, VHOST_SET_OWNER, (union vhost_payload){0}, 0, -1);
	tell_number(socket, VHOST_SET_FEATURES,
		    BIT(VIRTIO_F_VERSION_1) | BIT(VIRTIO_RING_F_INDIRECT_DESC) |
			    BIT(VIRTIO_BLK_F_MQ) | BIT(VIRTIO_BLK_F_FLUSH),
		    -1);

	char *memory = share_memory(socket, workload->queues * ring_bytes);

	for (unsigned i = 0; i < workload->queues; i++, memory += ring_bytes) {
		vring_init(&rings[i].vring, RING_SIZE, memory, PAGE);
		rings[i].requests = (struct request *)(memory + requests_at);
		rings[i].think_ns = workload->think_ns;
		prepare(&rings[i], workload, memory + data_at);
		start(socket, i, &rings[i]);
	}
	await_round_trip(socket);
}

static void offer(struct ring *ring, uint64_t now_ns)
{
	struct vring_avail *avail = ring->vring.avail;

	for (uint16_t place = avail->idx; place != ring->next_avail; place++)
		ring->sent_ns[avail->ring[place % RING_SIZE]] = now_ns;
	store_release(avail->idx, ring->next_avail);
	full_barrier();
	if (!(load_once(ring->vring.used->flags) & VRING_USED_F_NO_NOTIFY))
		eventfd_write(ring->kick_fd, 1);
}

unsigned ring_serve(struct ring *ring, uint64_t now_ns, bool again)
{
	uint16_t used = load_acquire(ring->vring.used->idx);
	unsigned count = (uint16_t)(used - ring->next_used);

	for (; ring->next_used != used; ring->next_used++) {
		uint32_t id = ring->vring.used->ring[ring->next_used % RING_SIZE].id;

		if (id >= RING_SIZE || ring->requests[id].status != VIRTIO_BLK_S_OK)
			errx(1, "request %u has failed, or was answered twice", id);

		uint64_t ns = now_ns - ring->sent_ns[id];

		ring->requests[id].status = NO_STATUS;
		ring->tally->count++;
		ring->tally->total_ns += ns;
		ring->tally->max_ns = MAX(ring->tally->max_ns, ns);
		ring->vring.avail->ring[ring->next_avail++ % RING_SIZE] = id;
		ring->due_ns = now_ns + ring->think_ns;
	}
	if (again && ring->vring.avail->idx != ring->next_avail && now_ns >= ring->due_ns)
		offer(ring, now_ns);
	return count;
}
