#include "cipher.h"

#include <endian.h>
#include <string.h>

#define SECTOR_BYTES 512
#define SHA256_BYTES 32

static int is_secure(const void *data)
{
	(void)data;
	return true;
}

/* The library's memory holds the expanded keys. Nothing has used it yet. */
static CONSTRUCTOR void take_over_memory(void)
{
	gcry_set_allocation_handler(secret_alloc, secret_alloc, is_secure, secret_realloc,
				    secret_free);
}

static void start_library(void)
{
	static bool started;

	if (started)
		return;
	started = true;
	gcry_check_version(NULL);
	gcry_control(GCRYCTL_INITIALIZATION_FINISHED, 0);
}

int cipher_open(struct cipher *cipher, const struct secret *key, struct error *err)
{
	int algorithm = key->length == XTS_128_KEY_BYTES ? GCRY_CIPHER_AES128 : GCRY_CIPHER_AES256;

	start_library();

	gcry_error_t failure =
		gcry_cipher_open(&cipher->handle, algorithm, GCRY_CIPHER_MODE_XTS, 0)
			?: gcry_cipher_setkey(cipher->handle, key->bytes, key->length);

	if (!failure)
		return 0;
	cipher_close(cipher);
	return error_set(err, -EINVAL, "libgcrypt cannot set up AES-XTS: %s",
			 gcry_strerror(failure));
}

void cipher_close(struct cipher *cipher)
{
	gcry_cipher_close(cipher->handle);
	cipher->handle = NULL;
}

static gcry_error_t set_tweak(const struct cipher *cipher, uint64_t offset)
{
	uint64_t tweak[2] = {0};

	if (cipher->tweak == TWEAK_SPDK)
		tweak[1] = htole64(offset >> __builtin_ctz(cipher->block_size));
	else
		tweak[0] = htole64(offset / SECTOR_BYTES);
	return gcry_cipher_setiv(cipher->handle, tweak, sizeof(tweak));
}

void cipher_run(const struct cipher *cipher, enum direction direction, uint64_t offset, void *to,
		const void *from, size_t length)
{
	size_t size = cipher->block_size;
	__auto_type run = direction == ENCRYPT ? gcry_cipher_encrypt : gcry_cipher_decrypt;
	/* The library adds one to the tweak after each block. */
	bool tweaks_follow = cipher->tweak == TWEAK_PLAIN64 && size == SECTOR_BYTES;

	for (size_t at = 0; at < length; at += size) {
		gcry_error_t failure = at && tweaks_follow ? 0 : set_tweak(cipher, offset + at);

		if (!failure)
			failure = run(cipher->handle, (char *)to + at, size,
				      (const char *)from + at, size);
		assert(!failure); /* only wrong sizes can fail */
	}
}

void hex_encode(char *text, const uint8_t *bytes, size_t length)
{
	static const char digits[] = "0123456789abcdef";

	for (size_t i = 0; i < length; i++) {
		*text++ = digits[bytes[i] >> 4];
		*text++ = digits[bytes[i] & 0xf];
	}
	*text = '\0';
}

void cipher_fingerprint(const struct secret *key, const void *data, size_t length,
			char fingerprint[FINGERPRINT_SIZE])
{
	gcry_buffer_t parts[] = {
		{.data = (void *)key->bytes, .len = key->length},
		{.data = (void *)data, .len = length},
	};
	uint8_t digest[SHA256_BYTES];

	start_library();
	if (gcry_md_hash_buffers(GCRY_MD_SHA256, GCRY_MD_FLAG_HMAC, digest, parts,
				 ARRAY_SIZE(parts)))
		abort(); /* as zalloc() does */
	hex_encode(fingerprint, digest, FINGERPRINT_SIZE / 2);
}
