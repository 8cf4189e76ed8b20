/*
 * Where queues should run, as pure functions of a description of the machine. Loads are in percent
 * of a core, and reactors are named by their place in the description.
 */
#pragma once

#include <penstock/reactor.h>

#define POLICY_SATURATED 90 /* from here on, a reactor gives queues away */
#define POLICY_FULL 80	    /* a move takes no reactor past this; the gap prevents flapping */
#define POLICY_RELIEVED 55  /* it gives them away until it is down to this */
#define POLICY_CALM 45	    /* and takes them back while it stays below this */

struct policy_reactor {
	unsigned core;
	int node;
	double load;
	unsigned controllers; /* that have a queue on it */
};

struct policy_topology {
	struct policy_reactor reactors[REACTOR_MAX];
	unsigned count;
};

struct policy_controller {
	const cpu_set_t *cores;
	int memory_node, drive_node;
};

/* Where a controller's queues begin. One of its cores has a reactor. */
unsigned policy_start(const struct policy_topology *topology,
		      const struct policy_controller *controller);

struct policy_queue {
	const struct policy_controller *controller; /* a controller's queues are adjacent */
	unsigned reactor;
	double load;
	bool fixed;	/* it is pinned, or has just moved */
	bool is_spread; /* it was moved to relieve reactor `home` */
	unsigned home;
};

/*
 * Takes load off reactor `from`, if that is saturated and another has room. Changes `reactor` in
 * the queues that should move, and the loads in the topology to what they will then be.
 */
void policy_relieve(struct policy_topology *topology, unsigned from, struct policy_queue *queues,
		    size_t count);

/* Likewise, but sends spread queues home where there is ample room, so that reactors can sleep. */
void policy_gather(struct policy_topology *topology, struct policy_queue *queues, size_t count);
