/* A socket queue's half-received and half-sent bytes, on their way to a successor. */
#include <penstock/socket_queue.h>
#include <penstock/take_over.h>
#include <string.h>

static json_t *give_unsent(const struct socket_queue *socket)
{
	const struct socket_message *message;
	json_t *parts = json_array();

	list_for_each(message, &socket->unsent, link)
		for (unsigned i = 0; i < ARRAY_SIZE(message->parts); i++)
			if (message->parts[i].iov_len)
				json_array_append_new(
					parts, take_over_give_bytes(message->parts[i].iov_base,
								    message->parts[i].iov_len));
	return parts;
}

void socket_queue_save(const struct socket_queue *socket, json_t *state)
{
	assert(!socket->tls && socket->queue.pauses);
	if (socket_queue_has_ended(socket)) {
		json_object_set_new(state, "ended", json_true());
		return;
	}
	if (socket->is_finishing)
		json_object_set_new(state, "finishing", json_true());
	if (socket->early_start < socket->early_end)
		json_object_set_new(state, "early",
				    take_over_give_bytes(socket->early + socket->early_start,
							 socket->early_end - socket->early_start));
	if (socket->unsent_bytes)
		json_object_set_new(state, "unsent", give_unsent(socket));
}

/* A mapping, since it is a reactor that gives the memory back. */
static int adopt_unsent(struct socket_queue *socket, const json_t *parts, struct error *err)
{
	size_t length = 0, size;

	for (size_t i = 0; i < json_array_size(parts); i++, length += size)
		take_over_bytes(json_array_get(parts, i), &size);
	if (!length)
		return 0;

	char *to = lazy_map(length);

	if (!to)
		return error_set(err, -ENOMEM, "there is no memory for %zu unsent bytes", length);
	socket->inherited.parts[0] = socket->inherited_mapping = (struct iovec){to, length};
	for (size_t i = 0; i < json_array_size(parts); i++, to += size) {
		const void *from = take_over_bytes(json_array_get(parts, i), &size);

		if (size)
			memcpy(to, from, size);
	}
	socket_queue_send(socket, &socket->inherited);
	return 0;
}

int socket_queue_adopt(struct socket_queue *socket, const json_t *state, struct error *err)
{
	size_t size;
	const void *early = take_over_bytes(json_object_get(state, "early"), &size);

	assert(socket->queue.pauses && !socket->unsent_bytes);
	if (size > sizeof(socket->early))
		return error_set(err, -EPROTO, "%zu bytes were received ahead, which is too many",
				 size);
	if (size)
		memcpy(socket->early, early, size);
	socket->early_end = size;
	socket->is_finishing = json_is_true(json_object_get(state, "finishing"));
	if (json_is_true(json_object_get(state, "ended")))
		socket_queue_end(socket);
	return adopt_unsent(socket, json_object_get(state, "unsent"), err);
}
