/*
 * Replies on their way to a client. A short request can have a long reply, so clients that do not
 * read could make us hold any amount: past a budget, those that have stalled are disconnected.
 *
 * A failure is not reported, since the calls of a client that gets no replies still run.
 */
#include "internal.h"

#include <inttypes.h>
#include <penstock/control.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <string.h>
#include <sys/socket.h>

#define PIECE_BYTES (64 * KiB)
#define MAX_UNSENT_BYTES (64 * MiB) /* of all connections */
#define STALL_US 1000000
#define SHORT_LIST_ITEMS 64
#define LIST_DEPTH 2 /* a list is the result, or a member of that */

static struct list senders = LIST_INIT(senders); /* the one that moved longest ago comes first */
static size_t unsent_bytes;

void rpc_output_add(struct rpc_output *output, const char *text)
{
	rpc_text_add(&output->text, text);
}

/* `value` is ours alone. A long list is encoded and freed an item at a time, with waits between. */
static void add_in_parts_wait(struct rpc_output *output, json_t *value, unsigned depth)
{
	const char *key, *comma = "";
	json_t *item;
	size_t i;

	if (json_array_size(value) > SHORT_LIST_ITEMS && value->refcount == 1) {
		json_array_foreach(value, i, item) {
			rpc_output_add(output, i ? "," : "[");
			rpc_text_add_json(&output->text, item);
			json_array_set_new(value, i, json_null());
			fiber_share_wait();
		}
		rpc_output_add(output, "]");
	} else if (json_is_object(value) && value->refcount == 1 && depth < LIST_DEPTH) {
		rpc_output_add(output, "{");
		json_object_foreach(value, key, item) {
			json_auto_t *name = json_string(key);

			rpc_output_add(output, comma);
			rpc_text_add_json(&output->text, name);
			rpc_output_add(output, ":");
			add_in_parts_wait(output, item, depth + 1);
			comma = ",";
		}
		rpc_output_add(output, "}");
	} else {
		rpc_text_add_json(&output->text, value);
	}
}

void rpc_output_add_reply_wait(struct rpc_output *output, json_t *reply)
{
	add_in_parts_wait(output, reply, 0);
	json_decref(reply);
}

static void leave_senders(struct rpc_output *output)
{
	if (list_is_linked(&output->link))
		unsent_bytes -= output->text.length;
	list_remove(&output->link);
}

static void join_senders(struct rpc_output *output)
{
	output->moved_ticks = env_ticks();
	unsent_bytes += output->text.length;
	list_append(&senders, &output->link);
}

static void drop_stalled_clients(void)
{
	static struct log_limit log_limit;
	struct rpc_output *oldest;

	while (unsent_bytes > MAX_UNSENT_BYTES &&
	       (oldest = list_first(&senders, struct rpc_output, link)) &&
	       env_ticks() - oldest->moved_ticks > env_ticks_from_us(STALL_US)) {
		log_limited(&log_limit, LOG_LEVEL_WARNING,
			    "RPC replies of over %" PRIu64
			    " MiB are waiting; disconnecting a client that does not read its own",
			    MAX_UNSENT_BYTES / MiB);
		oldest->text.failed = true;
		shutdown(oldest->fd, SHUT_RDWR);
		leave_senders(oldest);
	}
}

/* Sends the first `length` bytes, and keeps the rest. */
static void send_wait(struct rpc_output *output, int fd, size_t length)
{
	output->fd = fd;
	output->text.failed |= fd < 0;
	for (size_t sent = 0; sent < length && !output->text.failed; sent += PIECE_BYTES) {
		drop_stalled_clients();
		join_senders(output);
		if (socket_send_wait(fd, output->text.bytes + sent, MIN(length - sent, PIECE_BYTES),
				     NULL, 0, WAIT_FOREVER))
			output->text.failed = true;
		leave_senders(output);
	}
	if (output->text.failed && fd >= 0)
		shutdown(fd, SHUT_RDWR);
	if (output->text.failed || length == output->text.length) {
		bool failed = output->text.failed;

		rpc_text_free(&output->text);
		*output = (struct rpc_output){.text.failed = failed};
	} else {
		rpc_text_drop(&output->text, length);
	}
}

void rpc_output_spill_wait(struct rpc_output *output, int fd)
{
	size_t length = output->text.length;

	if (length < PIECE_BYTES)
		return;
	/* Clients try to parse all that they have whenever it ends in a bracket. */
	while (length && strchr("]}", output->text.bytes[length - 1]))
		length--;
	send_wait(output, fd, length);
}

void rpc_output_send_wait(struct rpc_output *output, int fd)
{
	send_wait(output, fd, output->text.length);
}
