/*
 * The pages through which a queue pair copies data that its drive cannot reach. A request takes as
 * many as it needs, stays one command, and holds them only while the drive has that command.
 */
#pragma once

#include <penstock/bdev.h>
#include <penstock/nvme.h>

#define BOUNCE_SIZE (4 * MiB)
#define BOUNCE_MAX_PAGES (BOUNCE_SIZE / NVME_MIN_PAGE_SIZE)

/* Belongs to the pair's reactor. The last pages put are the next got, so few leave the cache. */
struct bounce {
	char *pages;
	uint32_t page_size;
	uint16_t first_free, free_count;
	bool clears_reads;
	struct dma_buffer buffer;
	uint16_t next[BOUNCE_MAX_PAGES]; /* in a request's list, or in that of the free ones */
	uint64_t addresses[BOUNCE_MAX_PAGES];
};

/* Once `buffer` has BOUNCE_SIZE bytes. */
void bounce_init(struct bounce *bounce, const struct nvme_info *info);

/*
 * Gets pages for a read or a write, and copies a write's data to them. Returns how many segments
 * describe them, -EAGAIN where too few are free, or -EIO where the guest's memory has gone.
 */
int bounce_get(struct bounce *bounce, const struct bdev_io *io, uint16_t *first,
	       struct dma_segment segments[NVME_MAX_SEGMENTS]);

/* Hands their data to a read that `has_succeeded`, and frees them. */
void bounce_put(struct bounce *bounce, const struct bdev_io *io, uint16_t first,
		bool has_succeeded);
