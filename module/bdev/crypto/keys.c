/* The accel_crypto_* methods. */
#include "keys.h"

#include "crypto.h"

#include <ctype.h>
#include <penstock/log.h>
#include <string.h>

#define CIPHER "AES_XTS"
#define TWEAK_MODE "SIMPLE_LBA"
#define MAX_KEY_FILE_BYTES 1024

static struct list keys = LIST_INIT(keys);

/* From text to a key. No message quotes any of it. */

static bool is_hex(const char *text)
{
	return !text[strspn(text, "0123456789abcdefABCDEF")];
}

static void hex_decode(uint8_t *bytes, const char *text, size_t length)
{
	for (size_t i = 0; i < 2 * length; i++) {
		int digit = tolower((unsigned char)text[i]);

		bytes[i / 2] =
			bytes[i / 2] << 4 | (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
	}
}

/* Each half has `digits`. */
static int join_halves(const char *first, const char *second, size_t digits, struct secret **key,
		       struct error *err)
{
	if (!(*key = secret_new(NULL, digits)))
		return error_set(err, -ENOMEM, "there is no memory for a key");
	hex_decode((*key)->bytes, first, digits / 2);
	hex_decode((*key)->bytes + digits / 2, second, digits / 2);
	return 0;
}

static bool is_half(size_t digits)
{
	return digits == XTS_128_KEY_BYTES || digits == XTS_256_KEY_BYTES;
}

static int parse_halves(const char *key, const char *key2, struct secret **secret,
			struct error *err)
{
	if (!key || !key2)
		return error_set(err, RPC_INVALID_PARAMS, CIPHER " needs both 'key' and 'key2'");
	if (!is_hex(key) || !is_hex(key2))
		return error_set(err, RPC_INVALID_PARAMS,
				 "parameter '%s' must be hexadecimal digits, and nothing else",
				 is_hex(key) ? "key2" : "key");
	if (!is_half(strlen(key)) || strlen(key2) != strlen(key))
		return error_set(
			err, RPC_INVALID_PARAMS,
			"'key' and 'key2' must both have 32 or both have 64 digits, not %zu and %zu",
			strlen(key), strlen(key2));
	return join_halves(key, key2, strlen(key), secret, err);
}

static int read_file_wait(const char *path, struct secret **key, struct error *err)
{
	AUTO_SECRET struct secret *text = NULL;
	size_t count = 0;

	if (secret_read_file_wait(path, MAX_KEY_FILE_BYTES, &text, err))
		return err->code;
	secret_trim(text);

	char *digits = (char *)text->bytes;

	for (size_t i = 0; i < text->length; i++) {
		if (isxdigit(text->bytes[i]))
			digits[count++] = digits[i];
		else if (!isspace(text->bytes[i]))
			return error_set(
				err, -EINVAL,
				"%s must hold only hexadecimal digits, as ASCII text; xxd -p makes those",
				path);
	}
	if (count % 2 || !is_half(count / 2))
		return error_set(
			err, -EINVAL,
			"%s must hold key and then key2, which is 64 or 128 digits, not %zu", path,
			count);
	return join_halves(digits, digits + count / 2, count / 2, key, err);
}

static int check_source(const struct crypto_key_source *source, struct error *err)
{
	if (strcmp(source->cipher, CIPHER) != 0)
		return error_set(err, RPC_INVALID_PARAMS,
				 "cipher %.16s is not supported; only " CIPHER " is",
				 source->cipher);
	if (source->tweak_mode && strcmp(source->tweak_mode, TWEAK_MODE) != 0)
		return error_set(err, RPC_INVALID_PARAMS,
				 "tweak_mode %.24s is not supported; only " TWEAK_MODE " is",
				 source->tweak_mode);
	if (source->key_file && (source->key || source->key2))
		return error_set(err, RPC_INVALID_PARAMS,
				 "give either 'key_file', or 'key' and 'key2'");
	return 0;
}

/* The list. */

struct crypto_key *crypto_key_find(const char *name)
{
	struct crypto_key *key;

	list_for_each(key, &keys, link)
		if (!strcmp(key->name, name))
			return key;
	return NULL;
}

void crypto_key_remove(struct crypto_key *key)
{
	config_remove(&key->config);
	take_over_remove(&key->part);
	list_remove(&key->link);
	secret_free(key->secret);
	free(key->why_missing);
	free(key->file);
	free(key->name);
	free(key);
	fibers_wipe_stacks();
}

/* Takes over `secret`. A key whose file is missing gives way. */
static struct crypto_key *add(const char *name, struct secret *secret, struct error *err)
{
	struct crypto_key *key = crypto_key_find(name);

	if (!*name || (key && key->secret)) {
		secret_free(secret);
		error_set(err, *name ? -EEXIST : RPC_INVALID_PARAMS,
			  *name ? "File exists: there is a key named '%s'" : "a key needs a name%s",
			  name);
		return NULL;
	}
	if (key)
		crypto_key_remove(key);
	if (secret &&
	    !memcmp(secret->bytes, secret->bytes + secret->length / 2, secret->length / 2))
		log_warning("key %s has two equal halves, which weakens AES-XTS", name);
	key = zalloc(sizeof(*key));
	key->name = string_copy(name);
	key->secret = secret;
	list_append(&keys, &key->link);
	bdev_waiters_wake();
	return key;
}

int crypto_key_add(const char *name, const struct crypto_key_source *source, struct error *err)
{
	struct secret *secret = NULL;

	if (check_source(source, err) || parse_halves(source->key, source->key2, &secret, err))
		return err->code;
	return add(name, secret, err) ? 0 : err->code;
}

void crypto_key_reread_wait(const char *name)
{
	struct crypto_key *key = crypto_key_find(name);

	if (!key || !key->file || crypto_key_user(name) || take_over_is_arriving())
		return;

	AUTO_FREE char *own_name = string_copy(name), *path = string_copy(key->file);
	AUTO_SECRET struct secret *secret = NULL;
	struct error err;
	int rc = read_file_wait(path, &secret, &err);

	key = crypto_key_find(own_name);
	if (!key || !key->file || strcmp(key->file, path) != 0 || crypto_key_user(own_name))
		return;
	free(key->why_missing);
	key->why_missing = rc && !key->secret ? string_copy(err.message) : NULL;
	if (!rc) {
		secret_free(key->secret);
		key->secret = secret;
		secret = NULL;
	}
}

int crypto_key_check_file_wait(const char *name, struct error *err)
{
	const struct crypto_key *key = crypto_key_find(name);

	if (!key || !key->file || !key->secret || take_over_is_arriving())
		return 0;

	AUTO_FREE char *path = string_copy(key->file);
	AUTO_SECRET struct secret *filed = NULL;
	char before[FINGERPRINT_SIZE], now[FINGERPRINT_SIZE];

	cipher_fingerprint(key->secret, "", 0, before);
	if (read_file_wait(path, &filed, &(struct error){0}))
		return 0;
	cipher_fingerprint(filed, "", 0, now);
	if (!strcmp(before, now))
		return 0;
	return error_set(
		err, -EKEYREJECTED,
		"%s has another key than when key %s was made, so a restart would lose the disk; put that one back, or make a new key from the file",
		path, name);
}

static json_t *half_json(const struct secret *secret, unsigned which)
{
	char text[XTS_256_KEY_BYTES + 1];
	size_t length = secret->length / 2;

	hex_encode(text, secret->bytes + which * length, length);

	json_t *json = json_string(text);

	explicit_bzero(text, sizeof(text));
	return json;
}

void crypto_key_describe(const struct crypto_key *key, json_t *params)
{
	json_object_set_new(params, "cipher", json_string(CIPHER));
	if (key->file) {
		json_object_set_new(params, "key_file", json_string(key->file));
		return;
	}
	json_object_set_new(params, "key", half_json(key->secret, 0));
	json_object_set_new(params, "key2", half_json(key->secret, 1));
}

static json_t *key_json(const struct crypto_key *key)
{
	json_t *json = json_pack("{ss}", "name", key->name);

	crypto_key_describe(key, json);
	json_object_set_new(json, "tweak_mode", json_string(TWEAK_MODE));
	return json;
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct crypto_key *key = container_of(object, struct crypto_key, config);

	config_waiting_call(calls, "accel_crypto_key_create", key_json(key), key->why_missing);
}

static const struct config_kind key_kind = {.name = "encryption key",
					    .subsystem = "accel",
					    .stage = CONFIG_OBJECTS,
					    .save = save,
					    .hands_over = true};

/* A successor has a file's key from us, since the file may have gone or changed. */

static int save_filed_key(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct crypto_key *key = container_of(part, struct crypto_key, part);

	(void)err;
	if (key->secret)
		json_object_set_new(state, "key", crypto_give_key(key->secret));
	else
		json_object_set_new(state, "why_missing", rpc_json_text(key->why_missing));
	return 0;
}

static const struct take_over_ops part_ops = {.kind = "encryption key",
					      .objects.save = save_filed_key};

static int inherit(const json_t *state, struct secret **secret, struct error *err)
{
	const char *why = json_string_value(json_object_get(state, "why_missing"));

	*secret = crypto_inherit_key(json_object_get(state, "key"));
	return *secret ? 0 : error_set(err, -ENOKEY, "%s", why ?: "it could not be taken over");
}

/* The methods. */

struct create_args {
	const char *name, *cipher, *key, *key2, *key_file, *tweak_mode;
};

static int create_from_file_wait(const char *name, const char *file, struct error *err)
{
	json_auto_t *absolute = rpc_json_path(file);
	const char *path = json_string_value(absolute);
	struct secret *secret = NULL;
	struct error missing;
	const json_t *inherited = take_over_inherited(part_ops.kind, name);

	if (inherited)
		inherit(inherited, &secret, &missing);
	else if (read_file_wait(path, &secret, &missing) && !config_is_restoring(&key_kind, name))
		return error_set(err, missing.code, "key %s: %s", name, missing.message);

	struct crypto_key *key = add(name, secret, err);

	if (!key)
		return err->code;
	key->file = string_copy(path);
	take_over_add(&key->part, &part_ops, name);
	if (!secret) {
		log_error("key %s waits for its file: %s", name, missing.message);
		key->why_missing = string_copy(missing.message);
	}
	return 0;
}

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct crypto_key_source source = {args->cipher, args->key, args->key2, args->key_file,
					   args->tweak_mode};

	(void)result;
	crypto_forbid_core_dumps();
	if (args->key_file ? check_source(&source, err) ||
				     create_from_file_wait(args->name, args->key_file, err)
			   : crypto_key_add(args->name, &source, err))
		return err->code;
	config_add(&crypto_key_find(args->name)->config, &key_kind, args->name);
	return 0;
}

RPC_METHOD(accel_crypto_key_create, create_wait, struct create_args,
	   RPC_RUNTIME | RPC_MAKES(key_kind, "name"),
	   "Makes a key known, for [encrypted bdevs](encryption.md).",
	   RPC_REQUIRED(name, "The key's name"), RPC_REQUIRED(cipher, "Only " CIPHER),
	   RPC_OPTIONAL(key, "The data key, as 32 or 64 hexadecimal digits", RPC_SECRET),
	   RPC_OPTIONAL(key2, "The tweak key, of the same length", RPC_SECRET),
	   RPC_OPTIONAL(key_file,
			"In place of those two, a file that holds them. Only its path is saved."),
	   RPC_OPTIONAL(tweak_mode, "Only " TWEAK_MODE));

struct name_args {
	const char *key_name;
};

/* `missing` has SPDK's words for that. */
static struct crypto_key *get(const char *name, const char *missing, struct error *err)
{
	struct crypto_key *key = crypto_key_find(name);

	if (!key)
		error_set(err, RPC_INVALID_PARAMS, "%s: '%s'; accel_crypto_keys_get lists the keys",
			  missing, name);
	return key;
}

static int destroy_wait(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct name_args *)data)->key_name;
	struct crypto_key *key = get(name, "No key object found", err);

	(void)result;
	if (!key)
		return err->code;
	if (crypto_key_user(name))
		return error_set(err, -EBUSY, "bdev %s uses key %s; delete that bdev first",
				 crypto_key_user(name), name);
	crypto_key_remove(key);
	return 0;
}

RPC_METHOD(accel_crypto_key_destroy, destroy_wait, struct name_args,
	   RPC_RUNTIME | RPC_DELETES(key_kind, "key_name"), "Wipes a key that no bdev is using.",
	   RPC_REQUIRED(key_name, "The key"));

static int list(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct name_args *)data)->key_name;
	const struct crypto_key *key;

	if (name && !get(name, "key was not found", err))
		return err->code;
	*result = json_array();
	list_for_each(key, &keys, link)
		if (!name || !strcmp(key->name, name))
			json_array_append_new(*result, key_json(key));
	return 0;
}

RPC_METHOD(
	accel_crypto_keys_get, list, struct name_args, RPC_RUNTIME,
	"Lists the encryption keys. One from a file is shown as its path, and any other in full.",
	RPC_OPTIONAL(key_name, "Only this one"));

static void retry_wait(void)
{
	json_auto_t *missing = json_array();
	const struct crypto_key *key;

	list_for_each(key, &keys, link)
		if (!key->secret)
			json_array_append_new(missing, json_string(key->name));
	for (size_t i = 0; i < json_array_size(missing); i++)
		crypto_key_reread_wait(json_string_value(json_array_get(missing, i)));
}

static void shutdown_wait(void)
{
	struct crypto_key *key;

	list_for_each_safe(key, &keys, link)
		crypto_key_remove(key);
}

RPC_SUBSYSTEM(accel, .retry_wait = retry_wait, .shutdown_wait = shutdown_wait);
