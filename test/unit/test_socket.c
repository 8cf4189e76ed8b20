/* Listeners, and messages over their sockets. */
#include "support/test.h"

#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static const struct sockaddr_un address = {AF_UNIX, "socket"};
static unsigned serving, served;

static void serve_wait(int fd, void *unused)
{
	char byte;

	serving++;
	CHECK_EQ(socket_receive_wait(fd, &byte, 1, unused, NULL, 0, WAIT_FOREVER), -ECONNRESET);
	served++;
}

static struct listener_options options = {.path = "socket", .mode = 0660, .serve_wait = serve_wait};
static struct listener *listener;

static int connect_peer(void)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);

	CHECK_EQ(connect(fd, (const struct sockaddr *)&address, sizeof(address)), 0);
	return fd;
}

static void check_refused(int code, const char *words)
{
	struct error err;

	CHECK_EQ(listener_open(&options, &listener, &err), code);
	CHECK_CONTAINS(err.message, words);
}

TEST(a_live_socket_is_refused_and_a_stale_one_replaced)
{
	int owner = socket(AF_UNIX, SOCK_STREAM, 0);
	struct stat file;

	CHECK_EQ(bind(owner, (const struct sockaddr *)&address, sizeof(address)), 0);
	CHECK_EQ(listen(owner, 0), 0);
	/* The first probe fills the backlog for the second. */
	check_refused(-EADDRINUSE, "in use");
	check_refused(-EADDRINUSE, "in use");
	close(owner);
	umask(077);
	CHECK_EQ(listener_open(&options, &listener, NULL), 0);
	CHECK(!stat("socket", &file) && (file.st_mode & ALLPERMS) == 0660);
	connect_peer();
	connect_peer();
	WAIT_UNTIL(serving == 2);
	listener_close_wait(listener);
	CHECK(served == 2 && access("socket", F_OK) != 0);
}

TEST(other_files_and_bad_paths_are_left_alone)
{
	AUTO_FREE char *too_long = string_printf("%0*d", (int)sizeof(address.sun_path), 0);

	CHECK_EQ(listener_open(&options, &listener, NULL), 0);
	unlink("socket");
	close(creat("socket", 0600));
	listener_close_wait(listener);
	check_refused(-EEXIST, "not a socket");
	options.path = "missing/socket";
	check_refused(-ENOENT, "folder");
	options.path = too_long;
	check_refused(-ENAMETOOLONG, "too long");
}

TEST(a_second_peer_waits_for_the_first)
{
	int first;

	options.one_at_a_time = true;
	CHECK_EQ(listener_open(&options, &listener, NULL), 0);
	first = connect_peer();
	connect_peer();
	WAIT_UNTIL(serving);
	fiber_sleep_wait(5000);
	CHECK_EQ(serving, 1);
	close(first);
	WAIT_UNTIL(serving == 2);
	listener_close_wait(listener);
}

TEST(a_listener_backs_off_when_descriptors_run_out)
{
	struct rlimit limit;

	CHECK_EQ(listener_open(&options, &listener, NULL), 0);
	connect_peer();
	getrlimit(RLIMIT_NOFILE, &limit);
	CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max}), 0);
	WAIT_UNTIL(reactor_stats().timers == 1);
	CHECK_EQ(serving, 0);
	setrlimit(RLIMIT_NOFILE, &limit);
	WAIT_UNTIL(serving);
	listener_close_wait(listener);
}

static int pair[2];
static char sent[MiB], received[MiB];

static void send_wait(void *unused)
{
	(void)unused;
	CHECK_EQ(socket_send_wait(pair[0], sent, sizeof(sent), pair, 2, WAIT_FOREVER), 0);
	CHECK_EQ(socket_send_wait(pair[0], sent, 1, pair, 2, WAIT_FOREVER), 0);
}

TEST(messages_arrive_whole_with_their_descriptors)
{
	unsigned count = 0;
	int fds[3];

	CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
	CHECK_EQ(socket_receive_wait(pair[1], received, 1, NULL, NULL, 0, 1000), -ETIMEDOUT);
	random_fill(sent, sizeof(sent));
	test_spawn(send_wait, NULL);
	CHECK_EQ(socket_receive_wait(pair[1], received, MiB, fds, &count, 3, WAIT_FOREVER), 0);
	CHECK_BYTES(received, sent, MiB);
	CHECK(count == 2 && fcntl(fds[1], F_GETFD) == FD_CLOEXEC);
	CHECK_EQ(socket_receive_wait(pair[1], received, 1, fds, &count, 3, WAIT_FOREVER),
		 -EMSGSIZE);
	CHECK_EQ(count, 3);
	CHECK_EQ(socket_send_wait(pair[0], sent, MiB, NULL, 0, 1000), -ETIMEDOUT);
	shutdown(pair[1], SHUT_RDWR);
	CHECK_EQ(socket_send_wait(pair[0], sent, 1, NULL, 0, WAIT_FOREVER), -ECONNRESET);
}

static void sleep_and_count_wait(void *unused)
{
	(void)unused;
	fiber_sleep_wait(1);
	served++;
}

TEST(a_reader_that_never_runs_dry_lets_others_run)
{
	CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
	test_spawn(sleep_and_count_wait, NULL);
	for (int i = 0; !served; i++) {
		CHECK(i < 1000000);
		CHECK_EQ(write(pair[0], sent, 1), 1);
		CHECK_EQ(socket_receive_wait(pair[1], received, 1, NULL, NULL, 0, WAIT_FOREVER), 0);
	}
}
