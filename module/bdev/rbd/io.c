/*
 * An RBD bdev's requests. Each hops to the cluster's thread, and comes back from one of librbd's,
 * so a reactor that waits for Ceph can sleep.
 */
#include "image.h"

#include <penstock/bdev_hop.h>
#include <penstock/guest_memory.h>
#include <string.h>

#define SHORT_READ 1 /* beside errors, in a request's `status`: the image has shrunk */

/* Back on the reactor. */
static void finish(struct bdev_channel *base, struct bdev_io *io)
{
	struct image_channel *channel = container_of(base, struct image_channel, base);
	int status = io->status;

	if (status) {
		log_limited(&channel->log_limit, LOG_LEVEL_ERROR,
			    "bdev %s: a request to Ceph failed: %s", base->bdev->name,
			    status == SHORT_READ ? "the image has shrunk" : strerror(-status));
		status = status == -ENOSPC || status == -EDQUOT ? -ENOSPC : -EIO;
	}
	channel->in_flight--;
	if (channel->waiting.first)
		image_submit(base, bdev_io_list_take(&channel->waiting));
	bdev_complete(io, status);
}

static void send_back(struct bdev_io *io, ssize_t result)
{
	bool is_short = io->op == BDEV_READ && (uint64_t)result != io->length;

	io->status = (int16_t)(result < 0 ? result : is_short ? SHORT_READ : 0);
	bdev_hop_back(io, finish);
}

/* On one of librbd's threads. */
static void completed(rbd_completion_t completion, void *io)
{
	ssize_t result = ceph.rbd_aio_get_return_value(completion);

	ceph.rbd_aio_release(completion);
	send_back(io, result);
}

/* librbd would copy the zeros that cover lost memory, so any fault is brought on beforehand. */
static bool has_lost_its_data(const struct bdev_io *io)
{
	for (const struct iovec *iov = io->iov; iov < io->iov + io->iov_count; iov++)
		if (iov->iov_len)
			(void)((const volatile char *)iov->iov_base)[iov->iov_len - 1];
	return peer_buffers_are_lost(io->iov, io->iov_count);
}

static int call_librbd(rbd_image_t image, const struct bdev_io *io, rbd_completion_t completion)
{
	switch (io->op) {
	case BDEV_READ:
		return ceph.rbd_aio_readv(image, io->iov, io->iov_count, io->offset, completion);
	case BDEV_WRITE:
		if (has_lost_its_data(io))
			return -EFAULT;
		return ceph.rbd_aio_writev(image, io->iov, io->iov_count, io->offset, completion);
	case BDEV_UNMAP:
		return ceph.rbd_aio_discard(image, io->offset, io->length, completion);
	default:
		assert(io->op == BDEV_WRITE_ZEROES);
		return ceph.rbd_aio_write_zeroes(image, io->offset, io->length, completion, 0, 0);
	}
}

/* On the cluster's thread. */
static void start(struct bdev_channel *channel, struct bdev_io *io)
{
	rbd_completion_t completion;
	int rc = ceph.rbd_aio_create_completion(io, completed, &completion);

	if (!rc) {
		rc = call_librbd(image_of(channel->bdev)->handle, io, completion);
		if (rc)
			ceph.rbd_aio_release(completion);
	}
	if (rc)
		send_back(io, rc);
}

void image_submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct image_channel *channel = container_of(base, struct image_channel, base);

	if (channel->in_flight == REQUESTS_PER_CHANNEL) {
		bdev_io_list_append(&channel->waiting, io);
		return;
	}
	channel->in_flight++;
	bdev_hop(base, io, image_of(base->bdev)->cluster->submitter, start);
}
