/*
 * The messages between the two daemons: a header, JSON text, raw bytes, and then descriptors in
 * batches, each batch with one byte. The text refers to a descriptor by its number and to bytes by
 * their offset and count, both counted from the start of the conversation.
 */
#include "internal.h"

#include <fcntl.h>
#include <penstock/socket_rights.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAGIC 0x4f545350 /* "PSTO" */
#define MAX_TEXT_BYTES (256 * MiB)
#define MAX_RAW_BYTES (64 * GiB)
#define MAX_FDS (UINT32_C(1) << 20)
#define LEAST_ROOM_BYTES (64 * KiB)
#define FAILURE_SEND_US 100000

struct header {
	uint32_t magic, fd_count;
	uint64_t text_size, raw_size;
};

static struct {
	int fd;
	struct error failure;

	struct room text, given_bytes, given_fds;
	uint64_t sent_bytes, sent_fds;
	bool is_amid_message;

	struct list parcels;
	struct room received_fds;
	uint64_t received_bytes;
} wire = {.fd = -1, .parcels = LIST_INIT(wire.parcels)};

static void note_failure(int code, const char *what)
{
	if (!wire.failure.code)
		error_set(&wire.failure, code, "%s: %s", what, strerror(-code));
}

int wire_check(struct error *err)
{
	if (wire.failure.code)
		*err = wire.failure;
	return wire.failure.code;
}

/* Rooms. */

/* Returns where the added bytes begin, or NULL. */
static void *room_extend(struct room *room, size_t count)
{
	if (!room->bytes || count > room->size - room->used) {
		size_t size =
			round_up(MAX(2 * room->size, room->used + count + 1), LEAST_ROOM_BYTES);
		char *bytes = room->bytes ? mremap(room->bytes, room->size, size, MREMAP_MAYMOVE)
					  : mmap(NULL, size, PROT_READ | PROT_WRITE,
						 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (bytes == MAP_FAILED) {
			note_failure(-errno, "cannot make room for the description");
			return NULL;
		}
		madvise(bytes, size, MADV_DONTDUMP);
		room->bytes = bytes;
		room->size = size;
	}
	room->used += count;
	return room->bytes + room->used - count;
}

static int room_append(const char *bytes, size_t count, void *room)
{
	char *place = room_extend(room, count);

	if (place && count)
		memcpy(place, bytes, count);
	return place ? 0 : -1;
}

static void room_free(struct room *room)
{
	if (room->bytes)
		munmap(room->bytes, room->size);
	*room = (struct room){0};
}

static size_t fd_count(const struct room *room)
{
	return room->used / sizeof(int);
}

static int *fd_at(const struct room *room, size_t index)
{
	return (int *)(void *)room->bytes + index;
}

static void close_fds(struct room *room)
{
	for (size_t i = 0; i < fd_count(room); i++)
		close_fd(fd_at(room, i));
	room->used = 0;
}

void wire_open(int fd)
{
	wire = (typeof(wire)){.fd = fd, .parcels = LIST_INIT(wire.parcels)};
}

void wire_close(void)
{
	struct parcel *parcel;

	list_for_each_safe(parcel, &wire.parcels, link)
		parcel_free(&parcel);
	close_fds(&wire.given_fds);
	close_fds(&wire.received_fds);
	room_free(&wire.given_fds);
	room_free(&wire.received_fds);
	room_free(&wire.given_bytes);
	room_free(&wire.text);
	wire.fd = -1;
}

/* Sending. */

static int duplicate(int fd)
{
	int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);

	if (copy < 0)
		note_failure(-errno, "cannot copy a descriptor");
	return copy;
}

json_t *take_over_give_fd(int fd)
{
	int copy = fd < 0 ? -1 : duplicate(fd);

	if (copy >= 0 && !room_append((const char *)&copy, sizeof(copy), &wire.given_fds))
		return json_integer((json_int_t)(wire.sent_fds + fd_count(&wire.given_fds) - 1));
	close_fd(&copy);
	return json_null();
}

json_t *take_over_give_bytes(const void *bytes, size_t size)
{
	struct room *room = &wire.given_bytes;

	/* So that the successor can use a structure where it lies. */
	room_extend(room, -room->used % _Alignof(max_align_t));

	uint64_t offset = wire.sent_bytes + room->used;

	room_append(bytes, size, room);
	return json_pack("[II]", (json_int_t)offset, (json_int_t)size);
}

static int send_fds_wait(uint64_t timeout_us)
{
	size_t count = fd_count(&wire.given_fds);
	int rc = 0;

	for (size_t i = 0; i < count && !rc; i += SOCKET_MAX_FDS)
		rc = socket_send_wait(wire.fd, "", 1, fd_at(&wire.given_fds, i),
				      MIN(count - i, SOCKET_MAX_FDS), timeout_us);
	wire.sent_fds += count;
	close_fds(&wire.given_fds);
	return rc;
}

/* Leaves the header and the text in `text`. */
static int encode(json_t *message, struct header header, struct room *text)
{
	text->used = 0;

	bool is_whole = room_extend(text, sizeof(header)) &&
			!json_dump_callback(message, room_append, text, JSON_COMPACT);

	json_decref(message);
	if (!is_whole)
		return -ENOMEM;
	header.magic = MAGIC;
	header.text_size = text->used - sizeof(header);
	memcpy(text->bytes, &header, sizeof(header));
	return 0;
}

int wire_send_wait(json_t *message, uint64_t timeout_us)
{
	struct room *raw = &wire.given_bytes;
	struct header header = {.fd_count = fd_count(&wire.given_fds), .raw_size = raw->used};
	int rc = encode(message, header, &wire.text);

	if (rc)
		return rc;
	wire.is_amid_message = true;
	rc = socket_send_wait(wire.fd, wire.text.bytes, wire.text.used, NULL, 0, timeout_us);
	rc = rc ?: socket_send_wait(wire.fd, raw->bytes, raw->used, NULL, 0, timeout_us);
	rc = rc ?: send_fds_wait(timeout_us);
	wire.sent_bytes += raw->used;
	raw->used = 0;
	wire.is_amid_message = rc;
	return rc;
}

/* On a descriptor of its own, since another fiber may be waiting to receive. */
void wire_send_failure_wait(const struct error *err)
{
	char why[TEXT_ESCAPE_GROWTH * sizeof(err->message)];
	struct room text = {0};
	int fd = wire.is_amid_message || wire.fd < 0 ? -1 : duplicate(wire.fd);

	text_escape(why, sizeof(why), err->message);
	wire.is_amid_message = true;
	if (fd >= 0 && !encode(json_pack("{ss ss sb}", "say", "failed", "why", why, "again",
					 err->code == -EAGAIN),
			       (struct header){0}, &text))
		socket_send_wait(fd, text.bytes, text.used, NULL, 0, FAILURE_SEND_US);
	room_free(&text);
	close_fd(&fd);
}

/* Receiving. */

void parcel_free(struct parcel **place)
{
	struct parcel *parcel = *place;

	if (!parcel)
		return;
	*place = NULL;
	list_remove(&parcel->link);
	json_decref(parcel->json);
	room_free(&parcel->room);
	free(parcel);
}

static int receive_into_wait(struct room *room, size_t size, uint64_t timeout_us)
{
	char *place = size ? room_extend(room, size) : NULL;

	if (!place)
		return size ? -ENOMEM : 0;
	return socket_receive_wait(wire.fd, place, size, NULL, NULL, 0, timeout_us);
}

static int receive_fds_wait(size_t count, uint64_t timeout_us)
{
	int rc = 0;

	while (count && !rc) {
		int fds[SOCKET_MAX_FDS];
		unsigned expected = MIN(count, SOCKET_MAX_FDS), got = 0;
		char byte;

		rc = socket_receive_wait(wire.fd, &byte, 1, fds, &got, expected, timeout_us);
		if (room_append((const char *)fds, got * sizeof(int), &wire.received_fds)) {
			peer_fds_close_wait(fds, got);
			return -ENOMEM;
		}
		rc = rc ?: got == expected ? 0 : -EPROTO;
		count -= got;
	}
	return rc;
}

static int receive_parcel_wait(struct parcel *parcel, uint64_t timeout_us)
{
	struct header header;
	int rc = socket_receive_wait(wire.fd, &header, sizeof(header), NULL, NULL, 0, timeout_us);

	if (rc)
		return rc;
	if (header.magic != MAGIC || header.text_size > MAX_TEXT_BYTES ||
	    header.raw_size > MAX_RAW_BYTES || header.fd_count > MAX_FDS)
		return -EPROTO;
	parcel->first_byte = wire.received_bytes;
	wire.received_bytes += header.raw_size;
	wire.text.used = 0;
	rc = receive_into_wait(&wire.text, header.text_size, timeout_us);
	rc = rc ?: receive_into_wait(&parcel->room, header.raw_size, timeout_us);
	rc = rc ?: receive_fds_wait(header.fd_count, timeout_us);
	if (!rc && wire.text.used)
		parcel->json = json_loadb(wire.text.bytes, wire.text.used, 0, NULL);
	return rc ?: json_is_object(parcel->json) ? 0 : -EPROTO;
}

static int explain(const char *peer, int rc, struct error *err)
{
	switch (rc) {
	case -ECONNRESET:
		return error_set(err, rc, "%s has gone", peer);
	case -ETIMEDOUT:
		return error_set(err, rc, "%s does not answer", peer);
	case -EPROTO:
	case -EMSGSIZE:
		return error_set(err, -EPROTO, "%s has sent a message that makes no sense", peer);
	}
	return error_set(err, rc, "cannot hear from %s: %s", peer, strerror(-rc));
}

int wire_receive_wait(const char *peer, uint64_t timeout_us, struct parcel **received,
		      struct error *err)
{
	struct parcel *parcel = zalloc(sizeof(*parcel));
	int rc = receive_parcel_wait(parcel, timeout_us);

	if (rc)
		rc = explain(peer, rc, err);
	else if (parcel_says(parcel, "failed"))
		rc = error_set(err,
			       json_is_true(json_object_get(parcel->json, "again")) ? -EAGAIN
										    : -ECANCELED,
			       "%s says: %s", peer,
			       json_string_value(json_object_get(parcel->json, "why")) ?: "");
	if (rc) {
		parcel_free(&parcel);
		return rc;
	}
	list_append(&wire.parcels, &parcel->link);
	*received = parcel;
	return 0;
}

int take_over_fd(const json_t *value)
{
	if (!value || json_is_null(value))
		return -1;
	if (json_is_integer(value) &&
	    (uint64_t)json_integer_value(value) < fd_count(&wire.received_fds))
		return duplicate(*fd_at(&wire.received_fds, json_integer_value(value)));
	note_failure(-EPROTO, "the description names a descriptor that did not come");
	return -1;
}

const void *take_over_bytes(const json_t *value, size_t *size)
{
	const struct parcel *parcel;
	json_int_t offset, count;

	*size = 0;
	if (!value)
		return NULL;
	if (!json_unpack((json_t *)value, "[II]", &offset, &count)) {
		if (!count)
			return "";
		list_for_each(parcel, &wire.parcels, link) {
			if (range_fits(offset - parcel->first_byte, count, parcel->room.used)) {
				*size = count;
				return parcel->room.bytes + (offset - parcel->first_byte);
			}
		}
	}
	note_failure(-EPROTO, "the description names bytes that did not come");
	return NULL;
}

void take_over_copy_bytes(const json_t *value, void *to, size_t size)
{
	size_t count;
	const void *bytes = take_over_bytes(value, &count);

	if (bytes && count == size)
		memcpy(to, bytes, size);
	else if (bytes)
		note_failure(-EPROTO, "the description has a field of another size");
}

bool token_take(int fd)
{
	uint64_t value;

	return read(fd, &value, sizeof(value)) == sizeof(value);
}
