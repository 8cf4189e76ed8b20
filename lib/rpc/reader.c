/*
 * Reads JSON values from a socket, on which nothing separates them.
 *
 * jansson pulls the bytes as they arrive, and waits in our callback, so a mistake is reported when
 * it is sent and a slow sender costs no repeated parsing. The callback follows the brackets, to
 * enforce the limits and to keep the next value's bytes from jansson.
 */
#include "internal.h"

#include <inttypes.h>
#include <penstock/control.h>
#include <penstock/env.h>
#include <poll.h>
#include <sys/socket.h>

#define DISCARD_US 2000000

/* The progress through one value. */
struct scan {
	struct rpc_reader *reader;
	size_t length;
	unsigned depth;
	bool in_string, escaped, complete;
	struct error refusal;
};

/* Whether there is a byte to take. It yields first, so that a flood delays no other client. */
static bool fill_wait(struct rpc_reader *reader, uint64_t timeout_us)
{
	while (reader->start == reader->end) {
		if (fd_wait(reader->fd, POLLIN, timeout_us) <= 0)
			return false;

		ssize_t length = recv(reader->fd, reader->buffer, sizeof(reader->buffer), 0);

		if (length < 0 && (errno == EAGAIN || errno == EINTR))
			continue;
		if (length <= 0)
			return false;
		reader->start = 0;
		reader->end = length;
	}
	return true;
}

static void follow(struct scan *scan, char byte)
{
	if (scan->escaped) {
		scan->escaped = false;
	} else if (scan->in_string) {
		scan->escaped = byte == '\\';
		scan->in_string = byte != '"';
	} else if (byte == '"') {
		scan->in_string = true;
	} else if (byte == '{' || byte == '[') {
		scan->depth++;
	} else if ((byte == '}' || byte == ']') && scan->depth) {
		scan->complete = --scan->depth == 0;
	}

	if (scan->depth > RPC_MAX_REQUEST_DEPTH)
		error_set(&scan->refusal, RPC_INVALID_REQUEST,
			  "the request is nested more than %d deep", RPC_MAX_REQUEST_DEPTH);
	else if (++scan->length > RPC_MAX_REQUEST_BYTES)
		error_set(&scan->refusal, RPC_INVALID_REQUEST,
			  "the request is longer than %" PRIu64 " bytes", RPC_MAX_REQUEST_BYTES);
}

static size_t feed_wait(void *data, size_t room, void *arg)
{
	struct scan *scan = arg;
	struct rpc_reader *reader = scan->reader;
	char *to = data;
	size_t length = 0;

	if (scan->complete || scan->refusal.code || !fill_wait(reader, WAIT_FOREVER))
		return 0;
	while (length < room && reader->start < reader->end && !scan->complete &&
	       !scan->refusal.code) {
		to[length] = reader->buffer[reader->start++];
		follow(scan, to[length++]);
	}
	return scan->refusal.code ? 0 : length;
}

/* Whether a value follows. Lines and columns count from its first byte. */
static bool skip_space_wait(struct rpc_reader *reader)
{
	for (; fill_wait(reader, WAIT_FOREVER); reader->start++) {
		char byte = reader->buffer[reader->start];

		if (byte != ' ' && byte != '\t' && byte != '\r' && byte != '\n')
			return true;
	}
	return false;
}

int rpc_read_wait(struct rpc_reader *reader, json_t **value, struct error *err)
{
	struct scan scan = {.reader = reader};
	json_error_t problem;

	if (!skip_space_wait(reader))
		return -ECONNRESET;

	json_auto_t *parsed = json_load_callback(
		feed_wait, &scan, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES,
		&problem);

	if (scan.refusal.code)
		return error_set(err, scan.refusal.code, "%s", scan.refusal.message);
	if (!parsed)
		return rpc_parse_error(&problem, err);
	if (!json_is_object(parsed) && !json_is_array(parsed))
		return error_set(err, RPC_INVALID_REQUEST,
				 "a request must be an object, or an array of them");
	*value = json_incref(parsed);
	return 0;
}

void rpc_discard_wait(struct rpc_reader *reader)
{
	uint64_t deadline_ticks = env_ticks() + env_ticks_from_us(DISCARD_US);

	do
		reader->start = reader->end;
	while (env_ticks() < deadline_ticks && fill_wait(reader, DISCARD_US));
}
