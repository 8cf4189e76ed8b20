/* A connection's life on the control thread, from its admission to its end. */
#include "connection.h"

#include <sys/socket.h>

#define MAX_CONNECTIONS 32 /* to one export */
#define LEAST_PREFERRED_SIZE 4096

/* The default holds less than one of nbdcopy's replies. The kernel may give less than this. */
#define SEND_BUFFER_BYTES (1 << 20)

int nbd_export_offer(const struct nbd_export *export, struct nbd_terms *terms, struct error *err)
{
	if (export->ref.going || !export->disk || !export->disk->desc)
		return error_set(err, -ENODEV, "the disk of export %s is missing", export->name);

	struct bdev_shape shape = bdev_shape(bdev_of(export->disk->desc));

	terms->size = shape.size;
	terms->block_size = shape.block_size;
	terms->preferred_size = MAX(shape.block_size, LEAST_PREFERRED_SIZE);
	terms->writable = export->disk->writable && !shape.read_only;
	return 0;
}

/* All connections share the disk's cache, so a flush on one covers the writes of all. */
uint16_t nbd_transmission_flags(const struct nbd_terms *terms)
{
	uint16_t for_writers = NBD_FLAG_SEND_FLUSH | NBD_FLAG_SEND_FUA | NBD_FLAG_SEND_TRIM |
			       NBD_FLAG_SEND_WRITE_ZEROES;

	return NBD_FLAG_HAS_FLAGS | NBD_FLAG_CAN_MULTI_CONN |
	       (terms->writable ? for_writers : NBD_FLAG_READ_ONLY) |
	       (terms->structured ? NBD_FLAG_SEND_DF : 0);
}

static uint64_t indexes_in_use(const struct nbd_export *export)
{
	const struct nbd_connection *connection;
	uint64_t indexes = 0;

	list_for_each(connection, &export->connections, link)
		indexes |= BIT(connection->socket.queue.index);
	return indexes;
}

unsigned nbd_connection_count(const struct nbd_export *export)
{
	return __builtin_popcountll(indexes_in_use(export));
}

struct nbd_connection *nbd_connection_open_wait(struct nbd_export *export, int fd,
						struct nbd_terms *terms, struct error *err)
{
	if (nbd_export_offer(export, terms, err))
		return NULL;
	if (nbd_connection_count(export) == MAX_CONNECTIONS) {
		error_set(err, -EUSERS,
			  "export %s has %d connections, which is the most; close one",
			  export->name, MAX_CONNECTIONS);
		return NULL;
	}

	uint8_t *area = lazy_map(NBD_BUFFER_AREA_BYTES);

	if (!area) {
		error_set(err, -ENOMEM, "there is no memory for another connection");
		return NULL;
	}
	if (bdev_export_activate_wait(export->disk, err)) {
		lazy_unmap(area, NBD_BUFFER_AREA_BYTES);
		return NULL;
	}

	struct nbd_connection *connection = zalloc_aligned(sizeof(*connection));

	setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));
	socket_queue_init(&connection->socket, &export->group,
			  __builtin_ctzll(~indexes_in_use(export)), fd, &nbd_socket_ops);
	connection->terms = *terms;
	connection->desc = export->disk->desc;
	bdev_writer_init(&connection->writer, connection->desc);
	pool_init(&connection->free_requests, connection->requests, sizeof(struct nbd_request),
		  NBD_MAX_REQUESTS);
	connection->area = area;
	list_init(&connection->buffers);
	connection->export = export;
	list_append(&export->connections, &connection->link);
	ref_hold(&export->ref);
	return connection;
}

/* The client learns of the end only when none of its writes can still reach the disk. */
static void stop_wait(struct nbd_connection *connection)
{
	queue_pause_wait(&connection->socket.queue);
	shutdown(connection->socket.fd, SHUT_RDWR);
}

void nbd_connection_serve_wait(struct nbd_connection *connection)
{
	struct nbd_export *export = connection->export;

	queue_resume_wait(&connection->socket.queue);
	completion_wait(&connection->socket.ended);
	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	export->closing_count++;
	queue_pause_wait(&connection->socket.queue);
	if (connection->fault)
		log_limited(&export->log_limit, LOG_LEVEL_WARNING, "%s: dropped a client: %s",
			    export->label, connection->fault);

	ref_lock_wait(&export->ref);
	list_remove(&connection->link);
	socket_queue_destroy_wait(&connection->socket);
	if (export->disk && list_is_empty(&export->connections))
		bdev_export_deactivate_wait(export->disk);
	export->closing_count--;
	condition_broadcast(&export->closed);
	ref_unlock(&export->ref);
	ref_release(&export->ref);
	lazy_unmap(connection->area, NBD_BUFFER_AREA_BYTES);
	shutdown(connection->socket.fd, SHUT_RDWR);
	socket_queue_close_strays_wait(&connection->socket);
	free(connection);
}

void nbd_connections_stop_wait(struct nbd_export *export)
{
	struct nbd_connection *connection;

	list_for_each(connection, &export->connections, link)
		socket_queue_end(&connection->socket);
	list_for_each(connection, &export->connections, link)
		stop_wait(connection);
}
