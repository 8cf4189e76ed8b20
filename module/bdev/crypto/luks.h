/* LUKS headers on bdevs. These are for a fiber, and leave the slow work to a helper thread. */
#pragma once

#include "crypto.h"

struct luks_volume {
	unsigned version;
	uuid_t uuid;
	struct crypto_layout layout;
};

/* Reads a passphrase's file, as it is. */
int luks_read_passphrase_wait(const char *path, struct secret **passphrase, struct error *err);

/* Never writes. -EKEYREJECTED is a wrong passphrase, and -EMEDIUMTYPE a header that will not do. */
int luks_unlock_wait(struct bdev_desc *base, const struct secret *passphrase,
		     struct luks_volume *volume, struct secret **key, struct error *err);

/* The three costs may be 0, and `pbkdf` empty, for libcryptsetup's choice. */
struct luks_format {
	unsigned version;
	uint32_t key_bytes, block_size;
	char pbkdf[16];
	uint32_t time_ms, memory_kib, iterations;
};

/* Asks the guard rail first. When this succeeds, the header is durable. */
int luks_format_wait(struct bdev_desc *base, const struct luks_format *format,
		     const struct secret *passphrase, uuid_t uuid, struct error *err);
