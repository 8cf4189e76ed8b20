/* Requests as ordinary system calls. Everything here blocks. */
#include "file.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define ZEROES_BYTES MiB

/* A reactor's write to a file in memory waits for the lock that punching a hole holds. */
#define IN_MEMORY_STEP_BYTES MiB

static int transfer(const struct image *image, const struct bdev_io *io)
{
	const struct iovec *iov = io->iov, *end = iov + io->iov_count;
	size_t skip = 0; /* the bytes from `iov` on that are done */

	for (uint64_t done = 0; done < io->length;) {
		for (; skip >= iov->iov_len; iov++)
			skip -= iov->iov_len;

		struct iovec rest = {(char *)iov->iov_base + skip, iov->iov_len - skip};
		ssize_t moved = (io->op == BDEV_READ ? preadv2 : pwritev2)(
			image->fd, skip ? &rest : iov, skip ? 1 : MIN(end - iov, IOV_MAX),
			io->offset + done, image_rw_flags(io));

		if (moved == 0)
			return -ENODATA;
		if (moved < 0 && errno != EINTR)
			return -errno;
		if (moved > 0) {
			done += moved;
			skip += moved;
		}
	}
	return 0;
}

static int change_space(const struct image *image, int mode, uint64_t offset, uint64_t length)
{
	for (uint64_t end = offset + length, next; offset < end; offset = next) {
		next = end;
		if (image->in_memory)
			next = MIN(end, round_up(offset + 1, IN_MEMORY_STEP_BYTES));
		if (TEMP_FAILURE_RETRY(fallocate(image->fd, mode | FALLOC_FL_KEEP_SIZE, offset,
						 next - offset)) < 0)
			return -errno;
	}
	return 0;
}

/* EINVAL comes from a device whose blocks are larger than ours, EBUSY from one that is in use. */
static bool is_unsupported(int rc)
{
	return rc == -EOPNOTSUPP || rc == -ENOSYS || rc == -ENOTTY || rc == -EINVAL || rc == -EBUSY;
}

static int discard(const struct image *image, uint64_t offset, uint64_t length)
{
	uint64_t start = round_up(offset, image->hole_alignment);
	uint64_t end = round_down(offset + length, image->hole_alignment);
	uint64_t range[2] = {start, end - start};

	return start < end && ioctl(image->fd, BLKDISCARD, range) < 0 ? -errno : 0;
}

static int unmap(const struct image *image, const struct bdev_io *io)
{
	int rc = image->is_device
			 ? discard(image, io->offset, io->length)
			 : change_space(image, FALLOC_FL_PUNCH_HOLE, io->offset, io->length);

	return is_unsupported(rc) ? 0 : rc;
}

static int write_zeroes(const struct image *image, const struct bdev_io *io)
{
	static char zeroes[ZEROES_BYTES] __attribute__((aligned(4096)));
	int rc = -EOPNOTSUPP;

	if (io->flags & BDEV_IO_MAY_UNMAP)
		rc = change_space(image, FALLOC_FL_PUNCH_HOLE, io->offset, io->length);
	if (is_unsupported(rc))
		rc = change_space(image, FALLOC_FL_ZERO_RANGE, io->offset, io->length);
	if (!is_unsupported(rc))
		return rc;

	for (uint64_t done = 0; done < io->length; done += ZEROES_BYTES) {
		struct iovec iov = {zeroes, MIN(io->length - done, ZEROES_BYTES)};
		struct bdev_io piece = {.op = BDEV_WRITE,
					.iov = &iov,
					.iov_count = 1,
					.offset = io->offset + done,
					.length = iov.iov_len};

		if ((rc = transfer(image, &piece)) < 0)
			return rc;
	}
	return 0;
}

int image_sync(const struct image *image)
{
	return TEMP_FAILURE_RETRY(fdatasync(image->fd)) < 0 ? -errno : 0;
}

int image_execute(const struct image *image, const struct bdev_io *io)
{
	switch (io->op) {
	case BDEV_UNMAP:
		return unmap(image, io);
	case BDEV_WRITE_ZEROES:
		return write_zeroes(image, io);
	default:
		return transfer(image, io);
	}
}

int image_extent(const struct image *image, uint64_t offset, uint64_t *length)
{
	off_t data = lseek(image->fd, offset, SEEK_DATA);

	/* ENXIO: nothing but a hole from here on. Otherwise the file cannot tell. */
	if (data < 0)
		return errno != ENXIO;

	/* A block that is partly data counts as data. */
	uint64_t hole_bytes = round_down(data - offset, image->block_size);

	if (hole_bytes) {
		*length = MIN(*length, hole_bytes);
		return 0;
	}

	off_t hole = lseek(image->fd, data, SEEK_HOLE);

	if (hole >= 0)
		*length = MIN(*length, round_up(MAX(hole - offset, 1), image->block_size));
	return 1;
}
