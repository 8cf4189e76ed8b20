/*
 * The Linux AIO engine, for where io_uring is forbidden. io_submit() does on the spot whatever it
 * cannot queue, so this takes only direct transfers that promise not to wait, and small copies.
 */
#include "queue.h"

#include <linux/aio_abi.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CONTEXT_SLOTS (4 * FILE_MAX_QUEUED)
#define BATCH 64

struct aio_queue {
	struct file_queue base;
	aio_context_t context;
	struct bdev_io_list refused; /* by io_submit(), and yet to be answered */
	unsigned staged;
	struct iocb blocks[BATCH];
};

static struct aio_queue *aio_of(struct file_queue *queue)
{
	return container_of(queue, struct aio_queue, base);
}

static struct bdev_io *request_of(uint64_t data)
{
	return (struct bdev_io *)(uintptr_t)data;
}

static struct file_queue *aio_create(void)
{
	struct aio_queue *aio = zalloc_aligned(sizeof(*aio));

	aio->base.engine = &file_aio_engine;
	aio->base.ready_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	if (aio->base.ready_fd >= 0 && syscall(SYS_io_setup, CONTEXT_SLOTS, &aio->context) == 0)
		return &aio->base;

	int cause = errno;

	close_fd(&aio->base.ready_fd);
	free(aio);
	errno = cause;
	return NULL;
}

static void aio_destroy(struct file_queue *queue)
{
	syscall(SYS_io_destroy, aio_of(queue)->context);
	close_fd(&queue->ready_fd);
	free(queue);
}

static bool aio_submit(struct file_queue *queue)
{
	struct aio_queue *aio = aio_of(queue);
	struct iocb *blocks[BATCH];

	for (unsigned i = 0; i < aio->staged; i++)
		blocks[i] = &aio->blocks[i];
	for (unsigned next = 0; next < aio->staged;) {
		long taken = syscall(SYS_io_submit, aio->context, (long)(aio->staged - next),
				     &blocks[next]);

		if (taken > 0)
			next += taken;
		else
			bdev_io_list_append(&aio->refused,
					    request_of(aio->blocks[next++].aio_data));
	}
	aio->staged = 0;
	return true;
}

static bool may_block(const struct image *image, const struct bdev_io *io)
{
	if (io->op == BDEV_FLUSH)
		return true;
	if (image->in_memory)
		return io->length > FILE_MAX_INLINE_BYTES;
	/* In spite of RWF_NOWAIT, a write waits for a frozen file system to thaw. */
	return !image->direct || (io->op == BDEV_WRITE && !image->is_device);
}

static bool aio_add(struct file_queue *queue, const struct image *image, struct bdev_io *io)
{
	struct aio_queue *aio = aio_of(queue);

	if (may_block(image, io))
		return false;
	if (aio->staged == BATCH)
		aio_submit(queue);
	aio->blocks[aio->staged++] = (struct iocb){
		.aio_data = (uintptr_t)io,
		.aio_rw_flags = image_rw_flags(io) | (image->in_memory ? 0 : RWF_NOWAIT),
		.aio_lio_opcode = io->op == BDEV_READ ? IOCB_CMD_PREADV : IOCB_CMD_PWRITEV,
		.aio_fildes = image->fd,
		.aio_buf = (uintptr_t)io->iov,
		.aio_nbytes = io->iov_count,
		.aio_offset = io->offset,
		.aio_flags = IOCB_FLAG_RESFD,
		.aio_resfd = queue->ready_fd,
	};
	return true;
}

static unsigned aio_reap(struct file_queue *queue)
{
	struct aio_queue *aio = aio_of(queue);
	struct io_event events[BATCH];
	struct timespec at_once = {0};
	long finished = syscall(SYS_io_getevents, aio->context, 0L, (long)BATCH, events, &at_once);
	unsigned count = 0;

	for (; count < finished; count++)
		file_queue_answered(request_of(events[count].data), events[count].res);
	/* Whatever the cause was, a helper thread either overcomes it or finds it again. */
	for (struct bdev_io *io; (io = bdev_io_list_take(&aio->refused)); count++)
		file_queue_answered(io, -EAGAIN);
	return count;
}

const struct file_engine file_aio_engine = {
	.create = aio_create,
	.destroy = aio_destroy,
	.add = aio_add,
	.submit = aio_submit,
	.reap = aio_reap,
};
