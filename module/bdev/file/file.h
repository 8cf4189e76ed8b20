/*
 * The file bdev: a raw image or a block device.
 *
 * A request takes one of two roads. The fast one is the reactor's queue to the kernel, io_uring or
 * else Linux AIO, which only ever carries a whole read, write or sync. Everything else goes to a
 * helper thread and its ordinary system calls: what the queue lacks, what would block it, and a
 * second attempt at whatever it did only in part.
 */
#pragma once

#include <penstock/bdev_module.h>
#include <penstock/log.h>
#include <pthread.h>

/* Tells a file from any other, also from one that later has its path or its inode. */
struct image_origin {
	uint64_t device, inode, birth_s, birth_ns;
	uint64_t attachment; /* of a block device */
	uuid_t handle;	     /* a hash of its file handle, which NFS has in place of a birth */
};

/* An open file. Constant once opened, so any thread may use it. */
struct image {
	int fd;
	bool is_device;
	bool in_memory;	     /* on tmpfs, where a transfer is a copy and waits for no device */
	bool direct;	     /* O_DIRECT */
	bool writes_through; /* O_DSYNC */
	bool needs_stable_buffers;
	uint32_t block_size;
	uint32_t physical_block_size;
	uint32_t alignment;	 /* that buffers need; 0 for none */
	uint32_t hole_alignment; /* the unit in which space is freed */
	struct image_origin origin;
	uuid_t cache_id; /* for bdev_cache_id(); null where we cannot vouch */
};

/* Whether transfers go straight to a device, and not by way of a copy in the page cache. */
static inline bool image_uses_device(const struct image *image)
{
	return image->direct && !image->in_memory;
}

static inline int image_rw_flags(const struct bdev_io *io)
{
	return io->op == BDEV_WRITE && (io->flags & BDEV_IO_FUA) ? RWF_DSYNC : 0;
}

/* image.c and image_io.c. All of these may block, and are for helper threads. */

/* `block_size` may be 0, to take the device's. */
int image_open(struct image *image, const char *path, bool read_only, uint32_t block_size,
	       struct error *err);
/* Another descriptor of the same file, whatever has become of its path; or -1, with errno. */
int image_reopen(const struct image *image, int flags);
int image_size(const struct image *image, uint64_t *size);
/* Carries out the whole of any request but a flush. -ENODATA means that the file has shrunk. */
int image_execute(const struct image *image, const struct bdev_io *io);
int image_sync(const struct image *image);
int image_extent(const struct image *image, uint64_t offset, uint64_t *length);

/* place.c. It blocks too. `place` is all zeros to begin with. */
void image_find_place(const struct image *image, struct bdev_place *place);

/* lock.c. These block too. */

/* Whether it is mounted, is swap, or is under another block device. */
bool image_is_used_by_host(const struct image *image);
/* -EAGAIN where another has the lock, and -EBUSY where the host uses it. `claim_fd` begins as -1.
 */
int image_lock(const struct image *image, int *claim_fd);
void image_unlock(const struct image *image, int *claim_fd);

/* file.c */

struct file_disk {
	struct bdev bdev;
	struct image image;
	char *path;
	bool opened_read_only, is_on_network;
	bool block_size_given, aio_fallocate; /* only to be shown as they were given */
	int claim_fd;
	struct take_over_part take_over;
	bool is_changing_lock;
	bool inherits_lock; /* the predecessor has it, on the descriptor that the two share */

	/* Atomic; see flush_failure.c. */
	bool sync_failed;
	uint64_t failed_ticks; /* when that was set */
	bool failure_marked;   /* where the next writer will find it */
	bool failure_told;     /* a flush has been answered with it */
	uint32_t clearing_count;

	/* Shared by the reactors; see channel.c. */
	pthread_mutex_t sync_lock;
	struct list sync_turns; /* channels; the first is syncing */
};

static inline struct file_disk *file_disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct file_disk, bdev);
}

/* The two differ only in the names under which a disk is shown and saved. */
extern const struct bdev_ops file_uring_ops, file_aio_ops;

struct file_options {
	const char *name, *filename;
	uint32_t block_size;
	uuid_t uuid;
	bool readonly, fallocate;
	json_t *identity; /* from a saved call, or NULL */
};

int file_create_wait(const struct file_options *options, const struct bdev_ops *ops,
		     struct error *err);
int file_rescan_wait(struct bdev *bdev, struct error *err);
int file_clear_failure_wait(struct bdev *bdev, struct error *err);

/* take_over.c */
extern const struct take_over_ops file_take_over_ops;

/* In place of opening the image, in a successor. False where the predecessor has no such disk. */
bool file_inherit(struct file_disk *disk);

/* network.c. The first two may block. */
bool image_is_on_network(const struct image *image);
int file_check_mounted(const char *path, struct error *err); /* for a file that was on one */
void file_note_network(const struct file_disk *disk, json_t *params);
bool file_was_on_network(const json_t *identity);

/* format.c: a guard rail (guard.h) against an image that is not raw. */
int file_guard_format_wait(const struct file_disk *disk, struct error *err);

/* flush_failure.c */

/* From any thread. Every later flush of the disk fails, and the next file_sync() marks the file. */
void file_sync_failed(struct file_disk *disk, int status);

/* For helper threads. A sync fails where any before it has. */
int file_sync(struct file_disk *disk);
void file_inherit_failure(struct file_disk *disk);
int file_forget_failure(struct file_disk *disk);

/* channel.c */

/* What one disk may have under way on one reactor, so that a stalled disk starves no other. */
#define FILE_MAX_QUEUED 256
#define FILE_MAX_JOBS 16

/* A request on its way to a helper thread and back. */
struct file_job {
	struct helper_job work;
	struct message message;
	struct bdev_io *io;
	int status;
};

struct file_channel {
	struct bdev_channel base;
	struct file_queue *queue;
	const struct image *image;
	unsigned queued;
	struct bdev_io_list awaiting_queue;

	struct pool job_pool;
	struct bdev_io_list awaiting_job;

	struct bdev_io_list flushes_covered; /* by the sync that is under way */
	struct bdev_io_list flushes_waiting;
	bool wants_sync; /* from asking for a turn until its sync has ended */
	struct list sync_link;
	struct message sync_turn;

	struct reactor *reactor;
	struct log_limit log_limit;
	struct file_job jobs[FILE_MAX_JOBS];
};

void file_channel_start(struct bdev_channel *base);
void file_submit(struct bdev_channel *base, struct bdev_io *io);

/* The queue's answer: the bytes moved, or an error. */
void file_queue_answered(struct bdev_io *io, int64_t result);

/* queue.c: one queue for each reactor, shared by all of its file bdevs. */

void file_queues_start_wait(void);
void file_queues_stop_wait(void);
struct file_queue *file_queue_self(void); /* NULL where the kernel offers neither */

/* False where the queue cannot take this request without blocking. */
bool file_queue_add(struct file_queue *queue, const struct image *image, struct bdev_io *io);
