/* The bdev_crypto_* methods: SPDK's format, which is nothing but ciphertext. */
#include "crypto.h"
#include "keys.h"

#include <penstock/bdev_guard.h>
#include <string.h>

struct spdk_crypto {
	struct crypto crypto;
	char *key_name;
	bool owns_key;
	bool is_being_made;  /* by a call that was not saved */
	uint32_t block_size; /* 0 until it has had a base. With another, the data would be noise. */
};

static const struct crypto_kind kind;

static struct spdk_crypto *spdk_of(const struct bdev_declaration *declaration)
{
	return container_of(declaration, struct spdk_crypto, crypto.declaration);
}

const char *crypto_key_user(const char *name)
{
	const struct bdev_declaration *declaration = NULL;

	while ((declaration = bdev_declaration_next(&kind.declaration, declaration)))
		if (!strcmp(spdk_of(declaration)->key_name, name) &&
		    (spdk_of(declaration)->owns_key || !list_is_empty(&declaration->bdevs)))
			return crypto_name(declaration);
	return NULL;
}

/* NULL unless it is there, and is the right one. */
static const struct secret *find_key(struct spdk_crypto *spdk, struct error *err)
{
	const struct crypto_key *key = crypto_key_find(spdk->key_name);

	if (!key)
		error_set(err, -ENOKEY, "%s waits for key %s; create that", spdk->crypto.name,
			  spdk->key_name);
	else if (!key->secret)
		error_set(err, -ENOKEY, "%s waits for key %s: %s", spdk->crypto.name, key->name,
			  key->why_missing);
	else if (!crypto_accepts(&spdk->crypto, key->secret))
		error_set(err, -EKEYREJECTED,
			  "key %s is not the one that %s was made with; put that one back",
			  key->name, spdk->crypto.name);
	else
		return key->secret;
	return NULL;
}

static int build_wait(struct bdev_declaration *declaration, struct error *err)
{
	struct spdk_crypto *spdk = spdk_of(declaration);

	/* Ciphertext looks like nothing, so this is plain data that the first write would ruin. */
	if (spdk->is_being_made &&
	    bdev_guard_overwrite_wait(declaration->base, BDEV_KNOWN_DATA, err))
		return err->code;
	spdk->is_being_made = false;
	if (!find_key(spdk, err))
		crypto_key_reread_wait(spdk->key_name);

	const struct secret *key = find_key(spdk, err);

	if (!key)
		return err->code;
	if (!spdk->block_size)
		spdk->block_size = bdev_shape(bdev_of(declaration->base)).block_size;

	struct crypto_layout layout = {.block_size = spdk->block_size, .tweak = TWEAK_SPDK};

	return crypto_register_wait(&spdk->crypto, key, &layout, err);
}

static void describe(const struct crypto *crypto, json_t *specific)
{
	json_object_set_new(specific, "crypto",
			    json_pack("{ss ss ss}", "base_bdev_name",
				      bdev_declaration_base_name(&crypto->declaration), "name",
				      crypto->name, "key_name",
				      spdk_of(&crypto->declaration)->key_name));
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct spdk_crypto *spdk = spdk_of(bdev_declaration_of(object));
	const struct crypto_key *key = crypto_key_find(spdk->key_name);
	AUTO_FREE char *lacking =
		key && key->secret ? NULL : string_printf("it waits for key %s", spdk->key_name);
	json_t *params = json_object();

	if (spdk->owns_key)
		crypto_key_describe(key, params);
	else
		json_object_set_new(params, "key_name", json_string(spdk->key_name));
	if (spdk->block_size)
		json_object_set_new(params, "block_size", json_integer(spdk->block_size));
	crypto_save(&spdk->crypto, "bdev_crypto_create", params, lacking, calls);
}

static void destroy(struct bdev_declaration *declaration)
{
	struct spdk_crypto *spdk = spdk_of(declaration);
	struct crypto_key *own = spdk->owns_key ? crypto_key_find(spdk->key_name) : NULL;

	if (own)
		crypto_key_remove(own);
	free(spdk->key_name);
	free(spdk->crypto.name);
	free(spdk);
}

static const struct config_kind config_kind = {.name = "crypto bdev",
					       .subsystem = "bdev",
					       .stage = CONFIG_PROVISIONS,
					       .save = save,
					       .hands_over = true};

static const struct crypto_kind kind = {
	.declaration = {CRYPTO_DECLARATION_OPS, .user = "a crypto bdev", .kind = &config_kind,
			.build_wait = build_wait, .destroy = destroy},
	.product_name = "crypto",
	.describe = describe,
};

static int make_own_key(struct spdk_crypto *spdk, const struct crypto_args *args, struct error *err)
{
	struct crypto_key_source source = {
		.cipher = args->cipher ?: "AES_CBC", .key = args->key, .key2 = args->key2};

	if (!args->key)
		return error_set(err, RPC_INVALID_PARAMS,
				 "give 'key_name', or else 'cipher', 'key' and 'key2'");
	/* Of the drivers that SPDK could be given here, only these had AES-XTS. */
	if (args->crypto_pmd &&
	    (strstr(args->crypto_pmd, "qat") || strstr(args->crypto_pmd, "mlx5")))
		return error_set(
			err, RPC_INVALID_PARAMS,
			"crypto_pmd %.24s is not supported, since what it wrote may have another tweak; leave it out only for a disk that SPDK's software encrypted",
			args->crypto_pmd);
	spdk->key_name = string_printf("%s_%s", args->name, source.cipher);
	if (crypto_key_add(spdk->key_name, &source, err))
		return err->code;
	spdk->owns_key = true;
	return 0;
}

/* A start goes on without the key, and the bdev waits for it. */
static int name_key(struct spdk_crypto *spdk, const char *name, struct error *err)
{
	const struct crypto_key *key = crypto_key_find(name);

	spdk->key_name = string_copy(name);
	if (!key && !config_is_loading())
		return error_set(err, -EINVAL,
				 "Key was not found: '%s'; make it with accel_crypto_key_create",
				 name);
	if (key && !key->config.entry)
		return error_set(
			err, -EINVAL,
			"key %s belongs to one bdev; make another with accel_crypto_key_create",
			name);
	return 0;
}

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct crypto_args *args = data;

	crypto_forbid_core_dumps();
	/* A saved call has its key's fingerprint to go by. */
	if (args->key_name && !args->key_check && crypto_key_check_file_wait(args->key_name, err))
		return err->code;

	struct spdk_crypto *spdk = zalloc(sizeof(*spdk));

	spdk->block_size = args->block_size;
	if ((args->block_size && bdev_check_block_size("block_size", args->block_size, err)) ||
	    crypto_init(&spdk->crypto, args, err) ||
	    (args->key_name ? name_key(spdk, args->key_name, err)
			    : make_own_key(spdk, args, err))) {
		destroy(&spdk->crypto.declaration);
		return err->code;
	}
	spdk->is_being_made = !args->key_check && bdev_find(args->base_bdev_name);
	find_key(spdk, NULL); /* so that it keeps to this key, even if its base is not there yet */
	if (bdev_declare_wait(&spdk->crypto.declaration, &kind.declaration, args->base_bdev_name,
			      err))
		return err->code;
	*result = json_string(args->name);
	return 0;
}

RPC_METHOD(
	bdev_crypto_create, create_wait, struct crypto_args,
	RPC_RUNTIME | RPC_GUARDED | RPC_MAKES(config_kind, "name"),
	"Stacks an [encrypted bdev](encryption.md) in SPDK's format on another, now or when that appears, and returns its name.",
	CRYPTO_NAME_PARAMS, RPC_OPTIONAL(key_name, "A key from accel_crypto_key_create"),
	RPC_OPTIONAL(cipher, "Without key_name: AES_XTS"),
	RPC_OPTIONAL(key, "Without key_name: the data key, in hexadecimal", RPC_SECRET),
	RPC_OPTIONAL(key2, "Without key_name: the tweak key", RPC_SECRET),
	RPC_OPTIONAL(crypto_pmd,
		     "Without key_name: refused for QAT and mlx5, and otherwise ignored"),
	RPC_OPTIONAL(block_size,
		     "The bytes that are encrypted as one; by default a block of the base"),
	CRYPTO_OTHER_PARAMS);

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return bdev_declaration_delete_wait(&kind.declaration,
					    ((const struct bdev_name_args *)data)->name, err);
}

RPC_METHOD(bdev_crypto_delete, delete_wait, struct bdev_name_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(config_kind, "name"),
	   "Deletes a crypto bdev. Its data stays on its base, encrypted.",
	   RPC_REQUIRED(name, "The crypto bdev"));
