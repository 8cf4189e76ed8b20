/* What the files of the vhost-user library share. */
#pragma once

#include <penstock/vhost_wire.h>

#include <penstock/peer_event.h>

/* Plain data and descriptors: all that a front end has told us. */
struct vhost_connection {
	struct vhost_device *device;
	unsigned number; /* of connections before it */
	int fd, backend_fd;
	uint64_t features, protocol_features;
	struct peer peer;
	struct guest_memory memory;
	struct peer_mapping *inflight;
	uint16_t inflight_ring_count, inflight_ring_size;
	bool device_started; /* its start_wait has succeeded, and its stop_wait has not run */
	bool start_failed;   /* and is to be tried again */
	bool config_stale;   /* the front end may hold an older configuration space than ours */
	bool sharing_unchecked, seems_unshared; /* see unshared.c */
	bool is_idle; /* its fiber waits for a message, and begins nothing during a take-over */
	unsigned ring_count; /* one more than the highest index that has been mentioned */
	struct vhost_ring *rings[VHOST_MAX_RINGS];
};

/* A handler that has a reply leaves it here, with the size in the header. */
struct vhost_message {
	struct vhost_header header;
	union vhost_payload payload;
	int fds[VHOST_MAX_FDS]; /* those that are still here afterwards are closed */
	unsigned fd_count;
	int reply_fd;
	bool has_reply;
	struct vhost_ring *retiring; /* its records are to be retired once the reply has gone */
};

/* Runs with the device locked. The payload has its least size, and is zero past what came. */
typedef int vhost_handler(struct vhost_connection *connection, struct vhost_message *message,
			  struct error *err);

static inline int reply_with_size(struct vhost_message *message, uint32_t size)
{
	message->header.size = size;
	message->has_reply = true;
	return 0;
}

static inline int reply_with_number(struct vhost_message *message, uint64_t number)
{
	message->payload.number = number;
	return reply_with_size(message, sizeof(number));
}

/* The first descriptor, or -1; the caller is to close it. */
static inline int take_fd(struct vhost_message *message)
{
	int fd = message->fd_count ? message->fds[0] : -1;

	message->fds[0] = -1;
	return fd;
}

/* Shows a failure in the log and in vhost_get_controllers. */
void device_report(struct vhost_device *device, const struct error *err);

/* In the order of their creation; NULL gives the first. */
struct vhost_device *device_next(const struct vhost_device *previous);

/* rpc.c: the word that vhost_get_controllers has. */
const char *device_state(const struct vhost_device *device);

/* connection.c */
void connection_serve_wait(int fd, void *arg); /* `arg` is the device */
struct vhost_connection *connection_create(struct vhost_device *device, int fd);
void connection_go_on_wait(int fd, void *connection); /* for one that a predecessor has served */
void connection_keep_number(struct vhost_connection *connection, unsigned number);
bool connection_is_alive(const struct vhost_connection *connection);

/* dispatch.c: checks a message against its kind, and handles it. */
int message_handle_wait(struct vhost_connection *connection, struct vhost_message *message,
			struct error *err);
bool message_expects_reply(uint32_t request);

/* device_messages.c */
vhost_handler handle_get_features, handle_set_features_wait, handle_get_protocol_features,
	handle_set_protocol_features, handle_get_queue_num, handle_set_backend_req_fd,
	handle_get_config, handle_reset_wait;
void announce_stale_config(struct vhost_connection *connection);

/* memory_messages.c */
vhost_handler handle_set_mem_table_wait, handle_get_max_mem_slots, handle_add_mem_reg_wait,
	handle_rem_mem_reg_wait, handle_set_log_base_wait, handle_get_inflight_fd,
	handle_set_inflight_fd_wait;

/* ring_messages.c */
vhost_handler handle_set_vring_num, handle_set_vring_base, handle_set_vring_addr_wait,
	handle_get_vring_base_wait, handle_set_vring_kick_wait, handle_set_vring_call_wait,
	handle_set_vring_err_wait, handle_set_vring_enable_wait;

/* ring.c: the device is locked. */
struct vhost_ring *ring_get(struct vhost_connection *connection, uint32_t index, struct error *err);
void ring_halt_wait(struct vhost_ring *ring);
void ring_run_wait(struct vhost_ring *ring); /* as far as what the front end has said allows */
void ring_stop_wait(struct vhost_ring *ring);
void ring_close(struct vhost_ring *ring);
void ring_destroy_wait(struct vhost_ring *ring);

/* For a ring that a predecessor serves: sets it to run, and later finds where that one has stopped.
 */
int ring_inherit_wait(struct vhost_ring *ring, struct virtq_options options, struct error *err);
void ring_join_wait(struct vhost_ring *ring);
bool ring_shares_records(const struct vhost_ring *ring);

/* take_over.c */
extern const struct take_over_ops device_take_over_ops;

/* unshared.c. The check is for a front end that has started a ring, and then fallen silent. */
void unshared_check(struct vhost_connection *connection);
bool unshared_is_evident(const struct vhost_connection *connection);

/* ring_io.c */
#define RECHECK_PERIOD_US 1000 /* of a parked ring that gets no kicks */
extern const struct queue_ops ring_queue_ops;
void ring_io_init(struct vhost_ring *ring);
