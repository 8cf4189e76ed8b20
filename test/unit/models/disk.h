/*
 * A model device under the bdev layer. It keeps its data in memory behind a volatile cache, ends
 * requests in a random order, and fails the test where it gets one that bdev_module.h rules out.
 */
#pragma once

#include <penstock/bdev_module.h>

#define DISK_CAPACITY (4 * MiB) /* of which half is in use to begin with */
#define DISK_ALL_OPS (BIT(BDEV_OP_COUNT) - 1)

struct disk {
	struct bdev bdev;
	char *data;
	bool *dirty; /* by block: would be lost in a power cut */

	/* How it behaves; set before disk_add_wait(). */
	uint64_t stripe[2]; /* it divides at the first, and divides those pieces at the second */
	bool eager;	    /* it ends some requests before `submit` returns */
	struct bdev_desc *lower; /* it forwards everything, a block further on */

	/* For any thread, with load_once() and store_once(). */
	bool stalled;	   /* it ends nothing */
	unsigned fail_ops; /* BIT(op) for those that end in -EIO */
	unsigned inside, received[BDEV_OP_COUNT];

	unsigned opens, activations;
	int open_status;
};

/* How many disks the bdev layer has destroyed. */
extern unsigned disks_destroyed;

/* Has every op, 512-byte blocks and no limits. */
struct disk *disk_create(const char *name);
void disk_choose_limits(struct disk *disk);
struct disk *disk_add_wait(struct disk *disk);
void disk_free(struct disk *disk); /* one that is not registered */

struct bdev_desc *disk_open_wait(struct disk *disk, enum bdev_access access);
