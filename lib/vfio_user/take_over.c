/* A client, with its memory and its interrupts, on its way to a successor. */
#include "internal.h"

#include <penstock/peer_event.h>

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("greeted", struct vfio_user_client, greeted),
	TAKE_OVER_FIELD("config", struct vfio_user_client, config),
	TAKE_OVER_FIELD("msix_table", struct vfio_user_client, msix_table),
	{0},
};

static struct vfio_user_server *server_of(struct take_over_part *part)
{
	return container_of(part, struct vfio_user_server, part);
}

static int refuse_busy(struct error *err)
{
	return error_set(err, -EAGAIN, "its client is amid a message, or is leaving");
}

/* The connection. */

static int hold_wait(struct take_over_part *part, struct error *err)
{
	struct vfio_user_server *server = server_of(part);

	while (server->client && !server->client->is_at_rest)
		if (condition_wait(&server->came_to_rest, take_over_time_left_us()))
			return refuse_busy(err);
	return server->client ? server->ops->hold_wait(server, err) : 0;
}

static json_t *save_vectors(const struct interrupts *interrupts)
{
	json_t *vectors = json_array();

	for (unsigned i = 0; i < VFIO_USER_MAX_VECTORS; i++)
		if (interrupts->vector_fds[i] >= 0)
			json_array_append_new(
				vectors,
				json_pack("[io]", i, take_over_give_fd(interrupts->vector_fds[i])));
	return vectors;
}

/* It may be amid a doorbell, which changes none of this. */
static int save(struct take_over_part *part, json_t *state, struct error *err)
{
	struct vfio_user_server *server = server_of(part);
	const struct vfio_user_client *client = server->client;

	if (!client)
		return 0;
	if (client->closing || peer_is_lost(&client->peer))
		return refuse_busy(err);
	take_over_save_fields(fields, client, state);
	json_object_update_new(
		state, json_pack("{so so so so so so so}", "socket", take_over_give_fd(client->fd),
				 "bar", take_over_give_fd(client->bar_fd), "memory",
				 guest_memory_save(&client->memory), "vectors",
				 save_vectors(&client->interrupts), "intx",
				 take_over_give_fd(client->interrupts.intx_fd), "unmask",
				 take_over_give_fd(client->interrupts.unmask_fd), "function",
				 server->ops->save(server)));
	return 0;
}

static int adopt_eventfd(const json_t *value, int *fd, struct error *err)
{
	*fd = take_over_fd(value);
	return *fd < 0 ? 0 : peer_event_accept(*fd, err);
}

static int adopt_interrupts(struct interrupts *interrupts, const json_t *state, struct error *err)
{
	const json_t *pair;
	size_t i;

	json_array_foreach(json_object_get(state, "vectors"), i, pair) {
		size_t vector = json_integer_value(json_array_get(pair, 0));

		if (vector >= VFIO_USER_MAX_VECTORS)
			return error_set(err, -EPROTO, "there is no vector %zu", vector);
		if (adopt_eventfd(json_array_get(pair, 1), &interrupts->vector_fds[vector], err))
			return err->code;
	}
	return adopt_eventfd(json_object_get(state, "intx"), &interrupts->intx_fd, err)
		       ?: adopt_eventfd(json_object_get(state, "unmask"), &interrupts->unmask_fd,
					err);
}

/* Nobody reads that eventfd, so a new watch reports an unmasking that the predecessor missed. */
static void go_on_wait(int fd, void *arg)
{
	struct vfio_user_client *client = arg;
	struct error err;

	client->is_at_rest = true;
	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	if (vfio_user_watch_unmask(&client->interrupts, &err))
		log_error("%s: INTx stays masked: %s", client->server->path, err.message);
	vfio_user_review_intx(client);
	vfio_user_client_serve_wait(fd, client);
}

static int adopt_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct vfio_user_server *server = server_of(part);

	if (!state)
		return 0;

	struct vfio_user_client *client =
		vfio_user_client_create(server, take_over_fd(json_object_get(state, "socket")));

	client->bar_fd = take_over_fd(json_object_get(state, "bar"));
	take_over_adopt_fields(fields, client, state);
	if (guest_memory_adopt(&client->memory, json_object_get(state, "memory"), err) ||
	    vfio_user_client_open_wait(client, json_object_get(state, "function"), err) ||
	    adopt_interrupts(&client->interrupts, state, err))
		return err->code;
	if (listener_serve(server->listener, client->fd, go_on_wait, client))
		return error_set(err, -ENOMEM, "no memory is left for its client");
	return 0;
}

/* What requests change. */

static int save_positions(struct take_over_part *part, json_t *state, struct error *err)
{
	struct vfio_user_server *server = server_of(part);
	const struct vfio_user_client *client = server->client;

	if (!client)
		return 0;
	if (!client->is_at_rest || peer_is_lost(&client->peer))
		return refuse_busy(err);

	const struct interrupts *interrupts = &client->interrupts;

	json_object_set_new(state, "function", server->ops->save_positions(server));
	if (interrupts->intx_masked)
		json_object_set_new(state, "intx_masked", json_true());
	if (!bytes_are_zero(interrupts->missed, sizeof(interrupts->missed)))
		json_object_set_new(
			state, "missed",
			take_over_give_bytes(interrupts->missed, sizeof(interrupts->missed)));
	return 0;
}

static int adopt_positions(struct take_over_part *part, json_t *state, struct error *err)
{
	struct vfio_user_server *server = server_of(part);

	if (!server->client)
		return 0;
	if (!state)
		return error_set(err, -EAGAIN, "its client has been dropped meanwhile");

	struct interrupts *interrupts = &server->client->interrupts;

	interrupts->intx_masked = json_is_true(json_object_get(state, "intx_masked"));
	take_over_copy_bytes(json_object_get(state, "missed"), interrupts->missed,
			     sizeof(interrupts->missed));
	return server->ops->adopt_positions(server, json_object_get(state, "function"), err);
}

const struct take_over_ops vfio_user_take_over = {
	.kind = "vfio-user socket",
	.rank = TAKE_OVER_FRONT_END,
	.connections = {.hold_wait = hold_wait, .save = save, .adopt_wait = adopt_wait},
	.requests = {.save = save_positions, .adopt_wait = adopt_positions},
};
