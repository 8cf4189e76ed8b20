/* The messages that share memory: the guest's, the dirty log and the in-flight area. */
#include "internal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int add_region(struct guest_memory *memory, const struct vhost_region *region, int fd,
		      struct error *err)
{
	struct guest_region addresses = {
		.guest_address = region->guest_address,
		.size = region->size,
		.user_address = region->user_address,
	};

	return guest_memory_add(memory, addresses, fd, region->file_offset, err);
}

static void swap_regions(struct guest_memory *a, struct guest_memory *b)
{
	struct guest_memory old = *a;

	a->regions = b->regions;
	a->count = b->count;
	b->regions = old.regions;
	b->count = old.count;
}

int handle_set_mem_table_wait(struct vhost_connection *connection, struct vhost_message *message,
			      struct error *err)
{
	uint32_t count = message->payload.memory.count;
	struct guest_memory other = {.peer = &connection->peer};
	int rc = 0;

	if (count != message->fd_count ||
	    message->header.size <
		    PAYLOAD_THROUGH(memory.padding) + count * sizeof(struct vhost_region))
		return error_set(err, -EINVAL, "%u regions came with %u descriptors, in %u bytes",
				 count, message->fd_count, message->header.size);
	for (uint32_t i = 0; i < count && !rc; i++)
		rc = add_region(&other, &message->payload.memory.regions[i], message->fds[i], err);
	if (!rc) {
		vhost_device_pause_wait(connection->device);
		swap_regions(&connection->memory, &other);
		vhost_device_resume_wait(connection->device);
	}
	guest_memory_clear_wait(&other);
	return rc;
}

int handle_get_max_mem_slots(struct vhost_connection *connection, struct vhost_message *message,
			     struct error *err)
{
	(void)connection, (void)err;
	return reply_with_number(message, GUEST_MEMORY_MAX_REGIONS);
}

int handle_add_mem_reg_wait(struct vhost_connection *connection, struct vhost_message *message,
			    struct error *err)
{
	vhost_device_pause_wait(connection->device);

	int rc = add_region(&connection->memory, message->payload.memory.regions, message->fds[0],
			    err);

	vhost_device_resume_wait(connection->device);
	return rc;
}

int handle_rem_mem_reg_wait(struct vhost_connection *connection, struct vhost_message *message,
			    struct error *err)
{
	const struct vhost_region *region = message->payload.memory.regions;

	vhost_device_pause_wait(connection->device);

	int rc = guest_memory_remove_wait(&connection->memory, region->guest_address, region->size);

	vhost_device_resume_wait(connection->device);
	if (rc)
		error_set(err, rc, "there is no memory region of %" PRIu64 " bytes at %#" PRIx64,
			  region->size, region->guest_address);
	return rc;
}

int handle_set_log_base_wait(struct vhost_connection *connection, struct vhost_message *message,
			     struct error *err)
{
	struct vhost_log log = message->payload.log;
	struct peer_mapping *old = connection->memory.log, *new = NULL;

	if (log.size && !message->fd_count)
		return error_set(err, -EINVAL, "the log's descriptor is missing");
	if (log.size &&
	    peer_map(&connection->peer, message->fds[0], log.offset, log.size, &new, err))
		return err->code;
	vhost_device_pause_wait(connection->device);
	connection->memory.log = new;
	vhost_device_resume_wait(connection->device);
	peer_unmap_wait(&old);
	return reply_with_size(message, sizeof(log));
}

/* QEMU 10.0 states its default size, and then lets the guest choose any up to this. */
static uint16_t room_in_a_ring(const struct vhost_inflight *area)
{
	return MAX(area->ring_size, 1024);
}

/* The same for both kinds of ring, since some front ends ask before they say which. */
static int measure_inflight(const struct vhost_inflight *area, uint64_t *size, struct error *err)
{
	if (!area->ring_count || area->ring_count > VHOST_MAX_RINGS || !area->ring_size ||
	    area->ring_size > VIRTQ_MAX_SIZE)
		return error_set(err, -EINVAL, "there cannot be %u rings of %u entries",
				 area->ring_count, area->ring_size);
	*size = area->ring_count * virtq_records_size(room_in_a_ring(area));
	return 0;
}

int handle_get_inflight_fd(struct vhost_connection *connection, struct vhost_message *message,
			   struct error *err)
{
	struct vhost_inflight *area = &message->payload.inflight;

	(void)connection;
	if (measure_inflight(area, &area->size, err))
		return err->code;
	area->offset = 0;
	message->reply_fd = memfd_create("penstock-inflight", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (message->reply_fd < 0 || ftruncate(message->reply_fd, (off_t)area->size) ||
	    fcntl(message->reply_fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
		return error_set(err, -errno, "cannot make an in-flight area: %s", strerror(errno));
	return reply_with_size(message,
			       message->header.size); /* front ends differ in its padding */
}

int handle_set_inflight_fd_wait(struct vhost_connection *connection, struct vhost_message *message,
				struct error *err)
{
	const struct vhost_inflight *area = &message->payload.inflight;
	struct peer_mapping *mapping;
	uint64_t size = 0;

	if (connection->device_started)
		return error_set(err, -EBUSY, "the in-flight area cannot change while a ring runs");
	if (measure_inflight(area, &size, err))
		return err->code;
	if (area->size < size || area->offset % sizeof(uint64_t))
		return error_set(
			err, -EINVAL,
			"the in-flight area is not one of ours; reset the device to get a new one");
	if (peer_map(&connection->peer, message->fds[0], area->offset, size, &mapping, err))
		return err->code;
	peer_unmap_wait(&connection->inflight);
	connection->inflight = mapping;
	connection->inflight_ring_count = area->ring_count;
	connection->inflight_ring_size = room_in_a_ring(area);
	return 0;
}
