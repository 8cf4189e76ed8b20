/*
 * From a configuration file's bytes to JSON. Byte-order marks, line endings and comments are dealt
 * with here, in a way that leaves every other character at its line and column.
 */
#include "internal.h"

#include <fcntl.h>
#include <iconv.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

/* Denser than any list of calls. */
#define MIN_BYTES_PER_VALUE 8

/* The file may be a pipe, so its size is not known beforehand. */
static int read_all(int fd, struct config_text *text, struct error *err)
{
	struct rpc_text all = {0};
	char chunk[16 * KiB];
	ssize_t length;
	int rc = 0;

	while (!rc && (length = read(fd, chunk, sizeof(chunk)))) {
		if (length < 0)
			rc = errno == EINTR ? 0 : error_set(err, -errno, "cannot read it: %m");
		else if (all.length + length > RPC_MAX_CONFIG_BYTES)
			rc = error_set(err, -EFBIG, "it is longer than %" PRIu64 " MiB",
				       RPC_MAX_CONFIG_BYTES / MiB);
		else if (rpc_text_append(chunk, length, &all))
			rc = error_set(err, -ENOMEM, "no memory to read it");
	}
	explicit_bzero(chunk, sizeof(chunk));
	*text = (struct config_text){all.bytes, all.length};
	return rc;
}

void config_text_free(struct config_text *text)
{
	rpc_text_free(&(struct rpc_text){.bytes = text->bytes, .length = text->length});
}

bool config_text_has_at(const struct config_text *text, size_t offset, const char *word)
{
	return offset < text->length && range_fits(offset, strlen(word), text->length) &&
	       !memcmp(text->bytes + offset, word, strlen(word));
}

/* PowerShell's `>` writes UTF-16. */
static int convert_from_utf16(struct config_text *text, struct error *err)
{
	iconv_t converter = iconv_open("UTF-8", "UTF-16");

	if (converter == (iconv_t)-1)
		return error_set(err, -EILSEQ, "it is in UTF-16; save it as UTF-8");

	struct config_text original = *text;
	size_t left = text->length, size = 2 * left, room = size;
	char *from = original.bytes, *to = text->bytes = malloc(size);
	bool converted = to && iconv(converter, &from, &left, &to, &room) != (size_t)-1;

	iconv_close(converter);
	config_text_free(&original);
	text->length = size - room;
	return converted ? 0 : error_set(err, -EILSEQ, "it is not valid UTF-16; save it as UTF-8");
}

size_t config_text_string_end(const struct config_text *text, size_t offset)
{
	for (offset++; offset < text->length && text->bytes[offset] != '"'; offset++)
		offset += text->bytes[offset] == '\\';
	return MIN(offset + 1, text->length);
}

/* Where the comment that opens at `offset` ends, or 0 if none does or it is never closed. */
static size_t comment_end(const struct config_text *text, size_t offset)
{
	const char *start = text->bytes + offset, *end;
	size_t left = text->length - offset;

	if (config_text_has_at(text, offset, "//")) {
		end = memchr(start, '\n', left);
		return end ? (size_t)(end - text->bytes) : text->length;
	}
	if (config_text_has_at(text, offset, "/*") && (end = memmem(start + 2, left - 2, "*/", 2)))
		return end + 2 - text->bytes;
	return 0;
}

static void replace_lone_returns(struct config_text *text)
{
	for (size_t i = 0; i < text->length; i++)
		if (text->bytes[i] == '\r' && !config_text_has_at(text, i, "\r\n"))
			text->bytes[i] = '\n';
}

/* Drops the byte-order mark, and leaves one space for each character of a comment. */
static void blank_comments(struct config_text *text)
{
	size_t from = config_text_has_at(text, 0, "\xef\xbb\xbf") ? 3 : 0, to = 0;
	char *bytes = text->bytes;

	while (from < text->length) {
		size_t end = comment_end(text, from);

		if (end) {
			for (; from < end; from++)
				if ((bytes[from] & 0xc0) != 0x80)
					bytes[to++] = bytes[from] == '\n' ? '\n' : ' ';
			continue;
		}
		/* The parser will stop at a comment that is not closed. */
		end = config_text_has_at(text, from, "/*") ? text->length
		      : bytes[from] == '"'		   ? config_text_string_end(text, from)
							   : from + 1;
		while (from < end)
			bytes[to++] = bytes[from++];
	}
	if (to < text->length)
		explicit_bzero(bytes + to, text->length - to);
	text->length = to;
}

static int normalize(struct config_text *text, struct error *err)
{
	if ((config_text_has_at(text, 0, "\xff\xfe") || config_text_has_at(text, 0, "\xfe\xff")) &&
	    convert_from_utf16(text, err))
		return err->code;
	replace_lone_returns(text);
	blank_comments(text);
	return text->length ? 0
			    : error_set(err, -EINVAL, "it is empty; the least it can hold is {}");
}

int config_text_read(const char *path, struct config_text *text, struct error *err)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return error_set(err, -errno, "cannot open it: %m");

	int rc = read_all(fd, text, err);

	close(fd);
	return rc ?: normalize(text, err);
}

static int parse(const struct config_text *text, json_t **document, struct error *err)
{
	struct rpc_scan scan = {0};
	json_error_t problem;

	for (size_t i = 0; i < text->length; i++)
		rpc_scan_byte(&scan, text->bytes[i]);
	if (scan.values > RPC_MAX_VALUES + text->length / MIN_BYTES_PER_VALUE)
		return error_set(err, -EFBIG,
				 "it has %zu values in %zu bytes, so it is no list of calls",
				 scan.values, text->length);
	*document = json_loadb(text->bytes, text->length, JSON_REJECT_DUPLICATES, &problem);
	return *document ? 0 : config_parser_error(text, 0, &problem, err);
}

int rpc_config_parse(const char *path, json_t **document, struct error *err)
{
	struct config_text text = {0};
	int rc = config_text_read(path, &text, err) ?: parse(&text, document, err);

	config_text_free(&text);
	return rc;
}
