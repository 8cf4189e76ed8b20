/*
 * A successor's life up to its commit. It undoes nothing, so each attempt is a fresh run of the
 * program, under the same process id.
 */
#include "successor.h"
#include "notify.h"

#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <penstock/bdev_identity.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/rpc.h>
#include <penstock/take_over_runtime.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define ATTEMPT_VARIABLE "PENSTOCK_TAKE_OVER_ATTEMPT"
#define NEWS_VARIABLE "PENSTOCK_TAKE_OVER_NEWS_FD"
#define MAX_ATTEMPTS 5
#define RETRY_US 100000
#define PATIENCE_S 60
#define MAX_REPLY_BYTES 4096

/* Linux stalls a process for milliseconds each time that its threads' table of files has to grow.
 */
#define EXPECTED_FDS 16000

static struct {
	const struct app_options *options;
	unsigned attempt;
	int fd, first_folder_fd;
	cpu_set_t first_cores;
	char *program;
	int news_fd; /* a pipe to the process that it has detached from */
} successor = {.fd = -1, .first_folder_fd = -1, .news_fd = -1};

static unsigned pause_ms(void)
{
	return successor.options->take_over_pause_ms ?: APP_TAKE_OVER_PAUSE_MS;
}

static int reach(const char *path, struct error *err)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	strncat(address.sun_path, path, sizeof(address.sun_path) - 1);
	successor.fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (successor.fd >= 0 &&
	    !connect(successor.fd, (struct sockaddr *)&address, sizeof(address)))
		return 0;
	if (errno == ENOENT || errno == ECONNREFUSED)
		return error_set(
			err, -errno,
			"no daemon is running at %s; give its -r, or leave --take-over out", path);
	return error_set(err, -errno, "cannot reach the daemon at %s: %m%s", path,
			 errno == EACCES ? "; only its own user, or root, may take over" : "");
}

/* What another user's daemon hands over must not be run with more rights than it had. */
static int become_its_user(struct error *err)
{
	AUTO_FREE gid_t *groups = zalloc(NGROUPS_MAX * sizeof(gid_t));
	socklen_t groups_size = NGROUPS_MAX * sizeof(gid_t);
	struct ucred owner;

	if (getsockopt(successor.fd, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof(owner)}))
		return error_set(err, -errno, "cannot tell whose the running daemon is: %m");
	if (owner.uid == geteuid())
		return 0;
	if (geteuid())
		return error_set(
			err, -EPERM,
			"the running daemon is user %u's; only that user, or root, may take over",
			owner.uid);
	if (getsockopt(successor.fd, SOL_SOCKET, SO_PEERGROUPS, groups, &groups_size) ||
	    setgroups(groups_size / sizeof(gid_t), groups) || setgid(owner.gid) ||
	    setuid(owner.uid) || prctl(PR_SET_DUMPABLE, 1))
		return error_set(err, -errno, "cannot become user %u, as the running daemon is: %m",
				 owner.uid);
	return 0;
}

/* Returns only in the child. The parent ends with 0 once that serves, and with 1 if it ends first.
 */
static int detach(struct error *err)
{
	int ends[2];
	pid_t child = pipe2(ends, O_CLOEXEC) ? -1 : fork();
	char news;

	if (child < 0)
		return error_set(err, -errno, "cannot start a process: %m");
	if (!child) {
		close(ends[0]);
		successor.news_fd = ends[1];
		setsid();
		return 0;
	}
	close(ends[1]);
	close_fd(&successor.fd);
	_exit(TEMP_FAILURE_RETRY(read(ends[0], &news, 1)) == 1 ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* What the last attempt has left for this one. */
static int take_variable(const char *name, int otherwise)
{
	const char *text = getenv(name);
	int value = text ? (int)strtol(text, NULL, 10) : otherwise;

	unsetenv(name);
	return value;
}

int successor_connect(const struct app_options *options, struct error *err)
{
	successor.options = options;
	successor.program = realpath("/proc/self/exe", NULL);
	successor.first_folder_fd = open(".", O_PATH | O_DIRECTORY | O_CLOEXEC);
	sched_getaffinity(0, sizeof(successor.first_cores), &successor.first_cores);
	successor.attempt = take_variable(ATTEMPT_VARIABLE, 1);
	successor.news_fd = take_variable(NEWS_VARIABLE, -1);
	if (successor.news_fd >= 0)
		fcntl(successor.news_fd, F_SETFD, FD_CLOEXEC);
	if (reach(options->rpc_socket, err) || become_its_user(err) ||
	    (options->detach && successor.news_fd < 0 && detach(err)))
		return err->code;

	int high_fd = fcntl(successor.fd, F_DUPFD_CLOEXEC, EXPECTED_FDS);

	close_fd(&high_fd);
	return 0;
}

/* A byte at a time, since what follows the line is not JSON-RPC. */
static json_t *call_wait(json_t *request)
{
	uint64_t patience_us = PATIENCE_S * UINT64_C(1000000);
	char line[MAX_REPLY_BYTES];
	size_t length = json_dumpb(request, line, sizeof(line), JSON_COMPACT);
	int rc = socket_send_wait(successor.fd, line, length, NULL, 0, patience_us);

	for (length = 0; !rc && length < sizeof(line); length++) {
		rc = socket_receive_wait(successor.fd, &line[length], 1, NULL, NULL, 0,
					 patience_us);
		if (!rc && line[length] == '\n')
			return json_loadb(line, length, 0, NULL);
	}
	return NULL;
}

static int ask_wait(struct error *err)
{
	json_auto_t *request =
		json_pack("{ss si ss s{si si si}}", "jsonrpc", "2.0", "id", 1, "method",
			  "framework_hand_over", "params", "version", TAKE_OVER_VERSION, "pause_ms",
			  pause_ms(), "patience_ms", PATIENCE_S * 1000);
	json_auto_t *reply = call_wait(request);
	const char *message;
	int code;

	if (json_object_get(reply, "result"))
		return 0;
	if (json_unpack(reply, "{s{si ss}}", "error", "code", &code, "message", &message))
		return error_set(err, -EPROTO,
				 "the program at %s does not answer as a daemon would",
				 successor.options->rpc_socket);
	if (code == RPC_METHOD_NOT_FOUND)
		return error_set(
			err, -ENOTSUP,
			"the running daemon is of a release that cannot hand over; restart it this once");
	return error_set(err, code == -EAGAIN ? code : -EPERM, "the running daemon says: %s",
			 message);
}

/* Its manager would not follow a process outside the service, and so would restart none. */
static int check_service(const json_t *state, struct error *err)
{
	const char *theirs = json_string_value(json_object_get(state, "control_group"));
	AUTO_FREE char *ours = notify_own_group();

	if (theirs && strncmp(ours, theirs, strlen(theirs)) != 0)
		return error_set(
			err, -EPERM,
			"the running daemon is a service; use 'systemctl reload penstock'");
	return 0;
}

/* Relative paths among the flags mean what they did, and the service manager stays the same. */
static int adopt_surroundings(struct error *err)
{
	const json_t *state = take_over_inherited(PROCESS_PART, "");
	const char *manager = json_string_value(json_object_get(state, "notify_socket"));
	int folder = take_over_fd(json_object_get(state, "folder"));
	int rc = folder >= 0 && fchdir(folder)
			 ? error_set(err, -errno, "cannot enter the running daemon's folder: %m")
			 : 0;

	close_fd(&folder);
	env_inherit_ticks_per_second(json_integer_value(json_object_get(state, "tick_rate")));
	if (manager)
		notify_set_manager(manager);
	return rc ?: check_service(state, err);
}

int successor_begin_wait(struct error *err)
{
	/* Reactors post jobs to them, and what is inherited is opened with no blocking call. */
	helpers_start_wait();
	return ask_wait(err)
		       ?: take_over_arrive_wait(successor.fd, PATIENCE_S * UINT64_C(1000000), err)
		       ?: adopt_surroundings(err);
}

int successor_complete_wait(struct error *err)
{
	bdev_waiters_finish_wait();
	bdev_examinations_wait();
	if (take_over_complete_wait(pause_ms() * UINT64_C(1000), err))
		return err->code;
	close_fd(&successor.fd);
	close_fd(&successor.first_folder_fd);
	free(successor.program);
	return 0;
}

void successor_announce(void)
{
	if (successor.news_fd >= 0 && write(successor.news_fd, "", 1) < 0)
		log_info("the command that began the take-over has not waited for it");
	close_fd(&successor.news_fd);
}

static void run_again(void)
{
	AUTO_FREE char *attempt = string_printf("%s=%u", ATTEMPT_VARIABLE, successor.attempt + 1);
	AUTO_FREE char *news = string_printf("%s=%d", NEWS_VARIABLE, successor.news_fd);
	size_t count = 0;

	while (environ[count])
		count++;

	AUTO_FREE char **variables = zalloc((count + 3) * sizeof(char *));

	memcpy(variables, environ, count * sizeof(char *));
	variables[count] = attempt;
	variables[count + 1] = news;
	if (successor.news_fd >= 0)
		fcntl(successor.news_fd, F_SETFD, 0);
	if (successor.program && !fchdir(successor.first_folder_fd) &&
	    !sched_setaffinity(0, sizeof(successor.first_cores), &successor.first_cores))
		execve(successor.program, successor.options->argv, variables);
	log_error("cannot run the program again: %m");
}

void successor_give_up_wait(struct error *err)
{
	take_over_give_up_wait(err);
	if (err->code == -EAGAIN && successor.attempt < MAX_ATTEMPTS) {
		log_notice("cannot take over yet, and will try again: %s", err->message);
		shutdown(successor.fd, SHUT_RDWR);
		usleep(successor.attempt * RETRY_US);
		run_again();
	}
	log_error("cannot take over, so the running daemon is left as it is: %s", err->message);
	_exit(EXIT_FAILURE);
}
