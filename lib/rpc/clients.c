/*
 * Clients' part in a take-over. Calls that have begun are waited for, and no more begin. Each
 * connection then passes with what has been read of its next request. A call that only waits for
 * something, and may do so for ever, passes too, and the successor makes it again.
 * One that waits for a job of its own passes as another call, which waits for that job.
 */
#include "server.h"

#include <string.h>

#define RECHECK_US 1000

static struct rpc_server *server_of(struct take_over_part *part)
{
	return container_of(part, struct rpc_server, part);
}

json_t *client_passing_request(const struct connection *connection)
{
	/* No successor gets the further calls of a client that has left. */
	if (connection->reader.fd < 0 && !connection->client.has_left)
		return NULL;
	return connection->stand_in ?: connection->client.has_queried ? connection->request : NULL;
}

static bool is_busy(const struct connection *connection)
{
	return !connection->taker_wait && !connection->reader.is_between &&
	       !client_passing_request(connection);
}

static const struct connection *find_busy(const struct rpc_server *server)
{
	const struct connection *connection;

	list_for_each(connection, &server->connections, link)
		if (is_busy(connection))
			return connection;
	return NULL;
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	server_of(part)->is_held = true;
	for (const struct connection *busy; part->entry && (busy = find_busy(server_of(part)));) {
		if (take_over_time_left_us())
			fiber_sleep_wait(RECHECK_US);
		else if (busy->method)
			return error_set(err, -EBUSY, "%.64s is still running; try again after it",
					 busy->method);
		else
			return error_set(
				err, -EBUSY,
				"a client has sent half a request, or does not read its reply; end that client");
	}
	return 0;
}

static int save(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct connection *connection;
	json_t *all = json_array();

	(void)err;
	json_object_set_new(state, "all", all);
	list_for_each(connection, &server_of(part)->connections, link) {
		const struct rpc_reader *reader = &connection->reader;

		if (connection->taker_wait || reader->fd < 0)
			continue;
		json_array_append_new(
			all, json_pack("{so so sO*}", "fd", take_over_give_fd(reader->fd), "unread",
				       take_over_give_bytes(reader->buffer + reader->start,
							    reader->end - reader->start),
				       "request", connection->stand_in ?: connection->request));
	}
	return 0;
}

static int adopt_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct rpc_server *server = server_of(part);
	const json_t *saved;
	size_t i, size;

	json_array_foreach(json_object_get(state, "all"), i, saved) {
		struct connection *connection = client_create(server);
		const char *unread = take_over_bytes(json_object_get(saved, "unread"), &size);

		if (!unread || size > sizeof(connection->reader.buffer))
			return error_set(err, -EPROTO, "a connection's unread bytes do not fit");
		memcpy(connection->reader.buffer, unread, size);
		connection->reader.end = size;
		connection->request = json_incref(json_object_get(saved, "request"));
		if (listener_serve(server->listener, take_over_fd(json_object_get(saved, "fd")),
				   client_serve_wait, connection))
			return error_set(err, -ENOMEM, "no memory is left for a connection");
	}
	return 0;
}

static void resume_wait(struct take_over_part *part)
{
	struct connection *connection;

	server_of(part)->is_held = false;
	list_for_each(connection, &server_of(part)->connections, link)
		if (connection->left_while_held)
			client_detach(connection);
}

const struct take_over_ops clients_ops = {
	.kind = "RPC server",
	.rank = TAKE_OVER_DAEMON,
	.objects.hold_wait = hold_wait,
	.connections = {.save = save, .adopt_wait = adopt_wait},
	.resume_wait = resume_wait,
};
