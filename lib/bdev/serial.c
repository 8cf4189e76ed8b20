/* The serial numbers by which guests tell their disks apart. */
#include "internal.h"

#include <penstock/bdev_export.h>
#include <penstock/log.h>
#include <string.h>

int bdev_check_serial(const char *serial, struct error *err)
{
	if (!serial)
		return 0;

	size_t length = 0;

	while (serial[length] >= ' ' && serial[length] <= '~')
		length++;
	if (length && length <= BDEV_SERIAL_BYTES && !serial[length])
		return 0;
	return error_set(
		err, -EINVAL,
		"parameter 'serial' must be 1 to %d printable ASCII characters, not '%.64s'",
		BDEV_SERIAL_BYTES, serial);
}

/* One disk that is served twice should have one serial number, as multipath expects. */
static const struct bdev_export *find_namesake(const struct bdev_export *export, size_t length)
{
	const struct bdev_desc *desc;

	for (const struct bdev *bdev = NULL; (bdev = registry_next(bdev));) {
		if (bdev == bdev_of(export->desc))
			continue;
		list_for_each(desc, &bdev->descs, link) {
			const struct bdev_export *other = desc->options.arg;

			if (desc->options.is_export && !desc->closing && other->desc == desc &&
			    other->options.ops == export->options.ops &&
			    !strncmp(bdev_export_serial(other), bdev_export_serial(export), length))
				return other;
		}
	}
	return NULL;
}

void bdev_export_warn_of_same_serial(const struct bdev_export *export, size_t length)
{
	const struct bdev_export *other = find_namesake(export, length);

	if (other)
		log_warning(
			"%s has the serial number '%.*s', as has %s for another disk; if one guest gets both, give one a `serial` of its own",
			export->options.user, (int)length, bdev_export_serial(export),
			other->options.user);
}
