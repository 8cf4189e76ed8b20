/* A key's file. It is taken exactly when it has 64 or 128 digits, and the key is those. */
#include "module/bdev/crypto/keys.h"
#include "support/fuzz.h"

#include <ctype.h>
#include <fcntl.h>
#include <penstock/rpc_runtime.h>
#include <string.h>
#include <unistd.h>

#define MAX_RUNS 12
#define MAX_RUN_BYTES 64

/* Runs of digits, of white space and of anything. */
static size_t make_text(struct fuzz_input *input, char *text)
{
	static const char *const alphabets[] = {"0123456789abcdefABCDEF", " \t\r\n", NULL};
	size_t length = 0;

	for (uint64_t runs = fuzz_below(input, MAX_RUNS); runs--;) {
		const char *alphabet = alphabets[fuzz_below(input, ARRAY_SIZE(alphabets))];

		for (uint64_t count = fuzz_below(input, MAX_RUN_BYTES + 1); count--;)
			text[length++] = (char)(alphabet ? (uint8_t)alphabet[fuzz_below(
								   input, strlen(alphabet))]
							 : fuzz_number(input, 1));
	}
	return length;
}

void fuzz_one_wait(struct fuzz_input *input)
{
	char text[MAX_RUNS * MAX_RUN_BYTES + 1] = {0}, digits[sizeof(text)] = {0};
	size_t length = make_text(input, text), count = 0;
	AUTO_FREE char *path = string_printf("%s/key", fuzz_folder());
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	FUZZ_CHECK(fd >= 0 && write(fd, text, length) == (ssize_t)length);
	close(fd);
	for (size_t i = strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3; i < length; i++)
		if (!isspace((unsigned char)text[i]))
			digits[count++] = (char)tolower((unsigned char)text[i]);

	bool is_sound =
		(count == 64 || count == 128) && strspn(digits, "0123456789abcdef") == count;
	json_auto_t *params =
		json_pack("{ss ss ss}", "name", "k", "cipher", "AES_XTS", "key_file", path);
	json_auto_t *result = NULL;
	struct error err;

	FUZZ_CHECK(!rpc_call_wait("accel_crypto_key_create", params, &result, &err) == is_sound);
	unlink(path);
	if (!is_sound)
		return;

	const struct secret *key = crypto_key_find("k")->secret;

	hex_encode(text, key->bytes, key->length);
	FUZZ_CHECK(!strcmp(text, digits));
	fuzz_rpc_wait("accel_crypto_key_destroy", "{\"key_name\":\"k\"}");
}
