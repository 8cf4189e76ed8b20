/* An RBD bdev's requests. They travel as messages, so a reactor that waits for Ceph can sleep. */
#include "image.h"

#include <penstock/guest_memory.h>
#include <string.h>

static struct image_request *request_of(struct message *message)
{
	return container_of(message, struct image_request, message);
}

static int status_of(const struct image_request *request)
{
	ssize_t result = request->result;

	if (result == -ENOSPC || result == -EDQUOT)
		return -ENOSPC;
	/* A short read means that the image has shrunk. */
	if (result < 0 || (request->io->op == BDEV_READ && (uint64_t)result != request->io->length))
		return -EIO;
	return 0;
}

/* Back on the reactor. */
static void finish(struct message *message)
{
	struct image_request *request = request_of(message);
	struct image_channel *channel = request->channel;
	struct bdev_io *io = request->io;
	int status = status_of(request);

	if (status)
		log_limited(&channel->log_limit, LOG_LEVEL_ERROR,
			    "bdev %s: a request to Ceph failed: %s", channel->base.bdev->name,
			    request->result < 0 ? strerror((int)-request->result)
						: "the image has shrunk");
	pool_put(&channel->free, request);
	if (channel->waiting.first)
		image_submit(&channel->base, bdev_io_list_take(&channel->waiting));
	bdev_complete(io, status);
}

static void send_back(struct image_request *request, ssize_t result)
{
	request->result = result;
	request->message.deliver = finish;
	reactor_post(request->channel->reactor, &request->message);
}

/* On one of librbd's threads. */
static void completed(rbd_completion_t completion, void *request)
{
	ssize_t result = ceph.rbd_aio_get_return_value(completion);

	ceph.rbd_aio_release(completion);
	send_back(request, result);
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
static void start(struct message *message)
{
	struct image_request *request = request_of(message);
	rbd_completion_t completion;
	int rc = ceph.rbd_aio_create_completion(request, completed, &completion);

	if (!rc) {
		rc = call_librbd(image_of(request->channel->base.bdev)->handle, request->io,
				 completion);
		if (rc)
			ceph.rbd_aio_release(completion);
	}
	if (rc)
		send_back(request, rc);
}

void image_submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct image_channel *channel = container_of(base, struct image_channel, base);
	struct image_request *request = pool_get(&channel->free);

	if (!request) {
		bdev_io_list_append(&channel->waiting, io);
		return;
	}
	*request = (struct image_request){.message.deliver = start, .channel = channel, .io = io};
	reactor_post(image_of(base->bdev)->cluster->submitter, &request->message);
}

void image_channel_start(struct bdev_channel *base)
{
	struct image_channel *channel = container_of(base, struct image_channel, base);

	channel->reactor = reactor_self();
	pool_init(&channel->free, channel->requests, sizeof(struct image_request),
		  REQUESTS_PER_CHANNEL);
}
