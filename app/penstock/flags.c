/* The daemon's own flags. lib/app has those that it shares with the tools. */
#include "flags.h"
#include "socket_access.h"

#include <penstock/guard.h>
#include <sys/stat.h>

#define DEFAULT_RPC_SOCKET "/var/tmp/spdk.sock"
#define MAX_STOP_TIMEOUT_S 86400

enum {
	KEY_DETACH = FLAG_FIRST_LONG,
	KEY_NO_RPC_SERVER,
	KEY_PROTECT,
	KEY_RPC_SCHEMA,
	KEY_SOCKET_MODE,
	KEY_SOCKET_OWNER,
	KEY_STATE_FILE,
	KEY_STOP_TIMEOUT,
	KEY_TAKE_OVER,
	KEY_TAKE_OVER_PAUSE,
	KEY_WAIT_FOR_RPC,
};

static const struct flag table[] = {
	{'S', "socket-dir", "DIR", "put the guests' sockets here (default: the current folder)"},
	{KEY_SOCKET_OWNER, "socket-owner", "OWNER", "give them to USER, USER:GROUP or :GROUP"},
	{KEY_SOCKET_MODE, "socket-mode", "MODE", "give them these permissions, such as 660"},
	{'r', "rpc-socket", "PATH", "serve JSON-RPC here (default: " DEFAULT_RPC_SOCKET ")"},
	{KEY_NO_RPC_SERVER, "no-rpc-server", NULL, "serve no JSON-RPC"},
	{KEY_STATE_FILE, "state-file", "FILE", "save every change here, and load it at start"},
	{KEY_PROTECT, "protect", NULL, "refuse likely slips; let writes wait for space"},
	{KEY_STOP_TIMEOUT, "stop-timeout", "SECONDS",
	 "wait so long for a hung device (default: 20)"},
	{KEY_TAKE_OVER, "take-over", NULL, "replace the daemon that serves -r, under its guests"},
	{KEY_TAKE_OVER_PAUSE, "take-over-pause", "MS",
	 "give up if guests wait so long (default: 1000)"},
	{KEY_DETACH, "detach", NULL, "return once it has taken over, and serve on"},
	{KEY_WAIT_FOR_RPC, "wait-for-rpc", NULL, "stay in start-up until framework_start_init"},
	{'f', "pid-file", "FILE", "keep the process id here while running"},
	{KEY_RPC_SCHEMA, "rpc-schema", NULL, "print the RPC methods and parameters as JSON"},
};

static int check_folder(const char *path, struct error *err)
{
	struct stat status;

	if (stat(path, &status))
		return error_set(err, -errno, "cannot use the folder %s: %m%s", path,
				 errno == ENOENT ? "; create it first" : "");
	return S_ISDIR(status.st_mode) ? 0 : error_set(err, -ENOTDIR, "%s is not a folder", path);
}

static int parse_time(const char *text, const char *unit, unsigned most, unsigned *time,
		      struct error *err)
{
	if (!parse_number(text, 10, most, time) || !*time)
		return error_set(err, -EINVAL, "'%s' is not a number of %s from 1 to %u", text,
				 unit, most);
	return 0;
}

static int apply(void *arg, int key, const char *value, struct error *err)
{
	struct flags *flags = arg;
	struct app_options *app = &flags->app;

	switch (key) {
	case 'S':
		flags->socket_dir = value;
		return check_folder(value, err);
	case KEY_SOCKET_OWNER:
		return parse_socket_owner(value, &flags->socket_access, err);
	case KEY_SOCKET_MODE:
		return parse_socket_mode(value, &flags->socket_access, err);
	case 'r':
		app->rpc_socket = value;
		break;
	case KEY_NO_RPC_SERVER:
		flags->no_rpc_server = true;
		break;
	case KEY_STATE_FILE:
		app->state_path = value;
		break;
	case KEY_PROTECT:
		guard_protects = true;
		break;
	case KEY_STOP_TIMEOUT:
		return parse_time(value, "seconds", MAX_STOP_TIMEOUT_S, &app->stop_timeout_s, err);
	case KEY_TAKE_OVER:
		app->take_over = true;
		break;
	case KEY_TAKE_OVER_PAUSE:
		return parse_time(value, "milliseconds", APP_MAX_TAKE_OVER_PAUSE_MS,
				  &app->take_over_pause_ms, err);
	case KEY_DETACH:
		app->detach = true;
		break;
	case KEY_WAIT_FOR_RPC:
		app->wait_for_rpc = true;
		break;
	case 'f':
		app->pid_path = value;
		break;
	case KEY_RPC_SCHEMA:
		flags->wants_schema = true;
		break;
	}
	return 0;
}

int daemon_flags_parse(int argc, char **argv, struct flags *flags, struct error *err)
{
	struct command_line own = {"Serves disks to virtual machines.", table, ARRAY_SIZE(table),
				   apply, flags};
	struct app_options *app = &flags->app;

	*flags = (struct flags){.app = {.name = "penstock",
					.rpc_socket = DEFAULT_RPC_SOCKET,
					.stop_on_signals = true,
					.argv = argv},
				.socket_access = {.user = -1, .group = -1}};

	int rc = flags_parse(argc, argv, &own, app, err);

	if (rc)
		return rc;
	if (flags->no_rpc_server && app->wait_for_rpc)
		return error_set(err, -EINVAL, "give --wait-for-rpc or --no-rpc-server, not both");
	if (flags->no_rpc_server && app->take_over)
		return error_set(
			err, -EINVAL,
			"--take-over finds the running daemon by its RPC socket, so it cannot go with --no-rpc-server");
	if (app->detach && !app->take_over)
		return error_set(err, -EINVAL, "--detach is only for --take-over");
	if (flags->no_rpc_server)
		app->rpc_socket = NULL;
	return 0;
}
