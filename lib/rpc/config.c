/*
 * A configuration file as a list of calls. All of them are checked before the first is made, so a
 * mistake in the last line changes nothing. In between they are kept as text, which is smallest.
 */
#include "internal.h"

#include <penstock/control.h>
#include <penstock/log.h>
#include <string.h>

struct call {
	const struct rpc_method *method;
	size_t offset;	   /* in the text */
	json_t *subsystem; /* its name */
	size_t number;	   /* within its subsystem, from 1 */
	struct list link;
};

struct rpc_config {
	char *path;
	bool skip_errors;
	struct config_text text;
	struct list calls;
};

/* Says where the error in `err` arose, and returns 0 if the rest of the file should go on. */
static int fail(const struct rpc_config *config, const struct call *call, struct error *err)
{
	error_prefix(err, "%s: subsystem '%.64s', call %zu", config->path,
		     json_string_value(call->subsystem), call->number);
	if (!config->skip_errors)
		return err->code;
	log_error("%s; skipping this call", err->message);
	return 0;
}

static int check_call(json_t *entry, struct call *call, struct error *err)
{
	const char *name = json_string_value(json_object_get(entry, "method")), *key;
	json_t *value;

	if (!name)
		return error_set(err, -EINVAL, "a call must be an object with a 'method' string");

	/* A misspelt "params" must not pass for a call that has none. */
	json_object_foreach(entry, key, value)
		if (strcmp(key, "method") && strcmp(key, "params") && strcmp(key, "jsonrpc") &&
		    strcmp(key, "id") && strcmp(key, "comment"))
			return error_set(
				err, -EINVAL,
				"%.64s: unknown key '%.64s'; parameters belong in 'params'", name,
				key);

	/* These would wait for the file that they are in. */
	if (!strcmp(name, "framework_start_init") || !strcmp(name, "framework_wait_init"))
		return error_set(err, -EINVAL, "%s cannot be in a configuration file; remove it",
				 name);

	return rpc_check(name, json_object_get(entry, "params"), &call->method, err);
}

/* How far the reading has come. */
struct reading {
	struct rpc_config *config;
	bool has_keys, has_subsystems;
	size_t subsystem_count;

	/* In the present subsystem. */
	struct call next;
	bool has_config;
	struct config_cursor later; /* at calls that came before its name */
};

static int add_call(struct config_cursor *cursor, const char *key, void *arg, struct error *err)
{
	struct reading *reading = arg;
	struct call *next = &reading->next;
	json_auto_t *entry = NULL;

	(void)key;
	next->number++;
	next->offset = cursor->offset;
	if (cursor_parse(cursor, &entry, err))
		return err->code;
	if (check_call(entry, next, err))
		return fail(reading->config, next, err);

	struct call *call = zalloc(sizeof(*call));

	*call = *next;
	json_incref(call->subsystem);
	list_append(&reading->config->calls, &call->link);
	rpc_count_guests_disk(call->method->name, json_object_get(entry, "params"), 1);
	return 0;
}

/* An entry is a call, or a batch of them. */
static int add_entry(struct config_cursor *cursor, const char *key, void *reading,
		     struct error *err)
{
	return cursor_peek(cursor) == '[' ? cursor_for_each(cursor, add_call, reading, err)
					  : add_call(cursor, key, reading, err);
}

static int read_subsystem_member(struct config_cursor *cursor, const char *key, void *arg,
				 struct error *err)
{
	struct reading *reading = arg;
	int first = cursor_peek(cursor);

	if (!strcmp(key, "subsystem") && first == '"')
		return cursor_parse(cursor, &reading->next.subsystem, err);
	if (!strcmp(key, "config")) {
		reading->has_config = first == '[' || first == 'n'; /* null, if it parses */
		if (first == '[' && reading->next.subsystem)
			return cursor_for_each(cursor, add_entry, reading, err);
		if (first == '[')
			reading->later = *cursor;
	}
	return cursor_skip(cursor, err);
}

static int add_subsystem(struct config_cursor *cursor, const char *key, void *arg,
			 struct error *err)
{
	struct reading *reading = arg;

	(void)key;
	reading->subsystem_count++;
	reading->next = (struct call){0};
	reading->has_config = false;
	reading->later.text = NULL;

	int rc = cursor_peek(cursor) == '{'
			 ? cursor_for_each(cursor, read_subsystem_member, reading, err)
			 : cursor_skip(cursor, err);

	if (!rc && (!reading->next.subsystem || !reading->has_config))
		rc = error_set(err, -EINVAL,
			       "%s: entry %zu of 'subsystems' must be an object with a 'subsystem' "
			       "string and a 'config' array",
			       reading->config->path, reading->subsystem_count);
	if (!rc && reading->later.text)
		rc = cursor_for_each(&reading->later, add_entry, reading, err);
	json_decref(reading->next.subsystem);
	return rc;
}

static int read_top_member(struct config_cursor *cursor, const char *key, void *arg,
			   struct error *err)
{
	struct reading *reading = arg;

	reading->has_keys = true;
	if (strcmp(key, "subsystems") || cursor_peek(cursor) != '[')
		return cursor_skip(cursor, err);
	reading->has_subsystems = true;
	return cursor_for_each(cursor, add_subsystem, reading, err);
}

static int load(struct rpc_config *config, struct error *err)
{
	struct config_cursor cursor = {.text = &config->text};
	struct reading reading = {.config = config};

	if (config_text_read(config->path, &config->text, err))
		return error_prefix(err, "%s", config->path);

	bool is_object = cursor_peek(&cursor) == '{';
	int rc = is_object ? cursor_for_each(&cursor, read_top_member, &reading, err)
			   : cursor_skip(&cursor, err);

	rc = rc ?: cursor_finish(&cursor, err);
	if (rc == RPC_PARSE_ERROR)
		return error_prefix(err, "%s", config->path);
	if (!rc && !reading.has_subsystems && (!is_object || reading.has_keys))
		return error_set(err, -EINVAL,
				 "%s: it must be an object with a 'subsystems' array, as "
				 "save_config writes it",
				 config->path);
	return rc;
}

int rpc_config_read(const char *path, bool skip_errors, struct rpc_config **loaded,
		    struct error *err)
{
	struct rpc_config *config = zalloc(sizeof(*config));

	config->path = string_copy(path);
	config->skip_errors = skip_errors;
	list_init(&config->calls);

	int rc = load(config, err);

	if (rc)
		rpc_config_free(config);
	else
		*loaded = config;
	return rc;
}

static unsigned phase_of(const struct call *call)
{
	return rpc_signature(call->method)->flags & RPC_STARTUP ? RPC_STARTUP : RPC_RUNTIME;
}

/* The file's calls are not those of the client that may have started them, and outlast it. */
static int make_call_wait(const struct rpc_config *config, const struct call *call,
			  struct error *err)
{
	json_auto_t *entry = NULL, *result = NULL;
	void *client = fiber_client();

	if (cursor_parse(&(struct config_cursor){&config->text, call->offset}, &entry, err))
		return err->code;

	json_t *params = json_object_get(entry, "params");

	rpc_count_guests_disk(call->method->name, params, -1);
	fiber_set_client(NULL);

	int rc = rpc_call_from_wait(RPC_FROM_CONFIG, call->method->name, params, &result, err);

	fiber_set_client(client);
	return rc;
}

int rpc_config_apply_wait(const struct rpc_config *config, const bool *cancel, struct error *err)
{
	const struct call *call;

	list_for_each(call, &config->calls, link) {
		if (phase_of(call) != rpc_phase())
			continue;
		fiber_yield_wait();
		if (*cancel)
			return error_set(err, -ECANCELED, "%s: loading was stopped", config->path);
		if (!make_call_wait(config, call, err))
			continue;
		error_prefix(err, "%s", call->method->name);
		if (fail(config, call, err))
			return err->code;
	}
	return 0;
}

void rpc_config_free(struct rpc_config *config)
{
	struct call *call;

	if (!config)
		return;
	list_for_each_safe(call, &config->calls, link) {
		json_decref(call->subsystem);
		free(call);
	}
	config_text_free(&config->text);
	free(config->path);
	free(config);
}
