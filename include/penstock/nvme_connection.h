/*
 * The host's side of one NVMe/TCP connection: from commands to PDUs, and from PDUs to results.
 *
 * It is passive. Nothing here blocks or allocates, but for the making of one, and one thread at a
 * time drives it. The target may be hostile: it can touch only the buffers of the commands that it
 * has, each byte once, and a command succeeds only if all of its data has been moved.
 */
#pragma once

#include <penstock/nvme_tcp_wire.h>
#include <penstock/tls.h>

#define NVME_CONNECTION_MAX_DEPTH 255

struct nvme_connection;

/* What the first exchange has agreed on. */
struct nvme_connection_terms {
	uint8_t digests, pda;
	uint32_t max_h2c_data;
};

/* Takes over the socket and the session, which may be NULL, if there is memory for it. */
struct nvme_connection *nvme_connection_create(int fd, struct tls *tls,
					       struct nvme_connection_terms terms, unsigned depth);
void nvme_connection_destroy(struct nvme_connection *connection);

/* The most data that a command may carry with it. It begins with an admin queue's. */
void nvme_connection_set_capsule_data(struct nvme_connection *connection, uint32_t length);

int nvme_connection_fd(const struct nvme_connection *connection);
unsigned nvme_connection_outstanding(const struct nvme_connection *connection);
bool nvme_connection_has_room(const struct nvme_connection *connection);

/* NULL, or why it has ended. It then moves no more bytes, and completes no more commands. */
const char *nvme_connection_fault(const struct nvme_connection *connection);

/*
 * Queues a command, and returns it, all zeros, for the caller to fill in but for its ID and data
 * pointer; or NULL where the queue is full. The opcode says which way the data goes. `iov` and its
 * buffers last until `tag`, which is not NULL, has come back.
 */
struct nvme_command *nvme_connection_add(struct nvme_connection *connection,
					 const struct iovec *iov, unsigned iov_count,
					 uint32_t length, void *tag);

/* The same for a Dataset Management command, of which it keeps the one range. */
struct nvme_command *nvme_connection_add_range(struct nvme_connection *connection,
					       struct nvme_dataset_range range, void *tag);

/*
 * The same for a guest's write, in a queue that has room. NULL where its memory is lost. If that
 * happens later, with data still to send, the connection ends and has "lost data".
 */
struct nvme_command *nvme_connection_add_write(struct nvme_connection *connection,
					       const struct iovec *iov, unsigned iov_count,
					       uint32_t length, void *tag);
bool nvme_connection_has_lost_data(const struct nvme_connection *connection);

/* Once. Rules that out by copying each write as it is added, if there is address space for it. */
void nvme_connection_copy_writes(struct nvme_connection *connection, size_t max_length);

/* It may add commands. `status` is as in nvme_result. */
typedef void nvme_completed(void *arg, void *tag, uint16_t status, uint64_t value);

/*
 * Each moves a bounded number of bytes, and returns whether anything has happened. When neither
 * does, there is no more to do until epoll reports an edge, or a command is added.
 */
bool nvme_connection_send(struct nvme_connection *connection);
bool nvme_connection_receive(struct nvme_connection *connection, nvme_completed *completed,
			     void *arg);

/* Call this at a steady pace. Returns the most calls that an outstanding command has now seen. */
unsigned nvme_connection_age(struct nvme_connection *connection);

/* Ends it, and gives each outstanding command's tag, and then NULL. */
void *nvme_connection_reclaim(struct nvme_connection *connection);

/* Whether such a command is outstanding. */
bool nvme_connection_has(const struct nvme_connection *connection,
			 bool (*matches)(const struct nvme_command *command, void *arg), void *arg);
