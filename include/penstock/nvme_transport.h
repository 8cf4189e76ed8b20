/*
 * What the NVMe driver needs of the way to a controller: its registers, and memory that it can
 * reach. A transport is one file, which registers itself with NVME_TRANSPORT().
 *
 * Every operation may block, within a bound of its own. For one link they come from any thread, but
 * one at a time, except for `ring`.
 */
#pragma once

#include <penstock/dma.h>
#include <penstock/list.h>

/* The way to one controller. A transport embeds it in its own state, and fills it in at `open`. */
struct nvme_link {
	const struct nvme_transport *transport; /* set by the driver */
	const char *address;			/* as the transport spells it */
	int numa_node;				/* or ENV_ANY_NODE */
	int removal_fd; /* becomes readable when the controller goes, or must be let go; or -1 */
	int error_fd;	/* an eventfd that does not block, for an error on its bus; or -1 */
	uint16_t vendor_id, device_id; /* PCI's, or 0 */
	/* The registers from NVME_REG_DOORBELLS on, mapped; or NULL, for the transport's `ring`. */
	void *doorbells;
	size_t doorbells_size;
	bool shares_dma_space; /* it is behind an IOMMU, so dma_translate() holds for it */
};

struct nvme_transport {
	const char *name; /* the `trtype`, which is matched in any case */
	bool is_on_pci;	  /* and not another program */

	int (*open)(const char *address, struct nvme_link **link, struct error *err);
	void (*close)(struct nvme_link *link); /* all its memory has been freed */

	/* A controller that has gone reads as all ones. 64-bit registers go by halves, low first.
	 */
	uint32_t (*read32)(struct nvme_link *link, uint32_t offset);
	void (*write32)(struct nvme_link *link, uint32_t offset, uint32_t value);
	/*
	 * Writes a doorbell register that is not mapped, from any queue's thread and without
	 * blocking. Returns false where it cannot just now; the driver then tries again.
	 */
	bool (*ring)(struct nvme_link *link, uint32_t offset, uint32_t value);

	/* Memory that the controller can reach, as from dma_alloc(). The size is whole pages. */
	int (*alloc)(struct nvme_link *link, size_t size, enum dma_layout layout,
		     struct dma_buffer *buffer, struct error *err);
	void (*free)(struct nvme_link *link, struct dma_buffer *buffer);
	/* It is disabled and about to be enabled; see pci_allow_dma(). This may be NULL. */
	void (*allow_dma)(struct nvme_link *link);

	/*
	 * Has MSI-X vector i signal the eventfd fds[i], unless that is -1; again after each reset.
	 * Returns how many vectors, from the first on, there are.
	 */
	unsigned (*connect_interrupts)(struct nvme_link *link, const int *fds, unsigned count);
	/* A word in which 1 masks a connected vector, or NULL. The operation may be NULL too. */
	volatile uint32_t *(*vector_control)(struct nvme_link *link, unsigned vector);

	/* For a controller that ignores its registers: on return it touches no memory. */
	void (*isolate)(struct nvme_link *link);
	/* Resets it from outside, and ends its isolation. Mappings stay. */
	int (*reset)(struct nvme_link *link);

	/* For a take-over, on the control thread; see nvme_save(). All or none of them may be NULL.
	 */
	json_t *(*save)(const struct nvme_link *link);
	int (*adopt)(const json_t *state, struct nvme_link **link, struct error *err);
	json_t *(*save_buffer)(const struct dma_buffer *buffer);
	int (*adopt_buffer)(const json_t *state, struct dma_buffer *buffer, struct error *err);
	bool (*loops_back)(const struct nvme_link *link); /* may be NULL by itself */

	struct list link;
};

void nvme_transport_register(struct nvme_transport *transport);

/* NULL, and an error (-ENODEV) that lists those we have. */
const struct nvme_transport *nvme_transport_find(const char *name, struct error *err);

/* NVME_TRANSPORT(pcie, .name = "PCIe", .open = ...); */
#define NVME_TRANSPORT(id, ...)                                \
	static struct nvme_transport nvme_transport_##id;      \
	static CONSTRUCTOR void nvme_add_transport_##id(void)  \
	{                                                      \
		nvme_transport_register(&nvme_transport_##id); \
	}                                                      \
	static struct nvme_transport nvme_transport_##id = {__VA_ARGS__}
