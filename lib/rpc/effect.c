/* Reading a call by what its method declares, and the disks that calls to come give to guests. */
#include "entry.h"

#include <string.h>

static json_t *guests_disks; /* how many calls name each key; NULL until one does */

bool rpc_always_remote(const json_t *params)
{
	(void)params;
	return true;
}

const struct rpc_effect *effect_of(const char *method)
{
	static const struct rpc_effect none;
	const struct rpc_method *found = rpc_method_find(method);

	return found ? &rpc_signature(found)->effect : &none;
}

const json_t *effect_param(const json_t *params, const char *path)
{
	if (!path)
		return NULL;

	const char *dot = strchr(path, '.');

	return dot ? json_object_get(json_object_getn(params, path, dot - path), dot + 1)
		   : json_object_get(params, path);
}

const char *effect_name(const struct rpc_effect *effect, const json_t *params)
{
	if (!effect->kind)
		return NULL;
	return effect->name_param ? json_string_value(effect_param(params, effect->name_param))
				  : "";
}

bool effect_is_same_part(const char *method, const json_t *params, const json_t *call)
{
	const struct rpc_effect *one = effect_of(method), *other = effect_of(call_method(call));

	if (!one->part || !other->part)
		return !strcmp(method, call_method(call));
	return !strcmp(one->part, other->part) &&
	       json_equal(effect_param(params, one->part_param),
			  effect_param(call_params(call), other->part_param)) &&
	       (!one->is_same_part || one->is_same_part(params, call_params(call)));
}

static void count_key(const json_t *key, int change)
{
	const char *text = json_string_value(key);

	for (size_t i = 0; i < json_array_size(key); i++)
		if (json_is_string(json_array_get(key, i)))
			count_key(json_array_get(key, i), change);
	if (!text)
		return;
	if (!guests_disks)
		guests_disks = json_object();

	json_int_t count = json_integer_value(json_object_get(guests_disks, text)) + change;

	if (count)
		json_object_set_new(guests_disks, text, json_integer(count));
	else
		json_object_del(guests_disks, text);
}

void rpc_count_guests_disk(const char *method, const json_t *params, int change)
{
	const struct rpc_effect *effect = effect_of(method);
	const json_t *identity = json_object_get(params, CONFIG_IDENTITY);

	if (!effect->for_guest || json_is_true(effect_param(params, effect->read_only_param)) ||
	    (effect->writable_param && !json_is_true(effect_param(params, effect->writable_param))))
		return;
	count_key(json_object_get(identity, "uuid") ?: effect_param(params, effect->disk_param),
		  change);
	/* Another bdev on the data of one that has gone may have been put to other use since. */
	if (!json_is_true(json_object_get(identity, "gone")))
		count_key(json_object_get(identity, "origin"), change);
}

bool config_gives_to_guest(const char *key)
{
	return json_object_get(guests_disks, key);
}
