/*
 * TLS 1.3 with pre-shared keys, on a non-blocking socket, by OpenSSL.
 *
 * The handshake runs in a fiber. Afterwards the session belongs to one thread at a time, which may
 * be a reactor. The socket stays the caller's, and the process ignores SIGPIPE.
 */
#pragma once

#include <penstock/secret.h>
#include <sys/types.h>
#include <sys/uio.h>

#define TLS_MAX_IDENTITY 512 /* with its final zero */

struct tls;

/* Keep one in secret_alloc()'s memory. */
struct tls_psk {
	char identity[TLS_MAX_IDENTITY];
	size_t length; /* 32 for TLS_AES_128_GCM_SHA256, or 48 for TLS_AES_256_GCM_SHA384 */
	uint8_t key[48];
};

int tls_connect_wait(int fd, const struct tls_psk *psk, uint64_t timeout_us, struct tls **tls,
		     struct error *err);

/* Fills in the key for psk->identity, which is the peer's text, or returns false. Does not wait. */
typedef bool tls_find_psk(struct tls_psk *psk, void *arg);

/* Succeeds only if the peer has proved that it has the key of tls_identity(). */
int tls_accept_wait(int fd, tls_find_psk *find, void *arg, uint64_t timeout_us, struct tls **tls,
		    struct error *err);

const char *tls_identity(const struct tls *tls);

/* Sends nothing. `tls` may be NULL. */
void tls_free(struct tls *tls);

/*
 * Like readv() and writev(), and with `tls` NULL they are those on `fd`: they return a count, 0 at
 * the end of the stream, or -1 with errno set, to EAGAIN where the socket is not ready.
 *
 * Only a count that is less than was asked for means that epoll will report the next bytes, since
 * the session may hold some that the socket no longer has. A sender offers again, unchanged, the
 * bytes that were not counted, since some of them may be in a record already.
 */
ssize_t tls_readv(struct tls *tls, int fd, const struct iovec *iov, unsigned count);
ssize_t tls_writev(struct tls *tls, int fd, const struct iovec *iov, unsigned count);

/* Exactly `length` bytes, or an error: -ECONNRESET where the peer has gone. `tls` may be NULL. */
int tls_receive_wait(struct tls *tls, int fd, void *data, size_t length, uint64_t timeout_us);
int tls_send_wait(struct tls *tls, int fd, const void *data, size_t length, uint64_t timeout_us);
