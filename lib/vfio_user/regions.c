/* The function's regions: BAR 0, the MSI-X BAR and the configuration space. */
#include "internal.h"

#include <inttypes.h>
#include <string.h>

static uint64_t region_size(const struct vfio_user_server *server, uint32_t index)
{
	switch (index) {
	case VFIO_PCI_BAR0_REGION_INDEX:
		return server->bar_size;
	case MSIX_BAR:
		return MSIX_BAR_SIZE;
	case VFIO_PCI_CONFIG_REGION_INDEX:
		return PCI_CFG_SPACE_EXP_SIZE;
	default:
		return 0;
	}
}

/* A client with no room for the capability learns from `argsz` how much to offer next. */
static void describe_mappable(const struct vfio_user_client *client, uint32_t room,
			      struct vfio_user_message *message)
{
	struct vfio_user_sparse_region *region = &message->region;

	region->info.argsz = sizeof(*region);
	region->info.flags |= VFIO_REGION_INFO_FLAG_MMAP;
	message->reply_fd = client->bar_fd;
	if (room < sizeof(*region))
		return;
	region->info.flags |= VFIO_REGION_INFO_FLAG_CAPS;
	region->info.cap_offset = sizeof(region->info);
	region->capability.id = VFIO_REGION_INFO_CAP_SPARSE_MMAP;
	region->capability.version = 1;
	region->area_count = 1;
	region->area.offset = client->server->mappable_offset;
	region->area.size = client->server->mappable_size;
	message->reply_size = sizeof(*region);
}

int vfio_user_region_info(struct vfio_user_client *client, struct vfio_user_message *message,
			  struct error *err)
{
	uint32_t index = message->region.info.index, room = message->region.info.argsz;
	uint64_t size = region_size(client->server, index);

	if (index >= VFIO_PCI_NUM_REGIONS)
		return error_set(err, -EINVAL, "there is no region %u", index);
	message->region = (struct vfio_user_sparse_region){
		.info.argsz = sizeof(message->region.info),
		.info.flags = size ? VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE : 0,
		.info.index = index,
		.info.size = size,
	};
	message->reply_size = sizeof(message->region.info);
	if (index == VFIO_PCI_BAR0_REGION_INDEX && client->bar_fd >= 0)
		describe_mappable(client, room, message);
	return 0;
}

static int check_access(const struct vfio_user_server *server,
			const struct vfio_user_access *access, struct error *err)
{
	if (access->count && access->count <= MAX_TRANSFER &&
	    range_fits(access->offset, access->count, region_size(server, access->region)))
		return 0;
	return error_set(err, -EINVAL, "%u bytes at %#" PRIx64 " are not in region %u",
			 access->count, access->offset, access->region);
}

/* How much of an access lies in the first `size` bytes. The rest of a region holds zeros. */
static size_t part_within(const struct vfio_user_access *access, size_t size)
{
	return access->offset < size ? MIN(access->count, size - access->offset) : 0;
}

int vfio_user_region_read(struct vfio_user_client *client, struct vfio_user_message *message,
			  struct error *err)
{
	struct vfio_user_server *server = client->server;
	const struct vfio_user_access *access = &message->access;
	char *data = message->bytes + sizeof(*access);

	if (check_access(server, access, err))
		return err->code;
	message->reply_size = sizeof(*access) + access->count;
	if (access->region == VFIO_PCI_BAR0_REGION_INDEX) {
		server->ops->read(server, access->offset, data, access->count);
		return 0;
	}

	bool is_msix = access->region == MSIX_BAR;
	size_t length = part_within(access, is_msix ? MSIX_TABLE_SIZE : PCI_CFG_SPACE_SIZE);

	memset(data, 0, access->count);
	if (length)
		memcpy(data, (is_msix ? client->msix_table : client->config) + access->offset,
		       length);
	return 0;
}

/* The guest is about to use its memory for other things, out of the old transfers' reach. */
static void renew_memory_wait(struct vfio_user_client *client)
{
	struct vfio_user_server *server = client->server;
	struct peer_mapping *earlier;
	struct error err;

	server->ops->pause_wait(server);
	for (unsigned i = 0; i < client->memory.count;) {
		if (guest_memory_renew(&client->memory, i, &earlier, &err)) {
			log_limited(&server->log_limit, LOG_LEVEL_ERROR,
				    "%s: a reset has cost the client a region: %s", server->path,
				    err.message);
			earlier = guest_memory_detach(&client->memory, &client->memory.regions[i]);
		} else {
			i++;
		}
		server->ops->release_wait(server, earlier);
	}
	server->ops->resume_wait(server);
}

void vfio_user_reset_wait(struct vfio_user_client *client)
{
	if (!client->server->ops->reset_wait(client->server))
		renew_memory_wait(client);
	vfio_user_config_reset(client);
	for (unsigned i = 0; i < VFIO_USER_MAX_VECTORS; i++)
		store_once(client->interrupts.missed[i], false);
}

/* The MSI-X table is only kept: as with the kernel's VFIO, routing and masking are the client's. */
int vfio_user_region_write_wait(struct vfio_user_client *client, struct vfio_user_message *message,
				struct error *err)
{
	struct vfio_user_server *server = client->server;
	const struct vfio_user_access *access = &message->access;
	const uint8_t *data = (const uint8_t *)message->bytes + sizeof(*access);

	if (message->size != sizeof(*access) + access->count)
		return error_set(err, -EPROTO, "a write of %u bytes came with %zu", access->count,
				 message->size - sizeof(*access));
	if (check_access(server, access, err))
		return err->code;

	if (access->region == VFIO_PCI_BAR0_REGION_INDEX)
		server->ops->write(server, access->offset, data, access->count);
	else if (access->region == MSIX_BAR && access->offset < MSIX_TABLE_SIZE)
		memcpy(client->msix_table + access->offset, data,
		       part_within(access, MSIX_TABLE_SIZE));
	else if (access->region == VFIO_PCI_CONFIG_REGION_INDEX &&
		 vfio_user_config_write(client, access->offset, data,
					part_within(access, PCI_CFG_SPACE_SIZE)))
		vfio_user_reset_wait(client);
	vfio_user_review_intx(client);
	message->reply_size = sizeof(*access);
	return 0;
}
