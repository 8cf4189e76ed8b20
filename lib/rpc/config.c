/*
 * A configuration file as a list of calls. All of them are checked before the first is made, so a
 * mistake in the last line changes nothing.
 */
#include "internal.h"

#include <penstock/control.h>
#include <penstock/log.h>
#include <string.h>

struct call {
	const struct rpc_method *method;
	json_t *params;
	const char *subsystem;
	size_t number; /* within its subsystem, from 1 */
	struct list link;
};

struct rpc_config {
	char *path;
	bool skip_errors;
	json_t *document; /* owns what the calls point to */
	struct list calls;
};

/* Says where the error in `err` arose, and returns 0 if the rest of the file should go on. */
static int fail(const struct rpc_config *config, const struct call *call, struct error *err)
{
	error_prefix(err, "%s: subsystem '%.64s', call %zu", config->path, call->subsystem,
		     call->number);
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

	call->params = json_object_get(entry, "params");
	return rpc_check(name, call->params, &call->method, err);
}

static int add_call(struct rpc_config *config, json_t *entry, struct call *next, struct error *err)
{
	next->number++;
	if (check_call(entry, next, err))
		return fail(config, next, err);

	struct call *call = zalloc(sizeof(*call));

	*call = *next;
	list_append(&config->calls, &call->link);
	return 0;
}

/* An entry is a call, or a batch of them. */
static int add_entry(struct rpc_config *config, json_t *entry, struct call *next, struct error *err)
{
	int rc = 0;

	if (!json_is_array(entry))
		return add_call(config, entry, next, err);
	for (size_t i = 0; i < json_array_size(entry) && !rc; i++)
		rc = add_call(config, json_array_get(entry, i), next, err);
	return rc;
}

static int add_subsystem(struct rpc_config *config, const json_t *subsystems, size_t index,
			 struct error *err)
{
	const json_t *subsystem = json_array_get(subsystems, index);
	const json_t *entries = json_object_get(subsystem, "config");
	struct call next = {.subsystem =
				    json_string_value(json_object_get(subsystem, "subsystem"))};
	int rc = 0;

	if (!next.subsystem || !(json_is_array(entries) || json_is_null(entries)))
		return error_set(
			err, -EINVAL,
			"%s: entry %zu of 'subsystems' must be an object with a 'subsystem' "
			"string and a 'config' array",
			config->path, index + 1);
	for (size_t i = 0; i < json_array_size(entries) && !rc; i++)
		rc = add_entry(config, json_array_get(entries, i), &next, err);
	return rc;
}

static int load(struct rpc_config *config, struct error *err)
{
	if (rpc_config_parse(config->path, &config->document, err))
		return error_prefix(err, "%s", config->path);

	const json_t *subsystems = json_object_get(config->document, "subsystems");
	bool empty = json_is_object(config->document) && !json_object_size(config->document);
	int rc = 0;

	if (!json_is_array(subsystems) && !empty)
		return error_set(err, -EINVAL,
				 "%s: it must be an object with a 'subsystems' array, as "
				 "save_config writes it",
				 config->path);
	for (size_t i = 0; i < json_array_size(subsystems) && !rc; i++)
		rc = add_subsystem(config, subsystems, i, err);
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

int rpc_config_apply_wait(const struct rpc_config *config, const bool *cancel, struct error *err)
{
	const struct call *call;

	list_for_each(call, &config->calls, link) {
		json_auto_t *result = NULL;

		if (phase_of(call) != rpc_phase())
			continue;
		fiber_yield_wait();
		if (*cancel)
			return error_set(err, -ECANCELED, "%s: loading was stopped", config->path);
		if (!rpc_call_wait(call->method->name, call->params, &result, err))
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
	list_for_each_safe(call, &config->calls, link)
		free(call);
	json_decref(config->document);
	free(config->path);
	free(config);
}
