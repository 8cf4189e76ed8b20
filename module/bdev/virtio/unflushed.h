/*
 * A back end that restarts may have lost its cache, or, if that is the host's, nothing at all, and
 * virtio does not say which. So a disk's unflushed writes are read back after an outage.
 */
#pragma once

#include <penstock/bdev_unflushed.h>

struct initiator;
struct initiator_disk;

/* On the control thread: tells the users of a failed flush that was not one of theirs. */
void unflushed_tell_failure(struct initiator_disk *disk);

/* When the disk's last writer has finished: the next, on another host, will have no record. */
void unflushed_flush_wait(struct initiator_disk *disk);

/*
 * For a new link whose queues are not open yet: reads back every disk's changes, and reports a lost
 * cache where one is missing. Fails only where the link has.
 */
int unflushed_check_wait(struct initiator *initiator, struct error *err);
