/* The messages that concern one ring. Any of them may be the first to mention it. */
#include "internal.h"

#include <sys/eventfd.h>

int handle_set_vring_num(struct vhost_connection *connection, struct vhost_message *message,
			 struct error *err)
{
	struct vhost_ring_state state = message->payload.state;
	struct vhost_ring *ring = ring_get(connection, state.index, err);

	if (!ring)
		return err->code;
	if (!state.value || state.value > VIRTQ_MAX_SIZE)
		return error_set(err, -EINVAL, "a ring cannot have %u entries", state.value);
	ring->size = state.value;
	return 0;
}

int handle_set_vring_base(struct vhost_connection *connection, struct vhost_message *message,
			  struct error *err)
{
	struct vhost_ring *ring = ring_get(connection, message->payload.state.index, err);

	if (!ring)
		return err->code;
	ring->base = message->payload.state.value;
	return 0;
}

/* The address for logging is not kept: what we write is logged at the address that it has. */
int handle_set_vring_addr_wait(struct vhost_connection *connection, struct vhost_message *message,
			       struct error *err)
{
	const struct vhost_ring_addresses *addresses = &message->payload.addresses;
	struct vhost_ring *ring = ring_get(connection, addresses->index, err);

	if (!ring)
		return err->code;
	ring_halt_wait(ring);
	ring->descriptors_address = addresses->descriptors;
	ring->driver_address = addresses->driver;
	ring->device_address = addresses->device;
	ring_run_wait(ring);
	return 0;
}

int handle_get_vring_base_wait(struct vhost_connection *connection, struct vhost_message *message,
			       struct error *err)
{
	struct vhost_ring *ring = ring_get(connection, message->payload.state.index, err);

	if (!ring)
		return err->code;
	ring_stop_wait(ring);
	message->retiring = ring;
	message->payload.state.value = ring->base;
	return reply_with_size(message, sizeof(message->payload.state));
}

int handle_set_vring_enable_wait(struct vhost_connection *connection, struct vhost_message *message,
				 struct error *err)
{
	struct vhost_ring *ring = ring_get(connection, message->payload.state.index, err);

	if (!ring)
		return err->code;
	ring->enabled = message->payload.state.value;
	if (!ring->enabled)
		ring_halt_wait(ring);
	ring_run_wait(ring);
	return 0;
}

/* For SET_VRING_KICK, _CALL and _ERR. *fd is -1 where the front end says that it has none. */
static struct vhost_ring *take_ring_fd(struct vhost_connection *connection,
				       struct vhost_message *message, int *fd, struct error *err)
{
	bool has_fd = !(message->payload.number & VHOST_RING_NO_FD);

	if (message->fd_count != has_fd) {
		error_set(err, -EINVAL, "%u descriptors came, and %d should have",
			  message->fd_count, has_fd);
		return NULL;
	}
	if (has_fd && peer_event_accept(message->fds[0], err))
		return NULL;
	*fd = take_fd(message);
	return ring_get(connection, message->payload.number & VHOST_RING_INDEX_MASK, err);
}

int handle_set_vring_kick_wait(struct vhost_connection *connection, struct vhost_message *message,
			       struct error *err)
{
	int fd;
	struct vhost_ring *ring = take_ring_fd(connection, message, &fd, err);

	if (!ring)
		return err->code;

	bool gets_kicks = fd >= 0;

	/* With one that stays silent, the queue parks like any other, and a timer rechecks it. */
	if (!gets_kicks && (fd = eventfd(0, EFD_CLOEXEC)) < 0)
		return error_set(err, -errno, "cannot make an eventfd: %m");
	ring_halt_wait(ring);
	close_fd(&ring->queue.kick_fd);
	ring->queue.kick_fd = fd;
	ring->gets_kicks = gets_kicks;
	ring->queue.least_poll_us = gets_kicks ? 0 : RECHECK_PERIOD_US / 2;
	ring->started = true;
	ring_run_wait(ring);
	return 0;
}

struct swap {
	int *place;
	int fd;
};

static void swap_fd(void *arg)
{
	struct swap *swap = arg;
	int old = *swap->place;

	*swap->place = swap->fd;
	swap->fd = old;
}

/* With no drain, since a front end may do this each time that its guest masks an interrupt. */
static void replace_fd_wait(struct vhost_ring *ring, struct swap swap)
{
	queue_call_wait(&ring->queue, swap_fd, &swap);
	close_fd(&swap.fd);
}

int handle_set_vring_call_wait(struct vhost_connection *connection, struct vhost_message *message,
			       struct error *err)
{
	int fd;
	struct vhost_ring *ring = take_ring_fd(connection, message, &fd, err);

	if (!ring)
		return err->code;
	replace_fd_wait(ring, (struct swap){&ring->call_fd, fd});
	if (ring->open) /* the last interrupt may have gone to the old one */
		peer_event_signal(fd);
	return 0;
}

int handle_set_vring_err_wait(struct vhost_connection *connection, struct vhost_message *message,
			      struct error *err)
{
	int fd;
	struct vhost_ring *ring = take_ring_fd(connection, message, &fd, err);

	if (!ring)
		return err->code;
	replace_fd_wait(ring, (struct swap){&ring->error_fd, fd});
	return 0;
}
