/* A stream socket on its reactor: receiving, sending, and the edges that say when either can. */
#include "internal.h"

#include <penstock/socket_queue.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define PARTS_PER_SEND 128

/*
 * TCP cuts a longer send wherever a packet is full, and a peer that has read half a message may
 * break off its batch there. So short messages go a packet's worth at a time, which fits at any
 * usual MTU.
 */
#define PACKET_BYTES (61 * KiB)
#define SHORT_MESSAGE_BYTES (PACKET_BYTES / 4)

static struct socket_queue *socket_of(struct queue *queue)
{
	return container_of(queue, struct socket_queue, queue);
}

void socket_queue_end(struct socket_queue *socket)
{
	if (__atomic_exchange_n(&socket->has_ended, true, __ATOMIC_RELAXED))
		return;
	if (socket->ops->ending)
		socket->ops->ending(socket);
	completion_signal(&socket->ended);
}

/* Receiving. */

static size_t take_early(struct socket_queue *socket, void *to, size_t length)
{
	size_t count = MIN(length, socket->early_end - socket->early_start);

	memcpy(to, socket->early + socket->early_start, count);
	socket->early_start += count;
	return count;
}

static void keep_stray_fds(struct socket_queue *socket, const struct cmsghdr *header)
{
	if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
		return;
	socket->stray_fd_count =
		MIN((header->cmsg_len - CMSG_LEN(0)) / sizeof(int), SOCKET_MAX_FDS);
	memcpy(socket->stray_fds, CMSG_DATA(header), socket->stray_fd_count * sizeof(int));
}

static ssize_t receive_plain(struct socket_queue *socket, struct iovec *iov, size_t count)
{
	union socket_rights rights;
	struct msghdr message = {.msg_iov = iov,
				 .msg_iovlen = count,
				 .msg_control = &rights,
				 .msg_controllen = sizeof(rights)};
	ssize_t result = recvmsg(socket->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	if (result > 0 && message.msg_controllen)
		keep_stray_fds(socket, &rights.header);
	return result;
}

/* Straight to its place, and what follows it into `early`, which is empty. */
static size_t receive_more(struct socket_queue *socket, void *to, size_t length)
{
	size_t direct = MIN(length, socket->receivable_bytes);
	size_t ahead = direct == length ? sizeof(socket->early) : 0;
	struct iovec iov[] = {{to, direct}, {socket->early, ahead}};
	ssize_t result = socket->tls ? tls_readv(socket->tls, socket->fd, iov, ARRAY_SIZE(iov))
				     : receive_plain(socket, iov, ARRAY_SIZE(iov));
	size_t count = MAX(result, 0);

	if ((result < 0 && errno != EAGAIN) || socket->stray_fd_count) {
		socket->may_receive = false;
		socket_queue_end(socket);
		return 0;
	}
	/* No edge follows the last bytes of a peer that has hung up. */
	socket->may_receive = count == direct + ahead || (count && socket->has_hung_up);
	socket->is_finishing |= !result;
	socket->has_progressed |= count > 0;
	socket->receivable_bytes -= MIN(count, socket->receivable_bytes);
	socket->early_start = 0;
	socket->early_end = count - MIN(count, direct);
	return MIN(count, direct);
}

size_t socket_queue_receive(struct socket_queue *socket, void *to, size_t length)
{
	size_t count = take_early(socket, to, length);

	if (count < length && socket->may_receive && socket->receivable_bytes)
		count += receive_more(socket, (char *)to + count, length - count);
	return count;
}

/* Sending. */

static size_t length_of(const struct socket_message *message)
{
	return message->parts[0].iov_len + message->parts[1].iov_len;
}

void socket_queue_send(struct socket_queue *socket, struct socket_message *message)
{
	list_append(&socket->unsent, &message->link);
	socket->unsent_bytes += length_of(message);
	queue_wake(&socket->queue);
}

static bool would_be_cut(const struct socket_message *message, size_t offset)
{
	size_t length = length_of(message);

	return length <= SHORT_MESSAGE_BYTES && offset <= PACKET_BYTES &&
	       offset + length > PACKET_BYTES;
}

bool socket_queue_has_full_packet(const struct socket_queue *socket)
{
	return socket->unsent_bytes &&
	       would_be_cut(container_of(socket->unsent.prev, struct socket_message, link),
			    socket->unsent_bytes);
}

/* Describes one turn's worth, and returns its length. */
static size_t gather_unsent(struct socket_queue *socket, struct msghdr *turn)
{
	struct socket_message *message;
	size_t bytes = 0;

	list_for_each(message, &socket->unsent, link) {
		if (would_be_cut(message, bytes))
			break;
		for (unsigned i = 0; i < ARRAY_SIZE(message->parts); i++) {
			struct iovec part = message->parts[i];

			/* The slack lets a turn's worth of data go with its headers. */
			part.iov_len = MIN(part.iov_len, SOCKET_QUEUE_TURN_BYTES + KiB - bytes);
			bytes += part.iov_len;
			if (part.iov_len)
				turn->msg_iov[turn->msg_iovlen++] = part;
			if (turn->msg_iovlen == PARTS_PER_SEND || bytes >= SOCKET_QUEUE_TURN_BYTES)
				return bytes;
		}
	}
	return bytes;
}

static void use_up(struct socket_queue *socket, size_t bytes)
{
	struct socket_message *message;

	socket->unsent_bytes -= bytes;
	list_for_each_safe(message, &socket->unsent, link) {
		for (unsigned i = 0; i < ARRAY_SIZE(message->parts); i++) {
			struct iovec *part = &message->parts[i];
			size_t count = MIN(part->iov_len, bytes);

			if (count)
				part->iov_base = (char *)part->iov_base + count;
			part->iov_len -= count;
			bytes -= count;
		}
		if (length_of(message))
			return;
		list_remove(&message->link);
		if (likely(message != &socket->inherited))
			socket->ops->sent(socket, message);
		else
			lazy_discard(socket->inherited_mapping.iov_base,
				     socket->inherited_mapping.iov_len);
	}
}

static void send_some(struct socket_queue *socket)
{
	if (!socket->unsent_bytes || !socket->may_send)
		return;

	struct iovec iov[PARTS_PER_SEND];
	struct msghdr turn = {.msg_iov = iov};
	size_t length = gather_unsent(socket, &turn);
	ssize_t count = tls_writev(socket->tls, socket->fd, iov, turn.msg_iovlen);

	socket->may_send = count == (ssize_t)length;
	if (count > 0) {
		socket->has_progressed = true;
		/* The peer needs a while to read so much, so its next request comes later. */
		socket->queue.spin.extra_wake_ups = count > (ssize_t)PACKET_BYTES;
		use_up(socket, count);
	} else if (errno != EAGAIN) {
		socket_queue_end(socket);
	}
}

/* The queue. */

static unsigned poll_socket(struct queue *queue)
{
	struct socket_queue *socket = socket_of(queue);
	unsigned count = 0;

	socket->has_progressed = false;
	/* Asking epoll first would only add a system call to the request's time. */
	socket->may_receive |= poller_is_alone(&queue->poller);
	socket->receivable_bytes = SOCKET_QUEUE_TURN_BYTES;
	if (!socket->is_finishing && !socket_queue_has_ended(socket))
		count = socket->ops->receive(socket);
	send_some(socket);
	if (socket->is_finishing && !queue->gate.inside && !socket->unsent_bytes)
		socket_queue_end(socket);
	if (socket->has_progressed && !count)
		spin_found(&queue->spin);
	return count;
}

/* Moving bytes is work for the reactor, even where it begins no request. */
static unsigned poll_and_expect(struct poller *poller)
{
	struct socket_queue *socket = container_of(poller, struct socket_queue, queue.poller);
	unsigned count = queue_poll(poller);

	if (socket->has_progressed && !socket->queue.gate.inside)
		queue_answered(&socket->queue);
	return MAX(count, socket->has_progressed);
}

/* A poll that has achieved nothing will achieve no more before an edge or an answer. */
static bool enable_kicks(struct queue *queue)
{
	return socket_of(queue)->has_progressed;
}

static void disable_kicks(struct queue *queue)
{
	(void)queue;
}

static void became_ready(struct watch *watch, uint32_t events)
{
	struct socket_queue *socket = container_of(watch, struct socket_queue, queue.kick);
	bool could_send = socket->may_send;

	socket->has_hung_up |= !!(events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR));
	socket->may_receive |= events & EPOLLIN || socket->has_hung_up;
	socket->may_send |= !!(events & (EPOLLOUT | EPOLLHUP | EPOLLERR));
	if (socket->has_hung_up && socket->ops->ends_at_hang_up)
		socket_queue_end(socket);
	if (socket->may_receive || !could_send) {
		queue_count(&socket->queue, kicks, 1);
		queue_wake(&socket->queue);
	}
}

/* A new watch reports whatever is ready already, but for what a TLS session holds. */
static void attach(struct queue *queue)
{
	struct socket_queue *socket = socket_of(queue);

	socket->may_receive |= socket->tls != NULL;
	if (watch_start(&queue->kick, socket->fd, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET))
		socket_queue_end(socket);
}

/* This may be the last chance. */
static void detach(struct queue *queue)
{
	struct socket_queue *socket = socket_of(queue);

	if (socket->ops->detaching)
		socket->ops->detaching(socket);
	while (socket->unsent_bytes && socket->may_send)
		send_some(socket);
}

void socket_queue_init(struct socket_queue *socket, struct queue_group *group, unsigned index,
		       int fd, const struct socket_queue_ops *ops)
{
	*socket = (struct socket_queue){
		.ops = ops,
		.fd = fd,
		.queue_ops = {.attach = attach,
			      .poll = poll_socket,
			      .enable_kicks = enable_kicks,
			      .disable_kicks = disable_kicks,
			      .detach = detach,
			      .trim = ops->trim},
	};
	list_init(&socket->unsent);
	queue_init(&socket->queue, group, index, &socket->queue_ops);
	socket->queue.poller.poll = poll_and_expect;
	socket->queue.kick.ready = became_ready;
}

void socket_queue_destroy_wait(struct socket_queue *socket)
{
	socket_queue_end(socket);
	completion_wait(&socket->ended);
	queue_destroy_wait(&socket->queue);
	if (socket->inherited_mapping.iov_base)
		lazy_unmap(socket->inherited_mapping.iov_base, socket->inherited_mapping.iov_len);
}

void socket_queue_close_strays_wait(struct socket_queue *socket)
{
	peer_fds_close_wait(socket->stray_fds, socket->stray_fd_count);
}
