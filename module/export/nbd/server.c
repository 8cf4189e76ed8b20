/* Exports on UNIX sockets, and their methods. A socket lasts as long as any of its exports. */
#include "nbd.h"

#include <penstock/rpc.h>
#include <penstock/vhost.h>
#include <string.h>
#include <sys/socket.h>

#define MAX_NAME_LENGTH 256
#define MAX_HANDSHAKES 128 /* at once, on one socket */
#define CLOSE_PATIENCE_US 200000

struct server {
	struct nbd_catalog catalog;
	char *path;
	struct listener *listener;
	unsigned export_count;
	struct lobby handshakes;
	struct take_over_part part;
	struct log_limit log_limit;
};

struct named_export {
	struct nbd_export export;
	struct server *server;
};

static struct list exports = LIST_INIT(exports);
static struct condition server_closed;

static struct named_export *named(const struct nbd_export *export)
{
	return container_of(export, struct named_export, export);
}

/* Sockets. */

static struct nbd_export *next_export(const struct nbd_catalog *catalog,
				      const struct nbd_export *previous)
{
	for (struct list *node = previous ? previous->link.next : exports.next; node != &exports;
	     node = node->next) {
		struct nbd_export *export = container_of(node, struct nbd_export, link);

		if (&named(export)->server->catalog == catalog && !export->ref.going)
			return export;
	}
	return NULL;
}

static void serve_handshake_wait(struct server *server, int fd, struct nbd_handshake *handshake)
{
	struct newcomer newcomer = {0};
	struct nbd_connection *connection;
	struct error err;

	if (lobby_enter(&server->handshakes, &newcomer, fd, MAX_HANDSHAKES))
		log_limited(&server->log_limit, LOG_LEVEL_WARNING,
			    "NBD socket %s: dropped a client: it was the slowest of %d handshakes",
			    server->path, MAX_HANDSHAKES);

	int rc = nbd_handshake_wait(handshake, &connection, &err);

	lobby_leave(&server->handshakes, &newcomer);
	if (rc && rc != -ECONNRESET)
		log_limited(&server->log_limit, LOG_LEVEL_WARNING,
			    "NBD socket %s: dropped a client: %s", server->path, err.message);
	if (rc)
		shutdown(fd, SHUT_RDWR);
	if (connection)
		nbd_connection_serve_wait(connection);
}

static void serve_wait(int fd, void *arg)
{
	struct server *server = arg;

	serve_handshake_wait(server, fd, nbd_handshake_create(fd, &server->catalog, NULL));
}

/* Handshakes at a take-over. */

struct inherited_handshake {
	struct server *server;
	struct nbd_handshake *handshake;
};

static struct server *server_of(struct take_over_part *part)
{
	return container_of(part, struct server, part);
}

static int hold_handshakes_wait(struct take_over_part *part, struct error *err)
{
	return nbd_handshakes_hold_wait(&server_of(part)->catalog, err);
}

static int save_handshakes(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)err;
	json_object_set_new(state, "handshakes", nbd_handshakes_save(&server_of(part)->catalog));
	return 0;
}

static void go_on_shaking_wait(int fd, void *arg)
{
	AUTO_FREE struct inherited_handshake *inherited = arg;

	serve_handshake_wait(inherited->server, fd, inherited->handshake);
}

static int adopt_handshakes(struct take_over_part *part, json_t *state, struct error *err)
{
	struct server *server = server_of(part);
	const json_t *saved;
	size_t i;

	json_array_foreach(json_object_get(state, "handshakes"), i, saved) {
		struct inherited_handshake *inherited = zalloc(sizeof(*inherited));
		int fd = take_over_fd(json_object_get(saved, "socket"));

		inherited->server = server;
		inherited->handshake = nbd_handshake_create(fd, &server->catalog, saved);
		if (listener_serve(server->listener, fd, go_on_shaking_wait, inherited))
			return error_set(err, -ENOMEM, "no memory is left for a handshake");
	}
	return 0;
}

static const struct take_over_ops server_take_over = {
	.kind = "NBD socket",
	.rank = TAKE_OVER_FRONT_END,
	.connections = {.hold_wait = hold_handshakes_wait,
			.save = save_handshakes,
			.adopt_wait = adopt_handshakes},
};

/* A socket's life. */

static void free_server(struct server *server)
{
	free(server->path);
	free(server);
}

static struct server *join_server(const char *path, struct error *err)
{
	const struct nbd_export *export;
	struct server *server;

	list_for_each(export, &exports, link) {
		server = named(export)->server;
		if (server && !strcmp(server->path, path)) {
			server->export_count++;
			return server;
		}
	}
	server = zalloc(sizeof(*server));
	*server = (struct server){
		.catalog.next = next_export, .path = string_copy(path), .export_count = 1};
	list_init(&server->catalog.handshakes);

	struct listener_options options = {
		.path = path, .mode = 0600, .serve_wait = serve_wait, .arg = server};

	if (listener_open(&options, &server->listener, err)) {
		free_server(server);
		return NULL;
	}
	take_over_add(&server->part, &server_take_over, path);
	return server;
}

static void close_server_wait(void *arg)
{
	struct server *server = arg;

	listener_close_wait(server->listener);
	free_server(server);
	condition_broadcast(&server_closed);
}

/* The socket goes at once. A client can make its connection slow to close, and is left to that. */
static void leave_server_wait(struct server *server)
{
	if (--server->export_count)
		return;
	take_over_remove(&server->part);
	if (fiber_spawn(close_server_wait, server))
		close_server_wait(server);
	else
		condition_wait(&server_closed, CLOSE_PATIENCE_US);
}

/* Exports. */

static int plug_wait(struct bdev_export *disk, struct error *err)
{
	(void)err;
	nbd_export_of(disk)->group.drive_node = bdev_of(disk->desc)->numa_node;
	return 0;
}

static const struct bdev_export_ops disk_ops = {
	.plug_wait = plug_wait,
	.unplug_wait = nbd_export_unplug_wait,
	.resized_wait = nbd_export_resized_wait,
};

static json_t *params_of(const struct nbd_export *export)
{
	return json_pack("{ss ss so sb ss*}", "name", export->name, "bdev_name",
			 bdev_export_disk_name(export->disk), "socket",
			 rpc_json_text(named(export)->server->path), "writable",
			 !export->disk->options.read_only, "changed_since", export->changed_since);
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct nbd_export *export = container_of(object, struct nbd_export, config);

	bdev_export_save(export->disk, calls, "nbd_create_export", params_of(export));
	queue_group_save_config(&export->group, export->label, calls);
}

static const struct config_kind export_kind = {
	.name = "NBD export",
	.subsystem = "nbd",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

static void go_on_serving_wait(int fd, void *connection)
{
	(void)fd;
	nbd_connection_serve_wait(connection);
}

static int start_inherited(struct nbd_export *export, struct nbd_connection *connection, int fd)
{
	return listener_serve(named(export)->server->listener, fd, go_on_serving_wait, connection);
}

static int adopt_connections_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	return nbd_export_adopt_connections_wait(part, state, start_inherited, err);
}

static const struct take_over_ops export_take_over = {
	.kind = "NBD export",
	.rank = TAKE_OVER_FRONT_END,
	.connections = {.hold_wait = nbd_export_hold_wait,
			.save = nbd_export_save_connections,
			.adopt_wait = adopt_connections_wait},
	.requests = {.save = nbd_export_save_progress, .adopt_wait = nbd_export_adopt_progress},
};

static void destroy_wait(void *arg)
{
	struct named_export *export = named(arg);
	struct server *server = export->server;

	nbd_export_destroy_wait(&export->export);
	free(export);
	leave_server_wait(server);
}

void nbd_servers_shutdown_wait(void)
{
	nbd_exports_shutdown_wait(&exports, destroy_wait);
}

/* Methods. */

struct create_args {
	const char *name, *bdev_name, *socket, *changed_since;
	bool writable;
	json_t *identity;
};

static int check_args(const struct create_args *args, struct error *err)
{
	const struct bdev *bdev = args->identity ? NULL : bdev_find(args->bdev_name);

	if (!*args->name || strlen(args->name) > MAX_NAME_LENGTH)
		return error_set(err, -EINVAL, "an export's name has 1 to %d bytes",
				 MAX_NAME_LENGTH);
	if (!*args->socket)
		return error_set(err, -EINVAL, "the socket's path is empty");
	if (bdev && bdev->read_only && args->writable)
		return error_set(
			err, -EROFS,
			"bdev %s is read-only; leave out writable, or export a clone of it",
			args->bdev_name);
	return 0;
}

/*
 * The earlier bdev is known by its UUID from here on, since its name may pass to another. One that
 * is given so need not be there: a saved call must outlive it, and then all counts as changed.
 */
static int set_changed_since_wait(struct nbd_export *export, const struct create_args *args,
				  struct error *err)
{
	struct bdev *since = bdev_get(args->changed_since, err);
	uint64_t length = 1;
	uuid_t uuid;

	if (since)
		uuid_copy(uuid, since->uuid);
	else if (uuid_parse(args->changed_since, uuid))
		return err->code;
	export->changed_since = zalloc(UUID_STR_LEN);
	uuid_unparse_lower(uuid, export->changed_since);
	if (!since) {
		log_warning("%s: there is no bdev %s, so all of the disk counts as changed",
			    export->label, export->changed_since);
		return 0;
	}
	if (args->identity || bdev_changed_wait(export->disk->desc, since, 0, &length) != -EXDEV)
		return 0;
	return error_set(
		err, -EINVAL,
		"bdev %s cannot tell what has changed since %s; both must be snapshots in one volume store",
		args->bdev_name, args->changed_since);
}

/* A script may make the bdev and its export again, when the export already has the disk back. */
static int create_again(struct nbd_export *export, const struct create_args *args, const char *path,
			struct error *err)
{
	if (export->disk && !strcmp(named(export)->server->path, path) &&
	    export->disk->options.read_only != args->writable && !export->changed_since &&
	    !args->changed_since && bdev_export_takes_back(export->disk, args->bdev_name, NULL))
		return 0;
	return error_set(err, -EEXIST, "File exists: NBD export '%s' already exists", args->name);
}

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	AUTO_FREE char *path = vhost_socket_path(args->socket);
	struct nbd_export *export = nbd_export_find(&exports, args->name);
	struct server *server;

	(void)result;
	if (check_args(args, err))
		return err->code;
	if (export)
		return create_again(export, args, path, err);
	if (!(server = join_server(path, err)))
		return err->code;
	export = zalloc(sizeof(struct named_export));
	named(export)->server = server;
	nbd_export_init_wait(export, args->name, &exports, &export_take_over);

	/* A client does not expect another writer, and its flush could take a loss's news from one.
	 */
	int rc = nbd_export_open_wait(export,
				      (struct bdev_export_options){.ops = &disk_ops,
								   .bdev_name = args->bdev_name,
								   .identity = args->identity,
								   .read_only = !args->writable,
								   .exclusive = args->writable},
				      err);

	if (!rc && args->changed_since)
		rc = set_changed_since_wait(export, args, err);
	if (!rc && !export->ref.going)
		config_add(&export->config, &export_kind, export->name);
	ref_unlock(&export->ref);
	if (rc && ref_retire(&export->ref))
		destroy_wait(export);
	return rc;
}

RPC_METHOD(
	nbd_create_export, create_wait, struct create_args,
	RPC_RUNTIME | RPC_GUARDED |
		RPC_MAKES(export_kind, "name", .disk_param = "bdev_name", .for_guest = true,
			  .writable_param = "writable"),
	"Serves a bdev over NBD, on a UNIX socket that only the daemon's user can open.",
	RPC_REQUIRED(name, "The export's name, which clients ask for"),
	RPC_REQUIRED(bdev_name, "The bdev"),
	RPC_REQUIRED(
		socket,
		"The socket's path, which exports can share; a relative one lies in the folder that -S sets"),
	RPC_OPTIONAL(writable, "Take writes, and be the bdev's only writer"),
	RPC_OPTIONAL(changed_since,
		     "A snapshot; what differs from it is offered as `qemu:dirty-bitmap:changed`"),
	BDEV_IDENTITY_PARAM);

struct name_args {
	const char *name;
};

static int no_such_export(const char *name, struct error *err)
{
	return error_set(err, -ENODEV, "No such device: there is no NBD export named '%s'", name);
}

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	const struct name_args *args = data;
	struct nbd_export *export = nbd_export_find(&exports, args->name);

	(void)result;
	if (!export)
		return no_such_export(args->name, err);
	ref_retire(&export->ref);
	destroy_wait(export);
	return 0;
}

RPC_METHOD(nbd_delete_export, delete_wait, struct name_args,
	   RPC_RUNTIME | RPC_DELETES(export_kind, "name"),
	   "Deletes an NBD export, and disconnects its clients.", RPC_REQUIRED(name, "The export"));

static json_t *describe(const struct nbd_export *export)
{
	json_t *object = params_of(export), *missing = json_array();

	bdev_export_describe_missing(export->disk, NULL, missing);
	json_object_update_new(object,
			       json_pack("{ss so si}", "state", nbd_export_state(&export->group),
					 "missing_disks", missing, "connections",
					 nbd_connection_count(export)));
	return object;
}

static int get_exports(const void *data, json_t **result, struct error *err)
{
	const struct name_args *args = data;
	const struct nbd_export *export;

	if (args->name && !nbd_export_find(&exports, args->name))
		return no_such_export(args->name, err);
	*result = json_array();
	list_for_each(export, &exports, link)
		if (export->config.entry && (!args->name || !strcmp(export->name, args->name)))
			json_array_append_new(*result, describe(export));
	return 0;
}

RPC_METHOD(nbd_get_exports, get_exports, struct name_args, RPC_RUNTIME,
	   "Lists the NBD exports, each with its parameters, `state` and number of `connections`.",
	   RPC_OPTIONAL(name, "Only this export"));
