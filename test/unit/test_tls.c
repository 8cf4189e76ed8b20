/* TLS with pre-shared keys, and the keys that NVMe derives for it. */
#include "support/test.h"

#include <penstock/nvme_tls.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define HOST "nqn.2016-06.io.spdk:host1"
#define SUBSYSTEM "nqn.2016-06.io.spdk:cnode1"
#define KEY "NVMeTLSkey-1:01:MDAxMTIyMzM0NDU1NjY3Nzg4OTlhYWJiY2NkZGVlZmZwJEiQ:"
#define OTHER_KEY "NVMeTLSkey-1:01:b29vb29vb29vb29vb29vb29vb29vb29vb29vb29vb2/682Rk:"
#define LONG_KEY \
	"NVMeTLSkey-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==:"

static int derive(const char *text, const char *host, struct tls_psk *psk, struct error *err)
{
	AUTO_SECRET struct secret *key = secret_new(text, strlen(text));

	return nvme_tls_derive(key, host, SUBSYSTEM, psk, err);
}

static struct side {
	int fd, rc;
	struct tls *tls;
	struct tls_psk psk;
	struct error err;
} client, server;

static bool find(struct tls_psk *psk, void *unused)
{
	(void)unused;
	if (strcmp(psk->identity, server.psk.identity) != 0)
		return false;
	*psk = server.psk;
	return true;
}

static void accept_wait(void *unused)
{
	server.rc = tls_accept_wait(server.fd, find, unused, TEST_PATIENCE_US, &server.tls,
				    &server.err);
}

static void shake_wait(const char *client_key, const char *host, const char *server_key)
{
	struct crew crew = {0};
	int fds[2];

	signal(SIGPIPE, SIG_IGN);
	CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	client.fd = fds[0], server.fd = fds[1];
	CHECK_EQ(derive(client_key, host, &client.psk, NULL), 0);
	CHECK_EQ(derive(server_key, HOST, &server.psk, NULL), 0);
	crew_add_wait(&crew, accept_wait, NULL);
	client.rc = tls_connect_wait(client.fd, &client.psk, TEST_PATIENCE_US, &client.tls,
				     &client.err);
	crew_finish_wait(&crew);
}

/* Moves the next bytes, which are cut in two at a random place. */
static size_t step(const struct side *side, typeof(tls_readv) *move, uint8_t *next, size_t length)
{
	size_t first = random_below(length + 1);
	struct iovec iov[] = {{next, first}, {next + first, length - first}};
	ssize_t count = length ? move(side->tls, side->fd, iov, 2) : 0;

	CHECK(count >= 0 || errno == EAGAIN);
	return MAX(count, 0);
}

TEST(a_stream_arrives_whole_through_a_socket_that_fills)
{
	static uint8_t sent[2 * MiB], received[2 * MiB];
	const char *keys[] = {KEY, LONG_KEY};

	for (unsigned i = 0; i < ARRAY_SIZE(keys); i++) {
		shake_wait(keys[i], HOST, keys[i]);
		CHECK(!client.rc && !server.rc);
		CHECK_TEXT(tls_identity(server.tls),
			   i ? "NVMe0R02 " HOST " " SUBSYSTEM : "NVMe0R01 " HOST " " SUBSYSTEM);
		random_fill(sent, sizeof(sent));
		for (size_t out = 0, in = 0; in < sizeof(sent);) {
			size_t length = random_below(30000);

			out += step(&client, tls_writev, sent + out, sizeof(sent) - out);
			in += step(&server, tls_readv, received + in,
				   MIN(length, sizeof(sent) - in));
		}
		CHECK_BYTES(received, sent, sizeof(sent));
		close(client.fd);
		CHECK_EQ(tls_receive_wait(server.tls, server.fd, received, 1, TEST_PATIENCE_US),
			 -ECONNRESET);
		tls_free(client.tls);
		tls_free(server.tls);
	}
}

TEST(a_wrong_key_or_name_fails_on_both_sides)
{
	shake_wait(OTHER_KEY, HOST, KEY);
	CHECK(client.rc == -EACCES && server.rc == -EACCES && !client.tls && !server.tls);
	shake_wait(KEY, HOST "0", KEY);
	CHECK(client.rc == -EACCES && server.rc == -EACCES);
	CHECK_CONTAINS(server.err.message, "no key for the peer's identity");
}

TEST(a_malformed_key_is_refused_and_not_quoted)
{
	static const char *const cases[][2] = {
		{"MDAxMTIyMzM0NDU1", "begin"},
		{"NVMeTLSkey-1:01:MDAxMTIyMzM0NDU1NjY3Nzg4OTlhYWJiY2NkZGVlZmZwJEiQ", "colon"},
		{"NVMeTLSkey-1:02:MDAxMTIyMzM0NDU1NjY3Nzg4OTlhYWJiY2NkZGVlZmZwJEiQ:", "length"},
		{"NVMeTLSkey-1:01:MDAxMTIyMzM0NDU1NjY3Nzg4OTlhYWJiY2NkZGVlZmZwJEi*:", "base64"},
		{"NVMeTLSkey-1:01:MDAxMTIyMzM0NDU1NjY3Nzg4OTlhYWJiY2NkZGVlZmZwJEiR:", "checksum"},
	};
	struct error err;

	for (unsigned i = 0; i < ARRAY_SIZE(cases); i++) {
		CHECK_EQ(derive(cases[i][0], HOST, &client.psk, &err), -EINVAL);
		CHECK_CONTAINS(err.message, cases[i][1]);
		CHECK(!strstr(err.message, "MDAx"));
	}
}

TEST(an_identity_gives_its_two_names)
{
	char host[NVME_NQN_SIZE], subsystem[NVME_NQN_SIZE];

	CHECK(nvme_tls_parse_identity("NVMe0R02 " HOST " " SUBSYSTEM, host, subsystem));
	CHECK_TEXT(host, HOST);
	CHECK_TEXT(subsystem, SUBSYSTEM);
	CHECK(!nvme_tls_parse_identity("NVMe0R01 " HOST, host, subsystem));
	CHECK(!nvme_tls_parse_identity("NVMe0R01 a b c", host, subsystem));
	CHECK(!nvme_tls_parse_identity("NVMe0G01 a b", host, subsystem));
}
