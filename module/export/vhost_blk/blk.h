/* A virtio-blk controller on one bdev. */
#pragma once

#include <linux/virtio_blk.h>
#include <penstock/bdev_export.h>
#include <penstock/vhost.h>

#define SECTOR_SHIFT 9

/*
 * Of a discard or a write zeroes: 2 GiB. Windows takes this for a number of blocks, so that many
 * blocks are accepted.
 */
#define MAX_RANGE_SECTORS (1U << 22)

/* Reactors read this. It changes only while the rings are paused. */
struct blk_controller {
	struct vhost_device device;
	struct bdev_desc *desc; /* NULL while the disk is missing */
	bool read_only;		/* as the operator or the disk has it */
	char serial[VIRTIO_BLK_ID_BYTES];

	/* The control thread's. */
	struct bdev_export *export;
	/* It outlives the bdev, so that the guest sees errors and no change. */
	struct virtio_blk_config config;
};

struct blk_ring {
	struct vhost_ring ring;
	struct bdev_desc *desc; /* or NULL */
	uint32_t plain_types;	/* requests of a type below this can go straight to the bdev */
	uint8_t write_flags;
};

struct blk_request {
	struct virtq_request request;
	struct blk_ring *ring;
	uint8_t *status;
	struct bdev_io io;
};

static inline struct blk_controller *blk_of(const struct vhost_device *device)
{
	return container_of(device, struct blk_controller, device);
}

/* request.c */
void blk_attach(struct vhost_ring *ring);
void blk_serve(struct vhost_ring *ring, struct virtq_request **requests, unsigned count);
