/*
 * The driver's side of a virtqueue, after virtio 1.2, sections 2.7 and 2.8. It shares no code with
 * the device's side, and fails the test when that breaks the specification.
 */
#pragma once

#include <penstock/virtq.h>

/* The guest has two regions, which touch at REGION_EDGE but are mapped apart. */
#define REGION_SIZE (32 * MiB)
#define GUEST_START (4 * GiB)
#define REGION_EDGE (GUEST_START + REGION_SIZE)
#define GUEST_END (REGION_EDGE + REGION_SIZE)

enum { F_NEXT = 1, F_WRITE = 2, F_INDIRECT = 4, F_AVAIL = 1 << 7, F_USED = 1 << 15 };

struct __attribute__((packed)) raw_descriptor {
	uint64_t address;
	uint32_t length;
	uint16_t words[2]; /* split: flags and next; packed: id and flags */
};

struct buffer {
	uint64_t address;
	uint32_t length;
	bool writable;
};

/* A request that the device has not given back yet. */
struct offer {
	uint64_t serial;
	uint16_t id;
	unsigned count, places;
	uint16_t *indexes;	      /* of its places in the ring's descriptors */
	struct raw_descriptor *table; /* the indirect one, or NULL */
	uint32_t written;	      /* what the device is to report */
	struct buffer buffers[];
};

struct driver {
	struct virtq_options options;
	struct virtq_areas areas;
	char *shared; /* holds the areas and the records, each across a page boundary */
	size_t shared_size;
	struct guest_memory memory;
	char *guest;	       /* our own view of it */
	struct offer **offers; /* by id */
	uint16_t *free_ids;
	unsigned free_id_count, free_places;
	/* Places since the ring was new: a split ring counts heads, a packed one descriptors. */
	uint64_t avail, used, avail_at_kick;
	uint64_t offered, reaped;
};

/* `start` is how many places the ring has been through already. */
struct driver *driver_create(uint32_t size, bool packed, bool event_idx, uint64_t start);
struct driver *driver_create_random(bool packed);
void driver_destroy_wait(struct driver *driver);
void driver_start_device(struct driver *driver, struct virtq *queue);

/* The first `direct` buffers go in the ring, and the rest in a table. NULL if there is no room. */
struct offer *driver_offer(struct driver *driver, const struct buffer *buffers, unsigned count,
			   unsigned direct);
struct offer *driver_offer_random(struct driver *driver);

/* Takes back up to `max` used requests, and returns how many there were. */
unsigned driver_reap(struct driver *driver, unsigned max);

/* Whether the device wants a kick for what was offered since the last call. */
bool driver_must_kick(struct driver *driver);

/* With EVENT_IDX, for the used place `later` after the next. */
void driver_enable_interrupts(struct driver *driver, unsigned later);
void driver_disable_interrupts(struct driver *driver);

/* Checks that a request has exactly the buffers that were offered under its id. */
struct offer *driver_check_request(struct driver *driver, const struct virtq_request *request);

/* Where a guest address is, for the device. */
char *driver_host_address(const struct driver *driver, uint64_t address);
