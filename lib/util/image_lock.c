/*
 * QEMU locks one byte of an image for each thing that it does, and one for each that it forbids
 * others, and then looks for its opposites. We use the two bytes that are about writing, and so
 * leave alone a reader that forbids nothing, such as `qemu-img convert -U`.
 *
 * QEMU's locks are all shared. Our writer's are exclusive: taking them is then also the look, and
 * they conflict with the locks on the whole file that our first release takes.
 */
#include <fcntl.h>
#include <penstock/image_lock.h>
#include <penstock/util.h>

enum { WRITES_BYTE = 101, FORBIDS_WRITES_BYTE = 201 };

static int set_lock(int fd, off_t byte, short type)
{
	struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};

	if (fcntl(fd, F_OFD_SETLK, &lock) == 0)
		return 0;
	return errno == EACCES ? -EAGAIN : -errno;
}

static bool has_writer(int fd, short against)
{
	struct flock lock = {
		.l_type = against, .l_whence = SEEK_SET, .l_start = WRITES_BYTE, .l_len = 1};

	return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

int image_lock_to_write(int fd)
{
	int rc = set_lock(fd, WRITES_BYTE, F_WRLCK);

	if (!rc && (rc = set_lock(fd, FORBIDS_WRITES_BYTE, F_WRLCK)))
		image_lock_release(fd);
	return rc;
}

int image_lock_to_read(int fd)
{
	int rc = set_lock(fd, FORBIDS_WRITES_BYTE, F_RDLCK);

	if (rc || !has_writer(fd, F_WRLCK))
		return rc;
	image_lock_release(fd);
	return -EAGAIN;
}

void image_lock_release(int fd)
{
	fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK, .l_whence = SEEK_SET});
}

bool image_has_other_daemon(int fd)
{
	return has_writer(fd, F_RDLCK);
}
