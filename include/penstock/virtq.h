/*
 * The device's side of a virtqueue, split or packed, over plain memory.
 *
 * The driver is not trusted: each field that it can write is read once, and the copy is checked. A
 * request that is malformed is left in the ring, and stops the fetching; see `fault`.
 *
 * Every request is noted in in-flight records as it is fetched. Where those are in memory that
 * outlives us, a successor completes each fetched request exactly once, wherever we were killed.
 *
 * One thread at a time uses a virtq. Only virtq_start() and virtq_stop() allocate or free.
 */
#pragma once

#include <penstock/guest_memory.h>
#include <sys/uio.h>

#define VIRTQ_MAX_SIZE 32768
#define VIRTQ_MAX_SEGMENTS 1280 /* 1,024, a header, a status, and room to cross regions */
#define VIRTQ_BATCH 32

/*
 * A batch also ends once its chains have this many descriptors. The driver can then write some
 * chains while we read others, and other queues wait no longer than for small requests.
 */
#define VIRTQ_BATCH_DESCRIPTORS 384

/*
 * Enough for a table of 128, the longest that guests send by default. It makes an odd number of
 * cache lines, so that the lists of a batch do not fight over the same sets of the cache.
 */
#define VIRTQ_MEDIUM_SEGMENTS 132

/* A device embeds this at the start of its own request. */
struct virtq_request {
	struct iovec *iov; /* none is empty; those that the device reads come first */
	uint16_t count, readable_count;
	uint16_t capacity; /* of `iov`, while it is being filled */
	uint16_t id, slot;
	uint16_t span; /* the places that it takes in the ring */
	uint64_t readable_bytes, writable_bytes;
	struct iovec short_iov[3];
};

struct virtq_options {
	uint32_t size;
	bool packed, event_idx;
	uint32_t base; /* as virtq_base() gives it; records, or a split ring itself, know better */
	size_t request_size; /* of the device's request */
	const struct guest_memory *memory;
	void *records; /* of virtq_records_size(), aligned to 8; or NULL to keep them privately */
};

/* Where the three parts of a ring are. */
struct virtq_areas {
	void *descriptors, *driver, *device;
};

struct virtq_area_sizes {
	size_t descriptors, driver, device;
};

struct virtq {
	/* Constant while it runs. */
	struct virtq_areas areas;
	const struct guest_memory *memory;
	uint32_t size;
	bool packed, event_idx;
	size_t request_size;
	char *requests;
	struct virtq_records *records;

	/* Positions run freely in a split ring. In a packed one, bit 15 is the wrap counter. */
	uint16_t next_avail, next_used, published;
	uint16_t known_avail; /* split: the driver's index, as last read */
	bool caught_up;	      /* packed: the last fetch took all that there was */
	uint32_t free_count;
	uint32_t unpublished;	    /* completions */
	uint32_t order;		    /* counts the requests fetched */
	uint64_t batch;		    /* counts the publications */
	uint64_t unsignalled;	    /* places published since an interrupt was last decided on */
	struct guest_region window; /* the region that was used last */
	struct virtq_trail {
		const void *descriptor, *table, *header;
	} trail; /* where the last request that came alone had these */
	uint16_t *free_slots;
	struct virtq_used *staged; /* packed: completions that await publication */

	/* Why fetching has stopped, or NULL. */
	const char *fault;

	/* A predecessor's requests, and those that were put back: a checked, private copy. */
	struct virtq_record *replay_slots;
	uint16_t *replay_heads; /* the slots that head a request; the last is fetched first */
	uint32_t replays_left;
	bool has_put_back;    /* some of them */
	uint16_t *next_slots; /* packed: links the slots of a request that takes several */
	struct iovec (*medium_iovs)[VIRTQ_MEDIUM_SEGMENTS];
	struct iovec (*long_iovs)[2 * VIRTQ_MAX_SEGMENTS]; /* with room for a slice */
	void *mapping;
	size_t mapping_size;
};

struct virtq_area_sizes virtq_area_sizes(uint32_t size, bool packed);
size_t virtq_records_size(uint32_t size);

/* Refuses a size or an alignment that the specification forbids, and records that are damaged. */
int virtq_start(struct virtq *queue, const struct virtq_options *options, struct virtq_areas areas,
		struct error *err);

/*
 * The same in two halves, for a ring that another daemon still serves. The first touches nothing
 * that the two share. If the second fails, the queue is still to be stopped.
 */
int virtq_prepare(struct virtq *queue, const struct virtq_options *options,
		  struct virtq_areas areas, struct error *err);
int virtq_join(struct virtq *queue, void *records, uint32_t base, struct error *err);

/* Between those: maps the pages that the second and the first requests will need. */
void virtq_warm(const struct virtq *queue, const void *records);

/* Every fetched request has been completed and published. Leaves the records as they are. */
void virtq_stop(struct virtq *queue);

/* After a change of memory, with no request out. Clears the fault, since it may have been cured. */
int virtq_remap(struct virtq *queue, struct virtq_areas areas, struct error *err);

/* With no request out: gives back the pages that the lists of long chains have touched. */
void virtq_trim(struct virtq *queue);

/* Where a successor is to go on, in the form of vhost-user's SET_VRING_BASE. */
uint32_t virtq_base(const struct virtq *queue);

/* Marks the records unused, once the front end has been told the base, unless they are needed. */
void virtq_retire_records(struct virtq *queue);

/* Hints for a fetch that is soon to come: the first well before it, and the second just before. */
void virtq_prefetch_head(const struct virtq *queue);
void virtq_prefetch_request(const struct virtq *queue);

/* Fetches up to `max` requests, at most VIRTQ_BATCH. Every completion has been published. */
unsigned virtq_fetch(struct virtq *queue, struct virtq_request **requests, unsigned max);

/*
 * Describes `length` bytes of a request, from `skip` bytes into it (readable and writable parts
 * counted together). Returns the number of entries. A request has room for one slice at a time.
 */
unsigned virtq_slice(struct virtq *queue, const struct virtq_request *request, uint64_t skip,
		     uint64_t length, const struct iovec **slice);

/* Ends a request, of which `written` bytes were written. The driver learns of it on publication. */
void virtq_complete(struct virtq *queue, struct virtq_request *request, uint32_t written);
void virtq_publish(struct virtq *queue);

/* In place of its completion: has a request fetched again, before any new one. */
void virtq_put_back(struct virtq *queue, const struct virtq_request *request);

/* With no other request out: leaves those in the ring, as if they had never been fetched. */
void virtq_rewind(struct virtq *queue);

/*
 * Whether to interrupt the driver for what has been published. A "no" holds only where `last` is
 * set, which costs a barrier; a caller that is sure to ask again can leave it unset.
 */
bool virtq_wants_interrupt(struct virtq *queue, bool last);

/* Asks the driver to kick. Returns true where a request waits already, and no kick may come. */
bool virtq_enable_kicks(struct virtq *queue);
void virtq_disable_kicks(struct virtq *queue);
