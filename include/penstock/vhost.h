/*
 * The back end's side of vhost-user. It knows nothing of disks: a kind of controller embeds
 * `struct vhost_device` in its own, and is handed batches of requests.
 *
 * A device has one socket and serves one front end at a time, in a fiber. Each ring starts and
 * stops alone. Whatever a front end or its guest does wrong stops that device at the worst.
 */
#pragma once

#include <jansson.h>
#include <penstock/log.h>
#include <penstock/queue.h>
#include <penstock/take_over.h>
#include <penstock/virtq.h>

#define VHOST_MAX_RINGS 256
#define VHOST_CONFIG_SIZE 256

/* Above `iops_threshold`, interrupts are spaced by `delay_base_us` for each multiple of it. */
struct vhost_coalescing {
	uint32_t delay_base_us; /* 0 turns it off */
	uint32_t iops_threshold;
};

/* A kind of controller embeds this at the start of its own ring, which begins zeroed. */
struct vhost_ring {
	/* The reactor's while the ring runs. */
	struct queue queue;
	struct virtq virtq;
	/*
	 * The most requests to fetch at once. For a ring of buffers that wait for the device, such
	 * as one of events, a controller keeps this at the number it can fill, and calls
	 * queue_wake().
	 */
	unsigned fetch_limit;
	void (*serve)(struct vhost_ring *ring, struct virtq_request **requests, unsigned count);
	const void *serve_state; /* the first thing that `serve` reads elsewhere, to prefetch */
	struct deferred publish;
	uint64_t rested_ticks; /* when it is next polled */
	int call_fd, error_fd;
	struct vhost_spacing {
		struct vhost_coalescing settings;
		struct timer timer;
		uint64_t gap_ticks, next_ticks;
		uint64_t window_start_ticks, window_start_requests;
	} spacing;
	const char *fault;    /* as reported; any thread may load it */
	struct timer recheck; /* runs while a ring that gets no kicks is parked */

	/* Constant while it runs. */
	struct vhost_device *device;
	const struct peer *peer;
	bool gets_kicks;
	uint64_t features; /* as negotiated */

	/* The control thread's. */
	uint32_t size, base;
	uint64_t descriptors_address, driver_address, device_address; /* the front end's own */
	bool started, enabled;					      /* as the front end asked */
	bool open;						      /* `virtq` is started */
	bool running;						      /* `queue` is resumed */
};

struct vhost_device_ops {
	size_t ring_size, request_size; /* of the controller's own structures */

	/* On the ring's reactor, each time it arrives there. It may change `serve` and
	 * `fetch_limit`.
	 */
	void (*attach)(struct vhost_ring *ring);
	/* Each request is ended with vhost_ring_complete(), on this reactor, now or later. */
	void (*serve)(struct vhost_ring *ring, struct virtq_request **requests, unsigned count);

	/* With the device locked: before its first ring opens, and after its last has closed. */
	int (*start_wait)(struct vhost_device *device, struct error *err);
	void (*stop_wait)(struct vhost_device *device);

	/* May be NULL. Locked, with every ring stopped: after a reset, and after a disconnection.
	 */
	void (*driver_gone)(struct vhost_device *device);

	/* Fills in a zeroed configuration space. NULL where the front end keeps that itself. */
	void (*read_config)(struct vhost_device *device, uint8_t config[VHOST_CONFIG_SIZE]);

	/* Fills in "backend_specific" for vhost_get_controllers. */
	void (*describe)(const struct vhost_device *device, json_t *specific);
	/* Appends an object for each disk that it lacks. */
	void (*describe_missing)(const struct vhost_device *device, json_t *disks);

	/* What else a successor needs, at TAKE_OVER_CONNECTIONS and at TAKE_OVER_REQUESTS. */
	void (*save)(const struct vhost_device *device, enum take_over_step step, json_t *state);
	void (*adopt)(struct vhost_device *device, enum take_over_step step, const json_t *state);

	/* With the device locked and its socket gone: lets go of its disks. It may unlock
	 * meanwhile. */
	void (*close_wait)(struct vhost_device *device);
};

struct vhost_device {
	/* Set by the controller before it listens: the bits of its kind of device that are offered.
	 */
	uint64_t features;
	bool pins_memory; /* likewise; see struct peer */

	const struct vhost_device_ops *ops;
	char *name, *path;
	struct queue_group group;
	struct vhost_coalescing coalescing;
	struct listener *listener;
	struct vhost_connection *connection;
	struct condition disconnected;
	char *last_error; /* until a ring next starts */
	struct log_limit log_limit;
	struct config_object config; /* added by the controller, once it is made */
	struct take_over_part take_over;
	struct ref ref;
	struct list link;
};

/* Where the sockets go. The default is the working directory. */
void vhost_set_socket_dir(const char *dir);
char *vhost_socket_path(const char *path); /* absolute, with a relative one in that folder */

/*
 * Takes a name for a controller, and returns `size` zeroed bytes that begin with its device,
 * locked. `cpumask` may be NULL.
 */
void *vhost_device_create_wait(size_t size, const struct vhost_device_ops *ops, const char *name,
			       const char *cpumask, struct error *err);

/* Opens the socket, unless it is open or the device is being deleted. */
int vhost_device_listen(struct vhost_device *device, struct error *err);

/* Lets requests finish, drops the front end, and frees the device. The caller has not locked it. */
void vhost_device_delete_wait(struct vhost_device *device);

/* By name or socket path. With `ops`, only a controller of that kind will do. */
struct vhost_device *vhost_device_get(const char *name, const struct vhost_device_ops *ops,
				      struct error *err);

/* Those of one kind, in the order of their creation; NULL gives the first. Good until a wait. */
struct vhost_device *vhost_device_next(const struct vhost_device *previous,
				       const struct vhost_device_ops *ops);

/*
 * The lock is held for every message and every change. Waiting for it keeps the device's memory,
 * but the device may have been closed by then; see `ref.going`.
 */
void vhost_device_lock_wait(struct vhost_device *device);
void vhost_device_unlock(struct vhost_device *device);

/* With the device locked: drains every ring and takes it off its reactor, and the reverse. */
void vhost_device_pause_wait(struct vhost_device *device);
void vhost_device_resume_wait(struct vhost_device *device);

/* NULL where the front end has not mentioned that ring. It stays while the device is locked. */
struct vhost_ring *vhost_device_ring(const struct vhost_device *device, unsigned index);

/* Has the front end read the configuration space again, as soon as it can be told. */
void vhost_device_config_changed(struct vhost_device *device);

static inline const struct vhost_device *vhost_device_of(const struct config_object *object)
{
	return container_of(object, struct vhost_device, config);
}

/* Appends the calls for the settings that every kind has, after those that make the controller. */
void vhost_save_settings(const struct vhost_device *device, json_t *calls);

/* Begins to delete all controllers, so that a slow one holds up no other, and waits for a kind. */
void vhost_shutdown_wait(const struct vhost_device_ops *ops);

/* `written` counts the bytes written to the request's buffers. */
static ALWAYS_INLINE void vhost_ring_complete(struct vhost_ring *ring,
					      struct virtq_request *request, uint32_t written)
{
	ASSERT_ON_REACTOR(ring->queue.reactor);
	if (!ring->virtq.unpublished)
		defer(&ring->publish);
	virtq_complete(&ring->virtq, request, written);
}

/* In place of vhost_ring_complete(), for a drain: the request is served again when the ring is. */
void vhost_ring_put_back(struct vhost_ring *ring, const struct virtq_request *request);
