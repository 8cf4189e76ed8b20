/* Making and ending a connection to Ceph, on a thread of its own. */
#include "connection.h"

#include <penstock/env.h>
#include <penstock/rpc.h>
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

/* On the connection's thread. */

struct start {
	struct connection *connection;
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
	rados_t *rados = &start->connection->rados;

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

static void *run_connection(void *arg)
{
	struct start *start = arg;
	struct connection *connection = start->connection;

	pthread_setname_np(pthread_self(), "rbd_submit");
	connection->submitter = reactor_create(start->err);

	int rc = connection->submitter ? connect_rados(start) : start->err->code;

	start->rc = rc;
	completion_signal(&start->done);
	if (!rc)
		reactor_run();
	if (connection->rados)
		ceph.rados_shutdown(connection->rados);
	if (connection->submitter)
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

	return -pthread_create(&start->connection->thread, NULL, run_connection, start);
}

static int join_thread(void *connection)
{
	return -pthread_join(((struct connection *)connection)->thread, NULL);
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
		blocking_call_wait(join_thread, start->connection);
	return start->rc;
}

struct connection *connection_open_wait(const struct cluster_options *options, struct error *err)
{
	struct start start = {.options = options, .err = err};

	if (check_config(options->config_param, err) ||
	    (options->core_mask && env_parse_cores(options->core_mask, &start.cores, err)))
		return NULL;

	struct connection *connection = start.connection = zalloc(sizeof(*connection));

	if (start_wait(&start)) {
		free(connection);
		return NULL;
	}
	ref_hold(&connection->ref);
	list_init(&connection->images);
	connection->quit.deliver = quit;
	return connection;
}

void connection_put_wait(struct connection *connection)
{
	struct activity closing;

	if (!ref_release(&connection->ref))
		return;
	activity_begin(&closing, "the end of a connection to Ceph", NULL);
	reactor_post(connection->submitter, &connection->quit);
	blocking_call_wait(join_thread, connection);
	activity_end(&closing);
	free(connection);
}
