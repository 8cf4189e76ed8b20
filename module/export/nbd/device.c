/*
 * Exports that the kernel has as /dev/nbdN, and SPDK's methods for them. Each has one connection,
 * over a socket pair, and is deleted when that ends: nothing that was mounted could go on anyway.
 */
#include "kernel.h"
#include "nbd.h"

#include <penstock/guard.h>
#include <penstock/rpc.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define KIND "NBD device"

#define READY_POLL_US 1000
#define STOP_SYNC_US 2000000 /* for the device's dirty pages, when the daemon stops */

struct device {
	struct nbd_export export; /* its name is the device's path */
	struct kernel_device kernel;
	struct message run, sync;
	bool is_running, is_syncing, was_ready;
	int run_status;
	struct condition changed;
};

/* It can outlast its device. */
struct session {
	struct message start;
	struct nbd_connection *connection;
	int fd;
};

static struct list devices = LIST_INIT(devices);
static bool is_stopping;

static struct device *device_of(const struct nbd_export *export)
{
	return container_of(export, struct device, export);
}

static void destroy_wait(void *export)
{
	nbd_export_destroy_wait(export);
	free(device_of(export));
}

void nbd_devices_shutdown_wait(void)
{
	is_stopping = true;
	nbd_exports_shutdown_wait(&devices, destroy_wait);
}

/* Attaching and detaching. */

static void serve_wait(struct message *start)
{
	AUTO_FREE struct session *session = container_of(start, struct session, start);

	nbd_connection_serve_wait(session->connection);
	close_fd(&session->fd);
}

static int start_session(struct nbd_export *export, struct nbd_connection *connection, int fd)
{
	struct session *session = zalloc(sizeof(*session));

	(void)export;
	*session = (struct session){{.deliver_wait = serve_wait}, connection, fd};
	control_post(&session->start);
	return 0;
}

static void run_wait(struct message *run)
{
	struct device *device = container_of(run, struct device, run);

	fd_wait(device->kernel.keeper_fd, POLLIN, WAIT_FOREVER);
	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	device->run_status = blocking_call_wait(kernel_device_reap_keeper, &device->kernel);
	close_fd(&device->kernel.keeper_fd);
	device->is_running = false;
	condition_broadcast(&device->changed);
	if (!device->was_ready || !ref_retire(&device->export.ref))
		return;
	log_notice("%s has been detached", device->export.name);
	destroy_wait(&device->export);
}

static void watch_keeper(struct device *device)
{
	device->is_running = true;
	device->run.deliver_wait = run_wait;
	control_post(&device->run);
}

static void sync_wait(struct message *sync)
{
	struct device *device = container_of(sync, struct device, sync);
	int rc = blocking_call_wait(kernel_device_sync, &device->kernel);

	if (rc && device->is_running)
		log_error("%s: the last writes to it have failed: %s", device->export.name,
			  strerror(-rc));
	device->is_syncing = false;
	condition_broadcast(&device->changed);
}

static void detach_wait(struct device *device)
{
	nbd_connections_stop_wait(&device->export);
	while (device->is_running || device->is_syncing)
		condition_wait(&device->changed, WAIT_FOREVER);
	blocking_call_wait(kernel_device_close, &device->kernel);
}

/* Takes over `fd`. */
static int start_wait(struct device *device, int fd, struct nbd_terms *terms, struct error *err)
{
	struct nbd_connection *connection =
		nbd_connection_open_wait(&device->export, fd, terms, err);

	if (!connection) {
		close(fd);
		return err->code;
	}
	start_session(&device->export, connection, fd);
	device->run_status = blocking_call_wait(kernel_device_start_keeper, &device->kernel);
	if (!device->run_status)
		watch_keeper(device);
	while (device->is_running && !(device->was_ready = kernel_device_is_ready(&device->kernel)))
		condition_wait(&device->changed, READY_POLL_US);
	if (device->was_ready)
		return 0;
	return error_set(err, device->run_status ?: -EIO, "the kernel did not start %s: %s",
			 device->export.name, strerror(-device->run_status ?: EIO));
}

/* The kernel is told nothing. Its connection follows, as any export's does. */
static int inherit(struct device *device, struct error *err)
{
	const json_t *saved = take_over_inherited(KIND, device->export.name);

	if (!json_object_get(saved, "device"))
		return error_set(err, -EBUSY, "the running daemon has not attached %s",
				 device->export.name);
	device->kernel = (struct kernel_device){
		.path = device->export.name,
		.fd = take_over_fd(json_object_get(saved, "device")),
		.keeper_fd = take_over_fd(json_object_get(saved, "keeper")),
	};
	device->was_ready = true;
	watch_keeper(device);
	return 0;
}

static int plug_wait(struct bdev_export *disk, struct error *err)
{
	struct device *device = device_of(nbd_export_of(disk));
	struct nbd_terms terms = {0};
	int ends[2];

	if (take_over_is_arriving())
		return inherit(device, err);
	if (nbd_export_offer(&device->export, &terms, err))
		return err->code;
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		return error_set(err, -errno, "cannot make a socket for %s: %m",
				 device->export.name);
	device->kernel = (struct kernel_device){.path = device->export.name,
						.fd = -1,
						.socket = ends[1],
						.keeper_fd = -1,
						.size = terms.size,
						.block_size = terms.block_size,
						.flags = nbd_transmission_flags(&terms),
						.err = err};

	int rc = blocking_call_wait(kernel_device_open, &device->kernel);

	close(ends[1]);
	if (rc)
		close(ends[0]);
	else if ((rc = start_wait(device, ends[0], &terms, err)))
		detach_wait(device);
	return rc;
}

/* What has been written to the device and is still in the kernel's cache goes to the disk first. */
static void *unplug_wait(struct bdev_export *disk)
{
	struct device *device = device_of(nbd_export_of(disk));

	device->is_syncing = true;
	device->sync.deliver_wait = sync_wait;
	control_post(&device->sync);
	while (device->is_syncing) {
		if (condition_wait(&device->changed, STOP_SYNC_US) && is_stopping) {
			log_error("%s: not waiting any longer for the last writes to it",
				  device->export.name);
			break;
		}
	}
	if (!device->is_syncing)
		blocking_call_wait(kernel_device_disconnect, &device->kernel);
	detach_wait(device);
	return NULL;
}

static const struct bdev_export_ops disk_ops = {
	.plug_wait = plug_wait,
	.unplug_wait = unplug_wait,
	.resized_wait = nbd_export_resized_wait,
};

/* A take-over. */

static int save_device(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct device *device = container_of(part, struct device, export.part);

	if (device->export.ref.lock.held)
		return error_set(err, -EAGAIN, "it is being attached or detached");
	if (device->is_running)
		json_object_update_new(
			state, json_pack("{so so}", "device", take_over_give_fd(device->kernel.fd),
					 "keeper", take_over_give_fd(device->kernel.keeper_fd)));
	return 0;
}

static int adopt_connection_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	return nbd_export_adopt_connections_wait(part, state, start_session, err);
}

static const struct take_over_ops device_take_over = {
	.kind = KIND,
	.rank = TAKE_OVER_FRONT_END,
	.objects.save = save_device,
	.connections = {.hold_wait = nbd_export_hold_wait,
			.save = nbd_export_save_connections,
			.adopt_wait = adopt_connection_wait},
	.requests = {.save = nbd_export_save_progress, .adopt_wait = nbd_export_adopt_progress},
};

/* Methods. */

static json_t *describe(const struct nbd_export *export)
{
	return json_pack("{ss ss}", "nbd_device", export->name, "bdev_name",
			 bdev_export_disk_name(export->disk));
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct nbd_export *export = container_of(object, struct nbd_export, config);

	bdev_export_save(export->disk, calls, "nbd_start_disk", describe(export));
	queue_group_save_config(&export->group, export->label, calls);
}

static const struct config_kind device_kind = {
	.name = KIND,
	.subsystem = "nbd",
	.stage = CONFIG_OBJECTS,
	.save = save,
	.hands_over = true,
};

struct device_args {
	const char *bdev_name, *nbd_device;
	json_t *identity;
};

static char *first_free_path(struct error *err)
{
	for (unsigned number = 0;; number++) {
		AUTO_FREE char *path = string_printf("/dev/nbd%u", number);
		int rc = kernel_device_check_free(path, err);

		if (!rc && !nbd_export_find(&devices, path))
			return string_copy(path);
		if (rc && rc != -EBUSY) {
			error_set(
				err, -ENODEV,
				"No such device: no NBD device is free; stop one, or load the driver with modprobe nbd");
			return NULL;
		}
	}
}

static int create_wait(const char *path, const struct device_args *args, struct error *err)
{
	struct nbd_export *export = zalloc(sizeof(struct device));

	nbd_export_init_wait(export, path, &devices, &device_take_over);

	int rc = nbd_export_open_wait(export,
				      (struct bdev_export_options){.ops = &disk_ops,
								   .bdev_name = args->bdev_name,
								   .identity = args->identity},
				      err);

	if (!rc && !export->ref.going)
		config_add(&export->config, &device_kind, export->name);
	ref_unlock(&export->ref);
	if (rc && ref_retire(&export->ref))
		destroy_wait(export);
	return rc;
}

static int start_disk_wait(const void *data, json_t **result, struct error *err)
{
	const struct device_args *args = data;
	AUTO_FREE char *path =
		args->nbd_device ? string_copy(args->nbd_device) : first_free_path(err);
	struct nbd_export *earlier;
	int rc = 0;

	if (!path || (!args->identity && !bdev_get(args->bdev_name, err)))
		return err->code;
	/* A saved one that is still waiting makes way. */
	while ((earlier = nbd_export_find(&devices, path)) && earlier->config.entry &&
	       !earlier->disk->desc) {
		if (kernel_device_check_free(path, err))
			return err->code;
		ref_retire(&earlier->ref);
		destroy_wait(earlier);
	}
	if (!earlier)
		rc = create_wait(path, args, err);
	else if (!earlier->disk || !bdev_export_takes_back(earlier->disk, args->bdev_name, NULL))
		rc = error_set(err, -EBUSY,
			       "Device or resource busy: %s is attached; see nbd_get_disks", path);
	*result = rc ? NULL : json_string(path);
	return rc;
}

RPC_METHOD(nbd_start_disk, start_disk_wait, struct device_args,
	   RPC_RUNTIME | RPC_GUARDED |
		   RPC_MAKES(device_kind, "nbd_device", .disk_param = "bdev_name",
			     .for_guest = true),
	   "Attaches a bdev to one of the kernel's NBD devices, and returns that device's path.",
	   RPC_REQUIRED(bdev_name, "The bdev"),
	   RPC_OPTIONAL(nbd_device, "Such as /dev/nbd0; by default, the first that is free"),
	   BDEV_IDENTITY_PARAM);

static int not_attached(const char *path, struct error *err)
{
	return error_set(err, -ENODEV, "No such device: no bdev is attached to %s", path);
}

static bool is_attached(const struct nbd_export *export)
{
	return export && export->config.entry && export->disk->desc && device_of(export)->was_ready;
}

static int stop_disk_wait(const void *data, json_t **result, struct error *err)
{
	const struct device_args *args = data;

	(void)result;
	if (is_attached(nbd_export_find(&devices, args->nbd_device)) &&
	    blocking_call_wait(kernel_device_check_unused, (void *)args->nbd_device) &&
	    guard_check(err, "%s is mounted, and would lose what has not been synced",
			args->nbd_device))
		return err->code;

	struct nbd_export *export = nbd_export_find(&devices, args->nbd_device);

	if (!export)
		return not_attached(args->nbd_device, err);
	ref_retire(&export->ref);
	destroy_wait(export);
	return 0;
}

RPC_METHOD(nbd_stop_disk, stop_disk_wait, struct device_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(device_kind, "nbd_device"),
	   "Detaches a bdev from one of the kernel's NBD devices.",
	   RPC_REQUIRED(nbd_device, "The device's path"));

static int get_disks(const void *data, json_t **result, struct error *err)
{
	const char *only = ((const struct device_args *)data)->nbd_device;
	const struct nbd_export *export;

	if (only && !is_attached(nbd_export_find(&devices, only)))
		return not_attached(only, err);
	*result = json_array();
	list_for_each(export, &devices, link)
		if (is_attached(export) && (!only || !strcmp(export->name, only)))
			json_array_append_new(*result, describe(export));
	return 0;
}

RPC_METHOD(nbd_get_disks, get_disks, struct device_args, RPC_RUNTIME,
	   "Lists the kernel's NBD devices that have a bdev of this daemon.",
	   RPC_OPTIONAL(nbd_device, "Only this device"));
