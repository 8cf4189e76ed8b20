/* Mapping and unmapping the files that peers send. */
#include "internal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <penstock/control.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define UNMAP_STEP_BYTES (128 * MiB)

static struct list observers = LIST_INIT(observers);

static size_t page_size_of(int fd)
{
	struct statfs fs;

	return !fstatfs(fd, &fs) && fs.f_type == HUGETLBFS_MAGIC ? fs.f_bsize : getpagesize();
}

int peer_map(struct peer *peer, int fd, uint64_t offset, uint64_t size,
	     struct peer_mapping **mapping, struct error *err)
{
	struct stat file;

	ASSERT_CONTROL_THREAD();
	if (fstat(fd, &file))
		return error_set(err, -errno, "bad memory descriptor: %s", strerror(errno));
	/* A device, such as one for persistent memory, does not tell its size. */
	if (!size || !range_fits(offset, size, S_ISREG(file.st_mode) ? file.st_size : INT64_MAX))
		return error_set(err, -EINVAL,
				 "%" PRIu64 " bytes at offset %" PRIu64
				 " are not in a memory file of %jd",
				 size, offset, (intmax_t)file.st_size);
	if (peer && !range_fits(peer->mapped_bytes, size, PEER_MAX_MAPPED_BYTES))
		return error_set(err, -ENOSPC, "a peer can share %" PRIu64 " GiB of memory at most",
				 PEER_MAX_MAPPED_BYTES / GiB);

	size_t page_size = page_size_of(fd);
	uint64_t start = round_down(offset, page_size);
	size_t pages_size = round_up(offset + size, page_size) - start;
	char *pages = mmap(NULL, pages_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd,
			   (off_t)start);

	if (pages == MAP_FAILED)
		return error_set(err, -errno, "cannot map %" PRIu64 " bytes of shared memory: %s",
				 size, strerror(errno));

	int kept_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);

	if (kept_fd < 0) {
		int rc = error_set(err, -errno, "cannot keep a memory descriptor: %m");

		munmap(pages, pages_size);
		return rc;
	}
	/* A guest's secrets stay out of our core dumps. */
	madvise(pages, pages_size, MADV_DONTDUMP);

	*mapping = zalloc(sizeof(**mapping));
	**mapping = (struct peer_mapping){
		.data = pages + (offset - start),
		.size = size,
		.pages = pages,
		.pages_size = pages_size,
		.page_size = page_size,
		.fd = kept_fd,
		.offset = offset,
		.peer = peer,
	};
	if (peer)
		peer->mapped_bytes += size;
	mapping_register(*mapping);
	return 0;
}

/* Page tables go a step at a time, since any other thread's mmap() has to wait for each step. */
static int unmap_pages(void *arg)
{
	const struct peer_mapping *mapping = arg;
	size_t step = MAX(UNMAP_STEP_BYTES, mapping->page_size);

	for (size_t at = 0; at + step < mapping->pages_size; at += step)
		madvise(mapping->pages + at, step, MADV_DONTNEED);
	munmap(mapping->pages, mapping->pages_size);
	return close(mapping->fd);
}

void peer_unmap_wait(struct peer_mapping **place)
{
	struct peer_mapping *mapping = *place;
	struct peer_mapping_observer *observer;

	if (!mapping)
		return;
	*place = NULL;
	mapping_unregister(mapping);
	if (mapping->peer)
		mapping->peer->mapped_bytes -= mapping->size;
	list_for_each(observer, &observers, link)
		observer->unmapping_wait(mapping);
	/* This takes seconds where it frees a large guest's memory. */
	blocking_call_wait(unmap_pages, mapping);
	free(mapping);
}

void peer_mappings_observe(struct peer_mapping_observer *observer)
{
	list_append(&observers, &observer->link);
}
