/* Keeps what others have written, such as a disk's name, from commanding a terminal. */
#include <penstock/util.h>
#include <stdio.h>
#include <string.h>

/* The length of the character that `text` begins with, or 0 where its first byte is not to be
 * shown. */
static size_t harmless_length(const unsigned char *text)
{
	size_t length = *text >= 0xf0 ? 4 : *text >= 0xe0 ? 3 : 2;

	if (*text < 0x80)
		return *text >= ' ' && *text != 0x7f;
	/* Terminals also obey U+0080 to U+009F. */
	if (*text < 0xc2 || *text > 0xf4 || (*text == 0xc2 && text[1] < 0xa0))
		return 0;
	for (size_t i = 1; i < length; i++)
		if ((text[i] & 0xc0) != 0x80)
			return 0;
	return length;
}

size_t text_escape(char *to, size_t size, const char *text)
{
	size_t used = 0;

	for (const unsigned char *next = (const unsigned char *)text; *next;) {
		size_t length = harmless_length(next);

		if (used + (length ?: TEXT_ESCAPE_GROWTH) >= size)
			break;
		if (length)
			memcpy(to + used, next, length);
		else
			sprintf(to + used, "\\x%02x", *next);
		used += length ?: TEXT_ESCAPE_GROWTH;
		next += length ?: 1;
	}
	to[used] = '\0';
	return used;
}
