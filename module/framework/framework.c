/* Methods about the daemon itself: its phases, subsystems, methods and version. */
#include <penstock/app.h>
#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <signal.h>
#include <string.h>

static int start_init_wait(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)result;
	return app_start_init_wait(err);
}

RPC_METHOD(framework_start_init, start_init_wait, RPC_NO_ARGS, RPC_STARTUP,
	   "Ends the start-up phase of a daemon that was started with `--wait-for-rpc`, and loads "
	   "the rest of its configuration file.");

static int wait_init_wait(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)result;
	return app_ready_wait(err);
}

RPC_METHOD(framework_wait_init, wait_init_wait, RPC_NO_ARGS, RPC_ANYTIME,
	   "Answers once start-up is over and the configuration file is loaded.");

static int get_subsystems(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = rpc_subsystems_describe();
	return 0;
}

RPC_METHOD(framework_get_subsystems, get_subsystems, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the subsystems in the order in which they start, each with those it depends on.");

struct get_config_args {
	const char *name;
	bool with_batches;
};

static int get_config(const void *data, json_t **result, struct error *err)
{
	const struct get_config_args *args = data;

	*result = rpc_subsystem_save(args->name);
	if (!*result)
		return error_set(
			err, RPC_INVALID_PARAMS,
			"there is no subsystem '%.64s'; framework_get_subsystems lists them",
			args->name);
	return 0;
}

RPC_METHOD(framework_get_config, get_config, struct get_config_args, RPC_RUNTIME,
	   "Returns the calls that would rebuild a subsystem as it is now.",
	   RPC_REQUIRED(name, "The subsystem"),
	   RPC_OPTIONAL(with_batches, "Allows batches in the reply, which never needs any"));

static int retry_state_wait(const void *data, json_t **result, struct error *err)
{
	(void)data;
	if (app_retry_state_wait(err))
		return err->code;
	*result = rpc_state_pending();
	return 0;
}

RPC_METHOD(framework_retry_state, retry_state_wait, RPC_NO_ARGS, RPC_RUNTIME,
	   "Tries again the calls of the state file that failed at start, and lists those that "
	   "still fail, each with its `error`.");

struct get_methods_args {
	bool current, include_aliases;
};

static int get_methods(const void *data, json_t **result, struct error *err)
{
	const struct get_methods_args *args = data;

	(void)err;
	*result = rpc_method_names(args->current);
	return 0;
}

RPC_METHOD(rpc_get_methods, get_methods, struct get_methods_args, RPC_ANYTIME,
	   "Lists the methods' names.",
	   RPC_OPTIONAL(current, "Only those that the present phase allows"),
	   RPC_OPTIONAL(include_aliases, "Deprecated names too, of which there are none"));

static int get_version(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = json_pack("{so s{si si si ss}}", "version",
			    json_sprintf("Penstock v%s", PENSTOCK_VERSION), "fields", "major",
			    SPDK_INTERFACE_MAJOR, "minor", SPDK_INTERFACE_MINOR, "patch", 0,
			    "suffix", "");
	return 0;
}

RPC_METHOD(spdk_get_version, get_version, RPC_NO_ARGS, RPC_ANYTIME,
	   "Returns Penstock's version in `version`. The numbers in `fields`, by which clients "
	   "choose their calls, are those of the SPDK release whose interface it follows.");

struct kill_args {
	const char *sig_name;
};

static bool names_signal(const char *text, const char *name, int number)
{
	AUTO_FREE char *digits = string_printf("%d", number);

	return !strcasecmp(text, name) || !strcmp(text, digits);
}

static int kill_instance(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct kill_args *)data)->sig_name;

	(void)result;
	if (names_signal(name, "SIGKILL", SIGKILL))
		raise(SIGKILL);
	if (!names_signal(name, "SIGINT", SIGINT) && !names_signal(name, "SIGTERM", SIGTERM) &&
	    !names_signal(name, "SIGQUIT", SIGQUIT) && !names_signal(name, "SIGHUP", SIGHUP))
		return error_set(err, RPC_INVALID_PARAMS,
				 "parameter 'sig_name' must be SIGINT, SIGTERM, SIGQUIT, SIGHUP or "
				 "SIGKILL, or the number of one, not '%.64s'",
				 name);
	log_notice("stopping on spdk_kill_instance");
	app_stop();
	return 0;
}

RPC_METHOD(spdk_kill_instance, kill_instance, struct kill_args, RPC_ANYTIME,
	   "Stops the daemon: at once and with no reply for SIGKILL, and otherwise cleanly.",
	   RPC_REQUIRED(sig_name, "SIGINT, SIGTERM, SIGQUIT, SIGHUP or SIGKILL, or its number"));
