/* The server and its connections, for the file that hands them to a successor. */
#pragma once

#include "internal.h"

#include <penstock/take_over.h>

struct rpc_server {
	struct listener *listener;
	enum { SERVER_HOLDING, SERVER_SERVING, SERVER_CLOSING } state;
	struct condition changed;
	struct timer trim;
	struct list connections;
	struct take_over_part part;
	bool is_held;
};

struct connection {
	struct rpc_server *server;
	struct rpc_client client;
	struct rpc_reader reader;
	struct rpc_output output;
	struct watch hang_up; /* runs while the fiber waits for anything but the socket */
	bool calls_follow;    /* in the present batch */
	bool left_while_held; /* so its further calls are still in the socket, for a successor */
	const char *method;   /* that is being called, or NULL */
	json_t *request;      /* that is being answered, unless it is a batch */
	json_t *stand_in;     /* for that, in a successor; see rpc_call_passes_as() */

	void (*taker_wait)(int fd, void *arg); /* see rpc_take_connection() */
	void *taker_arg;
	struct list link;
};

/* server.c. Serving frees it. It first answers `request`, if it has one. */
struct connection *client_create(struct rpc_server *server);
void client_serve_wait(int fd, void *connection);

/* For a client that has left: reads what it has sent, and closes its descriptor. */
void client_detach(struct connection *connection);

/* clients.c */
extern const struct take_over_ops clients_ops;

/* What a successor would be given in place of the call that is running; NULL if it must end first.
 */
json_t *client_passing_request(const struct connection *connection);
