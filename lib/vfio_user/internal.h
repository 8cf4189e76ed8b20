/* What the files of lib/vfio_user share. */
#pragma once

#include <linux/pci_regs.h>
#include <penstock/vfio_user.h>
#include <penstock/vfio_user_wire.h>

#define MAX_FDS 16	  /* in one message; QEMU refuses a server that offers more */
#define MAX_TRANSFER 4096 /* of one region access */

/* The MSI-X table, and then the pending bits. */
#define MSIX_BAR VFIO_PCI_BAR4_REGION_INDEX
#define MSIX_TABLE_SIZE ((size_t)VFIO_USER_MAX_VECTORS * PCI_MSIX_ENTRY_SIZE)
#define MSIX_BAR_SIZE (2 * MSIX_TABLE_SIZE)

/* The reply is made in place of the command. */
struct vfio_user_message {
	struct vfio_user_header header;
	union {
		struct vfio_user_version version;
		struct vfio_user_dma_map map;
		struct vfio_user_dma_unmap unmap;
		struct vfio_user_device_info device;
		struct vfio_user_sparse_region region;
		struct vfio_irq_info irq_info;
		struct vfio_user_irq_set irq_set;
		struct vfio_user_access access;
		char bytes[sizeof(struct vfio_user_access) + MAX_TRANSFER];
	};
	size_t size, reply_size; /* of the payload */
	int fds[MAX_FDS];	 /* a handler that keeps one leaves -1 */
	unsigned fd_count;
	int reply_fd; /* lent, or -1 */
};

/* Descriptors are -1 where there is none. Reactors read `vector_fds`, `intx_fd` and `review_fd`. */
struct interrupts {
	int vector_fds[VFIO_USER_MAX_VECTORS];
	bool missed[VFIO_USER_MAX_VECTORS]; /* raised while it had no descriptor */
	int intx_fd, unmask_fd;
	int review_fd; /* our own: has the control thread look at the pin */
	struct watch review, unmask;
	bool intx_masked;
};

struct vfio_user_client {
	struct interrupts interrupts;
	struct peer peer;
	struct guest_memory memory;

	struct vfio_user_server *server;
	int fd;
	bool greeted, closing;
	bool is_at_rest; /* between two messages */
	int bar_fd;	 /* behind the mappable part of BAR 0 */
	uint8_t config[PCI_CFG_SPACE_SIZE], config_writable[PCI_CFG_SPACE_SIZE];
	uint8_t msix_table[MSIX_TABLE_SIZE];
	struct vfio_user_message message;
};

/* A command's handler. An error is passed on to the client, and leaves the connection up. */
typedef int vfio_user_handler(struct vfio_user_client *client, struct vfio_user_message *message,
			      struct error *err);

/* server.c */
struct vfio_user_client *vfio_user_client_create(struct vfio_user_server *server, int fd);
int vfio_user_client_open_wait(struct vfio_user_client *client, const json_t *saved,
			       struct error *err);
void vfio_user_client_serve_wait(int fd, void *client);

/* take_over.c */
extern const struct take_over_ops vfio_user_take_over;

/* commands.c. -EPROTO ends the connection. */
vfio_user_handler vfio_user_handle_wait;

/* regions.c */
vfio_user_handler vfio_user_region_info, vfio_user_region_read, vfio_user_region_write_wait;
void vfio_user_reset_wait(struct vfio_user_client *client);

/* config_space.c */
void vfio_user_config_reset(struct vfio_user_client *client);
/* Returns whether the write asks for a reset of the function. */
bool vfio_user_config_write(struct vfio_user_client *client, size_t offset, const uint8_t *from,
			    size_t length);
bool vfio_user_config_allows_intx(const struct vfio_user_client *client);

/* interrupts.c */
vfio_user_handler vfio_user_irq_info, vfio_user_set_irqs_wait;
int vfio_user_interrupts_open(struct interrupts *interrupts, struct error *err);
void vfio_user_interrupts_close(struct interrupts *interrupts); /* after a failed open too */
int vfio_user_watch_unmask(struct interrupts *interrupts, struct error *err);
void vfio_user_review_intx(struct vfio_user_client *client);
