/* Bytes over a socket, through a TLS session or without one. */
#include "internal.h"

#include <openssl/err.h>
#include <penstock/control.h>
#include <penstock/env.h>
#include <penstock/guest_memory.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

/* What a call returns that had moved `done` bytes when OpenSSL stopped. */
static ssize_t stopped(struct tls *tls, size_t done)
{
	int reason = SSL_get_error(tls->ssl, 0);
	bool is_waiting = reason == SSL_ERROR_WANT_READ || reason == SSL_ERROR_WANT_WRITE;

	if (reason == SSL_ERROR_ZERO_RETURN || (is_waiting && done))
		return (ssize_t)done;
	/* The thread's queue of errors must be empty for its next session. */
	if (!is_waiting)
		ERR_clear_error();
	errno = is_waiting ? EAGAIN : reason == SSL_ERROR_SSL ? EBADMSG : ECONNRESET;
	return -1;
}

ssize_t tls_readv(struct tls *tls, int fd, const struct iovec *iov, unsigned count)
{
	size_t done = 0;

	if (!tls)
		return recvmsg(fd, &(struct msghdr){.msg_iov = (void *)iov, .msg_iovlen = count},
			       MSG_DONTWAIT);
	tls->stray_messages = 0;
	for (unsigned i = 0; i < count; i++)
		for (size_t at = 0, got; at < iov[i].iov_len; at += got, done += got)
			if (!SSL_read_ex(tls->ssl, (char *)iov[i].iov_base + at,
					 iov[i].iov_len - at, &got))
				return stopped(tls, done);
	return (ssize_t)done;
}

/* Copies what follows the first `skip` bytes into the record. */
static void gather(struct tls *tls, const struct iovec *iov, unsigned count, size_t skip)
{
	for (unsigned i = 0; i < count && tls->record_length < sizeof(tls->record); i++) {
		size_t skipped = MIN(skip, iov[i].iov_len);
		size_t length =
			MIN(iov[i].iov_len - skipped, sizeof(tls->record) - tls->record_length);

		if (length)
			memcpy(tls->record + tls->record_length, (char *)iov[i].iov_base + skipped,
			       length);
		tls->record_length += length;
		skip -= skipped;
	}
}

ssize_t tls_writev(struct tls *tls, int fd, const struct iovec *iov, unsigned count)
{
	if (!tls)
		return sendmsg(fd, &(struct msghdr){.msg_iov = (void *)iov, .msg_iovlen = count},
			       MSG_DONTWAIT | MSG_NOSIGNAL);
	for (size_t done = 0, sent;; done += sent) {
		if (!tls->record_length)
			gather(tls, iov, count, done);
		if (!tls->record_length)
			return (ssize_t)done;
		/* As the kernel would, rather than send what stands in for a guest's lost page. */
		if (peer_buffers_have_zeros(iov, count)) {
			errno = EFAULT;
			return (ssize_t)done ?: -1;
		}
		if (!SSL_write_ex(tls->ssl, tls->record, tls->record_length, &sent)) {
			errno = EPIPE;
			return stopped(tls, done) ?: -1;
		}
		tls->record_length = 0;
	}
}

int tls_ready_wait(int fd, uint32_t events, uint64_t start_ticks, uint64_t timeout_us)
{
	uint64_t spent_us = env_ticks_to_ns(env_ticks() - start_ticks) / 1000;

	if (spent_us >= timeout_us)
		return -ETIMEDOUT;

	int rc = fd_wait(fd, events, timeout_us - (timeout_us == WAIT_FOREVER ? 0 : spent_us));

	return rc ? MIN(rc, 0) : -ETIMEDOUT;
}

static int transfer_wait(struct tls *tls, int fd, struct iovec rest, uint32_t direction,
			 uint64_t timeout_us)
{
	uint64_t start_ticks = env_ticks();
	int rc = 0;

	while (rest.iov_len && !rc) {
		fiber_share_wait();

		ssize_t count = (direction == POLLIN ? tls_readv : tls_writev)(tls, fd, &rest, 1);

		if (count > 0)
			rest = (struct iovec){(char *)rest.iov_base + count, rest.iov_len - count};
		else if (count && errno == EAGAIN)
			rc = tls_ready_wait(fd, direction, start_ticks, timeout_us);
		else
			rc = !count || errno == EPIPE ? -ECONNRESET : -errno;
	}
	return rc;
}

int tls_receive_wait(struct tls *tls, int fd, void *data, size_t length, uint64_t timeout_us)
{
	return transfer_wait(tls, fd, (struct iovec){data, length}, POLLIN, timeout_us);
}

int tls_send_wait(struct tls *tls, int fd, const void *data, size_t length, uint64_t timeout_us)
{
	return transfer_wait(tls, fd, (struct iovec){(void *)data, length}, POLLOUT, timeout_us);
}
