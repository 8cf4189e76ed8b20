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

static const char *method_of(const json_t *call)
{
	return json_string_value(json_object_get(call, "method"));
}

static const json_t *param_of(const json_t *call, const char *name)
{
	return json_object_get(json_object_get(call, "params"), name);
}

/* Objects of different kinds may have the same `name`. Returns a bit for each that it stands for.
 */
static unsigned kinds_of(const json_t *call)
{
	static const char *const words[] = {"_qos_group", "_cluster", "_nvme_", "_virtio_"};
	const unsigned bdev = BIT(ARRAY_SIZE(words));
	const char *type = json_string_value(param_of(call, "dev_type"));

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		if (strstr(method_of(call), words[i]))
			return BIT(i) | (type && !strcmp(type, "blk") ? bdev : 0);
	return bdev;
}

static bool same_object(const json_t *a, const json_t *b)
{
	static const char *const keys[] = {"ctrlr", "nqn", "name"};

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		if (param_of(a, keys[i]))
			return json_equal(param_of(a, keys[i]), param_of(b, keys[i])) &&
			       kinds_of(a) & kinds_of(b);
	return false;
}

/* Which of its object's targets, namespaces or listeners a call is about, or NULL. */
static const json_t *part_of(const json_t *call)
{
	return param_of(call, "scsi_target_num") ?: param_of(call, "nsid")
	       ?: json_object_get(param_of(call, "namespace"), "nsid")
	       ?: json_object_get(param_of(call, "listen_address"), "traddr");
}

static bool same_part(const json_t *a, const json_t *b)
{
	return same_object(a, b) && json_equal(part_of(a), part_of(b));
}

static bool creates(const char *method)
{
	return strstr(method, "_create") || strstr(method, "_attach") ||
	       strstr(method, "_register");
}

static bool deletes(const char *method)
{
	return strstr(method, "_delete") || strstr(method, "_detach") ||
	       strstr(method, "_unregister");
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
	const char *method = method_of(call);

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
		if (same_object(pending->call, earlier->call))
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

/* A peer that is down can take half a minute to say so. */
static bool needs_peer(const char *method)
{
	return strstr(method, "_rbd_") || strstr(method, "_virtio_");
}

/* In the round that leaves peers out, a failure is no news: the call may need one of their disks.
 */
static int run_round_wait(bool with_peers, const bool *cancel)
{
	struct pending *pending;
	struct error err;

	list_for_each_safe(pending, &calls, link) {
		json_auto_t *result = NULL;

		if (!is_due(pending) || (!with_peers && needs_peer(pending->method)))
			continue;
		fiber_yield_wait();
		if (*cancel)
			return -ECANCELED;
		if (!check_turn(pending, &err) &&
		    !rpc_call_unsaved_wait(pending->method, pending->params, &result, &err)) {
			drop(pending);
			continue;
		}
		if (!with_peers)
			continue;
		log_error(
			"state file: %s failed, and is kept: %s; cure that and call framework_retry_state",
			pending->method, err.message);
		free(pending->error);
		pending->error = string_copy(err.message);
	}
	return *cancel ? -ECANCELED : 0;
}

/* Guests on local disks are served first. */
int pending_run_wait(const bool *cancel)
{
	const struct pending *pending;
	bool has_peers = false;

	list_for_each(pending, &calls, link)
		has_peers |= needs_peer(pending->method);
	if (has_peers && run_round_wait(false, cancel))
		return -ECANCELED;
	return run_round_wait(true, cancel);
}

static bool drop_part(const json_t *call)
{
	struct pending *pending;

	list_for_each(pending, &calls, link) {
		if (same_part(pending->call, call)) {
			drop(pending);
			return true;
		}
	}
	return false;
}

static void drop_object(const json_t *call)
{
	struct pending *pending;

	list_for_each_safe(pending, &calls, link)
		if (same_object(pending->call, call))
			drop(pending);
}

bool pending_note_call(const char *method, json_t *params, bool succeeded)
{
	json_auto_t *call = json_pack("{ss sO*}", "method", method, "params", params);
	const struct pending *pending;

	if (strstr(method, "_remove_"))
		return drop_part(call);
	/* Only where the operator names the place: one that is chosen for a new part is chance. */
	if (succeeded && strstr(method, "_add_"))
		drop_part(call);
	if (!deletes(method))
		return false;
	list_for_each(pending, &calls, link) {
		if (creates(pending->method) && same_object(pending->call, call)) {
			/* It knows better than the deletion what kinds of object have this name. */
			json_auto_t *creation = json_incref(pending->call);

			drop_object(creation);
			return true;
		}
	}
	if (succeeded)
		drop_object(call);
	return false;
}

static bool replaces(const json_t *call, const struct pending *pending)
{
	const char *method = method_of(call);

	if (!same_object(pending->call, call))
		return json_equal(call, pending->call);
	if (creates(method) && creates(pending->method))
		return true;
	if (strcmp(method, pending->method))
		return false;
	return !strstr(method, "_add_") || json_equal(call, pending->call);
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
