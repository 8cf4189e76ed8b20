/* The list of controllers, and the life of each from its name to its deletion. */
#include "internal.h"

#include <libgen.h>
#include <penstock/rpc.h>
#include <string.h>

#define DEFAULT_IOPS_THRESHOLD 60000

static struct list devices = LIST_INIT(devices);
static struct condition device_gone;
static char *socket_dir; /* ends in a slash; NULL for the working directory */

void vhost_set_socket_dir(const char *dir)
{
	free(socket_dir);
	socket_dir =
		*dir ? string_printf("%s%s", dir, dir[strlen(dir) - 1] == '/' ? "" : "/") : NULL;
}

char *vhost_socket_path(const char *path)
{
	AUTO_FREE char *joined =
		string_printf("%s%s", socket_dir && *path != '/' ? socket_dir : "", path);

	return path_absolute(joined);
}

struct vhost_device *device_next(const struct vhost_device *previous)
{
	struct list *node = previous ? previous->link.next : devices.next;

	return node == &devices ? NULL : container_of(node, struct vhost_device, link);
}

static struct vhost_device *find(const char *name)
{
	struct vhost_device *device;

	list_for_each(device, &devices, link)
		if (!strcmp(device->name, name) || !strcmp(device->path, name))
			return device;
	return NULL;
}

struct vhost_device *vhost_device_get(const char *name, const struct vhost_device_ops *ops,
				      struct error *err)
{
	ASSERT_CONTROL_THREAD();

	struct vhost_device *device = find(name);

	if (!device || device->ref.going)
		error_set(err, -ENODEV, "No such device: there is no controller named '%s'", name);
	else if (ops && device->ops != ops)
		error_set(err, -EINVAL, "controller %s is of another kind", name);
	else
		return device;
	return NULL;
}

static bool climbs(const char *name)
{
	for (const char *part = name; part; part = strchr(part, '/')) {
		part += *part == '/';
		if (!strncmp(part, "..", 2) && (!part[2] || part[2] == '/'))
			return true;
	}
	return false;
}

/* Through a symbolic link, which the front ends' user may be able to make there. */
static bool leads_out(const char *name)
{
	AUTO_FREE char *path = string_printf("%s%s", socket_dir ? socket_dir : "", name);
	AUTO_FREE char *folder = realpath(socket_dir ? socket_dir : ".", NULL);
	AUTO_FREE char *parent = strchr(name, '/') ? realpath(dirname(path), NULL) : NULL;

	if (!folder || !parent || !strcmp(folder, "/"))
		return false;
	return strncmp(parent, folder, strlen(folder)) ||
	       (parent[strlen(folder)] && parent[strlen(folder)] != '/');
}

static int check_name(const char *name, struct error *err)
{
	if (!*name || *name == '/' || climbs(name) || leads_out(name))
		return error_set(
			err, -EINVAL,
			"'%s' cannot name a controller: its socket must be inside the socket folder, which -S sets",
			name);
	if (find(name))
		return error_set(err, -EEXIST,
				 "File exists: there is a controller named '%s' already", name);
	return 0;
}

static const char *group_state(const struct queue_group *group)
{
	return device_state(container_of(group, struct vhost_device, group));
}

void *vhost_device_create_wait(size_t size, const struct vhost_device_ops *ops, const char *name,
			       const char *cpumask, struct error *err)
{
	/* The name may be given as the socket's whole path. */
	if (socket_dir && !strncmp(name, socket_dir, strlen(socket_dir)))
		name += strlen(socket_dir);
	if (check_name(name, err))
		return NULL;

	struct vhost_device *device = zalloc(size);

	device->name = string_copy(name);
	if (queue_group_init(&device->group, device->name, cpumask, err)) {
		free(device->name);
		free(device);
		return NULL;
	}
	device->ops = ops;
	device->group.config = &device->config;
	device->group.state = group_state;
	device->path = string_printf("%s%s", socket_dir ? socket_dir : "", name);
	device->coalescing.iops_threshold = DEFAULT_IOPS_THRESHOLD;
	list_append(&devices, &device->link);
	take_over_add(&device->take_over, &device_take_over_ops, device->name);
	vhost_device_lock_wait(device);
	return device;
}

int vhost_device_listen(struct vhost_device *device, struct error *err)
{
	ASSERT_CONTROL_THREAD();

	struct listener_options options = {
		.path = device->path,
		.one_at_a_time = true,
		.serve_wait = connection_serve_wait,
		.arg = device,
	};

	if (device->listener || device->ref.going)
		return 0;
	return listener_open(&options, &device->listener, err);
}

void vhost_device_lock_wait(struct vhost_device *device)
{
	ref_lock_wait(&device->ref);
}

void vhost_device_unlock(struct vhost_device *device)
{
	ref_unlock(&device->ref);
}

void device_report(struct vhost_device *device, const struct error *err)
{
	log_limited(&device->log_limit, LOG_LEVEL_ERROR, "%s: %s", device->name, err->message);
	free(device->last_error);
	device->last_error = string_copy(err->message);
}

static void dismantle_wait(struct vhost_device *device)
{
	config_remove(&device->config);
	take_over_remove(&device->take_over);

	/*
	 * After whoever is still setting it up. And the rings are drained before the socket closes,
	 * since a front end takes that for a sign that we no longer touch them.
	 */
	vhost_device_lock_wait(device);
	vhost_device_pause_wait(device);
	vhost_device_unlock(device);
	if (device->listener)
		listener_close_wait(device->listener);

	vhost_device_lock_wait(device);
	device->ops->close_wait(device);
	vhost_device_unlock(device);
	ref_drain_wait(&device->ref);

	list_remove(&device->link);
	queue_group_destroy(&device->group);
	free(device->last_error);
	free(device->path);
	free(device->name);
	free(device);
	condition_broadcast(&device_gone);
}

void vhost_device_delete_wait(struct vhost_device *device)
{
	if (ref_retire(&device->ref))
		dismantle_wait(device);
}

void vhost_save_settings(const struct vhost_device *device, json_t *calls)
{
	const struct vhost_coalescing *coalescing = &device->coalescing;

	queue_group_save_config(&device->group, device->name, calls);
	if (coalescing->delay_base_us)
		config_call(calls, "vhost_controller_set_coalescing",
			    json_pack("{ss sI sI}", "ctrlr", device->name, "delay_base_us",
				      (json_int_t)coalescing->delay_base_us, "iops_threshold",
				      (json_int_t)coalescing->iops_threshold));
}

struct vhost_device *vhost_device_next(const struct vhost_device *previous,
				       const struct vhost_device_ops *ops)
{
	struct vhost_device *device = device_next(previous);

	while (device && device->ops != ops)
		device = device_next(device);
	return device;
}

/* A bdev of our own that is attached here has users, who need the controller until they end. */
static void stop_wait(void *arg)
{
	struct vhost_device *device = arg;

	if (device->listener)
		listener_outlast_self_wait(device->listener);
	dismantle_wait(device);
}

void vhost_shutdown_wait(const struct vhost_device_ops *ops)
{
	static struct crew crew;
	struct vhost_device *device = device_next(NULL);

	while (device) {
		if (!ref_retire(&device->ref)) {
			device = device_next(device);
			continue;
		}
		crew_add_wait(&crew, stop_wait, device);
		device = device_next(NULL);
	}
	while (vhost_device_next(NULL, ops))
		condition_wait(&device_gone, WAIT_FOREVER);
}
