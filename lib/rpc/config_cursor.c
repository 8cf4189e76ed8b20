/*
 * Walking a configuration file's text. Parsed whole, it would take 15 to 80 times its size, so the
 * brackets, commas and colons of its outer levels are read here, and jansson gets one call at a
 * time.
 */
#include "internal.h"

#include <stdio.h>
#include <string.h>

#define OUTER_LEVELS 2 /* of a skipped value: an array of calls, and a batch in it */

int cursor_peek(struct config_cursor *cursor)
{
	for (; cursor->offset < cursor->text->length; cursor->offset++) {
		unsigned char byte = cursor->text->bytes[cursor->offset];

		if (byte != ' ' && byte != '\t' && byte != '\r' && byte != '\n')
			return byte;
	}
	return EOF;
}

static bool take(struct config_cursor *cursor, char byte)
{
	bool found = cursor_peek(cursor) == byte;

	cursor->offset += found;
	return found;
}

/* About what comes next. */
static int complain(struct config_cursor *cursor, const char *cause, struct error *err)
{
	if (cursor_peek(cursor) == EOF)
		cause = RPC_TEXT_ENDS_EARLY;
	return config_syntax_error(cursor->text, cursor->offset, cause, err);
}

struct feed {
	struct config_cursor cursor;
	struct rpc_scan scan;
};

static size_t feed(void *data, size_t room, void *arg)
{
	struct feed *feed = arg;
	struct config_cursor *cursor = &feed->cursor;
	char *to = data;
	size_t length = 0;

	while (length < room && cursor->offset < cursor->text->length && !feed->scan.complete &&
	       feed->scan.values <= RPC_MAX_VALUES) {
		to[length] = cursor->text->bytes[cursor->offset++];
		rpc_scan_byte(&feed->scan, to[length++]);
		if (!feed->scan.depth && !feed->scan.in_string)
			break; /* a short value may end here */
	}
	return length;
}

int cursor_parse(struct config_cursor *cursor, json_t **value, struct error *err)
{
	struct feed source = {.cursor = *cursor};
	json_error_t problem;

	*value = json_load_callback(
		feed, &source, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES,
		&problem);
	rpc_wipe_parser_stack();
	if (!*value && source.scan.values > RPC_MAX_VALUES)
		return complain(cursor, "this has too many values in it for one call", err);
	if (!*value)
		return config_parser_error(cursor->text, cursor->offset, &problem, err);
	cursor->offset += problem.position;
	return 0;
}

static int visit_member(struct config_cursor *cursor, json_t *seen, cursor_visit_fn *visit,
			void *arg, struct error *err)
{
	struct config_cursor start = *cursor;
	json_auto_t *key = NULL;

	if (cursor_peek(cursor) != '"')
		return complain(cursor, "a key in double quotes expected", err);
	if (cursor_parse(cursor, &key, err))
		return err->code;
	if (json_object_get(seen, json_string_value(key)))
		return complain(&start, "duplicate object key", err);
	if (json_object_size(seen) == RPC_MAX_VALUES ||
	    json_object_set(seen, json_string_value(key), json_true()))
		return complain(&start, "this object has too many keys", err);
	if (!take(cursor, ':'))
		return complain(cursor, "':' expected", err);
	return visit(cursor, json_string_value(key), arg, err);
}

int cursor_for_each(struct config_cursor *cursor, cursor_visit_fn *visit, void *arg,
		    struct error *err)
{
	json_auto_t *seen = cursor_peek(cursor) == '{' ? json_object() : NULL;
	char closer = seen ? '}' : ']';

	cursor->offset++;
	if (take(cursor, closer))
		return 0;
	do {
		int rc = seen ? visit_member(cursor, seen, visit, arg, err)
			      : visit(cursor, NULL, arg, err);

		if (rc)
			return rc;
	} while (take(cursor, ','));
	if (take(cursor, closer))
		return 0;
	return complain(cursor, seen ? "',' or '}' expected" : "',' or ']' expected", err);
}

static int skip(struct config_cursor *cursor, const char *key, void *levels, struct error *err)
{
	unsigned below = *(unsigned *)levels;
	json_auto_t *value = NULL;

	(void)key;
	if (cursor_peek(cursor) == '[' && below--)
		return cursor_for_each(cursor, skip, &below, err);
	return cursor_parse(cursor, &value, err);
}

int cursor_skip(struct config_cursor *cursor, struct error *err)
{
	return skip(cursor, NULL, &(unsigned){OUTER_LEVELS}, err);
}

int cursor_finish(struct config_cursor *cursor, struct error *err)
{
	return cursor_peek(cursor) == EOF ? 0 : complain(cursor, "end of file expected", err);
}
