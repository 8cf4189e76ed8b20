/*
 * The placement policy. Queues stay together and stay put for as long as their reactor copes,
 * since a reactor works in bigger batches, and at less cost for each request, the more it has.
 */
#include "policy.h"

#include <math.h>
#include <penstock/env.h>

/* Loads within one band count as equal, so that guests that start at once do not flock. */
#define LOAD_BAND 10

/* A move that would take less than this off a reactor is not worth its pause. */
#define LEAST_RELIEF 0.02

#define NOWHERE UINT32_MAX

/* Every request touches the guest's memory, but only its doorbell crosses to the drive. */
static unsigned remoteness(const struct policy_reactor *reactor,
			   const struct policy_controller *controller)
{
	return 2 * (controller->memory_node != ENV_ANY_NODE &&
		    controller->memory_node != reactor->node) +
	       (controller->drive_node != ENV_ANY_NODE && controller->drive_node != reactor->node);
}

static bool is_better(const struct policy_reactor *one, const struct policy_reactor *other,
		      const struct policy_controller *controller)
{
	unsigned band = (unsigned)(one->load / LOAD_BAND);
	unsigned other_band = (unsigned)(other->load / LOAD_BAND);

	if (remoteness(one, controller) != remoteness(other, controller))
		return remoteness(one, controller) < remoteness(other, controller);
	if (band != other_band)
		return band < other_band;
	return one->controllers < other->controllers;
}

static unsigned best_within(const struct policy_topology *topology,
			    const struct policy_controller *controller, double highest_load)
{
	unsigned best = NOWHERE;

	for (unsigned i = 0; i < topology->count; i++) {
		const struct policy_reactor *reactor = &topology->reactors[i];

		if (CPU_ISSET(reactor->core, controller->cores) && reactor->load <= highest_load &&
		    (best == NOWHERE || is_better(reactor, &topology->reactors[best], controller)))
			best = i;
	}
	return best;
}

unsigned policy_start(const struct policy_topology *topology,
		      const struct policy_controller *controller)
{
	unsigned best = best_within(topology, controller, POLICY_FULL);

	return best != NOWHERE ? best : best_within(topology, controller, INFINITY);
}

/* Adjacent queues, of which those that are on the saturated reactor and not fixed go together. */
struct move {
	struct policy_queue *queues;
	size_t count;
	double load;
	unsigned to;
};

static bool can_leave(const struct policy_queue *queue, unsigned from)
{
	return queue->reactor == from && !queue->fixed;
}

/* Leaves `load` 0 where the move would not help. */
static void weigh(struct move *move, const struct policy_topology *topology, unsigned from)
{
	double load = 0;

	for (size_t i = 0; i < move->count; i++)
		if (can_leave(&move->queues[i], from))
			load += move->queues[i].load;
	if (load < LEAST_RELIEF)
		return;

	/* The other reactor must end up with room, and with less than this one had. */
	double highest = MIN(POLICY_FULL, topology->reactors[from].load - LOAD_BAND) - load;

	move->to = best_within(topology, move->queues->controller, highest);
	move->load = move->to == NOWHERE ? 0 : load;
}

static struct move heaviest_move(const struct policy_topology *topology, unsigned from,
				 struct policy_queue *queues, size_t count, bool whole_controllers)
{
	struct move best = {0};

	for (size_t first = 0, end = 0; first < count; first = end) {
		while (++end < count && whole_controllers &&
		       queues[end].controller == queues[first].controller)
			continue;

		struct move move = {.queues = &queues[first], .count = end - first};

		weigh(&move, topology, from);
		if (move.load > best.load)
			best = move;
	}
	return best;
}

/* Fills one reactor before it wakes another. */
static void follow(struct move *move, const struct policy_topology *topology, unsigned previous)
{
	const struct policy_controller *controller = move->queues->controller;
	const struct policy_reactor *reactor = &topology->reactors[previous];

	if (CPU_ISSET(reactor->core, controller->cores) &&
	    reactor->load + move->load <= POLICY_RELIEVED &&
	    remoteness(reactor, controller) <=
		    remoteness(&topology->reactors[move->to], controller))
		move->to = previous;
}

static void make(const struct move *move, struct policy_topology *topology, unsigned from)
{
	for (size_t i = 0; i < move->count; i++) {
		if (can_leave(&move->queues[i], from)) {
			move->queues[i].reactor = move->to;
			move->queues[i].fixed = true;
		}
	}
	topology->reactors[from].load -= move->load;
	topology->reactors[move->to].load += move->load;
	topology->reactors[move->to].controllers++;
}

/*
 * A saturated reactor has more demand than it shows, so it sheds well past the mark. A controller
 * is divided only where moving whole ones has not made room.
 */
void policy_relieve(struct policy_topology *topology, unsigned from, struct policy_queue *queues,
		    size_t count)
{
	const double *load = &topology->reactors[from].load;
	unsigned previous = from;
	bool whole = true;

	if (*load < POLICY_SATURATED)
		return;
	while (*load > POLICY_RELIEVED) {
		struct move move = heaviest_move(topology, from, queues, count, whole);

		if (move.queues) {
			follow(&move, topology, previous);
			make(&move, topology, from);
			previous = move.to;
		} else if (whole && *load > POLICY_FULL) {
			whole = false;
		} else {
			break;
		}
	}
}

void policy_gather(struct policy_topology *topology, struct policy_queue *queues, size_t count)
{
	for (struct policy_queue *queue = queues; queue < queues + count; queue++) {
		if (!queue->is_spread || queue->fixed ||
		    topology->reactors[queue->home].load + queue->load > POLICY_CALM)
			continue;
		topology->reactors[queue->reactor].load -= queue->load;
		topology->reactors[queue->home].load += queue->load;
		queue->reactor = queue->home;
	}
}
