/* The list of controllers, and the life of each from attaching to detaching. */
#include "initiator.h"

#include <penstock/env.h>
#include <penstock/rpc.h>
#include <string.h>
#include <sys/eventfd.h>

#define SECOND_US UINT64_C(1000000)
#define FIRST_RETRY_US 2000	/* for a device that a predecessor is letting go of */
#define RETRY_US 100000		/* while requests wait */
#define SLOW_RETRY_US SECOND_US /* once they fail */

static struct list initiators = LIST_INIT(initiators);

struct initiator *initiator_next(const struct initiator *previous)
{
	for (struct list *node = previous ? previous->entry.next : initiators.next;
	     node != &initiators; node = node->next) {
		struct initiator *initiator = container_of(node, struct initiator, entry);

		if (initiator->attached && !initiator->ref.going)
			return initiator;
	}
	return NULL;
}

json_t *initiator_describe(const struct initiator *initiator)
{
	const struct initiator_options *options = &initiator->options;

	return json_pack("{si si ss ss sb sb}", "vq_count",
			 initiator->queue_count + initiator->driver->own_rings, "vq_size",
			 initiator->ring_size, "type", options->trtype,
			 strcmp(options->trtype, virtio_pci.name) ? "socket" : "pci_address",
			 options->traddr, "packed_ring", initiator->packed, "connected",
			 initiator->connected);
}

void initiator_release(struct initiator *initiator)
{
	if (!ref_release(&initiator->ref))
		return;
	close_fd(&initiator->news_fd);
	free((char *)initiator->options.name);
	free((char *)initiator->options.traddr);
	free(initiator->queues);
	free(initiator);
}

static uint64_t ticks_after(uint64_t us)
{
	return env_ticks() + env_ticks_from_us(us);
}

static uint64_t timeout_us(const struct initiator *initiator)
{
	return initiator->options.reconnect_timeout_sec * SECOND_US;
}

void initiator_begin_detaching(struct initiator *initiator)
{
	config_remove(&initiator->config);
	take_over_remove(&initiator->part);
	ref_retire(&initiator->ref);
	if (initiator->link && !initiator->connected)
		virtio_link_lose(initiator->link, -ECANCELED, "it is being detached");
	eventfd_write(initiator->news_fd, 1);
	condition_broadcast(&initiator->changed);
}

/* The controller's fiber. */

static void serve_wait(struct initiator *initiator)
{
	for (;;) {
		initiator->driver->tend_wait(initiator);
		if (initiator->ref.going || !initiator_check_link(initiator))
			return;
		initiator->is_idle = true;
		initiator_news_wait(initiator, WAIT_FOREVER);
		initiator->is_idle = false;
	}
}

/* It tries first after `pause_us`, and then ever less often. */
static void keep_connecting_wait(struct initiator *initiator, uint64_t pause_us)
{
	const char *name = initiator->options.name;
	bool overdue = false;
	int reported = 0;
	struct error err;

	initiator_disconnect_wait(initiator);
	for (;;) {
		uint64_t next_ticks = ticks_after(overdue ? SLOW_RETRY_US : pause_us);

		pause_us = MIN(2 * pause_us, RETRY_US);
		while (!initiator->ref.going && env_ticks() < next_ticks)
			initiator_news_wait(initiator, next_ticks);
		if (initiator->ref.going)
			return;
		if (!initiator_connect_wait(initiator, &err))
			break;
		overdue = env_ticks() >= initiator->deadline_ticks;
		if (overdue && err.code != reported) {
			log_limited(&initiator->log_limit, LOG_LEVEL_ERROR,
				    "virtio controller %s: requests fail until %s is back: %s",
				    name, initiator->options.traddr, err.message);
			reported = err.code;
		}
	}
	log_limited(&initiator->log_limit, LOG_LEVEL_NOTICE, "virtio controller %s: reconnected",
		    name);
	initiator_scan_wait(initiator, &err);
}

static void reconnect_wait(struct initiator *initiator)
{
	log_limited(&initiator->log_limit, LOG_LEVEL_WARNING,
		    "virtio controller %s: lost %s: %s; requests wait up to %u s for it",
		    initiator->options.name, initiator->options.traddr,
		    initiator->link->loss.message, initiator->options.reconnect_timeout_sec);
	initiator->deadline_ticks = ticks_after(timeout_us(initiator));
	keep_connecting_wait(initiator, RETRY_US);
}

static void succeed_wait(struct initiator *initiator)
{
	struct error err;

	initiator_yield_wait(initiator);
	if (!initiator->ref.going &&
	    (!initiator->link || initiator_continue_link_wait(initiator, &err)))
		keep_connecting_wait(initiator, FIRST_RETRY_US);
}

/* A device that works may finish what the disks' users have sent. One that hangs may not. */
static void dismantle_wait(struct initiator *initiator)
{
	uint64_t deadline_ticks = ticks_after(timeout_us(initiator) + SECOND_US);

	while (!list_is_empty(&initiator->disks) && initiator->connected &&
	       initiator_check_link(initiator) && env_ticks() < deadline_ticks)
		initiator_news_wait(initiator, deadline_ticks);
	initiator->deadline_ticks = 0;
	initiator_disconnect_wait(initiator);
	while (!list_is_empty(&initiator->disks))
		initiator_news_wait(initiator, WAIT_FOREVER);
	for (unsigned i = 0; i < initiator->queue_count; i++)
		initiator_queue_destroy_wait(initiator->queues[i]);
	close_fd(&initiator->fence_fd);
	list_remove(&initiator->entry);
	initiator->ended = true;
	condition_broadcast(&initiator->changed);
}

static void run_wait(void *arg)
{
	struct initiator *initiator = arg;

	if (initiator->is_inherited)
		succeed_wait(initiator);
	while (!initiator->ref.going) {
		serve_wait(initiator);
		if (initiator->link->unplugged) {
			log_warning("virtio controller %s: detaching, since %s is being unplugged",
				    initiator->options.name, initiator->options.traddr);
			config_suspend(&initiator->config, "its device has been unplugged");
			initiator_begin_detaching(initiator);
		}
		if (!initiator->ref.going)
			reconnect_wait(initiator);
	}
	dismantle_wait(initiator);
	initiator_release(initiator);
}

/* For other fibers. */

void initiator_detach_wait(struct initiator *initiator)
{
	ref_hold(&initiator->ref);
	initiator_begin_detaching(initiator);
	while (!initiator->ended)
		condition_wait(&initiator->changed, WAIT_FOREVER);
	initiator_release(initiator);
}

void initiators_shutdown_wait(void)
{
	struct initiator *initiator;

	while ((initiator = list_first(&initiators, struct initiator, entry)))
		initiator_detach_wait(initiator);
}

static int check_unused(const struct initiator_options *options, struct error *err)
{
	const struct initiator *other;

	list_for_each(other, &initiators, entry) {
		if (!strcmp(other->options.name, options->name))
			return error_set(err, -EEXIST, "the name is taken; choose another");
		if (!strcmp(other->options.traddr, options->traddr))
			return error_set(err, -EBUSY, "controller %s has it already",
					 other->options.name);
	}
	return 0;
}

static struct initiator *create(const struct initiator_options *options, int news_fd)
{
	struct initiator *initiator = zalloc(sizeof(*initiator));

	*initiator = (struct initiator){
		.options = *options,
		.driver = strcmp(options->dev_type, "blk") ? &initiator_scsi : &initiator_blk,
		.news_fd = news_fd,
		.fence_fd = -1,
	};
	initiator->options.name = string_copy(options->name);
	initiator->options.traddr = string_copy(options->traddr);
	ref_hold(&initiator->ref);
	list_init(&initiator->disks);
	list_append(&initiators, &initiator->entry);
	return initiator;
}

/* On failure the controller has ended. */
static int launch_wait(struct initiator *initiator, struct error *err)
{
	int rc = take_over_is_arriving()
			 ? initiator_inherit(initiator, err)
			 : initiator_connect_wait(initiator, err) ?: initiator_scan_wait(initiator, err);

	if (!rc && fiber_spawn(run_wait, initiator))
		rc = error_set(err, -ENOMEM, "out of memory");
	if (rc) {
		initiator_begin_detaching(initiator);
		dismantle_wait(initiator);
	} else {
		ref_hold(&initiator->ref);
	}
	return rc;
}

/* NULL while any disk is still to be registered. */
static json_t *list_names(const struct initiator *initiator)
{
	const struct initiator_disk *disk;
	json_t *names = json_array();

	list_for_each(disk, &initiator->disks, link) {
		if (disk->state == DISK_NEW) {
			json_decref(names);
			return NULL;
		}
		if (disk->state == DISK_REGISTERED)
			json_array_append_new(names, json_string(disk->bdev.name));
	}
	return names;
}

static int collect_names_wait(struct initiator *initiator, json_t **result, struct error *err)
{
	json_t *names;

	while (!(names = list_names(initiator)))
		condition_wait(&initiator->changed, WAIT_FOREVER);
	if (!initiator->registration_error.code) {
		initiator->attached = true;
		config_add(&initiator->config, &initiator_kind, initiator->options.name);
		take_over_add(&initiator->part, &initiator_take_over_ops, initiator->options.name);
		*result = names;
		return 0;
	}
	json_decref(names);
	*err = initiator->registration_error;
	initiator_detach_wait(initiator);
	return err->code;
}

int initiator_attach_wait(const struct initiator_options *options, json_t **names,
			  struct error *err)
{
	if (check_unused(options, err))
		return err->code;

	int news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	if (news_fd < 0)
		return error_set(err, -errno, "cannot create an eventfd: %m");

	struct initiator *initiator = create(options, news_fd);
	int rc = launch_wait(initiator, err) ?: collect_names_wait(initiator, names, err);

	initiator_release(initiator);
	return rc;
}
