/* The named keys of the accel_crypto_* methods. For the control thread only. */
#pragma once

#include "cipher.h"

#include <penstock/list.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>

struct crypto_key {
	char *name;
	char *file;	       /* NULL for one that came in a call */
	struct secret *secret; /* NULL while the file has been missing since the start */
	char *why_missing;
	struct config_object config; /* not added for a key that one bdev's own call has made */
	struct take_over_part part;  /* added for one that has a file */
	struct list link;
};

/* The parameters that describe a key. Any may be NULL. */
struct crypto_key_source {
	const char *cipher, *key, *key2, *key_file, *tweak_mode;
};

/* Pointers to keys are good until the next wait. */
struct crypto_key *crypto_key_find(const char *name);

/* For a bdev's own key, which is given in the call. */
int crypto_key_add(const char *name, const struct crypto_key_source *source, struct error *err);
void crypto_key_remove(struct crypto_key *key);

/* Adds cipher, and key and key2 or else key_file, to an object. */
void crypto_key_describe(const struct crypto_key *key, json_t *params);

/* Reads its file again, if it has one and no bdev is using it. A failure leaves it as it was. */
void crypto_key_reread_wait(const char *name);

/* Fails if its file now has another key, with which the next start could not read a new disk. */
int crypto_key_check_file_wait(const char *name, struct error *err);

/* From spdk.c: a bdev that is using the key, or that owns it; or NULL. */
const char *crypto_key_user(const char *name);
