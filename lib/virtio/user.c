/*
 * The transport to a vhost-user back end: we are the front end.
 *
 * The back end gets one memfd, sealed so that it cannot be cut short under us, at an address that
 * says nothing of ours. An in-flight area is never kept, since every link begins with empty rings.
 */
#include <fcntl.h>
#include <linux/virtio_ids.h>
#include <penstock/peer_event.h>
#include <penstock/take_over.h>
#include <penstock/vhost_wire.h>
#include <penstock/virtio.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PATIENCE_S 30 /* for each message */
#define PATIENCE_US (PATIENCE_S * UINT64_C(1000000))
#define MEMORY_ADDRESS (4 * GiB)
#define MAX_RING_SIZE 16384

struct user_link {
	struct virtio_link link;
	int fd, backend_fd, memory_fd;
	int hangup_fd; /* a copy of `fd`, which a wait for a reply must be free to watch */
	uint64_t protocol_features;
	bool is_closing;
	struct watch hangup;
	struct crew listener; /* on `backend_fd` */
};

static struct user_link *user_of(struct virtio_link *link)
{
	return container_of(link, struct user_link, link);
}

static bool speaks(const struct user_link *user, unsigned protocol_feature)
{
	return user->protocol_features & BIT(protocol_feature);
}

/* Messages. */

struct request {
	enum vhost_request type;
	uint32_t size;
	union vhost_payload payload; /* the reply replaces it */
	const int *fd;
	int *reply_fd; /* for one that comes with the reply; the caller closes it */
};

static int explain(int rc, const struct request *request, struct error *err)
{
	if (rc == -ECONNRESET)
		return error_set(err, rc, "the back end closed the connection");
	if (rc == -ETIMEDOUT)
		return error_set(err, rc,
				 "the back end did not answer in %d s; it may be serving another "
				 "client on this socket",
				 PATIENCE_S);
	if (rc == -EPROTO)
		return error_set(err, rc, "the answer to message %u is not valid vhost-user",
				 request->type);
	return rc ? error_set(err, rc, "message %u failed: %s", request->type, strerror(-rc)) : 0;
}

static int send_wait(struct user_link *user, const struct request *request, uint32_t flags)
{
	struct vhost_header header = {request->type, VHOST_VERSION | flags, request->size};
	char bytes[sizeof(header) + sizeof(request->payload)];

	memcpy(bytes, &header, sizeof(header));
	memcpy(bytes + sizeof(header), &request->payload, request->size);
	return socket_send_wait(user->fd, bytes, sizeof(header) + request->size, request->fd,
				request->fd != NULL, PATIENCE_US);
}

static int receive_wait(struct user_link *user, struct request *request, uint32_t size)
{
	struct vhost_header header;
	unsigned fd_count = 0;
	int rc = socket_receive_wait(user->fd, &header, sizeof(header), request->reply_fd,
				     &fd_count, request->reply_fd != NULL, PATIENCE_US);

	if (rc)
		return rc;
	if (header.request != request->type || !(header.flags & VHOST_IS_REPLY) ||
	    header.size != size)
		return -EPROTO;
	return socket_receive_wait(user->fd, &request->payload, size, NULL, NULL, 0, PATIENCE_US);
}

static int ask_wait(struct user_link *user, struct request *request, uint32_t reply_size,
		    struct error *err)
{
	int rc = send_wait(user, request, 0) ?: receive_wait(user, request, reply_size);

	return explain(rc, request, err);
}

static int tell_wait(struct user_link *user, struct request *request, struct error *err)
{
	bool acknowledged = speaks(user, VHOST_PROTOCOL_REPLY_ACK);
	int rc = send_wait(user, request, acknowledged ? VHOST_NEED_REPLY : 0);

	if (rc || !acknowledged)
		return explain(rc, request, err);
	rc = receive_wait(user, request, sizeof(uint64_t));
	if (!rc && request->payload.number)
		return error_set(err, -EIO, "the back end refused message %u; see its log",
				 request->type);
	return explain(rc, request, err);
}

static int get_number_wait(struct user_link *user, enum vhost_request type, uint64_t *number,
			   struct error *err)
{
	struct request request = {.type = type};
	int rc = ask_wait(user, &request, sizeof(*number), err);

	*number = request.payload.number;
	return rc;
}

static int set_number_wait(struct user_link *user, enum vhost_request type, uint64_t number,
			   const int *fd, struct error *err)
{
	return tell_wait(
		user, &(struct request){type, sizeof(number), {.number = number}, .fd = fd}, err);
}

static int set_state_wait(struct user_link *user, enum vhost_request type,
			  const struct virtio_ring *ring, uint32_t value, struct error *err)
{
	struct vhost_ring_state state = {ring->index, value};

	return tell_wait(user, &(struct request){type, sizeof(state), .payload.state = state}, err);
}

/* What the back end says unasked. */

static void hung_up(struct watch *watch, uint32_t events)
{
	(void)events;
	watch_stop(watch);
	virtio_link_lose(&container_of(watch, struct user_link, hangup)->link, -ECONNRESET,
			 "the back end closed the connection");
}

/* One that comes during a take-over is left for the successor. */
static int receive_news_wait(const struct user_link *user, struct vhost_header *header)
{
	fd_wait(user->backend_fd, POLLIN, WAIT_FOREVER);
	if (!user->is_closing)
		take_over_yield_wait(TAKE_OVER_REQUESTS);
	return socket_receive_wait(user->backend_fd, header, sizeof(*header), NULL, NULL, 0,
				   WAIT_FOREVER);
}

/* Ends with the channel, which a back end need not keep open. */
static void listen_wait(void *arg)
{
	struct user_link *user = arg;
	struct {
		struct vhost_header header;
		uint32_t status[2];
	} message = {0};
	struct vhost_header *header = &message.header;
	int rc;

	while (!(rc = receive_news_wait(user, header)) &&
	       header->request == VHOST_BACKEND_CONFIG_CHANGE && !header->size) {
		if (header->flags & VHOST_NEED_REPLY) {
			header->flags = VHOST_VERSION | VHOST_IS_REPLY;
			header->size = sizeof(message.status);
			send(user->backend_fd, &message, sizeof(message),
			     MSG_DONTWAIT | MSG_NOSIGNAL);
		}
		user->link.config_changed = true;
		eventfd_write(user->link.news_fd, 1);
	}
	if (rc != -ECONNRESET)
		virtio_link_lose(&user->link, -EPROTO,
				 "the back end sent a request that was not agreed on");
}

static int open_backend_channel_wait(struct user_link *user, struct error *err)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		return error_set(err, -errno, "cannot create a socket: %m");
	user->backend_fd = ends[0];

	struct request request = {.type = VHOST_SET_BACKEND_REQ_FD, .fd = &ends[1]};
	int rc = tell_wait(user, &request, err);

	close(ends[1]);
	if (!rc)
		crew_add_wait(&user->listener, listen_wait, user);
	return rc;
}

/* Opening. */

static int connect_socket(struct user_link *user, struct error *err)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	size_t length = strlen(user->link.address);

	if (!length || length >= sizeof(address.sun_path))
		return error_set(err, -EINVAL, "a socket's path must have 1 to %zu bytes",
				 sizeof(address.sun_path) - 1);
	memcpy(address.sun_path, user->link.address, length);
	user->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (user->fd < 0 || connect(user->fd, (struct sockaddr *)&address, sizeof(address)))
		return error_set(err, -errno,
				 "cannot connect: %m; a vhost-user back end must listen there");
	return 0;
}

static int agree_on_protocol_wait(struct user_link *user, struct error *err)
{
	uint64_t wanted = BIT(VHOST_PROTOCOL_MQ) | BIT(VHOST_PROTOCOL_REPLY_ACK), offered;

	if (user->link.device_id != VIRTIO_ID_SCSI)
		wanted |= BIT(VHOST_PROTOCOL_CONFIG) | BIT(VHOST_PROTOCOL_BACKEND_REQ);
	if (user->link.keeps_records)
		wanted |= BIT(VHOST_PROTOCOL_INFLIGHT_SHMFD);
	if (get_number_wait(user, VHOST_GET_PROTOCOL_FEATURES, &offered, err) ||
	    set_number_wait(user, VHOST_SET_PROTOCOL_FEATURES, offered & wanted, NULL, err))
		return err->code;
	user->protocol_features = offered & wanted;
	return 0;
}

static int user_open_wait(struct virtio_link *link, struct error *err)
{
	struct user_link *user = user_of(link);
	uint64_t rings = link->device_id == VIRTIO_ID_SCSI ? 3 : 1;

	user->fd = user->hangup_fd = user->backend_fd = user->memory_fd = -1;
	if (connect_socket(user, err) ||
	    get_number_wait(user, VHOST_GET_FEATURES, &link->offered, err))
		return err->code;
	if (link->offered & BIT(VHOST_F_PROTOCOL_FEATURES) && agree_on_protocol_wait(user, err))
		return err->code;
	if (speaks(user, VHOST_PROTOCOL_MQ) &&
	    get_number_wait(user, VHOST_GET_QUEUE_NUM, &rings, err))
		return err->code;
	link->max_rings = MIN(rings, VHOST_MAX_RINGS);
	link->max_ring_size = MAX_RING_SIZE;
	if (tell_wait(user, &(struct request){.type = VHOST_SET_OWNER}, err))
		return err->code;
	return speaks(user, VHOST_PROTOCOL_BACKEND_REQ) ? open_backend_channel_wait(user, err) : 0;
}

static int user_negotiate_wait(struct virtio_link *link, struct error *err)
{
	link->features |= link->offered & BIT(VHOST_F_PROTOCOL_FEATURES);
	return set_number_wait(user_of(link), VHOST_SET_FEATURES, link->features, NULL, err);
}

static int user_read_config_wait(struct virtio_link *link, void *config, size_t size,
				 struct error *err)
{
	struct request request = {.type = VHOST_GET_CONFIG,
				  .size = offsetof(union vhost_payload, config.bytes) + size,
				  .payload.config.size = size};

	assert(size <= VHOST_CONFIG_SIZE);
	if (!speaks(user_of(link), VHOST_PROTOCOL_CONFIG))
		return error_set(err, -ENOTSUP,
				 "the back end has no configuration to read; is it a SCSI device?");
	if (ask_wait(user_of(link), &request, request.size, err))
		return err->code;
	memcpy(config, request.payload.config.bytes, size);
	return 0;
}

/* Starting. */

static bool make_memory(struct user_link *user)
{
	int fd = user->memory_fd = memfd_create("penstock-virtio", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	return fd >= 0 && !ftruncate(fd, (off_t)user->link.memory_size) &&
	       !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW);
}

static int user_share_wait(struct virtio_link *link, struct error *err)
{
	struct user_link *user = user_of(link);
	void *memory = MAP_FAILED;

	if (link->is_inherited || make_memory(user))
		memory = mmap(NULL, link->memory_size, PROT_READ | PROT_WRITE, MAP_SHARED,
			      user->memory_fd, 0);
	if (memory == MAP_FAILED)
		return error_set(err, -errno, "cannot create %zu MiB of shared memory: %m",
				 link->memory_size >> 20);
	link->memory = memory;
	link->memory_address = MEMORY_ADDRESS;

	struct request request = {
		.type = VHOST_SET_MEM_TABLE,
		.size = PAYLOAD_THROUGH(memory.regions[0]),
		.payload.memory = {.count = 1,
				   .regions = {{MEMORY_ADDRESS, link->memory_size, MEMORY_ADDRESS,
						0}}},
		.fd = &user->memory_fd,
	};

	return link->is_inherited ? 0 : tell_wait(user, &request, err);
}

/* The back end makes the area, and is given it back. All rings have the size of the last. */
static int give_records_wait(struct user_link *user, struct error *err)
{
	const struct virtio_ring *last =
		container_of(user->link.rings.prev, struct virtio_ring, link);
	int fd = -1;
	struct request request = {
		.type = VHOST_GET_INFLIGHT_FD,
		.size = PAYLOAD_THROUGH(inflight),
		.payload.inflight = {.ring_count = last->index + 1, .ring_size = last->size},
		.reply_fd = &fd,
	};
	int rc = ask_wait(user, &request, request.size, err);

	if (!rc && fd >= 0) {
		request = (struct request){VHOST_SET_INFLIGHT_FD, request.size, request.payload,
					   .fd = &fd};
		rc = tell_wait(user, &request, err);
	}
	close_fd(&fd);
	return rc;
}

static int hand_over_wait(struct user_link *user, struct virtio_ring *ring, struct error *err)
{
	const struct virtio_link *link = &user->link;
	uint32_t base = ring->packed ? (uint32_t)ring->next_used << 16 | ring->next_used : 0;
	struct request addresses = {
		.type = VHOST_SET_VRING_ADDR,
		.size = PAYLOAD_THROUGH(addresses),
		.payload.addresses = {.index = ring->index,
				      .descriptors =
					      virtio_link_address_of(link, ring->descriptors),
				      .device = virtio_link_address_of(link, ring->device),
				      .driver = virtio_link_address_of(link, ring->driver)},
	};

	ring->kick_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	ring->call_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (ring->kick_fd < 0 || ring->call_fd < 0)
		return error_set(err, -errno, "cannot create an eventfd: %m");
	/* We made it, but from now on the back end can make a write to it block. */
	if (peer_event_accept(ring->kick_fd, err) ||
	    set_state_wait(user, VHOST_SET_VRING_NUM, ring, ring->size, err) ||
	    set_state_wait(user, VHOST_SET_VRING_BASE, ring, base, err) ||
	    tell_wait(user, &addresses, err) ||
	    set_number_wait(user, VHOST_SET_VRING_CALL, ring->index, &ring->call_fd, err))
		return err->code;
	return set_number_wait(user, VHOST_SET_VRING_KICK, ring->index, &ring->kick_fd, err);
}

static int start_rings_wait(struct user_link *user, struct error *err)
{
	struct virtio_link *link = &user->link;
	struct virtio_ring *ring;
	uint64_t unused;

	if (speaks(user, VHOST_PROTOCOL_INFLIGHT_SHMFD) && give_records_wait(user, err))
		return err->code;
	list_for_each(ring, &link->rings, link)
		if (hand_over_wait(user, ring, err))
			return err->code;
	list_for_each(ring, &link->rings, link)
		if (link->features & BIT(VHOST_F_PROTOCOL_FEATURES) &&
		    set_state_wait(user, VHOST_SET_VRING_ENABLE, ring, 1, err))
			return err->code;
	/* Where nothing is acknowledged, this answer shows that all of it has been dealt with. */
	return get_number_wait(user, VHOST_GET_FEATURES, &unused, err);
}

static int user_start_wait(struct virtio_link *link, struct error *err)
{
	struct user_link *user = user_of(link);

	if (!link->is_inherited && start_rings_wait(user, err))
		return err->code;
	if (link->is_inherited && user->backend_fd >= 0)
		crew_add_wait(&user->listener, listen_wait, user);
	user->hangup.ready = hung_up;
	user->hangup_fd = fcntl(user->fd, F_DUPFD_CLOEXEC, 0);

	int rc = user->hangup_fd < 0 ? -errno
				     : watch_start(&user->hangup, user->hangup_fd, EPOLLRDHUP);

	return rc ? error_set(err, rc, "cannot watch the socket: %s", strerror(-rc)) : 0;
}

/* Closing. */

static void user_interrupt(struct virtio_link *link)
{
	if (user_of(link)->fd >= 0)
		shutdown(user_of(link)->fd, SHUT_RDWR);
}

static int unmap(void *arg)
{
	const struct virtio_link *link = arg;

	return munmap(link->memory, link->memory_size);
}

static int user_close_wait(struct virtio_link *link)
{
	struct user_link *user = user_of(link);

	user->is_closing = true;
	watch_stop(&user->hangup);
	close_fd(&user->hangup_fd);
	user_interrupt(link);
	if (user->backend_fd >= 0)
		shutdown(user->backend_fd, SHUT_RDWR);
	crew_finish_wait(&user->listener);
	peer_fds_close_wait((int[]){user->fd, user->backend_fd}, 2);
	if (link->memory)
		blocking_call_wait(unmap, link);
	return user->memory_fd;
}

/*
 * The kernel refuses this seal while any process has the memory mapped for writing, and while any
 * of its pages is held for I/O, as by the writes that outlive a killed process.
 */
static int seal(void *fd)
{
	return fcntl(*(int *)fd, F_ADD_SEALS, F_SEAL_WRITE) ? -errno : 0;
}

bool virtio_fence_wait(int fence_fd)
{
	return blocking_call_wait(seal, &fence_fd) != -EBUSY;
}

/* A take-over. */

static void user_save(const struct virtio_link *link, json_t *state)
{
	const struct user_link *user = container_of(link, struct user_link, link);

	json_object_update_new(state,
			       json_pack("{so so so sI}", "fd", take_over_give_fd(user->fd),
					 "backend", take_over_give_fd(user->backend_fd), "memory",
					 take_over_give_fd(user->memory_fd), "protocol_features",
					 (json_int_t)user->protocol_features));
}

static void user_adopt(struct virtio_link *link, const json_t *state)
{
	struct user_link *user = user_of(link);

	user->fd = take_over_fd(json_object_get(state, "fd"));
	user->backend_fd = take_over_fd(json_object_get(state, "backend"));
	user->memory_fd = take_over_fd(json_object_get(state, "memory"));
	user->hangup_fd = -1;
	user->protocol_features = json_integer_value(json_object_get(state, "protocol_features"));
}

static bool user_loops_back(const struct virtio_link *link)
{
	return listeners_have_other_end(container_of(link, struct user_link, link)->fd);
}

const struct virtio_transport virtio_user = {
	.name = "user",
	.link_size = sizeof(struct user_link),
	.open_wait = user_open_wait,
	.negotiate_wait = user_negotiate_wait,
	.read_config_wait = user_read_config_wait,
	.share_wait = user_share_wait,
	.start_wait = user_start_wait,
	.interrupt = user_interrupt,
	.close_wait = user_close_wait,
	.save = user_save,
	.adopt = user_adopt,
	.loops_back = user_loops_back,
};
