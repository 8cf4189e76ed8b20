/*
 * Running what rpc.h declares: calls, the subsystems' life, configuration files and the server.
 * For the control thread only, unless a function says otherwise.
 */
#pragma once

#include <penstock/rpc.h>
#include <sys/socket.h>

#define RPC_MAX_REQUEST_BYTES (1 * MiB)
#define RPC_MAX_REQUEST_DEPTH 32
#define RPC_MAX_VALUES (128 * 1024) /* in a request, or in one call of a file */
#define RPC_MAX_BATCH_CALLS 4096
#define RPC_MAX_CONFIG_BYTES (64 * MiB)

/* Methods */

/* RPC_STARTUP, then RPC_RUNTIME; 0 while the subsystems start and once they have stopped. */
unsigned rpc_phase(void);

/* `params` may be NULL. Where the call succeeds, *result is a new reference. */
int rpc_call_wait(const char *name, json_t *params, json_t **result, struct error *err);

/* Ends every rpc_condition_wait(), now and from now on. */
void rpc_cancel_waits(void);

/* The sorted names of the methods, or of those that the present phase allows. */
json_t *rpc_method_names(bool only_current);

/* Describes every method and parameter. Needs no control thread. */
json_t *rpc_schema(void);

/* Subsystems */

/* Ends the start-up phase. Whatever it returns, rpc_subsystems_stop_wait() must follow. */
int rpc_subsystems_start_wait(struct error *err);
void rpc_subsystems_stop_wait(void);

/* Each subsystem's name and dependencies, in the order in which they start. */
json_t *rpc_subsystems_describe(void);

/* The calls that would rebuild a subsystem, or NULL if there is none of that name. */
json_t *rpc_subsystem_save(const char *name);

/* Configuration files */

struct rpc_config;

/*
 * Reads a file, and checks the method and parameters of each call in it. With `skip_errors`, a call
 * that is wrong, or fails later, is logged and left out. It may block, and needs no control thread.
 */
int rpc_config_read(const char *path, bool skip_errors, struct rpc_config **loaded,
		    struct error *err);

/*
 * Makes the calls that belong to the present phase, in the file's order; those that either phase
 * allows belong to the first. Returns -ECANCELED if *cancel becomes true between two of them.
 */
int rpc_config_apply_wait(const struct rpc_config *config, const bool *cancel, struct error *err);
void rpc_config_free(struct rpc_config *config);

/* The state file. Without one, only the calls of suspended objects are ever pending. */

/* Locks the file, and reads it if it exists. It may block, and needs no control thread. */
int rpc_state_open(const char *path, bool *exists, struct error *err);

/* In place of that, for a successor: takes its predecessor's calls. `path` may be NULL. */
int rpc_state_inherit(const char *path, struct error *err);

/*
 * Makes its calls, as far as the phase allows. One that fails is logged and kept, and one that
 * waits for a peer goes on in the background. From the runtime phase on, every change is saved.
 */
int rpc_state_restore_wait(const bool *cancel, struct error *err);

/* Tries again whatever is pending or waits. */
int rpc_state_retry_wait(const bool *cancel, struct error *err);

/* The calls that have not had their effect, each with its error. */
json_t *rpc_state_pending(void);

/* Leaves the file to a successor, which expects every socket and disk to be free by then. */
void rpc_state_close(void);

/* The server */

struct rpc_server;

/* Claims the socket, for its owner only. Clients can connect, and wait for rpc_server_serve(). */
int rpc_server_open(const char *path, struct rpc_server **opened, struct error *err);
void rpc_server_serve(struct rpc_server *server);
const char *rpc_server_path(void); /* which tells this daemon from the host's others; or "" */

/*
 * For a handler: once its reply has been sent, the connection is left to `run_wait`, and is then
 * closed. Fails where the call is not a client's, or is one of a batch.
 */
int rpc_take_connection(void (*run_wait)(int fd, void *arg), void *arg, struct error *err);

/* The process at the other end of the connection that this fiber serves. */
int rpc_client_credentials(struct ucred *peer);

/* Starts no more calls, and waits for those that are running. */
void rpc_server_close_wait(struct rpc_server *server);
