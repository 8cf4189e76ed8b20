/* What fibers are busy with, so that a stop can wait for it, or say what it is leaving behind. */
#include "internal.h"

static struct list activities = LIST_INIT(activities);
static struct condition all_ended;

void activity_begin(struct activity *activity, const char *verb, const char *object)
{
	ASSERT_CONTROL_THREAD();
	*activity = (struct activity){.verb = verb, .object = object};
	list_append(&activities, &activity->link);
}

void activity_end(struct activity *activity)
{
	list_remove(&activity->link);
	if (list_is_empty(&activities))
		condition_broadcast(&all_ended);
}

const struct activity *activity_next(const struct activity *previous)
{
	struct list *node = previous ? previous->link.next : activities.next;

	return node == &activities ? NULL : container_of(node, struct activity, link);
}

bool activities_wait(uint64_t timeout_us)
{
	if (!list_is_empty(&activities))
		condition_wait(&all_ended, timeout_us);
	return list_is_empty(&activities);
}
