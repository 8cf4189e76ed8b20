/*
 * Passing devices and their memory to a successor. A device stays enabled for as long as any
 * process has its descriptor, and what is mapped in the container stays there, whoever has mapped
 * it.
 *
 * The successor keeps the chunks that hold its devices' buffers. It unpins everything else once it
 * serves, and pins guests again as their requests come.
 */
#include "internal.h"

#include <inttypes.h>
#include <penstock/take_over.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define KIND "DMA memory"
#define KEY_SIZE 20

static int take_fd(const json_t *state, const char *key)
{
	return take_over_fd(json_object_get(state, key));
}

/* Devices. */

#define FIELD(key, member) TAKE_OVER_FIELD(key, struct pci_device, member)

static const struct take_over_field device_fields[] = {
	FIELD("vendor_id", info.vendor_id),
	FIELD("device_id", info.device_id),
	FIELD("class_code", info.class_code),
	FIELD("numa_node", info.numa_node),
	FIELD("has_iommu", info.has_iommu),
	FIELD("config_offset", config_offset),
	{0},
};

json_t *pci_save(const struct pci_device *device)
{
	const struct vfio_group *group = device->group;
	json_t *state =
		json_pack("{ss so so so so so si}", "address", device->info.address, "fd",
			  take_over_give_fd(device->fd), "uio", take_over_give_fd(device->uio_fd),
			  "removal", take_over_give_fd(device->info.removal_fd), "errors",
			  take_over_give_fd(device->info.error_fd), "group",
			  take_over_give_fd(group ? group->fd : -1), "group_number",
			  group ? group->number : 0);

	return take_over_save_fields(device_fields, device, state);
}

int pci_adopt(const json_t *state, struct pci_device **adopted, struct error *err)
{
	struct pci_device *device = *adopted = zalloc(sizeof(*device));
	int group_fd = take_fd(state, "group");

	take_over_adopt_fields(device_fields, device, state);
	device->fd = take_fd(state, "fd");
	device->uio_fd = take_fd(state, "uio");
	device->info.removal_fd = take_fd(state, "removal");
	device->info.error_fd = take_fd(state, "errors");
	device->is_taken = true;
	if (group_fd >= 0)
		device->group = vfio_group_adopt(
			take_over_number(state, "group_number"), group_fd,
			device->info.has_iommu ? take_fd(take_over_inherited(KIND, ""), "container")
					       : -1);
	return pci_parse_address(json_string_value(json_object_get(state, "address")) ?: "",
				 device->info.address, err)
		       ?: device_enlist(device, err);
}

/* Buffers. A chunk goes by its address in the predecessor. */

static void format_key(const struct dma_chunk *chunk, char key[KEY_SIZE])
{
	snprintf(key, KEY_SIZE, "%" PRIxPTR, (uintptr_t)chunk->pages.data);
}

json_t *dma_save(const struct dma_buffer *buffer)
{
	char key[KEY_SIZE];

	format_key(buffer->chunk, key);
	return json_pack("{ss sI sI}", "chunk", key, "offset",
			 (json_int_t)((char *)buffer->data - buffer->chunk->pages.data), "size",
			 (json_int_t)buffer->size);
}

static int map_chunk(struct dma_chunk *chunk, const json_t *state, struct error *err)
{
	size_t size = take_over_number(state, "size");

	chunk->fd = take_fd(state, "fd");
	chunk->iova = take_over_number(state, "iova");
	if (chunk->iova) {
		chunk->pages = (struct env_pages){env_map_again(chunk->fd, size), size,
						  SMALLEST_HUGE_PAGE};
		iova_adopt((struct iova_extent){chunk->iova, size, size}, true);
	} else {
		physical_pages_map(chunk, ENV_ANY_NODE);
	}
	if (!chunk->pages.data)
		return error_set(err, -ENOMEM, "cannot map its queues and buffers");
	return chunk_enlist(chunk, err);
}

static struct dma_chunk *get_chunk(const char *key, struct error *err)
{
	const json_t *state =
		json_object_get(json_object_get(take_over_inherited(KIND, ""), "chunks"), key);
	uintptr_t origin = strtoull(key, NULL, 16);
	struct dma_chunk *chunk;

	list_for_each(chunk, &chunks, link)
		if (chunk->origin == origin)
			return chunk;
	chunk = zalloc(sizeof(*chunk));
	chunk->origin = origin;
	chunk->holder_fd = -1;
	if (!map_chunk(chunk, state, err))
		return chunk;
	free(chunk);
	return NULL;
}

int dma_adopt(const json_t *state, struct dma_buffer *buffer, struct error *err)
{
	uint64_t offset = take_over_number(state, "offset"), size = take_over_number(state, "size");

	pthread_mutex_lock(&chunks_lock);

	struct dma_chunk *chunk =
		get_chunk(json_string_value(json_object_get(state, "chunk")) ?: "", err);
	int status = chunk ? 0 : err->code;

	if (chunk && (!size || !range_fits(offset, size, chunk->pages.size))) {
		status = error_set(err, -EINVAL, "one of its buffers lies outside its memory");
	} else if (chunk) {
		char *data = chunk->pages.data + offset;

		*buffer = (struct dma_buffer){
			.data = data, .iova = env_heap_address(data), .size = size, .chunk = chunk};
		chunk->users++;
	}
	pthread_mutex_unlock(&chunks_lock);
	return status;
}

/* The address space as a whole. */

static int hold_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	if (pinning_hold_wait(take_over_time_left_us()))
		return error_set(err, -EAGAIN, "a guest's memory is still being pinned");
	return 0;
}

static int save_memory(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct dma_chunk *chunk;
	char key[KEY_SIZE];

	(void)part;
	if (pthread_mutex_trylock(&chunks_lock))
		return error_set(err, -EAGAIN, "a device is being attached or detached");

	json_t *all = json_object();

	list_for_each(chunk, &chunks, link) {
		format_key(chunk, key);
		json_object_set_new(all, key,
				    json_pack("{so sI sI}", "fd", take_over_give_fd(chunk->fd),
					      "size", (json_int_t)chunk->pages.size, "iova",
					      (json_int_t)chunk->iova));
	}
	pthread_mutex_unlock(&chunks_lock);
	json_object_update_new(state, json_pack("{so so}", "chunks", all, "container",
						take_over_give_fd(vfio_container_fd())));
	return 0;
}

static void save_extent(const struct iova_extent *extent, void *all)
{
	json_array_append_new(all, json_pack("[III]", (json_int_t)extent->iova,
					     (json_int_t)extent->size, (json_int_t)extent->step));
}

static int save_extents(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part;
	/* It might go on after the commit, at addresses that the successor has used again. */
	if (pinning_is_letting_go())
		return error_set(err, -EAGAIN, "a guest's memory is being unpinned");

	json_t *all = json_array();

	iova_for_each(save_extent, all);
	json_object_set_new(state, "extents", all);
	return 0;
}

static int adopt_extents_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	json_int_t iova, size, step;
	json_t *each;
	size_t index;

	(void)part;
	json_array_foreach(json_object_get(state, "extents"), index, each) {
		if (json_unpack(each, "[III]", &iova, &size, &step) || size < 1 || step < 1)
			return error_set(err, -EINVAL, "its list of addresses is not understood");
		iova_adopt((struct iova_extent){iova, size, step}, false);
	}
	return 0;
}

static void serve_wait(struct take_over_part *part)
{
	(void)part;
	pinning_release_inheritance();
}

TAKE_OVER_PART(dma, .kind = KIND, .rank = TAKE_OVER_DEVICE,
	       .objects = {.hold_wait = hold_wait, .save = save_memory},
	       .requests = {.save = save_extents, .adopt_wait = adopt_extents_wait},
	       .serve_wait = serve_wait)
