/* Whole messages, with descriptors, over non-blocking UNIX sockets. A timeout covers the whole. */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/socket_rights.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Given the errno of a failed transfer, returns 0 once it is worth trying again. */
static int retry_wait(int fd, int error, uint32_t events, uint64_t deadline_ticks)
{
	int rc;

	if (error == EINTR)
		return 0;
	if (error != EAGAIN)
		return error == EPIPE ? -ECONNRESET : -error;
	if (env_ticks() >= deadline_ticks)
		return -ETIMEDOUT;
	rc = fd_until_wait(fd, events, deadline_ticks);
	return MIN(rc, 0);
}

struct fd_array {
	int *fds;
	unsigned count;
};

static int close_all(void *arg)
{
	const struct fd_array *array = arg;

	for (unsigned i = 0; i < array->count; i++)
		close_fd(&array->fds[i]);
	return 0;
}

void peer_fds_close_wait(int *fds, unsigned count)
{
	while (count && fds[count - 1] < 0)
		count--;
	if (count)
		blocking_call_wait(close_all, &(struct fd_array){fds, count});
}

static int take_fds_wait(struct msghdr *message, int *fds, unsigned *fd_count, unsigned fd_max)
{
	/* There was room for any number, so the kernel can only have run into our limit. */
	int rc = message->msg_flags & MSG_CTRUNC ? -EMFILE : 0;

	for (struct cmsghdr *c = CMSG_FIRSTHDR(message); c; c = CMSG_NXTHDR(message, c)) {
		if (c->cmsg_level != SOL_SOCKET || c->cmsg_type != SCM_RIGHTS)
			continue;
		for (size_t i = 0; i < (c->cmsg_len - CMSG_LEN(0)) / sizeof(int); i++) {
			int fd;

			memcpy(&fd, CMSG_DATA(c) + i * sizeof(int), sizeof(int));
			if (fd_count && *fd_count < fd_max) {
				fds[(*fd_count)++] = fd;
			} else {
				peer_fds_close_wait(&fd, 1);
				rc = -EMSGSIZE;
			}
		}
	}
	return rc;
}

int socket_receive_wait(int fd, void *data, size_t length, int *fds, unsigned *fd_count,
			unsigned fd_max, uint64_t timeout_us)
{
	uint64_t deadline_ticks = deadline_after(timeout_us);
	int rc = 0;

	for (size_t done = 0; done < length && !rc;) {
		union socket_rights rights;
		struct iovec iov = {(char *)data + done, length - done};
		struct msghdr message = {.msg_iov = &iov,
					 .msg_iovlen = 1,
					 .msg_control = &rights,
					 .msg_controllen = sizeof(rights)};
		ssize_t count;

		fiber_share_wait();
		count = recvmsg(fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
		if (count < 0) {
			rc = retry_wait(fd, errno, POLLIN, deadline_ticks);
		} else if (!count) {
			rc = -ECONNRESET;
		} else {
			rc = take_fds_wait(&message, fds, fd_count, fd_max);
			done += count;
		}
	}
	return rc;
}

static void attach_fds(struct msghdr *message, union socket_rights *rights, const int *fds,
		       unsigned count)
{
	memset(rights, 0, sizeof(*rights));
	rights->header.cmsg_len = CMSG_LEN(count * sizeof(int));
	rights->header.cmsg_level = SOL_SOCKET;
	rights->header.cmsg_type = SCM_RIGHTS;
	memcpy(rights->space + CMSG_LEN(0), fds, count * sizeof(int));
	message->msg_control = rights;
	message->msg_controllen = CMSG_SPACE(count * sizeof(int));
}

int socket_send_wait(int fd, const void *data, size_t length, const int *fds, unsigned fd_count,
		     uint64_t timeout_us)
{
	uint64_t deadline_ticks = deadline_after(timeout_us);
	int rc = 0;

	assert(fd_count <= SOCKET_MAX_FDS && (length || !fd_count));
	for (size_t done = 0; done < length && !rc;) {
		union socket_rights rights;
		struct iovec iov = {(char *)data + done, length - done};
		struct msghdr message = {.msg_iov = &iov, .msg_iovlen = 1};
		ssize_t count;

		if (fd_count && !done)
			attach_fds(&message, &rights, fds, fd_count);
		count = sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
		if (count < 0)
			rc = retry_wait(fd, errno, POLLOUT, deadline_ticks);
		else
			done += count;
	}
	return rc;
}
