/*
 * The control thread, which owns all configuration and every socket, and the fibers that it runs.
 *
 * A fiber runs until it calls a function whose name ends in _wait, so between those it needs no
 * lock. Across one, anything may have changed: hold a reference to what you use, and its lock.
 * scripts/check_waits.py holds the names to that.
 *
 * Everything here is for the control thread only, unless it says otherwise.
 *
 * The thread runs a reactor's loop, unpinned and with no pollers, so timers and watches work on it.
 */
#pragma once

#include <penstock/reactor.h>
#include <sys/types.h>

/*
 * Makes the calling thread the control thread, runs `main_wait` as its first fiber, and returns
 * what that returns. Fibers that are still waiting then are dropped.
 */
int control_run(int (*main_wait)(void *arg), void *arg);

extern __thread bool on_control_thread;

/* For the doors of whatever the control thread owns. It is checked in every build. */
#define ASSERT_CONTROL_THREAD() assert(on_control_thread)

/* Moves the control thread and its helpers off the reactors' cores, if it may use any other. */
void control_avoid_reactors(void);

/* From any thread: has the message delivered in a new fiber, by its `deliver_wait`. */
void control_post(struct message *message);

/* The fiber starts once the caller has yielded. Fails only for lack of memory. */
int fiber_spawn(void (*run_wait)(void *arg), void *arg);

/* Lets everything else that is ready run, descriptors and timers too. */
void fiber_yield_wait(void);
void fiber_sleep_wait(uint64_t us);

/* Yields if the fiber has had the thread for long. For loops that may never have to wait. */
void fiber_share_wait(void);

/* After a key's end: drops what calls that have returned left deep in the fibers' stacks. */
void fibers_wipe_stacks(void);

/* The client for which this fiber works: NULL, until whoever serves that client sets it. */
void *fiber_client(void);
void fiber_set_client(void *client);

/* Likewise, the call of a method that it is carrying out. */
void *fiber_call(void);
void fiber_set_call(void *call);

#define WAIT_FOREVER UINT64_MAX

/* Fibers that wait for something to change. All zeros to begin with. */
struct condition {
	struct list waiters;
};

/* Returns 0 or -ETIMEDOUT. Check again, in a loop, what you are waiting for. */
int condition_wait(struct condition *condition, uint64_t timeout_us);
void condition_broadcast(struct condition *condition);

/* Held across waits, and granted in the order asked. All zeros to begin with. */
struct mutex {
	bool held;
	struct list waiters;
};

void mutex_lock_wait(struct mutex *mutex);
int mutex_lock_within_wait(struct mutex *mutex, uint64_t timeout_us); /* 0 or -ETIMEDOUT */
void mutex_unlock(struct mutex *mutex);

/*
 * Embedded in an object that fibers use across waits. All zeros to begin with.
 *
 * A hold keeps the object's memory. The lock, which includes a hold, lets one operation run at a
 * time; whoever has waited for it looks at `going` next. An object ends in one of two ways. Either
 * whoever retires it calls ref_drain_wait() and then frees it, or its last holder frees it.
 */
struct ref {
	unsigned holders;
	bool going; /* its end has begun: look-ups pass it over, and no new work starts on it */
	struct mutex lock;
	struct condition released;
};

void ref_hold(struct ref *ref);
void ref_lock_wait(struct ref *ref);

/* These return whether the caller was the last holder. */
bool ref_release(struct ref *ref);
bool ref_unlock(struct ref *ref);

/* Sets `going`. Returns false where it was set already, so that only one caller ends the object. */
bool ref_retire(struct ref *ref);

/* Returns when a retired object has no holder. The caller is not one. */
void ref_drain_wait(struct ref *ref);

/* One fiber waits for one thing that another thread finishes. All zeros to begin with. */
struct completion {
	struct message message;
	struct condition condition;
	bool done;
};

void completion_wait(struct completion *completion);
void completion_signal(struct completion *completion); /* from any thread, once */

/* Jobs that run side by side, each in a fiber. All zeros to begin with. */
struct crew {
	unsigned working;
	struct condition finished;
};

/* Waits, for the job itself, only where there is no memory for a fiber. */
void crew_add_wait(struct crew *crew, void (*run_wait)(void *arg), void *arg);
void crew_finish_wait(struct crew *crew);

/* Something that a stop waits for, and names if it will not end. The strings must outlast it. */
struct activity {
	const char *verb, *object; /* "the closing of bdev", "Disk0"; either may be NULL */
	struct list link;
};

void activity_begin(struct activity *activity, const char *verb, const char *object);
void activity_end(struct activity *activity);
const struct activity *activity_next(const struct activity *previous); /* NULL gives the first */
bool activities_wait(uint64_t timeout_us);			       /* whether all have ended */

/* Returns the poll(2) events that are ready, 0 at the timeout, or an error. One fiber a descriptor.
 */
int fd_wait(int fd, uint32_t events, uint64_t timeout_us);

/* Runs `run` on a helper thread, where it may block. One that is stuck delays no other. */
int blocking_call_wait(int (*run)(void *arg), void *arg);

/* The same for a reactor, with no help from the control thread. Both run on the helper. */
struct helper_job {
	void (*run)(struct helper_job *job);
	void (*done)(struct helper_job *job); /* hands the job back, and does not block */
	struct helper_job *next;
};

/* Every blocking_call_wait() does this too. */
void helpers_start_wait(void);

/* From any thread, once the helpers have been started. Never blocks. */
void helper_post(struct helper_job *job);

/* Runs `run` on a reactor, or on each in turn, between its pollers. */
void reactor_call_wait(struct reactor *reactor, void (*run)(void *arg), void *arg);
void reactors_call_wait(void (*run)(void *arg), void *arg);

/*
 * Returns when no request is inside a gate that belongs to `reactor`, and the code that saw the
 * last one out has returned. The caller has stopped new ones from entering. One fiber a gate.
 */
void gate_drain_wait(struct reactor *reactor, struct gate *gate);

/* A listening UNIX socket, which serves each connection in a fiber of its own. */
struct listener;

struct listener_options {
	const char *path;
	unsigned mode;	    /* its permissions from the moment it exists; 0 for a guest's socket */
	bool one_at_a_time; /* a second peer stays in the backlog until the first has been served */
	/* `fd` is non-blocking, and is closed when this returns. */
	void (*serve_wait)(int fd, void *arg);
	void *arg;
};

/* Replaces a stale socket. Refuses a live one (-EADDRINUSE), and a file of another kind. */
int listener_open(const struct listener_options *options, struct listener **listener,
		  struct error *err);

/* Takes over a non-blocking socket of any family that listens already. `path` only names it. */
int listener_adopt(int fd, const struct listener_options *options, struct listener **listener,
		   struct error *err);

/* Serves a connection that a predecessor has accepted. Takes over `fd`, after a failure too. */
int listener_serve(struct listener *listener, int fd, void (*serve_wait)(int fd, void *arg),
		   void *arg);

/* For listener_adopt(): the socket that a predecessor has left under this name, or -1. */
int listener_inherited_fd(const char *name);

/* Closes a connection whose peer has gone, with nothing unread, before its `serve_wait` returns. */
void listener_close_connection(struct listener *listener, int fd);

/*
 * Connections that have not yet said who they are. The oldest makes room, so that peers which
 * connect and say nothing keep nobody out. Both are all zeros to begin with.
 */
struct lobby {
	struct list newcomers;
	unsigned count;
};

struct newcomer {
	int fd;
	struct list link;
};

/* Returns true where it has had to shut another connection down. */
bool lobby_enter(struct lobby *lobby, struct newcomer *newcomer, int fd, unsigned most);
void lobby_leave(struct lobby *lobby, struct newcomer *newcomer);

/* For guests' sockets. An id of -1 stays ours, and a mode of 0 follows the umask. */
struct socket_access {
	uid_t user;
	gid_t group;
	unsigned mode;
};

void listener_set_guest_access(struct socket_access access);

/* The rest of a listener's part in a take-over is for lib/take_over. */
struct listener_socket {
	const char *name; /* the absolute path, or what listener_adopt() was given */
	int fd;
	uint64_t device, inode; /* of the file that it has made, if any */
};

const struct listener *listener_next(const struct listener *previous); /* NULL gives the first */
struct listener_socket listener_socket(const struct listener *listener);
void listeners_set_accepting(bool accepts);

/* Keeps the descriptor for the listener that is opened under that name, which is copied. */
void listener_bequeath(struct listener_socket socket);
const char *listener_unclaimed(void); /* the name of one that none has taken, or NULL */

/* A connection from this process to itself goes on naming the predecessor that made it. */
void listeners_list_own_peers(void (*add)(pid_t peer, void *arg), void *arg);
void listeners_adopt_own_peer(pid_t peer);

/* Whether one of our listeners has the other end of that socket, which is UNIX or TCP. */
bool listeners_have_other_end(int fd);

/* Returns when none of its connections comes from this process. */
void listener_outlast_self_wait(struct listener *listener);

/* Removes the socket, shuts every connection down, and waits for their fibers to return, so
 * it is not for one of those to call. */
void listener_close_wait(struct listener *listener);

/*
 * close_fd(), for descriptors that a peer has sent, and for a socket in which some may lie unread.
 * The peer can make that slow: with a socket that lingers, say.
 */
void peer_fds_close_wait(int *fds, unsigned count);

/*
 * Exactly `length` bytes over a non-blocking UNIX socket, or an error: -ECONNRESET where the peer
 * has gone. Descriptors that arrive are added to fds[*fd_count], up to `fd_max`; any more are
 * closed and give -EMSGSIZE. The caller closes those that were added, after an error too.
 */
int socket_receive_wait(int fd, void *data, size_t length, int *fds, unsigned *fd_count,
			unsigned fd_max, uint64_t timeout_us);
int socket_send_wait(int fd, const void *data, size_t length, const int *fds, unsigned fd_count,
		     uint64_t timeout_us);
