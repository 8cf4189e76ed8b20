/*
 * Telling that a guest's memory is not shared, which is the commonest mistake in a QEMU command.
 *
 * For ordinary memory the front end sends no region. For a private mapping of a file, older QEMUs
 * send that file, in which nothing that the guest writes ever arrives: its rings stay empty however
 * it kicks. An idle guest looks the same, except that none runs without writing to its first pages.
 */
#include "internal.h"

#define LOW_MEMORY_BYTES (640 * KiB)

static bool has_had_requests(const struct vhost_connection *connection, bool *has_kicked)
{
	for (unsigned i = 0; i < VHOST_MAX_RINGS; i++) {
		const struct vhost_ring *ring = connection->rings[i];

		if (ring && load_once(ring->queue.stats.requests))
			return true;
		if (ring && has_kicked && load_once(ring->queue.stats.kicks))
			*has_kicked = true;
	}
	return false;
}

static bool is_blank(const struct vhost_connection *connection)
{
	const struct guest_region *low = guest_memory_find(&connection->memory, 0);
	bool has_kicked = false;

	return low && !has_had_requests(connection, &has_kicked) && has_kicked &&
	       bytes_are_zero(low->host, MIN(low->size, LOW_MEMORY_BYTES)) &&
	       !peer_is_lost(&connection->peer);
}

void unshared_check(struct vhost_connection *connection)
{
	struct error err;

	connection->sharing_unchecked = false;
	connection->seems_unshared = !connection->memory.count || is_blank(connection);
	if (!connection->seems_unshared)
		return;
	error_set(&err, -EFAULT,
		  "the guest's memory is not shared, so its requests cannot be seen; give QEMU a "
		  "memory backend with share=on, or libvirt <access mode='shared'/>");
	device_report(connection->device, &err);
}

bool unshared_is_evident(const struct vhost_connection *connection)
{
	return connection->seems_unshared && !has_had_requests(connection, NULL);
}
