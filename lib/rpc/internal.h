/* What the files of lib/rpc share. */
#pragma once

#include <penstock/rpc_runtime.h>

/* method.c */

/* Sorted by name. */
extern struct list rpc_methods;

/* Finds the method and checks its parameters, whatever the phase. */
int rpc_check(const char *name, json_t *params, const struct rpc_method **method,
	      struct error *err);

/* The method that holds the flags and parameters of this one. */
static inline const struct rpc_method *rpc_signature(const struct rpc_method *method)
{
	return method->like ? method->like : method;
}

/* rpc_call_wait(), leaving the state file alone. */
int rpc_call_unsaved_wait(const char *name, json_t *params, json_t **result, struct error *err);

/* state.c */

/* Saves the state after a call that may have changed it. Takes and returns the call's outcome. */
int state_record_wait(const char *method, json_t *params, int rc, struct error *err);

/* pending.c */

int pending_add_all(const json_t *document, struct error *err);
void pending_clear(void);

/* Makes those that the phase allows, and keeps any that fail. Returns 0 or -ECANCELED. */
int pending_run_wait(const bool *cancel);

/* Drops the calls for an object that this one deletes. Returns true if only they had made it. */
bool pending_note_call(const char *method, json_t *params, bool succeeded);

/* Adds them to the saved subsystems, having dropped any that a call there replaces. */
void pending_merge_into(json_t *subsystems);

/* params.c */

/* Fills in `args`, which is all zeros. Every failure is RPC_INVALID_PARAMS. */
int rpc_decode(const struct rpc_param *table, json_t *params, void *args, struct error *err);

/* New references; NULL where the parameter has no such value. */
json_t *rpc_param_default(const struct rpc_param *param);
json_t *rpc_param_neutral(const struct rpc_param *param);

/* json.c */

/* Returns RPC_PARSE_ERROR, with the line, the column and the cause. */
int rpc_parse_error(const json_error_t *problem, struct error *err);

/* config_text.c */

/* Parses a file that a person or any editor may have written. */
int rpc_config_parse(const char *path, json_t **document, struct error *err);

/* reader.c */

/* Cuts a connection's bytes into JSON values. All zeros but for `fd` to begin with. */
struct rpc_reader {
	int fd;
	size_t start, end; /* the bytes of `buffer` that have not been parsed */
	char buffer[4096];
};

/*
 * Returns the next value, -ECONNRESET if the peer has finished, or a JSON-RPC error code. Where the
 * next value would begin is unknown after an error.
 */
int rpc_read_wait(struct rpc_reader *reader, json_t **value, struct error *err);

/* Drops what the peer is still sending, for a short while. */
void rpc_discard_wait(struct rpc_reader *reader);
