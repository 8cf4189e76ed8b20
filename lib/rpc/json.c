/* JSON values for replies, and jansson's errors in an operator's words. */
#include "internal.h"

#include <penstock/env.h>
#include <stdio.h>
#include <string.h>

json_t *rpc_json_uuid(const uuid_t uuid)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	return json_string(text);
}

json_t *rpc_json_thread_name(unsigned reactor_index)
{
	return json_sprintf("reactor_%u", reactor_core(reactor_at(reactor_index)));
}

json_t *rpc_json_cores(const cpu_set_t *cores, const char *prefix)
{
	char mask[ENV_MASK_SIZE];

	env_format_cores(cores, mask);
	return json_sprintf("%s%s", prefix, mask);
}

json_t *rpc_json_u64(uint64_t value)
{
	return json_integer(MIN(value, (uint64_t)INT64_MAX));
}

/* The length of the UTF-8 character that `text` begins with, or 0 if it begins with none. */
static size_t character_length(const char *text)
{
	unsigned char first = *text;

	if (first < 0x80)
		return 1;

	size_t length = strnlen(text, first >= 0xf0 ? 4 : first >= 0xe0 ? 3 : 2);
	json_auto_t *valid = json_stringn(text, length);

	return valid ? length : 0;
}

json_t *rpc_json_text(const char *text)
{
	AUTO_FREE char *copy = string_copy(text);

	for (char *next = copy; *next;) {
		size_t length = character_length(next);

		if (length)
			next += length;
		else
			*next++ = '?';
	}
	return json_string(copy);
}

json_t *rpc_json_path(const char *path)
{
	AUTO_FREE char *absolute = path ? path_absolute(path) : NULL;

	/* The working directory's name need not be UTF-8. */
	return json_string(absolute) ?: json_string(path);
}

void rpc_scan_byte(struct rpc_scan *scan, char byte)
{
	if (scan->escaped) {
		scan->escaped = false;
	} else if (scan->in_string) {
		scan->escaped = byte == '\\';
		scan->in_string = byte != '"';
	} else if (byte == '"') {
		scan->in_string = true;
	} else if (byte == ',') {
		scan->values++;
	} else if (byte == '{' || byte == '[') {
		scan->values++;
		scan->depth++;
	} else if ((byte == '}' || byte == ']') && scan->depth) {
		scan->complete = --scan->depth == 0;
	}
}

const char *rpc_parse_cause(const json_error_t *problem, char room[JSON_ERROR_TEXT_LENGTH])
{
	/* The token at which jansson stopped may be part of a key. */
	const char *quotation = strstr(problem->text, " near '");

	switch (json_error_code(problem)) {
	case json_error_null_character:
		return "a string may not hold \\u0000";
	case json_error_premature_end_of_input:
		return RPC_TEXT_ENDS_EARLY;
	default:
		snprintf(room, JSON_ERROR_TEXT_LENGTH, "%.*s",
			 quotation ? (int)(quotation - problem->text) : JSON_ERROR_TEXT_LENGTH - 1,
			 problem->text);
		return room;
	}
}

int rpc_parse_error(const json_error_t *problem, struct error *err)
{
	char room[JSON_ERROR_TEXT_LENGTH];

	return error_set(err, RPC_PARSE_ERROR, "line %d, column %d: %s", problem->line,
			 MAX(problem->column, 1), rpc_parse_cause(problem, room));
}
