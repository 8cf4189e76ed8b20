/*
 * A plain connection's terms and its half-received commands, on their way to a successor. Its queue
 * is drained, and answers pass as bytes, so no other request is left.
 */
#include "tcp.h"

#include <penstock/take_over.h>

static const struct take_over_field terms_fields[] = {
	TAKE_OVER_FIELD("digests", struct tcp_connection, digests),
	TAKE_OVER_FIELD("host_pda", struct tcp_connection, host_pda),
	{0},
};

static const struct take_over_field arrival_fields[] = {
	TAKE_OVER_FIELD("stage", struct tcp_connection, stage),
	TAKE_OVER_FIELD("stage_bytes", struct tcp_connection, stage_bytes),
	TAKE_OVER_FIELD("data_digest", struct tcp_connection, data_digest),
	TAKE_OVER_FIELD("prefix", struct tcp_connection, arrival.bytes),
	TAKE_OVER_FIELD("prefix_length", struct tcp_connection, arrival.prefix_length),
	TAKE_OVER_FIELD("data_length", struct tcp_connection, arrival.data_length),
	{0},
};

static const struct take_over_field request_fields[] = {
	TAKE_OVER_FIELD("command", struct tcp_request, fabric.command),
	TAKE_OVER_FIELD("length", struct tcp_request, fabric.data.iov_len),
	TAKE_OVER_FIELD("arrived_bytes", struct tcp_request, arrived_bytes),
	TAKE_OVER_FIELD("awaits_data", struct tcp_request, awaits_data),
	TAKE_OVER_FIELD("is_corrupt", struct tcp_request, is_corrupt),
	{0},
};

json_t *tcp_save(const struct nvmf_pair *pair)
{
	const struct tcp_connection *connection = tcp_connection_of(pair);

	return take_over_save_fields(terms_fields, connection,
				     json_pack("{so}", "fd", take_over_give_fd(connection->fd)));
}

void tcp_adopt(struct tcp_connection *connection, const json_t *state)
{
	connection->fd = take_over_fd(json_object_get(state, "fd"));
	take_over_adopt_fields(terms_fields, connection, state);
}

static bool is_filling(const struct tcp_connection *connection, const struct tcp_request *request)
{
	return connection->stage >= TCP_AT_DATA && request == connection->filling;
}

static json_t *save_request(const struct tcp_connection *connection,
			    const struct tcp_request *request)
{
	bool fills = is_filling(connection, request);
	size_t length = request->arrived_bytes;

	if (fills)
		length += connection->stage == TCP_AT_DATA ? connection->stage_bytes
							   : connection->arrival.data_length;
	return take_over_save_fields(
		request_fields, request,
		json_pack("{si sb so*}", "tag", (int)(request - connection->requests), "is_filling",
			  fills, "data",
			  length ? take_over_give_bytes(request->buffer, length) : NULL));
}

json_t *tcp_save_position(const struct nvmf_pair *pair)
{
	const struct tcp_connection *connection = tcp_connection_of(pair);
	json_t *state = json_object();

	socket_queue_save(&connection->socket, state);
	if (!connection->busy_count && !connection->stage && !connection->stage_bytes)
		return state;

	json_t *requests = json_array();

	for (const struct tcp_request *request = connection->requests;
	     request < connection->requests + connection->used_count; request++)
		if (request->awaits_data || is_filling(connection, request))
			json_array_append_new(requests, save_request(connection, request));
	json_object_set_new(state, "requests", requests);
	return take_over_save_fields(arrival_fields, connection, state);
}

static bool adopt_request(struct tcp_connection *connection, struct tcp_request *request,
			  const json_t *state)
{
	uint32_t limit = tcp_transfer_limit(connection);
	size_t size;
	const void *data = take_over_bytes(json_object_get(state, "data"), &size);
	bool fills = json_is_true(json_object_get(state, "is_filling"));

	take_over_adopt_fields(request_fields, request, state);
	if (size > limit || request->fabric.data.iov_len > limit ||
	    !range_fits(request->arrived_bytes, fills ? connection->arrival.data_length : 0, limit))
		return false;
	request->fabric.data.iov_base = request->buffer;
	request->dirty_bytes = size;
	if (request->awaits_data)
		connection->asked_bytes += request->fabric.data.iov_len - request->arrived_bytes;
	if (size)
		memcpy(request->buffer, data, size);
	if (fills)
		connection->filling = request;
	return true;
}

/* A host knows a request by its place. So all up to the last are taken, and the rest given back. */
static bool adopt_requests(struct tcp_connection *connection, const json_t *requests)
{
	const json_t *state;
	size_t i;

	json_array_foreach(requests, i, state) {
		json_int_t tag = json_integer_value(json_object_get(state, "tag"));

		if (tag < connection->used_count || tag >= connection->request_count)
			return false;
		while (connection->used_count <= tag)
			tcp_take_request(connection);
		if (!adopt_request(connection, &connection->requests[tag], state))
			return false;
	}
	for (i = connection->used_count; i--;)
		if (!connection->requests[i].awaits_data &&
		    !is_filling(connection, &connection->requests[i]))
			tcp_pair_ops.forget(&connection->requests[i].fabric);
	return connection->stage < TCP_AT_DATA || connection->filling;
}

int tcp_adopt_position(struct nvmf_pair *pair, const json_t *state, struct error *err)
{
	struct tcp_connection *connection = tcp_connection_of(pair);

	take_over_adopt_fields(arrival_fields, connection, state);
	if (!adopt_requests(connection, json_object_get(state, "requests")))
		return error_set(err, -EPROTO, "a half-received command does not fit its queue");
	return socket_queue_adopt(&connection->socket, state, err);
}
