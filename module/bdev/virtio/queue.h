/*
 * A request queue: one ring, on one reactor, and the requests that wait for it. It outlives the
 * links whose rings it uses. Reactors that have no queue of their own send their requests to one.
 */
#pragma once

#include "unflushed.h"

#include <penstock/bdev_module.h>
#include <penstock/virtio.h>

#define INITIATOR_BUFFER_BYTES (128 * KiB) /* the most data in one request */
#define INITIATOR_REQUEST_BYTES 64
#define INITIATOR_RESPONSE_BYTES 128
#define INITIATOR_MIN_RING_SIZE 8

struct initiator_disk;
struct initiator_queue;

/* What a request shows the device: a header, perhaps data, and room for the response. */
struct exchange {
	void *request, *data;
	uint32_t data_bytes;
	uint32_t id; /* no other request in flight has it, and it is not 0 */
};

/* How a kind of device spells requests. These run on the reactors. */
struct initiator_dialect {
	uint32_t request_bytes, response_bytes;
	bool response_before_data; /* in a read */
	/* Fills in the header. Where the op is not a read or a write, it may add data. */
	void (*encode)(const struct initiator_disk *disk, const struct bdev_io *io,
		       struct exchange *exchange);
	/* The request's status, or -EAGAIN to have it sent again shortly. */
	int (*decode)(struct initiator_disk *disk, const struct bdev_io *io, const void *response);
};

/* A request from a fiber that reads `data_bytes`. The queue signals news_fd when it is done. */
struct initiator_command {
	const void *request;
	void *response, *data;
	uint32_t data_bytes;
	bool done;
};

struct initiator_channel {
	struct bdev_channel base;
	struct initiator_queue *queue;
};

/* On the channel's reactor. */
void initiator_submit(struct bdev_channel *channel, struct bdev_io *io);

/* The rest is for fibers. */

struct initiator_queue *initiator_queue_create(struct reactor *reactor,
					       const struct initiator_dialect *dialect,
					       int news_fd);
void initiator_queue_destroy_wait(struct initiator_queue *queue); /* it is halted and empty */

/* Of a link's shared memory. */
size_t initiator_queue_bytes(unsigned ring_size);

/* Takes its ring and buffers from a link that is about to start. Commands work from then on. */
void initiator_queue_bind_wait(struct initiator_queue *queue, struct virtio_link *link,
			       unsigned ring_size);

/* One at a time. A command that is not done must be withdrawn, with NULL, and the link given up. */
void initiator_queue_command_wait(struct initiator_queue *queue, struct initiator_command *command);

/* Lets the bdevs' requests through, those that have waited first. */
void initiator_queue_open_wait(struct initiator_queue *queue);

/* Whether the device has broken the ring's rules. The queue signals news_fd when it does. */
bool initiator_queue_is_broken(const struct initiator_queue *queue);

/*
 * Lets go of the link. Requests wait, those that the device had among them, until the queue is
 * opened; from `deadline_ticks` on they fail. Returns whether the device had any that change data.
 */
bool initiator_queue_halt_wait(struct initiator_queue *queue, uint64_t deadline_ticks);
