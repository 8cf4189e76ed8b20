/* The RBD bdev: an image in a Ceph cluster. */
#pragma once

#include "cluster.h"

#include <penstock/bdev_module.h>
#include <penstock/log.h>

#define REQUESTS_PER_CHANNEL 256

struct image {
	struct bdev bdev;
	struct cluster *cluster;
	char *pool_name, *rbd_name;
	rados_ioctx_t pool;
	rbd_image_t handle;
	rbd_image_info_t info;

	/* Somebody else may resize it. */
	uint64_t watch;
	bool watching;
	struct message changed;
	bool change_posted; /* atomic */
	struct condition change_seen;
	struct mutex resize_lock;
};

struct image_channel {
	struct bdev_channel base;
	unsigned in_flight;
	struct bdev_io_list waiting; /* for there to be fewer in flight */
	struct log_limit log_limit;
};

static inline struct image *image_of(const struct bdev *bdev)
{
	return container_of(bdev, struct image, bdev);
}

/* io.c */
void image_submit(struct bdev_channel *base, struct bdev_io *io);
