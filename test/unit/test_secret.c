/* Memory for keys, and the files that they come from. */
#include "support/test.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <penstock/secret.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_left_out_of_dumps(const void *address)
{
	FILE *maps = fopen("/proc/self/smaps", "r");
	bool is_inside = false, is_left_out = false;
	char line[512], *rest;

	while (fgets(line, sizeof(line), maps)) {
		uintptr_t start = strtoul(line, &rest, 16);

		if (*rest == '-')
			is_inside = start <= (uintptr_t)address &&
				    (uintptr_t)address < strtoul(rest + 1, NULL, 16);
		else if (is_inside && !strncmp(line, "VmFlags:", 8))
			is_left_out = strstr(line, " dd");
	}
	fclose(maps);
	return is_left_out;
}

TEST(secrets_and_what_openssl_allocates_are_in_no_dump)
{
	AUTO_FREE char *plain = zalloc(10);
	AUTO_SECRET char *small = secret_alloc(10), *large = secret_alloc(MiB);
	char *theirs = OPENSSL_strdup("key");

	theirs = OPENSSL_realloc(theirs, 100000);
	CHECK_TEXT(theirs, "key");
	CHECK(!is_left_out_of_dumps(plain));
	CHECK(is_left_out_of_dumps(small) && is_left_out_of_dumps(large));
	CHECK(is_left_out_of_dumps(theirs));
	OPENSSL_free(theirs);
}

TEST(blocks_come_wiped_and_do_not_overlap)
{
	struct secret *held[64] = {0};

	for (unsigned round = 0; round < 2000; round++) {
		unsigned i = random_below(ARRAY_SIZE(held));

		for (size_t at = 0; held[i] && at < held[i]->length; at++)
			CHECK_EQ(held[i]->bytes[at], i + 1);
		secret_free(held[i]);
		held[i] = secret_new(NULL, random_below(BIT(random_below(17))));
		CHECK(bytes_are_zero(held[i]->bytes, held[i]->length + 1));
		memset(held[i]->bytes, (int)i + 1, held[i]->length);
	}
}

static void write_key(const char *text, mode_t mode)
{
	int fd = open("key", O_WRONLY | O_CREAT | O_TRUNC, 0600);

	CHECK_EQ(write(fd, text, strlen(text)), strlen(text));
	CHECK_EQ(fchmod(fd, mode), 0);
	close(fd);
}

static void check_refused(const char *path, int code, const char *words)
{
	struct secret *secret;
	struct error err;

	CHECK_EQ(secret_read_file_wait(path, 16, &secret, &err), code);
	CHECK_CONTAINS(err.message, words);
	CHECK(!secret && !strstr(err.message, "sesame"));
}

TEST(a_file_is_read_as_it_is_or_refused_with_the_reason)
{
	AUTO_SECRET struct secret *secret = NULL;

	check_refused("key", -ENOENT, "cannot open");
	CHECK_EQ(mkfifo("fifo", 0600), 0);
	check_refused("fifo", -EINVAL, "not a regular file");
	write_key("", 0600);
	check_refused("key", -EINVAL, "empty");
	write_key("sesame", 0644);
	check_refused("key", -EPERM, "chmod 600");
	write_key("sesame sesame sesame", 0600);
	check_refused("key", -EFBIG, "more than 16 bytes");
	write_key("\xef\xbb\xbfsesame\r\n", 0440);
	CHECK_EQ(secret_read_file_wait("key", 16, &secret, NULL), 0);
	CHECK_EQ(secret->length, 11);
	secret_trim(secret);
	CHECK_TEXT((char *)secret->bytes, "sesame");
	CHECK_EQ(secret->length, 6);
}
