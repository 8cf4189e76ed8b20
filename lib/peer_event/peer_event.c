/*
 * The kernel signals an eventfd, with no regard to its flags, when an AIO request that names it
 * completes. So a signal here is a read of no bytes from a pipe of ours, which completes at once.
 *
 * Where AIO is not to be had, we look before we write, which a peer can only defeat in a race.
 */
#include <penstock/peer_event.h>

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <penstock/log.h>
#include <penstock/reactor.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAP_BATCH 32

/* One for each thread, made before any descriptor is accepted and kept to the end. */
static struct signaller {
	_Alignas(CACHE_LINE) aio_context_t context; /* 0 without AIO */
	int pipe_fd;
	unsigned unreaped;
} signallers[REACTOR_MAX + 1];

static void prepare(struct signaller *signaller)
{
	int ends[2] = {-1, -1};

	if (pipe2(ends, O_CLOEXEC) || syscall(SYS_io_setup, REAP_BATCH, &signaller->context)) {
		log_warning(
			"cannot set up Linux AIO: %m; a hostile front end could stall a reactor. Allow io_setup, or raise fs.aio-max-nr");
		close_fd(&ends[0]);
	}
	close_fd(&ends[1]);
	signaller->pipe_fd = ends[0];
}

static void prepare_once(void)
{
	static bool prepared;

	if (prepared)
		return;
	prepared = true;
	for (unsigned i = 0; i < reactor_count(); i++)
		prepare(&signallers[i]);
	prepare(&signallers[reactor_index()]);
}

int peer_event_accept(int fd, struct error *err)
{
	AUTO_FREE char *path = string_printf("/proc/self/fd/%d", fd);
	char target[32] = "";

	prepare_once();
	/* Without /proc, signalling something else fails, and harms only the peer. */
	if (readlink(path, target, sizeof(target) - 1) >= 0 &&
	    strcmp(target, "anon_inode:[eventfd]"))
		return error_set(err, -EINVAL, "its descriptor must be an eventfd");
	return 0;
}

static bool signal_by_aio(struct signaller *signaller, int fd)
{
	struct iocb *request = &(struct iocb){.aio_lio_opcode = IOCB_CMD_PREAD,
					      .aio_fildes = signaller->pipe_fd,
					      .aio_flags = IOCB_FLAG_RESFD,
					      .aio_resfd = fd};
	struct io_event events[REAP_BATCH];

	if (syscall(SYS_io_submit, signaller->context, 1, &request) != 1)
		return errno == EINVAL; /* no eventfd, and so not safe to write to either */
	if (++signaller->unreaped >= REAP_BATCH) {
		long reaped =
			syscall(SYS_io_getevents, signaller->context, 0, REAP_BATCH, events, NULL);

		signaller->unreaped -= MAX(reaped, 0);
	}
	return true;
}

void peer_event_signal(int fd)
{
	struct signaller *signaller = &signallers[reactor_index()];
	struct pollfd room = {.fd = fd, .events = POLLOUT};

	if (fd < 0 || (signaller->context && signal_by_aio(signaller, fd)))
		return;
	/* A full counter means that the signal is pending already. */
	if (poll(&room, 1, 0) == 1 && room.revents & POLLOUT)
		eventfd_write(fd, 1);
}
