/*
 * Listening UNIX sockets. A listener is only a watch until a peer comes.
 *
 * It removes no file but a socket that nobody listens on, and on closing only the one it made.
 */
#include "internal.h"

#include <fcntl.h>
#include <libgen.h>
#include <penstock/log.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define ACCEPT_RETRY_US 50000
#define FOLDER_LOCK_TRIES 20
#define FOLDER_LOCK_RETRY_US 1000

struct listener {
	struct listener_options options;
	struct sockaddr_un address;
	char *name; /* see listener_socket */
	struct stat file;
	int fd;		  /* negative once it is closing */
	bool is_borrowed; /* from a predecessor, which may yet serve on */
	struct watch watch;
	struct timer retry;
	struct log_limit log_limit;
	struct list connections;
	struct condition connection_ended;
	struct list link;
};

struct connection {
	struct listener *listener;
	int fd;
	void (*serve_wait)(int fd, void *arg);
	void *arg;
	bool is_own; /* its other end has passed from a predecessor to this process */
	struct list link;
};

static struct list listeners = LIST_INIT(listeners);
static bool accepting = true;
static struct socket_access guest_access = {.user = -1, .group = -1};

void listener_set_guest_access(struct socket_access access)
{
	guest_access = access;
}

/* A peer that we cannot take keeps the socket ready, so watching it would spin. */
static void back_off(struct listener *listener, int rc)
{
	log_limited(&listener->log_limit, LOG_LEVEL_WARNING,
		    "socket %s: cannot accept a connection: %s; %s", listener->address.sun_path,
		    strerror(-rc), rc == -EMFILE ? "raise the limit (ulimit -n)" : "trying again");
	watch_stop(&listener->watch);
	timer_start(&listener->retry, deadline_after(ACCEPT_RETRY_US));
}

static int watch_if_wanted(struct listener *listener)
{
	bool is_taken = listener->options.one_at_a_time && !list_is_empty(&listener->connections);

	if (!accepting || is_taken || listener->fd < 0) {
		watch_stop(&listener->watch);
		return 0;
	}
	return listener->watch.started ? 0 : watch_start(&listener->watch, listener->fd, EPOLLIN);
}

static void update_watch(struct timer *retry)
{
	struct listener *listener = container_of(retry, struct listener, retry);
	int rc = watch_if_wanted(listener);

	if (rc)
		back_off(listener, rc);
}

void listeners_set_accepting(bool accepts)
{
	struct listener *listener;

	accepting = accepts;
	list_for_each(listener, &listeners, link) {
		listener->is_borrowed &= !accepts;
		update_watch(&listener->retry);
	}
}

const struct listener *listener_next(const struct listener *previous)
{
	struct list *node = previous ? previous->link.next : listeners.next;

	return node == &listeners ? NULL : container_of(node, struct listener, link);
}

struct listener_socket listener_socket(const struct listener *listener)
{
	return (struct listener_socket){listener->name, listener->fd, listener->file.st_dev,
					listener->file.st_ino};
}

static void connection_free(struct connection *connection)
{
	list_remove(&connection->link);
	close_fd(&connection->fd);
	free(connection);
}

void listener_close_connection(struct listener *listener, int fd)
{
	struct connection *connection;

	list_for_each(connection, &listener->connections, link)
		if (connection->fd == fd)
			close_fd(&connection->fd);
}

/* Descriptors may have come with what was not read. */
static void close_if_unread_wait(struct connection *connection)
{
	int fd = connection->fd, unread_bytes = 0;

	shutdown(fd, SHUT_RD);
	if (ioctl(fd, FIONREAD, &unread_bytes) || !unread_bytes)
		return;
	connection->fd = -1;
	peer_fds_close_wait(&fd, 1);
}

static void serve_connection_wait(void *arg)
{
	struct connection *connection = arg;
	struct listener *listener = connection->listener;

	connection->serve_wait(connection->fd, connection->arg);
	close_if_unread_wait(connection);
	connection_free(connection);
	condition_broadcast(&listener->connection_ended);
	if (listener->options.one_at_a_time)
		update_watch(&listener->retry);
}

int listener_serve(struct listener *listener, int fd, void (*serve_wait)(int fd, void *arg),
		   void *arg)
{
	struct connection *connection = zalloc(sizeof(*connection));

	*connection = (struct connection){
		.listener = listener, .fd = fd, .serve_wait = serve_wait, .arg = arg};
	list_append(&listener->connections, &connection->link);

	int rc = fiber_spawn(serve_connection_wait, connection);

	if (rc)
		connection_free(connection);
	else if (listener->options.one_at_a_time)
		watch_stop(&listener->watch);
	return rc;
}

static void accept_peer(struct watch *watch, uint32_t events)
{
	struct listener *listener = container_of(watch, struct listener, watch);
	int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

	(void)events;
	if (fd < 0) {
		if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)
			back_off(listener, -errno);
		return;
	}
	if (listener_serve(listener, fd, listener->options.serve_wait, listener->options.arg))
		back_off(listener, -ENOMEM);
}

void lobby_leave(struct lobby *lobby, struct newcomer *newcomer)
{
	lobby->count -= list_is_linked(&newcomer->link);
	list_remove(&newcomer->link);
}

bool lobby_enter(struct lobby *lobby, struct newcomer *newcomer, int fd, unsigned most)
{
	if (!lobby->count)
		list_init(&lobby->newcomers);
	newcomer->fd = fd;
	list_append(&lobby->newcomers, &newcomer->link);

	bool is_full = ++lobby->count > most;

	if (is_full) {
		struct newcomer *oldest =
			container_of(lobby->newcomers.next, struct newcomer, link);

		shutdown(oldest->fd, SHUT_RDWR);
		lobby_leave(lobby, oldest);
	}
	return is_full;
}

static int new_socket(void)
{
	return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int remove_stale(const struct sockaddr_un *address, struct error *err)
{
	const char *path = address->sun_path;
	struct stat file;
	int fd, rc;

	if (lstat(path, &file))
		return 0;
	if (!S_ISSOCK(file.st_mode))
		return error_set(err, -EEXIST,
				 "%s exists and is not a socket; remove it or choose another path",
				 path);
	fd = new_socket();
	rc = fd < 0 || connect(fd, (const struct sockaddr *)address, sizeof(*address)) ? -errno : 0;
	close_fd(&fd);
	/* A full backlog, or a socket of another type, has an owner too. */
	if (!rc || rc == -EAGAIN || rc == -EPROTOTYPE)
		return error_set(err, -EADDRINUSE,
				 "socket %s is in use; stop the process that listens on it, or "
				 "choose another path",
				 path);
	if (rc != -ECONNREFUSED && rc != -ENOENT)
		return error_set(err, rc, "cannot tell whether socket %s is in use: %s", path,
				 strerror(-rc));
	if (unlink(path) && errno != ENOENT)
		return error_set(err, -errno, "cannot remove the stale socket %s: %m", path);
	return 0;
}

/*
 * Keeps two daemons that start together from each taking the other's new socket for a stale one.
 * Anyone can lock a folder, for as long as they like, so we go on without rather than wait.
 */
static int lock_folder(const char *path)
{
	AUTO_FREE char *copy = string_copy(path);
	int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	for (unsigned i = 0; fd >= 0 && i < FOLDER_LOCK_TRIES; i++) {
		if (!flock(fd, LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK)
			break;
		usleep(FOLDER_LOCK_RETRY_US);
	}
	return fd;
}

static int bind_and_listen(struct listener *listener, struct error *err)
{
	const char *path = listener->address.sun_path;
	unsigned mode = listener->options.mode ?: guest_access.mode;
	int rc;

	listener->fd = new_socket();
	/* bind() takes the file's mode from the socket, less the umask, which chmod() gives back.
	 */
	if (listener->fd < 0 || (mode && fchmod(listener->fd, mode)) ||
	    bind(listener->fd, (struct sockaddr *)&listener->address, sizeof(listener->address)))
		return error_set(err, -errno, "cannot create socket %s: %m%s", path,
				 errno == ENOENT ? "; create its folder first" : "");
	if (!listener->options.mode && lchown(path, guest_access.user, guest_access.group)) {
		error_set(
			err, -errno,
			"cannot set the owner of socket %s: %m; without privileges, only one of the daemon's own groups can be given",
			path);
		unlink(path);
		return err->code;
	}
	if (lstat(path, &listener->file) ||
	    (mode && (listener->file.st_mode & ALLPERMS) != mode && chmod(path, mode)) ||
	    listen(listener->fd, SOMAXCONN))
		rc = -errno;
	else
		rc = watch_if_wanted(listener);
	if (!rc)
		return 0;
	unlink(path);
	return error_set(err, rc, "cannot listen on socket %s: %s", path, strerror(-rc));
}

static struct listener *listener_new(const struct listener_options *options)
{
	struct listener *listener = zalloc(sizeof(*listener));
	char *path = listener->address.sun_path;

	*listener = (struct listener){.options = *options,
				      .address.sun_family = AF_UNIX,
				      .fd = -1,
				      .watch.ready = accept_peer,
				      .retry.expired = update_watch};
	strncat(path, options->path, sizeof(listener->address.sun_path) - 1);
	listener->options.path = path;
	list_init(&listener->connections);
	return listener;
}

int listener_adopt(int fd, const struct listener_options *options, struct listener **listener,
		   struct error *err)
{
	ASSERT_CONTROL_THREAD();

	struct listener *made = listener_new(options);

	made->fd = fd;

	int rc = watch_if_wanted(made);

	if (rc) {
		close(fd);
		free(made);
		return error_set(err, rc, "cannot listen on %s: %s", options->path, strerror(-rc));
	}
	made->name = string_copy(options->path);
	list_append(&listeners, &made->link);
	*listener = made;
	return 0;
}

static int open_socket(struct listener *listener, struct error *err)
{
	struct listener_socket inherited = bequest_take(listener->name);

	if (inherited.fd >= 0) {
		listener->fd = inherited.fd;
		listener->is_borrowed = true;
		listener->file.st_dev = inherited.device;
		listener->file.st_ino = inherited.inode;
		return 0;
	}

	int folder = lock_folder(listener->options.path);
	int rc = remove_stale(&listener->address, err) ?: bind_and_listen(listener, err);

	close_fd(&folder);
	return rc;
}

int listener_open(const struct listener_options *options, struct listener **listener,
		  struct error *err)
{
	ASSERT_CONTROL_THREAD();

	size_t length = strlen(options->path),
	       length_max = sizeof((*listener)->address.sun_path) - 1;
	struct listener *made;
	int rc;

	if (!length)
		return error_set(err, -EINVAL, "the socket's path is empty");
	if (length > length_max)
		return error_set(
			err, -ENAMETOOLONG,
			"socket path %.300s is too long: %zu bytes, where the limit is %zu; "
			"choose a shorter folder or name",
			options->path, length, length_max);
	made = listener_new(options);
	made->name = path_absolute(options->path);
	rc = open_socket(made, err);
	if (rc) {
		close_fd(&made->fd);
		free(made->name);
		free(made);
		return rc;
	}
	list_append(&listeners, &made->link);
	*listener = made;
	return 0;
}

/* The one that connected, or 0. */
static pid_t peer_of(const struct connection *connection)
{
	struct ucred peer = {0};

	getsockopt(connection->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
	return peer.pid;
}

static bool is_own(const struct connection *connection)
{
	return connection->is_own || peer_of(connection) == getpid();
}

void listeners_list_own_peers(void (*add)(pid_t peer, void *arg), void *arg)
{
	const struct connection *connection;
	const struct listener *listener;

	list_for_each(listener, &listeners, link)
		list_for_each(connection, &listener->connections, link)
			if (is_own(connection))
				add(peer_of(connection), arg);
}

void listeners_adopt_own_peer(pid_t peer)
{
	struct connection *connection;
	const struct listener *listener;

	list_for_each(listener, &listeners, link)
		list_for_each(connection, &listener->connections, link)
			connection->is_own |= peer_of(connection) == peer;
}

/* Whether `fd` is connected to the address that `other` has. */
static bool leads_to(int fd, int other)
{
	struct sockaddr_storage to = {0}, at = {0};

	return !getpeername(fd, (struct sockaddr *)&to, &(socklen_t){sizeof(to)}) &&
	       !getsockname(other, (struct sockaddr *)&at, &(socklen_t){sizeof(at)}) &&
	       !memcmp(&to, &at, sizeof(to));
}

bool listeners_have_other_end(int fd)
{
	const struct connection *connection;
	const struct listener *listener;

	/* A UNIX client has no address of its own, so it is known by its process. */
	list_for_each(listener, &listeners, link)
		list_for_each(connection, &listener->connections, link)
			if (leads_to(fd, connection->fd) && leads_to(connection->fd, fd) &&
			    (!peer_of(connection) || is_own(connection)))
				return true;
	return false;
}

static bool serves_self(const struct listener *listener)
{
	const struct connection *connection;

	list_for_each(connection, &listener->connections, link)
		if (is_own(connection))
			return true;
	return false;
}

void listener_outlast_self_wait(struct listener *listener)
{
	while (serves_self(listener))
		condition_wait(&listener->connection_ended, WAIT_FOREVER);
}

void listener_close_wait(struct listener *listener)
{
	struct connection *connection;
	struct stat file;

	watch_stop(&listener->watch);
	if (listener->is_borrowed) {
		listener_bequeath(listener_socket(listener));
		listener->fd = -1;
	} else if (!lstat(listener->address.sun_path, &file) &&
		   file.st_dev == listener->file.st_dev && file.st_ino == listener->file.st_ino) {
		unlink(listener->address.sun_path);
	}
	timer_stop(&listener->retry);
	close_fd(&listener->fd);
	list_remove(&listener->link);
	list_for_each_safe(connection, &listener->connections, link)
		shutdown(connection->fd, SHUT_RDWR);
	while (!list_is_empty(&listener->connections))
		condition_wait(&listener->connection_ended, WAIT_FOREVER);
	free(listener->name);
	free(listener);
}
