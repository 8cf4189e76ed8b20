/* What links have in common, whatever their transport. */
#include <linux/virtio_config.h>
#include <penstock/env.h>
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
