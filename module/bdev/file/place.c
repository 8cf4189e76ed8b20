/*
 * Where an image's data really lies, whatever path led to it: a partition is a stretch of its disk,
 * and a loop device one of its file. Everything here blocks.
 */
#include "file.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#define SYSFS_SECTOR_BYTES 512
#define MAX_STEPS 16

static bool read_attribute(dev_t device, const char *name, char text[PATH_MAX + 1])
{
	AUTO_FREE char *path =
		string_printf("/sys/dev/block/%u:%u/%s", major(device), minor(device), name);

	if (!read_first_line(path, text, PATH_MAX + 1))
		return false;
	text[strcspn(text, "\n")] = '\0';
	return true;
}

/* From a block device to what it is a stretch of, if there is such a thing. */
static bool step_down(struct stat *status, uint64_t *offset)
{
	dev_t device = status->st_rdev;
	char text[PATH_MAX + 1], *colon;
	struct stat backing;

	if (read_attribute(device, "start", text)) {
		*offset += strtoull(text, NULL, 10) * SYSFS_SECTOR_BYTES;
		if (!read_attribute(device, "../dev", text))
			return false;

		unsigned disk_major = strtoul(text, &colon, 10);

		status->st_rdev = makedev(disk_major, *colon ? strtoul(colon + 1, NULL, 10) : 0);
		return true;
	}
	if (!read_attribute(device, "loop/backing_file", text) || stat(text, &backing) < 0)
		return false;
	if (read_attribute(device, "loop/offset", text))
		*offset += strtoull(text, NULL, 10);
	*status = backing;
	return true;
}

void image_find_place(const struct image *image, struct bdev_place *place)
{
	struct stat status;

	if (fstat(image->fd, &status) < 0)
		return;
	for (int i = 0; i < MAX_STEPS && S_ISBLK(status.st_mode); i++)
		if (!step_down(&status, &place->offset))
			break;

	bool is_device = S_ISBLK(status.st_mode);
	uint64_t medium[] = {is_device, is_device ? status.st_rdev : status.st_dev,
			     is_device ? 0 : status.st_ino};

	uuid_generate_sha1(place->medium, (uuid_t){0}, (const char *)medium, sizeof(medium));
}
