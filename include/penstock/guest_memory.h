/*
 * A front end's memory: its regions, their addresses, and the log of what we have written there.
 *
 * The control thread changes a guest_memory only while every queue that uses it is paused and
 * drained. So reactors read it with no lock, and a request needs no reference to its buffers. An
 * owner that cannot wait for a drain keeps its queues from reading it, and unmaps later.
 */
#pragma once

#include <jansson.h>
#include <penstock/list.h>
#include <sys/uio.h>

#define GUEST_MEMORY_MAX_REGIONS 512

/* All that one peer may have mapped at once, which is a quarter of our address space. */
#define PEER_MAX_MAPPED_BYTES (32768 * GiB)

/*
 * Whoever has sent us memory. It can take that away again, by shrinking the file. We then read
 * zeros there and our writes go nowhere, so the owner must stop serving it. All zeros but for the
 * first two to begin with, and it outlives its mappings.
 */
struct peer {
	void (*on_loss)(struct peer *peer); /* once, on the control thread; it may not wait */
	bool wants_pinning; /* its operator vouches that it discards no page; see dma.h */
	bool lost, told;
	uint64_t mapped_bytes;
};

/* The parameter of a method that makes a controller, from which `wants_pinning` comes. */
#define PIN_MEMORY_PARAM    \
	RPC_OPTIONAL(       \
		pin_memory, \
		"Let NVMe drives reach even ordinary pages of its guest, which has no balloon")

/* On any thread. A "no" vouches for what that thread has read from the peer's memory before. */
static inline bool peer_is_lost(const struct peer *peer)
{
	order_loads();
	return unlikely(load_once(peer->lost));
}

/* Part of a file that a peer has sent, mapped. */
struct peer_mapping {
	char *data; /* what was asked for */
	uint64_t size;
	char *pages; /* the whole pages around it */
	size_t pages_size, page_size;
	int fd;		   /* the file, our own copy */
	uint64_t offset;   /* of `data` in it */
	struct peer *peer; /* or NULL */
	unsigned covers;   /* the pages that were lost, and replaced with zeros */
	bool has_zeros;	   /* there is such a page, which being revoked does not make */
	struct list link;
};

/* Checks that the file is long enough. The descriptor stays the caller's. `peer` may be NULL. */
int peer_map(struct peer *peer, int fd, uint64_t offset, uint64_t size,
	     struct peer_mapping **mapping, struct error *err);

/*
 * For one that requests still use, and that must not wait for them. It then behaves as one that is
 * lost, at no fault of its peer's: only a transfer that a device has begun still reaches the file.
 * The buffers in `kept` go on holding their data, for writes that are past their last check. After
 * an error, its users must be waited for. It blocks.
 */
int peer_mapping_revoke(struct peer_mapping *mapping, const struct iovec *kept, size_t count);

/* Sets *place, which may be NULL already, to NULL. */
void peer_unmap_wait(struct peer_mapping **place);

/* For a take-over (take_over.h). No mapping is saved as null, which leaves *mapping alone. */
json_t *peer_mapping_save(const struct peer_mapping *mapping);
int peer_mapping_adopt(struct peer *peer, const json_t *state, struct peer_mapping **mapping,
		       struct error *err);

/* The mapping that holds this address of ours, or NULL. For the control thread. */
struct peer_mapping *peer_mapping_at(const void *address);

extern unsigned peer_mappings_lost;
bool peer_buffers_find_loss(const struct iovec *iov, unsigned count);

/*
 * On any thread, after copying from buffers or before handing them to the kernel: whether they may
 * hold zeros in place of a peer's data, which must not reach a disk.
 */
static inline bool peer_buffers_are_lost(const struct iovec *iov, unsigned count)
{
	order_loads();
	return unlikely(load_once(peer_mappings_lost)) && peer_buffers_find_loss(iov, count);
}

bool peer_buffers_find_zeros(const struct iovec *iov, unsigned count);

/* The same for a write that a device has accepted, whose data a revoked mapping keeps. */
static inline bool peer_buffers_have_zeros(const struct iovec *iov, unsigned count)
{
	order_loads();
	return unlikely(load_once(peer_mappings_lost)) && peer_buffers_find_zeros(iov, count);
}

/* Before reading that range straight onto a disk: -EIO where it would give such zeros. */
int peer_buffers_check(const struct iovec *iov, unsigned count, size_t skip, size_t length);

/* iov_gather() for what is going to a disk. Returns 0, or -EIO rather than copy such zeros. */
int peer_buffers_gather(const struct iovec *iov, unsigned count, size_t skip, void *to,
			size_t length);

/*
 * For the one other kind of mapping that can be taken away; from any thread. The function is called
 * in the handler of a SIGBUS that is no peer's, and says whether it has put something at `address`.
 */
typedef bool bus_error_cover(const void *address);
void bus_errors_pass_to(bus_error_cover *other);

/* For those who let a device reach peers' memory, and must take that back. */
struct peer_mapping_observer {
	/* No request uses it any more, and peer_mapping_at() no longer finds it. */
	void (*unmapping_wait)(struct peer_mapping *mapping);
	struct list link;
};

void peer_mappings_observe(struct peer_mapping_observer *observer);

struct guest_region {
	uint64_t guest_address; /* physical, as in descriptors */
	uint64_t size;
	char *host;
	uint64_t user_address; /* in the front end's own address space */
	struct peer_mapping *mapping;
};

/* All zeros but for `peer` to begin with. */
struct guest_memory {
	struct peer *peer;
	struct guest_region *regions; /* by guest address, none overlapping */
	unsigned count;
	bool logging;
	struct peer_mapping *log; /* a bit for each 4 KiB of guest addresses */
};

/* `region` gives the two addresses and the size. The descriptor stays the caller's. */
int guest_memory_add(struct guest_memory *memory, struct guest_region region, int fd,
		     uint64_t file_offset, struct error *err);

/* Returns -ENOENT unless a region has just this address and size. */
int guest_memory_remove_wait(struct guest_memory *memory, uint64_t guest_address, uint64_t size);

/* Removes one of its regions, and leaves the unmapping to the caller. */
struct peer_mapping *guest_memory_detach(struct guest_memory *memory,
					 const struct guest_region *region);

/* Maps a region again, elsewhere. `earlier` is then the caller's to unmap. */
int guest_memory_renew(struct guest_memory *memory, unsigned index, struct peer_mapping **earlier,
		       struct error *err);

/* Removes every region, and leaves the log. */
void guest_memory_clear_wait(struct guest_memory *memory);

/* For a take-over: the regions and the log. */
json_t *guest_memory_save(const struct guest_memory *memory);
int guest_memory_adopt(struct guest_memory *memory, const json_t *state, struct error *err);

const struct guest_region *guest_memory_find(const struct guest_memory *memory,
					     uint64_t guest_address);

/* These give NULL unless the whole range lies in one region. */
void *guest_memory_from_user(const struct guest_memory *memory, uint64_t user_address,
			     uint64_t length);

static inline void *guest_region_translate(const struct guest_region *region,
					   uint64_t guest_address, uint64_t length)
{
	uint64_t offset = guest_address - region->guest_address;

	return range_fits(offset, length, region->size) ? region->host + offset : NULL;
}

/* Only for prefetching, where a wrong guess at the region does no harm. */
static inline const void *guest_region_guess(const struct guest_region *region,
					     uint64_t guest_address)
{
	return (void *)((uintptr_t)region->host + (guest_address - region->guest_address));
}

/* Copies a range that may cross regions. Returns -EFAULT where part of it is in none. */
int guest_memory_read(const struct guest_memory *memory, uint64_t guest_address, void *to,
		      uint64_t length);

void guest_memory_mark(const struct guest_memory *memory, const void *host, uint64_t length);

/* To be called after every write to a guest's memory. The range lies in one region. */
static inline void guest_memory_written(const struct guest_memory *memory, const void *host,
					uint64_t length)
{
	if (unlikely(memory->logging))
		guest_memory_mark(memory, host, length);
}
