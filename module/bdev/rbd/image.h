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

/* It goes from a reactor to the cluster's thread, to one of librbd's, and back. */
struct image_request {
	struct message message;
	struct image_channel *channel;
	struct bdev_io *io;
	ssize_t result;
};

struct image_channel {
	struct bdev_channel base;
	struct reactor *reactor;
	struct bdev_io_list waiting; /* for a request to be free */
	struct log_limit log_limit;
	struct pool free;
	struct image_request requests[REQUESTS_PER_CHANNEL];
};

static inline struct image *image_of(const struct bdev *bdev)
{
	return container_of(bdev, struct image, bdev);
}

/* io.c */
void image_channel_start(struct bdev_channel *base);
void image_submit(struct bdev_channel *base, struct bdev_io *io);
