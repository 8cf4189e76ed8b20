/*
 * One file bdev on one reactor: which road each request takes, and what its result means.
 *
 * The kernel reports a failed write-back once, to whichever sync comes first, and drops the data.
 * So a disk runs one sync at a time, its channels taking turns, and remembers a failure.
 * One sync serves all the flushes that were waiting on its channel when it began.
 */
#include "file.h"

#include <inttypes.h>
#include <limits.h>
#include <penstock/guest_memory.h>
#include <string.h>

/* Well below the 2 GiB at which the kernel cuts a transfer short. */
#define MAX_QUEUED_BYTES GiB

static void finish(struct file_channel *channel, struct bdev_io *io, int status);

static struct file_channel *channel_of(const struct bdev_io *io)
{
	return (struct file_channel *)(uintptr_t)io->scratch[0];
}

static struct file_disk *disk_of(const struct file_channel *channel)
{
	return file_disk_of(channel->base.bdev);
}

/* By way of a helper thread. */

static void start_job(struct file_channel *channel, struct bdev_io *io);

static void job_returned(struct message *message)
{
	struct file_job *job = container_of(message, struct file_job, message);
	struct bdev_io *io = job->io;
	struct file_channel *channel = channel_of(io);
	struct bdev_io *next = bdev_io_list_take(&channel->awaiting_job);
	int status = job->status;

	pool_put(&channel->job_pool, job);
	if (next)
		start_job(channel, next);
	finish(channel, io, status);
}

static void run_job(struct helper_job *work)
{
	struct file_job *job = container_of(work, struct file_job, work);
	struct file_channel *channel = channel_of(job->io);

	job->status = job->io->op == BDEV_FLUSH ? file_sync(disk_of(channel))
						: image_execute(channel->image, job->io);
}

static void return_job(struct helper_job *work)
{
	struct file_job *job = container_of(work, struct file_job, work);

	reactor_post(channel_of(job->io)->reactor, &job->message);
}

static void start_job(struct file_channel *channel, struct bdev_io *io)
{
	struct file_job *job = pool_get(&channel->job_pool);

	if (!job) {
		bdev_io_list_append(&channel->awaiting_job, io);
		return;
	}
	*job = (struct file_job){.work = {.run = run_job, .done = return_job},
				 .message.deliver = job_returned,
				 .io = io};
	helper_post(&job->work);
}

/* By way of the queue. */

static void enqueue(struct file_channel *channel, struct bdev_io *io)
{
	if (unlikely(channel->queued == FILE_MAX_QUEUED))
		bdev_io_list_append(&channel->awaiting_queue, io);
	else if (likely(channel->queue && file_queue_add(channel->queue, channel->image, io)))
		channel->queued++;
	else
		start_job(channel, io);
}

/* Whether a blocking call may succeed where the queue did not. A transfer can be done twice. */
static bool worth_repeating(int64_t result)
{
	return result >= 0 || result == -EAGAIN || result == -EINTR || result == -ECANCELED ||
	       result == -EOPNOTSUPP || result == -ENOMEM;
}

void file_queue_answered(struct bdev_io *io, int64_t result)
{
	struct file_channel *channel = channel_of(io);

	channel->queued--;
	while (unlikely(channel->awaiting_queue.first) && channel->queued < FILE_MAX_QUEUED)
		enqueue(channel, bdev_io_list_take(&channel->awaiting_queue));

	if (likely(result == (int64_t)io->length)) {
		finish(channel, io, 0);
	} else if (io->op == BDEV_FLUSH) {
		if (result != -ECANCELED)
			file_sync_failed(disk_of(channel), result);
		start_job(channel, io); /* which marks the file, before anybody has an answer */
	} else if (worth_repeating(result)) {
		start_job(channel, io);
	} else {
		finish(channel, io, result);
	}
}

/* Flushes. */

static void start_sync(struct message *turn)
{
	struct file_channel *channel = container_of(turn, struct file_channel, sync_turn);
	struct bdev_io *carrier = bdev_io_list_take(&channel->flushes_waiting);

	channel->flushes_covered = channel->flushes_waiting;
	channel->flushes_waiting = (struct bdev_io_list){0};
	enqueue(channel, carrier);
}

static void ask_for_sync_turn(struct file_channel *channel)
{
	struct file_disk *disk = disk_of(channel);

	channel->wants_sync = true;
	pthread_mutex_lock(&disk->sync_lock);

	bool first = list_is_empty(&disk->sync_turns);

	list_append(&disk->sync_turns, &channel->sync_link);
	pthread_mutex_unlock(&disk->sync_lock);
	if (first)
		start_sync(&channel->sync_turn);
}

static void pass_sync_turn(struct file_channel *channel)
{
	struct file_disk *disk = disk_of(channel);

	channel->wants_sync = false;
	pthread_mutex_lock(&disk->sync_lock);
	list_remove(&channel->sync_link);

	struct file_channel *next = list_first(&disk->sync_turns, struct file_channel, sync_link);

	pthread_mutex_unlock(&disk->sync_lock);
	if (next)
		reactor_post(next->reactor, &next->sync_turn);
}

static void finish_sync(struct file_channel *channel, struct bdev_io *carrier)
{
	struct bdev_io_list covered = channel->flushes_covered;
	int status = load_once(disk_of(channel)->sync_failed) ? -EIO : 0;

	if (status)
		store_once(disk_of(channel)->failure_told, true);
	pass_sync_turn(channel);
	if (channel->flushes_waiting.first)
		ask_for_sync_turn(channel);
	for (struct bdev_io *io = carrier; io; io = bdev_io_list_take(&covered))
		bdev_complete(io, status);
}

/* Every request. */

static COLD int report_failure(struct file_channel *channel, const struct bdev_io *io, int status)
{
	static const char *const verbs[BDEV_OP_COUNT] = {[BDEV_READ] = "read",
							 [BDEV_WRITE] = "write",
							 [BDEV_UNMAP] = "unmap",
							 [BDEV_WRITE_ZEROES] = "zero"};
	struct file_disk *disk = disk_of(channel);

	/* Such a write includes a sync, which may have taken the error that was due to another. */
	if (disk->image.writes_through && io->op != BDEV_READ &&
	    (status == -EIO || status == -ENOSPC))
		file_sync_failed(disk, status);
	log_limited(&channel->log_limit, LOG_LEVEL_ERROR,
		    "bdev %s: cannot %s %" PRIu64 " bytes at %" PRIu64 " of %s: %s",
		    disk->bdev.name, verbs[io->op], io->length, io->offset, disk->path,
		    status == -ENODATA ? "the file has shrunk" : strerror(-status));
	return status == -ENOSPC || status == -EDQUOT ? -ENOSPC : -EIO;
}

static void finish(struct file_channel *channel, struct bdev_io *io, int status)
{
	if (unlikely(io->op == BDEV_FLUSH))
		finish_sync(channel, io);
	else
		bdev_complete(io, likely(status == 0) ? 0 : report_failure(channel, io, status));
}

void file_submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct file_channel *channel = container_of(base, struct file_channel, base);

	io->scratch[0] = (uintptr_t)channel;
	if (io->op == BDEV_WRITE && peer_buffers_are_lost(io->iov, io->iov_count)) {
		bdev_complete(io, -EIO);
	} else if (likely((io->op == BDEV_READ || io->op == BDEV_WRITE) &&
			  io->iov_count <= IOV_MAX && io->length <= MAX_QUEUED_BYTES)) {
		enqueue(channel, io);
	} else if (io->op == BDEV_FLUSH) {
		bdev_io_list_append(&channel->flushes_waiting, io);
		if (!channel->wants_sync)
			ask_for_sync_turn(channel);
	} else {
		start_job(channel, io);
	}
}

void file_channel_start(struct bdev_channel *base)
{
	struct file_channel *channel = container_of(base, struct file_channel, base);

	channel->queue = file_queue_self();
	channel->image = &disk_of(channel)->image;
	channel->reactor = reactor_self();
	channel->sync_turn.deliver = start_sync;
	pool_init(&channel->job_pool, channel->jobs, sizeof(channel->jobs[0]), FILE_MAX_JOBS);
}
