/* The table of messages: what each must carry, and who handles it. */
#include "internal.h"

LOG_FLAG(vhost)

struct message_kind {
	const char *name;
	vhost_handler *handle_wait; /* NULL where there is nothing to do */
	uint16_t least_size;
	uint8_t least_fds, most_fds;
	bool replies;
};

#define KIND(request, ...) [VHOST_##request] = {.name = #request, .handle_wait = __VA_ARGS__}
#define CARRIES(member) .least_size = PAYLOAD_THROUGH(member)
#define FDS(least, most) .least_fds = (least), .most_fds = (most)
#define REPLIES .replies = true

static const struct message_kind kinds[VHOST_REQUEST_COUNT] = {
	KIND(SET_OWNER, NULL),
	KIND(RESET_OWNER, handle_reset_wait),
	KIND(RESET_DEVICE, handle_reset_wait),
	KIND(GET_FEATURES, handle_get_features, REPLIES),
	KIND(SET_FEATURES, handle_set_features_wait, CARRIES(number)),
	KIND(GET_PROTOCOL_FEATURES, handle_get_protocol_features, REPLIES),
	KIND(SET_PROTOCOL_FEATURES, handle_set_protocol_features, CARRIES(number)),
	KIND(GET_QUEUE_NUM, handle_get_queue_num, REPLIES),
	KIND(SET_BACKEND_REQ_FD, handle_set_backend_req_fd, FDS(1, 1)),
	KIND(GET_CONFIG, handle_get_config, CARRIES(config.flags), REPLIES),
	/* No field is writable, but front ends write back what they have read. */
	KIND(SET_CONFIG, NULL, CARRIES(config.flags)),

	KIND(SET_MEM_TABLE, handle_set_mem_table_wait, CARRIES(memory.padding),
	     FDS(0, VHOST_MAX_FDS)),
	KIND(GET_MAX_MEM_SLOTS, handle_get_max_mem_slots, REPLIES),
	KIND(ADD_MEM_REG, handle_add_mem_reg_wait, CARRIES(memory.regions[0]), FDS(1, 1)),
	KIND(REM_MEM_REG, handle_rem_mem_reg_wait, CARRIES(memory.regions[0]), FDS(0, 1)),
	KIND(SET_LOG_BASE, handle_set_log_base_wait, CARRIES(log), FDS(0, 1), REPLIES),
	KIND(SET_LOG_FD, NULL, FDS(0, 1)),
	KIND(GET_INFLIGHT_FD, handle_get_inflight_fd, CARRIES(inflight.ring_size), REPLIES),
	KIND(SET_INFLIGHT_FD, handle_set_inflight_fd_wait, CARRIES(inflight.ring_size), FDS(1, 1)),

	KIND(SET_VRING_NUM, handle_set_vring_num, CARRIES(state)),
	KIND(SET_VRING_BASE, handle_set_vring_base, CARRIES(state)),
	KIND(SET_VRING_ADDR, handle_set_vring_addr_wait, CARRIES(addresses)),
	KIND(SET_VRING_KICK, handle_set_vring_kick_wait, CARRIES(number), FDS(0, 1)),
	KIND(SET_VRING_CALL, handle_set_vring_call_wait, CARRIES(number), FDS(0, 1)),
	KIND(SET_VRING_ERR, handle_set_vring_err_wait, CARRIES(number), FDS(0, 1)),
	KIND(SET_VRING_ENABLE, handle_set_vring_enable_wait, CARRIES(state)),
	KIND(GET_VRING_BASE, handle_get_vring_base_wait, CARRIES(state), REPLIES),
};

bool message_expects_reply(uint32_t request)
{
	return request < VHOST_REQUEST_COUNT && kinds[request].replies;
}

int message_handle_wait(struct vhost_connection *connection, struct vhost_message *message,
			struct error *err)
{
	uint32_t request = message->header.request;

	if (request >= VHOST_REQUEST_COUNT || !kinds[request].name)
		return error_set(err, -EOPNOTSUPP, "message %u is not one that we take", request);

	const struct message_kind *kind = &kinds[request];
	int rc = 0;

	log_debug(vhost, "%s: %s, %u bytes from %#jx on, %u descriptors", connection->device->name,
		  kind->name, message->header.size, (uintmax_t)message->payload.number,
		  message->fd_count);
	if (message->header.size < kind->least_size)
		rc = error_set(err, -EINVAL, "it has %u bytes, and needs %u", message->header.size,
			       kind->least_size);
	else if (message->fd_count < kind->least_fds || message->fd_count > kind->most_fds)
		rc = error_set(err, -EINVAL, "it cannot come with %u descriptors",
			       message->fd_count);
	else if (kind->handle_wait)
		rc = kind->handle_wait(connection, message, err);
	return rc ? error_prefix(err, "%s", kind->name) : 0;
}
