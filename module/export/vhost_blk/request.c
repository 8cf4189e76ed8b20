/* virtio-blk requests (virtio 1.2, section 5.2.6), on their way to a bdev and back. */
#include "blk.h"

_Static_assert(VIRTIO_BLK_T_IN == BDEV_READ && VIRTIO_BLK_T_OUT == BDEV_WRITE, "one is the other");
_Static_assert(VIRTQ_MAX_SEGMENTS <= BDEV_MAX_SEGMENTS, "any chain can be submitted");
_Static_assert(sizeof(struct blk_request) <= 256, "a request is meant to stay small");

#define HEADER_SIZE sizeof(struct virtio_blk_outhdr)

void blk_attach(struct vhost_ring *vhost_ring)
{
	struct blk_ring *ring = container_of(vhost_ring, struct blk_ring, ring);
	const struct blk_controller *blk = blk_of(vhost_ring->device);

	/* A driver that cannot flush is owed a disk with no volatile cache. */
	ring->write_flags = vhost_ring->features & BIT(VIRTIO_BLK_F_FLUSH) ? 0 : BDEV_IO_FUA;
	ring->desc = blk->desc;
	vhost_ring->serve_state = ring->desc ? &ring->desc->channels[reactor_index()] : NULL;
	if (!ring->desc)
		ring->plain_types = 0;
	else if (blk->read_only || ring->write_flags)
		ring->plain_types = VIRTIO_BLK_T_IN + 1;
	else
		ring->plain_types = VIRTIO_BLK_T_OUT + 1;
}

/* `filled` counts the bytes written before the status. */
static ALWAYS_INLINE void finish(struct blk_request *request, uint8_t status, uint32_t filled)
{
	*request->status = status;
	vhost_ring_complete(&request->ring->ring, &request->request, filled + 1);
}

static void serve_any(struct blk_request *request);

/* virtio-blk has no answer that makes a driver try again. */
static void retry_or_end(struct bdev_io *io, bool must_end)
{
	struct blk_request *request = container_of(io, struct blk_request, io);

	if (must_end)
		vhost_ring_put_back(&request->ring->ring, &request->request);
	else
		serve_any(request);
}

static void io_done(struct bdev_io *io, int status)
{
	struct blk_request *request = container_of(io, struct blk_request, io);

	if (likely(!status))
		finish(request, VIRTIO_BLK_S_OK, request->request.writable_bytes - 1);
	else if (bdev_io_awaits_space(io, status))
		bdev_await_space(request->ring->desc, io, retry_or_end);
	else
		finish(request, VIRTIO_BLK_S_IOERR, 0);
}

static void flush_done(struct bdev_io *io, int status)
{
	io_done(io, bdev_flushed(container_of(io, struct blk_request, io)->ring->desc, io, status));
}

static ALWAYS_INLINE void submit_to(struct bdev_channel *channel, struct blk_request *request,
				    enum bdev_op op, unsigned flags, uint64_t sector,
				    uint64_t length)
{
	struct bdev_io *io = &request->io;

	io->op = op;
	io->flags = flags;
	/* One that would overflow stays past the end of any disk. */
	io->offset = MIN(sector, UINT64_MAX >> SECTOR_SHIFT) << SECTOR_SHIFT;
	io->length = length;
	io->done = op == BDEV_FLUSH ? flush_done : io_done;
	bdev_submit(channel, io);
}

static void submit(struct blk_request *request, enum bdev_op op, unsigned flags, uint64_t sector,
		   uint64_t length)
{
	submit_to(bdev_channel(request->ring->desc), request, op, flags, sector, length);
}

/* The functions below return a status to end the request with, or this. */
#define UNDER_WAY (-1)

static int start_transfer(struct blk_request *request, enum bdev_op op, uint64_t sector)
{
	const struct virtq_request *chain = &request->request;
	uint64_t from_guest = chain->readable_bytes - HEADER_SIZE,
		 to_guest = chain->writable_bytes - 1;
	uint64_t length = op == BDEV_READ ? to_guest : from_guest;

	if (length != from_guest + to_guest || length >= UINT32_MAX)
		return VIRTIO_BLK_S_IOERR;
	request->io.iov_count = virtq_slice(&request->ring->ring.virtq, chain, HEADER_SIZE, length,
					    &request->io.iov);
	submit(request, op, op == BDEV_WRITE ? request->ring->write_flags : 0, sector, length);
	return UNDER_WAY;
}

static int start_range(struct blk_request *request, enum bdev_op op)
{
	const struct virtq_request *chain = &request->request;
	uint32_t known_flags = op == BDEV_WRITE_ZEROES ? VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP : 0;
	uint64_t length = chain->readable_bytes - HEADER_SIZE;
	struct virtio_blk_discard_write_zeroes range;

	if (!length || length % sizeof(range))
		return VIRTIO_BLK_S_IOERR;
	iov_gather(chain->iov, chain->readable_count, HEADER_SIZE, &range, sizeof(range));
	if (length > sizeof(range) ||
	    range.flags & ~known_flags) /* we have said one range at most */
		return VIRTIO_BLK_S_UNSUPP;

	uint32_t block_sectors =
		bdev_shape(bdev_of(request->ring->desc)).block_size >> SECTOR_SHIFT;

	if (range.num_sectors > MAX_RANGE_SECTORS * block_sectors)
		return VIRTIO_BLK_S_IOERR;
	submit(request, op, request->ring->write_flags | (range.flags ? BDEV_IO_MAY_UNMAP : 0),
	       range.sector, (uint64_t)range.num_sectors << SECTOR_SHIFT);
	return UNDER_WAY;
}

static int give_serial(struct blk_request *request, const struct blk_controller *blk)
{
	const struct virtq_request *chain = &request->request;
	size_t length = MIN(chain->writable_bytes - 1, sizeof(blk->serial));

	iov_scatter(chain->iov, chain->count, chain->readable_bytes, blk->serial, length);
	finish(request, VIRTIO_BLK_S_OK, length);
	return UNDER_WAY;
}

static int start_any(struct blk_request *request)
{
	const struct virtq_request *chain = &request->request;
	const struct blk_controller *blk = blk_of(request->ring->ring.device);
	struct virtio_blk_outhdr header;

	if (iov_gather(chain->iov, chain->readable_count, 0, &header, HEADER_SIZE) < HEADER_SIZE ||
	    !request->ring->desc)
		return VIRTIO_BLK_S_IOERR;
	request->io.iov_count = 0;

	switch (header.type) {
	case VIRTIO_BLK_T_IN:
		return start_transfer(request, BDEV_READ, header.sector);
	case VIRTIO_BLK_T_OUT:
		return blk->read_only ? VIRTIO_BLK_S_IOERR
				      : start_transfer(request, BDEV_WRITE, header.sector);
	case VIRTIO_BLK_T_DISCARD:
		return blk->read_only ? VIRTIO_BLK_S_IOERR : start_range(request, BDEV_UNMAP);
	case VIRTIO_BLK_T_WRITE_ZEROES:
		return blk->read_only ? VIRTIO_BLK_S_IOERR
				      : start_range(request, BDEV_WRITE_ZEROES);
	case VIRTIO_BLK_T_FLUSH:
		submit(request, BDEV_FLUSH, 0, 0, 0);
		return UNDER_WAY;
	case VIRTIO_BLK_T_GET_ID:
		return give_serial(request, blk);
	default:
		return VIRTIO_BLK_S_UNSUPP;
	}
}

/* The header is the first 16 bytes and the status the last, wherever the segments divide. */
static __attribute__((noinline)) void serve_any(struct blk_request *request)
{
	struct virtq_request *chain = &request->request;

	if (!chain->writable_bytes) { /* nowhere to say what is wrong */
		vhost_ring_complete(&request->ring->ring, chain, 0);
		return;
	}

	const struct iovec *last = &chain->iov[chain->count - 1];

	request->status = (uint8_t *)last->iov_base + last->iov_len - 1;

	int status = start_any(request);

	if (status != UNDER_WAY)
		finish(request, status, 0);
}

/* The header where it lies in the guest's memory, which firmware does not align. */
struct __attribute__((packed, may_alias)) shared_header {
	uint32_t type, priority;
	uint64_t sector;
};

/*
 * A read or a write whose header and status are segments of their own. Nothing here branches on
 * which of the two it is, since guests mix them.
 */
static ALWAYS_INLINE bool serve_plain(struct bdev_channel *channel, struct blk_request *request,
				      uint32_t plain_types, unsigned count)
{
	const struct virtq_request *chain = &request->request;
	const struct iovec *iov = chain->iov;

	if (unlikely(count < 3 || iov[0].iov_len != HEADER_SIZE || iov[count - 1].iov_len != 1))
		return false;

	const volatile struct shared_header *header = iov[0].iov_base;
	uint32_t type = header->type, data_count = count - 2;
	uint64_t sector = header->sector;
	uint64_t all_bytes = chain->readable_bytes + chain->writable_bytes;
	uint64_t length = data_count == 1 ? iov[1].iov_len : all_bytes - HEADER_SIZE - 1;

	if (unlikely(type >= plain_types || chain->readable_count != 1 + type * data_count ||
		     length >= UINT32_MAX))
		return false;
	request->status = iov[count - 1].iov_base;
	request->io.iov = &iov[1];
	request->io.iov_count = data_count;
	submit_to(channel, request, type, 0, sector, length);
	return true;
}

void blk_serve(struct vhost_ring *vhost_ring, struct virtq_request **requests, unsigned count)
{
	struct blk_ring *ring = container_of(vhost_ring, struct blk_ring, ring);
	struct bdev_channel *channel = likely(ring->desc) ? bdev_channel(ring->desc) : NULL;
	uint32_t plain_types = ring->plain_types;

	for (unsigned i = 0; i < count; i++) {
		struct blk_request *request =
			container_of(requests[i], struct blk_request, request);
		unsigned segments = request->request.count;

		request->ring = ring;
		/* The usual count is a constant, for which the compiler makes a shorter path. */
		if (unlikely(likely(segments == 3)
				     ? !serve_plain(channel, request, plain_types, 3)
				     : !serve_plain(channel, request, plain_types, segments)))
			serve_any(request);
	}
}
