/*
 * Messages from the other daemon of a take-over, with any header and text. Besides the sanitizers'
 * checks: whatever a value refers to lies within what came, and reading comes to an end.
 */
#include "support/fuzz.h"

#include <lib/take_over/internal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_BYTES 512

struct fields {
	uint16_t number;
	char bytes[12];
};

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("number", struct fields, number),
	TAKE_OVER_FIELD("bytes", struct fields, bytes),
	{0},
};

static size_t make_text(struct fuzz_input *input, char *text)
{
	if (!fuzz_below(input, 4)) {
		size_t length = fuzz_below(input, MOST_BYTES);

		fuzz_bytes(input, text, length);
		return length;
	}

	const char *word = fuzz_below(input, 8) ? "next" : "failed";
	intmax_t values[4] = {0, 1, 0, 12};

	for (size_t i = 0; i < ARRAY_SIZE(values); i++)
		values[i] = (intmax_t)fuzz_mostly(input, values[i]);
	return snprintf(text, MOST_BYTES,
			"{\"say\":\"%s\",\"fd\":%jd,\"number\":%jd,\"bytes\":[%jd,%jd]}", word,
			values[0], values[1], values[2], values[3]);
}

static void send_message_wait(struct fuzz_input *input, int fd)
{
	static const char zeros[MOST_BYTES];
	char text[MOST_BYTES];
	size_t text_size = make_text(input, text), raw_size = fuzz_below(input, MOST_BYTES);
	int fds[2] = {STDERR_FILENO, STDERR_FILENO};
	unsigned fd_count = fuzz_below(input, ARRAY_SIZE(fds) + 1);
	uint32_t first[2];
	uint64_t sizes[2];

	first[0] = fuzz_mostly(input, 0x4f545350);
	first[1] = fuzz_mostly(input, fd_count);
	sizes[0] = fuzz_mostly(input, text_size);
	sizes[1] = fuzz_mostly(input, raw_size);
	socket_send_wait(fd, first, sizeof(first), NULL, 0, 0);
	socket_send_wait(fd, sizes, sizeof(sizes), NULL, 0, 0);
	socket_send_wait(fd, text, text_size, NULL, 0, 0);
	socket_send_wait(fd, zeros, raw_size, NULL, 0, 0);
	socket_send_wait(fd, zeros, fd_count > 0, fds, fd_count, 0);
}

static void use(const struct parcel *parcel)
{
	size_t size;
	const char *bytes = take_over_bytes(json_object_get(parcel->json, "bytes"), &size);
	int fd = take_over_fd(json_object_get(parcel->json, "fd"));
	const struct parcel *holder = parcel;
	bool is_within = !size;

	/* They lie in this message or an earlier one. */
	for (; !is_within; holder = container_of(holder->link.prev, struct parcel, link)) {
		is_within = range_fits(bytes - holder->room.bytes, size, holder->room.used);
		FUZZ_CHECK(is_within || holder->first_byte);
	}
	take_over_adopt_fields(fields, &(struct fields){0}, parcel->json);
	close_fd(&fd);
}

void fuzz_one_wait(struct fuzz_input *input)
{
	struct parcel *parcel;
	struct error err;
	int ends[2];

	FUZZ_CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
	for (unsigned count = fuzz_below(input, 4); count; count--)
		send_message_wait(input, ends[0]);
	close(ends[0]);
	wire_open(ends[1]);
	while (!wire_receive_wait("the fuzzer", WAIT_FOREVER, &parcel, &err))
		use(parcel);
	FUZZ_CHECK(*err.message);
	wire_close();
	close(ends[1]);
}
