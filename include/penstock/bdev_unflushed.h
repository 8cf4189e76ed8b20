/*
 * What a disk has written since its last flush, kept so that it can be read back.
 *
 * A device that another program serves may lose its cache while nobody is connected, and does not
 * say so afterwards. So a checksum of each block is kept until a flush has covered it. The record
 * is a file in /dev/shm, and so outlives the daemon, as guests do. Before a disk's first writer
 * begins, the bdev layer reads back what an earlier daemon has left there. If any of it is missing,
 * the guests which that daemon had on the disk find their cache lost.
 */
#pragma once

#include <penstock/bdev.h>

/*
 * Sets `bdev->unflushed`, before the bdev is registered. `id` is the same for that disk in the next
 * daemon, and no other daemon uses it meanwhile. Each queue is a reactor that sends its requests.
 */
void unflushed_create(struct bdev *bdev, const uuid_t id, unsigned queue_count);
void unflushed_destroy(struct unflushed *record); /* may be NULL */

/* These three are for the queue's reactor, and for a request that changes data. */

/* It is about to be sent, or has failed, and so may have any effect. */
void unflushed_add_unknown(struct unflushed *record, unsigned queue, const struct bdev_io *io);

/*
 * The device has completed it; `data` is a write's. False means that there is no room: the disk
 * must be flushed before the request is completed, and then unflushed_made_room() follows.
 */
bool unflushed_add(struct unflushed *record, unsigned queue, const struct bdev_io *io,
		   const struct iovec *data);
void unflushed_made_room(struct unflushed *record, unsigned queue); /* or has failed to */

/* On any thread: a flush that began at this time has ended, or the users know of a loss by then. */
void unflushed_cover(struct unflushed *record, uint64_t ticks);

/* The rest is for the control thread, while nothing changes the disk. */

uint64_t unflushed_count(const struct unflushed *record);

struct unflushed_reader {
	bool (*read_wait)(void *arg, uint64_t offset, void *data, uint32_t length);
	void *arg;
};

/* NULL where every write is there, or else why not, as words that follow "its device". */
const char *unflushed_read_back_wait(const struct unflushed *record,
				     struct unflushed_reader reader);
