/* Methods for the log. SPDK has one level for syslog and one for standard error; we have one log.
 */
#include <penstock/app.h>
#include <penstock/log.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>

/* In the order of enum log_level. */
#define LEVEL_NAMES "ERROR", "WARNING", "NOTICE", "INFO", "DEBUG"

/* What clients have set, which a successor sets too. For the rest it goes by its own flags. */
static struct {
	json_t *level;
	json_t *flags; /* in the order set, since "all" is among them */
} chosen;

static void choose_level(enum log_level level)
{
	log_set_level(level);
	json_decref(chosen.level);
	chosen.level = json_integer(level);
}

static void choose_flag(const char *flag, bool enabled)
{
	if (log_set_flag(flag, enabled))
		return;
	chosen.flags = chosen.flags ?: json_object();
	json_object_del(chosen.flags, flag);
	json_object_set_new(chosen.flags, flag, json_boolean(enabled));
}

static int save_choices(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	json_object_update_new(
		state, json_pack("{sO* sO*}", "level", chosen.level, "flags", chosen.flags));
	return 0;
}

static int adopt_choices(struct take_over_part *part, json_t *state, struct error *err)
{
	const json_t *level = json_object_get(state, "level");
	const char *flag;
	json_t *enabled;

	(void)part, (void)err;
	if (level)
		choose_level(json_integer_value(level));
	json_object_foreach(json_object_get(state, "flags"), flag, enabled)
		choose_flag(flag, json_is_true(enabled));
	return 0;
}

TAKE_OVER_PART(log, .kind = "log", .objects = {.save = save_choices, .adopt_wait = adopt_choices})

struct level_args {
	enum log_level level;
};

static int set_level(const void *data, json_t **result, struct error *err)
{
	const struct level_args *args = data;

	(void)result, (void)err;
	choose_level(args->level);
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
	choose_flag(args->flag, enabled);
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
