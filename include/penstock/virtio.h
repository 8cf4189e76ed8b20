/*
 * The driver's side of virtio 1.x: rings, and a link to a device over vhost-user or PCI. It knows
 * nothing of disks, and starts no thread.
 *
 * A link is one connection, with one block of memory that is all the device is shown. Nothing is
 * carried over to the next link, so a device that is still busy with the old one can do no harm to
 * the new. Links are for fibers; a ring is for any one thread at a time.
 */
#pragma once

#include <jansson.h>
#include <penstock/control.h>

/* Rings */

#define VIRTIO_CHAIN_MAX 3 /* buffers in a request, unless the link's `chain_max` is changed */

struct virtio_buffer {
	uint64_t address; /* as the device knows it */
	uint32_t length;
	bool device_writes;
};

/* A request has a tag, below size / chain_max, which is its own until it comes back. */
struct virtio_ring {
	bool packed, event_idx;
	uint16_t index, size, chain_max;
	uint16_t next_available, next_used; /* in a packed ring, bit 15 is the wrap counter */
	uint16_t known_used;		    /* a split ring's used index when we last looked */
	uint16_t unpublished;		    /* places that were added since the last publication */
	uint16_t outstanding;
	uint16_t *chain_lengths; /* by tag; 0 where the device does not have it */
	void *descriptors, *driver, *device;
	volatile uint16_t *doorbell; /* or NULL, and then there is a kick_fd */
	int kick_fd;
	int call_fd; /* to be watched edge-triggered; -1 where the device cannot wake us */
	struct list link;
};

void virtio_ring_add(struct virtio_ring *ring, unsigned tag, const struct virtio_buffer *chain,
		     unsigned count);

/* The same through an indirect table, in the shared memory. Only `table` counts as a buffer. */
void virtio_ring_add_table(struct virtio_ring *ring, unsigned tag,
			   const struct virtio_buffer *chain, unsigned count, void *table,
			   uint64_t table_address);

/* Shows the device what has been added, and wakes it if it has asked for that. */
void virtio_ring_publish(struct virtio_ring *ring);

/* A finished request's tag, -EAGAIN, or -EPROTO where the device returns what it did not have. */
int virtio_ring_take(struct virtio_ring *ring);

/*
 * They are off to begin with. After turning them on, look once more before sleeping. With
 * VIRTIO_RING_F_EVENT_IDX, that asks for one call only.
 */
void virtio_ring_want_calls(struct virtio_ring *ring, bool wanted);

/* Links */

struct virtio_link;

/* Where a link's function fails, the link is of no more use: close it. */
struct virtio_transport {
	const char *name;
	size_t link_size;
	/* Sets `offered`, `max_rings` and `max_ring_size`. */
	int (*open_wait)(struct virtio_link *link, struct error *err);
	/* Adds the transport's own to `features`, and tells the device. */
	int (*negotiate_wait)(struct virtio_link *link, struct error *err);
	int (*read_config_wait)(struct virtio_link *link, void *config, size_t size,
				struct error *err);
	/* Sets `memory` and `memory_address`, for `memory_size` bytes of zeros. */
	int (*share_wait)(struct virtio_link *link, struct error *err);
	/* Hands the rings over. */
	int (*start_wait)(struct virtio_link *link, struct error *err);
	/* Ends any wait for the device. May be NULL. */
	void (*interrupt)(struct virtio_link *link);
	/* Returns as virtio_link_close_wait() does. */
	int (*close_wait)(struct virtio_link *link);
	/* For a take-over; NULL where a link cannot pass. `adopt` takes the place of `open_wait`.
	 */
	void (*save)(const struct virtio_link *link, json_t *state);
	void (*adopt)(struct virtio_link *link, const json_t *state);
	/* Whether the device is this daemon's own. May be NULL. */
	bool (*loops_back)(const struct virtio_link *link);
};

extern const struct virtio_transport virtio_user, virtio_pci;

/* A transport embeds this at the start of its own structure. */
struct virtio_link {
	const struct virtio_transport *transport;
	const char *address;
	unsigned device_id; /* VIRTIO_ID_* */
	int news_fd;	    /* an eventfd, signalled when one of the next three changes */

	bool config_changed; /* or may have; the owner clears it */
	bool unplugged;	     /* it will not come back */
	struct error loss;   /* its code is 0 while the link works */

	/* The owner may change these before it opens the link, and the first until it adds a ring.
	 */
	unsigned chain_max; /* the descriptors of a ring that each tag owns */
	bool keeps_records; /* vhost-user: gives the back end an in-flight area, as QEMU does */

	bool is_inherited; /* the device has been told everything, and its rings are in use */
	uint64_t offered, features;
	unsigned max_rings, max_ring_size;
	int numa_node;
	char *memory;
	uint64_t memory_address;
	size_t memory_size, memory_used;
	struct list rings;
};

/* Does not touch the device yet. `address` and `news_fd` must outlive the link. */
struct virtio_link *virtio_link_create(const struct virtio_transport *transport,
				       const char *address, unsigned device_id, int news_fd);

/* Agrees on those of the `wanted` features that the device has. */
int virtio_link_open_wait(struct virtio_link *link, uint64_t wanted, struct error *err);

/* Reads the start of the device's configuration. */
int virtio_link_read_config_wait(struct virtio_link *link, void *config, size_t size,
				 struct error *err);

/* What virtio_link_allocate() and virtio_link_add_ring() take of the shared memory. */
size_t virtio_allocation_bytes(size_t size);
size_t virtio_ring_bytes(unsigned size);

/* Once: then allocate, add the rings in the order of their indexes, and start. */
int virtio_link_share_wait(struct virtio_link *link, size_t size, struct error *err);
void *virtio_link_allocate(struct virtio_link *link, size_t size);
struct virtio_ring *virtio_link_add_ring(struct virtio_link *link, unsigned size);
int virtio_link_start_wait(struct virtio_link *link, struct error *err);

static inline uint64_t virtio_link_address_of(const struct virtio_link *link, const void *shared)
{
	return link->memory_address + ((const char *)shared - link->memory);
}

/*
 * A take-over, with no thread in the rings. Saving gives NULL where the link cannot pass. The
 * successor adopts it in place of opening it, shares and lays out its memory as the predecessor
 * did, and adopts the rings. None of that writes or sends anything. It starts the link after the
 * commit.
 */
json_t *virtio_link_save(const struct virtio_link *link);
void virtio_link_adopt(struct virtio_link *link, const json_t *state);
int virtio_link_adopt_rings(struct virtio_link *link, const json_t *state, struct error *err);

/* Gives the link up, for this reason unless it has one already. Returns the reason's code. */
int virtio_link_lose(struct virtio_link *link, int code, const char *reason);

/*
 * Frees the link, its rings and its memory. The device may go on with requests that it had taken:
 * the result is a descriptor for virtio_fence_wait(), which the caller closes, or -1 if it cannot.
 */
int virtio_link_close_wait(struct virtio_link *link);

/* Whether the device has let go of a closed link's memory, and so is done with its requests. */
bool virtio_fence_wait(int fence_fd);
