/* What hold.c does for take_over.c. */
#pragma once

#include "internal.h"

#include <penstock/take_over.h>

#define for_each_queue(queue, group)                                                    \
	for (struct queue_group * (group) = NULL; ((group) = queue_group_next(group));) \
		list_for_each(queue, &(group)->queues, link)

struct batch {
	struct queue **queues; /* up to a NULL */
	size_t count;
	void (*run)(void *queue);
};

/* Takes a reference to each. */
struct batch queues_list(bool only_held);

/*
 * Drains each queue once by itself, and has it go on at once. So a disk that hangs ends the attempt
 * before any other guest has been made to wait for it.
 */
int queues_rehearse_wait(struct take_over_part *part, struct error *err);

/* Returns when no queue is being paused or moved. */
int queues_settle_wait(struct take_over_part *part, struct error *err);

int queues_hold_wait(struct take_over_part *part, struct error *err);
void queues_release_wait(struct take_over_part *part);
