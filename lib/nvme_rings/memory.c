/*
 * The host's memory, and how it changes with no drain.
 *
 * A request that outlasts its host's patience is cut off: its mapping is revoked, so that nothing
 * that has yet to begin reaches that memory. A device may have begun already, and cannot be called
 * back. So the host hears of that command, or of a reset's end, only when the request has ended,
 * and until then NVMe has it keep the buffer for the controller. A write that has begun may have
 * yet to read its data, so it is left a copy of that.
 */
#include "internal.h"

#include <penstock/env.h>

/* QEMU's is 5 s, for all the messages of one change together. */
#define PATIENCE_US 1000000

#define FIRST_NAP_US 100
#define LONGEST_NAP_US 50000

void *rings_host_pointer(const struct nvme_rings *rings, uint64_t address, uint64_t length)
{
	const struct guest_region *region = guest_memory_find(rings->host->memory, address);
	void *pointer = region && !rings->is_abandoned
				? guest_region_translate(region, address, length)
				: NULL;

	/* A region may begin anywhere in its file, and entries are read and written atomically. */
	return (uintptr_t)pointer % sizeof(uint64_t) ? NULL : pointer;
}

/* Returns false where any part of the ring is not in the host's memory at present. */
bool rings_locate(const struct nvme_rings *rings, struct ring *ring, bool is_cq)
{
	uint32_t *doorbells = rings->doorbells, *events = NULL;
	unsigned index = 2 * ring->id + is_cq;

	if (rings->shadow.configured) {
		doorbells = rings_host_pointer(rings, rings->shadow.doorbells_address,
					       RING_SHADOW_SIZE);
		events = rings_host_pointer(rings, rings->shadow.events_address, RING_SHADOW_SIZE);
		if (!doorbells || !events)
			return false;
	}
	ring->doorbell = &doorbells[index];
	ring->event_index = events ? &events[index] : NULL;
	ring->entries = rings_host_pointer(rings, ring->address,
					   ring->size << (is_cq ? NVME_CQE_SHIFT : NVME_SQE_SHIFT));
	return ring->entries;
}

void rings_cq_locate(struct ring_cq *cq)
{
	const struct nvme_rings *rings = cq->rings;
	struct ring_sq *sq;
	bool is_located = !rings->is_paused && rings_locate(rings, &cq->ring, true);

	list_for_each(sq, &cq->sqs, link)
		is_located = is_located && rings_locate(rings, &sq->ring, false);
	store_once(cq->is_located, is_located);
	cq->window = (struct guest_region){0};
}

/* Pausing. */

static void follow_change(void *arg)
{
	struct ring_cq *cq = arg;

	rings_cq_announce(cq);
	rings_cq_locate(cq);
	if (!cq->queue.attached)
		return;
	rings_cq_publish_withheld(cq);
	queue_wake(&cq->queue);
}

/* This takes no lock, since a command that waits for a disk may hold the subsystem's. */
static void set_paused_wait(struct nvme_rings *rings, bool is_paused)
{
	rings->is_paused = is_paused;
	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if (rings->cqs[id])
			queue_call_wait(&rings->cqs[id]->queue, follow_change, rings->cqs[id]);
}

void nvme_rings_pause_wait(struct nvme_rings *rings)
{
	set_paused_wait(rings, true);
}

void nvme_rings_resume_wait(struct nvme_rings *rings)
{
	set_paused_wait(rings, false);
	nvmet_wake(&rings->controller);
}

/* Releasing a mapping. */

struct release {
	struct nvme_rings *rings;
	struct peer_mapping *mapping;
	bool cuts_off;
	struct iovec *kept; /* the buffers of writes that are being cut off */
	size_t kept_count, kept_bytes;

	/* Of one search. */
	struct ring_cq *cq;
	unsigned user_count;
};

static bool holds(const struct peer_mapping *mapping, const struct iovec *buffer)
{
	return (uintptr_t)buffer->iov_base - (uintptr_t)mapping->data < mapping->size;
}

static bool uses(const struct ring_request *request, const struct peer_mapping *mapping)
{
	const struct bdev_io *io = &request->base.io;

	for (unsigned i = 0; i < io->iov_count; i++)
		if (holds(mapping, &io->iov[i]))
			return true;
	return false;
}

static void keep(struct release *release, const struct iovec *buffer)
{
	size_t count = release->kept_count;

	if (!count || is_power_of_two(count)) {
		struct iovec *more = zalloc((2 * count + 1) * sizeof(*more));

		for (size_t i = 0; i < count; i++)
			more[i] = release->kept[i];
		free(release->kept);
		release->kept = more;
	}
	release->kept[release->kept_count++] = *buffer;
	release->kept_bytes += buffer->iov_len;
}

static void cut_off(struct release *release, struct ring_request *request)
{
	const struct bdev_io *io = &request->base.io;

	request->is_cut_off = true;
	for (unsigned i = 0; i < io->iov_count && io->op != BDEV_READ; i++)
		if (holds(release->mapping, &io->iov[i]))
			keep(release, &io->iov[i]);
}

/* The pool knows only which requests are free, which spares the data path a list of the others. */
static void search_queue(void *arg)
{
	struct release *release = arg;
	struct ring_cq *cq = release->cq;
	bool is_free[NVMET_MAX_QUEUE_SIZE] = {0};

	for (struct ring_request *request = cq->pool.free; request; request = *(void **)request)
		is_free[request - cq->requests] = true;
	for (size_t i = 0; (char *)&cq->requests[i] < cq->pool.unused; i++) {
		if (is_free[i] || !uses(&cq->requests[i], release->mapping))
			continue;
		if (release->cuts_off)
			cut_off(release, &cq->requests[i]);
		release->user_count++;
	}
}

static unsigned count_users_wait(struct release *release)
{
	release->user_count = 0;
	for (unsigned id = 1; id < NVMET_MAX_QUEUES; id++)
		if ((release->cq = release->rings->cqs[id]))
			queue_call_wait(&release->cq->queue, search_queue, release);
	return release->user_count;
}

/* Returns whether it is unused. */
static bool outlast_users_wait(struct release *release, uint64_t deadline_ticks)
{
	for (uint64_t us = FIRST_NAP_US; count_users_wait(release);
	     us = MIN(2 * us, LONGEST_NAP_US)) {
		if (env_ticks() >= deadline_ticks)
			return false;
		fiber_sleep_wait(us);
	}
	return true;
}

static void finish_release_wait(void *arg)
{
	AUTO_FREE struct release *release = arg;

	outlast_users_wait(release, UINT64_MAX);
	peer_unmap_wait(&release->mapping);
	free(release->kept);
}

static int revoke_mapping(void *arg)
{
	const struct release *release = arg;

	if (release->kept_bytes && !env_can_spare(MIN(release->kept_bytes, release->mapping->size)))
		return -ENOMEM;
	return peer_mapping_revoke(release->mapping, release->kept, release->kept_count);
}

/* They are marked first, so that none can succeed without its data. */
static bool cut_off_wait(struct release *release)
{
	struct nvmet_controller *controller = &release->rings->controller;

	release->cuts_off = true;
	count_users_wait(release);
	release->cuts_off = false;
	if (!release->user_count)
		return true;
	log_limited(&release->rings->log_limit, LOG_LEVEL_WARNING,
		    "%s: the host has taken back memory from %u request%s that a disk is slow to "
		    "finish; it is told to repeat them",
		    controller->options.name, release->user_count,
		    release->user_count == 1 ? "" : "s");
	/* It drops page tables, which takes a while for a large guest. */
	return !blocking_call_wait(revoke_mapping, release);
}

static uint64_t deadline_for(bool is_known_slow)
{
	return is_known_slow ? 0 : env_ticks() + env_ticks_from_us(PATIENCE_US);
}

void nvme_rings_release_wait(struct nvme_rings *rings, struct peer_mapping *mapping)
{
	struct release *release = zalloc(sizeof(*release));
	bool is_known_slow = rings->releasers.working || rings->is_abandoned;

	*release = (struct release){.rings = rings, .mapping = mapping};
	if (outlast_users_wait(release, deadline_for(is_known_slow)) ||
	    rings->releasers.working >= GUEST_MEMORY_MAX_REGIONS || !cut_off_wait(release))
		finish_release_wait(release);
	else
		crew_add_wait(&rings->releasers, finish_release_wait, release);
}

bool nvme_rings_reset_wait(struct nvme_rings *rings)
{
	bool is_known_slow = rings->is_abandoned && rings->controller.reset_wanted;
	bool has_ended =
		nvmet_controller_reset_wait(&rings->controller, deadline_for(is_known_slow));

	rings->aqa = 0;
	rings->asq = rings->acq = 0;
	rings->is_abandoned = !has_ended;
	return has_ended;
}
