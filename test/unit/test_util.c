/* Errors, pools, scatter-gather lists and the log. */
#include "support/test.h"

#include <fcntl.h>
#include <penstock/iov.h>
#include <penstock/log.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

LOG_FLAG(topic)

TEST(errors_take_prefixes_and_end_on_a_whole_character)
{
	struct error err;

	CHECK_EQ(error_set(NULL, -EIO, "unheard"), -EIO);
	CHECK_EQ(error_set(&err, -ENOSPC, "%d left", 0), -ENOSPC);
	CHECK_EQ(error_prefix(&err, "disk %s", "a"), -ENOSPC);
	CHECK_TEXT(err.message, "disk a: 0 left");
	for (int fits = 0; fits <= 3; fits++) {
		int padding = sizeof(err.message) - 1 - fits;

		error_set(&err, -EIO, "%*s\xe2\x82\xac.", padding, "");
		CHECK_EQ(strlen(err.message), padding + (fits == 3 ? 3 : 0));
	}
}

TEST(a_pool_hands_out_the_last_put_and_then_runs_dry)
{
	void *memory[2];
	struct pool pool;

	pool_init(&pool, memory, sizeof(memory[0]), 2);
	pool_put(&pool, pool_get(&pool));
	CHECK(pool_get(&pool) == &memory[0]);
	CHECK(pool_get(&pool) == &memory[1]);
	CHECK(!pool_get(&pool));
}

TEST(a_list_of_buffers_acts_like_one_buffer)
{
	for (int round = 0; round < 2000; round++) {
		char memory[6][16], flat[96], other[128], got[128];
		unsigned count = random_below(7), used;
		struct iovec iov[6], slice[6];
		size_t total = 0, skip = random_below(60), length = random_below(60), inside;

		random_fill(memory, sizeof(memory));
		random_fill(other, sizeof(other));
		for (unsigned i = 0; i < count; total += iov[i++].iov_len) {
			iov[i] = (struct iovec){memory[i], random_below(17)};
			memcpy(flat + total, memory[i], iov[i].iov_len);
		}
		inside = skip < total ? MIN(length, total - skip) : 0;
		CHECK_EQ(iov_gather(iov, count, skip, got, length), inside);
		CHECK_BYTES(got, flat + skip, inside);
		used = iov_slice(iov, count, skip, length, slice);
		for (unsigned i = 0; i < used; i++)
			CHECK(slice[i].iov_len > 0);
		CHECK_EQ(iov_gather(slice, used, 0, got, SIZE_MAX), inside);
		CHECK_BYTES(got, flat + skip, inside);

		if (round % 2) {
			CHECK_EQ(iov_scatter(iov, count, skip, other, length), inside);
			memcpy(flat + skip, other, inside);
		} else {
			CHECK_EQ(iov_zero(iov, count, skip, length), inside);
			memset(flat + skip, 0, inside);
		}
		iov_gather(iov, count, 0, got, total);
		CHECK_BYTES(got, flat, total);
	}
}

static int log_pipe[2];

static void capture_log(void)
{
	CHECK_EQ(pipe2(log_pipe, O_NONBLOCK), 0);
	CHECK_EQ(dup2(log_pipe[1], STDERR_FILENO), STDERR_FILENO);
}

static const char *take_log(void)
{
	static char text[8192];
	ssize_t length = read(log_pipe[0], text, sizeof(text) - 1);

	text[MAX(length, 0)] = '\0';
	return text;
}

TEST(the_log_escapes_and_filters)
{
	capture_log();
	errno = EXDEV;
	log_warning("a\n\x1b\xc2\x9b\x9b\xc3\xa9\xe2\x1b");
	CHECK_EQ(errno, EXDEV);
	CHECK_CONTAINS(take_log(), "warning: a\\x0a\\x1b\\xc2\\x9b\\x9b\xc3\xa9\\xe2\\x1b\n");
	log_info("quiet");
	log_debug(topic, "quiet");
	CHECK_TEXT(take_log(), "");
	CHECK_EQ(log_set_flag("nothing", true), -ENOENT);
	CHECK_EQ(log_set_flag("topic", true), 0);
	log_debug(topic, "loud");
	CHECK_CONTAINS(take_log(), "topic: loud\n");
}

TEST(a_limited_message_says_how_many_were_dropped)
{
	struct log_limit limit = {0};
	char wanted[64];

	capture_log();
	for (int i = 0; i < 50; i++)
		log_limited(&limit, LOG_LEVEL_ERROR, "number %d", i);
	CHECK_CONTAINS(take_log(), "number 4\n");
	CHECK(limit.dropped > 30);
	snprintf(wanted, sizeof(wanted), "later (%u like it were dropped)", limit.dropped);
	limit.next_ms = 0;
	log_limited(&limit, LOG_LEVEL_ERROR, "later");
	CHECK_CONTAINS(take_log(), wanted);
}
