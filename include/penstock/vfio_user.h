/*
 * A vfio-user server: one PCI function on a UNIX socket, for one client at a time. It keeps the
 * configuration space, the interrupts and the client's memory, and knows nothing of disks. What
 * the function does lies behind BAR 0, and is its owner's.
 *
 * Each client finds the function as after power-on. Queues that outlived one client would run over
 * whatever the next has at their addresses.
 */
#pragma once

#include <penstock/control.h>
#include <penstock/guest_memory.h>
#include <penstock/log.h>
#include <penstock/take_over.h>

#define VFIO_USER_MAX_VECTORS 256

struct vfio_user_server;
struct vfio_user_client;

/* These run on the control thread, and all but the first only while a client is connected. */
struct vfio_user_ops {
	/* `saved` is NULL, or what `save` has given in a predecessor. */
	int (*connect_wait)(struct vfio_user_server *server, const json_t *saved,
			    struct error *err);
	/* On return the function uses neither the client's memory nor its interrupts. */
	void (*disconnect_wait)(struct vfio_user_server *server);

	/* The range lies in BAR 0. */
	void (*read)(struct vfio_user_server *server, uint64_t offset, void *to, size_t length);
	void (*write)(struct vfio_user_server *server, uint64_t offset, const void *from,
		      size_t length);

	/*
	 * QEMU gives up on a message after 5 s, so none of the next four waits for long. This one
	 * returns false where transfers are still under way: all mappings are then released.
	 */
	bool (*reset_wait)(struct vfio_user_server *server);

	/* The client's regions change between these, and the function begins no transfer. */
	void (*pause_wait)(struct vfio_user_server *server);
	void (*resume_wait)(struct vfio_user_server *server);

	/* In a pause: takes over the mapping of a region that has gone, and stops using it. */
	void (*release_wait)(struct vfio_user_server *server, struct peer_mapping *mapping);

	/* The level of its INTx pin. */
	bool (*intx_asserted)(struct vfio_user_server *server);

	/*
	 * A take-over (take_over.h). The first two are for TAKE_OVER_CONNECTIONS, after which only
	 * doorbells are written, and the others for TAKE_OVER_REQUESTS. Each state is a new object.
	 */
	int (*hold_wait)(struct vfio_user_server *server, struct error *err);
	json_t *(*save)(struct vfio_user_server *server);
	json_t *(*save_positions)(struct vfio_user_server *server);
	int (*adopt_positions)(struct vfio_user_server *server, const json_t *state,
			       struct error *err);
};

struct vfio_user_server {
	/* Set by the owner before vfio_user_listen(). */
	const struct vfio_user_ops *ops;
	const char *path; /* of the socket; also its name in messages */
	uint16_t vendor_id, device_id;
	uint32_t class_code;
	uint32_t bar_size;			 /* a power of two */
	uint32_t mappable_offset, mappable_size; /* what clients may map of the BAR; 0 for none */
	uint32_t doorbell_offset;		 /* the BAR has nothing else from here on */
	unsigned vector_count;
	bool pins_memory; /* see struct peer */

	/* For the owner to read, from `connect_wait` to `disconnect_wait`. */
	const struct guest_memory *memory;
	void *mapped; /* the mappable part, or NULL */

	/* The library's. */
	struct listener *listener;
	struct vfio_user_client *client;
	struct log_limit log_limit;
	struct take_over_part part;
	struct condition came_to_rest; /* the client is between two messages, or has gone */
};

int vfio_user_listen(struct vfio_user_server *server, struct error *err);

/* In a successor: whether its predecessor listens there. */
bool vfio_user_is_inherited(const struct vfio_user_server *server);

/* Removes the socket, and drops the client. */
void vfio_user_close_wait(struct vfio_user_server *server);

/* From a reactor or the control thread: signals an MSI-X vector, or has the INTx pin looked at. */
void vfio_user_interrupt(const struct vfio_user_server *server, unsigned vector);

bool vfio_user_uses_intx(const struct vfio_user_server *server);
