/* The bdev_luks_* methods. No bdev is ever searched for a LUKS header: the operator names it. */
#include "luks.h"

#include <stdio.h>
#include <string.h>

/* Has a checksum of the metadata in LUKS2, and all of the metadata in LUKS1. */
#define FIRST_BYTES (4 * KiB)

struct luks {
	struct crypto crypto;
	char *key_file;
	struct luks_volume volume; /* while it has a bdev */
	bool was_put_off;
	struct take_over_part part;

	/* While it waits: the header and passphrase that were tried last, and what came of them. */
	char tried[FINGERPRINT_SIZE];
	struct secret *key; /* or else the refusal */
	struct error refusal;
};

static struct luks *luks_of(const struct bdev_declaration *declaration)
{
	return container_of(declaration, struct luks, crypto.declaration);
}

static int fingerprint_wait(struct bdev_desc *base, const struct secret *passphrase,
			    char fingerprint[FINGERPRINT_SIZE], struct error *err)
{
	struct bdev_shape shape = bdev_shape(bdev_of(base));
	size_t length = MIN(MAX(FIRST_BYTES, shape.block_size), shape.size);
	AUTO_FREE char *start = zalloc(BDEV_MAX_BLOCK_SIZE);
	int rc = bdev_io_wait(base, BDEV_READ, 0, start, 0, length);

	if (rc)
		return error_set(err, rc, "cannot read it: %s", strerror(-rc));
	cipher_fingerprint(passphrase, start, length, fingerprint);
	return 0;
}

static void forget_attempt(struct luks *luks)
{
	*luks->tried = '\0';
	secret_free(luks->key);
	luks->key = NULL;
}

/* Sets `key`. A bdev that waits comes here every few seconds, and must not derive it each time. */
static int unlock_wait(struct luks *luks, struct error *err)
{
	struct bdev_desc *base = luks->crypto.declaration.base;
	AUTO_SECRET struct secret *passphrase = NULL;
	char attempt[FINGERPRINT_SIZE];

	if (luks_read_passphrase_wait(luks->key_file, &passphrase, err) ||
	    fingerprint_wait(base, passphrase, attempt, err))
		return err->code;
	if (!strcmp(attempt, luks->tried))
		return luks->key ? 0 : (*err = luks->refusal).code;
	forget_attempt(luks);

	int rc = luks_unlock_wait(base, passphrase, &luks->volume, &luks->key, err);

	if (!rc && !crypto_accepts(&luks->crypto, luks->key)) {
		forget_attempt(luks);
		rc = error_set(
			err, -EKEYREJECTED,
			"it has been formatted or reencrypted since %s was opened; if that is meant, close %s and open it again",
			luks->crypto.name, luks->crypto.name);
	}
	if (rc)
		luks->refusal = *err;
	if (!rc || rc == -EKEYREJECTED || rc == -EMEDIUMTYPE)
		memcpy(luks->tried, attempt, sizeof(attempt));
	return rc;
}

/* A take-over. The successor gets the volume's own key, so it reads no file and derives nothing. */

static const struct take_over_field volume_fields[] = {
	TAKE_OVER_FIELD("version", struct luks_volume, version),
	TAKE_OVER_FIELD("uuid", struct luks_volume, uuid),
	TAKE_OVER_FIELD("data_offset", struct luks_volume, layout.data_offset),
	TAKE_OVER_FIELD("block_size", struct luks_volume, layout.block_size),
	TAKE_OVER_FIELD("tweak", struct luks_volume, layout.tweak),
	{0},
};

static int finish_unlocking_wait(struct take_over_part *part, struct error *err)
{
	if (container_of(part, struct luks, part)->crypto.declaration.waiter.is_in_progress &&
	    !bdev_waiters_finish_for_take_over_wait())
		return error_set(err, -EAGAIN, "it is still being unlocked");
	return 0;
}

static int save_volume(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct luks *luks = container_of(part, struct luks, part);
	const struct crypto_disk *disk =
		list_first(&luks->crypto.declaration.bdevs, struct crypto_disk, declared.link);

	(void)err;
	if (disk)
		json_object_set_new(take_over_save_fields(volume_fields, &luks->volume, state),
				    "key", crypto_give_key(disk->key));
	return 0;
}

static const struct take_over_ops part_ops = {
	.kind = "LUKS bdev",
	.objects = {.hold_wait = finish_unlocking_wait, .save = save_volume},
};

static int inherit(struct luks *luks, struct error *err)
{
	const json_t *state = take_over_inherited(part_ops.kind, luks->crypto.name);

	forget_attempt(luks);
	luks->key = crypto_inherit_key(json_object_get(state, "key"));
	if (!luks->key || !crypto_accepts(&luks->crypto, luks->key))
		return error_set(err, -ENOKEY, "the last daemon had not unlocked it");
	take_over_adopt_fields(volume_fields, &luks->volume, state);
	return 0;
}

static int build_wait(struct bdev_declaration *declaration, struct error *err)
{
	struct luks *luks = luks_of(declaration);

	/* Unlocking takes seconds, for which a start must not keep other guests waiting. */
	if (config_is_loading() && !luks->was_put_off && !take_over_is_arriving()) {
		luks->was_put_off = true;
		return error_set(err, -EINPROGRESS, "it is still being unlocked");
	}
	if ((take_over_is_arriving() ? inherit(luks, err) : unlock_wait(luks, err)) ||
	    crypto_register_wait(&luks->crypto, luks->key, &luks->volume.layout, err))
		return err->code;
	forget_attempt(luks);
	return 0;
}

static void describe(const struct crypto *crypto, json_t *specific)
{
	const struct luks *luks = luks_of(&crypto->declaration);

	json_object_set_new(specific, "luks",
			    json_pack("{ss ss ss si so so}", "base_bdev_name",
				      bdev_declaration_base_name(&crypto->declaration), "name",
				      crypto->name, "key_file", luks->key_file, "version",
				      luks->volume.version, "luks_uuid",
				      rpc_json_uuid(luks->volume.uuid), "data_offset",
				      rpc_json_u64(luks->volume.layout.data_offset)));
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct luks *luks = luks_of(bdev_declaration_of(object));

	crypto_save(&luks->crypto, "bdev_luks_open", json_pack("{ss}", "key_file", luks->key_file),
		    NULL, calls);
}

static void destroy(struct bdev_declaration *declaration)
{
	struct luks *luks = luks_of(declaration);

	take_over_remove(&luks->part);
	forget_attempt(luks);
	free(luks->key_file);
	free(luks->crypto.name);
	free(luks);
	fibers_wipe_stacks();
}

static const struct config_kind config_kind = {.name = "LUKS bdev",
					       .subsystem = "bdev",
					       .stage = CONFIG_PROVISIONS,
					       .save = save,
					       .hands_over = true};

/* It needs its base's contents, since a revert could take away the header that has its key. */
static const struct crypto_kind kind = {
	.declaration = {CRYPTO_DECLARATION_OPS, .user = "a LUKS bdev", .needs_contents = true,
			.kind = &config_kind, .build_wait = build_wait, .destroy = destroy},
	.product_name = "LUKS disk",
	.describe = describe,
};

static int open_wait(const void *data, json_t **result, struct error *err)
{
	const struct crypto_args *args = data;
	json_auto_t *path = rpc_json_path(args->key_file);
	struct luks *luks = zalloc(sizeof(*luks));

	if (crypto_init(&luks->crypto, args, err)) {
		free(luks);
		return err->code;
	}
	luks->key_file = string_copy(json_string_value(path));
	take_over_add(&luks->part, &part_ops, args->name);
	if (bdev_declare_wait(&luks->crypto.declaration, &kind.declaration, args->base_bdev_name,
			      err))
		return err->code;
	*result = json_string(args->name);
	return 0;
}

RPC_METHOD(
	bdev_luks_open, open_wait, struct crypto_args, RPC_RUNTIME | RPC_MAKES(config_kind, "name"),
	"Stacks a bdev on the [LUKS volume](encryption.md) that another holds, now or when that appears, and returns its name.",
	CRYPTO_NAME_PARAMS,
	RPC_REQUIRED(key_file, "A file that holds a passphrase. Only its path is saved."),
	CRYPTO_OTHER_PARAMS);

static int close_wait(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return bdev_declaration_delete_wait(&kind.declaration,
					    ((const struct bdev_name_args *)data)->name, err);
}

RPC_METHOD(bdev_luks_close, close_wait, struct bdev_name_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(config_kind, "name"),
	   "Deletes a LUKS bdev and wipes its key. The volume stays on its base.",
	   RPC_REQUIRED(name, "The LUKS bdev"));

/* Formatting. */

struct format_args {
	const char *base_bdev_name, *key_file, *pbkdf;
	uint32_t version, key_size, block_size, iter_time_ms, pbkdf_memory_kib, pbkdf_iterations;
};

/* To cryptsetup, a line's end is part of a passphrase in a file, and not of a typed one. */
static int check_unambiguous(const struct secret *passphrase, const char *path, struct error *err)
{
	AUTO_SECRET struct secret *typed = secret_new(passphrase->bytes, passphrase->length);

	if (!typed)
		return error_set(err, -ENOMEM, "there is no memory for the passphrase");
	secret_trim(typed);
	if (typed->length == passphrase->length)
		return 0;
	for (size_t i = 0; i < typed->length; i++)
		if (typed->bytes[i] < ' ' && typed->bytes[i] != '\n' && typed->bytes[i] != '\r')
			return 0; /* not text */
	return error_set(
		err, -EINVAL,
		"%s has a newline, a space or a byte order mark at one end, which cryptsetup would take for part of the passphrase; write it with printf %%s",
		path);
}

static int check_base(const struct bdev *base, struct luks_format *format, struct error *err)
{
	uint32_t most = format->version == 2 ? 4096 : 512;

	format->block_size = format->block_size ?: base->block_size;
	if (bdev_shape(base).read_only || base->retention == BDEV_KEEPS_NOTHING)
		return error_set(err, -EROFS, "it cannot keep a header");
	if (bdev_is_reserved(base))
		return error_set(err, -EPERM, "it is a controller's disk");
	if (format->block_size < base->block_size || format->block_size > most)
		return error_set(
			err, -EINVAL,
			"block_size must be at least its own, %u, and at most %u in LUKS%u; bdev_512e_create gives smaller blocks",
			base->block_size, most, format->version);
	return 0;
}

static int format_base_wait(const char *name, struct luks_format *format,
			    const struct secret *passphrase, uuid_t uuid, struct error *err)
{
	struct bdev_open_options options = {.access = BDEV_ACCESS_CLAIM,
					    .needs_contents = true,
					    .user = "the making of a LUKS header"};
	struct bdev *base = bdev_get(name, err);
	struct bdev_desc *desc;

	if (!base || check_base(base, format, err) || bdev_open_wait(base, &options, &desc, err))
		return err->code;

	int rc = bdev_activate_wait(desc, err)
			 ?: luks_format_wait(desc, format, passphrase, uuid, err);

	bdev_close_wait(desc);
	return rc;
}

static int format_wait(const void *data, json_t **result, struct error *err)
{
	const struct format_args *args = data;
	AUTO_SECRET struct secret *passphrase = NULL;
	struct luks_format format = {
		.version = args->version,
		.key_bytes = args->key_size / 8,
		.block_size = args->block_size,
		.time_ms = args->iter_time_ms,
		.memory_kib = args->pbkdf_memory_kib,
		.iterations = args->pbkdf_iterations,
	};
	uuid_t uuid;

	snprintf(format.pbkdf, sizeof(format.pbkdf), "%s", args->pbkdf ?: "");
	if (args->key_size != 8 * XTS_128_KEY_BYTES && args->key_size != 8 * XTS_256_KEY_BYTES)
		return error_set(err, RPC_INVALID_PARAMS,
				 "parameter 'key_size' must be 256 or 512");
	if (args->block_size && bdev_check_block_size("block_size", args->block_size, err))
		return err->code;
	if (luks_read_passphrase_wait(args->key_file, &passphrase, err) ||
	    check_unambiguous(passphrase, args->key_file, err) ||
	    format_base_wait(args->base_bdev_name, &format, passphrase, uuid, err))
		return error_prefix(err, "bdev %s cannot be formatted", args->base_bdev_name);
	*result = rpc_json_uuid(uuid);
	return 0;
}

RPC_METHOD(
	bdev_luks_format, format_wait, struct format_args, RPC_RUNTIME | RPC_CAUTIOUS,
	"Writes a LUKS header with a new key on a bdev, and returns its UUID. One that holds data needs `force`, with or without --protect.",
	RPC_REQUIRED(base_bdev_name, "The bdev"),
	RPC_REQUIRED(key_file, "A file that holds the passphrase"),
	RPC_OPTIONAL(version, "Of LUKS", RPC_DEFAULT(2), RPC_RANGE(1, 2)),
	RPC_OPTIONAL(key_size, "In bits, of both halves: 256 or 512", RPC_DEFAULT(512)),
	RPC_OPTIONAL(block_size,
		     "The bytes that are encrypted as one; by default a block of the base"),
	RPC_OPTIONAL(pbkdf, "How a key is derived from the passphrase; by default as in cryptsetup",
		     RPC_CHOICES("argon2id", "argon2i", "pbkdf2")),
	RPC_OPTIONAL(iter_time_ms, "How long that is to take", RPC_RANGE(1, 30000)),
	RPC_OPTIONAL(pbkdf_memory_kib, "The most memory that Argon2 may use"),
	RPC_OPTIONAL(pbkdf_iterations, "A fixed cost, in place of a time"));
