/* The messages that concern the whole device: features, the configuration space, reset. */
#include "internal.h"

#include <linux/virtio_config.h>
#include <linux/virtio_ring.h>
#include <string.h>
#include <sys/socket.h>

#define COMMON_FEATURES                                                                           \
	(BIT(VIRTIO_F_VERSION_1) | BIT(VIRTIO_F_ANY_LAYOUT) | BIT(VIRTIO_F_RING_PACKED) |         \
	 BIT(VIRTIO_RING_F_INDIRECT_DESC) | BIT(VIRTIO_RING_F_EVENT_IDX) | BIT(VHOST_F_LOG_ALL) | \
	 BIT(VHOST_F_PROTOCOL_FEATURES))

#define COMMON_PROTOCOL_FEATURES                                                                  \
	(BIT(VHOST_PROTOCOL_MQ) | BIT(VHOST_PROTOCOL_LOG_SHMFD) | BIT(VHOST_PROTOCOL_REPLY_ACK) | \
	 BIT(VHOST_PROTOCOL_BACKEND_REQ) | BIT(VHOST_PROTOCOL_INFLIGHT_SHMFD) |                   \
	 BIT(VHOST_PROTOCOL_CONFIGURE_MEM_SLOTS))

/* Older versions of cloud-hypervisor ask for the configuration space at its place in a BAR. */
#define MISPLACED_CONFIG_OFFSET 0x100

static uint64_t offered_features(const struct vhost_device *device)
{
	return COMMON_FEATURES | device->features;
}

static uint64_t offered_protocol_features(const struct vhost_device *device)
{
	return COMMON_PROTOCOL_FEATURES |
	       (device->ops->read_config ? BIT(VHOST_PROTOCOL_CONFIG) : 0) |
	       (device->ops->driver_gone ? BIT(VHOST_PROTOCOL_RESET_DEVICE) : 0);
}

int handle_get_features(struct vhost_connection *connection, struct vhost_message *message,
			struct error *err)
{
	(void)err;
	return reply_with_number(message, offered_features(connection->device));
}

/* QEMU passes on all that its guest chose, so bits that we did not offer are no error. */
int handle_set_features_wait(struct vhost_connection *connection, struct vhost_message *message,
			     struct error *err)
{
	uint64_t features = message->payload.number & offered_features(connection->device);

	(void)err;
	if (features == connection->features)
		return 0;
	vhost_device_pause_wait(connection->device);
	connection->features = features;
	connection->memory.logging = features & BIT(VHOST_F_LOG_ALL);
	vhost_device_resume_wait(connection->device);
	return 0;
}

int handle_get_protocol_features(struct vhost_connection *connection, struct vhost_message *message,
				 struct error *err)
{
	(void)err;
	return reply_with_number(message, offered_protocol_features(connection->device));
}

int handle_set_protocol_features(struct vhost_connection *connection, struct vhost_message *message,
				 struct error *err)
{
	(void)err;
	connection->protocol_features =
		message->payload.number & offered_protocol_features(connection->device);
	return 0;
}

int handle_get_queue_num(struct vhost_connection *connection, struct vhost_message *message,
			 struct error *err)
{
	(void)connection, (void)err;
	return reply_with_number(message, VHOST_MAX_RINGS);
}

int handle_set_backend_req_fd(struct vhost_connection *connection, struct vhost_message *message,
			      struct error *err)
{
	int family;

	if (getsockopt(message->fds[0], SOL_SOCKET, SO_DOMAIN, &family,
		       &(socklen_t){sizeof(family)}) ||
	    family != AF_UNIX)
		return error_set(err, -EINVAL, "its descriptor must be a UNIX socket");

	int old_fd = connection->backend_fd;

	connection->backend_fd = take_fd(message);
	message->fds[0] = old_fd; /* to be closed with the message */
	return 0;
}

int handle_get_config(struct vhost_connection *connection, struct vhost_message *message,
		      struct error *err)
{
	struct vhost_device *device = connection->device;
	uint32_t offset = message->payload.config.offset, size = message->payload.config.size;
	_Alignas(uint64_t) uint8_t config[VHOST_CONFIG_SIZE] = {0};

	(void)err;
	if (offset == MISPLACED_CONFIG_OFFSET)
		offset = 0;
	if (!device->ops->read_config || !range_fits(offset, size, sizeof(config)))
		return reply_with_size(message, 0); /* which is how this one fails */
	device->ops->read_config(device, config);
	memcpy(message->payload.config.bytes, config + offset, size);
	connection->config_stale = false;
	return reply_with_size(message, PAYLOAD_THROUGH(config.flags) + size);
}

/* Nothing is negotiated again afterwards, so only the rings are forgotten. */
int handle_reset_wait(struct vhost_connection *connection, struct vhost_message *message,
		      struct error *err)
{
	(void)message, (void)err;
	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++) {
		struct vhost_ring *ring = connection->rings[i];

		if (!ring)
			continue;
		ring_stop_wait(ring);
		if (ring->open)
			virtq_retire_records(&ring->virtq);
		ring_close(ring);
		ring->enabled = false;
	}
	if (connection->device->ops->driver_gone)
		connection->device->ops->driver_gone(connection->device);
	return 0;
}

/* No answer is asked for: the front end reads the space again before it would give one. */
void announce_stale_config(struct vhost_connection *connection)
{
	struct vhost_header header = {VHOST_BACKEND_CONFIG_CHANGE, VHOST_VERSION, 0};

	/* A front end whose device is stopped would drop the message. */
	if (!connection->config_stale || !connection->device_started ||
	    connection->backend_fd < 0 ||
	    !(connection->protocol_features & BIT(VHOST_PROTOCOL_CONFIG)))
		return;
	if (send(connection->backend_fd, &header, sizeof(header), MSG_DONTWAIT | MSG_NOSIGNAL) > 0)
		connection->config_stale = false;
}

void vhost_device_config_changed(struct vhost_device *device)
{
	ASSERT_CONTROL_THREAD();
	if (!device->connection)
		return;
	device->connection->config_stale = true;
	announce_stale_config(device->connection);
}
