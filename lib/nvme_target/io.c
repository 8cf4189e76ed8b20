/* The commands of the NVM command set (NVMe 1.4, section 6), on their way to a bdev and back. */
#include "internal.h"

static struct nvmet_request *request_of(struct bdev_io *io)
{
	return container_of(io, struct nvmet_request, io);
}

static void complete(struct nvmet_request *request, int status)
{
	request->queue->complete(request, status);
}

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
		__atomic_fetch_add(&request->queue->controller->media_errors, 1, __ATOMIC_RELAXED);
	}
	complete(request, status);
}

/* A host repeats a command that ends so. Its buffers could not outlast a change of memory here. */
static void retry_or_end(struct bdev_io *io, bool must_end)
{
	struct nvmet_request *request = request_of(io);

	if (must_end) {
		complete(request, NVME_NAMESPACE_NOT_READY);
		return;
	}
	io->flags &= BDEV_IO_FUA | BDEV_IO_MAY_UNMAP;
	io->offset = request->offset;
	bdev_submit(bdev_channel(request->desc), io);
}

void nvmet_io_done(struct bdev_io *io, int status)
{
	struct nvmet_request *request = request_of(io);

	if (likely(!status))
		complete(request, NVME_SUCCESS);
	else if (bdev_io_awaits_space(io, status))
		bdev_await_space(request->desc, io, retry_or_end);
	else
		fail(request, status);
}

static void flush_done(struct bdev_io *io, int status)
{
	struct nvmet_request *request = request_of(io);
	struct bdev_writer *writer = &request->queue->controller->writers[request->nsid - 1];

	nvmet_io_done(io, bdev_writer_flushed(writer, request->desc, io, status));
}

static void submit(struct nvmet_request *request, enum bdev_op op, unsigned flags, uint64_t block,
		   uint64_t blocks)
{
	struct bdev_io *io = &request->io;

	io->op = op;
	io->flags = flags;
	io->offset = request->offset = nvmet_block_offset(request->block_shift, block);
	io->length = blocks << request->block_shift;
	if (op != BDEV_READ && op != BDEV_WRITE)
		io->iov_count = 0;
	if (op == BDEV_UNMAP && request->next_range > 1)
		bdev_submit_sequel(bdev_channel(request->desc), io);
	else
		bdev_submit(bdev_channel(request->desc), io);
}

/* One range at a time. A bdev that completes at once makes this recurse, 256 deep at most. */
static void deallocate_next(struct bdev_io *io, int status)
{
	struct nvmet_request *request = request_of(io);

	if (status || request->next_range == request->range_count) {
		nvmet_io_done(io, status);
		return;
	}

	const struct nvme_dataset_range *range = &request->ranges[request->next_range++];

	submit(request, BDEV_UNMAP, request->queue->write_flags, range->slba, range->blocks);
}

static unsigned range_count(const struct nvme_command *command)
{
	return NVME_GET(NVME_DATASET_RANGES, command->cdw10) + 1;
}

static uint64_t block_count(const struct nvme_command *command)
{
	return NVME_GET(NVME_RW_BLOCKS, command->cdw12) + 1;
}

int nvmet_io_check(const struct nvmet_queue *queue, const struct nvme_command *command,
		   uint64_t *length)
{
	if (command->flags) /* fused, or with a kind of buffer that the transport lacks */
		return NVME_INVALID_FIELD;
	if (command->nsid - 1 >= queue->path_count)
		return NVME_INVALID_NAMESPACE;

	const struct nvmet_path *path = &queue->paths[command->nsid - 1];

	if (!path->desc)
		return path->refusal;
	switch (command->opcode) {
	case NVME_IO_READ:
	case NVME_IO_WRITE:
		*length = block_count(command) << path->block_shift;
		return *length > queue->controller->options.limits.transfer_bytes
			       ? NVME_INVALID_FIELD
			       : NVME_SUCCESS;
	case NVME_IO_FLUSH:
	case NVME_IO_WRITE_ZEROES:
		*length = 0;
		return NVME_SUCCESS;
	case NVME_IO_DATASET: /* its other attributes are hints */
		*length = command->cdw11 & NVME_DATASET_DEALLOCATE
				  ? range_count(command) * sizeof(struct nvme_dataset_range)
				  : 0;
		return NVME_SUCCESS;
	default:
		return NVME_INVALID_OPCODE;
	}
}

static void start_dataset(struct nvmet_request *request, const struct nvme_command *command)
{
	request->next_range = request->range_count = 0;
	if (command->cdw11 & NVME_DATASET_DEALLOCATE) {
		request->ranges = request->io.iov[0].iov_base;
		request->range_count = range_count(command);
	}
	request->io.done = deallocate_next;
	deallocate_next(&request->io, 0);
}

void nvmet_io_start(struct nvmet_queue *queue, struct nvmet_request *request,
		    const struct nvme_command *command)
{
	const struct nvmet_path *path = &queue->paths[command->nsid - 1];
	unsigned flags = queue->write_flags | (command->cdw12 & NVME_RW_FUA ? BDEV_IO_FUA : 0);

	request->queue = queue;
	request->desc = path->desc;
	request->block_shift = path->block_shift;
	request->nsid = command->nsid;
	request->io.done = nvmet_io_done;

	switch (command->opcode) {
	case NVME_IO_READ:
		submit(request, BDEV_READ, 0, command->slba, block_count(command));
		break;
	case NVME_IO_WRITE:
		submit(request, BDEV_WRITE, flags, command->slba, block_count(command));
		break;
	case NVME_IO_FLUSH:
		request->io.done = flush_done;
		submit(request, BDEV_FLUSH, 0, 0, 0);
		break;
	case NVME_IO_WRITE_ZEROES:
		if (command->cdw12 & NVME_RW_DEALLOCATE)
			flags |= BDEV_IO_MAY_UNMAP;
		submit(request, BDEV_WRITE_ZEROES, flags, command->slba, block_count(command));
		break;
	default:
		start_dataset(request, command);
	}
}
