/* Which reactor a queue runs on. */
#pragma once

#include <penstock/queue.h>

/* For a queue that is about to run for the first time. */
struct reactor *placement_choose(const struct queue *queue);
