/* The keyring and its methods. */
#include <penstock/keyring.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>
#include <string.h>

#define MAX_KEY_LENGTH (4 * KiB)
#define KIND "key"

struct key {
	char *name, *path;
	struct secret *secret; /* NULL once it has been removed */
	unsigned users;
	struct config_object config;
	struct take_over_part take_over;
	struct list link;
};

static struct list keys = LIST_INIT(keys);

static struct key *find(const char *name)
{
	struct key *key;

	ASSERT_CONTROL_THREAD();
	list_for_each(key, &keys, link)
		if (!strcmp(key->name, name))
			return key;
	return NULL;
}

static struct key *find_or_add(const char *name)
{
	struct key *key = find(name);

	if (!key) {
		key = zalloc(sizeof(*key));
		key->name = string_copy(name);
		list_append(&keys, &key->link);
	}
	return key;
}

static void free_if_unused(struct key *key)
{
	if (key->secret || key->users)
		return;
	list_remove(&key->link);
	free(key->name);
	free(key->path);
	free(key);
}

/* It is not quoted, since it may be the key itself, which SPDK once took in a name's place. */
int keyring_check_name(const char *name, struct error *err)
{
	if (strchr(name, ':'))
		return error_set(err, -ENOKEY,
				 "the keyring has no such key; give the name that "
				 "keyring_file_add_key gave it, not the key itself");
	return 0;
}

const struct secret *keyring_find(const char *name, struct error *err)
{
	const struct key *key = find(name);

	if (key && key->secret)
		return key->secret;
	if (!keyring_check_name(name, err))
		error_set(err, -ENOKEY, "the keyring has no key '%s'; add it with %s", name,
			  "keyring_file_add_key");
	return NULL;
}

void keyring_hold(const char *name)
{
	find_or_add(name)->users++;
}

void keyring_release(const char *name)
{
	struct key *key = find(name);

	key->users--;
	free_if_unused(key);
}

static void remove_key(struct key *key)
{
	config_remove(&key->config);
	take_over_remove(&key->take_over);
	secret_free(key->secret);
	key->secret = NULL;
	free_if_unused(key);
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct key *key = container_of(object, struct key, config);

	config_call(calls, "keyring_file_add_key",
		    json_pack("{ss so}", "name", key->name, "path", rpc_json_path(key->path)));
}

const struct config_kind keyring_kind = {
	.name = KIND,
	.subsystem = "keyring",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

/* Its file is read only once, and may have changed or gone since. */
static int hand_over(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct secret *secret = container_of(part, struct key, take_over)->secret;

	(void)err;
	json_object_set_new(state, "bytes", take_over_give_bytes(secret->bytes, secret->length));
	return 0;
}

static const struct take_over_ops take_over_ops = {
	.kind = KIND, .rank = TAKE_OVER_DEVICE, .objects.save = hand_over};

static int read_key_wait(const char *name, const char *path, struct secret **secret,
			 struct error *err)
{
	const json_t *state = take_over_inherited(KIND, name);
	size_t length;

	if (!state)
		return secret_read_file_wait(path, MAX_KEY_LENGTH, secret, err);

	const void *bytes = take_over_bytes(json_object_get(state, "bytes"), &length);

	*secret = secret_new(bytes, length);
	return *secret ? 0 : error_set(err, -ENOMEM, "there is no memory for it");
}

static void shutdown_wait(void)
{
	struct key *key;

	list_for_each_safe(key, &keys, link)
		remove_key(key);
}

RPC_SUBSYSTEM(keyring, .shutdown_wait = shutdown_wait);

struct key_args {
	const char *name, *path;
};

static int add_key_wait(const void *data, json_t **result, struct error *err)
{
	const struct key_args *args = data;
	struct secret *secret;

	(void)result;
	if (!*args->name || strchr(args->name, ':'))
		return error_set(err, -EINVAL, "a key's name cannot be empty or have a colon");
	if (strstr(args->path, "NVMeTLSkey-1:") || strstr(args->path, "DHHC-1:"))
		return error_set(err, -EINVAL,
				 "key %s: put the key in a file, and give that file's path",
				 args->name);
	if (read_key_wait(args->name, args->path, &secret, err))
		return error_prefix(err, "key %s", args->name);
	if (keyring_find(args->name, NULL)) {
		secret_free(secret);
		return error_set(err, -EEXIST,
				 "the keyring has a key '%s' already; remove it first", args->name);
	}
	secret_trim(secret);

	struct key *key = find_or_add(args->name);

	free(key->path);
	key->path = path_absolute(args->path);
	key->secret = secret;
	config_add(&key->config, &keyring_kind, key->name);
	take_over_add(&key->take_over, &take_over_ops, key->name);
	return 0;
}

RPC_METHOD(keyring_file_add_key, add_key_wait, struct key_args,
	   RPC_RUNTIME | RPC_MAKES(keyring_kind, "name"),
	   "Reads a key from a file into the keyring. Only the path is saved.",
	   RPC_REQUIRED(name, "What other methods are to call the key"),
	   RPC_REQUIRED(path, "A file that other users cannot read"));

static int remove_by_name(const void *data, json_t **result, struct error *err)
{
	const struct key_args *args = data;

	(void)result;
	if (!keyring_find(args->name, err))
		return err->code;
	remove_key(find(args->name));
	return 0;
}

RPC_METHOD(keyring_file_remove_key, remove_by_name, struct key_args,
	   RPC_RUNTIME | RPC_DELETES(keyring_kind, "name"),
	   "Wipes a key. Connections that were made with it go on, and no new one is.",
	   RPC_REQUIRED(name, "The key"));

static int get_keys(const void *data, json_t **result, struct error *err)
{
	const struct key *key;

	(void)data, (void)err;
	*result = json_array();
	list_for_each(key, &keys, link)
		json_array_append_new(*result,
				      json_pack("{ss ss sb sb si so*}", "name", key->name, "module",
						"keyring_file", "removed", !key->secret, "probed",
						false, "refcnt", key->users + !!key->secret, "path",
						key->secret ? rpc_json_path(key->path) : NULL));
	return 0;
}

RPC_METHOD(keyring_get_keys, get_keys, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the keys in the keyring, without their contents.");
