/* The transport for a controller on this machine's PCI bus. */
#include <penstock/dma.h>
#include <penstock/nvme_spec.h>
#include <penstock/nvme_transport.h>
#include <penstock/pci.h>

struct pcie_link {
	struct nvme_link link;
	struct pci_device *device;
	volatile uint32_t *registers;
};

static struct pcie_link *pcie_of(struct nvme_link *link)
{
	return container_of(link, struct pcie_link, link);
}

static int map_registers(struct pci_device *device, void **bar, size_t *size, struct error *err)
{
	const struct pci_info *info = pci_info(device);

	if (info->class_code != NVME_PCI_CLASS)
		return error_set(err, -ENODEV,
				 "PCI device %s is not an NVMe controller: its class is %06x",
				 info->address, info->class_code);

	int status = pci_map_bar(device, 0, bar, size, err);

	if (!status && *size <= NVME_REG_DOORBELLS)
		return error_set(err, -ENODEV, "PCI device %s has no room for doorbells in BAR 0",
				 info->address);
	return status;
}

static int make_link(struct pci_device *device, struct nvme_link **link, struct error *err)
{
	void *bar = NULL;
	size_t size = 0;
	int status = map_registers(device, &bar, &size, err);

	if (status)
		return status;

	const struct pci_info *info = pci_info(device);
	struct pcie_link *pcie = zalloc(sizeof(*pcie));

	pcie->device = device;
	pcie->registers = bar;
	pcie->link = (struct nvme_link){
		.address = info->address,
		.numa_node = info->numa_node,
		.removal_fd = info->removal_fd,
		.error_fd = info->error_fd,
		.vendor_id = info->vendor_id,
		.device_id = info->device_id,
		.doorbells = (char *)bar + NVME_REG_DOORBELLS,
		.doorbells_size = size - NVME_REG_DOORBELLS,
		.shares_dma_space = info->has_iommu,
	};
	*link = &pcie->link;
	return 0;
}

static int pcie_open(const char *address, struct nvme_link **link, struct error *err)
{
	struct pci_device *device;
	int status = pci_open(address, &device, err);

	if (!status && (status = make_link(device, link, err)))
		pci_close(device);
	return status;
}

static json_t *pcie_save(const struct nvme_link *link)
{
	return pci_save(container_of(link, struct pcie_link, link)->device);
}

static int pcie_adopt(const json_t *state, struct nvme_link **link, struct error *err)
{
	struct pci_device *device;

	return pci_adopt(state, &device, err) ?: make_link(device, link, err);
}

static void pcie_close(struct nvme_link *link)
{
	pci_close(pcie_of(link)->device);
	free(pcie_of(link));
}

static uint32_t pcie_read32(struct nvme_link *link, uint32_t offset)
{
	return pcie_of(link)->registers[offset / sizeof(uint32_t)];
}

static void pcie_write32(struct nvme_link *link, uint32_t offset, uint32_t value)
{
	dma_write_barrier();
	pcie_of(link)->registers[offset / sizeof(uint32_t)] = value;
}

static int pcie_alloc(struct nvme_link *link, size_t size, enum dma_layout layout,
		      struct dma_buffer *buffer, struct error *err)
{
	return dma_alloc(pcie_of(link)->device, size, layout, buffer, err);
}

static void pcie_free(struct nvme_link *link, struct dma_buffer *buffer)
{
	(void)link;
	dma_free(buffer);
}

static void pcie_allow_dma(struct nvme_link *link)
{
	pci_allow_dma(pcie_of(link)->device);
}

static unsigned pcie_connect_interrupts(struct nvme_link *link, const int *fds, unsigned count)
{
	return pci_connect_interrupts(pcie_of(link)->device, fds, count);
}

static volatile uint32_t *pcie_vector_control(struct nvme_link *link, unsigned vector)
{
	return pci_vector_control(pcie_of(link)->device, vector);
}

static void pcie_isolate(struct nvme_link *link)
{
	pci_stop_dma(pcie_of(link)->device);
}

static int pcie_reset(struct nvme_link *link)
{
	return pci_reset(pcie_of(link)->device);
}

NVME_TRANSPORT(pcie, .name = "PCIe", .is_on_pci = true, .open = pcie_open, .close = pcie_close,
	       .read32 = pcie_read32, .write32 = pcie_write32, .alloc = pcie_alloc,
	       .free = pcie_free, .allow_dma = pcie_allow_dma,
	       .connect_interrupts = pcie_connect_interrupts, .vector_control = pcie_vector_control,
	       .isolate = pcie_isolate, .reset = pcie_reset, .save = pcie_save, .adopt = pcie_adopt,
	       .save_buffer = dma_save, .adopt_buffer = dma_adopt);
