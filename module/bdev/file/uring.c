/* The io_uring engine. The kernel does in its own worker threads whatever would block. */
#include "queue.h"

#include <liburing.h>

#define SUBMISSION_SLOTS 256
#define COMPLETION_SLOTS 4096 /* the kernel keeps any more until there is room */
#define REAP_BATCH 64

/*
 * The kernel's default is four workers for each core, which one stalled file would use up. It
 * starts a worker only when all others are blocked, so a high limit costs nothing until then.
 */
#define MAX_WORKERS (16 * FILE_MAX_QUEUED)

/* Completions wait for the reactor to ask, and do not interrupt it. From Linux 5.19. */
#ifdef IORING_SETUP_COOP_TASKRUN
#define QUIET_COMPLETIONS (IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG)
#else
#define QUIET_COMPLETIONS 0
#endif

struct uring_queue {
	struct file_queue base;
	struct io_uring ring;
};

static struct io_uring *ring_of(struct file_queue *queue)
{
	return &container_of(queue, struct uring_queue, base)->ring;
}

static int set_up_ring(struct io_uring *ring, unsigned flags)
{
	struct io_uring_params params = {.flags = IORING_SETUP_CQSIZE | flags,
					 .cq_entries = COMPLETION_SLOTS};
	int rc = io_uring_queue_init_params(SUBMISSION_SLOTS, ring, &params);

	/* Before Linux 5.6 a ring could lose completions, and lacked plain reads and writes. */
	if (rc == 0 && !(params.features & IORING_FEAT_RW_CUR_POS)) {
		io_uring_queue_exit(ring);
		return -ENOSYS;
	}
	return rc;
}

static struct file_queue *uring_create(void)
{
	struct uring_queue *queue = zalloc_aligned(sizeof(*queue));
	int rc = set_up_ring(&queue->ring, QUIET_COMPLETIONS);

	if (rc == -EINVAL)
		rc = set_up_ring(&queue->ring, 0);
	if (rc < 0) {
		free(queue);
		errno = -rc;
		return NULL;
	}
	queue->base.engine = &file_uring_engine;
	queue->base.ready_fd = queue->ring.ring_fd;
	return &queue->base;
}

static void uring_destroy(struct file_queue *queue)
{
	io_uring_queue_exit(ring_of(queue));
	free(queue);
}

/* A kernel too old for these settings works without them. */
static void uring_place_workers(struct file_queue *queue, const cpu_set_t *cores)
{
	struct io_uring *ring = ring_of(queue);
	unsigned limits[2] = {MAX_WORKERS, 0};

	/* A thread gets its pool of workers when it first submits. The answer is not a request's.
	 */
	struct io_uring_sqe *sqe = io_uring_get_sqe(ring);

	io_uring_prep_nop(sqe);
	io_uring_sqe_set_data(sqe, NULL);
	io_uring_submit(ring);
	io_uring_register_iowq_aff(ring, sizeof(*cores), cores);
	io_uring_register_iowq_max_workers(ring, limits);
}

static bool uring_submit(struct file_queue *queue)
{
	struct io_uring *ring = ring_of(queue);

	io_uring_submit(ring);
	return io_uring_sq_ready(ring) == 0;
}

/* The kernel's workers may share the reactor's core, and these would compete with it there. */
static bool suits_helper(const struct image *image, const struct bdev_io *io)
{
	if (io->op == BDEV_FLUSH)
		return !spin_leaves_core_free();
	return io->length > FILE_MAX_INLINE_BYTES && !image_uses_device(image);
}

static bool uring_add(struct file_queue *queue, const struct image *image, struct bdev_io *io)
{
	if (unlikely(suits_helper(image, io)))
		return false;

	struct io_uring_sqe *sqe = io_uring_get_sqe(ring_of(queue));
	bool reads = io->op == BDEV_READ;

	if (unlikely(!sqe)) {
		uring_submit(queue);
		if (!(sqe = io_uring_get_sqe(ring_of(queue))))
			return false;
	}
	if (io->op == BDEV_FLUSH) {
		io_uring_prep_fsync(sqe, image->fd, IORING_FSYNC_DATASYNC);
	} else {
		if (io->iov_count == 1)
			io_uring_prep_rw(reads ? IORING_OP_READ : IORING_OP_WRITE, sqe, image->fd,
					 io->iov->iov_base, io->length, io->offset);
		else
			io_uring_prep_rw(reads ? IORING_OP_READV : IORING_OP_WRITEV, sqe, image->fd,
					 io->iov, io->iov_count, io->offset);
		sqe->rw_flags = image_rw_flags(io);
	}
	io_uring_sqe_set_data(sqe, io);
	return true;
}

static unsigned uring_reap(struct file_queue *queue)
{
	struct io_uring *ring = ring_of(queue);
	struct io_uring_cqe *cqes[REAP_BATCH];
	unsigned count = io_uring_peek_batch_cqe(ring, cqes, REAP_BATCH), answered = 0;

	for (unsigned i = 0; i < count; i++) {
		struct bdev_io *io = io_uring_cqe_get_data(cqes[i]);

		if (likely(io)) {
			file_queue_answered(io, cqes[i]->res);
			answered++;
		}
	}
	io_uring_cq_advance(ring, count);
	return answered;
}

const struct file_engine file_uring_engine = {
	.create = uring_create,
	.destroy = uring_destroy,
	.place_workers = uring_place_workers,
	.add = uring_add,
	.submit = uring_submit,
	.reap = uring_reap,
};
