/* AES-XTS over a disk's blocks, by libgcrypt. */
#pragma once

#include <gcrypt.h>
#include <penstock/secret.h>

/* A key is the data key followed by the tweak key. */
#define XTS_128_KEY_BYTES 32
#define XTS_256_KEY_BYTES 64

#define FINGERPRINT_SIZE 33 /* in hexadecimal, with a final zero */

/* How a block's place becomes its tweak. Numbers are little-endian, and take eight bytes. */
enum tweak {
	TWEAK_SPDK,    /* zeros, and then the block's number */
	TWEAK_PLAIN64, /* the number of its first 512-byte sector, and then zeros */
};

enum direction { DECRYPT, ENCRYPT };

/* For one thread at a time. */
struct cipher {
	gcry_cipher_hd_t handle;
	uint32_t block_size;
	enum tweak tweak;
};

/* `block_size` and `tweak` are set. The rest of the key's life is in memory for secrets. */
int cipher_open(struct cipher *cipher, const struct secret *key, struct error *err);
void cipher_close(struct cipher *cipher); /* also one that was never opened */

/* Whole blocks, from that offset on the disk. `to` may be `from`. */
void cipher_run(const struct cipher *cipher, enum direction direction, uint64_t offset, void *to,
		const void *from, size_t length);

/* Tells one key, or one pair of key and data, from another, and reveals neither. */
void cipher_fingerprint(const struct secret *key, const void *data, size_t length,
			char fingerprint[FINGERPRINT_SIZE]);

/* Writes 2 * length digits, and a zero. */
void hex_encode(char *text, const uint8_t *bytes, size_t length);
