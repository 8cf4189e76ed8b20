/* The HTTP endpoint that Prometheus scrapes: one GET for each connection, and nothing else. */
#include "metrics.h"

#include <netdb.h>
#include <penstock/control.h>
#include <penstock/env.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#define MAX_CLIENTS 16 /* so that they cannot use up the descriptors that guests need */
#define MAX_REQUEST_BYTES 8192
#define PATIENCE_US (10 * UINT64_C(1000000))
#define LAST_REPLIES_US 200000 /* for which a take-over waits, and front ends with it */
#define LISTENER_NAME "for metrics"

struct client {
	int fd;
	bool is_being_answered;
	size_t used;
	char request[MAX_REQUEST_BYTES]; /* ends with a zero */
	struct list link;
};

static struct {
	struct listener *listener;
	struct config_object config;
	char *address;
	unsigned port;
	struct list clients;
	unsigned client_count;
	struct condition client_left;
} endpoint = {.clients = LIST_INIT(endpoint.clients)};

/* Reads up to the end of the headers, all within one timeout. */
static bool receive_request_wait(struct client *client)
{
	uint64_t deadline_ticks = env_ticks() + env_ticks_from_us(PATIENCE_US);

	while (!strstr(client->request, "\r\n\r\n")) {
		size_t room = sizeof(client->request) - 1 - client->used;
		uint64_t now = env_ticks();

		if (!room || now >= deadline_ticks ||
		    fd_wait(client->fd, POLLIN, env_ticks_to_ns(deadline_ticks - now) / 1000) <= 0)
			return false;
		take_over_yield_wait(TAKE_OVER_CONNECTIONS);

		ssize_t got = recv(client->fd, client->request + client->used, room, 0);

		if (got <= 0)
			return false;
		client->used += got;
	}
	return true;
}

static void reply_wait(struct client *client, const char *status, const char *body)
{
	AUTO_FREE char *head = string_printf(
		"HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
		"Content-Length: %zu\r\nAllow: GET\r\nConnection: close\r\n\r\n",
		status, strlen(body));

	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	client->is_being_answered = true;
	if (!socket_send_wait(client->fd, head, strlen(head), NULL, 0, PATIENCE_US))
		socket_send_wait(client->fd, body, strlen(body), NULL, 0, PATIENCE_US);
}

static void reply_with_metrics_wait(struct client *client)
{
	take_over_yield_wait(TAKE_OVER_OBJECTS);

	struct error err = {.message = "no memory is left"};
	AUTO_FREE char *text = NULL;
	size_t length;
	FILE *out = open_memstream(&text, &length);
	int rc = out ? metrics_write_wait(out, &err) : -ENOMEM;

	if ((out && fclose(out)) || rc)
		reply_wait(client, "503 Service Unavailable", err.message);
	else
		reply_wait(client, "200 OK", text);
}

static bool begins_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/* `inherited` is NULL, or a client whose request a predecessor had begun to read. */
static void serve_wait(int fd, void *inherited)
{
	AUTO_FREE struct client *client = inherited ?: zalloc(sizeof(*client));
	const char *request = client->request;

	if (endpoint.client_count == MAX_CLIENTS)
		return;
	client->fd = fd;
	list_append(&endpoint.clients, &client->link);
	endpoint.client_count++;
	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	if (!receive_request_wait(client))
		reply_wait(client, "400 Bad Request", "The request is incomplete, or too long.\n");
	else if (!begins_with(request, "GET "))
		reply_wait(client, "405 Method Not Allowed", "Only GET is served.\n");
	else if (begins_with(request, "GET /metrics ") || begins_with(request, "GET /metrics?"))
		reply_with_metrics_wait(client);
	else
		reply_wait(client, "404 Not Found", "The metrics are at /metrics.\n");
	list_remove(&client->link);
	endpoint.client_count--;
	condition_broadcast(&endpoint.client_left);
}

/* A take-over. The successor answers every client whose reply has not begun. */

static bool is_answering(void)
{
	const struct client *client;

	list_for_each(client, &endpoint.clients, link)
		if (client->is_being_answered)
			return true;
	return false;
}

static int finish_replies_wait(struct take_over_part *part, struct error *err)
{
	(void)part, (void)err;
	while (is_answering() && !condition_wait(&endpoint.client_left, LAST_REPLIES_US))
		;
	return 0;
}

static int save_clients(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct client *client;
	json_t *all = json_array();

	(void)part, (void)err;
	list_for_each(client, &endpoint.clients, link)
		if (!client->is_being_answered)
			json_array_append_new(
				all,
				json_pack("{so so}", "fd", take_over_give_fd(client->fd), "request",
					  take_over_give_bytes(client->request, client->used)));
	json_object_set_new(state, "clients", all);
	return 0;
}

static int adopt_clients(struct take_over_part *part, json_t *state, struct error *err)
{
	const json_t *saved;
	size_t i, size;

	(void)part;
	json_array_foreach(json_object_get(state, "clients"), i, saved) {
		const char *request = take_over_bytes(json_object_get(saved, "request"), &size);

		if (!endpoint.listener || !request || size >= MAX_REQUEST_BYTES)
			continue;

		struct client *client = zalloc(sizeof(*client));

		memcpy(client->request, request, client->used = size);
		if (listener_serve(endpoint.listener, take_over_fd(json_object_get(saved, "fd")),
				   serve_wait, client)) {
			free(client);
			return error_set(err, -ENOMEM, "no memory is left for a client");
		}
	}
	return 0;
}

TAKE_OVER_PART(endpoint, .kind = "metrics endpoint", .rank = TAKE_OVER_FRONT_END,
	       .connections = {.hold_wait = finish_replies_wait,
			       .save = save_clients,
			       .adopt_wait = adopt_clients})

/* Returns a listening socket, and sets *port to the one that it has. */
static int open_socket(const char *address, unsigned *port, struct error *err)
{
	struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM}, *found;
	char service[NI_MAXSERV];

	snprintf(service, sizeof(service), "%u", *port);
	if (getaddrinfo(address, service, &hints, &found))
		return error_set(err, RPC_INVALID_PARAMS, "'%s' is not an IPv4 or IPv6 address",
				 address);

	int fd = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
	    bind(fd, found->ai_addr, found->ai_addrlen) || listen(fd, MAX_CLIENTS) ||
	    getsockname(fd, found->ai_addr, &found->ai_addrlen) ||
	    getnameinfo(found->ai_addr, found->ai_addrlen, NULL, 0, service, sizeof(service),
			NI_NUMERICSERV)) {
		int rc = error_set(err, -errno, "cannot listen on port %u of %s: %m", *port,
				   address);

		close_fd(&fd);
		fd = rc;
	}
	*port = strtoul(service, NULL, 10);
	freeaddrinfo(found);
	return fd;
}

static json_t *describe(void)
{
	return json_pack("{ss si}", "address", endpoint.address, "port", endpoint.port);
}

static void save(const struct config_object *object, json_t *calls)
{
	(void)object;
	config_call(calls, "metrics_start", describe());
}

static const struct config_kind endpoint_kind = {
	.name = "metrics endpoint",
	.subsystem = "metrics",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

struct start_args {
	const char *address;
	uint32_t port;
};

static int start(const void *data, json_t **result, struct error *err)
{
	const struct start_args *args = data;
	struct listener_options options = {.path = LISTENER_NAME, .serve_wait = serve_wait};
	unsigned port = args->port;

	if (endpoint.listener)
		return error_set(err, -EEXIST,
				 "metrics are served on port %u already; see metrics_stop",
				 endpoint.port);

	int fd = listener_inherited_fd(LISTENER_NAME);

	if (fd < 0)
		fd = open_socket(args->address, &port, err);
	if (fd < 0 || listener_adopt(fd, &options, &endpoint.listener, err))
		return err->code;
	endpoint.address = string_copy(args->address);
	endpoint.port = port;
	config_add(&endpoint.config, &endpoint_kind, "");
	*result = describe();
	return 0;
}

RPC_METHOD(
	metrics_start, start, struct start_args, RPC_RUNTIME | RPC_MAKES(endpoint_kind, NULL),
	"Serves Prometheus metrics over HTTP, at /metrics, and returns the address and the port.",
	RPC_REQUIRED(port, "0 picks a free one", RPC_RANGE(0, 65535)),
	RPC_OPTIONAL(address, "An IP address. Whoever can reach it can read the metrics",
		     RPC_DEFAULT("127.0.0.1")));

static void close_endpoint_wait(void)
{
	struct listener *listener = endpoint.listener;

	config_remove(&endpoint.config);
	free(endpoint.address);
	endpoint.address = NULL;
	endpoint.listener = NULL;
	if (listener)
		listener_close_wait(listener);
}

static int stop_wait(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)result;
	if (!endpoint.listener)
		return error_set(err, -ENOENT, "metrics are not being served");
	close_endpoint_wait();
	return 0;
}

RPC_METHOD(metrics_stop, stop_wait, RPC_NO_ARGS, RPC_RUNTIME | RPC_DELETES(endpoint_kind, NULL),
	   "Stops serving metrics.");

RPC_SUBSYSTEM(metrics, .depends_on = {"bdev"}, .shutdown_wait = close_endpoint_wait);
