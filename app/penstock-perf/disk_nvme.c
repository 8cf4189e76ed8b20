/*
 * The first namespace of an NVMe controller, through the driver alone. Against the same drive as a
 * bdev it shows what that layer costs. A name with a slash in it is a vfio-user target's folder.
 */
#include "perf.h"

#include <penstock/nvme.h>
#include <string.h>

#define REAP_BATCH 32
/* As long as a guest's. Even a shadow doorbell may have to be rung on each lap of a queue. */
#define MIN_QUEUE_DEPTH 255U

struct drive {
	struct nvme_controller *controller;
	struct nvme_namespace ns;
	struct dma_buffer memory; /* every job's buffers */
};

static int queue_request(struct job *job, struct request *request)
{
	const struct drive *drive = job->disk->state;
	unsigned shift = drive->ns.block_shift;

	if (request->io.op == BDEV_FLUSH)
		return nvme_queue_flush(job->queue, drive->ns.id, request);

	const struct iovec *iov = request->io.iov;
	struct dma_segment segments[MAX_SEGMENTS];

	for (unsigned i = 0; i < request->io.iov_count; i++)
		segments[i] = (struct dma_segment){
			drive->memory.iova + ((char *)iov[i].iov_base - (char *)drive->memory.data),
			iov[i].iov_len};
	return nvme_queue_transfer(
		job->queue, request->io.op == BDEV_READ ? NVME_IO_READ : NVME_IO_WRITE,
		drive->ns.id, request->offset >> shift, request->io.length >> shift, 0, segments,
		request->io.iov_count, request);
}

static void submit(struct job *job, struct request *const *requests, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		int rc = queue_request(job, requests[i]);

		if (unlikely(rc))
			job_finish(job, requests[i], rc);
	}
	nvme_queue_ring(job->queue);
}

static void reap(struct job *job)
{
	struct nvme_result results[REAP_BATCH];
	unsigned count = nvme_queue_reap(job->queue, results, REAP_BATCH);

	for (unsigned i = 0; i < count; i++)
		job_finish(job, results[i].tag, results[i].status ? -EIO : 0);
}

static int open_controller(struct disk *disk, struct error *err)
{
	struct drive *drive = disk->state;
	struct nvme_options open = {.trtype = strchr(disk->name, '/') ? "VFIOUSER" : "PCIe",
				    .traddr = disk->name,
				    .queue_count = disk->job_count};
	struct nvme_controller *controller;

	if (nvme_open(&open, &controller, err))
		return err->code;
	drive->controller = controller;

	int rc = nvme_next_namespace(controller, &drive->ns, err);
	const struct nvme_info *info = nvme_info(controller);

	if (rc)
		return rc == -ENOENT ? error_set(err, rc, "it has no namespace") : rc;
	if (info->queue_count < disk->job_count)
		return error_set(err, -ERANGE, "it has only %u queues; use fewer jobs",
				 info->queue_count);
	if (options.io_bytes > info->max_transfer)
		return error_set(err, -ERANGE, "it takes -o up to %u", info->max_transfer);
	if (segment_count() > 1 && (options.io_bytes | options.segment_bytes) % NVME_MIN_PAGE_SIZE)
		return error_set(err, -EINVAL, "it needs -o and --scatter to be whole pages of 4K");
	disk->block_size = 1U << drive->ns.block_shift;
	disk->size = drive->ns.block_count << drive->ns.block_shift;
	return 0;
}

static int create_queues(struct disk *disk, struct error *err)
{
	struct drive *drive = disk->state;

	if (nvme_alloc(drive->controller, disk->job_count * job_buffer_bytes(), DMA_CONTIGUOUS,
		       &drive->memory, err))
		return error_prefix(err, "its buffers need a lower -q or -o");
	for (unsigned i = 0; i < disk->job_count; i++) {
		struct nvme_queue *queue;

		if (nvme_queue_create(drive->controller, MAX(options.depth, MIN_QUEUE_DEPTH),
				      &queue, err))
			return err->code;
		if (nvme_queue_depth(queue) < options.depth)
			return error_set(err, -ERANGE, "it takes -q up to %u",
					 nvme_queue_depth(queue));
		disk->jobs[i].queue = queue;
		disk->jobs[i].buffers = (char *)drive->memory.data + i * job_buffer_bytes();
	}
	return 0;
}

struct opening {
	struct disk *disk;
	struct error *err;
};

static int open_drive(void *arg)
{
	const struct opening *opening = arg;

	return open_controller(opening->disk, opening->err)
		       ?: create_queues(opening->disk, opening->err);
}

static int open_wait(struct disk *disk, struct error *err)
{
	disk->state = zalloc(sizeof(struct drive));
	return blocking_call_wait(open_drive, &(struct opening){disk, err});
}

static int close_drive(void *arg)
{
	struct drive *drive = arg;

	if (!drive->controller)
		return 0;
	nvme_free(drive->controller, &drive->memory);
	nvme_close(drive->controller);
	return 0;
}

static void close_wait(struct disk *disk)
{
	blocking_call_wait(close_drive, disk->state);
	free(disk->state);
}

const struct disk_ops nvme_disk = {
	.open_wait = open_wait,
	.close_wait = close_wait,
	.submit = submit,
	.reap = reap,
	.ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_FLUSH),
};
