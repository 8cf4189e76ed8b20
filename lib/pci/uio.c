/*
 * A device on uio_pci_generic. Its registers are files in sysfs, and it has no MSI-X. Its node in
 * /dev is held open because the kernel stops the device's DMA when that is closed.
 */
#include "internal.h"

#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static int open_in_sysfs(const struct pci_device *device, const char *name, int flags)
{
	AUTO_FREE char *path = string_printf(SYSFS_DEVICES "/%s/%s", device->info.address, name);
	int fd = open(path, flags | O_CLOEXEC);

	return fd < 0 ? -errno : fd;
}

static int open_node(const struct pci_device *device)
{
	AUTO_FREE char *pattern = string_printf(SYSFS_DEVICES "/%s/uio/uio*", device->info.address);
	glob_t found;

	if (glob(pattern, 0, NULL, &found))
		return -ENOENT;

	AUTO_FREE char *path = string_printf("/dev/%s", basename(found.gl_pathv[0]));

	globfree(&found);

	int fd = open(path, O_RDWR | O_CLOEXEC);

	return fd < 0 ? -errno : fd;
}

/* The node has an error once the device is unbound, or all along if it has no interrupt pin. */
static int listen_for_removal(struct pci_device *device)
{
	int fd = device->info.removal_fd = epoll_create1(EPOLL_CLOEXEC);

	if (fd < 0)
		return -errno;
	if (poll(&(struct pollfd){.fd = device->uio_fd}, 1, 0))
		return 0;
	return epoll_ctl(fd, EPOLL_CTL_ADD, device->uio_fd, &(struct epoll_event){0}) ? -errno : 0;
}

int uio_open(struct pci_device *device, struct error *err)
{
	uint16_t command = 0;

	device->fd = open_in_sysfs(device, "config", O_RDWR);
	if (device->fd < 0)
		return error_set(err, device->fd,
				 "cannot open its registers in sysfs: %s; with no IOMMU, run the "
				 "daemon as root",
				 strerror(-device->fd));
	/* Not by way of the node: closing that again would stop the other process's DMA. */
	if (flock(device->fd, LOCK_EX | LOCK_NB) ||
	    pci_config_read(device, PCI_COMMAND, &command, sizeof(command)) ||
	    command & PCI_COMMAND_MASTER)
		return error_set(
			err, -EBUSY,
			"it is in use by another process; stop that one (`fuser /dev/uio*` "
			"names it), or if there is none, run scripts/setup.sh");
	device->uio_fd = open_node(device);

	int rc = device->uio_fd < 0 ? device->uio_fd : listen_for_removal(device);

	if (rc)
		error_set(err, rc,
			  "cannot open its node /dev/uio*: %s; in a container, pass it through",
			  strerror(-rc));
	return rc;
}

int uio_open_bar(const struct pci_device *device, unsigned index, size_t *size)
{
	AUTO_FREE char *name = string_printf("resource%u", index);
	int fd = open_in_sysfs(device, name, O_RDWR);
	struct stat file;

	*size = fd < 0 || fstat(fd, &file) ? 0 : file.st_size;
	return fd;
}

int uio_reset(const struct pci_device *device)
{
	int fd = open_in_sysfs(device, "reset", O_WRONLY);
	int rc = fd < 0 ? fd : write(fd, "1", 1) < 0 ? -errno : 0;

	close_fd(&fd);
	return rc;
}
