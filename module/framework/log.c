/* Methods for the log. SPDK has one level for syslog and one for standard error; we have one log.
 */
#include <penstock/app.h>
#include <penstock/log.h>
#include <penstock/rpc.h>

/* In the order of enum log_level. */
#define LEVEL_NAMES "ERROR", "WARNING", "NOTICE", "INFO", "DEBUG"

struct level_args {
	enum log_level level;
};

static int set_level(const void *data, json_t **result, struct error *err)
{
	const struct level_args *args = data;

	(void)result, (void)err;
	log_set_level(args->level);
	return 0;
}

RPC_METHOD(log_set_level, set_level, struct level_args, RPC_ANYTIME, "Sets how much is logged.",
	   RPC_REQUIRED(level, "The least urgent level to log", RPC_CHOICES(LEVEL_NAMES)));
RPC_METHOD_LIKE(log_set_print_level, set_level, log_set_level, "The same as `log_set_level`.");

static int get_level(const void *data, json_t **result, struct error *err)
{
	static const char *const names[] = {LEVEL_NAMES};

	(void)data, (void)err;
	*result = json_string(names[log_get_level()]);
	return 0;
}

RPC_METHOD(log_get_level, get_level, RPC_NO_ARGS, RPC_ANYTIME, "Returns the log's level.");
RPC_METHOD_LIKE(log_get_print_level, get_level, log_get_level, "The same as `log_get_level`.");

struct flag_args {
	const char *flag;
};

static int switch_flag(const struct flag_args *args, bool enabled, struct error *err)
{
	if (app_set_log_topic(args->flag, enabled))
		return error_set(err, RPC_INVALID_PARAMS,
				 "there is no log flag '%.64s'; log_get_flags lists them",
				 args->flag);
	return 0;
}

static int set_flag(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return switch_flag(data, true, err);
}

static int clear_flag(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return switch_flag(data, false, err);
}

RPC_METHOD(log_set_flag, set_flag, struct flag_args, RPC_ANYTIME,
	   "Turns a topic's debug messages on, whatever the level.",
	   RPC_REQUIRED(flag, "The topic, or `all`"));
RPC_METHOD_LIKE(log_clear_flag, clear_flag, log_set_flag, "Turns a topic's debug messages off.");

static int get_flags(const void *data, json_t **result, struct error *err)
{
	const struct log_flag *flag;

	(void)data, (void)err;
	*result = json_object();
	list_for_each(flag, &log_flags, link)
		json_object_set_new(*result, flag->name, json_boolean(flag->enabled));
	return 0;
}

RPC_METHOD(log_get_flags, get_flags, RPC_NO_ARGS, RPC_ANYTIME,
	   "Returns each topic of debug messages, and whether it is on.");
