/*
 * The transport to a device on the PCI bus (virtio 1.2, 4.1), behind an IOMMU.
 *
 * Each ring has the MSI-X vector of its index. A timer looks at the device's status, and has the
 * owner look for news.
 */
#include <linux/pci_regs.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_pci.h>
#include <penstock/dma.h>
#include <penstock/env.h>
#include <penstock/pci.h>
#include <penstock/virtio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define VENDOR_ID 0x1af4
#define FIRST_MODERN_ID 0x1040
#define LOOK_PERIOD_US 500000
#define RESET_POLL_US 1000
#define RESET_POLLS 30000
#define CONFIG_TRIES 100
#define MAX_RING_SIZE 256 /* its buffers are pinned */

struct window {
	volatile char *start;
	size_t size;
};

struct pci_link {
	struct virtio_link link;
	struct pci_device *device;
	volatile struct virtio_pci_common_cfg *common;
	struct window notify, config;
	uint32_t notify_multiplier;
	struct dma_buffer dma;
	struct timer look;
	struct watch removal;
	struct error *err; /* for the helper thread */
};

static struct pci_link *pci_of(struct virtio_link *link)
{
	return container_of(link, struct pci_link, link);
}

static int on_helper_wait(int (*run)(void *pci), struct pci_link *pci, struct error *err)
{
	pci->err = err;
	return blocking_call_wait(run, pci);
}

/* Finding the registers. */

static int check_identity(struct pci_link *pci, struct error *err)
{
	const struct pci_info *info = pci_info(pci->device);
	uint16_t id = info->device_id - FIRST_MODERN_ID;

	if (info->device_id < FIRST_MODERN_ID)
		pci_config_read(pci->device, PCI_SUBSYSTEM_ID, &id, sizeof(id));
	if (info->vendor_id != VENDOR_ID || id != pci->link.device_id)
		return error_set(err, -ENODEV,
				 "%04x:%04x is not a virtio device of that type; check dev_type",
				 info->vendor_id, info->device_id);
	return 0;
}

/* The first structure of this type that can be mapped. Returns its capability's offset, or 0. */
static unsigned find_window(struct pci_device *device, uint8_t type, size_t least,
			    struct window *window)
{
	for (unsigned at = 0; (at = pci_find_capability(device, PCI_CAP_ID_VNDR, at));) {
		struct virtio_pci_cap cap;
		void *bar;
		size_t bar_size;

		if (pci_config_read(device, at, &cap, sizeof(cap)) || cap.cfg_type != type ||
		    pci_map_bar(device, cap.bar, &bar, &bar_size, NULL) || cap.length < least ||
		    cap.offset % sizeof(uint16_t) || !range_fits(cap.offset, cap.length, bar_size))
			continue;
		*window = (struct window){(char *)bar + cap.offset, cap.length};
		return at;
	}
	return 0;
}

static int take_device(void *arg)
{
	struct pci_link *pci = arg;
	struct window common;

	if (pci_open(pci->link.address, &pci->device, pci->err) || check_identity(pci, pci->err))
		return pci->err->code;
	if (!pci_info(pci->device)->has_iommu)
		return error_set(
			pci->err, -ENOTSUP,
			"it is behind no IOMMU, which a virtio device needs; leave it to the "
			"kernel's driver, and use bdev_uring_create");

	unsigned notify =
		find_window(pci->device, VIRTIO_PCI_CAP_NOTIFY_CFG, sizeof(uint16_t), &pci->notify);

	if (!notify ||
	    pci_config_read(pci->device, notify + VIRTIO_PCI_NOTIFY_CAP_MULT,
			    &pci->notify_multiplier, sizeof(pci->notify_multiplier)) ||
	    !find_window(pci->device, VIRTIO_PCI_CAP_DEVICE_CFG, 0, &pci->config) ||
	    !find_window(pci->device, VIRTIO_PCI_CAP_COMMON_CFG,
			 VIRTIO_PCI_COMMON_Q_USEDHI + sizeof(uint32_t), &common))
		return error_set(pci->err, -ENOTSUP,
				 "it lacks virtio 1.0's registers; in QEMU, set disable-legacy=on");
	pci->common = (volatile void *)common.start;
	return 0;
}

/* Opening. */

/* Once it reads back as reset, the device has finished or dropped every request. */
static bool reset_wait(struct pci_link *pci)
{
	pci->common->device_status = 0;
	for (unsigned i = 0; i < RESET_POLLS; i++) {
		uint8_t status = pci->common->device_status;

		if (!status || status == UINT8_MAX)
			return !status;
		fiber_sleep_wait(RESET_POLL_US);
	}
	return false;
}

static void add_status(struct pci_link *pci, uint8_t bits)
{
	pci->common->device_status |= bits;
}

static int pci_open_wait(struct virtio_link *link, struct error *err)
{
	struct pci_link *pci = pci_of(link);

	if (on_helper_wait(take_device, pci, err))
		return err->code;
	if (!reset_wait(pci))
		return error_set(err, -EIO, "it does not come out of reset");
	add_status(pci, VIRTIO_CONFIG_S_ACKNOWLEDGE);
	add_status(pci, VIRTIO_CONFIG_S_DRIVER);
	for (unsigned half = 0; half < 2; half++) {
		pci->common->device_feature_select = half;
		link->offered |= (uint64_t)pci->common->device_feature << 32 * half;
	}
	link->numa_node = pci_info(pci->device)->numa_node;
	link->max_rings = pci->common->num_queues;
	link->max_ring_size = MAX_RING_SIZE;
	for (unsigned i = 0; i < link->max_rings; i++) {
		pci->common->queue_select = i;

		unsigned size = pci->common->queue_size;

		if (size < VIRTIO_CHAIN_MAX + 1)
			link->max_rings = i;
		else
			while (link->max_ring_size > size)
				link->max_ring_size /= 2;
	}
	return 0;
}

static int pci_negotiate_wait(struct virtio_link *link, struct error *err)
{
	struct pci_link *pci = pci_of(link);

	/* Such a device would take our I/O addresses for physical ones, and write to those. */
	if (!(link->offered & BIT(VIRTIO_F_ACCESS_PLATFORM)))
		return error_set(err, -ENOTSUP,
				 "it bypasses the IOMMU; in QEMU, set iommu_platform=on and "
				 "disable-legacy=on");
	link->features |=
		link->offered & (BIT(VIRTIO_F_ACCESS_PLATFORM) | BIT(VIRTIO_F_ORDER_PLATFORM));
	for (unsigned half = 0; half < 2; half++) {
		pci->common->guest_feature_select = half;
		pci->common->guest_feature = link->features >> 32 * half;
	}
	add_status(pci, VIRTIO_CONFIG_S_FEATURES_OK);
	if (!(pci->common->device_status & VIRTIO_CONFIG_S_FEATURES_OK))
		return error_set(err, -ENOTSUP, "it refuses features that it offered");
	return 0;
}

/* Each field must be read at its own width, and one of 64 bits in halves. */
static void copy_config(const struct pci_link *pci, char *to, size_t size)
{
	const char *widths =
		pci->link.device_id == VIRTIO_ID_SCSI ? "4444444224" : "444421141124112444441";

	for (size_t at = 0; at < size && *widths; widths++) {
		const volatile void *field = pci->config.start + at;
		size_t width = *widths - '0';
		uint32_t value = width == 4   ? *(const volatile uint32_t *)field
				 : width == 2 ? *(const volatile uint16_t *)field
					      : *(const volatile uint8_t *)field;

		memcpy(to + at, &value, MIN(width, size - at));
		at += width;
	}
}

static int pci_read_config_wait(struct virtio_link *link, void *config, size_t size,
				struct error *err)
{
	struct pci_link *pci = pci_of(link);

	if (size > pci->config.size)
		return error_set(err, -EPROTO, "its configuration is too short for its features");
	for (unsigned i = 0; i < CONFIG_TRIES; i++) {
		uint8_t generation = pci->common->config_generation;

		copy_config(pci, config, size);
		if (pci->common->device_status & VIRTIO_CONFIG_S_NEEDS_RESET)
			return error_set(err, -EIO, "the device has failed or gone");
		if (pci->common->config_generation == generation)
			return 0;
	}
	return error_set(err, -EPROTO, "its configuration never stops changing");
}

/* Starting. */

static int allocate(void *arg)
{
	struct pci_link *pci = arg;

	return dma_alloc(pci->device, pci->link.memory_size, DMA_CONTIGUOUS, &pci->dma, pci->err);
}

static int pci_share_wait(struct virtio_link *link, struct error *err)
{
	struct pci_link *pci = pci_of(link);
	int rc = on_helper_wait(allocate, pci, err);

	link->memory = pci->dma.data;
	link->memory_address = pci->dma.iova;
	return rc;
}

static void set_address(const struct pci_link *pci, volatile uint32_t *halves, const void *area)
{
	uint64_t address = virtio_link_address_of(&pci->link, area);

	halves[0] = address;
	halves[1] = address >> 32;
}

/* A ring that gets no vector is left without a call_fd. */
static int connect_interrupts(void *arg)
{
	struct pci_link *pci = arg;
	AUTO_FREE int *fds = zalloc(pci->link.max_rings * sizeof(*fds));
	struct virtio_ring *ring;
	unsigned count = 0;

	list_for_each(ring, &pci->link.rings, link)
		fds[count++] = ring->call_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	count = pci_connect_interrupts(pci->device, fds, count);
	list_for_each(ring, &pci->link.rings, link)
		if (ring->index >= count)
			close_fd(&ring->call_fd);
	return 0;
}

static int hand_over(struct pci_link *pci, struct virtio_ring *ring, struct error *err)
{
	volatile struct virtio_pci_common_cfg *common = pci->common;

	common->queue_select = ring->index;

	uint64_t offset = (uint64_t)common->queue_notify_off * pci->notify_multiplier;

	if (offset % sizeof(uint16_t) || !range_fits(offset, sizeof(uint16_t), pci->notify.size))
		return error_set(err, -EPROTO, "queue %u has its doorbell outside the registers",
				 ring->index);
	ring->doorbell = (volatile void *)(pci->notify.start + offset);
	common->queue_size = ring->size;
	set_address(pci, &common->queue_desc_lo, ring->descriptors);
	set_address(pci, &common->queue_avail_lo, ring->driver);
	set_address(pci, &common->queue_used_lo, ring->device);
	if (ring->call_fd >= 0) {
		common->queue_msix_vector = ring->index;
		if (common->queue_msix_vector != ring->index)
			close_fd(&ring->call_fd);
	}
	common->queue_enable = 1;
	return 0;
}

static void look(struct timer *timer)
{
	struct pci_link *pci = container_of(timer, struct pci_link, look);

	/* A device that has gone reads as all ones. */
	if (pci->common->device_status & VIRTIO_CONFIG_S_NEEDS_RESET)
		virtio_link_lose(&pci->link, -EIO, "the device has failed or gone");
	pci->link.config_changed = true;
	eventfd_write(pci->link.news_fd, 1);
	timer_start(timer, env_ticks() + env_ticks_from_us(LOOK_PERIOD_US));
}

static void wanted_back(struct watch *watch, uint32_t events)
{
	struct pci_link *pci = container_of(watch, struct pci_link, removal);

	(void)events;
	watch_stop(watch);
	pci->link.unplugged = true;
	virtio_link_lose(&pci->link, -ENODEV, "the device is being unplugged");
}

static int pci_start_wait(struct virtio_link *link, struct error *err)
{
	struct pci_link *pci = pci_of(link);
	struct virtio_ring *ring;

	on_helper_wait(connect_interrupts, pci, NULL);
	dma_write_barrier();
	list_for_each(ring, &link->rings, link)
		if (hand_over(pci, ring, err))
			return err->code;
	add_status(pci, VIRTIO_CONFIG_S_DRIVER_OK);
	pci->look.expired = look;
	look(&pci->look);
	pci->removal.ready = wanted_back;

	int rc = watch_start(&pci->removal, pci_info(pci->device)->removal_fd, EPOLLIN);

	return rc ? error_set(err, rc, "cannot watch for its removal: %s", strerror(-rc)) : 0;
}

/* Closing. */

static int release_device(void *arg)
{
	struct pci_link *pci = arg;

	pci_stop_dma(pci->device);
	dma_free(&pci->dma);
	pci_close(pci->device);
	return 0;
}

/* No fence is needed, since the next link begins with a reset that must succeed. */
static int pci_close_wait(struct virtio_link *link)
{
	struct pci_link *pci = pci_of(link);

	timer_stop(&pci->look);
	watch_stop(&pci->removal);
	if (pci->common)
		reset_wait(pci);
	if (pci->device)
		on_helper_wait(release_device, pci, NULL);
	return -1;
}

const struct virtio_transport virtio_pci = {
	.name = "pci",
	.link_size = sizeof(struct pci_link),
	.open_wait = pci_open_wait,
	.negotiate_wait = pci_negotiate_wait,
	.read_config_wait = pci_read_config_wait,
	.share_wait = pci_share_wait,
	.start_wait = pci_start_wait,
	.close_wait = pci_close_wait,
};
