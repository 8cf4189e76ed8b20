/*
 * The JSON-RPC 2.0 server.
 *
 * Each connection has a fiber, which reads a request, runs it and sends the reply before it reads
 * the next. So a client's calls run in order, it holds one request and one reply at most, and
 * whatever it waits for delays only itself.
 */
#include "internal.h"

#include <penstock/control.h>
#include <string.h>
#include <sys/socket.h>

struct rpc_server {
	struct listener *listener;
	enum { SERVER_HOLDING, SERVER_SERVING, SERVER_CLOSING } state;
	struct condition changed;
};

json_t *rpc_call_id(void)
{
	return fiber_client();
}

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
static json_t *answer_call_wait(struct rpc_server *server, const json_t *request)
{
	const char *fault = request_fault(request);
	json_t *id = json_object_get(request, "id");
	json_auto_t *result = NULL;
	struct error err;
	int rc;

	if (fault)
		return error_reply(id, RPC_INVALID_REQUEST, fault);
	fiber_set_client(id);
	if (server->state == SERVER_CLOSING)
		rc = error_set(&err, -ESHUTDOWN, "the daemon is stopping");
	else
		rc = rpc_call_wait(json_string_value(json_object_get(request, "method")),
				   json_object_get(request, "params"), &result, &err);
	if (!id)
		return NULL;
	if (rc)
		return error_reply(id, rc, err.message);
	return json_pack("{ss sO sO}", "jsonrpc", "2.0", "id", id, "result", result);
}

static json_t *answer_batch_wait(struct rpc_server *server, const json_t *batch)
{
	size_t count = json_array_size(batch);

	if (!count || count > RPC_MAX_BATCH_CALLS) {
		AUTO_FREE char *message = string_printf("a batch must hold 1 to %d calls, not %zu",
							RPC_MAX_BATCH_CALLS, count);

		return error_reply(NULL, RPC_INVALID_REQUEST, message);
	}

	json_auto_t *replies = json_array();

	for (size_t i = 0; i < count; i++) {
		if (i)
			fiber_yield_wait();

		json_t *reply = answer_call_wait(server, json_array_get(batch, i));

		if (reply)
			json_array_append_new(replies, reply);
	}
	return json_array_size(replies) ? json_incref(replies) : NULL;
}

/* A failure is not reported: the calls of a client that left without its replies still run. */
static void send_wait(int fd, const json_t *reply)
{
	AUTO_FREE char *text = json_dumps(reply, JSON_COMPACT);

	if (!text) {
		shutdown(fd, SHUT_RDWR);
		return;
	}

	size_t length = strlen(text);

	text[length] = '\n';
	socket_send_wait(fd, text, length + 1, NULL, 0, WAIT_FOREVER);
}

/* Closing at once would fail a client that is still sending, before it had read why. */
static void refuse_wait(struct rpc_reader *reader, const struct error *err)
{
	json_auto_t *reply = error_reply(NULL, err->code, err->message);

	send_wait(reader->fd, reply);
	shutdown(reader->fd, SHUT_WR);
	rpc_discard_wait(reader);
}

static void serve_wait(int fd, void *arg)
{
	struct rpc_server *server = arg;
	struct rpc_reader reader = {.fd = fd};

	while (server->state == SERVER_HOLDING)
		condition_wait(&server->changed, WAIT_FOREVER);

	while (server->state == SERVER_SERVING) {
		json_auto_t *request = NULL;
		struct error err;
		int rc = rpc_read_wait(&reader, &request, &err);

		if (rc && rc != -ECONNRESET)
			refuse_wait(&reader, &err);
		if (rc)
			return;

		json_auto_t *reply = json_is_array(request) ? answer_batch_wait(server, request)
							    : answer_call_wait(server, request);

		if (reply)
			send_wait(fd, reply);
		fiber_yield_wait();
	}
}

int rpc_server_open(const char *path, struct rpc_server **opened, struct error *err)
{
	struct rpc_server *server = zalloc(sizeof(*server));
	struct listener_options options = {
		.path = path, .mode = 0600, .serve_wait = serve_wait, .arg = server};
	int rc = listener_open(&options, &server->listener, err);

	if (rc)
		free(server);
	else
		*opened = server;
	return rc;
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
	free(server);
}
