/* What links have in common, whatever their transport. */
#include <linux/virtio_config.h>
#include <penstock/env.h>
#include <penstock/peer_event.h>
#include <penstock/take_over.h>
#include <penstock/virtio.h>
#include <sys/eventfd.h>

#define PAGE_BYTES 4096

struct virtio_link *virtio_link_create(const struct virtio_transport *transport,
				       const char *address, unsigned device_id, int news_fd)
{
	ASSERT_CONTROL_THREAD();

	struct virtio_link *link = zalloc(transport->link_size);

	*link = (struct virtio_link){.transport = transport,
				     .address = address,
				     .device_id = device_id,
				     .news_fd = news_fd,
				     .chain_max = VIRTIO_CHAIN_MAX,
				     .numa_node = ENV_ANY_NODE};
	list_init(&link->rings);
	return link;
}

int virtio_link_open_wait(struct virtio_link *link, uint64_t wanted, struct error *err)
{
	if (link->transport->open_wait(link, err))
		return err->code;
	if (!(link->offered & BIT(VIRTIO_F_VERSION_1)))
		return error_set(err, -ENOTSUP, "it is a legacy device; virtio 1.0 is needed");
	link->features = link->offered & (wanted | BIT(VIRTIO_F_VERSION_1));
	return link->transport->negotiate_wait(link, err);
}

int virtio_link_read_config_wait(struct virtio_link *link, void *config, size_t size,
				 struct error *err)
{
	return link->transport->read_config_wait(link, config, size, err);
}

size_t virtio_allocation_bytes(size_t size)
{
	return round_up(size, PAGE_BYTES);
}

int virtio_link_share_wait(struct virtio_link *link, size_t size, struct error *err)
{
	/* SPDK takes memory only in multiples of a huge page. */
	link->memory_size = round_up(size, 2 * MiB);
	return link->transport->share_wait(link, err);
}

void *virtio_link_allocate(struct virtio_link *link, size_t size)
{
	char *start = link->memory + link->memory_used;

	link->memory_used += virtio_allocation_bytes(size);
	assert(link->memory_used <= link->memory_size);
	return start;
}

int virtio_link_start_wait(struct virtio_link *link, struct error *err)
{
	struct virtio_ring *ring;

	if (link->is_inherited)
		list_for_each(ring, &link->rings, link)
			virtio_ring_want_calls(ring, false);
	return link->transport->start_wait(link, err);
}

int virtio_link_lose(struct virtio_link *link, int code, const char *reason)
{
	ASSERT_CONTROL_THREAD();
	if (link->loss.code)
		return link->loss.code;
	error_set(&link->loss, code, "%s", reason);
	if (link->transport->interrupt)
		link->transport->interrupt(link);
	eventfd_write(link->news_fd, 1);
	return code;
}

int virtio_link_close_wait(struct virtio_link *link)
{
	int fence_fd = link->transport->close_wait(link);
	struct virtio_ring *ring;

	list_for_each_safe(ring, &link->rings, link) {
		close_fd(&ring->kick_fd);
		close_fd(&ring->call_fd);
		free(ring);
	}
	free(link);
	return fence_fd;
}

/* A take-over. */

static const struct take_over_field link_fields[] = {
	TAKE_OVER_FIELD("offered", struct virtio_link, offered),
	TAKE_OVER_FIELD("features", struct virtio_link, features),
	TAKE_OVER_FIELD("max_rings", struct virtio_link, max_rings),
	TAKE_OVER_FIELD("max_ring_size", struct virtio_link, max_ring_size),
	{0},
};

static const struct take_over_field ring_fields[] = {
	TAKE_OVER_FIELD("next_available", struct virtio_ring, next_available),
	TAKE_OVER_FIELD("next_used", struct virtio_ring, next_used),
	TAKE_OVER_FIELD("known_used", struct virtio_ring, known_used),
	TAKE_OVER_FIELD("outstanding", struct virtio_ring, outstanding),
	{0},
};

/* The device knows these places, so a successor's must be the same. */
static json_t *describe_layout(const struct virtio_link *link)
{
	json_t *layout = json_pack("[Ii]", (json_int_t)link->memory_size, link->chain_max);
	const struct virtio_ring *ring;

	list_for_each(ring, &link->rings, link)
		json_array_append_new(
			layout,
			json_pack("[iIII]", ring->size,
				  (json_int_t)virtio_link_address_of(link, ring->descriptors),
				  (json_int_t)virtio_link_address_of(link, ring->driver),
				  (json_int_t)virtio_link_address_of(link, ring->device)));
	return layout;
}

static json_t *describe_ring(const struct virtio_ring *ring)
{
	json_t *chains = ring->outstanding ? take_over_give_bytes(ring->chain_lengths,
								  ring->size * sizeof(uint16_t))
					   : NULL;

	return take_over_save_fields(
		ring_fields, ring,
		json_pack("{so so so*}", "kick", take_over_give_fd(ring->kick_fd), "call",
			  take_over_give_fd(ring->call_fd), "chain_lengths", chains));
}

json_t *virtio_link_save(const struct virtio_link *link)
{
	if (!link->transport->save)
		return NULL;

	json_t *state = json_pack("{so s[]}", "layout", describe_layout(link), "rings");
	const struct virtio_ring *ring;

	list_for_each(ring, &link->rings, link)
		json_array_append_new(json_object_get(state, "rings"), describe_ring(ring));
	link->transport->save(link, state);
	return take_over_save_fields(link_fields, link, state);
}

void virtio_link_adopt(struct virtio_link *link, const json_t *state)
{
	link->is_inherited = true;
	link->config_changed = true; /* the predecessor may have been told */
	take_over_adopt_fields(link_fields, link, state);
	link->transport->adopt(link, state);
}

int virtio_link_adopt_rings(struct virtio_link *link, const json_t *state, struct error *err)
{
	json_auto_t *layout = describe_layout(link);
	struct virtio_ring *ring;

	if (!json_equal(layout, json_object_get(state, "layout")))
		return error_set(err, -EPROTO, "its rings lie elsewhere in the running daemon");
	list_for_each(ring, &link->rings, link) {
		const json_t *saved = json_array_get(json_object_get(state, "rings"), ring->index);

		take_over_adopt_fields(ring_fields, ring, saved);
		take_over_copy_bytes(json_object_get(saved, "chain_lengths"), ring->chain_lengths,
				     ring->size * sizeof(uint16_t));
		ring->kick_fd = take_over_fd(json_object_get(saved, "kick"));
		ring->call_fd = take_over_fd(json_object_get(saved, "call"));
		if (peer_event_accept(ring->kick_fd, err))
			return err->code;
	}
	return 0;
}
