/* What the files of lib/rpc share. */
#pragma once

#include <penstock/rpc_runtime.h>

/* method.c */

/* Sorted by name. */
extern struct list rpc_methods;

/* NULL where there is none. */
const struct rpc_method *rpc_method_find(const char *name);

/* Finds the method and checks its parameters, whatever the phase. */
int rpc_check(const char *name, json_t *params, const struct rpc_method **method,
	      struct error *err);

/* The method that holds the flags and parameters of this one. */
static inline const struct rpc_method *rpc_signature(const struct rpc_method *method)
{
	return method->like ? method->like : method;
}

#define RPC_FORCE "force" /* the parameter of a method with RPC_GUARDED */

enum rpc_origin { RPC_FROM_CLIENT, RPC_FROM_CONFIG, RPC_FROM_STATE };

/* What a fiber is doing, through fiber_call(). */
struct rpc_call {
	const struct rpc_method *method;
	const json_t *params;
	enum rpc_origin origin;
	bool is_refused; /* by a guard rail */
};

/* As rpc_call_wait(), which is for a client. A call from the state file leaves that file alone. */
int rpc_call_from_wait(enum rpc_origin origin, const char *name, json_t *params, json_t **result,
		       struct error *err);

/* subsystem.c */

bool rpc_subsystem_exists(const char *name);
void rpc_subsystems_settle_wait(void);
void rpc_subsystems_retry_wait(void);

/* effect.c: adds 1 for a call that is still to be made, and -1 once it no longer is. */
void rpc_count_guests_disk(const char *method, const json_t *params, int change);

/* state.c */

/* Saves the state after a call that may have changed it. Takes and returns the call's outcome. */
int state_record_wait(const char *method, json_t *params, int rc, struct error *err);

/* Saves what has changed by itself in the last moments. */
void state_save_last_wait(void);

/* pending.c. Those that take `cancel` return 0 or -ECANCELED. */

int pending_check_all(const json_t *document, struct error *err); /* needs no control thread */
void pending_add_all(const json_t *document);

/* Makes those that the phase allows and that need no peer, and keeps any that fail. */
int pending_run_local_wait(const bool *cancel);

/* Begins the others, side by side, and gives them a moment. */
void pending_start_remote_wait(void);

/* Returns when each has been tried once more. */
int pending_retry_wait(const bool *cancel);

/* Drops the calls that this one overrides. Returns true if it deleted what only they had made. */
bool pending_note_call(const char *method, json_t *params, bool succeeded);

/* params.c */

/* Fills in `args`, which is all zeros. Every failure is RPC_INVALID_PARAMS. */
int rpc_decode(const struct rpc_param *table, json_t *params, void *args, struct error *err);

/* Takes what is RPC_SECRET out of a call's parameters. */
void rpc_hide_secrets(const char *method, json_t *params);

/* New references; NULL where the parameter has no such value. */
json_t *rpc_param_default(const struct rpc_param *param);
json_t *rpc_param_neutral(const struct rpc_param *param);

/* json.c */

/*
 * Follows JSON text without parsing it. A parsed value takes over 100 bytes however short its text,
 * so `values` is what bounds memory. All zeros to begin with.
 */
struct rpc_scan {
	size_t values; /* opening brackets and commas */
	unsigned depth;
	bool in_string, escaped;
	bool complete; /* the outermost bracket has closed */
};

void rpc_scan_byte(struct rpc_scan *scan, char byte);

#define RPC_TEXT_ENDS_EARLY "the text ends before the JSON value does"

/* It quotes none of the text. It may lie in `room`. */
const char *rpc_parse_cause(const json_error_t *problem, char room[JSON_ERROR_TEXT_LENGTH]);

/* Returns RPC_PARSE_ERROR, with the line, the column and the cause. */
int rpc_parse_error(const json_error_t *problem, struct error *err);

/* wipe.c */

void rpc_free_wiped(void *memory); /* from malloc(), or NULL */

/* Straight after json_load_callback(), which leaves the last of its input on the stack. */
void rpc_wipe_parser_stack(void);

/* Text that grows, and leaves no copy of itself. All zeros to begin with. */
struct rpc_text {
	char *bytes;
	size_t length, room;
	bool failed; /* for lack of memory; nothing more is added */
};

int rpc_text_append(const char *bytes, size_t length, void *text); /* 0 or -1, as jansson wants */
void rpc_text_add(struct rpc_text *text, const char *words);
void rpc_text_add_json(struct rpc_text *text, const json_t *value);
void rpc_text_drop(struct rpc_text *text, size_t length); /* from its start */
void rpc_text_free(struct rpc_text *text);

/* config_text.c */

struct config_text {
	char *bytes;
	size_t length;
};

/* Reads a file that a person or any editor may have written. Free it, after a failure too. */
int config_text_read(const char *path, struct config_text *text, struct error *err);
void config_text_free(struct config_text *text);

/* Reads and parses it whole. */
int rpc_config_parse(const char *path, json_t **document, struct error *err);

bool config_text_has_at(const struct config_text *text, size_t offset, const char *word);

/* Where the string that opens at `offset` ends. */
size_t config_text_string_end(const struct config_text *text, size_t offset);

/* config_syntax.c. Both return RPC_PARSE_ERROR, with the place, the cause and the line itself. */

/* `said` is the parser's complaint about the byte at `offset`. */
int config_syntax_error(const struct config_text *text, size_t offset, const char *said,
			struct error *err);

/* For jansson, which was given the text from `start` on. */
int config_parser_error(const struct config_text *text, size_t start, const json_error_t *problem,
			struct error *err);

/* config_cursor.c: takes a file apart with only one small piece parsed at a time. */

struct config_cursor {
	const struct config_text *text;
	size_t offset;
};

/* The first byte of the next value, or EOF. */
int cursor_peek(struct config_cursor *cursor);

/* The rest go past that value, and fail with RPC_PARSE_ERROR or as `visit` did. */
int cursor_parse(struct config_cursor *cursor, json_t **value, struct error *err);
int cursor_skip(struct config_cursor *cursor, struct error *err);

/* For an object or an array. `visit` goes past each value in it; in an array, `key` is NULL. */
typedef int cursor_visit_fn(struct config_cursor *cursor, const char *key, void *arg,
			    struct error *err);
int cursor_for_each(struct config_cursor *cursor, cursor_visit_fn *visit, void *arg,
		    struct error *err);

/* Fails unless the text ends here. */
int cursor_finish(struct config_cursor *cursor, struct error *err);

/* wait.c */

/* What the calls of one connection know of it, through fiber_client(). */
struct rpc_client {
	json_t *call_id;
	bool has_left;		   /* and no call of its own follows this one */
	struct condition *awaited; /* by rpc_query_wait() */
	bool has_queried;	   /* the present call has been there, so it changes nothing */
};

/* output.c */

/* A connection's replies on their way out. All zeros to begin with. */
struct rpc_output {
	struct rpc_text text; /* once it has failed, nothing more is sent */
	int fd;
	uint64_t moved_ticks; /* when the client last took some */
	struct list link;     /* while it is being sent */
};

void rpc_output_add(struct rpc_output *output, const char *text);

/* Takes over the reference, since a reply's text is a fraction of its size. */
void rpc_output_add_reply_wait(struct rpc_output *output, json_t *reply);

/* The first sends only if a good deal has gathered. `fd` may be negative, for a client that left.
 */
void rpc_output_spill_wait(struct rpc_output *output, int fd);
void rpc_output_send_wait(struct rpc_output *output, int fd);

/* reader.c */

/* Cuts a connection's bytes into JSON values. All zeros but for `fd` to begin with. */
struct rpc_reader {
	int fd;
	size_t start, end; /* the bytes of `buffer` that have not been parsed */
	char buffer[4096];
	bool is_between; /* it waits for a request to begin, and reads nothing during a take-over */
	size_t values;	 /* of the latest request, which its caller holds until the next read */

	/* Once `fd` is -1: what the peer sent before it left. The caller wipes and frees `rest`. */
	char *rest;
	size_t rest_start, rest_end;
};

/*
 * Returns the next value, -ECONNRESET if the peer has finished, or a JSON-RPC error code. Where the
 * next value would begin is unknown after an error.
 */
int rpc_read_wait(struct rpc_reader *reader, json_t **value, struct error *err);

/* Takes in all that a peer that has left had sent, and forgets `fd`. False without the memory. */
bool rpc_reader_detach(struct rpc_reader *reader);

/* After that: whether only white space is left. */
bool rpc_reader_is_spent(const struct rpc_reader *reader);

/* Drops what the peer is still sending, for a short while. */
void rpc_discard_wait(struct rpc_reader *reader);

/* phrases.c */
void rpc_error_mention_code(struct error *err, int code);
