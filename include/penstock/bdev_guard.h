/* The guard rails around bdevs. Each returns as guard_check() does. For the control thread. */
#pragma once

#include <penstock/bdev.h>
#include <penstock/guard.h>

/*
 * Objects where the bdev, or one that stands on it, is exported. A guest need not be running, since
 * it may only be between two boots. `loss` completes "controller vm1, which serves pool/vm1,
 * would".
 */
int bdev_guard_users(const struct bdev *bdev, const char *loss, struct error *err);

static inline int bdev_guard_removal(const struct bdev *bdev, struct error *err)
{
	return bdev_guard_users(bdev, "lose that disk", err);
}

/* Whether they reach the same data through two different bdevs, such as a drive and its partition.
 */
bool bdev_stands_on_twins(const struct bdev *one, const struct bdev *other);

enum bdev_data {
	BDEV_KNOWN_DATA, /* a partition table, a file system, or the like */
	BDEV_ANY_DATA,	 /* also whatever else is not zeros, at its start or its end */
};

/* Objects to overwriting a bdev that holds such data. */
int bdev_guard_overwrite_wait(struct bdev_desc *desc, enum bdev_data data, struct error *err);

#define BDEV_FORMAT_BYTES 512

/* "qcow2", "VMDK" or the like, for an image that begins with so many bytes; NULL for a raw one. */
const char *bdev_image_format(const void *start);
