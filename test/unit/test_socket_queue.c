/* How a socket queue divides its messages among sends. The socket keeps each send apart. */
#include "support/test.h"

#include <penstock/socket_queue.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define MESSAGES 40
#define SHORT (4 * KiB)
#define LONG (32 * KiB)

static struct queue_group group;
static struct socket_queue sender;
static int fds[2];

static struct socket_message messages[MESSAGES];
static uint8_t stream[MESSAGES * LONG], received[sizeof(stream)];
static size_t queued_count, queued_bytes, received_bytes;
static unsigned last_words; /* messages that it queues as it stops */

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

static void queue_message(size_t length)
{
	uint8_t *header = stream + queued_bytes;
	struct socket_message *message = &messages[queued_count++];

	*message = (struct socket_message){.parts = {{header, 8}, {header + 8, length - 8}}};
	queued_bytes += length;
	socket_queue_send(&sender, message);
}

static void queue_last_words(struct socket_queue *socket)
{
	(void)socket;
	for (; last_words; last_words--)
		queue_message(SHORT);
}

static void open_sender(void)
{
	static const struct socket_queue_ops ops = {
		.receive = receive_nothing, .sent = forget, .detaching = queue_last_words};

	queued_bytes = queued_count = received_bytes = 0;
	random_fill(stream, sizeof(stream));
	CHECK_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, fds), 0);
	CHECK_EQ(queue_group_init(&group, "g", NULL, NULL), 0);
	socket_queue_init(&sender, &group, 0, fds[0], &ops);
}

/* Returns the length of one send. */
static size_t receive_wait(void)
{
	CHECK(fd_wait(fds[1], POLLIN, TEST_PATIENCE_US) > 0);

	ssize_t length = read(fds[1], received + received_bytes, sizeof(received) - received_bytes);

	CHECK(length > 0);
	received_bytes += length;
	return length;
}

static void close_sender_wait(void)
{
	queue_pause_wait(&sender.queue);
	socket_queue_destroy_wait(&sender);
	queue_group_destroy(&group);
	while (received_bytes < queued_bytes)
		receive_wait();
	CHECK_BYTES(received, stream, queued_bytes);
	close(fds[0]);
	close(fds[1]);
}

TEST(short_messages_go_whole_and_a_packet_at_a_time)
{
	for (size_t length = 2 * KiB + 24; length < 15 * KiB; length += 2 * KiB) {
		size_t in_packet = 61 * KiB / length;

		open_sender();
		while (queued_count < MESSAGES) {
			queue_message(length);
			CHECK_EQ(socket_queue_has_full_packet(&sender), queued_count == in_packet);
		}
		queue_resume_wait(&sender.queue);
		for (size_t left = MESSAGES; left; left -= MIN(left, in_packet))
			CHECK_EQ(receive_wait(), MIN(left, in_packet) * length);
		close_sender_wait();
	}
}

TEST(long_messages_share_a_send)
{
	open_sender();
	while (queued_count < 4) {
		queue_message(LONG);
		CHECK(!socket_queue_has_full_packet(&sender));
	}
	queue_resume_wait(&sender.queue);
	CHECK_EQ(receive_wait(), 4 * LONG);
	close_sender_wait();
}

TEST(a_queue_that_stops_sends_all_that_its_socket_takes)
{
	open_sender();
	queue_message(SHORT);
	last_words = 32;
	queue_resume_wait(&sender.queue);
	receive_wait();
	close_sender_wait();
	CHECK_EQ(received_bytes, 33 * SHORT);
}
