/* The placement policy, on a machine of two nodes with 11 reactors each. */
#include "lib/queue/policy.h"
#include "support/test.h"

#include <penstock/env.h>

#define PER_NODE 11
#define REACTORS (2 * PER_NODE)
#define MAX_QUEUES 1000

static struct policy_topology machine;
static cpu_set_t all_cores;
static struct policy_controller controllers[MAX_QUEUES];
static struct policy_queue queues[MAX_QUEUES];
static unsigned controller_count, queue_count;

/* The first core of each node is left to the host, so no reactor's core is its index. */
static void build_machine(void)
{
	machine = (struct policy_topology){.count = REACTORS};
	controller_count = queue_count = 0;
	for (unsigned i = 0; i < REACTORS; i++) {
		unsigned node = i / PER_NODE;

		machine.reactors[i] =
			(struct policy_reactor){.core = i + node + 1, .node = (int)node};
		CPU_SET(i + node + 1, &all_cores);
	}
}

static void set_loads(unsigned first, unsigned end, double load)
{
	for (unsigned i = first; i < end; i++)
		machine.reactors[i].load = load;
}

static unsigned start(int memory_node, int drive_node)
{
	return policy_start(&machine,
			    &(struct policy_controller){&all_cores, memory_node, drive_node});
}

static struct policy_controller *add(unsigned reactor, unsigned count, double load_of_each)
{
	struct policy_controller *controller = &controllers[controller_count++];

	*controller = (struct policy_controller){&all_cores, machine.reactors[reactor].node,
						 ENV_ANY_NODE};
	for (unsigned i = 0; i < count; i++)
		queues[queue_count++] = (struct policy_queue){
			.controller = controller, .reactor = reactor, .load = load_of_each};
	machine.reactors[reactor].load += count * load_of_each;
	machine.reactors[reactor].controllers++;
	return controller;
}

static unsigned queues_on(unsigned reactor)
{
	unsigned count = 0;

	for (unsigned i = 0; i < queue_count; i++)
		count += queues[i].reactor == reactor;
	return count;
}

static unsigned reactors_in_use(void)
{
	unsigned count = 0;

	for (unsigned i = 0; i < REACTORS; i++)
		count += queues_on(i) > 0;
	return count;
}

static void relieve(unsigned reactor)
{
	policy_relieve(&machine, reactor, queues, queue_count);
}

TEST(a_controller_starts_on_the_least_loaded_reactor_of_its_node)
{
	build_machine();
	set_loads(PER_NODE, REACTORS, 60);
	machine.reactors[17].load = 30;
	CHECK_EQ(start(1, ENV_ANY_NODE), 17);
	CHECK_EQ(start(ENV_ANY_NODE, 1), 17);
	CHECK_EQ(start(1, 0), 17);
	CHECK(start(0, 1) < PER_NODE);
	CHECK(start(ENV_ANY_NODE, ENV_ANY_NODE) < PER_NODE);
	CHECK(start(5, 5) < PER_NODE); /* a node that has no reactor */
}

TEST(a_controller_starts_on_the_other_node_only_where_its_own_is_full)
{
	build_machine();
	set_loads(PER_NODE, REACTORS, 95);
	CHECK(start(1, 1) < PER_NODE);
	set_loads(0, PER_NODE, 85);
	CHECK(start(1, 1) >= PER_NODE);
}

TEST(the_cpumask_outranks_node_and_load)
{
	cpu_set_t cores;

	build_machine();
	CPU_ZERO(&cores);
	CPU_SET(machine.reactors[20].core, &cores);
	add(20, 4, 25)->cores = &cores;
	CHECK_EQ(policy_start(&machine, &(struct policy_controller){&cores, 0, 0}), 20);
	relieve(20);
	CHECK_EQ(queues_on(20), 4);
	CPU_SET(machine.reactors[3].core, &cores);
	relieve(20);
	CHECK_EQ(queues_on(20), 2);
	CHECK_EQ(queues_on(3), 2);
}

TEST(guests_that_start_at_once_are_dealt_out_evenly)
{
	build_machine();
	machine.reactors[4].load = 3;
	for (int guest = 0; guest < 106; guest++) {
		unsigned reactor = start(guest % 2, ENV_ANY_NODE);

		CHECK_EQ(machine.reactors[reactor].node, guest % 2);
		add(reactor, 1, 0);
	}
	for (unsigned i = 0; i < REACTORS; i++)
		CHECK(queues_on(i) == 4 || queues_on(i) == 5);
}

TEST(nothing_moves_without_saturation_or_without_room)
{
	build_machine();
	add(0, 8, 11);
	relieve(0);
	CHECK_EQ(queues_on(0), 8);
	add(0, 1, 11);
	set_loads(1, REACTORS, 75);
	relieve(0);
	CHECK_EQ(queues_on(0), 9);
}

TEST(small_guests_move_whole_and_wake_one_more_reactor_on_their_node)
{
	build_machine();
	for (int guest = 0; guest < 500; guest++)
		add(15, 2, 0.1);
	relieve(15);
	CHECK_EQ(reactors_in_use(), 2);
	CHECK(queues_on(15) >= 450 && queues_on(15) <= 550);
	for (unsigned i = 0; i < queue_count; i++) {
		CHECK_EQ(queues[i].reactor, queues[i ^ 1].reactor);
		CHECK(queues[i].reactor >= PER_NODE);
	}
}

TEST(a_big_guest_is_divided_only_where_its_neighbours_cannot_make_room)
{
	build_machine();
	add(0, 10, 8.5);
	add(0, 1, 15);
	relieve(0);
	CHECK(queues[10].reactor != 0 && queues_on(0) < 10 && queues_on(0) >= 5);

	build_machine();
	set_loads(1, REACTORS, 30);
	add(0, 10, 7);
	add(0, 1, 30);
	relieve(0);
	CHECK(queues[10].reactor != 0);
	CHECK_EQ(queues_on(0), 10);
}

TEST(a_queue_that_saturates_any_reactor_stays_and_its_neighbour_leaves)
{
	build_machine();
	add(0, 1, 97);
	add(0, 1, 3);
	relieve(0);
	CHECK_EQ(queues[0].reactor, 0);
	CHECK(queues[1].reactor != 0);
}

TEST(a_fixed_queue_stays)
{
	build_machine();
	add(0, 2, 50);
	queues[0].fixed = queues[1].fixed = true;
	relieve(0);
	CHECK_EQ(queues_on(0), 2);
	queues[1].fixed = false;
	relieve(0);
	CHECK(queues[0].reactor == 0 && queues[1].reactor != 0);
}

static void spread_from(unsigned home)
{
	relieve(home);
	for (unsigned i = 0; i < queue_count; i++) {
		queues[i].is_spread = queues[i].reactor != home;
		queues[i].home = home;
	}
}

static void scale_loads(double factor)
{
	for (unsigned i = 0; i < REACTORS; i++)
		machine.reactors[i].load *= factor;
	for (unsigned i = 0; i < queue_count; i++)
		queues[i].load *= factor;
}

TEST(spread_queues_go_home_as_the_load_falls)
{
	build_machine();
	for (int guest = 0; guest < 10; guest++)
		add(3, 1, 10);
	spread_from(3);
	CHECK_EQ(queues_on(3), 5);
	scale_loads(0.01);
	policy_gather(&machine, queues, queue_count);
	CHECK_EQ(queues_on(3), 5); /* they have only just moved */

	for (unsigned i = 0; i < queue_count; i++)
		queues[i].fixed = false;
	scale_loads(100);
	policy_gather(&machine, queues, queue_count);
	CHECK_EQ(queues_on(3), 5);
	scale_loads(0.6);
	policy_gather(&machine, queues, queue_count);
	CHECK_EQ(queues_on(3), 7);
}

TEST(a_queue_that_was_not_spread_is_not_gathered)
{
	build_machine();
	add(0, 1, 1);
	add(1, 1, 1);
	policy_gather(&machine, queues, queue_count);
	CHECK_EQ(queues_on(1), 1);
}

/* A reactor shows no more than 100, and gives each queue its share of that. */
static void measure(const double *demands)
{
	double totals[REACTORS] = {0};

	for (unsigned i = 0; i < queue_count; i++)
		totals[queues[i].reactor] += demands[i];
	for (unsigned i = 0; i < REACTORS; i++)
		machine.reactors[i].load = MIN(totals[i], 100);
	for (unsigned i = 0; i < queue_count; i++) {
		queues[i].load = demands[i] * MIN(100 / totals[queues[i].reactor], 1);
		queues[i].fixed = false;
	}
}

static unsigned count_moves_of_a_round(const double *demands)
{
	unsigned moves = 0;

	measure(demands);
	for (unsigned i = 0; i < REACTORS; i++)
		relieve(i);
	for (unsigned i = 0; i < queue_count; i++)
		moves += queues[i].fixed;
	return moves;
}

TEST(any_steady_demand_comes_to_rest)
{
	for (int trial = 0; trial < 100; trial++) {
		double demands[MAX_QUEUES] = {0}, total = 0;
		uint64_t heaviest = random_between(2, 150), wanted = random_between(100, 3000);

		build_machine();
		while (total < (double)wanted && queue_count < MAX_QUEUES - 42) {
			unsigned first = queue_count;

			add(random_below(3), random_between(1, 42), 0);
			for (unsigned i = first; i < queue_count; i++)
				total += demands[i] = (double)random_between(1, heaviest);
		}
		for (int round = 0; count_moves_of_a_round(demands); round++)
			if (round == 50)
				FAIL("trial %d: queues still move", trial);
		for (unsigned i = 0; total < 1000 && heaviest < 20 && i < REACTORS; i++)
			CHECK(machine.reactors[i].load < POLICY_SATURATED);
	}
}
