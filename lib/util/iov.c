/* Scatter-gather lists. Entries may be empty, and an empty entry's address is never used. */
#include <penstock/iov.h>
#include <string.h>

/* What is left of a range of bytes in a list. */
struct cursor {
	const struct iovec *iov;
	unsigned count;
	size_t skip, length;
};

/* Takes the next contiguous part of the range, which is never empty. */
static bool next_part(struct cursor *cursor, struct iovec *part)
{
	while (cursor->count && cursor->length) {
		const struct iovec *entry = cursor->iov++;

		cursor->count--;
		if (cursor->skip >= entry->iov_len) {
			cursor->skip -= entry->iov_len;
			continue;
		}
		*part = (struct iovec){(char *)entry->iov_base + cursor->skip,
				       MIN(entry->iov_len - cursor->skip, cursor->length)};
		cursor->skip = 0;
		cursor->length -= part->iov_len;
		return true;
	}
	return false;
}

size_t iov_gather(const struct iovec *iov, unsigned count, size_t skip, void *to, size_t length)
{
	struct cursor cursor = {iov, count, skip, length};
	size_t done = 0;

	for (struct iovec part; next_part(&cursor, &part); done += part.iov_len)
		memcpy((char *)to + done, part.iov_base, part.iov_len);
	return done;
}

size_t iov_scatter(const struct iovec *iov, unsigned count, size_t skip, const void *from,
		   size_t length)
{
	struct cursor cursor = {iov, count, skip, length};
	size_t done = 0;

	for (struct iovec part; next_part(&cursor, &part); done += part.iov_len)
		memcpy(part.iov_base, (const char *)from + done, part.iov_len);
	return done;
}

size_t iov_zero(const struct iovec *iov, unsigned count, size_t skip, size_t length)
{
	struct cursor cursor = {iov, count, skip, length};

	for (struct iovec part; next_part(&cursor, &part);)
		memset(part.iov_base, 0, part.iov_len);
	return length - cursor.length;
}

unsigned iov_slice(const struct iovec *iov, unsigned count, size_t skip, size_t length,
		   struct iovec *slice)
{
	struct cursor cursor = {iov, count, skip, length};
	unsigned used = 0;

	for (struct iovec part; next_part(&cursor, &part);)
		slice[used++] = part;
	return used;
}
