/* The method table, and the one path by which a client or a configuration file calls into it. */
#include "internal.h"

#include <penstock/control.h>
#include <penstock/log.h>
#include <string.h>

LOG_FLAG(rpc);

struct list rpc_methods = LIST_INIT(rpc_methods);

static void add_force(struct rpc_method *method)
{
	size_t count = 0;

	for (; method->params[count].name; count++)
		if (!strcmp(method->params[count].name, RPC_FORCE))
			return;

	struct rpc_param *params = zalloc((count + 2) * sizeof(*params));

	memcpy(params, method->params, count * sizeof(*params));
	params[count] = (struct rpc_param){
		.name = RPC_FORCE,
		.help = "Do it even where [--protect](protect.md) would refuse",
		.type = RPC_TYPE_BOOL,
		.offset = method->args_size,
	};
	method->params = params;
	method->args_size += sizeof(bool);
}

void rpc_method_register(struct rpc_method *method)
{
	struct list *place = &rpc_methods;
	struct rpc_method *other;

	list_for_each(other, &rpc_methods, link) {
		assert(strcmp(other->name, method->name));
		if (strcmp(other->name, method->name) < 0)
			place = &other->link;
	}
	list_insert_after(place, &method->link);
	if (method->flags & RPC_LISTS)
		method->turn = zalloc(sizeof(*method->turn));
	if (method->flags & RPC_GUARDED)
		add_force(method);
}

static bool is_allowed(const struct rpc_method *method)
{
	unsigned phases = rpc_signature(method)->flags & RPC_ANYTIME;

	return phases == RPC_ANYTIME || (phases & rpc_phase());
}

json_t *rpc_method_names(bool only_current)
{
	json_t *names = json_array();
	const struct rpc_method *method;

	list_for_each(method, &rpc_methods, link)
		if (!only_current || is_allowed(method))
			json_array_append_new(names, json_string(method->name));
	return names;
}

const struct rpc_method *rpc_method_find(const char *name)
{
	const struct rpc_method *method;

	list_for_each(method, &rpc_methods, link)
		if (!strcmp(method->name, name))
			return method;
	return NULL;
}

static int find(const char *name, const struct rpc_method **method, struct error *err)
{
	if ((*method = rpc_method_find(name)))
		return 0;
	error_set(err, RPC_METHOD_NOT_FOUND,
		  "Method not found: '%.64s'; rpc_get_methods lists those that exist", name);
	return RPC_METHOD_NOT_FOUND;
}

static int check_phase(const struct rpc_method *method, struct error *err)
{
	if (is_allowed(method))
		return 0;
	if (rpc_signature(method)->flags & RPC_RUNTIME)
		return error_set(
			err, RPC_INVALID_STATE,
			"%s is allowed only after start-up; call framework_start_init first",
			method->name);
	return error_set(err, RPC_INVALID_STATE,
			 "%s is allowed only before framework_start_init; put it in the "
			 "configuration file, or start the daemon with --wait-for-rpc",
			 method->name);
}

/* The caller frees *args, after a failure too. */
static int decode(const struct rpc_method *method, json_t *params, void **args, struct error *err)
{
	const struct rpc_method *signature = rpc_signature(method);
	bool absent = !params || json_is_null(params) ||
		      (json_is_array(params) && !json_array_size(params));

	*args = zalloc(signature->args_size);
	if (!absent && !json_is_object(params))
		return error_set(err, RPC_INVALID_PARAMS,
				 "%s: 'params' must be an object of named parameters",
				 method->name);
	if (method->run_wait && rpc_decode(signature->params, params, *args, err))
		return error_prefix(err, "%s", method->name);
	return 0;
}

int rpc_check(const char *name, json_t *params, const struct rpc_method **method, struct error *err)
{
	AUTO_FREE void *args = NULL;
	int rc = find(name, method, err);

	return rc ? rc : decode(*method, params, &args, err);
}

/* Whether this is the first time that the daemon ignores a method, or one of its parameters. */
static bool is_news(const char *method, const char *param)
{
	static json_t *told;
	AUTO_FREE char *key = string_printf("%s %s", method, param);

	if (!told)
		told = json_object();
	return !json_object_get(told, key) && !json_object_set(told, key, json_true());
}

static void report_ignored(const struct rpc_method *method, const json_t *params)
{
	AUTO_FREE char *names = NULL;

	if (!method->run_wait && is_news(method->name, ""))
		log_notice("%s only tunes SPDK, and is ignored", method->name);

	for (const struct rpc_param *param = rpc_signature(method)->params; param->name; param++) {
		if (param->use != RPC_USE_IGNORED || !json_object_get(params, param->name) ||
		    !is_news(method->name, param->name))
			continue;

		AUTO_FREE char *earlier = names;

		names = earlier ? string_printf("%s, %s", earlier, param->name)
				: string_copy(param->name);
	}
	if (names)
		log_notice("%s: ignoring what only tunes SPDK: %s", method->name, names);
}

static int run_wait(struct rpc_call *call, const void *args, json_t **result, struct error *err)
{
	json_auto_t *value = NULL;
	void *outer = fiber_call();

	*err = (struct error){0};
	fiber_set_call(call);

	int rc = call->method->run_wait ? call->method->run_wait(args, &value, err) : 0;

	fiber_set_call(outer);
	if (rc && call->is_refused) {
		error_prefix(err, "refused by --protect");
		rc = -EACCES;
	}
	if (rc && !*err->message)
		error_set(err, rc, "%s",
			  rc == RPC_INVALID_PARAMS ? "Invalid parameters" : strerror(-rc));
	if (rc) {
		rpc_error_mention_code(err, err->code);
		rpc_error_mention_code(err, rc);
		return err->code = rc;
	}
	*result = value ? json_incref(value) : json_true();
	return 0;
}

static int call_unsaved_wait(enum rpc_origin origin, const char *name, json_t *params,
			     json_t **result, struct error *err)
{
	const struct rpc_method *method;
	AUTO_FREE void *args = NULL;
	struct activity call;
	int rc;

	if ((rc = find(name, &method, err)) || (rc = check_phase(method, err)) ||
	    (rc = decode(method, params, &args, err))) {
		log_debug(rpc, "refused: %s", err->message);
		return rc;
	}
	report_ignored(method, params);

	const char *object = json_string_value(json_object_get(params, "name"));
	struct mutex *turn = object ? NULL : method->turn;

	activity_begin(&call, method->name, object);
	if (turn)
		mutex_lock_wait(turn);
	rc = run_wait(&(struct rpc_call){.method = method, .params = params, .origin = origin},
		      args, result, err);
	if (turn)
		mutex_unlock(turn);
	activity_end(&call);
	log_debug(rpc, "%s: %s", name, rc ? err->message : "done");
	return rc;
}

int rpc_call_from_wait(enum rpc_origin origin, const char *name, json_t *params, json_t **result,
		       struct error *err)
{
	ASSERT_CONTROL_THREAD();

	const struct rpc_method *method;
	json_auto_t *value = NULL;
	bool changes = !find(name, &method, err) && rpc_signature(method)->flags & RPC_CHANGES;
	int rc = call_unsaved_wait(origin, name, params, &value, err);

	if (changes && origin != RPC_FROM_STATE)
		rc = state_record_wait(name, params, rc, err);
	if (!rc)
		*result = value ? json_incref(value) : json_true();
	return rc;
}

int rpc_call_wait(const char *name, json_t *params, json_t **result, struct error *err)
{
	return rpc_call_from_wait(RPC_FROM_CLIENT, name, params, result, err);
}
