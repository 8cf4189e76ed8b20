/* The table of commands, and those that concern the connection and the client's memory. */
#include "internal.h"

#include <inttypes.h>
#include <jansson.h>
#include <string.h>

/* A reply names only capabilities that the client has proposed. */
static json_t *answer_capabilities(const json_t *proposed)
{
	static const struct {
		const char *name;
		json_int_t value;
	} ours[] = {
		{"max_msg_fds", MAX_FDS},
		{"max_data_xfer_size", MAX_TRANSFER},
		{"max_dma_maps", GUEST_MEMORY_MAX_REGIONS},
		{"pgsizes", 4 * KiB},
	};
	json_t *answer = json_object();

	for (size_t i = 0; i < ARRAY_SIZE(ours); i++)
		if (json_object_get(proposed, ours[i].name))
			json_object_set_new(answer, ours[i].name, json_integer(ours[i].value));
	return json_pack("{so}", "capabilities", answer);
}

static int greet(struct vfio_user_client *client, struct vfio_user_message *message,
		 struct error *err)
{
	char *text = message->bytes + sizeof(message->version);
	size_t length = strnlen(text, message->size - sizeof(message->version));
	json_auto_t *proposal = length ? json_loadb(text, length, 0, NULL) : json_object();

	if (message->version.major != VFIO_USER_MAJOR)
		return error_set(err, -EPROTO, "it speaks version %u of vfio-user, and we speak %d",
				 message->version.major, VFIO_USER_MAJOR);
	if (!json_is_object(proposal))
		return error_set(err, -EPROTO, "its capabilities are not a JSON object");

	json_auto_t *answer = answer_capabilities(json_object_get(proposal, "capabilities"));

	length = json_dumpb(answer, text, MAX_TRANSFER, JSON_COMPACT);
	text[length] = '\0';
	message->version.minor = MIN(message->version.minor, VFIO_USER_MINOR);
	message->reply_size = sizeof(message->version) + length + 1;
	client->greeted = true;
	return 0;
}

static bool overlaps_memory(const struct guest_memory *memory, uint64_t address, uint64_t size)
{
	for (unsigned i = 0; i < memory->count; i++)
		if (memory->regions[i].guest_address - address < size ||
		    address - memory->regions[i].guest_address < memory->regions[i].size)
			return true;
	return false;
}

/*
 * QEMU also announces ROMs and other devices' BARs, which are read-only or have no descriptor.
 * They are accepted and left out, so a transfer to them fails.
 */
static int map_wait(struct vfio_user_client *client, struct vfio_user_message *message,
		    struct error *err)
{
	struct vfio_user_server *server = client->server;
	const struct vfio_user_dma_map *map = &message->map;
	struct guest_region region = {.guest_address = map->address, .size = map->size};

	if (overlaps_memory(&client->memory, map->address, map->size))
		return error_set(err, -EEXIST, "the memory at %#" PRIx64 " is mapped already",
				 map->address);
	if (!message->fd_count || ~map->flags & VFIO_USER_DMA_READ_WRITE)
		return 0;
	server->ops->pause_wait(server);

	int rc = guest_memory_add(&client->memory, region, message->fds[0], map->offset, err);

	server->ops->resume_wait(server);
	return rc;
}

static void remove_wait(struct vfio_user_client *client, const struct guest_region *region)
{
	client->server->ops->release_wait(client->server,
					  guest_memory_detach(&client->memory, region));
}

static int unmap_wait(struct vfio_user_client *client, struct vfio_user_message *message,
		      struct error *err)
{
	struct vfio_user_server *server = client->server;
	const struct vfio_user_dma_unmap *unmap = &message->unmap;
	const struct guest_region *region = guest_memory_find(&client->memory, unmap->address);

	if (unmap->flags & ~VFIO_DMA_UNMAP_FLAG_ALL)
		return error_set(err, -ENOTSUP, "there is no log of dirty pages");
	message->reply_size = sizeof(*unmap);
	if (!unmap->flags && !overlaps_memory(&client->memory, unmap->address, unmap->size))
		return 0;
	if (!unmap->flags &&
	    (!region || region->guest_address != unmap->address || region->size != unmap->size))
		return error_set(err, -ENOENT,
				 "%" PRIu64 " bytes at %#" PRIx64 " were not mapped as one",
				 unmap->size, unmap->address);
	server->ops->pause_wait(server);
	if (!unmap->flags)
		remove_wait(client, region);
	while (unmap->flags && client->memory.count)
		remove_wait(client, client->memory.regions);
	server->ops->resume_wait(server);
	return 0;
}

static int device_info(struct vfio_user_client *client, struct vfio_user_message *message,
		       struct error *err)
{
	(void)client, (void)err;
	message->device = (struct vfio_user_device_info){
		.argsz = sizeof(message->device),
		.flags = VFIO_DEVICE_FLAGS_RESET | VFIO_DEVICE_FLAGS_PCI,
		.num_regions = VFIO_PCI_NUM_REGIONS,
		.num_irqs = VFIO_PCI_NUM_IRQS,
	};
	message->reply_size = sizeof(message->device);
	return 0;
}

static int reset_wait(struct vfio_user_client *client, struct vfio_user_message *message,
		      struct error *err)
{
	(void)message, (void)err;
	vfio_user_reset_wait(client);
	return 0;
}

static const struct {
	vfio_user_handler *run_wait;
	size_t min_size;
} commands[] = {
	[VFIO_USER_VERSION] = {.run_wait = greet, sizeof(struct vfio_user_version)},
	[VFIO_USER_DMA_MAP] = {.run_wait = map_wait, sizeof(struct vfio_user_dma_map)},
	[VFIO_USER_DMA_UNMAP] = {.run_wait = unmap_wait, sizeof(struct vfio_user_dma_unmap)},
	[VFIO_USER_GET_INFO] = {.run_wait = device_info, sizeof(struct vfio_user_device_info)},
	[VFIO_USER_GET_REGION_INFO] = {.run_wait = vfio_user_region_info,
				       sizeof(struct vfio_region_info)},
	[VFIO_USER_GET_IRQ_INFO] = {.run_wait = vfio_user_irq_info, sizeof(struct vfio_irq_info)},
	[VFIO_USER_SET_IRQS] = {.run_wait = vfio_user_set_irqs_wait,
				sizeof(struct vfio_user_irq_set)},
	[VFIO_USER_REGION_READ] = {.run_wait = vfio_user_region_read,
				   sizeof(struct vfio_user_access)},
	[VFIO_USER_REGION_WRITE] = {.run_wait = vfio_user_region_write_wait,
				    sizeof(struct vfio_user_access)},
	[VFIO_USER_RESET] = {.run_wait = reset_wait, 0},
};

int vfio_user_handle_wait(struct vfio_user_client *client, struct vfio_user_message *message,
			  struct error *err)
{
	unsigned command = message->header.command;

	if (client->greeted == (command == VFIO_USER_VERSION))
		return error_set(err, -EPROTO,
				 "the version must be its first command, and only that");
	if (command >= ARRAY_SIZE(commands) || !commands[command].run_wait)
		return error_set(err, -ENOTSUP, "it is not supported");
	if (message->size < commands[command].min_size)
		return error_set(err, -EPROTO, "command %u has only %zu bytes", command,
				 message->size);
	return commands[command].run_wait(client, message, err);
}
