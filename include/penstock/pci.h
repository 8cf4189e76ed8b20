/*
 * PCI devices, through the kernel's VFIO or uio_pci_generic. dma.h has the memory that they reach.
 *
 * These functions are for any thread, and block: a fiber calls them by blocking_call_wait().
 */
#pragma once

#include <jansson.h>
#include <penstock/util.h>

#define PCI_ADDRESS_SIZE 20

struct pci_device;

/* Gives the kernel's spelling, "0000:5e:00.0". The domain may be left out, and dots may be used. */
int pci_parse_address(const char *text, char address[PCI_ADDRESS_SIZE], struct error *err);

struct pci_bound {
	char address[PCI_ADDRESS_SIZE];
	uint64_t binding; /* changes when it is bound to a driver again; 0 where it has none */
};

/* Those that pci_open() could reach, in an array that ends with no binding. The caller frees it. */
struct pci_bound *pci_list_bound(uint32_t class_code);
uint64_t pci_binding(const char *address); /* does not block */

/* Before any is opened. Once one device is allowed, only those are; blocking one comes first. */
int pci_add_rule(const char *address, bool allows, struct error *err);
void pci_forbid_all(void);

/* The device must be bound to one of the two. It starts with its interrupt pin off. */
int pci_open(const char *address, struct pci_device **device, struct error *err);

/*
 * A device behind no IOMMU reaches no memory until this, after an open or a pci_reset(). Its driver
 * first resets it, since it may still be busy with the addresses of a process that was killed.
 */
int pci_allow_dma(struct pci_device *device);

/* Stops the device and unmaps its BARs. First free its buffers. */
void pci_close(struct pci_device *device);

/* On the control thread, at the first step of a take-over. The device notices neither. */
json_t *pci_save(const struct pci_device *device);
int pci_adopt(const json_t *state, struct pci_device **device, struct error *err);

struct pci_info {
	char address[PCI_ADDRESS_SIZE];
	uint16_t vendor_id, device_id;
	uint32_t class_code; /* class, subclass and interface */
	int numa_node;	     /* or ENV_ANY_NODE */
	bool has_iommu;
	/* Becomes readable when the kernel wants the device back, and waits for pci_close(). */
	int removal_fd;
	int error_fd; /* an eventfd for each uncorrectable error on its link, or -1 */
};

const struct pci_info *pci_info(const struct pci_device *device);

/* Offsets are in linux/pci_regs.h. */
int pci_config_read(struct pci_device *device, unsigned offset, void *data, size_t length);
int pci_config_write(struct pci_device *device, unsigned offset, const void *data, size_t length);

/* The offset of the first capability with this ID that follows `previous` (0 at first), or 0. */
unsigned pci_find_capability(struct pci_device *device, uint8_t id, unsigned previous);

/* A memory BAR, mapped until pci_close(). Asking again gives the same mapping. */
int pci_map_bar(struct pci_device *device, unsigned index, void **base, size_t *size,
		struct error *err);

/*
 * Has MSI-X vector i signal the eventfd fds[i], unless that is -1. Returns how many vectors, from
 * the first on, the device and the kernel could provide: 0 where there is no MSI-X.
 */
unsigned pci_connect_interrupts(struct pci_device *device, const int *fds, unsigned count);

/*
 * A connected vector's control word, or NULL. While it holds PCI_MSIX_ENTRY_CTRL_MASKBIT, the
 * device keeps an interrupt pending. Any thread may write it, which does not block.
 */
volatile uint32_t *pci_vector_control(struct pci_device *device, unsigned vector);

/* On return the device reaches no memory, whatever its state, so its buffers may be reused. */
void pci_stop_dma(struct pci_device *device);

/* Resets the function, where it knows how, to as it was opened. Nobody may touch a BAR meanwhile.
 */
int pci_reset(struct pci_device *device);
