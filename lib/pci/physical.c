/*
 * Memory for a device behind no IOMMU, which reaches whatever lies at a physical address.
 *
 * The kernel frees a killed process's memory before it closes the process's devices, and a drive
 * goes on writing meanwhile. So this memory is in files on hugetlbfs, each with a name for every
 * device that knows of it. The names go only once that device has been stopped: by us, or by the
 * next process to attach it.
 */
#include "internal.h"

#include <fcntl.h>
#include <glob.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#define PAGEMAP_FRAME (BIT(55) - 1)

/* The mount with the smallest pages that we may write to, or NULL. */
static char *find_folder(void)
{
	FILE *mounts = setmntent("/proc/self/mounts", "re");
	char *folder = NULL, line[4096];
	long smallest = 0;
	struct mntent mount;
	struct statfs system;

	while (mounts && getmntent_r(mounts, &mount, line, sizeof(line))) {
		if (strcmp(mount.mnt_type, "hugetlbfs") || access(mount.mnt_dir, W_OK) ||
		    statfs(mount.mnt_dir, &system) || (folder && system.f_bsize >= smallest))
			continue;
		free(folder);
		folder = string_copy(mount.mnt_dir);
		smallest = system.f_bsize;
	}
	if (mounts)
		endmntent(mounts);
	return folder;
}

int physical_pages_map(struct dma_chunk *chunk, int node)
{
	struct stat file;

	if (fstat(chunk->fd, &file))
		return -errno;
	chunk->pages = (struct env_pages){env_map_huge_file(chunk->fd, file.st_size, node),
					  file.st_size, file.st_blksize};
	return chunk->pages.data ? 0 : -ENOMEM;
}

int physical_pages_create(struct dma_chunk *chunk, size_t size, int node, struct error *err)
{
	AUTO_FREE char *folder = find_folder();

	if (!folder)
		return error_set(err, -ENOENT,
				 "with no IOMMU it needs huge pages, and no hugetlbfs is mounted "
				 "that we may write to; run scripts/setup.sh");

	struct stat file;

	chunk->fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
	if (chunk->fd < 0 || fstat(chunk->fd, &file) ||
	    ftruncate(chunk->fd, (off_t)round_up(size, file.st_blksize)))
		return error_set(err, -errno, "cannot create a file in %s: %m", folder);
	if (!physical_pages_map(chunk, node))
		return 0;
	return error_set(err, -ENOMEM,
			 "with no IOMMU it needs %zu KiB more of huge pages in %s; reserve them "
			 "with HUGEMEM and scripts/setup.sh, and leave out --no-huge",
			 size / 1024, folder);
}

/*
 * The kernel moves even huge pages, as when a cpuset changes its nodes, but not one that a pipe
 * refers to. Returns the end of a pipe with a byte of each page in it.
 */
static int hold_in_pipe(const struct env_pages *pages)
{
	int ends[2], rc = 0;

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
		return -errno;
	if (fcntl(ends[1], F_SETPIPE_SZ, (int)(pages->size / pages->page_size) * getpagesize()) < 0)
		rc = -errno;
	for (size_t at = 0; at < pages->size && !rc; at += pages->page_size)
		if (vmsplice(ends[1], &(struct iovec){pages->data + at, 1}, 1, SPLICE_F_NONBLOCK) <
		    0)
			rc = -errno;
	close(ends[1]);
	if (rc)
		close(ends[0]);
	return rc ?: ends[0];
}

/* rte_mem_virt2phy() answers only where the EAL has started with huge pages of its own. */
static bool read_addresses(const struct env_pages *pages, uint64_t *addresses)
{
	int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
	bool is_known = fd >= 0;

	for (size_t i = 0; i < pages->size / pages->page_size && is_known; i++) {
		uintptr_t page = (uintptr_t)(pages->data + i * pages->page_size) / getpagesize();
		uint64_t entry = 0;

		is_known = pread(fd, &entry, sizeof(entry), (off_t)(page * sizeof(entry))) > 0 &&
			   entry & BIT(63) && entry & PAGEMAP_FRAME;
		addresses[i] = (entry & PAGEMAP_FRAME) * getpagesize();
	}
	close_fd(&fd);
	return is_known;
}

int physical_pages_hold(struct dma_chunk *chunk, uint64_t *addresses, struct error *err)
{
	int fd = hold_in_pipe(&chunk->pages);

	if (fd < 0)
		return error_set(err, fd, "cannot keep its memory in place: %s", strerror(-fd));
	chunk->holder_fd = fd;
	if (read_addresses(&chunk->pages, addresses))
		return 0;
	return error_set(err, -EPERM,
			 "with no IOMMU it needs physical addresses, which the kernel tells only a "
			 "process with CAP_SYS_ADMIN; run the daemon as root");
}

int physical_pages_lend(const struct dma_chunk *chunk, const char *pci_address, struct error *err)
{
	AUTO_FREE char *folder = find_folder();
	AUTO_FREE char *file = string_printf("/proc/self/fd/%d", chunk->fd);

	for (unsigned number = 0; folder; number++) {
		AUTO_FREE char *name =
			string_printf("%s/penstock-%s-%u", folder, pci_address, number);

		if (!linkat(AT_FDCWD, file, AT_FDCWD, name, AT_SYMLINK_FOLLOW))
			return 0;
		if (errno != EEXIST)
			return error_set(err, -errno, "cannot create %s: %m", name);
	}
	return error_set(err, -ENOENT, "hugetlbfs has been unmounted; run scripts/setup.sh");
}

void physical_pages_take_back(const char *pci_address)
{
	AUTO_FREE char *folder = find_folder();
	AUTO_FREE char *pattern = string_printf("%s/penstock-%s-*", folder ?: "", pci_address);
	glob_t names;

	if (!folder || glob(pattern, GLOB_NOSORT, NULL, &names))
		return;
	for (size_t i = 0; i < names.gl_pathc; i++)
		unlink(names.gl_pathv[i]);
	globfree(&names);
}
