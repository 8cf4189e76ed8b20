/*
 * The NBD server. An export is a disk and its connections. A client reaches one by a handshake on a
 * socket (server.c); the kernel is handed a connection that needs none (device.c).
 */
#pragma once

#include <penstock/bdev_export.h>
#include <penstock/log.h>
#include <penstock/socket_queue.h>
#include <penstock/take_over.h>

#define NBD_MAX_PAYLOAD (32 * MiB)

/* What block status can tell. Each is also its id in the protocol. */
enum nbd_context { NBD_CONTEXT_ALLOCATION, NBD_CONTEXT_CHANGED, NBD_CONTEXT_COUNT };

/* The control thread's. */
struct nbd_export {
	char *name, *label; /* the label is for messages, and names its queues */
	struct bdev_export *disk;
	char *changed_since; /* a bdev's UUID, or NULL */
	struct queue_group group;
	struct config_object config;
	struct list connections; /* changes under the lock */
	unsigned closing_count;	 /* connections that have ended, and may still use the disk */
	struct condition closed;
	struct take_over_part part;
	struct log_limit log_limit;
	struct ref ref;
	struct list link;
};

/* What a client has been promised. */
struct nbd_terms {
	uint64_t size;
	uint32_t block_size, preferred_size;
	bool writable, structured;
	unsigned contexts; /* BIT(enum nbd_context) */
};

struct nbd_connection;

/* export.c */

/* Returns with it locked, and at the end of `list`. */
void nbd_export_init_wait(struct nbd_export *export, const char *name, struct list *list,
			  const struct take_over_ops *take_over);

/* Fills in the options that are the same for every export. */
int nbd_export_open_wait(struct nbd_export *export, struct bdev_export_options options,
			 struct error *err);

/* Its caller has retired it, and frees it afterwards. */
void nbd_export_destroy_wait(struct nbd_export *export);

const char *nbd_export_state(const struct queue_group *group);

/* One that is not going. */
struct nbd_export *nbd_export_find(const struct list *list, const char *name);

/* Retires each, has `destroy_wait` called on them side by side, and waits for the last to go. */
void nbd_exports_shutdown_wait(struct list *list, void (*destroy_wait)(void *export));

/* For its bdev_export_ops. */
void *nbd_export_unplug_wait(struct bdev_export *disk);
void nbd_export_resized_wait(struct bdev_export *disk);

static inline struct nbd_export *nbd_export_of(const struct bdev_export *disk)
{
	return container_of(disk->options.owner, struct nbd_export, ref);
}

/* connection.c */

/* Sets what depends on the disk, or fails where that is missing. */
int nbd_export_offer(const struct nbd_export *export, struct nbd_terms *terms, struct error *err);

uint16_t nbd_transmission_flags(const struct nbd_terms *terms);

/* The export is locked. Completes `terms`, and touches `fd` no sooner than the next function. */
struct nbd_connection *nbd_connection_open_wait(struct nbd_export *export, int fd,
						struct nbd_terms *terms, struct error *err);

/* The export is not locked. Serves until either side has ended the connection, and frees it. */
void nbd_connection_serve_wait(struct nbd_connection *connection);

/* The export is locked. On return no connection uses its disk, or will again. */
void nbd_connections_stop_wait(struct nbd_export *export);

unsigned nbd_connection_count(const struct nbd_export *export);

/* take_over.c: the actions of an export's part. */
int nbd_export_hold_wait(struct take_over_part *part, struct error *err);
int nbd_export_save_connections(struct take_over_part *part, json_t *state, struct error *err);
int nbd_export_save_progress(struct take_over_part *part, json_t *state, struct error *err);
int nbd_export_adopt_progress(struct take_over_part *part, json_t *state, struct error *err);

/* Takes over `fd`, and has nbd_connection_serve_wait() called in a fiber. */
typedef int nbd_connection_starter(struct nbd_export *export, struct nbd_connection *connection,
				   int fd);

int nbd_export_adopt_connections_wait(struct take_over_part *part, const json_t *state,
				      nbd_connection_starter *start, struct error *err);

/* handshake.c */

/* The exports that one socket offers. */
struct nbd_catalog {
	/* NULL gives the first. */
	struct nbd_export *(*next)(const struct nbd_catalog *catalog,
				   const struct nbd_export *previous);
	struct list handshakes;
	struct condition came_to_rest; /* one of those waits for its client, or has ended */
};

struct nbd_handshake;

/* `saved` is NULL, or one of those that a predecessor had from nbd_handshakes_save(). */
struct nbd_handshake *nbd_handshake_create(int fd, struct nbd_catalog *catalog,
					   const json_t *saved);

/* Frees it. *connection is NULL unless one was opened, which can be so even after a failure. */
int nbd_handshake_wait(struct nbd_handshake *handshake, struct nbd_connection **connection,
		       struct error *err);

/* For TAKE_OVER_CONNECTIONS. The second gives a new array of objects, each with a `socket`. */
int nbd_handshakes_hold_wait(struct nbd_catalog *catalog, struct error *err);
json_t *nbd_handshakes_save(const struct nbd_catalog *catalog);

/* server.c and device.c */
void nbd_servers_shutdown_wait(void);
void nbd_devices_shutdown_wait(void);
