/* A bdev of this process's configuration. */
#include "perf.h"

#include <penstock/dma.h>
#include <penstock/env.h>

static void finished(struct bdev_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);

	job_finish(request->job, request, status);
	if (unlikely(options.interrupts))
		poller_start(&request->job->poller);
}

static void submit(struct job *job, struct request *const *requests, unsigned count)
{
	struct bdev_channel *channel = bdev_channel(job->disk->state);

	for (unsigned i = 0; i < count; i++) {
		struct bdev_io *io = &requests[i]->io;

		io->offset = requests[i]->offset;
		io->flags = 0;
		io->done = finished;
		bdev_submit(channel, io);
	}
}

static int map_buffers(void *arg)
{
	struct job *job = arg;

	job->buffers = env_map(job_buffer_bytes(), env_core_node(reactor_core(job->reactor)));
	return job->buffers ? 0 : -ENOMEM;
}

static int open_wait(struct disk *disk, struct error *err)
{
	struct bdev_open_options open = {
		.access = workload_writes() ? BDEV_ACCESS_WRITE : BDEV_ACCESS_READ,
		.user = options.app.name,
	};
	struct bdev *bdev = bdev_get(disk->name, err);
	struct bdev_desc *desc;

	if (!bdev)
		return err->code;
	if (workload_writes() && bdev->read_only)
		return error_set(err, -EROFS, "it is read-only; choose a workload that only reads");
	if (bdev_open_wait(bdev, &open, &desc, err))
		return err->code;
	disk->state = desc;
	disk->size = bdev->size;
	disk->block_size = bdev->block_size;
	for (struct job *job = disk->jobs; job < disk->jobs + disk->job_count; job++) {
		if (blocking_call_wait(map_buffers, job))
			return error_set(err, -ENOMEM, "no memory for its buffers; lower -q or -o");
		dma_offer(job->buffers, job_buffer_bytes());
	}
	return workload_writes() ? bdev_activate_wait(desc, err) : 0;
}

static void close_wait(struct disk *disk)
{
	if (disk->state)
		bdev_close_wait(disk->state);
	for (struct job *job = disk->jobs; job < disk->jobs + disk->job_count && job->buffers;
	     job++) {
		dma_withdraw_wait(job->buffers);
		env_unmap(job->buffers, job_buffer_bytes());
	}
}

static int check(struct disk *disk, struct error *err)
{
	if (bdev_find(disk->name) != bdev_of(disk->state))
		return error_set(err, -ENODEV, "it has been removed");
	return 0;
}

const struct disk_ops bdev_disk = {
	.open_wait = open_wait,
	.close_wait = close_wait,
	.check = check,
	.submit = submit,
	.ops = BIT(BDEV_OP_COUNT) - 1,
};
