/*
 * A failed flush, which has to outlive the daemon that met it.
 *
 * The kernel reports a failed write-back once, and drops the data. The guest outlives the daemon,
 * so the next writer has to fail its flushes too. It finds a mark when it takes the lock: an
 * extended attribute, which reaches every host that sees the file; or, for a device and for a file
 * system that does not take one, a file in /dev/shm, which lasts as long as this host's guests do.
 * The mark is made before any flush is answered, and before the lock is given up.
 */
#include "file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/fs.h>
#include <penstock/env.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define MARK_ATTRIBUTE "user.penstock.flush_failed"

#define UNTIL_CLEARED                                                                           \
	"writes may be lost, so every flush fails; repair the storage, check the guest's file " \
	"systems, and call bdev_clear_flush_failure"

/* Inode and device numbers are used again, but not with the same birth or disk sequence number. */
static char *host_mark_name(const struct image *image)
{
	struct statx file = {0};
	uint64_t sequence = 0;

	statx(image->fd, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &file);
	if (!image->is_device)
		return string_printf("flush-failed-%u:%u-%llu-%lld.%u", file.stx_dev_major,
				     file.stx_dev_minor, file.stx_ino, file.stx_btime.tv_sec,
				     file.stx_btime.tv_nsec);
	ioctl(image->fd, BLKGETDISKSEQ, &sequence);
	return string_printf("flush-failed-%u:%u-%" PRIu64, file.stx_rdev_major,
			     file.stx_rdev_minor, sequence);
}

static bool has_host_mark(const struct image *image)
{
	AUTO_FREE char *name = host_mark_name(image);
	struct stat file;

	return fstat(image->fd, &file) == 0 && host_mark_is_set(name, file.st_uid);
}

/* Returns whether everybody whom the lock keeps out will see it. */
static bool mark(const struct image *image)
{
	if (fsetxattr(image->fd, MARK_ATTRIBUTE, "1", 1, 0) == 0)
		return true;

	AUTO_FREE char *name = host_mark_name(image);

	host_mark_set(name);
	return has_host_mark(image) && (image->is_device || !uuid_is_null(image->cache_id));
}

static bool is_marked(const struct image *image)
{
	return fgetxattr(image->fd, MARK_ATTRIBUTE, NULL, 0) >= 0 || has_host_mark(image);
}

/* Returns whether that is news. */
static bool set_failed(struct file_disk *disk)
{
	uint64_t ticks = env_ticks();
	bool is_news = !__atomic_exchange_n(&disk->sync_failed, true, __ATOMIC_RELAXED);

	if (is_news)
		store_once(disk->failed_ticks, ticks);
	return is_news;
}

void file_sync_failed(struct file_disk *disk, int status)
{
	if (set_failed(disk))
		log_error("bdev %s: cannot flush %s: %s; " UNTIL_CLEARED, disk->bdev.name,
			  disk->path, strerror(-status));
}

static void keep_failure(struct file_disk *disk)
{
	if (load_once(disk->sync_failed) && !load_once(disk->failure_marked))
		store_once(disk->failure_marked, mark(&disk->image));
}

int file_sync(struct file_disk *disk)
{
	keep_failure(disk);

	int rc = image_sync(&disk->image);

	if (rc < 0)
		file_sync_failed(disk, rc);
	keep_failure(disk);
	return load_once(disk->sync_failed) ? -EIO : 0;
}

/*
 * A cache that has dropped data is not the one that it was, so each clearing of a failure leaves a
 * mark, and their number is part of the cache's name. Both last until the host's next boot.
 */
static char *clearing_name(const struct image *image, uint32_t number)
{
	AUTO_FREE char *name = host_mark_name(image);

	return string_printf("%s-cleared-%u", name, number);
}

static void count_clearings(struct file_disk *disk)
{
	struct stat file = {0};

	fstat(disk->image.fd, &file);
	for (;; store_once(disk->clearing_count, disk->clearing_count + 1)) {
		AUTO_FREE char *name = clearing_name(&disk->image, disk->clearing_count);

		if (!host_mark_is_set(name, file.st_uid))
			return;
	}
}

static void note_clearing(struct file_disk *disk)
{
	count_clearings(disk);

	AUTO_FREE char *name = clearing_name(&disk->image, disk->clearing_count);

	host_mark_set(name);
	count_clearings(disk);
}

void file_inherit_failure(struct file_disk *disk)
{
	count_clearings(disk);
	if (is_marked(&disk->image) && set_failed(disk))
		log_error("bdev %s: an earlier writer could not flush %s; " UNTIL_CLEARED,
			  disk->bdev.name, disk->path);
}

int file_forget_failure(struct file_disk *disk)
{
	const struct image *image = &disk->image;
	AUTO_FREE char *name = host_mark_name(image);

	if (!uuid_is_null(image->cache_id) && (load_once(disk->sync_failed) || is_marked(image)))
		note_clearing(disk);
	if (fgetxattr(image->fd, MARK_ATTRIBUTE, NULL, 0) >= 0 &&
	    fremovexattr(image->fd, MARK_ATTRIBUTE) < 0)
		return -errno;

	int rc = has_host_mark(image) ? host_mark_clear(name) : 0;

	if (rc)
		return rc;
	store_once(disk->sync_failed, false);
	store_once(disk->failure_marked, false);
	store_once(disk->failure_told, false);
	return 0;
}
