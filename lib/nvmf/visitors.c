/*
 * What concerns a host across its connections.
 *
 * A host that gives a connection up sends its commands again on another, and then goes on to write
 * newer data. An old write must not land after that. So while an ended pair drains, its host is
 * *fenced*: none of its pairs starts a command.
 *
 * The end of a connection may never reach us. So when a host comes again by the same way, its
 * earlier controller is *doubted*: it starts nothing until the host has been heard to answer on it.
 * A host that meant to have two does so at once. By another way, the keep-alive timeout decides.
 */
#include "internal.h"

#include <string.h>

#define MOST_ABSENT 1024 /* of one subsystem */

/* A host sends a keep-alive when the last was answered, so the second is sure to be a new one. */
#define KEEP_ALIVES_FOR_PROOF 2

struct nvmf_visitor *nvmf_visitor_join(struct nvmf_subsystem *subsystem, const char *nqn,
				       const uuid_t id)
{
	struct nvmf_visitor *visitor;

	list_for_each(visitor, &subsystem->visitors, link) {
		if (!uuid_compare(visitor->id, id) && !strcmp(visitor->nqn, nqn)) {
			visitor->association_count++;
			return visitor;
		}
	}
	visitor = zalloc_aligned(sizeof(*visitor));
	memcpy(visitor->nqn, nqn, strlen(nqn));
	uuid_copy(visitor->id, id);
	visitor->association_count = 1;
	visitor->absent_since_ticks = subsystem->forgotten_since_ticks;
	list_append(&subsystem->visitors, &visitor->link);
	return visitor;
}

static void forget(struct nvmf_visitor *visitor)
{
	list_remove(&visitor->link);
	free(visitor);
}

/* Once one has been forgotten, any stranger may be that one. */
void nvmf_visitor_leave(struct nvmf_subsystem *subsystem, struct nvmf_visitor *visitor)
{
	struct nvmf_visitor *oldest = NULL;
	unsigned absent = 0;

	if (--visitor->association_count)
		return;
	if (!visitor->absent_since_ticks || subsystem == nvmf_discovery) {
		forget(visitor);
		return;
	}
	list_for_each(visitor, &subsystem->visitors, link)
		if (!visitor->association_count && !absent++)
			oldest = visitor;
	if (absent <= MOST_ABSENT)
		return;
	subsystem->forgotten_since_ticks =
		MIN(subsystem->forgotten_since_ticks ?: UINT64_MAX, oldest->absent_since_ticks);
	forget(oldest);
}

void nvmf_visitors_free(struct nvmf_subsystem *subsystem)
{
	struct nvmf_visitor *visitor;

	list_for_each_safe(visitor, &subsystem->visitors, link)
		forget(visitor);
}

static void count_fence(const struct nvmf_pair *pair, int change)
{
	__atomic_fetch_add(&pair->association->visitor->fences, change, __ATOMIC_RELEASE);
}

/* The host's next command may be here before the control thread has heard of the end. */
void nvmf_pair_ending(struct nvmf_pair *pair)
{
	if (pair->id)
		count_fence(pair, 1);
}

/* A host that never saw its flush fail will send it again, and must hear the same. */
void nvmf_pause_fenced_wait(struct nvmf_pair *pair)
{
	const struct nvmet_controller *controller = &pair->association->controller;

	queue_drain_and_pause_wait(pair->queue);
	if (pair->command_count < pair->loss_heard_at)
		for (uint32_t i = 0; i < controller->subsystem->options.max_namespaces; i++)
			bdev_writer_missed_answer(&controller->writers[i]);
	count_fence(pair, -1);
}

static void settle_wait(void *arg)
{
	struct nvmf_pair *pair = arg;

	queue_drain_and_pause_wait(pair->queue);
	count_fence(pair, -1);
	queue_resume_wait(pair->queue);
	ref_release(&pair->ref);
}

/* A host answers an event, even one with no news, by asking for the next. */
static void doubt(struct nvmf_association *twin)
{
	struct nvmf_pair *pair;

	store_once(twin->doubts, KEEP_ALIVES_FOR_PROOF);
	if (!nvmet_event_raise(&twin->controller, NVMET_EVENT_NAMESPACES) && !twin->keep_alive_ms)
		nvmf_association_end(twin);
	list_for_each(pair, &twin->io_pairs, link) {
		if (pair->ref.going)
			continue;
		if (fiber_spawn(settle_wait, pair)) {
			nvmf_association_end(twin);
			return;
		}
		ref_hold(&pair->ref);
		count_fence(pair, 1);
	}
}

void nvmf_doubt_twins(const struct nvmf_association *newcomer)
{
	struct nvmf_association *other;

	list_for_each(other, &newcomer->subsystem->associations, link)
		if (other != newcomer && !other->is_ending && !list_is_empty(&other->io_pairs) &&
		    other->visitor == newcomer->visitor && other->port == newcomer->port &&
		    !strcmp(other->admin->peer.traddr, newcomer->admin->peer.traddr))
			doubt(other);
}
