/* A connection's life, and its slots for commands. */
#include "connection.h"

#include <penstock/guest_memory.h>
#include <unistd.h>

struct nvme_connection *nvme_connection_create(int fd, struct tls *tls,
					       struct nvme_connection_terms terms, unsigned depth)
{
	struct nvme_connection *connection = lazy_map(sizeof(*connection));

	assert(depth && depth <= NVME_CONNECTION_MAX_DEPTH);
	if (!connection)
		return NULL;
	connection->fd = fd;
	connection->tls = tls;
	connection->terms = terms;
	connection->capsule_data = NVME_TCP_ADMIN_CAPSULE_DATA;
	connection->depth = depth;
	while (depth)
		connection->free_slots[connection->free_count++] = --depth;
	list_init(&connection->unsent);
	return connection;
}

void nvme_connection_destroy(struct nvme_connection *connection)
{
	if (!connection)
		return;
	tls_free(connection->tls);
	close(connection->fd);
	if (connection->copies)
		lazy_unmap(connection->copies, connection->depth * connection->copy_size);
	lazy_unmap(connection, sizeof(*connection));
}

void nvme_connection_set_capsule_data(struct nvme_connection *connection, uint32_t length)
{
	connection->capsule_data = length;
}

int nvme_connection_fd(const struct nvme_connection *connection)
{
	return connection->fd;
}

unsigned nvme_connection_outstanding(const struct nvme_connection *connection)
{
	return connection->depth - connection->free_count;
}

bool nvme_connection_has_room(const struct nvme_connection *connection)
{
	return connection->free_count;
}

const char *nvme_connection_fault(const struct nvme_connection *connection)
{
	return connection->fault;
}

struct nvme_command *nvme_connection_add(struct nvme_connection *connection,
					 const struct iovec *iov, unsigned iov_count,
					 uint32_t length, void *tag)
{
	if (unlikely(!connection->free_count))
		return NULL;

	unsigned index = connection->free_slots[--connection->free_count];
	struct slot *slot = &connection->slots[index];

	slot->command = (struct nvme_command){0};
	slot->tag = tag;
	slot->iov = iov;
	slot->iov_count = iov_count;
	slot->length = length;
	slot->offset = slot->send_end = slot->age = 0;
	slot->cid = (slot->cid | CID_SLOT) + 1 + index;
	slot->has_begun = slot->is_damaged = false;
	list_append(&connection->unsent, &slot->unsent_link);
	return &slot->command;
}

struct nvme_command *nvme_connection_add_range(struct nvme_connection *connection,
					       struct nvme_dataset_range range, void *tag)
{
	struct nvme_command *command = nvme_connection_add(connection, NULL, 1, sizeof(range), tag);

	if (!command)
		return NULL;

	struct slot *slot = container_of(command, struct slot, command);

	slot->range = range;
	slot->own_iov = (struct iovec){&slot->range, sizeof(range)};
	slot->iov = &slot->own_iov;
	return command;
}

bool nvme_connection_has_lost_data(const struct nvme_connection *connection)
{
	return connection->has_lost_data;
}

void nvme_connection_copy_writes(struct nvme_connection *connection, size_t max_length)
{
	connection->copy_size = max_length;
	connection->copies = lazy_map(connection->depth * max_length);
}

static COLD struct nvme_command *add_copy(struct nvme_connection *connection,
					  const struct iovec *iov, unsigned iov_count,
					  uint32_t length, void *tag)
{
	unsigned index = connection->free_slots[connection->free_count - 1];
	struct iovec *copy = &connection->slots[index].own_iov;

	assert(length <= connection->copy_size);
	*copy = (struct iovec){connection->copies + index * connection->copy_size, length};
	if (peer_buffers_gather(iov, iov_count, 0, copy->iov_base, length))
		return NULL;
	return nvme_connection_add(connection, copy, 1, length, tag);
}

struct nvme_command *nvme_connection_add_write(struct nvme_connection *connection,
					       const struct iovec *iov, unsigned iov_count,
					       uint32_t length, void *tag)
{
	if (unlikely(connection->copies))
		return add_copy(connection, iov, iov_count, length, tag);
	if (peer_buffers_are_lost(iov, iov_count))
		return NULL;
	return nvme_connection_add(connection, iov, iov_count, length, tag);
}

unsigned slot_next_parts(const struct slot *slot, size_t length, struct iovec *parts, unsigned max)
{
	size_t skip = slot->offset;
	unsigned count = 0;

	for (const struct iovec *iov = slot->iov; length && count < max; iov++) {
		if (skip >= iov->iov_len) {
			skip -= iov->iov_len;
			continue;
		}
		parts[count] = (struct iovec){(char *)iov->iov_base + skip,
					      MIN(iov->iov_len - skip, length)};
		length -= parts[count++].iov_len;
		skip = 0;
	}
	return count;
}

/*
 * A front end can take its memory away. A touch of our own has the page covered, and that front end
 * dropped; see guest_memory.h. A read then goes on, and a write is caught by its next check.
 */
static COLD void touch(const struct iovec *parts, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		const volatile char *bytes = parts[i].iov_base;

		for (size_t at = 0; at < parts[i].iov_len; at += NVME_MIN_PAGE_SIZE)
			(void)bytes[at];
		(void)bytes[parts[i].iov_len - 1];
	}
}

bool connection_stopped(struct nvme_connection *connection, const struct iovec *parts,
			unsigned count)
{
	if (likely(errno == EAGAIN))
		return false;
	if (errno == EFAULT) {
		touch(parts, count);
		return true;
	}
	connection->fault = errno == EBADMSG ? "a TLS record is damaged" : strerrordesc_np(errno);
	return true;
}

unsigned nvme_connection_age(struct nvme_connection *connection)
{
	unsigned most = 0;

	for (struct slot *slot = connection->slots; slot < connection->slots + connection->depth;
	     slot++)
		if (slot->tag) {
			slot->age += slot->age < UINT8_MAX;
			most = MAX(most, slot->age);
		}
	return most;
}

void *nvme_connection_reclaim(struct nvme_connection *connection)
{
	connection->fault = connection->fault ?: "it has been closed";
	for (unsigned i = 0; i < connection->depth; i++) {
		void *tag = connection->slots[i].tag;

		connection->slots[i].tag = NULL;
		if (tag)
			return tag;
	}
	return NULL;
}

bool nvme_connection_has(const struct nvme_connection *connection,
			 bool (*matches)(const struct nvme_command *command, void *arg), void *arg)
{
	for (unsigned i = 0; i < connection->depth; i++)
		if (connection->slots[i].tag && matches(&connection->slots[i].command, arg))
			return true;
	return false;
}
