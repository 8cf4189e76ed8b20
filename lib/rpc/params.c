/* Decodes a call's parameters into a handler's arguments, as the method's table describes. */
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define LIST_BYTES 320
#define SHOWN_VALUE_BYTES 48

static void list_word(char list[LIST_BYTES], const char *word)
{
	size_t used = strlen(list);

	snprintf(list + used, LIST_BYTES - used, "%s%s", used ? ", " : "", word);
}

static int refuse_value(const struct rpc_param *param, const char *expected, const json_t *value,
			struct error *err)
{
	if (param->is_secret)
		return error_set(err, RPC_INVALID_PARAMS, "parameter '%s' must be %s", param->name,
				 expected);
	/* What is inside these is not repeated, since it could be a key. */
	if (json_is_object(value) || json_is_array(value))
		return error_set(err, RPC_INVALID_PARAMS, "parameter '%s' must be %s, not an %s",
				 param->name, expected, json_is_object(value) ? "object" : "array");

	AUTO_FREE char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));

	return error_set(err, RPC_INVALID_PARAMS, "parameter '%s' must be %s, not %.*s",
			 param->name, expected, SHOWN_VALUE_BYTES, text ? text : "that");
}

/* Some encoders have only floating-point numbers, and write 4096.0 or 1e6. */
static bool get_integer(const json_t *value, int64_t *integer)
{
	const double largest_exact = 0x1p53;
	double real = json_real_value(value);

	if (json_is_integer(value)) {
		*integer = json_integer_value(value);
		return true;
	}
	if (!json_is_real(value) || real < -largest_exact || real > largest_exact)
		return false;
	*integer = (int64_t)real;
	return (double)*integer == real;
}

static int decode_integer(const struct rpc_param *param, const json_t *value, void *field,
			  struct error *err)
{
	int64_t min = param->type == RPC_TYPE_INT32 ? INT32_MIN : 0;
	int64_t max = param->type == RPC_TYPE_INT32    ? INT32_MAX
		      : param->type == RPC_TYPE_UINT32 ? UINT32_MAX
						       : INT64_MAX;
	int64_t number;

	if (param->has_range) {
		min = MAX(min, param->min);
		/* Compared unsigned, so that UINT64_MAX works as an upper end. */
		max = MIN((uint64_t)max, (uint64_t)param->max);
	}
	if (!get_integer(value, &number) || number < min || number > max) {
		AUTO_FREE char *expected =
			string_printf("an integer from %" PRId64 " to %" PRId64, min, max);

		return refuse_value(param, expected, value, err);
	}
	if (param->type == RPC_TYPE_UINT64)
		*(uint64_t *)field = number;
	else
		*(uint32_t *)field = number;
	return 0;
}

static int decode_choice(const struct rpc_param *param, const json_t *value, void *field,
			 struct error *err)
{
	const char *text = json_string_value(value);
	char choices[LIST_BYTES] = "";

	for (unsigned i = 0; param->choices[i]; i++) {
		list_word(choices, param->choices[i]);
		if (!text || strcasecmp(text, param->choices[i]))
			continue;
		if (param->type == RPC_TYPE_STRING)
			*(const char **)field = param->choices[i];
		else
			*(uint32_t *)field = i;
		return 0;
	}

	AUTO_FREE char *expected = string_printf("one of %s", choices);

	return refuse_value(param, expected, value, err);
}

static int decode_value(const struct rpc_param *param, json_t *value, void *field,
			struct error *err)
{
	if (param->choices[0])
		return decode_choice(param, value, field, err);

	switch (param->type) {
	case RPC_TYPE_STRING:
		*(const char **)field = json_string_value(value);
		return json_is_string(value) ? 0 : refuse_value(param, "a string", value, err);
	case RPC_TYPE_BOOL:
		*(bool *)field = json_is_true(value);
		return json_is_boolean(value) ? 0
					      : refuse_value(param, "true or false", value, err);
	case RPC_TYPE_UUID:
		if (json_is_string(value) && !uuid_parse(json_string_value(value), field))
			return 0;
		return refuse_value(param, "a UUID (8-4-4-4-12 hexadecimal digits)", value, err);
	case RPC_TYPE_JSON:
		*(json_t **)field = value;
		return 0;
	default:
		return decode_integer(param, value, field, err);
	}
}

json_t *rpc_param_default(const struct rpc_param *param)
{
	if (!param->has_default)
		return NULL;
	if (param->default_text)
		return json_string(param->default_text);
	if (param->choices[0])
		return json_string(param->choices[param->default_number]);
	if (param->type == RPC_TYPE_BOOL)
		return json_boolean(param->default_number);
	return json_integer(param->default_number);
}

json_t *rpc_param_neutral(const struct rpc_param *param)
{
	return param->neutral ? json_loads(param->neutral, JSON_DECODE_ANY, NULL) : NULL;
}

/* A default need not be in the range: it may stand for "choose for me". */
static void store_default(const struct rpc_param *param, void *field)
{
	json_auto_t *value = rpc_param_default(param);

	if (param->choices[0])
		decode_choice(param, value, field, NULL);
	else if (param->type == RPC_TYPE_STRING)
		*(const char **)field = param->default_text;
	else if (param->type == RPC_TYPE_BOOL)
		*(bool *)field = param->default_number;
	else if (param->type == RPC_TYPE_UINT64)
		*(uint64_t *)field = param->default_number;
	else
		*(uint32_t *)field = param->default_number;
}

static int check_neutral(const struct rpc_param *param, const json_t *value, struct error *err)
{
	json_auto_t *neutral = rpc_param_neutral(param);
	int64_t number;

	if (json_equal(value, neutral) ||
	    (json_is_integer(neutral) && get_integer(value, &number) &&
	     number == json_integer_value(neutral)))
		return 0;
	return error_set(err, RPC_INVALID_PARAMS,
			 "parameter '%s' asks for what Penstock does not support; leave it out%s%s",
			 param->name, neutral ? " or set it to " : "",
			 neutral ? param->neutral : "");
}

static int decode_param(const struct rpc_param *param, json_t *value, char *args, struct error *err)
{
	if (!value || json_is_null(value)) {
		if (param->use == RPC_USE_REQUIRED)
			return error_set(err, RPC_INVALID_PARAMS, "parameter '%s' is required",
					 param->name);
		if (param->has_default)
			store_default(param, args + param->offset);
		return 0;
	}
	if (param->use == RPC_USE_IGNORED)
		return 0;
	if (param->use == RPC_USE_UNSUPPORTED)
		return check_neutral(param, value, err);
	if (param->given_end)
		*(bool *)(args + param->given_end - sizeof(bool)) = true;
	return decode_value(param, value, args + param->offset, err);
}

static int check_known(const struct rpc_param *table, const char *name, struct error *err)
{
	char known[LIST_BYTES] = "";

	for (const struct rpc_param *param = table; param->name; param++) {
		if (!strcmp(param->name, name))
			return 0;
		if (param->use == RPC_USE_REQUIRED || param->use == RPC_USE_OPTIONAL)
			list_word(known, param->name);
	}
	return error_set(err, RPC_INVALID_PARAMS, "unknown parameter '%.64s'; the method takes %s",
			 name, *known ? known : "none");
}

int rpc_decode(const struct rpc_param *table, json_t *params, void *args, struct error *err)
{
	const char *name;
	json_t *value;
	int rc = 0;

	/* Unknown names first: a misspelt one explains why a required one is missing. */
	json_object_foreach(params, name, value)
		if ((rc = check_known(table, name, err)))
			return rc;
	for (const struct rpc_param *param = table; param->name && !rc; param++)
		rc = decode_param(param, json_object_get(params, param->name), args, err);
	return rc;
}

void rpc_hide_secrets(const char *method, json_t *params)
{
	const struct rpc_method *found = rpc_method_find(method);

	if (!found)
		return;
	for (const struct rpc_param *param = rpc_signature(found)->params; param->name; param++)
		if (param->is_secret && json_object_get(params, param->name))
			json_object_set_new(params, param->name, json_string("(hidden)"));
}

int rpc_decode_object(const char *name, const struct rpc_param *members, json_t *object, void *args,
		      struct error *err)
{
	if (!json_is_object(object))
		return refuse_value(&(struct rpc_param){.name = name}, "an object", object, err);
	return rpc_decode(members, object, args, err) ? error_prefix(err, "in '%s'", name) : 0;
}
