/* A guest's table of regions, translation through it, and the dirty log. */
#include <inttypes.h>
#include <penstock/control.h>
#include <penstock/guest_memory.h>
#include <string.h>

#define LOG_PAGE_SIZE 4096

/* The index of the first region that ends after this address. */
static unsigned search(const struct guest_memory *memory, uint64_t guest_address)
{
	unsigned low = 0, high = memory->count;

	while (low < high) {
		unsigned middle = (low + high) / 2;
		const struct guest_region *region = &memory->regions[middle];

		if (region->guest_address + region->size <= guest_address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

const struct guest_region *guest_memory_find(const struct guest_memory *memory,
					     uint64_t guest_address)
{
	unsigned at = search(memory, guest_address);

	if (at == memory->count || memory->regions[at].guest_address > guest_address)
		return NULL;
	return &memory->regions[at];
}

int guest_memory_add(struct guest_memory *memory, struct guest_region region, int fd,
		     uint64_t file_offset, struct error *err)
{
	ASSERT_CONTROL_THREAD();

	unsigned at = search(memory, region.guest_address);

	if (memory->count == GUEST_MEMORY_MAX_REGIONS)
		return error_set(err, -ENOSPC, "a guest can have %d memory regions at most",
				 GUEST_MEMORY_MAX_REGIONS);
	if (!range_fits(region.guest_address, region.size, UINT64_MAX) ||
	    !range_fits(region.user_address, region.size, UINT64_MAX))
		return error_set(err, -EINVAL, "the memory region at %#" PRIx64 " wraps around",
				 region.guest_address);
	if (at < memory->count &&
	    memory->regions[at].guest_address < region.guest_address + region.size)
		return error_set(err, -EEXIST, "the memory region at %#" PRIx64 " overlaps another",
				 region.guest_address);

	struct guest_region *regions =
		reallocarray(memory->regions, memory->count + 1, sizeof(region));

	if (!regions)
		return error_set(err, -ENOMEM, "no memory is left for a guest's regions");
	memory->regions = regions;

	int rc = peer_map(memory->peer, fd, file_offset, region.size, &region.mapping, err);

	if (rc)
		return rc;
	region.host = region.mapping->data;
	memmove(&regions[at + 1], &regions[at], (memory->count - at) * sizeof(region));
	regions[at] = region;
	memory->count++;
	return 0;
}

int guest_memory_renew(struct guest_memory *memory, unsigned index, struct peer_mapping **earlier,
		       struct error *err)
{
	struct guest_region *region = &memory->regions[index];
	struct peer_mapping *old = region->mapping;

	if (peer_map(memory->peer, old->fd, old->offset, old->size, &region->mapping, err))
		return err->code;
	region->host = region->mapping->data;
	*earlier = old;
	return 0;
}

struct peer_mapping *guest_memory_detach(struct guest_memory *memory,
					 const struct guest_region *region)
{
	struct peer_mapping *mapping = region->mapping;
	size_t at = region - memory->regions;

	memory->count--;
	memmove(&memory->regions[at], region + 1, (memory->count - at) * sizeof(*region));
	return mapping;
}

static void remove_wait(struct guest_memory *memory, unsigned at)
{
	struct peer_mapping *mapping = guest_memory_detach(memory, &memory->regions[at]);

	peer_unmap_wait(&mapping);
}

int guest_memory_remove_wait(struct guest_memory *memory, uint64_t guest_address, uint64_t size)
{
	const struct guest_region *region = guest_memory_find(memory, guest_address);

	if (!region || region->guest_address != guest_address || region->size != size)
		return -ENOENT;
	remove_wait(memory, region - memory->regions);
	return 0;
}

void guest_memory_clear_wait(struct guest_memory *memory)
{
	while (memory->count)
		remove_wait(memory, memory->count - 1);
	free(memory->regions);
	memory->regions = NULL;
}

void *guest_memory_from_user(const struct guest_memory *memory, uint64_t user_address,
			     uint64_t length)
{
	for (unsigned i = 0; i < memory->count; i++) {
		const struct guest_region *region = &memory->regions[i];
		uint64_t offset = user_address - region->user_address;

		if (range_fits(offset, length, region->size))
			return region->host + offset;
	}
	return NULL;
}

int guest_memory_read(const struct guest_memory *memory, uint64_t guest_address, void *to,
		      uint64_t length)
{
	while (length) {
		const struct guest_region *region = guest_memory_find(memory, guest_address);

		if (!region)
			return -EFAULT;

		uint64_t offset = guest_address - region->guest_address;
		uint64_t part = MIN(length, region->size - offset);

		memcpy(to, region->host + offset, part);
		to = (char *)to + part;
		guest_address += part;
		length -= part;
	}
	return 0;
}

/* Pages past the log's end are dropped: the front end has said that it does not migrate them. */
static void mark_pages(const struct peer_mapping *log, uint64_t guest_address, uint64_t length)
{
	uint64_t first = guest_address / LOG_PAGE_SIZE;
	uint64_t last = (guest_address + length - 1) / LOG_PAGE_SIZE;
	uint8_t *bytes = (uint8_t *)log->data;

	/* A bit that is set after this is cleared later, and the page is copied later still. */
	full_barrier();
	for (uint64_t at = first / 8; at <= last / 8 && at < log->size; at++) {
		uint8_t bits = (at == first / 8 ? 0xff << first % 8 : 0xff) &
			       (at == last / 8 ? 0xff >> (7 - last % 8) : 0xff);

		if (bits & ~load_once(bytes[at]))
			__atomic_fetch_or(&bytes[at], bits, __ATOMIC_SEQ_CST);
	}
}

void guest_memory_mark(const struct guest_memory *memory, const void *host, uint64_t length)
{
	if (!memory->log || !length)
		return;
	for (unsigned i = 0; i < memory->count; i++) {
		const struct guest_region *region = &memory->regions[i];
		uint64_t offset = (uintptr_t)host - (uintptr_t)region->host;

		if (offset < region->size) {
			mark_pages(memory->log, region->guest_address + offset, length);
			return;
		}
	}
}
