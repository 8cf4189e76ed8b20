/* Finding a PCI device, saying why it cannot be used, and reaching its registers. */
#include "internal.h"

#include <ctype.h>
#include <limits.h>
#include <linux/vfio.h>
#include <penstock/guest_memory.h>
#include <penstock/take_over.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

/* VFIO would let us open a device twice. */
static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list devices = LIST_INIT(devices);

struct rule {
	struct list link;
	char address[PCI_ADDRESS_SIZE];
	bool allows;
};

/* Constant once devices are opened. */
static struct list rules = LIST_INIT(rules);
static bool allowed_by_default = true, all_forbidden;

int pci_parse_address(const char *text, char address[PCI_ADDRESS_SIZE], struct error *err)
{
	unsigned long domain = 0, bus = 0, slot = 0, function = 0;
	unsigned parts = 0;
	bool whole = false;

	for (const char *at = text; !whole && isxdigit((unsigned char)*at); parts++) {
		char *end;

		domain = bus;
		bus = slot;
		slot = function;
		function = strtoul(at, &end, 16);
		whole = !*end;
		at = *end == ':' || *end == '.' ? end + 1 : "";
	}
	if (!whole || parts < 3 || parts > 4 || domain > UINT32_MAX || bus > 0xff || slot > 0x1f ||
	    function > 7)
		return error_set(err, -EINVAL, "'%s' is not a PCI address such as 0000:5e:00.0",
				 text);
	snprintf(address, PCI_ADDRESS_SIZE, "%04lx:%02lx:%02lx.%lx", domain, bus, slot, function);
	return 0;
}

int pci_add_rule(const char *address, bool allows, struct error *err)
{
	struct rule rule = {.allows = allows}, *kept;

	if (pci_parse_address(address, rule.address, err))
		return -EINVAL;
	kept = zalloc(sizeof(*kept));
	*kept = rule;
	list_append(&rules, &kept->link);
	allowed_by_default &= !allows;
	return 0;
}

void pci_forbid_all(void)
{
	all_forbidden = true;
}

static bool is_allowed(const char *address)
{
	const struct rule *rule;
	bool allowed = allowed_by_default, blocked = all_forbidden;

	list_for_each(rule, &rules, link)
		if (!strcmp(rule->address, address))
			*(rule->allows ? &allowed : &blocked) = true;
	return allowed && !blocked;
}

/* The last part of where one of the device's links in sysfs leads, or NULL. */
static char *read_link(const char *address, const char *name)
{
	AUTO_FREE char *path = string_printf(SYSFS_DEVICES "/%s/%s", address, name);
	char target[PATH_MAX] = "";

	return readlink(path, target, sizeof(target) - 1) < 0 ? NULL
							      : string_copy(basename(target));
}

static long read_number(const char *address, const char *name, long otherwise)
{
	AUTO_FREE char *path = string_printf(SYSFS_DEVICES "/%s/%s", address, name);
	FILE *file = fopen(path, "re");
	char line[32];

	if (!file)
		return otherwise;
	if (fgets(line, sizeof(line), file))
		otherwise = strtol(line, NULL, 0);
	fclose(file);
	return otherwise;
}

static bool group_says(const char *address, const char *name, const char *text)
{
	AUTO_FREE char *path = string_printf(SYSFS_DEVICES "/%s/iommu_group/%s", address, name);
	char line[32];

	return read_first_line(path, line, sizeof(line)) && !strncmp(line, text, strlen(text));
}

/* Fills in what sysfs knows. *vfio_group is the group's number, or -1 for uio_pci_generic. */
static int look_up(struct pci_info *info, int *vfio_group, struct error *err)
{
	const char *address = info->address;
	AUTO_FREE char *group = read_link(address, "iommu_group");
	AUTO_FREE char *driver = read_link(address, "driver");
	long class_code = read_number(address, "class", -1);
	bool is_uio = driver && !strcmp(driver, "uio_pci_generic");

	if (!is_allowed(address))
		return error_set(err, -EPERM,
				 "--no-pci, --pci-allowed or --pci-blocked keeps us from it");
	if (class_code < 0)
		return error_set(err, -ENODEV,
				 "there is no such device; `scripts/setup.sh status` lists them");
	if (is_uio && group && !group_says(address, "type", "identity"))
		return error_set(
			err, -EBUSY,
			"it is bound to uio_pci_generic, with which its IOMMU lets it reach no "
			"memory; run `PCI_ALLOWED=%s scripts/setup.sh`",
			address);
	if (!is_uio && (!driver || !group || strcmp(driver, "vfio-pci")))
		return error_set(err, -EBUSY,
				 "it is bound to %s, not to vfio-pci%s; run `PCI_ALLOWED=%s "
				 "scripts/setup.sh`",
				 driver ?: "no driver", group ? "" : " or uio_pci_generic",
				 address);
	*vfio_group = is_uio ? -1 : (int)strtol(group, NULL, 10);
	info->has_iommu = !is_uio && !group_says(address, "name", "vfio-noiommu");
	info->class_code = class_code;
	info->vendor_id = read_number(address, "vendor", 0);
	info->device_id = read_number(address, "device", 0);
	info->numa_node = (int)read_number(address, "numa_node", ENV_ANY_NODE);
	return 0;
}

int device_enlist(struct pci_device *device, struct error *err)
{
	const struct pci_device *other;
	bool taken = false;

	pthread_mutex_lock(&devices_lock);
	list_for_each(other, &devices, link)
		taken |= !strcmp(other->info.address, device->info.address);
	if (!taken)
		list_append(&devices, &device->link);
	pthread_mutex_unlock(&devices_lock);
	return taken ? error_set(err, -EEXIST, "it is attached already") : 0;
}

static int region_info(const struct pci_device *device, unsigned index,
		       struct vfio_region_info *region)
{
	*region = (struct vfio_region_info){.argsz = sizeof(*region), .index = index};
	return ioctl(device->fd, VFIO_DEVICE_GET_REGION_INFO, region) ? -errno : 0;
}

static int change_command(struct pci_device *device, uint16_t set, uint16_t clear)
{
	uint16_t command;
	int status = pci_config_read(device, PCI_COMMAND, &command, sizeof(command));

	if (status)
		return status;
	command = (command | set) & ~clear;
	return pci_config_write(device, PCI_COMMAND, &command, sizeof(command));
}

int pci_allow_dma(struct pci_device *device)
{
	return change_command(
		device, PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER | PCI_COMMAND_INTX_DISABLE, 0);
}

/* Returns 0, an error, or the smaller number of vectors that the kernel could provide. */
static int set_eventfds(const struct pci_device *device, unsigned kind, const int *fds,
			unsigned count)
{
	size_t size = sizeof(struct vfio_irq_set) + count * sizeof(*fds);
	AUTO_FREE struct vfio_irq_set *set = zalloc(size);

	set->argsz = size;
	set->flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
	set->index = kind;
	set->count = count;
	memcpy(set->data, fds, count * sizeof(*fds));

	int status = ioctl(device->fd, VFIO_DEVICE_SET_IRQS, set);

	return status < 0 ? -errno : status;
}

static int listen_for_removal(struct pci_device *device)
{
	int fd = device->info.removal_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	return fd < 0 ? -errno : set_eventfds(device, VFIO_PCI_REQ_IRQ_INDEX, &fd, 1);
}

/* Only PCI Express reports errors. */
static void listen_for_errors(struct pci_device *device)
{
	int *fd = &device->info.error_fd;

	*fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (*fd >= 0 && set_eventfds(device, VFIO_PCI_ERR_IRQ_INDEX, fd, 1))
		close_fd(fd);
}

static int vfio_open(struct pci_device *device, unsigned group, struct error *err)
{
	struct vfio_region_info config = {0};
	int status = vfio_group_get(group, device->info.has_iommu, &device->group, err);

	if (status)
		return status;

	device->fd = ioctl(device->group->fd, VFIO_GROUP_GET_DEVICE_FD, device->info.address);
	status = device->fd < 0 ? -errno
				: region_info(device, VFIO_PCI_CONFIG_REGION_INDEX, &config);
	if (!status) {
		device->config_offset = config.offset;
		listen_for_errors(device);
		status = listen_for_removal(device);
	}
	if (status)
		error_set(err, status, "VFIO cannot open it: %s; see the kernel's log",
			  strerror(-status));
	return status;
}

static int enable(struct pci_device *device)
{
	if (device->info.has_iommu)
		return pci_allow_dma(device);
	pci_stop_dma(device);
	return change_command(device, PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE, 0);
}

static int take(struct pci_device *device, struct error *err)
{
	if (take_over_is_arriving())
		return error_set(err, -EBUSY, "it cannot be opened before the take-over is over");

	int group = -1;
	int status = look_up(&device->info, &group, err) ?: device_enlist(device, err);

	if (!status)
		status = group < 0 ? uio_open(device, err) : vfio_open(device, group, err);
	if (status)
		return status;
	if (enable(device))
		return error_set(err, -EIO, "cannot write to its configuration space");
	if (!device->info.has_iommu)
		physical_pages_take_back(device->info.address);
	device->is_taken = true;
	return 0;
}

int pci_open(const char *address, struct pci_device **opened, struct error *err)
{
	struct pci_device *device = zalloc(sizeof(*device));

	device->fd = device->uio_fd = device->info.removal_fd = device->info.error_fd = -1;

	int status = pci_parse_address(address, device->info.address, err);

	if (!status && (status = take(device, err)) && err)
		error_prefix(err, "PCI device %s", device->info.address);
	if (status)
		pci_close(device);
	else
		*opened = device;
	return status;
}

static void set_bar(struct pci_device *device, unsigned index, void *base, size_t size)
{
	pthread_mutex_lock(&devices_lock);
	if (device->bars[index].base)
		munmap(device->bars[index].base, device->bars[index].size);
	device->bars[index].base = base;
	device->bars[index].size = size;
	pthread_mutex_unlock(&devices_lock);
}

static int reset_function(const struct pci_device *device)
{
	if (!device->group)
		return uio_reset(device);
	return ioctl(device->fd, VFIO_DEVICE_RESET) ? -errno : 0;
}

void pci_close(struct pci_device *device)
{
	/* Its next driver may allow DMA before a reset, so it must not remember our addresses. */
	if (device->is_taken && !device->info.has_iommu) {
		pci_stop_dma(device);
		reset_function(device);
		chunks_take_back(device);
	}
	for (unsigned i = 0; i < PCI_STD_NUM_BARS; i++)
		set_bar(device, i, NULL, 0);
	close_fd(&device->info.removal_fd);
	close_fd(&device->info.error_fd);
	close_fd(&device->uio_fd);
	close_fd(&device->fd);
	if (device->group)
		vfio_group_put(device->group);
	pthread_mutex_lock(&devices_lock);
	list_remove(&device->link);
	pthread_mutex_unlock(&devices_lock);
	free(device);
}

const struct pci_info *pci_info(const struct pci_device *device)
{
	return &device->info;
}

int pci_config_read(struct pci_device *device, unsigned offset, void *data, size_t length)
{
	ssize_t done = pread(device->fd, data, length, (off_t)(device->config_offset + offset));

	return done == (ssize_t)length ? 0 : -EIO;
}

int pci_config_write(struct pci_device *device, unsigned offset, const void *data, size_t length)
{
	ssize_t done = pwrite(device->fd, data, length, (off_t)(device->config_offset + offset));

	return done == (ssize_t)length ? 0 : -EIO;
}

unsigned pci_find_capability(struct pci_device *device, uint8_t id, unsigned previous)
{
	unsigned pointer = PCI_CAPABILITY_LIST;
	bool passed = !previous;

	/* Always from the head, and never back to `previous`, so that a loop in the list ends. */
	for (uint64_t seen = 0;;) {
		uint8_t at, found;

		if (pci_config_read(device, pointer, &at, 1))
			return 0;
		at &= ~3;
		if (at < PCI_STD_HEADER_SIZEOF || seen & BIT(at / 4) ||
		    pci_config_read(device, at + PCI_CAP_LIST_ID, &found, 1))
			return 0;
		if (passed && found == id)
			return at;
		seen |= BIT(at / 4);
		passed |= at == previous;
		pointer = at + PCI_CAP_LIST_NEXT;
	}
}

/* Filled before it is moved into place, since other threads may be reading there. */
static bool put_ones(void *base, size_t size)
{
	void *ones = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return ones != MAP_FAILED && mremap(memset(ones, 0xff, size), size, size,
					    MREMAP_MAYMOVE | MREMAP_FIXED, base) != MAP_FAILED;
}

/*
 * With UIO the kernel removes a device without waiting for us, and takes its BARs away. They then
 * read as all ones, like those of any device that has gone. Nobody touches one under the lock.
 */
static bool cover_bar(const void *address)
{
	const struct pci_device *device;
	bool covered = false;

	pthread_mutex_lock(&devices_lock);
	list_for_each(device, &devices, link)
		for (unsigned i = 0; i < PCI_STD_NUM_BARS; i++)
			if ((uintptr_t)address - (uintptr_t)device->bars[i].base <
			    device->bars[i].size)
				covered = put_ones(device->bars[i].base, device->bars[i].size);
	pthread_mutex_unlock(&devices_lock);
	return covered;
}

static int map_bar(struct pci_device *device, unsigned index)
{
	struct vfio_region_info region = {0};
	size_t size = 0;
	int own_fd = device->group ? -1 : uio_open_bar(device, index, &size);

	if (device->group && !region_info(device, index, &region) &&
	    region.flags & VFIO_REGION_INFO_FLAG_MMAP)
		size = region.size;

	void *mapped = !size ? MAP_FAILED
			     : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED,
				    device->group ? device->fd : own_fd, (off_t)region.offset);
	int status = !size ? -ENOTSUP : mapped == MAP_FAILED ? -errno : 0;

	close_fd(&own_fd);
	if (status)
		return status;
	set_bar(device, index, mapped, size);
	bus_errors_pass_to(cover_bar);
	return 0;
}

int pci_map_bar(struct pci_device *device, unsigned index, void **base, size_t *size,
		struct error *err)
{
	int status = index >= PCI_STD_NUM_BARS	? -ENOTSUP
		     : device->bars[index].base ? 0
						: map_bar(device, index);

	if (status == -ENOTSUP)
		return error_set(err, status, "PCI device %s has no BAR %u that can be mapped",
				 device->info.address, index);
	if (status)
		return error_set(err, status, "cannot map BAR %u of PCI device %s: %s", index,
				 device->info.address, strerror(-status));
	*base = device->bars[index].base;
	*size = device->bars[index].size;
	return 0;
}

unsigned pci_connect_interrupts(struct pci_device *device, const int *fds, unsigned count)
{
	struct vfio_irq_info info = {.argsz = sizeof(info), .index = VFIO_PCI_MSIX_IRQ_INDEX};

	if (!device->group || ioctl(device->fd, VFIO_DEVICE_GET_IRQ_INFO, &info))
		return 0;
	for (count = MIN(count, info.count); count;) {
		int status = set_eventfds(device, VFIO_PCI_MSIX_IRQ_INDEX, fds, count);

		if (!status)
			break;
		count = status < 0 ? 0 : MIN((unsigned)status, count - 1);
	}
	return count;
}

/* VFIO has no call that masks a vector, but lets the table be mapped with the rest of its BAR. */
volatile uint32_t *pci_vector_control(struct pci_device *device, unsigned vector)
{
	unsigned at = pci_find_capability(device, PCI_CAP_ID_MSIX, 0);
	uint32_t table;
	size_t size = 0;
	void *bar = NULL;

	if (!at || pci_config_read(device, at + PCI_MSIX_TABLE, &table, sizeof(table)) ||
	    pci_map_bar(device, table & PCI_MSIX_TABLE_BIR, &bar, &size, NULL))
		return NULL;

	size_t offset = (table & PCI_MSIX_TABLE_OFFSET) + (size_t)vector * PCI_MSIX_ENTRY_SIZE +
			PCI_MSIX_ENTRY_VECTOR_CTRL;

	return range_fits(offset, sizeof(uint32_t), size) ? (void *)((char *)bar + offset) : NULL;
}

void pci_stop_dma(struct pci_device *device)
{
	uint16_t command;

	change_command(device, 0, PCI_COMMAND_MASTER);
	/* The answer to a read cannot overtake the writes that the device had already sent. */
	pci_config_read(device, PCI_COMMAND, &command, sizeof(command));
}

int pci_reset(struct pci_device *device)
{
	return reset_function(device) ?: enable(device);
}
