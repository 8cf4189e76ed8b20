/* Connections to Ceph clusters, and the methods that let several bdevs share one. */
#include "cluster.h"

#include <penstock/bdev_rpc.h>
#include <penstock/env.h>
#include <string.h>

struct setting {
	const char *name, *value;
};

/* The user's configuration may change these. */
static const struct setting defaults[] = {
	{"client_mount_timeout", "20"}, /* seconds; Ceph's own default is five minutes */
	{"rbd_cache", "false"},
};

static const struct setting fixed[] = {
	/* A completed write must outlive the daemon. */
	{"rbd_cache_policy", "writethrough"},
	{"rbd_persistent_cache_mode", "disabled"},
	/* A guest may change a buffer that is being sent. */
	{"rbd_disable_zero_copy_writes", "true"},
	/* librados quotes a key that it cannot decode. */
	{"log_to_stderr", "false"},
	{"err_to_stderr", "false"},
};

static struct list registered = LIST_INIT(registered);

/* On the cluster's thread. */

struct start {
	struct cluster *cluster;
	const struct cluster_options *options;
	cpu_set_t cores; /* empty: those of the control thread */
	struct error *err;
	int rc;
	struct completion done;
};

/* The message leaves the value out, since it may be a key. */
static int set(rados_t rados, const char *name, const char *value, struct error *err)
{
	int rc = ceph.rados_conf_set(rados, name, value);

	if (rc)
		error_set(err, rc, "Ceph %s '%s'",
			  rc == -ENOENT ? "has no option" : "refuses the value given for", name);
	return rc;
}

static int set_all(rados_t rados, const struct setting *settings, size_t count, struct error *err)
{
	int rc = 0;

	for (size_t i = 0; i < count && !rc; i++)
		rc = set(rados, settings[i].name, settings[i].value, err);
	return rc;
}

static int configure(rados_t rados, const struct cluster_options *options, struct error *err)
{
	const char *name;
	json_t *value;
	/* Until it has read a file, if only an empty one, librados ignores changes to its logging.
	 */
	const char *file = options->config_file ?: options->config_param ? "/dev/null" : NULL;
	int rc = set_all(rados, defaults, ARRAY_SIZE(defaults), err);

	if (rc)
		return rc;
	rc = ceph.rados_conf_read_file(rados, file);
	if (rc)
		return error_set(err, rc, "cannot read %s: %s", file ?: "/etc/ceph/ceph.conf",
				 strerror(-rc));
	json_object_foreach(options->config_param, name, value)
		if (!rc)
			rc = set(rados, name, json_string_value(value), err);
	if (!rc && options->key_file)
		rc = set(rados, "keyring", options->key_file, err);
	return rc ? rc : set_all(rados, fixed, ARRAY_SIZE(fixed), err);
}

static int connect_rados(struct start *start)
{
	const struct cluster_options *options = start->options;
	rados_t *rados = &start->cluster->rados;

	if (CPU_COUNT(&start->cores) && sched_setaffinity(0, sizeof(start->cores), &start->cores))
		return error_set(start->err, -errno, "cannot run on core_mask %s: %s",
				 options->core_mask, strerror(errno));

	int rc = ceph_load(start->err);

	if (rc)
		return rc;
	rc = ceph.rados_create(rados, options->user_id);
	if (rc)
		return error_set(start->err, rc, "cannot start librados: %s", strerror(-rc));
	rc = configure(*rados, options, start->err);
	if (rc)
		return rc;
	rc = ceph.rados_connect(*rados);
	if (rc)
		error_set(start->err, rc,
			  "cannot connect to Ceph as client.%s: %s; check mon_host and the key",
			  options->user_id ?: "admin", strerror(-rc));
	return rc;
}

static void *run_cluster(void *arg)
{
	struct start *start = arg;
	struct cluster *cluster = start->cluster;

	pthread_setname_np(pthread_self(), "rbd_submit");
	cluster->submitter = reactor_create(start->err);

	int rc = cluster->submitter ? connect_rados(start) : start->err->code;

	start->rc = rc;
	completion_signal(&start->done);
	if (!rc)
		reactor_run();
	if (cluster->rados)
		ceph.rados_shutdown(cluster->rados);
	if (cluster->submitter)
		reactor_destroy();
	return NULL;
}

static void quit(struct message *message)
{
	(void)message;
	reactor_quit();
}

/* On a helper thread, whose cores and signal mask the new one inherits. */

static int start_thread(void *arg)
{
	struct start *start = arg;

	return -pthread_create(&start->cluster->thread, NULL, run_cluster, start);
}

static int join_thread(void *cluster)
{
	return -pthread_join(((struct cluster *)cluster)->thread, NULL);
}

/* On the control thread. */

static int check_config(json_t *config, struct error *err)
{
	const char *name;
	json_t *value;

	if (config && !json_is_object(config))
		return error_set(err, RPC_INVALID_PARAMS,
				 "Ceph's options must be an object of strings");
	json_object_foreach(config, name, value)
		if (!json_is_string(value))
			return error_set(err, RPC_INVALID_PARAMS,
					 "Ceph's option '%s' must be a string", name);
	return 0;
}

static int start_wait(struct start *start)
{
	int rc = blocking_call_wait(start_thread, start);

	if (rc)
		return error_set(start->err, rc, "cannot start a thread for Ceph: %s",
				 strerror(-rc));
	completion_wait(&start->done);
	if (start->rc)
		blocking_call_wait(join_thread, start->cluster);
	return start->rc;
}

struct cluster *cluster_connect_wait(const struct cluster_options *options, struct error *err)
{
	struct start start = {.options = options, .err = err};

	if (check_config(options->config_param, err) ||
	    (options->core_mask && env_parse_cores(options->core_mask, &start.cores, err)))
		return NULL;

	struct cluster *cluster = start.cluster = zalloc(sizeof(*cluster));

	if (start_wait(&start)) {
		free(cluster);
		return NULL;
	}
	ref_hold(&cluster->ref);
	cluster->quit.deliver = quit;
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
	reactor_post(cluster->submitter, &cluster->quit);
	blocking_call_wait(join_thread, cluster);
	json_decref(cluster->params);
	free(cluster);
}

static const char *name_of(const struct cluster *cluster)
{
	return json_string_value(json_object_get(cluster->params, "name"));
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
