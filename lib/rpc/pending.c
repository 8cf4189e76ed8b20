/*
 * Making the calls that are pending: all of a state file's at first, and then those that failed or
 * whose device has gone. One stays until it succeeds, or the operator makes its object anew or
 * deletes it. Those that wait for a peer each have a fiber, which keeps trying.
 */
#include "entry.h"

#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/take_over.h>
#include <string.h>

#define FIRST_PAUSE_US 100000
#define LONGEST_PAUSE_US UINT64_C(5000000)

/* How long a start waits for peers, so that a script finds the disks of those that are up. */
#define PATIENCE_US 3000000

static struct condition retry_now, attempt_ended;
static unsigned attempts; /* in the background */

/* Loading. */

static int check_saved(const char *subsystem, json_t *call, struct error *err)
{
	const char *method = call_method(call);

	if (!method || !strcmp(method, "framework_start_init") ||
	    !strcmp(method, "framework_wait_init") || !strcmp(method, "framework_retry_state"))
		return error_set(err, -EINVAL,
				 "subsystem '%.64s' has an entry that is no saved call", subsystem);
	return 0;
}

static int add(const char *subsystem, json_t *call, struct error *err)
{
	const struct rpc_effect *effect = effect_of(call_method(call));
	const char *name = effect_name(effect, call_params(call));
	struct config_entry *entry = entry_find(effect->kind, name);

	(void)err;
	/* With an empty identity, it waits for the first disk that has the name, and keeps to that.
	 */
	if (effect->disk_param && !json_object_get(call_params(call), CONFIG_IDENTITY))
		json_object_set_new(call_params(call), CONFIG_IDENTITY, json_object());
	if (!entry || effect->verb == RPC_VERB_MAKE)
		entry = entry_create(subsystem, effect->kind, name);
	entry_add_pending(entry, json_incref(call));
	return 0;
}

static int visit_calls(const json_t *document,
		       int (*visit)(const char *subsystem, json_t *call, struct error *err),
		       struct error *err)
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
			if (visit(name, json_array_get(config, j), err))
				return err->code;
	}
	return 0;
}

int pending_check_all(const json_t *document, struct error *err)
{
	return visit_calls(document, check_saved, err);
}

void pending_add_all(const json_t *document)
{
	visit_calls(document, add, NULL);
}

/* One attempt. */

static bool is_pending(const struct config_entry *entry, const json_t *call)
{
	for (size_t i = 0; i < json_array_size(entry->pending); i++)
		if (json_array_get(entry->pending, i) == call)
			return true;
	return false;
}

static bool is_due(const json_t *call)
{
	const struct rpc_method *method = rpc_method_find(call_method(call));

	if (json_object_get(call, CALL_PENDING))
		return false;
	return rpc_phase() == RPC_RUNTIME || (method && rpc_signature(method)->flags & RPC_STARTUP);
}

static int check_turn(const struct config_entry *entry, const json_t *call, struct error *err)
{
	const struct rpc_effect *effect = effect_of(call_method(call));
	const json_t *first = json_array_get(entry->pending, 0);
	const char *name = json_string_value(effect_param(call_params(call), effect->needs_param));
	struct config_entry *needed = entry_find(effect->needs, name);

	/* A guest that met its controller without one of its disks would see errors. */
	if (call != first && (entry_is_unmade(entry) || effect->opens_socket))
		return error_set(err, -EAGAIN, "it waits for %s", call_method(first));
	if (!needed || !entry_is_unmade(needed))
		return 0;
	needed->is_awaited = true;
	return error_set(err, -EAGAIN, "it waits for %s %s", effect->needs->name, name);
}

static void note_failure(struct config_entry *entry, json_t *call, const struct error *err)
{
	json_auto_t *why = rpc_json_text(err->message);

	if (call == json_array_get(entry->pending, 0))
		entry->peer_lacks_it = err->code == RPC_PEER_LACKS_IT;
	if (err->code != -EAGAIN && !take_over_is_arriving() &&
	    !json_equal(why, json_object_get(call, CALL_ERROR)))
		log_error("state file: %s failed, and is kept: %s; %s", call_method(call),
			  err->message,
			  entry->is_retried && !entry->peer_lacks_it
				  ? "it is tried until it succeeds or is deleted"
				  : "cure that and call framework_retry_state");
	json_object_set(call, CALL_ERROR, why);
}

static void try_call_wait(struct config_entry *entry, json_t *call)
{
	json_auto_t *result = NULL, *undone = NULL;
	struct error err;

	if (check_turn(entry, call, &err) || rpc_call_from_wait(RPC_FROM_STATE, call_method(call),
								call_params(call), &result, &err)) {
		if (is_pending(entry, call))
			note_failure(entry, call, &err);
		return;
	}
	entry_drop_call(entry, call);
	if (entry->undo && rpc_call_from_wait(RPC_FROM_STATE, call_method(entry->undo),
					      call_params(entry->undo), &undone, &err))
		log_error("%s: %s", call_method(entry->undo), err.message);
	if (entry->is_awaited)
		condition_broadcast(&retry_now);
}

/* The caller holds the entry. */
static void attempt_wait(struct config_entry *entry)
{
	ref_lock_wait(&entry->ref);

	json_auto_t *calls = json_copy(entry->pending);
	json_t *call;
	size_t i;

	json_array_foreach(calls, i, call)
		if (is_pending(entry, call) && is_due(call))
			try_call_wait(entry, call);
	ref_unlock(&entry->ref);
}

/* In the background. */

static bool is_remote(const struct config_entry *entry)
{
	const json_t *first = json_array_get(entry->pending, 0);
	const struct rpc_effect *effect = first ? effect_of(call_method(first)) : NULL;

	return effect && !entry->peer_lacks_it && effect->is_remote &&
	       effect->is_remote(call_params(first));
}

static void keep_trying_wait(void *arg)
{
	struct config_entry *entry = arg;

	for (uint64_t pause_us = FIRST_PAUSE_US;; pause_us = MIN(2 * pause_us, LONGEST_PAUSE_US)) {
		take_over_yield_wait(TAKE_OVER_OBJECTS);
		if (state_is_kept())
			attempt_wait(entry);
		attempts--;
		condition_broadcast(&attempt_ended);
		if (!is_remote(entry) || rpc_condition_wait(&retry_now, pause_us) == -ECANCELED)
			break;
		attempts++;
	}
	entry->is_retried = false;
	entry_release(entry);
}

void pending_retry_in_background(struct config_entry *entry)
{
	if (entry->is_retried || !state_is_kept() || !is_remote(entry) ||
	    fiber_spawn(keep_trying_wait, entry))
		return;
	for (size_t i = 0; i < json_array_size(entry->pending); i++)
		json_object_update_missing_new(
			json_array_get(entry->pending, i),
			json_pack("{ss}", CALL_ERROR, "its peer has not answered yet"));
	ref_hold(&entry->ref);
	entry->is_retried = true;
	attempts++;
}

/* Rounds. */

int pending_run_local_wait(const bool *cancel)
{
	AUTO_FREE struct config_entry **entries = entries_with_pending();

	for (struct config_entry **entry = entries; *entry; entry++) {
		fiber_share_wait();
		if (!*cancel && !is_remote(*entry))
			attempt_wait(*entry);
		entry_release(*entry);
	}
	return *cancel ? -ECANCELED : 0;
}

void pending_start_remote_wait(void)
{
	AUTO_FREE struct config_entry **entries = entries_with_pending();
	uint64_t start_ticks = env_ticks(), waited_us = 0;

	for (struct config_entry **entry = entries; *entry; entry++) {
		pending_retry_in_background(*entry);
		entry_release(*entry);
	}
	while (attempts && waited_us < PATIENCE_US &&
	       rpc_condition_wait(&attempt_ended, PATIENCE_US - waited_us) != -ECANCELED)
		waited_us = env_ticks_to_ns(env_ticks() - start_ticks) / 1000;
}

int pending_retry_wait(const bool *cancel)
{
	AUTO_FREE struct config_entry **entries = entries_with_pending();

	condition_broadcast(&retry_now);
	for (struct config_entry **entry = entries; *entry; entry++) {
		fiber_yield_wait();
		if (!*cancel && !(*entry)->is_retried) {
			attempt_wait(*entry);
			pending_retry_in_background(*entry);
		} else if (!*cancel) { /* its fiber has the lock by now */
			ref_lock_wait(&(*entry)->ref);
			ref_unlock(&(*entry)->ref);
		}
		entry_release(*entry);
	}
	return *cancel ? -ECANCELED : 0;
}

/* A predecessor's. */

static const json_t *first_to_make(const struct config_entry *entry)
{
	const json_t *call;
	size_t i;

	json_array_foreach(entry->pending, i, call)
		if (json_object_get(call, CALL_MADE) && is_due(call))
			return call;
	return NULL;
}

/* Returns how many entries still have one, and leaves the first one's error. */
static size_t follow_once_wait(struct error *err)
{
	AUTO_FREE struct config_entry **entries = entries_with_pending();
	size_t left = 0;

	for (struct config_entry **entry = entries; *entry; entry++) {
		fiber_share_wait();
		attempt_wait(*entry);

		const json_t *call = first_to_make(*entry);

		if (call && !left++)
			error_set(err, -EINVAL, "%s: %s", call_method(call),
				  json_string_value(json_object_get(call, CALL_ERROR)) ?: "");
		entry_release(*entry);
	}
	rpc_subsystems_settle_wait();
	return left;
}

/* One may need what a later one makes, as a disk does the connection that it comes by. */
int pending_follow_predecessor_wait(struct error *err)
{
	for (size_t before = SIZE_MAX, left; (left = follow_once_wait(err)); before = left)
		if (left >= before)
			return err->code;
	return 0;
}

void pending_forget_predecessor(void)
{
	AUTO_FREE struct config_entry **entries = entries_with_pending();
	json_t *call;
	size_t i;

	for (struct config_entry **entry = entries; *entry; entry++) {
		json_array_foreach((*entry)->pending, i, call)
			json_object_del(call, CALL_PENDING);
		entry_release(*entry);
	}
}

/* The operator's calls. */

static bool drop_part(struct config_entry *entry, const char *method, const json_t *params)
{
	const json_t *call;
	size_t i;

	json_array_foreach(entry->pending, i, call) {
		if (effect_is_same_part(method, params, call)) {
			entry_drop_call(entry, call);
			return true;
		}
	}
	return false;
}

static bool drop_object(struct config_entry *entry, const char *method, json_t *params)
{
	if (!entry || entry->object)
		return false;
	if (entry->ref.lock.held)
		entry->undo = json_pack("{ss sO*}", "method", method, "params", params);
	entry_drop_calls(entry);
	return true;
}

bool pending_note_call(const char *method, json_t *params, bool succeeded)
{
	const struct rpc_effect *effect = effect_of(method);
	const char *name = effect_name(effect, params);
	struct config_entry *entry = entry_find(effect->kind, name);

	if (effect->verb == RPC_VERB_DELETE) {
		bool dropped = drop_object(entry, method, params);

		if ((dropped || succeeded) && effect->kind->deleted)
			effect->kind->deleted(name);
		return dropped;
	}
	if (!entry || (!succeeded && effect->verb != RPC_VERB_UNSET))
		return false;
	if (effect->verb != RPC_VERB_MAKE)
		return drop_part(entry, method, params) && effect->verb == RPC_VERB_UNSET;
	if (!entry->object)
		entry_drop_calls(entry);
	return false;
}
