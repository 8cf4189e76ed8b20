/* One client, from its connection to its end: receiving commands, and answering them. */
#include "internal.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

/* For the rest of a message that has begun, and for room to answer. */
#define PATIENCE_US (UINT64_C(30) * 1000 * 1000)

_Static_assert(offsetof(struct vfio_user_message, bytes) == sizeof(struct vfio_user_header),
	       "a message is sent in one piece");

/* -ECONNRESET is a client that has simply gone. */
static int receive_wait(int fd, struct vfio_user_message *message, struct error *err)
{
	struct vfio_user_header *header = &message->header;
	int rc = socket_receive_wait(fd, header, sizeof(*header), message->fds, &message->fd_count,
				     MAX_FDS, WAIT_FOREVER);

	if (!rc) {
		message->size = header->size - sizeof(*header);
		if (message->size > sizeof(message->bytes))
			return error_set(err, -EPROTO, "command %u claims to have %u bytes",
					 header->command, header->size);
		if (header->flags & VFIO_USER_TYPE_MASK)
			return error_set(err, -EPROTO, "it sent a message that is no command");
		rc = socket_receive_wait(fd, message->bytes, message->size, message->fds,
					 &message->fd_count, MAX_FDS, PATIENCE_US);
	}
	if (rc == -EMSGSIZE)
		return error_set(err, rc, "a command came with too many descriptors");
	return rc ? error_set(err, rc, "a command was cut short: %s", strerror(-rc)) : 0;
}

static int reply_wait(int fd, struct vfio_user_message *message, int status, struct error *err)
{
	struct vfio_user_header *header = &message->header;

	header->size = sizeof(*header) + (status ? 0 : message->reply_size);
	header->flags = VFIO_USER_TYPE_REPLY | (status ? VFIO_USER_ERROR : 0);
	header->error = -status;

	int rc = socket_send_wait(fd, message, header->size, &message->reply_fd,
				  !status && message->reply_fd >= 0, PATIENCE_US);

	return rc ? error_set(err, rc, "cannot answer command %u: %s", header->command,
			      strerror(-rc))
		  : 0;
}

static int answer_wait(struct vfio_user_client *client, struct error *err)
{
	struct vfio_user_server *server = client->server;
	struct vfio_user_message *message = &client->message;
	int status = vfio_user_handle_wait(client, message, err);

	if (status == -EPROTO)
		return status;
	if (status)
		log_limited(&server->log_limit, LOG_LEVEL_WARNING, "%s: refused command %u: %s",
			    server->path, message->header.command, err->message);
	return message->header.flags & VFIO_USER_NO_REPLY
		       ? 0
		       : reply_wait(client->fd, message, status, err);
}

static int serve_command_wait(struct vfio_user_client *client, struct error *err)
{
	struct vfio_user_message *message = &client->message;

	message->fd_count = 0;
	message->reply_size = 0;
	message->reply_fd = -1;

	int rc = receive_wait(client->fd, message, err) ?: answer_wait(client, err);

	peer_fds_close_wait(message->fds, message->fd_count);
	return rc;
}

/*
 * Returns when a message has begun to arrive, and may be read. A take-over lets doorbells through
 * for as long as requests flow, or a guest's wait would begin a step sooner.
 */
static void next_message_wait(struct vfio_user_client *client)
{
	struct vfio_user_server *server = client->server;
	struct __attribute__((packed)) {
		struct vfio_user_header header;
		struct vfio_user_access access;
		uint32_t value;
	} next;
	ssize_t count;

	client->is_at_rest = true;
	condition_broadcast(&server->came_to_rest);
	take_over_yield_wait(TAKE_OVER_REQUESTS);
	while ((count = recv(client->fd, &next, sizeof(next), MSG_PEEK | MSG_DONTWAIT)) < 0 &&
	       errno == EAGAIN && fd_wait(client->fd, POLLIN, WAIT_FOREVER) > 0 &&
	       take_over_holds(TAKE_OVER_CONNECTIONS))
		;

	bool is_doorbell = count == sizeof(next) && next.header.size == sizeof(next) &&
			   next.header.command == VFIO_USER_REGION_WRITE &&
			   next.access.region == VFIO_PCI_BAR0_REGION_INDEX &&
			   next.access.offset >= server->doorbell_offset;

	take_over_yield_wait(is_doorbell ? TAKE_OVER_REQUESTS : TAKE_OVER_CONNECTIONS);
	client->is_at_rest = false;
}

/* A file for each client, since one that has gone may still have the last mapped. */
static int create_bar_file(struct vfio_user_client *client)
{
	client->bar_fd = memfd_create("bar0", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	return client->bar_fd < 0 || ftruncate(client->bar_fd, client->server->bar_size) ||
	       fcntl(client->bar_fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
}

/* One that a predecessor has handed over has its file already. */
static int open_mappable(struct vfio_user_client *client, struct error *err)
{
	struct vfio_user_server *server = client->server;
	void *mapped = MAP_FAILED;

	if (!server->mappable_size)
		return 0;
	if (client->bar_fd >= 0 || !create_bar_file(client))
		mapped = mmap(NULL, server->bar_size, PROT_READ | PROT_WRITE, MAP_SHARED,
			      client->bar_fd, 0);
	if (mapped == MAP_FAILED)
		return error_set(err, -errno, "cannot create the memory of BAR 0: %m");
	server->mapped = (char *)mapped + server->mappable_offset;
	return 0;
}

static void memory_lost(struct peer *peer)
{
	struct vfio_user_client *client = container_of(peer, struct vfio_user_client, peer);

	log_limited(&client->server->log_limit, LOG_LEVEL_ERROR,
		    "%s: dropped the client: it has taken away memory that it had shared",
		    client->server->path);
	shutdown(client->fd, SHUT_RDWR);
}

struct vfio_user_client *vfio_user_client_create(struct vfio_user_server *server, int fd)
{
	struct vfio_user_client *client = zalloc_aligned(sizeof(*client));

	client->server = server;
	client->fd = fd;
	client->bar_fd = -1;
	client->peer.on_loss = memory_lost;
	client->peer.wants_pinning = server->pins_memory;
	client->memory.peer = &client->peer;
	vfio_user_config_reset(client);
	server->client = client;
	server->memory = &client->memory;
	return client;
}

int vfio_user_client_open_wait(struct vfio_user_client *client, const json_t *saved,
			       struct error *err)
{
	struct vfio_user_server *server = client->server;

	return vfio_user_interrupts_open(&client->interrupts, err)
		       ?: open_mappable(client, err)
		       ?: server->ops->connect_wait(server, saved, err);
}

/* `fault` is NULL for one that has simply gone. */
static void destroy_client_wait(struct vfio_user_client *client, const struct error *fault)
{
	struct vfio_user_server *server = client->server;

	if (fault)
		log_limited(&server->log_limit, LOG_LEVEL_ERROR, "%s: dropped the client: %s",
			    server->path, fault->message);
	vfio_user_interrupts_close(&client->interrupts);
	if (server->mapped)
		munmap((char *)server->mapped - server->mappable_offset, server->bar_size);
	close_fd(&client->bar_fd);
	server->mapped = NULL;
	server->memory = NULL;
	server->client = NULL;
	condition_broadcast(&server->came_to_rest);
	guest_memory_clear_wait(&client->memory);
	free(client);
}

void vfio_user_client_serve_wait(int fd, void *arg)
{
	struct vfio_user_client *client = arg;
	struct vfio_user_server *server = client->server;
	struct error err;
	int rc = 0;

	(void)fd;
	while (!rc) {
		next_message_wait(client);
		rc = serve_command_wait(client, &err);
	}
	client->closing = true;
	server->ops->disconnect_wait(server);
	log_info("%s: the client has gone", server->path);
	destroy_client_wait(client, rc == -ECONNRESET ? NULL : &err);
}

static void serve_wait(int fd, void *arg)
{
	struct vfio_user_client *client = vfio_user_client_create(arg, fd);
	struct error err;

	if (vfio_user_client_open_wait(client, NULL, &err)) {
		destroy_client_wait(client, &err);
		return;
	}
	log_info("%s: a client has connected", client->server->path);
	vfio_user_client_serve_wait(fd, client);
}

int vfio_user_listen(struct vfio_user_server *server, struct error *err)
{
	ASSERT_CONTROL_THREAD();

	struct listener_options options = {
		.path = server->path,
		.one_at_a_time = true,
		.serve_wait = serve_wait,
		.arg = server,
	};

	assert(server->vector_count && server->vector_count <= VFIO_USER_MAX_VECTORS);
	if (listener_open(&options, &server->listener, err))
		return err->code;

	AUTO_FREE char *name = path_absolute(server->path);

	take_over_add(&server->part, &vfio_user_take_over, name);
	return 0;
}

bool vfio_user_is_inherited(const struct vfio_user_server *server)
{
	AUTO_FREE char *name = path_absolute(server->path);

	return take_over_inherited(vfio_user_take_over.kind, name);
}

void vfio_user_close_wait(struct vfio_user_server *server)
{
	take_over_remove(&server->part);
	listener_close_wait(server->listener);
	server->listener = NULL;
}
