/*
 * Encrypted bdevs, in SPDK's format or in LUKS. The two differ only in where the key comes from,
 * where the data begins and how the tweak is made.
 *
 * Every block of the base is ciphertext, as it is for SPDK and for dm-crypt. So a hole reads as
 * noise, and zeros are encrypted like other data. The bdev therefore reports no holes and has no
 * write zeroes of its own, and whoever skips holes sees none to skip.
 */
#pragma once

#include "cipher.h"

#include <penstock/bdev_declaration.h>
#include <penstock/bdev_rpc.h>
#include <penstock/take_over.h>

struct crypto_layout {
	uint64_t data_offset; /* on the base */
	uint32_t block_size;
	enum tweak tweak;
};

/* What both kinds of declaration begin with. */
struct crypto {
	struct bdev_declaration declaration;
	char *name;
	uuid_t uuid; /* as given, or null */
	bool unmaps;
	/* The fingerprint of its key, from the first time that it has one. No other will do. */
	char key_check[FINGERPRINT_SIZE];
};

struct crypto_disk {
	struct declared_bdev declared;
	struct crypto_layout layout;
	struct secret *key;
	struct cipher *ciphers; /* by reactor, while it is open */
};

static inline struct crypto *crypto_of(const struct bdev_declaration *declaration)
{
	return container_of(declaration, struct crypto, declaration);
}

static inline struct crypto_disk *crypto_disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct crypto_disk, declared.bdev);
}

struct crypto_kind {
	struct bdev_declaration_ops declaration;
	const char *product_name;
	void (*describe)(const struct crypto *crypto, json_t *specific);
};

/* channel.c */
extern const struct bdev_ops crypto_ops;

/* disk.c */

/* Of bdev_crypto_create and bdev_luks_open. */
struct crypto_args {
	const char *name, *base_bdev_name, *key_check;
	uuid_t uuid;
	bool unmap;

	/* Each of these belongs to one of the two. */
	const char *key_file, *key_name, *cipher, *key, *key2, *crypto_pmd;
	uint32_t block_size;
};

#define CRYPTO_NAME_PARAMS \
	RPC_REQUIRED(base_bdev_name, "The base bdev"), RPC_REQUIRED(name, "The new bdev's name")
#define CRYPTO_OTHER_PARAMS                                                                   \
	RPC_OPTIONAL(unmap, "Pass unmaps to the base, which shows what is in use",            \
		     RPC_DEFAULT(true)),                                                      \
		RPC_OPTIONAL(uuid, "By default it follows from the base's and from the key"), \
		RPC_SAVED(key_check, "The fingerprint of the only key that the bdev accepts")

#define CRYPTO_DECLARATION_OPS \
	.keeps_base = true, .base_resized_wait = crypto_follow_size_wait, .only_name = crypto_name

const char *crypto_name(const struct bdev_declaration *declaration);
void crypto_follow_size_wait(struct bdev_declaration *declaration);
void crypto_describe(const struct bdev *bdev, json_t *specific);

/* On failure there is nothing to free. */
int crypto_init(struct crypto *crypto, const struct crypto_args *args, struct error *err);

/* Whether this is its key. One that has had none takes it. */
bool crypto_accepts(struct crypto *crypto, const struct secret *key);

/* For `build_wait`, with a key that it accepts. That is copied before any wait. */
int crypto_register_wait(struct crypto *crypto, const struct secret *key,
			 const struct crypto_layout *layout, struct error *err);

/*
 * Appends its call. Takes over `params`, which has those of its kind alone. `lacking` may be NULL,
 * or says why the call could not be made now even if its base were there.
 */
void crypto_save(const struct crypto *crypto, const char *method, json_t *params,
		 const char *lacking, json_t *calls);

/* Before the first key is handled. No wiping reaches the registers that a core dump would have. */
void crypto_forbid_core_dumps(void);

/* For a take-over: a key as a part saves it, and a new copy of such a one, or NULL. */
json_t *crypto_give_key(const struct secret *key);
struct secret *crypto_inherit_key(const json_t *value);
