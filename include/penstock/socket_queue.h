/*
 * A stream socket as a queue: placed, polled and parked like any other, whatever it speaks.
 *
 * The peer may stop at any byte, so nothing that waits for the peer is in the gate. A request that
 * is half received, and an answer that is half sent, are plain state that a pause leaves as it is.
 * Each poll moves a bounded number of bytes. Unless its reactor polls nothing else, it makes no
 * system call until epoll has reported that one would succeed.
 */
#pragma once

#include <penstock/control.h>
#include <penstock/queue.h>
#include <penstock/socket_rights.h>
#include <penstock/tls.h>
#include <sys/uio.h>

#define SOCKET_QUEUE_TURN_BYTES (512 * KiB) /* each way, in one poll */

/* Something to send. Its parts, of which either may be empty, are used up as they go. */
struct socket_message {
	struct iovec parts[2];
	struct list link;
};

struct socket_queue;

/* Unless they say otherwise, these run on the queue's reactor, within a poll. */
struct socket_queue_ops {
	/* Takes what socket_queue_receive() gives, and returns how many requests it has begun. */
	unsigned (*receive)(struct socket_queue *socket);
	void (*sent)(struct socket_queue *socket, struct socket_message *message);
	void (*trim)(struct queue *queue); /* as in queue_ops; outside a poll */
	/* Optional. It is leaving its reactor, and must queue whatever it has held back. */
	void (*detaching)(struct socket_queue *socket);
	/* Optional. Runs once, on the thread that ends it, before `ended` is signalled. */
	void (*ending)(struct socket_queue *socket);
	bool ends_at_hang_up; /* and leaves unread what the peer had sent before */
};

struct socket_queue {
	/* The reactor's. */
	struct queue queue;
	const struct socket_queue_ops *ops;
	int fd;
	struct tls *tls; /* the owner's to set before it first runs; or NULL */
	bool may_receive, may_send, has_hung_up; /* as epoll has said */
	bool is_finishing; /* it receives no more, and ends when all has been answered */
	bool has_progressed;
	size_t receivable_bytes; /* in this poll */

	struct list unsent;
	size_t unsent_bytes;
	struct socket_message inherited; /* what a predecessor had left unsent */
	struct iovec inherited_mapping;

	/* Received ahead of the protocol, so that one call brings many small requests. */
	uint32_t early_start, early_end;
	uint8_t early[16 * KiB];

	/* Descriptors that the peer has sent. Closing one can block, so that is left to a fiber. */
	unsigned stray_fd_count;
	int stray_fds[SOCKET_MAX_FDS];

	/* For any thread. */
	bool has_ended;
	struct completion ended;

	struct queue_ops queue_ops;
};

/* It begins paused, like any queue. `fd` is non-blocking, and stays the caller's. */
void socket_queue_init(struct socket_queue *socket, struct queue_group *group, unsigned index,
		       int fd, const struct socket_queue_ops *ops);

/* It is paused. What is unsent is dropped. */
void socket_queue_destroy_wait(struct socket_queue *socket);

/* After that, and with nothing held: the peer can make it take any time. */
void socket_queue_close_strays_wait(struct socket_queue *socket);

/* From any thread, and any number of times: no more is received, and `ended` is signalled. */
void socket_queue_end(struct socket_queue *socket);

static inline bool socket_queue_has_ended(const struct socket_queue *socket)
{
	return load_once(socket->has_ended);
}

/* From `receive`. Returns fewer bytes where no more can be had in this poll. */
size_t socket_queue_receive(struct socket_queue *socket, void *to, size_t length);

/* On its reactor. Messages go out in order, from the next poll on. */
void socket_queue_send(struct socket_queue *socket, struct socket_message *message);

/* Whether a packet has no room for another short message, so that `receive` had better return. */
bool socket_queue_has_full_packet(const struct socket_queue *socket);

/*
 * For TAKE_OVER_REQUESTS, and a socket with no TLS. Adds the keys `early`, `unsent`, `finishing`
 * and `ended`, where they have something to say. The descriptor is its owner's to pass, and so is
 * whatever socket_queue_receive() has given already.
 */
void socket_queue_save(const struct socket_queue *socket, json_t *state);

/*
 * Before anything is sent. The unsent bytes go out first, as one message for which `sent` is not
 * called: the requests that they answer need not pass. One that had ended ends here too.
 */
int socket_queue_adopt(struct socket_queue *socket, const json_t *state, struct error *err);
