/* What a namespace's bdev is, whether a drive has it or a controller on a fabric. */
#pragma once

#include "options.h"

#include <penstock/bdev_hop.h>
#include <penstock/log.h>
#include <penstock/nvme_identify.h>

/* The writes to one disk that one reactor has completed without FUA. Anybody may look. */
struct write_count {
	_Alignas(CACHE_LINE) uint64_t value;
};

struct disk {
	struct bdev bdev;
	struct nvme_namespace ns;
	struct list link;
	unsigned queue_count;			      /* the reactors that send its commands */
	struct write_count *writes;		      /* for each of those */
	_Alignas(CACHE_LINE) uint64_t flushed_writes; /* of their sum; atomic */
};

static inline struct disk *disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct disk, bdev);
}

/* A request's hop.counts. The second is a flush's: the low half of the writes that it covers. */
enum { FAILURES, COVERED };
/* And for write zeroes, whether it was sent as a plain write. */
enum { AS_WRITE = COVERED };
/* For a read or a write, 0 or one more than the first of the pages that it has; see bounce.h. */
enum { BOUNCED = COVERED };

/* namespace.c */

/* Fills in all but the bdev's ops, UUID and place. The owner frees `writes`. */
void disk_init(struct disk *disk, const char *controller_name, const struct nvme_info *info,
	       const struct nvme_namespace *ns, unsigned queue_count);

/* A UUID for a namespace that has none of its own, or cannot keep it. */
void namespace_derive_uuid(uuid_t uuid, const struct nvme_info *info, uint32_t nsid,
			   const char *place);
bool uuid_names_a_bdev(const uuid_t uuid);

/* Whether a bdev's users can go on: it holds the same data, and no less of it. */
bool namespace_continues(const struct nvme_namespace *was, const struct nvme_namespace *is);

/* One way to it, for bdev_get_bdevs. Takes over the reference to `trid`. */
json_t *namespace_describe(const struct nvme_namespace *ns, const struct nvme_info *info,
			   json_t *trid);

int disks_guard_removal(const struct list *disks, struct error *err); /* see guard.h */

/*
 * Whether a flush with this status was carried out, and failed. A controller may drop the writes
 * and say so only once, so a second try proves nothing.
 */
bool flush_has_failed(uint16_t status);

/* On the reactor that has sent a command which has failed: the first counts the failure. */
bool request_may_retry(struct bdev_io *io, uint16_t status, const struct drive_options *options);
void request_fail(struct bdev_io *io, uint16_t status, struct log_limit *limit);

/* cache.c */

/* On any thread. */
uint64_t disk_count_writes(const struct disk *disk);
uint64_t disk_unflushed_writes(const struct disk *disk);
void disk_note_flush(const struct bdev_io *io);

static ALWAYS_INLINE void request_count_write(const struct bdev_io *io, struct write_count *writes)
{
	if (io->op == BDEV_WRITE ? !(io->flags & BDEV_IO_FUA) : io->op == BDEV_WRITE_ZEROES)
		store_once(writes->value, writes->value + 1);
}

static ALWAYS_INLINE void request_succeed(struct bdev_io *io, struct write_count *writes)
{
	request_count_write(io, writes);
	if (unlikely(io->op == BDEV_FLUSH))
		disk_note_flush(io);
	bdev_hop_complete(io, 0);
}

/* Stops counting the writes that are unflushed now, and returns how many they were. */
uint64_t disk_forget_writes(struct disk *disk);

/* When its last writer has finished, so that a failure can still be kept for that guest. */
void disk_flush_wait(struct bdev *bdev);
