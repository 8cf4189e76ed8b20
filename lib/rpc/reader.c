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
#include <penstock/take_over.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#define DISCARD_US 2000000

/* Large requests share a budget, so that many connections cannot each hold one. */
#define MAX_HELD_VALUES (8 * (size_t)RPC_MAX_VALUES)
#define SMALL_REQUEST_VALUES 1024

static size_t held_values;

/* The progress through one value. */
struct progress {
	struct rpc_reader *reader;
	size_t length;
	struct rpc_scan scan;
	struct error refusal;
};

static void hold_values(struct rpc_reader *reader, size_t values)
{
	held_values += values - reader->values;
	reader->values = values;
}

static bool is_space(char byte)
{
	return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

static bool fill_from_rest(struct rpc_reader *reader)
{
	reader->start = 0;
	reader->end = MIN(reader->rest_end - reader->rest_start, sizeof(reader->buffer));
	if (reader->end)
		memcpy(reader->buffer, reader->rest + reader->rest_start, reader->end);
	reader->rest_start += reader->end;
	return reader->end;
}

/* Whether there is a byte to take. It yields first, so that a flood delays no other client. */
static bool fill_wait(struct rpc_reader *reader, uint64_t timeout_us)
{
	while (reader->start == reader->end) {
		if (reader->fd < 0)
			return fill_from_rest(reader);
		if (fd_wait(reader->fd, POLLIN, timeout_us) <= 0)
			return false;
		if (reader->is_between)
			take_over_yield_wait(TAKE_OVER_OBJECTS);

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

static void follow(struct progress *progress, char byte)
{
	const struct rpc_scan *scan = &progress->scan;
	struct error *refusal = &progress->refusal;

	rpc_scan_byte(&progress->scan, byte);
	hold_values(progress->reader, scan->values);
	if (scan->depth > RPC_MAX_REQUEST_DEPTH)
		error_set(refusal, RPC_INVALID_REQUEST, "the request is nested more than %d deep",
			  RPC_MAX_REQUEST_DEPTH);
	else if (++progress->length > RPC_MAX_REQUEST_BYTES)
		error_set(refusal, RPC_INVALID_REQUEST,
			  "the request is longer than %" PRIu64 " bytes", RPC_MAX_REQUEST_BYTES);
	else if (scan->values > RPC_MAX_VALUES)
		error_set(refusal, RPC_INVALID_REQUEST, "the request has more than %d values",
			  RPC_MAX_VALUES);
	else if (scan->values > SMALL_REQUEST_VALUES && held_values > MAX_HELD_VALUES)
		error_set(
			refusal, RPC_INVALID_REQUEST,
			"too many large requests are under way; send this one later, or in parts");
}

static size_t feed_wait(void *data, size_t room, void *arg)
{
	struct progress *progress = arg;
	struct rpc_reader *reader = progress->reader;
	char *to = data;
	size_t length = 0;

	if (progress->scan.complete || progress->refusal.code || !fill_wait(reader, WAIT_FOREVER))
		return 0;
	while (length < room && reader->start < reader->end && !progress->scan.complete &&
	       !progress->refusal.code) {
		to[length] = reader->buffer[reader->start];
		reader->buffer[reader->start++] = 0; /* it may be part of a key */
		follow(progress, to[length++]);
	}
	return progress->refusal.code ? 0 : length;
}

/* Whether a value follows. Lines and columns count from its first byte. */
static bool skip_space_wait(struct rpc_reader *reader)
{
	bool follows;

	/* What a client that has left has sent is carried out here, since no successor gets it. */
	reader->is_between = reader->fd >= 0;
	while ((follows = fill_wait(reader, WAIT_FOREVER)) &&
	       is_space(reader->buffer[reader->start]))
		reader->start++;
	if (follows && reader->is_between)
		take_over_yield_wait(TAKE_OVER_OBJECTS);
	reader->is_between = false;
	return follows;
}

int rpc_read_wait(struct rpc_reader *reader, json_t **value, struct error *err)
{
	struct progress progress = {.reader = reader};
	json_error_t problem;

	hold_values(reader, 0);
	if (!skip_space_wait(reader))
		return -ECONNRESET;

	json_auto_t *parsed = json_load_callback(
		feed_wait, &progress,
		JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, &problem);

	rpc_wipe_parser_stack();
	if (!progress.refusal.code && (json_is_object(parsed) || json_is_array(parsed))) {
		*value = json_incref(parsed);
		return 0;
	}
	hold_values(reader, 0);
	if (progress.refusal.code)
		return error_set(err, progress.refusal.code, "%s", progress.refusal.message);
	if (!parsed)
		return rpc_parse_error(&problem, err);
	return error_set(err, RPC_INVALID_REQUEST,
			 "a request must be an object, or an array of them");
}

bool rpc_reader_detach(struct rpc_reader *reader)
{
	int unread = 0;

	if (ioctl(reader->fd, FIONREAD, &unread) || (unread && !(reader->rest = malloc(unread))))
		return false;
	while (reader->rest_end < (size_t)unread) {
		ssize_t length = recv(reader->fd, reader->rest + reader->rest_end,
				      unread - reader->rest_end, 0);

		if (length <= 0)
			break;
		reader->rest_end += length;
	}
	reader->fd = -1;
	return true;
}

bool rpc_reader_is_spent(const struct rpc_reader *reader)
{
	for (size_t i = reader->start; i < reader->end; i++)
		if (!is_space(reader->buffer[i]))
			return false;
	for (size_t i = reader->rest_start; i < reader->rest_end; i++)
		if (!is_space(reader->rest[i]))
			return false;
	return true;
}

void rpc_discard_wait(struct rpc_reader *reader)
{
	uint64_t deadline_ticks = env_ticks() + env_ticks_from_us(DISCARD_US);

	do
		reader->start = reader->end;
	while (env_ticks() < deadline_ticks && fill_wait(reader, DISCARD_US));
}
