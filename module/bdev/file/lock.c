/*
 * Being an image's only writer. Everything here blocks.
 *
 * The write lock is on the descriptor that does the I/O. The kernel keeps it until the last request
 * on that descriptor has ended, so whoever gets it next knows that no write of a killed daemon is
 * still to land.
 *
 * The kernel's own users of a device take no lock. They claim it, as O_EXCL does: file systems,
 * swap, the device mapper and RAID, on the device or on a partition of it. A claim lasts until its
 * descriptor is closed, and two daemons have a device open while a guest migrates. So ours is on a
 * second descriptor, and is held only inside the lock.
 */
#include "file.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <penstock/image_lock.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Another daemon's look at a device, like ours, claims it for a moment. */
#define LOOKS 3
#define LOOK_GAP_US 20000

/* `attribute` is /sys/block/NAME/loop/backing_file. A loop device that we may not open counts. */
static bool is_busy_loop_on(const char *attribute, const struct stat *file)
{
	const char *name = attribute + strlen("/sys/block/");
	AUTO_FREE char *device = string_printf("/dev/%.*s", (int)strcspn(name, "/"), name);
	char path[PATH_MAX + 1];
	struct stat backing;

	if (!read_first_line(attribute, path, sizeof(path)))
		return false;
	path[strlen(path) - 1] = '\0'; /* the line's end */
	if (stat(path, &backing) < 0 || backing.st_dev != file->st_dev ||
	    backing.st_ino != file->st_ino)
		return false;

	int fd = open(device, O_RDONLY | O_EXCL | O_CLOEXEC);
	bool busy = fd < 0;

	close_fd(&fd);
	return busy;
}

/* A loop device neither locks nor claims what it is on. */
static bool is_under_busy_loop(const struct image *image)
{
	struct stat file;
	bool found = false;
	glob_t loops;

	if (fstat(image->fd, &file) < 0 ||
	    glob("/sys/block/loop*/loop/backing_file", GLOB_NOSORT, NULL, &loops))
		return false;
	for (size_t i = 0; i < loops.gl_pathc && !found; i++)
		found = is_busy_loop_on(loops.gl_pathv[i], &file);
	globfree(&loops);
	return found;
}

/* Leaves `claim_fd` alone for a file. */
static int claim(const struct image *image, int *claim_fd)
{
	if (is_under_busy_loop(image))
		return -EBUSY;
	if (image->is_device && *claim_fd < 0 &&
	    (*claim_fd = image_reopen(image, O_RDONLY | O_EXCL)) < 0)
		return -errno;
	return 0;
}

bool image_is_used_by_host(const struct image *image)
{
	for (int look = 0; look < LOOKS; look++) {
		int fd = -1, rc = claim(image, &fd);

		close_fd(&fd);
		/* A daemon's claim will go with its lock, and image_lock() looks again then. */
		if (rc != -EBUSY || image_has_other_daemon(image->fd))
			return false;
		usleep(LOOK_GAP_US);
	}
	return true;
}

int image_lock(const struct image *image, int *claim_fd)
{
	int rc = image_lock_to_write(image->fd);

	if (!rc && (rc = claim(image, claim_fd)) < 0)
		image_unlock(image, claim_fd);
	return rc;
}

void image_unlock(const struct image *image, int *claim_fd)
{
	close_fd(claim_fd);
	image_lock_release(image->fd);
}
