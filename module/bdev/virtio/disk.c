/* A controller's disks: finding them, knowing them again, and keeping a bdev for each. */
#include "initiator.h"

#include <inttypes.h>
#include <penstock/env.h>
#include <string.h>
#include <sys/eventfd.h>

/* The bdev. */

static void channel_start(struct bdev_channel *base)
{
	struct initiator_channel *channel = container_of(base, struct initiator_channel, base);
	const struct initiator_disk *disk = initiator_disk_of(base->bdev);
	unsigned index = reactor_index() % disk->initiator->queue_count;

	channel->queue = disk->initiator->queues[index];
}

static void deactivate_wait(struct bdev *bdev)
{
	if (!take_over_is_arriving())
		unflushed_flush_wait(initiator_disk_of(bdev));
}

static void deserted(struct bdev *bdev)
{
	store_once(initiator_disk_of(bdev)->is_deserted, bdev_is_deserted(bdev));
}

static void describe(const struct bdev *bdev, json_t *specific)
{
	json_object_set_new(specific, "virtio",
			    initiator_describe(initiator_disk_of(bdev)->initiator));
}

/* The disk's fiber frees it. */
static void destroy_wait(struct bdev *bdev)
{
	struct initiator_disk *disk = initiator_disk_of(bdev);

	disk->state = DISK_ENDED;
	disk->initiator->stopping = bdev_is_stopping();
	condition_broadcast(&disk->initiator->changed);
}

static bool loops_back(const struct bdev *bdev)
{
	const struct initiator *initiator = initiator_disk_of(bdev)->initiator;
	const struct virtio_link *link = initiator->connected ? initiator->link : NULL;

	return link && link->transport->loops_back && link->transport->loops_back(link);
}

static const struct bdev_ops disk_ops = {
	.channel_size = sizeof(struct initiator_channel),
	.submit = initiator_submit,
	.channel_start = channel_start,
	.deactivate_wait = deactivate_wait,
	.deserted = deserted,
	.loops_back = loops_back,
	.describe = describe,
	.destroy_wait = destroy_wait,
	.hands_over = true,
};

/* The disk's fiber. */

static void free_disk(struct initiator_disk *disk)
{
	unflushed_destroy(disk->bdev.unflushed);
	free(disk);
}

/* Whether an earlier disk on this target still has the name. */
static bool has_predecessor(const struct initiator_disk *disk)
{
	const struct initiator_disk *other;

	list_for_each(other, &disk->initiator->disks, link)
		if (other->target == disk->target)
			return other != disk;
	return false;
}

static void register_wait(struct initiator_disk *disk)
{
	struct initiator *initiator = disk->initiator;
	AUTO_FREE char *address = path_absolute(initiator->options.traddr);
	AUTO_FREE char *place = string_printf(
		"virtio %s %u %s", initiator->options.dev_type, disk->target,
		strcmp(initiator->options.trtype, virtio_pci.name) ? address
								   : initiator->options.traddr);
	struct error err;

	bdev_set_origin(&disk->bdev, place, strlen(place));
	while (has_predecessor(disk))
		condition_wait(&initiator->changed, WAIT_FOREVER);
	if (bdev_supports(&disk->bdev, BDEV_FLUSH) && !disk->bdev.read_only)
		unflushed_create(&disk->bdev, disk->bdev.identity.origin, initiator->queue_count);
	if (bdev_register_wait(&disk->bdev, &err)) {
		if (initiator->attached)
			log_error("virtio controller %s: %s", initiator->options.name, err.message);
		else if (!initiator->registration_error.code)
			initiator->registration_error = err;
		free(disk->bdev.name);
		disk->state = DISK_ENDED;
	} else if (disk->state == DISK_NEW) {
		disk->state = DISK_REGISTERED;
	}
	condition_broadcast(&initiator->changed);
}

static void resize_wait(struct initiator_disk *disk, uint64_t size)
{
	struct error err;

	if (bdev_resize_wait(&disk->bdev, size, &err))
		log_error("virtio controller %s: the disk now has %" PRIu64 " bytes, but %s",
			  disk->initiator->options.name, size, err.message);
}

static void run_wait(void *arg)
{
	struct initiator_disk *disk = arg;
	struct initiator *initiator = disk->initiator;
	uint64_t size = disk->bdev.size;

	register_wait(disk);
	while (disk->state != DISK_ENDED) {
		if (!disk->bdev.ref.going &&
		    (disk->gone || initiator->ref.going || initiator->stopping))
			bdev_unregister_wait(&disk->bdev);
		else if (!disk->bdev.ref.going && disk->facts.size != size && !initiator->is_held)
			resize_wait(disk, size = disk->facts.size);
		else
			condition_wait(&initiator->changed, WAIT_FOREVER);
	}
	list_remove(&disk->link);
	free_disk(disk);
	/* The back end may be a controller of our own, which waits for us to hang up. */
	if (initiator->stopping && list_is_empty(&initiator->disks))
		initiator_begin_detaching(initiator);
	condition_broadcast(&initiator->changed);
	eventfd_write(initiator->news_fd, 1);
}

/* For the controller's fiber. A disk may be freed during any of its waits. */

int initiator_add_disk(struct initiator *initiator, unsigned target, const struct disk_facts *facts,
		       struct error *err)
{
	struct initiator_disk *disk = zalloc_aligned(sizeof(*disk));
	const char *name = initiator->options.name;

	disk->initiator = initiator;
	if (fiber_spawn(run_wait, disk)) {
		free_disk(disk);
		return error_set(err, -ENOMEM, "out of memory");
	}
	disk->target = target;
	disk->facts = *facts;
	disk->bdev = (struct bdev){
		.ops = &disk_ops,
		.product_name = initiator->driver->product_name,
		.name = initiator->driver->has_targets ? string_printf("%st%u", name, target)
						       : string_copy(name),
		.size = facts->size,
		.block_size = facts->block_size,
		.physical_block_size = facts->physical_block_size,
		.unmap_granularity = facts->unmap_granularity,
		.native_ops = facts->native_ops,
		.native_fua = facts->native_fua,
		.read_only = facts->read_only,
		.numa_node = initiator->numa_node,
		.limits = {.max_transfer = facts->max_transfer,
			   .max_unmap = facts->max_unmap,
			   .max_write_zeroes = facts->max_write_zeroes},
	};
	list_append(&initiator->disks, &disk->link);
	return 0;
}

struct initiator_disk *initiator_find_disk(const struct initiator *initiator, unsigned target)
{
	struct initiator_disk *disk;

	list_for_each(disk, &initiator->disks, link)
		if (disk->target == target && !disk->gone && disk->state != DISK_ENDED)
			return disk;
	return NULL;
}

void initiator_disk_set_size(struct initiator_disk *disk, uint64_t size)
{
	disk->facts.size = round_down(size, disk->facts.block_size);
	condition_broadcast(&disk->initiator->changed);
}

void initiator_disk_lose(struct initiator_disk *disk)
{
	log_notice("virtio controller %s: target %u has gone", disk->initiator->options.name,
		   disk->target);
	store_once(disk->gone, true);
	condition_broadcast(&disk->initiator->changed);
}

/* Leaves facts that a bdev can have. An op whose limit is under a block is not used. */
static int probe_wait(struct initiator *initiator, unsigned target, struct disk_facts *facts,
		      struct error *err)
{
	*facts = (struct disk_facts){0};
	if (initiator->driver->probe_wait(initiator, target, facts, err))
		return err->code;

	uint32_t block = facts->block_size;

	facts->max_transfer = MIN(facts->max_transfer, INITIATOR_BUFFER_BYTES);
	if (!is_power_of_two(block) || block < 512 || block > BDEV_MAX_BLOCK_SIZE ||
	    block > facts->max_transfer)
		return error_set(err, -ENOTSUP, "its block size, %u, cannot be used", block);
	facts->size = round_down(facts->size, block);
	facts->max_transfer = round_down(facts->max_transfer, block);
	facts->max_unmap = round_down(facts->max_unmap, block);
	facts->max_write_zeroes = round_down(facts->max_write_zeroes, block);
	facts->native_ops |= BIT(BDEV_READ) | BIT(BDEV_WRITE) |
			     (facts->max_unmap ? BIT(BDEV_UNMAP) : 0) |
			     (facts->max_write_zeroes ? BIT(BDEV_WRITE_ZEROES) : 0);
	if (!is_power_of_two(facts->physical_block_size))
		facts->physical_block_size = 0;
	if (facts->unmap_granularity % block)
		facts->unmap_granularity = 0;
	return 0;
}

static bool is_same_disk(const struct disk_facts *old, const struct disk_facts *new)
{
	return old->block_size == new->block_size &&
	       !memcmp(old->serial, new->serial, sizeof(old->serial));
}

int initiator_refresh_wait(struct initiator *initiator, unsigned target, struct error *err)
{
	struct disk_facts facts;
	int rc = probe_wait(initiator, target, &facts, err);
	struct initiator_disk *disk = initiator_find_disk(initiator, target);

	if (rc && (initiator->link->loss.code || !initiator->driver->has_targets))
		return rc;
	if (rc && rc != -ENXIO) {
		log_limited(&initiator->log_limit, LOG_LEVEL_WARNING,
			    "virtio controller %s: target %u: %s", initiator->options.name, target,
			    err->message);
		return 0;
	}
	if (disk && !rc && is_same_disk(&disk->facts, &facts)) {
		initiator_disk_set_size(disk, facts.size);
		return 0;
	}
	if (disk)
		initiator_disk_lose(disk);
	return rc ? 0 : initiator_add_disk(initiator, target, &facts, err);
}

int initiator_scan_wait(struct initiator *initiator, struct error *err)
{
	for (unsigned target = 0; target < initiator->target_count && !initiator->ref.going;
	     target++)
		if (initiator_refresh_wait(initiator, target, err))
			return err->code;
	return 0;
}

/* Whether requests that were made for the `old` disk are safe to send to the `new`. */
static int check_successor(const struct disk_facts *old, const struct disk_facts *new,
			   struct error *err)
{
	if (!is_same_disk(old, new) || new->size < old->size)
		return error_set(err, -ESTALE,
				 "it is another disk, by its serial number or its sizes; put the "
				 "old one back, or detach and attach again");
	if (old->native_ops & ~new->native_ops || old->native_fua > new->native_fua ||
	    old->read_only < new->read_only || old->max_transfer > new->max_transfer ||
	    old->max_unmap > new->max_unmap || old->max_write_zeroes > new->max_write_zeroes)
		return error_set(err, -ENOTSUP,
				 "the disk can do less than before; detach and attach again");
	return 0;
}

/* A target may be missing only because its back end is starting up, so it has until the deadline.
 */
int initiator_recognize_wait(struct initiator *initiator, struct error *err)
{
	for (unsigned target = 0; target < INITIATOR_MAX_TARGETS; target++) {
		if (!initiator_find_disk(initiator, target))
			continue;

		struct disk_facts facts;
		int rc = probe_wait(initiator, target, &facts, err);
		struct initiator_disk *disk = initiator_find_disk(initiator, target);

		if (initiator->link->loss.code) {
			*err = initiator->link->loss;
			return err->code;
		}
		if (!disk || (!rc && !check_successor(&disk->facts, &facts, err)))
			continue;
		if (!initiator->driver->has_targets || env_ticks() < initiator->deadline_ticks)
			return err->code;
		initiator_disk_lose(disk);
	}
	return 0;
}
