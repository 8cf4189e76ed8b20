/*
 * The calls of the state file that have not been made: all of them at first, and then those that
 * failed. One stays until it succeeds, or the operator makes its object anew or deletes it.
 *
 * Methods are named alike in every module, so a call's object and intent are read from its words.
 * The caller holds the state's mutex across a wait.
 */
#include "internal.h"

#include <penstock/control.h>
#include <penstock/log.h>
#include <string.h>

struct pending {
	json_t *call;
	const char *method; /* these two are borrowed from `call` */
	json_t *params;
	char *subsystem;
	char *error; /* NULL until it has been tried */
	struct list link;
};

static struct list calls = LIST_INIT(calls);

/* The parameters that name a call's object. */
static const char *const object_keys[] = {"ctrlr", "nqn", "name"};

static bool same_object(const json_t *a, const json_t *b)
{
	for (size_t i = 0; i < ARRAY_SIZE(object_keys); i++) {
		const json_t *name = json_object_get(a, object_keys[i]);

		if (name)
			return json_equal(name, json_object_get(b, object_keys[i]));
	}
	return false;
}

static bool creates(const char *method)
{
	return strstr(method, "_create") || strstr(method, "_attach");
}

static bool deletes(const char *method)
{
	return strstr(method, "_delete") || strstr(method, "_detach");
}

static bool opens_socket(const char *method)
{
	return strstr(method, "_start_") || strstr(method, "_add_listener");
}

static void drop(struct pending *pending)
{
	list_remove(&pending->link);
	json_decref(pending->call);
	free(pending->subsystem);
	free(pending->error);
	free(pending);
}

void pending_clear(void)
{
	struct pending *pending;

	list_for_each_safe(pending, &calls, link)
		drop(pending);
}

static int add(const char *subsystem, json_t *call, struct error *err)
{
	const char *method = json_string_value(json_object_get(call, "method"));

	if (!method || !strcmp(method, "framework_start_init") ||
	    !strcmp(method, "framework_wait_init") || !strcmp(method, "framework_retry_state"))
		return error_set(err, -EINVAL,
				 "subsystem '%.64s' has an entry that is no saved call", subsystem);

	struct pending *pending = zalloc(sizeof(*pending));

	*pending = (struct pending){.call = json_incref(call),
				    .method = method,
				    .params = json_object_get(call, "params"),
				    .subsystem = string_copy(subsystem)};
	list_append(&calls, &pending->link);
	return 0;
}

int pending_add_all(const json_t *document, struct error *err)
{
	const json_t *subsystems = json_object_get(document, "subsystems");

	if (!json_is_array(subsystems))
		return error_set(err, -EINVAL, "it has no 'subsystems' array");
	for (size_t i = 0; i < json_array_size(subsystems); i++) {
		const json_t *subsystem = json_array_get(subsystems, i);
		const json_t *config = json_object_get(subsystem, "config");
		const char *name = json_string_value(json_object_get(subsystem, "subsystem"));

		if (!name || !json_is_array(config))
			return error_set(err, -EINVAL, "subsystem %zu has no name, or no calls",
					 i + 1);
		for (size_t j = 0; j < json_array_size(config); j++)
			if (add(name, json_array_get(config, j), err))
				return err->code;
	}
	return 0;
}

/* A guest that met its controller without one of its disks would see errors. */
static int check_turn(const struct pending *pending, struct error *err)
{
	const struct pending *earlier;

	list_for_each(earlier, &calls, link) {
		if (earlier == pending || !opens_socket(pending->method))
			break;
		if (same_object(pending->params, earlier->params))
			return error_set(err, -EAGAIN, "it waits for %s", earlier->method);
	}
	return 0;
}

static bool is_due(const struct pending *pending)
{
	const struct rpc_method *method;
	struct error err;

	if (rpc_phase() == RPC_RUNTIME)
		return true;
	return !rpc_check(pending->method, pending->params, &method, &err) &&
	       rpc_signature(method)->flags & RPC_STARTUP;
}

int pending_run_wait(const bool *cancel)
{
	struct pending *pending;
	struct error err;

	list_for_each_safe(pending, &calls, link) {
		json_auto_t *result = NULL;

		if (!is_due(pending))
			continue;
		fiber_yield_wait();
		if (*cancel)
			return -ECANCELED;
		if (!check_turn(pending, &err) &&
		    !rpc_call_unsaved_wait(pending->method, pending->params, &result, &err)) {
			drop(pending);
			continue;
		}
		log_error(
			"state file: %s failed, and is kept: %s; cure that and call framework_retry_state",
			pending->method, err.message);
		free(pending->error);
		pending->error = string_copy(err.message);
	}
	return *cancel ? -ECANCELED : 0;
}

static bool same_target(const json_t *a, const json_t *b)
{
	return same_object(a, b) && json_equal(json_object_get(a, "scsi_target_num"),
					       json_object_get(b, "scsi_target_num"));
}

static bool drop_target(const json_t *params)
{
	struct pending *pending;

	list_for_each(pending, &calls, link) {
		if (same_target(pending->params, params)) {
			drop(pending);
			return true;
		}
	}
	return false;
}

bool pending_note_call(const char *method, const json_t *params, bool succeeded)
{
	struct pending *pending;
	bool was_missing = false;

	if (strstr(method, "_remove_target"))
		return drop_target(params);
	if (!deletes(method))
		return false;
	list_for_each(pending, &calls, link)
		was_missing |= creates(pending->method) && same_object(pending->params, params);
	list_for_each_safe(pending, &calls, link)
		if ((succeeded || was_missing) && same_object(pending->params, params))
			drop(pending);
	return was_missing;
}

static bool replaces(const json_t *call, const struct pending *pending)
{
	const char *method = json_string_value(json_object_get(call, "method"));
	const json_t *params = json_object_get(call, "params");

	if (!same_object(pending->params, params))
		return json_equal(call, pending->call);
	if (creates(method) && creates(pending->method))
		return true;
	if (strcmp(method, pending->method))
		return false;
	return !strstr(method, "_add_") || same_target(pending->params, params) ||
	       json_equal(call, pending->call);
}

/* Adds a subsystem that this build lacks. */
static json_t *config_of(json_t *subsystems, const char *name)
{
	json_t *subsystem;
	size_t i;

	json_array_foreach(subsystems, i, subsystem)
		if (!strcmp(json_string_value(json_object_get(subsystem, "subsystem")), name))
			return json_object_get(subsystem, "config");
	subsystem = json_pack("{ss s[]}", "subsystem", name, "config");
	json_array_append_new(subsystems, subsystem);
	return json_object_get(subsystem, "config");
}

static bool is_replaced(const struct pending *pending, const json_t *config)
{
	for (size_t i = 0; i < json_array_size(config); i++)
		if (replaces(json_array_get(config, i), pending))
			return true;
	return false;
}

void pending_merge_into(json_t *subsystems)
{
	struct pending *pending;

	list_for_each_safe(pending, &calls, link)
		if (is_replaced(pending, config_of(subsystems, pending->subsystem)))
			drop(pending);
	list_for_each(pending, &calls, link)
		json_array_append(config_of(subsystems, pending->subsystem), pending->call);
}

json_t *rpc_state_pending(void)
{
	json_t *list = json_array();
	const struct pending *pending;

	list_for_each(pending, &calls, link)
		json_array_append_new(list, json_pack("{ss sO* so}", "method", pending->method,
						      "params", pending->params, "error",
						      rpc_json_text(pending->error ?: "")));
	return list;
}
