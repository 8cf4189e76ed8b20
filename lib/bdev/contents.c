/*
 * What a bdev holds. libblkid reads only from a descriptor, so it is given a sparse file in memory
 * that is as long as the bdev, and has copies of both of its ends.
 */
#include "internal.h"

#include <blkid/blkid.h>
#include <penstock/bdev_guard.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define END_BYTES MiB

struct magic {
	const char *name;
	size_t offset;
	const char *bytes;
	size_t length;
};

/* clang-format off */
#define MAGIC(name, offset, bytes) {name, offset, bytes, sizeof(bytes) - 1}
/* clang-format on */

static const struct magic image_formats[] = {
	MAGIC("qcow2", 0, "QFI\xfb"),
	MAGIC("QED", 0, "QED\0"),
	MAGIC("VMDK", 0, "KDMV"),
	MAGIC("VMDK", 0, "COWD"),
	MAGIC("VMDK", 0, "# Disk DescriptorFile"),
	MAGIC("VDI", 64, "\x7f\x10\xda\xbe"),
	MAGIC("VHD", 0, "conectix"),
	MAGIC("VHDX", 0, "vhdxfile"),
	{0},
};

/* libblkid knows NTFS only by its master file table, which may lie anywhere. */
static const struct magic others[] = {
	MAGIC("a volume store", 0, "PENSTOCK"),
	MAGIC("a volume store of SPDK's", 0, "SPDKBLOB"),
	MAGIC("a file system (ntfs)", 3, "NTFS    "),
	{0},
};

static const char *match(const struct magic *magic, const char *start)
{
	while (magic->name && memcmp(start + magic->offset, magic->bytes, magic->length) != 0)
		magic++;
	return magic->name;
}

const char *bdev_image_format(const void *start)
{
	return match(image_formats, start);
}

struct sample {
	uint64_t size, end_bytes;
	uint32_t block_size;
	char *ends; /* the first `end_bytes`, and then the last */
	char found[96];
};

static void name_finding(blkid_probe probe, struct sample *sample)
{
	const char *type, *usage = "", *label = NULL;

	if (blkid_probe_lookup_value(probe, "TYPE", &type, NULL) == 0) {
		blkid_probe_lookup_value(probe, "USAGE", &usage, NULL);
		blkid_probe_lookup_value(probe, "LABEL", &label, NULL);
		snprintf(sample->found, sizeof(sample->found), "%s (%.24s%s%.32s)",
			 strcmp(usage, "filesystem") ? "data" : "a file system", type,
			 label ? ", labelled " : "", label ?: "");
	} else if (blkid_probe_lookup_value(probe, "PTTYPE", &type, NULL) == 0) {
		snprintf(sample->found, sizeof(sample->found), "a partition table (%.24s)", type);
	}
}

static int probe_file(int fd, struct sample *sample)
{
	blkid_probe probe = blkid_new_probe();

	if (!probe)
		return -ENOMEM;

	int rc = blkid_probe_set_device(probe, fd, 0, 0) ? -EIO : 0;

	if (rc == 0) {
		blkid_probe_set_sectorsize(probe, sample->block_size);
		blkid_probe_set_superblocks_flags(probe, BLKID_SUBLKS_TYPE | BLKID_SUBLKS_USAGE |
								 BLKID_SUBLKS_LABEL);
		blkid_probe_enable_partitions(probe, true);
		/* Not the safe kind, which names nothing where it finds several things. */
		blkid_do_fullprobe(probe);
		name_finding(probe, sample);
	}
	blkid_free_probe(probe);
	return rc;
}

static bool put(int fd, const char *data, ssize_t length, uint64_t offset)
{
	errno = ENOSPC; /* for a short write */
	return pwrite(fd, data, length, offset) == length;
}

static int identify(void *arg)
{
	struct sample *sample = arg;
	size_t length = sample->end_bytes;
	int fd = memfd_create("sample", MFD_CLOEXEC);
	int rc = fd >= 0 && put(fd, sample->ends, length, 0) &&
				 put(fd, sample->ends + length, length, sample->size - length)
			 ? probe_file(fd, sample)
			 : -errno;

	close_fd(&fd);
	return rc;
}

/* `buffer` is all zeros. */
static int read_wait(struct bdev_desc *desc, char *buffer, uint64_t offset, uint64_t length)
{
	uint64_t run = length;

	if (bdev_extent_wait(desc, offset, &run) == 0 && run == length)
		return 0;
	return bdev_io_wait(desc, BDEV_READ, 0, buffer, offset, length);
}

static int look_wait(struct bdev_desc *desc, enum bdev_data data, struct sample *sample)
{
	size_t length = sample->end_bytes;
	char *ends = sample->ends;
	int rc = read_wait(desc, ends, 0, length)
			 ?: read_wait(desc, ends + length, sample->size - length, length);

	if (rc < 0 || bytes_are_zero(ends, 2 * length))
		return rc;
	if ((rc = blocking_call_wait(identify, sample)) < 0 || *sample->found)
		return rc;

	const char *format = bdev_image_format(ends);

	if (format)
		snprintf(sample->found, sizeof(sample->found), "a %s image", format);
	else
		snprintf(sample->found, sizeof(sample->found), "%s",
			 match(others, ends)
				 ?: data == BDEV_ANY_DATA ? "data"
							  : "");
	return 0;
}

int bdev_guard_overwrite_wait(struct bdev_desc *desc, enum bdev_data data, struct error *err)
{
	struct sample sample = {.size = bdev_shape(bdev_of(desc)).size,
				.end_bytes = MIN(bdev_shape(bdev_of(desc)).size, END_BYTES),
				.block_size = bdev_of(desc)->block_size};

	if (!guard_is_watching() || !sample.size)
		return 0;
	sample.ends = lazy_map(2 * END_BYTES);

	int rc = sample.ends ? look_wait(desc, data, &sample) : -ENOMEM;
	const char *name = guard_name_of(bdev_of(desc));

	lazy_unmap(sample.ends, 2 * END_BYTES);
	if (rc < 0)
		return guard_check(err, "bdev %s would be overwritten unseen (%s)", name,
				   strerror(-rc));
	if (*sample.found)
		return guard_check(err, "bdev %s holds %s, which would be overwritten", name,
				   sample.found);
	return 0;
}
