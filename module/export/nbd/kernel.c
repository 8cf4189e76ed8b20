/* The kernel's NBD devices, through their ioctls. keeper.c says why not by netlink. */
#include "kernel.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/major.h>
#include <linux/nbd.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static bool has_attribute(dev_t number, const char *name)
{
	AUTO_FREE char *path =
		string_printf("/sys/dev/block/%u:%u/%s", major(number), minor(number), name);

	return !access(path, F_OK);
}

int kernel_device_check_free(const char *path, struct error *err)
{
	struct stat file;

	if (stat(path, &file))
		return error_set(err, -errno,
				 "cannot attach %s: %m; load the driver with modprobe nbd", path);
	if (!S_ISBLK(file.st_mode) || major(file.st_rdev) != NBD_MAJOR ||
	    has_attribute(file.st_rdev, "partition"))
		return error_set(err, -ENODEV,
				 "No such device: %s is no NBD device; name one such as /dev/nbd0",
				 path);
	if (has_attribute(file.st_rdev, "pid"))
		return error_set(
			err, -EBUSY,
			"Device or resource busy: %s is attached, or still open from when it was; unmount it or choose another",
			path);
	return 0;
}

bool kernel_device_is_ready(const struct kernel_device *device)
{
	struct stat file;
	uint64_t size;

	return !fstat(device->fd, &file) && has_attribute(file.st_rdev, "pid") &&
	       !ioctl(device->fd, BLKGETSIZE64, &size) && size == device->size;
}

int kernel_device_open(void *arg)
{
	struct kernel_device *device = arg;
	unsigned long block_size = MIN(device->block_size, (uint32_t)getpagesize());

	if (kernel_device_check_free(device->path, device->err))
		return device->err->code;
	device->fd = open(device->path, O_RDWR | O_CLOEXEC);

	bool is_ours = device->fd >= 0 && !ioctl(device->fd, NBD_SET_SOCK, (long)device->socket);

	if (is_ours && !ioctl(device->fd, NBD_SET_BLKSIZE, block_size) &&
	    !ioctl(device->fd, NBD_SET_SIZE_BLOCKS, (unsigned long)(device->size / block_size)) &&
	    !ioctl(device->fd, NBD_SET_FLAGS, (unsigned long)device->flags))
		return 0;
	error_set(device->err, -errno, "cannot attach %s: %m%s", device->path,
		  errno == EPERM || errno == EACCES
			  ? "; the daemon needs CAP_SYS_ADMIN, and the right to write the device"
			  : "");
	if (is_ours)
		kernel_device_close(device);
	close_fd(&device->fd);
	return device->err->code;
}

/* Calls that wait for the device's requests. */

struct lone_call {
	int (*run)(const struct kernel_device *device);
	const struct kernel_device *device;
	int status;
};

static void *run_alone(void *arg)
{
	struct lone_call *call = arg;
	int fd = call->device->fd;
	bool is_alone = !close_range(fd + 1, ~0U, CLOSE_RANGE_UNSHARE);

	if (is_alone && fd > 0)
		close_range(0, fd - 1, 0);
	call->status = call->run(call->device) ? -errno : 0;
	if (is_alone)
		close_range(0, ~0U, 0);
	return NULL;
}

/*
 * SIGKILL does not end such a wait: only the closing of our end of the connection does. So the
 * thread that waits has descriptors of its own, and that end is not among them.
 */
static int call_alone(const struct kernel_device *device,
		      int (*run)(const struct kernel_device *device))
{
	struct lone_call call = {.run = run, .device = device};
	pthread_t thread;

	return -pthread_create(&thread, NULL, run_alone, &call)
		       ?: -pthread_join(thread, NULL) ?: call.status;
}

static int write_back(const struct kernel_device *device)
{
	return fsync(device->fd);
}

static int disconnect(const struct kernel_device *device)
{
	return ioctl(device->fd, NBD_DISCONNECT, 0);
}

/* Opening can read the partition table. */
static int open_exclusively(const struct kernel_device *device)
{
	int fd = open(device->path, O_RDONLY | O_EXCL | O_CLOEXEC);

	return fd < 0 ? fd : close(fd);
}

int kernel_device_sync(void *device)
{
	return call_alone(device, write_back);
}

int kernel_device_disconnect(void *device)
{
	return call_alone(device, disconnect);
}

int kernel_device_close(void *arg)
{
	struct kernel_device *device = arg;

	ioctl(device->fd, NBD_CLEAR_SOCK, 0);
	close_fd(&device->fd);
	return 0;
}

int kernel_device_check_unused(void *path)
{
	int rc = call_alone(&(struct kernel_device){.path = path, .fd = -1}, open_exclusively);

	return rc == -EBUSY ? rc : 0;
}
