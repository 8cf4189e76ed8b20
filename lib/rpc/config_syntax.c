/*
 * Explaining a syntax error in a file that a person wrote. A parser says what it expected, which
 * after a trailing comma is a key on the next line. The token at which it stopped, and the one
 * before, tell what was done wrong. scripts/penstock_rpc/syntax.py uses the same words.
 */
#include "internal.h"

#include <stdio.h>
#include <string.h>

/* How much of a long line is shown around the error. */
#define BYTES_BEFORE 60
#define BYTES_AFTER 40

#define SPACES " \t\r\n"
#define PUNCTUATION "{}[],:"

struct span {
	size_t start, end;
};

static const struct {
	const char *opening, *cause;
} foreign_tokens[] = {
	{"'", "text goes in double quotes, not single ones"},
	{"\u201c", "text goes in straight double quotes, not curly ones"},
	{"\u201d", "text goes in straight double quotes, not curly ones"},
	{"\u00a0", "this is a no-break space; use a plain one"},
	{"#", "a comment begins with //, not with #"},
	{"```", "this is a Markdown fence; remove it"},
	{"/*", "this comment is never closed"},
};

/* The log is read more widely than the file. */
static const char *const secret_words[] = {"key", "secret", "psk"};

static bool is_one_of(char byte, const char *set)
{
	return byte && strchr(set, byte);
}

static bool continues_character(char byte)
{
	return (byte & 0xc0) == 0x80;
}

/* A string, a mark of punctuation or a word. It is empty at the end of the text. */
static struct span next_token(const struct config_text *text, size_t at)
{
	const char *bytes = text->bytes;

	while (at < text->length && is_one_of(bytes[at], SPACES))
		at++;

	struct span token = {at, MIN(at + 1, text->length)};

	if (at == text->length || is_one_of(bytes[at], PUNCTUATION))
		return token;
	if (bytes[at] == '"')
		return (struct span){at, config_text_string_end(text, at)};
	while (token.end < text->length && !is_one_of(bytes[token.end], SPACES PUNCTUATION "\""))
		token.end++;
	return token;
}

static bool is_value(const char *word, size_t length)
{
	json_error_t problem;
	json_auto_t *value = json_loadb(word, length, JSON_DECODE_ANY, &problem);

	return value || json_error_code(&problem) == json_error_numeric_overflow;
}

static const char *word_cause(const struct config_text *text, struct span word)
{
	for (size_t i = 0; i < ARRAY_SIZE(foreign_tokens); i++)
		if (config_text_has_at(text, word.start, foreign_tokens[i].opening))
			return foreign_tokens[i].cause;
	if (is_value(text->bytes + word.start, word.end - word.start))
		return NULL;
	return "text goes in double quotes, a number is plain decimal, and true, false and null "
	       "are in lower case";
}

/* Moves `offset` to the mistake, if it is a known one. */
static const char *find_cause(const struct config_text *text, size_t *offset, const char *said)
{
	struct span before = {0}, token = next_token(text, 0);

	while (token.end <= *offset && token.start < token.end) {
		before = token;
		token = next_token(text, token.end);
	}
	if (token.start == token.end)
		return said;

	char first = text->bytes[token.start];
	const char *cause = is_one_of(first, PUNCTUATION "\"") ? NULL : word_cause(text, token);

	if (is_one_of(first, "}],") && before.end && text->bytes[before.start] == ',') {
		*offset = before.start;
		return first == ',' ? "there are two commas; remove one"
				    : "a trailing comma is not allowed; remove it";
	}
	if (strstr(said, "unexpected newline"))
		cause = "this string is not closed on its line";
	else if (strstr(said, "invalid escape"))
		cause = "a backslash in this string must be written twice";
	else if (!cause && !is_one_of(first, "}],:") &&
		 (strstr(said, "'}' expected") || strstr(said, "']' expected")))
		cause = "a comma is missing before this";
	if (!cause)
		return said;
	*offset = token.start;
	return cause;
}

static bool may_hold_secret(const struct config_text *text, struct span line)
{
	/* A key's name may stand on an earlier line. */
	while (line.start && !is_one_of(text->bytes[line.start - 1], ",{}[]"))
		line.start--;
	for (size_t at = line.start; at < line.end; at++)
		for (size_t i = 0; i < ARRAY_SIZE(secret_words); i++)
			if (range_fits(at, strlen(secret_words[i]), line.end) &&
			    !strncasecmp(text->bytes + at, secret_words[i],
					 strlen(secret_words[i])))
				return true;
	return false;
}

static void append_line(const struct config_text *text, struct span line, size_t offset,
			struct error *err)
{
	const char *bytes = text->bytes;

	while (line.start < line.end && is_one_of(bytes[line.start], SPACES))
		line.start++;
	while (line.start < line.end && is_one_of(bytes[line.end - 1], SPACES))
		line.end--;
	if (line.start == line.end || may_hold_secret(text, line))
		return;
	offset = MIN(MAX(offset, line.start), line.end);

	size_t start = offset - MIN(offset - line.start, BYTES_BEFORE);
	size_t end = MIN(offset + BYTES_AFTER, line.end), used = strlen(err->message);

	while (start < end && continues_character(bytes[start]))
		start++;
	while (start < end && end < line.end && continues_character(bytes[end]))
		end--;
	snprintf(err->message + used, sizeof(err->message) - used, ". The line: %s%.*s%s",
		 start > line.start ? "..." : "", (int)(end - start), bytes + start,
		 end < line.end ? "..." : "");
}

int config_syntax_error(const struct config_text *text, size_t offset, const char *said,
			struct error *err)
{
	const char *cause = find_cause(text, &offset, said);
	struct span line = {0, offset};
	size_t number = 1, column = 1;

	for (size_t i = 0; i < offset; i++) {
		bool ends_line = text->bytes[i] == '\n';

		number += ends_line;
		line.start = ends_line ? i + 1 : line.start;
		column = ends_line ? 1 : column + !continues_character(text->bytes[i]);
	}
	while (line.end < text->length && text->bytes[line.end] != '\n')
		line.end++;
	error_set(err, RPC_PARSE_ERROR, "line %zu, column %zu: %s", number, column, cause);
	append_line(text, line, offset, err);
	return RPC_PARSE_ERROR;
}

int config_parser_error(const struct config_text *text, size_t start, const json_error_t *problem,
			struct error *err)
{
	size_t read = MIN(start + problem->position, text->length);
	char room[JSON_ERROR_TEXT_LENGTH];

	if (json_error_code(problem) == json_error_invalid_utf8)
		return config_syntax_error(text, read, "this is not UTF-8; save the file as that",
					   err);
	if (json_error_code(problem) == json_error_premature_end_of_input)
		return config_syntax_error(text, text->length, RPC_TEXT_ENDS_EARLY, err);
	return config_syntax_error(text, read - (read > start), rpc_parse_cause(problem, room),
				   err);
}
