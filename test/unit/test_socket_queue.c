/* How a socket queue divides its messages among sends. The socket keeps each send apart. */
#include "support/test.h"

#include <penstock/socket_queue.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define MESSAGES 40
#define LONGEST (32 * KiB)

static uint8_t stream[MESSAGES * LONGEST], received[sizeof(stream)];

static unsigned receive_nothing(struct socket_queue *socket)
{
	(void)socket;
	return 0;
}

static void forget(struct socket_queue *socket, struct socket_message *message)
{
	(void)socket;
	(void)message;
}

static const struct socket_queue_ops ops = {.receive = receive_nothing, .sent = forget};

struct outcome {
	size_t first_send, cut_messages;
	unsigned fills_packet; /* the number of messages that did, or 0 */
};

static struct outcome send_all_wait(size_t length, unsigned count)
{
	static struct socket_message messages[MESSAGES];
	static struct socket_queue socket;
	struct outcome outcome = {0};
	struct queue_group group;
	int fds[2];

	random_fill(stream, count * length);
	CHECK_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, fds), 0);
	CHECK_EQ(queue_group_init(&group, "g", NULL, NULL), 0);
	socket_queue_init(&socket, &group, 0, fds[0], &ops);
	for (unsigned i = 0; i < count; i++) {
		uint8_t *header = stream + i * length;

		messages[i] = (struct socket_message){{{header, 8}, {header + 8, length - 8}}, {0}};
		socket_queue_send(&socket, &messages[i]);
		if (socket_queue_has_full_packet(&socket))
			outcome.fills_packet = i + 1;
	}
	queue_resume_wait(&socket.queue);
	for (size_t done = 0; done < count * length;) {
		CHECK(fd_wait(fds[1], POLLIN, TEST_PATIENCE_US) > 0);

		ssize_t got = read(fds[1], received + done, sizeof(received) - done);

		CHECK(got > 0);
		done += got;
		outcome.first_send = outcome.first_send ?: done;
		outcome.cut_messages += done % length != 0;
	}
	CHECK_BYTES(received, stream, count * length);
	queue_pause_wait(&socket.queue);
	socket_queue_destroy_wait(&socket);
	queue_group_destroy(&group);
	close(fds[0]);
	close(fds[1]);
	return outcome;
}

TEST(short_messages_go_whole_and_a_packet_at_a_time)
{
	for (size_t length = 2 * KiB + 24; length < 15 * KiB; length += 2 * KiB) {
		struct outcome outcome = send_all_wait(length, MESSAGES);

		CHECK_EQ(outcome.cut_messages, 0);
		CHECK_EQ(outcome.fills_packet, 61 * KiB / length);
		CHECK_EQ(outcome.first_send, outcome.fills_packet * length);
	}
}

TEST(long_messages_share_a_send)
{
	struct outcome outcome = send_all_wait(LONGEST, 4);

	CHECK_EQ(outcome.fills_packet, 0);
	CHECK_EQ(outcome.first_send, 4 * LONGEST);
}
