/*
 * Making and dropping a controller's link.
 *
 * Requests that a lost link had are sent again on the next. Before that, two things must hold: the
 * old device has finished with any writes, which could otherwise land after later ones, and the new
 * one has the same disks. By then their users have also been told of any writes that it lacks.
 */
#include "initiator.h"

#include <linux/virtio_config.h>
#include <penstock/env.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#define DEFAULT_RING_SIZE 512
#define COMMAND_TIMEOUT_US (60 * UINT64_C(1000000))

void initiator_yield_wait(struct initiator *initiator)
{
	while (initiator->is_held && !initiator->ref.going)
		condition_wait(&initiator->changed, WAIT_FOREVER);
}

void initiator_news_wait(struct initiator *initiator, uint64_t deadline_ticks)
{
	uint64_t now = env_ticks(), timeout_us = WAIT_FOREVER;
	struct initiator_disk *disk;
	eventfd_t count;

	if (deadline_ticks != WAIT_FOREVER)
		timeout_us =
			deadline_ticks > now ? env_ticks_to_ns(deadline_ticks - now) / 1000 : 0;
	fd_wait(initiator->news_fd, POLLIN, timeout_us);
	initiator_yield_wait(initiator);
	eventfd_read(initiator->news_fd, &count);
	list_for_each(disk, &initiator->disks, link)
		unflushed_tell_failure(disk);
}

bool initiator_check_link(struct initiator *initiator)
{
	for (unsigned i = 0; i < initiator->queue_count; i++)
		if (initiator_queue_is_broken(initiator->queues[i]))
			virtio_link_lose(initiator->link, -EPROTO,
					 "the device completed a request that it did not have");
	return !initiator->link->loss.code;
}

int initiator_command_wait(struct initiator *initiator, struct initiator_command *command,
			   struct error *err)
{
	uint64_t deadline_ticks = env_ticks() + env_ticks_from_us(COMMAND_TIMEOUT_US);

	if (initiator_check_link(initiator))
		initiator_queue_command_wait(initiator->queues[0], command);
	while (initiator_check_link(initiator)) {
		if (load_acquire(command->done))
			return 0;
		if (env_ticks() < deadline_ticks)
			initiator_news_wait(initiator, deadline_ticks);
		else
			virtio_link_lose(initiator->link, -ETIMEDOUT,
					 "the device does not say what disks it has");
	}
	initiator_queue_command_wait(initiator->queues[0], NULL);
	*err = initiator->link->loss;
	return err->code;
}

/* A successor may have fewer reactors than there are queues. */
void initiator_create_queues(struct initiator *initiator)
{
	initiator->queues = zalloc(initiator->queue_count * sizeof(struct initiator_queue *));
	for (unsigned i = 0; i < initiator->queue_count; i++)
		initiator->queues[i] =
			initiator_queue_create(reactor_at(i % reactor_count()),
					       &initiator->driver->dialect, initiator->news_fd);
}

/* Their number is settled by the first link, since channels point at them. */
static int provide_queues(struct initiator *initiator, unsigned available, struct error *err)
{
	unsigned needed = initiator->queue_count ?: 1;

	if (available < needed)
		return error_set(err, -ENOTSUP,
				 "it has %u request queues, and %u are needed; check dev_type, and "
				 "the device's own settings",
				 available, needed);
	if (initiator->queues)
		return 0;
	initiator->features = initiator->link->features & initiator->driver->features;
	initiator->queue_count =
		MIN(MIN(available, reactor_count()), initiator->options.vq_count ?: UINT32_MAX);
	initiator->numa_node = initiator->link->numa_node;
	initiator_create_queues(initiator);
	return 0;
}

static int negotiate_wait(struct initiator *initiator, struct error *err)
{
	const struct initiator_driver *driver = initiator->driver;
	struct virtio_link *link = initiator->link;
	/* No more than before: a device that learns that we can flush may begin to cache. */
	uint64_t wanted = initiator->queues ? initiator->features : driver->features;

	if (initiator->options.packed_ring)
		wanted |= BIT(VIRTIO_F_RING_PACKED);
	if (virtio_link_open_wait(link, wanted, err))
		return err->code;

	unsigned queues = link->max_rings - MIN(link->max_rings, driver->own_rings);

	initiator->packed = link->features & BIT(VIRTIO_F_RING_PACKED);
	initiator->ring_size =
		MIN(initiator->options.vq_size ?: DEFAULT_RING_SIZE, link->max_ring_size);
	if (initiator->ring_size < INITIATOR_MIN_RING_SIZE)
		return error_set(err, -ENOTSUP, "its queues have fewer than %d entries",
				 INITIATOR_MIN_RING_SIZE);
	return driver->configure_wait(initiator, &queues, err)
		       ?: provide_queues(initiator, queues, err);
}

static int lay_out_wait(struct initiator *initiator, struct error *err)
{
	const struct initiator_driver *driver = initiator->driver;
	struct virtio_link *link = initiator->link;
	size_t bytes = initiator->queue_count * initiator_queue_bytes(initiator->ring_size);

	if (virtio_link_share_wait(link, driver->own_bytes + bytes, err))
		return err->code;
	if (driver->add_rings)
		driver->add_rings(initiator);
	for (unsigned i = 0; i < initiator->queue_count; i++)
		initiator_queue_bind_wait(initiator->queues[i], link, initiator->ring_size);
	return 0;
}

static int start_wait(struct initiator *initiator, struct error *err)
{
	if (virtio_link_start_wait(initiator->link, err))
		return err->code;
	return initiator->driver->listen ? initiator->driver->listen(initiator, err) : 0;
}

static int check_writes_wait(struct initiator *initiator, struct error *err)
{
	initiator_yield_wait(initiator);
	initiator->is_checking = true;

	int rc = unflushed_check_wait(initiator, err);

	initiator->is_checking = false;
	return rc;
}

static void open_queues_wait(struct initiator *initiator)
{
	initiator->connected = true;
	for (unsigned i = 0; i < initiator->queue_count; i++)
		initiator_queue_open_wait(initiator->queues[i]);
}

int initiator_adopt_link_wait(struct initiator *initiator, const json_t *state, struct error *err)
{
	initiator->link = virtio_link_create(&virtio_user, initiator->options.traddr,
					     initiator->driver->device_id, initiator->news_fd);
	virtio_link_adopt(initiator->link, state);
	return lay_out_wait(initiator, err) ?: virtio_link_adopt_rings(initiator->link, state, err);
}

int initiator_continue_link_wait(struct initiator *initiator, struct error *err)
{
	if (start_wait(initiator, err))
		return err->code;
	open_queues_wait(initiator);
	eventfd_write(initiator->news_fd, 1);
	return 0;
}

int initiator_connect_wait(struct initiator *initiator, struct error *err)
{
	const struct initiator_options *options = &initiator->options;

	if (initiator->fence_fd >= 0 && !virtio_fence_wait(initiator->fence_fd))
		return error_set(err, -EBUSY,
				 "the last back end may still be writing; it must release our "
				 "memory or exit");
	close_fd(&initiator->fence_fd);
	if (initiator->ref.going)
		return error_set(err, -ECANCELED, "it is being detached");
	initiator->link = virtio_link_create(
		strcmp(options->trtype, virtio_pci.name) ? &virtio_user : &virtio_pci,
		options->traddr, initiator->driver->device_id, initiator->news_fd);
	if (negotiate_wait(initiator, err) || lay_out_wait(initiator, err) ||
	    start_wait(initiator, err) || initiator_recognize_wait(initiator, err) ||
	    check_writes_wait(initiator, err)) {
		initiator_disconnect_wait(initiator);
		return err->code;
	}
	open_queues_wait(initiator);
	return 0;
}

/* Also without a link, to tell the queues of a new deadline. */
void initiator_disconnect_wait(struct initiator *initiator)
{
	struct virtio_link *link = initiator->link;
	bool had_changes = false;

	initiator->connected = false;
	initiator->link = NULL;
	watch_stop(&initiator->event_watch);
	for (unsigned i = 0; i < initiator->queue_count; i++)
		had_changes |=
			initiator_queue_halt_wait(initiator->queues[i], initiator->deadline_ticks);
	if (!link)
		return;

	int fence_fd = virtio_link_close_wait(link);

	if (had_changes)
		initiator->fence_fd = fence_fd;
	else
		close_fd(&fence_fd);
}
