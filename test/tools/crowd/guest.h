/* The least that a vhost-user-blk front end and its driver can be. Any failure ends the program. */
#pragma once

#include <linux/virtio_blk.h>
#include <linux/virtio_ring.h>
#include <penstock/util.h>

#define RING_SIZE 128
#define MAX_DATA_SEGMENTS 126

struct workload {
	unsigned queues, depth;
	unsigned bytes, segments; /* of each request */
	bool writes;
	uint64_t think_ns; /* between an answer and the next request */
};

struct tally {
	uint64_t count, total_ns, max_ns;
};

struct ring {
	struct vring vring;
	struct request *requests;
	uint16_t next_used, next_avail;
	uint64_t think_ns, due_ns; /* requests past the index wait until then */
	uint64_t sent_ns[RING_SIZE];
	int kick_fd, call_fd;
	struct tally *tally;
};

/* Connects, and sets up `workload->queues` rings, each with its requests ready to be offered. */
void guest_attach(const char *path, const struct workload *workload, struct ring *rings);

/* Counts the answers, and where `again` is set, offers what is due. Returns how many there were. */
unsigned ring_serve(struct ring *ring, uint64_t now_ns, bool again);

static inline bool ring_is_empty(const struct ring *ring)
{
	return ring->vring.avail->idx == ring->next_used;
}
