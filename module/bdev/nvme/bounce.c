/* Copying requests' data to and from a queue pair's own pages. */
#include "bounce.h"

#include <penstock/guest_memory.h>
#include <penstock/iov.h>
#include <string.h>

void bounce_init(struct bounce *bounce, const struct nvme_info *info)
{
	size_t lead = -bounce->buffer.iova & (info->page_size - 1);

	bounce->pages = (char *)bounce->buffer.data + lead;
	bounce->page_size = info->page_size;
	bounce->free_count = (BOUNCE_SIZE - lead) / info->page_size;
	/*
	 * A drive sends every byte of a read. A server with a null disk sends none, and the pages
	 * may hold another guest's data.
	 */
	bounce->clears_reads = !info->link->transport->is_on_pci;
	for (size_t i = 0; i < bounce->free_count; i++) {
		bounce->next[i] = i + 1;
		bounce->addresses[i] = dma_address(&bounce->buffer, lead + i * info->page_size);
	}
}

/* A place in a request, and in its list of pages. */
struct walk {
	const struct iovec *iov;
	unsigned iov_count;
	size_t skip, left;
	uint16_t page_count, last_page, next_page;
	/* The run of pages that adjoin, which begins at `skip`. */
	char *data;
	struct dma_segment run;
};

static struct walk begin_walk(const struct bdev_io *io, uint16_t first)
{
	return (struct walk){
		.iov = io->iov, .iov_count = io->iov_count, .left = io->length, .next_page = first};
}

static ALWAYS_INLINE bool next_run(const struct bounce *bounce, struct walk *walk)
{
	uint16_t first = walk->next_page;
	size_t length = 0;

	if (!walk->left)
		return false;
	for (walk->skip += walk->run.length; walk->skip >= walk->iov->iov_len; walk->iov_count--)
		walk->skip -= walk->iov++->iov_len;
	do {
		length += bounce->page_size;
		walk->page_count++;
		walk->last_page = walk->next_page;
		walk->next_page = bounce->next[walk->last_page];
	} while (length < walk->left && walk->next_page == walk->last_page + 1 &&
		 bounce->addresses[walk->next_page] == bounce->addresses[first] + length);
	walk->data = bounce->pages + (size_t)first * bounce->page_size;
	walk->run = (struct dma_segment){bounce->addresses[first], MIN(length, walk->left)};
	walk->left -= walk->run.length;
	return true;
}

int bounce_get(struct bounce *bounce, const struct bdev_io *io, uint16_t *first,
	       struct dma_segment segments[NVME_MAX_SEGMENTS])
{
	struct walk walk = begin_walk(io, bounce->first_free);
	int count = 0;

	if (io->length > (uint64_t)bounce->free_count * bounce->page_size)
		return -EAGAIN;
	while (next_run(bounce, &walk)) {
		segments[count++] = walk.run;
		if (io->op == BDEV_WRITE)
			iov_gather(walk.iov, walk.iov_count, walk.skip, walk.data, walk.run.length);
		else if (bounce->clears_reads)
			memset(walk.data, 0, walk.run.length);
	}
	if (io->op == BDEV_WRITE && peer_buffers_are_lost(io->iov, io->iov_count))
		return -EIO;
	*first = bounce->first_free;
	bounce->first_free = walk.next_page;
	bounce->free_count -= walk.page_count;
	return count;
}

void bounce_put(struct bounce *bounce, const struct bdev_io *io, uint16_t first, bool has_succeeded)
{
	struct walk walk = begin_walk(io, first);

	while (next_run(bounce, &walk))
		if (has_succeeded && io->op == BDEV_READ)
			iov_scatter(walk.iov, walk.iov_count, walk.skip, walk.data,
				    walk.run.length);
	bounce->next[walk.last_page] = bounce->first_free;
	bounce->first_free = first;
	bounce->free_count += walk.page_count;
}
