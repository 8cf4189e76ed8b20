/*
 * An RBD bdev's requests. Each hops to the connection's thread, and comes back from one of
 * librbd's, so a reactor that waits for Ceph can sleep.
 */
#include "image.h"

#include <penstock/bdev_hop.h>
#include <penstock/guest_memory.h>
#include <string.h>

#define MAX_IN_FLIGHT 256 /* from each reactor */
#define SHORT_READ 1	  /* beside errors, in a request's `status`: the image has shrunk */

static void start(struct bdev_channel *channel, struct bdev_io *io);

static struct image_queue *queue_of(const struct image *image)
{
	return &image->queues[reactor_index()];
}

static void send_waiting(struct image *image)
{
	struct image_queue *queue = queue_of(image);

	while (queue->waiting.first && !queue->halted && queue->in_flight.inside < MAX_IN_FLIGHT) {
		struct bdev_io *io = bdev_io_list_take(&queue->waiting);

		if (queue->failing) {
			bdev_complete(io, -EIO);
		} else {
			gate_enter(&queue->in_flight, 1);
			bdev_hop(io->hop.channel, io, image->handle->connection->submitter, start);
		}
	}
}

static int explain(struct image *image, int status)
{
	log_limited(&queue_of(image)->log_limit, LOG_LEVEL_ERROR,
		    "bdev %s: a request to Ceph failed: %s", image->bdev.name,
		    status == SHORT_READ ? "the image has shrunk"
		    : status == -EROFS	 ? "we do not have the image's lock"
					 : strerror(-status));
	return status == -ENOSPC || status == -EDQUOT ? -ENOSPC : -EIO;
}

/* Back on the reactor. */
static void finish(struct bdev_channel *channel, struct bdev_io *io)
{
	struct image *image = image_of(channel->bdev);
	struct image_queue *queue = queue_of(image);

	gate_leave(&queue->in_flight, 1);
	if (unlikely(io->status == -EBLOCKLISTED)) {
		bdev_io_list_append(&queue->waiting, io);
		if (!queue->halted)
			notice_post(&image->blocklisted);
		queue->halted = true;
		return;
	}
	send_waiting(image);
	bdev_complete(io, io->status ? explain(image, io->status) : 0);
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

/* On the connection's thread. */
static void start(struct bdev_channel *channel, struct bdev_io *io)
{
	rbd_completion_t completion;
	int rc = ceph.rbd_aio_create_completion(io, completed, &completion);

	if (!rc) {
		rc = call_librbd(image_of(channel->bdev)->handle->image, io, completion);
		if (rc)
			ceph.rbd_aio_release(completion);
	}
	if (rc)
		send_back(io, rc);
}

void image_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct image *image = image_of(channel->bdev);

	io->hop.channel = channel;
	bdev_io_list_append(&queue_of(image)->waiting, io);
	send_waiting(image);
}

/* For fibers. */

struct survey {
	const struct image *image;
	bool halted;
};

static void look(void *arg)
{
	struct survey *survey = arg;

	survey->halted |= queue_of(survey->image)->halted;
}

bool image_is_halted_wait(struct image *image)
{
	struct survey survey = {.image = image};

	reactors_call_wait(look, &survey);
	return survey.halted;
}

static void halt(void *image)
{
	queue_of(image)->halted = true;
}

void image_halt_wait(struct image *image)
{
	reactors_call_wait(halt, image);
	for (unsigned i = 0; i < reactor_count(); i++)
		gate_drain_wait(reactor_at(i), &image->queues[i].in_flight);
}

static void resume(void *arg)
{
	struct image *image = arg;

	queue_of(image)->halted = false;
	queue_of(image)->failing = image->is_fenced;
	send_waiting(image);
}

void image_resume_wait(struct image *image)
{
	reactors_call_wait(resume, image);
}
