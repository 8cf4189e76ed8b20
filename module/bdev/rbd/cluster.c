/* Ceph clusters, and the methods that let several bdevs share a connection to one. */
#include "cluster.h"

#include <penstock/bdev_rpc.h>
#include <string.h>

static struct list registered = LIST_INIT(registered);

struct cluster *cluster_connect_wait(const struct cluster_options *options, struct error *err)
{
	struct connection *connection = connection_open_wait(options, err);

	if (!connection)
		return NULL;

	struct cluster *cluster = zalloc(sizeof(*cluster));

	ref_hold(&cluster->ref);
	cluster->connection = connection;
	cluster->params = json_pack("{ss* ss* sO* ss* ss* ss*}", "name", options->name, "user_id",
				    options->user_id, "config_param", options->config_param,
				    "config_file", options->config_file, "key_file",
				    options->key_file, "core_mask", options->core_mask);
	return cluster;
}

void cluster_put_wait(struct cluster *cluster)
{
	if (!ref_release(&cluster->ref))
		return;
	list_remove(&cluster->link);
	config_remove(&cluster->config);
	connection_put_wait(cluster->connection);
	json_decref(cluster->params);
	free(cluster);
}

static const char *option_of(const struct cluster *cluster, const char *key)
{
	return json_string_value(json_object_get(cluster->params, key));
}

static const char *name_of(const struct cluster *cluster)
{
	return option_of(cluster, "name");
}

static int reconnect_wait(struct cluster *cluster, struct error *err)
{
	struct cluster_options options = {
		.user_id = option_of(cluster, "user_id"),
		.config_file = option_of(cluster, "config_file"),
		.key_file = option_of(cluster, "key_file"),
		.core_mask = option_of(cluster, "core_mask"),
		.config_param = json_object_get(cluster->params, "config_param"),
	};
	struct connection *old = cluster->connection, *new = connection_open_wait(&options, err);

	if (!new)
		return err->code = -ENOTCONN;
	cluster->connection = new;
	connection_put_wait(old);
	return 0;
}

struct connection *cluster_connection_wait(struct cluster *cluster, struct error *err)
{
	ref_lock_wait(&cluster->ref);

	int rc = cluster->connection->is_blocklisted ? reconnect_wait(cluster, err) : 0;

	ref_unlock(&cluster->ref);
	if (rc)
		return NULL;
	ref_hold(&cluster->connection->ref);
	return cluster->connection;
}

static struct cluster *find(const char *name, struct error *err)
{
	struct cluster *cluster;

	list_for_each(cluster, &registered, link)
		if (!strcmp(name_of(cluster), name))
			return cluster;
	error_set(err, -ENOENT, "no Ceph cluster is registered as '%s'", name);
	return NULL;
}

struct cluster *cluster_get(const char *name, struct error *err)
{
	struct cluster *cluster = find(name, err);

	if (cluster)
		ref_hold(&cluster->ref);
	return cluster;
}

static json_t *copy_params(const struct cluster *cluster, bool with_secrets)
{
	json_t *params = json_deep_copy(cluster->params);

	if (!with_secrets)
		json_object_del(json_object_get(params, "config_param"), "key");
	return params;
}

void cluster_add_params(const struct cluster *cluster, json_t *params, bool with_secrets)
{
	json_auto_t *own = copy_params(cluster, with_secrets);

	if (name_of(cluster))
		json_object_set(params, "cluster_name", json_object_get(own, "name"));
	else
		json_object_update_new(params, json_pack("{sO* sO*}", "user_id",
							 json_object_get(own, "user_id"), "config",
							 json_object_get(own, "config_param")));
}

static void save(const struct config_object *object, json_t *calls)
{
	static const char *const paths[] = {"config_file", "key_file"};
	json_t *params = copy_params(container_of(object, struct cluster, config), true);

	for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
		const char *path = json_string_value(json_object_get(params, paths[i]));

		if (path)
			json_object_set_new(params, paths[i], rpc_json_path(path));
	}
	config_call(calls, "bdev_rbd_register_cluster", params);
}

const struct config_kind cluster_kind = {
	.name = "Ceph cluster",
	.subsystem = "bdev",
	.stage = CONFIG_PROVISIONS,
	.save = save,
	.hands_over = true,
};

static void shutdown_wait(void)
{
	for (struct cluster *cluster; (cluster = list_first(&registered, struct cluster, link));) {
		list_remove(&cluster->link);
		cluster_put_wait(cluster);
	}
}

static struct bdev_module module = {.shutdown_wait = shutdown_wait};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}

/* Methods. */

static int register_wait(const void *data, json_t **result, struct error *err)
{
	const struct cluster_options *options = data;
	struct cluster *cluster = cluster_connect_wait(options, err);

	if (!cluster)
		return err->code;
	if (find(options->name, NULL)) {
		cluster_put_wait(cluster);
		return error_set(err, -EEXIST,
				 "File exists: a Ceph cluster is registered as '%s' already",
				 options->name);
	}
	list_append(&registered, &cluster->link);
	config_add(&cluster->config, &cluster_kind, options->name);
	*result = json_string(options->name);
	return 0;
}

RPC_METHOD(bdev_rbd_register_cluster, register_wait, struct cluster_options,
	   RPC_RUNTIME | RPC_MAKES(cluster_kind, "name", .is_remote = rpc_always_remote),
	   "Connects to a Ceph cluster, for RBD bdevs to share, and returns its name.",
	   RPC_REQUIRED(name, "What bdev_rbd_create is to call it"),
	   RPC_OPTIONAL(user_id, "The Ceph user, without \"client.\"; admin by default"),
	   RPC_OPTIONAL(config_param, "An object of Ceph's options, which override the file's"),
	   RPC_OPTIONAL(config_file,
			"With neither this nor config_param, Ceph's usual file is read"),
	   RPC_OPTIONAL(key_file, "A keyring"),
	   RPC_OPTIONAL(core_mask,
			"The cores for Ceph's threads; by default those with no reactor"));

static int unregister_wait(const void *data, json_t **result, struct error *err)
{
	struct cluster *cluster = find(((const struct bdev_name_args *)data)->name, err);

	(void)result;
	if (!cluster)
		return err->code;
	if (cluster->ref.holders > 1)
		return error_set(err, -EBUSY, "Ceph cluster %s is in use; delete its bdevs first",
				 name_of(cluster));
	cluster_put_wait(cluster);
	return 0;
}

RPC_METHOD(bdev_rbd_unregister_cluster, unregister_wait, struct bdev_name_args,
	   RPC_RUNTIME | RPC_DELETES(cluster_kind, "name"),
	   "Disconnects from a Ceph cluster that no bdev uses.", RPC_REQUIRED(name, "The cluster"));

static json_t *describe(const struct cluster *cluster)
{
	json_t *info = copy_params(cluster, false);

	json_object_set(info, "cluster_name", json_object_get(info, "name"));
	json_object_del(info, "name");
	return info;
}

static int get_info(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct bdev_name_args *)data)->name;
	const struct cluster *cluster;

	if (name) {
		cluster = find(name, err);
		*result = cluster ? describe(cluster) : NULL;
		return cluster ? 0 : err->code;
	}
	*result = json_array();
	list_for_each(cluster, &registered, link)
		json_array_append_new(*result, describe(cluster));
	return 0;
}

RPC_METHOD(bdev_rbd_get_clusters_info, get_info, struct bdev_name_args, RPC_RUNTIME,
	   "Describes a registered Ceph cluster, or lists them all. Keys are left out.",
	   RPC_OPTIONAL(name, "Only this cluster"));
