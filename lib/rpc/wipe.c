/*
 * A call can have a key among its parameters, and nothing says so until it has been parsed. So all
 * memory that has held JSON, as text or as values, is wiped before it is given back.
 */
#include "internal.h"

#include <malloc.h>
#include <string.h>

#define PARSER_STACK_BYTES (8 * KiB)

void rpc_free_wiped(void *memory)
{
	if (memory)
		explicit_bzero(memory, malloc_usable_size(memory));
	free(memory);
}

static CONSTRUCTOR void wipe_values(void)
{
	json_set_alloc_funcs(malloc, rpc_free_wiped);
}

__attribute__((noinline)) void rpc_wipe_parser_stack(void)
{
	char stack[PARSER_STACK_BYTES];

	explicit_bzero(stack, sizeof(stack));
}

/* The room after them has never been written, or has been wiped. */
static void free_bytes(struct rpc_text *text)
{
	if (text->length)
		explicit_bzero(text->bytes, text->length);
	free(text->bytes);
}

int rpc_text_append(const char *bytes, size_t length, void *arg)
{
	struct rpc_text *text = arg;

	if (text->failed)
		return -1;
	if (length > text->room - text->length) {
		size_t room = MAX(2 * text->room, text->length + length + 256);
		char *grown = malloc(room); /* realloc() would leave the old bytes behind */

		text->failed = !grown;
		if (!grown)
			return -1;
		if (text->length)
			memcpy(grown, text->bytes, text->length);
		free_bytes(text);
		text->bytes = grown;
		text->room = room;
	}
	if (length)
		memcpy(text->bytes + text->length, bytes, length);
	text->length += length;
	return 0;
}

void rpc_text_add(struct rpc_text *text, const char *words)
{
	rpc_text_append(words, strlen(words), text);
}

void rpc_text_add_json(struct rpc_text *text, const json_t *value)
{
	if (json_dump_callback(value, rpc_text_append, text, JSON_COMPACT | JSON_ENCODE_ANY))
		text->failed = true;
}

void rpc_text_drop(struct rpc_text *text, size_t length)
{
	if (!length)
		return;
	text->length -= length;
	memmove(text->bytes, text->bytes + length, text->length);
	explicit_bzero(text->bytes + text->length, length);
}

void rpc_text_free(struct rpc_text *text)
{
	free_bytes(text);
	*text = (struct rpc_text){0};
}
