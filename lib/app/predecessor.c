/* The process that hands over: who may ask it to, and how it ends. */
#include "notify.h"
#include "successor.h"

#include <fcntl.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <penstock/take_over_runtime.h>
#include <unistd.h>

#define MAX_PATIENCE_MS 3600000

static struct take_over_limits limits;
static bool is_asked; /* from the reply until the attempt is over */

static void name_new_main_process(pid_t successor)
{
	AUTO_FREE char *news = string_printf("MAINPID=%d", successor);

	notify_service_manager(news);
	log_notice("process %d has taken over", successor);
}

/* Not by exit(): every socket, lock and device is the successor's now, as it is. */
static void offer_wait(int fd, void *unused)
{
	struct error err;
	/* A stop may have begun while the reply was sent. */
	int rc = app_is_stopping() ? -ESHUTDOWN
				   : take_over_offer_wait(fd, limits, name_new_main_process, &err);

	(void)unused;
	if (rc == -ESRCH)
		log_error("%s", err.message);
	if (!rc || rc == -ESRCH)
		_exit(rc ? EXIT_FAILURE : EXIT_SUCCESS);
	is_asked = false;
}

struct hand_over_args {
	uint32_t version, pause_ms, patience_ms;
};

static int check_successor(const struct hand_over_args *args, struct error *err)
{
	struct ucred peer;

	if (rpc_client_credentials(&peer) || (peer.uid && peer.uid != geteuid()))
		return error_set(err, -EPERM, "only user %u, or root, may take over", geteuid());
	if (args->version < TAKE_OVER_VERSION)
		return error_set(err, -EPROTONOSUPPORT,
				 "it describes itself in version %d, and the successor knows none "
				 "after %u; going back to an earlier release needs a restart",
				 TAKE_OVER_VERSION, args->version);
	return 0;
}

static int hand_over(const void *data, json_t **result, struct error *err)
{
	const struct hand_over_args *args = data;

	if (check_successor(args, err))
		return err->code;
	if (!app_is_ready() || app_is_stopping())
		return error_set(err, -EAGAIN, "it is %s",
				 app_is_stopping() ? "stopping" : "starting");
	if (is_asked)
		return error_set(err, -EAGAIN, "another take-over is under way");
	if (rpc_take_connection(offer_wait, NULL, err))
		return err->code;
	is_asked = true;
	limits = (struct take_over_limits){.pause_us = args->pause_ms * UINT64_C(1000),
					   .patience_us = args->patience_ms * UINT64_C(1000)};
	*result = json_pack("{si}", "version", TAKE_OVER_VERSION);
	return 0;
}

RPC_METHOD(
	framework_hand_over, hand_over, struct hand_over_args, RPC_RUNTIME,
	"Begins a [take-over](take_over.md) on this connection. `penstock --take-over` calls it.",
	RPC_REQUIRED(version, "The latest version of the description that the caller knows"),
	RPC_OPTIONAL(pause_ms, "How long guests may wait before the attempt is given up",
		     RPC_DEFAULT(APP_TAKE_OVER_PAUSE_MS), RPC_RANGE(1, APP_MAX_TAKE_OVER_PAUSE_MS)),
	RPC_OPTIONAL(patience_ms, "How long the caller may be silent while it prepares",
		     RPC_DEFAULT(60000), RPC_RANGE(1, MAX_PATIENCE_MS)));

static int save(struct take_over_part *part, json_t *state, struct error *err)
{
	int folder = open(".", O_PATH | O_DIRECTORY | O_CLOEXEC);

	(void)part, (void)err;
	json_object_set_new(state, "folder", take_over_give_fd(folder));
	close_fd(&folder);
	json_object_set_new(state, "tick_rate", rpc_json_u64(env_ticks_per_second()));
	if (notify_manager()) {
		AUTO_FREE char *group = notify_own_group();

		json_object_set_new(state, "notify_socket", json_string(notify_manager()));
		json_object_set_new(state, "control_group", json_string(group));
	}
	return 0;
}

TAKE_OVER_PART(process, .kind = PROCESS_PART, .rank = TAKE_OVER_DAEMON, .objects.save = save)
