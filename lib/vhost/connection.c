/* One front end, from its connection to its end: receiving messages, and answering them. */
#include "internal.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>

/* For the rest of a message that has begun, and for room to answer. */
#define PATIENCE_US (30 * 1000 * 1000)

/* How often a device that could not start, its file locked by another, say, tries again. */
#define RETRY_US (1000 * 1000)

static int receive_part_wait(struct vhost_connection *connection, struct vhost_message *message,
			     void *to, size_t length, struct error *err)
{
	int rc = socket_receive_wait(connection->fd, to, length, message->fds, &message->fd_count,
				     VHOST_MAX_FDS, PATIENCE_US);

	if (rc == -EMSGSIZE)
		return error_set(err, rc, "a message came with too many descriptors");
	return rc ? error_set(err, rc, "a message was cut short: %s", strerror(-rc)) : 0;
}

static int receive_wait(struct vhost_connection *connection, struct vhost_message *message,
			struct error *err)
{
	struct vhost_header *header = &message->header;

	if (receive_part_wait(connection, message, header, sizeof(*header), err))
		return err->code;
	if ((header->flags & VHOST_VERSION_MASK) != VHOST_VERSION)
		return error_set(err, -EPROTO, "the peer does not speak version 1 of vhost-user");
	if (header->size > sizeof(message->payload))
		return error_set(err, -EPROTO, "message %u claims to have %u bytes",
				 header->request, header->size);
	return header->size ? receive_part_wait(connection, message, &message->payload,
						header->size, err)
			    : 0;
}

static int reply_wait(struct vhost_connection *connection, struct vhost_message *message,
		      struct error *err)
{
	char bytes[sizeof(message->header) + sizeof(message->payload)];
	struct vhost_header *header = &message->header;

	header->flags = VHOST_VERSION | VHOST_IS_REPLY;
	memcpy(bytes, header, sizeof(*header));
	memcpy(bytes + sizeof(*header), &message->payload, header->size);

	int rc = socket_send_wait(connection->fd, bytes, sizeof(*header) + header->size,
				  &message->reply_fd, message->reply_fd >= 0, PATIENCE_US);

	return rc ? error_set(err, rc, "cannot answer message %u: %s", header->request,
			      strerror(-rc))
		  : 0;
}

/* A failure that the front end cannot be told of ends the connection. */
static int handle_and_reply_wait(struct vhost_connection *connection, struct vhost_message *message,
				 struct error *err)
{
	vhost_device_lock_wait(connection->device);

	int rc = message_handle_wait(connection, message, err);

	/* Before the reply, which a front end can keep waiting. */
	vhost_device_unlock(connection->device);
	if (message->header.flags & VHOST_NEED_REPLY &&
	    connection->protocol_features & BIT(VHOST_PROTOCOL_REPLY_ACK) &&
	    !message_expects_reply(message->header.request)) {
		if (rc)
			device_report(connection->device, err);
		rc = reply_with_number(message, rc != 0);
	}
	if (!rc && message->has_reply)
		rc = reply_wait(connection, message, err);

	/* Until the front end has the base, only the records say where a packed ring stands. */
	if (message->retiring && message->retiring->open) {
		if (!rc)
			virtq_retire_records(&message->retiring->virtq);
		ring_close(message->retiring);
	}
	return rc;
}

static int serve_message_wait(struct vhost_connection *connection, struct error *err)
{
	struct vhost_message message;

	memset(&message, 0, sizeof(message));
	message.reply_fd = -1;

	int rc = receive_wait(connection, &message, err);

	if (!rc)
		rc = handle_and_reply_wait(connection, &message, err);
	peer_fds_close_wait(message.fds, message.fd_count);
	close_fd(&message.reply_fd);
	return rc;
}

bool connection_is_alive(const struct vhost_connection *connection)
{
	return poll(&(struct pollfd){connection->fd, POLLRDHUP, 0}, 1, 0) == 0;
}

static bool has_message(const struct vhost_connection *connection)
{
	char byte;

	return recv(connection->fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT) > 0;
}

static uint64_t silence_limit_us(const struct vhost_connection *connection)
{
	return connection->start_failed || connection->sharing_unchecked ? RETRY_US : WAIT_FOREVER;
}

static int idle_wait(struct vhost_connection *connection)
{
	connection->is_idle = true;

	int events = fd_wait(connection->fd, POLLIN | POLLRDHUP, silence_limit_us(connection));

	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	connection->is_idle = false;
	return events;
}

/* Returns false where the front end has gone instead. */
static bool arrival_wait(struct vhost_connection *connection)
{
	struct vhost_device *device = connection->device;
	int events;

	while (!(events = idle_wait(connection))) {
		if (connection->sharing_unchecked)
			unshared_check(connection);
		if (!connection->start_failed)
			continue;
		vhost_device_lock_wait(device);
		connection->start_failed = false;
		vhost_device_resume_wait(device);
		vhost_device_unlock(device);
	}
	return events > 0 && has_message(connection);
}

/* Messages come in bursts, which need no trip through epoll. Receiving shares the thread. */
static bool next_message_wait(struct vhost_connection *connection)
{
	bool goes_on = !take_over_holds(TAKE_OVER_CONNECTIONS) && has_message(connection);

	return (goes_on || arrival_wait(connection)) && !connection->device->ref.going &&
	       !peer_is_lost(&connection->peer);
}

/* The in-flight records stay as they are, for a front end that comes back with them. */
static void disconnect_wait(struct vhost_connection *connection)
{
	struct vhost_device *device = connection->device;

	vhost_device_lock_wait(device);
	vhost_device_pause_wait(device);
	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++)
		if (connection->rings[i])
			ring_destroy_wait(connection->rings[i]);
	device->connection = NULL;
	condition_broadcast(&device->disconnected);
	if (device->ops->driver_gone)
		device->ops->driver_gone(device);
	vhost_device_unlock(device);

	peer_fds_close_wait(&connection->backend_fd, 1);
	peer_unmap_wait(&connection->inflight);
	peer_unmap_wait(&connection->memory.log);
	guest_memory_clear_wait(&connection->memory);
	free(connection);
}

/* Wakes the connection's fiber. The front end sees the end only once its rings have drained. */
static void memory_lost(struct peer *peer)
{
	struct vhost_connection *connection = container_of(peer, struct vhost_connection, peer);
	struct error err;

	error_set(
		&err, -EFAULT,
		"dropped the front end: memory that it shared has gone; its file has shrunk, or huge pages have run out");
	device_report(connection->device, &err);
	shutdown(connection->fd, SHUT_RD);
}

static unsigned connections;

struct vhost_connection *connection_create(struct vhost_device *device, int fd)
{
	struct vhost_connection *connection = zalloc(sizeof(*connection));

	/* A front end that reconnects keeps the configuration space from our predecessor. */
	*connection = (struct vhost_connection){.device = device,
						.number = connections++,
						.fd = fd,
						.backend_fd = -1,
						.peer.on_loss = memory_lost,
						.peer.wants_pinning = device->pins_memory,
						.memory.peer = &connection->peer,
						.config_stale = true};
	device->connection = connection;
	return connection;
}

void connection_keep_number(struct vhost_connection *connection, unsigned number)
{
	connection->number = number;
	connections = MAX(connections, number + 1);
}

static void serve_messages_wait(struct vhost_connection *connection)
{
	struct vhost_device *device = connection->device;
	struct error err;
	int rc = 0;

	while (!rc && next_message_wait(connection))
		rc = serve_message_wait(connection, &err);
	if (rc && !device->ref.going && !peer_is_lost(&connection->peer)) {
		error_prefix(&err, "dropped the front end");
		device_report(device, &err);
	}
	disconnect_wait(connection);
	log_info("%s: the front end has gone", device->name);
}

void connection_serve_wait(int fd, void *arg)
{
	struct vhost_device *device = arg;

	log_info("%s: a front end has connected", device->name);
	serve_messages_wait(connection_create(device, fd));
}

void connection_go_on_wait(int fd, void *arg)
{
	struct vhost_connection *connection = arg;

	(void)fd;
	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	/* The rings that were not running are taken as far as they go. */
	vhost_device_lock_wait(connection->device);
	vhost_device_resume_wait(connection->device);
	vhost_device_unlock(connection->device);
	serve_messages_wait(connection);
}
