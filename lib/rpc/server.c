/*
 * The JSON-RPC 2.0 server.
 *
 * Each connection has a fiber, which reads a request, runs it and sends the reply before it reads
 * the next. So a client's calls run in order, it holds one request and one reply at most, even in a
 * batch, and whatever it waits for delays only itself.
 *
 * The calls of a client that has left still run, but its descriptor is closed at once.
 */
#include "server.h"

#include <malloc.h>
#include <penstock/control.h>
#include <penstock/env.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define TRIM_DELAY_US 500000

/* The allocator keeps what lies between objects that live on, until it is asked. */
static void trim(struct timer *timer)
{
	(void)timer;
	malloc_trim(0);
}

static void trim_soon(struct rpc_server *server)
{
	if (!list_is_linked(&server->trim.link))
		timer_start(&server->trim, env_ticks() + env_ticks_from_us(TRIM_DELAY_US));
}

/* Clients that leave. */

static void update_client(struct connection *connection)
{
	struct rpc_client *client = &connection->client;

	client->has_left = connection->reader.fd < 0 && !connection->calls_follow &&
			   rpc_reader_is_spent(&connection->reader);
	if (client->has_left && client->awaited)
		condition_broadcast(client->awaited);
}

void client_detach(struct connection *connection)
{
	int fd = connection->reader.fd;

	connection->left_while_held = false;
	if (rpc_reader_detach(&connection->reader))
		listener_close_connection(connection->server->listener, fd);
	update_client(connection);
}

static void hung_up(struct watch *watch, uint32_t events)
{
	struct connection *connection = container_of(watch, struct connection, hang_up);

	(void)events;
	watch_stop(watch);
	if (connection->server->is_held && client_passing_request(connection))
		connection->left_while_held = true;
	else
		client_detach(connection);
}

/* One that has only finished sending is not reported, and gets its replies. */
static void watch_for_hang_up(struct connection *connection)
{
	if (connection->reader.fd >= 0)
		watch_start(&connection->hang_up, connection->reader.fd, EPOLLHUP);
	update_client(connection);
}

/* Calls. */

static json_t *error_reply(json_t *id, int code, const char *message)
{
	return json_pack("{ss sO? s{si so}}", "jsonrpc", "2.0", "id", id, "error", "code", code,
			 "message", rpc_json_text(message));
}

/* What keeps this from being a request, or NULL. Like SPDK, we let the version be left out. */
static const char *request_fault(const json_t *request)
{
	const json_t *version = json_object_get(request, "jsonrpc");

	if (!json_is_object(request))
		return "a request must be an object";
	if (version && (!json_is_string(version) || strcmp(json_string_value(version), "2.0")))
		return "the request's 'jsonrpc' must be \"2.0\"";
	if (!json_is_string(json_object_get(request, "method")))
		return "the request needs a 'method' that is a string";
	return NULL;
}

/* Returns the reply, or NULL for a notification. */
static json_t *answer_call_wait(struct connection *connection, const json_t *request)
{
	const char *fault = request_fault(request);
	json_t *id = json_object_get(request, "id");
	json_auto_t *result = NULL;
	struct error err;
	int rc;

	if (fault)
		return error_reply(id, RPC_INVALID_REQUEST, fault);
	connection->client.call_id = id;
	connection->method = json_string_value(json_object_get(request, "method"));
	watch_for_hang_up(connection);
	if (connection->server->state == SERVER_CLOSING)
		rc = error_set(&err, -ESHUTDOWN, "the daemon is stopping");
	else
		rc = rpc_call_wait(connection->method, json_object_get(request, "params"), &result,
				   &err);
	watch_stop(&connection->hang_up);
	/* A successor makes such a call again, and only one of the two may answer it. */
	if (client_passing_request(connection))
		take_over_yield_wait(TAKE_OVER_OBJECTS);
	json_decref(connection->stand_in);
	connection->stand_in = NULL;
	connection->client.has_queried = false;
	connection->method = NULL;
	if (!id)
		return NULL;
	if (rc)
		return error_reply(id, rc, err.message);
	return json_pack("{ss sO sO}", "jsonrpc", "2.0", "id", id, "result", result);
}

static void send_wait(struct connection *connection, json_t *reply)
{
	if (!reply)
		return;
	rpc_output_add_reply_wait(&connection->output, reply);
	rpc_output_add(&connection->output, "\n");
	rpc_output_send_wait(&connection->output, connection->reader.fd);
}

static void answer_batch_wait(struct connection *connection, const json_t *batch)
{
	size_t count = json_array_size(batch), reply_count = 0;

	if (!count || count > RPC_MAX_BATCH_CALLS) {
		AUTO_FREE char *message = string_printf("a batch must hold 1 to %d calls, not %zu",
							RPC_MAX_BATCH_CALLS, count);

		send_wait(connection, error_reply(NULL, RPC_INVALID_REQUEST, message));
		return;
	}
	for (size_t i = 0; i < count; i++) {
		if (i) {
			rpc_output_spill_wait(&connection->output, connection->reader.fd);
			fiber_yield_wait();
		}
		connection->calls_follow = i + 1 < count;

		json_t *reply = answer_call_wait(connection, json_array_get(batch, i));

		if (reply) {
			rpc_output_add(&connection->output, reply_count++ ? "," : "[");
			rpc_output_add_reply_wait(&connection->output, reply);
		}
	}
	if (reply_count) {
		rpc_output_add(&connection->output, "]\n");
		rpc_output_send_wait(&connection->output, connection->reader.fd);
	}
}

/* Closing at once would fail a client that is still sending, before it had read why. */
static void refuse_wait(struct connection *connection, const struct error *err)
{
	send_wait(connection, error_reply(NULL, err->code, err->message));
	if (connection->reader.fd < 0)
		return;
	shutdown(connection->reader.fd, SHUT_WR);
	rpc_discard_wait(&connection->reader);
}

/* Returns false once there is no more. */
static bool answer_request_wait(struct connection *connection)
{
	json_auto_t *request = connection->request;
	struct error err;
	int rc = request ? 0 : rpc_read_wait(&connection->reader, &request, &err);

	connection->request = json_is_array(request) ? NULL : request;
	if (!rc && json_is_array(request))
		answer_batch_wait(connection, request);
	else if (!rc)
		send_wait(connection, answer_call_wait(connection, request));
	else if (rc != -ECONNRESET)
		refuse_wait(connection, &err);
	connection->request = NULL;
	if (!connection->taker_wait)
		return !rc;
	connection->taker_wait(connection->reader.fd, connection->taker_arg);
	return false;
}

static struct connection *own_connection(void)
{
	struct rpc_client *client = fiber_client();

	return client ? container_of(client, struct connection, client) : NULL;
}

int rpc_take_connection(void (*run_wait)(int fd, void *arg), void *arg, struct error *err)
{
	struct connection *connection = own_connection();

	if (!connection || !connection->request)
		return error_set(
			err, RPC_INVALID_REQUEST,
			"this call needs a connection to itself, and cannot be in a batch");
	connection->taker_wait = run_wait;
	connection->taker_arg = arg;
	return 0;
}

void rpc_call_passes_as(const char *method, json_t *params)
{
	struct connection *connection = own_connection();
	json_auto_t *call = json_pack("{ss so}", "method", method, "params", params);

	if (!connection || !connection->request)
		return;
	json_object_set(call, "id", json_object_get(connection->request, "id"));
	json_decref(connection->stand_in);
	connection->stand_in = json_incref(call);
}

int rpc_client_credentials(struct ucred *peer)
{
	const struct connection *connection = own_connection();

	if (!connection)
		return -ENOTCONN;
	return getsockopt(connection->reader.fd, SOL_SOCKET, SO_PEERCRED, peer,
			  &(socklen_t){sizeof(*peer)})
		       ? -errno
		       : 0;
}

struct connection *client_create(struct rpc_server *server)
{
	struct connection *connection = zalloc(sizeof(*connection));

	connection->server = server;
	connection->hang_up.ready = hung_up;
	list_append(&server->connections, &connection->link);
	return connection;
}

void client_serve_wait(int fd, void *arg)
{
	struct connection *connection = arg;
	struct rpc_server *server = connection->server;

	connection->reader.fd = fd;
	fiber_set_client(&connection->client);
	if (take_over_is_arriving())
		take_over_yield_wait(TAKE_OVER_OBJECTS);
	if (server->state == SERVER_HOLDING && !connection->request)
		watch_for_hang_up(connection);
	while (server->state == SERVER_HOLDING &&
	       rpc_query_wait(&server->changed, WAIT_FOREVER) != -ECANCELED)
		;
	watch_stop(&connection->hang_up);
	connection->client.has_queried = false;

	while (server->state == SERVER_SERVING && answer_request_wait(connection)) {
		trim_soon(server);
		fiber_yield_wait();
	}
	trim_soon(server);
	fiber_set_client(NULL);
	list_remove(&connection->link);
	json_decref(connection->request);
	rpc_free_wiped(connection->reader.rest);
	rpc_free_wiped(connection);
}

static void serve_wait(int fd, void *server)
{
	client_serve_wait(fd, client_create(server));
}

static char *last_path;

const char *rpc_server_path(void)
{
	return last_path ?: "";
}

int rpc_server_open(const char *path, struct rpc_server **opened, struct error *err)
{
	struct rpc_server *server = zalloc(sizeof(*server));
	struct listener_options options = {
		.path = path, .mode = 0600, .serve_wait = serve_wait, .arg = server};
	int rc = listener_open(&options, &server->listener, err);

	free(last_path);
	last_path = path_absolute(path);
	server->trim.expired = trim;
	list_init(&server->connections);
	if (rc) {
		free(server);
		return rc;
	}
	take_over_add(&server->part, &clients_ops, "");
	*opened = server;
	return 0;
}

void rpc_server_serve(struct rpc_server *server)
{
	server->state = SERVER_SERVING;
	condition_broadcast(&server->changed);
}

void rpc_server_close_wait(struct rpc_server *server)
{
	server->state = SERVER_CLOSING;
	condition_broadcast(&server->changed);
	listener_close_wait(server->listener);
	timer_stop(&server->trim);
	take_over_remove(&server->part);
	free(server);
}
