/* The commands of the NVM command set (NVMe 1.4, section 6), on their way to a bdev and back. */
#include "internal.h"

_Static_assert(NVMET_MAX_SEGMENTS <= BDEV_MAX_SEGMENTS, "any transfer can be submitted");
_Static_assert(sizeof(struct nvmet_request) <= 256, "a request is meant to stay small");

static COLD void fail(struct nvmet_request *request, int error)
{
	int status;

	switch (error) {
	case -ERANGE:
		status = NVME_LBA_OUT_OF_RANGE;
		break;
	case -EROFS:
		status = NVME_WRITE_PROTECTED;
		break;
	case -ENOSPC:
		status = NVME_CAPACITY_EXCEEDED;
		break;
	case -ENODEV:
		status = NVME_INVALID_NAMESPACE;
		break;
	default:
		status = request->io.op == BDEV_READ ? NVME_UNRECOVERED_READ_ERROR
						     : NVME_WRITE_FAULT;
		__atomic_fetch_add(&request->sq->cq->controller->media_errors, 1, __ATOMIC_RELAXED);
	}
	nvmet_complete(request, status);
}

/* A host repeats a command that ends so. Its buffers could not outlast a change of memory here. */
static void retry_or_end(struct bdev_io *io, bool must_end)
{
	struct nvmet_request *request = container_of(io, struct nvmet_request, io);

	if (must_end) {
		nvmet_complete(request, NVME_NAMESPACE_NOT_READY);
		return;
	}
	io->flags &= BDEV_IO_FUA | BDEV_IO_MAY_UNMAP;
	io->offset = request->offset;
	bdev_submit(bdev_channel(request->sq->cq->paths[request->nsid - 1].desc), io);
}

void nvmet_io_done(struct bdev_io *io, int status)
{
	struct nvmet_request *request = container_of(io, struct nvmet_request, io);

	if (likely(!status))
		nvmet_complete(request, NVME_SUCCESS);
	else if (bdev_io_awaits_space(io, status))
		bdev_await_space(request->sq->cq->paths[request->nsid - 1].desc, io, retry_or_end);
	else
		fail(request, status);
}

static void flush_done(struct bdev_io *io, int status)
{
	struct nvmet_request *request = container_of(io, struct nvmet_request, io);
	const struct nvmet_cq *cq = request->sq->cq;
	uint32_t index = request->nsid - 1;

	nvmet_io_done(io, bdev_writer_flushed(&cq->controller->writers[index],
					      cq->paths[index].desc, io, status));
}

static int submit(struct nvmet_request *request, const struct nvmet_path *path, enum bdev_op op,
		  unsigned flags, uint64_t block, uint64_t blocks)
{
	struct bdev_io *io = &request->io;

	/* Part of the command, or of a list, may then have been read as zeros. */
	if (peer_is_lost(request->sq->cq->controller->host->memory->peer)) {
		nvmet_complete(request, NVME_DATA_TRANSFER_ERROR);
		return NVMET_UNDER_WAY;
	}
	io->op = op;
	io->flags = flags;
	io->offset = request->offset = nvmet_block_offset(path, block);
	io->length = blocks << path->block_shift;
	if (op == BDEV_UNMAP && request->next_range > 1)
		bdev_submit_sequel(bdev_channel(path->desc), io);
	else
		bdev_submit(bdev_channel(path->desc), io);
	return NVMET_UNDER_WAY;
}

/* One range at a time. A bdev that completes at once makes this recurse, 256 deep at most. */
static void deallocate_next(struct bdev_io *io, int status)
{
	struct nvmet_request *request = container_of(io, struct nvmet_request, io);
	const struct nvmet_cq *cq = request->sq->cq;

	if (status || request->next_range == request->range_count) {
		nvmet_io_done(io, status);
		return;
	}

	const struct nvme_dataset_range *range =
		&nvmet_overflow_of(request)->ranges[request->next_range++];

	io->iov_count = 0;
	submit(request, &cq->paths[request->nsid - 1], BDEV_UNMAP, cq->write_flags, range->slba,
	       range->blocks);
}

static int start_dataset(struct nvmet_request *request, const struct nvme_command *command)
{
	unsigned count = NVME_GET(NVME_DATASET_RANGES, command->cdw10) + 1;
	size_t length = count * sizeof(struct nvme_dataset_range);

	if (!(command->cdw11 & NVME_DATASET_DEALLOCATE)) /* the other attributes are hints */
		return NVME_SUCCESS;

	int status = nvmet_request_map(request, command, length);

	if (status)
		return status;
	/* The list is a page at most, so its buffers are not in the overflow that it is copied to.
	 */
	iov_gather(request->io.iov, request->io.iov_count, 0, nvmet_overflow_of(request)->ranges,
		   length);
	request->next_range = 0;
	request->range_count = count;
	request->io.done = deallocate_next;
	deallocate_next(&request->io, 0);
	return NVMET_UNDER_WAY;
}

/* Returns a status to end the request with, or NVMET_UNDER_WAY. */
static int start(struct nvmet_request *request, const struct nvme_command *command)
{
	const struct nvmet_cq *cq = request->sq->cq;
	uint64_t blocks = NVME_GET(NVME_RW_BLOCKS, command->cdw12) + 1;
	unsigned flags = cq->write_flags | (command->cdw12 & NVME_RW_FUA ? BDEV_IO_FUA : 0);

	if (command->flags) /* fused, or with an SGL */
		return NVME_INVALID_FIELD;
	if (command->nsid - 1 >= cq->path_count || !cq->paths[command->nsid - 1].desc)
		return NVME_INVALID_NAMESPACE;

	const struct nvmet_path *path = &cq->paths[command->nsid - 1];

	request->nsid = command->nsid;
	request->io.iov_count = 0;
	request->io.done = nvmet_io_done;

	switch (command->opcode) {
	case NVME_IO_READ:
		return nvmet_request_map(request, command, blocks << path->block_shift)
			       ?: submit(request, path, BDEV_READ, 0, command->slba, blocks);
	case NVME_IO_WRITE:
		return nvmet_request_map(request, command, blocks << path->block_shift)
			       ?: submit(request, path, BDEV_WRITE, flags, command->slba, blocks);
	case NVME_IO_FLUSH:
		request->io.done = flush_done;
		return submit(request, path, BDEV_FLUSH, 0, 0, 0);
	case NVME_IO_WRITE_ZEROES:
		if (command->cdw12 & NVME_RW_DEALLOCATE)
			flags |= BDEV_IO_MAY_UNMAP;
		return submit(request, path, BDEV_WRITE_ZEROES, flags, command->slba, blocks);
	case NVME_IO_DATASET:
		return start_dataset(request, command);
	default:
		return NVME_INVALID_OPCODE;
	}
}

void nvmet_io_start(struct nvmet_request *request, const struct nvme_command *command)
{
	int status = start(request, command);

	if (status != NVMET_UNDER_WAY)
		nvmet_complete(request, status);
}
