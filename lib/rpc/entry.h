/* An entry of the configuration: one object's place in it, whether that object exists or not. */
#pragma once

#include "internal.h"

#include <penstock/control.h>

/* Notes on a call, which are never written to a file. */
#define CALL_ERROR "error" /* why it waits, or has failed */
#define CALL_STATE_ONLY "state_only"
/* From a predecessor, until the commit: it has made this call, or has it pending. */
#define CALL_MADE "made"
#define CALL_PENDING "pending"

struct config_entry {
	const struct config_kind *kind; /* NULL for a call that declares no object */
	char *key;			/* NULL where it cannot be looked up */
	struct list link;		/* in its stage */

	struct config_object *object; /* NULL while there is none */
	json_t *pending;	      /* an array of the calls that are still to be made */

	struct rpc_text text; /* its lines in the state file */
	struct list changed_link;

	/* pending.c's. The lock is held while its calls are tried. */
	struct ref ref;
	bool is_retried;    /* by a fiber of its own */
	bool is_awaited;    /* by another entry */
	bool peer_lacks_it; /* at the last attempt; see RPC_PEER_LACKS_IT */
	json_t *undo;	    /* the call that deleted it while it was being tried */
};

static inline const char *call_method(const json_t *call)
{
	return json_string_value(json_object_get(call, "method"));
}

static inline json_t *call_params(const json_t *call)
{
	return json_object_get(call, "params");
}

/* entries.c */

struct config_entry *entry_find(const struct config_kind *kind, const char *name);

/* `kind` and `name` may be NULL. */
struct config_entry *entry_create(const char *subsystem, const struct config_kind *kind,
				  const char *name);
void entry_changed(struct config_entry *entry);
void entry_release(struct config_entry *entry);

/* Takes over the reference to `call`. */
void entry_add_pending(struct config_entry *entry, json_t *call);

/* An entry goes with its last call, unless it has an object. */
void entry_drop_call(struct config_entry *entry, const json_t *call);
void entry_drop_calls(struct config_entry *entry);

/* Whether its first pending call is the one that makes its object. */
bool entry_is_unmade(const struct config_entry *entry);

/* In the order of the state file, each held, up to a NULL. The caller frees the array. */
struct config_entry **entries_with_pending(void);

/* Every call, with its notes, as a successor gets them. NULL where an object cannot pass. */
json_t *entries_hand_over(struct error *err);

/* Whether the text of the state file has changed since this was last asked. */
bool entries_refresh_text(void);
void entries_write_text(struct rpc_text *file);

/* effect.c */

/* Its verb is RPC_VERB_NONE for a method that declares none, or does not exist. */
const struct rpc_effect *effect_of(const char *method);

/* NULL where `path` is, or the parameter is absent. */
const json_t *effect_param(const json_t *params, const char *path);

/* NULL where the call does not name its object. */
const char *effect_name(const struct rpc_effect *effect, const json_t *params);

/* Whether two calls for one object are about the same setting, or the same part. */
bool effect_is_same_part(const char *method, const json_t *params, const json_t *call);

/* pending.c */

/* Has a fiber keep trying its calls, if they wait for a peer. */
void pending_retry_in_background(struct config_entry *entry);

/* Makes the calls that a predecessor has made, as far as the phase allows, or says why not. */
int pending_follow_predecessor_wait(struct error *err);
void pending_forget_predecessor(void);

/* state.c */

void state_save_soon(void);
bool state_is_kept(void); /* there is a file, it has been restored, and no stop has begun */
