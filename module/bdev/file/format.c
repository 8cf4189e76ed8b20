/* An image with a format, such as qcow2, that has been given to us as a raw one. */
#include "file.h"

#include <fcntl.h>
#include <penstock/bdev_guard.h>
#include <string.h>
#include <unistd.h>

struct look {
	const struct image *image;
	const char *format;
};

/* Through a descriptor of its own, which needs no alignment: a VMDK may have any length. */
static int find_format(void *arg)
{
	struct look *look = arg;
	char start[BDEV_FORMAT_BYTES] = {0};
	int fd = image_reopen(look->image, O_RDONLY);

	if (fd < 0)
		return 0;
	posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
	if (read(fd, start, sizeof(start)) > 0)
		look->format = bdev_image_format(start);
	/* Direct I/O is to find nothing in the cache. */
	posix_fadvise(fd, 0, sysconf(_SC_PAGESIZE), POSIX_FADV_DONTNEED);
	close_fd(&fd);
	return 0;
}

int file_guard_format_wait(const struct file_disk *disk, struct error *err)
{
	struct look look = {.image = &disk->image};

	if (guard_is_watching())
		blocking_call_wait(find_format, &look);
	if (!look.format)
		return 0;
	return guard_check(
		err,
		"%s is a %s image, which a guest would see as raw bytes and could destroy (%s penstock-rpc volume_import)",
		disk->path, look.format,
		strcmp(look.format, "qcow2")
			? "convert it with qemu-img convert -O qcow2, and give that to"
			: "make a volume of it with");
}
