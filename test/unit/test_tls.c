/* TLS with pre-shared keys, and the keys that NVMe derives for it. */
#include "support/test.h"

#include <penstock/nvme_host.h>
#include <penstock/nvme_tls.h>
#include <poll.h>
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

	return nvme_tls_derive_version(key, 0, host, SUBSYSTEM, psk, err);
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

/* The answers are those of libnvme, for the first, and of Linux. */
TEST(version_1_gives_the_known_answers)
{
	static const char *const cases[][4] = {
		{"NVMeTLSkey-1:02:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwP/w0S89ELi3W2LxIcLXVsDn8kXZQ==:",
		 "nqn.psk-test-host", "nqn.psk-test-subsys",
		 "QhW2+Rp6RzHlNtCslyRxMnwJ11tKKhz8JCAQpQ+XUD8f9td1VeH5h53yz2wKJG1a"},
		{"NVMeTLSkey-1:00:FzPFn6f0j8839fJvxP8CaK1PeOAw9POwv9HUfnuxRHre+Y7v:", "hostnqn",
		 "subsysnqn", "OldoKuTfKddMuyCznAZojkWD7P4D9/AtzDzLimtOxqI="},
	};
	struct tls_psk psk;

	for (unsigned i = 0; i < ARRAY_SIZE(cases); i++) {
		const char *const *each = cases[i];
		AUTO_SECRET struct secret *key = secret_new(each[0], strlen(each[0]));
		AUTO_FREE char *identity =
			string_printf("NVMe1R0%u %s %s %s", 2 - i, each[1], each[2], each[3]);

		CHECK_EQ(nvme_tls_derive_version(key, 1, each[1], each[2], &psk, NULL), 0);
		CHECK_TEXT(psk.identity, identity);
	}
	CHECK_BYTES(psk.key, "\x3c\x17\xda\x62\x84\x74\xa0\x4d", 8);
}

static bool find_only_version_1(struct tls_psk *psk, void *key)
{
	return psk->identity[strlen("NVMe")] == '1' &&
	       !nvme_tls_derive(key, HOST, SUBSYSTEM, psk, NULL);
}

static void accept_twice_wait(void *key)
{
	for (unsigned i = 0; i < 2; i++) {
		CHECK(fd_wait(server.fd, POLLIN, TEST_PATIENCE_US) > 0);

		int fd = accept4(server.fd, NULL, NULL, SOCK_NONBLOCK);

		CHECK_EQ(tls_accept_wait(fd, find_only_version_1, key, TEST_PATIENCE_US,
					 &server.tls, NULL),
			 i ? 0 : -EACCES);
		tls_free(server.tls);
		close(fd);
	}
}

TEST(a_host_offers_version_1_where_version_0_is_refused)
{
	AUTO_SECRET struct secret *key = secret_new(KEY, strlen(KEY));
	struct nvme_host_options options = {.subnqn = SUBSYSTEM, .hostnqn = HOST};
	struct nvme_ip_address *address = &options.address;
	struct condition changed = {0};
	struct crew crew = {0};

	signal(SIGPIPE, SIG_IGN);
	CHECK_EQ(nvme_ip_address_parse(NULL, "127.0.0.1", NULL, address, NULL), 0);
	server.fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	CHECK(!bind(server.fd, &address->any, address->length) && !listen(server.fd, 2) &&
	      !getsockname(server.fd, &address->any, &address->length));
	crew_add_wait(&crew, accept_twice_wait, key);

	struct nvme_host *host = nvme_host_create(&options, &changed);

	CHECK(nvme_host_connect_wait(host, key, &client.err));
	CHECK_CONTAINS(client.err.message, "did not answer as an NVMe/TCP target");
	crew_finish_wait(&crew);
	nvme_host_destroy_wait(host);
	close(server.fd);
}

TEST(an_identity_gives_its_two_names)
{
	char host[NVME_NQN_SIZE], subsystem[NVME_NQN_SIZE];

	CHECK(nvme_tls_parse_identity("NVMe0R02 " HOST " " SUBSYSTEM, host, subsystem));
	CHECK_TEXT(host, HOST);
	CHECK_TEXT(subsystem, SUBSYSTEM);
	CHECK(nvme_tls_parse_identity("NVMe1R01 a b c=", host, subsystem));
	CHECK_TEXT(subsystem, "b");
	CHECK(!nvme_tls_parse_identity("NVMe1R01 a b", host, subsystem));
	CHECK(!nvme_tls_parse_identity("NVMe0R01 " HOST, host, subsystem));
	CHECK(!nvme_tls_parse_identity("NVMe0R01 a b c", host, subsystem));
	CHECK(!nvme_tls_parse_identity("NVMe0G01 a b", host, subsystem));
}
