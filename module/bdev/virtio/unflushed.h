/*
 * What a disk has written since its last flush, kept so that it can be read back after an outage.
 *
 * A back end that restarts may have lost its cache, or, if that is the host's, nothing at all, and
 * virtio does not say which. So a checksum of each block is kept until a flush has covered it.
 */
#pragma once

#include <penstock/bdev.h>

#define UNFLUSHED_MAX_CHANGES 32768
#define UNFLUSHED_MAX_BLOCKS 262144

struct initiator;
struct initiator_disk;

struct change {
	uint64_t ticks; /* when the device completed it */
	uint64_t block;
	uint32_t block_count;
	uint32_t first_sum;
	enum { CHANGE_CACHED, CHANGE_DURABLE, CHANGE_UNMAPPED, CHANGE_UNKNOWN } kind;
};

/* One disk's changes through one queue, oldest first. The counts run on; the arrays are rings. */
struct unflushed {
	_Alignas(CACHE_LINE) uint32_t first, end, end_sum;
	unsigned own_flushes; /* under way */
	struct change changes[UNFLUSHED_MAX_CHANGES];
	uint32_t sums[UNFLUSHED_MAX_BLOCKS];
};

/*
 * On the queue's reactor, for a change that the device has completed; `data` is a write's. False
 * means that it is time to make room: the change must be flushed before it is completed.
 */
bool unflushed_add(struct unflushed *record, const struct initiator_disk *disk,
		   const struct bdev_io *io, const char *data);

/* Likewise, for a change that has failed or was interrupted, and may have had any effect. */
void unflushed_add_unknown(struct unflushed *record, const struct initiator_disk *disk,
			   const struct bdev_io *io);

/* On any thread: a flush that began at this time has ended. */
void unflushed_cover(struct initiator_disk *disk, uint64_t ticks);

/* On the control thread: tells the users of a failed flush that was not one of theirs. */
void unflushed_tell_failure(struct initiator_disk *disk);

/* When the disk's last writer has finished: the next, in another daemon, will have no record. */
void unflushed_flush_wait(struct initiator_disk *disk);

/*
 * For a new link whose queues are not open yet: reads back every disk's changes, and reports a lost
 * cache where one is missing. Fails only where the link has.
 */
int unflushed_check_wait(struct initiator *initiator, struct error *err);
