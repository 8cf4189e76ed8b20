/* The method table as JSON: what doc/rpc.md is made from, and scripts/rpc.py is checked against. */
#include "internal.h"

static const char *const type_names[] = {
	[RPC_TYPE_STRING] = "string", [RPC_TYPE_BOOL] = "boolean",  [RPC_TYPE_INT32] = "int32",
	[RPC_TYPE_UINT32] = "uint32", [RPC_TYPE_UINT64] = "uint64", [RPC_TYPE_UUID] = "uuid",
	[RPC_TYPE_JSON] = "json",
};

static const char *const use_names[] = {
	[RPC_USE_OPTIONAL] = "optional", [RPC_USE_REQUIRED] = "required",
	[RPC_USE_IGNORED] = "ignored",	 [RPC_USE_UNSUPPORTED] = "unsupported",
	[RPC_USE_SAVED] = "saved",
};

static const char *const verb_names[] = {
	[RPC_VERB_MAKE] = "makes",
	[RPC_VERB_SET] = "sets",
	[RPC_VERB_UNSET] = "unsets",
	[RPC_VERB_DELETE] = "deletes",
};

static json_t *describe_choices(const struct rpc_param *param)
{
	json_t *choices = param->choices[0] ? json_array() : NULL;

	for (const char *const *choice = param->choices; *choice; choice++)
		json_array_append_new(choices, json_string(*choice));
	return choices;
}

static json_t *describe_param(const struct rpc_param *param)
{
	const char *type = param->choices[0] ? "string" : type_names[param->type];
	json_t *range = param->has_range ? json_pack("[Io]", (json_int_t)param->min,
						     rpc_json_u64(param->max))
					 : NULL;

	return json_pack("{ss ss ss* ss* so* so* so* so*}", "name", param->name, "use",
			 use_names[param->use], "type", param->help ? type : NULL, "help",
			 param->help, "default", rpc_param_default(param), "range", range,
			 "choices", describe_choices(param), "neutral", rpc_param_neutral(param));
}

static json_t *describe_effect(const struct rpc_effect *effect)
{
	if (!effect->kind)
		return NULL;
	return json_pack("{ss ss ss* ss* ss* ss* sb}", "verb", verb_names[effect->verb], "kind",
			 effect->kind->name, "name", effect->name_param, "part", effect->part_param,
			 "disk", effect->disk_param, "needs", effect->needs_param, "remote",
			 effect->is_remote != NULL);
}

static json_t *describe_method(const struct rpc_method *method)
{
	unsigned flags = rpc_signature(method)->flags;
	json_t *params = json_array();

	for (const struct rpc_param *param = rpc_signature(method)->params; param->name; param++)
		json_array_append_new(params, describe_param(param));
	return json_pack("{ss ss* ss* sb sb sb sb so* so}", "name", method->name, "help",
			 method->help, "like", method->like ? method->like->name : NULL, "ignored",
			 !method->run_wait, "startup", flags & RPC_STARTUP, "runtime",
			 flags & RPC_RUNTIME, "changes", flags & RPC_CHANGES, "effect",
			 describe_effect(&rpc_signature(method)->effect), "params", params);
}

json_t *rpc_schema(void)
{
	json_t *methods = json_array();
	const struct rpc_method *method;

	list_for_each(method, &rpc_methods, link)
		json_array_append_new(methods, describe_method(method));
	return json_pack("{so}", "methods", methods);
}
