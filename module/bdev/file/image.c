/* Opening an image, and finding out what the kernel needs of I/O on it. Everything here blocks. */
#include "file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define DEFAULT_BLOCK_SIZE 512
#define MAX_ALIGNMENT 4096 /* that the bdev layer can bounce to */
#define ZFS_SUPER_MAGIC 0x2fc12fc1

/* A number that the kernel gives about a disk, or about a partition's disk; or 0. */
static uint32_t queue_attribute(dev_t device, const char *name)
{
	static const char *const folders[] = {"queue", "../queue"};
	char text[16];

	for (size_t i = 0; i < ARRAY_SIZE(folders); i++) {
		AUTO_FREE char *path = string_printf("/sys/dev/block/%u:%u/%s/%s", major(device),
						     minor(device), folders[i], name);

		if (read_first_line(path, text, sizeof(text)))
			return strtoul(text, NULL, 10);
	}
	return 0;
}

/* What O_DIRECT needs of offsets, lengths and addresses in a regular file; 0 if it cannot work. */
static uint32_t direct_alignment(int fd, const struct stat *status, const struct statfs *system)
{
	if (system->f_type == TMPFS_MAGIC || system->f_type == NFS_SUPER_MAGIC)
		return 1;
#ifdef STATX_DIOALIGN
	struct statx extended;

	if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &extended) == 0 &&
	    (extended.stx_mask & STATX_DIOALIGN))
		return MAX(extended.stx_dio_offset_align, extended.stx_dio_mem_align);
#else
	(void)fd;
#endif
	/* A trial read would prove nothing, since a hole takes any alignment. */
	return queue_attribute(status->st_dev, "logical_block_size") ?: MAX_ALIGNMENT;
}

/* Returns the alignment for O_DIRECT, as direct_alignment() does, or an error. */
static int examine_file(struct image *image, const struct stat *status)
{
	struct statfs system;

	if (fstatfs(image->fd, &system) < 0)
		return -errno;
	image->in_memory = system.f_type == TMPFS_MAGIC;
	image->block_size = image->block_size ?: DEFAULT_BLOCK_SIZE;
	image->physical_block_size = image->block_size;
	image->hole_alignment = system.f_bsize;
	return direct_alignment(image->fd, status, &system);
}

static int examine_device(struct image *image)
{
	unsigned logical, physical;

	if (ioctl(image->fd, BLKSSZGET, &logical) < 0 ||
	    ioctl(image->fd, BLKPBSZGET, &physical) < 0)
		return -errno;
	image->is_device = true;
	image->block_size = image->block_size ?: logical;
	image->physical_block_size = MAX(image->block_size, MIN(physical, BDEV_MAX_BLOCK_SIZE));
	image->hole_alignment = logical;
	return logical;
}

/* Replaces the O_NONBLOCK with which the file was opened. */
static int choose_caching(struct image *image, uint32_t alignment)
{
	/*
	 * tmpfs never waits for a device, but does not say so, and io_uring would hand every copy
	 * to a worker thread. With both of these flags it copies as it submits.
	 */
	int direct_flags = O_DIRECT | (image->in_memory ? O_NONBLOCK : 0);

	image->direct = alignment && alignment <= MIN(image->block_size, MAX_ALIGNMENT) &&
			fcntl(image->fd, F_SETFL, direct_flags) == 0;
	if (!image->direct)
		return fcntl(image->fd, F_SETFL, 0) < 0 ? -errno : 0;
	/* Only the file's owner may spare each read the update of its access time. */
	fcntl(image->fd, F_SETFL, direct_flags | O_NOATIME);
	image->alignment = alignment > 1 ? alignment : 0;
	return 0;
}

/*
 * A guest may change a page while it is being written, or read into one page twice at once. What
 * takes a checksum or a parity of that very page then stores or reports a wrong one.
 */
static bool checksums_in_place(const struct image *image, const struct stat *status)
{
	struct statfs system;
	int flags = 0;

	if (image->is_device)
		return queue_attribute(status->st_rdev, "stable_writes");
	if (fstatfs(image->fd, &system) < 0 || system.f_type == ZFS_SUPER_MAGIC)
		return true;
	/* An overlay hides the type of what is under it, but not that Btrfs counts no inodes. */
	if (system.f_type == BTRFS_SUPER_MAGIC ||
	    (system.f_type == OVERLAYFS_SUPER_MAGIC && !system.f_files))
		return ioctl(image->fd, FS_IOC_GETFLAGS, &flags) < 0 || !(flags & FS_NOCOW_FL);
	return queue_attribute(status->st_dev, "stable_writes");
}

int image_reopen(const struct image *image, int flags)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", image->fd);
	return open(path, flags | O_CLOEXEC);
}

/*
 * A device has no place for a mark that another host would see, so a guest could migrate away from
 * a failed write-back unawares. No write is left to one, then. F_SETFL cannot set this flag.
 */
static int write_through(struct image *image)
{
	int fd = image_reopen(image, O_RDWR | O_DSYNC);

	if (fd < 0)
		return -errno;
	close_fd(&image->fd);
	image->fd = fd;
	image->writes_through = true;
	return 0;
}

/* Others have a cache on another machine, or device numbers that change with each container. */
static bool is_on_local_file_system(int fd)
{
	struct statfs system;

	return fstatfs(fd, &system) == 0 &&
	       (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
		system.f_type == BTRFS_SUPER_MAGIC || system.f_type == TMPFS_MAGIC);
}

/* The same local file, or the same attachment of a disk, in the same boot. */
static void name_cache(struct image *image, const struct stat *status)
{
	bool is_device = S_ISBLK(status->st_mode);
	uint64_t place[2] = {is_device ? status->st_rdev : status->st_dev, status->st_ino};
	bool known = is_device ? ioctl(image->fd, BLKGETDISKSEQ, &place[1]) == 0
			       : is_on_local_file_system(image->fd);
	uuid_t boot;

	if (known && read_boot_id(boot))
		uuid_generate_sha1(image->cache_id, boot, (const char *)place, sizeof(place));
}

static void find_origin(struct image *image, const struct stat *status)
{
	AUTO_FREE struct file_handle *handle = zalloc(sizeof(*handle) + MAX_HANDLE_SZ);
	struct statx extra = {0};
	int mount;

	statx(image->fd, "", AT_EMPTY_PATH, STATX_BTIME, &extra);
	image->origin = (struct image_origin){.device = status->st_dev,
					      .inode = status->st_ino,
					      .birth_s = extra.stx_btime.tv_sec,
					      .birth_ns = extra.stx_btime.tv_nsec};
	handle->handle_bytes = MAX_HANDLE_SZ;
	if (!name_to_handle_at(image->fd, "", handle, &mount, AT_EMPTY_PATH))
		uuid_generate_sha1(image->origin.handle, (uuid_t){0},
				   (const char *)handle->f_handle, handle->handle_bytes);
	if (S_ISBLK(status->st_mode))
		ioctl(image->fd, BLKGETDISKSEQ, &image->origin.attachment);
}

static bool can_be_image(const struct stat *status)
{
	return S_ISREG(status->st_mode) || S_ISBLK(status->st_mode);
}

static int configure(struct image *image, bool read_only)
{
	struct stat status;

	if (fstat(image->fd, &status) < 0)
		return -errno;
	if (!can_be_image(&status))
		return -EINVAL;
	find_origin(image, &status);
	name_cache(image, &status);

	int alignment =
		S_ISBLK(status.st_mode) ? examine_device(image) : examine_file(image, &status);
	int rc = alignment < 0 ? alignment : choose_caching(image, alignment);

	if (rc < 0)
		return rc;
	image->needs_stable_buffers =
		image_uses_device(image) && checksums_in_place(image, &status);
	return image->is_device && !image->direct && !read_only ? write_through(image) : 0;
}

int image_open(struct image *image, const char *path, bool read_only, uint32_t block_size,
	       struct error *err)
{
	struct stat status;

	*image = (struct image){.fd = -1, .block_size = block_size};
	/* Merely opening a FIFO or a character device can hang, or set something off. */
	if (stat(path, &status) == 0 && !can_be_image(&status))
		return error_set(err, S_ISDIR(status.st_mode) ? -EISDIR : -EINVAL,
				 "%s is neither a regular file nor a block device", path);

	image->fd = open(path, (read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);

	int rc = image->fd < 0 ? -errno : configure(image, read_only);

	if (rc == 0)
		return 0;
	close_fd(&image->fd);
	return error_set(err, rc, "cannot open %s for %s: %s", path,
			 read_only ? "reading" : "reading and writing", strerror(-rc));
}

int image_size(const struct image *image, uint64_t *size)
{
	/* This works for devices too, and makes NFS ask its server. Nothing uses the position. */
	off_t end = lseek(image->fd, 0, SEEK_END);

	if (end < 0)
		return -errno;
	*size = end;
	return 0;
}
