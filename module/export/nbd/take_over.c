/*
 * An export's connections, on their way to a successor. No client is waited for: a request passes
 * as far as it has arrived, and replies as the bytes that are still to be sent.
 */
#include "connection.h"

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("index", struct nbd_connection, socket.queue.index),
	TAKE_OVER_FIELD("size", struct nbd_connection, terms.size),
	TAKE_OVER_FIELD("writable", struct nbd_connection, terms.writable),
	TAKE_OVER_FIELD("structured", struct nbd_connection, terms.structured),
	TAKE_OVER_FIELD("contexts", struct nbd_connection, terms.contexts),
	{0},
};

static struct nbd_export *export_of(struct take_over_part *part)
{
	return container_of(part, struct nbd_export, part);
}

/* From here on no connection comes or goes, so the next step finds them in the same order. */
int nbd_export_hold_wait(struct take_over_part *part, struct error *err)
{
	struct nbd_export *export = export_of(part);
	int rc = 0;

	ref_hold(&export->ref);
	while (export->closing_count && !rc)
		if (condition_wait(&export->closed, take_over_time_left_us()))
			rc = error_set(
				err, -EAGAIN,
				"a client has left, and the disk is slow to finish its requests");
	ref_release(&export->ref);
	return rc;
}

int nbd_export_save_connections(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct nbd_connection *connection;
	json_t *all = json_array();

	(void)err;
	list_for_each(connection, &export_of(part)->connections, link)
		json_array_append_new(
			all,
			take_over_save_fields(fields, connection,
					      json_pack("{so}", "socket",
							take_over_give_fd(connection->socket.fd))));
	json_object_set_new(state, "connections", all);
	return 0;
}

int nbd_export_adopt_connections_wait(struct take_over_part *part, const json_t *state,
				      nbd_connection_starter *start, struct error *err)
{
	struct nbd_export *export = export_of(part);
	const json_t *saved;
	size_t i;

	json_array_foreach(json_object_get(state, "connections"), i, saved) {
		int fd = take_over_fd(json_object_get(saved, "socket"));

		ref_lock_wait(&export->ref);

		struct nbd_connection *connection =
			nbd_connection_open_wait(export, fd, &(struct nbd_terms){0}, err);

		ref_unlock(&export->ref);
		if (!connection)
			return err->code;
		take_over_adopt_fields(fields, connection, saved);
		if (start(export, connection, fd))
			return error_set(err, -ENOMEM, "no memory is left for a connection");
	}
	return 0;
}

static json_t *save_progress(const struct nbd_connection *connection)
{
	const struct nbd_request *arriving = connection->arriving;
	size_t header_bytes = arriving ? sizeof(connection->header) : connection->arrived_bytes;
	json_t *state = json_object(), *writer = bdev_writer_save(&connection->writer);

	socket_queue_save(&connection->socket, state);
	if (writer)
		json_object_set_new(state, "writer", writer);
	if (header_bytes)
		json_object_set_new(state, "header",
				    take_over_give_bytes(&connection->header, header_bytes));
	if (arriving && connection->arrived_bytes)
		json_object_set_new(
			state, "payload",
			take_over_give_bytes(nbd_data_of(arriving), connection->arrived_bytes));
	return state;
}

int nbd_export_save_progress(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct nbd_connection *connection;

	(void)err;
	if (list_is_empty(&export_of(part)->connections))
		return 0;

	json_t *all = json_array();

	list_for_each(connection, &export_of(part)->connections, link)
		json_array_append_new(all, save_progress(connection));
	json_object_set_new(state, "connections", all);
	return 0;
}

static bool adopt_arrival(struct nbd_connection *connection, const json_t *header,
			  const json_t *payload)
{
	size_t size;

	take_over_bytes(header, &size);
	connection->arrived_bytes = MIN(size, sizeof(connection->header));
	take_over_copy_bytes(header, &connection->header, connection->arrived_bytes);
	if (!take_over_bytes(payload, &size))
		return true;
	connection->arriving = nbd_request_begin(connection);
	if (!connection->arriving || connection->arriving->type != NBD_CMD_WRITE ||
	    size > connection->arriving->length)
		return false;
	take_over_copy_bytes(payload, nbd_data_of(connection->arriving), size);
	connection->arrived_bytes = size;
	return true;
}

int nbd_export_adopt_progress(struct take_over_part *part, json_t *state, struct error *err)
{
	struct nbd_connection *connection;
	size_t i = 0;

	list_for_each(connection, &export_of(part)->connections, link) {
		const json_t *saved = json_array_get(json_object_get(state, "connections"), i++);

		if (!saved || !adopt_arrival(connection, json_object_get(saved, "header"),
					     json_object_get(saved, "payload")))
			return error_set(
				err, -EPROTO,
				"a connection, or its request, is not as it was described");
		bdev_writer_adopt(&connection->writer, json_object_get(saved, "writer"));
		if (socket_queue_adopt(&connection->socket, saved, err))
			return err->code;
	}
	return 0;
}
