/*
 * The fixed newstyle handshake, in the connection's fiber.
 *
 * An export can go during any wait, and a client can take its time over reading. So each option's
 * replies are put together at once, and sent afterwards with no export held or locked.
 */
#include "nbd.h"
#include "wire.h"

#include <endian.h>
#include <penstock/env.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#define TIMEOUT_S 10 /* for all of it */
#define MAX_OPTION_BYTES (64 * KiB)
#define MAX_INPUT_BYTES (sizeof(struct nbd_option) + MAX_OPTION_BYTES)
#define EXPORT_NAME_PADDING 124

static const char *const context_names[NBD_CONTEXT_COUNT] = {
	[NBD_CONTEXT_ALLOCATION] = "base:allocation",
	[NBD_CONTEXT_CHANGED] = "qemu:dirty-bitmap:changed",
};

/* Bytes from the client, which end in no zero. */
struct text {
	const char *bytes;
	size_t length;
};

struct nbd_handshake {
	int fd;
	struct nbd_catalog *catalog;
	struct list link;
	uint64_t deadline_ticks;
	bool has_greeted, has_flags, no_zeroes;
	bool is_at_rest; /* it waits for its client */
	struct nbd_terms terms;
	char *contexts_export; /* the one for which the contexts were chosen */

	/* The option that is being answered. */
	uint32_t option;
	struct text unread;
	bool is_malformed;
	FILE *replies;

	struct nbd_connection *connection; /* the outcome */
	bool is_over;

	/* The client's flags, or an option, as far as they have come. */
	size_t input_length;
	char input[];
};

/* Reading an option. Past its end everything is empty, and `is_malformed` is set. */

static struct text take(struct nbd_handshake *handshake, size_t length)
{
	struct text *unread = &handshake->unread, taken = {unread->bytes, length};

	if (length > unread->length) {
		handshake->is_malformed = true;
		taken.length = 0;
	}
	*unread = (struct text){unread->bytes + taken.length, unread->length - taken.length};
	return taken;
}

static uint32_t take_number(struct nbd_handshake *handshake, size_t size)
{
	struct text text = take(handshake, size);
	uint32_t number = 0;

	for (size_t i = 0; i < text.length; i++)
		number = number << 8 | (uint8_t)text.bytes[i];
	return number;
}

static struct text take_string(struct nbd_handshake *handshake)
{
	return take(handshake, take_number(handshake, sizeof(uint32_t)));
}

static bool begins(const char *string, struct text text)
{
	return text.length <= strlen(string) && !memcmp(string, text.bytes, text.length);
}

static bool equals(const char *string, struct text text)
{
	return begins(string, text) && !string[text.length];
}

/* Replies. */

static void put(struct nbd_handshake *handshake, const void *bytes, size_t length)
{
	fwrite(bytes, 1, length, handshake->replies);
}

static void reply(struct nbd_handshake *handshake, uint32_t type, const void *fixed,
		  size_t fixed_length, const char *string)
{
	struct nbd_option_reply header = {htobe64(NBD_OPTION_REPLY_MAGIC),
					  htobe32(handshake->option), htobe32(type),
					  htobe32(fixed_length + strlen(string))};

	put(handshake, &header, sizeof(header));
	put(handshake, fixed, fixed_length);
	put(handshake, string, strlen(string));
}

static void conclude(struct nbd_handshake *handshake, uint32_t type, const char *message)
{
	reply(handshake, type, "", 0, message);
}

static void reply_named(struct nbd_handshake *handshake, uint32_t type, uint32_t number,
			const char *name)
{
	reply(handshake, type, &(uint32_t){htobe32(number)}, sizeof(number), name);
}

/* Refuses the option unless all of it has been read, and no more. */
static bool check_form(struct nbd_handshake *handshake)
{
	bool is_good = !handshake->is_malformed && !handshake->unread.length;

	if (!is_good)
		conclude(handshake, NBD_REP_ERR_INVALID,
			 "the option's length does not fit its contents");
	return is_good;
}

/* Exports. */

static struct nbd_export *find(const struct nbd_handshake *handshake, struct text name,
			       struct error *err)
{
	const struct nbd_catalog *catalog = handshake->catalog;
	struct nbd_export *export = catalog->next(catalog, NULL);

	while (export && !equals(export->name, name))
		export = catalog->next(catalog, export);
	if (!export)
		error_set(err, -ENOENT,
			  "this socket has no export of that name; nbdinfo --list shows them");
	return export;
}

static int connect_wait(struct nbd_handshake *handshake, struct nbd_export *export,
			struct error *err)
{
	if (!handshake->contexts_export || strcmp(handshake->contexts_export, export->name))
		handshake->terms.contexts = 0;
	ref_lock_wait(&export->ref);
	handshake->connection =
		nbd_connection_open_wait(export, handshake->fd, &handshake->terms, err);
	ref_unlock(&export->ref);
	handshake->is_over = handshake->connection;
	return handshake->connection ? 0 : err->code;
}

static struct nbd_export_info export_info(const struct nbd_terms *terms)
{
	return (struct nbd_export_info){htobe64(terms->size),
					htobe16(nbd_transmission_flags(terms))};
}

/* Options. */

/* The protocol has no way to refuse this one but to hang up. */
static int export_name_wait(struct nbd_handshake *handshake, struct error *err)
{
	static const uint8_t padding[EXPORT_NAME_PADDING];
	struct nbd_export *export = find(handshake, handshake->unread, err);

	if (!export || connect_wait(handshake, export, err))
		return err->code;

	struct nbd_export_info info = export_info(&handshake->terms);

	put(handshake, &info, sizeof(info));
	put(handshake, padding, handshake->no_zeroes ? 0 : sizeof(padding));
	return 0;
}

static void list(struct nbd_handshake *handshake)
{
	const struct nbd_catalog *catalog = handshake->catalog;

	if (!check_form(handshake))
		return;
	for (struct nbd_export *export = NULL; (export = catalog->next(catalog, export));)
		reply_named(handshake, NBD_REP_SERVER, strlen(export->name), export->name);
	conclude(handshake, NBD_REP_ACK, "");
}

static void describe(struct nbd_handshake *handshake)
{
	const struct nbd_terms *terms = &handshake->terms;
	struct PACKED {
		uint16_t type;
		struct nbd_export_info info;
	} export = {htobe16(NBD_INFO_EXPORT), export_info(terms)};
	struct PACKED {
		uint16_t type;
		struct nbd_block_size_info info;
	} sizes = {htobe16(NBD_INFO_BLOCK_SIZE),
		   {htobe32(1), htobe32(terms->preferred_size), htobe32(NBD_MAX_PAYLOAD)}};

	reply(handshake, NBD_REP_INFO, &export, sizeof(export), "");
	reply(handshake, NBD_REP_INFO, &sizes, sizeof(sizes), "");
	conclude(handshake, NBD_REP_ACK, "");
}

/* Every client gets the same information, whatever it has asked for. */
static void info_or_go_wait(struct nbd_handshake *handshake)
{
	struct text name = take_string(handshake);
	struct error err;

	take(handshake, take_number(handshake, sizeof(uint16_t)) * sizeof(uint16_t));
	if (!check_form(handshake))
		return;

	struct nbd_export *export = find(handshake, name, &err);

	if (!export || nbd_export_offer(export, &handshake->terms, &err))
		conclude(handshake, NBD_REP_ERR_UNKNOWN, err.message);
	else if (handshake->option == NBD_OPT_GO && connect_wait(handshake, export, &err))
		conclude(handshake, NBD_REP_ERR_POLICY, err.message);
	else
		describe(handshake);
}

static void structured_reply(struct nbd_handshake *handshake)
{
	if (!check_form(handshake))
		return;
	handshake->terms.structured = true;
	conclude(handshake, NBD_REP_ACK, "");
}

/* In a listing, a query that ends in a colon stands for all that it begins, and none for all. */
static unsigned take_queries(struct nbd_handshake *handshake, bool lists)
{
	uint32_t count = take_number(handshake, sizeof(count));
	unsigned contexts = lists && !count ? BIT(NBD_CONTEXT_COUNT) - 1 : 0;

	while (count-- && !handshake->is_malformed) {
		struct text query = take_string(handshake);
		bool is_wild = lists && query.length && query.bytes[query.length - 1] == ':';

		for (enum nbd_context context = 0; context < NBD_CONTEXT_COUNT; context++)
			if ((is_wild ? begins : equals)(context_names[context], query))
				contexts |= BIT(context);
	}
	return contexts;
}

static void meta_contexts(struct nbd_handshake *handshake)
{
	bool sets = handshake->option == NBD_OPT_SET_META_CONTEXT;
	struct text name = take_string(handshake);
	unsigned contexts = take_queries(handshake, !sets);
	struct error err;
	const struct nbd_export *export = find(handshake, name, &err);

	if (sets)
		handshake->terms.contexts = 0;
	if (!check_form(handshake))
		return;
	if (sets && !handshake->terms.structured) {
		conclude(handshake, NBD_REP_ERR_INVALID, "ask for structured replies first");
		return;
	}
	if (!export) {
		conclude(handshake, NBD_REP_ERR_UNKNOWN, err.message);
		return;
	}
	if (!export->changed_since)
		contexts &= ~BIT(NBD_CONTEXT_CHANGED);
	for (enum nbd_context context = 0; context < NBD_CONTEXT_COUNT; context++)
		if (contexts & BIT(context))
			reply_named(handshake, NBD_REP_META_CONTEXT, sets ? context : 0,
				    context_names[context]);
	conclude(handshake, NBD_REP_ACK, "");
	if (sets) {
		handshake->terms.contexts = contexts;
		free(handshake->contexts_export);
		handshake->contexts_export = string_copy(export->name);
	}
}

static int answer_wait(struct nbd_handshake *handshake, struct error *err)
{
	switch (handshake->option) {
	case NBD_OPT_EXPORT_NAME:
		return export_name_wait(handshake, err);
	case NBD_OPT_ABORT:
		conclude(handshake, NBD_REP_ACK, "");
		handshake->is_over = true;
		break;
	case NBD_OPT_LIST:
		list(handshake);
		break;
	case NBD_OPT_INFO:
	case NBD_OPT_GO:
		info_or_go_wait(handshake);
		break;
	case NBD_OPT_STRUCTURED_REPLY:
		structured_reply(handshake);
		break;
	case NBD_OPT_LIST_META_CONTEXT:
	case NBD_OPT_SET_META_CONTEXT:
		meta_contexts(handshake);
		break;
	default:
		conclude(handshake, NBD_REP_ERR_UNSUP, "the server does not have this option");
	}
	return 0;
}

/* The conversation. */

static uint64_t time_left_us(const struct nbd_handshake *handshake)
{
	uint64_t now_ticks = env_ticks();

	return env_ticks_to_ns(MAX(handshake->deadline_ticks, now_ticks) - now_ticks) / 1000;
}

static int explain(int rc, struct error *err)
{
	if (rc == -ETIMEDOUT)
		return error_set(err, rc, "its handshake took more than %d s", TIMEOUT_S);
	return rc ? error_set(err, rc, "its handshake failed: %s", strerror(-rc)) : 0;
}

static size_t readable_bytes(int fd)
{
	int count = 0;

	return ioctl(fd, FIONREAD, &count) ? 0 : count;
}

/* This is where a take-over finds it, with all that it knows in its structure. */
static int await_client_wait(struct nbd_handshake *handshake)
{
	int events = POLLIN;

	handshake->is_at_rest = true;
	condition_broadcast(&handshake->catalog->came_to_rest);
	if (!readable_bytes(handshake->fd))
		events = fd_wait(handshake->fd, POLLIN, time_left_us(handshake));
	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	handshake->is_at_rest = false;
	return events && time_left_us(handshake) ? MIN(events, 0) : -ETIMEDOUT;
}

/* Returns when `input` has at least that many bytes. */
static int receive_wait(struct nbd_handshake *handshake, size_t length, struct error *err)
{
	int rc = 0;

	while (handshake->input_length < length && !(rc = await_client_wait(handshake))) {
		size_t count = MAX(readable_bytes(handshake->fd), 1); /* 1 finds a hang-up */

		count = MIN(count, length - handshake->input_length);
		if ((rc = socket_receive_wait(handshake->fd,
					      handshake->input + handshake->input_length, count,
					      NULL, NULL, 0, time_left_us(handshake))))
			break;
		handshake->input_length += count;
	}
	return explain(rc, err);
}

static int send_wait(struct nbd_handshake *handshake, const void *from, size_t length,
		     struct error *err)
{
	return explain(
		socket_send_wait(handshake->fd, from, length, NULL, 0, time_left_us(handshake)),
		err);
}

static int greet_wait(struct nbd_handshake *handshake, struct error *err)
{
	uint32_t ours = NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES, theirs;
	struct nbd_greeting greeting = {htobe64(NBD_GREETING_MAGIC), htobe64(NBD_OPTION_MAGIC),
					htobe16(ours)};

	if (!handshake->has_greeted && send_wait(handshake, &greeting, sizeof(greeting), err))
		return err->code;
	handshake->has_greeted = true;
	if (receive_wait(handshake, sizeof(theirs), err))
		return err->code;
	memcpy(&theirs, handshake->input, sizeof(theirs));
	handshake->input_length = 0;
	if (be32toh(theirs) & ~ours)
		return error_set(err, -EPROTO, "it has set a flag that was not offered");
	handshake->no_zeroes = be32toh(theirs) & NBD_FLAG_NO_ZEROES;
	handshake->has_flags = true;
	return 0;
}

static int serve_option_wait(struct nbd_handshake *handshake, struct error *err)
{
	struct nbd_option header;

	if (receive_wait(handshake, sizeof(header), err))
		return err->code;
	memcpy(&header, handshake->input, sizeof(header));

	size_t length = be32toh(header.length), replies_length = 0;

	if (be64toh(header.magic) != NBD_OPTION_MAGIC || length > MAX_OPTION_BYTES)
		return error_set(err, -EPROTO, "it sent something that is no option, or too long");

	AUTO_FREE char *replies = NULL;

	if (receive_wait(handshake, sizeof(header) + length, err))
		return err->code;
	handshake->input_length = 0;
	handshake->option = be32toh(header.type);
	handshake->unread = (struct text){handshake->input + sizeof(header), length};
	handshake->is_malformed = false;
	handshake->replies = open_memstream(&replies, &replies_length);
	if (!handshake->replies)
		return explain(-ENOMEM, err);

	int rc = answer_wait(handshake, err);

	if (ferror(handshake->replies) | fclose(handshake->replies))
		return explain(-ENOMEM, err);
	return rc ?: send_wait(handshake, replies, replies_length, err);
}

int nbd_handshake_wait(struct nbd_handshake *handshake, struct nbd_connection **connection,
		       struct error *err)
{
	int rc = handshake->has_flags ? 0 : greet_wait(handshake, err);

	while (!rc && !handshake->is_over)
		rc = serve_option_wait(handshake, err);
	*connection = handshake->connection;
	list_remove(&handshake->link);
	condition_broadcast(&handshake->catalog->came_to_rest);
	free(handshake->contexts_export);
	free(handshake);
	return rc;
}

/* A take-over, which is not the client's fault, so that its time begins again. */

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("has_flags", struct nbd_handshake, has_flags),
	TAKE_OVER_FIELD("no_zeroes", struct nbd_handshake, no_zeroes),
	TAKE_OVER_FIELD("structured", struct nbd_handshake, terms.structured),
	TAKE_OVER_FIELD("contexts", struct nbd_handshake, terms.contexts),
	{0},
};

struct nbd_handshake *nbd_handshake_create(int fd, struct nbd_catalog *catalog, const json_t *saved)
{
	struct nbd_handshake *handshake = zalloc(sizeof(*handshake) + MAX_INPUT_BYTES);
	const char *export = json_string_value(json_object_get(saved, "contexts_export"));
	size_t size;

	handshake->fd = fd;
	handshake->catalog = catalog;
	handshake->deadline_ticks = env_ticks() + TIMEOUT_S * env_ticks_per_second();
	list_append(&catalog->handshakes, &handshake->link);
	if (!saved)
		return handshake;
	handshake->has_greeted = true;
	handshake->contexts_export = export ? string_copy(export) : NULL;
	take_over_adopt_fields(fields, handshake, saved);
	take_over_bytes(json_object_get(saved, "input"), &size);
	handshake->input_length = MIN(size, MAX_INPUT_BYTES);
	take_over_copy_bytes(json_object_get(saved, "input"), handshake->input,
			     handshake->input_length);
	return handshake;
}

static bool are_at_rest(const struct nbd_catalog *catalog)
{
	const struct nbd_handshake *handshake;

	list_for_each(handshake, &catalog->handshakes, link)
		if (!handshake->is_at_rest)
			return false;
	return true;
}

int nbd_handshakes_hold_wait(struct nbd_catalog *catalog, struct error *err)
{
	while (!are_at_rest(catalog))
		if (condition_wait(&catalog->came_to_rest, take_over_time_left_us()))
			return error_set(err, -EAGAIN,
					 "an option of a handshake is being answered");
	return 0;
}

json_t *nbd_handshakes_save(const struct nbd_catalog *catalog)
{
	const struct nbd_handshake *handshake;
	json_t *all = json_array();

	list_for_each(handshake, &catalog->handshakes, link) {
		json_t *state = json_pack(
			"{so so ss*}", "socket", take_over_give_fd(handshake->fd), "input",
			take_over_give_bytes(handshake->input, handshake->input_length),
			"contexts_export", handshake->contexts_export);

		json_array_append_new(all, take_over_save_fields(fields, handshake, state));
	}
	return all;
}
