/* The keyring and its methods. */
#include <penstock/keyring.h>
#include <penstock/rpc.h>
#include <string.h>

#define MAX_KEY_LENGTH (4 * KiB)

struct key {
	char *name, *path;
	struct secret *secret; /* NULL once it has been removed */
	unsigned users;
	struct config_object config;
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
	.name = "key", .subsystem = "keyring", .stage = CONFIG_OBJECTS, .save = save};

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
	if (secret_read_file_wait(args->path, MAX_KEY_LENGTH, &secret, err))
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
